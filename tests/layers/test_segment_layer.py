import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal
from segmenter_images import add_noise, make_blobs

import napari_binatex as bt
from benchmarks.segmentation_accuracy import annotate_discs

TRUTH = np.uint8(1 + make_blobs((64, 80), 4, 0.3))
STROKES = annotate_discs(TRUTH, 4, 2)
GREY = add_noise(100 + 40 * TRUTH, 8)
# The classes have equal luminance.
COLOUR = np.uint8(add_noise(np.array([[0, 0, 0], [180, 100, 100], [100, 124, 100]])[TRUTH], 5))


@pytest.mark.parametrize("image", [COLOUR, np.dstack([COLOUR, 0 * TRUTH + 255])])
def test_rgb_model_from_array_applies_to_layer(image):
    model = bt.TextureSegmenter(channel_axis=-1).fit(image, STROKES)
    assert_array_equal(bt.layers.segment(Image(image), model=model).data, model.predict(image))


def test_rgb_model_from_layer_applies_to_array():
    model = bt.TextureSegmenter()
    segments = bt.layers.segment(Image(COLOUR), Labels(STROKES), model=model).data
    assert (segments == TRUTH).mean() > 0.95
    assert (model.predict(COLOUR) == segments).mean() > 0.99


def test_grey_model_converts_rgb_layer():
    model = bt.TextureSegmenter().fit(np.uint8(GREY), STROKES)
    segments = bt.layers.segment(Image(np.uint8(np.dstack([GREY] * 3))), model=model)
    assert (segments.data == TRUTH).mean() > 0.95
    assert "grey" in segments.metadata["note"]


def test_2d_strokes_annotate_displayed_plane_of_volume(viewer):
    truth = 1 + make_blobs((12, 48, 48), 3, 0.3)
    image = viewer.add_image(add_noise(truth, 0.2))
    viewer.dims.set_current_step(0, 4)
    model = bt.TextureSegmenter()
    segments = bt.layers.segment(
        image, Labels(annotate_discs(truth[4], 5, 2)), planes="volume", model=model
    )
    assert (segments.data == truth).mean() > 0.93
    assert bt.layers.segment(image, model=model).data.shape == truth.shape
    with pytest.raises(ValueError, match="learnt from volumes"):
        bt.layers.segment(Image(GREY), model=model)


def test_class_areas_of_time_series(viewer):
    widths = np.array([30, 16, 0])
    truth = 1 + (np.arange(60) < widths[:, None, None]).repeat(40, 1)
    transform = {"scale": (15, 0.5, 0.5), "units": ("min", "um", "um")}
    image = viewer.add_image(add_noise(truth, 0.05), **transform)
    strokes = Labels(np.uint8(truth * (np.arange(3) == 0)[:, None, None]), **transform)
    table = bt.layers.class_areas(bt.layers.segment(image, strokes, planes="all"))
    wound = table[table["label"] == 2]
    assert_allclose(wound["area"], widths * 40 / 4, atol=3)
    assert wound["time (min)"].tolist() == [0, 15, 30]
    assert set(table["unit"]) == {"µm²"}

    viewer.dims.set_current_step(0, 2)
    one_plane = bt.layers.class_areas(bt.layers.segment(image, strokes))
    assert one_plane.equals(table[4:].reset_index(drop=True))


def test_split_objects_are_aligned_with_their_class():
    segments = Labels(TRUTH, scale=(2, 3), translate=(5, 6))
    objects = bt.layers.split_objects(segments, 2, min_size=1)
    assert_array_equal(objects.data > 0, TRUTH == 2)
    assert_allclose(objects.extent.world, segments.extent.world)
    with pytest.raises(ValueError, match="no objects of class 7"):
        bt.layers.split_objects(segments, 7)


def test_pixel_size_of_layers_reaches_model():
    model = bt.TextureSegmenter()
    transform = {"scale": (0.5, 0.5), "units": "um"}
    others = [
        (Image(GREY, scale=(500, 500), units="nm"), Labels(STROKES, scale=(500, 500), units="nm")),
        (Image(GREY, name="unpainted"), Labels(0 * STROKES)),
    ]
    segments = bt.layers.segment(
        Image(GREY, **transform), Labels(STROKES, **transform), model=model, others=others
    )
    assert (model.pixel_size_, model.unit_) == ((0.5, 0.5), "micrometer")
    assert len(segments.metadata["training_images"]) == model.n_images_ == 2
    assert not segments.metadata["unfamiliar"]
    with pytest.raises(ValueError, match="pixel size"):
        bt.layers.segment(Image(GREY, scale=(1, 1), units="mm"), model=model)
    assert (bt.layers.segment(Image(GREY), model=model).data == TRUTH).mean() > 0.95


def test_base_model_is_corrected_and_not_modified():
    base_model = bt.TextureSegmenter().fit(GREY, STROKES)
    model = bt.TextureSegmenter()
    strokes = Labels(np.uint8(STROKES[::-1] == 1))
    segments = bt.layers.segment(Image(GREY[::-1]), strokes, model=model, base_model=base_model)
    assert (segments.data == TRUTH[::-1]).mean() > 0.95
    assert (base_model.n_images_, model.n_images_) == (1, 2)
    with pytest.raises(ValueError, match=r"takes 1 channel.*has 3"):
        bt.layers.segment(Image(COLOUR), strokes, base_model=base_model)
