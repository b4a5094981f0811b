"""Files as layers, and layers as files, through `read_all_series` and `write_image`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer, Points

from ..core.image_stack import Array, is_lazy, load_array, to_grey
from ..io import points
from ..io.file_access import PathLike, PointsNotGridError, wrap_read_errors
from ..io.grids.grid import is_masked_or_nan, match_codes
from ..io.grids.grid_writer import MAP_SUFFIXES
from ..io.images.formats import (
    check_writable_suffix,
    convert_to_bilevel,
    convert_to_bool,
    get_suffix,
    read_all_series,
    write_image,
)
from ..io.images.image_data import (
    Calibration,
    ImageData,
    Metadata,
    add_mask,
    crop_data_bar,
    find_axis_permutation,
    get_stored_samples,
    parse_optional_unit,
    reorient_image,
    set_affine,
    split_alpha,
)
from ..io.images.masks import decode_mask
from ..io.images.medical import read_dicom
from ..io.images.ome_zarr import find_zarr_image, list_label_images, read_zarr_levels, save_pyramid
from ..io.images.text_grids import convert_grid_to_images, convert_image_to_grid
from ..io.images.tiff import TIFF_SUFFIXES, iterate_row_blocks, read_tiff_header
from ..io.units import PIXEL, find_pint_unit
from .georeferencing import (
    FILE_METADATA_KEYS,
    GRID_KEY,
    compute_grid_placement,
    compute_world_matrix,
    convert_layer_to_grid,
    create_points_layer_data,
    get_section,
)
from .layer_job import Job, LayerData, layer_function
from .layer_view import LayerView, get_full_resolution, unwrap_layer
from .transforms import (
    REALISATION_AXIS_LABEL,
    compute_layer_matrix,
    find_viewer,
    has_transform,
    preserve_displayed_plane,
)

# The letter of a leading axis, by its label in a layer. Files have no letter for realisations:
# named as time, they are never taken as depth.
_AXIS_LETTERS = {
    "t": "T",
    "time": "T",
    "z": "Z",
    "c": "C",
    "channel": "C",
    REALISATION_AXIS_LABEL: "T",
}
# The key in `layer.metadata` of a medical file's axis directions. The layer's own axes are the
# permutation of these that is nearest to superior, posterior and left, since napari cannot slice a
# rotated volume. Its coordinates run along those axes.
ORIENTATION_KEY = "stored_orientation"
# The attributes of a layer that `write_values` reads, besides its affine matrix.
_STATE_KEYS = ("name", "scale", "translate", "rotate", "shear", "units", "axis_labels", "metadata")


@layer_function
def read(
    path: PathLike,
    *,
    shape: Sequence[int] | None = None,
    missing: float | Sequence[float] | None = None,
) -> Job[list[Layer]]:
    """Open an image with its pixel size, a text grid at its map position, or points.

    Parameters
    ----------
    path : path
        Anything that `napari_binatex.read_image` reads, or a table of points.
    shape, missing : optional
        For text grids, as in `napari_binatex.read_grid`.

    Returns
    -------
    list of layers
        An Image layer for each series or variable, a Labels layer for a label image, or a Points
        layer. Missing cells are NaN, and a Labels layer marks them. A data bar is cropped.
        Medical volumes are shown in axial slices, whatever their stored axis order, and a
        medical file with the content of a mask is a Labels layer.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> bt.write_binary(f"{directory.name}/a.asc", np.eye(3), cell_size=(5, 5))
    >>> bt.layers.read(f"{directory.name}/a.asc")[0].scale.tolist()
    [5.0, 5.0]
    >>> directory.cleanup()
    """
    return Job(lambda: read_layer_data(path, shape, missing), _create_layers)


@layer_function
def read_binary(path: PathLike) -> Job[list[Layer]]:
    """Open a bilevel image as viewers show it, or a text grid as `read` does.

    Parameters
    ----------
    path : path

    Returns
    -------
    list of layers
        An Image layer with light as 1, and a Labels layer if cells are missing.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> bt.write_binary(f"{directory.name}/a.png", np.eye(2))
    >>> bt.layers.read_binary(f"{directory.name}/a.png")[0].data.tolist()
    [[1, 0], [0, 1]]
    >>> directory.cleanup()
    """
    return Job(lambda: read_layer_data(path, as_bilevel=True), _create_layers)


@layer_function
def read_points(
    path: PathLike,
    *,
    x: str | None = None,
    y: str | None = None,
    z: str | None = "auto",
    missing: float | Sequence[float] | None = None,
) -> Job[Points]:
    r"""Open a CSV or GSLIB point file, so that it lies over the grids.

    Parameters
    ----------
    path : path
    x, y, z : str, optional
        The columns of the coordinates, where their own names do not say. The points are 3-D if a
        column for z varies, unless `z` is None.
    missing : number or numbers, optional
        As in `napari_binatex.read_points`.

    Returns
    -------
    Points layer
        Its coordinates are (z, -y, x), and the other columns are its features.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = Path(directory.name, "wells.csv")
    >>> _ = path.write_text("X,Y,facies\n10,20,sand\n30,40,shale\n")
    >>> bt.layers.read_points(path).data.tolist()
    [[-20.0, 10.0], [-40.0, 30.0]]
    >>> directory.cleanup()
    """

    def read_table() -> LayerData:
        table = points.read_points(path, missing=missing)
        return create_points_layer_data(table, Path(path).stem, x, y, z)

    return Job(read_table, lambda layer_data: Layer.create(*layer_data))


def _create_layers(layer_data: list[LayerData]) -> list[Layer]:
    return [Layer.create(*item) for item in layer_data]


def read_layer_data(
    path: PathLike,
    shape: Sequence[int] | None = None,
    missing: float | Sequence[float] | None = None,
    *,
    as_bilevel: bool = False,
) -> list[LayerData]:
    """Return the data of the layers that `read`, or with `as_bilevel` `read_binary`, opens."""
    source = Path(path)
    try:
        images = read_all_series(path, shape=shape, missing=missing)
    except PointsNotGridError:
        images = []
    if not images:
        return [create_points_layer_data(points.read_points(path, missing=missing), source.stem)]
    stem = source.name[: -len(".nii.gz")] if get_suffix(source) == ".nii.gz" else source.stem
    layer_data = []
    for image in images:
        name = stem if len(images) == 1 else f"{stem} {image.metadata['name']}"
        if as_bilevel and "grid" not in image.metadata:
            with wrap_read_errors(path):
                bilevel = convert_to_bilevel(image)
            metadata = bilevel.metadata | Metadata(is_labels=False)
            image = replace(bilevel, data=bilevel.data.astype(np.uint8), metadata=metadata)
        if not is_lazy(image.data):
            layer_data += _convert_to_layer_data(name, image)
            continue
        store = find_zarr_image(source)
        layer_data.append(_read_multiscale_layer_data(name, store))
        for directory in list_label_images(store):
            layer_data.append(_read_multiscale_layer_data(f"{name} {directory.name}", directory))
    return layer_data


def read_dicom_layer_data(files: Sequence[Path]) -> list[LayerData]:
    """Return the layer of the one series that the DICOM `files` form."""
    directory = files[0].absolute().parent
    with wrap_read_errors(directory):
        return _convert_to_layer_data(directory.name, read_dicom(files))


def _get_placement(image: ImageData) -> dict[str, Any]:
    """Return a layer's keywords for the calibration, axis names and georeference of `image`."""
    axes = image.axes.removesuffix("S")
    calibration = [image.calibration.get(axis, Calibration()) for axis in axes]
    placement: dict[str, Any]
    if "grid" in image.metadata:
        placement = compute_grid_placement(image.metadata["grid"], image.data.shape)
    else:
        placement = {
            "scale": [item.spacing for item in calibration],
            "translate": [item.direction * (item.origin or 0.0) for item in calibration],
            "units": [find_pint_unit(item.unit or PIXEL) or PIXEL for item in calibration],
        }
        if "orientation" in image.metadata:
            origin = np.linalg.solve(image.orientation, image.origin).tolist()
            for axis, position in zip(image.spatial_axes, origin, strict=True):
                placement["translate"][axis] = position
            placement["metadata"] = {ORIENTATION_KEY: image.metadata["stored_orientation"]}
        if len(axes) > 2 and "Q" not in axes:
            placement["axis_labels"] = tuple(axes.lower())
        if calibration[-2].direction < 0 and calibration[-2].origin is not None:
            plane = np.broadcast_to(0, image.data.shape[axes.index("Y") :][:2])
            grid = convert_image_to_grid(ImageData(plane, calibration=image.calibration))
            placement["metadata"] = {GRID_KEY: (grid.origin, grid.cell_size)}
    file_metadata = {k: value for k, value in image.metadata.items() if k in FILE_METADATA_KEYS}
    return placement | {"metadata": placement.get("metadata", {}) | file_metadata}


