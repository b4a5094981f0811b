"""Conversion between the variables of a text grid and `ImageData`."""

from dataclasses import replace

import numpy as np

from ...core.image_stack import load_array
from ..grids.grid import Grid, Section
from ..units import get_conversion_factor
from .image_data import Calibration, ImageData, Metadata


def convert_grid_to_images(grid: Grid) -> list[ImageData]:
    """Return an image for each variable of `grid`."""
    header = replace(grid, variables={})
    images = []
    for name, values in grid.variables.items():
        # Realisations of a section are named as time, so that they are never taken as a volume.
        axes = "YX" if grid.section else "ZYX"[-values.ndim :]
        axes = axes.rjust(values.ndim, "T" if grid.section else "Q")
        metadata = Metadata(name=name, grid=header)
        if grid.nodata is not None:
            metadata["nodata"] = grid.nodata
        calibration = {}
        for axis, index in _get_map_indices(grid.section).items():
            if axis in axes and not grid.is_matrix:
                size = float(grid.cell_size[index])
                origin = None
                if grid.origin is not None:
                    origin = grid.origin[index] + size * _get_centre_offset(axis, values)
                calibration[axis] = Calibration(size, None, origin, -1 if axis == "Y" else 1)
        images.append(ImageData(values, axes, calibration=calibration, metadata=metadata))
    return images


def convert_image_to_grid(image: ImageData) -> Grid:
    """Return a grid of one variable, at the position of `image` if that is on a map."""
    if image.channel_axis != "none":
        raise ValueError(
            f"A text grid holds one value in each cell, but the image has colours or channels "
            f"(axes {image.axes}). Save it as .tif."
        )
    values = load_array(image.data)
    header = image.metadata.get("grid", Grid({}))
    section = None if "Z" in image.axes else header.section
    cell_size = list(header.cell_size)
    origin = list(header.origin or (0.0, 0.0, 0.0))
    has_origin = header.origin is not None
    x_unit = image.calibration.get("X", Calibration()).unit
    for axis, index in _get_map_indices(section).items():
        if (item := image.calibration.get(axis)) is None:
            continue
        cell_size[index] = size = item.spacing * (get_conversion_factor(item.unit, x_unit) or 1)
        if item.origin is not None and (axis != "Y" or item.direction < 0):
            corner = item.origin - size * _get_centre_offset(axis, values)
            has_origin = True
            # Within rounding error, the header's corner is written back unchanged.
            if abs(corner - origin[index]) > 1e-6 * size:
                origin[index] = float(f"{corner:.15g}")
    return replace(
        header,
        variables={image.metadata.get("name", "value"): values},
        origin=tuple(origin) if has_origin else None,
        cell_size=tuple(cell_size),
        section=section,
        nodata=image.metadata.get("nodata"),
    )


def restore_grid_corner(image: ImageData) -> ImageData:
    """Move a text grid's image to its header's corner, after a change of shape or spacing."""
    header = image.metadata.get("grid")
    if header is None or header.origin is None:
        return image
    calibration = dict(image.calibration)
    for axis, index in _get_map_indices(None if "Z" in image.axes else header.section).items():
        if item := calibration.get(axis):
            offset = item.spacing * _get_centre_offset(axis, image.data)
            calibration[axis] = item._replace(origin=header.origin[index] + offset)
    return replace(image, calibration=calibration)


def _get_map_indices(section: Section) -> dict[str, int]:
    """Return the index in (x, y, z) of each image axis. The rows of a section run down z."""
    return dict(zip("XYZ", map("xyz".index, section or "xyz"), strict=False))


def _get_centre_offset(axis: str, values: np.ndarray) -> float:
    """Return the distance in cells from a grid's corner to its first cell's centre along `axis`."""
    return values.shape[-2] - 0.5 if axis == "Y" else 0.5
