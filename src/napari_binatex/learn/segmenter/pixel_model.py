"""The model of pixel classes, such as membranes, particles, stains and phases.

It is a small neural network, which trains in a few hundredths of a second, with local corrections
for the strokes that the network misclassifies.

References
----------
D. Kingma and J. Ba, Adam: a method for stochastic optimization, 2015.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import float32
from scipy import ndimage

from ..linalg import Discriminant, apply_softmax
from .filter_bank import FeatureLayout, apply_gaussian, apply_guided_filter
from .tile_features import TileFeatures
from .training_samples import MIN_FEATURE_STD, SAMPLE_COUNT, FeatureSamples, MosaicSamples

# Prediction.
# Classes are fitted with equal priors, and then weighted by their area fractions to this power.
# At 0 rare classes are over-segmented; at 1 they lose their faint parts. It is by whether
# the image has colour: stained objects are often faint.
_PRIOR_EXPONENTS = {False: 0.65, True: 0.45}
# By `ndim`: a volume has more neighbours within the same distance.
_SMOOTHING_SIGMAS = {2: 1.8, 3: 0.7}
# The support of a class that no neighbour has, so that a distinct thin line survives smoothing.
_MIN_SUPPORT = 0.1
# Of the guided filter. The variance is relative to that of the guide in the training images.
_GUIDED_SIGMA = 4.0
_MIN_GUIDE_VARIANCE = 0.15
# After that filter, the density of corrected pixels is added, cubed to ignore isolated ones.
_CORRECTION_SIGMA = 1.2
_CORRECTION_WEIGHT = 6.0
# A connected region is noise if the sum of its pixels' margins over the next class is lower.
_MIN_REGION_EVIDENCE = 10.0
# By `ndim`. Strokes avoid ambiguous pixels, which leaves 2-D probabilities overconfident.
_CALIBRATION_EXPONENTS = {2: 0.8, 3: 1.0}
# A batch fits in the processor's cache.
_PIXELS_PER_BATCH = 4096

# Training.
_MIN_HIDDEN_UNITS = 24
_STEP_COUNT = 100
_BATCH_SIZE = 256
_LEARNING_RATE = 0.05
_ADAM_BETA_1 = 0.9
_ADAM_BETA_2 = 0.99
# Both regularise the network away from the annotations, at the cost of fitting atypical strokes.
# The noise is in units of the standardised features.
_WEIGHT_DECAY = 0.015
_INPUT_NOISE = 0.35
# Of the log contrast of colour samples, which varies between slides whatever the correction.
_STAIN_NOISE = 0.25
# Unannotated samples join the training if an initial network gives them this probability.
_MIN_SELF_TRAINING_PROBABILITY = 0.75
_INITIAL_STEP_COUNT = 40
# If more samples have it, the classes are unambiguous, and wide smoothing would only round them.
_MAX_CONFIDENT_FRACTION = 0.98
# A sample's weight is its predicted probability to this power, so that a few outlying strokes do
# not move a decision boundary. Higher values ignore the rarer modes of a class.
_ROBUSTNESS_EXPONENT = 0.25
# A discriminant replaces a network with at least this error rate, if it has this fraction of it.
_MIN_REPLACED_ERROR_RATE = 0.05
_MAX_ERROR_RATIO = 0.4
_MAX_SELECTION_SAMPLES = 8000

# Corrections.
# A stroke is corrected if the network misclassifies more than this fraction. Any stroke may stray.
_MAX_ERROR_RATE = 0.35
# Each ellipsoid costs time for every pixel.
_MAX_ELLIPSOIDS = 48
_MAX_CANDIDATES = 256
# Of a standardised feature within a stroke.
_MIN_CORRECTION_STD = 0.05
# An ellipsoid's radius, as a fraction of the distance to the nearest sample of another class.
_RADIUS_FRACTION = 0.7
# The probability that an ellipsoid gives its class.
_CORRECTION_PROBABILITY = 0.9


@dataclass(frozen=True)
class PixelModel:
    """A network and its corrections, on the standardised features (x - centre) * gain."""

    centre: np.ndarray  # (features, 1)
    gain: np.ndarray
    network: Network
    corrections: Corrections | None
    # Of the features that form the image whose edges the smoothing keeps. None for a plain blur.
    guide_weights: np.ndarray | None

    @classmethod
    def fit(
        cls,
        samples: FeatureSamples,
        classes: np.ndarray,
        image_samples: np.ndarray,
        mosaic: MosaicSamples,
        layout: FeatureLayout,
        size_decay: float,
        rng: np.random.Generator,
    ) -> PixelModel:
        """Fit annotated `samples` to `classes` 0, 1, ...

        `image_samples` is (features, samples) from the whole image, and `size_decay` is from
        `compute_size_decay`.
        """
        # Without the other samples, a rare class would have huge standardised features.
        stride = classes.max() + 1
        pooled = np.hstack(
            [image_samples, samples.features[:, ::stride], mosaic.features[:, ::stride]]
        )
        centre = pooled.mean(1, keepdims=True)
        stds = np.hypot(pooled.std(1), float32(MIN_FEATURE_STD))
        sizes, weights = layout.filter_bank.list_features(*layout[1:])
        gain = (weights * size_decay ** np.log2(sizes.clip(1)) / stds)[:, None]
        features, image_samples, mosaic_features = (
            (values - centre) * gain
            for values in (samples.features, image_samples, mosaic.features)
        )
        is_colour = layout.colour_count > 0

        def fit_network(
            extra_features: np.ndarray, extra_classes: np.ndarray, step_count: int
        ) -> Network:
            augmented = np.hstack([features, extra_features])
            if is_colour:
                augmented *= np.exp(_STAIN_NOISE * rng.standard_normal(augmented.shape[1], float32))
            network = _train_network(augmented, np.append(classes, extra_classes), step_count, rng)
            network = _select_network(network, features, classes, layout.intensity_rows)
            fractions = network.predict_proba(image_samples).mean(1, keepdims=True)
            # The mosaic's classes need no prior, which would bias their areas in other images.
            fractions[mosaic.classes] = fractions[mosaic.classes].max(initial=0)
            log_priors = _PRIOR_EXPONENTS[is_colour] * np.log(fractions + 1e-4)
            return network._replace(output_bias=network.output_bias + log_priors)

        # Wide classes of overlapping intensities need more evidence than a pixel and a few strokes
        # give. Thin classes would lose their faint parts to self-training and to wider smoothing.
        guide_weights = None
        extra_samples: tuple[np.ndarray, np.ndarray] = mosaic_features, mosaic.classes
        painted_areas = np.bincount(classes, samples.weights)
        is_wide = size_decay == 1 and painted_areas.min() > _MIN_REGION_EVIDENCE
        if is_wide and not len(mosaic.classes) and len(layout.spacing) == 2:
            initial_network = fit_network(*extra_samples, _INITIAL_STEP_COUNT)
            probabilities = initial_network.predict_proba(image_samples)
            is_confident = probabilities > _MIN_SELF_TRAINING_PROBABILITY
            if is_confident.any(0).mean() < _MAX_CONFIDENT_FRACTION:
                extra_samples = _sample_confident(is_confident, image_samples, rng)
                guide_weights = _fit_guide(features, classes, layout) * gain[:, 0]
                guide_weights /= (guide_weights @ pooled).std() + 1e-3
        network = fit_network(*extra_samples, _STEP_COUNT)
        corrections = Corrections.fit(network, features, classes, samples.stroke_ids, image_samples)
        return cls(centre, gain, network, corrections, guide_weights)

    def predict_proba(self, tile: TileFeatures) -> np.ndarray:
        """Return (classes, ...) within `tile.support_slices`, combined with the neighbours'."""
        features = tile.get_pixel_features()[: len(self.centre)]
        probabilities, corrected_classes = self._predict_pixels(features)
        spacing = tile.spacing
        if self.guide_weights is None:
            smoothed = apply_gaussian(probabilities, _SMOOTHING_SIGMAS[len(spacing)], spacing)
            smoothed = smoothed + _MIN_SUPPORT
            # The square root, since the pixel already contributes to the smoothed value.
            smoothed *= np.sqrt(probabilities, out=probabilities)
            smoothed **= _CALIBRATION_EXPONENTS[len(spacing)]
        else:
            rows = np.flatnonzero(self.guide_weights)
            guide = np.tensordot(self.guide_weights[rows], features[rows], 1)
            smoothed = apply_guided_filter(
                probabilities, guide, _GUIDED_SIGMA, _MIN_GUIDE_VARIANCE, spacing
            ).clip(1e-3, 1)
            _suppress_weak_regions(smoothed)
            # The guided filter would erase a small correction.
            for index in np.unique(self.corrections.classes) if self.corrections else ():
                density = apply_gaussian(
                    (corrected_classes == index).astype(float32), _CORRECTION_SIGMA, spacing
                )
                smoothed[index] += _CORRECTION_WEIGHT * density**3
        smoothed /= smoothed.sum(0)
        return smoothed

    def _predict_pixels(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (classes, ...) probabilities, and each pixel's corrected class or -1."""
        shape = features.shape[1:]
        features = features.reshape(len(features), -1)
        probabilities = np.empty((len(self.network.output_bias), features.shape[1]), float32)
        corrected_classes = np.full(features.shape[1], -1, np.int8)
        for start in range(0, features.shape[1], _PIXELS_PER_BATCH):
            batch = slice(start, start + _PIXELS_PER_BATCH)
            standardised = (features[:, batch] - self.centre) * self.gain
            probabilities[:, batch] = self.network.predict_proba(standardised)
            if self.corrections is not None:
                indices, classes = self.corrections.find_pixels(standardised)
                indices += start
                probabilities[:, indices] *= 1 - _CORRECTION_PROBABILITY
                probabilities[classes, indices] += _CORRECTION_PROBABILITY
                corrected_classes[indices] = classes
        return probabilities.reshape(-1, *shape), corrected_classes.reshape(shape)


def _suppress_weak_regions(probabilities: np.ndarray) -> None:
    """Give each region with too little evidence to the next class, in (classes, ...) in place.

    The evidence is a sum, so that a small distinct object is kept as well as a large faint one.
    """
    best, second = np.zeros((2, *probabilities.shape[1:]), float32)
    for values in probabilities:
        np.maximum(second, np.minimum(best, values), out=second)
        np.maximum(best, values, out=best)
    margins = best - second
    for values in probabilities:
        mask = values > second
        regions = ndimage.label(mask)[0][mask]
        is_weak = np.bincount(regions, margins[mask]) < _MIN_REGION_EVIDENCE
        mask[mask] = is_weak[regions]
        values[mask] = second[mask] ** 2 / best[mask]


class Network(NamedTuple):
    """One hidden layer of rectified linear units, with a linear skip connection."""

    hidden_weights: np.ndarray  # (hidden, features)
    hidden_bias: np.ndarray  # (hidden, 1)
    output_weights: np.ndarray  # (classes, hidden)
    linear_weights: np.ndarray  # (classes, features)
    output_bias: np.ndarray  # (classes, 1)

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        """Return (classes, pixels) probabilities for float32 (features, pixels)."""
        return self.compute_activations(features)[1]

    def compute_activations(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden activations and the probabilities."""
        hidden = self.hidden_weights @ features
        hidden += self.hidden_bias
        np.maximum(hidden, 0, out=hidden)
        scores = self.output_weights @ hidden + self.linear_weights @ features + self.output_bias
        return hidden, apply_softmax(scores)


def _sample_confident(
    is_confident: np.ndarray, image_samples: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return equally many `image_samples` per row of (classes, samples) `is_confident`."""
    candidates = map(np.flatnonzero, is_confident)
    indices = np.ravel([rng.choice(x, SAMPLE_COUNT) for x in candidates if len(x)]).astype(int)
    return image_samples[:, indices], is_confident[:, indices].argmax(0)


def _fit_guide(features: np.ndarray, classes: np.ndarray, layout: FeatureLayout) -> np.ndarray:
    """Return weights of `features`: the mixture of components that best separates the classes."""
    # The sharpest smoothed version of each component.
    sharp, smoothed = layout.intensity_rows[:2]
    rows = np.append(smoothed[: layout.structure_count], sharp[layout.structure_count :])
    means = np.array([features[rows][:, classes == index].mean(1) for index in np.unique(classes)])
    weights = np.zeros(len(features), float32)
    weights[rows] = np.linalg.svd(means - means.mean(0))[2][0]
    return weights


def _train_network(
    features: np.ndarray, classes: np.ndarray, step_count: int, rng: np.random.Generator
) -> Network:
    """Fit standardised (features, samples) to equally weighted `classes` 0, 1, ...

    Adam minimises the cross-entropy, with a learning rate that decays linearly to zero.
    """
    parameters, network = _initialise_network(len(features), classes.max() + 1, rng)
    features = np.ascontiguousarray(features)  # Otherwise each batch would copy the whole array.
    first_moment = np.zeros_like(parameters)
    second_moment = np.zeros_like(parameters)
    weights = 1 / np.bincount(classes)[classes]
    batches = rng.choice(len(classes), (step_count, _BATCH_SIZE), p=weights / weights.sum())
    # Each batch takes a random slice of this. Drawing new noise would take a third of the time.
    noise_pool = _INPUT_NOISE * rng.standard_normal((len(features), 9 * _BATCH_SIZE), float32)
    for step, batch in enumerate(batches, 1):
        start = rng.integers(8 * _BATCH_SIZE)
        noise = noise_pool[:, start : start + _BATCH_SIZE]
        gradient = _compute_gradient(network, features.take(batch, 1) + noise, classes[batch])
        first_moment += (1 - _ADAM_BETA_1) * (gradient - first_moment)
        second_moment += (1 - _ADAM_BETA_2) * (gradient**2 - second_moment)
        # Bias correction, since both moments start at zero.
        direction = first_moment / (1 - _ADAM_BETA_1**step)
        magnitude = np.sqrt(second_moment / (1 - _ADAM_BETA_2**step))
        learning_rate = _LEARNING_RATE * (1 - (step - 1) / step_count)
        parameters -= learning_rate * direction / (magnitude + 1e-8)
    return network


def _select_network(
    network: Network, features: np.ndarray, classes: np.ndarray, intensity_rows: np.ndarray
) -> Network:
    """Return `network`, or a linear discriminant on intensities if that is far more accurate.

    The regularised network cannot resolve dozens of narrow classes. Each row of `intensity_rows`
    is a candidate set of features, and a sharper set is preferred to the ones after it.
    """
    stride = 1 + len(classes) // _MAX_SELECTION_SAMPLES
    features, classes = features[:, ::stride], classes[::stride]
    error_rate = (network.predict_proba(features).argmax(0) != classes).mean()
    for rows in intensity_rows:
        if error_rate < _MIN_REPLACED_ERROR_RATE:
            break
        discriminant = Discriminant.fit(features[rows].T.astype(float), classes, 0.0, 1.0)
        linear_weights = np.zeros_like(network.linear_weights)
        linear_weights[:, rows] = discriminant.weights
        candidate = network._replace(
            output_weights=np.zeros_like(network.output_weights),
            linear_weights=linear_weights,
            output_bias=discriminant.bias[:, None].astype(float32),
        )
        candidate_error_rate = (candidate.predict_proba(features).argmax(0) != classes).mean()
        if candidate_error_rate < _MAX_ERROR_RATIO * error_rate:
            network, error_rate = candidate, candidate_error_rate
    return network


def _initialise_network(
    feature_count: int, class_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, Network]:
    """Return a flat vector of parameters, and a network whose arrays share its memory."""
    hidden_count = max(_MIN_HIDDEN_UNITS, 2 * class_count)
    arrays = [
        rng.normal(0, feature_count**-0.5, (hidden_count, feature_count)),
        rng.normal(0, 0.5, (hidden_count, 1)),
        np.zeros((class_count, hidden_count)),
        np.zeros((class_count, feature_count)),
        np.zeros((class_count, 1)),
    ]
    parameters = np.concatenate(arrays, axis=None, dtype=float32)
    parts = np.split(parameters, np.cumsum([array.size for array in arrays])[:-1])
    reshaped = (part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True))
    return parameters, Network(*reshaped)


def _compute_gradient(network: Network, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the gradient of one batch's loss, in the order of the parameters."""
    hidden, errors = network.compute_activations(features)
    target_indices = classes, np.arange(len(classes))
    sample_weights = errors[target_indices] ** _ROBUSTNESS_EXPONENT
    errors[target_indices] -= 1
    errors *= sample_weights / sample_weights.sum()
    hidden_errors = (network.output_weights.T @ errors) * (hidden > 0)
    gradient = Network(
        hidden_errors @ features.T + _WEIGHT_DECAY * network.hidden_weights,
        hidden_errors.sum(1),
        errors @ hidden.T + _WEIGHT_DECAY * network.output_weights,
        errors @ features.T + _WEIGHT_DECAY * network.linear_weights,
        errors.sum(1),
    )
    return np.concatenate(gradient, axis=None)


class Corrections(NamedTuple):
    """Ellipsoids in the standardised feature space, inside which a class overrides the network.

    They cover the strokes that the network misclassifies. A higher weight for such a stroke would
    move the decision boundaries of its whole class, and cause more errors than it removes.
    """

    centres: np.ndarray  # (ellipsoids, features)
    radii: np.ndarray  # (ellipsoids, features)
    classes: np.ndarray

    @classmethod
    def fit(
        cls,
        network: Network,
        features: np.ndarray,
        classes: np.ndarray,
        stroke_ids: np.ndarray,
        image_samples: np.ndarray,
    ) -> Corrections | None:
        """Cover the misclassified strokes among annotated (features, samples); None if none is."""

        def average_by_stroke(values: np.ndarray) -> np.ndarray:
            return np.bincount(stroke_ids, values)[stroke_ids] / np.bincount(stroke_ids)[stroke_ids]

        is_error = network.predict_proba(features).argmax(0) != classes
        indices = np.flatnonzero(is_error & (average_by_stroke(is_error) > _MAX_ERROR_RATE))
        if not len(indices):
            return None
        indices = indices[:: 1 + len(indices) // _MAX_CANDIDATES]
        points = features[:, indices]

        # One candidate per misclassified sample. It has its stroke's variances, so it is narrow
        # along the features that distinguish that stroke.
        variances = [average_by_stroke(row**2) - average_by_stroke(row) ** 2 for row in features]
        stds = np.sqrt(np.array(variances, float32)[:, indices] + _MIN_CORRECTION_STD**2)
        candidates = cls(points.T, stds.T, classes[indices])

        # It must exclude the other classes' annotations, and their predicted image samples.
        stride = classes.max() + 1
        others = np.hstack([image_samples, features[:, ::stride]])
        other_classes = np.append(network.predict_proba(image_samples).argmax(0), classes[::stride])
        distances = candidates.compute_squared_distances(others)
        distances[candidates.classes[:, None] == other_classes] = distances.max()
        min_distances = distances.min(1, keepdims=True)
        radii = stds.T * _RADIUS_FRACTION * np.sqrt(min_distances.clip(1e-2))
        candidates = candidates._replace(radii=radii)

        coverage = candidates.compute_squared_distances(points) < 1
        rows = _find_greedy_cover(coverage & (candidates.classes[:, None] == candidates.classes))
        return cls(*(array[rows] for array in candidates)) if rows else None

    def compute_squared_distances(self, features: np.ndarray) -> np.ndarray:
        """Return (ellipsoids, pixels) for (features, pixels): below 1 inside an ellipsoid."""
        # With the squares expanded, two matrix products do all the work.
        weights = self.radii**-2
        distances = weights @ features**2
        distances -= (2 * weights * self.centres) @ features
        distances += (weights * self.centres**2).sum(1, keepdims=True)
        return np.asarray(distances)

    def find_pixels(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of (features, pixels) inside an ellipsoid, and their classes."""
        distances = self.compute_squared_distances(features)
        indices = np.flatnonzero(distances.min(0) < 1)
        return indices, self.classes[distances[:, indices].argmin(0)]


def _find_greedy_cover(coverage: np.ndarray) -> list[int]:
    """Select rows of a boolean matrix that together cover as many columns as possible."""
    rows: list[int] = []
    while coverage.any() and len(rows) < _MAX_ELLIPSOIDS:
        rows.append(int(coverage.sum(1).argmax()))
        coverage = coverage[:, ~coverage[rows[-1]]]
    return rows
