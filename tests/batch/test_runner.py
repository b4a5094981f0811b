"""The runner of every directory job: errors, resumption, protected outputs and clusters."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream

import napari_binatex as bt
from napari_binatex.batch import measure_task, resumable_table, runner
from napari_binatex.core.progress import Cancelled


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "out.csv"


@pytest.fixture
def measured_names(monkeypatch):
    """The names of the images that are measured."""
    names = []
    compute_rows = measure_task.MeasureTask.compute_rows

    def record_name(task, entry):
        names.append(entry.name)
        return compute_rows(task, entry)

    monkeypatch.setattr(measure_task.MeasureTask, "compute_rows", record_name)
    return names


def interrupt_after(count, exception_class, job):
    append = resumable_table.TableWriter.append
    results = []

    def append_or_raise(table, *args):
        if len(results) == count:
            raise exception_class
        results.append(append(table, *args))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resumable_table.TableWriter, "append", append_or_raise)
        with pytest.raises(exception_class):
            job()


@pytest.mark.parametrize("exception_class", [Cancelled, KeyboardInterrupt])
def test_interrupted_run_resumes(well_directory, table_path, tmp_path, exception_class, request):
    expected = bt.measure_folder(well_directory, tmp_path / "whole.csv")
    interrupt_after(5, exception_class, lambda: bt.measure_folder(well_directory, table_path))
    assert len(pd.read_csv(table_path)) == 5
    for file in tmp_path.glob("*out.csv*"):  # As after a crash in the middle of a line.
        with file.open("ab") as stream:
            stream.write(b'["w5.tif,3')
    measured_names = request.getfixturevalue("measured_names")
    pd.testing.assert_frame_equal(bt.measure_folder(well_directory, table_path), expected)
    assert table_path.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert set(measured_names) == {"w5.tif", "w6.tif", "w7.tif"}


def test_only_new_changed_or_edited_rows_are_recomputed(
    well_directory, table_path, tiff_writer, measured_names, photos
):
    options = {"value_range": (0, 2000)}
    bt.measure_folder(well_directory, table_path, **options)
    table_path.write_text(table_path.read_text().replace("w6.tif,3072", "w6.tif,9999"))
    tiff_writer("w1.tif", photos["brick"][:48, :48])
    tiff_writer("a_stack.tif", np.stack([photos["brick"][:48, :48]] * 2))
    tiff_writer("w3_mask.tif", np.ones((48, 64), np.uint8))
    (well_directory / "w4.tif").unlink()
    measured_names.clear()
    table = bt.measure_folder(well_directory, table_path, overwrite=True, **options)
    assert sorted(measured_names) == ["a_stack.tif", "w1.tif", "w3.tif", "w6.tif"]
    pd.testing.assert_frame_equal(
        table, bt.measure_folder(well_directory, **options), check_like=True
    )


def test_rows_of_other_settings_or_range_are_not_reused(
    well_directory, table_path, tiff_writer, photos
):
    bt.measure_folder(well_directory, table_path)
    assert set(bt.measure_folder(well_directory, table_path, levels=8)["levels"]) == {8}
    tiff_writer("bright.tif", photos["grass"][:48, :64] * np.uint16(100))
    (high,) = set(bt.measure_folder(well_directory, table_path, levels=8)["range_high"])
    assert high > 10_000


def test_rows_of_another_model_are_not_reused(classifier, photos, tiff_writer, table_path):
    directory = tiff_writer("a.tif", photos["grass"][-99:, -99:]).parent
    assert bt.classify_folder(classifier, directory, table_path)["class"].tolist() == ["grass"]
    for classes in (["NA", "-x"], ["1", "007"], [3, -4]):
        other = bt.TextureClassifier("glcm").fit([photos["brick"], photos["grass"]], classes)
        for _ in range(2):
            assert bt.classify_folder(other, directory, table_path)["class"].tolist() == classes[1:]


def test_failed_file_gets_error_row_and_is_retried(well_directory, table_path, tiff_writer, photos):
    (well_directory / "w2.tif").write_bytes((well_directory / "w2.tif").read_bytes()[:999])
    tiff_writer("w5_mask.tif", np.ones((9, 9), np.uint8))
    with pytest.warns(bt.SkippedWarning) as skipped:
        bt.measure_folder(well_directory, table_path)
    errors = pd.read_csv(table_path).set_index("file")["error"].dropna()
    assert len(skipped) == len(errors) == 2
    assert "truncated" in errors["w2.tif"]
    assert "(9, 9)" in errors["w5.tif"]
    tiff_writer("w2.tif", photos["grass"][:48, :64])
    (well_directory / "w5_mask.tif").unlink()
    assert bt.measure_folder(well_directory, table_path)["error"].isna().all()


def test_input_is_never_the_output(well_directory, table_path):
    original_bytes = (well_directory / "w0.tif").read_bytes()
    table_path.symlink_to(well_directory / "w0.tif")
    for target in (
        well_directory / "w0.tif",
        table_path,
        well_directory,
        well_directory / "cells.binatex",
    ):
        with pytest.raises(ValueError, match=r"ends in \.csv"):
            bt.measure_folder(well_directory, target, overwrite=True)
    assert (well_directory / "w0.tif").read_bytes() == original_bytes


def test_wrong_model_is_rejected_before_writing(
    well_directory, table_path, classifier, segmenter, tmp_path
):
    with pytest.raises(TypeError, match=r"needs a TextureClassifier.*TextureSegmenter"):
        bt.classify_folder(segmenter, well_directory, table_path)
    with pytest.raises(TypeError, match=r"needs a TextureSegmenter.*TextureClassifier"):
        bt.segment_folder(classifier, well_directory, table_path)
    with pytest.raises(ValueError, match="not fitted"):
        bt.classify_folder(bt.TextureClassifier(), well_directory, table_path)
    with pytest.raises(ValueError, match=r"1 channel.*2 are chosen"):
        bt.classify_folder(classifier, well_directory, table_path, channels=["w0", "w1"])
    assert list(tmp_path.iterdir()) == [well_directory]


def test_cluster_gives_same_tables(
    well_directory, tiff_writer, texture_pair, classifier, segmenter, tmp_path
):
    pair_directory = tiff_writer("../walls/a.tif", texture_pair).parent
    (pair_directory / "bad.tif").touch()

    def compute_tables(output):
        with pytest.warns(bt.SkippedWarning, match="bad.tif"):
            return [
                bt.measure_folder(well_directory),
                bt.classify_folder(classifier, pair_directory),
                bt.segment_folder(segmenter, pair_directory, tmp_path / output),
            ]

    local = compute_tables("local")
    options = {"threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster):
        with get_task_stream() as stream:
            remote = compute_tables("remote")
        assert sum("apply" in str(task["key"]) for task in stream.data) == 8 + 8 + 2 + 2
    for actual, expected in zip(remote, local, strict=True):
        pd.testing.assert_frame_equal(actual, expected)


def assert_refused(table_path, reason, function, *arguments, **options):
    """Assert that the job leaves the table unchanged, and names it, the reason and the remedy."""
    original_bytes = table_path.read_bytes()
    with pytest.raises(FileExistsError, match=rf"out\.csv.*{reason}.*overwrite=True.*--overwrite"):
        function(*arguments, table_path, **options)
    assert table_path.read_bytes() == original_bytes


def test_foreign_file_is_replaced_only_with_overwrite(well_directory, table_path, tmp_path):
    table_path.write_text("patient,diagnosis\nP-017,melanoma\n")
    assert_refused(table_path, "no record", bt.measure_folder, well_directory)
    assert len(bt.measure_folder(well_directory, table_path, overwrite=True)) == 8
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out.csv", ".out.csv.journal"}


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", ",treatment\n"),
        lambda text: text.replace("w1.tif,3072", "w1.tif,9999"),
        lambda text: text + "mean,1\n",
        lambda text: text[:-4] + "\n",
        lambda text: "".join(line for line in text.splitlines(True) if "w2.tif" not in line),
    ],
    ids=["added column", "changed cell", "added row", "shortened last row", "deleted row"],
)
def test_edited_table_survives(well_directory, table_path, edit, is_interrupted):
    if is_interrupted:
        interrupt_after(5, Cancelled, lambda: bt.measure_folder(well_directory, table_path))
    else:
        bt.measure_folder(well_directory, table_path)
    table_path.write_text(edit(table_path.read_text()))
    assert_refused(table_path, "edited", bt.measure_folder, well_directory)


def test_crash_between_journal_and_table_resumes(well_directory, table_path):
    interrupt_after(5, Cancelled, lambda: bt.measure_folder(well_directory, table_path))
    table_path.write_bytes(table_path.read_bytes()[:-9])
    pd.testing.assert_frame_equal(
        bt.measure_folder(well_directory, table_path), bt.measure_folder(well_directory)
    )


def test_results_of_another_input_or_job_survive(
    well_directory, table_path, tiff_writer, photos, classifier
):
    bt.measure_folder(well_directory, table_path)
    second_plate = tiff_writer("../plate2/w0.tif", photos["brick"][:48, :64]).parent
    assert_refused(table_path, "another input", bt.measure_folder, second_plate)
    assert_refused(table_path, "another job", bt.classify_folder, classifier, well_directory)
    assert_refused(
        table_path, "not include w1.tif", bt.measure_folder, well_directory, pattern="w0*"
    )
    shutil.rmtree(well_directory)
    tiff_writer("x0.tif", photos["brick"][:48, :64])
    assert_refused(table_path, "not include w0.tif", bt.measure_folder, well_directory)


def test_moved_or_touched_inputs_are_not_recomputed(
    well_directory, table_path, tmp_path, measured_names
):
    bt.measure_folder(well_directory, table_path)
    measured_names.clear()
    (well_directory / "w0.tif").touch()
    bt.measure_folder(well_directory.rename(tmp_path / "moved"), table_path)
    assert not measured_names


def test_changed_mask_with_equal_size_and_mtime_is_recomputed(tiff_writer, photos, table_path):
    directory = tiff_writer("a.tif", photos["grass"][:64, :64]).parent
    for width in (20, 40):
        mask = np.pad(np.full((width, width), 2, np.uint8), (64 - width) // 2)
        os.utime(tiff_writer("a_mask.tif", mask), (1_700_000_000, 1_700_000_000))
        assert bt.measure_folder(directory, table_path)["pixels"].tolist() == [width**2]


@pytest.mark.filterwarnings("ignore::napari_binatex.SkippedWarning")
def test_table_survives_run_in_which_its_images_fail(well_directory, table_path, measured_names):
    bt.measure_folder(well_directory, table_path)
    assert_refused(
        table_path, "one label file", bt.measure_folder, well_directory, label_pattern="*_a.tif"
    )
    assert_refused(table_path, "volume is needed", bt.measure_folder, well_directory, ndim=3)
    assert not list(table_path.parent.glob(".binatex-*"))
    (well_directory / "w7.tif").write_text("truncated")
    assert_refused(table_path, "results for w7.tif,", bt.measure_folder, well_directory, levels=8)
    measured_names.clear()
    table = bt.measure_folder(well_directory, table_path, levels=8, overwrite=True)
    assert measured_names == ["w7.tif"]
    assert table["levels"].dropna().tolist() == [8] * 7


def test_interrupted_rerun_keeps_old_table_and_resumes(
    well_directory, table_path, tmp_path, request
):
    bt.measure_folder(well_directory, table_path)
    original_bytes = table_path.read_bytes()
    interrupt_after(5, Cancelled, lambda: bt.measure_folder(well_directory, table_path, levels=8))
    assert table_path.read_bytes() == original_bytes
    measured_names = request.getfixturevalue("measured_names")
    assert bt.measure_folder(well_directory, table_path, levels=8)["levels"].tolist() == [8] * 8
    assert "w0.tif" not in measured_names
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out.csv", ".out.csv.journal"}


def test_second_run_and_edit_during_run_are_detected(well_directory, table_path, monkeypatch):
    bt.measure_folder(well_directory, table_path)
    finish = resumable_table.TableWriter.finish

    def interfere_and_finish(*arguments):
        with ThreadPoolExecutor(1) as pool, pytest.raises(BlockingIOError, match="another run"):
            pool.submit(bt.measure_folder, well_directory, table_path, overwrite=True).result()
        table_path.write_text("edited")
        finish(*arguments)

    monkeypatch.setattr(resumable_table.TableWriter, "finish", interfere_and_finish)
    with pytest.raises(FileExistsError, match="edited"):
        bt.measure_folder(well_directory, table_path, levels=8)
    assert table_path.read_text() == "edited"


def test_journal_without_directory_is_recognised(well_directory, table_path, tiff_writer, photos):
    bt.measure_folder(well_directory, table_path)
    journal_path = table_path.with_name(".out.csv.journal")
    header, *records, _ = map(json.loads, journal_path.read_text().splitlines())
    lines = [{"settings": "Measuring 0.1", "columns": header["columns"]}]
    for name, _, *fields, _ in records:
        status = (well_directory / name).stat()
        stamp = [(str(well_directory / name), status.st_size, status.st_mtime_ns, status.st_mode)]
        lines.append([name, runner.compute_short_hash(repr(stamp)), *fields])
    journal_path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    second_plate = tiff_writer("../plate2/w0.tif", photos["brick"][:48, :64]).parent
    assert_refused(table_path, "another input", bt.measure_folder, second_plate)
    assert len(bt.measure_folder(well_directory, table_path)) == 8


def test_skipped_files_are_reported(well_directory, table_path):
    (well_directory / "notes.txt").touch()
    (well_directory / "scan.czi").touch()
    with pytest.warns(bt.SkippedWarning, match=r"Skipped scan\.czi: not in a supported") as records:
        table = bt.measure_folder(well_directory, table_path)
    assert len(records) == 1
    assert list(table.attrs["skipped"]) == ["notes.txt", "scan.czi"]
