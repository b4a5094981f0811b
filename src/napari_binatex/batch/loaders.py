"""Loads an entry's image and labels for the array functions: channels first, spatial axes last."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from skimage.measure import label

from ..core.image_stack import (
    MAX_COLOURS,
    Array,
    ChannelAxis,
    ImageStack,
    is_lazy,
    normalize_spacing,
    to_grey,
)
from ..core.validation import check_integer
from ..io.file_access import wrap_read_errors
from ..io.images.formats import describe_layout, read_all_series, stack_images
from ..io.images.image_data import ImageData, crop_data_bar, get_stored_samples, pad_over_data_bar
from ..io.images.masks import align_mask, decode_mask, needs_alignment
from ..io.images.medical import MultipleSeriesError
from ..io.images.ome_zarr import is_zarr_image
from ..io.units import get_conversion_factor, parse_unit
from .pairing import Entry
from .resumable_table import Rows

NO_OBJECTS_NOTE = "no objects"
# As `ImageReader.ndim`: an image is a volume if it has a depth axis.
AUTOMATIC_NDIM = 0
# Up to this size, computing through dask would cost more time than it saves memory.
_MAX_LOADED_PIXELS = 1 << 24
_GREY_NOTE = "colour was converted to grey"


@dataclass(frozen=True)
class LoadedImage:
    """An image that is prepared for a job."""

    # Its channels, if it has several, are the first axis, "C". Any other "C" counts planes.
    image_data: ImageData
    channel_axis: ChannelAxis
    # The pixel size along the last two or three axes; None if the file does not state it.
    spacing: tuple[float, ...] | None
    unit: str
    # What was done to the image and its labels, for the table's column `note`.
    notes: Sequence[str]
    ndim: int
    # The first file as it was read, with the geometry that its labels are aligned to.
    source: ImageData

    @property
    def pixels(self) -> Array:
        return self.image_data.data


@dataclass(frozen=True)
class ImageReader:
    """How a job loads its files. `measure_folder` describes the fields."""

    ndim: int = 2
    spacing: Sequence[float] | None = None
    unit: str | None = None
    channel_numbers: Sequence[int] | None = None
    channel_axis: ChannelAxis = None
    # The channel count of a model. With it, `channel_axis` only resolves an ambiguity.
    model_channel_count: int | None = None
    split_masks: bool = True

    def __post_init__(self) -> None:
        if self.ndim != AUTOMATIC_NDIM:
            normalize_spacing(self.spacing, self.ndim)

    def format_settings(self) -> str:
        """Return the settings as text, which is the same for a list as for a tuple."""
        return json.dumps(vars(self), default=lambda value: value.tolist())

    def read(self, files: Sequence[Path | ImageData]) -> LoadedImage:
        """Read one file, or one for each channel."""
        notes: list[str] = []
        sources = [_load_file(file, notes) for file in files]
        images = list(map(crop_data_bar, sources))
        is_one_file = len(images) == 1
        channels = self._find_channels(images[0]) if is_one_file else _stack_channels(images)
        has_channels = channels is not None
        image = _convert_to_grey(images[0]) if channels is None else self._select_channels(channels)
        if not (has_channels and is_one_file) and any(source.is_colour for source in images):
            notes.append(_GREY_NOTE)
        ndim = len(image.spacing) if self.ndim == AUTOMATIC_NDIM else self.ndim
        if ndim == 3:
            image = _move_depth_last(image, has_channels)
        if self.spacing is not None:
            normalize_spacing(self.spacing, ndim)
            image = ImageData(**vars(image), spacing=self.spacing, units=self.unit or "pixel")
        spacing, unit = image.get_pixel_size(ndim)
        channel_axis: ChannelAxis = 0 if has_channels else "none"
        return LoadedImage(image, channel_axis, spacing, unit, notes, ndim, sources[0])

    def get_channel_names(self, image: LoadedImage, names: Sequence[str] | None) -> list[str]:
        """Return `names`, or else a name from each channel's number in its file."""
        if names:
            return list(names)
        if image.channel_axis == "none":
            return []
        return [f"ch{number}" for number in self.channel_numbers or range(len(image.pixels))]

    def _find_channels(self, image: ImageData) -> ImageData | None:
        """Return `image` with its channels first, or None if it is one grey image."""
        # Programs tag a second or fourth channel as alpha, whatever it holds.
        sample_count = 4 if image.is_colour else 2
        if image.alpha is not None and (
            sample_count - 1 in self.channel_numbers
            if self.channel_numbers is not None
            else self.model_channel_count == sample_count
        ):
            axes = image.axes.removesuffix("S") + "S"
            return _move_channels_first(
                replace(image, data=get_stored_samples(image), axes=axes), -1
            )
        if self._selects_single_channel(image):
            return replace(image, data=image.data[None], axes="C" + image.axes, alpha=None)
        if self.model_channel_count is None or self.channel_numbers is not None:
            axis = self._get_named_channel_axis(image)
            return None if axis is None else _move_channels_first(image, axis)
        if self.model_channel_count == 1:
            return None
        return _move_channels_first(image, self._find_model_channel_axis(image))

    def _selects_single_channel(self, image: ImageData) -> bool:
        """Return whether the user means the last axis of length 1, which the reader has dropped."""
        if not image.metadata.get("has_single_sample_axis") or image.channel_axis != "none":
            return False
        if self.model_channel_count is None and isinstance(self.channel_axis, int):
            return self.channel_axis in (-1, len(image.axes))
        return self.channel_numbers is not None

    def _get_named_channel_axis(self, image: ImageData) -> int | None:
        """Return the axis that the user or the file names. Colours count if some are selected."""
        if self.model_channel_count is None and isinstance(self.channel_axis, int):
            axis_count = len(image.axes)
            axis = check_integer("channel_axis", self.channel_axis, -axis_count, axis_count - 1)
            # The reader has moved channels that were stored last in front of the rows.
            return image.axes.index("C") if "C" in image.axes and image.axes[axis] in "YX" else axis
        for letter in "C" if self.channel_numbers is None else "CS":
            if letter in image.axes:
                return image.axes.index(letter)
        # No axis is named as channels, but an unknown one (Q) may hold them.
        shape = image.data.shape
        may_end_in_channels = "Q" in image.axes and shape[-1] <= MAX_COLOURS
        is_ambiguous = may_end_in_channels and not image.is_colour and self.channel_axis is None
        if self.channel_numbers is not None and image.axes.count("Q") == 1:
            return -1 if may_end_in_channels else image.axes.index("Q")
        if is_ambiguous or self.channel_numbers is not None:
            raise ValueError(
                f"It has shape {shape}, and names no axis of channels. Save it with its axes "
                f"named, or pass channel_axis when measuring."
            )
        return None

    def _find_model_channel_axis(self, image: ImageData) -> int:
        """Return the axis whose length is the model's channel count."""
        shape = image.data.shape
        # In a file with unknown axes, the names of rows and columns are unreliable too.
        for letters in ["CS", "QYX"] if "Q" in image.axes else ["CS"]:
            candidates = [
                axis
                for axis, letter in enumerate(image.axes)
                if letter in letters and shape[axis] == self.model_channel_count
            ]
            if len(candidates) == 1:
                return candidates[0]
            if candidates and isinstance(self.channel_axis, int):
                return self.channel_axis
        raise ValueError(
            f"The model works on {self.model_channel_count} channels, but the file has shape "
            f"{shape} "
            f"with the axes {image.axes}. If each channel has its own file, name the channels."
        )

    def _select_channels(self, image: ImageData) -> ImageData:
        if self.channel_numbers is None:
            return image
        if max(self.channel_numbers) >= len(image.data):
            raise ValueError(
                f"It has {len(image.data)} channels, which are counted from 0, so there is no "
                f"channel {max(self.channel_numbers)}."
            )
        return replace(image, data=image.data[list(self.channel_numbers)])


