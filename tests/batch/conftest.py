import numpy as np
import pytest
import tifffile

import napari_binatex as bt


@pytest.fixture
def tiff_writer(tmp_path):
    """Write a TIFF into the directory `in`, optionally with named axes and a pixel size in µm."""

    def write_tiff(name, values, axes=None, size=None, depth=None):
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = {} if axes is None else {"axes": axes}
        options = {}
        if size is not None:
            metadata |= {"unit": "um", "spacing": depth or size}
            options = {"resolution": (1 / size, 1 / size), "imagej": True}
        tifffile.imwrite(path, values, metadata=metadata, **options)
        return path

    return write_tiff


@pytest.fixture
def well_directory(tiff_writer, photos):
    """A directory of eight 12-bit images of increasing brightness."""
    for index in range(8):
        path = tiff_writer(
            f"w{index}.tif", photos["grass"][40 * index :][:48, :64] * np.uint16(index + 1)
        )
    return path.parent


@pytest.fixture(scope="session")
def texture_pair(photos):
    return np.hstack([photos["brick"][:96, :96], photos["grass"][:96, :96]])


@pytest.fixture(scope="session")
def segmenter(texture_pair):
    strokes = np.zeros(texture_pair.shape, np.uint8)
    strokes[30:70, 30:70] = 1
    strokes[30:70, 130:170] = 4
    return bt.TextureSegmenter().fit(texture_pair, strokes)
