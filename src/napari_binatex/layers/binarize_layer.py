"""Binarization of layers: by a threshold, or by a choice of phases."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.layers import Image, Layer

from ..core.image_stack import Array, is_lazy, load_array
from ..core.phases import MAX_AUTO_PHASES, find_binary_values, find_distinct_values
from ..io.file_access import PathLike
from ..microstructure import thresholding
from .layer_job import Job, layer_function
from .layer_view import LayerView, Planes
from .output_layers import ResultData, compute_results, create_image_layer

# A layer with more distinct values is binarized by a threshold, not by a choice of phases.
MAX_SELECTABLE_PHASES = MAX_AUTO_PHASES
_PREVIEW_SIZE = 256
# Side of the central crop of a lazy plane from which the initial threshold is computed.
_LAZY_CROP_SIZE = 2048

# How a layer was binarized, as recorded in a result's metadata. It is empty if nothing was done.
# Otherwise it has "threshold" and "dark"; or "foreground", the selected values, and if two values
# were only swapped, also "exchanged", that pair.
type Binarization = dict[str, Any]


@dataclass(frozen=True)
class Foreground:
    """How to make a layer binary.

    A layer that has only two values needs no threshold. Its larger value is foreground, unless
    `dark` is set or `values` holds the smaller alone.

    Parameters
    ----------
    threshold : float, optional
        By default Otsu's, of the pixels that the job uses.
    dark : bool
        Select the pixels at or below the threshold, not those above it.
    values : sequence of numbers, optional
        The phases that are foreground, instead of a threshold.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> phases = Labels(np.random.default_rng(0).integers(0, 3, (32, 32)))
    >>> pores = bt.layers.Foreground(values=[0])
    >>> round(float(bt.layers.fit(phases, foreground=pores)[1].share), 1)
    0.3
    """

    threshold: float | None = None
    dark: bool = False
    values: Sequence[float] | None = None

    def of(self, pixels: Array, used: Array = None) -> tuple[Array, Binarization]:
        """Return `pixels` as 0 and 1, with NaN where they are missing, and the settings applied.

        The default threshold is computed from the pixels where `used` is non-zero.
        """
        threshold = None
        binarization: Binarization = {"foreground": self.values}
        if self.values is None:
            threshold = self.threshold
            if threshold is None:
                threshold = thresholding.compute_otsu_threshold(pixels, used)
            binarization = {"threshold": threshold, "dark": self.dark}
        binary = thresholding.binarize(
            pixels, threshold, foreground=self.values, channel_axis="none"
        )
        if binarization.get("dark"):
            binary = ~binary
        if is_lazy(binary) and pixels.dtype.kind == "f":
            return binary.map_blocks(_fill_masked_with_nan, dtype=np.float32), binarization
        if np.ma.is_masked(binary):
            return _fill_masked_with_nan(binary), binarization
        return binary.astype(np.uint8), binarization


def _fill_masked_with_nan(binary: np.ndarray) -> np.ndarray:
    return np.ma.filled(binary.astype(np.float32), np.nan)


def format_foreground(binarization: Binarization) -> str:
    """Describe the foreground, as in "above 120". Return "" if the layer was already binary."""
    if "threshold" in binarization:
        return f"{'up to' if binarization['dark'] else 'above'} {binarization['threshold']:.4g}"
    return ", ".join(f"{value:g}" for value in binarization.get("foreground") or ())


def was_binarized(binarization: Binarization) -> bool:
    """Return whether `read_binary_pixels` replaced the layer's values with 0 and 1."""
    return bool(binarization) and "exchanged" not in binarization


def read_binary_pixels(
    view: LayerView,
    foreground: Foreground | None,
    valid_mask: Array = None,
    threshold_region: Array = None,
) -> tuple[Array, Binarization]:
    """Return the view's pixels with the foreground as the larger value, and what was applied.

    If the pixels in `valid_mask` have more than two values, they become 0 and 1; the default
    threshold comes from `threshold_region`, or else from `valid_mask`. Two values are kept, but
    may be swapped. If `foreground` is None, the pixels are returned unchanged.
    """
    if not isinstance(foreground, Foreground | None):
        raise TypeError(f"foreground must be such as Foreground(values=[1]), not {foreground!r}.")
    pixels = view.read_pixels()
    if foreground is None:
        return pixels, {}
    is_bool = pixels.dtype == bool
    values = (
        np.array([0, 1])
        if is_bool
        else find_distinct_values(pixels, valid_mask, MAX_SELECTABLE_PHASES)
    )
    if len(values) <= 2:
        if foreground.values is None and not foreground.dark:
            return pixels, {}
        pair = find_binary_values(pixels, valid_mask)
        selects_smaller, selects_larger = (
            (True, False) if foreground.values is None else _is_selected(pair, foreground.values)
        )
        if selects_smaller and not selects_larger:
            return swap_values(pixels, pair), {"foreground": pair[:1].tolist(), "exchanged": pair}
        # One plane may lack phases that the stack has. A whole layer is already binary.
        if (selects_larger and not selects_smaller) or not view.index:
            return pixels, {}
    if (
        foreground.values is not None
        and len(values) <= MAX_SELECTABLE_PHASES
        and not any(_is_selected(values, foreground.values))
    ):
        raise ValueError(
            f"Choose which of the values {values.tolist()} of {view.layer.name} are foreground."
        )
    return foreground.of(pixels, valid_mask if threshold_region is None else threshold_region)


