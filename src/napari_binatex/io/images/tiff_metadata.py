"""Calibration, channel names and map position in a TIFF's OME, ImageJ and GeoTIFF tags."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from ...core.progress import report_skipped
from ..units import PIXEL, convert_to_ome_unit, format_unit, get_conversion_factor
from .electron_microscopy import is_electron_micrograph, read_specimen_pixel_size
from .image_data import Calibration, ImageData, Metadata, parse_optional_unit

_PIXEL_SCALE = 33550
_TIEPOINTS = 33922
_TRANSFORMATION = 34264
_KEY_DIRECTORY = 34735
_DOUBLE_PARAMETERS = 34736
_ASCII_PARAMETERS = 34737
_GDAL_METADATA = 42112
# The data type of each tag, as tifffile's `extratags` names it.
_POSITION_TAGS = {_PIXEL_SCALE: "d", _TIEPOINTS: "d", _TRANSFORMATION: "d"}
_TAGS = _POSITION_TAGS | {_KEY_DIRECTORY: "H", _DOUBLE_PARAMETERS: "d", _ASCII_PARAMETERS: "s"}
# The entry GTRasterTypeGeoKey = RasterPixelIsPoint of the key directory.
_PIXEL_IS_POINT = [1025, 0, 1, 2]


def read_geotiff_tags(page: Any) -> dict[int, Any]:
    """Return the values of a page's GeoTIFF tags, by tag code."""
    return {
        code: _read_text(page.tags[code])
        if data_type == "s"
        else tuple(np.ravel(page.tags.valueof(code)).tolist())
        for code, data_type in _TAGS.items()
        if code in page.tags
    }


def read_gdal_metadata(page: Any) -> str | None:
    """Return GDAL's XML of the bands' scale, offset, unit and names, without their statistics."""
    if _GDAL_METADATA not in page.tags:
        return None
    return re.sub(r'<Item name="STATISTICS_[^<]*</Item>', "", _read_text(page.tags[_GDAL_METADATA]))


def _read_text(tag: Any) -> str:
    """Return one character for each byte: the encoding is unknown, and GeoKeys count bytes."""
    return tag.astuple()[3].rstrip(b"\0").decode("latin-1")


def create_gdal_metadata_tags(image: ImageData) -> list[tuple[Any, ...]]:
    """Return tifffile's `extratags` for what `read_gdal_metadata` read. Masks have no scale."""
    text = image.metadata.get("gdal_metadata")
    if text is None or image.data.dtype == bool or image.metadata.get("is_labels"):
        return []
    return [(_GDAL_METADATA, "s", 0, text.encode("latin-1"), True)]


def check_north_up(image: ImageData) -> None:
    """Raise ValueError for a GeoTIFF whose position a corner and a cell size cannot state."""
    tags = image.metadata.get("geotiff_tags", {})
    if not tags.keys() & {_TIEPOINTS, _TRANSFORMATION}:
        return
    x, y = (compute_map_calibration(tags).get(axis, Calibration()) for axis in "XY")
    if (x.direction, y.direction) != (1, -1):
        raise ValueError(
            "A text grid is north up, but this GeoTIFF is rotated, flipped or placed by control "
            "points. Save it as .tif, or warp it to north up first."
        )


def compute_map_calibration(tags: Mapping[int, Any]) -> dict[str, Calibration]:
    """Return the calibration of X and Y in the map's unit. A rotated grid gets no origin."""
    if _TRANSFORMATION in tags:
        matrix = np.reshape(tags[_TRANSFORMATION], (4, 4))
        steps, offset = matrix[:2, :2], matrix[:2, 3]
    elif _PIXEL_SCALE in tags:
        steps, offset = np.diag([tags[_PIXEL_SCALE][0], -tags[_PIXEL_SCALE][1]]), None
        if tiepoint := tags.get(_TIEPOINTS):
            offset = tiepoint[3:5] - steps @ tiepoint[:2]
    else:
        return {}
    sizes = np.linalg.norm(steps, axis=0).tolist()
    if offset is None or steps[0, 1] or steps[1, 0]:
        return dict(zip("XY", map(Calibration, sizes), strict=True))
    centre = offset + steps.diagonal() * _get_centre_offset(tags)
    return {
        axis: Calibration(sizes[k], None, float(centre[k]), -1 if steps[k, k] < 0 else 1)
        for k, axis in enumerate("XY")
    }


