import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from synthesis_helpers import (
    COLUMNS,
    ROWS,
    SQUARE_HOLE,
    compute_mean_gradients,
    compute_transition_rate,
    compute_vertical_gradient,
)
from synthetic_images import make_field

import napari_binatex as bt
from benchmarks import quality_metrics


def test_volume_from_one_section_matches_it_along_all_axes():
    section = make_field(0, 2, (160, 160)) > 0.43
    result = bt.synthesize(section, (40, 40, 40), rng=0)
    assert_allclose(
        compute_mean_gradients(result), compute_mean_gradients(section).mean(), rtol=0.12
    )
    assert result.mean() == pytest.approx(section.mean(), abs=0.04)
    assert quality_metrics.compute_properties(result)["largest piece"] > 0.85


def test_volume_from_grey_section_preserves_histogram_and_noise():
    section = (120 + 30 * make_field(0, 2, (128, 128)) + 6 * make_field(1, 0, (128, 128))).astype(
        np.uint8
    )
    result = bt.synthesize(section, (32, 32, 32), rng=0)
    assert result.dtype == np.uint8
    assert_allclose(
        compute_mean_gradients(result), compute_mean_gradients(section).mean(), rtol=0.15
    )
    assert_allclose(*(np.quantile(x, [0.1, 0.5, 0.9]) for x in (result, section)), atol=4)


def test_volume_from_one_section_follows_anisotropic_spacing():
    section = make_field(0, 4, (160, 160)) > 0
    along_z, *in_plane = compute_mean_gradients(
        bt.synthesize(section, (20, 48, 48), spacing=(3, 1, 1), rng=0)
    )
    assert along_z / np.mean(in_plane) == pytest.approx(3, rel=0.25)


def test_three_sections_reproduce_anisotropy():
    beds = make_field(0, (1.2, 6, 3), (96, 96, 96)) > 0
    result = bt.synthesize(bt.Sections(beds[9], beds[:, 9], beds[:, :, 9]), (36, 44, 40), rng=0)
    assert_allclose(compute_mean_gradients(result), compute_mean_gradients(beds), rtol=0.3)


def test_contacts_absent_from_section_are_rare_in_volume():
    grains = make_field(0, 7, (200, 200)) > 0.2
    specks = (make_field(1, 2, (200, 200)) > 1.2) & ~ndimage.binary_dilation(grains, iterations=2)
    result = bt.synthesize(np.uint8(grains + 2 * specks), (48, 48, 48), rng=0)
    speck_neighbours = result[ndimage.binary_dilation(result == 2) & (result != 2)]
    assert len(speck_neighbours) > 1000
    assert (speck_neighbours == 1).mean() < 0.01


def test_region_or_source_selects_grey_texture():
    fine = make_field(0, 0.5, SQUARE_HOLE.shape)
    coarse = make_field(0, 3, SQUARE_HOLE.shape)
    left = np.indices(SQUARE_HOLE.shape)[1] < 80
    image = np.where(left, fine, coarse)
    core = ndimage.binary_erosion(SQUARE_HOLE, iterations=6)
    for texture, region in ((fine, left), (coarse, ~left)):
        for options in ({"region": region}, {"source": texture}):
            filled = bt.inpaint(image, SQUARE_HOLE, rng=0, **options)
            assert compute_vertical_gradient(filled, core) == pytest.approx(
                compute_vertical_gradient(texture, ~SQUARE_HOLE), rel=0.4
            )


def test_region_or_source_selects_binary_texture(gravel, field):
    image, left = np.where(COLUMNS < 96, field, gravel), COLUMNS < 90
    hole, core = (
        (abs(ROWS - 96) < 30) & (abs(COLUMNS - 96) < 30),
        (abs(ROWS - 96) < 20) & (abs(COLUMNS - 96) < 20),
    )
    for options in (
        {"region": left},
        {"source": left},
        {"source": field},
        {"source": bt.fit(field)},
        {"source": (0, 0, 0, 2, -2)},
    ):
        assert compute_transition_rate(bt.inpaint(image, hole, rng=0, **options), core) > 0.4
    for options in ({"region": COLUMNS > 100}, {"source": gravel.T}):
        assert compute_transition_rate(bt.inpaint(image, hole, rng=0, **options), core) < 0.25


def test_separate_source_fills_mostly_missing_image(gravel):
    hole = np.random.default_rng(0).random(gravel.shape) < 0.95
    filled = bt.inpaint(gravel & ~hole, hole, source=gravel.T, rng=0)
    assert (filled == gravel).mean() > 0.66
    assert compute_transition_rate(filled, hole) == pytest.approx(
        compute_transition_rate(gravel, hole), rel=0.3
    )


def test_source_incompatible_with_method_raises(gravel, hole):
    for method in ("patterns", "vhdd"):
        with pytest.raises(ValueError, match="needs"):
            bt.inpaint(gravel, hole, method=method, source=np.zeros(5))
