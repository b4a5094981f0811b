"""`segment_folder`."""

import shutil
from copy import copy

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import napari_binatex as bt
from napari_binatex.batch import loaders
from napari_binatex.batch.model_tasks import SegmentTask
from napari_binatex.batch.pairing import SEGMENTATION_SOFTWARE
from napari_binatex.cli.main import main
from napari_binatex.core.progress import Cancelled
from napari_binatex.io.images.ome_zarr import Axis, save_pyramid


def test_label_files_have_pixel_size_and_table_has_areas(
    segmenter, texture_pair, tiff_writer, tmp_path
):
    directory = tiff_writer("a.tif", texture_pair, size=0.5).parent
    tiff_writer("day 2/a.ome.tif", np.stack([texture_pair, texture_pair[:, ::-1]]), "TYX")
    output = tmp_path / "new" / "out"
    cached = list(segmenter._cache._entries)
    table = bt.segment_folder(segmenter, directory, output)
    assert list(segmenter._cache._entries) == cached
    expected = segmenter.predict(texture_pair)
    label_image = bt.read_image(output / "a_segmented.tif")
    assert_array_equal(label_image.data, expected)
    assert (label_image.spacing, label_image.units) == ((0.5, 0.5), ("µm", "µm"))
    assert bt.read_image(output / "day 2" / "a_segmented.tif").axes == "TYX"
    assert table["file"].tolist() == ["a.tif"] * 2 + ["day 2/a.ome.tif"] * 4
    counts = [(expected == label).sum() for label in (1, 4)]
    assert table["area"][:4].tolist() == [counts[0] / 4, counts[1] / 4, *counts]
    assert pd.read_csv(output / "areas.csv")["unit"][1:3].tolist() == ["µm²", "pixel²"]
    measured = bt.measure_folder(directory, labels=output)
    assert measured["pixels"][:2].tolist() == counts


def test_output_beside_inputs_replaces_no_other_file(segmenter, texture_pair, tiff_writer):
    directory = tiff_writer("a.tif", texture_pair).parent
    Image.fromarray(texture_pair[:, ::-1]).save(directory / "a.png")
    tiff_writer("b.tif", texture_pair)
    tiff_writer("b_segmented.tif", texture_pair * 0)
    original_bytes = {file: file.read_bytes() for file in directory.iterdir()}
    for _ in range(2):
        with pytest.warns(bt.SkippedWarning, match="b_segmented.tif exists"):
            table = bt.segment_folder(segmenter, directory, directory)
        assert set(table["label_file"].dropna()) == {"a.png_segmented.tif", "a.tif_segmented.tif"}
        assert set(table["file"]) == {"a.png", "a.tif", "b.tif"}
    assert all(file.read_bytes() == contents for file, contents in original_bytes.items())


def test_missing_label_file_is_rewritten_and_edited_one_survives(
    segmenter, texture_pair, tiff_writer, tmp_path
):
    for name in "abc":
        directory = tiff_writer(f"{name}.tif", texture_pair).parent
    output = tmp_path / "out"
    expected = bt.segment_folder(segmenter, directory, output)
    kept, deleted, edited = sorted(output.glob("*.tif"))
    mtime = kept.stat().st_mtime_ns
    deleted.unlink()
    tifffile.imwrite(edited, texture_pair * 0, software=SEGMENTATION_SOFTWARE)
    with pytest.warns(bt.SkippedWarning, match="c.tif.*edited.*overwrite=True"):
        pd.testing.assert_frame_equal(bt.segment_folder(segmenter, directory, output), expected)
    with pytest.raises(FileExistsError, match=r"c_segmented\.tif.*edited"):
        bt.segment_folder(segmenter, directory, output, spacing=(2, 2))
    assert kept.stat().st_mtime_ns == mtime
    assert deleted.read_bytes() == kept.read_bytes()
    assert not tifffile.imread(edited).any()
    bt.segment_folder(segmenter, directory, output, overwrite=True)
    assert edited.read_bytes() == kept.read_bytes()


