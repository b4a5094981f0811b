"""Applies a trained classifier or segmenter to each image of a directory."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..core.image_stack import Array, is_lazy
from ..core.label_index import LabelIndex
from ..core.progress import progress_range
from ..io.file_access import PathLike
from ..io.images.image_data import ImageData
from ..io.images.ome_zarr import Axis, write_pyramids
from ..io.images.tiff import write_tiff
from ..io.models.serialization import serialize_model
from ..learn.base_estimator import Objects, compute_object_columns
from ..learn.classifier.texture_classifier import TextureClassifier
from ..learn.learning_options import SplitOptions
from ..learn.segmenter.postprocessing import class_areas, insert_class_columns, split_objects
from ..learn.segmenter.texture_segmenter import TextureSegmenter
from .directory_options import ClassifyDirectoryOptions, DirectoryOptions, SegmentDirectoryOptions
from .loaders import (
    ImageReader,
    LoadedImage,
    create_object_rows,
    load_image_and_labels,
    parse_length_unit,
)
from .pairing import (
    OBJECTS_DIRECTORY,
    SEGMENTATION_SOFTWARE,
    Entry,
    get_stem,
    is_segmentation_output,
    match_channels,
)
from .resumable_table import Rows, TableWriter
from .runner import PROBABILITIES_SUFFIX, Task, compute_short_hash

_AREAS_TABLE_NAME = "areas.csv"
_SEGMENTED_SUFFIX = "_segmented.tif"
_OBJECTS_SUFFIX = "_labels.tif"
_PROBABILITIES_DIRECTORY = "probabilities"


class ModelTask(Task):
    """A task that applies a trained model."""

    def __init__(self, model: Any, model_class: Any, options: DirectoryOptions) -> None:
        if not isinstance(model, model_class):
            raise TypeError(
                f"This job needs a {model_class.__name__}, but the model is a "
                f"{type(model).__name__}."
            )
        # This raises for an unfitted model.
        self._model_digest = compute_short_hash(serialize_model(model))
        selected = options.channels or options.channel_numbers
        if selected is not None and len(selected) != model.n_channels_:
            raise ValueError(
                f"The model works on {model.n_channels_} channel(s), but {len(selected)} are "
                f"chosen: {list(selected)}."
            )
        self.overwrite = options.overwrite
        self.model = model
        names = list(options.channels or [])
        order: Sequence[int] = range(len(names))
        if names and model.channel_names_:
            order = match_channels(names, model.channel_names_, "channel file")
        self._channel_order = list(order)
        self._channel_names = [names[index] for index in order]
        self._reader = ImageReader(
            model.ndim,
            channel_axis=model.channel_axis,
            model_channel_count=model.n_channels_,
            **options.select_values(ImageReader),
        )

    def format_settings(self) -> str:
        return f"{self._model_digest} {self._reader.format_settings()} {self._channel_names}"

    def read_image(self, entry: Entry) -> tuple[LoadedImage, Array]:
        """Read an image, with its channels in the model's order, and its objects if it has any."""
        files = tuple(entry.files[index] for index in self._channel_order) or entry.files
        return load_image_and_labels(self._reader, replace(entry, files=files))


