"""Morphometry of each phase: volume fraction, surface area, connectivity and chord lengths.

Connected components are labelled per tile, and then merged across the tile borders.
"""

from itertools import combinations
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy import uint64
from scipy import ndimage

from ..core.boxes import find_bounding_box
from ..core.image_stack import Array, ChannelAxis, ImageStack, compute_valid_mask
from ..core.jit import kernel
from ..core.progress import progress_range, track_progress
from ..core.tiling import Tile, reduce_tiles
from .confidence_intervals import estimate_intervals
from .interfaces import DIRECTIONS, estimate_surface_area
from .microstructure_options import DescribeOptions
from .phase_volume import compute_phase_indices, find_phase_values, to_voxel_size

# Larger than any index: the initial value of a bounding box's minimum.
_MAX_INDEX = 1 << 62
# Column indices of the per-phase counts.
_VOXEL_COLUMN = 0
_EULER_COLUMN = 1
_CHORD_COLUMN = 2  # One for each of three axes.
_COLUMN_COUNT = _CHORD_COLUMN + 3


class _ConnectedComponents(NamedTuple):
    """A table with one row per connected component."""

    phase: np.ndarray  # One-based phase index.
    size: np.ndarray  # In voxels.
    min_corner: np.ndarray  # (components, 3): inclusive bounding box corners.
    max_corner: np.ndarray


class _TileComponents(NamedTuple):
    """The connected components of one tile, and their labels on the tile's faces."""

    components: _ConnectedComponents
    # The first and last face along each axis. A label is the component's row + 1, or 0 for none.
    faces: list[tuple[np.ndarray, np.ndarray]]


def describe(
    image: Any,
    region: Any = None,
    *,
    ndim: int | None = None,
    spacing: Any = None,
    channel_axis: ChannelAxis = None,
    errors: bool = False,
    precision: float = 0.05,
) -> pd.DataFrame:
    """Measure each phase of a segmented plane or volume.

    Parameters
    ----------
    image : array of up to 64 values
    region : array, optional
        Only pixels that are non-zero here are measured.
    ndim : {2, 3}, optional
        By default, three or more axes make a volume. Any axes before the plane or the volume
        are pooled: counts are summed, each image has its own largest component, and a phase
        spans if it does in any image.
    spacing : sequence of numbers, optional
        A pixel's size along each of the `ndim` axes. Lengths are in its unit.
    channel_axis : int, optional
        The axis of channels. The index is then (channel, phase).
    errors : bool
        Also estimate how far `share` may be from that of the material that the image samples.
    precision : float
        The half-width of the interval that `required_length` is for, relative to `share`.

    Returns
    -------
    DataFrame, indexed by the phases' values
        `share` is the volume fraction. `surface` is the phase's surface per unit volume of the
        sample, or in a plane its perimeter per unit area; the sample's border is excluded.
        `pieces` counts the face-connected components, and `euler` is their Euler number:
        components - loops + cavities. `largest_piece` is the largest component's fraction of the
        phase. For each spatial axis, `spans_0`... are true if one component percolates from end
        to end of the sample, and `chord_0`... are the phase's mean chord lengths, including the
        chords that the border truncates.

        With `errors`, `share_low` and `share_high` bound a 95% confidence interval, and
        `required_length` is the edge of a square or cubic image that would reach `precision`.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> table = bt.describe([[0, 1, 1, 0, 0], [0, 1, 1, 0, 0]], spacing=(0.5, 0.5))
    >>> table[["share", "pieces", "spans_0", "chord_1"]].to_dict("index")[1]
    {'share': 0.4, 'pieces': 1, 'spans_0': True, 'chord_1': 1.0}
    """
    options = DescribeOptions.from_arguments(locals())
    stack = ImageStack.from_array(image, channel_axis, ndim=ndim, spacing=spacing)
    region_mask = stack.check_mask(region, "region")
    tables = []
    for pixels in track_progress(stack.channels):
        with progress_range(0, 0.7 if errors else 1):
            counts = _count_phases(pixels, region_mask, stack.ndim, spacing, label=True)
        table = _build_table(counts)
        if errors:
            with progress_range(0.7, 0.3):
                voxel_size = counts.voxel_size[-stack.ndim :]
                intervals = estimate_intervals(
                    pixels, region_mask, counts.values, voxel_size, options.precision
                )
            table = table.assign(**intervals)
        tables.append(table)
    if stack.channel_axis is None:
        return tables[0]
    return pd.concat(dict(enumerate(tables)), names=["channel"])


