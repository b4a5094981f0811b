"""The "multiscale" classifier of format 2: a linear discriminant per size band, on whole objects.

These models are only loaded, never trained, and their predictions must not change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.image_stack import load_array, restrict_to_valid
from ...core.parallel import map_parallel, run_parallel
from ...core.pixel_statistics import HotPixelRule, compute_mean_and_std, remove_hot_pixels
from ...core.progress import progress_range
from ...core.tiling import Tile, Tiling
from ..base_estimator import Objects, Predictions
from ..embedding.ring_features import SUM_COUNT, compute_pyramid_sums
from ..embedding.window_features import (
    WindowFeatures,
    compute_pooled_features,
    split_into_batches,
)
from ..intensity_correction import Correction
from ..linalg import Discriminant

# The minimum pixel count and the pyramid levels of each size band.
_BAND_MIN_PIXELS = (0, 20**2, 64**2)
BAND_LEVEL_COUNTS = (2, 3, 4)
# A contrast this many times outside the examples' range indicates another intensity scale.
_MAX_CONTRAST_RATIO = 3
# Sums are float32, so the cell size is limited to keep their increments representable.
_CELL_SIZE = 256
_TILE_LENGTH = 1024
_MAX_CROP_PIXELS = 2 * _TILE_LENGTH**2
# The halo covers the coarsest rings, and is also the cell size within tiles.
_HALO = 64
# No ring spans a gap of this width.
_GAP_WIDTH = 64
_HOT_PIXEL_RULE = HotPixelRule(max_hot_neighbours=0, pixels_per_defect=2000)


@dataclass(frozen=True)
class LegacyLinearModel:
    discriminants: list[Discriminant]  # One per size band, up to that of the examples.
    intensity_units: np.ndarray  # (channels,): the magnitude of the examples' intensities.
    intensity_bounds: np.ndarray  # (2, channels, 2): brightness and contrast are clipped to these.
    dtype: str | None  # Of the examples.
    # Without brightness and contrast, for images on another intensity scale.
    texture_discriminants: list[Discriminant]

    def predict_scores(self, objects: Objects, correction: Correction) -> Predictions:
        """Score each object. These models have no novelty detection."""
        sizes = objects.index.sizes
        boxes = objects.index.boxes
        bands = np.searchsorted(_BAND_MIN_PIXELS[: len(self.discriminants)], sizes, "right") - 1
        box_areas = np.prod(boxes[:, 1] - boxes[:, 0], 1)
        # For a few distant components, compacting the crop is faster than tiling it.
        is_tiled = box_areas > _MAX_CROP_PIXELS * np.where(sizes > _MAX_CROP_PIXELS // 64, 1, 32)
        scores = np.empty((len(sizes), len(self.discriminants[0].bias)))

        def predict_batch(rows: np.ndarray) -> None:
            band = bands[rows[0]]
            level_count = BAND_LEVEL_COUNTS[band]
            if is_tiled[rows[0]]:
                statistics, texture = compute_tiled_features(objects, rows[0], level_count)
            else:
                crops = [preprocess_crop(*objects.crop_object(row)) for row in rows]
                statistics, texture = compute_crop_features(crops, level_count)
            features = self._concatenate_features(statistics * correction.gains, texture)
            scores[rows] = self.discriminants[band].predict_scores(features)
            if self.dtype not in (None, objects.dtype):
                is_off_scale = self._is_off_scale(statistics)
                discriminant = self.texture_discriminants[band]
                scores[rows[is_off_scale]] = discriminant.predict_scores(texture[is_off_scale])

        batches = list(np.flatnonzero(is_tiled)[:, None])
        for band in np.unique(bands):
            batches += split_into_batches(sizes, np.flatnonzero((bands == band) & ~is_tiled))
        run_parallel(predict_batch, batches)
        return Predictions(scores, None)

    def _is_off_scale(self, statistics: np.ndarray) -> np.ndarray:
        """Return, per object, whether any channel's contrast is far outside the training range."""
        contrast = statistics[..., 1]
        low, high = self.intensity_bounds[..., 1]
        is_too_low = contrast < low / _MAX_CONTRAST_RATIO
        return (is_too_low | (contrast > high * _MAX_CONTRAST_RATIO)).any(1)

    def _concatenate_features(self, statistics: np.ndarray, texture: np.ndarray) -> np.ndarray:
        clipped = statistics.clip(*self.intensity_bounds)
        brightness, contrast = (clipped / self.intensity_units[:, None]).T
        return np.hstack([brightness.T, np.log(contrast.T + 1e-4), texture])


