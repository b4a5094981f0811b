"""Validated reading of a model document, and the parts that several kinds of model share.

Every stored key is a string literal in this package. Keys are part of the file format: they never
derive from attribute names, and never change.
"""

import zlib
from base64 import b64decode, b64encode
from math import prod
from typing import Any

import numpy as np

from ...learn.intensity_correction import MODES, IntensityReference
from ...learn.intensity_mixture import QUANTILES, IntensityMixture
from ...learn.learning_options import check_class_colours
from ...learn.legacy_scale import ValueScale
from ...learn.linalg import Discriminant

type Document = dict[str, Any]

_PACKED_DTYPES = (
    "bool",
    *(f"float{bits}" for bits in (16, 32, 64)),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
_MAX_PACKED_BYTES = 1 << 28


def create_damage_error(reason: str) -> ValueError:
    """Return the error for an invalid document. `load_model` prefixes it with the file name."""
    return ValueError(f"it is damaged: {reason}.")


def read_array(
    document: Document, key: str, shape: tuple[int | None, ...], dtype: Any = float
) -> np.ndarray:
    """Return `document[key]` as a finite array of `shape`, in which None matches any length."""
    try:
        array = np.array(document[key], dtype)
    except (TypeError, ValueError) as error:
        raise create_damage_error(f"{key!r} is not an array of numbers") from error
    has_shape = array.ndim == len(shape) and all(
        expected in (None, length) for expected, length in zip(shape, array.shape, strict=True)
    )
    if not has_shape:
        raise create_damage_error(f"{key!r} has shape {array.shape}, expected {shape}")
    if not np.isfinite(array).all():
        raise create_damage_error(f"{key!r} has values that are not finite")
    return array


def pack_array(array: np.ndarray) -> Document:
    """Return a large array as text: little-endian, in row-major order, zlib and then base64."""
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    text = b64encode(zlib.compress(data, 1)).decode()
    return {"dtype": array.dtype.name, "shape": array.shape, "data": text}


def unpack_array(document: Document, key: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """Return the packed array `document[key]`, of `shape`, in which None matches any length."""
    fields = document[key]
    stored_shape = read_array(fields, "shape", (len(shape),), np.int64).tolist()
    if any(
        n < 0 or expected not in (None, n) for expected, n in zip(shape, stored_shape, strict=True)
    ):
        raise create_damage_error(f"{key!r} has shape {tuple(stored_shape)}, expected {shape}")
    if fields["dtype"] not in _PACKED_DTYPES:
        raise create_damage_error(f"{key!r} has the unknown dtype {fields['dtype']!r}")
    dtype = np.dtype(fields["dtype"])
    size = min(prod(stored_shape) * dtype.itemsize, _MAX_PACKED_BYTES)
    try:
        data = zlib.decompressobj().decompress(b64decode(fields["data"]), size + 1)
        return np.frombuffer(data, dtype.newbyteorder("<")).reshape(stored_shape).astype(dtype)
    except (TypeError, ValueError, zlib.error) as error:
        raise create_damage_error(f"{key!r} does not hold an array of its shape") from error


def read_class_indices(
    document: Document, key: str, length: int | None, class_count: int
) -> np.ndarray:
    """Return `document[key]` as class indices, in which every class must occur."""
    indices = read_array(document, key, (length,), np.int64)
    if set(indices) != set(range(class_count)):
        raise create_damage_error(
            f"{key!r} has the classes {np.unique(indices).tolist()}, "
            f"expected 0 to {class_count - 1}"
        )
    return indices


def encode_discriminant(discriminant: Discriminant) -> Document:
    return {"weights": discriminant.weights, "bias": discriminant.bias}


def decode_discriminant(document: Document, class_count: int, feature_count: int) -> Discriminant:
    return Discriminant(
        weights=read_array(document, "weights", (class_count, feature_count)),
        bias=read_array(document, "bias", (class_count,)),
    )


def _encode_scale(scale: ValueScale) -> Document:
    return {
        "ranges": scale.ranges,
        "peaks": scale.peaks,
        "noises": scale.noise_levels,
        "is_8_bit": scale.is_8_bit,
        "has_empty": scale.has_empty_images,
    }


def _decode_scale(document: Document, channel_count: int) -> ValueScale:
    return ValueScale(
        ranges=read_array(document, "ranges", (channel_count, 2)),
        peaks=read_array(document, "peaks", (channel_count, 2)),
        noise_levels=read_array(document, "noises", (channel_count, 2)),
        is_8_bit=bool(document["is_8_bit"]),
        has_empty_images=bool(document["has_empty"]),
    )


def encode_reference(reference: IntensityReference | ValueScale | None) -> Document:
    """Return the "reference" of a model, or the "scale" of one from format 2 or 3."""
    if not isinstance(reference, IntensityReference):
        return {"scale": reference and _encode_scale(reference)}
    mixture = reference.mixture
    fields = {
        "dtype": reference.dtype,
        "mode": reference.mode,
        "centre": mixture.centre,
        "unit": mixture.unit,
        "detail_bounds": mixture.detail_bounds,
        "quantiles": mixture.quantiles,
        "weights": mixture.weights,
        "means": mixture.means,
        "stds": mixture.stds,
        "fractions": mixture.fractions,
        "moments": mixture.moments,
        "misfits": mixture.misfits,
    }
    if reference.class_levels is not None:
        fields["class_levels"] = pack_array(reference.class_levels)
    return {"reference": fields}


def decode_reference(
    document: Document, channel_count: int
) -> IntensityReference | ValueScale | None:
    """Return what `encode_reference` stored in a whole document."""
    if "reference" not in document:
        has_scale = document["version"] >= 3 and document["scale"] is not None
        return _decode_scale(document["scale"], channel_count) if has_scale else None
    fields = document["reference"]
    weights = read_array(fields, "weights", (None,))
    shape = (len(weights), 2 * channel_count)
    mixture = IntensityMixture(
        centre=read_array(fields, "centre", (channel_count, 1)),
        unit=read_array(fields, "unit", (channel_count, 1)),
        detail_bounds=read_array(fields, "detail_bounds", (channel_count, 2)),
        quantiles=read_array(fields, "quantiles", (channel_count, len(QUANTILES))),
        weights=weights,
        means=read_array(fields, "means", shape),
        stds=read_array(fields, "stds", shape),
        fractions=read_array(fields, "fractions", weights.shape),
        moments=read_array(fields, "moments", shape),
        misfits=read_array(fields, "misfits", (len(weights), 2)),
    )
    if any((a <= 0).any() for a in (mixture.unit, weights, mixture.stds, mixture.fractions)):
        raise create_damage_error(
            "'reference' has a unit, weight or deviation that is not positive"
        )
    if fields["mode"] not in MODES:
        raise create_damage_error(f"'mode' is {fields['mode']!r}, expected one of {MODES}")
    class_levels = None
    if "class_levels" in fields:
        class_levels = unpack_array(fields, "class_levels", (channel_count, None))
    return IntensityReference(mixture, str(fields["dtype"]), fields["mode"], class_levels)


def encode_shared_fields(estimator: Any) -> Document:
    """Return the optional keys that both estimators have, without those that are not set."""
    fields = {
        "unit": estimator.unit and str(estimator.unit),
        "pixel_size": estimator.pixel_size_
        and {"spacing": estimator.pixel_size_, "unit": estimator.unit_},
        "class_colours": list(check_class_colours(estimator.class_colours_).items()),
    }
    return {key: value for key, value in fields.items() if value}


def decode_shared_fields(document: Document, estimator: Any, ndim: int) -> None:
    """Set the attributes of `estimator` that `encode_shared_fields` stored."""
    estimator.unit = document.get("unit")
    estimator.pixel_size_ = estimator.unit_ = None
    if fields := document.get("pixel_size"):
        estimator.pixel_size_ = read_spacing(fields, ndim)
        estimator.unit_ = str(fields["unit"])
    estimator.class_colours_ = check_class_colours(read_pairs(document, "class_colours"))


def read_spacing(document: Document, ndim: int, key: str = "spacing") -> tuple[float, ...]:
    """Return `document[key]` as a positive number for each spatial axis."""
    values = read_array(document, key, (ndim,))
    if (values <= 0).any():
        raise create_damage_error(f"{key!r} is {values.tolist()}, expected positive numbers")
    return tuple(values.tolist())


def read_pairs(document: Document, key: str) -> dict[Any, Any]:
    """Return an optional list of [key, value] as a dict."""
    try:
        return dict(document.get(key, ()))
    except (TypeError, ValueError) as error:
        raise create_damage_error(f"{key!r} is not a list of pairs") from error


def check_channel_names(names: Any, channel_count: int) -> tuple[str, ...] | None:
    """Return `names` as one string per channel, or None if it is None; else raise ValueError."""
    if names is None:
        return None
    is_valid = (
        isinstance(names, list | tuple)
        and len(names) == channel_count
        and all(isinstance(name, str) for name in names)
    )
    if not is_valid:
        raise ValueError(
            f"channel_names_ must be None or {channel_count} string(s), one per channel, "
            f"not {names!r}."
        )
    return tuple(names)


def decode_channel_names(document: Document, channel_count: int) -> tuple[str, ...] | None:
    """Return the channel names of a whole document. Formats 2 and 3 have none."""
    names = document["channel_names"] if document["version"] >= 4 else None
    return check_channel_names(names, channel_count)
