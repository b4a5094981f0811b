"""Inputs and assertions for the tests of several widgets."""

import numpy as np
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import napari_binatex as bt

FIT, SYNTHESIZE, INPAINT, COMPARE = BINARY_WIDGETS = (
    "Fit binary texture",
    "Synthesize",
    "Inpaint",
    "Compare textures",
)
MEASURE, CLASSIFY, SEGMENT = GREY_WIDGETS = (
    "Measure texture",
    "Classify texture",
    "Segment by texture",
)
MICROSTRUCTURE = "Measure microstructure"
MASK_CONTROLS = {
    FIT: "regions",
    SYNTHESIZE: "known",
    INPAINT: "hole",
    COMPARE: "regions",
    MEASURE: "objects",
    CLASSIFY: "painted",
    SEGMENT: "strokes",
}
MARKUP_NAMES = ["<b>x</b>", "$a_$", "=1+1"]
SECOND_IMAGE = np.random.default_rng(0).random((64, 64)) < 0.5


def open_widget_with_layers(user, title, image, mask=None, *, binary=False, **transform):
    """Add the layers to an empty viewer, and select them in the widget."""
    user.viewer.layers.clear()
    layer = user.viewer.add_layer(Image(image, rgb=False, **transform))
    widget = user.open(title)
    if title == COMPARE:
        other = user.viewer.add_image(np.resize(SECOND_IMAGE, image.shape), rgb=False, **transform)
        widget.images.value = [layer, other]
    if mask is not None:
        mask_transform = transform if mask.ndim == image.ndim else {}
        getattr(widget, MASK_CONTROLS[title]).value = user.viewer.add_layer(
            Labels(mask, **mask_transform)
        )
    if title == SYNTHESIZE:
        widget.seed.value = 0
    if title in (SYNTHESIZE, INPAINT):
        widget.foreground.switch.value = binary
    user.wait(widget)
    return widget


def add_hot_pixel(image):
    dim = image.astype(np.uint16) + 100
    dim[150, 150] = 65535
    return dim


GREY_VARIANTS = {
    "dim, with a hot pixel": add_hot_pixel,
    "floats": lambda image: image / 255,
    "negative": lambda image: image.astype(np.int16) - 300,
    "with NaN": lambda image: np.where(np.eye(192), np.nan, image),
}


def get_default_inputs(title, scene):
    """Return a uint8 image that suits a widget, and the mask that it needs, if any."""
    image, quarters, strokes = scene
    if title in GREY_WIDGETS:
        return image, quarters if title == MEASURE else strokes
    binary = np.uint8(image[:96, 96:] > 120)
    return binary, strokes[:96, :96] if title == INPAINT else None


def check_result(title, widget, result, image, mask):
    """Check a widget's result for `get_default_inputs`, or for a stack that repeats that image."""
    planes = np.asarray(result.data[0] if result.multiscale else result.data)
    planes = (planes[..., 0] if getattr(result, "rgb", False) else planes).reshape(-1)
    if title == FIT:
        assert_allclose(widget.fitted.prop, bt.prop(image))
    elif title == COMPARE:
        assert_allclose(widget.comparison.summary["share"].iat[0], np.nanmean(image))
    elif title == MICROSTRUCTURE:
        assert_allclose(widget.result.phases["share"].iat[1], np.nanmean(image))
    elif title == MEASURE:
        last_rows = widget.table.table.tail(4)
        assert_allclose(last_rows["mr_4_entropy"], bt.measure(image, mask)["mr_4_entropy"])
    elif title == SYNTHESIZE:
        assert result.metadata["source"] == widget.image.value.name
        assert abs(planes.mean() - np.nanmean(image)) < 0.1
    else:
        for plane in planes.reshape(-1, *image.shape):
            _check_plane(title, plane, image, mask)


def _check_plane(title, plane, image, mask):
    if title == INPAINT:
        assert_array_equal(plane[mask == 0], image[mask == 0])
        assert abs(plane[mask != 0].mean() - np.nanmean(image)) < 0.2
        assert (plane != image)[mask != 0].mean() > 0.1
    elif title == SEGMENT:
        assert (plane == np.arange(192) // 96 + 1).mean() > 0.9
    else:
        assert_array_equal(plane[mask != 0], mask[mask != 0])


def make_grains(shape, sigma, seed):
    """Return periodic Gaussian noise with mean 120 and standard deviation 20."""
    smooth = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=shape), sigma, mode="wrap"
    )
    return (smooth - smooth.mean()) / smooth.std() * 20 + 120


def make_nuclei(spacing, seed):
    """Return twelve spheres of one 2-D texture, which is uncorrelated along z in the even ones."""
    depth = round(20 / spacing[0])
    distances = np.linalg.norm(
        np.moveaxis(np.indices((depth, 20, 20)), 0, -1) * spacing - 9.5, axis=-1
    )
    labels = np.kron(np.arange(1, 13).reshape(1, 3, 4), distances < 10)
    correlated = make_grains(labels.shape, (2 / spacing[0], 1, 1), seed)
    return np.where(labels % 2, correlated, make_grains(labels.shape, (0, 1, 1), seed + 9)), labels
