import numpy as np
import pytest
from widget_inputs import (
    CLASSIFY,
    INPAINT,
    SEGMENT,
)

from benchmarks.widgets import add_inputs


def test_new_layers_are_suggested_until_selection_is_pinned(user):
    measure, classify = user.open("Measure texture"), user.open("Classify texture")
    add_inputs(user.viewer, "Classify texture", 64)
    _, cells, annotations = user.viewer.layers
    user.viewer.add_labels(0 * annotations.data)
    assert measure.objects.value is classify.objects.value is cells
    assert classify.painted.value is annotations
    measure.objects.value, classify.painted.value = None, cells
    user.viewer.add_labels(annotations.data)
    assert (measure.objects.value, classify.painted.value) == (None, cells)
    assert classify.objects.value is not cells


def make_two_textures(photos, names):
    return np.hstack([photos[name][:64, :64] for name in names])


def make_annotations():
    annotations = np.zeros((64, 128), np.uint8)
    annotations[16:48, 16:48], annotations[16:48, 80:112] = 1, 2
    return annotations


ANNOTATION_CONTROLS = [(SEGMENT, "strokes"), (CLASSIFY, "painted"), (INPAINT, "hole")]


@pytest.mark.viewer_model
@pytest.mark.parametrize(("title", "control_name"), ANNOTATION_CONTROLS)
@pytest.mark.parametrize("binding", ["job", "button", "paint"])
def test_annotations_stay_with_their_image(user, photos, title, control_name, binding):
    first = user.viewer.add_image(make_two_textures(photos, ["brick", "grass"]))
    widget = user.open(title)
    control = getattr(widget, control_name)
    if binding == "button":
        annotations = user.click(widget, "mask_button" if title == INPAINT else "paint_button")
    else:
        annotations = user.viewer.add_labels(make_annotations())
    if binding == "job":
        user.click(widget)
    elif binding == "paint":
        annotations.paint((30, 30), 2)
    assert control.value is annotations

    widget.image.value = user.viewer.add_image(make_two_textures(photos, ["grass", "brick"]))
    user.viewer.add_points()  # A change of the layer list triggers new suggestions.
    assert control.value is None
    assert control_name.replace("painted", "examples") in user.get_disabled_reason(widget)
    widget.image.value = first
    assert control.value is annotations


@pytest.mark.viewer_model
def test_strokes_of_removed_image_are_used_only_on_request(user, photos):
    first = user.viewer.add_image(make_two_textures(photos, ["brick", "grass"]))
    strokes = user.viewer.add_labels(make_annotations())
    user.click(user.open(SEGMENT))
    user.close(SEGMENT)
    user.viewer.layers.remove(first)
    second = user.viewer.add_image(make_two_textures(photos, ["grass", "brick"]))
    widget = user.open(SEGMENT)
    assert (widget.image.value, widget.strokes.value) == (second, None)
    widget.strokes.value = strokes
    assert user.click(widget).data[32, [32, 96]].tolist() == [1, 2]


@pytest.mark.viewer_model
def test_annotations_apply_to_other_channels_and_derived_images(user, photos):
    image = make_two_textures(photos, ["brick", "grass"])
    first, second = user.viewer.add_image(np.stack([image, 255 - image]), channel_axis=0)
    hole = user.viewer.add_labels(np.pad(np.ones((8, 8), np.uint8), ((28, 28), (60, 60))))
    widget = user.open(INPAINT)
    widget.image.value, widget.channels.value = first, [second]
    filled = user.click(widget)
    for layer in (second, filled):
        widget.image.value = layer
        assert widget.hole.value is hole


@pytest.mark.viewer_model
def test_label_images_are_not_suggested_as_hole(user, gravel, hole):
    user.viewer.add_labels(gravel.copy())
    mask = user.viewer.add_labels(hole.copy())
    widget = user.open(INPAINT)
    user.click(widget)
    assert widget.hole.value is mask
    widget.image.value = user.viewer.add_labels(~gravel)
    assert widget.hole.value is None


@pytest.mark.viewer_model
@pytest.mark.parametrize("title", [SEGMENT, CLASSIFY])
def test_model_channels_are_matched_by_name(user, photos, title):
    channels = {
        "dapi": make_two_textures(photos, ["brick", "grass"]),
        "gfp": make_two_textures(photos, ["grass", "brick"]),
    }
    dapi, gfp = (user.viewer.add_image(data, name=name) for name, data in channels.items())
    user.viewer.add_labels(make_annotations())
    widget = user.open(title)
    widget.image.value = dapi
    widget.channels.value = [gfp]
    if title == CLASSIFY:
        widget.objects.value = user.viewer.add_labels(make_annotations())
    user.click(widget)
    if title == CLASSIFY:
        widget.training_source.value = "model"
    button = "apply_button" if title == SEGMENT else "run_button"

    user.viewer.layers.move(1, 0)
    assert user.click(widget, button).data[32, [32, 96]].tolist() == [1, 2]
    dapi.name, gfp.name = "left", "right"
    assert "Rename each layer" in user.click(widget, button, fails=True)
