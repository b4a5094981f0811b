"""The controls that Segment and Classify share: the classes, and the list of training images."""

from collections.abc import Callable, Iterable, Mapping
from math import isnan
from typing import Any

from napari.layers import Image, Labels, Layer
from psygnal import Signal
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QApplication, QColorDialog, QHeaderView, QTableWidget, QTableWidgetItem

from ...io.tables import escape_formula
from ...layers.annotation import (
    AnnotatedLayers,
    AnnotationSet,
    create_class_colormap,
    read_annotations,
    write_annotations,
)
from ...layers.layer_view import LayerView, Planes
from ...layers.model_inputs import check_views_compatible
from ..job_runner import UpdateGenerator
from . import basic_controls
from .layer_controls import AnnotationChoice, LayerChoice
from .result_views import enable_sorting

_ANNOTATION_FILES = "Annotations with their images (*.npz)"
_ROW_HEIGHT = 22
_MAX_VISIBLE_ROWS = 5
_SWATCH_SIZE = 14
_LABEL_COLUMN, _NAME_COLUMN, _COLOUR_COLUMN = range(3)


class _CompactTable(QTableWidget):
    """A table that is as tall as its first few rows. One column takes the spare width.

    It can be sorted, so `get_source_row` converts a displayed row to its index in `set_rows`.
    """

    def __init__(self, headings: list[str], stretched_column: int, tooltip: str) -> None:
        super().__init__(0, len(headings))
        self.setHorizontalHeaderLabels(headings)
        self.setToolTip(f"{tooltip}\nRight-click to copy.")
        self.setWordWrap(False)
        self.setSelectionMode(QTableWidget.SelectionMode.NoSelection)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setFixedHeight(_ROW_HEIGHT + 2)
        header.setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        header.setSectionResizeMode(stretched_column, QHeaderView.ResizeMode.Stretch)
        enable_sorting(self)
        header.setSortIndicatorClearable(False)  # Qt keeps no original order of items.
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        self.addAction("Copy the table").triggered.connect(self.copy_table)

    def set_rows(self, rows: list[list[QTableWidgetItem]]) -> None:
        with QSignalBlocker(self):
            self.setSortingEnabled(False)  # Otherwise a row moves while it is filled.
            self.setRowCount(len(rows))
            for row_index, items in enumerate(rows):
                items[0].setData(Qt.ItemDataRole.UserRole, row_index)
                for column, item in enumerate(items):
                    self.setItem(row_index, column, item)
            self.setSortingEnabled(True)
        self.setFixedHeight(_ROW_HEIGHT * (min(len(rows), _MAX_VISIBLE_ROWS) + 1) + 6)

    def get_source_row(self, row: int) -> int:
        return int(self.item(row, 0).data(Qt.ItemDataRole.UserRole))

    def copy_table(self) -> None:
        """Copy the text of all cells, separated by tabs. A colour is copied as "#rrggbb"."""
        columns = range(self.columnCount())
        rows = [[self.horizontalHeaderItem(column) for column in columns]]
        rows += [[self.item(row, column) for column in columns] for row in range(self.rowCount())]
        lines = ("\t".join(escape_formula(x.text() or x.toolTip()) for x in row) for row in rows)
        QApplication.clipboard().setText("\n".join(lines) + "\n")


def _create_item(value: str | int, *flags: Qt.ItemFlag) -> QTableWidgetItem:
    item = QTableWidgetItem()
    item.setData(Qt.ItemDataRole.DisplayRole, value)
    item.setFlags(Qt.ItemFlag.ItemIsEnabled)
    for flag in flags:
        item.setFlags(item.flags() | flag)
    return item


