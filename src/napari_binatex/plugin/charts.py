"""The charts of the widgets. Each `plot_` function draws on a matplotlib Figure.

Margins are fixed, since an automatic layout would triple the time of every redraw.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..autologistic.fitting import Fit
from ..cooccurrence.relations import Relation, get_stencil_layout
from ..io.units import format_unit

if TYPE_CHECKING:
    from ..layers.compare_layers import Comparison

type Chart = Callable[[Any], None]
_BLUE, _ORANGE, _GREY = "#3d9be9", "#f08a24", "#8a8a8a"
_MAX_LEGEND_ENTRIES = 6
_FONT_SIZE = 8
_MAX_SIZE_BINS = 24
# The areas of the dots of the rarest and the commonest neighbourhood, in square points.
_DOT_AREAS = (4, 110)


def create_figure(
    chart: Chart, inches: tuple[float, float], background: str, foreground: str
) -> Any:
    """Draw `chart` on a new Figure, without changing rcParams, which all threads share."""
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    chart(figure := Figure(inches, facecolor=background))
    for axes in figure.axes:
        axes.set_facecolor(background)
        axes.spines[:].set_color(foreground)
        axes.tick_params(colors=foreground, labelsize=_FONT_SIZE)
    for text in figure.findobj(Text):
        text.set(color=foreground, fontsize=_FONT_SIZE, parse_math=False)
    return figure


def plot_prop_and_tx(figure: Any, fitted: Fit) -> None:
    """Draw Rulloni's Figure 2: the observed and the modelled probability of each neighbourhood."""
    axes = figure.add_axes((0.15, 0.21, 0.82, 0.67))
    indices, is_observed = np.arange(81), fitted.totals > 0
    axes.plot(indices, fitted.tx, color=_BLUE, linewidth=1, label="tx (model)")
    counts = fitted.totals[is_observed]
    min_area, max_area = _DOT_AREAS
    axes.scatter(
        indices[is_observed],
        fitted.prop[is_observed],
        min_area + (max_area - min_area) * counts / counts.max(initial=1),
        color=_ORANGE,
        alpha=0.8,
        linewidths=0,
        zorder=3,
        clip_on=False,
        label="prop (area: count)",
    )
    unobserved_label = f"unseen ({np.count_nonzero(~is_observed)})"
    axes.plot(
        indices[~is_observed],
        fitted.prop[~is_observed],
        "x",
        color=_GREY,
        markersize=3,
        label=unobserved_label,
    )
    axes.set(xlabel="neighbourhood j", ylabel="P(foreground)", xlim=(-1, 81), ylim=(-0.04, 1.04))
    axes.set(xticks=[0, 27, 54, 80], yticks=[0, 0.5, 1])
    figure.legend(
        loc="upper center",
        ncols=3,
        fontsize=_FONT_SIZE,
        frameon=False,
        columnspacing=0.8,
        handletextpad=0.3,
        handlelength=1.2,
    )


def plot_comparison_curves(figure: Any, comparison: Comparison, phase: float, axis: str) -> None:
    """Draw one phase's two curves along an axis, and the foreground's prop, for each texture."""
    two_point_axes = figure.add_axes((0.15, 0.55, 0.32, 0.29))
    lineal_path_axes = figure.add_axes((0.65, 0.55, 0.32, 0.29))
    prop_axes = figure.add_axes((0.15, 0.14, 0.82, 0.23))
    curves = comparison.curves
    curves = curves[(curves["phase"] == phase) & (curves["axis"] == axis)]
    units = curves["unit"].unique()
    names = list(comparison.prop)
    lines = []
    for index, name in enumerate(names):
        texture_curves = curves[curves["texture"] == name]
        # Lengths in µm and in pixels cannot share an axis, so mixed units are plotted as steps.
        distances = (
            texture_curves["distance"] if len(units) == 1 else np.arange(len(texture_curves))
        )
        style = {"color": f"C{index}", "linewidth": 1}
        two_point_axes.plot(distances, texture_curves["two_point"], **style)
        lines += lineal_path_axes.plot(distances, texture_curves["lineal_path"], **style)
        prop_axes.plot(comparison.prop[name].to_numpy(), **style)
    distance_label = f"distance ({get_unit_symbol(units[0] if len(units) == 1 else 'pixel')})"
    two_point_axes.set(xlabel=distance_label, ylabel="two-point S₂")
    lineal_path_axes.set(xlabel=distance_label, ylabel="lineal path")
    prop_axes.set(xlabel="neighbourhood j", ylabel="prop")
    for axes in (two_point_axes, lineal_path_axes, prop_axes):
        axes.locator_params(nbins=3)
    figure.legend(
        lines[:_MAX_LEGEND_ENTRIES],
        [_elide_name(name) for name in names[:_MAX_LEGEND_ENTRIES]],
        loc="upper center",
        ncols=2,
        frameon=False,
        fontsize=_FONT_SIZE,
        labelspacing=0.1,
        columnspacing=0.8,
        handlelength=1,
    )


