"""The dialog that previews and runs a job on a directory, its button, and the review of a run."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pandas as pd
from magicgui.types import FileDialogMode
from magicgui.widgets import FileEdit, LineEdit, ProgressBar
from napari.layers import Layer
from psygnal import Signal
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QMessageBox, QPushButton, QSizePolicy, QVBoxLayout

from ...batch.directory_jobs import DirectoryJob
from ...batch.directory_options import (
    DIRECTORY_JOB_OPTIONS,
    DirectoryOptions,
    ObjectDirectoryOptions,
)
from ...batch.pairing import OBJECTS_DIRECTORY, Entry, SkippedPath, find_channel_names
from ...batch.resumable_table import StoredTable
from ...batch.runner import RunSummary, Task, format_names
from ...io.grids.parsing import parse_number
from ...io.images.masks import is_label_file
from ...io.output import OutputConflictError
from ...layers.layer_job import Call, Job
from ...layers.model_inputs import order_channels
from ..code_export import OUTPUT_NAMES
from ..job_runner import format_error, report_error
from . import basic_controls
from .export_actions import NO_MODEL
from .layer_controls import ChannelList
from .option_controls import OptionControls
from .result_views import ResultTabs, Table

_DIALOG_SIZE = (720, 600)
# The column widths are computed from this many rows; more would slow the dialog.
_SIZING_ROW_COUNT = 100
_REVIEW_TITLE = "Review"
# After this time, the preview pairs the remaining files by name alone. A run checks every file.
_MASK_CHECK_TIMEOUT = 1.0
_TOOLTIPS = {
    "measure": "Measure every image of a folder with these settings, into a CSV table.",
    "classify": "Classify every image of a folder with the current model, into a CSV table.",
    "segment": "Segment every image of a folder with the current model, into label files.",
}


class _Host(Protocol):
    """What the dialog needs from the widget that owns it."""

    @property
    def native(self) -> Any: ...
    @property
    def code_exporter(self) -> Any: ...
    @property
    def create_runner(self) -> Callable[..., Any]: ...
    @property
    def show_status(self) -> Callable[[str], Any]: ...
    @property
    def result_tabs(self) -> ResultTabs: ...


class _Preview(NamedTuple):
    """What a run would do."""

    entries: list[Entry]
    skipped: list[SkippedPath]
    output: Path
    remarks: list[str]


class DirectoryControls(OptionControls):
    """The controls for the options that select and pair the files of a directory."""

    def __init__(self, job: str) -> None:
        self._job_options = DIRECTORY_JOB_OPTIONS[job]
        self._has_labels = has_labels = issubclass(self._job_options, ObjectDirectoryOptions)
        super().__init__(ObjectDirectoryOptions if has_labels else DirectoryOptions)
        if has_labels:
            self["split_masks"].value = self._get_default("split_masks")
        self._directory = Path()
        self._suggestions: dict[str, str] = {}
        self.pixel_size = LineEdit(
            label="Pixel size",
            tooltip="The size along (z,) y and x, and its unit, instead of each file's.",
        )
        basic_controls.set_placeholder(self.pixel_size, "from each file; or such as 0.5 0.5 µm")
        self.use_labels = basic_controls.create_check_box(
            "A row for each object",
            "Use each image's label file, if it has one. Otherwise take the image whole.",
            True,
        )
        file_names = ("pattern", "recursive", "channels", "channel_numbers")
        pattern, recursive, *channel_controls = (self[name] for name in file_names)
        self.rows = [
            basic_controls.append_button(pattern, recursive),
            *channel_controls,
            self.pixel_size,
            *([self.use_labels] if has_labels else []),
            *self.list_others(*file_names),
        ]

    def connect_changed(self, callback: Callable[[], None]) -> None:
        for control in (*self.list_others(), self.pixel_size, self.use_labels):
            getattr(control, "line_edit", control).changed.connect(callback, max_args=0)

    def suggest_values(self, directory: Path, channel_names: list[str] | None) -> None:
        """Suggest the channels of the layers, and the objects last split from `directory`."""
        self._directory = directory
        self._suggest_text("channels", self["channels"], ", ".join(channel_names or []))
        if self._has_labels:
            candidates = directory.glob(f"{OUTPUT_NAMES['segment']}*/{OBJECTS_DIRECTORY}")
            latest = max(candidates, key=lambda path: path.stat().st_mtime, default="")
            self._suggest_text("labels", self["labels"].line_edit, str(latest))

    def _suggest_text(self, name: str, line_edit: LineEdit, text: str) -> None:
        """Fill `line_edit`, unless the user has typed into it."""
        if line_edit.value in ("", self._suggestions.get(name)):
            line_edit.value = self._suggestions[name] = text

    def get_keywords(self) -> dict[str, Any]:
        """Return the keywords of the job's function that differ from their defaults."""
        values = self.get_values() | self._parse_pixel_size()
        if self._has_labels:
            text = self["labels"].line_edit.value.strip()
            label_directory = self._directory / Path(text).expanduser() if text else None
            values["labels"] = label_directory if self.use_labels.value else False
        return {name: value for name, value in values.items() if value != self._get_default(name)}

    def _get_default(self, name: str) -> Any:
        return getattr(self._job_options, name)

    def _parse_pixel_size(self) -> dict[str, Any]:
        tokens = self.pixel_size.value.split()
        unit = tokens.pop() if tokens and parse_number(tokens[-1]) is None else None
        spacing = [parse_number(token.rstrip(",")) for token in tokens]
        if None in spacing or (unit and not spacing):
            raise ValueError(
                f"Write the pixel size as '0.5 0.5 µm', not {self.pixel_size.value!r}."
            )
        return {"spacing": spacing or None, "unit": unit}


