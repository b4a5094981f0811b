"""Time and memory of fills and syntheses of grey images and volumes."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import napari_binatex as bt

from . import quality_metrics
from .binary_inpainting import synthesize_with_snesim
from .harness import (
    format_duration,
    limit_cores,
    make_binary_image,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_best,
    time_once,
)
from .synthesis_quality import fill_with_binatex, fill_with_shift_map, read_grey_images, read_volume


def run_speed():
    """Grey holes against shift-map, and volumes against SNESIM."""
    print_comparison_header()
    cases = [
        (image, next(quality_metrics.generate_holes(image.shape, 48, 1)))
        for image in read_grey_images()
    ]
    binatex_time, peer_time = (
        time_best(lambda fill=fill: [fill(image, hole, 0) for image, hole in cases]) / len(cases)
        for fill in (fill_with_binatex, fill_with_shift_map)
    )
    print_comparison("fill a grey 48² hole", binatex_time, "shift-map", peer_time, 6)
    berea = read_volume("berea")
    binatex_time = time_best(lambda: bt.synthesize(berea[:160, :160, :160], (128, 128, 128), rng=0))
    peer_time = time_once(
        lambda: synthesize_with_snesim(berea[:64, :64, :64], (16, 16, 16), (5, 5, 5), 2, 24)
    )
    print_comparison(
        "synthesise 128³ of Berea", binatex_time, "SNESIM, at its 16³ rate", 8**3 * peer_time, 4000
    )

    print_header("job", "time", "target")
    cube = next(quality_metrics.generate_holes(berea.shape, 32, 1))
    print_row(
        "a 32³ hole in 400³",
        format_duration(time_best(lambda: fill_with_binatex(berea, cube, 0))),
        "0.5 s",
    )
    for name in ("berea", "electrode"):
        voxels = read_volume(name)
        section = voxels[len(voxels) // 2]
        duration = time_best(lambda s=section: bt.synthesize(s, (128, 128, 128), rng=0))
        print_row(f"128³ from a slice of {name}", format_duration(duration), "5 s")


def _time_large_volume():
    example = read_volume("berea")[:160, :160, :160].copy()
    bt.synthesize(example, (32, 32, 32))  # Loads the kernels.
    return time_once(lambda: bt.synthesize(example, (400, 400, 400), rng=0))


def _time_diagonal_stroke():
    image = make_binary_image(5000)
    stroke = np.tri(5000, k=42, dtype=bool) & ~np.tri(5000, k=-43, dtype=bool)
    return time_once(lambda: fill_with_binatex(image, stroke, 0))


def _run_with_peak_memory(job, core_count):
    with limit_cores(core_count):
        return job(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def run_large():
    """Large jobs, each in a new process whose peak memory includes Python and the input."""
    print_header("job", "one core", "two cores", "speed-up", "peak memory", "target")
    for name, job, target in (
        ("synthesise 400³", _time_large_volume, "1.7×, 2,000 MB"),
        ("a diagonal stroke 60 wide across 5000²", _time_diagonal_stroke, "600 MB"),
    ):
        with (
            limit_cores(2),
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            (one_core_time, _), (two_core_time, memory) = pool.map(
                _run_with_peak_memory, [job, job], [1, 2]
            )
        speedup = f"{one_core_time / two_core_time:.2f}×"
        print_row(
            name,
            format_duration(one_core_time),
            format_duration(two_core_time),
            speedup,
            f"{memory:,.0f} MB",
            target,
        )
