"""The cell kernels against scipy."""

import numpy as np
from numpy.random import default_rng
from numpy.testing import assert_allclose
from scipy import ndimage
from segmenter_images import add_noise, make_blobs

from napari_binatex.learn.segmenter import cell_descriptor
from napari_binatex.learn.segmenter.cell_descriptor import CellFeatures, CellSums


def test_sampled_cell_features_match_dense_features():
    components = add_noise(np.zeros((3, 50, 70)), 1).astype(np.float32)
    sums = CellSums.from_components(components, ~make_blobs((50, 70), 3, 0.1), structure_count=2)
    positions = np.array([[49, 0, 21, 22], [69, 0, 40, 41]])
    expected = CellFeatures.from_sums(sums, components, True).get_features(
        np.array([13 * 18 - 1, 0, 100, 100])
    )
    assert_allclose(sums.sample_features(positions, True), expected, atol=1e-3)


def test_blur_kernels_match_scipy():
    cells = default_rng(0).normal(size=(9, 11, 5)).astype(np.float32)
    expected = ndimage.gaussian_filter(cells, (1, 1, 0), mode="constant", truncate=3)
    weights = cell_descriptor._make_gaussian_weights(1.0)
    rows = np.empty((5, 7 * 11), np.float32)
    cell_descriptor._blur_rows(cells, weights, 2, rows)
    assert_allclose(rows.T, expected[2:].reshape(-1, 5), atol=1e-5)
    indices = np.array([0, 10, 50, 98])
    selected = np.zeros((4, 5), np.float32)
    cell_descriptor._blur_selected_cells(cells, weights, indices, selected)
    assert_allclose(selected, expected.reshape(-1, 5)[indices], atol=1e-5)


def test_upsampling_matches_scipy():
    cells = default_rng(0).normal(size=(5, 6)).astype(np.float32)
    expected = ndimage.zoom(cells, 4, order=1, mode="nearest", grid_mode=True)
    box = np.s_[3:20, 0:22]
    assert_allclose(cell_descriptor.upsample_cells(cells, box), expected[box], atol=1e-5)
