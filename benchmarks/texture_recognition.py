"""Accuracy and speed of texture classification and segmentation."""

import numpy as np
from scipy import ndimage
from skimage import draw, feature
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier

import napari_binatex as bt

from . import dataset_splits
from .harness import (
    format_duration,
    get_dataset_path,
    make_disc_labels,
    make_disc_mask,
    make_grey_image,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_best,
    time_once,
)


def compute_lbp(image):
    """Return uniform LBP histograms at radii 1, 2 and 3, of the fully unmasked rings."""
    histograms = []
    for radius in (1, 2, 3):
        codes = feature.local_binary_pattern(np.asarray(image), 8 * radius, radius, "uniform")
        if np.ma.is_masked(image):
            codes = codes[ndimage.binary_erosion(~image.mask, iterations=radius + 1)]
        histograms.append(
            np.bincount(codes.astype(int).ravel(), minlength=8 * radius + 2) / codes.size
        )
    return np.sqrt(np.concatenate(histograms))


def score_lbp_on_discs(train, classes, test, truth):
    angles = np.linspace(0, 360, 12, endpoint=False)
    augmented = [
        np.ma.masked_array(dataset_splits.rotate_image(sample.data, angle), sample.mask)
        for sample in train
        for angle in angles
    ]
    model = LinearDiscriminantAnalysis("lsqr", shrinkage="auto").fit(
        list(map(compute_lbp, augmented)), classes.repeat(12)
    )
    return model.score(list(map(compute_lbp, test)), truth)


def read_rotated_scans():
    """Return the scans of each texture, with the unrotated one first."""
    directory = get_dataset_path("usc_rotated")
    names = sorted(path.name.split(".")[0] for path in directory.glob("*.000.*"))
    return [
        [dataset_splits.read_grey(path) for path in sorted(directory.glob(f"{name}.*"))]
        for name in names
    ]


def crop_randomly(image, size, rng):
    top, left = rng.integers(0, len(image) - size, 2)
    return image[top : top + size, left : left + size]


def split_discs():
    rng, textures = np.random.default_rng(0), read_rotated_scans()

    def sample_discs(image, count):
        return [
            np.ma.masked_array(crop_randomly(image, 32, rng), ~make_disc_mask(32))
            for _ in range(count)
        ]

    train = [sample for upright, *_ in textures for sample in sample_discs(upright, 10)]
    test = [
        sample
        for _, *rotated_images in textures
        for image in rotated_images
        for sample in sample_discs(image, 20)
    ]
    return train, np.arange(13).repeat(10), test, np.arange(13).repeat(120)


def run_classification():
    """Accuracy on rotated textures, and speed against LBP."""
    print_header("split", "multiscale", "target", "the paper's MC and MR", "its calibration error")
    for name, target, (train, classes, test, truth) in (
        (
            "20 USC textures, the paper's protocol",
            100,
            dataset_splits.split_paper_protocol(sorted(get_dataset_path("usc").glob("1.*"))),
        ),
        (
            "13 textures scanned at seven angles",
            99.5,
            dataset_splits.split_rotated_scans(get_dataset_path("usc_rotated")),
        ),
        (
            "56 Brodatz textures, three rotations",
            97,
            dataset_splits.split_paper_protocol(
                sorted(get_dataset_path("brodatz").glob("*")), (1, 3, 5)
            ),
        ),
    ):
        model, paper_model = (
            bt.TextureClassifier(m).fit(train, classes) for m in ("multiscale", "mcmr")
        )
        probabilities = paper_model.predict_proba(test)
        is_correct = probabilities.argmax(1) == truth
        error = dataset_splits.compute_calibration_error(probabilities.max(1), is_correct)
        print_row(
            name,
            f"{100 * model.score(test, truth):.1f}%",
            f"{target}%",
            f"{is_correct.mean():.1%}",
            f"{error:.3f}",
        )
    split = split_discs()
    disc_model = bt.TextureClassifier().fit(*split[:2])
    print_header("job", "binatex", "target")
    errors = 100 * (1 - disc_model.score(*split[2:])), 100 * (1 - score_lbp_on_discs(*split))
    print_row(
        "errors on discs 32 pixels wide",
        f"{errors[0]:.1f}%",
        f"two thirds of LBP's {errors[1]:.1f}%",
    )
    print_row(
        "training on 56 images",
        format_duration(time_once(lambda: bt.TextureClassifier().fit(train, classes))),
        "10 s",
    )
    labels = make_disc_labels(100, 32)
    image = make_grey_image(len(labels))
    print_row(
        "classifying 10,000 discs",
        format_duration(time_once(lambda: disc_model.predict_objects(image, labels))),
        "3 s",
    )
    print_comparison_header()
    print_comparison(
        "classify one 256² image",
        time_best(lambda: model.predict(test[:1])),
        "LBP",
        time_best(lambda: compute_lbp(test[0])),
        4,
    )


