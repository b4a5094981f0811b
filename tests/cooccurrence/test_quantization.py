import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import napari_binatex as bt
from napari_binatex.cooccurrence.quantization import quantize_rows


@given(
    st.integers(-3000, 3000), st.integers(1, 70_000), st.sampled_from([2, 3, 32, 255, 256, 4096])
)
def test_quantization_is_exact(low, span, levels):
    values = np.arange(65536, dtype=np.uint16)[None]
    expected = ((values.astype(int) - low) * levels // span).clip(0, levels - 1)
    actual = np.empty_like(values)
    quantize_rows(values, levels, (low, low + span), actual[0], np.array([0]))
    assert_array_equal(actual, expected)


@given(st.integers(3, 400), st.sampled_from([3, 50, 10**6]), st.sampled_from(["int32", "float32"]))
def test_default_range_matches_numpy_percentiles(row_count, std, dtype):
    image = np.random.default_rng(row_count).normal(0, std, (row_count, 300)).astype(dtype)
    expected = (
        np.percentile(image, 0.1, method="higher"),
        np.percentile(image, 99.9, method="lower"),
    )
    assert bt.grey_range(image) == expected


def test_default_range_ignores_hot_pixels_and_pixels_outside_region(photos):
    dim = photos["grass"].astype(np.uint16) * 4
    dim[0, 0] = 65535
    assert bt.grey_range(dim)[1] < 1024
    cell = np.pad(dim[100:110, 100:110], 400)
    assert bt.grey_range(cell, cell > 0)[0] > 0
    assert bt.grey_range(cell) == (0, cell.max())
    assert bt.grey_range(np.full((3, 3), 2.5)) == (2.5, 2.5)
    assert bt.cooccurrence(np.full((3, 3), 2.5), bt.GLCM())[0, 0, 0] == 12
