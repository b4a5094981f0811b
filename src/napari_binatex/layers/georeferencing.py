"""The world coordinates of grids and points in the viewer: (z, -y, x), since rows run south.

A vertical section has (-z, x) or (-z, y), as its axis labels state. Results inherit them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Image, Layer
from napari.utils.transforms import CompositeAffine

from ..io.grids.grid import Grid, Section
from ..io.grids.parsing import find_axis_columns
from . import transforms
from .layer_job import LayerData
from .layer_view import LayerView

_SECTIONS: dict[tuple[str, ...], Section] = {("z", "x"): "xz", ("z", "y"): "yz"}
# The positions of z, y and x among the axes of a volume that extends a vertical section.
_SECTION_VOLUME_AXES: dict[tuple[str, ...], tuple[int, ...]] = {
    ("y", "z", "x"): (-2, -3, -1),
    ("x", "z", "y"): (-2, -1, -3),
}
# The key in `layer.metadata` of a grid's origin and cell size, also along the axis a plane lacks.
GRID_KEY = "origin_and_cell_size"
# The keys of `ImageData.metadata` that `layer.metadata` keeps, to be written back.
FILE_METADATA_KEYS = ("geotiff_tags", "nodata", "gdal_metadata")
# A result has other values than its source, so it does not inherit their scale and offset.
_INHERITED_KEYS = (GRID_KEY, "geotiff_tags", "nodata")
# The diameter of points, as a fraction of their extent.
_POINT_SIZE_FRACTION = 1 / 60


def get_section(axis_labels: Sequence[str]) -> Section:
    """Return the vertical section that a layer's axis labels name, or None."""
    return _SECTIONS.get(tuple(axis_labels[-2:]))


def get_grid_metadata(layer: Layer) -> dict[str, Any]:
    """Return the georeference that a result inherits; empty for a layer that is not on a map."""
    if GRID_KEY not in layer.metadata and "geotiff_tags" not in layer.metadata:
        return {}
    return {key: layer.metadata[key] for key in _INHERITED_KEYS if key in layer.metadata}


def _get_map_axes(section: Section, ndim: int) -> list[int]:
    """Return the index in (x, y, z) of each of a layer's last axes."""
    return ["xyz".index(axis) for axis in (section or "xyz")[::-1][-ndim:]]