def _is_selected(values: np.ndarray, selected_values: Sequence[float]) -> list[bool]:
    # Compare in the layer's precision: 0.1 differs between float32 and float64.
    dtype = values.dtype if values.dtype.kind == "f" else None
    return np.isin(values, np.asarray(selected_values, dtype)).tolist()


def swap_values(pixels: Array, pair: np.ndarray) -> Array:
    """Swap the two values of `pair`, and keep any others. The function is its own inverse."""
    if is_lazy(pixels):
        return pixels.map_blocks(swap_values, pair=pair, dtype=pixels.dtype)
    result = pixels.copy()
    for old_value, new_value in (pair, pair[::-1]):
        np.asarray(result)[np.asarray(pixels) == old_value] = new_value
    return result


@layer_function
def binarize(
    image: Layer,
    threshold: float | None = None,
    *,
    foreground: Sequence[float] | None = None,
    dark: bool = False,
    region: Layer | None = None,
    planes: Planes = "this",
    store: PathLike | None = None,
) -> Job[Image]:
    """Make a layer binary, as `napari_binatex.binarize` does.

    Parameters
    ----------
    image : Image or Labels layer
        Colour is converted to grey.
    threshold : float, optional
        Pixels above it are foreground. By default Otsu's.
    foreground : sequence of numbers, optional
        The values that are foreground, instead of a threshold.
    dark : bool
        Select the pixels at or below the threshold.
    region : Labels layer, optional
        The default threshold comes from the pixels that it marks.
    planes : {"this", "all"}
        Use the displayed plane, or every plane.
    store : path, optional
        The directory for a result that is too large for memory.

    Returns
    -------
    Image layer
        0 and 1, and NaN where a pixel is missing. Its `metadata` has the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Image
    >>> bt.layers.binarize(Image(np.array([[10, 200], [190, 20]]))).data.tolist()
    [[0, 1], [1, 0]]
    """
    view = LayerView(image, planes)
    region_mask = view.align_optional_mask(region, "region")

    def compute() -> tuple[ResultData, Binarization]:
        rule = Foreground(threshold, dark, foreground)
        binary, binarization = rule.of(view.read_pixels(), region_mask)
        return compute_results(view, [binary], store)[0], binarization

    def create_layer(output: tuple[ResultData, Binarization]) -> Image:
        result, binarization = output
        return create_image_layer(view, result, "binary", binarization, contrast_limits=(0, 1))

    return Job(compute, create_layer)


@dataclass(frozen=True)
class ValueSummary:
    """The values of a layer, from which the user chooses its foreground."""

    values: (
        np.ndarray
    )  # The distinct values; complete if there are at most `MAX_SELECTABLE_PHASES`.
    threshold: float
    preview: np.ndarray  # The displayed plane, subsampled.


@layer_function
def summarize_values(
    image: Layer, *, region: Layer | None = None, hole: Layer | None = None, planes: Planes = "this"
) -> Job[ValueSummary]:
    """Summarize the pixels inside `region` and outside `hole`. A misaligned mask is ignored."""
    view = LayerView(image, "all" if planes == "volume" else planes)
    if not view.is_in_memory:  # Loading every plane would take as long as the job.
        view = LayerView(image)
    masks = []
    for layer, is_included in ((region, True), (hole, False)):
        if layer is not None and layer is not image:
            with suppress(ValueError):
                masks.append((view.align_mask(layer, "mask"), is_included))

    def compute() -> ValueSummary:
        pixels = view.read_pixels()
        crop = _get_central_crop(view) if is_lazy(pixels) else (...,)
        pixels = load_array(pixels[crop])
        valid_mask = None
        for mask, is_included in masks:
            selection = (load_array(mask[crop]) != 0) == is_included
            if valid_mask is not None:
                selection &= valid_mask
            if selection.any():
                valid_mask = selection
        values = find_distinct_values(pixels, valid_mask, MAX_SELECTABLE_PHASES)
        threshold = (
            thresholding.compute_otsu_threshold(pixels, valid_mask) if len(values) > 2 else 0.0
        )
        plane = pixels[view.slider_index] if pixels.ndim > 2 else pixels
        step = 1 + (max(plane.shape) - 1) // _PREVIEW_SIZE
        return ValueSummary(values, threshold, plane[::step, ::step].copy())

    return Job(compute)


def _get_central_crop(view: LayerView) -> tuple[Any, ...]:
    """Return the index of the centre of the displayed plane in `view.read_pixels()`."""
    slices = (
        slice(max(length - _LAZY_CROP_SIZE, 0) // 2, (length + _LAZY_CROP_SIZE) // 2)
        for length in view.shape[-2:]
    )
    return (*view.slider_index[len(view.index) :], *slices)
