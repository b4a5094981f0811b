"""Texture measurements of layers: co-occurrence and radiomics tables, feature maps and matrices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Image, Labels, Layer

from ..cooccurrence import matrices, regionprops, texture_maps
from ..cooccurrence.quantization import DEFAULT_LEVELS, choose_levels, resolve_channel_ranges
from ..cooccurrence.relations import Relation
from ..core.boxes import find_bounding_box
from ..core.image_stack import Array, ImageStack, is_lazy
from ..core.progress import progress_range, track_progress
from ..core.validation import check_integer
from ..io.file_access import PathLike
from ..io.images.image_data import find_axis_permutation
from ..io.images.masks import align_mask
from ..io.units import format_unit
from ..radiomics.radiomics_options import RadiomicsOptions
from .layer_io import ORIENTATION_KEY, convert_layer_to_image
from .layer_job import Job, layer_function
from .layer_view import ImageLayers, LayerView, Planes, unwrap_layer
from .output_layers import (
    NO_OBJECTS_MESSAGE,
    ResultData,
    compute_results,
    create_image_layer,
    get_plane_columns,
    insert_plane_columns,
    map_object_values,
    read_feature_group,
    record_options,
    select_displayed_rows,
    write_features,
)

MAX_COMPONENTS = 50


@layer_function
def measure(
    image: ImageLayers,
    labels: Layer | None = None,
    *,
    planes: Planes = "this",
    components: int = 0,
    **options: Any,
) -> Job[pd.DataFrame]:
    """Measure each object's texture, and add the table to the Labels layer's features.

    Parameters
    ----------
    image : layer, or layers that are its channels
        Their columns end in their names. So do those in the features, once a second image has
        been measured on the same objects.
    labels : Labels layer, optional
        By default the whole image is one object.
    planes : {"this", "all", "volume"}
        The displayed plane, each plane in 2-D, or each volume in 3-D.
    components : int
        Add this many principal components of `TextureDescriptor`, as `texture_pc1` and so on.
        They are fitted to these objects, and are not comparable between tables.
    **options
        Those of `napari_binatex.measure`. The `spacing` is by default the layer's.

    Returns
    -------
    pandas.DataFrame
        As from `napari_binatex.measure`. `attrs` also has the `unit` of its lengths.

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image, Labels
    >>> import napari_binatex as bt
    >>> image = Image(np.random.default_rng(0).random((8, 20, 20)), scale=(2, 1, 1))
    >>> cells = Labels(np.ones((8, 20, 20), int), scale=image.scale)
    >>> bt.layers.measure(image, cells, planes="volume")["volume"].tolist()
    [6400.0]
    """
    view = LayerView(image, planes)
    labels = unwrap_layer(labels)
    objects, alignment_note = _align_objects(view, labels)
    layer_ids = [str(layer.unique_id) for layer in view.layers]
    names = _deduplicate_names(view.names)
    options = _add_geometry(view, options)
    table_progress = 0.1 if check_integer("components", components, 0, MAX_COMPONENTS) else 1.0

    def compute() -> pd.DataFrame:
        channel_options: dict[str, Any] = {"channel_axis": view.channel_axis}
        if view.channel_axis == 0:
            channel_options["channel_names"] = names
            if options.get("value_range") is None and options.get("bin_width") is None:
                # The default range depends on the dtype, so it is found before stacking.
                stacks = (ImageStack.from_array(pixels, "none") for pixels in view.get_channels())
                channel_options["value_range"] = [
                    resolve_channel_ranges(stack, objects, None, stretch_dim=True)[0]
                    for stack in stacks
                ]
        with progress_range(0, table_progress):
            table = regionprops.measure(view.read_pixels(), objects, **options | channel_options)
        if table.empty:
            raise ValueError(NO_OBJECTS_MESSAGE)
        if components:
            with progress_range(table_progress, 1 - table_progress):
                _insert_components(table, view, objects, components, options)
        return _annotate_table(table, view, options["spacing"], alignment_note)

    def update_features(table: pd.DataFrame) -> pd.DataFrame:
        if isinstance(labels, Labels):
            images = dict(zip(layer_ids, names, strict=True))
            rows = select_displayed_rows(table, view)
            channel_columns = regionprops.group_channel_columns(list(rows), names)
            _write_measurements(labels, rows, images, channel_columns)
            labels.metadata.update(table.attrs)
        return table

    return Job(compute, update_features)


@layer_function
def compute_radiomics(
    image: Layer,
    labels: Layer | None = None,
    *,
    planes: Planes = "volume",
    relations: Relation | Sequence[Relation] | None = None,
    **options: Any,
) -> Job[pd.DataFrame]:
    """Compute IBSI's features of each object, and add them to the Labels layer's features.

    Parameters
    ----------
    image : layer
    labels : Labels layer, optional
        By default the whole image is one object. If both layers were read from medical files,
        they are aligned by the files' geometry.
    planes : {"volume", "this", "all"}
        Each volume in 3-D, the displayed plane, or each plane in 2-D. The slices of a medical
        volume are those of its file, however it is displayed.
    relations, **options
        Those of `napari_binatex.compute_radiomics`. The `spacing` is by default the layer's.

    Returns
    -------
    pandas.DataFrame
        As from `napari_binatex.compute_radiomics`.

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image, Labels
    >>> import napari_binatex as bt
    >>> image = Image(np.random.default_rng(0).random((8, 20, 20)), scale=(2, 1, 1))
    >>> cells = Labels(np.ones((8, 20, 20), int), scale=image.scale)
    >>> bt.layers.compute_radiomics(image, cells, families=["glszm"])["voxel_count"].tolist()
    [3200]
    """
    from ..batch import radiomics_task  # Its kernels are slow to import.

    view = LayerView(image, planes)
    labels = unwrap_layer(labels)
    objects, alignment_note = _align_objects(view, labels)
    relation_list = radiomics_task.list_relations(relations)
    keywords: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    settings = RadiomicsOptions(**keywords)
    images = {str(view.layer.unique_id): view.layer.name}
    axis_order = list(range(view.ndim))
    if view.ndim == len(stored := view.layer.metadata.get(ORIENTATION_KEY, ())) == 3:
        axis_order = abs(find_axis_permutation(np.eye(3), stored)).argmax(0).tolist()

    def restore_file_axes(array: Array) -> Array:
        last_axes = list(range(-view.ndim, 0))
        return np.moveaxis(array, [last_axes[axis] for axis in axis_order], last_axes)

    def compute() -> pd.DataFrame:
        spacing = settings.spacing or [view.spacing[axis] for axis in axis_order]
        table = radiomics_task.compute_stack_table(
            restore_file_axes(view.read_pixels()),
            None if objects is None else restore_file_axes(objects),
            view.ndim,
            replace(settings, spacing=spacing),
            relation_list,
        )
        if table.empty:
            raise ValueError(NO_OBJECTS_MESSAGE)
        table.attrs["radiomics"] = record_options(settings)
        return _annotate_table(table, view, settings.spacing or view.spacing, alignment_note)

    def update_features(table: pd.DataFrame) -> pd.DataFrame:
        if isinstance(labels, Labels):
            rows = select_displayed_rows(table, view).filter(regex="^(?!setting_|plane)")
            _write_measurements(labels, rows, images, [list(rows)])
            labels.metadata.update(table.attrs)
        return table

    return Job(compute, update_features)


def _align_objects(view: LayerView, labels: Layer | None) -> tuple[Array, str]:
    """Return `labels` on the planes of `view`, and a sentence if they had to be resampled."""
    layers = [view.layer, unwrap_layer(labels)]
    if labels is None or not all(
        ORIENTATION_KEY in layer.metadata
        and "plane" not in layer.metadata
        and not getattr(layer, "rgb", False)
        for layer in layers
    ):
        return view.align_optional_mask(labels, "Labels layer"), ""
    image, mask = map(convert_layer_to_image, layers)
    mask, note = align_mask(mask, image)
    values = ImageStack.from_array(image.data, "none").check_mask(mask.data, "Labels layer")
    # A copy, since the user may paint while the job runs.
    return view.select_planes(values).copy(), f" {note.capitalize()}." if note else ""


def _annotate_table(table: pd.DataFrame, view: LayerView, spacing: Any, note: str) -> pd.DataFrame:
    """Record in `table` which planes of which layers it describes, and its unit of length."""
    table.attrs.update(
        axes=view.axes,
        images=view.names,
        note=view.format_note() + note,
        spacing=(1.0,) * view.ndim if spacing is None else tuple(spacing),
        unit="pixel" if spacing is None else format_unit(view.unit),
    )
    return insert_plane_columns(table, view)


def _add_geometry(view: LayerView, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the `ndim` of `view`, and its `spacing` unless they have one."""
    if "ndim" in options:
        raise TypeError("ndim comes from the layer. For 3-D, pass planes='volume'.")
    return {"ndim": view.ndim, "spacing": view.spacing, **options}