def _load_file(
    file: Path | ImageData, notes: list[str], *, apply_palette: bool = True
) -> ImageData:
    """Read a file, and append to `notes` what became of its series. Large OME-Zarr stays lazy."""
    if isinstance(file, ImageData):
        return file
    try:
        image, *others = all_series = read_all_series(file, apply_palette=apply_palette)
    except ValueError as error:
        if not isinstance(error.__cause__, MultipleSeriesError):
            raise
        # The message may become a cell of a table, which holds no text from a DICOM header.
        raise ValueError(f"Cannot read {file.name}: {error.__cause__.anonymous_message}") from None
    if others and all(describe_layout(other) == describe_layout(image) for other in others):
        notes.append(f"its {len(all_series)} series are the first axis")
        return stack_images(all_series, "T")  # Named as time, they are never taken as depth.
    if others:
        names = [other.metadata["name"] for other in others]
        notes.append(f"the series {names} were skipped: they differ in size from the first")
    if not is_lazy(image.data) or image.data.size > _MAX_LOADED_PIXELS:
        return image
    with wrap_read_errors(file):
        return replace(image, data=image.data.compute(scheduler="synchronous"))


def _convert_to_grey(image: ImageData) -> ImageData:
    if not image.is_colour:
        return image
    return replace(image, data=to_grey(image.data), axes=image.axes[:-1])


