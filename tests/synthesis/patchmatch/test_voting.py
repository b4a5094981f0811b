import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from napari_binatex.synthesis.patchmatch import voting


def make_window(field):
    shape = field.patch_index.patch.shape
    offsets = (np.indices(shape).T - (shape - 1) / 2) / shape
    return np.exp(-(offsets**2).sum(-1) / (2 * 0.4**2)).T


def get_source_features(field):
    return field.patch_index.arrays.features.reshape(2, *field.patch_index.shape)


def test_votes_equal_weighted_mean_of_matches(nnf, patch_boxes):
    sums, weights = np.zeros(nnf.canvas.features.shape), np.zeros(nnf.canvas.shape)
    for box, source_box in patch_boxes(nnf):
        sums[:, *box] += make_window(nnf) * get_source_features(nnf)[:, *source_box]
        weights[box] += make_window(nnf)
    assert weights[nnf.canvas.free].all()
    assert_allclose(voting.compute_votes(nnf), sums / weights.clip(1e-9), atol=0.501)


def test_match_histogram_weights_free_pixels_by_window(nnf, patch_boxes):
    counts = np.zeros((2, 256))
    for box, source_box in patch_boxes(nnf):
        weights = make_window(nnf) * nnf.canvas.free[box]
        for channel_counts, channel in zip(counts, get_source_features(nnf), strict=True):
            np.add.at(channel_counts, channel[source_box], weights)
    assert_allclose(voting.compute_match_histogram(nnf), counts / counts[0].sum(), atol=1e-7)


def test_source_position_comes_from_patch_with_highest_weight(nnf, patch_boxes):
    index = nnf.patch_index
    source_positions = np.arange(index.known.size).reshape(index.shape)
    expected, best_weights = np.zeros((2, *nnf.canvas.shape), np.float32)
    window = np.float32(make_window(nnf))
    for box, source_box in patch_boxes(nnf):
        weights = window * np.where(index.known[source_box], np.float32(1), np.float32(1e-3))
        np.copyto(expected[box], source_positions[source_box], where=weights > best_weights[box])
        best_weights[box] = np.maximum(best_weights[box], weights)
    positions, is_covered = voting.find_source_positions(nnf)
    assert_array_equal(positions, expected[nnf.canvas.inner_box])
    assert_array_equal(is_covered, best_weights[nnf.canvas.inner_box] > 0)


def test_histogram_tables_restore_contrast():
    counts, target = np.zeros((2, 1, 256))
    counts[0, 100:104] = 25
    target[0, [0, 255]] = 0.75, 0.25
    assert voting.build_histogram_tables(counts, target)[0, 100:104].tolist() == [0, 0, 0, 255]
