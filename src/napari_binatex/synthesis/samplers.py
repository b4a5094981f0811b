"""Samplers that draw the unknown pixels of one sample: periodic, Gibbs or patch-based.

`create_sampler` selects one. It serves both inpainting and synthesis, which is inpainting with few
or no known pixels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from ..autologistic import gibbs
from ..autologistic.neighbourhoods import as_state
from ..core.boxes import Box, expand_box, find_bounding_box, to_relative_box
from ..core.jit import kernel
from ..core.phases import MAX_AUTO_PHASES, UNKNOWN
from ..core.sampling import Sample, find_densest_box, select_values
from .constraints import LocalFractions, adjust_fractions
from .guides import Guidance, fit_hole_guidance
from .illumination import fit_illumination
from .patchmatch.conditioning import HardData, extend_edges, follows_edges
from .patchmatch.encoding import PhaseEncoding
from .patchmatch.exemplar import Exemplar, ExemplarSection, SourceWeightFunction
from .patchmatch.nnf import Canvas
from .patchmatch.optimisation import PatchOptimiser
from .patchmatch.reconstruction import reconstruct_values
from .source_weights import create_context_weights, create_fraction_weights, create_window_weights
from .sources import GibbsModel, SynthesisConfig, TextureModel, fit_texture_model
from .value_kinds import cast_values

# The length of the square or cube in which periods are searched.
_SEARCH_LENGTH_2D = 192
_SEARCH_LENGTH_3D = 64
_PROBE_COUNT = 256
# A shift is a period only if it moves at least this fraction of the probes onto known pixels.
_MIN_TESTED_FRACTION = 1 / 8


def fill_periodic(sample: Sample, hole: np.ndarray) -> np.ndarray | None:
    """Return the values with the hole filled, or None unless the known pixels are periodic."""
    return _propagate_values(sample, hole, _find_periods(_crop_search_box(sample)))


def extend_periodic(example: Sample, shape: tuple[int, ...], seamless: bool) -> np.ndarray | None:
    """Extend a periodic example so that `shape` fits at every offset; return None for any other."""
    crop = _crop_search_box(example)
    periods = _find_periods(crop)
    if _propagate_values(example, ~example.known, periods) is None:
        return None
    padding = [
        (0, length if crop_length > 1 else length - 1)
        for length, crop_length in zip(shape, crop.shape, strict=True)
    ]
    padded = Sample(np.pad(crop.values, [(0, 0), *padding]), np.pad(crop.known, padding))
    filled = _propagate_values(padded, ~padded.known, periods)
    if filled is None or not seamless:
        return filled
    views = (_get_shifted_views(filled, step) for step in np.diag(shape))
    is_tileable = all(np.array_equal(first, second) for first, second in views)
    return filled if is_tileable else None


def _crop_search_box(sample: Sample) -> Sample:
    length = _SEARCH_LENGTH_3D if sample.shape[0] > 1 else _SEARCH_LENGTH_2D
    return sample.crop(find_densest_box(sample.known, length))


def _propagate_values(
    sample: Sample, hole: np.ndarray, periods: list[np.ndarray]
) -> np.ndarray | None:
    """Copy known pixels along the periods. Return None at a conflict, or if pixels stay unknown."""
    if not periods:
        return None
    values = sample.values.copy()
    known = sample.known.copy()
    # Two passes, since some pixels are reached only by one period after another.
    for period in periods * 2:
        step = period
        while (abs(step) < sample.shape).all():  # Doubling crosses a hole in O(log n) steps.
            first, second = _get_shifted_views(values, step)
            first_known, second_known = _get_shifted_views(known, step)
            if ((first != second) & first_known & second_known).any():
                return None
            np.copyto(first, second, where=second_known)
            first_known |= second_known
            np.copyto(second, first, where=first_known)
            second_known |= first_known
            step = 2 * step
        if known[hole].all():
            return values
    return None


def _get_shifted_views(array: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
    """Return two views of the last three axes, whose pixels lie `step` apart."""
    shape = np.array(array.shape[-3:])
    views = []
    for shift in (step, -step):
        planes, rows, columns = map(slice, np.maximum(shift, 0), shape + np.minimum(shift, 0))
        views.append(array[..., planes, rows, columns])
    return views


def _find_periods(sample: Sample) -> list[np.ndarray]:
    """Return the shortest linearly independent shifts that map known pixels onto equal ones."""
    if not sample.known.any():
        return []
    # A hash of the channels. `_propagate_values` detects any collision as a conflict.
    hashes = np.tensordot(np.pi ** np.arange(len(sample.values)), sample.values, 1)
    keys = np.where(sample.known, hashes, np.nan)
    # Probing pixels that differ from the background rejects most shifts at once.
    foreground = np.flatnonzero(sample.known & (keys != np.median(keys[sample.known][::7])))
    probe_count = min(len(foreground), _PROBE_COUNT)
    probes = np.random.default_rng(0).choice(foreground, probe_count, replace=False)
    max_shift = np.array(sample.shape) // 2
    is_period = np.zeros(2 * max_shift + 1, bool)
    _test_shifts(keys, np.stack(np.unravel_index(probes, keys.shape), 1), is_period)
    shifts = np.argwhere(is_period) - max_shift
    periods: list[np.ndarray] = []
    residuals = shifts.astype(float)  # The components orthogonal to the periods so far.
    while (is_independent := (residuals**2).sum(1) > 1e-6).any():
        shortest = np.flatnonzero(is_independent)[(shifts[is_independent] ** 2).sum(1).argmin()]
        periods.append(shifts[shortest])
        direction = residuals[shortest] / np.linalg.norm(residuals[shortest])
        residuals = residuals - np.outer(residuals @ direction, direction)
    return periods


@kernel
def _test_shifts(keys: np.ndarray, probes: np.ndarray, is_period: np.ndarray) -> None:
    """Mark the shifts that move the (n, 3) probes onto equal keys. The zero shift is the centre.

    Unknown keys are NaN. Opposite shifts are tested together, so only the first half is marked.
    """
    planes, rows, columns = is_period.shape
    for shift_index in range(is_period.size // 2):
        line, column = divmod(shift_index, columns)
        plane, row = divmod(line, rows)
        tested_count = 0
        for test in range(2 * len(probes)):
            sign = 1 - 2 * (test & 1)
            z, y, x = probes[test >> 1, 0], probes[test >> 1, 1], probes[test >> 1, 2]
            key = keys[z, y, x]
            z += sign * (plane - planes // 2)
            y += sign * (row - rows // 2)
            x += sign * (column - columns // 2)
            in_bounds = 0 <= z < len(keys) and 0 <= y < keys.shape[1] and 0 <= x < keys.shape[2]
            if in_bounds and not np.isnan(keys[z, y, x]):
                if keys[z, y, x] != key:
                    tested_count = -1
                    break
                tested_count += 1
        is_period[plane, row, column] = tested_count >= 2 * len(probes) * _MIN_TESTED_FRACTION


# What lies beyond a sample's edges: more of its image, nothing, or its own opposite edges.
type BoundaryMode = Literal["image", "open", "seamless"]

# Pixels between the opposite edges of a Gibbs sample, which is drawn on a torus.
_GIBBS_TORUS_GAP = 16
# The same minimum for patches, and the minimum length of the torus at the coarsest level.
_MIN_PATCH_TORUS_GAP = 8
_MIN_COARSE_TORUS_LENGTH = 6
# How far patches extend beyond a hole, in pixels of the coarsest level.
_CONTEXT_MARGIN = 6
# Straight edges are traced this many pixels farther.
_EDGE_MARGIN = 64
# Patches alone bridge a shallower hole.
_MIN_EDGE_DEPTH = 5
_FULL_BOX: Box = np.s_[0:, 0:, 0:]


class HoleSampler(ABC):
    """Draws the hole of a sample, any number of times.

    Unknown pixels that are not in the hole lie outside the sample.
    """

    method = "patterns"
    guidance: Guidance | None = None  # On the sample's grid, if there are guides that predict it.

    def __init__(self, sample: Sample, hole: np.ndarray) -> None:
        self.sample = sample
        self.hole = hole
        # By axis, for draws from an exemplar, whose frequencies need calibration. It is empty for
        # a periodic fill, and for draws from a Gibbs model.
        self.correlation_lengths: dict[int, float] = {}
        # The (channels, phases) values, if the exemplar is the sample itself and has few phases.
        self.phase_values: np.ndarray | None = None

    @abstractmethod
    def draw_values(self, rng: np.random.Generator) -> np.ndarray:
        """Return (channels, pixels) values for the hole, in row-major order."""


class PeriodicSampler(HoleSampler):
    """Crops the fill from a periodic array, at a random offset if that exceeds the sample."""

    def __init__(self, sample: Sample, hole: np.ndarray, periodic_values: np.ndarray) -> None:
        super().__init__(sample, hole)
        self._values = periodic_values

    def draw_values(self, rng: np.random.Generator) -> np.ndarray:
        corner = rng.integers(np.subtract(self._values.shape[1:], self.hole.shape) + 1)
        box = map(slice, corner, corner + self.hole.shape)
        return select_values(self._values[:, *box], self.hole)


class GibbsSampler(HoleSampler):
    """Rulloni's two methods, on one plane of two phases."""

    def __init__(
        self,
        sample: Sample,
        hole: np.ndarray,
        model: GibbsModel,
        config: SynthesisConfig,
        boundary: BoundaryMode,
    ) -> None:
        super().__init__(sample, hole)
        assert config.binary_values is not None
        self.method = model.method
        self._probabilities = model.probabilities
        self._binary_values = config.binary_values
        self._sweeps = config.options.sweeps
        self._edge: Literal["reflect", "wrap"] = "reflect" if boundary == "image" else "wrap"
        self._fraction = model.foreground_fraction
        state = as_state(sample, config.binary_values[1])
        box = expand_box(find_bounding_box(hole[0]), 2) if boundary == "image" else np.s_[:, :]
        self._state = state[box]
        self._cropped_hole = hole[0][box]
        if boundary == "image" and sample.known.any():
            self._fraction = np.count_nonzero(state == 1) / np.count_nonzero(sample.known)
        elif boundary == "open" and sample.known.any():
            # Known cells at one edge must not condition the opposite edge.
            self._state = np.pad(state, (0, _GIBBS_TORUS_GAP), constant_values=UNKNOWN)

    def draw_values(self, rng: np.random.Generator) -> np.ndarray:
        filled = gibbs.sample_unknown_pixels(
            self._probabilities, self._state, self._fraction, rng, self._sweeps, edge=self._edge
        )
        is_foreground = filled[*map(slice, self._cropped_hole.shape)][self._cropped_hole][None]
        if self._binary_values.dtype == bool:
            return is_foreground
        return self._binary_values[is_foreground.view(np.uint8)]


