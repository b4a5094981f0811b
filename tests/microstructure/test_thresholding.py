import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from skimage.filters import threshold_otsu

import napari_binatex as bt
from napari_binatex.core.pixel_statistics import remove_hot_pixels
from napari_binatex.microstructure.thresholding import compute_otsu_threshold

SHAPE = (256, 256)
NOISE_GENERATORS = {
    "normal": lambda rng: rng.normal(100, 5, SHAPE),
    "uint8": lambda rng: rng.normal(100, 5, SHAPE).astype(np.uint8),
    "poisson": lambda rng: rng.poisson(90, SHAPE).astype(np.uint16),
    "uniform": lambda rng: rng.uniform(90, 110, SHAPE).astype(np.float32),
    "smoothed": lambda rng: ndimage.gaussian_filter(rng.normal(100, 10, SHAPE), 0.6),
    "none": lambda _: np.full(SHAPE, 100),
}


def make_scattered_mask(rng, count):
    mask = np.zeros(SHAPE, bool)
    mask.flat[rng.choice(mask.size, count, replace=False)] = True
    return mask


@pytest.mark.parametrize("noise", NOISE_GENERATORS)
@pytest.mark.parametrize("count", [1, 8, 60, 600])
@pytest.mark.parametrize("bright", [True, False])
def test_single_pixel_particles_on_noise_are_detected(noise, count, bright):
    rng = np.random.default_rng(count)
    image, particles = NOISE_GENERATORS[noise](rng), make_scattered_mask(rng, count)
    image[particles] = rng.integers(200, 255, count) if bright else 0
    assert_array_equal(bt.binarize(image), particles == bright)


@pytest.mark.parametrize("hot", [600, 5000, 65535])
@pytest.mark.parametrize("count", [1, 50])
@pytest.mark.parametrize(("sigma", "fraction", "noise"), [(3, 0.5, 15), (0, 0.4, 3), (2, 0.01, 3)])
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_hot_pixels_on_two_phases_are_ignored(hot, count, sigma, fraction, noise, dtype):
    rng = np.random.default_rng(0)
    smooth = ndimage.gaussian_filter(rng.normal(size=SHAPE), sigma)
    phase = smooth > np.quantile(smooth, 1 - fraction)
    image = (100 + 40 * phase + rng.normal(0, noise, SHAPE)).astype(dtype)
    expected, hot_mask = bt.binarize(image), make_scattered_mask(rng, count)
    image[hot_mask] = hot
    assert (bt.binarize(image) != expected)[~hot_mask].mean() < fraction / 20


def test_threshold_uses_only_region_for_numpy_and_dask(small_tiles):
    rng = np.random.default_rng(0)
    core, particles = np.tri(*SHAPE, dtype=bool), make_scattered_mask(rng, 20)
    image = np.where(core, np.where(particles, 250, NOISE_GENERATORS["normal"](rng)), 0)[:96, :96]
    threshold = compute_otsu_threshold(image, core[:96, :96])
    assert_array_equal(image > threshold, (particles & core)[:96, :96])
    assert compute_otsu_threshold(da.from_array(image, 40), core[:96, :96]) == threshold


def test_isolated_spikes_are_removed_unless_frequent(photos):
    image, valid_mask = photos["grass"][:100, :100] * 1.0, np.ones((100, 100), bool)
    corrupted = image.copy()
    corrupted[5, 5], corrupted[50, 50:52] = -3000, 60000
    cleaned = remove_hot_pixels(corrupted, valid_mask)
    assert np.count_nonzero(cleaned != image) <= 3
    assert 0 <= cleaned.min() < cleaned.max() <= 255
    image[::10, ::10] = 60000
    assert_array_equal(remove_hot_pixels(image, valid_mask), image)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(200), 1 / 255])
def test_binarize_uses_otsu(photos, scale):
    image = photos["gravel"] * scale
    assert_array_equal(bt.binarize(image), image > threshold_otsu(image))


def test_binarize_handles_phases_thresholds_and_nan():
    image = np.array([[0, 1, 2, 3, np.nan]])
    assert bt.binarize(image, foreground=[1, 3]).tolist() == [[False, True, False, True, None]]
    assert bt.binarize(image[:, :4].astype(np.uint8), 1.5).tolist() == [[False, False, True, True]]
    assert bt.binarize(np.full((2, 2), 7)).all()
    assert not bt.binarize(np.zeros((2, 2))).any()


@pytest.mark.parametrize("dtype", [np.uint16, float])
def test_threshold_is_robust_to_hot_pixel(photos, dtype):
    image = photos["gravel"].astype(dtype)
    expected = bt.binarize(image)
    image[0, 0] = 65535
    assert (bt.binarize(image) != expected).mean() < 0.01
    assert bt.binarize(np.where(image > 255, 9, 3)).sum() == 1


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_binarize_ignores_hot_pixels_and_keeps_rare_particles(photos, dtype):
    rng, image = np.random.default_rng(0), photos["gravel"].astype(dtype) + 30_000
    expected = bt.binarize(image)
    image[*rng.integers(0, 512, (2, 100))] = np.repeat([0, 65535], 50)
    assert (bt.binarize(image) != expected).mean() < 0.01
    matrix = rng.normal(100, 5, (1024, 1024)).astype(dtype)
    for index in (np.s_[500:502, 20:22], np.diag_indices(500)):
        with_particles = matrix.copy()
        with_particles[index] = 9000
        assert_array_equal(bt.binarize(with_particles), with_particles == 9000)
