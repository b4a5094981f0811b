import numpy as np
import pytest
from model_files import (
    FIXTURE_DIRECTORY,
    assert_wrong_shapes_are_rejected,
    get_format_2_predictions,
    save_and_load,
)
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt
from napari_binatex.learn.base_estimator import Objects
from napari_binatex.learn.classifier.kernel_ridge import retain_examples
from napari_binatex.learn.learning_options import CLASSIFIER_METHODS

FORMAT_2_NAMES = ["multiscale", "colour", "mcmr", "mc", "mr", "glcm"]


@pytest.mark.parametrize(
    "model",
    [
        bt.TextureClassifier(),
        bt.TextureClassifier("glcm", levels=np.int64(8)),
        bt.TextureClassifier("mc", relations=[bt.MC(1, 3)]),
        bt.TextureClassifier("mr", random_state=np.random.RandomState(0)),
    ],
)
@pytest.mark.parametrize("classes", [["$a_$", "é"], [7, -2]])
def test_save_load_round_trip_preserves_predictions(tmp_path, photos, model, classes):
    model.fit([photos[name][:64, :64] / 7 for name in ("brick", "grass")], classes)
    loaded = save_and_load(model, tmp_path)
    images = [x[:length, -length:] / 7 for x in photos.values() for length in (12, 30, 90)]
    assert_array_equal(loaded.predict_proba(images), model.predict_proba(images))
    assert_array_equal(loaded.predict(images), model.predict(images), strict=True)


@pytest.mark.parametrize("name", FORMAT_2_NAMES)
def test_format_2_classifier_gives_released_predictions(tmp_path, photos, name):
    brick, grass = photos["brick"][:64, :64], photos["grass"][:64, :64]
    blends = [(w * brick + (1 - w) * grass).astype(np.uint8) for w in (0.5, 0.6, 0.7)]
    with_hot_pixel = blends[1].copy()
    with_hot_pixel[40, 40] = 255
    images = [blend[:length, :length] for blend in blends for length in (64, 30, 12)] + [
        with_hot_pixel
    ]
    if name == "colour":
        images = [np.stack([x, photos["gravel"][: len(x), : len(x)]]) for x in images]
    model = bt.load_model(FIXTURE_DIRECTORY / f"2-{name}.binatex")
    for loaded in (model, save_and_load(model, tmp_path)):
        log_odds = np.diff(np.log(loaded.predict_proba(images).clip(1e-300))).ravel()
        assert_allclose(log_odds, get_format_2_predictions(name), rtol=0.005, atol=0.005)


def test_format_2_classifier_keeps_labels_and_accepts_another_dtype(photos):
    brick, grass = photos["brick"][:64, :64], photos["grass"][:64, :64]
    classifier = bt.load_model(FIXTURE_DIRECTORY / "2-multiscale.binatex")
    assert classifier.class_labels_ == [4, 2]
    assert classifier.predict([brick / 255, grass / 255]).tolist() == ["brick", "grass"]


@pytest.mark.parametrize("name", FORMAT_2_NAMES)
def test_format_2_classifier_with_wrong_shapes_is_rejected(tmp_path, name):
    assert_wrong_shapes_are_rejected(FIXTURE_DIRECTORY / f"2-{name}.binatex", tmp_path)


def test_kernel_classifier_with_wrong_shapes_is_rejected(photos, tmp_path):
    images = [photos[name][:10, :10] for name in ("brick", "grass")]
    bt.save_model(tmp_path / "m.binatex", bt.TextureClassifier().fit(images, [1, 2]))
    assert_wrong_shapes_are_rejected(tmp_path / "m.binatex", tmp_path)


@pytest.mark.parametrize("method", CLASSIFIER_METHODS)
def test_file_stays_under_20_mb_after_large_training_images(tmp_path, method):
    # 25 MB of incompressible pixels.
    images = np.random.default_rng(0).random((4, 3, 720, 720), np.float32)
    model = bt.TextureClassifier(method, channel_axis=0).fit(list(images), np.arange(4))
    bt.save_model(tmp_path / "m.binatex", model)
    assert (tmp_path / "m.binatex").stat().st_size < 20e6
    assert model.can_partial_fit_


def test_retained_examples_of_many_classes_stay_within_the_size_limit():
    example = Objects.from_image(np.ones((1, 48, 48, 48), np.float32), None, 0, ndim=3)
    stored = retain_examples([example] * 64, np.arange(64))
    assert [item.class_index for item in stored] == list(range(64))
    assert 4e6 < sum(item.channels.nbytes for item in stored) <= 6e6
