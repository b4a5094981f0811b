"""Haralick's features, computed from the non-zero cells of co-occurrence matrices."""

from functools import cache
from typing import Any

import numpy as np
from numpy import uint64

from ..core.jit import as_read_only, inline, kernel
from ..core.validation import check_choice
from .measure_options import MAX_LEVELS

PAPER_FEATURES = ("asm", "entropy", "contrast", "variance", "correlation", "homogeneity")
FEATURE_SETS = {
    "paper": PAPER_FEATURES,
    "haralick": (
        *PAPER_FEATURES,
        "sum_average",
        "sum_variance",
        "sum_entropy",
        "difference_variance",
        "difference_entropy",
        "imc1",
        "imc2",
    ),
}
_ENTROPY, _CONTRAST = map(PAPER_FEATURES.index, ("entropy", "contrast"))
# Indices of the marginal distributions behind the other seven features.
ROW_MARGINAL, COLUMN_MARGINAL, SUM_MARGINAL, DIFFERENCE_MARGINAL = range(4)
# A cell is encoded as `row << CELL_BITS | column`.
CELL_BITS = 12
# The weight of a pair in the homogeneity, indexed by the absolute difference of its levels.
HOMOGENEITY_WEIGHTS = 1 / (1 + np.arange(MAX_LEVELS) ** 2.0)


def compute_n_log_n(counts: np.ndarray) -> np.ndarray:
    """Return n log₂ n, which is 0 for 0."""
    return counts * np.log2(np.maximum(counts, 1))


@cache
def get_log_table() -> np.ndarray:
    """Return the `log_table` of `look_up_n_log_n`."""
    return compute_n_log_n(np.arange(4096))


