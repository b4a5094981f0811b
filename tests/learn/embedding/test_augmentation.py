"""Window extraction, and the augmentation kernels."""

import dask.array as da
import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from napari_binatex.learn.base_estimator import Objects
from napari_binatex.learn.embedding import augmentation
from napari_binatex.learn.embedding.augmentation import extract_windows


@pytest.mark.parametrize("wrap_array", [np.asarray, lambda x: da.from_array(x, 50)])
@pytest.mark.parametrize("shape", [(150, 130), (40, 60, 50)])
def test_windows_cover_each_valid_pixel_once_or_are_subsampled(wrap_array, shape, small_tiles):
    image = default_rng(0).permutation(np.prod(shape)).reshape(shape) * 1.0
    labels = np.zeros(shape, int)
    labels[..., :25, :30] = labels[..., -9:, -9:] = 4
    image[..., :12, :12] = np.nan
    objects = Objects.from_image(wrap_array(image), labels, ndim=len(shape))
    expected = np.sort(image[(labels > 0) & np.isfinite(image)])
    for count in (1000, 30):
        windows = extract_windows(objects, [0], 16, count)[0]
        assert_array_equal(
            np.sort(np.hstack([w.values[0][w.valid_mask] for w in windows])), expected
        )
    assert len(extract_windows(objects, [0], 16, 3)[0]) == 3


def test_affine_warp_matches_scipy():
    rng = default_rng(0)
    source = rng.normal(size=(2, 7, 9, 11))
    matrix = np.eye(3) + rng.normal(0, 0.3, (3, 3))
    source_origin, output_origin, shape = np.array([(3, 4, 5), (2, 5, 4), (6, 10, 9)])
    window = augmentation._warp_affine(source, source_origin, output_origin, matrix, shape)
    offset = source_origin - matrix @ output_origin
    expected = [
        ndimage.affine_transform(channel, matrix, offset, tuple(shape), order=1, cval=np.nan)
        for channel in source
    ]
    assert_allclose(window.values, expected, atol=1e-12)
    assert 0 < window.valid_mask.mean() < 1


def test_intensity_perturbation_applies_gain_curvature_noise_and_quantisation():
    def perturb_values(step, curvature, noise):
        output = values[None].copy()
        statistics = np.array([[10.0, 100.0, 20.0, step]])
        augmentation._perturb_intensities(output, statistics, 2.0, curvature, noise, 5)
        return output[0] / 2

    values = np.linspace(10, 110, 20_001)
    curved = values + 0.3 * (values - 10) * (110 - values) / 100
    assert_allclose(perturb_values(0, 0.3, 0.0), curved)
    errors = perturb_values(0, 0.0, 0.1) - values
    assert_allclose([errors.mean(), errors.std()], [0, 2], atol=0.05)
    assert set(perturb_values(25, 0.0, 0.0)) == {10, 35, 60, 85, 110}
