"""Volume fraction, two-point correlation and lineal path. Each pools the images of a stack."""

import operator
from math import ceil
from typing import Any

import numpy as np
from numpy import uint64

from ..core.image_stack import Array, ChannelAxis, ImageStack, compute_valid_mask
from ..core.jit import kernel, popcount
from ..core.phases import find_binary_values, find_distinct_values
from ..core.progress import track_progress
from ..core.tiling import Tile, as_row_major, reduce_tiles, reduce_values
from ..core.validation import InsufficientDataError, check_integer

MAX_DISTANCE = 4096
# One value of the image, or several that are treated as one phase.
type Phase = Any
_MAX_LISTED_VALUES = 8


def foreground_share(
    image: Any, region: Any = None, *, phase: Phase = None, channel_axis: ChannelAxis = None
) -> float | np.ndarray:
    """Return the volume fraction of the foreground or of a phase: porosity, if that is the pores.

    Parameters
    ----------
    image : (..., rows, columns) array
    region : array, optional
        Only pixels that are non-zero here are measured.
    phase : number or sequence of numbers, optional
        The value, or values, to measure. By default the larger of the image's two.
    channel_axis : int, optional
        The axis of channels, if there is one.

    Returns
    -------
    float, or an array with one for each channel

    Examples
    --------
    >>> import napari_binatex as bt
    >>> float(bt.foreground_share([[0, 1, 2, 2]], phase=2))
    0.5
    """
    return two_point_correlation(
        image, region, max_distance=0, phase=phase, channel_axis=channel_axis
    ).T[0]


def two_point_correlation(
    image: Any,
    region: Any = None,
    *,
    max_distance: int = 64,
    axis: int | None = None,
    phase: Phase = None,
    ndim: int = 2,
    spacing: Any = None,
    channel_axis: ChannelAxis = None,
) -> np.ndarray:
    """Return S2(r), the probability that two pixels r apart both belong to a phase.

    Parameters
    ----------
    image : (..., rows, columns) array
    region : array, optional
        Both pixels must be non-zero here.
    max_distance : int
        The largest r, in pixels; with `spacing`, in units of the smallest spacing.
    axis : int, optional
        Measure only along this axis of the array, counted as numpy does: 0 is z in a volume.
        By default the last `ndim` axes are pooled.
    phase : number or sequence of numbers, optional
        The value, or values, to measure. By default the larger of the image's two.
    ndim : {2, 3}
        Whether the image holds planes or volumes.
    spacing : sequence of numbers, optional
        A pixel's size along each axis of a plane or a volume. Entry r of the result then lies
        at the distance r * min(spacing), and coarser axes are interpolated between their steps.
    channel_axis : int, optional
        The axis of channels. The result then has a row for each.

    Returns
    -------
    (max_distance + 1,) array
        NaN at distances that do not fit in the region.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.two_point_correlation([[1, 0, 1, 0, 1]], max_distance=2).round(2).tolist()
    [0.6, 0.0, 0.67]
    """
    return _compute_curves(
        image, region, max_distance, axis, phase, ndim, spacing, channel_axis, False
    )


def lineal_path(
    image: Any,
    region: Any = None,
    *,
    max_distance: int = 64,
    axis: int | None = None,
    phase: Phase = None,
    ndim: int = 2,
    spacing: Any = None,
    channel_axis: ChannelAxis = None,
) -> np.ndarray:
    """Return L(r), the probability that a straight line of r + 1 pixels lies entirely in a phase.

    Parameters
    ----------
    image : (..., rows, columns) array
    region : array, optional
        The whole line must be non-zero here.
    max_distance, axis, phase, ndim, spacing, channel_axis
        As for `two_point_correlation`.

    Returns
    -------
    (max_distance + 1,) array
        NaN at distances that do not fit in the region.

    References
    ----------
    B. Lu and S. Torquato, Lineal-path function for random heterogeneous materials, 1992.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.lineal_path([[1, 1, 1, 0, 1]], max_distance=3).round(2).tolist()
    [0.8, 0.5, 0.33, 0.0]
    """
    return _compute_curves(
        image, region, max_distance, axis, phase, ndim, spacing, channel_axis, True
    )


