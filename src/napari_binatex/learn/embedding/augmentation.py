"""Window extraction and data augmentation by rotation, zoom, intensity changes and noise.

Objects are divided into windows of about one size, so that large and small ones are comparable.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ...core.boxes import Box
from ...core.image_stack import Array, is_lazy, restrict_to_valid
from ...core.jit import hash64, inline, kernel
from ...core.pixel_statistics import OUTLIER_SIGMA, compute_masked_moments, remove_hot_pixels
from ...core.tiling import Tile, compute_with_progress, list_tiles
from ..base_estimator import Objects

# Resampling blurs, so this fraction of the augmented windows keeps the original pixel grid.
_IDENTITY_FRACTION = 0.25
# Fraction of a volume's rotations that are about a random axis. The others are about z, so that
# an orientation along z can still separate classes.
_TILT_FRACTION = 0.3
# More anisotropic voxels are never tilted: their z axis is blurred more than the others.
_MAX_TILT_ANISOTROPY = 1.5
# Complete copies of a small example all share its random features. By `ndim`, this fraction of them
# is therefore clipped by two planes through the centre, which shows how its parts differ.
_CLIPPED_FRACTION = {2: 0.2, 3: 0.75}
# Standard deviations of log factors. Larger ones suit photographs taken from any distance; smaller
# ones separate textures that differ only in size or brightness.
_LOG_ZOOM_STD = 0.2
_LOG_STRETCH_STD = 0.07
_LOG_GAIN_STD = 0.15
# Standard deviation of the quadratic term that approximates a change of gamma.
_CURVATURE_STD = 0.35
# The mean added noise, in standard deviations of the example, and the fraction of windows with any.
_MEAN_NOISE = 0.04
_NOISY_FRACTION = 0.5
# Number of pixels from which the quantisation step is estimated.
_QUANTISATION_SAMPLE_COUNT = 4096


class Window(NamedTuple):
    """A part of one object. A plane is a volume one voxel deep."""

    values: np.ndarray  # (channels, planes, rows, columns) floats.
    valid_mask: np.ndarray  # (planes, rows, columns): the object's valid pixels.


def extract_windows(
    objects: Objects, rows: Sequence[int], window_size: int, max_count: int
) -> tuple[list[Window], np.ndarray]:
    """Return the windows that overlap the objects in `rows`, and each one's index into `rows`.

    They divide an object's bounding box evenly, with edges as near as possible to `window_size`, in
    units of the smallest spacing. An object of up to 1.5 times `window_size` is therefore one
    window. An object with more than `max_count` windows gives a random subset.

    The work per object is only slicing, since it holds the GIL.
    """
    arrays = [objects.labels, *objects.stack.channels]
    labels = objects.index.labels[rows]
    crops = []
    object_indices: list[int] = []
    for object_index, row in enumerate(rows):
        slices = objects.index.get_slices(row)
        object_arrays = [array[slices] for array in arrays]
        edges = _divide_box(object_arrays[0].shape, objects.stack.spacing, window_size)
        if max(map(len, edges)) > 2:
            boxes = _select_boxes(object_arrays, labels[object_index], edges, max_count)
            crops += [[array[box] for array in object_arrays] for box in boxes]
        else:
            crops.append(object_arrays)
        object_indices += [object_index] * (len(crops) - len(object_indices))
    if not crops:
        return [], np.empty(0, int)
    if any(map(is_lazy, arrays)):
        crops = list(compute_with_progress(*crops))
    windows, indices = _make_windows(crops, labels[object_indices])
    return windows, np.array(object_indices)[indices]


@lru_cache(maxsize=4096)
def _divide_box(
    shape: tuple[int, ...], spacing: tuple[float, ...], window_size: int
) -> list[list[int]]:
    """Return, for each axis, the edges of equal intervals of about `window_size`."""
    edges = []
    for length, step in zip(shape, spacing, strict=True):
        count = min(max(round(length / (window_size / step)), 1), length)
        edges.append([length * k // count for k in range(count + 1)])
    return edges


def _make_windows(crops: list[list[Any]], labels: np.ndarray) -> tuple[list[Window], np.ndarray]:
    """Return the non-empty windows of [labels, *channels] `crops`, and their indices."""
    shapes = [(1, *crop[0].shape)[-3:] for crop in crops]
    starts = np.cumsum([0, *map(prod, shapes)])
    label_values, *channels = map(_concatenate_crops, zip(*crops, strict=True))
    # A cumulative sum repeats each label for its pixels. np.repeat would hold the GIL.
    label_steps = np.zeros(starts[-1], labels.dtype)
    label_steps[starts[:-1]] = np.diff(labels, prepend=labels.dtype.type(0))
    valid_mask = restrict_to_valid(channels, label_values == label_steps.cumsum())
    values = np.array(channels, float)
    standardised = standardise_windows(values, valid_mask, starts)[0]
    # Most windows have no pixel far enough from the mean to be hot. The factor allows for rounding.
    peaks = np.maximum.reduceat(abs(standardised).max(0), starts[:-1])
    has_outlier = (peaks > 0.999 * OUTLIER_SIGMA).tolist()
    indices = np.flatnonzero(np.logical_or.reduceat(valid_mask, starts[:-1]))
    bounds = starts.tolist()
    windows = []
    for index in indices.tolist():
        pixels = slice(bounds[index], bounds[index + 1])
        window_values, window_mask, shape = values[:, pixels], valid_mask[pixels], shapes[index]
        if has_outlier[index]:
            # The planes of a volume are concatenated, since they share one mean and deviation.
            row_mask = window_mask.reshape(-1, shape[2])
            window_values = remove_hot_pixels(window_values.reshape(-1, *row_mask.shape), row_mask)
        windows.append(Window(window_values.reshape(-1, *shape), window_mask.reshape(shape)))
    return windows, indices


def _concatenate_crops(crops: Sequence[np.ndarray]) -> np.ndarray:
    if any(issubclass(crop_type, np.ma.MaskedArray) for crop_type in set(map(type, crops))):
        return np.ma.concatenate([crop.ravel() for crop in crops])
    return np.concatenate(crops, None)


def standardise_windows(
    values: np.ndarray, valid_mask: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Standardise each window `starts[k]:starts[k + 1]` of (channels, pixels) `values`.

    Return float32 z-scores, which are 0 at invalid pixels and in a constant window, and the
    (windows, channels, 2) means and standard deviations.
    """
    standardised = np.empty(values.shape, np.float32)
    statistics = np.empty((len(starts) - 1, len(values), 2))
    _standardise_windows(values, valid_mask, starts, standardised, statistics)
    return standardised, statistics


