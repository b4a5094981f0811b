"""Solves for the potentials of a resistor network, by multigrid-preconditioned conjugate gradients.

The matrix is A = D - L - Lᵀ, where L holds the conductances from each node to those before it.
A coarse node is a connected part of a block of fine nodes, so that coarsening never joins
separate pores. Each coarse system is solved by up to two iterations of the same method, which
is called a K-cycle.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy import uint32

from ...core.jit import find_root, kernel

# A position packs its indices along z, y and x into this many bits each.
POSITION_BITS = 21
# A network of up to this many nodes is solved directly.
_MAX_DIRECT_NODES = 300
# An edge may join two nodes if it has this fraction of the largest conductance at either.
_MIN_STRENGTH = 0.1
# A level iterates twice only if it is this many times smaller than the last level that does.
# Otherwise the coarse levels would cost more than the finest.
_MIN_COARSENING = 3.0


class Network(NamedTuple):
    """Nodes and edges, with L in compressed sparse row format."""

    row_offsets: np.ndarray  # (nodes + 1,) uint32
    columns: np.ndarray  # (edges,) uint32, each less than its row.
    conductances: np.ndarray  # (edges,) float32
    boundary_conductances: np.ndarray  # (nodes,) float64, to the faces of fixed potential.
    positions: np.ndarray  # (nodes,) int64


class Multigrid:
    """One level of the hierarchy, which holds the coarser ones."""

    def __init__(
        self,
        network: Network,
        voxel_size: np.ndarray,
        shifts: np.ndarray | None = None,
        max_repeated_nodes: float | None = None,
    ) -> None:
        """Coarsen `network`, whose nodes span 2 ** `shifts` voxels along each axis."""
        self._edges = network[:3]
        diagonal = network.boundary_conductances.copy()
        _add_degrees(*self._edges, diagonal)
        node_count = len(diagonal)
        self._iteration_count = 1
        self._inverse: np.ndarray | None = None
        if node_count <= _MAX_DIRECT_NODES:
            self._inverse = _invert_dense(network, diagonal)
        self._inverse_diagonal = np.reciprocal(diagonal, out=diagonal)
        if max_repeated_nodes is None or node_count <= max_repeated_nodes:
            self._iteration_count = 2
            max_repeated_nodes = node_count / _MIN_COARSENING
        self._coarse: Multigrid | None = None
        if self._inverse is None and len(network.columns):
            # Only the axes along which a node is shortest are coarsened, until it is a cube.
            shifts = np.zeros(3, int) if shifts is None else shifts
            node_size = voxel_size * 2.0**shifts
            shifts = shifts + (node_size < 1.5 * node_size.min())
            self._aggregates, coarse = _coarsen_network(network, shifts)
            self._coarse = Multigrid(coarse, voxel_size, shifts, max_repeated_nodes)
            self._coarse_vectors = np.zeros((2, len(coarse.positions)))
        # The correction and its product with A; the search direction and its product.
        self._vectors = np.zeros((4, node_count))

    def iterate(self, solution: np.ndarray, residual: np.ndarray) -> Iterator[float]:
        """Update both arrays by flexible conjugate gradients, without end.

        Yield each step's decrease of xᵀAx - 2bᵀx.
        """
        correction, product = self._vectors[:2]
        curvature = np.inf
        while True:
            self._precondition(residual, correction, product)
            decrease, curvature = _take_step(
                *self._edges, self._vectors, curvature, solution, residual
            )
            yield decrease

    def _precondition(self, residual: np.ndarray, correction: np.ndarray, work: np.ndarray) -> None:
        """Approximate A⁻¹ `residual`. `work` gets the last sweep's change, negated."""
        work[:] = 0
        if self._inverse is None:
            _sweep_forward(*self._edges, self._inverse_diagonal, residual, correction, work)
        else:
            np.matmul(self._inverse, residual, out=correction)
        if self._coarse is not None:
            self._coarse_vectors[:] = 0
            coarse_solution, coarse_residual = self._coarse_vectors
            _restrict(self._aggregates, work, coarse_residual)
            self._coarse._approximate(coarse_solution, coarse_residual)
            _prolong(self._aggregates, coarse_solution, correction)
        _sweep_backward(*self._edges, self._inverse_diagonal, residual, correction, work)

    def _approximate(self, solution: np.ndarray, residual: np.ndarray) -> None:
        if self._inverse is not None:
            np.matmul(self._inverse, residual, out=solution)
            return
        for _ in islice(self.iterate(solution, residual), self._iteration_count):
            pass


