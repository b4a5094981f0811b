import numpy as np
import pytest
from scipy import ndimage
from synthesis_helpers import (
    SQUARE_HOLE,
    compute_vertical_gradient,
)
from synthetic_images import make_field

import napari_binatex as bt
from napari_binatex.core.sampling import Sample
from napari_binatex.synthesis.illumination import fit_illumination


@pytest.mark.parametrize("dtype", ["u2", "f4", ">i4"])
def test_grey_fill_follows_illumination_and_preserves_noise(dtype):
    rows, columns = np.indices(SQUARE_HOLE.shape)
    illumination = 1000 + 20 * columns + 0.1 * (rows - 80) ** 2
    image = (illumination + np.random.default_rng(0).normal(0, 30, SQUARE_HOLE.shape)).astype(dtype)
    filled = bt.inpaint(np.where(SQUARE_HOLE, 0, image).astype(dtype), SQUARE_HOLE, rng=0)
    assert filled.dtype == image.dtype
    assert abs(ndimage.gaussian_filter(filled - illumination, 4)[SQUARE_HOLE]).max() < 15
    assert (filled - illumination)[SQUARE_HOLE].std() == pytest.approx(30, rel=0.15)
    assert compute_vertical_gradient(filled, SQUARE_HOLE) == pytest.approx(
        compute_vertical_gradient(image, SQUARE_HOLE), rel=0.15
    )


def test_grey_fill_is_continuous_at_hole_boundary():
    image = make_field(0, 3, SQUARE_HOLE.shape)
    boundary_mask = ndimage.binary_dilation(SQUARE_HOLE) & ~ndimage.binary_erosion(SQUARE_HOLE)
    boundary_mask[:, :62] = boundary_mask[:, 98:] = False
    filled = bt.inpaint(np.where(SQUARE_HOLE, np.nan, image), SQUARE_HOLE, rng=0)
    assert compute_vertical_gradient(filled, boundary_mask) < 1.5 * compute_vertical_gradient(
        image, ~SQUARE_HOLE
    )
    assert filled[SQUARE_HOLE].std() == pytest.approx(1, abs=0.35)


def test_hot_pixel_at_hole_boundary_leaves_no_halo():
    image = (100 + 9 * make_field(0, 2, SQUARE_HOLE.shape)).astype(np.uint16)
    image[59, 80] = 60_000
    assert np.quantile(bt.inpaint(image, SQUARE_HOLE, rng=0)[SQUARE_HOLE], 0.998) < 150


@pytest.mark.parametrize("slope", [0, 0.2])
def test_gradient_in_volume_fraction_is_not_taken_for_illumination(slope):
    rows, columns = np.indices((160, 160))
    phase = make_field(0, 3, rows.shape) > (rows - 80) / 80
    illumination = slope * (columns - 79.5)
    image = np.where(phase, 190, 60) + illumination + 4 * make_field(1, 0, rows.shape)
    trend = fit_illumination(Sample.from_channels([image]))
    assert abs((0 if trend is None else trend) - illumination).max() < 2
