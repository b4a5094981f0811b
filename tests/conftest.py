import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from napari.components import ViewerModel
from scipy import ndimage
from skimage import data

import napari_binatex as bt
from napari_binatex.plugin.sample_data import make_binary_texture

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "viewer_model: `user` gets a viewer without a window")


@pytest.fixture(scope="session", autouse=True)
def temporary_state_directory(tmp_path_factory):
    """Keep the output writer's records out of the user's home directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared():
    directory = Path(os.environ.get("BINATEX_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the public test data: set BINATEX_DATA to its directory")
    return directory


def make_read_only(array):
    array.flags.writeable = False
    return array


@pytest.fixture(scope="session")
def gravel():
    """A real binary texture. It is read-only, so a function that changes its input fails."""
    return make_read_only(make_binary_texture(data.gravel())[:192, :192].astype(bool))


@pytest.fixture(scope="session")
def phases_3d():
    """A small volume of the phases 0, 1 and 2."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(16, 24, 24)), 1.5)
    return make_read_only(np.uint8(np.digitize(smooth / smooth.std(), (-0.4, 0.4))))


@pytest.fixture(scope="session")
def field():
    return make_read_only(bt.synthesize((0, 0, 0, 2, -2), (192, 192), rng=1))


@pytest.fixture(scope="session")
def hole():
    mask = np.zeros((192, 192), bool)
    mask[70:110, 60:100] = True
    return make_read_only(mask)


@pytest.fixture(scope="session")
def photos():
    return {name: make_read_only(getattr(data, name)()) for name in ("brick", "grass", "gravel")}


@pytest.fixture(scope="session")
def classifier(photos):
    return bt.TextureClassifier().fit(
        [photo[:200, :200] for photo in photos.values()], list(photos)
    )


@pytest.fixture
def small_tiles(monkeypatch):
    """Make small images span many tiles."""
    from napari_binatex.core import tiling

    for name, value in (("TILE_PIXELS", 600), ("MAX_TILE_WIDTH", 24), ("LAZY_TILE_LENGTH", 16)):
        monkeypatch.setattr(tiling, name, value)


@pytest.fixture
def scene(photos):
    """Brick beside grass, a label for each quarter, and a dab on the upper two."""
    image = np.hstack([photos["brick"][:192, :96], photos["grass"][:192, :96]])
    quarters = np.kron([[1, 2], [3, 4]], np.ones((96, 96), np.uint8))
    dabs = quarters * np.tile(np.pad(np.ones((48, 48), np.uint8), 24), (2, 2))
    return image, quarters, dabs * (quarters < 3)


@pytest.fixture
def viewer():
    return ViewerModel()


@pytest.fixture
def halves():
    return np.kron([[1, 2]], np.pad(np.ones((150, 60), np.uint8), ((21, 21), (18, 18))))
