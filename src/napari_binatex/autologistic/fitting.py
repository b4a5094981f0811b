"""Fitting the auto-logistic model, by five estimators of β that use only the counts.

`ones` (foreground counts, as in `Fit`) and `totals` are (81,), `design` is (81, 5), and `precision`
is the inverse variance of the Gaussian prior on β, or 0 for no prior.

References
----------
J. Besag, Statistical analysis of non-lattice data, 1975 (the pseudo-likelihood).
H. Derin and H. Elliott, Modeling and segmentation of noisy and textured images using Gibbs
random fields, 1987.
C. F. Borges, On the estimation of Markov random field parameters, 1999.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, overload

import numpy as np
from scipy import special

from ..core.image_stack import Array, ChannelAxis, ImageStack
from ..core.jit import kernel
from ..core.phases import find_binary_values
from ..core.validation import Rng
from .fit_options import DEFAULT_PRIOR_SD, FitOptions
from .neighbourhoods import (
    DESIGN,
    NEIGHBOURHOOD_COUNT,
    compute_proportions,
    count_adjacent_codes,
    count_neighbourhoods,
    count_states,
    report_empty_planes,
    tx,
)

# More steps end closer to the optimum; run time is linear in the step count.
ANNEALING_STEPS = 10_000
# The step size is multiplied by the first factor on acceptance and divided by the second on
# rejection, so the acceptance rate converges to about 1/4.
_STEP_GROWTH_FACTOR = 1.09
_STEP_DECAY_FACTOR = 1.03
# Reached only if β has no finite optimum.
_MAX_NEWTON_STEPS = 100


@kernel
def _compute_loss(
    beta: np.ndarray, design: np.ndarray, ones: np.ndarray, totals: np.ndarray, precision: float
) -> float:
    """Return the negative log pseudo-likelihood plus the prior's penalty."""
    loss = 0.0
    for k in range(5):
        loss += precision * beta[k] ** 2 / 2
    for j in range(81):
        if totals[j]:
            energy = 0.0
            for k in range(5):
                energy += design[j, k] * beta[k]
            # -log P is softplus(±energy), written so that no exponential overflows.
            hinge_term = ones[j] * max(energy, 0.0) + (totals[j] - ones[j]) * max(-energy, 0.0)
            loss += hinge_term + totals[j] * np.log1p(np.exp(-abs(energy)))
    return loss


def _compute_gradient(
    beta: np.ndarray, design: np.ndarray, ones: np.ndarray, totals: np.ndarray, precision: float
) -> np.ndarray:
    """Return the (5,) gradient of `_compute_loss`."""
    energy = design @ beta
    residuals = ones * special.expit(energy) - (totals - ones) * special.expit(-energy)
    return residuals @ design + precision * beta


def compute_hessian(beta: np.ndarray, totals: np.ndarray, precision: float) -> np.ndarray:
    """Return the (5, 5) Hessian of `_compute_loss`."""
    energy = DESIGN @ beta
    weights = totals * special.expit(energy) * special.expit(-energy)
    return (DESIGN.T * weights) @ DESIGN + precision * np.eye(5)


def estimate_newton(ones: np.ndarray, totals: np.ndarray, precision: float) -> np.ndarray:
    """Minimise the loss by Newton's method, halving any step that would increase it."""
    loss_args = (DESIGN, ones, totals, precision)
    beta = np.zeros(5)
    loss = _compute_loss(beta, *loss_args)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient = _compute_gradient(beta, *loss_args)
        step = np.linalg.lstsq(compute_hessian(beta, totals, precision), gradient)[0]
        # Converged when the predicted decrease of the loss is below rounding error.
        if gradient @ step < 1e-9 + 1e-13 * loss:
            return beta - step
        while (trial_loss := _compute_loss(beta - step, *loss_args)) > loss:
            step /= 2
        beta = beta - step
        loss = trial_loss
    return beta


def estimate_bfgs(ones: np.ndarray, totals: np.ndarray, precision: float) -> np.ndarray:
    """Minimise the loss by scipy's quasi-Newton method."""
    from scipy import optimize

    # Normalised per pixel, so that the first step is independent of the image size.
    loss_args = (DESIGN, ones / totals.sum(), totals / totals.sum(), precision / totals.sum())
    options = {"gtol": 1e-6 / totals.sum()}
    return optimize.minimize(
        _compute_loss, np.zeros(5), loss_args, "BFGS", _compute_gradient, options=options
    ).x


def estimate_annealing(
    ones: np.ndarray, totals: np.ndarray, precision: float, rng: np.random.Generator
) -> np.ndarray:
    """Minimise the loss by simulated annealing, with a geometric cooling schedule."""
    # Neighbour sums are strongly correlated, so the proposal covariance is an inverse Hessian.
    cholesky_factor = np.linalg.cholesky(
        np.linalg.inv(compute_hessian(np.zeros(5), np.sqrt(totals), 1.0))
    )
    proposals = rng.standard_normal((ANNEALING_STEPS, 5)) @ cholesky_factor.T
    temperatures = np.geomspace(totals.sum() / 100, 1e-6, ANNEALING_STEPS)
    # Metropolis criterion: a proposal is accepted if it increases the loss by less than this.
    thresholds = temperatures * rng.exponential(size=ANNEALING_STEPS)
    return _run_metropolis(proposals, thresholds, DESIGN, ones, totals, precision)


