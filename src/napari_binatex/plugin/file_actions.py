"""File menu commands, for the formats whose suffixes napari's built-in reader and writer claim."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import napari
import pandas as pd
from magicgui.widgets import ComboBox
from napari.layers import Layer
from napari.utils import notifications
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication, QDialog, QDialogButtonBox, QVBoxLayout, QWidget

from ..io.grids.grid_writer import GRID_SUFFIXES
from ..io.images.formats import IMAGE_SUFFIXES, WRITABLE_SUFFIXES
from ..io.images.medical import DICOM_SUFFIXES
from ..layers import layer_io
from ..layers.georeferencing import (
    UnnamedColumnsError,
    create_points_layer_data,
    find_coordinate_column,
)
from ..layers.layer_job import Job
from ..layers.layer_view import unwrap_layer
from .controls.basic_controls import (
    create_combo_box,
    create_form,
    create_label,
    format_file_filter,
    prompt_directory,
    prompt_open_path,
    prompt_save_path,
)
from .job_runner import JobRunner, report_error, show_notification
from .viewer_state import find_qt_viewer

_POINT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".gslib", ".sgems")
_AXES = {
    "x": ("x (east)", "The column that grows to the right."),
    "y": ("y (north)", "The column that grows upwards. Over a vertical section, choose z here."),
    "z": ("z (up)", "The column that runs through a volume's layers. Without one, points are 2-D."),
}
# References that keep the runners of menu commands alive until their jobs end.
_active_runners: set[JobRunner] = set()


class ColumnsDialog(QDialog):
    """Asks for the coordinate columns of a point file. It stays open while they are invalid."""

    def __init__(self, parent: QWidget | None, layers: Any, table: pd.DataFrame, name: str) -> None:
        super().__init__(parent)
        self._layers = layers
        self._table = table
        self._name = name
        self.setWindowTitle("Open points")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(400)
        self.message = create_label(f"Which columns of {name} are the coordinates?")
        self.boxes = {axis: self._create_column_choice(axis) for axis in _AXES}
        button_types = QDialogButtonBox.StandardButton
        buttons = QDialogButtonBox(button_types.Ok | button_types.Cancel)
        buttons.accepted.connect(self.accept)
        buttons.rejected.connect(self.reject)
        self._content = create_form(
            self.message, create_form(*self.boxes.values()), buttons, labels=False
        )
        QVBoxLayout(self).addWidget(self._content.native)

    def _create_column_choice(self, axis: str) -> ComboBox:
        """List each numeric column with its range, which helps to identify it."""
        choices: dict[str, Any] = {"None (2-D points)": None} if axis == "z" else {}
        for name, column in self._table.items():
            values = pd.to_numeric(column, errors="coerce").dropna()
            if len(values):
                choices[f"{name}  ({values.min():.7g} to {values.max():.7g})"] = name
        label, tooltip = _AXES[axis]
        box = create_combo_box(label, choices, tooltip)
        if (
            default := find_coordinate_column(self._table, axis)
        ) is not None and default in box.choices:
            box.value = default
        elif axis == "y" and len(choices) > 1:
            box.value = box.choices[1]
        return box

    def accept(self) -> None:
        columns = {axis: box.value for axis, box in self.boxes.items()}
        try:
            layer_data = create_points_layer_data(self._table, self._name, **columns)
        except ValueError as error:
            self.message.value = str(error)
            return
        self._layers.append(Layer.create(*layer_data))
        super().accept()


def prompt_columns(viewer: Any, table: pd.DataFrame, name: str) -> None:
    """Show a `ColumnsDialog` without blocking. As a child of the viewer, it has its theme."""
    viewer = unwrap_layer(viewer)
    ColumnsDialog(find_qt_viewer(viewer), viewer.layers, table, name).open()


def open_image(viewer: napari.Viewer) -> None:
    path = _prompt_file("Images and grids", (*IMAGE_SUFFIXES, *DICOM_SUFFIXES, *GRID_SUFFIXES))
    _open_path(viewer, path, layer_io.read.job)


def open_directory(viewer: napari.Viewer) -> None:
    title = "Choose an OME-Zarr store, a DICOM series, or a directory of slices"
    _open_path(viewer, prompt_directory(QApplication.activeWindow(), title), layer_io.read.job)


def open_binary(viewer: napari.Viewer) -> None:
    _open_path(viewer, _prompt_file("Binary textures", WRITABLE_SUFFIXES), layer_io.read_binary.job)


def open_points(viewer: napari.Viewer) -> None:
    path = _prompt_file("Points", _POINT_SUFFIXES)
    _open_path(viewer, path, lambda path: Job.combine([layer_io.read_points.job(path)]))


def save_layer(viewer: napari.Viewer) -> None:
    _save_active_layer(viewer, layer_io.write_layer.job)


def save_binary(viewer: napari.Viewer) -> None:
    _save_active_layer(viewer, layer_io.write_binary.job)


def _prompt_file(title: str, suffixes: Iterable[str]) -> Path | None:
    return prompt_open_path(QApplication.activeWindow(), format_file_filter(title, suffixes))


def _open_path(
    viewer: napari.Viewer, path: Path | None, prepare_job: Callable[[Path], Job[Any]]
) -> None:
    """Add the layers that the job reads from `path`, unless the dialog was cancelled."""
    if path is None:
        return

    def handle_error(error: BaseException) -> None:
        if isinstance(error, UnnamedColumnsError):
            prompt_columns(viewer, error.table, path.stem)
        else:
            report_error(error)

    _run_job(partial(prepare_job, path), unwrap_layer(viewer).layers.extend, handle_error)


def _save_active_layer(viewer: napari.Viewer, prepare_job: Callable[..., Job[None]]) -> None:
    layer = viewer.layers.selection.active
    filters = format_file_filter("Images and grids", WRITABLE_SUFFIXES)
    if layer is None:
        report_error(ValueError("Select the one layer to save first."))
    elif path := prompt_save_path(QApplication.activeWindow(), f"{layer.name}.tif", filters):
        _run_job(
            partial(prepare_job, path, layer, overwrite=path.exists()),
            lambda _: show_notification(notifications.show_info, f"Saved {path.name}."),
            report_error,
        )


def _run_job(
    prepare_job: Callable[[], Job[Any]],
    on_result: Callable[[Any], None],
    on_error: Callable[[BaseException], Any],
) -> None:
    runner = JobRunner(None)
    _active_runners.add(runner)
    runner.failed.connect(on_error)
    runner.ended.connect(lambda: _active_runners.discard(runner))
    runner.start(prepare_job, on_result)
