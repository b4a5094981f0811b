import numpy as np
import pytest
from scipy import ndimage, spatial
from synthetic_images import make_discs

import napari_binatex as bt
from napari_binatex.synthesis.patchmatch.refinement import GranularPhase

PLANE_SPACING = {1: 1.0, 2: 1.0}


def make_polycrystal(shape, grain_count):
    centres = np.random.default_rng(0).random((grain_count, len(shape))) * shape
    labels = spatial.KDTree(centres).query(np.moveaxis(np.indices(shape), 0, -1))[1]
    footprint = ndimage.generate_binary_structure(len(shape), 1)
    return ndimage.morphological_gradient(labels, footprint=footprint) == 0


def measure_grain_size(grains):
    sizes = np.bincount(ndimage.label(grains)[0].ravel())[1:]
    return (sizes**2).sum() / sizes.sum()


def make_grid():
    """Labels of 6 × 6 square grains, whose outer ones are joined across the edges."""
    is_inside = np.arange(72) % 12 != 6
    return np.uint8(np.outer(is_inside, is_inside))[None]


def test_synthesized_polycrystal_keeps_grain_size():
    example = make_polycrystal((56,) * 3, 60)
    result = bt.synthesize(example, example.shape, rng=0)
    assert 0.7 < measure_grain_size(result) / measure_grain_size(example) < 1.5
    assert result.mean() == pytest.approx(example.mean(), abs=0.05)


@pytest.mark.parametrize("seamless", [False, True])
def test_split_grains_closes_gaps_in_boundaries(seamless):
    example = make_grid()
    phase = GranularPhase(example, 1, PLANE_SPACING)
    labels = example.copy()
    labels[0, ::12] = 1
    assert phase.is_fused(labels)
    assert not phase.is_fused(example)
    phase.split_grains(labels, np.ones(labels.shape, bool), seamless)
    assert ndimage.label(labels)[1] == ndimage.label(example)[1]
    assert (labels != example).mean() < 0.02


def test_split_grains_changes_only_free_pixels():
    labels = make_grid()
    phase = GranularPhase(labels.copy(), 1, PLANE_SPACING)
    labels[0, ::12] = 1
    free = np.ones(labels.shape, bool)
    free[0, 24] = False
    phase.split_grains(labels, free, seamless=False)
    assert labels[0, 24].all()
    assert not labels[0, 36].all()


def test_overlapping_grains_are_not_cut():
    centres = [(y, x + k) for y in range(20, 160, 40) for x in (20, 80, 140) for k in (0, 23)]
    example = np.uint8(make_discs((160, 190), centres, 12))[None]
    chain = np.uint8(make_discs((40, 190), [(20, x) for x in range(12, 190, 23)], 12))[None]
    assert not GranularPhase(example, 1, PLANE_SPACING).is_fused(chain)
