import errno
import os
import signal
import uuid
from dataclasses import replace
from xml.etree import ElementTree

import dask.array as da
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import napari_binatex as bt
from napari_binatex.io.images import tiff
from napari_binatex.io.images.image_data import Calibration

VALUES = np.random.default_rng(0).integers(0, 60_000, (2, 5, 16, 24)).astype(np.uint16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "f2", "f8"])
def test_read_preserves_bits_and_axes(path, compression, dtype):
    values = VALUES.astype(dtype)
    tifffile.imwrite(path, values, compression=compression, metadata={"axes": "TZYX"})
    image = bt.read_image(path)
    assert image.axes == "TZYX"
    assert_array_equal(image.data, values, strict=True)


@pytest.mark.parametrize("bits", [2, 4, 12])
def test_packed_bits_are_unpacked(path, bits):
    values = (VALUES[0, 0] % 2**bits).astype("u1" if bits < 8 else "u2")
    tifffile.imwrite(path, values, bitspersample=bits)
    assert_array_equal(bt.read_image(path).data, values)


def test_16_bit_colour_keeps_all_bits(tmp_path):
    colours = np.dstack(VALUES[0, :3])
    planes = {"planarconfig": "separate", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", colours, photometric="rgb", compression="lzw")
    tifffile.imwrite(tmp_path / "b.tif", VALUES[0, :3], photometric="rgb", **planes)
    (tmp_path / "c.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(colours)))
    for file in tmp_path.iterdir():
        assert bt.read_image(file).axes == "YXS"
        assert_array_equal(bt.read_image(file).data, colours, file.name)


@pytest.mark.parametrize(
    ("mode", "compression"), [("CMYK", "raw"), ("YCbCr", "raw"), ("YCbCr", "jpeg"), ("LAB", "raw")]
)
def test_other_colour_spaces_become_rgb(path, mode, compression):
    colours = Image.new("RGB", (16, 16), (200, 120, 60))
    colours.convert(mode).save(path, compression=compression)
    assert_allclose(bt.read_image(path).data, np.array(colours), atol=6)


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("extra", ["overview", "mask", "colour", "thumbnail first"])
def test_auxiliary_pages_are_not_planes(path, gravel, metadata, extra):
    pages = [(gravel * np.uint8(9), {})]
    if extra == "mask":
        pages.append((gravel | True, {"subfiletype": 4, "photometric": "mask"}))
    elif extra == "colour":
        pages.append((np.zeros((192, 192, 3), np.uint8), {"photometric": "rgb"}))
    else:
        pages.insert(extra == "overview", (gravel[::2, ::2] * np.uint8(9), {"subfiletype": 1}))
    with tifffile.TiffWriter(path) as file:
        for values, options in pages:
            file.write(values, metadata=metadata, compression="zlib", **options)
    assert_array_equal(bt.read_binary(path), gravel, strict=True)


def test_appended_planes_are_a_stack(path):
    for plane in VALUES[0]:
        tifffile.imwrite(path, plane, append=True)
    assert_array_equal(bt.read_image(path).data, VALUES[0])


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(tmp_path, gravel, suffix, orientation):
    image = Image.fromarray(gravel[:30, :50] * np.uint8(255))
    image.getexif()[274] = orientation
    image.save(tmp_path / f"a{suffix}", exif=image.getexif())
    expected = np.array(ImageOps.exif_transpose(image)) > 0
    assert_array_equal(bt.read_binary(tmp_path / f"a{suffix}"), expected)


@pytest.mark.parametrize(
    ("dtype", "code"), [("u1", "255"), ("i2", "-9999"), ("f4", "-3.40282e+38"), ("f4", "nan")]
)
def test_gdal_nodata_is_masked(path, gravel, hole, dtype, code):
    values = np.where(hole, np.finfo("f4").min if "e" in code else float(code), gravel)
    tifffile.imwrite(path, values.astype(dtype), extratags=[(42113, "s", 0, code, True)])
    expected = np.ma.masked_array(gravel, hole)
    assert bt.read_binary(path).tolist() == expected.tolist()
    bt.write_binary(path, expected, overwrite=True)
    assert bt.read_binary(path).tolist() == expected.tolist()


MICROMETERS = dict.fromkeys("XY", "micrometer")
IMAGEJ = {"axes": "TZYX", "unit": "\\u00B5m", "spacing": 2, "zunit": "nm", "finterval": 0.5}
OME = {"axes": "TZYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}


@pytest.mark.parametrize(
    ("options", "spacing", "units"),
    [
        ({}, {}, {}),
        ({"resolution": (72, 72)}, {}, {}),
        ({"resolution": (254, 254)}, {"X": 100, "Y": 100}, MICROMETERS),
        ({"resolution": (4e4, 2e4), "resolutionunit": 3}, {"X": 0.25, "Y": 0.5}, MICROMETERS),
        ({"extratags": [(33550, "d", 3, (30, 20, 0), True)]}, {"X": 30, "Y": 20}, {}),
        (
            {"imagej": True, "resolution": (4, 2), "metadata": IMAGEJ},
            {"X": 0.25, "Y": 0.5, "Z": 2, "T": 0.5},
            MICROMETERS | {"Z": "nanometer", "T": "second"},
        ),
        (
            {"ome": True, "metadata": OME | {"PhysicalSizeZUnit": "mm"}},
            {"X": 0.25, "Y": 0.5, "Z": 2},
            MICROMETERS | {"Z": "millimeter"},
        ),
    ],
)
def test_pixel_size_is_read_from_each_source(path, options, spacing, units):
    tifffile.imwrite(path, VALUES, **options)
    image = bt.read_image(path)
    assert {axis: item.spacing for axis, item in image.calibration.items()} == spacing
    assert {axis: item.unit for axis, item in image.calibration.items() if item.unit} == units


@pytest.mark.parametrize("suffix", [".bmp", ".pbm", ".png", ".tif", ".gslib", ".csv"])
def test_full_disk_preserves_existing_file(tmp_path, gravel, suffix):
    resource = pytest.importorskip("resource")
    path = tmp_path / f"old{suffix}"
    bt.write_binary(path, gravel)
    size = path.stat().st_size
    path.write_text("original")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 10, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name) as failure:
            bt.write_binary(path, gravel, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert failure.value.errno == errno.EFBIG
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [(path.name, "original")]


def test_read_only_file_is_not_replaced(path, gravel):
    path.write_text("original")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"a\.tif.*read-only"):
        bt.write_binary(path, gravel)
    assert path.read_text() == "original"


@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 3), (5, 20, 30)])
def test_cells_outside_a_mask_page_are_missing(path, shape):
    values = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    valid = np.arange(600).reshape(20, 30) % 7 > 0
    with tifffile.TiffWriter(path) as file:
        file.write(values, metadata=None)
        file.write(valid, subfiletype=4, photometric="mask", metadata=None)
        file.write(valid[::2, ::2], subfiletype=5, photometric="mask", metadata=None)
    restored = bt.read_image(path).data
    assert_array_equal(restored.data, values)
    assert (restored.mask == ~(valid[..., None] if shape[-1] == 3 else valid)).all()


