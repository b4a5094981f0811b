import numpy as np
import pytest
from napari.layers import Image, Labels, Points, Shapes
from numpy.testing import assert_array_equal

import napari_binatex as bt
from napari_binatex.layers.hard_data import PointData, assign_phase_labels, rasterize_shapes
from napari_binatex.layers.layer_view import LayerView

WELL_INDICES = [(8, 8), (30, 40), (50, 20)]


def synthesize_at_wells(example, values, **options):
    wells = Points(WELL_INDICES, features={"name": list("abc"), "Facies": values})
    result = bt.layers.synthesize(Image(example[:64, :64]), known=wells, count=4, rng=0, **options)
    (well_values,) = np.unique(result.data[:, *np.transpose(WELL_INDICES)], axis=0)
    return well_values.tolist()


@pytest.fixture
def grey(photos):
    return photos["gravel"][:48, :48]


@pytest.mark.parametrize("cell", [10, 0.1, 0.3])
@pytest.mark.parametrize("flipped", [False, True])
def test_cell_includes_west_and_south_edges(cell, flipped):
    west, south = 361015.7, 4070223.4
    # A layer's row coordinate is minus y.
    first_row = -(south + (0.5 if flipped else 19.5) * cell)
    scale = (-cell if flipped else cell, cell)
    grid = Image(np.zeros((20, 20)), scale=scale, translate=(first_row, west + cell / 2))
    corners = Points([(-(south + k * cell), west + k * cell) for k in range(21)])
    wells = PointData.from_layer(corners, (20, 20), LayerView(grid))
    assert wells.is_inside.tolist() == [True] * 20 + [False]
    assert wells.cells[:20].tolist() == [[k if flipped else 19 - k, k] for k in range(20)]


def test_points_are_located_as_displayed_in_any_unit(viewer):
    grid = viewer.add_image(np.zeros((20, 20)), scale=(2, 2), units="um")
    points = viewer.add_points([(6000, 10000)], units="nm")
    assert PointData.from_layer(points, (20, 20), LayerView(grid)).cells.tolist() == [[3, 5]]
    viewer.add_image(np.eye(9))  # In pixels, so napari now ignores all units.
    with pytest.raises(ValueError, match=r"outside.*\[3000, 5000\]"):
        PointData.from_layer(points, (20, 20), LayerView(grid))


def test_continuous_values_and_vertical_wells_in_volume():
    grid_view = LayerView(Image(np.zeros((5, 6, 7)), scale=(2, 1, 1)), "volume")
    samples = Points([(1, 2, 3), (8, 5, 6)], features={"porosity": [0.25, 0.5]})
    known = PointData.from_layer(samples, grid_view.shape, grid_view).rasterize()
    assert (known.count(), known[1, 2, 3], known[4, 5, 6]) == (2, 0.25, 0.5)
    vertical = PointData.from_layer(
        Points([(2, 3)], features={"facies": [7]}), grid_view.shape, grid_view
    ).rasterize()
    assert (vertical.count(), vertical[:, 2, 3].tolist()) == (5, [7] * 5)


def test_facies_names_are_mapped_or_rejected(gravel):
    names = ["sand", "shale", "sand"]
    assert synthesize_at_wells(gravel, names, facies={"sand": 0, "shale": 1}) == [0, 1, 0]
    for facies in (None, {"sand": 1}):
        with pytest.raises(ValueError, match="shale"):
            synthesize_at_wells(gravel, names, facies=facies)
    with pytest.raises(ValueError, match="facies 2"):
        synthesize_at_wells(gravel + 1, [5, 2, 5], facies={5: True})
    assert synthesize_at_wells(gravel, names, feature=None) == [1, 1, 1]


def test_codes_are_interpreted_as_exemplar_values_where_possible(gravel, photos):
    assert synthesize_at_wells(gravel + 1, [1, 2, 1]) == [1, 2, 1]
    assert synthesize_at_wells(gravel + 1, [1, 1, 1]) == [1, 1, 1]
    assert synthesize_at_wells(gravel + 1, ["1", "0", "1"]) == [2, 1, 2]
    assert synthesize_at_wells(gravel, [30, 10, 10]) == [1, 0, 0]
    with pytest.raises(ValueError, match="10, 20, 30"):
        synthesize_at_wells(gravel, [30, 10, 20])
    grey = photos["gravel"]
    assert synthesize_at_wells(
        grey // 64, [0, 1, 2], foreground=bt.layers.Foreground(values=[1])
    ) == [0, 1, 0]
    assert synthesize_at_wells(grey, [20, 99, 200], foreground=bt.layers.Foreground(120)) == [
        0,
        0,
        1,
    ]


