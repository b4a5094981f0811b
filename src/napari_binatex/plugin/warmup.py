"""Minimal runs of each job, which a widget starts while the user is still selecting inputs.

They import the slow libraries, and load or compile the kernels, before the first click. numba
compiles one kernel at a time in a process. So if the disk cache lacks a kernel, a helper process
runs the same steps from the last to the second, and the two meet in the cache.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from threading import Thread
from typing import Any

import numpy as np
from numba.core import event

import napari_binatex as bt

_NOISE = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
_BINARY = _NOISE > 127
_HOLE = np.pad(np.ones((8, 8), bool), 12)
# Coarse enough to need a pyramid, whose kernels would not run on noise.
_BLOCKS = np.kron(_NOISE[:12, :12], np.ones((6, 6), np.uint8))
_BLOCKS_HOLE = np.pad(np.ones((20, 20), bool), 26)
_HALVES = np.uint8(np.indices(_NOISE.shape)[1] // 16 + 1)


def _compute_object_columns() -> None:
    from ..learn.base_estimator import Objects, compute_object_columns

    compute_object_columns(Objects.from_image(_NOISE, _HALVES), [], None)


# The steps of each job, in the order in which a click with the default settings needs them.
WARM_UP_STEPS: dict[str, list[Callable[[], Any]]] = {
    "fit": [
        lambda: bt.fit(_BINARY),
        lambda: bt.fit(_BINARY, errors=True),
        lambda: bt.synthesize(bt.fit(_BINARY), (8, 8)),
    ],
    "compare": [
        lambda: bt.fit(_BINARY),
        lambda: bt.describe(_BINARY),
        lambda: bt.lineal_path(_BINARY),
        lambda: bt.likeness(_BINARY, _BINARY),
    ],
    "microstructure": [
        lambda: bt.describe(_BINARY, errors=True),
        lambda: bt.compute_size_distribution(_BINARY),
        # It percolates, with enough nodes for a coarse level.
        lambda: bt.compute_tortuosity(_NOISE > 50),
    ],
    "inpaint": [
        lambda: bt.fit(_BINARY),
        lambda: bt.inpaint(_BINARY, _HOLE),
        lambda: bt.inpaint(_BINARY, _HOLE, method="patterns"),
        lambda: bt.inpaint(_BLOCKS, _BLOCKS_HOLE),
    ],
    "synthesize": [
        lambda: bt.synthesize((0, 0, 0, 0, 0), (8, 8)),  # As the sliders' preview does.
        lambda: bt.synthesize(_BINARY, (8, 8)),
        lambda: bt.synthesize(_BINARY, (8, 8), method="patterns"),
        lambda: bt.synthesize(_BLOCKS, (8, 8)),
    ],
    "measure": [
        lambda: bt.measure(_NOISE, _HALVES),
        lambda: bt.cooccurrence(_NOISE, bt.MC()),
        lambda: bt.measure(_NOISE, _HALVES, relations=bt.GLCM()),
    ],
    "classify": [
        lambda: bt.TextureClassifier().fit([_NOISE[:8, :8], _NOISE[-8:, -8:]], [1, 2]),
        _compute_object_columns,
    ],
    "segment": [
        lambda: bt.TextureSegmenter().fit(_NOISE, _HALVES).predict(_NOISE),
        lambda: bt.split_objects(_HALVES, 1),
    ],
}


class _HelperLauncher(event.Listener):
    """Starts the helper process of a job when a kernel is compiled."""

    def __init__(self, job: str) -> None:
        self._job = job

    def on_start(self, _event: Any) -> None:
        _start_helper(self._job)

    def on_end(self, _event: Any) -> None:
        pass


@cache
def _start_helper(job: str) -> None:
    """Start the helper once. It ends by itself, and its failure only costs time."""
    if (os.process_cpu_count() or 1) > 1:
        run_helper = partial(
            subprocess.run,
            [sys.executable, "-P", "-m", __name__, job],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        Thread(target=run_helper, name="binatex-helper", daemon=True).start()


def iterate_warm_up(job: str, prepare: Callable[[], None], *, has_plots: bool) -> Iterator[None]:
    """Call `prepare`, then each step of `job`. At a `yield`, it waits for any job of the user's."""
    with event.install_listener("numba:compile", _HelperLauncher(job)):
        for step in (prepare, *WARM_UP_STEPS[job]):
            step()
            yield
    for name in ("", ".backends.backend_agg", ".figure") if has_plots else ():
        import_module(f"matplotlib{name}")
        yield


if __name__ == "__main__":
    for run_step in reversed(WARM_UP_STEPS[sys.argv[1]][1:]):
        run_step()
