"""NIfTI, NRRD and DICOM, through the libraries of the extra `medical`.

Only values and geometry are taken from a header, so that no patient identifier reaches a result.
"""

import gzip
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from ...core.image_stack import MAX_PIXELS
from ...core.progress import track_progress
from ..file_access import check_header_shape
from ..units import get_conversion_factor
from .image_data import ImageData, Metadata, create_oriented_image, parse_optional_unit, split_alpha
from .raw_volumes import get_stored_volume, iterate_filled_blocks

NIFTI_SUFFIXES = (".nii", ".nii.gz")
NRRD_SUFFIXES = (".nrrd", ".nhdr")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

# Converts between NIfTI's world axes (right, anterior, superior) and DICOM's, in both directions.
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_NIFTI_UNITS = {"mm": "millimeter", "micron": "micrometer", "meter": "meter"}
_MAX_NIFTI1_LENGTH = 2**15 - 1
# The signs that convert each of NRRD's anatomical spaces to left, posterior and superior.
_NRRD_SPACE_SIGNS = {
    "right-anterior-superior": (-1, -1, 1),
    "ras": (-1, -1, 1),
    "left-anterior-superior": (1, -1, 1),
    "las": (1, -1, 1),
}
_DICOM_PREAMBLE_BYTES = 128
# The distance of a slice from a regular grid, as a fraction of the step. Positions are rounded in
# some headers, while one absent slice gives at least 1/3.
_SLICE_POSITION_TOLERANCE = 0.2
_MAX_LISTED_GAPS = 10


class MultipleSeriesError(ValueError):
    """A DICOM directory has several series. `anonymous_message` omits descriptions and UIDs."""

    anonymous_message = ""


def _import_library(name: str) -> Any:
    """Import a library of the extra; raise ValueError, naming the extra, if it is missing."""
    try:
        return import_module(name)
    except ImportError:
        raise ValueError(
            f"NIfTI, NRRD and DICOM need the extra 'medical', but {name} is not installed. "
            f'Run: pip install "napari-binatex[medical]"'
        ) from None


def read_nifti(path: Path) -> ImageData:
    """Read NIfTI-1 or NIfTI-2, with its scaling applied. A fourth axis is time."""
    nifti = _import_library("nibabel").load(path, mmap=False)
    header = nifti.header
    check_header_shape(nifti.shape, MAX_PIXELS)
    values = np.asarray(nifti.dataobj).T
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    axes = "CTZYX"[-values.ndim :]
    if values.dtype.names:  # RGB or RGBA.
        image = split_alpha(structured_to_unstructured(values), axes)
    else:
        image = ImageData(values, axes)
    if header["sform_code"] or header["qform_code"]:
        affine = _RAS_TO_LPS @ nifti.affine
    else:  # No position is stated. nibabel would assume that of an Analyze file.
        affine = np.diag([*header["pixdim"][1:4], 1])
    # The shortest decimal of each stored number: 0.977 instead of 0.976999998.
    affine = affine.astype(header["pixdim"].dtype).astype(str).astype(float)
    unit = _NIFTI_UNITS.get(header.get_xyzt_units()[0], "millimeter")
    return create_oriented_image(image, affine, unit)


def write_nifti(file: BinaryIO, image: ImageData, suffix: str) -> None:
    """Write `image` with the axis order and the affine of the file that it was read from."""
    nibabel = _import_library("nibabel")
    if image.is_colour or image.alpha is not None or image.data.ndim > 4:
        raise ValueError(
            f"A {suffix} file is written with up to 4 axes and without colour, but the image has "
            f"the axes {image.axes}. Save it as .tif."
        )
    values, affine, unit = get_stored_volume(image)
    data = np.concatenate([block.ravel() for block in iterate_filled_blocks(values, suffix)])
    data = data.reshape(values.shape[-image.data.ndim :] if image.axes == "YX" else values.shape)
    unit_name = next((name for name, known in _NIFTI_UNITS.items() if known == unit), "unknown")
    if unit_name == "unknown" and (factor := get_conversion_factor(unit, "millimeter")):
        affine[:3] *= factor
        unit_name = "mm"
    fits_nifti1 = max(data.shape) <= _MAX_NIFTI1_LENGTH
    nifti_class = nibabel.Nifti1Image if fits_nifti1 else nibabel.Nifti2Image
    nifti = nifti_class(data.T, _RAS_TO_LPS @ affine, dtype=data.dtype)
    # Readers differ in which of the two transforms they prefer.
    nifti.set_qform(nifti.affine, "scanner")
    nifti.set_sform(_RAS_TO_LPS @ affine, "scanner")
    nifti.header.set_xyzt_units(unit_name)
    is_compressed = suffix.endswith(".gz")
    with gzip.GzipFile("", "wb", 1, file, 0) if is_compressed else nullcontext(file) as stream:
        nifti.to_stream(stream)


