"""Speed on stacks of many planes, and on images that are read from disk."""

import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import dask.array as da
import numpy as np
import zarr

import napari_binatex as bt

from .harness import (
    format_duration,
    make_binary_image,
    make_disc_labels,
    make_grey_image,
    print_header,
    print_row,
    time_best,
    time_once,
)


def split_into_planes(image):
    return np.ascontiguousarray(image.reshape(32, 256, 32, 256).swapaxes(1, 2)).reshape(
        -1, 256, 256
    )


def run_stacks():
    """1,024 planes of 256² against one plane of 8192²."""
    grey, binary, labels = make_grey_image(8192), make_binary_image(8192), make_disc_labels(256, 32)
    print_header("job", "one plane", "1,024 planes", "ratio (target 1.5)")
    for name, job, arrays in (
        ("binarize", bt.binarize, [grey]),
        ("fit", bt.fit, [binary]),
        ("prop", bt.prop, [binary]),
        ("cooccurrence, MC", lambda x: bt.cooccurrence(x, bt.MC(), levels=32), [grey]),
        ("cooccurrence, GLCM", lambda x: bt.cooccurrence(x, bt.GLCM(), levels=32), [grey]),
        ("measure", bt.measure, [grey, labels]),
        ("feature_maps, MC", lambda x: bt.feature_maps(x, bt.MC()), [grey]),
    ):
        job(*(array[:64, :64] for array in arrays))
        planes = list(map(split_into_planes, arrays))
        plane_time, stack_time = (time_job(job, inputs) for inputs in (arrays, planes))
        print_row(
            name,
            format_duration(plane_time),
            format_duration(stack_time),
            f"{stack_time / plane_time:.2f}",
        )


def time_job(job, inputs):
    first_time = time_once(lambda: job(*inputs))
    return first_time if first_time > 1 else time_best(lambda: job(*inputs), 0.5)


def create_tiled_zarr(directory, tile, size):
    array = zarr.create_array(
        f"{directory}/{size}.zarr", shape=(size, size), chunks=tile.shape, dtype=tile.dtype
    )
    for y, x in np.ndindex(array.cdata_shape):
        array.blocks[y, x] = tile
    return array


def write_feature_maps(image, directory):
    maps = bt.feature_maps(image, bt.MC())
    da.compute(
        *(
            array.to_zarr(f"{directory}/{len(array)}-{name}.zarr", compute=False)
            for name, array in maps.items()
        )
    )


def run_from_disk(name, size):
    """Return seconds per pixel, and the peak memory of this process in bytes."""
    with tempfile.TemporaryDirectory() as directory:
        tile = make_binary_image(1024).view(np.uint8) if name == "fit" else make_grey_image(1024)
        job = bt.fit if name == "fit" else lambda image: write_feature_maps(image, directory)
        job(create_tiled_zarr(directory, tile, 1024))
        image = create_tiled_zarr(directory, tile, size)
        return time_once(lambda: job(image)) / size**2, resource.getrusage(
            resource.RUSAGE_SELF
        ).ru_maxrss * 1024


def run_large():
    """Jobs on zarr arrays, each in a new process to measure its peak memory."""
    print_header(
        "job", "time", "peak memory (target 2 GB)", "time per pixel over that at 4096² (target 1.3)"
    )
    for name, size in (("fit", 32768), ("feature_maps to zarr", 16384)):
        with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
            (baseline_per_pixel, _), (per_pixel, peak) = pool.map(
                run_from_disk, [name] * 2, (4096, size)
            )
        print_row(
            f"{name}, {size}²",
            format_duration(per_pixel * size**2),
            f"{peak / 1e9:.2f} GB",
            f"{per_pixel / baseline_per_pixel:.2f}",
        )
