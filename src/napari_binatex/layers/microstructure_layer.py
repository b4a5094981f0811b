"""Reads the phases of a layer, and measures its whole microstructure in one call."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Image, Labels, Layer
from napari.utils.colormaps import AVAILABLE_COLORMAPS, Colormap

from ..core.image_stack import Array
from ..core.label_index import get_plane_column_names
from ..core.phases import MAX_AUTO_PHASES, find_distinct_values
from ..core.progress import track_progress
from ..core.sampling import extract_sample
from ..microstructure import local_thickness
from ..microstructure.microstructure_options import SummaryOptions
from ..microstructure.phase_summary import (
    PhaseSummary,
    convert_phase,
    summarize_phases,
)
from ..microstructure.phase_volume import (
    MAX_DESCRIBED_PHASES,
    check_memory,
    find_phase_values,
    resolve_phase,
)
from ..synthesis.value_kinds import infer_kind
from .binarize_layer import Binarization, Foreground, format_foreground, was_binarized
from .layer_job import Job, layer_function
from .layer_view import LayerView, Planes
from .output_layers import JOB_KEY, ResultData, create_image_layer

_COLORMAPS = {
    "potential": "turbo",
    "flux": "inferno",
    "thickness": "viridis",
    "intrusion": "viridis",
}
# The flux peaks in a few throats, so its display saturates at this quantile.
_FLUX_QUANTILE = 0.99
_MAX_QUANTILE_SAMPLE = 1 << 20
# Three float32 fields, of each image and of the assembled stack.
_FIELD_BYTES_PER_VOXEL = 24


def find_layer_phases(view: LayerView, pixels: Array, region: Array) -> np.ndarray | None:
    """Return the values of a label map, or None for grey values, as inpainting tells them apart.

    Of more than `MAX_DESCRIBED_PHASES` labels, only one more than that is listed.
    """
    values = find_distinct_values(pixels, region, MAX_DESCRIBED_PHASES)
    if isinstance(view.layer, Labels) or len(values) <= MAX_AUTO_PHASES:
        return values
    if view.is_converted_to_grey:
        return None
    with suppress(ValueError):  # Ordered bands could be either, and count as grey.
        sample = extract_sample([pixels], region, view.ndim)
        kind, _ = infer_kind(view.layer.metadata.get("kind", "auto"), lambda _: [values], [sample])
        return values if kind == "phases" else None
    return None


@layer_function
def list_phases(image: Layer, *, region: Layer | None = None, planes: Planes) -> Job[Any]:
    """Return the phases that can be measured in a layer, or None if it needs a threshold."""
    source = PhaseSource(image, region, planes, None)

    def compute() -> list[float] | None:
        values = find_layer_phases(source.view, source.view.read_pixels(), source.region)
        if values is None:
            return None
        return [0, 1] if len(values) > MAX_DESCRIBED_PHASES else (values * 1).tolist()

    return Job(compute)


class PhaseSource:
    """A snapshot of a layer and its region. The methods may then be called on any thread."""

    def __init__(
        self,
        image: Layer,
        region: Layer | None,
        planes: Planes,
        foreground: Foreground | None,
        *,
        displayed_only: bool = False,
    ) -> None:
        if not isinstance(foreground, Foreground | None):
            raise TypeError(
                f"foreground must be such as Foreground(dark=True), not {foreground!r}."
            )
        self.view = LayerView(image, planes, displayed_only=displayed_only)
        self.region = self.view.align_optional_mask(region, "region")
        self.foreground = foreground
        self.binarization: Binarization = {}
        self.spacing = self.view.spacing
        self.unit = str(self.view.unit)
        self.leading_shape = self.view.shape[: -self.view.ndim]

    def read_phases(self) -> Array:
        """Return the layer's values, or 1 on the foreground and on any of very many labels."""
        pixels = self.view.read_pixels()
        if self.foreground is not None:
            pixels, self.binarization = self.foreground.of(pixels, self.region)
            return pixels
        values = find_layer_phases(self.view, pixels, self.region)
        has_objects = values is not None and len(values) > MAX_DESCRIBED_PHASES
        return pixels != 0 if has_objects else pixels

    def resolve_phase(self, pixels: Array, phase: Any) -> Any:
        """Validate `phase` on the whole stack, since one image may lack some values."""
        return resolve_phase(phase, find_phase_values(pixels, self.region))

    def map_images[T](self, pixels: Array, function: Callable[[Array, Array], T]) -> list[T]:
        """Return `function(image, region)` for each plane or volume."""
        results = []
        for index in track_progress(list(np.ndindex(self.leading_shape))):
            try:
                region = None if self.region is None else self.region[index]
                results.append(function(pixels[index], region))
            except ValueError as error:
                if not index:
                    raise
                raise ValueError(f"Plane {', '.join(map(str, index))}: {error}") from error
        return results

    def map_phase[T](self, function: Callable[..., T], phase: Any, **options: Any) -> list[T]:
        """Return the result of an array function of one phase, for each plane or volume."""
        pixels = self.read_phases()
        options |= {"phase": self.resolve_phase(pixels, phase), "spacing": self.spacing}
        return self.map_images(
            pixels, lambda image, region: function(image, region=region, **options)
        )

    def map_phases[T](self, function: Callable[..., T], **options: Any) -> list[T]:
        """Return the result of an array function of all phases, for each plane or volume."""
        return self.map_images(
            self.read_phases(),
            lambda image, region: function(image, region=region, spacing=self.spacing, **options),
        )

    def join_tables(self, tables: list[Any]) -> Any:
        """Concatenate a table for each plane or volume, under its index if there are several."""
        table = tables[0]
        if len(tables) > 1:
            names = get_plane_column_names(len(self.leading_shape))
            table = pd.concat(tables, keys=list(np.ndindex(self.leading_shape)), names=names)
        table.attrs["unit"] = self.unit
        return table

    def join_fields(self, fields: list[dict[str, np.ndarray]]) -> dict[str, ResultData]:
        """Stack the fields of each plane or volume. Those that an image lacks are NaN there."""
        results = {}
        missing = np.broadcast_to(np.float32("nan"), self.view.shape[-self.view.ndim :])
        for name in _COLORMAPS:
            if any(name in image_fields for image_fields in fields):
                arrays = [image_fields.get(name, missing) for image_fields in fields]
                data = (np.stack(arrays) if len(arrays) > 1 else arrays[0]).reshape(self.view.shape)
                limits = (0.0, _estimate_upper_limit(name, data))
                results[name] = ResultData([self.view.restore_axes(data)], limits, None, False)
        return results

    def create_layers(self, results: dict[str, ResultData], **settings: Any) -> list[Image]:
        """Return a layer for each field. It is transparent where the field is 0 or NaN."""
        settings |= {**self.binarization, "unit": self.unit}
        layers = []
        for name, result in results.items():
            base = _COLORMAPS[name]
            colours = AVAILABLE_COLORMAPS[base].colors
            colormap = Colormap(colours, name=f"{base}, clear at 0", low_color=(0, 0, 0, 0))
            style = {"colormap": colormap, "blending": "translucent"}
            layers.append(create_image_layer(self.view, result, name, settings, **style))
        return layers


