"""Exports the calls that a widget has made, as a Python script or as a `binatex` command."""

import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Labels, Layer, Shapes

import napari_binatex as bt

from ..autologistic.fitting import Fit
from ..batch.pairing import OBJECTS_DIRECTORY, LabelDirectory, find_channel_names
from ..batch.runner import compute_short_hash
from ..cli.arguments import format_command
from ..io.models.serialization import save_model, serialize_model
from ..layers.annotation import is_split_result
from ..layers.hard_data import rasterize_shapes
from ..layers.layer_io import write_layer
from ..layers.layer_job import Call, Job
from ..layers.layer_view import LayerView, unwrap_layer
from ..layers.microstructure_layer import Microstructure
from ..layers.model_inputs import order_channels
from ..learn.learning_options import SplitOptions
from ..synthesis.sources import Sections

# The default output of each directory command.
OUTPUT_NAMES = {
    "measure": "texture.csv",
    "classify": "classes.csv",
    "segment": "segmented",
    "radiomics": "radiomics.csv",
}
# The layer functions whose commands take a directory, and those whose commands take files.
_DIRECTORY_FUNCTIONS = (
    "layers.measure",
    "layers.classify",
    "layers.segment",
    "layers.compute_radiomics",
)
_FILE_FUNCTIONS = ("layers.inpaint", "layers.synthesize")
# These options position a result, or add layers to it, but do not change its pixels.
_VIEWER_ONLY_OPTIONS = ("in_place", "like", "draws", "uncertainty")
# By name, because scikit-learn is slow to import.
_MODEL_CLASS_NAMES = ("Fit", "TextureClassifier", "TextureSegmenter")
_MAX_LINE_LENGTH = 88
# The script's variable for the result of a function, where it is not "result".
_VARIABLES = {
    "layers.train": "model",
    "layers.measure": "table",
    "layers.class_areas": "table",
    "layers.compute_radiomics": "table",
}


class _LayerReference:
    """A weak reference to a layer, which retains the name after the layer is deleted."""

    def __init__(self, layer: Layer) -> None:
        self._layer = weakref.ref(unwrap_layer(layer))
        self._name = layer.name

    @property
    def name(self) -> str:
        layer = self._layer()
        return self._name if layer is None else layer.name

    @property
    def layer(self) -> Layer:
        if (layer := self._layer()) is None:
            raise ValueError(f"{self._name} was deleted. Run the job again first.")
        return layer


def _replace_layers(value: Any) -> Any:
    """Replace each layer in `value` by a `_LayerReference`."""
    if isinstance(value, Layer):
        return _LayerReference(value)
    if isinstance(value, list | tuple):
        items = [_replace_layers(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _replace_layers(item) for key, item in value.items()}
    if isinstance(value, Sections):
        return Sections(*_replace_layers([value.xy, value.xz, value.yz]))
    return value


@dataclass(frozen=True)
class RecordedCall:
    """A call that has succeeded."""

    call: Call
    # The code that adds its new layers to the viewer, with {0} for its variable.
    display_code: str = ""
    # Its result, if that can be an argument of a later call: a model or a table.
    result: Any = None

    @classmethod
    def from_result(cls, call: Call, result: Any, viewer_layers: Any = ()) -> RecordedCall:
        """Record `call` and its `result`, before the result is added to `viewer_layers`."""
        arguments = {name: _replace_layers(value) for name, value in call.arguments.items()}
        # The user confirmed overwriting for that run only. A rerun may replace its unedited output.
        arguments.pop("overwrite", None)
        call = replace(call, arguments=arguments)
        if isinstance(result, Layer):
            return cls(call, "" if result in viewer_layers else "viewer.add_layer({0})")
        if isinstance(result, list | tuple) and all(isinstance(item, Layer) for item in result):
            was_edited_in_place = bool(result) and result[0] in viewer_layers
            new_layers = "{0}[1:]" if was_edited_in_place else "{0}"
            return cls(call, f"for layer in {new_layers}:\n    viewer.add_layer(layer)")
        if isinstance(result, Microstructure):
            return cls(call, "for layer in {0}.layers:\n    viewer.add_layer(layer)")
        return cls(call, result=result)

    def depends_on(self, other: RecordedCall) -> bool:
        """Return whether the result of `other` is an argument of this call."""
        arguments = self.call.arguments.values()
        return other.result is not None and any(value is other.result for value in arguments)


class ExportFiles:
    """Assigns paths to the models and layers that exported code refers to, and saves them."""

    def __init__(self, choose_directory: Callable[[], Path]) -> None:
        self._choose_directory = choose_directory
        self._directory: Path | None = None
        self._jobs: dict[Path, Job[Any]] = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._jobs)

    def create_save_job(self) -> Job[Any]:
        """Return a job that writes all the files."""
        return Job.combine(list(self._jobs.values()))

    def add_model(self, model: Any) -> Path:
        """Return a path that is named after the model's content, so it replaces no other model."""
        path = self._resolve_path(f"model-{compute_short_hash(serialize_model(model))[:8]}.binatex")
        self._jobs[path] = Job(lambda: save_model(path, model))
        return path

    def add_layer(self, layer: Layer) -> Path:
        """Return a new path: the layer may have been edited, moved or cropped since it was read."""
        path = self.find_unused_path(re.sub(r"[^\w-]+", "_", layer.name).strip("_-") or "layer")
        self._jobs[path] = write_layer.job(path, layer)
        return path

    def find_unused_path(self, stem: str) -> Path:
        """Return the path of a TIFF that neither exists nor is about to be written."""
        names = chain([f"{stem}.tif"], (f"{stem}-{suffix}.tif" for suffix in count(2)))
        paths = map(self._resolve_path, names)
        return next(path for path in paths if not path.exists() and path not in self._jobs)

    def _resolve_path(self, name: str) -> Path:
        self._directory = self._directory or self._choose_directory()
        return self._directory / name


