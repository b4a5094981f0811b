"""The paper's six features in a sliding window.

All running sums are integers, so values are independent of the order of updates, and tiled results
equal untiled ones exactly.
"""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy import int32, uint64

from ..core.boxes import expand_box, get_box_shape, to_relative_box
from ..core.image_stack import Array, ChannelAxis, ImageStack
from ..core.jit import inline, kernel
from ..core.label_index import split_tile
from ..core.progress import track_progress
from ..core.tiling import Tile, map_tiles
from ..core.validation import check_integer
from .haralick_features import (
    HOMOGENEITY_WEIGHTS,
    PAPER_FEATURES,
    compute_n_log_n,
    compute_paper_features,
)
from .measure_options import MAX_WINDOWS, FeatureMapOptions
from .quantization import DEFAULT_LEVELS, ValueRange, choose_levels
from .relations import Relation, Spacing, as_relation, get_stencil_layout
from .stencil_means import EncodedBlock

# Scale factors of the fixed-point sums.
_LOG_SCALE = 2.0**36
_HOMOGENEITY_SCALE = 2.0**42
_FIXED_POINT_WEIGHTS = np.rint(HOMOGENEITY_WEIGHTS * _HOMOGENEITY_SCALE).astype(np.int64)
# Cell types in a matrix.
_OFF_DIAGONAL, _DIAGONAL, _DROPPED = range(3)
# Indices of the sums over the pairs (i, j) in each column of a window.
_PAIRS, _HOMOGENEITY, _I, _J, _II, _JJ, _IJ = range(7)
# Cell updates between two progress reports and cancellation checks.
_UPDATES_PER_STEP = 1 << 27


def feature_maps(
    image: Any,
    relation: Relation,
    *,
    window: int = 15,
    levels: int | None = None,
    bin_width: float | None = None,
    value_range: Any = None,
    ndim: int = 2,
    spacing: Any = None,
    channel_axis: ChannelAxis = None,
) -> dict[str, Array]:
    """Compute the paper's six features in a window around every pixel.

    A GLCM window holds the pairs that lie entirely inside it. For MC and MR, means are computed
    on the whole image and the window collects its centres. Windows are clipped at the border.

    Parameters
    ----------
    image : (..., rows, columns) array
    relation : GLCM, MC or MR
    window : int
        The window's edge length: odd, from 3 to 255, or to 41 in a volume.
    levels : int
        The number of grey levels, by default 32.
    bin_width : float, optional
        The width of each level, as an alternative to `levels`. By default no value is clipped: the
        levels run from the last multiple of the width at or below the minimum, to the maximum.
    value_range : (low, high), or one per channel, optional
        The values that the levels span. The default is `grey_range(image)`.
    ndim : {2, 3}
        3 takes the last three axes as a volume.
    spacing : sequence of float, optional
        A pixel's size along those axes. Radii and the window are in units of the smallest.
    channel_axis : int, optional
        The axis of channels.

    Returns
    -------
    dict of float32 arrays of the image's shape
        They are lazy dask arrays if the image is a dask or zarr array.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> stripes = np.tile([False, True], (8, 4))
    >>> float(bt.feature_maps(stripes, bt.GLCM(angles=[0]), levels=2)["contrast"].min())
    1.0
    """
    options = FeatureMapOptions.from_arguments(locals())
    relation = as_relation(relation)
    stack = ImageStack.from_array(image, channel_axis, ndim=ndim, spacing=spacing)
    window = check_integer("window", options.window, 3, MAX_WINDOWS[stack.ndim])
    # The window contains the pixels whose centres lie within it.
    window_radii = (0, *(int(window / 2 / pixel_size) for pixel_size in stack.spacing))[-3:]
    extents = _compute_extents(relation, stack.spacing, window_radii)
    if not (extents.sum(2) >= 0).all(1).any():
        raise ValueError(f"No pair of {relation} fits in a window of {window}. Widen the window.")
    levels, ranges = choose_levels(
        stack, None, levels, bin_width, value_range, default_levels=DEFAULT_LEVELS, stretch_dim=True
    )
    maps = [
        _compute_channel_maps(pixels, relation, stack.spacing, window_radii, levels, channel_range)
        for pixels, channel_range in zip(track_progress(stack.channels), ranges, strict=True)
    ]
    return {
        name: stack.stack_channels(channels)
        for name, *channels in zip(PAPER_FEATURES, *maps, strict=True)
    }


