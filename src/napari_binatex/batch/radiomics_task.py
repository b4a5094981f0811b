"""IBSI's features of arrays and files, and of a cohort in a directory or in a CSV of paths."""

import csv
import glob
import io
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..cooccurrence.haralick_features import FEATURE_SETS
from ..cooccurrence.measure_options import MeasureOptions
from ..cooccurrence.regionprops import measure
from ..cooccurrence.relations import Relation
from ..core.image_stack import Array, ImageStack, load_array
from ..core.label_index import LabelIndex, check_labels, get_plane_column_names
from ..core.progress import progress_range, track_progress
from ..io.file_access import PathLike, wrap_read_errors
from ..io.grids.parsing import deduplicate_names, read_text
from ..io.images.formats import read_image
from ..io.images.image_data import ImageData
from ..io.images.masks import decode_mask
from ..io.output import check_not_input
from ..radiomics.preprocessing import extract_region
from ..radiomics.radiomics_options import RadiomicsOptions
from ..radiomics.radiomics_table import FAMILY_COLUMNS, SETTING_PREFIX, compute_radiomics_table
from .directory_options import RadiomicsDirectoryOptions
from .loaders import AUTOMATIC_NDIM, ImageReader, LoadedImage, create_object_rows, load_labels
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

_COHORT_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t"
# The headings of a cohort's paths, in lower case. "label" often holds an outcome, so it is not one.
_PATH_HEADINGS = [
    re.compile(rf"(?:{words})(?:[ _-]?(?:path|file|filename))?")
    for words in ("image", "mask|labels|segmentation|label(?=.)")
]
# The columns that the table itself may have.
_RESERVED_COLUMN = re.compile(
    r"file|channel|plane(_\d+)?|label|voxel_count|unit|note|error|(glcm|mc|mr)_\d\w+|"
    + "|".join([rf"{SETTING_PREFIX}\w+", *chain(*FAMILY_COLUMNS.values())])
)


