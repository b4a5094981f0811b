"""Controls that select layers, and track the viewer's layer list."""

from typing import Any

from magicgui.widgets import ComboBox, Select
from napari.layers import Image, Labels, Layer
from psygnal import Signal
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QComboBox, QListWidget

from ...layers.annotation import rank_annotation_layer
from ...layers.output_layers import JOB_KEY
from .basic_controls import limit_width

# Key in `layer.metadata`: the purpose for which a widget added a layer, as "hole" or "strokes".
PURPOSE_KEY = "painted_as"
# Key in `layer.metadata`: the IDs of the images that a Labels layer annotates.
_IMAGE_IDS_KEY = "painted_on"
_LIST_ROW_HEIGHT = 20
_LIST_FRAME_HEIGHT = 8
# In napari's dark theme, an empty box has the colour of the list.
_CHECK_BOX_STYLE = "QListView::indicator:unchecked {border: 1px solid gray; border-radius: 2px}"


class LayerChoice(ComboBox):
    """A combo box of layers that keeps its selection when layers are added, removed or renamed.

    With `placeholder`, the text for no layer, the default is None. Otherwise it is an input layer
    of the first of `layer_types`: the active one, or else the topmost. An inpainted image replaces
    its original. Layers that a widget added for another `purpose` are never suggested.
    """

    def __init__(
        self,
        viewer: Any,
        label: str,
        tooltip: str,
        layer_types: tuple[type[Layer], ...] = (Image, Labels),
        placeholder: str | None = None,
        purpose: str | None = None,
    ) -> None:
        self._purpose = purpose
        self._layers = viewer.layers
        self._layer_types = layer_types
        self._placeholder = placeholder
        # Whether the selection is the user's, as opposed to a default or a suggestion.
        self._is_pinned = False
        super().__init__(label=label, tooltip=tooltip, choices=self._list_choices)
        self._select_or_default(None)
        self._is_pinned = False
        combo_box: QComboBox = self.native
        limit_width(combo_box)
        combo_box.activated.connect(self._on_activated)
        combo_box.currentIndexChanged.connect(self._on_index_changed)

    @property
    def value(self) -> Any:
        return super().value

    @value.setter
    def value(self, layer: Any) -> None:
        ComboBox.value.fset(self, layer)  # type: ignore[attr-defined]
        self._is_pinned = True

    def confirm_selection(self) -> None:
        """Record that a job uses the selected layer, so that suggestions no longer replace it."""
        self._is_pinned = True

    def unpin(self) -> None:
        """Let suggestions replace the selection again."""
        self._is_pinned = False

    def is_pinned_to(self, layer: Layer) -> bool:
        """Return whether `layer` is the user's selection, and not a suggestion."""
        return self._is_pinned and self.value is layer

    def get_candidates(self) -> list[Layer]:
        """Return the choices that are neither results nor for another purpose, lowest first."""
        return [
            layer
            for layer in self.choices
            if layer is not None
            and JOB_KEY not in layer.metadata
            and layer.metadata.get(PURPOSE_KEY) in (None, self._purpose)
        ]

    def suggest_layer(self, layer: Layer | None) -> None:
        """Select `layer`, unless the selection is pinned."""
        if not self._is_pinned and layer in self.choices:
            self.value = layer
            self._is_pinned = False

    def reset_choices(self, *_: Any) -> None:
        previous_layer = self.value
        was_pinned = self._is_pinned
        with self.changed.blocked():
            self.choices = []
            self.choices = self._list_choices()
            self._select_or_default(
                previous_layer if was_pinned else self._find_latest_fill(previous_layer)
            )
        self._is_pinned = was_pinned and self.value is previous_layer
        if self.value is not previous_layer:
            self.changed.emit(self.value)

    def _on_activated(self, _index: int) -> None:
        self._is_pinned = True

    def _on_index_changed(self, index: int) -> None:
        if index == 0 and self._placeholder:  # magicgui emits no signal for the value None.
            self.changed.emit(None)

    def _list_choices(self, _widget: Any = None) -> list[tuple[str, Any]]:
        choices = _list_layer_choices(self._layers, self._layer_types)
        return [(f"({self._placeholder})", None), *choices] if self._placeholder else choices

    def _find_latest_fill(self, original: Layer | None) -> Layer | None:
        """Return the topmost inpainted version of `original`, or else `original`."""
        for layer in reversed(self._layers):
            if type(layer) is type(original) and _is_fill_of(layer, original):
                return layer
        return original

    def _select_or_default(self, requested_layer: Layer | None) -> None:
        layers = [layer for _, layer in self._list_choices() if layer is not None]
        if requested_layer in layers:
            self.value = requested_layer
        elif layers and not self._placeholder:
            self.value = max(reversed(layers), key=self._rank_layer)

    def _rank_layer(self, layer: Layer) -> tuple[bool, ...]:
        """Rank by layer type, then inputs and inpainted images first, then the active layer."""
        is_input = layer.metadata.get(JOB_KEY) in (None, "filled")
        is_active = layer is self._layers.selection.active
        return isinstance(layer, self._layer_types[0]), is_input, is_active


