import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_array_equal

from napari_binatex.core.simd import (
    RUN_LENGTH,
    compute_squared_distance,
    convert_vector,
    fill_like,
    has_nonzero_lane,
    load_vector,
    select_lanes,
    store_vector,
)

SOURCE = np.random.default_rng(0).integers(256, size=400, dtype=np.uint8)
WORDS = np.random.default_rng(0).integers(0, 1 << 16, 40, np.uint16)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.float32])
def test_vector_arithmetic_matches_numpy_and_writes_only_its_lanes(dtype):
    @njit
    def compute(words, out):
        first = convert_vector(load_vector(words, 3, 16), out.dtype)
        second = convert_vector(load_vector(words, 20, 16) >> 9 & 63, out.dtype)
        store_vector(out, 2, first * second + 7 - fill_like(first, 2))

    out = np.zeros(20, dtype)
    compute(WORDS, out)
    expected = WORDS[3:19].astype(dtype) * (WORDS[20:36] >> 9 & 63).astype(dtype) + 5
    assert_array_equal(out, np.pad(expected, 2))


def test_lanes_are_selected_and_tested_by_being_non_zero():
    @njit
    def select_odd(words, out):
        vector = load_vector(words, 0, 16)
        store_vector(out, 0, select_lanes(vector & 1, vector, 4))
        return has_nonzero_lane(vector & 1)

    out = np.zeros(16, np.uint16)
    assert select_odd(WORDS, out)
    assert_array_equal(out, np.where(WORDS & 1, WORDS, 4)[:16])
    assert not select_odd(WORDS << 1, out)


@pytest.mark.parametrize("run_count", [2, 36])
def test_squared_distance_matches_numpy(run_count):
    rng = np.random.default_rng(1)
    runs = rng.integers(300, size=run_count)
    patch = rng.integers(256, size=run_count * RUN_LENGTH, dtype=np.int16)
    weights = rng.integers(128, size=run_count * RUN_LENGTH, dtype=np.int16)
    values = SOURCE[13 + runs[:, None] + np.arange(RUN_LENGTH)].ravel().astype(int)
    call = njit(
        lambda *arrays: compute_squared_distance(arrays[0], 13, arrays[1], arrays[2], arrays[3])
    )
    assert call(SOURCE, runs, patch, weights) == weights @ (values - patch) ** 2
