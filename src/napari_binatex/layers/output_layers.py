"""Result layers: computing their data, their metadata and display settings, and their features."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Image, Labels

from ..core.image_stack import Array, is_lazy, load_array
from ..core.label_index import get_plane_column_names, split_tile
from ..core.options import Options
from ..core.phases import check_binary_values
from ..core.tiling import Tile, compute_with_progress, map_tiles
from ..core.validation import Rng
from ..io.file_access import PathLike
from ..io.images.ome_zarr import set_pyramid_name, write_pyramids
from .georeferencing import get_grid_metadata
from .layer_io import ORIENTATION_KEY
from .layer_view import MAX_IN_MEMORY, LayerView

# The key in `layer.metadata` whose value is the kind of result, such as "filled".
JOB_KEY = "binatex"
NO_OBJECTS_MESSAGE = "The Labels layer has no objects here. Paint some, or choose no layer."
# The key in `layer.metadata` that lists the feature columns which this plugin wrote.
_FEATURE_GROUPS_KEY = "binatex_columns"
_UNCERTAINTY_COLORMAP = {"name": "red haze", "colors": [[1, 0.2, 0.1, 0], [1, 0.2, 0.1, 0.85]]}
# napari's default contrast limits for uint8, under which the phases 0, 1 and 2 all look black.
_UINT8_LIMITS = [0, 255]


@dataclass(frozen=True)
class ResultData:
    """A computed array, or its pyramid on disk, that can be displayed without more computation."""

    levels: list[Array]
    contrast_limits: tuple[float, float]
    zarr_path: Path | None
    is_rgb: bool


def compute_results(
    view: LayerView, arrays: list[Array], store: PathLike | None = None
) -> list[ResultData]:
    """Restore the layer's axes, and compute lazy `arrays`: in memory, or if large as OME-Zarr.

    `store` is the directory for OME-Zarr results. By default they are temporary, and are deleted
    with their layers. An array with one more axis than `view.shape` is RGB, with channels first.
    """
    rgb_flags = [array.ndim > len(view.shape) for array in arrays]
    arrays = [
        view.restore_axes(array, colour=is_rgb)
        for array, is_rgb in zip(arrays, rgb_flags, strict=True)
    ]
    if any(map(is_lazy, arrays)) and arrays[0].size > MAX_IN_MEMORY:
        axes = [view.get_zarr_axes(colour=is_rgb) for is_rgb in rgb_flags]
        pyramids = write_pyramids(list(zip(arrays, axes, strict=True)), store)
        return [
            ResultData(
                pyramid.levels,
                _estimate_limits(view, pyramid.levels[-1]),
                pyramid.directory,
                is_rgb,
            )
            for pyramid, is_rgb in zip(pyramids, rgb_flags, strict=True)
        ]
    if any(map(is_lazy, arrays)):
        arrays = list(compute_with_progress(*arrays))
    return [
        ResultData([array], _estimate_limits(view, array), None, is_rgb)
        for array, is_rgb in zip(arrays, rgb_flags, strict=True)
    ]


def _estimate_limits(view: LayerView, array: Array) -> tuple[float, float]:
    """Return contrast limits, from about 256 × 256 pixels of three planes along each axis."""
    slices = tuple(
        slice(None, None, 1 + length // (256 if axis in view.plane_axes else 3))
        for axis, length in enumerate(array.shape[: len(view.full_shape)])
    )
    sample = np.ma.masked_invalid(load_array(array[slices]).astype(float)).compressed()
    low, high = (sample.min(), sample.max()) if sample.size else (0, 1)
    return float(low), float(high if high > low else low + max(abs(low), 1))


def create_image_layer(
    view: LayerView, result: ResultData, name: str, settings: dict[str, Any], **style: Any
) -> Image:
    """Return `result` aligned with the view's layer.

    `name` is the kind of result, `settings` go into the metadata, and `style` goes to napari.
    """
    style = {"contrast_limits": result.contrast_limits, **style}
    return Image(rgb=result.is_rgb, **style, **_build_layer_keywords(view, result, name, settings))


def create_labels_layer(
    view: LayerView, result: ResultData, name: str, settings: dict[str, Any], **style: Any
) -> Labels:
    """As `create_image_layer`, for a label image."""
    return Labels(**style, **_build_layer_keywords(view, result, name, settings))


def _build_layer_keywords(
    view: LayerView, result: ResultData, name: str, settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the data, name, metadata and transform of a result layer."""
    layer_name = f"{view.layer.name} {name}"
    metadata = {JOB_KEY: name, "source": view.layer.name, "note": view.format_note(), **settings}
    metadata["source_id"] = str(view.layer.unique_id)  # Unlike the name, this never changes.
    metadata |= get_grid_metadata(view.layer)
    if ORIENTATION_KEY in view.layer.metadata:
        metadata[ORIENTATION_KEY] = view.layer.metadata[ORIENTATION_KEY]
    if view.layer.ndim > 2:
        metadata["axes"] = view.axes
        metadata["planes"] = view.planes
    if view.index:
        metadata["plane"] = view.index
    if result.zarr_path:
        metadata["zarr"] = str(result.zarr_path)
        set_pyramid_name(result.zarr_path, layer_name)
    is_multiscale = len(result.levels) > 1
    return {
        "data": result.levels if is_multiscale else result.levels[0],
        "multiscale": is_multiscale,
        "name": layer_name,
        "metadata": metadata,
        **view.get_transform(),
    }


def record_options(options: Options) -> dict[str, Any]:
    """Return `options` for a result's metadata, with `rng` as "seed" and without the geometry."""
    return {
        "seed" if field.name == "rng" else field.name: getattr(options, field.name)
        for field in options.list_fields()
        if field.name not in ("ndim", "spacing")
    }


