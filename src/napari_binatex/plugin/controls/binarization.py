"""The controls that select the foreground of a layer: a threshold, or a list of phases."""

from contextlib import suppress
from dataclasses import replace
from math import isfinite
from typing import Any

import numpy as np
from magicgui.widgets import ComboBox, LineEdit, Select, Slider
from psygnal import Signal

from ...core.phases import UNKNOWN
from ...layers.binarize_layer import (
    MAX_SELECTABLE_PHASES,
    Foreground,
    ValueSummary,
    format_foreground,
    summarize_values,
)
from ..job_runner import JobRunner
from ..viewer_state import PaintObserver, is_stack
from .basic_controls import (
    create_button,
    create_check_box,
    create_column,
    create_combo_box,
    create_form,
    create_label,
    create_row,
    set_choices,
)
from .result_views import BinaryPreview

_SLIDER_STEPS = 1000


class ValueSlider:
    """A slider with a text field for a value of any magnitude, which a spin box would round.

    `changed` is emitted when the user drags or types, or `value` is set.
    """

    changed = Signal()

    def __init__(self, label: str, tooltip: str) -> None:
        self._value = 0.0
        self._range = (0.0, 1.0)
        self.slider = Slider(min=0, max=_SLIDER_STEPS, readout=False, tooltip=tooltip)
        self.field = LineEdit(tooltip=tooltip)
        self.field.min_width = self.field.max_width = 80
        self.widget = create_row(self.slider, self.field)
        self.widget.label = label
        self.widget.tooltip = tooltip
        self.slider.changed.connect(self._on_slider_moved)
        self.field.changed.connect(self._on_text_changed)

    @property
    def value(self) -> float:
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self.set_state(value, *self._range)
        self.changed.emit()

    def set_state(self, value: float, low: float, high: float) -> None:
        """Set the value and the slider's range, without emitting `changed`."""
        self._range = low, high
        self._move_slider(value)
        with self.field.changed.blocked():
            self.field.value = f"{value:.6g}"

    def _move_slider(self, value: float) -> None:
        self._value = value
        low, high = self._range
        fraction = (value - low) / (high - low or 1)
        with self.slider.changed.blocked():
            self.slider.value = round(_SLIDER_STEPS * min(max(fraction, 0), 1))

    def _on_slider_moved(self, step: int) -> None:
        low, high = self._range
        self.value = low + (high - low) * step / _SLIDER_STEPS

    def _on_text_changed(self, text: str) -> None:
        with suppress(ValueError):  # The number may be incomplete.
            if isfinite(value := float(text.replace(",", "."))):
                self._move_slider(value)
                self.changed.emit()


