import pytest
from numpy.testing import assert_allclose

import napari_binatex as bt


def test_tx_and_ideal_distance_match_reference_values():
    expected = [0.268941, 0.731059, 0.047426, 0.5, 0.182426, 0.5]
    assert_allclose(bt.tx((1, 0.5, -1, 2, -2))[[0, 1, 3, 9, 27, 80]], expected, atol=1e-6)
    assert bt.ideal_distance((0, 0, 0, 2, -2), (20, -20, -20, 10, 10)) == pytest.approx(5.138229)


def test_empirical_distance_discriminates_models():
    weak_beta, other = (0, 0.2, 0, 0, -0.2), (0, 0, 0, 2, -2)
    assert 0 < bt.empirical_distance(weak_beta, weak_beta, shape=(256, 256), rng=0) < 0.7
    assert bt.empirical_distance(weak_beta, other, rng=0) > 2
