"""The "multiscale" method: a calibrated kernel ridge classifier for each band of object sizes.

The regression uses a subset of the samples as landmarks. With few examples it is nearly linear;
with many, it fits multimodal classes. Confidence and the novelty threshold are calibrated on
held-out examples.

References
----------
Williams and Seeger (2001), Using the Nyström method to speed up kernel machines.

Guo, Pleiss, Sun and Weinberger (2017), On calibration of modern neural networks.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import log_softmax

from ...core.parallel import run_parallel
from ...core.progress import progress_range, track_progress
from ..base_estimator import INLIER_FRACTION, Objects, Predictions
from ..embedding.augmentation import Window
from ..embedding.texture_descriptor import Projection, round_to_float16
from ..embedding.window_features import (
    SizeBand,
    WindowFeatures,
    WindowSamples,
    compute_widths,
    compute_window_features,
    count_augmentations,
    sample_objects,
    sample_training_set,
    select_size_bands,
    split_into_batches,
)
from ..intensity_correction import Correction
from ..linalg import limit_blas_threads, rank_within_groups, subtract_group_means

# Of the retained examples. base64 adds a third, and the model about 2 MB plus 0.7 MB per channel.
_MAX_BYTES = 6_000_000
# By `ndim`: examples are cropped to no less than a window's width before some are dropped.
_MIN_CROP_WIDTHS = {2: 96, 3: 48}


class StoredExample(NamedTuple):
    channels: np.ndarray  # (channels, ...), 0 outside `mask`.
    mask: np.ndarray
    spacing: tuple[float, ...]
    class_index: int

    def to_objects(self) -> Objects:
        ndim = len(self.spacing)
        return Objects.from_image(self.channels, self.mask, 0, ndim=ndim, spacing=self.spacing)


def correct_example(example: Objects, correction: Correction) -> Objects:
    """Apply the gains and offsets of `correction` to an extracted object."""
    if (correction.gains == 1).all() and not correction.offsets.any():
        return example
    pixels = example.stack.pixels
    values = (pixels.T * correction.gains[:, 0] + correction.offsets[:, 0]).T
    return replace(example, stack=replace(example.stack, pixels=values.astype(np.float32, "C")))


def retain_examples(examples: list[Objects], classes: np.ndarray) -> list[StoredExample]:
    """Copy extracted objects within the size limit: cropped, then round-robin over the classes."""
    ndim = examples[0].stack.ndim
    pixel_bytes = _get_retained_dtype(examples[0]).itemsize * len(examples[0].stack.channels)
    # A mask compresses to about a bit per pixel at worst.
    max_pixel_count = _MAX_BYTES / (pixel_bytes + 1 / 8)
    shapes = np.array([example.stack.shape for example in examples])
    # One example of every class is kept, however narrow that makes it.
    min_width = min(
        _MIN_CROP_WIDTHS[ndim], max(int((max_pixel_count / (classes.max() + 1)) ** (1 / ndim)), 1)
    )
    width = int(shapes.max())
    while width > min_width and shapes.clip(0, width).prod(1).sum() > max_pixel_count:
        width = max(int(0.9 * width), min_width)

    # The newest examples come first, since they correct the model.
    ranks = rank_within_groups(classes[::-1])[::-1]
    stored = {}
    total_bytes = 0.0
    for index in np.argsort(ranks, kind="stable").tolist():
        example = _crop_example(examples[index], int(classes[index]), width)
        total_bytes += example.channels.nbytes + example.mask.size / 8
        if total_bytes > _MAX_BYTES and ranks[index] > 0:
            break
        stored[index] = example
    return [stored[index] for index in sorted(stored)]


def _get_retained_dtype(example: Objects) -> np.dtype:
    dtype = np.dtype(example.dtype)
    return dtype if dtype.kind in "iu" and dtype.itemsize <= 2 else np.dtype(np.float32)


def _crop_example(example: Objects, class_index: int, width: int) -> StoredExample:
    """Keep at most `width` pixels along each axis, around the valid pixel nearest the centre."""
    channels, mask = example.crop_object(0)
    if max(mask.shape) > width:
        centre = np.array(mask.shape) // 2
        if not mask[*centre]:
            positions = np.argwhere(mask)
            centre = positions[abs(positions - centre).sum(1).argmin()]
        starts = (centre - width // 2).clip(0, np.maximum(np.subtract(mask.shape, width), 0))
        box = tuple(slice(start, start + width) for start in starts.tolist())
        channels, mask = channels[:, *box], mask[box].copy()
    values = np.where(mask, channels, 0).astype(_get_retained_dtype(example))
    return StoredExample(values, mask, example.stack.spacing, class_index)


# (components, landmarks) for the examples' size band, and for smaller objects, which have less
# information. More of either resolves finer differences, at a cost in time and file size.
_MAIN_CAPACITY = (192, 2000)
_SMALL_OBJECT_CAPACITY = (64, 600)

# Regression.
# The kernel of two typical points is exp(-this). More fits finer detail, and needs more examples.
_KERNEL_DECAY = 3.0
# More gives smoother decision boundaries.
_RIDGE = 0.3
# Added to the diagonal of the landmarks' kernel matrix, so that duplicates can be factorised.
_JITTER = 1e-2
_POINTS_PER_BATCH = 2048
# Votes sum to about 1 near the examples. Far from all of them, they and the confidence vanish.
_MIN_VOTE_SUM = 0.1

# Novelty detection.
# A window's reference is the mean of this many nearest landmarks of its class. Fewer are noisy,
# and more leave the mode of the class that it resembles.
_NEIGHBOUR_COUNT = 4
# The tolerance grows with a texture's distance from the origin, up to this multiple of the scatter.
_MAX_EXTRA_TOLERANCE = 15.0
# A constant example has no scatter under augmentation.
_MIN_SCATTER = 1.0
# The part of the squared error that does not average out over windows, relative to one window's.
_SYSTEMATIC_ERROR = 0.75
# An object is also novel if it is this many times nearer to white noise than to its reference.
_NOISE_DISTANCE_RATIO = 1.5
_NOISE_WINDOW_COUNT = 8
# Minimum novelty threshold, however similar the examples are: new images vary more.
_MIN_THRESHOLD = 0.26
# With fewer windows per class, the variation is poorly sampled and the minimum is raised.
_SUFFICIENT_WINDOW_COUNT = 7
# n examples underestimate the extent of their class, by this fraction over sqrt(n).
_THRESHOLD_MARGIN = 1.5

# Calibration.
_FOLD_COUNT = 4
# Once this many examples have been held out, further folds add time and little information.
_SUFFICIENT_HELD_OUT_COUNT = 240
_FOLD_LANDMARK_COUNT = 600
# The log-normal prior of the gain, whose median is this times sqrt(class count), and its grid.
_PRIOR_GAIN = 3.0
_PRIOR_LOG_GAIN_STD = 0.2
_LOG_GAIN_GRID = np.linspace(-1.2, 1.2, 49)
# A class with many examples covers more of the space, and would absorb a rare class. Votes get a
# bias for each factor of e by which a class is rarer: the normal prior of that slope, and its grid.
_PRIOR_BIAS_SLOPE = 0.14
_PRIOR_BIAS_SLOPE_STD = 0.08
_BIAS_SLOPE_GRID = np.linspace(0, 0.4, 21)


@dataclass(frozen=True)
class MultiscaleModel:
    classifiers: list[KernelRidgeClassifier]  # In ascending size, up to that of the examples.

    @classmethod
    @limit_blas_threads()
    def fit(cls, examples: list[Objects], classes: np.ndarray, seed: int) -> MultiscaleModel:
        """Fit single objects to their `classes` 0, 1, ..."""
        bands = select_size_bands(examples)
        counts = count_augmentations(np.bincount(classes)[classes], examples[0].stack.ndim)
        classifiers = []
        for band in track_progress(bands, [band.window_size for band in bands]):
            is_main = band is bands[-1]
            with progress_range(0, 0.5):
                samples = sample_training_set(examples, band, counts, seed, all_windows=is_main)
            with progress_range(0.5, 0.2):
                capacity = _MAIN_CAPACITY if is_main else _SMALL_OBJECT_CAPACITY
                classifier = KernelRidgeClassifier.fit(band, samples, classes, *capacity)
            with progress_range(0.7, 0.3):
                classifiers.append(_calibrate_classifier(classifier, samples, classes, examples))
        return cls(classifiers)

    def predict_scores(self, objects: Objects, correction: Correction) -> Predictions:
        """Score each object with the classifier of its size band."""
        return self.predict_sources([objects], [correction])

    @limit_blas_threads()
    def predict_sources(self, sources: list[Objects], corrections: list[Correction]) -> Predictions:
        """Score the objects of several images, in order. Small images share a batch."""
        min_widths = [classifier.band.min_width for classifier in self.classifiers]
        widths = np.concatenate([compute_widths(source) for source in sources])
        band_indices = np.searchsorted(min_widths, widths, "right") - 1
        sizes = np.concatenate([source.index.sizes for source in sources])
        source_indices = np.arange(len(sources)).repeat([len(source.index) for source in sources])
        source_rows = rank_within_groups(source_indices)
        gains = np.array([correction.gains for correction in corrections])
        offsets = np.array([correction.offsets for correction in corrections])
        scores = np.empty((len(sizes), self.classifiers[0].weights.shape[1]))
        novelty_scores = np.empty(len(sizes))

        def predict_batch(rows: np.ndarray) -> None:
            classifier = self.classifiers[band_indices[rows[0]]]
            parts = np.split(rows, np.flatnonzero(np.diff(source_indices[rows])) + 1)
            selections = [(sources[source_indices[p[0]]], source_rows[p].tolist()) for p in parts]
            samples = sample_objects(selections, classifier.band)
            window_sources = source_indices[rows[samples.object_indices]]
            features = samples.features.correct_intensities(
                gains[window_sources], offsets[window_sources]
            )
            predictions = classifier.predict_scores(samples._replace(features=features), len(rows))
            scores[rows], novelty_scores[rows] = predictions

        groups = (np.flatnonzero(band_indices == index) for index in np.unique(band_indices))
        batches = [batch for rows in groups for batch in split_into_batches(sizes, rows)]
        run_parallel(predict_batch, batches)
        # The probabilities of a novel object tend to uniform as its novelty score grows.
        return Predictions(scores / np.maximum(novelty_scores, 1)[:, None], novelty_scores)


@dataclass(frozen=True)
class KernelRidgeClassifier:
    """The projection, regression and novelty detector of one size band."""

    band: SizeBand
    projection: Projection
    landmarks: np.ndarray  # (landmarks, components)
    landmark_classes: np.ndarray
    weights: np.ndarray  # (landmarks, classes)
    kernel_width: float  # As a squared distance.
    scatter: float  # The mean squared distance of an example's windows from their mean.
    gain: float = 1.0  # Converts vote fractions to log-probabilities.
    bias: np.ndarray | float = 0.0  # Per class, added to its vote fraction before the gain.
    novelty_threshold: float = 1.0
    noise_embedding: np.ndarray | None = None  # (components,): the projection of an empty field.

    @classmethod
    def fit(
        cls,
        band: SizeBand,
        samples: WindowSamples,
        classes: np.ndarray,
        component_count: int,
        landmark_count: int,
    ) -> KernelRidgeClassifier:
        """Fit the examples' windows to the examples' `classes`. The result is not calibrated."""
        projection = Projection.fit(samples, component_count, classes)
        points = projection.transform(samples.features)
        indices = _select_landmarks(samples, classes, landmark_count)
        landmarks = round_to_float16(points[indices])
        # The squared distance over which the kernel falls by e. The points are centred on 0.
        width = max(2 * float((points**2).sum(1).mean()) / _KERNEL_DECAY, 1.0)
        weights = fit_weights(points, classes[samples.object_indices], landmarks, width)
        squares = (subtract_group_means(points, samples.object_indices) ** 2).sum(1)
        scatter = max(float(squares.mean()), _MIN_SCATTER)
        landmark_classes = classes[samples.object_indices[indices]]
        return cls(band, projection, landmarks, landmark_classes, weights, width, scatter)

    def predict_scores(self, samples: WindowSamples, object_count: int) -> Predictions:
        """Average the windows' votes by object, and measure the distance to the predicted class."""
        object_indices = samples.object_indices
        points = self.projection.transform(samples.features)
        distances = compute_squared_distances(points, self.landmarks)
        window_votes = evaluate_kernel(distances, self.kernel_width) @ self.weights
        votes = samples.average_by_object(window_votes, object_count)
        vote_fractions = votes / (abs(votes).sum(1, keepdims=True) + _MIN_VOTE_SUM)
        scores = self.gain * (vote_fractions + self.bias)
        classes = scores.argmax(1)
        references = self._average_nearest_landmarks(distances, classes[object_indices])

        # No texture is homogeneous, so novelty uses only the more typical half of the windows.
        order = np.argsort(((points - references) ** 2).sum(1))
        ranks = rank_within_groups(object_indices[order])[np.argsort(order)]
        is_typical = 2 * ranks < np.bincount(object_indices)[object_indices]
        typical_samples = samples._replace(pixel_counts=samples.pixel_counts * is_typical)
        mean_points = typical_samples.average_by_object(points, object_count)
        mean_references = typical_samples.average_by_object(references, object_count)
        window_counts = np.bincount(object_indices, is_typical, object_count).clip(1)
        errors = ((mean_points - mean_references) ** 2).sum(1)
        tolerances = self._compute_tolerances(mean_points, mean_references, classes, window_counts)
        novelty_scores = errors / tolerances / self.novelty_threshold
        if self.noise_embedding is not None:
            noise_distances = ((mean_points - self.noise_embedding) ** 2).sum(1) + _MIN_SCATTER
            noise_scores = errors / (_NOISE_DISTANCE_RATIO * noise_distances)
            novelty_scores = np.maximum(novelty_scores, noise_scores)
        return Predictions(scores, novelty_scores)

    def _average_nearest_landmarks(self, distances: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Average each window's nearest landmarks of its class, given (windows, landmarks)."""
        means = np.empty((len(distances), self.landmarks.shape[1]), np.float32)
        for class_index in np.unique(classes):
            rows = classes == class_index
            columns = np.flatnonzero(self.landmark_classes == class_index)
            count = min(_NEIGHBOUR_COUNT, len(columns))
            nearest = np.argpartition(distances[np.ix_(rows, columns)], count - 1)[:, :count]
            means[rows] = self.landmarks[columns[nearest]].mean(1)
        return means

    def _compute_tolerances(
        self,
        points: np.ndarray,
        references: np.ndarray,
        classes: np.ndarray,
        window_counts: np.ndarray,
    ) -> np.ndarray:
        """Return the squared distance from its reference that is tolerated for each object."""
        norms = np.linalg.norm(points, axis=1) * np.linalg.norm(references, axis=1)
        extra_tolerances = norms / (1 + norms / (_MAX_EXTRA_TOLERANCE * self.scatter))
        tolerances = self._class_scatters[classes] + extra_tolerances
        return tolerances * (_SYSTEMATIC_ERROR + 1 / window_counts)

    @cached_property
    def _class_scatters(self) -> np.ndarray:
        squares = (subtract_group_means(self.landmarks, self.landmark_classes) ** 2).sum(1)
        scatters = np.bincount(self.landmark_classes, squares) / np.bincount(self.landmark_classes)
        return np.maximum(scatters, _MIN_SCATTER)


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (len(first), len(second)) squared distances between two sets of points."""
    distances = first @ second.T
    distances *= -2
    distances += np.einsum("ij,ij->i", first, first)[:, None]
    distances += np.einsum("ij,ij->i", second, second)
    return np.maximum(distances, 0, out=distances)


def evaluate_kernel(squared_distances: np.ndarray, width: float) -> np.ndarray:
    """Return the Gaussian kernel exp(-squared_distances / width)."""
    # Products of smaller values would be subnormal, which is very slow.
    return np.exp(np.maximum(squared_distances * (-1 / width), -30))


def fit_weights(
    points: np.ndarray, classes: np.ndarray, landmarks: np.ndarray, width: float
) -> np.ndarray:
    """Return (landmarks, classes) weights that regress one-hot `classes` on the kernel values.

    The classes are 0, 1, ..., and have equal total weight regardless of their sizes.
    """
    class_sizes = np.bincount(classes)
    root_weights = np.sqrt(class_sizes.mean() / class_sizes).astype(np.float32)[classes, None]
    targets = np.eye(len(class_sizes), dtype=np.float32)[classes] * root_weights

    # In this basis the penalty is an ordinary ridge, and float32 is precise enough.
    gram_matrix = evaluate_kernel(compute_squared_distances(landmarks, landmarks), width)
    basis = linalg.lapack.strtri(_factorise_cholesky(gram_matrix, _JITTER))[0]
    normal_matrix = np.zeros_like(gram_matrix)
    moments = np.zeros((len(landmarks), len(class_sizes)), np.float32)
    for start in track_progress(range(0, len(points), _POINTS_PER_BATCH)):
        rows = slice(start, start + _POINTS_PER_BATCH)
        distances = compute_squared_distances(points[rows], landmarks)
        features = evaluate_kernel(distances, width) @ basis
        features *= root_weights[rows]
        normal_matrix += features.T @ features
        moments += features.T @ targets[rows]
    weights = basis @ linalg.cho_solve((_factorise_cholesky(normal_matrix, _RIDGE), False), moments)
    return np.ascontiguousarray(weights)


def _factorise_cholesky(matrix: np.ndarray, ridge: float) -> np.ndarray:
    """Return the upper factor of a symmetric matrix with `ridge` added to its diagonal."""
    upper = linalg.cholesky(matrix + ridge * np.eye(len(matrix)), check_finite=False)
    return upper.astype(np.float32)


def _select_landmarks(samples: WindowSamples, classes: np.ndarray, count: int) -> np.ndarray:
    """Return sample indices, round-robin over the classes and over each class's examples."""
    rng = np.random.default_rng(0)
    rank_in_example = rank_within_groups(samples.object_indices)
    order = np.lexsort((rng.random(len(rank_in_example)), rank_in_example))
    rank_in_class = rank_within_groups(classes[samples.object_indices[order]])
    indices = order[np.argsort(rank_in_class, kind="stable")]
    return np.sort(indices[: max(count, _NEIGHBOUR_COUNT * (classes.max() + 1))])


def _calibrate_classifier(
    classifier: KernelRidgeClassifier,
    samples: WindowSamples,
    classes: np.ndarray,
    examples: list[Objects],
) -> KernelRidgeClassifier:
    """Return `classifier` with its gain, bias, novelty threshold and noise embedding."""
    scores, novelty_scores, true_classes = _cross_validate(classifier, samples, classes)
    ndim = examples[0].stack.ndim
    band = classifier.band
    window_count = sum(
        max((compute_widths(example)[0] / band.window_size) ** ndim, 1) for example in examples
    )
    windows_per_class = window_count / (classes.max() + 1)
    threshold = _MIN_THRESHOLD * max(1, (1 + _SUFFICIENT_WINDOW_COUNT / windows_per_class) / 2)
    if len(true_classes):
        margin = 1 + _THRESHOLD_MARGIN / np.sqrt(len(true_classes))
        threshold = max(threshold, np.quantile(novelty_scores, INLIER_FRACTION) * margin)
    noise_features = _compute_noise_features(samples, ndim, band.level_count)
    gain, bias = _fit_gain_and_bias(scores, true_classes, np.bincount(classes))
    return replace(
        classifier,
        gain=gain,
        bias=bias,
        novelty_threshold=float(threshold),
        noise_embedding=classifier.projection.transform(noise_features).mean(0),
    )


def _compute_noise_features(samples: WindowSamples, ndim: int, level_count: int) -> WindowFeatures:
    """Describe windows of white noise, with the samples' median size, brightness and contrast."""
    statistics = samples.features.intensity_statistics
    length = round(np.median(samples.pixel_counts[samples.pixel_counts > 0]) ** (1 / ndim))
    shape = (1, *[length] * ndim)[-3:]
    noise = np.random.default_rng(0).normal(size=(_NOISE_WINDOW_COUNT, statistics.shape[1], *shape))
    windows = [Window(values, np.ones(shape, bool)) for values in noise]
    texture = compute_window_features(windows, ndim, level_count).texture
    return WindowFeatures(np.median(statistics, 0, keepdims=True).repeat(len(texture), 0), texture)


def _cross_validate(
    classifier: KernelRidgeClassifier, samples: WindowSamples, classes: np.ndarray
) -> list[np.ndarray]:
    """Return the scores, novelty scores and true classes of held-out examples."""
    # The folds are stratified. The only example of a class is never held out.
    folds = (rank_within_groups(classes) + classes) % _FOLD_COUNT
    folds[np.bincount(classes)[classes] == 1] = -1
    fold_sizes = np.bincount(folds + 1)[1:]
    is_needed = (fold_sizes > 0) & (np.cumsum(fold_sizes) - fold_sizes < _SUFFICIENT_HELD_OUT_COUNT)
    results: list[Any] = [(np.empty((0, classifier.weights.shape[1])), np.empty(0), classes[:0])]
    for fold in track_progress(np.flatnonzero(is_needed).tolist()):
        is_test = folds == fold
        fold_classifier = KernelRidgeClassifier.fit(
            classifier.band,
            samples.select_objects(~is_test),
            classes[~is_test],
            classifier.landmarks.shape[1],
            _FOLD_LANDMARK_COUNT,
        )
        test_samples = samples.select_objects(is_test, augmented=False)
        predictions = fold_classifier.predict_scores(test_samples, int(is_test.sum()))
        results.append((*predictions, classes[is_test]))
    return [np.concatenate(column) for column in zip(*results, strict=True)]


def _fit_gain_and_bias(
    scores: np.ndarray, true_classes: np.ndarray, class_sizes: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the maximum a posteriori gain and bias for held-out (examples, classes) `scores`.

    All classes are weighted equally.
    """
    gains = _PRIOR_GAIN * np.sqrt(len(class_sizes)) * np.exp(_LOG_GAIN_GRID)
    rarity = np.log(class_sizes.max() / class_sizes)
    slopes = _BIAS_SLOPE_GRID if rarity.any() else np.array([_PRIOR_BIAS_SLOPE])
    log_posterior = -np.add.outer(
        ((slopes - _PRIOR_BIAS_SLOPE) / _PRIOR_BIAS_SLOPE_STD) ** 2 / 2,
        (_LOG_GAIN_GRID / _PRIOR_LOG_GAIN_STD) ** 2 / 2,
    )
    if len(true_classes):
        # The likelihood involves only the classes that have held-out examples.
        classes, targets, counts = np.unique(true_classes, return_inverse=True, return_counts=True)
        weights = (1 / counts)[targets] / np.mean(1 / counts)
        for row, slope in enumerate(slopes):
            biased_scores = (scores + slope * rarity)[:, classes]
            for column, gain in enumerate(gains):
                log_likelihoods = log_softmax(gain * biased_scores, 1)[range(len(targets)), targets]
                log_posterior[row, column] += weights @ log_likelihoods
    row, column = np.unravel_index(log_posterior.argmax(), log_posterior.shape)
    return float(gains[column]), slopes[row] * rarity
