"""Estimates the gain, offset and shading that map an image onto a model's training images.

`IntensityReference.match_cells` scores candidate corrections, and returns the cheapest. A cost is
the misfit of the corrected cells to the training images' `IntensityMixture`, plus the penalties
below. The candidates are:

1. No correction, or a ratio of white levels, as between 8 and 12 bits.
2. For an empty field, which reveals no gain: a shift onto each class.
3. For any other image: gain, offset and shading, fitted by expectation-maximisation with free class
   fractions; and the match of the background's level and noise, which explains a negative control.
4. For interleaved classes also: the match of two quantiles, which presumes the training fractions.

References
----------
K. Van Leemput et al., Automated model-based bias field correction of MR images of the brain, 1999.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import float32

from .intensity_mixture import (
    MIN_DETAIL,
    RANGE_QUANTILES,
    Cells,
    IntensityMixture,
    compute_detail_bounds,
    compute_moments,
    compute_quantiles,
)

# "absolute": values are calibrated, and only their white level may differ, as 8 bits do from 12.
# "regions": an image may hold any subset of the classes, so it is corrected only if it fits none.
# "interleaved": the classes are mixed throughout, and their fractions are presumed to be as in
# training unless the image shows otherwise.
type Mode = Literal["absolute", "regions", "interleaved"]
MODES = ("absolute", "regions", "interleaved")
SHADING_TERM_COUNT = 5

# Limits of an acquisition.
# Floats in 0..1, and 8 to 16 bits. Interpolation overshoots a white level by about this factor.
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_OVERSHOOT_FACTOR = 1.25
# Relative to a ratio of white levels.
_MAX_GAIN = 3.0
_MAX_SHADING_COEFFICIENT = 0.6
# An image is CT if it has this fraction of air, in Hounsfield units.
_AIR_RANGE = (-1100, -800)
_MIN_AIR_FRACTION = 0.01
# The variance of the cell means over the squared detail. White noise has 0.05.
_MIN_STRUCTURE = 0.15

# Misfits, in excess of the training images'.
_GOOD_MISFIT = 0.25
# A correction that leaves more explains nothing, and is rejected.
_MAX_CORRECTED_MISFIT = 2.5

# Penalties, in units of misfit.
_CORRECTION_COST = 0.1
# Of flattening an image whose fractions are presumed, so that a chance trend is kept.
_SHADING_COST = 0.02
# Of the log ratio by which a gain moves the noise away from the training images'. A gain scales the
# noise too, whereas a negative control keeps the camera's noise.
_NOISE_COST = 1.0
# Of another white level, by whether the dtype is that of the training images.
_WHITE_LEVEL_COSTS = {True: 1.2, False: 0.3}
# An empty field is background unless it lies within this fraction of another class's contrast.
_MAX_CLASS_SHIFT = 0.25
# In units. Faint thin structures pass for an empty field, and a smaller shift would disturb them.
_MIN_SHIFT = 0.3
# With interleaved classes, free fractions explain another specimen better than presumed ones do,
# and are wrong more often. They cost the first value if they fit exactly, and the second if not.
_FREE_FRACTION_COSTS = (0.4, 2.4)
# The misfit and, in units, the difference between the channels' residuals, of an exact fit.
_EXACT_MISFIT, _EXACT_COLOUR_STD = 0.15, 0.055
# Presumed fractions are expected to fit another specimen badly, so more misfit costs no more.
_MAX_PRESUMED_MISFIT = 0.6

# Penalties in the choice of a white level, in log ratios: of the ratios that involve 10 or 14 bits,
# and of the errors in peak and noise, which order the white levels that are all plausible.
_RARE_DEPTH_COST = 0.9
_TIE_BREAK_COST = 0.1

# Expectation-maximisation.
_ITERATION_COUNT = 6
_MIN_INLIER_FRACTION = 0.05
# In squared units. It keeps the gain of a constant image at 1.
_MIN_VARIANCE = 0.01
_SHADING_RIDGE = 0.02


class Correction(NamedTuple):
    """Maps each channel's values to `values * field * gain + offset`."""

    gains: np.ndarray  # (channels, 1)
    offsets: np.ndarray  # (channels, 1)
    shading: np.ndarray  # The coefficients of the field's logarithm, a quadratic in the position.

    @classmethod
    def from_factor(cls, factor: float, channel_count: int) -> Correction:
        gains = np.full((channel_count, 1), float(factor))
        return cls(gains, np.zeros_like(gains), np.zeros(SHADING_TERM_COUNT))

    def compute_field(self, rows: np.ndarray, columns: np.ndarray) -> Any:
        """Return the inverse of the shading, at positions from -1 to 1 that broadcast together."""
        if not self.shading.any():
            return float32(1)
        terms = zip(self.shading.astype(float32), _list_terms(rows, columns), strict=True)
        return np.exp(sum(coefficient * term for coefficient, term in terms))

    def correct_cells(self, cells: Cells) -> Cells:
        gains = self.gains.astype(float32) * self.compute_field(*cells.positions)
        means = cells.means * gains + self.offsets.astype(float32)
        return Cells(means, cells.details * gains, cells.positions)


