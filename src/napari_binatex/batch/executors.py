"""Maps a function over many images: on a dask.distributed cluster, forked processes or threads.

About a quarter of the time for a small image is spent holding the GIL, which limits threads.
A forked process starts at once, with its parent's model and compiled kernels. A spawned one would
need seconds to load them, so threads are used wherever forking is unsafe.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from typing import Any

from threadpoolctl import threadpool_limits

from ..core.parallel import disable_thread_pool, get_thread_count, map_parallel
from ..core.progress import (
    ProgressMonitor,
    progress_range,
    report_progress,
    report_skipped,
    track_progress,
    use_monitor,
)

# If one image per thread exceeds this, images are processed serially and their tiles in parallel.
_MAX_CONCURRENT_BYTES = 1 << 30
_MIN_ITEMS_PER_PROCESS = 8
# The target duration of a batch. Shorter batches cost more messages; longer ones delay the rows.
_BATCH_SECONDS = 0.05
# The lengths of the queues that keep every process, and every thread of a cluster, busy.
_QUEUED_BATCHES_PER_PROCESS = 3
_QUEUED_TASKS_PER_THREAD = 4
# The interval at which a wait for the cluster checks for cancellation.
_POLL_SECONDS = 0.2
# These start native threads, which `threading` does not list and a forked child would wait for.
_THREADED_LIBRARIES = ("qtpy", "ngff_zarr")

# In a child process: the function, the items and the stop event.
_child_state: Any = None


def map_images[T, R](
    function: Callable[[T], R], items: Sequence[T], max_item_bytes: int
) -> Generator[R]:
    """Yield `function(item)` in order, one progress step each, holding few results at a time."""
    if client := _get_current_client():
        yield from _map_on_cluster(client, function, items)
    elif max_item_bytes * get_thread_count() > _MAX_CONCURRENT_BYTES:
        yield from map(function, track_progress(items))
    elif (process_count := _choose_process_count(len(items))) > 1:
        yield from _map_on_processes(function, items, process_count)
    else:
        yield from map_parallel(function, items)


def _choose_process_count(item_count: int) -> int:
    """Return how many processes to fork; under 2 means threads."""
    # Another thread could hold a lock during the fork, which the child would never release.
    other_threads = set(threading.enumerate()) - {threading.current_thread()}
    is_fork_safe = (
        sys.platform == "linux"
        and all(thread.name.startswith("binatex-") for thread in other_threads)
        and not any(name in sys.modules for name in _THREADED_LIBRARIES)
        and not multiprocessing.current_process().daemon
    )
    return min(get_thread_count(), item_count // _MIN_ITEMS_PER_PROCESS) if is_fork_safe else 1


def _map_on_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], process_count: int
) -> Generator[R]:
    # The first item loads the kernels, which the children inherit. The second one is timed.
    serial_fraction = 2 / len(items)
    with progress_range(0.0, serial_fraction):
        for item in track_progress(items[:2]):
            start_time = time.perf_counter()
            result = function(item)
            item_seconds = time.perf_counter() - start_time
            yield result
    batch_size = max(int(min(_BATCH_SECONDS / item_seconds, _MIN_ITEMS_PER_PROCESS)), 1)
    batches = [slice(start, start + batch_size) for start in range(2, len(items), batch_size)]

    context = multiprocessing.get_context("fork")
    stop_event = context.Event()
    pool = ProcessPoolExecutor(process_count, context, _init_child, (function, items, stop_event))
    try:
        submissions = (pool.submit(_run_batch, batch) for batch in batches)
        queue_length = _QUEUED_BATCHES_PER_PROCESS * process_count
        with warnings.catch_warnings():
            # Python warns of any other thread, but this package's hold no lock that a child needs.
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            futures: deque[Future[Any]] = deque(islice(submissions, queue_length))
        with progress_range(serial_fraction, 1 - serial_fraction):
            for _ in track_progress(batches):
                results, skip_messages = futures.popleft().result()
                futures.extend(islice(submissions, 1))
                for message in skip_messages:
                    report_skipped(message)
                yield from results
    except BrokenProcessPool:
        raise OSError(
            "A worker process was killed, perhaps for lack of memory. Run the job again to resume."
        ) from None
    finally:
        stop_event.set()
        pool.shutdown(cancel_futures=True)


def _init_child(*state: Any) -> None:
    """Set up a forked process. It inherits `state`, so the model is never pickled."""
    global _child_state
    _child_state = state
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent sets the stop event instead.
    disable_thread_pool()
    threadpool_limits(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent is killed; the child would otherwise block indefinitely."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _run_batch(batch: slice) -> tuple[list[Any], list[str]]:
    """Return the results for a slice of the items, and the messages about skipped input."""
    function, items, stop_event = _child_state
    skip_messages: list[str] = []
    with use_monitor(ProgressMonitor(stop_event, skip_messages)):
        return [function(item) for item in track_progress(items[batch])], skip_messages


def _get_current_client() -> Any:
    # distributed is optional, and a caller who has a client has imported it.
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.default_client()
    return None


def _map_on_cluster[T, R](
    client: Any, function: Callable[[T], R], items: Sequence[T]
) -> Generator[R]:
    """Submit a few tasks per worker at a time, so that the scheduler never holds all items."""
    # The function holds the model. As the result of a task, it is sent to each worker only once.
    function_future = client.submit(lambda: function, pure=False)
    submissions = (
        client.submit(_apply_function, function_future, item, pure=False) for item in items
    )
    futures: deque[Any] = deque()
    queue_length = _QUEUED_TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
    try:
        for _ in track_progress(items):
            futures.extend(islice(submissions, queue_length - len(futures)))
            yield _wait_for_result(futures[0])
            futures.popleft()
    finally:
        client.cancel(list(futures))


def _apply_function[T, R](function: Callable[[T], R], item: T) -> R:
    return function(item)


def _wait_for_result(future: Any) -> Any:
    """Return the result of a task; raise Cancelled if the run is cancelled meanwhile."""
    while True:
        with suppress(TimeoutError):
            return future.result(_POLL_SECONDS)
        report_progress(0.0)