def compute_radiomics(
    image: Any,
    labels: Any,
    *,
    spacing: Sequence[float] | None = None,
    families: Sequence[str] | None = None,
    bin_width: float | None = None,
    bin_count: int | None = None,
    resample_spacing: Sequence[float] | None = None,
    interpolation: str = "linear",
    round_intensities: bool = False,
    resegment_range: Sequence[float] | None = None,
    outlier_sigma: float | None = None,
    aggregation: str = "3d_average",
    relations: Relation | Sequence[Relation] | None = None,
) -> pd.DataFrame:
    """Compute the radiomics features of each label, as IBSI defines them.

    Parameters
    ----------
    image : array, ImageData or path
        A plane (y, x) or a volume (z, y, x). Masked and non-finite voxels are left out.
    labels : array, ImageData or path
        0 is background; None takes the whole image. If both have a geometry, the labels are aligned
        by it: flipped, permuted, padded, or resampled by nearest neighbour. If that is impossible,
        the error states both geometries. An array is taken index by index.
    spacing : sequence of float, optional
        The voxel size along (z,) y and x, instead of the file's. IBSI's lengths are in mm.
    families : sequence of str, optional
        Any of morphology, local_intensity, statistics, histogram, intensity_volume, glcm, glrlm,
        glszm, gldzm, ngtdm and ngldm; all by default.
    bin_width : float, optional
        The width of each grey level. The first starts at the low end of `resegment_range`, or at
        the region's minimum.
    bin_count : int, optional
        The number of grey levels between each region's extremes; 32 without `bin_width`.
    resample_spacing : sequence of float, optional
        Resample to this voxel size. Two sizes resample a volume within its slices.
    interpolation : {"linear", "cubic"}
        How intensities are resampled. Masks are interpolated linearly, and cut at 0.5.
    round_intensities : bool
        Round intensities to integers after resampling, as for Hounsfield units.
    resegment_range : (low, high), optional
        Exclude voxels with other intensities. Morphology still uses the whole mask.
    outlier_sigma : float, optional
        Exclude voxels more than this many standard deviations from the region's mean.
    aggregation : str
        "2d", "2.5d" or "3d", followed by "_average" or "_merge".
    relations : sequence of MC, MR or GLCM, optional
        Add the six features that `measure` gives for each, from the same processed region.

    Returns
    -------
    pandas.DataFrame
        A row per `label`: its `voxel_count`, the features, which are NaN where undefined, and the
        settings, whose columns start with `setting_`. A file's time points are numbered in
        `plane`, and its channels in `channel`. `attrs` has the `unit` of lengths, and a `note` on
        any conversion of the inputs.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> image = np.arange(1000).reshape(10, 10, 10) % 7
    >>> labels = np.zeros(image.shape, int)
    >>> labels[1:4, 1:9, 1:9], labels[5:9, 2:8, 2:8] = 1, 2
    >>> table = bt.compute_radiomics(image, labels, spacing=(2, 1, 1), families=["glrlm"])
    >>> table[["label", "voxel_count", "setting_bin_count"]]
       label  voxel_count  setting_bin_count
    0      1          192                 32
    1      2          144                 32
    """
    options = RadiomicsOptions.from_arguments(locals())
    relation_list = list_relations(relations)
    image, labels = (Path(x) if isinstance(x, str | os.PathLike) else x for x in (image, labels))
    if not isinstance(image, Path | ImageData):
        image = ImageData(ImageStack.from_array(image, "none").pixels)
        if isinstance(labels, Path):
            mask = read_image(labels, apply_palette=False)
            with wrap_read_errors(labels):
                labels = decode_mask(mask).labels
        if isinstance(labels, ImageData):  # Only the mask can state the voxel size.
            image, labels = replace(image, calibration=labels.calibration), labels.data
    reader = ImageReader(AUTOMATIC_NDIM, options.spacing, channel_axis="none", split_masks=False)
    loaded = reader.read([image])
    if isinstance(labels, Path | ImageData):
        loaded, labels = load_labels(reader, loaded, labels, always_align=True)
    channel_names = reader.get_channel_names(loaded, None)
    table = _compute_channel_tables(loaded, labels, channel_names, options, relation_list)
    table.attrs.update(unit=loaded.unit, note="; ".join(loaded.notes))
    return table


def list_relations(relations: Relation | Sequence[Relation] | None) -> list[Relation]:
    """Validate the argument `relations`, which may be None or empty."""
    return MeasureOptions(relations=relations).list_relations() if relations else []


def _compute_channel_tables(
    image: LoadedImage,
    labels: Any,
    channel_names: Sequence[str],
    options: RadiomicsOptions,
    relations: Sequence[Relation],
) -> pd.DataFrame:
    """Return the rows of each channel of `image`, in turn."""
    options = replace(options, spacing=image.spacing)
    channels = ImageStack.from_array(image.pixels, image.channel_axis).channels
    tables = [
        compute_stack_table(pixels, labels, image.ndim, options, relations)
        for pixels in track_progress(channels)
    ]
    for table, name in zip(tables, channel_names, strict=False):
        table.insert(0, "channel", name)
    return pd.concat(tables, ignore_index=True)


