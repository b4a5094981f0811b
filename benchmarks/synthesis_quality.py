"""Quality of fills, syntheses and ensembles of networks, phases, grey images and volumes."""

import numpy as np
import tifffile
from scipy import stats
from skimage import data, io

import napari_binatex as bt

from . import quality_metrics
from .binary_inpainting import read_binary_images
from .dataset_splits import compute_calibration_error
from .harness import get_dataset_path, print_header, print_row

SEEDS = range(4)
ROCKS = ("berea", "electrode")


def read_images(directory):
    return {
        path.stem: io.imread(path) for path in sorted(get_dataset_path(directory).glob("*.png"))
    }


def read_grey_images():
    photographs = [*read_images("grey").values(), data.gravel(), data.brick(), data.grass()]
    return [photograph[:256, :256] for photograph in photographs]


def read_phase_images():
    return [image[:256, :256] for image in read_images("phases").values()]


def read_volume(name):
    """Read a volume. One of two phases is returned as bool, with the pores true."""
    voxels = tifffile.imread(get_dataset_path("volumes") / f"{name}.tif")
    return voxels > voxels.min() if len(np.unique(voxels)) == 2 else voxels


def fill_with_binatex(image, hole, seed):
    return bt.inpaint(image, hole, rng=seed)


def fill_with_shift_map(image, hole, _seed):
    import cv2

    colour = np.dstack([image] * 3)
    filled = np.empty_like(colour)
    cv2.xphoto.inpaint(colour, np.uint8(~hole), filled, cv2.xphoto.INPAINT_SHIFTMAP)
    return np.where(hole, filled[..., 0], image)


def fill_with_mode(image, hole, seed):
    probabilities = bt.inpaint_probability(image, hole, rng=seed)
    phase_indices = (
        1 * (probabilities > 0.5)
        if probabilities.shape == image.shape
        else probabilities.argmax(-1)
    )
    return np.unique(image)[phase_indices]


def synthesize_realisations(example, shape=None):
    return [bt.synthesize(example, shape or example.shape, rng=seed) for seed in SEEDS]


def run_networks():
    """Endpoints of thin lines, which the pattern divergence does not detect."""
    print_header(
        "network", "endpoints in fills", "real", "in syntheses", "real", "divergences", "copied"
    )
    totals = np.zeros(4)
    for name, image in read_images("networks").items():
        network = image > 0
        full_region = np.ones(network.shape, bool)
        realisations = synthesize_realisations(network)
        endpoint_counts = (
            *quality_metrics.count_endpoints_in_fills(fill_with_binatex, network),
            np.mean(
                [
                    quality_metrics.count_endpoints(realisation, full_region)
                    for realisation in realisations
                ]
            ),
            quality_metrics.count_endpoints(network, full_region),
        )
        totals += endpoint_counts
        scores = (
            quality_metrics.score_fill(fill_with_binatex, network),
            quality_metrics.score_synthesis(realisations, network),
        )
        copied_fraction = np.mean(
            [
                quality_metrics.compute_copied_fraction(realisation, network)
                for realisation in realisations
            ]
        )
        print_row(
            name,
            *(f"{count:.0f}" for count in endpoint_counts),
            "{:.1f}; {:.1f}".format(*scores),
            f"{copied_fraction:.0%}",
        )
    print_row("all (targets: 115 and 185)", *(f"{count:.0f}" for count in totals), "", "")


def run_image_kinds():
    """Grey and multiphase images: those on which the defaults were tuned, and held-out ones."""
    held_out = [data.immunohistochemistry()[..., 0], data.moon(), data.page(), data.coins()]
    held_out += [io.imread(path) for path in sorted(get_dataset_path("usc").glob("1.*"))[::5]]
    groups = (
        ("grey", read_grey_images(), "11.5; 3"),
        ("phases", read_phase_images(), "10; 3"),
        ("grey, not tuned on", [image[:256, :256] for image in held_out], ""),
    )
    print_header(
        "images", "48² holes", "shift-map", "real windows", "synthesis", "copied", "targets"
    )
    for name, images, targets in groups:
        fill_score = stats.gmean(
            [quality_metrics.score_fill(fill_with_binatex, image) for image in images]
        )
        peer_score = ""
        if name != "phases":
            scores = [quality_metrics.score_fill(fill_with_shift_map, image) for image in images]
            peer_score = f"{stats.gmean(scores):.1f}"
        realisations = [synthesize_realisations(image) for image in images]
        synthesis_score = stats.gmean(
            list(map(quality_metrics.score_synthesis, realisations, images))
        )
        copied_fraction = np.mean(
            list(
                map(
                    quality_metrics.compute_copied_fraction,
                    (batch[0] for batch in realisations),
                    images,
                )
            )
        )
        print_row(
            name,
            f"{fill_score:.1f}",
            peer_score,
            f"{stats.gmean(list(map(quality_metrics.score_real_windows, images))):.1f}",
            f"{synthesis_score:.1f}",
            f"{copied_fraction:.0%}",
            targets,
        )


