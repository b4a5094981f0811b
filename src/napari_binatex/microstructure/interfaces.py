"""Estimators of the area of interfaces and the length of triple lines, free of staircase bias."""

from functools import cache
from itertools import product
from typing import Any

import numpy as np

from ..core.progress import track_progress
from .phase_volume import PhaseVolume, compute_phase_indices

# (13, 3) offsets to a voxel's 26 neighbours, one of each opposite pair.
DIRECTIONS = np.array([step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])
# Regularises the underdetermined distribution of normals towards uniform. A larger weight restores
# Crofton's bias on flat faces; with 0, the area of a sphere is unstable.
_REGULARIZATION_WEIGHT = 0.003
# Number of candidate normals, by ndim. More do not improve the fit, and slow it.
_NORMAL_COUNTS = {1: 1, 2: 36, 3: 150}
# How often each vertex of a triple line is averaged with its neighbours along the line. With
# fewer, the tangents keep some of the staircase.
_SMOOTHING_PASSES = 6
_BYTES_PER_VOXEL = 12


def estimate_surface_area(crossings: np.ndarray, spacing: np.ndarray, axes: np.ndarray) -> float:
    """Return the area, in the unit of `spacing`. A 2-D image is one voxel deep.

    `crossings` counts the pairs of voxels that the surface separates, for each of `DIRECTIONS`.
    `axes` is true for those of the three along which the sample extends.

    Lines along a unit vector u cross a surface with normal n in proportion to |u·n|. Crofton's
    formula takes the mean over all u. A grid has few directions, so that mean is biased for flat
    layers, especially on anisotropic voxels. Here the distribution of normals is fitted to the
    crossings instead.

    References
    ----------
    J. Ohser and F. Mücklich, Statistical Analysis of Microstructures in Materials Science, 2000.
    """
    from scipy.optimize import nnls

    is_in_sample = ~DIRECTIONS[:, ~axes].any(axis=1)
    if not crossings[is_in_sample].any():
        return 0.0
    steps = (DIRECTIONS * spacing)[is_in_sample][:, axes]
    lengths = np.linalg.norm(steps, axis=1)
    # The projected area along each direction, with multiplicity.
    projected_areas = crossings[is_in_sample] * spacing.prod() / lengths

    normals = _generate_normals(int(axes.sum()))
    projection_matrix = abs((steps / lengths[:, None]) @ normals.T)
    centring_matrix = np.eye(len(normals)) - 1 / len(normals)
    areas, _ = nnls(
        np.vstack([projection_matrix, _REGULARIZATION_WEIGHT * centring_matrix]),
        np.concatenate([projected_areas / projected_areas.max(), np.zeros(len(normals))]),
    )
    return float(areas.sum() * projected_areas.max())


@cache
def _generate_normals(ndim: int) -> np.ndarray:
    """Return unit vectors that are uniformly distributed over a hemisphere, including the axes."""
    count = _NORMAL_COUNTS[ndim]
    indices = np.arange(count)
    if ndim == 1:
        return np.ones((1, 1))
    if ndim == 2:
        angles = np.pi * indices / count
        return np.column_stack([np.cos(angles), np.sin(angles)])
    # A Fibonacci spiral: equal steps in height, and golden-angle steps in azimuth.
    heights = (indices + 0.5) / count
    angles = np.pi * (3 - np.sqrt(5)) * indices
    radii = np.sqrt(1 - heights**2)
    spiral = np.column_stack([heights, radii * np.cos(angles), radii * np.sin(angles)])
    return np.vstack([spiral, np.eye(3)])


def compute_triple_line_density(image: Any, *, spacing: Any = None, region: Any = None) -> float:
    """Measure the triple phase boundary: the length of the lines along which three phases meet.

    Parameters
    ----------
    image : 2-D or 3-D array of up to 64 values
    spacing : sequence of numbers, optional
        The size of a voxel along each axis.
    region : array, optional
        The sample is where this is non-zero.

    Returns
    -------
    float
        The length per unit volume. For a plane it is the number of triple points per unit area,
        which for an isotropic material is half the length per unit volume.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.compute_triple_line_density([[[1, 1], [2, 3]]] * 5)
    0.25
    """
    volume = PhaseVolume.from_image(image, region, spacing, bytes_per_voxel=_BYTES_PER_VOXEL)
    phases = compute_phase_indices(volume.data, volume.valid_mask, volume.phase_values)
    # The first corner of each edge, on the grid of the voxels' corners.
    corners = [_find_triple_edges(phases, axis) for axis in track_progress(range(3))]
    starts = np.vstack(corners)
    stops = np.vstack(
        [corner + step for corner, step in zip(corners, np.eye(3, dtype=int), strict=True)]
    )
    length = _measure_line_length(starts, stops, volume.voxel_size) if len(starts) else 0.0
    return float(length / (volume.voxel_count * volume.voxel_size.prod()))


def _find_triple_edges(phases: np.ndarray, axis: int) -> np.ndarray:
    """Return (edges, 3): the edges along `axis` that have three or four phases around them."""
    view = np.moveaxis(phases, axis, 0)
    # In cyclic order around the edge.
    a, b, c, d = view[:, :-1, :-1], view[:, :-1, 1:], view[:, 1:, 1:], view[:, 1:, :-1]
    change_count = (a != b).astype(np.uint8) + (b != c) + (c != d) + (d != a)
    # Where one phase holds a diagonal, the other two share no face. Such edges are spurs of the
    # staircase, and would add 12% to lines of known length.
    is_triple = (change_count >= 3) & (a != c) & (b != d)
    is_triple &= np.minimum(np.minimum(a, b), np.minimum(c, d)) > 0
    corners = np.add(np.argwhere(is_triple), (0, 1, 1))
    return corners[:, np.argsort([axis, *np.delete(range(3), axis)])]


def _measure_line_length(starts: np.ndarray, stops: np.ndarray, voxel_size: np.ndarray) -> float:
    """Return the length of the lines that these edges are the staircase of.

    The staircase of a unit tangent t has the length |t|₁, which divides each edge's. The tangents
    come from smoothing each line along itself, so that a line nearby has no effect.
    """
    from scipy.sparse import coo_array

    corners = np.vstack([starts, stops])
    keys = np.ravel_multi_index(tuple(corners.T), corners.max(axis=0) + 1)
    _, first_indices, vertices = np.unique(keys, return_index=True, return_inverse=True)
    edges = vertices.reshape(2, -1)
    adjacency = coo_array((np.ones(len(vertices)), (vertices, edges[::-1].ravel()))).tocsr()
    degrees = adjacency.sum(axis=1)[:, None]
    positions = corners[first_indices] * voxel_size
    for _ in range(_SMOOTHING_PASSES):
        positions += np.where(degrees > 1, (adjacency @ positions / degrees - positions) / 2, 0)
    tangents = abs(positions[edges[0]] - positions[edges[1]])
    tangents += 1e-9 * (stops - starts)  # A loop that has shrunk to a point has no direction.
    weights = np.linalg.norm(tangents, axis=1) / tangents.sum(axis=1)
    return weights @ ((stops - starts) @ voxel_size)
