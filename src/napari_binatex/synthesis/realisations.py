"""Synthesis of new images of a texture: inpainting with few or no known pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from math import prod
from typing import Any

import numpy as np

from ..core.image_stack import ChannelAxis, check_ndim, check_shape, load_array, normalize_spacing
from ..core.parallel import run_parallel
from ..core.phases import check_binary_values, find_distinct_values
from ..core.sampling import Sample
from ..core.validation import Rng, check_integer, draw_seed
from .constraints import (
    KnownCells,
    check_known_scale,
    complete_fractions,
    convert_known_cells,
    impute_channels,
    read_known_cells,
)
from .guides import Guidance, GuidedExemplar, fit_source_guides, read_guides
from .patchmatch.exemplar import Exemplar, ExemplarSection
from .samplers import BoundaryMode, HoleSampler, create_sampler
from .sources import (
    PAPER_METHODS,
    Sections,
    SynthesisConfig,
    TextureModel,
    create_gibbs_model,
    fit_texture_model,
    is_model,
    read_sections,
    read_source_guides,
)
from .synthesis_options import SynthesisOptions
from .value_kinds import infer_kind

# The patch engine needs 10 to 30 bytes per pixel of the plane or volume that it draws.
_MAX_PATCH_PIXELS = 1 << 28
_BOOLEANS = np.array([False, True])


def synthesize(
    source: Any,
    shape: tuple[int, ...],
    *,
    ndim: int | None = None,
    spacing: Any = None,
    kind: str = "auto",
    shares: Mapping[Any, Any] | None = None,
    method: str = "auto",
    known: Any = None,
    source_guide: Any = None,
    guide: Any = None,
    count: int | None = None,
    seamless: bool = False,
    sweeps: int | None = None,
    rng: Rng = None,
    channel_axis: ChannelAxis = None,
) -> np.ndarray:
    """Make new images or volumes of a texture.

    Parameters
    ----------
    source : five numbers, Fit, example image, or Sections
        An example (training image) has phases, grey values or colours; its masked pixels are
        ignored. For planes, its planes are pooled. For a volume it is a volume, or one plane that
        serves as the section in every direction.
    shape : (..., rows, columns)
        Without the channels.
    ndim : {2, 3}, optional
        By default three or more axes are a volume. With 2, each plane is a realisation of its own,
        as it always is for β, a Fit and the paper's two methods.
    spacing : sequence of numbers, optional
        The size of a pixel along those two or three axes, in the result and in the example.
    kind, method
        As for `inpaint`.
    shares : {value: fraction or array}, optional
        The volume fraction that some or all phases must have. By default, the fractions vary
        between realisations as they do between windows of the example. An array of the result's
        shape is a local fraction: a trend, or soft probabilities. Its axes of length 1 are
        broadcast, and where it is NaN the phase is free.
    known : masked array of that shape or of one plane, optional
        Hard data: its unmasked cells are kept, even if other channels are masked there. Phases have
        the example's codes. For two phases, booleans also serve, and so do 0 and 1 unless the
        example uses either for the opposite phase.
    source_guide, guide : arrays or lists of arrays, optional
        The same variables on the example's grid and on the result's, such as a seismic attribute
        or a map of zones. The result relates to `guide` as the example does to `source_guide`.
        NaN and masked pixels are gaps. For `Sections`, `source_guide` is `Sections` too.
    count : int, optional
        Return this many realisations along a new first axis.
    seamless : bool
        Make the result tile periodically. Gibbs samples of even lengths always do.
    sweeps : int, optional
        Gibbs sweeps; 200 by default.
    rng : seed or numpy Generator, optional
    channel_axis : int, optional
        The example's axis of channels, which each realisation has at the same position.

    Returns
    -------
    array
        bool for β, a Fit or an example of two values. Any other gives its own values and dtype.

    Examples
    --------
    >>> bt.synthesize((0, 0, 0, 2, -2), (64, 48), count=3, rng=0).shape
    (3, 64, 48)
    """
    options = SynthesisOptions.from_arguments(locals())
    return draw_realisations(
        source,
        shape,
        options,
        known=known,
        source_guide=source_guide,
        guide=guide,
        channel_axis=channel_axis,
    ).images


@dataclass(frozen=True)
class Realisations:
    """The result of `synthesize`, and the settings that were inferred for it."""

    images: np.ndarray
    method: str
    kind: str
    ndim: int
    # If `images` is bool: the example's values for False and True.
    binary_values: np.ndarray | None
    # The fraction of the example's variance that its guides explain, in cross-validation.
    guide_scores: list[float]


def draw_realisations(
    source: Any,
    shape: tuple[int, ...],
    options: SynthesisOptions,
    *,
    known: Any = None,
    source_guide: Any = None,
    guide: Any = None,
    channel_axis: ChannelAxis = None,
) -> Realisations:
    """Validate the arguments of `synthesize`, learn the texture, and draw the realisations."""
    seed = draw_seed(options.rng)
    has_channels = channel_axis not in (None, "none") and not is_model(source)
    shape = check_shape(shape)
    if has_channels and options.ndim != len(shape):
        shape = _remove_channel_axis(shape, source, channel_axis)
    count_shape = () if options.count is None else (options.count,)
    check_shape((*count_shape, *shape))
    spacing = normalize_spacing(options.spacing, check_ndim(options.ndim, shape))
    uses_gibbs_sampler = options.method in PAPER_METHODS or is_model(source)
    if uses_gibbs_sampler or shape[-len(spacing)] == 1:
        spacing = spacing[-2:]
    if options.shares and uses_gibbs_sampler:
        raise ValueError("shares need an example and patterns. In the paper's model, change β0.")
    guides = read_guides(guide, shape)
    if bool(guides) != (source_guide is not None):
        raise ValueError(
            "guide and source_guide must be given together: the same variables on the result's "
            "grid and on the example's. For a map of a phase's fraction, pass shares={value: map}."
        )
    if guides and uses_gibbs_sampler:
        raise ValueError("guide needs an example as the source, and method='auto' or 'patterns'.")
    if not uses_gibbs_sampler and prod(shape[-len(spacing) :]) > _MAX_PATCH_PIXELS:
        raise ValueError(
            f"Shape {shape} has more than the {_MAX_PATCH_PIXELS:,} pixels that patterns can make "
            f"in one plane or volume."
        )

    sections = [] if is_model(source) else read_sections(source, channel_axis, spacing)
    if uses_gibbs_sampler:
        kind, values = "phases", _list_values(sections, 2)
        if len(values) > 1:
            raise ValueError(f"method={options.method!r} takes one channel. Call it for each.")
    else:
        samples = (section.sample for section in sections)
        kind, values = infer_kind(options.kind, partial(_list_values, sections), samples)
    binary_values = None
    if uses_gibbs_sampler or (kind == "phases" and len(values) == 1 and len(values[0]) <= 2):
        binary_values = check_binary_values(values[0]) if sections else _BOOLEANS
        sections = [
            s._replace(sample=Sample(s.sample.values == binary_values[1], s.sample.known))
            for s in sections
        ]
    allows_gibbs = binary_values is not None and len(spacing) == 2 and not options.shares
    config = SynthesisConfig(options, kind, spacing, _BOOLEANS if allows_gibbs else None)
    guided = None
    if guides:  # Only patches can follow guides.
        model = fit_texture_model(sections, replace(config, binary_values=None))
        assert isinstance(model, Exemplar)
        guides = list(map(load_array, guides))
        source_guides = read_source_guides(source, source_guide, channel_axis, spacing)
        guided = fit_source_guides(model, source_guides, guides)
    if not sections:
        model = create_gibbs_model(source, options.method)
    elif not guides or (guided is None and allows_gibbs):
        model = fit_texture_model(sections, config)
    fractions = None
    if options.shares and isinstance(model, Exemplar):
        if kind == "grey" or len(values) > 1:
            raise ValueError(
                "shares are for phases in one channel, not for grey values or colours."
            )
        fractions = complete_fractions(options.shares, values[0], binary_values, model, shape)

    channel_count = max(len(values), 1)
    dtype = sections[0].sample.values.dtype if sections else np.dtype(bool)
    cells = None
    if known is not None:
        known_axis = channel_axis if has_channels else "none"
        cells = read_known_cells(known, shape, known_axis, channel_count)
        if kind == "grey":
            check_known_scale(cells, sections[0].sample)
        cells = convert_known_cells(cells, kind, values, binary_values, dtype)
    images = np.empty((channel_count, *count_shape, *shape), dtype)
    boundary: BoundaryMode = "seamless" if options.seamless else "open"
    _draw_images(images, cells, model, config, boundary, fractions, guided, guides, seed)
    if has_channels:
        assert isinstance(channel_axis, int | np.integer)
        axis = int(channel_axis)
        images = np.moveaxis(images, 0, axis if axis < 0 else axis + len(count_shape))
    images = np.ascontiguousarray(images if has_channels else images[0])
    method = "patterns" if isinstance(model, Exemplar) else model.method
    scores = [guided.regression.score if guided else 0.0] if guides else []
    return Realisations(images, method, kind, len(spacing), binary_values, scores)


def _draw_images(
    images: np.ndarray,
    cells: KnownCells | None,
    model: TextureModel,
    config: SynthesisConfig,
    boundary: BoundaryMode,
    fractions: dict[Any, Any] | None,
    guided: GuidedExemplar | None,
    guides: list[np.ndarray],
    seed: int,
) -> None:
    """Draw every plane or volume of the (channels, ...) array `images`, in place."""
    ndim = len(config.spacing)
    leading_shape = images.shape[1:-ndim]
    block_shape = (len(images), *(1, *images.shape[-ndim:])[-3:])

    # The axes of the conditioning data. They lack that of `count`, whose draws share a sampler.
    inputs = [
        *(cells.mask if cells else ()),
        *(fractions or {}).values(),
        *(guides if guided else ()),
    ]
    input_ndim = max([ndim, *map(np.ndim, inputs)])

    def create_conditioned_sampler(sample: Sample, index: tuple[int, ...]) -> HoleSampler:
        def select_block(array: Any) -> Any:
            return array[index].reshape(sample.shape) if np.ndim(array) else array

        block_fractions = fractions and {k: select_block(v) for k, v in fractions.items()}
        guidance = None
        if guided:
            guidance = Guidance.from_guides(guided, np.array(list(map(select_block, guides))))
        return create_sampler(
            sample, ~sample.known, model, config, boundary, block_fractions, guidance
        )

    @cache
    def prepare_block(index: tuple[int, ...]) -> tuple[HoleSampler, KnownCells | None]:
        """Return the sampler for an index into the inputs, and its cells if some lack a channel."""
        if cells is None:
            zeros = np.broadcast_to(np.zeros((), images.dtype), block_shape)
            return create_conditioned_sampler(
                Sample(zeros, np.zeros(block_shape[1:], bool)), index
            ), None
        known_shape = (len(images), *images.shape[1 - cells.mask.ndim :])
        values, mask = (_get_block(np.broadcast_to(array, known_shape), index) for array in cells)
        sample = Sample.from_channels(list(values), mask.all(0))
        incomplete_cells = KnownCells(values, mask) if (mask != sample.known).any() else None
        return create_conditioned_sampler(sample, index), incomplete_cells

    def draw_block(index: tuple[int, ...]) -> None:
        input_index = index[images.ndim - 1 - input_ndim :]
        sampler, incomplete_cells = prepare_block(input_index)
        block = _get_block(images, index)
        rng = np.random.default_rng([seed, *index])
        _write_draw(block, sampler, rng)
        if incomplete_cells is not None:
            assert isinstance(model, Exemplar)
            sample = impute_channels(incomplete_cells, block, model)
            _write_draw(block, create_conditioned_sampler(sample, input_index), rng)

    run_parallel(draw_block, list(np.ndindex(leading_shape)))


def _get_block(array: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
    """Return a (channels, planes, rows, columns) view of the plane or volume at `index`."""
    block = np.moveaxis(array, 0, len(index))[index]
    return block if block.ndim == 4 else block[:, None]


def _write_draw(block: np.ndarray, sampler: HoleSampler, rng: np.random.Generator) -> None:
    block[:] = sampler.sample.values
    if sampler.hole.any():
        for channel, values in zip(block, sampler.draw_values(rng), strict=True):
            channel[sampler.hole] = values


def _remove_channel_axis(shape: tuple[int, ...], source: Any, axis: Any) -> tuple[int, ...]:
    """Remove the channels from a `shape` that has them at the same axis as the example."""
    source_shape = np.shape(source.xy if isinstance(source, Sections) else source)
    axis = check_integer("channel_axis", axis, -len(source_shape), len(source_shape) - 1)
    has_channels = len(shape) == len(source_shape) and shape[axis] == source_shape[axis]
    return tuple(np.delete(shape, axis).tolist()) if has_channels else shape


def _list_values(sections: list[ExemplarSection], limit: int) -> list[np.ndarray]:
    """List each channel's unique values, or at least `limit + 1` of them."""
    values_by_section = (
        [find_distinct_values(channel, s.sample.known, limit) for channel in s.sample.values]
        for s in sections
    )
    return [reduce(np.union1d, channel) for channel in zip(*values_by_section, strict=True)]
