"""The scikit-learn classifier of the texture of images and objects."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import compress, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ...cooccurrence.relations import Relation, as_relation
from ...core.image_stack import ChannelAxis
from ...core.progress import progress_range, track_progress
from ...core.validation import check_choice, draw_seed
from ..base_estimator import (
    ImageEstimator,
    Objects,
    Predictions,
    create_legacy_error,
    extract_examples,
    fit_reference,
)
from ..intensity_correction import Correction, IntensityReference
from ..learning_options import CLASSIFIER_METHODS
from ..linalg import rank_within_groups
from ..resampling import PixelSize, Zoom, compute_zoom
from .kernel_ridge import MultiscaleModel, StoredExample, correct_example, retain_examples
from .legacy_classifier import LegacyLinearModel
from .nearest_neighbour import PAPER_METHODS, NearestNeighbourModel

_FOLD_COUNT = 3


class TextureClassifier(ClassifierMixin, ImageEstimator):
    """Classify textures at any angle, from one example of each class or from thousands.

    Images may differ in size, and masked or NaN pixels are left out. Each plane or volume of a
    stack is an example in training, and they vote together in `predict`.

    Parameters
    ----------
    method : {"multiscale", "mcmr", "mc", "mr", "glcm"}
        "multiscale" is this package's descriptor with kernel regression, calibrated on held-out
        examples. The others are the paper's: six features per matrix, z-scored, and the nearest
        example.
    levels : int
        The number of grey levels of the paper's methods.
    value_range : (low, high), optional
        The values that those levels span. The default is the training set's `grey_range`.
    relations : sequence of GLCM, MC or MR, optional
        Replaces the relations of one of the paper's methods.
    ndim : {2, 3}
        3 takes the last three axes as a volume, and gives one class to each 3-D object.
    spacing : sequence of float, optional
        The pixel size along those axes. Without a `unit`, only the ratios matter.
    unit : str, optional
        The unit of `spacing`, such as "micrometer". To classify images of another pixel size, set
        both with `set_params`: they are then resampled.
    channel_axis : int, optional
        The axis of channels in each image. All channels are used.
    random_state : int
        The seed of the data augmentation of "multiscale".

    Attributes
    ----------
    classes_ : array
        The classes, sorted.
    channel_names_ : tuple of str, or None
        The name of each channel, if the model was trained on layers.
    class_colours_ : dict of {class: "#rrggbb"}
        Empty after `fit`. Colours that are assigned to it are saved with the model.
    pixel_size_ : tuple of float, or None
        The pixel size of the first calibrated example, in `unit_`.

    Examples
    --------
    >>> import numpy as np
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> model = bt.TextureClassifier().fit([data.brick(), data.grass()], ["brick", "grass"])
    >>> model.predict([np.rot90(data.brick())[:100, :100]]).tolist()
    ['brick']
    >>> model.unfamiliar([data.grass().T, np.zeros((100, 100), np.uint8)]).tolist()
    [False, True]
    """

    def __init__(
        self,
        method: str = "multiscale",
        *,
        levels: int = 256,
        value_range: Any = None,
        relations: Sequence[Relation] | None = None,
        ndim: int = 2,
        spacing: Any = None,
        unit: str | None = None,
        channel_axis: ChannelAxis = None,
        random_state: int | None = 0,
    ) -> None:
        self.method = method
        self.levels = levels
        self.value_range = value_range
        self.relations = relations
        self.ndim = ndim
        self.spacing = spacing
        self.unit = unit
        self.channel_axis = channel_axis
        self.random_state = random_state

    def fit(self, images: Any, y: Any = None, *, classes: Any = None) -> Self:
        """Fit the classifier to example images.

        Parameters
        ----------
        images : list of arrays
        y, classes : list of numbers or text
            The class of each image, under either name.

        Returns
        -------
        self
        """
        check_choice("method", self.method, tuple(CLASSIFIER_METHODS))
        sources = self._check_images(images)
        targets = _check_targets(y if classes is None else classes, len(sources))
        examples, source_indices = extract_examples(sources)
        names, class_indices = np.unique(targets[source_indices], return_inverse=True)
        if len(names) < 2:
            raise ValueError(
                f"Training needs at least two classes, but it has only {names.tolist()}."
            )
        dtype = examples[0].dtype
        pixel_size = next(filter(None, (example.pixel_size for example in examples)), None)
        examples = _resample_examples(examples, pixel_size)
        if self.method == "multiscale":
            self._fit_multiscale(examples, class_indices, dtype)
        else:
            relations = tuple(map(as_relation, self.relations or PAPER_METHODS[self.method]))
            model = NearestNeighbourModel.fit(
                examples, class_indices, relations, self.levels, self.value_range
            )
            self._record_input_properties(examples, fit_reference(examples, dtype, "absolute"))
            self.model_: MultiscaleModel | NearestNeighbourModel | LegacyLinearModel = model
            self.examples_: list[StoredExample] = []
        self.classes_ = names
        self.pixel_size_ = pixel_size.spacing if pixel_size else None
        self.unit_ = pixel_size.unit if pixel_size else None
        self.class_colours_: dict[Any, str] = {}
        # `layers.train` sets these two: the label of each class, and the name of each channel.
        self.class_labels_: list[int] | None = None
        self.channel_names_: tuple[str, ...] | None = None
        return self

    def partial_fit(self, images: Any, y: Any = None, *, classes: Any = None) -> Self:
        """Add examples to what the classifier has learnt, also after `load_model`.

        The parameters are those of `fit`, but one class suffices, and it may be a new one.

        Returns
        -------
        self
        """
        if not hasattr(self, "model_"):
            return self.fit(images, y, classes=classes)
        if not self.can_partial_fit_:
            raise create_legacy_error("training data")
        sources = self._check_images(images)
        targets = _check_targets(y if classes is None else classes, len(sources))
        if isinstance(targets.item(0), str) != isinstance(self.classes_.item(0), str):
            raise ValueError(
                f"The model's classes are {self.classes_.tolist()}, but y has {targets.item(0)!r}. "
                f"Pass either numbers or text throughout."
            )
        examples = []
        example_targets = []
        for source, target in zip(sources, targets, strict=True):
            correction = self._prepare_source(source)
            extracted = _resample_examples(extract_examples([source])[0], self._get_pixel_size())
            examples += [correct_example(example, correction) for example in extracted]
            example_targets += [target] * len(extracted)
        if not examples:
            raise ValueError("There is nothing to add: no example has usable pixels.")
        names, indices = np.unique([*self.classes_, *example_targets], return_inverse=True)
        old_classes, new_classes = np.split(indices, [len(self.classes_)])
        dtype = (
            self.reference_.dtype
            if isinstance(self.reference_, IntensityReference)
            else examples[0].dtype
        )
        if isinstance(self.model_, NearestNeighbourModel):
            self.model_ = self.model_.add_examples(old_classes, examples, new_classes)
        else:
            stored_classes = old_classes[[example.class_index for example in self.examples_]]
            stored = [example.to_objects() for example in self.examples_]
            self._fit_multiscale(stored + examples, np.append(stored_classes, new_classes), dtype)
        if len(names) != len(self.classes_):
            self.class_labels_ = None
        self.classes_ = names
        return self

    @property
    def can_partial_fit_(self) -> bool:
        """Whether the model carries its training data. Those of formats 2 and 3 do not."""
        check_is_fitted(self)
        return bool(self.examples_) or isinstance(self.reference_, IntensityReference)

    def _fit_multiscale(self, examples: list[Objects], classes: np.ndarray, dtype: str) -> None:
        """Fit the model. A failure leaves the classifier unchanged."""
        model = MultiscaleModel.fit(examples, classes, draw_seed(self.random_state))
        reference = fit_reference(examples, dtype, "regions")
        self.examples_ = retain_examples(examples, classes)
        self._record_input_properties(examples, reference)
        self.model_ = model

    def _get_pixel_size(self) -> PixelSize | None:
        return PixelSize.from_parameters(self.pixel_size_, self.unit_)

    def score_held_out(
        self, images: Any, classes: Any, groups: Any, *, incremental: bool = False
    ) -> dict[Any, float]:
        """Score each group of examples with a clone that is fitted to the other groups.

        Parameters
        ----------
        images, classes
            As for `fit`.
        groups : list
            For each example, the image or specimen that it comes from.
        incremental : bool
            Score what `partial_fit` would give: a copy of this fitted classifier learns the other
            groups. It must not have been trained on these examples already.

        Returns
        -------
        dict of {group: float}
            The accuracy; NaN if the other groups have fewer than two classes, unless `incremental`.
        """
        sources = self._check_images(images)
        targets = _check_targets(classes, len(sources))
        if len(groups) != len(sources):
            raise ValueError(f"There are {len(sources)} images, but groups has {len(groups)}.")
        scores = dict.fromkeys(groups, np.nan)
        for group in track_progress(list(scores)):
            is_test = np.array([item == group for item in groups])
            if incremental or len(set(targets[~is_test])) > 1:
                model = _fit_fold(
                    self, list(compress(sources, ~is_test)), targets[~is_test], incremental
                )
                scores[group] = float(
                    model.score(list(compress(sources, is_test)), targets[is_test])
                )
        return scores

    def fit_objects(self, image: Any, labels: Any, classes: Mapping[Any, Any]) -> Self:
        """Fit the classifier to some objects of a label image.

        Parameters
        ----------
        image, labels : arrays
        classes : dict of {label: class}
            In a stack, a label selects its object in every plane, and (plane, label) in one.

        Returns
        -------
        self
        """
        return self.fit(*self._index_objects(image, labels).select_examples(classes))

    def predict_proba(self, images: Any) -> np.ndarray:
        """Return (images, classes) probabilities, in the order of `classes_`.

        They sum to 1 over the trained classes. `unfamiliar` detects images of none of them.
        """
        return self._compute_probabilities(
            np.array([p.scores for p in self._predict_images(images)])
        )

    def predict(self, images: Any) -> np.ndarray:
        """Return the class of each image in a list."""
        predicted = self.predict_proba(images).argmax(1)
        return self.classes_[predicted]

    def unfamiliar(self, images: Any) -> np.ndarray:
        """Detect novel images, such as a blank field or a texture of no trained class.

        Parameters
        ----------
        images : list of arrays

        Returns
        -------
        bool array
            True where the predicted class is unreliable.
        """
        return self.score_novelty(images) > 1

    def score_novelty(self, images: Any) -> np.ndarray:
        """Return a score for each image in a list, which is above 1 if it is `unfamiliar`."""
        check_is_fitted(self)
        if isinstance(self.model_, LegacyLinearModel):
            raise ValueError(
                "This model was trained by release 0.1, and has no novelty detection. "
                "Train it again."
            )
        return np.array([prediction.novelty_scores for prediction in self._predict_images(images)])

    def predict_objects(self, image: Any, labels: Any) -> dict[Any, Any]:
        """Return {label: class} for every object; in a stack, {(plane, label): class}."""
        objects = self._index_objects(image, labels)
        return dict(
            zip(objects.list_keys(), self.compute_prediction_table(objects)["class"], strict=True)
        )

    def object_table(self, image: Any, labels: Any = None) -> pd.DataFrame:
        """Classify every object of a label image, or else each whole plane or volume.

        Returns
        -------
        pandas.DataFrame
            `plane` (in a stack), `label`, `class`, that class's `confidence`, and `unfamiliar`,
            which a multiscale model of format 2 lacks. An object without valid pixels has the
            class None, and is unfamiliar.
        """
        return self.compute_prediction_table(self._index_objects(image, labels))

    def compute_prediction_table(
        self, objects: Objects, novelty: bool = False, probabilities: bool = False
    ) -> pd.DataFrame:
        """Return the `object_table` of indexed objects.

        On request it has their `novelty` scores, and the `probabilities` of all classes.
        """
        scores, novelty_scores = self._predict_scores(objects)
        class_probabilities = self._compute_probabilities(scores)
        confidence = class_probabilities.max(1)
        predicted = self.classes_.astype(object)[class_probabilities.argmax(1)]
        columns = {
            **objects.index.get_id_columns(),
            "class": pd.Series(np.where(np.isnan(confidence), None, predicted), dtype=object),
            "confidence": confidence,
        }
        if novelty_scores is not None:
            columns["unfamiliar"] = ~(novelty_scores <= 1)
            if novelty:
                columns["novelty"] = novelty_scores
        if probabilities:
            for name, column in zip(self.classes_, class_probabilities.T, strict=True):
                columns[f"probability_{name}"] = column
        return pd.DataFrame(columns)

    def _compute_probabilities(self, scores: np.ndarray) -> Any:
        if isinstance(self.model_, NearestNeighbourModel):
            scores = self.model_.calibrate_scores(scores)
        return softmax(scores, 1)

    def _predict_images(self, images: Any) -> list[Predictions]:
        """Return one prediction per image: the mean over its planes or volumes."""
        image_predictions = []
        for image_index, predictions in enumerate(
            self._predict_sources(self._check_images(images))
        ):
            if np.isnan(predictions.scores).all():
                raise ValueError(
                    f"Image {image_index} has no usable pixels: all are masked or NaN."
                )
            means = (array if array is None else np.nanmean(array, 0) for array in predictions)
            image_predictions.append(Predictions._make(means))
        return image_predictions

    def _predict_sources(self, sources: list[Objects]) -> list[Predictions]:
        """Return the predictions for the objects of each image."""
        check_is_fitted(self)
        is_resampled = any(self._compute_zoom(source) for source in sources)
        if is_resampled or not isinstance(self.model_, MultiscaleModel):
            return [self._predict_scores(source) for source in track_progress(sources)]
        with progress_range(0, 0.2):
            corrections = [self._prepare_source(source) for source in track_progress(sources)]
        with progress_range(0.2, 0.8):
            scores, novelty_scores = self.model_.predict_sources(sources, corrections)
        assert novelty_scores is not None
        starts = np.cumsum([0, *(len(source.index) for source in sources)])
        return [Predictions(scores[a:b], novelty_scores[a:b]) for a, b in pairwise(starts)]

    def _compute_zoom(self, objects: Objects) -> Zoom | None:
        return compute_zoom(objects.pixel_size, self._get_pixel_size())

    def _prepare_source(self, objects: Objects) -> Correction:
        """Validate an image against the model, and return its correction."""
        self._check_objects(objects)
        correction = self._find_correction(objects, self._compute_zoom(objects))
        if self.reference_ is None and isinstance(self.model_, NearestNeighbourModel):
            self.model_.check_format_2_scale(objects)
        return correction

    def _predict_scores(self, objects: Objects) -> Predictions:
        correction = self._prepare_source(objects)
        model = self.model_
        zoom = self._compute_zoom(objects)
        if zoom is None or not len(objects.index):
            return model.predict_scores(objects, correction)
        predictions = [
            model.predict_scores(objects.resample_object(row, zoom), correction)
            for row in track_progress(range(len(objects.index)))
        ]
        return Predictions._make(map(np.concatenate, zip(*predictions, strict=True)))


def _resample_examples(examples: list[Objects], pixel_size: PixelSize | None) -> list[Objects]:
    """Return single objects at `pixel_size`."""
    zooms = [compute_zoom(example.pixel_size, pixel_size) for example in examples]
    return [
        example if zoom is None else example.resample_object(0, zoom)
        for example, zoom in zip(examples, zooms, strict=True)
    ]


def _check_targets(y: Any, image_count: int) -> np.ndarray:
    """Return one class per image. A column vector is flattened, with scikit-learn's warning."""
    if y is None:
        raise ValueError(
            "TextureClassifier requires y to be passed, but the target y is None. "
            "Pass the class of each image as y or classes."
        )
    targets = np.asarray(y)
    if targets.shape not in ((image_count,), (image_count, 1)):
        raise ValueError(f"There are {image_count} images, but classes has shape {targets.shape}.")
    # As objects, since numpy converts a NaN among strings to the string "nan".
    if pd.isna(np.asarray(y, object)).any():
        raise ValueError("Every example needs a class, but some classes are None or NaN.")
    return np.asarray(column_or_1d(targets, warn=True))


