"""The `Grid` class, and the numeric codes that mark missing cells in files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

MAX_CELLS = 1 << 28
type Section = Literal["xz", "yz"] | None
# Missing-value codes of GSLIB, SGeMS, geone and well logs. Their files do not declare them.
_GSLIB_CODES = (-99, -999, -999.25, -9999, -99999, -997799, -9966699, -9999999)
# GSLIB programs trim values beyond ±1e21, which float32 rounds down slightly.
_GSLIB_LIMIT = 0.999999e21
# A code is treated as data if the data range extends to within this fraction of it.
_CODE_TOLERANCE = 0.1
# With more distinct values than this beyond _GSLIB_LIMIT, they are measurements, not codes.
_MAX_EXTREME_CODES = 3


@dataclass(frozen=True)
class Grid:
    """The contents of a text grid, as `read_grid` returns it.

    Parameters
    ----------
    variables : dict of arrays
        Each is (rows, columns) or (layers, rows, columns), with north in the first row.
        Several realisations add a first axis. It is a masked array if cells are missing.
    origin : (x, y, z) or None
        The outer corner of the south-west cell of the first layer, if the file gives it.
    cell_size : (x, y, z)
    section : "xz", "yz" or None
        For a vertical section, the axes that it spans. Its top is then in the first row, and
        x or y grows along the columns.
    is_matrix : bool
        Whether the file is a plain matrix, which has no georeference.
    nodata : float or None
        The code of missing cells: the one that the file declares, or else the first that it uses.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> grid = bt.Grid({"facies": np.eye(3)}, origin=(100, 200, 0), cell_size=(5, 5, 1))
    >>> grid.variables["facies"].shape, grid.section
    ((3, 3), None)
    """

    variables: dict[str, np.ndarray]
    origin: tuple[float, ...] | None = None
    cell_size: tuple[float, ...] = (1.0, 1.0, 1.0)
    section: Section = None
    is_matrix: bool = False
    nodata: float | None = None

    def __post_init__(self) -> None:
        if self.section not in (None, "xz", "yz"):
            raise ValueError(f"section must be 'xz', 'yz' or None, not {self.section!r}.")
        is_finite = np.isfinite([*self.cell_size, *(self.origin or ())]).all()
        if not is_finite or min(self.cell_size) <= 0:
            raise ValueError(
                f"cell_size {self.cell_size} must be positive, and origin {self.origin} finite."
            )


def mask_and_downcast(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Mask the missing cells, and cast integral values to the smallest dtype that holds them."""
    missing = missing | np.isnan(values)
    filled = np.where(missing, 0, values)
    low, high = filled.min(), filled.max()
    is_integral = values.dtype.kind == "i" or (filled == np.rint(filled)).all()
    if is_integral and max(-low, high) < 2**31:
        smallest_type = np.result_type(np.min_scalar_type(int(low)), np.min_scalar_type(int(high)))
        filled = filled.astype(smallest_type)
    filled = np.ascontiguousarray(filled)
    return np.ma.masked_array(filled, missing) if missing.any() else filled


def normalize_codes(missing: float | Sequence[float] | None) -> tuple[float, ...] | None:
    """Convert the `missing` argument, one number or several, to a tuple. None is returned as is."""
    return None if missing is None else tuple(np.ravel(missing).astype(float).tolist())


def is_masked_or_nan(values: np.ndarray) -> np.ndarray:
    """Return a mask of the cells that are masked or NaN."""
    return np.asarray(np.ma.getmaskarray(values) | np.isnan(np.ma.getdata(values)))


def match_codes(values: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    """Return a mask of the cells that equal one of `codes`.

    Codes of large magnitude, such as -3.4e38, match approximately: programs round them differently.
    """
    code_mask = np.zeros(values.shape, bool)
    for code in codes:
        if 1e20 < abs(code) < np.inf:
            low, high = np.sort([code * (1 - 1e-5), code * (1 + 1e-5)])
            code_mask |= (low <= values) & (values <= high)
        else:
            code_mask |= values == code
    return code_mask


def find_gslib_missing(values: np.ndarray) -> np.ndarray:
    """Return a mask of the cells with a conventional missing-value code outside the data range."""
    # Fast path: the minimum and maximum show that most grids contain no code.
    min_value = float(np.fmin.reduce(values, None, initial=0))
    max_value = float(np.fmax.reduce(values, None, initial=0))
    codes = [code for code in _GSLIB_CODES if code >= min_value]
    if not codes and max_value < _GSLIB_LIMIT:
        return np.zeros(values.shape, bool)
    extreme_mask = abs(values) >= np.float64(_GSLIB_LIMIT)

    # A code marks missing cells only if it is outside the range of the values that are not codes.
    data = values[~(extreme_mask | match_codes(values, codes) | np.isnan(values))]
    low = float(data.min()) if data.size else 0.0
    high = float(data.max()) if data.size else 0.0

    def is_in_data_range(code: float) -> bool:
        return (
            low <= code * (1 - _CODE_TOLERANCE) and code * (1 + _CODE_TOLERANCE) <= high
        )  # code < 0

    missing = match_codes(values, [code for code in codes if not is_in_data_range(code)])
    reaches_limit = max(-low, high) >= _GSLIB_LIMIT * _CODE_TOLERANCE
    extremes_are_data = reaches_limit or len(np.unique(values[extreme_mask])) > _MAX_EXTREME_CODES
    return missing if extremes_are_data else missing | extreme_mask


def find_unused_code(values: np.ndarray, first: int, step: int) -> int:
    """Return the first of `first`, `first + step`, ... that no unmasked cell equals."""
    used_values = set(np.unique(np.ma.compressed(values)).tolist())
    code = first
    while code in used_values:
        code += step
    return code
