"""TIFF files, through tifffile and imagecodecs."""

import struct
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from math import prod
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ...core.image_stack import MAX_PIXELS, Array, is_lazy, load_array
from ...core.progress import track_progress
from ..file_access import PathLike, check_header_shape, wrap_read_errors
from ..grids.grid import find_unused_code, match_codes
from .electron_microscopy import find_data_bar_height, is_electron_micrograph
from .image_data import (
    ImageData,
    add_mask,
    apply_orientation,
    get_full_scale,
    get_stored_samples,
    mask_outside_sample,
    split_alpha,
)
from .tiff_metadata import (
    apply_imagej_calibration,
    create_gdal_metadata_tags,
    create_geotiff_tags,
    create_imagej_options,
    create_ome_options,
    create_private_tags,
    read_calibration,
    read_metadata,
    read_slice_spacing,
)

TIFF_SUFFIXES = (".tif", ".tiff")
_GDAL_NODATA = 42113
_MID_GREY = 128
# Larger blocks read fewer chunks twice, and take more memory.
_MAX_BLOCK_BYTES = 1 << 26
# Larger files need BigTIFF, which ImageJ's format does not allow. The margin is for tags.
_MAX_CLASSIC_BYTES = 2**32 - 2**25
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_COLOUR_COUNTS = {
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
# ITU-R BT.601, TIFF's default. Rows are Y, Cb and Cr; columns are red, green and blue.
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]])


def read_tiff(path: Path) -> list[ImageData]:
    """Read each image of an OME-TIFF, or the first series of another TIFF, at full resolution."""
    with _open_with_metadata(path) as tiff:
        _check_file_size(tiff)
        if absent := [file.name for file in _list_ome_files(tiff) if not file.is_file()]:
            raise ValueError(f"its other files {absent} are absent. Put them in its directory.")
        groups = _group_series(tiff)
        for group in groups:
            check_header_shape((len(groups) * len(group), *group[0].shape), MAX_PIXELS)
        images = [_read_series(tiff, group, index) for index, group in enumerate(groups)]
    if len(images) > 1:
        for index, (image, group) in enumerate(zip(images, groups, strict=True)):
            image.metadata["name"] = group[0].name or f"series {index}"
    return images


def read_tiff_header(path: PathLike) -> ImageData | None:
    """Return the stored shape, axes and calibration, with zeros as data; None if uncalibrated."""
    with wrap_read_errors(path), tifffile.TiffFile(path) as tiff:
        if not read_calibration(tiff, tiff.pages.first, "YX"):
            return None
        series = tiff.series[0]
        axes = _normalize_letters(series.axes)
        calibration = read_calibration(tiff, series.keyframe, axes)
        axes = axes.replace("SYX", "CYX")
        return ImageData(np.broadcast_to(np.uint8(0), series.shape), axes, calibration=calibration)


def list_ome_files(path: Path) -> list[Path]:
    """Return the files of the multi-file OME-TIFF that `path` belongs to, or else `[path]`."""
    if path.stem.lower().endswith(".ome") and path.suffix.lower() in TIFF_SUFFIXES:
        # A damaged file is reported when it is read.
        with suppress(OSError, ValueError), wrap_read_errors(path):
            with tifffile.TiffFile(path) as tiff:
                metadata_path = _find_metadata_file(tiff)
                if metadata_path is None:
                    return _list_ome_files(tiff)
            with _open_with_metadata(path) as tiff:
                return list(dict.fromkeys([*_list_ome_files(tiff), metadata_path]))
    return [path]


def _find_metadata_file(tiff: tifffile.TiffFile) -> Path | None:
    """Return the file that describes a BinaryOnly OME-TIFF, which holds only some planes."""
    if "BinaryOnly" not in (tiff.ome_metadata or ""):
        return None
    element = ElementTree.fromstring(tiff.ome_metadata or "").find("{*}BinaryOnly")
    directory = Path(tiff.filehandle.dirname)
    return None if element is None else directory / element.get("MetadataFile", "")