@pytest.mark.parametrize("dtype", [bool, "u1", ">u2", "i4", "f4"])
@pytest.mark.parametrize("max_bytes", [40, 700, 1 << 20])
@pytest.mark.parametrize("units", [{}, dict.fromkeys("ZYX", "micrometer")])
def test_lazy_values_are_written_in_blocks(path, monkeypatch, dtype, max_bytes, units):
    monkeypatch.setattr(tiff, "_MAX_BLOCK_BYTES", max_bytes)
    values = np.random.default_rng(0).integers(0, 3, (2, 3, 6, 13)).astype(dtype)
    calibration = {axis: Calibration(0.5, unit) for axis, unit in units.items()}
    bt.write_image(path, bt.ImageData(da.from_array(values, 4), "TZYX", calibration=calibration))
    restored = bt.read_image(path)
    assert_array_equal(restored.data, values)
    assert (restored.axes, restored.calibration) == ("TZYX", calibration)
    assert max(block.nbytes for block in tiff.iterate_row_blocks(values)) <= max(
        max_bytes, values[0, 0, 0].nbytes
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"metadata": None}, {"metadata": {"axes": "YXC"}}, {"imagej": True}, {"ome": True}],
)
def test_last_axis_of_length_1_is_one_grey_image(path, options):
    tifffile.imwrite(path, VALUES[0, 0, ..., None], **options)
    image = bt.read_image(path)
    assert image.axes == "YX"
    assert_array_equal(image.data, VALUES[0, 0])
    assert bt.measure_folder(path.parent)["pixels"].tolist() == [VALUES[0, 0].size]