def compute_stack_table(
    pixels: Array, labels: Any, ndim: int, options: RadiomicsOptions, relations: Sequence[Relation]
) -> pd.DataFrame:
    """Return the rows of each plane or volume, which is the last `ndim` axes of `pixels`."""
    labels = check_labels(ImageStack.from_array(pixels, "none"), labels)
    tables = []
    for index in track_progress(list(np.ndindex(pixels.shape[:-ndim]))):
        with progress_range(0.0, 0.8 if relations else 1.0):
            table = compute_radiomics_table(pixels[index], labels[index], options)
        if relations:
            with progress_range(0.8, 0.2):
                features = _measure_relations(pixels[index], labels[index], options, relations)
            settings = table.filter(regex=f"^{SETTING_PREFIX}")
            table = pd.concat([table.drop(columns=list(settings)), features, settings], axis=1)
        for position, name in enumerate(get_plane_column_names(len(index))):
            table.insert(position, name, index[position])
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _measure_relations(
    pixels: Array, labels: Array, options: RadiomicsOptions, relations: Sequence[Relation]
) -> pd.DataFrame:
    """Return the paper's features of each label, after the processing and binning of `options`."""
    ndim = pixels.ndim
    spacing = np.array(options.spacing or [1.0] * ndim)
    resample_spacing = options.resample_spacing or ()
    spacings = spacing, np.array([*spacing[: ndim - len(resample_spacing)], *resample_spacing])
    columns = [f"{x.name}_{feature}" for x in relations for feature in FEATURE_SETS["paper"]]
    index = LabelIndex.from_labels(labels, ndim=ndim)
    features = np.full((len(index), len(columns)), np.nan)
    for row in track_progress(range(len(index))):
        box = index.get_slices(row)[-ndim:]
        mask = np.ma.filled(load_array(labels[box]) == index.labels.item(row), False)
        region = extract_region(pixels, mask, box, spacings, [0] * ndim, options)
        if region is None or not len(region.values):
            continue
        low, high = region.values.min(), region.values.max()
        if options.bin_width and np.isfinite(options.intensity_limits[0]):
            low = options.intensity_limits[0]
        table = measure(
            region.surroundings[region.box],
            region.intensity_mask,
            relations=relations,
            levels=options.effective_bin_count,
            bin_width=options.bin_width,
            value_range=(low, high),
            ndim=ndim,
            spacing=region.spacing,
            channel_axis="none",
        )
        features[row] = table[columns].to_numpy()[0]
    return pd.DataFrame(features, columns=columns)


@dataclass(frozen=True)
class RadiomicsSelection(FileSelection):
    """The images of a cohort. `directory` may also be one image, or a CSV of paths."""

    @cached_property
    def cohort(self) -> list[Entry]:
        """The rows of the CSV of paths; empty for any other input."""
        path = Path(self.directory).resolve()
        if path.is_dir() or path.suffix.lower() not in _COHORT_SUFFIXES:
            return []
        if self != RadiomicsSelection(self.directory):
            raise ValueError(
                f"{path.name} lists the images and their masks, so labels, label_pattern, pattern, "
                f"recursive and channels do not apply. Omit them."
            )
        with wrap_read_errors(path):
            return _read_cohort(path)

    def list_images(self, is_mask: MaskPredicate) -> Listing:
        path = Path(self.directory).absolute()
        if self.cohort:
            return Listing(path.resolve(), self.cohort)
        for argument in (path, self.labels):
            if argument and not Path(argument).exists():
                raise FileNotFoundError(f"There is no file or directory {argument}.")
        if self.labels and _is_one_image(label_file := Path(self.labels).absolute()):
            # The mask is the root, so that the table of another mask is not taken for this one's.
            return Listing(label_file.resolve(), [_create_entry(path.name, path, label_file)])
        if not _is_one_image(path):
            return super().list_images(is_mask)
        path = path.resolve() if path.is_dir() else path
        siblings = FileSelection(
            path.parent, glob.escape(path.name), False, None, self.labels, self.label_pattern
        )
        return siblings.list_images(is_mask)


def _is_one_image(path: Path) -> bool:
    return not path.is_dir() or is_image_directory(path)


def _create_entry(name: str, image_file: Path, label_file: Path) -> Entry:
    companion_files = (*list_companion_files(image_file), *list_companion_files(label_file))
    return Entry(name, (image_file,), label_file, companion_files=companion_files)


