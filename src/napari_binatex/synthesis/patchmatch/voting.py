"""Maps a nearest-neighbour field back to pixels: by weighted mean, or by the nearest patch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, uint64

from ...core.jit import inline, kernel
from ...core.parallel import run_parallel
from ...core.simd import RUN_LENGTH, load_vector, store_vector
from .nnf import NearestNeighbourField

# Number of runs, a few hundred patches, from which the histogram of the matches is estimated.
# Fewer are faster, but let the volume fractions of a fill drift.
_SAMPLED_RUNS_2D = 2000
_SAMPLED_RUNS_3D = 16_000


def _run_per_chunk(field: NearestNeighbourField, function: Callable[..., None]) -> None:
    """Call `function(start, stop, patches)` with the patches that overlap each canvas chunk."""

    def run_chunk(chunk: tuple[int, int]) -> None:
        patch_extent = field.offsets.pixel_runs.max() + RUN_LENGTH
        nodes = slice(*field.corners.searchsorted([chunk[0] - patch_extent, chunk[1]]))
        function(*chunk, _select_patches(field, nodes))

    run_parallel(run_chunk, field.canvas.chunks)


def _select_patches(field: NearestNeighbourField, nodes: slice) -> tuple[np.ndarray, ...]:
    """Return the first five arguments of the kernels.

    They are the corners and the matches of `nodes`, the runs of one channel on the canvas and in
    the exemplar, and the window that weights the pixels of those runs.
    """
    patch = field.patch_index.patch
    return (
        np.ascontiguousarray(field.corners[nodes]),
        field.matches[field.nodes[nodes]],
        field.offsets.pixel_runs[: patch.runs_per_channel],
        field.patch_index.arrays.runs[: patch.runs_per_channel],
        patch.window,
    )


def compute_votes(field: NearestNeighbourField) -> np.ndarray:
    """Return the weighted mean of the matched features that cover each canvas pixel."""
    votes = np.empty(field.canvas.features.shape, np.uint8)
    flat_votes = votes.reshape(len(votes), -1)
    source = field.patch_index.arrays.features

    def average_chunk(start: int, stop: int, patches: tuple[np.ndarray, ...]) -> None:
        sums = np.zeros((len(votes) + 1) * (stop - start + 2 * RUN_LENGTH), float32)
        _average_matches(*patches, source, start, stop, sums, flat_votes)

    _run_per_chunk(field, average_chunk)
    return votes


def compute_match_histogram(field: NearestNeighbourField) -> np.ndarray:
    """Return the (channels, 256) fractions of the matched features that cover free pixels."""
    channel_count = len(field.canvas.features)
    patch = field.patch_index.patch
    run_count = _SAMPLED_RUNS_3D if len(patch.axes) == 3 else _SAMPLED_RUNS_2D
    step = len(field.nodes) * patch.runs_per_channel // run_count | 1
    source = field.patch_index.arrays.features.reshape(channel_count, -1)
    counts = np.full((channel_count, 256), 1e-9)
    patches = _select_patches(field, np.s_[::step])
    _count_matched_features(*patches, source, field.canvas.free.ravel(), counts)
    return counts / counts[0].sum()


def build_histogram_tables(counts: np.ndarray, target_fractions: np.ndarray) -> np.ndarray:
    """Return the (channels, 256) lookup tables that match a histogram to `target_fractions`.

    Averaging reduces contrast, so thin and rare structures vanish without histogram matching.
    """
    quantiles = (counts.cumsum(1) - counts / 2) / counts[0].sum()
    tables = list(map(np.searchsorted, target_fractions.cumsum(1), quantiles))
    return np.minimum(tables, 255).astype(np.uint8)


def find_source_positions(field: NearestNeighbourField) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's source position under its nearest patch, and whether it has a patch."""
    canvas = field.canvas
    positions = np.zeros(canvas.free.size, np.int32)
    is_covered = np.empty(canvas.free.size, bool)
    known = field.patch_index.known.ravel()

    def select_in_chunk(start: int, stop: int, patches: tuple[np.ndarray, ...]) -> None:
        best_weights = np.zeros(stop - start, float32)
        _select_sources(*patches, known, start, best_weights, positions[start:stop])
        is_covered[start:stop] = best_weights > 0

    _run_per_chunk(field, select_in_chunk)
    box = canvas.inner_box
    return positions.reshape(canvas.shape)[box], is_covered.reshape(canvas.shape)[box]


