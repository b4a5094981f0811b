"""Make the README's animation: a scratch is painted over and inpainted. It needs a display."""

from itertools import pairwise

import napari
import numpy as np
from demo import wait_until_idle
from make_figures import IMAGE_DIRECTORY
from PIL import Image
from skimage import data

SIZE = (960, 540)
STROKE = np.linspace((95, 70), (175, 250), 6)


def main():
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    image = data.gravel()[:288, :320].copy()
    for row, column in np.linspace(STROKE[0], STROKE[-1], 400).astype(int):
        image[row - 4 : row + 5, column - 2 : column + 3] = 255
    viewer.add_image(image, name="gravel")
    hole = viewer.add_labels(np.zeros(image.shape, np.uint8), name="hole")
    hole.brush_size = 24
    _, widget = viewer.window.add_plugin_dock_widget("napari-binatex", "Inpaint")
    viewer.fit_to_view()
    frames = []
    durations = []

    def capture_frame(milliseconds):
        wait_until_idle(widget)
        frame = Image.fromarray(viewer.window.screenshot(flash=False)).convert("RGB")
        frames.append(frame.resize(SIZE, Image.Resampling.LANCZOS))
        durations.append(milliseconds)

    capture_frame(1200)
    for start, end in pairwise(STROKE):
        for point in np.linspace(start, end, 12):
            hole.paint(point, 1)
        capture_frame(200)
    durations[-1] = 900
    widget.run_button.native.click()
    wait_until_idle(widget)
    hole.visible = False
    capture_frame(2500)
    # With one palette, each frame stores only what has changed.
    palette = frames[-2].quantize(128)
    first, *later = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(
        IMAGE_DIRECTORY / "inpaint.gif",
        save_all=True,
        append_images=later,
        duration=durations,
        loop=0,
    )
    viewer.close()


if __name__ == "__main__":
    main()
