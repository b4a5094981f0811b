"""The intensity scale of models of formats 2 and 3, whose predictions must not change.

A change of scale multiplies both the peak intensity and the noise between neighbouring pixels. A
dim sample, an empty field or a bright speck changes the peak but hardly the noise. A model
therefore stores and compares both.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.image_stack import Array, ImageStack, compute_valid_mask
from ..core.jit import as_grey_dtype, as_read_only, kernel
from ..core.tiling import reduce_tiles
from .intensity_correction import format_ranges

# White levels of the common storage formats: floats in 0..1, and 8, 12 or 16 bits.
_WHITE_LEVELS = (1.0, 255.0, 4095.0, 65535.0)
# Interpolation and sharpening overshoot the white level by about this factor.
_OVERSHOOT_FACTOR = 1.25
# Maximum intensity ratio that is attributed to exposure. Adjacent scales differ by 16 or more.
_MAX_EXPOSURE_RATIO = 6.0
# Maximum ratio of converted values to the training images' for a conversion to be accepted.
_MAX_CONVERTED_RATIO = 2.0
# In noise steps. Pure noise spans about eight; real textures span fifteen or more.
_MAX_EMPTY_SPAN = 12.0
# Noise is measured on a subset of the rows, since logarithms are slow.
_NOISE_ROW_STRIDE = 4


class _ChannelStatistics(NamedTuple):
    """Intensity range and noise of one channel of one image."""

    low: float
    high: float
    noise: float  # Geometric mean of the non-zero differences of neighbours; 0 if there are none.

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def is_empty(self) -> bool:
        """Whether the channel is constant or pure noise."""
        return not self.high - self.low > _MAX_EMPTY_SPAN * self.noise


@dataclass(frozen=True)
class ValueScale:
    """The scale of a model's training images. Each array is (channels, 2): minimum and maximum."""

    ranges: np.ndarray  # Of the intensities.
    peaks: np.ndarray  # Of each image's largest absolute intensity.
    noise_levels: np.ndarray
    is_8_bit: bool  # Whether all images were uint8, whose scale is unambiguous.
    has_empty_images: bool  # Whether some images were pure noise.

    def find_factor(self, stack: ImageStack, region: Array = None) -> float:
        """Return the factor, usually 1, that converts an image to the training scale.

        Raises a ValueError that names both ranges if the image is on no known scale.
        Reads the image once, unless it and the training images are all uint8.
        """
        is_8_bit = stack.pixels.dtype == np.uint8
        if is_8_bit and self.is_8_bit:
            return 1.0
        statistics = _measure_channels(stack, region)
        # A channel that is constant, here or in training, is compatible with any scale.
        channels = [c for c, s in enumerate(statistics) if s.noise and self.noise_levels[c, 0]]
        if not channels:
            return 1.0
        measured = np.array([(statistics[c].peak, statistics[c].noise) for c in channels])
        bounds = np.stack([self.peaks[channels], self.noise_levels[channels]], 1)

        def compute_log_errors(factor: float) -> np.ndarray:
            """Return the (channels, 2) log ratios by which peak and noise are out of bounds."""
            converted = measured * factor
            return np.log(converted / converted.clip(bounds[..., 0], bounds[..., 1]))

        is_empty = all(statistics[c].is_empty for c in channels) and not self.has_empty_images
        if is_empty and compute_log_errors(1.0)[:, 0].max() <= 0:
            return 1.0
        training_white = 255.0 if self.is_8_bit else _list_white_levels(self.peaks.max())[0]
        white_levels = [255.0] if is_8_bit else _list_white_levels(measured[:, 0].max())
        if stack.pixels.dtype.kind in "iu":
            white_levels = [white for white in white_levels if white > 1]

        def compute_cost(factor: float) -> float:
            # The bias towards no conversion allows for exposure ratios up to _MAX_EXPOSURE_RATIO.
            bias = np.log(_MAX_EXPOSURE_RATIO**2 / 16) if factor == 1 else 0.0
            return float(abs(compute_log_errors(factor)).mean() - bias)

        factor = min([1.0, *(training_white / white for white in white_levels)], key=compute_cost)
        if not (is_empty or self._is_compatible(statistics, compute_log_errors(factor), factor)):
            raise ValueError(
                f"The model was trained on values in the range {format_ranges(self.ranges)}, but "
                f"this image's range is {format_ranges(statistics)}. Rescale it as the training "
                f"images were, or train on it."
            )
        return factor

    def _is_compatible(
        self, statistics: list[_ChannelStatistics], log_errors: np.ndarray, factor: float
    ) -> bool:
        tolerance = np.log(_MAX_EXPOSURE_RATIO if factor == 1 else _MAX_CONVERTED_RATIO)
        is_too_large = (log_errors > tolerance).all(1).any()
        # A single faint channel indicates a sample without that stain, not another scale.
        is_too_small = (log_errors < -tolerance).all()
        # Values that were centred on zero, as by a z-score, have lost their black level.
        lower_bounds = np.minimum(self.ranges[:, 0], 0) - self.peaks.max() / 4
        is_too_negative = any(
            s.low * factor < bound for s, bound in zip(statistics, lower_bounds, strict=True)
        )
        return not (is_too_large or is_too_small or is_too_negative)


