"""Runs the widgets' jobs on worker threads, with progress, cancellation and error reporting.

A timer on the GUI thread polls the job. The worker never calls Qt, so closing a dock is safe,
and progress updates never queue up.
"""

import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

from napari.utils import notifications
from psygnal import Signal
from qtpy.QtCore import QEvent, QObject, QTimer
from qtpy.QtWidgets import QApplication, QWidget

from ..core.progress import Cancelled, ProgressMonitor, use_monitor
from ..layers.layer_job import Job

# A shorter interval shows results sooner, but takes CPU time from the job.
_POLL_INTERVAL_MS = 10
# Seconds for which a job keeps the GIL after the GUI thread has requested it.
_SWITCH_INTERVAL = 0.0005
# A GUI update in several steps: the event loop runs, and the window redraws, at each `yield`.
type UpdateGenerator = Iterator[None]


def show_notification(show: Callable[[str], Any], message: str) -> None:
    # napari's label would parse a layer name such as <b>x</b> as markup.
    show(message.replace("<", "<\u200b"))


def format_error(error: BaseException) -> str:
    """Return the user-facing message of `error`, and log its traceback if it is unexpected."""
    if type(error) is MemoryError and error.args:  # A job's own, which names a size that fits.
        return str(error)
    if isinstance(error, MemoryError):
        return "There is not enough memory for this. Try one plane, or a smaller image."
    if isinstance(error, ValueError | TypeError | OSError):
        return str(error)
    logging.getLogger(__name__).error("Unexpected error", exc_info=error)
    return f"{type(error).__name__}: {error}"


def report_error(error: BaseException) -> str:
    """Show `error` as a notification, and return its message for the status line."""
    show_notification(notifications.show_error, message := format_error(error))
    return message


@dataclass
class _ActiveJob:
    """A running job, and the input layers whose removal stops it."""

    updates: UpdateGenerator
    monitor: ProgressMonitor
    future: Future[Any]
    layers: list[Any]


class JobRunner:
    """Runs one job at a time. Starting another cancels the first."""

    progressed = Signal(float)
    ended = Signal()
    failed = Signal(object)
    skipped = Signal(list)

    def __init__(self, parent: QObject | None) -> None:
        self._executor = ThreadPoolExecutor(1, "binatex-job")
        self._active_job: _ActiveJob | None = None
        self._timer = QTimer(parent)
        self._timer.setInterval(_POLL_INTERVAL_MS)
        self._timer.setSingleShot(True)  # A slow update is then followed by a full interval.
        self._timer.timeout.connect(self._poll_job)

    @property
    def busy(self) -> bool:
        return self._active_job is not None

    def start(
        self,
        prepare_job: Callable[[], Job[Any]],
        on_result: Callable[[Any], Any],
        layers: Iterable[Any] = (),
    ) -> None:
        """Call `prepare_job` now, run the job on the worker, and pass its result to `on_result`.

        `on_result` may return an `UpdateGenerator`. `layers` are the job's inputs.
        """
        self.stop()
        try:
            job = prepare_job()
            monitor = ProgressMonitor()
        except Exception as error:
            self.failed.emit(error)
            self.ended.emit()
            return
        future = self._executor.submit(_run_job, job, monitor)
        updates = _deliver_result(job, future, on_result)
        self._active_job = _ActiveJob(updates, monitor, future, list(layers))
        self._timer.start()
        self.progressed.emit(0.0)

    def stop(self) -> None:
        """Cancel the job and discard its result. This is safe after Qt has deleted the parent."""
        if self._active_job:
            self._active_job.monitor.stop_event.set()
            self._active_job.future.cancel()
        self._active_job = None

    def uses_layer(self, layer: Any) -> bool:
        job = self._active_job
        return job is not None and any(layer is input_layer for input_layer in job.layers)

    def _poll_job(self) -> None:
        """Report progress, or run the next GUI update of a finished job."""
        job = self._active_job
        if job and not job.future.done():
            self.progressed.emit(job.monitor.progress)
        elif job:
            self._run_next_update(job)
        if self.busy:
            self._timer.start()
        else:
            self.ended.emit()

    def _run_next_update(self, job: _ActiveJob) -> None:
        """Advance `job.updates`. After the last update, or an error, release the job."""
        try:
            next(job.updates)
            return
        except StopIteration, Cancelled:
            pass
        except Exception as error:
            self.failed.emit(error)
        if self._active_job is job:  # `on_result` may have started the next job.
            self._active_job = None
        if job.monitor.skip_messages:
            self.skipped.emit(job.monitor.skip_messages)