def format_script(steps: list[RecordedCall], files: ExportFiles) -> str:
    """Return a script. One that takes layers is for napari's console, which defines `viewer`."""
    lines = ["import napari_binatex as bt", ""]
    variables: dict[int, str] = {}
    for step in steps:
        call = step.call
        arguments = dict(call.arguments)
        if call.name == "layers.segment" and arguments.get("strokes") is not None:
            arguments.pop("model", None)  # The strokes retrain it.
        tokens = []
        for name, value in arguments.items():
            expression = variables.get(id(value)) or _format_expression(value, files)
            tokens.append(expression if name in call.positional else f"{name}={expression}")
        variable = _VARIABLES.get(call.name, "table" if "_folder" in call.name else "result")
        prefix = f"{variable} = bt.{call.name}("
        statement = f"{prefix}{', '.join(tokens)})"
        if len(statement) > _MAX_LINE_LENGTH:
            statement = "\n".join([prefix, *(f"    {token}," for token in tokens), ")"])
        lines += filter(None, [statement, step.display_code.format(variable)])
        if step.result is not None:
            variables[id(step.result)] = variable
    return "\n".join(lines) + "\n"


def _format_expression(value: Any, files: ExportFiles) -> str:
    """Return Python code for `value`. `repr` keeps a user's text a string literal."""

    def format_items(*items: Any, separator: str = ", ") -> str:
        return separator.join(_format_expression(item, files) for item in items)

    class_name = type(value).__name__
    match value:
        case np.ndarray() | np.generic():
            return format_items(value.tolist())
        case _LayerReference():
            return f"viewer.layers[{value.name!r}]"
        case Path():
            return repr(str(value))
        case list():
            return f"[{format_items(*value)}]"
        case tuple():
            return f"({format_items(*value)}{',' if len(value) == 1 else ''})"
        case Mapping():
            return "{" + ", ".join(format_items(*x, separator=": ") for x in value.items()) + "}"
        case float() if not np.isfinite(value):
            return f"float({str(value)!r})"
        case None | str() | int() | float():
            return repr(value)
    if class_name in _MODEL_CLASS_NAMES:
        return f"bt.load_model({format_items(files.add_model(value))})"
    if is_dataclass(value) and (hasattr(bt, class_name) or hasattr(bt.layers, class_name)):
        namespace = "bt" if hasattr(bt, class_name) else "bt.layers"
        keywords = (
            f"{field.name}={format_items(getattr(value, field.name))}" for field in fields(value)
        )
        return f"{namespace}.{class_name}({', '.join(keywords)})"
    raise ValueError(f"That run used a {class_name}, which cannot be written as Python.")


def has_function(call: Call) -> bool:
    """Return whether `call` can be exported as Python."""
    return call.name.startswith("layers.") or hasattr(bt, call.name)


def has_command(call: Call) -> bool:
    """Return whether `call` can be exported as a command."""
    return call.name.endswith("_folder") or call.name in _DIRECTORY_FUNCTIONS + _FILE_FUNCTIONS


def build_command(call: Call, files: ExportFiles) -> tuple[str, str]:
    """Return the command for `call`, and a sentence on what it does."""
    options = dict(call.arguments)
    command = call.name.removeprefix("layers.").removeprefix("compute_").removesuffix("_folder")
    if call.name in _DIRECTORY_FUNCTIONS:
        return _build_directory_command(command, options, files)
    if call.name in _FILE_FUNCTIONS:
        return _build_file_command(command, options, files)
    if "model" in options:
        options["model"] = files.add_model(options["model"])
    directory = options.pop("folder")
    return format_command(command, [directory], options), "It repeats the run."


