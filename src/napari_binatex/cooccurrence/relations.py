"""Relations: the stencils around a centre pixel, and which of their means are paired."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product
from math import comb, cos, lcm, prod, radians, sin
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.validation import check_integer

# Offsets as (plane, row, column). In 2-D the first is always 0.
type Stencil = list[tuple[int, ...]]
# A pixel's size along two or three axes, in units of the smallest.
type Spacing = tuple[float, ...]
# The weight of each stencil index in one mean.
type StencilWeights = dict[int, int]

MAX_RADIUS = 64
MAX_DISTANCE = 1024
_DIRECTIONS = {0: (0, 0, 1), 45: (0, -1, 1), 90: (0, -1, 0), 135: (0, -1, -1)}
_INTERPLANE_DIRECTIONS = list(product([1], [-1, 0, 1], [-1, 0, 1]))
_RAY_COUNT = 24
_SECTOR_COUNT = 8
# The weights of the rays in a sector. Its last ray is the next sector's first.
_SECTOR_WEIGHTS = (1, 2, 2, 1)


class Relation(ABC):
    """Base class of GLCM, MC and MR."""

    # Whether each pair also counts in reverse.
    symmetric: ClassVar[bool] = False
    # Whether a map's window must contain both pixels of a pair, not only the centre.
    is_clipped_by_window: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The prefix of this relation's column names."""

    @abstractmethod
    def make_stencils(self, spacing: Spacing) -> list[Stencil]:
        """Return the sets of offsets around a centre whose pixels are averaged."""

    @abstractmethod
    def list_pairs(self, ndim: int) -> list[tuple[int, int, int]]:
        """Return (matrix, row mean, column mean) for each pair that a centre adds."""

    def get_mean_weights(self, stencil_count: int) -> list[StencilWeights]:
        """Return the stencil weights of each mean. By default, there is one mean per stencil."""
        return [{index: 1} for index in range(stencil_count)]


@dataclass(frozen=True)
class GLCM(Relation):
    """Haralick's grey-level co-occurrence: a pixel and the one at an offset, both ways.

    Parameters
    ----------
    distance : int
        The offset's length in pixels along each axis that it moves on, regardless of the spacing.
    angles : sequence of 0, 45, 90 or 135
        Degrees anticlockwise from the right. Each gives a matrix. In a volume, all four stand
        for all 13 directions: these first, then the nine to the next plane.

    References
    ----------
    Haralick, Shanmugam and Dinstein (1973), IEEE Trans. Syst. Man Cybern. 3, 610-621.
    Zwanenburg et al. (2020), Radiology 295, 328-338, for volumes.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> bt.cooccurrence(np.eye(12), bt.GLCM(2, angles=[0, 90]), levels=4).shape
    (2, 4, 4)
    """

    distance: int = 1
    angles: Sequence[int] = (0, 45, 90, 135)
    symmetric = True
    is_clipped_by_window = True

    def __post_init__(self) -> None:
        check_integer("distance", self.distance, 1, MAX_DISTANCE)
        angles = np.ravel(self.angles).tolist()
        if not angles or not set(angles) <= set(_DIRECTIONS) or len(set(angles)) < len(angles):
            raise ValueError(f"angles must be some of 0, 45, 90 and 135, not {self.angles!r}.")
        object.__setattr__(self, "angles", tuple(map(int, angles)))

    @property
    def name(self) -> str:
        angle_suffix = (
            "" if len(self.angles) == 4 else "".join(f"_{angle}" for angle in self.angles)
        )
        return f"glcm_{self.distance}{angle_suffix}"

    def _list_directions(self, ndim: int) -> Stencil:
        in_plane: Stencil = [_DIRECTIONS[angle] for angle in self.angles]
        return (
            [*in_plane, *_INTERPLANE_DIRECTIONS] if ndim == 3 and len(in_plane) == 4 else in_plane
        )

    def make_stencils(self, spacing: Spacing) -> list[Stencil]:
        offsets = np.multiply(self._list_directions(len(spacing)), self.distance).tolist()
        return [[(0, 0, 0)], *([tuple(offset)] for offset in offsets)]

    def list_pairs(self, ndim: int) -> list[tuple[int, int, int]]:
        return [(index, 0, index + 1) for index in range(len(self._list_directions(ndim)))]


@dataclass(frozen=True)
class MC(Relation):
    """Ito, Kim and Salcedo's circular means: an inner ring's mean against an outer ring's.

    Parameters
    ----------
    inner, outer : int
        The radii of the rings, in units of the smallest spacing. In a volume they are shells.

    References
    ----------
    Ito, Kim and Salcedo, Classificação de texturas invariante a rotação usando matriz de
    co-ocorrência.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> bt.cooccurrence(np.eye(12), bt.MC(1, 3), levels=4).shape
    (1, 4, 4)
    """

    inner: int = 2
    outer: int = 5

    def __post_init__(self) -> None:
        check_integer("inner", self.inner, 0, MAX_RADIUS - 1)
        check_integer("outer", self.outer, self.inner + 1, MAX_RADIUS)

    @property
    def name(self) -> str:
        return f"mc_{self.inner}_{self.outer}"

    def make_stencils(self, spacing: Spacing) -> list[Stencil]:
        axis_offsets = np.arange(-int(self.outer), int(self.outer) + 1)
        planes = axis_offsets if len(spacing) == 3 else [0]
        offsets = np.stack(
            np.meshgrid(planes, axis_offsets, axis_offsets, indexing="ij"), -1
        ).reshape(-1, 3)
        lengths = _round_half_away(np.linalg.norm(offsets[:, -len(spacing) :] * spacing, axis=1))
        return [
            list(map(tuple, offsets[lengths == radius].tolist()))
            for radius in (self.inner, self.outer)
        ]

    def list_pairs(self, ndim: int) -> list[tuple[int, int, int]]:
        return [(0, 0, 1)]


