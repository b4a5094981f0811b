"""The scikit-learn estimator that labels every pixel from sparse annotations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ...core.image_stack import Array, ChannelAxis, ImageStack, is_lazy, restrict_to_valid
from ...core.parallel import map_parallel
from ...core.progress import progress_range, track_progress
from ...core.tiling import Tile, compute_with_progress, map_tiles
from ..base_estimator import check_channels, create_legacy_error
from ..intensity_correction import Correction, IntensityReference, has_air
from ..intensity_mixture import Blocks, Cells, select_block_lines
from ..learning_options import check_class_colours
from ..legacy_scale import ValueScale
from ..linalg import limit_blas_threads
from ..resampling import PixelSize, Zoom, compute_zoom, zoom_spacing
from .segmentation_model import (
    BlockStatistics,
    NoveltyDetector,
    get_tile_geometry,
    soften_probabilities,
)
from .tile_features import FeatureCache, TileFeatures
from .training import Trainer, score_frames
from .training_set import Frame, extract_frames, locate_tile, merge_frames, retain_frames

# The features of a larger image would evict each other from the cache.
_MAX_CACHED_PIXELS = 1 << 21


class _PreparedImage(NamedTuple):
    """A validated image, with what prediction needs to know about the whole of each frame."""

    stack: ImageStack
    zoom: Zoom | None
    # The correction and the novelty score of each plane or volume, by its index in the stack.
    # For a lazy image, it is a dask Delayed of that dict, so that the image stays unread.
    frames: Any

    def compute_frames(self) -> _PreparedImage:
        """Return this image with its frames computed, which `novelty` needs."""
        if isinstance(self.frames, dict):
            return self
        with progress_range(0.0, 0.1):
            return self._replace(frames=compute_with_progress(self.frames)[0])

    @property
    def novelty(self) -> float:
        return float(np.max([novelty for _, novelty in self.frames.values()]))


class TextureSegmenter(BaseEstimator):
    """Label every pixel of an image or a volume, from a few strokes on each class.

    A class may be a thin membrane, small particles, a colour or a wide texture, and one image may
    have several of these kinds: they are inferred from the strokes. Refitting on the same image
    reuses its features, so corrections are fast.

    Each new plane or volume is corrected for gain, offset and shading, and resampled to the pixel
    size of the training images. `unfamiliar` tells when that does not suffice.

    Parameters
    ----------
    rotation_invariant : bool
        Recognise a texture at every angle. By default, orientation separates classes too.
    channel_axis : int, optional
        The axis of channels. All channels are used.
    ndim : {2, 3}
        With 3, the last three axes that are not channels are a volume, and strokes on one of its
        planes are enough. With 2, each plane is segmented on its own.
    spacing : sequence of float, optional
        The size of a pixel along those two or three axes.
    unit : str, optional
        The unit of `spacing`, such as "micrometer". To segment an image of another pixel size, set
        both with `set_params`. Without a unit, only the ratios of `spacing` matter.
    normalize : {"auto", True, False}
        Whether to correct gain, offset and shading. "auto" does so except for CT, which it
        recognises by the dtype int16 or by air at -1000.

    Attributes
    ----------
    classes_ : ndarray
        The labels of the strokes, in ascending order.
    channel_names_ : tuple of str, or None
        The name of each channel, if the model was trained on layers.
    class_names_, class_colours_ : dict of {label: str}
        The names and "#rrggbb" colours of the classes that have one.
    pixel_size_ : tuple of float, or None
        The pixel size of the first calibrated training image, in `unit_`.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from skimage import data
    >>> image = np.hstack([data.brick()[:128, :128], data.grass()[:128, :128]])
    >>> strokes = np.zeros(image.shape, np.uint8)
    >>> strokes[40:80, 40:80] = 1
    >>> strokes[40:80, 170:210] = 2
    >>> bt.TextureSegmenter().fit(image, strokes).predict(image)[110, [30, 220]].tolist()
    [1, 2]
    """

    def __init__(
        self,
        rotation_invariant: bool = False,
        *,
        channel_axis: ChannelAxis = None,
        ndim: int = 2,
        spacing: Any = None,
        unit: str | None = None,
        normalize: bool | Literal["auto"] = "auto",
    ) -> None:
        self.rotation_invariant = rotation_invariant
        self.channel_axis = channel_axis
        self.ndim = ndim
        self.spacing = spacing
        self.unit = unit
        self.normalize = normalize
        self._cache = FeatureCache()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags

    def __copy__(self) -> Self:
        """Return a shallow copy that shares the feature cache."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = dict(self.__dict__)
        return duplicate

    def fit(
        self,
        image: Any,
        strokes: Any,
        *,
        class_names: Mapping[int, str] | None = None,
        class_colours: Mapping[int, str] | None = None,
        spacings: Sequence[Any] | None = None,
    ) -> Self:
        """Fit the segmenter to annotated pixels, on any of the planes.

        Parameters
        ----------
        image : array, or list of arrays
            The images of a list may differ in size.
        strokes : array, or list of arrays
            For each image, integers shaped like one of its channels. 0 is unannotated, and
            every other label is a class. A single plane applies to every plane.
        class_names, class_colours : dict of {label: str}, optional
            Colours are "#rrggbb".
        spacings : list, optional
            Each image's pixel size in `unit`, or None if it is unknown, in place of `spacing`.

        Returns
        -------
        TextureSegmenter
            Itself.
        """
        names, colours = check_class_names(class_names), check_class_colours(class_colours)
        self._fit_images(image, strokes, spacings, old_frames=[], pixel_size=None)
        self.class_names_, self.class_colours_ = names, colours
        # `layers.segment` sets this.
        self.channel_names_: tuple[str, ...] | None = None
        return self

    def partial_fit(
        self,
        image: Any,
        strokes: Any,
        *,
        class_names: Mapping[int, str] | None = None,
        class_colours: Mapping[int, str] | None = None,
        spacings: Sequence[Any] | None = None,
    ) -> Self:
        """Add annotated images to what the segmenter has learnt, also after `load_model`.

        The parameters are those of `fit`, but one painted class suffices. On an image that was
        passed before, the new strokes join the old ones, and override them where they overlap.

        Returns
        -------
        TextureSegmenter
            Itself.
        """
        names, colours = check_class_names(class_names), check_class_colours(class_colours)
        if not hasattr(self, "model_"):
            return self.fit(
                image, strokes, class_names=names, class_colours=colours, spacings=spacings
            )
        if not self.can_partial_fit_:
            raise create_legacy_error("training data")
        self._fit_images(image, strokes, spacings, self.frames_, self._get_pixel_size())
        self.class_names_ = self.class_names_ | names
        self.class_colours_ = self.class_colours_ | colours
        return self

    @limit_blas_threads()
    def _fit_images(
        self,
        image: Any,
        strokes: Any,
        spacings: Sequence[Any] | None,
        old_frames: list[Frame],
        pixel_size: PixelSize | None,
    ) -> None:
        """Fit to `old_frames` and the new images. A failure leaves the segmenter unchanged."""
        pairs = _pair_inputs(image, strokes)
        spacings = [self.spacing] * len(pairs) if spacings is None else spacings
        if len(spacings) != len(pairs):
            raise ValueError(f"There are {len(pairs)} images, but spacings has {len(spacings)}.")
        if self.normalize not in ("auto", True, False):
            raise ValueError(f"normalize must be 'auto', True or False, not {self.normalize!r}.")
        make_stack = self._check_image if old_frames else self._make_stack
        stacks = [
            make_stack(item, spacing) for (item, _), spacing in zip(pairs, spacings, strict=True)
        ]
        sizes = [PixelSize.from_parameters(spacing, self.unit) for spacing in spacings]
        pixel_size = pixel_size or next(filter(None, sizes), None)
        new_frames = []
        with progress_range(0.0, 0.1):
            for index, stack in enumerate(track_progress(stacks)):
                check_channels(stack, len(stacks[0].channels))
                annotations = stack.check_mask(pairs[index][1], "strokes image")
                zoom = compute_zoom(sizes[index], pixel_size)
                new_frames += extract_frames(index, stack, annotations, zoom)
        if not new_frames:
            raise ValueError("The strokes are empty. Paint on each class, with a label for each.")
        frames = merge_frames(old_frames, new_frames)
        with progress_range(0.1, 0.85):
            trained = self._create_trainer(frames).fit_model()
        with progress_range(0.95, 0.05):
            self.frames_ = retain_frames(frames)
        self.model_, self.classes_ = trained.model, trained.labels
        # Models of formats 2 and 3 have a `ValueScale`, and no novelty detector.
        self.reference_: IntensityReference | ValueScale = trained.reference
        self.novelty_detector_: NoveltyDetector | None = trained.novelty_detector
        self.n_images_ = 1 + max(frame.image_index for frame in frames)
        self.pixel_size_ = pixel_size.spacing if pixel_size else None
        self.unit_ = pixel_size.unit if pixel_size else None

    def _create_trainer(self, frames: list[Frame]) -> Trainer:
        is_ct = any(frame.dtype == "int16" or has_air(frame.cells) for frame in frames)
        is_absolute = is_ct if self.normalize == "auto" else not self.normalize
        return Trainer(frames, is_absolute, not self.rotation_invariant, self._cache)

    @limit_blas_threads()
    def score_held_out(self) -> np.ndarray:
        """Score each training image with a model that is fitted to the other images.

        A low score means that images like this one need more strokes.

        Returns
        -------
        array of float
            Per image with strokes, the mean Dice score of its painted classes, on its strokes. NaN
            if the other images have fewer than two classes.
        """
        if not self.can_partial_fit_:
            raise create_legacy_error("training data")
        scores = np.full(self.n_images_, np.nan)
        for index in track_progress(range(self.n_images_)):
            held_out = [frame for frame in self.frames_ if frame.image_index == index]
            others = [frame for frame in self.frames_ if frame.image_index != index]
            if held_out and len({label for frame in others for label in frame.labels}) > 1:
                with progress_range(0.0, 0.8):
                    trained = self._create_trainer(others).fit_model()
                with progress_range(0.8, 0.2):
                    scores[index] = score_frames(trained, held_out)
        return scores

    @property
    def can_partial_fit_(self) -> bool:
        """Whether the model carries its training data. Those of formats 2 and 3 do not."""
        check_is_fitted(self)
        return bool(self.frames_)

    @property
    def n_channels_(self) -> int:
        """The number of channels of the training images."""
        return len(self.model_.channel_transform.ranges)

    def predict(self, image: Any) -> Array:
        """Label every pixel.

        Parameters
        ----------
        image : array
            With the channels of the training images. A dask or zarr image gives lazy results.

        Returns
        -------
        array
            Shaped like one channel; 0 where a pixel is masked or NaN.
        """
        check_is_fitted(self)
        labels = self._make_label_table()
        return self._map_probabilities(
            self._prepare_image(image),
            lambda p: labels[_find_best_classes(p)[0]][None],
            labels.dtype,
            1,
        )[0]

    def predict_proba(self, image: Any) -> Array:
        """Return every pixel's probability of each class.

        Parameters
        ----------
        image : array
            With the channels of the training images. A dask or zarr image gives lazy results.

        Returns
        -------
        array of float32
            The classes of `classes_` lie along a new last axis. Masked pixels are NaN.
        """
        check_is_fitted(self)
        return np.stack(
            self._map_probabilities(
                self._prepare_image(image), lambda p: p, np.float32, len(self.classes_)
            ),
            -1,
        )

    def predict_with_confidence(self, image: Any) -> tuple[Array, Array]:
        """Label every pixel, and return the probability of that label.

        Parameters
        ----------
        image : array
            With the channels of the training images. A dask or zarr image gives lazy results.

        Returns
        -------
        labels : array
            As from `predict`.
        confidence : array of float32
            The probability of each pixel's label.
        """
        return self._predict_best_classes(self._prepare_image(image))

    def predict_with_novelty(self, image: Any) -> tuple[Array, Array, float]:
        """Return the results of `predict_with_confidence`, and the image's novelty score.

        The score is that of `score_novelty`, or NaN for a model of format 2 or 3.
        """
        prepared = self._prepare_image(image).compute_frames()
        return *self._predict_best_classes(prepared), prepared.novelty

    def _predict_best_classes(self, prepared: _PreparedImage) -> tuple[Array, Array]:
        best_classes, confidence = self._map_probabilities(
            prepared, lambda p: np.array(_find_best_classes(p)), np.float32, 2
        )
        table = self._make_label_table()
        numbers = best_classes.astype(np.uint8)
        labels = (
            numbers.map_blocks(table.take, dtype=table.dtype)
            if is_lazy(numbers)
            else table[numbers]
        )
        return labels, confidence

    def score_novelty(self, images: Any) -> np.ndarray:
        """Measure how unlike the training images each image is, without segmenting it.

        Parameters
        ----------
        images : list of arrays, or one array

        Returns
        -------
        array of float
            One score per image, above 1 if it is unfamiliar. A stack gets its highest score.
        """
        check_is_fitted(self)
        if self.novelty_detector_ is None:
            raise create_legacy_error("novelty detection")
        items = images if _is_list_of_arrays(images) else [images]
        prepared = (self._prepare_image(item).compute_frames() for item in track_progress(items))
        return np.array([image.novelty for image in prepared])

    def unfamiliar(self, images: Any) -> np.ndarray:
        """Detect images on which the segmenter is unreliable, such as those of another specimen.

        Parameters
        ----------
        images : list of arrays, or one array

        Returns
        -------
        bool array
            One value per image.
        """
        return self.score_novelty(images) > 1

    def _make_stack(self, image: Any, spacing: Any) -> ImageStack:
        return ImageStack.from_array(image, self.channel_axis, ndim=self.ndim, spacing=spacing)

    def _get_pixel_size(self) -> PixelSize | None:
        return PixelSize.from_parameters(self.pixel_size_, self.unit_)

    @limit_blas_threads()
    def _prepare_image(self, image: Any) -> _PreparedImage:
        """Validate `image`, and match each of its planes or volumes to the training images."""
        check_is_fitted(self)
        stack = self._check_image(image, self.spacing)
        indices = list(np.ndindex(stack.leading_shape))
        reference, detector = self.reference_, self.novelty_detector_
        if isinstance(reference, ValueScale):
            with progress_range(0.0, 0.1):
                correction = Correction.from_factor(reference.find_factor(stack), self.n_channels_)
            return _PreparedImage(stack, None, dict.fromkeys(indices, (correction, np.nan)))
        assert detector is not None
        zoom = compute_zoom(
            PixelSize.from_parameters(self.spacing, self.unit), self._get_pixel_size()
        )

        detects_ct, dtype_name = self.normalize == "auto", stack.pixels.dtype.name

        @limit_blas_threads()  # A lazy image's match runs after this call has returned.
        def match_blocks(blocks: Blocks) -> tuple[Correction, float]:
            cells = Cells.from_blocks(blocks)
            is_ct = detects_ct and has_air(cells)
            matcher = replace(reference, mode="absolute") if is_ct else reference
            match = matcher.match_cells(cells, dtype_name)
            statistics = BlockStatistics.from_blocks(blocks)
            return match.correction, detector.score_blocks(statistics, match, reference)

        def defer(function: Callable[..., Any]) -> Any:
            if not is_lazy(stack.pixels):
                return function
            from dask.delayed import delayed

            return delayed(function)

        def match_frame(index: tuple[int, ...]) -> Any:
            arrays, assemble_blocks = select_block_lines([x[index] for x in stack.channels], zoom)
            return defer(match_blocks)(defer(assemble_blocks)(arrays))

        with progress_range(0.0, 0.1):
            matches = list(map_parallel(match_frame, indices))
        frames = defer(lambda values: dict(zip(indices, values, strict=True)))(matches)
        return _PreparedImage(stack, zoom, frames)

    def _make_label_table(self) -> np.ndarray:
        """Return 0 followed by the class labels, in the smallest dtype that holds them."""
        bounds = map(np.min_scalar_type, self.classes_[[0, -1]])
        return np.append(0, self.classes_).astype(np.result_type(*bounds))

    def _map_probabilities(
        self,
        image: _PreparedImage,
        convert: Callable[[np.ndarray], np.ndarray],
        dtype: Any,
        outputs: int,
    ) -> list[Array]:
        """Predict by tiles, and `convert` each one's (classes, ...) to (outputs, ...)."""
        model = self.model_
        stack, zoom, frames = image
        is_small = not is_lazy(stack.pixels) and prod(stack.shape) <= _MAX_CACHED_PIXELS
        cache = self._cache if is_small else None
        spacing = zoom_spacing(stack.spacing, zoom)

        @limit_blas_threads()  # A lazy image's tiles run after this call has returned.
        def predict_tile(tile: Tile, *blocks: np.ndarray, frames: Any) -> np.ndarray:
            index, grid = locate_tile(tile, stack, zoom)
            correction, novelty = frames[index]
            channels = blocks if model.ndim == 3 else [block[0] for block in blocks]
            features = TileFeatures.from_blocks(
                model.channel_transform, spacing, correction, cache, grid, channels
            )
            probabilities = grid.restore_pixels(model.predict_proba(features))
            probabilities = soften_probabilities(probabilities, novelty)
            inner_channels = [channel[grid.inner_slices] for channel in channels]
            valid_mask = restrict_to_valid(inner_channels, np.ones(probabilities.shape[1:], bool))
            if not valid_mask.all():
                probabilities[:, ~valid_mask] = np.nan
            result = convert(probabilities).astype(dtype, copy=False)
            return result if model.ndim == 3 else result[:, None]

        halo, tile_shape = get_tile_geometry(stack.spacing, zoom, model.texture_model is not None)
        with progress_range(0.1, 0.9):
            return map_tiles(
                predict_tile,
                *stack.channels,
                halo=halo,
                tile_shape=tile_shape,
                dtype=dtype,
                output_count=outputs,
                frames=frames,
            )

    def _check_image(self, image: Any, spacing: Any) -> ImageStack:
        """Validate that `image` has the axes and channels of the training images."""
        if _is_list_of_arrays(image) and len({item.shape for item in image}) > 1:
            raise ValueError("These images differ in size. Segment them one at a time.")
        axis_count = np.ndim(image) - isinstance(self.channel_axis, int | np.integer)
        if axis_count < 2 <= np.ndim(image):
            raise ValueError(
                f"The model takes {self.n_channels_} channel(s) on axis {self.channel_axis}, but "
                f"this image has shape {np.shape(image)}. Pass those channels, or train on it."
            )
        if self.model_.ndim == 3 and axis_count < 3:
            raise ValueError(
                f"The model learnt from volumes, but this image has shape {np.shape(image)}. "
                f"Pass a volume, or train with ndim=2."
            )
        stack = self._make_stack(image, spacing)
        if stack.ndim != self.model_.ndim:
            raise ValueError(
                f"The model was trained with ndim={self.model_.ndim}. "
                f"Fit it again for ndim={self.ndim}."
            )
        check_channels(stack, self.n_channels_)
        return stack


