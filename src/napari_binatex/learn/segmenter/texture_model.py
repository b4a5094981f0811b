"""The model of texture classes: fitted to strokes, then self-trained on confident cells.

A class has one prototype per appearance mode, so it may be annotated on several textures, and even
a small correction takes effect.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import ref

import numpy as np
from numpy import float32
from scipy import ndimage
from skimage import measure

from ...core.boxes import Box, expand_box
from ...core.progress import track_progress
from ..linalg import Discriminant, apply_softmax
from .cell_descriptor import CellFeatures, blur_cells, find_cell_indices
from .filter_bank import apply_gaussian
from .tile_features import TileFeatures

# Prototypes.
# Standard deviation, in cells, by which probabilities are smoothed.
_SMOOTHING_SIGMA = 2.0
_TEMPERATURE = 10.0
_MAX_PROTOTYPES_PER_CLASS = 8
# A stroke starts a prototype if it is this many times further from its class than from another.
# Lower values give random differences a prototype, which then drifts into other classes.
_NEW_PROTOTYPE_RATIO = 2.5
_MAX_CELLS_PER_STROKE = 400
# Strokes per tile that are also sampled rotated, and the radius in pixels of the rotated crop.
_MAX_ROTATED_STROKES = 16
_ROTATED_CROP_RADIUS = 40

# Self-training.
_SELF_TRAINING_ROUNDS = 3
_SELF_TRAINING_CELL_COUNT = 1600
_CONFIDENT_FRACTION = 0.85
# Cells at this distance mostly have the same class, and have disjoint windows.
_PAIR_DISTANCE = 6
_PAIR_COUNT = 2000
# The initial samples are few and similar; the later ones are many and varied.
_INITIAL_SHRINKAGE = 0.75
_LATER_SHRINKAGE = 0.2

# Boundary refinement.
# Each class is a candidate, with this weight, within about three sigmas (in cells) of its region.
_CANDIDATE_SIGMA = 2.0
_CANDIDATE_WEIGHT = 0.2
# A cell's log-likelihood ratio is smoothed by this sigma (in cells), and clipped to this maximum.
# With a higher one, a change of illumination would override the texture.
_EVIDENCE_SIGMA = 0.7
_MAX_EVIDENCE = 4.0
# Intensity gets no weight for a class if the evidence against one of its strokes reaches this
# fraction of the maximum. A correction on an atypical patch of a texture then takes effect.
_MAX_CONTRADICTION = 0.5
_MIN_VARIANCE = 1e-4


class Stroke(NamedTuple):
    """One connected stroke, or several similar ones."""

    label: int
    features: np.ndarray  # (samples, features)
    intensity_statistics: np.ndarray  # (statistics, cells)
    # Weak references to its planes, which are too large to retain, with its cell indices in each.
    locations: list[tuple[ref[CellFeatures], np.ndarray]]


class WeightedCells(NamedTuple):
    """The cells of a plane, and the fraction of each that is neither invalid nor a pixel class."""

    cells: CellFeatures
    weights: np.ndarray  # (cells,)

    @property
    def is_texture(self) -> np.ndarray:
        return self.weights > 0.5


@dataclass(frozen=True)
class TextureModel:
    """A linear discriminant between prototypes, each of which belongs to a class."""

    discriminant: Discriminant
    prototype_classes: np.ndarray
    oriented: bool
    boundary_model: BoundaryModel | None = None
    # Smoothing leaves the probabilities underconfident. This exponent calibrates them.
    calibration_exponent: int = 3

    @classmethod
    def fit(
        cls,
        strokes: list[Stroke],
        planes: Sequence[WeightedCells],
        oriented: bool,
        rng: np.random.Generator,
    ) -> TextureModel:
        """Fit to `strokes`, then to the confidently predicted cells of `planes`."""
        # A small stroke underestimates its class's variance, so a rare class would absorb outliers.
        # The first round therefore uses the image's covariance, and only connected cells.
        local_covariance = _estimate_local_covariance(planes, rng)
        prototypes = _group_strokes(strokes, local_covariance)
        annotated = [prototype.features for prototype in prototypes]
        discriminant = _fit_discriminant(annotated, _INITIAL_SHRINKAGE, local_covariance)
        count = _SELF_TRAINING_CELL_COUNT // (len(planes) * len(prototypes)) + 1
        for round_index in track_progress(range(_SELF_TRAINING_ROUNDS)):
            seeds = None if round_index else prototypes
            confident = [
                _sample_confident_cells(discriminant, plane, seeds, count, rng) for plane in planes
            ]
            samples = [np.concatenate(parts) for parts in zip(annotated, *confident, strict=True)]
            discriminant = _fit_discriminant(samples, _LATER_SHRINKAGE)
        labels, prototype_classes = np.unique([p.label for p in prototypes], return_inverse=True)
        model = cls(discriminant, prototype_classes, oriented)

        # Squaring favours the cells that are far from any boundary.
        weights = [
            model.predict_proba(plane).reshape(len(labels), -1) ** 2 * plane.is_texture
            for plane in planes
        ]
        boundary_model = BoundaryModel.fit(
            [plane.cells.intensity_statistics for plane in planes],
            weights,
            [(int(labels.searchsorted(s.label)), s.intensity_statistics) for s in strokes],
        )
        return replace(model, boundary_model=boundary_model)

    def predict_proba(self, plane: WeightedCells) -> np.ndarray:
        """Return (classes, cell rows, cell columns)."""
        one_hot = np.eye(self.prototype_classes.max() + 1, dtype=float32)[:, self.prototype_classes]
        probabilities = one_hot @ _predict_prototypes(self.discriminant, plane)
        probabilities **= self.calibration_exponent
        probabilities /= probabilities.sum(0)
        probabilities = np.reshape(probabilities, (-1, *plane.cells.shape))
        if self.boundary_model is None:
            return probabilities
        return self.boundary_model.refine_probabilities(probabilities, plane)


class BoundaryModel(NamedTuple):
    """A normal distribution per class and row of `CellFeatures.intensity_statistics`.

    It moves texture boundaries to where single cells show them. A window that spans a boundary is
    dominated by the higher contrast: a cell layer would otherwise grow ten pixels into a wound.
    """

    means: np.ndarray  # (classes, statistics)
    stds: np.ndarray
    class_weights: np.ndarray  # (classes, 1) in [0, 1]: the weight of evidence against each class.

    @classmethod
    def fit(
        cls,
        statistics: Sequence[np.ndarray],
        cell_weights: Sequence[np.ndarray],
        strokes: Iterable[tuple[int, np.ndarray]],
    ) -> BoundaryModel:
        """Fit each plane's (statistics, cells), weighted by its (classes, cells) `cell_weights`.

        `strokes` are pairs of a class index and (statistics, cells). A class whose stroke
        contradicts the distributions gets a lower weight.
        """
        values = np.hstack(statistics, dtype=float)
        weights = np.hstack(cell_weights, dtype=float) + 1e-12
        weights /= weights.sum(1, keepdims=True)
        means = weights @ values.T
        stds = np.sqrt(weights @ values.T**2 - means**2 + _MIN_VARIANCE)
        class_weights = np.ones((len(means), 1), float32)
        model = cls(means.astype(float32), stds.astype(float32), class_weights)
        for index, stroke_statistics in strokes:
            evidence = model._compute_evidence(stroke_statistics)[index]
            contradiction = -evidence.mean() / _MAX_EVIDENCE
            weight = 1 - contradiction / _MAX_CONTRADICTION
            class_weights[index] = np.clip(weight, 0, class_weights[index])
        return model

    def refine_probabilities(self, probabilities: np.ndarray, plane: WeightedCells) -> np.ndarray:
        """Weight (classes, cell rows, cell columns) by the likelihood of the cells' intensities."""
        evidence = self._compute_evidence(plane.cells.intensity_statistics)
        evidence = (evidence * self.class_weights * plane.weights).reshape(probabilities.shape)
        evidence = apply_gaussian(evidence, _EVIDENCE_SIGMA, (1, 1))
        nearby = apply_gaussian(probabilities, _CANDIDATE_SIGMA, (1, 1))
        refined = (probabilities + _CANDIDATE_WEIGHT * nearby) * np.exp(evidence)
        return np.asarray(refined / refined.sum(0))

    def _compute_evidence(self, statistics: np.ndarray) -> np.ndarray:
        """Return (classes, cells) log-likelihoods, relative to each cell's maximum."""
        z_scores = (statistics - self.means[..., None]) / self.stds[..., None]
        evidence = -(z_scores**2).sum(1) / 2 - np.log(self.stds).sum(1, keepdims=True)
        return np.asarray(np.maximum(evidence - evidence.max(0), -_MAX_EVIDENCE))