def _list_white_levels(peak: float) -> list[float]:
    """Return the white levels of the scales that can hold `peak`, in ascending order."""
    levels = [white for white in _WHITE_LEVELS if peak <= white * _OVERSHOOT_FACTOR]
    return levels or [_WHITE_LEVELS[-1]]


def _measure_channels(stack: ImageStack, region: Array) -> list[_ChannelStatistics]:
    def measure_tile(_tile: Any, block: np.ndarray, mask: np.ndarray | None) -> tuple[float, ...]:
        valid_mask = compute_valid_mask(block, mask)
        rows = as_grey_dtype(block).reshape(-1, block.shape[-1])
        row_mask = np.ones((0, 0), bool) if valid_mask is None else valid_mask.reshape(rows.shape)
        return tuple(_measure_rows(rows, as_read_only(row_mask)))

    def merge_tiles(a: tuple[float, ...], b: tuple[float, ...]) -> tuple[float, ...]:
        return min(a[0], b[0]), max(a[1], b[1]), a[2] + b[2], a[3] + b[3]

    statistics = []
    for pixels in stack.channels:
        low, high, log_sum, step_count = reduce_tiles(measure_tile, merge_tiles, pixels, region)
        noise = float(np.exp(log_sum / step_count)) if step_count else 0.0
        values = (low, high, noise) if low <= high else (0.0, 0.0, 0.0)
        statistics.append(_ChannelStatistics(*values))
    return statistics


@kernel
def _measure_rows(rows: np.ndarray, valid_mask: np.ndarray) -> tuple[float, float, float, float]:
    """Return the extremes of (rows, columns), and the log sum and count of its non-zero steps.

    `valid_mask` has the same shape, or is empty. The extremes are those of 3-pixel medians, which
    are insensitive to isolated outliers.
    """
    low = np.inf
    high = -np.inf
    log_sum = step_count = 0.0
    for y in range(len(rows)):
        for x in range(1, rows.shape[1] - 1):
            if valid_mask.size and not (
                valid_mask[y, x - 1] and valid_mask[y, x] and valid_mask[y, x + 1]
            ):
                continue
            left = np.float64(rows[y, x - 1])
            middle = np.float64(rows[y, x])
            median = max(min(left, middle), min(max(left, middle), np.float64(rows[y, x + 1])))
            low = min(low, median)
            high = max(high, median)
            if (y % _NOISE_ROW_STRIDE == 0 or step_count == 0) and left != middle:
                log_sum += np.log(abs(middle - left))
                step_count += 1
    return low, high, log_sum, step_count
