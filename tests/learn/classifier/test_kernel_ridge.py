"""The "multiscale" classifier: accuracy, calibration, novelty detection and volumes."""

import numpy as np
import pytest
from model_files import save_and_load
from numpy.random import default_rng
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge
from widget_inputs import make_grains, make_nuclei

import napari_binatex as bt
from benchmarks import dataset_splits
from napari_binatex.learn.classifier import kernel_ridge


def test_hep2_cells_are_classified_with_calibrated_confidence(shared):
    train, classes, test, truth = dataset_splits.split_cells(shared / "hep2", 5)
    table = bt.TextureClassifier().fit(train, classes).object_table(np.array(test))
    is_correct = table["class"] == truth
    assert is_correct.mean() >= 0.7
    assert dataset_splits.compute_calibration_error(table["confidence"], is_correct) <= 0.1
    assert table["unfamiliar"].mean() <= 0.05


def test_untrained_textures_are_novel(shared):
    paths = sorted((shared / "brodatz").glob("*"))
    train, classes, test, truth = dataset_splits.split_paper_protocol(paths, (3,))
    is_novel = bt.TextureClassifier().fit(train[::2], classes[::2]).unfamiliar(test)
    assert is_novel[truth % 2 == 0].mean() <= 0.05
    assert is_novel[truth % 2 == 1].mean() >= 0.8


@pytest.mark.parametrize("length", [32, 64, 200])
def test_blank_and_noise_images_are_novel_at_any_size(classifier, photos, length):
    trained_textures = [photo[-length:, -length:].T for photo in photos.values()]
    noises = [
        default_rng(0).integers(0, 256, (length, length)),
        default_rng(0).poisson(9, (length, length)),
    ]
    other_images = [x.astype(np.uint8) for x in (*noises, np.full((length, length), 90))]
    assert (
        classifier.unfamiliar(trained_textures + other_images).tolist() == [False] * 3 + [True] * 3
    )
    assert classifier.predict_proba(other_images[-1:]).max() < 0.4


@pytest.mark.parametrize("method", ["multiscale", "mcmr"])
def test_object_table_flags_only_untrained_textures(photos, method):
    image = photos["grass"][:80, :400].copy()
    image[:, 200:] = default_rng(0).normal(120, 9, (80, 200))
    image[:, 360:] = 7
    labels = np.kron(np.arange(1, 21).reshape(2, 10), np.ones((40, 40), int))
    object_classes = dict.fromkeys([1, 2, 3, 11], "grass") | dict.fromkeys([6, 7, 8, 16], "empty")
    table = (
        bt.TextureClassifier(method)
        .fit_objects(image, labels, object_classes)
        .object_table(image, labels)
    )
    is_novel = table["unfamiliar"].to_numpy().reshape(2, 10)
    assert is_novel[:, 9].all()
    assert not is_novel[:, 5:9].any()


def test_multimodal_class_is_separated_from_intermediate_class():
    def make_images(sigmas, seed):
        return [make_grains((18, 18), sigma, [seed, k]) for k, sigma in enumerate(sigmas)]

    sigmas = np.tile([0.4, 0.9, 0.9, 2.2], 10)
    model = bt.TextureClassifier().fit(make_images(sigmas, 0), sigmas == 0.9)
    assert model.score(make_images(sigmas, 1), sigmas == 0.9) >= 0.95


def test_fit_weights_matches_scikit_learn_with_all_points_as_landmarks():
    points = default_rng(0).normal(size=(60, 5)).astype(np.float32)
    classes = np.arange(60) % 3
    weights = kernel_ridge.fit_weights(points, classes, points, 2.0)
    reference = KernelRidge(kernel_ridge._RIDGE, kernel="rbf", gamma=0.5).fit(
        points, np.eye(3)[classes]
    )
    kernel_values = kernel_ridge.evaluate_kernel(
        kernel_ridge.compute_squared_distances(points + 0.1, points), 2.0
    )
    assert_allclose(kernel_values @ weights, reference.predict(points + 0.1), atol=0.02)


@pytest.mark.parametrize(
    ("method", "spacing"),
    [("multiscale", (1, 1, 1)), ("multiscale", (2, 1, 1)), ("mr", (1, 1, 1))],
)
def test_volumes_are_classified_by_structure_along_z(method, spacing, tmp_path):
    model = bt.TextureClassifier(method, levels=16, ndim=3, spacing=spacing)
    model.fit_objects(*make_nuclei(spacing, 0), {1: "odd", 2: "even", 3: "odd", 4: "even"})
    table = model.object_table(*make_nuclei(spacing, 1))
    assert list(table) == ["label", "class", "confidence", "unfamiliar"]
    assert table["class"].tolist() == ["odd", "even"] * 6
    assert save_and_load(model, tmp_path).object_table(*make_nuclei(spacing, 1)).equals(table)
    with pytest.raises(ValueError, match="trained with ndim=3"):
        model.set_params(ndim=2, spacing=None).predict([np.eye(9)])


def test_orientation_along_z_separates_classes():
    along, across = (4, 1, 1), (1, 1, 4)
    model = bt.TextureClassifier(ndim=3)
    model.fit([make_grains((22,) * 3, sigma, 0) for sigma in (along, across)], ["along", "across"])
    test_images = [make_grains((22,) * 3, sigma, 1) for sigma in (along, across, (1, 4, 1))]
    assert model.predict(test_images).tolist() == ["along", "across", "across"]


def test_rare_class_is_not_absorbed(photos):
    def sample_crops(counts, seed):
        corners = default_rng(seed).integers(0, 490, (sum(counts), 2))
        names = np.repeat(["grass", "gravel"], counts)
        pairs = zip(names, corners, strict=True)
        return [photos[name][y : y + 18, x : x + 18] for name, (y, x) in pairs], names

    model = bt.TextureClassifier().fit(*sample_crops((100, 4), 0))
    assert model.score(*sample_crops((0, 50), 1)) >= 0.5
    assert model.score(*sample_crops((50, 0), 1)) >= 0.5


def test_single_small_example_generalises_without_false_novelty(photos):
    model = bt.TextureClassifier().fit([photo[:48, :48] for photo in photos.values()], list(photos))
    corners = default_rng(0).integers(48, 460, (10, 2))
    other_images = [photo[y : y + 48, x : x + 48] for photo in photos.values() for y, x in corners]
    assert model.unfamiliar(other_images).mean() < 0.2
