"""The time from click to result in each widget. These need a display: on a server, use xvfb-run."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial

import numpy as np

from .function_timing import ARRAY_FORMATS, AXIS_LENGTHS, make_central_hole
from .harness import (
    KINDS,
    format_duration,
    limit_cores,
    make_binary_image,
    make_disc_labels,
    make_disc_mask,
    make_grey_image,
    print_header,
    print_row,
    time_once,
)
from .size_scaling import AXIS_LENGTHS as SPECIMEN_SIDES
from .size_scaling import CONTINUOUS_KINDS, Specimen

PHASE_TITLES = (
    "Fit binary texture",
    "Synthesize",
    "Inpaint",
    "Compare textures",
    "Measure microstructure",
)
TITLES = (*PHASE_TITLES, "Measure texture", "Classify texture", "Segment by texture")


def add_inputs(viewer, title, length, form=np.asarray):
    if title in PHASE_TITLES:
        image = make_binary_image(length).view(np.uint8)
        if title == "Measure microstructure":
            image = image | (np.arange(length) % 64 < 4)  # Channels, so that the phase percolates.
        viewer.add_image(form(image))
        if title == "Compare textures":
            viewer.add_image(form(image.T.copy()))
        if title == "Inpaint":
            viewer.add_labels(make_central_hole(image).view(np.uint8))
        return
    viewer.add_image(form(make_grey_image(length)))
    if title != "Segment by texture":
        viewer.add_labels(make_disc_labels(length // 32, 32).astype(np.uint16))
    if title != "Measure texture":
        annotations = np.zeros((length, length), np.uint8)
        annotations[:32, :32], annotations[-32:, :32] = make_disc_mask(32), 2 * make_disc_mask(32)
        viewer.add_labels(annotations)


def wait_while(application, is_busy):
    """Return the time until the work ends, and the longest iteration of the event loop."""
    timestamps = [time.perf_counter()]
    while is_busy():
        application.processEvents()
        time.sleep(0.002)
        timestamps.append(time.perf_counter())
    return timestamps[-1] - timestamps[0], max(np.diff(timestamps), default=0)


def process_events_for(seconds):
    from napari.qt import get_qapp

    end = time.perf_counter() + seconds
    return wait_while(get_qapp(), lambda: time.perf_counter() < end)


def change_region(widget, length):
    """Give a region to a widget that has none, or deselect its objects."""
    if hasattr(widget, "objects"):
        widget.objects.value = None
        return
    if hasattr(widget, "strokes"):
        image = widget.image.value
        image.data = np.where(np.arange(length) < length * 3 // 4, image.data, np.float32("nan"))
        return
    region = (
        np.zeros((length, length), np.uint8) if hasattr(widget, "known") else make_disc_mask(length)
    )
    region[length // 2, ::64] = 1
    if hasattr(widget, "hole"):
        widget.hole.confirm_selection()
    name = next(name for name in ("known", "regions", "source", "region") if hasattr(widget, name))
    getattr(widget, name).value = widget.viewer.add_labels(region)


def add_specimen(viewer, title, specimen):
    add = viewer.add_labels if specimen.kind == "phases" else viewer.add_image
    add(specimen.image)
    if title == "Compare textures":
        add(specimen.image[::-1].copy())
    if title == "Inpaint":
        viewer.add_labels(specimen.hole.view(np.uint8))
    if title in ("Measure texture", "Classify texture"):
        viewer.add_labels(specimen.objects.astype(np.uint16))
    if title == "Classify texture":
        viewer.add_labels((specimen.objects * (specimen.objects <= 2)).astype(np.uint8))
    if title == "Segment by texture":
        viewer.add_labels(specimen.strokes)


def time_widget(viewer, title, length, form=np.asarray, region=False, wait_for_warm_up=True):
    """Return the time to open, the time to a result, and the longest stall after the click."""
    viewer.layers.clear()
    add_inputs(viewer, title, length, form)
    return open_and_click(
        viewer, title, partial(change_region, length=length) if region else None, wait_for_warm_up
    )


def time_widget_on_specimen(viewer, title, specimen, controls=()):
    """`controls` has the values of any controls that do not keep their defaults, by name."""

    def configure(widget):
        for name in controls:
            getattr(widget, name).value = controls[name]
        if specimen.ndim == 3 and hasattr(widget, "planes"):
            widget.planes.value = "volume"

    viewer.layers.clear()
    add_specimen(viewer, title, specimen)
    return open_and_click(viewer, title, configure)


def open_and_click(viewer, title, configure, wait_for_warm_up=True):
    from napari.qt import get_qapp

    process_events_for(0.5)
    start = time.perf_counter()
    dock, widget = viewer.window.add_plugin_dock_widget("napari-binatex", title)
    open_time = time.perf_counter() - start
    if configure:
        configure(widget)
        process_events_for(0.5)
    wait_while(get_qapp(), lambda: wait_for_warm_up and widget.busy)
    if reason := widget.find_missing_input():  # A click would do nothing.
        raise ValueError(f"{title} cannot run: {reason}")
    failures = []
    widget.runner.failed.connect(failures.append)
    click_time = time_once(widget.run_button.native.click)
    duration, stall = wait_while(get_qapp(), lambda: widget.runner.busy)
    later_stall = wait_while(get_qapp(), lambda: widget.busy)[1]
    if failures:
        raise failures[0]
    viewer.window.remove_dock_widget(dock)
    return open_time, click_time + duration, max(stall, click_time, later_stall)


def measure_napari_stall(viewer, kind):
    """Return the longest stall when napari alone adds and draws a 512² layer over two others."""
    viewer.layers.clear()
    add_inputs(viewer, "Inpaint", 512)
    process_events_for(0.5)
    layer = kind(make_binary_image(512).view(np.uint8))
    return max(time_once(lambda: viewer.add_layer(layer)), process_events_for(0.3)[1])


def benchmark_clicks():
    """From click to result in uint8 on two cores, and the cost of other inputs and of one core."""
    import napari

    print_header(
        "widget",
        *(f"{length}²" for length in AXIS_LENGTHS),
        "slowest form, 512² / 4096²",
        "other region, 512²",
        "one core, 4096²",
        "longest stall: median / worst",
    )
    with limit_cores(2):
        viewer = napari.Viewer()
        for title in TITLES:
            for form in ARRAY_FORMATS.values():  # Compile first.
                time_widget(viewer, title, 320, form)
            time_widget(viewer, title, 320, region=True)
            runs = np.array(
                [
                    [time_widget(viewer, title, n, f) for f in ARRAY_FORMATS.values()]
                    for n in AXIS_LENGTHS
                ]
            )
            times, stalls = runs[..., 1], runs[..., 2]
            region_time = time_widget(viewer, title, AXIS_LENGTHS[1], region=True)[1]
            with limit_cores(1):
                single_core_time = time_widget(viewer, title, AXIS_LENGTHS[2])[1]
            print_row(
                title,
                *map(format_duration, times[:, 0]),
                " / ".join(
                    f"{list(ARRAY_FORMATS)[t.argmax()]} {t.max() / t[0]:.1f}×" for t in times[1:]
                ),
                f"{region_time / times[1, 0]:.1f}×",
                f"{single_core_time / times[2, 0]:.1f}×",
                f"{format_duration(np.median(stalls))} / {format_duration(stalls.max())}",
            )
        print_header("napari alone", "longest stall: median / worst")
        for kind in (napari.layers.Image, napari.layers.Labels):
            stalls = [measure_napari_stall(viewer, kind) for _ in range(12)]
            print_row(
                f"adds one {kind.__name__} layer",
                f"{format_duration(np.median(stalls))} / {format_duration(max(stalls))}",
            )
        viewer.close()


def benchmark_input_kinds():
    """From click to result on two cores, for each kind of input, and the cost of one core."""
    import napari

    shapes = [(length,) * ndim for ndim, lengths in SPECIMEN_SIDES.items() for length in lengths]
    names = [f"{shape[0]}{'²' if len(shape) == 2 else '³'}" for shape in shapes]
    print_header("widget", *names, f"one core, {names[-1]}", "longest stall")
    specimens = {kind: [Specimen(kind, shape) for shape in shapes] for kind in KINDS}
    cases = [(title, {}, KINDS if title in PHASE_TITLES else CONTINUOUS_KINDS) for title in TITLES]
    cases.append(("Measure texture", {"feature_set": "radiomics"}, ["grey"]))
    with limit_cores(2):
        for title, controls, kinds in cases[1:]:
            viewer = napari.Viewer()
            time_specimen = partial(time_widget_on_specimen, viewer, title, controls=controls)
            for kind in kinds:
                for small in specimens[kind][::2]:  # Compile first.
                    time_specimen(small)
                _, times, stalls = np.transpose(list(map(time_specimen, specimens[kind])))
                with limit_cores(1):
                    single_core_time = time_specimen(specimens[kind][-1])[1]
                slowdown = f"{single_core_time / times[-1]:.1f}×"
                print_row(
                    ", ".join([title, *controls.values(), kind]),
                    *map(format_duration, times),
                    slowdown,
                    format_duration(stalls.max()),
                )
            viewer.close()


def time_first_use(title, wait_for_warm_up):
    import napari

    times = time_widget(napari.Viewer(), title, 512, wait_for_warm_up=wait_for_warm_up)
    for thread in threading.enumerate():
        if thread.name == "binatex-helper":  # Its process would slow the next measurement.
            thread.join()
    return list(map(float, times))


def run_in_subprocess(code, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", code], env=environment).splitlines()[-1]
    )


def benchmark_first_use():
    """Each widget in a new process at 512², clicked at once / clicked after the warm-up."""
    print_header(
        "widget", "opens in", "first result, empty cache (target 5 s)", "later runs (target 1 s)"
    )
    with limit_cores(2):
        for title in TITLES:
            cold, warm = [], []
            for wait_for_warm_up in (False, True):
                code = f"print(widgets.time_first_use({title!r}, {wait_for_warm_up}))"
                code = f"from benchmarks import widgets; {code}"
                with tempfile.TemporaryDirectory() as cache:
                    cold.append(run_in_subprocess(code, cache))
                    warm.append(run_in_subprocess(code, cache))
            first_times = (
                " / ".join(format_duration(run[1]) for run in runs) for runs in (cold, warm)
            )
            print_row(title, format_duration(warm[0][0]), *first_times)
        code = "import timeit; print(timeit.timeit('import napari_binatex', number=1))"
        print_row("`import napari_binatex`", format_duration(run_in_subprocess(code, "")), "", "")
