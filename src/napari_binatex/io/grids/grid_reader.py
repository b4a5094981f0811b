"""The reader of ESRI ASCII grids, GSLIB grids and plain matrices.

The format is determined by the contents, not by the suffix. A matrix may have the titles and the
row and column labels that spreadsheets add.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path

import numpy as np

from ...core.validation import check_integer
from ..file_access import PathLike, PointsNotGridError, check_header_shape, wrap_read_errors
from .grid import (
    MAX_CELLS,
    Grid,
    Section,
    find_gslib_missing,
    mask_and_downcast,
    match_codes,
    normalize_codes,
)
from .grid_headers import MAX_HEADER_LENGTH, GridHeader, find_header
from .parsing import (
    WHITESPACE,
    NumberedLines,
    create_points_error,
    deduplicate_names,
    detect_delimiter,
    has_coordinate_names,
    list_nonblank_lines,
    parse_number,
    parse_rows,
    parse_stream,
    read_text,
    split_cells,
    split_tokens,
)

_MAX_TITLE_LINES = 20
# A longer string of 0 and 1 is a row of bits, not one number.
_MAX_DIGITS = 15
# A first row or column 0, 1, 2, ... is an index if more than this fraction of it is outside the
# range of the other values. A lower limit would drop data.
_MIN_INDEX_OUTLIER_FRACTION = 0.75
# A wider table with columns x and y is a matrix with letters as column names.
_MAX_POINT_COLUMNS = 15
# A sequence 0, 1, 2, ... of up to this length could be one cell of each phase.
_MAX_PHASES = 8
# Spreadsheet placeholders for a number, such as a dash or #DIV/0!.
_PLACEHOLDER = re.compile(r"[-\u2013\u2014?*]|#[A-Z/0]+[!?]")


def read_grid(
    path: PathLike,
    *,
    shape: Sequence[int] | None = None,
    missing: float | Sequence[float] | None = None,
) -> Grid:
    r"""Read every variable of a GSLIB or SGeMS grid, an ESRI ASCII grid, or a CSV or text matrix.

    Parameters
    ----------
    path : path
        A UTF-8 text file. Numbers may have Fortran's D exponents, as in 1.5D+02.
    shape : (rows, columns) or (layers, rows, columns), optional
        The size, for a file that does not state it: in GSLIB's terms (ny, nx) or (nz, ny, nx).
        If a GSLIB file holds several such grids, they are realisations, along a first axis.
        For a matrix, it also determines whether a first row or column, or an empty row, is data.
    missing : number or numbers, optional
        The codes of missing cells, besides NaN and any code that the file declares. The default
        for a GSLIB file is the conventional codes, such as -999, that are outside the data range.
        Pass () to read them as data.

    Returns
    -------
    Grid
        Values as they are in the file, north up, with missing cells masked.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = Path(directory.name, "a.gslib")
    >>> _ = path.write_text("3 2 1\n1\nfacies\n0 0 1\n2 -999 1\n")
    >>> bt.read_grid(path).variables["facies"].tolist()
    [[2, None, 1], [0, 0, 1]]
    >>> directory.cleanup()
    """
    checked_shape = None if shape is None else _check_shape(shape)
    codes = normalize_codes(missing)
    with wrap_read_errors(path) as source:
        text = read_text(source)
        header = find_header(text, source.stem)
        if header is not None:
            return _parse_grid(header, header.extract_body(text), checked_shape, codes)
        values = parse_matrix(text, checked_shape)
        return Grid(
            {source.stem: mask_and_downcast(values, match_codes(values, codes or ()))},
            is_matrix=True,
        )


def has_grid_header(path: PathLike) -> bool:
    """Return whether the file starts with an ESRI or GSLIB header, valid or not."""
    try:
        # Only the ASCII structure is inspected here. read_grid reports an invalid encoding.
        with Path(path).open(encoding="utf-8-sig", errors="surrogateescape") as file:
            head = file.read(MAX_HEADER_LENGTH)
    except OSError:
        return False
    if "\0" in head:
        return False
    try:
        return find_header(head, "") is not None
    except ValueError:
        return bool(head.strip())


def _check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if np.ndim(shape) != 1 or not 2 <= len(shape) <= 4:
        raise ValueError(
            f"shape must be (rows, columns), optionally preceded by layers and realisations, "
            f"not {shape!r}."
        )
    return tuple(
        check_integer("Each axis length in shape", length, 1, MAX_CELLS) for length in shape
    )


def _parse_grid(
    header: GridHeader, body: str, shape: tuple[int, ...] | None, codes: tuple[float, ...] | None
) -> Grid:
    """Parse the values after the header into masked, north-up variables."""
    cells = _parse_cells(header, body, shape)
    if header.missing is not None:
        codes = (*header.missing, *(codes or ()))
    _, layers, rows, columns, _ = cells.shape
    section: Section = None
    if layers > 1 and 1 in (rows, columns) and header.may_be_section:
        section = "xz" if rows == 1 else "yz"
        cells = cells.reshape(len(cells), 1, layers, rows * columns, -1)
    if header.south_first:  # A section is stored from the bottom up.
        cells = cells[:, :, ::-1]
    # Drop the realisation and layer axes if their length is 1.
    cells = cells.squeeze(tuple(axis for axis in (0, 1) if cells.shape[axis] == 1))
    variables = {}
    nodata = header.missing[0] if header.missing else None
    for name, values in zip(
        deduplicate_names(header.names), np.moveaxis(cells, -1, 0), strict=True
    ):
        missing_mask = find_gslib_missing(values) if codes is None else match_codes(values, codes)
        variables[name] = mask_and_downcast(values, missing_mask)
        if nodata is None and missing_mask.any():
            nodata = float(values.flat[missing_mask.argmax()])
    return Grid(variables, header.origin, header.cell_size, section, nodata=nodata)


def _parse_cells(header: GridHeader, body: str, shape: tuple[int, ...] | None) -> np.ndarray:
    """Return (realisations, layers, rows, columns, variables), in the order of the file."""
    if shape is not None:
        realisation_count, *lengths = (1, 1, *shape)[-4:]
        header = replace(header, shape=tuple(lengths), realisation_count=realisation_count)
    if header.shape is None:
        raise _create_no_shape_error(header.names)
    grid_shape = (*header.shape, len(header.names))
    check_header_shape((header.realisation_count, *grid_shape), MAX_CELLS)
    expected_count = header.realisation_count * prod(grid_shape)
    values = parse_stream(body, header.last_line_number + 1, expected_count)
    grid_count, remainder = divmod(len(values), prod(grid_shape))
    is_multiple = grid_count > 0 and not remainder
    allows_any_count = shape is not None and len(shape) < 4  # No realisation count.
    if len(values) == expected_count or (is_multiple and allows_any_count):
        return values.reshape(grid_count, *grid_shape)
    if shape is None and has_coordinate_names(header.names):  # The title was not a size.
        raise create_points_error(header.names)
    problem = "it is cut short" if len(values) < expected_count else "it has too many values"
    source = "its header" if shape is None else f"shape={shape}"
    remedy = (
        f" If those are {grid_count} realisations, pass shape={header.shape}."
        if is_multiple
        else ""
    )
    raise ValueError(
        f"{problem}: {source} promises {expected_count:,}, and it holds {len(values):,}.{remedy}"
    )


def _create_no_shape_error(names: list[str]) -> ValueError:
    """Return the error for a GSLIB file with no size. With several variables it may be points."""
    if has_coordinate_names(names):
        return create_points_error(names)
    remedy = "Pass shape=(nz, ny, nx) to read_grid, or make its first line 'nx ny nz'."
    if len(names) == 1:
        return ValueError(f"the file gives no shape. {remedy}")
    return PointsNotGridError(
        f"the file gives no shape. If it holds scattered points ({', '.join(names)}), use "
        f"read_points. If it is a grid: {remedy}"
    )


def parse_matrix(text: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Parse a matrix, with NaN for empty cells. `shape` resolves ambiguous layouts."""
    lines = [
        (line_number, line)
        for line_number, line in list_nonblank_lines(text)
        if not line.lstrip().startswith("# ")
    ]
    if not lines:
        raise ValueError("it holds no numbers.")
    rows = [line.strip() for _, line in lines]
    if _are_bit_rows(rows):
        bits = np.array([np.frombuffer(row.encode(), np.uint8) - ord("0") for row in rows])
        return bits if shape is None else _select_by_shape([bits], shape)

    # Detect the delimiter on the line with the most numbers, as titles have other punctuation.
    delimiter = detect_delimiter(max(rows[-_MAX_TITLE_LINES:], key=_count_numbers))
    has_row_names = _has_row_names(lines, delimiter)

    # The last line above the data may name its columns.
    title_count = _count_titles(lines, delimiter, has_row_names)
    column_names = split_cells(lines[title_count - 1][1], delimiter) if title_count else []
    names_line_number = lines[title_count - 1][0] if title_count else 0  # One-based.
    if (
        shape is None
        and has_coordinate_names(column_names)
        and len(column_names) <= _MAX_POINT_COLUMNS
    ):
        raise create_points_error([name.strip() for name in column_names])
    lines = lines[title_count:]
    first_row = split_cells(lines[0][1], delimiter)
    last_row = split_cells(lines[-1][1], delimiter)
    has_column_names = all(map(str.strip, column_names[1:])) and len(column_names) == len(last_row)

    # Empty trailing columns are spreadsheet padding, unless they have names.
    name_column_count = 1 if has_row_names else 0
    values = parse_rows(lines, delimiter, name_column_count)
    if (
        has_column_names
        and (empty_column_count := len(column_names) - name_column_count - values.shape[1]) > 0
    ):
        values = _append_missing_columns(values, empty_column_count)

    # Empty rows may be missing cells, except between a title and the data.
    start_line = lines[0][0] if title_count and not has_column_names else names_line_number
    empty_lines = _find_empty_rows(text, delimiter, values.shape[1], start_line)
    row_indices = np.searchsorted([line_number for line_number, _ in lines], empty_lines)
    with_empty_rows = np.insert(values, row_indices, np.nan, 0) if empty_lines else values

    # `shape` selects among the candidate layouts. Without it, an ambiguous layout is an error.
    if shape is not None:
        empty_column_count = max(len(first_row) - name_column_count - values.shape[1], 0)
        candidates = [values, with_empty_rows]
        return _select_by_shape(
            candidates
            + [_append_missing_columns(candidate, empty_column_count) for candidate in candidates],
            shape,
        )
    if len(values) == 1 and values.size > 1 and delimiter == WHITESPACE:
        raise ValueError(
            f"the file gives no shape: all {values.size:,} values are on one line. "
            f"Pass shape= to read_grid."
        )
    has_empty_corner = not (column_names or first_row)[0].strip(' "')
    data = values if has_row_names else _drop_labels(values, bool(column_names), has_empty_corner)
    if (
        empty_lines
        and data.shape == values.shape
        and _are_missing_rows(empty_lines, row_indices, values)
    ):
        return with_empty_rows
    return data