def segment_with_forest(image, strokes):
    features = feature.multiscale_basic_features(image, workers=1)
    model = RandomForestClassifier(50, max_depth=10, random_state=0).fit(
        features[strokes > 0], strokes[strokes > 0]
    )
    return model.predict(features.reshape(image.size, -1)).reshape(image.shape)


def segment_with_binatex(image, strokes, invariant=False):
    return bt.TextureSegmenter(invariant).fit(image, strokes).predict(image)


def make_rotated_mosaic(textures, rng):
    """Return sixteen tiles of four textures. Only the top row is unrotated and annotated."""
    texture_indices = rng.choice(len(textures), 4, replace=False)
    layout = np.array([[0, 1, 2, 3], [2, 3, 0, 1], [1, 0, 3, 2], [3, 2, 1, 0]])
    image = np.block(
        [
            [
                crop_randomly(
                    textures[texture_indices[k]][rng.integers(1, 7) if y else 0], 128, rng
                )
                for k in line
            ]
            for y, line in enumerate(layout)
        ]
    )
    strokes = np.zeros_like(image)
    for k in range(4):
        strokes[draw.disk((64, 64 + 128 * k), 24)] = k + 1
    return image, strokes, np.kron(layout + 1, np.ones((128, 128), int))


def make_curved_mosaic(paths, rng):
    truth = ndimage.gaussian_filter(
        rng.normal(size=(5, 512, 512)), (0, 40, 40), mode="wrap"
    ).argmax(0)
    textures = [
        dataset_splits.read_grey(path)[:512, :512] for path in rng.choice(paths, 5, replace=False)
    ]
    return np.choose(truth, textures), dataset_splits.annotate_class_centres(truth + 1), truth + 1


def run_segmentation():
    """Pixel accuracy on mosaics, and speed against scikit-image."""
    image, strokes, truth = dataset_splits.read_mosaic(get_dataset_path("usc"), "texmos2")
    rng, textures = np.random.default_rng(1), read_rotated_scans()
    print_header("mosaic", "binatex", "scikit-image", "target")
    for name, mosaics, invariant, target in (
        ("texmos2", [(image, strokes, truth)], False, "84%"),
        (
            "four with curved borders, Brodatz",
            [
                make_curved_mosaic(sorted(get_dataset_path("brodatz").glob("*")), rng)
                for _ in range(4)
            ],
            False,
            "",
        ),
        (
            "eight of rotated tiles, rotation_invariant",
            [make_rotated_mosaic(textures, rng) for _ in range(8)],
            True,
            "90%",
        ),
    ):
        accuracies = np.mean(
            [
                [
                    (segment_with_binatex(sample, annotations, invariant) == labels).mean(),
                    (segment_with_forest(sample, annotations) == labels).mean(),
                ]
                for sample, annotations, labels in mosaics
            ],
            0,
        )
        print_row(name, *(f"{100 * accuracy:.1f}%" for accuracy in accuracies), target)
    print_comparison_header()
    print_comparison(
        "segment 512²",
        time_best(lambda: segment_with_binatex(image, strokes)),
        "scikit-image",
        time_best(lambda: segment_with_forest(image, strokes)),
        3,
    )
    model = bt.TextureSegmenter().fit(image, strokes)
    strokes[250:260, 20:60] = truth[250:260, 20:60]
    print_header("job", "time", "target")
    print_row(
        "update after a new stroke, 512²",
        format_duration(time_best(lambda: model.fit(image, strokes).predict(image))),
        "200 ms",
    )