def _invert_dense(network: Network, diagonal: np.ndarray) -> np.ndarray:
    matrix = np.diag(diagonal)
    rows = np.repeat(np.arange(len(diagonal)), np.diff(network.row_offsets))
    matrix[rows, network.columns] = matrix[network.columns, rows] = -network.conductances
    return np.linalg.inv(matrix)


def _coarsen_network(network: Network, shifts: np.ndarray) -> tuple[np.ndarray, Network]:
    """Aggregate within blocks of 2 ** `shifts` voxels. Return each node's aggregate, and those."""
    block_mask = 0
    for shift in np.minimum(shifts, POSITION_BITS).tolist():
        block_mask = block_mask << POSITION_BITS | (1 << POSITION_BITS) - (1 << shift)
    node_count = len(network.positions)
    aggregates = np.arange(node_count, dtype=np.uint32)
    count = _aggregate_nodes(
        *network[:3], network.positions, block_mask, aggregates, np.zeros(node_count, np.float32)
    )
    positions = np.empty(count, np.int64)
    positions[aggregates] = network.positions
    boundary_conductances = np.bincount(aggregates, network.boundary_conductances, count)

    row_offsets = np.zeros(count + 2, np.uint32)
    _count_coarse_edges(*network[:2], aggregates, row_offsets[2:])
    np.cumsum(row_offsets, out=row_offsets)
    columns = np.empty(row_offsets[-1], np.uint32)
    conductances = np.empty(row_offsets[-1], np.float32)
    _copy_coarse_edges(*network[:3], aggregates, row_offsets[1:], columns, conductances)
    row_offsets = row_offsets[:-1]
    _merge_parallel_edges(row_offsets, columns, conductances, np.zeros(count, np.uint32))
    edges = (array[: row_offsets[-1]].copy() for array in (columns, conductances))
    return aggregates, Network(
        row_offsets, next(edges), next(edges), boundary_conductances, positions
    )


@kernel
def _add_degrees(
    row_offsets: np.ndarray, columns: np.ndarray, conductances: np.ndarray, diagonal: np.ndarray
) -> None:
    for row in range(len(diagonal)):
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            diagonal[row] += conductances[edge]
            diagonal[columns[edge]] += conductances[edge]


@kernel
def _aggregate_nodes(
    row_offsets: np.ndarray,
    columns: np.ndarray,
    conductances: np.ndarray,
    positions: np.ndarray,
    block_mask: int,
    parents: np.ndarray,
    max_conductances: np.ndarray,
) -> int:
    """Turn `parents` from 0, 1, 2... into each node's aggregate, and return their number.

    The first pass joins over the edges that are strong at both ends. The second attaches each
    node that is still alone to one neighbour, over an edge that is strong for that node.
    """
    node_count = len(parents)
    for row in range(node_count):
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            column = columns[edge]
            max_conductances[row] = max(max_conductances[row], conductances[edge])
            max_conductances[column] = max(max_conductances[column], conductances[edge])
    is_joined = np.zeros(node_count, np.bool_)
    for is_second_pass in (False, True):
        for row in range(node_count):
            for edge in range(row_offsets[row], row_offsets[row + 1]):
                column = columns[edge]
                if (positions[row] ^ positions[column]) & block_mask:
                    continue
                is_row_strong = conductances[edge] >= _MIN_STRENGTH * max_conductances[row]
                is_column_strong = conductances[edge] >= _MIN_STRENGTH * max_conductances[column]
                if is_second_pass:
                    should_join = (is_row_strong and not is_joined[row]) or (
                        is_column_strong and not is_joined[column]
                    )
                else:
                    should_join = is_row_strong and is_column_strong
                if should_join:
                    first = find_root(parents, uint32(row))
                    second = find_root(parents, column)
                    parents[max(first, second)] = min(first, second)
                    is_joined[row] = is_joined[column] = True
    # A parent precedes its children, so it has its number by the time that they look it up.
    count = 0
    for node in range(node_count):
        if parents[node] == node:
            parents[node] = count
            count += 1
        else:
            parents[node] = parents[parents[node]]
    return count


@kernel
def _count_coarse_edges(
    row_offsets: np.ndarray, columns: np.ndarray, aggregates: np.ndarray, counts: np.ndarray
) -> None:
    for row in range(len(aggregates)):
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            first, second = aggregates[row], aggregates[columns[edge]]
            counts[max(first, second)] += first != second


