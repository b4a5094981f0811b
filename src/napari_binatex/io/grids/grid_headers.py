"""Header parsers for ESRI ASCII, geone and the GSLIB dialects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from .parsing import NumberedRows, list_nonblank_lines, parse_number, parse_numbers, split_tokens

# Number of leading characters that are searched for a header.
MAX_HEADER_LENGTH = 1 << 16
# Numbers of non-blank lines that are searched: in total, for ESRI keys, and for the GSLIB variable
# count and first name.
_MAX_HEADER_LINES = 1000
_MAX_ESRI_LINES = 16
_MAX_GSLIB_LINES = 9
_ESRI_KEY = re.compile(r"n(cols|rows)|[xy]ll(corner|center|centre)|cellsize|d[xy]|nodata(_value)?")
# A triple in a title that exceeds the other by this factor is the origin, not the cell size.
_MIN_ORIGIN_RATIO = 10


@dataclass(frozen=True)
class GridHeader:
    """The parsed header of a text grid. `last_line_number` is one-based."""

    last_line_number: int
    names: list[str]
    # (layers, rows, columns), or None if the header has no size.
    shape: tuple[int, ...] | None = None
    origin: tuple[float, ...] | None = None
    cell_size: tuple[float, ...] = (1.0, 1.0, 1.0)
    realisation_count: int = 1
    # The declared missing-value codes, or None.
    missing: tuple[float, ...] | None = None
    south_first: bool = True
    # Whether layers that are one cell wide are read as a vertical section.
    may_be_section: bool = True

    def extract_body(self, text: str) -> str:
        """Return the part of the file's `text` after the header."""
        return "".join(text.split("\n", self.last_line_number)[self.last_line_number :])


def find_header(text: str, stem: str) -> GridHeader | None:
    """Parse the header of `text`, or return None. An unnamed variable is named `stem`."""
    lines = [
        (line_number, split_tokens(line))
        for line_number, line in list_nonblank_lines(text[:MAX_HEADER_LENGTH])[:_MAX_HEADER_LINES]
    ]
    lines = [(line_number, row) for line_number, row in lines if row]
    if not lines:
        raise ValueError("it is empty.")
    return (
        _parse_esri_header(lines, stem) or _parse_geone_header(lines) or _parse_gslib_header(lines)
    )


def _convert_to_shape(sizes: list[float]) -> tuple[int, ...]:
    """Convert nx, ny and optionally nz to (layers, rows, columns)."""
    if not all(np.isfinite(n) and n == int(n) for n in sizes):
        raise ValueError(f"its header gives the size {sizes}, whose values must be integers.")
    nx_ny_nz = [*sizes, 1][:3]
    return tuple(int(n) for n in reversed(nx_ny_nz))


def _parse_esri_header(lines: NumberedRows, stem: str) -> GridHeader | None:
    """Parse key-value lines such as `ncols 80`. Return None if there is no ESRI header."""
    pairs = [(line_number, row) for line_number, row in lines[:_MAX_ESRI_LINES] if len(row) > 1]
    key_lines = [
        (line_number, row) for line_number, row in pairs if _ESRI_KEY.fullmatch(row[0].lower())
    ]
    if not {row[0].lower() for _, row in key_lines} & {"ncols", "nrows"}:
        return None
    keys = {
        _normalize_esri_key(row[0]): parse_numbers(row[1:2], line_number)[0]
        for line_number, row in key_lines
    }
    if missing_keys := {"ncols", "nrows"} - set(keys):
        raise ValueError(f"its ESRI header lacks {missing_keys.pop()}.")
    cell_size = [keys.get(f"d{axis}", keys.get("cellsize", 1.0)) for axis in "xy"]
    corner = [
        keys[f"{axis}llcenter"] - cell_length / 2
        if f"{axis}llcenter" in keys
        else keys.get(f"{axis}llcorner", 0.0)
        for axis, cell_length in zip("xy", cell_size, strict=True)
    ]
    return GridHeader(
        last_line_number=key_lines[-1][0],
        names=[stem],
        shape=_convert_to_shape([keys["ncols"], keys["nrows"]]),
        origin=(*corner, 0.0),
        cell_size=(*cell_size, 1.0),
        missing=(keys.get("nodata", -9999),),
        south_first=False,
    )


