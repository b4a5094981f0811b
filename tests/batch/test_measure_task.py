"""`measure_folder`."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from synthetic_images import make_texture

import napari_binatex as bt
from napari_binatex.batch import loaders
from napari_binatex.batch.measure_task import ValueCounts
from napari_binatex.io.images.ome_zarr import Axis, save_pyramid

RNG = np.random.default_rng(0)
HALVES = np.kron([[3, 8]], np.ones((48, 32))).astype(np.uint8)


def assert_has_rows(table, expected):
    pd.testing.assert_frame_equal(
        table[expected.columns].reset_index(drop=True), expected, check_dtype=False, rtol=1e-12
    )


@pytest.mark.parametrize("options", [{}, {"value_range": (100, 900)}])
def test_rows_equal_those_of_one_stack(well_directory, tmp_path, options):
    stack = np.stack([tifffile.imread(file) for file in sorted(well_directory.iterdir())])
    expected = bt.measure(stack, **options).drop(columns=["plane", "label"])
    table = bt.measure_folder(well_directory, tmp_path / "out.csv", **options)
    assert_has_rows(table, expected)
    assert_has_rows(pd.read_csv(tmp_path / "out.csv"), expected)
    assert table["file"].tolist() == [f"w{index}.tif" for index in range(8)]
    assert table.attrs["value_range"][0] == expected.attrs["value_range"][0]


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "i8", "f4", bool])
def test_pooled_range_equals_range_of_all_pixels(dtype):
    planes = [RNG.gamma(2, 1 + index / 40, (100, 100)).astype(dtype) for index in range(40)]
    planes[3][0, 0] = np.array(250).astype(dtype)
    counts = [ValueCounts.from_pixels(image, None) for image in planes]
    assert counts[3].compute_range() == bt.grey_range(planes[3])
    pooled = sum(counts[1:], counts[0])
    assert pooled.compute_range() == pytest.approx(bt.grey_range(np.stack(planes)), rel=0.02)
    assert pooled.samples.size <= 2 << 16


def test_file_on_another_scale_gets_error_or_note(tiff_writer, photos):
    image = photos["grass"][:48, :64]
    tiff_writer("16 bits.tif", image * np.uint16(257))
    tiff_writer("16 bits, dark.tif", image.astype(np.uint16))
    directory = tiff_writer("8 bits.tif", image).parent
    with pytest.warns(
        bt.SkippedWarning, match="8 bits.tif.*from 0 to 255.*Measure them separately"
    ):
        assert bt.measure_folder(directory)["error"].count() == 1
    assert bt.measure_folder(directory, value_range=(0, 255))["error"].count() == 0
    tiff_writer("16 bits.tif", image * np.uint16(4))
    assert bt.measure_folder(directory)["note"].dropna().tolist() == [
        "it holds 8-bit numbers, unlike other files"
    ]


def test_pixel_size_comes_from_each_file(tiff_writer, photos):
    image = photos["brick"][:48, :64]
    for name, size in (("a", 0.5), ("b", 2.0), ("c", None)):
        tiff_writer(f"{name}_labels.tif", HALVES)
        directory = tiff_writer(f"{name}.tif", image, size=size).parent
    table = bt.measure_folder(directory)
    assert_has_rows(table[:2], bt.measure(image, HALVES, spacing=(0.5, 0.5)))
    assert table["area"].tolist() == [384] * 2 + [6144] * 2 + [1536] * 2
    assert table["unit"].tolist() == ["µm"] * 4 + ["pixel"] * 2
    overridden = bt.measure_folder(directory, spacing=(3, 3), unit="nm")
    assert set(zip(overridden["area"], overridden["unit"], strict=True)) == {(9 * 1536, "nm")}


def test_channels_in_separate_files_or_in_one(tiff_writer, photos):
    channels = np.stack([photos["brick"][:48, :64] * np.uint16(9), photos["grass"][:48, :64]])
    tiff_writer("separate/A01_d0.tif", channels[0])
    tiff_writer("separate/A01_d1.tif", channels[1])
    separate = tiff_writer("separate/A01_masks.tif", HALVES).parent
    tiff_writer("one/A01_masks.tif", HALVES)
    one = tiff_writer("one/A01.tif", channels, "CYX").parent
    expected = bt.measure(channels, HALVES, channel_axis=0, channel_names=["d0", "d1"])
    assert_has_rows(bt.measure_folder(separate, channels=["d0", "d1"]), expected)
    assert_has_rows(bt.measure_folder(one, channel_names=["d0", "d1"]), expected)
    second = bt.measure_folder(one, channel_numbers=[1])
    assert second["mr_4_asm_ch1"].tolist() == expected["mr_4_asm_d1"].tolist()
    assert "mr_4_asm_ch0" not in second


def test_colour_is_converted_to_grey_with_note(tiff_writer, photos):
    image = photos["brick"][:48, :64]
    directory = tiff_writer("grey.tif", image).parent
    Image.fromarray(image).convert("RGB").save(directory / "rgb.png")
    table = bt.measure_folder(directory)
    assert table["mr_4_asm"].nunique() == 1
    assert table["note"].fillna("").tolist() == ["", "colour was converted to grey"]


def test_volumes_use_voxel_size_and_exclude_time(tiff_writer):
    volume = RNG.integers(0, 255, (6, 12, 14), np.uint8)
    mask = np.zeros(volume.shape, np.uint8)
    mask[:2, :6] = mask[3:, 4:] = 255
    tiff_writer("a_mask.tif", mask)
    tiff_writer("a.tif", volume, "ZYX", size=0.5, depth=1.0)
    directory = tiff_writer("movie.tif", volume, "TYX").parent
    options = {"ndim": 3, "relations": [bt.GLCM()]}
    with pytest.warns(bt.SkippedWarning, match="movie.tif.*A volume is needed"):
        table = bt.measure_folder(directory, **options)
    labels = np.sign(mask) * np.array([1, 1, 0, 2, 2, 2])[:, None, None]
    assert_has_rows(table[:2], bt.measure(volume, labels, spacing=(1, 0.5, 0.5), **options))


@pytest.mark.parametrize("max_loaded_pixels", [0, 1 << 20])
def test_ome_zarr_with_stored_labels_and_units(tmp_path, photos, monkeypatch, max_loaded_pixels):
    monkeypatch.setattr(loaders, "_MAX_LOADED_PIXELS", max_loaded_pixels)
    image = photos["brick"][:48, :64]
    plane = [Axis(name, 250.0, unit="nanometer", in_plane=True) for name in "yx"]
    axes = [Axis("t"), Axis("c"), *plane]
    for name in ("a.ome.zarr", "b.zarr"):
        save_pyramid(tmp_path / name, da.from_array(image[None, None]), axes, "image")
    (tmp_path / "b.zarr/labels").mkdir()
    save_pyramid(tmp_path / "b.zarr/labels/cells", da.from_array(HALVES), plane, "cells")
    (tmp_path / "c.zarr").mkdir()
    with pytest.warns(bt.SkippedWarning, match="c.zarr"):
        table = bt.measure_folder(tmp_path)
    assert table["file"].tolist() == ["a.ome.zarr", "b.zarr", "b.zarr", "c.zarr"]
    assert_has_rows(table[1:3], bt.measure(image, HALVES, spacing=(250, 250)))
    assert table["unit"][0] == "nm"


@pytest.mark.parametrize(
    "options",
    [{"levels": 1}, {"ndim": 4}, {"spacing": (1,)}, {"value_range": (9, 1)}, {"bin_width": 0.01}],
)
def test_invalid_option_raises_once_and_writes_nothing(well_directory, tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bt.measure_folder(well_directory, tmp_path / "out.csv", **options)
    assert list(tmp_path.iterdir()) == [well_directory]


@pytest.mark.parametrize("options", [{}, {"ndim": 3}, {"pool_planes": True}, {"bin_width": 8}])
def test_image_without_objects_changes_no_other_row(tiff_writer, photos, options):
    stack = photos["grass"][:160, :32].reshape(5, 32, 32) * np.float32(0.5)
    tiff_writer("b.tif", stack, "ZYX")
    directory = tiff_writer("b_mask.tif", np.full(stack.shape, 2, np.uint8), "ZYX").parent
    expected = bt.measure_folder(directory, **options)
    tiff_writer("a.tif", stack + 1000, "ZYX")
    tiff_writer("a_mask.tif", np.zeros(stack.shape, np.uint8), "ZYX")
    table = bt.measure_folder(directory, **options)
    assert table.iloc[0].dropna().to_dict() == {
        "file": "a.tif",
        "levels": 2 if "bin_width" in options else expected["levels"][0],
        "unit": "pixel",
        "note": "no objects",
    }
    assert table[1:].drop(columns="note").reset_index(drop=True).equals(expected)


def test_bin_width_rows_are_independent_of_other_files(tiff_writer):
    options = {"relations": bt.GLCM(), "features": "haralick", "bin_width": 25}
    images = [RNG.normal(mean, 30, (32, 32)).astype(np.int16) for mean in (60, -700)]
    for index, image in enumerate(images):
        directory = tiff_writer(f"patient{index}.tif", image).parent
    outlier = tiff_writer("a_outlier.tif", np.eye(32, dtype=np.int32) << 20)
    with pytest.warns(bt.SkippedWarning, match="a_outlier.*bin_width"):
        with_outlier = bt.measure_folder(directory, **options)[1:]
    outlier.unlink()
    for table in (with_outlier, bt.measure_folder(directory, **options)):
        for index, image in enumerate(images):
            assert_has_rows(table.iloc[[index]], bt.measure(image, **options).drop(columns="label"))
    assert table.attrs["value_range"] == (table["range_low"][1], table["range_high"][0])


@pytest.mark.parametrize("name", ["liver_GT.tif", "GT/liver.tif", "liver_seg.png", "liver_DP.tif"])
def test_grey_image_named_like_mask_is_measured(tiff_writer, name):
    directory = tiff_writer("liver.tif", make_texture(seed=0)).parent
    (directory / name).parent.mkdir(exist_ok=True)
    Image.fromarray(make_texture(seed=1)).save(directory / name)
    table = bt.measure_folder(directory)
    assert table["file"].tolist() == sorted(["liver.tif", name])
    assert table["pixels"].tolist() == [64 * 64] * 2


def test_directory_of_masks_is_reported(tiff_writer):
    directory = tiff_writer("liver.tif", make_texture()).parent
    tiff_writer("GT/liver.tif", HALVES)
    with pytest.warns(bt.SkippedWarning, match=r"GT/liver\.tif.*directory of masks"):
        assert bt.measure_folder(directory)["file"].tolist() == ["liver.tif"]


@pytest.mark.parametrize("foreground", [1, 255])
def test_two_valued_mask_is_split_with_note_or_kept_whole(tiff_writer, tmp_path, foreground):
    image = make_texture()
    mask = np.zeros(image.shape, np.uint8)
    mask[5:25, 5:25] = mask[35:60, 35:60] = 1
    tiff_writer("patient.tif", image)
    directory = tiff_writer("patient_mask.tif", mask * np.uint8(foreground)).parent
    table = bt.measure_folder(directory, tmp_path / "out.csv")
    assert table["pixels"].tolist() == [400, 625]
    assert table["note"].str.contains("split into 2 objects").all()
    table = bt.measure_folder(directory, tmp_path / "out.csv", split_masks=False)
    assert_has_rows(table, bt.measure(image, mask).drop(columns="label"))


def test_multi_file_ome_tiff_is_one_image(tmp_path):
    (directory := tmp_path / "in").mkdir()
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )

    def write_plane(z, value):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}" '
            f'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">'
            f'<Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint8" SizeX="16" SizeY="16" '
            f'SizeZ="2" SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        values = np.full((16, 16), value, np.uint8)
        tifffile.imwrite(
            directory / f"z{z}.ome.tif", values, description=description, metadata=None
        )

    write_plane(0, 10)
    for value in (20, 30):
        write_plane(1, value)
        table = bt.measure_folder(directory, tmp_path / "out.csv", value_range=(0, 255))
        assert table["file"].tolist() == ["z0.ome.tif"] * 2
        assert table["mean_intensity"].tolist() == [10, value]