def _fit_fold(
    model: TextureClassifier, examples: list[Any], classes: np.ndarray, incremental: bool
) -> TextureClassifier:
    """Return a clone that is fitted to the examples or, if `incremental`, a copy that adds them."""
    if not incremental:
        fold_model: TextureClassifier = clone(model)
        return fold_model.fit(examples, classes)
    check_is_fitted(model)
    return copy(model).partial_fit(examples, classes) if examples else model


def compute_confusion_matrix(
    model: TextureClassifier, examples: list[Any], classes: list[Any], *, incremental: bool = False
) -> pd.DataFrame:
    """Return the cross-validated counts of true (rows) against predicted (columns) classes.

    With `incremental`, each fold continues the fitted `model`, whose classes need no more examples.
    """
    targets = np.asarray(classes)
    known_classes = list(model.classes_) if incremental else []
    names, indices, sizes = np.unique(
        [*targets, *known_classes], return_inverse=True, return_counts=True
    )
    is_single = (sizes < 2) & ~np.isin(names, known_classes)
    if is_single.any():
        raise ValueError(
            f"Cross-validation needs two examples of each class, but {names[is_single][0]} has one."
        )
    class_indices = indices[: len(targets)]
    folds = rank_within_groups(class_indices) % _FOLD_COUNT
    counts = np.zeros((len(names), len(names)), int)
    for fold in track_progress(np.unique(folds).tolist()):
        is_test = folds == fold
        fold_model = _fit_fold(
            model, list(compress(examples, ~is_test)), targets[~is_test], incremental
        )
        predicted = fold_model.predict(list(compress(examples, is_test)))
        np.add.at(counts, (class_indices[is_test], names.searchsorted(predicted)), 1)
    return pd.DataFrame(counts, index=names, columns=names)
