"""Tells masks from grey images by their content, decodes their labels, and aligns them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage
from skimage.measure import label

from ...core.image_stack import Array, is_lazy, load_array, to_grey
from ...core.phases import MAX_AUTO_PHASES
from ..file_access import PathLike
from ..units import get_conversion_factor
from .formats import read_all_series
from .image_data import Calibration, ImageData, parse_optional_unit, reorient_image

# A file of only 0 and one of these values is a binary mask, and not one numbered object.
_WHITE_VALUES = (1, 255, 65535)
# The most classes in a map whose values are ordered, like grey levels.
_MAX_CLASSES = 32
# Cohesion is the fraction of a value's 8-connected foreground neighbours that equal it. These are
# the least of objects with an interior, of bands one to two pixels wide, and of anything but noise.
_REGION_COHESION = 0.7
_BAND_COHESION = 1 / 3
_MIN_COHESION = 0.15
# With fewer adjacent pairs for each foreground pixel, the foreground is isolated points.
_MIN_PAIRS_PER_PIXEL = 0.5
_MAX_COMPONENTS_PER_OBJECT = 4
# The mean rank difference across a boundary, as a fraction of that between random pixels.
_UNORDERED_RATIO = 0.75
_ORDERED_RATIO = 0.5
# Below this maximum, integer values are label numbers and not steps of a blurred edge.
_MIN_BLURRED_RANGE = 64
# A blurred edge is thresholded at half the maximum within this window, which spans JPEG's ringing.
_THRESHOLD_WINDOW = 17
# Fractions of the maximum: ringing stays below the first, and rounding error below the second.
_RINGING_LEVEL = 0.15
_NOISE_LEVEL = 0.02
# The largest error of any pixel in a compressed mask, as a fraction of the maximum.
_MAX_RINGING = 0.4
# Neighbours in a coloured object differ by up to this many of 255 levels after chroma subsampling.
_COLOUR_TOLERANCE = 3
# The content of a large image is tested in a window of this length.
_WINDOW_LENGTH = 1024
# In voxels: grids that differ by less are the same, since headers round their numbers.
_GRID_TOLERANCE = 0.05


class DecodedMask(NamedTuple):
    """The contents of a mask file."""

    labels: ImageData  # 0 is background.
    is_numbered: bool  # Whether each value is one object; otherwise objects may share a value.


class NotAMaskError(ValueError):
    """An image that was to be used as a mask holds grey values or a photograph."""


def is_label_file(path: PathLike) -> bool:
    """Return False for a grey image or photograph; True for a mask, or an unreadable file."""
    try:
        decode_mask(read_all_series(path, apply_palette=False)[0])
    except NotAMaskError:
        return False
    except OSError, ValueError:  # The error is reported when the mask is used.
        return True
    return True


def decode_mask(image: ImageData) -> DecodedMask:
    """Return the labels that `image` encodes, or raise NotAMaskError.

    Transparent and missing pixels are background. A resized or compressed mask is thresholded.
    """

    def create_result(labels: Array, is_numbered: bool) -> DecodedMask:
        axes = image.axes.removesuffix("S")
        return DecodedMask(replace(image, data=labels, axes=axes, alpha=None), is_numbered)

    is_declared = image.metadata.get("is_labels", False)
    if is_lazy(image.data):
        if not is_declared:
            decode_mask(ImageData(_load_central_window(image.data)))
        return create_result(image.data, True)

    values = np.ma.filled(image.data, 0)
    if values.dtype.kind == "f":
        values = np.where(np.isfinite(values), values, 0)
    if image.is_colour and (values == values[..., :1]).all():
        values = values[..., 0]
    has_colours = values.ndim == len(image.axes) and image.is_colour
    is_lossy = image.metadata.get("is_lossy", False)

    alpha = image.alpha
    if alpha is not None and alpha.any() and not alpha.all():
        is_opaque = alpha > alpha.max() / 2
        codes = (_encode_colours(values) if has_colours else values) * is_opaque
        opaque_codes = codes[is_opaque]
        if opaque_codes.min() == opaque_codes.max():  # One colour, which may be black.
            return create_result(is_opaque, False)
        if not has_colours and "palette" in image.metadata and not opaque_codes.all():
            return create_result((codes.astype(np.int32) + 1) * is_opaque, False)
        values = values * (is_opaque[..., None] if has_colours else is_opaque)

    codes = values
    if has_colours:
        background = _find_background_colour(values, is_lossy)
        contrast = np.abs(values.astype(np.float32) - background).max(-1)
        codes, values = _encode_colours(values) * (contrast > 0), contrast
    high = values.max()
    if ((codes == 0) | (codes == codes.max())).all() and not (is_lossy and high == 1):
        is_numbered = not has_colours and high not in _WHITE_VALUES and high % 1 == 0
        return create_result(codes if is_numbered else codes != 0, is_numbered)
    if is_declared:
        return create_result(codes, True)

    is_fractional = codes.dtype.kind == "f" and bool((codes % 1).any())
    # One plane decides for a stack: the one with the most foreground.
    index = np.unravel_index(np.argmax(np.count_nonzero(codes, (-2, -1))), codes.shape[:-2])
    can_be_blurred = high >= _MIN_BLURRED_RANGE and (has_colours or "palette" not in image.metadata)
    is_lossy = is_lossy or (can_be_blurred and _has_ringing(values[index]))
    if is_lossy and high < _MIN_BLURRED_RANGE:
        raise ValueError("JPEG changes the numbers of labels. Save them as PNG or TIFF.")
    if is_lossy or is_fractional or (can_be_blurred and _has_blurred_edges(values[index])):
        try:
            foreground = _threshold_blurred_mask(values, index, is_lossy, has_colours)
        except NotAMaskError:
            # Many thin objects that touch also have rising edges.
            if is_lossy or is_fractional or len(np.unique(codes[index])) <= _MAX_CLASSES:
                raise
        else:
            return create_result(foreground, False)
    plane = codes[index]
    if not has_colours and "palette" in image.metadata:
        # The indices of a photograph are in any order, but its brightness is continuous.
        ranks = to_grey(image.metadata["palette"]).argsort(kind="stable").argsort()
        plane = (ranks.take(plane.astype(np.intp), mode="clip") + 1) * (plane != 0)
    if not _is_piecewise_constant(plane):
        raise _create_not_a_mask_error(plane)
    return create_result(codes, not has_colours)


def _create_not_a_mask_error(plane: np.ndarray) -> NotAMaskError:
    return NotAMaskError(
        f"it is a grey image, not a mask: its {len(np.unique(plane)):,} values do not form regions "
        f"of constant value. Threshold it first, or choose another file."
    )


def _get_window(centre: int) -> slice:
    start = max(centre - _WINDOW_LENGTH // 2, 0)
    return slice(start, start + _WINDOW_LENGTH)


def _load_central_window(data: Array) -> np.ndarray:
    window = [_get_window(length // 2) for length in data.shape[-2:]]
    return load_array(data[*(length // 2 for length in data.shape[:-2]), *window])


def _encode_colours(colours: np.ndarray) -> np.ndarray:
    """Return a positive integer for each distinct colour."""
    codes = np.zeros(colours.shape[:-1], np.int64)
    for channel in np.moveaxis(colours, -1, 0):
        unique_values, indices = np.unique(channel, return_inverse=True)
        codes = codes * len(unique_values) + indices
    return codes + 1


def _find_background_colour(colours: np.ndarray, is_lossy: bool) -> np.ndarray:
    """Return black if it occurs, or else the most frequent colour on the border."""
    is_black = ~colours.any(-1)
    # Compression produces isolated black pixels in dark objects.
    if is_black.mean() > (0.1 if is_lossy else 0):
        return np.zeros(3, np.float32)
    edges = [colours[..., [0, -1], :, :], colours[..., [0, -1], :]]
    border = np.concatenate([edge.reshape(-1, 3) for edge in edges])
    unique_colours, counts = np.unique(border, axis=0, return_counts=True)
    return unique_colours[counts.argmax()].astype(np.float32)


def _get_neighbours(plane: np.ndarray) -> list[np.ndarray]:
    """Return the values above, below, left and right of each pixel; borders are mirrored."""
    padded = np.pad(plane, 1, "reflect")
    return [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]


def _find_flat_pixels(plane: np.ndarray, tolerance: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return where a pixel equals a neighbour along each axis, and where it equals all four."""
    above, below, left, right = (
        abs(plane.astype(np.int16) - values) <= tolerance if tolerance else plane == values
        for values in _get_neighbours(plane)
    )
    return (above | below) & (left | right), above & below & left & right


