"""The measurements and exports of a segmented layer, one function for each, in the layer's units.

Each plane or volume of a stack is measured separately. Tables then have its index, as `plane`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Image, Layer

from ..core.image_stack import Array, compute_valid_mask, load_array
from ..io import meshes
from ..io.file_access import PathLike
from ..io.images.formats import write_image
from ..io.images.image_data import ImageData
from ..microstructure import interfaces, local_thickness, morphometry
from ..microstructure.microstructure_options import TransportOptions
from ..microstructure.phase_summary import (
    get_transport_fields,
)
from ..microstructure.phase_volume import (
    find_phase_values,
)
from ..microstructure.transport import conduction
from .binarize_layer import Foreground
from .layer_job import Job, layer_function
from .layer_view import Planes
from .microstructure_layer import PhaseSource
from .output_layers import ResultData


@layer_function
def describe(
    image: Layer,
    region: Layer | None = None,
    *,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    errors: bool = False,
    precision: float = 0.05,
) -> Job[pd.DataFrame]:
    """Measure each phase of a layer, as `napari_binatex.describe` does.

    Parameters
    ----------
    image : Image or Labels layer
        Up to 64 phases. More labels than that are the objects of one phase, 1.
    region : Labels layer, optional
        The sample, such as a round core, is where this is non-zero.
    planes : {"volume", "this", "all"}
        Each volume, the displayed plane, or each plane.
    foreground : Foreground, optional
        A threshold or a choice of values, which makes the phases 1 and 0. A grey layer needs it.
    errors, precision
        As for `napari_binatex.describe`.

    Returns
    -------
    DataFrame, indexed by phase
        Lengths are in the layer's unit, which `attrs["unit"]` names. For a stack of several
        planes or volumes, the first level of the index is `plane`.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> layer = Labels(np.array([[0, 1, 1, 0, 0]] * 2), scale=(0.5, 0.5), units="um")
    >>> table = bt.layers.describe(layer)
    >>> table.loc[1, ["share", "chord_1"]].tolist(), table.attrs["unit"]
    ([0.4, 1.0], 'micrometer')
    """
    source = PhaseSource(image, region, planes, foreground)
    options = {"errors": errors, "precision": precision, "channel_axis": "none"}
    return Job(lambda: source.join_tables(source.map_phases(morphometry.describe, **options)))


@layer_function
def compute_tortuosity(
    image: Layer,
    phase: Any = None,
    *,
    axis: int | None = None,
    region: Layer | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    tolerance: float = 1e-4,
) -> Job[pd.DataFrame]:
    """Compute the tortuosity factor of one phase, as `napari_binatex.compute_tortuosity` does.

    Parameters
    ----------
    image, region, planes, foreground
        As for `describe`.
    phase, axis, tolerance
        As for `napari_binatex.compute_tortuosity`. `axis` counts those of the plane or volume.

    Returns
    -------
    DataFrame, indexed by axis
        `compute_flux` gives the potential and the flux as layers.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> channel = Labels(np.array([[0, 1, 0, 0]] * 3))
    >>> bt.layers.compute_tortuosity(channel)["tortuosity"].round(3).tolist()
    [1.0, inf]
    """
    source = PhaseSource(image, region, planes, foreground)
    options = {"phase": phase, "axis": axis, "tolerance": tolerance}
    return Job(
        lambda: source.join_tables(source.map_phase(conduction.compute_tortuosity, **options))
    )


@layer_function
def compute_conductivity(
    image: Layer,
    conductivities: Mapping[Any, float],
    *,
    axis: int | None = None,
    region: Layer | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    tolerance: float = 1e-4,
) -> Job[pd.DataFrame]:
    """Compute the effective conductivity, as `napari_binatex.compute_conductivity` does.

    Parameters
    ----------
    image, region, planes, foreground
        As for `describe`.
    conductivities, axis, tolerance
        As for `napari_binatex.compute_conductivity`.

    Returns
    -------
    DataFrame, indexed by axis
        `compute_flux` gives the potential and the flux as layers.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> laminate = Labels(np.array([[1, 1, 1], [2, 2, 2]]))
    >>> table = bt.layers.compute_conductivity(laminate, {1: 1.0, 2: 3.0})
    >>> table["conductivity"].round(3).tolist()
    [1.5, 2.0]
    """
    source = PhaseSource(image, region, planes, foreground)
    options = {"conductivities": conductivities, "axis": axis, "tolerance": tolerance}
    return Job(
        lambda: source.join_tables(source.map_phases(conduction.compute_conductivity, **options))
    )


@layer_function
def compute_flux(
    image: Layer,
    phase: Any = None,
    *,
    conductivities: Mapping[Any, float] | None = None,
    axis: int = 0,
    region: Layer | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    tolerance: float = 1e-4,
) -> Job[list[Image]]:
    """Compute the potential and the flux of diffusion through one phase, or of conduction.

    Parameters
    ----------
    image, region, planes, foreground
        As for `describe`.
    phase, axis, tolerance
        As for `compute_tortuosity`.
    conductivities : dict, optional
        As for `compute_conductivity`, instead of `phase`.

    Returns
    -------
    [potential, flux] : Image layers
        The potential falls from 1 to 0 along `axis`, and is NaN off the paths between the two
        faces. The flux is the magnitude of its density, for a mean gradient of 1: in a straight
        channel it is 1, or the conductivity.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> potential, flux = bt.layers.compute_flux(Labels(np.array([[0, 1, 0]] * 2)))
    >>> potential.data[:, 1].tolist(), flux.data[0].tolist()
    ([0.75, 0.25], [0.0, 1.0, 0.0])
    """
    if phase is not None and conductivities is not None:
        raise ValueError("Pass either phase or conductivities, not both.")
    source = PhaseSource(image, region, planes, foreground)
    options = TransportOptions(spacing=source.spacing, axis=axis or 0, tolerance=tolerance)

    def solve(image: Array, region: Array, spacing: Any, phase: Any = None) -> Any:
        if conductivities is None:
            volume = conduction.load_volume(image, region, spacing)
            result = conduction.solve_diffusion(volume, phase, options, keep_fields=True)
        else:
            result = conduction.solve_conduction(
                image, conductivities, region, options, keep_fields=True
            )
        return get_transport_fields(result[1])

    def compute() -> dict[str, ResultData]:
        is_diffusion = conductivities is None
        return source.join_fields(
            source.map_phase(solve, phase) if is_diffusion else source.map_phases(solve)
        )

    settings = {"phase": phase, "conductivities": conductivities, "axis": options.axis}
    return Job(compute, lambda results: source.create_layers(results, **settings))


@layer_function
def compute_local_thickness(
    image: Layer,
    phase: Any = None,
    *,
    region: Layer | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
) -> Job[Image]:
    """Map the local thickness of one phase, as `napari_binatex.compute_local_thickness` does.

    Parameters
    ----------
    image, region, planes, foreground
        As for `describe`.
    phase : number, optional
        The value to measure; by default the larger of two.

    Returns
    -------
    Image layer
        Diameters in the layer's unit, and 0 outside the phase.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> slit = Labels(np.array([[0, 1, 1, 1, 1, 0]] * 9), scale=(0.5, 0.5), units="um")
    >>> bt.layers.compute_local_thickness(slit).data[0].tolist()
    [0.0, 2.0, 2.0, 2.0, 2.0, 0.0]
    """
    source = PhaseSource(image, region, planes, foreground)

    def compute() -> dict[str, ResultData]:
        arrays = source.map_phase(local_thickness.compute_local_thickness, phase)
        return source.join_fields([{"thickness": array} for array in arrays])

    return Job(compute, lambda results: source.create_layers(results, phase=phase)[0])


@layer_function
def compute_size_distribution(
    image: Layer,
    phase: Any = None,
    *,
    method: str = "thickness",
    region: Layer | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
) -> Job[pd.DataFrame]:
    """Return the pore size distribution, as `napari_binatex.compute_size_distribution` does.

    Parameters
    ----------
    image, region, planes, foreground
        As for `describe`.
    phase, method
        As for `napari_binatex.compute_size_distribution`.

    Returns
    -------
    DataFrame
        `diameter` in the layer's unit, `volume_fraction` and `cumulative_fraction`.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> slit = Labels(np.array([[0, 1, 1, 1, 1, 0]] * 9), scale=(0.5, 0.5), units="um")
    >>> bt.layers.compute_size_distribution(slit)["diameter"].tolist()
    [2.0]
    """
    source = PhaseSource(image, region, planes, foreground)
    function = local_thickness.compute_size_distribution
    return Job(lambda: source.join_tables(source.map_phase(function, phase, method=method)))


@layer_function
def compute_interface_areas(
    image: Layer,
    *,
    region: Layer | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
) -> Job[pd.DataFrame]:
    """Measure the interfaces between phases, as `napari_binatex.compute_interface_areas` does.

    Parameters
    ----------
    image, region, planes, foreground
        As for `describe`.

    Returns
    -------
    DataFrame, with the phases as index and as columns
        The area per unit volume, in the inverse of the layer's unit.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> laminate = Labels(np.array([[1, 1, 2, 2]] * 4), scale=(0.5, 0.5), units="um")
    >>> round(float(bt.layers.compute_interface_areas(laminate).loc[1, 2]), 1)
    0.5
    """
    source = PhaseSource(image, region, planes, foreground)
    return Job(lambda: source.join_tables(source.map_phases(morphometry.compute_interface_areas)))


@layer_function
def compute_triple_line_density(
    image: Layer, *, region: Layer | None = None, planes: Planes = "volume"
) -> Job[Any]:
    """Measure the triple phase boundary, as `napari_binatex.compute_triple_line_density` does.

    Parameters
    ----------
    image, region, planes
        As for `describe`.

    Returns
    -------
    float
        The length per unit volume, in the layer's unit. A stack of several planes or volumes
        gives an array, with an entry for each.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> layer = Labels(np.array([[[1, 1], [2, 3]]] * 5), scale=(0.5,) * 3, units="um")
    >>> bt.layers.compute_triple_line_density(layer)
    1.0
    """
    source = PhaseSource(image, region, planes, None)

    def compute() -> Any:
        densities = source.map_phases(interfaces.compute_triple_line_density)
        return np.reshape(densities, source.leading_shape) if densities[1:] else densities[0]

    return Job(compute)


@layer_function
def write_mesh(
    path: PathLike,
    image: Layer,
    phase: Any = None,
    *,
    region: Layer | None = None,
    foreground: Foreground | None = None,
    overwrite: bool = False,
) -> Job[None]:
    """Write the closed surface of one phase in the layer's unit, as `napari_binatex.write_mesh`.

    Parameters
    ----------
    path, phase, overwrite
        As for `napari_binatex.write_mesh`.
    image, region, foreground
        As for `describe`. Of a stack of volumes, the displayed one is written.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> cube = Labels(np.pad(np.ones((4, 4, 4), int), 1), scale=(0.5,) * 3, units="um")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bt.layers.write_mesh(f"{directory}/cube.ply", cube)
    """
    source = PhaseSource(image, region, "volume", foreground, displayed_only=True)
    options: dict[str, Any] = {"spacing": source.spacing, "region": source.region}
    return Job(
        lambda: meshes.write_mesh(path, source.read_phases(), phase, **options, overwrite=overwrite)
    )


@layer_function
def write_phases(
    path: PathLike,
    image: Layer,
    *,
    region: Layer | None = None,
    foreground: Foreground | None = None,
    overwrite: bool = False,
) -> Job[None]:
    """Write the phases that are measured, with their voxel size, as input for a simulator.

    Parameters
    ----------
    path : path
        Such as .mhd (a header beside raw voxels), .vti (VTK) or .tif.
    image, region, foreground
        As for `describe`. Of a stack of volumes, the displayed one is written. Voxels outside the
        sample get the smallest whole number that is no phase.
    overwrite : bool
        Replace an existing file that is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Image
    >>> scan = Image(np.array([[10, 200], [190, 20]]))
    >>> pores = bt.layers.Foreground(100, dark=True)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bt.layers.write_phases(f"{directory}/pores.tif", scan, foreground=pores)
    ...     bt.read_image(f"{directory}/pores.tif").data.tolist()
    [[1, 0], [0, 1]]
    """
    source = PhaseSource(image, region, "volume", foreground, displayed_only=True)

    def write_file() -> None:
        pixels = load_array(source.read_phases())
        region_mask = load_array(source.region)
        values = find_phase_values(pixels, region_mask)
        data = np.asarray(pixels)
        if (valid_mask := compute_valid_mask(pixels, region_mask)) is not None:
            unused_value = np.setdiff1d(np.arange(len(values) + 1), values)[0]
            data = np.where(valid_mask, data, unused_value.item())
        if np.isin(values, np.arange(256)).all():
            data = data.astype(np.uint8)
        axes = "ZYX"[-data.ndim :]
        volume = ImageData(data, axes, spacing=source.spacing, units=source.unit)
        write_image(path, volume, overwrite=overwrite)

    return Job(write_file)
