from numpy.testing import assert_allclose, assert_array_equal
from synthesis_helpers import (
    METHODS,
)

import napari_binatex as bt
from benchmarks import binary_metrics


def test_vhdd_samples_from_prop(field):
    result = bt.synthesize(field, (256, 256), method="vhdd", rng=0)
    common = bt.fit(field).totals > 500
    assert_allclose(bt.prop(result)[common], bt.prop(field)[common], atol=0.06)


def test_patterns_outperform_model_on_real_image(gravel):
    default, model = (
        binary_metrics.score_fill(lambda x, h, s, m=m: bt.inpaint(x, h, method=m, rng=s), gravel)[0]
        for m in METHODS[:2]
    )
    assert default < 18  # Seeds give 14 to 16.
    assert model > 3 * default


def test_auto_uses_model_only_if_it_reproduces_texture(gravel, field, hole):
    for image, method in ((field, "autologistic"), (gravel, "patterns")):
        assert bt.model_reproduces(image) == (method == "autologistic")
        assert_array_equal(
            bt.inpaint(image, hole, rng=0), bt.inpaint(image, hole, method=method, rng=0)
        )
