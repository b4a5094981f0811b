"""Rulloni's three distances between textures, and the model's goodness of fit to an image.

Each distance is Euclidean over the 81 neighbourhoods. The goodness of fit resolves method="auto".
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core.image_stack import ChannelAxis, ImageStack, check_shape
from ..core.phases import UNKNOWN
from ..core.pixel_statistics import compute_js_divergence
from ..core.sampling import find_densest_box
from ..core.validation import InsufficientDataError, Rng
from . import gibbs
from .fitting import fit_state
from .gibbs import sample_torus
from .neighbourhoods import NEIGHBOURHOOD_COUNT, extract_state_sample, prop, tx


def texture_distance(
    image: Any, other: Any, *, channel_axis: ChannelAxis = None
) -> float | np.ndarray:
    """Return dt, the distance between the `prop` of two binary images.

    An unobserved neighbourhood enters as 1/2. Rare neighbourhoods have the same weight as
    common ones, so dt is noisy on real images: `likeness` discriminates those better.

    Parameters
    ----------
    image, other : (..., rows, columns) arrays of two values
    channel_axis : int, optional
        The axis of channels, in both images.

    Returns
    -------
    float, or an array with a distance for each channel and plane

    Examples
    --------
    >>> import napari_binatex as bt
    >>> diagonal = bt.synthesize((0, 0, 0, 2, -2), (64, 64), rng=0)
    >>> float(bt.texture_distance(diagonal, diagonal))
    0.0
    >>> bool(bt.texture_distance(diagonal, diagonal[::-1]) > 3)
    True
    """
    image_prop = prop(image, channel_axis=channel_axis)
    other_prop = prop(other, channel_axis=channel_axis)
    if (
        image_prop.shape != other_prop.shape
        and min(image_prop.size, other_prop.size) > NEIGHBOURHOOD_COUNT
    ):
        raise ValueError(
            f"Stacks are compared plane by plane, but these have {image_prop.shape[:-1]} and "
            f"{other_prop.shape[:-1]} planes. To pool the planes, compare their fit(...).prop."
        )
    return np.linalg.norm(image_prop - other_prop, axis=-1)


def ideal_distance(beta: ArrayLike, other: ArrayLike) -> float:
    """Return di, the distance between the `tx` of two models.

    Parameters
    ----------
    beta, other : five numbers, or a Fit

    Returns
    -------
    float

    Examples
    --------
    >>> import napari_binatex as bt
    >>> round(bt.ideal_distance((0, 0, 0, 2, -2), (20, -20, -20, 10, 10)), 6)
    5.138229
    """
    return float(np.linalg.norm(tx(beta) - tx(other)))


def empirical_distance(
    beta: ArrayLike, other: ArrayLike, *, shape: tuple[int, int] = (64, 64), rng: Rng = None
) -> float:
    """Return de, which is dt between one Gibbs sample of each of two models.

    Parameters
    ----------
    beta, other : five numbers, or a Fit
    shape : (rows, columns)
        The size of the samples. Larger samples reduce the variance of the distance.
    rng : seed or numpy Generator, optional

    Returns
    -------
    float

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.empirical_distance((0, 0, 0, 2, -2), (0, 0, 0, -2, 2), rng=0) > 3
    True
    """
    generator = np.random.default_rng(rng)
    sample_shape = check_shape(shape)
    samples = [sample_torus(tx(model), sample_shape, 0.5, generator) for model in (beta, other)]
    return float(texture_distance(*samples))


_PATTERN_COUNT = 512
# Pixel strides of the 3x3 patterns. The model is fitted at stride 1, so the larger ones test it.
_STRIDES = (1, 2, 4)
# The small crop rejects most real images cheaply; the large one confirms.
_CROP_LENGTHS = (96, 256)
# The image is split into two halves by a checkerboard. Smaller squares would be correlated, and
# underestimate the sampling noise; larger ones would count a gradual trend as noise.
_SQUARE_LENGTH = 24
# Two images of a texture have half the divergence of the two halves of one image. The tolerance is
# nearly twice that.
_TOLERANCE = 0.9


def model_reproduces(
    image: Any, region: Any = None, *, channel_axis: ChannelAxis = None
) -> bool | list[bool]:
    """Test whether samples of the fitted auto-logistic model resemble the image.

    The test compares histograms of 3x3 patterns at strides of 1, 2 and 4 pixels. It passes if the
    divergence between sample and image is under 0.9 times that between two halves of the image.

    Parameters
    ----------
    image : (..., rows, columns) array of two values
    region : array, optional
        Non-zero at the pixels to use.
    channel_axis : int, optional
        The axis of channels. The result is then a list, with one entry per channel.

    Returns
    -------
    bool or list of bool

    Examples
    --------
    >>> import napari_binatex as bt
    >>> bt.model_reproduces(bt.synthesize((0, 0, 0, 1, -1), (128, 128), rng=0))
    True
    """
    stack = ImageStack.from_array(image, channel_axis)
    region_mask = stack.check_mask(region, "region")
    results = [
        check_goodness_of_fit(extract_state_sample(pixels, region_mask))
        for pixels in stack.channels
    ]
    return results[0] if stack.channel_axis is None else results


def check_goodness_of_fit(state: np.ndarray) -> bool:
    """Apply the test of `model_reproduces` to a (rows, columns) state array."""
    try:
        fitted = fit_state(state)
    except InsufficientDataError:
        return False
    return check_probabilities(state, fitted.tx, fitted.share) and not fitted.separated


def check_probabilities(state: np.ndarray, probabilities: np.ndarray, fraction: float) -> bool:
    """Test a given model: its 81 `probabilities`, and its initial `fraction` of foreground."""
    crops = (
        state[find_densest_box(state != UNKNOWN, crop_length)] for crop_length in _CROP_LENGTHS
    )
    return all(_is_within_tolerance(crop, probabilities, fraction) for crop in crops)


def _is_within_tolerance(state: np.ndarray, probabilities: np.ndarray, fraction: float) -> bool:
    """Compare the sample-to-image divergence with that between the halves of the image."""
    sample = gibbs.sample_torus(probabilities, state.shape, fraction, np.random.default_rng(0))
    sample = np.where(state == UNKNOWN, state, sample)
    half_indices = _make_checkerboard(state.shape)
    image_counts = _count_patterns(state, half_indices)
    sample_counts = _count_patterns(sample, half_indices)
    baseline_divergence = compute_js_divergence(image_counts[:, 0], image_counts[:, 1]).sum()
    return bool(
        compute_js_divergence(image_counts.sum(1), sample_counts.sum(1)).sum()
        <= _TOLERANCE * baseline_divergence
    )


def _make_checkerboard(shape: tuple[int, ...]) -> np.ndarray:
    """Assign each pixel to half 0 or 1, with at least four squares along each axis."""
    rows, columns = (np.arange(n) // min(_SQUARE_LENGTH, max(n // 4, 1)) % 2 for n in shape)
    return (rows[:, None] ^ columns).astype(np.uint16)


def _count_patterns(state: np.ndarray, half_indices: np.ndarray) -> np.ndarray:
    """Return (strides, 2 halves, 512) counts of the fully known 3x3 patterns."""
    counts = np.zeros((len(_STRIDES), 2 * _PATTERN_COUNT), np.int64)
    for stride_index, stride in enumerate(_STRIDES):
        height, width = (max(n - 2 * stride, 0) for n in state.shape)
        # A code starts as the index of its half, and one bit per pixel is shifted in.
        codes = half_indices[:height, :width].copy()
        state_union = np.zeros((height, width), np.uint8)
        for y, x in np.ndindex(3, 3):
            shifted = state[y * stride :, x * stride :][:height, :width]
            codes += codes + shifted
            state_union |= shifted
        counts[stride_index] = np.bincount(
            codes[state_union < UNKNOWN], minlength=2 * _PATTERN_COUNT
        )
    return counts.reshape(-1, 2, _PATTERN_COUNT)
