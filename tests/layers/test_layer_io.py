"""Layers to files and back."""

import tracemalloc

import dask.array as da
import nibabel
import numpy as np
import pytest
import tifffile
from medical_files import AFFINE, MASK, OBLIQUE_AFFINE, SPACING, VOLUME, write_nifti
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image as PillowImage

import napari_binatex as bt
from napari_binatex.io.images import tiff

NOISE = np.random.default_rng(0).random((2, 3, 4, 6, 8))
GREY = (NOISE * 250).astype(np.uint8)
COLOURS = np.moveaxis(GREY[0, :, 0], 0, -1)
WITH_NAN = np.where(NOISE < 0.2, np.nan, NOISE)


def write_and_read(path, layer):
    bt.layers.write_layer(path, layer)
    return bt.layers.read(path)[0]


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(
    "values",
    [GREY[0, 0, 0], GREY[0, 0], GREY[0, :, 0], GREY[0], GREY, GREY[0, 0] > 99, WITH_NAN[0, 0]]
    + [(GREY[0, 0] * factor).astype(dtype) for factor, dtype in ((0.5, "f4"), (-9.0, "i8"))],
)
def test_tiff_preserves_values_pixel_size_and_units(tmp_path, name, values):
    ndim = values.ndim
    scale = (1, 1, 2.5, 1 / 3, 325)[-ndim:]
    units = ("pixel", "pixel", "mm", "um", "nm")[-ndim:]
    layer = Image(values, rgb=False, scale=scale, units=units)
    copy = write_and_read(tmp_path / name, layer)
    assert_array_equal(tifffile.imread(tmp_path / name), values, strict=True)
    assert_array_equal(copy.data, values)
    assert_allclose(copy.scale, scale, rtol=1e-8)
    assert copy.units == layer.units


def test_pixel_size_is_written_to_standard_tags(tmp_path):
    placement = {"scale": (5, 0.5, 0.25), "units": ("s", "um", "um")}
    bt.layers.write_layer(tmp_path / "a.tif", Image(GREY[0, 0], **placement))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert file.pages[0].resolution == (4, 2)
        assert {"unit": "um", "frames": 4, "finterval": 5}.items() <= file.imagej_metadata.items()
    bt.layers.write_binary(tmp_path / "a.tif", Labels((GREY[0, 0] > 99) * 7, **placement))
    with PillowImage.open(tmp_path / "a.tif") as bitmap:
        assert (bitmap.mode, bitmap.info["dpi"]) == ("1", pytest.approx((101_600, 50_800)))
    (layer,) = bt.layers.read_binary(tmp_path / "a.tif")
    assert (layer.scale.tolist(), layer.axis_labels) == ([5, 0.5, 0.25], ("t", "y", "x"))


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("placement", [{}, {"scale": (2, 2), "units": "um"}])
@pytest.mark.parametrize(
    "values",
    [
        COLOURS,
        COLOURS * np.uint16(200),
        np.moveaxis(GREY[0, 0], 0, -1),
        GREY[0, 0, 0] * np.int32(9),
    ],
)
def test_colours_and_labels_keep_their_values(tmp_path, suffix, placement, values):
    layer = (
        Image(values, rgb=True, **placement) if values.ndim == 3 else Labels(values, **placement)
    )
    copy = write_and_read(tmp_path / f"a{suffix}", layer)
    assert type(copy) is type(layer)
    assert copy.ndim == 2
    assert_array_equal(copy.data, values)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".bmp", ".pbm"])
def test_zero_one_layer_is_written_with_one_bit(tmp_path, gravel, suffix):
    bt.layers.write_layer(tmp_path / f"a{suffix}", Image(gravel[None] * 1.0))
    with PillowImage.open(tmp_path / f"a{suffix}") as bitmap:
        assert bitmap.mode == "1"
        assert_array_equal(bitmap, gravel)


@pytest.mark.parametrize("suffix", [".gslib", ".sgems", ".asc", ".csv", ".tif"])
@pytest.mark.parametrize(
    "values", [WITH_NAN[0, 0, 0], [[-99, 0], [np.nan, -9999]], [[-998, -999], [np.nan, 4e22]]]
)
def test_missing_cells_differ_from_values_equal_to_nodata_codes(tmp_path, suffix, values):
    assert_array_equal(
        write_and_read(tmp_path / f"a{suffix}", Image(np.array(values))).data, values
    )