class ClassifyTask(ModelTask):
    """Predicts a class for each object, or for each plane or volume of an image without labels."""

    job = "classify"
    columns = ("class", "confidence", "unfamiliar")

    def __init__(self, model: Any, options: ClassifyDirectoryOptions) -> None:
        super().__init__(model, TextureClassifier, options)
        self._has_probabilities = options.probabilities

    def format_settings(self) -> str:
        return f"{super().format_settings()} {self._has_probabilities}"

    def compute_rows(self, entry: Entry) -> Rows:
        image, labels = self.read_image(entry)
        # A model without a pixel size was trained on pixels without resampling.
        spacing = None if self.model.spacing is None else image.spacing or self.model.spacing
        objects = Objects.from_image(
            image.pixels,
            labels,
            image.channel_axis,
            ndim=self._reader.ndim,
            spacing=spacing,
            unit=spacing and parse_length_unit(image.unit),
        )
        names = self._reader.get_channel_names(image, self._channel_names)
        with progress_range(0.0, 0.95):
            table = self.model.compute_prediction_table(
                objects, novelty=True, probabilities=self._has_probabilities
            )
        with progress_range(0.95, 0.05):
            table = table.assign(**compute_object_columns(objects, names, image.spacing))
        rows = create_object_rows(entry, table, image.notes, unit=image.unit)
        # A few objects of any image are unfamiliar, so the median object decides.
        is_unfamiliar = "novelty" in table and table["novelty"].dropna().median() > 1
        return rows._replace(is_unfamiliar=bool(is_unfamiliar))

    def read_table(self, table: TableWriter) -> pd.DataFrame:
        return table.read(self.model.classes_.tolist())


class SegmentTask(ModelTask):
    """Writes a label file for each image into `output`; its rows are the areas of the classes.

    With the option `split`, a second file numbers the objects of that class. With `probabilities`,
    another holds a channel for each class.
    """

    job = "segment"

    def __init__(self, model: Any, options: SegmentDirectoryOptions, output: PathLike) -> None:
        super().__init__(model, TextureSegmenter, options)
        classes = model.classes_.tolist()
        self._split = split = options.split
        if split is not None and split not in classes:
            raise ValueError(f"Cannot split class {split!r}: the model has the classes {classes}.")
        self._split_keywords = options.select_values(SplitOptions)
        self._writes_probabilities = options.probabilities
        self._output_directory = Path(output).resolve()
        self._duplicate_stems: set[str] = set()

    def format_settings(self) -> str:
        split_settings = "" if self._split is None else f" {self._split} {self._split_keywords}"
        return f"{super().format_settings()}{split_settings} {self._writes_probabilities}"

    def select_entries(self, entries: list[Entry]) -> list[Entry]:
        counts = Counter(_get_relative_stem(entry).lower() for entry in entries)
        self._duplicate_stems = {name for name, count in counts.items() if count > 1}
        # Earlier results may lie among the images, but are not segmented again.
        return [
            entry
            for entry in super().select_entries(entries)
            if not (
                entry.name.endswith(_SEGMENTED_SUFFIX) and is_segmentation_output(entry.files[0])
            )
        ]

    def get_table_path(self, output: PathLike) -> Path:
        return Path(output, _AREAS_TABLE_NAME).resolve()

    def create_output_directory(self) -> None:
        if self._output_directory.is_file():
            raise ValueError(f"output must be a directory, but {self._output_directory} is a file.")
        self._output_directory.mkdir(parents=True, exist_ok=True)

    def get_output_paths(self, entry: Entry) -> list[Path]:
        name = _get_relative_stem(entry)
        if name.lower() in self._duplicate_stems:  # As for a.png beside a.tif.
            name = entry.name
        directory = self._output_directory
        paths = [directory / (name + _SEGMENTED_SUFFIX)]
        if self._split is not None:
            paths.append(directory / OBJECTS_DIRECTORY / (name + _OBJECTS_SUFFIX))
        if self._writes_probabilities:
            paths.append(directory / _PROBABILITIES_DIRECTORY / (name + PROBABILITIES_SUFFIX))
        return paths

    def compute_rows(self, entry: Entry) -> Rows:
        paths = self.get_output_paths(entry)
        image, _ = self.read_image(entry)
        model = self._configure_model(image)
        fraction = 0.45 if self._writes_probabilities else 0.9
        with progress_range(0.0, fraction):
            labels, _, novelty = model.predict_with_novelty(image.pixels)
            labels = _persist_labels(labels)
        label_image = image.image_data.with_labels(labels)
        if self._writes_probabilities:
            with progress_range(fraction, fraction):
                probabilities = model.predict_proba(image.pixels)
                self._write_image(paths[-1], _insert_class_axis(label_image, probabilities), entry)
        with progress_range(0.9, 0.1):
            self._write_image(paths[0], label_image, entry)
            areas = class_areas(
                labels,
                ndim=self._reader.ndim,
                spacing=image.spacing,
                unit=image.unit,
                classes=model.classes_,
            )
            insert_class_columns(areas, model.class_names_, model.class_colours_)
            if self._split is not None:
                counts = self._write_objects(paths[1], labels, image, entry)
                split_rows = areas.index[areas["label"] == self._split]
                areas["objects"] = pd.Series(counts, split_rows, "Int64")
        constants: dict[str, Any] = {}
        if not np.isnan(novelty):  # Models of formats 2 and 3 have no novelty detection.
            constants = {"unfamiliar": bool(novelty > 1), "novelty": novelty}
        constants["label_file"] = paths[0].relative_to(self._output_directory).as_posix()
        if image.notes:
            constants["note"] = "; ".join(image.notes)
        return Rows.from_table(areas, **constants)._replace(
            has_no_objects=self._split is not None and not areas["objects"].sum(),
            is_unfamiliar=bool(novelty > 1),
        )

    def read_table(self, table: TableWriter) -> pd.DataFrame:
        return table.read(self.model.class_names_.values())

    def _configure_model(self, image: LoadedImage) -> Any:
        """Return a copy of the model with the image's channel axis and any pixel size."""
        model = copy(self.model)
        model.channel_axis = image.channel_axis
        model.spacing = image.spacing or self.model.spacing
        model.unit = parse_length_unit(image.unit)
        model._cache = None  # Each image is processed once, so cached features are never reused.
        return model

    def _write_objects(
        self, path: Path, labels: Array, image: LoadedImage, entry: Entry
    ) -> np.ndarray:
        """Write the objects of the class `split`; return their count in each plane or volume."""
        assert self._split is not None
        ndim = self._reader.ndim
        objects = split_objects(
            labels, self._split, ndim=ndim, spacing=image.spacing, **self._split_keywords
        )
        self._write_image(path, image.image_data.with_labels(objects), entry)
        index = LabelIndex.from_labels(objects, ndim=ndim)
        return np.bincount(index.plane_indices, minlength=prod(index.leading_shape))

    def _write_image(self, path: Path, image: ImageData, entry: Entry) -> None:
        """Write an output file of `entry`."""
        with self.open_output_file(path, entry) as file:
            write_tiff(file, image, path.name, SEGMENTATION_SOFTWARE)


