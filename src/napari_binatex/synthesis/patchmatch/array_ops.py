"""Indexing, separable filters and tiling on the last three axes of an array.

The filters are sums of shifted arrays, which are faster than `scipy.ndimage` at these sizes.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from math import gcd
from typing import Any

import numpy as np
from scipy import ndimage

from ...core.boxes import Box, get_box_shape

# Tile length by number of axes, chosen to fit the CPU cache. Larger tiles spend less on margins.
_TILE_LENGTH = {0: 1, 1: 4096, 2: 256, 3: 48}
_PLANE_STRUCTURE = np.pad(np.ones((1, 3, 3), bool), [(1, 1), (0, 0), (0, 0)])


def slice_axis(axis: int, axis_slice: slice) -> tuple[Any, ...]:
    """Return an index that slices one of the last three axes: 0 planes, 1 rows, 2 columns."""
    return (..., axis_slice, *[slice(None)] * (2 - axis))


def transpose_spatial(array: np.ndarray, axes: tuple[int, ...] | np.ndarray) -> np.ndarray:
    """Permute the last three axes."""
    leading_ndim = array.ndim - 3
    return array.transpose(*range(leading_ndim), *np.add(axes, leading_ndim))


def compute_strides(shape: tuple[int, ...]) -> np.ndarray:
    """Return the element strides of channels, planes, rows and columns, for a 3-D `shape`."""
    return np.cumprod([1, *shape[::-1]])[::-1]


def subsample_mask(mask: np.ndarray, count: int) -> np.ndarray:
    """Return the (3, n) indices of about `count` true pixels, or of all if there are fewer."""
    step = np.count_nonzero(mask) // count | 1
    # A step with a factor in common with the shape would hit only some rows or columns.
    while gcd(step, mask.size) > 1:
        step += 2
    indices = np.flatnonzero(mask.ravel()[::step]) * step
    return np.array(np.unravel_index(indices if len(indices) else np.flatnonzero(mask), mask.shape))


def take_by_plane(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Index the last axis of `table` one plane at a time, as NumPy casts indices to int64."""
    result = np.empty((*table.shape[:-1], *indices.shape), table.dtype)
    for plane, plane_indices in enumerate(indices):
        result[..., plane, :, :] = table.take(plane_indices, axis=-1, mode="clip")
    return result


def _pad_edges(array: np.ndarray, axis: int, before: int, after: int) -> np.ndarray:
    first = array[slice_axis(axis, slice(1))]
    last = array[slice_axis(axis, slice(-1, None))]
    return np.concatenate([*[first] * before, array, *[last] * after], axis - 3)


