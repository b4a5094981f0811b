"""Validation of scalar arguments, and seeding."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np

type Rng = int | np.random.Generator | None


class InsufficientDataError(ValueError):
    """Too few valid pixels. In a stack, the plane is skipped and the job continues."""


def check_integer(name: str, value: Any, min_value: int, max_value: int) -> int:
    """Return `value` if it is an integer in [min_value, max_value]; else raise ValueError."""
    if not isinstance(value, Integral) or not min_value <= int(value) <= max_value:
        raise ValueError(
            f"{name} must be an integer from {min_value} to {max_value:,}, not {value!r}."
        )
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`; else raise a ValueError that lists them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def draw_seed(rng: Rng) -> int:
    """Draw the seed from which all random streams of a job derive."""
    return int(np.random.default_rng(rng).integers(2**63))