def _build_directory_command(
    command: str, options: dict[str, Any], files: ExportFiles
) -> tuple[str, str]:
    """Apply the options of a call on a layer to the directory that the layer was read from."""
    layers = [reference.layer for reference in _pop_channels(options)]
    objects = options.get("objects" if command == "classify" else "labels")
    if command == "measure":
        is_volume = LayerView(layers[0], options.pop("planes", "all")).ndim == 3
        options["ndim"] = 3 if is_volume else None
        options.pop("components", None)  # They are not comparable between images.
    elif command == "radiomics":
        if options.pop("planes", "volume") != "volume" and layers[0].ndim > 2:
            raise _create_unsupported_error("separate planes of a stack")
    else:
        model = options["model"]
        layers = order_channels(layers, model.channel_names_)
        split_names = ["split", *(field.name for field in SplitOptions.list_fields())]
        options = {name: options[name] for name in split_names if name in options}
        options["model"] = files.add_model(model)
    paths = [Path(layer.source.path) for layer in layers if layer.source.path]
    directory = paths[0].parent if paths else Path("FOLDER")
    options["channels"] = find_channel_names(paths)
    options["output"] = OUTPUT_NAMES[command]
    scope = f"each image in {directory}" if paths else "a folder: put its path in place of FOLDER"
    explanation = f"It does the same to {scope}."
    if command != "segment":
        options["labels"], advice = _get_labels_option(objects)
        explanation += advice
    return format_command(command, [directory], options), explanation


def _pop_channels(options: dict[str, Any]) -> list[_LayerReference]:
    image = options.pop("image")
    return list(image) if isinstance(image, list | tuple) else [image]


def _get_labels_option(objects: _LayerReference | None) -> tuple[LabelDirectory, str]:
    """Return the `labels` option for objects of the same origin as `objects`, and advice."""
    if objects is None:
        return False, ""
    if is_split_result(objects.layer):
        directory = Path(OUTPUT_NAMES["segment"], OBJECTS_DIRECTORY)
        return directory, " Run the command from Segment by texture first: it saves the objects."
    return None, " The objects of a.tif must be in a file such as a_labels.tif."


def _build_file_command(
    command: str, options: dict[str, Any], files: ExportFiles
) -> tuple[str, str]:
    """Repeat `inpaint` or `synthesize` on files, which are added to `files`."""

    def replace_by_path(value: Any) -> Any:
        if isinstance(value, _LayerReference):
            layer = value.layer
            is_shapes = isinstance(layer, Shapes)
            return files.add_layer(rasterize_shapes(layer, image) if is_shapes else layer)
        if isinstance(value, list | tuple):
            return list(map(replace_by_path, value))
        if isinstance(value, dict):
            return {key: replace_by_path(item) for key, item in value.items()}
        return files.add_model(value) if isinstance(value, Fit) else value

    explanation = "It repeats the run."
    if options.get("uncertainty"):
        explanation += " The uncertainty layer is left out."
    options = {name: value for name, value in options.items() if name not in _VIEWER_ONLY_OPTIONS}
    is_inpaint = command == "inpaint"
    inputs = _pop_inpaint_inputs(options) if is_inpaint else _pop_synthesis_inputs(options)
    planes = options.pop("planes", "volume")
    if isinstance(inputs[0], _LayerReference):
        image = layer = inputs[0].layer
        if planes == "this" and layer.ndim > 2:
            raise _create_unsupported_error("one plane of a stack")
        if planes == "all" and layer.ndim > 2:
            options["ndim"] = 2
        if isinstance(layer, Labels):
            options.setdefault("kind", "phases")
    format_command(
        command, [], options
    )  # Reject unsupported options before asking for a directory.
    inputs = [replace_by_path(value) for value in inputs]
    options = {name: replace_by_path(value) for name, value in options.items()}
    stem = "filled" if is_inpaint else "synthesis"
    options["output"] = files.find_unused_path(stem) if files.paths else Path(f"{stem}.tif")
    return format_command(command, inputs, options), explanation


def _pop_inpaint_inputs(options: dict[str, Any]) -> list[Any]:
    """Remove and return the image, and rename `source` to the command's option for it."""
    channels = _pop_channels(options)
    if len(channels) > 1:
        raise _create_unsupported_error("channels in several layers")
    if options.get("fill") == "likely":
        raise _create_unsupported_error("the most likely fill")
    if (source := options.pop("source", None)) is not None:
        is_region = isinstance(source, _LayerReference) and isinstance(source.layer, Labels)
        options["region" if is_region else "example"] = source
    return channels


def _pop_synthesis_inputs(options: dict[str, Any]) -> list[Any]:
    """Remove and return the source: a layer, a fit, three sections or five numbers."""
    if "known" in options:  # Files and layers mark unknown cells differently.
        raise _create_unsupported_error("a layer of known cells")
    source = options.pop("source")
    if isinstance(source, Sections):
        if "source_guide" in options:
            raise _create_unsupported_error("guides of three sections")
        return [source.xy, source.xz, source.yz]
    return [source] if isinstance(source, _LayerReference | Fit) else list(source)


def _create_unsupported_error(feature: str) -> ValueError:
    return ValueError(f"The command has no option for {feature}. Copy the Python instead.")
