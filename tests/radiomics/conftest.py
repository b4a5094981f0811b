import numpy as np
import pytest
from scipy import ndimage

from napari_binatex.radiomics.radiomics_options import RadiomicsOptions
from napari_binatex.radiomics.radiomics_table import compute_radiomics_table


@pytest.fixture
def compute_table():
    return lambda image, labels, **options: compute_radiomics_table(
        image, labels, RadiomicsOptions(**options)
    )


@pytest.fixture
def compute_row(compute_table):
    return lambda image, labels, **options: compute_table(image, labels, **options).iloc[0]


@pytest.fixture
def volume():
    """Smooth noise around 100."""
    noise = np.random.default_rng(0).normal(size=(9, 14, 16))
    return 100 + 200 * ndimage.gaussian_filter(noise, 1)


@pytest.fixture
def mask(volume):
    """An ellipsoid with holes, which touches the first plane of `volume`."""
    z, y, x = np.indices(volume.shape)
    ellipsoid = ((z - 2) / 3.5) ** 2 + ((y - 6) / 4.5) ** 2 + ((x - y / 3 - 6) / 5) ** 2 < 1
    return ellipsoid & (np.random.default_rng(1).random(volume.shape) < 0.93)
