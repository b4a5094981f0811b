import re

import dask.array as da
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve
from synthetic_images import make_field

import napari_binatex as bt
from napari_binatex.microstructure import phase_volume
from napari_binatex.microstructure.microstructure_options import TransportOptions
from napari_binatex.microstructure.transport import conduction


def solve_directly(field, axis, spacing):
    """Return the effective conductivity from the literal finite volume equations."""
    labels, _ = ndimage.label(field > 0)
    field = field * np.isin(labels, labels.take([0, -1], axis))
    indices = np.arange(field.size).reshape(field.shape)
    factors = np.prod(spacing) / np.square(spacing)
    values = field.ravel()
    matrix = sparse.diags_array((values == 0) * 1.0)
    for edge_axis, factor in enumerate(factors):
        first, second = (np.delete(indices, end, edge_axis).ravel() for end in (-1, 0))
        with np.errstate(divide="ignore"):
            weights = 2 * factor / (1 / values[first] + 1 / values[second])
        edges = sparse.coo_array((weights, (first, second)), matrix.shape)
        matrix += sparse.diags_array((edges + edges.T).sum(0)) - edges - edges.T
    inlet, outlet = (
        2 * factors[axis] * values * np.isin(indices.ravel(), indices.take(end, axis))
        for end in (0, -1)
    )
    potentials = spsolve((matrix + sparse.diags_array(inlet + outlet)).tocsc(), inlet)
    length = field.shape[axis] * spacing[axis]
    return outlet @ potentials * length**2 / (field.size * np.prod(spacing))


