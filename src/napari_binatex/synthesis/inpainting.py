"""Inpainting: the public functions, and the validated plan that they run.

A call goes from `InpaintingPlan` to `hole_groups`, which cuts out a window for each group of holes,
then to `samplers`, which selects the method, and from there to `patchmatch` or the Gibbs sampler.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from ..autologistic.comparison import check_goodness_of_fit, check_probabilities
from ..autologistic.neighbourhoods import as_state, check_plane_size
from ..core.image_stack import (
    MAX_PIXELS,
    Array,
    ChannelAxis,
    ImageStack,
    as_array,
    is_lazy,
    load_array,
    restrict_to_valid,
    stack_arrays,
)
from ..core.phases import MAX_AUTO_PHASES, check_binary_values, find_distinct_values
from ..core.progress import track_progress
from ..core.sampling import Sample, extract_sample
from ..core.validation import Rng, check_integer, draw_seed
from .guides import convert_to_float, read_guides
from .hole_groups import HoleFiller, HoleGroup, compute_known_mask, find_hole_groups
from .probability import (
    compute_mean_and_std,
    compute_mode_and_uncertainty,
    compute_value_probabilities,
)
from .samplers import HoleSampler
from .sources import (
    PAPER_METHODS,
    GibbsModel,
    Sections,
    SynthesisConfig,
    TextureModel,
    create_gibbs_model,
    fit_texture_model,
    is_model,
    orient_sample,
    read_sections,
)
from .synthesis_options import MAX_PHASES, InpaintOptions
from .value_kinds import infer_kind, recode_phases, rescale_intensities

MAX_PROBABILITY_PHASES = 64
MISFIT_NOTE = (
    "The auto-logistic model does not reproduce this image, so the fill may not resemble it. "
    "Use the patterns method."
)


def inpaint(
    image: Any,
    hole: Any,
    *,
    ndim: int | None = None,
    spacing: Any = None,
    kind: str = "auto",
    count: int | None = None,
    method: str = "auto",
    source: Any = None,
    region: Any = None,
    guide: Any = None,
    sweeps: int | None = None,
    rng: Rng = None,
    channel_axis: ChannelAxis = None,
) -> Array:
    """Fill holes with a plausible continuation of the texture.

    Parameters
    ----------
    image : (..., rows, columns) array
        Two phases, many phases, grey values or colours. What lies under the hole is ignored.
    hole : array
        Non-zero at the pixels to fill. One plane serves every plane of the image. With the image's
        full shape, `channel_axis` included, each channel is changed only in its own hole, and
        the channels that are known there guide it.
    ndim : {2, 3}, optional
        By default three or more axes are a volume. With 2, each plane is filled on its own.
    spacing : sequence of numbers, optional
        The size of a pixel along those two or three axes.
    kind : {"auto", "phases", "grey"}
        Phases are unordered values, and a fill has only those. "auto" selects phases for up to
        eight distinct values, and for label maps with more. A grey fill follows the illumination
        across its hole.
    count : int, optional
        Return this many fills along a new first axis.
    method : {"auto", "patterns", "autologistic", "vhdd"}
        Patches of the example, or the paper's Gibbs sampling from the fitted `tx` or from `prop`.
        The paper's two need two phases, and go plane by plane and channel by channel. "auto" takes
        "autologistic" for a plane where `model_reproduces` the known pixels, and else "patterns".
    source : five numbers, Fit, array or Sections, optional
        The texture to fill with; by default that of the known pixels, nearby ones first.
        An array is an example image, unless it has the image's shape and is just a few solid
        areas: then it is taken as `region`. A masked array is always an example.
    region : array, optional
        Learn only from the image's pixels that are non-zero here. Within the region, a fill does
        not depend on the pixels outside it. Any part of a hole that lies outside the region is
        joined to its own surroundings.
    guide : array or list of arrays, optional
        Variables on the image's grid that are also known in the hole: other bands, a seismic
        attribute, a depth, a map of categories. NaN and masked pixels are gaps. The fill follows
        them as far as they predict the known pixels, so a useless guide changes nothing.
    sweeps : int, optional
        Gibbs sweeps; 200 by default.
    rng : seed or numpy Generator, optional
    channel_axis : int, optional
        The axis of channels, which are filled together.

    Returns
    -------
    array
        A copy with the same dtype; lazy for a dask or zarr image.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> stripes = np.tile([0, 255], (8, 4))
    >>> hole = np.zeros((8, 8), bool)
    >>> hole[2:5, 2:5] = True
    >>> bool((bt.inpaint(np.where(hole, 7, stripes), hole) == stripes).all())
    True
    """
    options = InpaintOptions.from_arguments(locals())
    return InpaintingPlan(
        image, hole, options, source=source, region=region, guide=guide, channel_axis=channel_axis
    ).draw_fills()


def inpaint_probability(
    image: Any,
    hole: Any,
    *,
    ndim: int | None = None,
    spacing: Any = None,
    kind: str = "auto",
    method: str = "auto",
    draws: int | None = None,
    source: Any = None,
    region: Any = None,
    guide: Any = None,
    sweeps: int | None = None,
    rng: Rng = None,
    channel_axis: ChannelAxis = None,
) -> Array:
    """Return each pixel's probability of being in each phase, from many fills.

    The likeliest phase gives the most likely fill, which has fewer wrong pixels than a plausible
    one but is smoother. The other parameters are those of `inpaint`.

    Parameters
    ----------
    draws : int, optional
        How many fills to average. By default 64, or down to 12 for large holes.

    Returns
    -------
    float32 array
        For two phases, the probability of the larger value. For more, there is a new last axis,
        in the order of their values. It is 0 or 1 at known pixels, and NaN outside the sample.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> stripes = np.tile([False, True], (8, 4))
    >>> hole = np.zeros((8, 8), bool)
    >>> hole[3, 2:6] = True
    >>> bt.inpaint_probability(stripes, hole)[3, 2:6].tolist()
    [0.0, 1.0, 0.0, 1.0]
    """
    options = InpaintOptions.from_arguments(locals())
    return InpaintingPlan(
        image, hole, options, source=source, region=region, guide=guide, channel_axis=channel_axis
    ).compute_probabilities(options.draws)


class InpaintingPlan:
    """The validated arguments of `inpaint`. Nothing is drawn until a result is requested.

    Attributes
    ----------
    kind : {"phases", "grey"}
    values : list of arrays
        The unique values of each channel in the pixels that are learnt from. For grey values the
        lists are incomplete.
    methods_used : set of str
        Grows as holes are filled.
    guide_scores : list of float
        Grows as holes are filled: the fraction of the variance around each that its guides
        explain, in cross-validation.
    """

    def __init__(
        self,
        image: Any,
        hole: Any,
        options: InpaintOptions,
        *,
        source: Any = None,
        region: Any = None,
        guide: Any = None,
        channel_axis: ChannelAxis = None,
    ) -> None:
        self.options = options
        self.stack = stack = ImageStack.from_array(
            image, channel_axis, ndim=options.ndim, spacing=options.spacing
        )
        check_plane_size(stack.shape)
        if source is not None and region is not None:
            raise ValueError("Pass either a source or a region to learn from, not both.")
        # `hole` is the union of the channels' holes.
        self.hole, self._channel_holes = _check_hole(hole, stack)
        if _is_region_mask(source, stack):
            source, region = None, source
        self.region = stack.check_mask(region, "region")
        uses_gibbs_sampler = options.method in PAPER_METHODS or is_model(source)
        self._guides = read_guides(guide, stack.shape)
        if self._guides and uses_gibbs_sampler:
            raise ValueError(
                "guide needs method='auto' or 'patterns', and no β or Fit as the source: the "
                "auto-logistic model has no term for a guide."
            )
        # A volume one voxel deep is a plane.
        self.ndim = 2 if uses_gibbs_sampler or stack.shape[-stack.ndim] == 1 else stack.ndim
        self.hole_groups = find_hole_groups(self.hole, self.ndim)
        # Holes that lie well within the region learn from their windows, as without a region.
        self._uses_whole_region = self.region is not None and not (
            self.hole_groups
            and all(group.is_covered_by(self.region, self.hole) for group in self.hole_groups)
        )

        if uses_gibbs_sampler:
            self._max_values = 2
            self.kind, self.values = "phases", self._list_values(2)
        else:
            self.kind, self.values = infer_kind(
                options.kind, self._list_values, self._iter_samples()
            )
            is_label_map = options.kind == "phases" or max(map(len, self.values)) > MAX_AUTO_PHASES
            self._max_values = MAX_PHASES if is_label_map else MAX_AUTO_PHASES

        self.methods_used: set[str] = set()
        seed = draw_seed(options.rng)
        self.guide_scores: list[float] = []
        self._uses_gibbs_sampler = uses_gibbs_sampler
        self._fillers = []
        self._filler_indices = self._group_channels()
        for indices in self._filler_indices:
            values = self.values[indices[0]]
            is_binary = self.kind == "phases" and len(indices) == 1 and len(values) <= 2
            # A hole's own model is learnt with its guides, which may then prove useless.
            is_guided = bool(self._guides) or len(self._filler_indices) > 1
            needs_patches = is_guided and (source is not None or self._uses_whole_region)
            allows_gibbs = uses_gibbs_sampler or (
                is_binary and self.ndim == 2 and not needs_patches
            )
            binary_values = check_binary_values(values) if allows_gibbs else None
            config = SynthesisConfig(options, self.kind, stack.spacing[-self.ndim :], binary_values)
            config, model = self._fit_model(indices, config, source, channel_axis)
            hole = self._channel_holes[indices[0]]
            filler = HoleFiller(
                [stack.channels[k] for k in indices],
                hole,
                self.region,
                self.hole_groups if hole is self.hole else find_hole_groups(hole, self.ndim),
                config,
                model,
                seed + indices[0],
                self.methods_used,
                self._guides,
                self.guide_scores,
            )
            self._fillers.append(filler)

    def _group_channels(self) -> list[list[int]]:
        """List the channels that are filled jointly: those with equal holes, the smallest first."""
        holes = self._channel_holes
        if self._uses_gibbs_sampler:
            return [[k] for k in range(len(holes))]
        groups: dict[int, list[int]] = {}
        for k, hole in enumerate(holes):
            equal = (
                j for j in groups if hole is holes[j] or ((hole != 0) == (holes[j] != 0)).all()
            )
            groups.setdefault(next(equal, k), []).append(k)
        if len(groups) == 1:
            return list(groups.values())
        return sorted(groups.values(), key=lambda group: int((holes[group[0]] != 0).sum()))

    def _iter_fillers(
        self, filled: Mapping[int, Array] | None = None
    ) -> Iterator[tuple[list[int], HoleFiller]]:
        """Yield each filler and the indices of its channels. The other channels guide it.

        Those that are in `filled` by then have no gaps, so that overlapping holes agree.
        """
        fillers = list(zip(self._filler_indices, self._fillers, strict=True))
        for indices, filler in track_progress(fillers):
            guides = list(filler.guides)
            for k, channel in enumerate(self.stack.channels):
                if k in indices or self._uses_gibbs_sampler or not filler.groups:
                    continue
                if filled and k in filled:
                    guides.append(convert_to_float(filled[k]))
                else:
                    hole = self._channel_holes[k]
                    guides.append(np.where(hole != 0, np.nan, convert_to_float(channel)))
            yield indices, replace(filler, guides=guides) if guides else filler

    def _list_values(self, limit: int) -> list[np.ndarray]:
        return [
            self._list_channel_values(channel, hole, limit)
            for channel, hole in zip(self.stack.channels, self._channel_holes, strict=True)
        ]

    def _list_channel_values(self, channel: Array, hole: Array, limit: int) -> np.ndarray:
        """List the values that are learnt from, or any `limit + 1` of them."""
        if channel.dtype == bool:
            return np.array([False, True])
        values = np.empty(0, channel.dtype)
        for group in [] if self._uses_whole_region else self.hole_groups:
            known = group.load_known_mask(hole, self.region)
            values = np.union1d(
                values, find_distinct_values(group.crop_window(channel), known, limit)
            )
            if len(values) > limit:
                break
        # A single value does not show which phase it is, so then more of the image is read.
        if self.region is not None and len(values) < 2:
            values = find_distinct_values(channel, compute_known_mask(hole, self.region), limit)
        if self.hole_groups and len(values) < 2:
            values = find_distinct_values(channel, hole == 0, limit)
        return values

    def _iter_samples(self) -> Iterator[Sample]:
        """Yield samples in the order in which `_list_channel_values` reads the image."""
        channels = self.stack.channels
        for group in [] if self._uses_whole_region else self.hole_groups:
            yield self._extract_window(channels, self.hole, group)
        if self.region is not None:
            yield self._extract_region(channels)
        yield extract_sample(channels, self.hole == 0, self.ndim)

    def _extract_window(self, channels: list[Array], hole: Array, group: HoleGroup) -> Sample:
        blocks = [load_array(group.crop_window(channel)) for channel in channels]
        return Sample.from_channels(blocks, group.load_known_mask(hole, self.region))

    def _extract_region(self, channels: list[Array]) -> Sample:
        return extract_sample(channels, compute_known_mask(self.hole, self.region), self.ndim)

    @cached_property
    def _hole_depth(self) -> int:
        return max((group.measure_depth(self.hole) for group in self.hole_groups), default=0)

    def _fit_model(
        self, indices: list[int], config: SynthesisConfig, source: Any, channel_axis: ChannelAxis
    ) -> tuple[SynthesisConfig, TextureModel | None]:
        """Learn the channels at `indices` from the source or the region, if there is either."""
        channels = [self.stack.channels[k] for k in indices]
        if is_model(source):
            return config, create_gibbs_model(source, self.options.method)
        if not self._uses_whole_region and (source is None or not self.hole_groups):
            return config, None
        if self._uses_whole_region:
            sections = orient_sample(self._extract_region(channels), config.spacing)
            return config, fit_texture_model(sections, config, self._hole_depth)
        has_channels = isinstance(source, Sections) or np.ndim(source) > 2
        sections = read_sections(source, channel_axis if has_channels else None, config.spacing)
        source_channel_count = len(sections[0].sample.values)
        if source_channel_count not in (1, len(self.stack.channels)):
            raise ValueError(
                f"The image has {len(self.stack.channels)} channel(s), but the source has "
                f"{source_channel_count}."
            )
        if self.kind == "phases":
            convert = partial(recode_phases, image_values=[self.values[k] for k in indices])
        else:
            image = extract_sample(channels, self.hole == 0, self.ndim)
            convert = partial(rescale_intensities, image=image)
        source_indices = [k % source_channel_count for k in indices]
        sections = [
            s._replace(sample=convert(s.sample.select_channels(source_indices))) for s in sections
        ]
        if self.kind == "phases":  # The example may have phases that the image lacks.
            for position, k in enumerate(indices):
                example_values = (np.unique(s.sample.values[position]) for s in sections)
                self.values[k] = reduce(np.union1d, example_values, self.values[k])
            if config.binary_values is not None:
                values = self.values[indices[0]]
                is_binary = len(values) <= 2 or self.options.method in PAPER_METHODS
                binary_values = check_binary_values(values) if is_binary else None
                config = replace(config, binary_values=binary_values)
        return config, fit_texture_model(sections, config, self._hole_depth)

    def check_model(self) -> bool | None:
        """Test whether the requested auto-logistic model reproduces the pixels around a hole.

        Return None if that model was not requested. The largest hole of each channel is tested.
        """
        if not self._uses_gibbs_sampler or self.options.method == "vhdd":
            return None
        verdicts = []
        for filler in (filler for filler in self._fillers if filler.groups):
            group = max(filler.groups, key=lambda group: group.cell_mask.sum())
            if self._uses_whole_region:  # The region may lie far from the holes.
                sample = self._extract_region(filler.channels)
            else:
                sample = self._extract_window(filler.channels, filler.hole, group)
            assert filler.config.binary_values is not None
            state = as_state(sample, filler.config.binary_values[1])
            if isinstance(model := filler.model, GibbsModel):
                verdicts.append(
                    check_probabilities(state, model.probabilities, model.foreground_fraction)
                )
            else:
                verdicts.append(check_goodness_of_fit(state))
        return all(verdicts) if verdicts else None

    def draw_fills(self) -> Array:
        """Return the result of `inpaint`: one fill, or `options.count` along a new first axis."""
        if self.options.count is None:
            return self.draw_fill()
        max_count = max(MAX_PIXELS // np.size(self.stack.pixels), 1)
        count = check_integer("count", self.options.count, 1, max_count)
        return stack_arrays([self.draw_fill(k) for k in track_progress(range(count))], 0)

    def draw_fill(self, fill_index: int = 0) -> Array:
        """Return one fill. Each `fill_index` gives another."""
        filled: dict[int, Array] = {}
        for indices, filler in self._iter_fillers(filled):
            arrays = filler.fill_arrays(filler.channels, _draw_values, fill_index, sequential=True)
            filled.update(zip(indices, arrays, strict=True))
        return self._stack_channels(filled)

    def compute_most_likely_fill(self, draws: int | None = None) -> tuple[Array, Array]:
        """Return the most likely fill, and its uncertainty.

        For phases the uncertainty ranges from 0, where all draws agree, to 1. For grey values the
        fill is the mean of the draws, and the uncertainty is their standard deviation.
        """
        compute_outputs = partial(compute_mean_and_std, draws)
        if self.kind == "phases":
            phase_count = max(2, *map(len, self.values))
            compute_outputs = partial(compute_mode_and_uncertainty, draws, phase_count)
        channels: dict[int, Array] = {}
        uncertainties = []
        for indices, filler in self._iter_fillers():
            zeros = _map_blocks(_compute_zero_where_known, filler.channels[0], filler.hole)
            *filled, uncertainty = filler.fill_arrays([*filler.channels, zeros], compute_outputs)
            channels.update(zip(indices, filled, strict=True))
            uncertainties.append(uncertainty)
        return self._stack_channels(channels), reduce(np.maximum, uncertainties)

    def compute_probabilities(self, draws: int | None = None) -> Array:
        """Return the result of `inpaint_probability`."""
        values = self.list_phases()
        is_binary = max(map(len, values)) <= 2
        phases = reduce(np.union1d, values)
        if len(phases) > MAX_PROBABILITY_PHASES:
            raise ValueError(
                f"Probabilities are given for up to {MAX_PROBABILITY_PHASES} phases, "
                f"not {len(phases)}. "
                f"Use count= of inpaint."
            )
        # With a region, other values may occur outside it. They lie outside the sample.
        compute_indicator = partial(_compute_indicator, phases, self.region is None)
        # For each phase that is mapped: the result for each channel.
        results: list[dict[int, Array]] = [{} for _ in range(1 if is_binary else len(phases))]
        for indices, filler in self._iter_fillers():
            targets, arrays = [], []
            for position, channel in enumerate(filler.channels):
                for value in (
                    check_binary_values(values[indices[position]])[1:] if is_binary else phases
                ):
                    targets.append((position, value))
                    arrays.append(
                        _map_blocks(partial(compute_indicator, value), channel, filler.hole)
                    )
            arrays = filler.fill_arrays(
                arrays, partial(compute_value_probabilities, draws, targets)
            )
            for k, result in enumerate(results):
                result.update(zip(indices, arrays[k :: len(results)], strict=True))
        maps = list(map(self._stack_channels, results))
        return maps[0] if is_binary else np.stack(maps, -1)

    def list_phases(self) -> list[np.ndarray]:
        """List each channel's values in the region or else the whole image, and in any example."""
        values = self.values
        if self.kind == "phases" and self._may_have_distant_phases():
            inputs = zip(values, self.stack.channels, self._channel_holes, strict=True)
            values = [
                np.union1d(
                    nearby,
                    find_distinct_values(
                        channel, compute_known_mask(hole, self.region), self._max_values
                    ),
                )
                for nearby, channel, hole in inputs
            ]
        if self.kind == "grey" or max(map(len, values)) > self._max_values:
            raise ValueError(
                "Grey values have no probability. Draw several fills with count= of inpaint, and "
                "take their mean and standard deviation; or pass kind='phases' if these are labels."
            )
        return values

    def _may_have_distant_phases(self) -> bool:
        """Return whether to read the whole image for phases that are not near its holes."""
        pixels = self.stack.pixels
        is_binary_nearby = all(len(values) == 2 for values in self.values)
        # A lazy image may be huge, so `_compute_indicator` checks its chunks as they are read.
        is_checked_later = is_lazy(pixels) and is_binary_nearby and self._max_values < MAX_PHASES
        if self.region is not None:
            return pixels.dtype != bool and not self._uses_whole_region
        return pixels.dtype != bool and not is_checked_later

    def _stack_channels(self, results: Mapping[int, Array]) -> Array:
        """Stack the results, which are keyed by the index of their channel."""
        return self.stack.stack_channels([results[k] for k in sorted(results)])


