"""Slow reference implementations of the definitions. They share no code with the package."""

from fractions import Fraction
from functools import cache
from itertools import combinations, product
from math import cos, floor, hypot, radians, sin
from operator import add

import numpy as np

import napari_binatex as bt

PAIR_OFFSETS = ((1, 0), (0, 1), (1, 1), (1, -1))
GLCM_OFFSETS = {0: (0, 1), 45: (-1, 1), 90: (-1, 0), 135: (-1, -1)}


def count_neighbourhoods(image, region):
    ones, totals = np.zeros((2, 81), int)
    for y, x in product(range(1, len(image) - 1), range(1, image.shape[1] - 1)):
        if region[y - 1 : y + 2, x - 1 : x + 2].all():
            sums = [int(image[y + a, x + b]) + int(image[y - a, x - b]) for a, b in PAIR_OFFSETS]
            j = np.dot(sums, (27, 9, 3, 1))
            totals[j] += 1
            ones[j] += image[y, x]
    return ones, totals


def compute_torus_energy(images, beta):
    products = [images * np.roll(images, step, (-2, -1)) for step in PAIR_OFFSETS]
    return sum(
        weight * term.sum((-2, -1)) for weight, term in zip(beta, [images, *products], strict=True)
    )


def round_half_away(value):
    return int(np.sign(value) * floor(round(abs(value), 9) + 0.5))


def make_ray(degrees, radius, axes, spacing):
    """Return the offsets of a ray in the plane whose rows and columns are `axes`."""
    angle, (row_axis, column_axis) = radians(degrees), axes
    offsets = set()
    for t in range(radius + 1):
        offset = [0] * len(spacing)
        offset[row_axis] = round_half_away(-t * sin(angle) / spacing[row_axis])
        offset[column_axis] = round_half_away(t * cos(angle) / spacing[column_axis])
        offsets.add(tuple(offset))
    return offsets


def make_ring(radius, spacing):
    offsets = product(range(-radius, radius + 1), repeat=len(spacing))
    return [
        position
        for position in offsets
        if round_half_away(hypot(*np.multiply(position, spacing))) == radius
    ]


def list_directions(relation, ndim):
    steps = [(0,) * (ndim - 2) + GLCM_OFFSETS[angle] for angle in relation.angles]
    if ndim == 3 and len(steps) == 4:
        steps += [(1, y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    return steps


@cache
def make_stencils(relation, spacing):
    if isinstance(relation, bt.MC):
        return make_ring(relation.inner, spacing), make_ring(relation.outer, spacing)
    return [
        [make_ray(15 * k, relation.radius, axes, spacing) for k in range(24)]
        for axes in combinations(range(len(spacing)), 2)
    ]


def generate_pairs(level_by_position, centre, relation, spacing):
    """Yield (matrix, row level, column level) for one centre, given {position: level}."""

    def compute_mean(offsets):
        positions = [tuple(map(add, centre, offset)) for offset in offsets]
        values = [
            level_by_position[position] for position in positions if position in level_by_position
        ]
        return Fraction(sum(values), len(values)) if values else None

    def round_to_level(value):
        return floor(value + Fraction(1, 2))

    if isinstance(relation, bt.GLCM):
        for matrix_index, step in enumerate(list_directions(relation, len(spacing))):
            if (
                neighbour := compute_mean([[component * relation.distance for component in step]])
            ) is not None:
                yield matrix_index, level_by_position[centre], round_to_level(neighbour)
                yield matrix_index, round_to_level(neighbour), level_by_position[centre]
    elif isinstance(relation, bt.MC):
        inner, outer = map(compute_mean, make_stencils(relation, spacing))
        if None not in (inner, outer):
            yield 0, round_to_level(inner), round_to_level(outer)
    else:
        for plane_rays in make_stencils(relation, spacing):
            ray_means = list(map(compute_mean, plane_rays))
            sectors = [
                round_to_level(
                    (
                        ray_means[k]
                        + 2 * ray_means[k + 1]
                        + 2 * ray_means[k + 2]
                        + ray_means[(k + 3) % 24]
                    )
                    / 6
                )
                for k in range(0, 24, 3)
            ]
            for n in range(8):
                yield 0, sectors[n], sectors[(n + 1) % 8]


def compute_matrices(grey, relation, levels, region=None, centres=None, spacing=None):
    """Return the co-occurrence matrices of a plane or a volume."""
    region = np.ones(grey.shape, bool) if region is None else region
    spacing = (1,) * grey.ndim if spacing is None else tuple(np.divide(spacing, min(spacing)))
    matrix_count = len(list_directions(relation, grey.ndim)) if isinstance(relation, bt.GLCM) else 1
    counts = np.zeros((matrix_count, levels, levels), int)
    level_by_position = dict(
        zip(map(tuple, np.argwhere(region).tolist()), grey[region].tolist(), strict=True)
    )
    for centre in np.argwhere(region if centres is None else region & centres).tolist():
        for cell in generate_pairs(level_by_position, tuple(centre), relation, spacing):
            counts[cell] += 1
    return counts


def compute_features(counts):
    """Return the six features, averaged over the matrices that have pairs."""
    rows = []
    for p in (matrix / matrix.sum() for matrix in counts if matrix.any()):
        i, j = np.indices(p.shape)
        di, dj = i - (i * p).sum(), j - (j * p).sum()
        std_product = np.sqrt((di**2 * p).sum() * (dj**2 * p).sum())
        is_constant = np.count_nonzero(p.sum(0)) == 1 or np.count_nonzero(p.sum(1)) == 1
        rows.append(
            [
                (p**2).sum(),
                -(p[p > 0] * np.log2(p[p > 0])).sum(),
                ((i - j) ** 2 * p).sum(),
                (di**2 * p).sum(),
                1 if is_constant else (di * dj * p).sum() / std_product,
                (p / (1 + (i - j) ** 2)).sum(),
            ]
        )
    return np.mean(rows, 0) if rows else np.full(6, np.nan)
