"""The options of `cooccurrence`, `measure` and `feature_maps`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from numbers import Real
from typing import Annotated, Any

import numpy as np

from ..core.options import NDIM, SPACING, Option, Options
from .relations import GLCM, MC, MR, Relation, as_relation, get_relation_names

MAX_LEVELS = 4096
# Maximum window length of a feature map, by `ndim`. Larger windows would overflow 64-bit sums.
MAX_WINDOWS = {2: 255, 3: 41}
DEFAULT_RELATIONS = (MC(), MR())


def _parse_relation(name: str) -> Relation:
    """Return the relation whose columns start with `name`."""
    kind, *parameters = re.split("[_:,]", name.lower())
    try:
        arguments = list(map(int, parameters))
        if kind == "glcm" and len(arguments) > 1:  # A distance, followed by angles.
            return GLCM(arguments[0], arguments[1:])
        relation_class: Any = {"glcm": GLCM, "mc": MC, "mr": MR}[kind]
        return relation_class(*arguments)
    except (KeyError, TypeError, ValueError) as error:
        reason = f" {error}" if isinstance(error, ValueError) else ""
        raise ValueError(
            f"{name!r} is not a relation such as mc_2_5, mr_4 or glcm_1.{reason}"
        ) from None


def _parse_ranges(tokens: list[str]) -> list[tuple[float, ...]]:
    if len(tokens) % 2:
        raise ValueError(f"it needs pairs of LOW and HIGH, but has {len(tokens)} number(s).")
    return list(batched(map(float, tokens), 2, strict=True))


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions(Options):
    """How pixel values become grey levels, in planes or in volumes."""

    ndim: Annotated[int, NDIM] = 2
    spacing: Annotated[Sequence[float] | None, SPACING] = None
    levels: Annotated[
        int | None,
        Option(
            "The number of grey levels; 32 by default. With many levels, asm and entropy depend "
            "on the size of small objects.",
            label="Grey levels",
            limits=(2, MAX_LEVELS),
        ),
    ] = None
    bin_width: Annotated[
        float | None,
        Option(
            "The width of each grey level, in image intensity units, instead of a number of "
            "levels. No value is clipped.",
            label="Bin width",
            none_label="none",
            metavar="WIDTH",
        ),
    ] = None
    value_range: Annotated[
        Any | None,
        Option(
            "The values that the grey levels span: LOW HIGH, or a pair for each channel.",
            flag="--range",
            metavar="END",
            parse=_parse_ranges,
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bin_width is None:
            return
        if self.levels is not None:
            raise ValueError("Pass either levels or bin_width, not both.")
        if not (isinstance(self.bin_width, Real) and 0 < float(self.bin_width) < np.inf):
            raise ValueError(f"bin_width must be a positive number, not {self.bin_width!r}.")


@dataclass(frozen=True, kw_only=True)
class MeasureOptions(QuantizationOptions):
    """Which features a table has."""

    relations: Annotated[
        Sequence[Relation] | Relation,
        Option(
            "mc_INNER_OUTER, mr_RADIUS or glcm_DISTANCE; by default mc_2_5 mr_4.",
            metavar="NAME",
            parse=lambda tokens: list(map(_parse_relation, tokens)),
            format=get_relation_names,
        ),
    ] = DEFAULT_RELATIONS
    features: Annotated[
        str,
        Option(
            "The paper's six features, or Haralick's 13.",
            label="Features",
            choices={"paper": "The paper's six", "haralick": "Haralick's 13"},
        ),
    ] = "paper"
    pool_planes: Annotated[bool, Option("Sum each label's counts over all planes.")] = False
    channel_names: Annotated[
        Sequence[str] | None, Option("The suffix of each channel's columns.", metavar="NAME")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.list_relations():
            raise ValueError("relations is empty. Choose at least one relation: GLCM, MC or MR.")

    def list_relations(self) -> list[Relation]:
        """Return `relations` as a list; raise TypeError for an item that is not a relation."""
        relations = self.relations if isinstance(self.relations, Sequence) else [self.relations]
        return list(map(as_relation, relations))


@dataclass(frozen=True, kw_only=True)
class FeatureMapOptions(QuantizationOptions):
    """How features are computed in a sliding window."""

    window: Annotated[
        int,
        Option(
            "The width of the window around each pixel; an odd number.",
            label="Map window",
            limits=(3, MAX_WINDOWS[2]),
        ),
    ] = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window % 2 == 0:
            raise ValueError(f"window must be odd, so that it has a centre, not {self.window}.")
