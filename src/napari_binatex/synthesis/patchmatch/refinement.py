"""Moves phase boundaries, pixel by pixel, until 3×3 patterns have their target frequencies.

Seams between patches leave kinks and isolated pixels, and the mean of three sections is too smooth.
Both show in the pattern histograms. A change is accepted if it lowers their chi-squared error.

A pattern is binary: it is read from the indicator image of one phase. The phase at cell k of a
stencil gives bit k of the pattern's code.

Grains that have fused are separated too, where those of the exemplar are separate.
One open voxel in a boundary joins two grains, and no patch or pattern shows that. So a phase whose
components have grown too large is cut at its necks, by a watershed of the depth. The prominence of
a neck is the depth of the shallower of its two grains, minus its own. Only necks that are more
prominent than the exemplar's are cut, so a phase of overlapping grains stays connected.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy import float32, uint64
from scipy import ndimage

from ...core.boxes import Box
from ...core.jit import find_root, hash64, inline, kernel
from ...core.parallel import map_parallel
from ...core.progress import track_progress
from ...core.validation import draw_seed
from .array_ops import (
    compute_bounds_mask,
    compute_strides,
    extract_tile,
    get_inner_box,
    list_free_tiles,
    slice_axis,
)
from .encoding import compute_squared_depth

# Distances between the cells of a stencil, ascending.
_DILATIONS = (1, 2, 4)
_CELL_COUNT = 9
_PATTERN_COUNT = 1 << _CELL_COUNT
# Phases are assigned to this many indicators, cyclically. One more stands for unknown phases.
_MAX_INDICATORS = 8
# Sweeps over every tile, after each recount of the patterns.
_SWEEPS_PER_PASS = 4
# A rejected pixel skips one sweep per this much cost, unless a face neighbour changes.
_COST_PER_SKIPPED_SWEEP = 4.0
# Refinement stops when the chi-squared error is below this.
_TOLERANCE = 0.003
# Added to the denominator of the error. A smaller value penalises unseen patterns more.
_PSEUDOCOUNT = 0.3
# The cost of a contact that the exemplar lacks. More separates phases, but roughens them.
_CONTACT_PENALTY = 300.0
# A lower exponent also penalises moderate excess contact, which the patterns already correct.
_CONTACT_EXPONENT = 6
_INCREMENT, _DECREMENT = range(2)
# The bit that marks the indicator of a pixel outside the image.
_OUT_OF_BOUNDS = 16
# The lowest bits of the codes of a pixel's old and new indicator, which share a word.
_OLD_BIT, _NEW_BIT = uint64(1), uint64(1 << 32)


class PatternStencils:
    """The 3×3 stencils of every dilation, in the planes spanned by each pair of axes."""

    def __init__(self, planes: Sequence[Sequence[int]], phase_count: int) -> None:
        self.axes = sorted({axis for plane in planes for axis in plane})
        self.radius = np.array([max(_DILATIONS) * (axis in self.axes) for axis in range(3)])
        self._phase_count = phase_count
        # The second of two phases needs no histogram, nor does the label of unknown phases.
        self.indicator_count = 1 if phase_count <= 2 else min(phase_count, _MAX_INDICATORS)
        indicators = np.append(np.arange(phase_count) % _MAX_INDICATORS, _MAX_INDICATORS)
        self.label_indicators = indicators.astype(np.uint8)
        # (stencils, cells, 3): the offset from a stencil's centre to each of its cells.
        self.cells = np.zeros((len(planes) * len(_DILATIONS), _CELL_COUNT, 3), int)
        square = np.array(list(product((-1, 0, 1), repeat=2)))
        for cells, (plane, dilation) in zip(self.cells, product(planes, _DILATIONS), strict=True):
            cells[:, list(plane)] = dilation * square

    def compute_offsets(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the cells as (stencils, cells) flat offsets in an array of `shape`."""
        return self.cells @ compute_strides(shape)[1:]

    def exclude_edges(self, mask: np.ndarray) -> np.ndarray:
        """Clear the pixels whose stencils cross an edge, unless that would clear all."""
        inner_box = tuple(slice(r, n - r) for r, n in zip(self.radius, mask.shape, strict=True))
        interior = np.zeros_like(mask)
        interior[inner_box] = mask[inner_box]
        return interior if interior.any() else mask

    def pad_indicators(self, labels: np.ndarray, seamless: bool = False) -> np.ndarray:
        """Return each pixel's indicator, padded by the stencil radius."""
        indicators = self.label_indicators[labels]
        return np.pad(indicators, np.c_[self.radius, self.radius], "wrap" if seamless else "edge")

    def compute_contacts(self, padded_indicators: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Return the fraction of the boundary at (3, n) pixels between each pair of indicators.

        It is zero for two phases, which have only one kind of contact and so no excess.
        """
        size = _MAX_INDICATORS + 1
        if self._phase_count <= 2:
            return np.zeros((size, size))
        strides = compute_strides(padded_indicators.shape)[1:]
        centres = strides @ (pixels + self.radius[:, None])
        neighbours = padded_indicators.take(np.add.outer(strides[self.axes], centres))
        pairs = padded_indicators.take(centres).astype(int) * size + neighbours
        counts = np.bincount(pairs.ravel(), minlength=size**2).reshape(size, size)
        np.fill_diagonal(counts, 0)
        return (counts + counts.T) / np.maximum(counts.sum(), 1)

    def compute_frequencies(
        self, padded_indicators: np.ndarray, pixels: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (stencils, indicators, patterns) frequencies at (3, n) pixels."""
        strides = compute_strides(padded_indicators.shape)[1:]
        counts = np.zeros((len(self.cells), self.indicator_count, _PATTERN_COUNT))
        _count_patterns(
            padded_indicators.ravel(),
            strides @ (pixels + self.radius[:, None]),
            np.ones(pixels.shape[1]) if weights is None else weights.astype(float),
            self.compute_offsets(padded_indicators.shape),
            counts,
        )
        return counts / counts[0, 0].sum()


@kernel
def _count_patterns(
    indicators: np.ndarray,
    centres: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add the weight of each of the flat `centres` to its (stencil, indicator, pattern) counts."""
    for stencil in range(len(offsets)):
        for indicator in range(counts.shape[1]):
            for k in range(len(centres)):
                code = uint64(0)
                for cell in range(_CELL_COUNT):
                    is_set = indicators[uint64(centres[k] + offsets[stencil, cell])] == indicator
                    code |= uint64(is_set) << uint64(cell)
                counts[stencil, indicator, code] += weights[k]


class PatternStatistics(NamedTuple):
    """The results of `compute_frequencies` and `compute_contacts`."""

    frequencies: np.ndarray
    contacts: np.ndarray


class RefinementSchedule(NamedTuple):
    pass_count: int
    fine_weight: float  # Of dilation 1, relative to the others. More gives smoother boundaries.


def refine_boundaries(
    labels: np.ndarray,
    free: np.ndarray,
    stencils: PatternStencils,
    target: PatternStatistics,
    sampled_pixels: np.ndarray,
    schedule: RefinementSchedule,
    seamless: bool,
    rng: np.random.Generator,
) -> None:
    """Change free labels in place, until the statistics at `sampled_pixels` approach `target`."""
    expected = target.frequencies
    for pass_index in track_progress(range(schedule.pass_count)):
        indicators = stencils.pad_indicators(labels, seamless)
        observed = stencils.compute_frequencies(indicators, sampled_pixels)
        error = ((observed - expected) ** 2 / (observed + expected + 1e-12)).sum(-1).mean()
        if error < _TOLERANCE:
            return
        contacts = stencils.compute_contacts(indicators, sampled_pixels)
        # Tiles read a copy from before the pass, so the result does not depend on the thread count.
        refine_tile = partial(
            _refine_tile,
            labels.copy(),
            free,
            stencils,
            observed,
            expected,
            _compute_contact_costs(contacts, target.contacts),
            schedule.fine_weight,
            seamless,
            draw_seed(rng),
        )
        boxes = list_free_tiles(free, staggered=pass_index % 2 == 1)
        for box, refined in zip(boxes, map_parallel(refine_tile, boxes), strict=True):
            labels[box] = refined


def _compute_contact_costs(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the cost per face between two phases, high if they touch far more than expected.

    Patterns show one phase against all others, and so hardly depend on which other it touches.
    """
    excess = (observed - expected).clip(0) / (observed + expected + 1e-12)
    return (_CONTACT_PENALTY * excess**_CONTACT_EXPONENT).astype(float32)


def _refine_tile(
    labels: np.ndarray,
    free: np.ndarray,
    stencils: PatternStencils,
    observed: np.ndarray,
    expected: np.ndarray,
    contact_costs: np.ndarray,
    fine_weight: float,
    seamless: bool,
    seed: int,
    box: Box,
) -> np.ndarray:
    """Return the labels of a tile, after correcting its proportion of the image's error."""
    # A pixel is in stencils centred one radius away, whose cells extend one radius further.
    margins = (2 * stencils.radius).tolist()
    tile = extract_tile(labels, box, margins, seamless).astype(np.int32)
    inner_box = get_inner_box(box, margins)
    strides = compute_strides(tile.shape)[1:]

    indicators = stencils.label_indicators.take(tile)
    if not seamless:
        indicators[~compute_bounds_mask(box, margins, labels.shape)] |= _OUT_OF_BOUNDS

    pixels = np.arange(tile.size).reshape(tile.shape)[inner_box][free[box]]
    weights = 1 / ((observed + expected) / 2 * len(pixels) + _PSEUDOCOUNT)
    weights[:: len(_DILATIONS)] *= fine_weight
    slopes = 2 * (observed - expected) * len(pixels) * weights
    # The last indicator stands for those without a histogram, whose patterns cost nothing.
    costs = np.zeros((stencils.indicator_count + 1, len(observed), _PATTERN_COUNT, 2), float32)
    costs[:-1] = np.stack([weights + slopes, weights - slopes], -1).swapaxes(0, 1)

    rng = np.random.default_rng([seed, *(axis_slice.start for axis_slice in box)])
    # In raster order, all changes would be made in the first rows.
    rng.shuffle(pixels)
    _sweep_pixels(
        tile.ravel(),
        indicators.ravel(),
        pixels,
        np.r_[strides[stencils.axes], -strides[stencils.axes]],
        stencils.compute_offsets(tile.shape),
        costs,
        contact_costs,
        draw_seed(rng),
        np.zeros(tile.size, np.uint8),
        np.zeros((len(observed), _CELL_COUNT), uint64),
        np.zeros(2 * _OUT_OF_BOUNDS, uint64),
    )
    return tile[inner_box]


@kernel
def _sweep_pixels(
    labels: np.ndarray,
    indicators: np.ndarray,
    pixels: np.ndarray,
    face_offsets: np.ndarray,
    offsets: np.ndarray,
    costs: np.ndarray,
    contact_costs: np.ndarray,
    seed: int,
    next_sweeps: np.ndarray,
    code_pairs: np.ndarray,
    bit_pairs: np.ndarray,
) -> None:
    """Propose a neighbour's label for each of the flat `pixels`, and accept it if the error falls.

    `costs` is (indicators, stencils, patterns, 2): the change in the error if a pattern's count is
    incremented or decremented. It is updated. The last three arguments are zeroed work arrays.
    Most rejections would recur, so a pixel is skipped until its sweep in `next_sweeps`.
    """
    bit_pairs[_OUT_OF_BOUNDS:] = _OLD_BIT | _NEW_BIT
    for sweep in range(_SWEEPS_PER_PASS):
        for pixel in pixels:
            if next_sweeps[uint64(pixel)] > sweep:
                continue
            old = new = indicators[uint64(pixel)]
            source_pixel = pixel
            random_bits = np.int64(hash64(seed + sweep, pixel) >> uint64(40))
            for face in range(len(face_offsets)):
                neighbour = pixel + face_offsets[face]
                other = indicators[uint64(neighbour)]
                is_candidate = other != old and other < _OUT_OF_BOUNDS
                if is_candidate and (new == old or (random_bits >> face) & 1):
                    new, source_pixel = other, neighbour
            if new == old:
                next_sweeps[uint64(pixel)] = _SWEEPS_PER_PASS
                continue
            bit_pairs[old], bit_pairs[new] = _OLD_BIT, _NEW_BIT
            old_row, new_row = uint64(min(old, len(costs) - 1)), uint64(min(new, len(costs) - 1))
            change = float32(0)
            for offset in face_offsets:
                adjacent = indicators[uint64(pixel + offset)] & uint64(_OUT_OF_BOUNDS - 1)
                change += contact_costs[new, adjacent] - contact_costs[old, adjacent]
            for stencil in range(len(offsets)):
                _read_code_pairs(indicators, pixel, offsets, stencil, bit_pairs, code_pairs)
                subtotal = float32(0)  # Independent sums allow instruction-level parallelism.
                for cell in range(_CELL_COUNT):
                    old_code, new_code, bit = _split_code_pair(code_pairs[stencil, cell], cell)
                    if not old_code & new_code:
                        subtotal += (
                            costs[old_row, stencil, old_code, _DECREMENT]
                            + costs[old_row, stencil, old_code ^ bit, _INCREMENT]
                        ) + (
                            costs[new_row, stencil, new_code, _DECREMENT]
                            + costs[new_row, stencil, new_code ^ bit, _INCREMENT]
                        )
                change += subtotal
            bit_pairs[old] = bit_pairs[new] = 0
            if change >= 0:
                delay = change / _COST_PER_SKIPPED_SWEEP
                next_sweeps[uint64(pixel)] = min(sweep + 1 + delay, _SWEEPS_PER_PASS)
                continue
            labels[pixel], indicators[pixel] = labels[source_pixel], new
            for offset in face_offsets:
                next_sweeps[uint64(pixel + offset)] = 0
            for stencil in range(len(offsets)):
                for cell in range(_CELL_COUNT):
                    old_code, new_code, bit = _split_code_pair(code_pairs[stencil, cell], cell)
                    if not old_code & new_code:
                        for row, code in ((old_row, old_code), (new_row, new_code)):
                            _update_costs(costs, row, stencil, code, float32(-1))
                            _update_costs(costs, row, stencil, code ^ bit, float32(1))


@inline
def _read_code_pairs(
    indicators: np.ndarray,
    pixel: int,
    offsets: np.ndarray,
    stencil: int,
    bit_pairs: np.ndarray,
    code_pairs: np.ndarray,
) -> None:
    """Set `code_pairs[stencil, k]` to the codes of the pattern that has `pixel` at its cell k.

    A pair holds the codes of two indicators in one word. `bit_pairs` has each indicator's lowest
    bits. The nine patterns lie in a 5×5 window, which is read once: stored codes would not fit the
    CPU cache.
    """
    # Cells 7 and 5 are one row and one column from the stencil's centre.
    row_step, column_step = offsets[stencil, 7], offsets[stencil, 5]
    mask = uint64(7) * (_OLD_BIT | _NEW_BIT)
    left = middle = right = uint64(0)  # Three columns of the window each, row by row.
    for row in range(5):
        start = pixel + (row - 2) * row_step
        bits = uint64(0)
        for column in range(5):
            indicator = indicators[uint64(start + (column - 2) * column_step)]
            bits |= bit_pairs[indicator] << uint64(column)
        left |= (bits & mask) << uint64(3 * row)
        middle |= (bits >> uint64(1) & mask) << uint64(3 * row)
        right |= (bits >> uint64(2) & mask) << uint64(3 * row)
    for row in range(3):
        shift = uint64(6 - 3 * row)
        code_pairs[stencil, 3 * row] = right >> shift
        code_pairs[stencil, 3 * row + 1] = middle >> shift
        code_pairs[stencil, 3 * row + 2] = left >> shift


@inline
def _split_code_pair(pair: uint64, cell: int) -> tuple[uint64, uint64, uint64]:
    """Return the codes of the old and the new indicator, and the bit of `cell`.

    The codes have a bit in common only if the pattern crosses an edge of the image.
    """
    mask = uint64(_PATTERN_COUNT - 1)
    return pair & mask, pair // _NEW_BIT & mask, uint64(1 << cell)


@inline
def _update_costs(
    costs: np.ndarray, row: uint64, stencil: int, code: uint64, count_change: float32
) -> None:
    """Update the costs of a pattern whose count has changed by ±1."""
    # The error is quadratic in the count, and the two costs add up to its second derivative.
    shift = count_change * (
        costs[row, stencil, code, _INCREMENT] + costs[row, stencil, code, _DECREMENT]
    )
    costs[row, stencil, code, _INCREMENT] += shift
    costs[row, stencil, code, _DECREMENT] -= shift


# The depth in pixels at which the watershed's relief saturates.
_MAX_RELIEF = 32
# The prominences that are tried, in pixels. Rasterising a convex grain gives up to about one.
_PROMINENCES = (0.75, 1.0, 2.0, 4.0)
# Cutting the exemplar itself must retain this fraction of its mean component size.
_MIN_RETAINED_SIZE = 0.9


class GranularPhase:
    """One phase of an exemplar, which may consist of separate grains."""

    def __init__(self, labels: np.ndarray, label: int, spacing: dict[int, float]) -> None:
        self._labels = labels
        self._label = label
        self._spacing = spacing
        sizes = _count_component_sizes(ndimage.label(labels == label)[0])
        self._mean_size = _compute_weighted_mean(sizes)
        self._max_size = sizes.max(initial=0)
        # A component with half of the phase is a matrix or a network.
        self._has_grains = 2 * self._max_size < sizes.sum()

    def is_fused(self, labels: np.ndarray) -> bool:
        """Return whether a typical component is larger than any of the exemplar, and can be cut."""
        if not self._has_grains:
            return False
        sizes = _count_component_sizes(ndimage.label(labels == self._label)[0])
        return _compute_weighted_mean(sizes) > self._max_size and self._prominence is not None

    def split_grains(self, labels: np.ndarray, free: np.ndarray, seamless: bool) -> None:
        """Set the free pixels on both sides of each cut to the boundary phase, in place."""
        assert self._prominence is not None
        basins = self._find_basins(labels, self._prominence, seamless)
        for axis in self._spacing:
            following = np.roll(basins, -1, axis)
            is_cut = (basins != following) & (basins > 0) & (following > 0)
            is_cut[slice_axis(axis, slice(-1, None))] &= seamless
            labels[(is_cut | np.roll(is_cut, 1, axis)) & free] = self._boundary_label

    @cached_property
    def _prominence(self) -> float | None:
        """The least prominence that the exemplar's necks rarely exceed, if there is one."""
        for prominence in _PROMINENCES:
            sizes = _count_component_sizes(self._find_basins(self._labels, prominence, False))
            if _compute_weighted_mean(sizes) >= _MIN_RETAINED_SIZE * self._mean_size:
                return prominence
        return None

    @cached_property
    def _boundary_label(self) -> int:
        """The phase that most often touches this one in the exemplar."""
        mask = self._labels == self._label
        return int(np.bincount(self._labels[ndimage.binary_dilation(mask) & ~mask]).argmax())

    def _find_basins(self, labels: np.ndarray, prominence: float, seamless: bool) -> np.ndarray:
        """Return a positive number for each grain's pixels, and 0 for other phases."""
        mask = labels == self._label
        squared_depth = (compute_squared_depth(mask, self._spacing, _MAX_RELIEF) * mask).ravel()
        order = np.argsort(~squared_depth, kind="stable")[: np.count_nonzero(squared_depth)]
        parents = np.full(mask.size, -1, np.int32)
        depth = np.sqrt(squared_depth, dtype=np.float32)
        _flood_basins(order, depth, np.array(mask.shape), prominence, seamless, parents)
        return parents.reshape(mask.shape) + 1


def _count_component_sizes(components: np.ndarray) -> np.ndarray:
    # Counting runs is several times faster than counting pixels.
    flat = components.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return np.bincount(flat[starts], np.diff(starts, append=flat.size))[1:]


def _compute_weighted_mean(sizes: np.ndarray) -> float:
    """Return the mean, over the pixels, of the size of their component."""
    return float(np.square(sizes, dtype=float).sum() / max(sizes.sum(), 1))


@kernel
def _flood_basins(
    order: np.ndarray,
    depth: np.ndarray,
    shape: np.ndarray,
    prominence: float,
    seamless: bool,
    parents: np.ndarray,
) -> None:
    """Set the flat `parents` to the deepest pixel of each basin, by union-find.

    Pixels are visited in `order` of descending depth, and join their deepest neighbour. Two basins
    merge where they meet, unless both are deeper than that pixel by more than `prominence`.
    """
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    neighbours = np.empty(6, np.int64)
    for pixel in order:
        count = 0
        parents[pixel] = deepest = pixel
        for axis in range(3):
            index = pixel // strides[axis] % shape[axis]
            for other in (index - 1, index + 1):
                if not 0 <= other < shape[axis]:
                    other = other % shape[axis] if seamless else index
                neighbour = pixel + (other - index) * strides[axis]
                if neighbour != pixel and parents[neighbour] >= 0:
                    neighbours[count] = neighbour
                    count += 1
                    if deepest == pixel or depth[neighbour] > depth[deepest]:
                        deepest = neighbour
        parents[pixel] = root = find_root(parents, deepest)
        for k in range(count):
            other_root = find_root(parents, neighbours[k])
            if min(depth[root], depth[other_root]) - depth[pixel] <= prominence:
                if depth[other_root] > depth[root]:
                    root, other_root = other_root, root
                parents[other_root] = root
    for pixel in order:
        parents[pixel] = find_root(parents, pixel)
