import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from skimage.segmentation import find_boundaries
from synthesis_helpers import (
    compute_mean_gradients,
)
from synthetic_images import make_field

import napari_binatex as bt
from benchmarks import binary_metrics, quality_metrics
from benchmarks.quality_metrics import compute_copied_fraction


def test_volume_preserves_surface_area_and_connectivity(rock):
    result = bt.synthesize(rock, (48, 50, 52), rng=0)
    assert result.shape == (48, 50, 52)
    assert_allclose(compute_mean_gradients(result), compute_mean_gradients(rock), rtol=0.1)
    assert quality_metrics.compute_properties(result)["largest piece"] > 0.9
    assert quality_metrics.score_synthesis([result], rock) < 8


def test_count_and_ndim_give_independent_planes(gravel):
    for planes in (
        bt.synthesize(gravel, (48, 48), count=4, rng=0),
        bt.synthesize(gravel, (4, 48, 48), ndim=2, rng=0),
        bt.synthesize((0, 0, 0, 1, -1), (4, 48, 48), rng=0),
    ):
        assert compute_mean_gradients(planes)[0] > 0.35


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (7, 2), (33, 65)])
@pytest.mark.parametrize("seamless", [False, True])
def test_small_and_odd_shapes_are_synthesised(gravel, shape, seamless):
    for source in (gravel, (0, 0, 0, 0, 0)):
        result = bt.synthesize(source, shape, count=40, seamless=seamless, rng=0)
        assert (result.shape, result.dtype) == ((40, *shape), bool)
        # A tiny seamless image is mostly one phase, so its volume fraction is not the example's.
        assert seamless or result.mean() == pytest.approx(0.55, abs=0.25)
        assert 0 < result.sum() < result.size


def test_example_statistics_are_matched_without_verbatim_copies(gravel):
    assert (
        binary_metrics.score_synthesis(
            lambda x, shape, seed: bt.synthesize(x, shape, rng=seed), gravel
        )
        < 4
    )
    result = bt.synthesize(gravel, (256, 256), rng=0)
    assert result.mean() == pytest.approx(gravel.mean(), abs=0.03)
    assert compute_copied_fraction(result, gravel, 48, 25) <= 0.15
    assert compute_copied_fraction(np.tile(gravel, (2, 2))[20:276, 20:276], gravel, 48, 25) > 0.5


def test_seamless_result_is_continuous_across_edges(gravel):
    def compute_edge_mismatch(**options):
        result = bt.synthesize(gravel, (101, 94), count=4, rng=0, **options)
        return (
            (result[:, 0] != result[:, -1]).mean() + (result[..., 0] != result[..., -1]).mean()
        ) / 2

    assert (
        compute_edge_mismatch(seamless=True)
        < 1.5 * (gravel[1:] != gravel[:-1]).mean()
        < compute_edge_mismatch()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (10**6, 10**6)}, r"\(1000000, 1000000\) exceeds"),
        ({"shape": (0, 4)}, "must be an integer"),
        ({"shape": 64}, "rows, columns"),
        ({"shape": (4, 4), "sweeps": 0}, "sweeps"),
        ({"shape": (4, 4), "known": np.ones((4, 4))}, "masked"),
        ({"shape": (4, 4), "known": np.ma.ones((4, 5))}, r"\(4, 5\).*\(4, 4\)"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        bt.synthesize(np.zeros(5), **options)


@pytest.mark.parametrize("shape", [(400, 400), (60, 2600)])
def test_large_synthesis_is_independent_of_thread_count(gravel, monkeypatch, shape):
    result = []
    for count in (1, 3):
        monkeypatch.setattr(
            "napari_binatex.core.parallel.get_thread_count", lambda count=count: count
        )
        result.append(bt.synthesize(gravel, shape, method="patterns", seamless=True, rng=0))
    np.testing.assert_array_equal(*result)
    assert result[0].mean() == pytest.approx(gravel.mean(), abs=0.03)


def test_grain_boundaries_enclose_grains():
    seeds = np.random.default_rng(0).integers(0, 300, (2, 60))
    non_seed_mask = np.ones((300, 300), bool)
    non_seed_mask[*seeds] = False
    rows, columns = ndimage.distance_transform_edt(non_seed_mask, return_indices=True)[1]
    boundaries = find_boundaries(rows * 300 + columns)
    for example in (boundaries, ~boundaries):
        result = bt.synthesize(example, (300, 300), rng=0) ^ (example is not boundaries)
        grains = np.bincount(ndimage.label(~result)[0].ravel())[1:]
        assert np.count_nonzero(grains > 50) > 25
        assert grains.max() < 0.4 * result.size


@pytest.mark.parametrize("axis", [0, 1])
def test_bedding_preserves_lineal_path(axis):
    noise = np.random.default_rng(0).normal(size=(300, 300))
    bedding = ndimage.gaussian_filter(noise, np.roll((50, 2), axis)) > 0
    result = bt.synthesize(bedding, (300, 300), rng=0)
    paths = [bt.lineal_path(image, axis=axis)[[8, 64]] for image in (result, bedding)]
    np.testing.assert_allclose(*(path[1] / path[0] for path in paths), rtol=0.2)


def test_seamless_grey_result_is_continuous_across_edges():
    example = make_field(0, 3, (128, 128))
    result = bt.synthesize(example, (70, 83), seamless=True, count=3, rng=0)
    typical_gradient = abs(np.diff(example)).mean()
    assert abs(result[:, 0] - result[:, -1]).mean() < 1.5 * typical_gradient
    assert abs(result[..., 0] - result[..., -1]).mean() < 1.5 * typical_gradient
