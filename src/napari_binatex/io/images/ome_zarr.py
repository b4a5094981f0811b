"""OME-Zarr: reads any version, and writes multiscale version 0.5.

dask, zarr and ngff-zarr are imported on first use, since they are slow to load.
"""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...core.image_stack import Array, is_lazy
from ...core.parallel import get_thread_count
from ...core.progress import track_progress
from ...core.tiling import compute_with_progress
from ..file_access import PathLike
from ..output import is_empty, open_output_directory
from .image_data import Calibration, ImageData, Metadata, parse_optional_unit

ZARR_SUFFIX = ".ome.zarr"
_CHUNK_LENGTH = 1024
# An attribute beside "ome", for whether the image is on a map and for these keys of its metadata.
_PRIVATE_ATTRIBUTE = "napari-binatex"
_PRIVATE_KEYS = ("geotiff_tags", "gdal_metadata", "is_inverted", "channel_names")
# The type of each axis name, in the order that OME-Zarr requires.
_AXIS_TYPES: dict[str, Any] = {
    "t": "time",
    "c": "channel",
    "z": "space",
    "y": "space",
    "x": "space",
}


@dataclass(frozen=True)
class Axis:
    """One axis of an array to store. Axes with the same name are merged in C order."""

    name: Literal["t", "c", "z", "y", "x"]
    scale: float = 1.0
    origin: float = 0.0  # The position of the first pixel's centre.
    unit: str | None = None
    in_plane: bool = False  # Whether coarser levels downsample it.


@dataclass(frozen=True)
class Pyramid:
    """A stored image: its lazy levels, finest first, with the axes of the input array."""

    levels: list[Array]
    directory: Path


def is_zarr_image(directory: Path) -> bool:
    """Return whether `directory` is an image; a zarr group of images, such as a plate, is not."""
    if "multiscales" in _read_attributes(directory):
        return True
    # A bare or damaged store counts, so that reading it reports the cause.
    return directory.suffix.lower() == ".zarr" and not _is_group(directory)


def _is_group(directory: Path) -> bool:
    node_type = _read_json(directory / "zarr.json").get("node_type")
    return node_type == "group" or (directory / ".zgroup").exists()


def find_zarr_image(directory: Path) -> Path:
    """Return the one image in a zarr group, as bioformats2raw writes it; or else `directory`."""
    if is_zarr_image(directory) or not _is_group(directory):
        return directory
    images = _list_nested_images(directory)
    if len(images) != 1:
        names = [image.relative_to(directory).as_posix() for image in images[:3]]
        raise ValueError(
            f"it is a zarr group of {len(images)} images. Open one of them, such as {names}."
            if images
            else "it is a zarr group without an OME-Zarr image."
        )
    return images[0]


def _read_attributes(directory: Path) -> dict[str, Any]:
    """Return the OME attributes of a zarr group of version 2 or 3."""
    attributes = _read_json(directory / "zarr.json").get("attributes")
    attributes = attributes or _read_json(directory / ".zattrs")
    return attributes.get("ome", attributes)


