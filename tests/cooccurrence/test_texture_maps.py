import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import napari_binatex as bt

RELATIONS = [bt.MC(1, 2), bt.MR(2), bt.GLCM(), bt.GLCM(2, (45,))]
CONSTANT_FEATURES = [1, 0, 0, 0, 1, 1]


def test_constant_image_has_exact_features():
    image = np.full((600, 600), 200, np.uint8)
    for relation in (bt.GLCM(), bt.MC(), bt.MR()):
        assert (
            bt.measure(image, relations=[relation], levels=256).iloc[0, 2:8].tolist()
            == CONSTANT_FEATURES
        )
        maps = bt.feature_maps(image[:260, :260], relation, window=255, levels=256)
        assert [np.unique(values).tolist() for values in maps.values()] == [
            [value] for value in CONSTANT_FEATURES
        ]


@settings(max_examples=25)
@given(
    st.sampled_from(RELATIONS),
    st.sampled_from([3, 5, 15]),
    st.integers(1, 6),
    st.integers(1, 7),
    st.integers(0, 999),
)
def test_maps_match_brute_force(relation, window, height, width, seed):
    rng = np.random.default_rng(seed)
    image, valid_mask = (
        rng.integers(0, 4, (height, width)),
        rng.random((height, width)) > 0.15 * (seed % 2),
    )
    maps = bt.feature_maps(
        np.where(valid_mask, image, np.nan), relation, window=window, levels=4, value_range=(0, 4)
    )
    assert maps["asm"].dtype == np.float32
    rows, columns = np.indices(image.shape)
    for y, x in np.ndindex(image.shape):
        window_mask = (abs(rows - y) <= window // 2) & (abs(columns - x) <= window // 2)
        region = valid_mask & window_mask if isinstance(relation, bt.GLCM) else valid_mask
        expected = oracles.compute_features(
            oracles.compute_matrices(image, relation, 4, region, window_mask)
        )
        assert_allclose([values[y, x] for values in maps.values()], expected, atol=1e-6)


@pytest.mark.parametrize(("window", "message"), [(4, "odd"), (1, "from 3"), (5, "No pair")])
def test_invalid_window_raises_descriptive_error(window, message):
    with pytest.raises(ValueError, match=message):
        bt.feature_maps(np.eye(9), bt.GLCM(5), window=window)