def _compute_mean_properties(volumes, phase):
    """Return the mean interface densities, largest component and Euler number of `volumes`."""
    properties = [quality_metrics.compute_properties(voxels == phase) for voxels in volumes]
    mean = {key: np.mean([entry[key] for entry in properties]) for key in properties[0]}
    faces = np.array([mean[f"faces {axis}"] for axis in range(3)])
    return faces, mean["largest piece"], 1e5 * mean["euler"]


def _print_volume_row(name, realisations, reference, expected_faces=None):
    phase = reference.max()
    faces, largest, euler = _compute_mean_properties(realisations, phase)
    real_faces, real_largest, real_euler = _compute_mean_properties([reference], phase)
    ratios = faces / (real_faces if expected_faces is None else expected_faces)
    print_row(
        name,
        f"{quality_metrics.score_synthesis(realisations, reference):.1f}",
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
        f"{largest:.0%} ({real_largest:.0%})",
        f"{euler:+.0f} ({real_euler:+.0f})",
    )


def _print_volume_header(title):
    print_header(
        title, "divergence", "faces z, y, x", "largest component (real)", "Euler number (real)"
    )


def run_volumes():
    """Holes in the first 112³ of each volume, and 128³ from its first 160³."""
    print_header("volume", "eight 32³ holes", "five missing planes, wrong voxels", "targets")
    for name, targets in zip(ROCKS, ("7; 5.3%", "5; 16%"), strict=True):
        subvolume = read_volume(name)[:112, :112, :112]
        fill_score = quality_metrics.score_fill(fill_with_binatex, subvolume, 32, 8)
        print_row(
            name,
            f"{fill_score:.1f}",
            f"{quality_metrics.score_missing_planes(fill_with_mode, subvolume):.1%}",
            targets,
        )
    _print_volume_header("example")
    for name in ROCKS:
        example = read_volume(name)[:160, :160, :160]
        _print_volume_row(name, synthesize_realisations(example, (128, 128, 128)), example)


def run_slices():
    """128³ from the middle plane, against the whole volume; face densities against the plane."""
    _print_volume_header("slice")
    for name in ROCKS:
        reference = read_volume(name)
        section = reference[len(reference) // 2]
        section_faces = [np.diff(section == reference.max(), axis=axis).mean() for axis in (0, 1)]
        _print_volume_row(
            name,
            synthesize_realisations(section, (128, 128, 128)),
            reference,
            [np.mean(section_faces), *section_faces],
        )
    print_header("slice alone", "porosity", "largest component")
    for name in ("carbonate", "sandstone"):
        section = bt.read_binary(get_dataset_path("binary") / f"{name}.png")
        realisations = synthesize_realisations(section, (128, 128, 128))
        print_row(
            name,
            f"{np.mean(realisations):.2f}",
            f"{_compute_mean_properties(realisations, True)[1]:.0%}",
        )


def run_ensembles():
    """The variability of realisations, and the calibration of probabilities."""

    def synthesize_ensemble(example, shape, count):
        return bt.synthesize(example, shape, count=count, rng=0)

    images = read_binary_images()
    probabilities = []
    truths = []
    for image in images:
        for seed, hole in enumerate(quality_metrics.generate_holes(image.shape, 48, 4)):
            probabilities.append(
                bt.inpaint_probability(image & ~hole, hole, draws=32, rng=seed)[hole]
            )
            truths.append(image[hole])
    confidence = np.maximum(probabilities, np.subtract(1, probabilities))
    is_correct = np.greater(probabilities, 0.5) == truths
    std_ratio = stats.gmean(
        [quality_metrics.compute_std_ratio(synthesize_ensemble, image) for image in images]
    )
    print_header("measure", "binatex", "target")
    print_row(
        "std of volume fractions, over that of real windows", f"{std_ratio:.2f}", "0.7 to 1.4"
    )
    print_row(
        "calibration error in 48² holes",
        f"{compute_calibration_error(confidence, is_correct):.3f}",
        0.03,
    )
    print_row(
        "error rate at 99% confidence", f"{(~is_correct)[confidence >= 0.99].mean():.1%}", "2%"
    )