class ClassTable(_CompactTable):
    """The name and the colour of each label. Its last row is always an unused label."""

    edited = Signal()
    label_clicked = Signal(int)

    def __init__(self) -> None:
        super().__init__(
            ["Label", "Class name", "Colour"],
            _NAME_COLUMN,
            "Click a row to paint with its label. Double-click a name to edit it, and click a "
            "colour to change it. A label must mean the same class on every image.",
        )
        self.names: dict[int, str] = {}
        self.colours: dict[int, str] = {}  # Only those that differ from napari's default.
        self._used_labels = {1, 2}
        self._labels: list[int] = []
        self.itemChanged.connect(self._on_name_changed)
        self.cellClicked.connect(self._on_clicked)
        self._update_rows()

    def set_classes(self, names: Mapping[int, str], colours: Mapping[int, str]) -> None:
        """Replace all names and colours."""
        self.names, self.colours = dict(names), dict(colours)
        self._update_rows()
        self.edited.emit()

    def set_used_labels(self, labels: Iterable[int]) -> None:
        """List `labels` even if they have no name or colour."""
        if (used_labels := {1, 2, *labels}) != self._used_labels:
            self._used_labels = used_labels
            self._update_rows()

    def _update_rows(self) -> None:
        labels = sorted({*self._used_labels, *self.names, *self.colours})
        self._labels = [*labels, labels[-1] + 1]
        colormap = create_class_colormap(self.colours)
        rows = []
        for label in self._labels:
            swatch = QPixmap(2 * _SWATCH_SIZE, _SWATCH_SIZE)
            swatch.fill(colour := QColor.fromRgbF(*colormap.map(label)[:3]))
            colour_item = _create_item("")
            colour_item.setToolTip(colour.name())
            colour_item.setIcon(QIcon(swatch))
            name_item = _create_item(self.names.get(label, ""), Qt.ItemFlag.ItemIsEditable)
            rows.append([_create_item(int(label)), name_item, colour_item])
        self.set_rows(rows)

    def _on_name_changed(self, item: QTableWidgetItem) -> None:
        names = self.names | {self._labels[self.get_source_row(item.row())]: item.text().strip()}
        self.set_classes({label: name for label, name in names.items() if name}, self.colours)

    def _on_clicked(self, row: int, column: int) -> None:
        label = self._labels[self.get_source_row(row)]
        self.label_clicked.emit(label)
        if column == _COLOUR_COLUMN:
            current = QColor.fromRgbF(*create_class_colormap(self.colours).map(label)[:3])
            if (colour := QColorDialog.getColor(current, self)).isValid():
                self.set_classes(self.names, self.colours | {label: colour.name()})


