"""The base class of the widgets: numbered steps from the inputs to the result."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from magicgui.widgets import ComboBox, Container, ProgressBar
from napari.layers import Image, Labels, Layer
from napari.utils import notifications
from napari.utils.theme import get_theme
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QSizePolicy

from ..core.jit import compilation_counter
from ..layers.annotation import new_mask
from ..layers.binarize_layer import Foreground, binarize
from ..layers.layer_io import apply_file_pixel_sizes, find_unapplied_pixel_size
from ..layers.layer_job import Job
from ..layers.layer_view import LayerView, unwrap_layer
from ..layers.transforms import inherit_transform
from .controls.basic_controls import (
    NO_RESULT,
    Button,
    ScrollArea,
    create_button,
    create_column,
    create_heading,
    create_label,
    create_row,
    get_qt_widget,
    prompt_save_path,
)
from .controls.binarization import ForegroundControls, describe_foreground
from .controls.export_actions import CodeExporter, ExportMenu, FileActions, describe_storage
from .controls.layer_controls import PURPOSE_KEY, AnnotationChoice, LayerChoice, LayerList
from .controls.result_views import Plot, ResultTabs
from .job_runner import (
    JobRunner,
    RunnerGroup,
    UpdateGenerator,
    format_error,
    report_error,
    show_notification,
)
from .viewer_state import OutputLayers, guard_layer_removal, tabify_when_docked
from .warmup import iterate_warm_up

_COMPILING_MESSAGE = "Compiling for this computer. It takes a few seconds, and happens only once."
_NO_IMAGE = "Open an image first."
_MAX_LISTED_SKIPS = 5
# The brush size of a new mask is the image's shorter side divided by this, up to a limit in pixels.
_BRUSH_SIZE_DIVISOR = 16
_MAX_BRUSH_SIZE = 40
# If both are too tall for the dock, the settings and the results divide its height in this ratio.
_SETTINGS_STRETCH, _RESULTS_STRETCH = 1, 2
_RUN_BUTTON_STYLE = """
QPushButton {{font-weight: bold; padding: 6px}}
QPushButton:enabled {{background-color: {colour}}}
QPushButton:enabled:hover {{background-color: {hover_colour}}}
"""


class Panel(Container):
    """The base class of the widgets. A subclass creates its controls, then calls `build_steps`.

    When the widget opens, a worker imports `slow_module`, the module of its jobs if that is slow
    to import, and then runs the warm-up of `job` to load or compile its kernels.

    Attributes
    ----------
    introduction : str
        What the widget does and what to open first. It is shown while the viewer has no image.
    sample_key : str
        The sample that is offered with `introduction`, by its key in the plugin's manifest.
    run_button : Button
        The prominent button. It is disabled while `find_missing_input` returns a reason.
    """

    introduction = "Open an image to begin."
    sample_key = "model_textures"
    run_button: Button

    def __init__(self, viewer: Any, job: str, slow_module: str | None = None) -> None:
        super().__init__(labels=False)
        self._job = job
        self._has_plots = False
        self._pending_module = slow_module
        self._activity = ""
        self._is_opening_sample = False
        self.viewer = unwrap_layer(viewer)
        guard_layer_removal(self.viewer)
        qt_widget = self.native
        # With this policy, napari adds no stretch below the widget.
        qt_widget.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self._runners = RunnerGroup(qt_widget)
        self.runner = self.create_runner(self.show_error)
        self.runner.progressed.connect(self._show_progress)
        self.runner.ended.connect(self._show_idle)
        self.runner.skipped.connect(self._show_skipped)
        self.status = create_label(NO_RESULT)
        self.files = FileActions(self.status, self.create_runner(self.show_error))
        self.code_exporter = CodeExporter(
            self.viewer.layers, self.status, self.create_runner(self.show_error)
        )
        self.progress = ProgressBar(min=0, max=100, tooltip="How much of the current step is done.")
        self.cancel_button = create_button("Cancel", "Stop the work.", self.cancel)
        self._progress_row = create_row(self.progress, self.cancel_button)
        self.outputs = OutputLayers(self.viewer.layers)
        self.save_result_button = create_button(
            "Save the result",
            "Save the selected result, or else the latest, as an image, a grid or OME-Zarr.",
            lambda: self.files.save_layer(self.get_result_to_save()),
            enabled=False,
        )
        self.pixel_size_button = create_button(
            "Use the file's pixel size",
            "napari opened an image without the pixel size in its file, so results are in pixels.",
            self._apply_pixel_sizes,
        )
        self.sample_button = create_button(
            "Open a sample", "Open a sample image that suits this widget.", self._open_sample
        )
        self._welcome = create_column(create_label(self.introduction), self.sample_button)
        self.hint = create_label()
        # The range changes with a layer's scale, also if another widget has set that scale.
        self.viewer.dims.events.range.connect(self._update_pixel_size_button)
        self.viewer.layers.events.removed.connect(self._on_layer_removed)

    def build_steps(
        self,
        steps: Mapping[str, Sequence[Any]],
        actions: Sequence[Any],
        results: Mapping[str, Sequence[Any]] | None = None,
        exports: Sequence[Sequence[Button]] = (),
    ) -> None:
        """Lay out the widget, and start the warm-up.

        Parameters
        ----------
        steps : mapping
            The controls of each step before Run, by its title. These steps scroll.
        actions : sequence
            The buttons of the step Run, beginning with `run_button`.
        results : mapping, optional
            The controls of each page of `result_tabs`, by its title.
        exports : sequence of sequences
            The groups of buttons that become the entries of `export_menu`.
        """
        controls = [self._welcome, self.pixel_size_button]
        for number, (title, step_controls) in enumerate(steps.items(), 1):
            controls += [create_heading(number, title), *step_controls]
        self.body = create_column(*controls)
        self.body.margins = (0, 0, 4, 0)
        self._action_row = create_row(*actions)
        self.result_tabs = ResultTabs(results or {})
        self.export_menu = ExportMenu(*exports)
        self._result_heading = create_row(
            create_heading(len(steps) + 2, "Result"), self.export_menu
        )
        scroll_area = ScrollArea(self.body)
        self.extend(
            [self._action_row, self._progress_row, self.hint, self._result_heading, self.status]
        )
        layout = get_qt_widget(self).layout()
        layout.setSpacing(4)
        layout.insertWidget(0, scroll_area, _SETTINGS_STRETCH)
        layout.insertWidget(1, create_heading(len(steps) + 1, "Run"))
        layout.addWidget(self.result_tabs.scroll_area, _RESULTS_STRETCH)
        layout.addStretch()
        self.margins = (6, 4, 6, 4)
        self._progress_row.visible = False
        self._style_run_button()
        self.viewer.events.theme.connect(self._style_run_button)
        for control in self._get_controls(ComboBox | LayerList):
            control.changed.connect(self.update_buttons, max_args=0)
        tabify_when_docked(scroll_area)
        self._update_pixel_size_button()
        self.suggest_inputs()
        self.update_controls()
        self.update_buttons()
        warm_up = iterate_warm_up(self._job, self._import_pending_module, has_plots=self._has_plots)
        self._runners.start_warm_up(warm_up, self.runner)

    def create_runner(self, on_error: Callable[[Exception], None] | None = None) -> JobRunner:
        """Add a runner. A preview needs no `on_error`: the main job reports the same error."""
        return self._runners.create_runner(on_error or format_error)

    def create_plot(self, height: int, tooltip: str) -> Plot:
        self._has_plots = True
        return Plot(self.viewer, self.create_runner(), height, tooltip)

    def create_foreground_controls[T: ForegroundControls](
        self, controls_type: type[T], planes: ComboBox
    ) -> T:
        controls = controls_type(self.viewer, self.create_runner(), planes)
        controls.layer_requested.connect(self._add_binary_layer)
        return controls

    @property
    def busy(self) -> bool:
        return self._runners.busy

    def reset_choices(self, *_: Any) -> None:
        """Refresh the layer choices. napari calls this when the layer list changes."""
        if self._is_opening_sample:
            return
        for control in self._get_controls(LayerChoice | LayerList):
            control.reset_choices()
        self._update_pixel_size_button()
        self.suggest_inputs()
        self.update_buttons()

    def find_missing_input(self) -> str | None:
        """Return what the user must do before `run_button` can work. Subclasses extend this."""
        return self.get_image_reason()

    def update_buttons(self) -> None:
        """Enable the buttons that can be used, and show what is missing. Subclasses extend this."""
        reason = self.find_missing_input()
        self.run_button.set_disabled_reason(reason)
        self._welcome.visible = not self._has_images()
        self.hint.value = reason or ""
        self.hint.visible = reason not in (None, _NO_IMAGE)

    def get_image_reason(self) -> str | None:
        """Return the reason to disable a button that needs an image, or None if there is one."""
        return None if self._has_images() else _NO_IMAGE

    def suggest_inputs(self) -> None:
        """Suggest input layers among the current layers. Subclasses override this."""

    def update_controls(self) -> None:
        """Show the controls that apply to the selected inputs. Subclasses override this."""

    def watch_controls(self, *controls: Any) -> None:
        """Call `update_controls` whenever one of `controls` changes."""
        for control in controls:
            control.changed.connect(self.update_controls, max_args=0)

    def run_job(
        self,
        activity: str,
        prepare_job: Callable[[], Job[Any]],
        on_result: Callable[[Any], Any],
        *layers: Any,
    ) -> None:
        """Start a job on `layers`: the image first, then its masks. Non-layers are ignored."""
        self._activity = activity
        if self._pending_module:  # `prepare_job` would block the GUI thread during the import.
            retry = partial(self.run_job, activity, prepare_job, on_result, *layers)
            self.runner.start(lambda: Job(self._import_pending_module), lambda _: retry(), layers)
            return
        if layers and isinstance(layers[0], Image | Labels):
            for mask in layers[1:]:
                inherit_transform(mask, layers[0])
        for control in self._get_controls(LayerChoice):
            if any(control.value is layer for layer in layers if layer is not None):
                control.confirm_selection()
        self.runner.start(lambda: self.code_exporter.track_job(prepare_job()), on_result, layers)

    def run_save_job(
        self, name: str, filters: str, prepare_job: Callable[..., Job[None]], *layers: Any
    ) -> None:
        """Ask for a path, and run the job of ``prepare_job(path, overwrite=...)`` on `layers`."""
        if path := prompt_save_path(self.native, name, filters):
            # The user has confirmed the replacement only of a path that exists now.
            prepare_write = partial(prepare_job, path, overwrite=path.exists())
            self.run_job(
                "Saving", prepare_write, lambda _: self.show_status(f"Saved {path.name}."), *layers
            )

    def cancel(self) -> None:
        if self.runner.busy:
            self.runner.stop()
            self.show_status("Cancelled.")

    def get_result_to_save(self) -> Layer | None:
        return self.outputs.get_current_layer()

    def open_widget(self, title: str) -> Any:
        """Open another of this plugin's widgets in front of this one, and return it."""
        dock, widget = self.viewer.window.add_plugin_dock_widget(
            "napari-binatex", title, tabify=True
        )
        dock.show()
        dock.raise_()
        return widget

    def show_status(self, message: str) -> None:
        self.status.value = message

    def show_error(self, error: Exception) -> None:
        self.show_status(report_error(error))

    def start_painting(self, image: LayerChoice, target: LayerChoice, name: str) -> Labels | None:
        """Add an empty Labels layer over `image`, select it in `target`, and enter paint mode.

        Return the layer, or None after showing an error.
        """
        try:
            mask = new_mask(image.value, name)
            min_length = min(LayerView(image.value, "all").shape[-2:])
        except (ValueError, TypeError) as error:
            self.show_error(error)
            return None
        mask.metadata[PURPOSE_KEY] = name
        self.viewer.add_layer(mask)
        target.reset_choices()
        target.value = mask
        if isinstance(target, AnnotationChoice):
            target.bind_to_image()
        mask.mode = "paint"
        mask.brush_size = min(max(min_length // _BRUSH_SIZE_DIVISOR, 1), _MAX_BRUSH_SIZE)
        return mask

    def _has_images(self) -> bool:
        return any(isinstance(layer, Image | Labels) for layer in self.viewer.layers)

    def _open_sample(self) -> None:
        self._is_opening_sample = True  # Otherwise the first layer would remain selected.
        try:
            self.viewer.open_sample("napari-binatex", self.sample_key)
        finally:
            self._is_opening_sample = False
        self.reset_choices()
        self.viewer.reset_view()

    def _style_run_button(self, _event: Any = None) -> None:
        """Give `run_button` the colour with which the theme marks the active control."""
        colour = QColor(get_theme(self.viewer.theme).current.as_hex())
        style = _RUN_BUTTON_STYLE.format(
            colour=colour.name(), hover_colour=colour.lighter(115).name()
        )
        get_qt_widget(self.run_button).setStyleSheet(style)

    def _add_binary_layer(self, image: Layer, foreground: Foreground) -> None:
        def show_layer(layer: Any) -> UpdateGenerator:
            yield from self.outputs.add_layers([layer])
            details = describe_foreground(layer.metadata) + describe_storage(layer)
            self.show_status(f"Added {layer.name}.{details}")

        options: dict[str, Any] = {"foreground": foreground.values, "dark": foreground.dark}
        prepare_job = partial(binarize.job, image, foreground.threshold, **options, planes="all")
        self.run_job("Thresholding", prepare_job, show_layer, image)

    def _import_pending_module(self) -> None:
        if module_name := self._pending_module:
            import_module(f"napari_binatex.{module_name}")
            self._pending_module = None

    def _get_controls(self, control_type: Any) -> list[Any]:
        """Return the attributes of this widget that are instances of `control_type`."""
        return [control for control in vars(self).values() if isinstance(control, control_type)]

    def _update_pixel_size_button(self) -> None:
        self.pixel_size_button.visible = any(map(find_unapplied_pixel_size, self.viewer.layers))

    def _apply_pixel_sizes(self) -> None:
        apply_file_pixel_sizes(list(self.viewer.layers))
        self.viewer.reset_view()
        self._update_pixel_size_button()
        self.update_controls()
        self.show_status("New results are now in the file's units.")

    def _on_layer_removed(self, event: Any) -> None:
        if self.runner.uses_layer(event.value):
            self.runner.stop()
            self.show_status(f"Stopped, because {event.value.name} was removed.")

    def _show_progress(self, fraction: float) -> None:
        self._progress_row.visible = True
        self._action_row.enabled = False
        self.progress.value = round(100 * fraction)
        if compilation_counter.active_count:
            self._activity = _COMPILING_MESSAGE
        self.show_status(
            self._activity if self._activity == _COMPILING_MESSAGE else f"{self._activity}…"
        )

    def _show_idle(self) -> None:
        self._progress_row.visible = False
        self._action_row.enabled = True
        self.save_result_button.enabled = self.get_result_to_save() is not None
        self.update_buttons()

    def _show_skipped(self, messages: list[str]) -> None:
        """Report skipped inputs: the first in the status line, and several in a notification."""
        lines = messages[:_MAX_LISTED_SKIPS]
        if len(messages) > _MAX_LISTED_SKIPS:
            lines.append(f"And {len(messages) - _MAX_LISTED_SKIPS} more.")
        show_notification(notifications.show_warning, "\n".join(lines))
        total = f" Skipped: {len(messages)}." if len(messages) > 1 else ""
        self.show_status(f"{self.status.value}{total} {messages[0]}")
