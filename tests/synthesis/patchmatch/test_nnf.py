import numpy as np
from numpy.testing import assert_array_equal
from synthetic_images import make_texture

from napari_binatex.synthesis.patchmatch.exemplar import PatchIndex
from napari_binatex.synthesis.patchmatch.nnf import Canvas, NearestNeighbourField


def test_histogram_counts_free_pixels(nnf):
    canvas = nnf.canvas
    expected = [np.bincount(channel[canvas.free], minlength=256) for channel in canvas.features]
    assert_array_equal(canvas.compute_histogram(canvas.features), expected)


def test_update_changes_only_free_pixels(nnf):
    canvas = nnf.canvas
    votes = np.random.default_rng(2).integers(256, size=canvas.features.shape, dtype=np.uint8)
    expected = np.where(canvas.free, 255 - votes, canvas.features)
    canvas.update_features(votes, np.tile(np.arange(256, dtype=np.uint8)[::-1], (2, 1)))
    assert_array_equal(canvas.features[:, *canvas.inner_box], expected[:, *canvas.inner_box])


def test_seamless_margins_are_periodic():
    canvas = Canvas(1, np.ones((1, 5, 9), bool), None, np.array([0, 7, 7]), True)
    votes = make_texture(canvas.shape)[None]
    canvas.update_features(votes, np.arange(256, dtype=np.uint8)[None])
    expected = np.pad(votes[0][canvas.inner_box], [(0, 0), (7, 7), (7, 7)], "wrap")
    assert_array_equal(canvas.features[0], expected)


def test_upsampling_doubles_constant_shift():
    fields = []
    for length in (32, 64):
        shape = (1, length, length)
        index = PatchIndex(make_texture(shape)[None], np.ones(shape, bool), (1, 8, 8))
        canvas = Canvas(
            1, np.ones((1, length // 4, length // 4), bool), None, np.array([0, 7, 7]), False
        )
        fields.append(NearestNeighbourField(canvas, index))
    coarse, fine = fields
    shift = np.array([0, 9, 12])
    coarse.matches[coarse.nodes] = coarse.compute_identity_matches(shift)
    fine.upsample_matches(coarse, np.array([1, 2, 2]), np.random.default_rng(0))
    assert_array_equal(fine.matches[fine.nodes], fine.compute_identity_matches(2 * shift))
