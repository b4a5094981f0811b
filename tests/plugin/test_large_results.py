"""Results that are too large for memory."""

import tempfile

import dask.array as da
import numpy as np
import pytest
from napari.layers import Image
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader

import napari_binatex as bt
from napari_binatex.layers import layer_view, output_layers


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    """Lower the in-memory limit, and return the directory of the temporary stores."""
    for module in (layer_view, output_layers):
        monkeypatch.setattr(module, "MAX_IN_MEMORY", 1000)
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def read_with_reference_reader(directory):
    """Return the levels and the description, as the format's reference reader finds them."""
    node = next(Reader(parse_url(directory))())
    return node.data, node.metadata


def test_reference_reader_finds_names_scale_and_units(photos, tmp_path):
    grey = np.stack([np.tile(photo[:20], 5) for photo in photos.values()])
    transform = {"scale": (3, 0.5, 0.25), "translate": (0, 7, 9), "units": ("s", "um", "um")}
    image = Image(da.from_array(grey, 700), name="wall", **transform)
    layer = bt.layers.binarize(image, 100, planes="all", store=tmp_path)
    levels, metadata = read_with_reference_reader(layer.metadata["zarr"])
    assert [level.shape for level in levels] == [(3, 20, 2560), (3, 10, 1280), (3, 5, 640)]
    assert_array_equal(levels[0], grey > 100)
    assert_array_equal(layer.data[2], grey[:, ::4, ::4] > 100)
    assert metadata["name"] == layer.name == "wall binary"
    assert metadata["axes"] == [
        {"name": "t", "type": "time", "unit": "second"},
        {"name": "y", "type": "space", "unit": "micrometer"},
        {"name": "x", "type": "space", "unit": "micrometer"},
    ]
    scale, translation = metadata["coordinateTransformations"][1]
    assert_allclose([scale["scale"], translation["translation"]], [(3, 1, 0.5), (0, 7, 9)])


def test_each_feature_map_has_separate_store(photos, tmp_path):
    grey = photos["grass"][:40, :90]
    layers = bt.layers.feature_maps(Image(da.from_array(grey, 50)), bt.MC(), store=tmp_path)
    for layer, expected in zip(layers, bt.feature_maps(grey, bt.MC()).values(), strict=True):
        assert_array_equal(read_with_reference_reader(layer.metadata["zarr"])[0][0], expected)


def test_each_stroke_replaces_layers_and_temporary_stores(user, scene, temporary_directory):
    user.viewer.add_image(da.from_array(np.tile(scene[0][:96], 6), 400))
    strokes = user.viewer.add_labels(np.pad(scene[2][:96], ((0, 0), (0, 960))))
    widget = user.open("Segment by texture")
    widget.confidence.value = True
    user.click(widget)
    layers = list(user.viewer.layers)
    assert layers[2].multiscale
    for column in (500, 900):
        strokes.paint((48, column), 3)
        user.wait(widget)
        assert list(user.viewer.layers) == layers
        assert layers[2].data[0][48, column] == 3
        assert 3 in layers[2]._slice.image.raw  # The displayed slice is updated too.
        directories = {str(directory) for directory in temporary_directory.iterdir()}
        assert directories == {layer.metadata["zarr"] for layer in layers[2:]}


@pytest.mark.viewer_model
def test_stored_result_is_saved_to_selected_path(user, gravel, hole, tmp_path):
    user.viewer.add_image(da.from_array(np.uint8(gravel), 96), scale=(2, 2), units="nm")
    user.viewer.add_labels(hole.copy())
    widget = user.open("Inpaint")
    filled = user.click(widget)
    assert "Save the result" in widget.status.value
    filled.name = "repaired"
    for name in ("kept.ome.zarr", "kept.tif"):
        user.click(widget, "save_button", tmp_path / name)
    levels, metadata = read_with_reference_reader(tmp_path / "kept.ome.zarr")
    assert (metadata["name"], metadata["axes"][0]["unit"]) == ("repaired", "nanometer")
    assert_array_equal(levels[0], filled.data)
    assert np.mean(bt.read_binary(tmp_path / "kept.tif") == filled.data) == 1
