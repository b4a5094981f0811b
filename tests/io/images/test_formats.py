import os
import re
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal
from PIL import Image

import napari_binatex as bt

IMAGE_SUFFIXES = [".png", ".PBM", ".bmp", ".tif"]
GRID_SUFFIXES = [".gslib", ".SGEMS", ".asc", ".csv", ".txt"]
EXPECTED_ERRORS = {
    "gslib_pointset.sgems": "points",
    "matrix_one_line.dat": "no shape",
    "two_phase_porous.jpg": "binarize",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("bilevel")


def test_real_files_match_their_index(shared):
    rows = [
        line.strip("| ").split(" | ")
        for line in (shared / "formats" / "INDEX.md").read_text().splitlines()
        if line.startswith("| ")
    ]
    assert len(rows) > 30
    for name, shape, _, contents in rows[1:]:
        path = shared / "formats" / name
        if name in EXPECTED_ERRORS:
            with pytest.raises(ValueError, match=f"{name}.*{EXPECTED_ERRORS[name]}"):
                bt.read_binary(path)
            continue
        if light := re.search(r"(\d+) light", contents):
            values = bt.read_binary(path)
            assert values.sum() == int(light[1]), name
        else:
            value_counts = []
            for values in bt.read_grid(path).variables.values():
                value_counts += zip(
                    *np.unique(np.ma.filled(values.astype(int), -9999), return_counts=True),
                    strict=True,
                )
            assert value_counts == [
                (int(v), int(n)) for v, n in re.findall(r"(-?\d+): (\d+)", contents)
            ], name
        assert " x ".join(map(str, values.shape)) == shape, name


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES + GRID_SUFFIXES)
@given(image=arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=11), fill=st.nothing()))
def test_write_read_binary_round_trip(directory, suffix, image):
    path = directory / f"image{suffix}"
    bt.write_binary(path, image * 3)
    assert_array_equal(bt.read_binary(path), image, strict=True)
    if suffix in IMAGE_SUFFIXES:
        with Image.open(path) as file:
            assert_array_equal(np.asarray(file.convert("L")), image * 255)


@pytest.mark.parametrize("suffix", GRID_SUFFIXES)
def test_grids_preserve_missing_cells(directory, gravel, hole, suffix):
    image = np.ma.masked_array(
        gravel, hole | np.tri(192, k=-150, dtype=bool)[::-1, ::-1] | (np.arange(192) == 191)
    )
    bt.write_binary(directory / f"gaps{suffix}", image)
    assert bt.read_binary(directory / f"gaps{suffix}").tolist() == image.tolist()


@pytest.mark.parametrize(
    ("suffix", "shape"),
    [(".tif", (3, 64, 192)), (".tif", (2, 4, 24, 192)), (".gslib", (3, 64, 192))],
)
def test_stack_round_trip(directory, gravel, suffix, shape):
    bt.write_binary(directory / f"stack{suffix}", gravel.reshape(shape))
    assert_array_equal(bt.read_binary(directory / f"stack{suffix}"), gravel.reshape(shape))


def test_light_is_true_for_every_encoding(tmp_path, gravel):
    tifffile.imwrite(tmp_path / "bool.tif", ~gravel)
    tifffile.imwrite(tmp_path / "deep.tif", ~gravel * np.uint16(999), photometric="miniswhite")
    tifffile.imwrite(tmp_path / "colour.tif", gravel[..., None] * np.uint8([200, 90, 0]))
    Image.fromarray(gravel).save(tmp_path / "fax.tif", compression="group4")
    palette = Image.fromarray((~gravel).astype(np.uint8))
    palette.putpalette([250, 250, 0, 0, 0, 90])
    palette.save(tmp_path / "palette.png")
    Image.fromarray(~gravel[..., None] * np.uint8([0, 0, 0, 255])).save(tmp_path / "ink.png")
    for path in tmp_path.iterdir():
        assert_array_equal(bt.read_binary(path), gravel, path.name)


@pytest.mark.parametrize(
    "name", ["a.png", "a.pbm", "a.bmp", "a.tif", "stack.tif", "a.gslib", "a.asc"]
)
@pytest.mark.parametrize("kept_fraction", [0.002, 0.5, 0.8])
def test_truncated_file_error_names_file(tmp_path, gravel, name, kept_fraction):
    path = tmp_path / name
    bt.write_binary(path, [gravel] * 5 if "stack" in name else gravel)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(ValueError, match=f"Cannot read {name}: .+"):
        bt.read_binary(path)


def test_oversized_header_raises_and_restores_pillow_limit(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    (tmp_path / "huge.pbm").write_bytes(b"P4\n900000 900000\n\0")
    with pytest.raises(ValueError, match=r"900000 × 900000.*limit"):
        bt.read_binary(tmp_path / "huge.pbm")
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES + GRID_SUFFIXES)
def test_failed_write_preserves_existing_file(tmp_path, monkeypatch, gravel, suffix):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    path = tmp_path / f"old{suffix}"
    path.write_text("original")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="space"):
        bt.write_binary(path, gravel, overwrite=True)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [(path.name, "original")]


