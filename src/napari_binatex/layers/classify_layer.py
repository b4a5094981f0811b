"""Training a classifier on annotations or on whole layers, and showing its classes as labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from napari.layers import Labels, Layer
from scipy import ndimage
from skimage.measure import label as label_components
from sklearn.utils.validation import check_is_fitted

from ..batch.loaders import parse_length_unit
from ..batch.pairing import LAYER_COUNTER
from ..core.image_stack import Array, ChannelAxis, is_lazy, load_array
from ..core.progress import progress_range, track_progress
from ..core.sampling import CELL_SIZE, count_cells, to_pixel_box
from ..io.file_access import PathLike
from ..io.units import format_unit
from ..learn.base_estimator import Objects, compute_object_columns
from ..learn.classifier.texture_classifier import TextureClassifier, compute_confusion_matrix
from .annotation import create_class_colormap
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
    NO_OBJECTS_MESSAGE,
    compute_results,
    create_labels_layer,
    insert_plane_columns,
    map_object_values,
    select_displayed_rows,
    write_features,
)

UNFAMILIAR = "unfamiliar"
_UNFAMILIAR_COLOUR = (0.85, 0.85, 0.85, 1.0)
_PREDICTION_COLUMNS = ["class", "confidence", UNFAMILIAR]
# An annotation selects a single object if that has more than this fraction of its overlap with
# all objects. Otherwise it is a stroke across several.
_SINGLE_OBJECT_FRACTION = 1 / 3

# Reads the training examples and their classes. It may be called on any thread.
type ExampleReader = Callable[[], tuple[list[Objects], list[Any]]]
# More annotated images: each an image, its annotations and, optionally, its objects.
type OtherImages = Sequence[tuple[Any, ...]]


class _Annotation(NamedTuple):
    """A connected component of the annotation layer."""

    slices: tuple[Any, ...]  # The index of its plane or volume, followed by its bounding box.
    mask: np.ndarray  # Within the bounding box.
    label: int


@layer_function
def train(
    image: ImageLayers,
    painted: Layer | None = None,
    *,
    objects: Layer | None = None,
    names: Mapping[Any, Any] | None = None,
    planes: Planes = "this",
    others: OtherImages = (),
    base_model: TextureClassifier | None = None,
    colours: Mapping[int, str] | None = None,
    **options: Any,
) -> Job[TextureClassifier]:
    """Train a classifier on painted regions, on marked objects, or on whole layers.

    Parameters
    ----------
    image : layer, or list of layers
        With `painted`, an image or its channels. Without, the examples, each named after its class.
    painted : Labels layer, optional
        A label is a class, and each connected component, on any plane, is an example.
    objects : Labels layer, optional
        A mark on one of these selects that whole object, and a stroke all that it covers.
    names : dict, optional
        Renames classes: {1: "healthy"}.
    planes : {"this", "all", "volume"}
        "volume" trains a 3-D model, with the layer's voxel size.
    others : sequence of (image, painted) or (image, painted, objects)
        More annotated images to train on.
    base_model : TextureClassifier, optional
        A trained model that the examples correct, as by `partial_fit`. It is not modified. Its
        options apply, and its labels keep their classes.
    colours : dict, optional
        The colours of classes, by label: {1: "#ff8800"}.
    **options
        Those of `TextureClassifier`, such as `method`.

    Returns
    -------
    TextureClassifier
        If its channels were separate layers, `channel_names_` has their names.

    Examples
    --------
    >>> from napari.layers import Image
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> layers = [Image(data.brick(), name="brick"), Image(data.grass(), name="grass")]
    >>> bt.layers.train(layers).classes_.tolist()
    ['brick', 'grass']
    """
    model, view, readers, names = _prepare_training(
        image, painted, objects, others, names, planes, base_model, options
    )
    channel_names = None if base_model is None else base_model.channel_names_

    def compute() -> TextureClassifier:
        examples, classes, _ = _read_examples(readers)
        if base_model is None:
            model.fit(examples, classes)
        else:
            model.partial_fit(examples, classes)
        model.class_labels_ = _assign_class_labels(model, names)
        model.channel_names_ = channel_names or get_channel_names(view)
        model.class_colours_ = model.class_colours_ | {
            name: colours[label]
            for label, name in get_classes_by_label(model).items()
            if colours and label in colours
        }
        return model

    return Job(compute)


@layer_function
def held_out_confusion(
    image: ImageLayers,
    painted: Layer | None = None,
    *,
    objects: Layer | None = None,
    names: Mapping[Any, Any] | None = None,
    planes: Planes = "this",
    others: OtherImages = (),
    base_model: TextureClassifier | None = None,
    **options: Any,
) -> Job[pd.DataFrame]:
    """Check the examples that `train` would use, each by a model that saw no part of it.

    Parameters
    ----------
    image, painted, objects, names, planes, others, base_model, **options
        As for `train`. Without `base_model`, each class needs two examples.

    Returns
    -------
    pandas.DataFrame
        Counts of true (rows) against predicted classes.

    Examples
    --------
    >>> from napari.layers import Image
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> images = {"brick": data.brick(), "grass": data.grass()}
    >>> layers = [Image(x[k : k + 50, :50], name=n) for n, x in images.items() for k in (0, 99)]
    >>> bt.layers.held_out_confusion(layers).to_numpy().tolist()
    [[2, 0], [0, 2]]
    """
    model, _, readers, _ = _prepare_training(
        image, painted, objects, others, names, planes, base_model, options
    )

    def compute() -> pd.DataFrame:
        examples, classes, _ = _read_examples(readers)
        return compute_confusion_matrix(
            model, examples, classes, incremental=base_model is not None
        )

    return Job(compute)


@layer_function
def score_held_out(
    image: ImageLayers,
    painted: Layer,
    *,
    objects: Layer | None = None,
    names: Mapping[Any, Any] | None = None,
    planes: Planes = "this",
    others: OtherImages = (),
    base_model: TextureClassifier | None = None,
    **options: Any,
) -> Job[dict[str, float]]:
    """Score the examples of each image by a classifier that is trained on the other images.

    Parameters
    ----------
    image, painted, objects, names, planes, others, base_model, **options
        As for `train`.

    Returns
    -------
    dict
        The accuracy on each image that has examples, by the name of its first layer. It is NaN if
        the other images have fewer than two classes.

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image, Labels
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> pixels = np.hstack([data.brick()[:, :64], data.grass()[:, :64]])
    >>> top, bottom = Image(pixels[:64], name="top"), Image(pixels[-64:], name="bottom")
    >>> painted = Labels(np.kron([[1, 2]], np.ones((64, 64), int)))
    >>> bt.layers.score_held_out(top, painted, others=[(bottom, painted)])
    {'top': 1.0, 'bottom': 1.0}
    """
    model, _, readers, _ = _prepare_training(
        image, painted, objects, others, names, planes, base_model, options
    )

    def compute() -> dict[str, float]:
        examples, classes, groups = _read_examples(readers)
        scores = model.score_held_out(examples, classes, groups, incremental=base_model is not None)
        return {readers[group][0]: float(scores[group]) for group in sorted(scores)}

    return Job(compute)


@layer_function
def classify(
    model: TextureClassifier,
    image: ImageLayers,
    objects: Layer | None = None,
    *,
    planes: Planes = "this",
    mark_unfamiliar: bool = True,
    store: PathLike | None = None,
) -> Job[Labels]:
    """Colour each object, or the whole image, by its class.

    Parameters
    ----------
    model : fitted TextureClassifier
        It is applied as it was trained: to volumes or to planes, in colour or in grey, and with
        the layer's pixel size if it had a `spacing`.
    image : layer, or layers that are its channels
        Layers are matched by name to the model's `channel_names_`, as `B02_gfp` to `A01_gfp`.
        Unrelated names are taken in the order given; contradictory names raise a ValueError.
    objects : Labels layer, optional
        Its features gain `class`, `confidence` and `unfamiliar`.
    planes : {"this", "all", "volume"}
    mark_unfamiliar : bool
        Give unfamiliar objects a separate grey label, instead of that of the predicted class.
    store : path, optional
        The directory for a result that is too large for memory.

    Returns
    -------
    Labels
        Classes keep the labels that they were painted with, and `features` names and counts them.
        `metadata["table"]` is the model's `object_table`, with each object's mean intensity,
        size and centroid. `metadata["probabilities"]` has the same rows, and a column for each
        class, such as `probability_grass`.

    Examples
    --------
    >>> from napari.layers import Image
    >>> from skimage import data
    >>> import napari_binatex as bt
    >>> model = bt.TextureClassifier().fit([data.brick(), data.grass()], ["brick", "grass"])
    >>> bt.layers.classify(model, Image(data.grass().T)).metadata["table"]["class"].tolist()
    ['grass']
    """
    check_is_fitted(model)
    layers = order_channels(image, model.channel_names_)
    view = create_model_view(layers, planes, model.ndim_, model.n_channels_)
    objects = unwrap_layer(objects)
    labels = view.align_optional_mask(objects, "objects")
    spacing = None if model.spacing is None else view.spacing
    unit = None if spacing is None else parse_length_unit(view.unit)

    def compute() -> Any:
        pixels = read_model_pixels(view, model.n_channels_)
        if model.n_channels_ != 4:
            pixels = view.mask_transparent(pixels)
        regions = Objects.from_image(
            pixels, labels, view.channel_axis, ndim=view.ndim, spacing=spacing, unit=unit
        )
        if not len(regions.index):
            raise ValueError(NO_OBJECTS_MESSAGE)
        with progress_range(0, 0.85):
            table = model.compute_prediction_table(regions, probabilities=True)
        probabilities = table.filter(regex="^probability_")
        table = table.drop(columns=list(probabilities))
        with progress_range(0.85, 0.05):
            table = table.assign(**compute_object_columns(regions, view.names, view.spacing))
        row_labels, legend = _label_predictions(model, table, mark_unfamiliar)
        object_labels = regions.labels
        if labels is None and is_lazy(first_channel := regions.stack.channels[0]):
            object_labels = np.ones_like(first_channel, np.uint8)  # Lazy, like the image.
        with progress_range(0.9, 0.1):
            classes = map_object_values(object_labels, table, row_labels, 0, view.ndim)
            (result,) = compute_results(view, [classes], store)
        table.attrs.update(axes=view.axes, spacing=view.spacing, unit=format_unit(view.unit))
        return result, insert_plane_columns(table, view), probabilities, legend

    def create_layer(output: Any) -> Labels:
        result, table, probabilities, legend = output
        if isinstance(objects, Labels):
            predictions = select_displayed_rows(table, view).filter(_PREDICTION_COLUMNS)
            write_features(objects, {"classes": predictions})
        note = view.format_note() + format_channel_note(view, model.channel_names_)
        settings = {
            **model.get_params(),
            "table": table,
            "probabilities": probabilities,
            "note": note,
        }
        style = {"features": legend, "colormap": _create_colormap(legend, model), "opacity": 0.45}
        return create_labels_layer(view, result, "classes", settings, **style)

    return Job(compute, create_layer)


def _create_classifier(view: LayerView, options: dict[str, Any]) -> TextureClassifier:
    """Return an unfitted classifier with `options` and the geometry of `view`."""
    geometry = {
        "ndim": view.ndim,
        "spacing": view.spacing,
        "unit": parse_length_unit(view.unit),
        "channel_axis": get_script_channel_axis(view),
    }
    if reserved_names := options.keys() & geometry:
        raise TypeError(
            f"{reserved_names.pop()} comes from the layer. For 3-D, pass planes='volume'."
        )
    return TextureClassifier(**options).set_params(**geometry)


def _prepare_training(
    image: ImageLayers,
    painted: Layer | None,
    objects: Layer | None,
    others: OtherImages,
    names: Mapping[Any, Any] | None,
    planes: Planes,
    base_model: TextureClassifier | None,
    options: dict[str, Any],
) -> tuple[TextureClassifier, LayerView, list[tuple[str, ExampleReader]], dict[Any, Any]]:
    """Return the model to train, the results of `_prepare_images`, and the classes' names."""
    names = dict(names or {})
    channel_names = None
    if base_model is not None:
        names = _merge_class_names(base_model, names) if painted is not None else names
        channel_names = base_model.channel_names_
        image = image if painted is None else order_channels(image, channel_names)
    view, readers = _prepare_images(image, painted, objects, others, names, planes, channel_names)
    if base_model is None:
        return _create_classifier(view, options), view, readers, names
    check_base_model(view, base_model.ndim_, base_model.n_channels_)
    return copy(base_model), view, readers, names


