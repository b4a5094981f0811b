"""The options of `fit`, and the defaults of Gibbs sampling."""

from dataclasses import dataclass
from math import inf
from typing import Annotated

from ..core.options import Option, Options

LIKELIHOOD_METHODS = ("newton", "bfgs", "annealing")
FIT_METHODS = (*LIKELIHOOD_METHODS, "borges", "derin-elliott")
# A weak prior: negligible for real images, but it keeps β finite for perfectly regular patterns.
DEFAULT_PRIOR_SD = 10.0
# More sweeps bring strongly ordered models closer to equilibrium; run time is linear in them.
DEFAULT_SWEEPS = 200


@dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    """How β is estimated."""

    method: Annotated[
        str,
        Option(
            "How β is estimated. The first three find the same β.",
            label="Estimator",
            choices={name: name for name in FIT_METHODS},
        ),
    ] = "newton"
    prior_sd: Annotated[
        float | None, Option("A weak prior keeps β finite on perfectly regular textures.")
    ] = DEFAULT_PRIOR_SD
    errors: Annotated[bool, Option("Also compute the standard errors of β.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior_sd is not None and not 1e-6 <= self.prior_sd < inf:
            raise ValueError(f"prior_sd must be a positive number or None, not {self.prior_sd!r}.")
        if self.errors and self.method not in LIKELIHOOD_METHODS:
            raise ValueError(
                f"The {self.method} estimator has no standard errors. Use method='newton'."
            )
