import json

import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from skimage import feature

import napari_binatex as bt
from napari_binatex.cooccurrence.relations import get_stencil_layout
from napari_binatex.cooccurrence.stencil_means import EncodedBlock

RELATIONS = [bt.MC(), bt.MC(1, 2), bt.MR(), bt.MR(1), bt.MR(7), bt.GLCM(), bt.GLCM(3, (135, 0))]


@pytest.mark.parametrize(
    ("relation", "levels", "disc", "expected"),
    [
        (bt.MC(), 32, False, (262144, 0.0151706, 6.5193, 6.74718, 9.46021, 0.553478, 0.37787)),
        (bt.MR(), 32, False, (2097152, 0.0118, 6.91218, 4.63347, 12.7494, 0.818287, 0.463709)),
        (
            bt.MC(),
            256,
            False,
            (262144, 0.000246247, 12.4443, 420.286, 599.718, 0.561856, 0.0623689),
        ),
        (
            bt.MR(),
            256,
            False,
            (2097152, 0.000191292, 12.8644, 285.445, 810.158, 0.823834, 0.0907455),
        ),
        (bt.MC(), 32, True, (1009, 0.0327901, 5.45607, 5.93756, 5.05202, 0.148757, 0.40253)),
        (bt.MR(), 32, True, (8072, 0.0226079, 6.21638, 3.37512, 7.98664, 0.788702, 0.545568)),
    ],
)
def test_features_match_reference_values(photos, relation, levels, disc, expected):
    rows, columns = np.indices((512, 512))
    region = np.hypot(rows - 100, columns - 200) <= 18 if disc else None
    counts = bt.cooccurrence(photos["grass"], relation, region, levels=levels)
    assert_allclose([counts.sum(), *bt.haralick(counts[0]).values()], expected, rtol=1e-5)
    table = bt.measure(photos["grass"], region, relations=[relation], levels=levels)
    assert_allclose(table.iloc[0, 2:8], expected[1:], rtol=1e-5)


def parse_digits(text):
    return [[int(digit) for digit in row] for row in text.split("/")]


def test_glcm_matches_haralick_example():
    counts = bt.cooccurrence(
        parse_digits("0011/0011/0222/2233"), bt.GLCM(), levels=4, value_range=(0, 3)
    )
    expected = [
        "4210/2400/1061/0012",
        "4100/1220/0241/0010",
        "6020/0420/2222/0020",
        "2130/1210/3102/0020",
    ]
    assert counts.tolist() == list(map(parse_digits, expected))


def test_glcm_matches_scikit_image(photos):
    angles = np.array([0, 3, 2, 1]) * np.pi / 4  # scikit-image swaps the two diagonals.
    expected = feature.graycomatrix(photos["brick"].copy(), [1], angles, symmetric=True)
    counts = bt.cooccurrence(photos["brick"], bt.GLCM())
    assert_array_equal(counts, np.moveaxis(expected[:, :, 0], -1, 0))
    for name in ("ASM", "contrast", "variance", "correlation", "homogeneity"):
        assert_allclose(bt.haralick(counts)[name.lower()], feature.graycoprops(expected, name)[0])


def test_2d_features_match_ibsi_phantom(shared):
    phantom = json.loads((shared / "oracles" / "ibsi.json").read_text())
    table = bt.measure(
        phantom["image"], phantom["mask"], relations=[bt.GLCM()], levels=6, value_range=(1, 6)
    )
    names = {
        "joint_entropy": "entropy",
        "joint_variance": "variance",
        "inverse_difference_moment": "homogeneity",
    }
    for name, value in phantom["reference"]["2D, averaged"].items():
        assert table[f"glcm_1_{names.get(name, name)}"].mean() == pytest.approx(value, rel=5e-3)


@given(
    st.sampled_from(RELATIONS),
    st.integers(1, 13),
    st.integers(1, 13),
    st.sampled_from([2, 7, 256, 600]),
    st.booleans(),
    st.integers(0, 999),
)
def test_matrices_match_oracle(relation, height, width, levels, masked, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, levels, (height, width))
    region = rng.random(image.shape) < 0.7 if masked else None
    counts = bt.cooccurrence(image, relation, region, levels=levels, value_range=(0, levels))
    assert_array_equal(counts, oracles.compute_matrices(image, relation, levels, region))
    assert_allclose(
        np.ravel(list(bt.haralick(counts[0]).values())),
        oracles.compute_features(counts[:1]),
        atol=1e-9,
    )


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize("levels", [256, 540, 4096])
def test_clipped_and_unclipped_stencil_paths_agree(relation, levels):
    """Only long spans use the unclipped path."""
    image = np.random.default_rng(0).integers(0, levels, (20, 700))
    layout = get_stencil_layout(relation)
    encoded = EncodedBlock(image[None], None, levels, (0, levels), layout.halo)
    columns = [slice(0, 700), *(slice(start, start + 100) for start in range(0, 700, 100))]
    whole, *parts = (encoded.compute_means(layout, (slice(0, 1), slice(0, 20), x)) for x in columns)
    assert_array_equal(whole, np.concatenate(parts, -1))


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize("shape", [(900, 40), (20, 2300)])
def test_invalid_border_equals_image_border(relation, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    padded = np.pad(image.astype(float), 1, constant_values=np.nan)
    assert_array_equal(
        bt.cooccurrence(image, relation), bt.cooccurrence(padded, relation, value_range=(0, 255))
    )


@pytest.mark.parametrize("relation", [bt.MC(), bt.MR(), bt.MR(5)])
def test_matrices_are_invariant_to_90_degree_rotation(photos, relation):
    image = photos["brick"][:70, :90]
    assert_array_equal(bt.cooccurrence(image, relation), bt.cooccurrence(np.rot90(image), relation))


@pytest.mark.parametrize(
    "call",
    [
        lambda: bt.MC(5, 2),
        lambda: bt.MR(0),
        lambda: bt.GLCM(angles=[np.pi / 4]),
        lambda: bt.cooccurrence(np.eye(3), bt.MC(), levels=1),
        lambda: bt.cooccurrence(np.eye(3), bt.MC(), value_range=(1, 0)),
        lambda: bt.haralick(np.ones((2, 3))),
        lambda: bt.haralick(-np.eye(2)),
    ],
)
def test_invalid_input_raises_descriptive_error(call):
    with pytest.raises(ValueError, match="must be"):
        call()


@pytest.mark.parametrize("relation", RELATIONS)
def test_interior_of_wide_objects_matches_oracle(relation):
    image = np.random.default_rng(0).integers(0, 9, (14, 360))
    labels = 1 + (np.arange(360) + np.arange(14)[:, None] > 160)
    labels[8, 330] = labels[:2, 20] = 0
    options = {"levels": 9, "value_range": (0, 9)}
    table = bt.measure(image, labels, relations=[relation], **options)
    for label in (1, 2):
        expected = oracles.compute_matrices(image, relation, 9, labels == label)
        assert_array_equal(bt.cooccurrence(image, relation, labels == label, **options), expected)
        assert_allclose(table.iloc[label - 1, 2:8], oracles.compute_features(expected), atol=1e-9)
