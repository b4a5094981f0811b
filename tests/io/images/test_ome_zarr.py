import gc
import os
import sys
import tempfile

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from napari.layers import Image, Labels
from numpy.testing import assert_array_equal
from synthetic_images import make_texture

import napari_binatex as bt
from napari_binatex.core.progress import Cancelled, ProgressMonitor, use_monitor
from napari_binatex.io.images.ome_zarr import Axis, save_pyramid, write_pyramids

PLANE = [Axis("y", in_plane=True), Axis("x", in_plane=True)]


def test_cancelled_write_leaves_no_directory_and_preserves_existing_store(tmp_path):
    def cancel_at_second_block(block, block_id):
        if block_id == (1, 1):
            monitor.stop_event.set()
        return block

    image = da.ones((3000, 3000), chunks=1024).map_blocks(cancel_at_second_block, dtype=float)
    save_pyramid(tmp_path / "old.zarr", np.eye(3), PLANE, "old")
    for write in (
        lambda: write_pyramids([(image, PLANE)], tmp_path),
        lambda: save_pyramid(tmp_path / "old.zarr", image, PLANE, "new"),
    ):
        with use_monitor(monitor := ProgressMonitor()), pytest.raises(Cancelled):
            write()
        assert [path.name for path in tmp_path.iterdir()] == ["old.zarr"]
        assert_array_equal(da.from_zarr(tmp_path / "old.zarr", "0"), np.eye(3))


def test_save_replaces_own_store_but_no_other_directory(tmp_path):
    for length in (3, 4):
        save_pyramid(tmp_path / "a.zarr", np.eye(length), PLANE, "a")
    assert_array_equal(da.from_zarr(tmp_path / "a.zarr", "0"), np.eye(4))
    with pytest.raises(FileExistsError, match="not a zarr"):
        save_pyramid(tmp_path, np.eye(3), PLANE, "a")


@pytest.mark.parametrize("dtype", [bool, ">u2", "f4"])
def test_levels_have_the_axes_of_the_input(tmp_path, dtype):
    image = np.random.default_rng(0).integers(0, 3, (2, 1100, 2, 2, 5, 2)).astype(dtype)
    axes = [Axis("c"), Axis("z", in_plane=True), Axis("t"), Axis("y"), PLANE[1], Axis("c")]
    (pyramid,) = write_pyramids([(image, axes)], tmp_path)
    assert_array_equal(pyramid.levels[0], image)
    assert_array_equal(pyramid.levels[1], image[:, ::2, :, :, ::2])


def test_temporary_store_is_deleted_with_its_last_array():
    (pyramid,) = write_pyramids([(np.eye(5), PLANE)])
    directory = pyramid.directory
    rows = pyramid.levels[0][:2]
    del pyramid
    gc.collect()
    assert_array_equal(rows, np.eye(5)[:2])
    del rows
    gc.collect()
    assert not directory.exists()


TEXTURE = make_texture((32, 40))
YX_AXES = [{"name": name, "type": "space", "unit": "micrometer"} for name in ("row", "column")]


def write_ngff(path, pixels, axes, **multiscale_fields):
    """Write a single-level OME-NGFF 0.4 image whose level has the scale 2, and return its group."""
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("0", data=pixels, chunk_key_encoding={"name": "v2", "separator": "/"})
    scale = {"type": "scale", "scale": [2.0] * pixels.ndim}
    datasets = [{"path": "0", "coordinateTransformations": [scale]}]
    multiscale = {"version": "0.4", "axes": axes, "datasets": datasets}
    group.attrs["multiscales"] = [multiscale | multiscale_fields]
    return group


def test_multiscale_transformations_are_applied(tmp_path):
    transformations = [
        {"type": "scale", "scale": [0.25, 0.125]},
        {"type": "translation", "translation": [7, 9]},
    ]
    write_ngff(tmp_path / "a.zarr", TEXTURE, YX_AXES, coordinateTransformations=transformations)
    image = bt.read_image(tmp_path / "a.zarr")
    assert (image.spacing, image.origin) == ((0.5, 0.25), (7, 9))
    assert bt.measure_folder(tmp_path)["area"].tolist() == [TEXTURE.size / 8]


@pytest.mark.parametrize(("axis_type", "letter"), [("channel", "C"), ("time", "T"), ("space", "Z")])
def test_axes_are_identified_by_type(tmp_path, axis_type, letter):
    axes = [{"name": "other", "type": axis_type}, *YX_AXES]
    write_ngff(tmp_path / "a.zarr", np.stack([TEXTURE] * 2), axes)
    assert bt.read_image(tmp_path / "a.zarr").axes == letter + "YX"


