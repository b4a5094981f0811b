import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from qtpy.QtCore import Qt
from widget_inputs import (
    CLASSIFY,
    GREY_VARIANTS,
    MARKUP_NAMES,
    make_nuclei,
    open_widget_with_layers,
)

import napari_binatex as bt


def test_mosaic_sample_and_directory_are_classified(user, photos, tmp_path):
    mosaic, tiles, annotations = user.viewer.open_sample("napari-binatex", "turned_mosaic")
    widget = user.open("Classify texture")
    widget.training.classes.set_classes(dict(enumerate(MARKUP_NAMES, 1)), {})
    result = user.click(widget)
    assert_array_equal(result.data, mosaic.metadata["classes"][tiles.data - 1])
    assert_array_equal(widget.results.confusion.table, 2 * np.eye(3))
    annotations.data[:, 384:] = 0
    user.click(widget)
    assert "two examples" in widget.results.validation_status.value
    user.click(widget, "save_button", tmp_path / "m.binatex")
    user.click(widget, "load_button", tmp_path / "m.binatex")
    Image.fromarray(photos["gravel"]).save(tmp_path / "a.png")
    (tmp_path / "b.png").touch()
    user.click(widget, "batch_button", tmp_path)
    widget.batch_launcher.dialog.start_button.native.click()
    user.wait(widget)
    assert pd.read_csv(tmp_path / "classes.csv")["class"][0] == "'=1+1"
    assert pd.read_csv(tmp_path / "classes.csv")["error"].notna().tolist() == [False, True]


def test_layers_are_classified_from_named_layers(user, photos):
    known = [user.viewer.add_image(photo[:128, :128], name=name) for name, photo in photos.items()]
    unknown = [user.viewer.add_image(np.rot90(photo)[:128, :128]) for photo in photos.values()]
    widget = user.open("Classify texture")
    widget.training_source.value, widget.target.value = "layers", "layers"
    widget.example_layers.value, widget.target_layers.value = known, unknown
    user.click(widget)
    assert widget.table.table["class"].tolist() == list(photos)


def test_missing_model_reports_error(user, scene):
    widget = open_widget_with_layers(user, CLASSIFY, scene[0])
    widget.training_source.value = "model"
    assert "Train or load" in user.get_disabled_reason(widget)


def test_degenerate_objects_are_classified(user, scene):
    image, labels = scene[0].astype(np.uint16), np.zeros((192, 192), np.uint32)
    image[140:160, 10:30] = 0
    labels[130, 5], labels[140:160, 10:30], labels[170, 100:190] = 1, 7, 4_000_000_000
    widget = open_widget_with_layers(user, CLASSIFY, image, scene[2])
    widget.objects.value = user.viewer.add_labels(labels)
    widget.training.classes.set_classes({1: "brick", 2: "grass"}, {})
    user.click(widget)
    assert widget.table.table["label"].tolist() == [1, 7, 4_000_000_000]
    assert set(widget.table.table["class"]) <= {"brick", "grass"}


@pytest.mark.parametrize("form", GREY_VARIANTS)
def test_classification_supports_any_intensity_range(user, scene, form):
    _, quarters, annotations = scene
    image = GREY_VARIANTS[form](scene[0])
    widget = open_widget_with_layers(user, CLASSIFY, image, annotations)
    widget.objects.value = user.viewer.add_labels(quarters)
    assert_array_equal(user.click(widget).data, 2 - quarters % 2)


def test_single_class_reports_error(user, scene):
    widget = open_widget_with_layers(user, CLASSIFY, scene[0], np.uint8(scene[2] == 1))
    assert "classes" in user.click(widget, fails=True)


@pytest.mark.viewer_model
def test_nuclei_are_classified_in_3d_then_corrected(user, tmp_path):
    image, labels = make_nuclei((2, 1, 1), 0)
    image[labels == 12] = 100
    transform = {"scale": (1, 0.5, 0.5), "translate": (7, 30, 0), "units": ("um",) * 3}
    user.viewer.add_image(image, **transform)
    cells = user.viewer.add_labels(labels, **transform)
    widget = user.open(CLASSIFY)
    annotations = user.click(widget, "paint_button")
    for k in range(4):
        annotations.data[5, 8:12, 20 * k + 8 : 20 * k + 12] = 1 + k % 2
    widget.training.classes.set_classes({1: "<b>x</b>", 2: "flaky"}, {})
    user.click(widget)
    widget.planes.value = "volume"
    result = user.click(widget)
    assert len(user.viewer.layers) == 4
    assert "whole volume" in widget.status.value
    assert_array_equal(result.data, np.where(labels == 12, 3, (labels > 0) * (2 - labels % 2)))
    assert cells.features["class"].tolist()[:11] == ["<b>x</b>", "flaky"] * 5 + ["<b>x</b>"]
    assert cells.features["unfamiliar"].tolist() == [False] * 11 + [True]
    assert_array_equal(result.get_color(2), annotations.get_color(2))
    legend = widget.results.legend.value.replace("&nbsp;", " ")
    assert all(part in legend for part in ("&lt;b&gt;x&lt;/b&gt;: 6", "flaky: 5", "unfamiliar: 1"))

    widget.table.sortByColumn(2, Qt.SortOrder.AscendingOrder)
    assert widget.table.table["confidence"].is_monotonic_increasing
    user.viewer.dims.set_current_step(0, 0)
    widget.table.clicked.emit(widget.table.model().index(0, 0))
    centre = (user.viewer.dims.point[0], *user.viewer.scene.camera.center[1:])
    assert_allclose(cells.world_to_data(centre), (5, 49.5, 69.5), atol=0.6)
    assert user.viewer.layers.selection.active is annotations

    annotations.data[5, 48:52, 68:72] = 3
    assert user.click(widget) is result
    assert result.features["class"].tolist() == ["3", "<b>x</b>", "flaky"]
    assert widget.table.table["confidence"].is_monotonic_increasing
    user.click(widget, "export_button", tmp_path / "t.csv")
    saved = pd.read_csv(tmp_path / "t.csv").set_index("label").loc[12]
    assert saved[["mean_intensity", "volume", "unit"]].tolist() == [
        100,
        (labels == 12).sum() / 4,
        "µm",
    ]
    user.click(widget, "save_result_button", tmp_path / "classes.tif")
    assert_array_equal(tifffile.imread(tmp_path / "classes.tif"), result.data)


