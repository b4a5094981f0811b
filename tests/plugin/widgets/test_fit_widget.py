import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from qtpy.QtCore import QEvent, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication

import napari_binatex as bt


def test_fit_is_displayed_saved_and_sent_to_synthesize(user, field, gravel, tmp_path):
    image = np.hstack([field, gravel])
    user.viewer.add_image(image)
    widget = user.open("Fit binary texture")
    widget.regions.value = user.viewer.add_labels(np.kron([[3, 8]], np.ones((192, 192), np.uint8)))
    user.click(widget)
    fitted = bt.fit(field, errors=True)
    assert (
        widget.beta.table.iat[0, 0]
        == widget.beta.table.iat[2, 2]
        == f"{fitted.beta[3]:+.2f} ± {1.96 * fitted.stderr[3]:.2f}"
    )
    assert widget.verdict.value.startswith("The model reproduces")
    model, _ = widget.plot.figure.axes[0].lines
    (dots,) = widget.plot.figure.axes[0].collections
    assert_allclose(model.get_ydata(), fitted.tx)
    assert_allclose(dots.get_offsets()[:, 1], fitted.prop[fitted.totals > 0])
    assert_allclose(np.corrcoef(dots.get_sizes(), fitted.totals[fitted.totals > 0]), 1)
    position = QPointF(widget.plot.figure.axes[0].transData.transform((33.2, 0))[0], 90)
    no_buttons = (Qt.MouseButton.NoButton, Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier)
    QApplication.sendEvent(
        widget.plot, QMouseEvent(QEvent.Type.MouseMove, position, position, *no_buttons)
    )
    assert "(1, 0, 2, 0)" in widget.neighbourhood_label.value
    widget.region.value = 8
    user.wait(widget)
    assert "does not reproduce" in widget.verdict.value
    for button, name in (
        ("save_plot_button", "p.png"),
        ("save_table_button", "t.csv"),
        ("save_button", "m.binatex"),
    ):
        user.click(widget, button, tmp_path / name)
    assert Image.open(tmp_path / "p.png").width > 500
    assert pd.read_csv(tmp_path / "t.csv").groupby("label")["totals"].sum().to_dict() == {
        3: 190**2,
        8: 190**2,
    }
    user.click(widget, "load_button", tmp_path / "m.binatex")
    user.click(widget, "synthesize_button")
    result = user.click(user.open("Synthesize"))
    assert_array_equal(result.data, bt.synthesize(bt.fit(gravel), result.data.shape, rng=0))
