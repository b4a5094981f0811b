"""Groups the holes of a plane or volume, and fills each group from a window around it.

Time and memory thus scale with the holes, not with their bounding box. The grouping depends on the
holes alone, so an image gets the same fill in memory, on threads, as it does through dask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, product
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from ..core.boxes import Box, get_box_shape, to_relative_box
from ..core.image_stack import Array, is_lazy, load_array
from ..core.parallel import map_parallel
from ..core.progress import bind_monitor, report_skipped_plane, track_progress
from ..core.sampling import (
    CELL_SIZE,
    Sample,
    compute_distance_transform,
    count_cells,
    extract_sample,
    to_pixel_box,
)
from ..core.tiling import BoxUpdate, apply_lazy_updates
from ..core.validation import InsufficientDataError
from .patchmatch.array_ops import reduce_neighbours
from .samplers import HoleSampler, create_sampler
from .sources import SynthesisConfig, TextureModel, fit_texture_model, orient_sample

# Returns, for each output array of a job, a value per pixel of the sampler's hole.
type OutputFunction = Callable[[HoleSampler, np.random.Generator], list[np.ndarray]]


class _GroupLengths(NamedTuple):
    """In pixels. Larger ones give more source patches and fewer seams, and take longer."""

    tile: int  # Holes whose centres lie in one square or cube of this length form a group.
    max_hole: int  # A longer hole is split along the tiles.
    window_margin: int
    min_window: int


_GROUP_LENGTHS = {2: _GroupLengths(512, 1024, 96, 512), 3: _GroupLengths(96, 192, 32, 112)}
# Minimum fraction of non-hole pixels for a window to be used as the exemplar.
_MIN_KNOWN_FRACTION = 0.1
# Minimum fraction of a window within the region for it to be used instead of the whole region.
_MIN_REGION_FRACTION = 0.5
# A split hole is drawn this many cells into the adjacent groups, and those cells are discarded.
_OVERLAP_CELLS = 1


@dataclass(frozen=True)
class HoleGroup:
    """The holes that are filled together from one window."""

    index: tuple[int, ...]  # Of its plane or volume.
    box: Box  # The pixels that it may change.
    cell_mask: np.ndarray  # The cells of the box that belong to it.
    window: Box
    has_insufficient_context: bool
    key: tuple[int, ...]  # `index`, followed by the index of its tile.
    # A split hole is filled in passes, each conditioned on the adjacent groups of earlier ones.
    pass_index: int
    predecessor_keys: list[tuple[int, ...]]

    def compute_window_mask(self, extra_cells: int = 0) -> np.ndarray:
        """Mark the window's pixels that lie in the group's cells, dilated by `extra_cells`."""
        cells = ndimage.maximum_filter(np.pad(self.cell_mask, extra_cells), 2 * extra_cells + 1)
        mask = np.pad(cells, (0, 1))  # The last cell stands for everything outside.
        for axis, (window_slice, box_slice) in enumerate(zip(self.window, self.box, strict=True)):
            offsets = np.arange(window_slice.start, window_slice.stop) - box_slice.start
            mask = mask.take((offsets // CELL_SIZE + extra_cells).clip(-1, cells.shape[axis]), axis)
        return mask

    def crop_window(self, array: Array) -> Array:
        """Index an array of the image's shape. None stays None."""
        return None if array is None else array[*self.index, *self.window]

    def load_known_mask(self, hole: Array, region: Array) -> np.ndarray:
        """Mark the window's pixels that are outside `hole`, and inside `region` if there is one."""
        return load_array(compute_known_mask(self.crop_window(hole), self.crop_window(region)))

    def is_covered_by(self, region: Array, hole: Array) -> bool:
        """Return whether `region` holds the window's holes, and enough of it to learn from."""
        known = self.load_known_mask(hole, region)
        if np.count_nonzero(known) < _MIN_REGION_FRACTION * known.size:
            return False
        region, hole = (load_array(self.crop_window(mask)) != 0 for mask in (region, hole))
        return bool(_add_enclosed_holes(region, hole)[hole].all())

    def measure_depth(self, hole: Array) -> int:
        """Return the largest distance from a pixel of the window's holes to a known pixel."""
        return int(compute_distance_transform(self.load_known_mask(hole, None))[0].max())