def _prepare_images(
    image: ImageLayers,
    painted: Layer | None,
    objects: Layer | None,
    others: OtherImages,
    names: Mapping[Any, Any],
    planes: Planes,
    channel_names: Sequence[str] | None = None,
) -> tuple[LayerView, list[tuple[str, ExampleReader]]]:
    """Return the view of `image`, and the name and example reader of it and each of `others`."""
    view, read_examples = prepare_examples(image, painted, objects, names, planes)
    readers = [(view.names[0], read_examples)]
    for other_image, other_painted, *other_objects in others:
        layers = order_channels(other_image, channel_names or get_channel_names(view))
        other_view, read_examples = prepare_examples(
            layers, other_painted, next(iter(other_objects), None), names, planes
        )
        check_views_compatible(view, other_view)
        readers.append((other_view.names[0], read_examples))
    return view, readers


def _read_examples(
    readers: list[tuple[str, ExampleReader]],
) -> tuple[list[Objects], list[Any], list[int]]:
    """Return all examples, their classes, and the index of each one's reader."""
    examples, classes, groups = [], [], []
    for index, (_, read_examples) in enumerate(readers):
        image_examples, image_classes = read_examples()
        examples += image_examples
        classes += image_classes
        groups += [index] * len(image_examples)
    if not examples:
        raise ValueError("Nothing is painted yet. Paint each class with its own label.")
    return examples, classes, groups