def _append_missing_columns(values: np.ndarray, column_count: int) -> np.ndarray:
    """Append `column_count` columns of NaN."""
    return np.pad(values, ((0, 0), (0, column_count)), constant_values=np.nan)


def _count_numbers(line: str) -> int:
    return sum(parse_number(token) is not None for token in split_tokens(line))


def _are_bit_rows(lines: list[str]) -> bool:
    """Return whether `lines` are undelimited rows of 0 and 1, rather than a column of numbers."""
    has_equal_rows = all(len(line) == len(lines[0]) > 2 and not line.strip("01") for line in lines)
    return (
        has_equal_rows
        and len(lines) > 1
        and (len(lines[0]) > _MAX_DIGITS or any(line[0] == "0" for line in lines))
    )


def _has_row_names(lines: NumberedLines, delimiter: str) -> bool:
    """Return whether the first column holds names. A name on only the last line is a footer."""
    last_row = split_cells(lines[-1][1], delimiter)
    names = (split_cells(line, delimiter)[0] for _, line in lines[-2:])
    return (
        _is_data_row(last_row, has_row_names=True)
        and parse_number(last_row[0]) is None
        and all(parse_number(name) is None or not name.strip() for name in names)
    )


def _count_titles(lines: NumberedLines, delimiter: str, has_row_names: bool) -> int:
    """Count the lines above the first row of data."""
    for count, (_, line) in enumerate(lines[:_MAX_TITLE_LINES]):
        if _is_data_row(split_cells(line, delimiter), has_row_names):
            return count
    if has_coordinate_names(
        column_names := split_cells(lines[0][1], delimiter)
    ):  # Most columns are text.
        raise create_points_error(column_names)
    raise ValueError("it is not a grid or a matrix of numbers.")