@kernel
def _copy_coarse_edges(
    row_offsets: np.ndarray,
    columns: np.ndarray,
    conductances: np.ndarray,
    aggregates: np.ndarray,
    next_edges: np.ndarray,
    coarse_columns: np.ndarray,
    coarse_conductances: np.ndarray,
) -> None:
    """Sort the edges between aggregates into rows. `next_edges` goes from their starts to ends."""
    for row in range(len(aggregates)):
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            first, second = aggregates[row], aggregates[columns[edge]]
            if first != second:
                coarse_edge = next_edges[max(first, second)]
                next_edges[max(first, second)] += 1
                coarse_columns[coarse_edge] = min(first, second)
                coarse_conductances[coarse_edge] = conductances[edge]


@kernel
def _merge_parallel_edges(
    row_offsets: np.ndarray, columns: np.ndarray, conductances: np.ndarray, last_ends: np.ndarray
) -> None:
    """Sum the duplicates of each row in place. `last_ends` is 1 + each column's latest edge."""
    start = edge_count = 0
    for row in range(len(last_ends)):
        stop = row_offsets[row + 1]
        for edge in range(start, stop):
            column = columns[edge]
            if last_ends[column] > row_offsets[row]:
                conductances[last_ends[column] - 1] += conductances[edge]
            else:
                columns[edge_count] = column
                conductances[edge_count] = conductances[edge]
                edge_count += 1
                last_ends[column] = edge_count
        row_offsets[row + 1] = edge_count
        start = stop


@kernel
def _sweep_forward(
    row_offsets: np.ndarray,
    columns: np.ndarray,
    conductances: np.ndarray,
    inverse_diagonal: np.ndarray,
    rhs: np.ndarray,
    solution: np.ndarray,
    residual: np.ndarray,
) -> None:
    """Do a Gauss-Seidel sweep from zero, and add its residual, Lᵀ `solution`, to `residual`."""
    for row in range(len(rhs)):
        total = rhs[row]
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            total += conductances[edge] * solution[columns[edge]]
        value = solution[row] = total * inverse_diagonal[row]
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            residual[columns[edge]] += conductances[edge] * value


@kernel
def _restrict(aggregates: np.ndarray, fine: np.ndarray, coarse: np.ndarray) -> None:
    """Move each node's value to its aggregate, leaving zeros."""
    for node in range(len(fine)):
        coarse[aggregates[node]] += fine[node]
        fine[node] = 0


@kernel
def _prolong(aggregates: np.ndarray, coarse: np.ndarray, fine: np.ndarray) -> None:
    for node in range(len(fine)):
        fine[node] += coarse[aggregates[node]]


@kernel
def _sweep_backward(
    row_offsets: np.ndarray,
    columns: np.ndarray,
    conductances: np.ndarray,
    inverse_diagonal: np.ndarray,
    rhs: np.ndarray,
    solution: np.ndarray,
    changes: np.ndarray,
) -> None:
    """Do a Gauss-Seidel sweep from the last node. `changes` goes from zeros to old - new.

    Until a node is reached, its entry collects the terms of the nodes after it.
    """
    for step in range(len(rhs)):
        row = uint32(len(rhs) - 1 - step)
        total = rhs[row]
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            total += conductances[edge] * solution[columns[edge]]
        value = (total + changes[row]) * inverse_diagonal[row]
        changes[row] = solution[row] - value
        solution[row] = value
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            changes[columns[edge]] += conductances[edge] * value


@kernel
def _take_step(
    row_offsets: np.ndarray,
    columns: np.ndarray,
    conductances: np.ndarray,
    vectors: np.ndarray,
    previous_curvature: float,
    solution: np.ndarray,
    residual: np.ndarray,
) -> tuple[float, float]:
    """Minimise along the correction, made conjugate to the last direction.

    Return the decrease, and the curvature pᵀAp of the new direction p.
    """
    correction, product, direction, direction_product = (
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
    )
    # After a backward sweep, A · correction = residual + L · changes. Going backward, the product
    # can replace the changes in place.
    overlap = 0.0
    for step in range(len(residual)):
        node = uint32(len(residual) - 1 - step)
        total = residual[node]
        for edge in range(row_offsets[node], row_offsets[node + 1]):
            total += conductances[edge] * product[columns[edge]]
        product[node] = total
        overlap += total * direction[node]
    weight = overlap / previous_curvature
    slope = curvature = 0.0
    for row in range(len(residual)):
        direction[row] = correction[row] - weight * direction[row]
        direction_product[row] = product[row] - weight * direction_product[row]
        slope += direction[row] * residual[row]
        curvature += direction[row] * direction_product[row]
    if not curvature > 0:  # The residual is zero.
        return 0.0, np.inf
    step_length = slope / curvature
    for row in range(len(residual)):
        solution[row] += step_length * direction[row]
        residual[row] -= step_length * direction_product[row]
    return step_length * slope, curvature
