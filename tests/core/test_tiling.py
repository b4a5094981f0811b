"""Tiled, chunked and distributed runs equal the result on the whole array."""

import os
import signal
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import napari_binatex as bt
from napari_binatex.core.image_stack import as_array
from napari_binatex.core.progress import Cancelled, ProgressMonitor, use_monitor
from napari_binatex.core.tiling import map_tiles

BACKENDS = {
    "numpy": np.asarray,
    "dask": lambda x: da.from_array(x, (*[1] * (x.ndim - 2), 17, 23)),
    "zarr": lambda x: zarr.array(x, chunks=(*[2] * (x.ndim - 2), 30, 20)),
}
JOBS = {
    "fit": lambda grey, binary, labels: np.r_[
        (f := bt.fit(binary, labels, errors=True)).totals, f.stderr
    ],
    "prop": lambda grey, binary, labels: bt.prop(binary),
    "binarize": lambda grey, binary, labels: bt.binarize(grey),
    "lineal_path": lambda grey, binary, labels: bt.lineal_path(binary, labels, max_distance=5),
    "grey_range": lambda grey, binary, labels: bt.grey_range(grey, labels),
    "cooccurrence": lambda grey, binary, labels: bt.cooccurrence(grey, bt.MR(), labels, levels=9),
    "measure": lambda grey, binary, labels: bt.measure(
        grey, labels, relations=[bt.GLCM(), bt.MC()]
    ),
    "pooled": lambda grey, binary, labels: bt.measure(grey, labels, pool_planes=True),
    "maps": lambda grey, binary, labels: bt.feature_maps(grey, bt.GLCM(), window=7)["entropy"],
}


@pytest.fixture(params=[(70, 97), (2, 70, 97)], ids=["plane", "stack"])
def arrays(request, photos):
    grey = photos["grass"][:140, :97].reshape(2, 70, 97) / 3
    labels = (
        np.random.default_rng(0).integers(0, 9, (2, 5, 7)).repeat(14, 1).repeat(14, 2)[..., :97]
    )
    return [
        a if len(request.param) == 3 else a[0] for a in (grey, (grey > 40) * np.uint8(255), labels)
    ]


@pytest.mark.parametrize("convert", BACKENDS.values(), ids=BACKENDS)
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_results_are_independent_of_tiles_and_chunks(request, arrays, job, convert):
    expected = np.asarray(job(*arrays), float)
    request.getfixturevalue("small_tiles")
    assert_allclose(np.asarray(job(*map(convert, arrays)), float), expected, rtol=1e-12)


def track_chunk_reads(array, chunks):
    """Return a dask array, and the set that records the indices of the chunks read."""
    read_chunks = set()

    def record_read(block, block_id):
        read_chunks.add(block_id)
        return block

    return da.from_array(array, chunks).map_blocks(record_read, meta=array[:0, :0]), read_chunks


@pytest.mark.parametrize(
    "fill", [bt.inpaint, lambda *a, **k: bt.inpaint_probability(*a, draws=2, **k)]
)
def test_lazy_inpainting_reads_only_chunks_near_holes(gravel, fill):
    image = np.tile(gravel, (8, 8)) * np.uint8(255)
    hole = np.zeros(image.shape, bool)
    hole[240:270, 240:270] = hole[1500:, 1520:] = True
    lazy, read_chunks = track_chunk_reads(image, 256)
    filled = fill(lazy, da.from_array(hole, 300), rng=0)
    assert isinstance(filled, da.Array)
    filled[200:300, 200:300].compute()
    assert 4 <= len(read_chunks) <= 13
    assert_array_equal(filled, fill(image, hole, rng=0))


def test_feature_maps_and_segmentation_are_lazy(photos):
    image = np.hstack([photos["brick"], photos["grass"], photos["brick"]])[:200, :1200]
    strokes = np.zeros(image.shape, np.uint8)
    strokes[50:90, 450:490], strokes[50:90, 600:640] = 1, 2
    segmenter = bt.TextureSegmenter().fit(da.from_array(image, 150), strokes)
    lazy, read_chunks = track_chunk_reads(image, 150)
    labels, maps = segmenter.predict(lazy), bt.feature_maps(lazy, bt.MC(), value_range=(0, 255))
    assert not read_chunks
    assert_array_equal(labels, bt.TextureSegmenter().fit(image, strokes).predict(image))
    assert_array_equal(maps["asm"], bt.feature_maps(image, bt.MC())["asm"])


@pytest.mark.parametrize("convert", BACKENDS.values(), ids=BACKENDS)
def test_tiled_job_reports_progress_and_is_cancellable(arrays, convert, small_tiles):
    monitor = ProgressMonitor()
    with use_monitor(monitor):
        bt.prop(convert(arrays[1]))
        assert monitor.progress > 0.8
        monitor.stop_event.set()
        with pytest.raises(Cancelled):
            bt.prop(convert(arrays[1]))


def test_cluster_results_are_unchanged_by_worker_failure(
    photos, tmp_path, small_tiles, gravel, hole
):
    image, labels = photos["grass"][:72, :72], np.tri(72, dtype=int) + 1
    marker = tmp_path / "crashed"

    def crash_once(block, block_id):
        if block_id == (2, 2) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return block

    # These come first, so that the workers find the kernels in the disk cache.
    expected_table, expected_counts = bt.measure(image, labels), bt.cooccurrence(image, bt.MR())
    expected_entropy = bt.feature_maps(image, bt.MC())["entropy"]
    expected_beta, expected_fill = bt.fit(gravel).beta, bt.inpaint(gravel, hole, rng=0)
    lazy = da.from_array(image, 24).map_blocks(crash_once, meta=image[:0, :0])
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster):
        table = bt.measure(lazy, labels)
        counts, entropy = (
            bt.cooccurrence(lazy, bt.MR()),
            bt.feature_maps(lazy, bt.MC())["entropy"].compute(),
        )
        beta = bt.fit(da.from_array(gravel, 96)).beta
        filled = bt.inpaint(da.from_array(gravel, 96), hole, rng=0).compute()
    assert marker.exists()
    assert_allclose(table, expected_table, rtol=1e-12)
    assert_array_equal(counts, expected_counts)
    assert_array_equal(entropy, expected_entropy)
    assert_array_equal(beta, expected_beta)
    assert_array_equal(filled, expected_fill)


@pytest.mark.parametrize("convert", BACKENDS.values(), ids=BACKENDS)
def test_volume_tiles_have_halo_on_all_axes(convert, small_tiles):
    volume = np.random.default_rng(0).random((2, 21, 26, 33))

    def blur_tile(tile, block):
        return ndimage.uniform_filter(block, (3, 5, 5))[None, *tile.inner_slices]

    (blurred,) = map_tiles(
        blur_tile, as_array(convert(volume)), halo=(1, 2, 2), dtype=float, output_count=1
    )
    assert_allclose(blurred, ndimage.uniform_filter(volume, (1, 3, 5, 5)))


def test_sigint_terminates_script_with_busy_threads():
    code = """
import signal, threading, napari_binatex as bt
bt.synthesize((0, 0, 0, 1, -1), (8, 8))
threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
bt.synthesize((0, 0, 0, 1, -1), (2000, 2000), count=2, sweeps=1_000_000)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=300)
    assert b"KeyboardInterrupt" in process.stderr
