"""The "Measure texture" widget, and the controls of its two feature sets."""

from functools import partial
from typing import Any

import napari
import numpy as np
import pandas as pd
from magicgui.widgets import LineEdit, SpinBox
from napari.layers import Image, Labels

from ...cooccurrence.measure_options import (
    DEFAULT_RELATIONS,
    FeatureMapOptions,
    MeasureOptions,
    QuantizationOptions,
)
from ...cooccurrence.relations import GLCM, MAX_DISTANCE, MAX_RADIUS, MC, MR, Relation
from ...layers import measure_layer
from ...layers.layer_view import LayerView
from ...layers.output_layers import get_plane_columns
from ...radiomics.radiomics_options import FAMILIES, RadiomicsOptions
from .. import charts
from ..controls.basic_controls import (
    CollapsibleOptions,
    create_button,
    create_check_box,
    create_column,
    create_combo_box,
    create_form,
    create_planes_choice,
    create_row,
    set_choices,
    set_placeholder,
)
from ..controls.batch_dialog import BatchButton
from ..controls.export_actions import describe_storage
from ..controls.layer_controls import ChannelList, LayerChoice
from ..controls.option_controls import OptionControls
from ..controls.result_views import Table, format_number
from ..job_runner import UpdateGenerator
from ..panel import Panel
from ..viewer_state import is_stack, show_object

_COMPONENT_COUNT = 5
# The suggested window in 3-D, where a window has far more pairs and takes longer.
_VOLUME_WINDOW = 7
_RELATION_TOOLTIPS = {
    "MC": "Circular means: an inner ring against an outer one. The same at any angle.",
    "MR": "Radial means: each of eight sectors against the next. The same at any angle.",
    "GLCM": "Haralick's pairs of pixels, averaged over their directions.",
}


class CooccurrenceControls:
    """The widget lays out `main_controls` and `advanced_controls`."""

    def __init__(self) -> None:
        default_names = [type(relation).__name__ for relation in DEFAULT_RELATIONS]
        self.relation_boxes = {
            name: create_check_box(name, tooltip, name in default_names)
            for name, tooltip in _RELATION_TOOLTIPS.items()
        }
        self.grey_range = LineEdit(
            label="Grey range",
            enabled=False,
            tooltip="The values that the grey levels span, as 'low to high'; with ';' between "
            "channels.",
        )
        set_placeholder(self.grey_range, "from the image")
        self.lock_range = create_check_box(
            "Lock the range", "Keep this range for other images, so that their numbers compare."
        )
        self._options = OptionControls(QuantizationOptions)
        self.levels = self._options["levels"]
        self.bin_width = self._options["bin_width"]
        self.inner = _create_length_box(
            "MC inner", MC().inner, (0, MAX_RADIUS - 1), "The radius of the inner ring"
        )
        self.outer = _create_length_box(
            "MC outer", MC().outer, (1, MAX_RADIUS), "The radius of the outer ring"
        )
        self.radius = _create_length_box(
            "MR radius", MR().radius, (1, MAX_RADIUS), "The length of the rays"
        )
        self.distance = _create_length_box(
            "GLCM distance", GLCM().distance, (1, MAX_DISTANCE), "The offset within each pair"
        )
        self.range_controls = create_form(self.grey_range, self.lock_range)
        self.main_controls = [create_row(*self.relation_boxes.values()), self.range_controls]
        self.level_controls = self._options.list_others()
        lengths = (self.inner, self.outer, self.radius, self.distance)
        self.advanced_controls = [*self.level_controls, *lengths]
        self.lock_range.changed.connect(self._update_enabled, max_args=0)
        self.bin_width.changed.connect(self._update_enabled, max_args=0)

    def create_relation(self, name: str) -> Relation:
        """Return the relation "MC", "MR" or "GLCM", with the parameters in the controls."""
        if name == "MC":
            return MC(self.inner.value, self.outer.value)
        return MR(self.radius.value) if name == "MR" else GLCM(self.distance.value)

    def get_relations(self) -> list[Relation]:
        boxes = self.relation_boxes
        return [self.create_relation(name) for name, box in boxes.items() if box.value]

    def get_quantization(self) -> dict[str, Any]:
        """Return the keywords that map pixel values to grey levels."""
        text = self.grey_range.value.strip() if self.lock_range.value else ""
        try:
            ranges = [[float(end) for end in part.split("to")] for part in text.split(";") if text]
        except ValueError:
            raise ValueError(f"Write the grey range as '0 to 255', not {text!r}.") from None
        options = self._options.get_values()
        del options["levels" if options["bin_width"] is not None else "bin_width"]
        return options | {"value_range": ranges or None}

    def show_range(self, value_range: Any) -> None:
        """Show the range that a job used, unless the user has locked one."""
        if not (self.lock_range.value and self.grey_range.value.strip()):
            ranges = np.reshape(value_range, (-1, 2)).tolist()
            self.grey_range.value = "; ".join(f"{low} to {high}" for low, high in ranges)

    def _update_enabled(self) -> None:
        self.levels.enabled = not self.bin_width.value.strip()
        self.grey_range.enabled = self.lock_range.value


