"""The "Compare textures" widget, and the formatting of its tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import napari
import pandas as pd
from napari.layers import Image, Labels, Layer
from qtpy.QtCore import Qt

from ...layers import compare_layers
from ...layers.annotation import has_grey_values
from ...layers.compare_layers import CompareOptions, Comparison
from ...layers.layer_job import Job
from ...layers.output_layers import JOB_KEY
from ...layers.transforms import inherit_transform
from .. import charts
from ..charts import get_unit_symbol
from ..controls.basic_controls import (
    NO_RESULT,
    CollapsibleOptions,
    create_button,
    create_combo_box,
    create_form,
    create_label,
    create_planes_choice,
    create_row,
    set_choices,
)
from ..controls.binarization import ForegroundControls
from ..controls.layer_controls import LayerChoice, LayerList
from ..controls.option_controls import OptionControls
from ..controls.result_views import Table
from ..panel import Panel
from ..viewer_state import is_stack

# The jobs whose results are textures, as opposed to feature or probability maps.
_TEXTURE_RESULTS = ("binary", "filled", "synthesis")


def _number_names(comparison: Comparison) -> dict[str, str]:
    """Prefix each texture's name with a number, which replaces it in narrow headers."""
    return {name: f"{index}. {name}" for index, name in enumerate(comparison.summary.index, 1)}


def _format_verdict_table(comparison: Comparison) -> pd.DataFrame:
    """Return a row for each texture, with its verdict."""
    likeness = comparison.likeness.set_index("texture")
    verdicts = likeness["alike"].map({True: "yes", False: "no"})
    is_conclusive = likeness["conclusive"].astype(bool)
    columns = {
        "Alike": verdicts.where(is_conclusive, "too small to tell"),
        "Distance": likeness["distance"].astype(float).round(2),
        "Usually up to": likeness["usual_high"].astype(float).round(2),
        "Differs most in": likeness["differs_in"].where(is_conclusive),
    }
    table = pd.DataFrame(columns).reindex(comparison.summary.index)
    return table.fillna({"Alike": "reference"}).rename(_number_names(comparison))


def _format_phase_table(comparison: Comparison, phase: float) -> pd.DataFrame:
    """Return a row for each measure: of one texture's phases, or of each texture's `phase`."""
    phases = comparison.phases
    names = comparison.summary.index
    units = phases["unit"].unique()
    unit = get_unit_symbol(units[0]) if len(units) == 1 else "unit"
    dimensions = set(phases["ndim"])
    if len(names) == 1:
        selected_rows = phases.set_axis([f"Phase {value:g}" for value in phases["phase"]])
    else:
        selected_rows = phases[phases["phase"] == phase].set_index("texture").reindex(names)
        selected_rows = selected_rows.fillna({"share": 0.0}).rename(_number_names(comparison))

    rows: dict[str, Any] = {}
    if len(units) > 1:
        rows["Unit"] = selected_rows["unit"].map(get_unit_symbol, na_action="ignore")
    if dimensions == {2}:
        rows["Area fraction"] = selected_rows["share"]
        rows[f"Area ({unit}²)"] = selected_rows["volume"]
        rows[f"Perimeter ({unit})"] = selected_rows["total_surface"]
        rows[f"Perimeter/area (1/{unit})"] = selected_rows["surface"]
    else:
        # A section's totals and counts are not comparable with a volume's, so they are blank.
        volumes = selected_rows.where(selected_rows["ndim"] == 3)
        rows["Volume fraction"] = selected_rows["share"]
        rows[f"Volume ({unit}³)"] = volumes["volume"]
        rows[f"Surface ({unit}²)"] = volumes["total_surface"]
        rows[f"Specific surface (1/{unit})"] = selected_rows["surface_in_3d"]
    axes = "zyx"[-max(dimensions) :]
    for axis in axes:
        rows[f"Mean chord, {axis} ({unit})"] = selected_rows[f"chord_{axis}"]

    comparable_rows = selected_rows.where(selected_rows["ndim"] == max(dimensions))
    rows["Connected pieces"] = comparable_rows["pieces"].map("{:,.0f}".format, na_action="ignore")
    rows["In the largest piece"] = comparable_rows["largest_piece"].map(
        "{:.1%}".format, na_action="ignore"
    )
    rows["Euler number"] = comparable_rows["euler"].map("{:,.0f}".format, na_action="ignore")
    rows["Percolates along"] = comparable_rows.apply(_format_percolating_axes, axis=1, args=(axes,))
    return pd.DataFrame(rows, dtype=object).T


