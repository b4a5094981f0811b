import numpy as np
import pytest
from synthetic_images import make_field


@pytest.fixture(scope="session")
def rock():
    """A volume with a porosity of one third."""
    return make_field(0, 2, (56, 56, 56)) > 0.43


@pytest.fixture(scope="session")
def coated():
    """Grains of value 200 in a matrix of 3, always separated by a coating of 50."""
    return np.uint8([3, 50, 200])[np.digitize(make_field(0, 4, (160, 160)), [-0.2, 0.7])]
