"""Pixel statistics: hot pixel detection, masked moments and histogram divergence.

A hot or dead pixel differs by more than a threshold from the mean, and from all its neighbours but
one, since sensor defects can occur in pairs. It is also rare: frequent outliers are treated as
texture.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from .jit import kernel

# Outlier threshold in standard deviations. A lower one would remove the peaks of real textures.
OUTLIER_SIGMA = 4.0
# A large outlier inflates the standard deviation, and masks smaller ones until it is removed.
_MAX_ITERATIONS = 3


class HotPixelRule(NamedTuple):
    """Parameters of hot pixel detection. Only legacy models use other values than the defaults."""

    max_hot_neighbours: int = 1  # Number of neighbours that may also be hot: 0 or 1.
    pixels_per_defect: int = 1000  # At most one pixel in this many is hot.

    def get_max_count(self, pixel_count: int) -> int:
        """Return the maximum number of hot pixels among `pixel_count` pixels."""
        return max(pixel_count // self.pixels_per_defect, 2)


HOT_PIXELS = HotPixelRule()


def remove_hot_pixels(
    planes: np.ndarray, valid_mask: np.ndarray, rule: HotPixelRule = HOT_PIXELS
) -> np.ndarray:
    """Return (..., rows, columns) floats, with each hot pixel replaced by a neighbour's value.

    `valid_mask` has the shape of one plane. Planes are processed independently.
    """
    cleaned = np.array(planes, float, order="C")
    valid_mask = np.ascontiguousarray(valid_mask)
    max_count = rule.get_max_count(int(np.count_nonzero(valid_mask)))
    for plane in cleaned.reshape(-1, *valid_mask.shape):
        for _ in range(_MAX_ITERATIONS):
            mean, std = compute_mean_and_std(plane, valid_mask)
            indices, replacements = find_outliers(
                plane, valid_mask, mean, std, rule.max_hot_neighbours, max_count + 1
            )
            if not 0 < len(indices) <= max_count:
                break
            plane.flat[indices] = replacements
    return cleaned


def compute_mean_and_std(pixels: np.ndarray, valid_mask: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of `pixels[valid_mask]`, or NaN if it is empty."""
    return compute_masked_moments(pixels.ravel(), valid_mask.ravel())


@kernel
def compute_masked_moments(values: np.ndarray, valid_mask: np.ndarray) -> tuple[float, float]:
    total = squared_deviations = count = 0.0
    for i in range(len(values)):
        if valid_mask[i]:
            total += values[i]
            count += 1
    mean = total / count
    for i in range(len(values)):
        if valid_mask[i]:
            squared_deviations += np.square(values[i] - mean)
    return mean, np.sqrt(squared_deviations / count)


def find_outliers(
    plane: np.ndarray,
    valid_mask: np.ndarray,
    mean: float,
    std: float,
    hot_neighbours: int,
    max_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the first `max_count` outliers of a (rows, columns) plane, however frequent.

    Return their flat indices, and the neighbour value that each was compared with.
    """
    indices = np.empty(max_count, np.int64)
    replacements = np.empty(max_count)
    count = _find_outliers(
        plane, valid_mask, mean, OUTLIER_SIGMA * std, hot_neighbours, indices, replacements
    )
    return indices[:count], replacements[:count]


@kernel
def _find_outliers(
    plane: np.ndarray,
    valid_mask: np.ndarray,
    mean: float,
    threshold: float,
    hot_neighbours: int,
    indices: np.ndarray,
    replacements: np.ndarray,
) -> int:
    """Fill `indices` and `replacements` up to their length, and return the outlier count."""
    height, width = plane.shape
    count = 0
    for y in range(height):
        for x in range(width):
            if not (
                abs(plane[y, x] - mean) > threshold and valid_mask[y, x] and count < len(indices)
            ):
                continue
            # The sign turns dead pixels into maxima too.
            sign = 1.0 if plane[y, x] > mean else -1.0
            highest = second_highest = -np.inf
            for row in range(max(y - 1, 0), min(y + 2, height)):
                for column in range(max(x - 1, 0), min(x + 2, width)):
                    if valid_mask[row, column] and (row != y or column != x):
                        second_highest = max(
                            second_highest, min(highest, sign * plane[row, column])
                        )
                        highest = max(highest, sign * plane[row, column])
            neighbour = second_highest if hot_neighbours else highest
            if threshold < sign * plane[y, x] - neighbour < np.inf:
                indices[count] = y * width + x
                replacements[count] = sign * neighbour
                count += 1
    return count


def compute_js_divergence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Jensen-Shannon divergence in bits, between counts along the last axis.

    Unlike scipy's function, it does not return NaN for an empty histogram.
    """
    p = first / np.maximum(first.sum(axis=-1, keepdims=True), 1)
    q = second / np.maximum(second.sum(axis=-1, keepdims=True), 1)
    return (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(axis=-1) / np.log(2)
