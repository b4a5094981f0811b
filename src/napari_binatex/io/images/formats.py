"""The one reader and writer of images. Content selects the decoder, and the suffix the encoder."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...core.image_stack import (
    MAX_COLOURS,
    MAX_PIXELS,
    ChannelAxis,
    ImageStack,
    as_array,
    load_array,
    stack_arrays,
)
from ...core.phases import UNKNOWN, encode_states, find_binary_values
from ...core.progress import report_skipped, track_progress
from ..file_access import PathLike, check_header_shape, wrap_read_errors
from ..grids.grid import Grid, Section
from ..grids.grid_reader import read_grid
from ..grids.grid_writer import GRID_SUFFIXES, MAP_SUFFIXES, write_grid
from ..output import open_output
from .bitmaps import WRITABLE_BITMAP_FORMATS, read_bitmap, write_bitmap
from .image_data import ImageData, add_mask, compute_brightness, split_alpha
from .medical import (
    NIFTI_SUFFIXES,
    NRRD_SUFFIXES,
    is_dicom_file,
    read_dicom,
    read_nifti,
    read_nrrd,
    write_nifti,
)
from .ome_zarr import find_zarr_image, is_zarr_image, read_zarr_levels, write_zarr_image
from .raw_volumes import METAIMAGE_SUFFIXES, read_metaimage, write_metaimage, write_vti
from .text_grids import convert_grid_to_images, convert_image_to_grid
from .tiff import TIFF_SUFFIXES, read_tiff, write_tiff
from .tiff_metadata import check_north_up


def read_slices(files: Sequence[Path], read_file: Callable[[Path], ImageData]) -> ImageData:
    """Read the numbered slices among the image `files` of a directory, in numeric order."""
    slice_files = _select_slices(files)
    slices: list[ImageData] = []
    for file in track_progress(slice_files):
        slices.append(image := read_file(file))
        first = slices[0]
        check_header_shape((len(slice_files), *first.data.shape), MAX_PIXELS)
        if image.axes not in ("YX", "YXS", "CYX"):
            raise ValueError(f"{file.name} is not one slice: it has the axes {image.axes}.")
        if describe_layout(image) != describe_layout(first):
            raise ValueError(
                f"its slices differ: {slice_files[0].name} has {describe_layout(first)}, but "
                f"{file.name} has {describe_layout(image)}."
            )
    volume = stack_images(slices, "Z")
    if slice_spacing := volume.metadata.get("slice_spacing"):
        return replace(volume, calibration={**volume.calibration, "Z": slice_spacing})
    return volume


def stack_images(images: Sequence[ImageData], axis: str) -> ImageData:
    """Stack images along a new first axis with the letter `axis`, with the first's calibration."""
    alphas = [image.alpha for image in images]
    return replace(
        images[0],
        data=stack_arrays([image.data for image in images], 0),
        axes=axis + images[0].axes,
        alpha=None if any(alpha is None for alpha in alphas) else np.stack(alphas),
    )


def describe_layout(image: ImageData) -> str:
    """Return, as text, the properties that images must share to be stacked."""
    return f"shape {image.data.shape}, dtype {image.data.dtype} and pixel size {image.spacing}"


def _select_slices(files: Sequence[Path]) -> list[Path]:
    """Return the files whose names differ only in one number, sorted by it. Report the others."""
    sequences = defaultdict(list)
    for file in files:
        sequences[re.sub(r"\d+", "#", file.name.lower())].append(file)
    patterns = [pattern for pattern, members in sequences.items() if len(members) > 1]
    if len(patterns) != 1:
        raise ValueError(
            f"a directory must be an OME-Zarr or hold one sequence of numbered slices, such as "
            f"slice_1.tif and slice_2.tif, but its sequences are {patterns}."
        )
    members = sequences[patterns[0]]
    numbers = {file: tuple(map(int, re.findall(r"\d+", file.name))) for file in members}
    members.sort(key=numbers.__getitem__)
    columns = zip(*(numbers[file] for file in members), strict=True)
    counters = [column for column in columns if len(set(column)) > 1]
    if not counters or any(len(set(counter)) < len(members) for counter in counters):
        raise ValueError(
            f"its files {patterns[0]} do not each have their own slice number, so they are not "
            f"one volume. Put each volume or channel in its own directory."
        )
    steps = np.diff(counters[0])
    for (previous, following), step in zip(pairwise(members), steps, strict=True):
        if step != steps.min():
            raise ValueError(f"slices are absent between {previous.name} and {following.name}.")
    if others := sorted(file.name for file in files if file not in numbers):
        report_skipped(f"{others} were skipped: they are not named like the slices {patterns[0]}.")
    return members


