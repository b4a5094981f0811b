"""Boxes in any number of dimensions, as one slice per axis."""

from collections.abc import Sequence

import numpy as np

type Box = tuple[slice, ...]

_UNBOUNDED = 1 << 62


def expand_box(
    box: Sequence[slice], margin: int | Sequence[int], shape: Sequence[int] | None = None
) -> Box:
    """Expand `box` by `margin` (a scalar, or one per axis), clipped to an array of `shape`."""
    margins = [margin] * len(box) if isinstance(margin, int | np.integer) else margin
    limits = [_UNBOUNDED] * len(box) if shape is None else shape
    return tuple(
        slice(max(axis_slice.start - axis_margin, 0), min(axis_slice.stop + axis_margin, limit))
        for axis_slice, axis_margin, limit in zip(box, margins, limits, strict=True)
    )


def to_relative_box(box: Sequence[slice], frame: Sequence[slice]) -> Box:
    """Return `box` in coordinates relative to the origin of `frame`."""
    return tuple(
        slice(axis_slice.start - frame_slice.start, axis_slice.stop - frame_slice.start)
        for axis_slice, frame_slice in zip(box, frame, strict=True)
    )


def intersect_boxes(box: Sequence[slice], other: Sequence[slice]) -> Box | None:
    """Return the intersection of two boxes, or None if it is empty."""
    intersection = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, other, strict=True)
    )
    return intersection if min(get_box_shape(intersection)) > 0 else None


def get_box_shape(box: Sequence[slice]) -> tuple[int, ...]:
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in box)


def find_bounding_box(mask: np.ndarray) -> Box:
    """Return the bounding box of the non-zero pixels. `mask` must have at least one."""
    box = []
    while mask.ndim:  # Each iteration bounds the first axis, then reduces over it.
        nonzero_indices = np.flatnonzero(mask.any(tuple(range(1, mask.ndim))))
        box.append(slice(int(nonzero_indices[0]), int(nonzero_indices[-1]) + 1))
        mask = np.asarray(mask[box[-1]].any(0))
    return tuple(box)