class Match(NamedTuple):
    """A candidate correction, and how well the corrected cells fit."""

    correction: Correction
    misfit: float = 0.0  # Of the cells' means and details.
    mean_misfit: float = 0.0  # Of their means alone.
    cost: float = 0.0


@dataclass(frozen=True)
class IntensityReference:
    """What a model knows about the intensities of its training images."""

    mixture: IntensityMixture
    dtype: str
    mode: Mode
    # (channels, classes): a segmenter's painted intensities, with the background first.
    class_levels: np.ndarray | None = None

    def match_cells(self, cells: Cells, dtype: str, *, ignore_detail: bool = False) -> Match:
        """Return the correction of an image's `cells` to the training images.

        With `ignore_detail`, no gain is sought for cells whose means fit already.
        Raises a ValueError that names both ranges if the image is on no known scale.
        """
        channel_count = len(cells.means)
        if not cells.size:
            return Match(Correction.from_factor(1, channel_count))
        is_ct = self.mode == "absolute" and (dtype == "int16" or has_air(cells))
        search = _Search(self, cells, dtype, is_ct)
        best = search.match_white_level()
        # An empty field fits the cells on the edges between classes, at any level.
        is_empty = self.class_levels is not None and not search.has_structure
        if self.mode != "absolute" and is_empty:
            shift = min(search.list_shifts(best.correction), key=_get_cost, default=best)
            is_small = (abs(shift.correction.offsets) < _MIN_SHIFT * self.mixture.unit).all()
            return best if is_small and best.cost < _CORRECTION_COST else shift
        if best.cost < _CORRECTION_COST or (ignore_detail and best.mean_misfit < _GOOD_MISFIT):
            return best

        list_matches = search.list_candidates if search.has_structure else search.list_shifts
        candidates = list_matches(best.correction)
        allowed = [match for match in candidates if search.is_within_limits(match.correction)]
        if self.mode != "absolute":
            best = min([best, *allowed], key=_get_cost)
        is_unambiguous = is_ct or dtype == self.dtype == "uint8"
        is_unexplained = best.misfit > _MAX_CORRECTED_MISFIT and not allowed
        if is_unexplained and candidates and search.has_structure and not is_unambiguous:
            image_bounds = np.quantile(cells.means, RANGE_QUANTILES, axis=1).T
            raise ValueError(
                f"The model was trained on values in the range "
                f"{format_ranges(self.mixture.bounds)}, but this image's range is "
                f"{format_ranges(image_bounds)}. Rescale it as the training images were, "
                f"or train on it."
            )
        return best

    def list_factors(self, cells: Cells, dtype: str) -> list[float]:
        """Return 1, followed by the other plausible ratios of the two white levels."""
        training_levels = _list_white_levels(abs(self.mixture.bounds).max(), self.dtype)
        # Dim training images may have had a higher white level. Fractions have none.
        if training_levels[0] == 1 or dtype == self.dtype:
            training_levels = training_levels[:1]
        image_levels = _list_white_levels(np.quantile(abs(cells.means), RANGE_QUANTILES[1]), dtype)
        ratios = np.divide.outer(training_levels, image_levels[:3]).ravel()
        # Of nearly equal ratios, such as 255 / 1023 and 1023 / 4095, one suffices.
        octaves, indices = np.unique(np.rint(np.log2(ratios)), return_index=True)
        return [1.0, *ratios[indices[octaves != 0]].tolist()]


