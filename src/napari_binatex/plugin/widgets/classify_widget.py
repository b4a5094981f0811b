"""The "Classify texture" widget."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import napari
import pandas as pd
from napari.layers import Labels, Layer

from ... import layers
from ...batch.pairing import Entry
from ...layers.annotation import estimate_brush_size, estimate_label_count, is_split_result
from ...layers.layer_job import Job
from ...layers.model_inputs import order_channels, prepare_entry_layers
from ...learn.learning_options import ClassifyOptions
from ..controls.basic_controls import (
    CollapsibleOptions,
    create_button,
    create_combo_box,
    create_form,
    create_planes_choice,
    create_row,
)
from ..controls.batch_dialog import BatchButton, ReviewList
from ..controls.export_actions import NO_MODEL, describe_storage
from ..controls.layer_controls import (
    AnnotationChoice,
    ChannelList,
    LayerChoice,
    LayerList,
    is_annotation,
)
from ..controls.option_controls import OptionControls
from ..controls.result_views import ClassResults
from ..controls.training_controls import TrainingControls
from ..job_runner import UpdateGenerator, format_error
from ..panel import Panel
from ..viewer_state import is_stack, show_object

if TYPE_CHECKING:
    from ...learn.classifier.texture_classifier import TextureClassifier


class ClassifyWidget(Panel):
    """Trains a classifier on a few examples, and predicts the class of each object or layer."""

    introduction = (
        "Give each object a class, from a few examples. First, open an image and a Labels layer "
        "of its objects."
    )
    sample_key = "turned_mosaic"

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "classify", "layers.classify_layer")
        self.model: TextureClassifier | None = None
        self._validation_runner = self.create_runner(
            lambda error: self.results.clear_validation(format_error(error))
        )
        self._scores_runner = self.create_runner(self.show_error)
        # The image and the Labels layer that the table describes; None for whole layers.
        self._classified_layers: tuple[Any, Any] = (None, None)
        self.job_options = OptionControls(ClassifyOptions)
        self._create_training_controls()
        self._create_target_controls()
        self.training = TrainingControls(self, self.painted, "examples", "accuracy", self.objects)
        self._create_results()
        self.image.changed.connect(self._release_objects, max_args=0)
        self.image.changed.connect(self.suggest_inputs, max_args=0)
        self.painted.changed.connect(self._suggest_objects, max_args=0)
        self.watch_controls(self.training_source, self.target, self.image)
        self.build_steps(
            {
                "Image": [
                    create_form(
                        self.image,
                        self.channels,
                        self.target,
                        self.objects,
                        self.target_layers,
                        self.planes,
                    )
                ],
                "Give examples": [
                    create_form(self.training_source, self.painted, self.example_layers),
                    self.paint_button,
                    self.training.classes,
                ],
                "Training": [
                    self.training.table,
                    create_row(self.training.open_button, self.load_button),
                    CollapsibleOptions(*self.job_options.list_others()),
                ],
            },
            [self.run_button, self.batch_button],
            self.results.pages | self.review.page,
            [
                [self.export_button, self.save_result_button, self.probabilities_button],
                [self.save_button, self.training.save_button],
                self.code_exporter.entries,
            ],
        )

    def _create_training_controls(self) -> None:
        self.training_source = create_combo_box(
            "Learn from",
            {"Painted regions": "paint", "Named layers": "layers", "The current model": "model"},
            "Painted regions: a label is a class. Named layers: a layer's name is its class. "
            "The current model is the one that was last trained or loaded.",
        )
        self.image = LayerChoice(
            self.viewer, "Image", "The image that the examples and objects lie on."
        )
        self.channels = ChannelList(self.viewer, self.image)
        self.painted = AnnotationChoice(
            self.viewer,
            self.channels,
            "Examples",
            "Paint each class with its own label. A dot on an object labels all of it.",
            "examples",
        )
        self.paint_button = create_button(
            "New examples layer",
            "Add a layer that matches the image, and activate the brush.",
            self._add_annotation_layer,
        )
        self.example_layers = LayerList(
            self.viewer, "Examples", "Each layer is an example of the class that it is named after."
        )

    def _create_target_controls(self) -> None:
        self.target = create_combo_box(
            "Classify",
            {"Each object": "objects", "Other layers": "layers"},
            "Give a class to each object of the image, or to whole layers.",
        )
        self.objects = LayerChoice(
            self.viewer,
            "Objects",
            "Each label of this layer gets a class.",
            (Labels,),
            "whole image",
        )
        self.target_layers = LayerList(self.viewer, "Layers", "Each of these layers gets a class.")
        self.planes = create_planes_choice(volume=True)
        self.run_button = create_button(
            "Classify", "Learn from the examples, then classify.", self._run_training
        )

    def _create_results(self) -> None:
        self.results = ClassResults()
        self.table = self.results.table
        self.table.clicked.connect(self._select_row)
        self.results.confusion.clicked.connect(self._select_class)
        self.export_button = create_button(
            "Export CSV",
            "Save the table.",
            lambda: self._save_table("classes", self.table.table),
            enabled=False,
        )
        self._probabilities = pd.DataFrame()  # With the index of the table.
        self.probabilities_button = create_button(
            "Save probabilities",
            "Save the table as CSV, with a column for the probability of each class.",
            lambda: self._save_table(
                "probabilities", self.table.table.assign(**self._probabilities)
            ),
            enabled=False,
        )
        self.batch_launcher = BatchButton(
            self, "classify", lambda: {"model": self.model}, self.channels
        )
        self.batch_button = self.batch_launcher.button
        self.review = ReviewList(self, self.batch_launcher, self._review_entry)
        self.save_button, self.load_button = self.files.create_model_buttons(
            "TextureClassifier", lambda: self.model, self._set_loaded_model
        )

    def suggest_inputs(self) -> None:
        self.training.update_list()
        layers = [
            layer
            for layer in self.painted.get_candidates()
            if not self.objects.is_pinned_to(layer) and not is_split_result(layer)
        ]
        self.painted.suggest_class_labels(layers)
        self._suggest_objects()

    def _release_objects(self) -> None:
        """Let a new image have its own objects, instead of those of a training image."""
        if any(
            self.objects.is_pinned_to(image.objects)
            for image in self.training.images
            if image.objects
        ):
            self.objects.unpin()

    def _suggest_objects(self) -> None:
        def rank_objects(layer: Layer) -> tuple[bool, bool, int]:
            """Prefer the image's own objects, then those of no training image."""
            owners = [image for image in self.training.images if image.objects is layer]
            is_own = any(self.image.value in image.channels for image in owners)
            return is_own, not owners, estimate_label_count(layer)

        candidates = [
            layer
            for layer in self.objects.get_candidates()
            if layer is not self.painted.value and not is_annotation(layer)
        ]
        self.objects.suggest_layer(max(candidates, key=rank_objects, default=None))

    def find_missing_input(self) -> str | None:
        source = self.training_source.value
        if reason := self.get_image_reason():
            return reason
        if source == "paint" and self.painted.value is None:
            return "This image has no examples layer. Choose one, or click New examples layer."
        if source == "layers" and not self.example_layers.value:
            return "Tick the layers that are examples."
        return NO_MODEL if source == "model" and self.model is None else None

    def update_buttons(self) -> None:
        super().update_buttons()
        self.paint_button.set_disabled_reason(self.get_image_reason())

    def update_controls(self) -> None:
        uses_annotations = self.training_source.value == "paint"
        classifies_objects = self.target.value == "objects"
        self.painted.visible = self.paint_button.visible = uses_annotations
        self.training.classes.setHidden(not uses_annotations)
        self.example_layers.visible = self.training_source.value == "layers"
        self.image.visible = uses_annotations or classifies_objects
        self.objects.visible = classifies_objects
        self.target_layers.visible = not classifies_objects
        self.planes.visible = is_stack(self.image.value) or not classifies_objects

    def _add_annotation_layer(self) -> None:
        annotations = self.start_painting(self.image, self.painted, "examples")
        if annotations is None:
            return
        self.show_status("Mark a few examples of each class, with a label for each. Then Classify.")
        if self.objects.value is not None:  # The brush must fit within one object.
            annotations.brush_size = estimate_brush_size(self.image.value)

    def _run_training(self) -> None:
        self._stop_validation()
        if self.training_source.value == "model":
            self._run_prediction()
            return
        options = self.job_options.get_values() | {"planes": self.planes.value}
        del options["mark_unfamiliar"]  # It applies to prediction, not to training.
        uses_annotations = self.training_source.value == "paint"
        options["base_model"] = base_model = self.training.base_model
        if uses_annotations:
            images = self.channels.get_channel_layers()
            objects = self.objects.value if self.target.value == "objects" else None
            options |= {"painted": self.painted.value, "objects": objects}
            options["names"] = self.training.classes.names
            input_layers = [*images, self.painted.value, objects]
        else:
            input_layers = images = self.example_layers.value

        def prepare_job() -> Job[TextureClassifier]:
            colours = None
            if uses_annotations:
                others = self.training.get_other_images(self.planes.value)
                options["others"] = [tuple(other) for other in others]
                colours = self.training.classes.colours or None
            return layers.train.job(images, colours=colours, **options)

        def start_validation() -> None:
            """Validate after the result is added, since it would slow the GUI thread."""
            from ...layers.classify_layer import score_held_out

            if options.get("others") or (uses_annotations and base_model is not None):
                self._scores_runner.start(
                    partial(score_held_out.job, images, **options), self.training.show_scores
                )
            self.results.validation_status.value = "Checking on held-out examples…"
            self._validation_runner.start(
                partial(layers.held_out_confusion.job, images, **options),
                self.results.show_confusion,
                input_layers,
            )

        def on_trained(model: TextureClassifier) -> None:
            self._set_model(model)
            self._run_prediction(start_validation)

        self.run_job("Learning", prepare_job, on_trained, *input_layers)

    def _set_model(self, model: TextureClassifier) -> None:
        from ...layers.classify_layer import get_classes_by_label

        self.model = model
        self.save_button.enabled = self.batch_button.enabled = True
        self.update_buttons()
        self._stop_validation()
        self.results.clear_validation()
        self.training.show_scores({})
        self.training.classes.set_used_labels(get_classes_by_label(model))

    def _stop_validation(self) -> None:
        self._validation_runner.stop()
        self._scores_runner.stop()

    def _set_loaded_model(self, model: TextureClassifier) -> None:
        from ...layers.classify_layer import get_classes_by_label

        self._set_model(model)
        self.training_source.value = "model"
        self.training.set_base_model(model)
        classes, colours = get_classes_by_label(model), model.class_colours_
        self.training.classes.set_classes(
            {label: str(name) for label, name in classes.items() if name != label},
            {label: colours[name] for label, name in classes.items() if name in colours},
        )

    def _review_entry(self, task: Any, entry: Entry) -> None:
        """Open an image of the last directory run with its classes, ready for more examples."""

        def show_image(result: Any) -> UpdateGenerator:
            channels, objects = result
            self.training_source.value, self.target.value = "paint", "objects"
            others = [] if objects is None else [objects]
            yield from self.training.open_for_review(channels, others, self._add_annotation_layer)
            self._run_prediction(activate_annotations)

        def activate_annotations() -> None:
            self.viewer.layers.selection.active = self.painted.value
            self.show_status(f"{self.status.value} Mark its mistakes, Classify, then Run again.")

        self.run_job(
            "Opening", lambda: prepare_entry_layers(task, entry, self.viewer.layers), show_image
        )

    def _run_prediction(self, on_shown: Callable[[], None] | None = None) -> None:
        images = self.channels.get_channel_layers()
        classifies_objects = self.target.value == "objects"
        objects = self.objects.value if classifies_objects else None
        sources = (
            [images] if classifies_objects else [[layer] for layer in self.target_layers.value]
        )

        def prepare_job() -> Job[list[Labels]]:
            if self.model is None:
                raise ValueError(NO_MODEL)
            if not sources:
                raise ValueError("Choose the layers to classify.")
            mark_unfamiliar = self.job_options["mark_unfamiliar"].value
            options = {"planes": self.planes.value, "mark_unfamiliar": mark_unfamiliar}
            # The order of the layer list is arbitrary, so the names must identify the channels.
            names = self.model.channel_names_
            inputs = [order_channels(source, names, require_match=True) for source in sources]
            return Job.combine(
                [layers.classify.job(self.model, source, objects, **options) for source in inputs]
            )

        def show_result(results: list[Labels]) -> UpdateGenerator:
            yield from self._show_layers(results, objects)
            self._classified_layers = (images[0] if classifies_objects else None, objects)
            self.results.show_legend(results)
            self._probabilities = pd.concat(
                [layer.metadata["probabilities"] for layer in results], ignore_index=True
            )
            self._show_table(
                results[0].metadata["table"] if classifies_objects else _concatenate_tables(results)
            )
            self.show_status(_format_status(self.table.table, results[0]))
            if on_shown:
                on_shown()

        self.run_job(
            "Classifying", prepare_job, show_result, *images, objects, *self.target_layers.value
        )

    def _show_layers(self, results: list[Labels], objects: Labels | None) -> UpdateGenerator:
        """Add `results`, replacing the unedited previous results for the same images."""
        previous_results = self.outputs.get_layers()
        added_layers = yield from self.outputs.add_layers(results, replace=True)
        for layer, result in zip(added_layers, results, strict=True):
            layer.features = result.features
            layer.colormap = result.colormap
            for old in previous_results:
                if old is not layer and _is_superseded(old, layer):
                    self.viewer.layers.remove(old)
        if objects is not None:
            self.outputs.hide_layers(added_layers[0], objects)

    def _show_table(self, table: pd.DataFrame) -> None:
        self.table.show_table(table, self.results.colours)
        self.result_tabs.set_pages_visible(True, *self.results.pages)
        self.export_button.enabled = self.probabilities_button.enabled = True

    def _select_row(self, cell: Any) -> None:
        """Show a row's object and activate the annotations; or else activate its layer."""
        image, objects = self._classified_layers
        table = self.table.table
        if image is None:
            name = table["layer"].iat[cell.row()]
            active_layer = next((layer for layer in self.viewer.layers if layer.name == name), None)
        else:
            show_object(self.viewer, image, table, cell.row(), zoom=objects is not None)
            active_layer = self.painted.value if self.training_source.value == "paint" else None
        if objects is not None and objects is not active_layer:
            objects.selected_label = int(table["label"].iat[cell.row()])
        if active_layer is not None:
            self.viewer.layers.selection.active = active_layer

    def _select_class(self, cell: Any) -> None:
        """Select the label of a confusion matrix row's class for painting."""
        from ...layers.classify_layer import get_classes_by_label

        name = self.results.confusion.table.index[cell.row()]
        if self.model is not None and self.training_source.value == "paint":
            labels = {name: label for label, name in get_classes_by_label(self.model).items()}
            self.training.classes.label_clicked.emit(labels[name])

    def _save_table(self, name: str, table: pd.DataFrame) -> None:
        self.files.save_table(name, table.assign(**_get_unit_column(table)))


