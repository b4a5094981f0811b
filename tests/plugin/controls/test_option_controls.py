from dataclasses import dataclass
from typing import Annotated

import pytest
from superqt import QCollapsible

from napari_binatex.core.options import Option
from napari_binatex.layers import inpaint_layer
from napari_binatex.layers.inpaint_layer import InpaintLayerOptions
from napari_binatex.plugin.widgets import inpaint_widget


@dataclass(frozen=True, kw_only=True)
class ExtendedOptions(InpaintLayerOptions):
    margin: Annotated[int, Option("A test option.", label="Margin", limits=(1, 9))] = 3


@pytest.mark.viewer_model
def test_new_option_appears_in_widget_and_reaches_job(user, gravel, hole, monkeypatch):
    margins = []
    prepare_job = inpaint_layer.inpaint.job

    def record_margin(*args, margin, **options):
        margins.append(margin)
        return prepare_job(*args, **options)

    monkeypatch.setattr(inpaint_widget, "InpaintLayerOptions", ExtendedOptions)
    monkeypatch.setattr(inpaint_layer.inpaint, "job", record_margin)
    user.viewer.add_image(gravel)
    user.viewer.add_labels(hole.copy())
    widget = user.open("Inpaint")
    control = widget.job_options["margin"]
    assert (control.label, control.value, control.min, control.max) == ("Margin", 3, 1, 9)
    assert not control.native.isVisibleTo(widget.native)
    widget.native.findChild(QCollapsible).toggleButton().click()
    assert control.native.isVisibleTo(widget.native)
    control.value = 7
    user.click(widget)
    assert margins == [7]
