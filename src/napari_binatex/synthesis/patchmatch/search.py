"""The PatchMatch search, with a penalty on overused patches.

Each node tries its neighbours' matches (propagation), random patches, most of them with its hash
key, and then positions next to the best so far (local search).

The distance alone favours smooth, average patches: rare phases vanish, and one part of the
exemplar is copied repeatedly. So patches cost more if their appearance bin or their spatial bin is
used more often than its target.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int16, int64, uint64

from ...core.jit import hash64, inline, kernel
from ...core.parallel import map_parallel
from ...core.progress import track_progress
from ...core.simd import (
    RUN_LENGTH,
    compute_squared_distance,
    convert_vector,
    load_vector,
    store_vector,
)
from .exemplar import INVALID_PATCH, PatchArrays, PatchIndex
from .nnf import FREE_WEIGHT, FieldOffsets, NearestNeighbourField

# Usage arrays have shape (2, _BIN_COUNT): a row for appearance bins and one for spatial bins.
_BIN_COUNT = 256
# The random search of a node grows with its cost relative to the mean, up to this factor.
_MAX_SEARCH_FACTOR = 6.0
_LOCAL_SEARCH_TRIALS = 4
# The cost of a spatial bin with zero source weight, in units of the feature variance.
_MAX_SPATIAL_COST = 0.05
_NODES_PER_PROGRESS_STEP = 1 << 14
_EMPTY_INDICES = np.empty(0, np.int64)


class TargetHistograms(NamedTuple):
    """The weighted statistics of an exemplar that the matches should reproduce."""

    bin_fractions: np.ndarray  # (2, _BIN_COUNT)
    feature_histogram: np.ndarray  # (channels, 256) fractions.
    spatial_costs: np.ndarray  # (_BIN_COUNT,): 0 at the highest source weight, 1 at zero weight.

    @classmethod
    def from_index(
        cls, patch_index: PatchIndex, get_weights: Callable[[np.ndarray], np.ndarray]
    ) -> TargetHistograms:
        """Count pixels and candidates, weighted by `get_weights` of their (3, n) indices."""
        pixel_weights = _normalise_weights(get_weights(patch_index.sampled_pixels))
        histogram = [
            np.bincount(channel, pixel_weights, 256) for channel in patch_index.sampled_features
        ]
        candidate_weights = _normalise_weights(get_weights(patch_index.candidate_centres))
        fractions = _count_bins(patch_index, patch_index.candidates, candidate_weights)
        fractions[0] = np.bincount(patch_index.sampled_appearance_bins, pixel_weights, _BIN_COUNT)
        bin_sizes = _count_bins(patch_index, patch_index.candidates)[1]
        mean_weights = fractions[1] / np.maximum(bin_sizes, 1)
        return cls(fractions, np.array(histogram), 1 - mean_weights / mean_weights.max())

    def compute_target_usage(
        self, field: NearestNeighbourField, block: slice, blend_weights: np.ndarray
    ) -> np.ndarray:
        """Interpolate from a block's current usage toward `bin_fractions`, by a weight per row."""
        usage = _count_usage(field, block)
        node_count = np.count_nonzero(field.is_counted[block])
        return usage + blend_weights[:, None] * (self.bin_fractions * node_count - usage)


def _normalise_weights(weights: np.ndarray) -> np.ndarray:
    positive = weights.astype(float) + 1e-9
    return positive / positive.sum()


def _count_usage(field: NearestNeighbourField, block: slice) -> np.ndarray:
    """Count the current matches of a block of nodes by bin."""
    matches = field.matches[field.nodes[block][field.is_counted[block]]]
    return _count_bins(field.patch_index, matches[matches >= 0])


