"""The morphology family. In a plane, volume stands for area, and area for perimeter."""

from functools import cache
from itertools import combinations, product
from math import pi, prod

import numpy as np
from numpy import uint64
from scipy import fft
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist
from scipy.special import elliprg
from skimage.measure import find_contours, marching_cubes

from ..core.jit import kernel
from ..core.progress import report_progress
from ..core.simd import fill_like, load_vector, store_vector
from .preprocessing import Region

MORPHOLOGY_COLUMNS = [
    f"morph_{name}"
    for name in (
        *("volume", "vol_approx", "area_mesh", "av", "comp_1", "comp_2", "sph_dispr"),
        *("sphericity", "asphericity", "com", "diam", "pca_maj_axis", "pca_min_axis"),
        *("pca_least_axis", "pca_elongation", "pca_flatness", "vol_dens_aabb", "area_dens_aabb"),
        *("vol_dens_aee", "area_dens_aee", "vol_dens_conv_hull", "area_dens_conv_hull"),
        *("integ_int", "moran_i", "geary_c"),
    )
]
# Relative size below which an eigenvalue of a covariance matrix is rounding error.
_EIGENVALUE_TOLERANCE = 1e-12
# Number of Fourier coefficients that are computed at a time, so that they fit in the CPU cache.
_SPECTRUM_CHUNK_SIZE = 1 << 15
# Along an axis up to this length, vectorised sums over pairs are faster than a padded transform.
_MAX_DIRECT_LENGTH = 100
_VECTOR_LENGTH = 16


def compute_morphology_features(region: Region) -> list[float]:
    """Return the `MORPHOLOGY_COLUMNS`. Four of them need intensities, and are NaN without any."""
    mask, spacing, ndim = region.mask, region.spacing, region.mask.ndim
    volume, area = _measure_mesh(mask, spacing)
    unit_ball_volume = pi if ndim == 2 else 4 * pi / 3
    sphericity = ndim * unit_ball_volume ** (1 / ndim) * volume ** (1 - 1 / ndim) / area
    compactness = sphericity**3 if ndim == 3 else np.nan
    box_lengths = spacing * mask.shape
    box_volume = box_lengths.prod()
    hull = ConvexHull(_find_hull_candidates(mask) * spacing)

    voxel_count = np.count_nonzero(mask)
    centroid, covariance = _compute_moments(mask / voxel_count, spacing)
    semi_axes = np.full(3, np.nan)
    if voxel_count > 1:
        variances = np.linalg.eigvalsh(covariance)[::-1] * voxel_count / (voxel_count - 1)
        variances[variances < _EIGENVALUE_TOLERANCE * variances[0]] = 0
        semi_axes[:ndim] = 2 * np.sqrt(variances)
    a, b, c = semi_axes
    # In 3-D this is the limit of IBSI's Legendre series, which its reference values follow. That
    # series takes both eccentricities from the major axis, so it is not the exact area.
    ellipsoid_area = (
        8 * elliprg(0, a**2, b**2) if ndim == 2 else 4 * pi * b * elliprg(a**2, b**2, c**2)
    )

    centre_shift = mean_intensity = np.nan
    if len(region.values):
        mean_intensity = region.values.mean()
        weights = np.zeros(mask.shape)
        weights[region.intensity_mask] = region.values / region.values.sum()
        centre_shift = np.linalg.norm(_compute_moments(weights, spacing)[0] - centroid).item()
    return [
        volume,
        voxel_count * spacing.prod(),
        area,
        area / volume,
        np.sqrt(compactness) / (6 * pi),
        compactness,
        1 / sphericity,
        sphericity,
        1 / sphericity - 1,
        centre_shift,
        pdist(hull.points[hull.vertices]).max(),
        *(2 * semi_axes),
        b / a,
        c / a,
        volume / box_volume,
        area / (2 * box_volume / box_lengths).sum(),
        volume / (unit_ball_volume * semi_axes[:ndim].prod()),
        area / ellipsoid_area,
        volume / hull.volume,
        area / hull.area,
        volume * mean_intensity,
        *_compute_autocorrelation(region),
    ]


