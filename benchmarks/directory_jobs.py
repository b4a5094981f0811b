"""Throughput and peak memory of the directory jobs."""

import os
import re
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tifffile
from threadpoolctl import threadpool_limits

import napari_binatex as bt
from napari_binatex.cli.main import main

from .harness import ALL_CORES, format_duration, make_grey_image, print_header, print_row, time_once

FILE_COUNT = 1000
# Classifying and segmenting take longer for each file, so fewer files suffice.
MODEL_FILE_COUNT = 200


def write_images(directory, count, dtype):
    """Write different 512² images, in 8 or 12 bits, and return them."""
    directory.mkdir()
    source = make_grey_image(1024).astype(dtype) * dtype(1 if dtype is np.uint8 else 16)
    images = [
        source[index % 512 :, index // 2 % 512 :][:512, :512].copy() for index in range(count)
    ]
    for index, image in enumerate(images):
        tifffile.imwrite(directory / f"{index:05}.tif", image)
    return images


def train_models():
    image = make_grey_image(1024)[256:768, 256:768]
    classifier = bt.TextureClassifier().fit([image[:256, :256], image[256:, :256]], ["a", "b"])
    strokes = np.zeros(image.shape, np.uint8)
    strokes[100:140, 100:140] = 1
    strokes[400:440, 100:140] = 2
    return classifier, bt.TextureSegmenter().fit(image, strokes)


def compare_with_arrays(all_cores, name, count, dtype, process_array, process_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "images")
        output_directory = Path(temporary_directory, "output_directory")
        images = write_images(directory, count, dtype)

        def time_directory_job():
            shutil.rmtree(output_directory, ignore_errors=True)  # Or the run would resume.
            output_directory.mkdir()
            return time_once(lambda: process_directory(directory, output_directory))

        process_array(images[0])
        array_time = time_once(lambda: [process_array(image).shape for image in images])
        one_core_time = time_directory_job()
        os.sched_setaffinity(0, all_cores[:2])
        two_core_time = time_directory_job()
        os.sched_setaffinity(0, all_cores[:1])
    ratios = (
        f"{one_core_time / array_time:.2f}",
        format_duration(two_core_time),
        f"{one_core_time / two_core_time:.2f}×",
    )
    print_row(
        f"{name}, {count:,} files",
        format_duration(array_time),
        format_duration(one_core_time),
        *ratios,
    )


def measure_peak_memory(directory):
    main(["measure", str(directory), "-o", str(directory / "table.csv"), "--quiet"])
    # getrusage would report the peak of the process that started this one.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def run_in_new_process(function, *arguments):
    """Run as a script or the command would, without the Qt that other sections have loaded."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_timings(all_cores):
    threadpool_limits(1)
    print_header(
        "job", "arrays", "files", "ratio (target 1.25)", "on two cores", "speed-up (target 1.7×)"
    )
    for name, dtype in (("measure, 8 bits", np.uint8), ("measure, 12 bits", np.uint16)):
        compare_with_arrays(
            all_cores,
            name,
            FILE_COUNT,
            dtype,
            bt.measure,
            lambda x, output: bt.measure_folder(x, output / "a.csv"),
        )
    classifier, segmenter = train_models()
    compare_with_arrays(
        all_cores,
        "classify",
        MODEL_FILE_COUNT,
        np.uint8,
        classifier.object_table,
        lambda directory, output: bt.classify_folder(classifier, directory, output / "a.csv"),
    )
    compare_with_arrays(
        all_cores,
        "segment",
        MODEL_FILE_COUNT,
        np.uint8,
        segmenter.predict,
        lambda directory, output: bt.segment_folder(segmenter, directory, output),
    )


def folders():
    """Uncompressed TIFF files of 512², against the same arrays in memory."""
    run_in_new_process(print_timings, ALL_CORES)
    print_header("binatex measure", "peak memory")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for count in (FILE_COUNT // 10, FILE_COUNT):
            directory = Path(temporary_directory, str(count))
            write_images(directory, count, np.uint16)
            print_row(
                f"{count:,} files", f"{run_in_new_process(measure_peak_memory, directory):.0f} MB"
            )
