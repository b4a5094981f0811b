"""Tiled processing: on threads for arrays in memory, or as a dask graph for lazy arrays.

A tile function receives a `Tile`, then one (planes, rows, columns) numpy block per array. Blocks
include a halo, clipped at the image border: along rows and columns for a scalar `halo`, along all
three axes for a tuple. `BoxUpdate` writes local results back into an array.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from itertools import count, pairwise, product
from math import ceil, prod
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from numpy import uint64

from .boxes import Box, expand_box, get_box_shape, intersect_boxes, to_relative_box
from .image_stack import Array, compute_valid_mask, is_lazy
from .jit import as_read_only, kernel
from .parallel import map_parallel, run_parallel
from .progress import report_progress

# Edge length of a transposed block. Two blocks must fit in the L1 cache.
_TRANSPOSE_BLOCK_LENGTH = 64
# Smaller planes fit in the cache, so numpy transposes them equally fast.
_MIN_TRANSPOSE_PIXELS = 1 << 16
# Target tile size. Larger tiles have less halo and overhead; smaller ones improve cache locality
# and load balancing.
TILE_PIXELS = 1 << 20
# Tiles in memory are wide, because whole rows are contiguous and need no copy.
MAX_TILE_WIDTH = 4096
# Edge length to which the chunks of a lazy array are merged or split, to limit task overhead.
LAZY_TILE_LENGTH = 1024
# Results combined per dask task. A lower value enlarges the graph; a higher one uses more memory.
_FAN_IN = 8
# A scalar applies to rows and columns, with independent planes; a 3-tuple to a volume.
type Extent = int | tuple[int, ...]


def as_row_major(planes: np.ndarray) -> np.ndarray:
    """Return (..., rows, columns) unchanged, or a C-ordered copy if it is column-major."""
    if not abs(planes.strides[-1]) > abs(planes.strides[-2]) > 0:
        return planes
    if (
        np.ma.isMaskedArray(planes)
        or planes.itemsize > 8
        or prod(planes.shape[-2:]) < _MIN_TRANSPOSE_PIXELS
    ):
        return planes.copy("C")
    copy = np.empty(planes.shape, planes.dtype)
    unsigned_dtype = f"u{planes.itemsize}"  # The kernel compiles once per item size, not per dtype.
    for plane in np.ndindex(planes.shape[:-2]):
        _transpose(
            as_read_only(planes[plane].T).view(unsigned_dtype), copy[plane].view(unsigned_dtype)
        )
    return copy


@kernel
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Transpose (columns, rows) `source` into (rows, columns) `target`.

    Blocking avoids the cache miss per pixel of numpy's copy.
    """
    width, height = source.shape
    block = np.empty((_TRANSPOSE_BLOCK_LENGTH, _TRANSPOSE_BLOCK_LENGTH), source.dtype)
    for left in range(0, width, _TRANSPOSE_BLOCK_LENGTH):
        for top in range(0, height, _TRANSPOSE_BLOCK_LENGTH):
            columns = min(_TRANSPOSE_BLOCK_LENGTH, width - left)
            rows = min(_TRANSPOSE_BLOCK_LENGTH, height - top)
            for x in range(columns):
                for y in range(rows):
                    block[x, y] = source[uint64(left + x), uint64(top + y)]
            for y in range(rows):
                for x in range(columns):
                    target[uint64(top + y), uint64(left + x)] = block[x, y]


@dataclass(frozen=True)
class Tile:
    """A box in the last three axes, at `leading_index` in the preceding axes."""

    leading_index: tuple[int, ...]
    planes: slice
    rows: slice
    columns: slice
    halo: tuple[int, ...]  # Along planes, rows and columns.

    @property
    def slices(self) -> tuple[Any, ...]:
        """The index of the tile in an array of three or more dimensions."""
        return (*self.leading_index, self.planes, self.rows, self.columns)

    @property
    def padded_slices(self) -> tuple[Any, ...]:
        """The index of the tile with its halo."""
        return (*self.leading_index, *expand_box(self.slices[-3:], self.halo))

    @property
    def inner_slices(self) -> Box:
        """The slices of the block that exclude the halo."""
        return to_relative_box(self.slices[-3:], self.padded_slices[-3:])

    @property
    def inner_plane_slices(self) -> Box:
        """The row and column slices of `inner_slices`."""
        return self.inner_slices[1:]


