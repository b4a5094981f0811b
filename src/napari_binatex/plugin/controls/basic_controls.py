"""Factories for the controls, layouts and file dialogs that the widgets share.

Every control takes a tooltip, and displays user-supplied text as plain text.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from magicgui.widgets import CheckBox, ComboBox, Container, Label, LineEdit, PushButton, Select
from psygnal import Signal
from qtpy.QtCore import QEvent, Qt
from qtpy.QtGui import QIcon, QPainter, QPixmap
from qtpy.QtWidgets import (
    QComboBox,
    QFileDialog,
    QFrame,
    QLabel,
    QMessageBox,
    QScrollArea,
    QSizePolicy,
    QWidget,
)
from superqt import QCollapsible

TABLE_FILES = "CSV table (*.csv)"
NO_RESULT = "There is no result yet."
_MIN_LABEL_WIDTH = 96
_MIN_SCROLL_AREA_SIZE = (330, 60)
_SPACING = 4
_ICON_SIZE = 16
_TOGGLE_STYLE = "QPushButton {text-align: left; background: transparent; padding: 2px 0}"
# A translucent grey, which is visible in every theme.
_HEADING_STYLE = (
    "QLabel {font-weight: bold; padding: 3px 0 2px 0;"
    " border-bottom: 1px solid rgba(128, 128, 128, 110)}"
)


def get_qt_widget(control: Any) -> Any:
    """Return the Qt widget of a magicgui control, or `control` if it is one."""
    return control if isinstance(control, QWidget) else control.native


def get_preferred_height(widget: QWidget, width: int) -> int:
    """Return the height at which `widget` shows all its content, with text wrapped to `width`."""
    return (
        widget.heightForWidth(width) if widget.hasHeightForWidth() else widget.sizeHint().height()
    )


def limit_width(box: QComboBox) -> None:
    """Prevent a long item from widening the dock."""
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.setMinimumContentsLength(6)
    box.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)


def create_combo_box(label: str, choices: Mapping[str, Any], tooltip: str) -> ComboBox:
    box = ComboBox(label=label, choices=list(choices.items()), tooltip=tooltip)
    limit_width(box.native)
    return box


def set_choices(box: ComboBox | Select, choices: Sequence[tuple[str, Any]]) -> None:
    """Replace the choices of `box` without emitting `changed`."""
    with box.changed.blocked():
        box.choices = lambda _: list(choices)  # Only a callable survives `reset_choices`.


def set_placeholder(line_edit: LineEdit, text: str) -> None:
    """Set the text that `line_edit` shows while it is empty."""
    line_edit.native.setPlaceholderText(text)


def create_check_box(text: str, tooltip: str, value: bool = False) -> CheckBox:
    return CheckBox(text=text, value=value, tooltip=tooltip)


class Button(PushButton):
    """A button whose tooltip gives the reason while it is disabled."""

    state_changed = Signal()

    def __init__(self, text: str, tooltip: str, reason: str) -> None:
        self.description = tooltip
        self._reason = reason
        super().__init__(text=text, tooltip=tooltip)

    @property
    def enabled(self) -> bool:
        return super().enabled

    @enabled.setter
    def enabled(self, is_enabled: bool) -> None:
        PushButton.enabled.fset(self, is_enabled)  # type: ignore[attr-defined]
        self.tooltip = self.description if is_enabled else f"{self._reason}\n{self.description}"
        self.state_changed.emit()

    def set_disabled_reason(self, reason: str | None) -> None:
        """Disable the button for `reason`, or enable it if that is None."""
        self._reason = reason or self._reason
        self.enabled = reason is None


def create_button(
    text: str,
    tooltip: str,
    action: Callable[[], Any],
    *,
    enabled: bool = True,
    reason: str = NO_RESULT,
) -> Button:
    """Return a button that calls `action`. Its tooltip shows `reason` while it is disabled."""
    control = Button(text, tooltip, reason)
    control.enabled = enabled
    control.changed.connect(action, max_args=0)
    return control


def create_heading(number: int, title: str) -> QLabel:
    """Return the underlined title of a widget's step."""
    label = QLabel(f"{number}. {title}")
    label.setIndent(0)
    label.setStyleSheet(_HEADING_STYLE)
    label.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
    return label


def create_label(text: str = "", *, is_html: bool = False, is_bold: bool = False) -> Label:
    """Return a word-wrapped label. Its text is never parsed as markup, unless `is_html`."""
    label = Label(value=text)
    qt_label = label.native
    qt_label.setTextFormat(Qt.TextFormat.RichText if is_html else Qt.TextFormat.PlainText)
    qt_label.setWordWrap(True)
    if is_bold:
        qt_label.setStyleSheet("font-weight: bold")
    qt_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    return label


def create_form(*widgets: Any, labels: bool = True, layout: str = "vertical") -> Container:
    """Lay out magicgui or Qt widgets without margins, and with aligned, plain-text labels."""
    container: Container = Container(labels=labels, layout=layout)
    container.margins = (0, 0, 0, 0)
    qt_container = container.native
    qt_container.layout().setSpacing(_SPACING)
    # Unlike the constructor, `extend` aligns the labels.
    container.extend(widget for widget in widgets if not isinstance(widget, QWidget))
    for index, widget in enumerate(widgets):
        if isinstance(widget, QWidget):
            qt_container.layout().insertWidget(index, widget)
        elif isinstance(widget, Container):
            # On PySide6, a slider would keep a closed widget alive through these unused signals.
            widget.changed.disconnect()
    for label in qt_container.findChildren(QLabel) if labels else []:
        if label.minimumWidth():  # magicgui measured it in a smaller font than napari's.
            label.setMinimumWidth(max(round(1.2 * label.minimumWidth()), _MIN_LABEL_WIDTH))
            label.setTextFormat(Qt.TextFormat.PlainText)
    return container


