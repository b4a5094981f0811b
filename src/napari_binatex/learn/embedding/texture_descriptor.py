"""A low-dimensional texture embedding, for clustering, search and plotting.

It is a linear projection that suppresses the variation between augmented copies of an example.
This is linear discriminant analysis with each example as a separate class.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import linalg
from sklearn.base import TransformerMixin, clone
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.validation import check_is_fitted

from ...core.image_stack import ChannelAxis
from ...core.parallel import run_parallel
from ...core.progress import progress_range, track_progress
from ...core.validation import check_integer, draw_seed
from ..base_estimator import ImageEstimator, Objects, extract_examples, fit_reference
from ..linalg import MIN_FEATURE_STD, limit_blas_threads, subtract_group_means
from .window_features import (
    WindowFeatures,
    WindowSamples,
    count_augmentations,
    sample_objects,
    sample_training_set,
    select_size_bands,
    split_into_batches,
)

# Shrinkage of the within-example correlations. With 0, random correlations would be fitted.
_SHRINKAGE = 0.15
# Augmenting a small example cannot show how other parts of its texture differ, but its class can,
# so the within-class scatter is added with this weight. With many examples that is better left to
# the classifier, so the weight decreases with the class size.
_CLASS_SCATTER_WEIGHT = 0.3
_HALF_WEIGHT_CLASS_SIZE = 10
# Limits on the principal components and samples in which the axes are sought, to bound the time.
# One channel of a plane has fewer than _MAX_RANK features.
_MAX_RANK = 850
_MAX_SAMPLES = 16_000
# In `intensity_units`. It keeps the log contrast of a constant window finite.
_MIN_CONTRAST = 1e-4
# This many channels are taken as a colour, whose chromaticity is invariant to illumination. The
# ratios of separate stains vary between cells, and would mislead a model with few examples.
_COLOUR_CHANNEL_COUNT = 3


@dataclass(frozen=True)
class Projection:
    intensity_units: np.ndarray  # (channels,): the magnitude of the examples' intensities.
    intensity_bounds: np.ndarray  # (2, channels, 2): brightness and contrast are clipped to these.
    centre: np.ndarray  # (features,)
    axes: np.ndarray  # (features, components), the most discriminative first.

    @classmethod
    def fit(
        cls, samples: WindowSamples, component_count: int, classes: np.ndarray | None = None
    ) -> Projection:
        """Find up to `component_count` axes, each with a within-example variance of about 1.

        Given each example's class, variation within a class is partly suppressed too.
        """
        statistics = samples.features.intensity_statistics
        units = abs(statistics).mean(0).sum(1) + 1e-300
        bounds = np.stack([statistics.min(0), statistics.max(0)])
        features = _concatenate_features(samples.features, units, bounds)
        centre = features.mean(0, dtype=float).astype(np.float32)

        # A large training set is subsampled by whole examples.
        is_selected = samples.object_indices % -(-len(features) // _MAX_SAMPLES) == 0
        deviations = features[is_selected] - centre
        object_indices = samples.object_indices[is_selected]
        residuals = subtract_group_means(deviations, object_indices)
        if classes is not None:
            class_size = np.bincount(classes).mean()
            weight = float(_CLASS_SCATTER_WEIGHT / (1 + class_size / _HALF_WEIGHT_CLASS_SIZE))
            class_residuals = subtract_group_means(deviations, classes[object_indices])
            # An example's offset from its class is uncorrelated with its windows' offsets from it.
            residuals += weight**0.5 * (class_residuals - residuals)
        std = np.sqrt((residuals**2).mean(0) + MIN_FEATURE_STD**2)
        deviations /= std
        residuals /= std
        rank = min(_MAX_RANK, *deviations.shape)
        basis = None
        if rank < deviations.shape[1]:
            basis = randomized_svd(deviations, rank, n_oversamples=0, n_iter=0, random_state=0)[2].T
            deviations = deviations @ basis
            residuals = residuals @ basis

        within = (1 - _SHRINKAGE) * _compute_covariance(residuals) + _SHRINKAGE * np.eye(rank)
        eigenvectors = linalg.eigh(_compute_covariance(deviations), within)[1]
        directions = eigenvectors[:, ::-1][:, :component_count]
        axes = (directions if basis is None else basis @ directions) / std[:, None]
        # An eigenvector's sign is arbitrary, and would differ between platforms.
        axes *= np.sign(axes[abs(axes).argmax(0), np.arange(axes.shape[1])])
        return cls(units, bounds, centre, round_to_float16(axes))

    def transform(self, features: WindowFeatures) -> np.ndarray:
        """Return (windows, components)."""
        matrix = _concatenate_features(features, self.intensity_units, self.intensity_bounds)
        return (matrix - self.centre) @ self.axes


def count_intensity_features(channel_count: int) -> int:
    """Return the number of features that derive from the intensity statistics."""
    return 2 * channel_count + (channel_count if channel_count == _COLOUR_CHANNEL_COUNT else 0)


def round_to_float16(values: np.ndarray) -> np.ndarray:
    """Return float32 with about four digits, which suffices and keeps model files small."""
    return np.ascontiguousarray(values.astype(np.float16), np.float32)


def _concatenate_features(
    features: WindowFeatures, units: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return each channel's brightness, log contrast and chromaticity, followed by the texture."""
    statistics = features.intensity_statistics / units[:, None]
    brightness, contrast = np.moveaxis(statistics.clip(*bounds / units[:, None]), 2, 0)
    columns = [brightness, np.log(contrast + _MIN_CONTRAST)]
    if len(units) == _COLOUR_CHANNEL_COUNT:
        magnitudes = abs(statistics).sum(2) + _MIN_CONTRAST
        columns.append(magnitudes / magnitudes.sum(1, keepdims=True))
    return np.hstack([*columns, features.texture], dtype=np.float32)