def _is_data_row(row: list[str], has_row_names: bool) -> bool:
    """Return whether `row` is data. A row with a typo is, so that it is reported, not skipped."""
    value_cells = row[1:] if has_row_names else row
    nonblank_cells = [cell.strip() for cell in value_cells if cell.strip()]
    text_cells = [cell for cell in nonblank_cells if parse_number(cell) is None]
    number_count = len(nonblank_cells) - len(text_cells)
    is_mostly_numeric = 2 * number_count > len(value_cells)
    return is_mostly_numeric or (number_count > 0 and all(map(_PLACEHOLDER.fullmatch, text_cells)))


def _find_empty_rows(text: str, delimiter: str, width: int, start_line: int) -> list[int]:
    """Return the numbers of the lines after `start_line` that have `width` empty cells."""
    if delimiter == WHITESPACE or width == 1:
        return []
    return [
        line_number
        for line_number, line in enumerate(text.split("\n"), 1)
        if line_number > start_line
        and not line.strip(f' "{delimiter}')
        and line.count(delimiter) >= width - 1
    ]


def _are_missing_rows(empty_lines: list[int], row_indices: np.ndarray, values: np.ndarray) -> bool:
    """Return whether empty rows are missing cells, rather than spreadsheet padding.

    `empty_lines` are their line numbers, and `row_indices` their insertion indices in `values`.
    """
    above_data = row_indices < len(values)
    is_double_spaced = len(values) > 2 and set(range(1, len(values))) <= set(row_indices)
    if is_double_spaced:
        return False
    if np.isnan(values).any():  # The file writes missing values as empty cells.
        return True
    if not above_data.any():
        return False
    raise ValueError(
        f"line {empty_lines[0]} is an empty row, which could be missing cells or only "
        f"spacing. Remove it, fill it with NaN, or pass shape= to read_grid."
    )


