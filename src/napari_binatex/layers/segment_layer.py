"""Segmenting a layer from annotations or with a model; class areas; splitting into objects."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from napari.layers import Image, Labels, Layer
from sklearn.utils.validation import check_is_fitted

from ..batch.loaders import parse_length_unit
from ..batch.pairing import Entry
from ..core.image_stack import Array
from ..core.label_index import get_plane_column_names
from ..core.progress import progress_range
from ..io.file_access import PathLike
from ..io.images.formats import read_image
from ..io.units import format_unit, get_conversion_factor
from ..learn.learning_options import SplitOptions
from ..learn.segmenter import postprocessing
from ..learn.segmenter.texture_segmenter import TextureSegmenter
from .annotation import create_class_colormap
from .layer_io import write_values
from .layer_job import Job, layer_function
from .layer_view import ImageLayers, LayerView, Planes, get_full_resolution, unwrap_layer
from .model_inputs import (
    align_annotations,
    check_base_model,
    check_views_compatible,
    create_model_view,
    format_channel_note,
    get_channel_names,
    get_script_channel_axis,
    order_channels,
    read_model_pixels,
)
from .output_layers import (
    JOB_KEY,
    ResultData,
    compute_results,
    create_image_layer,
    create_labels_layer,
    record_options,
)
from .transforms import extract_transform

if TYPE_CHECKING:
    from ..batch.model_tasks import SegmentTask


@layer_function
def segment(
    image: ImageLayers,
    strokes: Layer | None = None,
    *,
    model: TextureSegmenter | None = None,
    rotation_invariant: bool = False,
    confidence: bool = False,
    planes: Planes = "this",
    store: PathLike | None = None,
    others: Sequence[tuple[ImageLayers, Layer]] = (),
    base_model: TextureSegmenter | None = None,
    class_names: Mapping[int, str] | None = None,
    class_colours: Mapping[int, str] | None = None,
) -> Job[Labels | tuple[Labels, Image]]:
    """Give every pixel of a layer a class, from painted strokes or from a trained model.

    Parameters
    ----------
    image : Image layer, or several layers
        Several layers are channels, which are matched by name to those of a trained model, as in
        `classify`. An RGB layer's colours are used.
    strokes : Labels layer, optional
        A few strokes on each class, on any planes. Painted pixels keep their labels.
    model : TextureSegmenter, optional
        With `strokes`, it is trained. Without, it is applied as it was trained: to volumes or
        to planes, in colour or in grey. A layer with another pixel size is resampled.
    rotation_invariant : bool
        Learn to find a texture at every angle.
    confidence : bool
        Also return a layer of the probability of each pixel's class.
    planes : {"this", "all", "volume"}
        Segment the displayed plane; each plane separately; or each volume, with the layer's pixel
        size. Time is never part of a volume.
    store : path, optional
        The directory for a result that is too large for memory.
    others : sequence of (image, strokes)
        More annotated images to train on. Those without strokes are ignored.
    base_model : TextureSegmenter, optional
        A trained model that the strokes correct, as by `partial_fit`. It is not modified, and it
        determines `rotation_invariant`.
    class_names, class_colours : dict, optional
        By label: {1: "stroma"} and {1: "#ff8800"}. They override those of a trained model.

    Returns
    -------
    Labels layer, or (Labels layer, Image layer)
        The classes, and with `confidence` that too. `metadata["unfamiliar"]` is true if the image
        is unlike the training images, which is if `metadata["novelty"]` exceeds 1.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Image, Labels
    >>> image = np.tile([0, 0, 0, 9, 9, 9], (40, 8))
    >>> strokes = np.zeros(image.shape, int)
    >>> strokes[:, 13] = 1
    >>> strokes[:, 22] = 2
    >>> bt.layers.segment(Image(image), Labels(strokes)).data[20, 30:36].tolist()
    [1, 1, 1, 2, 2, 2]
    """
    segmenter = TextureSegmenter() if model is None else model
    examples = []
    if strokes is None and model is not None:
        view = _create_prediction_view(model, image, planes)
        channel_names = model.channel_names_
        annotations = None
    else:
        channel_names = None if base_model is None else base_model.channel_names_
        image = order_channels(image, channel_names)
        view = LayerView(image, planes, colour=True)
        if base_model is not None:
            check_base_model(view, base_model.model_.ndim, base_model.n_channels_)
        channel_names = channel_names or get_channel_names(view)
        annotations = align_annotations(view, strokes, "strokes")
        for example_image, example_strokes in [(image, strokes), *others]:
            layers = order_channels(example_image, channel_names)
            examples.append(_prepare_example(layers, example_strokes, planes))
            check_views_compatible(examples[0][0], examples[-1][0])
    classes = {"class_names": dict(class_names or {}), "class_colours": dict(class_colours or {})}

    def compute() -> tuple[list[ResultData], dict[str, Any]]:
        training_names = []
        if examples:
            with progress_range(0.0, 0.3):
                if base_model is None:
                    segmenter.set_params(rotation_invariant=rotation_invariant)
                else:
                    segmenter.__dict__ = dict(vars(base_model))
                training_names = _train(segmenter, examples, classes, resume=base_model is not None)
                segmenter.channel_names_ = channel_names
        predictor = copy(segmenter).set_params(**_get_geometry(view))
        with progress_range(0.3, 0.7):
            pixels = read_model_pixels(view, segmenter.n_channels_)
            labels, confidence_map, novelty = predictor.predict_with_novelty(pixels)
            if annotations is not None:
                labels = np.where(annotations != 0, annotations, labels).astype(labels.dtype)
            results = compute_results(view, [labels, confidence_map][: 1 + confidence], store)
        return results, {
            "novelty": novelty,
            "unfamiliar": bool(novelty > 1),
            "training_images": training_names,
            "note": view.format_note() + format_channel_note(view, channel_names),
        }

    def create_layers(output: Any) -> Labels | tuple[Labels, Image]:
        results, settings = output
        settings |= {
            "class_names": segmenter.class_names_ | classes["class_names"],
            "class_colours": segmenter.class_colours_ | classes["class_colours"],
        }
        labels = _create_segments_layer(view, results[0], segmenter, settings)
        if not confidence:
            return labels
        settings = {key: labels.metadata[key] for key in ("rotation_invariant", "classes", "note")}
        style = {"contrast_limits": (0, 1), "colormap": "magma", "opacity": 0.7}
        return labels, create_image_layer(view, results[1], "confidence", settings, **style)

    return Job(compute, create_layers)


def _train(
    segmenter: TextureSegmenter,
    examples: list[tuple[LayerView, Array]],
    classes: dict[str, Any],
    *,
    resume: bool,
) -> list[str]:
    """Fit, or with `resume` update, `segmenter`. Return the names of the images with strokes."""
    annotated = [(view, annotations) for view, annotations in examples if annotations.any()]
    if annotated or not resume:
        annotated = annotated or examples  # `fit` reports that there are no strokes.
        views = [view for view, _ in annotated]
        # The first calibrated image, if there is one, gives the unit.
        geometry = _get_geometry(min(views, key=lambda view: not parse_length_unit(view.unit)))
        spacings = [_convert_spacing(view, geometry["unit"]) for view in views]
        segmenter.set_params(**geometry)
        (segmenter.partial_fit if resume else segmenter.fit)(
            [view.read_pixels() for view in views],
            [annotations for _, annotations in annotated],
            spacings=spacings,
            **classes,
        )
        segmenter.set_params(channel_axis=get_script_channel_axis(examples[0][0]))
    return [view.names[0] for view, _ in annotated]


def _convert_spacing(view: LayerView, unit: str | None) -> tuple[float, ...] | None:
    """Return the pixel size of `view` in `unit`; None if only one of the two is a length."""
    factor = get_conversion_factor(parse_length_unit(view.unit), unit)
    return None if factor is None else tuple(factor * size for size in view.spacing)


def _create_segments_layer(
    view: LayerView, result: ResultData, model: TextureSegmenter, settings: dict[str, Any]
) -> Labels:
    """Return the layer of a segmentation by `model`, whose attributes `settings` override."""
    settings = {
        "rotation_invariant": model.rotation_invariant,
        "classes": model.classes_.tolist(),
        "class_names": model.class_names_,
        "class_colours": model.class_colours_,
        **settings,
    }
    layer = create_labels_layer(view, result, "segments", settings, opacity=0.45)
    style_classes(layer, settings["class_names"], settings["class_colours"])
    return layer


def prepare_saved_segments(task: SegmentTask, entry: Entry, channels: list[Layer]) -> Job[Labels]:
    """Return a job that reads the label file of `entry` as a result of `segment` on `channels`."""
    view = _create_prediction_view(task.model, channels, "all")

    def read_labels() -> ResultData:
        labels = np.ma.filled(read_image(task.get_output_paths(entry)[0]).data, 0)
        return compute_results(view, [view.select_planes(labels.reshape(view.full_shape))])[0]

    return Job(read_labels, lambda result: _create_segments_layer(view, result, task.model, {}))


def style_classes(
    segments: Labels, class_names: Mapping[int, str], class_colours: Mapping[int, str]
) -> None:
    """Set the names and colours of a result of `segment`, for the viewer and `class_areas`."""
    segments.metadata.update(class_names=dict(class_names), class_colours=dict(class_colours))
    segments.colormap = create_class_colormap(class_colours)
    labels = segments.metadata["classes"]
    if class_names or "class" in segments.features:
        names = [class_names.get(label, "") for label in labels]
        segments.features = pd.DataFrame({"index": labels, "class": names})


def _create_prediction_view(
    model: TextureSegmenter, image: ImageLayers, planes: Planes
) -> LayerView:
    check_is_fitted(model)
    layers = order_channels(image, model.channel_names_)
    return create_model_view(layers, planes, model.model_.ndim, model.n_channels_)


def _prepare_example(
    image: ImageLayers, strokes: Layer | None, planes: Planes
) -> tuple[LayerView, Array]:
    """Return a view of all annotated planes, and its annotations."""
    covers_all_planes = get_full_resolution(strokes).shape == LayerView(image, "all").full_shape
    view = LayerView(
        image, "all" if planes == "this" and covers_all_planes else planes, colour=True
    )
    return view, align_annotations(view, strokes, "strokes")


def _get_geometry(view: LayerView) -> dict[str, Any]:
    """Return the parameters with which a segmenter takes the pixels of `view`."""
    channel_axis = "none" if view.channel_axis is None else view.channel_axis
    return {
        "channel_axis": channel_axis,
        "ndim": view.ndim,
        "spacing": view.spacing,
        "unit": parse_length_unit(view.unit),
    }


@layer_function
def write_probabilities(
    path: PathLike,
    model: TextureSegmenter,
    image: ImageLayers,
    *,
    planes: Planes = "this",
    overwrite: bool = False,
) -> Job[None]:
    """Write every pixel's probability of each class, with the layer's pixel size.

    Parameters
    ----------
    path : path
        A TIFF. It gets a float32 channel for each of `model.classes_`, as its first axis.
    model : fitted TextureSegmenter
    image, planes
        As for `segment`.
    overwrite : bool
        Replace an existing file even if it is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Image
    >>> image = np.tile([0, 0, 0, 9, 9, 9], (40, 8))
    >>> strokes = np.zeros(image.shape, int)
    >>> strokes[:, 13], strokes[:, 22] = 1, 2
    >>> model = bt.TextureSegmenter().fit(image, strokes)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bt.layers.write_probabilities(f"{directory}/p.tif", model, Image(image))
    ...     bt.read_image(f"{directory}/p.tif").data.shape
    (2, 40, 48)
    """
    view = _create_prediction_view(model, image, planes)
    predictor = copy(model).set_params(**_get_geometry(view))
    axes = (view.leading_axes + view.axes)[len(view.index) :]
    state = extract_transform(view.layer, axes, 1)
    state.update(rgb=False, metadata={})
    state["axis_labels"][0] = "channel"
    state["units"][0] = view.unit

    def write_file() -> None:
        probabilities = predictor.predict_proba(read_model_pixels(view, model.n_channels_))
        write_values(path, np.moveaxis(probabilities, -1, 0), state, overwrite=overwrite)

    return Job(write_file)


@layer_function
def class_areas(segments: Layer, *, planes: Planes | None = None) -> Job[pd.DataFrame]:
    """Return a table of each class's area in every plane, or its volume, in the layer's units.

    Parameters
    ----------
    segments : Labels layer
        A class for every pixel. 0 lies outside the sample.
    planes : {"this", "all", "volume"}, optional
        By default, the planes or volumes that `segment` worked on.

    Returns
    -------
    DataFrame
        As from `napari_binatex.class_areas`. Each leading axis that has a unit, such as time,
        gets a column of positions too. Named or coloured classes add "class" or "colour".

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> segments = Labels(np.array([[1, 1], [1, 2]]), scale=(2, 2), units="um")
    >>> bt.layers.class_areas(segments)["area"].tolist()
    [12.0, 4.0]
    """
    view = _create_result_view(segments, planes)
    metadata = view.layer.metadata
    # The result for one plane is a single-plane layer, but the table indexes the source image.
    start_indices = metadata.get("plane") or view.index or (0,) * len(view.leading_axes)
    coordinates = [_get_axis_coordinate(view, axis) for axis in view.leading_axes]

    def compute() -> pd.DataFrame:
        table = postprocessing.class_areas(
            view.read_pixels()[(None,) * len(view.index)],
            ndim=view.ndim,
            spacing=view.spacing,
            unit=format_unit(view.unit),
            classes=metadata.get("classes") if JOB_KEY in metadata else None,
        )
        plane_names = get_plane_column_names(len(view.leading_axes))
        for name, coordinate, start in zip(plane_names, coordinates, start_indices, strict=True):
            if coordinate is not None:
                column, origin, step = coordinate
                position = table.columns.get_loc("label")
                table.insert(position, column, origin + step * table[name], allow_duplicates=True)
            table[name] += start
        return postprocessing.insert_class_columns(
            table, metadata.get("class_names", {}), metadata.get("class_colours", {})
        )

    return Job(compute)


@layer_function
def split_objects(
    segments: Layer,
    label: int,
    *,
    planes: Planes | None = None,
    part_touching: bool = True,
    min_size: int = 1,
) -> Job[Labels]:
    """Return a Labels layer in which each object of one class has a distinct label.

    Parameters
    ----------
    segments : Labels layer
        A class for every pixel.
    label : int
        The class to split.
    planes : {"this", "all", "volume"}, optional
        By default, the planes or volumes that `segment` worked on.
    part_touching, min_size
        As for `napari_binatex.split_objects`.

    Returns
    -------
    Labels layer
        Its `metadata["count"]` is the number of objects.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> from napari.layers import Labels
    >>> bt.layers.split_objects(Labels(np.array([[2, 1, 2], [2, 1, 1]])), 2).data.tolist()
    [[1, 0, 2], [1, 0, 0]]
    """
    options = record_options(SplitOptions.from_arguments(locals()))
    view = _create_result_view(segments, planes)
    metadata = view.layer.metadata

    def compute() -> tuple[ResultData, int]:
        objects = postprocessing.split_objects(
            view.read_pixels(), label, ndim=view.ndim, spacing=view.spacing, **options
        )
        if not objects.any():
            raise ValueError(f"{view.names[0]} has no objects of class {label}. Choose another.")
        return compute_results(view, [objects])[0], int(objects.max())

    def create_layer(output: tuple[ResultData, int]) -> Labels:
        result, count = output
        settings = {"label": label, "count": count, **options}
        layer = create_labels_layer(view, result, "objects", settings)
        layer.name = f"{metadata.get('source', view.names[0])} class {label} objects"
        if "plane" in metadata:
            layer.metadata["plane"] = metadata["plane"]
        # Objects are an input of Measure and Classify, which skip layers marked as results.
        del layer.metadata[JOB_KEY]
        return layer

    return Job(compute, create_layer)


def _create_result_view(segments: Layer, planes: Planes | None) -> LayerView:
    """Return a view along the axes on which `segments` was computed, unless `planes` differs."""
    metadata = getattr(unwrap_layer(segments), "metadata", {})
    axes: Sequence[int] = metadata.get("axes", ()) if JOB_KEY in metadata else ()
    if planes is None:
        planes = "volume" if len(axes) == 3 else "all"
    return LayerView(segments, planes, axes if len(axes) == 2 else ())


def _get_axis_coordinate(view: LayerView, axis: int) -> tuple[str, float, float] | None:
    """Return the column name, origin and step of a leading axis, or None if it has no unit."""
    unit = view.layer.units[axis]
    if format_unit(unit) == "pixel":
        return None
    quantity = "time" if unit.is_compatible_with("s") else "position"
    origin = view.get_transform()["translate"][axis]
    return f"{quantity} ({format_unit(unit)})", origin, view.layer.scale[axis]