def _insert_class_axis(label_image: ImageData, probabilities: Array) -> ImageData:
    """Return `probabilities` on the grid of `label_image`, with the classes as its channels."""
    axes = label_image.axes.replace("C", "Q")  # Channels that were segmented as separate planes.
    metadata: Any = {k: v for k, v in label_image.metadata.items() if k != "is_labels"}
    data = np.moveaxis(probabilities, -1, -3)
    return replace(label_image, data=data, axes=f"{axes[:-2]}CYX", metadata=metadata)


def _get_relative_stem(entry: Entry) -> str:
    """Return an image's relative path without its extension."""
    return entry.name.removesuffix(entry.files[0].name) + get_stem(entry.files[0])


def _persist_labels(labels: Array) -> Array:
    """Store lazy labels in a temporary directory, since they are both written and counted."""
    if not is_lazy(labels):
        return labels
    axes = [*[Axis("t")] * (labels.ndim - 2), Axis("y", in_plane=True), Axis("x", in_plane=True)]
    return write_pyramids([(labels, axes)])[0].levels[0]


def rank_files(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each processed file of a job's table, by descending median `novelty`."""
    table = table[table["error"].isna()].reindex(columns=["file", "novelty"])
    novelty = table["novelty"].astype(float).groupby(table["file"], sort=False).median()
    ranking = novelty.sort_values(ascending=False, kind="stable").reset_index()
    return ranking.assign(unfamiliar=ranking["novelty"] > 1)
