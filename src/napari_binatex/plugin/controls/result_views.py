"""Qt widgets that display results: binary previews, tables, class summaries, plots and tabs."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Labels
from napari.utils.theme import get_theme
from psygnal import Signal
from qtpy.QtCore import QAbstractTableModel, QModelIndex, QSize, Qt
from qtpy.QtGui import QColor, QImage, QKeySequence, QPixmap
from qtpy.QtWidgets import (
    QApplication,
    QHeaderView,
    QLabel,
    QSizePolicy,
    QTableView,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from ...core.label_index import CENTROID_COLUMNS
from ...io.output import open_output
from ...io.tables import escape_formula
from ...layers.layer_job import Job
from ..charts import Chart, create_figure, get_unit_symbol
from ..job_runner import JobRunner
from .basic_controls import ScrollArea, create_label, get_preferred_height, get_qt_widget

# The grey values of background, foreground and unknown pixels.
_STATE_GREY_VALUES = np.array([0, 255, 110], np.uint8)
_ROW_HEIGHT = 22
_MIN_VISIBLE_ROWS = 3
_MAX_NAME_WIDTH = 100
_MAX_HEADING_WIDTH = 80  # Two columns then fit beside the names of the rows.
_MIN_COUNT_WIDTH = 28
_SWATCH_SIZE = 12
_TABS_FRAME_HEIGHT = 6
_NO_VALIDATION = "Paint examples and click Classify, to check the model on them."
_ROOT_INDEX = QModelIndex()
_DPI = 100
_INITIAL_PLOT_WIDTH = 320
# The fraction of its preferred height to which a plot may shrink.
_MIN_PLOT_FRACTION = 0.9
# Numbers outside this range of magnitudes are written with a power of ten.
_POSITIONAL_RANGE = (1e-7, 1e15)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_PLAIN_DIGITS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789", ",")
_LEADING_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?")
_COLUMN_TITLES = {"share": "fraction"}
# Integers in these columns are identifiers, and have no thousands separators.
_IDENTIFIER_COLUMNS = ("label", "class")


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` with thousands separators, to `digits` significant digits or to units."""
    magnitude = abs(value)
    if not np.isfinite(value) or value == 0:
        return f"{value:g}"
    if not _POSITIONAL_RANGE[0] <= magnitude < _POSITIONAL_RANGE[1]:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}×10{str(int(exponent)).translate(_SUPERSCRIPTS)}"
    if magnitude >= 10 ** (digits - 1) - 0.05:
        return f"{value:,.0f}"
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def get_label_colour(layer: Labels, label: int) -> str:
    """Return the colour in which `layer` draws `label`, as "#rrggbb"."""
    return QColor.fromRgbF(*layer.colormap.map(label)[:3]).name()


def enable_sorting(table: QTableView) -> None:
    """Let clicks on a heading sort `table` up, then down, and then restore its order."""
    header: Any = table.horizontalHeader()
    header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
    header.setSortIndicatorClearable(True)
    table.setSortingEnabled(True)


class BinaryPreview(QLabel):
    """Shows a small binary image, enlarged without interpolation."""

    def __init__(self, size: int, tooltip: str) -> None:
        super().__init__()
        self.setFixedHeight(size)
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.setToolTip(tooltip)

    def show_states(self, state: np.ndarray) -> None:
        """Show an array of 0 for background, 1 for foreground and 2 for unknown."""
        grey = np.ascontiguousarray(_STATE_GREY_VALUES[state.astype(np.uint8)])
        height, width = grey.shape
        image = QImage(grey.tobytes(), width, height, width, QImage.Format.Format_Grayscale8).copy()
        size = self.height()
        self.setPixmap(
            QPixmap.fromImage(image).scaled(size, size, Qt.AspectRatioMode.KeepAspectRatio)
        )


