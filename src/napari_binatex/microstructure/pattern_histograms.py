"""The histograms by which two samples are compared: of pixel values, and of 3×3 patterns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from .block_sampling import BlockSample, sample_evenly

# Distances between the pixels of a pattern. A small image has too few wider patterns.
_STRIDES = (1, 2, 4, 8)
# Bin edges of the grey-value histogram, as quantiles.
_QUANTILES = (0.02, 0.1, 0.25, 0.375, 0.5, 0.625, 0.75, 0.9, 0.98)
# Thresholds of the binary images whose patterns are counted, as quantiles. More would take longer
# and be mostly redundant.
_PATTERN_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
# Thresholds for connectivity, as quantiles: the pixels above the first two are labelled, and those
# up to the last two. The minority side of a quartile consists of small components in any texture.
_CONNECTIVITY_QUANTILES = (0.25, 0.5, 0.75)
_QUANTILE_SAMPLE_SIZE = 1 << 16
# Grey values may differ by this fraction of their range, which is attributed to exposure. With
# less, two photographs of one material seldom match; with more, a dim fill is accepted.
_EXPOSURE_TOLERANCE = 0.06
# Maximum relative error of a pattern's side on anisotropic pixels. Less excludes more strides.
_MAX_STRETCH = 0.12
# A stencil is skipped if it fits around less than this fraction of a sample's pixels.
_MIN_FIT_FRACTION = 0.2
# Jensen-Shannon distances that are always accepted, however homogeneous the texture. The first is
# about three percentage points of volume fraction. With less, a large real volume often fails to
# match its own section.
_MIN_VALUE_DISTANCE = 0.035
_MIN_PATTERN_DISTANCE = 0.09
# The descriptions of the histogram of values.
BRIGHTNESS = "brightness"
VOLUME_FRACTIONS = "volume fractions"
CUT_AXES = {"xy": (-2, -1), "xz": (-3, -1), "yz": (-3, -2)}

_PATTERN_COUNT = 512
_PATTERN_BITS = (np.arange(_PATTERN_COUNT)[:, None] >> np.arange(9) & 1).reshape(-1, 3, 3)
# Maps each pattern code to the code of its transpose.
TRANSPOSED_CODES = _PATTERN_BITS.swapaxes(1, 2).reshape(-1, 9) @ (1 << np.arange(9))


@dataclass(frozen=True)
class Stencil:
    """The axes and step lengths of a 3×3 pattern in one sample."""

    axes: tuple[int, int]
    steps: tuple[int, int]

    def get_shifted_views(self, array: np.ndarray, direction: int) -> list[np.ndarray]:
        """Return views of the pixels before, at and after each centre, along `axes[direction]`."""
        axis = self.axes[direction]
        step = self.steps[direction]
        length = max(array.shape[axis] - 2 * step, 0)
        transposed = array.swapaxes(0, axis)
        return [transposed[k * step :][:length].swapaxes(0, axis) for k in range(3)]

    def get_centres(self, array: np.ndarray) -> np.ndarray:
        """Return a view of the pixels at which the stencil is within the array."""
        return self.get_shifted_views(self.get_shifted_views(array, 0)[1], 1)[1]

    def compute_fit_mask(self, valid_mask: np.ndarray) -> np.ndarray:
        """Return a mask, shaped like `valid_mask`, of the centres whose nine pixels are valid."""
        fit_mask = np.zeros_like(valid_mask)
        self.get_centres(fit_mask)[...] = self._encode_centres(valid_mask) == _PATTERN_COUNT - 1
        return fit_mask

    def encode_patterns(self, mask: np.ndarray) -> np.ndarray:
        """Return each pixel's pattern as a 9-bit code, in row-major order."""
        codes = np.zeros(mask.shape, np.uint16)
        self.get_centres(codes)[...] = self._encode_centres(mask)
        return codes

    def _encode_centres(self, mask: np.ndarray) -> np.ndarray:
        left, middle, right = self.get_shifted_views(mask.astype(np.uint16), 1)
        above, centre, below = self.get_shifted_views(left + 2 * middle + 4 * right, 0)
        return above + 8 * centre + 64 * below

    def encode_lbp(self, grey: np.ndarray) -> np.ndarray:
        """Return each pixel's local binary pattern: one bit per neighbour that is brighter."""
        codes = np.zeros(grey.shape, np.uint16)
        neighbours = [
            pixels
            for row in self.get_shifted_views(grey, 0)
            for pixels in self.get_shifted_views(row, 1)
        ]
        for bit, pixels in enumerate(neighbours):
            self.get_centres(codes)[...] += (pixels > self.get_centres(grey)) * np.uint16(1 << bit)
        return codes