class BatchDialog(QDialog):
    """One job on one directory. Closing the dialog cancels the job, which can be resumed."""

    completed = Signal(object, object, object)  # The task, its `RunSummary` and its table.

    def __init__(self, host: _Host, job: str, get_settings: Callable[[], dict[str, Any]]) -> None:
        super().__init__(host.native)
        self._get_settings = get_settings
        self._host = host
        self.job = job
        self._directory = Path()
        self._settings: dict[str, Any] = {}
        self._suggested_output = ""
        self._preview_runner = host.create_runner(self._show_preview_error)
        self._job_runner = host.create_runner(self._show_job_error)
        self._job_runner.progressed.connect(self._show_progress)
        self._job_runner.ended.connect(self._show_idle)

        is_segmenting = job == "segment"
        self.options = DirectoryControls(job)
        self.options.connect_changed(self._update_preview)
        self.output = FileEdit(
            mode=FileDialogMode.EXISTING_DIRECTORY
            if is_segmenting
            else FileDialogMode.OPTIONAL_FILE,
            filter=None if is_segmenting else basic_controls.TABLE_FILES,
            label="Results in" if is_segmenting else "Table",
            tooltip="Where the results are written. A run with the same output resumes.",
        )
        self.output.line_edit.changed.connect(self._update_preview, max_args=0)
        self.table = Table("Each image, with the files that belong to it; later, the results.")
        self.status = basic_controls.create_label()
        self.probabilities = basic_controls.create_check_box(
            "Save probabilities too", "Also write the probability of each class."
        )
        self.probabilities.visible = hasattr(DIRECTORY_JOB_OPTIONS[job], "probabilities")
        self.probabilities.changed.connect(self._update_preview, max_args=0)
        self.progress = ProgressBar(min=0, max=1000, tooltip="The progress of the run.")
        self.start_button = basic_controls.create_button(
            "Start", "Process these images.", self.start_job
        )
        self.cancel_button = basic_controls.create_button(
            "Cancel", "Stop the run. Finished images are kept.", self._cancel_job
        )
        self.confirmation = self._create_confirmation()
        self.rejected.connect(self._cancel_job)
        self._create_layout()
        self._show_idle()

    def _create_confirmation(self) -> QMessageBox:
        box = QMessageBox(self)
        box.setIcon(QMessageBox.Icon.Warning)
        box.setWindowTitle("Replace existing results?")
        box.setTextFormat(Qt.TextFormat.PlainText)
        replace_button = box.addButton("Replace", QMessageBox.ButtonRole.DestructiveRole)
        replace_button.clicked.connect(self._overwrite_output)
        box.setDefaultButton(box.addButton("Keep", QMessageBox.ButtonRole.RejectRole))
        return box

    def _create_layout(self) -> None:
        self.resize(*_DIALOG_SIZE)
        self._form = basic_controls.create_form(*self.options.rows, self.output, self.probabilities)
        self._button_row = basic_controls.create_row(
            self.progress, self.cancel_button, self.start_button
        )
        layout = QVBoxLayout(self)
        for control in (self._form, self.status, self._button_row):
            layout.addWidget(control.native)
        layout.insertWidget(1, self.table, 1)
        self.table.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.table.setWordWrap(False)
        self.table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.table.horizontalHeader().setResizeContentsPrecision(_SIZING_ROW_COUNT)
        for button in self.findChildren(QPushButton):
            button.setAutoDefault(False)  # Enter in a text box must not click a button.

    @property
    def is_busy(self) -> bool:
        return self._job_runner.busy

    def set_directory(
        self, directory: Path, settings: dict[str, Any], channel_layers: Sequence[Layer]
    ) -> None:
        """Preview `directory`. `settings` are the widget's keywords for the job's function."""
        if directory != self._directory:
            self.output.line_edit.value = self._suggested_output = ""
        self._directory = directory
        self._settings = _drop_none(settings)
        paths = [Path(layer.source.path or layer.name) for layer in channel_layers]
        self.options.suggest_values(directory, find_channel_names(paths))
        self.setWindowTitle(f"{self.job.capitalize()} {directory}")
        self._update_preview()

    def _get_arguments(self) -> dict[str, Any]:
        """Return the arguments of the job's function, in its order."""
        model = {"model": self._settings["model"]} if "model" in self._settings else {}
        output = self._directory / Path(self.output.line_edit.value.strip()).expanduser()
        paths = {"folder": self._directory, "output": output}
        extra_outputs = {"probabilities": True} if self.probabilities.value else {}
        return model | paths | self.options.get_keywords() | self._settings | extra_outputs

    def _update_preview(self) -> None:
        """Pair the files again. Start is disabled until the user can see the result."""
        self.start_button.enabled = False
        self.status.value = "Listing the files…"
        suggests_output = self.output.line_edit.value.strip() in ("", self._suggested_output)

        def create_job() -> Job[Any]:
            return Job(partial(_compute_preview, self.job, self._get_arguments(), suggests_output))

        self._preview_runner.start(create_job, partial(self._show_preview, suggests_output))

    def _show_preview(self, suggests_output: bool, preview: _Preview) -> None:
        entries = preview.entries
        if suggests_output:
            with self.output.line_edit.changed.blocked():
                self.output.line_edit.value = self._suggested_output = str(preview.output)
        self.table.show_table(_create_pairing_table(entries))
        summary = f"{len(entries):,} image(s)"
        if self.job != "segment":
            summary += f", {sum(entry.label_file is not None for entry in entries):,} with labels"
        if split := self._settings.get("split"):
            summary += f", whose class {split} is split into objects too"
        sentences = [f"{summary}."]
        if problem_count := sum(entry.problem is not None for entry in entries):
            sentences.append(f"{problem_count:,} cannot be used: they are listed first.")
        if names := [path.name for path in preview.skipped if path.is_unexpected]:
            sentences.append(f"Skipped: {format_names(names)}.")
        self.status.value = " ".join([*sentences, *preview.remarks])
        self.start_button.enabled = problem_count < len(entries)

    def _show_preview_error(self, error: Exception) -> None:
        self.table.show_table(pd.DataFrame())
        self.status.value = format_error(error)

    def start_job(self, *, overwrite: bool = False) -> None:
        """Run the job. It applies the widget's current model, which may have been corrected."""
        try:
            if "model" in self._settings:
                self._settings = _drop_none(self._get_settings())
            arguments = self._get_arguments()
        except ValueError as error:
            self.status.value = report_error(error)
            return

        def run_job() -> tuple[Task, RunSummary, pd.DataFrame]:
            job = DirectoryJob.from_arguments(self.job, overwrite=overwrite, **arguments)
            summary = job.run(arguments["output"])
            return job.task, summary, job.task.read_table(summary.table)

        # Recorded before the run, so that it can be cancelled here and resumed from a terminal.
        # A confirmation holds for this run only, so `overwrite` is not recorded.
        call = Call(f"{self.job}_folder", arguments, ("model", "folder", "output"))
        self._host.code_exporter.record_calls([(call, None)])
        self.status.value = "Working…"
        self._job_runner.start(lambda: Job(run_job), lambda result: self._show_results(*result))

    def _overwrite_output(self) -> None:
        self.start_job(overwrite=True)

    def _show_results(self, task: Task, summary: RunSummary, table: pd.DataFrame) -> None:
        self.completed.emit(task, summary, table)
        if summary.failed_count:
            table = table[["file", "error", *table.columns[1:-1]]]
            table = table.sort_values("error", key=pd.isna, kind="stable")
        self.table.show_table(table)
        advice = " Close this window to review the files." if "model" in self._settings else ""
        self.status.value = f"{summary}{advice}"
        self._host.show_status(str(summary))

    def _show_job_error(self, error: Exception) -> None:
        if not isinstance(error, OutputConflictError):
            self.status.value = report_error(error)
            return
        self.status.value = error.description
        question = "Replace it?"
        if self.job == "segment":
            question = "Replace it, and these images' label files, even if they were edited?"
        self.confirmation.setText(f"{error.description}\n\n{question}")
        self.confirmation.open()

    def _cancel_job(self) -> None:
        if self._job_runner.busy:
            self._job_runner.stop()
            self.status.value = "Cancelled. Finished images are kept, and Start resumes the run."

    def _show_progress(self, fraction: float) -> None:
        self._show_state(is_running=True)
        self.progress.value = round(fraction * self.progress.max)

    def _show_idle(self) -> None:
        self._show_state(is_running=False)

    def _show_state(self, *, is_running: bool) -> None:
        self.progress.visible = self.cancel_button.visible = is_running
        self.start_button.visible = self._form.enabled = not is_running


