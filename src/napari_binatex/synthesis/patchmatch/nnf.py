"""The output at one pyramid level: its features (`Canvas`) and its nearest-neighbour field.

The field has a node on every second pixel of the canvas. A node stands for the patch at its
position, and stores the position of that patch's match in the exemplar.
"""

from typing import NamedTuple

import numpy as np

from ...core.jit import kernel
from ...core.parallel import map_parallel, run_parallel
from ...core.sampling import compute_distance_transform
from ...core.simd import allocate_zeros
from .array_ops import compute_strides, reduce_neighbours, sum_boxes
from .exemplar import INVALID_PATCH, PatchIndex

# Weights of pixels in the patch distance. A high one for known pixels joins a fill to its context.
FREE_WEIGHT = 4
_KNOWN_WEIGHT = 24
# Number of canvas pixels per parallel task.
_CHUNK_SIZE = 1 << 18
# Pixels between nodes. A smaller spacing gives more votes per pixel, and takes longer.
_NODE_SPACING = 2
# Approximate number of nodes per parallel task. Blocks depend on the shape alone, and read each
# other's matches from the previous iteration, so the result does not depend on the thread count.
_BLOCK_SIZE = 1 << 14


class KnownFeatures(NamedTuple):
    """The conditioning data at one level."""

    features: np.ndarray
    coverage: np.ndarray  # The known fraction of each pixel.


class Canvas:
    """The features being synthesised, with margins for patches that cross the edges.

    If `seamless`, the margins are periodic copies. The weight of known pixels is halved at
    `context_distance` from the free ones.
    """

    def __init__(
        self,
        channel_count: int,
        free: np.ndarray,
        known: KnownFeatures | None,
        margins: np.ndarray,
        seamless: bool,
        context_distance: float = np.inf,
    ) -> None:
        self.margins = margins
        self.seamless = seamless
        self.inner_box = tuple(slice(m, m + n) for m, n in zip(margins, free.shape, strict=True))
        self.shape = tuple((free.shape + 2 * margins).tolist())
        self.strides = compute_strides(self.shape)
        self.free = self._add_margins(free)
        self.features = allocate_zeros((channel_count, *self.shape))
        size = self.free.size
        self.chunks = [(k, min(k + _CHUNK_SIZE, size)) for k in range(0, size, _CHUNK_SIZE)]
        # Empty without known pixels, to save memory.
        self.known_features = self.confidence = np.empty(0, np.uint8)
        self.known_weights = allocate_zeros(self.shape)
        weights = free * np.uint8(FREE_WEIGHT)
        if known is not None:
            confidence = _compute_confidence(known.coverage)
            distances = compute_distance_transform(free)[0].clip(1) - np.float32(1)
            relevance = 1 / (1 + (distances / context_distance) ** 2)
            known_weights = np.ceil(_KNOWN_WEIGHT * confidence * relevance).astype(np.uint8)
            self.known_features = self._add_margins(known.features)
            self.confidence = self._add_margins(
                np.where(free, 255 * confidence, 255).astype(np.uint8)
            )
            self.features[:] = self.known_features
            self.known_weights = self._add_margins(known_weights)
            weights = known_weights + (weights * (1 - confidence)).round().astype(np.uint8)
        self.weights = self._add_margins(weights)
        self.wrap_margins(self.weights)
        self.wrap_margins(self.features)

    def _add_margins(self, array: np.ndarray) -> np.ndarray:
        padded = allocate_zeros((*array.shape[:-3], *self.shape), array.dtype)
        planes, rows, columns = self.inner_box
        padded[..., planes, rows, columns] = array
        return padded

    def wrap_margins(self, array: np.ndarray) -> None:
        for axis, (margin, inner) in enumerate(zip(self.margins, self.inner_box, strict=True)):
            if self.seamless and margin:
                lines = np.moveaxis(array, axis - 3, 0)
                outside = np.r_[:margin, inner.stop : len(lines)]
                lines[outside] = lines[margin + (outside - margin) % (inner.stop - margin)]

    def copy_known_weights(self) -> np.ndarray:
        """Return new weights that are zero at free pixels."""
        return self._add_margins(self.known_weights[self.inner_box])

    def compute_histogram(self, votes: np.ndarray) -> np.ndarray:
        """Return the (channels, 256) counts of the votes at free pixels."""
        flat_votes = votes.reshape(len(votes), -1)

        def count_chunk(chunk: tuple[int, int]) -> np.ndarray:
            counts = np.zeros((len(votes), 256), np.int64)
            _count_free_votes(flat_votes, self.free.ravel(), *chunk, counts)
            return counts

        return np.sum(list(map_parallel(count_chunk, self.chunks)), 0)

    def update_features(self, votes: np.ndarray, tables: np.ndarray) -> None:
        """Map the votes through (channels, 256) `tables`, and blend in the known features."""
        flat_votes = votes.reshape(len(votes), -1)
        features = self.features.reshape(flat_votes.shape)
        known_features = self.known_features.reshape(len(votes), -1)
        confidence = self.confidence.ravel()

        def blend_chunk(chunk: tuple[int, int]) -> None:
            _blend_features(flat_votes, tables, known_features, confidence, *chunk, features)

        run_parallel(blend_chunk, self.chunks)
        self.wrap_margins(self.features)


