"""Seeded synthetic inputs for tests of files and directory jobs."""

import numpy as np
from scipy import ndimage


def make_field(seed, sigma, shape=(96, 96)):
    """Return a Gaussian random field with unit variance and the correlation length `sigma`."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return field / field.std()


def make_texture(shape=(64, 64), sigma=1.5, mean=150, std=15, seed=0):
    """Return a uint8 random field, without zeros, with exactly this `mean` before rounding."""
    field = make_field(seed, sigma, shape)
    return (mean + std * (field - field.mean())).clip(1, 255).round().astype(np.uint8)


def make_discs(shape, centres, radius):
    """Return a boolean mask with a disc at each (row, column) centre."""
    rows, columns = np.indices(shape)
    distances = [np.hypot(rows - row, columns - column) for row, column in centres]
    return np.min(distances, axis=0) < radius
