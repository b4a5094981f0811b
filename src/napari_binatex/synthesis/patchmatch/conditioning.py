"""Infers the features near known pixels, where their nearest neighbours would mislead the search.

Hard data are isolated known pixels, such as wells. Features describe a pixel's neighbourhood, and
extrapolating its value would make every realisation resemble the Voronoi map of the hard data. So
each draw copies its neighbourhood from a random location of the exemplar that has the same value.

Straight edges are traced from the boundary of a hole, and extended into it. A patch is too small to
keep a line straight, and the exemplar has no match for most arrangements of crossing lines. An edge
is one-sided: its inner side keeps one label, while other objects may cover its outer side.
"""

from typing import NamedTuple

import numpy as np

from ...core.jit import inline, kernel
from ...core.sampling import Sample
from .array_ops import reduce_neighbours, subsample_mask
from .encoding import Encoding, PhaseEncoding
from .exemplar import Exemplar

# Locations tried per pixel. More fit nearby hard data better, and find rare values more reliably.
_TRIAL_COUNT = 96
_CANDIDATE_COUNT = 1 << 14
_BATCH_SIZE = 1 << 14
# Weight of the error at a pixel itself, relative to that at each nearby hard datum.
_CENTRE_WEIGHT = 30
# Radius of the copied neighbourhood, in pixels of the coarsest level.
_RADIUS = 3


