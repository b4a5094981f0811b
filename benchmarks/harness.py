"""Timing, test data and table output for the benchmarks."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage import data
from threadpoolctl import threadpool_limits

import napari_binatex as bt

DATA_DIRECTORY = Path(os.environ.get("BINATEX_DATA", Path(__file__).parents[2] / "shared" / "data"))
KINDS = ("phases", "grey", "colour")
ALL_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


class MissingDatasetError(Exception):
    """A public data set is not available, so the section is skipped."""


def get_dataset_path(name):
    if not (DATA_DIRECTORY / name).exists():
        raise MissingDatasetError(f"{name} is not in the directory that BINATEX_DATA names")
    return DATA_DIRECTORY / name


@contextmanager
def limit_cores(count):
    """Restrict this thread, and the threads and processes that it starts, to `count` cores."""
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CORES[:count])
    try:
        with threadpool_limits(count):
            yield
    finally:
        os.sched_setaffinity(0, previous_cores)


def time_once(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def time_best(job, time_budget=1.5):
    """Return the minimum time of several runs, which excludes compilation."""
    times = [time_once(job)]
    while len(times) < 2 or (sum(times[1:]) < time_budget and len(times) < 50):
        times.append(time_once(job))
    return min(times)


def time_alternately(job, peer_job, round_count=4):
    """Return the minimum time of each job, in turns, since a shared machine's speed drifts."""
    return np.min([[time_best(x, 0.5) for x in (job, peer_job)] for _ in range(round_count)], 0)


def format_duration(duration):
    return f"{duration:.3g} s" if duration >= 1 else f"{duration * 1e3:.3g} ms"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_comparison_header():
    print_header("job", "binatex", "peer", "peer's time", "ratio", "target")


def print_comparison(job, binatex_time, peer, peer_time, target):
    print_row(
        job,
        format_duration(binatex_time),
        peer,
        format_duration(peer_time),
        f"{peer_time / binatex_time:.1f}×",
        f"{target}×",
    )


def make_grey_image(size):
    """Return a square image tiled from three photographs."""
    block = np.block([[data.grass(), data.gravel()], [data.brick(), data.grass().T]])
    return np.ascontiguousarray(np.tile(block, [-(-size // 1024)] * 2)[:size, :size])


def make_binary_image(size):
    return bt.binarize(np.tile(data.gravel(), [-(-size // 512)] * 2)[:size, :size])


def make_material(kind, shape):
    """Return a non-periodic synthetic material: the phases 1 to 3, or a noisy scan of them."""
    rng = np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), 2.5)
    phases = np.digitize(field / field.std(), [-np.inf, -0.4, 0.6]).astype(np.uint8)
    if kind == "phases":
        return phases
    colours = np.array([(0, 0, 0), (70, 50, 120), (130, 170, 90), (200, 120, 190)], np.float32)
    scan = ndimage.gaussian_filter(colours[phases], 0.7, axes=range(len(shape)))
    scan += 12 * rng.standard_normal(scan.shape, np.float32)
    return np.ascontiguousarray((scan if kind == "colour" else scan[..., 0]).clip(0, 255), np.uint8)


def make_disc_mask(width):
    return np.hypot(*np.indices((width, width)) - (width - 1) / 2) <= (width - 1) / 2 + 0.5 * (
        width % 2 == 0
    )


def make_disc_labels(discs_per_row, width):
    """Return a label image of discs_per_row² discs."""
    return np.kron(
        np.arange(1, discs_per_row**2 + 1, dtype=np.int32).reshape(discs_per_row, discs_per_row),
        make_disc_mask(width),
    )
