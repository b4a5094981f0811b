import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from segmenter_images import make_blobs

from napari_binatex.learn.segmenter.postprocessing import class_areas, split_objects

LABELS = np.random.default_rng(0).choice([0, 3, 700], (2, 3, 8, 4))


@pytest.mark.parametrize("wrap_array", [np.asarray, lambda x: da.from_array(x, 2)])
def test_areas_and_volumes_match_pixel_counts(wrap_array):
    table = class_areas(wrap_array(LABELS), spacing=(0.5, 3), unit="mm")
    assert len(table) == 12
    for row in table.itertuples():
        plane = LABELS[row.plane_0, row.plane_1]
        assert row.area == 1.5 * (plane == row.label).sum()
        assert row.share == (plane == row.label).sum() / np.count_nonzero(plane)
    table = class_areas(wrap_array(LABELS), ndim=3, spacing=(2, 1, 1), unit="mm")
    assert table["unit"][0] == "mm³"
    assert_allclose(table["volume"], [2 * (v == k).sum() for v in LABELS for k in (3, 700)])


def test_absent_class_has_zero_area():
    series = np.ones((3, 6, 6), np.uint8)
    series[0, :, :2] = series[1, :, :1] = 2
    assert class_areas(series).query("label == 2")["area"].tolist() == [12, 6, 0]
    assert class_areas(series[2], classes=[1, 2])["area"].tolist() == [36, 0]
    assert class_areas(0 * series).empty


def test_touching_discs_are_split_and_ellipse_is_not():
    y, x = np.indices((60, 140))
    discs = (np.hypot(y - 30, x - 20) < 12) | (np.hypot(y - 30, x - 39) < 11)
    ellipse = np.hypot((y - x / 3 + 3) / 7, (x - 100) / 30) < 1
    labels = 1 + (discs | ellipse)
    objects = split_objects(labels, 2)
    assert_array_equal(objects > 0, labels == 2)
    assert objects.max() == len({*objects[30, [20, 39, 100]]}) == 3
    assert split_objects(labels, 2, part_touching=False).max() == 2


def test_objects_match_connected_components():
    mask = make_blobs((10, 40, 40), 2, 0.1)
    assert_array_equal(
        split_objects(mask, 1, ndim=3, part_touching=False, min_size=1), ndimage.label(mask)[0]
    )
    assert_array_equal(split_objects(mask, 1, ndim=3, min_size=1) > 0, mask)
    sizes = np.concatenate([np.bincount(ndimage.label(plane)[0].ravel())[1:] for plane in mask])
    planewise_objects = split_objects(mask, 1, part_touching=False, min_size=5)
    assert_array_equal(np.bincount(planewise_objects.ravel())[1:], sizes[sizes >= 5])


def make_ellipse(length, width, degrees, shift=0):
    y, x = np.indices((101, 101)) - 50.3
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    along, across = x * cosine + y * sine - shift, y * cosine - x * sine
    return np.hypot(along / length, across / width) < 0.5


@pytest.mark.parametrize("degrees", range(0, 91, 5))
def test_oblique_objects_are_split_only_at_necks(degrees):
    for length, width in ((20, 6), (80, 8), (60, 16)):
        assert split_objects(make_ellipse(length, width, degrees), 1).max() == 1
    pair = make_ellipse(16, 16, degrees, -6) | make_ellipse(16, 16, degrees, 6)
    assert split_objects(pair, 1).max() == 2
    ends = make_ellipse(24, 24, degrees, -30) | make_ellipse(24, 24, degrees, 30)
    bridge = make_ellipse(10**6, 6, degrees) & make_ellipse(60, 10**6, degrees)
    assert split_objects(ends | bridge, 1).max() == 2


@pytest.mark.parametrize("radius", [2, 3, 4])
def test_diagonal_rod_is_not_split(radius):
    positions = np.indices((41, 41, 41)) - 20
    along = positions.sum(0) / 3**0.5
    rod = ((positions**2).sum(0) - along**2 < radius**2) & (abs(along) < 25)
    assert split_objects(rod, 1, ndim=3).max() == 1


def test_pinhole_neither_splits_object_nor_is_filled():
    nucleus = make_ellipse(50, 34, 0)
    nucleus[50, 50] = nucleus[44:46, 55:57] = False
    assert_array_equal(split_objects(nucleus, 1), nucleus)


@pytest.mark.parametrize("shape", [(60, 70), (12, 20, 15)])
def test_objects_partition_connected_components(shape):
    mask = make_blobs(shape, 0.8, 0.35)
    objects = split_objects(mask, 1, ndim=mask.ndim, min_size=1)
    assert_array_equal(objects > 0, mask)
    pairs = np.unique([objects[mask], ndimage.label(mask)[0][mask]], axis=1)
    assert pairs.shape[1] == objects.max()
    assert_array_equal(
        split_objects(np.asfortranarray(mask), 1, ndim=mask.ndim, min_size=1), objects
    )


@pytest.mark.parametrize("diameter", [7, 8, 9])
def test_touching_discs_under_ten_pixels_are_split(diameter):
    shift = 0.45 * diameter
    for degrees in range(0, 91, 10):
        discs = [make_ellipse(diameter, diameter, degrees, sign * shift) for sign in (-1, 1)]
        assert split_objects(discs[0] | discs[1], 1, min_size=1).max() == 2


def test_fines_beside_large_objects_are_kept_by_default():
    rows, columns = np.indices((120, 240))
    large = np.hypot(rows % 30 - 15, columns % 30 - 15) < 9
    fines = (rows % 30 < 2) & (columns % 15 < 3)
    assert split_objects(large | fines, 1).max() == 32 + 64
    assert_array_equal(split_objects(large | fines, 1, min_size=7) > 0, large)
    assert not split_objects(large, 2).any()
