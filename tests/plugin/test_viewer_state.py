import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from widget_inputs import SYNTHESIZE

PAINT_FILL_AND_DELETE = """
import time
import napari
import numpy as np
from napari.qt import get_qapp

def wait_until_idle():
    idle_count = 0
    while idle_count < 15:
        get_qapp().processEvents()
        time.sleep(0.01)
        idle_count = 0 if widget.busy else idle_count + 1

viewer = napari.Viewer()
dock, widget = viewer.window.add_plugin_dock_widget("napari-binatex", "Inpaint")
for closes_dock in (False, True):
    viewer.add_image(np.random.default_rng(0).random((64, 64)) > 0.5)
    wait_until_idle()
    widget.mask_button.native.click()
    wait_until_idle()
    viewer.layers[-1].paint((30, 30), 1)
    widget.run_button.native.click()
    wait_until_idle()
    print(len(viewer.layers))
    if closes_dock:
        viewer.window.remove_dock_widget(dock)
    while viewer.layers:
        viewer.layers.pop()
        wait_until_idle()
viewer.close()
"""


def test_removing_layers_after_painting_does_not_crash():
    """Use a subprocess: without the context guard, Mesa 22 crashes the process."""
    output = subprocess.check_output([sys.executable, "-c", PAINT_FILL_AND_DELETE], text=True)
    assert output.split() == ["3", "3"]


@pytest.mark.viewer_model
def test_renamed_or_rescaled_result_is_not_replaced(user):
    image, hole = user.viewer.open_sample("napari-binatex", "gravel_with_hole")
    widget = user.open("Inpaint")
    first = user.click(widget)
    first.name, original_data = "final", first.data.copy()
    second = user.click(widget, "another_button")
    assert_array_equal(first.data, original_data)
    image.scale = hole.scale = (3, 3)
    third = user.click(widget, "another_button")
    assert (tuple(second.scale), tuple(third.scale)) == ((1, 1), (3, 3))


@pytest.mark.viewer_model
def test_hidden_layers_are_restored_when_result_is_removed(user, gravel, hole):
    widget = user.open("Inpaint")
    image, mask = user.viewer.add_labels(gravel.copy()), user.viewer.add_labels(hole.copy())
    filled = user.click(widget)
    assert not image.visible
    user.close("Inpaint")
    user.viewer.layers.remove(filled)
    assert image.visible
    assert mask.visible


@pytest.mark.viewer_model
@pytest.mark.parametrize("has_stack", [False, True])
def test_result_on_utm_grid_is_brought_into_view(user, gravel, has_stack):
    if has_stack:
        user.viewer.add_image(np.zeros((3, 8, 8)))
    example = user.viewer.add_image(gravel[:48, :48])
    widget = user.open(SYNTHESIZE)
    widget.image.value = example
    widget.target.mode.value = "map"
    widget.target.origin.value = (500_000, 4_000_000, 0)
    widget.target.cell_size.value = (25, 25, 1)
    result = user.click(widget)
    camera = user.viewer.scene.camera
    assert_allclose(camera.center[1:], result.extent.world.mean(0), atol=1)
    assert 0.5 < camera.zoom * 48 * 25 / min(user.viewer.canvas.size) <= 1

    camera.zoom = zoom = 4 * camera.zoom
    user.click(widget)
    assert camera.zoom == zoom