def _read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if there is none."""
    try:
        document = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def list_label_images(image_directory: Path) -> list[Path]:
    """Return the label images within an OME-Zarr image, also those in nested groups."""
    return _list_nested_images(image_directory / "labels")


def _list_nested_images(directory: Path) -> list[Path]:
    images = []
    for parent, names, _ in directory.walk():
        if is_zarr_image(parent):
            images.append(parent)
            names.clear()
    return sorted(images)


def read_zarr_levels(directory: Path) -> list[ImageData]:
    """Return the lazy resolution levels, finest first, without leading axes of length 1."""
    import ngff_zarr

    multiscales: Any = ngff_zarr.from_ome_zarr(str(directory))
    attributes = _read_attributes(directory)
    full_shape = multiscales.images[0].data.shape
    private = _read_json(directory / "zarr.json").get("attributes", {}).get(_PRIVATE_ATTRIBUTE, {})
    return [
        _apply_private_attribute(_convert_level(level, full_shape, attributes), private)
        for level in multiscales.images
    ]


def _apply_private_attribute(image: ImageData, private: dict[str, Any]) -> ImageData:
    """Restore the northing and the metadata that `save_pyramid` stored."""
    metadata: Any = {key: private[key] for key in _PRIVATE_KEYS if key in private}
    if tags := metadata.get("geotiff_tags"):  # JSON has text keys, and lists for tuples.
        metadata["geotiff_tags"] = {
            int(code): value if isinstance(value, str) else tuple(value)
            for code, value in tags.items()
        }
    calibration = dict(image.calibration)
    if private.get("is_on_map"):
        rows = calibration["Y"]
        calibration["Y"] = rows._replace(origin=-(rows.origin or 0.0), direction=-1)
    return replace(image, calibration=calibration, metadata=image.metadata | metadata)


def _convert_level(
    level: Any, full_shape: tuple[int, ...], attributes: dict[str, Any]
) -> ImageData:
    letters = _get_axis_letters(level)
    scale = np.array([level.scale.get(name, 1.0) for name in level.dims], float)
    translation = np.array([level.translation.get(name, 0.0) for name in level.dims], float)
    # ngff-zarr applies the transformations of the level, but not those of the whole multiscale.
    for transformation in attributes["multiscales"][0].get("coordinateTransformations") or ():
        scale *= transformation.get("scale", 1.0)
        translation *= transformation.get("scale", 1.0)
        translation += transformation.get("translation", 0.0)

    order = sorted(range(len(letters)), key=lambda index: "ZYX".find(letters[index]))
    kept = [index for index in order if letters[index] in "YX" or full_shape[index] > 1]
    data = level.data.transpose(order)[tuple(slice(None) if k in kept else 0 for k in order)]
    calibration = {
        letters[index]: Calibration(
            abs(float(scale[index])),
            parse_optional_unit((level.axes_units or {}).get(level.dims[index])),
            float(translation[index]),
            -1 if scale[index] < 0 else 1,
        )
        for index in kept
        if letters[index] in "TZYX"
    }
    axes = "".join(letters[index] for index in kept)
    metadata = Metadata()
    if "image-label" in attributes:
        metadata["is_labels"] = True
    if "C" in axes and level.channel_names:
        metadata["channel_names"] = list(level.channel_names)
    return ImageData(data, axes, calibration=calibration, metadata=metadata)


def _get_axis_letters(level: Any) -> list[str]:
    """Return the letter of each axis, from its type or, in versions without types, its name."""
    types = [(level.axes_types or {}).get(n) or _AXIS_TYPES.get(n.lower()) for n in level.dims]
    letters = [{"time": "T", "channel": "C"}.get(axis_type or "", "Q") for axis_type in types]
    spatial_indices = [index for index, axis_type in enumerate(types) if axis_type == "space"]
    if len(spatial_indices) not in (2, 3):
        raise ValueError(f"it needs 2 or 3 axes of type space, but its axes are {level.dims}.")
    names = [level.dims[index].upper() for index in spatial_indices]
    default_names = list("ZYX"[-len(names) :])
    if sorted(names) != sorted(default_names):
        names = default_names
    for index, name in zip(spatial_indices, names, strict=True):
        letters[index] = name
    return letters


def write_zarr_image(path: PathLike, image: ImageData, *, overwrite: bool = False) -> None:
    """Write `image` as OME-Zarr. Colours become channels, and unknown axes depth or time.

    Alpha becomes a last channel, which marks nothing, so transparent pixels stay masked.
    """
    values = image.data
    if image.alpha is not None:
        samples = values if image.is_colour else values[..., None]
        concatenate = np.concatenate if is_lazy(samples) else np.ma.concatenate
        values = concatenate([samples, image.alpha[..., None]], -1)
        values = values if is_lazy(values) or np.ma.is_masked(values) else np.ma.getdata(values)
    letters = image.axes.ljust(values.ndim, "S")
    if "Z" not in letters:
        letters = "Z".join(letters.rsplit("Q", 1))
    axes = []
    for letter in letters:
        name: Any = {"S": "c", "Q": "t"}.get(letter, letter.lower())
        item = image.calibration.get(letter, Calibration())
        origin = item.direction * (item.origin or 0.0)
        axes.append(Axis(name, item.spacing, origin, item.unit, in_plane=letter in "YX"))
    name = image.metadata.get("name", Path(path).name.partition(".")[0])
    rows = image.calibration.get("Y", Calibration())
    save_pyramid(
        path,
        values,
        axes,
        name,
        is_labels=image.metadata.get("is_labels", False),
        is_on_map=rows.direction < 0 and rows.origin is not None,
        metadata=image.metadata,
        overwrite=overwrite,
    )


def save_pyramid(
    path: PathLike,
    array: Array,
    axes: Sequence[Axis],
    name: str,
    *,
    is_labels: bool = False,
    is_on_map: bool = False,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write one image to `path`. Masked cells become NaN.

    With `is_on_map`, y is the negative of a northing. `metadata` is that of an `ImageData`.
    """
    import zarr

    target = Path(path).resolve()
    is_store = any((target / marker).exists() for marker in ("zarr.json", ".zgroup"))
    if not (is_store or is_empty(target)):
        raise FileExistsError(f"{target} exists, and is not a zarr. Choose another name.")
    if np.ma.is_masked(array):
        array = array.astype(np.result_type(array, np.float32)).filled(np.nan)
    with open_output_directory(target, overwrite=overwrite) as directory:
        _write_levels([(array, axes)], [zarr.storage.LocalStore(directory)])
        set_pyramid_name(directory, name, is_labels=is_labels)
        private = {key: value for key, value in (metadata or {}).items() if key in _PRIVATE_KEYS}
        if private or is_on_map:
            attributes = zarr.open_group(directory, mode="r+").attrs
            attributes[_PRIVATE_ATTRIBUTE] = private | {"is_on_map": is_on_map}


