"""Model selection from the annotations: which model serves each class, and at which scales.

A texture class is recognised from a wide window, and a pixel class from local filter responses.
The evidence for textures is spatial extent: a discriminant fitted to the annotations of two classes
also separates the positions near them. There are three kinds of evidence for pixel classes:

- separation: the classes' intensities differ, as those of a stained nucleus and its tissue do;
- selectivity: the annotations lie on intensities that their surroundings lack, as on a membrane;
- detail: the annotations follow the finest detail, as along thin layers.

Unlike cross-validation over strokes, all four can be measured with one stroke per class.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..linalg import Discriminant
from .filter_bank import FeatureLayout
from .training_samples import FeatureSamples, IntensityProbes

_SHRINKAGE = 0.5
# A texture's contrast fluctuates more than its intensity, so it counts less towards selectivity.
_CONTRAST_WEIGHT = 0.75
# Higher values detect fainter lines, and mistake more short strokes on coarse textures for lines.
_DETAIL_WEIGHT = 2.0
# Standard errors subtracted from a difference in detail. More need more annotations.
_STANDARD_ERROR_COUNT = 1.5
# If every pair of classes has this much evidence for pixel classes, extent is not measured.
_DECISIVE_EVIDENCE = 1.6
# A lower confusion adds no evidence.
_MIN_CONFUSION = 0.02
# A class is a pixel class if its evidence against the textures exceeds these, on average or for any
# one. Higher values lose small structures, and lower ones leave specks in textures.
_MAX_MEAN_EVIDENCE = 0.2
_MAX_EVIDENCE = 0.5
# Two textures alone need more support: among many, a doubtful pair is outweighed by the others.
_MAX_PAIR_EVIDENCE = -0.1
# Pixel classes are confined to a parent texture if it contains this fraction of their annotations,
# and their separation from another texture is so low that it would get false positives.
_MIN_PARENT_FRACTION = 0.85
_MAX_AMBIGUOUS_SEPARATION = 1.3
# All filter sizes keep their weight if this fraction of the class difference survives blurring.
# Higher values favour thin structures, and deprive wider ones of their context.
_MIN_RETAINED_FRACTION = 0.6
# In standard deviations. A smaller class difference may be random, and says little about size.
_MIN_CLASS_DIFFERENCE = 0.2
# Classes are interleaved if their neighbours retain less than this fraction of their difference.
_MAX_INTERLEAVED_FRACTION = 0.8
# Classes that are separated further form distinct modes, from which their fractions can be read.
# It is by whether the image has colour: stains that are distinct on one slide overlap on the next.
_MAX_OVERLAPPING_SEPARATIONS = {False: 2.0, True: 4.0}
_EPSILON = 1e-3


class ClassAssignment(NamedTuple):
    """Which model serves each class. Classes are indexed in ascending order of their labels."""

    is_texture: np.ndarray  # Per class: a texture, or else a pixel class. Never exactly one True.
    parent_class: int | None = None  # The texture that contains the pixel classes; None for all.

    @property
    def is_background(self) -> np.ndarray:
        """Per class: whether it is in the pixel model's last output, after the pixel classes."""
        if self.parent_class is None:
            return self.is_texture
        return np.arange(len(self.is_texture)) == self.parent_class