class _TableModel(QAbstractTableModel):
    """Formats the cells of a DataFrame on demand, and sorts its rows."""

    def __init__(self, parent: QTableView) -> None:
        super().__init__(parent)
        self.table = self.unsorted_table = pd.DataFrame()
        self.colours: Mapping[Any, str] = {}
        self.column_units: Mapping[str, str] = {}

    def rowCount(self, _parent: Any = _ROOT_INDEX) -> int:  # noqa: N802
        return len(self.table)

    def columnCount(self, _parent: Any = _ROOT_INDEX) -> int:  # noqa: N802
        return self.table.shape[1]

    def data(self, index: Any, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        roles = Qt.ItemDataRole
        if role not in (roles.DisplayRole, roles.DecorationRole, roles.TextAlignmentRole):
            return None
        name = self.table.columns[index.column()]
        if role == roles.DecorationRole and not (self.colours and name == self._class_column):
            return None
        value = self.table.iat[index.row(), index.column()]
        if role == roles.DecorationRole:
            return QColor(self.colours[value]) if value in self.colours else None
        if role == roles.TextAlignmentRole:
            # Below a text heading, a table of measures by row mixes numbers with formatted text.
            is_text = isinstance(value, str) and isinstance(self.table.index[0], int | np.integer)
            flags = Qt.AlignmentFlag
            side = flags.AlignLeft if is_text or name in _IDENTIFIER_COLUMNS else flags.AlignRight
            return side | flags.AlignVCenter
        return _format_cell(value, is_identifier=name in _IDENTIFIER_COLUMNS)

    def headerData(self, section: int, orientation: Any, role: int = 0) -> Any:  # noqa: N802
        if role not in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.ToolTipRole):
            return None
        if role == Qt.ItemDataRole.ToolTipRole:  # A tooltip would parse a name as markup.
            return f"<p>{escape(self.headerData(section, orientation))}</p>"
        if orientation != Qt.Orientation.Horizontal:
            return str(self.table.index[section])
        name = str(self.table.columns[section])
        if name in self.column_units:
            return f"{name} ({self.column_units[name]})"
        return _COLUMN_TITLES.get(name, name)

    def sort(self, column: int, order: Any = Qt.SortOrder.AscendingOrder) -> None:
        """Sort by `column`; -1 restores the original order."""
        self.beginResetModel()
        self.table = table = self.unsorted_table
        if 0 <= column < table.shape[1]:
            self.table = table.sort_values(
                table.columns[column],
                ascending=order == Qt.SortOrder.AscendingOrder,
                kind="stable",
                key=_get_sort_keys,
            )
        self.endResetModel()

    @property
    def _class_column(self) -> str:
        return "class" if "class" in self.table else "label"


def _format_cell(value: Any, *, is_identifier: bool) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer) and not is_identifier:
        return f"{value:,}"
    return format_number(float(value)) if isinstance(value, float | np.floating) else str(value)


def _get_sort_keys(column: pd.Series) -> pd.Series:
    """Return keys that order numbers, also in text such as "1,200 ± 30", before other text."""
    if pd.api.types.is_numeric_dtype(column):
        return column

    def get_key(value: Any) -> tuple[float, str]:
        text = str(value)
        number = text.translate(_PLAIN_DIGITS).replace("×10", "e")
        match = _LEADING_NUMBER.match(number)
        return float(match[0]) if match else np.inf, text

    return column.astype(object).map(get_key, na_action="ignore")


def _find_unit(table: pd.DataFrame) -> str | None:
    """Return the length unit that all rows of `table` have, if any."""
    if "unit" not in table:
        return table.attrs.get("unit")
    units = table["unit"].dropna().unique()
    return units[0].rstrip("²³") if len(units) == 1 else None


def _list_column_units(table: pd.DataFrame, unit: str) -> dict[str, str]:
    """Return the unit of each column that depends on the length `unit`."""
    length = get_unit_symbol(unit)
    area, volume = f"{length}²", f"{length}³"
    radiomics_lengths = ("com", "diam", "pca_maj_axis", "pca_min_axis", "pca_least_axis")
    units = {"area": area, "volume": volume, "morph_av": f"1/{length}"}
    units |= dict.fromkeys([*CENTROID_COLUMNS, *(f"morph_{x}" for x in radiomics_lengths)], length)
    is_volume = table.filter(["setting_spacing_z"]).notna().any(axis="columns")
    if is_volume.nunique() == 1:  # In 2-D, IBSI's volume is an area, and its area a perimeter.
        size, surface = (volume, area) if is_volume.all() else (area, length)
        units |= {"morph_volume": size, "morph_vol_approx": size, "morph_area_mesh": surface}
        units["morph_integ_int"] = f"intensity × {size}"
    return units


class _ConfusionModel(_TableModel):
    """Abbreviates class names to letters in the column header."""

    def headerData(self, section: int, orientation: Any, role: int = 0) -> Any:  # noqa: N802
        is_row = orientation == Qt.Orientation.Vertical
        name = (self.table.index if is_row else self.table.columns)[section]
        if role == Qt.ItemDataRole.DecorationRole and is_row and name in self.colours:
            swatch = QPixmap(_SWATCH_SIZE, _SWATCH_SIZE)
            swatch.fill(QColor(self.colours[name]))
            return swatch
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        if self.table.index.dtype.kind in "iu":
            return str(name)
        cycle, position = divmod(self.table.columns.tolist().index(name), len(ascii_uppercase))
        letter = ascii_uppercase[position] + str(cycle or "")
        return f"{letter}: {name}" if is_row else letter


