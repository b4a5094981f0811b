"""The "Inpaint" widget."""

import weakref
from functools import partial
from typing import Any

import napari
from napari.layers import Labels, Layer, Shapes

from ...autologistic.fitting import Fit
from ...layers import inpaint_layer
from ...layers.annotation import is_split_result
from ...layers.hard_data import rasterize_shapes
from ...layers.inpaint_layer import InpaintLayerOptions
from ...layers.layer_job import Job
from ...layers.output_layers import JOB_KEY
from ...synthesis.sources import PAPER_METHODS
from ..controls.basic_controls import (
    CollapsibleOptions,
    create_button,
    create_check_box,
    create_form,
    create_planes_choice,
)
from ..controls.binarization import OptionalForegroundControls, describe_foreground
from ..controls.export_actions import describe_storage
from ..controls.layer_controls import ChannelList, LayerChoice
from ..controls.option_controls import OptionControls
from ..controls.synthesis_controls import GuideList, HoleChoice
from ..job_runner import UpdateGenerator
from ..panel import Panel
from ..viewer_state import PaintObserver, is_stack


class InpaintWidget(Panel):
    """Fills what is painted on a Labels layer or drawn as shapes, through `layers.inpaint`."""

    introduction = "Fill a hole with the texture around it. First, open an image or a volume."
    sample_key = "scratched_picture"

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "inpaint")
        self.fitted: Fit | None = None
        # The hole of the last job, and then its filled channels.
        self._last_layers: list[weakref.ref[Any]] = []
        # The `planes` of the last job, and the viewer's `dims.point`.
        self._last_view: tuple[str, Any] = ("volume", ())
        self._is_hole_unchanged = False  # If so, Another replaces the last result.
        self._paint_observer = PaintObserver(self._on_hole_changed)
        self._create_inputs()
        self._create_options()
        self._create_actions()
        self.image.changed.connect(self.suggest_inputs, max_args=0)
        self.watch_controls(
            self.image, self.hole, self.source, self.method, self.from_fit, self.foreground.switch
        )
        advanced_controls = self.job_options.list_others("fill", "uncertainty", "in_place", "rng")
        self.build_steps(
            {
                "Input": [
                    create_form(self.image, self.channels, self.hole, self.mask_button, self.planes)
                ],
                "Settings": [
                    create_form(
                        self.fill,
                        self.source,
                        self.guides,
                        self.from_fit,
                        self.uncertainty,
                        self.in_place,
                        self.foreground.switch,
                    ),
                    self.foreground.widget,
                    CollapsibleOptions(*advanced_controls, self.seed, self.load_button),
                ],
            },
            [self.run_button, self.another_button],
            {"Fill": [self.check_button]},
            [[self.save_button], self.code_exporter.entries],
        )

    def _create_inputs(self) -> None:
        self.image = LayerChoice(
            self.viewer, "Image", "The image or volume that has a hole: phases, grey or colour."
        )
        self.channels = ChannelList(
            self.viewer, self.image, "Also fill", "Other channels of the image, to fill with it."
        )
        self.hole = HoleChoice(self.viewer, self.channels, self._on_hole_changed)
        self.guides = GuideList(self.viewer, self.channels, self.hole)
        self.mask_button = create_button(
            "New mask",
            "Add a layer that matches the image, and activate the brush.",
            self._add_mask,
        )
        self.planes = create_planes_choice(volume=True, default="volume")
        self.foreground = self.create_foreground_controls(OptionalForegroundControls, self.planes)
        self.source = LayerChoice(
            self.viewer,
            "Learn from",
            "A Labels layer marks where to learn. An Image layer is an example.",
            placeholder="around the hole",
        )

    def _create_options(self) -> None:
        self.job_options = OptionControls(InpaintLayerOptions)
        self.fill = self.job_options["fill"]
        self.uncertainty = self.job_options["uncertainty"]
        self.in_place = self.job_options["in_place"]
        self.method = self.job_options["method"]
        self.draws = self.job_options["draws"]
        self.draws.min = 1  # It then stands for None, since one draw shows no uncertainty.
        self.seed = self.job_options["rng"]
        self.load_button = create_button(
            "Load fit",
            "Fill from a saved fit.",
            lambda: self.files.load_model("Fit", self._set_fit),
        )
        self.from_fit = create_check_box(
            "Fill from the loaded fit", "Use the loaded fit, and not the image's own texture."
        )
        self.from_fit.visible = False

    def _create_actions(self) -> None:
        self.run_button = create_button(
            "Inpaint", "Fill the hole, as a new layer.", lambda: self._run_inpaint(replace=False)
        )
        self.another_button = create_button(
            "Another", "Draw the fill again.", self._inpaint_with_next_seed
        )
        self.check_button = create_button(
            "Check the fill", "Tell whether the fill is like the rest.", self._check_fill
        )
        self.save_button = self.save_result_button

    def find_missing_input(self) -> str | None:
        message = "This image has no hole yet. Choose one, or click New mask."
        return self.get_image_reason() or (message if self.hole.value is None else None)

    def update_buttons(self) -> None:
        super().update_buttons()
        self.mask_button.set_disabled_reason(self.get_image_reason())
        reason = self.find_missing_input() if self._last_layers else "Click Inpaint first."
        self.another_button.set_disabled_reason(reason)

    def update_controls(self) -> None:
        image = self.image.value
        self.planes.visible = is_stack(image)
        self.in_place.visible = isinstance(image, Labels)
        self.foreground.set_required(self.from_fit.value or self.method.value in PAPER_METHODS)
        region = self.source.value if isinstance(self.source.value, Labels) else None
        painted_hole = self.hole.value if isinstance(self.hole.value, Labels) else None
        self.foreground.set_image(image, region=region, hole=painted_hole)
        self._paint_observer.set_layer(painted_hole)
        self._on_hole_changed()

    def suggest_inputs(self) -> None:
        if masks := [layer for layer in self.hole.get_candidates() if not is_split_result(layer)]:
            # Painted masks come first, since shapes may also be scale bars or annotations.
            self.hole.suggest_layer(max(reversed(masks), key=lambda mask: isinstance(mask, Labels)))
        # Of two Labels layers, the one that is not the hole is the image.
        other_layers = [
            layer for layer in self.image.get_candidates() if layer is not self.hole.value
        ]
        if other_layers and self.image.value is self.hole.value:
            self.image.suggest_layer(other_layers[-1])

    def _add_mask(self) -> None:
        self.start_painting(self.image, self.hole, "hole")
        if is_stack(self.image.value):
            self.show_status(
                "Paint the defect on every plane that shows it, or set n edit dim to 3."
            )

    def _on_hole_changed(self) -> None:
        self._is_hole_unchanged = False

    def _check_fill(self) -> None:
        """Open Compare textures on the latest fill, with the planes that it was made for."""
        planes, point = self._last_view
        if planes == "this" and len(point) == self.viewer.dims.ndim:
            self.viewer.dims.point = point
        hole, *filled = (reference() for reference in self._last_layers)
        if isinstance(hole, Shapes) and filled[0] in self.viewer.layers:
            hole = rasterize_shapes(hole, filled[0])  # Regions are compared as labels.
            hole.metadata[JOB_KEY] = "hole"
            hole.visible = False
            self.viewer.add_layer(hole)
        self.open_widget("Compare textures").compare_with_rest(filled, hole, planes)

    def get_result_to_save(self) -> Any:
        selected = self.viewer.layers.selection.active
        is_fill = selected in self.outputs.get_layers() and selected.metadata[JOB_KEY] == "filled"
        if is_fill:
            return selected
        filled = self._last_layers[1]() if self._last_layers else None
        return filled if filled in self.viewer.layers else None

    def _set_fit(self, fitted: Fit) -> None:
        self.fitted = fitted
        self.from_fit.visible = True
        self.from_fit.value = True

    def _inpaint_with_next_seed(self) -> None:
        self.seed.value = (self.seed.value + 1) % int(self.seed.max)
        self._run_inpaint(replace=self._is_hole_unchanged)

    def _run_inpaint(self, *, replace: bool) -> None:
        image = self.image.value
        other_layers = list(self.channels.value)
        hole = self.hole.value
        guides = list(self.guides.value)
        source = self.fitted if self.from_fit.value else self.source.value

        def prepare_job() -> Job[Any]:
            return inpaint_layer.inpaint.job(
                [image, *other_layers] if other_layers else image,
                hole,
                source=source,
                guide=guides or None,
                planes=self.planes.value,
                foreground=self.foreground.value_or_none,
                **self.job_options.get_values(),
            )

        show_result = partial(self._show_result, [image, *other_layers], hole, replace=replace)
        self._last_view = (self.planes.value, self.viewer.dims.point)
        self.run_job(
            "Filling", prepare_job, show_result, image, hole, source, *other_layers, *guides
        )

    def _show_result(
        self, channels: list[Layer], hole: Layer, result: Any, *, replace: bool
    ) -> UpdateGenerator:
        """Add the `result` of `layers.inpaint` to the viewer, and update the status line."""
        image = channels[0]
        layers = list(result) if isinstance(result, tuple) else [result]
        is_in_place = layers[0] is image
        added_layers = yield from self.outputs.add_layers(
            layers[1:] if is_in_place else layers, replace=replace
        )
        filled = image if is_in_place else added_layers[0]
        other_layers = [] if is_in_place else added_layers[1 : len(channels)]
        self._last_layers = [weakref.ref(layer) for layer in (hole, filled, *other_layers)]
        self._is_hole_unchanged = True
        self.result_tabs.set_pages_visible(True)
        if is_in_place:
            self.viewer.layers.selection.active = image  # Ctrl-Z acts on the active layer.
            self.show_status(_format_in_place_status(image))
        elif self.in_place.value and isinstance(image, Labels):
            self.show_status(
                f"{_format_status(filled)} Only a layer in memory, with its own values, is edited."
            )
        else:
            self.show_status(_format_status(filled))
        self.outputs.hide_interfering_layers(
            filled, hole, *channels, is_in_3d=self.viewer.dims.ndisplay == 3
        )


def _format_status(filled: Layer) -> str:
    metadata = filled.metadata
    if not metadata["method"]:
        return "Nothing is painted on the hole layer here, so the result is a copy."
    details = f"{describe_foreground(metadata)}{metadata['note']}{describe_storage(filled)}"
    return f"Filled with the {metadata['method']} method.{details}"


def _format_in_place_status(image: Layer) -> str:
    metadata = image.metadata
    if not metadata["fill_method"]:
        return "Nothing is painted on the hole layer here, so nothing was changed."
    return (
        f"Filled in place with the {metadata['fill_method']} method. Ctrl-Z undoes it."
        f"{metadata['fill_note']}"
    )