@dataclass(frozen=True)
class _Search:
    """The search for one image's correction."""

    reference: IntensityReference
    cells: Cells
    dtype: str
    is_ct: bool

    @property
    def is_same_dtype(self) -> bool:
        return self.dtype == self.reference.dtype

    @cached_property
    def factors(self) -> list[float]:
        return [1.0] if self.is_ct else self.reference.list_factors(self.cells, self.dtype)

    @property
    def mixture(self) -> IntensityMixture:
        return self.reference.mixture

    @cached_property
    def has_structure(self) -> bool:
        """Whether the image has contrast from which to estimate a gain, unlike an empty field."""
        means, details, _ = self._flattening.correct_cells(self.cells)
        return bool((means.var(1, float) > _MIN_STRUCTURE * details.mean(1, float) ** 2).any())

    @cached_property
    def _identity(self) -> Correction:
        return Correction.from_factor(1, len(self.cells.means))

    @cached_property
    def _flattening(self) -> Correction:
        return self._identity._replace(shading=_regress_shading(self.cells))

    @cached_property
    def _detail_bounds(self) -> np.ndarray:
        return compute_detail_bounds(self.cells)

    @cached_property
    def _noise_gains(self) -> np.ndarray:
        """The (channels, 1) gains that give the image the noise of the training images."""
        return np.asarray(np.exp(-self._compute_detail_errors(1)[:, :1]))

    def match_white_level(self) -> Match:
        """Return no correction, or a ratio of white levels if that fits better."""
        unchanged = self._score_correction(self._identity)
        if unchanged.cost < _CORRECTION_COST:
            return unchanged
        factor = self._select_factor(unchanged.mean_misfit > _MAX_CORRECTED_MISFIT)
        if factor == 1:
            return unchanged
        rescaled = self._score_correction(Correction.from_factor(factor, len(self.cells.means)))
        is_better = (
            rescaled.misfit < unchanged.misfit or rescaled.mean_misfit < unchanged.mean_misfit
        )
        return rescaled if is_better else unchanged

    def _select_factor(self, is_out_of_range: bool) -> float:
        """Return the ratio of white levels that restores the training peak or detail.

        A dim sample keeps the training background, and with it the noise. If not even the
        background is left, so that the image `is_out_of_range`, only the peak counts.
        """
        peak = np.quantile(abs(self.cells.means), RANGE_QUANTILES[1], axis=1).max()
        training_peak = abs(self.mixture.bounds).max()
        if not (peak and training_peak):
            return 1.0

        def compute_cost(factor: float) -> float:
            peak_error = np.log(factor * float(peak) / training_peak)
            low_error, high_error = self._compute_detail_errors(factor).mean(0)
            if not self.has_structure:  # It may be any class, and its noise is all its detail.
                low_error = 0 if self.is_same_dtype else low_error
                high_error = peak_error if self.is_same_dtype else high_error
            error = max(
                min(peak_error, max(low_error, high_error)), min(-peak_error, -low_error), 0
            )
            if factor == 1 and is_out_of_range and self.has_structure:
                error = abs(peak_error)
            # Among factors that pass, the nearest in both is the most likely.
            error += _TIE_BREAK_COST * (abs(peak_error) + abs(low_error))
            error += _RARE_DEPTH_COST * (round(np.log2(factor)) % 4 == 2)
            return float(error + (factor != 1) * _WHITE_LEVEL_COSTS[self.is_same_dtype])

        return min(self.factors, key=compute_cost)

    def _compute_detail_errors(self, gains: np.ndarray | float) -> np.ndarray:
        """Return the (channels, 2) log ratios of the detail bounds to the training images'."""
        floor = MIN_DETAIL * self.mixture.unit
        return np.log((self._detail_bounds * gains + floor) / (self.mixture.detail_bounds + floor))

    def list_shifts(self, start: Correction) -> list[Match]:
        """Return the shifts that explain an empty field: onto each class or component."""
        mixture, class_levels = self.mixture, self.reference.class_levels
        levels = class_levels
        if levels is None:
            levels = mixture.means[:, : len(mixture.unit)].T * mixture.unit + mixture.centre
        flattened = start._replace(shading=self._flattening.shading)
        median = np.median(flattened.correct_cells(self.cells).means, 1, keepdims=True)
        contrasts = np.linalg.norm((levels - levels[:, :1]) / mixture.unit, axis=0) + 1e-9
        matches = []
        for index, level in enumerate(levels.T[..., None]):
            shift = flattened._replace(offsets=level - median)
            distance = np.linalg.norm(shift.offsets / mixture.unit)
            if class_levels is None:
                cost = np.log1p(distance)
            else:
                # The noise shows whether another exposure has moved the level.
                residual = np.linalg.norm((level - median * self._noise_gains) / mixture.unit)
                cost = min(
                    residual / contrasts.max() + _CORRECTION_COST,
                    min(distance / contrasts[index], 1) if index else _MAX_CLASS_SHIFT,
                )
            matches.append(self._score_correction(shift, cost))
        return _select_explanations(matches)

    def list_candidates(self, start: Correction) -> list[Match]:
        """Return the corrections that explain an image with structure, within limits or not."""
        matches = []
        class_levels = self.reference.class_levels
        if class_levels is not None:
            has_dark_objects = class_levels.mean(1, keepdims=True) < class_levels[:, :1]
        if class_levels is not None and self.reference.mode == "interleaved":
            # The objects' side of the histogram varies less between specimens than the other.
            indices = np.where(has_dark_objects, [1, 3], [2, 4])
            for flattening, cost in ((self._identity, 0), (self._flattening, _SHADING_COST)):
                correction = self._match_quantiles(flattening, indices)
                matches.append(self._score_correction(correction, cost, is_presumed=True))
            if min(map(_get_cost, matches)) < _FREE_FRACTION_COSTS[0]:
                return matches

        # Each is an initial correction, and whether to fit its shading.
        range_indices = np.array([[0, -1]])
        starts = [
            (start, False),
            (start, True),
            (self._match_quantiles(self._identity, range_indices), False),
            (self._match_quantiles(self._flattening, range_indices), True),
        ]
        corrections = []
        # A faint specimen fits the background too, so presumed fractions take precedence.
        is_presumable = any(self.is_within_limits(match.correction) for match in matches)
        if class_levels is not None and not is_presumable:
            corrections.append(self._match_background(self._identity, has_dark_objects))
            starts.append((self._match_background(self._flattening, has_dark_objects), True))
        corrections += [self._refine_correction(*pair) for pair in starts]
        matches += [self._score_correction(x, _CORRECTION_COST) for x in corrections]
        return _select_explanations(matches)

    def is_within_limits(self, correction: Correction) -> bool:
        log_gains = np.log(correction.gains / self._find_nearest_factor(correction))
        return bool(abs(log_gains).max() < np.log(_MAX_GAIN))

    def _score_correction(
        self, correction: Correction, cost: float = 0.0, *, is_presumed: bool = False
    ) -> Match:
        """Measure the misfit after `correction`, and add that and the penalties to `cost`."""
        mixture = self.mixture
        points = mixture.compute_points(correction.correct_cells(self.cells))
        posteriors, misfits = mixture.assign_points(points)
        fractions = posteriors.mean(1)
        misfit, mean_misfit = (misfits.mean(1) - fractions @ mixture.misfits).clip(0).tolist()
        cost += min(misfit, _MAX_PRESUMED_MISFIT) if is_presumed else misfit
        if self.reference.mode == "interleaved" and self.has_structure and not is_presumed:
            # Another stain shifts the channels unequally, by less than the components' widths.
            residuals = points[: len(mixture.unit)] @ posteriors.sum(0) / posteriors.shape[1]
            residuals = residuals - fractions @ mixture.moments[:, : len(residuals)]
            error = misfit / _EXACT_MISFIT + residuals.var() / _EXACT_COLOUR_STD**2
            cost += np.interp(error, (0, 1), _FREE_FRACTION_COSTS)
        if (correction.gains != 1).any():
            errors = [abs(self._compute_detail_errors(g)[:, 0]) for g in (1, correction.gains)]
            cost += _NOISE_COST * (errors[1] - errors[0]).clip(0).mean()
            if self._find_nearest_factor(correction) != 1:
                cost += _WHITE_LEVEL_COSTS[self.is_same_dtype]
        return Match(correction, misfit, mean_misfit, float(cost))

    def _find_nearest_factor(self, correction: Correction) -> float:
        distances = abs(np.log(correction.gains).mean() - np.log(self.factors))
        return 1.0 if distances[0] < np.log(_MAX_GAIN) else self.factors[distances.argmin()]

    def _match_background(self, flattening: Correction, has_dark_objects: np.ndarray) -> Correction:
        """Return `flattening`, matched in noise and on the background's side of the histogram."""
        gains = self._noise_gains
        quantiles = compute_quantiles(flattening.correct_cells(self.cells))
        offsets = self.mixture.quantiles - gains * quantiles
        offsets = np.where(has_dark_objects, offsets[:, [-2]], offsets[:, [1]])
        return Correction(gains, offsets, flattening.shading)

    def _match_quantiles(self, flattening: Correction, indices: np.ndarray) -> Correction:
        """Return `flattening` with gains and offsets that match two quantiles per channel.

        `indices` is (channels or 1, 2), into `QUANTILES`.
        """
        quantiles = compute_quantiles(flattening.correct_cells(self.cells)), self.mixture.quantiles
        values, targets = (np.take_along_axis(array, indices, 1) for array in quantiles)
        gains = _divide_spreads(np.diff(targets), np.diff(values))
        return Correction(gains, targets[:, :1] - gains * values[:, :1], flattening.shading)

    def _refine_correction(self, correction: Correction, with_shading: bool) -> Correction:
        """Alternately assign the cells to components, and match those components' moments."""
        mixture = self.mixture
        weight_factors: Any = 1
        for _ in range(_ITERATION_COUNT):
            points = mixture.compute_points(correction.correct_cells(self.cells))
            posteriors = mixture.assign_points(points, weight_factors).posteriors
            cell_weights = posteriors.sum(0)
            if cell_weights.mean() < _MIN_INLIER_FRACTION:
                break
            fractions = posteriors.sum(1) / cell_weights.sum()
            weight_factors = np.sqrt(fractions / mixture.fractions + 1e-3)
            if with_shading:
                correction = self._update_shading(correction, points, posteriors)
                points = mixture.compute_points(correction.correct_cells(self.cells))
            moments = compute_moments(points) @ cell_weights.astype(float) / cell_weights.sum()
            means, squares = moments.reshape(2, -1, 1)
            target_means, target_squares = (fractions @ mixture.moments).reshape(2, -1, 1)
            ratios = np.sqrt(
                ((target_squares - target_means**2).clip(0) + _MIN_VARIANCE)
                / ((squares - means**2).clip(0) + _MIN_VARIANCE)
            )
            offsets = (correction.offsets - mixture.centre - means * mixture.unit) * ratios
            offsets += mixture.centre + target_means * mixture.unit
            correction = Correction(correction.gains * ratios, offsets, correction.shading)
        return correction

    def _update_shading(
        self, correction: Correction, points: np.ndarray, posteriors: np.ndarray
    ) -> Correction:
        """Take a Gauss-Newton step towards the means of the cells' components."""
        mixture = self.mixture
        means = points[: len(mixture.unit)]
        cell_weights = posteriors.sum(0)
        residuals = mixture.moments[:, : len(means)].T @ posteriors - means * cell_weights
        residuals -= residuals.sum(1, keepdims=True) * cell_weights / cell_weights.sum()
        # The field multiplies each cell's value above the image's zero.
        levels = means + (mixture.centre - correction.offsets) / mixture.unit
        sensitivities = (levels**2).sum(0) * cell_weights + 1e-12
        terms = np.array(_list_terms(*self.cells.positions), float)
        terms -= (terms @ sensitivities / sensitivities.sum())[:, None]
        normal_matrix = (terms * sensitivities) @ terms.T
        ridge = _SHADING_RIDGE * cell_weights.sum() + 1e-3 * np.trace(normal_matrix)
        step = np.linalg.solve(
            normal_matrix + ridge * np.eye(len(terms)), terms @ (levels * residuals).sum(0)
        )
        return correction._replace(shading=_limit_shading(correction.shading + step))


