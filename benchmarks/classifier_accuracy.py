"""The classifier's accuracy, calibration and novelty detection, by training set size."""

import numpy as np
from scipy import ndimage
from sklearn.neighbors import NearestNeighbors

import napari_binatex as bt

from . import dataset_splits
from .harness import format_duration, get_dataset_path, print_header, print_row, time_once


def run_cells():
    """HEp-2 cells of six classes, with 5 to 400 training examples per class."""
    print_header("examples per class", "accuracy", "calibration error", "flagged", "training")
    for train_count, seed_count in ((5, 3), (20, 3), (100, 3), (400, 1)):
        results = []
        for seed in range(seed_count):
            train, classes, test, truth = dataset_splits.split_cells(
                get_dataset_path("hep2"), train_count, seed
            )
            model = bt.TextureClassifier()
            duration = time_once(lambda: model.fit(train, classes))  # noqa: B023
            table = model.object_table(np.array(test))
            is_correct = table["class"] == truth
            error = dataset_splits.compute_calibration_error(table["confidence"], is_correct)
            results.append([is_correct.mean(), error, table["unfamiliar"].mean(), duration])
        accuracy, error, flagged, duration = np.mean(results, 0)
        print_row(
            train_count,
            f"{accuracy:.1%}",
            f"{error:.3f}",
            f"{flagged:.1%}",
            format_duration(duration),
        )
    descriptors = bt.TextureDescriptor().fit_transform(test)
    neighbours = NearestNeighbors(n_neighbors=5).fit(descriptors).kneighbors()[1]
    print_header("job", "binatex")
    neighbour_accuracy = np.mean(truth[neighbours] == truth[:, None])
    print_row(
        "a test cell's five nearest by `TextureDescriptor` that share its class",
        f"{neighbour_accuracy:.1%}",
    )


def run_novelty():
    """The fraction of test images flagged as unfamiliar, after training on every second texture."""
    brodatz = dataset_splits.split_paper_protocol(
        sorted(get_dataset_path("brodatz").glob("*")), (1, 3, 5)
    )
    print_header("textures", "of the trained textures", "of the others")
    for name, first, (train, classes, test, truth) in (
        ("Brodatz, from the first", 0, brodatz),
        ("Brodatz, from the second", 1, brodatz),
        (
            "USC",
            0,
            dataset_splits.split_paper_protocol(sorted(get_dataset_path("usc").glob("1.*"))),
        ),
        (
            "scanned at seven angles",
            0,
            dataset_splits.split_rotated_scans(get_dataset_path("usc_rotated")),
        ),
    ):
        flagged = bt.TextureClassifier().fit(train[first::2], classes[first::2]).unfamiliar(test)
        is_trained = truth % 2 == first
        print_row(name, f"{flagged[is_trained].mean():.1%}", f"{flagged[~is_trained].mean():.1%}")


def _make_rotation_matrix(angle):
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def simulate_photograph(texture, rng, size=160):
    """Simulate a photograph of `texture` with a random distance, angle and illumination."""
    zoom = 2 ** rng.uniform(-0.9, 0.9)
    first_angle, second_angle, light_angle = rng.uniform(0, 2 * np.pi, 3)
    pose = (
        _make_rotation_matrix(first_angle)
        @ np.diag([1, 1 / np.cos(rng.uniform(0, 0.6))])
        @ _make_rotation_matrix(second_angle)
        * zoom
    )
    # The texture's brightness is used as its height map.
    height_map = ndimage.gaussian_filter(texture / 255, 1.5)
    slope = (
        np.tensordot([np.sin(light_angle), np.cos(light_angle)], np.gradient(height_map), 1)
        / height_map.std()
    )
    shaded = texture / 255 * np.clip(1 + rng.uniform(0, 1.5) * slope, 0.1, 3)
    blurred = ndimage.gaussian_filter(shaded, max(zoom - 1, 0) / 2 + rng.uniform(0, 0.7))
    corner = np.array(texture.shape) / 2 + rng.uniform(-120, 120, 2) - pose @ [size / 2, size / 2]
    warped = ndimage.affine_transform(blurred, pose, corner, (size, size), order=1, mode="mirror")
    exposure = (1 + rng.normal(0, 0.15) * np.linspace(-1, 1, size)) * np.exp(rng.normal(-0.1, 0.2))
    gamma_corrected = 255 * abs(warped * exposure) ** np.exp(rng.normal(0, 0.15))
    return np.clip(gamma_corrected + rng.normal(0, 1.5, warped.shape), 0, 255).astype(np.uint8)


def run_photographs():
    """Simulated photographs of 19 textures, which differ in scale, pose and illumination."""
    rng = np.random.default_rng(0)
    textures = map(dataset_splits.read_grey, sorted(get_dataset_path("brodatz").glob("*"))[1::3])
    photographs = np.array(
        [[simulate_photograph(texture, rng) for _ in range(22)] for texture in textures]
    )
    classes = np.arange(len(photographs))
    print_header("examples per class", "accuracy")
    for train_count in (1, 3, 10):
        train = np.concatenate(photographs[:, :train_count])
        model = bt.TextureClassifier().fit(train, classes.repeat(train_count))
        print_row(
            train_count,
            f"{model.score(np.concatenate(photographs[:, 10:]), classes.repeat(12)):.1%}",
        )
