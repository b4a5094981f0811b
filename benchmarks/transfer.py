"""How well a segmenter labels images that it was not trained on, and whether it says when not."""

import imageio.v3 as iio
import numpy as np

import napari_binatex as bt

from .dataset_splits import compute_calibration_error, read_grey
from .harness import get_dataset_path, print_header, print_row
from .segmentation_accuracy import FOREST_DICE, annotate_scribbles, compute_dice, read_micrograph

_SPLIT_COUNT = 4
# By cohort and number of training images.
_TARGET_DICE = {
    ("nuclei", 1): 0.71,
    ("nuclei", 3): 0.74,
    ("superalloy", 1): 0.65,
    ("superalloy", 3): 0.75,
}


def read_cohort(name):
    """Return a list of (image, truth). Class 1 of the truth is the background."""
    paths = sorted((get_dataset_path("cohorts") / name).glob("*.truth.png"))
    return [(iio.imread(str(path).replace(".truth", "")), iio.imread(path)) for path in paths]


def fit_segmenter(pairs, seed=0):
    """Fit to ten strokes per class on each (image, truth)."""
    images = [image for image, _ in pairs]
    strokes = [annotate_scribbles(truth, 10, seed) for _, truth in pairs]
    return bt.TextureSegmenter(channel_axis=-1 if images[0].ndim == 3 else None).fit(
        images, strokes
    )


def score_transfer(cohort, training_count, shift=0):
    """Return the Dice, calibration error and novelty of the other images of each split."""
    rows = []
    for split in range(_SPLIT_COUNT):
        order = np.roll(np.arange(len(cohort)), -split * len(cohort) // _SPLIT_COUNT - shift)
        model = fit_segmenter([cohort[index] for index in order[:training_count]], split)
        for image, truth in (cohort[index] for index in order[training_count:]):
            labels, confidence, novelty = model.predict_with_novelty(image)
            error = compute_calibration_error(confidence, labels == truth)
            rows.append((compute_dice(labels, truth), error, novelty))
    return np.transpose(rows)


def perturb_acquisition(image):
    """Return {name: image} for the same uint8 field under other detector settings."""
    values = image.astype(np.float32)
    ramp = np.linspace(0.7, 1.0, image.shape[1]).reshape(-1, *[1] * (image.ndim - 2))
    variants = {
        "gain 0.7": 0.7 * values,
        "gain 0.8, offset 40": 0.8 * values + 40,
        "gamma 1.4": 255 * (values / 255) ** 1.4,
        "shading": values * ramp,
    }
    return {name: np.rint(x).clip(0, 255).astype(np.uint8) for name, x in variants.items()}


def run_cohorts():
    """Dice on the other images of a cohort. Shift 1 has other training images than shift 0."""
    print_header(
        "cohort",
        "images",
        "shift",
        "Dice",
        "target",
        "10th percentile",
        "calibration error",
        "flagged above 0.65",
    )
    for (name, training_count), target in _TARGET_DICE.items():
        for shift in (0, 1):
            dice, errors, novelty = score_transfer(read_cohort(name), training_count, shift)
            scores = dice.mean(), target, np.quantile(dice, 0.1), errors.mean()
            flagged = f"{(novelty[dice > 0.65] > 1).mean():.0%}"
            print_row(name, str(training_count), str(shift), *(f"{s:.3f}" for s in scores), flagged)


def run_acquisitions():
    """Dice on a training image, and its loss under other detector settings. The target is 0.03."""
    print_header("micrograph", "Dice", *perturb_acquisition(np.zeros((1, 1))))
    for name in FOREST_DICE:
        image, truth = read_micrograph(get_dataset_path("micrographs"), name)
        model = fit_segmenter([(image, truth)])
        variants = image, *perturb_acquisition(image).values()
        dice, *others = (compute_dice(model.predict(variant), truth) for variant in variants)
        print_row(name, f"{dice:.3f}", *(f"{dice - other:.3f}" for other in others))


def run_novelty():
    """The fraction of other specimens that each micrograph's model flags. The target is 80%."""
    pairs = {name: read_micrograph(get_dataset_path("micrographs"), name) for name in FOREST_DICE}
    textures = [read_grey(path) for path in sorted(get_dataset_path("brodatz").glob("*"))[::4]]
    print_header("model", "other micrographs", "Brodatz textures", "inverted")
    for name, (image, truth) in pairs.items():
        model = fit_segmenter([(image, truth)])
        others = [other for key, (other, _) in pairs.items() if key[:6] != name[:6]]
        fractions = []
        for images in (others, textures):
            greys = [np.atleast_3d(other).mean(-1).astype(np.uint8) for other in images]
            inputs = [np.dstack([grey] * 3) for grey in greys] if image.ndim == 3 else greys
            fractions.append(f"{model.unfamiliar(inputs).mean():.0%}")
        print_row(name, *fractions, f"{model.unfamiliar(255 - image).mean():.0%}")


def run_study():
    """Train on two patients, correct the two worst, and count nuclei; for every second start."""
    cohort = read_cohort("nuclei")
    true_count = sum(bt.split_objects(truth, 2).max() for _, truth in cohort)

    def score_model(model):
        results = [(model.predict(image), truth) for image, truth in cohort]
        count = sum(bt.split_objects(labels, 2).max() for labels, _ in results)
        return np.array([compute_dice(*pair) for pair in results]), count / true_count

    print_header("patients", "Dice", "count ratio", "corrected: Dice", "count ratio")
    rows = []
    for start in range(0, len(cohort), 2):
        model = fit_segmenter(cohort[start : start + 2])
        dice, count_ratio = score_model(model)
        for image, truth in (cohort[index] for index in dice.argsort()[:2]):
            model.partial_fit(image, annotate_scribbles(truth, 10, 1))
        corrected_dice, corrected_ratio = score_model(model)
        rows.append((dice.mean(), count_ratio, corrected_dice.mean(), corrected_ratio))
        print_row(f"{start}, {start + 1}", *(f"{value:.3f}" for value in rows[-1]))
    print_row("mean", *(f"{value:.3f}" for value in np.mean(rows, 0)))
