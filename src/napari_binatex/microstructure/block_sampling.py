"""Bounded samples of large images, and subsamples that estimate a texture's spatial variability."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np

from ..core.boxes import Box, find_bounding_box
from ..core.image_stack import (
    Array,
    ImageStack,
    compute_valid_mask,
    load_array,
    normalize_spacing,
    restrict_to_valid,
)
from ..core.parallel import map_parallel
from ..core.progress import track_progress
from ..core.tiling import Tile, list_tiles
from ..core.validation import InsufficientDataError

# Maximum number of pixels in a sample. A larger image is sampled in evenly distributed blocks.
MAX_SAMPLE_SIZE = 1 << 21
# Maximum axis length of a block, by ndim.
_MAX_BLOCK_LENGTHS = {2: 512, 3: 64}
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# More subsamples give a more stable range of distances, and take longer.
_SUBSAMPLE_COUNT = 64
# Maximum size of a subsample relative to its parent. Larger subsamples are too few to show the
# variability; smaller ones vary more, so that more dissimilar textures are accepted.
MAX_SUBSAMPLE_FRACTION = 1 / 8
# Maximum number of pixels counted per subsample. It bounds the run time; fewer would widen the
# range of distances.
_MAX_COUNTED_PIXELS = 1 << 14
# Candidate positions per subsample. The one that overlaps the parent's valid pixels most is used,
# as estimated from _PROBE_COUNT pixels.
_CANDIDATES_PER_SUBSAMPLE = 4
_PROBE_COUNT = 256


@dataclass(frozen=True)
class BlockSample:
    """Equally shaped blocks of an image. The blocks of a 2-D image have one plane."""

    channels: np.ndarray  # (channels, blocks, planes, rows, columns)
    valid_mask: np.ndarray  # (blocks, planes, rows, columns)
    spacing: tuple[float, ...]  # The pixel size along the two or three spatial axes.

    @classmethod
    def from_stack(cls, stack: ImageStack, region: Array, spacing: Any, name: str) -> BlockSample:
        """Load the region, or evenly distributed blocks of it if it exceeds MAX_SAMPLE_SIZE."""
        normalize_spacing(spacing, stack.ndim)  # Validation only: physical sizes are needed here.
        block_slices, shape = split_into_blocks(stack, region)
        block_slices = [
            block_slices[index]
            for index in sample_evenly(len(block_slices), max(MAX_SAMPLE_SIZE // prod(shape), 1))
        ]
        channels, valid_mask = load_blocks(stack, region, block_slices, shape)
        channels[:, ~valid_mask] = 0
        if not valid_mask.any():
            raise InsufficientDataError(
                f"There is nothing to compare: the {name} has no known pixels in its region."
            )
        pixel_size = stack.spacing if spacing is None else tuple(map(float, spacing))
        if stack.ndim == 2:
            return cls(channels[:, :, None], valid_mask[:, None], pixel_size)
        return cls(channels, valid_mask, pixel_size)

    @property
    def ndim(self) -> int:
        return len(self.spacing)

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.valid_mask))

    def get_values(self, channel_index: int) -> np.ndarray:
        """Return the valid pixels of a channel as a 1-D array."""
        return self.channels[channel_index][self.valid_mask]

    def remap_values(self, old_values: np.ndarray, new_values: np.ndarray) -> BlockSample:
        """Replace each of the ascending `old_values` with the matching entry of `new_values`."""
        value_indices = np.searchsorted(old_values, self.channels).clip(max=len(old_values) - 1)
        return replace(self, channels=new_values[value_indices])

    def normalize_range(self) -> BlockSample:
        """Divide integer pixels by the maximum of their dtype."""
        if self.channels.dtype.kind not in "iu":
            return self
        return replace(self, channels=self.channels / np.iinfo(self.channels.dtype).max)


def load_blocks(
    stack: ImageStack, region: Array, block_slices: list[tuple[Any, ...]], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return (channels, blocks, *shape) pixels, and the mask of the region's known pixels."""
    channels = np.zeros((len(stack.channels), len(block_slices), *shape), stack.pixels.dtype.type)
    valid_mask = np.zeros(channels.shape[1:], bool)
    for block_index, slices in enumerate(track_progress(block_slices)):
        blocks = [load_array(channel[slices]) for channel in stack.channels]
        target: Any = (block_index, *map(slice, blocks[0].shape))
        channels[:, *target] = blocks
        valid_mask[target] = True if region is None else load_array(region[slices]) != 0
        restrict_to_valid(blocks, valid_mask[target])
    # Keeps NaN out of later arithmetic.
    return np.nan_to_num(channels, copy=False, posinf=0, neginf=0), valid_mask


