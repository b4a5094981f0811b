import dask.array as da
import numpy as np
import pytest
from model_files import save_and_load
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from synthetic_images import make_texture

import napari_binatex as bt
from benchmarks import dataset_splits
from benchmarks.dataset_splits import compute_calibration_error, split_cells
from benchmarks.harness import make_disc_labels
from napari_binatex.learn.base_estimator import Objects
from napari_binatex.learn.classifier.texture_classifier import compute_confusion_matrix
from napari_binatex.learn.learning_options import CLASSIFIER_METHODS


def test_paper_protocol_gives_recorded_accuracies(shared):
    train, classes, test, truth = dataset_splits.split_paper_protocol(
        sorted((shared / "usc").glob("1.*"))
    )
    expected = {"multiscale": 100, "mcmr": 88.3, "mc": 90.0, "mr": 80.0, "glcm": 28.3}
    scores = {
        m: round(100 * bt.TextureClassifier(m).fit(train, classes).score(test, truth), 1)
        for m in expected
    }
    assert scores == expected


def test_scanned_textures_are_classified(shared):
    train, classes, test, truth = dataset_splits.split_rotated_scans(shared / "usc_rotated")
    assert bt.TextureClassifier().fit(train, classes).score(test, truth) >= 0.995


@pytest.mark.parametrize(
    "change_illumination",
    [
        lambda x: x,
        lambda x: x / 255,
        lambda x: 40 + 90 * (x / 255) ** 1.3,
        lambda x: (x * np.linspace(0.5, 0.8, x.shape[1])).astype(np.uint8),
    ],
)
def test_prediction_is_invariant_to_angle_size_and_illumination(
    photos, classifier, change_illumination
):
    for angle, length in ((20, 64), (135, 100), (250, 180)):
        images = [
            change_illumination(
                dataset_splits.crop_centre(
                    dataset_splits.rotate_image(x[200:, 200:], angle), length
                )
            )
            for x in photos.values()
        ]
        assert classifier.predict(images).tolist() == list(photos)
        assert_allclose(classifier.predict_proba(images).sum(1), 1)


@pytest.mark.parametrize("method", ["multiscale", "mcmr"])
def test_object_prediction_uses_only_object_pixels(photos, method):
    labels = make_disc_labels(10, 40)
    image = np.where(
        np.indices(labels.shape)[0] < 200, photos["brick"][:400, :400], photos["grass"][:400, :400]
    )
    object_classes = dict.fromkeys(range(1, 11), "=brick") | dict.fromkeys(range(91, 101), "grass")
    model = bt.TextureClassifier(method).fit_objects(image, labels, object_classes)
    actual = model.predict_objects(image, labels)
    assert np.mean([actual[k] == ("=brick" if k <= 50 else "grass") for k in range(1, 101)]) > 0.9
    isolated_row = model.object_table(np.where(labels == 37, image, 255), labels).iloc[36]
    assert isolated_row.tolist() == model.object_table(image, labels).iloc[36].tolist()


@pytest.mark.parametrize("method", CLASSIFIER_METHODS)
def test_constant_examples_tiny_objects_and_missing_pixels(photos, method):
    flat, textured = np.full((30, 50), 9.0), photos["grass"][:40, :40] * 1.0
    model = bt.TextureClassifier(method).fit([flat, textured], [False, True])
    assert model.predict([textured, flat]).tolist() == [True, False]
    labels = np.zeros((40, 40), int)
    labels[0, 0], labels[5], labels[20:, 20:] = 1, 2, 3
    table = model.object_table(np.where(labels == 3, np.nan, textured), labels)
    assert table["confidence"].notna().tolist() == [True, True, False]
    assert table["class"][2] is None
    assert model.predict_objects(textured, 0 * labels) == {}