def _open_with_metadata(path: Path) -> tifffile.TiffFile:
    """Open `path`; if it is BinaryOnly, open its master file, or apply its companion XML file."""
    with ExitStack() as stack:
        tiff = stack.enter_context(tifffile.TiffFile(path))
        if (metadata_path := _find_metadata_file(tiff)) is None:
            stack.pop_all()
            return tiff
    if not metadata_path.is_file():
        raise ValueError(
            f"it is a BinaryOnly part of an OME-TIFF whose metadata file {metadata_path.name} is "
            f"absent. Put that file in its directory."
        )
    if metadata_path.suffix.lower() in TIFF_SUFFIXES:
        return tifffile.TiffFile(metadata_path)
    return tifffile.TiffFile(path, omexml=metadata_path.read_text("utf-8-sig"))


def _list_ome_files(tiff: tifffile.TiffFile) -> list[Path]:
    path = Path(tiff.filehandle.path)
    if not tiff.ome_metadata:
        return [path]
    root = ElementTree.fromstring(tiff.ome_metadata)
    names = {uuid.text: uuid.get("FileName", "") for uuid in root.iterfind(".//{*}UUID")}
    if len(names) < 2:
        return [path]
    if root.get("UUID") in names:  # The file may have been renamed.
        names[root.get("UUID")] = path.name
    return [path.parent / name for name in names.values()]


def _check_file_size(tiff: tifffile.TiffFile) -> None:
    """Raise ValueError for a truncated file, of which tifffile would return a part."""
    if not tiff.pages:
        raise ValueError("it holds no image, or is truncated.")
    file = tiff.filehandle
    segment_ends = (
        offset + size
        for page in tiff.pages
        for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True)
    )
    if max(segment_ends) <= file.size:
        # The last page must end the chain of pages with an offset of 0.
        file.seek(tiff.pages.next_page_offset or 0)
        if file.read(tiff.tiff.offsetsize) == struct.pack(tiff.tiff.offsetformat, 0):
            return
    raise ValueError("it is truncated: its pages extend beyond the end of the file.")


def _check_plane_count(tiff: tifffile.TiffFile, series: Any) -> None:
    """Raise ValueError if the header lists absent planes, which tifffile omits or fills with 0."""
    plane_count = series.size // series.keyframe.size
    expected_count = plane_count
    if tiff.is_imagej and not tiff.is_ome:
        plane_count *= series.keyframe.samplesperpixel if series.axes[-3:] == "SYX" else 1
        expected_count = (tiff.imagej_metadata or {}).get("images", 1)
    elif tiff.is_ome:
        plane_count -= sum(page is None for page in series.pages)
    if plane_count < expected_count:
        raise ValueError(
            f"it is truncated: its header lists {expected_count} planes, but "
            f"{expected_count - plane_count} of them are absent."
        )


def _group_series(tiff: tifffile.TiffFile) -> list[list[Any]]:
    """Return the series of each image, without thumbnails and masks.

    tifffile makes a series of each plane that was appended by a separate call.
    """
    full_series = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    full_series = full_series or list(tiff.series)
    if tiff.is_ome:
        return [[series] for series in full_series]

    def get_layout(series: Any) -> tuple[Any, ...]:
        return series.shape, series.dtype, series.keyframe.photometric

    # A thumbnail that is not tagged as one may precede the image, which is then far larger.
    areas = [series.keyframe.imagelength * series.keyframe.imagewidth for series in full_series]
    main = next(s for s, area in zip(full_series, areas, strict=True) if 2 * area > max(areas))
    return [[s for s in full_series if get_layout(s) == get_layout(main)]]


def _normalize_letters(axes: str) -> str:
    return "".join(axis if axis in "TZCYXS" else "Q" for axis in axes)