def _compute_extents(
    relation: Relation, spacing: Spacing, window_radii: tuple[int, ...]
) -> np.ndarray:
    """Return (matrices, 3, 2): how far centres extend before and after the window's, per axis."""
    layout = get_stencil_layout(relation, spacing)
    extents = np.tile(np.array(window_radii)[:, None], (layout.matrix_count, 1, 2))
    if relation.is_clipped_by_window:
        offsets = layout.offsets[layout.pairs[:, 2]]
        extents -= np.maximum(np.stack([-offsets, offsets], 2), 0)
    return extents


def _compute_channel_maps(
    pixels: Array,
    relation: Relation,
    spacing: Spacing,
    window_radii: tuple[int, ...],
    levels: int,
    value_range: ValueRange,
) -> list[Array]:
    layout = get_stencil_layout(relation, spacing)
    extents = _compute_extents(relation, spacing, window_radii)
    window_shape = [2 * radius + 1 for radius in window_radii]
    max_pairs = prod(window_shape) * len(layout.pairs) // layout.matrix_count
    updates_per_pixel = 2 * window_shape[0] * window_shape[1] * len(layout.pairs)

    def compute_tile(tile: Tile, block: np.ndarray) -> np.ndarray:
        maps = np.empty((len(PAPER_FEATURES), *get_box_shape(tile.inner_slices)), np.float32)
        tables = _make_increment_tables(max_pairs, relation.symmetric)
        height, width = maps.shape[2:]
        band_height = max(_UPDATES_PER_STEP // (updates_per_pixel * width), 1)
        for _, planes, inner_slices in split_tile(tile, len(spacing), ()):
            encoded = EncodedBlock(block[planes], None, levels, value_range, layout.halo)
            padded_slices = expand_box(inner_slices, window_radii, encoded.shape)
            means = encoded.compute_means(layout, padded_slices)
            plane_slice, rows, columns = to_relative_box(inner_slices, padded_slices)
            flat_means = means.reshape(-1, *means.shape[2:])
            for output_plane, plane in enumerate(
                range(plane_slice.start, plane_slice.stop), planes.start or 0
            ):
                pairs, pair_counts = _list_window_pairs(
                    layout.pairs, extents, plane, means.shape[1]
                )
                cells = _index_cells_by_column(
                    flat_means, pairs, pair_counts, levels, relation.symmetric
                )
                kernel_args = (
                    flat_means,
                    cells,
                    pairs,
                    pair_counts,
                    extents,
                    levels,
                    relation.symmetric,
                )
                for first_row in track_progress(range(0, height, band_height)):
                    band = (
                        output_plane,
                        first_row,
                        min(first_row + band_height, height),
                        rows.start,
                        columns.start,
                    )
                    _slide_window(*kernel_args, *tables, band, maps)
        return maps

    halo = tuple(np.add(window_radii, layout.halo).tolist())
    return map_tiles(
        compute_tile, pixels, halo=halo, dtype=np.float32, output_count=len(PAPER_FEATURES)
    )


@kernel
def _list_window_pairs(
    pairs: np.ndarray, extents: np.ndarray, plane: int, plane_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Flatten the window around `plane` to 2-D: each of its planes adds pairs to every centre.

    Return (matrices, pairs, 2) indices into means of shape (means × planes, rows, columns), and the
    number of pairs of each matrix.
    """
    max_depth = extents[:, 0].sum(1).max() + 1
    flat_pairs = np.zeros((len(extents), max_depth * len(pairs) // len(extents), 2), np.int64)
    pair_counts = np.zeros(len(extents), np.int64)
    for k in range(len(pairs)):
        m = pairs[k, 0]
        if extents[m, 2, 0] + extents[m, 2, 1] < 0:  # The window is too narrow for its pairs.
            continue
        for z in range(
            max(plane - extents[m, 0, 0], 0), min(plane + extents[m, 0, 1] + 1, plane_count)
        ):
            flat_pairs[m, pair_counts[m], 0] = pairs[k, 1] * plane_count + z
            flat_pairs[m, pair_counts[m], 1] = pairs[k, 2] * plane_count + z
            pair_counts[m] += 1
    return flat_pairs, pair_counts


@lru_cache(maxsize=4)
def _make_increment_tables(max_pairs: int, symmetric: bool) -> tuple[np.ndarray, np.ndarray]:
    """Tabulate n log n, and the increments of Σ n² and Σ n log n when a cell gains a pair.

    The increments have `max_pairs + 1` rows for each cell type. In a symmetric matrix, a pair adds
    1 to two cells, or 2 to one diagonal cell.
    """
    counts = np.arange(2 * max_pairs + 3)
    log_table = np.rint(compute_n_log_n(counts) * _LOG_SCALE).astype(np.int64)
    sums = np.stack([counts * counts, log_table], 1)
    off_diagonal = np.diff(sums[: max_pairs + 2], axis=0) * (1 + symmetric)
    diagonal = np.diff(sums[::2], axis=0) if symmetric else off_diagonal
    return log_table, np.concatenate([off_diagonal, diagonal, 0 * off_diagonal]).ravel()


@kernel
def _index_cells_by_column(
    means: np.ndarray, pairs: np.ndarray, pair_counts: np.ndarray, levels: int, symmetric: bool
) -> np.ndarray:
    """Return (matrices, columns, rows × pairs) cell indices; a window column is contiguous."""
    height, width = means.shape[1:]
    cells = np.empty((len(pairs), width, height * pairs.shape[1]), np.uint32)
    for m in range(len(pairs)):
        pair_count = pair_counts[m]
        for top in range(0, height, 16):  # Bands of rows fit in the CPU cache.
            for k in range(pair_count):
                row_levels = means[pairs[m, k, 0]]
                column_levels = means[pairs[m, k, 1]]
                for x in range(width):
                    for y in range(uint64(top), uint64(min(top + 16, height))):
                        i, j = row_levels[y, x], column_levels[y, x]
                        if symmetric:
                            i, j = min(i, j), max(i, j)
                        cell = i * levels + j if max(i, j) < levels else levels * levels
                        cells[m, x, y * uint64(pair_count) + uint64(k)] = cell
    return cells


@inline
def _add_row(
    means: np.ndarray, pairs: np.ndarray, y: int, sign: int32, levels: int, sums: np.ndarray
) -> None:
    """Add one row's pairs, multiplied by `sign`, to the (7, columns) `sums`."""
    for k in range(len(pairs)):
        row_levels = means[pairs[k, 0], y]
        column_levels = means[pairs[k, 1], y]
        for x in range(len(row_levels)):
            level_difference = abs(np.int64(row_levels[x]) - np.int64(column_levels[x]))
            if max(row_levels[x], column_levels[x]) < levels:
                sums[_HOMOGENEITY, x] += sign * _FIXED_POINT_WEIGHTS[uint64(level_difference)]
        # Without a look-up or a branch, and in 32 bits, this loop is vectorised.
        for x in range(len(row_levels)):
            is_valid = int32(max(row_levels[x], column_levels[x]) < levels)
            i = np.multiply(is_valid, int32(row_levels[x]))
            j = np.multiply(is_valid, int32(column_levels[x]))
            signed_i = np.multiply(sign, i)
            signed_j = np.multiply(sign, j)
            sums[_PAIRS, x] += np.multiply(sign, is_valid)
            sums[_I, x] += signed_i
            sums[_J, x] += signed_j
            sums[_II, x] += np.multiply(signed_i, i)
            sums[_JJ, x] += np.multiply(signed_j, j)
            sums[_IJ, x] += np.multiply(signed_i, j)


@kernel
def _slide_window(
    means: np.ndarray,
    cells: np.ndarray,
    pairs: np.ndarray,
    pair_counts: np.ndarray,
    extents: np.ndarray,
    levels: int,
    symmetric: bool,
    log_table: np.ndarray,
    increments: np.ndarray,
    band: tuple[int, ...],
    maps: np.ndarray,
) -> None:
    """Fill a band of rows in one plane of the (6, planes, rows, columns) `maps`.

    `band` is (plane, first row, stop row, top, left), where (top, left) is the origin of `maps` in
    `means`. The window slides along each row, adding one column and removing one.
    """
    plane, first_row, stop_row, top, left = band
    height, width = means.shape[1:]
    feature_count = len(PAPER_FEATURES)
    multiplicity = 1 + symmetric
    # A cell's state is the index of its next increment, so each update is one lookup.
    increments_per_type = len(increments) // 3
    states = np.full(levels * levels + 1, _OFF_DIAGONAL * increments_per_type, np.uint32)
    for level in range(levels):
        states[level * levels + level] = _DIAGONAL * increments_per_type
    states[-1] = _DROPPED * increments_per_type
    # An extra zero column represents all columns beyond the border.
    column_sums = np.zeros((len(pairs), _IJ + 1, width + 1), np.int64)
    summed_rows = np.zeros((len(pairs), 2), np.int64)
    # Each pixel's features summed over the matrices, followed by the count of non-empty matrices.
    row_values = np.zeros((maps.shape[3], feature_count + 1))
    for row in range(first_row, stop_row):
        for m in range(len(pairs)):
            y0 = min(max(top + row - extents[m, 1, 0], 0), height)
            y1 = max(min(top + row + extents[m, 1, 1] + 1, height), y0)
            sums = column_sums[m]
            for y in range(summed_rows[m, 0], min(summed_rows[m, 1], y0)):
                _add_row(means, pairs[m, : pair_counts[m]], y, int32(-1), levels, sums)
            for y in range(max(summed_rows[m, 1], y0), y1):
                _add_row(means, pairs[m, : pair_counts[m]], y, int32(1), levels, sums)
            summed_rows[m, 0], summed_rows[m, 1] = y0, y1

            matrix_cells = cells[m]
            column = range(uint64(y0 * pair_counts[m]), uint64(y1 * pair_counts[m]))
            squared_count_sum = log_sum = pair_count = homogeneity_sum = i = j = ii = jj = ij = 0
            trailing_offset = extents[m, 2, 0] + 1
            leading_offset = extents[m, 2, 1]
            # The window starts empty before the row, and ends empty after it.
            for x in range(-leading_offset, width + trailing_offset):
                removed_column = uint64(
                    x - trailing_offset if 0 <= x - trailing_offset < width else width
                )
                added_column = uint64(min(x + leading_offset, width))
                if removed_column < uint64(width):
                    for k in column:
                        state = uint64(states[matrix_cells[removed_column, k]]) - uint64(2)
                        states[matrix_cells[removed_column, k]] = state
                        squared_count_sum -= increments[state]
                        log_sum -= increments[state + uint64(1)]
                if added_column < uint64(width):
                    for k in column:
                        state = uint64(states[matrix_cells[added_column, k]])
                        states[matrix_cells[added_column, k]] = state + uint64(2)
                        squared_count_sum += increments[state]
                        log_sum += increments[state + uint64(1)]
                pair_count += sums[_PAIRS, added_column] - sums[_PAIRS, removed_column]
                homogeneity_sum += (
                    sums[_HOMOGENEITY, added_column] - sums[_HOMOGENEITY, removed_column]
                )
                i += sums[_I, added_column] - sums[_I, removed_column]
                j += sums[_J, added_column] - sums[_J, removed_column]
                ii += sums[_II, added_column] - sums[_II, removed_column]
                jj += sums[_JJ, added_column] - sums[_JJ, removed_column]
                ij += sums[_IJ, added_column] - sums[_IJ, removed_column]
                if pair_count == 0 or not 0 <= x - left < len(row_values):
                    continue
                if symmetric:
                    level_sum, squared_level_sum = 1.0 * (i + j), 1.0 * (ii + jj)
                    moments = (level_sum, level_sum, squared_level_sum, squared_level_sum, 2.0 * ij)
                else:
                    moments = (1.0 * i, 1.0 * j, 1.0 * ii, 1.0 * jj, 1.0 * ij)
                total = pair_count * multiplicity
                entropy = (log_table[uint64(total)] - log_sum) / _LOG_SCALE
                values = compute_paper_features(
                    1.0 * total,
                    squared_count_sum,
                    entropy,
                    homogeneity_sum / _HOMOGENEITY_SCALE * multiplicity,
                    moments,
                )
                for feature in range(feature_count):
                    row_values[uint64(x - left), feature] += values[feature]
                row_values[uint64(x - left), feature_count] += 1
        for x in range(len(row_values)):
            inverse_count = 1 / row_values[x, feature_count]
            for feature in range(feature_count):
                maps[feature, plane, row, x] = row_values[x, feature] * inverse_count
            for feature in range(feature_count + 1):
                row_values[x, feature] = 0
