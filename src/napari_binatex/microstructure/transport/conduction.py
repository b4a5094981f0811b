"""Effective conductivity and tortuosity, by finite volumes on the voxels.

Face neighbours are joined by the harmonic mean of their conductivities. The potential is 1 on the
first outer face along an axis and 0 on the last; no flux crosses any other boundary.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage

from ...core.jit import kernel
from ...core.parallel import get_thread_count, map_parallel
from ...core.progress import report_progress, track_progress
from ...core.validation import check_integer
from ..microstructure_options import TransportOptions
from ..phase_volume import (
    MAX_DESCRIBED_PHASES,
    PhaseVolume,
    check_memory,
    compute_phase_indices,
    get_available_memory,
)
from .multigrid import POSITION_BITS, Multigrid, Network

MAX_ITERATIONS = 200
# Beyond this ratio of conductivities, rounding in the better conductor outweighs the other's flux.
MAX_CONTRAST = 1e9
# The flux's error is estimated from the last step's decrease, which the steps to come can exceed
# several times, and from the difference of inflow and outflow, which is of first order.
_DECREASE_MARGIN = 30
_IMBALANCE_WEIGHT = 0.1
# Peak memory for each voxel of the image, and in addition for each that conducts.
_BYTES_PER_VOXEL = 12
_BYTES_PER_NODE = 140
# In addition for each voxel, if the potential and the flux are returned.
_FIELD_BYTES_PER_VOXEL = 16
_MAX_BYTES_PER_VOXEL = _BYTES_PER_VOXEL + _BYTES_PER_NODE + _FIELD_BYTES_PER_VOXEL


class AxisSolution(NamedTuple):
    """The result of conduction along one axis."""

    conductivity: float
    percolating_count: int  # The voxels that are connected to both faces.
    potential: np.ndarray | None  # NaN in all other voxels.
    flux: np.ndarray | None  # The magnitude of the flux density, for a unit mean gradient.


def compute_tortuosity(
    image: Any,
    phase: Any = None,
    *,
    axis: int | None = None,
    spacing: Any = None,
    region: Any = None,
    tolerance: float = 1e-4,
) -> pd.DataFrame:
    """Compute the tortuosity factor of one phase, from steady diffusion through it.

    Parameters
    ----------
    image : 2-D or 3-D array of up to 64 values
    phase : number, optional
        The value of the phase that conducts; by default the larger of two.
    axis : int, optional
        The direction of diffusion; by default each in turn.
    spacing : sequence of numbers, optional
        The size of a voxel along each axis.
    region : array, optional
        The sample, such as a round core, is where this is non-zero. Its bounding box gives the
        two faces, and its mean cross-section the area.
    tolerance : float
        The relative error of the flux. RuntimeError is raised if it is not reached.

    Returns
    -------
    DataFrame, indexed by axis
        `relative_diffusivity` is the flux over that of a sample that is all pore, and
        `formation_factor` its inverse. `tortuosity` is `volume_fraction`, closed pores included,
        over `relative_diffusivity`; it is infinite without a path. `percolating_fraction` is the
        part of the phase that is connected to both faces.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> table = bt.compute_tortuosity([[0, 1, 0, 0]] * 3)
    >>> table[["tortuosity", "relative_diffusivity"]].round(3).to_dict("list")
    {'tortuosity': [1.0, inf], 'relative_diffusivity': [0.25, 0.0]}
    """
    options = TransportOptions.from_arguments(locals())
    return solve_diffusion(load_volume(image, region, spacing), phase, options)[0]


def compute_conductivity(
    image: Any,
    conductivities: Mapping[Any, float],
    *,
    axis: int | None = None,
    spacing: Any = None,
    region: Any = None,
    tolerance: float = 1e-4,
) -> pd.DataFrame:
    """Compute the effective conductivity of a mixture of phases.

    Parameters
    ----------
    image : 2-D or 3-D array
    conductivities : dict
        The electrical or thermal conductivity, or the diffusivity, of each value in `image`.
        0 is an insulator, and the others may differ by a factor of up to 10⁹.
    axis, spacing, region, tolerance
        As for `compute_tortuosity`.

    Returns
    -------
    DataFrame, indexed by axis
        `conductivity`, in the unit of `conductivities`. It is 0 without a path.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> layers = [[1, 1, 1], [2, 2, 2]]
    >>> bt.compute_conductivity(layers, {1: 1.0, 2: 3.0})["conductivity"].round(3).tolist()
    [1.5, 2.0]
    """
    options = TransportOptions.from_arguments(locals())
    return solve_conduction(image, conductivities, region, options)[0]


def load_volume(image: Any, region: Any, spacing: Any, **limits: int) -> PhaseVolume:
    """Load an image whose network might fit in memory."""
    return PhaseVolume.from_image(
        image,
        region,
        spacing,
        bytes_per_voxel=_BYTES_PER_VOXEL,
        max_bytes_per_voxel=_MAX_BYTES_PER_VOXEL,
        **limits,
    )


def solve_diffusion(
    volume: PhaseVolume, phase: Any, options: TransportOptions, *, keep_fields: bool = False
) -> tuple[pd.DataFrame, dict[int, AxisSolution]]:
    """Return the table of `compute_tortuosity`, and the solution along each axis."""
    mask = volume.select_phase(phase)
    solutions = _solve_axes(volume, mask.astype(np.float32), options, keep_fields)
    table = _tabulate_solutions(solutions)
    phase_count = np.count_nonzero(mask)
    volume_fraction = phase_count / volume.voxel_count
    formation_factor = 1 / table["conductivity"]
    columns = {
        "tortuosity": (volume_fraction * formation_factor).fillna(np.inf),
        "relative_diffusivity": table["conductivity"],
        "formation_factor": formation_factor,
        "volume_fraction": volume_fraction,
        "percolating_fraction": table["percolating_count"] / max(phase_count, 1),
    }
    return pd.DataFrame(columns), solutions


def solve_conduction(
    image: Any,
    conductivities: Mapping[Any, float],
    region: Any,
    options: TransportOptions,
    *,
    keep_fields: bool = False,
) -> tuple[pd.DataFrame, dict[int, AxisSolution]]:
    """Return the table of `compute_conductivity`, and the solution along each axis."""
    if not isinstance(conductivities, Mapping):
        raise TypeError(
            f"conductivities must be a dict such as {{0: 0.6, 1: 7.7}}, not {conductivities!r}."
        )
    volume = load_volume(
        image,
        region,
        options.spacing,
        max_phase_count=max(len(conductivities), MAX_DESCRIBED_PHASES),
    )
    table = np.array([0, *_look_up_conductivities(conductivities, volume.phase_values.tolist())])
    # The network has single precision, whose range any unit then fits.
    unit = table.max() or 1.0
    field = (table / unit).astype(np.float32)[
        compute_phase_indices(volume.data, volume.valid_mask, volume.phase_values)
    ]
    solutions = _solve_axes(volume, field, options, keep_fields, unit)
    return _tabulate_solutions(solutions)[["conductivity"]], solutions


def _look_up_conductivities(conductivities: Mapping[Any, float], values: list[Any]) -> list[float]:
    if missing_values := [value for value in values if value not in conductivities]:
        raise ValueError(
            f"conductivities has no entry for the image's values {missing_values}. "
            f"Give each a conductivity, or 0 for an insulator."
        )
    for value, conductivity in conductivities.items():
        if not (isinstance(conductivity, Real) and 0 <= float(conductivity) < np.inf):
            raise ValueError(
                f"conductivities[{value!r}] must be a finite number that is not negative, "
                f"not {conductivity!r}."
            )
    result = [float(conductivities[value]) for value in values]
    smallest = min(filter(None, result), default=0.0)
    if max(result) > MAX_CONTRAST * smallest:
        raise ValueError(
            f"conductivities range from {smallest:g} to {max(result):g}, but may differ by a "
            f"factor of at most {MAX_CONTRAST:g}. Give the insulators 0."
        )
    return result


def _tabulate_solutions(solutions: dict[int, AxisSolution]) -> pd.DataFrame:
    rows = [solution[:2] for solution in solutions.values()]
    return pd.DataFrame(rows, pd.Index(solutions, name="axis"), AxisSolution._fields[:2])


def _solve_axes(
    volume: PhaseVolume,
    field: np.ndarray,
    options: TransportOptions,
    keep_fields: bool,
    unit: float = 1.0,
) -> dict[int, AxisSolution]:
    """Solve for the conductivities `field` × `unit`, several axes at once if memory allows.

    With `keep_fields`, the first solution has its potential and flux.
    """
    ndim = volume.ndim
    axes = list(range(ndim))
    if options.axis is not None:
        axes = [check_integer("axis", options.axis, -ndim, ndim - 1) % ndim]
    check_integer("The longest axis of image", max(field.shape), 1, (1 << POSITION_BITS) - 1)
    solver_bytes = np.count_nonzero(field) * _BYTES_PER_NODE
    voxel_count = prod(volume.image_shape)
    shared_bytes = voxel_count * (_BYTES_PER_VOXEL + keep_fields * _FIELD_BYTES_PER_VOXEL)
    check_memory(
        volume.image_shape, (shared_bytes + solver_bytes) / voxel_count, _MAX_BYTES_PER_VOXEL
    )
    components, component_count = ndimage.label(field > 0)
    # In units of the smallest size, so that conductances stay within single precision.
    voxel_size = np.where(np.arange(3) < 3 - ndim, volume.voxel_size[-1], volume.voxel_size)
    voxel_size /= voxel_size.min()

    def solve_axis(image_axis: int) -> AxisSolution:
        axis = image_axis + 3 - ndim
        is_percolating = np.zeros(component_count + 1, bool)
        is_percolating[np.intersect1d(components.take(0, axis), components.take(-1, axis))] = True
        is_percolating[0] = False
        mask = is_percolating[components]
        flux, node_potentials = _solve_network(field, mask, voxel_size, axis, options.tolerance)
        length = field.shape[axis] * voxel_size[axis]
        cross_section = volume.voxel_count * voxel_size.prod() / length
        conductivity = float(unit * flux * length / cross_section)
        if not (keep_fields and image_axis == axes[0]):
            return AxisSolution(conductivity, len(node_potentials), None, None)
        potential = np.full(field.shape, np.nan)
        potential[mask] = node_potentials
        flux_density = _compute_flux_density(field, potential, voxel_size, axis)
        flux_density *= unit * length
        return AxisSolution(
            conductivity,
            len(node_potentials),
            volume.to_image_grid(potential.astype(np.float32), np.nan),
            volume.to_image_grid(flux_density, 0),
        )

    parallel_bytes = shared_bytes + min(len(axes), get_thread_count()) * solver_bytes
    fits_at_once = parallel_bytes < get_available_memory()
    solutions: Iterator[AxisSolution] = (
        map_parallel(solve_axis, axes) if fits_at_once else map(solve_axis, track_progress(axes))
    )
    return dict(zip(axes, solutions, strict=True))


def _solve_network(
    field: np.ndarray, mask: np.ndarray, voxel_size: np.ndarray, axis: int, tolerance: float
) -> tuple[float, np.ndarray]:
    """Return the total flux through the voxels of `mask`, and their potentials.

    The flux is taken as the dissipated power, which no other potential makes smaller. So its error
    is of second order, and equals the sum of the decreases that are still to come.
    """
    node_count = np.count_nonzero(mask)
    potentials = np.empty(node_count)
    if not node_count:
        return 0.0, potentials
    network = Network(
        np.zeros(node_count + 1, np.uint32),
        np.empty(3 * node_count, np.uint32),
        np.empty(3 * node_count, np.float32),
        np.zeros(node_count),
        np.empty(node_count, np.int64),
    )
    residual = np.zeros(node_count)
    face_factors = voxel_size.prod() / np.square(voxel_size)
    node_indices = np.empty(field.shape[1:], np.uint32)
    _build_network(field, mask, face_factors, axis, node_indices, *network, potentials, residual)
    inlet_nodes = np.flatnonzero(residual)
    inlet_conductances = residual[inlet_nodes]
    edge_count = network.row_offsets[-1]
    network = network._replace(
        columns=network.columns[:edge_count], conductances=network.conductances[:edge_count]
    )
    outlet_conductances = network.boundary_conductances - residual
    outlet_nodes = np.flatnonzero(outlet_conductances)
    outlet_conductances = outlet_conductances[outlet_nodes]

    def update_residual() -> float:
        """Recompute the residual from the potentials, and return the dissipated power."""
        inflows = inlet_conductances * (1 - potentials[inlet_nodes])
        outflows = outlet_conductances * potentials[outlet_nodes]
        residual[:] = 0
        residual[inlet_nodes] += inflows
        residual[outlet_nodes] -= outflows
        power = (inflows**2 / inlet_conductances).sum() + (outflows**2 / outlet_conductances).sum()
        return power + _add_edge_flows(*network[:3], potentials, residual)

    power = update_residual()
    # A plane's depth must not decide which axes are coarsened.
    multigrid = Multigrid(network, np.where(np.equal(field.shape, 1), np.inf, voxel_size))
    progress = 0.0
    for decrease in islice(multigrid.iterate(potentials, residual), MAX_ITERATIONS):
        power -= decrease
        # The sum of the residuals is the inflow minus the outflow.
        error = max(_DECREASE_MARGIN * decrease, _IMBALANCE_WEIGHT * abs(residual.sum())) / power
        if 0 <= error <= tolerance:
            return update_residual(), potentials
        progress = max(progress, np.log(abs(error)) / np.log(tolerance))
        report_progress(progress)
    raise RuntimeError(
        f"The flux did not converge to the tolerance {tolerance:g} in {MAX_ITERATIONS} iterations. "
        f"Pass a larger tolerance, or lower the contrast of the conductivities."
    )


@kernel
def _build_network(
    field: np.ndarray,
    mask: np.ndarray,
    face_factors: np.ndarray,
    axis: int,
    node_indices: np.ndarray,
    row_offsets: np.ndarray,
    columns: np.ndarray,
    conductances: np.ndarray,
    boundary_conductances: np.ndarray,
    positions: np.ndarray,
    potentials: np.ndarray,
    inlet_conductances: np.ndarray,
) -> None:
    """Make a node of each voxel of `mask`, with a potential that falls linearly along `axis`.

    `face_factors` is each axis's face area over its voxel size. `node_indices` is one plane to work
    in: before a voxel is reached, it holds the node of the previous plane.
    """
    depth, height, width = field.shape
    length = field.shape[axis]
    node = edge = 0
    for z in range(depth):
        for y in range(height):
            for x in range(width):
                if not mask[z, y, x]:
                    continue
                value = np.float64(field[z, y, x])
                neighbours = ((z - 1, y, x), (z, y - 1, x), (z, y, x - 1))
                for edge_axis, (k, j, i) in enumerate(neighbours):
                    if min(k, j, i) >= 0 and mask[k, j, i]:
                        harmonic_mean = 2 * value * field[k, j, i] / (value + field[k, j, i])
                        columns[edge] = node_indices[j, i]
                        conductances[edge] = harmonic_mean * face_factors[edge_axis]
                        edge += 1
                index = (z, y, x)[axis]
                # An outer face is half a voxel away.
                face_conductance = 2 * value * face_factors[axis]
                if index == 0:
                    inlet_conductances[node] = face_conductance
                    boundary_conductances[node] += face_conductance
                if index == length - 1:
                    boundary_conductances[node] += face_conductance
                potentials[node] = 1 - (index + 0.5) / length
                positions[node] = (z << POSITION_BITS | y) << POSITION_BITS | x
                node_indices[y, x] = node
                node += 1
                row_offsets[node] = edge


@kernel
def _add_edge_flows(
    row_offsets: np.ndarray,
    columns: np.ndarray,
    conductances: np.ndarray,
    potentials: np.ndarray,
    inflows: np.ndarray,
) -> float:
    """Add to each node's `inflows` what its edges carry to it. Return their dissipated power."""
    power = 0.0
    for row in range(len(potentials)):
        for edge in range(row_offsets[row], row_offsets[row + 1]):
            difference = potentials[columns[edge]] - potentials[row]
            flow = conductances[edge] * difference
            inflows[row] += flow
            inflows[columns[edge]] -= flow
            power += flow * difference
    return power


def _compute_flux_density(
    field: np.ndarray, potential: np.ndarray, voxel_size: np.ndarray, axis: int
) -> np.ndarray:
    """Return the magnitude of the flux density, from the mean over each voxel's opposite faces."""
    squares = np.zeros(field.shape, np.float32)
    for face_axis, size in enumerate(voxel_size):
        # Plane by plane, so that nothing else has the size of the volume.
        planes = [np.moveaxis(array, face_axis, 0) for array in (field, potential, squares)]
        conductivities, potentials, totals = planes
        is_driven = face_axis == axis
        flux_before = is_driven * 2 * conductivities[0] * (1 - potentials[0])
        for index, conductivity in enumerate(conductivities):
            if index + 1 < len(conductivities):
                following = conductivities[index + 1]
                mean = 2 * conductivity * following / np.maximum(conductivity + following, 1e-30)
                flux_after = mean * (potentials[index] - potentials[index + 1])
            else:
                flux_after = is_driven * 2 * conductivity * potentials[index]
            flux_after = np.nan_to_num(flux_after)
            totals[index] += np.square((np.nan_to_num(flux_before) + flux_after) / (2 * size))
            flux_before = flux_after
    return np.sqrt(squares, out=squares)
