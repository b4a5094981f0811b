"""Annotation layers: new masks, class colours, files, default brush size and planes, and roles."""

import json
from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from napari.layers import Labels, Layer
from napari.utils.colormaps import CyclicLabelColormap, label_colormap
from napari.utils.colormaps.standardize_color import transform_color
from scipy import ndimage

from ..core.image_stack import Array, load_array
from ..io.file_access import PathLike, wrap_read_errors
from ..io.output import open_output
from .georeferencing import get_grid_metadata
from .layer_job import Job, layer_function
from .layer_view import ImageLayers, LayerView, Planes, get_full_resolution, list_layers

# Side of the central crop from which the brush size is estimated.
_BRUSH_CROP_SIZE = 512
_MAX_BRUSH_SIZE = 40
# Segmenting more pixels after each stroke would take more than a few seconds.
_MAX_LIVE_PIXELS = 1 << 23
# A mask with more pixels is compressed, which saves memory but makes painting slower.
_MAX_DENSE_PIXELS = 1 << 28
_CHUNK_SIZE = 1024
# A larger sample finds smaller strokes, but is read on the GUI thread whenever layers change.
_VALUE_SAMPLE_SIZE = 1 << 14
# A layer with more labels holds objects, not class annotations.
_MAX_ANNOTATED_CLASSES = 8
_MAX_COLORMAP_LENGTH = 65_000  # Slightly below napari's limit.
# An annotation file is written and read in memory.
_MAX_SAVED_BYTES = 1 << 32
_MANIFEST_KEY = "binatex_annotations"


class AnnotatedLayers(NamedTuple):
    """The channels of a training image, its annotations, and any objects that those select."""

    channels: list[Layer]
    annotations: Labels
    objects: Labels | None = None


class AnnotationSet(NamedTuple):
    """The content of an annotation file."""

    images: list[AnnotatedLayers]
    class_names: dict[int, str]
    class_colours: dict[int, str]


def new_mask(image: Layer, name: str = "mask") -> Labels:
    """Create an empty Labels layer to paint on, aligned with an image.

    Parameters
    ----------
    image : Image or Labels layer
    name : str
        Appended to the image's name.

    Returns
    -------
    Labels layer
        With all the image's planes. A very large one is compressed.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Image
    >>> hole = bt.layers.new_mask(Image(np.zeros((6, 8)), name="rock", scale=(2, 2)), "hole")
    >>> hole.name, hole.data.shape, hole.scale.tolist()
    ('rock hole', (6, 8), [2.0, 2.0])
    """
    view = LayerView(image, "all")
    if prod(view.full_shape) <= _MAX_DENSE_PIXELS:
        data: Array = np.zeros(view.full_shape, np.uint8)
    else:
        import zarr

        chunks = tuple(
            min(length, _CHUNK_SIZE) if axis in view.axes else 1
            for axis, length in enumerate(view.full_shape)
        )
        data = zarr.zeros(view.full_shape, chunks=chunks, dtype=np.uint8)
    metadata = get_grid_metadata(view.layer)
    return Labels(data, name=f"{view.layer.name} {name}", metadata=metadata, **view.get_transform())


