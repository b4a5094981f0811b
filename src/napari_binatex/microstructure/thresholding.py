"""Conversion of grey and multiphase images to binary images."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..core.image_stack import Array, ChannelAxis, ImageStack, compute_valid_mask, is_lazy
from ..core.jit import as_grey_dtype, kernel
from ..core.pixel_statistics import HOT_PIXELS, find_outliers
from ..core.tiling import Tile, reduce_tiles, reduce_values

# Bin count for floats and wide integer ranges. More bins would barely change the threshold.
_BIN_COUNT = 256
# This many consecutive empty bins are a gap between phases.
_GAP_BINS = 8
# Number of interleaved count tables. Adjacent pixels often have the same bin, and increments of one
# counter cannot be pipelined.
_COUNT_TABLES = 4
_FULL_RANGE = (-np.inf, np.inf)
# Outlier limit, in standard deviations. Gaussian noise exceeds it in 1 of 500 million pixels.
_OUTLIER_SIGMAS = 6
# Outliers inflate the standard deviation and mask smaller ones, so they are removed iteratively.
_MAX_ITERATIONS = 4
# Minimum distance between two phases' means, in within-class standard deviations. The halves of
# Gaussian noise are 2.7 apart, and those of uniform noise 3.5.
_MIN_PHASE_SEPARATION = 4.5
# At this lag, in pixels, noise is nearly uncorrelated, even after a camera's smoothing.
_LAG = 2
# A higher correlation at _LAG indicates structure.
_MAX_NOISE_CORRELATION = 0.15


def binarize(
    image: Any,
    threshold: float | None = None,
    *,
    foreground: float | Iterable[float] | None = None,
    channel_axis: ChannelAxis = None,
) -> Array:
    """Convert a grey or multiphase image to a binary image.

    Parameters
    ----------
    image : (..., rows, columns) array
    threshold : float, optional
        Pixels above it are foreground. The default is Otsu's, one for all planes of a channel.
        It ignores hot and dead pixels, but detects rare particles of any size on pure noise.
    foreground : number or sequence of numbers, optional
        The values that are foreground, instead of a threshold.
    channel_axis : int, optional
        The axis of channels, if there is one.

    Returns
    -------
    bool array of the image's shape
        It is a masked array if the image has masked or non-finite pixels.

    References
    ----------
    N. Otsu, A threshold selection method from gray-level histograms, 1979.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.binarize([[10, 200], [12, 190]]).tolist()
    [[False, True], [False, True]]
    """
    stack = ImageStack.from_array(image, channel_axis)
    if foreground is not None and threshold is not None:
        raise ValueError("Pass either threshold or foreground, not both.")
    if threshold is not None and not np.isfinite(threshold):
        raise ValueError(f"The threshold must be a finite number, not {threshold}.")
    phases = np.array(list(foreground) if isinstance(foreground, Iterable) else foreground)
    if foreground is not None and stack.pixels.dtype.kind == "f":
        phases = phases.astype(stack.pixels.dtype)

    def binarize_block(block: np.ndarray, level: float | None) -> np.ndarray:
        data = np.asarray(block)
        if level is not None and data.dtype.kind in "iu":
            level = int(np.floor(level))  # Avoids converting every pixel to float.
        binary = np.isin(data, phases) if level is None else data > level
        valid_mask = compute_valid_mask(block)
        return binary if valid_mask is None else np.ma.masked_array(binary, ~valid_mask)

    results = []
    for channel in stack.channels:
        level = (
            compute_otsu_threshold(channel)
            if threshold is None and foreground is None
            else threshold
        )
        if is_lazy(channel):
            results.append(channel.map_blocks(binarize_block, level, dtype=bool))
        else:
            results.append(binarize_block(channel, level))
    return stack.stack_channels(results)


class _Histogram(NamedTuple):
    """The counts of an image's values within a range."""

    levels: np.ndarray  # The centre of each bin.
    counts: np.ndarray
    value_range: tuple[float, float]  # The counted values are in (low, high].

    @property
    def bin_width(self) -> float:
        return float(self.levels[1] - self.levels[0]) if len(self.levels) > 1 else 0.0

    def compute_mean_and_std(self, selection: Any = slice(None)) -> tuple[float, float]:
        """Return the mean and the standard deviation, including the variance within a bin."""
        mean = np.average(self.levels[selection], weights=self.counts[selection])
        variance = np.average((self.levels[selection] - mean) ** 2, weights=self.counts[selection])
        return float(mean), float(np.sqrt(variance + self.bin_width**2 / 12))

    def compute_otsu(self) -> float:
        """Return Otsu's threshold. The foreground is above it."""
        from skimage.filters import threshold_otsu

        if len(self.levels) == 1:  # A constant image is foreground if it is not zero.
            level = self.levels[0]
            return float(np.nextafter(np.float32(level), -np.inf) if level else 0)
        threshold = float(threshold_otsu(hist=(self.counts, self.levels)))
        # A coarse bin before a wide gap may hold much of a phase, which its centre would split.
        is_before_gap = not self.counts[self.levels > threshold][:_GAP_BINS].any()
        is_coarse = self.levels.dtype.kind == "f"
        return threshold + self.bin_width / 2 if is_before_gap and is_coarse else threshold


