import numpy as np
import pandas as pd
import pytest
from medical_files import MASK, write_nifti
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from widget_inputs import GREY_VARIANTS, MEASURE, make_nuclei, open_widget_with_layers

import napari_binatex as bt


def test_locked_range_applies_to_table_and_maps(user, photos, tmp_path):
    grey, labels = photos["grass"][:64, :64] / 10, np.tri(64, dtype=np.uint8) + 1
    user.viewer.add_image(grey)
    objects = user.viewer.add_labels(labels)
    widget = user.open("Measure texture")
    user.click(widget)
    assert_array_equal(objects.features["mr_4_asm"], bt.measure(grey, labels)["mr_4_asm"])
    objects.selected_label = 2
    user.wait(widget)
    displayed = widget.plot.figure.axes[0].images[0].get_array() ** 2
    assert_allclose(
        displayed,
        bt.cooccurrence(grey, bt.MC(), labels == 2, levels=32, value_range=bt.grey_range(grey))[0],
    )
    widget.cooccurrence_controls.lock_range.value, widget.image.value = (
        True,
        user.viewer.add_image(grey / 2),
    )
    user.click(widget)
    user.click(widget, "export_button", tmp_path / "t.csv")
    saved, expected = (
        pd.read_csv(tmp_path / "t.csv"),
        bt.measure(grey / 2, labels, value_range=bt.grey_range(grey)),
    )
    assert_allclose(saved[list(expected)], expected)
    assert saved["range_high"][0] == bt.grey_range(grey)[1]
    for column in ("mr_4_asm", "pixels"):
        widget.colour.value = column
        user.wait(widget)
    assert [layer.data[0, 0] for layer in user.viewer.layers[3:]] == [64 * 65 / 2]
    maps = user.click(widget, "maps_button")
    assert_array_equal(
        maps.data,
        bt.feature_maps(grey / 2, bt.MC(), value_range=bt.grey_range(grey))["homogeneity"],
    )


def test_table_row_shows_matrix_of_its_plane(user, photos):
    stack = np.stack([photo[:64, :64] for photo in photos.values()])
    user.viewer.add_image(stack, scale=(5, 1, 1), translate=(3, 0, 0))
    widget = user.open("Measure texture")
    widget.planes.value = "all"
    user.click(widget)
    widget.table.clicked.emit(widget.table.model().index(2, 0))
    user.wait(widget)
    displayed = widget.plot.figure.axes[0].images[0].get_array() ** 2
    assert_allclose(displayed, bt.cooccurrence(stack[2], bt.MC(), levels=32)[0])


def test_grey_range_excludes_background(user, scene):
    image = np.pad(scene[0][:16, -16:].astype(np.uint16) + 900, 300)
    widget = open_widget_with_layers(user, MEASURE, image, np.uint8(image > 0))
    user.click(widget)
    assert widget.table.table.attrs["value_range"][0] > 900


def test_degenerate_objects_are_measured(user, scene):
    image, labels = scene[0].astype(np.uint16), np.zeros((192, 192), np.uint32)
    image[140:160, 10:30] = 0
    labels[130, 5], labels[140:160, 10:30], labels[170, 100:190] = 1, 7, 4_000_000_000
    widget = open_widget_with_layers(user, MEASURE, image, labels)
    widget.cooccurrence_controls.relation_boxes["GLCM"].value = True
    user.click(widget)
    table = widget.table.table.set_index("label")
    assert table["pixels"].to_dict() == {1: 1, 7: 400, 4_000_000_000: 90}
    assert np.isnan(table.loc[1, "glcm_1_contrast"])
    flat = table.loc[7].filter(like="mr_4")
    assert flat.tolist() == [1, 0, 0, 0, 1, 1]
    horizontal = bt.measure(image, labels, relations=bt.GLCM(angles=[0]))["glcm_1_0_contrast"]
    assert table["glcm_1_contrast"].iloc[2] == horizontal.iloc[2]


