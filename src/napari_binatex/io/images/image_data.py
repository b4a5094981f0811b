"""An image's array with its axes, calibration and metadata: what every reader returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ...core.image_stack import Array, ChannelAxis, as_array, is_lazy, normalize_spacing, to_grey
from ..grids.grid import Grid
from ..units import PIXEL, format_unit, get_conversion_factor, parse_unit

# For each value of the TIFF and EXIF orientation tag: whether to transpose, then the axes to flip.
_ORIENTATIONS = {
    2: (False, "X"),
    3: (False, "YX"),
    4: (False, "Y"),
    5: (True, ""),
    6: (True, "X"),
    7: (True, "YX"),
    8: (True, "Y"),
}
# The least volume of a cell with unit edges. Below it, the axes are sheared by more than 2.5°.
_MIN_ORIENTATION_DETERMINANT = 0.999


class Calibration(NamedTuple):
    """The world coordinates along one axis: `origin + direction * spacing * index`."""

    spacing: float = 1.0
    unit: str | None = None  # As `parse_unit` names it.
    origin: float | None = None
    direction: int = 1  # -1 for the rows of a map, which run south.


class Metadata(TypedDict, total=False):
    """What a file states besides its axes and calibration."""

    name: str  # Of the variable or series, in a file that has several.
    channel_names: list[str]
    is_labels: bool
    is_lossy: bool  # The compression changed the values.
    is_inverted: bool  # Viewers show small values light.
    palette: np.ndarray  # (n, 3) uint16: the colour of each value.
    nodata: float  # The stored value of missing cells.
    data_bar_height: int  # The number of last rows that hold an electron microscope's data bar.
    geotiff_tags: dict[int, Any]  # By tag code.
    gdal_metadata: str  # XML with the scale and offset that a GIS applies to the stored values.
    has_single_sample_axis: bool  # The file has a last axis of length 1, which was dropped.
    slice_spacing: Calibration  # The z spacing in the header of a single plane.
    grid: Grid  # The header of a text grid, without its values.
    orientation: list[list[float]]  # As `ImageData.orientation`, from a file that states one.
    stored_orientation: list[list[float]]  # That of the file's own axis order, to write it back.


@dataclass(frozen=True, init=False, eq=False)
class ImageData:
    """An image with its axes, pixel size and position, as `read_image` returns it.

    `dataclasses.replace(image, data=result)` puts a result on the grid of `image`.

    Parameters
    ----------
    data : array
        The values. It is a masked array if pixels are missing, transparent or in a data bar, and
        a dask array for OME-Zarr.
    axes : str, optional
        A letter for each axis: Y rows, X columns, Z depth, T time, C channels, Q unknown, and S
        for red, green and blue. It ends in "YX" or "YXS", and by default in "ZYX".
    spacing, origin : sequence of numbers, optional
        Along (y, x) or (z, y, x): the size of a pixel, and the centre of the first pixel.
    units : str or sequence of str, optional
        The unit of `spacing` and `origin`, such as "um".
    calibration : dict, optional
        The spacing, unit, origin and direction that the file states, by axis letter; also for time.
    alpha : array, optional
        Opacity, with the shape of one colour of `data`.
    metadata : dict, optional
        Any of `name`, `channel_names`, `is_labels`, `is_lossy`, `is_inverted`, `palette`, `nodata`,
        `data_bar_height`, `geotiff_tags`, `gdal_metadata`, `grid`, `orientation` and
        `stored_orientation`.

    Attributes
    ----------
    spacing, units, origin : tuple
        Along (y, x), or (z, y, x) for a volume, all in the unit of x. The unit is "pixel" if the
        file names none. A volume whose file states no slice spacing has that of x.
    orientation : (n, n) array
        Each column is the direction of one of (z,) y and x, in the world coordinates of `origin`.
        For medical files these are superior, posterior and left: DICOM's, in reverse order.
    affine : (n + 1, n + 1) array
        The matrix from (z,) y and x indices to those coordinates.
    channel_axis : int or "none"
        The axis of colours or channels, as the array functions take it.
    valid_mask : bool array
        True where `data` is neither masked nor NaN nor infinite.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> image = bt.ImageData(np.zeros((4, 5, 6)), spacing=(2, 0.5, 0.5), units="mm")
    >>> image.axes, image.spacing, image.units
    ('ZYX', (2.0, 0.5, 0.5), ('mm', 'mm', 'mm'))
    """

    data: Array
    axes: str
    calibration: Mapping[str, Calibration]
    alpha: Array
    metadata: Metadata

    def __init__(
        self,
        data: Any,
        axes: str | None = None,
        *,
        spacing: Sequence[float] | None = None,
        units: str | Sequence[str] | None = None,
        origin: Sequence[float] | None = None,
        calibration: Mapping[str, Calibration] | None = None,
        alpha: Array = None,
        metadata: Metadata | None = None,
    ) -> None:
        data = as_array(data)
        axes = "ZYX"[-data.ndim :].rjust(data.ndim, "Q") if axes is None else axes.upper()
        leading_axes = axes.removesuffix("S")
        is_ordered = leading_axes.endswith("YX") and set(leading_axes[:-2]) <= set("ZTCQ")
        if len(axes) != data.ndim or not is_ordered:
            raise ValueError(
                f"axes must have one of the letters Z, T, C and Q for each leading axis, followed "
                f"by 'YX' or 'YXS', but it is {axes!r} and the shape is {data.shape}."
            )
        calibration = dict(calibration or {})
        if spacing is not None:
            normalize_spacing(spacing, 3 if np.size(spacing) == 3 else 2)
        if isinstance(units, str):
            units = [units] * (len(_get_spatial_axes(axes)) if spacing is None else len(spacing))
        fields: dict[str, list[Any] | None] = {
            "spacing": None if spacing is None else list(map(float, spacing)),
            "unit": None if units is None else list(map(parse_optional_unit, units)),
            "origin": None if origin is None else list(map(float, origin)),
        }
        for field, values in fields.items():
            if values is None:
                continue
            if not 2 <= len(values) <= len(_get_spatial_axes(axes)):
                raise ValueError(
                    f"{field} needs a value for each spatial axis of {axes!r}, but it is {values}."
                )
            for axis, value in zip("ZYX"[-len(values) :], values, strict=True):
                calibration[axis] = calibration.get(axis, Calibration())._replace(**{field: value})
        if "Z" in calibration and "Z" not in axes:  # A calibrated unknown axis is depth.
            axes = "Z".join(axes.rsplit("Q", 1))
        vars(self).update(
            data=data, axes=axes, calibration=calibration, alpha=alpha, metadata=metadata or {}
        )

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(axis.spacing for axis in self._get_spatial_calibration())

    @property
    def units(self) -> tuple[str, ...]:
        return tuple(format_unit(axis.unit or PIXEL) for axis in self._get_spatial_calibration())

    @property
    def origin(self) -> tuple[float, ...]:
        return tuple(axis.origin or 0.0 for axis in self._get_spatial_calibration())

    @property
    def orientation(self) -> np.ndarray:
        letters = _get_spatial_axes(self.axes)
        if len(self.metadata.get("orientation", ())) == len(letters):
            return np.array(self.metadata["orientation"])
        return np.diag([float(self.calibration.get(x, Calibration()).direction) for x in letters])

    @property
    def affine(self) -> np.ndarray:
        affine = np.eye(len(self.spacing) + 1)
        affine[:-1] = np.column_stack([self.orientation * self.spacing, self.origin])
        return affine

    @property
    def spatial_axes(self) -> list[int]:
        """The indices of the axes (z,) y and x in `data`."""
        letters = _get_spatial_axes(self.axes).replace("Z", "Z" if "Z" in self.axes else "Q")
        return list(map(self.axes.rindex, letters))

    @property
    def is_colour(self) -> bool:
        return self.axes.endswith("S")

    @property
    def channel_axis(self) -> ChannelAxis:
        return next((self.axes.index(axis) for axis in "SC" if axis in self.axes), "none")

    @property
    def valid_mask(self) -> Array:
        if is_lazy(self.data):
            return self.data.map_blocks(_find_valid, dtype=bool, meta=np.empty(0, bool))
        return _find_valid(self.data)

    def _get_spatial_calibration(self) -> list[Calibration]:
        """Return the calibration of (z,) y and x, in the unit of x where that is possible."""
        x = self.calibration.get("X", Calibration())
        converted = []
        for letter in _get_spatial_axes(self.axes):
            axis = self.calibration.get(letter, Calibration(x.spacing, x.unit))
            if factor := get_conversion_factor(axis.unit, x.unit):
                axis = Calibration(axis.spacing * factor, x.unit, (axis.origin or 0.0) * factor)
            converted.append(axis)
        return converted

    def get_pixel_size(self, ndim: int) -> tuple[tuple[float, ...] | None, str]:
        """Return the spacing that the file states for the last `ndim` axes, and its unit's symbol.

        It is (None, "pixel") if the file states none, or if the units of the axes are incompatible.
        """
        axes = [self.calibration.get(letter, Calibration()) for letter in "ZYX"[-ndim:]]
        unit = axes[-1].unit
        sizes = []
        for axis in axes:
            if (factor := get_conversion_factor(axis.unit, unit)) is None:
                return None, PIXEL
            sizes.append(axis.spacing * factor)
        if unit is not None:
            return tuple(sizes), format_unit(unit)
        # GeoTIFF and text grids do not name the unit of their cell size.
        return (None, PIXEL) if set(sizes) == {1} else (tuple(sizes), "unit")

    def with_labels(self, labels: Array) -> ImageData:
        """Return `labels`, which have no channel axis, on this image's grid."""
        keys = ("geotiff_tags", "grid", "orientation", "stored_orientation")
        metadata: Any = {key: value for key, value in self.metadata.items() if key in keys}
        metadata["is_labels"] = True
        axes = self.axes.removesuffix("S")
        if len(axes) > labels.ndim:
            axes = axes.replace("C", "", 1)[-labels.ndim :]
        return ImageData(labels, axes, calibration=self.calibration, metadata=metadata)