def _get_unit_column(table: pd.DataFrame) -> dict[str, str]:
    return {} if "unit" in table else {"unit": table.attrs["unit"]}


def _concatenate_tables(results: list[Labels]) -> pd.DataFrame:
    """Join the tables of whole layers, each row with its layer's name."""
    tables = {}
    for layer in results:
        table = layer.metadata["table"]
        tables[layer.metadata["source"]] = table.drop(columns="label").assign(
            **_get_unit_column(table)
        )
    return pd.concat(tables, names=["layer"]).reset_index("layer").reset_index(drop=True)


def _is_superseded(old: Layer, new: Layer) -> bool:
    """Return whether `old` is unedited, and covers planes of the same image as `new`."""
    old_metadata, new_metadata = old.metadata, new.metadata
    planes = {old_metadata.get("plane"), new_metadata.get("plane")}
    overlaps = len(planes) == 1 or None in planes
    return (
        old_metadata["source_id"] == new_metadata["source_id"]
        and overlaps
        and not old_metadata.get("edited")
    )


def _format_status(table: pd.DataFrame, result: Labels) -> str:
    novel_count = int(table["unfamiliar"].sum()) if "unfamiliar" in table else 0
    novelty_note = f" Unlike all the examples: {novel_count:,}." if novel_count else ""
    details = result.metadata["note"] + describe_storage(result)
    return f"Classified {len(table):,}.{novelty_note}{details}"
