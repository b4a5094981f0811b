"""Each kind of input, through every widget to which it applies."""

import dask.array as da
import numpy as np
import pytest
from napari.layers import Image
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image as Pillow
from widget_inputs import (
    BINARY_WIDGETS,
    CLASSIFY,
    COMPARE,
    FIT,
    GREY_WIDGETS,
    INPAINT,
    MEASURE,
    SECOND_IMAGE,
    SYNTHESIZE,
    check_result,
    get_default_inputs,
    open_widget_with_layers,
)

import napari_binatex as bt

pytestmark = pytest.mark.viewer_model


HOLE = np.pad(np.ones((12, 12), np.uint8), 26)


def run_binary_widget(user, title, image, mask=None, *, binary=False):
    widget = open_widget_with_layers(user, title, image, mask, binary=binary)
    result = user.click(widget)
    if title == FIT:
        return widget.fitted.beta
    if title == COMPARE:
        return widget.matrix.table.iat[0, 1]
    return result.data == result.contrast_limits[1]


def compute_expected_result(title, image, mask=None):
    if title == FIT:
        return bt.fit(image, mask).beta
    if title == COMPARE:
        return np.linalg.norm(bt.prop(image, mask) - bt.prop(SECOND_IMAGE, mask))
    if title == SYNTHESIZE:
        return bt.synthesize(image, image.shape, rng=0)
    return bt.inpaint(image, mask, rng=0)


def get_displayed_values(user, title, widget):
    result = user.click(widget)
    if title == FIT:
        return widget.fitted.beta
    if title == COMPARE:
        return widget.summary.table.iloc[0]
    return (
        widget.table.table.filter(regex="^m[cr]_") if title == MEASURE else np.squeeze(result.data)
    )


LAYER_FORMATS = {
    "rgb": lambda image: {"data": np.dstack([image] * 3), "rgb": True},
    "stack": lambda image: {"data": np.stack([image] * 3), "scale": (3, 2, 2)},
    "multiscale": lambda image: {"data": [image, image[::2, ::2]], "multiscale": True},
    "dask": lambda image: {"data": da.from_array(image, 70)},
    "float with gaps": lambda image: {
        "data": np.where(np.eye(len(image)), np.nan, image),
        "rotate": 30,
    },
}


@pytest.mark.parametrize("title", BINARY_WIDGETS)
def test_binary_encodings_give_identical_results(user, gravel, title):
    image, mask = gravel[:64, :64], HOLE if title == INPAINT else None
    for encoded in (
        image,
        image * np.uint8(255),
        image + np.uint8(1),
        2 * image.astype(np.int8) - 1,
        image * 0.25,
        np.asarray(Pillow.fromarray(image)),
        (image * 300).astype(">u2"),
        np.asfortranarray(image),
        image.repeat(2, 1)[:, ::2],
    ):
        assert_allclose(
            run_binary_widget(user, title, encoded, mask),
            compute_expected_result(title, image, mask),
        )