def _has_blurred_edges(plane: np.ndarray) -> bool:
    """Return whether the pixels next to the background lie on a ramp, as after interpolation."""
    neighbours = _get_neighbours(plane)
    is_edge = (plane != 0) & np.logical_or.reduce([values == 0 for values in neighbours])
    is_rising = np.logical_or.reduce([values > plane for values in neighbours])
    is_flat = _find_flat_pixels(plane)[0]
    if np.count_nonzero(is_edge & is_rising & ~is_flat) <= 0.4 * np.count_nonzero(is_edge):
        return False
    # Thin phases can form a ramp too, but then most values also cover flat areas.
    _, indices, counts = np.unique(plane.ravel(), return_inverse=True, return_counts=True)
    return bool(np.median(np.bincount(indices, is_flat.ravel()) / counts) < 0.25)


def _has_ringing(plane: np.ndarray) -> bool:
    """Return whether `plane` is black and white but for the errors of a former compression."""
    levels, counts = np.unique(plane, return_counts=True)
    fractions = levels / levels[-1]
    is_white = fractions > 1 - _MAX_RINGING
    if not (is_white | (fractions < _MAX_RINGING)).all():
        return False
    white = levels[is_white][counts[is_white].argmax()]
    # A real class with the next code forms regions, whereas the errors are scattered.
    is_error = plane == white - 1
    return bool(is_error.any() and _find_flat_pixels(plane)[1][is_error].mean() < 0.25)


