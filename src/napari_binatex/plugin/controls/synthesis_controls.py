"""The controls of Inpaint and Synthesize: holes, guides, fractions, the grid, wells and β."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from magicgui.widgets import CheckBox, ComboBox, FloatSlider, FloatSpinBox, LineEdit, SpinBox
from napari.layers import Image, Labels, Layer, Points, Shapes

from ...layers.binarize_layer import MAX_SELECTABLE_PHASES
from ...layers.georeferencing import infer_grid
from ...layers.hard_data import clean_feature, find_value_feature, fit_grid_to_points, format_phase
from ...layers.layer_view import LayerView
from ...layers.output_layers import JOB_KEY
from ..sample_data import PRESETS
from .basic_controls import (
    append_button,
    create_check_box,
    create_column,
    create_combo_box,
    create_form,
    create_row,
    replace_form,
    set_choices,
)
from .layer_controls import PURPOSE_KEY, AnnotationChoice, ChannelList, LayerChoice, LayerList
from .option_controls import create_optional_spin_box

# The minimum of a percentage's spin box, at which it shows "free".
_FREE = -1.0
_MAX_AXIS_LENGTH = 32768
# The maximum size that is copied from an example: 2048², or about 160³. A larger synthesis takes
# more than a few seconds, so the user must request it.
_MAX_DEFAULT_PIXELS = 1 << 22
# A feature with more distinct values is treated as continuous, and is not mapped to phases.
_MAX_FACIES = 16
_MAX_GUIDE_PAIRS = 4
_NO_FEATURE = ""
_UNMAPPED = ""
_BETA_TOOLTIPS = {
    "β0 field": "Higher values give less foreground.",
    "β1 |": "Vertical neighbours: negative attracts, positive repels.",
    "β2 —": "Horizontal neighbours: negative attracts, positive repels.",
    "β3 \\": "Neighbours on the falling diagonal: negative attracts, positive repels.",
    "β4 /": "Neighbours on the rising diagonal: negative attracts, positive repels.",
}


class HoleChoice(AnnotationChoice):
    """Selects a Labels or Shapes layer, and calls `on_edit` when the selected shapes change."""

    def __init__(self, viewer: Any, channels: ChannelList, on_edit: Callable[[], None]) -> None:
        self._on_edit = on_edit
        tooltip = (
            "Every painted pixel of a Labels layer is filled, or all that a Shapes layer covers."
        )
        super().__init__(viewer, channels, "Hole", tooltip, "hole")
        self._layer_types = (Labels, Shapes)
        self.reset_choices()

    def _on_layer_changed(self, layer: Any) -> None:
        if isinstance(layer, Shapes):
            layer.events.data.connect(self._on_shapes_edited)
        else:
            super()._on_layer_changed(layer)

    def _on_shapes_edited(self, event: Any) -> None:
        if event.source is self.value:
            self._on_edit()


class GuideList(LayerList):
    """The layers that could guide a fill. It is hidden while there are none."""

    def __init__(self, viewer: Any, channels: ChannelList, hole: LayerChoice) -> None:
        self._channels = channels
        self._hole = hole
        tooltip = (
            "Layers that are also known in the hole, such as other bands or stains. The fill "
            "follows them as far as they predict the image."
        )
        super().__init__(viewer, "Guides", tooltip, (Image, Labels), max_rows=2)
        for control in (channels, channels.image, hole):
            control.changed.connect(self.reset_choices)
        self.reset_choices()

    def reset_choices(self, *_: Any) -> None:
        super().reset_choices()
        self.visible = bool(self.choices)

    def _list_choices(self, _widget: Any = None) -> list[tuple[str, Any]]:
        excluded = [self._channels.image.value, *self._channels.value, self._hole.value]
        return [
            (name, layer)
            for name, layer in super()._list_choices()
            if layer not in excluded
            and layer.metadata.get(JOB_KEY) not in ("filled", "uncertainty", "hole")
            and PURPOSE_KEY not in layer.metadata
        ]


class GuidePairControls:
    """Pairs of layers that hold one variable over the example and over the result.

    Attributes
    ----------
    pairs : list of (LayerChoice, LayerChoice)
        Each is shown once the previous one is complete.
    """

    def __init__(self, viewer: Any) -> None:
        self.switch = create_check_box(
            "Follow guides",
            "Make the result follow variables that are known over both the example and the "
            "result, such as a seismic attribute or a map of zones.",
        )
        self.pairs = [
            (
                LayerChoice(
                    viewer, "Example's guide", "A variable over the example.", placeholder="none"
                ),
                LayerChoice(
                    viewer,
                    "Result's guide",
                    "The same variable over the result, which gets this layer's grid.",
                    placeholder="none",
                ),
            )
            for _ in range(_MAX_GUIDE_PAIRS)
        ]
        self.choices = [choice for pair in self.pairs for choice in pair]
        self.widget = create_column(create_form(self.switch, *self.choices))
        self._is_enabled = True
        for control in (self.switch, *self.choices):
            control.changed.connect(self._update_visibility, max_args=0)
        self._update_visibility()

    @property
    def layers(self) -> list[Layer]:
        """The selected layers over the result."""
        return [target.value for _, target in self._list_active_pairs() if target.value is not None]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `layers.synthesize`."""
        pairs = [(source.value, target.value) for source, target in self._list_active_pairs()]
        pairs = [pair for pair in pairs if pair != (None, None)]
        if any(None in pair for pair in pairs):
            raise ValueError("Choose both the example's guide and the result's guide, or neither.")
        if not pairs:
            return {}
        return {"source_guide": [pair[0] for pair in pairs], "guide": [pair[1] for pair in pairs]}

    def set_enabled(self, is_enabled: bool) -> None:
        self._is_enabled = self.widget.visible = is_enabled
        self._update_visibility()

    def _list_active_pairs(self) -> list[tuple[LayerChoice, LayerChoice]]:
        active = []
        for pair in self.pairs if self._is_enabled and self.switch.value else ():
            active.append(pair)
            if any(choice.value is None for choice in pair):
                break
        return active

    def _update_visibility(self) -> None:
        active = self._list_active_pairs()
        for pair in self.pairs:
            for choice in pair:
                choice.visible = pair in active