def _stack_channels(images: list[ImageData]) -> ImageData:
    """Make each image a channel. The first gives the pixel size."""
    channels = [_convert_to_grey(image) for image in images]
    shapes = [channel.data.shape for channel in channels]
    if len(set(shapes)) > 1:
        raise ValueError(f"Its channels must have one shape, but they have {shapes}.")
    return stack_images(channels, "C")


def _move_channels_first(image: ImageData, axis: int) -> ImageData:
    """Make `axis` the first, and name it C."""
    letters = list(image.axes)
    if letters.pop(axis) in "YX":  # Then the file's axis names were wrong.
        letters = list("YX".rjust(len(letters), "Q"))
    data = np.moveaxis(image.data, axis, 0)
    return _convert_to_grey(replace(image, data=data, axes="C" + "".join(letters), alpha=None))


def _move_depth_last(image: ImageData, has_channels: bool = False) -> ImageData:
    """Move the depth axis next to rows and columns, and name it Z. Time is never depth."""
    depth_axis = image.axes.rfind("Z" if "Z" in image.axes else "Q", int(has_channels))
    if depth_axis < 0:
        raise ValueError(
            f"A volume is needed, but it has shape {image.data.shape} with the axes {image.axes}."
        )
    letters = list(image.axes)
    del letters[depth_axis]
    letters.insert(-2, "Z")
    data = np.moveaxis(image.data, depth_axis, -3)
    return replace(image, data=data, axes="".join(letters), alpha=None)


def load_image_and_labels(reader: ImageReader, entry: Entry) -> tuple[LoadedImage, Array]:
    """Read an entry's image, and its labels if it has any, which are checked against the image."""
    return load_labels(reader, reader.read(entry.files), entry.label_file)


def load_labels(
    reader: ImageReader,
    image: LoadedImage,
    label_file: Path | ImageData | None,
    *,
    always_align: bool = False,
) -> tuple[LoadedImage, Array]:
    """Return `image` with further notes, and its labels, split into objects if `reader` says so.

    They are aligned by their geometry if `needs_alignment` says so, or with `always_align`.
    """
    if label_file is None:
        return image, None
    notes = list(image.notes)
    mask = _load_file(label_file, notes, apply_palette=False)
    is_numbered = True
    if isinstance(label_file, Path):
        with wrap_read_errors(label_file):
            mask, is_numbered = decode_mask(mask)
        # OME-Zarr stores only label images, whatever their values.
        is_numbered |= label_file.is_dir() and is_zarr_image(label_file)
    mask = replace(mask, data=pad_over_data_bar(mask.data, image.source))
    if always_align or needs_alignment(mask, image.source):
        mask, note = align_mask(mask, image.source)
        notes += filter(None, [note])
    if height := image.source.metadata.get("data_bar_height"):
        mask = replace(mask, data=mask.data[..., :-height, :])
    labels = (_move_depth_last(mask) if image.ndim == 3 and mask.data.ndim > 2 else mask).data
    if not is_numbered and reader.split_masks:
        labels, counts = _label_components(labels, min(image.ndim, labels.ndim))
        if max(counts) > 1:
            notes.append(f"the mask was split into {sum(counts)} objects")
    elif not is_numbered and labels.dtype == bool:
        labels = labels.view(np.uint8)
    stack = ImageStack.from_array(image.pixels, image.channel_axis)
    return replace(image, notes=notes), stack.check_mask(labels, "label image")


def _label_components(mask: np.ndarray, ndim: int) -> tuple[np.ndarray, list[int]]:
    """Number the components of each value across all planes or volumes, and count those in each."""
    labels = np.zeros(mask.shape, np.int32)
    counts: list[int] = []
    for index in np.ndindex(mask.shape[:-ndim]):
        components, count = label(mask[index], connectivity=ndim, return_num=True)
        labels[index] = np.where(components, components + sum(counts), 0)
        counts.append(count)
    return labels, counts


def create_object_rows(
    entry: Entry, table: pd.DataFrame, notes: Sequence[str], **constants: Any
) -> Rows:
    """Return an image's rows, with the columns `constants` and, if there are notes, `note`.

    An image without objects gets one row of empty cells, so that the table lists every image.
    """
    if table.empty:
        empty_row = pd.DataFrame([dict.fromkeys(table.columns)])
        return Rows.from_table(empty_row, **constants, note=NO_OBJECTS_NOTE)._replace(
            has_no_objects=True
        )
    if notes:
        constants["note"] = "; ".join(dict.fromkeys(notes))
    rows = Rows.from_table(table, **constants)
    return rows.drop_column("label") if entry.label_file is None else rows


def parse_length_unit(unit: Any) -> str | None:
    """Return an estimator's `unit` for a file's or a layer's: None unless it is a length."""
    name = parse_unit(unit)
    return name if get_conversion_factor(name, "meter") else None