def _get_cost(match: Match) -> float:
    return match.cost


def _select_explanations(matches: list[Match]) -> list[Match]:
    return [match for match in matches if match.misfit < _MAX_CORRECTED_MISFIT]


def _divide_spreads(targets: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Return (channels, 1) gains. A constant channel gets the geometric mean of the others'."""
    is_defined = (targets > 0) & (spreads > 0)
    log_gains = np.log(targets[is_defined] / spreads[is_defined])
    gains = np.full(targets.shape, np.exp(log_gains.sum() / max(len(log_gains), 1)))
    gains[is_defined] = np.exp(log_gains)
    return gains


def _list_terms(rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Return the terms of a quadratic, each with a mean of 0 over the image."""
    return [rows, columns, rows**2 - 1 / 3, columns**2 - 1 / 3, rows * columns]


def _limit_shading(shading: np.ndarray) -> np.ndarray:
    return shading.clip(-_MAX_SHADING_COEFFICIENT, _MAX_SHADING_COEFFICIENT)


def _regress_shading(cells: Cells) -> np.ndarray:
    """Return the shading coefficients that remove the quadratic trend of the brightness."""
    brightness = cells.means.mean(0, float)
    brightness /= abs(brightness).mean() or 1
    terms = np.array(_list_terms(*cells.positions), float)
    terms -= terms.mean(1, keepdims=True)
    inverse = np.linalg.inv(terms @ terms.T + 1e-3 * cells.size * np.eye(len(terms)))
    shading = np.zeros(len(terms))
    for _ in range(3):
        shading = _limit_shading(
            shading - inverse @ (terms @ (brightness * np.exp(shading @ terms)))
        )
    return shading


def has_air(cells: Cells) -> bool:
    """Return whether an image has the values of air in CT."""
    is_air = (cells.means > _AIR_RANGE[0]) & (cells.means < _AIR_RANGE[1])
    return bool(is_air.sum() > _MIN_AIR_FRACTION * is_air.size)


def _list_white_levels(peak: Any, dtype: str) -> list[int]:
    """Return the white levels of the scales that can hold `peak`, in ascending order."""
    if dtype in ("uint8", "bool"):
        return [255 if dtype == "uint8" else 1]
    levels = _WHITE_LEVELS if dtype.startswith("float") else _WHITE_LEVELS[1:]
    return [white for white in levels if peak <= white * _OVERSHOOT_FACTOR] or [levels[-1]]


def format_ranges(ranges: Any) -> str:
    """Format each channel's low and high value for an error message."""
    return " and ".join(f"{low:.4g} to {high:.4g}" for low, high, *_ in ranges)