@pytest.mark.parametrize("options", [{"extrasamples": [0], "metadata": None}, {}])
def test_fourth_band_that_is_not_alpha_is_a_channel(path, options):
    tifffile.imwrite(path, np.dstack(VALUES[0, :4]), photometric="rgb", **options)
    assert_array_equal(bt.read_image(path).data, VALUES[0, :4])
    table = bt.measure_folder(path.parent, channel_numbers=[3], channel_axis=-1)
    assert table["mean_intensity_ch3"].tolist() == pytest.approx([VALUES[0, 3].mean()])


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}])
def test_stack_with_absent_planes_raises(path, options):
    tifffile.imwrite(path, VALUES[0], metadata={"axes": "ZYX"}, **options)
    comment = tifffile.tiffcomment(path).replace("=5", "=7").replace('SizeZ="5"', 'SizeZ="7"')
    tifffile.tiffcomment(path, comment)
    with pytest.raises(ValueError, match=r"a\.tif.*truncated"):
        bt.read_image(path)


def test_truncated_single_page_imagej_stack_raises(path):
    tifffile.imwrite(path, VALUES[0], imagej=True, truncate=True, metadata={"axes": "ZYX"})
    assert_array_equal(bt.read_image(path).data, VALUES[0])
    os.truncate(path, path.stat().st_size * 6 // 10)
    with pytest.raises(ValueError, match=r"a\.tif.*truncated"):
        bt.read_image(path)


@pytest.mark.parametrize(
    ("function", "compute_expected"),
    [
        ("cf=0\nc0=-32768.0\nc1=1.0", lambda x: x - 32768),
        ("cf=5\nc0=2\nc1=0.5", lambda x: 2 * x**0.5),
    ],
)
def test_imagej_calibration_function_is_applied(path, function, compute_expected):
    tifffile.imwrite(path, VALUES[0, 0], description=f"ImageJ=1.54f\n{function}\n", metadata=None)
    assert_allclose(bt.read_image(path).data, compute_expected(VALUES[0, 0] * 1.0), rtol=1e-6)


def test_multi_file_ome_tiff_has_all_planes_or_names_absent_file(tmp_path):
    paths = [tmp_path / f"z{index}.ome.tif" for index in range(5)]
    urns = [uuid.uuid5(uuid.NAMESPACE_OID, path.name).urn for path in paths]
    planes = "".join(
        f'<TiffData FirstZ="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{path.name}">{urns[index]}</UUID></TiffData>'
        for index, path in enumerate(paths)
    )
    for path, urn, plane in zip(paths, urns, VALUES[0], strict=True):
        description = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="{urn}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" '
            f'Type="uint16" SizeX="24" SizeY="16" SizeZ="5" SizeC="1" SizeT="1">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(path, plane, description=description, metadata=None)
    assert_array_equal(bt.read_image(paths[2]).data, VALUES[0])
    assert tiff.list_ome_files(paths[2]) == paths
    paths[1].unlink()
    with pytest.raises(ValueError, match=r"z1\.ome\.tif"):
        bt.read_image(paths[0])


def test_ome_series_are_not_dropped(tmp_path):
    path = tmp_path / "a.ome.tif"
    with tifffile.TiffWriter(path) as file:
        for plane in VALUES[0, :3]:
            file.write(plane, metadata={"axes": "YX"})
    with pytest.raises(ValueError, match="series="):
        bt.read_image(path)
    assert_array_equal(bt.read_image(path, series=2).data, VALUES[0, 2])
    assert_array_equal([layer.data for layer in bt.layers.read(path)], VALUES[0, :3])
    assert_allclose(bt.measure_folder(tmp_path)["mean_intensity"], VALUES[0, :3].mean((1, 2)))


@pytest.mark.parametrize(("symbol", "meters"), [("Mm", 1e6), ("pt", 0.0254 / 72), ("μm", 1e-6)])
def test_ome_unit_has_its_schema_meaning(path, symbol, meters):
    sizes = {f"PhysicalSize{axis}": 1 for axis in "XY"}
    units = {f"{key}Unit": symbol for key in sizes}
    tifffile.imwrite(path, VALUES[0, 0], ome=True, metadata={"axes": "YX", **sizes, **units})
    (layer,) = bt.layers.read(path)
    assert (float(layer.scale[-1]) * layer.units[-1]).m_as("meter") == pytest.approx(meters)


@pytest.mark.parametrize(
    ("unit", "size", "symbol"), [("decimeter", 2, "dm"), ("furlong", 402.3, "m")]
)
def test_written_ome_unit_is_a_schema_symbol(tmp_path, unit, size, symbol):
    path = tmp_path / "a.ome.tif"
    bt.write_image(path, bt.ImageData(VALUES[0, 0], spacing=(2, 2), units=unit))
    pixels = ElementTree.fromstring(tifffile.tiffcomment(path)).find(".//{*}Pixels").attrib
    assert float(pixels["PhysicalSizeX"]) == pytest.approx(size, rel=1e-3)
    assert pixels["PhysicalSizeXUnit"] == symbol


def test_ome_channel_names_and_mixed_units_are_read(path):
    sizes = {"PhysicalSizeZ": 0.3, "PhysicalSizeY": 2, "PhysicalSizeX": 2}
    units = {"PhysicalSizeZUnit": "dm", "PhysicalSizeYUnit": "cm", "PhysicalSizeXUnit": "cm"}
    metadata = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes, **units}
    tifffile.imwrite(path, VALUES, ome=True, metadata=metadata)
    image = bt.read_image(path)
    assert (image.channel_axis, image.metadata["channel_names"]) == (0, ["DAPI", "GFP"])
    row = bt.measure_folder(path.parent, ndim=3).iloc[0]
    assert (row["volume"], row["unit"]) == (pytest.approx(VALUES[0].size * 12), "cm")


