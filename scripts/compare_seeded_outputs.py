"""Check that a refactoring changes no result: record every job's seeded output, then compare.

    python scripts/compare_seeded_outputs.py DIRECTORY --record    # before the change
    python scripts/compare_seeded_outputs.py DIRECTORY [GLOB ...]  # after it

The outputs depend on the libraries' versions and the processor, so they are not committed.
"""

import argparse
import pickle
import sys
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pandas as pd
from napari.layers import Image, Labels
from scipy import ndimage
from skimage import data

import napari_binatex as bt

GRAVEL, GRASS, BRICK = (image()[:128, :128] for image in (data.gravel, data.grass, data.brick))
BINARY = GRAVEL > 128
COLOUR = data.immunohistochemistry()[:96, :96]
FIELD = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(28, 40, 40)), 1.5)
PHASES = np.uint8(np.digitize(FIELD / FIELD.std(), (-0.4, 0.4)))
HOLE = np.pad(np.ones((24, 24), bool), 52)
VOLUME_HOLE = np.pad(np.ones((8, 8, 8), bool), [(10, 10), (16, 16), (16, 16)])
QUADRANTS = np.kron([[1, 2], [3, 4]], np.ones((64, 64), np.uint8))
MOSAIC = np.hstack([BRICK, GRASS])
STROKES = np.kron([[1, 2]], np.pad(np.ones((48, 48), np.uint8), 40))
WELLS = np.ma.masked_array(BINARY[:48, :48], np.random.default_rng(0).random((48, 48)) > 0.01)
BETA = (0, 0, 0, 2, -2)


def classify_textures(method):
    model = bt.TextureClassifier(method).fit([BRICK, GRASS, GRAVEL], ["brick", "grass", "gravel"])
    return model.predict_proba([data.grass()[300:400, :100], np.rot90(BRICK)[:40, :40]])


def segment_image(image, strokes, **options):
    return bt.TextureSegmenter(**options).fit(image, strokes).predict_proba(image[::-1])


def sample_rows(labels, step):
    """Return strokes that are every `step`-th row of `labels`."""
    return labels * (np.arange(labels.shape[-2]) % step == 0)[:, None]


def inpaint_layer(**options):
    return bt.layers.inpaint(Image(GRAVEL), Labels(np.uint8(HOLE)), rng=0, **options).data


JOBS = {
    "fit": lambda: [
        bt.fit(BINARY, method=m, rng=0).beta for m in ("newton", "annealing", "borges")
    ],
    "fit-errors": lambda: bt.fit(BINARY, errors=True).stderr,
    "fit-distance": lambda: bt.empirical_distance(BETA, (1, 1, 1, -2, 2), rng=0),
    "measure": lambda: bt.measure(GRASS, QUADRANTS, relations=[bt.MC(), bt.MR(), bt.GLCM()]),
    "measure-volume": lambda: bt.measure(FIELD, PHASES, ndim=3, features="haralick"),
    "measure-maps": lambda: list(bt.feature_maps(GRASS, bt.MC()).values()),
    "measure-matrix": lambda: bt.cooccurrence(GRASS, bt.MR(), levels=16),
    "describe": lambda: bt.describe(PHASES, spacing=(2, 1, 1)),
    "describe-curves": lambda: [bt.lineal_path(BINARY), bt.two_point_correlation(BINARY)],
    "describe-binarize": lambda: bt.binarize(GRASS),
    "describe-likeness": lambda: [bt.likeness(x, x.T).distance for x in (BINARY, BRICK)],
    "inpaint-binary": lambda: bt.inpaint(BINARY, HOLE, rng=0),
    "inpaint-gibbs": lambda: bt.inpaint(BINARY, HOLE, method="vhdd", rng=0),
    "inpaint-grey": lambda: bt.inpaint(GRAVEL, HOLE, count=2, rng=0),
    "inpaint-colour": lambda: bt.inpaint(COLOUR, HOLE[:96, :96], channel_axis=-1, rng=0),
    "inpaint-volume": lambda: bt.inpaint(PHASES, VOLUME_HOLE, rng=0),
    "inpaint-example": lambda: bt.inpaint(GRAVEL, HOLE, source=data.gravel()[300:, 300:], rng=0),
    "inpaint-probability": lambda: bt.inpaint_probability(BINARY, HOLE, draws=6, rng=0),
    "synthesize-gibbs": lambda: bt.synthesize(BETA, (48, 48), rng=0),
    "synthesize-wells": lambda: bt.synthesize(BINARY, (48, 48), known=WELLS, count=2, rng=0),
    "synthesize-grey": lambda: bt.synthesize(GRASS, (64, 64), seamless=True, rng=0),
    "synthesize-slice": lambda: bt.synthesize(PHASES[0], (20, 20, 20), shares={0: 0.3}, rng=0),
    "synthesize-volume": lambda: bt.synthesize(PHASES, (20, 24, 24), rng=0),
    "learn-multiscale": lambda: classify_textures("multiscale"),
    "learn-paper": lambda: classify_textures("mcmr"),
    "learn-descriptor": lambda: bt.TextureDescriptor(2).fit_transform([BRICK, GRASS, GRAVEL]),
    "learn-textures": lambda: segment_image(MOSAIC, STROKES),
    "learn-pixels": lambda: segment_image(GRAVEL, sample_rows(1 + BINARY, 16)),
    "learn-volume": lambda: segment_image(FIELD, sample_rows(1 + PHASES, 13), ndim=3),
    "learn-split": lambda: bt.split_objects(np.uint8(BINARY), 1),
    "layers-inpaint": inpaint_layer,
    "layers-likely": lambda: inpaint_layer(fill="likely", draws=4),
    "layers-synthesize": lambda: bt.layers.synthesize(Image(BINARY), (48, 48), rng=0).data,
    "layers-measure": lambda: bt.layers.measure(Image(GRASS), Labels(QUADRANTS)),
    "layers-segment": lambda: bt.layers.segment(Image(MOSAIC), Labels(STROKES)).data,
}


def is_identical(actual, expected):
    if isinstance(expected, pd.DataFrame):
        return expected.equals(actual)
    return np.array_equal(actual, expected, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("globs", nargs="*", default=["*"], help="the jobs to run; all by default")
    parser.add_argument("--record", action="store_true", help="store the outputs")
    parser.add_argument("--list", action="store_true", help="only print the names of the jobs")
    arguments = parser.parse_args()
    names = [name for name in JOBS if any(fnmatch(name, glob) for glob in arguments.globs)]
    if arguments.list:
        print(*names, sep="\n")
        return
    arguments.directory.mkdir(parents=True, exist_ok=True)
    changed_names = []
    for name in names:
        path = arguments.directory / f"{name}.pickle"
        if arguments.record:
            path.write_bytes(pickle.dumps(JOBS[name]()))
        elif not is_identical(JOBS[name](), pickle.loads(path.read_bytes())):
            changed_names.append(name)
    if changed_names:
        sys.exit(f"Changed: {', '.join(changed_names)}.")
    print(f"{len(names)} outputs {'recorded' if arguments.record else 'unchanged'}.")


if __name__ == "__main__":
    main()
