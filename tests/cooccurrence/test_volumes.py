import json

import dask.array as da
import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.signal import fftconvolve
from skimage.measure import regionprops_table

import napari_binatex as bt

RELATIONS = [bt.MC(1, 2), bt.MR(2), bt.GLCM(), bt.GLCM(2), bt.GLCM(1, (45,))]
SPACINGS = [None, (2, 1, 1), (0.3, 0.45, 0.75)]
given_volume = given(
    st.sampled_from(RELATIONS),
    st.sampled_from(SPACINGS),
    st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(1, 6)),
    st.integers(0, 999),
)


def make_options(levels, spacing=None):
    quantization_options = {"levels": levels, "value_range": (0, levels)}
    return {"ndim": 3, "spacing": spacing, "channel_axis": "none", **quantization_options}


def test_3d_features_match_ibsi_phantom(shared):
    phantom = json.loads((shared / "oracles" / "ibsi.json").read_text())
    names = {
        "joint_entropy": "entropy",
        "joint_variance": "variance",
        "inverse_difference_moment": "homogeneity",
    }
    for binning in ({"levels": 6, "value_range": (1, 6)}, {"bin_width": 1}):
        inputs = {"image": phantom["image"], "labels": phantom["mask"], "relations": bt.GLCM()}
        row = bt.measure(**inputs, ndim=3, **binning).squeeze()
        for name, value in phantom["reference"]["3D, averaged"].items():
            assert row[f"glcm_1_{names.get(name, name)}"] == pytest.approx(value, rel=5e-3)


@given_volume
def test_matrices_and_tables_match_oracle(relation, spacing, shape, seed):
    rng = np.random.default_rng(seed)
    grey, labels = rng.integers(0, 6, shape), rng.integers(1, 3, shape)
    counts = bt.cooccurrence(grey, relation, **make_options(6, spacing))
    assert_array_equal(counts, oracles.compute_matrices(grey, relation, 6, spacing=spacing))
    table = bt.measure(grey, labels, relations=relation, **make_options(6, spacing))
    for label, *values in table.iloc[:, [0, *range(2, 8)]].to_numpy():
        expected = oracles.compute_matrices(grey, relation, 6, labels == label, spacing=spacing)
        assert_allclose(values, oracles.compute_features(expected), atol=1e-9)


@settings(max_examples=25)
@given_volume
def test_maps_match_brute_force(relation, spacing, shape, seed):
    rng = np.random.default_rng(seed)
    grey, valid_mask, window = rng.integers(0, 4, shape), rng.random(shape) > 0.1, 3 + seed % 2 * 2
    image = np.where(valid_mask, grey, np.nan)
    maps = bt.feature_maps(image, relation, window=window, **make_options(4, spacing))
    relative_spacing = np.divide(spacing, min(spacing)) if spacing else 1
    positions = np.moveaxis(np.indices(shape), 0, -1)
    for centre in rng.integers(0, shape, (4, 3)):
        window_mask = (abs(positions - centre) * relative_spacing <= window / 2 + 1e-9).all(-1)
        region = valid_mask & window_mask if isinstance(relation, bt.GLCM) else valid_mask
        expected = oracles.compute_features(
            oracles.compute_matrices(grey, relation, 4, region, window_mask, spacing)
        )
        assert_allclose([values[*centre] for values in maps.values()], expected, atol=1e-6)


@pytest.mark.parametrize("masked", [False, True])
def test_long_rows_match_oracle(masked):
    grey = np.random.default_rng(0).integers(0, 9, (6, 9, 50))
    region = np.pad(np.ones((6, 8, 47), bool), [(0, 0), (0, 1), (3, 0)]) if masked else None
    for relation in (bt.MC(1, 2), bt.MR(1)):
        counts = bt.cooccurrence(grey, relation, region, **make_options(9))
        assert_array_equal(counts, oracles.compute_matrices(grey, relation, 9, region))


