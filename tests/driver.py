"""Drives the widgets as a user does: through their controls."""

from functools import cache
from pkgutil import resolve_name

from napari.utils import notifications
from npe2 import PluginManifest
from qtpy.QtWidgets import QFileDialog, QWidget

from napari_binatex.plugin.panel import Panel


class Driver:
    def __init__(self, viewer, qtbot, monkeypatch):
        self.viewer, self.qtbot, self.docks = viewer, qtbot, {}
        self.errors, self.warnings, self.paths = [], [], []
        monkeypatch.setattr(notifications, "show_error", self.errors.append)
        monkeypatch.setattr(notifications, "show_warning", self.warnings.append)
        monkeypatch.setattr(QFileDialog, "exec", lambda _: True)
        monkeypatch.setattr(QFileDialog, "selectedFiles", lambda _: [str(self.paths.pop(0))])

    def open(self, title):
        self.docks[title], widget = self.viewer.window.add_plugin_dock_widget(
            "napari-binatex", title
        )
        self.wait(widget)
        return widget

    def close(self, title):
        self.viewer.window.remove_dock_widget(self.docks.pop(title))

    def close_docks(self):
        for title in list(self.docks):
            self.close(title)

    def wait(self, widget):
        self.qtbot.wait(1)
        self.qtbot.waitUntil(lambda: not widget.busy, timeout=120_000)

    def click(self, widget, button="run_button", *paths, fails=False):
        """Click, answer any file dialogs with `paths`, and wait for the result."""
        self.paths += paths
        assert getattr(widget, button).native.isEnabled()
        getattr(widget, button).native.click()
        self.wait(widget)
        assert len(self.errors) == fails, self.errors
        return (
            self.errors.pop() if fails else self.viewer.layers[-1] if self.viewer.layers else None
        )

    def get_disabled_reason(self, widget, button="run_button"):
        """Return the first line of the tooltip of a button, which must be disabled."""
        self.wait(widget)
        assert not getattr(widget, button).native.isEnabled()
        return getattr(widget, button).tooltip.splitlines()[0]


class ModelDriver(Driver):
    """Drives widgets on a ViewerModel. It has no window to draw, so it is many times faster."""

    def __init__(self, viewer, qtbot, monkeypatch):
        super().__init__(viewer, qtbot, monkeypatch)
        self._window = QWidget()  # Never shown. A widget without a parent counts as closed.
        monkeypatch.setattr(Panel, "open_widget", lambda _, title: self.open(title))

    def open(self, title):
        if title not in self.docks:
            widget = self.docks[title] = _get_widget_class(title)(self.viewer)
            widget.native.setParent(self._window)
            events = self.viewer.layers.events
            for event in (events.inserted, events.removed, events.reordered, events.renamed):
                event.connect(widget.reset_choices)  # As napari does for a docked widget.
        self.wait(self.docks[title])
        return self.docks[title]

    def close(self, title):
        widget = self.docks.pop(title)
        events = self.viewer.layers.events
        for event in (events.inserted, events.removed, events.reordered, events.renamed):
            event.disconnect(widget.reset_choices)
        widget.native.setParent(None)


@cache
def _get_widget_class(title):
    contributions = PluginManifest.from_distribution("napari-binatex").contributions
    (command,) = (
        widget.command for widget in contributions.widgets if widget.display_name == title
    )
    return resolve_name(
        next(entry.python_name for entry in contributions.commands if entry.id == command)
    )