def compute_interface_areas(
    image: Any, *, spacing: Any = None, region: Any = None, ndim: int | None = None
) -> pd.DataFrame:
    """Measure the specific area of the interface between each pair of phases.

    Parameters
    ----------
    image, spacing, region, ndim
        As for `describe`, whose estimator of `surface` this shares.

    Returns
    -------
    DataFrame, with the phases' values as index and as columns
        The area per unit volume of the sample, or in a plane the length per unit area.
        It is symmetric, with zeros on the diagonal.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.compute_interface_areas([[1, 1, 2, 3, 3]] * 4).round(2).to_numpy().tolist()
    [[0.0, 0.2, 0.0], [0.2, 0.0, 0.2], [0.0, 0.2, 0.0]]
    """
    stack = ImageStack.from_array(image, "none", ndim=ndim, spacing=spacing)
    region = stack.check_mask(region, "region")
    counts = _count_phases(stack.pixels, region, stack.ndim, spacing, label=False)
    areas = np.zeros(counts.half_crossings.shape[:2])
    for pair in combinations(range(len(areas)), 2):
        areas[pair] = counts.estimate_specific_area(counts.half_crossings[pair])
    return pd.DataFrame(areas + areas.T, pd.Index(counts.values, name="phase"), counts.values)


class _PhaseCounts(NamedTuple):
    """What one pass over a channel counts."""

    values: np.ndarray
    totals: np.ndarray  # (phases, `_COLUMN_COUNT`)
    # (phases, phases, directions): twice the steps from a voxel of one phase to one of the other.
    half_crossings: np.ndarray
    tiles: list[tuple[Tile, _TileComponents]]
    has_extent: np.ndarray  # Per axis: whether the sample is more than one voxel long.
    ndim: int
    voxel_size: np.ndarray  # Three entries; the first is 1 for a 2-D image.

    def estimate_specific_area(self, half_crossings: np.ndarray) -> float:
        """Return the area of a surface per unit volume of the sample."""
        area = estimate_surface_area(half_crossings / 2, self.voxel_size, self.has_extent)
        return area / (self.totals[:, _VOXEL_COLUMN].sum() * self.voxel_size.prod())


def _count_phases(
    pixels: Array, region: Array, ndim: int, spacing: Any, *, label: bool
) -> _PhaseCounts:
    """Count in one pass. With `label`, the tiles' connected components are found too."""
    with progress_range(0, 0.1):
        values = find_phase_values(pixels, region)

    def process_tile(tile: Tile, block: np.ndarray, region_block: Any) -> Any:
        valid_mask = compute_valid_mask(block, region_block)
        phases = _pad_halo(tile, compute_phase_indices(np.asarray(block), valid_mask, values))
        totals = np.zeros((len(values) + 1, _COLUMN_COUNT), np.int64)
        crossings = np.zeros((len(totals), len(totals), len(DIRECTIONS)), np.int64)
        work = np.empty(phases.shape[2] - 2, np.uint8)
        _accumulate_counts(phases, ndim == 3, DIRECTIONS, totals, crossings, work)
        present_phases = np.flatnonzero(totals[:, _VOXEL_COLUMN])
        phases = phases[1:-1, 1:-1, 1:-1]
        corners = []  # The first and last of the sample's bounding box.
        if len(present_phases):
            origin = [axis_slice.start for axis_slice in tile.slices[-3:]]
            corners = list(
                np.transpose([(s.start, s.stop - 1) for s in find_bounding_box(phases)]) + origin
            )
        tiles = [(tile, _label_tile(tile, phases, present_phases, ndim))] if label else []
        return totals[1:], crossings[1:, 1:], corners, tiles

    def combine(first: Any, second: Any) -> Any:
        return tuple(map(iadd, first, second))

    with progress_range(0.1, 0.9):
        halo = (1, 1, 1) if ndim == 3 else 1
        totals, crossings, corners, tiles = reduce_tiles(
            process_tile, combine, pixels, region, halo=halo
        )
    has_extent = np.ptp(corners, axis=0) > 0
    has_extent[0] &= ndim == 3
    voxel_size = to_voxel_size(spacing, ndim)
    return _PhaseCounts(values, totals, crossings, tiles, has_extent, ndim, voxel_size)


