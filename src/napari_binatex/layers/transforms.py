"""A layer's transform, displayed axes and axis types, and the alignment of a mask with an image."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from napari.layers import Labels, Layer
from napari.utils.transforms import Affine, CompositeAffine

from ..core.image_stack import Array
from ..io.images.ome_zarr import Axis
from ..io.units import PIXEL, find_pint_unit, parse_unit

# Lower-case axis labels that mark a non-spatial axis.
_TIME_LABELS = {"t", "time", "times", "timepoint", "timepoints", "frame", "frames"}
_CHANNEL_LABELS = {"c", "ch", "channel", "channels"}
REALISATION_AXIS_LABEL = "realisation"
# Maximum misalignment of a mask, in pixels. napari rounds the translation of a new Labels layer.
_ALIGNMENT_TOLERANCE = 0.75
# In pixels. Keeps rounding errors from deciding which of two mask pixels an edge belongs to.
_TIE_BREAK_OFFSET = 1e-6


def find_viewer(layer: Layer) -> Any:
    """Return the viewer that contains `layer`, or None."""
    # A layer has no reference to its viewer, but the viewer is connected to this event.
    for callback in layer.events.reload.callbacks:
        if isinstance(callback, tuple) and hasattr(listener := callback[0](), "dims"):
            return listener
    return None


def compute_layer_matrix(layer: Layer) -> np.ndarray:
    """Return the (ndim + 1, ndim + 1) affine matrix from indices to the layer's units."""
    physical = CompositeAffine(
        scale=layer.scale, translate=layer.translate, rotate=layer.rotate, shear=layer.shear
    )
    return layer.affine.affine_matrix @ physical.affine_matrix


def has_transform(layer: Layer) -> bool:
    """Return whether the transform of `layer` differs from the identity."""
    return not np.array_equal(compute_layer_matrix(layer), np.eye(layer.ndim + 1))


def compute_world_matrices(*layers: Layer) -> list[np.ndarray]:
    """Return each layer's matrix from indices to the world coordinates in which napari draws it.

    napari converts units only while those of all its layers are compatible, axis by axis.
    """
    viewer = next((viewer for viewer in map(find_viewer, layers) if viewer is not None), None)
    if viewer is not None:
        world_units = viewer.dims.units or ()
    else:
        world_units = max((layer.units for layer in layers), key=len)
    matrices = [compute_layer_matrix(layer) for layer in layers]
    # Axes are matched from the last, whose row in a matrix is -2.
    conversions = [
        (matrix[-2 - offset], unit, world_unit)
        for matrix, layer in zip(matrices, layers, strict=True)
        for offset, (unit, world_unit) in enumerate(
            zip(layer.units[::-1], world_units[::-1], strict=False)
        )
    ]
    if all(unit.is_compatible_with(world_unit) for _, unit, world_unit in conversions):
        for row, unit, world_unit in conversions:
            row *= (1.0 * unit).m_as(world_unit)
    return matrices


def get_displayed_axes(layer: Layer) -> list[int]:
    """Return the displayed axes of `layer`: two, or three in 3-D display."""
    if (viewer := find_viewer(layer)) is None:
        return [layer.ndim - 2, layer.ndim - 1]
    axis_offset = viewer.dims.ndim - layer.ndim
    order = [axis - axis_offset for axis in viewer.dims.order if axis >= axis_offset]
    return order[-viewer.dims.ndisplay :]


def get_slider_index(layer: Layer, axes: Sequence[int]) -> list[int]:
    """Return the layer's index at the sliders, along `axes`. It may be out of bounds."""
    if (viewer := find_viewer(layer)) is None:
        return [0] * len(axes)
    world_to_index = np.linalg.inv(compute_world_matrices(layer)[0])[
        np.ix_(list(axes), [*axes, -1])
    ]
    point = np.take(viewer.dims.point[-layer.ndim :], np.array(axes, int))
    return np.rint(world_to_index @ [*point, 1]).astype(int).tolist()


