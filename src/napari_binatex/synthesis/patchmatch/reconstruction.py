"""Reconstructs values from the nearest-neighbour fields of the finest level.

Grey values are blended where patches meet each other or known pixels.
Each pixel should differ from its neighbours as it does in the exemplar. The smallest correction
that approximates these gradients is smooth, so it preserves noise and edges.

References
----------
Pérez, Gangnet and Blake (2003), Poisson image editing.
"""

from collections.abc import Iterable
from itertools import combinations

import numpy as np

from ...core.boxes import Box
from ...core.parallel import run_parallel
from ...core.sampling import Sample
from ..illumination import estimate_mode_width
from .array_ops import (
    compute_bounds_mask,
    downsample,
    extract_tile,
    get_inner_box,
    list_free_tiles,
    reduce_neighbours,
    slice_axis,
    subsample_mask,
    take_by_plane,
    transpose_spatial,
    upsample,
)
from .encoding import GreyEncoding, PhaseEncoding
from .exemplar import INVALID_PATCH, ExemplarSection, PatchIndex, SourceWeightFunction
from .nnf import NearestNeighbourField
from .optimisation import PatchOptimiser
from .refinement import PatternStatistics, PatternStencils, RefinementSchedule, refine_boundaries
from .voting import find_source_positions

# Weight of the coarser estimate against a residual. More confines the correction to the boundary.
_MEMBRANE_DAMPING = 0.3
# Weight of the correction's size against the gradient error. Less extends it further from a seam.
_SCREENING_WEIGHT = 0.2
_JACOBI_ITERATIONS = 10
# Jacobi's method oscillates without under-relaxation.
_RELAXATION = np.float32(0.85)
_TILE_MARGIN = 4


def attenuate_steps(steps: np.ndarray, max_step: np.ndarray) -> np.ndarray:
    """Keep the steps that are well below each channel's `max_step`, and suppress larger ones.

    Those are displaced edges or hot pixels, which blending would turn into halos.
    """
    return steps / (1 + np.square(np.square((steps / max_step).clip(-1e3, 1e3))))


