"""File > Open Sample. Each is synthesised, or derived from an image bundled with scikit-image."""

import numpy as np
from scipy import ndimage
from skimage import data, draw

from ..layers.layer_job import LayerData
from ..microstructure.thresholding import binarize
from ..synthesis.realisations import synthesize

PRESETS = {
    "Diagonal (the paper's 1a)": (0, 0, 0, 2, -2),
    "Maze (the paper's 1c)": (20, -20, -20, 10, 10),
    "Blobs": (3.2, -0.8, -0.8, -0.8, -0.8),
    "Horizontal streaks": (2.5, 0.5, -3, 0, 0),
    "Checks": (-1.6, 1.4, 1.4, -0.6, -0.6),
    "Noise": (0, 0, 0, 0, 0),
}
_TILE_SIZE = 128
# Each stroke runs from (row, column) to (row, column).
_TISSUE_STROKES = {
    "background": [
        (285, 140, 310, 190),
        (335, 172, 375, 172),
        (90, 318, 160, 355),
        (320, 10, 370, 25),
        (70, 466, 130, 474),
        (420, 240, 460, 255),
        (400, 422, 470, 412),
    ],
    "glands": [
        (60, 40, 190, 130),
        (30, 200, 110, 250),
        (60, 380, 250, 420),
        (270, 60, 360, 130),
        (345, 290, 470, 350),
    ],
    "nuclei": [
        (352, 187, 364, 190),
        (422, 211, 430, 219),
        (136, 493, 144, 491),
        (289, 353, 294, 359),
        (292, 288, 295, 283),
        (365, 418, 378, 418),
        (388, 235, 400, 238),
    ],
}
_VOLUME_SIZE = 96
# With the default uint8 limits of 0 to 255, napari would show both 0 and 1 as black.
_BINARY_CONTRAST = {"contrast_limits": (0, 1)}


def make_model_textures() -> list[LayerData]:
    """The two textures of Rulloni's Figure 1. They overlap, so that both are in view."""
    return [
        (
            synthesize(beta, (128, 128), rng=0).astype(np.uint8),
            {
                "name": f"β = {beta}",
                "metadata": {"beta": beta},
                **_BINARY_CONTRAST,
            },
            "image",
        )
        for beta in list(PRESETS.values())[1::-1]  # The last is the default.
    ]


def make_binary_texture(grey: np.ndarray) -> np.ndarray:
    return binarize(ndimage.gaussian_filter(grey, 1)).astype(np.uint8)


def make_gravel_with_hole() -> list[LayerData]:
    image = make_binary_texture(data.gravel())[:384, :384]
    hole = np.zeros_like(image)
    hole[draw.ellipse(150, 170, 36, 50, rotation=0.5)] = 1
    hole[draw.polygon((280, 286, 326, 320), (60, 60, 330, 330))] = 1
    return [
        (image * (1 - hole), {"name": "gravel", **_BINARY_CONTRAST}, "image"),
        (hole, {"name": "hole"}, "labels"),
    ]


def make_volume_with_hole() -> list[LayerData]:
    """Pores (0), a binder (1) and round grains (2), with a ball cut out of the middle."""
    shape = (_VOLUME_SIZE,) * 3
    rng = np.random.default_rng(0)
    is_grain_centre = rng.random(shape) < 1 / 2200
    grain_distances = ndimage.distance_transform_edt(~is_grain_centre)
    # The binder coats the grains in patches.
    patches = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    is_binder = grain_distances < 8 + 1.5 * patches / patches.std()
    phases = np.where(grain_distances < 7, 2, is_binder).astype(np.uint8)
    centre_distances = np.linalg.norm(np.indices(shape) - (_VOLUME_SIZE - 1) / 2, axis=0)
    hole = (centre_distances < 18).astype(np.uint8)
    calibration = {"scale": (0.5,) * 3, "units": ("um",) * 3, "axis_labels": ("z", "y", "x")}
    return [
        (
            phases * (1 - hole),
            {"name": "grains", "contrast_limits": (0, 2), **calibration},
            "image",
        ),
        (hole, {"name": "hole", **calibration}, "labels"),
    ]


def make_scratched_image() -> list[LayerData]:
    """Grey gravel, lit from one side, with a white scratch across it."""
    illumination = np.linspace(0.6, 1.05, 384)
    image = (data.gravel()[:384, :384] * illumination).round().astype(np.uint8)
    line = np.zeros(image.shape, bool)
    line[draw.bezier_curve(40, 30, 120, 300, 340, 350, weight=1)] = True
    distances = ndimage.distance_transform_edt(~line)
    image[distances < 6] = 255
    return [
        (image, {"name": "gravel"}, "image"),
        ((distances < 8).astype(np.uint8), {"name": "scratch"}, "labels"),
    ]


def make_rotated_mosaic() -> list[LayerData]:
    """Tiles of three textures at random angles; those of the top row are upright and labelled."""
    textures = (data.brick(), data.grass(), data.gravel())
    rng = np.random.default_rng(1)
    classes = np.vstack([[0, 1, 2] * 2, rng.permutation(18).reshape(3, 6) % 3])
    image, annotations = np.zeros((2, 4 * _TILE_SIZE, 6 * _TILE_SIZE), np.uint8)
    for (row, column), index in np.ndenumerate(classes):
        angle = rng.uniform(0, 2 * np.pi) if row else 0
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        offset = rng.integers(96, 416, 2) - rotation @ (_TILE_SIZE // 2, _TILE_SIZE // 2)
        tile = np.s_[
            row * _TILE_SIZE : (row + 1) * _TILE_SIZE,
            column * _TILE_SIZE : (column + 1) * _TILE_SIZE,
        ]
        image[tile] = ndimage.affine_transform(
            textures[index], rotation, offset, (_TILE_SIZE, _TILE_SIZE), order=1
        )
        if row == 0:
            annotations[tile][draw.disk((_TILE_SIZE / 2, _TILE_SIZE / 2), 36)] = index + 1
    tiles = (
        np.arange(1, 25, dtype=np.uint8).reshape(4, 6).repeat(_TILE_SIZE, 0).repeat(_TILE_SIZE, 1)
    )
    return [
        (image, {"name": "mosaic", "metadata": {"classes": classes.ravel() + 1}}, "image"),
        (tiles, {"name": "tiles", "visible": False}, "labels"),
        (annotations, {"name": "examples"}, "labels"),
    ]


def make_stained_tissue() -> list[LayerData]:
    """A micrograph of glands in the colon, with a few strokes on each of three classes."""
    image = data.immunohistochemistry()
    strokes = np.zeros(image.shape[:2], np.uint8)
    for label, lines in enumerate(_TISSUE_STROKES.values(), 1):
        for endpoints in lines:
            strokes[draw.line(*endpoints)] = label
    metadata = {"classes": dict(enumerate(_TISSUE_STROKES, 1))}
    return [
        (image, {"name": "tissue", "rgb": True, "metadata": metadata}, "image"),
        (ndimage.maximum_filter(strokes, 3), {"name": "strokes", "opacity": 1}, "labels"),
    ]
