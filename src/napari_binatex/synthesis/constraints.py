"""The constraints on a realisation: known cells, such as wells, and volume fractions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from ..core.boxes import Box
from ..core.image_stack import ChannelAxis, ImageStack, as_array, load_array, restrict_to_valid
from ..core.phases import check_binary_values
from ..core.sampling import Sample, compute_distance_transform
from .guides import read_map
from .patchmatch.array_ops import downsample, subsample_mask
from .patchmatch.encoding import PhaseEncoding
from .patchmatch.exemplar import Exemplar
from .patchmatch.nnf import Canvas
from .value_kinds import cast_values

# Number of exemplar pixels among which the missing channels of a known cell are looked up.
_IMPUTATION_SAMPLE_SIZE = 1 << 14
# Weight of a draft value in that lookup, relative to a known one. Known phases must match exactly.
_DRAFT_WEIGHT_GREY = 0.1
_DRAFT_WEIGHT_PHASES = 1e-6
_MAX_ADJUSTMENT_ITERATIONS = 24
_FRACTION_TOLERANCE = 5e-4
# The window over which each realisation follows a map of fractions: in correlation lengths, and its
# limits in pixels. A smaller one follows the map more closely, but evens out the texture.
_WINDOW_CORRELATION_LENGTHS = 2.5
_MIN_WINDOW = 20
_MAX_WINDOW = 34
# Boundaries move by this many window lengths per unit of error, in each iteration.
_STEP_PER_WINDOW = 0.12
_FEEDBACK_ITERATIONS = 20
_MAX_BOUNDARY_SHIFT = 16


class KnownCells(NamedTuple):
    """Two arrays of the result's shape, with channels first. Their values are 0 where unknown."""

    values: np.ndarray
    mask: np.ndarray

    def list_values(self) -> list[np.ndarray]:
        """Return the known values of each channel."""
        return [values[mask] for values, mask in zip(self.values, self.mask, strict=True)]


def read_known_cells(
    known: Any, shape: tuple[int, ...], channel_axis: ChannelAxis, channel_count: int
) -> KnownCells:
    """Validate a masked array, or one with NaN in the unknown cells.

    Leading axes of `shape` that `known` lacks have length 1 in the result.
    """
    cells = load_array(as_array(known, "known cells"))
    if not np.ma.isMaskedArray(cells) and np.isfinite(cells).all():
        raise ValueError("known must be a masked array, with the cells to draw masked.")
    channels = [cells]
    if channel_axis not in (None, "none"):
        channels = ImageStack.from_array(cells, channel_axis, "known cells").channels
    known_shape = channels[0].shape
    ndim = len(known_shape)
    if ndim < 2 or known_shape != shape[-ndim:] or len(channels) != channel_count:
        raise ValueError(f"known has shape {cells.shape}, but the result has shape {shape}.")
    mask = np.array([restrict_to_valid([c], np.ones(known_shape, bool)) for c in channels])
    values = np.where(mask, np.array(channels), cells.dtype.type(0))
    full_shape = (channel_count, *[1] * (len(shape) - ndim), *known_shape)
    return KnownCells(values.reshape(full_shape), mask.reshape(full_shape))


def convert_known_cells(
    cells: KnownCells,
    kind: str,
    example_values: Sequence[np.ndarray],
    binary_values: np.ndarray | None,
    dtype: np.dtype,
) -> KnownCells:
    """Convert the cells to the result's `dtype`, which is bool if there are `binary_values`."""
    known_values = cells.list_values()
    if binary_values is not None:
        foreground = _find_foreground(np.unique(known_values[0]), binary_values)
        return cells._replace(values=cells.values == foreground)
    if kind == "phases":
        for values, phases in zip(known_values, example_values, strict=True):
            _check_phases(values, phases)
    converted = cast_values(cells.values, dtype)
    if dtype.kind != "f" and not np.array_equal(converted, cells.values):
        raise ValueError(
            f"A known cell has the value {cells.values[converted != cells.values][0]}, which the "
            f"example's {dtype} cannot hold. Convert the example to float, or rescale the known "
            f"cells."
        )
    return cells._replace(values=converted)


def _check_phases(known_values: np.ndarray, phases: np.ndarray) -> None:
    if len(foreign_values := np.setdiff1d(known_values, phases)):
        raise ValueError(
            f"The known cells have the values {foreign_values[:9].tolist()}, which are not among "
            f"the example's phases {phases[:9].tolist()}. Give both the same codes."
        )


def _find_foreground(known_codes: np.ndarray, binary_values: np.ndarray) -> Any:
    """Return the code that stands for foreground in the known cells."""
    if known_codes.dtype == bool:
        return True
    if np.isin(known_codes, binary_values).all():
        return binary_values[1]
    if binary_values.dtype != bool:
        # 0 and 1 also serve, unless the example uses either for the opposite phase.
        is_ambiguous = binary_values[0] == 1 or binary_values[1] == 0
        if is_ambiguous or not np.isin(known_codes, (0, 1)).all():
            _check_phases(known_codes, binary_values)
        return 1
    # A model or a boolean example has no codes, so the cells may have any two.
    if len(known_codes) > 2:
        raise ValueError(
            f"The texture has two phases, but the known cells have {known_codes[:9].tolist()}."
        )
    is_negative_spin = len(known_codes) == 1 and known_codes[0] < 0  # Coded as -1 and +1.
    return 1 if is_negative_spin else check_binary_values(known_codes)[1]


