"""Progress reporting and cooperative cancellation, through a context-local monitor."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import repeat
from threading import Event


class Cancelled(Exception):  # noqa: N818
    """Cancellation was requested through the progress monitor."""


class SkippedWarning(UserWarning):
    """A plane or a file could not be processed and was skipped.

    Examples
    --------
    >>> import warnings
    >>> import napari_binatex as bt
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", bt.SkippedWarning)  # Raise instead of skipping.
    ...     fitted = bt.fit([[0, 1] * 4] * 8)
    """


@dataclass
class ProgressMonitor:
    """State shared between a running job and the thread that started it."""

    stop_event: Event = field(default_factory=Event)
    skip_messages: list[str] | None = field(default_factory=list)  # None emits warnings.
    progress: float = 0.0  # From 0 to 1.
    span: tuple[float, float] = (0.0, 1.0)  # Start and length of the current step.
    parent: ProgressMonitor | None = None  # The monitor of the thread that submitted this work.

    @property
    def is_cancelled(self) -> bool:
        return self.stop_event.is_set() or (self.parent is not None and self.parent.is_cancelled)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as a new monitor: a task in another process is not monitored."""
        return ProgressMonitor, ()


_current_monitor: ContextVar[ProgressMonitor | None] = ContextVar("monitor", default=None)


@contextmanager
def use_monitor(monitor: ProgressMonitor) -> Iterator[None]:
    """Make `monitor` the current monitor within the context."""
    token = _current_monitor.set(monitor)
    try:
        yield
    finally:
        _current_monitor.reset(token)


def report_progress(fraction: float) -> None:
    """Report the completed `fraction` of the current step; raise Cancelled if requested."""
    if monitor := _current_monitor.get():
        if monitor.is_cancelled:
            raise Cancelled
        start, length = monitor.span
        monitor.progress = start + fraction * length


@contextmanager
def progress_range(offset: float, fraction: float) -> Iterator[None]:
    """Map progress within the context to [offset, offset + fraction] of the current step."""
    monitor = _current_monitor.get() or ProgressMonitor()
    start, length = monitor.span
    monitor.span = (start + length * offset, length * fraction)
    try:
        report_progress(0.0)
        yield
    finally:
        monitor.span = (start, length)


def track_progress[T](items: Sequence[T], weights: Sequence[float] | None = None) -> Iterator[T]:
    """Yield each item as one progress step, of equal length or proportional to `weights`."""
    total_weight = sum(weights) if weights else len(items)
    completed_weight = 0.0
    for item, weight in zip(items, weights or repeat(1), strict=False):
        with progress_range(completed_weight / total_weight, weight / total_weight):
            yield item
        completed_weight += weight


def report_skipped(message: str) -> None:
    """Record a skipped part of the input in the monitor, or emit a SkippedWarning."""
    if (monitor := _current_monitor.get()) and monitor.skip_messages is not None:
        monitor.skip_messages.append(message)
    else:
        warnings.warn(message, SkippedWarning, stacklevel=3)


def report_skipped_plane(index: Iterable[int], reason: object) -> None:
    """Report that the plane at `index` of a stack was skipped."""
    report_skipped(f"Plane {', '.join(map(str, index))} was skipped. {reason}")


def bind_monitor[T](
    function: Callable[..., T], stop_event: Event | None = None
) -> Callable[..., T]:
    """Make `function` cancellable by the current monitor and by `stop_event`.

    The wrapper forwards skip messages to that monitor, but does not change its progress.
    """
    parent = _current_monitor.get()
    if parent is None and stop_event is None:
        return function
    skip_messages = None if parent is None else parent.skip_messages

    def run_monitored(*args: object) -> T:
        with use_monitor(ProgressMonitor(stop_event or Event(), skip_messages, parent=parent)):
            return function(*args)

    return run_monitored
