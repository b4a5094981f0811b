"""The schema of a classifier's model file."""

from numbers import Integral
from typing import Any

import numpy as np

from ...cooccurrence.haralick_features import PAPER_FEATURES
from ...cooccurrence.quantization import as_ranges, check_levels
from ...cooccurrence.relations import GLCM, MC, MR, Relation, as_relation, get_stencil_layout
from ...core.image_stack import normalize_spacing
from ...core.validation import check_integer
from ...learn.classifier.kernel_ridge import KernelRidgeClassifier, MultiscaleModel, StoredExample
from ...learn.classifier.legacy_classifier import BAND_LEVEL_COUNTS, LegacyLinearModel
from ...learn.classifier.nearest_neighbour import NearestNeighbourModel
from ...learn.classifier.texture_classifier import TextureClassifier
from ...learn.embedding.ring_features import count_ring_features
from ...learn.embedding.texture_descriptor import Projection, count_intensity_features
from ...learn.embedding.window_features import SIZE_BANDS, SizeBand, count_texture_features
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
    read_spacing,
    unpack_array,
)

_KERNEL_KIND = "kernel classifier"
_NEAREST_KIND = "nearest classifier"
# A model from format 2 keeps its kind when it is saved again.
_LEGACY_KIND = "multiscale classifier"


def encode_classifier(classifier: TextureClassifier) -> Document:
    """Return the document of a fitted classifier, without its format and version."""
    match model := classifier.model_:
        case MultiscaleModel():
            kind = _KERNEL_KIND
            # A model from format 3 has no training data, and keeps its lists of decimals.
            is_packed = bool(classifier.examples_)
            fields: Document = {
                "experts": [_encode_kernel_ridge(entry, is_packed) for entry in model.classifiers]
            }
        case NearestNeighbourModel():
            kind, fields = _NEAREST_KIND, _encode_nearest_neighbour(model)
        case LegacyLinearModel():
            kind, fields = _LEGACY_KIND, _encode_legacy(model)
    if classifier.examples_:
        fields["training"] = _encode_examples(classifier.examples_)
    seed = classifier.random_state
    return {
        "kind": kind,
        "classes": classifier.classes_,
        "settings": {
            "channel_axis": classifier.channel_axis,
            "levels": classifier.levels,
            "method": classifier.method,
            "ndim": classifier.ndim_,
            # A generator has no stored form, and prediction does not use it.
            "random_state": seed if isinstance(seed, Integral) else None,
            "relations": classifier.relations and list(map(_encode_relation, classifier.relations)),
            "spacing": classifier.spacing,
            "value_range": classifier.value_range,
        },
        "labels": classifier.class_labels_,
        "channel_names": check_channel_names(classifier.channel_names_, classifier.n_channels_),
        **encode_reference(classifier.reference_),
        **encode_shared_fields(classifier),
        **fields,
    }


def decode_classifier(document: Document) -> TextureClassifier:
    """Rebuild a classifier from a whole document, and reject inconsistent fields."""
    settings = document["settings"]
    if document["version"] == 2:
        settings = {"ndim": 2, "spacing": None, "random_state": 0} | settings
    classifier = TextureClassifier(
        method=settings["method"],
        levels=settings["levels"],
        value_range=settings["value_range"],
        relations=settings["relations"] and tuple(map(_decode_relation, settings["relations"])),
        ndim=settings["ndim"],
        spacing=settings["spacing"],
        channel_axis=settings["channel_axis"],
        random_state=settings["random_state"],
    )
    classifier.classes_ = np.array(document["classes"])
    if classifier.classes_.ndim != 1 or len(classifier.classes_) < 2:
        raise create_damage_error("'classes' is not a list of two or more classes")
    class_count = len(classifier.classes_)
    classifier.class_labels_ = document["labels"] and (
        read_array(document, "labels", (class_count,), np.int64).tolist()
    )
    classifier.ndim_ = check_integer("ndim", classifier.ndim, 2, 3)
    normalize_spacing(classifier.spacing, classifier.ndim_)
    # Each returns the model and its channel count.
    decode_model = {
        _KERNEL_KIND: _decode_multiscale,
        _NEAREST_KIND: _decode_nearest_neighbour,
        _LEGACY_KIND: _decode_legacy,
    }[document["kind"]]
    classifier.model_, channel_count = decode_model(document, class_count, classifier.ndim_)
    classifier.n_channels_ = channel_count
    classifier.channel_names_ = decode_channel_names(document, channel_count)
    classifier.reference_ = decode_reference(document, channel_count)
    decode_shared_fields(document, classifier, classifier.ndim_)
    classifier.examples_ = []
    if "training" in document or ("reference" in document and document["kind"] == _KERNEL_KIND):
        classifier.examples_ = _decode_examples(
            document["training"], class_count, channel_count, classifier.ndim_
        )
    return classifier


