"""A mixture of Gaussians that describes the cells of a model's training images.

A cell is a point with two coordinates per channel: its mean, and the logarithm of its detail.

Cells come from small blocks spread over the whole image, which also give its novelty.
Their number is bounded, and their positions depend only on the image's shape: neither tiles nor
chunks affect them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from numpy import float32

from ..core.image_stack import Array, is_lazy, restrict_to_valid
from ..core.tiling import compute_with_progress
from .resampling import Zoom, locate_pixels, resample_channels

BLOCK_SIZE = 16
CELL_SIZE = 4
_BLOCK_COUNT = 576
# More cells take longer to match; with fewer, a class that covers 0.2% would be missed.
MAX_CELL_COUNT = 2048
_MAX_PLANE_COUNT = 9


class Blocks(NamedTuple):
    """Square blocks of a plane, or of some planes of a volume."""

    values: np.ndarray  # (channels, rows, columns, blocks) float32; NaN at invalid pixels.
    positions: np.ndarray  # (2, blocks): each centre's row and column, from -1 to 1.


class Cells(NamedTuple):
    """Statistics of the cells into which blocks are divided. The last axis indexes the cells."""

    means: np.ndarray  # (channels, cells)
    details: np.ndarray  # (channels, cells): mean absolute differences of adjacent pixels.
    positions: np.ndarray  # (2, cells), as in `Blocks`.

    @classmethod
    def from_blocks(cls, blocks: Blocks) -> Cells:
        """Measure up to `MAX_CELL_COUNT` of the cells that have adjacent valid pixels."""
        channel_count, count = len(blocks.values), BLOCK_SIZE // CELL_SIZE
        pixels = blocks.values.reshape(channel_count, count, CELL_SIZE, count, CELL_SIZE, -1)
        means = _average_cells([pixels])
        details = _average_cells([abs(np.diff(pixels, axis=axis)) for axis in (2, 4)])
        cells = cls(means, details, np.tile(blocks.positions, count**2))
        return cells.select_cells(np.isfinite(details).all(0)).subsample_cells(MAX_CELL_COUNT)

    @classmethod
    def merge_cells(cls, parts: Sequence[Cells]) -> Cells:
        return cls(*map(np.hstack, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return self.means.shape[1]

    def select_cells(self, index: np.ndarray) -> Cells:
        return Cells(*(np.ascontiguousarray(array[:, index]) for array in self))

    def subsample_cells(self, count: int) -> Cells:
        """Return at most `count` cells, at random."""
        if self.size <= count:
            return self
        return self.select_cells(np.random.default_rng(0).choice(self.size, count, replace=False))


def _average_cells(parts: list[np.ndarray]) -> np.ndarray:
    """Return (channels, cells) means over the axes 2 and 4 of all `parts`, ignoring NaN."""
    sums = sum(part.sum((2, 4)) for part in parts)
    counts = sum(part.shape[2] * part.shape[4] for part in parts)
    if np.isnan(sums).any():
        sums = sum(np.nansum(part, (2, 4)) for part in parts)
        counts = sum((part == part).sum((2, 4), dtype=float32) for part in parts)
        counts = np.where(counts, counts, np.nan)
    return np.reshape(sums / counts, (len(parts[0]), -1))


def sample_blocks(
    channels: Sequence[Array],
    zoom: Zoom | None = None,
    *,
    labels: Array = None,
    label: int = 1,
    count: int = _BLOCK_COUNT,
) -> Blocks:
    """Read about `count` blocks of one plane or volume, after `zoom` along its rows and columns.

    With `labels`, only the pixels that have `label` are valid.
    """
    arrays, assemble_blocks = select_block_lines(channels, zoom, labels, label, count)
    if any(map(is_lazy, arrays)):
        arrays = list(compute_with_progress(*arrays))
    return assemble_blocks(arrays)


def select_block_lines(
    channels: Sequence[Array],
    zoom: Zoom | None,
    labels: Array = None,
    label: int = 1,
    count: int = _BLOCK_COUNT,
) -> tuple[list[Array], Callable[[list[np.ndarray]], Blocks]]:
    """Return the parts that `sample_blocks` reads, still unread, and what makes blocks of them."""
    arrays = [array for array in (*channels, labels) if array is not None]
    *depth, height, width = arrays[0].shape
    plane_count = min(prod(depth), _MAX_PLANE_COUNT)
    factors = zoom[-2:] if zoom else (1.0, 1.0)
    lengths = np.maximum(np.rint(np.multiply((height, width), factors)), 1).astype(int)
    max_counts = -(-lengths // BLOCK_SIZE)
    plane_budget = count / plane_count
    counts = np.minimum(max_counts, ceil(max(plane_budget**0.5, plane_budget / max_counts.min())))
    indices = [_place_blocks(*pair) for pair in zip(lengths, counts, strict=True)]

    # Only the rows and columns under the blocks are read, with a margin for the interpolation.
    positions = []
    for axis, axis_indices, factor in zip((-2, -1), indices, factors, strict=True):
        centres = locate_pixels(axis_indices, factor)
        radius = 0 if factor == 1 else ceil(max(1 / factor, 1))
        lines = np.floor(centres).astype(int) + np.arange(-radius, radius + 1)[:, None]
        lines = np.unique(lines.clip(0, arrays[0].shape[axis] - 1))
        positions.append(np.interp(centres, lines, np.arange(len(lines))))
        if depth and axis == -2:
            planes = ((np.arange(plane_count) + 0.5) * depth[0] / plane_count).astype(int)
            arrays = [array[planes] for array in arrays]
        if len(lines) < arrays[0].shape[axis]:
            arrays = [array[..., lines, :] if axis == -2 else array[..., lines] for array in arrays]

    def assemble_blocks(arrays: list[np.ndarray]) -> Blocks:
        valid_mask = np.ones(arrays[0].shape, bool) if is_whole else arrays.pop() == label
        values = np.array(arrays, float32)
        if not restrict_to_valid(arrays, valid_mask).all():
            values[:, ~valid_mask] = np.nan
        if zoom:
            values = resample_channels(list(values), positions, factors)

        # Blocks that extend beyond the image are padded.
        padding = [(0, padding) for padding in counts * BLOCK_SIZE - values.shape[-2:]]
        values = values.reshape(len(values), plane_count, *values.shape[-2:])
        if np.any(padding):
            values = np.pad(values, [(0, 0), (0, 0), *padding], constant_values=np.nan)
        values = values.reshape(*values.shape[:2], counts[0], BLOCK_SIZE, counts[1], BLOCK_SIZE)
        values = values.transpose(0, 3, 5, 1, 2, 4).reshape(len(values), BLOCK_SIZE, BLOCK_SIZE, -1)
        block_centres = [
            np.minimum((2 * axis_indices[::BLOCK_SIZE] + BLOCK_SIZE) / length - 1, 1)
            for axis_indices, length in zip(indices, lengths, strict=True)
        ]
        grid = np.reshape(np.meshgrid(*block_centres, indexing="ij"), (2, -1)).astype(float32)
        return Blocks(np.ascontiguousarray(values), np.tile(grid, plane_count))

    is_whole = labels is None
    return arrays, assemble_blocks


def _place_blocks(length: int, count: int) -> np.ndarray:
    """Return the ascending indices of the pixels of `count` disjoint blocks along an axis."""
    if count * BLOCK_SIZE >= length:
        return np.arange(length)
    # Each block is at a random position in its interval, since a grid could alias with a texture.
    edges = np.arange(count + 1) * length // count
    starts = np.random.default_rng(0).integers(edges[:-1], edges[1:] - BLOCK_SIZE + 1)
    return np.add.outer(starts, np.arange(BLOCK_SIZE)).ravel()


_COMPONENT_COUNT = 10
_KMEANS_ITERATION_COUNT = 6
# The detail of single cells is noisy, so it counts less than their mean when they are clustered.
_DETAIL_CLUSTER_WEIGHT = 0.5
_MAX_FITTED_CELLS = 8192
# The range of the cell means lies between these quantiles, and spans this many units.
RANGE_QUANTILES = (0.002, 0.998)
_UNITS_PER_RANGE = 5
# The range, and the typical levels of dark objects and their background, or of bright ones.
QUANTILES = (RANGE_QUANTILES[0], 0.07, 0.37, 0.63, 0.93, RANGE_QUANTILES[1])
_DETAIL_QUANTILES = (0.1, 0.9)
# Added to each component's deviations, since no two images agree exactly.
_MIN_MEAN_STD = 0.5
_MIN_LOG_DETAIL_STD = 0.3
# In units. It keeps the logarithm of a constant cell finite.
MIN_DETAIL = 0.005
# Half the squared z-score at which a cell's means, or its details, count as entirely unexplained.
MAX_MISFIT = 4.5
# A cell with this misfit of its means, such as air or a speck of dust, has half the weight.
_OUTLIER_MISFIT = 9.0


class Assignment(NamedTuple):
    """How the components explain some cells."""

    posteriors: np.ndarray  # (components, cells). Those of an outlier sum to less than 1.
    misfits: np.ndarray  # (2, cells): of the means and details together, and of the means alone.


@dataclass(frozen=True)
class IntensityMixture:
    centre: np.ndarray  # (channels, 1): the middle of the range of the cell means.
    unit: np.ndarray  # (channels, 1): points are in these units, relative to `centre`.
    detail_bounds: np.ndarray  # (channels, 2), as from `compute_detail_bounds`.
    quantiles: np.ndarray  # (channels, 6): the cell means at `QUANTILES`.
    weights: np.ndarray  # (components,)
    means: np.ndarray  # (components, 2 × channels)
    stds: np.ndarray
    # The next three are measured on the training cells, through their posteriors. Those cells
    # therefore match the mixture exactly.
    fractions: np.ndarray  # (components,)
    moments: np.ndarray  # (components, 2 × channels), as from `compute_moments`.
    misfits: np.ndarray  # (components, 2), as in `Assignment`.

    @classmethod
    def fit(cls, cells: Cells) -> IntensityMixture:
        cells = cells.subsample_cells(_MAX_FITTED_CELLS)
        quantiles = compute_quantiles(cells)
        low, high = quantiles[:, :1], quantiles[:, -1:]
        unit = np.hypot((high - low) / _UNITS_PER_RANGE, cells.details.mean(1, keepdims=True))
        unit[unit == 0] = unit.max() or abs(high).max() or 1
        centre = (low + high) / 2
        points = _compute_points(cells, centre, unit)
        scales = np.repeat([1, _DETAIL_CLUSTER_WEIGHT], len(unit)).astype(float32)
        membership = _cluster_points(points * scales[:, None])
        sizes = membership.sum(1, keepdims=True, dtype=float)
        means = membership @ points.T / sizes
        variances = (membership @ points.T**2 / sizes - means**2).clip(0)
        stds = np.sqrt(variances + np.repeat([_MIN_MEAN_STD, _MIN_LOG_DETAIL_STD], len(unit)) ** 2)
        weights = sizes[:, 0] / sizes.sum()

        bounds = compute_detail_bounds(cells)
        mixture = cls(centre, unit, bounds, quantiles, weights, means, stds, weights, means, means)
        posteriors, misfits = mixture.assign_points(points)
        totals = posteriors.sum(1, keepdims=True, dtype=float) + 1e-9
        return replace(
            mixture,
            fractions=totals[:, 0] / totals.sum(),
            moments=posteriors @ compute_moments(points).T / totals,
            misfits=posteriors @ misfits.T / totals,
        )

    @property
    def bounds(self) -> np.ndarray:
        """The approximate (channels, 2) range of the training images."""
        return self.centre + self.unit * _UNITS_PER_RANGE / 2 * np.array([-1, 1])

    def compute_points(self, cells: Cells) -> np.ndarray:
        """Return float32 (2 × channels, cells)."""
        return _compute_points(cells, self.centre, self.unit)

    def assign_points(
        self, points: np.ndarray, weight_factors: np.ndarray | float = 1
    ) -> Assignment:
        """Compute posteriors, with the components' weights multiplied by `weight_factors`."""
        mean_distances, detail_distances = (
            coefficients @ np.vstack([values**2, values]) + constants
            for (coefficients, constants), values in zip(
                self._quadratic_forms, points.reshape(2, len(self.unit), -1), strict=True
            )
        )
        mean_misfits = mean_distances.min(0)
        detail_misfits = np.minimum(detail_distances.min(0), MAX_MISFIT)
        distances = mean_distances + np.minimum(detail_distances, MAX_MISFIT)
        min_distances = distances.min(0)
        log_volumes = np.log(self.stds).sum(1) / len(self.unit) ** 0.5
        priors = self.weights * weight_factors * np.exp(log_volumes.min() - log_volumes)
        # Smaller exponentials would be subnormal, which is slow.
        posteriors = np.exp(np.maximum(min_distances - distances, -40))
        posteriors *= priors[:, None].astype(float32)
        outlier_odds = np.exp(np.minimum(mean_misfits - _OUTLIER_MISFIT, 20))
        posteriors /= posteriors.sum(0) * (1 + outlier_odds)
        misfits = [
            np.minimum(min_distances, MAX_MISFIT + detail_misfits),
            np.minimum(mean_misfits, MAX_MISFIT),
        ]
        return Assignment(posteriors, np.array(misfits))

    @cached_property
    def _quadratic_forms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the means and for the details, the expansion of half the squared z-scores."""
        # Channels are correlated, so n of them count as the square root of n independent ones.
        precisions = np.hsplit(0.5 / self.stds**2 / len(self.unit) ** 0.5, 2)
        return [
            (
                np.hstack([precision, -2 * precision * mean], dtype=float32),
                (precision * mean**2).sum(1, keepdims=True).astype(float32),
            )
            for precision, mean in zip(precisions, np.hsplit(self.means, 2), strict=True)
        ]


def compute_quantiles(cells: Cells) -> np.ndarray:
    """Return (channels, 6): the cell means at `QUANTILES`."""
    return np.quantile(cells.means.astype(float), QUANTILES, axis=1).T


def compute_detail_bounds(cells: Cells) -> np.ndarray:
    """Return (channels, 2): the detail of the smoothest cells (the noise), and of the roughest."""
    return np.quantile(cells.details.astype(float), _DETAIL_QUANTILES, axis=1).T


def compute_moments(points: np.ndarray) -> np.ndarray:
    """Return (2 × channels, cells): the mean of each cell's pixels, and their mean square."""
    means, log_details = points.reshape(2, -1, points.shape[1])
    return np.vstack([means, means**2 + np.exp(2 * log_details) / 2])


def _compute_points(cells: Cells, centre: np.ndarray, unit: np.ndarray) -> np.ndarray:
    # The limit keeps the squares of an image on another scale within float32's precision.
    scale = (1 / unit).astype(float32)
    means = ((cells.means - centre.astype(float32)) * scale).clip(-100, 100)
    return np.vstack([means, np.log((cells.details * scale).clip(None, 100) + float32(MIN_DETAIL))])


def _cluster_points(points: np.ndarray) -> np.ndarray:
    """Return the (clusters, points) membership by k-means, seeded so that rare modes are found."""
    seeds = [np.median(points, 1)]
    distances = np.full(points.shape[1], np.inf, float32)
    for _ in range(_COMPONENT_COUNT - 1):
        distances = np.minimum(distances, ((points - seeds[-1][:, None]) ** 2).sum(0))
        seeds.append(points[:, distances.argmax()])
    means = np.array(seeds)
    for _ in range(_KMEANS_ITERATION_COUNT):
        nearest = ((means**2).sum(1) - 2 * points.T @ means.T).argmin(1)
        membership = (np.unique(nearest)[:, None] == nearest).astype(float32)
        means = membership @ points.T / membership.sum(1, keepdims=True)
    return np.asarray(membership)