def _read_multiscale_layer_data(name: str, directory: Path) -> LayerData:
    """Return the lazy levels of an OME-Zarr as one layer."""
    with wrap_read_errors(directory):
        images = read_zarr_levels(directory)
    levels = [image.data for image in images]
    is_multiscale = len(levels) > 1
    data = levels if is_multiscale else levels[0]
    state = {"name": name, "multiscale": is_multiscale, **_get_placement(images[0])}
    if images[0].metadata.get("is_labels") and levels[0].dtype.kind != "f":
        return data, state, "labels"
    return data, state | {"rgb": False}, "image"


def _convert_to_layer_data(name: str, image: ImageData) -> list[LayerData]:
    """Return an image's layer, and a Labels layer that marks its missing cells if it has any."""
    if "orientation" in image.metadata:
        metadata = Metadata(
            stored_orientation=image.orientation.tolist(), is_labels=_is_mask(image)
        )
        image = reorient_image(image, np.eye(len(image.spacing)))
        is_float_mask = metadata["is_labels"] and image.data.dtype.kind == "f"
        values = image.data.astype(np.uint32 if is_float_mask else image.data.dtype, order="C")
        image = replace(image, data=values, metadata=metadata | image.metadata)
    placement = _get_placement(image)
    state = {"name": name, **placement}
    image = crop_data_bar(image)
    values = image.data
    missing = is_masked_or_nan(values)
    layer: LayerData
    if image.is_colour:
        missing = np.asarray(missing.all(-1))
        layer = (np.ma.getdata(get_stored_samples(image)), state | {"rgb": True}, "image")
    elif image.metadata.get("is_labels") and values.dtype.kind != "f":
        labels = np.ma.filled(values, 0)
        layer = (labels.astype(np.uint8) if labels.dtype == bool else labels, state, "labels")
    else:
        if np.ma.is_masked(values):
            values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
        values = np.ma.getdata(values)
        style = {"rgb": False, "contrast_limits": _compute_contrast_limits(values)}
        layer = (values, state | style, "image")
    if not missing.any():
        return [layer]
    metadata = placement["metadata"] | {"missing_cells": True}
    missing_state = placement | {"name": f"{name} missing", "metadata": metadata}
    return [layer, (missing.astype(np.uint8), missing_state, "labels")]


