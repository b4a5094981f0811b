"""IBSI's image processing for one region: resampling, resegmentation and discretisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite, prod
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..cooccurrence.measure_options import MAX_LEVELS
from ..core.boxes import Box, expand_box, find_bounding_box, get_box_shape, to_relative_box
from ..core.image_stack import MAX_PIXELS, Array, compute_valid_mask, load_array
from ..core.jit import kernel
from .radiomics_options import RadiomicsOptions

# The influence of a voxel on a cubic spline decays by 0.268 per voxel, to 1e-9 at this distance.
_SPLINE_MARGIN = 16
# Relative error of a spacing that a file stored in single precision.
_SPACING_TOLERANCE = 1e-6
# An interpolated mask includes the voxels at exactly 0.5, whatever their rounding error.
_MASK_THRESHOLD = 0.5 - 1e-9


class Discretization(NamedTuple):
    """The grey levels of a region. Level 1 of IBSI is stored as 0."""

    levels: np.ndarray  # One per voxel of the intensity mask, in C order.
    histogram: np.ndarray  # The voxel count of each level, up to the highest that occurs.


@dataclass
class Region:
    """One label on the grid of the features, in 2-D or 3-D."""

    surroundings: np.ndarray  # The intensities in and around the bounding box; NaN if missing.
    box: Box  # The bounding box, within `surroundings`.
    mask: np.ndarray  # The morphological mask, cropped to `box`.
    intensity_mask: np.ndarray  # The voxels of `mask` that are valid and pass resegmentation.
    values: np.ndarray  # The float64 intensities of `intensity_mask`, in C order.
    spacing: np.ndarray
    options: RadiomicsOptions

    @cached_property
    def sorted_values(self) -> np.ndarray:
        return np.sort(self.values)

    @cached_property
    def discretization(self) -> Discretization:
        """The grey levels that the histogram and all matrix families share."""
        low, high = self.values.min(), self.values.max()
        if bin_count := self.options.effective_bin_count:
            level_count = bin_count if high > low else 1
            return Discretization(
                *_assign_levels(self.values, low, level_count, (high - low) or 1.0, level_count)
            )
        if isfinite(self.options.intensity_limits[0]):
            low = self.options.intensity_limits[0]
        bin_width = self.options.bin_width
        if (max_level := (high - low) / bin_width) >= MAX_LEVELS:
            raise ValueError(
                f"bin_width={bin_width:g} gives {max_level + 1:,.0f} grey levels from {low:g} to "
                f"{high:g}, but the limit is {MAX_LEVELS:,}. Pass a larger one, or bin_count."
            )
        return Discretization(*_assign_levels(self.values, low, 1, bin_width, int(max_level) + 1))


@kernel
def _assign_levels(
    values: np.ndarray, low: float, bins_per_span: int, span: float, level_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the level of each value, and the histogram."""
    levels = np.empty(len(values), np.uint16)
    for k in range(len(values)):
        # Dividing last keeps integers that lie on a bin edge exact.
        levels[k] = np.int32(min((values[k] - low) * bins_per_span / span, level_count - 1.0))
    histogram = np.zeros(level_count, np.int64)
    for k in range(len(levels)):
        histogram[levels[k]] += 1
    return levels, histogram


def extract_region(
    image: Array,
    mask: np.ndarray,
    box: Box,
    spacings: tuple[np.ndarray, np.ndarray],
    margin: Sequence[int],
    options: RadiomicsOptions,
) -> Region | None:
    """Read, resample and resegment the region that `mask` marks within `box` of `image`.

    `spacings` are those of the image and of the result. `margin` is the number of voxels of the
    result that are kept around the region. Returns None if resampling leaves no voxel.
    """
    if options.resample_spacing is None:
        outer_box = expand_box(box, margin, image.shape)
        surroundings = _read_intensities(image[outer_box])
    else:
        coordinates = list(map(_compute_grid_coordinates, image.shape, spacings[1] / spacings[0]))
        if (resampled := _resample_mask(mask, box, coordinates, image.shape)) is None:
            return None
        mask, box = resampled
        outer_box = expand_box(box, margin, list(map(len, coordinates)))
        coordinates = [axis[part] for axis, part in zip(coordinates, outer_box, strict=True)]
        surroundings = _resample_intensities(image, coordinates, options.interpolation == "cubic")
    if options.round_intensities and surroundings.dtype.kind == "f":
        surroundings = np.rint(surroundings)
    box = to_relative_box(box, outer_box)
    intensity_mask, values = _resegment(mask, surroundings[box][mask].astype(float), options)
    return Region(surroundings, box, mask, intensity_mask, values, spacings[1], options)


def _read_intensities(block: Array) -> np.ndarray:
    """Load `block`, with NaN at its masked and non-finite voxels."""
    block = load_array(block)
    valid_mask = compute_valid_mask(block)
    return np.asarray(block) if valid_mask is None else np.where(valid_mask, block, np.nan)


