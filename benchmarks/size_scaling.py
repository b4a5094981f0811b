"""Time and memory of every job on phases, grey values and colour, at two image sizes."""

import subprocess
import sys
import tempfile
import tracemalloc
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

import napari_binatex as bt

from .harness import (
    KINDS,
    format_duration,
    limit_cores,
    make_material,
    print_header,
    print_row,
    time_once,
)

# Axis lengths by ndim. The second size has ten times as many pixels.
AXIS_LENGTHS = {2: (512, 1620), 3: (64, 138)}
CONTINUOUS_KINDS = ("grey", "colour")


class Specimen:
    """A synthetic material, with the inputs that each job needs."""

    def __init__(self, kind, shape):
        self.kind = kind
        self.shape = shape
        self.ndim = len(shape)
        self.image = make_material(kind, shape)
        self.phases = make_material("phases", shape)
        self.channel_options = {"channel_axis": -1 if kind == "colour" else None}
        self.layout_options = {"ndim": self.ndim, **self.channel_options}
        # One hole of 1% of the pixels, and objects of 1,024 or 4,096 pixels.
        self.hole = np.zeros(shape, bool)
        width = round(shape[0] * 0.01 ** (1 / self.ndim))
        self.hole[(slice(shape[0] // 3, shape[0] // 3 + width),) * self.ndim] = True
        size = {2: 32, 3: 16}[self.ndim]
        blocks = [axis // size for axis in np.indices(shape, sparse=True)]
        self.objects = 1 + np.ravel_multi_index(blocks, (-(-shape[0] // size),) * self.ndim)
        self.strokes = np.zeros(shape, np.uint8)
        lines = (16,) * (self.ndim - 2) + np.s_[:64:4, :64]
        self.strokes[lines] = self.phases[lines]

    def fit_classifier(self):
        example = self.image[(slice(32 if self.ndim == 2 else 16),) * self.ndim]
        return bt.TextureClassifier(**self.layout_options).fit([example, 255 - example], [1, 2])

    def fit_segmenter(self):
        return bt.TextureSegmenter(**self.layout_options).fit(self.image, self.strokes)


def _prepare_prediction(specimen):
    model = specimen.fit_segmenter()
    return lambda: deepcopy(model).predict(specimen.image)  # A copy has no cached features.


def _prepare_segmenter_correction(specimen):
    model, image, strokes = specimen.fit_segmenter(), specimen.image[::-1], specimen.strokes[::-1]
    return lambda: deepcopy(model).partial_fit(image, strokes)


def _prepare_classifier_correction(specimen):
    model = specimen.fit_classifier()
    return lambda: deepcopy(model).partial_fit([specimen.image], [1])


def _prepare_novelty(specimen):
    model = specimen.fit_segmenter()
    return lambda: deepcopy(model).unfamiliar([specimen.image])


def _prepare_guided_fill(specimen):
    guide = make_material("colour", specimen.shape)[..., 1]
    return partial(bt.inpaint, specimen.image, specimen.hole, guide=guide, rng=0)


def _prepare_guided_synthesis(specimen):
    guide = make_material("grey", specimen.shape)
    options = {"source_guide": guide, "guide": guide[::-1], "ndim": specimen.ndim, "rng": 0}
    return partial(bt.synthesize, specimen.image, specimen.shape, **options)


def _prepare_trend(specimen):
    trend = np.linspace(0.2, 0.5, specimen.shape[-1]) * np.ones(specimen.shape)
    options = {"shares": {1: trend}, "ndim": specimen.ndim, "rng": 0}
    return partial(bt.synthesize, specimen.image, specimen.shape, **options)


def _prepare_phase_job(function, *arguments, **options):
    """Return the entry of `JOBS` for a function of an image of phases."""
    return ["phases"], lambda specimen: partial(function, specimen.image, *arguments, **options)


def _write_mesh(image):
    with tempfile.TemporaryDirectory() as directory:
        bt.write_mesh(Path(directory, "surface.ply"), image, 1)


def _compute_tortuosity(image):
    return bt.compute_tortuosity(image < 3)  # One phase alone would not percolate in 2-D.


# Maps a job to the image kinds that it accepts, and a function from a specimen to the timed call.
JOBS = {
    "inpaint": (
        KINDS,
        lambda specimen: partial(
            bt.inpaint, specimen.image, specimen.hole, rng=0, **specimen.channel_options
        ),
    ),
    "inpaint_probability": (
        ["phases"],
        lambda specimen: partial(bt.inpaint_probability, specimen.image, specimen.hole, rng=0),
    ),
    "synthesize": (
        KINDS,
        lambda specimen: partial(
            bt.synthesize, specimen.image, specimen.shape, rng=0, **specimen.layout_options
        ),
    ),
    "inpaint with a guide": (["grey"], _prepare_guided_fill),
    "synthesize with a guide": (["phases"], _prepare_guided_synthesis),
    "synthesize with a trend": (["phases"], _prepare_trend),
    "describe": _prepare_phase_job(bt.describe),
    "describe with errors": _prepare_phase_job(bt.describe, errors=True),
    "compute_tortuosity": _prepare_phase_job(_compute_tortuosity),
    "compute_conductivity": _prepare_phase_job(bt.compute_conductivity, {1: 1, 2: 5, 3: 25}),
    "compute_local_thickness": _prepare_phase_job(bt.compute_local_thickness, 1),
    "compute_size_distribution by intrusion": _prepare_phase_job(
        bt.compute_size_distribution, 1, method="intrusion"
    ),
    "compute_interface_areas": _prepare_phase_job(bt.compute_interface_areas),
    "compute_triple_line_density": _prepare_phase_job(bt.compute_triple_line_density),
    "likeness": (
        KINDS,
        lambda specimen: partial(
            bt.likeness, specimen.image, specimen.image[::-1], **specimen.channel_options
        ),
    ),
    "two_point_correlation": (
        ["phases"],
        lambda specimen: partial(
            bt.two_point_correlation, specimen.image, phase=1, ndim=specimen.ndim
        ),
    ),
    "lineal_path": (
        ["phases"],
        lambda specimen: partial(bt.lineal_path, specimen.image, phase=1, ndim=specimen.ndim),
    ),
    "measure": (
        CONTINUOUS_KINDS,
        lambda specimen: partial(
            bt.measure, specimen.image, specimen.objects, **specimen.layout_options
        ),
    ),
    "compute_radiomics": (
        ["grey"],
        lambda specimen: partial(bt.compute_radiomics, specimen.image, specimen.objects),
    ),
    "feature_maps": (
        ["grey"],
        lambda specimen: partial(
            bt.feature_maps, specimen.image, bt.GLCM(), window=7, ndim=specimen.ndim
        ),
    ),
    "classify": (
        CONTINUOUS_KINDS,
        lambda specimen: partial(
            specimen.fit_classifier().object_table, specimen.image, specimen.objects
        ),
    ),
    "classifier, partial_fit": (["grey"], _prepare_classifier_correction),
    "transform_objects": (
        ["grey"],
        lambda specimen: partial(
            bt.TextureDescriptor(**specimen.layout_options).transform_objects,
            specimen.image,
            specimen.objects,
        ),
    ),
    "segmenter, fit": (CONTINUOUS_KINDS, lambda specimen: specimen.fit_segmenter),
    "segmenter, predict": (CONTINUOUS_KINDS, _prepare_prediction),
    "segmenter, partial_fit": (["grey"], _prepare_segmenter_correction),
    "segmenter, unfamiliar": (["grey"], _prepare_novelty),
    "class_areas": (
        ["phases"],
        lambda specimen: partial(bt.class_areas, specimen.image, ndim=specimen.ndim),
    ),
    "split_objects": (
        ["phases"],
        lambda specimen: partial(bt.split_objects, specimen.image, 3, ndim=specimen.ndim),
    ),
}
VOLUME_JOBS = {
    "write_mesh": _prepare_phase_job(_write_mesh),
    "synthesize from a slice": (
        ["phases", "grey"],
        lambda specimen: partial(bt.synthesize, specimen.image[0], specimen.shape, rng=0),
    ),
}


def _measure_peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _print_scaling_table(ndim, jobs):
    sizes = AXIS_LENGTHS[ndim]
    small, large = (f"{size}{'²' if ndim == 2 else '³'}" for size in sizes)
    print_header("job", small, large, "growth", "two cores", f"memory, {large}", "growth")
    specimens = {kind: [Specimen(kind, (size,) * ndim) for size in sizes] for kind in KINDS}
    for name, (kinds, prepare) in jobs.items():
        for kind in kinds:
            calls = list(map(prepare, specimens[kind]))
            calls[0]()  # Loads the kernels.
            peaks = list(map(_measure_peak_megabytes, calls))
            times = list(map(time_once, calls))
            with limit_cores(2):
                two_core_time = time_once(calls[1])
            print_row(
                f"{name}, {kind}",
                *map(format_duration, times),
                f"{times[1] / times[0]:.1f}×",
                f"{times[1] / two_core_time:.1f}×",
                f"{peaks[1]:,.0f} MB",
                f"{peaks[1] / peaks[0]:.1f}×",
            )


def run_planes():
    """Each job on one core at a typical size and at ten times that, and the speed-up on two."""
    _print_scaling_table(2, JOBS)


def run_volumes():
    """Each job on volumes, at a typical size and at ten times that."""
    _print_scaling_table(3, JOBS | VOLUME_JOBS)


def _describe_as_command(image):
    """Compute what `binatex describe --phases 1` does."""
    bt.describe(image, errors=True)
    bt.compute_interface_areas(image)
    bt.compute_triple_line_density(image)
    bt.compute_size_distribution(image, 1)
    bt.compute_tortuosity(image, 1)


def run_commands():
    """The commands on one file on two cores, from starting Python to the saved result."""
    print_header("command", "input", "the command", "the function alone")
    jobs = JOBS | {
        "describe": _prepare_phase_job(_describe_as_command),
        "radiomics": JOBS["compute_radiomics"],
    }

    def time_command(job, *arguments):
        # A new directory each time, since a run with the same table would only resume.
        with tempfile.TemporaryDirectory() as directory:
            name = "output.csv" if job in ("describe", "radiomics") else "output.tif"
            tokens = map(str, [job, *arguments, "-o", Path(directory, name), "--quiet"])
            command = [sys.executable, "-m", "napari_binatex", *tokens]
            return time_once(lambda: subprocess.run(command, check=True))

    with tempfile.TemporaryDirectory() as directory, limit_cores(2):
        image, hole, objects = (
            Path(directory, f"{name}.tif") for name in ("image", "hole", "objects")
        )
        for kind, shape, names in (
            ("phases", (512, 512), ["inpaint", "synthesize", "describe"]),
            ("grey", (512, 512), ["inpaint", "synthesize", "radiomics"]),
            ("colour", (1620, 1620), ["inpaint", "synthesize"]),
            ("phases", (138, 138, 138), ["inpaint", "synthesize", "describe"]),
            ("grey", (138, 138, 138), ["radiomics"]),
        ):
            specimen = Specimen(kind, shape)
            photometric = "rgb" if kind == "colour" else "minisblack"
            tifffile.imwrite(image, specimen.image, photometric=photometric)
            tifffile.imwrite(hole, specimen.hole.view(np.uint8))
            tifffile.imwrite(objects, specimen.objects.astype(np.uint16))
            arguments = {
                "inpaint": ["--hole", hole],
                "synthesize": ["--shape", *shape],
                "describe": ["--phases", 1],
                "radiomics": ["--labels", objects],
            }
            for job in names:
                call = jobs[job][1](specimen)
                times = (
                    min(time_command(job, image, *arguments[job]) for _ in range(2)),
                    min(time_once(call), time_once(call)),
                )
                print_row(job, f"{kind}, {'×'.join(map(str, shape))}", *map(format_duration, times))
