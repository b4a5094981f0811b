import numpy as np
import pytest
from numpy.testing import assert_array_equal
from synthesis_helpers import (
    COLUMNS,
    HOLES,
    ROWS,
    SQUARE_HOLE,
)

import napari_binatex as bt


def test_periodic_example_gives_periodic_result():
    squares = np.kron(np.indices((8, 8)).sum(0) % 2, np.ones((5, 5), int))
    result = bt.synthesize(squares, (90, 120), rng=0)
    assert_array_equal(result[5:], ~result[:-5])
    assert_array_equal(result[:, 5:], ~result[:, :-5])


def test_periodic_grey_image_is_continued():
    image = np.tile(np.random.default_rng(0).random((8, 10)), (20, 16))
    assert_array_equal(bt.inpaint(image * ~SQUARE_HOLE, SQUARE_HOLE), image)


@pytest.mark.parametrize("hole", HOLES.values(), ids=HOLES)
@pytest.mark.parametrize(
    "image",
    [
        ROWS * 0,
        ROWS * 0 + 5,
        ROWS % 2,
        COLUMNS % 7 < 3,
        (ROWS + COLUMNS) % 2,
        (ROWS // 8 + COLUMNS // 8) % 2,
    ],
    ids=["zero", "five", "lines", "stripes", "checks", "squares"],
)
def test_periodic_binary_image_is_continued(image, hole):
    assert_array_equal(bt.inpaint(image * ~hole, hole, rng=0), image)