def assign_classes(
    probes: IntensityProbes, probe_textures: Callable[[], FeatureSamples]
) -> ClassAssignment:
    """Assign each class to a model. `probe_textures` is slow, and is called only if needed."""
    classes = [probes.select_samples(probes.labels == label) for label in np.unique(probes.labels)]
    selectivities = np.array([_compute_selectivity(class_probes) for class_probes in classes])
    separations = _compute_separations(classes)
    evidence = np.maximum.outer(selectivities, selectivities) + np.log1p(separations)
    evidence += _DETAIL_WEIGHT * _compute_detail_differences(classes)
    if evidence[np.triu_indices(len(classes), 1)].min() > _DECISIVE_EVIDENCE:
        return ClassAssignment(np.zeros(len(classes), bool))

    texture_probes = probe_textures()
    class_indices = np.unique(texture_probes.labels, return_inverse=True)[1]
    annotated, neighbours = texture_probes.features
    discriminant = Discriminant.fit(annotated.T, class_indices, _SHRINKAGE, 1.0)
    scores = discriminant.predict_scores(neighbours.T)
    evidence += np.log(_compute_confusions(scores, class_indices) + _MIN_CONFUSION) / 2
    is_texture = _select_textures(evidence, selectivities)
    if is_texture.all() or not is_texture.any():
        return ClassAssignment(is_texture)
    pixel_class_scores = scores[~is_texture[class_indices]]
    return ClassAssignment(is_texture, _find_parent(is_texture, pixel_class_scores, separations))


def are_classes_interleaved(probes: IntensityProbes, is_colour: bool) -> bool:
    """Return whether the classes are mixed at the probes' distance, and overlap in intensity."""
    classes = [probes.select_samples(probes.labels == label) for label in np.unique(probes.labels)]
    separations = _compute_separations(classes)[np.triu_indices(len(classes), 1)]
    if separations.min() > _MAX_OVERLAPPING_SEPARATIONS[is_colour]:
        return False
    values = probes.values[:, -1] / (probes.values[0, -1].std(-1, keepdims=True) + _EPSILON)
    means = [values[..., probes.labels == label].mean(-1) for label in np.unique(probes.labels)]
    distances = [np.linalg.norm(first - second, axis=1) for first, second in combinations(means, 2)]
    annotated, neighbours = np.sum(distances, 0)
    return bool(neighbours < _MAX_INTERLEAVED_FRACTION * annotated)


def _select_textures(evidence: np.ndarray, selectivities: np.ndarray) -> np.ndarray:
    """Return which classes are textures, from the (classes, classes) evidence for pixel classes."""
    # Of two interleaved classes, such as cells and membranes, the less selective may be a texture.
    least_selective, *others = np.argsort(selectivities)
    textures = [least_selective]
    for class_index in others:
        class_evidence = evidence[class_index, textures]
        if class_evidence.mean() < _MAX_MEAN_EVIDENCE and class_evidence.max() < _MAX_EVIDENCE:
            textures.append(class_index)
    if len(textures) == 2 and evidence[*textures] > _MAX_PAIR_EVIDENCE:
        textures = []
    return np.isin(range(len(selectivities)), textures if len(textures) > 1 else [])


def _find_parent(is_texture: np.ndarray, scores: np.ndarray, separations: np.ndarray) -> int | None:
    """Return the pixel classes' parent texture, from (samples, classes) `scores` near them."""
    votes = np.bincount(np.where(is_texture, scores, -np.inf).argmax(1))
    parent = int(votes.argmax())
    is_other_texture = is_texture & (np.arange(len(is_texture)) != parent)
    is_contained = votes[parent] >= _MIN_PARENT_FRACTION * votes.sum()
    min_separation = separations[np.ix_(~is_texture, is_other_texture)].min()
    return parent if is_contained and min_separation < _MAX_AMBIGUOUS_SEPARATION else None