@dataclass(frozen=True)
class _HoleContext:
    """What is known in addition when the exemplar is the sample itself."""

    source_weights: SourceWeightFunction
    illumination: np.ndarray | None  # It has been subtracted from the exemplar.


class PatchSampler(HoleSampler):
    """Runs the `patchmatch` engine, and then applies volume fractions or the illumination."""

    def __init__(
        self,
        sample: Sample,
        hole: np.ndarray,
        exemplar: Exemplar,
        boundary: BoundaryMode,
        fractions: dict[Any, Any] | None = None,
        context: _HoleContext | None = None,
        guidance: Guidance | None = None,
    ) -> None:
        """`fractions` has a number for each phase, or else an array of the sample's shape."""
        super().__init__(sample, hole)
        self.guidance = guidance
        self.create_unguided_sampler = partial(
            PatchSampler, sample, hole, exemplar, boundary, fractions, context
        )
        self.correlation_lengths = exemplar.correlation_lengths
        encoding = exemplar.encoding
        self._is_grey = not isinstance(encoding, PhaseEncoding)
        if context and isinstance(encoding, PhaseEncoding):
            has_few_phases = len(encoding.keys) <= MAX_AUTO_PHASES
            self.phase_values = encoding.phase_values if has_few_phases else None
        self._exemplar = exemplar
        self._fractions = fractions and {k: np.mean(v, dtype=float) for k, v in fractions.items()}
        has_maps = any(map(np.ndim, (fractions or {}).values()))
        self._context = context

        # The engine works on a crop or a padded copy of the sample. `_output_box` of that array
        # is `_sample_box` of the sample.
        self._sample_box = self._output_box = _FULL_BOX
        self._free = hole
        padding = [(0, 0)] * 3
        if boundary == "image":
            margins = (_CONTEXT_MARGIN * exemplar.scales[-1]).tolist()
            self._sample_box = expand_box(find_bounding_box(hole), margins, hole.shape)
            self._free = hole[self._sample_box]
            window = exemplar.sections[0].sample if context else sample
            sample = window.crop(self._sample_box)
        elif boundary == "open":
            is_conditioned = sample.known.any() or has_maps or guidance is not None
            padding = _compute_torus_padding(exemplar, sample.shape, is_conditioned=is_conditioned)
            self._output_box = tuple(slice(before, -after or None) for before, after in padding)
            self._free = np.pad(hole, padding, constant_values=True)
            values = np.pad(sample.values, [(0, 0), *padding])
            sample = Sample(values, np.pad(sample.known, padding))

        def to_engine_grid(array: np.ndarray) -> np.ndarray:
            return np.pad(array[self._sample_box], padding, "symmetric")

        self._guidance = guidance and guidance.map_arrays(to_engine_grid)
        self._local_fractions = None
        if fractions and has_maps:
            maps = {value: to_engine_grid(array) for value, array in fractions.items()}
            self._local_fractions = LocalFractions(exemplar, maps, self._output_box)
        constraints = list(filter(None, [self._guidance, self._local_fractions]))
        self._create_optimiser = partial(
            PatchOptimiser,
            guidance.source.exemplar if guidance else exemplar,
            guide_features=self._guidance.features if self._guidance else None,
            constrain=partial(_constrain_canvas, constraints) if constraints else None,
            seamless=boundary != "image",
            origin=np.array([s.start for s in self._sample_box]) if context else None,
        )
        self._hard_data = HardData(exemplar, sample)
        # With hard data, each draw needs an optimiser of its own.
        self._shared_optimiser = None
        if not len(self._hard_data.flat_indices):
            self._shared_optimiser = self._create_optimiser(sample, self._free)
        self._extended_edges = None
        is_unguided_plane = boundary == "image" and len(hole) == 1 and not guidance
        if is_unguided_plane and sample.distance_to_known[self._free].max() >= _MIN_EDGE_DEPTH:
            box = expand_box(self._sample_box, _EDGE_MARGIN, hole.shape)
            extended = extend_edges(window.crop(box), hole[box], encoding)
            if extended is not None:
                self._extended_edges = extended.crop(to_relative_box(self._sample_box, box))

    def draw_values(self, rng: np.random.Generator) -> np.ndarray:
        source_weights = self._select_source_weights(rng)
        reconstruct = reconstruct_values
        if self._guidance:
            source_weights = self._guidance.reweight_sources(source_weights, self._free)
            reconstruct = self._guidance.reconstruct_values
        optimiser = self._shared_optimiser
        if optimiser is None:
            sample = self._hard_data.draw_neighbourhoods(self._free, rng)
            free = self._free & ~sample.known
            optimiser = self._create_optimiser(sample, free, context=sample)
        fields = optimiser.find_matches(source_weights, rng)
        box = self._output_box
        values = reconstruct(optimiser, fields, source_weights, rng)[:, *box]
        edges = self._extended_edges
        if edges and not follows_edges(values, edges, optimiser.free, self._exemplar.encoding):
            optimiser = self._create_optimiser(optimiser.sample, optimiser.free, context=edges)
            fields = optimiser.find_matches(source_weights, rng)
            values = reconstruct(optimiser, fields, source_weights, rng)
        if self._local_fractions:
            self._local_fractions.adjust_image(values[0], optimiser.free[box])
        elif self._fractions:
            adjust_fractions(values[0], optimiser.free[box], self._fractions)
        if self._is_grey:
            self._restore_illumination(values)
        return cast_values(select_values(values, self._free[box]), self.sample.values.dtype)

    def _select_source_weights(self, rng: np.random.Generator) -> SourceWeightFunction:
        if self._context:
            return self._context.source_weights
        if self._fractions:
            return create_fraction_weights(self._fractions)
        if self._guidance:  # The guides, and no random window, determine which patches are used.
            return lambda _section, pixels: np.ones(pixels.shape[1])
        return create_window_weights(self._exemplar, self.hole[self._sample_box].shape, rng)

    def _restore_illumination(self, values: np.ndarray) -> None:
        """Add the illumination in place, and clip to the range of the known values."""
        if self._context and self._context.illumination is not None:
            values += self._context.illumination[:, *self._sample_box]
        for channel, (low, high) in zip(values, self._value_ranges, strict=True):
            channel.clip(low, high, out=channel)

    @cached_property
    def _value_ranges(self) -> list[tuple[Any, Any]]:
        """The minimum and maximum of each channel, over the sample and the exemplar."""
        samples = [self.sample]
        if self._context is None:
            samples += [section.sample for section in self._exemplar.sections]
        values = np.hstack([select_values(sample.values, sample.known) for sample in samples])
        return [(channel.min(), channel.max()) for channel in values]