def preprocess_crop(channels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a float crop and its mask, without hot or dead pixels and without wide empty gaps."""
    if mask.size > 4 * _GAP_WIDTH**2 and 4 * np.count_nonzero(mask) < mask.size:
        rows, columns = (_select_occupied_blocks(mask.any(axis)) for axis in (1, 0))
        channels, mask = channels[:, rows][..., columns], mask[rows][:, columns]
    mask = np.ascontiguousarray(mask)
    return remove_hot_pixels(channels, mask, _HOT_PIXEL_RULE), mask


def _select_occupied_blocks(is_occupied: Any) -> np.ndarray:
    """Return a mask of the occupied blocks of `_GAP_WIDTH` lines, and of one block after each."""
    blocks = np.logical_or.reduceat(is_occupied, np.arange(0, len(is_occupied), _GAP_WIDTH))
    return (blocks | np.append(False, blocks[:-1])).repeat(_GAP_WIDTH)[: len(is_occupied)]


def _standardise_pixels(pixels: np.ndarray, mean_and_std: np.ndarray) -> np.ndarray:
    """Return (pixels - mean) / std as float32, or zeros if the pixels are constant."""
    mean, std = mean_and_std.tolist()
    scale = 1 / std if std > 1e-12 * abs(mean) else 0.0
    return ((pixels - mean) * scale).astype(np.float32)


def compute_crop_features(
    crops: list[tuple[np.ndarray, np.ndarray]], level_count: int
) -> WindowFeatures:
    """Describe the results of `preprocess_crop`: (channels, rows, columns) and its object mask."""
    shape = (len(crops), len(crops[0][0]))
    statistics, sums = np.empty((*shape, 2)), np.empty((*shape, level_count, SUM_COUNT))
    for crop_index, (channels, mask) in enumerate(crops):
        for channel_index, plane in enumerate(channels):
            index = (crop_index, channel_index)
            statistics[index] = compute_mean_and_std(plane, mask)
            standardised = _standardise_pixels(plane, statistics[index])
            cell_sums = compute_pyramid_sums(standardised, mask, level_count, _CELL_SIZE)
            sums[index] = cell_sums.sum((0, 1), dtype=float)
    return WindowFeatures(statistics, compute_pooled_features(sums))


def compute_tiled_features(objects: Objects, row: int, level_count: int) -> WindowFeatures:
    """Describe the object in `row` tile by tile, so that it need not fit in memory."""
    slices, label = objects.index.get_slices(row), objects.index.labels[row]
    arrays = [array[slices] for array in (objects.labels, *objects.stack.channels)]
    tiling = Tiling(arrays, _HALO, _TILE_LENGTH)

    def map_object_tiles(function: Callable[[Tile, np.ndarray, np.ndarray], Any]) -> list[Any]:
        def process_tile(tile: Tile) -> Any:
            labels, *planes = (load_array(block)[0] for block in tiling.read_blocks(tile))
            mask = np.ascontiguousarray(restrict_to_valid(planes, labels == label))
            if not mask[tile.inner_plane_slices].any():
                return None
            return function(tile, remove_hot_pixels(np.array(planes), mask, _HOT_PIXEL_RULE), mask)

        return [result for result in map_parallel(process_tile, tiling.tiles) if result is not None]

    def measure_tile(tile: Tile, planes: np.ndarray, mask: np.ndarray) -> Any:
        inner_mask = np.zeros_like(mask)
        inner_mask[tile.inner_plane_slices] = mask[tile.inner_plane_slices]
        tile_statistics = np.array([compute_mean_and_std(plane, inner_mask) for plane in planes])
        return np.count_nonzero(inner_mask), tile_statistics

    def sum_tile(tile: Tile, planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
        inner_cells = tuple(
            slice(axis_slice.start // _HALO, -(-axis_slice.stop // _HALO))
            for axis_slice in tile.inner_plane_slices
        )
        cell_sums = (
            compute_pyramid_sums(plane, mask, level_count, _HALO)[inner_cells]
            for plane in map(_standardise_pixels, planes, statistics)
        )
        return np.array([channel_sums.sum((0, 1), dtype=float) for channel_sums in cell_sums])

    with progress_range(0, 0.1):
        statistics = _pool_statistics(map_object_tiles(measure_tile), len(arrays) - 1)
    with progress_range(0.1, 0.9):
        sums = sum(map_object_tiles(sum_tile), np.zeros((len(statistics), level_count, SUM_COUNT)))
    return WindowFeatures(statistics[None], compute_pooled_features(sums[None]))


def _pool_statistics(tiles: list[tuple[int, np.ndarray]], channel_count: int) -> np.ndarray:
    """Combine each tile's pixel count and (channels, 2) mean and standard deviation."""
    if not tiles:
        return np.full((channel_count, 2), np.nan)
    sizes, statistics = map(np.array, zip(*tiles, strict=True))
    mean = np.average(statistics[..., 0], 0, sizes)
    variance = np.average(statistics[..., 1] ** 2 + (statistics[..., 0] - mean) ** 2, 0, sizes)
    return np.stack([mean, np.sqrt(variance)], 1)
