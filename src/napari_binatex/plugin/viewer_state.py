"""Reads and changes the viewer's state: its camera, its docks, and the widgets' output layers."""

import gc
import weakref
from collections.abc import Callable, Generator, Iterable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Image, Labels, Layer, Points
from napari.qt import QtViewer
from qtpy.QtCore import QObject, QTimer
from qtpy.QtWidgets import QApplication, QDockWidget, QMainWindow, QWidget

from ..core.label_index import CENTROID_COLUMNS
from ..layers.output_layers import JOB_KEY, get_plane_columns
from ..layers.transforms import compute_world_matrices, get_slider_index

# Camera vectors as (z, y, x): a view of three faces of a volume from above, with z pointing up.
_VIEW_DIRECTION = (-0.6, -1, -0.6)
_UP_DIRECTION = (1, 0, 0)
# Fraction of the canvas that a result fills.
_CANVAS_FRACTION = 0.85
# Width of the field of view around an object, as a multiple of the object's width.
_OBJECT_VIEW_FACTOR = 4
_MIN_OBJECT_WIDTH = 12  # In pixels, so that a tiny object is shown with some context.
# The blending modes in which an image hides the layers below it.
_OPAQUE_BLENDINGS = ("translucent", "opaque")


def is_stack(*layers: Layer | None) -> bool:
    """Return whether any of `layers` has more than two axes."""
    return any(layer is not None and layer.ndim > 2 for layer in layers)


def find_qt_viewer(viewer: Any) -> QtViewer | None:
    """Return the Qt widget that draws `viewer`, or None for a ViewerModel without a window."""
    for window in QApplication.topLevelWidgets():
        qt_viewer = window.findChild(QtViewer) if isinstance(window, QMainWindow) else None
        if qt_viewer is not None and qt_viewer.viewer is viewer:
            return qt_viewer
    return None


class _ContextGuard(QObject):
    """A child of the canvas, since layers outlive the dock that created them."""

    def __init__(self, canvas: Any, layers: Any) -> None:
        super().__init__(canvas)
        layers.events.removing.connect(self._make_context_current)

    def _make_context_current(self, _event: Any) -> None:
        self.parent().makeCurrent()


def guard_layer_removal(viewer: Any) -> None:
    """Make the canvas's OpenGL context current before each removal of a layer from `viewer`.

    napari deletes a layer's OpenGL programs in whichever context is current. After a widget has
    been drawn or a mask painted, that may be another one, and some drivers (Mesa 22) then crash.
    """
    if (qt_viewer := find_qt_viewer(viewer)) is not None:
        canvas = qt_viewer.canvas.native
        if canvas.findChild(_ContextGuard) is None:
            _ContextGuard(canvas, viewer.layers)


def bring_into_view(viewer: Any, result: Layer, *, is_volume: bool) -> None:
    """Display a volume in 3-D and a plane in 2-D, with the camera and the sliders on `result`."""
    ndisplay = 3 if is_volume else 2
    changes_display = viewer.dims.ndisplay != ndisplay
    viewer.dims.ndisplay = ndisplay
    if changes_display and is_volume:
        viewer.scene.camera.set_view_direction(_VIEW_DIRECTION, _UP_DIRECTION)
    if changes_display or not _is_inspected(viewer, result):
        _fit_camera(viewer, result)
    if is_volume and isinstance(result, Image):
        _render_solid(result)
    # The realisation axis shares a slider with other layers' planes, so it may be out of range.
    if result.ndim > ndisplay and not 0 <= get_slider_index(result, [0])[0] < len(result.data):
        viewer.dims.set_point(viewer.dims.ndim - result.ndim, 0)


def _get_displayed_bounds(viewer: Any, layer: Layer) -> np.ndarray:
    """Return the minimum and maximum world coordinates of `layer` on the displayed axes."""
    corners = product(*((-0.5, length - 0.5) for length in layer.data.shape[: layer.ndim]), [1])
    coordinates = np.array(list(corners)) @ compute_world_matrices(layer)[0][:-1].T
    coordinates = np.pad(coordinates, ((0, 0), (viewer.dims.ndim - layer.ndim, 0)))
    coordinates = coordinates[:, list(viewer.dims.displayed)]
    return np.array([coordinates.min(0), coordinates.max(0)])


def _is_inspected(viewer: Any, result: Layer) -> bool:
    """Return whether the camera points at another layer with the same bounds as `result`.

    The user's zoom and position are then kept, so that successive results can be compared.
    """
    low, high = bounds = _get_displayed_bounds(viewer, result)
    centre = np.array(viewer.scene.camera.center[-len(low) :])
    return bool(np.all((low <= centre) & (centre <= high))) and any(
        np.allclose(_get_displayed_bounds(viewer, layer) - low, bounds - low)
        for layer in viewer.layers
        if layer is not result and isinstance(layer, Image | Labels)
    )


