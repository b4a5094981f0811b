"""The options of the measurements of a segmented plane or volume."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from ..core.options import NDIM, SPACING, Option, Options

_PRECISION = Option(
    "The required image size is for an interval of this half-width, relative to the volume "
    "fraction.",
    limits=(1e-6, 1),
    metavar="FRACTION",
)


@dataclass(frozen=True, kw_only=True)
class TransportOptions(Options):
    """How tortuosity and conductivity are solved for."""

    spacing: Annotated[Sequence[float] | None, SPACING] = None
    axis: Annotated[
        int | None, Option("The axis of the flow, counted from 0; by default each.", limits=(-3, 2))
    ] = None
    tolerance: Annotated[
        float, Option("The relative error of the flux.", limits=(1e-8, 0.1), metavar="ERROR")
    ] = 1e-4


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Options):
    """How the size of a pore is defined."""

    spacing: Annotated[Sequence[float] | None, SPACING] = None
    method: Annotated[
        str,
        Option(
            "Thickness is the largest ball that contains a voxel. Intrusion is the largest that "
            "can reach it from outside, as in mercury porosimetry.",
            label="Sizes by",
            choices={"thickness": "Local thickness", "intrusion": "Intrusion"},
        ),
    ] = "thickness"


@dataclass(frozen=True, kw_only=True)
class DescribeOptions(Options):
    """Whether volume fractions get confidence intervals."""

    ndim: Annotated[int | None, NDIM] = None
    spacing: Annotated[Sequence[float] | None, SPACING] = None
    errors: Annotated[bool, Option("Add a 95% confidence interval to each volume fraction.")] = (
        False
    )
    precision: Annotated[float, _PRECISION] = 0.05


def parse_conductivities(tokens: Sequence[str]) -> dict[float, float]:
    """Convert texts such as "0=0.6" or "0: 0.6, 1: 7.7" to a conductivity for each phase."""
    text = " ".join(tokens)
    pairs = re.findall(r"[^\s,;]+", re.sub(r"\s*[=:]\s*", "=", text))
    try:
        return dict(map(float, pair.split("=")) for pair in pairs)  # type: ignore[misc]
    except ValueError:
        raise ValueError(
            f"Conductivities must be PHASE=VALUE pairs, such as 0=0.6 1=7.7, not {text!r}."
        ) from None


@dataclass(frozen=True, kw_only=True)
class SummaryOptions(TransportOptions, SizeOptions):
    """What is measured besides each phase's volume fraction, surface and connectivity."""

    sizes: Annotated[bool, Option("Measure the pore size distribution.", label="Pore sizes")] = True
    tortuosity: Annotated[
        bool,
        Option(
            "Compute the tortuosity factor, by diffusion through the phase.", label="Tortuosity"
        ),
    ] = True
    interfaces: Annotated[
        bool,
        Option(
            "Measure the interfaces and the triple phase boundary of three or more phases.",
            label="Interfaces between phases",
        ),
    ] = True
    conductivities: Annotated[
        Mapping[float, float] | None,
        Option(
            "Also compute the effective conductivity, from that of each phase: 0=0.6 1=7.7.",
            metavar="PHASE=VALUE",
            parse=parse_conductivities,
        ),
    ] = None
    precision: Annotated[float, _PRECISION] = 0.05
