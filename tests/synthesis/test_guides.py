"""Fills and syntheses that follow guides."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from synthetic_images import make_field

import napari_binatex as bt

FIELD = make_field(0, 2)
GUIDE = FIELD + 0.2 * make_field(1, 1)
HOLE = np.pad(np.ones((32, 32), bool), 32)
IMAGES = {
    "grey": (128 + 30 * FIELD).astype(np.uint8),
    "binary": FIELD > 0.3,
    "phases": np.digitize(FIELD, [-0.5, 0.5]),
}


def correlate(first, second, mask=...):
    return np.corrcoef(first[mask].ravel(), second[mask].ravel())[0, 1]


@pytest.mark.parametrize("kind", IMAGES)
def test_fill_follows_guide_and_keeps_known_pixels(kind):
    image = IMAGES[kind]
    filled = bt.inpaint(image * ~HOLE, HOLE, guide=GUIDE, rng=0)
    assert correlate(filled, image, HOLE) > 0.75
    assert_array_equal(filled[~HOLE], image[~HOLE], strict=True)


@pytest.mark.parametrize("sigma", [0, 3])
@pytest.mark.parametrize("kind", IMAGES)
def test_noise_guide_changes_nothing(kind, sigma):
    filled = bt.inpaint(IMAGES[kind], HOLE, guide=make_field(5, sigma), rng=0)
    assert_array_equal(filled, bt.inpaint(IMAGES[kind], HOLE, rng=0))


@pytest.mark.parametrize(
    "guide",
    [
        np.array([7, 90, 3, 41])[np.digitize(FIELD, [-0.7, 0, 0.7])],
        np.roll(FIELD, 1, 0),
        [FIELD + make_field(2, 2), make_field(2, 2), np.ones((96, 96))],
        np.where(np.random.default_rng(0).random((96, 96)) < 0.4, np.nan, GUIDE),
    ],
    ids=["unordered codes", "shifted", "difference of two", "scattered gaps"],
)
def test_indirect_guides_are_learnt(guide):
    assert correlate(bt.inpaint(FIELD, HOLE, guide=guide, rng=0), FIELD, HOLE) > 0.8


def test_gap_in_guide_gets_full_contrast():
    gap = np.indices(HOLE.shape)[1] >= 48
    fills = bt.inpaint(FIELD, HOLE, guide=np.ma.masked_array(GUIDE, gap), count=4, rng=0)
    assert correlate(fills[0], FIELD, HOLE & ~gap) > 0.9
    assert 0.7 < fills[:, HOLE & gap].std() < 1.3


def test_guides_with_complementary_gaps_both_count():
    gap = np.indices(HOLE.shape)[1] >= 48
    guides = [np.where(gap, np.nan, GUIDE), np.where(gap, -GUIDE, np.nan)]
    assert correlate(bt.inpaint(FIELD, HOLE, guide=guides, rng=0), FIELD, HOLE) > 0.9


def test_volume_follows_guide():
    field = make_field(0, 1.5, (32, 32, 32))
    hole = np.pad(np.ones((12, 12, 12), bool), 10)
    assert correlate(bt.inpaint(field > 0, hole, guide=field, rng=0), field > 0, hole) > 0.75


@pytest.mark.parametrize("keywords", [{"region": ~HOLE}, {"source": make_field(9, 2)}])
def test_guide_combines_with_another_source(keywords):
    filled = bt.inpaint(FIELD, HOLE, guide=GUIDE, rng=0, **keywords)
    assert correlate(filled, FIELD, HOLE) > 0.9


def test_lazy_fill_equals_fill_in_memory():
    guide = np.ma.masked_greater(GUIDE, 2)
    lazy = bt.inpaint(da.from_array(FIELD, 40), HOLE, guide=da.from_array(guide, 50), rng=0)
    assert_array_equal(lazy.compute(), bt.inpaint(FIELD, HOLE, guide=guide, rng=0))


def test_known_channels_guide_missing_ones():
    image = np.dstack([FIELD, GUIDE, -2 * FIELD])
    holes = np.dstack([HOLE, np.zeros_like(HOLE), np.roll(HOLE, 8, 0)])
    filled = bt.inpaint(np.where(holes, np.nan, image), holes, channel_axis=-1, rng=0)
    assert_array_equal(filled[~holes], image[~holes])
    assert min(correlate(filled[..., k], image[..., k], holes[..., k]) for k in (0, 2)) > 0.9


def test_overlapping_holes_of_channels_agree():
    holes = np.stack([HOLE, np.roll(HOLE, 2, 0)])
    first, second = bt.inpaint(np.stack([FIELD, GUIDE]), holes, channel_axis=0, rng=0)
    assert correlate(first, second, holes.all(0)) > 0.85


def test_guide_lowers_brier_score():
    image = IMAGES["binary"]
    guided, unguided = (
        bt.inpaint_probability(image, HOLE, guide=guide, draws=4, rng=0) for guide in (GUIDE, None)
    )
    assert np.mean((guided - image) ** 2) < 0.3 * np.mean((unguided - image) ** 2)


@pytest.mark.parametrize("kind", IMAGES)
def test_synthesis_follows_guide_and_keeps_wells(kind):
    guide = make_field(3, 2, (48, 64))
    known = np.ma.masked_all(guide.shape, IMAGES[kind].dtype)
    known[10, 10] = IMAGES[kind].max()
    result = bt.synthesize(
        IMAGES[kind], guide.shape, source_guide=GUIDE, guide=guide, known=known, count=2, rng=0
    )
    assert correlate(result[1], guide) > 0.65
    assert (result[:, 10, 10] == known[10, 10]).all()


@pytest.mark.parametrize("kind", ["grey", "binary"])
def test_volume_from_plane_follows_guide(kind):
    guide = make_field(3, 2, (20, 20, 20))
    volume = bt.synthesize(IMAGES[kind], guide.shape, source_guide=GUIDE, guide=guide, rng=0)
    assert correlate(volume, guide) > 0.6


def test_each_plane_follows_its_own_guide():
    guide = np.stack([make_field(seed, 2, (32, 32)) for seed in (3, 4)])
    planes = bt.synthesize(FIELD, guide.shape, ndim=2, source_guide=GUIDE, guide=guide, rng=0)
    assert min(map(correlate, planes, guide)) > 0.85


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"guide": GUIDE}, "guide and source_guide must be given together"),
        ({"source_guide": GUIDE}, "guide and source_guide must be given together"),
        ({"guide": GUIDE[1:], "source_guide": GUIDE}, r"guide has shape \(95, 96\)"),
        ({"guide": GUIDE, "source_guide": GUIDE[1:]}, r"source_guide has shape \(95, 96\)"),
        ({"guide": [GUIDE, FIELD], "source_guide": GUIDE}, "2 array.*source_guide has 1"),
        ({"guide": GUIDE + 100, "source_guide": GUIDE}, "Put both on one scale"),
        ({"guide": GUIDE, "source_guide": GUIDE, "method": "vhdd"}, "guide needs an example"),
        ({"shares": {True: FIELD}}, r"from 0 to 1.* at \(\d+, \d+\)"),
        ({"shares": {True: HOLE * 0.5, False: 0.5}}, "add up to 1"),
        ({"shares": {True: np.zeros((5, 5))}}, r"map in shares has shape \(5, 5\)"),
    ],
)
def test_synthesize_rejects_bad_guides(keywords, message):
    with pytest.raises(ValueError, match=message):
        bt.synthesize(IMAGES["binary"], (96, 96), **keywords)


def test_inpaint_rejects_bad_guides():
    with pytest.raises(ValueError, match=r"guide has shape \(96, 96, 3\)"):
        bt.inpaint(FIELD, HOLE, guide=np.dstack([GUIDE] * 3))
    with pytest.raises(ValueError, match="no term for a guide"):
        bt.inpaint(IMAGES["binary"], HOLE, guide=GUIDE, method="autologistic")


def test_realisations_follow_trend_and_keep_wells():
    trend = np.linspace(0.1, 0.7, 64)[None]
    known = np.ma.masked_all((48, 64), bool)
    known[5, 2], known[30, 60] = True, False
    result = bt.synthesize(
        IMAGES["binary"], known.shape, shares={True: trend}, known=known, count=16, rng=0
    )
    errors = ndimage.uniform_filter(result.mean(0) - trend, 33)
    assert np.sqrt(np.mean(errors**2)) < 0.03
    assert result[:, 5, 2].all()
    assert not result[:, 30, 60].any()


def test_maps_of_three_phases_are_followed_and_zero_excludes():
    is_left = np.broadcast_to(np.arange(64) < 32, (48, 64))
    shares = {0: np.where(is_left, 0.5, 0), 1: 0.3}
    result = bt.synthesize(IMAGES["phases"], is_left.shape, shares=shares, count=4, rng=0)
    assert not (result[:, ~is_left] == 0).any()
    assert_allclose([(result[:, is_left] == 0).mean(), (result == 1).mean()], [0.5, 0.3], atol=0.04)
