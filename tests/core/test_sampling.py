import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal
from scipy import ndimage

from napari_binatex.core.sampling import compute_distance_transform


@settings(deadline=None, derandomize=True)
@given(arrays(bool, array_shapes(min_dims=3, max_dims=3), fill=st.just(False)).filter(np.any))
def test_distance_transform_matches_scipy(mask):
    distances, nearest_indices = compute_distance_transform(mask)
    assert_array_equal(distances, ndimage.distance_transform_cdt(~mask, "taxicab"))
    assert mask.flat[nearest_indices].all()
    offsets = abs(np.unravel_index(nearest_indices, mask.shape) - np.indices(mask.shape))
    assert_array_equal(offsets.sum(0), distances)
