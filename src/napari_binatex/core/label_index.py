"""Index of the objects in a label image, built from runs at a cost independent of label values."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .boxes import Box
from .image_stack import Array, ImageStack
from .jit import kernel
from .tiling import Tile, reduce_tiles

CENTROID_COLUMNS = ("centroid_z", "centroid_y", "centroid_x")


class LabelRuns(NamedTuple):
    """Run-length encoding of the non-zero labels along rows, grouped by label."""

    labels: np.ndarray  # The distinct labels, ascending.
    label_offsets: np.ndarray  # Runs label_offsets[k]:label_offsets[k + 1] belong to labels[k].
    starts: np.ndarray  # Flat index of the first pixel of each run.
    lengths: np.ndarray
    sizes: np.ndarray  # Pixel count of each label.

    @classmethod
    def from_block(cls, block: np.ndarray) -> LabelRuns:
        """Find the runs of a plane or a volume of labels."""
        flat_labels = block.ravel()
        is_start = np.empty(len(flat_labels), bool)
        np.not_equal(flat_labels[1:], flat_labels[:-1], out=is_start[1:])
        is_start[:: block.shape[-1]] = True
        starts = np.flatnonzero(is_start)
        lengths = np.diff(starts, append=len(flat_labels))
        values = flat_labels[starts]
        order = np.flatnonzero(values)
        order = order[np.argsort(values[order], kind="stable")]
        labels, first_indices = np.unique(values[order], return_index=True)
        starts = starts[order]
        lengths = lengths[order]
        sizes = np.add.reduceat(lengths, first_indices)
        return cls(as_labels(labels), np.append(first_indices, len(order)), starts, lengths, sizes)

    def clip_to_box(self, shape: tuple[int, ...], box: Box) -> LabelRuns:
        """Clip the runs of a 3-D block of `shape`. All labels remain, even without a run."""
        planes, rows, columns = box
        line_indices = self.starts // shape[2]
        is_line_inside = np.zeros(shape[:2], bool)
        is_line_inside[planes, rows] = True
        line_starts = line_indices * shape[2]
        starts = np.maximum(self.starts, line_starts + columns.start)
        lengths = np.minimum(self.starts + self.lengths, line_starts + columns.stop) - starts
        indices = np.flatnonzero(is_line_inside.ravel()[line_indices] & (lengths > 0))
        label_offsets = indices.searchsorted(self.label_offsets)
        lengths = lengths[indices]
        sizes = sum_groups(lengths, label_offsets)
        return LabelRuns(self.labels, label_offsets, starts[indices], lengths, sizes)


def sum_groups(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the sum of each `values[offsets[k]:offsets[k + 1]]`, which may be empty."""
    return np.diff(np.append(0, values.cumsum())[offsets])


@kernel
def _accumulate_geometry(
    label_offsets: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    shape: tuple[int, ...],
    origin: tuple[int, ...],
    out: np.ndarray,
) -> None:
    """Write each label's start, stop and first moment per axis into zeroed (labels, 3, 3) `out`.

    The runs lie in a block of `shape` at `origin`. The first moment is the sum of pixel indices.
    """
    for label in range(len(out)):
        for run in range(label_offsets[label], label_offsets[label + 1]):
            row, x = divmod(starts[run], shape[2])
            z, y = divmod(row, shape[1])
            for axis, start in enumerate((z + origin[0], y + origin[1], x + origin[2])):
                stop = start + (lengths[run] if axis == 2 else 1)
                if run == label_offsets[label] or start < out[label, 0, axis]:
                    out[label, 0, axis] = start
                out[label, 1, axis] = max(out[label, 1, axis], stop)
                out[label, 2, axis] += lengths[run] * (start + stop - 1) // 2


def as_labels(values: np.ndarray) -> np.ndarray:
    """Validate that `values` are integers, and convert them to a 64-bit integer dtype."""
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.rint(values))).all():
        raise ValueError(
            f"Labels must be integers, but they range from {values.min()} to {values.max()} "
            f"with fractions or NaN. Were the image and the labels swapped?"
        )
    return values.astype(np.uint64 if values.dtype == np.uint64 else np.int64)


def check_labels(stack: ImageStack, labels: Any) -> Array:
    """Validate `labels` against the image. If None, the whole image is label 1."""
    if labels is None:
        return np.broadcast_to(np.uint8(1), stack.shape)
    return stack.check_mask(labels, "label image")


class TilePart(NamedTuple):
    """One plane of a tile's block or, in a volume, the whole block."""

    plane_index: int  # Flat index of the plane or volume over the leading axes.
    planes: slice  # Its planes within the block.
    inner_slices: Box  # Its planes, rows and columns without the halo.


def split_tile(tile: Tile, ndim: int, leading_shape: tuple[int, ...]) -> Iterator[TilePart]:
    """Yield the planes or the volume of `tile`. If `leading_shape` is empty, all have index 0."""

    def ravel_index(*index: int) -> int:
        return int(np.ravel_multi_index(index, leading_shape)) if leading_shape else 0

    if ndim == 3:
        yield TilePart(ravel_index(*tile.leading_index), slice(None), tile.inner_slices)
        return
    for k, plane in enumerate(range(tile.planes.start, tile.planes.stop)):
        yield TilePart(
            ravel_index(*tile.leading_index, plane),
            slice(k, k + 1),
            (slice(0, 1), *tile.inner_plane_slices),
        )