def write_pyramids(
    images: Sequence[tuple[Array, Sequence[Axis]]], parent: PathLike | None = None
) -> list[Pyramid]:
    """Compute images together, each into a new directory in `parent`. A failure removes them all.

    Without `parent` they are temporary: each is removed once no array reads from it.
    """
    import zarr

    directories = [Path(tempfile.mkdtemp(ZARR_SUFFIX, "binatex-", parent)) for _ in images]
    try:
        stores = [zarr.storage.LocalStore(directory) for directory in directories]
        pyramids = _write_levels(images, stores)
    except BaseException:
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)
        raise
    if parent is None:
        for store, directory in zip(stores, directories, strict=True):
            weakref.finalize(store, shutil.rmtree, directory, ignore_errors=True)
    return list(map(Pyramid, pyramids, directories))


def set_pyramid_name(directory: Path, name: str, *, is_labels: bool = False) -> None:
    """Set the name under which readers show a stored image, and whether it holds labels."""
    import zarr

    attributes = zarr.open_group(directory, mode="r+").attrs
    ome: Any = attributes["ome"]
    ome["multiscales"][0]["name"] = name
    attributes["ome"] = ome | ({"image-label": {}} if is_labels else {})


def _write_levels(
    images: Sequence[tuple[Array, Sequence[Axis]]], stores: list[Any]
) -> list[list[Array]]:
    """Fill the stores level by level, and return the levels. All planes have the same shape.

    A coarser level keeps every other pixel of the previous one, which also suits labels.
    """
    import dask.array as da

    layouts = [_StoreLayout(*image, store) for image, store in zip(images, stores, strict=True)]
    _check_workers_see_stores(stores)
    sources = [layout.finest_level for layout in layouts]
    level_count = len(layouts[0].arrays)
    relative_sizes = [0.25**level for level in range(level_count)]
    for level in track_progress(range(level_count), relative_sizes):
        targets = [layout.arrays[level] for layout in layouts]
        sources = [a.rechunk(target.chunks) for a, target in zip(sources, targets, strict=True)]
        # Exiting the pool waits for its writes, which could otherwise outlive a cancelled run.
        with ThreadPoolExecutor(get_thread_count()) as pool:
            compute_with_progress(da.store(sources, targets, lock=False, compute=False), pool=pool)
        sources = [layout.downsample(da.from_zarr(layout.arrays[level])) for layout in layouts]
    return [[layout.restore_axes(da.from_zarr(a)) for a in layout.arrays] for layout in layouts]


