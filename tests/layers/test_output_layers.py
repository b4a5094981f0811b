from napari.layers import Image, Labels
from numpy.testing import assert_allclose

import napari_binatex as bt

TRANSFORM = {
    "scale": (2, 0.5),
    "translate": (7, -3),
    "rotate": 20,
    "shear": [0.2],
    "units": "um",
    "affine": [[1, 0.1, 4], [0, 1, 9], [0, 0, 1]],
}


def test_results_are_aligned_with_their_source(gravel, hole, halves, classifier):
    image, hole_mask, labels = (
        Image(gravel * 1.0, **TRANSFORM),
        Labels(hole * 1, **TRANSFORM),
        Labels(halves, **TRANSFORM),
    )
    for layer in (
        bt.layers.binarize(image),
        *bt.layers.inpaint(image, hole_mask, uncertainty=True, draws=2),
        bt.layers.inpaint_probability(image, hole_mask, draws=2),
        bt.layers.synthesize(image),
        bt.layers.synthesize(image, count=2),
        bt.layers.new_mask(image),
        *bt.layers.feature_maps(image, bt.MC()),
        bt.layers.colour_by(labels, bt.layers.measure(image, labels), "mr_4_asm"),
        bt.layers.classify(classifier, image, labels),
        *bt.layers.segment(image, labels, confidence=True),
    ):
        assert layer.data.shape[-2:] == gravel.shape
        assert layer.units[-2:] == image.units
        for corner in ((0, 0), (100, 30)):
            assert_allclose(
                layer.data_to_world((0,) * (layer.ndim - 2) + corner)[-2:],
                image.data_to_world(corner),
                atol=1e-9,
            )
