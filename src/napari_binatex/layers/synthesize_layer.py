"""Synthesis into a new layer: its source, and the summary of its realisations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Annotated, Any

import numpy as np
from napari.layers import Image, Labels, Layer, Points

from ..core.image_stack import Array, check_shape, load_array
from ..core.options import Option
from ..core.phases import check_binary_values, find_binary_values, find_distinct_values
from ..core.progress import track_progress
from ..core.sampling import extract_sample
from ..core.validation import Rng, check_choice
from ..synthesis.guides import format_guide_note
from ..synthesis.inpainting import MAX_PROBABILITY_PHASES
from ..synthesis.realisations import Realisations, draw_realisations
from ..synthesis.sources import PAPER_METHODS, Sections, is_model
from ..synthesis.synthesis_options import KINDS, SynthesisOptions
from ..synthesis.value_kinds import infer_kind
from . import georeferencing, transforms
from .binarize_layer import Binarization, Foreground, read_binary_pixels
from .hard_data import (
    BINARY_PHASES,
    PointData,
    align_guides,
    align_to_target,
    binarize_known_cells,
    list_layer_names,
    read_known_cells,
)
from .layer_job import Job, layer_function
from .layer_view import (
    PLANES,
    ImageLayers,
    LayerView,
    Planes,
    get_full_resolution,
    get_ma_module,
    list_layers,
    unwrap_layer,
)
from .output_layers import (
    JOB_KEY,
    build_uncertainty_style,
    copy_style,
    record_options,
    resolve_seed,
)

# The values of an exemplar in ascending order, or None for grey values and colours.
type Phases = tuple[Any, ...] | None


@dataclass(frozen=True, kw_only=True)
class SynthesisLayerOptions(SynthesisOptions):
    """The options of `layers.synthesize`."""

    pool_wells: Annotated[
        bool,
        Option(
            "Give a cell with several points their most frequent facies, or their mean, as for "
            "well logs. Otherwise points that share a cell must agree.",
            label="Pool the points in each cell",
        ),
    ] = False


@layer_function
def synthesize(
    source: Any,
    shape: tuple[int, ...] | None = None,
    *,
    kind: str = "auto",
    method: str = "auto",
    shares: Mapping[Any, float | Image] | None = None,
    known: Layer | None = None,
    feature: str | None = "auto",
    facies: Mapping[Any, Any] | None = None,
    pool_wells: bool = False,
    source_guide: ImageLayers | Sections | None = None,
    guide: ImageLayers | None = None,
    like: Layer | None = None,
    origin: Sequence[float] | None = None,
    cell_size: Sequence[float] | None = None,
    count: int | None = None,
    seamless: bool = False,
    sweeps: int | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    rng: Rng = None,
) -> Job[Image | Labels]:
    """Make new images or volumes of a texture, with the example's values and colours.

    The result is aligned with the first of these that is given: an Image or Labels layer as
    `known`, `origin` and `cell_size`, `like`, `guide`, a layer in `shares`, and the example. Each
    example pixel gives one cell.

    Parameters
    ----------
    source : Image or Labels layer, Sections of three layers, Fit or five numbers
        One plane can give a volume, as its section in every direction.
    shape : (rows, columns) or (depth, rows, columns), optional
        By default that of the layer that the result is aligned with.
    kind, method, count, seamless, sweeps, rng
        As for `napari_binatex.synthesize`. A Labels layer always holds phases.
    shares : {value: fraction or Image layer}, optional
        The volume fraction that some or all of the result's values must have. A layer holds a
        local fraction from 0 to 1: a trend, or soft probabilities.
    known : Points, Labels or Image layer, optional
        Hard data, which every realisation keeps. Points are wells or samples; 2-D ones are
        vertical wells in a volume, and those outside the grid are reported and skipped. In an
        Image, NaN is unknown. In Labels, 0 is unknown, and n phases have the labels 1 to n: a
        phase with such a value keeps it, and the others take the rest, largest first. So for 0
        and 1, label 1 is foreground and label 2 is background.
    feature : str, optional
        The feature that holds the points' values: by default "value" or "facies", or the only
        likely one. With None, all points are foreground.
    facies : mapping, optional
        Translates names, codes or labels into the example's values, as in {"sand": 1, "shale": 0}.
        For two phases, True and False stand for foreground and background.
    pool_wells : bool
        Give a cell with several points their most frequent phase, or their mean. Otherwise points
        that share a cell must agree.
    source_guide, guide : Image or Labels layers, or lists of them, optional
        The same variables over the example and over the result, which then follows them. For
        `Sections`, `source_guide` is `Sections` too.
    like : layer, optional
        Make the result on this layer's grid.
    origin, cell_size : (x, y) or (x, y, z), optional
        Make the result on this grid. The origin is the outer corner of its south-west cell.
    planes : {"volume", "all", "this"}
        Learn from the displayed volume, from all planes pooled, or from the displayed plane.
        A flat result, or a layer without a volume, takes "volume" as "this".
    foreground : Foreground, optional
        Make the example binary first, as the paper's two methods need it to be.

    Returns
    -------
    Image or Labels layer
        Of the example's type; an Image of 0 and 1 for a model, or with `foreground`. With `count`,
        its first axis counts the realisations.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels, Points
    >>> beds = Labels(np.random.default_rng(0).integers(1, 4, (30, 1)).repeat(30, 1))
    >>> well = Points([(5, 8)], features={"facies": [3]})
    >>> bt.layers.synthesize(beds, (16, 20), known=well, count=2).data[:, 5, 8].tolist()
    [3, 3]
    """
    options = SynthesisLayerOptions.from_arguments(locals())
    check_choice("planes", planes, PLANES)
    source = unwrap_layer(source)
    known = unwrap_layer(known)
    known_name = getattr(known, "name", None)
    shape = None if shape is None else check_shape(shape)
    has_exemplar = isinstance(source, Layer | Sections)
    if not (has_exemplar or is_model(source)):
        raise TypeError(
            f"The source must be a layer, Sections of layers, a Fit or five numbers, not "
            f"{type(source).__name__}. For arrays, use napari_binatex.synthesize."
        )
    uses_gibbs_sampler = options.method in PAPER_METHODS or not has_exemplar
    may_be_volume = len(shape) == 3 if shape else not uses_gibbs_sampler

    # The target grid determines whether the exemplar is read as a volume.
    grid = known_view = None
    share_layers = {
        value: item
        for value, item in (shares.items() if isinstance(shares, Mapping) else ())
        if isinstance(unwrap_layer(item), Layer)
    }
    if like is None:
        like = next(iter([*list_layers(guide or ()), *share_layers.values()]), None)
    if known is not None and not isinstance(known, Points):
        grid = known_view = LayerView(
            known, "volume" if may_be_volume else "this", displayed_only=True
        )
    elif like is not None:
        grid = LayerView(like, "volume" if may_be_volume else "all")
    if shape is None and grid is not None and not isinstance(source, Sections):
        may_be_volume = grid.ndim == 3
    if planes == "volume" and (uses_gibbs_sampler or not may_be_volume):
        planes = "this"
    # Known cells and shares refer to scalar values, which colours are not.
    colour = foreground is None and not uses_gibbs_sampler and known is None and not shares
    exemplar = _Exemplar(source, planes, options.kind, colour=colour)

    grid = grid or exemplar.view
    target_shape = _resolve_shape(shape, grid, exemplar)
    ndim = len(target_shape)
    if known_view is None and (origin is not None or cell_size is not None):
        grid = georeferencing.create_map_grid(target_shape, origin, cell_size, grid)
    elif grid is not None and ndim > grid.ndim:
        grid = georeferencing.extrude_grid(grid, exemplar.depth_spacing or min(grid.spacing))
    known_source: PointData | LayerView | None = known_view
    if isinstance(known, Points):
        known_source = PointData.from_layer(known, target_shape, grid, feature)
    guides = align_to_target(guide, grid, target_shape, "guide")
    share_maps = {}
    for value, layer in share_layers.items():
        share_maps[value], *colours = align_to_target(layer, grid, target_shape, "map in shares")
        if colours:
            raise ValueError(f"A map in shares needs one channel, but {layer.name} is RGB.")
    source_guides = exemplar.align_guides(source_guide, ndim)
    share_names = {value: layer.name for value, layer in share_layers.items()}
    if shares and share_maps:
        shares = {**shares, **share_maps}
    guide_names = list_layer_names(guide)
    grid_spacing = (1.0,) * ndim if grid is None else grid.spacing
    # One exemplar pixel becomes one cell, so the exemplar's anisotropy applies, if it has all axes.
    has_all_axes = exemplar.view is not None and exemplar.view.ndim == ndim
    spacing = exemplar.views[0].spacing if has_all_axes else grid_spacing
    options = replace(
        options, ndim=ndim, spacing=spacing, kind=exemplar.kind, rng=resolve_seed(rng)
    )

    def compute() -> tuple[np.ndarray, dict[str, Any]]:
        texture, binarization, phases = exemplar.read(foreground, ndim)
        known_cells = None
        known_note = ""
        if known_source is not None:
            known_cells = read_known_cells(
                known_source, phases, facies, pool_wells=options.pool_wells
            )
            if phases is None:
                texture = _promote_for_fractions(texture, known_cells)
            elif len(phases) <= 2 and known_cells.dtype != bool:
                known_cells, known_note = binarize_known_cells(
                    known_cells, exemplar.view, binarization
                )
        is_swapped = "exchanged" in binarization
        sampling_options = replace(options, shares=_invert_shares(shares) if is_swapped else shares)
        if options.kind == "auto" and not exemplar.is_colour:  # `phases` has decided it.
            sampling_options = replace(sampling_options, kind="phases" if phases else "grey")
        result = draw_realisations(
            texture,
            target_shape,
            sampling_options,
            known=known_cells,
            source_guide=source_guides,
            guide=guides,
            channel_axis=0 if exemplar.is_colour else "none",
        )
        if exemplar.is_colour:
            channel_axis = 0 if options.count is None else 1
            values = np.ascontiguousarray(np.moveaxis(result.images, channel_axis, -1))
        else:
            values = _decode_values(result, is_swapped=is_swapped)
        note = _format_note(exemplar, target_shape, grid_spacing, result) + known_note
        return values, {
            JOB_KEY: "synthesis",
            **binarization,
            **record_options(options),
            "method": result.method,
            "kind": result.kind,
            "note": note + format_guide_note(result.guide_scores),
            "phases": phases,
            "shares": {**shares, **share_names} if shares else None,
            "guide": guide_names,
            "known": known_name,
        }

    def create_layer(output: tuple[np.ndarray, dict[str, Any]]) -> Image | Labels:
        values, metadata = output
        return _build_result_layer(values, metadata, exemplar, grid, ndim)

    return Job(compute, create_layer)


@layer_function
def list_phases(source: Any, planes: Planes, kind: str) -> Job[Phases]:
    """List the phases to which known cells and shares can refer; None for grey values."""
    exemplar = _Exemplar(unwrap_layer(source), planes, kind, colour=False)
    if not all(view.is_in_memory for view in exemplar.views):  # Loading every plane is slow.
        exemplar = _Exemplar(unwrap_layer(source), "this", kind, colour=False)
    return Job(lambda: exemplar.read(None, 2)[2])


class _Exemplar:
    """A snapshot of the `source` of a synthesis. `read` may then be called on any thread.

    Attributes
    ----------
    views : list of LayerView
        One for a layer, three for `Sections`, and none for a model.
    view : LayerView or None
        The first of them.
    depth, depth_spacing : int and float, or None
        For `Sections`, the number of planes and their distance, in the unit of `view`.
    """

    def __init__(self, source: Any, planes: Planes, kind: str, *, colour: bool) -> None:
        self.source = source
        self.views: list[LayerView] = []
        self.depth = self.depth_spacing = None
        if isinstance(source, Sections):
            layers = list_layers([source.xy, source.xz, source.yz])
            colour = colour and all(getattr(layer, "rgb", False) for layer in layers)
            self.views = xy, xz, _ = [LayerView(layer, colour=colour) for layer in layers]
            self.depth = xz.shape[-2]
            # From the aspect ratio, so that it also holds if only one section is calibrated.
            self.depth_spacing = xz.spacing[0] / xz.spacing[1] * xy.spacing[1]
        elif isinstance(source, Layer):
            self.views = [LayerView(source, planes, colour=colour, displayed_only=True)]
        self.view = self.views[0] if self.views else None
        self.is_colour = self.view is not None and self.view.is_colour
        is_labels = self.view is not None and isinstance(self.view.layer, Labels)
        self.kind = "phases" if is_labels else kind
        self._flipped_axes = [georeferencing.get_flipped_axes(view) for view in self.views]

    def read(self, foreground: Foreground | None, ndim: int) -> tuple[Any, Binarization, Phases]:
        """Return the source for a result of `ndim` axes, how it was binarized, and its phases."""
        if self.view is None:
            return self.source, {}, BINARY_PHASES
        arrays = []
        binarizations = []
        for view in self.views:
            pixels, binarization = read_binary_pixels(view, foreground)
            if foreground is not None and pixels.dtype != bool:
                foreground_value = find_binary_values(pixels)[1]
                pixels = get_ma_module(pixels).masked_invalid(pixels) == foreground_value
            arrays.append(view.mask_transparent(pixels))
            binarizations.append(binarization)
        phases = BINARY_PHASES if foreground is not None else self._find_phases(arrays)
        sections = self._orient_arrays(arrays, ndim)
        return Sections(*sections) if sections[1:] else sections[0], binarizations[0], phases

    def align_guides(self, source_guide: ImageLayers | Sections | None, ndim: int) -> Any:
        """Return the arrays of `source_guide`, arranged like the source of `read`."""
        if source_guide is None or self.view is None:
            return source_guide
        if isinstance(source_guide, Sections) != isinstance(self.source, Sections):
            raise ValueError("source_guide must be Sections if, and only if, the source is.")
        layers: list[Any] = [source_guide]
        if isinstance(source_guide, Sections):
            layers = [source_guide.xy, source_guide.xz, source_guide.yz]
        by_view = [
            align_guides(view, layer, "source guide")
            for view, layer in zip(self.views, layers, strict=True)
        ]
        by_guide = [self._orient_arrays(arrays, ndim) for arrays in zip(*by_view, strict=True)]
        sections = list(zip(*by_guide, strict=True))
        return Sections(*sections) if sections[1:] else next(iter(sections), None)

    def _orient_arrays(self, arrays: Sequence[Array], ndim: int) -> list[Array]:
        """Convert an array for each view to one image, or to three sections."""
        arrays = [
            np.flip(array, axes) if axes else array
            for array, axes in zip(arrays, self._flipped_axes, strict=True)
        ]
        view = self.views[0]
        if len(arrays) == 1 and ndim == 3 and view.ndim == 2 and len(view.shape) > 2:
            # These planes do not form a volume, so each serves as a section in every direction.
            return [arrays[0], arrays[0], arrays[0].swapaxes(-1, -2)]
        return arrays

    def _find_phases(self, arrays: list[Array]) -> Phases:
        if self.is_colour or self.kind == "grey":
            return None
        if all(array.dtype == bool for array in arrays):
            return BINARY_PHASES

        def list_values(limit: int) -> list[np.ndarray]:
            return [
                reduce(np.union1d, (find_distinct_values(array, None, limit) for array in arrays))
            ]

        samples = (extract_sample([array], None, self.views[0].ndim) for array in arrays)
        kind, (values,) = infer_kind(self.kind, list_values, samples)
        return tuple(values.tolist()) if kind == "phases" else None


def _resolve_shape(
    shape: tuple[int, ...] | None, grid: LayerView | None, exemplar: _Exemplar
) -> tuple[int, ...]:
    """Return `shape`, or else that of `grid`, with the depth of any sections."""
    if shape is not None:
        if len(shape) > 3:
            raise ValueError(
                f"shape must have two or three axes, not {shape}. For several results, pass count=."
            )
        return shape
    if grid is None:
        raise ValueError("Give a shape: there is no example layer to take one from.")
    grid_shape = grid.shape[-grid.ndim :]
    return (exemplar.depth, *grid_shape) if exemplar.depth and grid.ndim == 2 else grid_shape


def _promote_for_fractions(texture: Any, known_cells: np.ma.MaskedArray) -> Any:
    """Cast a grey `texture` to floats if any known value is not an integer."""
    if not (known_cells.compressed() % 1).any():
        return texture
    if isinstance(texture, Sections):
        sections = (texture.xy, texture.xz, texture.yz)
        return Sections(*(_promote_for_fractions(section, known_cells) for section in sections))
    return texture.astype(np.result_type(texture.dtype, np.float32))


def _invert_shares(shares: Any) -> Any:
    """Swap the keys 0 and 1: a dark foreground is 0 in the result, but is sampled as True."""
    if isinstance(shares, Mapping) and set(shares) <= {0, 1}:
        return {not value: fraction for value, fraction in shares.items()}
    return shares


def _decode_values(result: Realisations, *, is_swapped: bool) -> np.ndarray:
    """Map boolean realisations to the exemplar's values. A dark foreground stays dark."""
    if result.binary_values is None:
        return result.images
    if result.binary_values.dtype != bool:
        return result.binary_values[result.images.view(np.uint8)]
    return (~result.images if is_swapped else result.images).view(np.uint8)


