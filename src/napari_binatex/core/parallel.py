"""A shared thread pool for kernels that release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice

from .progress import bind_monitor, track_progress

_THREAD_NAME_PREFIX = "binatex-kernel"


def get_thread_count() -> int:
    """Return the number of threads available to work started on the current thread."""
    # A pool thread that waited for the pool could deadlock.
    if threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        return 1
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def disable_thread_pool() -> None:
    """Run the current thread's work serially, for workers that already run in parallel."""
    threading.current_thread().name = _THREAD_NAME_PREFIX


@cache
def _get_pool(thread_count: int, _process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process. A forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(thread_count, _THREAD_NAME_PREFIX)


def map_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` in order, with one progress step per item and bounded buffering."""
    if len(items) == 1:  # Skip the progress overhead: small jobs make many such calls.
        yield function(items[0])
        return
    thread_count = get_thread_count()
    if thread_count == 1:
        yield from map(function, track_progress(items))
        return
    pool = _get_pool(thread_count, os.getpid())
    stop_event = threading.Event()
    task = bind_monitor(function, stop_event)
    submissions = (pool.submit(task, item) for item in items)
    # Two pending tasks per thread keep all threads busy, and bound the buffered results.
    pending: deque[Future[R]] = deque(islice(submissions, 2 * thread_count))
    try:
        for _ in track_progress(items):
            pending.extend(islice(submissions, 1))
            yield pending.popleft().result()
    finally:
        # After an error or Ctrl-C, running tasks stop at their next progress report. The
        # interpreter joins them at exit.
        stop_event.set()
        for future in pending:
            future.cancel()


def run_parallel[T](function: Callable[[T], object], items: Sequence[T]) -> None:
    """Call `function` on every item for its side effects."""
    deque(map_parallel(function, items), maxlen=0)
