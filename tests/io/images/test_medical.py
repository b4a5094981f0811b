"""NIfTI, NRRD and DICOM: values, geometry, and refusals."""

import sys
from dataclasses import replace

import gdcm
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
from medical_files import (
    AFFINE,
    MASK,
    OBLIQUE_AFFINE,
    ORIGIN,
    PATIENT_TEXTS,
    SPACING,
    VOLUME,
    create_dataset,
    write_nifti,
    write_series,
)
from numpy.testing import assert_allclose, assert_array_equal
from pydicom.dataset import Dataset

import napari_binatex as bt


def assert_is_reference_volume(image):
    assert_array_equal(image.data, VOLUME, strict=True)
    assert (image.axes, image.spacing, image.units) == ("ZYX", SPACING, ("mm",) * 3)
    assert_allclose(image.origin, ORIGIN)
    assert_array_equal(image.orientation, np.eye(3))
    assert not any(text in repr(image.metadata) for text in PATIENT_TEXTS)


@pytest.mark.parametrize(("name", "axis_codes"), [("a.nii", "LPS"), ("a.b.NII.GZ", "LPI")])
def test_nifti_has_ascending_z_and_geometry(tmp_path, name, axis_codes):
    path = write_nifti(tmp_path / name, axis_codes=axis_codes)
    assert_is_reference_volume(bt.read_image(path))


def test_nifti_keeps_nan_scaling_time_and_unit(tmp_path):
    values = np.stack([VOLUME, -VOLUME]).astype(">f4")
    values[0, 0, 0, 0] = np.nan
    nifti = nibabel.Nifti1Image(values.T, AFFINE)
    nifti.header.set_slope_inter(2, -5)
    nifti.header.set_xyzt_units("micron")
    nibabel.save(nifti, tmp_path / "a.nii")
    image = bt.read_image(tmp_path / "a.nii")
    assert_array_equal(image.data, values * 2 - 5)
    assert (image.axes, image.units[0]) == ("TZYX", "µm")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd"])
def test_truncated_volume_is_refused(tmp_path, name):
    path = tmp_path / name
    nrrd.write(str(path), VOLUME) if name == "a.nrrd" else write_nifti(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=f"Cannot read {name}"):
        bt.read_image(path)


def test_sheared_nifti_is_refused(tmp_path):
    affine = AFFINE.copy()
    affine[1, 2] = 1
    with pytest.raises(ValueError, match="sheared"):
        bt.read_image(write_nifti(tmp_path / "a.nii", affine=affine))


@pytest.mark.parametrize("axis_codes", ["LPS", "RAS", "LPI", "PIR", "SLA"])
@pytest.mark.parametrize("affine", [AFFINE, OBLIQUE_AFFINE], ids=["axial", "oblique"])
def test_written_nifti_lies_over_its_source(tmp_path, affine, axis_codes):
    source_path = write_nifti(tmp_path / "a.nii", affine=affine, axis_codes=axis_codes)
    image = bt.read_image(source_path)
    bt.write_image(tmp_path / "b.nii.gz", replace(image, data=image.data > 0))
    source, result = nibabel.load(source_path), nibabel.load(tmp_path / "b.nii.gz")
    assert_array_equal(result.dataobj, np.asarray(source.dataobj) > 0)
    assert_allclose(result.get_sform(), source.affine, atol=1e-4)
    assert_allclose(result.get_qform(), source.affine, atol=1e-4)
    assert b"Roe" not in result.header.binaryblock


@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 5), (2, 3, 4, 5)])
def test_nifti_round_trip_of_microscope_image(tmp_path, shape):
    values = np.arange(np.prod(shape)).reshape(shape)
    spacing = (500, 200, 100)[-len(shape) :]
    bt.write_image(tmp_path / "a.nii", bt.ImageData(values, spacing=spacing, units="nm"))
    image = bt.read_image(tmp_path / "a.nii")
    assert_array_equal(image.data, values, strict=True)
    assert_allclose(image.spacing, np.array(spacing) * 1e-6)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
