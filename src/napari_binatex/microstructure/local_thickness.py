"""Local thickness, and the pore size distributions by thickness and by intrusion.

Each voxel of the phase is the centre of a ball that reaches to the nearest voxel of another phase.
The border of the sample is no wall. Lengths here are in units of the smallest voxel size, and
radii are squared, so that they are exact integers on cubic voxels.

References
----------
T. Hildebrand and P. Rüegsegger, A new method for the model-independent assessment of thickness in
three-dimensional images, Journal of Microscopy 185, 1997.
"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy import uint64

from ..core.jit import inline, kernel
from ..core.parallel import get_thread_count, run_parallel
from ..core.progress import progress_range
from .microstructure_options import SizeOptions
from .phase_volume import PhaseVolume

BYTES_PER_VOXEL = 40
# A voxel on the surface of a ball is outside it, however the two distances were rounded.
_INSIDE_FACTOR = 1 - 1e-6
# The most rows of the table that tells when one ball contains its neighbour's.
_MAX_TABLE_ROWS = 1 << 18
# The most voxels in a box whose balls are tested voxel by voxel.
_LEAF_VOXELS = 64
# The most voxels in one task of a thread.
_TASK_VOXELS = 1 << 20
# A box of `_TASK_VOXELS`, or of one larger plane, is halved fewer times than this.
_MAX_DEPTH = 40


def compute_local_thickness(
    image: Any, phase: Any = None, *, spacing: Any = None, region: Any = None
) -> np.ndarray:
    """Return the diameter of the largest ball that lies in the phase and contains each voxel.

    Parameters
    ----------
    image : 2-D or 3-D array of up to 64 values
    phase : number, optional
        The value of the pores, or of the solid to measure; by default the larger of two.
    spacing : sequence of numbers, optional
        The size of a voxel along each axis. Diameters are in its unit.
    region : array, optional
        The sample is where this is non-zero. Its border, like the image's, is no wall.

    Returns
    -------
    float32 array
        Diameters, and 0 outside the phase. A ball's radius is the distance from its centre to
        the centre of the nearest voxel of another phase.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> stripes = [[0, 1, 1, 1, 1, 0, 1, 1, 0]] * 9
    >>> bt.compute_local_thickness(stripes, spacing=(0.5, 0.5))[0].tolist()
    [0.0, 2.0, 2.0, 2.0, 2.0, 0.0, 1.0, 1.0, 0.0]
    """
    volume = PhaseVolume.from_image(image, region, spacing, bytes_per_voxel=BYTES_PER_VOXEL)
    return volume.to_image_grid(compute_diameters(volume, volume.select_phase(phase)), 0)


def compute_size_distribution(
    image: Any,
    phase: Any = None,
    *,
    method: str = "thickness",
    spacing: Any = None,
    region: Any = None,
) -> pd.DataFrame:
    """Return the pore size distribution: the fraction of the phase that has each diameter.

    Parameters
    ----------
    image, phase, spacing, region
        As for `compute_local_thickness`.
    method : {"thickness", "intrusion"}
        "thickness" takes each voxel's local thickness. "intrusion" counts only the balls that can
        travel to the voxel from the border of the sample, as in mercury porosimetry: a cavity gets
        the diameter of its widest throat, and a closed pore gets 0.

    Returns
    -------
    DataFrame
        A row for each distinct `diameter`, ascending, with its `volume_fraction` of the phase and
        the `cumulative_fraction` up to it. It has no rows if the phase is absent.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.compute_size_distribution([[0, 1, 1, 1, 1, 1, 1, 0, 1, 1, 0]] * 9)
       diameter  volume_fraction  cumulative_fraction
    0       2.0             0.25                 0.25
    1       6.0             0.75                 1.00
    """
    options = SizeOptions.from_arguments(locals())
    volume = PhaseVolume.from_image(image, region, spacing, bytes_per_voxel=BYTES_PER_VOXEL)
    mask = volume.select_phase(phase)
    return tabulate_diameters(compute_diameters(volume, mask, options.method)[mask])


def tabulate_diameters(diameters: np.ndarray) -> pd.DataFrame:
    """Return the table of `compute_size_distribution`, given the diameter of each voxel."""
    unique_diameters, counts = np.unique(diameters, return_counts=True)
    columns = {
        "diameter": unique_diameters.astype(float),
        "volume_fraction": counts / counts.sum(),
        "cumulative_fraction": counts.cumsum() / counts.sum(),
    }
    return pd.DataFrame(columns)


def compute_diameters(
    volume: PhaseVolume, mask: np.ndarray, method: str = "thickness"
) -> np.ndarray:
    """Return the diameter of each voxel of `mask`, over the bounding box of `volume`."""
    is_wall = ~mask if volume.valid_mask is None else ~mask & volume.valid_mask
    if not is_wall.any():
        raise ValueError("The phase fills the whole sample, so its thickness has no bound.")
    unit = volume.voxel_size[-volume.ndim :].min()
    steps = (volume.voxel_size / unit).round(6)
    with progress_range(0, 0.3):
        squared_radii = _compute_squared_distances(is_wall, steps)
    squared_radii *= mask
    if method == "intrusion":
        squared_radii = _restrict_to_accessible(squared_radii, volume)
    centres = _find_maximal_balls(squared_radii, steps)
    centre_radii = squared_radii.ravel()[centres]
    order = np.argsort(centre_radii)[::-1]
    balls = np.empty((len(centres), 4), np.float32)
    balls[:, :3] = np.transpose(np.unravel_index(centres[order], mask.shape))
    balls[:, 3] = centre_radii[order]

    result = squared_radii  # A voxel's own ball is a lower bound.

    def cover_slab(start: int) -> None:
        stop = min(start + slab_depth, len(mask))
        _cover_with_balls(balls, tuple(steps.astype(np.float32)), start, stop, mask, result)

    slab_depth = max(_TASK_VOXELS // mask[0].size, 8)
    with progress_range(0.4, 0.6):
        run_parallel(cover_slab, range(0, len(mask), slab_depth))
    np.sqrt(result, out=result)
    result *= np.float32(2 * unit)
    return result


def _compute_squared_distances(is_wall: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distance to the nearest wall voxel.

    scipy's transform would take several times as long as all the rest, and ten times the memory.
    """
    distances = np.where(is_wall, np.float32(0), np.float32(np.inf))
    for axis in reversed(range(3)):
        lines = distances.reshape(int(np.prod(distances.shape[:axis])), distances.shape[axis], -1)
        parts = np.array_split(lines, get_thread_count())
        run_parallel(partial(_transform_lines, steps[axis] ** 2), parts)
    return distances


