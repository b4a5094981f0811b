"""Models as `.binatex` files: plain JSON, described in docs/files.md."""

import json
from typing import Any

import numpy as np

from ...autologistic.fitting import Fit
from ...autologistic.neighbourhoods import NEIGHBOURHOOD_COUNT, as_beta
from ..file_access import PathLike, wrap_read_errors
from ..output import open_output
from .schema import Document, create_damage_error, read_array

VERSION = 4
# The first released format. Its files must always load, and give the same predictions.
OLDEST_VERSION = 2
_MAX_BYTES = 1 << 30


def save_model(path: PathLike, model: Any, *, overwrite: bool = False) -> None:
    """Save a model as plain JSON. A failure leaves an existing file intact.

    Parameters
    ----------
    path : path
        By convention it ends in `.binatex`.
    model : Fit, or fitted TextureClassifier or TextureSegmenter
    overwrite : bool
        Replace an existing file even if it is not an unedited output of binatex.
        Otherwise such a file raises FileExistsError.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> fitted = bt.fit(np.random.default_rng(0).random((64, 64)) < 0.5)
    >>> bt.save_model(f"{directory.name}/noise.binatex", fitted)
    >>> directory.cleanup()
    """
    text = serialize_model(model)
    with open_output(path, overwrite=overwrite) as file:
        file.write(text.encode())


def serialize_model(model: Any) -> str:
    """Return the contents of a model's file."""
    fields = _encode_fit(model) if isinstance(model, Fit) else _encode_estimator(model)
    document = {"format": "binatex", "version": VERSION, **fields}
    return json.dumps(document, default=lambda value: value.tolist(), allow_nan=False) + "\n"


def load_model(path: PathLike) -> Any:
    """Load what `save_model` wrote. The file is only data, and nothing in it is run.

    Parameters
    ----------
    path : path

    Returns
    -------
    Fit, TextureClassifier or TextureSegmenter

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> directory = tempfile.TemporaryDirectory()
    >>> fitted = bt.fit(np.random.default_rng(0).random((64, 64)) < 0.5)
    >>> bt.save_model(f"{directory.name}/noise.binatex", fitted)
    >>> np.array_equal(bt.load_model(f"{directory.name}/noise.binatex").beta, fitted.beta)
    True
    >>> directory.cleanup()
    """
    with wrap_read_errors(path) as source:
        if source.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes, the limit for a model file.")
        try:
            document = json.loads(source.read_bytes())
        except ValueError as error:
            raise ValueError(f"it is not a model file, or is truncated ({error}).") from error
        if not isinstance(document, dict) or document.get("format") != "binatex":
            raise ValueError("it is not a napari-binatex model file.")
        try:
            return _decode(document)
        except KeyError as error:
            raise create_damage_error(f"{error} is missing or unknown") from error


def _decode(document: Document) -> Any:
    if document["version"] > VERSION:
        raise ValueError(
            f"it has format version {document['version']}, which is newer than this release's "
            f"{VERSION}. Upgrade napari-binatex."
        )
    if document["version"] < OLDEST_VERSION:
        raise ValueError(
            f"it has format version {document['version']}, which no release wrote. "
            f"Train the model again."
        )
    if document["kind"] == "fit":
        return _decode_fit(document)
    return _decode_estimator(document)


# The next two functions import lazily, since scikit-learn is slow to import.
def _encode_estimator(model: Any) -> Document:
    from sklearn.utils.validation import check_is_fitted

    from ...learn.classifier.texture_classifier import TextureClassifier
    from ...learn.segmenter.texture_segmenter import TextureSegmenter
    from .classifier_codec import encode_classifier
    from .segmenter_codec import encode_segmenter

    if not isinstance(model, TextureClassifier | TextureSegmenter):
        raise TypeError(
            f"A model is a Fit, a TextureClassifier or a TextureSegmenter, "
            f"not {type(model).__name__}."
        )
    check_is_fitted(model)
    if isinstance(model, TextureSegmenter):
        return encode_segmenter(model)
    return encode_classifier(model)


def _decode_estimator(document: Document) -> Any:
    from .classifier_codec import decode_classifier
    from .segmenter_codec import decode_segmenter

    # A kind ends in the type of its estimator, as in "nearest classifier".
    decoders = {"classifier": decode_classifier, "segmenter": decode_segmenter}
    return decoders[document["kind"].split()[-1]](document)


def _encode_fit(fit: Fit) -> Document:
    stderr = None if fit.stderr is None else np.ma.masked_invalid(fit.stderr)
    return {
        "kind": "fit",
        "beta": fit.beta,
        "ones": fit.ones,
        "totals": fit.totals,
        "method": fit.method,
        "prior_sd": fit.prior_sd,
        "stderr": stderr,
    }


def _decode_fit(document: Document) -> Fit:
    ones = read_array(document, "ones", (NEIGHBOURHOOD_COUNT,), np.int64)
    totals = read_array(document, "totals", (NEIGHBOURHOOD_COUNT,), np.int64)
    if not ((ones >= 0).all() and (ones <= totals).all() and totals.any()):
        raise create_damage_error("'ones' must lie between 0 and 'totals', which must not all be 0")
    beta = as_beta(document["beta"])
    stderr = document["stderr"]
    if stderr is not None:  # One per β. Values that are not finite are stored as null.
        stderr = np.array(stderr, float).reshape(beta.shape)
    return Fit(beta, ones, totals, document["method"], document["prior_sd"], stderr)
