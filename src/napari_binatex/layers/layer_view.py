"""The planes or volumes of a layer that a job processes, as arrays with the spatial axes last."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np
from napari.layers import Image, Labels, Layer
from napari.utils.transforms import CompositeAffine

from ..core.image_stack import (
    MAX_COLOURS,
    Array,
    ChannelAxis,
    as_array,
    broadcast_mask,
    is_lazy,
    load_array,
    stack_arrays,
    to_grey,
)
from ..core.validation import check_choice
from ..io.images.ome_zarr import Axis
from . import transforms

type Planes = Literal["this", "all", "volume"]
PLANES = ("this", "all", "volume")
# One layer, or several that are the channels of one image.
type ImageLayers = Layer | Sequence[Layer]
# Lazy arrays with up to this many elements are loaded; larger ones stay lazy.
MAX_IN_MEMORY = 1 << 24


def unwrap_layer(layer: Any) -> Any:
    """Remove the proxy in which napari wraps the objects that it passes to plugins."""
    return getattr(layer, "__wrapped__", layer)


def list_layers(layers: ImageLayers) -> list[Any]:
    """Return one layer or a sequence of layers as a list, without proxies."""
    return [unwrap_layer(layer) for layer in (layers if isinstance(layers, Sequence) else [layers])]


def get_full_resolution(layer: Layer | None, role: str = "image") -> Array:
    """Return the finest level of `layer`, without loading it. `role` names the layer in errors."""
    if layer is None:
        raise ValueError(f"Choose a layer for the {role} first.")
    if not isinstance(layer := unwrap_layer(layer), Image | Labels):
        raise TypeError(f"The {role} must be an Image or Labels layer, not {type(layer).__name__}.")
    return as_array(layer.data[0] if layer.multiscale else layer.data, role)


class LayerView:
    """A snapshot of a layer's display state. `read_pixels` may then be called on any thread.

    Parameters
    ----------
    image : layer, or layers that are the channels of one image
    planes : {"this", "all", "volume"}
        The displayed plane, every plane, or every volume. In 3-D display, "this" means "all".
        So does "volume", for a layer without three spatial axes.
    axes : sequence of int, optional
        The axes of rows and columns, instead of the displayed ones.
    colour : bool
        Read an RGB or RGBA layer as three channels, instead of converting it to grey.
    only_shown : bool
        Make "volume" mean the displayed volume, or the displayed plane if there is no volume.

    Attributes
    ----------
    planes : str
        The effective value of `planes`.
    axes, leading : list of int
        The layer's axes that form a plane or a volume, and its other axes.
    plane_axes : list of int
        The layer's axes of the displayed rows and columns.
    ndim : int
        3 for volumes, and 2 for planes.
    spacing, unit
        The pixel size along each of `axes`, and its pint unit.
    slider_index : tuple of int
        The index of the displayed plane or volume, along the leading axes.
    index : tuple of int
        `slider_index` if only that plane or volume is selected, and otherwise ().
    shape, full_shape : tuple of int
        The shape of one channel of `read_pixels()`, and of the layer.
    """

    def __init__(
        self,
        image: ImageLayers,
        planes: Planes = "this",
        axes: Sequence[int] = (),
        *,
        colour: bool = False,
        displayed_only: bool = False,
    ) -> None:
        self.layers: list[Image | Labels] = list_layers(image)
        self._arrays = [
            (get_full_resolution(layer), getattr(layer, "rgb", False)) for layer in self.layers
        ]
        self.layer = self.layers[0]
        self.names = [layer.name for layer in self.layers]
        has_rgb = any(is_rgb for _, is_rgb in self._arrays)
        self.is_colour = has_rgb and colour
        self.is_converted_to_grey = has_rgb and not colour
        shapes = [data.shape[: data.ndim - is_rgb] for data, is_rgb in self._arrays]
        if len(set(shapes)) > 1:
            raise ValueError(f"Channels must have one shape, but {self.names} have {shapes}.")
        self.full_shape: tuple[int, ...] = shapes[0]

        displayed_axes = transforms.get_displayed_axes(self.layer)
        self.plane_axes = sorted(axes or displayed_axes[-2:])
        self.axes = self.plane_axes
        check_choice("planes", planes, PLANES)
        self.planes = planes
        if planes == "volume" and (volume_axes := self._find_volume_axes(displayed_axes)):
            self.axes = volume_axes
        elif len(displayed_axes) == 3:
            self.planes = "all"
        elif planes == "volume":
            self.planes = "this" if displayed_only else "all"
        self.ndim = len(self.axes)
        self.spacing, self.unit = transforms.compute_spacing(self.layer, self.axes)
        self.leading_axes = [axis for axis in range(self.layer.ndim) if axis not in self.axes]
        self.slider_index = self._find_slider_index()
        selects_one = self.planes == "this" or (self.planes == "volume" and displayed_only)
        self.index = self.slider_index if selects_one else ()
        view_axes = (self.leading_axes + self.axes)[len(self.index) :]
        self.shape = tuple(self.full_shape[axis] for axis in view_axes)
        self._start_index = np.zeros(self.layer.ndim)  # Of a result's first pixel, in the layer.
        self._start_index[self.leading_axes[: len(self.index)]] = self.index
        self._zarr_axes = transforms.build_zarr_axes(self.layer, self.plane_axes, self._start_index)

    def _find_volume_axes(self, displayed_axes: list[int]) -> list[int]:
        """Return the three displayed spatial axes, or else the last three, or else none."""
        spatial_axes = [
            axis
            for axis, length in enumerate(self.full_shape)
            if length > 1 and transforms.is_spatial_axis(self.layer, axis)
        ]
        if len(displayed_axes) == 3 and set(displayed_axes) <= set(spatial_axes):
            return sorted(displayed_axes)
        return spatial_axes[-3:] if len(spatial_axes) >= 3 else []

    def _find_slider_index(self) -> tuple[int, ...]:
        """Return the sliders' index along the leading axes, clipped to the layer's shape."""
        positions = transforms.get_slider_index(self.layer, self.leading_axes)
        index = []
        for axis, position in zip(self.leading_axes, positions, strict=True):
            length = self.full_shape[axis]
            if self.planes == "this" and length > 1 and not 0 <= position < length:
                raise ValueError(
                    f"No plane of {self.layer.name} is displayed: the slider is past its {length} "
                    f"planes. Move the slider, or choose all planes."
                )
            index.append(min(max(position, 0), length - 1))
        return tuple(index)

    @property
    def channel_axis(self) -> ChannelAxis:
        """The `channel_axis` under which an array function takes `read_pixels()`."""
        if len(self.layers) > 1 or self.is_colour:
            return 0
        return "none" if len(self.shape) > 2 and self.shape[-1] <= MAX_COLOURS else None

    @property
    def is_in_memory(self) -> bool:
        """Whether no channel is lazy."""
        return not any(is_lazy(data) for data, _ in self._arrays)

    def select_planes(self, data: Array) -> Array:
        """Move the spatial axes of a layer-shaped array last, and index the selected planes."""
        order = self.leading_axes + self.axes
        return data.transpose(*order, *range(len(order), data.ndim))[(*self.index, ...)]

    def get_channels(self) -> list[Array]:
        """Return an array per layer; with `colour`, three for an RGB(A) layer, without alpha."""
        channels = []
        for data, is_rgb in self._arrays:
            pixels = self.select_planes(data)
            if is_rgb and self.is_colour:
                channels += [pixels[..., channel_index] for channel_index in range(3)]
            else:
                channels.append(to_grey(pixels) if is_rgb else pixels)
        return channels

    def read_pixels(self) -> Array:
        """Return the selected pixels, with channels first if there are several."""
        channels = self.get_channels()
        return _load_if_small(stack_arrays(channels, 0) if len(channels) > 1 else channels[0])

    def get_alpha(self) -> Array:
        """Return the alpha channel of an RGBA layer that is read in colour, or else None."""
        data, _ = self._arrays[0]
        return self.select_planes(data)[..., 3] if self.is_colour and data.shape[-1] == 4 else None

    def mask_transparent(self, pixels: Array) -> Array:
        """Mask the fully transparent `pixels`, which are outside the sample."""
        alpha = self.get_alpha()
        return pixels if alpha is None else mask_pixels(pixels, _load_if_small(alpha == 0))

    def format_note(self, changed_planes: Sequence[tuple[int, ...]] = ()) -> str:
        """Return sentences on the planes used and any conversion to grey, each after a space.

        `changed_planes` are sorted indices, for a job that may change only some planes.
        """
        count = prod(self.shape[: -self.ndim])
        indices = [self.index] if self.index else changed_planes
        names = [str(index[0] if len(index) == 1 else index) for index in indices]
        noun = "volume" if self.ndim == 3 else "plane"
        suffix = "" if self.ndim == 3 else ", each in 2-D"
        if prod(self.full_shape) == prod(self.shape[-self.ndim :]):
            text = " Used the whole volume." if self.ndim == 3 else ""
        elif len(names) == 1:
            text = f" Used {noun} {names[0]} only."
        elif 1 < len(names) < count:
            text = f" Used {len(names)} of {count} {noun}s, from {names[0]} to {names[-1]}{suffix}."
        else:
            text = f" Used all {count} {noun}s{suffix}."
        return text + (" Colour was converted to grey." if self.is_converted_to_grey else "")

    def align_mask(self, mask: Layer | None, role: str) -> Array:
        """Return the values of `mask` on the selected planes. A single plane is broadcast."""
        data = get_full_resolution(mask, role)
        mask = unwrap_layer(mask)
        data = transforms.resample_mask(data, mask, self.layer, self.plane_axes, role)
        plane_shape = tuple(self.full_shape[axis] for axis in self.plane_axes)
        expanded_plane_shape = tuple(
            length if axis in self.plane_axes else 1 for axis, length in enumerate(self.full_shape)
        )
        mask_index = mask.metadata.get("plane", self.index)
        if data.shape == expanded_plane_shape and self.index and mask_index != self.index:
            raise ValueError(
                f"The {role} was made for plane {mask_index}, but {self.index} is displayed."
            )
        data = self._crop_to_source_plane(data)
        if data.shape in (plane_shape, expanded_plane_shape):
            data = data.reshape(expanded_plane_shape)
        elif data.shape != self.full_shape[-data.ndim :] or (data.ndim == 2 and self.ndim == 2):
            raise ValueError(
                f"The {role} has shape {data.shape}, but the image has shape {self.full_shape}. "
                f"It must match the image, or its displayed plane {plane_shape}."
            )
        is_large = not self.is_in_memory and prod(self.shape) > MAX_IN_MEMORY
        if is_large and not is_lazy(data) and data.shape != self.full_shape:
            import dask.array as da

            # Operations on a broadcast NumPy array would allocate every repeat.
            data = da.from_array(data.copy(), name=False)
        data = self.select_planes(broadcast_mask(data, self.full_shape))
        # Copy where that is cheap, since the user may paint while the job runs.
        return data.copy() if not is_lazy(data) and data.size <= MAX_IN_MEMORY else data

    def align_optional_mask(self, mask: Layer | None, role: str) -> Array:
        """As `align_mask`, but return None if `mask` is None."""
        return None if mask is None else self.align_mask(mask, role)

    def _crop_to_source_plane(self, mask: Array) -> Array:
        """If this layer is the result for one plane of a stack, crop the stack's mask to it."""
        metadata = self.layer.metadata
        is_plane_result = "plane" in metadata and metadata.get("axes") == self.plane_axes
        if not is_plane_result or mask.ndim != self.layer.ndim:
            return mask
        slices = [slice(None)] * mask.ndim
        for axis, index in zip(self.leading_axes, metadata["plane"], strict=True):
            if mask.shape[axis] > 1:
                slices[axis] = slice(index, index + 1)
        return mask[*slices]

    def restore_axes(self, result: Array, *, colour: bool = False) -> Array:
        """Give `result` the layer's axis order. A single plane gets leading axes of length 1.

        With `colour`, the first axis holds red, green and blue, and is moved last.
        """
        order = np.argsort(self.leading_axes + self.axes).tolist()
        if colour:
            result = np.moveaxis(result, 0, -1)
            order.append(len(order))
        return result[(None,) * len(self.index) + (...,)].transpose(order)

    def get_zarr_axes(self, *, colour: bool = False) -> list[Axis]:
        """Return the OME-Zarr axes of a result of `restore_axes`."""
        return [*self._zarr_axes, Axis("c")] if colour else self._zarr_axes

    def get_transform(self) -> dict[str, Any]:
        """Return the layer keywords that align a result of `restore_axes` with its source."""
        layer = self.layer
        linear = {"scale": layer.scale, "rotate": layer.rotate, "shear": layer.shear}
        return linear | {
            "translate": CompositeAffine(translate=layer.translate, **linear)(self._start_index),
            "affine": layer.affine.affine_matrix,
            "units": layer.units,
            "axis_labels": layer.axis_labels,
        }


def get_ma_module(pixels: Array) -> Any:
    """Return `dask.array.ma` for lazy `pixels`, and otherwise `numpy.ma`."""
    import dask.array as da

    return da.ma if is_lazy(pixels) else np.ma


def mask_pixels(pixels: Array, mask: Array) -> Array:
    """Return `pixels` as a masked array, with `mask` broadcast and added to any existing mask."""
    return get_ma_module(pixels).masked_array(pixels, broadcast_mask(mask, pixels.shape))


def _load_if_small(array: Array) -> Array:
    return load_array(array) if array.size <= MAX_IN_MEMORY else array