def check_known_scale(cells: KnownCells, example: Sample) -> None:
    """Raise ValueError if known grey values are on another scale than the example's."""
    for values, channel in zip(cells.list_values(), example.extrapolated_values, strict=True):
        low = float(channel.min())
        high = float(channel.max())
        # A few wells may lie somewhat outside the range of the example.
        tolerance = (high - low) / 4
        if len(values) and not low - tolerance <= np.median(values) <= high + tolerance:
            raise ValueError(
                f"The known cells range from {values.min():g} to {values.max():g}, but the example "
                f"from {low:g} to {high:g}. Put both on one scale."
            )


def impute_channels(cells: KnownCells, draft: np.ndarray, exemplar: Exemplar) -> Sample:
    """Complete the cells of one plane or volume that are known in only some channels.

    Each takes its missing channels from the exemplar's pixel that is nearest in the known ones.
    Ties are resolved toward `draft`, a realisation that ignores such cells, so that the imputed
    values are spatially coherent and differ between realisations.
    """
    from scipy.spatial import KDTree

    if isinstance(exemplar.encoding, PhaseEncoding):
        candidates, draft_weight = exemplar.encoding.phase_values, _DRAFT_WEIGHT_PHASES
    else:
        source = exemplar.sections[0].sample
        candidates = source.values[:, *subsample_mask(source.known, _IMPUTATION_SAMPLE_SIZE)]
        draft_weight = _DRAFT_WEIGHT_GREY
    std = candidates.std(1, dtype=float)
    values = np.where(cells.mask, cells.values, draft)
    known = cells.mask.any(0)
    for channel_mask in np.unique(cells.mask[:, known & ~cells.mask.all(0)], axis=1).T:
        selected = (cells.mask == channel_mask[:, None, None, None]).all(0)
        weights = np.where(channel_mask, 1, draft_weight) / np.where(std > 0, std, 1)
        nearest = KDTree(candidates.T * weights).query(values[:, selected].T * weights)[1]
        values[:, selected] = candidates[:, nearest]
    return Sample(np.where(cells.mask, cells.values, values), np.asarray(known))


def complete_fractions(
    shares: Mapping[Any, Any],
    values: np.ndarray,
    binary_values: np.ndarray | None,
    exemplar: Exemplar,
    shape: tuple[int, ...],
) -> dict[Any, Any]:
    """Validate `shares`, and divide the remainder among the other phases as in the exemplar.

    With `binary_values`, the exemplar and the result's keys have False and True in their place.
    If any share is a map, all become arrays of `shape`. A phase is unset in the gaps of its map.
    """
    codes = values if binary_values is None else values == binary_values[1]
    samples = [section.sample for section in exemplar.sections]
    pixels = np.hstack([sample.values[0, sample.known] for sample in samples])
    counts = np.array([np.count_nonzero(pixels == code) for code in codes])
    is_mapping = isinstance(shares, Mapping)
    if is_mapping and binary_values is not None and not np.isin(list(shares), binary_values).all():
        values = codes  # The keys are False and True, as in the result.
    if not is_mapping or not np.isin(list(shares), values).all():
        raise ValueError(
            f"shares must map some of the example's values {values.tolist()} to their volume "
            f"fractions, such as {{{values[-1]}: 0.3}}, not {shares!r:.200}."
        )
    requested = [shares.get(value, np.nan) for value in values.tolist()]
    has_maps = any(map(np.ndim, requested))
    if has_maps:
        requested = [
            load_array(read_map(item, shape, "A map in shares")) if np.ndim(item) else item
            for item in requested
        ]
    fractions = np.stack(
        np.broadcast_arrays(*requested), -1, dtype=np.float32 if has_maps else float
    )
    is_unset = np.isnan(fractions) if has_maps else ~np.isin(values, list(shares))
    fractions[is_unset] = 0
    remainder = 1 - fractions.sum(-1, keepdims=True)
    # Maps are often stored with two decimals, or in eight bits.
    tolerance = 0.02 if has_maps else 1e-3
    has_valid_sum = (remainder > -tolerance) & (
        is_unset.any(-1, keepdims=True) | (remainder < tolerance)
    )
    if not (is_valid := (fractions >= 0) & has_valid_sum).all():
        seen = repr(shares)
        if has_maps:
            index = tuple(np.argwhere(~is_valid)[0, :-1].tolist())
            pairs = zip(values.tolist(), fractions[index], is_unset[index], strict=True)
            seen = f"{ {v: round(float(f), 3) for v, f, unset in pairs if not unset} } at {index}"
        raise ValueError(
            f"shares must lie from 0 to 1, and add up to 1 over all phases, not {seen}."
        )
    unset_counts = counts * is_unset
    fractions += remainder.clip(0) * unset_counts / unset_counts.sum(-1, keepdims=True).clip(1)
    fractions /= fractions.sum(-1, keepdims=True)
    return dict(zip(codes, np.moveaxis(fractions, -1, 0), strict=True))


