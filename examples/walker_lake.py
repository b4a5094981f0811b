"""From a training image and 100 samples to a map of each facies' probability.

Usage: python walker_lake.py DIRECTORY

The directory holds training_image.sgems, samples.sgems and reference.sgems: the Walker Lake data
of Mariethoz and Caers (2014), from github.com/GAIA-UNIL/trainingimages. In the viewer, open the
three files and the Synthesize widget, and choose the arguments of `synthesize` below.
"""

import sys
from pathlib import Path

import numpy as np

import napari_binatex as bt


def main(directory, count=20):
    (training_image,) = bt.layers.read(Path(directory) / "training_image.sgems")
    (reference,) = bt.layers.read(Path(directory) / "reference.sgems")
    samples = bt.layers.read_points(Path(directory) / "samples.sgems")

    # The reference field supplies only the grid. Its values are used only for the score.
    realisations = bt.layers.synthesize(
        training_image, like=reference, known=samples, count=count, rng=0
    )
    *probabilities, uncertainty = bt.layers.summarize(realisations)

    bt.layers.write_layer("realisations.gslib", realisations)
    bt.layers.write_layer("spread.gslib", uncertainty)
    for layer in probabilities:
        bt.layers.write_layer(f"probability_{layer.metadata['phase']}.gslib", layer)

    facies = np.array([layer.metadata["phase"] for layer in probabilities])
    predicted_facies = facies[np.argmax([layer.data for layer in probabilities], axis=0)]
    accuracy = np.mean(predicted_facies == reference.data)
    print(f"The likeliest facies is right in {accuracy:.0%} of cells.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
