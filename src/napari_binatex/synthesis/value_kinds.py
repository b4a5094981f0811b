"""Decides whether values are phases or grey levels, and converts them between images."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..core.phases import MAX_AUTO_PHASES, check_binary_values, find_distinct_values
from ..core.sampling import Sample, select_values
from .patchmatch.array_ops import subsample_mask
from .synthesis_options import MAX_PHASES

# Up to this many values, a fill that keeps to them also suits a posterised grey image.
_MAX_POSTERISED_LEVELS = 64
# Number of pixels whose neighbours are examined.
_SAMPLE_SIZE = 4096
# In a piecewise-constant image, most neighbours have equal values.
_MIN_EQUAL_FRACTION = 0.5
# In a quantised smooth field, this fraction of the boundaries separates consecutive levels.
_MIN_CONSECUTIVE_FRACTION = 0.75
# In a grey image, the rank difference across a boundary is below this fraction of a random one.
_MAX_RANK_DIFFERENCE_RATIO = 0.5
# An object's label forms at most a few connected components, whereas a grey level forms many.
_MAX_COMPONENTS_PER_LABEL = 4
# With fewer pixels per value, gaps between the values may be due to the small sample.
_MIN_PIXELS_PER_VALUE = 16


def infer_kind(
    kind: str, list_values: Callable[[int], list[np.ndarray]], samples: Iterable[Sample]
) -> tuple[str, list[np.ndarray]]:
    """Resolve the option `kind` to "phases" or "grey", and list the values of each channel.

    `list_values(limit)` returns each channel's unique values, or any `limit + 1` of them.
    `samples` is read only if there are more than `MAX_AUTO_PHASES` values, and only as needed.
    """
    limit = MAX_PHASES if kind == "phases" else MAX_AUTO_PHASES
    values = list_values(limit)
    if all(len(channel_values) <= limit for channel_values in values):
        return "grey" if kind == "grey" else "phases", values
    if kind == "phases":
        raise ValueError(f"There can be up to {MAX_PHASES:,} phases. Pass kind='grey'.")
    for sample in samples if kind == "auto" else ():
        channels = [
            channel
            for channel in sample.values
            if len(find_distinct_values(channel, sample.known, limit)) > limit
        ]
        if not all(is_label_map(channel, sample.known) for channel in channels):
            break
        if channels:
            return infer_kind("phases", list_values, ())
    return "grey", values


def is_label_map(values: np.ndarray, known: np.ndarray) -> bool:
    """Tell a 3-D array of labels from a grey image, by the spatial structure of its values.

    Labels are piecewise constant, and unordered: adjacent regions need not have similar values.
    Raises ValueError if the array is piecewise constant and could be either.
    """
    # A constant background is typical of both kinds, so the most frequent value is not sampled.
    levels, counts = np.unique(values[*subsample_mask(known, _SAMPLE_SIZE)], return_counts=True)
    pixels = subsample_mask(known & (values != levels[counts.argmax()]), _SAMPLE_SIZE)
    pairs = [_read_neighbour_pairs(values, known, pixels, axis) for axis in (1, 2)]
    levels, ranks = np.unique(np.hstack(pairs), return_inverse=True)
    first, second = ranks
    if len(levels) < 2:
        return False
    is_piecewise_constant = all(
        _compute_equal_fraction(axis_ranks) > _MIN_EQUAL_FRACTION
        for axis_ranks in np.split(ranks, [pairs[0].shape[1]], axis=1)
        if axis_ranks.size
    )
    differences = abs(first - second)[first != second]
    if not len(differences):
        return True
    random_differences = abs(first - np.random.default_rng(0).permutation(second))
    random_mean = random_differences.sum() / max(np.count_nonzero(random_differences), 1)
    is_correlated = differences.mean() < _MAX_RANK_DIFFERENCE_RATIO * random_mean
    has_few_levels = len(levels) <= _MAX_POSTERISED_LEVELS
    median_gap = float(np.median(np.diff(levels.astype(float))))

    if not is_piecewise_constant:  # Only fine grains with sparse integer codes are labels.
        has_sparse_codes = median_gap > 1 and not (levels % 1).any()
        is_well_sampled = pixels.shape[1] >= _MIN_PIXELS_PER_VALUE * len(levels)
        return has_few_levels and has_sparse_codes and is_well_sampled and not is_correlated
    is_contour_map = (differences == 1).mean() > _MIN_CONSECUTIVE_FRACTION
    if not (is_contour_map or (is_correlated and _has_recurring_values(values, known))):
        return True
    # The values are ordered. Rounding a blend of consecutive integers gives no new value.
    if has_few_levels:
        return median_gap != 1 or values.dtype.kind == "f"
    if median_gap != 1 and not _has_recurring_values(values, known):
        raise ValueError(
            f"The values {levels[:4].tolist()} and more form ordered bands, which could be labels "
            f"or a quantised gradient. Pass kind='phases' or kind='grey'."
        )
    return False


def _read_neighbour_pairs(
    values: np.ndarray, known: np.ndarray, pixels: np.ndarray, axis: int
) -> np.ndarray:
    """Return the (2, n) values of (3, n) pixels and of their known successors along `axis`."""
    pixels = pixels[:, pixels[axis] + 1 < known.shape[axis]]
    neighbours = pixels + np.eye(3, dtype=int)[axis, :, None]
    return np.stack([values[*pixels], values[*neighbours]])[:, known[*neighbours]]


def _compute_equal_fraction(rank_pairs: np.ndarray) -> float:
    """Return the fraction of (2, n) pairs that are equal, as the median over the first ranks."""
    first, second = rank_pairs
    counts = np.bincount(first)
    return float(np.median(np.bincount(first, first == second)[counts > 0] / counts[counts > 0]))


def _has_recurring_values(values: np.ndarray, known: np.ndarray) -> bool:
    from skimage.measure import label

    levels = np.unique(values[known])
    component_count = label((levels.searchsorted(values) + 1) * known, return_num=True)[1]
    return bool(component_count > _MAX_COMPONENTS_PER_LABEL * len(levels))


def recode_phases(example: Sample, image_values: Sequence[np.ndarray]) -> Sample:
    """Recode an example with an image's phases. `image_values` lists those of each channel."""
    channels = []
    for values, target_codes in zip(example.extrapolated_values, image_values, strict=True):
        codes = np.unique(values)
        with np.errstate(invalid="ignore"):
            can_cast = np.array_equal(codes.astype(target_codes.dtype), codes)
        if can_cast and (np.isin(codes, target_codes).all() or np.isin(target_codes, codes).all()):
            channels.append(values.astype(target_codes.dtype))
        elif max(len(codes), len(target_codes)) <= 2:
            is_foreground = values == check_binary_values(codes)[1]
            channels.append(check_binary_values(target_codes)[1 * is_foreground])
        elif len(codes) == len(target_codes):  # The same phases in the same order.
            channels.append(target_codes[codes.searchsorted(values)])
        else:
            raise ValueError(
                f"The image has the phases {target_codes[:9].tolist()}, but the example has the "
                f"values {codes[:9].tolist()}{' and more' * (len(codes) > 9)}. Give both the same "
                f"values."
            )
    return Sample(np.array(channels), example.known)


def rescale_intensities(example: Sample, image: Sample) -> Sample:
    """Give a grey example the image's mean and standard deviation, if their scales differ.

    They differ if the mean of either lies outside the range of the other.
    """
    channels = []
    for values, target in zip(
        example.extrapolated_values, select_values(image.values, image.known), strict=True
    ):
        mean = values.mean(dtype=float)
        target_mean = target.mean(dtype=float)
        if not (
            target.min() <= mean <= target.max() and values.min() <= target_mean <= values.max()
        ):
            gain = target.std(dtype=float) / (values.std(dtype=float) or 1.0)
            values = (values - mean) * gain + target_mean
        channels.append(values)
    return Sample(np.array(channels), example.known)


def cast_values(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast grey values with rounding and saturation."""
    if values.dtype != dtype and dtype.kind != "f":
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.rint(values.astype(float)).clip(*limits)
    return values.astype(dtype, copy=False)