def _is_list_of_arrays(items: Any) -> bool:
    return isinstance(items, list | tuple) and all(getattr(x, "ndim", 0) >= 2 for x in items)


def _pair_inputs(image: Any, strokes: Any) -> list[tuple[Any, Any]]:
    """Return (image, strokes) for each image that `fit` was given."""
    if strokes is None:
        raise ValueError("The strokes are missing: pass a label image with a label per class.")
    if not (_is_list_of_arrays(image) and _is_list_of_arrays(strokes)):
        return [(image, strokes)]
    if len(image) != len(strokes) or not image:
        raise ValueError(
            f"Pass one strokes image for each image, and at least one. "
            f"There are {len(image)} images and {len(strokes)} strokes images."
        )
    return list(zip(image, strokes, strict=True))


def check_class_names(names: Any) -> dict[int, str]:
    """Return `names` as {label: name}, or an empty dict for None; else raise ValueError."""
    names = {} if names is None else names
    is_valid = isinstance(names, Mapping) and all(
        isinstance(label, Integral) and isinstance(name, str) for label, name in names.items()
    )
    if not is_valid:
        raise ValueError(f"class_names must map integer labels to strings, but is {names!r}.")
    return {int(label): name for label, name in names.items()}


def _find_best_classes(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 1-based argmax of (classes, ...), or 0 for NaN, and the maximum."""
    max_probabilities = probabilities.max(0)
    class_numbers = np.zeros(max_probabilities.shape, np.uint8)
    # This loop is faster than argmax along the first axis.
    for class_number, class_probabilities in enumerate(probabilities, 1):
        is_best = class_probabilities == max_probabilities
        np.maximum(class_numbers, is_best * np.uint8(class_number), out=class_numbers)
    return class_numbers, max_probabilities