@contextmanager
def preserve_displayed_plane(layer: Layer) -> Iterator[None]:
    """Restore the displayed plane of `layer` on exit: napari moves sliders when scales change."""
    index = get_slider_index(layer, range(layer.ndim))
    yield
    if (viewer := find_viewer(layer)) is not None:
        point = compute_world_matrices(layer)[0][:-1] @ [*index, 1]
        axes = range(viewer.dims.ndim - layer.ndim, viewer.dims.ndim)
        viewer.dims.set_point(axes, point.tolist())


def is_time_axis(layer: Layer, axis: int) -> bool:
    """Return whether the unit of `axis`, its label or the viewer's label marks it as time."""
    labels = [layer.axis_labels[axis]]
    if (viewer := find_viewer(layer)) is not None:
        labels.append(viewer.dims.axis_labels[axis - layer.ndim])
    has_time_unit = layer.units[axis].is_compatible_with("second")
    return has_time_unit or any(_normalize_label(label) in _TIME_LABELS for label in labels)


def is_channel_axis(layer: Layer, axis: int) -> bool:
    """Return whether the label of `axis` marks it as channels."""
    return _normalize_label(layer.axis_labels[axis]) in _CHANNEL_LABELS


def is_spatial_axis(layer: Layer, axis: int) -> bool:
    """Return whether nothing marks `axis` as time, channels or realisations."""
    is_realisation_axis = _normalize_label(layer.axis_labels[axis]) == REALISATION_AXIS_LABEL
    return not (is_time_axis(layer, axis) or is_channel_axis(layer, axis) or is_realisation_axis)


def _normalize_label(label: str) -> str:
    """Return the first word in lower case: a label may include its unit, as in "Time (s)"."""
    return re.split(r"[^a-z]", str(label).strip().lower())[0]


def compute_spacing(layer: Layer, axes: Sequence[int]) -> tuple[tuple[float, ...], Any]:
    """Return the pixel size along each of `axes`, and its unit, which is that of the last axis."""
    last_unit = layer.units[axes[-1]]
    factors = [
        (1.0 * unit).m_as(last_unit) if unit.is_compatible_with(last_unit) else 1
        for unit in layer.units
    ]
    steps = compute_layer_matrix(layer)[:-1, list(axes)] * np.array(factors)[:, None]
    return tuple(np.linalg.norm(steps, axis=0).tolist()), last_unit


def extract_transform(layer: Layer, axes: Sequence[int], leading_ndim: int = 0) -> dict[str, Any]:
    """Return the keywords that give a new layer the transform of `layer` along `axes`.

    The new layer has `leading_ndim` additional first axes, which index realisations.
    """
    axes = list(axes)
    ndim = leading_ndim + len(axes)
    physical = CompositeAffine(scale=layer.scale, rotate=layer.rotate, shear=layer.shear)
    linear = np.eye(ndim)
    linear[leading_ndim:, leading_ndim:] = physical.linear_matrix[np.ix_(axes, axes)]
    if np.array_equal(linear, np.diag(linear.diagonal())):
        keywords = {"scale": linear.diagonal()}
    else:
        decomposed = Affine(linear_matrix=linear)
        keywords = {name: getattr(decomposed, name) for name in ("scale", "rotate", "shear")}
    affine = np.eye(ndim + 1)
    rows = [*axes, -1]
    affine[leading_ndim:, leading_ndim:] = layer.affine.affine_matrix[np.ix_(rows, rows)]
    # An axis in pixels where the viewer has one in µm would disable all the viewer's units.
    viewer = find_viewer(layer)
    viewer_units = (viewer.dims.units if viewer else None) or ()
    leading_units = [*["pixel"] * ndim, *viewer_units][-ndim : -len(axes)]
    return keywords | {
        "translate": [*[0] * leading_ndim, *layer.translate[axes]],
        "affine": affine,
        "units": [*leading_units, *(layer.units[axis] for axis in axes)],
        "axis_labels": [
            *[REALISATION_AXIS_LABEL] * leading_ndim,
            *(layer.axis_labels[axis] for axis in axes),
        ],
    }


