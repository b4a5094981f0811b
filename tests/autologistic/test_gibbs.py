import numpy as np
import oracles
import pytest
from numpy.testing import assert_array_equal
from scipy import special, stats

import napari_binatex as bt
from napari_binatex.autologistic import gibbs
from napari_binatex.core import parallel

BETA = np.array([0.4, -0.7, 0.5, -0.3, 0.6])


def enumerate_states(count):
    return np.arange(2**count)[:, None] >> np.arange(count) & 1


def test_torus_samples_match_exact_enumeration():
    def compute_statistics(images):
        return np.stack([oracles.compute_torus_energy(images, unit) for unit in np.eye(5)], 1)

    state_statistics = compute_statistics(enumerate_states(16).reshape(-1, 4, 4))
    probabilities = special.softmax(-state_statistics @ BETA)
    mean = probabilities @ state_statistics
    std = np.sqrt(probabilities @ (state_statistics - mean) ** 2)
    sample_statistics = compute_statistics(
        bt.synthesize(BETA, (4, 4), count=4000, sweeps=30, rng=0).astype(int)
    )
    assert (abs(sample_statistics.mean(0) - mean) < 4 * std / np.sqrt(4000)).all()


def test_hole_samples_match_exact_enumeration():
    cell, hole = np.random.default_rng(0).integers(0, 2, (2, 4, 5))
    hole[:] = 0
    hole[1:3, 1:4] = 1
    states = np.tile(cell, (64, 1, 1))
    states[:, 1:3, 1:4] = enumerate_states(6).reshape(-1, 2, 3)
    probabilities = special.softmax(-oracles.compute_torus_energy(states, BETA))
    # Copies of the hole are conditionally independent, since known pixels separate them.
    filled = bt.inpaint(
        np.tile(cell, (120, 100)), np.tile(hole, (120, 100)), source=BETA, sweeps=40, rng=0
    )
    draws = filled.reshape(120, 4, 100, 5).swapaxes(1, 2)[..., 1:3, 1:4].reshape(-1, 6)
    observed_counts = np.bincount(draws @ 2 ** np.arange(6), minlength=64)
    assert stats.chisquare(observed_counts, probabilities * len(draws)).pvalue > 0.001


@pytest.mark.parametrize("probability", [0.0, 0.0007, 0.3, 0.9991, 1.0])
def test_probabilities_finer_than_a_byte_are_exact(probability):
    image = gibbs.sample_torus(
        np.full(81, probability), (1500, 1500), 0.5, np.random.default_rng(0), 1
    )
    assert abs(image.mean() - probability) <= 4 * np.sqrt(
        probability * (1 - probability) / image.size
    )


def test_random_numbers_of_nearby_pixels_are_independent():
    spins = 2.0 * bt.synthesize(np.zeros(5), (1024, 1024), sweeps=1, rng=0) - 1
    correlations = np.fft.irfft2(abs(np.fft.rfft2(spins)) ** 2).ravel()[1:] / spins.size
    assert abs(correlations).max() < 6 / 1024


@pytest.mark.parametrize("shape", [(5, 7), (6, 8)])
def test_inpaint_uses_reflecting_boundary(shape):
    stripes = np.indices(shape)[0] % 2
    hole = np.ones(shape, bool)
    hole[1:-1] = False
    # A pixel is foreground only if both vertical neighbours are background, or else neither is.
    assert_array_equal(bt.inpaint(stripes, hole, source=(-30, 30, 0, 0, 0), rng=0), stripes)


def test_sample_is_independent_of_thread_count(monkeypatch):
    results = []
    monkeypatch.setattr(gibbs, "_PIXELS_PER_THREAD", 1000)
    for count in (1, 3):
        for module in (gibbs, parallel):
            monkeypatch.setattr(module, "get_thread_count", lambda count=count: count)
        results.append(bt.synthesize(BETA, (300, 258), sweeps=5, rng=7))
    assert_array_equal(*results)
    assert (results[0] != bt.synthesize(BETA, (300, 258), sweeps=5, rng=8)).any()