@pytest.mark.parametrize(("space", "sign"), [("left-posterior-superior", 1), ("RAS", -1)])
def test_nrrd_geometry(tmp_path, name, space, sign):
    header = {
        "space": space,
        "space directions": np.diag([sign * 0.5, sign * 0.7, -3]),
        "space origin": [sign * 10, sign * 20, -15],
        "patient": PATIENT_TEXTS[0],
    }
    nrrd.write(str(tmp_path / name), VOLUME[::-1].T, header)
    assert_is_reference_volume(bt.read_image(tmp_path / name))


def test_nrrd_list_axis_is_channels(tmp_path):
    directions = np.vstack([[np.nan] * 3, np.diag(SPACING[::-1])])
    header = {"space": "LPS", "space directions": directions, "kinds": ["list", *["domain"] * 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), np.stack([MASK.T, 2 * MASK.T]), header)
    image = bt.read_image(tmp_path / "a.nrrd")
    assert (image.axes, image.spacing) == ("CZYX", SPACING)
    assert_array_equal(image.data, [MASK, 2 * MASK])


def test_nrrd_without_space_has_its_spacings(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), VOLUME[0].T, {"spacings": [2, 3], "units": ["um"] * 2})
    image = bt.read_image(tmp_path / "a.nrrd")
    assert (image.axes, image.spacing, image.units) == ("YX", (3, 2), ("µm", "µm"))


@pytest.mark.parametrize("name", ["IM{}", "{}.dcm", "1.2.840.{}"])
def test_dicom_series_is_sorted_by_position_and_rescaled(tmp_path, name):
    paths = write_series(tmp_path, name=name)
    (tmp_path / "notes.txt").write_text("contrast")
    structure_set = pydicom.dcmread(paths[0])
    structure_set.SOPClassUID = pydicom.uid.RTStructureSetStorage
    del structure_set.Rows, structure_set.PixelData
    structure_set.save_as(tmp_path / "structures.dcm")
    assert_is_reference_volume(bt.read_image(tmp_path))
    assert_array_equal(bt.read_image(paths[2]).data, VOLUME[2:3])


def test_dicom_slices_have_their_own_slopes(tmp_path):
    write_series(tmp_path, get_attributes=lambda index: {"RescaleSlope": 1 + index / 4})
    slopes = 1 + np.arange(6)[:, None, None] / 4
    assert_array_equal(bt.read_image(tmp_path).data, (VOLUME + 1024) * slopes - 1024)


def test_lossless_jpeg_dicom_is_decoded(tmp_path):
    for path in write_series(tmp_path):
        reader, change, writer = (
            gdcm.ImageReader(),
            gdcm.ImageChangeTransferSyntax(),
            gdcm.ImageWriter(),
        )
        reader.SetFileName(str(path))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    assert_is_reference_volume(bt.read_image(tmp_path))


def test_enhanced_multi_frame_dicom(tmp_path):
    def create_groups(**groups):
        item = Dataset()
        for keyword, attributes in groups.items():
            setattr(item, keyword, [Dataset()])
            item[keyword][0].update(attributes)
        return item

    shared = create_groups(
        PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
        PixelMeasuresSequence={"PixelSpacing": [0.7, 0.5]},
        PixelValueTransformationSequence={"RescaleSlope": 1, "RescaleIntercept": -1024},
    )
    frames = [
        create_groups(PlanePositionSequence={"ImagePositionPatient": [10, 20, z]})
        for z in range(-15, -31, -3)
    ]
    create_dataset(
        VOLUME[::-1] + 1024,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
    ).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert_is_reference_volume(bt.read_image(tmp_path / "a.dcm"))


def test_dose_grid_has_its_frame_offsets(tmp_path):
    create_dataset(
        VOLUME[::-1] + 1024,
        ImagePositionPatient=[10, 20, -15],
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
        PixelSpacing=[0.7, 0.5],
        GridFrameOffsetVector=list(range(0, -18, -3)),
        DoseGridScaling=0.25,
    ).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    image = bt.read_image(tmp_path / "a.dcm")
    assert_array_equal(image.data, (VOLUME + 1024) / 4)
    assert (image.spacing, image.origin) == (SPACING, ORIGIN)


