"""Texture similarity: whether two images differ by more than subsamples of one texture do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np

from ..core.image_stack import ChannelAxis, ImageStack, as_array
from ..core.jit import kernel
from ..core.parallel import map_parallel
from ..core.phases import MAX_AUTO_PHASES, find_unique
from ..core.pixel_statistics import compute_js_divergence
from ..core.progress import progress_range
from ..core.validation import check_choice
from .block_sampling import MAX_SUBSAMPLE_FRACTION, BlockSample, Subsamples, compute_equivalent_size
from .pattern_histograms import (
    BRIGHTNESS,
    TRANSPOSED_CODES,
    VOLUME_FRACTIONS,
    HistogramSpec,
    QuantizedChannel,
    iter_histogram_specs,
)
from .phase_volume import MAX_DESCRIBED_PHASES
from .seams_and_connectivity import iter_connectivity_differences, measure_seam

# Each histogram's distance is divided by a unit: the median of the subsamples' distances, plus
# _SPREAD_FACTOR times the spread from there to _UNIT_QUANTILE. Distances in few bins have a far
# longer tail than those in many, so that a quantile alone would be too lenient with the latter.
_UNIT_QUANTILE = 0.9
_SPREAD_FACTOR = 3.0
# The quantiles of the subsamples' distances that bound `Likeness.usual`. A higher upper bound
# accepts more patches of the same material, and also more of other materials.
_USUAL_QUANTILES = (0.05, 0.95)
# The variance of a histogram is taken to fall with the sample size to this power. It would be 1 for
# a stationary texture, but real materials also vary at scales beyond the sample (Smith's law).
_VARIANCE_EXPONENT = 0.63
# Distances between grey samples up to this may be due to illumination and focus, which do not
# average out in a larger sample.
_IMAGING_DISTANCE = 0.3
# A cell is a square or cube of one correlation length, with at least _MIN_CELL_SIZE pixels. A
# result is conclusive if these many cells are in the sample that provides the subsamples, and in
# the other one.
_MIN_CELL_SIZE = 16
_MIN_PARENT_CELLS = 64
_MIN_CELLS = 16
_TOO_SMALL = "unknown: the sample is too small to tell"


@dataclass(frozen=True)
class Likeness:
    """The result of comparing two textures.

    Attributes
    ----------
    distance : float
        0 for equal textures. It is relative to their variability: subsamples of one give about 1.
    usual : (float, float)
        The range of distances that is expected between two such samples of one texture.
    differs_in : str
        The values, if they differ; otherwise the property in which the two differ most. If the
        result is not conclusive, a note that the sample is too small to tell.
    pattern_width : int
        The widest pattern that fits in both images, in pixels. At 1, only values were compared.
    conclusive : bool
        False if a sample is too small to tell, relative to the texture's features.
    alike : bool
        Whether the result is conclusive and `distance` is at most `usual[1]`.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> stripes = [[0, 1] * 20] * 40
    >>> result = bt.likeness(stripes, [[0] * 40] * 40)
    >>> result.alike, result.distance > result.usual[1]
    (False, True)
    >>> bt.likeness(stripes, [[0, 1] * 2] * 4).conclusive
    False
    """

    distance: float
    usual: tuple[float, float]
    differs_in: str
    pattern_width: int
    conclusive: bool = True

    @property
    def alike(self) -> bool:
        """Whether the result is conclusive and `distance` is at most `usual[1]`."""
        return self.conclusive and self.distance <= self.usual[1]

    def __repr__(self) -> str:
        low, high = self.usual
        return (
            f"Likeness(alike={self.alike}, distance={self.distance:.3g}, "
            f"usual=({low:.3g}, {high:.3g}), differs_in={self.differs_in!r})"
        )


def likeness(
    image: Any,
    other: Any,
    *,
    region: Any = None,
    other_region: Any = None,
    ndim: int | None = None,
    spacing: Any = None,
    other_spacing: Any = None,
    kind: Literal["auto", "phases", "grey"] = "auto",
    channel_axis: ChannelAxis = None,
) -> Likeness:
    """Test whether two images could be samples of one texture.

    Their values, their patterns at several scales and their connectivity are compared. Two regions
    of one image that touch must also join without a seam. The reference is the variability between
    subsamples of a texture, so a small image is accepted more easily than a large one, and one that
    is too small to tell is never accepted. The test depends on orientation: a rotated texture may
    not match itself.

    Parameters
    ----------
    image, other : arrays of phases, grey values or channels
        They may differ in shape, and one may be a section and the other a volume. Then the
        volume's cuts in all three directions must match the section.
    region, other_region : array, optional
        Only pixels that are non-zero here are compared. To check a fill, pass the filled image
        twice, with the hole and its complement.
    ndim : {2, 3}, optional
        By default, three or more axes make a volume. With 2, the planes of a stack are pooled.
    spacing, other_spacing : sequence of numbers, optional
        A pixel's size along the spatial axes, in one unit. `spacing` alone applies to both images;
        a section then takes the last two of three numbers.
    kind : {"auto", "phases", "grey"}
        By default, up to 8 distinct values are phases. Images with equally many phases under
        other codes, such as 0/1 and 0/255, are matched in order.
    channel_axis : int, optional
        The axis of colours or channels, in both images.

    Returns
    -------
    Likeness
        It has `alike`, `distance`, `usual` (the low and high end of the distances between
        samples of one texture), `differs_in` and `conclusive`.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> from skimage import data
    >>> gravel = data.gravel() > 120
    >>> bt.likeness(gravel[:128, :128], gravel[-128:, -128:]).alike
    True
    >>> bt.likeness(gravel[:128, :128], data.brick()[:128, :128] > 120).alike
    False
    """
    check_choice("kind", kind, ("auto", "phases", "grey"))
    stacks = _create_stacks([image, other], ndim, channel_axis)
    spacings = _resolve_spacings(stacks, spacing, other_spacing)
    with progress_range(0, 0.1):
        mask = stacks[0].check_mask(region, "region")
        first = BlockSample.from_stack(stacks[0], mask, spacings[0], "image")
    with progress_range(0.1, 0.1):
        other_mask = stacks[1].check_mask(other_region, "other region")
        second = BlockSample.from_stack(stacks[1], other_mask, spacings[1], "other image")
    if image is not other and len(first.channels) == len(second.channels) == 1:
        first_values = find_unique(first.get_values(0))
        second_values = find_unique(second.get_values(0))
        if kind != "grey" and are_recoded(first_values, second_values, _get_max_phases(kind)):
            first = first.remap_values(first_values, second_values)
    seam = None
    with progress_range(0.2, 0.1):
        if mask is not None and (other_mask is None or first.size <= second.size):
            seam = measure_seam(stacks[0], mask, stacks[1], other_mask)
        elif other_mask is not None:
            seam = measure_seam(stacks[1], other_mask, stacks[0], mask)
    with progress_range(0.3, 0.7):
        return compare_samples(first, second, kind, seam)


def _create_stacks(
    images: list[Any], ndim: int | None, channel_axis: ChannelAxis
) -> list[ImageStack]:
    """Validate both images. `ndim=3` requires one volume; the other image may be a section."""
    names = ("image", "other image")
    stacks = [
        ImageStack.from_array(
            as_array(image, name), channel_axis, name, ndim=None if ndim == 3 else ndim
        )
        for image, name in zip(images, names, strict=True)
    ]
    if ndim == 3 and all(stack.ndim == 2 for stack in stacks):
        raise ValueError("ndim=3 needs a volume, but both images are planes. Pass ndim=2.")
    # A single plane is a section, even if it has a third axis of length 1.
    return [
        replace(stack, spacing=(1.0, 1.0)) if prod(stack.shape[:-2]) == 1 else stack
        for stack in stacks
    ]


def _resolve_spacings(stacks: list[ImageStack], spacing: Any, other_spacing: Any) -> list[Any]:
    """Return the spacing of each image, without validating its values."""
    if other_spacing is not None:
        if spacing is None:
            raise ValueError("other_spacing needs spacing too, in the same unit.")
        return [spacing, other_spacing]
    if np.shape(spacing) != (3,) or all(len(stack.shape) == 2 for stack in stacks):
        return [spacing, spacing]
    return [spacing[-stack.ndim :] for stack in stacks]


def are_recoded(
    values: np.ndarray, other_values: np.ndarray, max_phases: int = MAX_AUTO_PHASES
) -> bool:
    """Return whether two sets of values could be the same phases with different codes."""
    return 2 <= len(values) == len(other_values) <= max_phases and not np.array_equal(
        values, other_values
    )


def _get_max_phases(kind: str) -> int:
    return {"auto": MAX_AUTO_PHASES, "phases": MAX_DESCRIBED_PHASES, "grey": 0}[kind]


def compare_samples(
    first: BlockSample, second: BlockSample, kind: str, seam: float | None = None
) -> Likeness:
    """Compare two samples. Their phases, if any, must have the same codes.

    `seam` is the result of `measure_seam`, if the samples are regions of one image.
    """
    if len(first.channels) != len(second.channels):
        raise ValueError(
            f"The images have {len(first.channels)} and {len(second.channels)} channels. "
            f"Pass images with the same channels."
        )
    samples = _match_scales(first, second, kind)
    channels = [
        QuantizedChannel.from_samples(
            samples, channel_index, _find_phases(samples, channel_index, kind)
        )
        for channel_index in range(len(first.channels))
    ]
    parents = _select_parents(samples)
    result = _compare_histograms(samples, channels, parents)
    differences: dict[str, float] = {}
    # A difference in the values implies one in connectivity, which would hide the cause.
    if result.alike or result.differs_in not in (BRIGHTNESS, VOLUME_FRACTIONS):
        differences.update(iter_connectivity_differences(samples, channels, parents))
    if seam is not None:
        differences["continuity across the seam"] = seam
    for description, difference in differences.items():
        if (distance := difference * result.usual[1]) > result.distance:
            result = replace(result, distance=distance, differs_in=description)

    for parent in parents:
        # The seam test needs pixels but no whole features: it is most sensitive on coarse textures.
        cell_size: float = _MIN_CELL_SIZE
        if seam is None:
            channel_levels = [channel.levels[parent] for channel in channels]
            cell_size = _compute_cell_size(samples[parent], channel_levels)
        other_size = compute_equivalent_size(samples[parent], samples[1 - parent])
        # Even a small sample can be rejected, provided that the usual range is reliable.
        if samples[parent].size >= _MIN_PARENT_CELLS * cell_size and (
            other_size >= _MIN_CELLS * cell_size or not result.alike
        ):
            return result
    return replace(result, differs_in=_TOO_SMALL, conclusive=False)


def _compute_cell_size(sample: BlockSample, channel_levels: list[np.ndarray]) -> float:
    """Return the number of pixels in a square or cube of one correlation length.

    That length is the mean difference of two random pixels over that of two adjacent ones.
    """
    random_difference = adjacent_sum = pair_count = 0.0
    for levels in channel_levels:
        cumulative = np.bincount(levels[sample.valid_mask]).cumsum() / sample.size
        random_difference += 2 * float(cumulative @ (1 - cumulative))
    for axis in range(-sample.ndim, 0):
        is_valid = np.moveaxis(sample.valid_mask, axis, 0)
        is_pair = is_valid[1:] & is_valid[:-1]
        pair_count += np.count_nonzero(is_pair)
        for levels in channel_levels:
            differences = np.diff(np.moveaxis(levels.view(np.int16), axis, 0), axis=0)
            adjacent_sum += (abs(differences) * is_pair).sum()
    length = random_difference * pair_count / max(adjacent_sum, 1)
    return max(length**sample.ndim, _MIN_CELL_SIZE)


def _compare_histograms(
    samples: Sequence[BlockSample],
    channels: list[QuantizedChannel],
    parents: list[int],
) -> Likeness:
    """Compare the samples' histograms, relative to those of the subsamples of each of `parents`."""
    subsamples = {
        parent: Subsamples.draw(samples[parent], samples[1 - parent]) for parent in parents
    }
    specs = list(iter_histogram_specs(samples, channels))
    source_specs = []
    between_distances = []
    within_distances: dict[int, list[np.ndarray]] = {parent: [] for parent in subsamples}
    distances_by_spec = map_parallel(partial(_compute_distances, subsamples), specs)
    for spec, results in zip(specs, distances_by_spec, strict=True):
        for sample_distance, subsample_distances in results:
            source_specs.append(spec)
            between_distances.append(sample_distance)
            for parent, distances in subsample_distances.items():
                within_distances[parent].append(distances)
    imaging_distance = _IMAGING_DISTANCE if any(channel.is_grey for channel in channels) else 0
    candidates = []
    for parent, rows in within_distances.items():
        scales = _compute_distance_scales(samples, parent, subsamples[parent], source_specs)
        distances = np.array(rows)
        units = _compute_units(distances, source_specs)
        distances *= np.maximum(scales, np.minimum(imaging_distance / units, 1))[:, None]
        candidates.append(_build_likeness(np.array(between_distances), distances, source_specs))
    # The worse of the two directions is used, or a heterogeneous texture would match anything.
    return max(
        candidates, key=lambda candidate: (candidate.distance / candidate.usual[1], candidate.usual)
    )


