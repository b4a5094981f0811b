"""Inpainting the pixels of a layer that a Labels or Shapes layer marks."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from napari.layers import Image, Labels, Layer, Shapes

from ..core.image_stack import Array, load_array
from ..core.options import Option
from ..core.phases import check_binary_values, find_distinct_values
from ..core.validation import Rng, check_choice
from ..io.file_access import PathLike
from ..synthesis.guides import format_guide_note
from ..synthesis.inpainting import MISFIT_NOTE, InpaintingPlan
from ..synthesis.sources import PAPER_METHODS, is_model
from ..synthesis.synthesis_options import InpaintOptions
from . import transforms
from .binarize_layer import Foreground, read_binary_pixels, swap_values, was_binarized
from .hard_data import align_guides, list_layer_names, rasterize_shapes
from .layer_job import Job, layer_function
from .layer_view import (
    PLANES,
    ImageLayers,
    LayerView,
    Planes,
    get_ma_module,
    list_layers,
    mask_pixels,
    unwrap_layer,
)
from .output_layers import (
    ResultData,
    build_uncertainty_style,
    compute_results,
    copy_style,
    create_image_layer,
    create_labels_layer,
    record_options,
    resolve_seed,
)


class _FillResult(NamedTuple):
    """What the worker thread passes to the stage that creates the layers."""

    arrays: list[ResultData]  # One for each input layer, and then any uncertainty.
    metadata: dict[str, Any]
    phases: np.ndarray | None  # None for grey values, and for several channels.
    edit: tuple[tuple[np.ndarray, ...], np.ndarray] | None  # Indices and values, for `in_place`.


@dataclass(frozen=True, kw_only=True)
class InpaintLayerOptions(InpaintOptions):
    """The options of `layers.inpaint`."""

    fill: Annotated[
        str,
        Option(
            "A plausible fill looks like the texture. The most likely is the most frequent "
            "phase, or the mean, of many: it is closer to the truth, but smoother.",
            label="Fill",
            choices={"plausible": "A plausible fill", "likely": "The most likely fill"},
        ),
    ] = "plausible"
    uncertainty: Annotated[
        bool, Option("Add a layer that is red where fills disagree.", label="Uncertainty layer")
    ] = False
    in_place: Annotated[
        bool,
        Option("Fill the Labels layer in place. Ctrl-Z undoes it.", label="Edit the layer itself"),
    ] = False


@layer_function
def inpaint(
    image: ImageLayers,
    hole: Layer,
    *,
    fill: Literal["plausible", "likely"] = "plausible",
    uncertainty: bool = False,
    in_place: bool = False,
    kind: str = "auto",
    method: str = "auto",
    source: Any = None,
    guide: ImageLayers | None = None,
    draws: int | None = None,
    sweeps: int | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    rng: Rng = None,
    store: PathLike | None = None,
) -> Job[Layer | tuple[Layer, ...]]:
    """Fill the hole of a layer, keeping its values, its colours and all its planes.

    Parameters
    ----------
    image : Image or Labels layer, or several layers
        Phases, grey values or colours. Several layers are channels, and are filled together.
    hole : Labels or Shapes layer
        Every painted or covered pixel is filled. A single plane applies to every plane of the
        image. With several layers, a hole that marks missing cells leaves each layer's valid cells
        unchanged, and they guide the others. That is the "missing" layer of `read`, or one whose
        every cell is missing in some layer.
    fill : {"plausible", "likely"}
        One that looks like the texture; or the most frequent phase, or the mean, of `draws` fills.
    uncertainty : bool
        Also return a layer of how much the draws differ. For phases it runs from 0, where all
        agree, to 1, where they split evenly. For grey values it is their standard deviation.
    in_place : bool
        Edit a Labels layer itself, as one step of its undo history, and return it. A dask or
        multiscale layer, or one that `foreground` makes binary, still gives a new layer.
    kind, method, sweeps, rng
        As for `napari_binatex.inpaint`. A Labels layer always holds phases.
    source : Labels layer, Image layer, Fit or five numbers, optional
        The region of the image to learn from, a training image, or a model.
    guide : Image or Labels layer, or several, optional
        Variables that are also known in the hole, as for `napari_binatex.inpaint`.
    draws : int, optional
        How many fills the most likely one and the uncertainty come from. By default 64, or down
        to 12 for large holes.
    planes : {"volume", "all", "this"}
        Fill each volume, with the layer's pixel size; each plane separately; or only the displayed
        plane. Time is never part of a volume, and the paper's two methods go plane by plane.
    foreground : Foreground, optional
        Make the layer binary first, as the paper's two methods need it to be.
    store : path, optional
        The directory for a result that is too large for memory.

    Returns
    -------
    layer or tuple of layers
        The filled layer, of the same type as `image` unless it was made binary. With several
        channels or `uncertainty`, a tuple: a layer for each channel, and then the uncertainty.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> stripes = np.tile([1, 2, 3], (12, 4))
    >>> hole = np.pad(np.ones((4, 4), int), 4)
    >>> filled = bt.layers.inpaint(Labels(stripes * (1 - hole)), Labels(hole))
    >>> filled.data[5].tolist()
    [1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3]
    """
    options = InpaintLayerOptions.from_arguments(locals())
    task = _InpaintingTask(image, hole, source, guide, planes, foreground, options, colour=True)
    view = task.view
    layer_views = [LayerView(layer, view.planes, view.plane_axes) for layer in view.layers]
    original_data = view.layer.data
    can_edit = options.in_place and len(view.layers) == 1 and _is_editable(view.layer)

    def compute() -> _FillResult:
        plan = task.create_plan()
        most_likely = uncertainty_map = None
        if options.uncertainty or options.fill == "likely":
            most_likely, uncertainty_map = plan.compute_most_likely_fill(options.draws)
        arrays = task.split_into_layers(
            most_likely if options.fill == "likely" else plan.draw_fill()
        )
        if options.uncertainty:
            arrays.append(task.repeat_over_channels(uncertainty_map))
        results = compute_results(view, arrays, store)
        edit = None
        if can_edit and not was_binarized(task.binarization):
            indices = np.nonzero(load_array(view.restore_axes(task.hole)))
            edit = indices, load_array(results[0].levels[0])[indices]
        phases = plan.values[0] if plan.kind == "phases" and len(view.layers) == 1 else None
        return _FillResult(results, task.build_metadata(plan), phases, edit)

    def create_layers(result: _FillResult) -> Layer | tuple[Layer, ...]:
        layers: list[Layer] = []
        if result.edit is None:
            for layer_view, data in zip(layer_views, result.arrays, strict=False):
                layers.append(_create_filled_layer(layer_view, data, result))
        else:
            layers.append(_edit_in_place(view.layer, original_data, result.edit, result.metadata))
        if options.uncertainty:
            data = result.arrays[-1]
            is_grey = result.metadata["kind"] == "grey"
            style = build_uncertainty_style(data.levels[-1], is_grey=is_grey)
            layers.append(create_image_layer(view, data, "uncertainty", result.metadata, **style))
        return tuple(layers) if len(layers) > 1 else layers[0]

    return Job(compute, create_layers)


@layer_function
def inpaint_probability(
    image: Layer,
    hole: Layer,
    *,
    phase: float | None = None,
    kind: str = "auto",
    method: str = "auto",
    source: Any = None,
    guide: ImageLayers | None = None,
    draws: int | None = None,
    sweeps: int | None = None,
    planes: Planes = "volume",
    foreground: Foreground | None = None,
    rng: Rng = None,
    store: PathLike | None = None,
) -> Job[Image | tuple[Image, ...]]:
    """Map each pixel's probability of being in each phase, from many fills.

    Grey values have no probability: `inpaint` with `fill="likely"` and `uncertainty=True` gives
    their mean and standard deviation.

    Parameters
    ----------
    image, hole, kind, method, source, guide, draws, sweeps, planes, foreground, rng, store
        As for `inpaint`.
    phase : number, optional
        The value of the one phase to map.

    Returns
    -------
    Image layer or tuple of them
        One layer for `phase`, or for the foreground of two phases. For more, a layer for each
        phase, in the order of their values, each with its value in `metadata["phase"]`.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> stripes = Labels(np.tile([1, 2, 3], (12, 4)))
    >>> hole = Labels(np.pad(np.ones((4, 4), int), 4))
    >>> bt.layers.inpaint_probability(stripes, hole, phase=2, draws=2).data[5, 4:8].tolist()
    [1.0, 0.0, 0.0, 1.0]
    """
    options = InpaintOptions.from_arguments(locals())
    task = _InpaintingTask(image, hole, source, guide, planes, foreground, options, colour=False)

    def compute() -> tuple[dict[Any, ResultData], dict[str, Any]]:
        plan = task.create_plan()
        maps = _compute_probabilities(plan, options.draws, phase, task.binarization)
        results = compute_results(task.view, list(maps.values()), store)
        return dict(zip(maps, results, strict=True)), task.build_metadata(plan)

    def create_layers(output: Any) -> Image | tuple[Image, ...]:
        results, metadata = output
        layers = tuple(
            create_image_layer(
                task.view,
                data,
                "probability" if len(results) == 1 else f"probability of {value:g}",
                metadata | {"phase": value},
                contrast_limits=(0, 1),
            )
            for value, data in results.items()
        )
        return layers if len(layers) > 1 else layers[0]

    return Job(compute, create_layers)


class _InpaintingTask:
    """Converts the layers of `inpaint` to an `InpaintingPlan`, and its results back.

    The constructor captures the layers' state. `create_plan`, and after it the other methods, may
    be called on any thread. With `colour`, channels are filled jointly, unless the job needs two
    phases; otherwise colour is converted to grey.
    """

    def __init__(
        self,
        image: ImageLayers,
        hole: Layer,
        source: Any,
        guide: ImageLayers | None,
        planes: Planes,
        foreground: Foreground | None,
        options: InpaintOptions,
        *,
        colour: bool,
    ) -> None:
        check_choice("planes", planes, PLANES)
        layers = list_layers(image)
        source = unwrap_layer(source)
        self._foreground = foreground
        self._model = None if isinstance(source, Layer) else source
        # A Fit is recorded as its β.
        self._source_name = getattr(source, "name" if isinstance(source, Layer) else "beta", source)
        uses_gibbs_sampler = options.method in PAPER_METHODS or is_model(self._model)
        joins_channels = colour and foreground is None and not uses_gibbs_sampler
        has_rgb = any(getattr(layer, "rgb", False) for layer in layers)
        if len(layers) > 1 and (has_rgb or not joins_channels):
            raise ValueError(
                "Several layers are filled together only by patterns, without foreground=, and if "
                "none is RGB. Fill them one at a time."
            )
        view_planes: Planes = "volume" if planes == "volume" and not uses_gibbs_sampler else "all"
        self.view = view = LayerView(layers, view_planes, colour=joins_channels)
        if isinstance(shapes := unwrap_layer(hole), Shapes):
            hole = rasterize_shapes(shapes, view.layer)
        self._marked = view.align_mask(hole, "hole")
        self._guides = align_guides(view, guide, "guide")
        self._guide_names = list_layer_names(guide)
        if guide is not None and any(layer in layers for layer in list_layers(guide)):
            raise ValueError("A layer cannot guide its own fill. Remove it from the guides.")
        if any(unwrap_layer(hole) is layer for layer in layers):
            raise ValueError(
                "The image and the hole are the same layer. Paint the hole on a new one."
            )
        self._hole_name = hole.name
        self._is_missing_cells_layer = "missing_cells" in hole.metadata
        self._plane_index = LayerView(view.layer).index if planes == "this" else ()
        self._region = None
        self._exemplar = None
        if isinstance(source, Labels):
            self._region = view.align_mask(source, "source region")
        elif isinstance(source, Image):
            exemplar_planes: Planes = "volume" if view.ndim == 3 else "this"
            self._exemplar = LayerView(
                source, exemplar_planes, colour=view.is_colour, displayed_only=True
            )
        # The axis of `view.shape` that is labelled as channels, while they can be filled jointly.
        self._channel_axis: int | None = None
        if joins_channels and view.channel_axis != 0 and self._exemplar is None:
            is_channels = [
                transforms.is_channel_axis(view.layer, axis) for axis in view.leading_axes
            ]
            self._channel_axis = is_channels.index(True) if any(is_channels) else None
        self._options = replace(
            options,
            ndim=view.ndim,
            spacing=view.spacing,
            kind="phases" if all(isinstance(layer, Labels) for layer in layers) else options.kind,
            rng=resolve_seed(options.rng),
        )

    def create_plan(self) -> InpaintingPlan:
        """Read the pixels and plan the fill, without sampling. Sets `hole` and `binarization`."""
        view = self.view
        region = self._region
        self.hole = self._marked
        is_known = self._marked == 0
        threshold_region = is_known if region is None else is_known & (region != 0)
        other_holes = None
        if self._plane_index:
            is_selected = np.zeros((*view.shape[:-2], 1, 1), bool)
            is_selected[self._plane_index] = True
            self.hole = ~is_known & is_selected
            other_holes = ~is_known & ~is_selected
            if region is None:
                threshold_region = threshold_region & is_selected

        pixels, self.binarization = read_binary_pixels(
            view, self._foreground, is_known, threshold_region
        )
        hole = self.hole
        if len(view.layers) > 1:
            hole = self._restrict_to_missing(pixels)
        self._keeps_valid_cells = hole is not self.hole
        self._filled_cells = hole
        self._input_mask = np.ma.getmaskarray(pixels) if np.ma.isMaskedArray(pixels) else None
        # Transparent pixels, and the holes of other planes, are no part of the texture.
        self._has_temporary_mask = other_holes is not None or view.get_alpha() is not None
        pixels = view.mask_transparent(pixels)
        if other_holes is not None:
            pixels = mask_pixels(pixels, other_holes)

        guides = self._guides
        if (axis := self._channel_axis) is not None:
            if (hole.any(axis) == hole.all(axis)).all():
                hole = hole.any(axis)
            region = None if region is None else region.any(axis)
            guides = [channel for guide in guides for channel in np.moveaxis(guide, axis, 0)]
        return InpaintingPlan(
            pixels,
            hole,
            self._options,
            source=self._model if self._exemplar is None else self._read_exemplar(self._exemplar),
            region=region,
            guide=guides,
            channel_axis=view.channel_axis if self._channel_axis is None else self._channel_axis,
        )

    def _restrict_to_missing(self, pixels: Array) -> Array:
        """Return a hole per channel if the hole marks gaps, and otherwise the shared hole.

        It marks gaps if it is a reader's layer of missing cells, or if each of its cells is missing
        in some channel. Channels that are valid in such a cell keep their values.
        """
        ma = get_ma_module(pixels)
        is_missing = ma.getmaskarray(pixels) | ~np.isfinite(ma.getdata(pixels))
        is_marked = self.hole != 0
        is_painted = is_marked & ~is_missing.any(0)
        if not self._is_missing_cells_layer and is_painted.any():
            return self.hole
        is_gap = is_marked & is_missing
        if is_gap.any():
            return is_gap | is_painted
        if is_painted.any():
            raise ValueError(
                f"{self._hole_name} marks missing cells, but none of them is missing in "
                f"{self.view.names}. Choose the layer that it belongs to, or paint on a new mask."
            )
        return self.hole

    def _read_exemplar(self, exemplar: LayerView) -> np.ma.MaskedArray:
        """Return a masked array, which the plan never mistakes for a region mask."""
        # The exemplar may have another value range, so it gets a separate threshold.
        foreground = self._foreground and replace(self._foreground, threshold=None)
        pixels, binarization = read_binary_pixels(exemplar, foreground)
        if was_binarized(binarization) and len(find_distinct_values(pixels)) < 2:
            raise ValueError(f"{exemplar.names[0]} lacks the chosen phases. Make it binary first.")
        pixels = np.ma.asarray(load_array(exemplar.mask_transparent(pixels)))
        lacks_channel_axis = self.view.channel_axis == 0 and not exemplar.is_colour
        return pixels[None] if lacks_channel_axis else pixels

    def split_into_layers(self, filled: Array) -> list[Array]:
        """Return an array for each input layer, with that layer's dtype, values and alpha."""
        view = self.view
        if self._has_temporary_mask:
            filled = get_ma_module(filled).getdata(filled)
            if self._input_mask is not None:
                filled = np.ma.masked_array(filled, self._input_mask & (self._filled_cells == 0))
        if "exchanged" in self.binarization:
            filled = swap_values(filled, self.binarization["exchanged"])
        if len(view.layers) > 1:
            return [
                _restore_dtype(filled[index], channel.dtype)
                for index, channel in enumerate(view.get_channels())
            ]
        if (alpha := view.get_alpha()) is not None:
            filled_alpha = np.where(self.hole != 0, alpha.max(), alpha)
            filled = np.concatenate([filled, filled_alpha[None]])
        return [filled]

    def repeat_over_channels(self, values: Array) -> Array:
        """Give a map without a channel axis the shape of the view."""
        if self._channel_axis is None:
            return values
        return np.stack([values] * self.view.shape[self._channel_axis], self._channel_axis)

    def build_metadata(self, plan: InpaintingPlan) -> dict[str, Any]:
        """Return the metadata of the results, after they have been computed."""
        view = self.view
        # Workers in other processes cannot report which method they chose.
        methods = plan.methods_used or ({self._options.method} if plan.hole_groups else set())
        filled_planes = sorted({group.index for group in plan.hole_groups})
        if self._channel_axis is None:
            note = view.format_note(filled_planes)
        else:
            note = f"{view.format_note()} Channels were filled together."
        if self._keeps_valid_cells:
            note += " Valid cells under another layer's gaps were kept."
        if self._guides:
            note += format_guide_note(plan.guide_scores)
        if (model_reproduces := plan.check_model()) is False:
            note += f" {MISFIT_NOTE}"
        metadata = {
            **self.binarization,
            **record_options(self._options),
            "learnt_from": self._source_name,
            "guide": self._guide_names,
            "model_reproduces": model_reproduces,
            "kind": plan.kind,
            "made_binary": was_binarized(self.binarization),
            "method": " and ".join(sorted(methods)),
            "note": note,
        }
        return metadata | {"filled_planes": filled_planes} if view.leading_axes else metadata


