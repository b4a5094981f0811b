"""Resampling of an image to the pixel size on which a model was trained."""

from collections.abc import Sequence
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from ..core.boxes import Box
from ..core.image_stack import normalize_spacing, restrict_to_valid

# Output pixels per input pixel, along each spatial axis.
type Zoom = tuple[float, ...]

# Pixel sizes within this ratio count as equal: interpolation would change more than it corrects.
_MIN_SIZE_RATIO = 1.1
_MAX_SIZE_RATIO = 8


class PixelSize(NamedTuple):
    """A physical pixel size along each spatial axis."""

    spacing: tuple[float, ...]
    unit: str

    @classmethod
    def from_parameters(cls, spacing: Any, unit: Any) -> PixelSize | None:
        """Return the size for a validated `spacing` in `unit`, or None if it is uncalibrated."""
        if spacing is None or unit is None or str(unit) == "pixel":
            return None
        return cls(tuple(map(float, spacing)), str(unit))

    def __str__(self) -> str:
        return f"{' × '.join(f'{size:.4g}' for size in self.spacing)} {self.unit}"


def compute_zoom(image_size: PixelSize | None, model_size: PixelSize | None) -> Zoom | None:
    """Return the zoom to `model_size`; None if the sizes are equal, or either is unknown."""
    if image_size is None or model_size is None:
        return None
    mismatch = f"The model's pixel size is {model_size}, but this image's is {image_size}"
    ratios = np.divide(image_size.spacing, model_size.spacing)
    if image_size.unit != model_size.unit:
        import pint  # Slow to import.

        try:
            ratios *= pint.Quantity(1.0, image_size.unit).m_as(model_size.unit)
        except pint.PintError as error:
            raise ValueError(f"{mismatch}. Pass a unit that converts to the model's.") from error
    deviations = np.maximum(ratios, 1 / ratios)
    if deviations[-2:].max() > _MAX_SIZE_RATIO:
        raise ValueError(
            f"{mismatch}, over {_MAX_SIZE_RATIO} times larger or smaller. Correct the image's "
            f"pixel size, or train on it."
        )
    if deviations.max() < _MIN_SIZE_RATIO:
        return None
    return tuple(np.where(deviations < _MIN_SIZE_RATIO, 1, ratios).tolist())


def locate_pixels(indices: np.ndarray, zoom: float) -> np.ndarray:
    """Return the input coordinates of the centres of the output pixels `indices`."""
    return (indices + 0.5) / zoom - 0.5


def resample_axes(values: np.ndarray, positions: Sequence[np.ndarray], zoom: Zoom) -> np.ndarray:
    """Interpolate the last axes of float32 `values` linearly at `positions`, one array per axis.

    Where `zoom` is below 1, the triangular kernel is widened to prevent aliasing.
    """
    for axis, (axis_positions, factor) in enumerate(zip(positions, zoom, strict=True), -len(zoom)):
        radius = max(1 / factor, 1)
        taps = np.floor(axis_positions) + np.arange(1 - ceil(radius), 1 + ceil(radius))[:, None]
        weights = (1 - abs(taps - axis_positions) / radius).clip(0).astype(float32)
        weights = (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (-1 - axis))
        terms = [
            (tap_indices, tap_weights)
            for tap_indices, tap_weights in zip(taps.astype(int), weights, strict=True)
            if tap_weights.any()
        ]
        source = values
        values = source.take(terms[0][0], axis, mode="clip") * terms[0][1]
        for tap_indices, tap_weights in terms[1:]:
            values += source.take(tap_indices, axis, mode="clip") * tap_weights
    return values


def resample_channels(
    channels: Sequence[np.ndarray], positions: Sequence[np.ndarray], zoom: Zoom
) -> np.ndarray:
    """Return float32 (channels, ...) from the valid pixels only; NaN where those have no weight."""
    valid_mask = restrict_to_valid(channels, np.ones(channels[0].shape, bool))
    values = np.where(valid_mask, np.array(channels), 0).astype(float32)
    values = resample_axes(values, positions, zoom)
    if not valid_mask.all():
        coverage = resample_axes(valid_mask.astype(float32), positions, zoom)
        values /= np.where(coverage > 0, coverage, np.nan)
    return values


class TileGrid(NamedTuple):
    """The position of a padded tile in its plane or volume, and the zoom at which it is used."""

    box: Box  # In the image.
    inner_slices: Box  # The tile without its halo, relative to `box`.
    image_shape: tuple[int, ...]
    zoom: Zoom | None

    def list_indices(self) -> list[np.ndarray]:
        """Return, per axis, the indices of the tile's pixels in the zoomed image."""
        return [
            np.arange(floor(axis_slice.start * factor), ceil(axis_slice.stop * factor))
            for axis_slice, factor in zip(self.box, self._factors, strict=True)
        ]

    def list_relative_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a column and a row of zoomed pixel positions, from -1 to 1 across the image."""
        axes = zip(self.list_indices(), self.image_shape, self._factors, strict=True)
        *_, rows, columns = (
            ((2 * indices + 1) / (length * factor) - 1).astype(float32)
            for indices, length, factor in axes
        )
        return rows[:, None], columns

    def list_source_positions(self) -> list[np.ndarray]:
        """Return, per axis, the coordinates of the zoomed pixels within the padded tile."""
        axes = zip(self.list_indices(), self.box, self._factors, strict=True)
        return [locate_pixels(indices, factor) - box.start for indices, box, factor in axes]

    @property
    def zoomed_inner_slices(self) -> Box:
        """The zoomed pixels from which `restore_pixels` interpolates."""
        if self.zoom is None:
            return self.inner_slices
        slices = []
        axes = zip(self.list_source_positions(), self.inner_slices, self.zoom, strict=True)
        for positions, inner, factor in axes:
            radius = max(1 / factor, 1)
            bounds = positions.searchsorted([inner.start - radius, inner.stop - 1 + radius])
            slices.append(slice(*bounds.tolist()))
        return tuple(slices)

    def restore_pixels(self, values: np.ndarray) -> np.ndarray:
        """Resample (n, ...) from `zoomed_inner_slices` to `inner_slices`."""
        if self.zoom is None:
            return values
        sources = self.list_source_positions()
        axes = zip(sources, self.zoomed_inner_slices, self.inner_slices, self.zoom, strict=True)
        positions = [
            (np.arange(inner.start, inner.stop) - source[zoomed.start]) * factor
            for source, zoomed, inner, factor in axes
        ]
        return resample_axes(values, positions, tuple(1 / factor for factor in self.zoom))

    def resample_labels(self, labels: np.ndarray) -> np.ndarray:
        """Zoom a padded tile's labels by nearest neighbour. Even a single pixel's label is kept."""
        if self.zoom is None:
            return labels
        sources = self.list_source_positions()
        zoomed = labels
        for axis, positions in enumerate(sources):
            zoomed = zoomed.take(np.rint(positions).astype(int), axis, mode="clip")
        painted = np.nonzero(labels)
        targets = tuple(
            np.rint((indices - positions[0]) * factor).astype(int).clip(0, len(positions) - 1)
            for indices, positions, factor in zip(painted, sources, self.zoom, strict=True)
        )
        zoomed[targets] = np.where(zoomed[targets], zoomed[targets], labels[painted])
        return zoomed

    @property
    def _factors(self) -> Zoom:
        return self.zoom or (1.0,) * len(self.box)


def zoom_spacing(spacing: tuple[float, ...], zoom: Zoom | None) -> tuple[float, ...]:
    """Return the relative pixel size after `zoom`."""
    return spacing if zoom is None else normalize_spacing(np.divide(spacing, zoom), len(zoom))