def create_geo_keys(raster_type):
    return (34735, "H", 12, (1, 1, 0, 2, 1025, 0, 1, raster_type, 3072, 0, 1, 32633), True)


def create_transformation(rotation):
    matrix = (30, rotation, 0, 5e5, rotation, -20, 0, 4e6, 0, 0, 0, 0, 0, 0, 0, 1)
    return (34264, "d", 16, matrix, True)


SCALE_AND_TIEPOINT = [
    (33550, "d", 3, (30, 20, 0), True),
    (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0), True),
]


@pytest.mark.parametrize(
    ("tags", "origin"),
    [
        ([*SCALE_AND_TIEPOINT, create_geo_keys(1)], (4e6 - 10, 5e5 + 15)),
        ([*SCALE_AND_TIEPOINT, create_geo_keys(2)], (4e6, 5e5)),
        ([create_transformation(0), create_geo_keys(1)], (4e6 - 10, 5e5 + 15)),
        ([create_transformation(0.001), create_geo_keys(1)], (0, 0)),
    ],
)
def test_georeference_survives_arrays_labels_and_layers(tmp_path, path, tags, origin):
    tifffile.imwrite(path, VALUES[0, 0], extratags=tags)
    image = bt.read_image(path)
    assert (image.spacing, image.origin) == (pytest.approx((20, 30)), origin)
    bt.write_image(tmp_path / "array.tif", replace(image, data=image.data // 2))
    bt.write_image(tmp_path / "labels.tif", image.with_labels(image.data % 3))
    (layer,) = bt.layers.read(path)
    bt.layers.write_layer(tmp_path / "layer.tif", bt.layers.binarize(layer))
    georeferences = []
    for file in tmp_path.glob("*.tif"):
        with tifffile.TiffFile(file) as reader:
            georeferences.append(reader.geotiff_metadata)
    assert georeferences == [georeferences[0]] * 4
    assert georeferences[0]["ProjectedCSTypeGeoKey"] == 32633


def test_geotiff_bands_are_samples_of_one_page(tmp_path, path):
    options = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
    tifffile.imwrite(path, np.dstack(VALUES[0]), extratags=SCALE_AND_TIEPOINT, **options)
    bt.write_image(tmp_path / "b.tif", bt.read_image(path))
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert_array_equal(file.pages.first.asarray(), VALUES[0])
    assert bt.read_image(tmp_path / "b.tif").axes == "CYX"


@pytest.mark.parametrize("metadata_name", ["set.companion.ome", "z1.ome.tif"])
def test_binary_only_ome_tiff_is_read_whole_or_refused(tmp_path, metadata_name):
    def format_xml(name, body):
        namespace = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
        return f'<?xml version="1.0"?><OME xmlns="{namespace}" UUID="urn:uuid:{name}">{body}</OME>'

    names = [f"z{index}.ome.tif" for index in range(5)]
    planes = "".join(
        f'<TiffData FirstZ="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for index, name in enumerate(names)
    )
    metadata = format_xml(
        metadata_name,
        f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" '
        f'SizeX="24" SizeY="16" SizeZ="5" SizeC="1" SizeT="1" PhysicalSizeX="2">'
        f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image>',
    )
    (tmp_path / metadata_name).write_text(metadata)
    reference = f'<BinaryOnly MetadataFile="{metadata_name}" UUID="urn:uuid:{metadata_name}"/>'
    for name, plane in zip(names, VALUES[0], strict=True):
        description = metadata if name == metadata_name else format_xml(name, reference)
        tifffile.imwrite(tmp_path / name, plane, description=description, metadata=None)
    image = bt.read_image(tmp_path / names[3])
    assert_array_equal(image.data, VALUES[0])
    assert image.spacing[-1] == 2
    assert_allclose(bt.measure_folder(tmp_path)["mean_intensity"], VALUES[0].mean((1, 2)))
    (tmp_path / names[4]).unlink()
    with pytest.raises(ValueError, match=names[4]):
        bt.read_image(tmp_path / names[3])
    (tmp_path / metadata_name).unlink()
    with pytest.raises(ValueError, match=f"BinaryOnly.*{metadata_name} is absent"):
        bt.read_image(tmp_path / names[3])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_crs_name_and_band_scale_are_written_back(tmp_path, path, encoding):
    citation = "Réseau géodésique français|".encode(encoding)
    scale = '<Item name="SCALE" sample="0" role="scale">0.1</Item>'
    xml = f'<GDALMetadata>{scale}<Item name="STATISTICS_MEAN">3</Item></GDALMetadata>'
    tags = [*SCALE_AND_TIEPOINT, (34737, "s", 0, citation, True), (42112, "s", 0, xml, True)]
    tifffile.imwrite(path, np.arange(48, dtype=np.int16).reshape(6, 8), extratags=tags)
    image = bt.read_image(path)
    bt.write_image(tmp_path / "array.tif", image)
    bt.layers.write_layer(tmp_path / "layer.tif", bt.layers.read(path)[0])
    bt.write_image(tmp_path / "labels.tif", image.with_labels(image.data))
    for name in ("array.tif", "layer.tif", "labels.tif"):
        content = (tmp_path / name).read_bytes()
        assert citation in content
        assert (scale.encode() in content) == (name != "labels.tif")
        assert b"STATISTICS" not in content


def test_rotated_geotiff_is_not_written_as_north_up_grid(tmp_path, path):
    tifffile.imwrite(path, np.eye(6), extratags=[create_transformation(5)])
    with pytest.raises(ValueError, match=r"north up.*rotated"):
        bt.write_image(tmp_path / "a.asc", bt.read_image(path))
    with pytest.raises(ValueError, match=r"north up.*rotated"):
        bt.layers.write_layer(tmp_path / "a.gslib", bt.layers.read(path)[0])


def test_colour_layer_keeps_nodata(tmp_path, path):
    pixels = np.full((6, 8, 3), 90, np.uint8)
    pixels[:2] = 0
    tifffile.imwrite(path, pixels, extratags=[(42113, "s", 0, "0", True)])
    bt.layers.write_layer(tmp_path / "layer.tif", bt.layers.read(path)[0])
    assert_array_equal(bt.read_image(tmp_path / "layer.tif").valid_mask, pixels > 0)


def test_grid_of_small_codes_keeps_negative_nodata(tmp_path, path):
    header = "ncols 2\nnrows 2\nxllcorner 0\nyllcorner 0\ncellsize 5\nNODATA_value -9999\n"
    (tmp_path / "a.asc").write_text(header + "1 2\n-9999 3\n")
    bt.write_image(path, bt.read_image(tmp_path / "a.asc"))
    assert tifffile.imread(path).tolist() == [[1, 2], [-9999, 3]]
    assert bt.read_image(path).metadata["nodata"] == -9999


@pytest.mark.parametrize("shape", [(20, 24, 1), (5, 20, 24, 1)])
@pytest.mark.parametrize("options", [{"channel_axis": -1}, {"channel_numbers": [0]}])
def test_last_axis_of_length_one_can_be_selected_as_channel(tmp_path, path, shape, options):
    pixels = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    tifffile.imwrite(path, pixels)
    means = bt.measure_folder(tmp_path, **options).filter(like="mean_intensity")
    np.testing.assert_allclose(means, pixels.reshape(-1, 480).mean(1, keepdims=True))


@pytest.mark.parametrize("name", ["scan.btf", "scan.qptiff", "scan"])
def test_tiff_of_any_name_is_read_past_untagged_thumbnail(tmp_path, name):
    pixels = np.arange(48 * 64, dtype=np.uint16).reshape(48, 64)
    with tifffile.TiffWriter(tmp_path / name, bigtiff=name == "scan.btf") as writer:
        writer.write(pixels[::4, ::4].astype(np.uint8), metadata=None)
        writer.write(pixels, metadata=None)
    assert_array_equal(bt.read_image(tmp_path / name).data, pixels)
