"""The table of IBSI features, with one row per label."""

from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from ..core.image_stack import ImageStack, load_array
from ..core.label_index import LabelIndex, check_labels
from ..core.parallel import run_parallel
from ..core.progress import report_progress
from . import intensity_features as intensity
from .preprocessing import Region, extract_region
from .radiomics_options import RadiomicsOptions
from .shape_features import MORPHOLOGY_COLUMNS, compute_morphology_features
from .texture_features import TEXTURE_COLUMNS, compute_texture_features

FAMILY_COLUMNS = {
    "morphology": MORPHOLOGY_COLUMNS,
    "local_intensity": intensity.LOCAL_INTENSITY_COLUMNS,
    "statistics": intensity.STATISTICS_COLUMNS,
    "histogram": intensity.HISTOGRAM_COLUMNS,
    "intensity_volume": intensity.INTENSITY_VOLUME_COLUMNS,
    **TEXTURE_COLUMNS,
}
SETTING_PREFIX = "setting_"
_INTENSITY_FUNCTIONS = {
    "local_intensity": intensity.compute_local_intensity_features,
    "statistics": intensity.compute_statistics,
    "histogram": intensity.compute_histogram_features,
    "intensity_volume": intensity.compute_intensity_volume_features,
}
# Consecutive regions share one task of the thread pool up to this total of voxels.
_VOXELS_PER_TASK = 1 << 16


def compute_radiomics_table(image: Any, labels: Any, options: RadiomicsOptions) -> pd.DataFrame:
    """Compute the IBSI features of each label.

    Parameters
    ----------
    image : (rows, columns) or (..., planes, rows, columns) array
        Masked and non-finite voxels are excluded from the intensity mask.
    labels : array of integers, or None
        0 is background. None takes the whole image as label 1.
    options : RadiomicsOptions

    Returns
    -------
    DataFrame
        `label`, the `voxel_count` of the intensity mask, the `FAMILY_COLUMNS` of each family, and
        the settings, whose columns start with `SETTING_PREFIX`. An undefined feature is NaN.
    """
    stack = ImageStack.from_array(image, "none", ndim=None, spacing=options.spacing)
    labels = check_labels(stack, labels)
    spacings = _resolve_spacings(options, stack.ndim)
    margin = [0] * stack.ndim
    if "local_intensity" in options.families:
        margin = intensity.compute_peak_margin(spacings[1])
    index = LabelIndex.from_labels(labels, ndim=stack.ndim)
    columns = [column for family in options.families for column in FAMILY_COLUMNS[family]]
    features = np.full((len(index), len(columns)), np.nan)
    voxel_counts = np.zeros(len(index), np.int64)

    def measure_rows(rows: np.ndarray) -> None:
        with np.errstate(divide="ignore", invalid="ignore"):
            for row in rows.tolist():
                slices = index.get_slices(row)
                leading_index, box = slices[: -stack.ndim], slices[-stack.ndim :]
                mask = np.ma.filled(load_array(labels[slices]) == index.labels.item(row), False)
                region = extract_region(
                    stack.pixels[leading_index], mask, box, spacings, margin, options
                )
                if region is not None:
                    voxel_counts[row] = len(region.values)
                    values = _compute_features(region)
                    features[row, : len(values)] = values

    task_indices = (index.sizes.cumsum() - index.sizes) // _VOXELS_PER_TASK
    task_starts = np.flatnonzero(np.diff(task_indices)) + 1
    run_parallel(measure_rows, np.split(np.arange(len(index)), task_starts))
    features[np.isinf(features)] = np.nan  # Ratios with a denominator of zero.
    return pd.concat(
        [
            pd.DataFrame(index.get_id_columns() | {"voxel_count": voxel_counts}),
            pd.DataFrame(features, columns=columns),
            pd.DataFrame(_list_settings(options, spacings), index=pd.RangeIndex(len(index))),
        ],
        axis=1,
    )


def _resolve_spacings(options: RadiomicsOptions, ndim: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxel size of the image, and the one at which features are computed."""
    spacing = np.array(options.spacing or [1.0] * ndim)
    resample_spacing = options.resample_spacing or ()
    if len(resample_spacing) > ndim:
        raise ValueError(
            f"resample_spacing is {resample_spacing}, but the image is a plane. Pass 2 sizes."
        )
    return spacing, np.array([*spacing[: ndim - len(resample_spacing)], *resample_spacing])


def _compute_features(region: Region) -> np.ndarray:
    """Return the features in the order of their columns; only morphology without intensities."""
    families = region.options.families
    report_progress(0.0)  # Checks for cancellation. The tasks are the steps of the progress.
    parts: list[Any] = [compute_morphology_features(region) if "morphology" in families else ()]
    if len(region.values):
        for family, compute in _INTENSITY_FUNCTIONS.items():
            if family in families:
                report_progress(0.0)
                parts.append(compute(region))
        if texture_families := tuple(filter(TEXTURE_COLUMNS.__contains__, families)):
            parts.append(compute_texture_features(region, texture_families))
    return np.concatenate(parts)


@cache
def _get_software_name() -> str:
    return f"napari-binatex {version('napari-binatex')}"


def _list_settings(
    options: RadiomicsOptions, spacings: tuple[np.ndarray, np.ndarray]
) -> dict[str, Any]:
    """Return the settings columns, as scalars that survive CSV. An unused setting is NaN."""
    is_resampled = options.resample_spacing is not None
    axis_names = "zyx"[-len(spacings[0]) :]
    low, high = options.resegment_range or (None, None)
    settings = {
        **{f"spacing_{axis}": size for axis, size in zip(axis_names, spacings[0], strict=True)},
        **{
            f"resample_spacing_{axis}": size if is_resampled else None
            for axis, size in zip(axis_names, spacings[1], strict=True)
        },
        "interpolation": options.interpolation if is_resampled else "none",
        "round_intensities": options.round_intensities,
        "resegment_low": low,
        "resegment_high": high,
        "outlier_sigma": options.outlier_sigma,
        "bin_width": options.bin_width,
        "bin_count": options.effective_bin_count,
        "aggregation": options.aggregation,
        "software": _get_software_name(),
    }
    return {
        SETTING_PREFIX + name: np.nan if value is None else value
        for name, value in settings.items()
    }
