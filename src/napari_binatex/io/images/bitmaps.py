"""PNG, BMP, JPEG, Netpbm and the other formats of Pillow."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from threading import RLock
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin, UnidentifiedImageError

from ...core.image_stack import MAX_PIXELS, load_array
from ..file_access import check_header_shape, squeeze_to_plane
from ..grids.grid import is_masked_or_nan
from .image_data import (
    ImageData,
    Metadata,
    apply_orientation,
    compute_brightness,
    get_stored_samples,
    mask_outside_sample,
    split_alpha,
)

WRITABLE_BITMAP_FORMATS = {".png": "PNG", ".bmp": "BMP", ".pbm": "PPM"}
_MAX_VALUES = {".png": 65535, ".bmp": 255, ".pbm": 1}
_PNG_BIT_DEPTH_OFFSET = 24
# The keyword and text of the PNG chunk that marks a label image.
_LABELS_CHUNK = ("napari-binatex", "labels")
# The magic number of PGM or PPM; then width, height and maximum value, between comments.
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d+)" * 3 + rb"\s")
# Pillow's size limit is global, so only one thread at a time may disable it.
_size_limit_lock = RLock()


def read_bitmap(path: Path, apply_palette: bool) -> ImageData:
    """Read a file in one of Pillow's formats. The frames of an animation are a time series."""
    metadata = Metadata()
    try:
        with _disable_size_limit(), Image.open(path) as file:
            check_header_shape((getattr(file, "n_frames", 1), *file.size[::-1]), MAX_PIXELS)
            orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
            # Lossless WebP is in a chunk named VP8L.
            is_lossy_webp = file.format == "WEBP" and b"VP8L" not in path.read_bytes()
            if file.format in ("JPEG", "MPO") or is_lossy_webp:
                metadata["is_lossy"] = True
            if file.info.get(_LABELS_CHUNK[0]) == _LABELS_CHUNK[1]:
                metadata["is_labels"] = True
            if file.mode == "P" and not apply_palette and getattr(file, "n_frames", 1) == 1:
                frames = [_read_palette_indices(file, metadata)]
            else:
                frames = _decode_frames(file, path)
    except UnidentifiedImageError:
        raise ValueError(
            "it is not an image in a known format, or its header is damaged."
        ) from None
    if len(shapes := {frame.shape for frame in frames}) > 1:
        raise ValueError(f"its frames differ in size: {sorted(shapes)}.")
    values, axes = (np.stack(frames), "TYX") if len(frames) > 1 else (frames[0], "YX")
    if values.dtype == bool:
        values = values.view(np.uint8) != 0  # Pillow stores True as 255.
    create_image = ImageData if values.ndim == len(axes) else split_alpha
    image = create_image(values, axes, metadata=metadata)
    return mask_outside_sample(apply_orientation(image, orientation))


@contextmanager
def _disable_size_limit() -> Iterator[None]:
    """Disable Pillow's limit, which refuses real scans. The header is checked separately."""
    with _size_limit_lock:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _read_palette_indices(file: Image.Image, metadata: Metadata) -> np.ndarray:
    """Return the indices, with alpha if the palette has any. Put the palette in `metadata`."""
    palette = np.zeros((256, 3), np.uint16)
    colours = np.reshape(file.getpalette() or [], (-1, 3))
    palette[: len(colours)] = colours * 257
    metadata["palette"] = palette
    indices = np.array(file)
    if not file.has_transparency_data:
        return indices
    return np.dstack([indices, np.asarray(file.convert("RGBA"))[..., 3]])


def _decode_frames(file: Image.Image, path: Path) -> list[np.ndarray]:
    """Return the stored values of each frame, as grey or RGB, with any alpha last."""
    # Pillow would rescale or truncate the samples of these three formats.
    if file.format == "JPEG2000":
        return [imagecodecs.jpeg2k_decode(path.read_bytes())]
    if file.format == "PPM" and (header := _NETPBM_HEADER.match(path.read_bytes())):
        return [_decode_netpbm(header)]
    if file.format == "PNG":
        with path.open("rb") as stream:
            bit_depth = stream.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1]
        if bit_depth == 16:
            return [imagecodecs.png_decode(path.read_bytes())]
    if file.mode.startswith(("I", "F")):  # Integers of over 8 bits, or floats.
        mode = file.mode
    elif file.mode in ("1", "L", "LA"):
        mode = "LA" if file.has_transparency_data else file.mode
    else:
        mode = "RGBA" if file.has_transparency_data else "RGB"
    # The other frames of a camera's JPEG are previews.
    frames = [file] if file.format == "MPO" else ImageSequence.Iterator(file)
    return [np.array(frame.convert(mode)) for frame in frames]


