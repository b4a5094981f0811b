"""Holes and statistics that the tests of inpainting and synthesis have in common."""

import numpy as np
from scipy import ndimage

from benchmarks import binary_metrics

METHODS = ["auto", "autologistic", "vhdd", "patterns"]
SQUARE_HOLE = np.pad(np.ones((40, 40), bool), 60)
CUBE_HOLE = np.pad(np.ones((20, 20, 20), bool), 18)
ROWS, COLUMNS = np.indices((192, 192))
HOLES = {
    "scratches": binary_metrics.make_scratch_mask((192, 192)),
    "scattered": np.random.default_rng(0).random((192, 192)) < 0.3,
    "border": (ROWS < 40) & (COLUMNS > 100),
    "block": (abs(ROWS - 90) < 30) & (abs(COLUMNS - 90) < 30),
}


def compute_mean_gradients(volume, box=np.s_[:]):
    """Return the mean absolute difference between neighbours, along each axis."""
    crop = volume[box].astype(float)
    return np.array([abs(np.diff(crop, axis=axis)).mean() for axis in range(volume.ndim)])


def compute_vertical_gradient(image, mask):
    return abs(np.diff(image.astype(float), axis=0))[mask[1:] & mask[:-1]].mean()


def compute_transition_rate(image, mask):
    return (image != np.roll(image, 1, 1))[mask].mean()


def count_contacts(image, first, second):
    return (ndimage.binary_dilation(image == first) & (image == second)).sum()


def sample_known_cells(truth, count, seed=0):
    known = np.ma.masked_all(truth.shape, truth.dtype)
    indices = tuple(np.random.default_rng(seed).integers(truth.shape[0], size=(2, count)))
    known[indices] = truth[indices]
    return known