def _format_note(
    exemplar: _Exemplar, shape: tuple[int, ...], spacing: tuple[float, ...], result: Realisations
) -> str:
    """Return sentences on the planes used, and on any assumption about the result's geometry."""
    view = exemplar.view
    note = "" if view is None else view.format_note()
    if len(shape) == 3 and result.ndim == 2 and shape[0] > 1:
        note += " Its planes are independent of each other."
    elif view is not None and view.ndim < result.ndim and len(exemplar.views) == 1:
        note += " The example stood for cuts in all three directions."
    if view is not None and not np.allclose(view.spacing[-2:], spacing[-2:], atol=0):
        note += " Each pixel of the example made one cell, although their sizes differ."
    return note


def _build_result_layer(
    values: np.ndarray,
    metadata: dict[str, Any],
    exemplar: _Exemplar,
    grid: LayerView | None,
    ndim: int,
) -> Image | Labels:
    """Return a layer on `grid`, styled like the exemplar unless that was binarized."""
    leading_ndim = values.ndim - exemplar.is_colour - ndim
    keywords: dict[str, Any]
    if grid is None:
        spatial_labels = [str(axis) for axis in range(-ndim, 0)]
        keywords = {
            "axis_labels": [*[transforms.REALISATION_AXIS_LABEL] * leading_ndim, *spatial_labels]
        }
    else:
        keywords = transforms.extract_transform(grid.layer, grid.axes, leading_ndim)
        metadata = metadata | georeferencing.get_grid_metadata(grid.layer)
    if exemplar.view is None:
        beta = np.asarray(getattr(exemplar.source, "beta", exemplar.source)).tolist()
        keywords |= {"name": "synthesis", "metadata": metadata | {"beta": beta}}
        return Image(values, rgb=False, contrast_limits=(0, 1), **keywords)

    layer = exemplar.view.layer
    keywords |= {"name": f"{layer.name} synthesis", "metadata": metadata | {"source": layer.name}}
    phases = metadata["phases"]
    if phases is BINARY_PHASES and layer.dtype != bool:
        return Image(values, rgb=False, contrast_limits=(0, 1), **keywords)
    if isinstance(layer, Labels):
        return Labels(values, **copy_style(layer), **keywords)
    style = copy_style(layer, None if phases is None else np.array(phases, float))
    return Image(values, rgb=exemplar.is_colour, **style, **keywords)