class LayerList(Select):
    """A list in which several layers can be selected. It grows with them, up to `max_rows`."""

    def __init__(
        self,
        viewer: Any,
        label: str,
        tooltip: str,
        layer_types: tuple[type[Layer], ...] = (Image,),
        max_rows: int = 4,
    ) -> None:
        self._layers = viewer.layers
        self._layer_types = layer_types
        self._max_rows = max_rows
        tooltip = f"{tooltip} Click to tick."
        super().__init__(label=label, tooltip=tooltip, choices=self._list_choices)
        self.native.setStyleSheet(_CHECK_BOX_STYLE)
        self.native.setSelectionMode(QListWidget.SelectionMode.MultiSelection)
        self.changed.connect(self._update_check_marks)
        self._update_check_marks()

    def reset_choices(self, *_: Any) -> None:
        selected_layers = self.value
        with self.changed.blocked():
            self.choices = []
            self.choices = self._list_choices()
            self.value = [layer for layer in selected_layers if layer in self.choices]
        self._update_check_marks()
        self._update_height()

    def _update_height(self) -> None:
        row_count = min(max(len(self.choices), 1), self._max_rows)
        self.min_height = self.max_height = row_count * _LIST_ROW_HEIGHT + _LIST_FRAME_HEIGHT

    def _update_check_marks(self) -> None:
        """Mirror the selection in checkboxes, without which a single item would look selected."""
        for item in self.native.findItems("", Qt.MatchFlag.MatchContains):
            item.setFlags(item.flags() & ~Qt.ItemFlag.ItemIsUserCheckable)
            item.setCheckState(
                Qt.CheckState.Checked if item.isSelected() else Qt.CheckState.Unchecked
            )

    def _list_choices(self, _widget: Any = None) -> list[tuple[str, Any]]:
        return _list_layer_choices(self._layers, self._layer_types)


class ChannelList(LayerList):
    """The other channels of the layer in `image`. It is hidden while there are no candidates."""

    def __init__(
        self,
        viewer: Any,
        image: LayerChoice,
        label: str = "Other channels",
        tooltip: str = "Other channels of the same image, to use with it.",
    ) -> None:
        self.image = image
        super().__init__(viewer, label, tooltip, max_rows=2)
        image.changed.connect(self.reset_choices)
        self.reset_choices()

    def reset_choices(self, *_: Any) -> None:
        super().reset_choices()
        self.visible = bool(self.choices)

    def get_channel_layers(self) -> list[Any]:
        """Return the image and the selected channels, lowest first, as they are in a file."""
        channels = [self.image.value, *self.value]
        return [layer for layer in self._layers if layer in channels] or [None]

    def _list_choices(self, _widget: Any = None) -> list[tuple[str, Any]]:
        image = self.image.value
        return [
            (name, layer)
            for name, layer in super()._list_choices()
            if image not in (None, layer)
            and layer.data.shape == image.data.shape
            and JOB_KEY not in layer.metadata
            and not _is_fill_of(image, layer)
        ]