def test_sagittal_dicom_keeps_its_slices_and_positions(tmp_path):
    write_series(
        tmp_path / "series",
        ImageOrientationPatient=[0, 1, 0, 0, 0, -1],
        get_attributes=lambda index: {"ImagePositionPatient": [4 + 3 * index, 5, 6]},
    )
    image = bt.read_image(tmp_path / "series")
    assert_array_equal(image.data, VOLUME)
    assert_allclose(image.affine @ [2, 1, 4, 1], [6 - 0.7, 5 + 4 * 0.5, 4 + 2 * 3, 1])


def test_radiograph_without_position_is_a_plane(tmp_path):
    dataset = create_dataset(VOLUME[0] + 1024, PixelSpacing=[0.2, 0.1])
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    image = bt.read_image(tmp_path / "a.dcm")
    assert (image.axes, image.spacing, image.units) == ("YX", (0.2, 0.1), ("mm", "mm"))


def test_several_series_are_listed_and_selectable(tmp_path):
    write_series(tmp_path, SeriesDescription="venous")
    other = {"SeriesInstanceUID": "1.2.4", "SeriesNumber": 7, "SeriesDescription": "scout"}
    write_series(tmp_path, VOLUME[:4], "S{}", **other)[1].unlink()
    expected = r"2 DICOM series.*number 2, 6 slice.*venous.*1\.2\.3.*number 7, 3 slice.*scout"
    with pytest.raises(ValueError, match=expected):
        bt.read_image(tmp_path)
    for key in (0, "venous", "2", "1.2.3"):
        assert_is_reference_volume(bt.read_image(tmp_path, series=key))


def test_gaps_are_listed(tmp_path):
    paths = write_series(tmp_path, np.concatenate([VOLUME, VOLUME]))
    for index in (2, 7, 8):
        paths[index].unlink()
    expected = rf"3 mm apart.*2 gap.*-27 mm \({paths[1].name}\) to -21 mm.*-12 mm .* to -3 mm"
    with pytest.raises(ValueError, match=expected):
        bt.read_image(tmp_path)


@pytest.mark.parametrize(
    ("get_attributes", "message"),
    [
        (lambda index: {"ImagePositionPatient": [0, 0, index // 2]}, "the same position"),
        (lambda index: {"ImagePositionPatient": [0, index, 3 * index]}, "gantry tilt of 18.4"),
        (lambda index: {"PixelSpacing": [1, 1 + index // 3]}, "differ in rows, columns or pixel"),
        (lambda _: {"ImagePositionPatient": None}, "cannot be sorted"),
    ],
)
def test_irregular_series_is_refused(tmp_path, get_attributes, message):
    write_series(tmp_path, get_attributes=get_attributes)
    with pytest.raises(ValueError, match=message):
        bt.read_image(tmp_path)


@pytest.mark.parametrize("length", [0, 140, 300, -20])
def test_truncated_last_slice_is_named(tmp_path, length):
    path = write_series(tmp_path, name="{}.dcm")[-1]
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=path.name):
        bt.read_image(tmp_path)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    write_series(tmp_path / "series")
    nrrd.write(str(tmp_path / "a.nrrd"), VOLUME)
    write_nifti(tmp_path / "a.nii")
    for name in ("nibabel", "nrrd", "pydicom"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("series", "a.nrrd", "a.nii"):
        with pytest.raises(ValueError, match=r"napari-binatex\[medical\]"):
            bt.read_image(tmp_path / name)
    with pytest.raises(ValueError, match=r"napari-binatex\[medical\]"):
        bt.write_image(tmp_path / "b.nii", VOLUME)
    for name in ("b.mhd", "b.vti"):
        bt.write_image(tmp_path / name, VOLUME)
    assert_array_equal(bt.read_image(tmp_path / "b.mhd").data, VOLUME)