def _restore_dtype(values: Array, dtype: np.dtype) -> Array:
    """Cast a channel back to `dtype`, after stacking promoted it to a wider one."""
    if values.dtype.kind == "f" and dtype.kind != "f":
        values = values.round()
    return values.astype(dtype)


def _compute_probabilities(
    plan: InpaintingPlan, draws: int | None, phase: float | None, binarization: dict[str, Any]
) -> dict[Any, Array]:
    """Return {value: probabilities} for `phase`, or else the foreground of two, or else all."""
    if plan.kind == "grey":
        raise ValueError(
            "Grey values have no probability. For the mean and standard deviation of many fills, "
            "use inpaint with fill='likely' and uncertainty=True; or pass foreground= to make the "
            "layer binary."
        )
    (values,) = plan.list_phases()
    is_binary = len(values) <= 2
    if is_binary:
        values = check_binary_values(values)
    if "exchanged" in binarization:
        values = swap_values(values, binarization["exchanged"])
    if phase is None:
        indices = [1] if is_binary else list(range(len(values)))
    elif not (indices := np.flatnonzero(values == phase).tolist()):
        raise ValueError(f"phase must be one of the values {values.tolist()}, not {phase!r}.")

    probabilities = plan.compute_probabilities(draws)
    maps = [1 - probabilities, probabilities] if is_binary else np.moveaxis(probabilities, -1, 0)
    return {values[index].item(): maps[index] for index in indices}


