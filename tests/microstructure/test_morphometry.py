import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from skimage import measure

import napari_binatex as bt


def make_three_phase_image(shape):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 1)
    return np.array([9, 2, 5], np.uint8)[np.digitize(field, np.quantile(field, [0.15, 0.6]))]


def make_coordinates(spacing, half_width):
    axes = [np.arange(-half_width, half_width, step) + 0.37 * step for step in spacing]
    return np.meshgrid(*axes, indexing="ij")


def measure_area(mask, spacing):
    return bt.describe(mask, spacing=spacing).at[True, "surface"] * mask.size * np.prod(spacing)


@pytest.mark.parametrize("shape", [(50, 61), (20, 23, 27)])
@pytest.mark.parametrize("has_masked_pixels", [False, True])
def test_counts_match_scipy_and_scikit_image_across_tiles(shape, has_masked_pixels, small_tiles):
    image = make_three_phase_image(shape)
    region = np.random.default_rng(1).random(shape) > 0.05 * has_masked_pixels
    table = bt.describe(image, region)
    assert table.index.tolist() == [2, 5, 9]
    for value, row in table.iterrows():
        phase = (image == value) & region
        labels, count = ndimage.label(phase)
        assert row["share"] == pytest.approx(phase.sum() / region.sum())
        assert row["euler"] == measure.euler_number(phase, 1)
        assert row["pieces"] == count
        assert row["largest_piece"] == np.bincount(labels[phase]).max() / phase.sum()
        for axis in range(len(shape)):
            spanning_labels = np.intersect1d(labels.take(0, axis), labels.take(-1, axis))
            assert row[f"spans_{axis}"] == spanning_labels.any()
            chord_count = np.count_nonzero(np.diff(phase.astype(int), axis=axis, prepend=0) == 1)
            assert row[f"chord_{axis}"] == pytest.approx(phase.sum() / chord_count)


def test_lazy_masked_and_big_endian_images_give_same_table():
    image = make_three_phase_image((12, 30, 30))
    outside_mask = np.indices(image.shape)[2] > 24
    expected = bt.describe(image[..., :25])
    for table in (
        bt.describe(da.from_array(image, 7), ~outside_mask),
        bt.describe(np.ma.masked_array(image, outside_mask)),
        bt.describe(np.where(outside_mask, np.nan, image)),
        bt.describe(np.asfortranarray(image.astype(">u2")), ~outside_mask[0]),
    ):
        pd.testing.assert_frame_equal(table, expected, check_index_type=False)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 1, 1), (0.5, 1, 2), (1, 1), (3, 1)])
def test_sphere_area_is_accurate_for_any_spacing(spacing):
    ball = sum(x**2 for x in make_coordinates(spacing, 20)) <= 14**2
    expected_area = 4 * np.pi * 14**2 if len(spacing) == 3 else 2 * np.pi * 14
    assert measure_area(ball, spacing) == pytest.approx(expected_area, rel=0.02)


@pytest.mark.parametrize("axis", range(3))
def test_flat_interface_area_excludes_border(axis):
    half = make_coordinates((4, 1, 2), 12)[axis] > 0
    assert measure_area(half, (4, 1, 2)) == pytest.approx(24**2, rel=0.01)
    assert measure_area(np.ones_like(half), (4, 1, 2)) == 0


def test_euler_numbers_of_torus_and_shell():
    z, y, x = make_coordinates((1, 1, 1), 16)
    ring = (np.hypot(y, x) - 9) ** 2 + z**2 < 9
    shell = abs(np.sqrt(z**2 + y**2 + x**2) - 9) < 2
    assert [bt.describe(shape).at[True, "euler"] for shape in (ring, shell)] == [0, 2]


def test_lengths_scale_with_spacing():
    image = make_three_phase_image((12, 20, 20))
    pixel_table = bt.describe(image)
    metre_table = bt.describe(image, spacing=[2e-6] * 3)
    np.testing.assert_allclose(metre_table["surface"], pixel_table["surface"] / 2e-6)
    np.testing.assert_allclose(metre_table["chord_0"], pixel_table["chord_0"] * 2e-6)


def test_planes_are_pooled_but_not_connected():
    plane = make_three_phase_image((30, 30))
    expected = bt.describe(plane)
    pooled = bt.describe(np.stack([plane] * 4), ndim=2)
    expected[["euler", "pieces"]] *= 4
    pd.testing.assert_frame_equal(pooled, expected)


def test_grey_or_empty_input_raises(photos):
    with pytest.raises(ValueError, match="Segment it first"):
        bt.describe(photos["grass"])
    with pytest.raises(ValueError, match="no known pixels"):
        bt.describe(np.eye(5), np.zeros((5, 5)))
