"""The options of classifying, of segmenting, and of splitting a class into objects."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from ..core.options import Option, Options

# Objects are labelled in memory, at about 50 bytes per pixel of one plane or volume.
MAX_SPLIT_PIXELS = 1 << 28
CLASSIFIER_METHODS = {
    "multiscale": "Multiscale",
    "mcmr": "MC and MR (the paper)",
    "mc": "MC (the paper)",
    "mr": "MR (the paper)",
    "glcm": "GLCM (the paper)",
}


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(Options):
    """How a classifier is trained, and how its predictions are shown."""

    method: Annotated[
        str,
        Option(
            "Multiscale is the most accurate. The others are the paper's.",
            label="Method",
            choices=CLASSIFIER_METHODS,
        ),
    ] = "multiscale"
    mark_unfamiliar: Annotated[
        bool,
        Option(
            "Show objects that are unlike all the examples in grey, not as their likeliest class.",
            label="Show the unfamiliar in grey",
        ),
    ] = True


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(Options):
    """How a segmenter is trained, and what it returns."""

    rotation_invariant: Annotated[
        bool,
        Option(
            "Find a texture at any rotation. Otherwise direction tells classes apart.",
            label="At any angle",
        ),
    ] = False
    confidence: Annotated[
        bool,
        Option("Add a layer that is dark where the class is uncertain.", label="Confidence layer"),
    ] = False


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Options):
    """How one class of a segmentation becomes numbered objects."""

    part_touching: Annotated[
        bool,
        Option(
            "Cut touching objects apart at their necks.",
            label="Part touching objects",
            flag="--keep-touching",
        ),
    ] = True
    min_size: Annotated[
        int,
        Option(
            "Drop objects of fewer pixels.",
            label="Smallest object",
            limits=(1, MAX_SPLIT_PIXELS),
        ),
    ] = 1


def check_class_colours(colours: Any) -> dict[Any, str]:
    """Return `colours` as {class: "#rrggbb"}, or an empty dict for None; else raise ValueError."""
    colours = {} if colours is None else colours
    is_valid = isinstance(colours, Mapping) and all(
        isinstance(colour, str) and re.fullmatch("#[0-9a-fA-F]{6}", colour)
        for colour in colours.values()
    )
    if not is_valid:
        raise ValueError(f"class_colours must map classes to '#rrggbb', but is {colours!r}.")
    return dict(colours)