def prepare_examples(
    image: ImageLayers,
    painted: Layer | None,
    objects: Layer | None,
    names: Mapping[Any, Any],
    planes: Planes,
) -> tuple[LayerView, ExampleReader]:
    """Return the view of the first image, and a reader of the examples that `train` describes."""
    if painted is None:
        if not (isinstance(image, Sequence) and image):
            raise ValueError("Choose the painted examples, or at least two layers to learn from.")
        return _prepare_layer_examples(image, names, planes)
    view = LayerView(image, "volume" if planes == "volume" else "all", colour=True)
    covers_all_planes = get_full_resolution(painted, "painted examples").shape == view.full_shape
    if view.ndim == 2 and not covers_all_planes:
        view = LayerView(image, colour=True)
    annotations = align_annotations(view, painted, "painted examples")
    labels = view.align_optional_mask(objects, "objects")
    return view, lambda: _read_annotated_examples(view, annotations, labels, names)


def _prepare_layer_examples(
    layers: Sequence[Layer], names: Mapping[Any, Any], planes: Planes
) -> tuple[LayerView, ExampleReader]:
    """Each layer is an example of the class that it is named after, without napari's " [1]"."""
    colour = all(getattr(layer, "rgb", False) for layer in layers)
    views = [LayerView(layer, planes, colour=colour) for layer in layers]
    if len({view.ndim for view in views}) > 1:
        raise ValueError("Some of these layers are volumes and some are not. Choose one kind.")
    classes = [LAYER_COUNTER.sub("", view.layer.name) for view in views]

    def read_examples() -> tuple[list[Objects], list[Any]]:
        examples = [
            _create_objects(view, view.mask_transparent(view.read_pixels())) for view in views
        ]
        return examples, [names.get(name, name) for name in classes]

    return views[0], read_examples


