"""The features of the six matrix families, under IBSI's aggregation methods.

Each kernel adds the features of its non-empty matrices to `totals`, whose last entry counts them.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product

import numpy as np
from numpy import uint64

from ..cooccurrence.haralick_features import (
    DIFFERENCE_MARGINAL,
    HOMOGENEITY_WEIGHTS,
    ROW_MARGINAL,
    SUM_MARGINAL,
    compute_marginal_features,
    compute_paper_features,
    get_log_table,
    look_up_n_log_n,
)
from ..core.jit import kernel
from .preprocessing import Region
from .texture_matrices import (
    compute_zone_distances,
    count_pairs,
    count_zones,
    label_zones,
    sum_tone_differences,
)

_COLUMN_SUFFIXES = {
    "glcm": (
        "cm",
        "joint_max joint_avg joint_var joint_entr diff_avg diff_var diff_entr sum_avg sum_var "
        "sum_entr energy contrast dissimilarity inv_diff inv_diff_norm inv_diff_mom "
        "inv_diff_mom_norm inv_var corr auto_corr clust_tend clust_shade clust_prom info_corr1 "
        "info_corr2",
    ),
    "glrlm": (
        "rlm",
        "sre lre lgre hgre srlge srhge lrlge lrhge glnu glnu_norm rlnu rlnu_norm r_perc gl_var "
        "rl_var rl_entr",
    ),
    "glszm": (
        "szm",
        "sze lze lgze hgze szlge szhge lzlge lzhge glnu glnu_norm zsnu zsnu_norm z_perc gl_var "
        "zs_var zs_entr",
    ),
    "gldzm": (
        "dzm",
        "sde lde lgze hgze sdlge sdhge ldlge ldhge glnu glnu_norm zdnu zdnu_norm z_perc gl_var "
        "zd_var zd_entr",
    ),
    "ngtdm": ("ngt", "coarseness contrast busyness complexity strength"),
    "ngldm": (
        "ngl",
        "lde hde lgce hgce ldlge ldhge hdlge hdhge glnu glnu_norm dcnu dcnu_norm dc_perc gl_var "
        "dc_var dc_entr dc_energy",
    ),
}
TEXTURE_COLUMNS = {
    family: [f"{prefix}_{suffix}" for suffix in suffixes.split()]
    for family, (prefix, suffixes) in _COLUMN_SUFFIXES.items()
}
_TOTALS_LENGTH = max(map(len, TEXTURE_COLUMNS.values())) + 1
# IBSI's coarseness of a region without grey tone differences.
_MAX_COARSENESS = 1e6


def compute_texture_features(region: Region, families: tuple[str, ...]) -> np.ndarray:
    """Return the `TEXTURE_COLUMNS` of `families`, concatenated."""
    voxel_levels, histogram = region.discretization
    levels = histogram.nonzero()[0]
    ranks = voxel_levels
    if len(levels) < len(histogram):
        ranks = _assign_ranks(voxel_levels, levels)
    merge_directions = region.options.aggregation.endswith("merge")
    all_totals = np.zeros((len(families), _TOTALS_LENGTH))
    totals = dict(zip(families, all_totals, strict=True))
    for mask, intensity_mask, ndim in _split_region(region):
        indices = intensity_mask.ravel().nonzero()[0].astype(np.uint32)
        part_ranks, ranks = ranks[: len(indices)], ranks[len(indices) :]
        _add_texture_features(totals, part_ranks, indices, levels, mask, ndim, merge_directions)
    return (all_totals / all_totals[:, -1:])[_get_feature_mask(families)]


@cache
def _get_feature_mask(families: tuple[str, ...]) -> np.ndarray:
    """Return which entries of each family's totals are its features."""
    feature_counts = np.array([len(TEXTURE_COLUMNS[family]) for family in families])
    return np.arange(_TOTALS_LENGTH) < feature_counts[:, None]


