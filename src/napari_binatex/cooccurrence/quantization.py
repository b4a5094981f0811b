"""Quantization of pixel values to grey levels, and the default value ranges."""

from math import floor
from typing import Any

import numpy as np

from ..core.image_stack import Array, ChannelAxis, ImageStack, is_lazy
from ..core.jit import as_grey_dtype, kernel
from ..core.tiling import reduce_values
from ..core.validation import InsufficientDataError, check_integer
from .measure_options import MAX_LEVELS, QuantizationOptions

type ValueRange = tuple[float, float]
# Default for tables and maps. With more levels, asm and entropy depend on a small object's size.
DEFAULT_LEVELS = 32
# A default range clips one pixel in this many at each end.
_TAIL_DIVISOR = 1000
# uint8 data with a narrower span is dim: it would occupy only a few levels of 0 to 255.
_DIM_SPAN = 255 / 4
# Row stride of the subsample that shows most uint8 images not to be dim.
_ROW_STRIDE = 16


def grey_range(image: Any, region: Any = None, *, channel_axis: ChannelAxis = None) -> Any:
    """Return the default `value_range` of an image, for reuse with other images.

    It runs from the 0.1st to the 99.9th percentile of the finite pixels in the region, over all
    planes. For bool it is (0, 1). For uint8 it is (0, 255), unless the image is dim: its
    percentiles span under a quarter of that.

    Parameters
    ----------
    image : (..., rows, columns) array
    region : array, optional
        Non-zero where pixels count. A label image is accepted.
    channel_axis : int, optional
        The axis of channels. The result is then a list, with one range per channel.

    Returns
    -------
    (low, high)

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> bt.grey_range(np.arange(10_000).reshape(100, 100))
    (10, 9989)
    """
    stack = ImageStack.from_array(image, channel_axis)
    region_mask = stack.check_mask(region, "region")
    ranges = [
        compute_pooled_range([(pixels, region_mask)], stretch_dim=True) for pixels in stack.channels
    ]
    return ranges[0] if stack.channel_axis is None else ranges


def resolve_channel_ranges(
    stack: ImageStack, region: Array, value_range: Any, *, stretch_dim: bool = False
) -> list[ValueRange]:
    """Return each channel's range: the validated `value_range`, or else the default range."""
    channels = stack.channels
    if value_range is not None:
        return as_ranges(value_range, len(channels))
    ranges = []
    for pixels in channels:
        try:
            ranges.append(compute_pooled_range([(pixels, region)], stretch_dim=stretch_dim))
        except InsufficientDataError:  # No valid pixels, so no pairs for any range.
            ranges.append((0, 0))
    return ranges


def choose_levels(
    stack: ImageStack,
    region: Array,
    levels: int | None,
    bin_width: float | None,
    value_range: Any,
    *,
    default_levels: int,
    stretch_dim: bool,
) -> tuple[int, list[ValueRange]]:
    """Return the number of levels, and the range that they span in each channel."""
    options = QuantizationOptions(levels=levels, bin_width=bin_width)
    if options.bin_width is None:
        return options.levels or default_levels, resolve_channel_ranges(
            stack, region, value_range, stretch_dim=stretch_dim
        )
    width = float(options.bin_width)
    if value_range is None:
        # No value is clipped. Bin edges are multiples of the width, so images are comparable.
        extremes = [
            _collect_tails([(pixels, region)], 1)[1].tolist() or [0] for pixels in stack.channels
        ]
        spans = [(floor(bounds[0] / width) * width, bounds[-1]) for bounds in extremes]
    else:
        spans = as_ranges(value_range, len(stack.channels))
    low, high = max(spans, key=lambda span: span[1] - span[0])
    if (high - low) / width >= MAX_LEVELS:
        raise ValueError(
            f"A bin_width of {width:g} divides the values from {low:g} to {high:g} into more than "
            f"{MAX_LEVELS:,} levels. Widen the bins, or pass a narrower value_range."
        )
    levels = max(floor((high - low) / width) + 1, 2)
    return levels, [(start, start + levels * width) for start, _ in spans]


def as_ranges(value_range: Any, channel_count: int) -> list[ValueRange]:
    """Validate one (low, high) pair or one per channel, and return one per channel."""
    bounds = np.asarray(value_range)
    is_valid_array = (
        bounds.shape in ((2,), (1, 2), (channel_count, 2)) and bounds.dtype.kind in "biuf"
    )
    if not (
        is_valid_array and np.isfinite(bounds).all() and (bounds[..., 0] <= bounds[..., 1]).all()
    ):
        raise ValueError(
            f"value_range must be finite (low, high), or one such pair for each channel, "
            f"not {value_range!r}."
        )
    return [(low, high) for low, high in np.broadcast_to(bounds, (channel_count, 2)).tolist()]


def check_levels(levels: int) -> int:
    return check_integer("levels", levels, 2, MAX_LEVELS)