def _get_centre_offset(tags: Mapping[int, Any]) -> float:
    """Return the raster coordinate of the centre of the first pixel."""
    keys = np.reshape(tags.get(_KEY_DIRECTORY, ()), (-1, 4)).tolist()
    return 0.0 if _PIXEL_IS_POINT in keys else 0.5


def create_geotiff_tags(image: ImageData) -> list[tuple[Any, ...]]:
    """Return tifffile's `extratags` for the position of `image`; none if it is not on a map."""
    tags = dict(image.metadata.get("geotiff_tags", {}))
    x, y = (image.calibration.get(axis, Calibration()) for axis in "XY")
    stored = compute_map_calibration(tags)
    # The original tags are exact, and may hold a rotation or ground control points.
    if not (
        tags and all(_is_close(stored.get(a, Calibration()), c) for a, c in (("X", x), ("Y", y)))
    ):
        tags = {code: value for code, value in tags.items() if code not in _POSITION_TAGS}
        grid = image.metadata.get("grid")
        if x.origin is None or y.origin is None or y.direction > 0 or (grid and grid.section):
            return []
        offset = _get_centre_offset(tags)
        corner = (x.origin - offset * x.spacing, y.origin + offset * y.spacing)
        tags[_PIXEL_SCALE] = (x.spacing, y.spacing, 0.0)
        tags[_TIEPOINTS] = (0.0, 0.0, 0.0, *corner, 0.0)
    if _ASCII_PARAMETERS in tags:
        tags[_ASCII_PARAMETERS] = tags[_ASCII_PARAMETERS].encode("latin-1")
    return [(code, _TAGS[code], len(value), value, True) for code, value in tags.items()]


def _is_close(first: Calibration, second: Calibration) -> bool:
    numbers = [(axis.spacing * axis.direction, axis.origin or 0.0) for axis in (first, second)]
    return np.allclose(numbers[0], numbers[1], rtol=1e-12, atol=0)


# A pixel size and the spelling of its unit, by axis letter.
type _Sizes = dict[str, tuple[Any, str | None]]

_MICROMETERS_PER_INCH = 25400.0
# The length of each value of the ResolutionUnit tag, in micrometres.
_RESOLUTION_UNITS = {2: _MICROMETERS_PER_INCH, 3: 1e4, 4: 1e3, 5: 1.0}
# Dots per inch that programs write for an uncalibrated image.
_PLACEHOLDER_DPI = (1, 72, 96)
# A resolution is a ratio of 32-bit integers, which is precise only in this range.
_RESOLUTION_RANGE = (1e-6, 4e9)
_OME_KEYS = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
_IMAGEJ_UNIT_KEYS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
# ImageJ's intensity calibration functions of the stored value and coefficients, by the code `cf`.
_IMAGEJ_FUNCTIONS: dict[int, Callable[..., Any]] = {
    **dict.fromkeys(range(4), lambda x, *c: np.polynomial.polynomial.polyval(x, c)),
    4: lambda x, a, b: a * np.exp(b * x),
    5: lambda x, a, b: a * x**b,
    6: lambda x, a, b: a * np.log(b * x),
    7: lambda x, a, b, c, d: d + (a - d) / (1 + (x / c) ** b),
    11: lambda x, a, b, c: a * np.exp(-b * x) + c,
    21: lambda x: np.log10(255 / np.maximum(x, 0.5)),  # Uncalibrated optical density.
}
# A private tag, with the JSON of what neither OME nor ImageJ holds for every image.
_PRIVATE_TAG = 65123
_PRIVATE_PREFIX = "napari-binatex "
_PRIVATE_KEYS = (
    "is_labels",
    "data_bar_height",
    "channel_names",
    "orientation",
    "stored_orientation",
)


def read_calibration(
    tiff: tifffile.TiffFile, page: Any, axes: str, series_index: int = 0
) -> dict[str, Calibration]:
    """Return the calibration of `axes`. A more specific source overrides a more general one."""
    map_calibration = compute_map_calibration(read_geotiff_tags(page))
    sizes = _read_resolution_sizes(tiff, page)
    sizes |= {axis: (item.spacing, None) for axis, item in map_calibration.items()}
    sizes |= _read_imagej_sizes(tiff, page) | _read_ome_sizes(tiff, series_index)
    calibration = {
        axis: map_calibration.get(axis, Calibration())._replace(
            spacing=float(size), unit=parse_optional_unit(unit)
        )
        for axis, (size, unit) in sizes.items()
        if axis in axes and 0 < float(size) < np.inf
    }
    for axis, (origin, direction) in _read_private_tag(page).get("origin", {}).items():
        if axis in axes and axis not in map_calibration:
            item = calibration.get(axis, Calibration())
            calibration[axis] = item._replace(origin=float(origin), direction=direction)
    return calibration