def build_zarr_axes(layer: Layer, plane_axes: Sequence[int], start_index: np.ndarray) -> list[Axis]:
    """Return the OME-Zarr axes of an array that starts at `start_index` of `layer`."""
    other_axes = [axis for axis in range(layer.ndim) if axis not in plane_axes]
    depth_axes = [axis for axis in other_axes if is_spatial_axis(layer, axis)][-1:]
    spatial_axes = sorted([*depth_axes, *plane_axes])
    names: dict[int, Any] = dict(zip(spatial_axes, "zyx"[-len(spatial_axes) :], strict=True))
    names |= {axis: "t" for axis in other_axes if is_time_axis(layer, axis)}
    for axis in other_axes:
        # As in microscopy files, an unlabelled axis before the volume is time.
        is_time = is_spatial_axis(layer, axis) and "t" not in names.values()
        names.setdefault(axis, "t" if is_time else "c")
    matrix = compute_layer_matrix(layer)
    scales = np.copysign(np.linalg.norm(matrix[:-1, :-1], axis=0), matrix.diagonal()[:-1])
    origin = matrix @ [*start_index, 1]
    zarr_axes = []
    for axis, unit in enumerate(layer.units):
        name = names[axis]
        has_valid_unit = name != "c" and unit.is_compatible_with("s" if name == "t" else "m")
        unit_name = str(unit) if has_valid_unit else None
        zarr_axes.append(
            Axis(name, float(scales[axis]), float(origin[axis]), unit_name, axis in plane_axes)
        )
    return zarr_axes


def resample_mask(
    data: Array, mask: Layer, image: Layer, plane_axes: Sequence[int], role: str
) -> Array:
    """Return `data` of `mask` on the grid of `image`, undoing any flip, transposition or scaling.

    Raises ValueError if the mask does not cover the image in one of these ways. Two kinds of mask
    are used index by index: one that has no transform and is in no viewer, and one made for an
    image of the same size at another position. `role` names the mask in errors.
    """
    axis_offset = image.ndim - mask.ndim
    if not 0 <= axis_offset <= min(plane_axes):
        return data
    # Positions need not match along an axis on which either layer has a single plane.
    image_axes = [
        axis
        for axis in range(axis_offset, image.ndim)
        if axis in plane_axes or min(image.data.shape[axis], data.shape[axis - axis_offset]) > 1
    ]
    mask_axes = np.subtract(image_axes, axis_offset)
    image_to_world, mask_to_world = compute_world_matrices(image, mask)
    image_to_mask = (np.linalg.inv(mask_to_world) @ image_to_world[axis_offset:])[mask_axes]
    steps = image_to_mask[:, image_axes]  # A row per mask axis, and a column per image axis.
    origin = image_to_mask[:, -1]
    image_shape = np.take(image.data.shape, image_axes)
    mask_shape = np.take(data.shape, mask_axes)

    parallel_axes = abs(steps).argmax(1)  # For each mask axis, the closest image axis.
    strides = steps[np.arange(len(image_axes)), parallel_axes]
    image_lengths = image_shape[parallel_axes]
    drift = abs(steps) @ image_shape - abs(strides) * image_lengths
    is_parallel = len(set(parallel_axes)) == len(image_axes) and drift.max() <= _ALIGNMENT_TOLERANCE
    axis_order = np.arange(data.ndim)
    axis_order[mask_axes[parallel_axes]] = mask_axes

    if is_parallel and (abs(abs(strides) - 1) * mask_shape).max() <= _ALIGNMENT_TOLERANCE:
        shift = origin - (mask_shape - 1) * (strides < 0)
        if abs(shift).max() <= _ALIGNMENT_TOLERANCE:
            flipped = np.flip(data, tuple(mask_axes[strides < 0].tolist()))
            return flipped.transpose(axis_order.tolist())
        if compute_layer_matrix(mask)[mask_axes, -1].any() and (abs(shift) < mask_shape / 2).all():
            raise ValueError(
                f"The {role} lies {tuple((-shift).round(1).tolist())} pixels off {image.name}. "
                f"Give both layers the same position, or paint on a new mask."
            )
        return data
    if not has_transform(mask) and find_viewer(mask) is None:
        return data
    if is_parallel and _has_same_extent(origin, strides, image_lengths, mask_shape):
        for position, axis in enumerate(mask_axes):
            centres = origin[position] + strides[position] * np.arange(image_lengths[position])
            nearest = np.ceil(centres - 0.5 - _TIE_BREAK_OFFSET).astype(int)
            data = np.take(data, nearest.clip(0, mask_shape[position] - 1), axis)
        return data.transpose(axis_order.tolist())
    raise ValueError(
        f"The {role} is not displayed over {image.name}: their scale or rotation differs. It has "
        f"{_format_geometry(mask, mask_axes.tolist())}, and the image has "
        f"{_format_geometry(image, image_axes)}. Give both layers the same scale and rotation, or "
        f"paint on a new mask."
    )