def _create_filled_layer(view: LayerView, data: ResultData, result: _FillResult) -> Layer:
    """Return a layer with the type and display settings of the input, unless that was binarized."""
    if result.metadata["made_binary"]:
        return create_image_layer(view, data, "filled", result.metadata, contrast_limits=(0, 1))
    if isinstance(view.layer, Labels):
        return create_labels_layer(view, data, "filled", result.metadata, **copy_style(view.layer))
    phases = None if data.is_rgb else result.phases
    if phases is not None and len(phases) != 1:
        # Unless the image is constant, phases were listed only near the holes.
        phases = np.append(phases, data.contrast_limits)
    style = copy_style(view.layer, phases)
    return create_image_layer(view, data, "filled", result.metadata, **style)


def _is_editable(layer: Layer) -> bool:
    return isinstance(layer, Labels) and not layer.multiscale and not hasattr(layer.data, "dask")


def _edit_in_place(
    layer: Labels, original_data: Any, edit: tuple[Any, np.ndarray], metadata: dict[str, Any]
) -> Labels:
    """Write the indices and values of `edit` as one step of the layer's undo history."""
    if layer.data is not original_data:
        raise ValueError(
            f"The data of {layer.name} was replaced while it was being filled, so it was not "
            f"edited. Try again."
        )
    layer.data_setitem(*edit)
    keys = ("method", "seed", "note", "model_reproduces")
    layer.metadata.update({f"fill_{key}": metadata[key] for key in keys})
    return layer