class FractionControls:
    """A percentage or a map for each phase, behind a checkbox.

    Attributes
    ----------
    percentages : dict of FloatSpinBox
        By phase. Unconstrained phases divide the remainder in the example's proportions.
    maps : dict of LayerChoice
        By phase. A selected layer replaces the percentage.
    """

    def __init__(self, viewer: Any, on_map_changed: Callable[[], None]) -> None:
        self._viewer = viewer
        self._on_map_changed = on_map_changed
        self.maps: dict[Any, LayerChoice] = {}
        self.percentages: dict[Any, FloatSpinBox] = {}
        self.switch = create_check_box(
            "Set volume fractions",
            "Give some or all phases a volume fraction, or a map of it. Otherwise fractions vary "
            "between realisations, as they do between parts of the example.",
        )
        self._rows = create_column()
        self._rows.visible = False
        self.widget = create_column(create_form(self.switch), self._rows)
        self.widget.visible = False
        self.switch.changed.connect(self._on_toggled)

    @property
    def value(self) -> dict[Any, Any] | None:
        """The `shares` for `layers.synthesize`."""
        boxes = self.percentages if self.switch.value else {}
        numbers = {phase: box.value / 100 for phase, box in boxes.items() if box.value >= 0}
        return numbers | self.layers or None

    @property
    def layers(self) -> dict[Any, Layer]:
        """The selected maps, by phase."""
        choices = self.maps if self.switch.value else {}
        return {phase: box.value for phase, box in choices.items() if box.value is not None}

    def set_phases(self, phases: Sequence[Any]) -> None:
        """Show a spin box for each phase, keeping the values of those that remain."""
        previous = {phase: box.value for phase, box in self.percentages.items()}
        listed_phases = phases if 1 < len(phases) <= MAX_SELECTABLE_PHASES else ()
        self.percentages = {
            phase: _create_percentage_box(phase, previous.get(phase, _FREE))
            for phase in listed_phases
        }
        previous_maps = {phase: choice.value for phase, choice in self.maps.items()}
        self.maps = {}
        tooltip = "An image of this phase's local fraction, from 0 to 1: a trend, or probabilities."
        for phase in listed_phases:
            self.maps[phase] = choice = LayerChoice(
                self._viewer, "Map", tooltip, (Image,), "no map"
            )
            choice.value = (
                previous_maps.get(phase) if previous_maps.get(phase) in choice.choices else None
            )
            choice.changed.connect(self._update_maps, max_args=0)
        rows = map(append_button, self.percentages.values(), self.maps.values())
        replace_form(self._rows, list(rows))
        self._disable_replaced_percentages()
        self.widget.visible = bool(listed_phases)

    def _on_toggled(self, is_checked: bool) -> None:
        self._rows.visible = is_checked
        if any(choice.value is not None for choice in self.maps.values()):
            self._on_map_changed()

    def _update_maps(self) -> None:
        self._disable_replaced_percentages()
        self._on_map_changed()

    def _disable_replaced_percentages(self) -> None:
        for phase, box in self.percentages.items():
            box.enabled = self.maps[phase].value is None


