"""The tests of `likeness` beyond local patterns: a seam between two regions, and connectivity."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from scipy import ndimage

from ..core.image_stack import Array, ImageStack, load_array
from .block_sampling import (
    MAX_SAMPLE_SIZE,
    BlockSample,
    compute_equivalent_size,
    load_blocks,
    sample_evenly,
    split_into_blocks,
)
from .pattern_histograms import CUT_AXES, QuantizedChannel, find_thresholds

# Pixels loaded around the region, by ndim. They provide the reference positions of the seam.
_MARGINS = {2: 64, 3: 16}
# Thresholds of the binary images, as quantiles. Phases have fewer distinct thresholds.
_QUANTILES = (0.15, 0.5, 0.85)
_QUANTILE_SAMPLE_SIZE = 1 << 14
_SIDE_COUNT = 64  # The number of binary 2×3 patterns.
_PSEUDOCOUNT = 0.5
# Distance to the cuts that a cut is compared with. Nearer ones would overlap an oblique seam.
_NEIGHBOUR_DISTANCE = 3
_SHIFT_COUNT = 256
# Maximum number of pixel pairs per axis. It bounds the run time.
_MAX_PAIR_COUNT = 2048
# The limit of the seam's z-score is a multiple of a quantile over the shifted seams. These values
# reject about 1% of untouched regions.
_LIMIT_QUANTILE = 0.99
_LIMIT_FACTOR = 1.2
_MIN_LIMIT = 2.4
# A net score below this fraction of the absolute scores is invisible, however long the seam is.
_MIN_NET_FRACTION = 0.15


def measure_seam(
    stack: ImageStack, region: Array, other_stack: ImageStack, other_region: Array
) -> float | None:
    """Return the discontinuity between two regions, relative to its limit: above 1 is a seam.

    It tests whether the patterns on the two sides of the border fit together worse than those of
    nearby cuts. Scores along a cut are correlated, so the limit comes from translated copies of
    the border.

    `region` should be the smaller one; `other_region` may be None, for all other pixels. The
    result is None if the regions do not touch, or if neither image contains the pixels of both.
    """
    if (stack.shape, stack.ndim, len(stack.channels)) != (
        other_stack.shape,
        other_stack.ndim,
        len(other_stack.channels),
    ):
        return None
    boxes, shape = _find_border_boxes(stack, region)
    if not boxes:
        return None
    pixels, region_mask = load_blocks(stack, region, boxes, shape)
    other_pixels, other_mask = load_blocks(other_stack, other_region, boxes, shape)
    other_mask &= ~region_mask
    is_equal = (pixels == other_pixels).all(axis=0)
    if not (is_equal[region_mask].all() or is_equal[other_mask].all()):
        return None
    pixels = np.where(region_mask, pixels, other_pixels)
    valid_mask = region_mask | other_mask
    if not (region_mask.any() and other_mask.any()):
        return None
    masks = list(_iter_masks(pixels, valid_mask))

    # A fixed seed makes the result a function of the image alone.
    shifts = np.random.default_rng(0).integers(region_mask.size, size=(_SHIFT_COUNT, 1))
    scores = []
    for axis in range(-stack.ndim, 0):
        is_seam = region_mask & np.roll(other_mask, -1, axis)
        is_seam |= other_mask & np.roll(region_mask, -1, axis)
        np.moveaxis(is_seam, axis, 0)[-1] = False
        indices = np.flatnonzero(is_seam)
        if len(indices):
            indices = indices[sample_evenly(len(indices), _MAX_PAIR_COUNT)]
            axes = (axis, -2 if axis == -1 else -1)
            is_interior = _compute_fit_mask(region_mask, axes) | _compute_fit_mask(other_mask, axes)
            pair_scores = _score_pairs(
                masks, _compute_fit_mask(valid_mask, axes), is_interior, axes
            )
            seam_scores = pair_scores.take(indices)
            pair_scores *= is_interior  # The seam must not be part of its own reference.
            scores.append(np.vstack([seam_scores, pair_scores.take(indices + shifts, mode="wrap")]))
    if not scores:
        return None
    all_scores = np.hstack(scores)  # (1 + shifts, pairs). Row 0 is the seam itself.
    net_scores = all_scores.sum(axis=1)
    z_scores = net_scores / np.sqrt(np.square(all_scores).sum(axis=1) + 1)
    limit = max(_LIMIT_FACTOR * np.quantile(z_scores[1:], _LIMIT_QUANTILE), _MIN_LIMIT)
    net_fraction = net_scores[0] / (abs(all_scores[0]).sum() + 1)
    return float(max(min(z_scores[0] / limit, net_fraction / _MIN_NET_FRACTION), 0))


def _find_border_boxes(
    stack: ImageStack, region: Array
) -> tuple[list[tuple[Any, ...]], tuple[int, ...]]:
    """Return a bounded number of boxes around the region's border, and their maximum shape."""
    margin = _MARGINS[stack.ndim]
    blocks, block_shape = split_into_blocks(stack, region)
    shape = tuple(np.minimum(np.add(block_shape, 2 * margin), stack.shape[-stack.ndim :]).tolist())
    boxes = [
        (
            *block[: -stack.ndim],
            *(slice(max(s.start - margin, 0), s.stop + margin) for s in block[-stack.ndim :]),
        )
        for block in blocks
    ]
    boxes = [box for box in boxes if not load_array(region[box]).all()]
    indices = sample_evenly(len(boxes), max(MAX_SAMPLE_SIZE // prod(shape), 1))
    return [boxes[index] for index in indices], shape


def _iter_masks(pixels: np.ndarray, valid_mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each channel, binarized at its distinct thresholds."""
    for channel in pixels:
        values = channel[valid_mask]
        values = values[sample_evenly(len(values), _QUANTILE_SAMPLE_SIZE)]
        for threshold in np.unique(find_thresholds(values, _QUANTILES)[0]):
            yield channel > threshold


def _score_pairs(
    masks: list[np.ndarray], is_valid: np.ndarray, is_interior: np.ndarray, axes: tuple[int, int]
) -> np.ndarray:
    """Score the cut between each pixel and its successor along `axes[0]`; positive is a mismatch.

    The mismatch is the negative pointwise mutual information of the 2×3 patterns on the two sides,
    minus that of nearby cuts. Only cuts in `is_interior`, whose patterns lie within one region,
    are counted and serve as neighbours.
    """
    axis = axes[0]
    mismatch = np.zeros(is_valid.shape, np.float32)
    for mask in masks:
        codes = _encode_cuts(mask, axes)
        codes += is_interior * np.uint16(_SIDE_COUNT**2)
        counts = np.bincount(codes.ravel(), minlength=2 * _SIDE_COUNT**2)[_SIDE_COUNT**2 :]
        counts = counts.reshape(_SIDE_COUNT, _SIDE_COUNT)
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(int(counts.sum()), 1)
        # A counted cut is left out of its own count, so that it is scored as the seam is.
        observed = np.stack([counts, np.maximum(counts - 1, 0)])
        table = np.log((expected + _PSEUDOCOUNT) / (observed + _PSEUDOCOUNT), dtype=np.float32)
        mismatch += table.take(codes)
    scores = np.zeros_like(mismatch)
    for shift in (-_NEIGHBOUR_DISTANCE, _NEIGHBOUR_DISTANCE):
        is_pair = is_valid & np.roll(is_interior, shift, axis)
        scores += (mismatch - np.roll(mismatch, shift, axis)) * is_pair
    return scores


def _compute_fit_mask(mask: np.ndarray, axes: tuple[int, int]) -> np.ndarray:
    """Return a mask of the cuts whose 4×3 pattern lies within `mask`."""
    return np.asarray(_encode_cuts(mask, axes) == _SIDE_COUNT**2 - 1)


def _encode_cuts(mask: np.ndarray, axes: tuple[int, int]) -> np.ndarray:
    """Return the 4×3 pattern around each cut as 12 bits. It is 0 where it exceeds the array."""
    bits = np.moveaxis(mask, axes, (0, 1)).astype(np.uint16)
    rows = bits[:, :-2] + 2 * bits[:, 1:-1] + 4 * bits[:, 2:]
    sides = rows[:-1] + 8 * rows[1:]
    codes = np.zeros(mask.shape, np.uint16)
    np.moveaxis(codes, axes, (0, 1))[1:-2, 1:-1] = sides[:-2] + _SIDE_COUNT * sides[2:]
    return codes


# Maximum axis length of a window in the coarser pixels, by ndim. It bounds the run time.
_MAX_WINDOW_LENGTHS = {2: 128, 3: 48}
# The larger sample is at least this many windows across, so that it shows their variability.
_WINDOWS_PER_AXIS = 2
# The windows cover the larger sample this many times, within the bounds on their number.
_COVERAGE = 3
_WINDOW_COUNT_RANGE = (8, 32)
# Maximum number of pixels in more than the minimum number of windows. It bounds the run time.
_MAX_LABELLED_PIXELS = 1 << 19
# Candidate positions per window. The one with the most valid pixels is used.
_CANDIDATES_PER_WINDOW = 3
# A phase that covers much less than this fraction of a window counts as connected there.
_MIN_PHASE_FRACTION = 0.02
# The limit for a single window, as a multiple of the largest deviation among the windows.
_DEVIATION_FACTOR = 3.0
# Ratios of connection probabilities up to this are always accepted.
_MIN_RATIO = 1.7


def iter_connectivity_differences(
    samples: Sequence[BlockSample], channels: list[QuantizedChannel], parents: list[int]
) -> Iterator[tuple[str, float]]:
    """Yield a description, and the difference in connectivity relative to its limit.

    The measure is the probability that two pixels of a phase in one window are connected within
    it. It depends on the window, so both samples use the same shapes. A section is compared with
    the cuts of a volume. `parents` are the indices of the samples that show the variability.
    """
    first, second = samples
    if first.ndim == second.ndim:
        axes = tuple(range(-first.ndim, 0))
        yield "connectivity", _compare_connectivity(samples, channels, parents, [axes, axes])
        return
    for cut, cut_axes in CUT_AXES.items():
        sample_axes = [cut_axes if sample.ndim == 3 else CUT_AXES["xy"] for sample in samples]
        difference = _compare_connectivity(samples, channels, parents, sample_axes)
        yield f"connectivity, in {cut} cuts", difference


def _compare_connectivity(
    samples: Sequence[BlockSample],
    channels: list[QuantizedChannel],
    parents: list[int],
    sample_axes: Sequence[tuple[int, ...]],
) -> float:
    """Return the largest relative difference over the phases, in windows along `sample_axes`."""
    ndim = len(sample_axes[0])
    pairs = list(zip(samples, sample_axes, strict=True))
    spacings = np.array([np.take(sample.spacing, axes) for sample, axes in pairs])
    extents = spacings * [np.take(sample.valid_mask.shape, axes) for sample, axes in pairs]
    planar = min(samples, key=lambda sample: sample.ndim)
    measures = np.prod(planar.spacing) * np.array(
        [compute_equivalent_size(planar, sample) for sample in samples]
    )
    window_extent = np.minimum(
        np.minimum(extents.min(axis=0), _MAX_WINDOW_LENGTHS[ndim] * spacings.max(axis=0)),
        measures.max() ** (1 / ndim) / _WINDOWS_PER_AXIS,
    )
    shapes = np.rint(window_extent / spacings).astype(int).clip(1)
    independent_counts = measures / window_extent.prod()
    max_count = min(
        _COVERAGE * independent_counts.max(), _MAX_LABELLED_PIXELS / shapes.prod(axis=1).max()
    )
    count = int(np.clip(max_count, *_WINDOW_COUNT_RANGE))
    windows = [
        _draw_windows(*pair, shape, count) for pair, shape in zip(pairs, shapes, strict=True)
    ]
    valid_masks = [
        _stack_windows(sample.valid_mask, sample_windows)
        for sample, sample_windows in zip(samples, windows, strict=True)
    ]

    log_probabilities = []
    for sample_index, valid_mask in enumerate(valid_masks):
        common_mask = valid_mask & _resample_mask(valid_masks[1 - sample_index], valid_mask.shape)
        log_probabilities.append(
            [
                np.log(_compute_connection_probabilities(mask & common_mask))
                for channel in channels
                for mask in channel.iter_connectivity_masks(
                    _stack_windows(channel.levels[sample_index], windows[sample_index])
                )
            ]
        )
    values: np.ndarray = np.array(log_probabilities)  # (samples, phases, windows)
    means = values.mean(axis=2)
    # The less variable parent sets the limit, or a partly fused texture would match anything.
    deviations = abs(values - means[..., None]).max(axis=2)[parents].min(axis=0)
    limits = _DEVIATION_FACTOR * deviations * np.sqrt((1 / independent_counts.clip(1, count)).sum())
    return float((abs(means[0] - means[1]) / np.maximum(limits, np.log(_MIN_RATIO))).max())


type _Window = tuple[int | slice, ...]


def _draw_windows(
    sample: BlockSample, axes: tuple[int, ...], shape: np.ndarray, count: int
) -> list[_Window]:
    """Return the indices of windows around random valid pixels, with `shape` along `axes`."""
    valid_mask = sample.valid_mask
    # A fixed seed makes the comparison a function of the two textures alone.
    centres = np.random.default_rng(0).choice(
        np.flatnonzero(valid_mask), (count, _CANDIDATES_PER_WINDOW)
    )

    def get_window(centre: int) -> _Window:
        coordinates = list(map(int, np.unravel_index(centre, valid_mask.shape)))
        window: list[int | slice] = list(coordinates)
        for axis, length in zip(axes, shape, strict=True):
            start = min(max(coordinates[axis] - length // 2, 0), valid_mask.shape[axis] - length)
            window[axis] = slice(start, start + length)
        return tuple(window)

    return [
        max(map(get_window, candidates), key=lambda window: np.count_nonzero(valid_mask[window]))
        for candidates in centres
    ]


def _stack_windows(array: np.ndarray, windows: list[_Window]) -> np.ndarray:
    return np.stack([array[window] for window in windows])


def _resample_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a mask to `shape` by nearest-neighbour sampling."""
    for axis, length in enumerate(shape):
        mask = mask.take(np.arange(length) * mask.shape[axis] // length, axis)
    return mask


def _compute_connection_probabilities(masks: np.ndarray) -> np.ndarray:
    """Return, for each of (windows, ...) masks, the probability that two pixels are connected."""
    prior = (_MIN_PHASE_FRACTION * masks[0].size) ** 2
    probabilities = []
    for mask in masks:
        sizes = np.bincount(ndimage.label(mask)[0].ravel())[1:].astype(float)
        probabilities.append((sizes @ sizes + prior) / (sizes.sum() ** 2 + prior))
    return np.array(probabilities)
