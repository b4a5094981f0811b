"""magicgui controls, generated from the fields of a job's options dataclass."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox, ComboBox, FileEdit, FloatSpinBox, LineEdit, SpinBox

from ...core.options import OptionField, Options
from .basic_controls import limit_width, set_placeholder

_MAX_SPIN_BOX_VALUE = 2**31 - 1


class OptionControls:
    """A control for each option that has a label, by its name: ``controls["sweeps"]``."""

    def __init__(self, options_class: type[Options], exclude: Collection[str] = ()) -> None:
        self._fields = [
            field
            for field in options_class.list_fields()
            if field.option.label and field.name not in exclude
        ]
        self._controls = {field.name: _create_control(field) for field in self._fields}

    def __getitem__(self, name: str) -> Any:
        return self._controls[name]

    def list_others(self, *placed_names: str) -> list[Any]:
        """Return the controls that the widget does not place itself, so that a new one appears."""
        return [control for name, control in self._controls.items() if name not in placed_names]

    def get_values(self) -> dict[str, Any]:
        """Return the keywords for the job's function. Raise ValueError for text that is invalid."""
        return {field.name: _read_control(field, self[field.name]) for field in self._fields}


def create_optional_spin_box(none_label: str, decimals: int, **keywords: Any) -> FloatSpinBox:
    """Return a spin box that starts at its minimum, where it shows `none_label`."""
    # magicgui's SpinBox cannot show a text in place of a number.
    box = FloatSpinBox(value=keywords["min"], step=1, **keywords)
    spin_box = box.native
    spin_box.setDecimals(decimals)
    spin_box.setSpecialValueText(none_label)
    return box


def _has_none_position(field: OptionField) -> bool:
    """Return whether an integer's spin box shows None, one step below its minimum."""
    return field.default is None and field.value_type is int and not field.is_sequence


def _create_control(field: OptionField) -> Any:
    option = field.option
    common: dict[str, Any] = {"name": field.name, "label": option.label, "tooltip": option.help}
    min_value, max_value = option.limits or (0, _MAX_SPIN_BOX_VALUE)
    max_value = min(max_value, _MAX_SPIN_BOX_VALUE)
    if field.value_type is bool:
        return CheckBox(value=field.default, **common)
    if option.choices is not None:
        choices = [(label, value) for value, label in option.choices.items()]
        box = ComboBox(value=field.default, choices=choices, **common)
        limit_width(box.native)
        return box
    if _has_none_position(field):
        lowest = min_value - 1
        return create_optional_spin_box(option.none_label, 0, min=lowest, max=max_value, **common)
    if isinstance(field.default, int | float):
        control_class: Any = SpinBox if field.value_type is int else FloatSpinBox
        return control_class(value=field.default, min=min_value, max=max_value, step=1, **common)
    if field.value_type is Path:
        control: Any = FileEdit(mode=FileDialogMode.EXISTING_DIRECTORY, nullable=True, **common)
        line_edit = control.line_edit
    else:
        control = line_edit = LineEdit(value=field.default or "", **common)
    set_placeholder(line_edit, field.default or option.none_label)
    return control


def _read_control(field: OptionField, control: Any) -> Any:
    if _has_none_position(field):
        return None if control.value == control.min else int(control.value)
    if not isinstance(control, LineEdit):
        return control.value
    if not (text := control.value.strip()):
        return field.default
    try:
        if field.is_sequence:
            return [field.value_type(item) for item in re.findall(r"[^,;\s]+", text)]
        return field.value_type(text)
    except ValueError:
        expected = "numbers, such as '0, 2'" if field.is_sequence else "a number"
        raise ValueError(f"{field.option.label} must be {expected}, not {text!r}.") from None
