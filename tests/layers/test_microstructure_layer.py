import dask.array as da
import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import ndimage

import napari_binatex as bt
from napari_binatex.layers.transforms import parse_pixel_size

SPACING = (2, 0.5, 0.5)
CONDUCTIVITIES = {0: 1.0, 1: 0.0, 2: 30.0}


def make_phases(shape=(10, 14, 18), seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1)
    return np.digitize(field / field.std(), [0.2, 0.7]).astype(np.uint8)


def make_core(shape=(14, 18)):
    return np.hypot(*(np.indices(shape) - np.reshape([6.5, 8.5], (2, 1, 1)))) < 7


@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("describe", ()),
        ("compute_tortuosity", (0,)),
        ("compute_conductivity", (CONDUCTIVITIES,)),
        ("compute_size_distribution", (2,)),
        ("compute_interface_areas", ()),
    ],
)
def test_table_matches_array_function_in_layer_units(name, arguments, to_array):
    # The units differ between the axes, and one plane of the region serves for all.
    layer = Labels(to_array(make_phases()), scale=(2000, 0.5, 0.5), units=("nm", "um", "um"))
    region = Labels(make_core(), scale=SPACING[1:], units="um")
    actual = getattr(bt.layers, name)(layer, *arguments, region=region)
    expected = getattr(bt, name)(make_phases(), *arguments, spacing=SPACING, region=make_core())
    assert_frame_equal(actual, expected)
    assert actual.attrs["unit"] == "micrometer"


def test_fields_lie_over_their_source():
    phases = make_phases()
    layer = Labels(phases, scale=SPACING, translate=(3, 4, 5), rotate=20, units="um")
    thickness = bt.layers.compute_local_thickness(layer, 0)
    potential, flux = bt.layers.compute_flux(layer, 0, axis=2)
    assert_array_equal(thickness.data, bt.compute_local_thickness(phases, 0, spacing=SPACING))
    assert np.isnan(potential.data[phases != 0]).all()
    assert np.nanmean(potential.data[..., 0]) > 0.9 > 0.1 > np.nanmean(potential.data[..., -1])
    assert not flux.data[phases != 0].any()
    for result in (thickness, potential, flux):
        assert_allclose(result.data_to_world((1, 2, 3)), layer.data_to_world((1, 2, 3)))
        assert result.units == layer.units
        assert result.colormap.map([0, 0.5])[:, 3].tolist() == [0, 1]


def test_flux_of_laminate_is_its_conductivity():
    laminate = Labels(np.tile([1, 1, 2, 2], (3, 1)))
    _, flux = bt.layers.compute_flux(laminate, conductivities={1: 2.0, 2: 6.0}, axis=1)
    assert_allclose(flux.data, 3, 1e-4)


def test_each_plane_has_the_default_phase_of_the_stack():
    stack = np.ones((2, 6, 6), np.uint8)
    stack[1, :, :3] = 2
    table = bt.layers.compute_tortuosity(Labels(stack), axis=0, planes="all")
    assert table.index.names == ["plane", "axis"]
    assert table["volume_fraction"].tolist() == [0, 0.5]


def test_summary_matches_array_functions():
    phases = make_phases()
    layer = Labels(phases, scale=SPACING, units="um")
    result = bt.layers.measure_microstructure(layer, 0, conductivities=CONDUCTIVITIES)
    table = result.phases.set_index("phase")
    expected = bt.describe(phases, spacing=SPACING, errors=True)
    assert_allclose(table[["share", "share_low"]], expected[["share", "share_low"]])
    for name, values in {
        **bt.compute_tortuosity(phases, 0, spacing=SPACING).drop(columns="volume_fraction"),
        **bt.compute_conductivity(phases, CONDUCTIVITIES, spacing=SPACING),
    }.items():
        assert_allclose([table.at[0, f"{name}_{axis}"] for axis in "zyx"], values)
    diameters = bt.compute_local_thickness(phases, 0, spacing=SPACING)[phases == 0]
    assert table.at[0, "mean_diameter"] == pytest.approx(diameters.mean())
    assert table.at[0, "diameter_d90"] == np.quantile(diameters, 0.9, method="inverted_cdf")
    assert_allclose(table["interface_2"], bt.compute_interface_areas(phases, spacing=SPACING)[2])
    density = bt.compute_triple_line_density(phases, spacing=SPACING)
    assert table.at[1, "triple_line_density"] == density
    assert bt.layers.compute_triple_line_density(layer) == density
    assert result.layers[1].data[phases == 2].any()  # The flux is that of conduction.