# The probability map of each phase, or the mean under the key None; and the uncertainty map.
type _Statistics = tuple[dict[Any, np.ndarray], np.ndarray]


@layer_function
def summarize(realisations: Layer, *, kind: str = "auto") -> Job[list[Image]]:
    """Map the phase probabilities or the mean of a stack of realisations, and their uncertainty.

    Parameters
    ----------
    realisations : Image or Labels layer
        Planes or volumes along its first axis, as `synthesize` makes with `count`.
    kind : {"auto", "phases", "grey"}
        "auto" takes Labels layers, label maps and up to eight distinct values for phases.

    Returns
    -------
    list of Image layers
        For phases, the probability of each in the order of their values, or of the larger of two,
        with that value in `metadata["phase"]`. For grey values and colours, the mean. Last comes
        the uncertainty, named "spread": for phases 0 where all realisations agree and 1 where they
        split evenly, and otherwise their standard deviation.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> ten = bt.layers.synthesize((0, 0, 0, 2, -2), (16, 16), count=10, rng=0)
    >>> [layer.name for layer in bt.layers.summarize(ten)]
    ['synthesis probability of 1', 'synthesis spread']
    """
    data = get_full_resolution(realisations, "realisations")
    layer = unwrap_layer(realisations)
    if layer.ndim < 3 or len(data) < 2:
        raise ValueError(
            f"Realisations must be on the first of three or more axes, but {layer.name} has shape "
            f"{data.shape}. Synthesize at least two."
        )
    is_rgb = data.ndim > layer.ndim
    if check_choice("kind", kind, KINDS) == "auto":
        kind = "phases" if isinstance(layer, Labels) else layer.metadata.get("kind", kind)

    def compute() -> _Statistics:
        phases = None if is_rgb else _find_phases(data, kind)
        if phases is None:
            return _compute_grey_statistics(data, is_rgb=is_rgb)
        return _compute_phase_statistics(data, phases)

    def create_layers(statistics: _Statistics) -> list[Image]:
        means, uncertainty = statistics
        is_grey = None in means
        if is_grey:
            style = copy_style(layer) if isinstance(layer, Image) else {}
            layers = [_create_map_layer(layer, means[None], "mean", rgb=is_rgb, **style)]
        else:
            style = {"contrast_limits": (0, 1), "colormap": "viridis"}
            layers = []
            for phase, probabilities in means.items():
                name = f"probability of {phase:g}"
                layers.append(_create_map_layer(layer, probabilities, name, **style))
                layers[-1].metadata["phase"] = phase
        style = build_uncertainty_style(uncertainty, is_grey=is_grey)
        return [*layers, _create_map_layer(layer, uncertainty, "spread", **style)]

    return Job(compute, create_layers)


