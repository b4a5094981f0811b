"""BLAS thread limits and linear discriminant analysis."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from threadpoolctl import threadpool_info, threadpool_limits

import napari_binatex as bt
from napari_binatex.learn import linalg
from napari_binatex.learn.linalg import limit_blas_threads


def test_results_are_independent_of_blas_thread_count(photos):
    images = [photo[:19, :19] for photo in photos.values()]
    results = []
    for threads in (1, 2):
        with threadpool_limits(threads, "blas"):
            before = threadpool_info()
            results.append(bt.TextureClassifier().fit(images, [0, 1, 2]).predict_proba(images))
            assert threadpool_info() == before
    assert_array_equal(*results)


def test_blas_limit_is_restored_by_last_context_on_any_thread():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first, last = limit_blas_threads(), limit_blas_threads()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as executor:
        before = get_thread_counts()
        executor.submit(first.__enter__).result()
        with last:
            executor.submit(first.__exit__, None, None, None).result()
            assert get_thread_counts() == {1}
        assert get_thread_counts() == before


def test_discriminant_without_shrinkage_matches_scikit_learn():
    classes = np.arange(3000) % 3
    features = default_rng(0).normal(size=(3000, 4)) + np.eye(4)[classes]
    scores = linalg.Discriminant.fit(features, classes, 0.0, 1.0).predict_scores(features)
    expected = LinearDiscriminantAnalysis().fit(features, classes).predict_proba(features)
    assert_allclose(linalg.apply_softmax(scores.T).T, expected, atol=1e-3)
