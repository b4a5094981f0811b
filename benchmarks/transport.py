"""Tortuosity and pore sizes beside porespy, and the coverage of the confidence interval."""

import logging
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage, special

import napari_binatex as bt

from .harness import (
    format_duration,
    get_dataset_path,
    limit_cores,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_best,
    time_once,
)

# The shape, the correlation (the Gaussian's sigma) and the volume fraction of each random field.
GAUSSIAN_FIELDS = (
    ((256, 256), 2, 0.5),
    ((256, 256), 6, 0.2),
    ((128, 256), (6, 1.5), 0.05),
    ((48, 48), 6, 0.3),
    ((64, 64, 64), 2, 0.3),
)


def read_berea(length=400):
    """Return the pores of the first length³ voxels."""
    volume = tifffile.imread(get_dataset_path("volumes/berea.tif"))
    return volume[:length, :length, :length] > 0


def import_porespy():
    import numba
    import porespy

    numba.set_num_threads(1)
    porespy.settings.ncores = 1
    logging.disable(logging.WARNING)  # Its warnings would interrupt the tables.
    porespy.settings.tqdm["disable"] = True
    return porespy


def run_tortuosity(lengths=(128, 256)):
    """Tortuosity of Berea along axis 0. porespy leaves closed pores out of the porosity."""
    porespy = import_porespy()
    values = []

    def run_peer(pores):
        values.append(porespy.simulations.tortuosity_fd(pores, 0).tortuosity)

    run_peer(np.ones((12,) * 3, bool))  # Compiles its kernels, so that each size runs only once.
    rows = []
    print_comparison_header()
    for length in lengths:
        pores = read_berea(length)
        job = partial(bt.compute_tortuosity, pores, axis=0)
        peer_time = time_once(partial(run_peer, pores))
        print_comparison(f"Tortuosity, {length}³", time_best(job), "porespy", peer_time, 10)
        rows.append((f"{length}³", f"{job()['tortuosity'].item():.4f}", f"{values[-1]:.4f}"))
    print_header("volume", "binatex", "porespy")
    for row in rows:
        print_row(*row)


def run_pore_sizes(length=128):
    """Pore sizes of Berea. porespy's default rounds radii down; its legacy method can take all."""
    filters = import_porespy().filters
    pores = read_berea(length)
    thickness = partial(bt.compute_local_thickness, pores)
    thickness_time = time_best(thickness)
    radii = np.unique(ndimage.distance_transform_edt(pores)[pores]).astype(np.float32)
    exact_peer = partial(filters.local_thickness, pores, method="legacy", sizes=radii)
    rounding_peer = partial(filters.local_thickness, pores)
    print_comparison_header()
    name = f"Local thickness, {length}³"
    print_comparison(name, thickness_time, "porespy, every radius", time_best(exact_peer), 2)
    print_comparison(name, thickness_time, "porespy, whole radii", time_best(rounding_peer), 1)
    print_comparison(
        f"Intrusion, {length}³",
        time_best(partial(bt.compute_size_distribution, pores, method="intrusion")),
        "porespy",
        time_best(partial(filters.porosimetry, pores)),
        10,
    )
    diameters = thickness()[pores]
    print_header("peer", "voxels with our diameter", "mean diameter over ours")
    for name, peer in (("every radius", exact_peer), ("whole radii", rounding_peer)):
        peer_diameters = 2 * peer()[pores]
        equal_fraction = np.isclose(peer_diameters, diameters, 1e-4).mean()
        print_row(name, f"{equal_fraction:.1%}", f"{peer_diameters.mean() / diameters.mean():.3f}")


def measure_all_axes(length):
    """Return the time, this process's peak memory in bytes, and the tortuosities."""
    tables = []
    with limit_cores(2):
        bt.compute_tortuosity(np.ones((12,) * 3, bool))  # Loads the kernels.
        pores = read_berea(length)
        duration = time_once(lambda: tables.append(bt.compute_tortuosity(pores)))
    # Unlike ru_maxrss, this does not include the peak of the parent process.
    status = Path("/proc/self/status").read_text()
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return duration, peak_bytes, tables[0]["tortuosity"].tolist()


def run_large(length=400):
    """All three axes of Berea, on two cores, in a new process. The targets are 60 s and 4 GB."""
    get_dataset_path("volumes/berea.tif")
    context = multiprocessing.get_context("spawn")
    with limit_cores(2), ProcessPoolExecutor(1, context) as pool:
        duration, peak_bytes, values = pool.submit(measure_all_axes, length).result()
    print_header("volume", "time", "peak memory", "tortuosity along z, y, x")
    tortuosities = ", ".join(f"{value:.3f}" for value in values)
    print_row(f"{length}³", format_duration(duration), f"{peak_bytes / 1e9:.2f} GB", tortuosities)


def make_gaussian_samples(shape, sigma, fraction, count):
    """Yield fields thresholded by their theoretical variance, so that the fraction varies."""
    impulse = np.zeros(np.add(shape, int(8 * np.max(sigma))))
    impulse.flat[0] = 1
    std = np.linalg.norm(ndimage.gaussian_filter(impulse, sigma, mode="wrap"))
    for seed in range(count):
        noise = np.random.default_rng(seed).normal(size=impulse.shape)
        field = ndimage.gaussian_filter(noise, sigma, mode="wrap")[*map(slice, shape)]
        yield field < std * special.ndtri(fraction)


def print_coverage(name, images, fraction):
    intervals = []
    for image in images:
        table = bt.describe(image, errors=True)
        # An image of one phase gives the interval from 0 to 1, which holds for both.
        intervals.append(table[["share_low", "share_high"]].iloc[-1])
    low, high = np.transpose(intervals)
    coverage = ((low <= fraction) & (fraction <= high)).mean()
    print_row(name, len(low), f"{coverage:.1%}", f"{np.median(high - low):.3f}")


def run_coverage(count=300):
    """How often the 95% interval covers the true fraction. The target is 90 to 99%."""
    print_header("images", "count", "coverage", "median width")
    for shape, sigma, fraction in GAUSSIAN_FIELDS:
        name = f"{' × '.join(map(str, shape))}, sigma {sigma}, fraction {fraction}"
        print_coverage(name, make_gaussian_samples(shape, sigma, fraction, count), fraction)
    pores = read_berea()
    indices = np.linspace(0, len(pores) - 1, count // 3).astype(int)
    slices = (pores.take(index, axis) for axis in range(3) for index in indices)
    print_coverage("Berea's slices", slices, pores.mean())
