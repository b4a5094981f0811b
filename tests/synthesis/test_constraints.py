import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from synthesis_helpers import (
    sample_known_cells,
)
from synthetic_images import make_field

import napari_binatex as bt


def test_hard_data_in_volume_agree_with_their_neighbours(rock):
    known = np.ma.masked_all((32, 32, 32), bool)
    known[:, 8::16, 8::16] = rock[:32, 8:32:16, 8:32:16]
    result = bt.synthesize(rock, known.shape, known=known, rng=0)
    assert (result == known).all()
    local_majority = ndimage.uniform_filter(result * 1.0, (1, 3, 3)) > 0.5
    assert (local_majority == known).mean() > 0.88


def test_known_cells_are_preserved_and_agree_with_their_neighbours(gravel):
    known = np.ma.masked_array(gravel, np.random.default_rng(0).random(gravel.shape) > 0.003)
    for source in ((0, 0, 0, 1, -1), gravel):
        result = bt.synthesize(source, gravel.shape, known=known, count=3, rng=0)
        assert (result == known).all()
        assert (result[0] != result[1]).mean() > 0.3
    majority = ndimage.uniform_filter(result * 1.0, (1, 3, 3)) > 0.5
    assert (majority == known).mean() > 0.93


def test_single_known_value_follows_example_coding(gravel):
    known = np.ma.masked_array(np.ones((20, 20), int), ~np.eye(20, dtype=bool))
    assert not bt.synthesize(gravel + 1, (20, 20), known=known, rng=0).diagonal().any()
    assert not bt.synthesize(np.zeros(5), (20, 20), known=-known, rng=0).diagonal().any()
    assert bt.synthesize(gravel * 1, (20, 20), known=known, rng=0).diagonal().all()


@pytest.mark.parametrize("shares", [{200: 0.4}, {3: 0.3, 50: 0.3, 200: 0.4}, {3: 0.7}])
def test_requested_volume_fractions_are_met(coated, shares):
    for result in bt.synthesize(coated, (96, 96), shares=shares, count=2, rng=0):
        for value, fraction in shares.items():
            assert (result == value).mean() == pytest.approx(fraction, abs=0.005)
        assert (result[1:] != result[:-1]).mean() < 1.4 * (coated[1:] != coated[:-1]).mean()


@pytest.mark.parametrize("shares", [{7: 0.5}, {3: 0.8, 50: 0.5}, {3: -0.1}, [0.5]])
def test_invalid_volume_fractions_raise(coated, shares):
    with pytest.raises(ValueError, match="shares must"):
        bt.synthesize(coated, (32, 32), shares=shares)


def test_grey_hard_data_are_not_outliers():
    example = make_field(0, 3, (128, 128))
    known = sample_known_cells(example[::-1], 30)
    result = bt.synthesize(example, example.shape, known=known, rng=0)
    assert (result == known).all()
    assert abs(result - ndimage.uniform_filter(result, 3))[~known.mask].max() < 0.3
    with pytest.raises(ValueError, match="one scale"):
        bt.synthesize(example, example.shape, known=known + 100)


def test_realisations_are_as_far_from_each_other_as_from_the_truth(coated):
    truth = coated[::-1, ::-1]
    mutual_agreements, truth_agreements = [], []
    for seed in range(4):
        known = sample_known_cells(truth, 50, seed)
        result = bt.synthesize(coated, truth.shape, known=known, count=5, rng=seed)
        assert (result == known).all()
        mutual_agreements.append((result[1:] == result[:-1]).mean())
        truth_agreements.append((result == truth).mean())
        for image in result:
            for value in (3, 50, 200):
                components = ndimage.label(image == value, np.ones((3, 3)))[0]
                sizes = np.bincount(components.ravel())[components]
                assert sizes[(known == value).filled(False)].min() > 3
    assert np.mean(mutual_agreements) == pytest.approx(np.mean(truth_agreements), abs=0.06)


def make_two_wells(first, second):
    known = np.ma.masked_all((32, 32), np.asarray(first).dtype)
    known[5, 5], known[20, 20] = first, second
    return known


@pytest.mark.parametrize(
    ("codes", "wells", "foreign_code"),
    [
        ((1, 2), (2, 3), 3),
        ((1, 2), (3, 3), 3),
        ((1, 2), (0, 1), 0),
        ((0, 1), (1, 2), 2),
        ((0, 255), (7, 9), 7),
        ((1, 2, 3), (3, 4), 4),
    ],
)
def test_known_value_absent_from_example_raises(codes, wells, foreign_code):
    example = np.take(codes, np.digitize(make_field(0, 2, (48, 48)), [0, 1]), mode="clip")
    with pytest.raises(ValueError, match=rf"values \[{foreign_code}.*not among"):
        bt.synthesize(example, (32, 32), known=make_two_wells(*wells), rng=0)


@pytest.mark.parametrize(
    ("codes", "wells"), [((1, 2), (1, 2)), ((1, 2), (False, True)), ((0, 255), (0, 1))]
)
def test_known_cells_select_background_and_foreground(codes, wells):
    example = np.where(make_field(0, 2, (48, 48)) > 0, codes[1], codes[0])
    result = bt.synthesize(example, (32, 32), known=make_two_wells(*wells), rng=0)
    assert result[[5, 20], [5, 20]].tolist() == [False, True]


def test_known_values_of_one_channel_are_preserved():
    example = np.stack([100 + 20 * make_field(seed, 2, (48, 48)) for seed in range(2)])
    known = np.ma.masked_all((2, 32, 32))
    known[0, 5, 5], known[0, 20, 20], known[1, 10, 25], known[:, 28, 4] = 130, 70, 120, 90
    result = bt.synthesize(example, (32, 32), known=known, count=3, channel_axis=0, rng=0)
    assert (result == known).all()
    assert result[:, 0, 4:7, 4:7].mean() == pytest.approx(130, abs=10)
    assert np.ptp(result[:, 1, 5, 5]) > 1


def test_known_channel_determines_dependent_channel(coated):
    example = np.dstack([coated, 255 - coated])
    known = np.ma.masked_all((40, 40, 2), np.uint8)
    known[:20, :, 0] = coated[:20, :40]
    result = bt.synthesize(example, (40, 40), known=known, channel_axis=-1, rng=0)
    assert (result == known).all()
    assert_array_equal(result[..., 1], 255 - result[..., 0])