def compute_known_mask(hole: Array, region: Array) -> Array:
    """Mark the pixels that are outside `hole`, and inside `region` if there is one."""
    return hole == 0 if region is None else (hole == 0) & (region != 0)


def find_hole_groups(hole: Array, ndim: int) -> list[HoleGroup]:
    """Group the holes of every plane (`ndim=2`) or volume (`ndim=3`)."""
    return [
        group
        for index, counts in count_cells(hole, hole, ndim).items()
        for group in _group_cells(index, counts, hole.shape[-ndim:])
    ]


def _group_cells(
    index: tuple[int, ...], counts: np.ndarray, shape: tuple[int, ...]
) -> list[HoleGroup]:
    """Create the groups of one plane or volume, from the number of hole pixels in each cell."""
    lengths = _GROUP_LENGTHS[counts.ndim]
    components = ndimage.label(counts, np.ones([3] * counts.ndim))[0]
    boxes = ndimage.find_objects(components)
    centres = np.array([[(s.start + s.stop) // 2 for s in box] for box in boxes])
    is_long = np.array([max(get_box_shape(box)) * CELL_SIZE > lengths.max_hole for box in boxes])
    cells = np.argwhere(counts)
    cell_components = components[*cells.T] - 1
    is_split = is_long[cell_components]
    anchors = np.where(is_split[:, None], cells, centres[cell_components])
    tiles, cell_groups = np.unique(
        anchors // (lengths.tile // CELL_SIZE), axis=0, return_inverse=True
    )
    group_labels = np.zeros(counts.shape, np.int32)
    group_labels[*cells.T] = cell_groups + 1
    # Tiles whose indices have the same parities are never adjacent.
    passes = {
        tuple(tile.tolist()): int(tile % 2 @ 2 ** np.arange(counts.ndim))
        for tile in tiles[np.unique(cell_groups[is_split])]
    }
    groups = []
    for group_index, cell_box in enumerate(ndimage.find_objects(group_labels)):
        tile = tuple(tiles[group_index].tolist())
        pass_index = passes.get(tile, 0)
        neighbours = product(*(range(k - 1, k + 2) for k in tile))
        predecessors = [other for other in neighbours if passes.get(other, pass_index) < pass_index]
        box = to_pixel_box(cell_box, shape)
        window = tuple(map(partial(_compute_window_slice, lengths), box, shape))
        groups.append(
            HoleGroup(
                index,
                box,
                group_labels[cell_box] == group_index + 1,
                window,
                get_box_shape(window) != shape and _is_mostly_hole(counts, window),
                (*index, *tile),
                pass_index,
                [(*index, *other) for other in predecessors],
            )
        )
    return groups


def _compute_window_slice(lengths: _GroupLengths, box_slice: slice, axis_length: int) -> slice:
    extent = box_slice.stop - box_slice.start
    margin = max(lengths.window_margin, extent // 8)
    length = min(max(extent + 2 * margin, lengths.min_window), axis_length)
    start = min(max((box_slice.start + box_slice.stop - length) // 2, 0), axis_length - length)
    return slice(start, start + length)


def _is_mostly_hole(counts: np.ndarray, window: Box) -> bool:
    cells = counts[*(slice(s.start // CELL_SIZE, -(-s.stop // CELL_SIZE)) for s in window)]
    return bool(cells.sum() > (1 - _MIN_KNOWN_FRACTION) * np.prod(get_box_shape(window)))


@dataclass(frozen=True)
class HoleFiller:
    """Fills some channels jointly. If `model` is None, each group learns from its window."""

    channels: list[Array]
    hole: Array
    region: Array
    groups: list[HoleGroup]
    config: SynthesisConfig
    model: TextureModel | None
    seed: int
    methods_used: set[str]
    guides: list[Array]  # Floats, with NaN in their gaps.
    guide_scores: list[float]  # Grows by each group's cross-validated R², or 0 if unguided.

    def fill_arrays(
        self,
        arrays: list[Array],
        compute_outputs: OutputFunction,
        fill_index: int = 0,
        *,
        sequential: bool = False,
    ) -> list[Array]:
        """Return copies of `arrays`, with the results of `compute_outputs` in the holes.

        With `sequential`, the outputs are the channels' values, and condition the later passes.
        """
        seed = self.seed + (fill_index << 64)
        fill_group = partial(
            _fill_group,
            self.config,
            compute_outputs,
            sequential,
            seed,
            self.methods_used,
            self.guide_scores,
        )
        groups = sorted(self.groups, key=attrgetter("pass_index"))
        fill = self._fill_lazily if is_lazy(self.channels[0]) else self._fill_in_memory
        return fill(arrays, fill_group, groups, sequential)

    @cached_property
    def _fallback_models(self) -> dict[tuple[int, ...], TextureModel]:
        """For groups deep inside a hole: a model of the best known part of each plane or volume."""
        models = {}
        spacing = self.config.spacing
        for index in {group.index for group in self.groups if group.has_insufficient_context}:
            channels = [channel[index] for channel in self.channels]
            try:
                sample = extract_sample(channels, self.hole[index] == 0, len(spacing))
                models[index] = fit_texture_model(orient_sample(sample, spacing), self.config)
            except InsufficientDataError:
                continue  # Each group raises the same error, and it is reported then.
        return models

    def _get_inputs(
        self, group: HoleGroup
    ) -> tuple[TextureModel | None, Array, Array, list[Array], list[Array]]:
        """Return a group's model, and its windows of the hole, region, channels and guides."""
        model = self.model
        if model is None and group.has_insufficient_context:
            model = self._fallback_models.get(group.index)
        hole, region, *blocks = map(group.crop_window, [self.hole, self.region, *self.channels])
        return model, hole, region, blocks, list(map(group.crop_window, self.guides))

    def _fill_in_memory(
        self,
        arrays: list[Array],
        fill_group: Callable[..., BoxUpdate],
        groups: list[HoleGroup],
        sequential: bool,
    ) -> list[Array]:
        updates: dict[tuple[int, ...], BoxUpdate] = {}
        errors: dict[tuple[int, ...], InsufficientDataError] = {}

        def try_fill(task: tuple[HoleGroup, Any]) -> BoxUpdate | InsufficientDataError:
            group, (model, hole, region, blocks, guides) = task
            hole, region = load_array(hole), load_array(region)
            guides = list(map(load_array, guides))
            predecessors = [updates.get(key) for key in group.predecessor_keys if sequential]
            try:
                return fill_group(group, model, hole, region, blocks, guides, predecessors)
            except InsufficientDataError as error:
                return error

        results = [array.copy(order="K") for array in arrays]
        passes = [list(members) for _, members in groupby(groups, attrgetter("pass_index"))]
        for members in track_progress(passes, list(map(len, passes))):
            tasks = [(group, self._get_inputs(group)) for group in members]
            for group, update in zip(members, map_parallel(try_fill, tasks), strict=True):
                if not isinstance(update, BoxUpdate):
                    errors[group.index] = update
                    continue
                if sequential:
                    updates[group.key] = update
                for output_index, result in enumerate(results):
                    update.write_into(result[*group.index, *group.box], group.box, output_index)
        if len(errors) == prod(self.hole.shape[: -len(self.config.spacing)]):
            raise next(iter(errors.values()))
        for index, error in errors.items():
            report_skipped_plane(index, error)
        return results

    def _fill_lazily(
        self,
        arrays: list[Array],
        fill_group: Callable[..., BoxUpdate],
        groups: list[HoleGroup],
        sequential: bool,
    ) -> list[Array]:
        from dask.delayed import delayed

        @bind_monitor
        def try_fill(group: HoleGroup, *inputs: Any) -> BoxUpdate | None:
            try:
                return fill_group(group, *inputs)
            except InsufficientDataError as error:
                if not group.index:
                    raise
                report_skipped_plane(group.index, error)
                return None

        wrap_constant = partial(delayed, traverse=False)
        delayed_models: dict[int, Any] = {}  # Each model enters the graph once.
        tasks: dict[tuple[int, ...], Any] = {}
        for group in groups:
            model, *windows = self._get_inputs(group)
            delayed_model = delayed_models.setdefault(id(model), wrap_constant(model))
            predecessors = [tasks[key] for key in group.predecessor_keys if sequential]
            tasks[group.key] = delayed(try_fill)(
                wrap_constant(group), delayed_model, *windows, predecessors
            )
        updates = [(group.index, group.box, tasks[group.key]) for group in groups]
        return [apply_lazy_updates(array, updates, k) for k, array in enumerate(arrays)]


def _fill_group(
    config: SynthesisConfig,
    compute_outputs: OutputFunction,
    sequential: bool,
    seed: int,
    methods_used: set[str],
    guide_scores: list[float],
    group: HoleGroup,
    model: TextureModel | None,
    hole: np.ndarray,
    region: np.ndarray | None,
    blocks: Sequence[np.ndarray],
    guide_blocks: Sequence[np.ndarray],
    predecessors: Sequence[BoxUpdate | None],
) -> BoxUpdate:
    """Fill one group from the blocks of its window. This may run in another thread or process."""
    hole = hole != 0
    # Each part is (pixels to draw, pixels to condition on). The hole within the region depends on
    # the region alone. Any remainder is drawn afterwards, and joins all that surrounds it.
    parts: list[tuple[Any, Any]] = [(True, True)]
    if region is not None:
        region = _add_enclosed_holes(region != 0, hole)
        parts = [(region, region), (~region, True)]
    updates = list(filter(None, predecessors))
    if updates or region is not None:
        blocks = [block.copy() for block in blocks]
    for update in updates:
        _mark_as_known(update, blocks, hole, group.window)

    free = hole & group.compute_window_mask(_OVERLAP_CELLS)
    output_mask = hole & group.compute_window_mask()
    rng = np.random.default_rng([seed, *group.index, *(s.start for s in group.box)])
    outputs: list[np.ndarray] = []
    for part_mask, context_mask in parts:
        part = free & part_mask
        if not part.any():
            continue
        sample = Sample.from_channels(blocks, ~hole & context_mask)
        guides = None
        if guide_blocks:
            guides = np.where(context_mask, guide_blocks, np.nan).reshape(-1, *sample.shape)
        sampler = create_sampler(sample, part.reshape(sample.shape), model, config, guides=guides)
        part_outputs = compute_outputs(sampler, rng)
        methods_used.add(sampler.method)
        if guide_blocks:
            guide_scores.append(sampler.guidance.source.regression.score if sampler.guidance else 0)
        outputs = outputs or [np.empty(np.count_nonzero(free), v.dtype) for v in part_outputs]
        for output, values in zip(outputs, part_outputs, strict=True):
            output[part[free]] = values
        if sequential and part_mask is region:
            _mark_as_known(BoxUpdate(group.window, part, part_outputs), blocks, hole, group.window)
    is_retained = output_mask[free]
    box_mask = output_mask[to_relative_box(group.box, group.window)].copy()
    return BoxUpdate(group.box, box_mask, [values[is_retained] for values in outputs])


def _mark_as_known(
    update: BoxUpdate, blocks: Sequence[np.ndarray], hole: np.ndarray, window: Box
) -> None:
    """Write drawn values into the blocks of `window`, and clear their pixels in `hole`."""
    for channel_index, block in enumerate(blocks):
        update.write_into(block, window, channel_index)
    cleared = update._replace(outputs=[np.zeros(len(update.outputs[0]), bool)])
    cleared.write_into(hole, window, 0)


def _add_enclosed_holes(region: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Add the holes that were cut out of the region: those that it lacks, but mostly surrounds."""
    if region[hole].all():
        return region
    labels, count = ndimage.label(hole, np.ones([3] * hole.ndim))
    dilated = reduce_neighbours(labels, range(3 - hole.ndim, 3), np.maximum)
    boundary_mask = (dilated > 0) & ~hole
    balance = np.bincount(dilated[boundary_mask], 2.0 * region[boundary_mask] - 1, count + 1)
    is_enclosed = balance > 0
    is_enclosed[labels[region]] = False
    return region | is_enclosed[labels]
