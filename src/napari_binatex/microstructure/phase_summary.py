"""All measurements of one segmented plane or volume, in a table with a row for each phase.

Axes are named z, y and x: by index, the rows of a section and the planes of a volume would share
one column.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from ..core.image_stack import Array
from ..core.progress import progress_range, track_progress
from ..core.tiling import reduce_values
from .interfaces import compute_triple_line_density
from .local_thickness import BYTES_PER_VOXEL, compute_diameters, tabulate_diameters
from .microstructure_options import SummaryOptions
from .morphometry import compute_interface_areas, describe
from .phase_volume import PhaseVolume, check_memory
from .transport.conduction import AxisSolution, load_volume, solve_conduction, solve_diffusion

# In an isotropic material, a section's perimeter per area times this is the surface per volume.
_SECTION_TO_VOLUME = 4 / np.pi
_SIZE_PERCENTILES = (10, 50, 90)
_TRANSPORT_COLUMNS = ["tortuosity", "relative_diffusivity", "formation_factor"]


@dataclass
class PhaseSummary:
    """The result of `summarize_phases`."""

    table: pd.DataFrame  # Indexed by phase.
    size_tables: dict[Any, pd.DataFrame] = field(default_factory=dict)  # By phase.
    # "thickness" or "intrusion", "potential" and "flux", on the image's grid.
    fields: dict[str, Any] = field(default_factory=dict)


def describe_with_totals(
    image: Array, region: Array, spacing: Sequence[float], **options: Any
) -> pd.DataFrame:
    """Return the table of `describe`, with totals, and with axis names instead of indices."""
    ndim = len(spacing)
    table = describe(image, region, ndim=ndim, spacing=spacing, channel_axis="none", **options)
    total_volume = reduce_values(len, operator.add, image, region) * prod(spacing)
    column_names = {
        f"{measure}_{index}": f"{measure}_{axis}"
        for measure in ("spans", "chord")
        for index, axis in enumerate("zyx"[-ndim:])
    }
    return table.rename(columns=column_names).assign(
        ndim=ndim,
        volume=table["share"] * total_volume,
        total_surface=table["surface"] * total_volume,
        surface_in_3d=table["surface"] * (_SECTION_TO_VOLUME if ndim == 2 else 1),
    )


def summarize_phases(
    image: Array,
    region: Array,
    phases: Sequence[float] | None,
    options: SummaryOptions,
    *,
    keep_fields: bool = False,
) -> PhaseSummary:
    """Describe every phase of a plane or a volume, and add sizes and tortuosity for `phases`.

    None stands for all phases. One that is absent has a volume fraction of 0 and no other values.
    With `keep_fields`, the result has the fields of the last phase, and of the first axis.
    """
    spacing = options.spacing or (1.0,) * image.ndim
    if phases is not None:
        phases = [convert_phase(phase, image.dtype) for phase in phases]
    summary = PhaseSummary(pd.DataFrame())
    rows: dict[Any, dict[str, float]] = {phase: {} for phase in phases or ()}
    shared_columns = {}
    # These come first, since they may be refused for lack of memory.
    with progress_range(0, 0.8):
        if options.sizes or options.tortuosity:
            volume = load_volume(image, region, spacing)
            if options.sizes:
                check_memory(volume.image_shape, BYTES_PER_VOXEL)
            for phase in track_progress(phases or _as_numbers(volume.phase_values).tolist()):
                rows[phase] = _measure_phase(volume, phase, options, summary, keep_fields)
    if options.conductivities is not None:
        with progress_range(0.8, 0.1):
            table, solutions = solve_conduction(
                image, options.conductivities, region, options, keep_fields=keep_fields
            )
        shared_columns = _flatten_axes(table, image.ndim)
        summary.fields |= get_transport_fields(solutions)

    with progress_range(0.9, 0.05):
        table = describe_with_totals(
            image, region, spacing, errors=True, precision=options.precision
        )
    table.index = pd.Index(_as_numbers(table.index.to_numpy()), name="phase")
    if options.interfaces and len(table) > 2:
        with progress_range(0.95, 0.05):
            areas = compute_interface_areas(image, spacing=spacing, region=region)
            density = compute_triple_line_density(image, spacing=spacing, region=region)
        table[[f"interface_{phase:.10g}" for phase in table.index]] = areas.to_numpy()
        shared_columns["triple_line_density"] = density
    absent_phases = [phase for phase in rows if phase not in table.index]
    table = table.reindex([*table.index, *absent_phases]).fillna(
        {"share": 0.0, "volume": 0.0, "ndim": image.ndim}
    )
    summary.table = table.join(pd.DataFrame(rows.values(), list(rows))).assign(**shared_columns)
    summary.table.index.name = "phase"
    return summary


def convert_phase(phase: Any, dtype: np.dtype) -> float:
    """Return `phase` as a table has it for an image of `dtype`: 0.1 differs in float32."""
    if dtype.kind == "f":
        return float(dtype.type(phase))
    return int(phase) if float(phase).is_integer() else float(phase)


def _as_numbers(values: np.ndarray) -> np.ndarray:
    """Convert phase values to the types of a table: False and True become 0 and 1."""
    return values.astype(float if values.dtype.kind == "f" else int)


def _measure_phase(
    volume: PhaseVolume,
    phase: float,
    options: SummaryOptions,
    summary: PhaseSummary,
    keep_fields: bool,
) -> dict[str, float]:
    """Return the cells of one phase's row, and add its sizes and fields to `summary`."""
    cells: dict[str, float] = {}
    if phase not in volume.phase_values:
        return cells
    if options.tortuosity:
        with progress_range(0, 0.8):
            needs_fields = keep_fields and options.conductivities is None
            table, solutions = solve_diffusion(volume, phase, options, keep_fields=needs_fields)
        cells |= _flatten_axes(table[[*_TRANSPORT_COLUMNS, "percolating_fraction"]], volume.ndim)
        summary.fields |= get_transport_fields(solutions)
    # A phase that fills the sample has no walls, and so no size.
    if options.sizes and len(volume.phase_values) > 1:
        mask = volume.select_phase(phase)
        with progress_range(0.8, 0.2):
            diameters = compute_diameters(volume, mask, options.method)
        sizes = summary.size_tables[phase] = tabulate_diameters(diameters[mask])
        cells["mean_diameter"] = sizes["diameter"] @ sizes["volume_fraction"]
        for percentile in _SIZE_PERCENTILES:
            row = sizes["cumulative_fraction"].searchsorted(percentile / 100)
            cells[f"diameter_d{percentile}"] = sizes["diameter"][row]
        if keep_fields:
            summary.fields[options.method] = volume.to_image_grid(diameters, 0)
    return cells


def _flatten_axes(table: pd.DataFrame, ndim: int) -> dict[str, float]:
    """Convert a table with a row per axis to cells such as "tortuosity_z"."""
    return {
        f"{name}_{'zyx'[axis - ndim]}": value
        for name in table
        for axis, value in table[name].items()
    }


def get_transport_fields(solutions: Mapping[int, AxisSolution]) -> dict[str, np.ndarray]:
    """Return the potential and the flux of the first axis, if they were kept."""
    solution = next(iter(solutions.values()))
    if solution.potential is None or solution.flux is None:
        return {}
    return {"potential": solution.potential, "flux": solution.flux}
