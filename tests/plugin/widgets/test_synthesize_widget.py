import numpy as np
import pytest
from napari.layers import Points
from numpy.testing import assert_allclose, assert_array_equal
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel
from synthetic_images import make_field

import napari_binatex as bt
from napari_binatex.plugin.sample_data import PRESETS


@pytest.fixture
def grey(photos):
    return photos["gravel"][:48, :48]


def is_visible(control, widget):
    return control.native.isVisibleTo(widget.native)


@pytest.mark.viewer_model
def test_volume_is_displayed_in_3d_below_wells(user, phases_3d):
    example = user.viewer.add_image(phases_3d[0])
    names = ["<b>sand</b>", "mud", "silt"]
    wells = user.viewer.add_points([(1, 2, 3), (5, 9, 20), (7, 20, 9)], features={"facies": names})
    widget = user.open("Synthesize")
    widget.known.value = wells
    widget.depth.value = 8
    for name, phase in zip(names, (2, 0, 1), strict=True):
        widget.wells.facies[name].value = phase
    (label,) = (
        child for child in widget.wells.widget.native.findChildren(QLabel) if "sand" in child.text()
    )
    assert label.textFormat() == Qt.TextFormat.PlainText
    assert user.click(widget) is wells
    result = user.viewer.layers.selection.active
    assert result.data.shape == (8, 24, 24)
    assert result.data[*wells.data.T.astype(int)].tolist() == [2, 0, 1]
    assert (user.viewer.dims.ndisplay, example.visible) == (3, False)


@pytest.mark.viewer_model
def test_planar_realisations_reset_display_and_slider(user, phases_3d, tmp_path):
    user.viewer.add_image(phases_3d, scale=(2, 2, 2), units="um")
    user.viewer.dims.ndisplay = 3
    widget = user.open("Synthesize")
    widget.depth.value = 1
    widget.realisations.value = 3
    result = user.click(widget)
    assert (user.viewer.dims.ndisplay, user.viewer.dims.point[0]) == (2, 0)
    user.click(widget, "save_button", tmp_path / "made.tif")
    assert_array_equal(bt.layers.read(tmp_path / "made.tif")[0].data, result.data)


@pytest.mark.viewer_model
def test_user_size_is_kept_when_result_adds_axis(user, phases_3d):
    user.viewer.add_image(phases_3d)
    widget = user.open("Synthesize")
    widget.depth.value = widget.rows.value = 6
    widget.realisations.value = 2
    assert user.click(widget).data.shape == user.click(widget).data.shape == (2, 6, 6, 24)


@pytest.mark.viewer_model
def test_three_sections_yield_volume(user, phases_3d):
    sections = phases_3d[0], phases_3d[:, 0], phases_3d[:, :, 0]
    layers = [user.viewer.add_image(section) for section in sections]
    widget = user.open("Synthesize")
    widget.source.value = "sections"
    widget.image.value, widget.xz.value, widget.yz.value = layers
    expected = bt.synthesize(bt.Sections(*sections), phases_3d.shape, rng=0)
    assert_array_equal(user.click(widget).data, expected)


