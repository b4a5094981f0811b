"""Conditioning data from layers: known cells, guides, and holes that are drawn as shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
from napari.layers import Image, Labels, Layer, Points, Shapes

from ..core.image_stack import Array, load_array
from ..core.phases import MAX_AUTO_PHASES, find_distinct_values
from ..core.progress import report_skipped
from ..synthesis.guides import convert_to_float
from .annotation import new_mask
from .binarize_layer import Binarization, Foreground, was_binarized
from .georeferencing import create_map_grid, get_section
from .layer_view import ImageLayers, LayerView, get_full_resolution, list_layers
from .transforms import compute_world_matrices, extract_transform

# The phases of a model, or of a binarized exemplar: background and foreground.
BINARY_PHASES = (False, True)
# In cells. Far above the rounding error of map coordinates, and far below their precision.
_EDGE_OFFSET = 1e-6
# Names of the features that hold the points' values by default, in order of priority.
_DEFAULT_FEATURES = ("value", "facies")
_MAX_VALUES_IN_MESSAGE = 8
_ELLIPSE_VERTEX_COUNT = 256
# A grid that is fitted to points extends this fraction of their extent beyond them.
_FITTED_GRID_MARGIN = 0.05
# By number of axes: the range of its longer horizontal side, in cells, within which the cell size
# is kept; and that side's length with a new cell size.
_FITTED_GRID_LENGTHS = {2: (16, 2048, 256), 3: (16, 320, 128)}


@dataclass(frozen=True)
class PointData:
    """Wells or samples, located on a grid.

    Attributes
    ----------
    cells : (points, axes) int array
        Each point's index along the grid's last axes. A point is repeated along any earlier axis,
        so 2-D points are vertical wells in a volume.
    is_inside : bool array
        Whether each point is inside the grid.
    values : Series or None
        Each point's number or name, if the points have values.
    shape : tuple of int
        The grid's shape.
    """

    cells: np.ndarray
    is_inside: np.ndarray
    values: pd.Series | None
    shape: tuple[int, ...]

    @classmethod
    def from_layer(
        cls,
        points: Points,
        shape: tuple[int, ...],
        grid: LayerView | None,
        feature: str | None = "auto",
    ) -> PointData:
        """Locate `points`, as napari draws them, in `shape` cells from the first of `grid`."""
        coordinates, is_on_plane = locate_points(points, len(shape), grid)
        cells = np.rint(coordinates).astype(int)
        is_inside = is_on_plane & ((cells >= 0) & (cells < shape[-cells.shape[1] :])).all(1)
        if len(cells) and not is_inside.any():
            raise ValueError(
                f"All {len(cells)} points of {points.name} are outside the grid of shape {shape}, "
                f"such as the one at cell {cells[0].tolist()}. Check their coordinates and units, "
                f"or fit the grid to them."
            )
        name = find_value_feature(points.features) if feature == "auto" else feature
        if name is not None and name not in points.features:
            raise ValueError(
                f"{points.name} has no feature {name!r}, only {list(points.features)}."
            )
        return cls(
            cells, is_inside, None if name is None else clean_feature(points.features[name]), shape
        )

    def rasterize(
        self,
        facies: Mapping[Any, Any] | None = None,
        pooling: Literal["mean", "mode"] | None = None,
    ) -> np.ma.MaskedArray:
        """Return a grid of the points' values, or True if they have none, masked elsewhere.

        `facies` maps names or codes to numbers. Points in the same cell must have the same value,
        unless `pooling` combines them. Skipped points are reported.
        """
        values = pd.Series(True, range(len(self.cells))) if self.values is None else self.values
        has_value = values.notna().to_numpy()
        is_valid = self.is_inside & has_value
        cells, cell_indices = np.unique(self.cells[is_valid], axis=0, return_inverse=True)
        groups = pd.Series(_map_facies(values[is_valid], facies or {})).groupby(cell_indices)
        if pooling is None and (has_conflict := groups.nunique().to_numpy() > 1).any():
            raise ValueError(
                f"Two known points in cell {cells[has_conflict][0].tolist()} have different "
                f"values. Remove one, use smaller cells, or pool the points in each cell "
                f"(pool_wells=True)."
            )
        if pooling == "mode":
            cell_values = groups.agg(lambda group: group.value_counts(sort=False).idxmax())
        else:
            cell_values = groups.mean() if pooling == "mean" else groups.first()
        known = np.ma.masked_array(np.zeros(self.shape, cell_values.to_numpy().dtype), True)
        known[..., *cells.T] = cell_values.to_numpy()
        if outside_count := np.count_nonzero(~self.is_inside):
            report_skipped(f"{outside_count} of {len(values)} points are outside the grid.")
        if missing_count := np.count_nonzero(self.is_inside & ~has_value):
            report_skipped(f"{missing_count} of {len(values)} points have no value.")
        return known


def locate_points(
    points: Points, ndim: int, grid: LayerView | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's fractional cell index, and whether it is on the plane of `grid`."""
    if grid is None:
        (points_to_world,) = compute_world_matrices(points)
        grid_to_world = np.eye(points.ndim + 1)
    else:
        grid_to_world, points_to_world = compute_world_matrices(grid.layer, points)
    # As in the viewer, axes are matched from the last.
    shared_ndim = min(len(grid_to_world), len(points_to_world)) - 1
    shared_rows = slice(-shared_ndim - 1, None)
    world_to_grid = np.linalg.inv(grid_to_world[shared_rows, shared_rows])[:-1]
    homogeneous = np.column_stack([points.data, np.ones(len(points.data))])
    world_points = homogeneous @ points_to_world[shared_rows].T
    # A cell includes its west, south and bottom edges, so points are offset slightly east, north
    # and up. The row coordinate increases southwards.
    direction = np.ones(shared_ndim)
    direction[-2] = -1
    offset = _EDGE_OFFSET * np.sign(world_to_grid[:, :-1] @ direction)
    indices = world_points @ world_to_grid.T + offset

    is_on_plane = np.ones(len(indices), bool)
    if grid is None:
        return indices[:, -ndim:], is_on_plane
    axis_offset = grid.layer.ndim - shared_ndim
    for axis, index in zip(grid.leading_axes, grid.index, strict=False):
        if axis >= axis_offset:
            is_on_plane &= np.rint(indices[:, axis - axis_offset]) == index
    columns = [axis - axis_offset for axis in grid.axes if axis >= axis_offset]
    return indices[:, columns if len(columns) > 1 else [-2, -1]], is_on_plane


