import numpy as np
import pytest
from numpy.testing import assert_array_equal
from synthetic_images import make_discs

import napari_binatex as bt
from napari_binatex.core.sampling import Sample
from napari_binatex.synthesis.patchmatch.array_ops import find_islands
from napari_binatex.synthesis.patchmatch.conditioning import (
    HardData,
    extend_edges,
    follows_edges,
    mirror_known_values,
)
from napari_binatex.synthesis.patchmatch.encoding import PhaseEncoding
from napari_binatex.synthesis.patchmatch.exemplar import Exemplar, ExemplarSection


def test_isolated_known_pixels_get_random_matching_neighbourhoods(coated):
    exemplar = Exemplar([ExemplarSection(Sample.from_channels([coated]))], "phases", (1, 1, 1))
    wells = np.zeros(coated.shape, bool)
    wells[40::40, 20::40] = True
    sample = Sample.from_channels([coated], wells | (np.arange(160)[:, None] < 10))
    hard_data = HardData(exemplar, sample)
    assert_array_equal(hard_data.flat_indices, np.flatnonzero(wells))
    first, second = (
        hard_data.draw_neighbourhoods(~sample.known, np.random.default_rng(seed)) for seed in (0, 1)
    )
    assert_array_equal(first.values[0, sample.known], sample.values[0, sample.known])
    assert first.known.sum() == sample.known.sum() + 8 * wells.sum()
    assert (first.values[0, 0, 40::40, 21::40] == coated[40::40, 20::40]).mean() > 0.7
    assert (first.values != second.values).mean() > 0.1


def test_known_values_are_mirrored_into_a_hole():
    sample = Sample.from_channels([np.arange(8.0)[None]], np.arange(8)[None] < 3)
    assert mirror_known_values(sample).ravel().tolist() == [0, 1, 2, 1, 0, 0, 0, 0]


def make_fibres(count):
    rng = np.random.default_rng(0)
    rows, columns = np.indices((192, 192))
    lines = zip(*rng.uniform(0, [[192], [192], [np.pi]], (3, count)), strict=True)
    distances = [(rows - y) * np.cos(a) + (columns - x) * np.sin(a) for y, x, a in lines]
    return np.abs(distances).min(0) < 1.6


@pytest.fixture
def hole():
    return np.pad(np.ones((56, 56), bool), 68)


def extend_image_edges(image, hole):
    sample = Sample.from_channels([image], ~hole)
    return extend_edges(sample, hole[None], PhaseEncoding.from_samples([sample]))


@pytest.mark.parametrize("is_grey", [False, True])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_straight_fibres_cross_a_hole(hole, is_grey, is_inverted):
    fibres = make_fibres(16)
    image = fibres ^ is_inverted
    if is_grey:
        image = image + np.random.default_rng(0).normal(0, 0.03, image.shape)
    filled = (bt.inpaint(np.where(hole, image.min(), image), hole, rng=0) > 0.5) ^ is_inverted
    assert (filled & fibres)[hole].sum() / (filled | fibres)[hole].sum() > 0.7


def test_fills_of_connected_fibres_have_no_fragments(hole):
    fibres = make_fibres(20)
    for filled in bt.inpaint(fibres & ~hole, hole, count=4, rng=0):
        assert not find_islands(filled[None], hole[None]).any()


@pytest.mark.parametrize("slope", [0, 0.37, -1, 2.5])
def test_extended_edge_is_within_a_pixel_of_the_line(hole, slope):
    rows, columns = np.indices(hole.shape) - 96
    distances = (rows - slope * columns) / np.hypot(1, slope)
    extended = extend_image_edges(distances > 0, hole)
    assert extended.known[0][abs(distances) < 1].all()
    is_wrong = extended.values[0, 0] != (distances > 0)
    assert not (is_wrong & extended.known[0])[abs(distances) > 1].any()


def test_curved_edges_are_not_extended(hole):
    discs = make_discs(hole.shape, [(60, 60), (130, 96), (70, 130)], 25)
    assert extend_image_edges(discs, hole) is None


def test_fill_may_add_objects_beside_extended_edges(hole):
    stripes = np.indices(hole.shape)[1] % 24 < 4
    extended = extend_image_edges(stripes, hole)
    encoding = PhaseEncoding.from_samples([extended])
    with_crossbar = stripes.copy()
    with_crossbar[90:94] = True
    assert follows_edges(with_crossbar[None, None], extended, hole[None], encoding)
    assert not follows_edges((stripes & ~hole)[None, None], extended, hole[None], encoding)
