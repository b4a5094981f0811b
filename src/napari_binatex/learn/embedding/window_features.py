"""Features of a window: intensity statistics, texture of its bright and dark parts, and layout.

A volume is described by sections through it. Sections normal to z are pooled separately from
sections parallel to z.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import uint64
from scipy.sparse import csr_array

from ...core.jit import inline, kernel
from ...core.parallel import map_parallel
from ..base_estimator import Objects
from .augmentation import (
    Window,
    extract_windows,
    iter_augmented_windows,
    resample_isotropic,
    standardise_windows,
)
from .ring_features import (
    SUM_COUNT,
    VALUE,
    WEIGHT,
    compute_batch_sums,
    compute_ring_features,
    count_cells,
    count_ring_features,
)

# Sections of a volume per axis. More would lower the noise, at a proportional cost in time.
_SECTION_COUNT = 8
# Cells are divided between a bright and a dark part by a logistic function of their mean. Its slope
# is in standard deviations of the cell means, plus a floor so that a uniform texture splits evenly.
_LOGISTIC_SLOPE = 2.0
_MIN_CELL_STD = 0.1
# The layout is a radial profile about the centroid, with bins in root mean square radii...
_RADIAL_BIN_COUNT = 6
_RADIAL_BIN_WIDTH = 0.28
_MIN_RADIAL_STD = 0.05
# ...and an intensity histogram, with bins in standard deviations from the mean.
_HISTOGRAM_BIN_COUNT = 9
_HISTOGRAM_START = -2.0
_HISTOGRAM_BIN_WIDTH = 0.7
# Rows of the layout's sums.
_WEIGHT_ROW, _VALUE_ROW, _SQUARE_ROW, _HISTOGRAM_ROW = range(4)
# Cells times levels per call of the ring kernel, so that their sums fit in the CPU cache.
_CELL_LEVELS_PER_CALL = 2048


class WindowFeatures(NamedTuple):
    intensity_statistics: np.ndarray  # (windows, channels, 2): mean and standard deviation.
    texture: np.ndarray  # (windows, features), invariant to brightness and contrast.

    def correct_intensities(self, gains: np.ndarray, offsets: np.ndarray) -> WindowFeatures:
        """Apply a correction's (channels, 1) gains and offsets, or those of each window."""
        statistics = self.intensity_statistics * gains
        statistics[..., :1] += offsets
        return self._replace(intensity_statistics=statistics)


def count_texture_features(channel_count: int, ndim: int, level_count: int) -> int:
    """Return the number of columns of `WindowFeatures.texture`."""
    layout_count = 2 * _RADIAL_BIN_COUNT + _HISTOGRAM_BIN_COUNT
    return channel_count * (ndim - 1) * (2 * count_ring_features(level_count) + layout_count)


def compute_window_features(
    windows: Sequence[Window], ndim: int, level_count: int
) -> WindowFeatures:
    """Describe windows with isotropic pixels, on a pyramid of `level_count` levels."""
    channel_count = len(windows[0].values)
    shapes = np.array([window.valid_mask.shape for window in windows])
    starts = np.append(0, shapes.prod(1).cumsum())
    valid_mask = np.concatenate([window.valid_mask.ravel() for window in windows])
    values = np.concatenate([window.values.reshape(channel_count, -1) for window in windows], 1)
    standardised, statistics = standardise_windows(values, valid_mask, starts)
    # A plane's group is the index of its window and orientation.
    if ndim == 3:
        standardised, valid_mask, shapes, groups = _extract_sections(windows, standardised, starts)
        starts = np.append(0, shapes.prod(1).cumsum())
    else:
        shapes, groups = shapes[:, 1:].copy(), np.arange(len(windows))

    shape = (channel_count, len(windows) * (ndim - 1))
    part_sums = np.zeros((*shape, 2, level_count * SUM_COUNT))
    layout_sums = np.zeros((*shape, _HISTOGRAM_ROW + 1, _HISTOGRAM_BIN_COUNT))
    cell_size = 1 << level_count - 1  # One pixel of the coarsest level.
    cell_counts = count_cells(shapes, cell_size).prod(1)
    call_indices = cell_counts.cumsum() * level_count // _CELL_LEVELS_PER_CALL
    boundaries = [0, *(np.flatnonzero(np.diff(call_indices)) + 1).tolist(), len(shapes)]
    for channel, pixels in enumerate(standardised):
        _accumulate_layout(pixels, valid_mask, shapes, groups, layout_sums[channel])
        for first, stop in pairwise(boundaries):
            planes, span = slice(first, stop), slice(starts[first], starts[stop])
            cell_sums = compute_batch_sums(
                pixels[span], valid_mask[span], shapes[planes], level_count, cell_size
            ).reshape(-1, part_sums.shape[-1])
            _accumulate_parts(cell_sums, cell_counts[planes], groups[planes], part_sums[channel])
    part_sums, layout_sums = (
        sums.reshape(channel_count, len(windows), ndim - 1, *sums.shape[2:]).swapaxes(0, 1)
        for sums in (part_sums, layout_sums)
    )
    level_sums = part_sums.reshape(*part_sums.shape[:-1], level_count, SUM_COUNT)
    texture = np.hstack(
        [compute_pooled_features(level_sums), _compute_layout_features(layout_sums)],
        dtype=np.float32,
    )
    return WindowFeatures(statistics, texture)