def align_guides(view: LayerView, guides: ImageLayers | None, role: str) -> list[Array]:
    """Return each channel of the layers `guides` on the planes of `view`."""
    arrays = []
    for layer in [] if guides is None else list_layers(guides):
        data = get_full_resolution(layer, role)
        channels = [layer]
        is_rgb = data.ndim > layer.ndim
        if is_rgb or np.ma.isMaskedArray(data):  # Alignment takes one channel, and drops masks.
            keywords = LayerView(layer, "all").get_transform()
            channels = [
                Image(convert_to_float(channel), rgb=False, contrast_limits=(0, 1), **keywords)
                for channel in (np.moveaxis(data, -1, 0)[:3] if is_rgb else [data])
            ]
        arrays += [view.align_mask(channel, role) for channel in channels]
    return arrays


def list_layer_names(layers: ImageLayers | None) -> list[str] | None:
    return None if layers is None else [layer.name for layer in list_layers(layers)]


def rasterize_shapes(shapes: Shapes, image: Layer) -> Labels:
    """Return a mask of the pixels of `image` whose centres the shapes cover in the viewer.

    Lines and paths have their edge width. Shapes with fewer axes apply to every plane.
    """
    from skimage.measure import grid_points_in_poly

    mask = new_mask(image)
    mask.name = shapes.name
    ndim = min(shapes.ndim, image.ndim)
    image_to_world, shapes_to_world = compute_world_matrices(image, shapes)
    shared = slice(-ndim - 1, None)
    matrix = (np.linalg.inv(image_to_world[shared, shared]) @ shapes_to_world[shared])[:-1]
    lengths = np.array(mask.data.shape[-ndim:])
    for vertices, shape_type, width in zip(
        shapes.data, shapes.shape_type, shapes.edge_width, strict=True
    ):
        # A shape lies in the two axes along which it extends furthest, by default the last.
        axes = np.sort(np.argsort(np.ptp(vertices, axis=0)[-ndim:], kind="stable")[-2:])
        for outline in _list_outlines(vertices, shape_type, width, axes + shapes.ndim - ndim):
            indices = outline @ matrix[:, :-1].T + matrix[:, -1]
            starts = np.rint(indices.min(0)).astype(int).clip(0)
            stops = np.minimum(np.rint(indices.max(0)).astype(int) + 1, lengths)
            if (stops > starts).all():
                # The offset gives a pixel on an edge to one side only, so a box keeps its size.
                corners = (indices - starts)[:, axes] - 100 * _EDGE_OFFSET
                inside = grid_points_in_poly((stops - starts)[axes], corners)
                box = (..., *map(slice, starts.tolist(), stops.tolist()))
                other_axes = tuple(set(range(ndim)) - set(axes))
                mask.data[box] = mask.data[box] | np.expand_dims(inside, other_axes)
    return mask


