"""Command line flags, generated from the jobs' options, and commands formatted from them."""

import argparse
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Annotated, Any

import numpy as np

from ..batch.directory_options import DIRECTORY_JOB_OPTIONS
from ..core.options import OVERWRITE, Option, OptionField, Options
from ..synthesis.synthesis_options import InpaintOptions, SynthesisOptions

_METAVARS = {int: "N", float: "X"}


@dataclass(frozen=True, kw_only=True)
class _FileOptions(Options):
    """The options of the commands that read and write single files."""

    variable: Annotated[
        str | None, Option("The variable to take from a grid of several.", metavar="NAME")
    ] = None
    overwrite: Annotated[bool, OVERWRITE] = False


@dataclass(frozen=True, kw_only=True)
class InpaintFileOptions(_FileOptions, InpaintOptions):
    """The options of `binatex inpaint`."""

    hole: Annotated[
        str | None, Option("A mask of what to fill; by default the missing cells.", metavar="FILE")
    ] = None
    example: Annotated[
        str | None, Option("Learn from this training image or saved fit instead.", metavar="FILE")
    ] = None
    region: Annotated[
        str | None, Option("Learn only from where this mask is not 0.", metavar="FILE")
    ] = None
    guide: Annotated[
        Sequence[str] | None,
        Option(
            "Images that are also known in the hole, such as other bands. FILE:NAME takes one "
            "variable of a grid.",
            metavar="FILE",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SynthesisFileOptions(_FileOptions, SynthesisOptions):
    """The options of `binatex synthesize`."""

    shape: Annotated[Sequence[int], Option("(Planes,) rows and columns.")]
    known: Annotated[
        str | None,
        Option("Hard data: an image whose cells are kept, unless missing.", metavar="FILE"),
    ] = None
    source_guide: Annotated[
        Sequence[str] | None,
        Option(
            "Other variables on the example's grid. FILE:NAME takes one variable of a grid.",
            metavar="FILE",
        ),
    ] = None
    guide: Annotated[
        Sequence[str] | None,
        Option("The same variables on the result's grid, for it to follow.", metavar="FILE"),
    ] = None


COMMAND_OPTIONS: dict[str, type[Options]] = {
    **DIRECTORY_JOB_OPTIONS,
    "inpaint": InpaintFileOptions,
    "synthesize": SynthesisFileOptions,
}


class _ParseTokens(argparse.Action):
    """Converts all of a flag's tokens at once, by the function in `const`."""

    def __call__(self, _parser: Any, namespace: Any, tokens: Any, _flag: Any = None) -> None:
        try:
            setattr(namespace, self.dest, self.const(tokens))
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add a flag for each option of `command`."""
    for field in _list_flag_fields(command):
        parser.add_argument(_get_flag(field), dest=field.name, **_get_argparse_keywords(field))
        if help_text := field.option.false_help:
            flag = _derive_flag(f"no_{field.name}")
            parser.add_argument(flag, dest=field.name, action="store_false", help=help_text)


def _list_flag_fields(command: str) -> list[OptionField]:
    return [field for field in COMMAND_OPTIONS[command].list_fields() if field.option.flag]


def _derive_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _get_flag(field: OptionField) -> str:
    if isinstance(field.option.flag, str):
        return field.option.flag
    return _derive_flag(f"no_{field.name}" if field.default is True else field.name)


def _get_argparse_keywords(field: OptionField) -> dict[str, Any]:
    """Return the keywords of `add_argument`."""
    option = field.option
    help_text = option.help.replace("%", "%%")
    if field.default is True:
        return {"action": "store_false", "help": f"Do not {help_text[0].lower()}{help_text[1:]}"}
    if field.default is False:
        return {"action": "store_true", "help": help_text}
    if isinstance(field.default, int | float | str):
        help_text += f" Default: {field.default}."
    keywords = {
        "help": help_text,
        "metavar": option.metavar or _METAVARS.get(field.value_type),
        "required": field.default is MISSING,
    }
    if option.parse is not None:
        return keywords | {"nargs": "+", "action": _ParseTokens, "const": option.parse}
    return keywords | {
        "type": field.value_type if field.value_type in _METAVARS else str,
        "nargs": "+" if field.is_sequence else None,
        "choices": option.choices,
    }


def format_command(command: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> str:
    """Return a command line for this platform's shell.

    `options` has keywords of the job's function, and `model` and `output`. None is left out.
    """
    fields = {field.name: field for field in _list_flag_fields(command)}
    values = {name: value for name, value in options.items() if value is not None}
    tokens = ["binatex", command, *_format_value(inputs)]
    for name, flag in (("model", "--model"), ("output", "-o")):
        if name in values:
            tokens += _join_flag(flag, str(values.pop(name)))
    if unknown_names := [name for name in values if name not in fields]:
        raise ValueError(
            f"The command has no option for {', '.join(unknown_names)}. Copy the Python instead."
        )
    for name, field in fields.items():
        if name in values:
            tokens += _format_option(field, values[name])
    return " ".join(map(_quote_for_cmd if os.name == "nt" else shlex.quote, tokens))


def _format_option(field: OptionField, value: Any) -> list[str]:
    """Return the tokens that give an option this value."""
    if field.value_type is bool:
        return [] if value == field.default else [_get_flag(field)]
    if value is False:
        return [_derive_flag(f"no_{field.name}")]
    tokens = (field.option.format or _format_value)(value)
    if field.is_sequence or field.option.parse:
        return [_get_flag(field), *tokens]
    return _join_flag(_get_flag(field), *tokens)


def _join_flag(flag: str, token: str) -> list[str]:
    """argparse would take a separate token that starts with a hyphen for another flag."""
    return [f"{flag}={token}"] if token.startswith("-") else [flag, token]


def _format_value(value: Any) -> list[str]:
    """Flatten a value into tokens. Floats have no exponent: argparse takes -1e-05 for a flag."""
    if isinstance(value, list | tuple | np.ndarray):
        return [token for item in value for token in _format_value(item)]
    return [np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)]


def _quote_for_cmd(token: str) -> str:
    """Quote a token for cmd.exe, and for the C runtime, which then splits the command line."""
    if re.fullmatch(r"[\w@+=:./\\-]+", token):
        return token
    # Between quotes, cmd.exe still expands %. Backslashes are special only before a quote.
    parts = (re.sub(r'(\\+)(?="|\Z)', r"\1\1", part) for part in token.split("%"))
    return "^%".join('"' + part.replace('"', '""') + '"' for part in parts)
