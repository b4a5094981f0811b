import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from synthesis_helpers import (
    compute_transition_rate,
)
from synthetic_images import make_discs, make_field, make_texture

import napari_binatex as bt


@pytest.mark.parametrize("grey", [False, True])
def test_fill_is_independent_of_threads_and_chunks(monkeypatch, grey):
    volume = make_field(0, 2, (24, 60, 60))
    volume = volume if grey else volume > 0
    hole = np.zeros(volume.shape, bool)
    hole[8:16, 5:58, 20:32] = True
    monkeypatch.setattr("napari_binatex.synthesis.patchmatch.nnf._BLOCK_SIZE", 500)
    monkeypatch.setattr("napari_binatex.synthesis.patchmatch.nnf._CHUNK_SIZE", 9000)
    results = [bt.inpaint(da.from_array(volume, 25), hole, rng=0).compute()]
    for count in (1, 3):
        monkeypatch.setattr(
            "napari_binatex.core.parallel.get_thread_count", lambda count=count: count
        )
        results.append(bt.inpaint(volume, hole, rng=0))
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


def test_hole_split_into_several_groups_is_filled(gravel):
    image = np.tile(gravel, (1, 8))
    hole = np.zeros_like(image)
    hole[90:93], hole[40:140, 480:560] = True, True
    filled = bt.inpaint(np.where(hole, 7, image), hole, rng=0)
    assert set(np.unique(filled)) == {0, 1}
    assert compute_transition_rate(filled, hole) == pytest.approx(
        compute_transition_rate(image, hole), rel=0.3
    )


CORE = make_discs((128, 128), [(63.5, 63.5)], 54)
BORDER_BOX = np.pad(np.ones((24, 34), bool), ((52, 52), (0, 94)))


def test_fill_at_region_boundary_is_not_darkened():
    hole = BORDER_BOX & CORE
    filled = bt.inpaint(make_texture(CORE.shape) * CORE, hole, region=CORE, rng=0)
    boundary_band = hole & ~ndimage.binary_erosion(CORE, iterations=4)
    assert filled[boundary_band].mean() == pytest.approx(150, abs=20)
    assert filled[hole].mean() == pytest.approx(150, abs=12)


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(
    ("hole", "region"),
    [(BORDER_BOX & CORE, CORE), (BORDER_BOX, CORE), (BORDER_BOX & CORE, CORE & ~BORDER_BOX)],
    ids=["inside", "straddling", "subtracted"],
)
def test_fill_within_region_is_independent_of_pixels_outside(hole, region, is_binary):
    texture = make_texture(CORE.shape)
    texture = 1 + np.uint8(texture > 150) if is_binary else texture
    images = [np.where(CORE, texture, outside) for outside in (0, make_texture(CORE.shape, seed=1))]
    images.append(da.from_array(images[0], 50))
    first, *others = (np.asarray(bt.inpaint(x, hole, region=region, rng=0)) for x in images)
    for other in others:
        assert_array_equal(other[CORE], first[CORE])
    assert_array_equal(first[~hole], images[0][~hole])


def test_probability_ignores_third_value_outside_region():
    image = (1 + (make_field(0, 2, CORE.shape) > 0)) * CORE
    probabilities = bt.inpaint_probability(image, BORDER_BOX & CORE, region=CORE, draws=2, rng=0)
    assert_array_equal(np.isnan(probabilities), ~CORE)


def test_hole_well_within_region_is_filled_from_its_own_surroundings():
    """The region also holds a coarser texture, far from the hole."""
    image = np.hstack([make_field(0, 1, (96, 600)), make_field(1, 6, (96, 1400))])
    hole = np.zeros(image.shape, bool)
    hole[30:60, 200:230] = True
    region = np.indices(image.shape)[1] < 1900
    filled = bt.inpaint(image, hole, region=region, rng=0)
    assert_array_equal(filled, bt.inpaint(image, hole, rng=0))


def test_probability_lists_phases_of_region_that_are_far_from_hole():
    image = np.uint8(make_field(0, 2, (64, 1200)) > 0)
    image[:, 900:1000], image[:, 1100:] = 2, 3
    hole = np.zeros(image.shape, bool)
    hole[20:30, 200:210] = True
    region = np.indices(image.shape)[1] < 1100
    probabilities = bt.inpaint_probability(image, hole, region=region, draws=2, rng=0)
    assert_array_equal(probabilities[0, 950], [0, 0, 1])


def test_hole_outside_region_joins_its_surroundings():
    image = make_field(0, 4, (96, 160))
    hole = np.zeros(image.shape, bool)
    hole[46:50] = True
    region = np.indices(image.shape)[1] < 90
    filled = bt.inpaint(image * ~hole, hole, region=region, rng=0)
    for part in (hole & region, hole & ~region):
        assert abs(filled - image)[part].mean() < 0.25