def _has_same_extent(
    origin: np.ndarray, strides: np.ndarray, image_shape: np.ndarray, mask_shape: np.ndarray
) -> bool:
    """Return whether the edges of image and mask coincide, to within the larger pixel size."""
    low, high = np.sort([origin - strides / 2, origin + strides * (image_shape - 0.5)], axis=0)
    errors = np.maximum(abs(low + 0.5), abs(high - (mask_shape - 0.5)))
    return bool((errors <= (1 + _ALIGNMENT_TOLERANCE) * np.maximum(abs(strides), 1)).all())


def _format_geometry(layer: Layer, axes: list[int]) -> str:
    spacing, unit = compute_spacing(layer, axes)
    scale = " × ".join(f"{size:.4g}" for size in spacing)
    return f"shape {tuple(layer.data.shape[: layer.ndim])} at {scale} {unit}"


def inherit_transform(mask: Layer, image: Layer) -> None:
    """Copy the transform of `image` to a `mask` of its shape that would otherwise be rejected.

    Masks from files seldom have a pixel size. A mask that has a transform, or that was painted
    at its current position, is left unchanged.
    """
    # napari has no public attribute that tells whether a layer has been painted.
    if not isinstance(mask, Labels) or has_transform(mask) or mask._undo_history:
        return
    if tuple(mask.data.shape) != tuple(image.data.shape[: image.ndim][-mask.ndim :]):
        return
    try:
        placeholder = np.broadcast_to(False, mask.data.shape)
        resample_mask(placeholder, mask, image, sorted(get_displayed_axes(image)[-2:]), "mask")
    except ValueError:
        with preserve_displayed_plane(image):
            _copy_transform(image, mask)


def _copy_transform(image: Layer, mask: Layer) -> None:
    shared_axes = slice(image.ndim - mask.ndim, None)
    if mask.ndim == image.ndim:
        for name in ("scale", "translate", "rotate", "shear"):
            setattr(mask, name, getattr(image, name))
        mask.affine = image.affine.affine_matrix
    else:
        mask.affine = compute_layer_matrix(image)[shared_axes, shared_axes]
    mask.units = image.units[shared_axes]


def parse_pixel_size(text: str, ndim: int) -> tuple[np.ndarray, str]:
    """Convert "1.3 um" or "2 x 0.5 x 0.5 µm" to a size for each axis, and the unit's name."""
    numbers, spelling = re.split(r"(?=[^\d\s.]*$)", text.strip(), maxsplit=1)
    unit = PIXEL if spelling == "px" else parse_unit(spelling)
    pint_unit = find_pint_unit(unit)
    with suppress(ValueError):
        sizes = np.broadcast_to(np.array(re.findall(r"[^\sx×]+", numbers), float), ndim)
        is_length = unit == PIXEL or (pint_unit is not None and pint_unit.is_compatible_with("m"))
        if spelling and is_length and (np.isfinite(sizes) & (sizes > 0)).all():
            return sizes, unit
    raise ValueError(
        f"The voxel size must be 1 or {ndim} positive numbers and a unit of length, such as "
        f"'1.3 um' or '{' x '.join(['2', '0.5', '0.5'][-ndim:])} um', not {text!r}."
    )


def set_pixel_size(layer: Layer, axes: list[int], sizes: np.ndarray, unit: str) -> None:
    """Scale `layer` about the world's origin, so that it has these `sizes` along `axes`."""
    with preserve_displayed_plane(layer):
        layer.units = [unit if axis in axes else old for axis, old in enumerate(layer.units)]
        factors = np.ones(layer.ndim)
        factors[axes] = sizes / compute_spacing(layer, axes)[0]
        layer.scale = layer.scale * factors
        layer.translate = layer.translate * factors
