"""Multiscale ring features: per-pixel texture moments on a pyramid, summed over square cells.

At each level, two rings of eight samples surround every pixel. A ring's mean is the paper's MC; the
circular harmonics of its sectors generalise MR. The moments are plain sums, so cells can be pooled
over an object or a window before `compute_ring_features` converts them to features.

All features are ratios, which are invariant to brightness and contrast. The directional sums are
complex numbers: their magnitudes are rotation invariant, and their components encode the angle.
"""

import numpy as np
from numpy import float32, int32, uint64

from ...core.jit import count_trailing_zeros, inline, kernel

_PADDING = 4
# Layout of one level's sums: shared moments, each ring's moments, then sign pattern histograms.
WEIGHT, VALUE, SQUARE, DETAIL, DETAIL_2, DETAIL_SKEW, ALIGN_0, ALIGN_1, ALIGN_2 = range(9)
_SHARED_COUNT = 9
# A ring's moments: the magnitudes of its harmonics, their squares, their products, and three
# directions of two components each.
BLOB, EDGE, LINE, CORNER, ROOT_EDGE, BLOB_2, EDGE_2, LINE_2 = range(8)
BLOB_SKEW, SIGNED_BLOB_LINE, BLOB_LINE, EDGE_LINE, EDGE_ALONG_LINE, EDGE_DETAIL = range(8, 14)
EDGE_AXIS, EDGE_CROSS, LINE_AXIS, _RING_SUM_COUNT = range(14, 21, 2)
_MOMENT_COUNT = _SHARED_COUNT + 2 * _RING_SUM_COUNT
_PATTERN_COUNT = 10
SUM_COUNT = _MOMENT_COUNT + 6 * _PATTERN_COUNT

# Centre pixels per strip. A fixed length lets the compiler vectorise the loops.
_LANES = 64
_SIGN_PATTERN_COUNT = 4
_EPSILON = float32(1e-5)
_SQRT_HALF = float32(0.5**0.5)
# Weight of a centre whose ring leaves the mask. It is non-zero so that thin regions have features.
_BOUNDARY_WEIGHT = float32(0.05)
# In standard deviations of the image. It keeps ratios finite in constant regions.
_MIN_MAGNITUDE = 1e-3


def _classify_pattern(signs: int) -> int:
    """Return the rotation-invariant LBP class: the length of the one arc of set bits, else 9."""
    transition_count = (signs ^ (signs >> 1 | signs << 7 & 255)).bit_count()
    return signs.bit_count() if transition_count <= 2 else 9


_PATTERN_CLASSES = np.array([_classify_pattern(signs) for signs in range(256)], np.uint8)
# The samples of each ring, anticlockwise from the right, and the pixels that they lie between.
_RING_OFFSETS = np.array(
    [(-r * np.sin(a), r * np.cos(a)) for r in (1, 2, 4) for a in np.arange(8) * np.pi / 4]
).round(6)
_CORNERS = np.hstack([np.floor(_RING_OFFSETS), np.ceil(_RING_OFFSETS)]).astype(np.int64)
_FRACTIONS = (_RING_OFFSETS % 1).astype(float32)
# Offsets in the workspace, after the rings' samples: each centre's weight and detail, the two
# rings' harmonics, the column sums, and one image row.
_CENTRES_START, _INNER_START, _OUTER_START, _COLUMNS_START, _ROW_START = (
    np.cumsum([len(_RING_OFFSETS), 2, 5, 5, _MOMENT_COUNT]) * _LANES
).tolist()


def compute_pyramid_sums(
    image: np.ndarray, valid_mask: np.ndarray, level_count: int, cell_size: int
) -> np.ndarray:
    """Return (cell rows, cell columns, levels, SUM_COUNT). Invalid pixels are never read.

    `cell_size` is a power of two. A coarse pixel that spans several cells is added to the first.
    """
    shapes = np.array([image.shape])
    sums = compute_batch_sums(image.ravel(), valid_mask.ravel(), shapes, level_count, cell_size)
    return sums.reshape(*count_cells(shapes, cell_size)[0], *sums.shape[1:])


