"""The rounded stencil means of a relation, with every stencil clipped to the valid pixels.

A block of (planes, rows, columns) is encoded as a flat, zero-padded array of 16-bit words, so that
a stencil offset is a constant difference of indices. A valid pixel's word is its level plus a flag
bit, and every other word is 0. Adding words therefore yields both a sum and a pixel count.

Centres are given as spans of a row. An undefined mean is `levels`, one past the last level.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, int32, int64, uint16, uint64

from ..core.boxes import Box, get_box_shape
from ..core.image_stack import compute_valid_mask
from ..core.jit import inline, kernel
from ..core.label_index import LabelRuns
from ..core.simd import (
    convert_vector,
    fill_like,
    has_nonzero_lane,
    load_vector,
    select_lanes,
    store_vector,
)
from .quantization import ValueRange, quantize_rows
from .relations import StencilLayout

# Centres per vector where stencils may be clipped, and where they are not. A longer vector has less
# overhead per centre, but more unused lanes in a short span.
VECTOR_LENGTH = 32
_UNCLIPPED_VECTOR_LENGTH = 128
# Clipped means are exact in float32 if their denominator times the number of levels is below this.
_MAX_FLOAT32_NUMERATOR = 1 << 21
# Runs of one object are joined across gaps up to this length, which cost less than another vector.
_MAX_GAP_LENGTH = 8


class FlatStencils(NamedTuple):
    """A `StencilLayout` for one `EncodedBlock`, whose offsets are differences of flat indices."""

    offsets: np.ndarray
    offset_starts: np.ndarray
    term_stencils: np.ndarray
    term_weights: np.ndarray  # Clipped means are computed in its float dtype.
    term_starts: np.ndarray
    tap_offsets: np.ndarray
    tap_weights: np.ndarray
    tap_starts: np.ndarray
    divisors: np.ndarray
    multipliers: np.ndarray  # These two replace the division of a 16-bit sum.
    shifts: np.ndarray
    has_uint16_sums: bool  # Whether every weighted sum of taps fits in 16 bits.
    radius: int
    levels: int
    flag_bit: int
    batch_size: int  # The number of words that can be added without overflow.


class Spans(NamedTuple):
    """Parts of rows of an `EncodedBlock`, in groups such as objects or planes."""

    group_offsets: np.ndarray  # Group k has the spans group_offsets[k]:group_offsets[k + 1].
    starts: np.ndarray  # Flat indices.
    lengths: np.ndarray


class EncodedBlock:
    """The words of a block, padded for stencils that reach up to `halo` along each axis."""

    def __init__(
        self,
        block: np.ndarray,
        region: np.ndarray | None,
        levels: int,
        value_range: ValueRange,
        halo: tuple[int, ...],
    ) -> None:
        self.shape = block.shape
        self.levels = levels
        self.batch_size, self.flag_bit = max(
            (min(((1 << bit) - 1) // (levels - 1), (1 << 16 - bit) - 1), bit) for bit in range(16)
        )
        # Consecutive rows and planes share their padding. No axis needs more than its length.
        self.padding = np.minimum(halo, self.shape)
        planes, height, width = self.shape
        _, padded_height, padded_width = (self.padding + self.shape).tolist()
        self.strides = np.array([padded_height * padded_width, padded_width, 1])
        self.origin = int(self.padding @ self.strides)
        size = planes * padded_height * padded_width
        self.words = np.zeros(size + 2 * self.origin + VECTOR_LENGTH, uint16)
        row_starts = self.list_rows(tuple(slice(0, length) for length in self.shape)).starts
        quantize_rows(block, levels, value_range, self.words, row_starts, 1 << self.flag_bit)
        if (valid_mask := compute_valid_mask(block, region)) is not None:
            padded = self.words[self.origin : self.origin + size].reshape(planes, padded_height, -1)
            padded[:, :height, :width] *= valid_mask

    def flatten_layout(self, layout: StencilLayout) -> FlatStencils:
        def flatten_offsets(offsets: np.ndarray) -> np.ndarray:
            return np.maximum(np.minimum(offsets, self.padding), -self.padding) @ self.strides

        # Granlund and Montgomery (1994), Division by invariant integers using multiplication.
        divisors = np.minimum(layout.divisors, 1 << 16)
        shifts = np.frexp((divisors - 1) | 1)[1].astype(int) - 1
        is_float32_exact = layout.max_denominator * self.levels < _MAX_FLOAT32_NUMERATOR
        return FlatStencils(
            flatten_offsets(layout.offsets),
            layout.offset_starts,
            layout.terms[:, 0].copy(),
            layout.terms[:, 1].astype(float32 if is_float32_exact else float),
            layout.term_starts,
            flatten_offsets(layout.taps[:, :3]),
            layout.taps[:, 3].astype(uint16),
            layout.tap_starts,
            layout.divisors,
            (((2 << shifts) - divisors << 16) // divisors + 1).astype(uint16),
            shifts,
            int(layout.divisors.max()) * self.levels <= 1 << 16,
            min(layout.radius, self.shape[2]),
            self.levels,
            self.flag_bit,
            self.batch_size,
        )

    def list_rows(self, box: Box) -> Spans:
        """Return the rows of `box`, grouped by plane."""
        planes, rows, columns = box
        plane_count, height, width = get_box_shape(box)
        starts = np.add.outer(
            np.arange(planes.start, planes.stop) * self.strides[0] + self.origin + columns.start,
            np.arange(rows.start, rows.stop) * self.strides[1],
        ).ravel()
        return Spans(np.arange(plane_count + 1) * height, starts, np.full(len(starts), width))

    def convert_runs(self, runs: LabelRuns, *, join_runs: bool = False) -> Spans:
        """Return the `runs` of the block, grouped by label. `join_runs` also covers short gaps."""
        rows = runs.starts // self.shape[2]
        starts = runs.starts + self.origin + rows * self.padding[2]
        starts += rows // self.shape[1] * (self.padding[1] * self.strides[1])
        if not join_runs:
            return Spans(runs.label_offsets, starts, runs.lengths)
        stops = starts + runs.lengths
        is_first = np.ones(len(starts) + 1, bool)
        is_first[1:-1] = (rows[1:] != rows[:-1]) | (starts[1:] - stops[:-1] > _MAX_GAP_LENGTH)
        is_first[runs.label_offsets] = True
        boundaries = np.flatnonzero(is_first)
        span_starts = starts[boundaries[:-1]]
        span_lengths = stops[boundaries[1:] - 1] - span_starts
        return Spans(boundaries.searchsorted(runs.label_offsets), span_starts, span_lengths)

    def compute_means(self, layout: StencilLayout, box: Box) -> np.ndarray:
        """Return (means, planes, rows, columns) for the centres in `box`."""
        _, starts, lengths = self.list_rows(box)
        means = allocate_means(layout, lengths.sum())
        fill_means(self.words, starts, lengths, self.flatten_layout(layout), means)
        return np.ascontiguousarray(means[:, :-VECTOR_LENGTH]).reshape(-1, *get_box_shape(box))


def allocate_means(layout: StencilLayout, centre_count: int) -> np.ndarray:
    """Allocate the output of `fill_means`, which overruns the last centre by up to a vector."""
    return np.empty((len(layout.divisors), centre_count + VECTOR_LENGTH), uint16)


@kernel
def fill_means(
    words: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    stencils: FlatStencils,
    means: np.ndarray,
) -> int:
    """Fill (means, centres) for the concatenated spans, and return the centre count."""
    centre_count = 0
    for span in range(len(starts)):
        index = start = starts[span]
        stop = start + lengths[span]
        while index < stop:
            # The last long vector overlaps the previous one, and stays clear of the span's end.
            first = min(index, stop - stencils.radius - _UNCLIPPED_VECTOR_LENGTH)
            if (
                stencils.has_uint16_sums
                and first >= max(start + stencils.radius, index - _UNCLIPPED_VECTOR_LENGTH + 1)
                and words[uint64(first)]
                and _fill_unclipped(words, first, stencils, means, centre_count + first - start)
            ):
                index = first + _UNCLIPPED_VECTOR_LENGTH
            else:
                _fill_clipped(words, index, stencils, means, centre_count + index - start)
                index += VECTOR_LENGTH
        centre_count += lengths[span]
    return centre_count


@inline
def _fill_unclipped(
    words: np.ndarray, index: int, stencils: FlatStencils, means: np.ndarray, column: int
) -> bool:
    """Write a long vector of each mean from `column`; return False at the first clipped stencil.

    Each mean is one weighted sum of taps, in 16 bits.
    """
    centres = load_vector(words, index, _UNCLIPPED_VECTOR_LENGTH)
    flag = 1 << stencils.flag_bit
    is_unclipped = True
    for m in range(uint64(len(means))):
        divisor = stencils.divisors[m]
        # The initial value rounds the mean, and cancels the flags modulo 2^16.
        total = fill_like(centres, (divisor >> 1) - divisor * flag)
        common_bits = centres
        for k in range(uint64(stencils.tap_starts[m]), uint64(stencils.tap_starts[m + uint64(1)])):
            taps = load_vector(words, index + stencils.tap_offsets[k], _UNCLIPPED_VECTOR_LENGTH)
            total += taps * stencils.tap_weights[k]
            common_bits &= taps
        if has_nonzero_lane((common_bits & flag) - flag):
            is_unclipped = False
            break
        if divisor > 1:
            multiplier = fill_like(total, stencils.multipliers[m])
            high = convert_vector(convert_vector(total, int32) * multiplier >> 16, uint16)
            total = high + (total - high >> 1) >> stencils.shifts[m]
        store_vector(means, int64(m) * means.shape[1] + column, total)
    return is_unclipped


@inline
def _fill_clipped(
    words: np.ndarray, index: int, stencils: FlatStencils, means: np.ndarray, column: int
) -> None:
    """Write a vector of each mean from `column`, from the valid pixels of each stencil.

    A mean adds the averages of its stencils as fractions, whose integer terms are exact.
    """
    centres = load_vector(words, index, VECTOR_LENGTH)
    flag = 1 << stencils.flag_bit
    zeros = fill_like(convert_vector(centres, stencils.term_weights.dtype), 0)
    sums = counts = zeros
    previous_stencil = -1
    for m in range(uint64(len(means))):
        mean = centres
        if len(stencils.offsets) == len(means):  # Each mean is one pixel.
            taps = load_vector(words, index + stencils.offsets[m], VECTOR_LENGTH)
            mean = select_lanes(taps, taps - flag, stencils.levels)
        elif has_nonzero_lane(centres):
            numerator, denominator, total_weight = zeros, fill_like(zeros, 1), zeros
            for term in range(
                uint64(stencils.term_starts[m]), uint64(stencils.term_starts[m + uint64(1)])
            ):
                stencil = stencils.term_stencils[term]
                if stencil != previous_stencil:  # Adjacent sectors share a ray.
                    previous_stencil = stencil
                    sums = counts = zeros
                    k = stencils.offset_starts[uint64(stencil)]
                    stop = stencils.offset_starts[uint64(stencil + 1)]
                    while k < stop:
                        batch_stop = min(k + stencils.batch_size, stop)
                        total = fill_like(centres, 0)
                        while k < batch_stop:
                            total += load_vector(
                                words, index + stencils.offsets[uint64(k)], VECTOR_LENGTH
                            )
                            k += 1
                        sums += total & flag - 1
                        counts += total >> stencils.flag_bit
                numerator = numerator * counts + denominator * stencils.term_weights[term] * sums
                denominator *= counts
                total_weight += stencils.term_weights[term]
            mean = convert_vector(numerator / (denominator * total_weight) + 0.5, uint16)
            # A mean with an empty stencil is undefined.
            mean = select_lanes(convert_vector(denominator, int32), mean, stencils.levels)
        mean = select_lanes(centres, mean, stencils.levels)
        store_vector(means, int64(m) * means.shape[1] + column, mean)
