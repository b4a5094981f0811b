import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data
from synthesis_helpers import (
    SQUARE_HOLE,
)

import napari_binatex as bt
from benchmarks import quality_metrics


def test_probabilities_are_calibrated(gravel):
    confidence = []
    is_correct = []
    for hole in quality_metrics.generate_holes(gravel.shape, 40, 10):
        probabilities = bt.inpaint_probability(gravel & ~hole, hole, draws=8, rng=0)[hole]
        confidence.append(np.maximum(probabilities, 1 - probabilities))
        is_correct.append((probabilities > 0.5) == gravel[hole])
    assert np.mean(is_correct) > 0.6
    assert np.mean(confidence) == pytest.approx(np.mean(is_correct), abs=0.05)


def test_probabilities_of_three_phases_lie_along_last_axis(coated):
    scratch = np.pad(np.ones((3, 100), bool), ((80, 77), (30, 30)))
    probabilities = bt.inpaint_probability(coated, scratch, draws=4, rng=0)
    assert probabilities.shape == (160, 160, 3)
    assert_allclose(probabilities.sum(-1), 1, atol=1e-5)
    likeliest = np.uint8([3, 50, 200])[probabilities.argmax(-1)]
    assert_array_equal(likeliest[~scratch], coated[~scratch])
    assert (likeliest == coated)[scratch].mean() > 0.85


def test_probability_of_grey_values_raises():
    with pytest.raises(ValueError, match="count="):
        bt.inpaint_probability(data.grass()[:160, :160], SQUARE_HOLE)


def test_distant_phase_of_lazy_image_is_detected(gravel):
    image = np.tile(gravel, (1, 6)).astype(np.uint8)
    image[:9, -9:] = 2
    hole = np.zeros(image.shape, bool)
    hole[50:56, 50:56] = True
    lazy = da.from_array(image, 192)
    with pytest.raises(ValueError, match="kind='phases'"):
        bt.inpaint_probability(lazy, hole, draws=1).compute()
    assert_array_equal(
        bt.inpaint_probability(lazy, hole, kind="phases", draws=1, rng=0),
        bt.inpaint_probability(image, hole, draws=1, rng=0),
    )


def test_probability_of_single_pixel_equals_table_entry():
    beta, hole = (0.3, -0.2, 0.1, 0.2, -0.5), np.pad([[True]], 1)
    probability = bt.inpaint_probability(np.eye(3), hole, source=beta, draws=2000, sweeps=1, rng=0)[
        1, 1
    ]
    assert probability == pytest.approx(bt.tx(beta)[6], abs=0.04)