def sample_evenly(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly distributed indices in range(count), in ascending order."""
    if count <= max_count:
        return np.arange(count)
    # One index per stratum. Golden-ratio offsets avoid aliasing with rows and periodic patterns.
    strata = np.arange(max_count + 1)
    boundaries = strata * count // max_count
    return boundaries[:-1] + (np.diff(boundaries) * (strata[:-1] * _GOLDEN_RATIO % 1)).astype(int)


def split_into_blocks(
    stack: ImageStack, region: Array
) -> tuple[list[tuple[Any, ...]], tuple[int, ...]]:
    """Split the region's bounding box into equal blocks. Return non-empty blocks and the shape."""
    boxes = _find_occupied_boxes(stack, region)
    if not boxes:
        return [], (1,) * stack.ndim
    starts = np.array([[axis_slice.start for axis_slice in box] for box in boxes])
    stops = np.array([[axis_slice.stop for axis_slice in box] for box in boxes])
    corner = starts.min(axis=0)
    lengths = stops.max(axis=0) - corner
    shape = np.ones(len(lengths), int)
    shape[-stack.ndim :] = lengths[-stack.ndim :]
    if prod(shape) > MAX_SAMPLE_SIZE:
        block_counts = np.ceil(shape / _MAX_BLOCK_LENGTHS[stack.ndim])
        shape = np.ceil(shape / block_counts).astype(int)

    block_indices: set[tuple[int, ...]] = set()
    for first, last in zip((starts - corner) // shape, (stops - 1 - corner) // shape, strict=True):
        block_indices.update(product(*map(range, first, last + 1)))
    block_slices = []
    for start in corner + np.array(sorted(block_indices)) * shape:
        box = tuple(map(slice, start, start + shape))
        block_slices.append((*start[: -stack.ndim], *box[-stack.ndim :]))
    return block_slices, tuple(shape[-stack.ndim :].tolist())


def _find_occupied_boxes(stack: ImageStack, region: Array) -> list[Box]:
    """Return small boxes, over all axes, that together cover the valid pixels of the region."""
    pixels = stack.channels[0]
    if region is None and not (pixels.dtype.kind == "f" or np.ma.isMaskedArray(pixels)):
        return [tuple(slice(0, length) for length in stack.shape)]
    block_length = _MAX_BLOCK_LENGTHS[stack.ndim]

    def process_tile(tile: Tile, block: np.ndarray, region_block: Any) -> list[Box]:
        valid_mask = compute_valid_mask(block, region_block)
        corner = [*tile.leading_index, *(axis_slice.start for axis_slice in tile.slices[-3:])]
        block_shape = (block_length if stack.ndim == 3 else 1, block_length, block_length)
        intervals = [
            pairwise([*range(0, length, step), length])
            for length, step in zip(block.shape, block_shape, strict=True)
        ]
        boxes = []
        for bounds in product(*intervals):
            box = tuple(slice(*pair) for pair in bounds)
            if valid_mask is not None:
                if not valid_mask[box].any():
                    continue
                box = _shift_box(find_bounding_box(valid_mask[box]), [start for start, _ in bounds])
            box = _shift_box((slice(0, 1),) * len(tile.leading_index) + box, corner)
            boxes.append(box[-len(stack.shape) :])
        return boxes

    return [box for _, boxes in list_tiles(process_tile, pixels, region) for box in boxes]


def _shift_box(box: Box, shifts: list[int]) -> Box:
    return tuple(
        slice(axis_slice.start + shift, axis_slice.stop + shift)
        for axis_slice, shift in zip(box, shifts, strict=True)
    )


@dataclass(frozen=True)
class Subsamples:
    """Subsamples of one sample, the parent, that match another sample's footprint or size."""

    indices: np.ndarray  # (subsamples, pixels): flat indices into the parent.
    weight: float  # The number of a subsample's pixels that each index represents.
    # (pixels,): the matching flat indices into the other sample, if its footprint is used.
    source_indices: np.ndarray | None

    @property
    def size(self) -> float:
        """The number of pixels in each subsample."""
        return float(self.weight * self.indices.shape[1])

    @classmethod
    def draw(cls, parent: BlockSample, other: BlockSample) -> Subsamples:
        """Use the footprint of `other` if it fits in `parent`, and otherwise compact windows."""
        # A fixed seed makes the comparison a function of the two textures alone.
        rng = np.random.default_rng(0)
        max_size = max(int(parent.size * MAX_SUBSAMPLE_FRACTION), 1)
        has_same_spacing = parent.ndim == other.ndim and np.allclose(
            parent.spacing, other.spacing, 0.1, 0
        )
        if has_same_spacing and other.size <= max_size:
            return _draw_footprints(parent, other, rng)
        return _draw_windows(
            parent, min(max(round(compute_equivalent_size(parent, other)), 1), max_size), rng
        )

    def select_indices(self, count_mask: np.ndarray) -> np.ndarray:
        """Return the indices that correspond to the other sample's pixels in `count_mask`."""
        if self.source_indices is None:
            return self.indices
        return np.ascontiguousarray(self.indices[:, count_mask.ravel()[self.source_indices]])


def compute_equivalent_size(parent: BlockSample, other: BlockSample) -> float:
    """Return the number of pixels of `parent` that hold as much information as `other`."""
    extent = other.size * prod(other.spacing)
    if other.ndim > parent.ndim:
        # Adjacent planes are correlated, but a cube has at least three independent sections, and a
        # thin slab has at least its largest face.
        depths = np.multiply(other.valid_mask.shape[1:], other.spacing)
        extent = max(3 * extent ** (2 / 3), extent / depths.min())
    return extent / prod(parent.spacing)


def _draw_footprints(
    parent: BlockSample, other: BlockSample, rng: np.random.Generator
) -> Subsamples:
    """Translate the footprint of `other` to random positions in `parent`, with wrap-around."""
    shape = parent.valid_mask.shape
    source_indices = np.flatnonzero(other.valid_mask)[
        sample_evenly(other.size, _MAX_COUNTED_PIXELS)
    ]
    points = np.array(np.unravel_index(source_indices, other.valid_mask.shape))
    probes = points[:, sample_evenly(len(source_indices), _PROBE_COUNT)]

    def shift_points(points: np.ndarray, shift: np.ndarray) -> np.ndarray:
        return np.asarray(np.ravel_multi_index(tuple(points + shift[:, None]), shape, mode="wrap"))

    indices = []
    for targets in rng.choice(
        np.flatnonzero(parent.valid_mask), (_SUBSAMPLE_COUNT, _CANDIDATES_PER_SUBSAMPLE)
    ):
        # Each shift maps a pixel of the footprint to a valid pixel of the parent.
        anchors = rng.choice(probes.T, _CANDIDATES_PER_SUBSAMPLE)
        shifts = np.transpose(np.unravel_index(targets, shape)) - anchors
        overlaps = [parent.valid_mask.flat[shift_points(probes, shift)].sum() for shift in shifts]
        indices.append(shift_points(points, shifts[np.argmax(overlaps)]))
    return Subsamples(np.array(indices), other.size / len(source_indices), source_indices)


def _draw_windows(parent: BlockSample, size: int, rng: np.random.Generator) -> Subsamples:
    """Select the `size` pixels nearest to each of several random centres."""
    counted_size = min(size, _MAX_COUNTED_PIXELS)
    candidates = np.flatnonzero(parent.valid_mask)[
        sample_evenly(parent.size, parent.size * counted_size // size)
    ]
    coordinates = np.unravel_index(candidates, parent.valid_mask.shape)
    spacing = (0, 0, *parent.spacing)[-4:]

    def find_nearest(centre: int) -> np.ndarray:
        distances = np.zeros(len(candidates), np.float32)
        for coordinate, length, pixel_size in zip(
            coordinates, parent.valid_mask.shape, spacing, strict=True
        ):
            offsets = abs(np.arange(length) - coordinate[centre])
            np.maximum(
                distances, (offsets * pixel_size).astype(np.float32)[coordinate], out=distances
            )
        # Sorted, so that counting reads memory sequentially.
        return np.sort(candidates[np.argpartition(distances, counted_size - 1)[:counted_size]])

    centres = rng.integers(len(candidates), size=_SUBSAMPLE_COUNT).tolist()
    return Subsamples(
        np.array(list(map_parallel(find_nearest, centres))), size / counted_size, None
    )
