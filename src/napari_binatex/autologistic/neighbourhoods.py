"""The 81 neighbourhoods of the auto-logistic model: state arrays, counts, `tx` and `prop`."""

import operator
from itertools import product
from typing import Any

import numpy as np
from numpy import uint8, uint64
from numpy.typing import ArrayLike

from ..core.image_stack import Array, ChannelAxis, ImageStack, broadcast_mask
from ..core.jit import inline, kernel
from ..core.phases import UNKNOWN, encode_states, find_binary_values
from ..core.progress import report_skipped_plane
from ..core.sampling import Sample, extract_sample
from ..core.tiling import Tile, list_tiles, reduce_tiles
from ..core.validation import InsufficientDataError

# A neighbourhood is four sums of two opposite neighbours: n1 vertical, n2 horizontal, n3 falling
# and n4 rising. Row j is (1, n1, n2, n3, n4), where j = 27 n1 + 9 n2 + 3 n3 + n4.
DESIGN = np.array([(1, *sums) for sums in product(range(3), repeat=4)], float)
NEIGHBOURHOOD_COUNT = len(DESIGN)
# A pixel's code is 2 j + its value, or this sentinel if its 3x3 block is not fully known.
_NO_CODE = 2 * NEIGHBOURHOOD_COUNT
# The number of codes, rounded up to a multiple of eight.
_HISTOGRAM_LENGTH = 168
NO_BLOCKS_MESSAGE = (
    "There is nothing to learn from: no 3×3 block of pixels is fully known and inside the "
    "region. Enlarge the region, or shrink the hole."
)
# Number of unknown rows between concatenated planes, so that no pattern spans two.
_PLANE_GAP = 32


def as_beta(beta: Any) -> np.ndarray:
    """Validate five finite numbers, or the `beta` of a Fit, and return them as floats."""
    coefficients = np.asarray(getattr(beta, "beta", beta))
    if (
        coefficients.shape != (5,)
        or coefficients.dtype.kind not in "iuf"
        or not np.isfinite(coefficients).all()
    ):
        description = (
            repr(beta) if coefficients.size < 10 else f"an array of shape {coefficients.shape}"
        )
        raise ValueError(f"β must be five finite numbers, not {description}.")
    return coefficients.astype(float)


def tx(beta: ArrayLike) -> np.ndarray:
    """Return the model's P(pixel is foreground) in each of the 81 neighbourhoods.

    Parameters
    ----------
    beta : five numbers, or a Fit
        The field, then the vertical, horizontal, falling and rising pairs. Positive repels.

    Returns
    -------
    (81,) array
        Entry 27 n1 + 9 n2 + 3 n3 + n4 is for the sums n1..n4 of those four pairs of neighbours.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> round(float(bt.tx((1, 0.5, -1, 2, -2))[0]), 6)
    0.268941
    """
    return np.exp(-np.logaddexp(0, DESIGN @ as_beta(beta)))


def prop(image: Any, region: Any = None, *, channel_axis: ChannelAxis = None) -> np.ndarray:
    """Return the image's fraction of foreground pixels in each of the 81 neighbourhoods.

    Parameters
    ----------
    image : (..., rows, columns) array of two values
    region : array, optional
        A pixel counts only if its whole 3x3 block is non-zero here.
    channel_axis : int, optional
        The axis of channels, which comes first in the result.

    Returns
    -------
    (..., 81) array
        One row per plane, with 1/2 if unobserved. `fit(image).prop` pools planes.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.prop([[0, 0, 0], [0, 1, 0], [0, 0, 0]])[:3].tolist()
    [1.0, 0.5, 0.5]
    """
    stack = ImageStack.from_array(image, channel_axis)
    region_mask = broadcast_mask(stack.check_mask(region, "region"), stack.pixels.shape)
    counts = count_neighbourhoods(
        stack.pixels, region_mask, find_binary_values(stack.pixels, region_mask)
    )
    report_empty_planes(counts)
    return compute_proportions(counts[..., 1], counts.sum(-1))