def add_annotated_scene(user, widget, scene, name):
    image, quarters, annotations = scene
    widget.image.value = user.viewer.add_image(image, name=name)
    objects = user.viewer.add_labels(quarters)
    user.click(widget, "paint_button").data = annotations.copy()
    return objects


@pytest.mark.viewer_model
def test_training_accumulates_over_images_and_loaded_model_is_corrected(
    user, scene, photos, tmp_path
):
    widget = user.open(CLASSIFY)
    widget.training.classes.set_classes({1: "brick", 2: "grass"}, {2: "#00ff00"})
    first_objects = add_annotated_scene(user, widget, scene, "first")
    user.click(widget)
    second_objects = add_annotated_scene(user, widget, (scene[0][::-1], *scene[1:]), "second")
    result = user.click(widget)
    assert [x.objects for x in widget.training.images] == [first_objects, second_objects]
    assert [widget.training.table.item(row, 1).text() for row in (0, 1)] == ["1.00", "1.00"]
    assert_allclose(result.get_color(2), (0, 1, 0, 1))
    user.click(widget, "save_button", tmp_path / "m.binatex")

    user.viewer.layers.clear()
    widget.training.classes.set_classes({}, {})
    user.click(widget, "load_button", tmp_path / "m.binatex")
    assert widget.training.classes.names == {1: "brick", 2: "grass"}
    widget.training_source.value = "paint"
    image = np.hstack([photos["gravel"][:192, :96], scene[0][:, 96:]])
    add_annotated_scene(user, widget, (image, scene[1], 3 * (scene[2] == 1)), "third")
    widget.training.classes.item(2, 1).setText("gravel")
    user.click(widget)
    assert widget.table.table["class"].tolist() == ["gravel", "grass"] * 2
    assert widget.model.class_labels_ == [1, 2, 3]
    assert widget.model.class_colours_ == {"grass": "#00ff00"}
    widget.training.classes.item(0, 1).setText("wall")
    assert "cannot be named 'wall'" in user.click(widget, fails=True)


@pytest.mark.viewer_model
def test_review_opens_least_familiar_file_with_its_objects(user, scene, tmp_path):
    image, quarters, _ = scene
    for name, pixels in (("a", image), ("b", np.uint8(np.indices(image.shape)[0] % 2 * 255))):
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels)
        tifffile.imwrite(tmp_path / f"{name}_labels.tif", np.uint8(quarters))
    widget = user.open(CLASSIFY)
    add_annotated_scene(user, widget, scene, "first")
    user.click(widget)
    user.click(widget, "batch_button", tmp_path)
    widget.batch_launcher.dialog.start_button.native.click()
    user.wait(widget)
    assert "1 unfamiliar" in widget.status.value
    review = widget.review.table
    assert review.table["file"].tolist() == ["b.tif", "a.tif"]
    review.clicked.emit(review.model().index(0, 0))
    user.wait(widget)
    assert (widget.image.value.name, widget.objects.value.name) == ("b", "b objects")
    assert widget.table.table["unfamiliar"].tolist() == [True] * 4
    assert user.viewer.layers.selection.active is widget.painted.value
    assert widget.painted.value.name == "b examples"


@pytest.mark.viewer_model
def test_probabilities_follow_the_rows_of_a_sorted_table(user, scene, tmp_path):
    image, quarters, dabs = scene
    user.viewer.add_image(image)
    user.viewer.add_labels(quarters)
    user.viewer.add_labels(dabs)
    widget = user.open("Classify texture")
    user.click(widget)
    widget.table.sortByColumn(0, Qt.SortOrder.DescendingOrder)
    user.click(widget, "probabilities_button", tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv")
    assert table["label"].tolist() == [4, 3, 2, 1]
    probabilities = table[["probability_1", "probability_2"]].to_numpy()
    assert (probabilities.argmax(1) + 1).tolist() == table["class"].tolist() == [2, 1, 2, 1]
    assert probabilities.max(1) == pytest.approx(table["confidence"])


@pytest.mark.viewer_model
def test_loaded_model_is_validated_on_a_single_correction(user, scene, tmp_path):
    image, quarters, dabs = scene
    model = bt.TextureClassifier().fit_objects(image, quarters, {1: "brick", 2: "grass"})
    bt.save_model(tmp_path / "m.binatex", model)
    user.viewer.add_image(image, name="wall")
    user.viewer.add_labels(quarters)
    examples = user.viewer.add_labels(np.uint8(2 * (np.roll(dabs, 96, 0) == 2)))
    widget = user.open(CLASSIFY)
    widget.painted.value = examples
    user.click(widget, "load_button", tmp_path / "m.binatex")
    widget.training_source.value = "paint"
    user.click(widget)
    confusion = widget.results.confusion
    assert confusion.table.to_numpy().tolist() == [[0, 0], [0, 1]]
    assert widget.training.table.item(0, 1).text() == "1.00"
    confusion.clicked.emit(confusion.model().index(1, 0))
    assert (examples.selected_label, examples.mode) == (2, "paint")
