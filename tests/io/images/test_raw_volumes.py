"""MetaImage and .vti, against the independent libraries metaimageio and polyxios."""

import dask.array as da
import metaimageio
import numpy as np
import polyxios
import pytest
from medical_files import OBLIQUE_AFFINE, ORIGIN, SPACING, VOLUME, write_nifti
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt
from napari_binatex.io.images import tiff

IMAGE = bt.ImageData(VOLUME, spacing=SPACING, origin=ORIGIN, units="um")


@pytest.mark.parametrize("name", ["a.mhd", "a.raw", "a.mha"])
@pytest.mark.parametrize("dtype", [bool, ">i2", "u4", "f4"])
def test_metaimage_is_read_by_another_library(tmp_path, name, dtype):
    values = VOLUME.astype(dtype)
    bt.write_image(tmp_path / name, bt.ImageData(values, calibration=IMAGE.calibration))
    data, header = metaimageio.read(tmp_path / name.replace("raw", "mhd"))
    assert_array_equal(data, values)
    assert_array_equal([header["ElementSpacing"], header["Offset"]], np.fliplr([SPACING, ORIGIN]))
    image = bt.read_image(tmp_path / name)
    assert_array_equal(image.data, values)
    assert (image.spacing, image.origin, image.units) == (SPACING, ORIGIN, IMAGE.units)


def test_metaimage_has_the_orientation_of_its_source(tmp_path):
    image = bt.read_image(write_nifti(tmp_path / "a.nii", affine=OBLIQUE_AFFINE))
    bt.write_image(tmp_path / "a.mhd", image)
    header = metaimageio.read(tmp_path / "a.mhd")[1]
    steps = header["TransformMatrix"] * header["ElementSpacing"]
    assert_allclose(steps, np.diag([-1, -1, 1]) @ OBLIQUE_AFFINE[:3, :3], atol=1e-6)
    assert_allclose(bt.read_image(tmp_path / "a.mhd").affine, image.affine)


@pytest.mark.parametrize("name", ["a.mhd", "a.mha"])
@pytest.mark.parametrize("keys", [{}, {"CompressedData": True}, {"BinaryDataByteOrderMSB": True}])
def test_metaimage_of_another_library_is_read(tmp_path, name, keys):
    geometry = {"ElementSpacing": np.array(SPACING[::-1]), "Position": np.array(ORIGIN[::-1])}
    metaimageio.write(tmp_path / name, VOLUME.copy(), **geometry, **keys)
    image = bt.read_image(tmp_path / name)
    assert_array_equal(image.data, VOLUME, strict=True)
    assert (image.spacing, image.origin, image.units[0]) == (SPACING, ORIGIN, "mm")


def test_plane_round_trip_has_no_unit(tmp_path):
    bt.write_image(tmp_path / "a.mhd", VOLUME[0])
    image = bt.read_image(tmp_path / "a.mhd")
    assert_array_equal(image.data, VOLUME[0], strict=True)
    assert image.units == ("pixel", "pixel")


def test_truncated_or_absent_raw_file_is_named(tmp_path):
    bt.write_image(tmp_path / "a.mhd", IMAGE)
    (tmp_path / "a.raw").write_bytes(VOLUME.tobytes()[:-2])
    with pytest.raises(ValueError, match=r"960 bytes.*a\.raw has 958"):
        bt.read_image(tmp_path / "a.mhd")
    (tmp_path / "a.raw").unlink()
    with pytest.raises(ValueError, match=r"a\.raw is absent"):
        bt.read_image(tmp_path / "a.mhd")


@pytest.mark.parametrize("existing", ["a.mhd", "a.raw"])
def test_existing_file_blocks_both_outputs(tmp_path, existing):
    (tmp_path / existing).write_text("the user's")
    with pytest.raises(FileExistsError, match=existing):
        bt.write_image(tmp_path / "a.mhd", IMAGE)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(existing, "the user's")]
    bt.write_image(tmp_path / "a.mhd", IMAGE, overwrite=True)
    bt.write_image(tmp_path / "a.raw", VOLUME + 1)
    assert (tmp_path / "a.raw").read_bytes() == (VOLUME + 1).astype("<i2").tobytes()


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f8"])
def test_vti_is_read_by_another_library(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(tiff, "_MAX_BLOCK_BYTES", 100)
    values = VOLUME.astype(dtype)
    image = bt.ImageData(da.from_array(values, 2), calibration=IMAGE.calibration)
    bt.write_image(tmp_path / "a.vti", image)
    grid = polyxios.read(str(tmp_path / "a.vti"))
    indices = np.rint((grid.vertices[:, ::-1] - ORIGIN) / SPACING).astype(int)
    assert_allclose(indices * SPACING + ORIGIN, grid.vertices[:, ::-1])
    assert len(indices) == values.size
    assert_array_equal(grid.vertex_attrs["values"], values[*indices.T])


@pytest.mark.parametrize("name", ["a.mhd", "a.vti"])
def test_values_that_do_not_fit_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match="missing cells"):
        bt.write_image(tmp_path / name, np.ma.masked_less(VOLUME, 0))
    with pytest.raises(ValueError, match="one volume"):
        bt.write_image(tmp_path / name, np.stack([VOLUME, VOLUME]))
    assert not list(tmp_path.iterdir())
