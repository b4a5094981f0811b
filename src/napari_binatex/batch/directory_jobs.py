"""Measures, classifies or segments every image of a directory.

The models are imported on first use, so that measuring does not wait for scikit-learn to load.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..core.image_stack import ChannelAxis
from ..io.file_access import PathLike
from ..io.images.masks import is_label_file
from .directory_options import DIRECTORY_JOB_OPTIONS
from .measure_task import MeasureTask
from .pairing import FileSelection, LabelDirectory
from .runner import RunSummary, Task, run_task

if TYPE_CHECKING:
    from ..learn.classifier.texture_classifier import TextureClassifier
    from ..learn.segmenter.texture_segmenter import TextureSegmenter


def measure_folder(
    folder: PathLike,
    output: PathLike | None = None,
    *,
    pattern: str = "*",
    recursive: bool = True,
    channels: Sequence[str] | None = None,
    labels: LabelDirectory = None,
    label_pattern: str | None = None,
    channel_numbers: Sequence[int] | None = None,
    channel_axis: ChannelAxis = None,
    ndim: int = 2,
    spacing: Sequence[float] | None = None,
    unit: str | None = None,
    split_masks: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Measure each image of a directory or, where it has a label file, each of its objects.

    All images share one grey range for each channel, so that their rows can be compared. It is
    the one that `measure` would choose for all of them together. With `bin_width`, each image
    has its own range instead, as in `measure`. Colour is converted to grey.

    A file that cannot be used gets a row with its `error`, and a `SkippedWarning`. The files are
    processed in parallel, on the current dask.distributed client if there is one.

    Parameters
    ----------
    folder : path
        A directory of image files or OME-Zarr images.
    output : path, optional
        A CSV file, which gets each image's rows as they finish. A later call with the same
        settings processes only the images that are unfinished, new or changed in content.
    pattern : str
        Take only images with such a name, as in ``*_dapi.tif``. With a slash or a backslash, it is
        matched against the path relative to `folder`.
    recursive : bool
        Search subdirectories too.
    channels : list of str, optional
        For one file per channel, the parts of their names that differ: ["d0", "d1"] joins
        `A01_d0.tif` and `A01_d1.tif`. Columns end in these names.
    labels : path or False, optional
        By default the labels of `a.tif` are beside it, in a file such as `a_labels`, `a_mask`
        or `a_cp_masks`, unless that is a grey image. In a directory of labels, which has the same
        subdirectories, they may also have the image's own name. False takes every image whole.
    label_pattern : str, optional
        How label files are named, with a star for the image's name: ``*_nuclei.tif``.
    channel_numbers : list of int, optional
        Use only these of each file's channels or colours, counted from 0.
    channel_axis : int, optional
        The axis of channels, for files that do not name it.
    ndim : {2, 3}
        3 takes each stack as a volume. An axis of time is never part of one.
    spacing : sequence of float, optional
        A pixel's size along those two or three axes, instead of each file's own.
    unit : str, optional
        The unit of `spacing`, such as "µm".
    split_masks : bool
        Take each connected component of a two-valued mask as an object; the column `note` says so.
        False keeps the mask as one region.
    overwrite : bool
        Replace `output` whatever it holds. By default, FileExistsError is raised unless it is this
        job's unedited table for the same `folder`, and no image that has rows in it now fails.
        An input is never replaced.
    **options
        Those of `measure`: `relations`, `levels`, `bin_width`, `features`, `pool_planes`,
        `channel_names`, and a `value_range` of your own, which saves one pass over the files.

    Returns
    -------
    pandas.DataFrame
        `file`, the path relative to `folder`; the columns of `measure`, with `label` only for
        objects; `levels`; the `unit` of lengths; and `error`. `attrs` records `value_range`,
        and under `skipped` the reason for each file that was not used.
        An image without objects has one row, with no `label` and the `note` "no objects".

    Examples
    --------
    >>> import tempfile, tifffile
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(f"{directory}/brick.tif", data.brick())
    ...     tifffile.imwrite(f"{directory}/grass.tif", data.grass())
    ...     bt.measure_folder(directory)[["file", "range_low", "range_high"]]
            file  range_low  range_high
    0  brick.tif        0.0       255.0
    1  grass.tif        0.0       255.0
    """
    arguments = locals()
    arguments |= arguments.pop("options")
    return DirectoryJob.from_arguments("measure", **arguments).compute_table(output)


