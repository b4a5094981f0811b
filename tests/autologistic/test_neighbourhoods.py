import numpy as np
import oracles
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt


@given(arrays(bool, (9, 21), fill=st.nothing()), st.integers(0, 99))
def test_neighbourhood_counts_match_oracle(image, seed):
    region = np.random.default_rng(seed).random(image.shape) < 0.97
    ones, totals = oracles.count_neighbourhoods(image, region)
    fitted = bt.fit(image, region)
    assert_array_equal([fitted.ones, fitted.totals], [ones, totals])
    assert_allclose(bt.prop(image, region), np.where(totals, ones / np.maximum(totals, 1), 0.5))