@kernel
def _transform_lines(squared_step: float, lines: np.ndarray) -> None:
    """Replace f by min over j of f[j] + squared_step (i - j)², along the middle axis.

    The minimum is the lower envelope of one parabola for each j. A zero hides every parabola
    beyond it, so each run of non-zero values is transformed by itself.
    """
    outer_count, length, inner_count = lines.shape
    vertices = np.empty(length + 1)
    heights = np.empty(length + 1)
    starts = np.empty(length + 1)  # Where each parabola of the envelope becomes the lowest.
    for outer in range(outer_count):
        for inner in range(inner_count):
            line = lines[outer, :, inner]
            stop = 0
            while stop < length:
                start = stop
                while stop < length and line[uint64(stop)] != 0:
                    stop += 1
                if stop == start:
                    stop += 1
                    continue
                count = 0
                for j in range(max(start - 1, 0), min(stop + 1, length)):
                    height = line[uint64(j)] / squared_step
                    if height == np.inf:
                        continue
                    crossing = -np.inf
                    while count:
                        vertex = vertices[count - 1]
                        crossing = (j + vertex + (height - heights[count - 1]) / (j - vertex)) / 2
                        if crossing > starts[count - 1]:
                            break
                        count -= 1
                    vertices[count], heights[count], starts[count] = j, height, crossing
                    count += 1
                lowest = 0
                for i in range(start, stop if count else start):
                    while lowest + 1 < count and starts[lowest + 1] <= i:
                        lowest += 1
                    offset = i - vertices[lowest]
                    line[uint64(i)] = (heights[lowest] + offset * offset) * squared_step


def _restrict_to_accessible(squared_radii: np.ndarray, volume: PhaseVolume) -> np.ndarray:
    """Return the largest squared radius at which a ball can travel to each voxel from outside."""
    padded = np.pad(squared_radii, 1)
    # The outside admits any ball. A plane has no outside above or below.
    accessible = np.zeros_like(padded)
    accessible[slice(1, 2) if volume.ndim == 2 else ...] = np.inf
    interior = (slice(1, -1),) * 3
    accessible[interior] = 0
    if volume.valid_mask is not None:
        accessible[interior][~volume.valid_mask] = np.inf
    voxels = np.flatnonzero(padded)
    voxels = voxels[np.argsort(padded.ravel()[voxels])[::-1]]
    strides = np.array(padded.strides) // padded.itemsize
    offsets = np.concatenate([strides, -strides])
    _flood_by_radius(padded.ravel(), voxels, offsets, np.empty_like(voxels), accessible.ravel())
    return np.minimum(accessible[interior], squared_radii)