def _compute_moments(weights: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of the voxel positions, with `weights` that sum to 1."""
    positions = list(map(np.multiply, np.indices(weights.shape, sparse=True), spacing))
    mean, covariance = np.empty(weights.ndim), np.empty((weights.ndim,) * 2)
    for i, j in combinations(range(weights.ndim), 2):
        projection = weights.sum(tuple({*range(weights.ndim)} - {i, j}), keepdims=True)
        mean[[i, j]] = [(projection * positions[axis]).sum() for axis in (i, j)]
        for k, n in product((i, j), repeat=2):
            deviation_products = (positions[k] - mean[k]) * (positions[n] - mean[n])
            covariance[k, n] = (projection * deviation_products).sum()
    return mean, covariance


@cache
def _get_cell_faces(ndim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mesh every binary cell of 2 voxels per axis; return each face's cell code, centre and normal.

    Bit k of a code is voxel k of the cell, in C order. A normal is as long as its face is large.
    """
    codes, centres, normals = [], [], []
    for code in range(1, 2**2**ndim - 1):
        cell = (code >> np.arange(2**ndim) & 1).reshape((2,) * ndim).astype(float)
        if ndim == 2:
            faces = np.array(find_contours(cell, 0.5, "high"))
            normals.append((faces[:, 1] - faces[:, 0])[:, ::-1] * (1, -1))
        else:
            vertices, triangles, *_ = marching_cubes(cell, 0.5)
            faces = vertices.astype(float)[triangles]
            normals.append(np.cross(faces[:, 1] - faces[:, 0], faces[:, 2] - faces[:, 0]) / 2)
        centres.append(faces.mean(1))
        codes += [code] * len(faces)
    return np.array(codes), np.concatenate(centres), np.concatenate(normals)


def _measure_mesh(mask: np.ndarray, spacing: np.ndarray) -> tuple[float, float]:
    """Return the volume and the area of the isosurface of `mask` at 0.5.

    The mesh in a cell depends on that cell alone, so counting cells replaces building the mesh.
    """
    cells = np.pad(mask, 1).view(np.uint8)
    for bit_exponent, axis in enumerate(reversed(range(mask.ndim))):
        leading = (slice(None),) * axis
        cells = cells[*leading, :-1] + cells[*leading, 1:] * np.uint8(2**2**bit_exponent)
    # The cells without a face are most of them, and are skipped.
    indices = np.flatnonzero((cells != 0) & (cells != 2**2**mask.ndim - 1))
    cell_codes = cells.ravel()[indices]
    codes, centres, normals = _get_cell_faces(mask.ndim)
    face_counts = np.bincount(cell_codes, minlength=256)[codes]
    position_sums = np.bincount(cell_codes, indices // cells[0].size, minlength=256)[codes]
    normals = normals * (spacing.prod() / spacing)
    # The divergence theorem, for the field whose first component is the first coordinate.
    volume = (position_sums + face_counts * centres[:, 0]) @ normals[:, 0] * spacing[0]
    return abs(volume), face_counts @ np.linalg.norm(normals, axis=1)


def _find_hull_candidates(mask: np.ndarray) -> np.ndarray:
    """Return a subset of the mesh vertices that has the same convex hull, in voxels.

    They are the outer face centres of the voxels that are first or last in their line along every
    axis. Any other voxel lies between two others.
    """
    end_masks = []
    is_extreme = mask.copy()
    for axis, length in enumerate(mask.shape):
        indices = np.arange(length).reshape(-1, *[1] * (mask.ndim - 1 - axis))
        is_first = indices == mask.argmax(axis, keepdims=True)
        is_last = indices == length - 1 - np.flip(mask, axis).argmax(axis, keepdims=True)
        is_extreme &= is_first | is_last
        end_masks += [is_first, is_last]
    voxels = np.column_stack(np.unravel_index(np.flatnonzero(is_extreme), mask.shape))
    steps = np.kron(np.eye(mask.ndim), [[-0.5], [0.5]])
    return np.concatenate(
        [voxels[is_end[*voxels.T]] + step for is_end, step in zip(end_masks, steps, strict=True)]
    )


def _compute_autocorrelation(region: Region) -> tuple[float, float]:
    """Return Moran's I and Geary's C, with inverse distances as the weights w.

    With m the mask and z the centred intensities, they need the sums of m · (w * m), z · (w * z)
    and z² · (w * m). Parseval's theorem gives these without an inverse transform. The shortest
    axis is not transformed, unless it is long: its pairs are summed directly.
    """
    values, mask = region.values, region.intensity_mask
    if not len(values) or values.min() == values.max():
        return np.nan, np.nan
    deviations = values - values.mean()
    deviations /= np.sqrt(np.square(deviations).mean())
    fields = np.zeros((3, *mask.shape))
    for field, field_values in zip(fields, (1, deviations, deviations**2), strict=True):
        field[mask] = field_values
    order = np.argsort(mask.shape, kind="stable")
    fields, spacing = fields.transpose(0, *(order + 1)), region.spacing[order]
    if fields.shape[1] > _MAX_DIRECT_LENGTH:
        fields, spacing = fields[:, None], np.append(1, spacing)
    _, direct_length, *lengths = fields.shape

    # A period of twice the largest offset suffices, because w is even. For the same reason, the
    # spectrum of w is the cosine transform of one orthant.
    half_periods = [fft.next_fast_len(max(length - 1, 1), real=True) for length in lengths]
    offsets = np.indices([direct_length, *(n + 1 for n in half_periods)], sparse=True)
    distances = np.sqrt(sum(map(np.square, map(np.multiply, offsets, spacing))))
    distances.flat[0] = np.inf
    weights = fft.dctn(1 / distances, 1, axes=range(1, distances.ndim))
    weights[:, 1:-1] *= 2  # These stand for the frequencies that the real transform omits.
    weights[1:] *= 2  # And these for the negative offsets along the direct axis.
    # The index into `weights` of each frequency, along the axes of the complex transforms.
    frequencies = [np.r_[:n, n:0:-1] for n in half_periods[1:]]

    partial_spectra = fft.rfft(fields, 2 * half_periods[0], axis=2)
    chunk_length = max(_SPECTRUM_CHUNK_SIZE // (direct_length * prod(map(len, frequencies))), 1)
    sums = np.zeros((3, _VECTOR_LENGTH))
    # Vector loads are fastest at multiples of 64 bytes.
    buffer = np.empty(4 * direct_length * _VECTOR_LENGTH + 8)
    block = buffer[-buffer.ctypes.data % 64 // 8 :][: len(buffer) - 8].reshape(4, direct_length, -1)
    for start in range(0, weights.shape[1], chunk_length):
        report_progress(0.0)
        spectra = partial_spectra[:, :, start : start + chunk_length]
        chunk_weights = weights[:, start : start + chunk_length]
        for axis, indices in enumerate(frequencies, 2):
            spectra = fft.fft(spectra, len(indices), axis + 1)
            chunk_weights = chunk_weights.take(indices, axis)
        _sum_spectral_products(
            np.ascontiguousarray(spectra).reshape(3, direct_length, -1).view(float),
            np.ascontiguousarray(chunk_weights).reshape(direct_length, -1),
            block,
            sums,
        )
    weight_sum, product_sum, square_sum = sums.sum(1) / (1, 1, 2)
    return product_sum / weight_sum, (1 - 1 / len(values)) * (square_sum - product_sum) / weight_sum


@kernel
def _sum_spectral_products(
    spectra: np.ndarray, weights: np.ndarray, block: np.ndarray, sums: np.ndarray
) -> None:
    """Add the weighted products of the spectra, m·m, z·z and 2 z²·m, to the rows of `sums`.

    `spectra` is (3, positions, 2 × frequencies), with interleaved real and imaginary parts, and
    `weights` is (offsets between positions, frequencies). One vector of frequencies at a time is
    copied to the (4, positions, _VECTOR_LENGTH) `block`, which stays in the L1 cache.
    """
    _, length, width = spectra.shape
    size = length * _VECTOR_LENGTH
    weight_sum = product_sum = square_sum = zeros = fill_like(
        load_vector(sums, 0, _VECTOR_LENGTH), 0
    )
    for start in range(0, width, _VECTOR_LENGTH):
        for position in range(length):
            for lane in range(_VECTOR_LENGTH):
                index = uint64(min(start + lane, width - 1))
                for field in range(3):
                    block[field, position, lane] = spectra[field, position, index]
                is_inside = start + lane < width
                block[3, position, lane] = weights[position, index >> uint64(1)] * is_inside
        for offset in range(0, size, _VECTOR_LENGTH):
            mask_products = value_products = square_products = zeros
            for i in range(0, size - offset, _VECTOR_LENGTH):
                j = i + offset
                first = load_vector(block, i, _VECTOR_LENGTH)
                second = load_vector(block, j, _VECTOR_LENGTH)
                mask_products += first * second
                values = load_vector(block, size + i, _VECTOR_LENGTH)
                value_products += values * load_vector(block, size + j, _VECTOR_LENGTH)
                forward = second * load_vector(block, 2 * size + i, _VECTOR_LENGTH)
                square_products += forward + first * load_vector(
                    block, 2 * size + j, _VECTOR_LENGTH
                )
            weight = load_vector(block, 3 * size + offset, _VECTOR_LENGTH)
            weight_sum += weight * mask_products
            product_sum += weight * value_products
            square_sum += weight * square_products
    for row, total in enumerate((weight_sum, product_sum, square_sum)):
        start = row * _VECTOR_LENGTH
        store_vector(sums, start, total + load_vector(sums, start, _VECTOR_LENGTH))
