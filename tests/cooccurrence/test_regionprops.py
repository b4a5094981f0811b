import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import napari_binatex as bt

RELATIONS = [bt.MC(1, 2), bt.MR(2), bt.GLCM(), bt.GLCM(2, (45,))]


@given(st.sampled_from(RELATIONS), st.integers(0, 999))
def test_object_features_match_oracle(relation, seed):
    rng = np.random.default_rng(seed)
    image, labels = (
        rng.integers(0, 5, (10, 12)),
        rng.integers(0, 4, (5, 4)).repeat(2, 0).repeat(3, 1),
    )
    missing_mask = rng.random(image.shape) < 0.1
    table = bt.measure(
        np.where(missing_mask, np.nan, image),
        labels,
        relations=relation,
        levels=5,
        value_range=(0, 5),
    )
    assert table["label"].tolist() == sorted(set(labels.flat) - {0})
    for label, pixels, *values in table.to_numpy()[:, :8]:
        region = (labels == label) & ~missing_mask
        assert pixels == region.sum()
        assert_allclose(
            values,
            oracles.compute_features(oracles.compute_matrices(image, relation, 5, region)),
            atol=1e-9,
        )


def test_degenerate_objects_and_large_labels_have_one_row_each(photos):
    labels = np.zeros((40, 40), np.uint64)
    labels[0, 0], labels[5, 3:30], labels[20:, 20:], labels[20:, :20] = (
        1,
        7,
        4_000_000_000,
        4_000_000_000 + 2**32,
    )
    image = photos["grass"][:40, :40]
    table = bt.measure(
        image, labels, relations=[bt.GLCM(), bt.GLCM(1, [0]), bt.MC(), bt.MR()]
    ).set_index("label")
    assert table["pixels"].to_dict() == {
        1: 1,
        7: 27,
        4_000_000_000: 400,
        4_000_000_000 + 2**32: 400,
    }
    assert table.loc[1, ["glcm_1_asm", "mc_2_5_asm"]].isna().all()
    assert table.loc[1, "mr_4_asm"] == 1
    assert table.loc[7, "glcm_1_contrast"] == table.loc[7, "glcm_1_0_contrast"] > 0
    assert table.loc[4_000_000_000, "mr_4_entropy"] == pytest.approx(
        bt.measure(image[20:, 20:])["mr_4_entropy"][0]
    )
    assert table.attrs == {"levels": 32, "value_range": (0, 255)}


def test_empty_labels_give_empty_table_with_all_columns():
    table = bt.measure(np.eye(8), np.zeros((8, 8), int))
    assert table.empty
    assert list(table) == list(bt.measure(np.eye(8)))


def test_non_integer_labels_raise():
    with pytest.raises(ValueError, match="swapped"):
        bt.measure(np.eye(8), np.eye(8) / 2)


@pytest.mark.parametrize(
    "reduce_contrast", [lambda x: x // 32, lambda x: x // 4 + 150, lambda x: x // 200]
)
def test_dim_uint8_results_match_uint16(photos, reduce_contrast):
    image = reduce_contrast(photos["grass"][:128, :128])
    image[5, 5] = 255
    uint16_image = image.astype(np.uint16)
    assert bt.grey_range(image) == bt.grey_range(uint16_image)
    assert bt.measure(image).equals(bt.measure(uint16_image))
    assert_allclose(*(bt.feature_maps(x, bt.MC())["entropy"] for x in (image, uint16_image)))
    expected_counts = bt.cooccurrence(uint16_image, bt.MC(), value_range=(0, 255))
    assert_allclose(bt.cooccurrence(image, bt.MC()), expected_counts)


def test_dim_uint8_detection_uses_only_region(photos):
    image = np.hstack([photos["grass"], photos["grass"] // 8])
    right = np.indices(image.shape)[1] >= 512
    assert bt.grey_range(image) == bt.grey_range(image, ~right) == (0, 255)
    assert bt.grey_range(image, right) == bt.grey_range(np.uint16(photos["grass"] // 8))


def test_last_columns_hold_channel_ranges(photos):
    image = np.stack([photos["grass"][:40, :40], photos["brick"][:40, :40] * 0 + 7])
    table = bt.measure(image, np.tri(40) + 1, channel_axis=0, channel_names=["a", "b"])
    expected_ranges = {"range_low_a": 0, "range_high_a": 255, "range_low_b": 7, "range_high_b": 7}
    assert table.iloc[:, -4:].to_dict("records") == [expected_ranges, expected_ranges]
    with pytest.raises(ValueError, match="2 different names"):
        bt.measure(image, channel_axis=0, channel_names=["a", "a"])


def test_singleton_last_axis_requires_channel_axis(photos):
    image = photos["grass"][:40, :40, None]
    with pytest.raises(ValueError, match="channel_axis"):
        bt.measure(image)
    assert_allclose(bt.measure(image, channel_axis=-1), bt.measure(image[..., 0]))