def _fit_camera(viewer: Any, layer: Layer) -> None:
    """Centre and zoom on `layer`. `fit_to_view` fails on one with fewer axes than the viewer."""
    low, high = _get_displayed_bounds(viewer, layer)
    # In 3-D, the diagonal bounds the projected size at any camera angle.
    size = high - low if len(low) == 2 else np.linalg.norm(high - low)
    viewer.scene.camera.center = tuple((low + high) / 2)
    with np.errstate(divide="ignore"):  # The layer may lack one of the displayed axes.
        viewer.scene.camera.zoom = _CANVAS_FRACTION * np.min(np.divide(viewer.canvas.size, size))


def _render_solid(volume: Image) -> None:
    """Replace the default maximum intensity projection, which renders a texture as uniform."""
    has_two_phases = len(volume.metadata.get("phases") or ()) == 2
    if volume.rendering == "mip" and has_two_phases and volume.dtype == "uint8":
        volume.rendering = "iso"
        volume.contrast_limits_range = (0, 255)  # napari normalises the threshold by this range.
        volume.iso_threshold = sum(volume.contrast_limits) / 2
    elif volume.rendering == "mip":
        volume.rendering = "translucent"
    volume.bounding_box.visible = True  # Black phases are invisible against the canvas.
    volume.bounding_box.points = False
    volume.bounding_box.line_color = "grey"


def move_to_top(viewer: Any, hard_data: Layer | None) -> None:
    """Draw a Points or Labels layer of hard data above all others, and keep the selection."""
    layers = viewer.layers
    if not isinstance(hard_data, Points | Labels) or hard_data not in layers:
        return
    active_layer = layers.selection.active
    layers.move(layers.index(hard_data), len(layers))
    layers.selection.active = active_layer
    if isinstance(hard_data, Points) and viewer.dims.ndisplay == 3:
        hard_data.blending = "translucent_no_depth"  # Otherwise a volume hides interior points.


def show_object(
    viewer: Any, image: Layer, table: pd.DataFrame, row_index: int, *, zoom: bool
) -> None:
    """Move the sliders to the object in a row of `table`. With `zoom`, move the camera too."""
    if image not in viewer.layers:
        return
    axes = table.attrs["axes"]
    spacing = np.array(table.attrs["spacing"])
    index = np.zeros(image.ndim)
    index[axes] = table[list(CENTROID_COLUMNS[-len(axes) :])].iloc[row_index] / spacing
    has_planes = bool(get_plane_columns(table))
    if has_planes:
        index[np.delete(np.arange(image.ndim), axes)] = table[get_plane_columns(table)].iloc[
            row_index
        ]

    dims = viewer.dims
    to_world = compute_world_matrices(image)[0][:-1]
    point = np.array(dims.point)
    point[-image.ndim :] = to_world @ [*index.round(), 1]
    indexed_axes = np.arange(image.ndim) if has_planes else np.array(axes)
    viewer_axes = (indexed_axes + dims.ndim - image.ndim).tolist()
    slider_axes = [axis for axis in viewer_axes if axis in dims.not_displayed]
    dims.set_point(slider_axes, point[slider_axes].tolist())
    if zoom:
        size = table["area" if len(axes) == 2 else "volume"].iat[row_index]
        width = max(size ** (1 / len(axes)) / spacing[-1], _MIN_OBJECT_WIDTH)
        world_width = width * np.linalg.norm(to_world[:, axes[-1]])
        camera = viewer.scene.camera
        camera.center = tuple(point[list(dims.displayed)])
        camera.zoom = min(viewer.canvas.size) / (_OBJECT_VIEW_FACTOR * world_width)


class _DockMarker(QTimer):
    """Marks a dock as this plugin's. As a child of the dock's content, it is deleted with it."""

    def tabify_dock(self) -> None:
        dock = _find_ancestor(self, QDockWidget)
        window = _find_ancestor(dock, QMainWindow)
        if window is None or window.tabifiedDockWidgets(dock):
            return
        for marker in window.findChildren(_DockMarker):
            other = _find_ancestor(marker, QDockWidget)
            if other is None or other is dock or other.isFloating() or other.isHidden():
                continue
            if window.dockWidgetArea(other) == window.dockWidgetArea(dock):
                window.tabifyDockWidget(other, dock)
                dock.show()
                dock.raise_()
                return


def _find_ancestor(qt_object: Any, ancestor_type: type) -> Any:
    """Return the nearest ancestor that is an instance of `ancestor_type`, or None."""
    while qt_object is not None and not isinstance(qt_object, ancestor_type):
        qt_object = qt_object.parent()
    return qt_object


def tabify_when_docked(widget: QWidget) -> None:
    """Tabify the dock that will contain `widget` with this plugin's other docks.

    napari would stack them vertically, which leaves no space for their results.
    """
    marker = _DockMarker(widget)
    marker.setSingleShot(True)
    marker.timeout.connect(marker.tabify_dock)
    marker.start(0)


