"""Validated image arrays, in memory or lazy, with leading axes first and spatial axes last."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np

from .validation import check_integer

# A numpy array, masked or not, or a dask array. Users may also pass zarr arrays and lists.
type Array = Any
type ChannelAxis = int | Literal["none"] | None
# Maximum pixel count of an array allocated from a `shape` argument or read from one file.
MAX_PIXELS = 1 << 31
# A last axis up to this length probably holds channels, so `channel_axis` is required.
MAX_COLOURS = 4
# Luminance weights of ITU-R BT.709, as in scikit-image.
_LUMINANCE_WEIGHTS = (0.2125, 0.7154, 0.0721)


def is_lazy(array: Array) -> bool:
    """Return whether `array` is a dask array; False for None."""
    return array is not None and not isinstance(array, np.ndarray)


def as_array(data: Any, name: str = "image") -> Array:
    """Convert `data` to a numpy array or, if it is chunked, to a dask array without reading it."""
    if hasattr(data, "dims") and hasattr(data, "coords"):  # xarray wraps numpy or dask arrays.
        data = data.data
    if getattr(data, "chunks", None) is None:
        array: Array = data if np.ma.isMaskedArray(data) else np.asarray(data)
    else:
        import dask.array as da

        array = data if isinstance(data, da.Array) else da.from_array(data, data.chunks, name=False)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The {name} must be an array of real numbers, not {type(data).__name__} with "
            f"dtype {array.dtype}. For napari layers, use the functions in napari_binatex.layers."
        )
    return array


def load_array(array: Array) -> np.ndarray:
    """Compute a dask array. A numpy array is returned unchanged."""
    return array.compute() if is_lazy(array) else array


def check_shape(shape: Any) -> tuple[int, ...]:
    """Validate the `shape` of an output image, and return it as a tuple of ints."""
    if np.ndim(shape) != 1 or len(shape) < 2:
        raise ValueError(f"shape must be (rows, columns), or longer, not {shape!r}.")
    axis_lengths = tuple(
        check_integer("Each axis length in shape", axis_length, 1, MAX_PIXELS)
        for axis_length in shape
    )
    if prod(axis_lengths) > MAX_PIXELS:
        raise ValueError(
            f"shape {axis_lengths} exceeds the limit of {MAX_PIXELS:,} pixels. Pass a smaller one."
        )
    return axis_lengths


def check_ndim(ndim: int | None, shape: tuple[int, ...]) -> int:
    """Validate `ndim` against the `shape` of one channel. None selects 3 if `shape` allows it."""
    if ndim is None:
        return min(len(shape), 3)
    if check_integer("ndim", ndim, 2, 3) > len(shape):
        raise ValueError(f"ndim=3 needs a volume, but the shape is {shape}. Pass ndim=2.")
    return int(ndim)


def normalize_spacing(spacing: Any, ndim: int) -> tuple[float, ...]:
    """Validate the pixel size along the spatial axes, and divide it by its minimum."""
    if spacing is None:
        return (1.0,) * ndim
    sizes = np.asarray(spacing)
    is_numeric_vector = sizes.dtype.kind in "iuf" and sizes.shape == (ndim,)
    if not (is_numeric_vector and np.isfinite(sizes).all() and (sizes > 0).all()):
        raise ValueError(
            f"spacing must be {ndim} positive numbers, one for each axis of a "
            f"{'volume' if ndim == 3 else 'plane'}, not {spacing!r}."
        )
    # Rounding makes the result independent of the unit of `spacing`.
    return tuple((sizes / sizes.min()).round(6).tolist())


@dataclass(frozen=True)
class ImageStack:
    """A validated image. Channels, if any, are on the first axis of `pixels`.

    The last `ndim` axes are spatial: a plane or a volume. The leading axes index those.
    """

    pixels: Array
    channel_axis: int | None
    # Pixel size along each spatial axis, relative to the smallest.
    spacing: tuple[float, ...]

    @classmethod
    def from_array(
        cls,
        image: Any,
        channel_axis: ChannelAxis = None,
        name: str = "image",
        *,
        ndim: int | None = 2,
        spacing: Any = None,
    ) -> ImageStack:
        """Validate `image`. With `ndim=None`, three or more axes are treated as a volume."""
        pixels = as_array(image, name)
        shape = pixels.shape
        if len(shape) < 2 + isinstance(channel_axis, int | np.integer) or 0 in shape:
            raise ValueError(f"The {name} needs rows and columns, but its shape is {shape}.")
        if channel_axis is None and len(shape) > 2 and shape[-1] <= MAX_COLOURS:
            raise ValueError(
                f"The last axis of the {name} of shape {shape} looks like colour or channels. "
                f"Pass channel_axis=-1 if it is, or channel_axis='none' if the planes are "
                f"{shape[-1]} pixel(s) wide."
            )
        if channel_axis is None or channel_axis == "none":
            return cls(pixels, None, normalize_spacing(spacing, check_ndim(ndim, shape)))
        axis = check_integer("channel_axis", channel_axis, -len(shape), len(shape) - 1)
        pixels = np.moveaxis(pixels, axis, 0)
        return cls(pixels, axis, normalize_spacing(spacing, check_ndim(ndim, pixels.shape[1:])))

    @property
    def ndim(self) -> int:
        return len(self.spacing)

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The shape of the axes that index planes or volumes."""
        return self.shape[: -self.ndim]

    @property
    def channels(self) -> list[Array]:
        return [self.pixels] if self.channel_axis is None else list(self.pixels)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one channel."""
        return tuple(self.pixels.shape[self.channel_axis is not None :])

    def check_mask(self, mask: Any, name: str) -> Array:
        """Validate `mask` and broadcast it over the leading axes. None is returned unchanged."""
        if mask is None:
            return None
        mask = as_array(mask, name)
        if np.ma.isMaskedArray(mask):
            mask = mask.filled(0)
        if mask.ndim < 2 or mask.shape != self.shape[-mask.ndim :]:
            raise ValueError(
                f"The {name} has shape {mask.shape}, but the image has shape {self.shape}. "
                f"It must match the image, or one plane of it."
            )
        return broadcast_mask(mask, self.shape)

    def stack_channels(self, results: Sequence[Array]) -> Array:
        """Stack per-channel `results` along the input's `channel_axis`."""
        return results[0] if self.channel_axis is None else stack_arrays(results, self.channel_axis)