def interpolate_residuals(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Interpolate (channels, ...) residuals, premultiplied by `weights`, over all pixels.

    Each pyramid level corrects the estimate of the next coarser one. So an offset along the whole
    boundary extends across the hole, while one at a few pixels stays local.
    """
    axes = [axis for axis, length in enumerate(weights.shape) if length > 2]
    estimate = np.zeros_like(residuals)
    if axes:
        coarse = interpolate_residuals(downsample(residuals, axes), downsample(weights, axes))
        estimate = upsample(coarse, weights.shape)
    return (residuals + _MEMBRANE_DAMPING * estimate) / (weights + _MEMBRANE_DAMPING)


def blend_seams(
    values: np.ndarray,
    free: np.ndarray,
    known: np.ndarray,
    source: np.ndarray,
    positions: np.ndarray,
    source_strides: dict[int, int],
    max_step: np.ndarray,
    seamless: bool,
) -> np.ndarray:
    """Return the (channels, ...) float `values` with their free pixels corrected.

    Those were copied from `positions` of the (channels, pixels) `source`, which has
    `source_strides` by axis. Gradient errors are attenuated above each channel's `max_step`.
    """
    margins = [_TILE_MARGIN * (axis in source_strides) for axis in range(3)]
    blended = values.copy()

    def blend_tile(box: Box) -> None:
        tile_values, tile_free, tile_known, tile_positions = (
            extract_tile(array, box, margins, seamless)
            for array in (values, free, known, positions)
        )
        if not seamless:
            in_bounds = compute_bounds_mask(box, margins, free.shape)
            tile_free &= in_bounds
            tile_known &= in_bounds
        correction = _solve_poisson(
            tile_values, tile_free, tile_known, source, tile_positions, source_strides, max_step
        )
        blended[:, *box] += correction[:, *get_inner_box(box, margins)]

    run_parallel(blend_tile, list_free_tiles(free))
    return blended


def _solve_poisson(
    values: np.ndarray,
    free: np.ndarray,
    known: np.ndarray,
    source: np.ndarray,
    positions: np.ndarray,
    source_strides: dict[int, int],
    max_step: np.ndarray,
) -> np.ndarray:
    """Return the correction that solves the screened Poisson equation on the free pixels."""
    copied = source.take(positions, axis=1).astype(values.dtype)
    divergence = np.zeros_like(values)
    neighbour_counts = np.zeros(free.shape, np.float32)
    valid_mask = free | known
    for axis, stride in source_strides.items():
        first = slice_axis(axis, slice(-1))
        second = slice_axis(axis, slice(1, None))
        # Each free pixel of a pair gives one estimate of the gradient between them.
        forward = source.take(positions[first] + stride, axis=1, mode="clip") - copied[first]
        backward = copied[second] - source.take(positions[second] - stride, axis=1, mode="clip")
        estimate_counts = free[first].astype(np.float32) + free[second]
        target = (free[first] * forward + free[second] * backward) / np.maximum(estimate_counts, 1)
        is_valid_pair = valid_mask[first] & valid_mask[second]
        errors = np.where(is_valid_pair, values[second] - values[first] - target, 0)
        errors = attenuate_steps(errors, max_step)
        divergence[first] += errors
        divergence[second] -= errors
        neighbour_counts[first] += is_valid_pair
        neighbour_counts[second] += is_valid_pair
    gain = _RELAXATION * free / (neighbour_counts + np.float32(_SCREENING_WEIGHT))
    correction = gain * divergence
    for _ in range(_JACOBI_ITERATIONS - 1):
        total = divergence.copy()
        for axis in source_strides:
            total[slice_axis(axis, slice(-1))] += correction[slice_axis(axis, slice(1, None))]
            total[slice_axis(axis, slice(1, None))] += correction[slice_axis(axis, slice(-1))]
        correction = (1 - _RELAXATION) * correction + gain * total
    return correction


# Weight of the exemplar's pattern frequencies, against those of the matched patches. A larger
# value follows the exemplar more closely; a smaller one follows the known pixels.
_PATTERN_BLEND_WEIGHT = 0.6
_SINGLE_SECTION_SCHEDULE = RefinementSchedule(pass_count=2, fine_weight=3.0)
# The mean of three sections starts further from the target, and must become rougher.
_THREE_SECTION_SCHEDULE = RefinementSchedule(pass_count=5, fine_weight=0.7)
# Limits on the number of pixels from which pattern frequencies are estimated.
_MIN_SAMPLE_SIZE = 1 << 13
_MAX_SAMPLE_SIZE = 1 << 18
# For grey values from three sections: iterations that rescale the noise, and histogram knots.
_SHARPENING_ITERATIONS = 4
_QUANTILES = np.linspace(0, 1, 257)
# In a scan of phases the width of the histogram's modes is the noise; in a texture, the contrast.
_MAX_STEP_IN_MODE_WIDTHS = 3.0


def reconstruct_values(
    optimiser: PatchOptimiser,
    fields: list[NearestNeighbourField],
    source_weights: SourceWeightFunction,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (channels, planes, rows, columns) values, which are floats unless they are phases."""
    encoding = optimiser.exemplar.encoding
    if isinstance(encoding, PhaseEncoding):
        labels = _reconstruct_labels(optimiser, encoding, fields, source_weights, rng)
        return take_by_plane(encoding.phase_values, labels)
    if fields[1:]:
        sample = optimiser.sample
        return np.where(sample.known, sample.values, _combine_grey_sections(optimiser, fields))
    return _reconstruct_grey(optimiser, encoding, fields[0])


def _flatten_like_index(array: np.ndarray, patch_index: PatchIndex) -> np.ndarray:
    """Pad and flatten the last three axes, so that source positions index them."""
    padding = [(0, 0)] * (array.ndim - 3) + patch_index.padding
    return np.pad(array, padding, "edge").reshape(*array.shape[:-3], -1)


def _reconstruct_labels(
    optimiser: PatchOptimiser,
    encoding: PhaseEncoding,
    fields: list[NearestNeighbourField],
    source_weights: SourceWeightFunction,
    rng: np.random.Generator,
) -> np.ndarray:
    """Copy the labels from one section, or classify the vote of three; then refine them."""
    sections = optimiser.exemplar.sections
    exemplar_labels = optimiser.exemplar.labels
    free = optimiser.free
    is_single_section = len(fields) == 1
    if is_single_section:
        positions = find_source_positions(fields[0])[0]
        source = _flatten_like_index(exemplar_labels[0], fields[0].patch_index)
        labels = take_by_plane(source, positions)
    else:
        canvas = fields[0].canvas
        labels = encoding.classify_features(canvas.features[:, *canvas.inner_box])
    if optimiser.sample.known.any():
        known_labels = encoding.compute_labels(optimiser.sample.extrapolated_values)
        np.copyto(labels, known_labels, where=~free)
    planes = [
        np.take(section.axes, plane).tolist()
        for section in sections
        for plane in _list_planes(section)
    ]
    if not planes:
        return labels

    phase_count = len(encoding.keys)
    stencils = PatternStencils(planes, phase_count)
    affected_mask = stencils.exclude_edges(reduce_neighbours(free, stencils.axes, np.maximum))
    sampled_pixels = subsample_mask(affected_mask, _MAX_SAMPLE_SIZE)
    sample_size = int(np.clip(4 * sampled_pixels.shape[1], _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    all_frequencies = []
    all_contacts = []
    for section, field, section_labels in zip(sections, fields, exemplar_labels, strict=True):
        section_stencils = PatternStencils(_list_planes(section), phase_count)
        indicators = section_stencils.pad_indicators(section_labels)
        valid_mask = _find_valid_centres(field.patch_index, section_labels.shape)
        pixels = subsample_mask(section_stencils.exclude_edges(valid_mask), sample_size)
        weights = source_weights(section, pixels) + 1e-9
        frequencies = section_stencils.compute_frequencies(indicators, pixels, weights)
        contacts = section_stencils.compute_contacts(indicators, pixels)
        if is_single_section:
            sources = _unravel_positions(
                positions[*sampled_pixels], field.patch_index, section_labels.shape
            )
            matched = section_stencils.compute_frequencies(indicators, sources)
            # Near known pixels, enforcing the exemplar's frequencies would break continued lines.
            blend_weight = _PATTERN_BLEND_WEIGHT * optimiser.exemplar_weight**1.5
            frequencies = matched + blend_weight * (frequencies - matched)
            # A contact that is rare in the exemplar may be common in the copied patches.
            contacts = np.maximum(contacts, section_stencils.compute_contacts(indicators, sources))
        all_frequencies.append(frequencies)
        all_contacts.append(contacts)
    schedule = _SINGLE_SECTION_SCHEDULE if is_single_section else _THREE_SECTION_SCHEDULE
    target = PatternStatistics(np.vstack(all_frequencies), np.mean(all_contacts, 0))
    seamless = optimiser.seamless
    # A crop around a hole is too small to show the sizes of grains.
    phases = optimiser.exemplar.granular_phases if seamless else []
    fused_phases = [phase for phase in phases if phase.is_fused(labels)]
    for phase in fused_phases:
        phase.split_grains(labels, free, seamless)
    refine_boundaries(labels, free, stencils, target, sampled_pixels, schedule, seamless, rng)
    for phase in fused_phases:  # Refinement perforates thin boundaries.
        phase.split_grains(labels, free, seamless)
    return labels


def _list_planes(section: ExemplarSection) -> list[tuple[int, int]]:
    return list(combinations(section.patch_axes, 2))


def _find_valid_centres(patch_index: PatchIndex, shape: tuple[int, ...]) -> np.ndarray:
    """Mark the pixels of the exemplar that are the centre of a valid patch."""
    bins = patch_index.arrays.appearance_bins.reshape(patch_index.shape)
    return bins[*map(slice, shape)] != INVALID_PATCH


def _unravel_positions(
    positions: np.ndarray, patch_index: PatchIndex, shape: tuple[int, ...]
) -> np.ndarray:
    """Convert source positions to (3, n) indices in the unpadded exemplar."""
    pixels = np.transpose(np.unravel_index(positions, patch_index.shape))
    return (pixels - patch_index.patch.centre).clip(0, np.subtract(shape, 1)).T


def _as_float(values: np.ndarray) -> np.ndarray:
    return values.astype(np.result_type(values, np.float32), copy=False)


def _reconstruct_grey(
    optimiser: PatchOptimiser, encoding: GreyEncoding, field: NearestNeighbourField
) -> np.ndarray:
    """Copy the exemplar's values, which preserves their noise, and blend the seams."""
    sample = optimiser.sample
    section = optimiser.exemplar.sections[0]
    source = _flatten_like_index(section.sample.extrapolated_values, field.patch_index)
    positions, is_covered = find_source_positions(field)
    values = _as_float(take_by_plane(source, positions))
    max_step = _estimate_max_step(section.sample, encoding).astype(values.dtype)[
        :, None, None, None
    ]
    if sample.known.any():
        values = values.astype(np.result_type(values, sample.values), copy=False)
        boundary_mask = is_covered & sample.known
        residuals = np.where(boundary_mask, sample.values, values) - values
        values += interpolate_residuals(
            attenuate_steps(residuals, max_step), boundary_mask.astype(np.float32)
        )
        np.copyto(values, sample.values, where=sample.known)
    strides = {axis: int(field.patch_index.strides[1 + axis]) for axis in section.patch_axes}
    free, seamless = optimiser.free, optimiser.seamless
    return blend_seams(values, free, sample.known, source, positions, strides, max_step, seamless)


def _estimate_max_step(sample: Sample, encoding: GreyEncoding) -> np.ndarray:
    """Return the largest difference in each channel that is plausible within one material."""
    values = sample.values[:, *subsample_mask(sample.known, _MIN_SAMPLE_SIZE)].astype(float)
    values = values.clip(*np.quantile(values, [0.001, 0.999], axis=1, keepdims=True))
    widths = np.array(list(map(estimate_mode_width, values)))
    return np.minimum(_MAX_STEP_IN_MODE_WIDTHS * widths, encoding.ranges).clip(1e-30)


def _combine_grey_sections(
    optimiser: PatchOptimiser, fields: list[NearestNeighbourField]
) -> np.ndarray:
    """Average the copies from three sections, and restore the noise and contrast thereby lost."""
    sections = optimiser.exemplar.sections
    samples = [section.sample for section in sections]
    dtype = np.result_type(samples[0].values, np.float32)
    values = np.zeros((len(samples[0].values), *optimiser.free.shape), dtype)
    for section, field in zip(sections, fields, strict=True):
        source = _flatten_like_index(section.sample.extrapolated_values, field.patch_index)
        copied = take_by_plane(source, find_source_positions(field)[0])
        values += transpose_spatial(copied, np.argsort(section.axes))
    for channel_index, channel in enumerate(values):
        reference = np.hstack([sample.values[channel_index][sample.known] for sample in samples])
        target_gradient = np.mean(
            [
                _compute_mean_gradient(s.sample.extrapolated_values[channel_index], s.patch_axes)
                for s in sections
            ]
        )
        channel[:] = _match_histogram(channel, reference)
        smoothed = reduce_neighbours(channel, range(3), np.add) / 27
        detail = channel - smoothed
        for _ in range(_SHARPENING_ITERATIONS):
            detail *= target_gradient / (_compute_mean_gradient(smoothed + detail, range(3)) or 1.0)
        channel[:] = _match_histogram(smoothed + detail, reference)
    return values


def _compute_mean_gradient(values: np.ndarray, axes: Iterable[int]) -> float:
    """Return the mean absolute difference between neighbours."""
    gradients = (np.diff(_as_float(values), axis=axis) for axis in axes)
    return float(np.mean([abs(g).mean() for g in gradients if g.size] or [0.0]))


def _match_histogram(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Map `values` monotonically to the distribution of `reference`."""
    return np.interp(
        values, np.quantile(values, _QUANTILES), np.quantile(_as_float(reference), _QUANTILES)
    )