def _drop_none(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _compute_preview(job_name: str, arguments: dict[str, Any], suggests_output: bool) -> _Preview:
    """List the images; with `suggests_output`, find an output that is unused or resumable."""
    job = DirectoryJob.from_arguments(job_name, **arguments)
    deadline = time.monotonic() + _MASK_CHECK_TIMEOUT
    unchecked_files = []

    def is_mask(file: Path) -> bool:
        if time.monotonic() < deadline:
            return is_label_file(file)
        unchecked_files.append(file)
        return True

    listing = job.selection.list_images(is_mask)
    remarks = []
    if unchecked_files:
        remarks.append(f"The run checks whether {len(unchecked_files):,} more files are masks.")

    def is_resumable(output: Path) -> bool:
        stored = StoredTable.load(job.task.get_table_path(output))
        origin = (stored.header.get("settings"), stored.header.get("directory"))
        return stored.conflict is None and origin == (job.task.settings, str(listing.root))

    output = arguments["output"]
    if suggests_output:
        default_output = output = arguments["folder"] / OUTPUT_NAMES[job_name]
        for index in count(2):
            if not output.exists() or is_resumable(output):
                break
            output = default_output.with_stem(f"{default_output.stem}-{index}")
    if is_resumable(output):
        remarks.append("What an earlier run has finished is kept.")
    elif job.task.get_table_path(output).is_file():
        remarks.append(
            f"The results in {output.name} will be replaced. You are asked first, unless they "
            f"are this job's own and unedited."
        )
    return _Preview(job.task.select_entries(listing.entries), listing.skipped, output, remarks)


def _create_pairing_table(entries: list[Entry]) -> pd.DataFrame:
    """Return a row for each image, those with problems first, without empty columns."""
    rows = [
        (
            entry.name,
            ", ".join(file.name for file in (*entry.files[1:], *entry.companion_files)) or None,
            entry.label_file and entry.label_file.name,
            entry.problem,
        )
        for entry in sorted(entries, key=lambda entry: entry.problem is None)
    ]
    table = pd.DataFrame(rows, columns=["image", "other files", "labels", "problem"])
    return table.dropna(axis="columns", how="all")


class BatchButton:
    """Asks for a directory and opens the dialog.

    `get_settings` returns the keywords of `job`, which the widget may change.
    """

    completed = Signal(object, object, object)  # As `BatchDialog.completed`.

    def __init__(
        self,
        host: _Host,
        job: str,
        get_settings: Callable[[], dict[str, Any]],
        channels: ChannelList,
    ) -> None:
        self._host = host
        self.job = job
        self._get_settings = get_settings
        self._channels = channels
        self.dialog: BatchDialog | None = None
        self.button = basic_controls.create_button(
            f"{job.capitalize()} a folder",
            _TOOLTIPS[job],
            self._open_dialog,
            enabled=job == "measure",
            reason=NO_MODEL,
        )

    def _open_dialog(self) -> None:
        if self.dialog is None or not self.dialog.is_busy:
            try:
                settings = self._get_settings()
                layers = list(filter(None, self._channels.get_channel_layers()))
                if layers and "model" in settings:
                    layers = order_channels(layers, settings["model"].channel_names_)
            except ValueError as error:
                self._host.show_status(report_error(error))
                return
            if not (directory := basic_controls.prompt_directory(self._host.native)):
                return
            if self.dialog is None or self.dialog.job != self.job:
                if self.dialog is not None:
                    self.dialog.close()
                self.dialog = BatchDialog(self._host, self.job, self._get_settings)
                self.dialog.completed.connect(self.completed.emit)
            self.dialog.set_directory(directory, settings, layers)
        self.dialog.show()
        self.dialog.raise_()


class ReviewList:
    """The files of a model's latest run, least familiar first. A click calls `open_entry`.

    The widget adds `page` to its result tabs.
    """

    def __init__(
        self, host: _Host, launcher: BatchButton, open_entry: Callable[[Any, Entry], None]
    ) -> None:
        self._host = host
        self._runner = host.create_runner()
        self._launcher = launcher
        self._open_entry = open_entry
        self._task: Task | None = None
        self._entries: dict[str, Entry] = {}
        self.table = Table(
            "The files of the last run, least familiar first. Above a novelty of 1, a file is "
            "unlike the training images. Click one to open it with its result, and correct it."
        )
        self.table.clicked.connect(self._on_clicked)
        self.rerun_button = basic_controls.create_button(
            "Run again",
            "Process the same directory with the current model, and replace the last results.",
            self._rerun_job,
            enabled=False,
        )
        self.page = {_REVIEW_TITLE: [self.table, self.rerun_button]}
        launcher.completed.connect(self._show_ranking)

    def _show_ranking(self, task: Task, summary: RunSummary, table: pd.DataFrame) -> None:
        from ...batch.model_tasks import rank_files

        def show_table(ranking: pd.DataFrame) -> None:
            self._task = task
            self._entries = {entry.name: entry for entry in summary.entries}
            verdicts = ranking["unfamiliar"].map({True: "yes", False: ""})
            self.table.show_table(ranking.round({"novelty": 2}).assign(unfamiliar=verdicts))
            self.rerun_button.enabled = True
            self._host.result_tabs.select_page(_REVIEW_TITLE)

        self._runner.start(lambda: Job(partial(rank_files, table)), show_table)

    def _on_clicked(self, cell: Any) -> None:
        self._open_entry(self._task, self._entries[self.table.table["file"].iat[cell.row()]])

    def _rerun_job(self) -> None:
        if (dialog := self._launcher.dialog) is not None:
            dialog.show()
            if not dialog.is_busy:
                dialog.start_job()