def read_slice_spacing(tiff: tifffile.TiffFile, page: Any, series_index: int) -> Calibration | None:
    """Return the z spacing that the header of a single plane states explicitly, if any."""
    is_stated = "spacing" in (tiff.imagej_metadata or {}) or "Z" in _read_ome_sizes(
        tiff, series_index
    )
    return read_calibration(tiff, page, "Z", series_index).get("Z") if is_stated else None


def read_metadata(tiff: tifffile.TiffFile, page: Any, series_index: int) -> Metadata:
    """Return the georeference, the channel names and the contents of the private tag."""
    metadata: Any = {}
    if geotiff_tags := read_geotiff_tags(page):
        metadata["geotiff_tags"] = geotiff_tags
    if gdal_metadata := read_gdal_metadata(page):
        metadata["gdal_metadata"] = gdal_metadata
    if (pixels := _find_ome_pixels(tiff, series_index)) is not None:
        names = [channel.get("Name") for channel in pixels.findall("{*}Channel")]
        if names and all(names):
            metadata["channel_names"] = names
    private = _read_private_tag(page)
    return metadata | {key: private[key] for key in _PRIVATE_KEYS if key in private}


def _read_private_tag(page: Any) -> dict[str, Any]:
    text = page.tags.valueof(_PRIVATE_TAG)
    is_ours = isinstance(text, str) and text.startswith(_PRIVATE_PREFIX)
    return json.loads(text.removeprefix(_PRIVATE_PREFIX)) if is_ours else {}


def create_private_tags(image: ImageData) -> list[tuple[Any, ...]]:
    """Return tifffile's `extratags` for the origin and the metadata in `_PRIVATE_KEYS`."""
    entries = {key: value for key, value in image.metadata.items() if key in _PRIVATE_KEYS}
    origin = {
        axis: (item.origin, item.direction)
        for axis, item in image.calibration.items()
        if item.origin
    }
    if origin:
        entries["origin"] = origin
    return [(_PRIVATE_TAG, "s", 0, _PRIVATE_PREFIX + json.dumps(entries), True)] if entries else []


