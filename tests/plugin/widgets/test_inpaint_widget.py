import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt

HOLE = np.pad(np.ones((12, 12), np.uint8), 18)


@pytest.fixture
def grey(photos):
    return photos["gravel"][:48, :48]


@pytest.mark.viewer_model
@pytest.mark.parametrize("sample", ["scratched_picture", "volume_with_hole"])
def test_sample_is_inpainted_with_defaults_and_saved(user, sample, tmp_path):
    image, hole = user.viewer.open_sample("napari-binatex", sample)
    widget = user.open("Inpaint")
    filled = user.click(widget)
    assert_array_equal(filled.data, bt.inpaint(image.data, hole.data, rng=0))
    surroundings = image.data[hole.data == 0]
    assert abs(filled.data[hole.data > 0].mean() - surroundings.mean()) < 0.6 * surroundings.std()
    user.click(widget, "save_button", tmp_path / "filled.tif")
    (saved,) = bt.layers.read(tmp_path / "filled.tif")
    assert_array_equal(saved.data, filled.data)
    assert_allclose(saved.scale, image.scale)


@pytest.mark.viewer_model
def test_filled_volume_is_checked_in_3d(user, phases_3d):
    user.viewer.add_image(phases_3d)
    user.viewer.add_labels(np.pad(np.ones((8, 8, 8), np.uint8), ((4, 4), (8, 8), (8, 8))))
    widget = user.open("Inpaint")
    user.click(widget)
    user.click(widget, "check_button")
    assert "the whole volume" in user.open("Compare textures").status.value


@pytest.mark.viewer_model
def test_rgb_fill_is_saved_as_rgb(user, photos, tmp_path):
    user.viewer.add_image(np.dstack([photo[:48, :48] for photo in photos.values()]))
    user.viewer.add_labels(HOLE)
    widget = user.open("Inpaint")
    filled = user.click(widget)
    assert user.click(widget, "another_button") is filled
    user.click(widget, "save_button", tmp_path / "filled.tif")
    assert_array_equal(tifffile.imread(tmp_path / "filled.tif"), filled.data, strict=True)
    assert filled.data.shape == (48, 48, 3)


@pytest.mark.viewer_model
def test_labels_layer_is_inpainted_in_place(user, grey):
    original = grey // 60 * (1 - HOLE)
    phases = user.viewer.add_labels(original.copy())
    user.viewer.add_labels(HOLE)
    widget = user.open("Inpaint")
    widget.in_place.value = True
    user.click(widget)
    assert_array_equal(phases.data, bt.inpaint(original, HOLE, rng=0))
    assert (len(user.viewer.layers), user.viewer.layers.selection.active) == (2, phases)
    phases.undo()
    assert_array_equal(phases.data, original)


@pytest.mark.viewer_model
def test_selected_channels_are_filled_jointly(user, grey):
    channels = user.viewer.add_image(np.stack([grey, 255 - grey]), channel_axis=0)
    user.viewer.add_labels(HOLE)
    widget = user.open("Inpaint")
    widget.channels.value = widget.channels.choices
    user.click(widget)
    assert_allclose(np.sum([layer.data for layer in user.viewer.layers[-2:]], 0), 255, atol=1)
    # With additive blending, they would show through their fills.
    assert not any(layer.visible for layer in channels)


def test_new_mask_is_filled_and_resampled(user, gravel):
    user.viewer.add_image(gravel, scale=(2, 2))
    widget = user.open("Inpaint")
    mask = user.click(widget, "mask_button")
    assert (mask.mode, tuple(mask.scale), widget.hole.value) == ("paint", (2, 2), mask)
    mask.paint((90, 90), 1)
    filled = user.click(widget)
    assert "patterns" in widget.status.value
    assert_array_equal(filled.data, bt.inpaint(gravel, mask.data, rng=0))
    assert user.click(widget, "another_button") is filled
    assert_array_equal(filled.data, bt.inpaint(gravel, mask.data, rng=1))
    widget.fill.value, widget.uncertainty.value, widget.draws.value = "likely", True, 9
    uncertainty, probabilities = (
        user.click(widget),
        bt.inpaint_probability(gravel, mask.data, draws=9, rng=1),
    )
    assert_allclose(uncertainty.data, 2 * np.minimum(probabilities, 1 - probabilities), atol=1e-6)
    assert_array_equal(user.viewer.layers[-2].data, probabilities > 0.5)


