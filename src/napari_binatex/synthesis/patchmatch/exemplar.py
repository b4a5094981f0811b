"""The exemplar: a source texture, with its features and a patch index at each pyramid level.

A patch is identified by its position: the flat index of its first corner in the padded exemplar.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from ...core.phases import MAX_AUTO_PHASES
from ...core.sampling import Sample
from ...core.simd import RUN_LENGTH, allocate_zeros
from .array_ops import (
    compute_strides,
    downsample,
    downsample_features,
    find_islands,
    slice_axis,
    subsample_mask,
    sum_absolute_gradients,
    sum_boxes,
)
from .encoding import Encoding, GreyEncoding, PhaseEncoding
from .refinement import GranularPhase

# The appearance bin of a position whose patch cannot be used.
INVALID_PATCH = 255
# Random search draws from this many patches. The others are reached by propagation.
_MAX_CANDIDATES = 1 << 14
# This many suffice at the finer levels of a fill in a plane of phases, where patches often recur.
_REFINING_CANDIDATES = 5000
# Number of pixels from which histograms of features and of appearance bins are estimated.
_SAMPLE_SIZE = 5000
# More spatial bins distribute the matches more evenly over the exemplar.
_MAX_SPATIAL_BINS = 128
# By number of binned features: the bin count for the mean of each, and last for the roughness.
_APPEARANCE_BIN_COUNTS = {1: (7, 5), 2: (5, 3, 4)}
# The points that give a patch's hash key, in eighths of its shape, most significant bit first.
_KEY_POINTS = np.array(
    [
        (4, 4, 4),
        (1, 1, 1),
        (6, 6, 6),
        (6, 1, 6),
        (1, 6, 1),
        (1, 0, 3),
        (6, 7, 4),
        (6, 4, 0),
        (1, 3, 7),
        (5, 2, 3),
        (2, 5, 3),
    ]
)
# Standard deviation of the Gaussian voting window, as a fraction of the patch length.
_WINDOW_SIGMA = 0.4
# The lengths of the squares that are searched for an island, in turn.
_ISLAND_BOX_LENGTHS = (64, 512)


class PatchArrays(NamedTuple):
    """The flat arrays of a `PatchIndex` that kernels read."""

    features: np.ndarray  # uint8, channel by channel.
    runs: np.ndarray  # Offsets from a patch's corner to each of its runs, channel by channel.
    appearance_bins: np.ndarray  # Per position: a bin of mean and roughness, or INVALID_PATCH.
    spatial_bins: np.ndarray  # Per position: its cell in a coarse grid over the exemplar.
    sorted_candidates: np.ndarray  # Sorted by hash key, so that similar patches are adjacent.
    key_starts: np.ndarray  # Per key: its first index in `sorted_candidates`.
    key_offsets: np.ndarray  # From the corner to the feature behind each bit of the key.
    key_thresholds: np.ndarray  # A bit is set if its feature exceeds this.
    local_search_offsets: np.ndarray
    variance: float  # Of the features. It is the unit of all costs.


class PatchGeometry:
    """A patch of `shape` in each channel, divided into SIMD runs."""

    def __init__(self, shape: tuple[int, ...], channel_count: int) -> None:
        self.shape = np.array(shape)
        self.centre = self.shape // 2
        self.axes = [axis for axis, length in enumerate(shape) if length > 1]
        planes, rows, columns = shape
        run_starts = product(
            range(channel_count), range(planes), range(rows), range(0, columns, RUN_LENGTH)
        )
        self.runs = np.array(list(run_starts))  # (channel, plane, row, column)
        self.runs_per_channel = len(self.runs) // channel_count
        pixels = self.runs[:, None, 1:] + np.outer(np.arange(RUN_LENGTH), (0, 0, 1))
        in_patch = pixels[..., 2] < columns
        offsets = (pixels - (self.shape - 1) / 2) / self.shape
        window = in_patch * np.exp(-(offsets**2).sum(-1) / (2 * _WINDOW_SIGMA**2))
        self.window = window[: self.runs_per_channel].astype(np.float32).ravel()
        if len(self.runs) % 2:  # Runs are compared in pairs, so append one of zero weight.
            self.runs = np.vstack([self.runs, self.runs[:1]])
            in_patch = np.vstack([in_patch, np.zeros(RUN_LENGTH, bool)])
        self.lane_mask = in_patch.astype(np.int16).ravel()


class PatchIndex:
    """Indexes the patches of (channels, planes, rows, columns) features that are mostly `known`."""

    def __init__(
        self,
        features: np.ndarray,
        known: np.ndarray,
        patch_shape: tuple[int, ...],
        candidate_count: int = _MAX_CANDIDATES,
    ) -> None:
        self.patch = PatchGeometry(patch_shape, len(features))
        # With this padding, the patch whose corner has a pixel's indices is centred on that pixel.
        self.padding = [(length // 2, length - 1 - length // 2) for length in patch_shape]
        self.known = np.pad(known, self.padding)
        self.shape = self.known.shape
        self.strides = compute_strides(self.shape)
        padded = allocate_zeros((len(features), *self.shape))
        padded[:] = np.pad(features, [(0, 0), *self.padding], "edge")
        valid_mask = self._find_valid_patches(known)
        self.candidate_centres = subsample_mask(valid_mask, candidate_count)  # (3, candidates)
        self.candidates = self.strides[1:] @ self.candidate_centres
        # Statistics use known pixels, since candidates under-represent edges and hole boundaries.
        self.sampled_pixels = subsample_mask(known, _SAMPLE_SIZE)
        self.sampled_features = features[:, *self.sampled_pixels]
        all_bins = self._compute_appearance_bins(padded)
        self.sampled_appearance_bins = all_bins[*self.sampled_pixels]
        appearance_bins = np.full(self.shape, INVALID_PATCH, np.uint8)
        np.copyto(appearance_bins[*map(slice, known.shape)], all_bins, where=valid_mask)
        self.key_points = np.c_[np.zeros(len(_KEY_POINTS), int), _KEY_POINTS * patch_shape // 8]
        candidates, key_starts, key_offsets, key_thresholds = self._sort_by_key(padded.ravel())
        self.arrays = PatchArrays(
            padded.ravel(),
            self.patch.runs @ self.strides,
            appearance_bins.ravel(),
            self._compute_spatial_bins(known.shape).ravel(),
            candidates,
            key_starts,
            key_offsets,
            key_thresholds,
            self._list_local_search_offsets(),
            max(float(self.sampled_features.var(1).mean()), 1.0),
        )

    @cached_property
    def connected_sides(self) -> list[tuple[bool, np.ndarray]]:
        """The halves of the first feature's range that form no islands in the first plane.

        Each is listed as whether it is the upper half, and the median features of the other half.
        """
        box = [slice(before, -after or None) for before, after in self.padding]
        is_high = self.arrays.features.reshape(-1, *self.shape)[0, *box] > 127
        known = self.known[*box]
        sides = []
        for side in (False, True):
            is_other = (self.sampled_features[0] > 127) != side
            mask = (is_high == side) | ~known
            boxes = (np.s_[:1, :length, :length] for length in _ISLAND_BOX_LENGTHS)
            if is_other.any() and not any(find_islands(mask[b], known[b]).any() for b in boxes):
                sides.append((side, np.median(self.sampled_features[:, is_other], 1)))
        return sides

    def _find_valid_patches(self, known: np.ndarray) -> np.ndarray:
        """Mark the fully known patches or, if those are a minority, the most complete ones."""
        missing_counts = sum_boxes((~self.known).astype(np.uint16), self.patch.shape)
        counts = missing_counts[known]
        median_count = np.median(counts[:: len(counts) // _SAMPLE_SIZE | 1])
        return missing_counts <= min(1.5 * median_count, self.patch.shape.prod() - 1)

    def _compute_appearance_bins(self, padded: np.ndarray) -> np.ndarray:
        """Bin each patch by the mean and the roughness of its central half."""
        core_shape = np.maximum(self.patch.shape // 2, 1)
        before = (self.patch.shape - core_shape) // 2
        after = self.patch.shape - core_shape - before
        inner = padded[:, *map(slice, before, self.shape - after)]
        quantities = [channel.astype(np.uint16) for channel in inner[:2]]
        bin_counts = _APPEARANCE_BIN_COUNTS[len(quantities)]
        quantities.append(sum_absolute_gradients(inner, self.patch.axes) >> 2)
        bins = np.zeros(np.subtract(self.shape, self.patch.shape - 1), np.uint8)
        for quantity, bin_count in zip(quantities, bin_counts, strict=True):
            sums = sum_boxes(quantity, core_shape)
            ranked = np.sort(sums[*self.sampled_pixels])
            low, high = ranked[len(ranked) // 50], ranked[-1 - len(ranked) // 50]
            bins *= bin_count
            for k in range(1, bin_count):
                # Midway between quantile and equal-width edges, so that rare extremes get a bin.
                equal_width_edge = low + (high - low) * (k / bin_count)
                edge = int((ranked[len(ranked) * k // bin_count] + equal_width_edge) / 2)
                bins += (sums > edge).view(np.uint8)
        return bins

    def _compute_spatial_bins(self, unpadded_shape: tuple[int, ...]) -> np.ndarray:
        """Divide the exemplar into a grid of approximately cubic cells."""
        counts = [1, 1, 1]
        while True:
            longest_axis = max(range(3), key=lambda axis: unpadded_shape[axis] / counts[axis])
            count = counts[longest_axis]
            if prod(counts) // count * (count + 1) > _MAX_SPATIAL_BINS:
                break
            counts[longest_axis] += 1
        bins = np.zeros((1, 1, 1), np.uint8)
        for indices, length, count in zip(
            np.ogrid[*map(slice, self.shape)], unpadded_shape, counts, strict=True
        ):
            bins = bins * np.uint8(count) + (indices * count // length % count).astype(np.uint8)
        return bins

    def _sort_by_key(self, features: np.ndarray) -> tuple[np.ndarray, ...]:
        offsets = self.key_points @ self.strides
        thresholds = np.full(len(offsets), self.sampled_features[0].mean(), np.uint8)
        keys = np.zeros(len(self.candidates), np.uint16)
        for offset, threshold in zip(offsets, thresholds, strict=True):
            keys += keys + (features[offset:].take(self.candidates) > threshold)
        starts = np.append(0, np.bincount(keys, minlength=1 << len(offsets)).cumsum())
        return self.candidates[np.argsort(keys, kind="stable")], starts, offsets, thresholds

    def _list_local_search_offsets(self) -> np.ndarray:
        offsets = np.zeros(1, int)
        for axis in self.patch.axes:
            steps = np.array([-2, -1, -1, 0, 0, 0, 1, 1, 2]) * self.strides[1 + axis]
            offsets = np.add.outer(offsets, steps).ravel()
        return np.append(offsets[offsets != 0], 1)


# Patch length by number of axes. Larger patches keep more structure, and copy more verbatim.
_PATCH_LENGTH = {2: 8, 3: 6}
_MAX_SCALE = 16
# In a plane, the coarsest patches of a fill span this many pixels, and so bridge a shallow hole.
_MIN_COARSEST_EXTENT = 24
# Minimum length of a level in patch lengths, so that it has enough distinct patches.
_MIN_PATCHES_PER_AXIS = {2: 2.5, 3: 1.6}
# Minimum depth of a hole at the coarsest level, in its pixels, excluding the boundary layer.
_MIN_COARSE_DEPTH = 2.75
_BOUNDARY_WIDTH = 2
# Axes are downsampled together if their correlation lengths are within this factor.
_MAX_ANISOTROPY = 2.0
# The correlation length is the lag at which the autocorrelation of the features falls to this.
_CORRELATION_THRESHOLD = 0.3
_LAGS = (1, 2, 4, 8, 16, 32, 64)
_CORRELATION_SAMPLE_SIZE = 1 << 14


class _CoarsestLevel(NamedTuple):
    patch_length: dict[int, int]  # By number of axes.
    min_scale: int  # Levels coarser than the texture give long coherent copies, and so few seams.
    # By number of axes: the largest pixel size, in correlation lengths. More loses pore throats.
    relative_scale: dict[int, float]


# The coarsest level must resolve the structures that enter a hole, and have enough patches that
# some fit them. Otherwise its layout is arbitrary, and finer levels end those structures in stubs.
_COARSEST_FOR_INPAINTING = _CoarsestLevel({2: 7, 3: 6}, 4, {2: 1.2, 3: 1.2})
# In a new image, patches that large would repeat large parts of the exemplar.
_COARSEST_FOR_SYNTHESIS = _CoarsestLevel({2: 5, 3: 6}, 4, {2: 2.0, 3: 0.5})


class ExemplarSection(NamedTuple):
    """A sample and its orientation in the result: a volume, or planes normal to one axis."""

    sample: Sample
    axes: tuple[int, ...] = (0, 1, 2)  # The result's axis along each axis of the sample.
    is_volume: bool = False  # If false, its planes are independent examples.

    @property
    def patch_axes(self) -> list[int]:
        """The axes of the sample along which patches extend."""
        first_axis = 0 if self.is_volume else 1
        return [axis for axis in range(first_axis, 3) if self.sample.shape[axis] > 1]

    @property
    def ndim(self) -> int:
        return 3 if len(self.patch_axes) == 3 else 2

    def to_sample_axes(self, result_axes: Sequence[int]) -> list[int]:
        """Return the patch axes that lie along `result_axes`."""
        return [axis for axis in self.patch_axes if self.axes[axis] in result_axes]


# Maps a section and (3, n) indices of its pixels to the weight of each as a source of patches.
type SourceWeightFunction = Callable[[ExemplarSection, np.ndarray], np.ndarray]


class Exemplar:
    """One section, or three orthogonal ones, with a `PatchIndex` of each at every level.

    `hole_depth` is the depth of the deepest hole to fill, which limits the number of levels.
    """

    def __init__(
        self,
        sections: Sequence[ExemplarSection],
        kind: str,
        spacing: Sequence[float],
        hole_depth: float = np.inf,
    ) -> None:
        self.sections = list(sections)
        self.spacing = spacing
        is_synthesis = hole_depth == np.inf
        self._coarsest = _COARSEST_FOR_SYNTHESIS if is_synthesis else _COARSEST_FOR_INPAINTING
        encoding_type = PhaseEncoding if kind == "phases" else GreyEncoding
        samples = [section.sample for section in sections]
        self.encoding: Encoding = encoding_type.from_samples(samples)
        self.features = [self._compute_features(section) for section in sections]
        self.correlation_lengths = self._estimate_correlation_lengths()  # By axis of the result.
        # The result's axes that are halved after each level, and the pixel size of each level.
        self.downsampled_axes: list[list[int]] = []
        self.scales = [np.ones(3, int)]
        while axes := self._select_downsampled_axes(hole_depth):
            self.downsampled_axes.append(axes)
            self.scales.append(self.scales[-1] * [2 if a in axes else 1 for a in range(3)])
        self.patch_indexes = self.build_patch_indexes(self.features)

    def build_patch_indexes(self, features: Sequence[np.ndarray]) -> list[tuple[PatchIndex, ...]]:
        """Index each section's `features`. The result is by level, then by section."""
        return list(zip(*map(self._build_pyramid, self.sections, features), strict=True))

    @cached_property
    def labels(self) -> list[np.ndarray]:
        """The phase labels of each section. Only for an exemplar of phases."""
        assert isinstance(self.encoding, PhaseEncoding)
        return [
            self.encoding.compute_labels(section.sample.extrapolated_values)
            for section in self.sections
        ]

    @cached_property
    def granular_phases(self) -> list[GranularPhase]:
        """The phases whose connectivity is known: those of one complete section of few phases."""
        assert isinstance(self.encoding, PhaseEncoding)
        section = self.sections[0]
        phase_count = len(self.encoding.keys)
        is_one_image = section.is_volume or section.sample.shape[0] == 1
        if self.sections[1:] or not is_one_image or phase_count > MAX_AUTO_PHASES:
            return []
        spacing = {axis: self.spacing[section.axes[axis]] for axis in section.patch_axes}
        return [GranularPhase(self.labels[0], label, spacing) for label in range(phase_count)]

    def _compute_features(self, section: ExemplarSection) -> np.ndarray:
        spacing = {axis: self.spacing[section.axes[axis]] for axis in section.patch_axes}
        return self.encoding.compute_features(section.sample.extrapolated_values, spacing)

    def _estimate_correlation_lengths(self) -> dict[int, float]:
        estimates: dict[int, list[float]] = {}
        for section, features in zip(self.sections, self.features, strict=True):
            for axis in section.patch_axes:
                length = _estimate_correlation_length(features, section.sample.known, axis)
                estimates.setdefault(section.axes[axis], []).append(length)
        return {axis: float(np.mean(lengths)) for axis, lengths in estimates.items()}

    def _get_min_level_length(self, ndim: int) -> float:
        patch_length = max(_PATCH_LENGTH[ndim], self._coarsest.patch_length[ndim])
        return _MIN_PATCHES_PER_AXIS[ndim] * patch_length

    def _select_downsampled_axes(self, hole_depth: float) -> list[int]:
        """Select the axes with the longest correlation, so that coarse levels are isotropic."""
        scales = self.scales[-1]
        depth_limit = (hole_depth - _BOUNDARY_WIDTH) / _MIN_COARSE_DEPTH
        relative_scale = self._coarsest.relative_scale[self.sections[0].ndim]
        lengths = {}
        for axis, length in self.correlation_lengths.items():
            shape_limit = min(
                section.sample.shape[sample_axis] / self._get_min_level_length(section.ndim)
                for section in self.sections
                for sample_axis in section.to_sample_axes([axis])
            )
            target_scale = max(relative_scale * length, self._coarsest.min_scale)
            if 2 * scales[axis] <= min(target_scale, shape_limit, depth_limit, _MAX_SCALE):
                lengths[axis] = length / scales[axis]
        longest = max(lengths.values(), default=0)
        return [axis for axis, length in lengths.items() if _MAX_ANISOTROPY * length >= longest]

    def _build_pyramid(self, section: ExemplarSection, features: np.ndarray) -> list[PatchIndex]:
        coverage = section.sample.known.astype(np.float32)
        is_plane_fill = self._coarsest is _COARSEST_FOR_INPAINTING and section.ndim == 2
        has_phases = isinstance(self.encoding, PhaseEncoding)
        pyramid = []
        for level, axes in enumerate([[], *self.downsampled_axes]):
            is_coarsest = 0 < level == len(self.downsampled_axes)
            patch_lengths = self._coarsest.patch_length if is_coarsest else _PATCH_LENGTH
            features = downsample_features(features, section.to_sample_axes(axes))
            coverage = downsample(coverage, section.to_sample_axes(axes))
            patch_length = patch_lengths[section.ndim]
            if is_coarsest and is_plane_fill:
                patch_length = max(patch_length, _MIN_COARSEST_EXTENT // self.scales[-1].max())
            patch_shape = tuple(
                min(int(patch_length), length) if axis in section.patch_axes else 1
                for axis, length in enumerate(coverage.shape)
            )
            is_refining = is_plane_fill and has_phases and level < len(self.downsampled_axes)
            count = _REFINING_CANDIDATES if is_refining else _MAX_CANDIDATES
            pyramid.append(PatchIndex(features, coverage > coverage.max() / 2, patch_shape, count))
        return pyramid


def _estimate_correlation_length(features: np.ndarray, known: np.ndarray, axis: int) -> float:
    """Return the lag along `axis` at which the autocorrelation falls to the threshold."""
    lines = np.moveaxis(features, axis + 1, -1)
    # Lines are subsampled: along two axes in a volume, and along one in a plane.
    reduction = known.size / _CORRELATION_SAMPLE_SIZE
    step = int(np.ceil(reduction if len(known) == 1 else np.sqrt(reduction)))
    lines = lines[:, ::step, ::step].astype(np.float32)
    weights = np.moveaxis(known, axis, -1)[::step, ::step].astype(np.float32)
    lines -= (lines * weights).sum((1, 2, 3), keepdims=True) / max(weights.sum(), 1)
    lines *= weights
    variance = float(np.vdot(lines, lines)) / np.maximum(weights.sum(), 1)
    last_lag, last_correlation = 0, 1.0
    for lag in _LAGS:
        first, second = slice_axis(2, slice(-lag)), slice_axis(2, slice(lag, None))
        pair_count = (weights[first] * weights[second]).sum()
        if not (pair_count and variance):
            break
        correlation = (lines[first] * lines[second]).sum() / pair_count / variance
        if correlation < _CORRELATION_THRESHOLD:
            excess = last_correlation - _CORRELATION_THRESHOLD
            return float(last_lag + excess / (last_correlation - correlation) * (lag - last_lag))
        last_lag, last_correlation = lag, correlation
    return max(last_lag, 1)