def parse_optional_unit(spelling: Any) -> str | None:
    """Return the name of a unit for `Calibration.unit`, which is None for pixels."""
    name = parse_unit(spelling or PIXEL)
    return None if name == PIXEL else name


def _get_spatial_axes(axes: str) -> str:
    return "ZYX" if "Z" in axes or "Q" in axes else "YX"


def _find_valid(values: np.ndarray) -> np.ndarray:
    return np.asarray(~np.ma.getmaskarray(values) & np.isfinite(np.ma.getdata(values)))


def add_mask(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `values` masked also where `mask`, which is broadcast, is true."""
    if not mask.any():
        return values
    return np.ma.masked_array(np.ma.getdata(values), np.ma.getmaskarray(values) | mask)


def remove_mask(values: Array, mask: np.ndarray) -> Array:
    """Return `values` no longer masked where `mask`, which is broadcast, is true."""
    if not np.ma.isMaskedArray(values):
        return values
    return add_mask(np.ma.getdata(values), np.ma.getmaskarray(values) & ~mask)


def expand_to_samples(image: ImageData, array: Array) -> Array:
    """Give an array of one value per pixel a last axis of length 1 if `image` has colours."""
    return array[..., None] if image.is_colour else array


def get_data_bar_mask(image: ImageData) -> np.ndarray:
    """Return a mask of the data bar's rows, which broadcasts to `image.data`."""
    row_count = image.data.shape[image.axes.index("Y")]
    is_in_bar = np.arange(row_count) >= row_count - image.metadata.get("data_bar_height", 0)
    return expand_to_samples(image, is_in_bar[:, None])


def crop_data_bar(image: ImageData) -> ImageData:
    """Return the scan area of an electron micrograph, or any other image unchanged."""
    metadata = image.metadata.copy()
    if not (height := metadata.pop("data_bar_height", 0)):
        return image
    index = (*[slice(None)] * image.axes.index("Y"), slice(-height))
    data = image.data[index]
    return replace(
        image,
        data=data if np.ma.is_masked(data) else np.ma.getdata(data),
        alpha=None if image.alpha is None else image.alpha[index],
        metadata=metadata,
    )


def pad_over_data_bar(mask: Array, image: ImageData) -> Array:
    """Give a mask of only the scan area of `image` rows of background for the data bar."""
    height = image.metadata.get("data_bar_height", 0)
    if not height or mask.shape[-2] + height != image.data.shape[image.axes.index("Y")]:
        return mask
    return np.pad(mask, [*[(0, 0)] * (mask.ndim - 2), (0, height), (0, 0)])


def mask_outside_sample(image: ImageData) -> ImageData:
    """Mask the transparent pixels and the data bar."""
    data = add_mask(image.data, get_data_bar_mask(image))
    # An alpha channel of only zeros is unused padding.
    if image.alpha is not None and image.alpha.any():
        data = add_mask(data, expand_to_samples(image, image.alpha == 0))
    return replace(image, data=data)


def unmask_transparent(image: ImageData) -> Array:
    """Return `image.data` with the stored values of transparent pixels unmasked."""
    if image.alpha is None:
        return image.data
    return remove_mask(image.data, expand_to_samples(image, image.alpha == 0))


def get_stored_samples(image: ImageData) -> Array:
    """Return the values to store: alpha is a last sample, and only missing cells are masked."""
    values = remove_mask(unmask_transparent(image), get_data_bar_mask(image))
    if image.alpha is None:
        return values
    samples = values if image.is_colour else values[..., None]
    concatenate = np.ma.concatenate if np.ma.isMaskedArray(samples) else np.concatenate
    return concatenate([samples, image.alpha[..., None]], -1)


def split_alpha(samples: Array, axes: str, **fields: Any) -> ImageData:
    """Return an image whose last axis held grey and alpha (2), RGB (3) or RGBA (4).

    `axes` names the other axes, and `fields` are keywords of `ImageData`.
    """
    sample_count = samples.shape[-1]
    alpha = samples[..., -1] if sample_count in (2, 4) else None
    if np.ma.isMaskedArray(alpha):
        alpha = np.ma.getdata(alpha)
    if sample_count < 3:
        return ImageData(samples[..., 0], axes, alpha=alpha, **fields)
    return ImageData(samples[..., :3], axes + "S", alpha=alpha, **fields)


def apply_orientation(image: ImageData, orientation: int) -> ImageData:
    """Transpose and flip an image and its calibration as a TIFF or EXIF orientation tag says."""
    if orientation not in _ORIENTATIONS:
        return image
    is_transposed, flipped_axes = _ORIENTATIONS[orientation]

    def orient(array: np.ndarray) -> np.ndarray:
        if is_transposed:
            array = array.swapaxes(image.axes.index("Y"), image.axes.index("X"))
        return np.flip(array, tuple(map(image.axes.index, flipped_axes))).copy()

    new_letters = {"X": "Y", "Y": "X"} if is_transposed else {}
    return replace(
        image,
        data=orient(image.data),
        alpha=None if image.alpha is None else orient(image.alpha),
        calibration={new_letters.get(axis, axis): item for axis, item in image.calibration.items()},
    )


def set_affine(image: ImageData, affine: np.ndarray, unit: str | None) -> ImageData:
    """Return `image` with the spacing, origin and orientation of `affine`, in `unit`."""
    spacing = np.linalg.norm(affine[:-1, :-1], axis=0)
    calibration = {
        letter: Calibration(float(f"{size:.12g}"), unit, origin + 0.0)
        for letter, size, origin in zip(
            _get_spatial_axes(image.axes), spacing, affine[:-1, -1].tolist(), strict=True
        )
    }
    metadata = image.metadata | Metadata(orientation=(affine[:-1, :-1] / spacing + 0.0).tolist())
    return replace(image, calibration={**image.calibration, **calibration}, metadata=metadata)


def create_oriented_image(image: ImageData, affine: np.ndarray, unit: str | None) -> ImageData:
    """Return a file's voxels at their position, with z ascending and in native byte order.

    `affine` is (4, 4), from indices (x, y, z) to left, posterior and superior. The slices stay the
    file's own, so z is another anatomical axis in a sagittal or coronal scan.
    """
    if "Z" not in image.axes and affine[2, :2].any():  # A plane outside the xy plane.
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
        image = replace(
            image,
            data=np.expand_dims(image.data, image.axes.index("Y")),
            axes=image.axes.replace("Y", "ZY"),
            alpha=None if image.alpha is None else image.alpha[None],
        )
    indices = [*reversed(range(len(image.spacing))), 3]
    affine = affine[np.ix_(indices, indices)]
    steps = affine[:-1, :-1]
    min_volume = _MIN_ORIENTATION_DETERMINANT * np.linalg.norm(steps, axis=0).prod()
    if not (np.isfinite(affine).all() and abs(np.linalg.det(steps)) > min_volume):
        raise ValueError(
            f"its axes are sheared or have no length: their steps are {steps.T.round(4).tolist()}. "
            f"Resample it to an orthogonal grid first."
        )
    image = set_affine(image, affine, unit)
    target = image.orientation
    image.metadata["stored_orientation"] = target.tolist()
    if len(target) == 3:
        target[:, 0] *= np.sign(max(target[:, 0], key=abs))
    image = reorient_image(image, target)
    native_dtype = image.data.dtype.newbyteorder("=")
    return replace(image, data=np.require(image.data, native_dtype, ["C", "W"]))


def find_axis_permutation(orientation: Any, target: Any) -> np.ndarray:
    """Return the signed permutation matrix P for which `orientation @ P` is nearest `target`."""
    cosines = np.transpose(orientation) @ target
    identity = np.eye(len(cosines))
    candidates = (identity[:, order] for order in permutations(range(len(cosines))))
    return max(candidates, key=lambda matrix: abs(matrix * cosines).sum()) * np.sign(cosines)


def reorient_image(image: ImageData, target: Any) -> ImageData:
    """Permute and flip the spatial axes towards the orientation `target`. No voxel moves."""
    axes = np.array(image.spatial_axes)
    if len(target) != len(axes):  # It is that of a source with another number of axes.
        return image
    permutation = find_axis_permutation(image.orientation, target)
    is_flipped = permutation.sum(1) < 0
    new_to_old = np.eye(len(axes) + 1)
    new_to_old[:-1, :-1] = permutation
    new_to_old[:-1, -1] = is_flipped * (np.take(image.data.shape, axes) - 1)

    def reorient(array: Array) -> Array:
        flipped = np.flip(array, tuple(axes[is_flipped].tolist()))
        return np.moveaxis(flipped, axes[abs(permutation).argmax(0)].tolist(), axes.tolist())

    affine = image.affine @ new_to_old
    alpha = None if image.alpha is None else reorient(image.alpha)
    image = replace(image, data=reorient(image.data), alpha=alpha)
    return set_affine(image, affine, parse_optional_unit(image.units[-1]))


def compute_brightness(image: ImageData) -> ImageData:
    """Return the brightness that viewers show, after colours, palette, inversion and alpha."""
    values = unmask_transparent(image)
    grey = np.ma.getdata(values)
    missing = np.asarray(np.ma.getmask(values))
    if image.is_colour:
        grey = to_grey(grey)
        missing = np.asarray(missing.any(-1)) if missing.ndim else missing
    elif "palette" in image.metadata:
        grey = to_grey(image.metadata["palette"]).take(grey, mode="clip")
    elif image.metadata.get("is_inverted"):
        grey = -grey if grey.dtype.kind == "f" else ~grey
    if image.alpha is not None:
        # Composited over mid-grey, both dark and light pixels differ from transparent ones.
        opacity = image.alpha / np.float32(get_full_scale(image.alpha.dtype))
        grey = grey / np.float32(get_full_scale(grey.dtype))
        grey = opacity * grey + (1 - opacity) * np.float32(0.5)
    metadata = image.metadata.copy()
    metadata.pop("palette", None)
    metadata.pop("is_inverted", None)
    axes = image.axes.removesuffix("S")
    return replace(image, data=add_mask(grey, missing), axes=axes, alpha=None, metadata=metadata)


def get_full_scale(dtype: np.dtype) -> int:
    """Return the value of full brightness or opacity in `dtype`."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1