def _encode_examples(examples: list[StoredExample]) -> Document:
    return {
        "classes": [example.class_index for example in examples],
        "examples": [
            {
                "pixels": pack_array(example.channels),
                "mask": pack_array(example.mask),
                "spacing": example.spacing,
            }
            for example in examples
        ],
    }


def _decode_examples(
    document: Document, class_count: int, channel_count: int, ndim: int
) -> list[StoredExample]:
    classes = read_class_indices(document, "classes", len(document["examples"]), class_count)
    examples = []
    for fields, class_index in zip(document["examples"], classes.tolist(), strict=True):
        mask = unpack_array(fields, "mask", (None,) * ndim)
        channels = unpack_array(fields, "pixels", (channel_count, *mask.shape))
        examples.append(StoredExample(channels, mask, read_spacing(fields, ndim), class_index))
    return examples


def _encode_relation(relation: Any) -> Document:
    match relation := as_relation(relation):
        case GLCM():
            return {"type": "GLCM", "distance": relation.distance, "angles": relation.angles}
        case MC():
            return {"type": "MC", "inner": relation.inner, "outer": relation.outer}
        case MR():
            return {"type": "MR", "radius": relation.radius}
    raise TypeError(f"Only GLCM, MC and MR relations can be saved, not {relation!r}.")


def _decode_relation(document: Document) -> Relation:
    match document["type"]:
        case "GLCM":
            return GLCM(document["distance"], document["angles"])
        case "MC":
            return MC(document["inner"], document["outer"])
        case "MR":
            return MR(document["radius"])
    raise create_damage_error(f"the relation type {document['type']!r} is unknown")


def _encode_kernel_ridge(classifier: KernelRidgeClassifier, is_packed: bool) -> Document:
    def encode_matrix(values: np.ndarray, dtype: Any) -> Any:
        return pack_array(values) if is_packed else _shorten_decimals(values, dtype)

    projection = classifier.projection
    return {
        "min_width": classifier.band.min_width,
        "side": classifier.band.window_size,
        "levels": classifier.band.level_count,
        "units": projection.intensity_units,
        "tone_bounds": projection.intensity_bounds,
        "centre": _shorten_decimals(projection.centre, np.float32),
        "axes": encode_matrix(projection.axes, np.float16),
        "landmarks": encode_matrix(classifier.landmarks, np.float16),
        "landmark_classes": classifier.landmark_classes,
        "weights": encode_matrix(classifier.weights, np.float32),
        "width": classifier.kernel_width,
        "scatter": classifier.scatter,
        "gain": classifier.gain,
        "bias": classifier.bias,
        "limit": classifier.novelty_threshold,
        "noise": classifier.noise_embedding,
    }