def _is_mask(image: ImageData) -> bool:
    """Return whether `image` has integer regions on a background of 0. Medical files do not say."""
    values = image.data
    if image.is_colour or values.min() != 0 or (values.dtype.kind == "f" and (values % 1).any()):
        return False
    try:
        return np.array_equal(decode_mask(image).labels.data != 0, values != 0)
    except ValueError:
        return False


def _compute_contrast_limits(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    return (low, high) if low < high else (min(low, 0.0), high if high > 0 else high + 1)


@layer_function
def write_layer(path: PathLike, layer: Layer, *, overwrite: bool = False) -> Job[None]:
    """Write an Image or Labels layer with its own values and all its planes.

    Parameters
    ----------
    path : path
        Its suffix selects the format. TIFF holds any layer, with its pixel size and units; GSLIB
        and ESRI grids keep its map position. A format that cannot hold the values is refused.
    layer : Image or Labels layer
        One of 0 and 1 becomes a 1-bit image. A lazy one goes into a TIFF in blocks.
    overwrite : bool
        Replace an existing file even if it is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from napari.layers import Image
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> layer = Image(np.arange(30.0).reshape(5, 6), scale=(0.5, 0.5), units="um")
    >>> bt.layers.write_layer(f"{directory.name}/a.tif", layer)
    >>> bt.layers.read(f"{directory.name}/a.tif")[0].scale.tolist()
    [0.5, 0.5]
    >>> directory.cleanup()
    """
    return _create_write_job(path, layer, _convert_zero_one_to_bool, overwrite)


@layer_function
def write_binary(path: PathLike, layer: Layer, *, overwrite: bool = False) -> Job[None]:
    """Write a two-valued layer, with all its planes, as `napari_binatex.write_binary` does.

    Parameters
    ----------
    path : path
        A TIFF also gets the layer's pixel size and units, and a grid its map position.
    layer : Image or Labels layer
    overwrite : bool
        Replace an existing file even if it is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from napari.layers import Image
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> bt.layers.write_binary(f"{directory.name}/a.png", Image(3 + 4 * np.eye(2)))
    >>> bt.read_binary(f"{directory.name}/a.png").tolist()
    [[True, False], [False, True]]
    >>> directory.cleanup()
    """
    return _create_write_job(path, layer, _convert_two_values_to_bool, overwrite)


@layer_function
def write_zarr(path: PathLike, layer: Layer, *, overwrite: bool = False) -> Job[None]:
    """Write a layer of any size as multiscale OME-Zarr, with its name, scale, position and units.

    Parameters
    ----------
    path : path
        The directory to write, whose name ends in `.zarr`.
    layer : Image or Labels layer
        The format holds no rotation or shear.
    overwrite : bool
        Replace an existing store, with all groups in it, even if it is not an unedited output of
        this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Image
    >>> import tempfile
    >>> from pathlib import Path
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = Path(directory.name) / "diagonal.ome.zarr"
    >>> bt.layers.write_zarr(path, Image(np.eye(8), scale=(2, 2), units="um"))
    >>> (path / "zarr.json").exists()
    True
    >>> directory.cleanup()
    """
    view = LayerView(layer, "all")
    data = get_full_resolution(layer)
    axes = view.get_zarr_axes(colour=data.ndim > view.layer.ndim)
    options: dict[str, Any] = {
        "is_labels": isinstance(view.layer, Labels),
        "is_on_map": _is_on_map(view.layer.metadata, view.layer.axis_labels),
        "metadata": {k: v for k, v in view.layer.metadata.items() if k in FILE_METADATA_KEYS},
        "overwrite": overwrite,
    }
    return Job(lambda: save_pyramid(path, data, axes, view.names[0], **options))


def _is_on_map(metadata: Mapping[str, Any], axis_labels: Sequence[str]) -> bool:
    """Return whether the coordinate of a layer's rows is the negative of a northing."""
    grid_origin, _ = metadata.get(GRID_KEY, (None, None))
    return grid_origin is not None and get_section(axis_labels) is None


def _convert_zero_one_to_bool(values: Array, is_colour: bool) -> Array:
    """Return `values` as bool, which is stored as one bit, if they are all 0 or 1."""

    def is_zero_one(block: np.ndarray) -> bool:
        return not np.ma.is_masked(block) and bool(((block == 0) | (block == 1)).all())

    with closing(iterate_row_blocks(values)) as blocks:
        return values != 0 if not is_colour and all(map(is_zero_one, blocks)) else values


def _convert_two_values_to_bool(values: Array, is_colour: bool) -> Array:
    return convert_to_bool(load_array(to_grey(values) if is_colour else values))


def _create_write_job(
    path: PathLike, layer: Layer, convert: Callable[[Array, bool], Array], overwrite: bool
) -> Job[None]:
    """Copy a layer's state now, and write `convert(data, is_colour)` when the job runs."""
    check_writable_suffix(path)
    data = get_full_resolution(layer)
    ndim = layer.ndim
    state = _get_state(unwrap_layer(layer))

    def write_file() -> None:
        values = convert(data, data.ndim > ndim)
        write_values(path, values, state | {"rgb": values.ndim > ndim}, overwrite=overwrite)

    return Job(write_file)


def _get_state(layer: Layer) -> dict[str, Any]:
    """Return the state for `write_values`. A layer over a medical image gets its orientation."""
    state = {key: getattr(layer, key) for key in _STATE_KEYS}
    state |= {"affine": layer.affine.affine_matrix, "is_labels": isinstance(layer, Labels)}
    viewer = find_viewer(layer)
    for other in [layer, *(viewer.layers if viewer else ())]:
        if ORIENTATION_KEY in other.metadata and other.ndim == layer.ndim:
            matrices = compute_layer_matrix(layer), compute_layer_matrix(other)
            if np.allclose(*matrices):
                metadata = state["metadata"] | {ORIENTATION_KEY: other.metadata[ORIENTATION_KEY]}
                return state | {"metadata": metadata}
    return state


def convert_layer_to_image(layer: Layer) -> ImageData:
    """Return the values of a layer without colours, with the geometry that a file would get."""
    return _convert_to_image(get_full_resolution(layer), _get_state(layer) | {"rgb": False})


def write_values(
    path: PathLike, values: Array, state: Mapping[str, Any], *, overwrite: bool = False
) -> None:
    """Write a layer's values. `state` describes the layer, as napari passes it to a writer."""
    if check_writable_suffix(path) in MAP_SUFFIXES and not state["rgb"]:
        (image,) = convert_grid_to_images(convert_layer_to_grid(load_array(values), state))
    else:
        image = _convert_to_image(values, state)
    metadata: Any = {k: v for k, v in state["metadata"].items() if k in FILE_METADATA_KEYS}
    if state.get("is_labels"):
        metadata["is_labels"] = True
        metadata.pop("nodata", None)  # That is a value of the image under the labels.
    elif image.is_colour and "nodata" in metadata and not is_lazy(image.data):
        # A colour layer holds the code itself, where a grey one holds NaN.
        missing = match_codes(image.data, [metadata["nodata"]])
        image = replace(image, data=add_mask(image.data, missing))
    write_image(path, replace(image, metadata=image.metadata | metadata), overwrite=overwrite)


def _convert_to_image(values: Array, state: Mapping[str, Any]) -> ImageData:
    """Return a layer's values with its axes, pixel size, units and position."""
    matrix = compute_world_matrix(state, values.ndim - state["rgb"])
    linear, translation = matrix[:-1, :-1], matrix[:-1, -1].tolist()
    sizes = np.linalg.norm(linear, axis=0).tolist()
    units = list(map(parse_optional_unit, map(str, state["units"])))
    axes = _name_leading_axes(state, set(sizes) != {1} or any(units)) + "YX"
    # A rotated, sheared or flipped layer has no position that a file could hold.
    has_origin = any(translation) and np.allclose(linear, np.diag(sizes), rtol=1e-9, atol=0)
    is_on_map = _is_on_map(state["metadata"], state["axis_labels"])
    calibration = {}
    for axis, size, unit, offset in zip(axes, sizes, units, translation, strict=True):
        # A time step without a unit would be read as seconds.
        if axis in "ZYX" or (axis == "T" and (unit or size != 1)):
            direction = -1 if axis == "Y" and is_on_map else 1
            origin = direction * offset if has_origin else None
            calibration[axis] = Calibration(size, unit, origin, direction)
    create_image = split_alpha if state["rgb"] else ImageData
    image = create_image(values, axes, calibration=calibration)
    stored = state["metadata"].get(ORIENTATION_KEY, ())
    if len(stored) != len(image.spacing):
        return image
    layer_to_patient = np.eye(len(stored) + 1)
    layer_to_patient[:-1, :-1] = stored @ find_axis_permutation(stored, np.eye(len(stored)))
    indices = [*image.spatial_axes, -1]
    image.metadata["stored_orientation"] = stored
    return set_affine(image, layer_to_patient @ matrix[np.ix_(indices, indices)], units[-1])


def _name_leading_axes(state: Mapping[str, Any], is_calibrated: bool) -> str:
    """Return the letters of the axes before rows and columns, from their labels and units."""
    letters = []
    for label, unit in zip(state["axis_labels"][:-2], state["units"], strict=False):
        is_time = unit.is_compatible_with("second")
        letters.append("T" if is_time else _AXIS_LETTERS.get(label.lower(), "Q"))
    # Files hold a pixel size only for named axes, so the others are named in the usual order.
    unused_letters = [letter for letter in "CTZ" if letter not in letters and is_calibrated]
    for index in reversed(range(len(letters))):
        if letters[index] == "Q" and unused_letters:
            letters[index] = unused_letters.pop()
    return "".join(letters)


def find_unapplied_pixel_size(layer: Layer) -> dict[str, Any] | None:
    """Return the `scale` and `units` that a layer's file states, if the layer is uncalibrated.

    napari's own reader ignores them.
    """
    path = Path(layer.source.path or "")
    if path.suffix.lower() not in TIFF_SUFFIXES or not _is_uncalibrated(layer):
        return None
    try:
        header = _read_cached_header(path, path.stat().st_mtime_ns)
    except OSError, ValueError:  # The file was deleted or changed after it was opened.
        return None
    if header is None or header.data.shape != _get_shape(layer):
        return None
    placement = _get_placement(header)
    scale, units = placement["scale"], list(map(str, placement["units"]))
    is_calibrated = set(scale) != {1} or set(units) != {PIXEL}
    return {"scale": scale, "units": units} if is_calibrated and len(scale) == layer.ndim else None


def apply_file_pixel_sizes(layers: Sequence[Layer]) -> None:
    """Give layers their files' pixel sizes. Masks and results stay aligned with their images."""
    size_by_layer = {layer: size for layer in layers if (size := find_unapplied_pixel_size(layer))}
    if not size_by_layer:
        return
    size_by_shape = {_get_shape(layer)[: layer.ndim]: size for layer, size in size_by_layer.items()}
    with preserve_displayed_plane(next(iter(size_by_layer))):
        for layer in filter(_is_uncalibrated, layers):
            is_image_file = layer.source.path and not isinstance(layer, Labels)
            shape = _get_shape(layer)[: layer.ndim]
            if size := size_by_layer.get(
                layer, None if is_image_file else size_by_shape.get(shape)
            ):
                layer.scale = size["scale"]
                layer.units = size["units"]


def _get_shape(layer: Layer) -> tuple[int, ...]:
    return tuple(get_full_resolution(layer).shape)


def _is_uncalibrated(layer: Layer) -> bool:
    is_raster = isinstance(layer, Image | Labels)
    return is_raster and not has_transform(layer) and set(map(str, layer.units)) == {PIXEL}


@lru_cache(maxsize=64)
def _read_cached_header(path: Path, _modification_time: int) -> ImageData | None:
    """Read each version of a file once: this is called whenever the layers change."""
    return read_tiff_header(path)
