import numpy as np
import pytest
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist, squareform
from skimage.measure import marching_cubes, mesh_surface_area

from napari_binatex.radiomics import shape_features

SPACING = np.array([2.5, 0.75, 1.25])


@pytest.mark.parametrize("density", [0.1, 0.5, 0.9])
def test_mesh_features_match_the_whole_mesh(compute_row, volume, density):
    mask = np.random.default_rng(0).random(volume.shape) < density
    vertices, faces, *_ = marching_cubes(np.pad(mask, 1).astype(float), 0.5)
    vertices = vertices * SPACING
    mesh_volume, hull = abs(np.linalg.det(vertices[faces]).sum()) / 6, ConvexHull(vertices)
    row = compute_row(volume, mask, spacing=SPACING, families="morphology")
    assert row["morph_volume"] == pytest.approx(mesh_volume)
    assert row["morph_area_mesh"] == pytest.approx(mesh_surface_area(vertices, faces))
    assert row["morph_vol_dens_conv_hull"] == pytest.approx(mesh_volume / hull.volume)
    assert row["morph_diam"] == pytest.approx(pdist(vertices).max())


@pytest.mark.parametrize("index", [np.s_[:], np.s_[2], np.s_[2:3], np.s_[1:3, 4:7, 8:9]])
@pytest.mark.parametrize("max_direct_length", [0, 100])
def test_autocorrelation_matches_the_sum_over_pairs(
    compute_row, volume, mask, index, max_direct_length, monkeypatch
):
    monkeypatch.setattr(shape_features, "_MAX_DIRECT_LENGTH", max_direct_length)
    image, mask = volume[index], mask[index]
    spacing = SPACING[-image.ndim :]
    row = compute_row(image, mask, spacing=spacing, resegment_range=(None, 140))
    is_kept = mask & (image <= 140)
    weights = squareform(1 / pdist(np.argwhere(is_kept) * spacing))
    z = image[is_kept] - image[is_kept].mean()
    scale = weights.sum() * (z @ z)
    assert row["morph_moran_i"] == pytest.approx(len(z) * (z @ weights @ z) / scale, rel=1e-9)
    geary = (len(z) - 1) * (weights * (z - z[:, None]) ** 2).sum() / (2 * scale)
    assert row["morph_geary_c"] == pytest.approx(geary, rel=1e-9)
    shift = np.average(np.argwhere(is_kept), 0, image[is_kept]) - np.argwhere(mask).mean(0)
    assert row["morph_com"] == pytest.approx(np.linalg.norm(shift * spacing))


def test_plane_has_area_and_perimeter(compute_row):
    mask = np.ones((10, 20), int)
    mask[4, 7] = 0
    row = compute_row(mask, mask, spacing=(3, 4), families="morphology")
    # Each corner is cut by a diagonal of length 2.5, and the hole is a rhombus of four of them.
    assert row["morph_volume"] == pytest.approx((200 - 0.5 - 0.5) * 12)
    assert row["morph_area_mesh"] == pytest.approx(2 * (9 * 3 + 19 * 4) + 8 * 2.5)
    assert row[["morph_pca_least_axis", "morph_pca_flatness", "morph_comp_1"]].isna().all()


@pytest.mark.parametrize("ndim", [2, 3])
def test_ellipsoid_has_its_axes(compute_row, ndim):
    semi_axes = np.array([20, 14, 9])[:ndim]
    mask = (
        np.linalg.norm((np.moveaxis(np.indices([43] * ndim), 0, -1) - 21) / semi_axes, axis=-1) < 1
    )
    row = compute_row(mask, mask, families="morphology")
    assert row["morph_pca_maj_axis"] == pytest.approx(4 * 20 / np.sqrt(ndim + 2), rel=0.01)
    assert row["morph_pca_elongation"] == pytest.approx(0.7, rel=0.01)
    assert row["morph_vol_dens_aee"] == pytest.approx(((ndim + 2) / 4) ** (ndim / 2), rel=0.01)