def _compute_distance_scales(
    samples: Sequence[BlockSample], parent: int, subsamples: Subsamples, specs: list[HistogramSpec]
) -> np.ndarray:
    """Return each histogram's expected between-sample distance, over that of a subsample.

    Subsamples are at most a fraction of their parent, so they vary more than a large sample does.
    They vary less than a thin sample, in which few patterns fit, unless they have its footprint.
    """
    size = samples[parent].size
    other_sizes = np.full(len(specs), compute_equivalent_size(samples[parent], samples[1 - parent]))
    if subsamples.source_indices is None:
        fit_counts = np.array([list(map(np.count_nonzero, spec.count_masks)) for spec in specs])
        fit_fractions = fit_counts / [sample.size for sample in samples]
        other_sizes *= fit_fractions[:, 1 - parent] / fit_fractions[:, parent]
    within_variance = 1 / subsamples.size + 1 / max(size - subsamples.size, 1)
    ratios = (1 / size + 1 / other_sizes) / within_variance
    return np.asarray(np.sqrt(np.maximum(ratios, ratios**_VARIANCE_EXPONENT)))


def _compute_distances(
    subsamples: dict[int, Subsamples], spec: HistogramSpec
) -> list[tuple[np.ndarray, dict[int, np.ndarray]]]:
    """Return, per bin selection, the between-sample distance and each parent's within distances."""
    results = []
    for totals, subsample_counts in _iter_counts(spec, subsamples):
        remainder_distances = {
            parent: _compute_js_distance(counts, np.maximum(totals[parent] - counts, 0))
            for parent, counts in subsample_counts.items()
        }
        results.append((_compute_js_distance(*totals), remainder_distances))
    return results