class Table(QTableView):
    """Shows a DataFrame of any length. It is hidden until it has one.

    `table` has the rows in their displayed order. Clicks on a heading sort up, sort down, and
    restore the order. It shows up to `max_rows` rows if there is space, and scrolls otherwise.
    """

    _model_class = _TableModel

    def __init__(
        self,
        tooltip: str,
        *,
        row_names: bool = False,
        max_rows: int = 12,
    ) -> None:
        super().__init__()
        self._max_rows = max_rows
        self._model = self._model_class(self)
        self.setModel(self._model)
        self.setToolTip(f"{tooltip}\nRight-click to copy.")
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setHorizontalScrollMode(QTableView.ScrollMode.ScrollPerPixel)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Maximum)
        self.setIconSize(QSize(_SWATCH_SIZE, _SWATCH_SIZE))
        self.setWordWrap(False)
        self.setStyleSheet("QTableCornerButton::section {background: transparent}")
        self._row_header = self.verticalHeader()
        self._column_header = self.horizontalHeader()
        self._row_header.setVisible(row_names)
        self._row_header.setDefaultSectionSize(_ROW_HEIGHT)
        self._column_header.setResizeContentsPrecision(8)
        self._column_header.setStretchLastSection(True)
        enable_sorting(self)
        self._column_header.sectionClicked.connect(self.resizeColumnToContents)
        self._row_header.sectionClicked.connect(self._emit_row_clicked)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        self.addAction("Copy the selected rows").triggered.connect(self.copy_selection)
        self.addAction("Copy the table").triggered.connect(self.copy_table)
        self.horizontalScrollBar().rangeChanged.connect(self.updateGeometry)
        self.hide()

    @property
    def table(self) -> pd.DataFrame:
        return self._model.table

    def show_table(self, table: pd.DataFrame, colours: Mapping[Any, str] | None = None) -> None:
        """Show `table`, with `colours` beside the values of its column "class", or else "label"."""
        has_same_columns = table.columns.equals(self.table.columns)
        self._model.beginResetModel()
        self._model.table = self._model.unsorted_table = table
        self._model.colours = colours or {}
        unit = _find_unit(table)
        self._model.column_units = _list_column_units(table, unit) if unit else {}
        self._model.endResetModel()
        # The headings show a unit that all rows have, and an area in pixels is the pixel count.
        redundant_names = {"unit"} if unit else set()
        if unit == "pixel" and ("area" in table or "volume" in table):
            redundant_names.add("pixels")
        for index, name in enumerate(table.columns):
            self.setColumnHidden(index, name in redundant_names)
        column = self._column_header.sortIndicatorSection() if has_same_columns else -1
        self.sortByColumn(column, self._column_header.sortIndicatorOrder())
        if self._column_header.stretchLastSection():
            # Otherwise every column reserves space for the arrow.
            self._column_header.setSortIndicatorShown(False)
            self._column_header.setStretchLastSection(False)  # Or the last is not resized.
            self.resizeColumnsToContents()
            self._column_header.setStretchLastSection(True)
            self._column_header.setSortIndicatorShown(True)
        self.updateGeometry()
        self.show()

    def stretch_columns(self) -> None:
        """Divide the width equally among the columns, instead of fitting each to its content."""
        self._column_header.setStretchLastSection(False)
        self._column_header.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)

    def elide_names(self, orientation: Qt.Orientation) -> None:
        """Shorten long names in the header of the rows (vertical) or the columns (horizontal)."""
        if orientation == Qt.Orientation.Vertical:
            self._row_header.setMaximumWidth(_MAX_NAME_WIDTH)
            self._row_header.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        else:
            self._column_header.setMaximumSectionSize(_MAX_HEADING_WIDTH)
            self._column_header.setTextElideMode(Qt.TextElideMode.ElideMiddle)

    def copy_table(self) -> None:
        self._copy_rows(self.table)

    def copy_selection(self) -> None:
        """Copy the selected rows, or all if none is selected."""
        is_selected = np.zeros(len(self.table), bool)
        for block in self.selectionModel().selection():
            is_selected[block.top() : block.bottom() + 1] = True
        self._copy_rows(self.table[is_selected] if is_selected.any() else self.table)

    def keyPressEvent(self, event: Any) -> None:  # noqa: N802
        if event.matches(QKeySequence.StandardKey.Copy):
            self.copy_selection()
        else:
            super().keyPressEvent(event)

    def sizeHint(self) -> QSize:  # noqa: N802
        return self._compute_size(self._max_rows)

    def minimumSizeHint(self) -> QSize:  # noqa: N802
        return self._compute_size(_MIN_VISIBLE_ROWS)

    def _emit_row_clicked(self, row: int) -> None:
        self.clicked.emit(self._model.index(row, 0))

    def _compute_size(self, max_rows: int) -> QSize:
        header, scroll_bar = self._column_header, self.horizontalScrollBar()
        height = self._row_header.defaultSectionSize() * min(len(self.table), max_rows)
        height += 0 if header.isHidden() else header.sizeHint().height()
        height += scroll_bar.sizeHint().height() if scroll_bar.maximum() else 0
        return QSize(_MAX_NAME_WIDTH, height + 2 * self.frameWidth())

    def _copy_rows(self, rows: pd.DataFrame) -> None:
        """Copy `rows` at full precision, separated by tabs as a spreadsheet expects."""
        rows = rows.rename(index=escape_formula, columns=escape_formula)
        for name in rows.select_dtypes(exclude="number"):
            rows[name] = rows[name].map(escape_formula)
        text = rows.to_csv(
            sep="\t",
            index=not self._row_header.isHidden(),
            header=not self._column_header.isHidden(),
            lineterminator="\n",
        )
        QApplication.clipboard().setText(text)


