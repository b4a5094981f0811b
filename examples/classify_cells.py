"""Measure and classify cells in a two-channel time series, and apply the model to a directory."""

from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

import napari_binatex as bt

TRAINING_CLASSES = {
    1: "smooth",
    3: "smooth",
    5: "smooth",
    2: "speckled",
    4: "speckled",
    6: "speckled",
}


def simulate_time_series(seed):
    """Simulate (time, channel, row, column) 16-bit data. Cells with even labels are speckled."""
    rng = np.random.default_rng(seed)
    cell = np.hypot(*np.indices((40, 40)) - 19.5) < 17
    labels = np.stack([np.kron(np.arange(1, 26, dtype=np.uint8).reshape(5, 5), cell)] * 3)
    fine, coarse = (
        ndimage.gaussian_filter(rng.normal(size=labels.shape), (0, sigma, sigma)) * sigma
        for sigma in (1, 2.5)
    )
    channels = np.stack([coarse[::-1], np.where(labels % 2, coarse, fine)], 1)
    image = rng.poisson(100 + (labels[:, None] > 0) * (1500 + 800 * channels))
    return image.astype(np.uint16), labels


def write_wells(directory):
    directory.mkdir(exist_ok=True)
    for seed in (1, 2):
        image, labels = simulate_time_series(seed)
        tifffile.imwrite(directory / f"well{seed}.tif", image, imagej=True)
        tifffile.imwrite(directory / f"well{seed}_labels.tif", labels, photometric="minisblack")


def main():
    image, labels = simulate_time_series(0)
    print(bt.measure(image, labels, channel_axis=1).iloc[:4, :6])
    model = bt.TextureClassifier(channel_axis=1).fit_objects(image, labels, TRAINING_CLASSES)
    print(model.object_table(image, labels).head(8))
    bt.save_model("cells.binatex", model)

    write_wells(Path("wells"))
    table = bt.classify_folder(bt.load_model("cells.binatex"), "wells", "cells.csv")
    print(table.groupby(["file", "class"]).size())


if __name__ == "__main__":
    main()
