"""The segmenter of format 2. It is only loaded, never trained, and its output must not change.

Every class is a texture. Some models also store each class's annotated brightness, which excludes
classes pixel by pixel.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ...cooccurrence.quantization import ValueRange
from ..legacy_scale import ValueScale
from .segmentation_model import SegmentationModel
from .tile_features import TileFeatures

# Two classes are separable if a threshold lies this many standard deviations from both.
_MIN_SEPARATION = 3
_MIN_PROBABILITY = 1e-6
# Assumed properties of the training image, as fractions of its range: the minimum of its peak
# intensity, and the bounds of its noise level.
_MIN_PEAK_FRACTION = 1 / 4
_NOISE_FRACTIONS = (1 / 1000, 1 / 8)


@dataclass(frozen=True)
class LegacySegmentationModel(SegmentationModel):
    """A 2-D texture model, with each channel as a structure component."""

    dtype: str  # Of the training image.
    class_intensities: np.ndarray | None  # (2, channels, classes): means, standard deviations.

    def predict_proba(self, tile: TileFeatures) -> np.ndarray:
        """Return (classes, ...), with 0 for classes separable from a pixel's nearest class."""
        probabilities = super().predict_proba(tile)
        if self.class_intensities is None:
            return probabilities
        for plane, means, stds in zip(tile.components, *self.class_intensities, strict=True):
            is_separable = abs(means - means[:, None]) > _MIN_SEPARATION * (stds + stds[:, None])
            if is_separable.any():
                values = _average_valid_pixels(plane, tile.valid_mask)[tile.inner_slices]
                nearest_classes = (abs(values[..., None] - means) / stds).argmin(-1)
                is_allowed = ~is_separable[:, nearest_classes]
                probabilities = np.maximum(probabilities, _MIN_PROBABILITY) * is_allowed
                probabilities /= probabilities.sum(0)
        return probabilities


def estimate_legacy_scale(ranges: list[ValueRange], dtype: str) -> ValueScale:
    """Return the scale of a training image of which only `ranges` and `dtype` were stored."""
    bounds = np.array(ranges, float)
    is_8_bit = dtype == "uint8"
    # The range of uint8 was always stored as 0 to 255, however dim the image.
    peaks = abs(bounds).max(1, keepdims=True) * (_MIN_PEAK_FRACTION if is_8_bit else 1, 1)
    noise_levels = np.diff(bounds) * _NOISE_FRACTIONS
    return ValueScale(bounds, peaks, noise_levels, is_8_bit, has_empty_images=False)


def _average_valid_pixels(plane: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the mean of the valid pixels in each 3×3 block. `plane` is 0 at the others."""
    valid_fractions = ndimage.uniform_filter(valid_mask.astype(np.float32), 3)
    return ndimage.uniform_filter(plane, 3) / np.maximum(valid_fractions, 0.1)
