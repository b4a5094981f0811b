"""Statistics of a hole's pixels over many fills: phase probabilities, or mean and deviation.

The frequencies in the draws are overconfident, since each draw picks the same few best matches
from one finite exemplar. They are therefore calibrated, more strongly far from known pixels. Where
the known pixels are informative, a logistic regression replaces them, in two cases.

Thin gaps, such as lost planes or scan lines: every intact part of the image shows what lies
between two planes at that distance, and a regression is trained on them all.

Scattered pixels with many known neighbours: a logistic model of the neighbourhood, with lookup
tables for the interactions within small groups of pixels, is trained on the known pixels while
Gibbs sweeps redraw the missing ones (stochastic EM).
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy import uint64
from scipy import ndimage

from ..autologistic.neighbourhoods import as_state
from ..core.boxes import expand_box, find_bounding_box
from ..core.jit import kernel
from ..core.parallel import map_parallel
from ..core.phases import UNKNOWN
from ..core.progress import track_progress
from ..core.sampling import Sample
from .samplers import HoleSampler, PatchSampler
from .value_kinds import cast_values

_MAX_GAP_WIDTH = 10
# Lateral offsets of the predictors: in the planes that bound a gap, and in the next ones.
_NEAR_PLANE_OFFSETS = (-4, -2, -1, 0, 1, 2, 4)
_FAR_PLANE_OFFSETS = (-2, 0, 2)
# A stencil gets a regression only if it has this many pixels to predict, and to train on.
_MIN_PREDICTED_PIXELS = 200
_MIN_TRAINING_PIXELS = 3000
_MAX_TRAINING_PIXELS = 30_000
_PREDICTION_BATCH_SIZE = 1 << 15

_RADIUS = 5
# One offset of each pair of opposite neighbours, nearest first.
_PAIR_OFFSETS = np.array(
    sorted(
        ((y, x) for y in range(6) for x in range(-5, 6) if (y, x) > (0, 0) and y * y + x * x <= 26),
        key=lambda offset: offset[0] ** 2 + offset[1] ** 2,
    )
)
# The nearest eight pixels, then eight in each direction. Opposite groups use the same table.
_RING = np.vstack([_PAIR_OFFSETS[:4], -_PAIR_OFFSETS[:4]])
_ABOVE = np.array([(-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (-2, -1), (-2, 0), (-2, 1)])
_GROUP_OFFSETS = np.stack([_RING, -_RING, _ABOVE, -_ABOVE, _ABOVE[:, ::-1], -_ABOVE[:, ::-1]])
# More epochs, or more known pixels in each, fit better and take longer.
_EPOCH_COUNT = 24
_PIXELS_PER_EPOCH = 1 << 15
# The known fraction of a 7×7 box above which this model outperforms patches.
_MIN_KNOWN_FRACTION = 0.47
# Guides can overrule the draws only where no phase has the probability 0.
_MIN_PRIOR = 0.002


def predict_thin_gaps(
    sample: Sample, hole: np.ndarray, phases: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return (phases, hole pixels) probabilities, which are NaN for pixels outside thin gaps.

    `phases` has the (channels, phases) values.
    """
    pixels = np.array(np.nonzero(hole))
    phase_count = phases.shape[1]
    probabilities = np.full((phase_count, pixels.shape[1]), np.nan, np.float32)
    labels = np.full(sample.shape, -1, np.int8)
    for phase_index, phase in enumerate(phases.T):
        labels[sample.get_phase_mask(phase)] = phase_index
    for stencil, indices in track_progress(list(_iter_gap_stencils(sample.known, pixels))):
        indices = indices[np.isnan(probabilities[0, indices])]
        batches = [
            batch[(_read_stencils(labels, pixels[:, batch], stencil) >= 0).all(1)]
            for batch in np.array_split(indices, len(indices) // _PREDICTION_BATCH_SIZE + 1)
        ]
        if sum(map(len, batches)) < _MIN_PREDICTED_PIXELS:
            continue
        model = _fit_gap_model(labels, stencil, phase_count, rng)
        for batch in filter(len, batches if model else []):
            predictors = _read_stencils(labels, pixels[:, batch], stencil)
            predicted = model.predict_proba(_encode_one_hot(predictors, phase_count))
            probabilities[:, batch] = 0
            probabilities[np.ix_(model.classes_, batch)] = predicted.T
    return probabilities


def _iter_gap_stencils(
    known: np.ndarray, pixels: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each (cells, 3) stencil, and the indices of the (3, n) `pixels` that it applies to.

    There is one for each axis and each pair of distances along it to the nearest known pixels.
    """
    axes = [axis for axis, length in enumerate(known.shape) if length > 1]
    for axis in axes:
        distances = np.array([_measure_gap(known, pixels, axis, sign) for sign in (-1, 1)])
        is_thin = distances.sum(0) <= _MAX_GAP_WIDTH + 1
        distance_pairs, counts = np.unique(distances[:, is_thin], axis=1, return_counts=True)
        for before, after in distance_pairs.T[counts >= _MIN_PREDICTED_PIXELS]:
            indices = np.flatnonzero((distances[0] == before) & (distances[1] == after))
            yield _build_gap_stencil(axes, axis, before, after), indices


def _measure_gap(known: np.ndarray, pixels: np.ndarray, axis: int, sign: int) -> np.ndarray:
    """Return the distance along `axis` to a known pixel, up to `_MAX_GAP_WIDTH + 1`."""
    distances = np.full(pixels.shape[1], _MAX_GAP_WIDTH + 1)
    shifted = pixels.copy()
    for distance in range(_MAX_GAP_WIDTH, 0, -1):
        shifted[axis] = (pixels[axis] + sign * distance).clip(0, known.shape[axis] - 1)
        distances[known[*shifted]] = distance
    return distances


def _build_gap_stencil(axes: list[int], axis: int, before: int, after: int) -> np.ndarray:
    cells: list[tuple[int, ...]] = []
    for extra, lateral in enumerate([_NEAR_PLANE_OFFSETS, _FAR_PLANE_OFFSETS]):
        offsets: list[tuple[int, ...]] = [lateral if other in axes else (0,) for other in range(3)]
        offsets[axis] = (-before - extra, after + extra)
        cells += product(*offsets)
    return np.array(cells)


def _read_stencils(labels: np.ndarray, pixels: np.ndarray, stencil: np.ndarray) -> np.ndarray:
    """Return (pixels, cells) labels. Indices are clipped at the edges."""
    cells = pixels[:, :, None] + stencil.T[:, None]
    return labels.take(np.ravel_multi_index(tuple(cells), labels.shape, mode="clip"))


def _encode_one_hot(labels: np.ndarray, phase_count: int) -> np.ndarray:
    """Return a column for each cell and each phase but the first, centred to converge faster."""
    columns = np.hstack([labels == phase for phase in range(1, phase_count)])
    return columns - np.float32(1 / phase_count)


def _fit_gap_model(
    labels: np.ndarray, stencil: np.ndarray, phase_count: int, rng: np.random.Generator
) -> Any:
    """Fit a regression at random known pixels. Return None if there are too few."""
    from sklearn.linear_model import LogisticRegression

    pixels = np.array([rng.integers(length, size=_MAX_TRAINING_PIXELS) for length in labels.shape])
    predictors = _read_stencils(labels, pixels, stencil)
    targets = labels[*pixels]
    is_complete = (targets >= 0) & (predictors >= 0).all(1)
    if is_complete.sum() < _MIN_TRAINING_PIXELS or np.ptp(targets[is_complete]) == 0:
        return None
    model = LogisticRegression(C=0.1, tol=1e-3, max_iter=300)
    return model.fit(_encode_one_hot(predictors[is_complete], phase_count), targets[is_complete])


def find_scattered_pixels(known: np.ndarray) -> np.ndarray:
    """Mark the pixels of a plane whose neighbourhood is at least about half known."""
    return ndimage.uniform_filter(known.astype(np.float32), 7) > _MIN_KNOWN_FRACTION


def predict_scattered_pixels(
    state: np.ndarray,
    initial_fill: np.ndarray,
    mask: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the probability of foreground at the pixels of `mask`, in row-major order."""
    spins = np.pad(np.where(initial_fill, np.int8(1), np.int8(-1)), _RADIUS, "reflect")
    missing = np.flatnonzero(np.pad(mask, _RADIUS))
    known = np.flatnonzero(np.pad(state != UNKNOWN, _RADIUS))
    # A weight for each pair, followed by a table for each two groups.
    weights = np.zeros(len(_PAIR_OFFSETS) + 256 * len(_GROUP_OFFSETS) // 2)
    strides = (spins.shape[1], 1)
    offsets = (_PAIR_OFFSETS @ strides, _GROUP_OFFSETS @ strides)
    model = (spins.ravel(), *offsets, weights, np.ones_like(weights))
    total = np.zeros(len(missing))
    for sweep in track_progress(range(_EPOCH_COUNT + 2 * draws)):
        if sweep < _EPOCH_COUNT:
            learning_rate = 0.2 * min(1, 2 - 2 * sweep / _EPOCH_COUNT)
            batch = rng.choice(known, min(_PIXELS_PER_EPOCH, 2 * len(known)))
            _train_or_resample(*model, batch, learning_rate, np.empty(0))
        probabilities = _train_or_resample(*model, missing, 0.0, rng.random(len(missing)))
        total += probabilities * (sweep >= _EPOCH_COUNT)
    return total / (2 * draws)


@kernel
def _train_or_resample(
    spins: np.ndarray,
    pairs: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    squared_errors: np.ndarray,
    pixels: np.ndarray,
    learning_rate: float,
    uniforms: np.ndarray,
) -> np.ndarray:
    """Predict each pixel, then take an AdaGrad step or, if `learning_rate` is 0, resample it."""
    probabilities = np.empty(len(pixels))
    entries = np.empty(len(groups), uint64)
    for index, pixel in enumerate(pixels):
        logit = 0.0
        for group in range(len(groups)):
            pattern = 0
            for k in range(8):
                pattern = 2 * pattern + (spins[uint64(pixel + groups[group, k])] > 0)
            entries[group] = len(pairs) + 256 * (group // 2) + pattern
            logit += weights[entries[group]]
        for k in range(len(pairs)):
            pair_sum = spins[uint64(pixel + pairs[k])] + spins[uint64(pixel - pairs[k])]
            logit += weights[k] * pair_sum
        probabilities[index] = 1 / (1 + np.exp(-logit))
        if learning_rate == 0:
            spins[pixel] = 1 if uniforms[index] < probabilities[index] else -1
            continue
        error = (spins[pixel] > 0) - probabilities[index]
        for entry in entries:
            squared_errors[entry] += error * error
            weights[entry] += learning_rate * error / np.sqrt(squared_errors[entry]) / 2
        squared_errors[0] += error * error  # All pairs use the same step size.
        step = learning_rate * error / np.sqrt(squared_errors[0])
        for k in range(len(pairs)):
            weights[k] += step * (spins[uint64(pixel + pairs[k])] + spins[uint64(pixel - pairs[k])])
    return probabilities


# The default number of draws is that which fills this many pixels, within the limits.
_DEFAULT_DRAWN_PIXELS = 160_000
_MIN_DEFAULT_DRAWS = 12
_MAX_DEFAULT_DRAWS = 64
# Frequencies are smoothed by this sigma per pixel of depth in the hole. More is less confident.
_SIGMA_PER_DEPTH = 0.7
# The maximum sigma, in correlation lengths. It preserves thin lines.
_MAX_SIGMA = 0.6
_SIGMA_LEVELS = np.array([0, 0.25, 0.5, 1])
# Deep in a hole, the weight of the prior: the volume fractions around the hole.
_PRIOR_WEIGHT = 0.75
# The depth, in correlation lengths, at which most of that weight is reached.
_PRIOR_DEPTH = 0.9
# Up to about this depth in pixels, the prior is uniform.
_UNIFORM_PRIOR_DEPTH = 6.0


def _estimate_guided_probabilities(
    sampler: HoleSampler, draws: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Update the unguided probabilities by Bayes' rule, since their smoothing would blur guides."""
    if not (isinstance(sampler, PatchSampler) and sampler.guidance):
        return estimate_probabilities(sampler, draws, rng)
    if not sampler.guidance.predicts_phases:
        return estimate_probabilities(sampler, draws, rng)
    phases, prior = estimate_probabilities(sampler.create_unguided_sampler(), draws, rng)
    posterior = prior.clip(_MIN_PRIOR) * sampler.guidance.compute_likelihoods(phases, sampler.hole)
    return phases, (posterior / posterior.sum(0)).astype(np.float32)


def compute_value_probabilities(
    draws: int | None,
    targets: list[tuple[int, Any]],
    sampler: HoleSampler,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return the probability of each (channel index, value) in `targets`."""
    phases, probabilities = _estimate_guided_probabilities(sampler, draws, rng)
    return [probabilities[phases[k] == value].sum(0).clip(0, 1) for k, value in targets]


def compute_mode_and_uncertainty(
    draws: int | None, phase_count: int, sampler: HoleSampler, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each channel of the likeliest phase, and an uncertainty from 0 to 1."""
    phases, probabilities = _estimate_guided_probabilities(sampler, draws, rng)
    uncertainty = (1 - probabilities.max(0)) / (1 - 1 / max(phase_count, len(probabilities)))
    return [*phases[:, probabilities.argmax(0)], uncertainty]


def compute_mean_and_std(
    draws: int | None, sampler: HoleSampler, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each channel of the mean, in the image's dtype, and the standard deviation."""
    mean, std = estimate_moments(sampler, draws, rng)
    return [*cast_values(mean, sampler.sample.values.dtype), std]


def estimate_probabilities(
    sampler: HoleSampler, draws: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return (channels, phases) values, ascending, and (phases, hole pixels) probabilities."""
    predicted = None
    if sampler.phase_values is not None and sampler.phase_values.shape[1] >= 2:
        predicted = _predict_by_regression(sampler, sampler.phase_values, draws, rng)
        if not np.isnan(predicted).any():
            return sampler.phase_values, predicted
    phases, probabilities = _count_phases(sampler, draws or _get_default_draws(sampler), rng)
    if sampler.correlation_lengths:
        probabilities = _calibrate_frequencies(probabilities, phases, sampler)
    if predicted is not None:
        probabilities = np.where(np.isnan(predicted), probabilities, predicted)
    return phases, probabilities


def estimate_moments(
    sampler: HoleSampler, draws: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (channels, hole pixels) mean, and the standard deviation over all channels."""
    draws = draws or _get_default_draws(sampler)
    first = sampler.draw_values(rng).astype(float)
    # Moments about the first draw avoid cancellation when the mean is large.
    total = np.zeros_like(first)
    squares = np.zeros_like(first)
    for values in map_parallel(sampler.draw_values, rng.spawn(draws - 1)):
        total += values - first
        squares += (values - first) ** 2
    variances = squares / draws - (total / draws) ** 2
    return first + total / draws, np.sqrt(variances.mean(0).clip(0))


def _get_default_draws(sampler: HoleSampler) -> int:
    if not sampler.correlation_lengths:
        return _MAX_DEFAULT_DRAWS  # Gibbs sampling is fast, and its frequencies are not smoothed.
    draws = _DEFAULT_DRAWN_PIXELS // np.count_nonzero(sampler.hole)
    return int(np.clip(draws, _MIN_DEFAULT_DRAWS, _MAX_DEFAULT_DRAWS))


def _predict_by_regression(
    sampler: HoleSampler, phases: np.ndarray, draws: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the probabilities in thin gaps and at scattered pixels, and NaN elsewhere."""
    sample = sampler.sample
    hole = sampler.hole
    probabilities = predict_thin_gaps(sample, hole, phases, rng)
    is_binary_plane = phases.shape == (1, 2) and len(hole) == 1
    if is_binary_plane and (scattered := find_scattered_pixels(sample.known[0]) & hole[0]).any():
        state = as_state(sample, phases[0, 1])
        initial_fill = state == 1
        initial_fill[hole[0]] = sampler.draw_values(rng)[0] == phases[0, 1]
        draws = draws or _MAX_DEFAULT_DRAWS
        foreground = predict_scattered_pixels(state, initial_fill, scattered, draws, rng)
        probabilities[:, scattered[hole[0]]] = 1 - foreground, foreground
    return probabilities


def _count_phases(
    sampler: HoleSampler, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the phases, and the fraction of the draws that gave each at each pixel."""
    size = np.count_nonzero(sampler.hole)
    counts: dict[tuple[float, ...], np.ndarray] = defaultdict(lambda: np.zeros(size, np.float32))
    for values in map_parallel(sampler.draw_values, rng.spawn(draws)):
        is_pending = np.ones(size, bool)
        while is_pending.any():
            phase = values[:, is_pending.argmax()]
            is_phase = (values == phase[:, None]).all(0)
            counts[tuple(phase)] += is_phase
            is_pending &= ~is_phase
    phase_values = sampler.phase_values
    phases = sorted(counts) if phase_values is None else list(map(tuple, phase_values.T))
    frequencies = np.array([counts[phase] for phase in phases]) / np.float32(draws)
    return np.array(phases, values.dtype).T, frequencies


def _calibrate_frequencies(
    frequencies: np.ndarray, phases: np.ndarray, sampler: HoleSampler
) -> np.ndarray:
    """Smooth the (phases, hole pixels) frequencies, and shrink them toward a prior."""
    hole = sampler.hole
    lengths = sampler.correlation_lengths
    max_sigmas = _MAX_SIGMA * np.array([lengths.get(axis, 0) for axis in range(3)])
    margins = np.ceil(2 * max_sigmas).astype(int).tolist()
    box = expand_box(find_bounding_box(hole), margins, hole.shape)
    crop = sampler.sample.crop(box)
    crop_hole = hole[box]
    depth = sampler.sample.distance_to_known[hole].astype(np.float32)
    relative_sigma = np.minimum(_SIGMA_PER_DEPTH * depth / max_sigmas.max(), 1)
    # Each pixel is interpolated between two of a few uniformly smoothed images.
    level_weights = [
        np.interp(relative_sigma, _SIGMA_LEVELS, row) for row in np.eye(len(_SIGMA_LEVELS))
    ]
    smoothed = np.zeros_like(frequencies)
    totals = np.zeros((len(frequencies), 1), np.float32)
    for phase_index, phase in enumerate(phases.T):
        image = crop.get_phase_mask(phase).astype(np.float32)
        image[crop_hole] = frequencies[phase_index]
        totals[phase_index] = image.sum()
        for level, weights in zip(_SIGMA_LEVELS, level_weights, strict=True):
            if weights.any():
                filtered = ndimage.gaussian_filter(image, level * max_sigmas)
                smoothed[phase_index] += weights * filtered[crop_hole]
    smoothed /= smoothed.sum(0)
    relative_depth = depth / (_PRIOR_DEPTH * max(lengths.values()))
    prior_weight = _PRIOR_WEIGHT * -np.expm1(-(relative_depth**1.5))
    # Near the boundary a uniform prior keeps the draws' mode, which is the best estimate there.
    uniformity = np.exp(-depth / _UNIFORM_PRIOR_DEPTH)
    prior = uniformity / len(frequencies) + (1 - uniformity) * totals / totals.sum()
    return smoothed + prior_weight * (prior - smoothed)
