import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import data, draw, segmentation
from synthetic_images import make_discs, make_field, make_texture

from napari_binatex.batch.loaders import ImageReader, load_image_and_labels
from napari_binatex.batch.pairing import Entry
from napari_binatex.io.images.masks import is_label_file

SHAPE = (64, 96)
AREA = np.pi * 18**2


def draw_discs(first, second, background=0, zoom=2.5, resampling="BILINEAR"):
    """Draw two discs at `zoom` times SHAPE, and resize the image to SHAPE."""
    shape = tuple(int(length * zoom) for length in SHAPE)
    pixels = np.full((*shape, *np.shape(first)), background, np.uint8)
    for column, value in ((24, first), (72, second)):
        pixels[make_discs(shape, [(32 * zoom, column * zoom)], 18 * zoom)] = value
    return Image.fromarray(pixels).resize(SHAPE[::-1], Image.Resampling[resampling])


def load_labels(mask_path, shape=SHAPE, **options):
    image_path = mask_path.with_name("image.tif")
    tifffile.imwrite(image_path, make_texture(shape))
    entry = Entry("image.tif", (image_path,), mask_path)
    image, labels = load_image_and_labels(ImageReader(**options), entry)
    return labels, image.notes


def count_pixels(labels):
    return np.unique(labels[labels != 0], return_counts=True)[1].tolist()


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize(
    ("zoom", "resampling"), [(1, "NEAREST"), (2.5, "BILINEAR"), (2, "LANCZOS"), (0.25, "BICUBIC")]
)
@pytest.mark.parametrize(
    "colours",
    [
        (255, 255),
        (128, 128),
        ([255] * 3, [255] * 3),
        ([220, 0, 0], [0, 160, 0]),
        ([220, 0, 0], [0, 0, 200], 255),
    ],
)
def test_resized_or_compressed_mask_has_one_object_per_component(
    tmp_path, suffix, zoom, resampling, colours
):
    path = tmp_path / f"mask{suffix}"
    draw_discs(*colours, zoom=zoom, resampling=resampling).save(path)
    assert is_label_file(path)
    counts = count_pixels(load_labels(path)[0])
    is_one_numbered_object = (colours, zoom, suffix) == ((128, 128), 1, ".png")
    expected = [2 * AREA] if is_one_numbered_object else [AREA] * 2
    assert counts == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("quality", [75, 95, 100])
@pytest.mark.parametrize("suffix", [".png", ".webp"])
def test_mask_that_was_once_compressed_has_one_object_per_component(tmp_path, suffix, quality):
    draw_discs(255, 255, zoom=1).save(tmp_path / "mask.jpg", quality=quality)
    with Image.open(tmp_path / "mask.jpg") as mask:
        mask.save(tmp_path / f"mask{suffix}")
    counts = count_pixels(load_labels(tmp_path / f"mask{suffix}")[0])
    assert counts == pytest.approx([AREA] * 2, rel=0.02)


def test_adjacent_codes_near_white_are_not_compression_errors(tmp_path):
    draw_discs(254, 255, zoom=1).save(tmp_path / "mask.png")
    assert np.unique(load_labels(tmp_path / "mask.png")[0]).tolist() == [0, 254, 255]


def test_photograph_with_palette_is_not_a_mask(tmp_path):
    Image.fromarray(data.immunohistochemistry()).quantize(64).save(tmp_path / "photo.png")
    assert not is_label_file(tmp_path / "photo.png")


def test_geotiff_mask_is_placed_by_its_position(tmp_path):
    def write_geotiff(name, values, easting):
        tags = [(33550, "d", 3, (30, 30, 0)), (33922, "d", 6, (0, 0, 0, easting, 4e6, 0))]
        tifffile.imwrite(tmp_path / name, values, extratags=tags)

    mask = make_discs(SHAPE, [(32, 24)], 18)
    write_geotiff("image.tif", make_texture(SHAPE), 5e5)
    write_geotiff("mask.tif", mask.astype(np.uint8), 5e5 + 10 * 30)
    entry = Entry("image.tif", (tmp_path / "image.tif",), tmp_path / "mask.tif")
    labels = load_image_and_labels(ImageReader(), entry)[1]
    np.testing.assert_array_equal(labels, np.roll(mask, 10, 1))


@pytest.mark.parametrize("colour", [[0, 0, 0, 255], [255, 255, 0, 128]])
def test_transparent_pixels_are_background(tmp_path, colour):
    draw_discs(colour, colour).save(tmp_path / "mask.png")
    counts = count_pixels(load_labels(tmp_path / "mask.png")[0])
    assert counts == pytest.approx([AREA] * 2, rel=0.05)


