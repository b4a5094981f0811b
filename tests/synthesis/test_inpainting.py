import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from skimage import data
from synthesis_helpers import (
    COLUMNS,
    CUBE_HOLE,
    HOLES,
    METHODS,
    ROWS,
    SQUARE_HOLE,
    compute_mean_gradients,
    compute_transition_rate,
)
from synthetic_images import make_field

import napari_binatex as bt
from benchmarks import binary_metrics, quality_metrics


def test_volume_fill_has_surface_area_along_all_axes(rock):
    box = np.s_[17:39, 17:39, 17:39]
    filled = bt.inpaint(rock & ~CUBE_HOLE, CUBE_HOLE, rng=0)
    assert_array_equal(filled[~CUBE_HOLE], rock[~CUBE_HOLE])
    assert_allclose(compute_mean_gradients(filled, box), compute_mean_gradients(rock), rtol=0.25)
    by_plane = bt.inpaint(rock[20:24] & ~CUBE_HOLE[20:24], CUBE_HOLE[20:24], ndim=2, rng=0)
    assert (
        compute_mean_gradients(by_plane, np.s_[:, 18:38, 18:38])[0]
        > 1.5 * compute_mean_gradients(rock)[0]
    )


def test_count_gives_different_fills(gravel, hole):
    fills = bt.inpaint(gravel, hole, count=3, rng=0)
    assert (fills == gravel)[:, ~hole].all()
    assert (fills[1:] != fills[:-1])[:, hole].mean() > 0.15


def test_channels_are_filled_jointly():
    grey = data.gravel()[:160, :160]
    colour = np.dstack([grey, 255 - grey, grey // 2])
    filled = bt.inpaint(colour * ~SQUARE_HOLE[..., None], SQUARE_HOLE, channel_axis=-1, rng=0)
    result = bt.synthesize(colour, (64, 80), channel_axis=-1, rng=0)
    assert result.shape == (64, 80, 3)
    for red, green, _ in (filled[SQUARE_HOLE].T, result.T):
        assert_allclose(red + green.astype(int), 255, atol=1)
        assert red.std() == pytest.approx(grey.std(), rel=0.25)


@pytest.mark.parametrize(
    ("name", "length", "limit"), [("grey/mud", 256, 18), ("phases/electrode", 256, 12)]
)
def test_divergence_on_real_grey_and_multiphase_images(shared, name, length, limit):
    from skimage.io import imread

    image = imread(shared / f"{name}.png")[:length, :length]
    scores = [
        quality_metrics.score_fill(
            lambda x, hole, seed, k=k: bt.inpaint(x, hole, rng=seed + 100 * k), image
        )
        for k in range(4)
    ]
    assert np.mean(scores) < limit


@pytest.mark.parametrize("method", METHODS)
def test_only_hole_changes_and_its_values_are_ignored(gravel, hole, method):
    filled = bt.inpaint(gravel, hole, method=method, rng=3)
    assert_array_equal(filled[~hole], gravel[~hole])
    for ignored_value in (np.nan, 7):
        assert_array_equal(
            bt.inpaint(np.where(hole, ignored_value, gravel), hole * 9, method=method, rng=3),
            filled,
        )
    assert (bt.inpaint(gravel, hole, method=method, rng=4) != filled).any()


@pytest.mark.parametrize("hole", HOLES.values(), ids=HOLES)
def test_fill_matches_texture_for_each_hole_shape(gravel, hole):
    filled = bt.inpaint(gravel & ~hole, hole, rng=0)
    assert filled[hole].mean() == pytest.approx(gravel.mean(), abs=0.1)
    assert compute_transition_rate(filled, hole) == pytest.approx(
        compute_transition_rate(gravel, ROWS >= 0), rel=0.25
    )


def test_divergence_on_real_binary_images(shared):
    images = [
        bt.read_binary(shared / "binary" / f"{name}.png")[:256, :256]
        for name in binary_metrics.IMAGE_NAMES
    ]
    scores = [
        binary_metrics.score_fill(lambda x, hole, seed: bt.inpaint(x, hole, rng=seed), x)[0]
        for x in images
    ]
    assert stats.gmean(scores) <= 11
    assert max(scores) <= 20
    assert not any(map(bt.model_reproduces, images))


def test_masked_pixels_are_filled_only_in_hole(gravel, hole):
    outside_mask = COLUMNS < 70
    results = [
        bt.inpaint(
            np.ma.masked_array(
                np.where(outside_mask, ignored_value, gravel), outside_mask, hard_mask=ignored_value
            ),
            hole,
            rng=0,
        )
        for ignored_value in (0, 9)
    ]
    assert_array_equal(results[0].mask, outside_mask & ~hole)
    assert_array_equal(results[0].compressed(), results[1].compressed())
    assert (results[1].data[outside_mask & ~hole] == 9).all()


def test_empty_hole_returns_copy(gravel):
    result = bt.inpaint(gravel, np.zeros_like(gravel))
    assert_array_equal(result, gravel)
    assert not np.shares_memory(result, gravel)


@pytest.mark.parametrize("method", METHODS)
def test_hole_covering_whole_image_raises(gravel, method):
    with pytest.raises(ValueError, match="nothing to learn"):
        bt.inpaint(gravel, np.ones_like(gravel), method=method)


@pytest.mark.parametrize("channel_axis", [0, -1])
@pytest.mark.parametrize("form", ["nan", "masked", "lazy"])
def test_hole_per_channel_preserves_valid_cells_of_other_channels(form, channel_axis):
    bands = np.stack([make_field(seed, 2, (48, 48)) for seed in range(3)])
    hole = np.zeros(bands.shape, bool)
    hole[0, 10:20, 10:20] = hole[1, 15:30, 15:30] = True
    bands, hole = (np.moveaxis(array, 0, channel_axis) for array in (bands, hole))
    image = np.ma.masked_array(bands, hole) if form == "masked" else np.where(hole, np.nan, bands)
    image = da.from_array(image, 20) if form == "lazy" else image
    filled = np.ma.filled(bt.inpaint(image, hole, channel_axis=channel_axis, rng=0), np.nan)
    assert_array_equal(filled[~hole], bands[~hole])
    assert np.isfinite(filled).all()
    assert (filled != bands)[hole].all()


@pytest.mark.parametrize("method", ["patterns", "vhdd"])
def test_hole_per_channel_gives_certain_probability_in_other_channels(gravel, method):
    image = np.stack([gravel[:64, :64], gravel[64:128, :64]])
    hole = np.zeros(image.shape, bool)
    hole[0, 20:36, 20:36] = True
    options = {"method": method, "draws": 4, "channel_axis": 0, "rng": 0}
    probabilities = bt.inpaint_probability(image, hole, **options)
    assert_array_equal(probabilities[~hole], image[~hole])
    assert 0 < probabilities[hole].mean() < 1