def _check_hole(hole: Any, stack: ImageStack) -> tuple[Array, list[Array]]:
    """Return the pixels that are missing in any channel, and the hole of each channel."""
    if hole is None:
        raise ValueError("The hole is missing: pass an array that is non-zero where to fill.")
    hole = as_array(hole, "hole")
    if stack.channel_axis is not None and hole.ndim == stack.pixels.ndim:
        by_channel = np.moveaxis(hole, stack.channel_axis, 0)
        if by_channel.shape == stack.pixels.shape:
            holes = [stack.check_mask(channel_hole, "hole") for channel_hole in by_channel]
            return reduce(np.logical_or, holes), holes
    hole = stack.check_mask(hole, "hole")
    return hole, [hole] * len(stack.channels)


def _is_region_mask(source: Any, stack: ImageStack) -> bool:
    """Tell a painted region from an example: it has the image's shape, and very few edges."""
    if source is None or isinstance(source, Sections | np.ma.MaskedArray) or is_model(source):
        return False
    mask = ImageStack.from_array(source, "none", "source").pixels
    if mask.shape != stack.shape[-mask.ndim :]:
        return False

    def count_edges_per_line(pixels: Array) -> float:
        along_rows = (pixels[..., 1:] != pixels[..., :-1]).sum(-1).mean()
        along_columns = (pixels[..., 1:, :] != pixels[..., :-1, :]).sum(-2).mean()
        return max(float(along_rows), float(along_columns))

    edge_count = count_edges_per_line(mask)
    return edge_count <= 3 and 2 * edge_count < count_edges_per_line(stack.channels[0])