def _compute_curves(
    image: Any,
    region: Any,
    max_distance: int,
    axis: int | None,
    phase: Phase,
    ndim: int,
    spacing: Any,
    channel_axis: ChannelAxis,
    is_lineal_path: bool,
) -> np.ndarray:
    """Validate the arguments, and return the lineal path if `is_lineal_path`, or else S2."""
    max_distance = check_integer("max_distance", max_distance, 0, MAX_DISTANCE)
    if axis is not None and np.shape(spacing) == (3,):
        ndim = 3  # With `axis`, `ndim` only selects the axes that `spacing` refers to.
    stack = ImageStack.from_array(image, channel_axis, ndim=ndim, spacing=spacing)
    region_mask = stack.check_mask(region, "region")
    step_lengths = dict(zip(range(-stack.ndim, 0), stack.spacing, strict=True))
    if axis is not None:
        negative_axis = _normalize_axis(axis, stack)
        if spacing is not None and negative_axis not in step_lengths:
            raise ValueError(
                f"spacing {spacing!r} has no size for axis {axis}. Pass one number for each "
                f"axis of the volume, or omit spacing."
            )
        step_lengths = {negative_axis: step_lengths.get(negative_axis, 1.0)}
    curves = []
    for pixels in track_progress(stack.channels):
        values = _resolve_phase_values(pixels, region_mask, phase)
        curves.append(
            compute_curves_by_axis(
                pixels, region_mask, values, max_distance, step_lengths, is_lineal_path
            )[0]
        )
    return curves[0] if stack.channel_axis is None else np.stack(curves)


def _normalize_axis(axis: int, stack: ImageStack) -> int:
    """Convert an axis of the input array to a negative axis of one channel."""
    axis_count = stack.pixels.ndim
    axes = list(range(axis_count))
    if stack.channel_axis is not None:
        del axes[stack.channel_axis]
    positive_axis = check_integer("axis", axis, -axis_count, axis_count - 1) % axis_count
    if positive_axis not in axes:
        raise ValueError(f"axis {axis} holds the channels. Choose one of {axes}.")
    return axes.index(positive_axis) - len(axes)


def _resolve_phase_values(pixels: Array, region: Array, phase: Phase) -> np.ndarray:
    """Validate `phase`, and return its values. The default is the foreground."""
    if phase is None:
        try:
            return find_binary_values(pixels, region)[1:]
        except ValueError as error:
            raise ValueError(f"{error} Or choose one of its values with phase=.") from None
    values = np.ravel(phase)
    if values.dtype.kind not in "biuf" or not values.size:
        raise ValueError(f"phase must be a value of the image, or several, not {phase!r}.")
    if pixels.dtype.kind == "f":  # Otherwise 0.1 would not equal float32(0.1).
        values = values.astype(pixels.dtype)
    if not reduce_values(
        lambda batch: _match_values(batch, values).any(), operator.or_, pixels, None
    ):
        image_values = find_distinct_values(pixels, None, _MAX_LISTED_VALUES)[
            :_MAX_LISTED_VALUES
        ].tolist()
        raise ValueError(
            f"The image has no phase {phase!r}. Choose among its values: {image_values}."
        )
    return values


