"""The "Segment by texture" widget."""

from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import napari
import pandas as pd
from napari.layers import Labels, Layer

import napari_binatex as bt

from ... import layers
from ...batch.pairing import Entry
from ...layers.annotation import choose_default_planes, estimate_brush_size, is_split_result
from ...layers.layer_job import Job
from ...layers.model_inputs import order_channels, prepare_entry_layers
from ...layers.output_layers import JOB_KEY
from ...learn.learning_options import SegmentOptions, SplitOptions
from ..controls.basic_controls import (
    CollapsibleOptions,
    create_button,
    create_check_box,
    create_combo_box,
    create_form,
    create_planes_choice,
    create_row,
    set_choices,
)
from ..controls.batch_dialog import BatchButton, ReviewList
from ..controls.export_actions import NO_MODEL, describe_storage
from ..controls.layer_controls import AnnotationChoice, ChannelList, LayerChoice
from ..controls.option_controls import OptionControls
from ..controls.result_views import Table, get_label_colour
from ..controls.training_controls import TrainingControls
from ..job_runner import UpdateGenerator
from ..panel import Panel
from ..viewer_state import PaintObserver, is_stack

if TYPE_CHECKING:
    from ...learn.segmenter.texture_segmenter import TextureSegmenter


class SegmentWidget(Panel):
    """Trains a segmenter on strokes, and reports the areas and the objects of its classes."""

    introduction = "Label every pixel from a few painted strokes. First, open an image."
    sample_key = "stained_tissue"

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "segment", "layers.segment_layer")
        self.model: TextureSegmenter | None = None
        # The latest result, its image and its objects, while they are in the viewer.
        self._results: dict[str, Layer] = {}
        self._are_planes_pinned = False
        # The options of the latest split, as keywords of `segment_folder`.
        self._split_keywords: dict[str, Any] = {}
        self._paint_observer = PaintObserver(self._on_paint)
        self._areas_runner = self.create_runner(self.show_error)
        self._scores_runner = self.create_runner(self.show_error)
        self._create_inputs()
        self._create_results()
        self.image.changed.connect(self.suggest_inputs, max_args=0)
        self.planes.changed.connect(self._pin_planes, max_args=0)
        self.watch_controls(self.image, self.channels, self.strokes, self.planes)
        self.build_steps(
            {
                "Image": [create_form(self.image, self.channels, self.planes)],
                "Paint the classes": [
                    create_form(self.strokes),
                    create_row(self.paint_button, self.live_update),
                    self.training.classes,
                ],
                "Training": [
                    self.training.table,
                    create_row(self.training.open_button, self.load_button),
                    CollapsibleOptions(
                        *self.job_options.list_others(), *self.split_options.list_others()
                    ),
                ],
            },
            [self.run_button, self.apply_button, self.batch_button],
            {
                "Areas": [self.table, self.phases_button],
                "Objects": [
                    create_row(self.object_class, self.split_button),
                    create_row(self.measure_button, self.classify_button),
                ],
                **self.review.page,
            },
            [
                [self.export_button, self.save_result_button, self.probabilities_button],
                [self.save_button, self.training.save_button],
                self.code_exporter.entries,
            ],
        )

    def _create_inputs(self) -> None:
        self.image = LayerChoice(self.viewer, "Image", "The image to segment.")
        self.channels = ChannelList(self.viewer, self.image)
        self.strokes = AnnotationChoice(
            self.viewer,
            self.channels,
            "Strokes",
            "Paint a few strokes on each class, the background too, each with its own label.",
            "strokes",
        )
        self.paint_button = create_button(
            "New strokes layer",
            "Add a layer that matches the image, and activate the brush.",
            self._add_strokes_layer,
        )
        self.planes = create_planes_choice(volume=True)
        self.training = TrainingControls(self, self.strokes, "strokes", "Dice")
        self.training.classes.edited.connect(self._on_classes_edited)
        self.live_update = create_check_box(
            "Update as I paint", "Segment again after each stroke.", True
        )
        self.job_options = OptionControls(SegmentOptions)
        self.confidence = self.job_options["confidence"]
        self.save_button, self.load_button = self.files.create_model_buttons(
            "TextureSegmenter", lambda: self.model, self._set_loaded_model
        )
        self.batch_launcher = BatchButton(
            self, "segment", self._get_directory_options, self.channels
        )
        self.batch_button = self.batch_launcher.button
        self.review = ReviewList(self, self.batch_launcher, self._review_entry)
        self.run_button = create_button(
            "Segment", "Learn from the strokes, and label every pixel.", self._train_and_segment
        )
        self.apply_button = create_button(
            "Apply model",
            "Label this image with the current model, without strokes.",
            lambda: self._run_segmentation(None),
        )

    def _create_results(self) -> None:
        self.table = Table(
            "Each class's area or volume, and its fraction. Click a row to select its class.",
            max_rows=5,
        )
        self.table.clicked.connect(self._select_row)
        self.export_button = create_button(
            "Save table", "Save the areas as a CSV file.", lambda: self._compute_areas(save=True)
        )
        self.phases_button = create_button(
            "Surfaces and connectivity",
            "Open Measure microstructure on the result, for each class's surface and connectivity.",
            self._describe_phases,
        )
        self.probabilities_button = create_button(
            "Save probabilities",
            "Save this image's probability of each class, as the channels of a TIFF.",
            self._save_probabilities,
        )
        self.object_class = create_combo_box("Class", {}, "The class to split into objects.")
        self.split_button = create_button(
            "Split into objects",
            "Give each object of this class its own number, for Measure and Classify.",
            self._run_split,
        )
        self.split_options = OptionControls(SplitOptions)
        self.min_size = self.split_options["min_size"]
        self.measure_button = create_button(
            "Measure them",
            "Open Measure texture on these objects.",
            lambda: self._send_objects("Measure texture"),
        )
        self.classify_button = create_button(
            "Classify them",
            "Open Classify texture on these objects.",
            lambda: self._send_objects("Classify texture"),
        )

    def update_controls(self) -> None:
        self.planes.visible = is_stack(self.image.value)
        if is_stack(self.image.value) and not self._are_planes_pinned:
            with self.planes.changed.blocked():
                self.planes.value = choose_default_planes(self.image.value)
        self._paint_observer.set_layer(None)

    def _pin_planes(self) -> None:
        """Stop suggesting `planes` once the user has set it."""
        self._are_planes_pinned = True

    def suggest_inputs(self) -> None:
        self.training.update_list()
        self._results = {
            role: layer for role, layer in self._results.items() if layer in self.viewer.layers
        }
        candidates = self.strokes.get_candidates()
        self.strokes.suggest_class_labels([x for x in candidates if not is_split_result(x)])

    def find_missing_input(self) -> str | None:
        message = "This image has no strokes layer. Choose one, or click New strokes layer."
        return self.get_image_reason() or (message if self.strokes.value is None else None)

    def update_buttons(self) -> None:
        super().update_buttons()
        self.paint_button.set_disabled_reason(self.get_image_reason())
        reason = NO_MODEL if self.model is None else self.get_image_reason()
        for button in (self.apply_button, self.probabilities_button):
            button.set_disabled_reason(reason)
        self.export_button.enabled = "segments" in self._results
        self.result_tabs.set_pages_visible("segments" in self._results, "Areas", "Objects")
        has_objects = {"image", "objects"} <= self._results.keys()
        for button in (self.measure_button, self.classify_button):
            button.set_disabled_reason(None if has_objects else "Click Split into objects first.")

    def _get_directory_options(self) -> dict[str, Any]:
        return {"model": self.model, **self._split_keywords}

    def _add_strokes_layer(self) -> None:
        if (strokes := self.start_painting(self.image, self.strokes, "strokes")) is not None:
            strokes.brush_size = estimate_brush_size(self.image.value)
            self.show_status(
                "Paint a few strokes on each class, with a label for each. Then Segment."
            )

    def _on_paint(self) -> None:
        if self.live_update.value and self.native.parent() is not None:
            self._train_and_segment()

    def _set_model(self, model: TextureSegmenter) -> None:
        self.model = model
        if self._split_keywords.get("split") not in model.classes_.tolist():
            self._split_keywords = {}
        self.training.classes.set_used_labels(model.classes_.tolist())
        self.job_options["rotation_invariant"].value = model.rotation_invariant
        self.save_button.enabled = self.batch_button.enabled = True
        self.update_buttons()

    def _set_loaded_model(self, model: TextureSegmenter) -> None:
        self._scores_runner.stop()
        self._paint_observer.set_layer(None)
        self._results.pop("strokes", None)
        self._set_model(model)
        self.training.set_base_model(model)
        with self.training.classes.edited.blocked():  # An earlier result keeps its own classes.
            self.training.classes.set_classes(model.class_names_, model.class_colours_)

    def _apply_classes(self) -> None:
        """Give the model and the latest result the names and colours of the class table."""
        from ...layers.segment_layer import style_classes

        if self.model is None:
            return
        classes = self.training.classes
        labels = self.model.classes_.tolist()
        self.model = model = copy(self.model)  # A running job may use the previous one.
        model.class_names_ = {k: classes.names[k] for k in labels if k in classes.names}
        model.class_colours_ = {k: classes.colours[k] for k in labels if k in classes.colours}
        if (segments := self._results.get("segments")) is not None:
            style_classes(segments, model.class_names_, model.class_colours_)
            self._set_classes(segments.metadata["classes"])
            self._compute_areas()

    def _on_classes_edited(self) -> None:
        if self.model is not None:
            self._apply_classes()
            self.code_exporter.extend_command({"model": self.model})
        if self.strokes.value is not None and self._results.get("strokes") is self.strokes.value:
            self._on_paint()  # The exported script then has the new classes too.

    def _train_and_segment(self) -> None:
        self._run_segmentation(self.strokes.value)

    def _run_segmentation(self, strokes: Labels | None) -> None:
        image = self.image.value
        channels = self.channels.get_channel_layers()
        model: Any = None
        self._scores_runner.stop()

        def prepare_job() -> Job[Any]:
            nonlocal model
            # Train a copy, so that a cancelled job leaves the current model unchanged.
            model = bt.TextureSegmenter() if self.model is None else copy(self.model)
            options = self.job_options.get_values() | {"planes": self.planes.value}
            trained_model = model if strokes is None else self.training.base_model
            inputs = channels
            if trained_model is not None:  # The order of the layer list is arbitrary.
                inputs = order_channels(channels, trained_model.channel_names_, require_match=True)
            if strokes is not None:
                others = self.training.get_other_images(self.planes.value)
                options |= {
                    "others": [(other.channels, other.annotations) for other in others],
                    "base_model": trained_model,
                    "class_names": self.training.classes.names or None,
                    "class_colours": self.training.classes.colours or None,
                }
            return layers.segment.job(inputs, strokes, model=model, **options)

        def show_result(result: Any) -> UpdateGenerator:
            self._set_model(model)
            new_layers = list(result) if isinstance(result, tuple) else [result]
            yield from self._show_segments(image, new_layers, strokes)
            segments = self._results["segments"]
            self.code_exporter.extend_command(self._split_keywords)
            if strokes is not None:
                self._results["strokes"] = strokes
                self._compute_scores(model, segments.metadata["training_images"])
            self.show_status(_format_status(model, segments, is_trained=strokes is not None))

        self.run_job("Segmenting", prepare_job, show_result, *channels, strokes)

    def _show_segments(
        self, image: Layer, new_layers: list[Layer], strokes: Labels | None
    ) -> UpdateGenerator:
        """Add a result, and segment again whenever `strokes` are painted."""
        added_layers = yield from self.outputs.add_layers(new_layers, replace=True)
        self._remove_superseded(added_layers)
        self._results = {"image": image, "segments": added_layers[0]}
        added_layers[0].visible = True
        self._paint_observer.set_layer(strokes)
        if strokes is not None:
            self.viewer.layers.selection.active = strokes
        self._apply_classes()
        self.update_buttons()

    def _compute_scores(self, model: TextureSegmenter, names: list[str]) -> None:
        """Show the held-out scores of the images `names`, which are the last that `model` has."""
        self.training.show_scores({})
        if names and model.n_images_ > 1:
            self._scores_runner.start(
                lambda: Job(model.score_held_out),
                lambda scores: self.training.show_scores(
                    dict(zip(reversed(names), reversed(scores), strict=False))
                ),
            )

    def _review_entry(self, task: Any, entry: Entry) -> None:
        """Open an image of the last directory run with its saved result, ready for strokes."""
        from ...layers.segment_layer import prepare_saved_segments

        def show_image(result: Any) -> UpdateGenerator:
            channels, _ = result
            yield from self.training.open_for_review(channels, [], self._add_strokes_layer)
            self.runner.start(
                lambda: prepare_saved_segments(task, entry, channels), show_segments, channels
            )

        def show_segments(segments: Labels) -> UpdateGenerator:
            yield from self._show_segments(self.image.value, [segments], self.strokes.value)
            self.show_status(f"Opened {entry.name}. Paint on its mistakes, then Run again.")

        self.run_job(
            "Opening", lambda: prepare_entry_layers(task, entry, self.viewer.layers), show_image
        )

    def _save_probabilities(self) -> None:
        from ...layers.segment_layer import write_probabilities

        assert self.model is not None  # The button is disabled until then.
        channels = self.channels.get_channel_layers()
        name = f"{self.image.current_choice} probabilities.tif"
        prepare_job = partial(
            write_probabilities.job, model=self.model, image=channels, planes=self.planes.value
        )
        self.run_save_job(name, "TIFF (*.tif)", prepare_job, *channels)

    def _remove_superseded(self, latest_layers: list[Layer]) -> None:
        """Remove earlier results for the same pixels, unless they were edited or renamed."""
        new = latest_layers[0].metadata
        for layer in self.outputs.get_layers():
            old = layer.metadata
            is_earlier = JOB_KEY in old and layer not in latest_layers and not old.get("edited")
            is_same_plane = all(old.get(key) == new.get(key) for key in ("plane", "axes"))
            is_covered = "plane" not in new or is_same_plane
            if is_earlier and is_covered and old["source_id"] == new["source_id"]:
                self.viewer.layers.remove(layer)

    def _set_classes(self, classes: list[int]) -> None:
        """Keep the selected class. The default is the last: the first is usually background."""
        selected_class = self.object_class.value
        names = self.training.classes.names
        choices = [(f"Class {label} {names.get(label, '')}".strip(), label) for label in classes]
        set_choices(self.object_class, choices)
        self.object_class.value = selected_class if selected_class in classes else classes[-1]

    def _compute_areas(self, *, save: bool = False) -> None:
        """Compute the class areas from the current data, which the user may have edited."""
        segments = self._results["segments"]

        def show_result(table: pd.DataFrame) -> None:
            keys = table["class" if "class" in table else "label"]
            colours = {
                key: get_label_colour(segments, label)
                for key, label in dict(zip(keys, table["label"], strict=True)).items()
            }
            # The pixel count comes last, since a narrow dock may cut it off.
            columns = table.columns.difference(["colour", "pixels"], sort=False)
            self.table.show_table(table[[*columns, "pixels"]], colours)
            if save:
                self.files.save_table(f"{segments.metadata['source']} areas", table)

        self._areas_runner.start(lambda: layers.class_areas.job(segments), show_result, [segments])

    def _select_row(self, cell: Any) -> None:
        """Select a row's class in the result, and as the class to split."""
        label = int(self.table.table["label"].iat[cell.row()])
        self._results["segments"].selected_label = label
        if label in self.object_class.choices:
            self.object_class.value = label

    def _run_split(self) -> None:
        segments = self._results["segments"]
        label = self.object_class.value
        options = self.split_options.get_values()

        def show_result(objects: Labels) -> UpdateGenerator:
            (self._results["objects"],) = yield from self.outputs.add_layers([objects])
            self.outputs.hide_layers(objects, segments)
            self._split_keywords = {"split": label, **options}
            self.code_exporter.extend_command(self._split_keywords)
            self.update_buttons()
            self.show_status(f"Class {label} has {objects.metadata['count']:,} objects.")

        self.run_job(
            "Splitting",
            lambda: layers.split_objects.job(segments, label, **options),
            show_result,
            segments,
        )

    def _describe_phases(self) -> None:
        segments = self._results["segments"]
        planes = "volume" if len(segments.metadata.get("axes", ())) == 3 else "all"
        self.open_widget("Measure microstructure").describe_layer(segments, planes)

    def _send_objects(self, title: str) -> None:
        widget = self.open_widget(title)
        widget.image.value = self._results["image"]
        widget.objects.value = self._results["objects"]


def _format_status(model: TextureSegmenter, segments: Labels, *, is_trained: bool) -> str:
    metadata = segments.metadata
    message = f"Found {len(model.classes_)} classes."
    if is_trained and model.n_images_ > 1:
        message += f" Learnt from {model.n_images_} images."
    if metadata["unfamiliar"]:
        message += (
            f" This image is unfamiliar (novelty {metadata['novelty']:.1f}): it is unlike the "
            f"training images, so the result may be wrong."
        )
    if is_trained or metadata["unfamiliar"]:
        message += " Paint on mistakes to correct them."
    return message + describe_storage(segments) + metadata["note"]