def downsample_features(features: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Filter uint8 features with (1, 3, 3, 1) / 8 along each axis, and keep every second pixel.

    Unlike striding alone, filtering keeps thin lines visible.
    """
    for axis in axes:
        length = features.shape[axis - 3]
        padded = _pad_edges(features, axis, 1, 2).astype(np.uint16)
        taps = [padded[slice_axis(axis, slice(k, k + length, 2))] for k in range(4)]
        features = ((taps[0] + 3 * (taps[1] + taps[2]) + taps[3] + 4) >> 3).astype(np.uint8)
    return features


def downsample(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Reduce pairs of pixels along each axis: floats by their mean, booleans by logical or."""
    for axis in axes:
        padded = _pad_edges(array, axis, 0, 1) if array.shape[axis - 3] % 2 else array
        even, odd = (padded[slice_axis(axis, slice(start, None, 2))] for start in (0, 1))
        array = even + odd
        if array.dtype != bool:
            array /= 2
    return array


def upsample(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Invert `downsample` by linear interpolation, along the axes where `shape` is longer."""
    for axis, length in enumerate(shape):
        if array.shape[axis - 3] < length:
            array = _pad_edges(array.repeat(2, axis - 3), axis, 1, 1)
            taps = [array[slice_axis(axis, slice(k, k + length))] for k in range(3)]
            array = (taps[0] + 2 * taps[1] + taps[2]) / 4
    return array


def sum_boxes(array: np.ndarray, box_shape: Iterable[int]) -> np.ndarray:
    """Sum every box within the array, indexed by its first corner. Booleans give logical or."""
    for axis, box_length in enumerate(box_shape):
        length = array.shape[axis - 3] - box_length + 1
        taps = [array[slice_axis(axis, slice(k, k + length))] for k in range(box_length)]
        array = taps[0].copy()
        for tap in taps[1:]:
            array += tap
    return array


def reduce_neighbours(array: np.ndarray, axes: Sequence[int], ufunc: np.ufunc) -> np.ndarray:
    """Reduce each pixel and its two neighbours with `ufunc`, along each axis in turn."""
    for axis in axes:
        padded = _pad_edges(array, axis, 1, 1)
        previous = padded[slice_axis(axis, slice(-2))]
        following = padded[slice_axis(axis, slice(2, None))]
        array = ufunc(array, ufunc(previous, following))
    return array


def find_islands(mask: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Mark the components of `mask`, in each plane, that lie in `interior` and touch no edge."""
    components, count = ndimage.label(mask, _PLANE_STRUCTURE)
    is_island = np.arange(count + 1) > 0
    for excluded in (components[~interior], components[:, [0, -1]], components[..., [0, -1]]):
        is_island[excluded] = False
    return is_island.take(components)


def sum_absolute_gradients(features: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Return the absolute forward differences of uint8 features, summed over axes and channels."""
    total = np.zeros(features.shape[1:], np.uint16)
    for axis in axes:
        current = features[slice_axis(axis, slice(-1))]
        following = features[slice_axis(axis, slice(1, None))]
        for difference in np.maximum(current, following) - np.minimum(current, following):
            total[slice_axis(axis, slice(-1))] += difference
    return total


def list_free_tiles(free: np.ndarray, staggered: bool = False) -> list[Box]:
    """List the tiles that contain free pixels. `staggered` shifts the grid by half a tile."""
    tile_length = _TILE_LENGTH[sum(length > 1 for length in free.shape)]
    slices_by_axis = []
    for length in free.shape:
        count = -(-length // tile_length)
        edges = np.arange(count + 1) * length // count
        if staggered and count > 1:
            edges = np.r_[0, (edges[1:] + edges[:-1]) // 2, length]
        slices_by_axis.append(list(map(slice, edges[:-1].tolist(), edges[1:].tolist())))
    return [box for box in product(*slices_by_axis) if free[box].any()]


def extract_tile(array: np.ndarray, box: Box, margins: Sequence[int], seamless: bool) -> np.ndarray:
    """Copy a box with its margins. Out of bounds, wrap if `seamless`, else repeat the edge."""
    for axis, (axis_slice, margin) in enumerate(zip(box, margins, strict=True)):
        start = axis_slice.start - margin
        stop = axis_slice.stop + margin
        if start >= 0 and stop <= array.shape[axis - 3]:  # Slicing avoids copying whole planes.
            array = array[slice_axis(axis, slice(start, stop))]
        else:
            array = array.take(
                np.arange(start, stop), axis - 3, mode="wrap" if seamless else "clip"
            )
    return array.copy()


def get_inner_box(box: Box, margins: Sequence[int]) -> Box:
    """Return the position of `box` in the result of `extract_tile`."""
    return tuple(slice(m, m + n) for m, n in zip(margins, get_box_shape(box), strict=True))


def compute_bounds_mask(box: Box, margins: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    """Mark the pixels in the result of `extract_tile` that lie within an array of `shape`."""
    masks = []
    for axis_slice, margin, length in zip(box, margins, shape, strict=True):
        indices = np.arange(axis_slice.start - margin, axis_slice.stop + margin)
        masks.append((indices >= 0) & (indices < length))
    return masks[0][:, None, None] & masks[1][:, None] & masks[2]
