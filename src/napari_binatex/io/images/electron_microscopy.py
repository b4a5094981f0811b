"""The specimen's pixel size and the data bar in the TIFF files of electron microscopes."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile

from ..grids.parsing import parse_number
from ..units import get_conversion_factor, parse_unit

_MAKERS = re.compile(r"\b(jeol|fei|tescan|hitachi)\b", re.IGNORECASE)
_MICROMETERS_PER_METER = 1e6
# The XML header of Thermo Fisher's TEM and newer SEM software, and the text header of Tescan.
_FEI_XML_TAG = 34683
_TESCAN_TAG = 50431
# Sidecar files are small; an unrelated text file of the same name may not be.
_MAX_SIDECAR_LENGTH = 1 << 16
# Zeiss states AP_PIXEL_SIZE for an image of this width.
_ZEISS_REFERENCE_WIDTH = 1024
# Limits for a data bar that the header does not describe.
_MAX_BAR_FRACTION = 0.25
_MIN_BAR_HEIGHT = 8
_BAR_VALUE_COUNT = 3  # Background, text and frame.


def is_electron_micrograph(tiff: tifffile.TiffFile) -> bool:
    """Return whether the resolution tags describe a screen or print instead of the specimen."""
    page = tiff.pages.first
    return bool(
        tiff.is_fei
        or tiff.is_sem
        or _MAKERS.search(str(page.tags.valueof("Make", "")))
        or "<TemReporter" in page.description
        or _FEI_XML_TAG in page.tags
        or _read_tescan_header(page)
        or _read_jeol_sidecar(tiff)
        or _read_hitachi_sidecar(tiff)
    )


def read_specimen_pixel_size(
    tiff: tifffile.TiffFile, print_pixel_size: dict[str, float]
) -> dict[str, float]:
    """Return the pixel size in micrometres by axis letter; empty if the header has none.

    `print_pixel_size` is that of the resolution tags, in micrometres.
    """
    page = tiff.pages.first
    if fei := tiff.fei_metadata:
        # A dual-beam instrument has a section for each beam, and names the one that it used.
        names = ("Scan", fei.get("Beam", {}).get("Scan"), "EScan", "IScan")
        scan: dict[str, object] = next(filter(None, map(fei.get, names)), {})
        if sizes := _convert_meters(scan.get("PixelWidth"), scan.get("PixelHeight")):
            return sizes
    if _FEI_XML_TAG in page.tags:
        xml = _read_tag_text(page, _FEI_XML_TAG)
        pattern = r'<PixelSize>\s*<X unit="m"[^>]*>([^<]+)</X>\s*<Y unit="m"[^>]*>([^<]+)</Y>'
        if match := re.search(pattern, xml):
            return _convert_meters(*match.groups())
    if tescan := _read_tescan_header(page):
        return _convert_meters(tescan.get("PixelSizeX"), tescan.get("PixelSizeY"))
    if size := _parse_decimal(_read_hitachi_sidecar(tiff).get("PixelSize")):
        return _convert_square_pixel(size, "nm")
    if zeiss := tiff.sem_metadata:
        scales = {
            "ap_image_pixel_size": 1.0,
            "ap_pixel_size": _ZEISS_REFERENCE_WIDTH / page.imagewidth,
        }
        for key, scale in scales.items():
            if len(entry := zeiss.get(key, ())) == 3:  # Title, value and unit.
                return _convert_square_pixel(entry[1] * scale, entry[2])
    if "<TemReporter" in page.description:
        system = ElementTree.fromstring(page.description).find(".//ImageFormingSystem")
        # In diffraction mode, SelectorValue is a camera length.
        if system is not None and "MAG" in system.findtext("ModeString", "").upper():
            magnification = float(system.findtext("SelectorValue") or "inf")
            return {axis: size / magnification for axis, size in print_pixel_size.items()}
    sidecar = _read_jeol_sidecar(tiff)
    marker = re.fullmatch(r"([\d.]+)\s*(\S+)", sidecar.get("SM_MICRON_MARKER", ""))
    if marker and (scale_bar_length := float(sidecar.get("SM_MICRON_BAR", 0))):
        return _convert_square_pixel(float(marker[1]) / scale_bar_length, marker[2])
    return {}


def _parse_decimal(value: object) -> float | None:
    """Return a header's positive number, which may have a decimal comma; or else None."""
    number = parse_number(str(value)) or 0
    return number if number > 0 else None


