import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from synthetic_images import make_texture

import napari_binatex as bt
from napari_binatex.cli.file_commands import inpaint_file

SCAN = make_texture((64, 512))
DATA_BAR = np.zeros((16, 512), np.uint8)
DATA_BAR[6:9, 60:90] = 255
FEI_SCAN = "[Scan]\r\nPixelWidth=2.5e-008\r\nPixelHeight=2.5e-008\r\n\r\n"
JEOL_TEM = (
    "<TemReporter><ImageFormingSystem><ModeString>{}</ModeString>"
    "<SelectorValue>5080</SelectorValue></ImageFormingSystem></TemReporter>"
)
JEOL_SIDECAR = "$CM_FULL_SIZE 512 64\r\n$$SM_MICRON_BAR 40\r\n$$SM_MICRON_MARKER 1um\r\n"
FEI_XML = '<PixelSize><X unit="m">2.5E-08</X><Y unit="m">2.5E-08</Y></PixelSize>'
HITACHI_SIDECAR = "[SemImageFile]\r\nDataSize=512x64\r\nPixelSize=25\r\n"


def write_micrograph(directory, pixels, header, tag):
    """Write `header` into `tag`, the description or a sidecar file, with 200 dpi as resolution."""
    options = {"resolution": (200, 200), "resolutionunit": "inch", "metadata": None}
    if tag == "sidecar":
        (directory / "a.txt").write_text(header)
    elif tag == "description":
        options["description"] = header
    else:
        options["extratags"] = [(tag, "s", 0, header, True)]
    tifffile.imwrite(directory / "a.tif", pixels, **options)
    return directory / "a.tif"


@pytest.mark.parametrize("has_data_bar", [True, False])
@pytest.mark.parametrize(
    ("header", "tag"),
    [
        (FEI_SCAN + "[Image]\r\nResolutionX=512\r\nResolutionY=64\r\n", 34682),
        ("AP_PIXEL_SIZE\r\nSize = 9 nm\r\nAP_IMAGE_PIXEL_SIZE\r\nSize = 25.00 nm\r\n", 34118),
        ("AP_PIXEL_SIZE\r\nPixel Size = 12.50 nm\r\n", 34118),
        (JEOL_TEM.format("MAG"), "description"),
        (JEOL_SIDECAR, "sidecar"),
        (FEI_SCAN.replace(".", ","), 34682),
        ("[Beam]\nScan=IScan\n[EScan]\nPixelWidth=1e-8\n[IScan]\nPixelWidth=2.5e-8\n", 34682),
        (FEI_XML, 34683),
        ("Device=MIRA3\nPixelSizeX=25e-9\nPixelSizeY=25e-9\n", 50431),
        (HITACHI_SIDECAR, "sidecar"),
    ],
)
def test_specimen_pixel_size_is_read_and_data_bar_is_excluded(tmp_path, header, tag, has_data_bar):
    pixels = np.vstack([SCAN, DATA_BAR]) if has_data_bar else SCAN
    path = write_micrograph(tmp_path, pixels, header, tag)
    image = bt.read_image(path)
    assert (image.spacing, image.units) == (pytest.approx((0.025, 0.025)), ("µm", "µm"))
    (layer,) = bt.layers.read(path)
    assert_array_equal(layer.data, SCAN, strict=True)
    row = bt.measure_folder(tmp_path, pattern="*.tif").iloc[0]
    assert (row["pixels"], row["mean_intensity"]) == (SCAN.size, pytest.approx(SCAN.mean()))
    assert (row["area"], row["centroid_y"]) == pytest.approx((SCAN.size * 0.025**2, 31.5 * 0.025))


@pytest.mark.parametrize("row_count", [64, 80])
def test_mask_may_cover_scan_area_or_whole_file(tmp_path, row_count):
    path = write_micrograph(tmp_path, np.vstack([SCAN, DATA_BAR]), JEOL_SIDECAR, "sidecar")
    mask = np.zeros((row_count, 512), np.uint8)
    mask[54:, :10] = 1
    tifffile.imwrite(tmp_path / "a_mask.tif", mask)
    table = bt.measure_folder(tmp_path)
    assert table[["pixels", "area"]].to_numpy().tolist() == [pytest.approx([100, 100 * 0.025**2])]
    inpaint_file(path, tmp_path / "filled.tif", hole=tmp_path / "a_mask.tif")
    filled = tifffile.imread(tmp_path / "filled.tif")
    assert_array_equal(filled[64:], DATA_BAR)
    assert (filled[54:64, :10] != SCAN[54:, :10]).any()


@pytest.mark.parametrize(
    ("header", "tag"), [(JEOL_TEM.format("DIFF"), "description"), ("JEOL Ltd.", "Make")]
)
def test_screen_resolution_is_never_the_pixel_size(tmp_path, header, tag):
    assert bt.read_image(write_micrograph(tmp_path, SCAN, header, tag)).units == ("pixel", "pixel")