def _select_by_shape(candidates: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the candidate that has `shape`, if necessary without its index row or column."""
    for skipped_rows, skipped_columns, values in product((0, 1), (0, 1), candidates):
        # A first row or column may be dropped only if it could be an index.
        if skipped_rows and not _is_evenly_spaced(values[0, skipped_columns:]):
            continue
        if skipped_columns and not _is_evenly_spaced(values[skipped_rows:, 0]):
            continue
        data = values[skipped_rows:, skipped_columns:]
        is_stream = 1 in values.shape  # One row or column can take any shape.
        if data.size == prod(shape) and (is_stream or data.shape[1] == shape[-1]):
            return data.reshape(shape)
    rows, columns = candidates[0].shape
    raise ValueError(f"it has {rows:,} row(s) of {columns:,} values, which is not shape={shape}.")


def _is_consecutive(values: np.ndarray, min_length: int = 3) -> bool:
    """Return whether `values` are at least `min_length` consecutive integers from 0 or 1."""
    return len(values) >= min_length and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _is_evenly_spaced(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return len(steps) > 0 and steps[0] != 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def _drop_labels(values: np.ndarray, has_column_names: bool, has_empty_corner: bool) -> np.ndarray:
    """Drop a first row or column of labels, as pandas and R write them."""
    if (
        has_empty_corner
        and has_column_names
        and values.shape[1] > 1
        and _is_consecutive(values[:, 0], 1)
    ):
        return values[:, 1:]
    if has_empty_corner and not has_column_names and min(values.shape) > 1:
        first_row = values[0, 1:]
        first_column = values[1:, 0]
        interior = values[1:, 1:]
        are_axes = (
            min(interior.shape) > 2
            and _is_evenly_spaced(first_row)
            and _is_evenly_spaced(first_column)
        )
        is_ramp = all(map(_is_evenly_spaced, interior))  # If so, the first row is data too.
        if (_is_consecutive(first_row) and _is_consecutive(first_column, 1)) or (
            are_axes and not is_ramp
        ):
            return interior
    if not has_column_names and _is_index(values[0], values[1:], "row"):
        values = values[1:]
    if _is_index(values[:, 0], values[:, 1:], "column"):
        values = values[:, 1:]
    return values


def _is_index(first: np.ndarray, rest: np.ndarray, axis_name: str) -> bool:
    """Return whether the first row or column is an index. Raise ValueError if it is ambiguous."""
    if not (rest.size and _is_consecutive(first)):
        return False
    is_outlier = (first < np.fmin.reduce(rest, None)) | (first > np.fmax.reduce(rest, None))
    if len(first) > _MAX_PHASES and is_outlier.mean() > _MIN_INDEX_OUTLIER_FRACTION:
        return True
    raise ValueError(
        f"its first {axis_name} counts {first[0]:g}, {first[1]:g}, {first[2]:g} and so on, "
        f"which could be data or labels. Pass the shape of the data to read_grid as shape=, or "
        f"remove the labels."
    )