@given(
    shape=st.sampled_from([(14, 15, 13), (3, 30, 25), (1, 20, 30), (70, 61), (2, 400)]),
    sigma=st.sampled_from([0, 1, 2]),
    conductivities=st.lists(st.sampled_from([0, 1e-6, 1e-3, 0.05, 1]), min_size=2, max_size=5),
    spacing=st.tuples(*[st.sampled_from([1, 1, 1.7, 6])] * 3),
    seed=st.integers(0, 1000),
)
def test_conductivity_matches_direct_solve(shape, sigma, conductivities, spacing, seed):
    field = make_field(seed, sigma, shape)
    image = np.digitize(field, np.quantile(field, np.linspace(0, 1, len(conductivities) + 1))[1:-1])
    spacing = spacing[: len(shape)]
    table = bt.compute_conductivity(image, dict(enumerate(conductivities)), spacing=spacing)
    field = np.array(conductivities, float)[image]
    expected = [solve_directly(field, axis, spacing) for axis in range(len(shape))]
    assert_allclose(table["conductivity"], expected, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("unit", [1, 1e-45])
def test_layers_give_harmonic_and_arithmetic_means(unit):
    values = np.array([1e-6, 1, 0.3, 1]) * unit
    image = np.broadcast_to(np.repeat(range(4), 5)[:, None, None], (20, 9, 8))
    table = bt.compute_conductivity(image, dict(enumerate(values)), spacing=(3, 1, 2))
    assert_allclose(table["conductivity"], [1 / np.mean(1 / values), *[values.mean()] * 2], 1e-4)


def test_worked_values_of_berea_and_electrode(shared):
    table = bt.compute_tortuosity(tifffile.imread(shared / "volumes/berea.tif")[:128, :128, :128])
    columns = ["volume_fraction", "relative_diffusivity", "tortuosity"]
    assert_allclose(table.loc[0, columns], [0.20692, 0.04043, 5.1176], 2e-4)
    assert_allclose(table["tortuosity"], [5.114, 4.604, 3.956], 5e-3)
    electrode = tifffile.imread(shared / "volumes/electrode.tif")
    assert_allclose(bt.compute_tortuosity(electrode, 0, axis=0)["tortuosity"], 2.0776, 5e-3)


def test_closed_pores_count_in_volume_fraction_only():
    image = np.zeros((10, 6, 5), np.uint8)
    image[:, 1, 1] = image[2:7, 4, 3] = 255
    table = bt.compute_tortuosity(image)
    assert table.loc[0].to_dict() == pytest.approx(
        {
            "tortuosity": 1.5,
            "relative_diffusivity": 1 / 30,
            "formation_factor": 30,
            "volume_fraction": 0.05,
            "percolating_fraction": 2 / 3,
        }
    )
    assert table.loc[1].tolist() == [np.inf, 0, np.inf, 0.05, 0]


def test_round_core_uses_its_own_cross_section_and_length():
    rows, columns = np.indices((30, 30)) - 14.5
    region = np.zeros((20, 30, 30), bool)
    region[3:17] = np.hypot(rows, columns) < 12
    image = np.where(region, columns > 0, make_field(0, 0, region.shape))
    for table in (
        bt.compute_tortuosity(image, axis=-3, region=region),
        bt.compute_tortuosity(da.from_array(np.where(region, image, np.nan), 16), axis=0),
    ):
        assert_allclose(table[["tortuosity", "volume_fraction"]], [[1, 0.5]])


def test_image_without_pores_has_no_path():
    assert bt.compute_tortuosity(np.zeros((4, 5)), axis=0).loc[0].tolist() == [
        np.inf,
        0,
        np.inf,
        0,
        0,
    ]


def test_fields_of_layers_in_series():
    image = np.tile([1, 1, 2, 2], (3, 1))
    table, solutions = conduction.solve_conduction(
        image, {1: 2.0, 2: 6.0}, None, TransportOptions(axis=1, spacing=(1, 5)), keep_fields=True
    )
    assert_allclose(solutions[1].potential, np.tile([13, 7, 3, 1], (3, 1)) / 16, 1e-5)
    assert_allclose(solutions[1].flux, table.loc[1, "conductivity"], 1e-5)


def test_unconverged_flux_raises(monkeypatch):
    monkeypatch.setattr(conduction, "MAX_ITERATIONS", 2)
    with pytest.raises(RuntimeError, match=r"tolerance 0\.0001"):
        bt.compute_tortuosity(make_field(0, 1, (24, 24, 24)) > 0)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda x: bt.compute_tortuosity(x), r"\[0, 1, 2\].*phase="),
        (lambda x: bt.compute_tortuosity(x, 7), r"\[0, 1, 2\], not 7"),
        (lambda x: bt.compute_tortuosity(x, 1, axis=3), "axis"),
        (lambda x: bt.compute_tortuosity(np.stack([x, x]), 1), "one plane or one volume"),
        (lambda x: bt.compute_tortuosity(make_field(0, 1)), "binarize"),
        (lambda x: bt.compute_conductivity(x, {0: 1, 1: 2}), r"no entry.*\[2\]"),
        (lambda x: bt.compute_conductivity(x, {0: 1, 1: -2, 2: 0}), r"\[1\].*-2"),
        (lambda x: bt.compute_conductivity(x, {0: 1, 1: np.nan, 2: 0}), r"\[1\].*nan"),
        (lambda x: bt.compute_conductivity(x, {0: 1, 1: 1e-12, 2: 0}), "1e-12 to 1"),
    ],
)
def test_invalid_input_raises(phases_3d, call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call(phases_3d)


def test_volume_beyond_memory_is_refused_unread(monkeypatch):
    monkeypatch.setattr(phase_volume, "get_available_memory", lambda: 8e9)
    with pytest.raises(MemoryError, match=r"8\.0 GB are available.*\d+ × \d+ × \d+ would fit"):
        bt.compute_tortuosity(da.ones((5000,) * 3, dtype=bool, chunks=1000))


@pytest.mark.parametrize("length", [60, 30])  # Refused by its shape, and by its pore count.
def test_recommended_size_fits_even_if_all_voxels_conduct(monkeypatch, length):
    monkeypatch.setattr(phase_volume, "get_available_memory", lambda: 1e6)
    with pytest.raises(MemoryError) as error:
        bt.compute_tortuosity(np.ones((length,) * 3, bool))
    shape = tuple(map(int, re.search(r"(\d+) × (\d+) × (\d+)", str(error.value)).groups()))
    assert min(shape) > 15
    assert_allclose(bt.compute_tortuosity(np.ones(shape, bool))["tortuosity"], 1, 1e-4)
