"""The filter bank against scipy and analytic results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from napari_binatex.learn.segmenter import filter_bank

SHAPES = [((40, 2100), (1, 1)), ((1, 5), (1, 2)), ((7, 30, 21), (3, 1, 1.5))]


def make_noise(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("shape", "spacing"), SHAPES)
def test_gaussian_matches_scipy(shape, spacing):
    expected = ndimage.gaussian_filter(
        make_noise(shape), 2 / np.array(spacing), mode="nearest", truncate=3
    )
    assert_allclose(filter_bank.apply_gaussian(make_noise(shape), 2, spacing), expected, atol=1e-5)


@pytest.mark.parametrize(("shape", "spacing"), SHAPES)
@pytest.mark.parametrize("radius", [2, 4, 16])
def test_opening_and_closing_match_scipy(shape, spacing, radius):
    size = [2 * round(radius / step) + 1 for step in spacing]
    opened, closed = filter_bank.compute_opening_and_closing(make_noise(shape), radius, spacing)
    assert_array_equal(opened, ndimage.grey_opening(make_noise(shape), size, mode="nearest"))
    assert_array_equal(closed, ndimage.grey_closing(make_noise(shape), size, mode="nearest"))


def test_curvatures_of_quadric_are_hessian_eigenvalues():
    y, x = np.indices((9, 9), np.float32) * np.float32([2, 1])[:, None, None]
    larger, smaller = filter_bank.compute_curvatures(y**2 + 3 * x * y - 2 * x**2, (2, 1))
    assert_allclose([smaller[4, 4], larger[4, 4]], np.linalg.eigvalsh([[2, 3], [3, -4]]), 1e-5)
