import dask.array as da
import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage, special

import napari_binatex as bt


def make_sample(seed, shape, sigma, fraction):
    """Threshold a Gaussian field by its theoretical variance, so that the fraction varies."""
    impulse = np.zeros(np.add(shape, 24))
    impulse.flat[0] = 1
    kernel, field = (
        ndimage.gaussian_filter(source, sigma, mode="wrap")
        for source in (impulse, np.random.default_rng(seed).normal(size=impulse.shape))
    )
    return field[*map(slice, shape)] / np.linalg.norm(kernel) < special.ndtri(fraction)


def compute_coverage(images, fraction):
    rows = pd.DataFrame(bt.describe(image, errors=True).iloc[-1] for image in images)
    return ((rows["share_low"] <= fraction) & (fraction <= rows["share_high"])).mean()


@pytest.mark.parametrize(
    ("shape", "sigma", "fraction"),
    [((96, 96), 2, 0.3), ((90, 150), (4, 1), 0.1), ((24, 24), 4, 0.3)],
)
def test_interval_covers_true_fraction(shape, sigma, fraction):
    images = (make_sample(seed, shape, sigma, fraction) for seed in range(150))
    assert 0.9 <= compute_coverage(images, fraction) <= 0.99


def test_interval_of_berea_slices_covers_porosity(shared):
    volume = tifffile.imread(shared / "volumes/berea.tif") > 0
    slices = (volume.take(index, axis) for axis in range(3) for index in range(0, 400, 20))
    assert 0.9 <= compute_coverage(slices, volume.mean()) <= 0.99


def test_independent_pixels_give_binomial_interval_and_size():
    image = np.random.default_rng(0).random((400, 600)) < 0.2
    row = bt.describe(image, spacing=(2, 2), errors=True, precision=0.01).iloc[1]
    half_width = 1.96 * np.sqrt(0.2 * 0.8 / image.size)
    assert row["share_high"] - row["share_low"] == pytest.approx(2 * half_width, 0.05)
    assert row["required_length"] == pytest.approx(2 * 1.96 * np.sqrt(0.8 / 0.2) / 0.01, 0.05)


def test_repeated_planes_do_not_narrow_interval(gravel):
    plane, stack = (bt.describe(x, ndim=2, errors=True) for x in (gravel, np.stack([gravel] * 4)))
    assert stack["share_low"].tolist() == pytest.approx(plane["share_low"].tolist(), abs=0.01)


def test_image_smaller_than_its_features_gives_wide_interval():
    row = bt.describe(np.tri(32) > 0, errors=True).iloc[1]
    assert 0 < row["share_low"] < 0.1 < 0.9 < row["share_high"] < 1
    assert row["required_length"] > 10 * 32


@pytest.mark.parametrize("image", [np.ones((32, 32)), [[0, 1]]])
def test_image_without_variation_to_measure_gives_no_bound(image):
    row = bt.describe(image, errors=True).iloc[-1]
    assert (row["share_low"], row["share_high"]) == (0, 1)
    assert np.isnan(row["required_length"])


def test_interval_ignores_tiles_and_pixels_outside_region(gravel, small_tiles):
    padded = da.from_array(np.pad(gravel, 9), 50)
    table = bt.describe(padded, np.pad(np.ones_like(gravel), 9), errors=True)
    expected = bt.describe(gravel, errors=True)
    pd.testing.assert_frame_equal(table.filter(like="share"), expected.filter(like="share"))
