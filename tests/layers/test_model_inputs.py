import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_array_equal

import napari_binatex as bt
from napari_binatex.layers.model_inputs import order_channels

TRUTH = np.kron([[1, 2]], np.ones((32, 32), np.uint8))


def order_names(channel_names, names, **options):
    layers = [Image(np.eye(2), name=name) for name in names]
    return [layer.name for layer in order_channels(layers, channel_names, **options)]


def make_channels(well):
    """Return two layers, each of which is bright on one class, so that a swap swaps the classes."""
    noise = np.random.default_rng(0).normal(0, 5, (2, *TRUTH.shape))
    return [
        Image(50 + 100 * np.equal(TRUTH, label) + noise[label - 1], name=f"{well}_{stain}")
        for label, stain in ((1, "dapi"), (2, "gfp"))
    ]


@pytest.mark.parametrize(
    ("channel_names", "expected"),
    [
        (["A01_dapi", "A01_gfp"], ["B02_dapi", "B02_gfp"]),
        (["A01_dapi", "A01_gfp"], ["plate 2 DAPI.tif", "GFP"]),
        (["dapi", "gfp", "egfp"], ["dapi [1]", "gfp", "egfp [2]"]),
        (["A01_w1", "A01_w2"], ["B02_w1", "B02_w2"]),
        (["ch01", "ch10"], ["x_ch1", "x_ch10"]),
        (["img [0]", "img [1]"], ["other [0]", "other [1]"]),
        (["img", "img [1]"], ["other [0]", "other [1]"]),
        (["gfp_1", "gfp_2", "rfp_1"], ["b gfp_1", "b gfp_2", "b rfp_1"]),
    ],
)
def test_channels_are_matched_by_name(channel_names, expected):
    for names in (expected, expected[::-1], expected[1:] + expected[:1]):
        assert order_names(channel_names, names, require_match=True) == expected


@pytest.mark.parametrize(
    ("channel_names", "names"),
    [
        (["dapi", "gfp"], ["nuclei", "actin"]),
        (["dapi", "gfp"], ["dapi", "fitc"]),
        (["dapi", "gfp"], ["Image", "Image"]),
        (["Image", "Image"], ["gfp", "dapi"]),
    ],
)
def test_unmatched_names_keep_order_unless_match_is_required(channel_names, names):
    assert order_names(channel_names, names) == names
    with pytest.raises(ValueError, match="cannot be matched"):
        order_names(channel_names, names, require_match=True)


def test_shifted_layer_counters_keep_order():
    names = ["img [1]", "img [2]"]
    assert order_names(["img", "img [1]"], names, require_match=True) == names


@pytest.mark.parametrize(
    ("channel_names", "names"),
    [
        (["dapi", "gfp"], ["gfp", "rfp"]),
        (["c1 dapi", "c2 gfp"], ["c1 gfp", "c2 dapi"]),
    ],
)
def test_contradictory_names_raise_with_both_lists(channel_names, names):
    with pytest.raises(ValueError, match="Rename each layer") as error:
        order_names(channel_names, names)
    assert str(names) in str(error.value)
    assert str(channel_names) in str(error.value)


def test_saved_classifier_matches_swapped_layers(tmp_path):
    bt.save_model(tmp_path / "model", bt.layers.train(make_channels("A01"), Labels(TRUTH)))
    model = bt.load_model(tmp_path / "model")
    assert model.channel_names_ == ("A01_dapi", "A01_gfp")
    result = bt.layers.classify(model, make_channels("B02")[::-1], Labels(TRUTH))
    assert_array_equal(result.data, TRUTH)
    assert result.metadata["note"] == " Used B02_dapi as A01_dapi, B02_gfp as A01_gfp."


def test_saved_segmenter_matches_swapped_layers_in_training_and_prediction(tmp_path):
    strokes = TRUTH * (np.arange(32) == 16)[:, None]
    model = bt.TextureSegmenter()
    others = [(make_channels("A02")[::-1], Labels(TRUTH))]
    bt.layers.segment(make_channels("A01"), Labels(strokes), model=model, others=others)
    bt.save_model(tmp_path / "model", model)
    result = bt.layers.segment(make_channels("B02")[::-1], model=bt.load_model(tmp_path / "model"))
    assert (result.data == TRUTH).mean() > 0.95