def _resegment(
    mask: np.ndarray, values: np.ndarray, options: RadiomicsOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return `mask` and its `values` without NaN, outliers and values out of range.

    IBSI intersects the two ranges, so the outlier limits come from all valid values.
    """
    is_kept = ~np.isnan(values)
    if options.outlier_sigma and is_kept.any():
        deviations = values - values[is_kept.argmax()]  # Exactly zero in a flat region.
        deviations -= deviations[is_kept].mean()
        is_kept = np.abs(deviations) <= options.outlier_sigma * deviations[is_kept].std()
    if options.resegment_range:
        is_kept &= (values >= options.resegment_range[0]) & (values <= options.resegment_range[1])
    if is_kept.all():
        return mask, values
    intensity_mask = np.zeros_like(mask)
    intensity_mask[mask] = is_kept
    return intensity_mask, values[is_kept]


def _compute_grid_coordinates(axis_length: int, step: float) -> np.ndarray:
    """Return the positions, in voxels of the image, of a grid with the same centre and `step`."""
    if abs(step - 1) < _SPACING_TOLERANCE:
        step = 1.0
    point_count = np.ceil(axis_length / step * (1 - _SPACING_TOLERANCE))
    _check_voxel_count(point_count)
    return (axis_length - 1) / 2 + (np.arange(point_count) - (point_count - 1) / 2) * step


def _check_voxel_count(voxel_count: float) -> None:
    if voxel_count > MAX_PIXELS:
        raise ValueError(
            f"resample_spacing gives at least {voxel_count:,.0f} voxels, but the limit is "
            f"{MAX_PIXELS:,}. Check that it has the unit of spacing."
        )


def _resample_mask(
    mask: np.ndarray, box: Box, coordinates: list[np.ndarray], shape: tuple[int, ...]
) -> tuple[np.ndarray, Box] | None:
    """Return the mask and its bounding box on the grid of `coordinates`, or None if it is empty."""
    outer_box = expand_box(box, 1, shape)
    padded = np.zeros(get_box_shape(outer_box))
    padded[to_relative_box(box, outer_box)] = mask
    grid_box = tuple(
        slice(*np.searchsorted(axis, (part.start - 1, part.stop)).tolist())
        for axis, part in zip(coordinates, box, strict=True)
    )
    _check_voxel_count(prod(get_box_shape(grid_box)))
    positions = [
        axis[part] - outer.start
        for axis, part, outer in zip(coordinates, grid_box, outer_box, strict=True)
    ]
    resampled = _interpolate_linear(padded, positions) >= _MASK_THRESHOLD
    if not resampled.any():
        return None
    inner_box = find_bounding_box(resampled)
    return resampled[inner_box], tuple(
        slice(part.start + inner.start, part.start + inner.stop)
        for part, inner in zip(grid_box, inner_box, strict=True)
    )


def _resample_intensities(
    image: Array, coordinates: list[np.ndarray], is_cubic: bool
) -> np.ndarray:
    """Interpolate `image` on a grid. Points next to a missing voxel are NaN."""
    source_box = expand_box(
        [slice(int(axis[0]), int(axis[-1]) + 2) for axis in coordinates],
        _SPLINE_MARGIN if is_cubic else 0,
        image.shape,
    )
    block = _read_intensities(image[source_box]).astype(float, order="C")
    positions = [axis - part.start for axis, part in zip(coordinates, source_box, strict=True)]
    interpolate = _interpolate_cubic if is_cubic else _interpolate_linear
    if not (missing_mask := np.isnan(block)).any():
        return interpolate(block, positions)
    # A spline would propagate NaN through the block, so the nearest valid voxel replaces it.
    nearest_indices = ndimage.distance_transform_edt(
        missing_mask, return_distances=False, return_indices=True
    )
    resampled = interpolate(block[tuple(nearest_indices)], positions)
    resampled[_interpolate_linear(missing_mask.astype(float), positions) > 0] = np.nan
    return resampled


def _interpolate_linear(block: np.ndarray, positions: list[np.ndarray]) -> np.ndarray:
    """Interpolate one axis at a time. Edge values extend beyond the block."""
    # The axes that shrink most come first, to keep the intermediate arrays small.
    for axis in sorted(range(block.ndim), key=lambda k: len(positions[k]) / block.shape[k]):
        shape = block.shape
        resampled = np.empty((*shape[:axis], len(positions[axis]), *shape[axis + 1 :]))
        outer_size, inner_size = prod(shape[:axis]), prod(shape[axis + 1 :])
        _interpolate_middle_axis(
            block.reshape(outer_size, shape[axis], inner_size),
            positions[axis].clip(0, shape[axis] - 1),
            resampled.reshape(outer_size, len(positions[axis]), inner_size),
        )
        block = resampled
    return block


@kernel
def _interpolate_middle_axis(block: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        for j in range(len(positions)):
            lower = int(positions[j])
            upper, fraction = min(lower + 1, block.shape[1] - 1), positions[j] - lower
            for k in range(out.shape[2]):
                value = block[i, lower, k]
                out[i, j, k] = value + fraction * (block[i, upper, k] - value)


def _interpolate_cubic(block: np.ndarray, positions: list[np.ndarray]) -> np.ndarray:
    """Evaluate the interpolating cubic spline, one axis at a time, as in `_interpolate_linear`."""
    from scipy.interpolate import BSpline

    offset = block.flat[0]  # Subtracted, so that a flat block stays exactly flat.
    block = block - offset
    for axis, axis_positions in enumerate(positions):
        indices = axis_positions.astype(int)
        if (indices == axis_positions).all():  # Grid points keep their exact values.
            block = block.take(indices, axis)
            continue
        knots = np.arange(-_SPLINE_MARGIN - 2, block.shape[axis] + _SPLINE_MARGIN + 2)
        coefficients = ndimage.spline_filter1d(block.take(knots[2:-2], axis, mode="clip"), 3, axis)
        block = BSpline(knots, coefficients, 3, axis=axis)(axis_positions)
    return block + offset