def compute_grid_placement(grid: Grid, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the layer keywords that position a variable of `shape` on the map."""
    if grid.is_matrix:
        return {}
    size = np.array(grid.cell_size)
    # Without an origin, cells are centred on their indices, as SGeMS has it.
    centre = np.zeros(3) if grid.origin is None else grid.origin + size / 2
    axes = _get_map_axes(grid.section, len(shape))
    leading_count = len(shape) - len(axes)
    scale = [*[1.0] * leading_count, *size[axes]]
    translate = [*[0.0] * leading_count, *centre[axes]]
    translate[-2] = -(translate[-2] + (shape[-2] - 1) * scale[-2])
    placement: dict[str, Any] = {"scale": scale, "translate": translate}
    if grid.section is not None:
        placement["axis_labels"] = (*["realisation"] * leading_count, *grid.section[::-1])
    placement["metadata"] = {GRID_KEY: (grid.origin, grid.cell_size)}
    return placement


def compute_world_matrix(state: Mapping[str, Any], ndim: int) -> np.ndarray:
    """Return the affine matrix from a layer's data to the world, given the layer's state."""
    transforms = {
        key: state[key] for key in ("scale", "translate", "rotate", "shear") if key in state
    }
    affine = np.asarray(state.get("affine", np.eye(ndim + 1)))
    return affine @ CompositeAffine(ndim=ndim, **transforms).affine_matrix


def _transpose_to_map_axes(
    values: np.ndarray, matrix: np.ndarray, zyx: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Give a volume that extends a section the axes and coordinates (z, -y, x)."""
    order = [*range(values.ndim - 3), *(values.ndim + axis for axis in zyx)]
    matrix = matrix[np.ix_([*order, -1], [*order, -1])]
    matrix[-4:-2] *= -1  # Its coordinates were -z and y.
    return values.transpose(order), matrix


def convert_layer_to_grid(values: np.ndarray, state: Mapping[str, Any]) -> Grid:
    """Return a layer's values as a north-up grid: the inverse of `compute_grid_placement`.

    `state` holds the layer's name and transforms, as napari passes them to a writer.
    """
    matrix = compute_world_matrix(state, values.ndim)
    labels = tuple(state.get("axis_labels", ()))
    if labels[-3:] in _SECTION_VOLUME_AXES:
        values, matrix = _transpose_to_map_axes(values, matrix, _SECTION_VOLUME_AXES[labels[-3:]])
        labels = ()
    scale = matrix.diagonal()[:-1]
    if abs(matrix[:-1, :-1] - np.diag(scale)).max() > 1e-9 * abs(scale).min():
        raise ValueError(
            "A text grid cannot hold a layer's rotation or shear. Remove it, or save as TIFF."
        )
    # Reverse flipped axes, so that every scale is positive.
    translate = matrix[:-1, -1] + np.minimum(scale, 0) * np.subtract(values.shape, 1)
    values = np.flip(values, tuple(np.flatnonzero(scale < 0)))
    scale = abs(scale)
    centre = translate.copy()
    centre[-2] = -translate[-2] - (values.shape[-2] - 1) * scale[-2]

    section = get_section(labels)
    stored_origin, stored_size = state.get("metadata", {}).get(GRID_KEY, (None, (1, 1, 1)))
    axes = _get_map_axes(section, values.ndim)
    size = np.array(stored_size, float)
    size[axes] = scale[-len(axes) :]
    origin = np.array(stored_origin or (0, 0, 0), float)
    origin[axes] = (centre - scale / 2)[-len(axes) :]
    # Rounded, so that a corner read from a file is written back unchanged.
    corner = tuple(
        float(f"{value:.15g}") if abs(value) > 1e-9 * cell_length else 0.0
        for value, cell_length in zip(origin, size, strict=True)
    )
    is_on_indices = not centre.any() and (size == 1).all() and stored_origin is None
    has_origin = translate.any() and not is_on_indices
    variables = {state.get("name", ""): values}
    return Grid(variables, corner if has_origin else None, tuple(size.tolist()), section)


class UnnamedColumnsError(ValueError):
    """The names of a table's columns do not identify the coordinates."""

    def __init__(self, message: str, table: pd.DataFrame) -> None:
        super().__init__(message)
        self.table = table


def find_coordinate_column(table: pd.DataFrame, axis: str) -> str | None:
    """Return the one column whose name identifies it as `axis`: "x", "y" or "z"."""
    columns = find_axis_columns(table, axis)
    return columns[0] if len(columns) == 1 else None


def create_points_layer_data(
    table: pd.DataFrame,
    name: str,
    x: str | None = None,
    y: str | None = None,
    z: str | None = "auto",
) -> LayerData:
    """Return points at (-y, x) or (z, -y, x), with the other columns as their features."""
    x = x or find_coordinate_column(table, "x")
    y = y or find_coordinate_column(table, "y")
    if x is None or y is None:
        raise UnnamedColumnsError(
            f"The columns of {name} are {list(table)}, which does not say which are x and y. "
            f"Choose them with File > IO Utilities > Open points, or pass x= and y= to "
            f"napari_binatex.layers.read_points.",
            table,
        )
    if z == "auto":
        z = find_coordinate_column(table.drop(columns=[x, y], errors="ignore"), "z")
        if z is not None and table[z].nunique() < 2:  # The points lie in one plane.
            table = table if table[z].any() else table.drop(columns=z)
            z = None
    columns = [y, x] if z is None else [z, y, x]
    if len(set(columns)) < len(columns):
        raise ValueError(
            f"Each coordinate needs a column of its own, but they are {columns[::-1]}."
        )
    coordinates = np.column_stack([_parse_coordinate(table, column, name) for column in columns])
    coordinates[:, -2] *= -1
    features = table.drop(columns=columns)
    size = np.ptp(coordinates[:, -2:], axis=0).max() * _POINT_SIZE_FRACTION or 1.0
    state = {"name": name, "features": features, "size": size, **_create_point_style(features)}
    return coordinates, state, "points"


def _parse_coordinate(table: pd.DataFrame, column: str, name: str) -> np.ndarray:
    """Return a column as finite numbers, or raise ValueError for the first row without one."""
    if column not in table:
        raise ValueError(f"{name} has no column {column!r}. Its columns are {list(table)}.")
    values = pd.to_numeric(table[column], errors="coerce").to_numpy(float)
    if (is_invalid := ~np.isfinite(values)).any():
        row = int(is_invalid.argmax())
        raise ValueError(
            f"Point {row + 1} of {name} has '{table[column].iloc[row]}' for its coordinate "
            f"{column}, which must be a number. Correct or remove that row."
        )
    return values


def _create_point_style(features: pd.DataFrame) -> dict[str, Any]:
    """Colour by the last column, which is the measured one in most files."""
    style: dict[str, Any] = {"face_color": "orange", "border_color": "red"}
    if features.columns.empty:
        return style
    values = features.iloc[:, -1]
    if pd.api.types.is_numeric_dtype(values) and np.isfinite(values).all() and values.nunique() > 1:
        # Grey, like grids, so that a point with the value of its cell has the same colour.
        grey = (values - values.min()) / (values.max() - values.min())
        style["face_color"] = np.column_stack([grey, grey, grey, np.ones(len(values))])
    return style | {"border_width": 0.2}


def infer_grid(view: LayerView) -> Grid:
    """Return the origin and cell size with which the view's plane or volume would be saved."""
    transform = transforms.extract_transform(view.layer, view.axes)
    # A 2-D image has no cell size along z, so its cells are assumed to be cubes.
    cubic_cells = {GRID_KEY: (None, (min(view.spacing),) * 3)}
    state = {
        "translate": transform["translate"],
        "axis_labels": transform["axis_labels"],
        "scale": view.spacing,
        "metadata": cubic_cells | get_grid_metadata(view.layer),
    }
    return convert_layer_to_grid(np.broadcast_to(0, view.shape[-view.ndim :]), state)


def create_map_grid(
    shape: tuple[int, ...],
    origin: Sequence[float] | None,
    cell_size: Sequence[float] | None,
    reference: LayerView | None,
) -> LayerView:
    """Return a view that is positioned like a GSLIB grid with this `origin` and `cell_size`.

    The units, and the default cell size, are those of `reference`.
    """
    if cell_size is None:
        cell_size = (1, 1) if reference is None else infer_grid(reference).cell_size
    cell_size = _check_coordinates("cell_size", cell_size)
    origin = _check_coordinates("origin", (0, 0) if origin is None else origin)
    section = None
    if reference is not None and len(shape) == 2:
        section = get_section(reference.layer.axis_labels)
    grid = Grid(
        {}, origin=(*origin, 0.0)[:3], cell_size=(*cell_size, min(cell_size))[:3], section=section
    )
    keywords = compute_grid_placement(grid, shape)
    if reference is not None:
        keywords["units"] = [reference.unit] * len(shape)
    return _create_placeholder_view(keywords)


def extrude_grid(view: LayerView, depth_spacing: float) -> LayerView:
    """Return a 3-D view whose first plane is aligned with the 2-D `view`."""
    layer = view.layer
    keywords = transforms.extract_transform(layer, view.axes, leading_ndim=1)
    keywords["scale"] = [keywords["scale"][0] * depth_spacing, *keywords["scale"][1:]]
    keywords["units"][0] = view.unit
    section = get_section(keywords["axis_labels"])
    keywords["axis_labels"][0] = depth_label = {"xz": "y", "yz": "x", None: "z"}[section]
    keywords["metadata"] = metadata = get_grid_metadata(layer)
    origin, _ = metadata.get(GRID_KEY, (None, None))
    if view.leading_axes and transforms.is_spatial_axis(layer, view.leading_axes[-1]):
        keywords["translate"][0] = layer.translate[view.leading_axes[-1]]
    elif origin is not None:
        keywords["translate"][0] = origin["xyz".index(depth_label)] + depth_spacing / 2
    return _create_placeholder_view(keywords)


def _check_coordinates(name: str, values: Sequence[float]) -> tuple[float, ...]:
    array = np.asarray(values)
    if array.shape not in ((2,), (3,)) or array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be (x, y) or (x, y, z), not {values!r}.")
    return tuple(array.astype(float).tolist())


def _create_placeholder_view(keywords: dict[str, Any]) -> LayerView:
    """Return a view that only carries a transform, for a grid that has no layer yet."""
    data = np.zeros([2] * len(keywords["scale"]), np.uint8)
    return LayerView(Image(data, rgb=False, **keywords), "volume")


def get_flipped_axes(view: LayerView) -> tuple[int, ...]:
    """Return the axes along which a grid's vertical section is reversed relative to a volume.

    A section has its top in the first row and north on the right. The indices of a volume start
    at the bottom and in the north.
    """
    if not get_grid_metadata(view.layer):
        return ()
    section = get_section(view.layer.axis_labels)
    return {"xz": (-2,), "yz": (-2, -1), None: ()}[section]