class LocalFractions:
    """Steers realisations toward a map of each phase's volume fraction, by feedback.

    Each realisation follows the maps' local means. It follows their finer detail on average, so
    that they also serve as probabilities. `output_box` is the part of the maps that is kept.
    """

    def __init__(self, exemplar: Exemplar, maps: dict[Any, np.ndarray], output_box: Box) -> None:
        self._exemplar = exemplar
        self._codes = np.array(list(maps))
        fractions = np.array(list(maps.values()))
        self._fractions = fractions[:, *output_box]
        lengths = np.array([exemplar.correlation_lengths.get(axis, 0) for axis in range(3)])
        windows = (_WINDOW_CORRELATION_LENGTHS * lengths).clip(_MIN_WINDOW, _MAX_WINDOW)
        self._window = windows * (lengths > 0)
        sample = exemplar.sections[0].sample
        features = exemplar.features[0]
        phase_means = [
            features[:, sample.known & (sample.values[0] == code)].sum(1, dtype=float)
            / max(np.count_nonzero(sample.known & (sample.values[0] == code)), 1)
            for code in self._codes
        ]
        # The expected features at each level.
        self._pyramid = [np.tensordot(np.array(phase_means, np.float32), fractions, (0, 0))]
        for axes in exemplar.downsampled_axes:
            self._pyramid.append(downsample(self._pyramid[-1], axes))

    def _compute_correction(
        self, expected: np.ndarray, observed: np.ndarray, level: int = 0
    ) -> np.ndarray:
        """Return the local mean of the error, plus its projection on the detail of `expected`."""
        window = [1, *(2 * (self._window / self._exemplar.scales[level] // 2).astype(int) + 1)]

        def smooth(array: np.ndarray) -> np.ndarray:
            return ndimage.uniform_filter(ndimage.uniform_filter(array, window), window)

        error = expected - observed
        local_error = smooth(error)
        detail = expected - smooth(expected)
        energy = np.vdot(detail, detail) + 1e-4 * np.vdot(error, error) + 1e-12
        return np.asarray(local_error + detail * (np.vdot(error - local_error, detail) / energy))

    def constrain_canvas(self, level: int, canvas: Canvas) -> None:
        """Shift the features, so that the next search finds patches with the right fractions."""
        expected = self._pyramid[level]
        features = canvas.features[: len(expected), *canvas.inner_box]
        shift = self._compute_correction(expected, features, level) * canvas.free[canvas.inner_box]
        if len(canvas.confidence):
            shift *= 1 - canvas.confidence[canvas.inner_box] / np.float32(255)
        features[:] = (features + shift).round().clip(0, 255)

    def adjust_image(self, image: np.ndarray, free: np.ndarray) -> None:
        """Move phase boundaries in place, by a smoothly varying distance."""
        indicators = image == self._codes[:, None, None, None]
        # Minus the distance to each phase. The local density breaks ties, and changes no pixel.
        scores = ndimage.gaussian_filter(indicators, (0, 1, 1, 1), output=np.float32) * np.float32(
            0.99
        )
        for score, indicator in zip(scores, indicators, strict=True):
            score -= compute_distance_transform(indicator)[0].clip(max=_MAX_BOUNDARY_SHIFT)
        scores[self._fractions == 0] = -np.inf
        step = np.float32(_STEP_PER_WINDOW * min(filter(None, self._window), default=0))
        for _ in range(_FEEDBACK_ITERATIONS):
            scores += step * self._compute_correction(self._fractions, indicators)
            np.copyto(image, self._codes[scores.argmax(0)], where=free)
            indicators = image == self._codes[:, None, None, None]


def adjust_fractions(image: np.ndarray, free: np.ndarray, fractions: dict[Any, float]) -> None:
    """Move phase boundaries in place, until the phases have their volume fractions.

    The phase with the largest deficit grows into the one with the largest excess, first at the
    pixels where its local density is highest.
    """
    tie_breaker = np.random.default_rng(0).random(image.shape, np.float32) / 1000
    for _ in range(_MAX_ADJUSTMENT_ITERATIONS):
        excess = {
            value: np.count_nonzero(image == value) - fraction * image.size
            for value, fraction in fractions.items()
        }
        growing = min(excess, key=excess.__getitem__)
        shrinking = max(excess, key=excess.__getitem__)
        candidates = np.flatnonzero((image == shrinking) & free)
        count = min(round(min(-excess[growing], excess[shrinking])), len(candidates))
        if count <= _FRACTION_TOLERANCE * image.size:
            return
        density = ndimage.gaussian_filter(image == growing, 1.0, output=np.float32) + tie_breaker
        # Only pixels near the phase can be ranked. The next iteration extends further.
        scores = density.ravel()[candidates]
        count = min(count, int(np.count_nonzero(scores > 0.01)) or count)
        image.flat[candidates[np.argpartition(-scores, count - 1)[:count]]] = growing