def _insert_components(
    table: pd.DataFrame, view: LayerView, objects: Array, count: int, options: dict[str, Any]
) -> None:
    """Insert each channel's principal components, before the range columns."""
    # scikit-learn is slow to import.
    from ..learn.embedding.texture_descriptor import TextureDescriptor

    geometry = {name: options[name] for name in ("ndim", "spacing")}
    descriptor = TextureDescriptor(count, channel_axis="none", **geometry)
    names = _deduplicate_names(view.names)
    suffixes = [f"_{name}" for name in names] if len(names) > 1 else [""]
    for pixels, suffix in zip(track_progress(view.get_channels()), suffixes, strict=True):
        components = descriptor.transform_objects(pixels, objects)
        if options.get("pool_planes"):
            components = components.groupby("label").mean()
        for name, column in components.items():
            table.insert(table.shape[1] - 2 * len(suffixes), f"{name}{suffix}", column.to_numpy())


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Number repeated names as a viewer does. Layers outside a viewer may have equal names."""
    counts = [names[:index].count(name) for index, name in enumerate(names)]
    return [
        f"{name} [{count}]" if count else name for name, count in zip(names, counts, strict=True)
    ]


def _write_measurements(
    labels: Labels, rows: pd.DataFrame, images: dict[str, str], channel_columns: list[list[str]]
) -> None:
    """Add the `channel_columns` of `images`, {unique id: name}, to those of earlier images."""
    previous_images = labels.metadata.get("measured_images", {})
    all_images = previous_images | images
    names = dict(zip(all_images, _deduplicate_names(list(all_images.values())), strict=True))
    shared = rows.drop(columns=[name for group in channel_columns for name in group])
    groups = {"objects": shared} if len(shared.columns) else {}
    for (layer_id, name), columns in zip(images.items(), channel_columns, strict=False):
        suffix = f"_{name}" if len(channel_columns) > 1 else ""
        groups[layer_id] = rows[columns].rename(
            columns={column: column.removesuffix(suffix) for column in columns}
        )
    if len(all_images) > 1:
        if len(previous_images) == 1:  # Its columns have had no suffix until now.
            (first_id,) = previous_images
            groups.setdefault(first_id, read_feature_group(labels, first_id))
        for layer_id in groups.keys() & names:
            groups[layer_id] = groups[layer_id].add_suffix(f"_{names[layer_id]}")
    write_features(labels, groups)
    labels.metadata["measured_images"] = all_images


def add_settings_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` for export: with image names, unit and levels before its range columns."""
    ranges = table.filter(regex="^range_(low|high)")
    settings = {"image": ", ".join(table.attrs["images"])}
    settings |= {name: table.attrs[name] for name in ("unit", "levels") if name in table.attrs}
    return table.drop(columns=list(ranges)).assign(**settings).join(ranges)


