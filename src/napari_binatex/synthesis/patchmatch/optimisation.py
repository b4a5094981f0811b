"""Alternates search and voting, from the coarsest level of the pyramid to the finest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...core.progress import track_progress
from ...core.sampling import Sample, compute_distance_transform
from ...core.validation import draw_seed
from . import voting
from .array_ops import (
    downsample,
    downsample_features,
    find_islands,
    reduce_neighbours,
    transpose_spatial,
)
from .conditioning import mirror_known_values
from .encoding import GreyEncoding
from .exemplar import Exemplar, ExemplarSection, SourceWeightFunction
from .nnf import Canvas, KnownFeatures, NearestNeighbourField
from .search import SearchParameters, TargetHistograms, improve_matches, initialise_matches


class _LevelSchedule(NamedTuple):
    iterations: int
    search: SearchParameters


# The coarsest level determines the large structures, and is the cheapest to search.
_COARSEST = _LevelSchedule(12, SearchParameters(60, appearance_penalty=0.15, spatial_penalty=0.2))
_MIDDLE = _LevelSchedule(7, SearchParameters(16, appearance_penalty=0.02, spatial_penalty=0.02))
_FINEST = _LevelSchedule(4, SearchParameters(8, appearance_penalty=0.02, spatial_penalty=0.02))
# In a volume the finest level has seven eighths of all voxels, and more patches overlap at each.
_FINEST_3D = _FINEST._replace(iterations=2)
# With nothing to fit but each other, 3-D patches find nearly all their matches by propagation.
_UNCONDITIONED_COARSEST = _LevelSchedule(12, _COARSEST.search._replace(random_trials=20))
_UNCONDITIONED_MIDDLE = _LevelSchedule(4, _MIDDLE.search._replace(random_trials=6))
_UNCONDITIONED_FINEST = _LevelSchedule(1, _FINEST.search._replace(random_trials=0))
_SEAM_PENALTY = 0.7
# At coarser levels, thin lines break into islands.
_MAX_ISLAND_LEVEL = 1
# In pixels of each level. Few patches fit all of the context, so the part next to the hole counts.
_CONTEXT_DISTANCE = 1.5
_INITIAL_RANDOM_TRIALS = 200
# The fraction of the coarsest level's iterations that the thinnest hole gets.
_MIN_ITERATION_FRACTION = 0.35
# Weights of the exemplar's histograms, against those inherited from the coarser level. Larger
# values follow the exemplar more closely; smaller ones follow the known pixels.
_APPEARANCE_BLEND_WEIGHT = 0.5
_SPATIAL_BLEND_WEIGHT = 0.3
_HISTOGRAM_BLEND_WEIGHT = 0.5
# By number of axes. A larger exponent gives the known pixels more influence. In a volume, most of
# a hole is near its boundary anyway.
_EXEMPLAR_WEIGHT_EXPONENT = {2: 2, 3: 1}


class PatchOptimiser:
    """Finds matches for the `free` pixels of a sample.

    If the sample is a crop of the exemplar, `origin` is the index of its first corner there.
    The features of known pixels depend on their unknown neighbours. Those are extrapolated, or
    else taken from `context`, which has a value at every pixel. Matches follow all known pixels of
    `context`, though the free ones among them are still drawn.

    `guide_features` are further channels, which the exemplar's patch indexes have after those of
    its encoding. `constrain(level, canvas)` changes the features in place after every vote.
    """

    def __init__(
        self,
        exemplar: Exemplar,
        sample: Sample,
        free: np.ndarray,
        *,
        seamless: bool = False,
        origin: np.ndarray | None = None,
        context: Sample | None = None,
        guide_features: np.ndarray | None = None,
        constrain: Callable[[int, Canvas], None] | None = None,
    ) -> None:
        self._guide_features = guide_features
        self._constrain = constrain
        self.exemplar = exemplar
        self.sample = sample
        self.free = free
        self.seamless = seamless
        self._origin = origin
        self._free_pyramid = [free]
        for axes in exemplar.downsampled_axes:
            self._free_pyramid.append(downsample(self._free_pyramid[-1], axes))
        # From 0 for a hole that is determined by its boundary, to 1 for an unconstrained one.
        self.exemplar_weight = 1.0
        self._known_pyramid: Sequence[KnownFeatures | None] = [None] * len(self._free_pyramid)
        if sample.known.any():
            if context is None:
                is_grey = isinstance(exemplar.encoding, GreyEncoding)
                values = mirror_known_values(sample) if is_grey else sample.extrapolated_values
                context = Sample(values, sample.known)
            length = min(exemplar.correlation_lengths.values(), default=1.0)
            depths = np.minimum((sample.distance_to_known[free] - 1) / length, 1)
            mean_depth = float(depths.mean()) if len(depths) else 0.0
            exponent = _EXEMPLAR_WEIGHT_EXPONENT[exemplar.sections[0].ndim]
            self.exemplar_weight = mean_depth**exponent
            self._known_pyramid = self._build_known_pyramid(context)

    def _build_known_pyramid(self, context: Sample) -> list[KnownFeatures]:
        exemplar = self.exemplar
        spacing = {axis: exemplar.spacing[axis] for axis in sorted(exemplar.correlation_lengths)}
        features = exemplar.encoding.compute_features(context.values, spacing)
        if self._guide_features is not None:
            features = np.concatenate([features, self._guide_features])
        pyramid = [KnownFeatures(features, context.known.astype(np.float32))]
        for axes in exemplar.downsampled_axes:
            features, coverage = pyramid[-1]
            pyramid.append(
                KnownFeatures(downsample_features(features, axes), downsample(coverage, axes))
            )
        return pyramid

    def find_matches(
        self, source_weights: SourceWeightFunction, rng: np.random.Generator
    ) -> list[NearestNeighbourField]:
        """Return the field at the finest level, for each section of the exemplar."""
        exemplar = self.exemplar
        levels = range(len(self._free_pyramid))[::-1]
        workloads = [self._free_pyramid[k].size * self._get_schedule(k).iterations for k in levels]
        fields: list[NearestNeighbourField] = []
        for level in track_progress(levels, workloads):
            coarse_fields = fields
            canvases = [self._create_canvas(level, section) for section in exemplar.sections]
            fields = list(map(NearestNeighbourField, canvases, exemplar.patch_indexes[level]))
            for field, coarse, section in zip(
                fields, coarse_fields, exemplar.sections, strict=False
            ):
                factors = exemplar.scales[level + 1] // exemplar.scales[level]
                field.upsample_matches(coarse, factors[list(section.axes)], rng)
            histograms = self._compute_target_histograms(level, source_weights)
            self._optimise_level(level, fields, histograms, rng)
        return fields

    def _get_schedule(self, level: int) -> _LevelSchedule:
        is_coarsest = level == len(self.exemplar.downsampled_axes)
        is_conditioned = self._known_pyramid[0] is not None or self._constrain is not None
        if self.exemplar.sections[0].ndim == 3 and not is_conditioned:
            if is_coarsest:
                return _UNCONDITIONED_COARSEST
            return _UNCONDITIONED_MIDDLE if level else _UNCONDITIONED_FINEST
        if is_coarsest:
            # A hole that is determined by its boundary converges sooner.
            fraction = min(_MIN_ITERATION_FRACTION + 2 * self.exemplar_weight, 1)
            return _COARSEST._replace(iterations=round(_COARSEST.iterations * fraction))
        if level:
            return _MIDDLE
        return _FINEST_3D if len(self.exemplar.correlation_lengths) == 3 else _FINEST

    def _create_canvas(self, level: int, section: ExemplarSection) -> Canvas:
        """Create a canvas in the section's axis order, with margins for all sections' patches."""
        patch_indexes = self.exemplar.patch_indexes[level]
        margins = np.zeros(3, int)
        for other, patch_index in zip(self.exemplar.sections, patch_indexes, strict=True):
            axes = list(other.axes)
            margins[axes] = np.maximum(margins[axes], patch_index.patch.shape - 1)
        known = self._known_pyramid[level]
        if known is not None:
            known = KnownFeatures(*(transpose_spatial(array, section.axes) for array in known))
        channel_count = len(patch_indexes[0].sampled_features)
        free = transpose_spatial(self._free_pyramid[level], section.axes)
        margins = margins[list(section.axes)]
        return Canvas(channel_count, free, known, margins, self.seamless, _CONTEXT_DISTANCE)

    def _compute_target_histograms(
        self, level: int, source_weights: SourceWeightFunction
    ) -> list[TargetHistograms]:
        exemplar = self.exemplar
        histograms = []
        for section, index in zip(exemplar.sections, exemplar.patch_indexes[level], strict=True):
            scale = np.where(index.patch.shape > 1, exemplar.scales[level][list(section.axes)], 1)
            get_weights = partial(_get_coarse_weights, source_weights, section, scale)
            histograms.append(TargetHistograms.from_index(index, get_weights))
        return histograms

    def _optimise_level(
        self,
        level: int,
        fields: list[NearestNeighbourField],
        histograms: list[TargetHistograms],
        rng: np.random.Generator,
    ) -> None:
        iterations, search = self._get_schedule(level)
        # Nodes have no neighbours across the edges of a torus, and a guide needs short copies.
        if not self.seamless and self._guide_features is None:
            search = search._replace(seam_penalty=_SEAM_PENALTY)
        excluded = None
        if level == 0 and self._origin is not None:
            excluded = fields[0].compute_identity_matches(self._origin)
        weight = self.exemplar_weight
        blend_weights = weight * np.array([_APPEARANCE_BLEND_WEIGHT, _SPATIAL_BLEND_WEIGHT])
        if level == len(self.exemplar.downsampled_axes):
            blend_weights = np.ones(2)
            search = search._replace(
                appearance_penalty=search.appearance_penalty * weight,
                spatial_penalty=search.spatial_penalty * weight,
                # Without known pixels, propagating such large patches would copy whole areas of
                # a plane. In a volume, random search alone leaves walls and throats unmatched.
                propagates=self._known_pyramid[0] is not None
                or self.exemplar.sections[0].ndim == 3,
            )
            initial_search = search._replace(random_trials=_INITIAL_RANDOM_TRIALS)
            for field, target in zip(fields, histograms, strict=True):
                order = _sort_nodes_by_distance(field, rng)
                initialise_matches(field, order, target, initial_search, excluded, draw_seed(rng))
        target_usages = [
            [target.compute_target_usage(field, block, blend_weights) for block in field.blocks]
            for field, target in zip(fields, histograms, strict=True)
        ]
        self._update_canvases(level, fields, histograms)
        removes_islands = level <= _MAX_ISLAND_LEVEL and len(self.free) == 1 and not self.seamless
        for iteration in track_progress(range(iterations)):
            reverse = iteration % 2 == 0
            if reverse and removes_islands:
                _remove_islands(fields[0])
            for field, target, usages in zip(fields, histograms, target_usages, strict=True):
                improve_matches(field, target, usages, search, excluded, reverse, draw_seed(rng))
            # After the last iteration only the matches are read, except to combine sections.
            if iteration + 1 < iterations or (level == 0 and fields[1:]):
                self._update_canvases(level, fields, histograms)

    def _update_canvases(
        self, level: int, fields: list[NearestNeighbourField], histograms: list[TargetHistograms]
    ) -> None:
        """Set all canvases to the mean vote of all sections, after histogram matching."""
        others = list(zip(fields[1:], self.exemplar.sections[1:], strict=True))
        votes = voting.compute_votes(fields[0])
        if others:
            total = votes + np.uint16(len(fields) // 2)
            for field, section in others:
                total += transpose_spatial(voting.compute_votes(field), np.argsort(section.axes))
            votes = (total // len(fields)).astype(np.uint8)
        matched = np.add.reduce(list(map(voting.compute_match_histogram, fields))) / len(fields)
        expected = np.add.reduce([target.feature_histogram for target in histograms]) / len(fields)
        blended = matched + _HISTOGRAM_BLEND_WEIGHT * self.exemplar_weight * (expected - matched)
        canvas = fields[0].canvas
        tables = voting.build_histogram_tables(canvas.compute_histogram(votes), blended)
        canvas.update_features(votes, tables)
        if self._constrain is not None:
            self._constrain(level, canvas)
            canvas.wrap_margins(canvas.features)
        for field, section in others:
            field.canvas.features[:] = transpose_spatial(canvas.features, section.axes)


def _remove_islands(field: NearestNeighbourField) -> None:
    """Fill the components that lie wholly in free pixels, if the exemplar has no islands like them.

    They are remnants of lines that coarse patches pasted into the hole, which no match removes.
    """
    canvas = field.canvas
    features = canvas.features[:, *canvas.inner_box]
    free = canvas.free[canvas.inner_box]
    for is_high, background in field.patch_index.connected_sides:
        mask = (features[0] > 127) == is_high
        islands = find_islands(mask, free)
        if islands.any():
            # Features also show the distance to an island.
            is_near = reduce_neighbours(islands, (1, 2, 1, 2), np.maximum) & ~mask & free
            features[:, islands | is_near] = background[:, None]


def _get_coarse_weights(
    source_weights: SourceWeightFunction,
    section: ExemplarSection,
    scale: np.ndarray,
    coarse_pixels: np.ndarray,
) -> np.ndarray:
    """Return the source weights at the centres of (3, n) pixels of size `scale`."""
    pixels = np.minimum(coarse_pixels.T * scale + scale // 2, np.subtract(section.sample.shape, 1))
    return source_weights(section, pixels.T)


def _sort_nodes_by_distance(field: NearestNeighbourField, rng: np.random.Generator) -> np.ndarray:
    """Sort the nodes by their jittered distance to known pixels, or else to a random node."""
    centres = field.corners + field.centre_offset
    start_mask = field.canvas.known_weights > 0
    if not start_mask.any():
        start_mask.flat[rng.choice(centres)] = True
    distances = compute_distance_transform(start_mask)[0].ravel()[centres]
    return np.argsort(distances + 2.5 * rng.random(len(centres)))
