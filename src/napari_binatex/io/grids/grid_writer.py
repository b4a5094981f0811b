"""Writers for GSLIB grids, ESRI ASCII grids and plain matrices."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..file_access import PathLike, squeeze_to_plane
from ..output import open_output
from .grid import Grid, find_gslib_missing, find_unused_code, match_codes
from .grid_headers import identify_first_triple
from .parsing import parse_number

# The missing-value code that each format's programs expect.
_GSLIB_MISSING_CODES = {".gslib": -999, ".sgems": -9966699, ".dat": -999}
_MATRIX_DELIMITERS = {".csv": ",", ".txt": "\t", ".tsv": "\t"}
MAP_SUFFIXES = (*_GSLIB_MISSING_CODES, ".asc")
GRID_SUFFIXES = (*MAP_SUFFIXES, *_MATRIX_DELIMITERS)
# GDAL reads an ESRI grid as 32-bit values unless its NODATA value requires 64 bits.
_FLOAT64_NODATA = "-1.0e+300"
_CELLS_PER_WRITE = 1 << 20


def write_grid(path: PathLike, grid: Grid, *, overwrite: bool = False) -> None:
    """Write a grid of one variable, in the format of the suffix of `path`.

    Masked and NaN cells are written as missing, with the code `grid.nodata` where the format
    allows it. `overwrite` is passed to `open_output`.
    """
    suffix = Path(path).suffix.lower()
    ((name, values),) = grid.variables.items()
    values = np.ma.masked_invalid(values.astype(np.uint8) if values.dtype == bool else values)
    with open_output(path, overwrite=overwrite) as file:
        if suffix in _GSLIB_MISSING_CODES:
            # SGeMS recognises no code but its own.
            nodata = None if suffix == ".sgems" else _get_usable_nodata(values, grid)
            code = _GSLIB_MISSING_CODES[suffix] if nodata is None else nodata
            _write_gslib(file, name, values, grid, code)
        elif suffix == ".asc":
            _write_esri(file, squeeze_to_plane(values, suffix), grid)
        else:
            _write_rows(file, squeeze_to_plane(values, suffix), _MATRIX_DELIMITERS[suffix], "NaN")


def _get_usable_nodata(values: np.ndarray, grid: Grid) -> float | None:
    """Return `grid.nodata`, as an int if possible; or None if a valid cell has that value."""
    nodata = grid.nodata
    if nodata is None or not np.isfinite(nodata):
        return None
    nodata = float(nodata)
    if match_codes(np.ma.compressed(values), [nodata]).any():
        return None
    return int(nodata) if nodata.is_integer() and abs(nodata) < 2**31 else nodata


def _write_gslib(
    file: BinaryIO, name: str, values: np.ndarray, grid: Grid, default_code: float
) -> None:
    """Write the title, the variable count, the variable name, and one value per line.

    Missing cells are written as `default_code`, unless a valid cell has that value.
    """
    cells = _reorder_for_gslib(values, grid)
    realisation_count, nz, ny, nx = cells.shape
    origin = grid.origin or (0, 0, 0)
    title: list[object] = [nx, ny, nz]
    count_line: list[object] = [1]
    if realisation_count > 1:  # GSLIB 90 format: the count follows the cell geometry.
        centre = np.add(origin, np.divide(grid.cell_size, 2)).tolist()
        count_line += [nx, ny, nz, *centre, *grid.cell_size, realisation_count]
    elif grid.origin is not None or set(grid.cell_size) != {1}:
        title += [*grid.cell_size, *origin]
        if identify_first_triple(grid.cell_size, origin) != "cell_size":
            title.append("first=cell_size")
    # The title is free text. An option is added only if the file would be misread without it.
    if nz > 1 and 1 in (nx, ny) and grid.section is None:
        title.append("section=no")
    code = default_code
    dtype = np.result_type(values, np.int32 if isinstance(code, int) else np.float64)
    written_values = np.ma.filled(values.astype(dtype), code)
    if (find_gslib_missing(written_values) != np.ma.getmaskarray(values)).any():
        if match_codes(np.ma.compressed(values), [code]).any():
            code = find_unused_code(values, int(code), -1)
        title.append(f"missing={code}")
    # A name that parses as a number would be read as data.
    variable = (
        "_".join(name.split()) if name[:1].isalpha() and parse_number(name) is None else "value"
    )
    for line in (title, count_line, [variable]):
        file.write(f"{' '.join(map(str, line))}\n".encode())
    _write_rows(file, cells.reshape(-1, values.shape[-1]), "\n", str(code))


def _reorder_for_gslib(values: np.ndarray, grid: Grid) -> np.ndarray:
    """Return (realisations, nz, ny, nx), starting at the south row or the bottom of a section."""
    cells = values[..., ::-1, :]
    if grid.section is not None:
        cells = cells[..., None, :] if grid.section == "xz" else cells[..., None]
    if cells.ndim > 4:
        raise ValueError(
            f"A GSLIB grid has three axes and realisations, but the image has shape "
            f"{values.shape}. Save it as .tif."
        )
    return cells.reshape((1, 1, *cells.shape)[-4:])


def _write_esri(file: BinaryIO, values: np.ndarray, grid: Grid) -> None:
    """Write the header, and then the rows from north to south."""
    # The format has only x and y, so a section's two axes are written as those.
    axes = ["xyz".index(axis) for axis in grid.section or "xy"]
    dx, dy = (grid.cell_size[axis] for axis in axes)
    x, y = ((grid.origin or (0, 0, 0))[axis] for axis in axes)
    if _needs_64_bits(values):
        missing = _FLOAT64_NODATA
    else:
        nodata = _get_usable_nodata(values, grid)
        missing = str(find_unused_code(values, -9999, -1) if nodata is None else nodata)
    header = {
        "ncols": values.shape[1],
        "nrows": len(values),
        "xllcorner": x,
        "yllcorner": y,
        **({"cellsize": dx} if dx == dy else {"dx": dx, "dy": dy}),
        "NODATA_value": missing,
    }
    file.write("".join(f"{key} {value}\n" for key, value in header.items()).encode())
    _write_rows(file, values, " ", missing)


def _needs_64_bits(values: np.ndarray) -> bool:
    """Return whether int32 would overflow, or float32 would have an error of 1 or more."""
    valid_values = np.ma.compressed(values)
    max_magnitude = max(-float(valid_values.min(initial=0)), float(valid_values.max(initial=0)))
    return max_magnitude >= 2**31 or (max_magnitude > 2**24 and valid_values.dtype.kind == "f")


def _write_rows(file: BinaryIO, rows: np.ndarray, delimiter: str, missing: str) -> None:
    """Write delimited rows. Each distinct value is formatted once, as most grids have few."""
    for chunk in np.array_split(rows, min(1 + rows.size // _CELLS_PER_WRITE, len(rows))):
        unique_values = np.unique(np.ma.compressed(chunk))
        tokens = [str(value).removesuffix(".0") for value in unique_values]
        if np.ma.is_masked(chunk):
            tokens.append(missing)
        inner_tokens = np.array([token + delimiter for token in tokens], "S")
        final_tokens = np.array([token + "\n" for token in tokens], "S")
        token_indices = unique_values.searchsorted(np.asarray(chunk))
        token_indices[np.ma.getmaskarray(chunk)] = len(unique_values)
        cells = inner_tokens[token_indices]
        cells[:, -1] = final_tokens[token_indices[:, -1]]
        file.write(
            cells.tobytes().translate(None, b"\0")
        )  # Remove the NUL padding of short tokens.
