import numpy as np
import pytest
from scipy import ndimage


def resample_whole_image(image, steps, order):
    axes = []
    for length, step in zip(image.shape, steps, strict=True):
        count = np.ceil(length / step)
        axes.append((length - 1) / 2 + (np.arange(count) - (count - 1) / 2) * step)
    grid = np.meshgrid(*axes, indexing="ij")
    return ndimage.map_coordinates(image.astype(float), grid, order=order, mode="nearest")


@pytest.mark.parametrize(("interpolation", "order"), [("linear", 1), ("cubic", 3)])
@pytest.mark.parametrize("resample_spacing", [(2, 2, 2), (0.7, 1.3), (4.1, 0.6, 1)])
def test_resampling_equals_that_of_the_whole_image(
    compute_row, volume, mask, interpolation, order, resample_spacing
):
    image, mask = np.tile(volume, (1, 1, 5)), np.pad(mask, ((0, 0), (0, 0), (32, 32)))
    spacing = (3, *resample_spacing)[-3:]
    steps = np.divide(spacing, (3, 1, 1))
    actual = compute_row(
        image,
        mask,
        spacing=(3, 1, 1),
        resample_spacing=resample_spacing,
        interpolation=interpolation,
    )
    expected = compute_row(
        resample_whole_image(image, steps, order),
        resample_whole_image(mask, steps, 1) >= 0.5 - 1e-9,
        spacing=spacing,
    )
    columns = slice("voxel_count", "ngl_dc_energy")
    assert actual[columns].tolist() == pytest.approx(expected[columns].tolist(), rel=1e-6)


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_resampling_keeps_a_flat_image_flat_around_nan(compute_row, interpolation):
    image = np.full((20, 20), 0.1)
    image[10, 10] = np.nan
    row = compute_row(image, None, resample_spacing=(0.5, 0.5), interpolation=interpolation)
    assert row[["voxel_count", "stat_range", "ih_max"]].tolist() == [40 * 40 - 4 * 4, 0, 1]


def test_region_lost_in_resampling_keeps_its_row(compute_row, volume):
    labels = np.zeros(volume.shape, int)
    labels[0, 0, 0] = 5
    row = compute_row(volume, labels, resample_spacing=(5, 5, 5))
    assert row[["label", "voxel_count"]].tolist() == [5, 0]
    assert row["morph_volume":"ngl_dc_energy"].isna().all()


def test_combined_resegmentation_intersects_both_ranges(compute_row, volume, mask):
    values = volume[mask]
    is_kept = (abs(values - values.mean()) <= 1.5 * values.std()) & (values >= 100)
    row = compute_row(volume, mask, resegment_range=(100, np.inf), outlier_sigma=1.5)
    assert row[["voxel_count", "stat_max"]].tolist() == [is_kept.sum(), values[is_kept].max()]
    assert row["morph_vol_approx"] == mask.sum()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 32]),
        ({"bin_count": 5}, [1, 5]),
        ({"bin_width": 10}, [1, 4]),
        ({"bin_width": 10, "resegment_range": (-20, 100)}, [3, 6]),
        ({"bin_width": 10, "resegment_range": (None, 100)}, [1, 4]),
    ],
)
def test_discretization_limits(compute_row, options, expected):
    row = compute_row([[7, 16, 17, 37]], None, families="histogram", **options)
    assert row[["ih_min", "ih_max"]].tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bin_width": 1e-3}, r"bin_width=0.001 gives [\d,]+ grey levels"),
        ({"resample_spacing": (1e-3, 1e-3, 1e-3)}, "resample_spacing gives at least"),
    ],
)
def test_excessive_sizes_are_refused(compute_row, volume, mask, options, message):
    with pytest.raises(ValueError, match=message):
        compute_row(volume, mask, **options)
