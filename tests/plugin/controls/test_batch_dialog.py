"""The batch dialog, and the export of a run as a command or as Python."""

import shlex
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal
from qtpy.QtWidgets import QApplication

from napari_binatex.batch.measure_task import MeasureTask
from napari_binatex.cli import main
from napari_binatex.core.progress import report_progress

pytestmark = pytest.mark.viewer_model


@pytest.fixture
def texture_pair(photos):
    return np.hstack([photos["brick"][:96, :96], photos["grass"][:96, :96]])


@pytest.fixture
def directory(tmp_path, texture_pair):
    (tmp_path / "my images").mkdir()
    for name, image in (("a", texture_pair), ("b", texture_pair[::-1])):
        tifffile.imwrite(tmp_path / "my images" / f"{name}.tif", image)
    return tmp_path / "my images"


def click_button(user, widget, button, *paths):
    user.paths += paths
    assert button.native.isEnabled()
    button.native.click()
    user.wait(widget)
    assert not user.errors


def copy_export(user, widget, kind, *paths):
    click_button(user, widget, getattr(widget.code_exporter, f"{kind}_button"), *paths)
    return QApplication.clipboard().text()


def run_command(line):
    assert main.main(shlex.split(line)[1:]) == 0
    return line


def add_annotated_layers(user, texture_pair):
    strokes = np.zeros(texture_pair.shape, np.uint8)
    strokes[30:70, 30:70] = 1
    strokes[30:70, 130:170] = 2
    user.viewer.add_image(texture_pair, name='it\'s a "wall"')
    user.viewer.add_labels(strokes)


def test_segment_layer_then_directory_and_export_both(user, texture_pair, directory):
    add_annotated_layers(user, texture_pair)
    widget = user.open("Segment by texture")
    assert not widget.batch_button.enabled
    segments = user.click(widget)
    exec(copy_export(user, widget, "python"), {"viewer": user.viewer})
    assert user.viewer.layers[-1] is not segments
    assert_array_equal(user.viewer.layers[-1].data, segments.data)

    click_button(user, widget, widget.batch_button, directory)
    dialog = widget.batch_launcher.dialog
    assert dialog.table.table["image"].tolist() == ["a.tif", "b.tif"]
    assert not (directory / "segmented").exists()
    click_button(user, widget, dialog.start_button)
    assert "Finished 2 of 2" in dialog.status.value
    result = directory / "segmented" / "a_segmented.tif"
    for repeat, kind in ((run_command, "command"), (exec, "python")):
        result.unlink()
        repeat(copy_export(user, widget, kind))
        assert_array_equal(tifffile.imread(result), widget.model.predict(texture_pair))
    click_button(user, widget, widget.batch_button, directory)
    assert Path(dialog.output.value) == result.parent
    assert "is kept" in dialog.status.value


def assert_exports_repeat_run(user, widget, result, tmp_path):
    exec(copy_export(user, widget, "python"), {"viewer": user.viewer})
    assert user.viewer.layers[-1] is not result
    assert_array_equal(user.viewer.layers[-1].data, result.data)
    line = run_command(copy_export(user, widget, "command", tmp_path))
    tokens = shlex.split(line)
    assert_array_equal(tifffile.imread(tokens[tokens.index("-o") + 1]), result.data)


def test_exported_inpainting_repeats_run(user, texture_pair, tmp_path):
    user.viewer.add_image(texture_pair, name="a/b")
    user.viewer.add_labels(np.pad(np.ones((8, 8), np.uint8), ((44, 44), (40, 144))), name="a/b?")
    widget = user.open("Inpaint")
    widget.seed.value = 7
    assert_exports_repeat_run(user, widget, user.click(widget), tmp_path)