@layer_function
def write_annotations(
    path: PathLike,
    images: Sequence[tuple[ImageLayers, *tuple[Layer | None, ...]]],
    *,
    class_names: Mapping[int, str] | None = None,
    class_colours: Mapping[int, str] | None = None,
    overwrite: bool = False,
) -> Job[None]:
    """Save strokes or painted examples, with copies of their images, in one file.

    Parameters
    ----------
    path : path
        A compressed NumPy archive, such as `strokes.npz`.
    images : sequence of (image, annotations) or (image, annotations, objects)
        An image is a layer, or the layers of its channels. Up to 4 GB in all.
    class_names, class_colours : dict, optional
        By label: {1: "stroma"} and {1: "#ff8800"}.
    overwrite : bool
        Replace an existing file even if it is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from napari.layers import Image, Labels
    >>> import napari_binatex as bt
    >>> images = [(Image(np.eye(8), name="rock"), Labels(np.eye(8, dtype=int)))]
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bt.layers.write_annotations(f"{directory}/strokes.npz", images)
    ...     bt.layers.read_annotations(f"{directory}/strokes.npz").images[0].channels[0].name
    'rock'
    """
    layers: list[Layer] = []

    def index_layer(layer: Layer) -> int:
        if layer not in layers:
            layers.append(layer)
        return layers.index(layer)

    if not images:
        raise ValueError("There are no annotations to save. Paint on an image first.")
    entries = [
        {
            "channels": [index_layer(layer) for layer in list_layers(image)],
            "masks": [index_layer(layer) for layer in list_layers(masks) if layer is not None],
        }
        for image, *masks in images
    ]
    arrays = [get_full_resolution(layer) for layer in layers]
    if (byte_count := sum(array.nbytes for array in arrays)) > _MAX_SAVED_BYTES:
        raise ValueError(
            f"These layers have {byte_count:,} bytes, but an annotation file holds at most "
            f"{_MAX_SAVED_BYTES:,}. Save each annotation layer by itself, as OME-Zarr."
        )
    manifest = {
        "layers": [_get_layer_state(layer) for layer in layers],
        "images": entries,
        "class_names": list((class_names or {}).items()),
        "class_colours": list((class_colours or {}).items()),
    }
    text = json.dumps(manifest, default=lambda array: array.tolist())

    def write_file() -> None:
        contents: dict[str, Any] = {_MANIFEST_KEY: text}
        for index, array in enumerate(arrays):
            contents[f"layer_{index}"] = np.ma.getdata(load_array(array))
        with open_output(path, overwrite=overwrite) as file:
            np.savez_compressed(file, allow_pickle=False, **contents)

    return Job(write_file)


def _get_layer_state(layer: Any) -> tuple[dict[str, Any], str]:
    """Return the keywords and the layer type that restore `layer`."""
    state = LayerView(layer, "all").get_transform()
    state |= {"name": layer.name, "units": list(map(str, layer.units))}
    if isinstance(layer, Labels):
        return state, "labels"
    colormap = {"name": layer.colormap.name, "colors": layer.colormap.colors}
    style = {key: getattr(layer, key) for key in ("rgb", "contrast_limits", "gamma", "blending")}
    return state | style | {"colormap": colormap}, "image"


@layer_function
def read_annotations(path: PathLike) -> Job[AnnotationSet]:
    """Open the images, annotations and classes that `write_annotations` saved.

    Parameters
    ----------
    path : path

    Returns
    -------
    named tuple
        `images` is a list of named tuples of layers: `channels`, `annotations`, and `objects` or
        None. `class_names` and `class_colours` are dictionaries by label.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from napari.layers import Image, Labels
    >>> import napari_binatex as bt
    >>> images = [(Image(np.eye(8)), Labels(np.eye(8, dtype=int)))]
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bt.layers.write_annotations(f"{directory}/a.npz", images, class_names={1: "pore"})
    ...     bt.layers.read_annotations(f"{directory}/a.npz").class_names
    {1: 'pore'}
    """

    def read_file() -> tuple[dict[str, Any], list[np.ndarray]]:
        with (
            wrap_read_errors(path) as source,
            source.open("rb") as file,
            np.lib.npyio.NpzFile(file) as archive,
        ):
            if _MANIFEST_KEY not in archive:
                raise ValueError("It has no annotations. Choose a file from write_annotations.")
            manifest = json.loads(archive[_MANIFEST_KEY].item())
            return manifest, [archive[f"layer_{index}"] for index in range(len(manifest["layers"]))]

    def create_layers(output: tuple[dict[str, Any], list[np.ndarray]]) -> AnnotationSet:
        manifest, arrays = output
        layers: list[Any] = [
            Layer.create(array, state | {"affine": np.array(state["affine"])}, layer_type)
            for array, (state, layer_type) in zip(arrays, manifest["layers"], strict=True)
        ]
        images = [
            AnnotatedLayers(
                [layers[index] for index in entry["channels"]],
                *(layers[index] for index in entry["masks"]),
            )
            for entry in manifest["images"]
        ]
        colours = dict(manifest["class_colours"])
        for image in images:
            image.annotations.colormap = create_class_colormap(colours)
        return AnnotationSet(images, dict(manifest["class_names"]), colours)

    return Job(read_file, create_layers)