def plot_size_histogram(figure: Any, sizes: pd.DataFrame, unit: str, min_bin_width: float) -> None:
    """Draw the volume-weighted diameters of the rows `sizes`, and outline those of an example.

    Small diameters are far apart on a grid, so narrower bins than `min_bin_width` would be empty.
    """
    axes = figure.add_axes((0.17, 0.26, 0.8, 0.69))
    max_diameter = sizes["diameter"].max()
    bin_width = min_bin_width * np.ceil(max_diameter / min_bin_width / _MAX_SIZE_BINS).clip(1)
    # The offset keeps whole numbers of voxels off the edges.
    edges = np.arange(max_diameter // bin_width + 3) * bin_width - min_bin_width / 4
    for is_example, rows in sizes.groupby("is_example"):
        weights = rows["volume_fraction"] / rows["volume_fraction"].sum()
        heights = 100 * np.histogram(rows["diameter"], edges, weights=weights)[0]
        style = {"color": _ORANGE, "label": "example"} if is_example else {"color": _BLUE}
        axes.stairs(heights, edges, fill=not is_example, **style)
    axes.set(xlabel=f"diameter ({get_unit_symbol(unit)})", ylabel="% of the phase")
    axes.set_xlim(left=0)
    axes.locator_params(nbins=5)
    if sizes["is_example"].any():
        axes.legend(frameon=False, fontsize=_FONT_SIZE)


def _elide_name(name: str) -> str:
    """Elide the middle of a long name, keeping the layer and its label or index."""
    return name if len(name) <= 20 else f"{name[:9]}…{name[-10:]}"


def get_unit_symbol(name: str) -> str:
    """Shorten a unit's name, as "micrometer" to "µm"."""
    return "px" if name == "pixel" else format_unit(name)


def plot_matrix_and_stencils(
    figure: Any, counts: np.ndarray, relation: Relation, title: str
) -> None:
    matrix_axes, stencil_axes = (
        figure.add_axes((0.1, 0.15, 0.42, 0.72)),
        figure.add_axes((0.57, 0.15, 0.42, 0.72)),
    )
    matrix_axes.imshow(np.sqrt(counts.sum(0)), cmap="magma", interpolation="nearest")
    matrix_axes.set_title(title)
    matrix_axes.locator_params(nbins=3, integer=True)
    stencil = get_stencil_layout(relation)
    for index, taps in enumerate(np.split(stencil.taps, stencil.tap_starts[1:-1])):
        _, rows, columns, weights = taps[taps[:, 3] > 0].T
        sizes = (70 / (2 * stencil.radius + 1)) ** 2 * weights / weights.max()
        stencil_axes.scatter(
            columns, -rows, sizes, f"C{index}", marker="s", alpha=0.75, linewidths=0
        )
    limits = (-stencil.radius - 0.6, stencil.radius + 0.6)
    stencil_axes.set(xlim=limits, ylim=limits, xticks=[], yticks=[], aspect="equal")
    stencil_axes.set_title(f"stencils of {relation.name}")