def _normalize_esri_key(token: str) -> str:
    """Return the canonical spelling of an ESRI key."""
    return token.lower().replace("centre", "center").removesuffix("_value")


def _parse_geone_header(lines: NumberedRows) -> GridHeader | None:
    """Parse comment lines such as `# NX 400`, and the variable names. Return None if absent."""
    # Maps each key to its line number and value.
    keys = {
        row[1].upper(): (line_number, row[2])
        for line_number, row in lines
        if row[0] == "#" and len(row) > 2
    }
    if not {"NX", "NY"} <= set(keys):
        return None
    _, order = keys.get("SORTING", (0, "+X+Y+Z"))
    if order.upper() not in ("+X+Y+Z", "+X+Y"):
        raise ValueError(f"its cells are sorted {order}. Save it with the sorting +X+Y+Z.")

    def get_axis_values(prefix: str, default: float) -> list[float]:
        """Return the values of keys such as NX, NY and NZ."""
        values = []
        for axis in "XYZ":
            if prefix + axis in keys:
                line_number, token = keys[prefix + axis]
                values += parse_numbers([token], line_number)
            else:
                values.append(default)
        return values

    uncommented = ((line_number, row) for line_number, row in lines if row[0][0] != "#")
    last_line_number, names = next(uncommented, (lines[-1][0], ["value"]))
    if parse_number(names[0]) is not None:  # There is no line of names.
        last_line_number -= 1
        names = ["value"]
    return GridHeader(
        last_line_number,
        names,
        shape=_convert_to_shape(get_axis_values("N", 1.0)),
        origin=tuple(get_axis_values("O", 0.0)),
        cell_size=tuple(get_axis_values("S", 1.0)),
    )


def _parse_gslib_header(lines: NumberedRows) -> GridHeader | None:
    """Parse the variable count, the names, and the geometry on or above the count line."""
    for line_index, ((_, row), (_, next_row)) in enumerate(pairwise(lines[:_MAX_GSLIB_LINES])):
        count = int(row[0]) if row[0].isdecimal() else 0
        names = [" ".join(name) for _, name in lines[line_index + 1 : line_index + 1 + count]]
        # With no data below the names, the count line may be a matrix row above a footer.
        has_data = len(lines) > line_index + 1 + count or len(row) == 1
        if len(names) == count and _are_names(names) and next_row != ["grid"] and has_data:
            title_lines = [title for _, title in lines[:line_index]]
            return _add_geometry(
                GridHeader(lines[line_index + count][0], names), title_lines, row[1:]
            )
    return None


def _are_names(names: list[str]) -> bool:
    """Return whether these are variable names. Beside other names, "Na" is sodium, not NaN."""
    first_tokens = [name.split()[0] for name in names]
    is_text = [parse_number(token) is None for token in first_tokens]
    return any(is_text) and all(
        text or token.isalpha() for text, token in zip(is_text, first_tokens, strict=True)
    )


def _add_geometry(
    header: GridHeader, title_lines: list[list[str]], count_tokens: list[str]
) -> GridHeader:
    """Add the geometry from the lines above the variable count, or from the tokens after it."""
    title = title_lines[-1] if title_lines else []
    # key=value options in the title resolve what the format leaves ambiguous.
    options = dict(token.lower().split("=", 1) for token in title if "=" in token)
    header = replace(header, may_be_section=options.get("section") != "no")
    if options.get("missing") and (code := parse_number(options["missing"])) is not None:
        header = replace(header, missing=(code,))
    if ["grid"] in title_lines[-4:-3]:  # GslibIO.jl writes one line per triple.
        sizes, origin, cell_size = map(_parse_leading_numbers, title_lines[-3:])
        return replace(
            header,
            shape=_convert_to_shape(sizes),
            origin=(*origin, 0.0)[:3],
            cell_size=(*cell_size, 1.0)[:3],
        )
    header_values = _parse_leading_numbers(count_tokens)
    if len(header_values) >= 2:
        return _add_count_line_geometry(header, header_values)
    return _add_title_geometry(header, title, options.get("first"))


