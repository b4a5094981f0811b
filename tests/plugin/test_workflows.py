"""Workflows through several widgets, from the opened file to the exported result."""

import shlex

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from qtpy.QtWidgets import QApplication
from scipy import ndimage
from widget_inputs import SEGMENT

import napari_binatex as bt
from examples import classify_cells, conditional_realisations, repair_micrograph
from napari_binatex.cli import main


def make_three_phases(shape):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 3)
    return np.digitize(field, np.quantile(field, [0.3, 0.7])).astype(np.uint8) + 1


def write_tiff(path, pixels, **metadata):
    """Write a TIFF with pixels of half a micrometre."""
    tifffile.imwrite(
        path, pixels, imagej=True, resolution=(2, 2), metadata={"unit": "um", **metadata}
    )
    return path


def make_stained_section(seed):
    """Return 16 nuclei in colour. Those in the two left columns are smooth, the rest speckled."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:128, :128]
    is_nucleus = np.hypot(rows % 32 - 16, columns % 32 - 16) < 11
    noise = rng.normal(size=is_nucleus.shape) * np.where(is_nucleus & (columns > 64), 18, 4)
    colours = np.where(is_nucleus[..., None], (90, 60, 140), (230, 180, 200))
    return (colours + noise[..., None]).clip(0, 255).astype(np.uint8)


def test_classify_cells_example_runs_in_widgets(user, tmp_path):
    image, labels = classify_cells.simulate_time_series(0)
    first, second = user.viewer.add_image(image, channel_axis=1, scale=(5, 0.3, 0.3))
    cells = user.viewer.add_labels(labels, scale=first.scale)
    measure = user.open("Measure texture")
    measure.image.value, measure.channels.value, measure.planes.value = first, [second], "all"
    user.click(measure)
    expected = bt.measure(image, labels, channel_axis=1, spacing=(0.3, 0.3))
    np.testing.assert_allclose(measure.table.table, expected)

    classify = user.open("Classify texture")
    classify.image.value, classify.channels.value = second, [first]
    annotations = user.click(classify, "paint_button")
    for label in range(1, 6):
        annotations.paint((1, 20, 40 * label - 20), 2 - label % 2)
    classify.training.classes.set_classes({1: "smooth", 2: "speckled"}, {})
    classify.planes.value = "all"
    classes = user.click(classify)
    assert not cells.visible
    assert (classes.data == 2 - labels % 2)[labels > 0].mean() > 0.95

    user.click(classify, "save_button", tmp_path / "cells.binatex")
    classify_cells.write_wells(tmp_path / "wells")
    table = bt.classify_folder(bt.load_model(tmp_path / "cells.binatex"), tmp_path / "wells")
    assert len(table) == 150
    assert ((table["class"] == "smooth") == (table["label"] % 2 == 1)).mean() > 0.95


def test_repair_micrograph_example_runs_in_widgets(user, tmp_path):
    grey, scratch = repair_micrograph.make_scratched_micrograph()
    Image.fromarray(grey).save(tmp_path / "micrograph.png")
    user.viewer.open(tmp_path / "micrograph.png")
    inpaint = user.open("Inpaint")
    inpaint.foreground.switch.value = True
    mask = user.click(inpaint, "mask_button")
    mask.data_setitem(np.nonzero(scratch), 1)
    user.wait(inpaint)
    repaired = user.click(inpaint)
    assert inpaint.foreground.threshold.value == repaired.metadata["threshold"]
    user.click(inpaint, "check_button")
    filled, surroundings = user.open("Compare textures").comparison.summary["share"]
    assert filled == pytest.approx(repaired.data[scratch].mean())
    assert surroundings == pytest.approx(repaired.data[~scratch].mean())
    assert filled == pytest.approx(surroundings, abs=0.1)

    user.click(inpaint, "save_button", tmp_path / "repaired.tif")
    assert Image.open(tmp_path / "repaired.tif").mode == "1"
    np.testing.assert_array_equal(Image.open(tmp_path / "repaired.tif"), repaired.data > 0)


def test_conditional_realisations_example_runs_in_widgets(user, tmp_path):
    conditional_realisations.write_training_image(tmp_path / "training.gslib")
    user.viewer.open(tmp_path / "training.gslib", plugin=None)
    widget = user.open("Synthesize")
    known = user.click(widget, "known_button")
    for cell, sand in conditional_realisations.WELLS.items():
        known.paint(cell, 1 if sand else 2)
    widget.realisations.value = 10
    user.click(widget)
    user.click(widget, "save_button", tmp_path / "made.gslib")
    grid, result = bt.read_grid(tmp_path / "made.gslib"), bt.read_binary(tmp_path / "made.gslib")
    assert (grid.origin[:2], grid.cell_size[:2]) == ((5000, 2000), (25, 25))
    assert len(np.unique(result, axis=0)) == 10
    for cell, sand in conditional_realisations.WELLS.items():
        assert (result[:, *cell] == sand).all()


@pytest.mark.viewer_model
@pytest.mark.parametrize("opens_segment_first", [False, True])
def test_scan_is_inpainted_segmented_and_measured(user, tmp_path, opens_segment_first):
    phases = make_three_phases((24, 48, 48))
    scan = np.random.default_rng(1).normal(10_000.0 * phases, 2000).astype(np.uint16)
    defect = np.s_[10:14, 20:26, 20:26]
    scan[defect] = 65_535
    path = write_tiff(tmp_path / "scan.tif", scan, spacing=0.5, axes="ZYX")
    user.viewer.layers.extend(bt.layers.read(path))
    if opens_segment_first:
        user.open(SEGMENT)

    inpaint = user.open("Inpaint")
    user.click(inpaint, "mask_button").data[defect] = 1
    repaired = user.click(inpaint)
    user.click(inpaint, "check_button")

    segment = user.open(SEGMENT)
    assert segment.image.value is repaired
    assert segment.strokes.value is None  # The hole is not suggested as strokes.
    assert not segment.channels.choices  # The original scan is not a channel.
    user.click(segment, "paint_button").data[4, ::6] = phases[4, ::6]
    segments = user.click(segment)
    assert (segments.data == phases).mean() > 0.9

    microstructure = user.open("Measure microstructure")
    if opens_segment_first:
        microstructure.image.value = segments
        user.click(microstructure)
    else:
        user.click(segment, "phases_button")
        user.wait(microstructure)
    user.paths.append(tmp_path / "phases.csv")
    microstructure.export_actions["phases"].native.click()
    user.wait(microstructure)
    saved = pd.read_csv(tmp_path / "phases.csv")
    expected = pd.DataFrame(bt.describe(phases, spacing=(0.5, 0.5, 0.5)))
    assert set(saved["unit"]) == {"micrometer"}
    assert saved["volume"].tolist() == pytest.approx(expected["share"] * phases.size / 8, rel=0.1)
    assert saved["surface"].tolist() == pytest.approx(expected["surface"].tolist(), rel=0.15)
    assert saved["spans_x"].tolist() == expected["spans_2"].tolist()


def test_volumes_are_synthesised_from_section_and_compared(user, tmp_path):
    section = (make_three_phases((192, 192))[::2, ::2] == 1).astype(np.uint8)
    grey = np.random.default_rng(1).normal(100.0 + 80 * section, 15).astype(np.float32)
    (image,) = user.viewer.open(write_tiff(tmp_path / "section.tif", grey))
    strokes = user.viewer.add_labels(np.zeros_like(section))
    strokes.data[::6] = section[::6] + 1
    segments = user.viewer.add_layer(bt.layers.segment(image, strokes))
    compare = user.open("Compare textures")
    synthesize = user.open("Synthesize")
    assert not synthesize.pixel_size_button.native.isHidden()
    user.click(synthesize, "pixel_size_button")
    assert all(widget.pixel_size_button.native.isHidden() for widget in (synthesize, compare))
    assert [layer.scale.tolist() for layer in user.viewer.layers] == [[0.5, 0.5]] * 3
    synthesize.image.value = segments
    synthesize.depth.value = synthesize.rows.value = synthesize.columns.value = 24
    synthesize.realisations.value = 5
    user.click(synthesize)
    user.click(synthesize, "save_button", tmp_path / "five.tif")
    (saved,) = bt.layers.read(tmp_path / "five.tif")
    assert saved.data.shape == (5, 24, 24, 24)
    assert saved.scale[1:].tolist() == [0.5] * 3

    user.click(compare)
    assert compare.verdict.value.startswith("All 5 textures are like “section segments”")
    first, second = user.docks.values()
    assert first.parent().tabifiedDockWidgets(first) == [second]  # Each has the full height.


@pytest.mark.viewer_model
def test_nuclei_are_split_and_classified_in_layer_and_directory(user, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slides = tmp_path / "slides"
    slides.mkdir()
    for seed, name in enumerate("ab"):
        write_tiff(slides / f"{name}.tif", make_stained_section(seed))
    user.viewer.layers.extend(bt.layers.read(slides / "a.tif"))

    segment = user.open(SEGMENT)
    strokes = user.click(segment, "paint_button")
    strokes.data[30:34] = strokes.data[14:18, 28:36] = 1
    strokes.data[14:18, 7:26] = strokes.data[14:18, 103:122] = 2
    segments = user.click(segment)
    segment.min_size.value = 20
    objects = user.click(segment, "split_button")
    assert objects.metadata["count"] == 16
    assert not segments.visible  # It would blend with the objects and their classes.

    user.click(segment, "classify_button")
    classify = user.open("Classify texture")
    assert (classify.painted.value, classify.objects.value) == (None, objects)
    assert "examples layer" in user.get_disabled_reason(classify)
    annotations = user.click(classify, "paint_button")
    for row in (16, 48, 80):
        annotations.paint((row, 16), 1)
        annotations.paint((row, 112), 2)
    classify.training.classes.set_classes({1: "smooth", 2: "speckled"}, {})
    user.click(classify)

    for widget in (segment, classify):
        user.paths.append(tmp_path)
        widget.code_exporter.command_button.native.click()
        user.wait(widget)
        line = QApplication.clipboard().text().replace("FOLDER", "slides")
        assert main.main(shlex.split(line)[1:]) == 0
    table = pd.read_csv("classes.csv")
    assert table["file"].tolist() == ["a.tif"] * 16 + ["b.tif"] * 16
    saved = tifffile.imread("segmented/objects/a_labels.tif")
    np.testing.assert_array_equal(saved, objects.data)
    on_the_left = np.unique(tifffile.imread("segmented/objects/b_labels.tif")[:, :64])
    second = table[16:]
    assert ((second["class"] == "smooth") == second["label"].isin(on_the_left)).mean() > 0.85

    for widget in (segment, classify):  # The buttons do the same.
        user.click(widget, "batch_button", slides)
        widget.batch_launcher.dialog.start_button.native.click()
        user.wait(widget)
    pd.testing.assert_frame_equal(pd.read_csv(slides / "classes.csv"), table)


@pytest.mark.viewer_model
def test_directory_is_reviewed_corrected_and_segmented_again(user, tmp_path):
    images = {"a": make_stained_section(0), "b": make_stained_section(1)}
    images["c"] = np.ascontiguousarray(255 - images["b"][..., [1, 2, 0]])  # Another stain.
    for name, image in images.items():
        write_tiff(tmp_path / f"{name}.tif", image)
    user.viewer.open(tmp_path / "a.tif")
    widget = user.open(SEGMENT)
    widget.training.classes.set_classes({2: "nucleus"}, {})

    def paint_strokes(strokes):
        strokes.data[30:34] = strokes.data[14:18, 28:36] = 1
        strokes.data[14:18, 7:26] = strokes.data[14:18, 103:122] = 2
        strokes.paint((64, 64), 1)
        user.wait(widget)

    def review_file(name):
        table = widget.review.table
        table.clicked.emit(table.model().index(table.table["file"].tolist().index(name), 0))
        user.wait(widget)

    paint_strokes(user.click(widget, "paint_button"))
    user.click(widget)
    widget.min_size.value = 20
    user.click(widget, "split_button")
    user.click(widget, "batch_button", tmp_path)
    widget.batch_launcher.dialog.start_button.native.click()
    user.wait(widget)
    assert widget.review.table.table.iloc[0][["file", "unfamiliar"]].tolist() == ["c.tif", "yes"]
    assert "1 unfamiliar" in widget.status.value

    layer_count = len(user.viewer.layers)
    review_file("a.tif")
    assert widget.image.value is user.viewer.layers[0]  # It was open already.
    review_file("b.tif")
    review_file("c.tif")
    assert not any(layer.name.startswith("b") for layer in user.viewer.layers)
    image, strokes, segments = user.viewer.layers[-3:]
    assert [layer for layer in user.viewer.layers if layer.visible] == [image, strokes, segments]
    assert len(user.viewer.layers) == layer_count + 3
    np.testing.assert_array_equal(image.data, images["c"])
    saved = tifffile.imread(tmp_path / "segmented" / "c_segmented.tif")
    np.testing.assert_array_equal(segments.data, saved)
    assert (image.scale.tolist(), strokes.mode) == ([0.5, 0.5], "paint")

    strokes.brush_size = 3
    paint_strokes(strokes)
    assert "Learnt from 2 images" in widget.status.value
    widget.review.rerun_button.native.click()
    user.wait(widget)
    table = pd.read_csv(tmp_path / "segmented" / "areas.csv").query("`class` == 'nucleus'")
    assert table["objects"].tolist() == [16] * 3
    assert not table["unfamiliar"].any()
    assert "Skipped" not in widget.status.value  # The first run's label files are not inputs.
    assert not user.errors
    (opened,) = user.viewer.open(tmp_path / "b.tif")
    assert (widget.image.value, widget.strokes.value) == (opened, None)