def test_large_shell_with_max_levels_does_not_overflow():
    grey = np.random.default_rng(0).integers(4000, 4096, (17, 17, 17))
    means = []
    for radius in (7, 8):
        shell = 1.0 * (np.rint(np.linalg.norm(np.indices(grey.shape) - 8, axis=0)) == radius)
        total, count = (np.rint(fftconvolve(x, shell, "same")) for x in (grey, 0 * grey + 1))
        means.append((2 * total + count) // (2 * count))
    cells, counts = np.unique(means[0] * 4096 + means[1], return_counts=True)
    actual = bt.cooccurrence(grey, bt.MC(7, 8), **make_options(4096)).ravel()
    assert_array_equal(actual[cells.astype(int)], counts)


@pytest.fixture(scope="module")
def volumes():
    noise = np.random.default_rng(0).normal(size=(2, 22, 26, 30))
    smooth = ndimage.gaussian_filter(noise, (0, 2, 1, 1))
    return smooth, 1 + np.indices(smooth.shape).sum(0) // 25


def test_features_are_rotation_invariant_and_depend_on_plane_order(volumes):
    volume = volumes[0][0]
    expected = bt.cooccurrence(volume, bt.MC(), levels=16, ndim=3)
    for axes in ((0, 1), (0, 2), (1, 2)):
        rotated = np.rot90(volume, axes=axes)
        assert_array_equal(bt.cooccurrence(rotated, bt.MC(), levels=16, ndim=3), expected)
    shuffled = np.random.default_rng(0).permutation(volume)
    before, after = (bt.measure(x, relations=bt.GLCM(), ndim=3) for x in (volume, shuffled))
    assert after["glcm_1_contrast"][0] > 2 * before["glcm_1_contrast"][0]


@pytest.mark.parametrize("relation", [bt.MC(1, 3), bt.MR(2), bt.GLCM()])
@pytest.mark.parametrize("convert", [np.asarray, lambda x: da.from_array(x, 11)])
def test_tiles_and_time_series_agree_with_whole_volumes(volumes, relation, convert, request):
    def compute_results(image, labels):
        settings = {"ndim": 3, "spacing": (1.5, 1, 1), "levels": 8, "value_range": (-0.3, 0.3)}
        table = bt.measure(image, labels, relations=relation, **settings)
        return (
            bt.cooccurrence(image, relation, labels > 1, **settings),
            np.asarray(bt.feature_maps(image, relation, window=3, **settings)["entropy"]),
            table.drop(columns="plane", errors="ignore"),
        )

    counts, maps, tables = zip(*map(compute_results, *volumes), strict=True)
    request.getfixturevalue("small_tiles")
    actual = compute_results(*map(convert, volumes))
    assert_array_equal(actual[0], counts)
    assert_array_equal(actual[1], maps)
    assert_allclose(actual[2], np.vstack(tables), atol=1e-9)


@pytest.mark.parametrize("spacing", [(2, 0.5, 0.5), (0.5, 3)])
def test_size_centroid_and_intensity_match_scikit_image(volumes, spacing):
    image, labels = (x[(0,) * (4 - len(spacing))] for x in volumes)
    table = bt.measure(image, labels, ndim=len(spacing), spacing=spacing)
    properties = ["intensity_mean", "area", "centroid"]
    expected = regionprops_table(labels, image, properties, spacing=spacing)
    assert_allclose(table.loc[:, "mean_intensity":"centroid_x"].T, list(expected.values()))
    assert ("volume" in table) == (len(spacing) == 3) != ("area" in table)


def test_bin_width_covers_all_values_from_multiple_of_width():
    image = np.random.default_rng(0).integers(-60, 140, (30, 30))
    image[0, 0] = 310
    counts = bt.cooccurrence(image, bt.GLCM(), bin_width=25)
    assert_array_equal(counts, oracles.compute_matrices(image // 25 + 3, bt.GLCM(), 16))
    table = bt.measure(image, bin_width=25)
    assert table.attrs == {"levels": 16, "value_range": (-75, 325)}
    assert_array_equal(
        bt.feature_maps(image, bt.MC(), bin_width=25)["asm"],
        bt.feature_maps(image, bt.MC(), **table.attrs)["asm"],
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bin_width": 0}, "positive"),
        ({"bin_width": 1, "levels": 8}, "not both"),
        ({"bin_width": 1e-9}, "Widen"),
        ({"ndim": 3}, "needs a volume"),
        ({"spacing": (1, 1, 1)}, "2 positive"),
    ],
)
def test_invalid_options_raise_descriptive_error(settings, message):
    with pytest.raises(ValueError, match=message):
        bt.measure(np.eye(9), **settings)
