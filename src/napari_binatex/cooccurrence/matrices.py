"""Co-occurrence matrices."""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint32, uint64

from ..core.image_stack import Array, ChannelAxis, ImageStack
from ..core.jit import kernel
from ..core.progress import track_progress
from ..core.simd import convert_vector, has_nonzero_lane, load_vector, store_vector
from ..core.tiling import Tile, reduce_tiles
from .quantization import ValueRange, choose_levels
from .relations import Relation, Spacing, as_relation, get_stencil_layout
from .stencil_means import (
    VECTOR_LENGTH,
    EncodedBlock,
    FlatStencils,
    Spans,
    allocate_means,
    fill_means,
)

# Adjacent centres often increment the same cell, which serialises the updates. They therefore use
# different copies of the table: up to this many, within a total size that suits the CPU cache.
_MAX_TABLE_COPIES = 4
_MAX_COPIED_CELLS = 1 << 16
# Centres per step of counting, so that their means and cell indices stay in the L1 cache.
_CENTRES_PER_STEP = 256
# Means per batch of rows. Computing and counting alternate, and evict each other from the cache.
_MEANS_PER_BATCH = 1 << 16


def cooccurrence(
    image: Any,
    relation: Relation,
    region: Any = None,
    *,
    levels: int | None = None,
    bin_width: float | None = None,
    value_range: Any = None,
    ndim: int = 2,
    spacing: Any = None,
    channel_axis: ChannelAxis = None,
) -> np.ndarray:
    """Compute the co-occurrence matrices of grey levels under a spatial relation.

    Parameters
    ----------
    image : (..., rows, columns) array
    relation : GLCM, MC or MR
    region : array, optional
        Non-zero at the pixels to use. Each is a centre, and stencils are clipped to them.
    levels : int
        The number of grey levels, from 2 to 4096. The default is 256.
    bin_width : float, optional
        The width of each level, as an alternative to `levels`. By default no value is clipped: the
        levels run from the last multiple of the width at or below the minimum, to the maximum.
    value_range : (low, high), optional
        The values that the levels span. The default is (0, 255) for uint8, as in the paper,
        and otherwise `grey_range(image, region)`.
    ndim : {2, 3}
        3 takes the last three axes as a volume.
    spacing : sequence of float, optional
        A pixel's size along those axes. Radii are in units of the smallest.
    channel_axis : int, optional
        The axis of channels, which comes first in the result.

    Returns
    -------
    (..., n, levels, levels) int64 array
        For each plane or volume, one matrix per GLCM direction, or one for MC or MR.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> image = np.array([[0, 0, 1], [0, 1, 1]], bool)
    >>> bt.cooccurrence(image, bt.GLCM(angles=[0]), levels=2).tolist()
    [[[2, 2], [2, 2]]]
    """
    relation = as_relation(relation)
    stack = ImageStack.from_array(image, channel_axis, ndim=ndim, spacing=spacing)
    region_mask = stack.check_mask(region, "region")
    levels, ranges = choose_levels(
        stack, region_mask, levels, bin_width, value_range, default_levels=256, stretch_dim=False
    )
    counts = [
        _count_channel(pixels, region_mask, relation, stack.spacing, levels, channel_range)
        for pixels, channel_range in zip(track_progress(stack.channels), ranges, strict=True)
    ]
    return counts[0] if stack.channel_axis is None else np.stack(counts)