def _compute_covariance(deviations: np.ndarray) -> np.ndarray:
    return (deviations.T @ deviations).astype(float) / len(deviations)


MAX_COMPONENTS = 256
# The projection is fitted to a random subset of at most this many objects.
_MAX_EXAMPLES = 1000
# The objects are augmented as if they were divided into this many classes.
_NOMINAL_CLASS_COUNT = 10


class TextureDescriptor(TransformerMixin, ImageEstimator):
    """Embed textures as short feature vectors, so that similar textures lie close together.

    It is unsupervised. `fit` augments the images by rotation, zoom and changes of intensity, and
    finds the principal components of their texture features, in units of the variation under that
    augmentation. Use Euclidean distances between the results without standardising them.

    Parameters
    ----------
    n_components : int
        The length of the feature vector. The first components separate the fitted images best.
    ndim : {2, 3}
        3 takes the last three axes as a volume.
    spacing : sequence of float, optional
        The pixel size along those axes. Only the ratios matter.
    channel_axis : int, optional
        The axis of channels in each image. All channels are used.
    random_state : int
        The seed of the augmentation.

    Examples
    --------
    >>> import numpy as np
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> brick, grass = data.brick(), data.grass()
    >>> images = [brick[:99, :99], grass[:99, :99], brick[-99:, -99:].T]
    >>> points = bt.TextureDescriptor().fit_transform(images)
    >>> int(np.linalg.norm(points[:2] - points[2], axis=1).argmin())
    0
    """

    def __init__(
        self,
        n_components: int = 20,
        *,
        ndim: int = 2,
        spacing: Any = None,
        channel_axis: ChannelAxis = None,
        random_state: int | None = 0,
    ) -> None:
        self.n_components = n_components
        self.ndim = ndim
        self.spacing = spacing
        self.channel_axis = channel_axis
        self.random_state = random_state

    @limit_blas_threads()
    def fit(self, images: Any, y: Any = None) -> Self:
        """Fit the components to a list of images. `y` is ignored."""
        component_count = check_integer("n_components", self.n_components, 1, MAX_COMPONENTS)
        seed = draw_seed(self.random_state)
        sources = self._check_images(images)
        rows = [(source, row) for source in sources for row in range(len(source.index))]
        if len(rows) > _MAX_EXAMPLES:
            indices = np.random.default_rng(seed).choice(len(rows), _MAX_EXAMPLES, replace=False)
            sources = [rows[k][0].extract_object(rows[k][1]) for k in np.sort(indices)]
        examples = extract_examples(sources)[0]
        if not examples:
            raise ValueError("There is nothing to fit: no object has usable pixels.")
        band = select_size_bands(examples)[-1]
        class_sizes = np.full(len(examples), len(examples) / _NOMINAL_CLASS_COUNT)
        counts = count_augmentations(class_sizes, examples[0].stack.ndim)
        samples = sample_training_set(examples, band, counts, seed, all_windows=True)
        projection = Projection.fit(samples, component_count)
        self._record_input_properties(
            examples, fit_reference(examples, examples[0].dtype, "absolute")
        )
        self.band_ = band
        self.projection_ = projection
        self.n_components_ = component_count
        return self

    def fit_objects(self, image: Any, labels: Any) -> Self:
        """Fit the components to the objects of a label image."""
        return self.fit([self._index_objects(image, labels)])

    # scikit-learn wraps this method for `set_output`, and the wrapper names its input X.
    def transform(self, X: Any) -> np.ndarray:  # noqa: N803
        """Embed the list of images `X`.

        Returns
        -------
        (images, n_components) array
            For a stack, the mean of its planes or volumes.
        """
        rows = []
        for image_index, source in enumerate(track_progress(self._check_images(X))):
            points = self._embed_objects(source)
            if np.isnan(points).all():
                raise ValueError(
                    f"Image {image_index} has no usable pixels: all are masked or NaN."
                )
            rows.append(np.nanmean(points, 0))
        return np.array(rows)

    def transform_objects(self, image: Any, labels: Any) -> pd.DataFrame:
        """Embed each object of a label image, using only the object's pixels.

        An unfitted descriptor fits its components to these objects, for this call only. To compare
        the objects of several images, fit it first.

        Returns
        -------
        pandas.DataFrame
            `texture_pc1` and so on, indexed by label or, in a stack, by (plane, label).
            An object without valid pixels has NaN.
        """
        objects = self._index_objects(image, labels)
        is_fitted = hasattr(self, "projection_")
        fit_fraction = 0.0 if is_fitted else 0.8
        with progress_range(0, fit_fraction):
            descriptor = self if is_fitted else clone(self).fit([objects])
        with progress_range(fit_fraction, 1 - fit_fraction):
            points = descriptor._embed_objects(objects)
        id_columns = objects.index.get_id_columns()
        index = pd.DataFrame(id_columns).set_index(list(id_columns)).index
        return pd.DataFrame(points, index, descriptor.get_feature_names_out())

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the components."""
        check_is_fitted(self)
        return np.array([f"texture_pc{k + 1}" for k in range(self.n_components_)], object)

    @limit_blas_threads()
    def _embed_objects(self, objects: Objects) -> np.ndarray:
        self._check_objects(objects)
        correction = self._find_correction(objects)
        points = np.empty((len(objects.index), self.n_components_))
        # A small training set yields fewer than `n_components` axes. The others are zero.
        padding = [(0, 0), (0, self.n_components_ - self.projection_.axes.shape[1])]

        def embed_batch(rows: np.ndarray) -> None:
            samples = sample_objects([(objects, rows.tolist())], self.band_)
            features = samples.features.correct_intensities(correction.gains, correction.offsets)
            window_points = np.pad(self.projection_.transform(features), padding)
            points[rows] = samples.average_by_object(window_points, len(rows))

        run_parallel(embed_batch, split_into_batches(objects.index.sizes, np.arange(len(points))))
        return points
