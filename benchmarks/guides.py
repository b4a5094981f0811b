"""Fills that follow guides, and realisations that follow maps of volume fractions."""

import numpy as np
from scipy import ndimage
from skimage import data, io

import napari_binatex as bt

from .artifacts import fill_by_regression, measure_trend_error, render_phases, score_guided_fill
from .harness import get_dataset_path, make_material, print_header, print_row
from .quality_metrics import score_synthesis
from .synthesis_quality import read_volume

CROP = np.s_[:256, :256]
REALISATION_COUNT = 128


def read_crop(name):
    return io.imread(get_dataset_path(name))[CROP]


def read_walker_lake(name):
    return np.squeeze(bt.read_image(get_dataset_path(f"walker_lake/{name}.sgems")).data)


def make_noise(shape, sigma, seed=1):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return noise / noise.std()


def degrade_image(image, blur_sigma, noise_std, noise_sigma):
    """Return a blurred copy with correlated noise, whose `noise_std` is relative to the image's."""
    blurred = ndimage.gaussian_filter(image.astype(float), blur_sigma)
    return blurred + noise_std * image.std() * make_noise(image.shape, noise_sigma)


def split_blue(colour):
    return colour[..., 2], [colour[..., 0], colour[..., 1]]


def fill_with_guides(image, hole, guides, seed):
    return bt.inpaint(image, hole, guide=guides, rng=seed)


def print_fill_scores(cases):
    print_header(
        "image; guide",
        "correlation",
        "at least",
        "divergence",
        "at most",
        "regression",
        "unguided",
        "noise guide",
    )
    for name, (image, guides) in cases.items():
        holes = (48, 12) if image.ndim == 2 else (24, 3)
        guided, regression, unguided, noise = (
            score_guided_fill(fill, image, arrays, *holes)
            for fill, arrays in [
                (fill_with_guides, guides),
                (fill_by_regression, guides),
                (fill_with_guides, None),
                (fill_with_guides, [make_noise(image.shape, 2, seed=2)]),
            ]
        )
        print_row(
            name,
            f"{guided[0]:.2f}",
            f"{regression[0] ** 2 - 0.05:.2f}",
            f"{guided[1]:.1f}",
            f"{1.1 * min(regression[1], unguided[1]):.1f}",
            *(f"{r:.2f}; {divergence:.1f}" for r, divergence in (regression, unguided, noise)),
        )


def run_fills():
    """Guided fills: correlation with the truth, and pattern divergence in millibits."""
    gravel, brick = data.gravel()[CROP], data.brick()[CROP]
    channels = read_crop("binary/strebelle.png") > 0
    pores = read_crop("binary/berea.png") > 0
    print_fill_scores(
        {
            "immunohistochemistry; red, green": split_blue(data.immunohistochemistry()[CROP]),
            "gravel; noisy copy": (gravel, [degrade_image(gravel, 0, 1, 1.5)]),
            "brick; blurred copy": (brick, [degrade_image(brick, 3, 0.1, 2)]),
            "channels; seismic": (channels, [degrade_image(channels, 3, 0.5, 3)]),
            "Berea; scan": (pores, [render_phases(pores)]),
        }
    )


def run_held_out():
    """The same on images that played no part in choosing the method's constants."""
    lake = read_walker_lake("reference")
    phases = read_crop("phases/electrode.png")
    grass = data.grass()[CROP]
    zones = np.digitize(degrade_image(grass, 2, 0, 0), np.quantile(grass, [0.35, 0.65]))
    volume = read_volume("berea")[:64, :64, :64]
    scan = make_material("colour", (56, 56, 56))
    print_fill_scores(
        {
            "H&E; red, green": split_blue(read_crop("micrographs/nuclei_sparse.png")),
            "coffee; red, green": split_blue(data.coffee()[144:, :256]),
            "galaxies; red, green": split_blue(data.hubble_deep_field()[CROP]),
            "retina; red, green": split_blue(data.retina()[400:656, 700:956]),
            "Walker Lake; seismic": (lake, [degrade_image(lake, 3, 0.4, 3)]),
            "electrode phases; noisy copy": (phases, [degrade_image(phases, 1, 0.7, 1)]),
            "grass; three zones": (grass, [zones]),
            "Berea volume; blurred copy": (volume, [degrade_image(volume, 2, 0.3, 2)]),
            "colour volume; red, green": split_blue(scan),
        }
    )


def run_trends():
    """Maps of volume fractions: trend error of 128 realisations (target 0.03), and divergence."""
    rows, columns = np.mgrid[:96, :96] / 95
    channels = read_crop("binary/strebelle.png") > 0
    lake = read_walker_lake("training_image")
    soft = ndimage.gaussian_filter(channels[60:156, 100:196].astype(float), 3)
    cases = {
        "channels; ramp from 0.1 to 0.5": (channels, 0.1 + 0.4 * rows),
        "channels; soft probabilities": (channels, 0.05 + 0.8 * soft),
        "sandstone; step": (read_crop("binary/sandstone.png") > 0, 0.3 + 0.4 * (rows > 0.5)),
        "Walker Lake's highest facies; waves": (
            lake == lake.max(),
            0.35 + 0.25 * np.sin(9 * columns) * np.cos(4 * rows),
        ),
    }
    print_header("example; map", "trend error", "wells kept", "divergence")
    wells = np.ma.masked_all(rows.shape, bool)
    for name, (example, trend) in cases.items():
        wells[8::40, 8::40] = np.random.default_rng(0).random((3, 3)) < trend[8::40, 8::40]
        realisations = bt.synthesize(
            example, trend.shape, shares={True: trend}, known=wells, count=REALISATION_COUNT, rng=0
        )
        print_row(
            name,
            f"{measure_trend_error(realisations, trend):.3f}",
            f"{(realisations == wells).mean():.0%}",
            f"{score_synthesis(list(realisations[:8]), example):.1f}",
        )