def _find_phases(data: Array, kind: str) -> np.ndarray | None:
    """Return the phase values, at least two; or None for grey values."""
    samples = (extract_sample([realisation]) for realisation in data[:1])
    kind, (values,) = infer_kind(
        kind, lambda limit: [find_distinct_values(data, None, limit)], samples
    )
    if kind == "grey":
        return None
    if len(values) > MAX_PROBABILITY_PHASES:
        raise ValueError(
            f"Probabilities are computed for up to {MAX_PROBABILITY_PHASES} phases, but there are "
            f"{len(values)}. Pass kind='grey' for their mean."
        )
    return check_binary_values(values) if len(values) < 2 else values


def _load_as_float(realisation: Array) -> np.ndarray:
    """Load one realisation as floats, with NaN in missing cells."""
    return np.ma.filled(load_array(realisation).astype(float), np.nan)


def _compute_phase_statistics(data: Array, phases: np.ndarray) -> _Statistics:
    """Accumulate one realisation at a time, so that memory does not grow with their count."""
    probabilities = np.zeros((len(phases), *data.shape[1:]), np.float32)
    for index in track_progress(range(len(data))):
        realisation = _load_as_float(data[index])
        for counts, phase in zip(probabilities, phases, strict=True):
            counts += realisation == phase
    with np.errstate(invalid="ignore"):  # A cell that is always missing gets NaN.
        probabilities /= probabilities.sum(0)
    uncertainty = (1 - probabilities.max(0)) / np.float32(1 - 1 / len(phases))
    start = 1 if len(phases) == 2 else 0  # The second of two probabilities determines the first.
    return dict(zip(phases[start:].tolist(), probabilities[start:], strict=True)), uncertainty


