import io

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from benchmarks.radiomics import CONFIGURATIONS, compare_with_reference
from napari_binatex.core.progress import Cancelled, ProgressMonitor, use_monitor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FEATURES = slice("morph_volume", "ngl_dc_energy")
INTENSITY_FEATURES = slice("loc_peak_loc", "ngl_dc_energy")


@pytest.mark.parametrize("dataset", CONFIGURATIONS)
def test_every_reference_value_is_met(shared, dataset):
    reference = compare_with_reference(shared / "radiomics", dataset)
    assert len(reference) > 200
    assert reference["is_met"].all(), reference[~reference["is_met"]].to_string()


def test_rows_are_independent_of_other_labels(compute_table, compute_row, volume, monkeypatch):
    monkeypatch.setattr("napari_binatex.radiomics.radiomics_table._VOXELS_PER_TASK", 100)
    label_values = np.array([0, 1, 7, 4_000_000_000], np.uint32)
    labels = label_values[np.random.default_rng(0).integers(4, size=volume.shape)]
    table = compute_table(volume, labels)
    assert table["label"].tolist() == [1, 7, 4_000_000_000]
    for _, row in table.iterrows():
        assert row[FEATURES].equals(compute_row(volume, labels == row["label"])[FEATURES])


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda array: array.astype(">u2"),
        lambda array: array.astype(np.float32),
        lambda array: da.from_array(array, 5),
        np.ma.masked_array,
    ],
)
@pytest.mark.parametrize("options", [{}, {"resample_spacing": (1.5, 1.5, 1.5)}])
def test_array_formats_give_the_same_table(compute_table, volume, mask, convert, options):
    image, labels = volume.clip(0, 255).astype(np.uint8), mask.astype(np.uint8)
    pd.testing.assert_frame_equal(
        compute_table(convert(image), convert(labels), **options),
        compute_table(image, labels, **options),
    )


@pytest.mark.parametrize("shape", [(5, 5), (5, 5, 5)])
def test_single_voxel_has_nan_for_features_of_pairs(compute_row, shape):
    labels = np.zeros(shape, int)
    labels[(2,) * len(shape)] = 1
    row = compute_row(labels * 9, labels)
    assert row.filter(regex="^(cm_|ngt_|morph_(pca|moran|geary))").isna().all()
    assert row.filter(regex="^(stat|loc|rlm|szm|dzm|ngl)_").notna().all()
    assert row[["stat_mean", "morph_vol_approx", "rlm_lre"]].tolist() == [9, 1, 1]


@pytest.mark.parametrize("value", [0, 0.1])
def test_flat_region_has_the_defined_limits(compute_row, mask, value):
    row = compute_row(np.full(mask.shape, value), mask, outlier_sigma=0.5)
    assert row["voxel_count"] == mask.sum()
    assert (row[["cm_energy", "cm_corr", "cm_inv_diff_mom", "ih_uniformity"]] == 1).all()
    assert (row[["stat_var", "stat_skew", "cm_joint_entr", "ngt_busyness"]] == 0).all()
    assert row["ngt_coarseness"] == 1e6
    assert row[["morph_moran_i", "ivh_v10", "ih_max_grad"]].isna().all()
    assert not np.isinf(row[FEATURES].to_numpy(float)).any()


def test_emptied_region_keeps_its_shape_features(compute_row, volume, mask):
    for row in (
        compute_row(volume, mask, resegment_range=(1000, 2000)),
        compute_row(volume * np.nan, mask, outlier_sigma=3),
    ):
        assert row[["voxel_count", "morph_vol_approx"]].tolist() == [0, mask.sum()]
        assert row[INTENSITY_FEATURES].isna().all()
        assert row[["morph_com", "morph_integ_int", "morph_geary_c"]].isna().all()


def test_missing_voxels_are_excluded_like_resegmented_ones(compute_row, volume, mask):
    columns = slice("stat_mean", "ngl_dc_energy")
    is_missing = volume > 130
    expected = compute_row(volume, mask, resegment_range=(None, volume[mask & ~is_missing].max()))
    for image in (
        np.where(is_missing, np.nan, volume),
        np.where(is_missing, -np.inf, volume),
        np.ma.masked_array(volume, is_missing),
    ):
        assert compute_row(image, mask)[columns].equals(expected[columns])


def test_no_labels_give_an_empty_table_with_all_columns(compute_table, volume, mask):
    table = compute_table(volume, np.zeros_like(mask))
    assert table.empty
    assert table.columns.equals(compute_table(volume, mask).columns)


def test_time_series_has_a_row_per_volume(compute_table, volume, mask):
    table = compute_table(np.stack([volume, volume + 1]), mask, families="statistics")
    assert table["plane"].tolist() == [0, 1]
    assert table["stat_mean"].diff()[1] == pytest.approx(1)


def test_settings_survive_csv(compute_table, volume, mask):
    table = compute_table(
        volume, mask, spacing=(3, 1, 1), resample_spacing=(2, 2), resegment_range=(-5, None)
    )
    settings = pd.read_csv(io.StringIO(table.to_csv())).filter(like="setting_")
    pd.testing.assert_frame_equal(settings, table.filter(like="setting_"))
    names = [
        "resample_spacing_z",
        "resample_spacing_x",
        "resegment_low",
        "bin_count",
        "aggregation",
    ]
    assert [settings[f"setting_{name}"][0] for name in names] == [3, 2, -5, 32, "3d_average"]


def test_mismatched_geometry_is_refused(compute_table, volume, mask):
    with pytest.raises(ValueError, match=r"\(8, 14, 16\).*\(9, 14, 16\)"):
        compute_table(volume, mask[1:])
    with pytest.raises(ValueError, match="spacing must be 3 positive numbers"):
        compute_table(volume, mask, spacing=(1, 1))
    with pytest.raises(ValueError, match=r"resample_spacing .* the image is a plane"):
        compute_table(volume[0], mask[0], resample_spacing=(1, 1, 1))


def test_cancellation_stops_the_job(compute_table, volume, mask):
    monitor = ProgressMonitor()
    monitor.stop_event.set()
    with use_monitor(monitor), pytest.raises(Cancelled):
        compute_table(volume, mask)
