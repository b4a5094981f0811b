"""A bank of local filters that describes each pixel of a plane or a volume.

Strokes run along the middle of structures, so their edges are not annotated. Openings and closings
measure a structure's size and keep its edges sharp, so that edge pixels resemble the middle. Wide
blurs and gradients would give edge pixels distinct features, and are omitted for that reason.

All sizes are in units of the smallest spacing.

References
----------
P. Soille, Morphological Image Analysis, 2003, for openings and closings as measures of size.

K. He, J. Sun and X. Tang, Guided image filtering, 2013.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np
from numpy import float32

from ...core.boxes import Box, get_box_shape
from ...core.jit import kernel
from ...core.progress import report_progress

# Openings and closings are sensitive to noise, so the image is smoothed first.
_MORPHOLOGY_SIGMA = 1.0
_TRUNCATE = 3

_SUM, _MAXIMUM, _MINIMUM = range(3)
_SECOND_DIFFERENCE = np.array([1, -2, 1], float32)
_CENTRAL_DIFFERENCE = np.array([-0.5, 0, 0.5], float32)
# A block fits in the processor's L1 cache.
_BLOCK_LENGTH = 2048
# Up to this radius, one pass with a full window is faster than two with sparse ones.
_MAX_UNFACTORED_RADIUS = 3


class FilterBank(NamedTuple):
    """For each type of filter, a mapping from its sizes to the weights of their features.

    Features that vary widely within a class (curvature, wide context, hue) have lower weights.
    """

    intensity_sigmas: dict[float, float]
    curvature_sigmas: dict[float, float]
    box_radii: dict[int, float]
    top_hat_radii: dict[int, float]  # Some of `box_radii`.
    colour_sigmas: dict[float, float]
    # Of an opening of the closing, and the reverse, which flatten structures of either sign. Their
    # features come last, since models of format 3 use only those before them.
    alternating_radii: dict[int, float]

    @property
    def radius(self) -> int:
        """The radius of the largest filter's support."""
        return round(2 * max(self.box_radii) + _TRUNCATE * _MORPHOLOGY_SIGMA)

    def list_features(self, structure_count: int, colour_count: int) -> np.ndarray:
        """Return (2, features): the sigma or radius of each feature, and its weight."""
        paired_filters = (self.curvature_sigmas, self.box_radii, self.top_hat_radii)
        paired_rows = [row for sizes in paired_filters for row in sizes.items() for _ in range(2)]
        structure_rows = [*self.intensity_sigmas.items(), *paired_rows]
        rows = structure_rows * structure_count + [*self.colour_sigmas.items()] * colour_count
        rows += [row for row in self.alternating_radii.items() for _ in range(2)] * structure_count
        return np.array(rows, float32).T.copy()

    def count_basic_features(self, structure_count: int, colour_count: int) -> int:
        """Return the number of features before those of `alternating_radii`."""
        basic = self._replace(alternating_radii={})
        return int(basic.list_features(structure_count, colour_count).shape[1])

    def compute_features(
        self, structure: np.ndarray, colour: np.ndarray, spacing: Sequence[float], box: Box
    ) -> np.ndarray:
        """Return (features, *box) for two sets of float32 components, each along its first axis.

        `structure` gets every filter, and `colour` only Gaussian smoothing.
        """

        def iter_responses() -> Iterator[np.ndarray]:
            alternating: list[np.ndarray] = []
            for image in structure:
                yield from self._iter_structure_responses(image, spacing, alternating)
            for image in colour:
                yield from (apply_gaussian(image, sigma, spacing) for sigma in self.colour_sigmas)
            yield from alternating

        count = self.list_features(len(structure), len(colour)).shape[1]
        features = np.empty((count, *get_box_shape(box)), float32)
        for index, response in enumerate(iter_responses()):
            features[index] = response[box]
            report_progress(index / count)
        return features

    def _iter_structure_responses(
        self, image: np.ndarray, spacing: Sequence[float], alternating: list[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield one structure component's basic features; append the others to `alternating`."""
        sigmas = {*self.intensity_sigmas, *self.curvature_sigmas, _MORPHOLOGY_SIGMA}
        smoothed = {sigma: apply_gaussian(image, sigma, spacing) for sigma in sigmas}
        for sigma in self.intensity_sigmas:
            yield smoothed[sigma]
        for sigma in self.curvature_sigmas:
            for curvature in compute_curvatures(smoothed[sigma], spacing):
                yield curvature * float32(sigma**2)  # Scale-normalised.
        denoised = smoothed[_MORPHOLOGY_SIGMA]
        top_hats = []  # Local contrast, independent of the background level.
        for radius in self.box_radii:
            opening, closing = compute_opening_and_closing(denoised, radius, spacing)
            yield from (opening, closing)
            if radius in self.top_hat_radii:
                top_hats += [denoised - opening, closing - denoised]
            if radius in self.alternating_radii:
                alternating += [
                    _filter_boxes(closing, radius, spacing, _MINIMUM, _MAXIMUM),
                    _filter_boxes(opening, radius, spacing, _MAXIMUM, _MINIMUM),
                ]
        yield from top_hats


_PLANE_FILTERS = FilterBank(
    # Only the unsmoothed intensity locates a sharp edge.
    intensity_sigmas={0.0: 2.0, 0.7: 1.0, 2.0: 1.0},
    curvature_sigmas={1.0: 0.7, 2.0: 0.7, 4.0: 0.7},
    box_radii={2: 1.0, 4: 1.0, 8: 1.0, 16: 0.5},
    top_hat_radii={8: 0.7},
    colour_sigmas={1.0: 0.5, 2.0: 0.5, 4.0: 0.5},
    alternating_radii={8: 0.8},
)
# In 3-D the widest filters double the time, and one annotated plane is too little data for them.
_VOLUME_FILTERS = _PLANE_FILTERS._replace(
    curvature_sigmas={1.0: 0.7, 2.0: 0.7},
    box_radii={2: 1.0, 4: 1.0, 8: 1.0},
    top_hat_radii={},
    alternating_radii={},
)
# By `ndim`.
FILTER_BANKS = {2: _PLANE_FILTERS, 3: _VOLUME_FILTERS}


class FeatureLayout(NamedTuple):
    """What determines the rows of an image's pixel features."""

    spacing: tuple[float, ...]
    structure_count: int
    colour_count: int

    @property
    def filter_bank(self) -> FilterBank:
        return FILTER_BANKS[len(self.spacing)]

    @property
    def intensity_rows(self) -> np.ndarray:
        """The (sigmas, components) indices of every smoothed component, sharpest first."""
        bank = self.filter_bank
        starts = bank.count_basic_features(1, 0) * np.arange(self.structure_count)
        structure_rows = np.add.outer(np.arange(len(bank.intensity_sigmas)), starts)
        colour_rows = np.arange(self.colour_count * len(bank.colour_sigmas))
        colour_rows += bank.count_basic_features(self.structure_count, 0)
        return np.hstack([structure_rows, colour_rows.reshape(-1, len(bank.colour_sigmas)).T])


def apply_gaussian(image: np.ndarray, sigma: float, spacing: Sequence[float]) -> np.ndarray:
    """Blur a float32 image along its last `len(spacing)` axes."""
    for axis, step in enumerate(spacing, image.ndim - len(spacing)):
        if radius := int(_TRUNCATE * sigma / step + 0.5):
            weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) * step / sigma) ** 2)
            image = _filter_axis(image, axis, (weights / weights.sum()).astype(float32), _SUM)
    return image