def count_cells(shapes: np.ndarray, cell_size: int) -> np.ndarray:
    """Return the cell rows and columns of planes with the (planes, 2) `shapes`."""
    return -(-shapes // cell_size)


def compute_batch_sums(
    values: np.ndarray, valid_mask: np.ndarray, shapes: np.ndarray, level_count: int, cell_size: int
) -> np.ndarray:
    """Like `compute_pyramid_sums`, for flat, concatenated planes with the (planes, 2) `shapes`.

    Return (cells, levels, SUM_COUNT), with the cells of each plane in row-major order.
    """
    cell_shapes = count_cells(shapes, cell_size)
    sums = np.empty((cell_shapes.prod(1).sum(), level_count, SUM_COUNT), float32)
    sums[...] = 0  # Unlike np.zeros, this releases the GIL.
    height, width = (shapes.max(0) + 2 * _PADDING).tolist()
    # Two levels are in use at a time, and each has values and a mask.
    levels = np.empty((2, 2 * height * width), float32)
    workspace = np.zeros(_ROW_START + width, float32)
    signs = np.zeros(_SIGN_PATTERN_COUNT * _LANES, int32)
    _sum_pyramids(
        values, valid_mask, shapes, cell_shapes, cell_size, levels, workspace, signs, sums
    )
    return sums


@kernel
def _sum_pyramids(
    values: np.ndarray,
    valid_mask: np.ndarray,
    shapes: np.ndarray,
    cell_shapes: np.ndarray,
    cell_size: int,
    levels: np.ndarray,
    workspace: np.ndarray,
    signs: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill the zeroed `sums` of `compute_batch_sums`. `workspace` and `signs` are zeroed."""
    first_pixel = first_cell = 0
    for plane in range(len(shapes)):
        height, width = shapes[plane, 0], shapes[plane, 1]
        fine = _reset_level(levels[0], height, width)
        for y in range(height):
            for x in range(width):
                if valid_mask[uint64(first_pixel + x)]:
                    fine[0, y + _PADDING, x + _PADDING] = values[uint64(first_pixel + x)]
                    fine[1, y + _PADDING, x + _PADDING] = 1
            first_pixel += width
        cells = (first_cell, cell_shapes[plane, 1], cell_size)
        for level in range(sums.shape[1]):
            # The level after the last serves only to extrapolate it.
            height, width = (height + 1) // 2, (width + 1) // 2
            coarse = _reset_level(levels[(level + 1) % 2], height, width)
            for part in range(2):
                _downsample_level(fine[part], coarse[part], workspace[_ROW_START:])
            _extrapolate_level(fine[0], fine[1], coarse[0], coarse[1])
            _sum_level(fine[0], fine[1], level, cells, workspace, signs, sums)
            fine = coarse
        first_cell += cell_shapes[plane, 0] * cell_shapes[plane, 1]


@kernel
def _reset_level(buffer: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return zeroed (2, rows, columns) for a padded level's values and mask, in `buffer`."""
    rows, columns = height + 2 * _PADDING, width + 2 * _PADDING
    buffer = buffer[: 2 * rows * columns]
    for k in range(len(buffer)):
        buffer[k] = 0
    return buffer.reshape((2, rows, columns))


@inline
def _downsample_level(padded: np.ndarray, downsampled: np.ndarray, row: np.ndarray) -> None:
    """Blur with (1, 3, 3, 1) and keep every other pixel, so that cells stay aligned."""
    height, width = padded.shape
    for y in range(_PADDING - 1, len(downsampled) - _PADDING + 1):
        a = 2 * y - _PADDING - 1
        b, c, d = a + 1, min(a + 2, height - 1), min(a + 3, height - 1)
        for x in range(width):
            row[x] = padded[a, x] + float32(3) * (padded[b, x] + padded[c, x]) + padded[d, x]
        for x in range(_PADDING - 1, downsampled.shape[1] - _PADDING + 1):
            index = 2 * x - _PADDING - 1
            middle = row[uint64(index + 1)] + row[uint64(index + 2)]
            downsampled[y, x] = (
                row[uint64(index)] + float32(3) * middle + row[uint64(index + 3)]
            ) / float32(64)


@inline
def _extrapolate_level(
    values: np.ndarray, mask: np.ndarray, coarse_values: np.ndarray, coarse_mask: np.ndarray
) -> None:
    """Normalise `values` by `mask`, and fill invalid pixels from the coarser level."""
    height, width = values.shape
    for y in range(height):
        for x in range(width):
            if mask[y, x] > 0:
                values[y, x] /= mask[y, x]
                continue
            values[y, x] = np.nan
            weight = coarse_mask[uint64((y + _PADDING) // 2), uint64((x + _PADDING) // 2)]
            if weight > 0:
                values[y, x] = (
                    coarse_values[uint64((y + _PADDING) // 2), uint64((x + _PADDING) // 2)] / weight
                )


@kernel
def _sample_rings(values: np.ndarray, y: int, left: int, size: int, samples: np.ndarray) -> None:
    """Write (24, _LANES) samples minus their centres, for rings of radius 1, 2 and 4."""
    for k in range(len(_CORNERS)):
        top, start = uint64(y + _CORNERS[k, 0]), left + _CORNERS[k, 1]
        bottom, end = uint64(y + _CORNERS[k, 2]), left + _CORNERS[k, 3]
        y_fraction, x_fraction = _FRACTIONS[k, 0], _FRACTIONS[k, 1]
        if k % 2 == 0:  # Along a row or a column, a sample is one pixel.
            for i in range(size):
                difference = values[top, uint64(start + i)] - values[uint64(y), uint64(left + i)]
                samples[uint64(k * _LANES + i)] = _flush_to_zero(difference)
            continue
        for i in range(size):
            upper = values[top, uint64(start + i)]
            lower = values[bottom, uint64(start + i)]
            upper += x_fraction * (values[top, uint64(end + i)] - upper)
            lower += x_fraction * (values[bottom, uint64(end + i)] - lower)
            difference = upper + y_fraction * (lower - upper) - values[uint64(y), uint64(left + i)]
            samples[uint64(k * _LANES + i)] = _flush_to_zero(difference)


@inline
def _flush_to_zero(difference: float32) -> float32:
    """Return 0 for a negligible difference, and for NaN (a sample far outside the mask)."""
    return difference if abs(difference) > _EPSILON else float32(0)


@inline
def _count_lanes(size: int) -> int:
    """Round a strip's size up to whole vectors. The upper limit shows that rows do not overlap."""
    return min((size + 15) // 16, _LANES // 16) * 16


@kernel
def _add_ring(
    samples: np.ndarray, centres: np.ndarray, harmonics: np.ndarray, sums: np.ndarray, size: int
) -> None:
    """Add the moments of a ring's (8, _LANES) `samples` to (_RING_SUM_COUNT, _LANES) `sums`.

    All arrays are flat. Harmonics 0 to 3 respond to a blob, an edge, a line and a corner. The first
    three are stored in (5, _LANES) `harmonics`. `centres` holds the weights, then the details.
    """
    for i in range(_count_lanes(size)):
        d0, d1, d2, d3 = (
            samples[i],
            samples[_LANES + i],
            samples[2 * _LANES + i],
            samples[3 * _LANES + i],
        )
        d4, d5 = samples[4 * _LANES + i], samples[5 * _LANES + i]
        d6, d7 = samples[6 * _LANES + i], samples[7 * _LANES + i]
        weight = centres[i]
        detail = centres[_LANES + i]

        # An unrolled eight-point discrete Fourier transform.
        skew_x, skew_y = _SQRT_HALF * (d1 - d5 - d3 + d7), _SQRT_HALF * (d1 - d5 + d3 - d7)
        blob = (d0 + d1 + d2 + d3 + d4 + d5 + d6 + d7) / float32(2)
        x1, y1 = d0 - d4 + skew_x, d2 - d6 + skew_y
        x2, y2 = d0 + d4 - d2 - d6, d1 + d5 - d3 - d7
        x3, y3 = d0 - d4 - skew_x, d6 - d2 + skew_y
        edge = np.sqrt(x1 * x1 + y1 * y1)
        line = np.sqrt(x2 * x2 + y2 * y2)
        harmonics[i] = blob
        harmonics[_LANES + i], harmonics[2 * _LANES + i] = x1, y1
        harmonics[3 * _LANES + i], harmonics[4 * _LANES + i] = x2, y2

        # The edge's direction, doubled so that opposite edges agree.
        inverse_edge = float32(1) / (edge + _EPSILON)
        u, v = (x1 * x1 - y1 * y1) * inverse_edge, (x1 + x1) * y1 * inverse_edge

        sums[BLOB * _LANES + i] += weight * abs(blob)
        sums[EDGE * _LANES + i] += weight * edge
        sums[LINE * _LANES + i] += weight * line
        sums[CORNER * _LANES + i] += weight * np.sqrt(x3 * x3 + y3 * y3)
        sums[ROOT_EDGE * _LANES + i] += weight * np.sqrt(edge)
        sums[BLOB_2 * _LANES + i] += weight * blob * blob
        sums[EDGE_2 * _LANES + i] += weight * edge * edge
        sums[LINE_2 * _LANES + i] += weight * line * line
        sums[BLOB_SKEW * _LANES + i] += weight * blob * abs(blob)
        sums[SIGNED_BLOB_LINE * _LANES + i] += weight * blob * line
        sums[BLOB_LINE * _LANES + i] += weight * abs(blob) * line
        sums[EDGE_LINE * _LANES + i] += weight * edge * line
        sums[EDGE_ALONG_LINE * _LANES + i] += weight * (u * x2 + v * y2)
        sums[EDGE_DETAIL * _LANES + i] += weight * edge * detail
        sums[EDGE_AXIS * _LANES + i] += weight * u
        sums[(EDGE_AXIS + 1) * _LANES + i] += weight * v
        # Doubled again, so that edges at right angles agree too.
        sums[EDGE_CROSS * _LANES + i] += weight * (u * u - v * v) * inverse_edge
        sums[(EDGE_CROSS + 1) * _LANES + i] += weight * (u + u) * v * inverse_edge
        sums[LINE_AXIS * _LANES + i] += weight * x2 * blob / (abs(blob) + line + _EPSILON)
        sums[(LINE_AXIS + 1) * _LANES + i] += weight * y2 * blob / (abs(blob) + line + _EPSILON)


@inline
def _sum_level(
    values: np.ndarray,
    mask: np.ndarray,
    level: int,
    cells: tuple[int, int, int],
    workspace: np.ndarray,
    signs: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add one padded level to the cells' sums, in strips of `_LANES` pixels.

    Moments accumulate per column, and are flushed at the end of each row of cells. `cells` is the
    index of the plane's first cell, its number of cell columns, and the cell size.
    """
    first_cell, cell_column_count, cell_size = cells
    height, width = len(values) - 2 * _PADDING, values.shape[1] - 2 * _PADDING
    samples = workspace[:_CENTRES_START]
    centres = workspace[_CENTRES_START:_INNER_START]
    inner = workspace[_INNER_START:_OUTER_START]
    outer = workspace[_OUTER_START:_COLUMNS_START]
    columns = workspace[_COLUMNS_START:_ROW_START]
    shift = count_trailing_zeros(uint64(cell_size))
    for left in range(0, width, _LANES):
        size = min(_LANES, width - left)
        for y in range(height):
            cell_row = y << level >> shift
            row_start = first_cell + cell_row * cell_column_count
            if _weight_centres(values, mask, y + _PADDING, left + _PADDING, size, centres, columns):
                _sample_rings(values, y + _PADDING, left + _PADDING, size, samples)
                _encode_signs(samples, centres, signs, size)
                _add_ring(samples, centres, inner, columns[_SHARED_COUNT * _LANES :], size)
                _add_ring(
                    samples[8 * _LANES :],
                    centres,
                    outer,
                    columns[(_SHARED_COUNT + _RING_SUM_COUNT) * _LANES :],
                    size,
                )
                _add_shared_moments(centres, inner, outer, columns, size)
                for i in range(size):
                    cell = uint64(row_start + (left + i << level >> shift))
                    for sign_index in range(_SIGN_PATTERN_COUNT):
                        # The first two patterns have separate histograms for bright and dark
                        # centres.
                        histogram = (
                            2 * sign_index + (centres[_LANES + i] > 0)
                            if sign_index < 2
                            else sign_index + 2
                        )
                        pattern = _PATTERN_CLASSES[uint64(signs[sign_index * _LANES + i])]
                        index = uint64(_MOMENT_COUNT + _PATTERN_COUNT * histogram + pattern)
                        sums[cell, uint64(level), index] += centres[i]
            if y + 1 == height or y + 1 << level >> shift != cell_row:
                cell_width = max(cell_size >> level, 1)
                for first in range(0, size, cell_width):
                    target = sums[uint64(row_start + (left + first << level >> shift)), level]
                    _add_columns(columns[first:], min(cell_width, size - first), target)
                for k in range(len(columns)):
                    columns[k] = 0


@inline
def _weight_centres(
    values: np.ndarray,
    mask: np.ndarray,
    row: int,
    left: int,
    size: int,
    centres: np.ndarray,
    columns: np.ndarray,
) -> bool:
    """Store a strip's centre weights, accumulate its values, and return whether any is valid."""
    y = uint64(row)
    for i in range(_LANES):
        centres[i] = 0
    valid_count = 0
    for i in range(size):
        x = uint64(left + i)
        row_weight = min(mask[y, uint64(left + i - 2)], mask[y, uint64(left + i + 2)])
        ring_weight = min(row_weight, mask[uint64(row - 2), x], mask[uint64(row + 2), x])
        weight = mask[y, x] * (_BOUNDARY_WEIGHT + ring_weight)
        value = values[y, x]
        value = value if weight > 0 else float32(0)
        centres[uint64(i)] = weight
        columns[uint64(WEIGHT * _LANES + i)] += weight
        columns[uint64(VALUE * _LANES + i)] += weight * value
        columns[uint64(SQUARE * _LANES + i)] += weight * value * value
        valid_count += weight > 0
    return valid_count > 0


@inline
def _add_columns(columns: np.ndarray, count: int, sums: np.ndarray) -> None:
    """Add the first `count` columns of flat (_MOMENT_COUNT, _LANES) to one cell's `sums`."""
    if count == 4:  # Unrolled for a common width: a loop this short is mostly overhead.
        for k in range(_MOMENT_COUNT):
            index = k * _LANES
            sums[k] += (
                columns[index] + columns[index + 1] + (columns[index + 2] + columns[index + 3])
            )
        return
    for i in range(count):
        for k in range(_MOMENT_COUNT):
            sums[k] += columns[uint64(k * _LANES + i)]


@kernel
def _encode_signs(samples: np.ndarray, centres: np.ndarray, signs: np.ndarray, size: int) -> None:
    """Store each centre's detail, and its four 8-bit sign patterns in (4, _LANES) `signs`.

    The patterns are: first ring > centre, second ring > centre, second ring > first ring, and a
    large difference between the second ring and the centre.
    """
    for i in range(_count_lanes(size)):
        far_sum = absolute_sum = float32(0)
        for k in range(8):
            far_sum += samples[(16 + k) * _LANES + i]
            absolute_sum += abs(samples[(16 + k) * _LANES + i])
        first = second = radial = strong = 0
        for k in range(8):
            inner_sample = samples[k * _LANES + i]
            outer_sample = samples[(8 + k) * _LANES + i]
            first = 2 * first + (inner_sample > 0)
            second = 2 * second + (outer_sample > 0)
            radial = 2 * radial + (outer_sample > inner_sample)
            # More than two thirds of the third ring's mean absolute difference.
            strong = 2 * strong + (float32(12) * abs(outer_sample) > absolute_sum)
        centres[_LANES + i] = -far_sum / float32(2)
        signs[i] = first
        signs[_LANES + i] = second
        signs[2 * _LANES + i] = radial
        signs[3 * _LANES + i] = strong


@kernel
def _add_shared_moments(
    centres: np.ndarray, inner: np.ndarray, outer: np.ndarray, sums: np.ndarray, size: int
) -> None:
    """Add the detail's moments and the products of the two rings' harmonics to column sums."""
    for i in range(_count_lanes(size)):
        weight = centres[i]
        detail = centres[_LANES + i]
        edges = (
            inner[_LANES + i] * outer[_LANES + i] + inner[2 * _LANES + i] * outer[2 * _LANES + i]
        )
        lines = (
            inner[3 * _LANES + i] * outer[3 * _LANES + i]
            + inner[4 * _LANES + i] * outer[4 * _LANES + i]
        )
        sums[DETAIL * _LANES + i] += weight * abs(detail)
        sums[DETAIL_2 * _LANES + i] += weight * detail * detail
        sums[DETAIL_SKEW * _LANES + i] += weight * detail * abs(detail)
        sums[ALIGN_0 * _LANES + i] += weight * inner[i] * outer[i]
        sums[ALIGN_1 * _LANES + i] += weight * edges
        sums[ALIGN_2 * _LANES + i] += weight * lines


def _compute_means(sums: np.ndarray) -> np.ndarray:
    return sums / np.maximum(sums[:, WEIGHT, None], 1e-12)


def _compute_std(means: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(means[:, SQUARE] - means[:, VALUE] ** 2, 0)) + _MIN_MAGNITUDE


def compute_intensity_features(sums: np.ndarray) -> np.ndarray:
    """Return (2, n) brightness and log contrast, which `compute_ring_features` omits."""
    means = _compute_means(sums[:1, : SQUARE + 1])
    return np.concatenate([means[:, VALUE], np.log(_compute_std(means))])


def count_ring_features(level_count: int, *, oriented: bool = False) -> int:
    """Return the number of features per channel."""
    return len(compute_ring_features(np.zeros((level_count, SUM_COUNT, 1)), oriented=oriented))


def compute_ring_features(sums: np.ndarray, *, oriented: bool = False) -> np.ndarray:
    """Convert (levels, SUM_COUNT, n) sums of roughly standardised values to (features, n)."""
    means = _compute_means(sums)
    std = _compute_std(means)
    detail = means[:, DETAIL] + _MIN_MAGNITUDE
    detail_2 = means[:, DETAIL_2] + _MIN_MAGNITUDE**2
    # (levels, 2 rings, _RING_SUM_COUNT, n)
    ring = means[:, _SHARED_COUNT:_MOMENT_COUNT].reshape(len(sums), 2, _RING_SUM_COUNT, -1)
    blob, edge, line, corner, root_edge = (
        ring[:, :, k] + _MIN_MAGNITUDE for k in (BLOB, EDGE, LINE, CORNER, ROOT_EDGE)
    )
    blob_2, edge_2, line_2 = (ring[:, :, k] + _MIN_MAGNITUDE**2 for k in (BLOB_2, EDGE_2, LINE_2))
    ratios = [
        std[1:] / std[0],
        detail / std[0],
        detail_2 / detail**2,
        edge / detail[:, None],
        *(part / edge for part in (blob, line, corner, root_edge**2)),
        blob_2 / blob**2,
        edge_2 / edge**2,
        line_2 / line**2,
    ]
    blob_line = np.sqrt(blob_2 * line_2)
    edge_line = np.sqrt(edge_2 * line_2)
    correlations = [
        means[:, DETAIL_SKEW] / detail_2,
        means[:, ALIGN_0] / np.sqrt(blob_2.prod(1)),
        means[:, ALIGN_1] / np.sqrt(edge_2.prod(1)),
        means[:, ALIGN_2] / np.sqrt(line_2.prod(1)),
        ring[:, :, BLOB_SKEW] / blob_2,
        ring[:, :, SIGNED_BLOB_LINE] / blob_line,
        ring[:, :, BLOB_LINE] / blob_line,
        ring[:, :, EDGE_LINE] / edge_line,
        ring[:, :, EDGE_ALONG_LINE] / edge_line,
        ring[:, :, EDGE_DETAIL] / np.sqrt(edge_2 * detail_2[:, None]),
    ]
    # (levels, 2 rings, 3 directions, 2 components, n)
    directions = ring[:, :, EDGE_AXIS:].reshape(len(sums), 2, 3, 2, -1)
    directions = directions / np.stack([edge, edge, line], 2)[:, :, :, None]
    features = [
        *map(np.log, ratios),
        *correlations,
        np.hypot(directions[:, :, :, 0], directions[:, :, :, 1]),
        np.sqrt(means[:, _MOMENT_COUNT:]),
    ]
    if oriented:
        features.append(directions)
    return np.concatenate([part.reshape(-1, sums.shape[2]) for part in features])