def compute_pooled_features(sums: np.ndarray) -> np.ndarray:
    """Convert (windows, ..., levels, SUM_COUNT) pooled sums to (windows, features)."""
    level_sums = np.ascontiguousarray(sums.reshape(-1, *sums.shape[-2:]).transpose(1, 2, 0))
    return compute_ring_features(level_sums).T.reshape(len(sums), -1)


def _extract_sections(
    windows: Sequence[Window], values: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Cut sections from the windows, whose `values` are (channels, pixels) from `starts`.

    Return their concatenated values and masks, their shapes, and their groups.
    """
    sections = []
    for index, (_, mask) in enumerate(windows):
        volume = values[:, starts[index] : starts[index + 1]].reshape(-1, *mask.shape)
        sections += [
            (volume[:, *section].reshape(len(values), -1), mask[section], 2 * index + orientation)
            for orientation, section in _list_sections(mask)
        ]
    planes, masks, groups = zip(*sections, strict=True)
    shapes = np.array([mask.shape for mask in masks])
    return np.concatenate(planes, 1), np.concatenate(masks, None), shapes, np.array(groups)


def _list_sections(valid_mask: np.ndarray) -> list[tuple[int, tuple[slice | int, ...]]]:
    """Return the orientation and index of sections that divide a mask into equal volumes."""
    sections = []
    for axis, other_axes in enumerate([(1, 2), (0, 2), (0, 1)]):
        cumulative_counts = np.cumsum(valid_mask.sum(other_axes))
        targets = cumulative_counts[-1] * (np.arange(_SECTION_COUNT) + 0.5) / _SECTION_COUNT
        for position in np.unique(np.searchsorted(cumulative_counts, targets)).tolist():
            sections.append((min(axis, 1), (*[slice(None)] * axis, position)))
    return sections


def _compute_layout_features(sums: np.ndarray) -> np.ndarray:
    """Convert (windows, ..., 4, bins) to each radial bin's mean and log std, and the histogram."""
    # One pseudo-pixel with the window's mean and variance regularises empty radial bins.
    weights = sums[..., _WEIGHT_ROW, :_RADIAL_BIN_COUNT] + 1
    means = sums[..., _VALUE_ROW, :_RADIAL_BIN_COUNT] / weights
    variances = (sums[..., _SQUARE_ROW, :_RADIAL_BIN_COUNT] + 1) / weights - means**2
    log_stds = np.log(np.sqrt(variances.clip(0)) + _MIN_RADIAL_STD)
    counts = sums[..., _HISTOGRAM_ROW, :]
    root_fractions = np.sqrt(counts / counts.sum(-1, keepdims=True))
    return np.concatenate([means, log_stds, root_fractions], -1).reshape(len(sums), -1)


@kernel
def _accumulate_parts(
    cell_sums: np.ndarray, cell_counts: np.ndarray, groups: np.ndarray, part_sums: np.ndarray
) -> None:
    """Divide each plane's (cells, n) sums between the bright and the dark part of its group.

    `part_sums` is (groups, 2, n).
    """
    start = 0
    for plane in range(len(groups)):
        cells = range(uint64(start), uint64(start + cell_counts[plane]))
        start += cell_counts[plane]
        group = uint64(groups[plane])
        total_weight = squares = 0.0
        for k in cells:
            if cell_sums[k, WEIGHT] > 0:
                total_weight += cell_sums[k, WEIGHT]
                squares += np.square(cell_sums[k, VALUE]) / cell_sums[k, WEIGHT]
        slope = _LOGISTIC_SLOPE / (np.sqrt(squares / total_weight) + _MIN_CELL_STD)
        for k in cells:
            if cell_sums[k, WEIGHT] > 0:
                fraction = 1 / (1 + np.exp(-slope * cell_sums[k, VALUE] / cell_sums[k, WEIGHT]))
                for n in range(cell_sums.shape[1]):
                    part_sums[group, 0, n] += fraction * cell_sums[k, n]
                    part_sums[group, 1, n] += (1 - fraction) * cell_sums[k, n]


@kernel
def _accumulate_layout(
    values: np.ndarray,
    valid_mask: np.ndarray,
    shapes: np.ndarray,
    groups: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the valid pixels of concatenated planes to their group's radial profile and histogram.

    `sums` is (groups, 4, bins).
    """
    start = 0
    for plane in range(len(groups)):
        height, width, group = shapes[plane, 0], shapes[plane, 1], uint64(groups[plane])
        count = y_sum = x_sum = squares = 0
        for y in range(height):
            for x in range(width):
                if valid_mask[uint64(start + y * width + x)]:
                    count += 1
                    y_sum += y
                    x_sum += x
                    squares += y * y + x * x
        centre_y, centre_x = y_sum / count, x_sum / count
        # 1/6 is a pixel's second moment, which keeps the radius of a single pixel above zero.
        radius = np.sqrt(squares / count - np.square(centre_y) - np.square(centre_x) + 1 / 6)
        bins_per_pixel = 1 / (radius * _RADIAL_BIN_WIDTH)
        for y in range(height):
            for x in range(width):
                if not valid_mask[uint64(start + x)]:
                    continue
                value = values[uint64(start + x)]
                distance = np.sqrt(np.square(y - centre_y) + np.square(x - centre_x))
                inner_bin, outer_weight = _locate_bin(distance * bins_per_pixel, _RADIAL_BIN_COUNT)
                for row, moment in enumerate((np.float32(1), value, value * value)):
                    sums[group, row, inner_bin] += (1 - outer_weight) * moment
                    sums[group, row, inner_bin + 1] += outer_weight * moment
                position = (value - _HISTOGRAM_START) * (1 / _HISTOGRAM_BIN_WIDTH)
                lower_bin, upper_weight = _locate_bin(position, _HISTOGRAM_BIN_COUNT)
                sums[group, _HISTOGRAM_ROW, lower_bin] += 1 - upper_weight
                sums[group, _HISTOGRAM_ROW, lower_bin + 1] += upper_weight
            start += width


@inline
def _locate_bin(position: float, bin_count: int) -> tuple[int, float]:
    """Return the lower of the two bins around `position`, and the upper bin's linear weight."""
    position = min(max(position, 0.0), bin_count - 1.0)
    lower_bin = min(int(position), bin_count - 2)
    return lower_bin, position - lower_bin


# A larger object is represented by a random subset of its windows.
_MAX_WINDOWS = 256
# Original windows per training example, in addition to its augmented ones.
_MAX_TRAINING_WINDOWS = 9
# Augmented windows per example, by `ndim`. A class with more than _MAX_FULLY_AUGMENTED_EXAMPLES
# examples divides that many examples' budget among them, down to _MIN_AUGMENTATIONS each.
_MAX_AUGMENTATIONS = {2: 48, 3: 24}
_MAX_FULLY_AUGMENTED_EXAMPLES = 10
_MIN_AUGMENTATIONS = 3
# Augmented windows are drawn from crops of an example: their number, and their width in windows.
_MAX_CROPS = 16
_CROP_WIDTH = 2
# Batches are large enough to be efficient, and small enough to report progress.
_OBJECTS_PER_BATCH = 128
_PIXELS_PER_BATCH = 1 << 20


class SizeBand(NamedTuple):
    """The sampling parameters for a range of object sizes. Small objects have noisier features."""

    min_width: float  # Of the square or cube with the object's pixel count.
    window_size: int
    level_count: int  # Of the pyramid.


# By `ndim`, in ascending size. 3-D windows are narrower, since they hold far more pixels.
SIZE_BANDS = {
    2: (SizeBand(0, 16, 2), SizeBand(20, 36, 3), SizeBand(56, 96, 4)),
    3: (SizeBand(0, 12, 2), SizeBand(16, 48, 3)),
}


class WindowSamples(NamedTuple):
    """Features of windows, ordered by object."""

    features: WindowFeatures
    object_indices: np.ndarray
    pixel_counts: np.ndarray  # 0 for an augmented window, which is not part of the object.

    def select_objects(self, is_selected: np.ndarray, *, augmented: bool = True) -> WindowSamples:
        """Return the samples of the selected objects, which are renumbered from 0."""
        rows = is_selected[self.object_indices] & (augmented | (self.pixel_counts > 0))
        features = WindowFeatures(*(array[rows] for array in self.features))
        object_indices = (np.cumsum(is_selected) - 1)[self.object_indices[rows]]
        return WindowSamples(features, object_indices, self.pixel_counts[rows])

    def average_by_object(self, values: np.ndarray, object_count: int) -> np.ndarray:
        """Average (windows, n) by object, weighted by pixel count; NaN without windows."""
        starts = self.object_indices.searchsorted(np.arange(object_count + 1))
        weights = self.pixel_counts.astype(float), np.arange(len(values)), starts
        sums = csr_array(weights, (object_count, len(values))) @ values
        sizes = np.bincount(self.object_indices, self.pixel_counts, object_count)
        return sums / np.where(sizes, sizes, np.nan)[:, None]


def compute_widths(objects: Objects) -> np.ndarray:
    """Return the edge length of the square or cube of each object's size."""
    return (objects.index.sizes * np.prod(objects.stack.spacing)) ** (1 / objects.stack.ndim)


def select_size_bands(examples: Sequence[Objects]) -> list[SizeBand]:
    """Return the bands up to the examples' median size. The last has the largest window size."""
    bands = SIZE_BANDS[examples[0].stack.ndim]
    median_width = float(np.median([compute_widths(example)[0] for example in examples]))
    *smaller_bands, band = (band for band in bands if band.min_width <= median_width)
    # Objects that are only slightly smaller than the examples stay in their band.
    min_width = min(band.min_width, 0.6 * median_width)
    return [*smaller_bands, SizeBand(min_width, bands[-1].window_size, band.level_count)]


def count_augmentations(class_sizes: np.ndarray, ndim: int) -> np.ndarray:
    """Return each example's number of augmented windows, given the size of its class."""
    fraction = np.minimum(_MAX_FULLY_AUGMENTED_EXAMPLES / class_sizes, 1)
    return np.maximum(np.ceil(fraction * _MAX_AUGMENTATIONS[ndim]).astype(int), _MIN_AUGMENTATIONS)


def split_into_batches(sizes: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Split `rows` of the objects with `sizes` into batches of bounded object and pixel counts."""
    count = max(len(rows) / _OBJECTS_PER_BATCH, sizes[rows].sum() / _PIXELS_PER_BATCH)
    return np.array_split(rows, min(int(count) + 1, len(rows))) if len(rows) else []


def sample_objects(
    selections: Sequence[tuple[Objects, Sequence[int]]],
    band: SizeBand,
    max_window_count: int = _MAX_WINDOWS,
) -> WindowSamples:
    """Describe the original windows of some rows of each image. Objects are numbered throughout."""
    windows = []
    object_indices = []
    object_count = 0
    for objects, rows in selections:
        stack = objects.stack
        new_windows, indices = extract_windows(objects, rows, band.window_size, max_window_count)
        windows += [resample_isotropic(window, stack.spacing) for window in new_windows]
        object_indices.append(indices + object_count)
        object_count += len(rows)
    if windows:
        features = compute_window_features(windows, stack.ndim, band.level_count)
    else:
        channel_count = len(stack.channels)
        feature_count = count_texture_features(channel_count, stack.ndim, band.level_count)
        features = WindowFeatures(
            np.empty((0, channel_count, 2)), np.empty((0, feature_count), np.float32)
        )
    pixel_counts = [np.count_nonzero(window.valid_mask) for window in windows]
    return WindowSamples(features, np.concatenate(object_indices), np.array(pixel_counts, int))


def sample_training_set(
    examples: Sequence[Objects],
    band: SizeBand,
    augmentation_counts: np.ndarray,
    seed: int,
    *,
    all_windows: bool,
) -> WindowSamples:
    """Describe each example by original windows (one, unless `all_windows`) and augmented ones."""

    def sample_example(index: int) -> list[WindowSamples]:
        example = examples[index]
        stack = example.stack
        original = sample_objects(
            [(example, [0])], band, _MAX_TRAINING_WINDOWS if all_windows else 1
        )
        rng = np.random.default_rng([seed, index])
        crop_size = _CROP_WIDTH * SIZE_BANDS[stack.ndim][-1].window_size
        crops = extract_windows(example, [0], crop_size, _MAX_CROPS)[0]
        sizes = np.array([np.count_nonzero(crop.valid_mask) for crop in crops])
        counts = rng.multinomial(augmentation_counts[index], sizes / sizes.sum())
        windows = [
            window
            for crop, count in zip(crops, counts, strict=True)
            for window in iter_augmented_windows(crop, stack.spacing, band.window_size, count, rng)
        ]
        zeros = np.zeros(len(windows), int)
        features = compute_window_features(windows, stack.ndim, band.level_count)
        return [
            samples._replace(object_indices=samples.object_indices + index)
            for samples in (original, WindowSamples(features, zeros, zeros))
        ]

    parts = [part for pair in map_parallel(sample_example, range(len(examples))) for part in pair]
    features, object_indices, pixel_counts = zip(*parts, strict=True)
    return WindowSamples(
        WindowFeatures(*map(np.concatenate, zip(*features, strict=True))),
        np.concatenate(object_indices),
        np.concatenate(pixel_counts),
    )