class ConfusionTable(Table):
    """Shows counts of true against predicted classes, within the available width."""

    _model_class = _ConfusionModel

    def __init__(self, tooltip: str) -> None:
        super().__init__(tooltip, row_names=True, max_rows=10)
        self.elide_names(Qt.Orientation.Vertical)
        self._column_header.setMinimumSectionSize(_MIN_COUNT_WIDTH)
        self.stretch_columns()


class ClassResults:
    """The legend, the table and the held-out confusion matrix of a classification.

    The widget adds `pages` to its result tabs.
    """

    def __init__(self) -> None:
        self.legend = create_label(is_html=True)
        self.legend.tooltip = "Each class's colour, and how many objects have it."
        self.legend.visible = False
        self.colours: dict[Any, str] = {}  # By class, as in the latest legend.
        self.table = Table(
            "Each result's class, and the probability that it is right. Unfamiliar ones are "
            "unlike all the examples. Click a heading to sort, or a row to go to that object.",
        )
        self.validation_status = create_label()
        self.confusion = ConfusionTable(
            "Rows are true classes, and columns are predicted ones. Click a row to paint its class."
        )
        self.pages = {
            "Classes": [self.legend, self.table],
            "Validation": [self.validation_status, self.confusion],
        }

    def show_legend(self, results: list[Labels]) -> None:
        """Show each class's colour, and its object count over all of `results`."""
        entries = pd.concat([layer.features for layer in results]).groupby("index")
        parts = []
        self.colours = {}
        for label, name, count in entries.agg({"class": "first", "count": "sum"}).itertuples():
            layer = next(result for result in results if label in result.features["index"].tolist())
            colour = self.colours[name] = self.colours[label] = get_label_colour(layer, label)
            title = name if isinstance(name, str) else f"Class {name}"
            text = escape(f" {title}: {count:,}").replace(" ", "&nbsp;")
            parts.append(f'<span style="color:{colour}">■</span>{text}')
        self.legend.value = " &nbsp; ".join(parts)
        self.legend.visible = True

    def clear_validation(self, message: str = _NO_VALIDATION) -> None:
        self.validation_status.value = message
        self.confusion.hide()

    def show_confusion(self, counts: pd.DataFrame) -> None:
        correct_count, total_count = counts.to_numpy().trace(), counts.to_numpy().sum()
        self.validation_status.value = (
            f"Held-out examples: {correct_count:,} of {total_count:,} right. Rows are true classes."
        )
        self.confusion.show_table(counts, self.colours)


