import imageio.v3 as iio
import numpy as np
import pytest
from medical_files import MASK, PATIENT_TEXTS, SPACING, VOLUME, write_nifti, write_series
from napari._app_model import get_app_model
from napari._qt.dialogs.qt_reader_dialog import QtReaderDialog
from napari.layers import Image
from numpy.testing import assert_array_equal
from qtpy.QtCore import QMimeData, QPointF, Qt, QUrl
from qtpy.QtGui import QDropEvent

import napari_binatex as bt
from napari_binatex.plugin.file_actions import ColumnsDialog
from napari_binatex.plugin.viewer_state import find_qt_viewer


def run_menu_command(user, command, path):
    """Use a File menu entry, and answer its dialog with `path`."""
    user.paths.append(path)
    get_app_model().commands.execute_command(f"napari-binatex.{command}").result()


def test_binary_image_round_trip(user, tmp_path, gravel):
    user.viewer.add_labels(gravel * 5)
    user.paths += [tmp_path / "one.png"] * 2
    get_app_model().commands.execute_command("napari-binatex.save_binary").result()
    user.qtbot.waitUntil((tmp_path / "one.png").exists, timeout=30_000)
    get_app_model().commands.execute_command("napari-binatex.open_binary").result()
    user.qtbot.waitUntil(lambda: "one" in user.viewer.layers, timeout=30_000)
    assert_array_equal(user.viewer.layers["one"].data, gravel)


def test_layer_round_trip_preserves_values_and_pixel_size(user, tmp_path, photos):
    layer = user.viewer.add_image(photos["brick"], scale=(0.5, 0.5), units="um")
    run_menu_command(user, "save_layer", tmp_path / "grey.tif")
    user.qtbot.waitUntil((tmp_path / "grey.tif").exists, timeout=30_000)
    run_menu_command(user, "open_image", tmp_path / "grey.tif")
    user.qtbot.waitUntil(lambda: "grey" in user.viewer.layers, timeout=30_000)
    copy = user.viewer.layers["grey"]
    assert_array_equal(copy.data, layer.data)
    assert (copy.scale.tolist(), copy.units) == ([0.5, 0.5], layer.units)


@pytest.mark.parametrize("dropped", [True, False])
def test_unnamed_coordinate_columns_open_dialog(user, tmp_path, dropped):
    path = tmp_path / "wells.gslib"
    path.write_text("Wells\n3\nid\na\nb\n7 1 2\n8 3 4\n")
    if dropped:
        assert user.viewer.open(path, plugin=None) == []
    else:
        run_menu_command(user, "open_points", path)
    window = find_qt_viewer(user.viewer).window()
    user.qtbot.waitUntil(lambda: window.findChild(ColumnsDialog) is not None, timeout=30_000)
    dialog = window.findChild(ColumnsDialog)
    dialog.boxes["x"].value = "a"
    dialog.accept()
    assert "a column of its own" in dialog.message.value
    dialog.boxes["y"].value = "b"
    dialog.accept()
    (points,) = user.viewer.layers
    assert (points.data.tolist(), list(points.features)) == ([[-2, 1], [-4, 3]], ["id"])


@pytest.mark.parametrize("name", ["volume.zarr", "slices"])
def test_directory_opens_as_volume(user, tmp_path, name):
    volume = np.arange(5 * 8 * 9, dtype=np.uint16).reshape(5, 8, 9)
    if name == "slices":
        (tmp_path / name).mkdir()
        for index, plane in enumerate(volume, 8):
            iio.imwrite(tmp_path / name / f"slice_{index}.png", plane)
    else:
        bt.layers.write_zarr(tmp_path / name, Image(volume))
    run_menu_command(user, "open_directory", tmp_path / name)
    user.qtbot.waitUntil(lambda: bool(user.viewer.layers or user.errors), timeout=30_000)
    assert not user.errors
    assert_array_equal(user.viewer.layers[0].data, volume)


def test_medical_files_open_by_drop_and_from_the_menu(user, tmp_path):
    files = write_series(tmp_path / "series", name="{}.dcm")
    layers = user.viewer.layers
    user.viewer.open(tmp_path / "series", plugin="napari-binatex")
    user.viewer.open(sorted(files), stack=True, plugin="napari-binatex")
    user.viewer.open(write_nifti(tmp_path / "ct.nii.gz", axis_codes="RAI"), plugin="napari-binatex")
    run_menu_command(user, "open_directory", tmp_path / "series")
    user.qtbot.waitUntil(lambda: len(layers) == 4, timeout=30_000)
    for layer in layers:
        assert_array_equal(layer.data, VOLUME)
        assert_array_equal([layer.scale, layer.translate], [SPACING, (-30, 20, 10)])
        assert not any(text in repr(layer.metadata) + layer.name for text in PATIENT_TEXTS)
    run_menu_command(user, "open_image", write_nifti(tmp_path / "gtv.nii", MASK))
    user.qtbot.waitUntil(lambda: "gtv" in layers, timeout=30_000)
    assert_array_equal(layers["gtv"].data, MASK)


def test_dropped_directory_offers_this_reader_and_opens_with_its_geometry(
    user, tmp_path, monkeypatch
):
    write_series(tmp_path / "series", name="{}.dcm")
    offered_readers = []

    def choose_reader(dialog):
        buttons = {button.text(): button for button in dialog.reader_btn_group.buttons()}
        offered_readers.extend(buttons)
        buttons["Binatex"].setChecked(True)
        return True

    monkeypatch.setattr(QtReaderDialog, "exec", choose_reader)
    mime_data = QMimeData()
    mime_data.setUrls([QUrl.fromLocalFile(str(tmp_path / "series"))])
    buttons = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
    drop = QDropEvent(QPointF(), Qt.DropAction.CopyAction, mime_data, *buttons)
    find_qt_viewer(user.viewer).dropEvent(drop)
    assert sorted(offered_readers) == ["Binatex", "napari builtins"]
    (layer,) = user.viewer.layers
    assert_array_equal(layer.data, VOLUME)
    assert_array_equal(layer.scale, SPACING)