def test_classifier_works_in_pipeline_and_cross_validation(photos):
    images = [photo[y : y + 70 + y // 9, :80] for photo in photos.values() for y in (0, 150, 300)]
    pipeline = make_pipeline(
        FunctionTransformer(lambda xs: [x.T for x in xs]), bt.TextureClassifier()
    )
    assert cross_val_score(pipeline, images, np.repeat(list(photos), 3), cv=3).mean() == 1


def test_channels_and_planes_are_supported(photos):
    grass, brick = (
        photos["grass"][:128, :64].reshape(2, 64, 64),
        photos["brick"][:128, :64].reshape(2, 64, 64),
    )
    first, second = np.stack([grass, brick], -1), np.stack([grass, grass[::-1]], -1)
    model = bt.TextureClassifier(channel_axis=-1).fit([first, second], ["a", "b"])
    assert model.predict([second[0], first]).tolist() == ["b", "a"]
    assert model.predict_objects(np.stack([first[0], second[1]]), np.ones((64, 64), int)) == {
        (0, 1): "a",
        (1, 1): "b",
    }
    with pytest.raises(ValueError, match="2 channel"):
        model.predict([np.zeros((9, 9, 3))])


def test_cross_validation_does_not_leak_test_examples(photos):
    # Each example has a duplicate in the other class, so only a leak could predict it correctly.
    images = [photos[name][:64, :64] for name in ("brick", "grass", "grass", "brick")]
    assert_array_equal(
        compute_confusion_matrix(bt.TextureClassifier(), images, list("aabb")), [[0, 2], [2, 0]]
    )
    with pytest.raises(ValueError, match="two examples"):
        compute_confusion_matrix(bt.TextureClassifier(), images, list("aaab"))


def test_invalid_input_raises_descriptive_error(photos):
    image = photos["grass"][:32, :32]
    with pytest.raises(NotFittedError):
        bt.TextureClassifier().predict([image])
    with pytest.raises(ValueError, match="two classes"):
        bt.TextureClassifier().fit([image, image], ["a", "a"])
    with pytest.raises(ValueError, match="list of images"):
        bt.TextureClassifier().fit(image, [1] * 32)
    with pytest.raises(ValueError, match="no object 9"):
        bt.TextureClassifier().fit_objects(image, np.eye(32, dtype=int), {1: "a", 9: "b"})


def test_large_images_are_classified_in_memory_and_lazily(classifier, photos):
    large = np.tile(photos["grass"], (3, 3))
    assert classifier.predict([large, da.from_array(large, 700)]).tolist() == ["grass"] * 2
    assert classifier.object_table(large * np.nan)["class"].tolist() == [None]


@pytest.mark.parametrize("spike", [0, 6000, 65535])
def test_hot_and_dead_pixels_do_not_change_probabilities(photos, spike):
    def make_image_pair(photo, length):
        image = photo[-length:, -length:].astype(np.uint16) + 4000
        corrupted = image.copy()
        corrupted[9, 9], corrupted[20, 5] = spike, 65535
        return image, corrupted

    clean, corrupted = zip(
        *(make_image_pair(photo.T, 200) for photo in photos.values()), strict=True
    )
    tests, corrupted_tests = zip(
        *(make_image_pair(photo[:200], 48) for photo in photos.values()), strict=True
    )
    expected = bt.TextureClassifier().fit(clean, list(photos)).predict_proba(tests)
    actual = bt.TextureClassifier().fit(corrupted, list(photos)).predict_proba(corrupted_tests)
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("scale", [1 / 255, np.uint16(257)])
def test_loaded_classifier_is_invariant_to_intensity_scale(classifier, photos, scale, tmp_path):
    bt.save_model(tmp_path / "m", classifier)
    classifier = bt.load_model(tmp_path / "m")
    images = [photo[300:, 300:] * scale for photo in photos.values()]
    assert classifier.predict(images).tolist() == list(photos)


def make_examples(sigmas, zoom=1, seed=0):
    shape = (64 * zoom, 64 * zoom)
    return [make_texture(shape, sigma * zoom, seed=seed + k) for k, sigma in enumerate(sigmas)]


@pytest.mark.parametrize("method", ["multiscale", "mcmr"])
def test_partial_fit_after_loading_adds_a_class(tmp_path, method):
    model = bt.TextureClassifier(method).fit(make_examples([0.7, 4]), ["fine", "wide"])
    model.class_colours_ = {"fine": "#102030"}
    loaded = save_and_load(model, tmp_path).partial_fit(make_examples([1.7], seed=5), ["medium"])
    predicted = loaded.predict(make_examples([0.7, 1.7, 4], seed=10))
    assert predicted.tolist() == ["fine", "medium", "wide"]
    assert loaded.class_colours_ == {"fine": "#102030"}
    with pytest.raises(ValueError, match="either numbers or text"):
        loaded.partial_fit(make_examples([1]), [3])


def test_other_pixel_size_is_resampled():
    model = bt.TextureClassifier(spacing=(1, 1), unit="um").fit(make_examples([1.5, 3]), [0, 1])
    images = make_examples([1.5, 3], zoom=2, seed=10)
    assert model.predict(images).tolist() == [1, 1]
    assert model.set_params(spacing=(500, 500), unit="nm").predict(images).tolist() == [0, 1]


def test_held_out_score_reveals_contradictory_group():
    images = make_examples([0.7, 4] * 4)
    groups = list("aabbccdd")
    scores = bt.TextureClassifier("mcmr").score_held_out(images, [0, 1] * 3 + [1, 0], groups)
    assert list(scores) == list("abcd")
    assert scores["d"] == 0 < max(scores.values())


def test_paper_method_is_calibrated_on_unseen_cells(shared):
    images, classes, test_images, expected = split_cells(shared / "hep2", 5)
    model = bt.TextureClassifier("mcmr").fit(images, classes)
    probabilities = model.predict_proba(test_images[::2])
    is_correct = model.classes_[probabilities.argmax(1)] == expected[::2]
    assert compute_calibration_error(probabilities.max(1), is_correct) < 0.08


def test_list_of_images_is_predicted_like_single_images(classifier, photos):
    brick, grass = photos["brick"], photos["grass"]
    images = [brick[:90, :90], grass[:14, :14], np.stack([brick[:30, :30]] * 2), grass[:80] / 255]
    expected = [classifier.predict_proba([image])[0] for image in images]
    assert_allclose(classifier.predict_proba(images), expected, atol=1e-4)
    table = classifier.compute_prediction_table(Objects.from_image(images[1]), probabilities=True)
    assert_allclose(table[[f"probability_{name}" for name in photos]], expected[1:2])


@pytest.mark.parametrize("method", ["multiscale", "mcmr"])
def test_incremental_validation_continues_the_fitted_model(method):
    model = bt.TextureClassifier(method).fit(make_examples([0.7, 4]), ["fine", "wide"])
    images = make_examples([1.7, 1.7, 4], seed=5)
    classes = ["medium", "medium", "wide"]
    # Only the fitted model knows "wide", and only the other groups can teach it "medium".
    scores = model.score_held_out(images, classes, "abb", incremental=True)
    assert scores == {"a": 1, "b": 1}
    assert model.score_held_out(images, classes, "aaa", incremental=True) == {"a": 1 / 3}
    confusion = compute_confusion_matrix(model, images, classes, incremental=True)
    assert_array_equal(confusion, np.diag([0, 2, 1]))
    assert model.classes_.tolist() == ["fine", "wide"]


def test_paper_method_is_calibrated_with_one_example_per_class(shared):
    images, classes, test_images, expected = dataset_splits.split_rotated_scans(
        shared / "usc_rotated"
    )
    probabilities = bt.TextureClassifier("mcmr").fit(images, classes).predict_proba(test_images)
    is_correct = probabilities.argmax(1) == expected
    assert compute_calibration_error(probabilities.max(1), is_correct) < 0.08