def _pad_halo(tile: Tile, phase_indices: np.ndarray) -> np.ndarray:
    """Complete a halo of one voxel with zeros, where the tile is at the image's border."""
    missing_halo = [
        (1 - axis_slice.start, 1 - (length - axis_slice.stop))
        for axis_slice, length in zip(tile.inner_slices, phase_indices.shape, strict=True)
    ]
    return np.ascontiguousarray(np.pad(phase_indices, missing_halo))


def _build_table(phase_counts: _PhaseCounts) -> pd.DataFrame:
    """Return the table of `describe`, without intervals."""
    values, counts, half_crossings, tiles, _, ndim, voxel_size = phase_counts
    components, image_indices = _merge_components(tiles, ndim)
    voxel_counts = counts[:, _VOXEL_COLUMN]
    axes = range(3 - ndim, 3)
    start = components.min_corner.min(axis=0)
    end = components.max_corner.max(axis=0)
    largest = (
        pd.Series(components.size)
        .groupby([components.phase, image_indices])
        .max()
        .groupby(level=0)
        .sum()
    )
    spans = (
        pd.DataFrame((components.min_corner == start) & (components.max_corner == end))
        .groupby(components.phase)
        .any()
    )
    columns = {
        "share": voxel_counts / voxel_counts.sum(),
        "surface": list(map(phase_counts.estimate_specific_area, half_crossings.sum(axis=1))),
        "euler": counts[:, _EULER_COLUMN],
        "pieces": np.bincount(components.phase)[1:],
        "largest_piece": largest.to_numpy() / voxel_counts,
    }
    for axis_index, axis in enumerate(axes):
        columns[f"spans_{axis_index}"] = spans[axis].to_numpy()
    for axis_index, axis in enumerate(axes):
        columns[f"chord_{axis_index}"] = (
            voxel_size[axis] * voxel_counts / counts[:, _CHORD_COLUMN + axis]
        )
    return pd.DataFrame(columns, pd.Index(values, name="phase"))