class HardData:
    """The known pixels of a sample that have few known neighbours and a large Voronoi cell."""

    def __init__(self, exemplar: Exemplar, sample: Sample) -> None:
        self._exemplar = exemplar
        self._sample = sample
        axes = [axis for axis, length in enumerate(sample.shape) if length > 1]
        self.flat_indices = np.empty(0, int)
        if sample.known.any():
            known_counts = reduce_neighbours(sample.known.view(np.uint8), axes, np.add)
            self.flat_indices = np.flatnonzero(sample.known & (3 * known_counts <= 3 ** len(axes)))
        if not len(self.flat_indices):
            return
        nearby = np.flatnonzero(sample.distance_to_known <= _RADIUS * exemplar.scales[-1].max())
        nearest_known = sample.nearest_known_index.ravel()[nearby]
        # Known pixels closer than the correlation length do determine their neighbourhoods.
        centres, cell_sizes = np.unique(nearest_known, return_counts=True)
        length = max(exemplar.correlation_lengths.values(), default=1.0)
        self.flat_indices = np.intersect1d(self.flat_indices, centres[cell_sizes > length**2])
        if len(self.flat_indices) and not (sample.distance_to_known > 2).any():
            self.flat_indices = self.flat_indices[:0]  # No free pixel would remain.
        is_copied = np.isin(nearest_known, self.flat_indices)
        self._copied_pixels = np.array(np.unravel_index(nearby[is_copied], sample.shape))
        self._datum_indices = self.flat_indices.searchsorted(nearest_known[is_copied])

    def draw_neighbourhoods(self, free: np.ndarray, rng: np.random.Generator) -> Sample:
        """Return the sample with an initial value at every unknown pixel.

        Free pixels adjacent to a hard datum become known, so that it cannot end up isolated.
        """
        sample = self._sample
        copied = self._copied_pixels
        pixels = np.array(np.unravel_index(self.flat_indices, sample.shape))
        source = self._exemplar.sections[0].sample
        candidates = subsample_mask(source.known, _CANDIDATE_COUNT)
        batches = np.array_split(pixels, -(-pixels.shape[1] // _BATCH_SIZE), axis=1)
        shifts = np.hstack([self._draw_shifts(batch, candidates, rng) for batch in batches])
        values = sample.extrapolated_values.astype(np.result_type(sample.values, source.values))
        values[:, *copied] = self._read_mirrored(copied + shifts[:, self._datum_indices])
        np.copyto(values, sample.values, where=sample.known)
        adjacent = copied[:, abs(copied - pixels[:, self._datum_indices]).max(0) <= 1]
        known = sample.known.copy()
        known[*adjacent] |= free[*adjacent]
        return Sample(values, known)

    def _read_mirrored(self, pixels: np.ndarray) -> np.ndarray:
        """Return the exemplar's values at (3, ...) indices, which are mirrored at its edges."""
        source = self._exemplar.sections[0].sample
        indices = []
        for index, length in zip(pixels, source.shape, strict=True):
            wrapped = index % (2 * length)
            indices.append(np.minimum(wrapped, 2 * length - 1 - wrapped))
        return source.extrapolated_values[:, *indices]

    def _draw_shifts(
        self, pixels: np.ndarray, candidates: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the offsets from (3, n) hard data to their source locations in the exemplar.

        Hard data in one coarse pixel try the same offsets, and agree on one if it fits them all.
        """
        scale = self._exemplar.scales[-1][:, None]
        _, blocks = np.unique(pixels // scale, axis=1, return_inverse=True)
        choices = rng.integers(candidates.shape[1], size=(blocks.max() + 1, _TRIAL_COUNT))
        trials = candidates[:, choices[blocks]] + (pixels % scale - scale // 2)[..., None]
        trial_values = self._read_mirrored(trials)
        known_values = self._sample.values[:, *pixels, None]
        if isinstance(self._exemplar.encoding, PhaseEncoding):
            errors = (trial_values != known_values).any(0).astype(float)
        else:
            errors = abs(trial_values - known_values.astype(float)).sum(0)
        block_errors = np.zeros(choices.shape)
        np.add.at(block_errors, blocks, errors)
        best = (_CENTRE_WEIGHT * errors + block_errors[blocks]).argmin(1)
        return trials[:, np.arange(len(best)), best] - pixels


# Pixels farther from a known one hardly affect any known feature.
_MIRROR_DEPTH = 8


def mirror_known_values(sample: Sample) -> np.ndarray:
    """Return `extrapolated_values`, with the known pixels mirrored into the adjacent unknown ones.

    Repeating the nearest pixel makes a hole's boundary look smooth, and so attracts smooth patches.
    """
    pixels = np.array(np.nonzero(~sample.known & (sample.distance_to_known <= _MIRROR_DEPTH)))
    nearest = np.array(np.unravel_index(sample.nearest_known_index[*pixels], sample.shape))
    mirrored = (2 * nearest - pixels).clip(0, np.subtract(sample.shape, 1)[:, None])
    values = sample.extrapolated_values.copy()
    values[:, *pixels] = values[:, *mirrored]
    return values


# The slope is refined in rounds. Each tries this many steps to both sides of the best so far, and
# the steps of the next round are smaller by this factor.
_SLOPE_STEPS = 5
_SLOPE_ROUNDS = 4
# The support of an edge is the number of pixels at which it lies exactly on its line. Rough and
# curved boundaries rarely reach this much.
_MIN_SUPPORT = 40
# The length of an extension per unit of support above the minimum.
_LENGTH_PER_SUPPORT = 2
# The slope is not refined if the first round finds less support than this.
_MIN_INITIAL_SUPPORT = 8
# The lines parallel to an edge, on each of its sides, that are extended.
_BAND_WIDTH = 3
# A line overwrites others if this fraction of its known pixels has the inner label.
_MIN_PURITY = 0.9
# A fill follows the extended edges if it has this fraction of their pixels of each label.
_MIN_KEPT_FRACTION = 0.7
_HOLE, _OUTSIDE = -1, -2


class _Line(NamedTuple):
    """A digital line through the flat pixel `origin`, of an array with an `_OUTSIDE` border."""

    origin: int
    stride: int  # The flat offset of one step along its major axis, toward the hole.
    normal: int  # The flat offset along the other axis, to the outer side of the edge.
    slope: float


class _Edge(NamedTuple):
    """The extent of an edge in steps along its line, and its support."""

    start: int
    hole_start: int
    hole_stop: int
    stop: int
    support: int


def extend_edges(sample: Sample, hole: np.ndarray, encoding: Encoding) -> Sample | None:
    """Return a plane with a value at every pixel, and known bands along its extended edges.

    Return None if no straight edge enters the hole.
    """
    # No step of a line, nor its band, can skip this border.
    border = _BAND_WIDTH + 2
    inner_box = np.s_[border:-border, border:-border]
    height, width = (length + 2 * border for length in hole.shape[1:])
    labels = np.full((height, width), _OUTSIDE, np.int32)
    known_labels = encoding.compute_labels(np.where(sample.known, sample.values, 0))
    np.copyto(labels[inner_box], known_labels[0], where=sample.known[0])
    labels[inner_box][hole[0]] = _HOLE
    is_seed = reduce_neighbours(labels == _HOLE, (1, 2, 1, 2), np.maximum) & (labels >= 0)
    sources, priorities = np.zeros((2, *labels.shape), np.int32)
    seeds = np.flatnonzero(is_seed)
    _extend_from_seeds(labels.ravel(), width, seeds, sources.ravel(), priorities.ravel())
    is_extended = priorities[inner_box] > 0
    if not is_extended.any():
        return None
    rows, columns = np.divmod(sources[inner_box][is_extended], width)
    values = sample.values.copy()
    values[:, 0, is_extended] = values[:, 0, rows - border, columns - border]
    known = sample.known | is_extended
    return Sample(Sample(values, known).extrapolated_values, known)


def follows_edges(
    values: np.ndarray, extended: Sample, free: np.ndarray, encoding: Encoding
) -> bool:
    """Return whether a fill has most pixels of each label in the result of `extend_edges`.

    Such a fill is better than one with the edges imposed, which no new object could join.
    """
    mask = extended.known & free
    expected, drawn = (encoding.compute_labels(v)[mask] for v in (extended.values, values))
    kept_counts = np.bincount(expected, expected == drawn)
    return bool((kept_counts >= _MIN_KEPT_FRACTION * np.bincount(expected)).all())


@inline
def _locate_pixel(line: _Line, step: int) -> int:
    return line.origin + step * line.stride + int(np.floor(step * line.slope + 0.5)) * line.normal


@kernel
def _trace_edge(labels: np.ndarray, line: _Line, step: int, direction: int) -> tuple[int, int]:
    """Return the support of an edge from `step` on, and the first step beyond its end."""
    inner = labels[line.origin]
    support = 0
    while True:
        pixel = _locate_pixel(line, step)
        if labels[pixel] == inner:
            outer = labels[pixel + line.normal]
            support += outer >= 0 and outer != inner
        elif labels[pixel] < 0 or labels[pixel - line.normal] != inner:
            return support, step
        step += direction


@inline
def _measure_edge(labels: np.ndarray, line: _Line) -> _Edge:
    """Trace an edge in both directions. It has no support unless it leads into the hole."""
    ahead, hole_start = _trace_edge(labels, line, 1, 1)
    hole_stop = hole_start
    while labels[_locate_pixel(line, hole_stop)] == _HOLE:
        hole_stop += 1
    if hole_stop == hole_start:
        return _Edge(0, 0, 0, 0, 0)
    behind, before = _trace_edge(labels, line, 0, -1)
    beyond, stop = _trace_edge(labels, line, hole_stop, 1)
    # An edge that lies mostly beyond the hole is extended from there.
    support = ahead + behind + min(beyond, ahead + behind)
    return _Edge(before + 1, hole_start, hole_stop, stop, support)


@inline
def _fit_edge(labels: np.ndarray, origin: int, stride: int, normal: int) -> tuple[_Line, _Edge]:
    """Return the line through `origin` whose slope gives its edge the most support."""
    best_line = _Line(origin, stride, normal, 0.0)
    best_edge = _Edge(0, 0, 0, 0, 0)
    slope_step = 1 / _SLOPE_STEPS
    for _ in range(_SLOPE_ROUNDS):
        centre = best_line.slope
        for k in range(-_SLOPE_STEPS, _SLOPE_STEPS + 1):
            line = _Line(origin, stride, normal, centre + k * slope_step)
            edge = _measure_edge(labels, line)
            if edge.support > best_edge.support:
                best_line, best_edge = line, edge
        if best_edge.support < _MIN_INITIAL_SUPPORT:
            break
        slope_step /= _SLOPE_STEPS - 1
    return best_line, best_edge


@inline
def _draw_band(
    labels: np.ndarray,
    line: _Line,
    edge: _Edge,
    length: int,
    sources: np.ndarray,
    priorities: np.ndarray,
) -> None:
    """Extend the lines parallel to an edge by `length` steps, by repeating their known pixels."""
    inner = labels[line.origin]
    stop = edge.stop if edge.hole_start + length >= edge.hole_stop else edge.hole_start
    for offset in range(1 - _BAND_WIDTH, _BAND_WIDTH + 1):
        shift = offset * line.normal
        known_count = inner_count = 0
        for step in range(edge.start, stop):
            label = labels[_locate_pixel(line, step) + shift]
            known_count += label >= 0
            inner_count += label == inner
        is_inner = 2 * inner_count > known_count
        is_pure = is_inner and offset <= 0 and inner_count >= _MIN_PURITY * known_count
        priority = 1 + is_pure * known_count
        for step in range(edge.hole_start, min(edge.hole_start + length, edge.hole_stop)):
            pixel = _locate_pixel(line, step) + shift
            if labels[pixel] == _HOLE and priority > priorities[pixel]:
                source_step = edge.start + (step - edge.start) % (edge.hole_start - edge.start)
                source = _locate_pixel(line, source_step) + shift
                if labels[source] < 0 or (labels[source] == inner) != is_inner:
                    source = line.origin if is_inner else line.origin + line.normal
                sources[pixel] = source
                priorities[pixel] = priority


@kernel
def _extend_from_seeds(
    labels: np.ndarray, width: int, seeds: np.ndarray, sources: np.ndarray, priorities: np.ndarray
) -> None:
    """Set the known pixel that each extended pixel copies, and its priority. All arrays are flat.

    The priority is 1 for a line that other objects cover, and else grows with its known length.
    """
    for seed in seeds:
        for normal in (1, -1, width, -width):
            outer = labels[seed + normal]
            if outer < 0 or outer == labels[seed]:
                continue
            for direction in (1, -1):
                line, edge = _fit_edge(labels, seed, direction * width // abs(normal), normal)
                length = _LENGTH_PER_SUPPORT * (edge.support - _MIN_SUPPORT)
                if length > 0:
                    _draw_band(labels, line, edge, length, sources, priorities)
