"""Presents layers to a classifier or segmenter with the channels and axes it was trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Image, Labels, Layer

from ..batch.pairing import Entry, get_stem, match_channels
from ..core.image_stack import Array, ChannelAxis
from ..io.images.image_data import Calibration
from ..io.units import PIXEL, find_pint_unit
from .layer_job import Job
from .layer_view import ImageLayers, LayerView, Planes, get_full_resolution, list_layers

if TYPE_CHECKING:
    from ..batch.model_tasks import ModelTask

# Key in `layer.metadata`: the files from which `prepare_entry_layers` read a layer.
_SOURCE_FILES_KEY = "source_files"


def get_channel_names(view: LayerView) -> tuple[str, ...] | None:
    """Return a model's `channel_names_`: the layer names, if each channel is a separate layer."""
    return tuple(view.names) if len(view.names) > 1 and not view.is_colour else None


def order_channels(
    image: ImageLayers, channel_names: Sequence[str] | None, *, require_match: bool = False
) -> list[Layer]:
    """Return the layers of `image` in the order of `channel_names`, as `match_channels` does."""
    layers = list_layers(image)
    if channel_names is None or len(layers) != len(channel_names):
        return layers
    names = [layer.name for layer in layers]
    order = match_channels(names, channel_names, "layer", require_match=require_match)
    return [layers[index] for index in order]


def check_views_compatible(first: LayerView, second: LayerView) -> None:
    """Raise ValueError unless one model can be trained on both views."""
    if (len(first.get_channels()), first.ndim) != (len(second.get_channels()), second.ndim):
        descriptions = " and ".join(
            f"{view.names[0]} has {len(view.get_channels())} in {view.ndim}-D"
            for view in (first, second)
        )
        raise ValueError(
            f"Training images must have as many channels and axes, but {descriptions}. "
            f"Leave one of them out."
        )


def check_base_model(view: LayerView, ndim: int, channel_count: int) -> None:
    """Raise ValueError unless a model with this `ndim` and channel count can train on `view`."""
    if (len(view.get_channels()), view.ndim) != (channel_count, ndim):
        raise ValueError(
            f"The model takes {channel_count} channel(s) in {ndim}-D, but {view.names[0]} has "
            f"{len(view.get_channels())} in {view.ndim}-D. Choose other channels or planes, or "
            f"train without that model."
        )


def format_channel_note(view: LayerView, channel_names: Sequence[str] | None) -> str:
    """Return a sentence, after a space, on which layer was used as which channel of the model."""
    if channel_names is None or view.names == list(channel_names):
        return ""
    pairs = zip(view.names, channel_names, strict=False)
    return f" Used {', '.join(f'{name} as {channel}' for name, channel in pairs)}."


def create_model_view(
    layers: list[Layer], planes: Planes, ndim: int, channel_count: int
) -> LayerView:
    """Return a view of `layers` for a model that was trained with this `ndim` and channel count."""
    if ndim == 3:
        planes = "volume"
    elif planes == "volume":
        planes = "all"
    view = LayerView(layers, planes, colour=channel_count != len(layers))
    if view.ndim < ndim:
        raise ValueError(
            f"The model learnt from volumes, but {view.names[0]} does not have three spatial axes. "
            f"Choose a volume, or train on this image."
        )
    return view


def read_model_pixels(view: LayerView, channel_count: int) -> Array:
    """Return the view's pixels, including alpha if the model was trained on all of RGBA."""
    if channel_count == 4 and len(view.names) == 1 and view.get_alpha() is not None:
        return np.moveaxis(view.select_planes(get_full_resolution(view.layer)), -1, 0)
    return view.read_pixels()


def get_script_channel_axis(view: LayerView) -> ChannelAxis:
    """Return the `channel_axis` with which a script can pass `layer.data` to the model."""
    return -1 if view.is_colour and len(view.names) == 1 else view.channel_axis


def align_annotations(view: LayerView, annotations: Layer | None, role: str) -> Array:
    """Align `annotations` with `view`. In a volume, a 2-D layer annotates the displayed plane."""
    labels = view.align_mask(annotations, role)
    if view.ndim == 3 and get_full_resolution(annotations).ndim == 2:
        plane_view = LayerView(view.layer, "all")
        shape = [
            1 if axis in plane_view.axes else length for axis, length in enumerate(view.full_shape)
        ]
        is_displayed = np.zeros(shape, bool)
        plane_view.select_planes(is_displayed)[plane_view.slider_index] = True
        labels = labels * view.select_planes(is_displayed)
    return labels


def prepare_entry_layers(
    task: ModelTask, entry: Entry, open_layers: Sequence[Layer] = ()
) -> Job[tuple[list[Layer], Labels | None]]:
    """Return a job that reads an image of a directory as `task` does: its channels and objects.

    Those of `open_layers` that hold the image are returned instead of new layers.
    """
    model = task.model
    files = [str(file) for file in entry.files]

    def holds_entry(layer: Layer) -> bool:
        path = layer.source.path
        is_opened_file = path is not None and Path(path).resolve() in entry.files
        return is_opened_file or layer.metadata.get(_SOURCE_FILES_KEY) == files

    def create_layers(output: Any) -> tuple[list[Layer], Labels | None]:
        image, labels = output
        has_channels = image.channel_axis == 0
        calibration = [
            image.image_data.calibration.get(axis, Calibration())
            for axis in image.image_data.axes[has_channels:]
        ]
        keywords: dict[str, Any] = {
            "scale": [item.spacing for item in calibration],
            "units": [find_pint_unit(item.unit or PIXEL) or PIXEL for item in calibration],
        }
        stem = get_stem(entry.files[0])
        pixels = image.pixels
        is_rgb = model.channel_axis == -1 and model.n_channels_ in (3, 4)
        if np.ma.is_masked(pixels) and not is_rgb:
            pixels = np.ma.filled(pixels.astype(np.result_type(pixels, np.float32)), np.nan)
        pixels = pixels.data if np.ma.isMaskedArray(pixels) else pixels
        channels: list[Layer]
        if has_channels and not is_rgb:
            names = model.channel_names_ or [f"[{index}]" for index in range(len(pixels))]
            channels = [
                Image(data, name=f"{stem} {name}", rgb=False, blending="additive", **keywords)
                for data, name in zip(pixels, names, strict=True)
            ]
        else:
            data = np.moveaxis(pixels, 0, -1) if is_rgb else pixels
            channels = [Image(data, name=stem, rgb=is_rgb, **keywords)]
        objects = None if labels is None else Labels(labels, name=f"{stem} objects", **keywords)
        for layer in filter(None, (*channels, objects)):
            layer.metadata[_SOURCE_FILES_KEY] = files

        existing = [layer for layer in open_layers if holds_entry(layer)]
        images: list[Layer] = [layer for layer in existing if isinstance(layer, Image)]
        if [x.data.shape for x in images] != [x.data.shape for x in channels]:
            return channels, objects
        if objects is not None:
            objects = next((layer for layer in existing if isinstance(layer, Labels)), objects)
            for key, value in LayerView(images[0], "all").get_transform().items():
                setattr(objects, key, value)
        return images, objects

    return Job(lambda: task.read_image(entry), create_layers)
