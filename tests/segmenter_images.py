"""Synthetic images with a known segmentation, for the segmenter's tests."""

import numpy as np
from scipy import ndimage
from skimage import data

from benchmarks.segmentation_accuracy import annotate_scribbles


def make_blobs(shape, sigma, fraction, seed=0):
    """Return a mask of smooth random shapes."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return field > np.quantile(field, 1 - fraction)


def add_noise(values, sigma):
    return values + np.random.default_rng(9).normal(0, sigma, values.shape)


def make_membranes(shape):
    """Return a mask of winding lines, two pixels wide."""
    cells = make_blobs(shape, 6, 0.5)
    return ndimage.binary_dilation(cells) & ~ndimage.binary_erosion(cells)


def make_membranes_beside_textures():
    """Return (image, strokes, truth): cells, their membranes, and two textures with dark lines."""
    lines = make_membranes((160, 160))
    image = np.hstack(
        [add_noise(150 - 70 * lines, 15), data.grass()[:160, :160], data.gravel()[:160, :160]]
    )
    truth = np.hstack([1 + lines, np.full(lines.shape, 3), np.full(lines.shape, 4)])
    strokes = np.zeros(truth.shape, np.uint8)
    strokes[:, :160] = annotate_scribbles(1 + lines)
    strokes[60:100, 220:260] = 3
    strokes[60:100, 380:420] = 4
    return image, strokes, truth


def make_format_2_input(name, corner):
    """Return (image, strokes). The fixtures were trained at corner 0 and predicted at 200."""
    slices = np.s_[corner : corner + 96, corner : corner + 96]
    brick, grass, gravel = data.brick()[slices], data.grass()[slices], data.gravel()[slices]
    image = np.hstack([brick, grass, gravel])
    strokes = np.kron([[1, 2, 5]], np.pad(np.ones((40, 40), np.uint8), 28))
    if name == "shades":
        is_bright = np.indices(image.shape)[1] // 6 % 2 == 1
        is_stripe_centre = np.isin(np.indices(image.shape)[1] % 6, (2, 3))
        return image // 4 + np.uint8(150) * is_bright, (1 + is_bright) * is_stripe_centre * (
            strokes > 0
        )
    if name == "channels":
        return np.dstack([image, np.hstack([grass, grass, brick])]) * np.uint16(16), strokes
    return image, strokes