def haralick(counts: Any, *, features: str = "paper") -> dict[str, Any]:
    """Compute texture features from co-occurrence matrices.

    Parameters
    ----------
    counts : (..., levels, levels) array
        Counts or probabilities, as from `cooccurrence`.
    features : {"paper", "haralick"}
        The paper's six (asm, entropy, contrast, variance, correlation, homogeneity),
        or Haralick's 13, which include them.

    Returns
    -------
    dict of arrays of shape `counts.shape[:-2]`
        NaN for a matrix without pairs.

    References
    ----------
    Haralick, Shanmugam and Dinstein (1973), IEEE Trans. Syst. Man Cybern. 3, 610-621.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> float(bt.haralick([[1, 1], [1, 1]])["entropy"])
    2.0
    """
    names = FEATURE_SETS[check_choice("features", features, FEATURE_SETS)]
    matrices = np.asarray(counts)
    shape = matrices.shape
    if len(shape) < 2 or shape[-1] != shape[-2] or not 0 < shape[-1] <= MAX_LEVELS:
        raise ValueError(
            f"counts must be square matrices of up to {MAX_LEVELS} levels, not {shape}."
        )
    contiguous = as_read_only(matrices, np.int64 if matrices.dtype.kind in "biu" else float)
    values = np.empty((contiguous.size // shape[-1] ** 2, len(names)))
    if not _fill_dense_features(contiguous.reshape(-1, *shape[-2:]), get_log_table(), values):
        raise ValueError("counts must be finite and not negative.")
    return {name: values[:, k].reshape(shape[:-2])[()] for k, name in enumerate(names)}


def compute_sparse_features(
    cells: np.ndarray, counts: np.ndarray, starts: np.ndarray, symmetric: bool, feature_count: int
) -> np.ndarray:
    """Return `feature_count` features per matrix; matrix k has cells `starts[k]:starts[k + 1]`.

    If `symmetric`, each cell is in the upper triangle and also counts transposed.
    """
    values = np.empty((len(starts) - 1, feature_count))
    _fill_paper_features(cells, counts, starts, symmetric, get_log_table(), values)
    if feature_count > len(PAPER_FEATURES):
        _fill_marginal_features(cells, counts, starts, symmetric, values)
    return values


@inline
def compute_paper_features(
    total: float,
    squared_count_sum: float,
    entropy_sum: float,
    homogeneity_sum: float,
    moments: tuple[float, ...],
) -> tuple[float, ...]:
    """Return the paper's six features from sums over the counts of a matrix.

    `entropy_sum` is total log total minus the sum of count log count. `moments` are the sums of the
    row i, the column j, their squares and their product.
    """
    i, j, ii, jj, ij = moments
    inverse_total = 1 / total
    scaled_variance_i, scaled_variance_j = total * ii - i * i, total * jj - j * j
    is_constant = scaled_variance_i <= 0 or scaled_variance_j <= 0
    return (
        squared_count_sum / (total * total),
        entropy_sum * inverse_total,
        (ii + jj - 2 * ij) * inverse_total,
        max(scaled_variance_i, 0.0) * inverse_total * inverse_total,
        1.0
        if is_constant
        else (total * ij - i * j) / np.sqrt(scaled_variance_i * scaled_variance_j),
        homogeneity_sum / total,
    )


@kernel
def _fill_dense_features(matrices: np.ndarray, log_table: np.ndarray, values: np.ndarray) -> bool:
    """Fill (n, features) `values` from (n, levels, levels); return False for invalid counts."""
    levels = matrices.shape[1]
    cells = np.empty(levels * levels + 1, np.int32)
    counts = np.empty(levels * levels + 1)
    starts = np.zeros(2, np.int64)
    is_valid = True
    for m in range(len(matrices)):
        cell_count = 0
        for i in range(levels):
            for j in range(levels):
                count = matrices[m, i, j]
                # Branchless: a zero cell is written too, and then overwritten.
                cells[uint64(cell_count)] = i << CELL_BITS | j
                counts[uint64(cell_count)] = count
                cell_count += count != 0
        for k in range(cell_count):
            is_valid &= (counts[k] > 0) & (counts[k] < np.inf)
        if not is_valid:
            break
        starts[1] = cell_count
        _fill_paper_features(cells, counts, starts, np.bool_(False), log_table, values[m : m + 1])
        if values.shape[1] > len(PAPER_FEATURES):
            _fill_marginal_features(cells, counts, starts, np.bool_(False), values[m : m + 1])
    return is_valid


@inline
def look_up_n_log_n(count: float, log_table: np.ndarray) -> float:
    """Return n log₂ n for n = `count`."""
    if count < len(log_table) and count == int(count):
        return log_table[uint64(int(count))]
    return count * np.log2(count)


@kernel
def _fill_paper_features(
    cells: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    symmetric: bool,
    log_table: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill the first six columns of (matrices, features). `log_table` has n log n for small n."""
    for m in range(len(values)):
        start, stop = starts[m], starts[m + 1]
        if start == stop:
            for k in range(values.shape[1]):
                values[m, k] = np.nan
            continue
        # Moments about the first cell are exactly zero for a constant texture.
        origin_i = cells[start] >> CELL_BITS
        origin_j = origin_i if symmetric else cells[start] & (MAX_LEVELS - 1)
        total = squared_count_sum = entropy_sum = homogeneity_sum = contrast = i = j = ii = jj = (
            ij
        ) = 0.0
        for k in range(uint64(start), uint64(stop)):
            row, column = cells[k] >> CELL_BITS, cells[k] & (MAX_LEVELS - 1)
            mass = counts[k] * (1 + symmetric)
            multiplicity = 1 + (symmetric & (row != column))
            count = mass if multiplicity == 1 else counts[k]
            total += mass
            squared_count_sum += mass * count
            entropy_sum += multiplicity * look_up_n_log_n(count, log_table)
            homogeneity_sum += mass * HOMOGENEITY_WEIGHTS[uint64(abs(row - column))]
            contrast += mass * np.square(row - column)
            y, x = row - origin_i, column - origin_j
            i += mass * y
            j += mass * x
            ii += mass * (y * y)
            jj += mass * (x * x)
            ij += mass * (y * x)
        if symmetric:
            i = j = (i + j) / 2
            ii = jj = (ii + jj) / 2
        entropy_sum = max(look_up_n_log_n(total, log_table) - entropy_sum, 0.0)
        for k, value in enumerate(
            compute_paper_features(
                total, squared_count_sum, entropy_sum, homogeneity_sum, (i, j, ii, jj, ij)
            )
        ):
            values[m, k] = value
        values[m, _CONTRAST] = contrast / total  # The direct sum is more precise.


@kernel
def _fill_marginal_features(
    cells: np.ndarray, counts: np.ndarray, starts: np.ndarray, symmetric: bool, values: np.ndarray
) -> None:
    """Fill the other seven columns of (matrices, features), for each non-empty matrix."""
    for m in range(len(values)):
        start, stop = starts[m], starts[m + 1]
        if start < stop:
            _fill_marginal_row(cells[start:stop], counts[start:stop], symmetric, values[m])


@inline
def _fill_marginal_row(
    cells: np.ndarray, counts: np.ndarray, symmetric: bool, values: np.ndarray
) -> None:
    """Fill the other seven features of one matrix. `values` must hold the first six."""
    max_level = 0
    total = 0.0
    for k in range(len(cells)):
        max_level = max(max_level, cells[k] >> CELL_BITS, cells[k] & (MAX_LEVELS - 1))
        total += counts[k]
    # A symmetric matrix has equal row and column marginals.
    column_marginal = ROW_MARGINAL if symmetric else COLUMN_MARGINAL
    marginals = np.zeros((DIFFERENCE_MARGINAL + 1, 2 * max_level + 1))
    for k in range(len(cells)):
        row, column = cells[k] >> CELL_BITS, cells[k] & (MAX_LEVELS - 1)
        probability = counts[k] / total
        marginals[ROW_MARGINAL, row] += probability / (1 + symmetric)
        marginals[column_marginal, column] += probability / (1 + symmetric)
        marginals[SUM_MARGINAL, row + column] += probability
        marginals[DIFFERENCE_MARGINAL, abs(row - column)] += probability
    for k, value in enumerate(compute_marginal_features(marginals, symmetric, values[_ENTROPY])):
        values[len(PAPER_FEATURES) + k] = value


@kernel
def _describe_marginal(probabilities: np.ndarray) -> tuple[float, float, float]:
    """Return the mean, the variance and the entropy of a distribution over its indices."""
    mean = variance = entropy = 0.0
    stop = 0
    for level in range(len(probabilities)):
        if probabilities[level] > 0:
            mean += probabilities[level] * level
            entropy -= probabilities[level] * np.log2(probabilities[level])
            stop = level + 1
    for level in range(stop):
        variance += probabilities[level] * (level - mean) ** 2
    return mean, variance, entropy


@inline
def compute_marginal_features(
    marginals: np.ndarray, symmetric: bool, entropy: float
) -> tuple[float, ...]:
    """Return Haralick's other seven features from the four `marginals` and the joint `entropy`.

    If `symmetric`, the column marginal is not read.
    """
    row_entropy = _describe_marginal(marginals[ROW_MARGINAL])[2]
    column_entropy = row_entropy if symmetric else _describe_marginal(marginals[COLUMN_MARGINAL])[2]
    sum_average, sum_variance, sum_entropy = _describe_marginal(marginals[SUM_MARGINAL])
    _, difference_variance, difference_entropy = _describe_marginal(marginals[DIFFERENCE_MARGINAL])
    mutual_information = max(row_entropy + column_entropy - entropy, 0.0)
    return (
        sum_average,
        sum_variance,
        sum_entropy,
        difference_variance,
        difference_entropy,
        -mutual_information / max(row_entropy, column_entropy) if entropy else 0.0,
        np.sqrt(1 - np.exp(-2 * mutual_information)),
    )
