"""Fits a `SegmentationModel` to annotated images. Only tiles with annotations are read."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.boxes import to_relative_box
from ...core.image_stack import load_array
from ...core.progress import progress_range, track_progress
from ...core.tiling import as_row_major
from ..intensity_correction import Correction, IntensityReference, Mode
from ..intensity_mixture import Cells, IntensityMixture, sample_blocks
from .filter_bank import FeatureLayout
from .model_selection import (
    ClassAssignment,
    are_classes_interleaved,
    assign_classes,
    compute_size_decay,
)
from .pixel_model import PixelModel
from .segmentation_model import (
    BlockStatistics,
    NoveltyDetector,
    SegmentationModel,
    compute_hue,
    compute_texture_weights,
    predict_textures,
    weight_cells,
)
from .texture_model import Stroke, TextureModel, WeightedCells, extract_strokes
from .tile_features import ChannelTransform, FeatureCache, TileFeatures
from .training_samples import (
    PROBE_COUNT,
    SAMPLE_COUNT,
    FeatureSamples,
    IntensityProbes,
    MosaicSamples,
    PositionSamples,
    find_distinct_classes,
    sample_image,
)
from .training_set import AnnotatedTile, Frame, align_frames, pool_ranges, sort_frames

MAX_CLASSES = 64
# The texture model self-trains on the unannotated cells of at most this many 2-D tiles.
_MAX_SELF_TRAINING_PLANES = 4
_MIN_SAMPLES_PER_TILE = 64


class TrainedModel(NamedTuple):
    model: SegmentationModel
    labels: np.ndarray  # Of the model's classes.
    reference: IntensityReference
    novelty_detector: NoveltyDetector


def read_tile(
    frame: Frame,
    tile: AnnotatedTile,
    correction: Correction,
    transform: ChannelTransform,
    cache: FeatureCache | None,
) -> tuple[TileFeatures, np.ndarray]:
    """Return a tile's features, and its annotations on valid pixels."""
    channels = [as_row_major(load_array(channel)) for channel in tile.channels]
    features = TileFeatures.from_blocks(
        transform, frame.spacing, correction, cache, tile.grid, channels
    )
    annotations = np.zeros(features.valid_mask.shape, np.int64)
    inner_slices = features.inner_slices
    annotations[inner_slices] = tile.grid.resample_labels(tile.read_annotations())[inner_slices]
    return features, annotations * features.valid_mask


def score_frames(trained: TrainedModel, frames: Sequence[Frame]) -> float:
    """Return the mean Dice score of the painted classes, on the annotated pixels of `frames`."""
    pairs = []
    for frame in frames:
        correction = trained.reference.match_cells(frame.cells, frame.dtype).correction
        for tile in track_progress(frame.tiles):
            features, annotations = read_tile(
                frame, tile, correction, trained.model.channel_transform, None
            )
            annotations = annotations[features.inner_slices]
            probabilities = trained.model.predict_proba(features)[:, annotations != 0]
            pairs.append([annotations[annotations != 0], trained.labels[probabilities.argmax(0)]])
    painted, predicted = np.hstack(pairs)
    if not len(painted):
        return np.nan
    masks = [(painted == label, predicted == label) for label in np.unique(painted)]
    return float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in masks]))