def compute_otsu_threshold(pixels: Array, region: Array = None) -> float:
    """Return one threshold for all planes, from the pixels in `region`.

    Outliers are either detector defects or the particles of interest. They are treated as particles
    if the image without them is pure noise.
    """
    # `inliers` excludes all outliers, and `defect_free` only the detector defects.
    inliers = defect_free = _compute_histogram(pixels, region, _FULL_RANGE)
    for _ in range(_MAX_ITERATIONS):
        mean, std = inliers.compute_mean_and_std()
        outlier_bins = abs(inliers.levels - mean) > _OUTLIER_SIGMAS * std
        if not inliers.counts[outlier_bins].any():
            break
        are_defects = inliers is defect_free and _are_hot_pixels(
            pixels, region, inliers, inliers.counts[outlier_bins].sum()
        )
        low, high = inliers.value_range
        if inliers.levels[0] < mean - _OUTLIER_SIGMAS * std:
            low = mean - _OUTLIER_SIGMAS * std
        if inliers.levels[-1] > mean + _OUTLIER_SIGMAS * std:
            high = mean + _OUTLIER_SIGMAS * std
        inliers = _compute_histogram(pixels, region, (low, high))
        if are_defects:
            defect_free = inliers
    if inliers.value_range == _FULL_RANGE or not _is_noise(pixels, region, inliers):
        return defect_free.compute_otsu()

    # Otsu's threshold outlines large particles best, but misses rare ones.
    low, high = inliers.value_range
    if defect_free is inliers:
        return high if np.isfinite(high) else low
    is_bright = defect_free.compute_mean_and_std()[0] > inliers.compute_mean_and_std()[
        0
    ] or not np.isfinite(low)
    if is_bright and np.isfinite(high):
        return max(defect_free.compute_otsu(), high)
    return min(defect_free.compute_otsu(), low)


def _are_hot_pixels(
    pixels: Array, region: Array, histogram: _Histogram, outlier_count: int
) -> bool:
    """Return whether most outliers of `histogram` are hot or dead pixels."""
    max_count = HOT_PIXELS.get_max_count(int(histogram.counts.sum()))
    if outlier_count > max_count:
        return False
    mean, std = histogram.compute_mean_and_std()

    def process_tile(tile: Tile, block: np.ndarray, region_block: Any) -> int:
        spike_count = 0
        planes = np.array(block, float, order="C")
        for plane, valid_mask in zip(
            planes, _compute_counted_mask(block, region_block, histogram), strict=True
        ):
            indices, _ = find_outliers(
                plane, valid_mask, mean, std, HOT_PIXELS.max_hot_neighbours, plane.size
            )
            is_spike = np.zeros(plane.shape, bool)
            is_spike.flat[indices] = abs(plane.flat[indices] - mean) > _OUTLIER_SIGMAS * std
            spike_count += int(np.count_nonzero(is_spike[tile.inner_plane_slices]))
        return spike_count

    return bool(
        2 * reduce_tiles(process_tile, operator.add, pixels, region, halo=1) > outlier_count
    )


