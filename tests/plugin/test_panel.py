import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from magicgui.widgets import Container, Label
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication
from widget_inputs import (
    CLASSIFY,
    COMPARE,
    MARKUP_NAMES,
    SECOND_IMAGE,
    check_result,
    get_default_inputs,
)

from benchmarks.widgets import TITLES
from napari_binatex.plugin.controls.basic_controls import CollapsibleOptions


def iter_controls(container):
    for child in container:
        yield from iter_controls(child) if isinstance(child, Container) else [child]


def test_early_click_does_not_import_sklearn_on_gui_thread():
    code = """
import sys, threading
from napari.components import ViewerModel
from napari.qt import get_qapp
from benchmarks.widgets import add_inputs, wait_while
from napari_binatex.plugin.widgets.segment_widget import SegmentWidget

importing = threading.Event()
release = threading.Event()

class SlowImport:
    def find_spec(self, name, *_):
        if name == "sklearn":
            importing.set()
            print(release.wait(20))

sys.meta_path.insert(0, SlowImport())
application = get_qapp()
viewer = ViewerModel()
add_inputs(viewer, "Segment by texture", 64)
widget = SegmentWidget(viewer)
importing.wait(20)
widget.run_button.native.click()
release.set()
wait_while(application, lambda: widget.busy)
print(widget.model.classes_.tolist())
"""
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root)
    assert output.splitlines() == ["True", "[1, 2]"]


@pytest.mark.parametrize("title", TITLES)
def test_widget_opened_without_layers_explains_first_step_then_runs(user, scene, title):
    widget = user.open(title)
    assert all(
        control.tooltip
        for control in [
            *iter_controls(widget),
            *iter_controls(widget.body),
            *iter_controls(widget.native.findChild(CollapsibleOptions).controls),
        ]
        if not isinstance(control, Label)
    )
    assert widget.native.minimumSizeHint().height() < 300
    assert widget.native.sizeHint().height() <= 640
    assert widget.sample_button.native.isVisibleTo(widget.native)
    assert not widget.export_menu.isEnabled()
    if title != "Synthesize":
        assert not widget.run_button.enabled
        assert widget.run_button.tooltip.startswith("Open an image first.")
    image, mask = get_default_inputs(title, scene)
    user.viewer.add_image(image)
    if title == COMPARE:
        user.viewer.add_image(np.resize(SECOND_IMAGE, image.shape))
    if title == CLASSIFY:
        user.viewer.add_labels(scene[1])
    if mask is not None:
        user.viewer.add_labels(mask)
    for layer, name in zip(user.viewer.layers, MARKUP_NAMES, strict=False):
        layer.name = name
    user.viewer.theme = "light"
    check_result(title, widget, user.click(widget), image, mask)
    assert widget.native.minimumSizeHint().height() < 350  # Results do not enlarge the window.
    assert not widget.sample_button.native.isVisibleTo(widget.native)
    assert widget.status.native.textFormat() == Qt.TextFormat.PlainText


@pytest.mark.viewer_model
@pytest.mark.parametrize("title", ["Fit binary texture", "Synthesize", "Compare textures"])
def test_status_reports_processed_planes(user, gravel, title):
    for image in (gravel[:64, :64], gravel[-64:, :64]):
        user.viewer.add_image(np.stack([image] * 3))
    widget = user.open(title)
    widget.planes.value = "this"
    for ndisplay, expected_text in ((2, "plane 1 only"), (3, "all 3 planes")):
        user.viewer.dims.ndisplay = ndisplay
        user.click(widget)
        assert expected_text in widget.status.value


@pytest.mark.viewer_model
@pytest.mark.parametrize("title", TITLES)
def test_sample_selects_inputs_and_enables_run_button(user, title):
    widget = user.open(title)
    user.click(widget, "sample_button")
    assert user.viewer.layers
    assert widget.run_button.enabled
    assert widget.run_button.tooltip == widget.run_button.description
    user.viewer.layers.clear()
    assert user.get_disabled_reason(widget) == "Open an image first."


@pytest.mark.viewer_model
@pytest.mark.parametrize("title", [COMPARE, "Measure texture"])
def test_export_menu_follows_and_clicks_its_buttons(user, gravel, title):
    user.viewer.add_image(gravel)
    widget = user.open(title)
    entries = {action.text(): action for action in widget.export_menu.menu().actions()}
    assert not entries["Copy Python"].isEnabled()
    assert entries["Copy Python"].toolTip().startswith("There is no result yet.")
    user.click(widget)
    assert widget.export_menu.isEnabled()
    entries["Copy Python"].trigger()
    user.wait(widget)
    assert widget.status.value.startswith("Copied the Python.")
    exec(QApplication.clipboard().text(), {"viewer": user.viewer})
