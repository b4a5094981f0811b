"""Defects that pattern counts miss: halos, fused grains, seams and ignored guides."""

import numpy as np
from scipy import ndimage, spatial

from .binary_metrics import generate_holes
from .quality_metrics import score_fill


def render_phases(phase, seed=0):
    """Return a uint8 scan of a binary image: levels 60 and 190, blurred, with noise."""
    blurred = ndimage.gaussian_filter(np.where(phase, 190.0, 60.0), 0.7)
    return np.rint(blurred + np.random.default_rng(seed).normal(0, 4, phase.shape)).astype(np.uint8)


def measure_halo(fill, phase, size=48, count=12):
    """Return the RMS deviation from the phase levels in fills over the original's; 1 is no halo."""
    image = render_phases(phase)

    def get_residuals(values, hole):
        bright = values > 125
        interior = ndimage.binary_erosion(bright, iterations=2) | ndimage.binary_erosion(
            ~bright, iterations=2
        )
        return (ndimage.uniform_filter(values - np.where(bright, 190.0, 60.0), 3))[interior & hole]

    filled, original = [], []
    for seed, hole in enumerate(generate_holes(phase.shape, size, count)):
        filled.append(get_residuals(np.asarray(fill(np.where(hole, 0, image), hole, seed)), hole))
        original.append(get_residuals(image, hole))
    return float(
        np.sqrt(np.mean(np.concatenate(filled) ** 2) / np.mean(np.concatenate(original) ** 2))
    )


def make_polycrystal(shape, grain_count, seed=0):
    """Return Voronoi grains (True), separated by boundaries two voxels thick."""
    centres = np.random.default_rng(seed).random((grain_count, len(shape))) * shape
    labels = spatial.KDTree(centres).query(np.moveaxis(np.indices(shape), 0, -1))[1]
    footprint = ndimage.generate_binary_structure(len(shape), 1)
    return ndimage.maximum_filter(labels, footprint=footprint) == ndimage.minimum_filter(
        labels, footprint=footprint
    )


def make_oolite(size, radius=25, porosity=0.13, seed=0, step=12):
    """Return the pores (True) in every `step`-th plane of a cube of packed, rough spheres."""
    rng = np.random.default_rng(seed)
    count = int(0.62 * size**3 / (4 / 3 * np.pi * radius**3))
    centres = rng.random((count, 3)) * size
    radii = radius * rng.uniform(0.75, 1.2, count)
    for _ in range(200):  # Overlapping spheres repel each other.
        offsets = (centres[:, None] - centres + size / 2) % size - size / 2
        distances = np.linalg.norm(offsets, axis=-1) + np.diag(np.full(count, np.inf))
        overlaps = np.maximum(radii[:, None] + radii - distances, 0) / distances
        centres = (centres + 0.3 * (offsets * overlaps[..., None]).sum(axis=1)) % size
    points = np.moveaxis(np.mgrid[:size:step, :size, :size], 0, -1)
    distances, indices = spatial.KDTree(centres, boxsize=size).query(points, 3)
    roughness = 2.5 * ndimage.gaussian_filter(rng.normal(size=points.shape[:-1]), (0, 1.5, 1.5))
    gaps = (distances - radii[indices]).min(axis=-1) + roughness
    return gaps > np.quantile(gaps, 1 - porosity)


def fuse_grains(grains, gap_count, seed=0):
    """Return `grains` with gaps, three pixels wide, at random positions in the boundaries."""
    gaps = np.zeros_like(grains)
    gaps.flat[np.random.default_rng(seed).choice(np.flatnonzero(~grains), gap_count)] = True
    return grains | ndimage.maximum_filter(gaps, 3)


def measure_grain_size(grains):
    """Return the size-weighted mean size of the connected components. Fused grains inflate it."""
    sizes = np.bincount(ndimage.label(grains)[0].ravel())[1:].astype(float)
    return float((sizes**2).sum() / sizes.sum())


def measure_seam_detection(is_alike, image, size=48, count=20):
    """Return the accepted fractions of (untouched regions, patches pasted from elsewhere)."""
    untouched, pasted = [], []
    shifted = np.roll(image, (image.shape[0] // 2, image.shape[1] // 3), (0, 1))
    for hole in generate_holes(image.shape, size, count):
        untouched.append(is_alike(image, hole))
        pasted.append(is_alike(np.where(hole, shifted, image), hole))
    return float(np.mean(untouched)), float(np.mean(pasted))


def score_guided_fill(fill, band, guides, size=48, count=12):
    """Return (correlation with the truth, divergence) of fill(band, hole, guides, seed)."""
    correlations = []

    def fill_and_record(damaged, hole, seed):
        filled = np.asarray(fill(damaged, hole, guides, seed))
        correlations.append(np.corrcoef(filled[hole], band[hole])[0, 1])
        return filled

    divergence = score_fill(fill_and_record, band, size, count)
    return float(np.mean(correlations)), divergence


def fill_by_regression(band, hole, guides, seed):
    """The baseline: least squares on the guides, fitted within 24 pixels of the hole."""
    design = np.stack([np.ones(band.shape), *guides], -1)
    rim = ndimage.maximum_filter(hole, 49) & ~hole
    return np.where(hole, design @ np.linalg.lstsq(design[rim], band[rim], rcond=None)[0], band)


def measure_trend_error(realisations, expected_fraction, window=33):
    """Return the RMS difference between the local foreground fraction and the expected map."""
    mean_fraction = np.mean(realisations, axis=0)
    return float(
        np.sqrt(np.mean(ndimage.uniform_filter(mean_fraction - expected_fraction, window) ** 2))
    )
