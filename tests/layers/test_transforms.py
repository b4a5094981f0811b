import dask.array as da
import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt
from napari_binatex.layers.layer_view import LayerView

SERIES = np.arange(5 * 6 * 7 * 8).reshape(5, 6, 7, 8)
VOLUME = SERIES[0]


def test_spacing_includes_affine_and_ignores_rotation():
    layer = Image(VOLUME, scale=(3, 1, 2), rotate=30, affine=np.diag([2, 1, 1, 1]))
    assert_allclose(LayerView(layer, "volume").spacing, (6, 1, 2))
    assert_allclose(LayerView(layer).spacing, (1, 2))


@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    "transform",
    [
        {"scale": (2, 2, 2), "units": "um"},
        {"scale": (2, 2, 2), "translate": (0.5, 0.5, 0.5), "units": "um"},
        {"scale": (2000, 2000, 2000), "units": "nm"},
    ],
)
def test_coarser_mask_is_resampled_as_displayed(to_array, transform):
    image = Image(np.zeros((12, 14, 16)), units="um")
    result = LayerView(image, "volume").align_mask(Labels(to_array(VOLUME), **transform), "mask")
    assert_array_equal(result, np.kron(VOLUME, np.ones((2, 2, 2))))


@pytest.mark.parametrize(
    "transform",
    [
        {"scale": (1, 2, 2)},
        {"scale": (3, 1, 1)},
        {"rotate": 30},
        {"units": "nm", "scale": (2, 2, 2)},
    ],
)
def test_mask_with_other_scale_or_rotation_raises(transform):
    with pytest.raises(ValueError, match="scale or rotation differs"):
        LayerView(Image(VOLUME, units="um")).align_mask(Labels(VOLUME, **transform), "mask")


def test_mask_without_transform_is_rejected_only_in_viewer(viewer):
    image = viewer.add_image(VOLUME[0], scale=(3, 3))
    mask = Labels(VOLUME[0])
    assert_array_equal(LayerView(image).align_mask(mask, "mask"), mask.data)
    with pytest.raises(ValueError, match=r"at 1 × 1 pixel.*at 3 × 3 pixel"):
        LayerView(image).align_mask(viewer.add_layer(mask), "mask")


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("mirror", [1, -1])
@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
def test_mask_over_rotated_image_is_resampled_as_displayed(gravel, quarter_turns, mirror, to_array):
    image = Image(
        gravel[:60, :90], rotate=90 * quarter_turns, scale=(2 * mirror, 2), translate=(5, 9)
    )
    corner, far_corner = image.extent.world
    hole_mask = np.zeros(np.rint((far_corner - corner) / 2).astype(int) + 1, np.uint8)
    hole_mask[10:22, 30:35] = 1
    hole = Labels(to_array(hole_mask), scale=(2, 2), translate=corner)
    covered_indices = [
        image.world_to_data(hole.data_to_world(cell)) for cell in np.argwhere(hole_mask)
    ]
    expected = np.zeros((60, 90), bool)
    expected[*np.rint(covered_indices).astype(int).T] = True
    filled = bt.layers.inpaint(image, hole, rng=0)
    np.testing.assert_array_equal(filled.data, bt.inpaint(image.data, expected, rng=0))


def test_translated_mask_raises(gravel, hole):
    with pytest.raises(ValueError, match=r"lies \(6.0, -3.0\) pixels off rock"):
        bt.layers.inpaint(Image(gravel, name="rock"), Labels(hole, translate=(6, -3)))
    untransformed = bt.layers.fit(Image(gravel, translate=(6, -3)), Labels(hole))
    np.testing.assert_array_equal(untransformed[1].ones, bt.fit(gravel, hole).ones)