def resolve_seed(rng: Rng) -> int:
    """Return an integer seed for the metadata: `rng` itself if it is one, or else drawn from it."""
    if isinstance(rng, int | np.integer):
        return int(rng)
    return int(np.random.default_rng(rng).integers(2**31))


def copy_style(layer: Image | Labels, phases: np.ndarray | None = None) -> dict[str, Any]:
    """Return the display settings of `layer`, so that equal values look equal in a result.

    `phases` are the values of a categorical result. They replace default contrast limits.
    """
    if isinstance(layer, Labels):
        return {"colormap": layer.colormap, "opacity": layer.opacity}
    limits = list(layer.contrast_limits)
    if phases is not None and (limits == _UINT8_LIMITS or len(np.unique(phases)) <= 2):
        # Two distinct limits, even for a single phase.
        extremes = check_binary_values(np.unique([phases.min(), phases.max()]))
        limits = sorted(extremes.astype(float).tolist())
    style = {"contrast_limits": limits, "gamma": layer.gamma, "blending": layer.blending}
    if layer.rendering != "iso":  # Its threshold is valid only within the source's range.
        style["rendering"] = layer.rendering
    return style if layer.rgb else style | {"colormap": layer.colormap}


def build_uncertainty_style(uncertainty: Array, *, is_grey: bool) -> dict[str, Any]:
    """Return the display settings of a red overlay. For phases, the upper limit is always 1."""
    upper_limit = 1.0
    if is_grey:
        upper_limit = float(np.fmax.reduce(load_array(uncertainty), axis=None, initial=0)) or 1.0
    return {
        "contrast_limits": (0, upper_limit),
        "colormap": _UNCERTAINTY_COLORMAP,
        "blending": "translucent",
    }


def get_plane_columns(table: pd.DataFrame) -> list[str]:
    """Return the names of the columns that hold a row's plane or volume index."""
    return [name for name in table if re.fullmatch(r"plane(_\d+)?", name)]


def insert_plane_columns(table: pd.DataFrame, view: LayerView) -> pd.DataFrame:
    """Insert `view.index` as the first columns of `table`, if the view selects a single plane."""
    for position, name in enumerate(get_plane_column_names(len(view.index))):
        table.insert(position, name, view.index[position])
    return table


def map_object_values(
    labels: Array, table: pd.DataFrame, values: np.ndarray, background: Any, ndim: int = 2
) -> Array:
    """Replace each label by the entry of `values` for its row, matching any plane columns."""
    plane_indices = table[get_plane_columns(table)].to_numpy().T
    leading_shape = labels.shape[:-ndim] if len(plane_indices) else ()
    if leading_shape:
        row_planes = np.ravel_multi_index(plane_indices, leading_shape)
    else:
        row_planes = np.zeros(len(table), int)
    order = np.lexsort((table["label"], row_planes))
    row_planes = row_planes[order]
    row_labels = table["label"].to_numpy()[order]
    values = values[order]

    def map_tile(tile: Tile, block: np.ndarray) -> np.ndarray:
        result = np.full(block.shape, background, values.dtype)
        for flat_index, block_index, _ in split_tile(tile, ndim, leading_shape):
            plane = block[block_index]
            start, stop = row_planes.searchsorted([flat_index, flat_index + 1])
            if start < stop:
                plane_labels = row_labels[start:stop]
                rows = plane_labels.searchsorted(plane).clip(max=stop - start - 1)
                has_row = plane_labels[rows] == plane
                np.copyto(result[block_index], values[start:stop][rows], where=has_row)
        return result[None]

    return map_tiles(map_tile, labels, halo=0, dtype=values.dtype, output_count=1)[0]


def select_displayed_rows(table: pd.DataFrame, view: LayerView) -> pd.DataFrame:
    """Index `table` by label. If a label has rows for several planes, keep the displayed plane."""
    if table["label"].duplicated().any():
        table = table[(table[get_plane_columns(table)] == np.array(view.slider_index)).all(axis=1)]
    return table.set_index("label")


def write_features(layer: Labels, groups: Mapping[str, pd.DataFrame]) -> None:
    """Write named groups of columns, indexed by label, into `layer.features`.

    Each replaces the previous group of its name. All other columns are kept, and the user's
    columns are never overwritten.
    """
    group_columns = layer.metadata.setdefault(_FEATURE_GROUPS_KEY, {})
    stale_columns = [column for name in groups for column in group_columns.get(name, [])]
    features = _index_by_label(layer.features.drop(columns=stale_columns, errors="ignore"))
    for name, group in groups.items():
        renamed = group.rename(
            columns={column: _make_unique_name(column, features.columns) for column in group}
        )
        features = features.join(renamed, how="outer") if len(features.columns) else renamed
        group_columns[name] = list(renamed)
    layer.features = features.rename_axis("index").reset_index()


def read_feature_group(layer: Labels, name: str) -> pd.DataFrame:
    """Return the remaining columns of a group that `write_features` wrote."""
    columns = layer.metadata.get(_FEATURE_GROUPS_KEY, {}).get(name, [])
    return _index_by_label(layer.features).filter(columns)


def _index_by_label(features: pd.DataFrame) -> pd.DataFrame:
    # Without an `index` column, napari assigns row k to label k.
    numeric = features.select_dtypes("number")
    key = next((name for name in ("index", "label") if name in numeric), None)
    indexed = features.set_index(features[key].to_numpy() if key else features.index)
    return indexed.drop(columns="index", errors="ignore")


def _make_unique_name(name: str, existing_names: pd.Index) -> str:
    while name in existing_names:
        name += "_texture"
    return name
