"""Accuracy and speed of segmentation of micrographs and volumes."""

from copy import deepcopy
from functools import partial

import imageio.v3 as iio
import numpy as np
import tifffile
from scipy import ndimage
from skimage import draw, feature, morphology, segmentation
from sklearn.ensemble import RandomForestClassifier

import napari_binatex as bt

from . import dataset_splits
from .harness import (
    format_duration,
    get_dataset_path,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_alternately,
    time_best,
    time_once,
)

# The minimum Dice score for each micrograph: that of scikit-image's random forest.
FOREST_DICE = {"membranes": 0.69, "nuclei_dense": 0.77, "nuclei_sparse": 0.76, "superalloy": 0.56}
_VOLUME_TARGETS = {"electrode": "87%", "berea": "97.2%"}


def read_micrograph(directory, name):
    """Return an image and its true classes, of which 1 is the background."""
    return iio.imread(directory / f"{name}.png"), iio.imread(directory / f"{name}.truth.png")


def annotate_scribbles(truth, count=10, seed=0, radius=12):
    """Annotate `count` short strokes per class, three pixels wide, along its skeleton."""
    rng = np.random.default_rng(seed)
    annotations = np.zeros(truth.shape, np.uint8)
    rows, columns = np.indices(truth.shape)
    for value in np.unique(truth):
        skeleton = morphology.skeletonize(truth == value)
        stroke_mask = np.zeros(truth.shape, bool)
        for y, x in rng.choice(np.argwhere(skeleton), count, replace=False):
            stroke_mask |= np.hypot(rows - y, columns - x) < radius
        annotations[ndimage.maximum_filter(skeleton & stroke_mask, 3) & (truth == value)] = value
    return annotations


def annotate_discs(truth, count, radius, seed=0):
    """Annotate `count` discs in the interior of each class of a plane."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(truth.shape)
    strokes = np.zeros(truth.shape, np.uint8)
    for label in np.unique(truth):
        depth = ndimage.distance_transform_edt(truth == label)
        for y, x in rng.choice(np.argwhere(depth >= min(radius, depth.max())), count):
            strokes[(np.hypot(rows - y, columns - x) <= radius) & (truth == label)] = label
    return strokes


def annotate_window(truth, size, seed=0):
    """Annotate a whole square in which each class has at least half of its global fraction."""
    rng = np.random.default_rng(seed)
    while True:
        top, left = rng.integers(0, np.subtract(truth.shape, size))
        square = np.s_[top : top + size, left : left + size]
        if all(
            (truth[square] == value).mean() > (truth == value).mean() / 2
            for value in np.unique(truth)
        ):
            strokes = np.zeros_like(truth)
            strokes[square] = truth[square]
            return strokes


def compute_dice(predicted, truth):
    """Return the mean Dice score of the classes other than 1, the background."""
    overlaps = [(predicted == value, truth == value) for value in np.unique(truth)[1:]]
    return np.mean(
        [
            2 * (predicted_mask & true_mask).sum() / (predicted_mask.sum() + true_mask.sum())
            for predicted_mask, true_mask in overlaps
        ]
    )


def make_noisy_scan(name):
    """Return a blurred, noisy scan of part of a volume, strokes on one plane, and the truth."""
    phases = tifffile.imread(get_dataset_path("volumes") / f"{name}.tif")[:96, :128, :128]
    phase_indices = np.unique(phases, return_inverse=True)[1].reshape(phases.shape)
    strokes = np.zeros(phases.shape, np.uint8)
    strokes[48] = annotate_scribbles(phase_indices[48] + 1)
    return _add_blur_and_noise(phase_indices), strokes, phase_indices + 1


def _add_blur_and_noise(phase_indices, noise=0.5):
    blurred = ndimage.gaussian_filter(phase_indices.astype(np.float32), 0.7)
    return np.random.default_rng(0).normal(blurred, noise).astype(np.float32)


def _get_channel_axis(image, strokes):
    return -1 if image.ndim > strokes.ndim else None


def segment_with_binatex(image, strokes):
    """Return the labels and their confidence."""
    model = bt.TextureSegmenter(channel_axis=_get_channel_axis(image, strokes), ndim=strokes.ndim)
    return model.fit(image, strokes).predict_with_confidence(image)


def _compute_forest_features(image, strokes):
    return feature.multiscale_basic_features(
        image, sigma_min=1, sigma_max=8, workers=1, channel_axis=_get_channel_axis(image, strokes)
    ).reshape(strokes.size, -1)


def _fit_forest(features, strokes):
    model = RandomForestClassifier(50, max_depth=10, random_state=0)
    return model.fit(features[strokes.ravel() > 0], strokes[strokes > 0])


def segment_with_forest(image, strokes):
    """Return the labels that scikit-image's trainable segmentation gives."""
    features = _compute_forest_features(image, strokes)
    return _fit_forest(features, strokes).predict(features).reshape(strokes.shape)