@dataclass(frozen=True)
class LabelIndex:
    """Every object of a label image, ordered by plane or volume, and then by label."""

    plane_indices: np.ndarray  # Each object's `TilePart.plane_index`.
    labels: np.ndarray
    sizes: np.ndarray
    boxes: np.ndarray  # (objects, 2, ndim): bounding box starts and exclusive stops.
    centroids: np.ndarray  # (objects, ndim), in pixels.
    leading_shape: tuple[int, ...]  # The shape of the leading axes that distinguish objects.

    @classmethod
    def from_labels(cls, labels: Array, *, ndim: int = 2, pool_planes: bool = False) -> LabelIndex:
        """Index `labels`. With `pool_planes`, a label is one object across all leading axes."""
        leading_shape = () if pool_planes else labels.shape[:-ndim]

        def index_tile(tile: Tile, block: np.ndarray) -> list[Any]:
            tile_records = []
            origin = (tile.planes.start, tile.rows.start, tile.columns.start)
            for part in split_tile(tile, ndim, leading_shape):
                runs = LabelRuns.from_block(block[part.planes])
                geometry = np.zeros((len(runs.labels), 3, 3), np.int64)
                _accumulate_geometry(
                    runs.label_offsets, runs.starts, runs.lengths, block.shape, origin, geometry
                )
                plane_indices = np.full(len(runs.labels), part.plane_index)
                tile_records.append((plane_indices, runs.labels, runs.sizes, geometry[..., -ndim:]))
            return tile_records

        records = reduce_tiles(index_tile, list.__iadd__, labels)
        columns = [np.concatenate(column) for column in zip(*records, strict=True)]
        order = np.lexsort(columns[1::-1])
        planes, values, sizes, geometry = (column[order] for column in columns)

        # An object that spans several tiles has one record per tile.
        is_start = np.ones(len(order), bool)
        is_start[1:] = (planes[1:] != planes[:-1]) | (values[1:] != values[:-1])
        first_indices = np.flatnonzero(is_start)
        sizes = np.add.reduceat(sizes, first_indices)
        box_starts = np.minimum.reduceat(geometry[:, 0], first_indices)
        box_stops = np.maximum.reduceat(geometry[:, 1], first_indices)
        centroids = np.add.reduceat(geometry[:, 2], first_indices) / sizes[:, None]
        boxes = np.stack([box_starts, box_stops], 1)
        return cls(
            planes[first_indices], values[first_indices], sizes, boxes, centroids, leading_shape
        )

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], ndim: int = 2) -> LabelIndex:
        """Index each whole plane or volume as one object with label 1."""
        leading_shape, spatial_shape = shape[:-ndim], np.array(shape[-ndim:])
        ones = np.ones(prod(leading_shape), np.int64)
        boxes = np.multiply.outer(ones, [0 * spatial_shape, spatial_shape])
        centroids = np.outer(ones, (spatial_shape - 1) / 2)
        return cls(
            np.arange(len(ones)), ones, ones * spatial_shape.prod(), boxes, centroids, leading_shape
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def ndim(self) -> int:
        return self.boxes.shape[2]

    def find_rows(self, plane: int, labels: np.ndarray) -> np.ndarray:
        """Return the row indices of `labels` in the plane or volume with flat index `plane`."""
        start, stop = np.searchsorted(self.plane_indices, [plane, plane + 1])
        return start + np.searchsorted(self.labels[start:stop], labels)

    def get_slices(self, row: int) -> tuple[Any, ...]:
        """Return the index that crops an array to one object."""
        plane = (
            np.unravel_index(self.plane_indices[row], self.leading_shape)
            if self.leading_shape
            else (...,)
        )
        return (*plane, *map(slice, *self.boxes[row].tolist()))

    def get_id_columns(self) -> dict[str, np.ndarray]:
        """Return the table columns that identify each object."""
        indices = (
            np.unravel_index(self.plane_indices, self.leading_shape) if self.leading_shape else ()
        )
        return {
            **dict(zip(get_plane_column_names(len(indices)), indices, strict=True)),
            "label": self.labels,
        }

    def compute_geometry_columns(self, spacing: Any) -> dict[str, np.ndarray]:
        """Return each object's area or volume and its centroid, in the units of `spacing`."""
        pixel_size = np.ones(self.ndim) if spacing is None else np.asarray(spacing, float)
        size_column = {"area" if self.ndim == 2 else "volume": self.sizes * pixel_size.prod()}
        centroids = (self.centroids * pixel_size).T
        return size_column | dict(zip(CENTROID_COLUMNS[-self.ndim :], centroids, strict=True))


def get_plane_column_names(axis_count: int) -> list[str]:
    """Return the names of the columns with an object's index along each leading axis."""
    return ["plane"] if axis_count == 1 else [f"plane_{k}" for k in range(axis_count)]