@pytest.mark.viewer_model
def test_explicit_grid_and_volume_fractions_are_applied(user, grey, tmp_path):
    user.viewer.add_image(grey // 80)
    widget = user.open("Synthesize")
    widget.target.mode.value = "map"
    widget.target.origin.fields[0].value = "east"
    assert "Origin needs three numbers" in user.click(widget, fails=True)
    widget.target.origin.value = (361015.75, 4070223.5, 0)
    widget.target.cell_size.value = (25, 25, 1)
    widget.fractions.switch.value = True
    widget.fractions.percentages[2].value = 35
    assert np.mean(user.click(widget).data == 2) == pytest.approx(0.35, abs=0.01)
    user.click(widget, "save_button", tmp_path / "made.asc")
    saved = bt.read_grid(tmp_path / "made.asc")
    assert (saved.origin[:2], saved.cell_size[:2]) == ((361015.75, 4070223.5), (25, 25))


@pytest.mark.viewer_model
def test_greyscale_realisations_have_mean_and_no_phases(user, grey):
    user.viewer.add_image(grey)
    widget = user.open("Synthesize")
    assert not is_visible(widget.fractions.switch, widget)
    assert "Make it binary" in user.click(widget, "known_button", fails=True)
    user.click(widget)
    assert "How many" in user.get_disabled_reason(widget, "summary_button")
    widget.realisations.value = 3
    stack = user.click(widget)
    assert widget.summary_button.enabled
    assert_allclose(user.click(widget, "summary_button").data, stack.data.mean(0), rtol=1e-6)


@pytest.mark.viewer_model
def test_walker_lake_files_yield_probability_map(user, shared, tmp_path):
    training, reference, samples = (
        user.viewer.open(shared / "walker_lake" / f"{name}.sgems", plugin=None)[0]
        for name in ("training_image", "reference", "samples")
    )
    assert isinstance(samples, Points)
    widget = user.open("Synthesize")
    widget.image.value = training
    widget.target.mode.value = "layer"
    widget.like.value = reference
    widget.known.value = samples
    widget.realisations.value = 4
    user.click(widget)
    assert user.click(widget, "summary_button") is samples
    probabilities = user.viewer.layers[-2]
    assert (probabilities.visible, probabilities.metadata["phase"]) == (True, 2)
    assert_array_equal(probabilities.extent.world, reference.extent.world)
    at_samples = [
        probabilities.data[*np.int64(probabilities.world_to_data(position))]
        for position in samples.data
    ]
    assert_array_equal(at_samples, samples.features["var"] == 2)
    is_phase = reference.data == 2
    assert probabilities.data[is_phase].mean() > probabilities.data[~is_phase].mean() + 0.08
    user.click(widget, "save_button", tmp_path / "probability.gslib")
    assert_array_equal(
        *bt.read_grid(tmp_path / "probability.gslib").variables.values(), probabilities.data
    )


@pytest.mark.viewer_model
def test_preview_tracks_beta_sliders(user):
    widget = user.open("Synthesize")
    widget.preset.value = PRESETS["Noise"]
    for value, grey_value in ((15, 0), (-15, 255)):
        widget.sliders[0].value = value
        user.wait(widget)
        assert widget.preview.pixmap().toImage().pixelColor(9, 9).red() == grey_value
    widget.rows.value, widget.columns.value = 5, 7
    assert user.click(widget).data.tolist() == [[1] * 7] * 5


@pytest.mark.viewer_model
def test_model_texture_overlays_georeferenced_image(user, gravel):
    widget = user.open("Synthesize")
    user.viewer.add_image(gravel, translate=(-4e6, 5e5))
    assert widget.source.value == "example"
    widget.source.value, widget.rows.value = "sliders", 50
    widget.known.value = user.viewer.add_points([(-4e6 + 3, 5e5 + 4)], features={"Facies": [0]})
    widget.sliders[0].value = -20
    user.click(widget)
    result = user.viewer.layers.selection.active
    assert (tuple(result.translate), len(result.data)) == ((-4e6, 5e5), 50)
    assert np.argwhere(result.data == 0).tolist() == [[3, 4]]


def test_named_facies_are_mapped_and_outside_wells_counted(user, gravel):
    user.viewer.add_image(gravel[:64, :64])
    positions = [(8, 8), (30, 40), (50, 20), (99, 99)]
    features = {"well": list("abcd"), "facies": ["sand", "shale", "silt", "sand"]}
    widget = user.open("Synthesize")
    widget.known.value = user.viewer.add_points(positions, features=features)
    assert "sand, shale, silt" in user.click(widget, fails=True)
    for name, box in widget.wells.facies.items():
        box.value = name != "shale"
    widget.realisations.value = 5
    user.click(widget)
    result = user.viewer.layers.selection.active
    assert result.data[:, *np.transpose(positions[:3])].tolist() == [[1, 0, 1]] * 5
    assert "1 of 4 points are outside" in widget.status.value


@pytest.mark.viewer_model
def test_result_lies_over_its_guide_and_follows_it(user):
    field, target = make_field(0, 2), make_field(1, 2, (40, 56))
    source_guide = user.viewer.add_image(field)
    guide = user.viewer.add_image(target, translate=(200, 300))
    user.viewer.add_image(field > 0)
    widget = user.open("Synthesize")
    widget.guides.switch.value = True
    widget.guides.pairs[0][0].value = source_guide
    assert "Choose both" in user.click(widget, fails=True)
    widget.guides.pairs[0][1].value = guide
    result = user.click(widget)
    assert result.translate.tolist() == [200, 300]
    assert (result.data == (target > 0)).mean() > 0.85


@pytest.mark.viewer_model
def test_map_of_fractions_sets_grid_and_trend(user):
    trend = user.viewer.add_image(np.tile(np.linspace(0, 1, 64), (48, 1)), name="trend")
    user.viewer.add_image(make_field(0, 2) > 0)
    widget = user.open("Synthesize")
    widget.fractions.switch.value = True
    widget.fractions.maps[True].value = trend
    result = user.click(widget)
    assert result.metadata["shares"] == {True: "trend"}
    assert result.data[:, :16].mean() < 0.25 < 0.75 < result.data[:, -16:].mean()


@pytest.mark.viewer_model
@pytest.mark.parametrize("extent", [0.01, 40, 50_000])
@pytest.mark.parametrize("ndim", [2, 3])
def test_grid_is_fitted_to_wells(user, extent, ndim):
    user.viewer.add_image(make_field(0, 2, (32, 32)) > 0)
    coordinates = np.array([[3, 0, 0], [1, 0.3, 1], [2, 0.1, 0.4]]) * (1, extent, extent)
    coordinates = (coordinates + np.array([70, -5000, 900]))[:, -ndim:]
    wells = user.viewer.add_points(coordinates, features={"facies": [1, 0, 1]})
    widget = user.open("Synthesize")
    widget.known.value = wells
    user.click(widget, "fit_grid_button")
    user.click(widget)
    (result,) = widget.outputs.get_layers()
    assert 16 <= max(result.data.shape) <= 400
    cells = np.rint([result.world_to_data(point) for point in coordinates]).astype(int)
    assert result.data[*cells.T].tolist() == [1, 0, 1]
    assert not user.warnings