def _list_outlines(
    vertices: np.ndarray, shape_type: str, width: float, axes: np.ndarray
) -> list[np.ndarray]:
    """Return the polygons that make up one of napari's shapes, which lies in two `axes`."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    if shape_type == "ellipse":  # Its vertices are the corners of its bounding box.
        return [vertices.mean(0) + circle @ np.diff(vertices[:3], axis=0) / 2]
    if shape_type not in ("line", "path"):
        return [vertices]
    outlines = []
    for start, stop in pairwise(vertices):
        # A stadium: each half of a circle moves to one end of the segment.
        is_forward = circle @ (stop - start)[axes] > 0
        outline = np.where(is_forward[:, None], stop, start).astype(float)
        outline[:, axes] += circle * max(width, 1) / 2
        outlines.append(outline)
    return outlines


def find_value_feature(features: pd.DataFrame) -> Any:
    """Return the name of the feature that holds the values, or None if there are no features.

    That is "value" or "facies", or else the only feature, or else the only binary one.
    """
    names = {str(name).lower(): name for name in features}
    default_names = [names[name] for name in _DEFAULT_FEATURES if name in names]
    if default_names or len(names) < 2:
        return next(iter(default_names or features), None)
    binary_names = [
        name for name in features if clean_feature(features[name]).dropna().isin([0, 1]).all()
    ]
    if len(binary_names) != 1:
        raise ValueError(
            f"The known points have the features {list(features)}. Choose the one that holds "
            f"their values, or call it 'value'."
        )
    return binary_names[0]


def clean_feature(values: pd.Series) -> pd.Series:
    """Convert blanks to NaN, and numeric text, as from napari's CSV reader, to numbers."""
    values = values.astype(object).reset_index(drop=True)
    values = values.mask(values.astype(str).str.strip() == "")
    numbers = pd.to_numeric(values, errors="coerce")
    return numbers if numbers.count() == values.count() else values


def _format_values(values: Any) -> str:
    """List the first few `values`, for an error message."""
    ellipsis = "…" if len(values) > _MAX_VALUES_IN_MESSAGE else ""
    return ", ".join(map(str, values[:_MAX_VALUES_IN_MESSAGE])) + ellipsis


def _map_facies(values: pd.Series, facies: Mapping[Any, Any]) -> np.ndarray:
    """Map `values` through `facies`. An unmapped number is kept; an unmapped name is an error."""
    # Mixed with other numbers, True and False would be cast to the values 1 and 0.
    requires_all = any(isinstance(phase, bool) for phase in facies.values())
    unmapped = [
        value
        for value in values.unique().tolist()
        if value not in facies and (requires_all or isinstance(value, str))
    ]
    if unmapped:
        raise ValueError(
            f"The known points have the facies {_format_values(unmapped)}. Say which phase each "
            f"stands for: choose it, or pass facies={{{unmapped[0]!r}: 1, ...}}."
        )
    return np.array([facies.get(value, value) for value in values])


