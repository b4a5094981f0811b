"""The reader of scattered points, such as wells and samples, from CSV or GSLIB text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from .file_access import PathLike, wrap_read_errors
from .grids.grid import find_gslib_missing, match_codes, normalize_codes
from .grids.grid_headers import GridHeader, find_header
from .grids.parsing import (
    NumberedRows,
    check_thousands_separators,
    count_used_cells,
    deduplicate_names,
    find_axis_columns,
    has_coordinate_names,
    parse_number,
    parse_numbers,
    read_text,
)

# Candidate delimiters. The first wins a tie.
_DELIMITERS = ";\t|, "
# Number of lines from which the delimiter and the numeric columns are determined.
_SAMPLE_LINE_COUNT = 200
# Identifiers that conversion to float would alter: 007, 12_3, or 16 or more digits.
_IDENTIFIER = re.compile(r"0\d+|\d+(_\d+)+|\d{16,}")
# Either a name, such as well 12D3, or a Fortran number without a decimal separator or a sign.
_BARE_FORTRAN_NUMBER = re.compile(r"\d+[dD]\d+")
_SUMMARY_LABEL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)


def read_points(path: PathLike, *, missing: float | Sequence[float] | None = None) -> pd.DataFrame:
    r"""Read wells or samples from a CSV or GSLIB point file.

    Parameters
    ----------
    path : path
        A UTF-8 text file. Numbers may have Fortran's D exponents, as in 1.5D+02.
    missing : number or numbers, optional
        The codes of missing values, besides an empty cell and NaN. The default for a GSLIB file
        is the conventional codes, such as -999, that are outside their column's data range.
        That default does not apply to coordinates.

    Returns
    -------
    pandas.DataFrame
        A row for each point, and the file's columns under their names; without names,
        "column 1" and so on. Text stays text, and missing values are NaN.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = Path(directory.name, "wells.csv")
    >>> _ = path.write_text("X;Y;facies\n10,5;20;sand\n30;40;shale\n")
    >>> bt.read_points(path)
          X   Y facies
    0  10.5  20   sand
    1  30.0  40  shale
    >>> directory.cleanup()
    """
    codes = normalize_codes(missing)
    with wrap_read_errors(path) as source:
        text = read_text(source)
        header = find_header(text, source.stem)
        names, rows = _parse_csv_rows(text) if header is None else _parse_gslib_rows(header, text)
        table = _build_table(names, rows)
    coordinates = [name for axis in "xyz" for name in find_axis_columns(table, axis)]
    for name, column in table.select_dtypes("number").items():
        if codes is not None:
            table[name] = column.mask(match_codes(column.to_numpy(), codes))
        elif header is not None and name not in coordinates:
            table[name] = column.mask(find_gslib_missing(column.to_numpy()))
    return table


def _split_rows(text: str, delimiter: str, first_line_number: int) -> NumberedRows:
    """Split `text` into rows of cells, and drop the empty rows."""
    normalized_text = text.replace("\t", " ") if delimiter == " " else text
    reader = csv.reader(io.StringIO(normalized_text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        if delimiter == " " and cells[-1:] == [""]:
            cells.pop()
        if any(cells):
            rows.append((first_line_number + reader.line_num - 1, cells))
    return rows


def _is_number(cell: str) -> bool:
    value = parse_number(cell)
    return value is not None and not np.isnan(value)


def _detect_and_split_rows(text: str, first_line_number: int = 1) -> NumberedRows:
    """Split `text` into rows of cells, at the delimiter that yields the most numbers."""
    sample = "\n".join(text.strip().split("\n", _SAMPLE_LINE_COUNT)[:_SAMPLE_LINE_COUNT])

    def score_delimiter(delimiter: str) -> tuple[bool, int]:
        """Return whether `delimiter` splits the rows validly, and how many numbers it yields."""
        rows = [row for _, row in _split_rows(sample, delimiter, 1)]
        # Spaces also split text such as "Well 1", so any other valid delimiter has priority.
        numeric_row_count = sum(sum(map(_is_number, row)) > 1 for row in rows)
        is_valid = delimiter != " " and 2 * numeric_row_count >= len(rows) and _splits_cleanly(rows)
        return is_valid, sum(_is_number(cell) for row in rows for cell in row)

    return _split_rows(text, max(_DELIMITERS, key=score_delimiter), first_line_number)


def _splits_cleanly(rows: list[list[str]]) -> bool:
    """Return False if a cell has several numbers, as "5 2" from "1,5 2,5" split at commas."""
    return not any(re.fullmatch(r"\d+(\s+-?\d+)+", cell) for row in rows for cell in row)


def _parse_gslib_rows(header: GridHeader, text: str) -> tuple[list[str], NumberedRows]:
    """Return the names in a GSLIB header, and a row for each record below it."""
    if len(header.names) < 2:
        raise ValueError("it has one variable, so it holds a grid, not points. Use read_grid.")
    width = len(header.names)
    rows = _detect_and_split_rows(header.extract_body(text), header.last_line_number + 1)
    # A long record may continue over several lines.
    records: NumberedRows = []
    for line_number, row in rows:
        if records and len(records[-1][1]) + len(row) <= width:
            records[-1][1].extend(row)
        else:
            records.append((line_number, row))
    return header.names, records


def _parse_csv_rows(text: str) -> tuple[list[str], NumberedRows]:
    """Return the column names, which may follow title lines, and the data rows."""
    rows = _detect_and_split_rows(text)
    numeric_columns = _find_numeric_columns(rows)
    if len(numeric_columns) < 2:
        raise ValueError("it has no two columns of numbers that could be coordinates.")

    def is_data_row(row: list[str]) -> bool:
        """Return whether `row` is a point, not a title or a header, from its numeric columns."""
        cells = [row[index] for index in numeric_columns if index < len(row)]
        text_count = sum(parse_number(cell) is None for cell in cells)
        count = sum(map(_is_number, cells))
        is_mostly_numbers = count > max(text_count, 1)
        is_sparse_point = len(cells) == len(numeric_columns) and count > 0 and not text_count
        return (is_mostly_numbers or is_sparse_point) and not has_coordinate_names(row)

    start = next((index for index, (_, row) in enumerate(rows) if is_data_row(row)), len(rows))
    leading_rows = [row for _, row in rows[:start]]
    # A title has one cell, whereas a header names nearly every numeric column.
    header_indices = [
        index
        for index, row in enumerate(leading_rows)
        if sum(map(bool, row)) >= max(2, len(numeric_columns) - 1)
    ]
    if not header_indices:
        return [], rows[start:]
    header_index = next(
        (index for index in reversed(header_indices) if has_coordinate_names(leading_rows[index])),
        header_indices[-1],
    )
    # Skip a row of units below the header: it has text in the numeric columns.
    sparse_rows = []
    for line_number, row in rows[header_index + 1 : start]:
        has_text = any(
            parse_number(row[index]) is None for index in numeric_columns if index < len(row)
        )
        if any(map(_is_number, row)) or not has_text:
            sparse_rows.append((line_number, row))
    names = [leading_rows[header_index][0].lstrip("# "), *leading_rows[header_index][1:]]
    if leading_rows[header_index][0] == "#" and len(names) > len(
        rows[-1][1]
    ):  # numpy.savetxt's header.
        names = names[1:]
    return names, sparse_rows + rows[start:]


def _find_numeric_columns(rows: NumberedRows) -> list[int]:
    """Return the indices of the columns that are numeric in most rows that have a number."""
    columns_by_row = [
        [index for index, cell in enumerate(row) if _is_number(cell)]
        for _, row in rows[-_SAMPLE_LINE_COUNT:]
    ]
    nonempty_columns = [columns for columns in columns_by_row if columns]
    counts = Counter(index for columns in nonempty_columns for index in columns)
    return sorted(index for index, count in counts.items() if 2 * count >= len(nonempty_columns))


def _build_table(names: list[str], rows: NumberedRows) -> pd.DataFrame:
    """Validate the rows, and return them as a table with a dtype for each column."""
    if not rows:
        raise ValueError("it holds no points.")
    width = count_used_cells(names) or max(count_used_cells(row) for _, row in rows)
    for line_number, row in rows:
        if not count_used_cells(row) <= width <= len(row):
            raise ValueError(
                f"line {line_number} has {len(row)} value(s), starting with {row[0][:40]!r}, "
                f"but there are {width} columns. Correct or remove that line."
            )
    padded_names = (names + [""] * width)[:width]
    column_names = deduplicate_names(
        [name or f"column {index + 1}" for index, name in enumerate(padded_names)]
    )
    check_thousands_separators(rows)
    _check_not_summary(*rows[-1])
    if has_coordinate_names(column_names):  # parse_numbers raises for a typo in x or y.
        coordinate_indices = [
            column_names.index(name)
            for axis in "xy"
            for name in find_axis_columns(column_names, axis)[:1]
        ]
        for line_number, row in rows:
            parse_numbers([row[index] for index in coordinate_indices], line_number)
    columns = zip(*(row[:width] for _, row in rows), strict=True)
    return pd.DataFrame(dict(zip(column_names, map(_convert_column, columns), strict=True)))


def _check_not_summary(line_number: int, row: list[str]) -> None:
    if _SUMMARY_LABEL.fullmatch(row[0]):
        raise ValueError(f"line {line_number} is {row[0]!r}, a summary row. Remove that line.")


def _has_identifiers(cells: tuple[str, ...]) -> bool:
    """Return whether a column has names that only look like numbers, such as 007 or 12D3."""
    if any(map(_IDENTIFIER.fullmatch, cells)):
        return True
    has_decimals = any("." in cell or "," in cell for cell in cells)
    return not has_decimals and any(map(_BARE_FORTRAN_NUMBER.fullmatch, cells))


def _convert_column(cells: tuple[str, ...]) -> pd.Series:
    """Convert a column to int64 if exact, else float; or to text if any cell is not a number."""
    values = [parse_number(cell) for cell in cells]
    if None in values or _has_identifiers(cells):
        return pd.Series([cell or None for cell in cells])
    column = pd.Series(values, dtype=float)
    is_integral = (column % 1 == 0).all() and column.abs().max() < 2**53
    return column.astype(np.int64) if is_integral else column
