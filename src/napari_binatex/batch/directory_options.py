"""The options of the jobs that run on a directory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from ..cooccurrence.measure_options import MeasureOptions
from ..cooccurrence.relations import Relation
from ..core.options import NDIM, OVERWRITE, SPACING, Option, Options
from ..learn.learning_options import SplitOptions
from ..microstructure.microstructure_options import SummaryOptions
from ..radiomics.radiomics_options import RadiomicsOptions


@dataclass(frozen=True, kw_only=True)
class DirectoryOptions(Options):
    """Which files a job reads, and how."""

    pattern: Annotated[
        str,
        Option(
            "Take only images with such a name, as in '*_dapi.tif'.", label="Images", metavar="GLOB"
        ),
    ] = "*"
    recursive: Annotated[
        bool, Option("Look in subdirectories.", label="Subfolders too", flag="--no-subfolders")
    ] = True
    channels: Annotated[
        Sequence[str] | None,
        Option(
            "For one file per channel, the parts of their names that differ: d0 d1 joins "
            "A01_d0.tif and A01_d1.tif.",
            label="Channel files",
            none_label="for one file per channel: d0, d1",
            metavar="NAME",
        ),
    ] = None
    channel_numbers: Annotated[
        Sequence[int] | None,
        Option(
            "Use only these of each file's channels or colours, counted from 0.",
            label="Channels",
            limits=(0, 1 << 16),
            none_label="all in each file; or some: 0, 2",
        ),
    ] = None
    spacing: Annotated[Sequence[float] | None, SPACING] = None
    unit: Annotated[str | None, Option("The unit of the spacing, such as um.")] = None
    overwrite: Annotated[bool, OVERWRITE] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        names = self.channels
        if names is not None and not (
            isinstance(names, list | tuple)
            and all(isinstance(name, str) and name for name in names)
            and 0 < len(names) == len(set(names))
        ):
            raise ValueError(
                f"channels must list the distinct substrings that identify each channel's file, "
                f"such as ['d0', 'd1'], not {names!r}."
            )
        if names is not None and self.channel_numbers is not None:
            raise ValueError("Pass either channels or channel_numbers, not both.")
        if self.unit is not None and self.spacing is None:
            raise ValueError(
                "unit is the unit of spacing. Pass both, or neither to use each file's."
            )

    def select_values(self, dataclass_type: Any) -> dict[str, Any]:
        """Return the options that are also fields of `dataclass_type`, by name."""
        names = {field.name for field in fields(dataclass_type)}
        return {name: value for name, value in vars(self).items() if name in names}


@dataclass(frozen=True, kw_only=True)
class ObjectDirectoryOptions(DirectoryOptions):
    """Where the label files are, for a job that gives a row per object."""

    labels: Annotated[
        Path | str | Literal[False] | None,
        Option(
            "A directory of label files, with the same subdirectories as the images'.",
            label="Labels in",
            none_label="beside the images",
            metavar="FOLDER",
            false_help="Take each image whole, even if it has a label file.",
        ),
    ] = None
    label_pattern: Annotated[
        str | None,
        Option(
            "How label files are named, with * for the image's name, as in '*_nuclei.tif'.",
            label="Label names",
            none_label="such as a_labels.tif or a_mask.png",
            metavar="NAME",
        ),
    ] = None
    split_masks: Annotated[
        bool,
        Option(
            "Take each connected component of a two-valued mask as an object.",
            label="Split masks into objects",
        ),
    ] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        pattern = self.label_pattern
        if pattern is not None and (pattern.count("*") != 1 or re.search(r"[/\\]", pattern)):
            raise ValueError(
                f"label_pattern must be a file name with one * for the image's name, such as "
                f"'*_nuclei.tif', not {pattern!r}. Pass a directory of label files as labels."
            )


@dataclass(frozen=True, kw_only=True)
class MeasureDirectoryOptions(MeasureOptions, ObjectDirectoryOptions):
    """The options of `measure_folder`."""

    channel_axis: Annotated[
        int | Literal["none"] | None, Option("The axis of channels, for files that do not name it.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ClassifyDirectoryOptions(ObjectDirectoryOptions):
    """The options of `classify_folder`."""

    probabilities: Annotated[bool, Option("Add a column with each class's probability.")] = False


@dataclass(frozen=True, kw_only=True)
class SegmentDirectoryOptions(SplitOptions, DirectoryOptions):
    """The options of `segment_folder`."""

    split: Annotated[
        int | None,
        Option(
            "Also number the objects of this class, in OUTPUT/objects, for use as labels.",
            metavar="CLASS",
        ),
    ] = None
    probabilities: Annotated[
        bool, Option("Also write each class's probability, in OUTPUT/probabilities.")
    ] = False


_RELATIONS = next(x.option for x in MeasureOptions.list_fields() if x.name == "relations")


@dataclass(frozen=True, kw_only=True)
class RadiomicsDirectoryOptions(RadiomicsOptions, ObjectDirectoryOptions):
    """The options of `binatex radiomics`."""

    labels: Annotated[
        Path | str | Literal[False] | None,
        Option(
            "The mask of one image; or a directory of masks, with the same subdirectories as the "
            "images'. By default the mask of a.nii.gz is beside it, such as a_mask.nii.gz.",
            metavar="PATH",
            false_help="Take each image whole.",
        ),
    ] = None
    split_masks: Annotated[
        bool, Option("Take each connected component of a two-valued mask as a region.")
    ] = False
    relations: Annotated[
        Sequence[Relation] | None,
        replace(_RELATIONS, help="Add the features of these relations, such as mc_2_5 mr_4."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DescribeDirectoryOptions(SummaryOptions, DirectoryOptions):
    """The options of `binatex describe`."""

    phases: Annotated[
        Sequence[float] | None,
        Option("Give only these phases sizes and tortuosity; by default all.", metavar="VALUE"),
    ] = None
    threshold: Annotated[
        float | None, Option("Make a grey image two phases: 0 up to this value, and 1 above it.")
    ] = None
    region: Annotated[
        str | None, Option("A mask of the sample in every image, such as a core.", metavar="FILE")
    ] = None
    ndim: Annotated[int | None, NDIM] = None
    slices: Annotated[bool, Option("Take the numbered planes in each directory as one volume.")] = (
        False
    )


DIRECTORY_JOB_OPTIONS: dict[str, type[DirectoryOptions]] = {
    "measure": MeasureDirectoryOptions,
    "classify": ClassifyDirectoryOptions,
    "segment": SegmentDirectoryOptions,
    "radiomics": RadiomicsDirectoryOptions,
    "describe": DescribeDirectoryOptions,
}
