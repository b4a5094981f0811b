"""Weights on the pixels of an exemplar, which determine how often their patches are used."""

from typing import Any

import numpy as np

from ..core.sampling import compute_distance_transform
from .patchmatch.array_ops import compute_strides, reduce_neighbours, sum_absolute_gradients
from .patchmatch.exemplar import Exemplar, ExemplarSection, SourceWeightFunction

# The distance from a hole, in pixels, at which the weight falls to one half.
_HALF_WEIGHT_DISTANCE = 32
# By number of axes: the length of the blocks whose appearance is compared.
_BLOCK_LENGTH = {2: 16, 3: 8}
# How far a block's statistics may lie outside those at the hole's boundary, relative to their
# range. More admits an adjacent material, or the air around a specimen, into the fill.
_APPEARANCE_TOLERANCE = 0.3


def create_window_weights(
    exemplar: Exemplar, shape: tuple[int, ...], rng: np.random.Generator
) -> SourceWeightFunction:
    """Favour one random window of `shape`, so that realisations vary as real windows do."""
    relative_position = rng.random(3)

    def get_weights(section: ExemplarSection, pixels: np.ndarray) -> np.ndarray:
        lengths = np.array(shape, float)[list(section.axes)]
        if not section.is_volume:
            # A volume averages over one independent plane per two correlation lengths of depth.
            plane_distance = 2 * np.mean(list(exemplar.correlation_lengths.values()) or [1.0])
            lengths = np.array([1, *lengths[1:] * np.sqrt(max(lengths[0] / plane_distance, 1))])
        starts = np.floor(relative_position * (section.sample.shape - lengths + 1).clip(1))
        offsets = pixels.T - starts
        return ((offsets >= 0) & (offsets < lengths)).all(1) + 1e-4

    return get_weights


def create_fraction_weights(fractions: dict[Any, float]) -> SourceWeightFunction:
    """Weight patches by their central phase, so that the centres have these volume fractions."""

    def get_weights(section: ExemplarSection, pixels: np.ndarray) -> np.ndarray:
        centres = section.sample.values[0, *pixels]
        weights = np.zeros(len(centres))
        for value, fraction in fractions.items():
            is_phase = centres == value
            weights[is_phase] = fraction / max(is_phase.sum(), 1)
        return weights / max(weights.max(), 1e-300)

    return get_weights


def create_context_weights(
    exemplar: Exemplar, hole: np.ndarray, hole_depth: int
) -> SourceWeightFunction:
    """Favour the pixels that are near the exemplar's own hole, and resemble its boundary."""
    distances = compute_distance_transform(hole)[0]
    section = exemplar.sections[0]
    block_length = _BLOCK_LENGTH[section.ndim]
    block_shape = [block_length if axis in section.patch_axes else 1 for axis in range(3)]
    similarity = _compute_boundary_similarity(exemplar.features[0], section, hole, block_shape)

    weights = np.square(distances / np.float32(max(_HALF_WEIGHT_DISTANCE, hole_depth)))
    weights = 1 / (1 + weights * weights)
    for axis in (2, 1, 0):
        similarity = similarity.repeat(block_shape[axis], axis)
    weights *= similarity[*map(slice, hole.shape)]
    strides = compute_strides(hole.shape)[1:]
    return lambda _section, pixels: weights.take(strides @ pixels)


def _compute_boundary_similarity(
    features: np.ndarray, section: ExemplarSection, hole: np.ndarray, block_shape: list[int]
) -> np.ndarray:
    """Score each block: 1 if its mean and roughness occur at the hole's boundary, else less."""
    known = section.sample.known
    counts = _sum_blocks(known, block_shape)
    is_near_hole = reduce_neighbours(
        _sum_blocks(hole, block_shape) > 0, section.patch_axes, np.maximum
    )
    boundary_mask = is_near_hole & (counts > counts.max() / 2)
    similarity = np.ones(counts.shape, np.float32)
    if not boundary_mask.any():
        return similarity
    for quantity in (*features, sum_absolute_gradients(features, section.patch_axes)):
        means = _sum_blocks(quantity * known, block_shape) / np.maximum(counts, 1)
        low = means[boundary_mask].min()
        high = means[boundary_mask].max()
        excess = np.maximum(low - means, means - high).clip(0)
        similarity /= 1 + (excess / (_APPEARANCE_TOLERANCE * (high - low) + 1)) ** 4
    return similarity


def _sum_blocks(array: np.ndarray, block_shape: list[int]) -> np.ndarray:
    for axis in (2, 1, 0):
        if block_shape[axis] > 1:
            starts = np.arange(0, array.shape[axis], block_shape[axis])
            array = np.add.reduceat(array, starts, axis, np.int32)
    return array