@kernel
def _run_metropolis(
    proposals: np.ndarray,
    thresholds: np.ndarray,
    design: np.ndarray,
    ones: np.ndarray,
    totals: np.ndarray,
    precision: float,
) -> np.ndarray:
    """Run a Metropolis chain with (steps, 5) `proposals` and (steps,) acceptance `thresholds`."""
    beta = np.zeros(5)
    trial_beta = np.zeros(5)
    step_size = 1.0
    loss = _compute_loss(beta, design, ones, totals, precision)
    for step in range(len(proposals)):
        for k in range(5):
            trial_beta[k] = beta[k] + step_size * proposals[step, k]
        trial_loss = _compute_loss(trial_beta, design, ones, totals, precision)
        if trial_loss < loss + thresholds[step]:
            beta, trial_beta = trial_beta, beta
            loss = trial_loss
            step_size *= _STEP_GROWTH_FACTOR
        else:
            step_size /= _STEP_DECAY_FACTOR
    return beta


def estimate_derin_elliott(ones: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Regress the observed log-odds, over the neighbourhoods where both values occur."""
    has_both_values = (ones > 0) & (ones < totals)
    log_odds = np.log((totals - ones)[has_both_values] / ones[has_both_values])
    return _solve_least_squares(
        "derin-elliott", DESIGN[has_both_values], log_odds, np.ones(has_both_values.sum())
    )


def estimate_borges(ones: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Regress the posterior mean log-odds under a uniform prior, weighted by their precision."""
    is_observed = totals > 0
    posterior_counts = np.stack([totals - ones, ones])[:, is_observed] + 1
    means = special.digamma(posterior_counts)
    weights = 1 / special.polygamma(1, posterior_counts).sum(0)
    return _solve_least_squares("borges", DESIGN[is_observed], means[0] - means[1], weights)


def _solve_least_squares(
    method: str, rows: np.ndarray, log_odds: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Fit β to `log_odds` by weighted least squares on the given `rows` of the design matrix."""
    rank = _compute_rank(rows)
    if rank < 5:
        raise ValueError(
            f"The {method} estimator cannot identify all five parameters: the design matrix of "
            f"its {len(rows)} neighbourhoods has rank {rank}. Use method='newton'."
        )
    sqrt_weights = np.sqrt(weights)
    return np.linalg.lstsq(rows * sqrt_weights[:, None], log_odds * sqrt_weights)[0]


def _compute_rank(rows: np.ndarray) -> int:
    return int(np.linalg.matrix_rank(rows)) if len(rows) else 0


def is_separated(ones: np.ndarray, totals: np.ndarray) -> bool:
    """Return whether the pseudo-likelihood is non-decreasing along some unbounded ray of β."""
    has_both_values = (ones > 0) & (ones < totals)
    if _compute_rank(DESIGN[has_both_values]) == 5:
        return False
    if _compute_rank(DESIGN[totals > 0]) < 5:
        return True
    from scipy import optimize

    # Along such a ray, no observed pixel becomes less likely and some become more likely.
    constraints = np.vstack([DESIGN[ones > 0], -DESIGN[ones < totals]])
    solution = optimize.linprog(
        constraints.sum(0), constraints, np.zeros(len(constraints)), bounds=(-1, 1)
    )
    return bool(solution.fun < -1e-7)


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted auto-logistic model.

    Attributes
    ----------
    beta : (5,) array
        The field, then the vertical, horizontal, falling and rising pairs. Positive repels.
    ones, totals : (81,) arrays
        The counts of foreground pixels, and of all pixels, in each neighbourhood.
    prop, tx : (81,) arrays
        The observed and the modelled fraction of foreground in each neighbourhood.
    share : float
        The foreground fraction of the counted pixels.
    separated : bool
        Whether the pseudo-likelihood has no unique finite maximum, as for stripes.
    stderr : (5,) array or None
        Standard errors, if `errors=True`. They are NaN for a separated fit.
    method, prior_sd
        The settings of `fit`.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> stripes = bt.fit([[0, 1] * 4] * 8)
    >>> stripes.share, stripes.separated
    (0.5, True)
    """

    beta: np.ndarray
    ones: np.ndarray = field(repr=False)
    totals: np.ndarray = field(repr=False)
    method: str = "newton"
    prior_sd: float | None = DEFAULT_PRIOR_SD
    stderr: np.ndarray | None = None

    @property
    def prop(self) -> np.ndarray:
        return compute_proportions(self.ones, self.totals)

    @property
    def tx(self) -> np.ndarray:
        return tx(self.beta)

    @property
    def share(self) -> float:
        return float(self.ones.sum() / self.totals.sum())

    @cached_property
    def separated(self) -> bool:
        return is_separated(self.ones, self.totals)


@overload
def fit(
    image: Any, region: Any = None, *, channel_axis: Literal["none"] | None = None, **options: Any
) -> Fit: ...
@overload
def fit(image: Any, region: Any = None, *, channel_axis: int, **options: Any) -> list[Fit]: ...
def fit(  # type: ignore[misc]
    image: Any,
    region: Any = None,
    *,
    method: str = "newton",
    prior_sd: float | None = DEFAULT_PRIOR_SD,
    errors: bool = False,
    rng: Rng = None,
    channel_axis: ChannelAxis = None,
) -> Fit | list[Fit]:
    """Fit Rulloni's auto-logistic model to a binary image, pooling its planes.

    Parameters
    ----------
    image : (..., rows, columns) array of two values
        The larger value is the foreground.
    region : array, optional
        A pixel counts only if its whole 3x3 block is non-zero here.
    method : {"newton", "bfgs", "annealing", "borges", "derin-elliott"}
        The first three maximise the pseudo-likelihood; the others are least squares.
    prior_sd : float or None
        Standard deviation of the Gaussian prior on β in the first three methods. None selects
        the plain pseudo-likelihood.
    errors : bool
        Also compute `stderr`, in the sandwich form. This reads the image a second time.
    rng : seed or numpy Generator, optional
        Used by "annealing".
    channel_axis : int, optional
        The axis of channels. The result is then a list, with one Fit per channel.

    Returns
    -------
    Fit or list of Fit

    Examples
    --------
    >>> import napari_binatex as bt
    >>> image = bt.synthesize((0, 0, 0, 1, -1), (256, 256), rng=0)
    >>> (bt.fit(image).beta.round() + 0).tolist()
    [0.0, 0.0, 0.0, 1.0, -1.0]
    """
    options = FitOptions.from_arguments(locals())
    stack = ImageStack.from_array(image, channel_axis)
    region_mask = stack.check_mask(region, "region")

    def fit_channel(pixels: Array) -> Fit:
        values = find_binary_values(pixels, region_mask)
        counts = count_neighbourhoods(pixels, region_mask, values)
        report_empty_planes(counts)
        result = fit_counts(counts, options.method, options.prior_sd, rng)
        if options.errors:
            adjacent_counts = count_adjacent_codes(pixels, region_mask, values)
            return replace(result, stderr=_compute_sandwich_errors(result, adjacent_counts))
        return result

    fits = [fit_channel(pixels) for pixels in stack.channels]
    return fits[0] if stack.channel_axis is None else fits


def fit_counts(
    counts: np.ndarray,
    method: str = "newton",
    prior_sd: float | None = DEFAULT_PRIOR_SD,
    rng: Rng = None,
) -> Fit:
    """Fit the pooled (..., 81, 2) counts of `count_neighbourhoods`."""
    pooled = counts.reshape(-1, NEIGHBOURHOOD_COUNT, 2).sum(0)
    ones = pooled[:, 1].copy()
    totals = pooled.sum(1)
    float_counts = (ones.astype(float), totals.astype(float))
    precision = _to_precision(prior_sd)
    if method == "newton":
        beta = estimate_newton(*float_counts, precision)
    elif method == "bfgs":
        beta = estimate_bfgs(*float_counts, precision)
    elif method == "annealing":
        beta = estimate_annealing(*float_counts, precision, np.random.default_rng(rng))
    elif method == "borges":
        beta = estimate_borges(*float_counts)
    else:
        beta = estimate_derin_elliott(*float_counts)
    return Fit(beta, ones, totals, method, prior_sd)


def fit_state(state: np.ndarray) -> Fit:
    """Fit the known pixels of a state array, with the default settings."""
    counts = count_states(np.ascontiguousarray(state)[None])
    report_empty_planes(counts)
    return fit_counts(counts)


def _to_precision(prior_sd: float | None) -> float:
    return 0.0 if prior_sd is None else float(prior_sd) ** -2


def _compute_sandwich_errors(fitted: Fit, adjacent_counts: np.ndarray) -> np.ndarray:
    """Return sandwich (Godambe) standard errors, which account for dependent pixels.

    Under the model, two pixels' scores are correlated only if they are neighbours.
    `adjacent_counts` holds the (162, 162) counts of such pairs, by neighbourhood and value.
    """
    if fitted.separated:
        return np.full(5, np.nan)
    # A pixel's score is its residual times its design row: one score for each of the 162 codes.
    residuals = np.arange(2) - fitted.tx[:, None]
    scores = (residuals[..., None] * DESIGN[:, None]).reshape(-1, 5)
    code_counts = np.stack([fitted.totals - fitted.ones, fitted.ones], 1).ravel()
    score_covariance = (
        scores.T @ (np.diag(code_counts) + adjacent_counts + adjacent_counts.T) @ scores
    )
    hessian = compute_hessian(fitted.beta, fitted.totals, _to_precision(fitted.prior_sd))
    inverse_hessian = np.linalg.inv(hessian)
    variances = np.diag(inverse_hessian @ score_covariance @ inverse_hessian)
    return np.sqrt(np.where(variances > 0, variances, np.nan))
