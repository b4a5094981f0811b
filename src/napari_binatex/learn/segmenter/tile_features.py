"""The channel transform, and the cached features of one tile."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha1
from math import ceil
from threading import Lock
from typing import Any

import numpy as np
from numpy import float32
from scipy import ndimage

from ...cooccurrence.quantization import ValueRange
from ...core.boxes import Box, expand_box
from ...core.image_stack import restrict_to_valid
from ...core.progress import track_progress
from ..intensity_correction import Correction
from ..resampling import TileGrid, resample_channels
from .cell_descriptor import CellFeatures, CellSums
from .filter_bank import FILTER_BANKS

# The channels show the same structures, as those of a photograph do, if the second principal
# component has less than this fraction of the first one's variance.
_MAX_COLOUR_VARIANCE = 0.2
# On the scale of `_normalise_channel`. A channel that varies less is treated as constant.
_MIN_CHANNEL_STD = 0.01
# By `ndim`: the radius over which probabilities are smoothed, in units of the smallest spacing.
SMOOTHING_RADII = {2: 20, 3: 6}
_MAX_CACHED_BYTES = 1 << 28


@dataclass(frozen=True)
class ChannelTransform:
    """Normalises the channels and, if they are strongly correlated, takes principal components.

    Structure components get the full set of features. Colour components are only smoothed.
    """

    ranges: list[ValueRange]
    matrix: np.ndarray  # (components, channels)
    structure_count: int  # The first components hold structure, and the others colour.

    @classmethod
    def from_ranges(cls, ranges: list[ValueRange]) -> ChannelTransform:
        """Return the transform that keeps each channel as a structure component."""
        return cls(ranges, np.eye(len(ranges)), len(ranges))

    @classmethod
    def fit(cls, ranges: list[ValueRange], samples: np.ndarray) -> ChannelTransform:
        """Fit normalised (channels, samples) of two or more channels."""
        covariance = np.cov(samples, bias=True)
        stds = np.sqrt(covariance.diagonal() + _MIN_CHANNEL_STD**2)
        variances, axes = np.linalg.eigh(covariance / np.outer(stds, stds))
        if variances[-2] >= _MAX_COLOUR_VARIANCE * variances[-1]:
            return cls.from_ranges(ranges)
        axes = axes.T[::-1]
        axes = axes * np.where(axes.sum(1, keepdims=True) < 0, -1, 1)  # eigh's signs are arbitrary.
        matrix = axes / stds
        return cls(ranges, matrix / abs(matrix[0]).sum(), 1)

    @property
    def colour_count(self) -> int:
        return len(self.ranges) - self.structure_count

    def compute_components(
        self, channels: Sequence[np.ndarray], correction: Correction, field: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 (components, ...), which are 0 at invalid pixels, and the valid mask.

        `correction` maps the channels to the training images, with `field` for its shading.
        """
        valid_mask = restrict_to_valid(channels, np.ones(channels[0].shape, bool))
        ranges = (np.array(self.ranges) - correction.offsets) / correction.gains
        values = np.array(
            [
                _normalise_channel(
                    np.asarray(channel) * field if np.ndim(field) else channel, *bounds
                )
                for channel, bounds in zip(channels, ranges.tolist(), strict=True)
            ]
        )
        if not valid_mask.all():
            values[:, ~valid_mask] = 0
        if self.colour_count:
            values = np.tensordot(self.matrix.astype(float32), values, 1)
        return values, valid_mask

    def restore_channels(self, components: np.ndarray) -> np.ndarray:
        """Return the (channels, ...) on the training images' scale that have these components."""
        low, high = np.transpose(self.ranges)
        values = np.moveaxis(components, 0, -1) @ np.linalg.inv(self.matrix).T
        return np.moveaxis(values * (high - low) / 4 + (low + high) / 2, -1, 0)