@kernel
def _standardise_windows(
    values: np.ndarray,
    valid_mask: np.ndarray,
    starts: np.ndarray,
    standardised: np.ndarray,
    statistics: np.ndarray,
) -> None:
    for k in range(len(statistics)):
        start, stop = starts[k], starts[k + 1]
        for c in range(len(values)):
            mean, std = compute_masked_moments(values[c, start:stop], valid_mask[start:stop])
            statistics[k, c, 0], statistics[k, c, 1] = mean, std
            scale = 1 / std if std > 1e-12 * abs(mean) else 0.0
            for i in range(np.uint64(start), np.uint64(stop)):
                standardised[c, i] = (values[c, i] - mean) * scale if valid_mask[i] else 0.0


def _select_boxes(arrays: list[Array], label: int, edges: list[list[int]], count: int) -> list[Box]:
    """Return the boxes between `edges`, or `count` of them drawn by their valid pixel counts."""
    if prod(len(axis) - 1 for axis in edges) <= count:
        return list(product(*([slice(*ends) for ends in pairwise(axis)] for axis in edges)))
    ndim = len(edges)

    def count_pixels(
        tile: Tile, labels: np.ndarray, *channels: np.ndarray
    ) -> tuple[Box, np.ndarray]:
        sizes = restrict_to_valid(channels, labels == label).reshape(labels.shape[-ndim:])
        slices: list[slice] = []
        for axis, axis_slice in reversed(list(enumerate(tile.slices[-ndim:]))):
            positions = np.arange(axis_slice.start, axis_slice.stop)
            box_indices = np.searchsorted(edges[axis], positions, "right") - 1
            starts = np.unique(box_indices, return_index=True)[1]
            sizes = np.add.reduceat(sizes, starts, axis, np.int32)
            slices.insert(0, slice(box_indices[0], box_indices[-1] + 1))
        return tuple(slices), sizes

    sizes = np.zeros([len(axis) - 1 for axis in edges])
    for _, (slices, tile_sizes) in list_tiles(count_pixels, *arrays):
        sizes[slices] += tile_sizes
    indices = np.flatnonzero(sizes)
    if len(indices) > count:
        # A random draw, since a fixed stride could alias with the row length.
        probabilities = sizes.flat[indices] / sizes.sum()
        indices = np.sort(np.random.default_rng(0).choice(indices, count, False, probabilities))
    return [
        tuple(slice(axis[k], axis[k + 1]) for axis, k in zip(edges, index, strict=True))
        for index in zip(*np.unravel_index(indices, sizes.shape), strict=True)
    ]