def test_dark_foreground_preserves_known_values(gravel):
    dark = {"foreground": bt.layers.Foreground(dark=True)}
    assert synthesize_at_wells(gravel, [0, 1, 0], **dark) == [0, 1, 0]
    assert synthesize_at_wells(gravel, list("pgp"), facies={"p": True, "g": False}, **dark) == [
        0,
        1,
        0,
    ]


def test_skipped_points_are_reported_and_conflicts_raise():
    points = Points([(1, 1), (2, 2), (-9, 0), (0, 99)], features={"value": [1, np.nan, 0, 0]})
    with pytest.warns(bt.SkippedWarning) as caught:
        known = PointData.from_layer(points, (4, 4), None).rasterize()
    assert [str(warning.message) for warning in caught] == [
        "2 of 4 points are outside the grid.",
        "1 of 4 points have no value.",
    ]
    assert_array_equal(np.argwhere(~known.mask), [(1, 1)])
    with pytest.raises(ValueError, match=r"cell \[1, 1\]"):
        PointData.from_layer(
            Points([(1, 1), (1.2, 1)], features={"value": [0, 1]}), (4, 4), None
        ).rasterize()


def test_continuous_wells_keep_exact_values(grey):
    wells = Points([(5, 5), (30, 40)], features={"porosity": [60.25, 170.5]})
    result = bt.layers.synthesize(Image(grey), known=wells, count=2)
    assert result.data[:, [5, 30], [5, 40]].tolist() == [[60.25, 170.5]] * 2


def test_points_in_one_cell_require_pool_wells(grey):
    log = Points([(4.8, 5), (5, 5), (5.2, 5)], features={"value": [0, 2, 2]})
    with pytest.raises(ValueError, match="pool_wells"):
        bt.layers.synthesize(Image(grey // 80), known=log)
    for example, pooled in ((grey // 80, 2), (grey / 100, 4 / 3)):
        result = bt.layers.synthesize(Image(example), known=log, pool_wells=True)
        assert result.data[5, 5] == pytest.approx(pooled)


@pytest.mark.parametrize(
    ("phases", "expected"),
    [((0, 1), [1, 0]), ((0, 255), [255, 0]), ((1, 2), [1, 2]), ((0, 1, 2), [1, 2, 0])],
)
def test_each_phase_has_a_label(grey, phases, expected):
    assert list(assign_phase_labels(phases).values()) == expected
    example = Image(np.array(phases)[grey // 80 % len(phases)])
    known = np.zeros((20, 30), int)
    known[9, 5 : 10 * len(phases) : 10] = range(1, len(phases) + 1)
    assert bt.layers.synthesize(example, known=Labels(known)).data[known > 0].tolist() == expected
    with pytest.raises(ValueError, match="has the labels 77"):
        bt.layers.synthesize(example, known=Labels(77 * (known > 0)))


def test_known_cells_from_labels_and_points(gravel):
    example = Image(gravel, scale=(2, 2), translate=(100, 0))
    points = Points([[110, 20], [140, 60]], features={"value": [1, 0]})
    labels = np.zeros(gravel.shape, int)
    labels[5, 10], labels[20, 30] = 1, 2
    for known in (points, Labels(labels)):
        result = bt.layers.synthesize(example, known=known, count=6, rng=0).data
        assert result[:, [5, 20], [10, 30]].tolist() == [[1, 0]] * 6
    with pytest.raises(ValueError, match="outside"):
        bt.layers.synthesize(example, known=Points([[0, 0]]))


def test_image_with_nan_gives_known_cells(gravel):
    wells = np.full((40, 50), np.nan)
    wells[::9, 20], wells[::9, 40] = 0, 1
    result = bt.layers.synthesize(Image(gravel), known=Image(wells), rng=0).data
    np.testing.assert_array_equal(result[::9, 20::20], wells[::9, 20::20])


def test_shapes_are_rasterized_where_the_viewer_draws_them():
    image = Image(np.zeros((3, 40, 40)), scale=(1, 2, 2), translate=(0, 10, 0))
    shapes = Shapes(ndim=3)
    shapes.add_rectangles([[1, 13, 3], [1, 13, 11], [1, 21, 11], [1, 21, 3]])
    shapes.add_ellipses([[2, 30, 20], [2, 30, 60], [2, 70, 60], [2, 70, 20]])
    shapes.add_paths([[0, 50, -20], [0, 50, 200]], edge_width=6)
    mask = rasterize_shapes(shapes, image).data
    assert mask[1].sum() == mask[1, 2:6, 2:6].sum() == 16
    assert mask[2].sum() == pytest.approx(np.pi * 10**2, rel=0.03)
    assert mask[0].sum() == mask[0, 19:22].sum() == 3 * 40