def _compute_confusions(scores: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Return (classes, classes): from 0 for two extended classes, to 0.5 for two interleaved ones.

    It is one minus the area under the ROC curve, for the (samples, classes) `scores` of positions
    near the annotations of `class_indices`.
    """
    class_count = scores.shape[1]
    confusions = np.zeros((class_count, class_count))
    for first, second in combinations(range(class_count), 2):
        margins = scores[:, first] - scores[:, second]
        negatives = np.sort(margins[class_indices == second])
        auc = negatives.searchsorted(margins[class_indices == first]).mean() / len(negatives)
        confusions[first, second] = confusions[second, first] = 1 - auc
    return confusions


def _compute_separations(classes: list[IntensityProbes]) -> np.ndarray:
    """Return the (classes, classes) separation of annotated intensities, at the best sigma.

    It is the difference of two means over the sum of their standard deviations, along Fisher's
    discriminant.
    """
    values = np.array([probes.values[0] for probes in classes], float)
    means = values.mean(-1, keepdims=True)  # (classes, sigmas, components, 1)
    residuals = values - means
    covariances = residuals @ residuals.swapaxes(-1, -2) / values.shape[-1]
    covariances += _EPSILON**2 * np.eye(values.shape[-2])

    # From here on, the first two axes index the classes of a pair.
    differences = means[:, None] - means
    directions = np.linalg.solve(covariances[:, None] + covariances, differences)
    stds = np.sqrt((directions * (covariances @ directions)).sum((-2, -1)))
    projections = (directions * differences).sum((-2, -1))
    return np.asarray((projections / (stds + stds.swapaxes(0, 1) + _EPSILON**2)).max(-1))


def _compute_detail_differences(classes: list[IntensityProbes]) -> np.ndarray:
    """Return the (classes, classes) difference in mean detail, in standard deviations.

    Detail is the difference of two Gaussians. It averages out under a stroke that does not follow
    it, increasingly with the annotated area. Only the significant part of a difference counts.
    """
    details = np.array([probes.values[:, 0] - probes.values[:, -1] for probes in classes])
    means = details[:, 0].mean(-1)  # At the annotated pixels: (classes, components).
    variances = details.var(-1).mean(1).sum(-1)
    differences = np.linalg.norm(means[:, None] - means, axis=-1)
    stds = np.sqrt(np.add.outer(variances, variances) / 2) + _EPSILON
    # A mean's error depends on both the annotated area and the number of samples from it.
    squared_errors = np.array([1 / p.weights.sum() + 1 / len(p.weights) for p in classes])
    errors = np.sqrt(np.add.outer(squared_errors, squared_errors))
    return np.asarray(np.maximum(differences / stds - _STANDARD_ERROR_COUNT * errors, 0))


def _compute_selectivity(probes: IntensityProbes) -> float:
    """Return a class's largest effect size, in intensity at either sigma or in contrast."""
    contrast_effect = _CONTRAST_WEIGHT * _compute_effect_size(*probes.contrasts)
    return max(*map(_compute_effect_size, *probes.values), contrast_effect)


def _compute_effect_size(annotated: np.ndarray, neighbours: np.ndarray) -> float:
    """Return the distance between two (components, samples) means, in the neighbours' std."""
    shifts = annotated.mean(1) - neighbours.mean(1)
    return float(np.linalg.norm(shifts) / (np.linalg.norm(neighbours.std(1)) + _EPSILON))


def compute_size_decay(samples: FeatureSamples, layout: FeatureLayout) -> float:
    """Return the factor of a feature's weight per octave of size: below 1 for thin classes.

    A filter that is wider than the structures of two classes no longer separates the classes. It
    does identify individual strokes, so a network would overfit to their locations.
    """
    values = samples.features[layout.intensity_rows[:, : layout.structure_count]]
    retained_fraction = _compute_retained_fraction(values[0], values[-1], samples.labels)
    return min(retained_fraction / _MIN_RETAINED_FRACTION, 1.0) ** 2


def _compute_retained_fraction(sharp: np.ndarray, blurred: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of the class difference that `blurred` (channels, samples) retains.

    It is the maximum over pairs of classes, since that pair needs the wide filters.
    """
    scaled = np.array([sharp, blurred]) / (sharp.std(1, keepdims=True) + _EPSILON)
    means = [scaled[..., labels == label].mean(-1) for label in np.unique(labels)]
    distances = [np.linalg.norm(first - second, axis=1) for first, second in combinations(means, 2)]
    sharp_distances, blurred_distances = np.hypot(distances, _MIN_CLASS_DIFFERENCE).T
    return float((blurred_distances / sharp_distances).max())