def extract_strokes(
    plane: TileFeatures,
    cells: CellFeatures,
    annotations: np.ndarray,
    oriented: bool,
    rng: np.random.Generator,
) -> list[Stroke]:
    """Sample the cells under each connected component of a plane's `annotations`."""

    def sample_cells(source: CellFeatures, indices: np.ndarray) -> np.ndarray:
        return source.get_features(_subsample(indices, _MAX_CELLS_PER_STROKE, rng))

    stroke_ids = measure.label(annotations)
    strokes = []
    for stroke_id, box in enumerate(ndimage.find_objects(stroke_ids), 1):
        origin = np.array([axis_slice.start for axis_slice in box])
        positions = np.argwhere(stroke_ids[box] == stroke_id) + origin
        indices = _dilate_cells(cells, np.unique(find_cell_indices(positions.T, cells.shape)))
        samples = [sample_cells(cells, indices)]
        if not oriented and stroke_id <= _MAX_ROTATED_STROKES:
            centre = [slice(index, index) for index in np.median(positions, 0).astype(int)]
            crop = expand_box(centre, _ROTATED_CROP_RADIUS, stroke_ids.shape)
            rotated = _compute_rotated_cells(plane, crop)
            mask = (_rotate_image(stroke_ids[crop] == stroke_id) > 0.5) & rotated.valid_mask
            rotated_indices = np.unique(find_cell_indices(np.argwhere(mask).T, rotated.shape))
            samples.append(sample_cells(rotated, rotated_indices))
        label = int(annotations[*positions[0]])
        statistics = cells.intensity_statistics[:, indices]
        strokes.append(Stroke(label, np.concatenate(samples), statistics, [(ref(cells), indices)]))
    return strokes


