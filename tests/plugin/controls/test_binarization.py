import numpy as np
import pytest
from numpy.testing import assert_array_equal
from skimage.filters import threshold_otsu

import napari_binatex as bt

HOLE = np.pad(np.ones((12, 12), np.uint8), 18)


@pytest.fixture
def grey(photos):
    return photos["gravel"][:48, :48]


def is_visible(control, widget):
    return control.native.isVisibleTo(widget.native)


@pytest.mark.viewer_model
@pytest.mark.parametrize("title", ["Inpaint", "Synthesize"])
def test_gibbs_methods_force_binarisation_while_selected(user, grey, title):
    user.viewer.add_image(grey)
    user.viewer.add_labels(HOLE)
    widget = user.open(title)
    for method, is_binary in (("auto", False), ("vhdd", True), ("patterns", False)):
        widget.method.value = method
        user.wait(widget)
        assert is_visible(widget.foreground.threshold.widget, widget) == is_binary
        assert (user.click(widget).data.max() == 1) == is_binary


@pytest.mark.viewer_model
def test_greyscale_and_multiphase_layers_show_foreground_controls(user, photos):
    grey = photos["gravel"][:99, :99]
    user.viewer.add_image(grey)
    widget = user.open("Fit binary texture")
    user.click(widget)
    assert_array_equal(widget.fitted.ones, bt.fit(bt.binarize(grey)).ones)
    widget.foreground.threshold.value, widget.foreground.dark.value = 90.5, True
    user.click(widget)
    assert_array_equal(widget.fitted.ones, bt.fit(grey <= 90).ones)
    widget.foreground.keep_button.native.click()
    user.wait(widget)
    assert_array_equal(user.viewer.layers[-1].data, grey <= 90)
    widget.image.value = user.viewer.add_labels(grey // 64)
    user.wait(widget)
    widget.foreground.phases.value = [0, 2]
    user.click(widget)
    assert_array_equal(widget.fitted.ones, bt.fit(grey // 64 % 2 == 0).ones)


@pytest.mark.viewer_model
def test_foreground_controls_track_plane_and_data(user, photos):
    grey = photos["gravel"][:64, :64]
    layer = user.viewer.add_image(np.stack([grey // 64, 0 * grey, grey]))
    widget = user.open("Fit binary texture")
    assert not widget.foreground.widget.native.isVisibleTo(widget.native)
    user.viewer.dims.set_current_step(0, 0)
    user.wait(widget)
    widget.foreground.phases.value = [1]
    for change in (
        lambda: user.viewer.dims.set_current_step(0, 2),
        lambda: setattr(layer, "data", layer.data + 9),
    ):
        change()
        user.wait(widget)
        user.click(widget)
        assert_array_equal(widget.fitted.ones, bt.fit(bt.binarize(grey)).ones)
        widget.foreground.threshold.value = 60


@pytest.mark.viewer_model
def test_displayed_threshold_equals_applied_threshold(user, photos, hole):
    grey = photos["gravel"][:192, :192] // 2
    user.viewer.add_image(np.stack([grey, grey + 100]))
    user.viewer.add_labels(hole.copy())
    widget = user.open("Inpaint")
    widget.foreground.switch.value = True
    for planes in ("this", "all"):
        widget.planes.value = planes
        user.wait(widget)
        displayed = widget.foreground.threshold.value
        assert user.click(widget).metadata["threshold"] == pytest.approx(displayed, abs=0.01)


@pytest.mark.parametrize("unit", [1e-9, 1e-3, 1e7])
@pytest.mark.viewer_model
def test_threshold_slider_supports_any_magnitude(user, photos, unit):
    grey = photos["gravel"][:64, :64]
    user.viewer.add_image(grey * unit)
    widget = user.open("Fit binary texture")
    widget.foreground.threshold.field.value = str(90.5 * unit)
    user.click(widget)
    assert_array_equal(widget.fitted.ones, bt.fit(grey > 90).ones)
    widget.foreground.threshold.slider.value = 333
    user.click(widget)
    assert_array_equal(widget.fitted.ones, bt.fit(grey > grey.min() + 0.333 * np.ptp(grey)).ones)


@pytest.mark.viewer_model
def test_dark_phase_can_be_foreground(user, gravel):
    user.viewer.add_image(gravel * np.uint8(255))
    widget = user.open("Fit binary texture")
    assert widget.foreground.dark.native.isVisibleTo(widget.native)
    widget.foreground.dark.value = True
    user.click(widget)
    assert_array_equal(widget.fitted.ones, bt.fit(~gravel).ones)


@pytest.mark.viewer_model
def test_displayed_threshold_is_computed_in_source_region(user, photos, hole):
    region = np.tri(192, dtype=bool)
    grey = (photos["gravel"][:192, :192] // 2 + 100) * region
    user.viewer.add_image(grey)
    layer = user.viewer.add_labels(region)
    user.viewer.add_labels(hole.copy())
    widget = user.open("Inpaint")
    widget.source.value = layer
    widget.foreground.switch.value = True
    user.wait(widget)
    displayed = widget.foreground.threshold.value
    assert (
        displayed
        == user.click(widget).metadata["threshold"]
        == threshold_otsu(grey[region & ~hole])
    )