def _map_blocks(
    function: Callable[..., np.ndarray], pixels: Array, *others: Array, dtype: Any = np.float32
) -> Array:
    """Apply `function` to arrays of one shape, chunk by chunk if `pixels` is lazy."""
    if not is_lazy(pixels):
        return function(pixels, *map(load_array, others))
    import dask.array as da

    aligned = (da.asarray(array).rechunk(pixels.chunks) for array in others)
    return pixels.map_blocks(function, *aligned, meta=np.empty(0, dtype))


def _compute_zero_where_known(block: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return 0 at known pixels, and NaN elsewhere."""
    return np.where(restrict_to_valid([block], hole == 0), np.float32(0), np.float32(np.nan))


def _compute_indicator(
    phases: np.ndarray, strict: bool, value: Any, block: np.ndarray, hole: np.ndarray
) -> np.ndarray:
    """Return 1 at known pixels of `value`, 0 at those of the other `phases`, and NaN elsewhere.

    With `strict`, a known value that is not in `phases` raises ValueError.
    """
    zeros = _compute_zero_where_known(block, hole)
    values = np.asarray(block)
    if not np.isin(values[zeros == 0], phases).all():
        if strict:
            raise ValueError(
                f"The image has the phases {phases.tolist()} around its holes, but others "
                f"elsewhere. Pass kind='phases', so that all of it is searched first."
            )
        zeros[~np.isin(values, phases)] = np.nan
    return zeros + (values == value)


def _draw_values(sampler: HoleSampler, rng: np.random.Generator) -> list[np.ndarray]:
    return list(sampler.draw_values(rng))
