"""A widget's Export menu, its saving and loading, and the copying of its last job as code.

Each class that does work has its own runner, so it never cancels the widget's main job.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from magicgui.widgets import Label
from napari.layers import Layer
from qtpy.QtWidgets import QApplication, QMenu, QPushButton

from ...core.progress import Cancelled
from ...io.images.formats import WRITABLE_SUFFIXES
from ...io.images.ome_zarr import ZARR_SUFFIX
from ...io.models.serialization import load_model, save_model
from ...io.tables import write_table
from ...layers.layer_io import write_layer, write_zarr
from ...layers.layer_job import Call, Job
from ..job_runner import JobRunner
from .basic_controls import (
    NO_RESULT,
    TABLE_FILES,
    Button,
    create_button,
    format_file_filter,
    prompt_directory,
    prompt_open_path,
    prompt_save_path,
)
from .result_views import Plot

if TYPE_CHECKING:
    from ..code_export import ExportFiles, RecordedCall

NO_MODEL = "Train or load a model first."
_MODEL_FILES = "napari-binatex model (*.binatex)"
_LAYER_FILES = format_file_filter("Images, grids and OME-Zarr", (*WRITABLE_SUFFIXES, ".zarr"))


def describe_storage(layer: Layer) -> str:
    """Return a sentence for the status line if `layer` is stored on disk, or else ""."""
    is_on_disk = "zarr" in layer.metadata
    return (
        " It is in a temporary directory: Export > Save the result keeps it." if is_on_disk else ""
    )


class ExportMenu(QPushButton):
    """A menu with an entry for each of a widget's saving and copying buttons.

    The buttons are never shown: each entry has the text, the state and the action of its button.
    """

    def __init__(self, *groups: Sequence[Button]) -> None:
        super().__init__("Export")
        self.setStyleSheet("QPushButton {padding: 3px 18px 3px 10px}")
        menu = QMenu(self)
        menu.setToolTipsVisible(True)
        menu.setStyleSheet("QMenu::item:disabled {color: rgba(128, 128, 128, 200)}")
        self.setMenu(menu)
        self._entries: list[tuple[Button, Any]] = []
        for group in groups:
            menu.addSeparator()
            for button in group:
                action: Any = menu.addAction(button.text)
                action.triggered.connect(button.native.click)
                button.state_changed.connect(self._update_entries)
                self._entries.append((button, action))
        self._update_entries()

    def _update_entries(self) -> None:
        for button, action in self._entries:
            action.setEnabled(button.enabled)
            action.setToolTip(button.tooltip)
        self.setEnabled(any(button.enabled for button, _ in self._entries))
        reason = "" if self.isEnabled() else f"{NO_RESULT}\n"
        self.setToolTip(f"{reason}Save the results, or copy the last run as code.")


class FileActions:
    """Asks for a path, reads or writes it on a worker, and reports in the status line."""

    def __init__(self, status: Label, runner: JobRunner) -> None:
        self._status = status
        self._runner = runner

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        self._save_file(f"{name}.csv", TABLE_FILES, write_table, table)

    def save_plot(self, plot: Plot) -> None:
        self._save_file("plot.png", "Image (*.png *.svg *.pdf)", plot.create_writer())

    def save_model(self, model: Any) -> None:
        self._save_file("model.binatex", _MODEL_FILES, save_model, model)

    def save_layer(self, layer: Layer | None) -> None:
        """Save a result. The default format is TIFF, or OME-Zarr if it is too large for memory."""
        if layer is None:
            self._runner.failed.emit(
                ValueError("The result is no longer in the viewer. Make it again first.")
            )
            return

        def prepare_job(path: Path, overwrite: bool) -> Job[None]:
            write = write_zarr if path.suffix.lower() == ".zarr" else write_layer
            return write.job(path, layer, overwrite=overwrite)

        suffix = ZARR_SUFFIX if "zarr" in layer.metadata else ".tif"
        self._run_save_job(layer.name + suffix, _LAYER_FILES, prepare_job)

    def load_model(self, class_name: str, on_loaded: Callable[[Any], None]) -> None:
        """Ask for a model file, and pass its model to `on_loaded` if it is a `class_name`."""

        def check_model(model: Any) -> None:
            if (actual_name := type(model).__name__) != class_name:
                raise ValueError(
                    f"This widget needs a {class_name}, but that file holds a {actual_name}."
                )
            self._status.value = "Loaded the model."
            on_loaded(model)

        if path := prompt_open_path(QApplication.activeWindow(), _MODEL_FILES):
            self._runner.start(lambda: Job(lambda: load_model(path)), check_model)

    def create_model_buttons(
        self, class_name: str, get_model: Callable[[], Any], on_loaded: Callable[[Any], None]
    ) -> tuple[Button, Button]:
        """Return the buttons Save model, which is initially disabled, and Load model."""
        save_button = create_button(
            "Save model",
            "Save the model to a file, which contains crops of its training images.",
            lambda: self.save_model(get_model()),
            enabled=False,
            reason=NO_MODEL,
        )
        return save_button, create_button(
            "Load model", "Use a saved model.", lambda: self.load_model(class_name, on_loaded)
        )

    def _save_file(self, name: str, filters: str, write: Callable[..., Any], *args: Any) -> None:
        """Ask for a path, and call ``write(path, *args, overwrite=...)`` on the worker."""
        self._run_save_job(
            name,
            filters,
            lambda path, overwrite: Job(partial(write, path, *args, overwrite=overwrite)),
        )

    def _run_save_job(
        self, name: str, filters: str, prepare_job: Callable[[Path, bool], Job[Any]]
    ) -> None:
        path = prompt_save_path(QApplication.activeWindow(), name, filters)
        if path is None:
            return

        def show_saved(_: Any) -> None:
            self._status.value = f"Saved {path.name}."

        self._status.value = "Saving…"
        # The user has confirmed the replacement only of a path that exists now.
        self._runner.start(partial(prepare_job, path, path.exists()), show_saved)


class CodeExporter:
    """Records the jobs of a widget, and copies the last as code. `entries` are for its menu."""

    def __init__(self, layers: Any, status: Label, runner: JobRunner) -> None:
        self._layers = layers
        self._status = status
        self._runner = runner
        # The last job, preceded by any that produced its model or its table.
        self._steps: list[RecordedCall] = []
        self._command_call: Call | None = None
        self.python_button = create_button(
            "Copy Python",
            "Copy the Python that repeats the last run, for a script or napari's console.",
            self._copy_python,
            enabled=False,
        )
        self.command_button = create_button(
            "Copy command",
            "Copy a binatex command with the last run's settings, for a terminal or a cluster.",
            self._copy_command,
            enabled=False,
        )
        self.entries = [self.python_button, self.command_button]

    def track_job(self, job: Job[Any]) -> Job[Any]:
        """Return an equivalent job whose calls are recorded if it succeeds."""

        def finish(output: Any) -> Any:
            result = job.finish(output)
            results = result if job.returns_list else [result]
            self.record_calls(list(zip(job.calls, results, strict=False)))
            return result

        return Job(job.work, finish)

    def record_calls(self, calls_and_results: list[tuple[Call, Any]]) -> None:
        from ..code_export import RecordedCall, has_command, has_function

        steps = [
            RecordedCall.from_result(call, result, self._layers)
            for call, result in calls_and_results
        ]
        if not steps:
            return
        dependencies = [old for old in self._steps if any(step.depends_on(old) for step in steps)]
        self._steps = [*dependencies, *steps]
        if has_command(steps[0].call):
            self._command_call = steps[0].call
        reason = None if has_function(steps[-1].call) else "That run is only a command: copy that."
        self.python_button.set_disabled_reason(reason)
        self.command_button.enabled = self._command_call is not None

    def extend_command(self, options: dict[str, Any]) -> None:
        """Add the `options` of a later step, which has no command of its own, to the command."""
        if call := self._command_call:
            self._command_call = replace(call, arguments={**call.arguments, **options})

    def _copy_python(self) -> None:
        from ..code_export import format_script

        call = self._steps[-1].call
        context = "napari's console" if call.name.startswith("layers.") else "a script"
        usage = f"It is for {context}."
        self._copy_code("Python", call, lambda files: (format_script(self._steps, files), usage))

    def _copy_command(self) -> None:
        from ..code_export import build_command

        if call := self._command_call:
            self._copy_code("command", call, lambda files: build_command(call, files))

    def _copy_code(
        self, language: str, call: Call, format_code: Callable[[ExportFiles], tuple[str, str]]
    ) -> None:
        """Format the code, save the files that it names, and only then set the clipboard."""
        from ..code_export import ExportFiles

        files = ExportFiles(lambda: _select_directory(call))
        try:
            code, usage = format_code(files)
        except Cancelled:
            return
        except (ValueError, TypeError) as error:
            self._runner.failed.emit(error)
            return

        def set_clipboard(_: Any) -> None:
            QApplication.clipboard().setText(code)
            names = ", ".join(path.name for path in files.paths)
            saved_files = f" Saved {names} in {files.paths[0].parent}." if names else ""
            self._status.value = f"Copied the {language}. {usage}{saved_files}"

        self._runner.start(files.create_save_job, set_clipboard)


def _select_directory(call: Call) -> Path:
    """Return the directory of the call's output, or else ask for one."""
    if output := call.arguments.get("output"):
        return Path(output) if Path(output).is_dir() else Path(output).parent
    title = "Choose a directory to save the model or the layers that this needs"
    if directory := prompt_directory(QApplication.activeWindow(), title):
        return directory
    raise Cancelled
