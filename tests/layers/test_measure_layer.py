import dask.array as da
import numpy as np
import pytest
from medical_files import AFFINE, MASK, VOLUME, write_nifti
from napari.layers import Image, Labels
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import napari_binatex as bt


def test_rgb_multiscale_and_dask_layers_give_equal_tables(photos):
    grey = photos["grass"][:100, :100]
    expected = bt.measure(grey)
    for layer in (
        Image(np.dstack([grey] * 3), rgb=True),
        Image(np.dstack([grey] * 3 + [0 * grey]), rgb=True),
        Image([grey, grey[::2, ::2]], multiscale=True),
        Image(da.from_array(grey, 30)),
    ):
        assert bt.layers.measure(layer).equals(expected)


@pytest.mark.parametrize(
    "user_features",
    [
        {"index": [2, 1], "note": ["b", "a"]},
        {"note": ["", "a", "b"]},
        {"note": ["", "a", "b"], "label": list("xyz")},
        {"label": [1, 2], "note": ["a", "b"]},
    ],
)
def test_features_have_one_row_per_label_and_keep_user_columns(photos, halves, user_features):
    image, labels = Image(photos["grass"][:192, :192]), Labels(halves, features=user_features)
    bt.layers.measure(image, labels, relations=[bt.GLCM()])
    table = bt.layers.measure(image, labels)
    features = labels.features.set_index("index")
    assert features.loc[[1, 2], "note"].tolist() == ["a", "b"]
    assert features.loc[[1, 2], "mr_4_asm"].tolist() == table["mr_4_asm"].tolist()
    assert "glcm_1_asm" not in features


def test_colour_by_maps_values_per_plane(viewer, photos, halves):
    image, labels = (
        viewer.add_image(np.stack([x[:192, :192] for x in photos.values()])),
        viewer.add_labels(np.stack([halves] * 3)),
    )
    table = bt.layers.measure(image, labels, planes="all")
    assert labels.features[["index", "plane"]].to_numpy().tolist() == [[1, 1], [2, 1]]
    viewer.dims.order = (1, 0, 2)
    colours = bt.layers.colour_by(labels, table, "mc_2_5_entropy").data
    assert_allclose(colours[:, 96, [48, 144]].ravel(), table["mc_2_5_entropy"], rtol=1e-6)
    assert np.isnan(colours[:, 0]).all()


def test_channels_have_separate_ranges_and_masks(photos, hole):
    grey = photos["grass"][:192, :192]
    layers = [Image(np.ma.masked_array(x, hole)) for x in (grey // 4, grey * np.uint16(16))]
    both = bt.layers.measure(layers)
    for name, layer in zip(["Image", "Image [1]"], layers, strict=True):
        assert both[f"mr_4_contrast_{name}"][0] == bt.layers.measure(layer)["mr_4_contrast"][0]


def test_each_image_gets_separate_feature_columns(photos, halves):
    labels = Labels(halves)
    dapi, gfp, third = (
        Image(x[:192, :192], name=n) for x, n in zip(photos.values(), "abc", strict=True)
    )
    tables = {"a": bt.layers.measure(dapi, labels)}
    assert "mr_4_asm" in labels.features
    tables["b"] = bt.layers.measure(gfp, labels)
    for name, table in tables.items():
        assert_allclose(labels.features[f"mr_4_asm_{name}"], table["mr_4_asm"])
    gfp.name = "b_new"
    bt.layers.measure([third, gfp], labels, relations=[bt.GLCM()])
    asm = labels.features.filter(like="asm")
    assert set(asm) == {"mc_2_5_asm_a", "mr_4_asm_a", "glcm_1_asm_b_new", "glcm_1_asm_c"}
    assert list(labels.features.filter(like="pixels")) == ["pixels"]


def test_principal_components_are_added_to_features_per_image(photos):
    labels = Labels(np.kron(np.arange(1, 7).reshape(2, 3), np.ones((18, 18), int)))
    first = Image(np.vstack([photos["brick"][:18, :54], photos["grass"][:18, :54]]), name="a")
    table = bt.layers.measure(first, labels, components=2)
    assert list(table)[-4:] == ["texture_pc1", "texture_pc2", "range_low", "range_high"]
    upper, lower = np.sign(table["texture_pc1"].to_numpy().reshape(2, 3).sum(1))
    assert upper == -lower
    bt.layers.measure(Image(first.data[::-1], name="b"), labels, components=1)
    assert set(labels.features.filter(like="pc")) == {
        f"texture_pc{k}" for k in ("1_a", "2_a", "1_b")
    }
    assert_allclose(labels.features["texture_pc1_a"], table["texture_pc1"])


@pytest.mark.parametrize("axis_codes", ["LPS", "PIR"])
def test_radiomics_of_layers_equals_that_of_their_files(tmp_path, axis_codes):
    crop = (slice(1, 5), slice(0, 6), slice(2, 9))
    paths = (
        write_nifti(tmp_path / "ct.nii", axis_codes=axis_codes),
        write_nifti(tmp_path / "gtv.nii", MASK, AFFINE, "RAI", crop),
    )
    options = {"families": ["statistics", "glrlm"], "aggregation": "2d_average"}
    image, labels = (bt.layers.read(path)[0] for path in paths)
    table = bt.layers.compute_radiomics(image, labels, **options)
    assert_frame_equal(table, bt.compute_radiomics(*paths, **options))
    assert labels.features["stat_mean"].item() == pytest.approx(VOLUME[MASK > 0].mean())
    assert labels.metadata["radiomics"]["aggregation"] == "2d_average"
    assert bt.layers.measure(image, labels, planes="volume")["pixels"].item() == MASK.sum()

    labels.translate += (30, 0, 0)
    with pytest.raises(ValueError, match=r"outside.*The mask has.*The image has"):
        bt.layers.compute_radiomics(image, labels, **options)


def test_radiomics_of_planes_and_of_a_second_image():
    labels = Labels(MASK)
    for name, values in (("ct", VOLUME), ("pet", VOLUME * 2)):
        layer = Image(values, name=name)
        bt.layers.compute_radiomics(layer, labels, families=["statistics"])
    assert_allclose(labels.features["stat_mean_pet"], 2 * labels.features["stat_mean_ct"])
    table = bt.layers.compute_radiomics(layer, labels, planes="all", families=["statistics"])
    assert table[["plane", "voxel_count"]].to_numpy().tolist() == [
        [1, 24],
        [2, 24],
        [3, 24],
        [4, 6],
    ]
