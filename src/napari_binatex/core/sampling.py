"""Bounded in-memory samples of an image of any size, with a mask of known pixels.

A sample is located by counting the valid pixels on a coarse grid of cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from .boxes import Box, expand_box, find_bounding_box, get_box_shape
from .image_stack import Array, compute_valid_mask, load_array, restrict_to_valid
from .jit import kernel
from .tiling import Tile, list_tiles
from .validation import InsufficientDataError

# Distance assigned to pixels that have no known pixel within this distance.
MAX_DISTANCE_SENTINEL = 60_000
# Edge length of a grid cell, in pixels.
CELL_SIZE = 16
# Maximum edge length, by `ndim`. A larger sample takes longer to index, for little gain.
MAX_SAMPLE_LENGTH = {2: 2048, 3: 208}
# Target total area of the planes sampled from a stack.
_TARGET_SAMPLE_AREA = 1 << 20


@dataclass(frozen=True)
class Sample:
    """Pixel values and the mask of known pixels. A plane is a volume one voxel deep."""

    values: np.ndarray  # (channels, planes, rows, columns); undefined where not known.
    known: np.ndarray  # (planes, rows, columns)

    @classmethod
    def from_channels(
        cls, channels: Sequence[np.ndarray], region: np.ndarray | None = None
    ) -> Sample:
        """Stack planes or volumes. Masked, non-finite and out-of-`region` pixels are unknown."""
        shape = (1, *channels[0].shape)[-3:]
        known = np.ones(channels[0].shape, bool) if region is None else np.array(region, bool)
        values = np.array(channels, channels[0].dtype.newbyteorder("="), order="C")
        if values.dtype == bool:  # Pillow stores True as 255.
            values = values.view(np.uint8) != 0
        known = np.ascontiguousarray(restrict_to_valid(channels, known))
        return cls(values.reshape(-1, *shape), known.reshape(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.known.shape

    def crop(self, box: Box) -> Sample:
        return Sample(self.values[:, *box], self.known[box])

    def select_channels(self, channel_indices: list[int]) -> Sample:
        return Sample(self.values[channel_indices], self.known)

    def get_phase_mask(self, phase: np.ndarray) -> np.ndarray:
        """Return the mask of known pixels that equal `phase` in every channel."""
        return self.known & (self.values == phase[:, None, None, None]).all(0)

    @cached_property
    def _distance_transform(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_distance_transform(self.known)

    @property
    def distance_to_known(self) -> np.ndarray:
        """The city-block distance from each pixel to the nearest known pixel."""
        return self._distance_transform[0]

    @property
    def nearest_known_index(self) -> np.ndarray:
        """The flat index of the nearest known pixel to each pixel."""
        return self._distance_transform[1]

    @cached_property
    def extrapolated_values(self) -> np.ndarray:
        """The values, with each unknown pixel replaced by the nearest known pixel."""
        if self.known.all():
            return self.values
        flat = self.values.reshape(len(self.values), -1)
        return flat.take(self.nearest_known_index, axis=1)


def select_values(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `values[:, mask]` without numpy's 24 bytes of temporary indices per pixel."""
    return np.array([channel[mask] for channel in values], values.dtype)


