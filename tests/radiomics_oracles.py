"""Slow, literal versions of IBSI's definitions. Level 0 marks voxels outside the region."""

from collections import Counter
from itertools import product

import numpy as np
from scipy import ndimage


def list_offsets(is_volume):
    return [
        step for step in product((-1, 0, 1), repeat=3) if any(step) and (is_volume or not step[0])
    ]


def get_level(levels, index):
    return levels[tuple(index)] if ((index >= 0) & (index < levels.shape)).all() else 0


def compute_entropy(probabilities):
    probabilities = probabilities[probabilities > 0]
    return -(probabilities * np.log2(probabilities)).sum()


def compute_glcm_features(levels, offsets, level_count):
    p = np.zeros((level_count, level_count))
    for index, offset in product(np.argwhere(levels), offsets):
        if neighbour := get_level(levels, index + offset):
            p[levels[*index] - 1, neighbour - 1] += 1
    if not p.any():
        return None
    p = (p + p.T) / (2 * p.sum())
    i, j = np.indices(p.shape) + 1
    k, mean = abs(i - j), (i * p).sum()
    variance, difference_mean = ((i - mean) ** 2 * p).sum(), (k * p).sum()
    entropy, marginal_entropy = compute_entropy(p), compute_entropy(p.sum(0))
    independent_entropy = compute_entropy(np.outer(p.sum(0), p.sum(1)))
    return [
        p.max(),
        mean,
        variance,
        entropy,
        difference_mean,
        ((k - difference_mean) ** 2 * p).sum(),
        compute_entropy(np.bincount(k.ravel(), p.ravel())),
        ((i + j) * p).sum(),
        ((i + j - 2 * mean) ** 2 * p).sum(),
        compute_entropy(np.bincount((i + j).ravel(), p.ravel())),
        (p**2).sum(),
        (k**2 * p).sum(),
        difference_mean,
        (p / (1 + k)).sum(),
        (p / (1 + k / level_count)).sum(),
        (p / (1 + k**2)).sum(),
        (p / (1 + (k / level_count) ** 2)).sum(),
        (p[k > 0] / k[k > 0] ** 2).sum(),
        ((i - mean) * (j - mean) * p).sum() / variance if variance else 1,
        (i * j * p).sum(),
        *(((i + j - 2 * mean) ** power * p).sum() for power in (2, 3, 4)),
        (entropy - independent_entropy) / marginal_entropy if entropy else 0,
        np.sqrt(max(1 - np.exp(-2 * (independent_entropy - entropy)), 0)),
    ]


def compute_size_features(items, voxel_count):
    """Return the 17 features of a list of (level, size), one per run, zone or voxel."""
    i, j = np.array(items, float).T
    level_squares, size_squares = (sum(n**2 for n in Counter(x).values()) for x in (i, j))
    p = np.array(list(Counter(items).values())) / len(items)
    exponents = [(0, -2), (0, 2), (-2, 0), (2, 0), (-2, -2), (2, -2), (-2, 2), (2, 2)]
    return [
        *((i**a * j**b).mean() for a, b in exponents),
        level_squares / len(items),
        level_squares / len(items) ** 2,
        size_squares / len(items),
        size_squares / len(items) ** 2,
        len(items) / voxel_count,
        i.var(),
        j.var(),
        compute_entropy(p),
        (p**2).sum(),
    ]


def list_runs(levels, offsets):
    runs = []
    for index, offset in product(np.argwhere(levels), np.array(offsets)):
        if get_level(levels, index - offset) != (level := levels[*index]):
            length = 1
            while get_level(levels, index + length * offset) == level:
                length += 1
            runs.append((level, length))
    return runs


def list_zones(levels, mask, is_volume):
    """Return (level, size, distance) of each zone."""
    structure, cross = np.ones((3, 3, 3)), ndimage.generate_binary_structure(3, 1)
    if not is_volume:
        structure[[0, 2]] = cross[[0, 2]] = 0
    distances = np.zeros(mask.shape, int)
    while mask.any():
        distances += mask
        mask = ndimage.binary_erosion(mask, cross)
    zones = []
    for level in np.unique(levels[levels > 0]):
        labels, count = ndimage.label(levels == level, structure)
        zones += [
            (level, (labels == label).sum(), distances[labels == label].min())
            for label in range(1, count + 1)
        ]
    return zones


def list_neighbours(levels, offsets):
    """Return each voxel's level, and those of its neighbours in the region."""
    return [
        (levels[*index], [n for offset in offsets if (n := get_level(levels, index + offset))])
        for index in np.argwhere(levels)
    ]


def compute_ngtdm_features(neighbourhoods):
    counts, s = Counter(), Counter()
    for level, neighbours in neighbourhoods:
        if neighbours:
            counts[level] += 1
            s[level] += abs(level - np.mean(neighbours))
    if not counts:
        return None
    total, pairs = counts.total(), list(product(counts, repeat=2))
    p = {level: count / total for level, count in counts.items()}
    weighted_sum = sum(p[i] * s[i] for i in p)
    contrast = sum(p[i] * p[j] * (i - j) ** 2 for i, j in pairs)
    return [
        1 / weighted_sum,
        contrast / (len(p) * (len(p) - 1)) * s.total() / total,
        weighted_sum / sum(abs(i * p[i] - j * p[j]) for i, j in pairs),
        sum(abs(i - j) * (p[i] * s[i] + p[j] * s[j]) / (p[i] + p[j]) for i, j in pairs) / total,
        sum((p[i] + p[j]) * (i - j) ** 2 for i, j in pairs) / s.total(),
    ]


def compute_texture_features(levels, mask, aggregation):
    """Return the features of each matrix family of a volume of `levels`."""
    is_volume = aggregation.startswith("3d")
    offsets = list_offsets(is_volume)
    directions = [offset for offset in offsets if offset > (0, 0, 0)]
    groups = [directions] if aggregation.endswith("merge") else [[d] for d in directions]
    parts = [(levels, mask)]
    if aggregation.startswith("2d"):
        parts = [(levels[[z]], mask[[z]]) for z in range(len(levels)) if levels[z].any()]
    rows = {family: [] for family in ("glcm", "glrlm", "glszm", "gldzm", "ngtdm", "ngldm")}
    for part, part_mask in parts:
        voxel_count = np.count_nonzero(part)
        for group in groups:
            rows["glcm"].append(compute_glcm_features(part, group, levels.max()))
            runs = list_runs(part, group)
            rows["glrlm"].append(compute_size_features(runs, voxel_count * len(group))[:16])
        zones = list_zones(part, part_mask, is_volume)
        for family, column in (("glszm", 1), ("gldzm", 2)):
            items = [(zone[0], zone[column]) for zone in zones]
            rows[family].append(compute_size_features(items, voxel_count)[:16])
        neighbourhoods = list_neighbours(part, offsets)
        rows["ngtdm"].append(compute_ngtdm_features(neighbourhoods))
        items = [(level, 1 + neighbours.count(level)) for level, neighbours in neighbourhoods]
        rows["ngldm"].append(compute_size_features(items, voxel_count))
    return {family: np.mean(list(filter(None, rows[family])), axis=0) for family in rows}