@pytest.mark.parametrize("example", [False, True])
def test_exported_synthesis_repeats_run(user, texture_pair, tmp_path, monkeypatch, example):
    monkeypatch.chdir(tmp_path)
    if example:
        user.viewer.add_labels(texture_pair[:48, 96:144] // 86)
    widget = user.open("Synthesize")
    widget.target.rows.value = widget.target.columns.value = 40
    assert_exports_repeat_run(user, widget, user.click(widget), tmp_path)


def test_run_without_command_option_reports_error(user, gravel):
    user.viewer.add_image(gravel[:48, :48])
    user.viewer.add_labels(np.pad(np.ones((8, 8), np.uint8), 20))
    widget = user.open("Inpaint")
    widget.fill.value = "likely"
    widget.draws.value = 2
    user.click(widget)
    widget.code_exporter.command_button.native.click()
    assert user.errors == [
        "The command has no option for the most likely fill. Copy the Python instead."
    ]


def test_measure_preview_follows_options(user, texture_pair, directory):
    tifffile.imwrite(directory / "a_nuclei.tif", np.kron([[2, 5]], np.ones((96, 96), np.uint8)))
    (directory / "texture.csv").write_text("the user's own")
    widget = user.open("Measure texture")
    widget.cooccurrence_controls.levels.value = 16
    click_button(user, widget, widget.batch_button, directory)
    dialog = widget.batch_launcher.dialog
    assert dialog.table.table["image"].tolist() == ["a.tif", "a_nuclei.tif", "b.tif"]

    dialog.options["label_pattern"].value = "nuclei"
    user.wait(widget)
    assert not dialog.start_button.enabled
    assert "one *" in dialog.status.value
    dialog.options["label_pattern"].value = "*_nuclei.tif"
    dialog.options.pixel_size.value = "0.5 0.5 µm"
    user.wait(widget)
    assert dialog.table.table.fillna("").to_numpy().tolist() == [
        ["b.tif", "", "It needs one label file, but has []."],
        ["a.tif", "a_nuclei.tif", ""],
    ]
    click_button(user, widget, dialog.start_button)
    assert "1 failed" in dialog.status.value
    assert (directory / "texture.csv").read_text() == "the user's own"
    table = pd.read_csv(directory / "texture-2.csv")
    assert table[["label", "levels", "area"]][:2].to_numpy().tolist() == [
        [2, 16, 2304],
        [5, 16, 2304],
    ]


@pytest.mark.parametrize("answer", ["Keep", "Replace"])
def test_foreign_output_is_replaced_only_after_confirmation(user, directory, answer):
    sample_sheet = directory / "samples.csv"
    sample_sheet.write_text("patient\nP-017\n")
    widget = user.open("Measure texture")
    click_button(user, widget, widget.batch_button, directory)
    dialog = widget.batch_launcher.dialog
    dialog.output.value = sample_sheet
    user.wait(widget)
    click_button(user, widget, dialog.start_button)
    assert dialog.confirmation.isVisible()
    assert "samples.csv exists" in dialog.confirmation.text()
    assert dialog.confirmation.defaultButton().text() == "Keep"
    next(button for button in dialog.confirmation.buttons() if button.text() == answer).click()
    user.wait(widget)
    assert pd.read_csv(sample_sheet).columns[0] == ("patient" if answer == "Keep" else "file")
    assert "--overwrite" not in copy_export(user, widget, "command")


def test_cancelled_run_resumes_from_exported_command(user, directory, monkeypatch, capsys):
    def block_at_second_image(task, entry):
        while entry.name == "b.tif":
            report_progress(0.0)
            time.sleep(0.01)
        return compute_rows(task, entry)

    widget = user.open("Measure texture")
    click_button(user, widget, widget.batch_button, directory)
    dialog = widget.batch_launcher.dialog
    compute_rows = MeasureTask.compute_rows
    table = directory / "texture.csv"
    with monkeypatch.context() as patch:
        patch.setattr(MeasureTask, "compute_rows", block_at_second_image)
        dialog.start_button.native.click()
        journal = directory / ".texture.csv.journal"
        user.qtbot.waitUntil(
            lambda: journal.exists() and "a.tif" in journal.read_text(), timeout=60_000
        )
        dialog.close()
        user.wait(widget)
    assert "Cancelled" in dialog.status.value
    run_command(copy_export(user, widget, "command"))
    assert "(1 in an earlier run)" in capsys.readouterr().out
    assert pd.read_csv(table)["file"].tolist() == ["a.tif", "b.tif"]


def test_exported_measurement_repeats_run(user, texture_pair, directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user.viewer.open(directory / "a.tif", plugin="napari")
    widget = user.open("Measure texture")
    widget.haralick_features.value = True
    user.click(widget)
    namespace = {"viewer": user.viewer}
    exec(copy_export(user, widget, "python"), namespace)
    pd.testing.assert_frame_equal(namespace["table"], widget.table.table)
    run_command(copy_export(user, widget, "command"))
    features = widget.table.table.filter(regex="^m[cr]_")
    pd.testing.assert_frame_equal(pd.read_csv("texture.csv")[features.columns][:1], features)


def test_exported_classification_trains_model(user, texture_pair):
    add_annotated_layers(user, texture_pair)
    user.viewer.add_labels(np.kron([[1, 2, 3, 4]], np.ones((96, 48), np.uint8)), name="tiles")
    widget = user.open("Classify texture")
    classes = user.click(widget)
    script = copy_export(user, widget, "python")
    assert "model = bt.layers.train(" in script
    exec(script, {"viewer": user.viewer})
    assert user.viewer.layers[-1] is not classes
    assert_array_equal(user.viewer.layers[-1].data, classes.data)


def test_radiomics_layer_and_directory_and_their_commands_agree(user, directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    mask = np.zeros((96, 192), np.uint8)
    mask[10:30, 10:30] = mask[50:70, 120:140] = 1  # One region of two components.
    for name in "ab":
        tifffile.imwrite(directory / f"{name}_mask.tif", mask)
    user.viewer.open(directory / "a.tif", plugin="napari")
    user.viewer.add_labels(mask)
    widget = user.open("Measure texture")
    widget.feature_set.value = "radiomics"
    for name, box in widget.radiomics_controls.family_boxes.items():
        box.value = name in ("statistics", "histogram")
    widget.radiomics_controls.options["bin_width"].value = "25"
    user.click(widget)
    expected = widget.table.table.filter(regex="^(voxel_count|stat_|ih_|mc_|mr_)").astype(float)

    def assert_first_row_is_expected(path):
        table = pd.read_csv(path)
        assert table["file"].tolist() == ["a.tif", "b.tif"]
        pd.testing.assert_frame_equal(table[list(expected)].head(1).astype(float), expected)
        path.unlink()

    run_command(copy_export(user, widget, "command"))
    assert_first_row_is_expected(directory.parent / "radiomics.csv")
    click_button(user, widget, widget.batch_button, directory)
    assert not widget.batch_launcher.dialog.options["split_masks"].value
    click_button(user, widget, widget.batch_launcher.dialog.start_button)
    assert_first_row_is_expected(directory / "radiomics.csv")
    assert not widget.code_exporter.python_button.enabled
    run_command(copy_export(user, widget, "command"))
    assert_first_row_is_expected(directory / "radiomics.csv")

    widget.feature_set.value = "cooccurrence"
    click_button(user, widget, widget.batch_button, directory)
    assert Path(widget.batch_launcher.dialog.output.value).name == "texture.csv"