class AnnotationChoice(LayerChoice):
    """Selects the Labels layer that annotates the selected image: strokes, examples or a hole.

    A layer is bound to the image, with its channels, for which it was created, first painted or
    used in a job. When the image changes, the selection changes to that image's annotation, or to
    None. The user can still select another image's annotation explicitly.
    """

    bound = Signal()  # The selected layer was bound to the selected image.

    def __init__(
        self, viewer: Any, channels: ChannelList, label: str, tooltip: str, purpose: str
    ) -> None:
        self.channels = channels
        super().__init__(viewer, label, tooltip, (Labels,), "none yet", purpose)
        channels.image.changed.connect(self._on_image_changed, max_args=0)
        self.changed.connect(self._on_layer_changed)

    def bind_to_image(self) -> None:
        """Record that the selected layer annotates the selected image and its channels."""
        if self.value is not None and self.channels.image.value is not None:
            _bind_annotation(self.value, self.channels.get_channel_layers())
            self.bound.emit()

    def bind_layer(self, layer: Labels, channels: list[Layer]) -> None:
        """Record that a new `layer` annotates `channels`, for the purpose of this control."""
        layer.metadata[PURPOSE_KEY] = self._purpose
        _bind_annotation(layer, channels)

    def confirm_selection(self) -> None:
        super().confirm_selection()
        self.bind_to_image()

    def get_candidates(self) -> list[Layer]:
        """Return the candidates that apply to the selected image, and are not images themselves."""
        image_ids = set().union(*map(_get_image_ids, self._layers))
        return [
            layer
            for layer in super().get_candidates()
            if self._is_applicable(layer)
            and str(layer.unique_id) not in image_ids
            and not self.channels.image.is_pinned_to(layer)
        ]

    def suggest_class_labels(self, layers: list[Layer]) -> None:
        """Suggest the layer most like painted classes, and the topmost among equals."""
        if len(layers) > 1 and not self._is_pinned:
            self.suggest_layer(min(reversed(layers), key=rank_annotation_layer))
        elif layers:
            self.suggest_layer(layers[0])

    def _is_applicable(self, layer: Layer) -> bool:
        """Return whether `layer` is unbound, or bound to the selected image."""
        return not is_annotation(layer) or self._is_bound_to_image(layer)

    def _is_bound_to_image(self, layer: Layer) -> bool:
        """Return whether `layer` is bound to the selected image, or to one it was derived from."""
        image = self.channels.image.value
        if image is None:
            return False
        source_ids = {
            str(other.unique_id): other.metadata.get("source_id") for other in self._layers
        }
        image_id: str | None = str(image.unique_id)
        while image_id is not None and image_id not in _get_image_ids(layer):
            image_id = source_ids.pop(image_id, None)
        return image_id is not None

    def _on_image_changed(self) -> None:
        if self.value is not None and self._is_bound_to_image(self.value):
            return
        if bound_layers := list(filter(self._is_bound_to_image, self.get_candidates())):
            self.value = bound_layers[-1]
        elif self.value is not None and not self._is_applicable(self.value):
            self.value = None
            self._is_pinned = False

    def _on_layer_changed(self, layer: Labels | None) -> None:
        if layer is not None:
            layer.events.paint.connect(self._on_paint)

    def _on_paint(self, event: Any) -> None:
        if event.source is self.value and not is_annotation(self.value):
            self.bind_to_image()


def _list_layer_choices(layers: Any, layer_types: tuple[type[Layer], ...]) -> list[tuple[str, Any]]:
    return [(layer.name, layer) for layer in layers if isinstance(layer, layer_types)]


def is_annotation(layer: Layer) -> bool:
    """Return whether a widget has bound `layer` to an image, as strokes, examples or a hole."""
    return _IMAGE_IDS_KEY in layer.metadata


def _bind_annotation(annotation: Layer, channels: list[Layer]) -> None:
    image_ids = {str(layer.unique_id) for layer in channels}
    annotation.metadata[_IMAGE_IDS_KEY] = sorted(image_ids | _get_image_ids(annotation))


def _get_image_ids(annotation: Layer) -> set[str]:
    return set(annotation.metadata.get(_IMAGE_IDS_KEY, ()))


def _is_fill_of(layer: Layer, original: Any) -> bool:
    is_fill = layer.metadata.get(JOB_KEY) == "filled"
    return is_fill and layer.metadata.get("source_id") == str(original.unique_id)