def _check_workers_see_stores(stores: list[Any]) -> None:
    """Raise OSError if a dask.distributed worker would write its chunks to another file system."""
    from dask.base import get_scheduler

    # The scheduler of dask.distributed is a method of its client.
    client = getattr(get_scheduler(), "__self__", None)
    if client is None or not hasattr(client, "run"):
        return
    for store in stores:
        is_visible = client.run(os.path.exists, str(store.root / "zarr.json"))
        if workers := [address for address, exists in is_visible.items() if not exists]:
            raise OSError(
                f"The dask workers {workers} cannot see the store {store.root}. Pass store=, or "
                f"save to a path, on a file system that they share with this process."
            )


class _StoreLayout:
    """The empty arrays of a new OME-Zarr, and the mapping between its axes and the input's."""

    def __init__(self, array: Array, axes: Sequence[Axis], store: Any) -> None:
        import dask.array as da
        import zarr

        # Sort the axes into OME-Zarr's order, and merge those with the same name.
        by_name = ([k for k, axis in enumerate(axes) if axis.name == n] for n in _AXIS_TYPES)
        groups = [group for group in by_name if group]
        self._order = [index for group in groups for index in group]
        self._axes = [axes[group[-1]] for group in groups]
        self._group_shapes = [[array.shape[index] for index in group] for group in groups]
        array = da.asarray(array).astype(array.dtype.newbyteorder("="))
        self.finest_level = array.transpose(self._order).reshape([*map(prod, self._group_shapes)])

        # Downsample the plane until it fits in one chunk.
        in_plane = [axis.in_plane for axis in self._axes]
        chunk_shape = tuple(_CHUNK_LENGTH if flag else 1 for flag in in_plane)
        levels = [self.finest_level.rechunk(chunk_shape)]
        while max(np.compress(in_plane, levels[-1].shape)) > _CHUNK_LENGTH:
            levels.append(self.downsample(levels[-1]).rechunk(levels[0].chunksize))
        _create_store(store.root, levels, self._axes)
        self.arrays = [zarr.open_array(store, path=str(k), mode="r+") for k in range(len(levels))]

    def downsample(self, level: Array) -> Array:
        """Keep every other row and column."""
        return level[tuple(slice(None, None, 2 if axis.in_plane else 1) for axis in self._axes)]

    def restore_axes(self, level: Array) -> Array:
        """Undo the sorting and merging of axes."""
        shape: list[int] = []
        for group_shape, stored_length in zip(self._group_shapes, level.shape, strict=True):
            shape += group_shape if len(group_shape) > 1 else [stored_length]
        return level.reshape(shape).transpose(np.argsort(self._order).tolist())


def _create_store(directory: Path, levels: list[Array], axes: list[Axis]) -> None:
    """Write the metadata and the empty arrays of an OME-Zarr 0.5."""
    import ngff_zarr as ngff
    from ngff_zarr.v04.zarr_metadata import is_unit_supported

    names: list[Any] = [axis.name for axis in axes]
    origin = [axis.origin for axis in axes]
    images = []
    datasets = []
    for index, level in enumerate(levels):
        scale = [axis.scale * (2**index if axis.in_plane else 1) for axis in axes]
        scale_by_name = dict(zip(names, scale, strict=True))
        origin_by_name = dict(zip(names, origin, strict=True))
        images.append(ngff.NgffImage(level, names, scale_by_name, origin_by_name))
        datasets.append(ngff.Dataset(str(index), [ngff.Scale(scale), ngff.Translation(origin)]))
    units: list[Any] = [axis.unit if is_unit_supported(axis.unit or "") else None for axis in axes]
    ngff_axes = [ngff.Axis(n, _AXIS_TYPES[n], unit) for n, unit in zip(names, units, strict=True)]
    multiscales = ngff.NgffMultiscales(images, ngff.Metadata(ngff_axes, datasets, None))
    # The caller writes the pixels, so that work shared by several images is done once.
    ngff.to_ome_zarr(
        str(directory), multiscales, version="0.5", metadata_only=True, consolidate_metadata=False
    )