def _match_values(pixels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return pixels == values[0] if len(values) == 1 else np.isin(pixels, values)


def compute_curves_by_axis(
    pixels: Array,
    region: Array,
    values: np.ndarray,
    max_distance: int,
    step_lengths: dict[int, float],
    is_lineal_path: bool,
) -> np.ndarray:
    """Return (1 + axes, max_distance + 1): the pooled curve, and then the curve of each axis.

    `step_lengths` maps each negative axis to the relative pixel size along it.
    """
    distances = np.arange(max_distance + 1)
    phase_counts = np.zeros((1 + len(step_lengths), len(distances)))
    total_counts = np.zeros_like(phase_counts)
    for row, (axis, length) in enumerate(track_progress(list(step_lengths.items())), 1):
        max_lag = ceil(max_distance / length)
        axis_phase_counts, axis_total_counts = _count_along_axis(
            pixels, region, values, axis, max_lag, is_lineal_path
        )
        if not axis_total_counts[0]:
            raise InsufficientDataError(
                "There is nothing to measure: the region has no known pixels."
            )
        valid_lags = np.flatnonzero(axis_total_counts)
        lags = distances / length
        # An interpolated distance is weighted by the smaller count of its two adjacent lags.
        total_counts[row] = np.minimum(
            axis_total_counts[np.floor(lags).astype(int)],
            axis_total_counts[np.ceil(lags).astype(int)],
        )
        phase_counts[row] = total_counts[row] * np.interp(
            lags, valid_lags, axis_phase_counts[valid_lags] / axis_total_counts[valid_lags]
        )
    phase_counts[0] = phase_counts.sum(axis=0)
    total_counts[0] = total_counts.sum(axis=0)
    return np.divide(
        phase_counts, total_counts, out=np.full_like(phase_counts, np.nan), where=total_counts > 0
    )


def _count_along_axis(
    pixels: Array, region: Array, values: np.ndarray, axis: int, max_lag: int, is_lineal_path: bool
) -> np.ndarray:
    """Return (2, max_lag + 1) counts of pairs or lines: those in the phase, and in the region."""
    is_last_axis = axis == -1
    if not is_last_axis:  # Counting runs along axis -2.
        pixels = pixels.swapaxes(axis, -2)
        region = None if region is None else region.swapaxes(axis, -2)

    def process_tile(tile: Tile, block: np.ndarray, region_block: np.ndarray | None) -> np.ndarray:
        lag_slice, cross_slice = (
            tile.inner_plane_slices[::-1] if is_last_axis else tile.inner_plane_slices
        )
        start_count = lag_slice.stop - lag_slice.start

        def count_mask(mask: np.ndarray) -> np.ndarray:
            counts = np.zeros(max_lag + 1, np.int64)
            transposed = as_row_major(mask.swapaxes(1, 2)) if is_last_axis else mask
            for lines in transposed[:, lag_slice.start :, cross_slice]:
                _count_packed_rows(_pack_rows(lines), start_count, is_lineal_path, counts)
            return counts

        phase_mask = _match_values(np.asarray(block), values)
        if (valid_mask := compute_valid_mask(block, region_block)) is not None:
            return np.stack([count_mask(phase_mask & valid_mask), count_mask(valid_mask)])
        length = block.shape[-1 if is_last_axis else -2] - lag_slice.start
        counts_per_line = np.clip(length - np.arange(max_lag + 1), 0, start_count)
        return np.stack(
            [
                count_mask(phase_mask),
                counts_per_line * len(block) * (cross_slice.stop - cross_slice.start),
            ]
        )

    return reduce_tiles(process_tile, operator.add, pixels, region, halo=max_lag)


def _pack_rows(mask: np.ndarray) -> np.ndarray:
    """Pack a (rows, columns) mask into (rows, words) of 64 bits."""
    packed = np.ascontiguousarray(np.packbits(mask, axis=1))
    return np.pad(packed, ((0, 0), (0, -packed.shape[1] % 8))).view(uint64)


@kernel
def _count_packed_rows(
    rows: np.ndarray, start_count: int, is_lineal_path: bool, counts: np.ndarray
) -> None:
    """Count the set pairs, or fully set lines, that start in the first `start_count` rows.

    `rows` is (rows, words) of packed bits, so one AND tests 64 columns. `counts` is (distances,).
    """
    width = rows.shape[1]
    words = rows.ravel()
    # The start pixels that are still counted. A line is removed at its first unset pixel.
    active = rows[:start_count].ravel().copy()
    for distance in range(min(len(counts), len(rows))):
        total = 0
        for i in range(min(start_count, len(rows) - distance) * width):
            matches = active[i] & words[uint64(i + distance * width)]
            total += popcount(matches)
            if is_lineal_path:
                active[i] = matches
        counts[distance] += total