def _create_percentage_box(phase: Any, value: float) -> FloatSpinBox:
    box = create_optional_spin_box(
        "free",
        2,
        label=f"{format_phase(phase)}, %",
        min=_FREE,
        max=100,
        tooltip="This phase's volume fraction in each realisation. Free phases divide the rest as "
        "they do in the example.",
    )
    box.value = value
    return box


def _get_max_default_length(lengths: tuple[int, ...]) -> int:
    """Return the axis length to which `lengths` is clipped to fit `_MAX_DEFAULT_PIXELS`."""

    def count_pixels(limit: int) -> int:
        return prod(min(length, limit) for length in lengths)

    return bisect_right(range(1, _MAX_AXIS_LENGTH + 1), _MAX_DEFAULT_PIXELS, key=count_pixels)


class _CoordinateFields:
    """Text fields for x, y and z. No spin box spans both map coordinates and nanometres."""

    def __init__(self, label: str, tooltip: str) -> None:
        self.fields = [LineEdit(tooltip=f"{tooltip} Along {axis}.") for axis in "xyz"]
        for field in self.fields:
            field.min_width = 40
        self.widget = create_row(*self.fields)
        self.widget.label = label
        self.widget.tooltip = tooltip

    @property
    def value(self) -> tuple[float, ...]:
        texts = [field.value for field in self.fields]
        try:
            return tuple(float(text.replace(",", ".")) for text in texts)
        except ValueError:
            raise ValueError(f"{self.widget.label} needs three numbers, not {texts}.") from None

    @value.setter
    def value(self, coordinates: tuple[float, ...]) -> None:
        for field, coordinate in zip(self.fields, coordinates, strict=True):
            field.value = f"{coordinate:.12g}"
            field.native.setCursorPosition(0)


