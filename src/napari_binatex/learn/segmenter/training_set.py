"""The annotated parts of a segmenter's training images, and their alignment in intensity.

A fitted segmenter retains a bounded part of them, so that its training can be continued.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha1
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from numpy import float32

from ...cooccurrence.quantization import ValueRange, resolve_channel_ranges
from ...core.boxes import Box, expand_box, get_box_shape, intersect_boxes, to_relative_box
from ...core.image_stack import Array, ImageStack, load_array
from ...core.label_index import as_labels
from ...core.progress import track_progress
from ...core.tiling import Tile, Tiling
from ..intensity_correction import (
    Correction,
    IntensityReference,
    Mode,
    format_ranges,
)
from ..intensity_mixture import Cells, IntensityMixture, sample_blocks
from ..resampling import TileGrid, Zoom, zoom_spacing
from .segmentation_model import BlockStatistics, get_tile_geometry

# The reference describes at most this many frames.
_MAX_REFERENCE_FRAMES = 16
# Of the background's area to the largest class's. Label order decides only between similar areas.
_MIN_BACKGROUND_RATIO = 0.55
# Of two frames' class levels, in squared units. Textures of one mean differ by less.
_MIN_OPPOSITE_COVARIANCE = 0.1
# Retained bytes of pixels and of statistics. Base64 adds a third to both in a model file.
_MAX_PIXEL_BYTES = 11_000_000
_MAX_STATISTICS_BYTES = 2_000_000
_MAX_RETAINED_FRAMES = 256
# If the tiles exceed that, crops around annotated pixels are retained. The radius of their
# annotated part and their halo, along planes, rows and columns:
_CROP_RADII = (0, 32, 32)
_CROP_HALOS = (10, 24, 24)


class AnnotatedTile(NamedTuple):
    """A padded tile. Until it is retained, its arrays are views of the image, and may be lazy."""

    channels: Sequence[Array]
    annotations: Array
    grid: TileGrid
    labels: tuple[int, ...]  # Those that are painted within `grid.inner_slices`.

    @property
    def nbytes(self) -> int:
        """The size once retained, with a byte for each annotation."""
        itemsize = _get_retained_dtype(self.channels[0]).itemsize
        return prod(get_box_shape(self.grid.box)) * (len(self.channels) * itemsize + 1)

    def read_annotations(self) -> np.ndarray:
        """Return int64 labels, which are 0 in the halo."""
        annotations = np.zeros(self.annotations.shape, np.int64)
        inner_slices = self.grid.inner_slices
        annotations[inner_slices] = as_labels(load_array(self.annotations[inner_slices]))
        return annotations

    def replace_annotations(self, annotations: np.ndarray) -> AnnotatedTile:
        bounds = map(np.min_scalar_type, (annotations.min(), annotations.max()))
        compact = annotations.astype(np.result_type(*bounds))
        return self._replace(annotations=compact, labels=_list_labels(annotations))

    def copy_into_memory(self) -> AnnotatedTile:
        """Return a tile with plain arrays that share no memory with the image."""
        channels = [
            np.ma.filled(load_array(channel).astype(_get_retained_dtype(channel)), np.nan)
            for channel in self.channels
        ]
        return self.replace_annotations(self.read_annotations())._replace(channels=channels)

    def iter_crops(self, label: int) -> Iterator[AnnotatedTile]:
        """Yield small tiles, in random order, that hold each annotation of `label` once."""
        positions = np.argwhere(self.read_annotations() == label)
        positions = np.random.default_rng(0).permutation(positions)
        ndim = positions.shape[1]
        shape = self.annotations.shape
        while len(positions):
            centre = [slice(index, index + 1) for index in positions[0].tolist()]
            inner_box = expand_box(centre, _CROP_RADII[-ndim:], shape)
            box = expand_box(inner_box, _CROP_HALOS[-ndim:], shape)
            is_covered = (abs(positions - positions[0]) <= _CROP_RADII[-ndim:]).all(1)
            annotations = np.zeros(get_box_shape(box), np.int64)
            annotations[*(positions[is_covered] - [s.start for s in box]).T] = label
            positions = positions[~is_covered]
            image_box = tuple(
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(self.grid.box, box, strict=True)
            )
            grid = self.grid._replace(box=image_box, inner_slices=to_relative_box(inner_box, box))
            channels = [channel[box] for channel in self.channels]
            yield AnnotatedTile(channels, annotations, grid, (label,))


def _get_retained_dtype(channel: Array) -> np.dtype:
    is_masked = np.ma.isMaskedArray(getattr(channel, "_meta", channel))
    is_compact = channel.dtype.kind in "iu" and channel.dtype.itemsize <= 2 and not is_masked
    return np.dtype(channel.dtype.name if is_compact else float32)


def _list_labels(annotations: np.ndarray) -> tuple[int, ...]:
    return tuple(np.unique(as_labels(annotations[annotations != 0])).tolist())


@dataclass(frozen=True)
class Frame:
    """An annotated plane or volume of a training image."""

    image_index: int
    digest: str  # Identifies the frame when it is passed again.
    dtype: str
    spacing: tuple[float, ...]  # Relative, after the zoom.
    ranges: np.ndarray  # (channels, 2)
    cells: Cells
    blocks: BlockStatistics
    tiles: list[AnnotatedTile]

    @property
    def labels(self) -> set[int]:
        return {label for tile in self.tiles for label in tile.labels}


def locate_tile(
    tile: Tile, stack: ImageStack, zoom: Zoom | None
) -> tuple[tuple[int, ...], TileGrid]:
    """Return the index of a tile's frame in `stack`, and the tile's position in that frame."""
    ndim = stack.ndim
    index = (*tile.leading_index, tile.planes.start)[: len(stack.leading_shape)]
    shape = stack.shape[-ndim:]
    box: Box = expand_box(tile.slices[-ndim:], tile.halo[-ndim:], shape)
    return index, TileGrid(box, tile.inner_slices[-ndim:], shape, zoom)


def extract_frames(
    image_index: int, stack: ImageStack, annotations: Array, zoom: Zoom | None
) -> list[Frame]:
    """Return the annotated frames of an image. Their tiles are those of prediction."""
    tiling = Tiling([annotations], *get_tile_geometry(stack.spacing, zoom, with_texture=True))
    frame_tiles: dict[tuple[int, ...], list[AnnotatedTile]] = {}
    for tile in track_progress(tiling.tiles):
        block = load_array(tiling.stacks[0][tile.slices])
        if len(planes := np.flatnonzero(block.any((1, 2))) + tile.planes.start):
            cropped = replace(tile, planes=slice(int(planes[0]), int(planes[-1]) + 1))
            index, grid = locate_tile(cropped, stack, zoom)
            labels, *channels = (a[*index, *grid.box] for a in (annotations, *stack.channels))
            annotated_tile = AnnotatedTile(channels, labels, grid, _list_labels(block))
            frame_tiles.setdefault(index, []).append(annotated_tile)
    if not frame_tiles:
        return []

    ranges = np.array(resolve_channel_ranges(stack, None, None, stretch_dim=True), float)
    spacing = zoom_spacing(stack.spacing, zoom)
    frames = []
    for index, tiles in frame_tiles.items():
        blocks = sample_blocks([channel[index] for channel in stack.channels], zoom)
        cells = Cells.from_blocks(blocks)
        if not cells.size:  # The blocks missed a small sample, or its pixels are isolated.
            cells = Cells(
                ranges.astype(float32), np.zeros_like(ranges, float32), np.zeros((2, 2), float32)
            )
        digest = sha1(blocks.values.data, usedforsecurity=False)
        digest.update(str(tiles[0].grid.image_shape).encode())
        statistics = BlockStatistics.from_blocks(blocks)
        dtype = stack.pixels.dtype.name
        frames.append(
            Frame(image_index, digest.hexdigest(), dtype, spacing, ranges, cells, statistics, tiles)
        )
    return frames


def merge_frames(old_frames: Sequence[Frame], new_frames: Sequence[Frame]) -> list[Frame]:
    """Append `new_frames`, and renumber the images from 0.

    An old image that is passed again joins the new one, whose annotations override its own.
    """
    new_by_digest = {frame.digest: frame for frame in new_frames}
    # Images are ordered by (is new, index).
    keys = {
        frame.image_index: (True, new_by_digest[frame.digest].image_index)
        for frame in old_frames
        if frame.digest in new_by_digest
    }
    keyed_frames = []
    for frame in old_frames:
        tiles = frame.tiles
        if frame.digest in new_by_digest:
            new_tiles = new_by_digest[frame.digest].tiles
            tiles = [_erase_annotations(tile, new_tiles) for tile in tiles]
        if tiles := [tile for tile in tiles if tile.labels]:
            key = keys.get(frame.image_index, (False, frame.image_index))
            keyed_frames.append((key, replace(frame, tiles=tiles)))
    keyed_frames += [((True, frame.image_index), frame) for frame in new_frames]
    order = sorted({key for key, _ in keyed_frames})
    return [replace(frame, image_index=order.index(key)) for key, frame in keyed_frames]


def _erase_annotations(tile: AnnotatedTile, new_tiles: list[AnnotatedTile]) -> AnnotatedTile:
    annotations = tile.read_annotations()
    for new_tile in new_tiles:
        if (box := intersect_boxes(tile.grid.box, new_tile.grid.box)) is not None:
            painted = new_tile.read_annotations()[to_relative_box(box, new_tile.grid.box)] != 0
            annotations[to_relative_box(box, tile.grid.box)][painted] = 0
    return tile.replace_annotations(annotations)


def sort_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Return `frames` in an order that depends only on their content, with most classes first."""
    return sorted(
        frames, key=lambda frame: (-len(frame.labels), frame.digest, sorted(frame.labels))
    )