def _read_series(tiff: tifffile.TiffFile, group: list[Any], series_index: int) -> ImageData:
    """Read the series of one image as a stack."""
    first, *appended = group
    page = first.keyframe
    _check_plane_count(tiff, first)
    values = first.asarray()
    if values.shape != first.shape:
        raise ValueError(f"it is truncated: its header states the shape {first.shape}.")
    axes = _normalize_letters(first.axes)
    if appended:
        values = np.stack([values, *(series.asarray() for series in appended)])
        axes = "Q" + axes
    if tiff.is_shaped and axes.endswith("SYX") and page.photometric == PHOTOMETRIC.RGB:
        # tifffile tags any stack of three or four planes as colour by default.
        axes = axes.replace("S", "Q")

    metadata = read_metadata(tiff, page, series_index)
    missing = _read_mask_pages(tiff, values.shape, axes)
    if text := page.tags.valueof(_GDAL_NODATA):
        metadata["nodata"] = float(text.replace(",", "."))
        missing = missing | match_codes(values, [metadata["nodata"]]) | np.isnan(values)
    calibrated = apply_imagej_calibration(tiff, values)
    if page.photometric == PHOTOMETRIC.PALETTE and calibrated is values:
        metadata["palette"] = page.colormap.T
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        metadata["is_inverted"] = True
    if page.compression in _JPEG:
        metadata["is_lossy"] = True

    has_named_axes = "axes" in (tiff.shaped_metadata or [{}])[0]
    values, axes = _order_axes(add_mask(calibrated, missing), axes, has_named_axes)
    if values.ndim < calibrated.ndim:
        metadata["has_single_sample_axis"] = True
    if is_electron_micrograph(tiff):
        plane = np.asarray(values)[tuple(slice(None) if axis in "YX" else 0 for axis in axes)]
        if height := find_data_bar_height(tiff, plane):
            metadata["data_bar_height"] = height
    calibration = read_calibration(tiff, page, axes, series_index)
    if "Z" not in axes and (slice_spacing := read_slice_spacing(tiff, page, series_index)):
        metadata["slice_spacing"] = slice_spacing
    fields: dict[str, Any] = {"calibration": calibration, "metadata": metadata}
    if "S" in axes:
        has_default_tags = tiff.is_shaped and not has_named_axes
        image = _interpret_samples(values, axes[:-1], page, has_default_tags, fields)
    else:
        image = ImageData(values, axes, **fields)
    return mask_outside_sample(apply_orientation(image, int(page.tags.valueof("Orientation", 1))))


def _order_axes(values: np.ndarray, axes: str, has_named_axes: bool) -> tuple[np.ndarray, str]:
    """Move rows, columns and samples last. A last axis of length 1 is dropped as one channel."""
    if values.ndim > 2 and values.shape[-1] == 1:
        if axes[-1] not in "YX":
            values, axes = values[..., 0], axes[:-1]
        elif axes.endswith(("QYX", "CYX")) and not has_named_axes:  # Each row was stored as a page.
            values, axes = values[..., 0], axes[:-3] + "YX"
    order = sorted(range(len(axes)), key=lambda index: "YXS".find(axes[index]))
    return values.transpose(order), "".join(axes[index] for index in order)


def _read_mask_pages(tiff: tifffile.TiffFile, shape: tuple[int, ...], axes: str) -> np.ndarray:
    """Return where the mask pages are 0. There is one page for all planes, or one for each."""
    plane_shape = (shape[axes.index("Y")], shape[axes.index("X")])
    masks = [s.asarray() for s in tiff.series if s.keyframe.is_mask and s.shape[-2:] == plane_shape]
    if not masks or tiff.pages.first.is_mask:  # In the second case, the mask is the image.
        return np.array(False)
    missing = np.concatenate([mask.reshape(-1, *plane_shape) for mask in masks]) == 0
    mask_axes = "YX" if len(missing) == 1 else axes.replace("S", "")
    mask_shape = [n if axis in mask_axes else 1 for axis, n in zip(axes, shape, strict=True)]
    if missing.size != prod(mask_shape):
        raise ValueError(f"it has {len(missing)} mask pages, which do not fit its shape {shape}.")
    return missing.reshape(mask_shape)


def _interpret_samples(
    samples: np.ndarray, axes: str, page: Any, has_default_tags: bool, fields: dict[str, Any]
) -> ImageData:
    """Interpret the last axis as colours, with or without alpha, or else as channels."""
    colour_count = _COLOUR_COUNTS.get(page.photometric, 1)
    extra_count = samples.shape[-1] - colour_count
    has_alpha = False
    if extra_count == 1:
        extra = np.ma.getdata(samples[..., -1])
        is_opaque = extra == get_full_scale(extra.dtype)
        has_alpha = any(kind != EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples)
        if has_default_tags:  # tifffile tags any fourth band as alpha by default.
            has_alpha &= bool(is_opaque.any() and (is_opaque | (extra == 0)).mean() > 0.5)
        if colour_count > 1 and not has_alpha and is_opaque.all():  # Padding, as in RGBX.
            extra_count = 0
    if extra_count and not has_alpha:
        return ImageData(np.moveaxis(samples, -1, -3), axes[:-2] + "CYX", **fields)
    if colour_count == 1:
        return split_alpha(samples, axes, **fields)
    alpha = np.ma.getdata(samples[..., -1]) if has_alpha else None
    return ImageData(_convert_to_rgb(samples, page), axes + "S", alpha=alpha, **fields)