def read_nrrd(path: Path) -> ImageData:
    """Read NRRD with an attached or detached header. A non-spatial axis is channels or time."""
    nrrd = _import_library("nrrd")
    header = nrrd.read_header(str(path))
    check_header_shape(tuple(header["sizes"].tolist()), MAX_PIXELS)
    values = nrrd.read(str(path))[0]
    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * values.ndim)]
    if "space directions" in header:
        steps = np.asarray(header["space directions"], float)
        spatial_axes = np.flatnonzero(np.isfinite(steps).all(1))[:3]
        steps = steps[spatial_axes, :3]
    else:
        spatial_axes = np.flatnonzero(np.isin(kinds, ["domain", "space", "???"]))[:3]
        spacings = np.nan_to_num(header.get("spacings", np.ones(values.ndim)), nan=1)
        steps = np.diag(spacings[spatial_axes])
    other_axes = [axis for axis in range(values.ndim) if axis not in spatial_axes]
    letters = ["T" if kinds[axis] in ("time", "domain") else "C" for axis in other_axes]
    values = values.transpose(*other_axes, *spatial_axes[::-1])
    image = ImageData(values, "".join(letters) + "ZYX"[-len(spatial_axes) :])

    affine = np.eye(4)
    affine[: steps.shape[1], : len(steps)] = steps.T
    affine[: steps.shape[1], 3] = header.get("space origin", np.zeros(3))[: steps.shape[1]]
    space = header.get("space", "").lower().removesuffix("-time")
    affine[:3] *= np.array(_NRRD_SPACE_SIGNS.get(space, (1, 1, 1)))[:, None]
    units = header.get("space units") or header.get("units", [""] * len(kinds))[spatial_axes[0] :]
    default_unit = "mm" if "space directions" in header else None
    return create_oriented_image(image, affine, parse_optional_unit(units[0] or default_unit))


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` has a DICOM suffix or signature. Scanners often omit the suffix."""
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(_DICOM_PREAMBLE_BYTES + 4)[_DICOM_PREAMBLE_BYTES:] == b"DICM"
    except OSError:
        return False


class _Frame(NamedTuple):
    """One slice: a DICOM file, or a frame of a multi-frame file."""

    path: Path
    header: Any
    number: int  # Its index in the file.

    def get_value(self, group: str, keyword: str, default: Any = None) -> Any:
        """Return an attribute from the functional group sequence `group`, or else of the file."""
        per_frame = self.header.get("PerFrameFunctionalGroupsSequence", [])
        shared = self.header.get("SharedFunctionalGroupsSequence", [])
        for groups in (*per_frame[self.number : self.number + 1], *shared):
            if groups.get(group) and keyword in groups.get(group)[0]:
                return groups.get(group)[0].get(keyword)
        value = self.header.get(keyword)
        return default if value is None else value

    @property
    def position(self) -> Any:
        position = self.get_value("PlanePositionSequence", "ImagePositionPatient")
        if self.number and (offsets := self.header.get("GridFrameOffsetVector")):  # A dose grid.
            shift = np.cross(*self.cosines) * (offsets[self.number] - offsets[0])
            return (np.array(position, float) + shift).tolist()
        return position

    @property
    def cosines(self) -> np.ndarray:
        """The directions of increasing column and row index, as rows; empty if not stated."""
        values = self.get_value("PlaneOrientationSequence", "ImageOrientationPatient", [])
        return np.array(values, float).reshape(-1, 3)

    @property
    def pixel_size(self) -> tuple[float, ...]:
        """Along rows and columns; empty if not stated."""
        return tuple(map(float, self.get_value("PixelMeasuresSequence", "PixelSpacing", [])))


def read_dicom(files: Sequence[Path], series: int | str | None = None) -> ImageData:
    """Read one series of `files`, sorted by position, with its modality's rescaling applied.

    `series` is its index, or its description, number or UID as a string.
    """
    frames = _select_series(_group_frames(files), series)
    first = frames[0]
    layouts = {
        (x.header.Rows, x.header.Columns, np.round(x.pixel_size, 4).tobytes()) for x in frames
    }
    if len(layouts) > 1:
        sizes = {(x.header.Rows, x.header.Columns, x.pixel_size) for x in frames}
        raise ValueError(f"its slices differ in rows, columns or pixel size: {sorted(sizes)}.")
    check_header_shape((len(frames), first.header.Rows, first.header.Columns), MAX_PIXELS)
    has_positions = first.cosines.size and all(frame.position for frame in frames)
    if has_positions:
        frames, affine = _sort_frames(frames)
    elif len({frame.path for frame in frames}) > 1:
        raise ValueError(
            f"its {len(frames)} slices do not all state ImagePositionPatient and "
            f"ImageOrientationPatient, so they cannot be sorted. Open the files one by one."
        )
    values = _read_frames(frames)
    axes = ("ZYXS" if has_positions else "TYXS")[: values.ndim]
    metadata = Metadata()
    if first.header.get("PhotometricInterpretation") == "MONOCHROME1":
        metadata["is_inverted"] = True
    image = ImageData(values, axes, metadata=metadata)
    if has_positions:
        return create_oriented_image(image, affine, "millimeter")
    if len(frames) == 1:  # A radiograph or a photograph.
        image = replace(image, data=values[0], axes=axes[1:])
    if not first.pixel_size:
        return image
    return ImageData(**vars(image), spacing=first.pixel_size, units="mm")


def _group_frames(files: Sequence[Path]) -> list[list[_Frame]]:
    """Return the frames of each series, by series number. Files without an image are omitted."""
    pydicom = _import_library("pydicom")
    groups = defaultdict(list)
    for path in sorted(files):
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        storage_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        if "Rows" not in header and (not storage_class or "Image Storage" in storage_class.name):
            raise ValueError(f"{path.name} is truncated, or is not DICOM.")
        frame_count = int(header.get("NumberOfFrames") or 1) if "Rows" in header else 0
        for frame in (_Frame(path, header, number) for number in range(frame_count)):
            # A localiser may share the UID of its series, but not the orientation.
            key = header.get("SeriesInstanceUID"), *frame.cosines.round(3).ravel().tolist()
            groups[key].append(frame)
    if not groups:
        raise ValueError("it holds no DICOM image. Convert a structure set to a mask first.")
    return sorted(groups.values(), key=lambda x: int(x[0].header.get("SeriesNumber") or 0))


def _select_series(groups: list[list[_Frame]], key: int | str | None) -> list[_Frame]:
    """Return the one series that `key` selects; otherwise raise an error that lists all."""
    keywords = ("SeriesNumber", "SeriesDescription", "SeriesInstanceUID")
    names = [[str(x[0].header.get(keyword, "")) for keyword in keywords] for x in groups]
    matches = [
        frames
        for index, frames in enumerate(groups)
        if key is None or key == index or key in names[index]
    ]
    if len(matches) == 1:
        return matches[0]
    summaries = [
        f"{index}: {x[0].header.get('Modality', '')} number {names[index][0]}, {len(x)} slice(s)"
        for index, x in enumerate(groups)
    ]
    details = [
        f"{summary}, {description!r}, UID {uid}"
        for summary, (_, description, uid) in zip(summaries, names, strict=True)
    ]
    template = "it has {} DICOM series ({}). Put each in its own directory"
    error = MultipleSeriesError(
        f"{template.format(len(groups), '; '.join(details))}, or choose one with series= in "
        f"read_image."
    )
    error.anonymous_message = f"{template.format(len(groups), '; '.join(summaries))}."
    raise error


def _sort_frames(frames: list[_Frame]) -> tuple[list[_Frame], np.ndarray]:
    """Sort `frames` along their normal, check that they form a grid, and return its affine."""
    column_direction, row_direction = frames[0].cosines
    normal = np.cross(column_direction, row_direction)
    frames = sorted(frames, key=lambda frame: np.array(frame.position, float) @ normal)
    positions = np.array([frame.position for frame in frames], float)
    depths = positions @ normal
    row_size, column_size = frames[0].pixel_size or (1.0, 1.0)
    if len(frames) == 1:
        step = float(frames[0].get_value("PixelMeasuresSequence", "SliceThickness") or 1)
    else:
        step = float(f"{np.ptp(depths) / (len(frames) - 1):.9g}")
        _check_slice_steps(frames, depths, step)
    drift = np.linalg.norm(np.cross(positions - positions[0], normal), axis=1).max()
    if drift > min(row_size, column_size) / 2:
        raise ValueError(
            f"its slices are shifted by up to {drift:.3g} mm within their plane, as by a gantry "
            f"tilt of {np.degrees(np.arctan2(drift, np.ptp(depths))):.3g}°. Resample the series "
            f"to an orthogonal grid first, for example with dcm2niix."
        )
    columns = [column_direction * column_size, row_direction * row_size, normal * step]
    return frames, np.vstack([np.column_stack([*columns, positions[0]]), [0, 0, 0, 1]])


def _check_slice_steps(frames: list[_Frame], depths: np.ndarray, mean_step: float) -> None:
    """Raise ValueError, listing the irregular steps, unless `depths` are equally spaced."""
    errors = abs(depths - np.linspace(depths[0], depths[-1], len(depths)))
    steps = np.diff(depths)
    is_repeated = steps <= _SLICE_POSITION_TOLERANCE * mean_step
    if errors.max() <= _SLICE_POSITION_TOLERANCE * mean_step and not is_repeated.any():
        return
    if is_repeated.any():
        index = is_repeated.argmax()
        raise ValueError(
            f"{frames[index].path.name} and {frames[index + 1].path.name} have the same position, "
            f"{depths[index]:g} mm. Remove duplicates, and put each phase or echo in its own "
            f"directory."
        )
    usual_step = np.quantile(steps, 0.5, method="lower")
    deviations = abs(steps - usual_step)
    indices = np.flatnonzero(deviations >= min(deviations.max(), usual_step / 2))
    gaps = [
        f"from {depths[index]:g} mm ({frames[index].path.name}) to {depths[index + 1]:g} mm "
        f"({frames[index + 1].path.name})"
        for index in indices[:_MAX_LISTED_GAPS]
    ]
    raise ValueError(
        f"its slices are {usual_step:g} mm apart, but have {len(indices)} gap(s) or uneven "
        f"step(s): {'; '.join(gaps)}. Add the missing slices, or resample the series."
    )


def _read_frames(frames: list[_Frame]) -> np.ndarray:
    """Return (n, rows, columns[, 3]) values, each frame rescaled by its own slope and intercept."""
    pydicom = _import_library("pydicom")
    indices_by_path = defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_path[frame.path].append(index)
    planes: list[Any] = [None] * len(frames)
    for path in track_progress(list(indices_by_path)):
        dataset = pydicom.dcmread(path, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:  # DICOM's default.
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        try:
            pixels = dataset.pixel_array
        except (AttributeError, ValueError, RuntimeError) as error:
            raise ValueError(f"the pixels of {path.name} cannot be decoded. {error}") from error
        if "ModalityLUTSequence" in dataset:
            pixels = pydicom.pixels.apply_modality_lut(pixels, dataset)
        pixels = pixels if int(dataset.get("NumberOfFrames") or 1) > 1 else pixels[None]
        for index in indices_by_path[path]:
            planes[index] = _rescale_frame(pixels[frames[index].number], frames[index])
    return np.stack(planes)


def _rescale_frame(pixels: np.ndarray, frame: _Frame) -> np.ndarray:
    """Return the modality's values, such as Hounsfield units: as int16 where that is exact."""
    slope = float(frame.get_value("PixelValueTransformationSequence", "RescaleSlope", 1))
    slope *= float(frame.header.get("DoseGridScaling") or 1)
    intercept = float(frame.get_value("PixelValueTransformationSequence", "RescaleIntercept", 0))
    if (slope, intercept) == (1, 0):
        return pixels
    values = pixels * slope + intercept
    is_integer = pixels.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
    return values.astype(np.int16 if is_integer and abs(values).max() < 2**15 else np.float32)