@inline
def _add_run(sums: np.ndarray, start: int, run: Any) -> None:
    store_vector(sums, start, load_vector(sums, start, RUN_LENGTH) + run)


@kernel
def _average_matches(
    corners: np.ndarray,
    matches: np.ndarray,
    pixel_runs: np.ndarray,
    source_runs: np.ndarray,
    window: np.ndarray,
    source: np.ndarray,
    start: int,
    stop: int,
    sums: np.ndarray,
    votes: np.ndarray,
) -> None:
    """Set the (channels, pixels) `votes` from `start` to `stop`.

    `sums` has a row for each channel and one for the weights, each padded by a run at both ends.
    """
    channel_count = len(votes)
    row_length = len(sums) // (channel_count + 1)
    weight_row = channel_count * row_length
    channel_size = len(source) // channel_count
    for node in range(len(corners)):
        for run in range(len(pixel_runs)):
            target = corners[node] + pixel_runs[run] - start + RUN_LENGTH
            if 0 < target < row_length - RUN_LENGTH:
                position = matches[node] + source_runs[run]
                weights = load_vector(window, RUN_LENGTH * run, RUN_LENGTH)
                _add_run(sums, weight_row + target, weights)
                for channel in range(channel_count):
                    values = load_vector(source, position + channel * channel_size, RUN_LENGTH)
                    _add_run(sums, channel * row_length + target, weights * values)
    for channel in range(channel_count):
        for k in range(stop - start):
            weight = max(sums[uint64(weight_row + RUN_LENGTH + k)], float32(1e-9))
            mean = sums[uint64(channel * row_length + RUN_LENGTH + k)] / weight
            votes[channel, uint64(start + k)] = np.int32(mean + float32(0.5))


@kernel
def _count_matched_features(
    corners: np.ndarray,
    matches: np.ndarray,
    pixel_runs: np.ndarray,
    source_runs: np.ndarray,
    window: np.ndarray,
    source: np.ndarray,
    free: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add the window weight of each matched feature on a free pixel to (channels, 256) `counts`."""
    for node in range(len(corners)):
        for run in range(len(pixel_runs)):
            for lane in range(RUN_LENGTH):
                weight = window[RUN_LENGTH * run + lane]
                if weight and free[uint64(corners[node] + pixel_runs[run] + lane)]:
                    position = uint64(matches[node] + source_runs[run] + lane)
                    for channel in range(len(counts)):
                        counts[channel, source[channel, position]] += weight


@kernel
def _select_sources(
    corners: np.ndarray,
    matches: np.ndarray,
    pixel_runs: np.ndarray,
    source_runs: np.ndarray,
    window: np.ndarray,
    known: np.ndarray,
    start: int,
    best_weights: np.ndarray,
    positions: np.ndarray,
) -> None:
    """For each pixel from `start` on, store the source position with the highest window weight."""
    for node in range(len(corners)):
        for run in range(len(pixel_runs)):
            for lane in range(RUN_LENGTH):
                pixel = corners[node] + pixel_runs[run] + lane - start
                weight = window[RUN_LENGTH * run + lane]
                if 0 <= pixel < len(best_weights) and weight > best_weights[uint64(pixel)]:
                    position = matches[node] + source_runs[run] + lane
                    # An unknown pixel of the exemplar is used only if no known one is available.
                    weight *= float32(1 if known[uint64(position)] else 1e-3)
                    if weight > best_weights[uint64(pixel)]:
                        best_weights[uint64(pixel)] = weight
                        positions[uint64(pixel)] = position
