import numpy as np
from mahotas.features import texture
from numpy.testing import assert_allclose

import napari_binatex as bt


def test_haralick_features_match_mahotas(photos):
    names = (
        "asm contrast correlation variance homogeneity sum_average sum_variance "
        "sum_entropy entropy difference_variance difference_entropy imc1 imc2"
    )
    image = photos["gravel"][:90, :90]
    expected = texture.haralick(image, use_x_minus_y_variance=True)[[0, 3, 2, 1]]
    actual = bt.haralick(bt.cooccurrence(image, bt.GLCM()), features="haralick")
    assert_allclose(np.transpose([actual[name] for name in names.split()]), expected, rtol=1e-8)
    table = bt.measure(image, relations=[bt.GLCM()], levels=256, features="haralick")
    assert_allclose(
        table.loc[0, [f"glcm_1_{name}" for name in names.split()]], expected.mean(0), rtol=1e-8
    )


def test_probabilities_give_the_same_features_as_counts(photos):
    counts = bt.cooccurrence(photos["grass"], bt.MC(), levels=16)
    assert_allclose(
        *(
            list(bt.haralick(m, features="haralick").values())
            for m in (counts, counts / counts.sum())
        )
    )