@kernel
def _accumulate_counts(
    phases: np.ndarray,
    is_volume: bool,
    directions: np.ndarray,
    counts: np.ndarray,
    half_crossings: np.ndarray,
    boundary_mask: np.ndarray,
) -> None:
    """Accumulate the inner voxels of (planes + 2, rows + 2, columns + 2) phase indices.

    `counts` is (phases + 1, count columns), `half_crossings` is (phases + 1, phases + 1,
    directions), and `boundary_mask` is a (columns,) work buffer.
    """
    depth, height, width = phases.shape
    flat = phases.ravel()
    plane_size = height * width
    offsets = directions[:, 0] * plane_size + directions[:, 1] * width + directions[:, 2]
    # The first four directions are in-plane.
    direction_count = len(directions) if is_volume else 4
    for z in range(1, depth - 1):
        for y in range(1, height - 1):
            start = z * plane_size + y * width + 1
            # An interior voxel adds only to the volume. This fast loop marks the boundary voxels.
            boundary_mask[:] = 0
            for offset in offsets[:direction_count]:
                for x in range(width - 2):
                    centre = flat[uint64(start + x)]
                    boundary_mask[x] |= centre ^ flat[uint64(start + x + offset)]
                    boundary_mask[x] |= centre ^ flat[uint64(start + x - offset)]
            for x in range(width - 2):
                i = start + x
                phase = flat[uint64(i)]
                if not phase:
                    continue
                counts[phase, _VOXEL_COLUMN] += 1
                if not boundary_mask[x]:
                    continue

                # Euler number = voxels - pairs + squares - cubes, each counted at its first corner.
                along_x = flat[uint64(i + 1)] == phase
                along_y = flat[uint64(i + width)] == phase
                along_z = is_volume & (flat[uint64(i + plane_size)] == phase)
                in_xy = along_x & along_y & (flat[uint64(i + width + 1)] == phase)
                in_xz = along_x & along_z & (flat[uint64(i + plane_size + 1)] == phase)
                in_yz = along_y & along_z & (flat[uint64(i + plane_size + width)] == phase)
                cube = in_xy & in_xz & in_yz & (flat[uint64(i + plane_size + width + 1)] == phase)
                counts[phase, _EULER_COLUMN] += (
                    1 - along_x - along_y - along_z + in_xy + in_xz + in_yz - cube
                )
                counts[phase, _CHORD_COLUMN] += not along_z
                counts[phase, _CHORD_COLUMN + 1] += not along_y
                counts[phase, _CHORD_COLUMN + 2] += not along_x

                # A crossing has half a step more weight where the line then leaves the sample, so
                # that the border does not bias the area.
                for k in range(direction_count):
                    ahead = flat[uint64(i + offsets[k])]
                    behind = flat[uint64(i - offsets[k])]
                    crosses_ahead = (ahead != phase) & (ahead != 0)
                    crosses_behind = (behind != phase) & (behind != 0)
                    half_crossings[phase, ahead, k] += 2 * crosses_ahead
                    half_crossings[phase, behind, k] += 2 * crosses_behind
                    if not (ahead and behind) and (crosses_ahead or crosses_behind):
                        half_crossings[phase, ahead | behind, k] += 1
                        half_crossings[ahead | behind, phase, k] += 1


def _label_tile(
    tile: Tile, phases: np.ndarray, present_phases: np.ndarray, ndim: int
) -> _TileComponents:
    """Label the components of a tile's (planes, rows, columns) array of phase indices."""
    structure = ndimage.generate_binary_structure(3, 1)
    if ndim == 2:
        structure[[0, 2]] = False
    labels: np.ndarray = np.zeros(phases.shape, np.int32)
    phase_labels = np.empty_like(labels)
    counts: list[int] = []
    for phase in present_phases:
        count = ndimage.label(phases == phase, structure, phase_labels)
        _add_labels(phase_labels.ravel(), sum(counts), labels.ravel())
        counts.append(count)

    size = np.zeros(sum(counts) + 1, np.int64)
    min_corner = np.full((len(size), 3), _MAX_INDEX)
    max_corner = np.zeros_like(min_corner)
    _measure_runs(labels, size, min_corner, max_corner)
    corner = [axis_slice.start for axis_slice in tile.slices[-3:]]
    components = _ConnectedComponents(
        np.repeat(present_phases, counts),
        size[1:],
        min_corner[1:] + corner,
        max_corner[1:] + corner,
    )
    transposed = [np.moveaxis(labels, axis, 0) for axis in range(3)]
    return _TileComponents(
        components, [(planes[0].copy(), planes[-1].copy()) for planes in transposed]
    )


@kernel
def _add_labels(phase_labels: np.ndarray, offset: int, labels: np.ndarray) -> None:
    """Add one phase's flat labels to `labels`, shifted by `offset`."""
    for i in range(len(phase_labels)):
        labels[i] += phase_labels[i] + offset if phase_labels[i] else 0


