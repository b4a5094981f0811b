import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage
from scipy.spatial.distance import cdist
from synthetic_images import make_field

import napari_binatex as bt
from napari_binatex.microstructure import local_thickness

SAMPLES = {
    "shape": st.sampled_from([(11, 12, 13), (20, 2, 30), (40, 45), (1, 60)]),
    "spacing": st.sampled_from([(1, 1, 1), (0.3, 0.3, 0.3), (2.3, 1, 1.25), (1, 4, 1)]),
    "fraction": st.sampled_from([0.3, 0.6, 0.95]),
    "seed": st.integers(0, 1000),
}


def make_pores(shape, fraction, seed):
    field = make_field(seed, 1.5, shape)
    return field < np.quantile(field, fraction)


def cover_literally(mask, radii, spacing):
    """Return, for each voxel of `mask`, the largest diameter of the balls that contain it."""
    points = np.argwhere(mask) * spacing
    return 2 * np.where(cdist(points, points) < radii[mask] - 1e-7, radii[mask], 0).max(axis=1)


@given(**SAMPLES)
def test_thickness_matches_literal_definition(shape, spacing, fraction, seed):
    mask, spacing = make_pores(shape, fraction, seed), spacing[: len(shape)]
    expected = np.zeros(shape)
    expected[mask] = cover_literally(mask, ndimage.distance_transform_edt(mask, spacing), spacing)
    assert_allclose(bt.compute_local_thickness(mask, spacing=spacing), expected, 1e-5)


@given(**SAMPLES)
def test_intrusion_matches_literal_definition(shape, spacing, fraction, seed):
    mask, spacing = make_pores(shape, fraction, seed), spacing[: len(shape)]
    distances = ndimage.distance_transform_edt(mask, spacing).round(9)
    is_border = ~ndimage.binary_erosion(np.ones(shape))
    radii = np.zeros(shape)
    for radius in np.unique(distances[mask]):
        labels, _ = ndimage.label(distances >= radius)
        radii[(labels > 0) & np.isin(labels, labels[is_border])] = radius
    expected = np.sort(cover_literally(mask, radii, spacing))
    table = bt.compute_size_distribution(mask, method="intrusion", spacing=spacing)
    counts = (table["volume_fraction"] * mask.sum()).round().astype(int)
    assert_allclose(np.repeat(table["diameter"], counts), expected, 1e-5)
    assert table["cumulative_fraction"].iloc[-1] == 1


def test_ball_has_its_diameter_in_every_slab(monkeypatch):
    monkeypatch.setattr(local_thickness, "_TASK_VOXELS", 1)
    ball = np.linalg.norm(np.indices((31,) * 3) - 15, axis=0) < 12
    assert_allclose(bt.compute_local_thickness(ball, spacing=(0.5,) * 3), 12.0 * ball)


def test_region_border_is_no_wall():
    image = np.tile([0, 1, 1, 1, 1, 1, 1, 0], (12, 1))
    region = np.ones(image.shape, bool)
    region[:3] = region[5] = False
    assert_allclose(bt.compute_local_thickness(image * region, region=region), 6 * image * region)


def test_absent_phase_has_no_sizes():
    assert bt.compute_size_distribution(np.zeros((5, 6))).empty
    assert not bt.compute_local_thickness(np.zeros((5, 6))).any()


def test_phase_without_walls_raises():
    with pytest.raises(ValueError, match="fills the whole sample"):
        bt.compute_local_thickness(np.ones((5, 6)))
