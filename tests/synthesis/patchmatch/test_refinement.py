import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_images import make_field

from napari_binatex.synthesis.patchmatch import refinement
from napari_binatex.synthesis.patchmatch.refinement import (
    PatternStatistics,
    PatternStencils,
    RefinementSchedule,
    refine_boundaries,
)


def make_labels(phase_count, shape=(1, 96, 96), seed=0):
    thresholds = np.linspace(-1.5, 1.5, phase_count + 1)[1:-1]
    return np.uint8(np.digitize(make_field(seed, 4, shape), thresholds))


def compute_statistics(stencils, labels, pixels):
    indicators = stencils.pad_indicators(labels)
    return PatternStatistics(
        stencils.compute_frequencies(indicators, pixels),
        stencils.compute_contacts(indicators, pixels),
    )


@pytest.mark.parametrize("phase_count", [2, 3, 11])
def test_pattern_frequencies_match_direct_indexing(phase_count):
    labels = make_labels(phase_count, (12, 13, 14))
    stencils = PatternStencils([(0, 1), (1, 2)], phase_count)
    mask = stencils.exclude_edges(np.ones(labels.shape, bool))
    pixels = np.array(np.nonzero(mask))
    frequencies = compute_statistics(stencils, labels, pixels).frequencies
    for stencil, indicator in np.ndindex(frequencies.shape[:2]):
        cells = pixels[:, :, None] + stencils.cells[stencil].T[:, None]
        expected = (labels[*cells] % 8 == indicator) @ 2 ** np.arange(9)
        assert_allclose(
            frequencies[stencil, indicator], np.bincount(expected, minlength=512) / mask.sum()
        )


def test_contacts_are_fractions_of_boundary_length():
    labels = np.tile(np.uint8([0, 1, 0, 1, 2]), (1, 4, 1))
    pixels = np.array(np.nonzero(labels >= 0))
    contacts = compute_statistics(PatternStencils([(1, 2)], 3), labels, pixels).contacts
    assert_allclose(contacts[:3, :3], [[0, 0.75, 0], [0.75, 0, 0.25], [0, 0.25, 0]])


@pytest.mark.parametrize("seamless", [False, True])
@pytest.mark.parametrize("phase_count", [2, 3])
def test_refinement_removes_noise_at_free_pixels_only(phase_count, seamless):
    truth = make_labels(phase_count)
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(truth.shape) < 0.03, (truth + 1) % phase_count, truth)
    free = np.indices(truth.shape)[2] < 70
    stencils = PatternStencils([(1, 2)], phase_count)
    pixels = np.array(np.nonzero(stencils.exclude_edges(free)))
    target = compute_statistics(stencils, truth, pixels)
    refined = noisy.copy()
    refine_boundaries(
        refined, free, stencils, target, pixels, RefinementSchedule(3, 3.0), seamless, rng
    )
    assert_array_equal(refined[~free], noisy[~free])
    initial_error, error = (
        abs(compute_statistics(stencils, labels, pixels).frequencies - target.frequencies)[0].sum()
        for labels in (noisy, refined)
    )
    assert error < 0.2 * initial_error


@pytest.mark.parametrize("phase_count", [2, 3])
@pytest.mark.parametrize("seed", range(12))
def test_single_pixel_changes_only_if_recounted_error_falls(phase_count, seed):
    """The oracle recounts every pattern that lies within the image, before and after the change."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(phase_count, size=(11, 12, 13), dtype=np.uint8)
    pixel = tuple(rng.integers(labels.shape))
    # With equal neighbours, only one label can be proposed.
    old_label = labels[pixel]
    labels[*(slice(max(index - 1, 0), index + 2) for index in pixel)] = (
        old_label + 1
    ) % phase_count
    changed = labels.copy()
    labels[pixel] = old_label
    free = labels != changed
    stencils = PatternStencils([(0, 1), (1, 2)], phase_count)
    shape = (len(stencils.cells), stencils.indicator_count, 512)
    observed, expected = rng.random((2, *shape)) * 50

    def count_patterns(image):
        counts = np.zeros(shape)
        for stencil, indicator in np.ndindex(shape[:2]):
            cells = np.argwhere(image >= 0)[:, None] + stencils.cells[stencil]
            cells = cells[((cells >= 0) & (cells < image.shape)).all((1, 2))]
            codes = (indicator == image[*cells.T].T) @ 2 ** np.arange(9)
            counts[stencil, indicator] = np.bincount(codes, minlength=512)
        return counts

    changes = count_patterns(changed) - count_patterns(labels)
    weights = 1 / ((observed + expected) / 2 + refinement._PSEUDOCOUNT)
    error_change = (
        weights * ((observed + changes - expected) ** 2 - (observed - expected) ** 2)
    ).sum()
    box = tuple(slice(0, length) for length in labels.shape)
    contact_costs = np.zeros((9, 9), np.float32)
    refined = refinement._refine_tile(
        labels, free, stencils, observed, expected, contact_costs, 1.0, False, 0, box
    )
    assert_array_equal(refined, changed if error_change < 0 else labels)