def stack_arrays(arrays: Sequence[Array], axis: int) -> Array:
    """Stack `arrays` along `axis`, preserving the masks of masked arrays."""
    return (np.ma.stack if any(map(np.ma.isMaskedArray, arrays)) else np.stack)(arrays, axis)


def broadcast_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast `mask` to `shape` without copying. None is returned unchanged."""
    return mask if mask is None or mask.shape == shape else np.broadcast_to(mask, shape)


def compute_valid_mask(block: np.ndarray, region: np.ndarray | None = None) -> np.ndarray | None:
    """Return the mask of unmasked, finite pixels in `region`, or None if all are valid."""
    valid_mask = None if region is None else region != 0
    if np.ma.is_masked(block):
        valid_mask = _intersect_masks(valid_mask, ~np.ma.getmaskarray(block))
    if block.dtype.kind == "f":
        valid_mask = _intersect_masks(valid_mask, np.isfinite(np.asarray(block)))
    return None if valid_mask is None or valid_mask.all() else valid_mask


def restrict_to_valid(channels: Sequence[np.ndarray], valid_mask: np.ndarray) -> np.ndarray:
    """Restrict `valid_mask`, in place, to the pixels that are valid in every channel."""
    for channel in channels:
        if (channel_mask := compute_valid_mask(channel)) is not None:
            valid_mask &= channel_mask
    return valid_mask


def _intersect_masks(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    return second if first is None else first & second


def to_grey(colour: Array) -> Array:
    """Convert (..., 3 or 4) to luminance of the same dtype, and so of the same range."""
    working_dtype = np.result_type(colour.dtype, np.float32)
    grey: Array = sum(
        colour[..., k].astype(working_dtype) * weight for k, weight in enumerate(_LUMINANCE_WEIGHTS)
    )
    return (grey if colour.dtype.kind == "f" else np.rint(grey)).astype(colour.dtype)
