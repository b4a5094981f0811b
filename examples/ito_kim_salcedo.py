"""Reproduce Tables 1 to 4 of Ito, Kim and Salcedo on grey textures of at least 512² pixels.

Usage: python ito_kim_salcedo.py DIRECTORY [PATTERN]. It writes ito_kim_salcedo.png.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage

import napari_binatex as bt

LEVELS = (16, 32, 64, 128, 256)
RINGS = [bt.MC(2, 3), bt.MC(2, 4), bt.MC(3, 4), bt.MC(2, 5)]
TABLES = {
    "1: MC": [[rings] for rings in RINGS],
    "2: MR": [[bt.MR(radius)] for radius in range(2, 7)],
    "3: MR and MC": [[bt.MR(radius), rings] for radius in (4, 5) for rings in RINGS],
    "4: GLCM": [[bt.GLCM(distance)] for distance in range(1, 6)],
}
# The highest accuracy in each of the paper's tables, in percent.
PUBLISHED_BEST_ACCURACIES = (94.4, 95.4, 100, 65.7)


def load_train_test_split(paths):
    """Train on each top-left quadrant; test on the centre, rotated by six multiples of 360° / 7."""
    images = [np.array(Image.open(path).convert("L"))[:512, :512] for path in paths]
    rotated = (
        ndimage.rotate(image * 1.0, k * 360 / 7, reshape=False, order=1)
        for image in images
        for k in range(1, 7)
    )
    test = [np.rint(image[128:384, 128:384]).astype(np.uint8) for image in rotated]
    classes = np.arange(len(images))
    return [image[:256, :256] for image in images], classes, test, classes.repeat(6)


def main(directory, pattern="*"):
    train, classes, test, test_classes = load_train_test_split(
        sorted(Path(directory).glob(pattern))
    )
    figure = Figure((10, 2.8), layout="constrained")
    for axes, best_accuracy, (title, rows) in zip(
        figure.subplots(1, 4, sharey=True), PUBLISHED_BEST_ACCURACIES, TABLES.items(), strict=True
    ):
        print(f"\n| Table {title} | " + " | ".join(map(str, LEVELS)) + " |\n" + "| --- " * 6 + "|")
        for relations in rows:
            models = (
                bt.TextureClassifier("mcmr", levels=level_count, relations=relations)
                for level_count in LEVELS
            )
            scores = [100 * model.fit(train, classes).score(test, test_classes) for model in models]
            name = " + ".join(relation.name for relation in relations)
            print(f"| {name} | " + " | ".join(f"{score:.1f}" for score in scores) + " |")
            axes.plot(list(map(str, LEVELS)), scores, marker=".")
        axes.axhline(best_accuracy, color="black", linestyle="--", label="the paper's best")
        axes.set(title=f"Table {title}", xlabel="grey levels", ylim=(0, 103))
    figure.axes[0].set_ylabel("% right, a line per row")
    figure.axes[0].legend(loc="lower right")
    figure.savefig("ito_kim_salcedo.png", dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