@pytest.mark.viewer_model
def test_another_keeps_previous_fill_after_hole_edit(user):
    _, hole = user.viewer.open_sample("napari-binatex", "gravel_with_hole")
    widget = user.open("Inpaint")
    first = user.click(widget)
    original_data = first.data.copy()
    hole.fill((150, 170), 0)
    user.wait(widget)
    assert user.click(widget, "another_button") is not first
    assert_array_equal(first.data, original_data)


@pytest.mark.viewer_model
def test_single_plane_is_filled_with_stack_mask(user, gravel, hole):
    user.viewer.add_image(np.stack([gravel] * 3))
    user.viewer.add_labels(np.stack([hole.T, hole, hole.T]))
    widget = user.open("Inpaint")
    widget.image.value = first = user.viewer.add_layer(bt.layers.binarize(widget.image.value))
    changed = (user.click(widget).data != first.data)[0]
    assert changed[hole].any()
    assert not changed[~hole].any()


@pytest.mark.parametrize("ndisplay", [2, 3])
def test_hole_through_stack_is_filled_and_saved(user, gravel, tmp_path, ndisplay):
    holes = np.zeros((8, 64, 64), np.uint8)
    holes[2:7, 20:40, 20:40] = 1
    stack = np.stack([gravel[16 * k :, :64][:64] for k in range(8)]) & (holes == 0)
    user.viewer.add_image(stack)
    user.viewer.add_labels(holes)
    user.viewer.dims.ndisplay = ndisplay
    widget = user.open("Inpaint")
    for planes, expected_text in (
        ("all", "5 of 8 planes, from 2 to 6"),
        ("volume", "the whole volume"),
    ):
        widget.planes.value = planes
        user.click(widget)
        assert expected_text in widget.status.value
    user.click(widget, "save_button", tmp_path / "filled.tif")
    saved = bt.read_binary(tmp_path / "filled.tif")
    assert_array_equal(saved[holes == 0], stack[holes == 0])
    assert saved[2:7, 20:40, 20:40].mean((1, 2)).min() > 0.1


@pytest.mark.viewer_model
def test_defaults_use_automatic_draws_and_skip_split_objects(user, gravel):
    phases = user.viewer.add_labels(1 + np.uint8(gravel[:48, :48] > 0))
    user.viewer.add_image(gravel[:48, :48])
    hole = user.viewer.add_labels(np.pad(np.ones((8, 8), np.uint8), 20))
    user.viewer.add_layer(bt.layers.split_objects(phases, 2))
    widget = user.open("Inpaint")
    assert widget.hole.value is hole
    assert widget.draws.native.text() == "automatic"


@pytest.mark.viewer_model
def test_shapes_hole_is_filled_with_rgb_guide_and_checked(user, grey):
    user.viewer.add_image(np.dstack([255 - grey] * 3), name="other stain")
    user.viewer.add_image(grey * (1 - HOLE))
    user.viewer.add_shapes([[17.5, 17.5], [29.5, 29.5]])
    widget = user.open("Inpaint")
    widget.guides.value = widget.guides.choices
    filled = user.click(widget)
    assert_allclose(filled.data, grey, atol=8)
    assert filled.metadata["guide"] == ["other stain"]
    assert "The guides explain" in widget.status.value
    assert_array_equal(user.click(widget, "check_button").data, HOLE)


@pytest.mark.viewer_model
def test_status_reports_model_that_does_not_reproduce_image(user, photos):
    user.viewer.add_image(photos["gravel"][:96, :96] > 128)
    user.viewer.add_labels(np.pad(HOLE, 24))
    widget = user.open("Inpaint")
    assert user.click(widget).metadata["model_reproduces"] is None
    widget.method.value = "autologistic"
    assert user.click(widget).metadata["model_reproduces"] is False
    assert "does not reproduce this image" in widget.status.value
