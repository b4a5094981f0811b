"""Text decoding, number parsing and coordinate column names, for grids, matrices and points."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..file_access import PathLike, PointsNotGridError
from .grid import MAX_CELLS

_LITERAL_VALUES = {
    "true": 1.0,
    "false": 0.0,
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null"), np.nan),
}
_BLANK_CHARACTERS = ' \t,;"\r\n'
WHITESPACE = r"\s+"
_MAX_BYTES = 32 * MAX_CELLS
# (one-based line number, line) pairs.
type NumberedLines = list[tuple[int, str]]
# (one-based line number, cells) pairs.
type NumberedRows = list[tuple[int, list[str]]]
# In many locales, spreadsheets group digits with a non-breaking space.
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}(?!\d))")
# A number whose "." or "," could be a thousands separator or a decimal separator.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# The exponent letter of Fortran's double-precision notation, in lower case: 1.5d+02.
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.,])d(?=[-+−]?\d)")
_ENCODING_REMEDY = 'Save it as text with the UTF-8 encoding (in Excel, as "CSV UTF-8").'
_AXIS_NAMES = {
    "x": "x|east|easting|lon|long|longitude",
    "y": "y|north|northing|lat|latitude",
    "z": "z|elev|elevation",
}
# Prefixes and suffixes of an axis name: Xlocation, coord_x, UTM_Y, x_m.
_AXIS_AFFIXES = "loc|location|coord|coords|coordinate|pos|position|point|utm|m|km|ft|um|µm|mm|px"


def read_text(path: PathLike) -> str:
    """Return the contents of a UTF-8 text file, in Unicode normal form C."""
    if Path(path).stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is too large: the limit is {MAX_CELLS:,} values.")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = len(error.object[: error.end].splitlines())
        raise ValueError(
            f"its encoding is not UTF-8: line {line_number} has the byte "
            f"{error.object[error.start]:#04x}. {_ENCODING_REMEDY}"
        ) from error
    if "\0" in text:
        raise ValueError(f"it has NUL bytes, so it is not UTF-8 text. {_ENCODING_REMEDY}")
    # Without normalisation, one facies name typed on two systems could compare unequal.
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def deduplicate_names(names: list[str]) -> list[str]:
    """Append the one-based column number to each repeated name."""
    return [
        f"{name} ({index + 1})" if name in names[:index] else name
        for index, name in enumerate(names)
    ]


def list_nonblank_lines(text: str) -> NumberedLines:
    """Return the non-blank lines of `text` with their line numbers."""
    return [
        (line_number, line)
        for line_number, line in enumerate(text.split("\n"), 1)
        if line.strip(_BLANK_CHARACTERS)
    ]


def split_tokens(line: str) -> list[str]:
    """Split a header line into tokens.

    A comma between digits is a decimal separator, unless commas are the only delimiter.
    """
    if re.search(r"[\s;]", line.strip(_BLANK_CHARACTERS)):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return re.findall(r'[^\s,;"]+', line)


def parse_number(cell: str) -> float | None:
    """Parse one cell. Return NaN for a missing value, and None for non-numeric text."""
    cell = cell.strip(' \t"').lower()
    if not cell.isascii():
        cell = _THOUSANDS_SPACE.sub("", cell)
    if "d" in cell:
        cell = _FORTRAN_EXPONENT.sub("e", cell)
    try:
        return (
            _LITERAL_VALUES[cell]
            if cell in _LITERAL_VALUES
            else float(cell.replace(",", ".").replace("−", "-"))
        )
    except ValueError:
        return None


def detect_delimiter(line: str) -> str:
    """Return the delimiter of `line`. A comma may instead be a decimal separator."""
    for delimiter in ";\t|":
        if delimiter in line:
            return delimiter
    unquoted = re.sub(r'"[^"]*"', "0", line.strip())
    return "," if "," in unquoted and not re.search(r"\d\s+[-\d]", unquoted) else WHITESPACE


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter`, except inside quotes."""
    return (
        line.split() if delimiter == WHITESPACE else next(csv.reader([line], delimiter=delimiter))
    )


def parse_rows(lines: NumberedLines, delimiter: str, skipped_columns: int = 0) -> np.ndarray:
    """Parse numbered lines into a float matrix, NaN where a cell is empty."""
    import pandas as pd  # Slow to import, and not needed for image files.

    try:
        table = pd.read_csv(
            io.StringIO("\n".join(line for _, line in lines)),
            sep=delimiter,
            header=None,
            low_memory=False,
        )
        values = table.iloc[:, skipped_columns:].to_numpy(float)
        # pandas pads short rows with NaN, so only a last column without NaN rules them out.
        if not np.isnan(values[:, -1]).any():
            return values
    except ValueError, IndexError:
        pass
    return _parse_cell_by_cell(lines, delimiter, skipped_columns)


