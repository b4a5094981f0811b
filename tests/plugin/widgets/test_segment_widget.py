from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from napari.layers import Layer
from numpy.testing import assert_array_equal
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QApplication, QColorDialog
from segmenter_images import add_noise, make_blobs
from widget_inputs import (
    CLASSIFY,
    GREY_VARIANTS,
    MEASURE,
    SEGMENT,
    open_widget_with_layers,
)

import napari_binatex as bt
from benchmarks.segmentation_accuracy import annotate_discs
from napari_binatex.plugin.sample_data import make_stained_tissue


def make_particles(shape, seed=0):
    """Return an image of bright particles, its strokes on the middle plane, and the truth."""
    truth = 1 + make_blobs(shape, 3, 0.2, seed)
    strokes = np.zeros(shape, np.uint8)
    centre = tuple(length // 2 for length in shape[:-2])
    strokes[centre] = annotate_discs(truth[centre], 4, 2)
    return add_noise(truth, 0.2), strokes, truth


def test_segmentation_updates_after_each_stroke(user, photos, tmp_path):
    user.viewer.add_image(np.hstack([photo[:128, :128] for photo in photos.values()]))
    widget = user.open("Segment by texture")
    strokes = user.click(widget, "paint_button")
    strokes.brush_size = 50
    strokes.paint((64, 64), 1)
    assert "strokes have 1" in user.click(widget, fails=True)
    strokes.paint((64, 192), 2)
    result = user.click(widget)
    strokes.paint((64, 320), 3)
    user.wait(widget)
    assert user.viewer.layers[-1] is result
    assert (result.data == np.arange(384) // 128 + 1).mean() > 0.9
    user.click(widget, "save_button", tmp_path / "m.binatex")
    assert "needs a Fit" in user.click(
        user.open("Inpaint"), "load_button", tmp_path / "m.binatex", fails=True
    )
    user.click(widget, "load_button", tmp_path / "m.binatex")
    widget.image.value = user.viewer.add_image(photos["grass"][300:, 300:])
    assert (user.click(widget, "apply_button").data == 2).mean() > 0.8


def test_segmentation_tracks_undo_and_renamed_image(user):
    widget = user.open("Segment by texture")
    image, _, strokes = user.viewer.open_sample("napari-binatex", "turned_mosaic")
    result = user.click(widget)
    image.name = "renamed"
    for edit, classes in ((lambda: strokes.paint((300, 300), 4), 4), (strokes.undo, 3)):
        edit()
        user.wait(widget)
        assert result.data.max() == classes


@pytest.mark.parametrize("form", GREY_VARIANTS)
def test_segmentation_supports_any_intensity_range(user, scene, form):
    _, quarters, strokes = scene
    image = GREY_VARIANTS[form](scene[0])
    segments = user.click(open_widget_with_layers(user, SEGMENT, image, strokes)).data
    assert (segments == 2 - quarters % 2).mean() > 0.9


def test_single_class_reports_error(user, scene):
    widget = open_widget_with_layers(user, SEGMENT, scene[0], np.uint8(scene[2] == 1))
    assert "classes" in user.click(widget, fails=True)


def test_tissue_sample_yields_areas_and_objects(user, tmp_path):
    widget = user.open(SEGMENT)
    image, _ = (user.viewer.add_layer(Layer.create(*data)) for data in make_stained_tissue())
    segments = user.click(widget).data
    red, _, blue = np.moveaxis(image.data.astype(int), -1, 0)
    assert (segments[red > blue + 40] == 2).mean() > 0.95
    assert (segments[(blue > red + 40) & (red < 150)] == 3).mean() > 0.9
    user.click(widget, "export_button", tmp_path / "areas.csv")
    assert_array_equal(pd.read_csv(tmp_path / "areas.csv")["area"], np.bincount(segments.flat)[1:])
    widget.min_size.value = 1
    objects = user.click(widget, "split_button")
    assert_array_equal(objects.data > 0, segments == 3)
    assert objects.data.max() > 80
    for button, title in (("measure_button", MEASURE), ("classify_button", CLASSIFY)):
        user.click(widget, button)
        other = user.open(title)
        assert (other.image.value, other.objects.value) == (image, objects)


@pytest.mark.viewer_model
def test_volume_is_segmented_from_one_annotated_plane(user):
    image, strokes, truth = make_particles((12, 48, 48))
    widget = open_widget_with_layers(user, SEGMENT, image, strokes, scale=(2, 0.5, 0.5), units="um")
    segments = user.click(widget).data
    assert (segments == truth).mean() > 0.95
    assert "whole volume" in widget.status.value
    assert widget.table.table["volume"].tolist() == [0.5 * (segments == k).sum() for k in (1, 2)]
    assert widget.model.spacing == (2, 0.5, 0.5)


@pytest.mark.viewer_model
def test_training_accumulates_over_images(user):
    widget = open_widget_with_layers(user, SEGMENT, *make_particles((80, 90))[:2])
    first = widget.image.value, widget.strokes.value
    user.click(widget)
    image, strokes, truth = make_particles((60, 70), 1)
    widget.image.value = user.viewer.add_image(2 * image - 1)
    user.click(widget, "paint_button").data = np.uint8(3 * (strokes == 2))
    assert (user.click(widget).data[truth == 1] == 1).mean() > 0.7
    assert widget.model.classes_.tolist() == [1, 2, 3]
    assert "2 images" in widget.status.value
    widget.training.table.item(0, 0).setCheckState(Qt.CheckState.Unchecked)
    assert "strokes have 1" in user.click(widget, fails=True)
    widget.image.value = first[0]
    assert widget.strokes.value is first[1]


@pytest.mark.viewer_model
def test_brush_size_scales_with_structure_size(user):
    widget = user.open(SEGMENT)
    sizes = []
    for sigma in (2, 12):
        widget.image.value = user.viewer.add_image(
            add_noise(make_blobs((512, 512), sigma, 0.3), 0.2)
        )
        sizes.append(user.click(widget, "paint_button").brush_size)
    assert sizes[0] <= 5
    assert 10 <= sizes[1] <= 30


@pytest.mark.viewer_model
def test_uncalibrated_stack_uses_planes_and_removes_superseded_results(user):
    widget = open_widget_with_layers(user, SEGMENT, *make_particles((4, 48, 48))[:2])
    widget.confidence.value = True
    user.click(widget)
    assert widget.table.table["plane"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    widget.confidence.value = False
    widget.planes.value = "volume"
    segments = user.click(widget)
    assert list(user.viewer.layers)[2:] == [segments]
    segments.name = "to keep"
    widget.planes.value = "all"
    latest = user.click(widget)
    assert list(user.viewer.layers)[2:] == [segments, latest]


@pytest.mark.viewer_model
def test_loaded_model_is_corrected_by_strokes_of_one_class(user, tmp_path):
    image, strokes, _ = make_particles((80, 90))
    model = bt.TextureSegmenter().fit(image, strokes, class_names={2: "particle"})
    bt.save_model(tmp_path / "m.binatex", model)
    image, strokes, truth = make_particles((60, 70), 1)
    widget = open_widget_with_layers(user, SEGMENT, image, np.uint8(strokes == 1))
    user.click(widget, "load_button", tmp_path / "m.binatex")
    assert widget.training.classes.names == {2: "particle"}
    for _ in range(2):  # An update replaces the image's strokes, and does not add them again.
        assert (user.click(widget).data == truth).mean() > 0.9
        assert widget.model.n_images_ == 2
    assert float(widget.training.table.item(0, 1).text()) > 0.8
    widget.training.table.item(1, 0).setCheckState(Qt.CheckState.Unchecked)
    assert "strokes have 1" in user.click(widget, fails=True)


@pytest.mark.viewer_model
def test_class_names_and_colours_reach_every_output(user, tmp_path, monkeypatch):
    widget = open_widget_with_layers(user, SEGMENT, *make_particles((80, 90))[:2])
    segments = user.click(widget)
    monkeypatch.setattr(QColorDialog, "getColor", lambda *_: QColor("#00ff00"))
    widget.training.classes.item(1, 1).setText("it's <b>")
    widget.training.classes.cellClicked.emit(1, 2)
    user.wait(widget)
    assert widget.strokes.value.selected_label == 2
    for layer in (segments, widget.strokes.value):
        assert layer.get_color(2).tolist() == [0, 1, 0, 1]
    assert segments.features["class"].tolist() == ["", "it's <b>"]
    user.click(widget, "export_button", tmp_path / "areas.csv")
    row = pd.read_csv(tmp_path / "areas.csv").iloc[1]
    assert (row["class"], row["colour"]) == ("it's <b>", "#00ff00")
    user.click(widget, "save_button", tmp_path / "m.binatex")
    model = bt.load_model(tmp_path / "m.binatex")
    assert (model.class_names_, model.class_colours_) == ({2: "it's <b>"}, {2: "#00ff00"})
    user.click(widget, "probabilities_button", tmp_path / "p.tif")
    probabilities = bt.read_image(tmp_path / "p.tif").data
    assert (probabilities.argmax(0) + 1 == segments.data).mean() > 0.99
    user.click(widget)
    widget.code_exporter.python_button.native.click()
    user.wait(widget)
    variables = {"viewer": user.viewer}
    exec(QApplication.clipboard().text(), variables)
    assert variables["result"].metadata["class_names"] == {2: "it's <b>"}


@pytest.mark.viewer_model
def test_strokes_are_reopened_with_their_images(user, tmp_path):
    widget = user.open(SEGMENT)
    for seed in range(2):
        image, strokes, _ = make_particles((60, 70), seed)
        widget.image.value = user.viewer.add_image(image, scale=(2, 2), units="um")
        user.click(widget, "paint_button").data = strokes
    widget.training.classes.set_classes({1: "matrix"}, {1: "#112233"})
    expected = user.click(widget).data
    user.paths += [tmp_path / "strokes.npz"] * 2
    widget.training.save_button.native.click()
    user.wait(widget)
    user.viewer.layers.clear()
    widget.training.classes.set_classes({}, {})
    widget.training.open_button.native.click()
    user.wait(widget)
    assert_array_equal(user.click(widget).data, expected)
    assert (widget.model.n_images_, widget.model.pixel_size_) == (2, (2, 2))
    assert widget.model.class_colours_ == {1: "#112233"}
    widget.training.table.cellClicked.emit(0, 0)
    visible_layers = [layer for layer in user.viewer.layers if layer.visible]
    assert visible_layers == [widget.image.value, widget.strokes.value] == user.viewer.layers[:2]


@pytest.mark.viewer_model
@pytest.mark.parametrize("shape", [(40, 50), (8, 40, 50)])
def test_review_restores_channels_and_axes_of_files(user, tmp_path, shape):
    image, strokes, truth = make_particles(shape)
    channels = {"dapi": np.float32(image), "gfp": np.float32(add_noise(-truth, 0.3))}
    spacing = (2, 0.5, 0.5)[-len(shape) :]
    model = bt.TextureSegmenter(channel_axis=0, ndim=len(shape), spacing=spacing, unit="micrometer")
    model.fit(np.stack(list(channels.values())), strokes).channel_names_ = tuple(channels)
    bt.save_model(tmp_path / "m.binatex", model)
    for name, pixels in channels.items():
        bt.write_image(
            tmp_path / f"B_{name}.tif", bt.ImageData(pixels, spacing=spacing, units="um")
        )
    widget = user.open(SEGMENT)
    user.click(widget, "load_button", tmp_path / "m.binatex")
    user.click(widget, "batch_button", tmp_path)
    dialog = widget.batch_launcher.dialog
    dialog.options["channels"].value, dialog.probabilities.value = "gfp, dapi", True
    user.wait(widget)
    dialog.start_button.native.click()
    user.wait(widget)
    (path,) = (tmp_path / "segmented" / "probabilities").glob("*.tif")
    assert (bt.read_image(path).data.argmax(-3) + 1 == truth).mean() > 0.95
    widget.review.table.clicked.emit(widget.review.table.model().index(0, 0))
    user.wait(widget)
    assert_array_equal([x.data for x in widget.channels.get_channel_layers()], [*channels.values()])
    segments = user.viewer.layers[-1]
    assert (segments.data == truth).mean() > 0.95
    widget.strokes.value.data = np.uint8(strokes == 1)
    assert user.click(widget) is segments
    assert (segments.data == truth).mean() > 0.95
    user.click(widget, "probabilities_button", tmp_path / "p.tif")
    saved = bt.read_image(tmp_path / "p.tif")
    assert (saved.data.shape, saved.spacing[-len(shape) :]) == ((2, *shape), spacing)


@pytest.mark.viewer_model
def test_status_reports_unfamiliar_image_and_model_without_training_data(user):
    widget = open_widget_with_layers(user, SEGMENT, *make_particles((80, 90))[:2])
    user.click(widget)
    assert "unfamiliar" not in widget.status.value
    first_image = widget.image.value
    widget.image.value = user.viewer.add_image(1.0 + np.indices((80, 90))[0] % 2)
    user.click(widget, "apply_button")
    assert "This image is unfamiliar" in widget.status.value
    user.click(widget, "load_button", Path(__file__).parents[2] / "io/models/2-segmenter.binatex")
    assert "cannot be corrected" in widget.status.value
    widget.image.value = first_image
    user.click(widget)
    assert widget.model.can_partial_fit_
