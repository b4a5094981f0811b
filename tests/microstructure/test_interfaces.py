import numpy as np
import pytest
from numpy.testing import assert_allclose
from synthetic_images import make_field

import napari_binatex as bt


def make_coordinates(shape, spacing):
    return (np.moveaxis(np.indices(shape), 0, -1) - np.divide(shape, 2) + 0.3) * spacing


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1, 0.5, 0.5)])
def test_ball_across_a_plane_has_known_areas_and_triple_line(spacing):
    shape = tuple(int(48 / size) for size in spacing)
    points = make_coordinates(shape, spacing)
    image = np.where(np.linalg.norm(points, axis=-1) < 16, 7, 1 + (points[..., 0] > 0))
    areas = bt.compute_interface_areas(image, spacing=spacing) * 48**3
    assert areas.index.tolist() == areas.columns.tolist() == [1, 2, 7]
    flat, cap = 48**2 - np.pi * 16**2, 2 * np.pi * 16**2
    assert_allclose(areas, [[0, flat, cap], [flat, 0, cap], [cap, cap, 0]], 0.05)
    length = bt.compute_triple_line_density(image, spacing=spacing) * 48**3
    assert length == pytest.approx(2 * np.pi * 16, 0.03)


def test_interface_of_two_phases_equals_surface_of_describe(gravel):
    assert bt.compute_interface_areas(gravel).iloc[0, 1] == bt.describe(gravel)["surface"].iloc[0]


@pytest.mark.parametrize("direction", [(1, 0.2, 0.1), (1, 0.99, 0), (1, 0.9, 0.85)])
def test_oblique_triple_line_has_its_length(direction):
    tangent = direction / np.linalg.norm(direction)
    first_normal = np.cross(tangent, (0.3, 0.5, 0.8))
    points = make_coordinates((60,) * 3, 1)
    angles = np.arctan2(points @ first_normal, points @ np.cross(tangent, first_normal))
    length = bt.compute_triple_line_density(np.digitize(angles, (-1, 1))) * 60**3
    assert length == pytest.approx(60 / tangent[0], 0.025)


def test_adjacent_axial_lines_keep_their_exact_length():
    section = np.array([[0, 0, 0, 0], [1, 2, 1, 2]])
    volume = np.repeat(section[:, None], 7, axis=1)
    assert bt.compute_triple_line_density(volume, spacing=(2, 3, 5)) == pytest.approx(3 / 80)
    assert bt.compute_triple_line_density(section, spacing=(2, 5)) == pytest.approx(3 / 80)
    assert bt.compute_triple_line_density(volume, region=volume > 0) == 0


def test_triple_line_density_of_gaussian_fields_matches_theory():
    first, second = (make_field(seed, 2, (80, 80, 80)) > 0 for seed in (0, 1))
    density = bt.compute_triple_line_density(np.where(first, 0, 1 + second))
    assert density == pytest.approx(1 / (2 * np.pi * 2**2), 0.08)
