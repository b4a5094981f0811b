import imageio.v3 as iio
import numpy as np
import pytest
from napari._app_model import get_app_model
from napari.plugins._npe2 import file_extensions_string_for_layers
from npe2 import PluginManager
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt
from benchmarks.widgets import TITLES
from napari_binatex.plugin.reader_writer import get_reader

ESRI = (
    "ncols 3\nnrows 2\nxllcorner 361015.59563119\nyllcorner 70223.434086869\ncellsize 10.0\n"
    "NODATA_value -9999\n0 10 -9999\n2.5 0 10\n"
)


def test_commands_are_listed_in_menus(user):
    menus = get_app_model().menus
    listed = {
        menu: {item.command.title for item in items if hasattr(item, "command")}
        for menu, items in menus
    }
    in_file = " ".join(listed["napari/file/io_utilities"])
    assert all(title in in_file for title in ("Open as binary texture", "Save as 1-bit image"))
    in_layers = " ".join(
        title
        for menu, titles in listed.items()
        if menu.startswith("napari/layers/")
        for title in titles
    )
    assert all(title in in_layers for title in TITLES)


def test_samples_have_expected_content(user):
    second, first = user.viewer.open_sample("napari-binatex", "model_textures")
    assert_allclose(bt.fit(first.data).beta, (0, 0, 0, 2, -2), atol=0.4)
    assert bt.texture_distance(first.data, second.data) > 2
    image, hole = user.viewer.open_sample("napari-binatex", "gravel_with_hole")
    assert all(layer.contrast_limits == [0, 1] for layer in (first, second, image))
    assert not image.data[hole.data > 0].any()
    assert user.click(user.open("Inpaint")).data[hole.data > 0].mean() > 0.3


@pytest.mark.parametrize("suffix", [".asc", ".ASC", ".gslib", ".SGEMS"])
def test_grid_round_trip_preserves_georeference(user, tmp_path, suffix):
    (tmp_path / "map.asc").write_text(ESRI)
    image, missing = user.viewer.open(tmp_path / "map.asc", plugin=None)
    assert_array_equal(image.data, [[0, 10, np.nan], [2.5, 0, 10]])
    assert missing.data.tolist() == [[0, 0, 1], [0, 0, 0]]
    assert_allclose(missing.data_to_world((1, 0)), (-70228.434086869, 361020.59563119))
    for layer in (missing, image):
        layer.save(str(tmp_path / f"copy{suffix}"))
        copy = user.viewer.open(tmp_path / f"copy{suffix}", plugin=None)[0]
        assert_array_equal(copy.data, layer.data)
        assert_allclose([copy.translate, copy.scale], [layer.translate, layer.scale], rtol=1e-14)
    if suffix == ".asc":
        assert (tmp_path / "copy.asc").read_text() == ESRI


def test_each_grid_variable_opens_as_layer(user, tmp_path):
    (tmp_path / "two.gslib").write_text("2 1 1\n2\na\nb\n0 5\n1 6\n")
    layers = user.viewer.open(tmp_path / "two.gslib", plugin=None)
    assert {layer.name: layer.data.tolist() for layer in layers} == {
        "two a": [[0, 1]],
        "two b": [[5, 6]],
    }


def test_builtin_formats_are_not_claimed(user, tmp_path, gravel):
    manager = PluginManager.instance()
    for name in ("a.png", "a.tif", "a.pbm", "a.bmp", "a.csv", "a.txt", "a.dat", "a.npy", "a"):
        assert not [r for r in manager.iter_compatible_readers(name) if "binatex" in r.command]
        for kinds in (["image"], ["labels"], ["image", "labels"], ["image", "image"]):
            writer = manager.get_writer(name, kinds)[0]
            assert writer is None or "binatex" not in writer.command, (name, kinds)
    user.viewer.add_image(gravel * np.uint8(200)).save(str(tmp_path / "plain"))
    (path,) = tmp_path.iterdir()
    assert_array_equal(user.viewer.open(path, plugin=None)[0].data, iio.imread(path))


def test_text_grid_is_not_default_writer(user, gravel):
    image = user.viewer.add_image(gravel)
    labels = user.viewer.add_labels(gravel)
    for layers in ([image], [labels], [image, labels]):
        writers = [w.command for w in file_extensions_string_for_layers(layers)[1]]
        assert ("napari-binatex.write" in writers) == (len(layers) == 1)
        assert writers[0] != "napari-binatex.write"


@pytest.mark.parametrize(
    ("contents", "claimed"),
    [
        (ESRI.encode(), True),
        (b"ncols 3\n1 2 3\n", True),
        (
            b'; V3 text file written for MicroBrightField products.\n("CellBody"\n (1 2 3 4)\n)',
            False,
        ),
        (b"400.5 1021\n401.0 1034\n", False),
        (b"\0\1\2", False),
        (b"", False),
    ],
)
def test_reader_claims_only_asc_files_with_grid_header(tmp_path, contents, claimed):
    (tmp_path / "a.asc").write_bytes(contents)
    assert (get_reader(str(tmp_path / "a.asc")) is not None) == claimed


def test_point_file_opens_as_points_layer(user, tmp_path):
    (tmp_path / "wells.gslib").write_text("Wells\n3\nXlocation\nYlocation\nv\n1 2 0\n3 4 1\n")
    (points,) = user.viewer.open(tmp_path / "wells.gslib", plugin=None)
    assert points.data.tolist() == [[-2, 1], [-4, 3]]
    assert points.features.to_dict("list") == {"v": [0, 1]}