_VOLUME_READERS = {
    **dict.fromkeys(NIFTI_SUFFIXES, read_nifti),
    **dict.fromkeys(NRRD_SUFFIXES, read_nrrd),
    **dict.fromkeys(METAIMAGE_SUFFIXES, read_metaimage),
}
WRITABLE_SUFFIXES = (
    *(*TIFF_SUFFIXES, *WRITABLE_BITMAP_FORMATS, *GRID_SUFFIXES),
    *(*NIFTI_SUFFIXES, *METAIMAGE_SUFFIXES, ".raw", ".vti"),
)
IMAGE_SUFFIXES = (
    *TIFF_SUFFIXES,
    *WRITABLE_BITMAP_FORMATS,
    *(".jpg", ".jpeg", ".pgm", ".ppm", ".gif", ".webp", ".jp2"),
    *_VOLUME_READERS,
)
# Classic TIFF and BigTIFF, in both byte orders.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def get_suffix(path: PathLike) -> str:
    """Return the suffix of `path` in lower case, with both parts of ".nii.gz"."""
    name = os.fspath(path).lower()
    return ".nii.gz" if name.endswith(".nii.gz") else Path(name).suffix


def is_image_file(path: PathLike) -> bool:
    """Return whether `path` has the suffix of an image format, except text, DICOM and OME-Zarr."""
    return get_suffix(path) in IMAGE_SUFFIXES


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the DICOM files in `directory`, except hidden ones."""
    return [x for x in directory.glob("[!.]*") if not is_image_file(x) and is_dicom_file(x)]


def read_image(
    path: PathLike,
    *,
    series: int | str | None = None,
    apply_palette: bool = True,
    **grid_options: Any,
) -> ImageData:
    """Read an image or volume with its axes, pixel size, position and missing pixels.

    Parameters
    ----------
    path : path
        TIFF, PNG, JPEG, BMP, GIF, WebP, JPEG 2000, Netpbm, a text grid, an OME-Zarr, MetaImage, or
        a directory of numbered slices. With the extra `medical` also NIfTI, NRRD, a DICOM file, or
        a directory of DICOM files.
    series : int or str, optional
        The index or name of the image, in a file that has several: the series of an OME-TIFF or
        of a DICOM directory, or the variables of a text grid.
    apply_palette : bool
        Return the colours of a PNG, GIF or BMP with a palette, instead of its indices. A TIFF
        always gives its indices.
    **grid_options
        `shape` and `missing` for a text grid, as in `read_grid`.

    Returns
    -------
    ImageData
        The stored values with all their bits, after any orientation tag and ImageJ calibration.
        Missing and transparent pixels, and the data bar of an electron micrograph, are masked.
        Medical volumes are (z, y, x) with z ascending, and rescaled, as to Hounsfield units.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = f"{directory.name}/a.tif"
    >>> bt.write_image(path, bt.ImageData(np.eye(8), spacing=(0.5, 0.5), units="mm"))
    >>> image = bt.read_image(path)
    >>> image.axes, image.data.shape, image.spacing, image.units
    ('YX', (8, 8), (0.5, 0.5), ('mm', 'mm'))
    >>> directory.cleanup()
    """
    if series is not None and Path(path).is_dir() and (files := list_dicom_files(Path(path))):
        with wrap_read_errors(path):  # Only that series is read: the others may be irregular.
            return read_dicom(files, series)
    images = read_all_series(path, apply_palette=apply_palette, **grid_options)
    with wrap_read_errors(path):
        return select_series(images, series, "series=")


def read_all_series(
    path: PathLike, *, apply_palette: bool = True, **grid_options: Any
) -> list[ImageData]:
    """Return every image of a file or directory. `read_image` describes the parameters."""
    source = Path(path)
    if get_suffix(source) == ".raw" and source.with_suffix(".mhd").is_file():
        source = source.with_suffix(".mhd")
    suffix = get_suffix(source)
    is_known = source.is_dir() or is_image_file(source) or suffix == ".zarr"
    # A DICOM file may begin with a TIFF header.
    is_dicom = not is_known and is_dicom_file(source)
    if not (is_known or is_dicom or _is_tiff_file(source)):
        return convert_grid_to_images(read_grid(path, **grid_options))
    if names := [f"{name}=" for name, value in grid_options.items() if value is not None]:
        raise ValueError(f"{' and '.join(names)} can be given for text grids, not {source.name}.")
    with wrap_read_errors(path):
        if is_dicom:
            return [read_dicom([source])]
        if suffix in _VOLUME_READERS and not source.is_dir():
            return [_VOLUME_READERS[suffix](source)]
        if not source.is_dir():
            is_tiff = _is_tiff_file(source)
            return read_tiff(source) if is_tiff else [read_bitmap(source, apply_palette)]
        if is_zarr_image(store := find_zarr_image(source)):
            return read_zarr_levels(store)[:1]
        if files := list_dicom_files(source):
            return [read_dicom(files)]
        files = [file for file in source.glob("[!.]*") if is_image_file(file)]
        return [read_slices(files, lambda file: read_image(file, apply_palette=apply_palette))]


def _is_tiff_file(path: Path) -> bool:
    """Return whether `path` begins as a TIFF does, as .btf, .lsm and .qptiff files do too."""
    with path.open("rb") as file:
        return file.read(4) in _TIFF_SIGNATURES


def select_series(images: list[ImageData], key: int | str | None, keyword: str) -> ImageData:
    """Return the image with the index or name `key`, which the user passes as `keyword`."""
    names = [image.metadata.get("name") for image in images]
    # One name may serve several files of a job, of which only some have named series.
    if len(images) == 1 and (key is None or (isinstance(key, str) and names == [None])):
        return images[0]
    if isinstance(key, str) and key in names:
        return images[names.index(key)]
    if isinstance(key, int | np.integer) and 0 <= key < len(images):
        return images[key]
    noun = "variables" if "grid" in images[0].metadata else "series"
    absent = "" if key is None else f", and none is {key!r}"
    raise ValueError(f"it has the {noun} {names}{absent}. Choose one with {keyword}.")


def write_image(path: PathLike, image: Any, *, overwrite: bool = False) -> None:
    """Write an image with its values unchanged, and as much metadata as the format holds.

    Parameters
    ----------
    path : path
        Its suffix selects the format: .tif, .ome.tif, .ome.zarr, .png, .bmp, .pbm, .gslib, .sgems,
        .asc, .csv or .txt; .nii or .nii.gz, with the extra `medical`; and for simulators .vti,
        .mha, or .mhd or .raw, either of which writes both. TIFF holds everything that
        `read_image` returns. A format that cannot hold the values is refused.
    image : ImageData or array
        An array is (rows, columns) or (..., z, rows, columns). A further last axis of length 1 to 4
        holds grey, grey and alpha, RGB or RGBA.
    overwrite : bool
        Replace an existing file even if it is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> from dataclasses import replace
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> bt.write_binary(f"{directory.name}/a.asc", np.eye(3), origin=(100, 200), cell_size=(5, 5))
    >>> image = bt.read_image(f"{directory.name}/a.asc")
    >>> bt.write_image(f"{directory.name}/b.tif", replace(image, data=1 - image.data))
    >>> bt.read_image(f"{directory.name}/b.tif").origin
    (212.5, 102.5)
    >>> directory.cleanup()
    """
    if not isinstance(image, ImageData):
        array = as_array(image)
        if array.ndim > 2 and array.shape[-1] <= MAX_COLOURS:
            image = split_alpha(array, ImageData(array[..., 0]).axes)
        else:
            image = ImageData(array)
    suffix = check_writable_suffix(path)
    if suffix == ".zarr":
        write_zarr_image(path, image, overwrite=overwrite)
    elif suffix in GRID_SUFFIXES:
        if suffix in MAP_SUFFIXES:
            check_north_up(image)
        write_grid(path, convert_image_to_grid(image), overwrite=overwrite)
    elif suffix in (*METAIMAGE_SUFFIXES, ".raw"):
        write_metaimage(path, image, overwrite=overwrite)
    else:
        with open_output(path, overwrite=overwrite) as file:
            if suffix in TIFF_SUFFIXES:
                write_tiff(file, image, Path(path).name)
            elif suffix in NIFTI_SUFFIXES:
                write_nifti(file, image, suffix)
            elif suffix == ".vti":
                write_vti(file, image)
            else:
                write_bitmap(file, image, suffix)


def check_writable_suffix(path: PathLike) -> str:
    """Return the suffix of `path` in lower case; raise ValueError if no encoder has it."""
    suffix = get_suffix(path)
    suffixes = (*WRITABLE_SUFFIXES, ".zarr")
    if suffix not in suffixes:
        raise ValueError(f"Cannot write {Path(path).name}. Use one of {', '.join(suffixes)}.")
    return suffix


def read_binary(path: PathLike, *, variable: str | None = None) -> np.ndarray:
    """Read a bilevel image, or a text grid of two values.

    Parameters
    ----------
    path : path
        Anything that `read_image` reads.
    variable : str, optional
        The variable to read from a grid that has several, or the name of an OME-TIFF's series.

    Returns
    -------
    bool array
        True where an image is light, or a grid has its larger value. Missing cells are masked.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> bt.write_binary(f"{directory.name}/a.png", np.eye(2))
    >>> bt.read_binary(f"{directory.name}/a.png").tolist()
    [[True, False], [False, True]]
    >>> directory.cleanup()
    """
    images = read_all_series(path)
    with wrap_read_errors(path):
        return convert_to_bilevel(select_series(images, variable, "variable=")).data


def convert_to_bilevel(image: ImageData) -> ImageData:
    """Return a bool image that is true where viewers show the two-valued `image` light."""
    brightness = compute_brightness(replace(image, data=load_array(image.data)))
    return replace(brightness, data=convert_to_bool(brightness.data))


def convert_to_bool(pixels: np.ndarray) -> np.ndarray:
    """Return True at the larger of two values, masked where cells are missing."""
    states = encode_states(pixels, find_binary_values(pixels))
    missing = states == UNKNOWN
    return add_mask(states == 1, missing) if missing.any() else states.view(bool)


def write_binary(
    path: PathLike,
    image: Any,
    *,
    origin: tuple[float, ...] | None = None,
    cell_size: tuple[float, ...] = (1.0, 1.0),
    section: Section = None,
    channel_axis: ChannelAxis = None,
    overwrite: bool = False,
) -> None:
    """Write a binary image, with the foreground light or 1. A failure leaves an old file intact.

    Parameters
    ----------
    path : path
        Its suffix selects the format: .tif, .png, .bmp, .pbm, .gslib, .sgems, .asc, .csv or .txt.
        TIFF and GSLIB hold stacks. TIFF and the text formats keep masked cells.
    image : (..., rows, columns) array of two values
    origin, cell_size : (x, y) or (x, y, z), optional
        Written to GSLIB and ESRI grids. The origin is the outer corner of the south-west cell.
    section : "xz" or "yz", optional
        Write a GSLIB grid as a vertical section, as `Grid.section` describes.
    channel_axis : int, optional
        The axis of channels, which are written as the first axis.
    overwrite : bool
        Replace an existing file even if it is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> bt.write_binary(f"{directory.name}/a.asc", np.eye(3), origin=(100, 200), cell_size=(5, 5))
    >>> bt.read_grid(f"{directory.name}/a.asc").origin
    (100.0, 200.0, 0.0)
    >>> directory.cleanup()
    """
    suffix = check_writable_suffix(path)
    binary = convert_to_bool(load_array(ImageStack.from_array(image, channel_axis).pixels))
    if suffix in GRID_SUFFIXES:
        corner = None if origin is None else (*map(float, origin), 0.0)[:3]
        size = (*map(float, cell_size), 1.0)[:3]
        (output,) = convert_grid_to_images(Grid({"foreground": binary}, corner, size, section))
    else:
        output = ImageData(binary, "YX".rjust(binary.ndim, "Q"))
    write_image(path, output, overwrite=overwrite)
