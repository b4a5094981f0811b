"""Make ten realisations of a GSLIB training image that honour hard data, and export them.

Usage: python conditional_realisations.py [training image]
"""

import sys

import numpy as np
from scipy import ndimage

import napari_binatex as bt

# Hard data: whether the cell at (row, column) is sand.
WELLS = {(20, 30): True, (45, 90): False, (70, 50): True, (100, 100): True, (110, 20): False}


def write_training_image(path):
    """Write a synthetic training image of sinuous channels."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(200, 200)), (5, 16))
    bt.write_binary(path, abs(noise) < 0.35 * noise.std(), origin=(5000, 2000), cell_size=(25, 25))


def main(path=None):
    if path is None:
        write_training_image(path := "training.gslib")
    grid = bt.read_grid(path)
    known = np.ma.masked_all((128, 128), bool)
    for cell, is_sand in WELLS.items():
        known[cell] = is_sand
    realisations = bt.synthesize(bt.read_binary(path), known.shape, known=known, count=10, rng=0)
    # Each realisation is one layer of the grid.
    bt.write_binary(
        "realisations.gslib", realisations, origin=grid.origin, cell_size=grid.cell_size
    )
    print("sand fraction of each realisation:", realisations.mean((1, 2)).round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
