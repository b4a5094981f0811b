import numpy as np
import pytest
from scipy import stats


def test_statistics_match_scipy(compute_row, volume, mask):
    row, values = compute_row(volume, mask, families="statistics"), volume[mask]
    p10, p25, p75, p90 = np.percentile(values, [10, 25, 75, 90])
    central = values[(values >= p10) & (values <= p90)]
    expected = {
        "var": values.var(),
        "skew": stats.skew(values),
        "kurt": stats.kurtosis(values),
        "p10": p10,
        "iqr": stats.iqr(values),
        "rmad": abs(central - central.mean()).mean(),
        "medad": abs(values - np.median(values)).mean(),
        "cov": stats.variation(values),
        "qcod": (p75 - p25) / (p75 + p25),
        "rms": np.sqrt((values**2).mean()),
    }
    assert {name: row[f"stat_{name}"] for name in expected} == pytest.approx(expected)


def test_histogram_mode_and_gradients(compute_row):
    image = np.repeat([1, 2, 4, 5], [4, 1, 4, 3])[None]
    row = compute_row(image, None, bin_width=1, families="histogram")
    names = ["ih_mode", "ih_max_grad", "ih_max_grad_g", "ih_min_grad", "ih_min_grad_g"]
    assert row[names].tolist() == [4, 1.5, 3, -3, 1]
    assert row["ih_entropy"] == pytest.approx(stats.entropy([4, 1, 4, 3], base=2))


def test_intensity_volume_histogram_matches_definition(compute_row, volume, mask):
    row = compute_row(volume, mask, round_intensities=True, bin_count=2, resegment_range=(30, 150))
    values = np.rint(volume[mask])
    values = values[(values >= 30) & (values <= 150)]
    fractions = {level: (values >= level).mean() for level in range(30, 151)}
    assert row[["ivh_v10", "ivh_v90"]].tolist() == pytest.approx([fractions[42], fractions[138]])
    for percentage in (10, 90):
        expected = min(level for level in fractions if fractions[level] <= percentage / 100)
        assert row[f"ivh_i{percentage}"] == expected


def test_intensity_volume_histogram_scales_with_continuous_intensities(compute_row, volume, mask):
    rows = [compute_row(volume * gain, mask, families="intensity_volume") for gain in (1, 1e-3)]
    assert rows[1]["ivh_i10"] == pytest.approx(rows[0]["ivh_i10"] * 1e-3)


@pytest.mark.parametrize("spacing", [(3, 1.5, 2), (7, 7, 7), (1e-9, 1e-9, 1e-9), (2, 1)])
def test_peaks_match_means_over_spheres(compute_row, volume, mask, spacing):
    volume[2, 5, 3:9] = np.nan
    image, mask = (volume, mask) if len(spacing) == 3 else (volume[2], mask[2])
    is_valid = ~np.isnan(image)
    positions = np.argwhere(is_valid) * spacing
    means = [
        image[is_valid][np.linalg.norm(positions - centre, axis=1) <= 6.2035].mean()
        for centre in np.argwhere(mask & is_valid) * spacing
    ]
    row = compute_row(image, mask, spacing=spacing, families="local_intensity")
    assert row["loc_peak_glob"] == pytest.approx(max(means))
    assert row["loc_peak_loc"] == pytest.approx(means[image[mask & is_valid].argmax()])
