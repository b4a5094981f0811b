import dask.array as da
import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt

HOLE = np.pad(np.ones((12, 12), np.uint8), 18)
VOLUME_HOLE = np.pad(np.ones((6, 8, 8), np.uint8), ((5, 5), (8, 8), (8, 8)))


@pytest.fixture
def grey(photos):
    return photos["gravel"][:48, :48]


@pytest.fixture
def colour(photos):
    return np.dstack([photo[:48, :48] for photo in photos.values()])


def test_inpaint_preserves_grey_dtype_and_display_settings(grey):
    grey16 = grey * np.uint16(200)
    style = {"colormap": "magma", "contrast_limits": (900, 40_000), "gamma": 0.7}
    filled = bt.layers.inpaint(Image(grey16, **style), Labels(HOLE), rng=0)
    assert filled.data.dtype == np.uint16
    assert_array_equal(filled.data, bt.inpaint(grey16, HOLE, rng=0))
    assert (filled.colormap.name, tuple(filled.contrast_limits), filled.gamma) == (*style.values(),)


def test_contrast_limits_span_the_phases(grey):
    assert bt.layers.inpaint(Image(grey // 80), Labels(HOLE)).contrast_limits == [0, 2]


@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
def test_rgb_channels_are_filled_jointly(colour, to_array):
    filled = bt.layers.inpaint(Image(to_array(colour)), Labels(HOLE), rng=0)
    assert filled.rgb
    assert_array_equal(filled.data, bt.inpaint(colour, HOLE, channel_axis=-1, rng=0))


def test_transparent_pixels_are_excluded_and_hole_becomes_opaque(colour):
    rgba = np.dstack([colour.clip(20), np.full_like(HOLE, 255)])
    rgba[HOLE > 0] = rgba[:, :16] = 0
    filled = bt.layers.inpaint(Image(rgba), Labels(HOLE), rng=0).data
    assert type(filled) is np.ndarray
    assert_array_equal(filled[HOLE == 0], rgba[HOLE == 0])
    assert (filled[HOLE > 0] >= (20, 20, 20, 255)).all()


def test_rgb_image_accepts_rgb_or_grey_exemplar(colour, photos):
    for example in (colour[::-1], photos["grass"][:40, :40]):
        filled = bt.layers.inpaint(Image(colour), Labels(HOLE), source=Image(example), rng=0)
        expected = bt.inpaint(colour, HOLE, source=example, channel_axis=-1, rng=0)
        assert_array_equal(filled.data, expected)


def test_multiple_layers_are_filled_as_channels(grey):
    layers = [Image(grey, name="a", colormap="red"), Image(np.float32(255 - grey), name="b")]
    first, second = bt.layers.inpaint(layers, Labels(HOLE), rng=0)
    assert (first.name, first.data.dtype, first.colormap.name) == ("a filled", np.uint8, "red")
    assert (second.name, second.data.dtype) == ("b filled", np.float32)
    assert (first.data != grey).any()
    assert_allclose(first.data + second.data, 255, atol=1)
    with pytest.raises(ValueError, match="one at a time"):
        bt.layers.inpaint(layers, Labels(HOLE), foreground=bt.layers.Foreground())


def test_channel_axis_is_filled_jointly_if_hole_is_shared(grey):
    layer = Image(np.stack([grey, 255 - grey]), axis_labels=("c", "y", "x"))
    filled, uncertainty = bt.layers.inpaint(layer, Labels(HOLE), uncertainty=True, draws=2, rng=0)
    assert_allclose(filled.data.sum(0), 255, atol=1)
    assert uncertainty.data.shape == layer.data.shape
    layer.data = np.stack([grey * (HOLE == 0), 255 - grey])
    only_first = bt.layers.inpaint(layer, Labels(np.stack([HOLE, 0 * HOLE])), rng=0).data
    assert (only_first != layer.data).any((1, 2)).tolist() == [True, False]
    assert_allclose(only_first[0], grey, atol=8)  # The second channel guides it.


def test_stack_is_filled_as_volume_with_layer_spacing(phases_3d):
    transform = {"scale": (1000, 0.5, 0.5), "units": ("nm", "um", "um")}
    layers = Image(phases_3d, **transform), Labels(VOLUME_HOLE, **transform)
    filled = bt.layers.inpaint(*layers, rng=0)
    assert_array_equal(filled.data, bt.inpaint(phases_3d, VOLUME_HOLE, spacing=(2, 1, 1), rng=0))
    assert filled.metadata["note"] == " Used the whole volume."
    by_plane = bt.layers.inpaint(*layers, planes="all", rng=0)
    assert_array_equal(by_plane.data, bt.inpaint(phases_3d, VOLUME_HOLE, ndim=2, rng=0))
    assert "6 of 16 planes" in by_plane.metadata["note"]


@pytest.mark.parametrize(
    "time_axis", [{"axis_labels": ("t", "y", "x")}, {"units": ("s", "um", "um")}]
)
def test_time_axis_is_excluded_from_volume(phases_3d, time_axis):
    filled = bt.layers.inpaint(Image(phases_3d, **time_axis), Labels(VOLUME_HOLE), rng=0)
    assert_array_equal(filled.data, bt.inpaint(phases_3d, VOLUME_HOLE, ndim=2, rng=0))


def test_volumes_of_time_series_are_filled_independently(phases_3d):
    series = np.stack([phases_3d] * 3)
    filled = bt.layers.inpaint(
        Image(series), Labels(np.stack([0 * VOLUME_HOLE, VOLUME_HOLE, 0 * VOLUME_HOLE])), rng=0
    )
    assert (filled.data != series).any((1, 2, 3)).tolist() == [False, True, False]
    assert filled.metadata["note"] == " Used volume 1 only."


def test_gibbs_methods_fill_per_plane_and_require_two_phases(phases_3d):
    layers = Image(phases_3d), Labels(VOLUME_HOLE)
    with pytest.raises(ValueError, match="binarize"):
        bt.layers.inpaint(*layers, method="vhdd")
    grains = bt.layers.Foreground(values=[2])
    filled = bt.layers.inpaint(*layers, method="vhdd", foreground=grains, sweeps=5, rng=0)
    assert_array_equal(
        filled.data, bt.inpaint(phases_3d == 2, VOLUME_HOLE, method="vhdd", sweeps=5, rng=0)
    )
    assert "each in 2-D" in filled.metadata["note"]


@pytest.mark.parametrize("step", [80, 8])
def test_in_place_fill_of_many_labels_can_be_undone(viewer, grey, step):
    before = np.where(HOLE, 999, 7 * np.uint16(grey // step))
    layer = viewer.add_labels(before.copy())
    assert bt.layers.inpaint(layer, Labels(HOLE), in_place=True, rng=0) is layer
    assert_array_equal(layer.data, bt.inpaint(before, HOLE, kind="phases", rng=0))
    assert np.isin(layer.data, before[HOLE == 0]).all()
    layer.undo()
    assert_array_equal(layer.data, before)


def test_in_place_fill_of_volume_ignores_axis_order(viewer, phases_3d):
    layer = viewer.add_labels(phases_3d.copy())
    viewer.dims.order = (2, 0, 1)
    bt.layers.inpaint(layer, Labels(VOLUME_HOLE), in_place=True, rng=0)
    assert_array_equal(layer.data, bt.inpaint(phases_3d, VOLUME_HOLE, rng=0))


def test_filled_labels_keep_colormap(grey):
    layer = Labels(grey // 80)
    layer.new_colormap(seed=3)
    assert_array_equal(bt.layers.inpaint(layer, Labels(HOLE)).get_color(2), layer.get_color(2))


@pytest.mark.parametrize("kind", ["phases", "grey", "colour"])
def test_likely_fill_and_uncertainty_for_each_kind(grey, colour, kind):
    image = {"phases": grey // 80, "grey": grey, "colour": colour}[kind]
    options = {"fill": "likely", "uncertainty": True, "draws": 6, "rng": 0}
    filled, uncertainty = bt.layers.inpaint(Image(image), Labels(HOLE), **options)
    assert (filled.data.dtype, filled.data.shape) == (image.dtype, image.shape)
    assert_array_equal(filled.data[HOLE == 0], image[HOLE == 0])
    assert not uncertainty.data[HOLE == 0].any()
    assert uncertainty.data[HOLE > 0].mean() > 0.02
    assert uncertainty.contrast_limits == [0, 1 if kind == "phases" else uncertainty.data.max()]


def test_probability_layer_per_phase_and_error_for_grey(grey):
    phases = grey // 80 * 5
    layers = Image(phases, name="rock"), Labels(HOLE)
    expected = bt.inpaint_probability(phases, HOLE, draws=3, rng=0)
    result = bt.layers.inpaint_probability(*layers, draws=3, rng=0)
    assert [layer.name for layer in result] == [f"rock probability of {v}" for v in (0, 5, 10)]
    assert_array_equal(np.dstack([layer.data for layer in result]), expected)
    one = bt.layers.inpaint_probability(*layers, phase=5, draws=3, rng=0)
    assert_array_equal(one.data, expected[..., 1])
    with pytest.raises(ValueError, match=r"\[0, 5, 10\], not 4"):
        bt.layers.inpaint_probability(*layers, phase=4)
    with pytest.raises(ValueError, match="uncertainty=True"):
        bt.layers.inpaint_probability(Image(grey), Labels(HOLE))


@pytest.mark.parametrize("foreground", [None, bt.layers.Foreground(dark=True)])
def test_probability_of_smaller_of_two_values(gravel, foreground):
    image = gravel[:48, :48] + np.uint8(3)
    options = {"phase": 3, "draws": 2, "foreground": foreground}
    probabilities = bt.layers.inpaint_probability(Image(image), Labels(HOLE), **options).data
    assert_array_equal(probabilities[HOLE == 0], image[HOLE == 0] == 3)


def test_default_draws_match_array_function(photos):
    phases = np.uint8(photos["gravel"][:160, :160] > 120)
    hole = np.pad(np.ones((116, 116), np.uint8), 22)
    mapped = bt.layers.inpaint_probability(Labels(phases), Labels(hole), rng=0)
    assert_array_equal(mapped.data, bt.inpaint_probability(phases, hole, rng=0))


def test_recorded_seed_reproduces_fill(gravel, hole):
    filled = bt.layers.inpaint(Image(gravel), Labels(hole * 1))
    assert filled.metadata["method"] == "patterns"
    assert_array_equal(filled.data, bt.inpaint(gravel, hole, rng=filled.metadata["seed"]))


def test_in_place_fill_of_stack_is_one_undo_step(viewer, gravel, hole):
    before = np.stack([gravel & ~hole] * 3) * np.uint8(4)
    layer = viewer.add_labels(before.copy())
    assert bt.layers.inpaint(layer, Labels(hole * 1), in_place=True, rng=0) is layer
    assert_array_equal(layer.data, bt.layers.inpaint(Image(before), Labels(hole), rng=0).data)
    assert layer.data[:, hole].mean(1).min() > 1
    layer.undo()
    assert_array_equal(layer.data, before)


def test_in_place_fill_of_binarized_labels_returns_new_layer(gravel, hole, halves):
    phases = gravel * (halves + 1)
    layer = Labels(phases.copy())
    filled = bt.layers.inpaint(
        layer,
        Labels(hole * 1),
        in_place=True,
        foreground=bt.layers.Foreground(values=[1, 2, 3]),
        rng=0,
    )
    assert_array_equal(layer.data, phases)
    assert_array_equal(filled.data, bt.inpaint(gravel, hole, rng=0))


def test_threshold_ignores_pixels_in_hole(photos, hole):
    grey, options = (
        photos["gravel"][:192, :192] * 1.0,
        {"foreground": bt.layers.Foreground(), "rng": 0},
    )
    plain, with_outliers = (
        bt.layers.inpaint(Image(x), Labels(hole * 1), **options) for x in (grey, grey + 5000 * hole)
    )
    assert_array_equal(plain.data, with_outliers.data)


def test_exemplar_gets_separate_threshold(photos, hole):
    grey, hole_mask = photos["gravel"][:192, :192], Labels(hole * 1)
    filled = bt.layers.inpaint(
        Image(grey),
        hole_mask,
        source=Image(grey.T / 255),
        foreground=bt.layers.Foreground(125),
        rng=0,
    )
    assert 0.4 < filled.data[hole].mean() < 0.8


def test_likely_fill_preserves_input_mask(gravel, hole):
    outside = np.tri(192, k=-150, dtype=bool)
    filled = bt.layers.inpaint(
        Image(np.ma.masked_array(gravel * 1, outside)), Labels(hole * 1), fill="likely", draws=2
    )
    assert_array_equal(filled.data.mask, outside)


def test_in_place_fill_of_dask_labels_returns_new_layer(gravel, hole):
    filled = bt.layers.inpaint(
        Labels(da.from_array(gravel * 1, 96)), Labels(hole * 1), in_place=True, rng=0
    )
    assert_array_equal(filled.data, bt.inpaint(gravel, hole, rng=0))


def test_in_place_fill_raises_if_data_was_replaced(gravel, hole):
    layer = Labels(np.uint8(gravel))
    job = bt.layers.inpaint.job(layer, Labels(hole), in_place=True)
    outcome = job.work()
    layer.data = np.zeros_like(layer.data)
    with pytest.raises(ValueError, match="replaced"):
        job.finish(outcome)
    assert not layer.data.any()


@pytest.mark.parametrize("fill", ["plausible", "likely"])
@pytest.mark.parametrize("max_in_memory", [10**6, 10])
def test_single_plane_fill_leaves_other_planes_unchanged(
    gravel, hole, monkeypatch, fill, max_in_memory
):
    monkeypatch.setattr("napari_binatex.layers.layer_view.MAX_IN_MEMORY", max_in_memory)
    stack = np.where(hole, 7, [gravel, gravel.T]).astype(np.uint8)
    layer = Image(da.from_array(stack, (1, 96, 96)))
    filled = bt.layers.inpaint(layer, Labels(hole), planes="this", fill=fill, draws=2).data
    assert type(filled) is np.ndarray
    assert np.unique(filled[0]).tolist() == [0, 1]
    assert_array_equal(filled[1], stack[1])


def make_bands(grey, encode_gap=lambda band, gap: np.where(gap, np.nan, band)):
    """Return two bands, the first with a gap at HOLE, and a second that is independent noise."""
    noise = np.random.default_rng(0).random(grey.shape) * 255
    return [Image(encode_gap(grey, HOLE > 0), name="a"), Image(noise, name="b")]


@pytest.mark.parametrize("fill", ["plausible", "likely"])
@pytest.mark.parametrize(
    "encode_gap",
    [
        lambda band, gap: np.where(gap, np.nan, band),
        lambda band, gap: da.from_array(np.where(gap, np.nan, band), 24),
        np.ma.masked_array,
    ],
)
def test_valid_cells_under_gap_of_other_band_are_unchanged(grey, encode_gap, fill):
    bands = make_bands(grey, encode_gap)
    first, second = bt.layers.inpaint(bands, Labels(HOLE), fill=fill, draws=2, rng=0)
    assert np.ma.masked_invalid(first.data).count() == grey.size
    assert_array_equal(first.data[HOLE == 0], grey[HOLE == 0])
    assert np.ma.count_masked(second.data) == 0
    assert_array_equal(second.data, bands[1].data)
    assert "Valid cells" in first.metadata["note"]


def test_missing_cells_layer_fills_gaps_per_band_and_added_strokes_in_all(grey):
    bands = make_bands(grey)
    scratch = np.zeros_like(HOLE)
    scratch[5, 5:40] = 1
    hole = Labels(HOLE + scratch, metadata={"missing_cells": True})
    first, second = bt.layers.inpaint(bands, hole, rng=0)
    assert np.isfinite(first.data).all()
    assert (first.data != grey)[scratch > 0].mean() > 0.5
    assert_array_equal(second.data != bands[1].data, scratch)


def test_painted_hole_that_crosses_a_gap_fills_all_bands(grey):
    bands = make_bands(grey)
    scratch = np.zeros_like(HOLE)
    scratch[24, 5:40] = 1
    _, second = bt.layers.inpaint(bands, Labels(scratch), rng=0)
    assert_array_equal(second.data != bands[1].data, scratch)


def test_missing_cells_layer_of_another_image_raises(grey):
    hole = Labels(HOLE, name="c missing", metadata={"missing_cells": True})
    with pytest.raises(ValueError, match=r"c missing marks missing cells.*\['a', 'b'\]"):
        bt.layers.inpaint([Image(grey, name="a"), Image(grey.T, name="b")], hole)
