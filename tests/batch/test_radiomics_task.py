"""`compute_radiomics` on arrays and files, the alignment of masks, and `binatex radiomics`."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from medical_files import (
    AFFINE,
    MASK,
    OBLIQUE_AFFINE,
    PATIENT_TEXTS,
    SPACING,
    VOLUME,
    write_nifti,
    write_series,
)
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import napari_binatex as bt
from napari_binatex.cli.main import main

FAMILIES = ["statistics", "glrlm"]
MEAN = VOLUME[MASK > 0].mean()
CROP = (slice(1, 5), slice(0, 6), slice(2, 9))


def compute(image, labels, **options):
    return bt.compute_radiomics(image, labels, families=FAMILIES, **options)


def run_command(*arguments, output):
    tokens = ["radiomics", *map(str, arguments), "-o", str(output), "--families", *FAMILIES]
    status = main(tokens)
    return status, pd.read_csv(output, dtype=str, keep_default_na=False) if status < 2 else None


def get_means(table):
    return pd.to_numeric(table["stat_mean"]).tolist()


def test_arrays_image_data_and_paths_give_the_same_table(tmp_path):
    expected = compute(VOLUME, MASK, spacing=SPACING)
    image_path = write_nifti(tmp_path / "a.nii.gz")
    mask_path = write_nifti(tmp_path / "b.nii.gz", MASK.astype(np.float32))
    write_series(tmp_path / "series")
    for image in (image_path, str(tmp_path / "series"), bt.read_image(image_path), VOLUME):
        for labels in (mask_path, bt.read_image(mask_path)):
            table = compute(image, labels)
            assert_frame_equal(table, expected, check_dtype=False)
            assert table.attrs["unit"] == "mm"
    assert_frame_equal(compute(image_path, MASK), expected)
    assert compute(image_path, MASK, spacing=(1, 2, 4))["setting_spacing_x"].tolist() == [4]


@pytest.mark.parametrize("affine", [AFFINE, OBLIQUE_AFFINE], ids=["axial", "oblique"])
@pytest.mark.parametrize("axis_codes", ["RAS", "LPI", "PIR"])
@pytest.mark.parametrize("crop", [(), CROP], ids=["whole", "cropped"])
def test_mask_is_aligned_by_geometry(tmp_path, affine, axis_codes, crop):
    image_path = write_nifti(tmp_path / "a.nii", affine=affine)
    mask_path = write_nifti(tmp_path / "a_mask.nii", MASK, affine, axis_codes, crop)
    table = compute(image_path, mask_path)
    assert (table["stat_mean"].item(), table.attrs["note"]) == (pytest.approx(MEAN), "")
    assert bt.measure_folder(tmp_path, ndim=3)["mean_intensity"].item() == pytest.approx(MEAN)


def test_shifted_mask_of_the_same_shape_is_not_taken_by_index(tmp_path):
    affine = AFFINE.copy()
    affine[:, 3] = AFFINE @ [1, 2, 0, 1]
    table = compute(write_nifti(tmp_path / "a.nii"), write_nifti(tmp_path / "b.nii", MASK, affine))
    assert table["stat_mean"].item() == pytest.approx(
        VOLUME[np.roll(MASK, (2, 1), (1, 2)) > 0].mean()
    )


def test_finer_mask_in_another_unit_is_resampled_with_a_note(tmp_path):
    image = bt.read_image(write_nifti(tmp_path / "a.nii"))
    spacing = np.array(SPACING) / 3
    geometry = {"spacing": spacing * 1000, "origin": (image.origin - spacing) * 1000}
    mask = bt.ImageData(np.kron(MASK, np.ones((3, 3, 3), np.uint8)), **geometry, units="um")
    table = compute(image, mask)
    assert table["stat_mean"].item() == pytest.approx(MEAN)
    assert "resampled" in table.attrs["note"]


def test_mask_that_cannot_be_aligned_is_refused_with_both_geometries(tmp_path):
    image_path = write_nifti(tmp_path / "a.nii")
    distant = AFFINE.copy()
    distant[2, 3] = -21
    tifffile.imwrite(tmp_path / "plain.tif", MASK)
    for path, reason in (
        (write_nifti(tmp_path / "b.nii", MASK, distant), "30 of its 78 labelled voxels lie out"),
        (write_nifti(tmp_path / "c.nii", MASK, np.eye(4)), "default spacing and origin"),
        (tmp_path / "plain.tif", "only one of them states a position"),
    ):
        image_geometry = r"spacing \(3, 0.7, 0.5\) mm, origin \(-30, 20, 10\)"
        expected = rf"{reason}.*The mask has shape \(6, 8, 10\).*The image has.*{image_geometry}"
        with pytest.raises(ValueError, match=expected):
            compute(image_path, path)
    with pytest.raises(ValueError, match="pixel sizes differ"):
        compute(bt.ImageData(VOLUME, spacing=SPACING), bt.ImageData(MASK, spacing=(2, 2, 2)))


def test_tiff_labels_keep_the_geometry_of_their_source(tmp_path):
    image = bt.read_image(write_nifti(tmp_path / "a.nii", affine=OBLIQUE_AFFINE, axis_codes="RAI"))
    bt.write_image(tmp_path / "b.tif", image.with_labels(np.uint8(image.data > 0)))
    table = compute(image, tmp_path / "b.tif")
    assert table["stat_mean"].item() == pytest.approx(VOLUME[VOLUME > 0].mean())


def test_time_points_and_channels_get_their_own_rows():
    image = bt.ImageData(np.stack([[VOLUME[0], VOLUME[1]], [VOLUME[2], VOLUME[3]]]), "CTYX")
    table = compute(image, MASK[1])
    assert table[["channel", "plane"]].to_numpy().tolist() == [
        [f"ch{k // 2}", k % 2] for k in range(4)
    ]
    assert_allclose(table["stat_mean"], VOLUME[:4, MASK[1] > 0].mean(1))


def test_relations_use_each_processed_region():
    image = np.random.default_rng(0).normal(size=(30, 60)) * np.repeat([1, 50], 30)
    labels = np.kron([[1, 2]], np.ones((30, 30), int))
    labels[0, 0], image[0, 0] = 3, 1000
    relations = [bt.MC(1, 2), bt.MR(2)]
    table = compute(image, labels, relations=relations, bin_count=8, resegment_range=(-90, 90))
    for row in (0, 1):
        region = (labels == row + 1) & (abs(image) <= 90)
        value_range = image[region].min(), image[region].max()
        expected = bt.measure(image, region, relations=relations, levels=8, value_range=value_range)
        expected = expected.filter(regex="^m[cr]_")
        assert expected.shape == (1, 12)
        assert_allclose(table.loc[row, list(expected)].to_numpy(float), expected.iloc[0])
    assert np.isnan(table.loc[2, "mc_1_2_asm"])


def test_command_on_one_image(tmp_path):
    write_series(tmp_path / "ct")
    write_nifti(tmp_path / "ct_mask.nii.gz", MASK)
    other_mask = write_nifti(tmp_path / "rest.nii", 1 - MASK)
    status, table = run_command(tmp_path / "ct", "--relations", "mr_2", output=tmp_path / "a.csv")
    assert (status, table["file"].tolist(), get_means(table)) == (0, ["ct"], [pytest.approx(MEAN)])
    assert "mr_2_contrast" in table
    # The table of one mask is not replaced by that of another.
    assert run_command(tmp_path / "ct", "--labels", other_mask, output=tmp_path / "a.csv")[0] == 2
    _, table = run_command(tmp_path / "ct", "--labels", other_mask, output=tmp_path / "b.csv")
    assert get_means(table) == [pytest.approx(VOLUME[MASK == 0].mean())]


def test_command_on_a_directory_resumes_and_copies_no_identifier(tmp_path, capsys):
    (cohort := tmp_path / "cohort").mkdir()
    write_series(cohort / "a")
    write_series(cohort / "mixed", SeriesDescription=PATIENT_TEXTS[0])
    write_series(cohort / "mixed", name="S{}", SeriesInstanceUID="1.2.4")
    bt.write_image(cohort / "b.mhd", bt.read_image(write_nifti(cohort / "unmasked.nii.gz")))
    two_parts = MASK.copy()
    two_parts[:, :, 4] = 0
    for name in ("a", "b", "mixed"):
        write_nifti(cohort / f"{name}_mask.nii.gz", two_parts, axis_codes="RAS")
    output = tmp_path / "table.csv"
    status, table = run_command(cohort, output=output)
    assert (status, table["file"].tolist()) == (1, ["a", "b.mhd", "mixed", "unmasked.nii.gz"])
    mean = VOLUME[two_parts > 0].mean()
    assert_allclose(get_means(table), [mean, mean, np.nan, np.nan])
    assert "2 DICOM series" in table["error"][2]
    assert "no mask" in table["error"][3]
    assert not any(text in output.read_text() for text in PATIENT_TEXTS)
    assert "Skipped" not in capsys.readouterr().out

    (cohort / "b.raw").write_bytes((VOLUME + 1).tobytes())
    assert_allclose(get_means(run_command(cohort, output=output)[1])[:2], [mean, mean + 1])
    assert "(1 in an earlier run)" in capsys.readouterr().out


@pytest.mark.parametrize(("start", "delimiter"), [("", ","), ("\ufeff", ";"), ("sep=\t\r\n", "\t")])
def test_command_on_a_spreadsheet_of_paths(tmp_path, capsys, start, delimiter):
    (tmp_path / "scans").mkdir()
    write_nifti(tmp_path / "scans" / "ä 1.nii")
    write_nifti(tmp_path / "m.nii", MASK)
    write_nifti(tmp_path / "n.nii", 1 - MASK)
    rows = [
        ["ID", "Image", "Mask ", "label", "dose", ""],
        ["007", "scans\\ä 1.nii", "m.nii", "NA", '"1,50"', ""],
        ["1E5", "scans\\ä 1.nii", str(tmp_path / "n.nii"), "=1+1"],
        ["3", "absent.nii", "m.nii", "", "", ""],
        ["4", "scans/ä 1.nii", "", "", "", ""],
        [""] * 6,
    ]
    text = start + "".join(delimiter.join(row) + "\r\n" for row in rows)
    (cohort := tmp_path / "cohort.csv").write_bytes(text.encode())
    status, table = run_command(cohort, output=tmp_path / "table.csv")
    assert status == 1
    assert_allclose(get_means(table), [MEAN, VOLUME[MASK == 0].mean(), np.nan, np.nan])
    copied = table[["ID", "label (input)", "dose", "label"]][:2].to_numpy().tolist()
    assert copied == [["007", "NA", "1,50", "1"], ["1E5", "'=1+1", "", "1"]]
    assert table["ID"].tolist() == ["007", "1E5", "3", "4"]
    assert "absent.nii" in table["error"][2]
    assert "mask is empty" in table["error"][3]

    cohort.write_bytes(text.replace("007", "008").encode())
    assert run_command(cohort, output=tmp_path / "table.csv")[1]["ID"][0] == "008"
    assert "(1 in an earlier run)" in capsys.readouterr().out
    assert run_command(cohort, "--overwrite", output=cohort)[0] == 2
    assert "008" in cohort.read_text("utf-8")


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        (b"scan,roi\na,b\n", [], "one column named image and one named mask"),
        (b"image,mask\n", [], "lists no images"),
        (b"image,mask\na,b,c\n", [], "more cells"),
        (b"image,mask\n\xe4,b\n", [], "not UTF-8"),
        (b"image,mask\na,b\n", ["--no-labels"], "do not apply"),
    ],
)
def test_invalid_spreadsheet_is_refused(tmp_path, capsys, contents, flags, message):
    (tmp_path / "a.csv").write_bytes(contents)
    assert run_command(tmp_path / "a.csv", *flags, output=tmp_path / "b.csv")[0] == 2
    assert message in capsys.readouterr().err


def test_ct_phantom_files_meet_ibsi_configuration_c(shared):
    directory = shared / "radiomics"
    table = bt.compute_radiomics(
        directory / "ct_phantom_image.nii.gz",
        directory / "ct_phantom_mask.nii.gz",
        families=FAMILIES,
        bin_width=25,
        resample_spacing=(2, 2, 2),
        round_intensities=True,
        resegment_range=(-1000, 400),
    )
    assert table["stat_mean"].item() == pytest.approx(-49, abs=2.9)


def test_inpaint_command_aligns_its_hole(tmp_path):
    image = write_nifti(tmp_path / "a.nii")
    hole = write_nifti(tmp_path / "hole.nii", MASK, axis_codes="RAI")
    assert main(["inpaint", str(image), "--hole", str(hole), "-o", str(tmp_path / "b.nii")]) == 0
    is_changed = bt.read_image(tmp_path / "b.nii").data != VOLUME
    assert is_changed[MASK > 0].mean() > 0.9
    assert not is_changed[MASK == 0].any()
