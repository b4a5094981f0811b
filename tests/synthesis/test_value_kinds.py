import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from skimage import data
from synthesis_helpers import (
    SQUARE_HOLE,
    count_contacts,
)
from synthetic_images import make_field, make_texture

import napari_binatex as bt
from benchmarks import quality_metrics
from napari_binatex.synthesis.inpainting import InpaintingPlan
from napari_binatex.synthesis.synthesis_options import InpaintOptions


def test_phases_preserve_values_and_adjacency(coated):
    filled = bt.inpaint(np.where(SQUARE_HOLE, 9, coated), SQUARE_HOLE, rng=0)
    result = bt.synthesize(coated, (128, 128), rng=0)
    assert_array_equal(filled[~SQUARE_HOLE], coated[~SQUARE_HOLE])
    for image in (filled, result):
        assert image.dtype == np.uint8
        assert set(np.unique(image)) == {3, 50, 200}
        assert count_contacts(image, 3, 200) < 0.01 * count_contacts(image, 3, 50)
    assert quality_metrics.score_synthesis([result], coated) < 10


def test_kind_phases_preserves_many_labels():
    labels = 1000 * ndimage.label(make_field(0, 2, (160, 160)) > 0.5)[0]
    filled = bt.inpaint(labels * ~SQUARE_HOLE, SQUARE_HOLE, kind="phases", rng=0)
    assert set(np.unique(filled)) <= set(np.unique(labels[~SQUARE_HOLE]))
    assert 0.15 < (filled[SQUARE_HOLE] > 0).mean() < 0.5


def test_phase_colours_are_not_blended(coated):
    palette = np.zeros((256, 3), np.uint8)
    palette[[3, 50, 200]] = (255, 0, 0), (0, 255, 0), (255, 255, 9)
    filled = bt.inpaint(palette[coated], SQUARE_HOLE, channel_axis=-1, rng=0)
    assert_array_equal(
        np.unique(filled[SQUARE_HOLE], axis=0), np.unique(palette[[3, 50, 200]], axis=0)
    )


MINERAL_CODES = np.array([3, 10, 25, 40, 55, 70, 90, 120, 160, 200], np.uint8)


def make_grains(shape, seed_fraction=0.015):
    """Return a Voronoi tessellation, whose grains are labelled 1, 2, ... in raster order."""
    is_seed = np.random.default_rng(0).random(shape) < seed_fraction
    nearest_seed = ndimage.distance_transform_edt(~is_seed, return_indices=True)[1]
    return is_seed.cumsum().reshape(shape)[*nearest_seed]


def assign_minerals(grains):
    return np.random.default_rng(1).choice(MINERAL_CODES, grains.max() + 1)[grains]


LABEL_MAPS = {
    "minerals": lambda: assign_minerals(make_grains((64, 64))),
    "float_minerals": lambda: assign_minerals(make_grains((64, 64))).astype(np.float32),
    "fine_minerals": lambda: assign_minerals(make_grains((64, 64), 0.4)),
    "nested_minerals": lambda: MINERAL_CODES[
        np.digitize(make_field(0, 8), np.linspace(-1.5, 1.5, 9))
    ],
    "grains": lambda: make_grains((96, 96), 0.022).astype(np.uint8),
    "few_grains": lambda: make_grains((96, 96), 0.003),
    "large_grains": lambda: make_grains((512, 512), 0.0002),
    "objects": lambda: 7 * ndimage.label(make_field(0, 2) > 0.8)[0],
    "blocks": lambda: np.kron(np.arange(144).reshape(12, 12), np.ones((6, 6), int)),
    "volume": lambda: make_grains((24, 32, 32), 0.008),
}
GREY_IMAGES = {
    "camera": data.camera,
    "moon": data.moon,
    "brick": data.brick,
    "text": data.text,
    "moon_16_bit": lambda: data.moon() * np.uint16(257),
    "dim": lambda: data.camera() // 16,
    "upsampled": lambda: data.gravel()[:64, :64].repeat(4, 0).repeat(4, 1),
    "black_background": lambda: np.pad(make_texture((24, 24)), 60),
    "saturated": lambda: (128 + 300 * make_field(0, 4)).clip(0, 255).astype(np.uint8),
    "smooth": lambda: make_texture((256, 256), sigma=30),
    "gradient": lambda: np.tile(np.arange(400) // 4, (64, 1)).astype(np.uint8),
    "noise": lambda: make_texture(sigma=0, std=3),
}


def infer_image_kind(image):
    hole = np.zeros(image.shape, bool)
    hole[..., 10:14, 10:14] = True
    return InpaintingPlan(image, hole, InpaintOptions()).kind


@pytest.mark.parametrize("name", LABEL_MAPS)
def test_label_map_is_inferred_as_phases(name):
    image = LABEL_MAPS[name]()
    assert len(np.unique(image)) > 8
    assert infer_image_kind(image) == "phases"


@pytest.mark.parametrize("name", GREY_IMAGES)
def test_grey_image_is_inferred_as_grey(name):
    assert infer_image_kind(GREY_IMAGES[name]()) == "grey"


def test_many_ordered_bands_with_sparse_values_raise():
    bands = np.tile(10 * (np.arange(400) // 4), (64, 1))
    with pytest.raises(ValueError, match="kind='phases' or kind='grey'"):
        infer_image_kind(bands)


@pytest.mark.parametrize("name", ["minerals", "objects"])
def test_label_map_codes_are_preserved(name):
    labels = LABEL_MAPS[name]()[:64, :64]
    hole = np.pad(np.ones((24, 24), bool), 20)
    filled = bt.inpaint(labels, hole, rng=0)
    assert_array_equal(filled, bt.inpaint(labels, hole, kind="phases", rng=0))
    assert_array_equal(filled, bt.inpaint(da.from_array(labels, 40), hole, rng=0))
    assert np.isin(filled, labels).all()
    assert np.isin(bt.synthesize(labels, (48, 48), rng=0), labels).all()