def _constrain_canvas(constraints: list[Any], level: int, canvas: Canvas) -> None:
    for constraint in constraints:
        constraint.constrain_canvas(level, canvas)


def _compute_torus_padding(
    exemplar: Exemplar, shape: tuple[int, ...], *, is_conditioned: Any
) -> list[tuple[int, int]]:
    """Return the padding that separates the opposite edges of a new image on a torus.

    Patches that cross an open edge match too easily, so rare ones would accumulate there. A torus
    has no edges, and the padding, which is drawn and then discarded, lets opposite edges differ.
    """
    padding = [(0, 0)] * 3
    for axis, length in exemplar.correlation_lengths.items():
        # Known cells or guides at one edge must not condition the opposite edge.
        gap = max(_MIN_PATCH_TORUS_GAP, round(2 * length) if is_conditioned else 0)
        scale = int(exemplar.scales[-1][axis])
        gap = max(gap, _MIN_COARSE_TORUS_LENGTH * scale - shape[axis])
        if len(exemplar.correlation_lengths) < 3:
            # A multiple of the coarsest pixel size wraps exactly. For a volume it costs too much.
            gap += scale + -(shape[axis] + gap) % scale
        padding[axis] = (gap // 2, gap - gap // 2)
    return padding


def create_sampler(
    sample: Sample,
    hole: np.ndarray,
    model: TextureModel | None,
    config: SynthesisConfig,
    boundary: BoundaryMode = "image",
    fractions: dict[Any, Any] | None = None,
    guides: np.ndarray | Guidance | None = None,
) -> HoleSampler:
    """Select the sampler for `model`. If that is None, it is learnt from the sample itself.

    `guides` are already fitted, or else a (guides, ...) array to fit to the known pixels.
    """
    if model is None:
        assert not isinstance(guides, Guidance)
        return _fit_sampler(sample, hole, config, guides)
    if isinstance(model, GibbsModel):
        return GibbsSampler(sample, hole, model, config, boundary)
    if isinstance(guides, np.ndarray):
        guides = fit_hole_guidance(model, sample, hole, guides)
    section, *other_sections = model.sections
    is_single_image = not other_sections and section.is_volume == (section.sample.shape[0] > 1)
    if is_single_image and not fractions and not guides and not sample.known.any():
        periodic_values = extend_periodic(section.sample, sample.shape, boundary == "seamless")
        if periodic_values is not None:
            return PeriodicSampler(sample, hole, periodic_values)
    return PatchSampler(sample, hole, model, boundary, fractions, guidance=guides)


def _fit_sampler(
    sample: Sample, hole: np.ndarray, config: SynthesisConfig, guides: np.ndarray | None
) -> HoleSampler:
    """Create a sampler that learns from the known pixels around the hole."""
    if config.options.method in ("auto", "patterns"):
        periodic_values = fill_periodic(sample, hole)
        if periodic_values is not None:
            return PeriodicSampler(sample, hole, periodic_values)
    trend = fit_illumination(sample) if config.kind == "grey" and sample.known.any() else None
    detrended = sample if trend is None else Sample(sample.values - trend, sample.known)
    hole_depth = int(detrended.distance_to_known[hole].max())
    section = ExemplarSection(detrended, is_volume=len(config.spacing) == 3)
    guidance = None
    if guides is not None:  # Only patches can follow guides.
        model = fit_texture_model([section], replace(config, binary_values=None), hole_depth)
        assert isinstance(model, Exemplar)
        guidance = fit_hole_guidance(model, detrended, hole, guides, trend)
    if guides is None or (guidance is None and config.binary_values is not None):
        model = fit_texture_model([section], config, hole_depth)
    if isinstance(model, GibbsModel):
        return GibbsSampler(sample, hole, model, config, "image")
    context = _HoleContext(create_context_weights(model, hole, hole_depth), trend)
    return PatchSampler(sample, hole, model, "image", context=context, guidance=guidance)