def _read_cohort(path: Path) -> list[Entry]:
    """Return an entry per row. Its name is the image's path, with the mask's if that repeats."""
    text = re.sub(r"\Asep=.\n", "", read_text(path))  # Excel's declaration of the delimiter.
    for delimiter in _DELIMITERS:
        lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        headings, *rows = [row for row in lines if any(map(str.strip, row))] or [[]]
        headings = [heading.strip() for heading in headings]
        matches = [
            [index for index, name in enumerate(headings) if pattern.fullmatch(name.lower())]
            for pattern in _PATH_HEADINGS
        ]
        if all(len(indices) == 1 for indices in matches):
            break
    else:
        raise ValueError(
            f"it needs one column named image and one named mask, but its first line is "
            f"{text.lstrip().partition('\n')[0][:200]!r}."
        )
    if not rows:
        raise ValueError("it lists no images.")
    (image_column,), (mask_column,) = matches
    if long_rows := [row for row in rows if any(map(str.strip, row[len(headings) :]))]:
        raise ValueError(
            f"the row of {long_rows[0][image_column]!r} has more cells than the {len(headings)} "
            f"headings. Put cells that contain {delimiter!r} in quotes."
        )
    rows = [row + [""] * (len(headings) - len(row)) for row in rows]
    names = deduplicate_names([name or f"column {k + 1}" for k, name in enumerate(headings)])
    names = [f"{name} (input)" if _RESERVED_COLUMN.fullmatch(name) else name for name in names]
    copied_columns = [
        index
        for index, heading in enumerate(headings)
        if index != image_column and (heading or any(row[index] for row in rows))
    ]
    image_counts = Counter(row[image_column].strip() for row in rows)
    name_counts: Counter[str] = Counter()
    entries = []
    for row in rows:
        image, mask = row[image_column].strip(), row[mask_column].strip()
        name = image if image and image_counts[image] == 1 else f"{image} ({mask})"
        name_counts[name] += 1
        name += f" ({name_counts[name]})" if name_counts[name] > 1 else ""
        if image and mask:
            files = (path.parent / Path(x.replace("\\", "/")).expanduser() for x in (image, mask))
            entry = _create_entry(name, *files)
        else:
            entry = Entry(
                name, (), problem=f"Its cell for the {'mask' if image else 'image'} is empty."
            )
        entries.append(replace(entry, cells={names[k]: row[k] for k in copied_columns}))
    return entries


class RadiomicsTask(Task):
    """`compute_radiomics` on each image and its mask."""

    job = "radiomics"

    def __init__(self, options: RadiomicsDirectoryOptions, selection: RadiomicsSelection) -> None:
        self.overwrite = options.overwrite
        self._options = RadiomicsOptions.from_arguments(vars(options))
        self._relations = list_relations(options.relations)
        self._reader = ImageReader(AUTOMATIC_NDIM, **options.select_values(ImageReader))
        self._channel_names = options.channels
        self._needs_labels = options.labels is not False
        self._input_path = Path(selection.directory)

    def format_settings(self) -> str:
        return (
            f"{self._reader.format_settings()} {self._options} {self._relations} "
            f"{self._channel_names}"
        )

    def get_table_path(self, output: PathLike) -> Path:
        if self._input_path.is_file():
            check_not_input(output, [self._input_path])
        return super().get_table_path(output)

    def select_entries(self, entries: list[Entry]) -> list[Entry]:
        problem = (
            "It has no mask. Put one beside it, named as a_mask.nii.gz is for a.nii.gz; or pass "
            "--labels, or --no-labels for the whole image."
        )
        return [
            replace(entry, problem=entry.problem or problem)
            if self._needs_labels and entry.label_file is None
            else entry
            for entry in entries
        ]

    def compute_rows(self, entry: Entry) -> Rows:
        image = self._reader.read(entry.files)
        image, labels = load_labels(self._reader, image, entry.label_file, always_align=True)
        names = self._reader.get_channel_names(image, self._channel_names)
        table = _compute_channel_tables(image, labels, names, self._options, self._relations)
        return create_object_rows(entry, table, image.notes, unit=image.unit)