def _compute_confidence(coverage: np.ndarray) -> np.ndarray:
    """Return the confidence in each pixel's known features, from 0 to 1.

    It is the coverage relative to its local maximum. So the boundary of a solid hole gets about
    0.5, and an isolated known pixel gets 1, even if it is a small part of a coarse pixel.
    """
    axes = [axis for axis, length in enumerate(coverage.shape) if length > 1]
    local_maximum = reduce_neighbours(coverage, axes, np.maximum)
    return coverage / np.maximum(local_maximum, np.float32(1e-9))


@kernel
def _count_free_votes(
    votes: np.ndarray, free: np.ndarray, start: int, stop: int, counts: np.ndarray
) -> None:
    """Add the (channels, pixels) votes at free pixels from `start` to `stop` to `counts`."""
    for channel in range(len(votes)):
        for pixel in range(np.uint64(start), np.uint64(stop)):
            counts[channel, votes[channel, pixel]] += free[pixel]


@kernel
def _blend_features(
    votes: np.ndarray,
    tables: np.ndarray,
    known_features: np.ndarray,
    confidence: np.ndarray,
    start: int,
    stop: int,
    features: np.ndarray,
) -> None:
    """Look up (channels, pixels) votes, and mix in `known_features` by `confidence` / 255."""
    for channel in range(len(votes)):
        for pixel in range(np.uint64(start), np.uint64(stop)):
            value = np.int32(tables[channel, votes[channel, pixel]])
            if len(confidence):
                weight = confidence[pixel]
                value = (value * (255 - weight) + known_features[channel, pixel] * weight) // 255
            features[channel, pixel] = value


class FieldOffsets(NamedTuple):
    """Flat offsets to the parts of a patch on the canvas, and to the neighbours of a node."""

    feature_runs: np.ndarray
    pixel_runs: np.ndarray  # The same without the channel stride, for weights and masks.
    lane_mask: np.ndarray  # Per byte of each run: 1 if it is in the patch.
    key_offsets: np.ndarray
    neighbours: np.ndarray
    neighbour_shifts: np.ndarray  # The offset in the exemplar of a coherent neighbour's match.


