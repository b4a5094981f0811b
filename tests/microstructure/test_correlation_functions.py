import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy import ndimage

import napari_binatex as bt


@given(st.integers(0, 999), st.integers(0, 1))
def test_curves_match_brute_force_counts(seed, axis):
    image, region = np.random.default_rng(seed).random((2, 23, 70)) < [[[0.7]], [[0.95]]]
    pairs, lines = [], []
    for distance in range(7):
        values, valid_mask = (
            sliding_window_view(array, distance + 1, axis) for array in (image, region)
        )
        pairs.append(
            (values[..., 0] & values[..., -1])[valid_mask[..., 0] & valid_mask[..., -1]].mean()
        )
        lines.append(values.all(-1)[valid_mask.all(-1)].mean())
    assert_allclose(bt.two_point_correlation(image, region, max_distance=6, axis=axis), pairs)
    assert_allclose(bt.lineal_path(image, region, max_distance=6, axis=axis), lines)
    assert bt.foreground_share(image, region) == pytest.approx(image[region].mean())


def test_independent_pixels_match_analytic_curves():
    image = np.random.default_rng(0).random((1000, 1000)) < 0.6
    assert_allclose(
        bt.two_point_correlation(image, max_distance=3), [0.6, 0.36, 0.36, 0.36], atol=0.003
    )
    assert_allclose(bt.lineal_path(image, max_distance=3), 0.6 ** np.arange(1, 5), atol=0.003)


def test_distances_beyond_image_are_nan():
    assert np.isnan(bt.lineal_path(np.eye(3), max_distance=4)).tolist() == [False] * 3 + [True] * 2


@pytest.mark.parametrize("axis", [0, 1, 2, -3])
def test_phase_and_axis_options_match_brute_force_in_3d(axis, small_tiles):
    volume = np.random.default_rng(0).integers(0, 3, (30, 21, 40))
    windows = sliding_window_view(volume == 1, 4, axis)
    for image in (volume, da.from_array(volume, 11)):
        options = {"max_distance": 3, "axis": axis, "phase": 1}
        pairs = bt.two_point_correlation(image, **options)
        assert pairs[3] == pytest.approx((windows[..., 0] & windows[..., -1]).mean())
        assert bt.lineal_path(image, **options)[3] == pytest.approx(windows.all(-1).mean())


def test_anisotropic_voxels_give_same_curve_in_physical_units():
    noise = np.random.default_rng(0).normal(size=(90, 90, 90))
    volume = ndimage.gaussian_filter(noise, 3) > 0
    options = {"max_distance": 12, "axis": 0, "ndim": 3}
    fine = bt.two_point_correlation(volume, **options)
    coarse = bt.two_point_correlation(volume[::3], spacing=(1.5, 0.5, 0.5), **options)
    assert_allclose(coarse, fine, atol=0.01)


def test_invalid_phase_or_axis_raises():
    image = np.arange(30).reshape(5, 6) % 3
    with pytest.raises(ValueError, match="phase="):
        bt.lineal_path(image)
    with pytest.raises(ValueError, match=r"\[0, 1, 2\]"):
        bt.lineal_path(image, phase=5)
    with pytest.raises(ValueError, match="holds the channels"):
        bt.lineal_path(np.stack([image] * 2), phase=1, axis=0, channel_axis=0)
