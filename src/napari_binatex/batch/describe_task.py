"""Measures the phases of one segmented image, or of each in a directory."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.label_index import get_plane_column_names
from ..core.progress import track_progress
from ..io.images.formats import read_image
from ..microstructure.phase_summary import summarize_phases
from ..microstructure.thresholding import binarize
from .directory_options import DescribeDirectoryOptions
from .loaders import AUTOMATIC_NDIM, ImageReader, load_image_and_labels
from .pairing import (
    Entry,
    FileSelection,
    Listing,
    MaskPredicate,
    is_image_directory,
    list_companion_files,
)
from .resumable_table import Rows
from .runner import Task

# These options select the files and the output, and change no image's rows.
_SELECTION_OPTIONS = ("overwrite", "pattern", "recursive", "slices")


def _get_ndim(options: DescribeDirectoryOptions) -> int:
    """Return the ndim that the options ask for, directly or through the length of `spacing`."""
    if options.ndim is None and options.spacing is not None:
        return 3 if len(options.spacing) > 2 else 2
    return options.ndim or AUTOMATIC_NDIM


@dataclass(frozen=True)
class DescribeSelection(FileSelection):
    """The images of a directory, in which a directory of slices is one; or a single image."""

    options: DescribeDirectoryOptions = field(default_factory=DescribeDirectoryOptions)

    def list_images(self, is_mask: MaskPredicate) -> Listing:
        path = Path(self.directory).resolve()
        region = None if self.options.region is None else Path(self.options.region).resolve()
        for input_path in filter(None, (path, region)):
            if not input_path.exists():
                raise FileNotFoundError(f"There is no file or directory {input_path}.")
        if not path.is_dir() or is_image_directory(path):
            companion_files = tuple(list_companion_files(path))
            entry = Entry(path.name, (path,), region, companion_files=companion_files)
            return Listing(path.parent, [entry])
        # A segmentation is often named like a mask, and is an image here.
        listing = super().list_images(lambda _: False)
        images = [entry for entry in listing.entries if region not in entry.files]
        entries = []
        for directory, group in groupby(sorted(images, key=_get_directory), _get_directory):
            members = list(group)
            if self._are_slices(members):
                members = [Entry(listing.get_name(directory), (directory,))]
            entries += [replace(entry, label_file=region) for entry in members]
        return replace(listing, entries=sorted(entries, key=lambda entry: entry.name))

    def _are_slices(self, entries: list[Entry]) -> bool:
        """Numbered planes may as well be separate samples, unless volumes were asked for."""
        are_slices = self.options.slices
        if not are_slices and _get_ndim(self.options) == 3 and len(entries) > 1:
            try:
                are_slices = read_image(entries[0].files[0]).axes in ("YX", "YXS")
            except ValueError, OSError:  # That file gets a row with its error.
                return False
        if are_slices and (self.pattern != "*" or self.channels):
            raise ValueError(
                "A directory of slices is read whole, so pattern and channels do not apply. "
                "Put each volume in its own directory."
            )
        return are_slices


def _get_directory(entry: Entry) -> Path:
    return entry.files[0].parent


class DescribeTask(Task):
    """`summarize_phases` on each plane or volume of each file, with the file's pixel size."""

    job = "describe"

    def __init__(self, options: DescribeDirectoryOptions) -> None:
        self.overwrite = options.overwrite
        self._options = options
        keywords = options.select_values(ImageReader)
        keywords["ndim"] = _get_ndim(options)
        self._reader = ImageReader(**keywords, split_masks=False)

    def format_settings(self) -> str:
        return repr({k: v for k, v in vars(self._options).items() if k not in _SELECTION_OPTIONS})

    def compute_rows(self, entry: Entry) -> Rows:
        image, region = load_image_and_labels(self._reader, entry)
        pixels, notes = image.pixels, list(image.notes)
        spacing, unit = image.spacing, image.unit
        plane_spacing, plane_unit = image.image_data.get_pixel_size(2)
        if spacing is None and plane_spacing is not None:
            notes.append("it states no distance between planes, so that of x was used")
            spacing, unit = (plane_spacing[-1], *plane_spacing), plane_unit
        options = replace(self._options, spacing=spacing)
        if self._options.threshold is not None:
            pixels = binarize(pixels, self._options.threshold, channel_axis="none")
        if region is not None:
            region = np.broadcast_to(region, pixels.shape)
        indices = list(np.ndindex(pixels.shape[: -image.ndim]))
        tables = []
        for index in track_progress(indices):
            image_region = None if region is None else region[index]
            summary = summarize_phases(pixels[index], image_region, self._options.phases, options)
            tables.append(summary.table)
        table = tables[0]
        if len(tables) > 1:
            names = ["channel"] * (image.channel_axis == 0)
            names += get_plane_column_names(len(indices[0]) - len(names))
            table = pd.concat(tables, keys=indices, names=names)
        rows = Rows.from_table(table.reset_index(), unit=unit)
        return rows.append_note("; ".join(dict.fromkeys(notes))) if notes else rows