def _count_channel(
    pixels: Array,
    region: Array,
    relation: Relation,
    spacing: Spacing,
    levels: int,
    value_range: ValueRange,
) -> np.ndarray:
    layout = get_stencil_layout(relation, spacing)
    counts_shape = (layout.matrix_count, levels, levels)
    is_volume = len(spacing) == 3

    def count_tile(tile: Tile, block: np.ndarray, region_block: Any) -> dict[Any, np.ndarray]:
        """Return the counts, keyed by the planes or the volume that the tile belongs to."""
        counts = np.empty((1 if is_volume else len(block), *counts_shape), np.int64)
        encoded = EncodedBlock(block, region_block, levels, value_range, layout.halo)
        rows = encoded.list_rows(tile.inner_slices)
        _count_rows(
            encoded.words,
            rows._replace(group_offsets=rows.group_offsets[[0, -1]]) if is_volume else rows,
            encoded.flatten_layout(layout),
            layout.pairs,
            relation.symmetric,
            allocate_means(layout, max(_MEANS_PER_BATCH // len(layout.divisors), block.shape[2])),
            PairTable.allocate(levels, layout.matrix_count, len(layout.pairs)),
            counts,
        )
        return {
            tile.leading_index if is_volume else (*tile.leading_index, tile.planes.start): counts
        }

    def merge_counts(
        total: dict[Any, np.ndarray], tile_counts: dict[Any, np.ndarray]
    ) -> dict[Any, np.ndarray]:
        return total | {
            key: part + total[key] if key in total else part for key, part in tile_counts.items()
        }

    parts = list(reduce_tiles(count_tile, merge_counts, pixels, region, halo=layout.halo).values())
    all_counts = np.concatenate(parts) if parts[1:] else parts[0]
    return all_counts.reshape(*pixels.shape[: -len(spacing)], *counts_shape)


class PairTable(NamedTuple):
    """Counters of pairs. Each matrix has an extra row and column, which collect dropped pairs."""

    counters: np.ndarray  # Flat (copies, matrices, levels + 1, levels + 1).
    lane_offsets: np.ndarray  # The start of the copy that each lane of a vector increments.
    cell_indices: np.ndarray  # A buffer.
    levels: int
    copy_size: int

    @classmethod
    def allocate(cls, levels: int, matrix_count: int, pair_count: int) -> PairTable:
        copy_size = matrix_count * (levels + 1) ** 2
        copy_count = min(max(_MAX_COPIED_CELLS // copy_size, 1), _MAX_TABLE_COPIES)
        return cls(
            np.zeros(copy_count * copy_size, uint32),
            (np.arange(VECTOR_LENGTH) % copy_count * copy_size).astype(uint32),
            np.empty(pair_count * _CENTRES_PER_STEP + VECTOR_LENGTH, uint32),
            levels,
            copy_size,
        )


@kernel
def add_pairs(means: np.ndarray, centre_count: int, pairs: np.ndarray, table: PairTable) -> None:
    """Count the `pairs` of (means, centres). The first pair's matrix is the table's first."""
    counters, lane_offsets, cell_indices, levels, _ = table
    stride = levels + 1
    for start in range(0, centre_count, _CENTRES_PER_STEP):
        stop = min(start + _CENTRES_PER_STEP, centre_count)
        cell_count = 0
        for k in range(len(pairs)):
            offsets = (
                load_vector(lane_offsets, 0, VECTOR_LENGTH)
                + (pairs[k, 0] - pairs[0, 0]) * stride * stride
            )
            row_start, column_start = pairs[k, 1] * means.shape[1], pairs[k, 2] * means.shape[1]
            for i in range(start, stop, VECTOR_LENGTH):
                rows = load_vector(means, row_start + i, VECTOR_LENGTH)
                columns = load_vector(means, column_start + i, VECTOR_LENGTH)
                store_vector(
                    cell_indices,
                    cell_count,
                    offsets + columns + convert_vector(rows, uint32) * stride,
                )
                if has_nonzero_lane(rows - levels):  # Otherwise all these pairs are dropped.
                    cell_count += min(VECTOR_LENGTH, stop - i)
        for k in range(uint64(cell_count)):
            counters[cell_indices[k]] += uint32(1)


@kernel
def merge_copies(counters: np.ndarray, copy_size: int) -> None:
    """Move the counts of a `PairTable` into its first copy."""
    for start in range(copy_size, len(counters), copy_size):
        for k in range(uint64(copy_size)):
            counters[k] += counters[uint64(start) + k]
            counters[uint64(start) + k] = 0


@kernel
def _count_rows(
    words: np.ndarray,
    rows: Spans,
    stencils: FlatStencils,
    pairs: np.ndarray,
    symmetric: bool,
    means: np.ndarray,
    table: PairTable,
    counts: np.ndarray,
) -> None:
    """Fill (groups, matrices, levels, levels) `counts` from each group of equally long `rows`."""
    counters, levels = table.counters, table.levels
    step = (means.shape[1] - VECTOR_LENGTH) // rows.lengths[0]
    for group in range(len(counts)):
        group_stop = rows.group_offsets[group + 1]
        for start in range(rows.group_offsets[group], group_stop, step):
            batch = slice(start, min(start + step, group_stop))
            centre_count = fill_means(
                words, rows.starts[batch], rows.lengths[batch], stencils, means
            )
            add_pairs(means, centre_count, pairs, table)
        merge_copies(counters, table.copy_size)
        for m in range(counts.shape[1]):
            base = m * (levels + 1) * (levels + 1)
            for i in range(levels):
                for j in range(levels):
                    count = counters[uint64(base + i * (levels + 1) + j)]
                    if symmetric:
                        count += counters[uint64(base + j * (levels + 1) + i)]
                    counts[group, m, i, j] = count
        for k in range(table.copy_size):
            counters[k] = 0
