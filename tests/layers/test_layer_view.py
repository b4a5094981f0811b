import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt
from napari_binatex.layers.layer_view import LayerView
from napari_binatex.layers.output_layers import compute_results, create_image_layer

SERIES = np.arange(5 * 6 * 7 * 8).reshape(5, 6, 7, 8)
VOLUME = SERIES[0]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
def test_volume_is_independent_of_axis_order(viewer, order):
    layer = viewer.add_image(VOLUME, scale=(2000, 0.5, -0.5), units=("nm", "um", "um"))
    viewer.dims.order = order
    view = LayerView(layer, "volume")
    assert (view.ndim, str(view.unit)) == (3, "micrometer")
    assert_allclose(view.spacing, (2, 0.5, 0.5))
    assert_array_equal(view.read_pixels(), VOLUME)
    plane = VOLUME.take(0, order[0])
    expected = np.broadcast_to(np.expand_dims(plane, order[0]), VOLUME.shape)
    assert_array_equal(view.align_mask(Labels(plane), "mask"), expected)


@pytest.mark.parametrize(
    "time_axis", [{"units": ("um", "ms", "um", "um")}, {"axis_labels": ("z", "Time (s)", "y", "x")}]
)
def test_time_axis_is_excluded_from_volume(time_axis):
    layer = Image(SERIES, scale=(3, 9, 1, 1), translate=(1, 2, 3, 4), **time_axis)
    view = LayerView(layer, "volume")
    assert (view.axes, view.spacing) == ([0, 2, 3], (3, 1, 1))
    assert view.format_note() == " Used all 6 volumes."
    assert_array_equal(view.read_pixels(), SERIES.swapaxes(0, 1))
    assert_array_equal(view.align_mask(Labels(SERIES), "mask"), view.read_pixels())
    result = create_image_layer(view, compute_results(view, [view.read_pixels()])[0], "copy", {})
    assert_array_equal(result.data, SERIES)
    assert (result.units, result.axis_labels) == (layer.units, layer.axis_labels)
    assert_allclose(result.data_to_world((1, 2, 3, 4)), layer.data_to_world((1, 2, 3, 4)))

    time_series = LayerView(
        Image(VOLUME, **{key: value[1:] for key, value in time_axis.items()}), "volume"
    )
    assert (time_series.ndim, time_series.format_note()) == (2, " Used all 6 planes, each in 2-D.")


def test_volume_mask_is_broadcast_over_time():
    view = LayerView(Image(SERIES), "volume")
    assert_array_equal(view.align_mask(Labels(VOLUME), "mask"), [VOLUME] * 5)


def test_rgb_round_trips_through_channels():
    rgba = np.random.default_rng(0).integers(0, 255, (2, 7, 8, 4), np.uint8)
    layer = Image(rgba, rgb=True)
    view = LayerView(layer, "all", colour=True)
    assert view.channel_axis == 0
    assert_array_equal(view.read_pixels(), np.moveaxis(rgba, -1, 0)[:3])
    result = create_image_layer(view, compute_results(view, [view.read_pixels()])[0], "copy", {})
    assert result.rgb
    assert_array_equal(result.data, rgba[..., :3])
    assert LayerView(layer).format_note() == " Used plane 0 only. Colour was converted to grey."


def test_displayed_plane_is_selected_with_mixed_units(viewer):
    layer = viewer.add_image(VOLUME, units="um", translate=(1, 0, 0))
    viewer.add_image(VOLUME, scale=(1000,) * 3, units="nm")
    for step in range(1, 7):
        viewer.dims.set_current_step(0, step)
        drawn = [layer.get_value((0, *index)) for index in np.ndindex(VOLUME.shape[1:])]
        assert_array_equal(LayerView(layer).read_pixels().ravel(), drawn)
        assert LayerView(layer).index == (step - 1,)


def test_slider_out_of_bounds_raises(viewer):
    layer = viewer.add_image(VOLUME)
    viewer.add_image(VOLUME, translate=(20, 0, 0))
    viewer.dims.set_point(0, 22)
    with pytest.raises(ValueError, match="No plane of"):
        LayerView(layer)
    viewer.dims.ndisplay = 3
    assert_array_equal(LayerView(layer).read_pixels(), VOLUME)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 2, 0)])
def test_displayed_plane_is_used_for_any_axis_order(viewer, gravel, hole, order):
    axis = order[0]
    stack = np.stack([~gravel, gravel.T, gravel, ~gravel.T, ~gravel], axis)
    image = viewer.add_image(stack, rgb=False, scale=(2, 3, 4), translate=(10, 20, 30))
    viewer.dims.order = order
    viewer.dims.set_current_step(axis, 2)
    assert_array_equal(bt.layers.fit(image)[1].beta, bt.fit(gravel).beta)
    one = bt.layers.inpaint(image, Labels(hole * 1), planes="this", rng=0)
    assert np.unique(np.nonzero(one.data != stack)[axis]).tolist() == [2]
    assert one.metadata["note"] == " Used plane 2 only."
    binary = bt.layers.binarize(image)
    assert_allclose(binary.data_to_world((0, 0, 0)), image.data_to_world(2 * np.eye(3)[axis]))
    all_planes = bt.layers.inpaint(image, Labels(hole * 1), planes="all", rng=0).data
    assert_array_equal(all_planes.take(2, axis), one.data.take(2, axis))
    assert_array_equal(np.moveaxis(all_planes != stack, axis, 0).any(0) & ~hole, False)
    assert (np.moveaxis(all_planes != stack, axis, 0)[:, hole].mean(1) > 0.1).all()


def test_mask_shape_error_names_both_shapes(gravel):
    with pytest.raises(ValueError, match=r"\(5, 6\).*\(192, 192\)"):
        bt.layers.inpaint(Image(gravel), Labels(np.ones((5, 6), int)))


def test_mask_is_broadcast_but_result_of_other_plane_is_rejected(viewer, photos):
    image = viewer.add_image(photos["grass"][:192, :32].reshape(2, 3, 32, 32))
    labels = Labels(np.arange(1, 4).repeat(32 * 32).reshape(3, 32, 32))
    assert bt.layers.measure(image, labels, planes="all")["label"].tolist() == [1, 2, 3] * 2
    one_plane = bt.layers.binarize(image)
    viewer.dims.set_current_step(1, 2)
    with pytest.raises(ValueError, match="made for plane"):
        bt.layers.measure(image, one_plane)