def compute_proportions(ones: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return ones / totals, or 1/2 where totals is 0, as in the paper."""
    return np.divide(ones, totals, out=np.full(totals.shape, 0.5), where=totals > 0)


def report_empty_planes(counts: np.ndarray) -> None:
    """Report each plane of (..., 81, 2) `counts` that is all zero; raise if all planes are."""
    is_empty = ~counts.any(axis=(-2, -1))
    if is_empty.all():
        raise InsufficientDataError(NO_BLOCKS_MESSAGE)
    for plane in np.argwhere(is_empty):
        report_skipped_plane(plane, NO_BLOCKS_MESSAGE)


def check_plane_size(shape: tuple[int, ...]) -> None:
    if min(shape[-2:]) < 3:
        raise ValueError(f"The image must be at least 3×3, but its shape is {shape}.")


def count_neighbourhoods(pixels: Array, region: Array, values: np.ndarray) -> np.ndarray:
    """Return (..., 81, 2) counts of background and foreground pixels, per plane."""
    check_plane_size(pixels.shape)

    def count_tile(_tile: Tile, block: np.ndarray, region_block: np.ndarray | None) -> np.ndarray:
        return count_states(encode_states(block, values, region_block))

    counts: Array = np.zeros((*(pixels.shape[:-2] or (1,)), NEIGHBOURHOOD_COUNT, 2), np.int64)
    for tile, tile_counts in list_tiles(count_tile, pixels, region, halo=1):
        counts[*tile.leading_index, tile.planes] += tile_counts
    return counts.reshape(*pixels.shape[:-2], NEIGHBOURHOOD_COUNT, 2)


def count_states(state: np.ndarray) -> np.ndarray:
    """Count a (planes, rows, columns) state array into (planes, 81, 2)."""
    counts = np.zeros((len(state), _NO_CODE + 1), np.int64)
    # The codes of one row, padded to whole 64-bit words.
    codes = np.full((state.shape[2] + 7) // 8 * 8, _NO_CODE, uint8)
    # One histogram per byte of a word avoids store-to-load stalls on runs of equal codes.
    _count_codes(
        state, codes, codes.view(uint64), np.zeros(8 * _HISTOGRAM_LENGTH, np.uint32), counts
    )
    return counts[:, :_NO_CODE].reshape(-1, NEIGHBOURHOOD_COUNT, 2)


def count_adjacent_codes(pixels: Array, region: Array, values: np.ndarray) -> np.ndarray:
    """Count the pairs of codes at neighbouring pixels, each pair once, into (162, 162)."""

    def count_tile(tile: Tile, block: np.ndarray, region_block: np.ndarray | None) -> np.ndarray:
        rows, columns = tile.inner_plane_slices
        state = encode_states(block, values, region_block)
        return _count_adjacent_pairs(state, rows.start, rows.stop, columns.start, columns.stop)

    return reduce_tiles(count_tile, operator.add, pixels, region, halo=2)[:_NO_CODE, :_NO_CODE]


@inline
def _encode_row(plane: np.ndarray, row: int, codes: np.ndarray) -> None:
    """Write the codes of one row, excluding its first and last pixel."""
    above, current, below = plane[row - 1], plane[row], plane[row + 1]
    for i in range(len(current) - 2):
        north_west, north, north_east = above[i], above[i + 1], above[i + 2]
        west, centre, east = current[i], current[i + 1], current[i + 2]
        south_west, south, south_east = below[i], below[i + 1], below[i + 2]
        vertical = north + south
        horizontal = west + east
        falling = north_west + south_east
        rising = north_east + south_west
        code = uint8(54 * vertical + 18 * horizontal + 6 * falling + 2 * rising + centre)
        edge_bits = north | south | west | east
        corner_bits = north_west | north_east | south_west | south_east
        unknown = (edge_bits | corner_bits | centre) & UNKNOWN
        codes[i] = uint8(_NO_CODE) if unknown else code


@kernel
def _count_codes(
    state: np.ndarray,
    codes: np.ndarray,
    words: np.ndarray,
    histograms: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add the code counts of (planes, rows, columns) `state` to (planes, 163) `counts`.

    `codes` buffers one row, and `words` is a uint64 view of it. `histograms` holds eight
    concatenated histograms.
    """
    for plane in range(len(state)):
        for row in range(1, state.shape[1] - 1):
            _encode_row(state[plane], row, codes)
            for word in words:
                for byte in range(8):
                    histograms[
                        uint64(byte * _HISTOGRAM_LENGTH) + (word >> uint64(8 * byte) & uint64(255))
                    ] += 1
        for byte in range(8):
            for code in range(_NO_CODE + 1):
                counts[plane, code] += histograms[byte * _HISTOGRAM_LENGTH + code]
                histograms[byte * _HISTOGRAM_LENGTH + code] = 0


@kernel
def _count_adjacent_pairs(
    state: np.ndarray, top: int, bottom: int, left: int, right: int
) -> np.ndarray:
    """Return (163, 163) counts of the pairs that start in a box of (planes, rows, columns).

    A pixel pairs with the one to its right and the three below, so that each pair counts once.
    """
    height, width = state.shape[1:]
    pairs = np.zeros((_NO_CODE + 1, _NO_CODE + 1), np.int64)
    codes = np.full((height, width), _NO_CODE, uint8)
    for plane in state:
        for row in range(1, height - 1):
            _encode_row(plane, row, codes[row, 1:])
        for row in range(top, min(bottom, height - 1)):
            for column in range(max(left, 1), min(right, width - 1)):
                pair_counts = pairs[codes[row, column]]
                pair_counts[codes[row, column + 1]] += 1
                for step in range(-1, 2):
                    pair_counts[codes[row + 1, column + step]] += 1
    return pairs


def extract_state_sample(pixels: Array, region: Array = None) -> np.ndarray:
    """Return the state array of the densest part of `region`."""
    sample = extract_sample([pixels], region)
    return as_state(sample, find_binary_values(pixels, region)[1])


def as_state(sample: Sample, foreground: np.generic) -> np.ndarray:
    """Return the first channel as a state array, with its planes concatenated vertically."""
    planes = np.where(sample.known, sample.values[0] == foreground, np.uint8(UNKNOWN))
    padded = np.pad(planes, ((0, 0), (0, _PLANE_GAP), (0, 0)), constant_values=UNKNOWN)
    return padded.reshape(-1, planes.shape[-1])[:-_PLANE_GAP]