@kernel
def _assign_ranks(voxel_levels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the index of each voxel's level in `levels`."""
    level_ranks = np.empty(levels[-1] + 1, np.uint16)
    for rank in range(len(levels)):
        level_ranks[levels[rank]] = rank
    ranks = np.empty(len(voxel_levels), np.uint16)
    for k in range(len(ranks)):
        ranks[k] = level_ranks[voxel_levels[k]]
    return ranks


def _split_region(region: Region) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield both padded masks of each part that has its own matrices, and the neighbours' ndim."""
    aggregation = region.options.aggregation
    ndim = region.mask.ndim if aggregation.startswith("3d") else 2
    mask = intensity_mask = _pad_mask(region.mask, ndim)
    if region.intensity_mask is not region.mask:
        intensity_mask = _pad_mask(region.intensity_mask, ndim)
    if aggregation.startswith("2d") and mask.ndim == 3:
        for plane in np.flatnonzero(intensity_mask.any((1, 2))):
            yield mask[plane], intensity_mask[plane], ndim
    else:
        yield mask, intensity_mask, ndim


def _pad_mask(mask: np.ndarray, ndim: int) -> np.ndarray:
    """Pad the last `ndim` axes by one voxel. `np.pad` takes ten times as long on a small mask."""
    padded = np.zeros((*mask.shape[:-ndim], *[length + 2 for length in mask.shape[-ndim:]]), bool)
    padded[(slice(None),) * (mask.ndim - ndim) + (slice(1, -1),) * ndim] = mask
    return padded


@lru_cache(1024)
def _get_offsets(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending strides of an array of `shape`, and the offsets of its directions."""
    strides = np.cumprod((1, *shape[:0:-1]))
    offsets = np.array(list(product((-1, 0, 1), repeat=len(shape)))) @ strides
    return strides, np.sort(offsets[offsets > 0]).astype(np.uint32)


def _add_texture_features(
    totals: dict[str, np.ndarray],
    ranks: np.ndarray,
    indices: np.ndarray,
    levels: np.ndarray,
    mask: np.ndarray,
    ndim: int,
    merge_directions: bool,
) -> None:
    """Add the features of one slice or volume to the `totals` of each family."""
    shape, voxel_count = mask.shape[-ndim:], len(indices)
    strides, offsets = _get_offsets(shape)
    log_table = get_log_table()
    with_zones = "glszm" in totals or "gldzm" in totals
    cells, starts, runs, dependences, parents = count_pairs(
        ranks, indices, offsets, levels, max(shape) - 2, mask.size, merge_directions, with_zones
    )
    if "glcm" in totals:
        _add_glcm_features(cells, starts, levels.item(-1) + 1, log_table, totals["glcm"])
    if "glrlm" in totals:
        lengths = np.arange(1.0, runs.shape[1] + 1)
        visit_count = voxel_count * len(offsets) // len(runs)
        _add_size_features(runs, lengths, levels, visit_count, log_table, totals["glrlm"])
    if with_zones:
        zone_ranks, zone_sizes = label_zones(parents, ranks, indices)
        if "glszm" in totals:
            matrix, sizes = count_zones(zone_ranks, zone_sizes, len(levels))
            _add_size_features(matrix, sizes, levels, voxel_count, log_table, totals["glszm"])
        if "gldzm" in totals:
            zone_distances = compute_zone_distances(
                mask.ravel(), strides, parents, indices, len(zone_ranks)
            )
            matrix, distances = count_zones(zone_ranks, zone_distances, len(levels))
            _add_size_features(matrix, distances, levels, voxel_count, log_table, totals["gldzm"])
    if "ngtdm" in totals:
        voxel_counts, differences = sum_tone_differences(ranks, indices, levels, strides, mask.size)
        _add_ngtdm_features(voxel_counts, differences, levels, totals["ngtdm"])
    if "ngldm" in totals:
        sizes = np.arange(1.0, dependences.shape[1] + 1)
        _add_size_features(dependences, sizes, levels, voxel_count, log_table, totals["ngldm"])


@kernel
def _add_glcm_features(
    cells: np.ndarray,
    starts: np.ndarray,
    level_count: int,
    log_table: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add IBSI's 25 features, which extend Haralick's 13 and number the levels from 1."""
    marginal_counts = np.empty((DIFFERENCE_MARGINAL + 1, 2 * level_count - 1), uint64)
    marginals = np.empty(marginal_counts.shape)
    for m in range(len(starts) - 1):
        if starts[m] == starts[m + 1]:
            continue
        marginal_counts[:] = 0
        total = max_count = squared_sum = n_log_n_sum = 0.0
        for k in range(uint64(starts[m]), uint64(starts[m + 1])):
            row, column, pair_count = cells[k, 0], cells[k, 1], cells[k, 2]
            marginal_counts[ROW_MARGINAL, row] += pair_count
            marginal_counts[ROW_MARGINAL, column] += pair_count
            marginal_counts[SUM_MARGINAL, row + column] += pair_count + pair_count
            marginal_counts[DIFFERENCE_MARGINAL, column - row] += pair_count + pair_count
            # The symmetric matrix has each pair in two cells, or twice in a diagonal one.
            count = np.int64(pair_count) << (row == column)
            total += 2 * np.int64(pair_count)
            max_count = max(max_count, count)
            squared_sum += 2.0 * np.int64(pair_count) * count
            n_log_n_sum += (1 + (row != column)) * look_up_n_log_n(count, log_table)
        origin = np.int64(cells[starts[m], 0])  # Moments about it are exactly zero if flat.
        level_sum = square_sum = product_sum = homogeneity_sum = 0.0
        dissimilarity = inverse = inverse_norm = moment_norm = inverse_variance = 0.0
        for k in range(marginals.shape[1]):
            for marginal in range(len(marginals)):
                marginals[marginal, k] = marginal_counts[marginal, k] / total
        for k in range(level_count):
            level_sum += np.float64(marginal_counts[ROW_MARGINAL, k]) * (k - origin)
            square_sum += np.float64(marginal_counts[ROW_MARGINAL, k]) * (k - origin) ** 2
            probability = marginals[DIFFERENCE_MARGINAL, k]
            if probability:
                product_sum -= marginal_counts[DIFFERENCE_MARGINAL, k] * (k**2 / 2)
                homogeneity_sum += marginal_counts[DIFFERENCE_MARGINAL, k] * HOMOGENEITY_WEIGHTS[k]
                dissimilarity += probability * k
                inverse += probability / (1 + k)
                inverse_norm += probability * level_count / (level_count + k)
                moment_norm += probability * level_count**2 / (level_count**2 + k**2)
                inverse_variance += probability / k**2 if k else 0.0
        product_sum += square_sum  # 2ij = i² + j² - (i - j)².
        asm, entropy, contrast, variance, correlation, homogeneity = compute_paper_features(
            total,
            squared_sum,
            max(look_up_n_log_n(total, log_table) - n_log_n_sum, 0.0),
            homogeneity_sum,
            (level_sum, level_sum, square_sum, square_sum, product_sum),
        )
        (
            sum_average,
            sum_variance,
            sum_entropy,
            difference_variance,
            difference_entropy,
            imc1,
            imc2,
        ) = compute_marginal_features(marginals, True, entropy)
        shade = prominence = 0.0
        for k in range(marginals.shape[1]):
            shade += marginals[SUM_MARGINAL, k] * (k - sum_average) ** 3
            prominence += marginals[SUM_MARGINAL, k] * (k - sum_average) ** 4
        sum_average += 2
        features = (
            max_count / total,
            sum_average / 2,
            variance,
            entropy,
            dissimilarity,
            difference_variance,
            difference_entropy,
            sum_average,
            sum_variance,
            sum_entropy,
            asm,
            contrast,
            dissimilarity,
            inverse,
            inverse_norm,
            homogeneity,
            moment_norm,
            inverse_variance,
            correlation,
            (sum_variance + sum_average**2 - contrast) / 4,  # 4ij = (i + j)² - (i - j)².
            sum_variance,
            shade,
            prominence,
            imc1,
            imc2,
        )
        for k in range(len(features)):
            totals[k] += features[k]
        totals[-1] += 1


@kernel
def _add_size_features(
    matrices: np.ndarray,
    sizes: np.ndarray,
    levels: np.ndarray,
    voxel_count: int,
    log_table: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add the features that runs, zones, distances and dependences share.

    `matrices` is (matrices, `sizes`, `levels`). Only dependences report the last feature.
    """
    level_counts, size_counts = np.empty(len(levels)), np.empty(len(sizes))
    high_weights, low_weights = np.empty(len(levels)), np.empty(len(levels))
    for rank in range(len(levels)):
        high_weights[rank] = (levels[rank] + 1) ** 2
        low_weights[rank] = 1 / high_weights[rank]
    for m in range(len(matrices)):
        level_counts[:] = 0
        total = n_log_n_sum = squared_sum = 0.0
        small = large = low = high = small_low = small_high = large_low = large_high = 0.0
        for row in range(len(sizes)):
            row_count = row_low = row_high = 0.0
            for rank in range(len(levels)):
                count = np.float64(matrices[m, row, rank])
                level_counts[rank] += count
                row_count += count
                row_low += count * low_weights[rank]
                row_high += count * high_weights[rank]
                n_log_n_sum += look_up_n_log_n(matrices[m, row, rank], log_table)
                squared_sum += count**2
            size_counts[row], weight = row_count, sizes[row] ** 2
            total += row_count
            small, large = small + row_count / weight, large + row_count * weight
            low, high = low + row_low, high + row_high
            small_low, small_high = small_low + row_low / weight, small_high + row_high / weight
            large_low, large_high = large_low + row_low * weight, large_high + row_high * weight
        level_squares, level_variance = _summarize_marginal(level_counts, levels, total)
        size_squares, size_variance = _summarize_marginal(size_counts, sizes, total)
        features = (
            small / total,
            large / total,
            low / total,
            high / total,
            small_low / total,
            small_high / total,
            large_low / total,
            large_high / total,
            level_squares / total,
            level_squares / total**2,
            size_squares / total,
            size_squares / total**2,
            total / voxel_count,
            level_variance,
            size_variance,
            (look_up_n_log_n(total, log_table) - n_log_n_sum) / total,
            squared_sum / total**2,
        )
        for k in range(len(features)):
            totals[k] += features[k]
        totals[-1] += 1


@kernel
def _summarize_marginal(
    counts: np.ndarray, values: np.ndarray, total: float
) -> tuple[float, float]:
    """Return the sum of the squared `counts`, and the variance of `values` weighted by them."""
    squared_sum = value_sum = deviation_sum = 0.0
    for k in range(len(counts)):
        squared_sum += counts[k] ** 2
        value_sum += counts[k] * values[k]
    mean = value_sum / total
    for k in range(len(counts)):
        deviation_sum += counts[k] * (values[k] - mean) ** 2
    return squared_sum, deviation_sum / total


@kernel
def _add_ngtdm_features(
    voxel_counts: np.ndarray, differences: np.ndarray, levels: np.ndarray, totals: np.ndarray
) -> None:
    """Add the five features of an NGTDM. Where a denominator is zero, IBSI defines the value."""
    total = difference_sum = weighted_sum = 0.0
    level_count = 0
    for i in range(len(levels)):
        total += voxel_counts[i]
        difference_sum += differences[i]
        weighted_sum += voxel_counts[i] * differences[i]
        level_count += voxel_counts[i] > 0
    if total == 0:
        return
    # Sums over the unordered pairs of levels, weighted by counts instead of probabilities.
    contrast = imbalance = complexity = strength = 0.0
    for i in range(len(levels)):
        for j in range(i):
            n_i, n_j, distance = voxel_counts[i], voxel_counts[j], levels[i] - levels[j]
            if n_i and n_j:
                contrast += n_i * n_j * distance**2
                imbalance += abs((levels[i] + 1) * n_i - (levels[j] + 1) * n_j)
                complexity += distance * (n_i * differences[i] + n_j * differences[j]) / (n_i + n_j)
                strength += (n_i + n_j) * distance**2
    totals[0] += total / weighted_sum if weighted_sum else _MAX_COARSENESS
    totals[1] += (
        2 * contrast * difference_sum / (total**3 * max(level_count * (level_count - 1), 1))
    )
    totals[2] += weighted_sum / (2 * imbalance) if imbalance else 0.0
    totals[3] += 2 * complexity / total
    totals[4] += 2 * strength / (total * difference_sum) if difference_sum else 0.0
    totals[-1] += 1