def _measure_class_levels(frame: Frame) -> dict[int, np.ndarray]:
    """Return the (channels,) median of each label's valid pixels, in the first tile that has it."""
    levels = {}
    for label in sorted(frame.labels):
        tile = next(tile for tile in frame.tiles if label in tile.labels)
        mask = tile.read_annotations() == label
        painted = [load_array(channel)[mask] for channel in tile.channels]
        values = np.ma.array(painted, float).filled(np.nan)
        if (is_valid := np.isfinite(values).all(0)).any():
            levels[label] = np.median(values[:, is_valid], 1)
    return levels


def _stack_class_levels(levels: dict[int, np.ndarray], cells: Cells) -> np.ndarray | None:
    """Return (channels, classes), from the background: the lowest label with a large area."""
    if not levels:
        return None
    stacked = np.transpose(list(levels.values()))
    counts = np.bincount(((cells.means[:, None] - stacked[..., None]) ** 2).sum(0).argmin(0))
    return np.roll(stacked, -np.argmax(counts >= _MIN_BACKGROUND_RATIO * counts.max()), 1)


def _has_opposite_contrast(frame: Frame, levels: dict[int, np.ndarray], unit: np.ndarray) -> bool:
    """Return whether the classes that are bright in `levels` are dark in `frame`."""
    pairs = [
        (x, levels[label]) for label, x in _measure_class_levels(frame).items() if label in levels
    ]
    if len(pairs) < 2:
        return False
    contrasts = (pairs - np.mean(pairs, 0)) / unit.T
    return bool(contrasts.prod(1).sum() < -_MIN_OPPOSITE_COVARIANCE * len(pairs))