def classify_folder(
    model: "TextureClassifier",  # noqa: UP037
    folder: PathLike,
    output: PathLike | None = None,
    *,
    pattern: str = "*",
    recursive: bool = True,
    channels: Sequence[str] | None = None,
    labels: LabelDirectory = None,
    label_pattern: str | None = None,
    channel_numbers: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    unit: str | None = None,
    split_masks: bool = True,
    probabilities: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Classify each image of a directory or, where it has a label file, each of its objects.

    A file that cannot be used gets a row with its `error`, and a `SkippedWarning`.

    Parameters
    ----------
    model : fitted TextureClassifier
        It decides between planes and volumes, and between grey and channels.
    folder, output, pattern, recursive, channels, labels, label_pattern, channel_numbers
        As for `measure_folder`.
    spacing, unit, split_masks, overwrite
        As for `measure_folder`.
    probabilities : bool
        Add a column for each class, such as `probability_grass`.

    Returns
    -------
    pandas.DataFrame
        `file`, `plane` for stacks, `label` for objects, `class`, `confidence` and `unfamiliar`;
        each channel's `mean_intensity`; `area` or `volume`, `centroid_y` and so on, and the
        `unit` of lengths; and `error`. An image without objects has one row, with no `label`
        and the `note` "no objects".

    Examples
    --------
    >>> import tempfile, tifffile
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> examples = [data.brick()[:128, :128], data.grass()[:128, :128]]
    >>> model = bt.TextureClassifier().fit(examples, ["brick", "grass"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(f"{directory}/lawn.tif", data.grass()[-128:, -128:])
    ...     bt.classify_folder(model, directory)[["file", "class"]]
           file  class
    0  lawn.tif  grass
    """
    return DirectoryJob.from_arguments("classify", **locals()).compute_table(output)


def segment_folder(
    model: "TextureSegmenter",  # noqa: UP037
    folder: PathLike,
    output: PathLike,
    *,
    pattern: str = "*",
    recursive: bool = True,
    channels: Sequence[str] | None = None,
    channel_numbers: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    unit: str | None = None,
    split: int | None = None,
    part_touching: bool = True,
    min_size: int = 1,
    probabilities: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Segment each image of a directory into a label TIFF, and tabulate the classes' areas.

    A file that cannot be used gets a row with its `error`, and a `SkippedWarning`.

    Parameters
    ----------
    model : fitted TextureSegmenter
        It decides between planes and volumes, and between grey and channels.
    folder : path
    output : path
        A directory, which is created if needed. It gets `areas.csv`, and for `plate/a.png` the
        file `plate/a_segmented.tif`, with the image's pixel size. A later call with the same model
        processes only the images that are unfinished, new or changed in content.
    pattern, recursive, channels, channel_numbers, spacing, unit
        As for `measure_folder`.
    split : int, optional
        Also number the objects of this class, in `objects/plate/a_labels.tif`. The directory
        `objects` then serves as `labels` for `measure_folder` and `classify_folder`.
    part_touching, min_size
        As for `split_objects`.
    probabilities : bool
        Also write `probabilities/plate/a_probabilities.tif`, with a float32 channel for each class.
    overwrite : bool
        As for `measure_folder`; also replace label files that were edited, or that have another
        origin. By default these are kept, with a `SkippedWarning`.

    Returns
    -------
    pandas.DataFrame
        `file`, the columns of `class_areas`, the `label_file` within `output`, and `error`.
        With `split`, that class's rows count its `objects`.

    Examples
    --------
    >>> import tempfile, tifffile
    >>> import numpy as np
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> image = np.hstack([data.brick()[:128, :128], data.grass()[:128, :128]])
    >>> strokes = np.zeros(image.shape, np.uint8)
    >>> strokes[40:80, 40:80], strokes[40:80, 170:210] = 1, 2
    >>> model = bt.TextureSegmenter().fit(image, strokes)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(f"{directory}/wall.tif", image)
    ...     bt.segment_folder(model, directory, f"{directory}/out")[["label_file", "label"]]
               label_file  label
    0  wall_segmented.tif      1
    1  wall_segmented.tif      2
    """
    return DirectoryJob.from_arguments("segment", **locals()).compute_table(output)


@dataclass(frozen=True)
class DirectoryJob:
    """A validated job, which the functions above, the command and the widgets all run."""

    task: Task
    selection: FileSelection

    @classmethod
    def from_arguments(
        cls, job: str, folder: PathLike, output: Any, model: Any = None, **keywords: Any
    ) -> DirectoryJob:
        """Create a job of `DIRECTORY_JOB_OPTIONS` from the arguments of its function."""
        options: Any = DIRECTORY_JOB_OPTIONS[job](**keywords)
        # A job without the option `labels` takes each image whole.
        selection = FileSelection(
            folder, **{"labels": False} | options.select_values(FileSelection)
        )
        if job == "measure":
            return cls(MeasureTask(options), selection)
        if job == "describe":
            from .describe_task import DescribeSelection, DescribeTask

            return cls(DescribeTask(options), DescribeSelection(**vars(selection), options=options))
        if job == "radiomics":
            from .radiomics_task import RadiomicsSelection, RadiomicsTask

            selection = RadiomicsSelection(**vars(selection))
            return cls(RadiomicsTask(options, selection), selection)
        from .model_tasks import ClassifyTask, SegmentTask

        if job == "classify":
            return cls(ClassifyTask(model, options), selection)
        return cls(SegmentTask(model, options, output), selection)

    def run(self, output: PathLike) -> RunSummary:
        """Write the results, without holding the whole table in memory."""
        return run_task(self.task, self.selection.list_images(is_label_file), output)

    def compute_table(self, output: PathLike | None) -> pd.DataFrame:
        """Write the results, and return the table."""
        if output is None:
            with tempfile.TemporaryDirectory() as directory:
                return self.compute_table(Path(directory, "table.csv"))
        summary = self.run(output)
        table = self.task.read_table(summary.table)
        table.attrs["skipped"] = {path.name: path.reason for path in summary.skipped}
        return table
