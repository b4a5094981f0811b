"""The pooling kernels against numpy."""

import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose

from napari_binatex.learn.base_estimator import Objects
from napari_binatex.learn.embedding import window_features


def test_bright_and_dark_parts_match_logistic_weighting():
    cell_sums = default_rng(0).uniform(-1, 1, (30, 5)).astype(np.float32)
    cell_sums[:, 0] = np.arange(30) % 4
    part_sums = np.zeros((2, 5))
    window_features._accumulate_parts(cell_sums, np.array([30]), np.array([0]), part_sums[None])
    valid_sums = cell_sums[cell_sums[:, 0] > 0]
    means = valid_sums[:, 1] / valid_sums[:, 0]
    std = np.sqrt(np.average(means**2, weights=valid_sums[:, 0]))
    bright = 1 / (1 + np.exp(-2 * means / (std + 0.1)))
    assert_allclose(part_sums, [bright @ valid_sums, (1 - bright) @ valid_sums], atol=1e-4)


def test_layout_sums_match_linear_binning():
    def compute_bin_weights(positions, bin_count):
        return (1 - abs(positions.clip(0, bin_count - 1) - np.arange(bin_count)[:, None])).clip(0)

    rng = default_rng(0)
    plane, mask = rng.normal(size=(13, 17)).astype(np.float32), rng.random((13, 17)) < 0.7
    sums = np.zeros((4, 9))
    window_features._accumulate_layout(
        plane.ravel(), mask.ravel(), np.array([mask.shape]), np.array([0]), sums[None]
    )
    values, positions = plane[mask], np.argwhere(mask)
    distances = np.linalg.norm(positions - positions.mean(0), axis=1)
    radial_weights = compute_bin_weights(
        distances / np.sqrt(np.mean(distances**2) + 1 / 6) / 0.28, 6
    )
    assert_allclose(sums[:3, :6], [radial_weights @ values**k for k in range(3)], atol=1e-4)
    assert_allclose(sums[3], compute_bin_weights((values + 2) / 0.7, 9).sum(1), atol=1e-4)


@pytest.mark.parametrize("shape", [(60, 70), (9, 20, 30)])
def test_objects_have_the_same_features_in_a_batch_as_alone(shape):
    rng = default_rng(0)
    image = rng.normal(size=(2, *shape))
    labels = 1 + np.indices(shape).sum(0) // 9
    image[0][labels == 3] = np.nan
    image[1].flat[shape[-1] + 11] = 1000  # A hot pixel.
    objects = Objects.from_image(image, labels, 0, ndim=len(shape))
    band = window_features.SIZE_BANDS[len(shape)][0]
    rows = list(range(len(objects.index)))
    batch = window_features.sample_objects([(objects, rows[:4]), (objects, rows[4:])], band)
    assert set(batch.object_indices) == set(rows) - {2}
    assert batch.features.intensity_statistics.max() < 3
    for row in rows:
        expected = window_features.sample_objects([(objects, [row])], band).features
        for actual, array in zip(batch.features, expected, strict=True):
            assert_allclose(actual[batch.object_indices == row], array, atol=1e-6)
