import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from widget_inputs import (
    COMPARE,
    MARKUP_NAMES,
)

import napari_binatex as bt


def make_pores(shape, seed=0):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5) > 0


@pytest.mark.viewer_model
def test_segmented_volume_is_exported_in_micrometres(user, tmp_path):
    volume = np.ones((20, 30, 30), np.uint8)
    volume[:, 10:20] = 2
    volume[5:9, 2:6, 2:6] = 3
    user.viewer.add_labels(volume, scale=(2, 0.5, 0.5), units="um")
    widget = user.open(COMPARE)
    user.click(widget)
    displayed = widget.phases.table
    assert displayed.loc["Volume (µm³)"].tolist() == pytest.approx([5968, 3000, 32])
    assert displayed.loc["Percolates along"].tolist() == ["z, x", "z, x", "none"]
    user.click(widget, "save_table_button", tmp_path / "phases.csv")
    saved = pd.read_csv(tmp_path / "phases.csv").set_index("phase")
    assert saved.at[2, "total_surface"] == pytest.approx(2 * 40 * 15, rel=0.01)
    assert saved["pieces"].tolist() == [2, 1, 1]
    assert set(saved["unit"]) == {"micrometer"}


@pytest.mark.viewer_model
def test_volumes_are_compared_with_section(user, tmp_path):
    result = np.stack([make_pores((28, 28, 28), seed) for seed in range(5)])
    user.viewer.add_labels(result, name="made", metadata={"binatex": "synthesis", "source": "cut"})
    user.viewer.add_labels(make_pores((128, 128)), name="cut")
    user.viewer.add_labels(np.ones((128, 128), np.uint8), name="a mask")
    widget = user.open(COMPARE)
    user.click(widget)
    assert widget.verdict.value.startswith("All 5 textures are like “cut”")
    assert widget.verdicts.table["Alike"].tolist() == ["yes"] * 5 + ["reference"]

    widget.phase.value = 0
    widget.axis.value = "z"
    user.wait(widget)
    assert widget.phases.table.loc["Volume fraction"].iat[0] == pytest.approx(1 - result[0].mean())
    assert widget.plot.figure.axes[0].lines[0].get_ydata()[0] == pytest.approx(1 - result[0].mean())

    keys = {
        "distances": (["texture", "reference"], 15),
        "curves": (["texture", "phase", "axis", "distance"], 5 * 2 * 4 * 28 + 2 * 3 * 65),
        "prop": (["texture", "j"], 6 * 81),
    }
    for name, (columns, rows) in keys.items():
        user.click(widget, f"save_{name}_button", tmp_path / "table.csv")
        saved = pd.read_csv(tmp_path / "table.csv")
        assert len(saved) == len(saved.drop_duplicates(columns)) == rows


@pytest.mark.viewer_model
def test_fill_check_covers_all_filled_planes(user):
    volume = make_pores((24, 48, 48))
    hole = np.zeros(volume.shape, np.uint8)
    hole[2:8, 8:28, 8:28] = 1
    hole[16:22, 20:40, 20:40] = 2
    layer = user.viewer.add_image(volume & (hole != 2))
    widget = user.open(COMPARE)
    widget.compare_with_rest([layer], user.viewer.add_labels(hole), "volume")
    user.wait(widget)
    assert widget.verdict.value.startswith("The painted region is not like the rest")
    assert widget.comparison.phases["volume"][:2].sum() == pytest.approx(np.count_nonzero(hole))


@pytest.mark.viewer_model
def test_each_channel_is_compared_with_its_unlabelled_region(user, hole):
    layers = [user.viewer.add_image(image) for image in (make_pores(hole.shape), np.eye(192) * 9)]
    widget = user.open(COMPARE)
    widget.compare_with_rest(layers, user.viewer.add_labels(hole.copy()), "volume")
    user.wait(widget)
    actual = widget.comparison.likeness
    assert actual["reference"].tolist() == [f"{layer.name}: the rest" for layer in layers]


@pytest.mark.viewer_model
def test_layer_names_are_exported_as_plain_text(user, gravel, field, tmp_path):
    for image, name in zip((gravel, field, ~gravel), MARKUP_NAMES, strict=True):
        user.viewer.add_image(image, name=name)
    widget = user.open("Compare textures")
    user.click(widget)
    assert widget.matrix.table.iat[0, 1] == pytest.approx(bt.texture_distance(gravel, field))
    user.click(widget, "save_plot_button", tmp_path / "p.svg")
    assert "$a_$" in (tmp_path / "p.svg").read_text()
    user.click(widget, "save_table_button", tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "t.csv")["texture"][::2].tolist() == ["<b>x</b>", "$a_$", "'=1+1"]


@pytest.mark.viewer_model
def test_comparison_tracks_layers_and_reports_thresholds(user, photos):
    widget = user.open("Compare textures")
    user.viewer.add_image(photos["gravel"] > 100)
    user.viewer.add_image(photos["gravel"])
    user.wait(widget)
    widget.foreground.threshold.value = 150
    user.click(widget)
    assert widget.summary.table["Foreground"].tolist() == ["", "above 150"]
    user.viewer.layers.pop()
    deep = user.viewer.add_image(photos["grass"] * np.uint16(200))
    user.click(widget)
    assert widget.summary.table.iat[1, 0] == pytest.approx(bt.binarize(deep.data).mean())


@pytest.mark.viewer_model
def test_small_fill_is_neither_accepted_nor_rejected(user, gravel):
    hole = np.zeros(gravel.shape, np.uint8)
    hole[50:56, 50:56] = 1
    widget = user.open(COMPARE)
    widget.compare_with_rest([user.viewer.add_image(gravel)], user.viewer.add_labels(hole), "this")
    user.wait(widget)
    assert widget.verdict.value.startswith("The sample is too small to tell")
    assert widget.verdicts.table["Alike"].tolist() == ["too small to tell", "reference"]
