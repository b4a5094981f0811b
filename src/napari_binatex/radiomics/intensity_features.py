"""The local intensity, statistics, histogram and intensity-volume families."""

from math import isfinite, pi

import numpy as np
from numpy import uint64

from ..core.jit import kernel
from .preprocessing import Region

_DISTRIBUTION_FEATURES = (
    *("mean", "var", "skew", "kurt", "median", "min", "p10", "p90", "max"),
    *("iqr", "range", "mad", "rmad", "medad", "cov", "qcod"),
)
_HISTOGRAM_FEATURES = (
    *("mode", "entropy", "uniformity"),
    *("max_grad", "max_grad_g", "min_grad", "min_grad_g"),
)
STATISTICS_COLUMNS = [f"stat_{name}" for name in (*_DISTRIBUTION_FEATURES, "energy", "rms")]
HISTOGRAM_COLUMNS = [f"ih_{name}" for name in (*_DISTRIBUTION_FEATURES, *_HISTOGRAM_FEATURES)]
INTENSITY_VOLUME_COLUMNS = [
    f"ivh_{name}" for name in ("v10", "v90", "i10", "i90", "diff_v10_v90", "diff_i10_i90")
]
LOCAL_INTENSITY_COLUMNS = ["loc_peak_loc", "loc_peak_glob"]
# The radius in mm of the sphere of 1 cm³ over which an intensity peak is averaged.
_PEAK_RADIUS = (3000 / (4 * pi)) ** (1 / 3)


def _describe_distribution(values: np.ndarray) -> list[float]:
    """Return the `_DISTRIBUTION_FEATURES` of ascending `values`."""
    positions = np.array([10, 25, 50, 75, 90]) * (len(values) - 1) / 100
    lower = values[positions.astype(int)]
    upper = values[np.ceil(positions).astype(int)]
    p10, p25, median, p75, p90 = lower + positions % 1 * (upper - lower)
    mean = values[0] if values[0] == values[-1] else values.mean()
    deviations = values - mean
    squares = deviations * deviations
    variance = squares.mean()
    central = values[values.searchsorted(p10) : values.searchsorted(p90, "right")]
    return [
        mean,
        variance,
        # IBSI defines the skewness and kurtosis of a constant as 0.
        (squares * deviations).mean() / variance**1.5 if variance else 0.0,
        (squares * squares).mean() / variance**2 - 3 if variance else 0.0,
        median,
        values[0],
        p10,
        p90,
        values[-1],
        p75 - p25,
        values[-1] - values[0],
        np.abs(deviations).mean(),
        np.abs(central - central.mean()).mean() if len(central) else np.nan,
        np.abs(values - median).mean(),
        np.sqrt(variance) / mean,
        (p75 - p25) / (p75 + p25),
    ]


def compute_statistics(region: Region) -> list[float]:
    """Return the `STATISTICS_COLUMNS`."""
    energy = np.square(region.values).sum()
    return [
        *_describe_distribution(region.sorted_values),
        energy,
        np.sqrt(energy / len(region.values)),
    ]


def compute_histogram_features(region: Region) -> list[float]:
    """Return the `HISTOGRAM_COLUMNS`."""
    histogram = region.discretization.histogram
    levels = np.arange(1.0, len(histogram) + 1)
    distribution = _describe_distribution(levels.repeat(histogram))
    modes = levels[histogram == histogram.max()]
    probabilities = histogram[histogram > 0] / len(region.values)
    gradient_features = [np.nan] * 4
    if len(histogram) > 1:
        gradient = np.gradient(histogram)
        gradient_features = [
            feature[index]
            for index in (gradient.argmax(), gradient.argmin())
            for feature in (gradient, levels)
        ]
    return [
        *distribution,
        modes[np.abs(modes - distribution[0]).argmin()],  # The mode nearest to the mean.
        (probabilities * np.log2(1 / probabilities)).sum(),
        np.square(probabilities).sum(),
        *gradient_features,
    ]