def _time_predictions(image, strokes):
    """Return the times of both trained models on a new image, its features included."""
    model = bt.TextureSegmenter(channel_axis=_get_channel_axis(image, strokes)).fit(image, strokes)
    forest = _fit_forest(_compute_forest_features(image, strokes), strokes)
    other = image[::-1].copy()
    return time_alternately(
        lambda: deepcopy(model).predict(other),  # A copy has no cached features.
        lambda: forest.predict(_compute_forest_features(other, strokes)),
    )


def run_micrographs():
    """Dice on real micrographs from short strokes, and speed against scikit-image's forest."""
    images = {name: read_micrograph(get_dataset_path("micrographs"), name) for name in FOREST_DICE}
    print_header("micrograph", "binatex", "forest", "calibration error")
    table = [_score_micrograph(image, truth) for image, truth in images.values()]
    for name, scores in zip([*images, "mean"], [*table, np.mean(table, 0)], strict=True):
        print_row(name, *(f"{score:.3f}" for score in scores))
    print_row("target", "0.80", "", "0.08")

    annotated_images = {
        "grey": (images["membranes"][0], annotate_scribbles(images["membranes"][1])),
        "colour": (images["nuclei_dense"][0], annotate_scribbles(images["nuclei_dense"][1])),
    }
    print_comparison_header()
    for kind, pair in annotated_images.items():
        binatex_time, peer_time = time_alternately(
            partial(segment_with_binatex, *pair), partial(segment_with_forest, *pair)
        )
        print_comparison(f"train and segment 512² {kind}", binatex_time, "forest", peer_time, 4)
        binatex_time, peer_time = _time_predictions(*pair)
        print_comparison(f"predict another 512² {kind}", binatex_time, "forest", peer_time, 4)
    print_header("job", "time", "target")
    for kind, pair in annotated_images.items():
        print_row(
            f"update after a stroke, 512² {kind}", format_duration(_time_update(*pair)), "200 ms"
        )


def _score_micrograph(image, truth):
    """Return one row of the table of micrographs, as the mean over two seeds."""
    rows = []
    for seed in (0, 1):
        strokes = annotate_scribbles(truth, 10, seed)
        labels, confidence = segment_with_binatex(image, strokes)
        rows.append(
            [
                compute_dice(labels, truth),
                compute_dice(segment_with_forest(image, strokes), truth),
                dataset_splits.compute_calibration_error(confidence, labels == truth),
            ]
        )
    return np.mean(rows, 0)


def _time_update(image, strokes):
    model = bt.TextureSegmenter(channel_axis=_get_channel_axis(image, strokes))
    return time_best(lambda: model.fit(image, strokes).predict(image))


