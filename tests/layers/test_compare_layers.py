import dask.array as da
import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data

import napari_binatex as bt


def make_phases(shape, sigma=1.5, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return np.digitize(field / field.std(), [-0.5, 0.6]).astype(np.uint8)


@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
def test_single_layer_is_described_in_its_units(to_array):
    volume = make_phases((12, 30, 40))
    layer = Labels(to_array(volume), name="rock", scale=(2000, 0.5, 0.5), units=("nm", "um", "um"))
    result = bt.layers.compare(layer, planes="volume", max_distance=8)
    expected = bt.describe(volume, spacing=(2, 0.5, 0.5))
    table = result.phases
    assert set(table["unit"]) == {"micrometer"}
    assert_allclose(table["volume"], np.bincount(volume.ravel()) * 0.5)
    assert_allclose(table["total_surface"], expected["surface"] * volume.size * 0.5)
    assert_allclose(table["chord_z"], expected["chord_0"])
    along_z = result.curves.query("phase == 2 and axis == 'z'").set_index("distance")
    assert along_z.at[4.0, "two_point"] == pytest.approx(
        ((volume == 2)[2:] & (volume == 2)[:-2]).mean()
    )
    assert result.likeness.empty
    assert result.pairs().empty


def test_each_volume_is_compared_with_the_section():
    volumes = np.stack(
        [make_phases((32,) * 3, sigma, seed) for seed, sigma in enumerate((1.5, 1.5, 4))]
    )
    layers = [
        Labels(volumes + 1, name="made", scale=(1, 500, 500, 500), units=("s", "nm", "nm", "nm")),
        Labels(make_phases((160, 160)), name="section", scale=(0.5, 0.5), units="um"),
    ]
    result = bt.layers.compare(layers, planes="volume", max_distance=4)
    assert result.likeness["alike"].tolist() == [True, True, False]
    assert result.verdict.startswith("2 of 3 textures are like “section”. The furthest, “made [2]”")
    assert "The values 1, 2, 3 of made were taken as 0, 1, 2." in result.note
    surfaces = result.phases.query("phase == 2").set_index("texture")["surface_in_3d"]
    assert surfaces["made [0]"] == pytest.approx(surfaces["section"], rel=0.15)
    pairs = result.pairs()
    assert len(pairs) == 6
    assert pairs.dropna()["reference"].tolist() == ["section"] * 3


def test_uncalibrated_layer_uses_reference_pixel_size(gravel):
    layers = [Image(gravel, scale=(0.1, 0.1), units="um"), Image(gravel, name="plain")]
    result = bt.layers.compare(layers)
    assert result.likeness.at[0, "distance"] == 0
    assert "taken to be as wide" in result.note
    assert result.phases["unit"].tolist() == ["micrometer"] * 2 + ["pixel"] * 2


def test_merged_regions_are_compared_in_colour(hole):
    stain = data.immunohistochemistry()[:192, :192].copy()
    labels = Labels(hole * (1 + np.indices(hole.shape)[0] // 90))
    options = {"rest": True, "merge": True, "max_distance": 2}
    result = bt.layers.compare(Image(stain), labels, **options)
    assert result.verdict.startswith("The painted region is like the rest")
    stain[hole] = stain[hole][:, ::-1]
    result = bt.layers.compare(Image(stain), labels, **options)
    assert result.verdict.startswith("The painted region is not like the rest")
    assert result.phases["volume"][:2].sum() == pytest.approx(hole.sum())


def test_thin_region_is_compared_by_values_only(gravel):
    scratches = np.indices(gravel.shape)[0] % 20 == 0
    result = bt.layers.compare(Image(gravel), Labels(scratches), rest=True)
    assert "only the values were compared" in result.verdict
    assert np.isnan(result.distances.iat[0, 1])


def test_many_labels_are_treated_as_one_phase():
    objects, count = ndimage.label(make_phases((128, 128), 1) == 2)
    table = bt.layers.compare(Labels(objects)).phases
    assert count > 64
    assert table["pieces"].iat[1] == count


def test_grey_layer_is_binarized_against_binary_layer(photos):
    grey = photos["gravel"][:128, :128]
    result = bt.layers.compare([Image(grey, name="grey"), Image(bt.binarize(grey))])
    assert result.likeness.at[0, "distance"] == 0
    assert "phase 1 is where grey is above" in result.note


def test_region_of_whole_planes_or_one_pixel_is_accepted():
    volume = Labels(make_phases((24, 32, 32)))
    for index in (np.s_[10:13], np.s_[5, 5, 5]):
        hole = np.zeros(volume.data.shape, np.uint8)
        hole[index] = 1
        result = bt.layers.compare(volume, Labels(hole), rest=True, planes="volume", max_distance=2)
        assert len(result.likeness) == 1
        assert result.phases.groupby("texture")["volume"].sum().min() == pytest.approx(hole.sum())


def test_distances_match_array_functions(gravel, field):
    layers = [Image(gravel, name="a"), Image(field, name="b")]
    result = bt.layers.compare(layers)
    assert result.distances.loc["a", "b"] == pytest.approx(bt.texture_distance(gravel, field))
    assert result.summary.loc["b", "share"] == pytest.approx(field.mean())
    assert_array_equal(result.lineal_path["a"], bt.lineal_path(gravel))
    fits = [bt.fit(gravel), bt.fit(field)]
    assert bt.layers.compare(layers, distance="di").distances.iat[0, 1] == pytest.approx(
        bt.ideal_distance(*fits)
    )
    assert bt.layers.compare(layers, distance="de").distances.iat[0, 1] > 1


def test_pasted_patch_is_rejected_for_its_seam(gravel, hole):
    pasted = np.where(hole, np.roll(gravel, (96, 64), (0, 1)), gravel)
    result = bt.layers.compare(Image(pasted), Labels(hole), rest=True, max_distance=2)
    assert "differ most in continuity across the seam" in result.verdict


def test_small_region_is_reported_as_inconclusive(gravel):
    region = np.zeros(gravel.shape, np.uint8)
    region[50:56, 50:56] = 1
    result = bt.layers.compare(Image(gravel), Labels(region), rest=True, max_distance=2)
    assert result.verdict.startswith("The sample is too small to tell")
    assert not result.likeness.at[0, "alike"]


def test_label_map_in_image_layer_keeps_its_phases():
    codes = np.random.default_rng(0).permutation(12) * 20
    labels = np.kron(np.random.default_rng(1).choice(codes, (12, 12)), np.ones((8, 8), int))
    comparison = bt.layers.compare(Image(labels), max_distance=2)
    assert comparison.phases["phase"].tolist() == sorted(codes)


def test_grey_image_of_few_levels_is_thresholded(photos):
    comparison = bt.layers.compare(Image(photos["gravel"] // 8), max_distance=2)
    assert comparison.phases["phase"].tolist() == [0, 1]