class RunnerGroup(QObject):
    """The runners of a widget. All stop when its dock, its window or the application closes."""

    def __init__(self, widget: QWidget) -> None:
        super().__init__(widget)
        self._runners: list[JobRunner] = []
        widget.installEventFilter(self)
        if application := QApplication.instance():
            application.aboutToQuit.connect(self._stop_runners)

    @property
    def busy(self) -> bool:
        return any(runner.busy for runner in self._runners)

    def create_runner(self, on_error: Callable[[Exception], Any]) -> JobRunner:
        runner = JobRunner(self.parent())
        runner.failed.connect(on_error)
        self._runners.append(runner)
        return runner

    def start_warm_up(self, steps: Iterator[None], main_runner: JobRunner) -> None:
        """Advance `steps` on a worker, one at a time, whenever `main_runner` is idle.

        Importing and compiling hold the GIL, so they would halve the speed of a concurrent job.
        """
        self._warm_up_steps: Iterator[None] | None = steps
        self._main_runner = main_runner
        self._warm_up_runner = self.create_runner(format_error)
        main_runner.ended.connect(self._resume_warm_up)
        self._resume_warm_up()

    def _resume_warm_up(self) -> None:
        steps = self._warm_up_steps
        if steps is not None and not (self._main_runner.busy or self._warm_up_runner.busy):
            job: Job[Any] = Job(lambda: next(steps, StopIteration))
            self._warm_up_runner.start(lambda: job, self._on_warm_up_step)

    def _on_warm_up_step(self, result: object) -> None:
        if result is StopIteration:
            self._warm_up_steps = None
        self._warm_up_runner.stop()  # It is busy until this callback returns.
        self._resume_warm_up()

    def eventFilter(self, widget: Any, event: Any) -> bool:  # noqa: N802
        # Closing a dock sends no close event: it only removes the widget's parent.
        is_undocked = event.type() == QEvent.Type.ParentChange and widget.parent() is None
        if is_undocked or (event.type() == QEvent.Type.Hide and not _get_root(widget).isVisible()):
            self._stop_runners()
        return False

    def _stop_runners(self) -> None:
        if not hasattr(self, "_runners"):  # Qt sends events while Python finalises this object.
            return
        self._warm_up_steps = None
        for runner in self._runners:
            runner.stop()


def _get_root(widget: QWidget) -> QWidget:
    """Return the topmost ancestor: the viewer's window, even for a floating dock."""
    return widget if (parent := widget.parentWidget()) is None else _get_root(parent)


def _deliver_result(
    job: Job[Any], future: Future[Any], on_result: Callable[[Any], Any]
) -> UpdateGenerator:
    """Build the job's layers on the GUI thread, and pass them to `on_result`."""
    if isinstance(updates := on_result(job.finish(future.result())), Generator):
        yield from updates


def _run_job(job: Job[Any], monitor: ProgressMonitor) -> Any:
    with use_monitor(monitor), _use_short_switch_interval():
        return job.work()


_previous_intervals: list[float] = []
_interval_lock = Lock()


@contextmanager
def _use_short_switch_interval() -> Iterator[None]:
    """Shorten the GIL's switch interval while any job runs.

    Drawing one frame requests the GIL hundreds of times, and by default waits 5 ms each time.
    """
    with _interval_lock:
        _previous_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL)
    try:
        yield
    finally:
        with _interval_lock:
            sys.setswitchinterval(_previous_intervals.pop())
