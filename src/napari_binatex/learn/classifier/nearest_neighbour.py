"""The classifier of Ito, Kim and Salcedo: the nearest neighbour in z-scored Haralick features."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from ...cooccurrence.haralick_features import PAPER_FEATURES
from ...cooccurrence.quantization import (
    ValueRange,
    as_ranges,
    check_levels,
    compute_pooled_range,
    resolve_channel_ranges,
)
from ...cooccurrence.regionprops import compute_object_features
from ...cooccurrence.relations import GLCM, MC, MR, Relation
from ...core.progress import track_progress
from ..base_estimator import INLIER_FRACTION, Objects, Predictions
from ..intensity_correction import Correction

PAPER_METHODS: dict[str, tuple[Relation, ...]] = {
    "mcmr": (MC(), MR()),
    "mc": (MC(),),
    "mr": (MR(),),
    "glcm": (GLCM(),),
}
# Scores are distances over minus this. Models of formats 2 and 3 use them as log-probabilities.
_TEMPERATURE = 0.25
# Later models make a class's probability proportional to a negative power of its distance, to which
# this is added so that an exact match stays finite.
_MIN_DISTANCE = 0.05
# The exponent's log-normal prior, and its grid. The median grows with the class count, within these
# limits: further classes are mostly too distant to compete for an object.
_PRIOR_EXPONENT_PER_CLASS = 0.3
_PRIOR_EXPONENT_LIMITS = (2.0, 3.8)
_PRIOR_LOG_EXPONENT_STD = 0.3
_LOG_EXPONENT_GRID = np.linspace(-1.5, 1.5, 31)
# In z-scores. It applies if the examples are nearly identical.
_MIN_NOVELTY_THRESHOLD = 1.0
# A range this many times wider or narrower indicates another intensity scale.
_MAX_RANGE_RATIO = 8
_DISTANCES_PER_BATCH = 1 << 22


@dataclass(frozen=True)
class NearestNeighbourModel:
    """The training examples' features, and the parameters with which they were computed."""

    relations: tuple[Relation, ...]
    levels: int
    ranges: list[ValueRange]
    feature_means: np.ndarray
    feature_stds: np.ndarray
    examples: np.ndarray  # z-scores, ordered by class.
    class_starts: np.ndarray
    dtype: str
    calibration_exponent: float | None  # None in formats 2 and 3.

    @classmethod
    def fit(
        cls,
        examples: list[Objects],
        classes: np.ndarray,
        relations: tuple[Relation, ...],
        levels: int,
        value_range: Any,
    ) -> NearestNeighbourModel:
        """Fit single objects to their `classes` 0, 1, ..."""
        levels = check_levels(levels)
        channels = range(len(examples[0].stack.channels))
        if value_range is None:
            value_range = [
                compute_pooled_range(
                    [(example.stack.channels[c], example.labels) for example in examples]
                )
                for c in channels
            ]
        ranges = as_ranges(value_range, len(channels))
        features = _compute_example_features(examples, relations, levels, ranges)
        return cls._from_features(features, classes, relations, levels, ranges, examples[0].dtype)

    def add_examples(
        self, old_classes: np.ndarray, examples: list[Objects], classes: np.ndarray
    ) -> NearestNeighbourModel:
        """Refit with more examples on the same levels. `old_classes` renumbers this model's."""
        sizes = np.diff(self.class_starts, append=len(self.examples))
        features = [
            self.examples * self.feature_stds + self.feature_means,
            _compute_example_features(examples, self.relations, self.levels, self.ranges),
        ]
        all_classes = np.append(old_classes.repeat(sizes), classes)
        return self._from_features(
            np.vstack(features), all_classes, self.relations, self.levels, self.ranges, self.dtype
        )

    @classmethod
    def _from_features(
        cls,
        values: np.ndarray,
        classes: np.ndarray,
        relations: tuple[Relation, ...],
        levels: int,
        ranges: list[ValueRange],
        dtype: str,
    ) -> NearestNeighbourModel:
        order = np.argsort(classes, kind="stable")
        features = np.ma.masked_invalid(values[order])
        feature_means = features.mean(0).filled(0)
        feature_stds = features.std(0).filled(0)
        # A feature that is constant in training gets a z-score of 0.
        feature_stds[feature_stds <= 1e-12 * abs(feature_means)] = np.finfo(float).max
        z_scores = ((features - feature_means) / feature_stds).filled(0)
        starts = np.searchsorted(classes[order], np.arange(classes.max() + 1))
        return cls(
            relations,
            levels,
            ranges,
            feature_means,
            feature_stds,
            z_scores,
            starts,
            dtype,
            _fit_exponent(z_scores, starts),
        )

    def predict_scores(self, objects: Objects, correction: Correction) -> Predictions:
        """Score each object by its distance from each class's nearest example."""
        ranges = list(map(tuple, (self.ranges / correction.gains).tolist()))
        sizes, features = _compute_haralick_features(objects, self.relations, self.levels, ranges)
        z_scores = np.nan_to_num((features - self.feature_means) / self.feature_stds)
        batch_count = 1 + len(z_scores) * len(self.examples) // _DISTANCES_PER_BATCH
        distances = np.vstack(
            [
                np.minimum.reduceat(cdist(batch, self.examples), self.class_starts, axis=1)
                for batch in np.array_split(z_scores, batch_count)
            ]
        )
        distances[sizes == 0] = np.nan
        return Predictions(-distances / _TEMPERATURE, distances.min(1) / self._novelty_threshold)

    def calibrate_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert scores to log-probabilities, up to a constant. Their order does not change."""
        if self.calibration_exponent is None:
            return scores
        return -self.calibration_exponent * np.log(_MIN_DISTANCE - _TEMPERATURE * scores)

    @cached_property
    def _novelty_threshold(self) -> float:
        """The INLIER_FRACTION quantile of the examples' nearest-neighbour distances."""
        subset = self.examples[:: 1 + len(self.examples) ** 2 // _DISTANCES_PER_BATCH]
        distances = np.partition(cdist(subset, self.examples), 1)[:, 1]
        return max(float(np.quantile(distances, INLIER_FRACTION)), _MIN_NOVELTY_THRESHOLD)

    def check_format_2_scale(self, objects: Objects) -> None:
        """Reject another dtype on another scale, for a model file that has no `ValueScale`."""
        if (dtype := objects.dtype) == self.dtype:
            return
        image_ranges = resolve_channel_ranges(objects.stack, objects.labels, None)
        for image_range, training_range in zip(image_ranges, self.ranges, strict=True):
            spans = (image_range[1] - image_range[0], training_range[1] - training_range[0])
            if 0 < _MAX_RANGE_RATIO * min(spans) < max(spans):
                raise ValueError(
                    f"The model was trained on {self.dtype} values in {training_range}, but this "
                    f"image has {dtype} values in {image_range}. Rescale it, or use "
                    f"method='multiscale'."
                )


def _fit_exponent(examples: np.ndarray, class_starts: np.ndarray) -> float:
    """Return the maximum a posteriori exponent, with each example left out in turn."""
    sizes = np.diff(class_starts, append=len(examples))
    classes = np.arange(len(sizes)).repeat(sizes)
    rows = np.flatnonzero(sizes[classes] > 1)[:: 1 + len(examples) ** 2 // _DISTANCES_PER_BATCH]
    distances = cdist(examples[rows], examples)
    distances[range(len(rows)), rows] = np.inf
    log_distances = np.log(_MIN_DISTANCE + np.minimum.reduceat(distances, class_starts, axis=1))
    median = np.clip(_PRIOR_EXPONENT_PER_CLASS * len(sizes), *_PRIOR_EXPONENT_LIMITS)
    exponents = median * np.exp(_LOG_EXPONENT_GRID)
    log_likelihoods = [
        log_softmax(-exponent * log_distances, 1)[range(len(rows)), classes[rows]].sum()
        for exponent in exponents
    ]
    log_priors = -((_LOG_EXPONENT_GRID / _PRIOR_LOG_EXPONENT_STD) ** 2) / 2
    return float(exponents[(log_priors + log_likelihoods).argmax()])


def _compute_example_features(
    examples: list[Objects], relations: tuple[Relation, ...], levels: int, ranges: list[ValueRange]
) -> np.ndarray:
    return np.vstack(
        [
            _compute_haralick_features(example, relations, levels, ranges)[1]
            for example in track_progress(examples)
        ]
    )


def _compute_haralick_features(
    objects: Objects, relations: tuple[Relation, ...], levels: int, ranges: list[ValueRange]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each object's valid pixel count, and six features for every matrix and channel."""
    columns = []
    for pixels, value_range in zip(objects.stack.channels, ranges, strict=True):
        sizes, _, values = compute_object_features(
            pixels,
            objects.labels,
            objects.index,
            relations,
            objects.stack.spacing,
            levels,
            value_range,
            len(PAPER_FEATURES),
        )
        columns += [part.reshape(len(sizes), part.shape[1] * part.shape[2]) for part in values]
    return sizes, np.hstack(columns)