def create_column(*widgets: Any) -> Container:
    return create_form(*widgets, labels=False)


def create_row(*widgets: Any) -> Container:
    return create_form(*widgets, labels=False, layout="horizontal")


def replace_form(container: Container, widgets: Sequence[Any]) -> None:
    """Replace the contents of `container` with a form of `widgets`."""
    for child in list(container):
        container.remove(child)
        child.native.deleteLater()
    if widgets:
        container.append(create_form(*widgets))


def append_button(control: Any, side_button: Any) -> Container:
    """Return a row of `control` and a button or checkbox, with the label of `control`."""
    container = create_row(control, side_button)
    container.label = control.label
    return container


class ScrollArea(QScrollArea):
    """Scrolls a widget vertically, and is never taller than it."""

    def __init__(self, content: Container | QWidget) -> None:
        super().__init__()
        self.setWidget(get_qt_widget(content))
        self.setWidgetResizable(True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setMinimumSize(*_MIN_SCROLL_AREA_SIZE)

    def viewportEvent(self, event: Any) -> bool:  # noqa: N802
        if event.type() in (QEvent.Type.LayoutRequest, QEvent.Type.Resize) and self.widget():
            height = get_preferred_height(self.widget(), self.viewport().width())
            margins = self.contentsMargins()
            height += margins.top() + margins.bottom()
            self.setMaximumHeight(max(height, self.minimumHeight()))
        return super().viewportEvent(event)


def _create_grey_icon(symbol: str) -> QIcon:
    """Return an icon that is visible in every theme. superqt's own ignore napari's theme."""
    pixmap = QPixmap(_ICON_SIZE, _ICON_SIZE)
    pixmap.fill(Qt.GlobalColor.transparent)
    painter = QPainter(pixmap)
    painter.setPen(Qt.GlobalColor.gray)
    painter.drawText(pixmap.rect(), Qt.AlignmentFlag.AlignCenter, symbol)
    painter.end()
    return QIcon(pixmap)


class CollapsibleOptions(QCollapsible):
    """A form of rarely used options, initially collapsed."""

    def __init__(self, *widgets: Any) -> None:
        super().__init__(
            "More options",
            expandedIcon=_create_grey_icon("▼"),
            collapsedIcon=_create_grey_icon("▶"),
        )
        self.controls = create_form(*widgets)
        self.addWidget(self.controls.native)
        self.setDuration(0)
        for widget in (self, self.content()):
            widget.layout().setContentsMargins(0, 0, 0, 0)
        self.toggleButton().setStyleSheet(_TOGGLE_STYLE)
        self.toggleButton().setToolTip("Show or hide the options that are rarely needed.")
        self.toggled.connect(self._on_toggled)
        self.content().hide()

    def _on_toggled(self, is_expanded: bool) -> None:
        self.setText("Fewer options" if is_expanded else "More options")
        self.content().setVisible(is_expanded)  # Collapsed controls must not take the focus.


def create_planes_choice(
    extra_choices: Mapping[str, str] | None = None, *, volume: bool = False, default: str = "this"
) -> ComboBox:
    """Return a choice of the displayed plane or all planes; with `volume`, also the volume."""
    choices = {"This plane": "this", "All planes (each in 2-D)": "all"}
    tooltip = "Work on the plane that is displayed, or on every plane by itself."
    if volume:
        choices["The volume (3-D)"] = "volume"
        tooltip += " A volume takes the planes together; an axis marked as time stays apart."
    box = create_combo_box("Planes", {**choices, **(extra_choices or {})}, tooltip)
    box.value = default
    return box


def format_file_filter(title: str, suffixes: Iterable[str]) -> str:
    patterns = " ".join(f"*{suffix} *{suffix.upper()}" for suffix in suffixes)
    return f"{title} ({patterns});;All files (*)"


def prompt_save_path(parent: Any, name: str, filters: str) -> Path | None:
    """Ask for an output path. If the returned path exists, the user has agreed to replace it."""
    dialog = QFileDialog(parent, "Save", name, filters)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    # The dialog appends the suffix, so that its confirmation names the file that is written.
    dialog.setDefaultSuffix(Path(name).suffix)
    path = _run_file_dialog(dialog)
    if path is not None and path.is_dir():  # The dialog confirms only the replacement of a file.
        buttons = QMessageBox.StandardButton
        question = f"The directory {path.name} already exists. Do you want to replace it?"
        answer = QMessageBox.question(
            parent, "Save", question, buttons.Yes | buttons.No, buttons.No
        )
        return path if answer == buttons.Yes else None
    return path


def prompt_open_path(parent: Any, filters: str) -> Path | None:
    dialog = QFileDialog(parent, "Open", "", filters)
    dialog.setFileMode(QFileDialog.FileMode.ExistingFile)
    return _run_file_dialog(dialog)


def prompt_directory(parent: Any, title: str = "Choose a directory") -> Path | None:
    dialog = QFileDialog(parent, title)
    dialog.setFileMode(QFileDialog.FileMode.Directory)
    return _run_file_dialog(dialog)


def _run_file_dialog(dialog: QFileDialog) -> Path | None:
    path = Path(dialog.selectedFiles()[0]) if dialog.exec() else None
    dialog.deleteLater()
    return path
