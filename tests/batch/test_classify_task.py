"""`classify_folder`."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import napari_binatex as bt
from napari_binatex.cli.main import main


@pytest.fixture
def directory(tmp_path, photos):
    Image.fromarray(photos["brick"][300:, 300:]).convert("RGB").save(tmp_path / "=a.PNG")
    (tmp_path / "b.tif").write_text("not a picture")
    tifffile.imwrite(tmp_path / "c.tif", np.hstack([photos["grass"][300:], photos["gravel"][300:]]))
    Image.fromarray(np.kron([[4, 9]], np.ones((212, 512))).astype(np.uint8)).save(
        tmp_path / "C_labels.png"
    )
    return tmp_path


def test_unreadable_file_is_reported_and_run_continues(classifier, directory):
    with pytest.warns(bt.SkippedWarning, match="b.tif"):
        bt.classify_folder(classifier, directory, directory / "out.csv")
    table = pd.read_csv(directory / "out.csv", dtype=str).fillna("")
    assert table[["file", "label", "class"]].to_numpy().tolist() == [
        ["'=a.PNG", "", "brick"],
        ["b.tif", "", ""],
        ["c.tif", "4", "grass"],
        ["c.tif", "9", "gravel"],
    ]
    assert "not an image" in table["error"][1]


def test_ome_names_and_grey_with_alpha(classifier, photos, tmp_path):
    grass = photos["grass"][300:, 300:]
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.dstack([grass, 0 * grass + 255]),
        photometric="minisblack",
        extrasamples=["unassalpha"],
    )
    tifffile.imwrite(tmp_path / "b.ome.tif", grass)
    tifffile.imwrite(tmp_path / "b_labels.ome.tif", 0 * grass + 5)
    table = bt.classify_folder(classifier, tmp_path)
    assert table["class"].tolist() == ["grass"] * 2
    assert table["label"][1] == 5


def test_tiff_display_colours_do_not_change_class(classifier, photos, tmp_path):
    grass, blues = photos["grass"][300:, 300:], np.outer([0, 0, 257], np.arange(256))
    tifffile.imwrite(tmp_path / "a.tif", grass)
    tifffile.imwrite(tmp_path / "b.tif", grass, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "c.tif", grass, colormap=blues.astype(np.uint16))
    Image.fromarray(grass).save(tmp_path / "d.tif", compression="tiff_lzw")
    Image.fromarray(grass).save(tmp_path / "e.jp2")
    Image.fromarray(grass).convert("RGBA").save(tmp_path / "f.tif")
    Image.fromarray(grass).convert("CMYK").save(tmp_path / "g.tif")
    Image.fromarray(grass).convert("RGBX").save(tmp_path / "h.tif")
    confidences = bt.classify_folder(classifier, tmp_path)["confidence"]
    assert confidences.tolist() == pytest.approx(
        [classifier.predict_proba([grass]).max()] * 8, abs=1e-12
    )


def test_channels_are_found_by_named_axes(photos, tmp_path):
    brick, grass = (np.stack([photos[name][:99, :99]] * 2) for name in ("brick", "grass"))
    model = bt.TextureClassifier(channel_axis=0).fit([brick, grass], ["brick", "grass"])
    for name, pixels, axes in (("a", np.stack([grass, brick]), "TCYX"), ("b", grass, "ZYX")):
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels, imagej=True, metadata={"axes": axes})
    tifffile.imwrite(tmp_path / "c.tif", brick)
    with pytest.warns(bt.SkippedWarning, match="2 channels.*ZYX"):
        table = bt.classify_folder(model, tmp_path)
    assert table["class"].fillna("").tolist() == ["grass", "brick", "", "brick"]


def test_colour_model_accepts_any_colour_png(photos, tmp_path):
    images = [np.dstack([photo[:99, :99]] * 3) for photo in photos.values()]
    model = bt.TextureClassifier(channel_axis=-1).fit(images, list(photos))
    for mode in ("RGB", "RGBA", "P"):
        image = Image.fromarray(images[1])
        (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / f"{mode}.png")
    assert bt.classify_folder(model, tmp_path)["class"].tolist() == ["grass"] * 3


@pytest.mark.parametrize("name", ["a_cp_masks.png", "a-labels.tif", "a_seg.tif", "a_mask.jpg"])
def test_mask_names_and_formats_of_other_programs(classifier, photos, tmp_path, name):
    tifffile.imwrite(tmp_path / "a.tif", np.hstack([photos["grass"], photos["brick"]])[:200])
    mask = np.tile(np.pad(np.full((100, 412), 255, np.uint8), 50), 2)
    Image.fromarray(mask).save(tmp_path / name)
    assert bt.classify_folder(classifier, tmp_path)["class"].tolist() == ["grass", "brick"]


@pytest.mark.parametrize("channels", [2, 3, 4, 5])
def test_channels_last_as_tifffile_writes_them(photos, tmp_path, channels):
    images = [np.dstack([photo[:64, :64]] * channels) for photo in photos.values()]
    model = bt.TextureClassifier(channel_axis=-1).fit(images, list(photos))
    tifffile.imwrite(tmp_path / "a.tif", images[1])
    assert bt.classify_folder(model, tmp_path)["class"].tolist() == ["grass"]


def make_two_objects(first, second):
    mask = np.zeros((128, 256, *np.shape(first)), np.uint8)
    mask[10:118, 10:118] = first
    mask[10:118, 138:246] = second
    return mask


@pytest.mark.parametrize(
    ("image", "name", "mask"),
    [
        ("w.png", "w_mask.png", make_two_objects(1, 1)),
        ("w.png", "w_mask.tif", make_two_objects(1, 1).astype(np.float32)),
        ("w.png", "w_labels.tif", make_two_objects(3, 9).astype(np.float32)),
        ("w.png", "w_mask.png", make_two_objects([255] * 3, [255] * 3)),
        ("w.png", "w_mask.png", make_two_objects([200, 0, 0], [0, 0, 90])),
        ("w.png", "w_mask.png", 255 - make_two_objects([200, 0, 0], [0, 0, 90])),
        ("w.png", "w_mask.png", make_two_objects([0, 0, 0, 255], [0, 0, 0, 255])),
        ("w.png", "w_mask.png", make_two_objects(255, 255) * np.uint16(257)),
        ("w_img.png", "w_masks.png", make_two_objects(1, 2)),
        ("w_img.png", "w_img_cp_masks.png", make_two_objects(1, 2)),
        ("image_07.png", "mask_07.png", make_two_objects(1, 2)),
        ("w.png", "w_Simple Segmentation.tif", make_two_objects(1, 2)),
    ],
)
def test_each_mask_encoding_gives_its_objects(classifier, photos, tmp_path, image, name, mask):
    pair = np.hstack([photos[texture][300:428, 300:428] for texture in ("brick", "grass")])
    Image.fromarray(pair).save(tmp_path / image)
    Image.fromarray(pair).save(tmp_path / image.replace(".", "_flows."))
    Image.fromarray(mask).save(tmp_path / name)
    table = bt.classify_folder(classifier, tmp_path)
    assert table[["file", "class"]].to_numpy().tolist() == [[image, "brick"], [image, "grass"]]


def test_mask_without_image_is_not_classified(classifier, photos, tmp_path):
    Image.fromarray(photos["grass"][:99, :99]).save(tmp_path / "label_free.png")
    Image.fromarray(make_two_objects(1, 2)).save(tmp_path / "w_masks.png")
    with pytest.warns(bt.SkippedWarning, match="w_masks.png.*named like a mask"):
        table = bt.classify_folder(classifier, tmp_path)
    assert table["class"].fillna("").tolist() == ["grass", ""]


def test_masks_in_separate_directory(classifier, photos, tmp_path):
    (tmp_path / "masks").mkdir()
    for image, mask in (("a.png", "a.png"), ("b_img.png", "b_masks.png")):
        Image.fromarray(photos["grass"][:128, :256]).save(tmp_path / image)
        Image.fromarray(make_two_objects(3, 5)).save(tmp_path / "masks" / mask)
    table = bt.classify_folder(classifier, tmp_path, labels=tmp_path / "masks")
    assert table["label"].tolist() == [3, 5, 3, 5]


def test_volume_gets_one_class_and_blank_is_unfamiliar(tiff_writer):
    rng = np.random.default_rng(0)

    def make_volume(name):
        """The classes are identical in each plane, but rods are correlated along z."""
        noise = rng.integers(0, 200, (1 if name == "rods" else 16, 24, 24), np.uint8)
        return noise + rng.integers(0, 20, (16, 24, 24), np.uint8)

    names = ["grains", "rods"]
    model = bt.TextureClassifier(ndim=3).fit([make_volume(name) for name in names * 3], names * 3)
    for name in names:
        tiff_writer(f"{name}.tif", make_volume(name), "ZYX", size=0.5)
    directory = tiff_writer("void.tif", np.zeros((16, 24, 24), np.uint8), "ZYX").parent
    table = bt.classify_folder(model, directory)
    assert list(table) == [
        *("file", "class", "confidence", "unfamiliar", "novelty", "mean_intensity", "volume"),
        *("centroid_z", "centroid_y", "centroid_x", "unit", "error"),
    ]
    assert table["class"][:2].tolist() == names
    assert table["unfamiliar"].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("options", "suffixes", "pixel_area", "unit"),
    [
        ({"pattern": "c.tif", "channel_numbers": [2, 0]}, ["_ch2", "_ch0"], 0.25, "µm"),
        ({"channels": ["d0", "d1"]}, ["_d0", "_d1"], 0.25, "µm"),
        ({"channels": ["d0", "d1"], "spacing": (2, 3), "unit": "mm"}, ["_d0", "_d1"], 6, "mm"),
    ],
)
def test_object_columns_equal_those_of_measure_folder(
    photos, tiff_writer, options, suffixes, pixel_area, unit
):
    channels = np.stack([photo[:128, :256] for photo in photos.values()])
    model = bt.TextureClassifier(channel_axis=0).fit([channels[:2], channels[1:]], ["a", "b"])
    tiff_writer("c.tif", channels, "CYX", size=0.5)
    tiff_writer("w_d0.tif", channels[2], "YX", size=0.5)
    tiff_writer("w_d1.tif", channels[0], "YX", size=0.5)
    tiff_writer("c_mask.tif", make_two_objects(3, 5))
    directory = tiff_writer("w_mask.tif", make_two_objects(3, 5)).parent
    table = bt.classify_folder(model, directory, **options)
    means = [f"mean_intensity{suffix}" for suffix in suffixes]
    common_columns = ["file", "label", *means, "area", "centroid_y", "centroid_x", "unit"]
    pd.testing.assert_frame_equal(
        table[common_columns], bt.measure_folder(directory, **options)[common_columns]
    )
    assert table[means[0]][0] == pytest.approx(channels[2, 10:118, 10:118].mean())
    assert table["area"].tolist() == [108 * 108 * pixel_area] * 2
    assert set(table["unit"]) == {unit}


def test_command_adds_each_class_probability(classifier, photos, tiff_writer, tmp_path):
    images = [photos[name][-64:, -64:] for name in ("brick", "grass")]
    for name, image in zip("ab", images, strict=True):
        directory = tiff_writer(f"{name}.tif", image).parent
    model_path, output = tmp_path / "model.binatex", tmp_path / "classes.csv"
    bt.save_model(model_path, classifier)
    command = ["classify", str(directory), "--model", str(model_path), "-o", str(output), "-q"]
    assert main(command) == 0
    assert pd.read_csv(output).filter(like="probability").empty
    assert main([*command, "--probabilities"]) == 0
    probabilities = pd.read_csv(output)[[f"probability_{name}" for name in classifier.classes_]]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(images), rtol=1e-6)