def test_second_plate_preserves_first_results(segmenter, texture_pair, tiff_writer, tmp_path):
    first_plate = tiff_writer("1/a.tif", texture_pair).parent
    second_plate = tiff_writer("2/a.tif", texture_pair[:, ::-1]).parent
    output = tmp_path / "out"
    bt.segment_folder(segmenter, first_plate, output)
    contents = {file: file.read_bytes() for file in output.iterdir()}
    with pytest.raises(FileExistsError, match=r"areas\.csv.*another input"):
        bt.segment_folder(segmenter, second_plate, output)
    assert {file: file.read_bytes() for file in output.iterdir()} == contents
    (output / "areas.csv").unlink()
    with pytest.warns(bt.SkippedWarning, match=r"a_segmented\.tif.*another job or input"):
        bt.segment_folder(segmenter, second_plate, output)
    assert (output / "a_segmented.tif").read_bytes() == contents[output / "a_segmented.tif"]


def test_copied_results_are_recognised_by_their_journal(
    segmenter, texture_pair, tiff_writer, tmp_path
):
    directory = tiff_writer("a.tif", texture_pair).parent
    bt.segment_folder(segmenter, directory, tmp_path / "out")
    output = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    table = bt.segment_folder(segmenter, directory, output, spacing=(2, 2))
    assert table["area"].sum() == 4 * texture_pair.size


def test_lazy_volume_from_ome_zarr(tmp_path, monkeypatch):
    monkeypatch.setattr(loaders, "_MAX_LOADED_PIXELS", 0)
    rng = np.random.default_rng(0)
    truth = np.broadcast_to(1 + (np.arange(40) >= 20), (12, 32, 40))
    volume = rng.normal(60 * truth, 10).astype(np.uint8)
    strokes = np.zeros(volume.shape, np.uint8)
    strokes[6, 8:24] = truth[6, 8:24]
    model = bt.TextureSegmenter(ndim=3, spacing=(2, 1, 1)).fit(volume, strokes)
    sizes = {"z": 1.0, "y": 0.5, "x": 0.5}
    axes = [Axis(n, size, unit="micrometer", in_plane=n != "z") for n, size in sizes.items()]
    save_pyramid(tmp_path / "core.ome.zarr", da.from_array(volume), axes, "core")
    table = bt.segment_folder(model, tmp_path, tmp_path / "out")
    label_image = bt.read_image(tmp_path / "out" / "core_segmented.tif")
    assert_array_equal(label_image.data, model.predict(volume))
    assert (label_image.axes, label_image.spacing[0]) == ("ZYX", 1.0)
    assert table["volume"].sum() == volume.size / 4
    assert set(table["unit"]) == {"µm³"}


def test_objects_are_split_again_when_settings_change(segmenter, texture_pair, tiff_writer):
    directory = tiff_writer("day 1/a.tif", texture_pair, size=0.5).parent.parent
    output = directory / "results"
    bt.segment_folder(segmenter, directory, output)
    for min_size in (1, texture_pair.size):
        table = bt.segment_folder(segmenter, directory, output, split=4, min_size=min_size)
        assert set(table["file"]) == {"day 1/a.tif"}
        expected = bt.split_objects(segmenter.predict(texture_pair), 4, min_size=min_size)
        assert_array_equal(tifffile.imread(output / "objects" / "day 1" / "a_labels.tif"), expected)
    with pytest.raises(ValueError, match=r"class 2.*\[1, 4\]"):
        bt.segment_folder(segmenter, directory, output, split=2)


def test_probabilities_are_written_and_never_taken_as_input(segmenter, texture_pair, tiff_writer):
    directory = tiff_writer("a.tif", np.stack([texture_pair] * 3), "TYX", size=0.5).parent
    for _ in range(2):
        table = bt.segment_folder(segmenter, directory, directory / "out", probabilities=True)
        assert set(table["file"]) == {"a.tif"}
    image = bt.read_image(directory / "out" / "probabilities" / "a_probabilities.tif")
    assert (image.axes, image.spacing) == ("TCYX", (0.5, 0.5))
    expected = np.moveaxis(segmenter.predict_proba(texture_pair), -1, 0)
    np.testing.assert_allclose(image.data[1], expected, atol=1e-3)
    assert set(bt.measure_folder(directory)["file"]) == {"a.tif"}