def compute_pooled_range(
    samples: list[tuple[Array, Array]], *, stretch_dim: bool = False
) -> ValueRange:
    """Return the default range of several (pixels, region) samples, pooled.

    For uint8 it is (0, 255), as in the paper. With `stretch_dim`, dim uint8 uses its percentiles.
    """
    dtype = np.result_type(*(pixels.dtype for pixels, _ in samples))
    if dtype.kind == "b":
        return (0, 1)
    # Upper bound on the rank of either percentile, counted from its end.
    tail_length = sum(pixels.size for pixels, _ in samples) // _TAIL_DIVISOR + 2
    if dtype == np.uint8 and (not stretch_dim or _is_subsample_bright(samples, tail_length)):
        return (0, 255)
    pixel_count, bounds = _collect_tails(samples, tail_length)
    if pixel_count == 0:
        raise InsufficientDataError("There is no grey range: the region has no finite pixels.")
    rank = -(-(pixel_count - 1) // _TAIL_DIVISOR)
    if bounds[rank] >= bounds[-1 - rank]:
        rank = 0
    low, high = bounds[rank].item(), bounds[-1 - rank].item()
    return (0, 255) if dtype == np.uint8 and high - low >= _DIM_SPAN else (low, high)


def _is_subsample_bright(samples: list[tuple[Array, Array]], tail_length: int) -> bool:
    """Return whether a subsample of rows proves that the percentiles span at least `_DIM_SPAN`."""
    if any(is_lazy(array) for sample in samples for array in sample):
        return False  # Reading some rows would cost as much as reading all.
    rows = np.s_[..., ::_ROW_STRIDE, :]
    pixel_count, bounds = _collect_tails(
        [(pixels[rows], region if region is None else region[rows]) for pixels, region in samples],
        tail_length,
    )
    return (
        pixel_count >= 2 * tail_length
        and int(bounds[-tail_length]) - int(bounds[tail_length - 1]) >= _DIM_SPAN
    )


def _collect_tails(samples: list[tuple[Array, Array]], tail_length: int) -> tuple[int, np.ndarray]:
    """Return the valid pixel count and the `tail_length` smallest and largest values, sorted."""

    def merge_tails(a: tuple[int, np.ndarray], b: tuple[int, np.ndarray]) -> tuple[int, np.ndarray]:
        return a[0] + b[0], _select_extremes(np.concatenate([a[1], b[1]]), tail_length)

    def collect_batch(values: np.ndarray) -> tuple[int, np.ndarray]:
        return values.size, _select_extremes(values, tail_length)

    tails = (0, np.empty(0, samples[0][0].dtype))
    for sample in samples:
        tails = merge_tails(tails, reduce_values(collect_batch, merge_tails, *sample))
    return tails[0], np.sort(tails[1])


def _select_extremes(values: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` smallest and the `count` largest values, unordered."""
    if len(values) <= 2 * count:
        return values
    if len(values) > 16 * count:
        # Order statistics of a subsample bound the tails, and filtering is cheaper than
        # partitioning.
        sample = np.sort(values[::61])
        rank = min(count // 30 + 8, len(sample) // 2)
        low, high = sample[rank], sample[-1 - rank]
        lows = _select_beyond(values, low, np.less, count)
        highs = _select_beyond(values, high, np.greater, count)
        if low < high and min(len(lows), len(highs)) >= count:
            values = np.concatenate([lows, highs])
    partitioned = np.partition(values, (count - 1, len(values) - count))
    return np.concatenate([partitioned[:count], partitioned[-count:]])


def _select_beyond(values: np.ndarray, bound: Any, compare: np.ufunc, count: int) -> np.ndarray:
    """Return the values beyond `bound`, plus values equal to it up to a total of `count`."""
    beyond = values[compare(values, bound)]
    tie_count = (
        min(count - len(beyond), int(np.count_nonzero(values == bound)))
        if len(beyond) < count
        else 0
    )
    return np.concatenate([beyond, np.full(tie_count, bound, values.dtype)])


def quantize_rows(
    block: np.ndarray,
    levels: int,
    value_range: ValueRange,
    out: np.ndarray,
    row_starts: np.ndarray,
    first_level: int = 0,
) -> None:
    """Write `first_level` plus floor((value - low) * levels / (high - low)), clipped to the levels.

    Row k of (..., columns) `block` goes into flat uint16 `out` from `row_starts[k]`.
    """
    low, high = map(float, value_range)
    rows = as_grey_dtype(block).reshape(-1, block.shape[-1])
    is_integer = block.dtype.kind in "biu" and low.is_integer() and high.is_integer()
    _quantize_rows(
        rows, low, high - low or np.inf, levels, is_integer, out, row_starts, first_level
    )


@kernel
def _quantize_rows(
    rows: np.ndarray,
    low: float,
    span: float,
    levels: int,
    is_integer: bool,
    out: np.ndarray,
    row_starts: np.ndarray,
    first_level: int,
) -> None:
    """See `quantize_rows`. `is_integer` applies to the values and the range."""
    max_level = levels - 1
    low_float32 = np.float32(low)
    slope = np.float32(levels / span)
    offset = np.float32(0.5 / span)
    for y in range(len(rows)):
        start = np.uint64(row_starts[y])
        if is_integer and span * levels < 1 << 21 and abs(low) < 1 << 21:
            # The offset of 0.5 exceeds float32 rounding error, so this faster path is exact.
            for x in range(np.uint64(rows.shape[1])):
                scaled = (np.float32(rows[y, x]) - low_float32) * slope + offset
                scaled = min(max(scaled, np.float32(0)), np.float32(max_level))
                out[start + x] = np.int32(scaled) + first_level
        else:
            for x in range(np.uint64(rows.shape[1])):
                level = (rows[y, x] - low) * levels / span
                level = min(level, np.float64(max_level)) if level > 0 else 0.0
                out[start + x] = np.int32(level) + first_level
