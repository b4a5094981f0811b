"""The schema of a segmenter's model file."""

from dataclasses import replace

import numpy as np

from ...cooccurrence.quantization import ValueRange, as_ranges
from ...core.image_stack import normalize_spacing
from ...core.validation import check_integer
from ...learn.intensity_correction import IntensityReference
from ...learn.intensity_mixture import Cells
from ...learn.resampling import TileGrid
from ...learn.segmenter.cell_descriptor import count_cell_features
from ...learn.segmenter.filter_bank import FILTER_BANKS
from ...learn.segmenter.legacy_segmenter import LegacySegmentationModel, estimate_legacy_scale
from ...learn.segmenter.model_selection import ClassAssignment
from ...learn.segmenter.pixel_model import Corrections, Network, PixelModel
from ...learn.segmenter.segmentation_model import (
    FEATURES_PER_CHANNEL,
    BlockStatistics,
    NoveltyDetector,
    SegmentationModel,
)
from ...learn.segmenter.texture_model import BoundaryModel, TextureModel
from ...learn.segmenter.texture_segmenter import TextureSegmenter, check_class_names
from ...learn.segmenter.tile_features import ChannelTransform
from ...learn.segmenter.training_set import AnnotatedTile, Frame
from .schema import (
    Document,
    check_channel_names,
    create_damage_error,
    decode_channel_names,
    decode_discriminant,
    decode_reference,
    decode_shared_fields,
    encode_discriminant,
    encode_reference,
    encode_shared_fields,
    pack_array,
    read_array,
    read_class_indices,
    read_pairs,
    read_spacing,
    unpack_array,
)

_KIND = "multiscale segmenter"
# A model from format 2 keeps its kind when it is saved again.
_LEGACY_KIND = "segmenter"
_MAX_IMAGE_COUNT = 1 << 20


def encode_segmenter(segmenter: TextureSegmenter) -> Document:
    """Return the document of a fitted segmenter, without its format and version."""
    model = segmenter.model_
    common_fields: Document = {
        "classes": segmenter.classes_,
        "settings": {
            "channel_axis": segmenter.channel_axis,
            "ndim": segmenter.ndim,
            "rotation_invariant": segmenter.rotation_invariant,
            "spacing": segmenter.spacing,
        },
        "channel_names": check_channel_names(segmenter.channel_names_, segmenter.n_channels_),
        "ranges": model.channel_transform.ranges,
        **encode_shared_fields(segmenter),
    }
    if class_names := check_class_names(segmenter.class_names_):
        common_fields["class_names"] = list(class_names.items())
    if segmenter.novelty_detector_ is not None:
        common_fields["normalize"] = segmenter.normalize
        common_fields["novelty_points"] = pack_array(segmenter.novelty_detector_.points)
        common_fields["hues"] = pack_array(segmenter.novelty_detector_.hues)
        common_fields["image_count"] = segmenter.n_images_
        common_fields["training"] = list(map(_encode_frame, segmenter.frames_))
    if isinstance(model, LegacySegmentationModel):
        assert model.texture_model is not None
        return {
            "kind": _LEGACY_KIND,
            **common_fields,
            "dtype": model.dtype,
            "shades": model.class_intensities,
            **_encode_texture_model(model.texture_model),
        }
    return {
        "kind": _KIND,
        **common_fields,
        **encode_reference(segmenter.reference_),
        "ndim": model.ndim,
        "mixing": model.channel_transform.matrix,
        "detailed": model.channel_transform.structure_count,
        "textured": model.assignment.is_texture,
        "host": model.assignment.parent_class,
        "pixels": model.pixel_model and _encode_pixel_model(model.pixel_model),
        "texture": model.texture_model and _encode_texture_model(model.texture_model),
    }