@layer_function
def colour_by(
    labels: Layer, table: pd.DataFrame, column: str, *, store: PathLike | None = None
) -> Job[Image]:
    """Colour each object by its value in one column of a table.

    Parameters
    ----------
    labels : Labels layer
    table : pandas.DataFrame
        The result of `measure` for that layer.
    column : str
    store : path, optional
        The directory for a result that is too large for memory.

    Returns
    -------
    Image
        NaN outside the objects.

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image, Labels
    >>> import napari_binatex as bt
    >>> cells = Labels(np.tri(9, dtype=int) + 1)
    >>> table = bt.layers.measure(Image(np.eye(9)), cells)
    >>> np.unique(bt.layers.colour_by(cells, table, "pixels").data).tolist()
    [36.0, 45.0]
    """
    axes = table.attrs.get("axes", (-2, -1))
    if len(axes) == 3:
        view = LayerView(labels, "volume")
    elif "axes" in table.attrs and len(get_plane_columns(table)) + 2 == labels.ndim:
        view = LayerView(labels, "all", axes)
    else:
        view = LayerView(labels, "all")
    if len(view.shape) == view.ndim and get_plane_columns(table):
        # One plane or volume of labels was broadcast over a stack.
        table = table.groupby("label", as_index=False)[column].mean()
    values = table[column].to_numpy(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    style = {"colormap": "viridis", "contrast_limits": (low, high if high > low else low + 1)}
    settings = {"column": column, **table.attrs}

    def compute() -> ResultData:
        value_map = map_object_values(view.read_pixels(), table, values, np.nan, view.ndim)
        return compute_results(view, [value_map], store)[0]

    return Job(compute, lambda result: create_image_layer(view, result, column, settings, **style))


@layer_function
def feature_maps(
    image: Layer,
    relation: Relation,
    *,
    window: int = 15,
    levels: int | None = None,
    bin_width: float | None = None,
    value_range: Any = None,
    planes: Planes = "this",
    store: PathLike | None = None,
    **options: Any,
) -> Job[list[Image]]:
    """Map the paper's six features, each as a layer. Only the last is visible.

    Parameters
    ----------
    image : layer
    relation, window, levels, bin_width, value_range
        As for `napari_binatex.feature_maps`.
    planes : {"this", "all", "volume"}
    store : path, optional
        The directory for results that are too large for memory.
    **options
        A `spacing`, instead of the layer's.

    Returns
    -------
    list of Image

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image
    >>> import napari_binatex as bt
    >>> bt.layers.feature_maps(Image(np.eye(20), name="a"), bt.MC())[0].name
    'a mc_2_5_asm'
    """
    view = LayerView(image, planes)
    options = _add_geometry(view, options)

    def compute() -> Any:
        pixels = view.read_pixels()
        level_count, (resolved_range,) = choose_levels(
            ImageStack.from_array(pixels, "none"),
            None,
            levels,
            bin_width,
            value_range,
            default_levels=DEFAULT_LEVELS,
            stretch_dim=True,
        )
        settings: dict[str, Any] = {
            "window": window,
            "levels": level_count,
            "value_range": resolved_range,
        }
        maps = texture_maps.feature_maps(
            pixels, relation, channel_axis="none", **settings, **options
        )
        results = compute_results(view, list(maps.values()), store)
        return dict(zip(maps, results, strict=True)), settings

    def create_layers(output: Any) -> list[Image]:
        results, settings = output
        return [
            create_image_layer(
                view,
                result,
                f"{relation.name}_{name}",
                {"relation": relation, **settings},
                colormap="viridis",
                visible=index == len(results) - 1,
            )
            for index, (name, result) in enumerate(results.items())
        ]

    return Job(compute, create_layers)


@layer_function
def cooccurrence(
    image: Layer,
    relation: Relation,
    labels: Layer | None = None,
    label: int = 1,
    *,
    planes: Planes = "this",
    **options: Any,
) -> Job[np.ndarray]:
    """Count the matrices of the displayed plane or volume, or of one label in it.

    Parameters
    ----------
    image : layer
    relation : GLCM, MC or MR
    labels : Labels layer, optional
    label : int
    planes : {"this", "all", "volume"}
    **options
        Those of `napari_binatex.cooccurrence`. The `spacing` is by default the layer's.

    Returns
    -------
    (..., n, levels, levels) int64 array

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image
    >>> import napari_binatex as bt
    >>> bt.layers.cooccurrence(Image(np.eye(9)), bt.GLCM(), levels=2).shape
    (4, 2, 2)
    """
    view = LayerView(image, planes, displayed_only=True)
    objects, _ = _align_objects(view, labels)
    options = _add_geometry(view, options)

    def compute() -> np.ndarray:
        pixels = view.read_pixels()
        region = None if objects is None else objects == label
        if region is not None and not is_lazy(region) and region.any():
            box = (..., *find_bounding_box(region)[-view.ndim :])
            pixels, region = pixels[box], region[box]
        return matrices.cooccurrence(pixels, relation, region, channel_axis="none", **options)

    return Job(compute)