def _invert_resolution(page: Any, unit_length: float = 1.0) -> dict[str, float]:
    """Return the inverse of each resolution tag, without the rounding error of its fraction."""
    fractions = {axis: page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY"}
    return {
        axis: float(f"{unit_length * length / pixel_count:.9g}")
        for axis, (pixel_count, length) in fractions.items()
        if pixel_count and length
    }


def _read_resolution_sizes(tiff: tifffile.TiffFile, page: Any) -> _Sizes:
    """Convert the resolution tags to micrometres, unless they describe a screen."""
    unit_length = _RESOLUTION_UNITS.get(page.resolutionunit)
    sizes = _invert_resolution(page, unit_length or 1.0)
    if is_electron_micrograph(tiff):
        sizes = read_specimen_pixel_size(tiff, sizes if unit_length else {})
        return {axis: (f"{size:.9g}", "micrometer") for axis, size in sizes.items()}
    if unit_length is None:  # The tags give only the aspect ratio of a pixel.
        is_square = len(set(sizes.values())) < 2
        return {} if is_square else {axis: (size, None) for axis, size in sizes.items()}
    dpi = [_MICROMETERS_PER_INCH / size for size in sizes.values()]
    if all(np.isclose(dots, _PLACEHOLDER_DPI, rtol=1e-3).any() for dots in dpi):
        return {}
    return {axis: (size, "micrometer") for axis, size in sizes.items()}


def _read_imagej_sizes(tiff: tifffile.TiffFile, page: Any) -> _Sizes:
    """Read x and y from the resolution tags, and z and time from ImageJ's description."""
    description = tiff.imagej_metadata or {}
    sizes: dict[str, Any] = {}
    if "unit" in description:
        sizes |= _invert_resolution(page) | {"Z": 1}  # ImageJ omits a spacing of 1.
    if "spacing" in description:
        sizes["Z"] = abs(description["spacing"])
    if "finterval" in description:
        sizes["T"] = description["finterval"]
    default_units = dict.fromkeys("XYZ", description.get("unit")) | {"T": "s"}
    return {
        axis: (size, description.get(_IMAGEJ_UNIT_KEYS[axis], default_units[axis]))
        for axis, size in sizes.items()
    }


def _find_ome_pixels(tiff: tifffile.TiffFile, series_index: int) -> ElementTree.Element | None:
    xml = tiff.ome_metadata
    elements = ElementTree.fromstring(xml).findall(".//{*}Pixels") if xml else []
    return elements[series_index] if series_index < len(elements) else None


def _read_ome_sizes(tiff: tifffile.TiffFile, series_index: int) -> _Sizes:
    """Read the sizes of one series. OME's default units are micrometres and seconds."""
    pixels = _find_ome_pixels(tiff, series_index)
    # For an image that OME cannot hold, the same keys are in tifffile's JSON description.
    attributes = (tiff.shaped_metadata or [{}])[0] if pixels is None else pixels.attrib
    return {
        axis: (attributes[key], attributes.get(f"{key}Unit", "s" if axis == "T" else "µm"))
        for axis, key in _OME_KEYS.items()
        if key in attributes
    }


def apply_imagej_calibration(tiff: tifffile.TiffFile, values: np.ndarray) -> np.ndarray:
    """Return the values that ImageJ measures, such as Hounsfield units for a CT scan."""
    description = tiff.imagej_metadata or {}
    if "cf" not in description or values.dtype.name not in ("uint8", "uint16"):
        return values
    if (function := _IMAGEJ_FUNCTIONS.get(description["cf"])) is None:
        report_skipped(
            f"The ImageJ calibration function cf={description['cf']} of {tiff.filename} was not "
            f"applied. To apply it, convert the image to 32 bits in ImageJ."
        )
        return values
    coefficients = [float(description[key]) for k in range(5) if (key := f"c{k}") in description]
    with np.errstate(all="ignore"):  # Stored values outside the function's domain become NaN.
        table = function(np.arange(np.iinfo(values.dtype).max + 1.0), *coefficients)
    is_int16 = (table == np.rint(table)).all() and table.min() >= -(2**15) and table.max() < 2**15
    return table.astype(np.int16 if is_int16 else np.float32)[values]


def _fits_resolution_tags(resolution: list[float]) -> bool:
    low, high = _RESOLUTION_RANGE
    return all(low < value < high for value in resolution)


def _create_resolution_options(image: ImageData) -> dict[str, Any]:
    """Return tifffile's keywords for the resolution tags, which every program reads."""
    resolution = []
    for axis in "XY":
        item = image.calibration.get(axis, Calibration())
        if (factor := get_conversion_factor(item.unit, "centimeter")) is None:
            return {}
        resolution.append(1 / (item.spacing * factor))
    if not _fits_resolution_tags(resolution):
        return {}
    return {"resolution": resolution, "resolutionunit": "centimeter"}


def create_ome_options(image: ImageData, axes: str) -> dict[str, Any]:
    """Return tifffile's keywords that state `axes` and the pixel size with OME's keys."""
    metadata: dict[str, Any] = {"axes": axes}
    for axis, key in _OME_KEYS.items():
        if item := image.calibration.get(axis):
            size, symbol = convert_to_ome_unit(item.spacing, item.unit or PIXEL)
            metadata |= {key: size, f"{key}Unit": symbol}
    if "C" in axes and (names := image.metadata.get("channel_names")):
        metadata["Channel"] = {"Name": names}
    return {"metadata": metadata, **_create_resolution_options(image)}


def create_imagej_options(image: ImageData, dtype: np.dtype) -> dict[str, Any] | None:
    """Return tifffile's keywords for ImageJ's format, or None if that cannot hold `image`."""
    resolution = [1 / image.calibration.get(axis, Calibration()).spacing for axis in "XY"]
    supported_dtypes = ("uint8",) if image.is_colour else ("uint8", "uint16", "float32")
    if not (
        dtype.name in supported_dtypes
        and image.alpha is None
        and re.fullmatch("T?Z?C?YXS?", image.axes)
        # ImageJ would give an uncalibrated z a spacing of 1 in the unit of x.
        and ("Z" not in image.axes or "Z" in image.calibration)
        and _fits_resolution_tags(resolution)
    ):
        return None
    metadata: dict[str, Any] = {"axes": image.axes}
    for axis, key in _IMAGEJ_UNIT_KEYS.items():
        if item := image.calibration.get(axis):
            symbol = format_unit(item.unit or PIXEL)
            metadata[key] = symbol.replace("µ", "u").replace("Å", r"\u00C5")
    for axis, key in (("Z", "spacing"), ("T", "finterval")):
        if item := image.calibration.get(axis):
            metadata[key] = item.spacing
    return {"imagej": True, "metadata": metadata, "resolution": resolution}