def _normalise_channel(channel: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map [low, high] to [-2, 2]. Clip, or a hot pixel's square would dominate its window."""
    values = np.subtract(np.asarray(channel), (low + high) / 2, dtype=float)
    values *= 4 / ((high - low) or 1)
    return values.clip(-16, 16, out=values).astype(float32, order="C")


def convert_to_pixels(length: Any, spacing: tuple[float, ...]) -> tuple[int, ...]:
    """Return the number of pixels that cover `length`, one or one per axis, along each axis."""
    return tuple(map(ceil, np.divide(length, spacing)))


class FeatureCache:
    """A least-recently-used cache, so that refitting after a correction reuses the features."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}  # The most recently used comes last.
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty cache."""
        return FeatureCache, ()

    def get_or_compute(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return the value for `key`, computing it if absent. Values must have `nbytes`."""
        value = self._entries.get(key)
        if value is None:
            value = compute()
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = value
            while sum(entry.nbytes for entry in self._entries.values()) > _MAX_CACHED_BYTES:
                del self._entries[next(iter(self._entries))]
        return value


@dataclass(frozen=True)
class TileFeatures:
    """A padded tile of a plane or a volume, whose features are computed on demand."""

    components: np.ndarray  # (components, ...), from `ChannelTransform.compute_components`.
    valid_mask: np.ndarray
    structure_count: int
    spacing: tuple[float, ...]
    inner_slices: Box  # The tile without its halo.
    cache: FeatureCache | None

    @classmethod
    def from_blocks(
        cls,
        transform: ChannelTransform,
        spacing: tuple[float, ...],
        correction: Correction,
        cache: FeatureCache | None,
        grid: TileGrid,
        channels: Sequence[np.ndarray],
    ) -> TileFeatures:
        """Resample, correct and transform one block per channel. `spacing` is after the zoom."""
        if grid.zoom is not None:
            channels = list(resample_channels(channels, grid.list_source_positions(), grid.zoom))
        field = correction.compute_field(*grid.list_relative_positions())
        components, valid_mask = transform.compute_components(channels, correction, field)
        inner_slices = grid.zoomed_inner_slices
        return cls(components, valid_mask, transform.structure_count, spacing, inner_slices, cache)

    @property
    def support_slices(self) -> Box:
        """The inner tile and the pixels whose probabilities are smoothed into it."""
        radii = convert_to_pixels(SMOOTHING_RADII[len(self.spacing)], self.spacing)
        return expand_box(self.inner_slices, radii, self.valid_mask.shape)

    @cached_property
    def filled_components(self) -> np.ndarray:
        """The components, with each invalid pixel set to the nearest valid one."""
        if self.valid_mask.all() or not self.valid_mask.any():
            return self.components
        nearest_indices = ndimage.distance_transform_edt(
            ~self.valid_mask, self.spacing, return_distances=False, return_indices=True
        )
        return np.ascontiguousarray(self.components[:, *nearest_indices])

    def get_pixel_features(self) -> np.ndarray:
        """Return the (features, ...) filter responses within `support_slices`."""

        def compute_features() -> np.ndarray:
            structure, colour = np.split(self.filled_components, [self.structure_count])
            filter_bank = FILTER_BANKS[len(self.spacing)]
            return filter_bank.compute_features(
                structure, colour, self.spacing, self.support_slices
            )

        bounds = [(axis_slice.start, axis_slice.stop) for axis_slice in self.support_slices]
        return self._get_cached(("pixels", self.spacing, *bounds), compute_features)

    def get_cell_features(self, oriented: bool) -> CellFeatures:
        """Return the texture features of a 2-D tile."""
        return self._get_cached(
            ("cells", oriented),
            lambda: CellFeatures.from_sums(self._get_cell_sums(), self.filled_components, oriented),
        )

    def sample_cell_features(self, positions: np.ndarray, oriented: bool) -> np.ndarray:
        """Return the (samples, features) of the cells that contain (axes, samples) `positions`."""
        if len(positions) == 2:
            return self._get_cell_sums().sample_features(positions, oriented)
        planes = positions[0]
        parts = [
            self.get_plane(index).sample_cell_features(positions[1:, planes == index], oriented)
            for index in track_progress(np.unique(planes).tolist())
        ]
        return np.concatenate(parts)[planes.argsort(kind="stable").argsort()]

    def get_plane(self, index: int) -> TileFeatures:
        """Return one plane of a 3-D tile."""
        return TileFeatures(
            np.ascontiguousarray(self.components[:, index]),
            self.valid_mask[index],
            self.structure_count,
            self.spacing[1:],
            self.inner_slices[1:],
            self.cache,
        )

    def _get_cell_sums(self) -> CellSums:
        return self._get_cached(
            ("sums",),
            lambda: CellSums.from_components(
                self.components, self.valid_mask, self.structure_count
            ),
        )

    def _get_cached[T](self, name: tuple[Any, ...], compute: Callable[[], T]) -> T:
        if self.cache is None:
            return compute()
        key = (self._digest, self.components.shape, self.structure_count, name)
        value: T = self.cache.get_or_compute(key, compute)
        return value

    @cached_property
    def _digest(self) -> bytes:
        """A hash of the content, since an array may be modified in place between calls."""
        digest = sha1(self.components.data, usedforsecurity=False)
        digest.update(np.packbits(self.valid_mask).data)
        return digest.digest()