@kernel
def _flood_by_radius(
    radii: np.ndarray,
    voxels: np.ndarray,
    offsets: np.ndarray,
    stack: np.ndarray,
    accessible: np.ndarray,
) -> None:
    """Visit `voxels` by descending radius. One beside an accessible voxel opens all behind it."""
    for throat in voxels:
        is_reached = False
        for offset in offsets:
            is_reached |= accessible[throat + offset] > 0
        if accessible[throat] or not is_reached:
            continue
        radius = accessible[throat] = radii[throat]
        stack[0] = throat
        stack_size = 1
        while stack_size:
            stack_size -= 1
            voxel = stack[stack_size]
            for offset in offsets:
                if radii[voxel + offset] >= radius and not accessible[voxel + offset]:
                    accessible[voxel + offset] = radius
                    stack[stack_size] = voxel + offset
                    stack_size += 1


def _find_maximal_balls(squared_radii: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the flat indices of the balls that no neighbouring voxel's ball contains."""
    max_squared_radius = float(squared_radii.max())
    bin_width = max(max_squared_radius // _MAX_TABLE_ROWS, 1.0)
    extents = np.minimum(np.sqrt(max_squared_radius) // steps + 1, squared_radii.shape).astype(int)
    table = np.zeros((int(max_squared_radius / bin_width) + 2, 8))
    _tabulate_farthest_voxels(extents, steps, bin_width, table)
    np.maximum.accumulate(table, out=table)

    padded = np.pad(squared_radii, 1)
    # Face neighbours first, since they are the likeliest to contain a ball.
    shifts = np.array(sorted(product((-1, 0, 1), repeat=3), key=np.count_nonzero)[1:])
    shifts = shifts[(abs(shifts) < squared_radii.shape).all(axis=1)]
    offsets = shifts @ padded.strides // padded.itemsize
    is_maximal = np.zeros(squared_radii.shape, bool)
    _mark_maximal_balls(padded, offsets, abs(shifts) @ (4, 2, 1), table, bin_width, is_maximal)
    return np.flatnonzero(is_maximal)


@kernel
def _tabulate_farthest_voxels(
    extents: np.ndarray, steps: np.ndarray, bin_width: float, table: np.ndarray
) -> None:
    """For the voxels at each squared distance from a centre, find the largest to each neighbour.

    A column's three bits say along which axes the neighbour is shifted. Row k has the voxels that
    a squared radius of up to k × `bin_width` includes first.
    """
    for z in range(extents[0]):
        for y in range(extents[1]):
            for x in range(extents[2]):
                for column in range(8):
                    dz = (z + (column >> 2)) * steps[0]
                    dy = (y + (column >> 1 & 1)) * steps[1]
                    dx = (x + (column & 1)) * steps[2]
                    squared_distance = dz * dz + dy * dy + dx * dx
                    if column == 0:
                        row = int(squared_distance / bin_width) + 1
                    if row < len(table):
                        table[row, column] = max(table[row, column], squared_distance)


@kernel
def _mark_maximal_balls(
    padded: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    table: np.ndarray,
    bin_width: float,
    is_maximal: np.ndarray,
) -> None:
    depth, height, width = is_maximal.shape
    flat = padded.ravel()
    for z in range(depth):
        for y in range(height):
            row_start = ((z + 1) * (height + 2) + y + 1) * (width + 2) + 1
            for x in range(width):
                squared_radius = flat[uint64(row_start + x)]
                if not squared_radius:
                    continue
                row = uint64(np.ceil(squared_radius / bin_width))
                for k in range(len(offsets)):
                    neighbour = flat[uint64(row_start + x + offsets[k])]
                    required = table[row, uint64(columns[k])]
                    if (neighbour > squared_radius) & (neighbour * _INSIDE_FACTOR > required):
                        break
                else:
                    is_maximal[z, y, x] = True


@kernel
def _cover_with_balls(
    balls: np.ndarray,
    steps: tuple[np.float32, ...],
    start_plane: int,
    stop_plane: int,
    mask: np.ndarray,
    result: np.ndarray,
) -> None:
    """Raise `result` to the squared radius of each ball that covers a voxel of `mask`.

    `balls` is (z, y, x, squared radius), the largest first. The planes are halved into boxes, depth
    first. A box keeps its parent's balls that touch it, up to the first that contains it.
    """
    # The balls of the current box follow those of its ancestors.
    candidates = balls.copy()
    # For each pending box: its first and last index along each axis, and its parent's candidates.
    boxes = np.empty((_MAX_DEPTH, 8), np.int64)
    for k, value in enumerate(
        (start_plane, 0, 0, stop_plane - 1, mask.shape[1] - 1, mask.shape[2] - 1, 0, len(balls))
    ):
        boxes[0, k] = value
    voxels = np.zeros((4, _LEAF_VOXELS), np.float32)
    box_count = 1
    while box_count:
        box_count -= 1
        box = boxes[box_count]
        start = box[7]
        if 2 * start - box[6] > len(candidates):
            candidates = np.concatenate((candidates, candidates))
        count = _select_balls(candidates[box[6] : start], steps, box, candidates[start:])
        stop = start + np.int64(count)
        if stop == start:
            continue
        lengths = (box[3] - box[0], box[4] - box[1], box[5] - box[2])
        if (lengths[0] + 1) * (lengths[1] + 1) * (lengths[2] + 1) <= _LEAF_VOXELS:
            _cover_leaf(candidates[start:stop], steps, box, voxels, mask, result)
            continue
        longest_axis = 0
        for axis in (1, 2):
            if lengths[axis] * steps[axis] > lengths[longest_axis] * steps[longest_axis]:
                longest_axis = axis
        box[6], box[7] = start, stop
        for k in range(8):
            boxes[box_count + 1, k] = box[k]
        box[3 + longest_axis] = box[longest_axis] + lengths[longest_axis] // 2
        boxes[box_count + 1, longest_axis] = box[3 + longest_axis] + 1
        box_count += 2


@inline
def _select_balls(
    balls: np.ndarray, steps: tuple[np.float32, ...], box: np.ndarray, selected: np.ndarray
) -> int:
    """Copy the balls that touch a box, up to the first that contains it. Return their number."""
    first = (np.float32(box[0]), np.float32(box[1]), np.float32(box[2]))
    last = (np.float32(box[3]), np.float32(box[4]), np.float32(box[5]))
    count = uint64(0)
    for ball in range(len(balls)):
        nearest = farthest = np.float32(0)
        for axis in range(3):
            before, after = first[axis] - balls[ball, axis], balls[ball, axis] - last[axis]
            nearest += np.square(max(before, after, np.float32(0)) * steps[axis])
            farthest += np.square(min(before, after) * steps[axis])
        for k in range(4):
            selected[count, k] = balls[ball, k]
        limit = balls[ball, 3] * np.float32(_INSIDE_FACTOR)
        count += uint64(nearest < limit)
        if farthest < limit:
            break
    return int(count)


@inline
def _cover_leaf(
    balls: np.ndarray,
    steps: tuple[np.float32, ...],
    box: np.ndarray,
    voxels: np.ndarray,
    mask: np.ndarray,
    result: np.ndarray,
) -> None:
    """Test each ball against all the voxels of a box at once, until none can grow any more.

    `voxels` is (4, `_LEAF_VOXELS`) to work in: positions within the box, and squared radii.
    """
    count = 0
    for z in range(box[0], box[3] + 1):
        for y in range(box[1], box[4] + 1):
            for x in range(box[2], box[5] + 1):
                voxels[0, count] = (z - box[0]) * steps[0]
                voxels[1, count] = (y - box[1]) * steps[1]
                voxels[2, count] = (x - box[2]) * steps[2]
                voxels[3, count] = result[z, y, x] if mask[z, y, x] else np.inf
                count += 1
    for k in range(count, _LEAF_VOXELS):
        voxels[3, k] = np.inf
    for ball in range(len(balls)):
        squared_radius = balls[ball, 3]
        limit = squared_radius * np.float32(_INSIDE_FACTOR)
        ball_z = (balls[ball, 0] - np.float32(box[0])) * steps[0]
        ball_y = (balls[ball, 1] - np.float32(box[1])) * steps[1]
        ball_x = (balls[ball, 2] - np.float32(box[2])) * steps[2]
        can_grow = False
        for k in range(_LEAF_VOXELS):
            dz, dy, dx = voxels[0, k] - ball_z, voxels[1, k] - ball_y, voxels[2, k] - ball_x
            is_smaller = voxels[3, k] < squared_radius
            is_covered = dz * dz + dy * dy + dx * dx < limit
            voxels[3, k] = squared_radius if is_smaller & is_covered else voxels[3, k]
            can_grow |= is_smaller & ~is_covered
        if not can_grow:
            break
    count = 0
    for z in range(box[0], box[3] + 1):
        for y in range(box[1], box[4] + 1):
            for x in range(box[2], box[5] + 1):
                result[z, y, x] = voxels[3, count] if mask[z, y, x] else 0
                count += 1