def compute_distance_transform(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the city-block distance to the nearest true pixel of `mask`, and its flat index.

    scipy's distance transforms are equivalent, but take longer than inpainting a small hole.
    """
    distances = (~mask).astype(np.uint16, order="C") * np.uint16(MAX_DISTANCE_SENTINEL)
    indices = np.arange(mask.size, dtype=np.int32).reshape(mask.shape)
    for axis, length in enumerate(mask.shape[:-1]):
        line_shape = (prod(mask.shape[:axis]), length, -1)
        _propagate_along_axis(distances.reshape(line_shape), indices.reshape(line_shape))
    row_shape = (-1, mask.shape[-1])
    _propagate_along_rows(distances.reshape(row_shape), indices.reshape(row_shape))
    return distances, indices


@kernel
def _propagate_along_axis(distances: np.ndarray, indices: np.ndarray) -> None:
    """Propagate minima forward, then backward, along axis 1 of (outer, length, inner) arrays."""
    outer, length, inner = distances.shape
    for line in range(outer):
        for step in range(1, 2 * length - 1):
            is_forward = step < length
            position = np.uint64(step if is_forward else 2 * length - 2 - step)
            previous = np.uint64(step - 1 if is_forward else 2 * length - 1 - step)
            for k in range(inner):
                candidate = distances[line, previous, k] + 1
                if candidate < distances[line, position, k]:
                    distances[line, position, k] = candidate
                    indices[line, position, k] = indices[line, previous, k]


@kernel
def _propagate_along_rows(distances: np.ndarray, indices: np.ndarray) -> None:
    """Propagate minima along axis 1 of (rows, length) arrays. A running minimum is faster here."""
    row_count, length = distances.shape
    for row in range(row_count):
        min_distance = MAX_DISTANCE_SENTINEL
        nearest_index = indices[row, 0]
        for step in range(2 * length - 1):
            position = np.uint64(step if step < length else 2 * length - 2 - step)
            min_distance += 1
            if distances[row, position] <= min_distance:
                min_distance = distances[row, position]
                nearest_index = indices[row, position]
            distances[row, position] = min_distance
            indices[row, position] = nearest_index


def count_cells(pixels: Array, region: Array, ndim: int = 2) -> dict[tuple[int, ...], np.ndarray]:
    """Count the valid pixels of `region` in each square or cubic cell.

    The result maps the leading index of each plane or volume with valid pixels to its counts.
    """

    def count_tile(
        tile: Tile, block: np.ndarray, region_block: Any
    ) -> list[tuple[int, np.ndarray]]:
        if region_block is not None and not region_block.any():
            return []
        valid_mask = compute_valid_mask(block, region_block)
        valid_mask = np.ones(block.shape, bool) if valid_mask is None else valid_mask
        return [
            (tile.planes.start + k, _sum_cells(plane, tile.rows.start, tile.columns.start))
            for k, plane in enumerate(valid_mask)
            if plane.any()
        ]

    cells: dict[tuple[int, ...], np.ndarray] = {}
    shape = [-(-axis_length // CELL_SIZE) for axis_length in pixels.shape[-ndim:]]
    for tile, planes in list_tiles(count_tile, pixels, region):
        for plane_index, sums in planes:
            index = (*tile.leading_index, plane_index)[: pixels.ndim - ndim]
            if index not in cells:
                cells[index] = np.zeros(shape, np.uint16)
            layer = cells[index][plane_index // CELL_SIZE] if ndim == 3 else cells[index]
            tile_cells = layer[tile.rows.start // CELL_SIZE :, tile.columns.start // CELL_SIZE :]
            tile_cells[: len(sums), : sums.shape[1]] += sums
    return cells


def _sum_cells(mask: np.ndarray, top: int = 0, left: int = 0) -> np.ndarray:
    pad_widths = [
        (start % CELL_SIZE, -(start + n) % CELL_SIZE)
        for start, n in zip((top, left), mask.shape, strict=True)
    ]
    padded = np.pad(mask.view(np.uint8), pad_widths)
    rows = padded.reshape(-1, CELL_SIZE, padded.shape[1]).sum(1, dtype=np.uint8)
    return rows.reshape(len(rows), -1, CELL_SIZE).sum(2, dtype=np.uint16)


def find_densest_box(mask: np.ndarray, edge_length: int) -> Box:
    """Return the square or cube of `edge_length` with the most non-zero pixels of `mask`."""
    if max(mask.shape) <= edge_length:
        return (slice(0, edge_length),) * mask.ndim
    planes = np.array([_sum_cells(plane) for plane in mask.reshape(-1, *mask.shape[-2:])])
    cells = np.add.reduceat(planes, range(0, len(planes), CELL_SIZE))
    return find_densest_cells(cells if mask.ndim == 3 else cells[0], edge_length)


def find_densest_cells(cells: np.ndarray, edge_length: int) -> Box:
    """Return the square or cube of `edge_length` pixels with the highest total in `cells`.

    Ties are resolved in favour of the most central box.
    """
    sums = cells.astype(np.int64)
    for _ in range(cells.ndim):  # Each iteration sums over the first axis and moves it last.
        width = min(edge_length // CELL_SIZE, len(sums))
        cumulative_sums = np.insert(sums.cumsum(0), 0, 0, axis=0)
        sums = np.moveaxis(cumulative_sums[width:] - cumulative_sums[:-width], 0, -1)
    maxima = np.argwhere(sums == sums.max())
    origin = maxima[abs(2 * maxima + 1 - sums.shape).sum(1).argmin()] * CELL_SIZE
    return tuple(slice(start, start + edge_length) for start in origin.tolist())


def to_pixel_box(cells: Box, shape: tuple[int, ...]) -> Box:
    """Convert a box of cells to a box of pixels, clipped to `shape`."""
    return expand_box(
        [slice(axis_slice.start * CELL_SIZE, axis_slice.stop * CELL_SIZE) for axis_slice in cells],
        0,
        shape,
    )


def extract_sample(channels: Sequence[Array], region: Array = None, ndim: int = 2) -> Sample:
    """Return the densest part of `region`, from evenly spaced planes or from one volume."""
    cells = count_cells(channels[0], region, ndim)
    indices = list(cells)
    plane_count = 0
    if indices:
        area = np.prod(get_box_shape(find_bounding_box(cells[indices[0]]))) * CELL_SIZE**2
        plane_count = 1 if ndim == 3 else int(np.clip(_TARGET_SAMPLE_AREA // area, 1, len(indices)))
    parts = []
    for sample_index in range(plane_count):
        index = indices[(2 * sample_index + 1) * len(indices) // (2 * plane_count)]
        slices = (*index, *find_densest_cells(cells[index], MAX_SAMPLE_LENGTH[ndim]))
        region_block = None if region is None else load_array(region[slices])
        part = Sample.from_channels(
            [load_array(channel[slices]) for channel in channels], region_block
        )
        if part.known.any():
            parts.append(part.crop(find_bounding_box(part.known)))
    if not parts:
        raise InsufficientDataError(
            "There is nothing to learn from: the source has no known pixels."
        )
    shape = np.max([part.shape for part in parts], 0)
    pad_widths = [[(0, pad_width) for pad_width in shape - part.shape] for part in parts]
    return Sample(
        np.hstack(
            [np.pad(p.values, [(0, 0), *pad]) for p, pad in zip(parts, pad_widths, strict=True)]
        ),
        np.vstack([np.pad(p.known, pad) for p, pad in zip(parts, pad_widths, strict=True)]),
    )