def _convert_to_rgb(samples: np.ndarray, page: Any) -> np.ndarray:
    """Convert from the page's colour space, keeping the dtype. The JPEG decoder returns RGB."""
    is_decoded = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG
    if page.photometric == PHOTOMETRIC.RGB or is_decoded:
        return samples[..., :3]
    full_scale = get_full_scale(samples.dtype)
    normalized = samples / full_scale
    if page.photometric == PHOTOMETRIC.SEPARATED:
        rgb = (1 - normalized[..., :3]) * (1 - normalized[..., 3:4])
    elif page.photometric == PHOTOMETRIC.YCBCR:
        rgb = (normalized[..., :3] - (0, 128 / 255, 128 / 255)) @ _YCBCR_TO_RGB
    else:
        from skimage.color import lab2rgb

        # Lightness runs from 0 to 100; a and b are signed bytes, stored as unsigned ones.
        chroma = (normalized[..., 1:3] * 255 + 128) % 256 - 128
        rgb = lab2rgb(np.concatenate([normalized[..., :1] * 100, chroma], -1))
    rgb = rgb.clip(0, 1) * full_scale
    return (rgb if samples.dtype.kind == "f" else rgb.round()).astype(samples.dtype)


def write_tiff(file: BinaryIO, image: ImageData, name: str, software: str | None = None) -> None:
    """Write `image` unchanged to an open file called `name`. Lazy data is written in blocks."""
    values = get_stored_samples(image)
    data: Any
    rows_per_strip = None
    # Choosing an unused code for masked cells needs all values at once.
    if is_lazy(values) and not np.ma.isMaskedArray(values._meta):
        nodata = np.nan if values.dtype.kind == "f" else None
        values = values.astype(values.dtype.newbyteorder("="))
        data = _iterate_stored_bytes(values, image.axes.index("Y"))
        if values.dtype == bool:  # Packed bits are yielded row by row.
            rows_per_strip = 1
    else:
        values, nodata = _fill_missing(load_array(values), image.metadata.get("nodata"))
        data = values
    geotiff_tags = create_geotiff_tags(image)
    extra_tags = geotiff_tags + create_gdal_metadata_tags(image) + create_private_tags(image)
    if nodata is not None:
        extra_tags.append((_GDAL_NODATA, "s", 0, str(nodata).removesuffix(".0"), True))
    is_ome_name = Path(name).stem.lower().endswith(".ome")
    tifffile.imwrite(
        file,
        data,
        shape=values.shape,
        dtype=values.dtype,
        bigtiff=values.nbytes > _MAX_CLASSIC_BYTES,
        rowsperstrip=rows_per_strip,
        software=software,
        extratags=extra_tags,
        **_create_photometric_options(image, values.dtype),
        **_create_description_options(image, values, is_ome_name, bool(geotiff_tags)),
    )