@pytest.mark.parametrize("form", GREY_VARIANTS)
def test_measurement_supports_any_intensity_range(user, scene, form):
    _, quarters, _ = scene
    image = GREY_VARIANTS[form](scene[0])
    widget = open_widget_with_layers(user, MEASURE, image, quarters)
    user.click(widget)
    assert_allclose(widget.table.table, bt.measure(image, quarters))
    assert widget.table.table["mr_4_entropy"].min() > 3
    assert widget.table.table["pixels"].sum() == np.isfinite(image).sum()


@pytest.mark.viewer_model
def test_time_series_of_volumes_is_measured_coloured_and_mapped(user):
    image, labels = map(
        np.stack, zip(make_nuclei((2, 1, 1), 0), make_nuclei((2, 1, 1), 1), strict=True)
    )
    image, labels = image[..., :20, :40], labels[..., :20, :40]
    transform = {"scale": (60, 2, 1, 1), "units": ("s", "um", "um", "um")}
    user.viewer.add_image(image, **transform)
    cells = user.viewer.add_labels(labels, **transform)
    widget = user.open(MEASURE)
    widget.planes.value = "volume"
    widget.cooccurrence_controls.bin_width.value = "10"
    user.click(widget)
    options = {"ndim": 3, "spacing": (2, 1, 1), "bin_width": 10}
    expected = bt.measure(image, labels, **options)
    assert_allclose(widget.table.table, expected)
    assert "Used all 2 volumes. Lengths are in µm." in widget.status.value

    widget.table.clicked.emit(widget.table.model().index(3, 0))
    user.wait(widget)
    assert (user.viewer.dims.current_step[0], cells.selected_label) == (1, 2)
    displayed = widget.plot.figure.axes[0].images[0].get_array() ** 2
    matrix_options = {**expected.attrs, "ndim": 3, "spacing": (2, 1, 1)}
    assert_allclose(
        displayed, bt.cooccurrence(image[1], bt.MC(), labels[1] == 2, **matrix_options)[0]
    )

    widget.colour.value = "mc_2_5_entropy"
    user.wait(widget)
    colours = user.viewer.layers[-1].data[:, 5, 10, [10, 30]]
    assert_allclose(colours.ravel(), expected["mc_2_5_entropy"], rtol=1e-6)
    maps = bt.feature_maps(image, bt.MC(), window=7, **options)
    assert_array_equal(user.click(widget, "maps_button").data, maps["homogeneity"])
    assert widget.save_result_button.enabled


@pytest.mark.viewer_model
def test_radiomics_families_join_the_relations(user, tmp_path):
    paths = write_nifti(tmp_path / "ct.nii"), write_nifti(tmp_path / "gtv.nii", MASK)
    for path in paths:
        user.viewer.layers.extend(bt.layers.read(path))
    widget = user.open("Measure texture")
    widget.feature_set.value = "radiomics"
    controls = widget.radiomics_controls
    for name, box in controls.family_boxes.items():
        box.value = name in ("statistics", "glrlm")
    controls.options["bin_width"].value = "25"
    controls.options["resegment_range"].value = "-500 400"
    user.click(widget)
    expected = bt.compute_radiomics(
        *paths,
        families=["statistics", "glrlm"],
        bin_width=25,
        resegment_range=(-500, 400),
        relations=[bt.MC(), bt.MR()],
    )
    assert_frame_equal(widget.table.table, expected)
    user.click(widget, "export_button", tmp_path / "t.csv")
    saved = pd.read_csv(tmp_path / "t.csv")
    assert saved[["setting_bin_width", "unit"]].to_numpy().tolist() == [[25, "mm"]]
    widget.colour.value = "stat_mean"
    user.wait(widget)
    assert np.nanmax(user.viewer.layers[-1].data) == pytest.approx(expected["stat_mean"].item())

    widget.feature_set.value = "cooccurrence"
    user.click(widget)
    assert "stat_mean" not in widget.table.table
