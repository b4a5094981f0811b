"""napari's reader and writer, for text grids and medical images."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import napari

from ..core.image_stack import as_array, load_array, to_grey
from ..io.grids.grid_reader import has_grid_header
from ..io.images.medical import DICOM_SUFFIXES
from ..layers.georeferencing import UnnamedColumnsError
from ..layers.layer_io import read_dicom_layer_data, read_layer_data, write_values
from ..layers.layer_job import LayerData

# napari's sentinel for a file that was read, but has no layers to add.
_NO_LAYERS = [(None,)]


def get_reader(path: str | list[str]) -> Callable[[Any], list[Any]] | None:
    """Decline an .asc file without a grid's header: many other programs use that suffix."""
    asc_files = [file for file in _list_paths(path) if Path(file).suffix.lower() == ".asc"]
    return _read_files if all(map(has_grid_header, asc_files)) else None


def get_medical_reader(path: str | list[str]) -> Callable[[Any], list[Any]]:
    """DICOM files that are opened as a stack are one series."""
    files = list(map(Path, _list_paths(path)))
    if len(files) > 1 and all(file.suffix.lower() in DICOM_SUFFIXES for file in files):
        return lambda _: read_dicom_layer_data(files)
    return _read_files


def _list_paths(path: str | list[str]) -> list[str]:
    return path if isinstance(path, list) else [path]


def _read_files(path: str | list[str]) -> list[Any]:
    return [layer for file in _list_paths(path) for layer in _read_file(file)] or _NO_LAYERS


def _read_file(path: str) -> list[LayerData]:
    """Read one file. For points with unnamed columns, open a dialog that adds them later."""
    try:
        return read_layer_data(path)
    except UnnamedColumnsError as error:
        viewer = napari.current_viewer()
        if viewer is None:
            raise
        from .file_actions import prompt_columns  # Reading needs no Qt otherwise.

        prompt_columns(viewer, error.table, Path(path).stem)
        return []


def write(path: str, layers: list[LayerData]) -> list[str]:
    """Write one Image or Labels layer as a grid, with its values unchanged."""
    if len(layers) != 1:
        raise ValueError(f"{Path(path).name} can hold one layer, but {len(layers)} are selected.")
    ((data, state, _),) = layers
    values = load_array(as_array(data[0] if state.get("multiscale") else data))
    if state.get("rgb"):
        values = to_grey(values)
    # napari's Save dialog has already asked whether to replace the file.
    write_values(path, values, state | {"rgb": False}, overwrite=True)
    return [path]
