"""Raw voxels under a text header, as simulators and ITK take them: MetaImage and VTK's .vti."""

import re
import zlib
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...core.image_stack import MAX_PIXELS, Array
from ..file_access import PathLike, check_header_shape
from ..output import open_output, reserve_output
from ..units import format_unit
from .image_data import (
    ImageData,
    create_oriented_image,
    get_stored_samples,
    parse_optional_unit,
    reorient_image,
)
from .tiff import iterate_row_blocks

METAIMAGE_SUFFIXES = (".mhd", ".mha")
# MET_LONG has four bytes on every platform. The first name of a dtype is the one that is written.
_ELEMENT_TYPES = {
    "MET_CHAR": "i1", "MET_UCHAR": "u1", "MET_SHORT": "i2", "MET_USHORT": "u2",
    "MET_INT": "i4", "MET_UINT": "u4", "MET_LONG": "i4", "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8", "MET_ULONG_LONG": "u8", "MET_FLOAT": "f4", "MET_DOUBLE": "f8",
}  # fmt: skip
_KEY_SYNONYMS = {
    "Position": "Offset",
    "Origin": "Offset",
    "Orientation": "TransformMatrix",
    "Rotation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}
_MAX_HEADER_LINE_BYTES = 1 << 16
# The line of a MetaImage or NRRD header that names its data file.
_DATA_FILE_LINE = re.compile(r"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)


def list_data_files(path: Path) -> list[Path]:
    """Return the file that holds the voxels of a detached MetaImage or NRRD header, if any."""
    if path.suffix.lower() in (".mhd", ".nhdr"):
        with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            names = _DATA_FILE_LINE.findall(file.read(_MAX_HEADER_LINE_BYTES))
            return [path.parent / name for name in names if name.upper() != "LOCAL"]
    return []


def read_metaimage(path: Path) -> ImageData:
    """Read .mha, or .mhd with one data file. Lengths are in mm unless DistanceUnits is stated."""
    header: dict[str, str] = {}
    with path.open("rb") as file:
        while "ElementDataFile" not in header:
            if not (line := file.readline(_MAX_HEADER_LINE_BYTES)):
                raise ValueError("it is not a MetaImage header: it has no ElementDataFile.")
            key, _, value = map(str.strip, line.decode(errors="replace").partition("="))
            header[_KEY_SYNONYMS.get(key, key)] = value
        header_size = file.tell()
    if header.get("ElementType") not in _ELEMENT_TYPES or "DimSize" not in header:
        raise ValueError(f"its header needs DimSize, and an ElementType of {list(_ELEMENT_TYPES)}.")

    def get_numbers(key: str, default: Any) -> np.ndarray:
        return np.array(header[key].split() if key in header else default, float)

    lengths = tuple(map(int, header["DimSize"].split()))
    ndim = len(lengths)
    channel_count = int(header.get("ElementNumberOfChannels", 1))
    check_header_shape((*lengths, channel_count), MAX_PIXELS)
    values = _read_elements(path, header, header_size, prod(lengths) * channel_count)
    values = np.moveaxis(values.reshape(*lengths[::-1], channel_count), -1, 0)
    axes = "TZYX"[-ndim:]
    image = ImageData(values, "C" + axes) if channel_count > 1 else ImageData(values[0], axes)

    spacing = get_numbers("ElementSpacing", get_numbers("ElementSize", np.ones(ndim)))
    steps = get_numbers("TransformMatrix", np.eye(ndim)).reshape(ndim, ndim).T * spacing
    spatial = slice(min(ndim, 3))
    affine = np.eye(4)
    affine[spatial, spatial] = steps[spatial, spatial]
    affine[spatial, 3] = get_numbers("Offset", np.zeros(ndim))[spatial]
    unit = parse_optional_unit(header.get("DistanceUnits", "mm").strip("?"))
    return create_oriented_image(image, affine, unit)


def _read_elements(path: Path, header: dict[str, str], header_size: int, count: int) -> np.ndarray:
    """Return the `count` stored values of the MetaImage `path`."""
    name = header["ElementDataFile"]
    is_local = name.upper() == "LOCAL"
    data_path = path if is_local else path.parent / name
    if header.get("BinaryData", "true").lower() != "true" or not data_path.is_file():
        raise ValueError(f"its voxels must be in one binary file, but {name} is absent or is text.")
    is_big_endian = header.get("BinaryDataByteOrderMSB", "").lower() == "true"
    dtype = np.dtype((">" if is_big_endian else "<") + _ELEMENT_TYPES[header["ElementType"]])
    expected_size = count * dtype.itemsize
    offset = int(header.get("HeaderSize", 0)) or (header_size if is_local else 0)
    if offset < 0:  # The voxels are the end of the file.
        offset = max(data_path.stat().st_size - expected_size, 0)
    data = np.fromfile(data_path, np.uint8, offset=offset)
    if header.get("CompressedData", "").lower() == "true":
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # zlib or gzip.
        data = np.frombuffer(bytearray(decompressor.decompress(data.data, expected_size)), np.uint8)
    if len(data) != expected_size:
        raise ValueError(
            f"its header states {expected_size:,} bytes of voxels, but {data_path.name} has "
            f"{len(data):,}. It is truncated, or DimSize or ElementType is wrong."
        )
    return data.view(dtype)


def get_stored_volume(image: ImageData) -> tuple[Array, np.ndarray, str | None]:
    """Return the values to write, their 4 × 4 affine in (x, y, z) order, and its unit.

    The values are (..., z, y, x[, samples]), in the axis order of the image's source file, and
    have a dtype that these formats hold. A plane has a z axis of length 1.
    """
    if "stored_orientation" in image.metadata:
        image = reorient_image(image, image.metadata["stored_orientation"])
    values = get_stored_samples(image)
    ndim = len(image.spacing)
    row_axis = image.axes.index("Y")
    if ndim == 2:
        values = values[(slice(None),) * row_axis + (None,)]
    else:
        values = np.moveaxis(values, image.spatial_axes[0], row_axis - 1)
    affine = np.diag([1, 1, image.spacing[-1], 1.0])
    indices = [*range(ndim - 1, -1, -1), 3]
    affine[np.ix_(indices, indices)] = image.affine
    dtype = {"bool": "uint8", "float16": "float32"}.get(values.dtype.name, values.dtype.name)
    return values.astype(dtype, copy=False), affine, parse_optional_unit(image.units[-1])


def iterate_filled_blocks(values: Array, suffix: str) -> Iterator[np.ndarray]:
    """Yield `values` in consecutive little-endian blocks, with masked cells as NaN."""
    for block in iterate_row_blocks(values):
        if np.ma.is_masked(block) and block.dtype.kind != "f":
            raise ValueError(
                f"A {suffix} file cannot mark the missing cells of {block.dtype} values. Fill "
                f"them, convert the image to floating point, or save it as .tif."
            )
        filled = np.ma.filled(block, np.nan) if np.ma.is_masked(block) else block
        yield np.ascontiguousarray(filled, block.dtype.newbyteorder("<"))


def _get_single_volume(image: ImageData, suffix: str) -> tuple[Array, np.ndarray, str | None, int]:
    """As `get_stored_volume`, for a format without leading axes; also return the sample count."""
    values, affine, unit = get_stored_volume(image)
    has_samples = image.is_colour or image.alpha is not None
    shape = values.shape[-4:] if has_samples else values.shape[-3:]
    if prod(shape) != values.size:
        raise ValueError(
            f"A {suffix} file holds one volume, but the image has shape {image.data.shape} with "
            f"the axes {image.axes}. Write each volume to its own file, or save it as .tif."
        )
    return values.reshape(shape), affine, unit, shape[3] if has_samples else 1


def _format_numbers(values: Any) -> str:
    return " ".join(f"{value + 0:.15g}" for value in np.ravel(values))


def write_metaimage(path: PathLike, image: ImageData, *, overwrite: bool = False) -> None:
    """Write one .mha file; or for a .mhd or .raw `path`, both of these. x varies fastest."""
    path = Path(path)
    suffix = path.suffix.lower()
    values, affine, unit, sample_count = _get_single_volume(image, suffix)
    raw_path = path if suffix == ".raw" else path.with_suffix(".raw")
    ndim = len(image.spacing)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    fields = {
        "ObjectType": "Image",
        "NDims": ndim,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "CompressedData": False,
        "TransformMatrix": _format_numbers((affine[:3, :3] / spacing).T[:ndim, :ndim]),
        "Offset": _format_numbers(affine[:ndim, 3]),
        "ElementSpacing": _format_numbers(spacing[:ndim]),
        "DistanceUnits": format_unit(unit).replace("µ", "u") if unit else "?",
        "DimSize": _format_numbers(values.shape[2::-1][:ndim]),
        "ElementNumberOfChannels": sample_count,
        "ElementType": next(name for name, code in _ELEMENT_TYPES.items() if code == values.dtype),
        "ElementDataFile": "LOCAL" if suffix == ".mha" else raw_path.name,
    }
    header = "".join(f"{key} = {value}\n" for key, value in fields.items()).encode()
    blocks = (block.data for block in iterate_filled_blocks(values, suffix))
    if suffix == ".mha":
        with open_output(path, overwrite=overwrite) as file:
            file.write(header)
            file.writelines(blocks)
        return
    header_path = path if suffix == ".mhd" else path.with_suffix(".mhd")
    # The header is checked first, so that a refusal leaves both files unchanged.
    with reserve_output(header_path, "", [], overwrite=overwrite), open_output(header_path) as file:
        file.write(header)
        with open_output(raw_path, overwrite=overwrite) as raw_file:
            raw_file.writelines(blocks)


def write_vti(file: BinaryIO, image: ImageData) -> None:
    """Write VTK's XML image data, with a point at the centre of each voxel."""
    values, affine, _, sample_count = _get_single_volume(image, ".vti")
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    extent = " ".join(f"0 {length - 1}" for length in values.shape[2::-1])
    type_name = values.dtype.name.capitalize().replace("Ui", "UI")
    file.write(
        f'<?xml version="1.0"?>\n'
        f'<VTKFile type="ImageData" version="1.0" byte_order="LittleEndian" header_type="UInt64">\n'
        f'<ImageData WholeExtent="{extent}" Origin="{_format_numbers(affine[:3, 3])}" '
        f'Spacing="{_format_numbers(spacing)}" '
        f'Direction="{_format_numbers(affine[:3, :3] / spacing)}">\n'
        f'<Piece Extent="{extent}">\n<PointData Scalars="values">\n'
        f'<DataArray type="{type_name}" Name="values" NumberOfComponents="{sample_count}" '
        f'format="binary">\n'.encode()
    )
    # The byte count and the values are one base64 stream, which encodes groups of three bytes.
    pending = int(values.nbytes).to_bytes(8, "little")
    for block in iterate_filled_blocks(values, ".vti"):
        pending += block.tobytes()
        length = len(pending) // 3 * 3
        file.write(b64encode(pending[:length]))
        pending = pending[length:]
    file.write(b64encode(pending))
    file.write(b"\n</DataArray>\n</PointData>\n</Piece>\n</ImageData>\n</VTKFile>\n")