def _divide_evenly(length: int, max_length: int) -> int:
    """Return the length of the fewest equal parts of `length` that are at most `max_length`."""
    return ceil(length / ceil(length / max_length))


class Tiling:
    """A grid of tiles adapted to the arrays' storage, or of exactly `tile_shape` if given."""

    def __init__(
        self, arrays: Sequence[Array], halo: Extent, tile_shape: Extent | None = None
    ) -> None:
        self.stacks = [a[None] if a is not None and a.ndim == 2 else a for a in arrays]
        self.halo = halo if isinstance(halo, tuple) else (0, halo, halo)
        self.is_lazy = any(map(is_lazy, arrays))
        leading_shape = self.stacks[0].shape[:-3]
        shape = self.stacks[0].shape[-3:]
        if tile_shape is None:
            tile_lengths = (
                self._choose_volume_tile_shape(shape)
                if self.halo[0]
                else self._choose_plane_tile_shape(*shape[1:])
            )
        else:
            tile_lengths = (
                tile_shape if isinstance(tile_shape, tuple) else (1, tile_shape, tile_shape)
            )
        # A remainder no longer than the halo joins the previous tile, because dask takes halos from
        # adjacent chunks only.
        boundaries = [
            [0, *range(step, length - margin, step), length]
            for length, step, margin in zip(shape, tile_lengths, self.halo, strict=True)
        ]
        axis_slices = [[slice(*bounds) for bounds in pairwise(axis)] for axis in boundaries]
        self.chunks = (*((1,) * n for n in leading_shape), *map(get_box_shape, axis_slices))
        self.tiles = [
            Tile(index, planes, rows, columns, self.halo)
            for index in product(*map(range, leading_shape))
            for planes, rows, columns in product(*axis_slices)
        ]

    def _choose_plane_tile_shape(self, height: int, width: int) -> tuple[int, ...]:
        """Return a tile shape with long rows, and enough planes to reach `TILE_PIXELS`."""
        halo = max(self.halo)
        if self.is_lazy:
            target_length = max(LAZY_TILE_LENGTH, 4 * halo)
            # Use whole chunks unless they are much too large, so that each is read only once.
            rows, columns = (
                target_length if chunk > 2 * target_length else chunk * ceil(target_length / chunk)
                for chunk in next(filter(is_lazy, self.stacks)).chunksize[-2:]
            )
        else:
            columns = _divide_evenly(width, max(MAX_TILE_WIDTH, 8 * halo))
            rows = max(TILE_PIXELS // columns, 8 * halo, 1)
        planes = max(TILE_PIXELS // (min(rows, height) * min(columns, width)), 1)
        return planes, rows, columns

    def _choose_volume_tile_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return a near-cubic tile shape, which minimises the halo's relative size."""
        cube_length = round(TILE_PIXELS ** (1 / 3))
        max_lengths = [max(cube_length, 6 * halo) for halo in self.halo]
        return tuple(map(_divide_evenly, shape, max_lengths))

    def read_blocks(self, tile: Tile) -> list[Array]:
        """Return a tile's block of each array in memory."""
        blocks = (None if stack is None else stack[tile.padded_slices] for stack in self.stacks)
        return [as_row_major(block) if isinstance(block, np.ndarray) else block for block in blocks]

    def create_tasks(self, function: Callable[..., Any], **keywords: Any) -> list[Any]:
        """Return one delayed call of `function` per tile. `keywords` may be delayed too."""
        from dask.delayed import delayed

        def run_tile(tile: Tile, *blocks: Any, **values: Any) -> Any:
            index = (0,) * len(tile.leading_index)
            return function(tile, *(p if p is None else p[index] for p in blocks), **values)

        task = delayed(run_tile)
        calls = zip(self.tiles, *map(self._create_delayed_blocks, self.stacks), strict=True)
        return [task(delayed(tile, traverse=False), *blocks, **keywords) for tile, *blocks in calls]

    def _create_delayed_blocks(self, stack: Array) -> Sequence[Any]:
        """Return an array's delayed blocks, halo included, in the order of the tiles."""
        import dask.array as da

        if stack is None:
            return [None] * len(self.tiles)
        if not is_lazy(stack):
            stack = da.from_array(stack, self.chunks, name=False)
        halos = enumerate(self.halo, stack.ndim - 3)
        depth = {axis: halo for axis, halo in halos if len(self.chunks[axis]) > 1}
        return list(da.overlap.overlap(stack.rechunk(self.chunks), depth, "none").to_delayed().flat)


def reduce_tiles[R](
    function: Callable[..., R], combine: Callable[[R, R], R], *arrays: Array, halo: Extent = 0
) -> R:
    """Combine the results of all tiles, in order. Arrays after the first may be None."""
    tiling = Tiling(arrays, halo)
    if not tiling.is_lazy:
        return reduce(
            combine, map_parallel(lambda t: function(t, *tiling.read_blocks(t)), tiling.tiles)
        )
    from dask.delayed import delayed

    reduce_group = delayed(_reduce_into_copy)
    tasks = tiling.create_tasks(function)
    while len(tasks) > 1:
        starts = range(0, len(tasks), _FAN_IN)
        tasks = [reduce_group(combine, tasks[start : start + _FAN_IN]) for start in starts]
    result: R = compute_with_progress(tasks[0])[0]
    return result


def reduce_values[R](
    function: Callable[[np.ndarray], R], combine: Callable[[R, R], R], pixels: Array, region: Array
) -> R:
    """Apply `function` to flat batches of the valid values in `region`; combine the results."""

    def process_tile(_tile: Tile, block: np.ndarray, region_block: np.ndarray | None) -> R:
        valid_mask = compute_valid_mask(block, region_block)
        return function(
            np.asarray(block).ravel() if valid_mask is None else np.asarray(block)[valid_mask]
        )

    if region is None and not is_lazy(pixels) and abs(pixels.strides[-1]) > abs(pixels.strides[-2]):
        pixels = pixels.swapaxes(-1, -2)  # Order is irrelevant, so iterate in memory order.
    return reduce_tiles(process_tile, combine, pixels, region)


def _reduce_into_copy[R](combine: Callable[[R, R], R], parts: list[R]) -> R:
    """Reduce into a copy: `combine` may mutate its first argument, and dask may rerun a task."""
    return reduce(combine, parts[1:], deepcopy(parts[0]))


def list_tiles[R](
    function: Callable[..., R], *arrays: Array, halo: Extent = 0
) -> list[tuple[Tile, R]]:
    """Return every tile with its result, which should be small."""
    return reduce_tiles(
        lambda tile, *blocks: [(tile, function(tile, *blocks))], list.__iadd__, *arrays, halo=halo
    )


def map_tiles(
    function: Callable[..., np.ndarray],
    *arrays: Array,
    halo: Extent,
    dtype: Any,
    output_count: int,
    tile_shape: Extent | None = None,
    **keywords: Any,
) -> list[Array]:
    """Build `output_count` arrays shaped like the first input; lazy ones if any input is lazy.

    `function` returns (output_count, planes, rows, columns) for its tile without the halo.
    It also gets `keywords`, which may be delayed if an input is lazy.
    """

    def compute_chunk(tile: Tile, *blocks: Any, **values: Any) -> np.ndarray:
        """Insert the leading axes that a dask chunk requires."""
        chunk = function(tile, *blocks, **values)
        return np.expand_dims(chunk, tuple(range(1, 1 + len(tile.leading_index))))

    def write_tile(tile: Tile) -> None:
        result[:, *tile.slices] = function(tile, *tiling.read_blocks(tile), **keywords)

    tiling = Tiling(arrays, halo, tile_shape)
    if tiling.is_lazy:
        result = build_dask_array(
            tiling.create_tasks(compute_chunk, **keywords), ((output_count,), *tiling.chunks), dtype
        )
    else:
        result = np.empty((output_count, *tiling.stacks[0].shape), dtype)
        run_parallel(write_tile, tiling.tiles)
    return [result[k, 0] if arrays[0].ndim == 2 else result[k] for k in range(output_count)]


def compute_with_progress(*collections: Any, **options: Any) -> tuple[Any, ...]:
    """Compute on dask's current scheduler. A local one reports progress and is cancellable."""
    import dask

    finished_count = count(1)

    def report_task(_key: Any, _result: Any, graph: Any, *_: Any) -> None:
        report_progress(min(next(finished_count) / len(graph), 1.0))

    # Passed explicitly: a registered callback would also fire for napari's slicing.
    return tuple(
        dask.compute(*collections, callbacks=[(None, None, None, report_task, None)], **options)
    )


def build_dask_array(tasks: Sequence[Any], chunks: tuple[Any, ...], dtype: Any) -> Array:
    """Return a dask array whose chunks, in row-major order, are the results of delayed calls."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph

    name = f"binatex-{uuid4().hex}"
    indices = product(*(range(len(axis)) for axis in chunks))
    layer = {(name, *index): task.key for index, task in zip(indices, tasks, strict=True)}
    return da.Array(HighLevelGraph.from_collections(name, layer, tasks), name, chunks, dtype)


class BoxUpdate(NamedTuple):
    """New values for some pixels of a box, in each of several arrays."""

    box: Box
    mask: np.ndarray  # Has the shape of `box`.
    outputs: Sequence[np.ndarray]  # For each array, one value per true pixel of `mask`.

    def write_into(self, target: np.ndarray, frame: Box, output_index: int) -> None:
        """Write and unmask the values in `target`, which covers the box `frame` of the array."""
        intersection = intersect_boxes(self.box, frame)
        if intersection is None:
            return
        relative_box = to_relative_box(intersection, self.box)
        intersection_mask = np.zeros_like(self.mask)
        intersection_mask[relative_box] = True
        if isinstance(target, np.ma.MaskedArray):
            target.soften_mask()
        target[to_relative_box(intersection, frame)][self.mask[relative_box]] = self.outputs[
            output_index
        ][intersection_mask[self.mask]]


def apply_lazy_updates(
    array: Array, updates: Sequence[tuple[tuple[int, ...], Box, Any]], output_index: int
) -> Array:
    """Apply delayed `BoxUpdate`s, given as (leading index, box, task), to the affected chunks."""
    from dask.delayed import delayed

    edges = [np.cumsum([0, *axis]) for axis in array.chunks]
    updates_by_chunk = defaultdict(list)
    for index, box, task in updates:
        slices = [*(slice(position, position + 1) for position in index), *box]
        chunk_ranges = (
            range(
                axis_edges.searchsorted(axis_slice.start, "right") - 1,
                axis_edges.searchsorted(axis_slice.stop),
            )
            for axis_edges, axis_slice in zip(edges, slices, strict=True)
        )
        for chunk in product(*chunk_ranges):
            frame = [
                slice(*axis_edges[k : k + 2].tolist())
                for axis_edges, k in zip(edges, chunk, strict=True)
            ]
            index_in_chunk = tuple(
                axis_slice.start for axis_slice in to_relative_box(slices, frame)[: len(index)]
            )
            updates_by_chunk[chunk].append((index_in_chunk, tuple(frame[len(index) :]), task))
    blocks = array.to_delayed()
    for chunk, chunk_updates in updates_by_chunk.items():
        blocks[chunk] = delayed(_apply_chunk_updates)(blocks[chunk], chunk_updates, output_index)
    return (
        build_dask_array(list(blocks.flat), array.chunks, array.dtype)
        if updates_by_chunk
        else array
    )


def _apply_chunk_updates(
    block: np.ndarray,
    updates: list[tuple[tuple[int, ...], Box, BoxUpdate | None]],
    output_index: int,
) -> np.ndarray:
    block = block.copy()
    for index, frame, update in updates:
        if update is not None:
            update.write_into(block[index], frame, output_index)
    return block
