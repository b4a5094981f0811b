import numpy as np
import pytest
from model_files import FIXTURE_DIRECTORY, assert_wrong_shapes_are_rejected, save_and_load
from numpy.testing import assert_allclose, assert_array_equal
from segmenter_images import (
    add_noise,
    make_blobs,
    make_format_2_input,
    make_membranes_beside_textures,
)

import napari_binatex as bt


@pytest.fixture(scope="module")
def full_model():
    """A colour image, and a segmenter of it with a pixel model, corrections and a texture model."""
    grey, strokes = make_format_2_input("plain", 0)
    particles = make_blobs(grey.shape, 2, 0.03)
    image = np.where(particles, 600.0, grey)[..., None] * np.array([1, 0.9, 0.7]) / 3
    strokes = np.where(particles, 9, strokes)
    strokes[5:9, 5:9] = 9
    model = bt.TextureSegmenter(channel_axis=-1).fit(image, strokes)
    assert model.model_.pixel_model.corrections
    assert model.model_.texture_model
    return image, model


def test_save_load_round_trip_preserves_predictions(tmp_path, full_model):
    image, model = full_model
    assert_array_equal(
        save_and_load(model, tmp_path).predict_proba(image), model.predict_proba(image)
    )


def test_save_load_round_trip_preserves_parent_class(tmp_path):
    image, strokes, _ = make_membranes_beside_textures()
    model = bt.TextureSegmenter().fit(image, strokes)
    assert model.model_.assignment.parent_class == 0
    assert_array_equal(
        save_and_load(model, tmp_path).predict_proba(image), model.predict_proba(image)
    )


def test_save_load_round_trip_preserves_volume_spacing(tmp_path):
    truth = 1 + make_blobs((8, 32, 32), 3, 0.4)
    image = add_noise(truth, 0.3)
    model = bt.TextureSegmenter(ndim=3, spacing=np.array([3, 1, 1])).fit(image, truth)
    assert_array_equal(
        save_and_load(model, tmp_path).predict_proba(image), model.predict_proba(image)
    )


@pytest.mark.parametrize("name", ["plain", "shades", "channels", "turned"])
def test_format_2_segmenter_gives_released_predictions_before_and_after_saving(tmp_path, name):
    image, _ = make_format_2_input(name, 200)
    model = bt.load_model(FIXTURE_DIRECTORY / f"2-segmenter-{name}.binatex")
    with np.load(FIXTURE_DIRECTORY / "2-segmenter-answers.npz") as expected:
        for loaded in (model, save_and_load(model, tmp_path)):
            labels, confidence = loaded.predict_with_confidence(image)
            assert (labels == expected[name]).mean() > 0.999
            assert_allclose(confidence[::8, ::8], expected[f"{name} confidence"], atol=1e-3)


def test_format_2_segmenter_handles_other_scales_and_empty_fields():
    image, _ = make_format_2_input("shades", 200)
    model = bt.load_model(FIXTURE_DIRECTORY / "2-segmenter-shades.binatex")
    for rescaled in (image / 255, image * 1.0, image * np.uint16(16), image * np.uint16(257)):
        assert (model.predict(rescaled) == model.predict(image)).mean() > 0.99
    assert (model.predict(add_noise(np.full((64, 64), 30), 3)) == 1).all()
    with pytest.raises(ValueError, match=r"range .* range"):
        model.predict(image * 1e6)


def test_format_2_segmenter_separates_stripes_by_brightness(photos):
    brick, grass = photos["brick"][:64, :64], photos["grass"][:64, :64]
    is_bright = np.indices((64, 64))[1] // 4 % 2 == 1
    stripes = np.where(is_bright, grass // 4 + 150, brick // 4)
    segments = bt.load_model(FIXTURE_DIRECTORY / "2-segmenter.binatex").predict(stripes)
    assert_array_equal(segments[:, 1::4], 1 + is_bright[:, 1::4])


def test_segmenter_with_wrong_shapes_is_rejected(tmp_path, full_model):
    bt.save_model(tmp_path / "new.binatex", full_model[1])
    for path in (FIXTURE_DIRECTORY / "2-segmenter.binatex", tmp_path / "new.binatex"):
        assert_wrong_shapes_are_rejected(path, tmp_path)