def compute_intensity_volume_features(region: Region) -> list[float]:
    """Return the `INTENSITY_VOLUME_COLUMNS`, from the intensities without discretisation."""
    values, voxel_count = region.sorted_values, len(region.values)
    low, high = (
        limit if isfinite(limit) else extreme
        for limit, extreme in zip(region.options.intensity_limits, values[[0, -1]], strict=True)
    )
    percentages = np.array([10, 90])
    v10 = v90 = np.nan
    if high > low:
        v10, v90 = 1 - values.searchsorted(low + (high - low) * percentages / 100) / voxel_count
    # The lowest intensity that at most a percentage of the voxels reach is the successor of a
    # voxel's value: the next integer or, on a continuous scale, in the limit the value itself.
    step = float((values == np.rint(values)).all())
    i10, i90 = values[voxel_count - 1 - voxel_count * percentages // 100] + step
    return [v10, v90, i10, i90, v10 - v90, i10 - i90]


def compute_peak_margin(spacing: np.ndarray) -> list[int]:
    """Return the radius of an intensity peak's sphere along each axis, in whole voxels."""
    return [int(_PEAK_RADIUS / size) for size in spacing]


def compute_local_intensity_features(region: Region) -> list[float]:
    """Return the `LOCAL_INTENSITY_COLUMNS`. A sphere includes valid voxels outside the region."""
    surroundings = region.surroundings.reshape(-1, *region.surroundings.shape[-2:])
    spacing = np.r_[1.0, region.spacing][-3:]
    z_radius, y_radius, _ = np.minimum(
        compute_peak_margin(spacing), np.subtract(surroundings.shape, 1)
    )
    z, y = np.mgrid[-z_radius : z_radius + 1, -y_radius : y_radius + 1].reshape(2, -1)
    squared_widths = _PEAK_RADIUS**2 - (z * spacing[0]) ** 2 - (y * spacing[1]) ** 2
    half_widths = np.minimum(np.sqrt(squared_widths.clip(0)) / spacing[2], surroundings.shape[2])
    sphere_rows = np.column_stack([z, y, half_widths.astype(int)])[squared_widths >= 0]
    origin = np.array([0, *(part.start for part in region.box)][-3:])
    means = _compute_sphere_means(
        np.array(surroundings, float, order="C"),
        np.array(region.intensity_mask, order="C", ndmin=3),
        origin,
        sphere_rows,
    )[region.intensity_mask.reshape(-1, *region.mask.shape[-2:])]
    return [means[region.values == region.values.max()].max(), means.max()]


@kernel
def _compute_sphere_means(
    intensities: np.ndarray, mask: np.ndarray, origin: np.ndarray, sphere_rows: np.ndarray
) -> np.ndarray:
    """Return the mean around each voxel in the non-empty rows of `mask`, which lies at `origin`.

    `sphere_rows` lists the z offset, y offset and half width of each row of the sphere.
    """
    depth, height, width = intensities.shape
    # Cumulative sums and counts along x, padded so that no row of a sphere needs clipping.
    padding = 0
    for row in range(len(sphere_rows)):
        padding = max(padding, sphere_rows[row, 2])
    cumulative = np.zeros((depth, height, 2, width + 2 * padding + 1))
    for z in range(depth):
        for y in range(height):
            total = count = 0.0
            for x in range(width + padding):
                if x < width and not np.isnan(intensities[z, y, x]):
                    total, count = total + intensities[z, y, x], count + 1
                cumulative[z, y, 0, x + padding + 1] = total
                cumulative[z, y, 1, x + padding + 1] = count
    means = np.empty(mask.shape)
    sums = np.empty((2, mask.shape[2]))
    for z in range(mask.shape[0]):
        for y in range(mask.shape[1]):
            is_empty = True
            for x in range(mask.shape[2]):
                is_empty &= not mask[z, y, x]
            if is_empty:
                continue
            sums[:] = 0
            for row in range(len(sphere_rows)):
                i, j = origin[0] + z + sphere_rows[row, 0], origin[1] + y + sphere_rows[row, 1]
                if 0 <= i < depth and 0 <= j < height:
                    start = uint64(origin[2] + padding - sphere_rows[row, 2])
                    stop = uint64(origin[2] + padding + sphere_rows[row, 2] + 1)
                    for k in range(2):
                        for n in range(uint64(mask.shape[2])):
                            sums[k, n] += (
                                cumulative[i, j, k, stop + n] - cumulative[i, j, k, start + n]
                            )
            for x in range(mask.shape[2]):
                means[z, y, x] = sums[0, x] / sums[1, x]
    return means