def _read_annotated_examples(
    view: LayerView, annotations: Array, labels: Array, names: Mapping[Any, Any]
) -> tuple[list[Objects], list[Any]]:
    """Each annotation is an example, unless it selects objects of `labels`, which then are."""
    pixels = view.mask_transparent(view.read_pixels())
    objects = None if labels is None else _create_objects(view, pixels, labels)
    examples = []
    class_by_row: dict[int, int] = {}
    for annotation in _iterate_annotations(annotations, view.ndim):
        if objects is not None and (rows := _select_object_rows(objects, annotation)):
            for row in rows:
                if class_by_row.setdefault(row, annotation.label) != annotation.label:
                    raise ValueError(
                        f"Object {objects.index.labels[row]} is marked as both {class_by_row[row]} "
                        f"and {annotation.label}. Erase one of the marks."
                    )
        elif view.ndim == 3 and min(annotation.mask.shape) == 1:
            corner = tuple(axis_slice.start for axis_slice in annotation.slices[-3:])
            raise ValueError(
                f"The paint at {corner} is flat and lies on no object, so it is no example of a "
                f"volume. Choose the objects, paint in 3-D (n edit dim), or erase it."
            )
        else:
            crop = load_array(pixels[..., *annotation.slices])
            examples.append((_create_objects(view, crop, annotation.mask), annotation.label))
    if objects is not None:
        examples += [(objects.extract_object(row), label) for row, label in class_by_row.items()]
    # If any class has a name, all classes are strings.
    classes = [names.get(label, str(label) if names else label) for _, label in examples]
    return [example for example, _ in examples], classes


def _create_objects(view: LayerView, pixels: Array, labels: Array = None) -> Objects:
    channel_axis: ChannelAxis = 0 if view.channel_axis == 0 else "none"
    unit = parse_length_unit(view.unit)
    return Objects.from_image(
        pixels, labels, channel_axis, ndim=view.ndim, spacing=view.spacing, unit=unit
    )


