import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import napari_binatex as bt
from napari_binatex.cli.main import main

SPACING = (2, 0.5, 0.5)


def make_phases(seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(11, 14, 18)), 1)
    return np.digitize(field / field.std(), [0.2, 0.7]).astype(np.uint8)


def write_calibrated(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    bt.write_image(path, bt.ImageData(data, spacing=SPACING[-data.ndim :], units="um"))
    return path


@pytest.fixture
def describe(tmp_path):
    def run(source, *flags, status=0):
        output = tmp_path / "table.csv"
        assert main(["describe", str(source), "-o", str(output), *map(str, flags)]) == status
        return pd.read_csv(output) if output.exists() else None

    return run


def test_file_has_row_per_phase_in_its_units(describe, tmp_path):
    phases = make_phases()
    path = write_calibrated(tmp_path / "rock.tif", phases)
    table = describe(path, "--conductivities", "0=1", "1=0", "2=30")
    expected = bt.describe(phases, spacing=SPACING, errors=True)
    columns = ["share", "share_low", "share_high", "surface", "euler", "required_length"]
    assert_allclose(table[columns], expected[columns])
    assert table[["file", "phase", "unit"]].to_numpy().tolist() == [
        ["rock.tif", phase, "µm"] for phase in range(3)
    ]
    for phase in range(3):
        tortuosities = bt.compute_tortuosity(phases, phase, spacing=SPACING)["tortuosity"]
        assert_allclose(table.filter(like="tortuosity_").loc[phase], tortuosities)
        diameters = bt.compute_local_thickness(phases, phase, spacing=SPACING)[phases == phase]
        assert table.at[phase, "mean_diameter"] == pytest.approx(diameters.mean())
    areas = bt.compute_interface_areas(phases, spacing=SPACING)
    assert_allclose(table.filter(like="interface_"), areas)
    conductivities = bt.compute_conductivity(phases, {0: 1, 1: 0, 2: 30}, spacing=SPACING)
    assert_allclose(table.filter(like="conductivity_").loc[0], conductivities["conductivity"])


def test_directory_mixes_planes_and_volumes_and_resumes(describe, tmp_path, capsys):
    directory = tmp_path / "scans"
    write_calibrated(directory / "a_segmented.tif", make_phases()[0] > 0)
    write_calibrated(directory / "b_labels.tif", make_phases())
    write_calibrated(directory / "grey.tif", np.arange(100.0).reshape(10, 10))
    table = describe(directory, "--phases", 1, status=1)
    assert table["ndim"].tolist()[:5] == [2, 2, 3, 3, 3]
    assert table["mean_diameter"].notna().tolist() == [False, True, False, True, False, False]
    assert "threshold" in table["error"].iat[-1]
    pd.testing.assert_frame_equal(describe(directory, "--phases", 1, status=1), table)
    assert "2 in an earlier run" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--slices"], ["--ndim", 3], ["--spacing", 1, 1, 1]])
def test_slices_are_one_volume_on_request(describe, tmp_path, flags):
    phases = make_phases()
    for index, plane in enumerate(phases):
        write_calibrated(tmp_path / "scan" / f"slice_{index}.tif", plane)
    table = describe(tmp_path / "scan", "--no-sizes", "--no-tortuosity", *flags)
    assert table["pieces"].tolist() == bt.describe(phases)["pieces"].tolist()
    voxel_volume = 1 if "--spacing" in flags else 0.5**3
    assert table["volume"].sum() == pytest.approx(phases.size * voxel_volume)
    assert table.filter(regex="tortuosity|diameter").empty


def test_numbered_planes_are_separate_by_default(describe, tmp_path):
    for index in range(2):
        write_calibrated(tmp_path / "scans" / f"sample_{index}.tif", make_phases()[index])
    assert describe(tmp_path / "scans")["file"].nunique() == 2


def test_grey_stack_is_thresholded_within_region(describe, tmp_path):
    grey = np.random.default_rng(0).random((2, 16, 16))
    core = np.pad(np.ones((10, 12), bool), [(3, 3), (2, 2)])
    region = write_calibrated(tmp_path / "core.tif", core)
    path = write_calibrated(tmp_path / "scan.tif", grey)
    table = describe(path, "--threshold", 0.3, "--region", region, "--ndim", 2).query("phase == 1")
    assert table["plane"].tolist() == [0, 1]
    assert_allclose(table["share"], (grey[:, core] > 0.3).mean(axis=1))


def test_absent_phase_has_zero_fraction(describe, tmp_path):
    table = describe(write_calibrated(tmp_path / "rock.tif", make_phases()), "--phases", 7)
    assert table.set_index("phase").at[7, "share"] == 0


def test_missing_input_is_reported(describe, tmp_path, capsys):
    assert describe(tmp_path / "absent.tif", status=2) is None
    assert "no file or directory" in capsys.readouterr().err
