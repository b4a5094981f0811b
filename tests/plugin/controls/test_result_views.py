import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication

import napari_binatex as bt
from napari_binatex.plugin.controls.result_views import ConfusionTable, Table, format_number
from napari_binatex.plugin.controls.training_controls import ClassTable


@pytest.fixture
def view(qtbot):
    qtbot.addWidget(view := Table("The areas."))
    columns = {
        "label": [1000, 2],
        "class": ["=pore", 7],
        "pixels": [385100, 3],
        "area": [96275.125, 0.75],
        "unit": "µm²",
    }
    view.show_table(pd.DataFrame(columns), {"=pore": "#ff0000"})
    return view


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (96275.0, "96,275"),
        (-1234.56, "-1,235"),
        (999.99, "1,000"),
        (12.0, "12"),
        (0.123456, "0.1235"),
        (0.0000123456, "0.00001235"),
        (2.5e-12, "2.5×10⁻¹²"),
        (0.0, "0"),
        (float("inf"), "inf"),
    ],
)
def test_format_number(value, expected):
    assert format_number(value) == expected


def test_table_shows_units_separators_and_class_colours(view):
    model = view.model()
    assert model.headerData(3, Qt.Orientation.Horizontal) == "area (µm²)"
    assert view.isColumnHidden(4)
    assert [model.index(0, k).data() for k in range(4)] == ["1000", "=pore", "385,100", "96,275"]
    assert model.data(model.index(0, 1), Qt.ItemDataRole.DecorationRole).name() == "#ff0000"


def test_table_sorts_mixed_classes_and_copies_selection_in_full(view, qtbot):
    view.sortByColumn(1, Qt.SortOrder.AscendingOrder)
    assert view.table["label"].tolist() == [2, 1000]
    view.selectRow(1)
    qtbot.keyClick(view, Qt.Key.Key_C, Qt.KeyboardModifier.ControlModifier)
    assert QApplication.clipboard().text().splitlines() == [
        "label\tclass\tpixels\tarea\tunit",
        "1000\t'=pore\t385100\t96275.125\tµm²",
    ]
    view.copy_table()
    assert len(QApplication.clipboard().text().splitlines()) == 3


def test_narrow_table_does_not_clip_last_heading(view):
    heading = "Neighbourhoods that are not seen"
    view.resize(120, 100)
    view.show_table(pd.DataFrame({"label": [1], heading: [19]}))
    QApplication.processEvents()
    assert view.columnWidth(1) >= view.fontMetrics().horizontalAdvance(heading)


def test_named_rows_sort_by_leading_number_and_return_to_their_order(qtbot):
    qtbot.addWidget(view := Table("The measures.", row_names=True))
    cells = ["no path", "1,200 ± 30", 95.0, None, "2.5×10⁻¹²", "-3"]
    view.show_table(pd.DataFrame({"Phase 1": cells}, list("abcdef")))
    orders = []
    for _ in range(3):
        qtbot.mouseClick(view.horizontalHeader().viewport(), Qt.MouseButton.LeftButton)
        orders.append("".join(view.table.index))
    assert orders == ["fecbad", "abcefd", "abcdef"]


def test_sorted_confusion_matrix_keeps_its_letters(qtbot):
    qtbot.addWidget(view := ConfusionTable("The counts."))
    view.show_table(pd.DataFrame([[5, 1], [2, 7]], ["sand", "shale"], ["sand", "shale"]))
    view.sortByColumn(0, Qt.SortOrder.AscendingOrder)
    get_heading = view.model().headerData
    assert [get_heading(k, Qt.Orientation.Vertical) for k in (0, 1)] == ["B: shale", "A: sand"]
    assert [get_heading(k, Qt.Orientation.Horizontal) for k in (0, 1)] == ["A", "B"]
    with qtbot.waitSignal(view.clicked) as click:
        view.verticalHeader().sectionClicked.emit(1)
    assert click.args[0].row() == 1


@pytest.mark.parametrize(
    ("ndim", "expected"),
    [
        (2, {"morph_volume (mm²)", "morph_area_mesh (mm)", "morph_av (1/mm)", "morph_diam (mm)"}),
        (3, {"morph_volume (mm³)", "morph_area_mesh (mm²)", "morph_av (1/mm)", "morph_sphericity"}),
    ],
)
def test_radiomics_headings_have_units(view, ndim, expected):
    table = bt.compute_radiomics(np.ones((4,) * ndim), None, families=["morphology"])
    view.show_table(table.assign(unit="mm"))
    get_heading = view.model().headerData
    assert expected <= {get_heading(k, Qt.Orientation.Horizontal) for k in range(table.shape[1])}


def test_sorted_class_table_edits_and_copies_the_displayed_rows(qtbot):
    qtbot.addWidget(classes := ClassTable())
    classes.set_classes({2: "=pore", 10: "grain"}, {10: "#ff0000"})
    classes.sortByColumn(0, Qt.SortOrder.DescendingOrder)
    classes.item(1, 1).setText("quartz")
    assert classes.names == {2: "=pore", 10: "quartz"}
    classes.copy_table()
    lines = QApplication.clipboard().text().splitlines()
    assert lines[2] == "10\tquartz\t#ff0000"
    assert lines[3].startswith("2\t'=pore\t#")
