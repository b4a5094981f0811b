"""The "Synthesize" widget."""

from functools import partial
from typing import Any

import napari
from napari.layers import Image, Labels, Layer, Points
from qtpy.QtCore import QTimer

from ...autologistic.fitting import Fit
from ...layers import synthesize_layer
from ...layers.hard_data import BINARY_PHASES, format_phase_labels
from ...layers.layer_job import Job
from ...layers.layer_view import LayerView
from ...layers.output_layers import JOB_KEY
from ...layers.synthesize_layer import SynthesisLayerOptions, list_phases
from ...layers.transforms import has_transform
from ...synthesis.realisations import synthesize
from ...synthesis.sources import PAPER_METHODS, Sections
from .. import viewer_state
from ..controls.basic_controls import (
    CollapsibleOptions,
    create_button,
    create_combo_box,
    create_form,
    create_planes_choice,
    create_row,
)
from ..controls.binarization import OptionalForegroundControls, describe_foreground
from ..controls.layer_controls import LayerChoice
from ..controls.option_controls import OptionControls
from ..controls.result_views import BinaryPreview
from ..controls.synthesis_controls import (
    FractionControls,
    GuidePairControls,
    ModelSliders,
    TargetControls,
    WellControls,
)
from ..job_runner import UpdateGenerator
from ..panel import Panel
from ..viewer_state import is_stack

_PREVIEW_SHAPE = (80, 80)
_SOURCES = {
    "An example image": "example",
    "Three sections": "sections",
    "Sliders": "sliders",
    "A fit": "fit",
}


