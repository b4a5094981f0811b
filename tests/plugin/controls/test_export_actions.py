import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal
from qtpy.QtWidgets import QMessageBox

import napari_binatex as bt
from napari_binatex.io.tables import write_table
from napari_binatex.plugin.controls import export_actions


@pytest.fixture
def widget(user):
    user.viewer.add_image(np.eye(16, dtype=np.uint8))
    widget = user.open("Synthesize")
    widget.source.value = "sliders"
    user.click(widget)
    return widget


@pytest.mark.viewer_model
def test_confirmed_dialog_replaces_existing_file(user, widget, tmp_path):
    path = tmp_path / "result.tif"
    path.write_text("unrelated")
    result = user.click(widget, "save_button", path)
    assert_array_equal(bt.read_binary(path), result.data)


@pytest.mark.viewer_model
def test_file_created_after_dialog_is_not_replaced(user, widget, tmp_path, monkeypatch):
    def create_file_then_write(path, *args, **options):
        path.write_text("unrelated")
        write_table(path, *args, **options)

    monkeypatch.setattr(export_actions, "write_table", create_file_then_write)
    path = tmp_path / "table.csv"
    user.paths.append(path)
    widget.files.save_table("table", pd.DataFrame({"area": [1]}))
    user.wait(widget)
    assert "table.csv" in user.errors.pop()
    assert path.read_text() == "unrelated"


@pytest.mark.viewer_model
@pytest.mark.parametrize("answer", ["Yes", "No"])
def test_zarr_directory_is_replaced_only_after_confirmation(
    user, widget, tmp_path, monkeypatch, answer
):
    path = tmp_path / "result.zarr"
    zarr.open_group(path).create_group("annotations")
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton[answer])
    user.click(widget, "save_button", path)
    assert (path / "annotations").exists() == (answer == "No")