def _decode_netpbm(header: re.Match[bytes]) -> np.ndarray:
    """Return the samples that follow the header of a PGM or PPM file."""
    kind, width, height, max_value = map(int, header.groups())
    shape = (height, width, 3) if kind in (3, 6) else (height, width)
    dtype = np.dtype(np.uint8 if max_value < 256 else np.uint16)
    body = header.string[header.end() :]
    if kind in (2, 3):  # Decimal text.
        samples = np.array(list(map(int, re.sub(rb"#.*", b"", body).split())), dtype)
    else:
        samples = np.frombuffer(body, dtype.newbyteorder(">"), len(body) // dtype.itemsize)
    if samples.size < prod(shape):
        raise ValueError(f"it is truncated: it has {samples.size:,} of {prod(shape):,} samples.")
    return samples[: prod(shape)].reshape(shape).astype(dtype)


def write_bitmap(file: BinaryIO, image: ImageData, suffix: str) -> None:
    """Write one plane unchanged, or raise ValueError if the format cannot hold its values."""
    image = replace(image, data=load_array(image.data), alpha=load_array(image.alpha))
    if image.metadata.get("is_inverted"):  # Only TIFF has a tag for it.
        image = compute_brightness(image)
    samples = get_stored_samples(image)
    plane = squeeze_to_plane(samples, suffix, image.is_colour or image.alpha is not None)
    plane = _convert_to_unsigned(plane, suffix)
    if image.alpha is not None and suffix != ".png":
        raise ValueError(f"A {suffix} file holds no transparency. Save the image as .png or .tif.")
    if plane.dtype == np.uint16 and plane.ndim == 3:  # Pillow has no 16-bit colour.
        file.write(imagecodecs.png_encode(np.ascontiguousarray(plane)))
        return
    options: dict[str, Any] = {}
    if image.metadata.get("is_labels") and suffix == ".png":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text(*_LABELS_CHUNK)
    palette = image.metadata.get("palette")
    if palette is None or plane.dtype != np.uint8:
        bitmap = Image.fromarray(plane)
    else:
        indices = plane if image.alpha is None else plane[..., 0]
        bitmap = Image.fromarray(indices)
        bitmap.putpalette((palette[:256] >> 8).astype(np.uint8).tobytes())
        if image.alpha is not None:
            opacities = np.full(256, 255, np.uint8)
            opacities[indices] = plane[..., 1]
            options["transparency"] = opacities.tobytes()
    bitmap.save(file, WRITABLE_BITMAP_FORMATS[suffix], **options)


def _convert_to_unsigned(plane: np.ndarray, suffix: str) -> np.ndarray:
    """Return the same values in a dtype that PNG, BMP or PBM holds."""
    if missing_count := np.count_nonzero(is_masked_or_nan(plane)):
        raise ValueError(
            f"A {suffix} file cannot mark the image's {missing_count:,} missing pixels. "
            f"Fill them first, or save as .tif, .gslib or .asc."
        )
    plane = np.ma.getdata(plane)
    if plane.dtype == bool and plane.ndim == 2:
        return plane
    low, high = plane.min(), plane.max()
    max_value = _MAX_VALUES[suffix]
    # Floating-point colours run from 0 to 1, so as integers they would have another meaning.
    is_integer = plane.dtype.kind in "iu" or (plane.ndim == 2 and (plane == np.rint(plane)).all())
    if not is_integer or low < 0 or high > max_value or suffix == ".pbm":
        supported = "black and white" if suffix == ".pbm" else f"integers from 0 to {max_value}"
        raise ValueError(
            f"A {suffix} file holds {supported}, but the image has {plane.dtype} values from "
            f"{low} to {high}. Save it as .tif."
        )
    is_16_bit = high > 255 or (plane.dtype == np.uint16 and max_value > 255)
    return plane.astype(np.uint16 if is_16_bit else np.uint8)