def run_annotation_types():
    """Mean Dice on the four micrographs, by the type and amount of annotation."""
    images = [read_micrograph(get_dataset_path("micrographs"), name) for name in FOREST_DICE]
    annotators = {
        **{
            f"{count} strokes per class": partial(annotate_scribbles, count=count)
            for count in (3, 10, 40)
        },
        **{
            f"{count} discs of radius 3": partial(annotate_discs, count=count, radius=3)
            for count in (3, 10, 40)
        },
        "one window of 96²": partial(annotate_window, size=96),
    }
    print_header("annotation", "binatex", "forest")
    for name, annotate in annotators.items():
        scores = []
        for image, truth in images:
            strokes = annotate(truth, seed=5)
            predictions = (
                segment_with_binatex(image, strokes)[0],
                segment_with_forest(image, strokes),
            )
            scores.append([compute_dice(labels, truth) for labels in predictions])
        print_row(name, *(f"{score:.3f}" for score in np.mean(scores, 0)))


def run_held_out():
    """Pixel accuracy on noisy scans of held-out binary images."""
    print_header("image", "binatex", "forest")
    for name in ("carbonate", "sandstone", "strebelle", "heather_medium", "copolymer"):
        truth = 1 + (
            dataset_splits.read_grey(get_dataset_path("binary") / f"{name}.png")[:400, :400] > 0
        )
        scan = _add_blur_and_noise(truth)
        strokes = annotate_scribbles(truth)
        predictions = segment_with_binatex(scan, strokes)[0], segment_with_forest(scan, strokes)
        print_row(name, *(f"{100 * (labels == truth).mean():.1f}%" for labels in predictions))


def make_thin_structures(size=256):
    """Return masks of structures one to three pixels wide, by name."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices((size, size))
    grains = segmentation.expand_labels(morphology.label(rng.random((size, size)) < 0.004), size)
    fibres = np.zeros((size, size), bool)
    for ends in rng.integers(0, size, (40, 4)):
        fibres[draw.line(*ends)] = True
    heather = dataset_splits.read_grey(get_dataset_path("binary") / "heather_fine.png") > 0
    return {
        "grain borders, 2 wide": segmentation.find_boundaries(grains, mode="outer"),
        "fibres, 1 wide": fibres,
        "dots, 2 wide": ndimage.maximum_filter(rng.random((size, size)) < 0.03, 2),
        "rings, 2 wide": np.hypot(rows - 90, columns - 70) % 4 < 2,
        "waves, 3 wide": (rows + 8 * np.sin(columns / 15)) % 6 < 3,
        "heather, every fourth pixel": heather[::4, ::4][:size, :size],
    }


def run_thin_structures():
    """Dice on noisy scans of thin structures, from three and from ten strokes per class."""
    print_header("structure", "binatex, 3", "forest, 3", "binatex, 10", "forest, 10")
    for name, mask in make_thin_structures().items():
        truth = 1 + mask
        scan = _add_blur_and_noise(truth, noise=0.3)
        predictions = []
        for count in (3, 10):
            strokes = annotate_scribbles(truth, count)
            predictions += [
                segment_with_binatex(scan, strokes)[0],
                segment_with_forest(scan, strokes),
            ]
        print_row(name, *(f"{compute_dice(labels, truth):.3f}" for labels in predictions))


def run_volumes():
    """Voxel accuracy on noisy scans of 96×128×128, from strokes on the middle plane."""
    print_header(
        "volume", "binatex", "forest", "target", "time", "forest's time", "ratio", "target"
    )
    for name, target in _VOLUME_TARGETS.items():
        print_row(name, *_compute_volume_row(*make_noisy_scan(name), target))


def _compute_volume_row(scan, strokes, truth, target):
    predictions = [segment_with_binatex(scan, strokes)[0]]
    binatex_time = time_once(lambda: segment_with_binatex(scan, strokes))
    peer_time = time_once(lambda: predictions.append(segment_with_forest(scan, strokes)))
    accuracies = [f"{100 * (labels == truth).mean():.1f}%" for labels in predictions]
    return (
        *accuracies,
        target,
        format_duration(binatex_time),
        format_duration(peer_time),
        f"{peer_time / binatex_time:.1f}×",
        "4×",
    )
