import numpy as np
import pytest
from numpy.testing import assert_array_equal

from napari_binatex.synthesis.patchmatch.exemplar import INVALID_PATCH
from napari_binatex.synthesis.patchmatch.search import (
    SearchParameters,
    TargetHistograms,
    improve_matches,
    initialise_matches,
)

NO_PENALTY = SearchParameters(200, 0, 0)
ORIGIN = np.zeros(3, int)


def compute_uniform_histograms(field):
    return TargetHistograms.from_index(field.patch_index, lambda pixels: np.ones(pixels.shape[1]))


def run_search(field, iterations, parameters=NO_PENALTY, excluded=None):
    histograms = compute_uniform_histograms(field)
    usages = [histograms.compute_target_usage(field, block, np.ones(2)) for block in field.blocks]
    for seed in range(iterations):
        improve_matches(field, histograms, usages, parameters, excluded, seed % 2 == 0, seed)
    return field.matches[field.nodes]


def compute_costs(field, boxes):
    canvas, index = field.canvas, field.patch_index
    source = index.arrays.features.reshape(2, *index.shape).astype(int)
    errors = [
        np.average(
            ((canvas.features[:, *box] - source[:, *match]) ** 2).mean(0),
            weights=canvas.weights[box],
        )
        for box, match in boxes
    ]
    return np.array(errors) / index.arrays.variance


def test_iteration_lowers_costs_and_reports_their_mean(nnf, patch_boxes):
    initial_costs = compute_costs(nnf, patch_boxes(nnf))
    run_search(nnf, 1, NO_PENALTY._replace(random_trials=2))
    costs = compute_costs(nnf, patch_boxes(nnf))
    assert (costs <= initial_costs).all()
    assert costs.mean() < initial_costs.mean()
    assert nnf.mean_cost == pytest.approx(costs.mean(), abs=2e-4)


def test_search_finds_exact_matches(nnf):
    identity = nnf.compute_identity_matches(ORIGIN)
    is_valid = nnf.patch_index.arrays.appearance_bins[identity] != INVALID_PATCH
    assert is_valid.mean() > 0.5
    assert_array_equal(run_search(nnf, 3)[is_valid], identity[is_valid])


def test_propagation_extends_one_exact_match(nnf):
    identity = nnf.compute_identity_matches(ORIGIN)
    centre = np.flatnonzero(nnf.is_counted)[0]
    nnf.matches[nnf.nodes[centre]] = identity[centre]
    matches = run_search(nnf, 4, NO_PENALTY._replace(random_trials=0))
    assert_array_equal(matches[nnf.is_counted], identity[nnf.is_counted])


def test_excluded_and_invalid_patches_are_never_matched(nnf):
    identity = nnf.compute_identity_matches(ORIGIN)
    matches = run_search(nnf, 3, excluded=identity)
    assert (matches != identity).all()
    assert (nnf.patch_index.arrays.appearance_bins[matches] != INVALID_PATCH).all()


def test_usage_penalty_distributes_matches_over_exemplar(nnf):
    nnf.canvas.features[:] = 128
    spatial_bins = nnf.patch_index.arrays.spatial_bins
    unpenalised, penalised = (
        len(np.unique(spatial_bins[run_search(nnf, 2, parameters)[nnf.is_counted]]))
        for parameters in (NO_PENALTY, SearchParameters(200, 0, 5))
    )
    assert penalised > 2 * unpenalised


def test_initialisation_restores_hole_from_its_context(nnf):
    canvas = nnf.canvas
    expected = canvas.features.copy()
    canvas.features[:, canvas.free] = 0
    nnf.matches[:] = -1
    # Nodes whose own patch crosses the edge of the source have no exact match, so they come last.
    identity = nnf.compute_identity_matches(ORIGIN)
    order = np.argsort(
        nnf.patch_index.arrays.appearance_bins[identity] == INVALID_PATCH, kind="stable"
    )
    initialise_matches(
        nnf, order, compute_uniform_histograms(nnf), SearchParameters(30_000, 0, 0), None, 0
    )
    assert (nnf.matches[nnf.nodes] >= 0).all()
    assert_array_equal(canvas.features, expected)
