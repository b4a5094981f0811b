"""The "Measure microstructure" widget, and the formatting of its table."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import napari
import numpy as np
import pandas as pd
from magicgui.widgets import LineEdit
from napari.layers import Labels, Layer

from ...layers import microstructure_layer, phase_measurements
from ...layers.layer_job import Job
from ...layers.layer_view import LayerView
from ...layers.microstructure_layer import Microstructure
from ...layers.output_layers import JOB_KEY
from ...layers.transforms import parse_pixel_size, set_pixel_size
from ...microstructure.microstructure_options import SummaryOptions, parse_conductivities
from .. import charts
from ..charts import get_unit_symbol
from ..controls.basic_controls import (
    NO_RESULT,
    CollapsibleOptions,
    create_button,
    create_combo_box,
    create_form,
    create_planes_choice,
    create_row,
    set_choices,
    set_placeholder,
)
from ..controls.binarization import ForegroundControls
from ..controls.layer_controls import LayerChoice
from ..controls.option_controls import OptionControls
from ..controls.result_views import Table, format_number
from ..job_runner import UpdateGenerator
from ..panel import Panel
from ..viewer_state import is_stack

_MESH_FILES = "Surface mesh (*.stl *.ply)"
_VOLUME_FILES = "Raw with a MetaImage header, VTK or TIFF (*.mhd *.vti *.tif)"
# The measures in which a section can be compared with a volume.
_SECTION_COLUMNS = ("share", "share_low", "share_high", "surface_in_3d")


def _list_row_titles(columns: pd.Index, ndim: int, unit: str) -> dict[str, str]:
    """Return the title of each column of `Microstructure.phases` that the table shows."""

    def name_axes(name: str, title: str) -> dict[str, str]:
        return {f"{name}_{axis}": title.format(axis) for axis in "zyx"}

    is_volume = ndim == 3
    interface_titles = {
        name: f"Interface with {name.removeprefix('interface_')} (1/{unit})"
        for name in columns
        if name.startswith("interface_")
    }
    return {
        "share": "Volume fraction" if is_volume else "Area fraction",
        "interval": "95% interval",
        "mean_diameter": f"Mean diameter ({unit})",
        "diameter_d50": f"Median diameter ({unit})",
        **name_axes("tortuosity", "Tortuosity factor, {}"),
        **name_axes("conductivity", "Conductivity, {}"),
        "surface_in_3d" if is_volume else "surface": (
            f"Specific surface (1/{unit})" if is_volume else f"Perimeter/area (1/{unit})"
        ),
        **interface_titles,
        "triple_line_density": f"Triple {'line' if is_volume else 'points'} (1/{unit}²)",
        "largest_piece": "In the largest piece",
        "volume": f"Volume ({unit}³)" if is_volume else f"Area ({unit}²)",
        "required_length": f"Representative edge ({unit})",
    }


def _format_cell(rows: pd.DataFrame, name: str) -> str | None:
    """Format one image's value, or the mean and the standard deviation of several."""
    if name == "interval":
        low, high = rows[["share_low", "share_high"]].iloc[0]
        return f"{low:.3f} to {high:.3f}" if len(rows) == 1 and pd.notna(low) else None
    if "phase" in rows and name == f"interface_{rows['phase'].iloc[0]:g}":
        return None  # A phase has no interface with itself.
    values = rows[name].dropna().astype(float) if name in rows else pd.Series(dtype=float)
    finite = values[np.isfinite(values)]
    if finite.empty:
        return None if values.empty else "no path"
    text = format_number(finite.mean())
    if len(finite) > 1:
        text += f" ± {format_number(finite.std(), 2)}"
    return text + (f"; {len(values) - len(finite)} no path" if len(finite) < len(values) else "")


def _format_table(result: Microstructure) -> pd.DataFrame:
    """Return a row for each measure, and a column for the phase, other phases and the example."""
    phases = result.phases
    is_selected = phases["phase"] == result.phase
    rows = phases[is_selected & ~phases["is_example"]]
    ndim, unit = rows[["ndim", "unit"]].iloc[0]
    title = f"Mean ± SD of {len(rows)}" if len(rows) > 1 else f"Phase {result.phase:g}"
    groups = {title: rows}
    if len(example := phases[is_selected & phases["is_example"]]):
        title = "Example"
        if (example_unit := example["unit"].iloc[0]) != unit:
            title += f", in {get_unit_symbol(example_unit)}"
        if example["ndim"].iloc[0] != ndim:
            title += " (2-D)"
            example = example.filter(_SECTION_COLUMNS)
        groups[title] = example
    elif len(rows) == 1 and len(phases) > 2:
        groups |= {
            f"Phase {phase:g}": other for phase, other in phases[~is_selected].groupby("phase")
        }
    titles = _list_row_titles(phases.columns, ndim, get_unit_symbol(unit))
    cells = {
        group_title: {titles[name]: _format_cell(group, name) for name in titles}
        for group_title, group in groups.items()
    }
    return pd.DataFrame(cells).dropna(how="all")