class RadiomicsControls:
    """A check box for each of IBSI's families, and the controls of the other options."""

    def __init__(self) -> None:
        self.family_boxes = {
            name: create_check_box(label, f"Compute IBSI's family {name}.", True)
            for name, label in FAMILIES.items()
        }
        self.options = OptionControls(RadiomicsOptions)
        main_names = ("bin_width", "bin_count")
        self.container = create_column(
            *self.family_boxes.values(), create_form(*(self.options[x] for x in main_names))
        )
        self.advanced_controls = self.options.list_others(*main_names)
        self.options["bin_width"].changed.connect(self._update_enabled, max_args=0)

    def get_values(self) -> dict[str, Any]:
        """Return the keywords of `compute_radiomics` that differ from their defaults."""
        values = self.options.get_values()
        values["families"] = tuple(name for name, box in self.family_boxes.items() if box.value)
        if values["bin_width"] is not None:
            del values["bin_count"]
        return {k: value for k, value in values.items() if value != getattr(RadiomicsOptions, k)}

    def _update_enabled(self) -> None:
        self.options["bin_count"].enabled = not self.options["bin_width"].value.strip()


def _create_length_box(label: str, value: int, limits: tuple[int, int], meaning: str) -> SpinBox:
    tooltip = f"{meaning}, in pixels."
    return SpinBox(label=label, value=value, min=limits[0], max=limits[1], step=1, tooltip=tooltip)


