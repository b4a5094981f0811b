import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qtpy.QtWidgets import QApplication
from widget_inputs import MICROSTRUCTURE, make_grains

import napari_binatex as bt
from napari_binatex.microstructure import phase_volume

pytestmark = pytest.mark.viewer_model


def export(user, widget, name, path):
    user.paths.append(path)
    widget.export_actions[name].native.click()
    user.wait(widget)
    assert widget.status.value == f"Saved {path.name}."


def test_grey_scan_is_measured_and_exported_in_micrometres(user, tmp_path):
    grey = make_grains((20, 24, 28), 1, 0)
    layer = user.viewer.add_image(grey, name="scan")
    widget = user.open(MICROSTRUCTURE)
    widget.voxel_size.value = "1.3 um"
    widget.foreground.threshold.value = 125
    thickness = user.click(widget)

    pores, spacing = grey <= 125, (1.3,) * 3
    cells = widget.table.table["Phase 1"]
    expected = bt.describe(pores, errors=True).loc[True]
    assert cells["Volume fraction"] == f"{pores.mean():.4g}"
    assert cells["95% interval"] == f"{expected['share_low']:.3f} to {expected['share_high']:.3f}"
    tortuosities = [float(cells[f"Tortuosity factor, {axis}"]) for axis in "zyx"]
    assert_allclose(tortuosities, bt.compute_tortuosity(pores)["tortuosity"], 1e-3)
    assert_allclose(thickness.data, bt.compute_local_thickness(pores, spacing=spacing))
    assert cells["Mean diameter (µm)"] == f"{thickness.data[pores].mean():.4g}"
    assert thickness.scale.tolist() == layer.scale.tolist() == list(spacing)
    assert widget.plot.figure.axes[0].patches[0].get_data().values.sum() == pytest.approx(100)

    export(user, widget, "sizes", tmp_path / "sizes.csv")
    sizes = pd.read_csv(tmp_path / "sizes.csv")
    assert_allclose(sizes["diameter"], np.unique(thickness.data[pores]))
    export(user, widget, "mesh", tmp_path / "widget.stl")
    bt.write_mesh(tmp_path / "array.stl", pores, spacing=spacing)
    assert (tmp_path / "widget.stl").read_bytes() == (tmp_path / "array.stl").read_bytes()
    export(user, widget, "volume", tmp_path / "pores.tif")
    assert_array_equal(bt.read_image(tmp_path / "pores.tif").data, pores)

    user.click(widget)  # A second run replaces the layers.
    assert len(user.viewer.layers) == 4
    widget.code_exporter.python_button.native.click()
    user.wait(widget)
    names = {"viewer": user.viewer}
    exec(QApplication.clipboard().text(), names)
    pd.testing.assert_frame_equal(names["result"].phases, widget.result.phases)
    assert_array_equal(user.viewer.layers[-1].data, thickness.data)


def test_phases_have_interfaces_and_conductivity(user, tmp_path):
    laminate = np.repeat([1, 2, 3], 4)[:, None, None] * np.ones((1, 8, 8), np.uint8)
    widget = user.open(MICROSTRUCTURE)
    widget.conductivities.value = "1=1, 2: 2; 3 = 4"
    widget.describe_layer(user.viewer.add_labels(laminate, units="mm"), "volume")
    user.wait(widget)
    table = widget.table.table
    assert table.columns.tolist() == ["Phase 1", "Phase 2", "Phase 3"]
    assert table.at["Tortuosity factor, z", "Phase 1"] == "no path"
    assert table.at["Conductivity, z", "Phase 1"] == f"{3 / (1 + 1 / 2 + 1 / 4):.4g}"
    assert float(table.at["Interface with 2 (1/mm)", "Phase 3"]) == pytest.approx(1 / 12, rel=0.02)
    assert pd.isna(table.at["Interface with 3 (1/mm)", "Phase 3"])
    export(user, widget, "phases", tmp_path / "phases.csv")
    assert pd.read_csv(tmp_path / "phases.csv")["volume"].tolist() == pytest.approx([256] * 3)

    widget.conductivities.value = "1 2 3"
    assert "PHASE=VALUE" in user.click(widget, fails=True)
    assert not any(button.enabled for button in widget.export_actions.values())


def test_realisations_have_mean_and_spread_beside_example(user):
    section = make_grains((48, 48), 1, 9) > 115
    stack = np.stack([make_grains((12, 12, 12), 1, seed) > 115 for seed in range(3)])
    user.viewer.add_labels(section, name="section")
    layer = user.viewer.add_labels(stack, metadata={"binatex": "synthesis", "source": "section"})
    widget = user.open(MICROSTRUCTURE)
    widget.image.value = layer
    user.click(widget)
    table = widget.table.table
    assert table.columns.tolist() == ["Mean ± SD of 3", "Example (2-D)"]
    fractions = stack.mean(axis=(1, 2, 3))
    assert table.loc["Volume fraction"].tolist() == [
        f"{fractions.mean():.4g} ± {fractions.std(ddof=1):.2g}",
        f"{section.mean():.4g}",
    ]
    assert table.loc["Tortuosity factor, x"].notna().tolist() == [True, False]


def test_voxel_size_moves_region_and_results_with_layer(user):
    layer = user.viewer.add_image(make_grains((8, 12, 12), 1, 0) > 120)
    region = user.viewer.add_labels(np.pad(np.ones((10, 10), np.uint8), 1))
    widget = user.open(MICROSTRUCTURE)
    widget.region.value = region
    thickness = user.click(widget)
    diameters = thickness.data
    widget.voxel_size.value = "2"
    assert "unit of length" in user.click(widget, fails=True)
    widget.voxel_size.value = "2 nm"
    assert user.click(widget) is thickness
    assert_allclose(thickness.data, 2 * diameters)
    assert thickness.contrast_limits[1] == pytest.approx(2 * diameters.max())
    assert {size for item in (layer, region, thickness) for size in item.scale} == {2}


def test_refusal_names_size_that_would_fit(user, monkeypatch):
    user.viewer.add_image(make_grains((32, 32, 32), 1, 0) > 120)
    widget = user.open(MICROSTRUCTURE)
    monkeypatch.setattr(phase_volume, "get_available_memory", lambda: 1e6)
    assert "would fit" in user.click(widget, fails=True)


def test_selected_phase_stays_when_other_planes_add_phases(user):
    phases = np.tile(np.arange(8, dtype=np.uint8) // 4, (6, 8, 1))
    phases[0] = 2  # Only the displayed plane of a lazy layer is read before the click.
    user.viewer.add_labels(da.from_array(phases))
    widget = user.open(MICROSTRUCTURE)
    assert (widget.phase.choices, widget.phase.value) == ((0, 1), 1)
    user.click(widget)
    assert (widget.phase.choices, widget.result.phase) == ((0, 1, 2), 1)
