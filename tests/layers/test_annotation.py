import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt
from napari_binatex.layers.annotation import read_annotations, write_annotations


def test_annotation_file_round_trip_preserves_layers(tmp_path):
    rng = np.random.default_rng(0)
    transform = {"scale": (5, 2, 2), "translate": (0, 3, 4), "units": ("s", "um", "um")}
    channels = [
        Image(rng.random((2, 8, 3)), name=name, rgb=False, colormap=name, **transform)
        for name in ("green", "magenta")
    ]
    masks = [Labels(rng.integers(0, 700, (2, 8, 3)), **transform) for _ in range(2)]
    colour = Image(rng.integers(0, 255, (9, 9, 3), np.uint8), name="é", rgb=True, rotate=30)
    strokes = Labels(np.eye(9, dtype=np.uint8), rotate=30)
    path = tmp_path / "strokes.npz"
    write_annotations(path, [(channels, *masks), (colour, strokes)], class_colours={700: "red"})
    (first, second), names, colours = read_annotations(path)
    assert (names, colours, second.objects) == ({}, {700: "red"}, None)
    assert first.annotations.get_color(700).tolist() == [1, 0, 0, 1]
    assert first.channels[1].colormap.name == "magenta"
    restored = [*first.channels, *first[1:], *second.channels, second.annotations]
    for old, new in zip([*channels, *masks, colour, strokes], restored, strict=True):
        assert_array_equal(new.data, old.data, strict=True)
        assert (new.name, new.units, new.ndim) == (old.name, old.units, old.ndim)
        assert_allclose(new.extent.world, old.extent.world)


def test_other_archive_is_neither_read_nor_replaced(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2))
    with pytest.raises(ValueError, match=r"a\.npz.*no annotations"):
        read_annotations(tmp_path / "a.npz")
    with pytest.raises(FileExistsError):
        write_annotations(tmp_path / "a.npz", [(Image(np.eye(2)), Labels(np.eye(2, dtype=int)))])


def test_new_mask_is_saved_at_map_position_of_its_image(tmp_path):
    bt.write_binary(tmp_path / "a.asc", np.eye(6), origin=(5e5, 4e6), cell_size=(30, 30))
    mask = bt.layers.new_mask(bt.layers.read(tmp_path / "a.asc")[0])
    bt.layers.write_layer(tmp_path / "mask.tif", mask)
    saved = bt.read_image(tmp_path / "mask.tif")
    assert saved.origin == (4e6 + 165, 5e5 + 15)
    assert "geotiff_tags" in saved.metadata
