import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from napari_binatex.synthesis.patchmatch import array_ops

VOLUME = np.random.default_rng(0).integers(256, size=(6, 9, 12))


def test_sum_boxes_matches_sliding_window():
    expected = sliding_window_view(VOLUME, (2, 1, 5)).sum((3, 4, 5))
    assert_array_equal(array_ops.sum_boxes(VOLUME, (2, 1, 5)), expected)


def test_reduce_neighbours_matches_maximum_filter():
    expected = ndimage.maximum_filter(VOLUME, (3, 1, 3))
    assert_array_equal(array_ops.reduce_neighbours(VOLUME, [0, 2], np.maximum), expected)


def test_downsample_features_matches_binomial_filter():
    filtered = ndimage.correlate1d(VOLUME, [0, 1, 3, 3, 1], 1, mode="nearest")[:, ::2] / 8
    assert_allclose(array_ops.downsample_features(np.uint8(VOLUME), [1]), filtered, atol=0.5)


def test_upsample_inverts_downsample_of_linear_ramp():
    ramp = np.tensordot([1.0, 2, 3], np.indices((6, 8, 12)), 1)
    restored = array_ops.upsample(array_ops.downsample(ramp, [0, 1, 2]), ramp.shape)
    assert_allclose(restored[1:-1, 1:-1, 1:-1], ramp[1:-1, 1:-1, 1:-1])


def test_absolute_gradients_do_not_wrap():
    expected = abs(np.diff(VOLUME, append=VOLUME[..., -1:]))
    assert_array_equal(array_ops.sum_absolute_gradients(np.uint8([VOLUME]), [2]), expected)


def test_subsample_mask_covers_rows_and_columns():
    mask = np.ones((1, 90, 90), bool)
    mask[:, :, :10] = False
    pixels = array_ops.subsample_mask(mask, 800)
    assert mask[*pixels].all()
    assert pixels.shape[1] == pytest.approx(800, rel=0.3)
    assert [len(np.unique(indices)) for indices in pixels] == [1, 90, 80]


@pytest.mark.parametrize("staggered", [False, True])
def test_tiles_cover_each_free_pixel_once(staggered):
    free = np.ones((1, 300, 700), bool)
    counts = np.zeros(free.shape)
    for box in array_ops.list_free_tiles(free, staggered):
        counts[box] += 1
    assert_array_equal(counts, 1)


@pytest.mark.parametrize(("seamless", "mode"), [(False, "edge"), (True, "wrap")])
def test_extract_tile_matches_padding(seamless, mode):
    box, margins = np.s_[2:4, 0:5, 8:12], [2, 2, 2]
    tile = array_ops.extract_tile(VOLUME, box, margins, seamless)
    assert_array_equal(tile, np.pad(VOLUME, 2, mode)[2:8, 0:9, 8:16])
    assert_array_equal(tile[array_ops.get_inner_box(box, margins)], VOLUME[box])
    in_bounds = np.pad(np.ones(VOLUME.shape), 2)[2:8, 0:9, 8:16]
    assert_array_equal(array_ops.compute_bounds_mask(box, margins, VOLUME.shape), in_bounds)


def test_islands_touch_neither_an_edge_nor_the_exterior():
    mask = np.zeros((1, 9, 9), bool)
    mask[0, [0, 1, 3, 3, 6, 7], [0, 1, 3, 4, 6, 6]] = True
    interior = np.ones(mask.shape, bool)
    interior[0, 7] = False
    assert np.argwhere(array_ops.find_islands(mask, interior)).tolist() == [[0, 3, 3], [0, 3, 4]]