def _add_count_line_geometry(header: GridHeader, header_values: list[float]) -> GridHeader:
    """Add the numbers after the variable count: nx, ny, and optionally nz and the geometry."""
    header = replace(header, shape=_convert_to_shape(header_values[:3]))
    if len(header_values) < 9:
        return header
    # GSLIB 90 appends the first cell's centre, the cell size and optionally the realisation count.
    centre = np.array(header_values[3:6])
    cell_size = header_values[6:9]
    return replace(
        header,
        origin=tuple((centre - np.divide(cell_size, 2)).tolist()),
        cell_size=tuple(cell_size),
        realisation_count=int(header_values[9]) if len(header_values) > 9 else 1,
    )


def _add_title_geometry(
    header: GridHeader, title: list[str], first_option: str | None
) -> GridHeader:
    """Add the numbers in the title: nx, ny, nz, and optionally the cell size and the origin."""
    header_values = _parse_leading_numbers(title)
    if len(header_values) >= 6:
        cell_size, origin = _split_size_and_origin(header_values[3:9], first_option)
        header = replace(header, origin=tuple(origin), cell_size=tuple(cell_size))
    if len(header_values) >= 2:
        return replace(header, shape=_convert_to_shape(header_values[:3]))
    # SGeMS writes "name (9x9x1)". The name itself may also match the size pattern.
    pattern = r"(\d+) ?x ?(\d+)(?: ?x ?(\d+))?"
    text = " ".join(title).lower()
    if match := re.search(rf"\( ?{pattern}", text) or re.search(pattern, text):
        return replace(header, shape=_convert_to_shape([float(n) for n in match.groups() if n]))
    return header


def _split_size_and_origin(
    header_values: list[float], first_option: str | None
) -> tuple[list[float], ...]:
    """Split the numbers after nx, ny and nz in a title into (cell size, origin)."""
    first = header_values[:3]
    second = [*header_values[3:], 0.0, 0.0, 0.0][:3]
    kind = (
        first_option
        if first_option in ("origin", "cell_size")
        else identify_first_triple(first, second)
    )
    if kind is None:
        raise ValueError(
            f"its title gives {first} and {second}, and either could be the cell size. "
            f"End that line with first=cell_size or first=origin."
        )
    cell_size, origin = (first, second) if kind == "cell_size" else (second, first)
    return [*cell_size[:2], cell_size[2] or 1.0], origin


def identify_first_triple(first: Sequence[float], second: Sequence[float]) -> str | None:
    """Return which triple of a title comes first: "cell_size", "origin", or None if ambiguous.

    Programs write them in either order.
    """
    # Cell sizes are positive, except that a plane's thickness may be written as 0.
    for axis_count in (2, 3):
        if min(second[:axis_count]) <= 0 < min(first[:axis_count]):
            return "cell_size"
        if min(first[:axis_count]) <= 0:
            return "origin" if min(second[:2]) > 0 else "cell_size"
    ratios = np.divide(first[:2], second[:2])
    # An origin is either the centre of a cell that starts at 0, or beyond the first cell.
    if (ratios == 0.5).all():
        return "origin"
    if (ratios == 2).all() or (ratios <= 1).all():
        return "cell_size"
    if (ratios > _MIN_ORIGIN_RATIO).all():
        return "origin"
    # Cells are usually square, whereas the x and y of an origin are seldom equal.
    first_is_square = first[0] == first[1]
    second_is_square = second[0] == second[1]
    if first_is_square != second_is_square:
        return "cell_size" if first_is_square else "origin"
    return None


def _parse_leading_numbers(row: list[str]) -> list[float]:
    """Return the numbers before the first non-numeric token of `row`."""
    values = []
    for value in map(parse_number, row):
        if value is None:
            break
        values.append(value)
    return values