class PaintObserver:
    """Calls a weakly referenced method after each stroke, undo or redo on a Labels layer."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = weakref.WeakMethod(callback)
        self._layer: Any = None
        self._redo_count = 0

    def set_layer(self, layer: Labels | None) -> None:
        if self._layer is not None:
            self._layer.events.paint.disconnect(self._on_paint)
            self._layer.events.set_data.disconnect(self._on_refresh)
        self._layer = layer
        if layer is not None:
            self._redo_count = self._count_redo_steps()
            layer.events.paint.connect(self._on_paint)
            layer.events.set_data.connect(self._on_refresh)

    def _count_redo_steps(self) -> int:
        return len(self._layer._redo_history)  # napari has no public event or state for undo.

    def _on_refresh(self, event: Any) -> None:
        if self._count_redo_steps() != self._redo_count:
            self._on_paint(event)

    def _on_paint(self, _event: Any) -> None:
        self._redo_count = self._count_redo_steps()
        QTimer.singleShot(0, self._run_callback)  # The event precedes the last write of pixels.

    def _run_callback(self) -> None:
        if self._layer is not None and (callback := self._callback()):
            callback()


class OutputLayers:
    """Adds a widget's results to the viewer, and tracks them through weak references."""

    def __init__(self, layers: Any) -> None:
        self._layers = layers
        self._references: list[weakref.ref[Layer]] = []
        self._get_latest: Callable[[], Layer | None] = lambda: None

    def get_layers(self) -> list[Layer]:
        """Return the results that are still in the viewer, oldest first."""
        return [layer for reference in self._references if (layer := reference()) in self._layers]

    def add_layers(
        self, layers: Iterable[Layer], *, replace: bool = False
    ) -> Generator[None, None, list[Layer]]:
        """Add one layer per GUI update, and return the layers that hold the results.

        With `replace`, each overwrites the latest result of the same job, unless that was edited.
        """
        added_layers = []
        for layer in layers:
            yield
            matches = [old for old in self.get_layers() if replace and _is_same_job(old, layer)]
            if matches and _is_replaceable(matches[-1], layer):
                _overwrite_layer(matches[-1], layer)
                added_layers.append(matches[-1])
                continue
            self._layers.append(layer)
            self._references.append(weakref.ref(layer))
            layer.events.name.connect(_mark_edited)
            if isinstance(layer, Labels):
                layer.events.paint.connect(_mark_edited)
            added_layers.append(layer)
        if added_layers:
            self._get_latest = weakref.ref(added_layers[0])
        return added_layers

    def get_current_layer(self) -> Layer | None:
        """Return the active layer if it is a result, or else the latest job's main result."""
        results = self.get_layers()
        for layer in (self._layers.selection.active, self._get_latest()):
            if layer in results:
                return layer
        return results[-1] if results else None

    def hide_interfering_layers(self, result: Layer, *others: Layer, is_in_3d: bool) -> None:
        """Hide `others`, unless `result` is an opaque image in 2-D display, which covers them."""
        is_opaque = isinstance(result, Image) and result.blending.startswith(_OPAQUE_BLENDINGS)
        if is_in_3d or not is_opaque:
            self.hide_layers(result, *others)

    def hide_layers(self, result: Layer, *others: Layer) -> None:
        """Hide `others` until `result` is removed from the viewer."""
        hidden = [weakref.ref(layer) for layer in others if layer.visible and layer is not result]
        layers: Any = weakref.proxy(self._layers)
        get_result = weakref.ref(result)

        def restore_visibility(event: Any) -> None:
            if layers[event.index] is get_result():
                layers.events.removing.disconnect(restore_visibility)
                _set_visible(hidden, True)

        _set_visible(hidden, False)
        layers.events.removing.connect(restore_visibility)


def _overwrite_layer(old: Layer, new: Layer) -> None:
    was_on_disk = "zarr" in old.metadata
    old.data = new.data
    old.metadata = new.metadata
    if was_on_disk:
        gc.collect()  # The temporary directory is deleted with the last reference to its arrays.


def _set_visible(references: list[weakref.ref[Layer]], visible: bool) -> None:
    for reference in references:
        if (layer := reference()) is not None:
            layer.visible = visible


def _mark_edited(event: Any) -> None:
    event.source.metadata["edited"] = True


def _is_same_job(old: Layer, new: Layer) -> bool:
    keys = (JOB_KEY, "source_id", "plane", "axes", "filled_planes")
    return all(old.metadata.get(key) == new.metadata.get(key) for key in keys)


def _is_replaceable(old: Layer, new: Layer) -> bool:
    """Return whether `old` is unedited, and has the type, shape and transform of `new`."""
    points = np.eye(new.ndim + 1)[:, 1:]
    return (
        type(old) is type(new)
        and old.multiscale == new.multiscale
        and old.data.shape == new.data.shape
        and all(np.allclose(old.data_to_world(point), new.data_to_world(point)) for point in points)
        and not old.metadata.get("edited")
    )
