"""The ring kernels against a direct implementation, and their invariances."""

import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from napari_binatex.learn.embedding import ring_features


def make_noise(shape):
    return default_rng(0).normal(size=shape).astype(np.float32)


def compute_features(image):
    sums = ring_features.compute_pyramid_sums(image, np.ones(image.shape, bool), 3, 8)
    return ring_features.compute_ring_features(sums.sum((0, 1), dtype=float)[..., None])


@pytest.mark.parametrize("cell_size", [4, 8])
def test_first_level_matches_interpolated_rings(cell_size):
    # Wider than one strip. The cells along the border are excluded, since they are extrapolated.
    image = make_noise((24, 88))
    sums = ring_features.compute_pyramid_sums(image, np.ones(image.shape, bool), 2, cell_size)
    sums = sums[1:-1, 1:-1, 0] / (1 + ring_features._BOUNDARY_WEIGHT)

    def assert_cell_sums(index, values):
        expected = values.reshape(-1, cell_size, 88 // cell_size, cell_size).sum((1, 3))
        assert_allclose(sums[..., index], expected[1:-1, 1:-1], rtol=1e-4, atol=1e-3)

    def sample_ring(radius):
        angles = np.arange(8) * np.pi / 4
        shifts = (radius * np.array([np.sin(angles), -np.cos(angles)])).round(6).T
        return np.array([ndimage.shift(image, shift, order=1) for shift in shifts]) - image

    rings = [sample_ring(radius) for radius in (1, 2)]
    harmonics = [np.fft.fft(ring, axis=0) for ring in rings]
    detail = -sample_ring(4).sum(0) / 2
    assert_cell_sums(ring_features.VALUE, image)
    assert_cell_sums(ring_features.SQUARE, image**2)
    assert_cell_sums(ring_features.DETAIL_SKEW, detail * abs(detail))
    assert_cell_sums(ring_features.ALIGN_1, (harmonics[0][1] * harmonics[1][1].conj()).real)
    for ring_index, harmonic in enumerate(harmonics):
        start = ring_features._SHARED_COUNT + ring_index * ring_features._RING_SUM_COUNT
        assert_cell_sums(start + ring_features.BLOB, abs(harmonic[0]) / 2)
        for index in (ring_features.EDGE, ring_features.LINE, ring_features.CORNER):
            assert_cell_sums(start + index, abs(harmonic[index]))

    # The fifth histogram is that of the outer ring's signs against the inner ring's.
    signs = rings[1] > rings[0]
    patterns = np.where((signs != np.roll(signs, 1, 0)).sum(0) <= 2, signs.sum(0), 9)
    for pattern in range(10):
        assert_cell_sums(ring_features._MOMENT_COUNT + 40 + pattern, patterns == pattern)


@pytest.mark.parametrize("transform", [np.rot90, np.flipud, np.transpose])
def test_features_are_invariant_to_right_angles_and_reflections(transform):
    image = make_noise((48, 80))
    assert_allclose(compute_features(transform(image).copy()), compute_features(image), atol=0.02)


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (33, 70)])
def test_invalid_pixels_are_never_read(shape):
    image = make_noise(shape)
    mask = image > -0.5
    expected = ring_features.compute_pyramid_sums(image, mask, 4, 8)
    sums = ring_features.compute_pyramid_sums(np.where(mask, image, np.nan), mask, 4, 8)
    assert np.isfinite(expected).all()
    assert (expected[..., ring_features.WEIGHT].sum((0, 1)) > 0).all()
    assert_array_equal(sums, expected)