def test_large_labels_get_64_bit_nodata_value(tmp_path):
    labels = np.array([[0, 7], [4_000_000_001, 1]], np.uint32)
    assert_array_equal(write_and_read(tmp_path / "a.asc", Labels(labels)).data, labels)
    # GDAL chooses its type by the missing value.
    code = (tmp_path / "a.asc").read_text().split("NODATA_value")[1].split()[0]
    assert abs(float(code)) > float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("name", "layer", "cause"),
    [
        ("a.png", lambda: Image(NOISE[0, 0, 0]), r"integers from 0.*\.tif"),
        ("a.png", lambda: Image(WITH_NAN[0, 0, 0]), "missing"),
        ("a.png", lambda: Image(GREY[0, 0]), "one plane"),
        ("a.pbm", lambda: Image(GREY[0, 0, 0]), "black and white"),
        ("a.asc", lambda: Image(COLOURS, rgb=True), "colours"),
        ("a.jpg", lambda: Image(COLOURS, rgb=True), "Use one of"),
    ],
)
def test_format_that_would_change_values_raises(tmp_path, name, layer, cause):
    with pytest.raises(ValueError, match=cause):
        bt.layers.write_layer(tmp_path / name, layer())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "title",
    [
        "4 3 1",
        "2 3 2",
        "4 1 3",
        "4 1 3 5.0 6.0 7.0 100.0 200.0 -30.0",
        "1 4 3 5.0 6.0 7.0 100.0 200.0 -30.0",
        "2 3 2 5.0 6.0 7.0 100.0 200.0 -30.0",
        "4 3 1 5.0 6.0 7.0 100.0 200.0 -30.0",
    ],
)
def test_grid_round_trip_preserves_text(tmp_path, title):
    text = f"{title}\n1\nv\n" + "".join(f"{k}\n" for k in range(12))
    (tmp_path / "v.gslib").write_text(text)
    bt.layers.write_layer(tmp_path / "copy.gslib", bt.layers.read(tmp_path / "v.gslib")[0])
    assert (tmp_path / "copy.gslib").read_text() == text


def sample_at_points(points, grid):
    cells = np.rint([grid.world_to_data(point) for point in points.data]).astype(int)
    return grid.data[*cells.T].tolist()


@pytest.mark.parametrize(
    ("title", "table", "columns"),
    [
        ("4 6 1", "X,Y,Z,v\n1,0,0,1\n3,4,0,19\n", {}),
        ("4 6 1 10 10 1 500 900 0", "v;Northing (m);Easting (m)\n1;901;519\n19;945;535\n", {}),
        ("4 3 2 1 1 5 0 0 100", "T\n4\nXloc\nYloc\nElev\nv\n1.5 .5 101 1\n3.5 1.5 108 19\n", {}),
        ("4 1 6", "X,Y,Z,v\n1,0,0,1\n3,0,4,19\n", {"y": "Z"}),
        ("4 6 1", "v,b,a\n1,0,1\n19,4,3\n", {"x": "a", "y": "b"}),
    ],
)
def test_points_align_with_their_cells(tmp_path, title, table, columns):
    (tmp_path / "g.gslib").write_text(f"{title}\n1\nv\n" + "\n".join(map(str, range(24))))
    (tmp_path / "p.txt").write_text(table)
    (grid,) = bt.layers.read(tmp_path / "g.gslib")
    points = bt.layers.read_points(tmp_path / "p.txt", **columns)
    assert points.ndim == grid.ndim
    assert sample_at_points(points, grid) == points.features["v"].tolist() == [1, 19]


@pytest.mark.parametrize(
    ("table", "cause"),
    [("a,b,c\n1,2,3\n", r"\['a', 'b', 'c'\].*x="), ("x,y\n1,2\n3,\n5,6\n", "Point 2 .* y")],
)
def test_ambiguous_or_missing_coordinates_raise(tmp_path, table, cause):
    (tmp_path / "p.csv").write_text(table)
    with pytest.raises(ValueError, match=cause):
        bt.layers.read_points(tmp_path / "p.csv")


def test_walker_lake_samples_align_with_reference(shared):
    (grid,) = bt.layers.read(shared / "walker_lake" / "reference.sgems")
    (points,) = bt.layers.read(shared / "walker_lake" / "samples.sgems")
    x, y = np.loadtxt(shared / "walker_lake" / "samples.sgems", int, skiprows=6).T[:2]
    reference = np.loadtxt(shared / "walker_lake" / "reference.sgems", skiprows=3)
    assert sample_at_points(points, grid) == reference[y * 260 + x].tolist()


