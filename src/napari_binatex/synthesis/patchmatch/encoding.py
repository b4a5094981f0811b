"""Encodes phases or grey values as uint8 features, whose differences measure dissimilarity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.phases import find_unique
from ...core.sampling import Sample, select_values
from .array_ops import reduce_neighbours, slice_axis, sum_absolute_gradients, take_by_plane

# The depth inside a phase, in pixels, at which features saturate. It exceeds a coarse pixel, so
# that thin walls and throats show at coarse levels. More leaves less contrast for fine detail.
_MAX_DEPTH = 10
# Half the jump of the features at a phase boundary, in units of √depth. Larger values favour sharp
# boundaries.
_BOUNDARY_STEP = 0.4
_MAX_PHASE_FEATURES = 4
_MAX_COLOUR_FEATURES = 3
# Minimum variance of a retained principal component, relative to the first.
_MIN_COLOUR_VARIANCE = 0.01
# Feature units per √gradient. Without a roughness feature, smooth patches match too often.
_ROUGHNESS_GAIN = 24
_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class PhaseEncoding:
    """Encodes a pixel as its phase's unit vector, scaled by the root of its depth in that phase.

    For two phases that is the signed square root of the distance to their boundary.
    """

    channel_values: list[np.ndarray]  # The unique values of each channel, ascending.
    keys: np.ndarray  # The combinations of them that occur, as numbered by `_compute_keys`.

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> PhaseEncoding:
        values = np.hstack(
            [sample.extrapolated_values.reshape(len(sample.values), -1) for sample in samples]
        )
        channel_values = [find_unique(channel) for channel in values]
        if len(values) == 1:
            return cls(channel_values, np.arange(len(channel_values[0])))
        return cls(channel_values, np.unique(_compute_keys(values, channel_values)))

    @property
    def phase_values(self) -> np.ndarray:
        """The (channels, phases) values of each label."""
        sizes = [len(unique_values) + 1 for unique_values in self.channel_values]
        ranks = np.unravel_index(self.keys, sizes)
        return np.array(list(map(np.take, self.channel_values, ranks)))

    def classify_features(self, features: np.ndarray) -> np.ndarray:
        """Return the label of the phase whose vector is closest to each pixel's features."""
        vectors = _compute_phase_vectors(len(self.keys))[:, :-1].astype(np.float32)
        labels = np.empty(features.shape[1:], np.min_scalar_type(len(self.keys)))
        for plane in range(len(labels)):
            centred = features[: len(vectors), plane] - np.float32(127.5)
            labels[plane] = np.tensordot(centred, vectors, (0, 0)).argmax(-1)
        return labels

    def compute_labels(self, values: np.ndarray) -> np.ndarray:
        """Label (channels, ...) values by phase, from 0. Unknown phases get the phase count."""
        keys = _compute_keys(values, self.channel_values)
        labels = keys if len(values) == 1 else _find_ranks(keys, self.keys)
        return labels.astype(np.min_scalar_type(len(self.keys)))

    def compute_features(self, values: np.ndarray, spacing: dict[int, float]) -> np.ndarray:
        labels = self.compute_labels(values)
        depths = np.sqrt(np.arange(1 + _MAX_DEPTH**2)).clip(1) - 0.5
        norms = np.sqrt(depths) - np.sqrt(0.5) + _BOUNDARY_STEP
        table = 127.5 + 127 * _compute_phase_vectors(len(self.keys))[..., None] * norms / norms[-1]
        indices = labels * np.int32(len(norms)) + compute_squared_depth(labels, spacing, _MAX_DEPTH)
        return take_by_plane(table.round().astype(np.uint8).reshape(len(table), -1), indices)


def _find_ranks(values: np.ndarray, unique_values: np.ndarray) -> np.ndarray:
    """Return each value's index in `unique_values`, or `len(unique_values)` if it is absent."""
    if values.dtype == bool and unique_values.tolist() == [False, True]:
        return values.view(np.uint8)
    if values.dtype.itemsize == 1 and values.size > 256:  # A lookup table beats a binary search.
        all_bytes = np.arange(256, dtype=np.uint8)
        table = _find_ranks(all_bytes.astype(values.dtype), unique_values).astype(np.int16)
        return table.take(values.view(np.uint8))
    ranks = unique_values.searchsorted(values)
    return np.where(unique_values.take(ranks, mode="clip") == values, ranks, len(unique_values))


