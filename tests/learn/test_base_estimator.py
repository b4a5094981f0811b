"""scikit-learn's conventions, on all three estimators."""

import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.utils import estimator_checks
from sklearn.utils.validation import check_is_fitted
from synthetic_images import make_texture

import napari_binatex as bt
from napari_binatex.learn import intensity_mixture

IMAGES = [make_texture((18, 18), sigma, seed=seed) for sigma in (0.5, 2.5) for seed in (0, 1)]
CLASSES = ["fine", "fine", "coarse", "coarse"]
STROKES = np.kron([[1, 2]], np.ones((18, 9), int))
# Each estimator's type, the arguments of `fit`, and the input of its other methods.
ESTIMATOR_CASES = [
    (bt.TextureClassifier, (IMAGES, CLASSES), IMAGES),
    (bt.TextureDescriptor, (IMAGES,), IMAGES),
    (bt.TextureSegmenter, (IMAGES[0], STROKES), IMAGES[0]),
]


@pytest.mark.parametrize(
    "estimator", [bt.TextureClassifier(), bt.TextureDescriptor(), bt.TextureSegmenter()]
)
@pytest.mark.parametrize(
    "check",
    [
        "estimator_cloneable",
        "estimator_repr",
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
        "mixin_order",
        "valid_tag_types",
        "do_not_raise_errors_in_init_or_set_params",
    ],
)
def test_estimator_passes_scikit_learn_check(estimator, check):
    getattr(estimator_checks, f"check_{check}")(type(estimator).__name__, estimator)


@pytest.mark.parametrize(("estimator_type", "fit_arguments", "inputs"), ESTIMATOR_CASES)
def test_methods_accept_the_keywords_of_their_signatures(estimator_type, fit_arguments, inputs):
    def call_with_keywords(method, *arguments):
        return method(**dict(zip(inspect.signature(method).parameters, arguments, strict=False)))

    estimator = call_with_keywords(estimator_type().fit, *fit_arguments)
    for name in ("transform", "fit_transform", "predict", "predict_proba", "unfamiliar"):
        if method := getattr(estimator, name, None):
            assert_array_equal(call_with_keywords(method, inputs), method(inputs))


@pytest.mark.parametrize(("estimator_type", "fit_arguments", "inputs"), ESTIMATOR_CASES)
def test_failed_fit_leaves_estimator_unfitted(estimator_type, fit_arguments, inputs, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(intensity_mixture, "_cluster_points", raise_interrupt)
    estimator = estimator_type()
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(*fit_arguments)
    with pytest.raises(NotFittedError):
        check_is_fitted(estimator)


@pytest.mark.parametrize(("estimator_type", "fit_arguments", "inputs"), ESTIMATOR_CASES[::2])
def test_fit_resets_channel_names(estimator_type, fit_arguments, inputs):
    estimator = estimator_type()
    estimator.channel_names_ = ("DAPI",)
    assert estimator.fit(*fit_arguments).channel_names_ is None


@pytest.mark.parametrize(
    "column", [np.reshape(CLASSES, (-1, 1)), [[name] for name in CLASSES], pd.DataFrame(CLASSES)]
)
def test_classifier_flattens_column_vector_target(column):
    with pytest.warns(DataConversionWarning, match="column-vector y"):
        classifier = bt.TextureClassifier("glcm").fit(IMAGES, column)
    assert classifier.predict(IMAGES).tolist() == CLASSES
    assert classifier.score(IMAGES, column) == 1


def test_classifier_accepts_pandas_series():
    index = [9, 3, 7, 0]
    images, classes = pd.Series(IMAGES, index), pd.Series(CLASSES, index, dtype="category")
    assert bt.TextureClassifier("glcm").fit(images, classes).predict(images).tolist() == CLASSES


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (None, "requires y to be passed"),
        (np.ones((4, 2)), r"4 images, but classes has shape \(4, 2\)"),
        (["a", "b", "a", np.nan], "None or NaN"),
    ],
)
def test_classifier_rejects_invalid_target(target, message):
    with pytest.raises(ValueError, match=message):
        bt.TextureClassifier("glcm").fit(IMAGES, target)


def test_descriptor_supports_pandas_output():
    table = bt.TextureDescriptor(2).set_output(transform="pandas").fit_transform(IMAGES)
    assert list(table) == ["texture_pc1", "texture_pc2"]