def assign_phase_labels(phases: Sequence[Any]) -> dict[int, Any]:
    """Return {label: phase}, for known cells in a Labels layer, where label 0 means unknown.

    With n phases, the labels are 1 to n. A phase that has one of those values keeps it, and the
    others take the remaining labels, largest first. So for 0 and 1, label 1 is 1 and label 2 is 0.
    """
    labels = range(1, len(phases) + 1)
    mapping = {int(phase): phase for phase in phases if phase in labels}
    unused_labels = [label for label in labels if label not in mapping]
    other_phases = sorted((phase for phase in phases if phase not in labels), reverse=True)
    mapping.update(zip(unused_labels, other_phases, strict=True))
    return dict(sorted(mapping.items()))


def format_phase_labels(phases: Sequence[Any]) -> str:
    """Describe which label stands for which phase."""
    pairs = assign_phase_labels(phases).items()
    return ", ".join(f"label {label} for {format_phase(phase)}" for label, phase in pairs)


def format_phase(phase: Any) -> str:
    """Return "foreground" or "background" for a bool, and otherwise such as "phase 2"."""
    if isinstance(phase, bool):
        return "foreground" if phase else "background"
    return f"phase {phase:g}"


def read_known_cells(
    source: PointData | LayerView,
    phases: Sequence[Any] | None,
    facies: Mapping[Any, Any] | None,
    *,
    pool_wells: bool,
) -> np.ma.MaskedArray:
    """Return the known values, masked at unknown cells: NaN in an Image, or 0 in Labels.

    `phases` are the exemplar's, or None if it is grey. `facies` replaces some of the values.
    """
    if isinstance(source, PointData):
        if source.values is None and len(source.cells) and (phases is None or len(phases) > 2):
            raise ValueError(
                "The known points have no values, which is allowed only for two phases. Give them "
                "a feature, or make the example binary."
            )
        if not pool_wells:
            return source.rasterize(facies)
        return source.rasterize(facies, "mean" if phases is None else "mode")

    values = load_array(source.read_pixels())
    if isinstance(source.layer, Image):
        known = np.ma.masked_invalid(values)
        if not np.ma.is_masked(known):
            raise ValueError(
                f"{source.names[0]} has no missing cells, so nothing is left to synthesize."
            )
        return _map_values(known, facies) if facies else known

    known = np.ma.masked_equal(values, 0)
    if phases is None and not facies:
        raise ValueError(
            "Labels can mark phases, but the example has grey values. Make it binary, or give "
            "known values as points, or as an image with NaN in the unknown cells."
        )
    phases = phases or ()
    mapping = {phase: phase for phase in phases} | assign_phase_labels(phases) | dict(facies or {})
    labels = np.unique(known.compressed()).tolist()
    if any(label not in mapping for label in labels):
        raise ValueError(
            f"Known cells are painted with {format_phase_labels(phases)}, but the layer has the "
            f"labels {_format_values(labels)}."
        )
    return _map_values(known, mapping)


def _map_values(known: np.ma.MaskedArray, mapping: Mapping[Any, Any]) -> np.ma.MaskedArray:
    """Replace the unmasked values that are keys of `mapping`."""
    is_unknown = np.ma.getmaskarray(known)
    old_values, inverse = np.unique(known.compressed(), return_inverse=True)
    new_values = np.array([mapping.get(value, value) for value in old_values.tolist()])
    result = np.ma.masked_array(np.zeros(known.shape, new_values.dtype), is_unknown.copy())
    result[~is_unknown] = new_values[inverse]
    return result