def resample_isotropic(window: Window, spacing: tuple[float, ...]) -> Window:
    """Resample a window to the smallest spacing along every axis."""
    if max(spacing) == 1:
        return window
    steps = np.array((1, *spacing)[-3:])
    mask = window.valid_mask
    shape = (np.subtract(mask.shape, 1) * steps).astype(int) + 1
    # The grid is anchored at a valid pixel, so that even a single-pixel object is kept.
    anchor = np.array(np.unravel_index(mask.argmax(), mask.shape))
    source = np.where(mask, window.values, np.nan)
    return _warp_affine(source, anchor, (anchor * steps).astype(int), np.diag(1 / steps), shape)


def iter_augmented_windows(
    example: Window,
    spacing: tuple[float, ...],
    window_size: int,
    count: int,
    rng: np.random.Generator,
) -> Iterator[Window]:
    """Yield randomly transformed isotropic windows; all of `example`, if it fits one window."""
    mask = example.valid_mask
    source = np.where(mask, example.values, np.nan)
    statistics = np.array([_measure_intensities(channel[mask]) for channel in example.values])
    steps = np.array((1, *spacing)[-3:])
    source_shape = np.array(mask.shape)
    extent = np.ceil((source_shape * steps).max())
    is_single_window = round(extent / window_size) <= 1
    length = int(extent) + 2 if is_single_window else window_size
    shape = np.array([length if len(spacing) == 3 else 1, length, length])
    margin = np.minimum(shape / steps, source_shape).astype(int) // 2
    for flat_index in rng.choice(np.flatnonzero(mask), count):
        # The window stays within the example if possible. Its centre is always a valid pixel.
        centre = np.array(np.unravel_index(flat_index, mask.shape))
        clipped_centre = centre.clip(margin, np.maximum(source_shape - margin - 1, margin))
        centre = clipped_centre if mask[*clipped_centre] else centre
        matrix = _draw_transform(spacing, rng) / steps[:, None]
        window = _warp_affine(source, centre, shape // 2, matrix, shape)
        if is_single_window and rng.random() < _CLIPPED_FRACTION[len(spacing)]:
            offsets = np.ogrid[tuple(slice(-(n // 2), n - n // 2) for n in shape)]
            for normal in rng.normal(size=(2, 3)):
                window.valid_mask[sum(map(np.multiply, normal, offsets)) >= 1e-9] = False
        _perturb_intensities(
            window.values.reshape(len(statistics), -1),
            statistics,
            gain=np.exp(rng.normal(0, _LOG_GAIN_STD)),
            curvature=rng.normal(0, _CURVATURE_STD),
            noise=rng.exponential(_MEAN_NOISE) if rng.random() < _NOISY_FRACTION else 0.0,
            seed=int(rng.integers(2**63)),
        )
        yield window


def _measure_intensities(values: np.ndarray) -> tuple[float, ...]:
    """Return the minimum, the range, the standard deviation and the quantisation step."""
    gaps = np.diff(np.unique(values[:: 1 + len(values) // _QUANTISATION_SAMPLE_COUNT]))
    return values.min(), np.ptp(values), values.std(), np.median(gaps) if len(gaps) else 0.0


def _draw_transform(spacing: tuple[float, ...], rng: np.random.Generator) -> np.ndarray:
    """Return a random matrix whose columns are the output's plane, row and column steps."""
    if rng.random() < _IDENTITY_FRACTION:
        return np.eye(3)
    if len(spacing) == 3 and max(spacing) <= _MAX_TILT_ANISOTROPY and rng.random() < _TILT_FRACTION:
        rotation = Rotation.from_quat(rng.normal(size=4)).as_matrix()
    else:
        angle = rng.uniform(0, 2 * np.pi)
        cosine, sine = np.cos(angle), np.sin(angle)
        rotation = np.array([[1, 0, 0], [0, cosine, sine], [0, -sine, cosine]])
    return rotation * np.exp(rng.normal(0, _LOG_ZOOM_STD) + rng.normal(0, _LOG_STRETCH_STD, 3))


def _warp_affine(
    source: np.ndarray,
    source_origin: np.ndarray,
    output_origin: np.ndarray,
    matrix: np.ndarray,
    shape: np.ndarray,
) -> Window:
    """Resample (channels, planes, rows, columns) `source` linearly. NaN marks invalid pixels.

    Output pixel p lies at `source_origin + matrix @ (p - output_origin)` in the source.
    """
    values = np.empty((len(source), *shape))
    _interpolate_trilinear(source, source_origin, output_origin, matrix, values)
    return Window(values, np.isfinite(values[0]))


@kernel
def _interpolate_trilinear(
    source: np.ndarray,
    source_origin: np.ndarray,
    output_origin: np.ndarray,
    matrix: np.ndarray,
    output: np.ndarray,
) -> None:
    """Fill `output` as `_warp_affine` describes, with NaN outside `source`."""
    channel_count, depth, height, width = source.shape
    for c in range(channel_count):
        for k in range(output.shape[1]):
            for i in range(output.shape[2]):
                for j in range(output.shape[3]):
                    offset = (k - output_origin[0], i - output_origin[1], j - output_origin[2])
                    z = source_origin[0] + _multiply_row(matrix, 0, offset)
                    y = source_origin[1] + _multiply_row(matrix, 1, offset)
                    x = source_origin[2] + _multiply_row(matrix, 2, offset)
                    value = np.nan
                    if 0 <= z <= depth - 1 and 0 <= y <= height - 1 and 0 <= x <= width - 1:
                        plane = int(z)
                        value = _interpolate_bilinear(source, c, plane, y, x)
                        if z > plane:
                            next_value = _interpolate_bilinear(source, c, plane + 1, y, x)
                            value += (z - plane) * (next_value - value)
                    output[c, k, i, j] = value


@inline
def _multiply_row(matrix: np.ndarray, row: int, offset: tuple[int, int, int]) -> float:
    return matrix[row, 0] * offset[0] + matrix[row, 1] * offset[1] + matrix[row, 2] * offset[2]


@inline
def _interpolate_bilinear(
    source: np.ndarray, channel: int, plane: int, y: float, x: float
) -> float:
    top, left = int(y), int(x)
    bottom, right = top + (y > top), left + (x > left)
    upper = source[channel, plane, top, left]
    lower = source[channel, plane, bottom, left]
    upper += (x - left) * (source[channel, plane, top, right] - upper)
    lower += (x - left) * (source[channel, plane, bottom, right] - lower)
    return upper + (y - top) * (lower - upper)


@kernel
def _perturb_intensities(
    values: np.ndarray,
    statistics: np.ndarray,
    gain: float,
    curvature: float,
    noise: float,
    seed: int,
) -> None:
    """Modify (channels, pixels) `values` in place, given each channel's `_measure_intensities`."""
    for c in range(len(values)):
        low, span, std, step = statistics[c]
        # Uniform noise, from a signed 64-bit hash.
        amplitude = noise * std * 3**0.5 / 2.0**63
        for i in range(values.shape[1]):
            offset = values[c, i] - low
            if span > 0:
                offset += curvature * offset * (1 - offset / span)
            offset += amplitude * np.int64(hash64(seed, i * len(values) + c))
            # Quantised images have equal neighbours, which affects the sign patterns.
            if step > 0:
                offset = np.rint(offset / step) * step
            values[c, i] = gain * (low + offset)
