"""Texture features of labelled objects, at a cost proportional to each object's pixel count.

An object within one tile is completed there. For the others, the sparse counts of all tiles are
merged first.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import uint64

from ..core.image_stack import Array, ChannelAxis, ImageStack, compute_valid_mask
from ..core.jit import as_grey_dtype, inline, kernel
from ..core.label_index import LabelIndex, LabelRuns, check_labels, split_tile, sum_groups
from ..core.progress import track_progress
from ..core.tiling import Tile, reduce_tiles
from .haralick_features import CELL_BITS, FEATURE_SETS, compute_sparse_features
from .matrices import PairTable, add_pairs, merge_copies
from .measure_options import DEFAULT_RELATIONS, MeasureOptions
from .quantization import DEFAULT_LEVELS, ValueRange, choose_levels
from .relations import Relation, Spacing, StencilLayout, get_stencil_layout
from .stencil_means import EncodedBlock, FlatStencils, Spans, allocate_means, fill_means

if TYPE_CHECKING:
    import pandas as pd

# Partial matrices are merged after growing by this many cells, to bound their memory.
_MAX_UNMERGED_CELLS = 1 << 20


def measure(
    image: Any,
    labels: Any = None,
    *,
    relations: Relation | Sequence[Relation] = DEFAULT_RELATIONS,
    levels: int | None = None,
    bin_width: float | None = None,
    value_range: Any = None,
    features: str = "paper",
    pool_planes: bool = False,
    ndim: int = 2,
    spacing: Any = None,
    channel_axis: ChannelAxis = None,
    channel_names: Sequence[str] | None = None,
) -> "pd.DataFrame":  # noqa: UP037
    """Measure the texture of each labelled object, using only the pixels of that object.

    Parameters
    ----------
    image : (..., rows, columns) array
    labels : array of integers, optional
        0 is background. By default the whole image is label 1.
    relations : sequence of GLCM, MC or MR
        A GLCM's features are averaged over the directions that have pairs.
    levels : int
        The number of grey levels, by default 32. With many levels, asm and entropy depend on
        the size of small objects.
    bin_width : float, optional
        The width of each level, as an alternative to `levels`. By default no value is clipped: the
        levels run from the last multiple of the width at or below the minimum, to the maximum.
    value_range : (low, high), or one per channel, optional
        The values that the levels span. The default is `grey_range(image, labels)`.
    features : {"paper", "haralick"}
        The paper's six features, or Haralick's 13.
    pool_planes : bool
        Sum a label's counts over all planes, instead of a row per plane. No pair joins two
        planes: for that, pass `ndim=3`.
    ndim : {2, 3}
        3 takes the last three axes as a volume.
    spacing : sequence of float, optional
        A pixel's size along those axes. Radii are in units of the smallest; sizes and
        centroids are in the unit of `spacing`.
    channel_axis : int, optional
        The axis of channels. Each gets its own columns, ending in `_ch0`, `_ch1` and so on.
    channel_names : sequence of str, optional
        Replace `ch0`, `ch1` and so on.

    Returns
    -------
    pandas.DataFrame
        `plane` (an object's index in a stack of planes or volumes), `label`, and its valid
        `pixels`; features such as `mc_2_5_contrast`, which are NaN without pairs;
        `mean_intensity`; the label's `area` or `volume`, and `centroid_y` and so on; and last
        `range_low` and `range_high`: compare rows only where those are equal.
        `attrs` records `levels` and `value_range`.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> labels = np.kron([[1, 7]], np.ones((16, 16), int))
    >>> bt.measure(np.zeros((16, 32)), labels)[["label", "pixels", "mr_4_asm"]]
       label  pixels  mr_4_asm
    0      1     256       1.0
    1      7     256       1.0
    """
    import pandas as pd

    options = MeasureOptions.from_arguments(locals())
    relation_list = options.list_relations()
    feature_names = FEATURE_SETS[options.features]
    stack = ImageStack.from_array(image, channel_axis, ndim=ndim, spacing=spacing)
    suffixes = _make_channel_suffixes(stack, channel_names)
    label_array = check_labels(stack, labels)
    if labels is None and not pool_planes:
        index = LabelIndex.from_shape(stack.shape, stack.ndim)
    else:
        index = LabelIndex.from_labels(label_array, ndim=stack.ndim, pool_planes=pool_planes)
    region = None if labels is None else label_array
    levels, ranges = choose_levels(
        stack,
        region,
        levels,
        bin_width,
        value_range,
        default_levels=DEFAULT_LEVELS,
        stretch_dim=True,
    )

    columns = index.get_id_columns()
    for pixels, channel_range, suffix in zip(
        track_progress(stack.channels), ranges, suffixes, strict=True
    ):
        results = compute_object_features(
            pixels,
            label_array,
            index,
            relation_list,
            stack.spacing,
            levels,
            channel_range,
            len(feature_names),
        )
        columns["pixels"] = np.maximum(results.sizes, columns.get("pixels", 0))
        for relation, per_matrix in zip(relation_list, results.features, strict=True):
            for name, column in zip(feature_names, _average_matrices(per_matrix).T, strict=True):
                columns[f"{relation.name}_{name}{suffix}"] = column
        columns[f"mean_intensity{suffix}"] = results.means
    columns |= index.compute_geometry_columns(spacing)
    for suffix, (low, high) in zip(suffixes, ranges, strict=True):
        columns[f"range_low{suffix}"] = np.full(len(index), float(low))
        columns[f"range_high{suffix}"] = np.full(len(index), float(high))
    table = pd.DataFrame(columns)
    table.attrs.update(
        levels=levels, value_range=ranges[0] if stack.channel_axis is None else ranges
    )
    return table


def _make_channel_suffixes(stack: ImageStack, names: Sequence[str] | None) -> list[str]:
    """Return the column suffix of each channel."""
    channel_count = len(stack.channels)
    if names is None:
        return [""] if stack.channel_axis is None else [f"_ch{k}" for k in range(channel_count)]
    if isinstance(names, str) or len(names) != channel_count or len(set(names)) != channel_count:
        raise ValueError(f"channel_names must be {channel_count} different names, not {names!r}.")
    return [f"_{name}" for name in names]


def group_channel_columns(columns: Sequence[str], names: Sequence[str]) -> list[list[str]]:
    """Group `columns` by channel name. With a single channel, columns have no suffix."""
    features = "|".join(FEATURE_SETS["haralick"])
    stem = rf"((glcm|mc|mr)(_\d+)+_({features})|texture_pc\d+|mean_intensity|range_low|range_high)"
    suffixes = [re.escape(f"_{name}") for name in names] if len(names) > 1 else [""]
    return [[c for c in columns if re.fullmatch(stem + suffix, c)] for suffix in suffixes]


def _average_matrices(values: np.ndarray) -> np.ndarray:
    """Average (objects, matrices, features) over the matrices that have pairs."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 1) / np.isfinite(values).sum(1)


class ObjectFeatures(NamedTuple):
    sizes: np.ndarray  # Valid pixel count of each object.
    means: np.ndarray  # Mean value of those pixels.
    features: list[np.ndarray]  # Per relation, (objects, matrices, features).


class _SparseMatrices(NamedTuple):
    """The non-zero cells of several matrices, concatenated."""

    matrix_indices: np.ndarray  # Object row * matrices per object + matrix index.
    lengths: np.ndarray  # Cell count of each matrix.
    cells: np.ndarray
    counts: np.ndarray

    def compute_features(
        self, symmetric: bool, feature_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix indices, and the first `feature_count` features of each matrix."""
        starts = np.append(0, np.cumsum(self.lengths))
        return self.matrix_indices, compute_sparse_features(
            self.cells, self.counts, starts, symmetric, feature_count
        )


@dataclass
class _RelationAccumulator:
    """The results of a set of tiles for one relation."""

    levels: int
    completed: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    # Of objects that continue in other tiles.
    partial: list[_SparseMatrices] = field(default_factory=list)

    def merge(self, other: _RelationAccumulator) -> None:
        self.completed += other.completed
        self.partial += other.partial
        sizes = [len(part.cells) for part in self.partial]
        if sizes and sum(sizes[1:]) > sizes[0] + _MAX_UNMERGED_CELLS:
            self.partial = [self.sum_partial()]

    def sum_partial(self) -> _SparseMatrices:
        """Sum the partial counts of each matrix."""
        parts = _SparseMatrices(*map(np.concatenate, zip(*self.partial, strict=True)))
        order = np.argsort(parts.matrix_indices, kind="stable")
        matrix_indices, first_indices = np.unique(parts.matrix_indices[order], return_index=True)
        starts = np.append(0, np.cumsum(parts.lengths))
        groups = np.append(first_indices, len(order))
        return _SparseMatrices(
            matrix_indices,
            *_merge_cells(order, groups, starts, parts.cells, parts.counts, self.levels),
        )


@dataclass
class _TileResults:
    """The results of a set of tiles: (rows, sizes, sums) of intensities, and counts by relation."""

    intensity_sums: list[tuple[np.ndarray, ...]]
    accumulators: list[_RelationAccumulator]

    def merge(self, other: _TileResults) -> _TileResults:
        self.intensity_sums += other.intensity_sums
        for accumulator, other_accumulator in zip(
            self.accumulators, other.accumulators, strict=True
        ):
            accumulator.merge(other_accumulator)
        return self


def compute_object_features(
    pixels: Array,
    labels: Array,
    index: LabelIndex,
    relations: Sequence[Relation],
    spacing: Spacing,
    levels: int,
    value_range: ValueRange,
    feature_count: int,
) -> ObjectFeatures:
    """Compute the first `feature_count` features of every object in one channel."""
    layouts = [get_stencil_layout(relation, spacing) for relation in relations]

    def measure_tile(tile: Tile, block: np.ndarray, label_block: np.ndarray) -> _TileResults:
        results = _TileResults([], [_RelationAccumulator(levels) for _ in relations])
        for plane_index, planes, inner_slices in split_tile(tile, index.ndim, index.leading_shape):
            values = as_grey_dtype(block[planes])
            block_runs = LabelRuns.from_block(label_block[planes])
            runs = block_runs.clip_to_box(values.shape, inner_slices)
            if not len(runs.starts):
                continue
            rows = index.find_rows(plane_index, runs.labels)
            is_complete = runs.sizes == index.sizes[rows]
            valid_mask = compute_valid_mask(block[planes])
            sizes = np.zeros(len(rows), np.int64)
            sums = np.zeros(len(rows))
            flat_mask = np.empty(0, bool) if valid_mask is None else valid_mask.ravel()
            _sum_values(values.ravel(), flat_mask, *runs[1:4], sizes, sums)
            results.intensity_sums.append((rows, sizes, sums))
            if not relations:
                continue
            encoded = EncodedBlock(block[planes], None, levels, value_range, halo)
            objects = encoded.convert_runs(block_runs)
            centres = encoded.convert_runs(runs, join_runs=True)
            for accumulator, relation, layout in zip(
                results.accumulators, relations, layouts, strict=True
            ):
                for is_selected in (is_complete, ~is_complete & (sizes > 0)):
                    if not is_selected.any():
                        continue
                    matrices = _count_sparse_matrices(
                        encoded, objects, centres, rows, is_selected, layout, relation.symmetric
                    )
                    if is_selected is is_complete:
                        accumulator.completed.append(
                            matrices.compute_features(relation.symmetric, feature_count)
                        )
                    else:
                        accumulator.partial.append(_SparseMatrices(*map(np.copy, matrices)))
        return results

    halo = tuple(np.max([(0, 0, 0), *(layout.halo for layout in layouts)], 0).tolist())
    results = reduce_tiles(measure_tile, _TileResults.merge, pixels, labels, halo=halo)
    sizes = np.zeros(len(index), np.int64)
    sums = np.zeros(len(index))
    for rows, part_sizes, part_sums in results.intensity_sums:
        sizes[rows] += part_sizes
        sums[rows] += part_sums
    features = []
    for accumulator, relation, layout in zip(results.accumulators, relations, layouts, strict=True):
        if accumulator.partial:
            accumulator.completed.append(
                accumulator.sum_partial().compute_features(relation.symmetric, feature_count)
            )
        table = np.full((len(index) * layout.matrix_count, feature_count), np.nan)
        for matrix_indices, values in accumulator.completed:
            table[matrix_indices] = values
        features.append(table.reshape(len(index), layout.matrix_count, feature_count))
    return ObjectFeatures(sizes, sums / np.where(sizes, sizes, np.nan), features)


def compute_mean_intensities(pixels: Array, labels: Array, index: LabelIndex) -> np.ndarray:
    """Return the mean of each object's valid pixels in one channel."""
    return compute_object_features(
        pixels, labels, index, [], (1.0,) * index.ndim, 2, (0, 0), 0
    ).means


def _count_sparse_matrices(
    encoded: EncodedBlock,
    objects: Spans,
    centres: Spans,
    rows: np.ndarray,
    is_selected: np.ndarray,
    layout: StencilLayout,
    symmetric: bool,
) -> _SparseMatrices:
    """Count the matrices of the selected objects; `rows` are the objects' rows in the index."""
    selected_indices = np.flatnonzero(is_selected)
    centre_counts = sum_groups(centres.lengths, centres.group_offsets)[selected_indices]
    max_cell_count = layout.matrix_count * encoded.levels**2
    capacity = np.minimum(centre_counts * len(layout.pairs), max_cell_count).sum() + 1
    cells = np.empty(capacity, np.int32)
    counts = np.empty(capacity)
    starts = np.zeros(len(selected_indices) * layout.matrix_count + 1, np.int64)
    matrix_pairs = layout.pairs.reshape(layout.matrix_count, -1, 3)
    _count_cells(
        encoded.words,
        objects,
        centres,
        selected_indices,
        encoded.flatten_layout(layout),
        matrix_pairs,
        symmetric,
        (np.zeros(len(encoded.words), np.uint16), allocate_means(layout, centre_counts.max())),
        PairTable.allocate(encoded.levels, 1, matrix_pairs.shape[1]),
        (starts, cells, counts),
    )
    matrix_indices = (
        rows[selected_indices, None] * layout.matrix_count + np.arange(layout.matrix_count)
    ).ravel()
    return _SparseMatrices(
        matrix_indices, np.diff(starts), cells[: starts[-1]], counts[: starts[-1]]
    )


@kernel
def _sum_values(
    values: np.ndarray,
    valid_mask: np.ndarray,
    label_offsets: np.ndarray,
    run_starts: np.ndarray,
    run_lengths: np.ndarray,
    sizes: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Count and sum each object's valid pixels in flat `values`; all, if `valid_mask` is empty."""
    for object_index in range(len(sizes)):
        pixel_count = 0
        total = 0.0
        for run in range(label_offsets[object_index], label_offsets[object_index + 1]):
            for k in range(uint64(run_starts[run]), uint64(run_starts[run] + run_lengths[run])):
                if len(valid_mask) == 0 or valid_mask[k]:
                    pixel_count += 1
                    total += values[k]
        sizes[object_index] = pixel_count
        sums[object_index] = total


@inline
def _get_table_index(cell: int, stride: int) -> uint64:
    """Return the index of an encoded `cell` in a flat table of width `stride`."""
    return uint64((cell >> CELL_BITS) * stride + (cell & (1 << CELL_BITS) - 1))


@kernel
def _merge_cells(
    order: np.ndarray,
    groups: np.ndarray,
    starts: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
    levels: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum the sparse matrices `order[groups[k]:groups[k + 1]]` into one, for each k.

    Matrix n has cells `starts[n]:starts[n + 1]`. Return the merged lengths, cells and counts.
    """
    table = np.zeros(levels * levels)
    lengths = np.empty(len(groups) - 1, np.int64)
    merged_cells = np.empty(len(cells) + 1, np.int32)
    merged_counts = np.empty(len(cells))
    cell_count = 0
    for group in range(len(lengths)):
        begin = cell_count
        for part in order[groups[group] : groups[group + 1]]:
            for k in range(starts[part], starts[part + 1]):
                flat_index = _get_table_index(cells[k], levels)
                merged_cells[cell_count] = cells[k]
                cell_count += table[flat_index] == 0
                table[flat_index] += counts[k]
        for k in range(begin, cell_count):
            flat_index = _get_table_index(merged_cells[k], levels)
            merged_counts[k] = table[flat_index]
            table[flat_index] = 0
        lengths[group] = cell_count - begin
    return lengths, merged_cells[:cell_count], merged_counts[:cell_count]


@kernel
def _count_cells(
    words: np.ndarray,
    objects: Spans,
    centres: Spans,
    selected_indices: np.ndarray,
    stencils: FlatStencils,
    matrix_pairs: np.ndarray,
    symmetric: bool,
    scratch: tuple[np.ndarray, np.ndarray],
    table: PairTable,
    outputs: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """List the non-zero cells of each matrix of each selected object.

    Each object is copied from `words` into the zeroed first array of `scratch`, where its stencils
    find no other object. The second array receives its means. `outputs` receives the start of each
    matrix, the cells and their counts.
    """
    object_words, means = scratch
    starts, cells, counts = outputs
    counters, levels = table.counters, table.levels
    cell_count = matrix_index = 0
    for index in selected_indices:
        _copy_object(words, objects, index, np.uint16(1), object_words)
        spans = slice(centres.group_offsets[index], centres.group_offsets[index + 1])
        centre_count = fill_means(
            object_words, centres.starts[spans], centres.lengths[spans], stencils, means
        )
        _copy_object(words, objects, index, np.uint16(0), object_words)
        for m in range(len(matrix_pairs)):
            pairs = matrix_pairs[m]
            # Above this size, scanning the table is cheaper than recording each new cell.
            if centre_count * len(pairs) > len(counters) // 2:
                add_pairs(means, centre_count, pairs, table)
                merge_copies(counters, table.copy_size)
                cell_count = _list_cells(counters, levels, symmetric, cells, cell_count)
            else:
                for k in range(len(pairs)):
                    row_mean, column_mean = uint64(pairs[k, 1]), uint64(pairs[k, 2])
                    for n in range(uint64(centre_count)):
                        row: Any = np.int64(means[row_mean, n])
                        column: Any = np.int64(means[column_mean, n])
                        if max(row, column) < levels:
                            if symmetric:
                                row, column = min(row, column), max(row, column)
                            cells[uint64(cell_count)] = row << CELL_BITS | column
                            cell_count += counters[uint64(row * (levels + 1) + column)] == 0
                            counters[uint64(row * (levels + 1) + column)] += 1
            for k in range(uint64(starts[matrix_index]), uint64(cell_count)):
                cell = _get_table_index(cells[k], levels + 1)
                counts[k] = counters[cell]
                counters[cell] = 0
            matrix_index += 1
            starts[matrix_index] = cell_count


@kernel
def _copy_object(
    words: np.ndarray, objects: Spans, index: int, factor: np.uint16, out: np.ndarray
) -> None:
    """Copy the words of one object, times `factor`."""
    for span in range(objects.group_offsets[index], objects.group_offsets[index + 1]):
        start = objects.starts[span]
        for k in range(uint64(start), uint64(start + objects.lengths[span])):
            out[k] = words[k] * factor


@inline
def _list_cells(
    table: np.ndarray, levels: int, symmetric: bool, cells: np.ndarray, cell_count: int
) -> int:
    """Append the non-zero cells, after folding a symmetric table into its upper triangle."""
    for i in range(levels):
        for j in range(i * symmetric, levels):
            cell_index, transposed_index = (
                uint64(i * (levels + 1) + j),
                uint64(j * (levels + 1) + i),
            )
            if symmetric and i != j:
                table[cell_index] += table[transposed_index]
                table[transposed_index] = 0
            cells[uint64(cell_count)] = i << CELL_BITS | j
            cell_count += table[cell_index] != 0
    return cell_count
