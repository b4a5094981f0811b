"""Numerical routines that the models share: BLAS threads, grouped statistics and LDA."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import NamedTuple

import numpy as np
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

# Lower bound on the within-group standard deviation of a feature (a logarithm or a ratio).
MIN_FEATURE_STD = 0.005

_lock = Lock()
_active_context_count = 0
_original_thread_counts: list[int] = []


@cache
def _list_blas_libraries() -> list[LibController]:
    import scipy.linalg  # noqa: F401  # Its BLAS must be loaded before the libraries are listed.

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_thread_counts(thread_counts: list[int]) -> None:
    # OpenBLAS obeys only the first thread that limits it, but another thread may exit last.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, thread_count in zip(_list_blas_libraries(), thread_counts, strict=True):
        library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, process-wide, until the last such context exits.

    numpy and scipy each have a pool of BLAS threads that spin while they wait. On busy cores, this
    makes training fifteen times slower. The thread count also changes a model's last digits.
    """
    global _active_context_count
    with _lock:
        if _active_context_count == 0:
            _original_thread_counts[:] = [library.num_threads for library in _list_blas_libraries()]
            _set_thread_counts([1] * len(_original_thread_counts))
        _active_context_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_context_count -= 1
            if _active_context_count == 0:
                _set_thread_counts(_original_thread_counts)


def apply_softmax(scores: np.ndarray) -> np.ndarray:
    """Convert (classes, ...) `scores` to probabilities in place, and return them."""
    scores -= scores.max(0)
    np.exp(scores, out=scores)
    scores /= scores.sum(0)
    return scores


def subtract_group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each row of `values` minus the mean of the rows in its group."""
    order = np.argsort(groups, kind="stable")
    _, starts, group_indices, sizes = np.unique(groups[order], True, True, True)
    means = np.add.reduceat(values[order], starts) / sizes[:, None].astype(values.dtype)
    return values - means[group_indices[np.argsort(order)]]


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return, for each item, the number of earlier items in its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


class Discriminant(NamedTuple):
    """Linear discriminant analysis, reduced to the two arrays that prediction needs."""

    weights: np.ndarray  # (classes, features)
    bias: np.ndarray

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        classes: np.ndarray,
        shrinkage: float,
        temperature: float,
        prior_covariance: np.ndarray | None = None,
    ) -> Discriminant:
        """Fit (samples, features) to the `classes` 0, 1, ..., with equal class priors.

        Scores are divided by `temperature`: new images vary more than the samples, so raw
        probabilities would be overconfident. `prior_covariance` is an independent estimate of the
        within-class covariance, and is averaged with that of the samples.
        """
        groups = [features[classes == index] for index in range(classes.max() + 1)]
        means = np.array([group.mean(0, float) for group in groups])
        residuals = [group - group.mean(0) for group in groups]
        covariance = np.mean([group.T @ group / len(group) for group in residuals], 0, float)
        if prior_covariance is not None:
            covariance = (covariance + prior_covariance) / 2
        # Only the correlations are shrunk; scikit-learn's shrinkage also equalises the variances.
        shrunk_covariance = covariance * (1 - shrinkage)
        np.fill_diagonal(shrunk_covariance, np.diagonal(covariance) + MIN_FEATURE_STD**2)

        # Centring keeps the weights small, and therefore precise in float32.
        centre = features.mean(0)
        weights = np.linalg.solve(shrunk_covariance, (means - centre).T).T
        bias = -(weights * (means + centre)).sum(1) / 2
        return cls(np.ascontiguousarray(weights) / temperature, bias / temperature)

    def predict_scores(self, features: np.ndarray) -> np.ndarray:
        """Return log-probabilities, up to a constant, for (samples, features)."""
        return features @ self.weights.T.astype(features.dtype) + self.bias.astype(features.dtype)