class MicrostructureWidget(Panel):
    """Measures one phase through `layers.measure_microstructure`, and exports it."""

    introduction = (
        "Measure porosity, surface, pore sizes and tortuosity. First, open a segmented or grey "
        "image or volume."
    )
    sample_key = "volume_with_hole"

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "microstructure")
        self.result: Microstructure | None = None
        self._is_grey = False
        self._surveyed_id: Any = None  # Of the layer that the phase controls are for.
        self._displayed_size = ""
        self._offers_example = False
        self._phase_runner = self.create_runner()
        self._create_inputs()
        self._create_results()
        self.run_button = create_button(
            "Measure",
            "Measure the phase, and add its thickness and flux as layers.",
            lambda: self._run_with_phases(self._run_measurement),
        )
        self._create_export_actions()
        self.watch_controls(self.image, self.region, self.planes)
        self.viewer.dims.events.range.connect(self._show_voxel_size)
        self.build_steps(
            {
                "Sample": [
                    create_form(self.image, self.voxel_size, self.region, self.planes, self.example)
                ],
                "Phase to measure": [
                    create_form(self.phase),
                    self.foreground.widget,
                    create_row(self.job_options["sizes"], self.job_options["tortuosity"]),
                    CollapsibleOptions(
                        *self.job_options.list_others("sizes", "tortuosity"),
                        self.axis,
                        self.conductivities,
                    ),
                ],
            },
            [self.run_button],
            {"Table": [self.table], "Sizes": [self.plot]},
            [list(self.export_actions.values()), [self.code_exporter.python_button]],
        )

    def _create_inputs(self) -> None:
        self.image = LayerChoice(
            self.viewer, "Layer", "A segmented image or volume, or a grey one to threshold."
        )
        self.voxel_size = LineEdit(
            label="Voxel size",
            tooltip="Such as 1.3 um, or 2 x 0.5 x 0.5 um for z, y and x. It becomes the layer's "
            "scale, and lengths are in its unit.",
        )
        self.voxel_size.native.returnPressed.connect(self._apply_voxel_size)
        self.region = LayerChoice(
            self.viewer,
            "Region",
            "A mask of the sample, such as a round core. One plane of it serves for all.",
            (Labels,),
            "whole image",
        )
        self.planes = create_planes_choice(volume=True, default="volume")
        self.example = LayerChoice(
            self.viewer,
            "Example",
            "The texture that the layer was synthesised from. Its values are shown alongside.",
            placeholder="none",
        )
        self.phase = create_combo_box(
            "Phase", {}, "The value of the pores, or of the solid to measure."
        )
        self.foreground = self.create_foreground_controls(ForegroundControls, self.planes)
        self.job_options = OptionControls(SummaryOptions)
        self.axis = create_combo_box(
            "Flow along",
            {"each axis": "all", "z": "z", "y": "y", "x": "x"},
            "The direction of diffusion and conduction. The flux layer is for the first axis.",
        )
        self.conductivities = LineEdit(
            label="Conductivities",
            tooltip="Each phase's thermal or electrical conductivity, for that of the mixture. "
            "0 is an insulator. In a thresholded layer, the foreground is phase 1.",
        )
        set_placeholder(self.conductivities, "none; or 0=0.6, 1=7.7")

    def _create_results(self) -> None:
        self.table = Table(
            "The volume fraction of the pores is the porosity. The interval is for the material "
            "that the image samples. An image with the representative edge would give the fraction "
            "to within 5% of its value. Export has more columns.",
            row_names=True,
            max_rows=16,
        )
        self.plot = self.create_plot(200, "How much of the phase's volume has each diameter.")

    def _create_export_actions(self) -> None:
        entries = {
            "phases": ("Table of phases (CSV)…", "Save all measures.", self._save_phases),
            "sizes": ("Size distribution (CSV)…", "Save each diameter's volume.", self._save_sizes),
            "plot": ("Size histogram (PNG, SVG, PDF)…", "Save the plot.", self._save_plot),
            "mesh": ("Surface mesh (STL, PLY)…", "Save the phase's surface.", self._save_mesh),
            "volume": ("Voxels (raw, VTK, TIFF)…", "Save them for a simulator.", self._save_volume),
        }
        self.export_actions = {
            name: create_button(*entry, enabled=False) for name, entry in entries.items()
        }

    def update_controls(self) -> None:
        image = self.image.value
        self.planes.visible = is_stack(image)
        self._suggest_example()
        self._show_voxel_size()
        self._phase_runner.stop()
        if image is None:
            self._show_phases([])
        else:
            self._phase_runner.start(self._prepare_preview_job, self._show_phases)

    def _prepare_preview_job(self) -> Job[Any]:
        """List the phases. Of a lazy layer, only the displayed plane is read before a click."""
        image = self.image.value
        planes: Any = self.planes.value if LayerView(image, "all").is_in_memory else "this"
        return microstructure_layer.list_phases.job(image, planes=planes)

    def _show_phases(self, values: list[float] | None) -> None:
        """Offer the phases `values`, or for None the threshold controls."""
        was_grey, self._is_grey = self._is_grey, values is None
        self.phase.visible = not self._is_grey
        image = self.image.value
        is_new_layer = self._surveyed_id != (image and image.unique_id)
        self._surveyed_id = image and image.unique_id
        self.foreground.set_image(image if self._is_grey else None, region=self.region.value)
        if self._is_grey and (is_new_layer or not was_grey):
            self.foreground.dark.value = True  # Pores are dark in CT and electron micrographs.
        selected_phase = None if is_new_layer else self.phase.value
        set_choices(self.phase, [(f"{value:g}", value) for value in values or ()])
        if values:
            # The foreground of two phases; of more, the pores are usually first.
            default_phase = values[-1 if len(values) == 2 else 0]
            self.phase.value = selected_phase if selected_phase in values else default_phase

    def _suggest_example(self) -> None:
        """Offer the source of a synthesised layer."""
        metadata = self.image.value.metadata if self.image.value else {}
        is_synthesis = metadata.get(JOB_KEY) == "synthesis"
        names = [metadata.get("source")] if is_synthesis else []
        sources = [layer for layer in self.viewer.layers if layer.name in names]
        self.example.suggest_layer(sources[0] if sources else None)
        self._offers_example = is_synthesis or (
            self.image.value is not None and self.image.value.ndim > 3
        )
        self.example.visible = self._offers_example

    def _show_voxel_size(self) -> None:
        text = ""
        if self.image.value is not None:
            view = LayerView(self.image.value, "volume")
            sizes = [f"{size:.6g}" for size in view.spacing]
            numbers = sizes[0] if len(set(sizes)) == 1 else " × ".join(sizes)
            text = f"{numbers} {get_unit_symbol(str(view.unit))}"
        if text != self._displayed_size:  # Otherwise keep what the user is typing.
            self.voxel_size.value = self._displayed_size = text

    def _apply_voxel_size(self) -> bool:
        """Give a newly typed size to the layer and to those over it. Return whether it is valid."""
        image = self.image.value
        if image is None or self.voxel_size.value == self._displayed_size:
            return True
        axes = LayerView(image, "volume").axes
        try:
            sizes, unit = parse_pixel_size(self.voxel_size.value, len(axes))
        except ValueError as error:
            self.show_error(error)
            return False
        for layer in _list_aligned_layers(image, self.viewer.layers):
            offset = image.ndim - layer.ndim
            layer_axes = [axis - offset for axis in axes if axis >= offset]
            set_pixel_size(layer, layer_axes, sizes[-len(layer_axes) :], unit)
        self.viewer.reset_view()
        self._displayed_size = ""
        self._show_voxel_size()
        return True

    def describe_layer(self, layer: Layer, planes: str) -> None:
        """Measure the phases of one whole layer."""
        self.image.value = layer
        self.region.value = None
        self.planes.value = planes
        self._run_with_phases(self._run_measurement)

    def _run_with_phases(self, action: Callable[[], None]) -> None:
        """Call `action` once the controls are current: the layer may be new, lazy or edited."""
        if not self._apply_voxel_size():
            return
        image, region = self.image.value, self.region.value

        def prepare_job() -> Job[Any]:
            job = microstructure_layer.list_phases.job(
                image, region=region, planes=self.planes.value
            )
            return Job(job.work)  # Without its call, which Copy Python would record.

        def run_action(values: list[float] | None) -> None:
            self._show_phases(values)
            action()

        self._phase_runner.stop()
        self.run_job("Reading", prepare_job, run_action, image, region)

    def _get_selection(self) -> dict[str, Any]:
        """Return the keywords that select the sample and make its phases."""
        foreground = self.foreground.value if self._is_grey else None
        return {"region": self.region.value, "foreground": foreground}

    def _get_phase(self) -> float | None:
        return None if self._is_grey else self.phase.value

    def _run_measurement(self) -> None:
        image = self.image.value
        example = self.example.value if self._offers_example else None

        def prepare_job() -> Job[Microstructure]:
            view = LayerView(image, self.planes.value)
            axis_names = "zyx"[-view.ndim :]
            if (axis_name := self.axis.value) not in ("all", *axis_names):
                raise ValueError(f"A plane has no axis {axis_name}. Choose another in Flow along.")
            self._min_spacing = min(view.spacing)
            return microstructure_layer.measure_microstructure.job(
                image,
                self._get_phase(),
                **self._get_selection(),
                planes=self.planes.value,
                example=example,
                axis=None if axis_name == "all" else axis_names.index(axis_name),
                conductivities=parse_conductivities([self.conductivities.value]) or None,
                **self.job_options.get_values(),
            )

        # After an error, the last numbers would mislead.
        self.result_tabs.set_pages_visible(False)
        for button in self.export_actions.values():
            button.set_disabled_reason(NO_RESULT)
        self.run_job("Measuring", prepare_job, self._show_result, image, self.region.value)

    def _show_result(self, result: Microstructure) -> UpdateGenerator:
        self.result = replace(result, layers=[])  # A deleted layer must be freed.
        layers = yield from self.outputs.add_layers(result.layers, replace=True)
        for layer, new_layer in zip(layers, result.layers, strict=True):
            layer.contrast_limits_range = layer.contrast_limits = new_layer.contrast_limits
        self.result_tabs.select_page("Table")
        self.table.show_table(_format_table(result))
        has_sizes = not result.sizes.empty
        self.result_tabs.set_pages_visible(has_sizes, "Sizes")
        if has_sizes:
            unit = result.sizes["unit"].iloc[0]
            self.plot.set_chart(
                partial(
                    charts.plot_size_histogram,
                    sizes=result.sizes[result.sizes["unit"] == unit],
                    unit=unit,
                    min_bin_width=2 * self._min_spacing,
                )
            )
        reasons = {} if has_sizes else dict.fromkeys(("sizes", "plot"), "No sizes were measured.")
        if result.phases["ndim"].iloc[0] != 3:
            reasons["mesh"] = "A mesh needs a volume."
        for name, button in self.export_actions.items():
            button.set_disabled_reason(reasons.get(name))
        self.show_status(f"Measured phase {result.phase:g}.{result.note}")

    def _save_phases(self) -> None:
        if self.result:
            self.files.save_table("phases", self.result.phases)

    def _save_sizes(self) -> None:
        if self.result:
            self.files.save_table("sizes", self.result.sizes)

    def _save_plot(self) -> None:
        self.files.save_plot(self.plot)

    def _save_mesh(self) -> None:
        write = phase_measurements.write_mesh.job
        self._export(partial(write, phase=self._get_phase()), "surface.stl", _MESH_FILES)

    def _save_volume(self) -> None:
        self._export(phase_measurements.write_phases.job, "phases.mhd", _VOLUME_FILES)

    def _export(self, prepare_job: Callable[..., Job[None]], name: str, filters: str) -> None:
        """Ask for a path, and write the selected layer's phases there."""
        image, selection = self.image.value, self._get_selection()

        def prepare_write(path: Path, *, overwrite: bool) -> Job[None]:
            # Without its call, which would replace the measurement in Copy Python.
            return Job(prepare_job(path, image, **selection, overwrite=overwrite).work)

        self.run_save_job(name, filters, prepare_write, image, self.region.value)


def _list_aligned_layers(image: Layer, layers: Any) -> list[Layer]:
    """Return `image`, and the results and masks that lie on its grid."""
    shape = tuple(image.data.shape[: image.ndim])

    def is_aligned(layer: Layer) -> bool:
        is_result = layer.metadata.get("source_id") == str(image.unique_id)
        is_mask = isinstance(layer, Labels) and tuple(layer.data.shape) == shape[-layer.ndim :]
        return (is_result or is_mask) and np.allclose(layer.scale, image.scale[-layer.ndim :])

    return [layer for layer in layers if layer is image or is_aligned(layer)]