def align_frames(
    frames: Sequence[Frame], mode: Mode
) -> tuple[IntensityReference, list[Correction]]:
    """Return the reference of sorted `frames` on the scale of the first, and each one's correction.

    The corrections are those that prediction will find for the same images.
    """
    first, *others = _select_evenly(frames, _MAX_REFERENCE_FRAMES)
    parts = [first.cells]
    mixture = IntensityMixture.fit(parts[0])
    levels = _measure_class_levels(first)
    class_levels = _stack_class_levels(levels, first.cells)
    reference = IntensityReference(mixture, first.dtype, mode, class_levels)
    labels = first.labels
    try:
        for frame in others:
            # Neither a new class nor another stain must be taken for another exposure.
            is_opposite = _has_opposite_contrast(frame, levels, mixture.unit)
            if is_opposite and mode == "interleaved":
                reference = replace(reference, mode="regions")
            is_new = is_opposite or not frame.labels <= labels
            matcher = replace(reference, mode="absolute") if is_new else reference
            correction = matcher.match_cells(frame.cells, frame.dtype).correction
            parts.append(correction.correct_cells(frame.cells))
            labels |= frame.labels
            reference = replace(reference, mixture=IntensityMixture.fit(Cells.merge_cells(parts)))
        matches = [reference.match_cells(frame.cells, frame.dtype) for frame in frames]
    except ValueError as error:
        raise ValueError(
            f"The training images must be on one scale, but their ranges are "
            f"{'; '.join(dict.fromkeys(format_ranges(frame.ranges) for frame in frames))}. "
            f"Rescale them, or train on one at a time."
        ) from error
    return reference, [match.correction for match in matches]