def _convert_meters(width: object, height: object) -> dict[str, float]:
    sizes = {"X": _parse_decimal(width), "Y": _parse_decimal(height) or _parse_decimal(width)}
    return {axis: size * _MICROMETERS_PER_METER for axis, size in sizes.items() if size}


def _convert_square_pixel(size: float, unit: str) -> dict[str, float]:
    factor = get_conversion_factor(parse_unit(unit), "micrometer")
    return dict.fromkeys("XY", size * factor) if factor else {}


def _read_jeol_sidecar(tiff: tifffile.TiffFile) -> dict[str, str]:
    """Return the entries of the text file that a JEOL SEM saves beside each image."""
    return dict(re.findall(r"^\$+((?:CM|SM)_\w+) +(.*?) *$", _read_sidecar(tiff), re.MULTILINE))


def _read_hitachi_sidecar(tiff: tifffile.TiffFile) -> dict[str, str]:
    """Return the entries of the text file that a Hitachi SEM saves beside each image."""
    text = _read_sidecar(tiff)
    return _parse_assignments(text) if "[SemImageFile]" in text else {}


def _read_sidecar(tiff: tifffile.TiffFile) -> str:
    """Return the ASCII text of the .txt file beside the image, also from UTF-16; or else ""."""
    path = Path(tiff.filehandle.path).with_suffix(".txt")
    if not path.is_file():
        return ""
    with path.open(encoding="latin-1") as file:
        return file.read(_MAX_SIDECAR_LENGTH).replace("\0", "")


def _read_tescan_header(page: tifffile.TiffPage) -> dict[str, str]:
    if _TESCAN_TAG not in page.tags:
        return {}
    return _parse_assignments(_read_tag_text(page, _TESCAN_TAG))


def _read_tag_text(page: tifffile.TiffPage, code: int) -> str:
    """Return the bytes of a tag of any data type as text."""
    return bytes(page.tags[code].astuple()[3] or b"").decode("latin-1")


def _parse_assignments(text: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=([^\0\r\n]*)", text))


def find_data_bar_height(tiff: tifffile.TiffFile, plane: np.ndarray) -> int:
    """Return the number of last rows of the grey `plane` that hold the data bar."""
    row_count = len(plane)
    fei = tiff.fei_metadata or {}
    scan_height = fei.get("Image", {}).get("ResolutionY")
    if not scan_height and "DatabarHeight" in fei.get("PrivateFei", {}):
        scan_height = row_count - fei["PrivateFei"]["DatabarHeight"]
    if full_size := _read_jeol_sidecar(tiff).get("CM_FULL_SIZE"):
        scan_height = int(full_size.split()[-1])
    if data_size := re.fullmatch(r"\d+x(\d+)", _read_hitachi_sidecar(tiff).get("DataSize", "")):
        scan_height = int(data_size[1])
    if strip_height := _parse_decimal(_read_tescan_header(tiff.pages.first).get("ImageStripSize")):
        scan_height = row_count - strip_height
    if scan_height and 0 < scan_height < row_count:
        return int(row_count - scan_height)
    return 0 if fei and scan_height else _detect_data_bar(plane)


def _detect_data_bar(plane: np.ndarray) -> int:
    """Return the height of a data bar that is drawn over the scan, as Zeiss draws it.

    It begins with a constant row below a row of the scan, and holds only a few values.
    """
    row_count = len(plane)
    first_row = row_count - int(row_count * _MAX_BAR_FRACTION)
    for row in range(first_row, row_count - _MIN_BAR_HEIGHT + 1):
        if (
            _compute_mode_fraction(plane[row], 1) > 0.95
            and _compute_mode_fraction(plane[row - 1], 1) < 0.5
            and _compute_mode_fraction(plane[row:], _BAR_VALUE_COUNT) > 0.8
        ):
            return row_count - row
    return 0


def _compute_mode_fraction(values: np.ndarray, mode_count: int) -> float:
    """Return the fraction of `values` that equal one of the `mode_count` most frequent."""
    counts = np.unique(values, return_counts=True)[1]
    return float(np.sort(counts)[-mode_count:].sum() / values.size)