def iterate_row_blocks(values: Array, row_axis: int = -2) -> Generator[np.ndarray]:
    """Yield consecutive blocks of whole rows of a numpy or dask array, and report progress."""

    def get_slice_bytes(axis: int) -> int:
        return prod(values.shape[axis + 1 :]) * values.dtype.itemsize

    # Split along the first axis whose slices fit in a block, but never within a row.
    row_axis %= values.ndim
    axis = next((k for k in range(row_axis) if get_slice_bytes(k) <= _MAX_BLOCK_BYTES), row_axis)
    block_length = max(_MAX_BLOCK_BYTES // get_slice_bytes(axis), 1)
    chunk_length = getattr(values, "chunksize", [1] * values.ndim)[axis]
    if block_length > chunk_length:  # Whole chunks, so that none is computed twice.
        block_length -= block_length % chunk_length
    indices = [
        (*outer_index, slice(start, start + block_length))
        for outer_index in np.ndindex(values.shape[:axis])
        for start in range(0, values.shape[axis], block_length)
    ]
    for index in track_progress(indices):
        yield load_array(values[index])


def _iterate_stored_bytes(values: Array, row_axis: int) -> Iterator[bytes]:
    """Yield lazy values as a TIFF stores them."""
    for block in iterate_row_blocks(values, row_axis):
        if np.ma.is_masked(block) and block.dtype.kind != "f":
            raise ValueError("Masked cells of a lazy image can only be saved as floating point.")
        filled = np.ma.filled(block, np.nan) if np.ma.is_masked(block) else np.asarray(block)
        if filled.dtype == bool:  # tifffile takes bits strip by strip, so each row is a strip.
            yield from map(bytes, np.packbits(filled.reshape(-1, filled.shape[-1]), -1))
        else:
            yield filled.tobytes()


def _fill_missing(values: np.ndarray, nodata: float | None) -> tuple[np.ndarray, float | None]:
    """Return unmasked values, and the code of missing cells: `nodata`, if it is still usable."""
    is_float = values.dtype.kind == "f"
    if is_float:
        values = add_mask(values, np.isnan(np.ma.getdata(values)))
    if nodata is not None and values.dtype != bool:
        limits = None if is_float else np.iinfo(values.dtype)
        fits_dtype = limits is None or (nodata % 1 == 0 and limits.min <= nodata <= limits.max)
        # A text grid is read in the smallest dtype for its valid cells.
        if not fits_dtype and np.ma.is_masked(values) and nodata % 1 == 0 and abs(nodata) < 2**31:
            values = values.astype(np.result_type(values, np.min_scalar_type(int(nodata))))
            fits_dtype = True
        if fits_dtype and not match_codes(np.ma.compressed(values), [nodata]).any():
            return np.ma.filled(values, nodata), nodata
    if not np.ma.is_masked(values):
        return np.ma.getdata(values), None
    if is_float:
        return np.ma.filled(values, np.nan), np.nan
    if values.dtype == bool:  # Viewers then show black and white, with missing cells in grey.
        return np.ma.filled(values * np.uint8(255), _MID_GREY), _MID_GREY
    code = find_unused_code(values, 0, 1)
    dtype = np.result_type(values.dtype, np.min_scalar_type(code))
    return np.ma.filled(values.astype(dtype), code), code


def _create_photometric_options(image: ImageData, dtype: np.dtype) -> dict[str, Any]:
    """Return tifffile's keywords that tell viewers how to show the values."""
    options: dict[str, Any] = {} if image.alpha is None else {"extrasamples": ["unassalpha"]}
    if image.is_colour:
        return options | {"photometric": "rgb"}
    palette = image.metadata.get("palette")
    if palette is not None and dtype == np.uint8 and len(palette) == 256 and not options:
        return {"photometric": "palette", "colormap": palette.T}
    is_inverted = image.metadata.get("is_inverted")
    return options | {"photometric": "miniswhite" if is_inverted else "minisblack"}


def _create_description_options(
    image: ImageData, values: Array, is_ome_name: bool, is_geotiff: bool
) -> dict[str, Any]:
    """Choose ImageJ's format where it fits, since Fiji reads it without a plugin, or else OME."""
    axes = image.axes.ljust(values.ndim, "S")
    leading_axes = axes[: axes.index("Y")]
    has_unique_names = len(set(leading_axes)) == len(leading_axes) and "Q" not in leading_axes
    fits_ome = has_unique_names and values.dtype.name not in ("int64", "uint64", "float16")
    if is_ome_name and fits_ome:
        return create_ome_options(image, axes) | {"ome": True}
    if all(
        item.unit is None and (item.spacing == 1 or (is_geotiff and axis in "YX"))
        for axis, item in image.calibration.items()
    ):
        options = {"metadata": {"axes": axes}, "ome": False}
        # GDAL reads bands from the samples of the first page.
        has_bands = is_geotiff and axes == "CYX" and len(values) > 1 and not is_lazy(values)
        return options | ({"planarconfig": "separate"} if has_bands else {})
    fits_classic = values.nbytes <= _MAX_CLASSIC_BYTES
    imagej_options = create_imagej_options(image, values.dtype) if fits_classic else None
    return imagej_options or create_ome_options(image, axes) | {"ome": fits_ome}