def _shorten_decimals(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Return the shortest decimals that round-trip to the same values in `dtype`."""
    unique_values, inverse = np.unique(values.astype(np.float32), return_inverse=True)
    return unique_values.astype(dtype).astype(str).astype(float)[inverse].reshape(values.shape)


def _read_matrix(
    document: Document, key: str, shape: tuple[int | None, ...], dtype: Any
) -> np.ndarray:
    """Return a float32 matrix, which is packed, or is a list of decimals in `dtype`."""
    if isinstance(document[key], dict):
        document = {key: unpack_array(document, key, shape)}
    return read_array(document, key, shape, dtype).astype(np.float32)


def _decode_multiscale(document: Document, class_count: int, ndim: int) -> tuple[Any, int]:
    entries = document["experts"]
    if not 1 <= len(entries) <= len(SIZE_BANDS[ndim]):
        raise create_damage_error(
            f"'experts' has {len(entries)} entries, expected 1 to {len(SIZE_BANDS[ndim])}"
        )
    channel_count = len(read_array(entries[0], "units", (None,)))
    classifiers = [
        _decode_kernel_ridge(entry, class_count, channel_count, ndim) for entry in entries
    ]
    widths = [classifier.band.min_width for classifier in classifiers]
    if widths[0] != 0 or widths != sorted(widths):
        raise create_damage_error(f"the values of 'min_width', {widths}, do not ascend from 0")
    return MultiscaleModel(classifiers), channel_count


def _read_positive(document: Document, key: str) -> float:
    if (value := float(read_array(document, key, ()))) <= 0:
        raise create_damage_error(f"{key!r} is {value}, expected a positive number")
    return value


def _decode_kernel_ridge(
    document: Document, class_count: int, channel_count: int, ndim: int
) -> KernelRidgeClassifier:
    first, *_, last = SIZE_BANDS[ndim]
    band = SizeBand(
        float(read_array(document, "min_width", ())),
        check_integer("side", document["side"], first.window_size, last.window_size),
        check_integer("levels", document["levels"], first.level_count, last.level_count),
    )
    feature_count = count_intensity_features(channel_count)
    feature_count += count_texture_features(channel_count, ndim, band.level_count)
    axes = _read_matrix(document, "axes", (feature_count, None), np.float16)
    landmarks = _read_matrix(document, "landmarks", (None, axes.shape[1]), np.float16)
    return KernelRidgeClassifier(
        band=band,
        projection=Projection(
            intensity_units=read_array(document, "units", (channel_count,)),
            intensity_bounds=read_array(document, "tone_bounds", (2, channel_count, 2)),
            centre=read_array(document, "centre", (feature_count,), np.float32),
            axes=axes,
        ),
        landmarks=landmarks,
        landmark_classes=read_class_indices(
            document, "landmark_classes", len(landmarks), class_count
        ),
        weights=_read_matrix(document, "weights", (len(landmarks), class_count), np.float32),
        kernel_width=_read_positive(document, "width"),
        scatter=_read_positive(document, "scatter"),
        gain=_read_positive(document, "gain"),
        bias=read_array(document, "bias", (class_count,)),
        novelty_threshold=_read_positive(document, "limit"),
        noise_embedding=read_array(document, "noise", (axes.shape[1],), np.float32),
    )


def _encode_nearest_neighbour(model: NearestNeighbourModel) -> Document:
    return {
        "relations": list(map(_encode_relation, model.relations)),
        "levels": model.levels,
        "ranges": model.ranges,
        "centre": model.feature_means,
        "spread": model.feature_stds,
        "examples": model.examples,
        "class_starts": model.class_starts,
        "dtype": model.dtype,
        **({"exponent": model.calibration_exponent} if model.calibration_exponent else {}),
    }


def _decode_nearest_neighbour(document: Document, class_count: int, ndim: int) -> tuple[Any, int]:
    relations = tuple(map(_decode_relation, document["relations"]))
    channel_count = len(document["ranges"])
    matrix_count = sum(
        get_stencil_layout(relation, (1.0,) * ndim).matrix_count for relation in relations
    )
    feature_count = channel_count * matrix_count * len(PAPER_FEATURES)
    examples = read_array(document, "examples", (None, feature_count))
    class_starts = read_array(document, "class_starts", (class_count,), np.int64)
    if class_starts[0] != 0 or (np.diff(class_starts, append=len(examples)) < 1).any():
        raise create_damage_error(
            f"'class_starts' {class_starts.tolist()} does not partition {len(examples)} examples"
        )
    model = NearestNeighbourModel(
        relations=relations,
        levels=check_levels(document["levels"]),
        ranges=as_ranges(document["ranges"], channel_count),
        feature_means=read_array(document, "centre", (feature_count,)),
        feature_stds=read_array(document, "spread", (feature_count,)),
        examples=examples,
        class_starts=class_starts,
        dtype=document["dtype"],
        calibration_exponent=_read_positive(document, "exponent")
        if "exponent" in document
        else None,
    )
    return model, channel_count


def _encode_legacy(model: LegacyLinearModel) -> Document:
    return {
        "units": model.intensity_units,
        "tone_bounds": model.intensity_bounds,
        "bands": list(map(encode_discriminant, model.discriminants)),
        "dtype": model.dtype,
        "toneless_bands": list(map(encode_discriminant, model.texture_discriminants)),
    }


def _decode_legacy(document: Document, class_count: int, ndim: int) -> tuple[Any, int]:
    if ndim != 2:
        raise create_damage_error(f"'ndim' is {ndim}, but a {_LEGACY_KIND!r} is 2-D")
    units = read_array(document, "units", (None,))
    channel_count = len(units)
    bands = document["bands"]
    texture_bands = document["toneless_bands"]
    if not 1 <= len(bands) <= len(BAND_LEVEL_COUNTS):
        raise create_damage_error(
            f"'bands' has {len(bands)} entries, expected 1 to {len(BAND_LEVEL_COUNTS)}"
        )
    expected_count = len(bands) if document["dtype"] else 0
    if len(texture_bands) != expected_count:
        raise create_damage_error(
            f"'toneless_bands' has {len(texture_bands)} entries, expected {expected_count}"
        )
    texture_counts = [channel_count * count_ring_features(count) for count in BAND_LEVEL_COUNTS]
    model = LegacyLinearModel(
        # These also have each channel's brightness and contrast.
        discriminants=[
            decode_discriminant(band, class_count, texture_count + 2 * channel_count)
            for band, texture_count in zip(bands, texture_counts, strict=False)
        ],
        intensity_units=units,
        intensity_bounds=read_array(document, "tone_bounds", (2, channel_count, 2)),
        dtype=document["dtype"],
        texture_discriminants=[
            decode_discriminant(band, class_count, texture_count)
            for band, texture_count in zip(texture_bands, texture_counts, strict=False)
        ],
    )
    return model, channel_count
