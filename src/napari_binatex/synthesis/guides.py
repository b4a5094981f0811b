"""Guides: variables that are known where the image is not, such as another band or a depth.

A regression predicts the image's features from its guides (`GuideRegression`). The prediction joins
the patch distance as further feature channels, whose contrast is thus that of what the guides
explain. Where a match has another prediction than the output, the difference is added to it, as in
conditioning by kriging (`Guidance`). Guides that fail cross-validation are not used at all.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from ..core.image_stack import Array, as_array, broadcast_mask, is_lazy
from ..core.progress import track_progress
from ..core.sampling import Sample, compute_distance_transform
from .patchmatch.array_ops import downsample, downsample_features, subsample_mask
from .patchmatch.encoding import PhaseEncoding
from .patchmatch.exemplar import Exemplar, ExemplarSection, SourceWeightFunction
from .patchmatch.nnf import Canvas, NearestNeighbourField
from .patchmatch.optimisation import PatchOptimiser
from .patchmatch.reconstruction import reconstruct_values
from .patchmatch.voting import compute_votes
from .value_kinds import is_label_map

_SAMPLE_SIZE = 1 << 14
_MIN_SAMPLE_SIZE = 32
# The distance from a hole, in pixels, at which a pixel has half the weight in the regression.
_HALF_WEIGHT_DISTANCE = 16
# Cross-validation holds out blocks of this length, by number of axes, since pixels are correlated.
_BLOCK_LENGTH = {2: 32, 3: 16}
_FOLD_COUNT = 5
_RIDGE_PENALTIES = (1e-6, 1e-3, 0.03, 1.0)
# A regression is used if it lowers the held-out error by this many standard errors over the blocks,
# and by this fraction.
_MIN_T_STATISTIC = 2.0
_MIN_SCORE = 0.01
_KNOT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_MAX_CATEGORIES = 24
# With more guides than this, as in a spectrum, each gives only its value and its local mean.
_MAX_EXPANDED_GUIDES = 6
# The most frequent combinations of valid guides each get a regression of their own.
_MAX_COMBINATIONS = 6
# A guide's nearest valid value is used up to this many pixels into its gaps.
_MAX_EXTRAPOLATION = 1
# The probability of each phase is predicted for up to this many phases.
_MAX_PREDICTED_PHASES = 16
_HISTOGRAM_BIN_WIDTH = 8
# Adding the difference between two predictions blurs or roughens a texture, unless they have its
# detail. These are the R² of that detail from which the difference is added in full: to the
# features of the finest level, and to the final values.
_FULL_SHIFT_SCORE = 0.6
_FULL_CORRECTION_SCORE = 0.8
# The log odds by which the guides must favour another phase, to change a pixel inside a drawn one.
_DRAWN_LOG_ODDS = 2.5
_MIN_PROBABILITY = 0.002


def format_guide_note(scores: Sequence[float]) -> str:
    """Return a sentence, after a space, on the R² of the guides around each hole."""
    if not scores:
        return ""
    if not max(scores):
        return " The guides do not predict the known values, so they were not used."
    return f" The guides explain {np.mean(scores):.0%} of the variance."


def read_guides(guide: Any, shape: tuple[int, ...], name: str = "guide") -> list[Array]:
    """Validate None, an array or a list of arrays. Return floats of `shape`, with NaN in gaps."""
    if guide is None:
        return []
    is_list = isinstance(guide, list | tuple) and all(np.ndim(item) >= 2 for item in guide)
    return [read_map(item, shape, name) for item in (guide if is_list else [guide])]


def read_map(values: Any, shape: tuple[int, ...], name: str) -> Array:
    """Broadcast a variable on a grid to `shape`, as floats with NaN where it is masked."""
    array = as_array(values, name)
    lengths = zip(array.shape[::-1], shape[::-1], strict=False)
    if not 2 <= array.ndim <= len(shape) or any(n not in (1, length) for n, length in lengths):
        raise ValueError(
            f"{name} has shape {array.shape}, but must be on the grid of shape {shape}, or on one "
            f"plane of it. Resample it, or pass its channels separately."
        )
    return broadcast_mask(convert_to_float(array), shape)


def convert_to_float(array: Array) -> Array:
    """Return a copy in floats, with NaN at masked pixels. A lazy array stays lazy."""
    floats = array.astype(np.result_type(array.dtype, np.float32))
    if is_lazy(array):
        return floats.map_blocks(np.ma.filled, np.nan, meta=np.empty(0, floats.dtype))
    return np.ma.filled(floats, np.nan)


class _GuideBasis:
    """Expands one guide into the predictors of a linear model, from its values at `pixels`."""

    def __init__(self, guide: Sample, pixels: np.ndarray, *, is_expanded: bool) -> None:
        values = guide.values[0, *pixels][guide.known[*pixels]].astype(float)
        values = values if len(values) else np.zeros(1)
        levels, counts = np.unique(values, return_counts=True)
        is_discrete = len(values) > len(levels) * 4 and not (levels % 1).any()
        self.is_categorical = len(levels) <= _MAX_CATEGORIES or (
            is_discrete and _is_label_map(guide)
        )
        self._categories = levels[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]]
        self._is_expanded = is_expanded
        # Clipping keeps hot pixels from dominating the fit, and limits extrapolation.
        low, high = np.quantile(values, [0.001, 0.999])
        self._mean = values.clip(low, high).mean()
        self._scale = (high - low) or 1.0
        self._limits = (2 * low - high, 2 * high - low)
        self._knots = (np.quantile(values, _KNOT_QUANTILES) - self._mean) / self._scale

    def iter_predictors(self, guide: Sample, axes: list[int]) -> Iterator[np.ndarray]:
        """Yield the predictors one by one, which saves memory."""

        def smooth(array: np.ndarray, sigma: float) -> np.ndarray:
            return ndimage.gaussian_filter(array, sigma, output=np.float32, truncate=2.5, axes=axes)

        raw = np.nan_to_num(guide.extrapolated_values[0])
        values = ((raw.clip(*self._limits) - self._mean) / self._scale).astype(np.float32)
        fine = smooth(values, 1)
        yield from (values, fine)
        if not self._is_expanded:
            return
        if self.is_categorical:
            for category in self._categories:
                indicator = raw == category
                yield from (indicator, smooth(indicator, 1.5))
            is_boundary = ndimage.morphological_gradient(raw, 3, axes=axes) > 0
            yield from (is_boundary, smooth(is_boundary, 1.5))
        else:
            for knot in self._knots.astype(np.float32):
                yield from (np.maximum(values, knot), np.maximum(fine, knot))
            yield smooth(abs(values - fine), 2)  # The local roughness.
        medium = smooth(fine, 2)
        yield from (medium, smooth(medium, 4))
        for axis in axes:  # Gradients model a guide that is shifted, or that responds to edges.
            yield from (ndimage.correlate1d(array, [-1, 0, 1], axis) for array in (values, medium))


def _is_label_map(guide: Sample) -> bool:
    try:
        return is_label_map(guide.values[0], guide.known)
    except ValueError:  # Its values form ordered bands, which also serve as numbers.
        return False


class _LinearModel(NamedTuple):
    """A ridge regression on some of the guides, followed by a piecewise-linear calibration."""

    guide_mask: np.ndarray  # (guides,): those that it needs.
    score: float  # The cross-validated R².
    coefficients: np.ndarray  # (1 + predictors, targets), the intercept first.
    curves: list[tuple[np.ndarray, np.ndarray]]  # Per target: the knots, and the values there.


class Prediction(NamedTuple):
    values: np.ndarray  # (targets, planes, rows, columns)
    scores: np.ndarray  # Per pixel: the R² of the guides that are valid there.


class GuideRegression:
    """Predicts (targets, ...) arrays from guides, with a model for each combination of gaps.

    It is fitted at (3, n) `pixels`, and scored on `targets[first_scored:]`. `output_guides` are
    those of the pixels to draw, as (guides, pixels). `covariates` are further linear predictors.

    Attributes
    ----------
    score : float
        The cross-validated R² of the best model; 0 if the guides predict nothing.
    mean : (targets, 1, 1, 1) array
    """

    def __init__(
        self,
        guides: np.ndarray,
        targets: np.ndarray,
        first_scored: int,
        pixels: np.ndarray,
        axes: list[int],
        output_guides: np.ndarray,
        covariates: Sequence[np.ndarray] = (),
    ) -> None:
        self._axes = axes
        samples = [Sample.from_channels([guide]) for guide in guides]
        is_expanded = len(guides) <= _MAX_EXPANDED_GUIDES
        self._bases = [_GuideBasis(guide, pixels, is_expanded=is_expanded) for guide in samples]
        columns = [(k, array[*pixels]) for k, array in self._iter_predictors(samples, covariates)]
        guide_indices = np.array([k for k, _ in columns])
        design = np.array([column for _, column in columns], float).T
        observed = targets[:, *pixels].T.astype(float)
        self.mean = observed.mean(0).astype(np.float32)[:, None, None, None]
        block_length = _BLOCK_LENGTH[max(len(axes), 2)]
        block_shape = ((np.ptp(pixels, axis=1) + 1) // 4).clip(1, block_length)
        blocks = pixels // block_shape[:, None]
        is_valid = np.isfinite(guides[:, *pixels])
        self._models = []
        for guide_mask in _list_combinations(np.isfinite(output_guides)):
            rows = is_valid[guide_mask].all(0)
            # Covariates have the index -1, and columns of zeros get no coefficients.
            selected = design[rows] * np.append(guide_mask, True)[guide_indices]
            if fit := _fit_ridge(selected, observed[rows], first_scored, blocks[:, rows]):
                self._models.append(_LinearModel(guide_mask, *fit))
        self._models.sort(key=lambda model: model.score)
        self.score = self._models[-1].score if self._models else 0.0

    def _iter_predictors(
        self, guides: list[Sample], covariates: Sequence[np.ndarray]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each predictor, with the index of its guide."""
        for index in track_progress(range(len(guides))):
            for predictor in self._bases[index].iter_predictors(guides[index], self._axes):
                yield index, predictor
        yield from ((-1, covariate) for covariate in covariates)

    def predict_targets(
        self, guides: np.ndarray, covariates: Sequence[np.ndarray] = ()
    ) -> Prediction:
        """Apply at each pixel the best model whose guides are valid there; or else the mean."""
        samples = [Sample.from_channels([guide]) for guide in guides]
        is_valid = np.array([s.distance_to_known <= _MAX_EXTRAPOLATION for s in samples])
        choices = np.full(guides.shape[1:], -1, np.int8)
        for index, model in enumerate(self._models):
            choices[is_valid[model.guide_mask].all(0)] = index
        table = np.stack([model.coefficients for model in self._models], -1).astype(np.float32)
        lookup = choices if len(self._models) > 1 else 0
        values = np.zeros((len(self.mean), *choices.shape), np.float32)
        predictors = (predictor for _, predictor in self._iter_predictors(samples, covariates))
        for coefficients, predictor in zip(table, chain([1], predictors), strict=True):
            for target, coefficient in zip(values, coefficients, strict=True):
                target += coefficient[lookup] * predictor
        for index, model in enumerate(self._models):
            is_selected = choices == index
            for target, curve in zip(values, model.curves, strict=True):
                target[is_selected] = np.interp(target[is_selected], *curve)
        scores = np.array([*(model.score for model in self._models), 0], np.float32)[choices]
        return Prediction(np.where(choices < 0, self.mean, values), scores)

    def complete_prediction(self, prediction: Prediction, targets: np.ndarray) -> np.ndarray:
        """Return the best model's prediction, estimated from `targets` where guides are missing."""
        gain = (self.score - prediction.scores) / np.maximum(1 - prediction.scores, 1e-6)
        return np.asarray(prediction.values + gain * (targets - prediction.values), np.float32)