class TrainingControls:
    """The classes, the annotated images with their held-out scores, and any loaded model.

    An image is listed once `annotations` is bound to it, until one of its layers is removed.
    `noun` is what the widget calls its annotations, and `score_name` the held-out score.
    """

    def __init__(
        self,
        host: Any,
        annotations: AnnotationChoice,
        noun: str,
        score_name: str,
        objects: LayerChoice | None = None,
    ) -> None:
        self._host = host
        self._layers = host.viewer.layers
        self._annotations = annotations
        self._channels = annotations.channels
        self._objects = objects
        self._noun = noun
        self._runner = host.create_runner(host.show_error)
        self.images: list[AnnotatedLayers] = []
        self._excluded: list[Labels] = []  # The annotations of the unticked images.
        self._scores: dict[str, float] = {}  # By the name of an image's first channel.
        self._base_model: Any = None
        self._uses_base_model = False
        self._review_layers: list[Layer] = []  # Those that the latest review opened.
        self._seen_ids = {layer.unique_id for layer in self._layers}
        self.classes = ClassTable()
        self.classes.edited.connect(self._apply_colours)
        self.classes.label_clicked.connect(self._select_label)
        self.table = _CompactTable(
            ["Learn from", f"Held-out {score_name}"],
            0,
            f"The ticked rows are used for training. An image's score, from 0 to 1, is that of a "
            f"model trained without it, on its {noun}: if it is low, annotate more images like "
            f"it. Click an image to show it.",
        )
        self.table.itemChanged.connect(self._on_ticked)
        self.table.cellClicked.connect(self._on_clicked)
        self.save_button = basic_controls.create_button(
            f"Save {noun}",
            f"Save the {noun} of the listed images, with copies of the images and the classes.",
            self._save_annotations,
            reason=f"Paint some {noun} first.",
        )
        self.open_button = basic_controls.create_button(
            f"Open {noun}", f"Open saved {noun} with their images.", self._open_annotations
        )
        annotations.bound.connect(self._record_selection)
        self._channels.changed.connect(self._update_selection, max_args=0)
        if objects is not None:
            objects.native.activated.connect(self._update_selection)
        self.update_list()

    @property
    def base_model(self) -> Any:
        """The loaded model that training continues, or None."""
        return self._base_model if self._uses_base_model else None

    def set_base_model(self, model: Any) -> None:
        """Continue from a loaded `model`, instead of the images that are listed so far."""
        self._base_model = model if model.can_partial_fit_ else None
        self._uses_base_model = model.can_partial_fit_
        self._scores = {}
        if model.can_partial_fit_:
            self._excluded = [image.annotations for image in self.images]
            advice = f"To correct it, paint {self._noun} on its mistakes and train."
        else:
            advice = "It is from an earlier release and cannot be corrected: training replaces it."
        self._host.show_status(f"Loaded the model. {advice}")
        self.update_list()

    def get_other_images(self, planes: Planes) -> list[AnnotatedLayers]:
        """Return the ticked images, besides the selected one, that have its channels and axes."""
        planes = "volume" if planes == "volume" else "all"
        view = LayerView(self._channels.get_channel_layers(), planes, colour=True)

        def is_compatible(image: AnnotatedLayers) -> bool:
            try:
                check_views_compatible(view, LayerView(image.channels, planes, colour=True))
            except ValueError:
                return False
            return True

        return [
            image
            for image in self.images
            if not self._is_selected(image)
            and image.annotations not in self._excluded
            and is_compatible(image)
        ]

    def show_scores(self, scores: Mapping[str, float]) -> None:
        """Show the held-out score of each image, by the name of one of its channels."""
        self._scores = dict(scores)
        self.update_list()

    def update_list(self) -> None:
        """Drop the images whose layers were removed, and show the others."""
        self.images = [
            image._replace(objects=image.objects if image.objects in self._layers else None)
            for image in self.images
            if all(layer in self._layers for layer in (*image.channels, image.annotations))
        ]
        self._excluded = [layer for layer in self._excluded if layer in self._layers]
        self._review_layers = [layer for layer in self._review_layers if layer in self._layers]
        self._select_opened_image()
        rows = []
        for image in self.images:
            names = [layer.name for layer in image.channels]
            score = next((self._scores[name] for name in names if name in self._scores), None)
            rows.append(_create_row(names[0], image.annotations not in self._excluded, score))
        if self._base_model is not None:
            rows.append(_create_row("The loaded model", self._uses_base_model, None))
        self.table.set_rows(rows)
        self.table.setHidden(not rows)
        self.save_button.enabled = bool(self.images)

    def _select_opened_image(self) -> None:
        """Move on from an annotated image to a newly opened file, which now covers it."""
        new_layers = [layer for layer in self._layers if layer.unique_id not in self._seen_ids]
        self._seen_ids = {layer.unique_id for layer in self._layers}
        opened = [layer for layer in new_layers if isinstance(layer, Image) and layer.source.path]
        if opened and any(map(self._is_selected, self.images)):
            self._channels.image.value = opened[0]

    def select_image(self, channels: list[Layer], objects: Labels | None = None) -> None:
        """Select an image with its listed annotations, and hide all layers of other images."""
        listed = next((x for x in self.images if set(x.channels) == set(channels)), None)
        self._host.reset_choices()
        with self._channels.changed.blocked():
            self._channels.image.value = channels[0]
            self._channels.value = channels[1:]
        self._channels.reset_choices()
        related = list(channels)
        if listed is not None:
            self._annotations.value = listed.annotations
            self._layers.selection.active = listed.annotations
            related.append(listed.annotations)
            objects = objects or listed.objects
        if self._objects is not None:
            self._objects.value = objects
        ids = {str(layer.unique_id) for layer in channels}
        results = [layer for layer in self._layers if layer.metadata.get("source_id") in ids]
        related += results or [objects]
        for layer in self._layers:
            if isinstance(layer, Image | Labels) and layer.visible != (layer in related):
                layer.visible = layer in related

    def open_for_review(
        self, channels: list[Layer], others: list[Layer], add_annotations: Callable[[], None]
    ) -> UpdateGenerator:
        """Show an image of a directory, and activate its annotations.

        `others` are its objects, if the widget takes any. The previous image of the review is
        closed, unless it was painted on.
        """
        previous_layers = self._review_layers
        self._review_layers = [x for x in (*channels, *others) if x not in self._layers]
        for layer in list(self._review_layers):
            self._layers.append(layer)
        if previous_layers and previous_layers[0] not in channels:
            self._close_unless_painted(previous_layers)
        elif previous_layers:
            self._review_layers += previous_layers
        yield
        self.select_image(channels, next(iter(others), None))
        if not any(map(self._is_selected, self.images)):
            add_annotations()
        self._annotations.value.mode = "paint"
        self._host.viewer.reset_view()

    def _close_unless_painted(self, opened_layers: list[Layer]) -> None:
        ids = {str(layer.unique_id) for layer in opened_layers}
        results = [layer for layer in self._layers if layer.metadata.get("source_id") in ids]
        annotations = [x.annotations for x in self.images if x.channels[0] in opened_layers]
        # A compressed layer is too large to scan on the GUI thread, and counts as painted.
        is_painted = any(not hasattr(x.data, "any") or x.data.any() for x in annotations)
        if not (is_painted or any(layer.metadata.get("edited") for layer in results)):
            for layer in dict.fromkeys([*results, *annotations, *opened_layers]):
                self._layers.remove(layer)

    def _is_selected(self, image: AnnotatedLayers) -> bool:
        return (
            self._channels.image.value in image.channels
            or image.annotations is self._annotations.value
        )

    def _record_selection(self) -> None:
        """List and tick the selected image, in place of any entry that has one of its layers."""
        annotations = self._annotations.value
        objects = None if self._objects is None else self._objects.value
        selected = AnnotatedLayers(self._channels.get_channel_layers(), annotations, objects)
        index = next((k for k, x in enumerate(self.images) if self._is_selected(x)), None)
        self.images = [image for image in self.images if not self._is_selected(image)]
        self.images.insert(len(self.images) if index is None else index, selected)
        self._excluded = [layer for layer in self._excluded if layer is not annotations]
        self._apply_colours()
        self.update_list()

    def _update_selection(self) -> None:
        """Record new channels or objects of the selected image, if it is listed."""
        image, annotations = self._channels.image.value, self._annotations.value
        if any(image in x.channels and x.annotations is annotations for x in self.images):
            self._record_selection()

    def _apply_colours(self) -> None:
        if self.classes.colours:
            for image in self.images:
                image.annotations.colormap = create_class_colormap(self.classes.colours)

    def _select_label(self, label: int) -> None:
        if (layer := self._annotations.value) is not None:
            self._layers.selection.active = layer
            layer.selected_label = label
            layer.mode = "paint"

    def _on_ticked(self, item: QTableWidgetItem) -> None:
        is_ticked = item.checkState() == Qt.CheckState.Checked
        row = self.table.get_source_row(item.row())
        if row == len(self.images):
            self._uses_base_model = is_ticked
            return
        annotations = self.images[row].annotations
        self._excluded = [layer for layer in self._excluded if layer is not annotations]
        if not is_ticked:
            self._excluded.append(annotations)

    def _on_clicked(self, row: int, _column: int) -> None:
        row = self.table.get_source_row(row)
        # A click that unticks an image must not select it, which would train on it.
        if row < len(self.images) and self.images[row].annotations not in self._excluded:
            self.select_image(self.images[row].channels)

    def _save_annotations(self) -> None:
        name = f"{self._noun}.npz"
        if path := basic_controls.prompt_save_path(self.table, name, _ANNOTATION_FILES):
            classes = {"class_names": self.classes.names, "class_colours": self.classes.colours}
            self._runner.start(
                lambda: write_annotations.job(
                    path, self.images, overwrite=path.exists(), **classes
                ),
                lambda _: self._host.show_status(f"Saved {path.name}."),
            )

    def _open_annotations(self) -> None:
        if path := basic_controls.prompt_open_path(self.table, _ANNOTATION_FILES):
            self._runner.start(lambda: read_annotations.job(path), self._add_annotations)

    def _add_annotations(self, contents: AnnotationSet) -> UpdateGenerator:
        for image in contents.images:
            self._annotations.bind_layer(image.annotations, image.channels)
            for layer in (*image.channels, image.objects, image.annotations):
                if layer is not None and layer not in self._layers:
                    self._layers.append(layer)
                    yield
            self.images.append(image)
        self.classes.set_classes(
            self.classes.names | contents.class_names, self.classes.colours | contents.class_colours
        )
        self.select_image(contents.images[-1].channels)
        self._host.show_status(f"Opened {len(contents.images)} image(s) with their {self._noun}.")


def _create_row(name: str, is_ticked: bool, score: float | None) -> list[QTableWidgetItem]:
    item = _create_item(name, Qt.ItemFlag.ItemIsUserCheckable)
    item.setCheckState(Qt.CheckState.Checked if is_ticked else Qt.CheckState.Unchecked)
    return [item, _create_item("" if score is None or isnan(score) else f"{score:.2f}")]