def _is_noise(pixels: Array, region: Array, histogram: _Histogram) -> bool:
    """Return whether the pixels of `histogram` are neither bimodal nor spatially correlated."""
    if len(histogram.levels) == 1:
        return True
    threshold = histogram.compute_otsu()
    upper_bins = histogram.levels > threshold
    upper_fraction = histogram.counts[upper_bins].sum() / histogram.counts.sum()
    upper_mean, upper_std = histogram.compute_mean_and_std(upper_bins)
    lower_mean, lower_std = histogram.compute_mean_and_std(~upper_bins)
    within_std = np.sqrt(upper_fraction * upper_std**2 + (1 - upper_fraction) * lower_std**2)
    if upper_mean - lower_mean > _MIN_PHASE_SEPARATION * within_std:
        return False

    def process_tile(tile: Tile, block: np.ndarray, region_block: Any) -> np.ndarray:
        """Count all pixel pairs, and those that straddle the threshold, along both axes."""
        valid_mask = _compute_counted_mask(block, region_block, histogram)
        upper_mask = np.asarray(block) > threshold
        counts = []
        for first, second in (
            (np.s_[:, :-_LAG], np.s_[:, _LAG:]),
            (np.s_[..., :-_LAG], np.s_[..., _LAG:]),
        ):
            pairs = (valid_mask[first] & valid_mask[second])[:, *tile.inner_plane_slices]
            straddling = (upper_mask[first] != upper_mask[second])[:, *tile.inner_plane_slices]
            counts.append((np.count_nonzero(pairs), np.count_nonzero(pairs & straddling)))
        return np.array(counts)

    pairs, straddling = reduce_tiles(process_tile, operator.add, pixels, region, halo=_LAG).T
    # The expected number of straddling pairs if the pixels are independent.
    expected_straddling = pairs * 2 * upper_fraction * (1 - upper_fraction)
    return bool(
        (
            abs(straddling - expected_straddling) <= _MAX_NOISE_CORRELATION * expected_straddling
        ).all()
    )


def _compute_counted_mask(
    block: np.ndarray, region_block: Any, histogram: _Histogram
) -> np.ndarray:
    """Return a mask of the pixels of `block` that `histogram` counts."""
    low, high = histogram.value_range
    range_mask = (low < np.asarray(block)) & (np.asarray(block) <= high)
    valid_mask = compute_valid_mask(block, region_block)
    return np.ascontiguousarray(range_mask if valid_mask is None else range_mask & valid_mask)


def _compute_histogram(
    pixels: Array, region: Array, value_range: tuple[float, float]
) -> _Histogram:
    """Count the values in `value_range`, with one bin per integer if the range is narrow."""

    def select_values(values: np.ndarray) -> np.ndarray:
        return (
            values
            if value_range == _FULL_RANGE
            else values[(value_range[0] < values) & (values <= value_range[1])]
        )

    def find_extremes(values: np.ndarray) -> list[float]:
        values = select_values(values)
        return [values.min().item(), values.max().item()] if values.size else []

    def count_values(values: np.ndarray) -> np.ndarray:
        counts = np.zeros((_COUNT_TABLES, bin_count), np.uint32)
        scale = 1.0 if is_exact else bin_count / (high - low)
        _count_bins(as_grey_dtype(select_values(values)), float(low), scale, counts)
        return counts.sum(0, dtype=np.int64)

    extremes = reduce_values(find_extremes, list.__iadd__, pixels, region)
    if not extremes:
        raise ValueError("There is nothing to threshold: every pixel is masked or NaN.")
    low = min(extremes)
    high = max(extremes)
    if low == high:
        return _Histogram(np.array([low]), np.ones(1), value_range)
    is_exact = pixels.dtype.kind != "f" and high - low < 1 << 16
    if is_exact:
        bin_count = int(high - low) + 1
        levels = np.arange(bin_count) + low
    else:
        bin_count = _BIN_COUNT
        levels = low + (np.arange(bin_count) + 0.5) * (high - low) / bin_count
    return _Histogram(
        levels, reduce_values(count_values, operator.add, pixels, region), value_range
    )


@kernel
def _count_bins(values: np.ndarray, low: float, scale: float, counts: np.ndarray) -> None:
    """Add flat values to (_COUNT_TABLES, bins) counts."""
    for i in range(len(values)):
        bin_index = min(np.int64((values[i] - low) * scale), counts.shape[1] - 1)
        counts[i & (_COUNT_TABLES - 1), np.uint64(max(bin_index, 0))] += np.uint32(1)