def decode_segmenter(document: Document) -> TextureSegmenter:
    """Rebuild a segmenter from a whole document, and reject inconsistent fields."""
    settings = document["settings"]
    if document["version"] == 2:
        settings = {"ndim": 2, "spacing": None} | settings
    segmenter = TextureSegmenter(
        rotation_invariant=settings["rotation_invariant"],
        channel_axis=settings["channel_axis"],
        ndim=settings["ndim"],
        spacing=settings["spacing"],
    )
    segmenter.classes_ = read_array(document, "classes", (None,), np.int64)
    class_count = len(segmenter.classes_)
    if class_count < 2 or (np.diff(segmenter.classes_) <= 0).any():
        raise create_damage_error("'classes' is not a list of two or more ascending labels")
    stored_ranges = read_array(document, "ranges", (None, 2))
    ranges = as_ranges(stored_ranges, len(stored_ranges))

    if document["kind"] == _LEGACY_KIND:
        segmenter.model_ = _decode_legacy_model(document, ranges, class_count)
        segmenter.reference_ = estimate_legacy_scale(ranges, document["dtype"])
    else:
        segmenter.model_ = _decode_model(document, ranges, class_count)
        if (reference := decode_reference(document, len(ranges))) is None:
            raise create_damage_error("it has neither a 'reference' nor a 'scale'")
        segmenter.reference_ = reference
    segmenter.channel_names_ = decode_channel_names(document, len(ranges))
    ndim = segmenter.model_.ndim
    normalize_spacing(segmenter.spacing, ndim)
    decode_shared_fields(document, segmenter, ndim)
    segmenter.class_names_ = check_class_names(read_pairs(document, "class_names"))
    segmenter.novelty_detector_, segmenter.frames_, segmenter.n_images_ = None, [], 0
    if isinstance(segmenter.reference_, IntensityReference):
        segmenter.normalize = document["normalize"]
        point_shape = (None, FEATURES_PER_CHANNEL * len(ranges))
        points = unpack_array(document, "novelty_points", point_shape)
        segmenter.novelty_detector_ = NoveltyDetector(
            points, unpack_array(document, "hues", (None, len(ranges)))
        )
        segmenter.n_images_ = check_integer(
            "image_count", document["image_count"], 1, _MAX_IMAGE_COUNT
        )
        segmenter.frames_ = [_decode_frame(f, len(ranges), ndim) for f in document["training"]]
    return segmenter


def _encode_frame(frame: Frame) -> Document:
    grid = frame.tiles[0].grid
    return {
        "image": frame.image_index,
        "digest": frame.digest,
        "dtype": frame.dtype,
        "shape": grid.image_shape,
        "spacing": frame.spacing,
        "zoom": grid.zoom,
        "ranges": frame.ranges,
        "cell_means": pack_array(frame.cells.means),
        "cell_details": pack_array(frame.cells.details),
        "cell_positions": pack_array(frame.cells.positions),
        "block_features": pack_array(frame.blocks.features),
        "block_positions": pack_array(frame.blocks.positions),
        "tiles": [
            {
                "origin": [axis_slice.start for axis_slice in tile.grid.box],
                "inner": [(s.start, s.stop) for s in tile.grid.inner_slices],
                "pixels": pack_array(np.array(tile.channels)),
                "strokes": pack_array(tile.annotations),
            }
            for tile in frame.tiles
        ],
    }


def _decode_frame(document: Document, channel_count: int, ndim: int) -> Frame:
    shape = tuple(read_array(document, "shape", (ndim,), np.int64).tolist())
    zoom = None if document["zoom"] is None else read_spacing(document, ndim, "zoom")

    def decode_tile(fields: Document) -> AnnotatedTile:
        annotations = unpack_array(fields, "strokes", (None,) * ndim)
        channels = unpack_array(fields, "pixels", (channel_count, *annotations.shape))
        origin = read_array(fields, "origin", (ndim,), np.int64)
        box = tuple(map(slice, origin.tolist(), (origin + annotations.shape).tolist()))
        inner = tuple(map(slice, *read_array(fields, "inner", (ndim, 2), np.int64).T.tolist()))
        tile = AnnotatedTile(list(channels), annotations, TileGrid(box, inner, shape, zoom), ())
        return tile.replace_annotations(annotations)

    if not document["tiles"]:
        raise create_damage_error("'tiles' is empty")
    means = unpack_array(document, "cell_means", (channel_count, None))
    features = unpack_array(document, "block_features", (FEATURES_PER_CHANNEL, channel_count, None))
    return Frame(
        image_index=check_integer("image", document["image"], 0, _MAX_IMAGE_COUNT),
        digest=str(document["digest"]),
        dtype=str(document["dtype"]),
        spacing=read_spacing(document, ndim),
        ranges=read_array(document, "ranges", (channel_count, 2)),
        cells=Cells(
            means,
            unpack_array(document, "cell_details", means.shape),
            unpack_array(document, "cell_positions", (2, means.shape[1])),
        ),
        blocks=BlockStatistics(
            features, unpack_array(document, "block_positions", (2, features.shape[2]))
        ),
        tiles=list(map(decode_tile, document["tiles"])),
    )


