"""Timing of every public function at three sizes and in four array formats."""

import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np

import napari_binatex as bt

from .harness import (
    format_duration,
    limit_cores,
    make_binary_image,
    make_disc_mask,
    make_grey_image,
    print_header,
    print_row,
    time_best,
    time_once,
)

AXIS_LENGTHS = (64, 512, 4096)
# These take seconds for each megapixel, so they have a table of smaller sizes.
SLOW_JOBS = ("compute_tortuosity", "compute_conductivity", "compute_radiomics")
SLOW_JOB_LENGTHS = (64, 256, 1024)
ARRAY_FORMATS = {
    "uint8": lambda image: image,
    "uint16": lambda image: image.astype(np.uint16) * 200,
    "float": lambda image: image / 255,
    "strided": lambda image: np.asfortranarray(image)[::-1],
}


def make_central_hole(image):
    hole, size = np.zeros(image.shape, bool), min(len(image) // 4, 48)
    hole[len(image) // 2 :, len(image) // 2 :][:size, :size] = True
    return hole


def create_jobs(directory):
    """Map each job's name to (takes a binary image, accepts a region, the call)."""
    photos = make_grey_image(1024)
    examples = [photos[:256, :256], photos[-256:, :256]]
    classifier = bt.TextureClassifier().fit(examples, [1, 2])
    strokes = np.kron([[1], [2]], make_disc_mask(32))
    segmenter = bt.TextureSegmenter().fit(
        np.hstack(examples), np.kron([[1, 2]], np.pad(make_disc_mask(32), 112))
    )

    def write_and_read(image, name):
        bt.write_binary(directory / name, image)
        bt.read_binary(directory / name)

    def write_and_read_image(image, _):
        bt.write_image(directory / "b.tif", image)
        np.asarray(bt.read_image(directory / "b.tif").data)

    def correct_segmenter(image, _):
        padding = [
            (0, length - size) for length, size in zip(image.shape, strokes.shape, strict=True)
        ]
        deepcopy(segmenter).partial_fit(image, np.pad(strokes, padding))

    def pass_region(function, **options):
        return lambda image, region: function(image, region=region, **options)

    def compute_tortuosity(image, region):
        channels = np.arange(len(image)) % 64 < 4  # The phase would not percolate without them.
        return bt.compute_tortuosity((image > 0) | channels | channels[:, None], region=region)

    def compute_conductivity(image, region):
        return bt.compute_conductivity(image > 0, {False: 1, True: 10}, region=region)

    return {
        "binarize": (False, False, lambda image, _: bt.binarize(image)),
        "prop": (True, True, bt.prop),
        "fit": (True, True, bt.fit),
        "fit, errors": (True, True, lambda image, region: bt.fit(image, region, errors=True)),
        "texture_distance": (True, False, lambda image, _: bt.texture_distance(image, image)),
        "model_reproduces": (True, True, bt.model_reproduces),
        "foreground_share": (True, True, bt.foreground_share),
        "two_point_correlation": (True, True, bt.two_point_correlation),
        "lineal_path": (True, True, bt.lineal_path),
        "describe": (True, True, bt.describe),
        "describe, errors": (True, True, pass_region(bt.describe, errors=True)),
        "compute_tortuosity": (True, True, compute_tortuosity),
        "compute_conductivity": (True, True, compute_conductivity),
        "compute_local_thickness": (True, True, pass_region(bt.compute_local_thickness)),
        "compute_size_distribution": (True, True, pass_region(bt.compute_size_distribution)),
        "compute_interface_areas": (True, True, pass_region(bt.compute_interface_areas)),
        "likeness, binary": (
            True,
            True,
            lambda image, region: bt.likeness(image, image, region=region),
        ),
        "likeness, grey": (
            False,
            True,
            lambda image, region: bt.likeness(image, image, region=region),
        ),
        "synthesize 256² from it": (
            True,
            False,
            lambda image, _: bt.synthesize(image, (256, 256), rng=0),
        ),
        "inpaint": (
            True,
            True,
            lambda image, region: bt.inpaint(image, make_central_hole(image), region=region, rng=0),
        ),
        "inpaint with a guide": (
            False,
            False,
            lambda image, _: bt.inpaint(image, make_central_hole(image), guide=image, rng=0),
        ),
        "inpaint_probability, 8 draws": (
            True,
            False,
            lambda image, _: bt.inpaint_probability(
                image, make_central_hole(image), draws=8, rng=0
            ),
        ),
        "write_binary, read_binary: TIFF": (
            True,
            False,
            lambda image, _: write_and_read(image, "a.tif"),
        ),
        "write_binary, read_grid: GSLIB": (
            True,
            False,
            lambda image, _: write_and_read(image, "a.gslib"),
        ),
        "write_image, read_image: TIFF": (False, False, write_and_read_image),
        "grey_range": (False, True, bt.grey_range),
        "cooccurrence, haralick": (
            False,
            True,
            lambda image, region: bt.haralick(bt.cooccurrence(image, bt.MR(), region)),
        ),
        "measure": (False, True, bt.measure),
        "compute_radiomics": (False, True, bt.compute_radiomics),
        "feature_maps": (False, False, lambda image, _: bt.feature_maps(image, bt.MC())),
        "TextureClassifier.object_table": (False, True, classifier.object_table),
        "TextureSegmenter.predict": (
            False,
            False,
            lambda image, _: deepcopy(segmenter).predict(image),
        ),
        "TextureSegmenter.partial_fit": (False, False, correct_segmenter),
        "TextureSegmenter.unfamiliar": (
            False,
            False,
            lambda image, _: deepcopy(segmenter).unfamiliar([image]),
        ),
    }


def time_job(call, image, region):
    first_time = time_once(lambda: call(image, region))
    return (
        first_time
        if first_time > 0.5 and len(image) > AXIS_LENGTHS[1]
        else time_best(lambda: call(image, region), 0.05)
    )


def print_job_table(jobs, lengths):
    sizes = [f"{length}²" for length in lengths]
    print_header(
        "function", *sizes, f"slowest form, {' / '.join(sizes[1:])}", "with a region", "two cores"
    )
    for name, (is_binary, accepts_region, call) in jobs.items():
        images = [
            make_binary_image(length) * np.uint8(255) if is_binary else make_grey_image(length)
            for length in lengths
        ]
        times = np.array(
            [
                [time_job(call, convert(image), None) for convert in ARRAY_FORMATS.values()]
                for image in images
            ]
        )
        slowest_formats = [
            f"{list(ARRAY_FORMATS)[format_times.argmax()]} "
            f"{format_times.max() / format_times[0]:.1f}×"
            for format_times in times[1:]
        ]
        region_cost = ""
        if accepts_region:
            region_time = time_job(call, images[-1], make_disc_mask(lengths[-1]))
            region_cost = f"{region_time / times[-1, 0]:.1f}×"
        with limit_cores(2):
            speedup = times[-1, 0] / time_job(call, images[-1], None)
        print_row(
            name,
            *map(format_duration, times[:, 0]),
            " / ".join(slowest_formats),
            region_cost,
            f"{speedup:.1f}×",
        )


def run_functions():
    """Time for uint8 on one core, the cost of other formats and a region, and two-core speed-up."""
    with tempfile.TemporaryDirectory() as directory:
        jobs = create_jobs(Path(directory))
        slow_jobs = {name: jobs.pop(name) for name in SLOW_JOBS}
        print_job_table(jobs, AXIS_LENGTHS)
        print_job_table(slow_jobs, SLOW_JOB_LENGTHS)
        fitted, path = bt.fit(make_binary_image(64)), Path(directory) / "a.binatex"
        print_header("function", "time")
        for name, call in {
            "tx": lambda: bt.tx(fitted),
            "ideal_distance": lambda: bt.ideal_distance(fitted, fitted),
            "empirical_distance": lambda: bt.empirical_distance(fitted, fitted),
            "save_model, load_model": lambda: (bt.save_model(path, fitted), bt.load_model(path)),
        }.items():
            print_row(name, format_duration(time_best(call, 0.1)))