def _threshold_blurred_mask(
    values: np.ndarray, plane_index: tuple[np.intp, ...], is_lossy: bool, has_colours: bool
) -> np.ndarray:
    """Return the foreground of a mask whose edges were interpolated or compressed.

    Raise NotAMaskError unless both foreground and background have a plateau of constant value.
    """
    levels = np.rint(values * (255 / float(values.max()))).clip(0).astype(np.uint8)
    local_maximum = ndimage.maximum_filter(levels, _THRESHOLD_WINDOW, axes=(-2, -1))
    foreground = (levels > local_maximum // 2) & (levels > 255 * _RINGING_LEVEL)

    plane, plane_foreground = levels[plane_index], foreground[plane_index]
    is_interior = _find_flat_pixels(plane, _COLOUR_TOLERANCE if has_colours and is_lossy else 0)[1]
    mode = np.bincount(plane[plane_foreground], minlength=1).argmax()
    # Objects of several colours have a plateau each.
    is_near_maximum = plane >= 0.8 * local_maximum[plane_index]
    is_plateau = (plane == mode) | (is_interior & is_near_maximum)
    # Away from its edges, the foreground of a mask has no darker structures.
    is_core = ndimage.minimum_filter(plane_foreground, _THRESHOLD_WINDOW // 2 + 1)
    is_zero = plane <= 255 * _NOISE_LEVEL
    background_count = np.count_nonzero(~plane_foreground)
    if (
        np.count_nonzero(is_plateau & plane_foreground) < 0.25 * np.count_nonzero(plane_foreground)
        or np.count_nonzero(is_core & ~is_near_maximum) > 0.1 * np.count_nonzero(is_core)
        or np.count_nonzero(is_zero) <= 0.25 * background_count
    ):
        raise _create_not_a_mask_error(values[plane_index])
    if not is_lossy and (_find_flat_pixels(plane)[1] & ~is_zero & ~plane_foreground).mean() > 0.005:
        raise ValueError(
            "its labels were interpolated, which mixes their numbers. Resize the original with "
            "nearest-neighbour interpolation."
        )
    return foreground


def _is_piecewise_constant(plane: np.ndarray) -> bool:
    """Return whether the values of `plane` form regions, as labels do and grey values do not.

    Only contacts within the foreground count, so objects may be thin, tiny or crossed by others.
    """
    # A grey image may be padded with a constant other than 0, which is then the median.
    is_foreground = (plane != 0) & (plane != np.median(plane[::4, ::4]))
    if not is_foreground.any():
        return True
    rows = np.flatnonzero(is_foreground.any(1))
    row = rows[len(rows) // 2]
    columns = np.flatnonzero(is_foreground[row])
    window = _get_window(row), _get_window(columns[len(columns) // 2])
    levels, ranks = np.unique(plane[window], return_inverse=True)
    ranks = (ranks + 1) * is_foreground[window]
    first, second = _list_adjacent_pairs(ranks)
    if len(first) < _MIN_PAIRS_PER_PIXEL * np.count_nonzero(ranks):
        return True
    # As the median over the values, a saturated plateau does not decide it.
    pair_counts = np.bincount(first)
    is_present = pair_counts > 0
    equal_counts = np.bincount(first, first == second)
    cohesion = float(np.median(equal_counts[is_present] / pair_counts[is_present]))
    if cohesion >= _REGION_COHESION:
        return True

    differences = abs(first - second)[first != second]
    random_differences = abs(first - np.random.default_rng(0).permutation(second))
    chance = np.mean(random_differences == 0)
    excess_equality = (np.mean(first == second) - chance) / (1 - chance)
    component_sizes = np.bincount(label(ranks, connectivity=2).ravel())[1:]
    # An object's number forms a few components, whereas a class or a grey level forms many.
    is_recurring = len(component_sizes) > _MAX_COMPONENTS_PER_OBJECT * len(levels)
    if len(levels) <= MAX_AUTO_PHASES:  # Anything but the noise of a few photon counts.
        return bool(not is_recurring or max(cohesion, excess_equality) >= _MIN_COHESION)
    has_ordered_classes = len(levels) <= _MAX_CLASSES and cohesion >= _BAND_COHESION
    if not is_recurring:
        is_gradient = np.mean(differences == 1) > 0.5
        return has_ordered_classes or bool(cohesion >= _MIN_COHESION and not is_gradient)
    # Adjacent grey values are similar, whereas adjacent classes may have any codes.
    difference_ratio = differences.mean() / random_differences[random_differences > 0].mean()
    if difference_ratio > _UNORDERED_RATIO:
        return bool(min(cohesion, excess_equality) >= _MIN_COHESION)
    # Noise dithers the contours of a grey image with few levels.
    is_dithered = difference_ratio < _ORDERED_RATIO and np.median(component_sizes) <= 2
    return has_ordered_classes and not is_dithered


def _list_adjacent_pairs(ranks: np.ndarray) -> np.ndarray:
    """Return the (2, n) values of all 8-connected pairs of non-zero pixels."""
    pairs = np.hstack(
        [
            np.stack([first.ravel(), second.ravel()])
            for first, second in (
                (ranks[:-1], ranks[1:]),
                (ranks[:, :-1], ranks[:, 1:]),
                (ranks[:-1, :-1], ranks[1:, 1:]),
                (ranks[:-1, 1:], ranks[1:, :-1]),
            )
        ]
    )
    return pairs[:, pairs.all(0)]


def needs_alignment(mask: ImageData, image: ImageData) -> bool:
    """Return whether their headers, and not only their indices, say how the two files overlay."""
    return "orientation" in mask.metadata | image.metadata or all(
        "geotiff_tags" in item.metadata and _has_position(item) and len(item.spacing) == 2
        for item in (mask, image)
    )


def align_mask(mask: ImageData, image: ImageData) -> tuple[ImageData, str]:
    """Return `mask` on the grid of `image`, and a note if it had to be resampled.

    Raise ValueError with both geometries if their positions cannot be compared, or if labels would
    be lost. Two files that state no position are left unchanged, unless their pixel sizes differ.
    """
    error_template = (
        f"The mask cannot be aligned with the image: {{}} The mask has {_format_geometry(mask)}. "
        f"The image has {_format_geometry(image)}. Save the mask with the geometry of the image."
    )
    units = (parse_optional_unit(item.units[-1]) for item in (mask, image))
    unit_factor = get_conversion_factor(*units)
    if not (_has_position(mask) and _has_position(image)):
        if any("orientation" in x.metadata and not _is_at_origin(x) for x in (mask, image)):
            raise ValueError(error_template.format("only one of them states a position."))
        ndim = 3 if "Z" in mask.calibration and "Z" in image.calibration else 2
        mask_size, image_size = (x.get_pixel_size(ndim)[0] for x in (mask, image))
        if mask_size and image_size:
            ratios = np.divide(mask_size, image_size) * (unit_factor or 1)
            if not np.allclose(ratios, 1, rtol=1e-3):
                raise ValueError(error_template.format("their pixel sizes differ."))
        return mask, ""
    if len(mask.spacing) != len(image.spacing):
        raise ValueError(error_template.format("one is a plane, and the other a volume."))
    try:
        return _resample_mask(reorient_image(mask, image.orientation), image, unit_factor or 1.0)
    except _AlignmentError as error:
        raise ValueError(error_template.format(error)) from None


class _AlignmentError(ValueError):
    """The reason why a mask does not fit the grid of its image."""


def _has_position(image: ImageData) -> bool:
    return "orientation" in image.metadata or (
        image.calibration.get("X", Calibration()).origin is not None
    )


def _is_at_origin(image: ImageData) -> bool:
    """Return whether the file's voxel indices are unshifted, unflipped world axes."""
    orientation = image.metadata.get("stored_orientation", image.orientation)
    return not any(image.origin) and np.allclose(orientation, np.eye(len(orientation)))


def _format_geometry(image: ImageData) -> str:
    def format_numbers(values: Any) -> str:
        return f"({', '.join(f'{value + 0:.6g}' for value in values)})"

    text = f"shape {image.data.shape}, spacing {format_numbers(image.spacing)} {image.units[-1]}"
    if not _has_position(image):
        return f"{text} and no origin"
    directions = ", ".join(map(format_numbers, image.orientation.T.round(4)))
    return f"{text}, origin {format_numbers(image.origin)} and axis directions {directions}"


def _resample_mask(mask: ImageData, image: ImageData, unit_factor: float) -> tuple[ImageData, str]:
    """As `align_mask`, for a mask whose axes are already the nearest to those of the image."""
    mask_affine = mask.affine
    mask_affine[:-1] *= unit_factor
    mask_to_image = np.linalg.inv(image.affine) @ mask_affine
    steps, offset = mask_to_image[:-1, :-1], mask_to_image[:-1, -1]
    axes, last_axes = mask.spatial_axes, list(range(-len(offset), 0))
    mask_shape = np.take(mask.data.shape, axes)
    shape = np.take(image.data.shape, image.spatial_axes)
    drift = abs(steps - np.eye(len(offset))) @ mask_shape + abs(offset - offset.round())
    has_same_voxels = drift.max() <= _GRID_TOLERANCE
    has_same_shape = np.array_equal(mask_shape, shape)
    if has_same_voxels and has_same_shape and not offset.round().any():
        return mask, ""
    if has_same_shape and set(mask.spacing) == {1} and not any(_get_stored_origin(mask)):
        raise _AlignmentError("its header has the default spacing and origin.")

    source = np.moveaxis(np.ma.filled(load_array(mask.data), 0), axes, last_axes)
    indices = np.nonzero(source)
    positions = np.rint(steps @ indices[-len(offset) :] + offset[:, None]).astype(np.intp)
    if outside_count := np.count_nonzero(((positions < 0) | (positions >= shape[:, None])).any(0)):
        raise _AlignmentError(
            f"{outside_count:,} of its {positions.shape[1]:,} labelled voxels lie outside it."
        )
    labels = np.zeros((*source.shape[: -len(offset)], *shape), source.dtype)
    note = ""
    if has_same_voxels:
        labels[*indices[: -len(offset)], *positions] = source[indices]
    else:
        image_to_mask = np.linalg.inv(mask_to_image)
        for index in np.ndindex(source.shape[: -len(offset)]):
            ndimage.affine_transform(
                source[index], image_to_mask, output=labels[index], order=0, mode="grid-constant"
            )
        if (lost_labels := np.setdiff1d(source[indices], labels[labels != 0])).size:
            raise _AlignmentError(f"the labels {lost_labels.tolist()} cover none of its voxels.")
        note = "the mask was resampled to the image's grid, by nearest neighbour"
    return replace(mask, data=np.moveaxis(labels, last_axes, axes)), note


def _get_stored_origin(image: ImageData) -> tuple[float, ...]:
    orientation = image.metadata.get("stored_orientation", image.orientation)
    return reorient_image(image, orientation).origin