class MeasureWidget(Panel):
    """Tables of co-occurrence or radiomics features, and maps of the former."""

    introduction = (
        "Measure the texture of each object, or map it. First, open an image, and any Labels "
        "layer of its objects."
    )
    sample_key = "turned_mosaic"

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "measure")
        self._matrix_runner = self.create_runner()
        # The image and the Labels layer that the table describes.
        self._measured_layers: tuple[Any, Any] = (None, None)
        self._create_inputs()
        self._create_results()
        self.run_button = create_button(
            "Measure", "Measure each object, or the whole image.", self._run_measurement
        )
        self.maps_button = create_button(
            "Maps",
            "Add a layer for each feature, measured in a sliding window.",
            self._run_feature_maps,
        )
        self.watch_controls(self.image, self.feature_set)
        self.feature_set.changed.connect(self._suggest_planes, max_args=0)
        self.planes.changed.connect(self._suggest_window, max_args=0)
        self.colour.changed.connect(self._colour_objects, max_args=0)
        self.relation.changed.connect(self._draw_matrix, max_args=0)
        self.table.clicked.connect(self._select_row)
        self.build_steps(
            {
                "Input": [create_form(self.image, self.channels, self.objects, self.planes)],
                "Settings": [
                    create_form(self.feature_set),
                    *self.cooccurrence_controls.main_controls,
                    self.radiomics_controls.container,
                    create_form(self.relation),
                    CollapsibleOptions(
                        *self.radiomics_controls.advanced_controls,
                        *self.cooccurrence_controls.advanced_controls,
                        *self.map_options.list_others(),
                        *self.table_options.list_others(),
                        self.haralick_features,
                        self.components,
                    ),
                ],
            },
            [self.run_button, self.maps_button, self.batch_button],
            {"Table": [self.table, self.plot, create_form(self.colour)]},
            [[self.export_button, self.save_result_button], self.code_exporter.entries],
        )

    def _create_inputs(self) -> None:
        self.image = LayerChoice(self.viewer, "Image", "The grey image to measure.")
        self.channels = ChannelList(self.viewer, self.image)
        self.objects = LayerChoice(
            self.viewer, "Objects", "Each label gets a row.", (Labels,), "whole image"
        )
        self.planes = create_planes_choice(
            {"All planes, pooled by label (2-D)": "pooled"}, volume=True
        )
        self.feature_set = create_combo_box(
            "Features",
            {"Co-occurrence (MC, MR)": "cooccurrence", "Radiomics (IBSI)": "radiomics"},
            "The paper's co-occurrence features; or the standard radiomics families, in one table "
            "with the relations that are ticked.",
        )
        self.cooccurrence_controls = CooccurrenceControls()
        self.radiomics_controls = RadiomicsControls()
        self.haralick_features = create_check_box(
            "Haralick's 13 features", "Add seven more features to the paper's six."
        )
        self.components = create_check_box(
            "Principal components",
            f"Add {_COMPONENT_COUNT} numbers in which objects of similar texture lie close "
            f"together, for plotting and clustering. They are comparable within one table.",
        )
        self.relation = create_combo_box(
            "Show",
            {name: name for name in _RELATION_TOOLTIPS},
            "The relation for maps, and for the image of the matrix.",
        )
        shared_names = [field.name for field in QuantizationOptions.list_fields()]
        self.table_options = OptionControls(MeasureOptions, exclude=[*shared_names, "features"])
        self.map_options = OptionControls(FeatureMapOptions, exclude=shared_names)
        self.window = self.map_options["window"]
        self.window.step = 2
        self.batch_launcher = BatchButton(
            self, "measure", self._get_directory_options, self.channels
        )
        self.batch_button = self.batch_launcher.button

    def _create_results(self) -> None:
        self.table = Table(
            "The measurements. Click a heading to sort, or a row to see that object's matrix.",
            max_rows=24,
        )
        self.plot = self.create_plot(
            150,
            "The selected object's matrix, and the pixels that are averaged around each centre.",
        )
        self.colour = create_combo_box(
            "Colour by", {}, "Add a layer that colours each object by this column."
        )
        self.export_button = create_button(
            "Export CSV",
            "Save the table, with the settings that it used.",
            self._export_table,
            enabled=False,
        )

    def suggest_inputs(self) -> None:
        labels = [
            layer
            for layer in self.objects.get_candidates()
            if "missing_cells" not in layer.metadata
        ]
        if self.objects.value is None and labels:
            self.objects.suggest_layer(labels[0])

    def update_controls(self) -> None:
        self.planes.visible = is_stack(self.image.value)
        self.batch_launcher.job = "radiomics" if self._is_radiomics else "measure"
        for control in (
            self.radiomics_controls.container,
            *self.radiomics_controls.advanced_controls,
        ):
            control.visible = self._is_radiomics
        for control in (
            self.cooccurrence_controls.range_controls,
            *self.cooccurrence_controls.level_controls,
            *self.map_options.list_others(),
            *self.table_options.list_others(),
            *(self.relation, self.haralick_features, self.components),
        ):
            control.visible = not self._is_radiomics

    def update_buttons(self) -> None:
        super().update_buttons()
        reason = "This needs co-occurrence features." if self._is_radiomics else None
        self.maps_button.set_disabled_reason(reason or self.get_image_reason())

    @property
    def _is_radiomics(self) -> bool:
        return self.feature_set.value == "radiomics"

    def _suggest_planes(self) -> None:
        if self._is_radiomics:
            self.planes.value = "volume"

    def _suggest_window(self) -> None:
        if self.window.value in (FeatureMapOptions.window, _VOLUME_WINDOW):
            self.window.value = (
                _VOLUME_WINDOW if self.planes.value == "volume" else FeatureMapOptions.window
            )

    def _get_planes(self) -> Any:
        return "all" if self.planes.value == "pooled" else self.planes.value

    def _get_options(self) -> dict[str, Any]:
        """Return the keywords of `measure` that apply to both a layer and a directory."""
        options = {
            "relations": self.cooccurrence_controls.get_relations(),
            **self.cooccurrence_controls.get_quantization(),
        }
        options |= self.table_options.get_values()
        if self.haralick_features.value:
            options["features"] = "haralick"
        if self.planes.value == "pooled":
            options["pool_planes"] = True
        return options

    def _get_radiomics_options(self) -> dict[str, Any]:
        relations = self.cooccurrence_controls.get_relations() or None
        return {"relations": relations, **self.radiomics_controls.get_values()}

    def _get_directory_options(self) -> dict[str, Any]:
        if self._is_radiomics:
            if is_stack(self.image.value) and self.planes.value != "volume":
                raise ValueError(
                    "Radiomics of a folder takes each stack as a volume. Choose the volume as "
                    "Planes; for features by slice, also choose a 2-D aggregation."
                )
            return self._get_radiomics_options()
        is_volume = self.planes.value == "volume" and is_stack(self.image.value)
        return self._get_options() | ({"ndim": 3} if is_volume else {})

    def _run_measurement(self) -> None:
        images = self.channels.get_channel_layers()
        objects = self.objects.value

        def prepare_job() -> Any:
            if self._is_radiomics:
                return self._prepare_radiomics(images, objects)
            components = _COMPONENT_COUNT if self.components.value else 0
            return measure_layer.measure.job(
                images,
                objects,
                planes=self._get_planes(),
                components=components,
                **self._get_options(),
            )

        def show_result(table: pd.DataFrame) -> None:
            self._show_table(images[0], objects, table)
            unit = table.attrs["unit"]
            unit_note = "" if unit == "pixel" else f" Lengths are in {unit}."
            names = ", ".join(table.attrs["images"])
            self.show_status(
                f"Measured {len(table):,} row(s) of {names}.{table.attrs['note']}{unit_note}"
            )

        self.run_job("Measuring", prepare_job, show_result, *images, objects)

    def _prepare_radiomics(self, images: list[Any], objects: Labels | None) -> Any:
        if len(images) > 1:
            raise ValueError("Radiomics measures one image at a time. Untick the other channels.")
        if self.planes.value == "pooled":
            raise ValueError(
                "To pool the planes, choose the volume, and an aggregation with slices merged."
            )
        return measure_layer.compute_radiomics.job(
            images[0], objects, planes=self.planes.value, **self._get_radiomics_options()
        )

    def _show_table(self, image: Image, objects: Labels | None, table: pd.DataFrame) -> None:
        if self._measured_layers[1] is not None:
            self._measured_layers[1].events.selected_label.disconnect(self._on_label_selected)
        if objects is not None:
            objects.events.selected_label.connect(self._on_label_selected)
        self._measured_layers = image, objects
        self.objects.confirm_selection()
        self.table.show_table(table)
        if "radiomics" in table.attrs:
            self._matrix_runner.stop()
            self.plot.hide()
        else:
            self.cooccurrence_controls.show_range(table.attrs["value_range"])
        columns = table.filter(regex="^(?!setting_)").columns
        columns = columns.difference(["label", *get_plane_columns(table)], sort=False)
        set_choices(self.colour, [("(nothing)", ""), *((name, name) for name in columns)])
        with self.colour.changed.blocked():
            self.colour.value = ""
        self.result_tabs.set_pages_visible(True)
        self.export_button.enabled = True
        self.colour.visible = objects is not None
        self._draw_matrix()

    def _select_row(self, cell: Any) -> None:
        image, objects = self._measured_layers
        table = self.table.table
        show_object(self.viewer, image, table, cell.row(), zoom=False)
        if objects is not None:
            objects.selected_label = int(table["label"].iat[cell.row()])
        self._draw_matrix()

    def _on_label_selected(self, _event: Any) -> None:
        self._draw_matrix()

    def _draw_matrix(self) -> None:
        image, objects = self._measured_layers
        table = self.table.table
        if image is None or "radiomics" in table.attrs:
            return
        label = 1 if objects is None else objects.selected_label
        label = label if (table["label"] == label).any() else int(table["label"].iat[0])
        planes: Any = "volume" if len(table.attrs["axes"]) == 3 else "this"
        value_range = np.reshape(table.attrs["value_range"], (-1, 2))[0]

        title = "all" if objects is None else f"label {label}"

        def prepare_job() -> Any:
            nonlocal title
            view = LayerView(image, planes, displayed_only=True)
            if view.leading_axes:
                noun = "volume" if view.ndim == 3 else "plane"
                title += f", {noun} {', '.join(map(str, view.index))}" if view.index else ", pooled"
            relation = self.cooccurrence_controls.create_relation(self.relation.value)
            options = {
                "planes": planes,
                "levels": table.attrs["levels"],
                "value_range": value_range,
            }
            return measure_layer.cooccurrence.job(image, relation, objects, label, **options)

        def show_matrix(counts: np.ndarray) -> None:
            relation = self.cooccurrence_controls.create_relation(self.relation.value)
            counts = counts.reshape(-1, *counts.shape[-2:])  # In 3-D display, one per plane.
            self.plot.set_chart(
                partial(
                    charts.plot_matrix_and_stencils, counts=counts, relation=relation, title=title
                )
            )

        self._matrix_runner.start(prepare_job, show_matrix)

    def _colour_objects(self) -> None:
        objects = self._measured_layers[1]
        column = self.colour.value

        def show_result(layer: Image) -> UpdateGenerator:
            for old in self.outputs.get_layers():
                if "column" in old.metadata and not old.metadata.get("edited"):
                    self.viewer.layers.remove(old)
            yield from self.outputs.add_layers([layer])
            low, high = layer.contrast_limits
            legend = f"purple is {format_number(low)} and yellow is {format_number(high)}"
            self.show_status(f"Coloured by {column}: {legend}.{describe_storage(layer)}")

        if column:
            self.run_job(
                "Colouring",
                lambda: measure_layer.colour_by.job(objects, self.table.table, column),
                show_result,
                objects,
            )

    def _export_table(self) -> None:
        self.files.save_table("texture", measure_layer.add_settings_columns(self.table.table))

    def _run_feature_maps(self) -> None:
        image = self.image.value

        def prepare_job() -> Any:
            relation = self.cooccurrence_controls.create_relation(self.relation.value)
            options = self.cooccurrence_controls.get_quantization()
            if ranges := options["value_range"]:
                channels = self.channels.get_channel_layers()
                channel_index = channels.index(image) if len(ranges) == len(channels) else 0
                options["value_range"] = ranges[channel_index]
            return measure_layer.feature_maps.job(
                image,
                relation,
                planes=self._get_planes(),
                **options,
                **self.map_options.get_values(),
            )

        def show_result(layers: list[Image]) -> UpdateGenerator:
            yield from self.outputs.add_layers(layers)
            self.cooccurrence_controls.show_range(layers[0].metadata["value_range"])
            details = layers[0].metadata["note"] + describe_storage(layers[0])
            self.show_status(f"Added six maps; only the last is visible.{details}")

        self.run_job("Mapping", prepare_job, show_result, image)
