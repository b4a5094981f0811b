import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from synthetic_images import make_field

import napari_binatex as bt
from napari_binatex.synthesis.patchmatch.reconstruction import blend_seams, interpolate_residuals

SOURCE = make_field(0, 2, (40, 40))
POSITIONS = np.arange(SOURCE.size).reshape(1, 40, 40)[:, 5:17, 5:19]
FREE = np.pad(np.ones((1, 8, 9), bool), [(0, 0), (2, 2), (5, 0)])


def blend(values, max_step=np.inf):
    source = SOURCE.reshape(1, -1)
    return blend_seams(
        values[None], FREE, ~FREE, source, POSITIONS, {1: 40, 2: 1}, np.array(max_step), False
    )[0]


def test_coherent_copy_is_unchanged():
    assert_allclose(blend(SOURCE.take(POSITIONS)), SOURCE.take(POSITIONS))


def test_correction_converges_to_screened_poisson_solution(monkeypatch):
    monkeypatch.setattr(
        "napari_binatex.synthesis.patchmatch.reconstruction._JACOBI_ITERATIONS", 400
    )
    offsets = np.where(FREE, 0.0, 1.0)
    values = SOURCE.take(POSITIONS) + offsets
    identity = np.eye(FREE.size).reshape(*FREE.shape, -1)
    gradient = np.vstack([np.diff(identity, axis=axis).reshape(-1, FREE.size) for axis in (1, 2)])
    design = gradient[:, FREE.ravel()]
    expected = np.linalg.solve(
        design.T @ design + 0.2 * np.eye(FREE.sum()), -design.T @ gradient @ offsets.ravel()
    )
    correction = blend(values) - values
    assert_array_equal(correction[~FREE], 0)
    assert expected.max() > 0.7
    assert_allclose(correction[FREE], expected, atol=1e-4)


def test_only_steps_below_max_step_are_blended():
    values = SOURCE.take(POSITIONS) + np.where(FREE, 0, 1)
    assert 0.5 < abs(blend(values, max_step=3) - values).max() < 1
    assert abs(blend(values, max_step=0.1) - values).max() < 1e-3


def test_residual_on_whole_boundary_extends_across_hole():
    weights = np.pad(np.zeros((1, 24, 24)), [(0, 0), (4, 4), (4, 4)], constant_values=1)
    interpolated = interpolate_residuals(weights[None], weights)
    assert 0.5 < interpolated.min() < interpolated.max() <= 1


def test_residual_at_one_pixel_stays_local():
    weights = np.pad(np.zeros((1, 24, 24)), [(0, 0), (4, 4), (4, 4)], constant_values=1)
    residuals = np.zeros((1, *weights.shape))
    residuals[0, 0, 3, 16] = 1
    interpolated = interpolate_residuals(residuals, weights)[0, 0]
    assert interpolated[16, 16] < 0.1 * interpolated[4, 16]


@pytest.mark.parametrize("sigma", [4, 9])
def test_fill_of_scanned_phases_has_no_halos(sigma):
    phase = make_field(0, sigma, (192, 192)) > 0
    scan = ndimage.gaussian_filter(np.where(phase, 190.0, 60.0), 0.7)
    scan += np.random.default_rng(0).normal(0, 4, scan.shape)

    def get_residuals(image, hole):
        is_bright = image > 125
        is_interior = ndimage.morphological_gradient(np.uint8(is_bright), 5) == 0
        residuals = image - np.where(is_bright, 190, 60)
        return ndimage.uniform_filter(residuals, 3)[is_interior & hole]

    filled, original = [], []
    for seed, corner in enumerate(range(20, 140, 30)):
        hole = np.zeros(scan.shape, bool)
        hole[corner : corner + 48, 72:120] = True
        filled.append(get_residuals(bt.inpaint(scan, hole, rng=seed), hole))
        original.append(get_residuals(scan, hole))
    assert np.hstack(filled).std() < 1.2 * np.hstack(original).std()
