"""The `binatex` command."""

import os
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

import napari_binatex as bt
from napari_binatex.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(line):
    return main.main(shlex.split(line))


def test_measure_writes_same_table_as_function(well_directory, capsys):
    assert (
        run_command("measure in -o a.csv --relations glcm_2_0_90 mc_1_3 --levels 8 --range -5 900")
        == 0
    )
    relations = [bt.GLCM(2, (0, 90)), bt.MC(1, 3)]
    bt.measure_folder(well_directory, "b.csv", relations=relations, levels=8, value_range=(-5, 900))
    pd.testing.assert_frame_equal(pd.read_csv("a.csv"), pd.read_csv("b.csv"))
    captured = capsys.readouterr()
    assert "Finished 8 of 8 images" in captured.out
    assert "100%" in captured.err


def test_exit_status_and_messages(tiff_writer, texture_pair, classifier, segmenter, capsys):
    directory = tiff_writer("a.tif", texture_pair).parent
    bt.save_model("c.binatex", classifier)
    bt.save_model("s.binatex", segmenter)
    assert run_command("segment in --model s.binatex -o out --quiet") == 0
    assert capsys.readouterr() == ("", "")
    assert run_command("segment in --model c.binatex -o other") == main.EXIT_ERROR
    assert "needs a TextureSegmenter" in capsys.readouterr().err
    (directory / "bad.png").touch()
    assert (
        run_command("classify in --model c.binatex -o c.csv --labels out") == main.EXIT_SOME_FAILED
    )
    assert "bad.png was skipped" in capsys.readouterr().err
    assert pd.read_csv("c.csv")["class"].fillna("").tolist() == ["brick", "grass", ""]


@pytest.mark.parametrize("job", ["measure", "classify --model c.binatex"])
@pytest.mark.parametrize("objects", [0, 2])
def test_image_without_objects_is_not_an_error(
    tiff_writer, texture_pair, classifier, capsys, job, objects
):
    bt.save_model("c.binatex", classifier)
    labels = np.kron([[1, 2]], np.ones((96, 96))).astype(np.uint8)
    tiff_writer("a.tif", 0 * texture_pair)
    tiff_writer("a_mask.tif", 0 * labels)
    tiff_writer("b.tif", texture_pair)
    tiff_writer("b_mask.tif", labels if objects else 0 * labels)
    for resumed_text in ("", " (2 in an earlier run)"):
        assert run_command(f"{job} in -o t.csv") == 0
        captured = capsys.readouterr()
        assert (
            f"2 of 2 images{resumed_text}, {1 if objects else 2} without objects." in captured.out
        )
        assert "skipped" not in captured.err
        table = pd.read_csv("t.csv")
        assert table.groupby("file")["label"].count().to_dict() == {"a.tif": 0, "b.tif": objects}
        assert table["note"].eq("no objects").tolist() == table["label"].isna().tolist()
        assert table["area"].count() == objects
        assert table["error"].isna().all()


def test_split_counts_objects_including_zero(tiff_writer, texture_pair, segmenter, capsys):
    bt.save_model("s.binatex", segmenter)
    brick = np.tile(texture_pair[:, :96], 2)
    tiff_writer("a.tif", brick)
    tiff_writer("b.tif", np.stack([texture_pair, brick]), "TYX")
    line = "segment in --model s.binatex -o out --split 4 --keep-touching --min-size 4000"
    for resumed_text in ("", " (2 in an earlier run)"):
        assert run_command(line) == 0
        assert f"2 of 2 images{resumed_text}, 1 without objects." in capsys.readouterr().out
    areas = pd.read_csv("out/areas.csv")
    assert areas["objects"][areas["label"] == 4].tolist() == [0, 1, 0]
    assert areas["objects"][areas["label"] == 1].isna().all()
    assert run_command("measure in -o t.csv --labels out/objects") == 0
    assert pd.read_csv("t.csv").groupby("file")["label"].count().tolist() == [0, 1]


def test_scheduler_option_runs_on_cluster(well_directory):
    assert run_command("measure in -o local.csv") == 0
    options = {"processes": False, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, protocol="tcp", **options) as cluster:
        assert run_command(f"measure in -o remote.csv --scheduler {cluster.scheduler_address}") == 0
        (worker,) = cluster.workers.values()
        assert worker.state.executed_count >= 2 * 8  # Two passes over each image.
    pd.testing.assert_frame_equal(pd.read_csv("remote.csv"), pd.read_csv("local.csv"))


@pytest.mark.parametrize("job", main._HELP)
def test_help_examples_parse(job, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(f"{job} --help")
    examples = capsys.readouterr().out.split("examples:\n")[1].split("\n\n")[0].splitlines()
    assert {main._create_parser().parse_args(shlex.split(x)[1:]).job for x in examples} == {job}


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", main.EXIT_INTERRUPTED), ("SIGKILL", -9)])
def test_process_without_qt_resumes_after_signal(
    tiff_writer, photos, tmp_path, capsys, name, status
):
    # Enough files for several processes, where there are the cores.
    for index in range(30):
        directory = tiff_writer(f"{index:02}.tif", photos["grass"][9 * index :][:32, :32]).parent
    # A FIFO without a writer blocks the run at its last file.
    os.mkfifo(directory / "last.tif")
    arguments = ["measure", "in", "-o", "a.csv", "--range", "0", "255"]
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.modules.update(napari=None, PyQt6=None, PySide6=None, sklearn=None); "
        "import napari_binatex.__main__"
    )
    table = tmp_path / "a.csv"
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None and not (table.exists() and "15.tif" in table.read_text()):
            time.sleep(0.05)
        assert process.poll() is None, process.stderr.read().decode()
        assert main.main([*arguments, "--overwrite"]) == main.EXIT_ERROR
        assert "another run is writing it" in capsys.readouterr().err
        process.send_signal(getattr(signal, name))
        while process.poll() is None:
            os.close(os.open(directory / "last.tif", os.O_RDWR))
            time.sleep(0.05)
        stderr = process.communicate(timeout=60)[1].decode()  # This waits for any children too.
    assert (process.returncode, "Traceback" in stderr) == (status, False), stderr
    (directory / "last.tif").unlink()
    assert main.main(arguments) == 0
    assert not list(tmp_path.glob(".binatex-*"))
    bt.measure_folder(directory, "b.csv", value_range=(0, 255))
    assert table.read_text() == (tmp_path / "b.csv").read_text()


@pytest.mark.parametrize(
    "job", ["measure", "classify --model c.binatex", "segment --model s.binatex"]
)
def test_foreign_output_needs_overwrite(
    tiff_writer, texture_pair, classifier, segmenter, tmp_path, capsys, job
):
    tiff_writer("a.tif", texture_pair)
    bt.save_model("c.binatex", classifier)
    bt.save_model("s.binatex", segmenter)
    sample_sheet = tmp_path / "areas.csv"
    sample_sheet.write_text("patient\nP-017\n")
    line = f"{job} in -o {'.' if 'segment' in job else 'areas.csv'}"
    assert run_command(line) == main.EXIT_ERROR
    assert "--overwrite" in capsys.readouterr().err
    assert sample_sheet.read_text() == "patient\nP-017\n"
    assert run_command(f"{line} --overwrite") == 0
    assert set(pd.read_csv(sample_sheet)["file"]) == {"a.tif"}
