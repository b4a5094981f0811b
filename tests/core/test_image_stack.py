import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt


@pytest.fixture
def grey_stack(photos):
    return (
        photos["grass"][:240, :50].reshape(2, 3, 40, 50).astype(np.uint16)
        * np.arange(1, 4)[:, None, None]
    )


def test_fit_pools_planes_and_prop_is_per_plane(gravel):
    stack = gravel.reshape(2, 2, 48, 192)
    planes = stack.reshape(4, 48, 192)
    assert_array_equal(bt.fit(stack).totals, sum(bt.fit(plane).totals for plane in planes))
    assert_array_equal(bt.prop(stack).reshape(4, 81), [bt.prop(plane) for plane in planes])


def test_foreground_value_is_determined_once_per_stack(gravel):
    stack = np.stack([gravel + 1, np.ones(gravel.shape, int)])
    assert bt.prop(stack)[1, 0] == 0


def test_grey_functions_process_planes_with_common_range(grey_stack):
    value_range, region = bt.grey_range(grey_stack), np.tri(40, 50, 20)
    counts, maps = (
        bt.cooccurrence(grey_stack, bt.MR(), levels=8),
        bt.feature_maps(grey_stack, bt.MC()),
    )
    table = bt.measure(grey_stack, region, value_range=value_range).set_index(
        ["plane_0", "plane_1"]
    )
    for index in np.ndindex(2, 3):
        plane = grey_stack[index]
        assert_array_equal(
            counts[index], bt.cooccurrence(plane, bt.MR(), levels=8, value_range=value_range)
        )
        assert_array_equal(
            maps["entropy"][index],
            bt.feature_maps(plane, bt.MC(), value_range=value_range)["entropy"],
        )
        assert_array_equal(
            table.loc[index], bt.measure(plane, region, value_range=value_range).iloc[0]
        )


def test_pool_planes_sums_counts_over_planes(grey_stack):
    labels = np.broadcast_to(np.tri(40, 50, dtype=int) + 1, grey_stack[0].shape)
    table = bt.measure(grey_stack[0], labels, relations=[bt.GLCM()], pool_planes=True)
    counts = bt.cooccurrence(
        grey_stack[0], bt.GLCM(), labels == 2, levels=32, value_range=table.attrs["value_range"]
    )
    assert table["pixels"][1] == (labels == 2).sum()
    assert_allclose(
        table.iloc[1, 2:8], [values.mean() for values in bt.haralick(counts.sum(0)).values()]
    )


def test_channels_have_separate_ranges_and_columns(grey_stack):
    colour = np.moveaxis(grey_stack[0], 0, -1)
    table, maps = (
        bt.measure(colour, channel_axis=-1),
        bt.feature_maps(colour, bt.MR(), channel_axis=-1),
    )
    binary = bt.binarize(colour, channel_axis=-1)
    for channel, plane in enumerate(grey_stack[0]):
        assert table[f"mr_4_asm_ch{channel}"][0] == bt.measure(plane)["mr_4_asm"][0]
        assert_array_equal(maps["asm"][..., channel], bt.feature_maps(plane, bt.MR())["asm"])
        assert_array_equal(
            bt.fit(binary, channel_axis=-1)[channel].beta, bt.fit(bt.binarize(plane)).beta
        )


def test_planes_have_independent_random_streams(gravel, hole):
    for filled in (
        bt.inpaint([gravel] * 2, hole, ndim=2, rng=0),
        bt.inpaint([gravel] * 2, hole, method="vhdd", rng=0, channel_axis=0),
    ):
        assert (filled[0] != filled[1])[hole].mean() > 0.05
        assert (filled == gravel)[:, ~hole].all()


def test_plane_without_valid_pixels_is_skipped_with_warning(gravel, hole):
    holes = np.stack([hole, np.ones_like(hole), hole])
    with pytest.warns(bt.SkippedWarning, match="Plane 1"):
        filled = bt.inpaint(gravel & ~holes, holes, ndim=2, rng=0)
    assert [plane[hole].any() for plane in filled] == [True, False, True]
    with pytest.warns(bt.SkippedWarning, match="Plane 1"):
        assert_array_equal(bt.fit([gravel] * 3, ~holes).totals, 2 * bt.fit(gravel, ~hole).totals)


def test_binary_statistics_accept_channel_axis(gravel, field):
    two_channels = np.dstack([gravel, field])
    assert bt.model_reproduces(two_channels, channel_axis=-1) == [False, True]
    assert_allclose(
        bt.foreground_share(two_channels, channel_axis=-1), [gravel.mean(), field.mean()]
    )
    assert_array_equal(bt.lineal_path(two_channels, channel_axis=-1)[1], bt.lineal_path(field))


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4", "f8", "?"])
def test_column_major_stack_matches_row_major_counts(dtype):
    stack = (np.random.default_rng(0).random((2, 301, 250)) < 0.4).astype(dtype)
    transposed = stack.swapaxes(1, 2)[:, ::-1]
    np.testing.assert_array_equal(bt.prop(transposed), bt.prop(transposed.copy("C")))
