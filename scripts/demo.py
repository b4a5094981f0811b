"""Open napari with a sample, a painted hole and the Inpaint widget.

Given a file name, click Inpaint, save a screenshot there and exit.
"""

import sys
import time

import napari
from napari.qt import get_qapp


def wait_until_idle(widget):
    """Process events until the widget's jobs have ended and the result is drawn."""
    idle_count = 0
    while idle_count < 30:
        get_qapp().processEvents()
        time.sleep(0.01)
        idle_count = 0 if widget.busy else idle_count + 1


def main(screenshot=None):
    viewer = napari.Viewer()
    _, hole = viewer.open_sample("napari-binatex", "gravel_with_hole")
    _, widget = viewer.window.add_plugin_dock_widget("napari-binatex", "Inpaint")
    if screenshot is None:
        napari.run()
        return
    viewer.window.resize(1366, 768)
    widget.run_button.native.click()
    wait_until_idle(widget)
    white_fraction = viewer.layers["gravel filled"].data[hole.data > 0].mean()
    if not 0.3 < white_fraction < 0.8:
        sys.exit(f"The fill is {white_fraction:.0%} white, which is not like the gravel around it.")
    viewer.window.screenshot(screenshot, flash=False)
    print(f"{widget.status.value} The screenshot is {screenshot}.")
    viewer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
