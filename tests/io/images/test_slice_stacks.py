import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from synthetic_images import make_texture

import napari_binatex as bt

VOLUME = make_texture((12, 8, 9))


@pytest.mark.parametrize("pattern", ["slice_{}.tif", "core7_{:04}_8bit.png", "{}0.bmp"])
def test_slices_are_stacked_in_numeric_order(tmp_path, pattern):
    for number, plane in enumerate(VOLUME, 1):
        bt.write_image(tmp_path / pattern.format(number), plane)
    (tmp_path / "scan.log").write_text("not an image")
    assert bt.read_image(tmp_path).axes == "ZYX"
    assert_array_equal(bt.layers.read(tmp_path)[0].data, VOLUME)


def test_pixel_size_is_kept_and_other_images_are_reported(tmp_path):
    for name in ("z1.tif", "z2.tif", "preview.tif"):
        bt.write_image(tmp_path / name, bt.ImageData(VOLUME[0], spacing=(4, 4), units="um"))
    with pytest.warns(bt.SkippedWarning, match="preview.tif"):
        image = bt.read_image(tmp_path)
    assert (len(image.data), image.spacing) == (2, (4, 4, 4))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("z1 z2 z4", "absent between z2.tif and z4.tif"),
        ("z1c1 z1c2 z2c1 z2c2", "not one volume"),
        ("a1 a2 b1 b2", "one sequence"),
        ("", "one sequence"),
        ("z1 z2 z3", r"z3.tif has shape \(5, 5\)"),
    ],
)
def test_directory_that_is_not_one_volume_raises(tmp_path, names, message):
    for name in names.split():
        bt.write_image(tmp_path / f"{name}.tif", np.eye(5 if name == "z3" else 6))
    with pytest.raises(ValueError, match=message):
        bt.read_image(tmp_path)


@pytest.mark.parametrize(
    ("options", "expected_z"),
    [
        ({"imagej": True, "metadata": {"unit": "um", "spacing": 2.0}}, 2.0),
        ({"imagej": True, "metadata": {"unit": "um"}}, 0.5),
        (
            {
                "ome": True,
                "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3},
            },
            3.0,
        ),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}}, 0.5),
    ],
)
def test_slice_directory_has_z_spacing_of_its_headers(tmp_path, options, expected_z):
    for index in range(3):
        plane = np.full((5, 6), index, np.uint8)
        tifffile.imwrite(tmp_path / f"slice_{index}.tif", plane, resolution=(2, 2), **options)
    assert bt.read_image(tmp_path).spacing == (expected_z, 0.5, 0.5)
    assert bt.read_image(tmp_path / "slice_0.tif").spacing == (0.5, 0.5)