def test_transparent_palette_entry_is_background(tmp_path):
    mask = draw_discs(0, 0, background=1, zoom=1)
    mask.putpalette([255, 255, 255, 0, 0, 0])
    mask.save(tmp_path / "mask.png", transparency=1)
    counts = count_pixels(load_labels(tmp_path / "mask.png")[0])
    assert counts == pytest.approx([AREA] * 2, rel=0.05)


def test_split_mask_is_noted_or_kept_as_one_region(tmp_path):
    draw_discs(255, 255, zoom=1).save(tmp_path / "mask.png")
    assert load_labels(tmp_path / "mask.png")[1] == ["the mask was split into 2 objects"]
    labels, notes = load_labels(tmp_path / "mask.png", split_masks=False)
    assert (np.unique(labels).tolist(), notes) == ([0, 1], [])


def make_sparse_labels():
    labels = np.zeros(SHAPE, np.uint32)
    labels[2:40:3, 2:90:3] = np.arange(1, 13 * 30 + 1).reshape(13, 30)
    labels[45, 5:80] = 7000
    labels[50:60, 10:30] = 4_000_000_000
    return labels


def make_grains(count):
    """Return touching grains that are numbered in raster order, from 1."""
    seeds = np.zeros(SHAPE, np.uint16)
    indices = np.random.default_rng(0).choice(seeds.size, count, replace=False)
    seeds.flat[np.sort(indices)] = np.arange(1, count + 1)
    return seeds[tuple(ndimage.distance_transform_edt(seeds == 0, return_indices=True)[1])]


def make_crossing_fibres(count):
    labels = np.zeros(SHAPE, np.uint16)
    for number, ends in enumerate(np.random.default_rng(0).integers(0, SHAPE * 2, (count, 4)), 1):
        labels[draw.line(*ends)] = number
    return labels


CLASS_CODES = np.random.default_rng(1).choice(np.arange(3, 243, 6, np.uint8), 2000)


@pytest.mark.parametrize(
    "labels",
    [
        make_sparse_labels(),
        np.kron(np.arange(384).reshape(16, 24), np.ones((4, 4))).astype(np.uint16),
        ndimage.label(make_field(0, 1, SHAPE) > 0.8)[0],
        np.digitize(make_field(0, 3, SHAPE), np.linspace(-1.5, 1.5, 11)).astype(np.uint8) * 10,
        np.digitize(make_field(0, 1, SHAPE), [-0.3, 0.3]).astype(np.uint8) * 127,
        np.random.default_rng(0).integers(0, 4, SHAPE, np.uint8),
        make_crossing_fibres(40),
        make_grains(100) * segmentation.find_boundaries(make_grains(100)),
        make_grains(40) * (make_field(0, 1, SHAPE) > 0),
        CLASS_CODES[make_grains(500)],
        np.resize(CLASS_CODES, SHAPE) * (np.random.default_rng(0).random(SHAPE) < 0.05),
    ],
    ids=[
        "sparse",
        "dense",
        "components",
        "12 minerals",
        "3 scaled phases",
        "fine phases",
        "crossing fibres",
        "touching outlines",
        "porous grains",
        "40 minerals",
        "classified points",
    ],
)
def test_label_numbers_are_preserved(tmp_path, labels):
    tifffile.imwrite(tmp_path / "mask.tif", labels)
    np.testing.assert_array_equal(load_labels(tmp_path / "mask.tif")[0], labels)


GREY_IMAGES = {
    "texture.png": lambda: make_texture(SHAPE),
    "smooth.png": lambda: make_texture(SHAPE, sigma=6),
    "dim.png": lambda: np.random.default_rng(0).poisson(4, SHAPE).astype(np.uint8),
    "photons.png": lambda: np.random.default_rng(0).poisson(0.6, SHAPE).astype(np.uint8),
    "4 bits.png": lambda: data.camera() // 16,
    "5 bits.png": lambda: data.camera() // 8 * 8,
    "retina.png": lambda: data.retina()[::4, ::4],
    "noise.tif": lambda: np.random.default_rng(0).integers(0, 65535, SHAPE, np.uint16),
    "float.tif": lambda: make_field(0, 2, SHAPE),
    "cropped.png": lambda: make_texture(SHAPE) * make_discs(SHAPE, [(32, 48)], 20),
    "padded.tif": lambda: np.pad(
        np.random.default_rng(0).integers(1, 60_000, (20, 20), np.uint16), 30, constant_values=99
    ),
    "camera.png": data.camera,
    "camera.jpg": data.camera,
    "astronaut.jpg": data.astronaut,
    "tissue.png": data.immunohistochemistry,
}


@pytest.mark.parametrize("name", GREY_IMAGES)
def test_grey_image_is_never_used_as_labels(tmp_path, name):
    pixels, path = GREY_IMAGES[name](), tmp_path / name
    Image.fromarray(pixels).save(path)
    assert not is_label_file(path)
    with pytest.raises(ValueError, match=f"{name}.*not a mask"):
        load_labels(path, pixels.shape[:2])