class Trainer:
    """The state of one fit. Each stage reads the annotated tiles again, to bound the memory."""

    def __init__(
        self, frames: Sequence[Frame], is_absolute: bool, oriented: bool, cache: FeatureCache | None
    ) -> None:
        self._frames = sort_frames(frames)
        self._ndim = len(frames[0].spacing)
        self._oriented = oriented
        self._cache = cache
        tile_count = sum(len(frame.tiles) for frame in frames)
        self._samples_per_tile = max(SAMPLE_COUNT // tile_count, _MIN_SAMPLES_PER_TILE)
        self._mode: Mode = "absolute" if is_absolute else "interleaved"
        self._reference, self._corrections = align_frames(self._frames, self._mode)

    def fit_model(self) -> TrainedModel:
        """Select the mode of the intensity correction and each class's model, and fit those."""
        with progress_range(0.0, 0.3):
            samples, image_samples, assignment, is_interleaved = self._select_models()
        if self._mode == "interleaved" and not is_interleaved:
            previous_corrections = self._corrections
            self._reference, self._corrections = align_frames(self._frames, "regions")
            previous_values = _flatten_corrections(previous_corrections)
            if (previous_values != _flatten_corrections(self._corrections)).any():
                with progress_range(0.3, 0.1):
                    samples, image_samples, assignment, _ = self._select_models()
        labels = np.unique(samples.labels)
        is_texture, parent = assignment
        texture_labels = {label: label for label in labels[is_texture]}

        # The model that subdivides a class of the other model is fitted second.
        pixel_model = texture_model = mosaic = None
        if parent is not None:
            texture_labels |= dict.fromkeys(labels[~is_texture], labels[parent])
            with progress_range(0.4, 0.4):
                texture_model = self._fit_texture_model(None, texture_labels)
            with progress_range(0.8, 0.2):
                image_samples = self._sample_texture(texture_model, is_texture[:parent].sum())
        if not is_texture.all():
            pixel_model, mosaic = self._fit_pixel_model(samples, assignment, image_samples)
        if parent is None and is_texture.any():
            with progress_range(0.4, 0.6):
                texture_model = self._fit_texture_model(pixel_model, texture_labels)
        model = SegmentationModel(
            self._transform, self._ndim, assignment, pixel_model, texture_model
        )
        return TrainedModel(model, labels, *self._describe_images(mosaic))

    def _describe_images(
        self, mosaic: np.ndarray | None
    ) -> tuple[IntensityReference, NoveltyDetector]:
        """Describe the training images, and the (components, ...) mosaic that the model learnt."""
        reference = self._reference
        pairs = list(zip(self._frames, self._corrections, strict=True))
        statistics = [(frame.blocks, correction) for frame, correction in pairs]
        if mosaic is not None:
            blocks = sample_blocks(list(self._transform.restore_channels(mosaic)))
            identity = Correction.from_factor(1, len(blocks.values))
            statistics.append((BlockStatistics.from_blocks(blocks), identity))
            # Interleaved classes are matched by the quantiles of the images alone.
            if reference.mode != "interleaved":
                parts = [correction.correct_cells(frame.cells) for frame, correction in pairs]
                cells = Cells.merge_cells([*parts, Cells.from_blocks(blocks)])
                reference = replace(reference, mixture=IntensityMixture.fit(cells))
        points = [x.compute_points(correction, reference.mixture) for x, correction in statistics]
        hues = [compute_hue(correction, reference.mixture) for correction in self._corrections]
        return reference, NoveltyDetector.fit(points, hues)

    def _select_models(self) -> tuple[FeatureSamples, np.ndarray, ClassAssignment, bool]:
        """Return annotated samples, image samples, the assignment, and if classes interleave."""
        self._rng = np.random.default_rng(0)
        self._transform = ChannelTransform.from_ranges(pool_ranges(self._frames, self._corrections))
        with progress_range(0.0, 0.25):
            self._fit_channel_transform()
        with progress_range(0.25, 0.5):
            samples, probes, pairs, image_samples = self._sample_tiles()
        with progress_range(0.75, 0.25):
            assignment = assign_classes(probes, lambda: self._probe_textures(pairs))
        classes = np.unique(samples.labels, return_inverse=True)[1]
        layout = self._get_layout()
        is_interleaved = (
            not assignment.is_texture.any()
            and not find_distinct_classes(samples.features, classes, image_samples, layout)[0].all()
            and are_classes_interleaved(probes, layout.colour_count > 0)
        )
        return samples, image_samples, assignment, is_interleaved

    def _get_layout(self) -> FeatureLayout:
        transform, spacing = self._transform, self._frames[0].spacing
        return FeatureLayout(spacing, transform.structure_count, transform.colour_count)

    def _iter_tiles(self) -> Iterator[tuple[TileFeatures, np.ndarray]]:
        """Yield each tile that has annotations on valid pixels, with those annotations."""
        items = [
            (frame, tile, correction)
            for frame, correction in zip(self._frames, self._corrections, strict=True)
            for tile in frame.tiles
        ]
        for item in track_progress(items):
            features, annotations = read_tile(*item, self._transform, self._cache)
            if annotations.any():
                yield features, annotations

    def _fit_channel_transform(self) -> None:
        """Replace the identity transform with one that is fitted to the annotated tiles."""
        ranges = self._transform.ranges
        if len(ranges) == 1:
            return
        samples = [
            sample_image(tile.components, tile.valid_mask, self._samples_per_tile, self._rng)
            for tile, _ in self._iter_tiles()
        ]
        if samples:
            self._transform = ChannelTransform.fit(ranges, np.hstack(samples))

    def _sample_tiles(
        self,
    ) -> tuple[FeatureSamples, IntensityProbes, list[PositionSamples], np.ndarray]:
        """Return annotated samples, probes, each tile's probe positions, and image samples.

        The image samples are (features, samples) of pixels that are annotated or not.
        """
        samples = []
        probes = []
        pairs = []
        image_samples = []
        count, rng = self._samples_per_tile, self._rng
        for tile, annotations in self._iter_tiles():
            _check_class_count(np.unique(annotations[annotations != 0]), min_count=1)
            positions = PositionSamples.from_annotations(annotations, count, rng)
            samples.append(FeatureSamples.from_pixel_features(tile, positions))
            subset = PositionSamples.merge_samples([positions], min(count, PROBE_COUNT), rng)
            pairs.append(subset.pair_with_neighbours(tile.valid_mask, rng))
            probes.append(IntensityProbes.from_pairs(tile, pairs[-1]))
            valid_mask = tile.valid_mask[tile.support_slices]
            image_samples.append(sample_image(tile.get_pixel_features(), valid_mask, count, rng))
        _check_class_count(np.unique([k for part in samples for k in np.unique(part.labels)]))
        return (
            FeatureSamples.merge_samples(samples, SAMPLE_COUNT, rng),
            IntensityProbes.merge_samples(probes, PROBE_COUNT, rng),
            pairs,
            np.hstack(image_samples),
        )

    def _probe_textures(self, pairs: list[PositionSamples]) -> FeatureSamples:
        probes = [
            FeatureSamples.from_cell_features(tile, tile_pairs, self._oriented)
            for (tile, _), tile_pairs in zip(self._iter_tiles(), pairs, strict=True)
        ]
        return FeatureSamples.merge_samples(probes, PROBE_COUNT, self._rng)

    def _sample_texture(self, model: TextureModel, texture_index: int) -> np.ndarray:
        """Return pixel (features, samples) from where `model` predicts one texture."""
        samples = []
        tile_weights = []
        for tile, _ in self._iter_tiles():
            valid_mask = tile.valid_mask[tile.inner_slices]
            probabilities = predict_textures(model, tile)[texture_index] * valid_mask
            slices = to_relative_box(tile.inner_slices, tile.support_slices)
            features = tile.get_pixel_features()[:, *slices]
            flat_indices = self._rng.choice(probabilities.size, SAMPLE_COUNT)
            indices = np.unravel_index(flat_indices, probabilities.shape)
            samples.append(features[:, *np.array(indices)])
            tile_weights.append(probabilities[indices].astype(float) + 1e-9)
        weights = np.concatenate(tile_weights)
        return self._rng.choice(np.hstack(samples), SAMPLE_COUNT, p=weights / weights.sum(), axis=1)

    def _fit_texture_model(
        self, pixel_model: PixelModel | None, texture_labels: dict[int, int]
    ) -> TextureModel:
        """Fit the textures where `pixel_model` predicts background.

        `texture_labels` maps each annotation label that is used to the label of its texture.
        """
        strokes: list[Stroke] = []
        planes: deque[WeightedCells] = deque(maxlen=_MAX_SELF_TRAINING_PLANES)
        oriented, rng = self._oriented, self._rng
        with progress_range(0.0, 0.5):
            for tile, annotations in self._iter_tiles():
                annotations *= np.isin(annotations, list(texture_labels))
                weights = None
                if pixel_model is not None:
                    weights = compute_texture_weights(tile, pixel_model.predict_proba(tile))
                for index in np.argwhere(annotations.any((-2, -1))):
                    plane = tile.get_plane(*index) if self._ndim == 3 else tile
                    cells = plane.get_cell_features(oriented)
                    strokes += extract_strokes(plane, cells, annotations[*index], oriented, rng)
                    planes.append(weight_cells(cells, None if weights is None else weights[*index]))
        with progress_range(0.5, 0.5):
            strokes = [stroke._replace(label=texture_labels[stroke.label]) for stroke in strokes]
            return TextureModel.fit(strokes, planes, oriented, rng)

    def _fit_pixel_model(
        self, samples: FeatureSamples, assignment: ClassAssignment, image_samples: np.ndarray
    ) -> tuple[PixelModel, np.ndarray | None]:
        """Fit one output per pixel class, and one for the background. Return any mosaic too."""
        layout = self._get_layout()
        size_decay = compute_size_decay(samples, layout)
        is_pixel_class = ~assignment.is_texture
        outputs = np.where(is_pixel_class, np.cumsum(is_pixel_class) - 1, is_pixel_class.sum())
        class_indices = np.unique(samples.labels, return_inverse=True)[1]
        is_used = (is_pixel_class | assignment.is_background)[class_indices]
        targets = outputs[class_indices[is_used]]
        samples = samples.select_samples(is_used)
        rng = self._rng
        mosaic = MosaicSamples.from_annotated(samples.features, targets, image_samples, layout, rng)
        model = PixelModel.fit(samples, targets, image_samples, mosaic, layout, size_decay, rng)
        return model, mosaic.image


def _flatten_corrections(corrections: list[Correction]) -> np.ndarray:
    return np.concatenate([array for correction in corrections for array in correction], axis=None)


def _check_class_count(labels: np.ndarray, min_count: int = 2) -> None:
    if not min_count <= len(labels) <= MAX_CLASSES:
        raise ValueError(
            f"Paint from 2 to {MAX_CLASSES} classes on usable pixels, each with its own label. "
            f"The strokes have {len(labels)}."
        )
