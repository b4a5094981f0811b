"""`binatex inpaint` and `binatex synthesize`."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from synthetic_images import make_field, make_texture

import napari_binatex as bt
from napari_binatex.cli import main

HOLE = np.pad(np.ones((8, 8), bool), 20)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(HOLE).save("hole.png")


def run_command(line):
    return main.main(shlex.split(line))


def test_inpaint_preserves_pixel_size_and_never_replaces_input(photos, capsys):
    image = photos["grass"][:48, :48]
    bt.write_image("a.tif", bt.ImageData(image, spacing=(0.25, 0.25), units="um"))
    assert run_command("inpaint a.tif --hole hole.png -o b.tif --seed 3") == 0
    filled = bt.read_image("b.tif")
    assert_array_equal(filled.data, bt.inpaint(image, HOLE, rng=3))
    assert filled.spacing == (0.25, 0.25)
    for output in ("a.tif", "hole.png"):
        assert run_command(f"inpaint a.tif --hole hole.png -o {output}") == main.EXIT_ERROR
        assert "is an input" in capsys.readouterr().err
    assert run_command("inpaint a.tif -o c.tif") == main.EXIT_ERROR
    assert "no missing cells" in capsys.readouterr().err


def test_inpaint_colour_image_matches_function(photos):
    image = np.dstack([photo[:48, :48] for photo in photos.values()])
    Image.fromarray(image).save("a.png")
    assert run_command("inpaint a.png --hole hole.png -o b.png") == 0
    assert_array_equal(Image.open("b.png"), bt.inpaint(image, HOLE, channel_axis=-1, rng=0))


@pytest.mark.parametrize("output", ["b.tif", "b.png"])
def test_inpaint_preserves_appearance_of_miniswhite_scan(gravel, output):
    tifffile.imwrite("a.tif", gravel[:48, :48], photometric="miniswhite")
    assert run_command(f"inpaint a.tif --hole hole.png -o {output}") == 0
    assert_array_equal(bt.read_binary(output)[~HOLE], bt.read_binary("a.tif")[~HOLE])


def test_inpaint_fills_missing_cells_and_preserves_grid_position(gravel):
    known = np.ma.masked_array(gravel[:48, :48], HOLE)
    bt.write_binary("a.gslib", known, origin=(1000, 2000), cell_size=(25, 25))
    assert run_command("inpaint a.gslib -o b.gslib") == 0
    grid = bt.read_grid("b.gslib")
    (filled,) = grid.variables.values()
    assert not np.ma.is_masked(filled)
    assert_array_equal(filled[~HOLE], known.compressed())
    assert (grid.origin[:2], grid.cell_size[:2]) == ((1000, 2000), (25, 25))


def test_synthesize_volumes_from_section(gravel):
    example = gravel[:48, :48] * np.uint8(255)
    bt.write_image("a.tif", bt.ImageData(example, spacing=(0.5, 0.5), units="um"))
    assert run_command("synthesize a.tif --shape 12 16 20 --count 2 -o b.tif") == 0
    result = bt.read_image("b.tif")
    assert_array_equal(result.data, 255 * bt.synthesize(example, (12, 16, 20), count=2, rng=0))
    assert (result.axes, result.spacing) == ("QZYX", (0.5, 0.5, 0.5))


def test_synthesize_accepts_saved_fit_but_no_other_model(field, classifier):
    bt.save_model("a.binatex", fitted := bt.fit(field))
    assert run_command("synthesize a.binatex --shape 20 30 --sweeps 5 -o b.png") == 0
    assert_array_equal(bt.read_binary("b.png"), bt.synthesize(fitted, (20, 30), sweeps=5, rng=0))
    bt.save_model("a.binatex", classifier)
    assert run_command("synthesize a.binatex --shape 20 30 -o c.png") == main.EXIT_ERROR


@pytest.mark.parametrize("output", ["b.gslib", "b.tif"])
def test_synthesize_preserves_facies_codes_and_grid_corner(gravel, output):
    cells = "".join(f"{code}\n" for code in 1 + gravel[:48, :48].ravel())
    Path("a.gslib").write_text(f"48 48 1 5 5 1 1000 2000 0\n1\nfacies\n{cells}")
    assert run_command(f"synthesize a.gslib --shape 32 32 --method patterns -o {output}") == 0
    result = bt.read_image(output)
    assert np.unique(result.data).tolist() == [1, 2]
    assert result.origin == (2000 + 31.5 * 5, 1002.5)


def test_inpaint_preserves_geotiff_tags_and_nodata_cells():
    elevation = (500 + 40 * make_field(0, 2, (48, 48))).astype(np.int16)
    elevation[:4] = -9999
    tags = [
        (33550, "d", 3, (30.0, 30.0, 0.0), True),
        (33922, "d", 6, (0.0, 0.0, 0.0, 500000.0, 4100000.0, 0.0), True),
        (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
        (42113, "s", 0, "-9999", True),
    ]
    tifffile.imwrite("a.tif", elevation, extratags=tags)
    assert run_command("inpaint a.tif --hole hole.png -o b.tif") == 0
    with tifffile.TiffFile("b.tif") as file:
        assert [file.pages.first.tags.valueof(tag[0]) for tag in tags] == [tag[3] for tag in tags]
        assert_array_equal(file.asarray()[~HOLE], elevation[~HOLE], strict=True)


def test_inpaint_preserves_valid_band_under_gap_of_another():
    bands = np.stack([100 + 20 * make_field(seed, 2, (48, 48)) for seed in range(2)])
    bands[0, HOLE] = np.nan
    bt.write_image("a.tif", bt.ImageData(bands, "CYX"))
    assert run_command("inpaint a.tif -o b.tif") == 0
    filled = tifffile.imread("b.tif")
    assert np.isfinite(filled).all()
    assert_array_equal(filled[1], bands[1])


@pytest.mark.parametrize("means", [(180, 140, 100), (150,)])
@pytest.mark.parametrize("arguments", ["--hole hole.png -o b.png", "-o b.png", "-o b.tif"])
def test_inpaint_fills_transparent_pixels_and_makes_them_opaque(means, arguments):
    opaque = np.full(HOLE.shape, 255, np.uint8)
    opaque[:4] = 128
    samples = np.dstack([*(make_texture(HOLE.shape, mean=mean) for mean in means), opaque])
    samples[HOLE] = 0
    Image.fromarray(samples).save("a.png")
    assert run_command(f"inpaint a.png {arguments}") == 0
    with Image.open(arguments.split()[-1]) as file:
        filled = np.asarray(file)
    assert_array_equal(filled[~HOLE], samples[~HOLE])
    assert filled[HOLE].mean(0)[:-1] == pytest.approx(means, abs=20)
    assert filled[HOLE][:, -1].min() == 255


def test_inpaint_preserves_codes_and_palette_of_indexed_png(phases_3d):
    codes = np.tile(phases_3d[0], (2, 2)) + 1
    file = Image.fromarray(codes)
    file.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0, 0, 0, 200])
    file.save("a.png")
    assert run_command("inpaint a.png --hole hole.png -o b.png") == 0
    with Image.open("b.png") as filled:
        assert filled.getpalette()[:12] == file.getpalette()
        assert_array_equal(np.asarray(filled)[~HOLE], codes[~HOLE])


def test_inpaint_neither_fills_nor_changes_data_bar():
    pixels = np.vstack([make_texture((40, 48)), np.eye(8, 48, dtype=np.uint8) * 255])
    bt.write_image("a.tif", bt.ImageData(pixels, metadata={"data_bar_height": 8}))
    assert run_command("inpaint a.tif -o b.tif") == main.EXIT_ERROR
    assert run_command("inpaint a.tif --hole hole.png -o b.tif") == 0
    assert_array_equal(tifffile.imread("b.tif")[~HOLE], pixels[~HOLE])
    assert not bt.read_image("b.tif").valid_mask[40:].any()


def test_grey_image_is_refused_as_hole(capsys):
    bt.write_image("a.tif", make_texture(HOLE.shape))
    assert run_command("inpaint a.tif --hole a.tif -o b.tif") == main.EXIT_ERROR
    assert "not a mask" in capsys.readouterr().err


def test_realisation_lies_on_grid_of_known_cells():
    bt.write_binary("example.gslib", make_field(0, 2, (48, 48)) > 0)
    known = np.ma.masked_all((20, 24), bool)
    known[3, 3], known[9, 9] = True, False
    bt.write_binary("wells.asc", known, origin=(5000, 7000), cell_size=(25, 25))
    assert run_command("synthesize example.gslib --shape 20 24 --known wells.asc -o a.asc") == 0
    grid = bt.read_grid("a.asc")
    assert (grid.origin[:2], grid.cell_size[:2]) == ((5000, 7000), (25, 25))


@pytest.mark.parametrize("name", ["labels.tif", "palette.png"])
def test_declared_labels_with_ordered_codes_are_not_blended(name):
    codes = np.digitize(make_field(0, 4, (48, 48)), np.linspace(-1.5, 1.5, 11)).astype(np.uint8)
    codes[codes == 5] = 4
    palette = np.random.default_rng(0).integers(0, 65535, (256, 3), np.uint16)
    metadata = {"is_labels": True} if name == "labels.tif" else {"palette": palette}
    bt.write_image(name, bt.ImageData(codes, metadata=metadata))
    assert run_command(f"synthesize {name} --shape 40 40 -o a.tif") == 0
    assert np.isin(tifffile.imread("a.tif"), codes).all()


def test_result_of_another_variable_is_not_replaced(capsys):
    rows = "".join(f"{value > 128:d} {value}\n" for value in make_texture((48, 48)).ravel())
    Path("a.gslib").write_text("48 48 1\n2\nfacies\nporosity\n" + rows)
    command = "inpaint a.gslib --hole hole.png -o b.gslib --variable "
    statuses = [run_command(command + name) for name in ("facies", "facies", "porosity")]
    assert statuses == [0, 0, main.EXIT_ERROR]
    assert "another job or input" in capsys.readouterr().err
    assert list(bt.read_grid("b.gslib").variables) == ["facies"]


def test_guides_and_maps_match_functions():
    field = make_field(0, 2, (48, 48))
    trend = np.tile(np.linspace(0.1, 0.6, 48), (48, 1))
    image = (field > 0).astype(np.uint8)
    for name, values in {"a": image, "guide": field, "flipped": field[::-1], "map": trend}.items():
        tifffile.imwrite(f"{name}.tif", values)
    assert run_command("inpaint a.tif --hole hole.png --guide guide.tif -o b.tif") == 0
    assert_array_equal(tifffile.imread("b.tif"), bt.inpaint(image, HOLE, guide=field, rng=0))
    flags = "--source-guide guide.tif --guide flipped.tif --shares 1=map.tif"
    assert run_command(f"synthesize a.tif --shape 48 48 {flags} -o c.tif") == 0
    expected = bt.synthesize(
        image, (48, 48), source_guide=field, guide=field[::-1], shares={1: trend}, rng=0
    )
    assert_array_equal(tifffile.imread("c.tif"), expected)
    assert run_command(f"synthesize a.tif --shape 48 48 {flags} -o map.tif") == main.EXIT_ERROR


def test_guide_is_a_named_variable_of_a_grid():
    field = make_field(0, 2, (48, 48))
    rows = np.column_stack([(field > 0).ravel(), field.ravel()])
    np.savetxt("a.gslib", rows, header="48 48 1\n2\nfacies\nseismic", comments="")
    flags = "--variable facies --hole hole.png --guide a.gslib:seismic"
    assert run_command(f"inpaint a.gslib {flags} -o b.tif") == 0
    assert (np.squeeze(tifffile.imread("b.tif")) == (field > 0)[::-1])[HOLE].mean() > 0.85


@pytest.mark.parametrize("is_model_sample", [False, True])
def test_inpaint_reports_model_that_does_not_reproduce_image(capsys, is_model_sample):
    image = make_field(0, 4, (128, 128)) > 0
    if is_model_sample:
        image = bt.synthesize((0, 0, 0, 1, -1), (128, 128), rng=0)
    Image.fromarray(image).save("a.png")
    Image.fromarray(np.pad(HOLE, 40)).save("hole.png")
    assert run_command("inpaint a.png --hole hole.png --method autologistic -o b.png") == 0
    assert ("does not reproduce" in capsys.readouterr().err) != is_model_sample