def pool_ranges(frames: Sequence[Frame], corrections: Sequence[Correction]) -> list[ValueRange]:
    """Return, for each channel, a range that holds those of all the corrected frames."""
    bounds = np.array(
        [f.ranges * c.gains + c.offsets for f, c in zip(frames, corrections, strict=True)]
    )
    return list(zip(bounds.min((0, 2)).tolist(), bounds.max((0, 2)).tolist(), strict=True))


def _select_evenly(frames: Sequence[Frame], count: int) -> list[Frame]:
    """Return up to `count` frames, with the first, and more only if some class needs them."""
    indices = set(np.linspace(0, len(frames) - 1, count).round().astype(int).tolist())
    indices |= {*{label: k for k, frame in enumerate(frames) for label in frame.labels}.values()}
    return [frames[index] for index in sorted(indices)]


def retain_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Copy `frames` into memory, reduced to the size that a model may keep."""
    frames = _select_evenly(frames, _MAX_RETAINED_FRAMES)
    frame_tiles = [frame.tiles for frame in frames]
    if sum(tile.nbytes for tiles in frame_tiles for tile in tiles) > _MAX_PIXEL_BYTES:
        frame_tiles = _select_crops(frames)
    statistics_bytes = sum(a.nbytes for frame in frames for a in (*frame.cells, *frame.blocks))
    fraction = min(_MAX_STATISTICS_BYTES / statistics_bytes, 1)
    return [
        replace(
            frame,
            cells=frame.cells.subsample_cells(ceil(fraction * frame.cells.size)),
            blocks=BlockStatistics(
                *(array[..., : ceil(fraction * array.shape[-1])] for array in frame.blocks)
            ),
            tiles=[tile.copy_into_memory() for tile in tiles],
        )
        for frame, tiles in zip(frames, frame_tiles, strict=True)
        if tiles
    ]


def _select_crops(frames: Sequence[Frame]) -> list[list[AnnotatedTile]]:
    """Return each frame's crops: round-robin over classes, frames and tiles, within the limit."""

    def iter_frame_crops(index: int, label: int) -> Iterator[tuple[int, AnnotatedTile]]:
        tiles = [tile for tile in frames[index].tiles if label in tile.labels]
        order = np.random.default_rng(0).permutation(len(tiles))
        return ((index, crop) for crop in _interleave([tiles[k].iter_crops(label) for k in order]))

    class_crops = [
        _interleave([iter_frame_crops(index, label) for index in range(len(frames))])
        for label in sorted({label for frame in frames for label in frame.labels})
    ]
    frame_tiles: list[list[AnnotatedTile]] = [[] for _ in frames]
    total_bytes = 0
    for rank, (index, crop) in enumerate(_interleave(class_crops)):
        total_bytes += crop.nbytes
        if total_bytes > _MAX_PIXEL_BYTES and rank >= len(class_crops):
            break
        frame_tiles[index].append(crop)
    return frame_tiles


def _interleave[T](iterators: list[Iterator[T]]) -> Iterator[T]:
    """Yield one item of each iterator in turn, advancing each only when its item is needed."""
    queue = deque(iterators)
    while queue:
        iterator = queue.popleft()
        if (item := next(iterator, None)) is not None:
            yield item
            queue.append(iterator)