def _rotate_image(values: np.ndarray) -> np.ndarray:
    """Rotate by an oblique angle, with the interpolation blur that rotated images often have."""
    return ndimage.rotate(values.astype(float32), 35, (-1, -2), False, order=1, cval=np.nan)


def _compute_rotated_cells(plane: TileFeatures, box: Box) -> CellFeatures:
    values = _rotate_image(np.where(plane.valid_mask[box], plane.components[:, *box], np.nan))
    valid_mask = np.isfinite(values[0])
    rotated = TileFeatures(
        np.nan_to_num(values), valid_mask, plane.structure_count, (1, 1), box, plane.cache
    )
    return rotated.get_cell_features(oriented=False)


def _dilate_cells(cells: CellFeatures, indices: np.ndarray) -> np.ndarray:
    """Add the valid neighbours of cell `indices`, since a thin stroke undersamples its texture."""
    rows, columns = np.unravel_index(indices, cells.shape)
    height, width = cells.shape
    vertical = [(rows + step).clip(0, height - 1) * width + columns for step in (-1, 1)]
    horizontal = [rows * width + (columns + step).clip(0, width - 1) for step in (-1, 1)]
    neighbours = np.concatenate(vertical + horizontal)
    return np.union1d(indices, neighbours[cells.is_valid[neighbours]])


