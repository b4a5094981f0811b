"""Ring features in a Gaussian window around each 4×4 cell of a plane, for segmentation."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy import float32, uint64

from ...core.boxes import Box
from ...core.jit import kernel
from ..embedding.ring_features import (
    SUM_COUNT,
    compute_intensity_features,
    compute_pyramid_sums,
    compute_ring_features,
    count_ring_features,
)
from .filter_bank import apply_gaussian

_CELL_SIZE = 4
_LEVEL_COUNT = 3
# Brightness and contrast precede each component's ring features.
_INTENSITY_FEATURE_COUNT = 2
# In cells. A small window keeps boundaries sharp; its noise is smoothed out of the probabilities.
_WINDOW_SIGMA = 1.0
_CELLS_PER_BATCH = 2048
# A cell's contrast is that of details finer than this sigma. The minimum is for constant cells.
_DETAIL_SIGMA = 1.5
_MIN_CONTRAST = 0.003


@dataclass(frozen=True)
class CellSums:
    """The per-cell sums from which the texture features of a plane are computed."""

    ring_sums: list[np.ndarray]  # Per structure component: (cell rows, cell columns, n).
    colour_means: np.ndarray  # (colour components, cells): means over each cell's window.
    valid_mask: np.ndarray

    @classmethod
    def from_components(
        cls, components: np.ndarray, valid_mask: np.ndarray, structure_count: int
    ) -> CellSums:
        """Sum (components, rows, columns), whose first `structure_count` hold structure."""
        sums = [
            compute_pyramid_sums(plane, valid_mask, _LEVEL_COUNT, _CELL_SIZE)
            for plane in components[:structure_count]
        ]
        height, width = sums[0].shape[:2]
        colour_means = np.empty((len(components) - structure_count, height * width), float32)
        if len(colour_means):
            weights = blur_cells(average_cells(valid_mask[None]), _WINDOW_SIGMA) + float32(1e-6)
            means = blur_cells(average_cells(components[structure_count:]), _WINDOW_SIGMA) / weights
            colour_means[:] = means.reshape(colour_means.shape)
        return cls(
            [component_sums.reshape(height, width, -1) for component_sums in sums],
            colour_means,
            valid_mask,
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.ring_sums, self.colour_means, self.valid_mask))

    def sample_features(self, positions: np.ndarray, oriented: bool) -> np.ndarray:
        """Return (samples, features) for only the cells that contain (2, samples) `positions`."""
        shape = self.ring_sums[0].shape[:2]
        indices, inverse = np.unique(find_cell_indices(positions, shape), return_inverse=True)
        parts = []
        for component_sums in self.ring_sums:
            pooled = np.zeros((len(indices), component_sums.shape[-1]), float32)
            _blur_selected_cells(
                component_sums, _make_gaussian_weights(_WINDOW_SIGMA), indices, pooled
            )
            parts += _compute_pooled_features(np.ascontiguousarray(pooled.T), oriented)
        return np.vstack([*parts, self.colour_means[:, indices]]).T[inverse]


@dataclass(frozen=True)
class CellFeatures:
    """The texture features of a plane."""

    features: np.ndarray  # (cells, features), the cells in row-major order.
    intensity_statistics: np.ndarray  # (2 × components, cells): means, then log contrasts.
    valid_mask: np.ndarray

    @classmethod
    def from_sums(cls, sums: CellSums, components: np.ndarray, oriented: bool) -> CellFeatures:
        """Describe every cell of (components, rows, columns), whose invalid pixels are filled."""
        parts = [
            _compute_cell_features(component_sums, oriented) for component_sums in sums.ring_sums
        ]
        return cls(
            np.vstack([*parts, sums.colour_means]).T,
            _compute_intensity_statistics(components),
            sums.valid_mask,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(-(-length // _CELL_SIZE) for length in self.valid_mask.shape)

    @property
    def nbytes(self) -> int:
        return self.features.nbytes + self.intensity_statistics.nbytes + self.valid_mask.nbytes

    def get_features(self, indices: np.ndarray) -> np.ndarray:
        """Return (indices, features). Gather by feature, whose values are contiguous."""
        return self.features.T.take(indices, 1).T

    @property
    def is_valid(self) -> np.ndarray:
        return self.valid_mask[::_CELL_SIZE, ::_CELL_SIZE].ravel()


def count_cell_features(structure_count: int, colour_count: int, oriented: bool) -> int:
    """Return the number of columns of `CellFeatures.features`."""
    ring_count = count_ring_features(_LEVEL_COUNT, oriented=oriented)
    return structure_count * (_INTENSITY_FEATURE_COUNT + ring_count) + colour_count


def average_cells(planes: np.ndarray) -> np.ndarray:
    """Average (n, rows, columns) over each cell. Beyond the last pixel, values count as zero."""
    for axis in (1, 2):
        planes = np.add.reduceat(
            planes, np.arange(0, planes.shape[axis], _CELL_SIZE), axis, float32
        )
    return planes / float32(_CELL_SIZE**2)


def _compute_intensity_statistics(components: np.ndarray) -> np.ndarray:
    """Return (2 × components, cells): each cell's mean values, and then its log contrasts."""
    details = abs(components - apply_gaussian(components, _DETAIL_SIGMA, (1, 1)))
    coverage = average_cells(np.ones_like(components[:1]))
    contrasts = np.log(average_cells(details) / coverage + float32(_MIN_CONTRAST))
    return np.vstack([average_cells(components) / coverage, contrasts]).reshape(-1, coverage.size)


