import gc
import random
import sys
import threading
import weakref
from importlib import import_module

import numpy as np
import pytest
from qtpy.QtCore import QCoreApplication, QEvent
from qtpy.QtWidgets import QWidget

from benchmarks.widgets import TITLES, add_inputs
from napari_binatex.layers.layer_job import Job
from napari_binatex.plugin.job_runner import RunnerGroup
from napari_binatex.plugin.viewer_state import find_qt_viewer


def get_active_threads():
    frames = sys._current_frames()
    jobs = (
        t for t in threading.enumerate() if t.name.startswith("binatex-job") and t.ident in frames
    )
    return [thread for thread in jobs if frames[thread.ident].f_code.co_name != "_worker"]


@pytest.mark.parametrize(
    "interrupt", ["cancel", "delete the layer", "close the dock", "close the window"]
)
def test_interrupted_job_stops_without_error(user, gravel, interrupt):
    image = user.viewer.add_image(gravel)
    widget = user.open("Synthesize")
    widget.method.value, widget.job_options["sweeps"].value = "autologistic", 100_000
    widget.rows.value = widget.columns.value = 4000  # About ten minutes of computation.
    widget.run_button.native.click()
    user.qtbot.waitUntil(lambda: widget.runner._active_job.monitor.progress > 0, timeout=60_000)
    if interrupt == "cancel":
        widget.cancel_button.native.click()
    elif interrupt == "delete the layer":
        user.viewer.layers.remove(image)
    elif interrupt == "close the dock":
        user.close("Synthesize")
    else:
        user.viewer.show()
        find_qt_viewer(user.viewer).window().hide()
    user.qtbot.waitUntil(lambda: not get_active_threads(), timeout=30_000)
    user.qtbot.waitUntil(widget._action_row.native.isEnabled)
    assert list(user.viewer.layers) in ([], [image])
    assert not user.errors


def test_random_interruptions_leak_no_widgets_or_layers(user):
    rng, widgets, references = random.Random(0), {}, []
    pending_titles = [*TITLES, *TITLES]
    while pending_titles or len(widgets) == 2:
        action = rng.choice(["start", "start", "cancel", "delete", "close"])
        title = rng.choice(list(widgets) or TITLES)
        if len(widgets) < 2:
            title = next(other for other in pending_titles if other not in widgets)
            pending_titles.remove(title)
            action = "start"
            user.viewer.layers.clear()
            add_inputs(user.viewer, title, 64)
            widgets[title] = user.open(title)
            references.append(weakref.ref(widgets[title]))
        if action == "start":
            for widget in widgets.values():
                widget.run_button.native.click()
        elif action == "cancel":
            widgets[title].cancel_button.native.click()
        elif action == "delete" and user.viewer.layers:
            user.viewer.layers.pop(rng.randrange(len(user.viewer.layers)))
        elif action == "close":
            del widgets[title]
            user.close(title)
        references += map(weakref.ref, user.viewer.layers)
        user.qtbot.wait(rng.choice([1, 5, 30]))
    for widget in widgets.values():
        user.wait(widget)
        user.qtbot.waitUntil(widget._action_row.native.isEnabled)
        assert not widget.progress.native.isVisibleTo(widget.native)
    assert not [message for message in user.errors if "Error" in message]
    widget = None
    widgets.clear()
    user.close_docks()
    user.viewer.layers.clear()
    user.qtbot.waitUntil(lambda: not get_active_threads(), timeout=60_000)
    for _ in range(3):
        user.qtbot.wait(100)
        QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        gc.collect()
    assert [alive for alive in {reference() for reference in references} if alive is not None] == []


def test_unexpected_error_is_reported_and_reenables_run_button(user, monkeypatch):
    def raise_error(*_args, **_options):
        raise RuntimeError("<b>broken</b>")

    monkeypatch.setattr(
        import_module("napari_binatex.cooccurrence.regionprops"), "measure", raise_error
    )
    user.viewer.add_image(np.eye(9))
    widget = user.open("Measure texture")
    assert user.click(widget, fails=True).replace("\u200b", "") == "RuntimeError: <b>broken</b>"
    assert widget.run_button.native.isEnabled()


@pytest.mark.viewer_model
def test_warm_up_resumes_after_main_job(user):
    parent = QWidget()
    runners = RunnerGroup(parent)
    main = runners.create_runner(user.errors.append)
    release = threading.Event()
    events = []

    def iter_steps():
        for index in range(2):
            events.append(index)
            yield

    main.start(lambda: Job(release.wait), lambda _: events.append("job"))
    runners.start_warm_up(iter_steps(), main)
    user.qtbot.wait(50)
    release.set()
    user.qtbot.waitUntil(lambda: not runners.busy)
    assert events == ["job", 0, 1]


def test_floating_dock_does_not_stop_job(user, gravel):
    user.viewer.show()
    user.viewer.add_image(gravel)
    widget = user.open("Synthesize")
    widget.run_button.native.click()
    for floating in (True, False):
        user.docks["Synthesize"].setFloating(floating)
    user.wait(widget)
    assert len(user.viewer.layers) == 2