@kernel
def _measure_runs(
    labels: np.ndarray, size: np.ndarray, min_corner: np.ndarray, max_corner: np.ndarray
) -> None:
    """Accumulate (planes, rows, columns) labels into (labels,) sizes and (labels, 3) corners."""
    depth, height, width = labels.shape
    for z in range(depth):
        for y in range(height):
            row = labels[z, y]
            start = 0
            for x in range(1, width + 1):
                if x < width and row[x] == row[start]:
                    continue
                label = row[start]
                size[label] += x - start
                for axis, (low, high) in enumerate(((z, z), (y, y), (start, x - 1))):
                    min_corner[label, axis] = min(min_corner[label, axis], low)
                    max_corner[label, axis] = max(max_corner[label, axis], high)
                start = x


def _merge_components(
    tiles: list[tuple[Tile, _TileComponents]], ndim: int
) -> tuple[_ConnectedComponents, np.ndarray]:
    """Merge components across tiles. Return them, and the index of each one's plane or volume."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    fragments = _ConnectedComponents(
        *map(
            np.concatenate,
            zip(*(tile_components.components for _, tile_components in tiles), strict=True),
        )
    )
    counts = [len(tile_components.components.size) for _, tile_components in tiles]
    edges = _find_border_edges(tiles, np.cumsum([0, *counts]), ndim)
    edges = edges[:, fragments.phase[edges[0]] == fragments.phase[edges[1]]]
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (sum(counts),) * 2)
    count, component_indices = connected_components(graph, directed=False)

    merged = _ConnectedComponents(
        phase=np.zeros(count, int),
        size=np.bincount(component_indices, fragments.size, count),
        min_corner=np.full((count, 3), _MAX_INDEX),
        max_corner=np.zeros((count, 3), int),
    )
    merged.phase[component_indices] = fragments.phase
    np.minimum.at(merged.min_corner, component_indices, fragments.min_corner)
    np.maximum.at(merged.max_corner, component_indices, fragments.max_corner)

    leading_indices = {
        leading_index: k
        for k, leading_index in enumerate({tile.leading_index for tile, _ in tiles})
    }
    image_indices = np.zeros(count, int)
    image_indices[component_indices] = np.repeat(
        [leading_indices[tile.leading_index] for tile, _ in tiles], counts
    )
    if ndim == 2:
        image_indices += len(leading_indices) * merged.min_corner[:, 0]
    return merged, image_indices


def _find_border_edges(
    tiles: list[tuple[Tile, _TileComponents]], offsets: np.ndarray, ndim: int
) -> np.ndarray:
    """Return (2, edges): the rows of components that are adjacent across a tile border."""
    corners = [[axis_slice.start for axis_slice in tile.slices[-3:]] for tile, _ in tiles]
    tile_indices = {(*tile.leading_index, *corners[k]): k for k, (tile, _) in enumerate(tiles)}
    edges = [np.zeros((2, 0), int)]
    for tile_index, (tile, tile_components) in enumerate(tiles):
        for axis in range(3 - ndim, 3):
            corner = corners[tile_index].copy()
            corner[axis] = tile.slices[axis - 3].stop
            if (neighbour_index := tile_indices.get((*tile.leading_index, *corner))) is None:
                continue
            last_face = tile_components.faces[axis][1].ravel()
            first_face = tiles[neighbour_index][1].faces[axis][0].ravel()
            # A run of equal label pairs needs only one edge.
            is_new = (np.diff(last_face, prepend=0) != 0) | (np.diff(first_face, prepend=0) != 0)
            edge_mask = is_new & (last_face > 0) & (first_face > 0)
            edges.append(
                np.stack(
                    [
                        last_face[edge_mask] + offsets[tile_index],
                        first_face[edge_mask] + offsets[neighbour_index],
                    ]
                )
                - 1
            )
    return np.hstack(edges)