class Plot(QLabel):
    """A matplotlib chart in the viewer's theme, rendered on a worker. Initially hidden.

    `hovered` is emitted with the x coordinate of the mouse on the first axes.
    """

    hovered = Signal(float)

    def __init__(self, viewer: Any, runner: JobRunner, height: int, tooltip: str) -> None:
        super().__init__()
        self._viewer = viewer
        self._runner = runner
        self._chart: Chart | None = None
        self.figure: Any = None
        self._preferred_height = height
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Maximum)
        self.resize(_INITIAL_PLOT_WIDTH, height)
        self.setToolTip(tooltip)
        self.setMouseTracking(True)
        self.hide()
        self._viewer.events.theme.connect(self._redraw)

    def set_chart(self, chart: Chart) -> None:
        self._chart = chart
        self.show()
        self._redraw()

    def create_writer(self) -> Callable[..., None]:
        """Return a function that saves the chart in black on white, in a path's format."""
        return partial(_save_chart, self._chart, (6, 6 * self._preferred_height / 380))

    def sizeHint(self) -> QSize:  # noqa: N802
        return QSize(_INITIAL_PLOT_WIDTH, self._preferred_height)

    def minimumSizeHint(self) -> QSize:  # noqa: N802
        return QSize(0, round(_MIN_PLOT_FRACTION * self._preferred_height))

    def resizeEvent(self, _event: Any) -> None:  # noqa: N802
        self._redraw()

    def mouseMoveEvent(self, event: Any) -> None:  # noqa: N802
        if self.figure:
            x = event.position().x() * self.devicePixelRatioF()
            self.hovered.emit(self.figure.axes[0].transData.inverted().transform((x, 0))[0])

    def _redraw(self, _event: Any = None) -> None:
        if self._chart:
            theme = get_theme(self._viewer.theme)
            inches = (self.width() / _DPI, self.height() / _DPI)
            colours = theme.background.as_hex(), theme.text.as_hex()
            render = partial(
                _render_chart, self._chart, inches, colours, _DPI * self.devicePixelRatioF()
            )
            self._runner.start(lambda: Job(render), self._show_figure)

    def _show_figure(self, figure: Any) -> None:
        self.figure = figure
        pixels = np.asarray(figure.canvas.buffer_rgba())
        height, width = pixels.shape[:2]
        image = QImage(pixels.tobytes(), width, height, QImage.Format.Format_RGBA8888).copy()
        image.setDevicePixelRatio(figure.dpi / _DPI)
        self.setPixmap(QPixmap.fromImage(image))


class ResultTabs(QTabWidget):
    """A page of controls for each title.

    A widget lays out `scroll_area`, which is hidden until a page is shown. Tables and plots shrink
    to the available height, and the tabs scroll only below their minimum.
    """

    def __init__(self, pages: Mapping[str, Sequence[Any]]) -> None:
        super().__init__()
        self.scroll_area = ScrollArea(self)  # Reparenting is slower once there are pages.
        self._titles = list(pages)
        self._controls = pages  # Qt does not keep magicgui's objects alive.
        self.setTabBarAutoHide(True)
        self.setDocumentMode(True)
        self.tabBar().setDrawBase(False)
        self.setStyleSheet("QTabBar {background: transparent}")
        for title, controls in pages.items():
            layout = QVBoxLayout(page := QWidget())
            self.addTab(page, title)
            layout.setContentsMargins(0, 4, 0, 0)
            layout.setSpacing(4)
            for control in controls:
                layout.addWidget(get_qt_widget(control))
            layout.addStretch()
        self.set_pages_visible(False)

    def set_pages_visible(self, is_visible: bool, *titles: str) -> None:
        """Show or hide the pages `titles`, or by default all."""
        was_hidden = self.scroll_area.isHidden()
        for title in titles or self._titles:
            self.setTabVisible(self._titles.index(title), is_visible)
        indices = list(filter(self.isTabVisible, range(self.count())))
        if indices and (was_hidden or self.currentIndex() not in indices):
            self.setCurrentIndex(indices[0])
        self.scroll_area.setVisible(bool(indices))

    def select_page(self, title: str) -> None:
        self.set_pages_visible(True, title)
        self.setCurrentIndex(self._titles.index(title))

    def sizeHint(self) -> QSize:  # noqa: N802
        pages = map(self.widget, filter(self.isTabVisible, range(self.count())))
        height = max((get_preferred_height(page, self.width()) for page in pages), default=0)
        bar_height = self.tabBar().sizeHint().height() if self.count() > 1 else 0
        return QSize(_INITIAL_PLOT_WIDTH, height + bar_height + _TABS_FRAME_HEIGHT)

    def hasHeightForWidth(self) -> bool:  # noqa: N802
        return False  # Otherwise a wrapped label makes the preferred height the minimum.


def _render_chart(
    chart: Chart, inches: tuple[float, float], colours: tuple[str, str], dpi: float
) -> Any:
    """Rasterise `chart`, on any thread. `colours` are the background and the foreground."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure = create_figure(chart, inches, *colours)
    figure.set_dpi(dpi)
    FigureCanvasAgg(figure).draw()
    return figure


def _save_chart(chart: Any, inches: tuple[float, float], path: Path, *, overwrite: bool) -> None:
    figure = create_figure(chart, inches, "white", "black")
    with open_output(path, overwrite=overwrite) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=200)