@dataclass(frozen=True)
class HistogramSpec:
    """The definition of a histogram that is computed for both samples."""

    description: str  # Reported as `Likeness.differs_in`.
    bin_count: int
    # Given a sample index, 0 or 1, yields images of bin indices. Each image has separate bins.
    iter_codes: Callable[[int], Iterator[np.ndarray]]
    count_masks: Sequence[np.ndarray]  # For each sample, the pixels to count.
    min_distance: float = _MIN_VALUE_DISTANCE
    width: int = 1  # Pattern width, in the smallest pixels.
    has_uniform_bins: bool = False  # Whether the first and last bins are the uniform patterns.
    ignores_direction: bool = False  # Whether a pattern and its transpose are pooled.


@dataclass(frozen=True)
class QuantizedChannel:
    """One channel of both samples, quantized to common levels."""

    pixels: list[np.ndarray]
    levels: list[np.ndarray]
    level_count: int
    is_grey: bool

    @classmethod
    def from_samples(
        cls, samples: Sequence[BlockSample], channel_index: int, phases: np.ndarray | None
    ) -> QuantizedChannel:
        """Assign one level to each of `phases`, or, if it is None, quantize at quantiles."""
        pixels = [sample.channels[channel_index] for sample in samples]
        if phases is None:
            edges = _compute_grey_edges([sample.get_values(channel_index) for sample in samples])
        else:
            edges = [phases[:-1]] * 2
        return cls(
            pixels,
            list(map(_quantize, pixels, edges)),
            len(edges[0]) + 1,
            phases is None,
        )

    def iter_masks(self, sample_index: int) -> Iterator[np.ndarray]:
        """Yield binary images of one sample. Of two phases, the first is redundant."""
        if self.is_grey:
            return (self.levels[sample_index] > _QUANTILES.index(q) for q in _PATTERN_QUANTILES)
        first = 1 if self.level_count == 2 else 0
        return (self.levels[sample_index] == level for level in range(first, self.level_count))

    def iter_connectivity_masks(self, levels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the binary images of `levels` whose connected components are compared."""
        if self.is_grey:
            low, median, high = map(_QUANTILES.index, _CONNECTIVITY_QUANTILES)
            yield from (levels > low, levels > median, levels <= median, levels <= high)
        else:
            yield from (levels == level for level in range(self.level_count))


def _quantize(pixels: np.ndarray, edges: np.ndarray) -> np.ndarray:
    levels = np.zeros(pixels.shape, np.uint16)
    for edge in edges:
        levels += pixels > edge
    return levels


def _quantize_difference(
    first: QuantizedChannel, second: QuantizedChannel, valid_masks: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the quantized difference of two channels, a measure of colour, for each sample."""
    differences = [
        np.subtract(a, b, dtype=np.float32)
        for a, b in zip(first.pixels, second.pixels, strict=True)
    ]
    edges = _compute_grey_edges(
        [difference[mask] for difference, mask in zip(differences, valid_masks, strict=True)]
    )
    return list(map(_quantize, differences, edges))


def _compute_grey_edges(values: list[np.ndarray]) -> list[np.ndarray]:
    """Return each sample's quantiles, clipped to the pooled ones ± the exposure tolerance."""
    pooled = np.concatenate(values, dtype=float)
    pooled = pooled[sample_evenly(len(pooled), _QUANTILE_SAMPLE_SIZE)]
    pooled_edges, actual_quantiles = find_thresholds(pooled, _QUANTILES)
    tolerance = _EXPOSURE_TOLERANCE * (pooled_edges[-1] - pooled_edges[0])
    sample_edges = [
        find_thresholds(
            sample_values[sample_evenly(len(sample_values), _QUANTILE_SAMPLE_SIZE)],
            actual_quantiles,
        )[0]
        for sample_values in values
    ]
    return [
        np.clip(edges, pooled_edges - tolerance, pooled_edges + tolerance) for edges in sample_edges
    ]


def find_thresholds(
    values: np.ndarray, target_quantiles: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the thresholds nearest to `target_quantiles`, and their actual quantiles."""
    unique_values, counts = np.unique(values, return_counts=True)
    # The maximum is not a useful threshold, unless it is the only value.
    actual_quantiles = counts.cumsum()[: max(len(counts) - 1, 1)] / len(values)
    nearest = abs(np.subtract.outer(target_quantiles, actual_quantiles)).argmin(axis=1)
    return unique_values[nearest], actual_quantiles[nearest]


def iter_histogram_specs(
    samples: Sequence[BlockSample], channels: list[QuantizedChannel]
) -> Iterator[HistogramSpec]:
    """Yield the histograms whose stencils fit in both samples."""
    grey_channels = [channel for channel in channels if channel.is_grey]
    valid_masks = [sample.valid_mask for sample in samples]
    bin_count = max(channel.level_count for channel in channels)
    colour_levels = [_quantize_difference(*pair, valid_masks) for pair in pairwise(channels)]

    def iter_values(sample_index: int) -> Iterator[np.ndarray]:
        return (channel.levels[sample_index] for channel in channels)

    def iter_colours(sample_index: int) -> Iterator[np.ndarray]:
        return (levels[sample_index] for levels in colour_levels)

    def iter_patterns(stencils: list[Stencil], sample_index: int) -> Iterator[np.ndarray]:
        masks = (mask for channel in channels for mask in channel.iter_masks(sample_index))
        return map(stencils[sample_index].encode_patterns, masks)

    def iter_shading(stencils: list[Stencil], sample_index: int) -> Iterator[np.ndarray]:
        return (
            stencils[sample_index].encode_lbp(channel.pixels[sample_index])
            for channel in grey_channels
        )

    yield HistogramSpec(
        BRIGHTNESS if grey_channels else VOLUME_FRACTIONS, bin_count, iter_values, valid_masks
    )
    if colour_levels:
        yield HistogramSpec("colours", len(_QUANTILES) + 1, iter_colours, valid_masks)
    dimensions = {sample.ndim for sample in samples}
    for cut, stencils in _iter_stencils(samples):
        fit_masks = [
            stencil.compute_fit_mask(mask)
            for stencil, mask in zip(stencils, valid_masks, strict=True)
        ]
        sizes = zip(map(np.count_nonzero, fit_masks), samples, strict=True)
        if any(fit_count < _MIN_FIT_FRACTION * sample.size for fit_count, sample in sizes):
            continue
        width = 2 * max(step for stencil in stencils for step in stencil.steps) + 1
        scale_description = f"{width} pixels across" + (
            f", in {cut} cuts" if 3 in dimensions else ""
        )
        # A section has no z axis, so vertical cuts are compared with both of its axes pooled.
        create_spec = partial(
            HistogramSpec,
            bin_count=_PATTERN_COUNT,
            count_masks=fit_masks,
            min_distance=_MIN_PATTERN_DISTANCE,
            width=width,
            ignores_direction=dimensions == {2, 3} and cut != "xy",
        )
        yield create_spec(
            f"patterns {scale_description}",
            iter_codes=partial(iter_patterns, stencils),
            has_uniform_bins=True,
        )
        if grey_channels:
            yield create_spec(
                f"shading {scale_description}", iter_codes=partial(iter_shading, stencils)
            )


def _iter_stencils(samples: Sequence[BlockSample]) -> Iterator[tuple[str, list[Stencil]]]:
    """Yield a cut orientation, and for each sample a stencil of the same physical size."""
    has_volume = any(sample.ndim == 3 for sample in samples)
    for cut in CUT_AXES if has_volume else ["xy"]:
        axes = [CUT_AXES[cut if sample.ndim == 3 else "xy"] for sample in samples]
        sizes = np.array(
            [
                np.take(sample.spacing, sample_axes)
                for sample, sample_axes in zip(samples, axes, strict=True)
            ]
        )
        for stride in _STRIDES:
            exact_steps = stride * sizes.max() / sizes
            steps = np.rint(exact_steps).astype(int)
            if (abs(steps / exact_steps - 1) <= _MAX_STRETCH).all():
                yield cut, list(map(Stencil, axes, map(tuple, steps.tolist())))