@pytest.mark.parametrize("title", BINARY_WIDGETS)
def test_greyscale_and_multiphase_images_use_selected_foreground(user, photos, title):
    grey, mask = photos["gravel"][:64, :64], HOLE if title == INPAINT else None
    binary = np.ma.filled(bt.binarize(np.ma.masked_array(grey, mask)), False)
    actual = run_binary_widget(user, title, grey, mask, binary=True)
    assert_allclose(actual, compute_expected_result(title, binary, mask))
    widget = open_widget_with_layers(user, title, grey // 64, mask, binary=True)
    assert widget.foreground.phases.native.isVisibleTo(widget.native)
    widget.foreground.phases.value = []
    assert "Choose which of the values" in user.click(widget, fails=True)


@pytest.mark.parametrize("title", [FIT, INPAINT, COMPARE])
@pytest.mark.parametrize("third", [np.nan, 7.0])
def test_third_value_outside_region_is_ignored(user, gravel, title, third):
    image, mask = gravel[:64, :64], HOLE if title == INPAINT else 1 - HOLE
    corrupted = np.where(HOLE, third, image)
    assert_allclose(
        run_binary_widget(user, title, corrupted, mask), compute_expected_result(title, image, mask)
    )


def test_any_hole_is_filled_and_empty_hole_returns_copy(user, gravel):
    image, hole = gravel[:64, :64], np.zeros((64, 64), np.uint32)
    assert_array_equal(run_binary_widget(user, INPAINT, image, hole), image)
    hole[:9, :9], hole[-4:, 30:], hole[20:50:7, 20:50:7] = 4_000_000_000, 3, 77
    corrupted = np.where(hole, np.nan, image)
    assert_array_equal(
        run_binary_widget(user, INPAINT, corrupted, hole), bt.inpaint(image, hole, rng=0)
    )


@pytest.mark.parametrize("title", BINARY_WIDGETS)
def test_insufficient_data_reports_error(user, title):
    tiny = np.eye(2, dtype=np.uint8)
    widget = open_widget_with_layers(user, title, tiny, tiny if title == INPAINT else None)
    assert "3×3" in user.click(widget, fails=True)
    widget = open_widget_with_layers(
        user, title, np.full((9, 9), np.nan), np.eye(9, dtype=int) if title == INPAINT else None
    )
    assert "nothing to learn from" in user.click(widget, fails=True)


@pytest.mark.parametrize("pattern", [[[1, 1], [1, 1]], [[0, 1], [0, 1]], [[0, 1], [1, 0]]])
def test_periodic_patterns_are_fitted_inpainted_and_compared(user, pattern):
    image = np.tile(np.uint8(pattern), (32, 32))
    assert np.isfinite(run_binary_widget(user, FIT, image)).all()
    assert "no error bars" in user.open(FIT).summary.value
    assert_array_equal(run_binary_widget(user, INPAINT, image * (1 - HOLE), HOLE), image)
    result = run_binary_widget(user, SYNTHESIZE, image)
    assert (result == image).all() or (result == np.roll(image, 1, 1)).all()
    assert run_binary_widget(user, COMPARE, image) == pytest.approx(
        compute_expected_result(COMPARE, image)
    )


@pytest.mark.parametrize("source", ["example", "sliders"])
def test_odd_and_thin_shapes_are_synthesised(user, gravel, source):
    widget = open_widget_with_layers(user, SYNTHESIZE, gravel)
    widget.source.value = source
    for shape in ((33, 17), (1, 40), (40, 2), (1, 1)):
        widget.rows.value, widget.columns.value = shape
        assert user.click(widget).data.shape == shape


@pytest.mark.parametrize("title", [SYNTHESIZE, INPAINT, *GREY_WIDGETS])
def test_results_have_transform_of_source(user, scene, title):
    transform = {
        "scale": (0.5, 2),
        "translate": (7, -30),
        "rotate": 25,
        "affine": [[1, 0.2, 3], [0, 1.5, -4], [0, 0, 1]],
        "units": ("um", "um"),
    }
    widget = open_widget_with_layers(
        user, title, scene[0], None if title == SYNTHESIZE else scene[2], **transform
    )
    source = user.viewer.layers[0]
    result = user.click(widget, "maps_button" if title == MEASURE else "run_button")
    assert (result.data.shape, result.units) == (source.data.shape, source.units)
    assert result.metadata["source"] == source.name
    for corner in ((0, 0), (191, 0), (0, 191)):
        assert_allclose(result.data_to_world(corner), source.data_to_world(corner), atol=1e-9)


@pytest.mark.parametrize("title", [FIT, INPAINT, COMPARE, *GREY_WIDGETS])
def test_mask_shape_mismatch_reports_both_shapes(user, scene, title):
    message = user.click(
        open_widget_with_layers(user, title, scene[0], scene[2][:100, :150]), fails=True
    )
    assert "(100, 150)" in message
    assert "(192, 192)" in message


@pytest.mark.parametrize("title", [*BINARY_WIDGETS, *GREY_WIDGETS])
def test_displayed_plane_of_rolled_stack_is_used(user, scene, title):
    image = scene[0] > 120 if title in BINARY_WIDGETS else scene[0]
    mask = None if title == SYNTHESIZE else scene[2]
    expected = get_displayed_values(user, title, open_widget_with_layers(user, title, image, mask))
    stack = np.stack([image.T, image, image.T], 1)
    painted = None if mask is None else np.stack([0 * mask, mask, 0 * mask], 1)
    widget = open_widget_with_layers(user, title, stack, painted)
    if title == COMPARE:
        widget.planes.value = "this"
    user.viewer.dims.order = (1, 0, 2)
    widget.planes.value = "this"
    user.viewer.dims.set_current_step(1, 1)
    user.wait(widget)
    actual = get_displayed_values(user, title, widget)
    if title == INPAINT:  # It returns the whole stack, whose planes have their own random streams.
        actual, expected = actual[:, 1][mask == 0], expected[mask == 0]
    assert_allclose(actual, expected)


@pytest.mark.parametrize("form", LAYER_FORMATS)
@pytest.mark.parametrize("title", [*BINARY_WIDGETS, *GREY_WIDGETS])
def test_layer_formats_give_expected_results(user, scene, title, form):
    image, mask = get_default_inputs(title, scene)
    layer = user.viewer.add_layer(Image(**LAYER_FORMATS[form](image)))
    if title == COMPARE:
        user.viewer.add_image(SECOND_IMAGE)
    if mask is not None:
        user.viewer.add_labels(mask)
    widget = user.open(title)
    if title == CLASSIFY:
        widget.objects.value = user.viewer.add_labels(scene[1])
    values = layer.data if form == "float with gaps" else image
    # With "this", Inpaint's result would have planes that are not filled.
    for planes in ("this", "all") if form == "stack" and title != INPAINT else ("all",):
        widget.planes.value = planes
        check_result(title, widget, user.click(widget), values, mask)


def test_unpainted_mask_gets_transform_of_image(user, gravel):
    stack = np.stack([gravel[16 * k :, :64][:64] for k in range(8)])
    image = user.viewer.add_image(stack, scale=(3, 2, 2), translate=(5, 0, 0), units="um")
    painted, loaded = (user.viewer.add_labels(np.stack([1 - HOLE] * 8)) for _ in range(2))
    painted.paint((0, 9, 9), 0)
    widget = user.open(FIT)
    widget.regions.value = painted
    assert "scale or rotation differs" in user.click(widget, fails=True)
    user.viewer.layers.remove(painted)
    user.viewer.dims.set_point(0, 11)
    widget.regions.value = loaded
    user.click(widget)
    assert_array_equal(widget.fitted.ones, bt.fit(stack[2], 1 - HOLE).ones)
    assert_array_equal(loaded.extent.world, image.extent.world)