def _decode_model(
    document: Document, ranges: list[ValueRange], class_count: int
) -> SegmentationModel:
    channel_count = len(ranges)
    transform = ChannelTransform(
        ranges=ranges,
        matrix=read_array(document, "mixing", (channel_count, channel_count)),
        structure_count=check_integer("detailed", document["detailed"], 1, channel_count),
    )
    is_texture = read_array(document, "textured", (class_count,), bool)
    ndim = check_integer("ndim", document["ndim"], 2, 3)
    parent = document["host"]
    if parent is not None and not is_texture[check_integer("host", parent, 0, class_count - 1)]:
        raise create_damage_error(f"'host' is {parent}, which is not a texture class")

    pixel_model = texture_model = None
    if not is_texture.all():
        # The network has one output per pixel class, and one for all textures together.
        output_count = int((~is_texture).sum() + is_texture.any())
        filter_bank = FILTER_BANKS[ndim]
        counts = transform.structure_count, transform.colour_count
        # A model of format 3 has only the basic features, also when it is saved again.
        feature_count = (
            filter_bank.list_features(*counts).shape[1]
            if "reference" in document
            else filter_bank.count_basic_features(*counts)
        )
        pixel_model = _decode_pixel_model(document["pixels"], feature_count, output_count)
    if is_texture.any():
        fields = document["texture"]
        texture_count = int(is_texture.sum())
        boundary_model = BoundaryModel(
            means=read_array(fields, "means", (texture_count, 2 * channel_count), np.float32),
            stds=read_array(fields, "spreads", (texture_count, 2 * channel_count), np.float32),
            class_weights=read_array(fields, "trust", (texture_count, 1), np.float32),
        )
        texture_model = _decode_texture_model(fields, transform, texture_count)
        texture_model = replace(texture_model, boundary_model=boundary_model)
    assignment = ClassAssignment(is_texture, parent)
    return SegmentationModel(transform, ndim, assignment, pixel_model, texture_model)


def _decode_legacy_model(
    document: Document, ranges: list[ValueRange], class_count: int
) -> LegacySegmentationModel:
    transform = ChannelTransform.from_ranges(ranges)
    texture_model = _decode_texture_model(document, transform, class_count)
    class_intensities = None
    if document["shades"] is not None:
        class_intensities = read_array(document, "shades", (2, len(ranges), class_count))
    return LegacySegmentationModel(
        channel_transform=transform,
        ndim=2,
        assignment=ClassAssignment(np.ones(class_count, bool)),
        pixel_model=None,
        texture_model=replace(texture_model, calibration_exponent=1),
        dtype=document["dtype"],
        class_intensities=class_intensities,
    )


def _encode_pixel_model(model: PixelModel) -> Document:
    network = model.network
    guide = {} if model.guide_weights is None else {"guide_weights": model.guide_weights}
    return {
        **guide,
        "centre": model.centre,
        "gain": model.gain,
        "hidden_weights": network.hidden_weights,
        "hidden_bias": network.hidden_bias,
        "output_weights": network.output_weights,
        "linear_weights": network.linear_weights,
        "output_bias": network.output_bias,
        "corrections": model.corrections and _encode_corrections(model.corrections),
    }


def _decode_pixel_model(document: Document, feature_count: int, class_count: int) -> PixelModel:
    def read_floats(key: str, *shape: int | None) -> np.ndarray:
        return read_array(document, key, shape, np.float32)

    hidden_bias = read_floats("hidden_bias", None, 1)
    corrections = document["corrections"]
    return PixelModel(
        centre=read_floats("centre", feature_count, 1),
        gain=read_floats("gain", feature_count, 1),
        network=Network(
            hidden_weights=read_floats("hidden_weights", len(hidden_bias), feature_count),
            hidden_bias=hidden_bias,
            output_weights=read_floats("output_weights", class_count, len(hidden_bias)),
            linear_weights=read_floats("linear_weights", class_count, feature_count),
            output_bias=read_floats("output_bias", class_count, 1),
        ),
        corrections=corrections and _decode_corrections(corrections, feature_count, class_count),
        guide_weights=(
            read_floats("guide_weights", feature_count) if "guide_weights" in document else None
        ),
    )


def _encode_corrections(corrections: Corrections) -> Document:
    return {
        "centres": corrections.centres,
        "radii": corrections.radii,
        "classes": corrections.classes,
    }


def _decode_corrections(document: Document, feature_count: int, class_count: int) -> Corrections:
    centres = read_array(document, "centres", (None, feature_count), np.float32)
    classes = read_array(document, "classes", (len(centres),), np.int64)
    if not set(classes) <= set(range(class_count)):
        raise create_damage_error(f"'corrections' has classes outside 0 to {class_count - 1}")
    radii = read_array(document, "radii", centres.shape, np.float32)
    return Corrections(centres=centres, radii=radii, classes=classes)


def _encode_texture_model(model: TextureModel) -> Document:
    document = {
        "oriented": model.oriented,
        "owners": model.prototype_classes,
        **encode_discriminant(model.discriminant),
    }
    if (boundary_model := model.boundary_model) is not None:
        document["means"] = boundary_model.means
        document["spreads"] = boundary_model.stds
        document["trust"] = boundary_model.class_weights
    return document


def _decode_texture_model(
    document: Document, transform: ChannelTransform, class_count: int
) -> TextureModel:
    """Return the model without its boundary model, which format 2 lacks."""
    prototype_classes = read_class_indices(document, "owners", None, class_count)
    oriented = bool(document["oriented"])
    feature_count = count_cell_features(transform.structure_count, transform.colour_count, oriented)
    discriminant = decode_discriminant(document, len(prototype_classes), feature_count)
    return TextureModel(discriminant, prototype_classes, oriented)
