import numpy as np
import pytest
from synthetic_images import make_field

from napari_binatex.core.sampling import Sample
from napari_binatex.synthesis.patchmatch.exemplar import Exemplar, ExemplarSection


def make_exemplar(sigma, hole_depth=np.inf):
    sample = Sample.from_channels([make_field(0, sigma, (256, 256))])
    return Exemplar([ExemplarSection(sample)], "grey", (1, 1, 1), hole_depth)


def test_correlation_length_matches_gaussian_field():
    # The autocorrelation is exp(-lag² / 4σ²).
    expected = {axis: 2 * sigma * np.sqrt(-np.log(0.3)) for axis, sigma in ((1, 1.5), (2, 3))}
    assert make_exemplar((1.5, 3)).correlation_lengths == pytest.approx(expected, rel=0.2)


def test_pyramid_first_downsamples_axis_of_longer_correlation():
    assert make_exemplar((1, 8)).downsampled_axes[0] == [2]


def test_thin_hole_needs_single_level():
    assert len(make_exemplar(4, hole_depth=3).patch_indexes) == 1
    assert len(make_exemplar(4, hole_depth=30).patch_indexes) == 4


def test_coarsest_level_of_fill_resolves_texture_and_bridges_hole():
    assert make_exemplar(2, hole_depth=28).scales[-1].tolist() == [1, 4, 4]
    shallow = make_exemplar(2, hole_depth=12)
    assert (shallow.patch_indexes[-1][0].patch.shape * shallow.scales[-1]).tolist() == [1, 24, 24]


def test_thin_wall_in_volume_shows_in_adjacent_coarse_voxels():
    volume = np.ones((48, 48, 48), bool)
    volume[22:24] = False
    section = ExemplarSection(Sample.from_channels([volume]), is_volume=True)
    profile = Exemplar([section], "phases", (1, 1, 1)).features[0][0, 24:32, 0, 0]
    assert len(np.unique(profile)) == len(profile)
