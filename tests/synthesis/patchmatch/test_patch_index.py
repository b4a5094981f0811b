import numpy as np
from numpy.testing import assert_array_equal
from scipy import ndimage
from synthetic_images import make_texture

from napari_binatex.synthesis.patchmatch.exemplar import INVALID_PATCH, PatchIndex


def test_only_fully_known_patches_are_valid():
    known = np.ones((1, 64, 64), bool)
    known[0, 20:30, 25:31] = False
    index = PatchIndex(make_texture()[None, None], known, (1, 5, 5))
    bins = index.arrays.appearance_bins.reshape(index.shape)[:, :64, :64]
    assert_array_equal(bins != INVALID_PATCH, ndimage.binary_erosion(known, np.ones((1, 5, 5))))


def test_candidates_are_grouped_by_hash_key(source):
    arrays = source[1].arrays
    bits = (
        arrays.features[arrays.sorted_candidates[:, None] + arrays.key_offsets]
        > arrays.key_thresholds
    )
    keys = bits @ 2 ** np.arange(bits.shape[1])[::-1]
    assert_array_equal(keys, np.repeat(np.arange(2 ** bits.shape[1]), np.diff(arrays.key_starts)))
    assert_array_equal(np.sort(arrays.sorted_candidates), source[1].candidates)