def _compute_units(within_distances: np.ndarray, source_specs: list[HistogramSpec]) -> np.ndarray:
    """Return the unit of each histogram, from (histograms, subsamples) distances."""
    medians, upper = np.quantile(within_distances, (0.5, _UNIT_QUANTILE), axis=1)
    min_distances = [spec.min_distance for spec in source_specs]
    return np.asarray(np.maximum(medians + _SPREAD_FACTOR * (upper - medians), min_distances))


def _build_likeness(
    between_distances: np.ndarray,
    within_distances: np.ndarray,
    source_specs: list[HistogramSpec],
) -> Likeness:
    """Normalise (histograms,) between-sample distances by (histograms, subsamples) within ones."""
    units = _compute_units(within_distances, source_specs)
    distances = between_distances / units
    low, high = np.quantile(
        (within_distances / units[:, None]).max(axis=0), _USUAL_QUANTILES
    ).tolist()
    high = max(high, 1.0)  # Accepts every distance below `min_distance`.
    # The first histogram is that of the values. A difference there causes those in the patterns.
    cause_index = 0 if distances[0] > high else distances.argmax()
    return Likeness(
        distance=float(distances.max()),
        usual=(low, high),
        differs_in=source_specs[cause_index].description,
        pattern_width=max(spec.width for spec in source_specs),
    )