def binarize_known_cells(
    known: np.ma.MaskedArray, exemplar: LayerView | None, binarization: Binarization
) -> tuple[np.ma.MaskedArray, str]:
    """Return where `known` is foreground, and a note if that had to be inferred.

    `binarization` is the one that was applied to `exemplar`.
    """
    values = np.unique(known.compressed())
    exemplar_values = np.empty(0)
    if exemplar is not None:
        exemplar_values = find_distinct_values(exemplar.read_pixels(), None, MAX_AUTO_PHASES)
    are_exemplar_values = np.isin(values, exemplar_values).all()
    are_zero_one = np.isin(values, (0, 1)).all()
    # Any number may be a grey value, but 0 and 1 more probably denote the two phases.
    is_grey = len(exemplar_values) > MAX_AUTO_PHASES
    are_on_exemplar_scale = not are_zero_one if is_grey else are_exemplar_values
    note = ""
    if len(exemplar_values) == 2 and are_exemplar_values:
        selected = exemplar_values[:1] if "exchanged" in binarization else exemplar_values[1:]
    elif was_binarized(binarization) and are_on_exemplar_scale:
        rule = Foreground(
            binarization.get("threshold"),
            binarization.get("dark", False),
            binarization.get("foreground"),
        )
        selected = values[rule.of(values[None])[0][0] == 1] if values.size else values
    elif are_zero_one:
        selected = np.array([1])
    elif len(values) == 2:
        selected = values[1:]
        note = f" Known {values[1]:g} was taken as foreground, and {values[0]:g} as background."
    else:
        raise ValueError(
            f"The known cells have the values {_format_values(values)}, which are neither the "
            f"example's nor 0 and 1. Say what each stands for: choose it, or pass "
            f"facies={{value: True, ...}}."
        )
    return np.ma.masked_array(np.isin(known.data, selected), np.ma.getmaskarray(known)), note


def fit_grid_to_points(
    points: Points,
    shape: tuple[int, ...],
    origin: Sequence[float],
    cell_size: Sequence[float],
    reference: LayerView | None,
) -> tuple[tuple[int, ...], tuple[float, ...], tuple[float, ...]]:
    """Change the shape, origin and cell size of `create_map_grid`, so that it covers `points`.

    The cell size changes only if the grid would be tiny or huge. 2-D points keep any depth.
    """
    if not len(points.data):
        raise ValueError(f"{points.name} has no points to fit the grid to. Add some first.")
    ndim = len(shape)
    corner, sizes = np.array(origin, float), np.array(cell_size, float)
    # Each point's distance from the origin, in cells along the last axes of the grid.
    single_cell = create_map_grid((1,) * ndim, origin, cell_size, reference)
    offsets = locate_points(points, ndim, single_cell)[0]
    offsets[:, -2] *= -1  # Rows run southwards, or downwards.
    offsets += 0.5
    section = get_section(single_cell.layer.axis_labels)
    axes = {"xz": [2, 0], "yz": [2, 1], None: [2, 1, 0]}[section][-offsets.shape[1] :]
    min_length, max_length, default_length = _FITTED_GRID_LENGTHS[ndim]
    length = np.ptp(offsets[:, -2:], axis=0).max() * (1 + 2 * _FITTED_GRID_MARGIN)
    if length and not min_length <= length <= max_length:
        size = sizes[axes[-1]]
        factor = float(f"{size * length / default_length:.1g}") / size
        sizes[axes[-2:]] *= factor
        offsets[:, -2:] /= factor
    margins = np.ceil(_FITTED_GRID_MARGIN * np.ptp(offsets, axis=0)).clip(1)
    starts = np.floor(offsets.min(0)) - margins
    lengths = np.floor(offsets.max(0)) + 1 + margins - starts
    corner[axes] += starts * sizes[axes]
    fitted_shape = (*shape[: ndim - len(axes)], *lengths.astype(int).tolist())
    return fitted_shape, tuple(corner.tolist()), tuple(sizes.tolist())


def align_to_target(
    layers: ImageLayers | None, grid: LayerView | None, shape: tuple[int, ...], role: str
) -> list[Array]:
    """Return each channel of `layers` on the `shape` cells from the first of `grid`."""
    if layers is None or grid is None:
        return []
    target = Image(
        np.broadcast_to(np.uint8(0), shape),
        rgb=False,
        name="the result",
        **extract_transform(grid.layer, grid.axes[-len(shape) :]),
    )
    return align_guides(LayerView(target, "volume"), layers, role)