@dataclass(frozen=True)
class MR(Relation):
    """Ito, Kim and Salcedo's radial means: each of eight sectors against the next.

    Parameters
    ----------
    radius : int
        The length of the 24 rays, in units of the smallest spacing. In a volume, the counts
        of the three planes through each centre are added.

    References
    ----------
    Ito, Kim and Salcedo, Classificação de texturas invariante a rotação usando matriz de
    co-ocorrência.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> bt.cooccurrence(np.eye(12), bt.MR(3), levels=4).shape
    (1, 4, 4)
    """

    radius: int = 4

    def __post_init__(self) -> None:
        check_integer("radius", self.radius, 1, MAX_RADIUS)

    @property
    def name(self) -> str:
        return f"mr_{self.radius}"

    def make_stencils(self, spacing: Spacing) -> list[Stencil]:
        distances = np.arange(self.radius + 1)
        rays = []
        for row_axis, column_axis in combinations(range(-len(spacing), 0), 2):
            for angle in map(radians, range(0, 360, 360 // _RAY_COUNT)):
                offsets = np.zeros((len(distances), 3), int)
                offsets[:, row_axis] = _round_half_away(-distances * sin(angle) / spacing[row_axis])
                offsets[:, column_axis] = _round_half_away(
                    distances * cos(angle) / spacing[column_axis]
                )
                rays.append(sorted(set(map(tuple, offsets.tolist()))))
        return rays

    def get_mean_weights(self, stencil_count: int) -> list[StencilWeights]:
        return [
            {
                plane_start + (first_ray + k) % _RAY_COUNT: weight
                for k, weight in enumerate(_SECTOR_WEIGHTS)
            }
            for plane_start in range(0, stencil_count, _RAY_COUNT)
            for first_ray in range(0, _RAY_COUNT, _RAY_COUNT // _SECTOR_COUNT)
        ]

    def list_pairs(self, ndim: int) -> list[tuple[int, int, int]]:
        plane_starts = range(0, _SECTOR_COUNT * comb(ndim, 2), _SECTOR_COUNT)
        return [
            (0, plane_start + n, plane_start + (n + 1) % _SECTOR_COUNT)
            for plane_start in plane_starts
            for n in range(_SECTOR_COUNT)
        ]


def _round_half_away(values: np.ndarray) -> np.ndarray:
    """Round halves away from zero, including sines that floating point puts just below 1/2."""
    return np.rint(values * (1 + 1e-9)).astype(int)


def as_relation(relation: Any) -> Relation:
    if not isinstance(relation, Relation):
        raise TypeError(f"A relation is GLCM(), MC() or MR(), not {relation!r}.")
    return relation


class StencilLayout(NamedTuple):
    """A relation as flat arrays for kernels. Ragged item k is `starts[k]:starts[k + 1]`."""

    offsets: np.ndarray  # (plane, row, column) of every stencil's pixels.
    offset_starts: np.ndarray
    terms: np.ndarray  # (stencil, weight) terms of every mean.
    term_starts: np.ndarray
    # Where no stencil is clipped, a mean is one weighted sum of taps over a divisor.
    taps: np.ndarray  # (plane, row, column, weight).
    tap_starts: np.ndarray
    divisors: np.ndarray
    # The largest product of a mean's total weight and the sizes of its stencils.
    max_denominator: int
    pairs: np.ndarray
    matrix_count: int
    radius: int  # Maximum absolute offset along rows and columns.
    plane_radius: int  # Maximum absolute offset across planes.

    @property
    def halo(self) -> tuple[int, int, int]:
        return self.plane_radius, self.radius, self.radius


@lru_cache(maxsize=64)
def get_stencil_layout(relation: Relation, spacing: Spacing = (1.0, 1.0)) -> StencilLayout:
    """Return the layout of `relation` for planes or, if `spacing` has three values, volumes."""
    stencils = relation.make_stencils(spacing)
    mean_weights = relation.get_mean_weights(len(stencils))
    pairs = relation.list_pairs(len(spacing))
    taps = []
    divisors = []
    for stencil_weights in mean_weights:
        # Integer weights, scaled by the least common multiple of the stencil sizes.
        common_multiple = lcm(*(len(stencils[index]) for index in stencil_weights))
        weights: Counter[tuple[int, ...]] = Counter()
        for index, weight in stencil_weights.items():
            weights.update(
                dict.fromkeys(stencils[index], weight * common_multiple // len(stencils[index]))
            )
        taps.append([(*offset, weight) for offset, weight in weights.items()])
        divisors.append(weights.total())
    offsets, offset_starts = _flatten_ragged(stencils)
    matrix_count = pairs[-1][0] + 1
    radius = int(abs(offsets[:, 1:]).max())
    plane_radius = int(abs(offsets[:, 0]).max())
    return StencilLayout(
        offsets,
        offset_starts,
        *_flatten_ragged([list(stencil_weights.items()) for stencil_weights in mean_weights]),
        *_flatten_ragged(taps),
        np.array(divisors, np.int64),
        max(
            sum(weights.values()) * prod(len(stencils[index]) for index in weights)
            for weights in mean_weights
        ),
        np.array(pairs, np.int64),
        matrix_count,
        radius,
        plane_radius,
    )


def _flatten_ragged(parts: Sequence[Sequence[Any]]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(parts, dtype=np.int64), np.cumsum([0, *map(len, parts)], dtype=np.int64)


def get_relation_names(relations: Any) -> list[str]:
    """Return the names of one relation or of a sequence of relations."""
    return [relation.name for relation in np.ravel(np.array(relations, object))]
