"""Fitting the auto-logistic model to a layer, or to each of its labelled regions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from napari.layers import Layer

from ..autologistic import fitting
from ..autologistic.comparison import check_goodness_of_fit
from ..autologistic.fitting import Fit
from ..autologistic.neighbourhoods import DESIGN, extract_state_sample
from ..core.image_stack import Array
from ..core.label_index import LabelIndex
from ..core.phases import UNKNOWN, find_binary_values
from ..core.progress import report_skipped, track_progress
from ..core.sampling import find_densest_box
from ..synthesis.realisations import synthesize
from .binarize_layer import Foreground, read_binary_pixels
from .layer_job import Job, layer_function
from .layer_view import LayerView, Planes

_PREVIEW_SIZE = 128


@layer_function
def fit(
    image: Layer,
    labels: Layer | None = None,
    *,
    planes: Planes = "this",
    foreground: Foreground | None = None,
    **options: Any,
) -> Job[dict[int, Fit]]:
    """Fit the auto-logistic model to a layer, or to each labelled region of it.

    Parameters
    ----------
    image : Image or Labels layer
        Two values, unless `foreground` makes it binary.
    labels : Labels layer, optional
        Fit each label separately. One that is too thin to fit is reported and skipped.
    planes : {"this", "all"}
        Use the displayed plane, or pool all planes.
    foreground : Foreground, optional
        Which pixels are foreground.
    **options
        Those of `napari_binatex.fit`.

    Returns
    -------
    dict of Fit
        By label. Without `labels`, the whole image is label 1.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> diagonal = bt.layers.synthesize((0, 0, 0, 2, -2), (64, 64), rng=0)
    >>> np.sign(bt.layers.fit(diagonal)[1].beta[3:]).tolist()
    [1.0, -1.0]
    """
    view = LayerView(image, planes)
    regions = view.align_optional_mask(labels, "Labels layer")

    def compute() -> dict[int, Fit]:
        pixels, _ = read_binary_pixels(view, foreground, regions)
        fits = {}
        errors = {}
        for label, crop, region in _iterate_regions(pixels, regions):
            try:
                fits[label] = fitting.fit(crop, region, channel_axis="none", **options)
            except ValueError as error:
                errors[label] = error
        if not fits:
            raise next(iter(errors.values()))
        for label, reason in errors.items():
            report_skipped(f"Label {label} was skipped. {reason}")
        return fits

    return Job(compute)


def _iterate_regions(pixels: Array, labels: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield (label, binary crop, region mask). Without `labels`, the whole image is label 1."""
    if labels is None:
        yield 1, pixels, None
        return
    label_index = LabelIndex.from_labels(labels, pool_planes=True)
    # Determined once, so that a single-phase region is not mistaken for the other phase.
    foreground_value = find_binary_values(pixels, labels)[1]
    if not len(label_index):
        raise ValueError("The Labels layer is empty. Paint a region, or choose no layer.")
    for row in track_progress(range(len(label_index))):
        label = int(label_index.labels[row])
        slices = label_index.get_slices(row)
        crop = pixels[slices]
        yield label, crop == foreground_value, (labels[slices] == label) & np.isfinite(crop)


@dataclass(frozen=True)
class FitCheck:
    """A crop of the image (2 outside the region), a sample of the model, and the test's result."""

    image: np.ndarray
    sample: np.ndarray
    reproduces: bool


@layer_function
def check_fit(
    fitted: Fit,
    image: Layer,
    labels: Layer | None = None,
    label: int = 1,
    *,
    planes: Planes = "this",
    foreground: Foreground | None = None,
) -> Job[FitCheck]:
    """Test, as method="auto" does, whether the model reproduces a layer or one region of it.

    Parameters
    ----------
    fitted : Fit
        The model to draw a sample from.
    image, labels, planes, foreground
        As for `fit`.
    label : int
        Which region of `labels` to test.

    Returns
    -------
    FitCheck
        `.reproduces` is the result. `.image` is a crop of the layer, with 2 outside the region,
        and `.sample` is a sample of the model of the same shape.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> noise = bt.layers.synthesize((0, 0, 0, 0, 0), (96, 96), rng=0)
    >>> bool(bt.layers.check_fit(bt.layers.fit(noise)[1], noise).reproduces)
    True
    """
    view = LayerView(image, planes)
    regions = view.align_optional_mask(labels, "Labels layer")

    def compute() -> FitCheck:
        pixels, _ = read_binary_pixels(view, foreground, regions)
        exemplar = extract_state_sample(pixels, None if regions is None else regions == label)
        preview = exemplar[find_densest_box(exemplar != UNKNOWN, _PREVIEW_SIZE)]
        return FitCheck(
            preview, synthesize(fitted, preview.shape, rng=0), check_goodness_of_fit(exemplar)
        )

    return Job(compute)


def build_fit_table(fits: dict[int, Fit]) -> pd.DataFrame:
    """Return a row per label and neighbourhood; each row repeats its label's β."""
    tables = []
    for label, fitted in fits.items():
        columns: dict[str, Any] = {"label": label, "j": np.arange(len(DESIGN))}
        columns |= {f"n{index}": DESIGN[:, index].astype(int) for index in range(1, 5)}
        columns |= {name: getattr(fitted, name) for name in ("totals", "ones", "prop", "tx")}
        columns |= {f"beta{index}": value for index, value in enumerate(fitted.beta)}
        if fitted.stderr is not None:
            columns |= {f"stderr{index}": value for index, value in enumerate(fitted.stderr)}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