def _count_bins(
    patch_index: PatchIndex, positions: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    bin_maps = (patch_index.arrays.appearance_bins, patch_index.arrays.spatial_bins)
    return np.array([np.bincount(bins[positions], weights, _BIN_COUNT) for bins in bin_maps], float)


class SearchParameters(NamedTuple):
    random_trials: float  # For a node whose cost equals the mean.
    # The costs of overusing a bin, per standard deviation of its count.
    appearance_penalty: float
    spatial_penalty: float
    propagates: bool = True
    # The relative extra cost of a match that continues none of its neighbours' matches. More keeps
    # long shapes and thin walls in one piece, and copies more verbatim.
    seam_penalty: float = 0.0


class _UsagePenalty(NamedTuple):
    """The state of the penalty. Each array has shape (2, _BIN_COUNT)."""

    excess: np.ndarray  # Usage minus target. The kernel updates it.
    slopes: np.ndarray  # Cost per unit of excess.
    constants: np.ndarray
    target_increments: np.ndarray  # Per node, during initialisation; otherwise empty.


def _create_penalty(
    excess: np.ndarray,
    target_usage: np.ndarray,
    target_increments: np.ndarray,
    histograms: TargetHistograms,
    parameters: SearchParameters,
) -> _UsagePenalty:
    penalties = np.array([[parameters.appearance_penalty], [parameters.spatial_penalty]])
    slopes = penalties / (np.sqrt(target_usage) + 2)
    constants = np.stack([np.zeros(_BIN_COUNT), _MAX_SPATIAL_COST * histograms.spatial_costs])
    arrays = (excess, slopes, constants, target_increments)
    return _UsagePenalty(*(array.astype(float32) for array in arrays))


def initialise_matches(
    field: NearestNeighbourField,
    order: np.ndarray,
    histograms: TargetHistograms,
    parameters: SearchParameters,
    excluded_matches: np.ndarray | None,
    seed: int,
) -> None:
    """Match the nodes in `order`, copying each match to the canvas pixels that are still empty.

    `excluded_matches` has one position per node that it must not match.
    """
    weights = field.canvas.copy_known_weights()
    target_usage = histograms.bin_fractions * np.count_nonzero(field.is_counted)
    penalty = _create_penalty(
        np.zeros_like(target_usage), target_usage, histograms.bin_fractions, histograms, parameters
    )
    node_range = (0, len(field.matches))
    total_cost = 0.0
    for start in track_progress(range(0, len(order), _NODES_PER_PROGRESS_STEP)):
        indices = order[start : start + _NODES_PER_PROGRESS_STEP]
        total_cost += _search_nodes(
            field,
            indices,
            excluded_matches,
            node_range,
            field.matches,
            weights,
            penalty,
            parameters,
            seed,
        )
    field.mean_cost = total_cost / len(order) + 1e-4


def improve_matches(
    field: NearestNeighbourField,
    histograms: TargetHistograms,
    target_usages: list[np.ndarray],
    parameters: SearchParameters,
    excluded_matches: np.ndarray | None,
    reverse: bool,
    seed: int,
) -> None:
    """Run one iteration over all nodes. `target_usages` has an entry for each block."""
    previous_matches = field.matches.copy() if field.blocks[1:] else field.matches

    def search_block(block_index: int) -> float:
        block = field.blocks[block_index]
        nodes = field.nodes[block]
        target_usage = target_usages[block_index]
        excess = _count_usage(field, block) - target_usage
        return _search_nodes(
            field,
            np.arange(block.start, block.stop)[:: -1 if reverse else 1].copy(),
            excluded_matches,
            (nodes[0], nodes[-1]),
            previous_matches,
            field.canvas.weights,
            _create_penalty(excess, target_usage, np.empty((2, 0)), histograms, parameters),
            parameters,
            seed,
        )

    total_cost = sum(map_parallel(search_block, range(len(field.blocks))))
    field.mean_cost = total_cost / len(field.nodes) + 1e-4


def _search_nodes(
    field: NearestNeighbourField,
    indices: np.ndarray,
    excluded_matches: np.ndarray | None,
    node_range: tuple[int, int],
    previous_matches: np.ndarray,
    weights: np.ndarray,
    penalty: _UsagePenalty,
    parameters: SearchParameters,
    seed: int,
) -> float:
    """Call the kernel on `field.nodes[indices]`."""
    offsets = field.offsets
    buffers = np.zeros((2, len(offsets.lane_mask)), int16)
    if not parameters.propagates:
        offsets = offsets._replace(neighbours=_EMPTY_INDICES, neighbour_shifts=_EMPTY_INDICES)
    return _update_matches(
        indices,
        field.nodes,
        field.corners,
        field.is_counted,
        _EMPTY_INDICES if excluded_matches is None else excluded_matches,
        field.matches,
        previous_matches,
        int(node_range[0]),
        int(node_range[1]),
        field.canvas.features.ravel(),
        weights.ravel(),
        field.canvas.free.ravel(),
        offsets,
        field.patch_index.arrays,
        penalty,
        float(parameters.random_trials),
        float(parameters.seam_penalty),
        field.mean_cost,
        seed,
        *buffers,
    )


@inline
def _draw_index(count: int, random_bits: np.uint64) -> Any:
    return int64(random_bits >> uint64(32)) * count >> 32


@kernel
def _update_matches(
    indices: np.ndarray,
    nodes: np.ndarray,
    corners: np.ndarray,
    is_counted: np.ndarray,
    excluded_matches: np.ndarray,
    matches: np.ndarray,
    previous_matches: np.ndarray,
    first_node: int,
    last_node: int,
    features: np.ndarray,
    weights: np.ndarray,
    free: np.ndarray,
    offsets: FieldOffsets,
    patch_arrays: PatchArrays,
    usage_penalty: _UsagePenalty,
    random_trials: float,
    seam_penalty: float,
    mean_cost: float,
    seed: int,
    patch: np.ndarray,
    patch_weights: np.ndarray,
) -> float:
    """Update the matches of `nodes[indices]`, and return their total cost. All arrays are flat.

    Neighbours outside [first_node, last_node] belong to other threads, and are read from
    `previous_matches`.
    """
    (
        source,
        runs,
        appearance_bins,
        spatial_bins,
        candidates,
        key_starts,
        key_offsets,
        key_thresholds,
        local_offsets,
        variance,
    ) = patch_arrays
    feature_runs, pixel_runs, lane_mask, canvas_key_offsets, neighbours, neighbour_shifts = offsets
    excess, slopes, constants, target_increments = usage_penalty
    is_initialising = target_increments.size > 0
    total_cost = 0.0
    coherent_matches = np.empty(len(neighbours), np.int64)
    seam_cost = float32(seam_penalty / max(len(neighbours), 1))
    for index in indices:
        node = nodes[index]
        corner = corners[index]
        usage = float32(is_counted[index])
        excluded = excluded_matches[index] if len(excluded_matches) else -1
        node_seed = hash64(seed, node)

        for run in range(len(runs)):
            run_start = RUN_LENGTH * run
            values = load_vector(features, corner + feature_runs[run], RUN_LENGTH)
            store_vector(patch, run_start, convert_vector(values, int16))
            run_weights = load_vector(weights, corner + pixel_runs[run], RUN_LENGTH)
            run_mask = load_vector(lane_mask, run_start, RUN_LENGTH)
            store_vector(patch_weights, run_start, run_mask * run_weights)
        total_weight = 0
        for k in range(len(patch_weights)):
            total_weight += patch_weights[k]
        scale = float32(1 / (max(total_weight, 1) * variance))

        current = int(matches[node])
        if current >= 0:
            excess[0, appearance_bins[current]] -= usage
            excess[1, spatial_bins[current]] -= usage
        for row in range(2):
            for k in range(target_increments.shape[1]):
                excess[row, k] -= usage * target_increments[row, k]

        for k in range(len(neighbours)):
            other = node + neighbours[k]
            is_in_block = first_node <= other <= last_node
            other_match = matches[other] if is_in_block else previous_matches[other]
            coherent_matches[k] = other_match - neighbour_shifts[k] if other_match >= 0 else -1

        best = -1
        best_cost = 0.0
        best_score = float32(np.inf)  # Cost plus penalty.
        # Trial -1 is the current match; then come propagation, random search and local search.
        trial = -1
        propagation_end = random_end = trial_count = len(neighbours)
        key_start = key_count = 0
        while trial < trial_count:
            if trial < 0:
                candidate = current
            elif trial < propagation_end:
                candidate = coherent_matches[trial]
            elif trial >= random_end:
                k = _draw_index(len(local_offsets), hash64(node_seed, trial))
                candidate = best + local_offsets[k]
            elif trial & 3 == 3:
                candidate = candidates[_draw_index(len(candidates), hash64(node_seed, trial))]
            else:
                candidate = candidates[key_start + _draw_index(key_count, hash64(node_seed, trial))]
            if (
                candidate != best
                and candidate != excluded
                and 0 <= candidate < len(appearance_bins)
                and appearance_bins[uint64(candidate)] != INVALID_PATCH
            ):
                appearance_bin = appearance_bins[uint64(candidate)]
                spatial_bin = spatial_bins[uint64(candidate)]
                penalty = (
                    slopes[0, appearance_bin] * excess[0, appearance_bin]
                    + slopes[1, spatial_bin] * excess[1, spatial_bin]
                )
                penalty = usage * penalty + constants[1, spatial_bin]
                if penalty < best_score:
                    cost = scale * float32(
                        compute_squared_distance(source, candidate, runs, patch, patch_weights)
                    )
                    if cost + penalty < best_score:
                        for other_match in coherent_matches:
                            penalty += cost * seam_cost * float32(other_match != candidate)
                    if cost + penalty < best_score:
                        best = candidate
                        best_cost = float(cost)
                        best_score = cost + penalty
            trial += 1
            if trial == propagation_end:  # Set the number of random trials, and their key range.
                factor = 1.0
                if best >= 0 and not is_initialising:
                    factor = min(best_cost / mean_cost, _MAX_SEARCH_FACTOR)
                random_end = propagation_end + int(random_trials * factor + 0.7)
                trial_count = random_end + int(_LOCAL_SEARCH_TRIALS * min(factor, 2.0) + 0.7)
                key = 0
                for k in range(len(key_offsets)):
                    value = int64(features[corner + canvas_key_offsets[k]])
                    if weights[corner + canvas_key_offsets[k]] == 0:  # The pixel is still empty.
                        value = _draw_index(256, hash64(node_seed, -2 - k))
                        if best >= 0:
                            value = int64(source[best + key_offsets[k]])
                    key = 2 * key + (value > key_thresholds[k])
                # The range of a rare key is extended into the adjacent keys.
                bucket_size = key_starts[key + 1] - key_starts[key]
                key_count = min(max(bucket_size, random_end - propagation_end), len(candidates))
                key_start = key_starts[key] - (key_count - bucket_size) // 2
                key_start = max(min(key_start, len(candidates) - key_count), 0)

        best = best if best >= 0 else candidates[0]
        matches[node] = best
        total_cost += best_cost
        excess[0, appearance_bins[best]] += usage
        excess[1, spatial_bins[best]] += usage
        if is_initialising:
            # In reverse, so that the first channel comes last and then marks its pixel as filled.
            for k in range(len(lane_mask) - 1, -1, -1):
                run, lane = divmod(k, RUN_LENGTH)
                pixel = corner + pixel_runs[run] + lane
                if lane_mask[k] and free[pixel] and weights[pixel] == 0:
                    features[corner + feature_runs[run] + lane] = source[best + runs[run] + lane]
                    if feature_runs[run] == pixel_runs[run]:
                        weights[pixel] = FREE_WEIGHT
    return total_cost