class ForegroundControls:
    """A threshold, a list of phases, or a choice of bright or dark, by the layer's value count.

    `layer_requested` is emitted with the image and the previewed `Foreground` when the user asks
    for the binary image as a layer.
    """

    layer_requested = Signal(object, object)

    def __init__(self, viewer: Any, runner: JobRunner, planes: ComboBox) -> None:
        self._runner = runner
        self._planes = planes
        self._observers = {role: PaintObserver(self._start_survey) for role in ("region", "hole")}
        self._survey: ValueSummary | None = None
        self._image: Any = None
        self._masks: dict[str, Any] = {}
        self._is_user_set = False  # Whether the user has set the threshold or the phases.
        self.threshold = ValueSlider(
            "Threshold", "The grey value that separates the two phases. It starts at Otsu's."
        )
        self.dark = create_combo_box(
            "Foreground",
            {"Bright": False, "Dark": True},
            "Which side of the threshold, or which of two values, is the foreground.",
        )
        self.phases = Select(
            label="Foreground",
            tooltip="The values that are foreground. Ctrl-click to choose several.",
        )
        self.phases.min_height = self.phases.max_height = 70
        self.preview = BinaryPreview(128, "The displayed plane, with the foreground in white.")
        self.keep_button = create_button(
            "Keep as a layer",
            "Add the binary image, with all its planes, as a layer.",
            self._request_layer,
        )
        self._explanation = create_label("This layer has more than two values.")
        self._preview_row = create_row(self.preview, self.keep_button)
        self.widget = create_column(
            self._explanation,
            create_form(self.threshold.widget, self.dark, self.phases),
            self._preview_row,
        )
        self.widget.visible = False
        for control in (self.threshold, self.phases):
            control.changed.connect(self._on_user_change, max_args=0)
        self.dark.changed.connect(self._show_preview, max_args=0)
        planes.changed.connect(self._start_survey, max_args=0)
        viewer.dims.events.point.connect(self._on_view_changed)
        viewer.dims.events.order.connect(self._on_view_changed)

    @property
    def value(self) -> Foreground:
        """The foreground. Until the user sets it, a job applies Otsu's method to its planes."""
        if not self._is_user_set or self._survey is None:
            return Foreground(dark=self.dark.value)
        if len(self._survey.values) <= MAX_SELECTABLE_PHASES:
            return Foreground(values=self.phases.value)
        return Foreground(self.threshold.value, self.dark.value)

    def set_image(self, image: Any, *, region: Any = None, hole: Any = None) -> None:
        """Track `image`. Its threshold is computed inside `region` and outside `hole`."""
        if image is not self._image:
            self._survey = None
            self._is_user_set = self.widget.visible = False
            self.dark.value = False
            if self._image is not None:
                self._image.events.data.disconnect(self._on_data_changed)
            if image is not None:
                image.events.data.connect(self._on_data_changed)
        self._image = image
        self._masks = {"region": region, "hole": hole}
        for role, mask in self._masks.items():
            self._observers[role].set_layer(mask)
        self._start_survey()

    def _request_layer(self) -> None:
        self.layer_requested.emit(self._image, self._get_previewed_foreground())

    def _on_data_changed(self, _event: Any) -> None:
        self._is_user_set = False
        self._start_survey()

    def _on_view_changed(self, _event: Any) -> None:
        if is_stack(self._image):
            self._start_survey()

    def _on_user_change(self) -> None:
        self._is_user_set = True
        self._show_preview()

    def _start_survey(self) -> None:
        """Compute the layer's distinct values, default threshold and preview on the worker."""
        self._runner.stop()
        if self._image is not None:
            self._runner.start(
                lambda: summarize_values.job(self._image, **self._masks, planes=self._planes.value),
                self._show_survey,
            )

    def _show_survey(self, result: ValueSummary) -> None:
        """Update the controls from `result`, keeping the user's settings where they still apply."""
        if len(result.values) <= 2:
            if not self._is_user_set:  # A setting from other planes remains valid.
                self._survey = None
                self._show_controls(len(result.values))
            return
        values = result.values.tolist()
        self._is_user_set &= self._survey is not None and (
            (len(values) <= MAX_SELECTABLE_PHASES)
            == (len(self._survey.values) <= MAX_SELECTABLE_PHASES)
        )
        if self._is_user_set:
            threshold, phases = self.threshold.value, self.phases.value
        else:
            threshold = result.threshold
            phases = [value for value in values if (value > threshold) != self.dark.value]
        preview = np.ma.masked_invalid(result.preview)
        low, high = float(preview.min()), float(preview.max())
        self.threshold.set_state(threshold, min(low, threshold), max(high, threshold))
        set_choices(self.phases, [(f"{value:g}", value) for value in sorted({*values, *phases})])
        with self.phases.changed.blocked():
            self.phases.value = phases
        self._survey = result
        self._show_controls(len(values))
        self._show_preview()

    def _show_controls(self, value_count: int) -> None:
        self.threshold.widget.visible = value_count > MAX_SELECTABLE_PHASES
        self.phases.visible = has_phases = 2 < value_count <= MAX_SELECTABLE_PHASES
        self.dark.visible = not has_phases
        self._explanation.visible = self._preview_row.visible = value_count > 2
        self.widget.visible = value_count > 1

    def _get_previewed_foreground(self) -> Foreground:
        """Return `value` with the displayed threshold, even if that is the default."""
        foreground = self.value
        if self._survey and foreground.threshold is None and foreground.values is None:
            return replace(foreground, threshold=self._survey.threshold)
        return foreground

    def _show_preview(self) -> None:
        if self._survey is not None:
            binary = self._get_previewed_foreground().of(self._survey.preview)[0]
            self.preview.show_states(np.nan_to_num(binary, nan=UNKNOWN))


class OptionalForegroundControls(ForegroundControls):
    """Foreground controls behind a checkbox. While it is unchecked, a layer keeps its values."""

    def __init__(self, viewer: Any, runner: JobRunner, planes: ComboBox) -> None:
        super().__init__(viewer, runner, planes)
        self.switch = create_check_box(
            "Make it binary",
            "Threshold the layer, or merge its phases into two, first. Otherwise it keeps its "
            "values and colours. The paper's two methods and a fit always need two phases.",
        )
        self._was_checked = False  # The state to restore when binarisation is no longer required.

    @property
    def value_or_none(self) -> Foreground | None:
        return self.value if self.switch.value else None

    def set_required(self, is_required: bool) -> None:
        """Check and disable the checkbox, or enable it and restore the user's setting."""
        if self.switch.enabled:
            self._was_checked = self.switch.value
        self.switch.enabled = not is_required
        with self.switch.changed.blocked():
            self.switch.value = is_required or self._was_checked

    def set_image(self, image: Any, *, region: Any = None, hole: Any = None) -> None:
        super().set_image(image if self.switch.value else None, region=region, hole=hole)


def describe_foreground(metadata: dict[str, Any]) -> str:
    """Return a sentence for the status line if a result was binarised, or else ""."""
    return (
        f" The foreground is {description}." if (description := format_foreground(metadata)) else ""
    )