def test_result_of_section_is_saved_as_section(tmp_path, gravel, hole):
    section = np.ma.masked_array(gravel, hole)[60:120, 50:120]
    bt.write_binary(tmp_path / "a.gslib", section, section="yz")
    filled = bt.layers.inpaint(*bt.layers.read(tmp_path / "a.gslib"), rng=0)
    bt.layers.write_layer(tmp_path / "b.gslib", filled)
    assert (tmp_path / "b.gslib").read_text().startswith("1 70 60\n")


@pytest.mark.parametrize("max_value", [1, 200])
def test_lazy_layer_is_saved_in_bounded_memory(tmp_path, monkeypatch, max_value):
    values = np.random.default_rng(0).integers(0, max_value + 1, (16, 512, 512), np.uint8)
    lazy = da.from_array(values, (1, 512, 512)).map_blocks(np.copy)
    layer = Labels(lazy, scale=(2, 1, 1), units="um")
    monkeypatch.setattr(tiff, "_MAX_BLOCK_BYTES", values[0].nbytes)
    bt.layers.write_layer(tmp_path / "a.tif", layer)  # Imports would count as memory.
    tracemalloc.start()
    bt.layers.write_layer(tmp_path / "a.tif", layer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes * 0.75
    (restored,) = bt.layers.read(tmp_path / "a.tif")
    assert_array_equal(restored.data, values)
    assert_allclose(restored.scale, (2, 1, 1))


def test_nan_cells_get_a_missing_cells_layer(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", WITH_NAN[0, 0, 0])
    _, missing = bt.layers.read(tmp_path / "a.tif")
    assert isinstance(missing, Labels)
    assert_array_equal(missing.data, np.isnan(WITH_NAN[0, 0, 0]))


@pytest.mark.parametrize("suffix", [".tif", ".asc"])
def test_layer_is_saved_with_the_nodata_value_of_its_file(tmp_path, suffix):
    values = np.ma.masked_invalid(WITH_NAN[0, 0, 0])
    bt.write_image(tmp_path / "a.tif", bt.ImageData(values, metadata={"nodata": -32768}))
    bt.layers.write_layer(tmp_path / f"b{suffix}", bt.layers.read(tmp_path / "a.tif")[0])
    restored = bt.read_image(tmp_path / f"b{suffix}")
    assert (restored.metadata["nodata"], restored.data.tolist()) == (-32768, values.tolist())


@pytest.mark.parametrize("affine", [AFFINE, OBLIQUE_AFFINE], ids=["axial", "oblique"])
@pytest.mark.parametrize("axis_codes", ["RAS", "PIR"])
def test_medical_layers_overlay_and_are_saved_over_their_source(
    tmp_path, viewer, affine, axis_codes
):
    source = write_nifti(tmp_path / "ct.nii.gz", affine=affine, axis_codes=axis_codes)
    crop = (slice(1, 5), slice(1, 6), slice(2, 9))
    (image,) = bt.layers.read(source)
    (mask,) = bt.layers.read(
        write_nifti(tmp_path / "gtv.nii", np.float32(MASK), affine, "LPI", crop)
    )
    assert (type(image), type(mask), image.name) == (Image, Labels, "ct")
    assert_array_equal(image.data, VOLUME)
    assert_array_equal(mask.data, MASK[crop])
    assert_allclose(image.scale, SPACING, rtol=1e-6)
    assert_allclose(mask.data_to_world((0, 0, 0)), image.data_to_world((1, 1, 2)), atol=1e-4)

    viewer.add_layer(image)
    viewer._new_labels()
    painted = viewer.layers[-1]
    painted.data = np.uint8(VOLUME > 0)
    bt.layers.write_layer(tmp_path / "painted.nii", painted)
    expected, saved = nibabel.load(source), nibabel.load(tmp_path / "painted.nii")
    assert_allclose(saved.affine, expected.affine, atol=1e-4)
    assert_array_equal(saved.dataobj, np.asarray(expected.dataobj) > 0)


def test_result_outside_a_viewer_is_saved_over_its_oblique_source(tmp_path):
    (image,) = bt.layers.read(write_nifti(tmp_path / "ct.nii", affine=OBLIQUE_AFFINE))
    result = bt.layers.feature_maps(image, bt.GLCM(), window=3, planes="all")[0]
    bt.layers.write_layer(tmp_path / "map.nii", result)
    assert_allclose(nibabel.load(tmp_path / "map.nii").affine, OBLIQUE_AFFINE, atol=1e-4)
