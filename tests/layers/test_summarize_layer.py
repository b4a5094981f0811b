import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose

import napari_binatex as bt


def test_probabilities_and_uncertainty_of_phases():
    stack = np.array([[[1, 1, 4]], [[1, 4, 4]], [[1, 7, 7]]])
    *probabilities, uncertainty = bt.layers.summarize(Labels(stack, scale=(1, 5, 6)))
    assert [layer.metadata["phase"] for layer in probabilities] == [1, 4, 7]
    assert_allclose(
        [3 * layer.data[0] for layer in probabilities], [[3, 1, 0], [0, 1, 2], [0, 1, 1]]
    )
    assert_allclose(uncertainty.data, [[0, 1, 0.5]], atol=1e-6)
    assert uncertainty.scale.tolist() == [5, 6]
    with pytest.raises(ValueError, match="at least two"):
        bt.layers.summarize(Labels(stack[:1]))


@pytest.mark.parametrize("rgb", [False, True])
def test_mean_and_std_of_grey_and_rgb(rgb):
    stack = np.random.default_rng(0).integers(0, 256, (5, 6, 7, 3), np.uint8)
    mean, uncertainty = bt.layers.summarize(Image(stack, rgb=rgb))
    assert mean.rgb == rgb
    assert_allclose(mean.data, stack.mean(0), atol=0.5 if rgb else 1e-4)
    assert_allclose(uncertainty.data**2, stack.var(0).mean(-1) if rgb else stack.var(0), rtol=1e-5)