def _format_percolating_axes(phase_row: pd.Series, axes: str) -> str | None:
    if pd.isna(phase_row["ndim"]):
        return None
    return ", ".join(axis for axis in axes if phase_row[f"spans_{axis}"]) or "none"


def _format_distance_table(comparison: Comparison) -> pd.DataFrame:
    """Return the paper's distances, under the textures' numbers."""
    rows = list(_number_names(comparison).values())
    return pd.DataFrame(comparison.distances.to_numpy(), rows, range(1, len(rows) + 1))


def _format_foreground_table(comparison: Comparison) -> pd.DataFrame:
    """Return the foreground statistics from which the paper's distances are computed."""
    column_names = {
        "share": "Foreground fraction",
        "unseen": "Neighbourhoods not seen",
        "foreground": "Foreground",
    }
    return comparison.summary.rename(index=_number_names(comparison), columns=column_names)


class CompareWidget(Panel):
    """Describes the phases of layers or regions, and tests whether they are alike."""

    introduction = (
        "Tell whether textures are alike. First, open two images, or one with labelled regions."
    )

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "compare")
        self.comparison: Comparison | None = None
        self._is_checking_fill = False
        self._create_inputs()
        self._create_results()
        self._create_save_buttons()
        self.run_button = create_button(
            "Compare",
            "Describe each texture, and tell whether they are alike.",
            self._run_comparison,
        )
        self.images.changed.connect(self._end_fill_check, max_args=0)
        self.watch_controls(self.images, self.reference, self.regions, self.rest)
        self.build_steps(
            {
                "Input": [
                    create_form(
                        self.images,
                        self.reference,
                        self.regions,
                        self.rest,
                        self.merge,
                        self.planes,
                    )
                ],
                "Settings": [
                    self.foreground.widget,
                    CollapsibleOptions(*self.job_options.list_others("rest", "merge")),
                ],
            },
            [self.run_button],
            {
                "Verdict": [self.verdict, self.verdicts],
                "Phases": [create_form(self.phase), self.phases],
                "Curves": [create_row(self._curve_phase, self.axis), self.plot],
                "Distances": [self._distance_title, self.matrix, self.summary],
            },
            [self._save_buttons, [self.code_exporter.python_button]],
        )

    def _create_inputs(self) -> None:
        self.images = LayerList(
            self.viewer,
            "Layers",
            "The textures to compare, or one to describe. With none ticked, all Image layers and "
            "all generated textures are taken.",
            (Image, Labels),
        )
        self.reference = LayerChoice(
            self.viewer,
            "Reference",
            "What the others are compared with. Automatic takes the lowest layer that is not a "
            "result, and a section rather than a volume.",
            placeholder="automatic",
        )
        self.regions = LayerChoice(
            self.viewer, "Regions", "Compare each label of this layer.", (Labels,), "whole layers"
        )
        self.job_options = OptionControls(CompareOptions)
        self.rest = self.job_options["rest"]
        self.merge = self.job_options["merge"]
        self.planes = create_planes_choice(volume=True, default="volume")
        self.foreground = self.create_foreground_controls(ForegroundControls, self.planes)
        purpose = "The foreground is for dt and prop, and for a grey layer's table and curves."
        self.foreground.widget.insert(0, create_label(purpose))

    def _create_results(self) -> None:
        self.verdict = create_label(is_bold=True)
        self.verdicts = Table(
            "Each texture against the reference. It is alike if its distance is no more than "
            "parts of one texture usually give. Click a row to select its layer.",
            row_names=True,
        )
        self.phase = create_combo_box("Phase", {}, "The phase whose measures and curves are shown.")
        self.phases = Table(
            "Pieces join by faces. The Euler number is pieces - loops + cavities. Beside volumes, "
            "a section's surface is estimated as if the material were isotropic.",
            row_names=True,
        )
        self._curve_phase = create_combo_box("Phase", {}, "The phase whose curves are shown.")
        self.axis = create_combo_box("Curves along", {}, "The direction of the two curves.")
        self.plot = self.create_plot(
            290, "Two-point correlation, lineal path and prop of each texture."
        )
        self._distance_title = create_label()
        self.matrix = Table(
            "The paper's distance between foregrounds. 0 is the same.", row_names=True
        )
        self.summary = Table(
            "Of the 81 neighbourhoods, dt takes those that are not seen as ½.",
            row_names=True,
        )
        self.phases.elide_names(Qt.Orientation.Horizontal)
        for table in (self.verdicts, self.matrix, self.summary):
            table.elide_names(Qt.Orientation.Vertical)
            table.clicked.connect(self._select_row)
        for control in (self.phase, self.axis):
            control.changed.connect(self._show_phase, max_args=0)
        self._curve_phase.changed.connect(self._select_phase)

    def _create_save_buttons(self) -> None:
        self.save_table_button = create_button(
            "Save table",
            "Save volumes, surfaces and connectivity as CSV: a row for each texture and phase.",
            lambda: self._save_table("phases", lambda comparison: comparison.phases),
        )
        self.save_distances_button = create_button(
            "Save distances",
            "Save the verdicts and the paper's distance as CSV: a row for each pair.",
            lambda: self._save_table("distances", lambda comparison: comparison.pairs()),
        )
        self.save_curves_button = create_button(
            "Save curves",
            "Save both curves as CSV: a row for each texture, phase, axis and distance.",
            lambda: self._save_table("curves", lambda comparison: comparison.curves),
        )
        self.save_prop_button = create_button(
            "Save prop",
            "Save prop as CSV: a row for each texture and neighbourhood.",
            lambda: self._save_table("prop", lambda comparison: comparison.prop_rows()),
        )
        self.save_plot_button = create_button(
            "Save plot", "Save the curves as an image.", lambda: self.files.save_plot(self.plot)
        )
        self._save_buttons = [
            self.save_table_button,
            self.save_distances_button,
            self.save_curves_button,
            self.save_prop_button,
            self.save_plot_button,
        ]
        self._set_disabled_reason(NO_RESULT)

    def _set_disabled_reason(self, reason: str | None) -> None:
        for button in self._save_buttons:
            button.set_disabled_reason(reason)

    def _save_table(self, name: str, get_table: Callable[[Any], pd.DataFrame]) -> None:
        self.files.save_table(name, get_table(self.comparison))

    def _get_input_layers(self) -> list[Layer]:
        """Return the selected layers or, if there are none, those that are likely textures."""
        if self.images.value:
            return self.images.value
        layers: list[Any] = [
            layer for layer in self.images.choices if layer is not self.regions.value
        ]
        results = [layer for layer in layers if layer.metadata.get(JOB_KEY) in _TEXTURE_RESULTS]
        sources = {result.metadata.get("source") for result in results}
        # If textures were derived from a segmentation, exclude its greyscale source.
        segmented = {
            layer.metadata["source"]
            for layer in layers
            if layer.name in sources and layer.metadata.get(JOB_KEY) == "segments"
        }
        layers = [layer for layer in layers if layer.name not in segmented]

        # A Labels layer may be a mask, so it counts only as a texture result or its source.
        def is_texture(layer: Layer) -> bool:
            is_input_image = isinstance(layer, Image) and JOB_KEY not in layer.metadata
            return is_input_image or layer in results or layer.name in sources

        return list(filter(is_texture, layers)) or [
            layer for layer in layers if isinstance(layer, Labels)
        ]

    def suggest_inputs(self) -> None:
        self.update_controls()

    def update_controls(self) -> None:
        input_layers = self._get_input_layers()
        has_regions = self.regions.value is not None
        self.planes.visible = is_stack(*input_layers, self.reference.value)
        self.rest.visible = self.merge.visible = has_regions
        regions = None if self.rest.value else self.regions.value
        self.foreground.set_image(
            max(input_layers, key=has_grey_values, default=None), region=regions
        )

    def compare_with_rest(self, images: list[Layer], regions: Labels | None, planes: str) -> None:
        """Check a fill: compare all labelled pixels of `regions` with the rest of each image."""
        if not all(layer in self.viewer.layers for layer in (*images, regions)):
            self.show_status("The result or its hole is no longer in the viewer.")
            return
        self.images.value = images
        self.reference.value = None
        self.regions.value = regions
        self.rest.value = self.merge.value = self._is_checking_fill = True
        self.planes.value = planes
        self._run_comparison()

    def _end_fill_check(self) -> None:
        """Deselect the hole of a checked fill, which does not apply to other layers."""
        if self._is_checking_fill:
            self._clear_regions()

    def _clear_regions(self) -> None:
        self.regions.value = None
        self.rest.value = self.merge.value = self._is_checking_fill = False

    def _run_comparison(self) -> None:
        images = self._get_input_layers()
        regions = self.regions.value
        reference = self.reference.value

        def prepare_job() -> Job[Comparison]:
            return compare_layers.compare.job(
                images,
                regions,
                reference=reference,
                planes=self.planes.value,
                foreground=self.foreground.value,
                **self.job_options.get_values(),
            )

        # After an error, the last verdict would mislead.
        self.result_tabs.set_pages_visible(False)
        self._set_disabled_reason(NO_RESULT)
        if images:
            inherit_transform(regions, images[0])
        # None comes first, or `run_job` would move the other Labels layers as masks.
        self.run_job(
            "Comparing", prepare_job, self._show_comparison, None, *images, reference, regions
        )

    def _show_comparison(self, comparison: Comparison) -> None:
        self.comparison = comparison
        texture_count = len(comparison.summary)
        self.result_tabs.set_pages_visible(True)
        self.result_tabs.set_pages_visible(texture_count > 1, "Verdict")
        self._set_disabled_reason(None)
        self.verdict.value = comparison.verdict
        self.verdicts.show_table(_format_verdict_table(comparison))
        self.matrix.show_table(_format_distance_table(comparison))
        self.summary.show_table(_format_foreground_table(comparison))
        self._distance_title.value = f"The paper's distance {comparison.distance}:"
        self.matrix.setVisible(texture_count > 1)
        self._distance_title.visible = texture_count > 1
        if texture_count == 1:
            self.save_distances_button.set_disabled_reason("A distance needs two textures.")

        phases = sorted(comparison.curves["phase"].unique().tolist(), reverse=True)
        axes = [axis for axis in "zyx" if axis in set(comparison.curves["axis"])]
        set_choices(self.phase, [(f"{value:g}", value) for value in phases])
        set_choices(self._curve_phase, [(f"Phase {value:g}", value) for value in phases])
        set_choices(
            self.axis, [("along all axes", "all"), *((f"along {axis}", axis) for axis in axes)]
        )
        self._show_phase()
        message = (
            f"Compared {texture_count} textures." if texture_count > 1 else "Described one texture."
        )
        self.show_status(message + comparison.note)

    def _select_row(self, cell: Any) -> None:
        """Activate the layer of a row. The name of a region or a plane begins with its own."""
        name = cell.model().table.index[cell.row()].split(". ", 1)[1]
        if layers := [layer for layer in self.viewer.layers if name.startswith(layer.name)]:
            self.viewer.layers.selection.active = max(layers, key=lambda layer: len(layer.name))

    def _select_phase(self, phase: float) -> None:
        self.phase.value = phase

    def _show_phase(self) -> None:
        if comparison := self.comparison:
            with self._curve_phase.changed.blocked():
                phase = self._curve_phase.value = self.phase.value
            self.phases.show_table(_format_phase_table(comparison, phase))
            chart = charts.plot_comparison_curves
            self.plot.set_chart(
                partial(chart, comparison=comparison, phase=phase, axis=self.axis.value)
            )
