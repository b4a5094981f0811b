import gc

import pytest
from driver import Driver, ModelDriver
from napari.components import ViewerModel


@pytest.fixture
def user(request, qtbot, monkeypatch):
    """A driver for a viewer with a window, or for a ViewerModel in `viewer_model` tests."""
    from npe2 import PluginManager

    # napari collects garbage on each layer removal. Exclude earlier tests' objects from that.
    gc.collect()
    gc.freeze()
    if request.node.get_closest_marker("viewer_model"):
        driver = ModelDriver(ViewerModel(), qtbot, monkeypatch)
    else:
        driver = Driver(request.getfixturevalue("make_napari_viewer")(), qtbot, monkeypatch)
    manager = PluginManager.instance()
    for name in ("napari", "napari-binatex"):
        if name not in manager:
            manager.register(name)
    yield driver
    driver.close_docks()