def _match_scales(first: BlockSample, second: BlockSample, kind: str) -> Sequence[BlockSample]:
    """Scale grey samples of different dtypes to 0..1, if that brings their means closer."""
    samples = (first, second)
    if first.channels.dtype == second.channels.dtype or _find_phases(samples, 0, kind) is not None:
        return samples
    scaled = [sample.normalize_range() for sample in samples]

    def compute_mean_mismatch(pair: Sequence[BlockSample]) -> float:
        low, high = sorted(abs(sample.channels[:, sample.valid_mask].mean()) for sample in pair)
        return float(1 - low / high) if high else 0.0

    return min(samples, scaled, key=compute_mean_mismatch)


def _find_phases(
    samples: Sequence[BlockSample], channel_index: int, kind: str
) -> np.ndarray | None:
    """Return the union of the samples' values, or None if the channel is grey."""
    values = np.union1d(*(find_unique(sample.get_values(channel_index)) for sample in samples))
    if len(values) <= _get_max_phases(kind):
        return values
    if kind == "phases":
        raise ValueError(
            f"At most {MAX_DESCRIBED_PHASES} phases can be compared, but the images have "
            f"{len(values):,} values. For labelled objects, pass `labels > 0`."
        )
    return None


def _select_parents(samples: Sequence[BlockSample]) -> list[int]:
    """Return the indices of the samples from which the variability is estimated."""
    first, second = samples
    if first.ndim != second.ndim:
        return [0 if first.ndim == 2 else 1]
    # A sample that is no larger than a subsample of the other is too small for that.
    ratio = compute_equivalent_size(first, second) / first.size
    if ratio <= MAX_SUBSAMPLE_FRACTION:
        return [0]
    return [1] if ratio >= 1 / MAX_SUBSAMPLE_FRACTION else [0, 1]