def create_class_colormap(colours: Mapping[int, Any]) -> CyclicLabelColormap:
    """Return napari's default label colours, except for the labels in `colours`."""
    default_colormap = label_colormap(49, 0.5)
    if not colours:
        return default_colormap
    # A longer cycle, since compiling a direct colormap would block the GUI thread.
    period = len(default_colormap) - 1
    length = period * ceil(min(max(*colours, 1), _MAX_COLORMAP_LENGTH) / period)
    cycle = default_colormap.map(np.arange(length + 1))
    for label, colour in colours.items():
        cycle[(label - 1) % length + 1] = transform_color(colour)[0]
    return CyclicLabelColormap(colors=cycle)


def choose_default_planes(image: Layer) -> Planes:
    """Return the default `planes` for segmentation. Only units distinguish depth from time."""
    view = LayerView(image, "volume")
    if prod(view.full_shape) > _MAX_LIVE_PIXELS or not view.is_in_memory:
        return "this"
    has_length_units = all(image.units[axis].is_compatible_with("m") for axis in view.axes)
    return "volume" if view.ndim == 3 and has_length_units else "all"


def estimate_brush_size(image: Layer) -> int:
    """Return a brush diameter in pixels: about the correlation length of the displayed plane."""
    view = LayerView(image, "all")
    height, width = view.shape[-2:]
    # A large image is viewed zoomed out, where a thinner stroke would be invisible.
    min_size = int(np.clip(min(height, width) // 128, 3, 8))
    if not view.is_in_memory:  # Loading it could block the GUI thread.
        return min_size
    top, left = (max(length - _BRUSH_CROP_SIZE, 0) // 2 for length in (height, width))
    plane = view.select_planes(get_full_resolution(image))[view.slider_index]
    crop = plane[top : top + _BRUSH_CROP_SIZE, left : left + _BRUSH_CROP_SIZE]
    crop = np.ma.masked_invalid(crop.astype(float))
    if crop.ndim == 3:
        crop = crop[..., :3].mean(-1)
    return max(_estimate_correlation_length(crop.filled(np.ma.filled(crop.mean(), 0))), min_size)


def _estimate_correlation_length(plane: np.ndarray) -> int:
    """Return the smallest lag, along rows or columns, at which the autocorrelation is halved."""
    # Band-pass filter: noise would shorten the estimate, and uneven illumination lengthen it.
    detail = ndimage.gaussian_filter(plane, 1) - ndimage.uniform_filter(plane, 4 * _MAX_BRUSH_SIZE)
    variance = (detail**2).mean()
    max_lag = min(_MAX_BRUSH_SIZE, min(plane.shape) // 4)
    for lag in range(1, max_lag):
        vertical_covariance = (detail[lag:] * detail[:-lag]).mean()
        horizontal_covariance = (detail[:, lag:] * detail[:, :-lag]).mean()
        if min(vertical_covariance, horizontal_covariance) <= variance / 2:
            return lag
    return max_lag


def _sample_distinct_values(layer: Layer) -> np.ndarray:
    """Return the distinct values of evenly spaced pixels."""
    data = layer.data
    if not isinstance(data, np.ndarray):  # Loading it could block the GUI thread: assume many.
        return np.arange(_VALUE_SAMPLE_SIZE)
    odd_step = data.size // _VALUE_SAMPLE_SIZE | 1  # An even step could hit only a few columns.
    return np.unique(data.flat[::odd_step])


def has_grey_values(layer: Layer) -> bool:
    """Return whether a sample of the pixels has more than two values."""
    return len(_sample_distinct_values(layer)) > 2


def is_split_result(layer: Layer) -> bool:
    """Return whether `layer` is a result of `split_objects`."""
    return "part_touching" in layer.metadata


def estimate_label_count(layer: Layer) -> int:
    """Return the number of non-zero labels in a sample of the pixels."""
    return int(np.count_nonzero(_sample_distinct_values(layer)))


def rank_annotation_layer(layer: Layer) -> tuple[int, int]:
    """Return a sort key: layers with a few classes, then empty ones, then masks and objects."""
    count = estimate_label_count(layer)
    return 0 if 2 <= count <= _MAX_ANNOTATED_CLASSES else 1, count