class TargetControls:
    """The result's size, and whether it lies over the example, over another layer or on a map."""

    def __init__(self, viewer: Any) -> None:
        self.mode = create_combo_box(
            "Grid",
            {"Like the example": "example", "Like a layer": "layer", "Origin and cell size": "map"},
            "Where the result lies, and the size of its cells. One pixel of the example makes one "
            "cell.",
        )
        self.like = LayerChoice(viewer, "Like", "The result gets this layer's size and position.")
        self.origin = _CoordinateFields("Origin", "The outer corner of the lowest south-west cell.")
        self.cell_size = _CoordinateFields("Cell size", "The size of a cell.")
        self.origin.value = (0, 0, 0)
        self.cell_size.value = (1, 1, 1)
        self.depth, self.rows, self.columns = (
            SpinBox(label=label, value=value, min=1, max=_MAX_AXIS_LENGTH, step=1, tooltip=tooltip)
            for label, value, tooltip in (
                ("Depth", 1, "The number of planes. More than one gives a volume."),
                ("Rows", 256, "The height, in pixels."),
                ("Columns", 256, "The width, in pixels."),
            )
        )
        self._has_depth = True
        self._last_match: tuple[Any, ...] = ()
        self.widget = create_form(
            self.mode,
            self.like,
            self.origin.widget,
            self.cell_size.widget,
            self.depth,
            self.rows,
            self.columns,
        )
        self.mode.changed.connect(self._on_mode_changed, max_args=0)
        self._on_mode_changed()

    @property
    def shape(self) -> tuple[int, ...]:
        plane = (self.rows.value, self.columns.value)
        return (self.depth.value, *plane) if self._has_depth and self.depth.value > 1 else plane

    @property
    def layer(self) -> Layer | None:
        """The layer that defines the grid, if any."""
        return self.like.value if self.mode.value == "layer" else None

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `layers.synthesize`."""
        if self.mode.value == "map":
            return {"origin": self.origin.value, "cell_size": self.cell_size.value}
        return {} if self.layer is None else {"like": self.layer}

    def set_depth_enabled(self, has_depth: bool) -> None:
        self._has_depth = has_depth
        self.depth.visible = has_depth

    def match_view(self, view: LayerView, *, is_example: bool, depth: int | None = None) -> None:
        """Copy the shape of the plane or volume of `view`. `depth` is that of three sections."""
        lengths = view.shape[-view.ndim :]
        if depth is not None and view.ndim == 2:
            lengths = (depth, *lengths)
        if (match_key := (view.layer.unique_id, lengths, is_example)) == self._last_match:
            return  # Keep any size that the user has set since the last match.
        self._last_match = match_key
        max_length = _get_max_default_length(lengths) if is_example else _MAX_AXIS_LENGTH
        for box, length in zip(
            (self.depth, self.rows, self.columns), (1, *lengths)[-3:], strict=True
        ):
            box.value = min(length, max_length)
        if self.mode.value != "map":  # Otherwise keep the user's coordinates.
            grid = infer_grid(view)
            self.origin.value = grid.origin or (0, 0, 0)
            self.cell_size.value = grid.cell_size

    def fit_to_points(self, points: Points, reference: LayerView | None) -> None:
        """Select a map grid that covers `points`, with the units of `reference`."""
        shape = self.shape
        if self._has_depth and points.ndim > 2 and len(set(points.data[:, -3])) > 1:
            shape = (self.depth.value, *shape[-2:])
        shape, origin, cell_size = fit_grid_to_points(
            points, shape, self.origin.value, self.cell_size.value, reference
        )
        if max(shape) > _MAX_AXIS_LENGTH:
            raise ValueError(f"A grid around {points.name} has shape {shape}. Use larger cells.")
        self.mode.value = "map"
        self.origin.value = origin
        self.cell_size.value = cell_size
        self.depth.value, self.rows.value, self.columns.value = (1, *shape)[-3:]

    def _on_mode_changed(self) -> None:
        self.like.visible = self.mode.value == "layer"
        self.origin.widget.visible = self.mode.value == "map"
        self.cell_size.widget.visible = self.mode.value == "map"


class WellControls:
    """Selects the feature that holds the wells' values, and maps each value to a phase.

    Attributes
    ----------
    facies : dict of ComboBox
        A choice of phase for each name or code. Empty if all are values of the example.
    """

    def __init__(self, pool: CheckBox) -> None:
        self._points: Points | None = None
        self._phases: Sequence[Any] = ()
        self.facies: dict[Any, ComboBox] = {}
        self.feature = create_combo_box(
            "Values in", {}, "The feature that holds the points' facies or measurements."
        )
        self._facies_rows = create_column()
        self.widget = create_column(create_form(self.feature, pool), self._facies_rows)
        self.widget.visible = False
        self.feature.changed.connect(self._update_facies, max_args=0)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `layers.synthesize`."""
        if not self.feature.choices:
            return {}
        return {
            "feature": None if self.feature.value == _NO_FEATURE else self.feature.value,
            "facies": self._get_facies_mapping() or None,
        }

    def set_layer(self, layer: Any) -> None:
        """Track the features of `layer`, if it is a Points layer."""
        if self._points is not None:
            self._points.events.features.disconnect(self._update_features)
        self._points = layer if isinstance(layer, Points) else None
        if self._points is not None:
            self._points.events.features.connect(self._update_features)
        set_choices(self.feature, [])
        self._update_features()

    def set_phases(self, phases: Sequence[Any]) -> None:
        """Set the phases to which facies can be mapped: none for a greyscale example."""
        self._phases = phases
        self._update_facies()

    def _get_facies_mapping(self) -> dict[Any, Any]:
        return {name: box.value for name, box in self.facies.items() if box.value != _UNMAPPED}

    def _update_features(self, _event: Any = None) -> None:
        """List the points' features, and keep the selection or else select the most likely."""
        names = [] if self._points is None else list(self._points.features)
        previous = self.feature.value
        options = [*((str(name), name) for name in names), ("(all foreground)", _NO_FEATURE)]
        set_choices(self.feature, options if names else [])
        if self._points is not None and names:
            with self.feature.changed.blocked(), suppress(ValueError):
                is_kept = previous in self.feature.choices
                self.feature.value = (
                    previous if is_kept else find_value_feature(self._points.features)
                )
        self.widget.visible = bool(names)
        self._update_facies()

    def _list_facies(self) -> list[Any]:
        """List the wells' distinct values, if they may need mapping to phases."""
        if self._points is None or self.feature.value not in self._points.features:
            return []
        values = clean_feature(self._points.features[self.feature.value]).dropna().unique().tolist()
        are_phases = all(name in self._phases for name in values)
        if are_phases or not self._phases or len(values) > _MAX_FACIES:
            return []
        return sorted(values, key=str)

    def _update_facies(self) -> None:
        """Show a combo box for each name or code, keeping the selections that remain valid."""
        previous = self._get_facies_mapping()
        phases = {format_phase(phase): phase for phase in self._phases}
        self.facies = {}
        for name in self._list_facies():
            placeholder = "(choose)" if isinstance(name, str) else "(as it is)"
            self.facies[name] = box = create_combo_box(
                f"{name} is", {placeholder: _UNMAPPED, **phases}, "The phase that this stands for."
            )
            if previous.get(name, _UNMAPPED) in box.choices:
                box.value = previous.get(name, _UNMAPPED)
        replace_form(self._facies_rows, list(self.facies.values()))


class ModelSliders:
    """A slider for each β of the auto-logistic model, and a choice of presets."""

    def __init__(self) -> None:
        self.preset = create_combo_box("Preset", PRESETS, "Sets the five sliders.")
        self.sliders = [
            FloatSlider(label=label, min=-20, max=20, step=0.05, tooltip=tooltip)
            for label, tooltip in _BETA_TOOLTIPS.items()
        ]
        self.widget = create_column(create_form(self.preset, *self.sliders))
        self.preset.changed.connect(self._apply_preset, max_args=0)
        self._apply_preset()

    @property
    def beta(self) -> list[float]:
        return [slider.value for slider in self.sliders]

    def _apply_preset(self) -> None:
        for slider, value in zip(self.sliders, self.preset.value, strict=True):
            slider.value = value
