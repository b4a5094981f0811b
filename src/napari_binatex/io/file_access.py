"""Checks that all file formats share, with errors that name the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np

type PathLike = str | os.PathLike[str]


class PointsNotGridError(ValueError):
    """A file that was read as a grid holds scattered points."""


@contextmanager
def wrap_read_errors(path: PathLike) -> Iterator[Path]:
    """Convert any exception of a decoder into a ValueError that names the file."""
    try:
        yield Path(path)
    except FileNotFoundError, PermissionError, IsADirectoryError, MemoryError:
        raise
    except Exception as error:
        error_class = PointsNotGridError if isinstance(error, PointsNotGridError) else ValueError
        raise error_class(f"Cannot read {Path(path).name}: {error}") from error


def check_header_shape(shape: tuple[int, ...], limit: int) -> None:
    """Raise ValueError unless a header's `shape` has 1 to `limit` cells, before any allocation."""
    if min(shape) < 1 or prod(shape) > limit:
        raise ValueError(
            f"its header claims {' × '.join(map(str, shape))} cells; the limit is 1 to {limit:,}."
        )


def squeeze_to_plane(values: np.ndarray, suffix: str, is_colour: bool = False) -> np.ndarray:
    """Drop leading axes of length 1, for a format that holds no stacks."""
    plane_shape = values.shape[-3:] if is_colour else values.shape[-2:]
    if values.size != prod(plane_shape):
        raise ValueError(
            f"A {suffix} file holds one plane, but the image has shape {values.shape}. "
            f"Save a stack as .tif or .gslib."
        )
    return values.reshape(plane_shape)