def apply_guided_filter(
    values: np.ndarray,
    guide: np.ndarray,
    sigma: float,
    min_variance: float,
    spacing: Sequence[float],
) -> np.ndarray:
    """Smooth (n, ...) `values` by their local linear regression on `guide`, which keeps its edges.

    Where the local variance of `guide` is below `min_variance`, this is a Gaussian blur.
    """
    guide_means = apply_gaussian(guide, sigma, spacing)
    variances = apply_gaussian(guide**2, sigma, spacing) - guide_means**2
    means = apply_gaussian(values, sigma, spacing)
    covariances = apply_gaussian(values * guide, sigma, spacing) - means * guide_means
    return np.asarray(means + covariances * ((guide - guide_means) / (variances + min_variance)))


def compute_curvatures(
    image: np.ndarray, spacing: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean curvature, plus and minus its variation with direction.

    In 2-D these are the Hessian's eigenvalues. In 3-D they approximate the extreme two.
    """
    diagonal = [
        _filter_axis(image, axis, _SECOND_DIFFERENCE / float32(step**2), _SUM)
        for axis, step in enumerate(spacing)
    ]
    mean = sum(diagonal[1:], diagonal[0]) / float32(len(diagonal))
    squares = np.zeros_like(mean)
    for entry in diagonal:
        entry -= mean
        squares += np.square(entry, out=entry)
    squares /= 2
    for first, second in combinations(range(image.ndim), 2):
        gradient = _filter_axis(image, first, _CENTRAL_DIFFERENCE / float32(spacing[first]), _SUM)
        entry = _filter_axis(gradient, second, _CENTRAL_DIFFERENCE / float32(spacing[second]), _SUM)
        squares += np.square(entry, out=entry)
    anisotropy = np.sqrt(squares, out=squares)
    return mean + anisotropy, mean - anisotropy


def compute_opening_and_closing(
    image: np.ndarray, radius: int, spacing: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the grey opening and closing with a box of `radius`."""
    return (
        _filter_boxes(image, radius, spacing, _MINIMUM, _MAXIMUM),
        _filter_boxes(image, radius, spacing, _MAXIMUM, _MINIMUM),
    )


def _filter_boxes(
    image: np.ndarray, radius: int, spacing: Sequence[float], *operations: int
) -> np.ndarray:
    """Apply each of `operations` in turn over a box of `radius`."""
    for operation in operations:
        for axis, step in enumerate(spacing):
            for window in _factorise_box(round(radius / step)):
                image = _filter_axis(image, axis, window, operation)
    return image


def _factorise_box(radius: int) -> list[np.ndarray]:
    """Return sparse windows whose successive minima or maxima equal those of the full window."""
    if radius <= _MAX_UNFACTORED_RADIUS:
        return [np.ones(2 * radius + 1, float32)]
    # Three copies of a window that is a third as long cover this one.
    inner_radius = (radius + 1) // 3
    sparse_window = np.zeros(2 * (radius - inner_radius) + 1, float32)
    sparse_window[[0, radius - inner_radius, -1]] = 1
    return [*_factorise_box(inner_radius), sparse_window]


def _filter_axis(image: np.ndarray, axis: int, window: np.ndarray, operation: int) -> np.ndarray:
    """Apply a window of odd length along `axis`, replicating the edge pixels."""
    stride = prod(image.shape[axis + 1 :])
    lines = np.ascontiguousarray(image).reshape(-1, image.shape[axis] * stride)
    padded = np.empty(lines.shape[1] + (len(window) - 1) * stride, float32)
    result = np.empty_like(lines)
    _filter_lines(lines, stride, window, operation, padded, result)
    return result.reshape(image.shape)


@kernel
def _filter_lines(
    lines: np.ndarray,
    stride: int,
    window: np.ndarray,
    operation: int,
    padded: np.ndarray,
    result: np.ndarray,
) -> None:
    """Filter (lines, length) into `result`. Neighbours in a line lie `stride` apart.

    Every axis is thus filtered by loops over adjacent values, which the compiler vectorises.
    `padded` is a buffer for one line and the window's radius at both ends.
    """
    length = lines.shape[1]
    margin = len(window) // 2 * stride
    for index in range(len(lines)):
        line = lines[index]
        interior = padded[margin:]
        for i in range(length):
            interior[i] = line[i]
        for start in range(0, margin, stride):
            for i in range(stride):
                padded[start + i] = line[i]
                interior[length + start + i] = line[length - stride + i]

        for start in range(0, length, _BLOCK_LENGTH):
            block = result[index, start : start + _BLOCK_LENGTH]
            source = padded[start:]
            for i in range(len(block)):
                block[i] = window[0] * source[i]
            for tap in range(1, len(window)):
                source = padded[start + tap * stride :]
                weight = window[tap]
                if weight == 0:
                    continue
                if operation == _SUM:
                    for i in range(len(block)):
                        block[i] += weight * source[i]
                elif operation == _MAXIMUM:
                    # Python's `max` would become a masked store, five times slower on AMD.
                    for i in range(len(block)):
                        block[i] = np.maximum(block[i], source[i])
                else:
                    for i in range(len(block)):
                        block[i] = np.minimum(block[i], source[i])