class SynthesizeWidget(Panel):
    """Makes new images and volumes through `layers.synthesize`, and summarises several."""

    introduction = "Make more of a texture. Open an example image, or set the model's sliders."

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "synthesize")
        self.fitted: Fit | None = None
        self._preview_runner = self.create_runner()
        self._phase_runner = self.create_runner()
        self._phases: tuple[Any, ...] = BINARY_PHASES  # Empty for a greyscale example.
        self._is_waiting_for_example = True
        self.job_options = OptionControls(SynthesisLayerOptions)
        self.realisations = self.job_options["count"]
        self.realisations.min = 1  # It then stands for None: one image, and not a stack of one.
        self.kind = self.job_options["kind"]
        self.method = self.job_options["method"]
        self.seed = self.job_options["rng"]
        self._create_source_controls()
        self._create_constraint_controls()
        self._create_actions()
        self._connect_signals()
        source_controls = (self.source, self.image, self.xz, self.yz, self.planes)
        self.build_steps(
            {
                "Texture": [
                    create_form(*source_controls, self.foreground.switch),
                    self.foreground.widget,
                    self._model_sliders.widget,
                    self.load_button,
                    self._preview_row,
                ],
                "Size": [self.target.widget, create_form(self.realisations)],
                "Constraints (optional)": [
                    create_form(self.known, self.known_button, self.fit_grid_button),
                    self.wells.widget,
                    self.fractions.widget,
                    self.guides.widget,
                    CollapsibleOptions(
                        self.job_options["seamless"],
                        *self.job_options.list_others("count", "pool_wells", "seamless"),
                    ),
                ],
            },
            [self.run_button, self.summary_button],
            exports=[[self.save_button], self.code_exporter.entries],
        )

    def _create_source_controls(self) -> None:
        self.source = create_combo_box(
            "From",
            _SOURCES,
            "Where the texture comes from. Three sections, one for each direction of cut, make a "
            "volume of a layered material.",
        )
        self.source.value = "sliders"
        self.image = LayerChoice(
            self.viewer,
            "Example",
            "The texture to make more of. One plane is enough for a volume. Of three sections, "
            "this is the horizontal one (xy).",
        )
        self.xz = LayerChoice(self.viewer, "xz section", "A vertical section: z down, x across.")
        self.yz = LayerChoice(self.viewer, "yz section", "A vertical section: z down, y across.")
        self.planes = create_planes_choice(volume=True, default="volume")
        self.foreground = self.create_foreground_controls(OptionalForegroundControls, self.planes)
        self._model_sliders = ModelSliders()
        self.preset = self._model_sliders.preset
        self.sliders = self._model_sliders.sliders
        self.preview = BinaryPreview(120, "A small sample of the model.")
        self._preview_row = create_row(self.preview)
        self.load_button = create_button(
            "Load fit", "Use a saved fit.", lambda: self.files.load_model("Fit", self.set_fit)
        )

    def _create_constraint_controls(self) -> None:
        self.target = TargetControls(self.viewer)
        self.like = self.target.like  # The panel refreshes the layer choices among its attributes.
        self.depth = self.target.depth
        self.rows = self.target.rows
        self.columns = self.target.columns
        self.known = LayerChoice(
            self.viewer,
            "Known cells",
            "Cells that every result keeps. Points: wells, with their facies or values as a "
            "feature. Labels: painted phases. Image: all but NaN.",
            (Labels, Points, Image),
            "none",
        )
        self.known_button = create_button(
            "Paint known cells",
            "Add a layer on which each label stands for a phase.",
            self._add_known_layer,
        )
        self.wells = WellControls(self.job_options["pool_wells"])
        self.fit_grid_button = create_button(
            "Fit the grid to the wells",
            "Set the origin and the size of the result so that it covers all known points.",
            self._fit_grid_to_wells,
        )
        self.fit_grid_button.visible = False
        self.fractions = FractionControls(self.viewer, self._match_size)
        self.guides = GuidePairControls(self.viewer)

    def _create_actions(self) -> None:
        self.run_button = create_button(
            "Synthesize", "Make the texture, as a new layer.", self._run_synthesis
        )
        self.summary_button = create_button(
            "Probability",
            "Map each phase's probability over the realisations, or their mean, and their spread.",
            self._run_summary,
            reason="Set How many to 2 or more, and click Synthesize first.",
        )
        self.save_button = self.save_result_button

    def _connect_signals(self) -> None:
        grid_inputs = (self.source, self.image, self.xz, self.planes, self.target.mode, self.like)
        for control in (*grid_inputs, self.guides.switch, *self.guides.choices):
            control.changed.connect(self._match_size, max_args=0)
        self.watch_controls(self.source, self.image, self.xz, self.yz, self.planes)
        self.watch_controls(self.foreground.switch, self.kind, self.method)
        self.known.changed.connect(self._on_known_changed)
        self.viewer.dims.events.order.connect(self._on_axis_order_changed)
        for slider in self.sliders:
            slider.changed.connect(self._show_preview, max_args=0)

    def set_fit(self, fitted: Fit) -> None:
        self.fitted = fitted
        self.source.value = "fit"
        self.update_buttons()
        self._show_preview()
        self.show_status(
            f"Using the fit β = ({', '.join(f'{value:.2f}' for value in fitted.beta)})."
        )

    def reset_choices(self, *_: Any) -> None:
        for choice in (*self.guides.choices, *self.fractions.maps.values()):
            choice.reset_choices()
        super().reset_choices()

    def suggest_inputs(self) -> None:
        if self._is_waiting_for_example and self.image.get_candidates():
            self._is_waiting_for_example = False
            if self.source.value == "sliders" and not self.outputs.get_layers():
                self.source.value = "example"

    def find_missing_input(self) -> str | None:
        if self._get_source() is not None:
            return None
        if self.source.value == "fit":
            return "Click Load fit, or send a fit from Fit binary texture."
        return self.get_image_reason() or "Choose an example layer."

    def update_buttons(self) -> None:
        super().update_buttons()
        self.summary_button.enabled = self._get_latest_stack() is not None

    def update_controls(self) -> None:
        source = self.source.value
        from_layers = bool(self._get_example_layers())
        uses_gibbs_sampler = self.method.value in PAPER_METHODS
        for control in (self.image, self.known_button, self.foreground.switch):
            control.visible = from_layers
        for control in (self.xz, self.yz):
            control.visible = source == "sections"
        self.planes.visible = source == "example" and is_stack(self.image.value)
        self._model_sliders.widget.visible = source == "sliders"
        self.load_button.visible = source == "fit"
        self._preview_row.visible = not from_layers
        self.target.set_depth_enabled(from_layers and not uses_gibbs_sampler)
        self.guides.set_enabled(source == "example" and not uses_gibbs_sampler)
        self.foreground.set_required(uses_gibbs_sampler)
        self.foreground.set_image(self.image.value if from_layers else None)
        self._list_phases()
        self._show_preview()

    def _get_example_layers(self) -> list[Any]:
        """Return the exemplar layers, with None for each that is not yet selected."""
        controls_by_source = {"example": [self.image], "sections": [self.image, self.xz, self.yz]}
        return [control.value for control in controls_by_source.get(self.source.value, [])]

    def _get_source(self) -> Any:
        """Return the source for `layers.synthesize`, or None if none is selected."""
        layers = self._get_example_layers()
        if not layers:
            return self._model_sliders.beta if self.source.value == "sliders" else self.fitted
        if any(layer is None for layer in layers):
            return None
        return Sections(*layers) if len(layers) == 3 else layers[0]

    def _list_phases(self) -> None:
        """List the phases to which wells and volume fractions can refer."""
        self._phase_runner.stop()
        if self.foreground.switch.value or not self._get_example_layers():
            self._set_phases(BINARY_PHASES)
        elif (texture := self._get_source()) is not None:
            prepare_job = partial(list_phases.job, texture, self.planes.value, self.kind.value)
            self._phase_runner.start(prepare_job, self._set_phases)

    def _set_phases(self, phases: tuple[Any, ...] | None) -> None:
        self._phases = phases or ()
        self.wells.set_phases(self._phases)
        supports_fractions = self._get_example_layers() and self.method.value not in PAPER_METHODS
        # Fractions refer to the result's values, and the foreground may be the dark phase.
        values = (0, 1) if self.foreground.switch.value else self._phases
        self.fractions.set_phases(values if supports_fractions else ())

    def _match_size(self) -> None:
        """Copy the shape of the layer that the result will overlay."""
        examples = self._get_example_layers()
        known_layer = self.known.value if isinstance(self.known.value, Image | Labels) else None
        depth = None
        if len(examples) == 3 and examples[1] is not None:
            depth = LayerView(examples[1], "all").shape[-2]
        if (
            grid := known_layer or self.target.layer or next(iter(self._list_maps()), None)
        ) is not None:
            self.target.match_view(LayerView(grid, "volume"), is_example=False, depth=depth)
        elif examples and examples[0] is not None:
            uses_volume = self.planes.value == "volume" and depth is None
            view = LayerView(examples[0], "volume" if uses_volume else "all")
            self.target.match_view(view, is_example=True, depth=depth)

    def _list_maps(self) -> list[Layer]:
        """List the guides and the maps of fractions, which lie over the result."""
        return [*self.guides.layers, *self.fractions.layers.values()]

    def _fit_grid_to_wells(self) -> None:
        layers = [*self._list_maps(), *self._get_example_layers()]
        try:
            reference = LayerView(layers[0], "volume") if layers and layers[0] else None
            self.target.fit_to_points(self.known.value, reference)
        except ValueError as error:
            self.show_error(error)
            return
        shape = " × ".join(map(str, self.target.shape))
        sizes = self.target.cell_size.value[: len(self.target.shape)]
        cell_size = " × ".join(f"{size:g}" for size in sizes)
        self.show_status(f"The grid now covers the wells: {shape} cells of size {cell_size}.")

    def _on_known_changed(self, known: Any) -> None:
        self.fit_grid_button.visible = isinstance(known, Points)
        self.wells.set_layer(known)
        if isinstance(known, Image | Labels):
            self._match_size()

    def _on_axis_order_changed(self, _event: Any) -> None:
        if is_stack(*self._get_example_layers(), self.known.value, self.target.layer):
            # Deferred, since the layers may not have received the event yet.
            QTimer.singleShot(0, self._match_size)

    def _add_known_layer(self) -> None:
        grid = self.image if self.target.layer is None else self.like
        if grid.value is not None and not self._phases:
            self.show_error(
                ValueError("Known cells are painted as phases. Tick Make it binary first.")
            )
            return
        self.start_painting(grid, self.known, "known cells")
        if grid.value is not None:
            self.known.value.brush_size = 1
            self.show_status(f"Paint with {format_phase_labels(self._phases)}.")

    def _show_preview(self) -> None:
        texture = self._get_source()
        if texture is not None and not self._get_example_layers():
            job: Job[Any] = Job(lambda: synthesize(texture, _PREVIEW_SHAPE, rng=0))
            self._preview_runner.start(lambda: job, self.preview.show_states)

    def _prepare_job(self) -> Job[Any]:
        """Prepare the job that the controls describe."""
        texture = self._get_source()
        grid_options = self.target.options
        image = self.image.value
        is_model = not self._get_example_layers()
        if is_model and not grid_options and image is not None and has_transform(image):
            grid_options = {"like": image}  # The origin may be far from georeferenced layers.
        return synthesize_layer.synthesize.job(
            texture,
            self.target.shape,
            shares=self.fractions.value,
            known=self.known.value,
            planes=self.planes.value,
            foreground=self.foreground.value_or_none,
            **self.job_options.get_values(),
            **grid_options,
            **self.wells.options,
            **self.guides.options,
        )

    def _run_synthesis(self) -> None:
        first, *others = self._get_example_layers() or [None]
        known = self.known.value
        show_result = partial(
            self._show_result, self._get_example_layers(), is_volume=len(self.target.shape) == 3
        )
        self.run_job("Synthesizing", self._prepare_job, show_result, first, known, *others)
        self.like.confirm_selection()

    def _show_result(
        self, examples: list[Layer], layer: Layer, *, is_volume: bool
    ) -> UpdateGenerator:
        """Add a result, bring it into view, and increment the seed."""
        previous_results = self.outputs.get_layers()
        yield from self.outputs.add_layers([layer])
        metadata = layer.metadata
        viewer_state.bring_into_view(self.viewer, layer, is_volume=is_volume)
        covered_layers = [*examples, *previous_results, *self._list_maps()]
        covered_layers += filter(None, [self.target.layer])
        self.outputs.hide_interfering_layers(
            layer, *covered_layers, is_in_3d=self.viewer.dims.ndisplay == 3
        )
        viewer_state.move_to_top(self.viewer, self.known.value)
        self.summary_button.text = "Probability" if _has_phases(layer) else "Mean, spread"
        self.show_status(
            f"Made with the {metadata['method']} method, seed {metadata['seed']}."
            f"{describe_foreground(metadata)}{metadata['note']}"
        )
        self.seed.value = (metadata["seed"] + 1) % self.seed.max

    def _get_latest_stack(self) -> Layer | None:
        """Return the selected stack of realisations, or else the latest."""
        stacks = [
            layer
            for layer in self.outputs.get_layers()
            if layer.metadata[JOB_KEY] == "synthesis" and layer.metadata["count"]
        ]
        selected = self.viewer.layers.selection.active
        return selected if selected in stacks else next(reversed(stacks), None)

    def _run_summary(self) -> None:
        stack = self._get_latest_stack()
        if stack is None:
            self.show_error(ValueError("Make several realisations first: raise How many."))
            return
        prepare_job = partial(synthesize_layer.summarize.job, stack)
        self.run_job("Summarizing", prepare_job, partial(self._show_summary, stack), stack)

    def _show_summary(self, stack: Layer, layers: list[Image]) -> UpdateGenerator:
        """Add the maps of a stack, of which only the last phase's, or the mean, is visible."""
        *maps, spread_map = layers
        visible_map = maps[-1]  # The maps are opaque.
        for layer in layers:
            layer.visible = layer is visible_map
        yield from self.outputs.add_layers([spread_map, *maps])
        if self.viewer.dims.ndisplay == 3:
            for layer in maps:
                viewer_state.bring_into_view(self.viewer, layer, is_volume=layer.ndim == 3)
        self.outputs.hide_interfering_layers(
            visible_map, stack, is_in_3d=self.viewer.dims.ndisplay == 3
        )
        viewer_state.move_to_top(self.viewer, self.known.value)
        hidden_maps = "The other phases and the spread are" if len(maps) > 1 else "The spread is"
        self.show_status(
            f"Showing {visible_map.name}, from {len(stack.data)} realisations. "
            f"{hidden_maps} in the layer list, hidden."
        )


def _has_phases(layer: Layer) -> bool:
    return layer.metadata["kind"] == "phases" and not getattr(layer, "rgb", False)
