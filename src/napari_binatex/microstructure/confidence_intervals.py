"""Confidence intervals for volume fractions, from one image.

The variance of a fraction is the sum of the phase's autocovariance over all lags, divided by the
voxel count. Lags beyond the correlation length add only noise, so the sum is over a window.

References
----------
T. Kanit, S. Forest, I. Galliet, V. Mounoury and D. Jeulin, Determination of the size of the
representative volume element for random composites, Int. J. Solids and Structures 40, 2003.
"""

from math import ceil, prod
from typing import Any

import numpy as np

from ..core.image_stack import Array, compute_valid_mask
from ..core.tiling import Tile, list_tiles

_CONFIDENCE = 0.95
# Voxels are summed into at most about this many cells, whose autocovariance has the same sum.
_MAX_CELLS = 1 << 16
# The correlation length is the first lag at which the autocorrelation is below this.
_MIN_CORRELATION = 0.1
# The window reaches this many correlation lengths, to include most of a slowly decaying tail.
_WINDOW_LENGTHS = 2.0
# In a small image the window shrinks to at most this fraction of all pairs. The sum over all lags
# is 0, because the sample's own mean was subtracted. A smaller window loses coverage.
_MAX_WINDOW_FRACTION = 1 / 3


def estimate_intervals(
    pixels: Array, region: Array, values: np.ndarray, voxel_size: np.ndarray, precision: float
) -> dict[str, np.ndarray]:
    """Return the columns `share_low`, `share_high` and `required_length`, a row for each value."""
    from scipy.special import ndtri, stdtrit

    counts = _count_in_cells(pixels, region, values)
    cell_totals = counts.sum(axis=0, dtype=float)
    voxel_count = cell_totals.sum()
    fractions = counts.reshape(len(values), -1).sum(axis=1) / voxel_count
    pair_counts = _correlate(cell_totals)
    variances, degrees_of_freedom = np.transpose(
        [
            _estimate_variance(_correlate(phase_counts - fraction * cell_totals), pair_counts)
            for phase_counts, fraction in zip(counts, fractions, strict=True)
        ]
    )
    quantile = (1 + _CONFIDENCE) / 2
    # Wilson's interval, for as many independent voxels as would give that variance.
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = (
            stdtrit(degrees_of_freedom, quantile) ** 2 * variances / (fractions * (1 - fractions))
        )
    centres = (fractions + ratio / 2) / (1 + ratio)
    half_widths = np.sqrt(ratio * fractions * (1 - fractions) + ratio**2 / 4) / (1 + ratio)
    required_counts = voxel_count * variances * (ndtri(quantile) / (precision * fractions)) ** 2
    # NaN means that the image has one phase, or too few voxels to show how the fraction varies.
    return {
        "share_low": np.nan_to_num(centres - half_widths, nan=0).clip(0, fractions),
        "share_high": np.nan_to_num(centres + half_widths, nan=1).clip(fractions, 1),
        "required_length": (required_counts * voxel_size.prod()) ** (1 / len(voxel_size)),
    }


def _count_in_cells(pixels: Array, region: Array, values: np.ndarray) -> np.ndarray:
    """Return (values, planes, rows, columns) counts. All leading axes count as planes."""
    leading_shape = (1, *pixels.shape)[:-2]
    shape = np.array([prod(leading_shape), *pixels.shape[-2:]])
    cell_size = 1
    while np.ceil(shape / cell_size).prod() > _MAX_CELLS:
        cell_size = ceil(1.1 * cell_size)

    def process_tile(tile: Tile, block: np.ndarray, region_block: Any) -> Any:
        first_plane = np.ravel_multi_index(
            (0, *tile.slices[:-3], tile.planes.start)[-len(leading_shape) :], leading_shape
        )
        starts = (first_plane, tile.rows.start, tile.columns.start)
        valid_mask = compute_valid_mask(block, region_block)
        sums = []
        for value in values:
            mask = np.asarray(block) == value
            phase_sums: Any = mask if valid_mask is None else mask & valid_mask
            for axis in (2, 1, 0):
                cells = (starts[axis] + np.arange(block.shape[axis])) // cell_size
                edges = np.flatnonzero(np.diff(cells, prepend=-1))
                phase_sums = np.add.reduceat(phase_sums, edges, axis, np.int64)
            sums.append(phase_sums)
        return np.floor_divide(starts, cell_size), np.array(sums)

    counts = np.zeros((len(values), *-(-shape // cell_size)), np.int64)
    for _, (corner, sums) in list_tiles(process_tile, pixels, region):
        counts[:, *map(slice, corner, corner + sums.shape[1:])] += sums
    return counts


def _correlate(cells: np.ndarray) -> np.ndarray:
    """Return the sum of the products of cells at each lag. Lag 0 is in the middle."""
    from scipy import fft  # Importing scipy.signal, for its fftconvolve, takes half a second.

    shape = [fft.next_fast_len(2 * length - 1, real=True) for length in cells.shape]
    products = fft.irfftn(abs(fft.rfftn(cells, shape)) ** 2, shape)
    return products[np.ix_(*(np.arange(1 - length, length) for length in cells.shape))]


def _estimate_variance(products: np.ndarray, pair_counts: np.ndarray) -> tuple[float, float]:
    """Return the variance of the mean and its degrees of freedom, from `_correlate`'s sums.

    `products` is that of the deviations from the mean, and `pair_counts` that of the sample's mask.
    """
    centre = tuple(length // 2 for length in products.shape)
    if not products[centre] > 0:
        return np.nan, 1.0
    correlations = products / np.maximum(pair_counts, 1) * (pair_counts[centre] / products[centre])
    radii = []
    for axis in range(3):
        line = np.append(correlations[*centre[:axis], centre[axis] :, *centre[axis + 1 :]], 0)
        radii.append(_WINDOW_LENGTHS * (np.argmax(line < _MIN_CORRELATION) - 0.5))
    lags = np.ogrid[*(slice(-middle, middle + 1) for middle in centre)]
    distances = np.sqrt(sum((lag / radius) ** 2 for lag, radius in zip(lags, radii, strict=True)))
    total_pairs = pair_counts.sum()
    max_pairs = _MAX_WINDOW_FRACTION * total_pairs
    if pair_counts[centre] > max_pairs:
        return np.nan, 1.0
    if pair_counts[distances < 1].sum() > max_pairs:
        order = np.argsort(distances, axis=None)
        distances /= distances.flat[order[np.argmax(pair_counts.flat[order].cumsum() > max_pairs)]]
    estimates = []
    # A box window has the least bias. A tapered one keeps the sum positive in a regular texture.
    for window in (distances < 1, np.maximum(1 - distances, 0) ** 2):
        # Subtracting the sample's own mean has removed this fraction of the variance.
        window_fraction = (window * pair_counts).sum() / total_pairs
        variance = (window * products).sum() / total_pairs / (1 - window_fraction)
        estimates.append((variance, (1 - window_fraction) / window_fraction))
    return max(estimates)[0], estimates[0][1]