def test_example_gets_threshold_and_unit_of_realisations():
    grey = np.random.default_rng(0).random((3, 20, 20))
    stack = Image(grey[:2], scale=(1, 0.5, 0.5), units=("pixel", "um", "um"))
    example = Image(grey[2] ** 2, scale=(500, 500), units="nm")
    result = bt.layers.measure_microstructure(
        stack, planes="all", foreground=bt.layers.Foreground(0.7, dark=True), example=example
    )
    rows = result.phases.query("phase == 1")
    counts = [(image <= 0.7).sum() for image in (grey[0], grey[1], grey[2] ** 2)]
    assert rows["volume"].tolist() == pytest.approx(np.divide(counts, 4))
    assert rows["is_example"].tolist() == [False, False, True]
    assert [layer.data.shape for layer in result.layers] == [(2, 20, 20)] * 3


def test_phase_that_one_plane_lacks_or_fills_has_defined_rows():
    stack = np.zeros((3, 8, 8), np.uint8)
    stack[1] = stack[2, :, :4] = 1
    result = bt.layers.measure_microstructure(Labels(stack), planes="all")
    rows = result.phases.query("phase == 1")
    assert rows["share"].tolist() == [0, 1, 0.5]
    assert_allclose(rows["tortuosity_y"], [np.nan, 1, 1], 1e-4)
    assert rows["mean_diameter"].isna().tolist() == [True, True, False]


def test_many_labels_are_one_phase():
    labels = np.kron(np.arange(1, 101).reshape(10, 10), [[1, 0], [1, 0]])
    assert bt.layers.describe(Labels(labels))["share"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("image", "keywords", "pattern"),
    [
        (np.random.default_rng(0).random((20, 20)), {}, "threshold"),
        (make_phases(), {}, r"\[0, 1, 2\]\. Pass one, as in phase=0"),
        (make_phases(), {"phase": 7}, "not 7"),
        (make_phases(), {"phase": 0, "conductivities": {0: 1}}, r"no entry .* \[1, 2\]"),
    ],
)
def test_invalid_input_raises(image, keywords, pattern):
    with pytest.raises(ValueError, match=pattern):
        bt.layers.measure_microstructure(Image(image), **keywords)


def test_exports_exclude_the_outside_of_the_region(tmp_path):
    phases = make_phases()
    layer = Labels(phases, scale=SPACING, units="um")
    region = Labels(make_core(), scale=SPACING[1:], units="um")
    bt.layers.write_mesh(tmp_path / "layer.ply", layer, 2, region=region)
    bt.write_mesh(tmp_path / "array.ply", (phases == 2) & make_core(), spacing=SPACING)
    assert (tmp_path / "layer.ply").read_bytes() == (tmp_path / "array.ply").read_bytes()
    bt.layers.write_phases(tmp_path / "phases.tif", layer, region=region)
    saved = bt.read_image(tmp_path / "phases.tif")
    assert_array_equal(saved.data, np.where(make_core(), phases, 3))
    assert saved.spacing == SPACING


@pytest.mark.parametrize(
    ("text", "sizes", "unit"),
    [
        ("1.3 um", [1.3] * 3, "micrometer"),
        ("2×0.5×.5µm", [2, 0.5, 0.5], "micrometer"),
        (" 2 x 1 x 1e-1 nm ", [2, 1, 0.1], "nanometer"),
        ("1 px", [1] * 3, "pixel"),
    ],
)
def test_pixel_size_is_parsed(text, sizes, unit):
    actual_sizes, actual_unit = parse_pixel_size(text, 3)
    assert (actual_sizes.tolist(), actual_unit) == (sizes, unit)


@pytest.mark.parametrize("text", ["", "1.3", "um", "1 2 um", "1,3 um", "-1 um", "0 um", "1 s"])
def test_invalid_pixel_size_raises(text):
    with pytest.raises(ValueError, match="1 or 3 positive numbers and a unit of length"):
        parse_pixel_size(text, 3)


def test_phase_is_matched_in_the_layer_precision():
    image = np.tile(np.float32([0.1, 0.7, 0.7, 0.7]), (4, 1))
    result = bt.layers.measure_microstructure(Image(image), 0.1)
    assert len(result.phases) == 2
    row = result.phases.set_index("phase").loc[result.phase]
    assert (row["share"], row["tortuosity_y"]) == pytest.approx((0.25, 1))
