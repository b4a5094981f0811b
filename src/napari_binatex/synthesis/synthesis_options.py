"""The options of `inpaint`, `inpaint_probability` and `synthesize`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ..autologistic.fit_options import DEFAULT_SWEEPS
from ..core.image_stack import MAX_PIXELS
from ..core.options import NDIM, SPACING, Option, Options

MAX_PHASES = 1 << 16
KINDS = {"auto": "Automatic", "phases": "Phases", "grey": "Grey or colour"}
METHODS = {
    "auto": "Automatic",
    "patterns": "Patterns",
    "autologistic": "Auto-logistic",
    "vhdd": "VHDD",
}


def _parse_shares(tokens: list[str]) -> dict[float, float | Path]:
    """Parse ["1=0.3", "2=trend.tif"] into {1.0: 0.3, 2.0: Path("trend.tif")}."""
    try:
        pairs = (token.split("=", 1) for token in tokens)
        return {
            float(value): Path(text) if re.search(r"\.[a-zA-Z]\w", text) else float(text)
            for value, text in pairs
        }
    except ValueError:
        raise ValueError(
            f"write each as VALUE=SHARE, such as 1=0.3 or 1=trend.tif, not {tokens}."
        ) from None


def _format_shares(shares: Mapping[Any, Any]) -> list[str]:
    return [
        f"{float(value):.15g}={float(fraction) if isinstance(fraction, Real) else fraction}"
        for value, fraction in shares.items()
    ]


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """How unknown pixels are sampled, in a hole or in a new image."""

    ndim: Annotated[int | None, NDIM] = None
    spacing: Annotated[Sequence[float] | None, SPACING] = None
    kind: Annotated[
        str,
        Option(
            "Phases are never mixed, and grey values follow the illumination. Automatic takes "
            "label maps for phases.",
            label="Values",
            choices=KINDS,
        ),
    ] = "auto"
    method: Annotated[
        str,
        Option(
            "Automatic uses the auto-logistic model where it reproduces the texture, and patterns "
            "elsewhere. The paper's two methods, auto-logistic and VHDD, often go blank on real "
            "images.",
            label="Method",
            choices=METHODS,
        ),
    ] = "auto"
    sweeps: Annotated[
        int,
        Option(
            "How often Gibbs sampling redraws every pixel.", label="Sweeps", limits=(1, 1_000_000)
        ),
    ] = DEFAULT_SWEEPS
    # The functions default to None, a new seed. A click or a command is repeatable instead.
    rng: Annotated[
        int | np.random.Generator | None,
        Option("The same seed gives the same result.", label="Seed", flag="--seed"),
    ] = 0


@dataclass(frozen=True, kw_only=True)
class InpaintOptions(SamplingOptions):
    """How a hole is filled."""

    count: Annotated[
        int | None, Option("Make this many fills, along a new first axis.", limits=(1, MAX_PIXELS))
    ] = None
    draws: Annotated[
        int | None,
        Option(
            "How many fills the most likely one and the uncertainty come from. "
            "Automatic is 64, or down to 12 for large holes.",
            label="Draws",
            limits=(1, 10_000),
            flag=False,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SynthesisOptions(SamplingOptions):
    """How a new image is made."""

    count: Annotated[
        int | None,
        Option(
            "Make a stack of this many realisations, along a new first axis.",
            label="How many",
            limits=(1, MAX_PIXELS),
            none_label="one",
        ),
    ] = None
    shares: Annotated[
        Mapping[Any, Any] | None,
        Option(
            "The volume fraction that some phases must have, as in 1=0.3; or a map of it, as "
            "in 1=trend.tif.",
            metavar="VALUE=SHARE",
            parse=_parse_shares,
            format=_format_shares,
        ),
    ] = None
    seamless: Annotated[
        bool, Option("Make opposite edges fit each other.", label="Seamless when tiled")
    ] = False