def _estimate_upper_limit(name: str, data: np.ndarray) -> float:
    if name != "flux":
        return float(np.fmax.reduce(data, axis=None, initial=0)) or 1.0
    values = data.flat[:: 1 + data.size // _MAX_QUANTILE_SAMPLE]
    values = values[values > 0]
    return float(np.quantile(values, _FLUX_QUANTILE)) if values.size else 1.0


@dataclass(frozen=True)
class Microstructure:
    """The result of `measure_microstructure`.

    Attributes
    ----------
    phase : number
        The phase whose sizes and tortuosity were measured.
    phases : DataFrame
        A row for each phase of each plane or volume, with its `layer`, `is_example` and `unit`.
        It has the columns of `napari_binatex.describe` with errors, and the totals `volume` and
        `total_surface`. `phase` also has `mean_diameter`, the percentiles `diameter_d10`,
        `diameter_d50` and `diameter_d90`, and the columns of `compute_tortuosity`. Three or more
        phases have `triple_line_density`, and `interface_2` for the area shared with phase 2.
        A column for one axis ends in z, y or x, as do `tortuosity_z` and `conductivity_z`.
    sizes : DataFrame
        The rows of `compute_size_distribution`, for each plane or volume.
    layers : list of Image layers
        The potential and the flux along the first axis that was solved, and the diameters.
    note : str
        Which planes and threshold were used, as sentences for a status.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> slit = Labels(np.array([[0, 1, 1, 0]] * 9), name="slit")
    >>> [layer.name for layer in bt.layers.measure_microstructure(slit).layers]
    ['slit potential', 'slit flux', 'slit thickness']
    """

    phase: float
    phases: pd.DataFrame
    sizes: pd.DataFrame
    layers: list[Image]
    note: str


@layer_function
def measure_microstructure(
    image: Layer,
    phase: Any = None,
    *,
    region: Layer | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    example: Layer | None = None,
    sizes: bool = True,
    method: str = "thickness",
    tortuosity: bool = True,
    interfaces: bool = True,
    conductivities: Mapping[Any, float] | None = None,
    axis: int | None = None,
    tolerance: float = 1e-4,
    precision: float = 0.05,
) -> Job[Microstructure]:
    """Measure volume fractions, pore sizes, tortuosity and interfaces in one call.

    Parameters
    ----------
    image, region, planes, foreground, precision
        As for `describe`.
    phase : number, optional
        The phase whose sizes and tortuosity are measured; by default the larger of two.
    example : layer, optional
        What `image` was synthesised from. It is measured whole, with the same threshold. A section
        beside volumes gets no sizes, tortuosity or interfaces, which would not be comparable.
    sizes, tortuosity, interfaces : bool
        Whether to include each. Without them, a layer need not fit in memory.
    method : {"thickness", "intrusion"}
        As for `compute_size_distribution`.
    conductivities : dict, optional
        Add the effective conductivity. The potential and the flux are then those of conduction.
    axis, tolerance
        As for `compute_tortuosity`.

    Returns
    -------
    Microstructure
        It has the tables `phases` and `sizes`, and the fields as `layers`.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> slit = Labels(np.array([[0, 1, 1, 0]] * 9), scale=(2, 2), units="um")
    >>> row = bt.layers.measure_microstructure(slit).phases.set_index("phase").loc[1]
    >>> row[["share", "mean_diameter", "tortuosity_y"]].astype(float).round(3).tolist()
    [0.5, 4.0, 1.0]
    """
    options = SummaryOptions.from_arguments(locals())
    source = PhaseSource(image, region, planes, foreground)
    sources = [source]
    if example is not None:
        example_planes: Planes = "volume" if source.view.ndim == 3 else "all"
        sources.append(PhaseSource(example, None, example_planes, None))
    metadata = dict(source.view.layer.metadata)

    def compute() -> tuple[Microstructure, dict[str, ResultData]]:
        if prod(source.leading_shape) > 1 and (sizes or tortuosity or conductivities):
            check_memory(source.view.shape, _FIELD_BYTES_PER_VOXEL)
        tables = []
        weights = [prod(item.view.shape) for item in sources]
        for item in track_progress(sources, weights):
            item_options = options
            if item is not source:
                item_options = _match_example(item, source, metadata, options)
            pixels = item.read_phases()
            if item is source:
                value = convert_phase(source.resolve_phase(pixels, phase), pixels.dtype)
            summaries = _summarize_images(item, pixels, value, item_options, item is source)
            tables.append(_tabulate_summaries(item, summaries, is_example=item is not source))
            if item is source:
                fields = source.join_fields([summary.fields for summary in summaries])
        phase_table, size_table = (
            pd.concat(parts, ignore_index=True) for parts in zip(*tables, strict=True)
        )
        note = source.view.format_note()
        if foreground_text := format_foreground(source.binarization):
            note += f" Phase 1 is the values {foreground_text}."
        return Microstructure(value, phase_table, size_table, [], note), fields

    def create_layers(output: tuple[Microstructure, dict[str, ResultData]]) -> Microstructure:
        result, fields = output
        settings = {"phase": result.phase, "conductivities": conductivities, "axis": axis or 0}
        layers = source.create_layers(fields, **settings)
        for layer in layers[:-1]:  # The top one would cover them.
            layer.visible = False
        return replace(result, layers=layers)

    return Job(compute, create_layers)


def _match_example(
    example: PhaseSource, source: PhaseSource, metadata: dict[str, Any], options: SummaryOptions
) -> SummaryOptions:
    """Give `example` the unit and the threshold of `source`, and return its options."""
    if example.view.unit.is_compatible_with(source.view.unit):
        factor = (1.0 * example.view.unit).m_as(source.view.unit)
        example.spacing = tuple(factor * size for size in example.spacing)
        example.unit = source.unit
    binarization = source.binarization
    if not binarization and metadata.get(JOB_KEY) == "synthesis":
        keys = ("threshold", "dark", "foreground", "exchanged")
        binarization = {key: metadata[key] for key in keys if key in metadata}
    if was_binarized(binarization):
        example.foreground = Foreground(
            binarization.get("threshold"),
            binarization.get("dark", False),
            binarization.get("foreground"),
        )
    if example.view.ndim == source.view.ndim:
        return options
    return SummaryOptions(
        sizes=False, tortuosity=False, interfaces=False, precision=options.precision
    )


def _summarize_images(
    source: PhaseSource, pixels: Array, phase: float, options: SummaryOptions, keep_fields: bool
) -> list[PhaseSummary]:
    options = replace(options, spacing=source.spacing)
    return source.map_images(
        pixels,
        lambda image, region: summarize_phases(
            image, region, [phase], options, keep_fields=keep_fields
        ),
    )


def _tabulate_summaries(
    source: PhaseSource, summaries: list[PhaseSummary], *, is_example: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of `Microstructure.phases` and `Microstructure.sizes` for one layer."""
    no_sizes = local_thickness.tabulate_diameters(np.empty(0))
    size_tables = [next(iter(summary.size_tables.values()), no_sizes) for summary in summaries]

    def join_rows(tables: list[pd.DataFrame]) -> pd.DataFrame:
        table = source.join_tables(tables).reset_index().copy()
        table.insert(0, "layer", source.view.names[0])
        return table.assign(is_example=is_example, unit=source.unit)

    return (
        join_rows([summary.table for summary in summaries]),
        join_rows([table.set_index("diameter") for table in size_tables]),
    )
