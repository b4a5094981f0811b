"""Post-processing of a segmentation: the area of each class, and splitting into objects."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage
from skimage.segmentation import watershed

from ...core.image_stack import ImageStack, load_array
from ...core.jit import find_root, kernel
from ...core.label_index import LabelIndex, get_plane_column_names
from ...core.parallel import map_parallel
from ...core.validation import check_integer
from ..learning_options import MAX_SPLIT_PIXELS

# Two lobes are split if the neck is narrower than the smaller one by this fraction of their widths'
# geometric mean. A ripple on a thin process of a large object therefore is no object.
_MIN_NECK_DEPTH = 0.1
# In pixels, added to a neck's half width. Less splits smaller objects, and mistakes the steps of an
# oblique edge for necks.
_NECK_TOLERANCE = 0.2
# In pixels. Smoothing the distance transform removes most of the aliasing along oblique ridges.
_DISTANCE_SIGMA = 0.6
# Holes up to a square or cube of this width are noise. Larger ones lie between objects.
_MAX_PINHOLE_WIDTH = 2


def class_areas(
    labels: Any,
    *,
    ndim: int = 2,
    spacing: Sequence[float] | None = None,
    unit: str = "pixel",
    classes: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Return each class's area in every plane, or its volume in every volume.

    Parameters
    ----------
    labels : (..., rows, columns) array
        A class for every pixel. 0 and masked pixels lie outside the sample.
    ndim : {2, 3}
        With 3, the last three axes form a volume. Earlier axes index planes or volumes.
    spacing : sequence of float, optional
        The size of a pixel along those two or three axes.
    unit : str
        The unit of `spacing`.
    classes : sequence of int, optional
        Labels that get rows even if they are absent, such as a segmenter's `classes_`.

    Returns
    -------
    DataFrame
        A row for each class of each plane, also where it is absent. The columns are "plane" (or
        "plane_0", ... for several axes), "label", "pixels", "area" or "volume", its "unit", and
        "share", the class's area or volume fraction of the sample.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> bt.class_areas(np.array([[1, 1], [1, 2]]), spacing=(2, 2), unit="µm")
       label  pixels  area unit  share
    0      1       3  12.0  µm²   0.75
    1      2       1   4.0  µm²   0.25
    """
    stack = ImageStack.from_array(labels, "none", "label image", ndim=ndim, spacing=spacing)
    label_index = LabelIndex.from_labels(stack.check_mask(stack.pixels, "label image"))
    extra_labels = np.array([] if classes is None else classes, label_index.labels.dtype)
    class_labels = np.union1d(label_index.labels, extra_labels)
    count = prod(stack.leading_shape)
    pixels = np.zeros((count, len(class_labels)), np.int64)
    planes_per_volume = prod(stack.shape[-stack.ndim : -2])
    rows = label_index.plane_indices // planes_per_volume
    np.add.at(pixels, (rows, class_labels.searchsorted(label_index.labels)), label_index.sizes)

    totals = pixels.sum(1, keepdims=True)
    pixel_size = 1.0 if spacing is None else float(prod(spacing))
    quantity, exponent = ("area", "²") if stack.ndim == 2 else ("volume", "³")
    indices = np.indices(stack.leading_shape).reshape(-1, count).repeat(len(class_labels), 1)
    return pd.DataFrame(
        {
            **dict(zip(get_plane_column_names(len(indices)), indices, strict=True)),
            "label": np.tile(class_labels, count),
            "pixels": pixels.ravel(),
            quantity: pixels.ravel() * pixel_size,
            "unit": unit + exponent,
            "share": (pixels / np.where(totals, totals, np.nan)).ravel(),
        }
    )


def insert_class_columns(
    table: pd.DataFrame, class_names: Mapping[int, str], class_colours: Mapping[int, str]
) -> pd.DataFrame:
    """Insert the columns "class" and "colour" after "label", each unless its mapping is empty."""
    for column, values in (("colour", class_colours), ("class", class_names)):
        if values:
            table.insert(table.columns.get_loc("label") + 1, column, table["label"].map(values))
    return table


