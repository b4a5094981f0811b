"""Preservation of long shapes, grain boundaries, pore throats and phase levels."""

from itertools import product

import numpy as np
from scipy import stats
from skimage import draw, io

import napari_binatex as bt

from . import artifacts, binary_metrics, quality_metrics
from .binary_inpainting import read_binary_images
from .dataset_splits import compute_calibration_error
from .harness import get_dataset_path, print_header, print_row
from .synthesis_quality import SEEDS, fill_with_binatex, read_volume

HOLE_SIZES = (24, 56, 96)
# Refinement matches patterns at the strides 1, 2 and 4, so these are an independent check.
STRIDES = (1, 3, 6)


def make_ellipses(seed, count=60, angle_range=np.pi):
    """Return a 256² field of overlapping ellipses, about 80 pixels long and 12 wide."""
    rng = np.random.default_rng(seed)
    image = np.zeros((256, 256), bool)
    for _ in range(count):
        radii = rng.uniform(0.7, 1.3, 2) * (6, 40)
        angle = rng.uniform(0, angle_range)
        image[draw.ellipse(*rng.uniform(-20, 276, 2), *radii, image.shape, angle)] = True
    return image


def make_fibres(seed, count=28):
    """Return a 256² field of straight lines, about three pixels wide."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((256, 256))
    lines = zip(*rng.uniform(0, [[256], [256], [np.pi]], (3, count)), strict=True)
    distances = [(rows - y) * np.cos(a) + (columns - x) * np.sin(a) for y, x, a in lines]
    return np.abs(distances).min(0) < 1.6


def read_held_out_images():
    """Return binary images on which no default was chosen."""
    heather = bt.read_binary(get_dataset_path("binary") / "heather_fine.png")
    membranes = bt.binarize(io.imread(get_dataset_path("micrographs") / "membranes.png"))
    return [
        heather[800:1056, 400:656],
        membranes[:256, :256],
        make_ellipses(11, 40, 0.3),
        artifacts.make_polycrystal((256, 256), 40, seed=3),
        artifacts.make_oolite(256, seed=1, step=256)[0],
    ]


def run_hole_sizes():
    """Binary holes of three sizes, at the strides 1, 3 and 6; lower is better."""
    images = read_binary_images()
    groups = {
        "strebelle (target at 56²: 11)": images[:1],
        "seven other real images": images[1:],
        "long ellipses": [make_ellipses(0), make_ellipses(1, angle_range=0.8)],
        "straight fibres": [make_fibres(0)],
        "five held-out images (target at 56²: 13)": read_held_out_images(),
    }
    print_header("images", *(f"{size}² holes" for size in HOLE_SIZES))
    for name, group in groups.items():
        scores = [
            [binary_metrics.score_fill(fill_with_binatex, x, size, 12, STRIDES)[0] for x in group]
            for size in HOLE_SIZES
        ]
        print_row(name, *(f"{score:.1f}" for score in stats.gmean(scores, axis=1)))


def _compute_diffusivity(pores):
    return bt.compute_tortuosity(pores, True)["relative_diffusivity"].mean()


def measure_calibration_error(images):
    probabilities, truths = [], []
    for image in images:
        for seed, hole in enumerate(binary_metrics.generate_holes(image.shape, 48, 4)):
            estimate = bt.inpaint_probability(image & ~hole, hole, draws=32, rng=seed)
            probabilities.append(estimate[hole])
            truths.append(image[hole])
    confidence = np.maximum(probabilities, np.subtract(1, probabilities))
    return compute_calibration_error(confidence, np.greater(probabilities, 0.5) == truths)


def run_artifacts():
    """Halos, fused grains, closed throats and calibration. The sphere pack mimics a limestone."""
    print_header("measure", "binatex", "target")
    images = read_held_out_images()
    halos = [artifacts.measure_halo(fill_with_binatex, image) for image in images]
    print_row("halo, five held-out images", f"{min(halos):.2f} to {max(halos):.2f}", 1.05)
    print_row("calibration error, the same", f"{measure_calibration_error(images):.3f}", 0.03)
    grains = artifacts.make_polycrystal((96,) * 3, 150)
    sizes = [
        artifacts.measure_grain_size(bt.synthesize(grains, rng=s, shape=grains.shape))
        for s in SEEDS
    ]
    ratios = np.divide(sizes, artifacts.measure_grain_size(grains))
    print_row(
        "grain size of a polycrystal", f"{min(ratios):.2f} to {max(ratios):.2f}×", "0.7 to 1.5×"
    )
    pores = artifacts.make_oolite(128, radius=18, step=1)
    score = quality_metrics.score_fill(fill_with_binatex, pores[:112, :112, :112], 32, 8)
    print_row("32³ holes in a sphere pack", f"{score:.1f}", 6)
    _print_diffusivities("sphere pack", pores)
    _print_diffusivities("Berea", read_volume("berea")[:128, :128, :128])


def _print_diffusivities(name, pores, size=96):
    """Compare syntheses with the corner crops of their size, since diffusivity depends on size."""
    starts = product(*((0, length - size) for length in pores.shape))
    crops = [pores[*(slice(k, k + size) for k in start)] for start in starts]
    real = np.array(list(map(_compute_diffusivity, crops)))
    realisations = bt.synthesize(pores, (size,) * 3, count=len(crops), rng=0)
    ratios = np.array(list(map(_compute_diffusivity, realisations))) / real.mean()
    print_row(f"diffusivity of syntheses, {name}", f"{ratios.mean():.2f}×", "0.85 to 1.15×")
    print_row(
        "its range, and that of real crops",
        *(f"{x.min():.2f} to {x.max():.2f}×" for x in (ratios, real / real.mean())),
    )
