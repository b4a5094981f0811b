import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from synthesis_helpers import (
    HOLES,
)

import napari_binatex as bt


def test_missing_planes_are_predicted_better_than_by_nearest_plane(rock):
    volume = rock[:, :40, :40]
    hole = np.zeros(volume.shape, bool)
    hole[26:29] = True
    most_likely = bt.inpaint_probability(volume & ~hole, hole, rng=0) > 0.5
    assert (most_likely != volume)[hole].mean() < 0.6 * (
        volume[[25, 25, 29]] != volume[26:29]
    ).mean()


@pytest.mark.parametrize("name", ["scratches", "scattered"])
def test_most_likely_fill_outperforms_smoothing_and_single_draw(gravel, name):
    hole = HOLES[name]
    probabilities = bt.inpaint_probability(gravel & ~hole, hole, rng=0)
    assert probabilities.dtype == np.float32
    assert_array_equal(probabilities[~hole], gravel[~hole])
    smooth = ndimage.gaussian_filter(np.where(hole, 0, 2.0 * gravel - 1), 1) > 0
    most_likely, *others = (
        (x != gravel)[hole].mean()
        for x in (probabilities > 0.5, smooth, bt.inpaint(gravel, hole, rng=0))
    )
    assert most_likely < min(others)
    assert gravel[hole & (probabilities > 0.9)].mean() > 0.9
