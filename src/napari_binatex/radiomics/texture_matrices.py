"""The matrices of all six texture families, from one traversal of a region's neighbour pairs.

The kernels take a flattened bounding box, padded so that every voxel has all its neighbours, and
the ascending `indices` of the region's voxels in it. A voxel's rank is the index of its grey level
among those that occur, so the size of a matrix does not depend on the unused levels. Indices are
unsigned, which saves numba's test for negative ones.
"""

import numpy as np
from numpy import uint32, uint64

from ..core.jit import inline, kernel

# A neighbourhood sum holds its voxel count above this bit, and its sum of levels below.
_COUNT_SHIFT = 20


@kernel
def count_pairs(
    ranks: np.ndarray,
    indices: np.ndarray,
    offsets: np.ndarray,
    levels: np.ndarray,
    max_run_length: int,
    box_size: int,
    merge_directions: bool,
    with_zones: bool,
) -> tuple[np.ndarray, ...]:
    """Visit each pair of neighbours once, in the directions of the positive flat `offsets`.

    `ranks` has one entry per voxel of `indices`, and `levels` one per rank.

    Returns
    -------
    cells, starts
        Co-occurrence matrix m is `cells[starts[m]:starts[m + 1]]`. Each row has two ascending
        levels, and the number of pairs that have them in either order.
    runs : (matrices, run length - 1, rank) array
    dependences : (1, equal neighbours, rank) array
    parents : array of `box_size`
        If `with_zones`, a forest with one tree per zone. No parent follows its child.
    """
    voxel_count, rank_count, direction_count = len(indices), len(levels), len(offsets)
    matrix_count = 1 if merge_directions else direction_count
    rank_image = np.empty(box_size, np.uint16)
    rank_image[:] = rank_count  # The rank of the voxels outside the region.
    parents = np.empty(box_size, uint32)
    histogram = np.zeros(rank_count, np.int64)
    for k in range(voxel_count):
        rank_image[indices[k]] = ranks[k]
        parents[indices[k]] = indices[k]
        histogram[ranks[k]] += 1

    table = np.zeros((rank_count, rank_count + 1), np.int64)
    capacity = min(direction_count * voxel_count, matrix_count * rank_count * (rank_count + 1) // 2)
    cells = np.empty((capacity + 1, 3), np.uint64)
    starts = np.zeros(matrix_count + 1, np.int64)
    # Entry n counts the voxels at position n of their run, and so the runs longer than n.
    longer_runs = np.zeros((matrix_count, max_run_length + 1, rank_count), np.int64)
    run_positions = np.zeros(box_size, uint32)
    max_position = uint32(0)
    equal_counts = np.zeros(box_size, np.uint8)
    equal_indices = np.empty(voxel_count, uint32)
    for direction in range(direction_count):
        offset, matrix = offsets[direction], 0 if merge_directions else direction
        equal_count = _tally_direction(ranks, indices, rank_image[offset:], table, equal_indices)
        if not merge_directions or direction == direction_count - 1:
            starts[matrix + 1] = _extract_cells(table, levels, cells, starts[matrix])

        # Runs, dependences and zones depend only on the pairs of equal levels.
        matrix_runs = longer_runs[matrix]
        for k in range(equal_count):
            index = equal_indices[k]
            position = uint32(run_positions[index] + uint32(1))
            run_positions[index] = 0  # Reset for the next direction.
            run_positions[index + offset] = position
            max_position = max(max_position, position)
            matrix_runs[position, rank_image[index]] += 1
            equal_counts[index] += 1
            equal_counts[index + offset] += 1
        for k in range(equal_count):
            run_positions[equal_indices[k] + offset] = 0
        if with_zones:
            for k in range(equal_count):
                _merge_trees(parents, equal_indices[k], uint32(equal_indices[k] + offset))

    runs = np.empty((matrix_count, np.int64(max_position) + 1, rank_count), np.int64)
    for matrix in range(matrix_count):
        for rank in range(rank_count):
            run_count = histogram[rank] * (direction_count // matrix_count)
            for n in range(1, runs.shape[1]):
                run_count -= longer_runs[matrix, n, rank]
            longer_runs[matrix, 0, rank] = run_count  # All other voxels start a run.
            for n in range(runs.shape[1]):
                runs[matrix, n, rank] = (
                    longer_runs[matrix, n, rank] - longer_runs[matrix, n + 1, rank]
                )
    dependences = np.zeros((1, 2 * direction_count + 1, rank_count), np.int64)
    for k in range(voxel_count):
        dependences[0, equal_counts[indices[k]], ranks[k]] += 1
    return cells, starts, runs, dependences, parents


@kernel
def _tally_direction(
    ranks: np.ndarray,
    indices: np.ndarray,
    neighbour_ranks: np.ndarray,
    table: np.ndarray,
    equal_indices: np.ndarray,
) -> np.int64:
    """Add each voxel's pair to `table`; list and count the voxels that equal their neighbour."""
    equal_count = uint64(0)
    for k in range(len(indices)):
        index, rank = indices[k], ranks[k]
        neighbour_rank = neighbour_ranks[index]
        table[rank, neighbour_rank] += 1
        equal_indices[equal_count] = index  # Branchless: overwritten unless the ranks are equal.
        equal_count += uint64(rank == neighbour_rank)
    return np.int64(equal_count)


@inline
def _extract_cells(
    table: np.ndarray, levels: np.ndarray, cells: np.ndarray, start: int
) -> np.int64:
    """Move the non-zero cells of `table`, folded on its diagonal, to `start`; return their stop."""
    stop = uint64(start)
    for i in range(uint64(len(levels))):
        for j in range(i, uint64(len(levels))):
            count = table[i, j]
            table[i, j] = 0
            count += table[j, i]
            table[j, i] = 0
            cells[stop, 0], cells[stop, 1], cells[stop, 2] = levels[i], levels[j], count
            stop += uint64(count != 0)
    return np.int64(stop)


@inline
def _merge_trees(parents: np.ndarray, first: int, second: int) -> None:
    """Unite the trees of two voxels, and link both voxels to the common root."""
    # Two steps nearly always reach the roots, which makes the loop's branch predictable.
    first_root, second_root = parents[parents[first]], parents[parents[second]]
    while (parents[first_root] != first_root) | (parents[second_root] != second_root):
        parents[first_root] = parents[parents[first_root]]
        parents[second_root] = parents[parents[second_root]]
        first_root, second_root = parents[first_root], parents[second_root]
    root = min(first_root, second_root)
    parents[first_root] = parents[second_root] = parents[first] = parents[second] = root


@kernel
def label_zones(
    parents: np.ndarray, ranks: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Replace each voxel's parent by its zone index; return the rank and size of each zone."""
    zone_ranks, zone_sizes = np.empty(len(indices), np.uint16), np.zeros(len(indices), uint32)
    zone_count = uint32(0)
    for k in range(len(indices)):
        index = indices[k]
        parent = parents[index]
        parents[index] = zone_count  # A root reads this back, and starts a zone.
        zone = parents[index] = parents[parent]
        zone_count = uint32(zone_count + uint32(parent == index))
        zone_ranks[zone] = ranks[k]
        zone_sizes[zone] += 1
    return zone_ranks[:zone_count], zone_sizes[:zone_count]


@kernel
def compute_zone_distances(
    mask: np.ndarray, strides: np.ndarray, zones: np.ndarray, indices: np.ndarray, zone_count: int
) -> np.ndarray:
    """Return the fewest steps, along the axes with `strides`, from each zone out of `mask`."""
    distances = np.zeros(len(mask), uint32)
    for index in range(len(mask)):
        if mask[index]:
            distance = len(mask)
            for stride in strides:
                distance = min(distance, distances[uint64(index - stride)] + 1)
            distances[index] = distance
    for index in range(len(mask) - 1, -1, -1):
        if mask[index]:
            for stride in strides:
                distances[index] = min(distances[index], distances[uint64(index + stride)] + 1)
    zone_distances = np.empty(zone_count, uint32)
    zone_distances[:] = len(mask)
    for index in indices:
        zone_distances[zones[index]] = min(zone_distances[zones[index]], distances[index])
    return zone_distances


@kernel
def count_zones(
    zone_ranks: np.ndarray, zone_sizes: np.ndarray, rank_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (1, size, rank) matrix of zones, and the sizes or distances of its rows."""
    max_size = uint32(0)
    for size in zone_sizes:
        max_size = max(max_size, size)
    rows = np.zeros(np.int64(max_size) + 1, uint32)
    for size in zone_sizes:
        rows[size] = 1
    sizes = np.empty(len(zone_sizes))
    row_count = 0
    for size in range(len(rows)):
        if rows[size]:
            rows[size], sizes[row_count] = row_count, size
            row_count += 1
    matrix = np.zeros((1, row_count, rank_count), np.int64)
    for zone in range(len(zone_sizes)):
        matrix[0, rows[zone_sizes[zone]], zone_ranks[zone]] += 1
    return matrix, sizes[:row_count]


@kernel
def sum_tone_differences(
    ranks: np.ndarray, indices: np.ndarray, levels: np.ndarray, strides: np.ndarray, box_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the NGTDM, over the axes with the ascending `strides`.

    Per rank, it has the number of voxels with a neighbour, and the sum of their absolute
    differences from the mean of their neighbours.
    """
    packed = np.zeros(box_size, uint32)
    for k in range(len(indices)):
        packed[indices[k]] = levels[ranks[k]] + (1 << _COUNT_SHIFT)
    # The sums over 3 × 3 voxels in a plane, indexed by their first corner.
    row_stride = strides[1]
    top, middle, bottom = packed, packed[row_stride:], packed[2 * row_stride :]
    plane_sums = np.empty(len(bottom) - 2, uint32)
    for i in range(len(plane_sums)):
        plane_sums[i] = (
            (top[i] + top[i + 1] + top[i + 2])
            + (middle[i] + middle[i + 1] + middle[i + 2])
            + (bottom[i] + bottom[i + 1] + bottom[i + 2])
        )
    # Integer sums per neighbourhood size postpone the division. The sizes include the centre.
    sums = np.zeros((3 ** len(strides) + 1, len(levels), 2), np.int64)
    plane_stride, is_volume = strides[-1], len(strides) == 3
    for k in range(len(indices)):
        corner, rank = indices[k] - row_stride - 1, ranks[k]
        total = np.int64(plane_sums[uint64(corner)])
        if is_volume:
            total += plane_sums[uint64(corner - plane_stride)]
            total += plane_sums[uint64(corner + plane_stride)]
        size, level_sum = total >> _COUNT_SHIFT, total & ((1 << _COUNT_SHIFT) - 1)
        sums[uint64(size), rank, 0] += 1
        sums[uint64(size), rank, 1] += abs(size * levels[rank] - level_sum)
    voxel_counts, differences = np.zeros(len(levels)), np.zeros(len(levels))
    for neighbour_count in range(1, len(sums) - 1):
        for rank in range(len(levels)):
            voxel_counts[rank] += sums[neighbour_count + 1, rank, 0]
            differences[rank] += sums[neighbour_count + 1, rank, 1] / neighbour_count
    return voxel_counts, differences