def _iterate_annotations(annotations: Array, ndim: int) -> Iterator[_Annotation]:
    """Yield each connected component, loading only the annotated cells."""
    cell_counts = count_cells(annotations, annotations, ndim)
    for leading_index, counts in track_progress(list(cell_counts.items())):
        cell_groups = ndimage.label(counts, np.ones([3] * ndim))[0]
        for group_label, cell_slices in enumerate(ndimage.find_objects(cell_groups), 1):
            box = to_pixel_box(cell_slices, annotations.shape[-ndim:])
            values = load_array(annotations[*leading_index, *box])
            cell_indices = np.ix_(*(np.arange(length) // CELL_SIZE for length in values.shape))
            is_in_group = (cell_groups[cell_slices] == group_label)[cell_indices]
            components = label_components(values * is_in_group)
            for component_label, local_box in enumerate(ndimage.find_objects(components), 1):
                slices = (
                    slice(outer.start + inner.start, outer.start + inner.stop)
                    for outer, inner in zip(box, local_box, strict=True)
                )
                mask = components[local_box] == component_label
                yield _Annotation((*leading_index, *slices), mask, int(values[local_box][mask][0]))


def _select_object_rows(objects: Objects, annotation: _Annotation) -> list[int]:
    """Return the row of the object that dominates `annotation`, or else of all it half covers."""
    label_index = objects.index
    covered_labels = load_array(objects.labels[annotation.slices])[annotation.mask]
    labels, overlaps = np.unique(covered_labels[covered_labels != 0], return_counts=True)
    if not len(labels):
        return []
    flat_index = 0
    if leading_index := annotation.slices[: -label_index.ndim]:
        flat_index = int(np.ravel_multi_index(leading_index, label_index.leading_shape))
    rows = label_index.find_rows(flat_index, labels)
    sizes = label_index.sizes[rows]
    if label_index.ndim == 3 and min(annotation.mask.shape) == 1:
        sizes = sizes ** (2 / 3)  # A 2-D annotation covers at most about one section.
    is_selected = 2 * overlaps >= sizes
    if overlaps.max() > _SINGLE_OBJECT_FRACTION * overlaps.sum():
        # An annotation that barely overlaps an object remains a separate example.
        is_selected |= 4 * overlaps >= len(covered_labels)
        is_selected &= np.arange(len(rows)) == overlaps.argmax()
    return rows[is_selected].tolist()


def _assign_class_labels(model: TextureClassifier, names: Mapping[Any, Any]) -> list[int]:
    """Return the label with which each class was annotated, or else 1, 2, 3 and so on."""
    label_by_name = {name: label for label, name in names.items()}
    labels = [label_by_name.get(name, name) for name in model.classes_.tolist()]
    are_valid = all(str(label).isdecimal() and int(label) > 0 for label in labels)
    return list(map(int, labels) if are_valid else range(1, len(labels) + 1))


def get_classes_by_label(model: TextureClassifier) -> dict[int, Any]:
    """Return the class that each label stands for in annotations and results."""
    labels = model.class_labels_ or _assign_class_labels(model, {})
    return dict(zip(labels, model.classes_.tolist(), strict=True))


def _merge_class_names(model: TextureClassifier, names: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the `names` under which annotations continue the classes of `model`."""
    classes = get_classes_by_label(model)
    has_names = model.classes_.dtype.kind in "UO"
    for label, name in names.items():
        if str(classes.get(label, name)) != str(name) or not (has_names or label in classes):
            raise ValueError(
                f"Label {label} cannot be named {name!r}: the model's classes are {classes}. "
                f"Keep their names, or train without that model."
            )
    is_identity = all(label == name for label, name in classes.items())
    return {} if is_identity else dict(names) | classes


def _label_predictions(
    model: TextureClassifier, table: pd.DataFrame, mark_unfamiliar: bool
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each row's label in the result, and the `index`, `class` and `count` of each label."""
    labels = list(get_classes_by_label(model))
    names = model.classes_.tolist()
    row_labels = table["class"].map(dict(zip(names, labels, strict=True))).fillna(0)
    if mark_unfamiliar and UNFAMILIAR in table and table[UNFAMILIAR].any():
        labels.append(max(labels) + 1)
        names.append(UNFAMILIAR)
        row_labels = row_labels.mask(table[UNFAMILIAR] & (row_labels != 0), labels[-1])
    counts = [int((row_labels == label).sum()) for label in labels]
    legend = pd.DataFrame({"index": labels, "class": names, "count": counts})
    return row_labels.to_numpy(np.min_scalar_type(max(labels))), legend


def _create_colormap(legend: pd.DataFrame, model: TextureClassifier) -> Any:
    """Return the colours of the classes, and grey for any label of unfamiliar objects."""
    colours: dict[int, Any] = {
        label: model.class_colours_[name]
        for label, name in get_classes_by_label(model).items()
        if name in model.class_colours_
    }
    if len(legend) > len(model.classes_):
        colours[int(legend["index"].iloc[-1])] = _UNFAMILIAR_COLOUR
    return create_class_colormap(colours)