def _list_combinations(is_valid: np.ndarray) -> list[np.ndarray]:
    """List the frequent columns of a (guides, pixels) mask, and each guide alone if few."""
    sampled = is_valid[:, :: is_valid.shape[1] // _SAMPLE_SIZE | 1]
    masks, counts = np.unique(sampled, axis=1, return_counts=True)
    frequent = masks.T[np.argsort(-counts, kind="stable")[:_MAX_COMBINATIONS]]
    singles = np.diag(is_valid.any(1))[: len(is_valid) * (len(is_valid) <= _MAX_EXPANDED_GUIDES)]
    return [mask for mask in np.unique(np.vstack([frequent, singles]), axis=0) if mask.any()]


def _fit_ridge(
    design: np.ndarray, observed: np.ndarray, first_scored: int, blocks: np.ndarray
) -> tuple[float, np.ndarray, list[tuple[np.ndarray, np.ndarray]]] | None:
    """Return the fields of a `_LinearModel`, or None unless it predicts the held-out `blocks`."""
    folds = (3, 2, 1) @ blocks % _FOLD_COUNT
    if len(design) < _MIN_SAMPLE_SIZE or not np.ptp(folds):
        return None
    means = design.mean(0)
    scales = np.where(design.std(0) > 1e-9, design.std(0), np.inf)
    design = np.c_[np.ones(len(design)), (design - means) / scales]
    scored_std = observed[:, first_scored:].std(0)
    error_weights = 1 / np.where(scored_std > 0, scored_std, np.inf) ** 2
    test_sets = [folds == fold for fold in np.unique(folds)]
    grams = np.array([design[rows].T @ design[rows] for rows in test_sets])
    moments = np.array([design[rows].T @ observed[rows] for rows in test_sets])
    ridge = np.diag(np.r_[0, np.full(len(means), len(design))])

    def predict_held_out(penalty: float) -> np.ndarray:
        solutions = np.linalg.solve(
            grams.sum(0) - grams + penalty * ridge, moments.sum(0) - moments
        )
        predicted = np.empty_like(observed)
        for rows, solution in zip(test_sets, solutions, strict=True):
            predicted[rows] = design[rows] @ solution
        return predicted

    def compute_errors(predicted: np.ndarray) -> np.ndarray:
        return np.asarray((predicted - observed)[:, first_scored:] ** 2 @ error_weights)

    candidates = {penalty: predict_held_out(penalty) for penalty in _RIDGE_PENALTIES}
    penalty = min(candidates, key=lambda key: compute_errors(candidates[key]).sum())
    held_out = candidates[penalty]
    baseline = compute_errors(observed.mean(0))
    block_indices = np.ravel_multi_index(tuple(blocks), blocks.max(1) + 1)
    block_sizes = np.bincount(block_indices)
    gains = np.bincount(block_indices, baseline - compute_errors(held_out))
    deviations = gains - block_sizes * gains.sum() / len(design)
    min_gain = max(_MIN_T_STATISTIC * np.linalg.norm(deviations), _MIN_SCORE * baseline.sum())
    if gains.sum() <= min(min_gain, baseline.sum() / 2):
        return None

    solution = np.linalg.solve(grams.sum(0) + penalty * ridge, moments.sum(0))
    slopes = solution[1:] / scales[:, None]
    coefficients = np.vstack([solution[0] - means @ slopes, slopes])
    curves = list(map(_fit_curve, held_out.T, observed.T))
    calibrated = np.transpose([np.interp(x, *c) for x, c in zip(held_out.T, curves, strict=True)])
    return 1 - compute_errors(calibrated).sum() / baseline.sum(), coefficients, curves


def _fit_curve(predicted: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a non-decreasing polyline, which corrects saturation and overfitting."""
    low, high = predicted.min(), predicted.max()
    # Midway between quantiles and equal steps, since predictions of phases are bimodal.
    levels = np.linspace(0, 1, 9)
    knots = (np.quantile(predicted, levels) + low + (high - low) * levels) / 2
    hats = np.transpose([np.interp(predicted, knots, row) for row in np.eye(len(knots))])
    # A weak prior toward the identity determines the knots that have no data.
    values = np.linalg.solve(hats.T @ hats + np.eye(len(knots)), hats.T @ observed + knots)
    values = np.maximum.accumulate(values)
    # Beyond the data the slope is 1, within the range of the observed values.
    below, above = max(values[0] - observed.min(), 0), max(observed.max() - values[-1], 0)
    return (
        np.r_[low - below, knots, high + above],
        np.r_[values[0] - below, values, values[-1] + above],
    )


def _compute_targets(exemplar: Exemplar, sample: Sample, features: np.ndarray) -> np.ndarray:
    """Stack the features, and then the grey values or the indicator of each phase."""
    encoding = exemplar.encoding
    values = sample.extrapolated_values
    if isinstance(encoding, PhaseEncoding):
        phase_count = len(encoding.keys) * (len(encoding.keys) <= _MAX_PREDICTED_PHASES)
        values = encoding.compute_labels(values) == np.arange(phase_count)[:, None, None, None]
    return np.concatenate([features, values], dtype=np.float32, casting="unsafe")


def _compute_features(exemplar: Exemplar, values: np.ndarray) -> np.ndarray:
    spacing = {axis: exemplar.spacing[axis] for axis in sorted(exemplar.correlation_lengths)}
    return exemplar.encoding.compute_features(values, spacing)


def _to_features(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.round().clip(0, 255), np.uint8)


def _score_detail(exemplar: Exemplar, prediction: np.ndarray) -> float:
    """Return the R² of the prediction for the differences between neighbours in the exemplar."""
    section = exemplar.sections[0]
    known = section.sample.known
    features = exemplar.features[0]
    observed, predicted = section.sample.extrapolated_values, prediction[len(features) :]
    if isinstance(exemplar.encoding, PhaseEncoding):
        observed, predicted = features, prediction[: len(features)]
    pixels = subsample_mask(known, _SAMPLE_SIZE)
    errors = totals = np.zeros(len(observed))
    for axis in section.patch_axes:
        previous = (pixels - np.eye(3, dtype=int)[axis, :, None]).clip(0)
        actual, expected = (
            np.subtract(array[:, *pixels], array[:, *previous], dtype=float) * known[*previous]
            for array in (observed, predicted)
        )
        errors = errors + ((actual - expected) ** 2).sum(1)
        totals = totals + (actual**2).sum(1)
    return float(np.mean((totals - errors).clip(0) / totals.clip(1e-300)))


class GuidedExemplar:
    """An exemplar, with the guides' `predictions` for each of its sections.

    Attributes
    ----------
    exemplar : Exemplar
        A copy whose patches also have the predicted features.
    residual_exemplar : Exemplar
        For grey values: a copy whose values are the residuals from the prediction.
    detail_score : float
        The R² of the prediction's gradients.
    correction_gain : float
        The fraction of the prediction that is subtracted from the sources, and added to the output.
    """

    def __init__(
        self, exemplar: Exemplar, regression: GuideRegression, predictions: list[np.ndarray]
    ) -> None:
        self.regression = regression
        self.detail_score = _score_detail(exemplar, predictions[0])
        self.correction_gain = np.float32(min(self.detail_score / _FULL_CORRECTION_SCORE, 1) ** 2)
        self.feature_count = count = len(exemplar.features[0])
        self.features = [_to_features(prediction[:count]) for prediction in predictions]
        self.exemplar = copy(exemplar)
        self.exemplar.patch_indexes = exemplar.build_patch_indexes(
            [np.concatenate(pair) for pair in zip(exemplar.features, self.features, strict=True)]
        )
        self.residual_exemplar = copy(self.exemplar)
        if not isinstance(exemplar.encoding, PhaseEncoding):
            self.residual_exemplar.sections = [
                section._replace(sample=self.subtract_prediction(section.sample, prediction))
                for section, prediction in zip(exemplar.sections, predictions, strict=True)
            ]

    def subtract_prediction(self, sample: Sample, prediction: np.ndarray) -> Sample:
        """Return the residuals of a grey sample, about its mean."""
        deviations = (prediction - self.regression.mean)[self.feature_count :]
        return Sample(sample.values - self.correction_gain * deviations, sample.known)


@dataclass(frozen=True)
class Guidance:
    """What the guides predict on the grid of one output."""

    source: GuidedExemplar
    prediction: np.ndarray  # (targets, planes, rows, columns)
    confidence: np.ndarray  # Per pixel: 1 where the best guides are valid, and 0 where none is.

    @classmethod
    def from_guides(cls, source: GuidedExemplar, guides: np.ndarray) -> Guidance:
        prediction = source.regression.predict_targets(guides)
        return cls(source, prediction.values, prediction.scores / source.regression.score)

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> Guidance:
        """Crop or pad, by a function of one (planes, rows, columns) array."""
        prediction = np.array(list(map(function, self.prediction)))
        return replace(self, prediction=prediction, confidence=function(self.confidence))

    @cached_property
    def features(self) -> np.ndarray:
        return _to_features(self.prediction[: self.source.feature_count])

    @cached_property
    def _pyramid(self) -> list[tuple[np.ndarray, np.ndarray]]:
        pyramid = [(self.features, self.confidence)]
        for axes in self.source.exemplar.downsampled_axes:
            features, confidence = pyramid[-1]
            pyramid.append((downsample_features(features, axes), downsample(confidence, axes)))
        return pyramid

    def _compute_shift(self, level: int, matched: np.ndarray) -> np.ndarray:
        """Return the output's predicted features, minus their expectation given the `matched`."""
        features, confidence = self._pyramid[level]
        mean = self.source.regression.mean[: len(features)]
        return np.asarray(features - mean - confidence * (matched - mean))

    def constrain_canvas(self, level: int, canvas: Canvas) -> None:
        """Replace the matches' prediction by the output's, and keep their residuals."""
        features, matched = np.split(canvas.features[:, *canvas.inner_box], 2)
        shift = self._compute_shift(level, matched) * canvas.free[canvas.inner_box]
        gain = 1 if level else min(self.source.detail_score / _FULL_SHIFT_SCORE, 1)
        features[:] = _to_features(features + gain * shift)
        matched[:] = _to_features(matched + shift)

    def reweight_sources(
        self, source_weights: SourceWeightFunction, free: np.ndarray
    ) -> SourceWeightFunction:
        """Give the prediction the same histogram in the sources as at the `free` pixels."""
        bin_count = 256 // _HISTOGRAM_BIN_WIDTH
        output_bins = self.features[0][free] // _HISTOGRAM_BIN_WIDTH
        expected = np.bincount(output_bins, self.confidence[free], bin_count) / max(free.sum(), 1)
        axes = [section.axes for section in self.source.exemplar.sections]

        def get_weights(section: ExemplarSection, pixels: np.ndarray) -> np.ndarray:
            weights = source_weights(section, pixels) + 1e-6
            bins = (
                self.source.features[axes.index(section.axes)][0, *pixels] // _HISTOGRAM_BIN_WIDTH
            )
            observed = np.bincount(bins, weights, bin_count) / weights.sum()
            ratios = expected / (observed + 1e-3) + max(1 - expected.sum(), 0.01)
            return np.asarray(weights * ratios[bins] / ratios.max())

        return get_weights

    def reconstruct_values(
        self,
        optimiser: PatchOptimiser,
        fields: list[NearestNeighbourField],
        source_weights: SourceWeightFunction,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return the matches' values, corrected by the difference between the predictions."""
        source = self.source
        encoding = source.exemplar.encoding
        if isinstance(encoding, PhaseEncoding):
            values = reconstruct_values(optimiser, fields, source_weights, rng)
            matched = compute_votes(fields[0])[source.feature_count :, *fields[0].canvas.inner_box]
            shift = source.correction_gain * self._compute_shift(0, matched)
            features = _compute_features(source.exemplar, values) + shift
            labels = encoding.classify_features(features)
            if self.predicts_phases:
                labels = self._replace_unlikely_labels(labels)
            return np.where(optimiser.free, encoding.phase_values[:, labels], values)
        residual_optimiser = copy(optimiser)
        residual_optimiser.exemplar = source.residual_exemplar
        residual_optimiser.sample = source.subtract_prediction(optimiser.sample, self.prediction)
        values = reconstruct_values(residual_optimiser, fields, source_weights, rng)
        if (self.confidence[optimiser.free] < 1).any():
            unguided = reconstruct_values(optimiser, fields, source_weights, rng)
            values = unguided + self.confidence * (values - unguided)
        deviations = (self.prediction - source.regression.mean)[source.feature_count :]
        return np.asarray(values + source.correction_gain * deviations)

    def _replace_unlikely_labels(self, labels: np.ndarray) -> np.ndarray:
        """Weigh the drawn `labels` against the likelihood of the guides, pixel by pixel."""
        count = self.source.feature_count
        scores = np.log(_compute_likelihoods(self.prediction, self.source.regression.mean)[count:])
        scores *= self.source.correction_gain
        for label, score in enumerate(scores):
            is_drawn = labels == label
            # The local density makes boundaries move before isolated pixels appear.
            density = ndimage.gaussian_filter(is_drawn, 1, output=np.float32)
            score += _DRAWN_LOG_ODDS * (is_drawn + density) / 2
        return np.asarray(scores.argmax(0))

    @property
    def predicts_phases(self) -> bool:
        return len(self.prediction) > self.source.feature_count

    def compute_likelihoods(self, phases: np.ndarray, hole: np.ndarray) -> np.ndarray:
        """Return (phases, hole pixels) likelihoods of the guides, for (channels, phases) values."""
        encoding = self.source.exemplar.encoding
        assert isinstance(encoding, PhaseEncoding)
        indices = self.source.feature_count + encoding.compute_labels(phases).astype(int)
        priors = self.source.regression.mean[indices, 0, 0]
        return _compute_likelihoods(self.prediction[:, hole][indices], priors)


def _compute_likelihoods(probabilities: np.ndarray, priors: np.ndarray) -> np.ndarray:
    return np.asarray(probabilities.clip(_MIN_PROBABILITY) / priors.clip(_MIN_PROBABILITY))


def fit_hole_guidance(
    exemplar: Exemplar,
    sample: Sample,
    hole: np.ndarray,
    guides: np.ndarray,
    illumination: np.ndarray | None = None,
) -> Guidance | None:
    """Fit `guides` to the known pixels of `sample`. Return None if they predict nothing.

    `illumination` has been subtracted from the sample, but not from the guides.
    """
    is_usable = sample.known & np.isfinite(guides).any(0)
    if np.count_nonzero(is_usable) < _MIN_SAMPLE_SIZE or not exemplar.correlation_lengths:
        return None
    pixels = subsample_mask(is_usable, 16 * _SAMPLE_SIZE)
    weights = 1 / (1 + (compute_distance_transform(hole)[0][*pixels] / _HALF_WEIGHT_DISTANCE) ** 2)
    # Systematic resampling: pixels near the hole are drawn more often.
    quantiles = (np.arange(_SAMPLE_SIZE) + 0.5) / _SAMPLE_SIZE
    pixels = pixels[:, weights.cumsum().searchsorted(quantiles * weights.sum())]
    is_own_sample = exemplar.sections[0].sample is sample
    features = (
        exemplar.features[0]
        if is_own_sample
        else _compute_features(exemplar, sample.extrapolated_values)
    )
    targets = _compute_targets(exemplar, sample, features)
    covariates = [] if illumination is None else list(illumination)
    axes = sorted(exemplar.correlation_lengths)
    first_scored = len(features) % len(targets)
    regression = GuideRegression(
        guides, targets, first_scored, pixels, axes, guides[:, hole], covariates
    )
    if not regression.score:
        return None
    prediction = regression.predict_targets(guides, covariates)
    completed = regression.complete_prediction(prediction, targets)
    source_predictions = [completed]
    if not is_own_sample:  # Another example has no guides: they are one large gap there.
        no_guides = Prediction(regression.mean, np.zeros((), np.float32))
        source_predictions = [
            regression.complete_prediction(no_guides, _compute_targets(exemplar, s.sample, f))
            for s, f in zip(exemplar.sections, exemplar.features, strict=True)
        ]
    return Guidance(
        GuidedExemplar(exemplar, regression, source_predictions),
        np.where(sample.known, completed, prediction.values),
        np.where(sample.known, np.float32(1), prediction.scores / np.float32(regression.score)),
    )


def fit_source_guides(
    exemplar: Exemplar, source_guides: list[np.ndarray], guides: list[np.ndarray]
) -> GuidedExemplar | None:
    """Fit the guides of each section to its values. Return None if they predict nothing.

    `guides` are the same variables on the output's grid.
    """
    if (counts := {len(arrays) for arrays in source_guides}) != {len(guides)}:
        raise ValueError(
            f"guide has {len(guides)} array(s), but source_guide has "
            f"{max(counts - {len(guides)})}. Pass the same variables in the same order."
        )
    output_guides = np.reshape(guides, (len(guides), -1))
    for index, (source, output) in enumerate(zip(source_guides[0], output_guides, strict=True)):
        _check_guide_scale(index, source[np.isfinite(source)], output[np.isfinite(output)])
    section = exemplar.sections[0]
    targets = [
        _compute_targets(exemplar, s.sample, features)
        for s, features in zip(exemplar.sections, exemplar.features, strict=True)
    ]
    is_usable = section.sample.known & np.isfinite(source_guides[0]).any(0)
    if not (is_usable.any() and section.patch_axes):
        return None
    regression = GuideRegression(
        source_guides[0],
        targets[0],
        len(exemplar.features[0]) % len(targets[0]),
        subsample_mask(is_usable, _SAMPLE_SIZE),
        section.patch_axes,
        output_guides,
    )
    if not regression.score:
        return None
    predictions = map(regression.predict_targets, source_guides)
    completed = map(regression.complete_prediction, predictions, targets)
    return GuidedExemplar(exemplar, regression, list(completed))


def _check_guide_scale(index: int, source: np.ndarray, output: np.ndarray) -> None:
    """Raise ValueError if the valid values of a guide and its source guide hardly overlap."""
    if not len(source):
        raise ValueError(f"source_guide {index} has no valid values. Remove it from both lists.")
    tolerance = np.ptp(source) / 4
    if (
        len(output)
        and not source.min() - tolerance <= np.median(output) <= source.max() + tolerance
    ):
        raise ValueError(
            f"guide {index} ranges from {output.min():g} to {output.max():g}, but its source_guide "
            f"from {source.min():g} to {source.max():g}. Put both on one scale."
        )