def count_used_cells(row: list[str]) -> int:
    """Count the cells up to the last that is not empty."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _parse_cell_by_cell(lines: NumberedLines, delimiter: str, skipped_columns: int) -> np.ndarray:
    """Parse rows on the slow path, which accepts decimal commas and reports line numbers."""
    rows = [split_cells(line, delimiter)[skipped_columns:] for _, line in lines]
    width = max(map(count_used_cells, rows))
    # A comma in every cell is a fixed decimal format: small values have no thousands separator.
    if not all("," in cell for row in rows for cell in row[:width]):
        check_thousands_separators(
            [(line_number, row) for (line_number, _), row in zip(lines, rows, strict=True)]
        )
    values = []
    for (line_number, _), row in zip(lines, rows, strict=True):
        if len(row) < width:
            raise ValueError(
                f"line {line_number} has {len(row)} values, where others have {width}."
            )
        values.append(parse_numbers(row[:width], line_number))
    return np.array(values)


def check_thousands_separators(rows: NumberedRows) -> None:
    """Raise ValueError for 1,234 unless other cells have decimal commas; for 1.234 if they do."""
    punctuated_cells = [
        (line_number, cell.strip())
        for line_number, row in rows
        for cell in row
        if ("," in cell or "." in cell) and parse_number(cell) is not None
    ]
    has_decimal_commas = any(
        "," in cell and not _AMBIGUOUS_NUMBER.fullmatch(cell) for _, cell in punctuated_cells
    )
    ambiguous_separator = "." if has_decimal_commas else ","
    for line_number, cell in punctuated_cells:
        if ambiguous_separator in cell and _AMBIGUOUS_NUMBER.fullmatch(cell):
            raise ValueError(
                f"line {line_number} has {cell!r}, whose {ambiguous_separator!r} could mark "
                f"thousands or decimals. Save the file with decimal points, and without thousands "
                f"separators."
            )


def parse_numbers(row: list[str], line_number: int) -> list[float]:
    """Parse cells that must all be numbers or missing."""
    values = []
    for cell in row:
        if (value := parse_number(cell)) is None:
            raise ValueError(f"line {line_number} has {cell[:40]!r} where a number should be.")
        values.append(value)
    return values


def _parse_whitespace_separated(text: str) -> np.ndarray:
    """Parse whitespace-separated numbers, as integers if that is exact."""
    # Most grids contain integers, which parse ten times as fast as floats.
    with suppress(ValueError):
        values = np.fromstring(text, np.int64, sep=" ")
        is_exact = not values.size or -(2**53) < values.min() <= values.max() < 2**53
        # numpy parses a sign without digits as an integer.
        has_bare_sign = any(sign in text and re.search(rf"\{sign}(?!\d)", text) for sign in "+-")
        if is_exact and not has_bare_sign:
            return values
    # numpy does not parse Fortran's D exponents.
    return np.fromstring(text.replace("D", "e").replace("d", "e"), sep=" ")


def parse_stream(body: str, first_line_number: int, expected_count: int) -> np.ndarray:
    """Parse values regardless of line breaks. `first_line_number` is that of `body` in the file."""
    with suppress(ValueError):
        return _parse_whitespace_separated(body.strip())
    # The slow path accepts other delimiters, and reports the line number of an invalid cell.
    lines = list_nonblank_lines(body)
    delimiter = detect_delimiter(lines[0][1])
    if (
        delimiter == "," and len(lines) == expected_count
    ):  # One value per line, with decimal commas.
        delimiter = ";"
    values = []
    for line_number, line in lines:
        values += parse_numbers(
            split_cells(line.strip(_BLANK_CHARACTERS), delimiter),
            first_line_number + line_number - 1,
        )
    return np.array(values)


def find_axis_columns(names: Iterable[object], axis: str) -> list[str]:
    """Return the column names that denote `axis`: "x", "y" or "z". The bare letter has priority."""
    pattern = re.compile(f"({_AXIS_AFFIXES})?({_AXIS_NAMES[axis]})({_AXIS_AFFIXES}){{0,2}}")
    # Strip punctuation and any unit in brackets.
    normalized_names = {
        str(name): re.sub(r"[(\[].*|[\W_]", "", str(name).lower()) for name in names
    }
    exact_matches = [name for name, normalized in normalized_names.items() if normalized == axis]
    return exact_matches or [
        name for name, normalized in normalized_names.items() if pattern.fullmatch(normalized)
    ]


def has_coordinate_names(names: list[str]) -> bool:
    """Return whether `names` include both an x and a y column."""
    return all(find_axis_columns(names, axis) for axis in "xy")


def create_points_error(names: list[str]) -> PointsNotGridError:
    """Return the error for a point file with the columns `names` that is read as a grid."""
    return PointsNotGridError(
        f"it holds scattered points ({', '.join(names)}), not a grid. Use read_points."
    )
