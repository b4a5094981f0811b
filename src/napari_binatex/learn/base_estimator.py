"""Input and output types of the estimators that take lists of images, and their base class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ..cooccurrence.regionprops import compute_mean_intensities
from ..core.image_stack import Array, ChannelAxis, ImageStack, load_array, restrict_to_valid
from ..core.label_index import LabelIndex, check_labels
from ..core.progress import report_skipped
from .intensity_correction import Correction, IntensityReference, Mode, has_air
from .intensity_mixture import MAX_CELL_COUNT, Cells, IntensityMixture, sample_blocks
from .legacy_scale import ValueScale
from .resampling import PixelSize, TileGrid, Zoom, resample_channels, zoom_spacing

# Minimum fraction of the training examples that a novelty threshold accepts when they are held out.
INLIER_FRACTION = 0.97
# Intensities are sampled from at most this many objects of an image or a training set, in this
# many blocks each.
_MAX_SAMPLED_OBJECTS = 24
_MAX_SAMPLED_EXAMPLES = 256
_BLOCKS_PER_OBJECT = 25


class Predictions(NamedTuple):
    """The output of a classifier's model. Both arrays are NaN for objects without valid pixels."""

    scores: np.ndarray  # (objects, classes) log-probabilities, up to a constant in each row.
    # (objects,): above 1 for a novel object. None if the model has no novelty detection.
    novelty_scores: np.ndarray | None


