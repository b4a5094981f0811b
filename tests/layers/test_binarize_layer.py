import dask.array as da
import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt


@pytest.mark.parametrize("choice", [{"values": [3]}, {"dark": True}])
@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
def test_smaller_of_two_values_can_be_foreground(gravel, hole, choice, to_array):
    coded = np.where(gravel, 9, 3).astype(np.uint8)
    layer = Image(to_array(coded))
    options = {"foreground": bt.layers.Foreground(**choice)}
    assert_array_equal(bt.layers.fit(layer, **options)[1].ones, bt.fit(~gravel).ones)
    summary = bt.layers.compare([layer, Image(coded.T, name="turned")], **options).summary
    assert_allclose(summary["share"], 1 - gravel.mean())
    assert summary["foreground"].tolist() == ["3", "3"]
    probabilities = bt.layers.inpaint_probability(layer, Labels(hole), draws=2, **options).data
    assert_array_equal(probabilities[~hole], ~gravel[~hole])
    # A model of nearly all foreground fills the hole with the smaller value.
    filled = bt.layers.inpaint(layer, Labels(hole), source=(-20, 0, 0, 0, 0), **options).data
    assert_array_equal(filled, np.where(hole, 3, coded))


def test_selected_phases_apply_to_plane_that_lacks_some(gravel):
    stack = Image(np.stack([gravel * 1, gravel * 2]))
    fitted = bt.layers.fit(stack, foreground=bt.layers.Foreground(values=[0, 1]))[1]
    assert_array_equal(fitted.ones, fitted.totals)


def test_default_threshold_uses_region_only(gravel, hole):
    core = np.hypot(*(np.mgrid[:192, :192] - 95.5)) < 90
    noise = np.random.default_rng(0).normal(0, 6, core.shape)
    scan = Image(np.uint8(np.where(core, 110 + 60 * gravel + noise, 0)))
    region = Labels(core)
    options = {"foreground": bt.layers.Foreground()}
    for layer in (
        bt.layers.inpaint(scan, Labels(hole), source=region, **options),
        bt.layers.binarize(scan, region=region),
    ):
        assert (layer.data == gravel)[core & ~hole].mean() > 0.999
    assert_allclose(bt.layers.fit(scan, region, **options)[1].beta, bt.fit(gravel, core).beta, 0.02)
