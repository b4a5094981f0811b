"""Quality metrics of fills and syntheses, for any pixel values, in 2-D and 3-D.

The binary metrics cover only local patterns of two phases. These add multiple phases, grey values,
volumes and connectivity. A colour image is scored per channel.
"""

from itertools import combinations

import numpy as np
from scipy import ndimage
from skimage import feature, measure, morphology

from . import binary_metrics
from .binary_metrics import generate_holes


def compute_binary_masks(image, reference):
    """Return binary masks of `image`: one per phase of `reference`, or per quartile of it."""
    values = np.unique(reference)
    if len(values) <= 8:
        return [image == value for value in values[len(values) == 2 :]]
    return [image > threshold for threshold in np.quantile(reference, [0.25, 0.5, 0.75])]


def count_patterns(image, region, reference):
    """Count the 3x3 patterns centred in `region`: one row per mask, orientation and stride."""
    rows = []
    for mask in compute_binary_masks(image, reference):
        for axes in combinations(range(image.ndim), 2):
            planes, regions = (np.moveaxis(array, axes, (-2, -1)) for array in (mask, region))
            pairs = zip(
                *(array.reshape(-1, *array.shape[-2:]) for array in (planes, regions)), strict=True
            )
            rows.append(
                sum(
                    binary_metrics.count_patterns(plane, plane_region)
                    for plane, plane_region in pairs
                    if plane_region.any()
                )
            )
    return np.concatenate(rows)


def score_fill(fill, image, size=48, count=12):
    """Return the divergence, in millibits, of fill(image, hole, seed) in and around the holes."""
    fill_counts = reference_counts = 0
    for seed, hole in enumerate(generate_holes(image.shape, size, count)):
        filled = np.asarray(fill(np.where(hole, image.min(), image), hole, seed))
        assert (filled == image)[~hole].all(), "a known pixel changed"
        region = ndimage.maximum_filter(hole, 3)
        fill_counts += count_patterns(filled, region, image)
        reference_counts += count_patterns(image, region, image)
    return binary_metrics.compute_divergence(fill_counts, reference_counts)


def score_real_windows(image, size=48, count=12):
    """Return the mean divergence of other windows of `image` from those that `score_fill` uses.

    It is the score of a fill that has perfect texture and no seam, but ignores its surroundings.
    """
    reference_counts, *other_counts = (
        sum(
            count_patterns(image, ndimage.maximum_filter(hole, 3), image)
            for hole in generate_holes(image.shape, size, count, seed)
        )
        for seed in range(4)
    )
    return np.mean([binary_metrics.compute_divergence(c, reference_counts) for c in other_counts])


def score_synthesis(realisations, reference):
    """Return the divergence, in millibits, of a list of realisations from `reference`."""
    counts = sum(
        count_patterns(realisation, np.ones(realisation.shape, bool), reference)
        for realisation in realisations
    )
    return binary_metrics.compute_divergence(
        counts, count_patterns(reference, np.ones(reference.shape, bool), reference)
    )


def count_endpoints(network, region):
    """Count the skeleton endpoints of a 2-D network in `region`, except near the image border."""
    padded = np.pad(network, 12, mode="edge")
    skeleton = morphology.skeletonize(padded)[12:-12, 12:-12]
    endpoints = skeleton & (ndimage.convolve(skeleton.astype(int), np.ones((3, 3), int)) <= 2)
    return int(np.count_nonzero((endpoints & region)[4:-4, 4:-4]))


def count_endpoints_in_fills(fill, network, size=64, count=12):
    """Return the (filled, original) endpoint counts within 4 pixels of the holes."""
    fill_count = reference_count = 0
    for seed, hole in enumerate(generate_holes(network.shape, size, count)):
        region = ndimage.maximum_filter(hole, 9)
        fill_count += count_endpoints(np.asarray(fill(network & ~hole, hole, seed), bool), region)
        reference_count += count_endpoints(network, region)
    return fill_count, reference_count


def compute_properties(phase):
    """Return the morphometry of a phase. All values but the last are per voxel."""
    labels = ndimage.label(phase)[0]
    return {
        "share": phase.mean(),
        **{f"faces {axis}": np.diff(phase, axis=axis).mean() for axis in range(phase.ndim)},
        "euler": measure.euler_number(phase, 1) / phase.size,
        "largest piece": np.bincount(labels[phase]).max() / phase.sum(),
    }


def compute_copied_fraction(realisation, example, size=64, count=16):
    """Return the fraction of blocks of `realisation` that correlate above 0.9 with `example`."""
    blocks = (
        realisation[ndimage.find_objects(hole.astype(int))[0]]
        for hole in generate_holes(realisation.shape, size, count)
    )
    correlations = [
        feature.match_template(example.astype("f4"), block.astype("f4")).max()
        for block in blocks
        if block.std()
    ]
    return float(np.mean(np.greater(correlations, 0.9)))


def score_missing_planes(fill, volume, count=5):
    """Return the voxel error rate of fill(volume, hole, seed) on missing middle planes."""
    hole = np.zeros(volume.shape, bool)
    hole[len(volume) // 2 :][:count] = True
    return float(
        np.mean((np.asarray(fill(np.where(hole, volume.min(), volume), hole, 0)) != volume)[hole])
    )


def compute_std_ratio(make, example, size=96, count=40):
    """Return the volume fraction's std in make(example, shape, count) over that in real windows."""
    inner = (slice(size // 2, -size // 2),) * example.ndim
    windows = ndimage.uniform_filter(example.astype(float), size)[inner]
    return (
        make(example, (size,) * example.ndim, count).reshape(count, -1).mean(1).std()
        / windows.std()
    )