@dataclass(frozen=True)
class Objects:
    """The objects of one image. A label is a separate object in each plane or volume of a stack."""

    stack: ImageStack
    labels: Array
    index: LabelIndex
    pixel_size: PixelSize | None = None

    @classmethod
    def from_image(
        cls,
        image: Any,
        labels: Any = None,
        channel_axis: ChannelAxis = None,
        *,
        ndim: int = 2,
        spacing: Any = None,
        unit: Any = None,
    ) -> Objects:
        """Validate `image` and index its objects. Without `labels`, each plane or volume is one."""
        stack = ImageStack.from_array(image, channel_axis, ndim=ndim, spacing=spacing)
        label_image = check_labels(stack, labels)
        if labels is None:
            index = LabelIndex.from_shape(stack.shape, stack.ndim)
        else:
            index = LabelIndex.from_labels(label_image, ndim=stack.ndim)
        return cls(stack, label_image, index, PixelSize.from_parameters(spacing, unit))

    @property
    def dtype(self) -> str:
        return str(self.stack.pixels.dtype.name)

    def crop_object(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounding box of the object in `row`, channels first, and its valid mask."""
        slices = self.index.get_slices(row)
        mask = load_array(self.labels[slices]) == self.index.labels[row]
        channels = [load_array(pixels[slices]) for pixels in self.stack.channels]
        return np.array(channels), np.ascontiguousarray(restrict_to_valid(channels, mask))

    def extract_object(self, row: int) -> Objects:
        """Extract the object in `row`. The result has no objects if it has no valid pixels."""
        channels, mask = self.crop_object(row)
        crop = Objects.from_image(
            channels, mask, 0, ndim=self.stack.ndim, spacing=self.stack.spacing
        )
        return replace(crop, pixel_size=self.pixel_size)

    def resample_object(self, row: int, zoom: Zoom) -> Objects:
        """Extract the object in `row` at `zoom`. It has no valid pixels only if it had none."""
        channels, mask = self.crop_object(row)
        box = tuple(slice(0, length) for length in mask.shape)
        grid = TileGrid(box, box, mask.shape, zoom)
        masked_channels = list(np.where(mask, channels, np.nan))
        values = resample_channels(masked_channels, grid.list_source_positions(), zoom)
        spacing = zoom_spacing(self.stack.spacing, zoom)
        zoomed_mask = grid.resample_labels(mask) if mask.any() else np.ones(values.shape[1:], bool)
        return Objects.from_image(values, zoomed_mask, 0, ndim=len(zoom), spacing=spacing)

    def sample_cells(self, zoom: Zoom | None = None) -> Cells:
        """Return cells from within some of the objects, of which there must be at least one."""
        parts = []
        for row in _select_indices(len(self.index), _MAX_SAMPLED_OBJECTS):
            slices = self.index.get_slices(row)
            blocks = sample_blocks(
                [pixels[slices] for pixels in self.stack.channels],
                zoom,
                labels=self.labels[slices],
                label=self.index.labels[row],
                count=_BLOCKS_PER_OBJECT,
            )
            parts.append(Cells.from_blocks(blocks))
        cells = Cells.merge_cells(parts).subsample_cells(MAX_CELL_COUNT)
        # Positions within an object say nothing about the shading.
        return cells._replace(positions=np.zeros_like(cells.positions))

    def list_keys(self) -> list[Any]:
        """Return each object's label or, in a stack, its (plane, label)."""
        columns = [column.tolist() for column in self.index.get_id_columns().values()]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def select_examples(self, classes: Mapping[Any, Any]) -> tuple[list[Objects], list[Any]]:
        """Return the objects in {label or (plane, label): class}, and their classes."""
        object_keys = self.list_keys()
        labels = self.index.labels.tolist()
        if missing_keys := set(classes.keys()) - {*object_keys, *labels}:
            raise ValueError(
                f"The label image has no object {', '.join(map(str, list(missing_keys)[:5]))}."
            )
        keys = [
            key if key in classes else label for key, label in zip(object_keys, labels, strict=True)
        ]
        rows = [row for row, key in enumerate(keys) if key in classes]
        return [self.extract_object(row) for row in rows], [classes[keys[row]] for row in rows]


def _select_indices(length: int, max_count: int) -> list[int]:
    """Return all indices below `length`, or a random subset of `max_count`."""
    if length <= max_count:
        return list(range(length))
    return sorted(np.random.default_rng(0).choice(length, max_count, replace=False).tolist())


def create_legacy_error(missing_part: str) -> ValueError:
    """Return the error for a request that a model of format 2 or 3 cannot serve."""
    return ValueError(
        f"This model was trained by an earlier release, and has no {missing_part}. Train it again."
    )


def check_channels(stack: ImageStack, expected_count: int) -> None:
    if len(stack.channels) != expected_count:
        raise ValueError(
            f"The model works on {expected_count} channel(s), but this image has "
            f"{len(stack.channels)}."
        )


def extract_examples(sources: Sequence[Objects]) -> tuple[list[Objects], list[int]]:
    """Return every object that has valid pixels, and the index of its source."""
    examples: list[Objects] = []
    source_indices = []
    for source_index, source in enumerate(sources):
        check_channels(source.stack, len(sources[0].stack.channels))
        candidates = map(source.extract_object, range(len(source.index)))
        valid_examples = [example for example in candidates if len(example.index)]
        if len(valid_examples) < max(len(source.index), 1):
            report_skipped(
                f"Example {source_index}, or a part of it, was skipped: it has no usable pixels."
            )
        examples += valid_examples
        source_indices += [source_index] * len(valid_examples)
    return examples, source_indices


def compute_object_columns(
    objects: Objects, channel_names: Sequence[str], spacing: Sequence[float] | None
) -> dict[str, np.ndarray]:
    """Return the table columns of each object's mean intensities, size and centroid.

    With several channels, the intensity columns end in `channel_names` if those are unique, and
    otherwise in ch0, ch1 and so on. Sizes and centroids are in the unit of `spacing`.
    """
    channels = objects.stack.channels
    if len(channels) == 1:
        suffixes = [""]
    elif len(channel_names) == len(set(channel_names)) == len(channels):
        suffixes = [f"_{name}" for name in channel_names]
    else:
        suffixes = [f"_ch{index}" for index in range(len(channels))]
    means = {
        f"mean_intensity{suffix}": compute_mean_intensities(pixels, objects.labels, objects.index)
        for suffix, pixels in zip(suffixes, channels, strict=True)
    }
    return means | objects.index.compute_geometry_columns(spacing)


class ImageEstimator(BaseEstimator):
    """Validates images against the estimator's parameters and against its training examples."""

    ndim: int
    spacing: Any
    unit: Any = None
    channel_axis: ChannelAxis

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags

    def _index_objects(self, image: Any, labels: Any = None) -> Objects:
        return Objects.from_image(
            image, labels, self.channel_axis, ndim=self.ndim, spacing=self.spacing, unit=self.unit
        )

    def _check_images(self, images: Any) -> list[Objects]:
        """Validate a list of images, whose items may already be `Objects`."""
        if getattr(images, "ndim", None) in (2, self.ndim) or not hasattr(images, "__len__"):
            raise ValueError("Pass a list of images, even if there is only one: [image].")
        if len(images) == 0:
            raise ValueError("The list of images is empty.")
        return [
            image if isinstance(image, Objects) else self._index_objects(image) for image in images
        ]

    def _record_input_properties(
        self, examples: list[Objects], reference: IntensityReference | ValueScale | None
    ) -> None:
        """Set the fitted attributes that later inputs are validated against."""
        # Models of format 3 have a `ValueScale`, and those of format 2 nothing.
        self.reference_ = reference
        self.n_channels_ = len(examples[0].stack.channels)
        self.ndim_ = examples[0].stack.ndim

    def _check_objects(self, objects: Objects) -> None:
        check_is_fitted(self)
        check_channels(objects.stack, self.n_channels_)
        if objects.stack.ndim != self.ndim_:
            raise ValueError(
                f"The model was trained with ndim={self.ndim_}, and cannot work with "
                f"ndim={objects.stack.ndim}. Train it again."
            )

    def _find_correction(self, objects: Objects, zoom: Zoom | None = None) -> Correction:
        """Return the correction of validated `objects` to the training examples."""
        reference = self.reference_
        if isinstance(reference, ValueScale):
            factor = reference.find_factor(objects.stack, objects.labels)
            return Correction.from_factor(factor, self.n_channels_)
        if reference is None or not len(objects.index):
            return Correction.from_factor(1, self.n_channels_)
        if reference.mode == "absolute" and objects.dtype == reference.dtype == "uint8":
            return Correction.from_factor(1, self.n_channels_)
        # Texture features are invariant to gain, and blur changes the detail of familiar images.
        cells = objects.sample_cells(zoom)
        return reference.match_cells(cells, objects.dtype, ignore_detail=True).correction


def fit_reference(examples: list[Objects], dtype: str, mode: Mode) -> IntensityReference | None:
    """Describe the intensities of single objects; None if none has two adjacent valid pixels."""
    indices = _select_indices(len(examples), _MAX_SAMPLED_EXAMPLES)
    cells = Cells.merge_cells([examples[index].sample_cells() for index in indices])
    if not cells.size:
        return None
    is_ct = dtype == "int16" or has_air(cells)
    return IntensityReference(IntensityMixture.fit(cells), dtype, "absolute" if is_ct else mode)