def _compute_grey_statistics(data: Array, *, is_rgb: bool) -> _Statistics:
    """Use Welford's algorithm, which is accurate for a small variance around a large mean."""
    mean = np.zeros(data.shape[1:])
    sum_of_squares = np.zeros_like(mean)
    for index in track_progress(range(len(data))):
        realisation = _load_as_float(data[index])
        delta = realisation - mean
        mean += delta / (index + 1)
        sum_of_squares += delta * (realisation - mean)
    variance = sum_of_squares / len(data)
    if is_rgb:  # napari displays RGB values on the scale of their dtype.
        mean = mean if data.dtype.kind == "f" else mean.round()
        std = np.sqrt(variance[..., :3].mean(-1), dtype=np.float32)
        return {None: mean.astype(data.dtype)}, std
    float_dtype = np.result_type(data.dtype, np.float32)
    return {None: mean.astype(float_dtype)}, np.sqrt(variance).astype(float_dtype)


def _create_map_layer(
    stack: Layer, values: np.ndarray, name: str, *, rgb: bool = False, **style: Any
) -> Image:
    """Return a layer that is aligned with each realisation of `stack`."""
    metadata = {JOB_KEY: name, "source": stack.name, "source_id": str(stack.unique_id)}
    return Image(
        values,
        rgb=rgb,
        name=f"{stack.name} {name}",
        metadata=metadata | georeferencing.get_grid_metadata(stack),
        **style,
        **transforms.extract_transform(stack, range(1, stack.ndim)),
    )
