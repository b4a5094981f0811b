"""Random samples of the annotated pixels, of their surroundings, and of the whole image.

Samples of a synthetic mosaic supplement them with area fractions that the images lack.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from skimage import measure

from .filter_bank import FeatureLayout, apply_gaussian
from .tile_features import TileFeatures

# Samples per class, and of the whole image.
SAMPLE_COUNT = 2000
# Probes per class. A probe has hundreds of features, and serves only to compare classes.
PROBE_COUNT = 300
# A stroke's weight is its area to this power, since neighbouring pixels are correlated.
_AREA_EXPONENT = 0.7
# Intensities are compared at both scales: one preserves thin structures, one suppresses noise.
_INTENSITY_SIGMAS = (0.7, 1.5)
_CONTRAST_SIGMA = 2.0
# Distances in pixels at which an annotation's surroundings are sampled. Nearer positions share its
# texture window; further ones often lie in the adjacent region.
_MIN_PROBE_DISTANCE = 12
_MAX_PROBE_DISTANCE = 20
_ATTEMPT_COUNT = 4
# Lower bound on a pixel feature's standard deviation. The training range spans 4.
MIN_FEATURE_STD = 0.01
# A class is distinct if its intensity is this many of the largest class's standard deviations from
# every other class's.
_MIN_DISTINCT_SEPARATION = 4.0
_STD_PER_MEDIAN_DEVIATION = 1.48
# By `ndim`.
_MOSAIC_SHAPES = {2: (96, 96), 3: (16, 48, 48)}
# In units of the smallest spacing: the scale of a mosaic's shapes, and the blur of their edges.
_MOSAIC_SHAPE_SIGMA = 4.0
_MOSAIC_EDGE_SIGMA = 0.7
# In standard deviations of the random fields. It makes the regions of the last rows wide.
_MOSAIC_TREND = 5.0


@dataclass(frozen=True)
class AnnotationSamples:
    """Randomly drawn annotated pixels. The last axis of each array indexes the samples."""

    labels: np.ndarray
    weights: np.ndarray  # The annotated area that each sample represents.
    stroke_ids: np.ndarray  # The connected component of the annotations, from 1.

    def select_samples(self, indices: np.ndarray) -> Self:
        return type(self)(*(array[..., indices] for array in vars(self).values()))

    @classmethod
    def merge_samples(cls, parts: Sequence[Self], count: int, rng: np.random.Generator) -> Self:
        """Concatenate the samples of several tiles, and draw `count` of each label."""
        offsets = np.cumsum([0, *(part.stroke_ids.max() for part in parts[:-1])])
        parts = [
            replace(part, stroke_ids=part.stroke_ids + offset)
            for part, offset in zip(parts, offsets, strict=True)
        ]
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        merged = cls(*(np.concatenate(arrays, -1) for arrays in fields))
        return merged.select_samples(_draw_by_label(merged.labels, merged.weights, count, rng)[0])


@dataclass(frozen=True)
class PositionSamples(AnnotationSamples):
    """Samples of one tile, with their coordinates."""

    positions: np.ndarray  # (axes, samples); or (axes, 2, samples), for pairs.

    @classmethod
    def from_annotations(
        cls, annotations: np.ndarray, count: int, rng: np.random.Generator
    ) -> Self:
        """Draw `count` pixels of each label."""
        components = measure.label(annotations).ravel()
        flat_indices = np.flatnonzero(components)
        labels = annotations.ravel()[flat_indices]
        stroke_ids = components[flat_indices]
        pixel_weights = np.bincount(stroke_ids)[stroke_ids] ** (_AREA_EXPONENT - 1)
        indices, weights = _draw_by_label(labels, pixel_weights, count, rng)
        positions = np.array(np.unravel_index(flat_indices[indices], annotations.shape))
        return cls(labels[indices], weights, stroke_ids[indices], positions)

    def pair_with_neighbours(self, valid_mask: np.ndarray, rng: np.random.Generator) -> Self:
        """Pair each position with a random nearby one in the same plane, valid if possible."""
        positions = neighbours = self.positions
        for _ in range(_ATTEMPT_COUNT):
            angles = rng.uniform(0, 2 * np.pi, positions.shape[1])
            distances = rng.uniform(_MIN_PROBE_DISTANCE, _MAX_PROBE_DISTANCE, positions.shape[1])
            offsets = np.rint(distances * np.array([np.sin(angles), np.cos(angles)]))
            candidates = positions.copy()
            candidates[-2:] += offsets.astype(int)
            clipped = candidates.clip(0, np.array(valid_mask.shape)[:, None] - 1)
            is_valid = (clipped == candidates).all(0) & valid_mask[*clipped]
            neighbours = np.where(is_valid, clipped, neighbours)
        return replace(self, positions=np.stack([positions, neighbours], 1))


@dataclass(frozen=True)
class FeatureSamples(AnnotationSamples):
    """Samples with their pixel features, or pairs of probes with their texture features."""

    features: np.ndarray  # (features, samples); or (2, features, samples), for pairs.

    @classmethod
    def from_pixel_features(cls, tile: TileFeatures, samples: PositionSamples) -> Self:
        origin = np.array([[axis_slice.start] for axis_slice in tile.support_slices])
        features = tile.get_pixel_features()[:, *(samples.positions - origin)]
        return cls(samples.labels, samples.weights, samples.stroke_ids, features)

    @classmethod
    def from_cell_features(cls, tile: TileFeatures, pairs: PositionSamples, oriented: bool) -> Self:
        positions = pairs.positions.reshape(len(pairs.positions), -1)
        features = np.array(np.hsplit(tile.sample_cell_features(positions, oriented).T, 2))
        return cls(pairs.labels, pairs.weights, pairs.stroke_ids, features)


@dataclass(frozen=True)
class IntensityProbes(AnnotationSamples):
    """Intensities at annotated pixels and at their paired neighbours, along the first axis."""

    values: np.ndarray  # (2, sigmas, components, samples)
    contrasts: np.ndarray  # (2, components, samples)

    @classmethod
    def from_pairs(cls, tile: TileFeatures, pairs: PositionSamples) -> Self:
        components = tile.filled_components
        smoothed = [apply_gaussian(components, sigma, tile.spacing) for sigma in _INTENSITY_SIGMAS]
        contrast = apply_gaussian(abs(components - smoothed[-1]), _CONTRAST_SIGMA, tile.spacing)
        values = np.moveaxis(np.array([image[:, *pairs.positions] for image in smoothed]), -2, 0)
        contrasts = np.moveaxis(contrast[:, *pairs.positions], -2, 0)
        return cls(pairs.labels, pairs.weights, pairs.stroke_ids, values, contrasts)


class MosaicSamples(NamedTuple):
    """Samples of a synthetic image of the classes that their intensity alone identifies.

    A class that is painted only on small objects would be recognised by its local contrast. Where
    it is abundant, its wide regions would be lost and the gaps between them filled. The mosaic has
    every class in narrow and wide regions, with edges halfway between the classes' intensities.
    """

    features: np.ndarray  # (features, samples)
    classes: np.ndarray
    image: np.ndarray | None = None  # (components, ...)

    @classmethod
    def from_annotated(
        cls,
        features: np.ndarray,
        classes: np.ndarray,
        image_samples: np.ndarray,
        layout: FeatureLayout,
        rng: np.random.Generator,
    ) -> Self:
        """Imitate annotated (features, samples). The result is empty if no classes are distinct."""
        sharp, smooth = features[layout.intensity_rows[[0, -1]]]
        is_distinct, largest = find_distinct_classes(features, classes, image_samples, layout)
        if not is_distinct.any():
            return cls(features[:, :0], classes[:0])
        members = [np.flatnonzero(classes == index) for index in range(len(is_distinct))]

        # Blur lowers the contrast of small objects, so a class's level is that of its inner half.
        levels = np.empty((len(sharp), len(members)), np.float32)
        for index, indices in enumerate(members):
            contrasts = (smooth[:, indices].mean(1) - smooth[:, members[largest]].mean(1)) @ smooth[
                :, indices
            ]
            levels[:, index] = sharp[:, indices[contrasts >= np.median(contrasts)]].mean(1)
        mosaic = np.flatnonzero(is_distinct)[_draw_mosaic(is_distinct.sum(), layout.spacing, rng)]
        image = apply_gaussian(levels[:, mosaic], _MOSAIC_EDGE_SIGMA, layout.spacing)
        image += (sharp - levels[:, [largest]])[:, rng.choice(members[largest], mosaic.shape)]
        structure, colour = np.split(image, [layout.structure_count])
        box = tuple(slice(0, length) for length in mosaic.shape)
        values = layout.filter_bank.compute_features(structure, colour, layout.spacing, box)
        indices = rng.integers(mosaic.size, size=is_distinct[classes].sum())
        return cls(values.reshape(len(values), -1)[:, indices], mosaic.ravel()[indices], image)


def find_distinct_classes(
    features: np.ndarray, classes: np.ndarray, image_samples: np.ndarray, layout: FeatureLayout
) -> tuple[np.ndarray, int]:
    """Return which classes their intensity alone identifies, and the class with the largest area.

    Unless that class and another are distinct, none is. Both arrays are (features, samples).
    """
    rows = layout.intensity_rows[-1]
    groups = [features[rows][:, classes == index] for index in range(classes.max() + 1)]
    medians = np.array([np.median(group, 1) for group in groups])
    residuals = image_samples[rows] - medians[..., None]
    nearest = (residuals**2).sum(1).argmin(0)
    largest = int(np.bincount(nearest).argmax())
    # A few strokes underestimate the variation. The median ignores the image's edge pixels.
    image_stds = _STD_PER_MEDIAN_DEVIATION * np.median(
        abs(residuals[largest][:, nearest == largest]), 1
    )
    stds = np.maximum(groups[largest].std(1), image_stds) + MIN_FEATURE_STD
    separations = (abs(medians - medians[:, None]) / stds).max(2)
    is_distinct = (separations < _MIN_DISTINCT_SEPARATION).sum(1) == 1
    return is_distinct & is_distinct[largest] & (is_distinct.sum() > 1), largest


def _draw_mosaic(count: int, spacing: tuple[float, ...], rng: np.random.Generator) -> np.ndarray:
    """Return random regions of 0 to `count` - 1, which widen into stripes along the rows."""
    shape = _MOSAIC_SHAPES[len(spacing)]
    noise = rng.standard_normal((count, *shape), np.float32)
    fields = np.moveaxis(apply_gaussian(noise, _MOSAIC_SHAPE_SIGMA, spacing), 0, -1)
    rows, columns = np.indices(shape[-2:])[..., None] / shape[-1]
    stripes = np.cos(2 * np.pi * (columns - (np.arange(count) + 0.5) / count))
    return np.asarray((fields / fields.std() + _MOSAIC_TREND * rows**3 * stripes).argmax(-1))


def sample_image(
    values: np.ndarray, valid_mask: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (n, count) from (n, ...) `values` at random valid pixels, annotated or not."""
    return values.reshape(len(values), -1)[:, rng.choice(np.flatnonzero(valid_mask), count)]


def _draw_by_label(
    labels: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` indices of each label by weight. Return them and the weight that each has.

    The sampling is systematic, so that an added stroke hardly changes the others' samples.
    """
    indices = []
    sample_weights = []
    for label in np.unique(labels):
        label_indices = np.flatnonzero(labels == label)
        cumulative_weights = np.cumsum(weights[label_indices])
        step = cumulative_weights[-1] / count
        targets = (np.arange(count) + rng.random()) * step
        indices.append(label_indices[cumulative_weights.searchsorted(targets)])
        sample_weights.append(np.full(count, step))
    return np.concatenate(indices), np.concatenate(sample_weights)