def find_cell_indices(positions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the flat index of the cell that contains each of (2, samples) `positions`."""
    return np.asarray(np.ravel_multi_index(tuple(positions // _CELL_SIZE), shape))


def _compute_cell_features(sums: np.ndarray, oriented: bool) -> np.ndarray:
    """Return (features, cells), in batches of rows that fit in the processor's cache."""
    height, width, depth = sums.shape
    rows_per_batch = max(_CELLS_PER_BATCH // width, 1)
    features = np.empty((count_cell_features(1, 0, oriented), height * width), float32)
    for top in range(0, height, rows_per_batch):
        pooled = np.empty((depth, min(rows_per_batch, height - top) * width), float32)
        _blur_rows(sums, _make_gaussian_weights(_WINDOW_SIGMA), top, pooled)
        batch_features = features[:, top * width : (top + rows_per_batch) * width]
        np.concatenate(_compute_pooled_features(pooled, oriented), out=batch_features)
    return features


def _compute_pooled_features(pooled: np.ndarray, oriented: bool) -> list[np.ndarray]:
    """Return the intensity and ring features, each (features, cells), of (n, cells) sums."""
    level_sums = pooled.reshape(_LEVEL_COUNT, SUM_COUNT, -1)
    return [
        compute_intensity_features(level_sums),
        compute_ring_features(level_sums, oriented=oriented),
    ]


def blur_cells(cells: np.ndarray, sigma: float) -> np.ndarray:
    """Blur (n, rows, columns) within each plane, with zero padding."""
    return apply_gaussian(np.pad(cells, ((0, 0), (1, 1), (1, 1))), sigma, (1, 1))[:, 1:-1, 1:-1]


@lru_cache
def _make_gaussian_weights(sigma: float) -> np.ndarray:
    weights = np.exp(-(np.arange(-int(3 * sigma), int(3 * sigma) + 1) ** 2) / (2 * sigma**2))
    return (weights / weights.sum()).astype(float32)


@kernel
def _blur_rows(cells: np.ndarray, weights: np.ndarray, top: int, blurred: np.ndarray) -> None:
    """Fill (n, cells) with whole rows of the blur of (rows, columns, n), from row `top` on."""
    height, width, depth = cells.shape
    radius = len(weights) // 2
    size = width * depth
    vertical = np.zeros(size + 2 * radius * depth, float32)
    horizontal = np.zeros(size, float32)
    for row in range(blurred.shape[1] // width):
        y = top + row
        interior = vertical[radius * depth :]
        for i in range(size):
            interior[i] = horizontal[i] = 0
        for source_row in range(max(y - radius, 0), min(y + radius + 1, height)):
            weight = weights[source_row - y + radius]
            source = cells[source_row].ravel()
            for i in range(size):
                interior[i] += weight * source[i]
        for k in range(len(weights)):
            weight = weights[k]
            source = vertical[k * depth :]
            for i in range(size):
                horizontal[i] += weight * source[i]
        for n in range(depth):
            for x in range(width):
                blurred[n, uint64(row * width + x)] = horizontal[uint64(x * depth + n)]


@kernel
def _blur_selected_cells(
    cells: np.ndarray, weights: np.ndarray, indices: np.ndarray, blurred: np.ndarray
) -> None:
    """Add to (indices, n) `blurred` the blur of (rows, columns, n) at only the cell `indices`."""
    height, width, depth = cells.shape
    radius = len(weights) // 2
    for k in range(len(indices)):
        row, column = divmod(indices[k], width)
        total = blurred[k]
        for y in range(max(row - radius, 0), min(row + radius + 1, height)):
            for x in range(max(column - radius, 0), min(column + radius + 1, width)):
                weight = weights[y - row + radius] * weights[x - column + radius]
                source = cells[y, x]
                for n in range(depth):
                    total[n] += weight * source[n]


def upsample_cells(cells: np.ndarray, box: Box) -> np.ndarray:
    """Interpolate (..., rows, columns) between the cells' centres, at the pixels of a 2-D box."""
    # Columns first: they are the slower to gather, and there are still few rows.
    for axis in (-1, -2):
        pixels = np.arange(box[axis].start, box[axis].stop, dtype=float32)
        positions = np.maximum((pixels + 0.5) / _CELL_SIZE - 0.5, 0)
        lower = cells.take(positions.astype(int), axis)
        cells = cells.take(positions.astype(int) + 1, axis, mode="clip")
        cells -= lower
        cells *= (positions % 1)[:, None] if axis == -2 else positions % 1
        cells += lower
    return cells