def _subsample(items: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    return items if len(items) <= max_count else rng.choice(items, max_count, replace=False)


def _group_strokes(strokes: list[Stroke], covariance: np.ndarray | None) -> list[Stroke]:
    """Merge the strokes of each class, except those that are far from it and near another class."""
    strokes = sorted(strokes, key=lambda stroke: -len(stroke.features))
    labels = np.array([stroke.label for stroke in strokes])
    if len(set(labels)) == len(labels):
        return strokes
    means = np.array([stroke.features.mean(0) for stroke in strokes])
    if covariance is None:
        points = means / (np.concatenate([s.features[:16] for s in strokes]).std(0) + 1e-3)
    else:
        shrunk_covariance = (covariance + np.diag(covariance.diagonal() + 1e-4)) / 2
        points = np.linalg.solve(np.linalg.cholesky(shrunk_covariance.astype(float)), means.T).T

    groups: dict[int, list[Stroke]] = {}  # By the index of each group's largest stroke.
    for index, stroke in enumerate(strokes):
        distances = ((points - points[index]) ** 2).sum(1)
        class_groups = [key for key in groups if labels[key] == stroke.label]
        nearest = min(class_groups, key=distances.item, default=index)
        is_far = distances[nearest] > _NEW_PROTOTYPE_RATIO * distances[labels != stroke.label].min()
        is_new_prototype = is_far and len(class_groups) < _MAX_PROTOTYPES_PER_CLASS
        groups.setdefault(index if is_new_prototype else nearest, []).append(stroke)
    return [_merge_strokes(group) for group in groups.values()]


def _merge_strokes(strokes: list[Stroke]) -> Stroke:
    features = np.concatenate([stroke.features for stroke in strokes])
    return Stroke(
        strokes[0].label,
        features[:: 1 + len(features) // _SELF_TRAINING_CELL_COUNT],
        np.hstack([stroke.intensity_statistics for stroke in strokes]),
        [location for stroke in strokes for location in stroke.locations],
    )


def _predict_prototypes(discriminant: Discriminant, plane: WeightedCells) -> np.ndarray:
    """Return smoothed (prototypes, cells) probabilities."""
    scores = discriminant.predict_scores(plane.cells.features)
    probabilities = apply_softmax(np.ascontiguousarray(scores.T))
    probabilities *= plane.weights + float32(1e-3)
    smoothed = blur_cells(probabilities.reshape(-1, *plane.cells.shape), _SMOOTHING_SIGMA)
    smoothed = smoothed.reshape(probabilities.shape)
    return smoothed / smoothed.sum(0)


def _fit_discriminant(
    samples: list[np.ndarray], shrinkage: float, prior_covariance: np.ndarray | None = None
) -> Discriminant:
    """Fit one (samples, features) array per prototype."""
    targets = np.arange(len(samples)).repeat(list(map(len, samples)))
    features = np.concatenate(samples)
    return Discriminant.fit(features, targets, shrinkage, _TEMPERATURE, prior_covariance)


def _estimate_local_covariance(
    planes: Sequence[WeightedCells], rng: np.random.Generator
) -> np.ndarray | None:
    """Estimate the within-class covariance from the differences of nearby cells."""
    parts = []
    for plane in planes:
        indices = np.arange(len(plane.weights)).reshape(plane.cells.shape)
        for grid in (indices, indices.T):
            pairs = np.stack([grid[_PAIR_DISTANCE:].ravel(), grid[:-_PAIR_DISTANCE].ravel()], 1)
            pairs = pairs[plane.is_texture[pairs[:, 0]] & plane.is_texture[pairs[:, 1]]]
            first, second = _subsample(pairs, _PAIR_COUNT // (2 * len(planes)), rng).T
            parts.append(plane.cells.get_features(first) - plane.cells.get_features(second))
    differences = np.concatenate(parts)
    if not len(differences):
        return None
    return differences.T @ differences / (2 * len(differences))


def _sample_confident_cells(
    discriminant: Discriminant,
    plane: WeightedCells,
    seeds: list[Stroke] | None,
    count: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return, per prototype, the features of up to `count` cells that it predicts confidently.

    With `seeds`, the cells must be connected to the prototype's strokes.
    """
    probabilities = _predict_prototypes(discriminant, plane)
    predictions = np.where(plane.is_texture, probabilities.argmax(0), -1)
    samples = []
    for prototype_index, prototype_probabilities in enumerate(probabilities):
        mask = predictions == prototype_index
        if seeds:
            mask = _select_connected_cells(mask, seeds[prototype_index], plane.cells)
        indices = np.flatnonzero(mask)
        order = np.argsort(-prototype_probabilities[indices])
        indices = indices[order[: int(_CONFIDENT_FRACTION * len(indices))]]
        samples.append(plane.cells.get_features(np.sort(_subsample(indices, count, rng))))
    return samples


def _select_connected_cells(mask: np.ndarray, stroke: Stroke, cells: CellFeatures) -> np.ndarray:
    """Return the cells of `stroke`, and those of `mask` that are connected to them."""
    is_annotated = np.zeros_like(mask)
    for reference, indices in stroke.locations:
        if reference() is cells:
            is_annotated[indices] = True
    components = ndimage.label((mask | is_annotated).reshape(cells.shape))[0].ravel()
    return np.isin(components, components[is_annotated])
