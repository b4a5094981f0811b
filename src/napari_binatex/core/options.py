"""The declaration of a job's options, from which every interface is derived.

A job has one frozen dataclass whose fields are ``Annotated[type, Option(...)]``. It validates its
values, `cli.arguments` makes its flags, and `plugin.controls.option_controls` makes its controls.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from numbers import Real
from types import NoneType
from typing import Any, Self, Union, get_args, get_origin

from .validation import check_choice, check_integer


@dataclass(frozen=True)
class Option:
    """What the interfaces need to know of an option besides its name, type and default.

    Attributes
    ----------
    help : str
        The control's tooltip and the flag's help. For a bool that defaults to True it is an
        imperative, which the flag's help negates.
    label : str, optional
        The label of the control. Without one, no control is generated.
    limits : (min_value, max_value), optional
        The inclusive range of a number, or of each number in a sequence.
    choices : dict, optional
        The valid strings, each with the text that a control shows for it.
    none_label : str
        What a control shows for None.
    flag : str or bool
        The command line flag. True derives it from the name, and False gives none.
    metavar : str, optional
        The placeholder for the flag's value.
    false_help : str, optional
        The help of a second flag, ``--no-NAME``, for an option that may also be False.
    parse, format : callable, optional
        Convert the flag's tokens to a value and back, where the type does not say how.
    """

    help: str
    _: KW_ONLY
    label: str | None = None
    limits: tuple[float, float] | None = None
    choices: Mapping[str, str] | None = None
    none_label: str = "automatic"
    flag: str | bool = True
    metavar: str | None = None
    false_help: str | None = None
    parse: Callable[[list[str]], Any] | None = None
    format: Callable[[Any], list[str]] | None = None


@dataclass(frozen=True)
class OptionField:
    """One field of an options dataclass, with its annotation taken apart."""

    name: str
    default: Any
    option: Option
    value_type: Any  # The first member of a union; for a sequence, the type of its items.
    is_sequence: bool
    is_optional: bool

    def check_value(self, value: Any) -> Any:
        """Return `value`, as an int or a float if it has limits; or raise ValueError."""
        if value is None and self.is_optional:
            return None
        if self.option.choices is not None:
            return check_choice(self.name, value, self.option.choices)
        if self.option.limits is None:
            return value
        if not self.is_sequence:
            return self._check_number(self.name, value)
        if isinstance(value, str) or not hasattr(value, "__len__") or not len(value):
            raise ValueError(f"{self.name} must be a list of numbers, not {value!r}.")
        return tuple(self._check_number(f"Each of {self.name}", item) for item in value)

    def _check_number(self, name: str, value: Any) -> float:
        limits: Any = self.option.limits
        if self.value_type is int:
            return check_integer(name, value, *limits)
        if not (isinstance(value, Real) and limits[0] <= value <= limits[1]):
            raise ValueError(
                f"{name} must be a number from {limits[0]:g} to {limits[1]:g}, not {value!r}."
            )
        return float(value)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every job's options. An instance has passed the checks of its fields."""

    def __post_init__(self) -> None:
        for field in self.list_fields():
            object.__setattr__(self, field.name, field.check_value(getattr(self, field.name)))

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Take the options from a mapping, such as the `locals()` of a public function.

        Other keys are ignored. None stands for the default of a field that cannot be None.
        """
        values = {
            field.name: arguments[field.name]
            for field in cls.list_fields()
            if field.name in arguments and (field.is_optional or arguments[field.name] is not None)
        }
        return cls(**values)

    @classmethod
    @cache
    def list_fields(cls) -> tuple[OptionField, ...]:
        """Describe the fields of this class, those of its bases first."""
        described = []
        for field in fields(cls):
            annotation, option = get_args(field.type)
            members = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
            is_sequence = get_origin(members[0]) is Sequence
            value_type = get_args(members[0])[0] if is_sequence else members[0]
            is_optional = NoneType in members
            described.append(
                OptionField(field.name, field.default, option, value_type, is_sequence, is_optional)
            )
        return tuple(described)


# Options that several jobs share. A widget takes both from the layer, so they have no label.
NDIM = Option("2 takes a stack as separate planes, and 3 as a volume.", limits=(2, 3))
SPACING = Option("The pixel size along (z,) y and x, instead of the file's.", metavar="SIZE")
OVERWRITE = Option("Replace existing files, even if they are not this job's own unedited output.")