def test_unfamiliar_image_is_reported_also_when_resumed(
    segmenter, texture_pair, tiff_writer, tmp_path, capsys
):
    tiff_writer("a.tif", texture_pair)
    directory = tiff_writer("b.tif", np.uint8(np.indices((96, 96))[0] % 2 * 255)).parent
    model = copy(segmenter)
    model.class_names_ = {4: "=grass"}
    bt.save_model(tmp_path / "m.binatex", model)
    table = bt.segment_folder(model, directory, tmp_path / "out")
    assert table["unfamiliar"].tolist() == (table["novelty"] > 1).tolist() == [0, 0, 1, 1]
    assert table["class"].tolist() == [None, "=grass"] * 2
    flags = ["--model", str(tmp_path / "m.binatex"), "-o", str(tmp_path / "out")]
    assert main(["segment", str(directory), *flags]) == 0
    summary = capsys.readouterr().out
    assert all(part in summary for part in ("2 in an earlier run", "1 unfamiliar", ": b.tif."))


def test_channel_files_are_matched_to_channel_names(texture_pair, tiff_writer, tmp_path):
    channels = np.stack([texture_pair, texture_pair[:, ::-1]])
    strokes = np.zeros(texture_pair.shape, np.uint8)
    strokes[30:70, 30:70], strokes[30:70, 130:170] = 1, 2
    model = bt.TextureSegmenter(channel_axis=0).fit(channels, strokes)
    model.channel_names_ = ("A01_dapi", "A01_gfp")
    tiff_writer("B02_dapi.tif", channels[0])
    directory = tiff_writer("B02_gfp.tif", channels[1]).parent
    bt.segment_folder(model, directory, tmp_path / "out", channels=["gfp", "dapi"])
    (path,) = (tmp_path / "out").glob("*.tif")
    assert_array_equal(tifffile.imread(path), model.predict(channels))
    with pytest.raises(ValueError, match=r"\['gfp', 'rfp'\] cannot be matched"):
        bt.segment_folder(model, directory, tmp_path / "other", channels=["gfp", "rfp"])


def test_file_pixel_size_reaches_model(texture_pair, tiff_writer, tmp_path):
    strokes = np.zeros(texture_pair.shape, np.uint8)
    strokes[30:70, 30:70], strokes[30:70, 130:170] = 1, 2
    model = bt.TextureSegmenter(spacing=(500, 500), unit="nanometer").fit(texture_pair, strokes)
    enlarged = texture_pair.repeat(2, 0).repeat(2, 1)
    directory = tiff_writer("a.tif", enlarged, size=0.25).parent
    tiff_writer("b.tif", texture_pair, size=50)
    with pytest.warns(bt.SkippedWarning, match="b.tif"):
        bt.segment_folder(model, directory, tmp_path / "out")
    labels = tifffile.imread(tmp_path / "out" / "a_segmented.tif")
    assert_array_equal(labels, copy(model).set_params(spacing=(250, 250)).predict(enlarged))


def test_interrupted_rerun_keeps_table_and_label_files_of_one_run(
    segmenter, texture_pair, tiff_writer, tmp_path, monkeypatch
):
    for name in "abc":
        directory = tiff_writer(f"{name}.tif", texture_pair).parent
    output, reference = tmp_path / "out", tmp_path / "reference"
    options = {"spacing": (2, 2), "split": 4}

    def read_files(root):
        """Return the table's text, and each label file's pixel size and pixels."""
        images = {path.name: bt.read_image(path) for path in root.rglob("*.tif")}
        contents = {name: (list(x.spacing), x.data.tobytes()) for name, x in images.items()}
        return (root / "areas.csv").read_text(), contents

    bt.segment_folder(segmenter, directory, reference, **options)
    bt.segment_folder(segmenter, directory, output)
    first_files = read_files(output)
    computed_names, failing_names = [], ["c.tif"]
    compute_rows = SegmentTask.compute_rows

    def compute_or_cancel(task, entry):
        if entry.name in failing_names:
            raise Cancelled
        computed_names.append(entry.name)
        return compute_rows(task, entry)

    monkeypatch.setattr(SegmentTask, "compute_rows", compute_or_cancel)
    with pytest.raises(Cancelled):
        bt.segment_folder(segmenter, directory, output, **options)
    assert read_files(output) == first_files != read_files(reference)

    failing_names.clear()
    bt.segment_folder(segmenter, directory, output, **options)
    assert sorted(computed_names) == ["a.tif", "b.tif", "c.tif"]
    assert read_files(output) == read_files(reference)
    assert [path.name for path in output.glob(".*")] == [".areas.csv.journal"]