def _iter_counts(
    spec: HistogramSpec, subsamples: dict[int, Subsamples]
) -> Iterator[tuple[list[np.ndarray], dict[int, np.ndarray]]]:
    """Yield (bins,) counts of each sample, and (subsamples, bins) counts of each parent."""
    totals = []
    subsample_counts = {}
    for sample_index, count_mask in enumerate(spec.count_masks):
        index_arrays = [np.flatnonzero(count_mask)[None]]
        if sample_index in subsamples:
            index_arrays.append(
                subsamples[sample_index].select_indices(spec.count_masks[1 - sample_index])
            )
        sample_counts, *parent_counts = _count_at_indices(spec, sample_index, index_arrays)
        totals.append(sample_counts[0])
        if parent_counts:
            subsample_counts[sample_index] = parent_counts[0] * subsamples[sample_index].weight

    nonempty_bins = totals[0] + totals[1] > 0
    bin_selections = [nonempty_bins]
    if spec.has_uniform_bins:
        # Non-uniform patterns depend little on the volume fraction, which has a high variance.
        edge_bins = nonempty_bins.copy()
        edge_bins[:, [0, -1]] = False
        bin_selections.append(edge_bins)
    for bin_mask in bin_selections:
        yield (
            [total[bin_mask] for total in totals],
            {parent: counts[:, bin_mask] for parent, counts in subsample_counts.items()},
        )
    if spec.has_uniform_bins:
        # Sampling noise in hundreds of bins hides a difference in the amount of interface.
        yield (
            list(map(_pool_edge_bins, totals)),
            {parent: _pool_edge_bins(counts) for parent, counts in subsample_counts.items()},
        )


def _pool_edge_bins(counts: np.ndarray) -> np.ndarray:
    """Reduce (..., code images, bins) counts to the uniform and the non-uniform total per image."""
    uniform_counts = counts[..., 0] + counts[..., -1]
    return np.concatenate([uniform_counts, counts[..., 1:-1].sum(axis=-1)], axis=-1)


def _count_at_indices(
    spec: HistogramSpec, sample_index: int, index_arrays: list[np.ndarray]
) -> list[np.ndarray]:
    """Return (groups, code images, bins) counts for each (groups, pixels) array of flat indices."""
    count_mask = spec.count_masks[sample_index].ravel()
    results: list[list[np.ndarray]] = [[] for _ in index_arrays]
    for codes in spec.iter_codes(sample_index):
        for groups, result in zip(index_arrays, results, strict=True):
            counts = np.zeros((len(groups), spec.bin_count), np.int32)
            _count_codes(codes.ravel(), count_mask, groups, counts)
            result.append(
                counts + counts[:, TRANSPOSED_CODES] if spec.ignores_direction else counts
            )
    return [np.stack(result, axis=1) for result in results]


@kernel
def _count_codes(
    codes: np.ndarray, count_mask: np.ndarray, groups: np.ndarray, counts: np.ndarray
) -> None:
    """Add the codes at (groups, pixels) flat indices in `count_mask` to (groups, bins) counts."""
    for group in range(len(groups)):
        for index in groups[group]:
            counts[group, codes[np.uint64(index)]] += count_mask[np.uint64(index)]


def _compute_js_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Jensen-Shannon distance, 0 to 1, between counts along the last axis."""
    only_one_is_empty = first.any(axis=-1) != second.any(axis=-1)
    return np.where(only_one_is_empty, 1.0, np.sqrt(compute_js_divergence(first, second).clip(0)))