def split_objects(
    labels: Any,
    label: int,
    *,
    ndim: int = 2,
    spacing: Sequence[float] | None = None,
    part_touching: bool = True,
    min_size: int = 1,
) -> np.ndarray:
    """Label the objects of one class from 1, with labels unique across planes or volumes.

    Parameters
    ----------
    labels : (..., rows, columns) array
        A class for every pixel.
    label : int
        The class to split.
    ndim : {2, 3}
        With 3, the last three axes form a volume.
    spacing : sequence of float, optional
        The size of a pixel along those two or three axes.
    part_touching : bool
        Split objects at distinct necks, as between two nuclei. Otherwise an object is a
        face-connected component.
    min_size : int
        Objects of fewer pixels are dropped.

    Returns
    -------
    ndarray of int32
        Shaped like `labels`, and 0 outside the objects.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> bt.split_objects(np.array([[2, 1, 2], [2, 1, 1]]), 2).tolist()
    [[1, 0, 2], [1, 0, 0]]
    """
    stack = ImageStack.from_array(labels, "none", "label image", ndim=ndim, spacing=spacing)
    min_size = check_integer("min_size", min_size, 1, MAX_SPLIT_PIXELS)
    if stack.pixels.size > MAX_SPLIT_PIXELS:
        raise ValueError(
            f"Shape {stack.shape} has more than the {MAX_SPLIT_PIXELS:,} pixels that can be split "
            f"into objects at once. Take fewer planes, or a crop."
        )

    def label_objects(index: tuple[int, ...]) -> np.ndarray:
        mask = np.ma.filled(load_array(stack.pixels[index]) == label, False)
        return _split_touching(mask, stack.spacing) if part_touching else ndimage.label(mask)[0]

    objects = np.zeros(stack.shape, np.int32)
    count = 0
    indices = list(np.ndindex(stack.leading_shape))
    for index, components in zip(indices, map_parallel(label_objects, indices), strict=True):
        is_kept = np.append(False, np.bincount(components.ravel())[1:] >= min_size)
        objects[index] = np.where(is_kept, count + np.cumsum(is_kept), 0)[components]
        count += int(is_kept.sum())
    return objects


def _split_touching(mask: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """Label the objects of `mask` by a watershed on its distance transform."""
    filled_mask = _fill_pinholes(mask)
    if filled_mask.all() or not filled_mask.any():
        return mask.astype(np.int32)
    distances = ndimage.distance_transform_edt(filled_mask, spacing)
    ndimage.gaussian_filter(distances, _DISTANCE_SIGMA, output=distances)
    distances *= filled_mask
    seeds = _find_distinct_peaks(distances, _NECK_TOLERANCE * float(np.mean(spacing)))
    return np.asarray(watershed(-distances, seeds, mask=filled_mask)) * mask


def _fill_pinholes(mask: np.ndarray) -> np.ndarray:
    """Fill the tiny holes that noise leaves in an object, each of which would create two necks."""
    # The padding connects all background at the border into one large component.
    holes = ndimage.label(np.pad(~mask, 1, constant_values=True), np.ones([3] * mask.ndim))[0]
    is_pinhole = np.bincount(holes.ravel()) <= _MAX_PINHOLE_WIDTH**mask.ndim
    return mask | is_pinhole[holes[(slice(1, -1),) * mask.ndim]]


def _find_distinct_peaks(distances: np.ndarray, tolerance: float) -> np.ndarray:
    """Label one pixel of each peak that a neck separates from every higher peak.

    scikit-image's `reconstruction` finds these too, more slowly and in twice the memory.
    """
    padded = np.pad(distances, 1)
    flat_distances = padded.ravel()
    pixels = np.flatnonzero(flat_distances)
    pixels = pixels[np.argsort(-flat_distances[pixels], kind="stable")]
    # The ridge of an oblique object is connected only diagonally.
    offsets = [offset for offset in product((-1, 0, 1), repeat=distances.ndim) if any(offset)]
    neighbour_offsets = np.array(offsets) @ padded.strides // padded.itemsize
    components = ndimage.label(padded)[0].ravel()
    parents = np.zeros(flat_distances.shape, np.int32)
    is_distinct = np.zeros(flat_distances.shape, bool)
    _merge_peaks(
        flat_distances, components, pixels, neighbour_offsets, tolerance, parents, is_distinct
    )
    peaks = is_distinct.reshape(padded.shape)[(slice(1, -1),) * distances.ndim]
    return np.asarray(ndimage.label(peaks)[0])


@kernel
def _merge_peaks(
    distances: np.ndarray,
    components: np.ndarray,
    pixels: np.ndarray,
    neighbour_offsets: np.ndarray,
    tolerance: float,
    parents: np.ndarray,
    is_distinct: np.ndarray,
) -> None:
    """Visit flat `pixels` in descending distance, and merge each with its visited neighbours.

    `parents` is a union-find forest whose roots are peaks; 0 means unvisited. Where two peaks'
    regions in one component meet, the lower peak stays distinct only if they meet at a neck.
    """
    for pixel in pixels:
        parents[pixel] = pixel
        is_distinct[pixel] = True
        root = pixel
        for offset in neighbour_offsets:
            neighbour = pixel + offset
            if not parents[neighbour] or components[neighbour] != components[pixel]:
                continue
            neighbour = find_root(parents, neighbour)
            if neighbour != root:
                root, lower = (
                    (root, neighbour)
                    if distances[root] > distances[neighbour]
                    else (neighbour, root)
                )
                parents[lower] = root
                min_depth = _MIN_NECK_DEPTH * np.sqrt(distances[lower] * distances[root])
                is_distinct[lower] = distances[pixel] + tolerance + min_depth < distances[lower]
