import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from synthetic_images import make_texture

import napari_binatex as bt

GREY = make_texture((32, 40), sigma=3)
RGB = np.dstack([make_texture((32, 40), sigma=3, mean=mean) for mean in (180, 140, 100)])


@pytest.mark.parametrize("max_value", [250, 4095, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_netpbm_samples_are_not_rescaled(tmp_path, kind, max_value):
    samples = (RGB if kind in (3, 6) else GREY) * np.uint16(1 if max_value < 256 else 7)
    body = samples.astype("u1" if max_value < 256 else ">u2").tobytes()
    if kind in (2, 3):
        body = " ".join(map(str, samples.ravel())).encode()
    content = f"P{kind}\n# 3 comments\n40 32\n{max_value}\n".encode() + body
    (tmp_path / "a.ppm").write_bytes(content)
    assert_array_equal(bt.read_image(tmp_path / "a.ppm").data, samples)
    (tmp_path / "a.ppm").write_bytes(content[:-50])
    with pytest.raises(ValueError, match=r"a\.ppm.*truncated"):
        bt.read_image(tmp_path / "a.ppm")


@pytest.mark.parametrize("samples", [GREY * np.uint16(7), RGB * np.uint16(7)])
def test_12_bit_jpeg_2000_is_not_rescaled(tmp_path, samples):
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(samples, 0, bitspersample=12))
    assert_array_equal(bt.read_image(tmp_path / "a.jp2").data, samples)


def test_jpeg_orientation_is_applied_in_layers_and_directory_jobs(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.jpg", quality=95, exif=exif)
    Image.fromarray(np.pad(np.ones((8, 8), bool), ((0, 24), (0, 32)))).save(tmp_path / "a_mask.png")
    assert_allclose(bt.layers.read(tmp_path / "a.jpg")[0].data, GREY, atol=5)
    assert_allclose(bt.measure_folder(tmp_path)["mean_intensity"], [GREY[:8, :8].mean()], atol=1)


def test_jpeg_with_embedded_preview_gives_primary_image(tmp_path):
    primary = Image.fromarray(RGB)
    previews = [primary.resize((20, 16))]
    primary.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=previews, quality=95)
    assert_allclose(bt.read_image(tmp_path / "a.jpg").data, RGB, atol=8)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("samples", [GREY, RGB])
def test_transparent_pixels_are_missing(tmp_path, name, samples):
    is_opaque = GREY > 140
    Image.fromarray(np.dstack([samples, is_opaque * np.uint8(255)])).save(tmp_path / name)
    assert bt.measure_folder(tmp_path)["pixels"].tolist() == [is_opaque.sum()]
    assert_array_equal(bt.layers.read(tmp_path / name)[1].data, ~is_opaque)
