"""The illumination of a grey image, and its values relative to the modes of their histogram.

The modes enter through the score: the negative derivative of the log density. For a normal density
it is (value − mean) / σ², and for several phases it is the same within each phase.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy import ndimage

from ..core.sampling import Sample

_BIN_COUNT = 128
# The histogram is smoothed by a Gaussian with these sigmas, in bins. A wider one is less noisy, and
# a narrower one resolves narrower modes.
_OFFSET_SIGMA = 4.0
_WIDTH_SIGMA = 2.5
_NORMAL_MEDIAN_DEVIATION = 0.6745


def compute_mode_offsets(values: np.ndarray) -> np.ndarray:
    """Return each value's offset from its mode: the working residual of maximum likelihood."""
    if not np.ptp(values):
        return np.zeros_like(values)
    scores, slopes = _compute_scores(values, _OFFSET_SIGMA)
    information = max(slopes.mean(), np.square(scores).mean())
    return scores / information * (np.ptp(values) / (_BIN_COUNT - 1))


def estimate_mode_width(values: np.ndarray) -> float:
    """Return the standard deviation of a typical mode."""
    if not np.ptp(values):
        return 0.0
    scores = _compute_scores(values, _WIDTH_SIGMA)[0]
    median_score = max(float(np.median(abs(scores))), 1 / _BIN_COUNT)
    return float(_NORMAL_MEDIAN_DEVIATION / median_score * np.ptp(values) / (_BIN_COUNT - 1))


def _compute_scores(values: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the score at each value, and its derivative, with the bin width as the unit."""
    positions = (values - values.min()) / np.ptp(values) * (_BIN_COUNT - 1)
    bins = np.rint(positions).astype(int)
    density = ndimage.gaussian_filter1d(np.bincount(bins).astype(float), sigma, mode="constant")
    scores = -np.gradient(np.log(density + 1e-9))
    slopes = np.gradient(scores)[bins]
    return scores[bins] + slopes * (positions - bins), slopes


_SAMPLE_SIZE = 1 << 13
# The fit is cross-validated on spatial blocks.
_BLOCKS_PER_AXIS = 4
_FOLD_COUNT = 5
_NEWTON_STEPS = 3


def fit_illumination(sample: Sample) -> np.ndarray | None:
    """Return each channel's quadratic trend, with zero mean, or None if there is no trend.

    It is fitted so that it sharpens the histogram of the values that it is subtracted from.
    Large grains also resemble a trend, so it is shrunk by how well it predicts held-out blocks.
    """
    pixels = np.flatnonzero(sample.known)
    pixels = pixels[:: len(pixels) // _SAMPLE_SIZE | 1]
    indices = np.array(np.unravel_index(pixels, sample.shape))
    values = sample.values[:, *indices].T.astype(float)
    # Clipping keeps hot pixels from biasing the fit.
    values = values.clip(*np.quantile(values, [0.001, 0.999], axis=0))
    values -= values.mean(0)
    design = np.transpose(_list_monomials(list(indices), sample.shape))
    means = design.mean(0)
    design -= means
    pseudo_inverse = _solve_ridge(design.T @ design, design.T)
    trend_values = design @ (pseudo_inverse @ values)
    # Each channel starts from least squares if that narrows its modes, and else from no trend.
    for channel, start in zip(values.T, trend_values.T, strict=True):
        start *= estimate_mode_width(channel - start) < estimate_mode_width(channel)
    for _ in range(_NEWTON_STEPS):
        residuals = np.transpose([compute_mode_offsets(r) for r in (values - trend_values).T])
        responses = trend_values + residuals
        trend_values = design @ (pseudo_inverse @ responses)
    values = responses - responses.mean(0)
    blocks = indices * _BLOCKS_PER_AXIS // np.array(sample.shape)[:, None]
    folds = ((3, 2, 1) @ blocks) % _FOLD_COUNT
    predicted = np.zeros_like(values)
    for fold in range(_FOLD_COUNT):
        is_test = folds == fold
        training = design.T * ~is_test
        predicted[is_test] = design[is_test] @ _solve_ridge(training @ design, training @ values)
    shrinkage = (predicted * values).sum(0) / np.maximum((predicted**2).sum(0), 1e-300)
    shrinkage = shrinkage.clip(0, 1)
    if not shrinkage.any():
        return None
    coefficients = pseudo_inverse @ values * shrinkage**2
    monomials = _list_monomials(list(np.ogrid[*map(slice, sample.shape)]), sample.shape)
    trend = np.zeros(sample.values.shape, np.result_type(sample.values, np.float32))
    for monomial, mean, coefficient in zip(monomials, means, coefficients, strict=True):
        trend += np.multiply.outer(coefficient, monomial - mean).astype(trend.dtype)
    return trend


def _list_monomials(indices: list[np.ndarray], shape: tuple[int, ...]) -> list[np.ndarray]:
    linear = [2 * (index + 0.5) / length - 1 for index, length in zip(indices, shape, strict=True)]
    return linear + [first * second for first, second in combinations_with_replacement(linear, 2)]


def _solve_ridge(gram_matrix: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return np.linalg.inv(gram_matrix + 1e-3 * np.eye(len(gram_matrix))) @ moments
