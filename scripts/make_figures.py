"""Make the manual's screenshots and its figure of fills. It needs a display, or xvfb-run."""

from functools import partial
from pathlib import Path

import napari
import numpy as np
from demo import wait_until_idle
from matplotlib.figure import Figure
from PIL import Image
from skimage import data

import napari_binatex as bt
from napari_binatex.plugin.sample_data import make_binary_texture

IMAGE_DIRECTORY = Path(__file__).resolve().parents[1] / "docs" / "images"


def compress_png(path):
    Image.open(path).convert("RGB").quantize(255, Image.Quantize.FASTOCTREE).save(
        path, optimize=True
    )


def save_fill_figure():
    hole = np.zeros((256, 256), bool)
    hole[96:160, 96:160] = True
    figure = Figure((10, 6.3), layout="constrained")
    for row, photo in zip(
        figure.subplots(3, 5), (data.gravel(), data.brick(), data.grass()), strict=True
    ):
        image = make_binary_texture(photo)[:256, :256]
        panels = {"hole": np.where(hole, 0.5, image)}
        panels |= {
            method: bt.inpaint(image, hole, method=method, rng=0)
            for method in ("autologistic", "vhdd", "patterns")
        }
        for axes, (title, panel) in zip(row, (panels | {"original": image}).items(), strict=True):
            axes.imshow(panel[48:208, 48:208], cmap="gray", vmin=0, vmax=1)
            axes.set_title(title if row[0] is figure.axes[0] else "")
            axes.axis("off")
    figure.savefig(IMAGE_DIRECTORY / "fills.png", dpi=90)
    compress_png(IMAGE_DIRECTORY / "fills.png")


def save_screenshot(viewer, name, title, sample, prepare=None):
    viewer.layers.clear()
    viewer.open_sample("napari-binatex", sample)
    dock, widget = viewer.window.add_plugin_dock_widget("napari-binatex", title)
    if prepare:
        prepare(widget, viewer.layers)
    wait_until_idle(widget)
    widget.run_button.native.click()
    wait_until_idle(widget)
    if name == "inpaint":  # Outline the hole, since the fill is otherwise invisible.
        hole = viewer.layers["scratch"]
        hole.contour = 1
        hole.opacity = 1
        hole.colormap = {None: "transparent", 1: "deepskyblue"}
        viewer.layers.move(1, 3)
    if viewer.dims.ndisplay == 2:
        viewer.fit_to_view()
    wait_until_idle(widget)
    viewer.window.screenshot(str(IMAGE_DIRECTORY / f"{name}.png"), flash=False)
    compress_png(IMAGE_DIRECTORY / f"{name}.png")
    viewer.window.remove_dock_widget(dock)
    viewer.dims.ndisplay = 2
    viewer.scene.camera.angles = (0, 0, 0)


def request_volume(widget, layers):
    """Keep one slice of the sample, and set the depth of the result."""
    plane = layers["grains"].data[10]
    layers.clear()
    widget.viewer.add_image(plane, name="slice", contrast_limits=(0, 2), scale=(0.5, 0.5))
    widget.depth.value = 96


def separate_layers(_widget, layers):
    layers[0].translate = (0, 136)


def name_classes(names, widget, _layers):
    widget.training.classes.set_classes(dict(enumerate(names, 1)), {})


def main():
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    save_fill_figure()
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    save_screenshot(viewer, "inpaint", "Inpaint", "scratched_picture")
    save_screenshot(viewer, "fit", "Fit binary texture", "model_textures")
    save_screenshot(viewer, "synthesize", "Synthesize", "volume_with_hole", request_volume)
    save_screenshot(viewer, "compare", "Compare textures", "model_textures", separate_layers)
    name_tiles = partial(name_classes, ["brick", "grass", "gravel"])
    save_screenshot(viewer, "classify", "Classify texture", "turned_mosaic", name_tiles)
    name_tissues = partial(name_classes, ["background", "glands", "nuclei"])
    save_screenshot(viewer, "segment", "Segment by texture", "stained_tissue", name_tissues)
    viewer.theme = "light"
    save_screenshot(viewer, "measure", "Measure texture", "turned_mosaic")
    viewer.theme = "dark"
    viewer.close()


if __name__ == "__main__":
    main()