def test_unsupported_content_raises(tmp_path, gravel, hole):
    for name, image, cause in (
        ("a.png", [gravel] * 2, "one plane"),
        ("a.png", np.ma.masked_array(gravel, hole), "missing"),
        ("a.jpg", gravel, "Use one of"),
        ("a.tif", gravel * 1 + hole, "binarize"),
    ):
        with pytest.raises(ValueError, match=cause):
            bt.write_binary(tmp_path / name, image)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("colour", [(255, 0, 0, 255), (0, 0, 0, 255), (255, 255, 255, 255)])
def test_opaque_strokes_read_equally_from_png_and_tiff(tmp_path, gravel, colour):
    for name in ("a.png", "a.tif"):
        Image.fromarray(gravel[..., None] * np.uint8(colour)).save(tmp_path / name)
        assert_array_equal(bt.read_binary(tmp_path / name), gravel == (colour[1] == 255))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_tiff_orientation_tag_is_applied(tmp_path, gravel, compression):
    bitmap = Image.fromarray(gravel[:60, :50] * np.uint8(255))
    bitmap.save(tmp_path / "a.tif", tiffinfo={274: 6}, compression=compression)
    assert_array_equal(bt.read_binary(tmp_path / "a.tif"), np.rot90(gravel[:60, :50], -1))


def test_three_planes_with_default_rgb_tag_are_a_stack(tmp_path, gravel):
    stack = gravel.reshape(3, 64, 192)
    tifffile.imwrite(tmp_path / "a.tif", stack * np.uint8(255), photometric="rgb", planarconfig=2)
    assert_array_equal(bt.read_binary(tmp_path / "a.tif"), stack)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.ome.zarr"])
def test_write_read_image_round_trip_preserves_calibration(tmp_path, name):
    volume = np.arange(120, dtype=np.uint16).reshape(4, 5, 6)
    image = bt.ImageData(volume, spacing=(2, 0.5, 0.25), units="μm", origin=(10, -20, 30))
    bt.write_image(tmp_path / name, image)
    restored = bt.read_image(tmp_path / name)
    assert_array_equal(restored.data, volume)
    assert (restored.axes, restored.units) == ("ZYX", ("\N{MICRO SIGN}m",) * 3)
    assert (restored.spacing, restored.origin) == ((2, 0.5, 0.25), (10, -20, 30))


@pytest.mark.parametrize(
    ("shape", "axes"), [((6, 7), "YX"), ((6, 7, 1), "YX"), ((6, 7, 3), "YXS"), ((3, 6, 7), "ZYX")]
)
def test_write_image_accepts_array(tmp_path, shape, axes):
    array = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    bt.write_image(tmp_path / "a.tif", array)
    image = bt.read_image(tmp_path / "a.tif")
    assert (image.axes, set(image.spacing), set(image.units)) == (axes, {1}, {"pixel"})
    assert_array_equal(image.data, array.squeeze())


@pytest.mark.parametrize("suffix", [".tif", ".png", ".asc"])
def test_write_image_replaces_foreign_file_only_with_overwrite(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    path.write_text("original")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        bt.write_image(path, np.eye(5))
    assert path.read_text() == "original"
    bt.write_image(path, np.eye(5), overwrite=True)
    assert_array_equal(bt.read_image(path).data, np.eye(5))


def test_grid_position_and_nodata_survive_conversion_through_geotiff(tmp_path):
    text = "ncols 3\nnrows 2\nxllcorner 500.1\nyllcorner 900.3\ncellsize 0.1\nNODATA_value -77\n"
    (tmp_path / "a.asc").write_text(text + "-3 2 -77\n4 5 6\n")
    image = bt.read_image(tmp_path / "a.asc")
    assert image.origin == pytest.approx((900.45, 500.15))
    assert image.valid_mask.tolist() == [[True, True, False], [True, True, True]]
    bt.write_image(tmp_path / "b.tif", image)
    bt.write_image(tmp_path / "c.asc", bt.read_image(tmp_path / "b.tif"))
    assert (tmp_path / "c.asc").read_text() == (tmp_path / "a.asc").read_text()


def test_grid_variable_is_selected_by_name_or_index(tmp_path):
    (tmp_path / "a.gslib").write_text("2 1 1\n2\nfacies\nporosity\n1 0.5\n2 0.25\n")
    with pytest.raises(ValueError, match=r"facies.*porosity.*series="):
        bt.read_image(tmp_path / "a.gslib")
    for series in ("porosity", 1):
        assert bt.read_image(tmp_path / "a.gslib", series=series).data.tolist() == [[0.5, 0.25]]


def test_spacing_is_in_the_unit_of_x_and_can_be_replaced():
    image = bt.ImageData(np.zeros((2, 5, 5)), spacing=(0.3, 2, 2), units=("dm", "cm", "cm"))
    assert (image.spacing, image.units) == (pytest.approx((3, 2, 2)), ("cm",) * 3)
    assert replace(image, spacing=(4, 4)).spacing == pytest.approx((3, 4, 4))
    with pytest.raises(ValueError, match=r"axes.*'XY'"):
        bt.ImageData(np.zeros((5, 5)), "XY")
