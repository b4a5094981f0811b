"""Distinct pixel values, and the encoding of binary images as state arrays."""

import numpy as np

from .image_stack import Array, compute_valid_mask
from .tiling import as_row_major, reduce_values

# A state array holds 0 for background, 1 for foreground and UNKNOWN for invalid pixels.
UNKNOWN = 2
# By default, an image with up to this many distinct values is categorical, otherwise grey.
MAX_AUTO_PHASES = 8
# Size of the prefix that is checked first. It identifies most grey images without a full sort.
_PREFIX_LENGTH = 4096


def find_unique(values: np.ndarray) -> np.ndarray:
    """Like `np.unique`, but without sorting in the common case of at most two values."""
    if values.size:
        extremes = np.unique([values.min(), values.max()])
        if (
            values.dtype == bool
            or sum(np.count_nonzero(values == v) for v in extremes) == values.size
        ):
            return extremes
    return np.unique(values)


def find_distinct_values(pixels: Array, region: Array = None, limit: int = 2) -> np.ndarray:
    """Return the distinct valid values in ascending order, or any `limit + 1` if there are more."""

    def find_in_batch(values: np.ndarray) -> np.ndarray:
        prefix_values = find_unique(values[:_PREFIX_LENGTH])
        return (prefix_values if len(prefix_values) > limit else find_unique(values))[: limit + 1]

    return reduce_values(find_in_batch, lambda a, b: np.union1d(a, b)[: limit + 1], pixels, region)


def find_binary_values(pixels: Array, region: Array = None) -> np.ndarray:
    """Return (background, foreground); raise ValueError if the image is not binary."""
    if pixels.dtype == bool:
        return np.array([False, True])
    # Check the whole image first: a region with one value does not identify its phase.
    distinct_values = find_distinct_values(pixels)
    if len(distinct_values) != 2 and region is not None:
        distinct_values = find_distinct_values(pixels, region)
    return check_binary_values(distinct_values)


def check_binary_values(values: np.ndarray) -> np.ndarray:
    """Convert distinct `values` to (background, foreground); raise ValueError if over two."""
    if len(values) > 2:
        raise ValueError(
            f"A binary image has two values, but this one has more, such as "
            f"{', '.join(map(str, values[:3]))}. Threshold it first with binarize, or with "
            f"'Keep as a layer' in a binary widget."
        )
    if len(values) == 2:
        return values
    # A constant image is foreground if it is not zero.
    return np.array([0, values[0] if values.any() else 1], values.dtype)


def encode_states(
    block: np.ndarray, values: np.ndarray, region: np.ndarray | None = None
) -> np.ndarray:
    """Return a new C-ordered state array: 0, 1, or `UNKNOWN` where a pixel is invalid."""
    state = np.ascontiguousarray(as_row_major(np.asarray(block) == values[1])).view(np.uint8)
    valid_mask = compute_valid_mask(block, region)
    if valid_mask is not None:
        # Bitwise operations vectorise; assignment through a mask does not.
        state &= valid_mask
        state |= (~valid_mask).view(np.uint8) * np.uint8(UNKNOWN)
    return state