class NearestNeighbourField:
    """The match of each node whose patch covers free pixels.

    `matches` is -1 at the other nodes, and on a border one node wide.
    """

    def __init__(self, canvas: Canvas, patch_index: PatchIndex) -> None:
        self.canvas = canvas
        self.patch_index = patch_index
        patch = patch_index.patch
        self.spacing = np.where(patch.shape > 1, _NODE_SPACING, 1)
        # A node is active if the central half of its patch contains a free pixel.
        inset = patch.shape // 4
        free = canvas.free[*map(slice, inset, canvas.shape - inset)]
        is_active = sum_boxes(free, patch.shape - 2 * inset)[*(np.s_[::k] for k in self.spacing)]
        self.shape = tuple(length + 2 for length in is_active.shape)
        self.nodes = np.flatnonzero(np.pad(is_active, 1))
        planes, rows, columns = np.ix_(*map(np.arange, is_active.shape))
        plane_step, row_step, column_step = self.spacing * canvas.strides[1:]
        self.corners = (planes * plane_step + rows * row_step + columns * column_step)[is_active]
        self.centre_offset = int(patch.centre @ canvas.strides[1:])
        # Only patches centred on a free pixel count toward the usage histograms.
        self.is_counted = canvas.free.ravel()[self.centre_offset :].take(self.corners)
        self.matches = np.full(np.prod(self.shape), -1, np.int32)
        self.mean_cost = 0.05
        block_count = max(round(len(self.nodes) / _BLOCK_SIZE), 1)
        edges = len(self.nodes) * np.arange(block_count + 1) // block_count
        self.blocks = list(map(slice, edges[:-1], edges[1:]))
        node_strides = np.array([self.shape[1] * self.shape[2], self.shape[2], 1])[patch.axes]
        shifts = (self.spacing * patch_index.strides[1:])[patch.axes]
        self.offsets = FieldOffsets(
            patch.runs @ canvas.strides,
            patch.runs[:, 1:] @ canvas.strides[1:],
            patch.lane_mask,
            patch_index.key_points @ canvas.strides,
            np.r_[node_strides, -node_strides],
            np.r_[shifts, -shifts],
        )

    def upsample_matches(
        self, coarse: NearestNeighbourField, factors: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Initialise each node from the nearest node of `coarse`, scaled by `factors`."""
        parents, shifts = [], []
        for axis in range(3):
            centres = self._compute_centres(axis)
            coarse_centres = coarse._compute_centres(axis)
            index = np.rint((centres / factors[axis] - coarse_centres[0]) / coarse.spacing[axis])
            parents.append(index.astype(int).clip(1, len(coarse_centres) - 2))
            shifts.append(centres - factors[axis] * coarse_centres[parents[-1]])
        # Where sections are matched plane by plane, the plane index in the exemplar is kept.
        is_patch_axis = self.patch_index.patch.shape > 1
        geometry = (
            tuple(parents),
            tuple(map(np.multiply, shifts, is_patch_axis)),
            np.where(is_patch_axis, factors, 1),
            np.array([coarse.patch_index.shape, self.patch_index.shape]),
        )
        matches = (coarse.matches.reshape(coarse.shape), self.matches.reshape(self.shape))
        bins = self.patch_index.arrays.appearance_bins
        run_parallel(
            lambda block: _upsample_matches(self.nodes[block], *geometry, bins, *matches),
            self.blocks,
        )
        unmatched = self.nodes[self.matches[self.nodes] < 0]
        self.matches[unmatched] = rng.choice(self.patch_index.candidates, len(unmatched))

    def _compute_centres(self, axis: int) -> np.ndarray:
        """Return the coordinate along `axis` of each node's patch centre, including the border."""
        corners = (np.arange(self.shape[axis]) - 1) * self.spacing[axis] - self.canvas.margins[axis]
        return corners + self.patch_index.patch.centre[axis]

    def compute_identity_matches(self, origin: np.ndarray) -> np.ndarray:
        """Return each node's own position in the exemplar, if the canvas starts at `origin`."""
        indices = np.unravel_index(self.nodes, self.shape)
        centres = [self._compute_centres(axis)[indices[axis]] + origin[axis] for axis in range(3)]
        return self.patch_index.strides[1:] @ centres


@kernel
def _upsample_matches(
    nodes: np.ndarray,
    parents: tuple[np.ndarray, ...],
    shifts: tuple[np.ndarray, ...],
    factors: np.ndarray,
    index_shapes: np.ndarray,
    appearance_bins: np.ndarray,
    coarse_matches: np.ndarray,
    matches: np.ndarray,
) -> None:
    """Set the 3-D `matches` at the flat `nodes`, except where the upsampled patch is invalid.

    Along each axis, `parents` has a node's coarse node, and `shifts` its offset in pixels from it.
    `index_shapes` has the shapes of the coarse and the fine patch index.
    """
    coarse_shape, fine_shape = index_shapes[0], index_shapes[1]
    for node in nodes:
        line, x = divmod(node, matches.shape[2])
        z, y = divmod(line, matches.shape[1])
        match = coarse_matches[parents[0][z], parents[1][y], parents[2][x]]
        line, column = divmod(match, coarse_shape[2])
        plane, row = divmod(line, coarse_shape[1])
        plane = min(max(plane * factors[0] + shifts[0][z], 0), fine_shape[0] - 1)
        row = min(max(row * factors[1] + shifts[1][y], 0), fine_shape[1] - 1)
        column = min(max(column * factors[2] + shifts[2][x], 0), fine_shape[2] - 1)
        position = (plane * fine_shape[1] + row) * fine_shape[2] + column
        if match >= 0 and appearance_bins[position] != INVALID_PATCH:
            matches[z, y, x] = position