def test_label_image_in_nested_group_is_used(tmp_path):
    labels = np.kron([[1, 2]], np.pad(np.ones((28, 16), np.uint8), 2)).astype(np.uint8)
    path = tmp_path / "a.zarr"
    write_ngff(path, TEXTURE, YX_AXES).create_group("labels").create_group("original")
    write_ngff(path / "labels/original/0", labels, YX_AXES).attrs["image-label"] = {}
    assert bt.measure_folder(tmp_path)["pixels"].tolist() == [28 * 16] * 2
    assert [type(layer) for layer in bt.layers.read(path)] == [Image, Labels]


@pytest.mark.parametrize("layer_type", [Image, Labels])
def test_written_layer_opens_with_its_levels(tmp_path, layer_type):
    pixels = np.tile(TEXTURE, (1, 30))
    layer = layer_type(pixels, scale=(0.5, 0.5), translate=(3, 4), units="um")
    bt.layers.write_zarr(tmp_path / "a.ome.zarr", layer)
    (restored,) = bt.layers.read(tmp_path / "a.ome.zarr")
    assert (type(restored), len(restored.data), restored.units) == (layer_type, 2, layer.units)
    assert_array_equal(restored.data[0], pixels)
    assert_array_equal([restored.scale, restored.translate], [(0.5, 0.5), (3, 4)])


def test_write_zarr_preserves_groups_added_by_user(tmp_path):
    path = tmp_path / "a.ome.zarr"
    bt.layers.write_zarr(path, Image(TEXTURE))
    zarr.open_group(path, mode="a").require_group("labels").create_array("manual", data=TEXTURE)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        bt.layers.write_zarr(path, Image(TEXTURE))
    assert_array_equal(zarr.open_array(path / "labels/manual"), TEXTURE)
    bt.layers.write_zarr(path, Image(TEXTURE), overwrite=True)
    assert not (path / "labels").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="simulates separate file systems with procfs")
def test_store_that_workers_cannot_see_raises(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "worker").mkdir()
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(local_directory=tmp_path, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_array_equal(write_pyramids([(TEXTURE, PLANE)], tmp_path)[0].levels[0], TEXTURE)
        client.run(os.chdir, tmp_path / "worker")
        monkeypatch.chdir(tmp_path)
        # This path resolves to a different directory in each process, as on separate hosts.
        monkeypatch.setattr(tempfile, "tempdir", "/proc/self/cwd")
        with pytest.raises(OSError, match="store="):
            write_pyramids([(TEXTURE, PLANE)])


@pytest.mark.parametrize("as_layer", [False, True])
def test_map_position_and_crs_survive_conversion_through_zarr(tmp_path, as_layer):
    tags = {
        33550: (30.0, 20.0, 0.0),
        33922: (0.0, 0.0, 0.0, 5e5, 4e6, 0.0),
        34735: (1, 1, 0, 1, 3072, 0, 1, 32633),
    }
    extra_tags = [(code, "H" if code == 34735 else "d", len(x), x) for code, x in tags.items()]
    tifffile.imwrite(tmp_path / "a.tif", make_texture((8, 12)), extratags=extra_tags)
    (tmp_path / "a.zarr").mkdir()
    if as_layer:
        bt.layers.write_zarr(tmp_path / "a.zarr", bt.layers.read(tmp_path / "a.tif")[0])
    else:
        bt.write_image(tmp_path / "a.zarr", bt.read_image(tmp_path / "a.tif"))
    image = bt.read_image(tmp_path / "a.zarr")
    assert image.origin == (4e6 - 10, 5e5 + 15)
    bt.write_image(tmp_path / "b.tif", image)
    assert bt.read_image(tmp_path / "b.tif").metadata["geotiff_tags"] == tags


def test_transparent_pixels_stay_missing_and_light_stays_true(tmp_path):
    rgba = np.full((6, 8, 4), 255, np.uint8)
    rgba[:2, :, 3] = 0
    bt.write_image(tmp_path / "a.png", rgba)
    bt.write_image(tmp_path / "a.zarr", bt.read_image(tmp_path / "a.png"))
    assert_array_equal(bt.read_image(tmp_path / "a.zarr").valid_mask[0], rgba[..., 3] > 0)

    tifffile.imwrite(tmp_path / "b.tif", np.eye(6, dtype=bool), photometric="miniswhite")
    bt.write_image(tmp_path / "b.zarr", bt.read_image(tmp_path / "b.tif"))
    assert_array_equal(bt.read_binary(tmp_path / "b.zarr"), np.eye(6) == 0)


def test_group_opens_as_its_only_image(tmp_path):
    store = tmp_path / "slide.zarr"
    zarr.open_group(store, mode="w").attrs["ome"] = {"bioformats2raw.layout": 3}
    save_pyramid(store / "0", np.eye(6), PLANE, "first")
    assert_array_equal(bt.read_image(store).data, np.eye(6))
    assert_array_equal(bt.layers.read(store)[0].data, np.eye(6))
    save_pyramid(store / "1", np.eye(6), PLANE, "second")
    with pytest.raises(ValueError, match=r"slide\.zarr.*2 images.*'0', '1'"):
        bt.read_image(store)