def _compute_keys(values: np.ndarray, channel_values: list[np.ndarray]) -> np.ndarray:
    """Number each combination of the channels' values."""
    keys = _find_ranks(values[0], channel_values[0])
    for channel, unique_values in zip(values[1:], channel_values[1:], strict=True):
        keys = keys * np.int64(len(unique_values) + 1) + _find_ranks(channel, unique_values)
    return keys


def _compute_phase_vectors(phase_count: int) -> np.ndarray:
    """Return (features, phase_count + 1) well separated unit vectors; zero for unknown phases."""
    if phase_count <= _MAX_PHASE_FEATURES + 1:  # The vertices of a simplex.
        vectors = np.linalg.svd(np.eye(phase_count) - 1 / phase_count)[2][: max(phase_count - 1, 1)]
    else:  # Evenly sampled sinusoids of two frequencies. Consecutive phases are the closest.
        frequencies = [1, max(round(phase_count**0.5), 2)]
        angles = np.outer(frequencies, 2 * np.pi * np.arange(phase_count) / phase_count)
        vectors = np.vstack([np.cos(angles), np.sin(angles)])
    return np.pad(vectors / np.linalg.norm(vectors, axis=0), ((0, 0), (0, 1)))


def compute_squared_depth(
    labels: np.ndarray, spacing: dict[int, float], max_depth: int
) -> np.ndarray:
    """Return the squared distance to the nearest pixel of another phase, up to `max_depth`²."""
    depth = np.full(labels.shape, max_depth**2, np.min_scalar_type(2 * max_depth**2))
    for axis, pixel_size in spacing.items():
        previous = depth.copy()
        for shift in range(1, min(int(max_depth / pixel_size) + 1, labels.shape[axis])):
            first = slice_axis(axis, slice(-shift))
            second = slice_axis(axis, slice(shift, None))
            is_equal = (labels[first] == labels[second]).view(np.uint8)
            square = depth.dtype.type(round((shift * pixel_size) ** 2))
            np.minimum(depth[first], previous[second] * is_equal + square, out=depth[first])
            np.minimum(depth[second], previous[first] * is_equal + square, out=depth[second])
    return depth


@dataclass(frozen=True)
class GreyEncoding:
    """Encodes a pixel as its principal components, and the local roughness of the first."""

    mean: np.ndarray  # (channels,)
    projection: np.ndarray  # (components, channels), scaled to the range of uint8.
    offset: np.ndarray  # (components,)
    ranges: np.ndarray  # (channels,): maximum minus minimum, without hot pixels.

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> GreyEncoding:
        values = np.hstack([select_values(sample.values, sample.known) for sample in samples])
        values = values[:, :: values.shape[1] // _SAMPLE_SIZE | 1].astype(float)
        # Clipping keeps hot pixels from compressing the range of the others.
        values = values.clip(*np.quantile(values, [0.001, 0.999], axis=1, keepdims=True))
        mean = values.mean(1)
        std = np.where(np.ptp(values, axis=1) > 0, values.std(1), 1.0)
        standardised = (values - mean[:, None]) / std[:, None]
        variances, eigenvectors = np.linalg.eigh(standardised @ standardised.T)
        retained = np.flatnonzero(variances >= _MIN_COLOUR_VARIANCE * variances[-1])
        components = eigenvectors.T[retained[::-1][:_MAX_COLOUR_FEATURES]]
        scores = components @ standardised
        gain = 255 / (np.ptp(scores, axis=1).max() or 1.0)
        midpoints = (scores.min(1) + scores.max(1)) / 2
        return cls(mean, gain * components / std, 128 - gain * midpoints, np.ptp(values, axis=1))

    def _project_values(self, values: np.ndarray) -> np.ndarray:
        centred = values - self.mean[:, None, None, None]
        scores = np.tensordot(self.projection, centred, 1) + self.offset[:, None, None, None]
        return scores.clip(0, 255).astype(np.uint8)

    def compute_labels(self, values: np.ndarray) -> np.ndarray:
        """Label (channels, ...) values 0 or 1, by the half of the first component's range."""
        return self._project_values(values)[0] >> 7

    def compute_features(self, values: np.ndarray, spacing: dict[int, float]) -> np.ndarray:
        components = self._project_values(values)
        axes = list(spacing)
        gradient_sums = reduce_neighbours(
            sum_absolute_gradients(components[:1], axes), axes, np.add
        )
        mean_gradient = gradient_sums / np.float32(3 ** len(axes))
        roughness = (_ROUGHNESS_GAIN * np.sqrt(2 * mean_gradient)).clip(max=255).astype(np.uint8)
        return np.concatenate([components, roughness[None]])


type Encoding = PhaseEncoding | GreyEncoding
