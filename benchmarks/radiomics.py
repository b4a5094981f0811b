"""Compliance with IBSI's reference values, and the speed of the radiomics features."""

import gzip
import os

import numpy as np
import pandas as pd
from scipy import ndimage

from napari_binatex.radiomics.radiomics_options import RadiomicsOptions
from napari_binatex.radiomics.radiomics_table import compute_radiomics_table

from .harness import (
    get_dataset_path,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_alternately,
)

_RESAMPLING = {"resample_spacing": (2, 2, 2), "round_intensities": True}
CONFIGURATIONS = {
    "digital_phantom": {"bin_width": 1},
    "config_A": {"bin_width": 25, "resegment_range": (-500, 400)},
    "config_C": {"bin_width": 25, "resegment_range": (-1000, 400), **_RESAMPLING},
    "config_D": {"bin_count": 32, "outlier_sigma": 3, **_RESAMPLING},
}
TEXTURE_FAMILIES = ("glcm", "glrlm", "glszm", "ngtdm", "ngldm")
_NIFTI_DTYPES = {2: "u1", 4: "<i2", 8: "<i4", 16: "<f4", 64: "<f8", 512: "<u2"}


def read_phantom(directory, name):
    """Return the image, mask and spacing of an IBSI phantom, from its unscaled NIfTI-1 files."""
    arrays = []
    for part in ("image", "mask"):
        content = gzip.decompress((directory / f"{name}_{part}.nii.gz").read_bytes())
        shape = np.frombuffer(content, "<i2", 3, 42)[::-1]
        dtype = _NIFTI_DTYPES[np.frombuffer(content, "<i2", 1, 70).item()]
        offset = int(np.frombuffer(content, "<f4", 1, 108).item())
        arrays.append(np.frombuffer(content, dtype, offset=offset).reshape(shape))
    return *arrays, np.frombuffer(content, "<f4", 3, 80)[::-1].tolist()


def compare_with_reference(directory, dataset):
    """Return the reference rows of `dataset`, with the columns `actual` and `is_met` added."""
    reference = pd.read_csv(directory / "ibsi_reference.csv").query("dataset == @dataset").copy()
    phantom_name = dataset if dataset == "digital_phantom" else "ct_phantom"
    image, mask, spacing = read_phantom(directory, phantom_name)
    for aggregation, rows in reference.groupby("aggregation"):
        options = RadiomicsOptions(
            spacing=spacing, aggregation=aggregation, **CONFIGURATIONS[dataset]
        )
        features = compute_radiomics_table(image, mask, options).iloc[0]
        reference.loc[rows.index, "actual"] = features[rows["column"]].to_numpy(float)
    # The reference values are rounded to three significant digits.
    rounded = reference["actual"].map(lambda value: float(f"{value:.3g}"))
    is_within_tolerance = (reference["actual"] - reference["value"]).abs() <= reference["tolerance"]
    return reference.assign(is_met=is_within_tolerance | (rounded == reference["value"]))


def run_compliance():
    """IBSI's reference values that are met within their tolerances."""
    print_header("data set", "values", "met", "missed")
    for dataset in CONFIGURATIONS:
        reference = compare_with_reference(get_dataset_path("radiomics"), dataset)
        missed_columns = reference["column"][~reference["is_met"]]
        print_row(dataset, len(reference), reference["is_met"].sum(), ", ".join(missed_columns))


def make_balls(radius, balls_per_axis):
    """Return a volume of smoothed noise, and the labels of balls_per_axis³ balls in it."""
    ball = np.linalg.norm(np.indices((2 * radius + 1,) * 3) - radius, axis=0) <= radius
    label_values = np.arange(1, balls_per_axis**3 + 1, dtype=np.int32)
    labels = np.kron(label_values.reshape((balls_per_axis,) * 3), ball)
    smooth = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=labels.shape), 1)
    return (128 + 40 * smooth / smooth.std()).clip(0, 255).astype(np.uint8), labels


def make_texture_jobs(radius, balls_per_axis):
    """Return our job and that of pictologics, for five matrix families of each ball."""
    from pictologics.features.texture import calculate_all_texture_features
    from pictologics.preprocessing import discretise_image

    volume, labels = make_balls(radius, balls_per_axis)
    options = RadiomicsOptions(families=TEXTURE_FAMILIES, bin_count=32)

    def run_peer():
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            mask = (labels[box] == label).astype(np.uint8)
            levels = discretise_image(volume[box].astype(float), "FBN", mask, n_bins=32)
            calculate_all_texture_features(levels, mask, 32, families=TEXTURE_FAMILIES)

    return lambda: compute_radiomics_table(volume, labels, options), run_peer


def make_phantom_jobs():
    """Return our job and that of pictologics, for every family in configuration C."""
    from pictologics import Image, RadiomicsPipeline

    image, mask, spacing = read_phantom(get_dataset_path("radiomics"), "ct_phantom")
    options = RadiomicsOptions(spacing=spacing, **CONFIGURATIONS["config_C"])
    extraction = {
        "families": ["intensity", "morphology", "texture", "histogram", "ivh"],
        "include_spatial_intensity": True,
        "include_local_intensity": True,
    }
    steps = {
        "resample": {"new_spacing": (2, 2, 2), "round_intensities": True},
        "resegment": {"range_min": -1000, "range_max": 400, "apply_to": "intensity"},
        "discretise": {"method": "FBS", "bin_width": 25, "min_val": -1000},
        "extract_features": extraction,
    }
    pipeline = RadiomicsPipeline(load_standard=False)
    pipeline.add_config("C", [{"step": name, "params": params} for name, params in steps.items()])
    peer_inputs = [
        Image(np.ascontiguousarray(array.T, dtype), tuple(spacing[::-1]), (0, 0, 0))
        for array, dtype in ((image, float), (mask, np.uint8))
    ]
    return (
        lambda: compute_radiomics_table(image, mask, options),
        lambda: pipeline.run(*peer_inputs, config_names=["C"]),
    )


def run_speed():
    """Radiomics features, beside pictologics."""
    os.environ["PICTOLOGICS_DISABLE_WARMUP"] = "1"
    import numba

    numba.set_num_threads(1)
    print_comparison_header()
    for name, make_jobs, target in (
        ("Five matrix families, 1,000 balls of radius 9", lambda: make_texture_jobs(9, 10), 4),
        ("Five matrix families, one ball of radius 50", lambda: make_texture_jobs(50, 1), 2),
        ("Every family, CT phantom in configuration C", make_phantom_jobs, 2),
    ):
        binatex_time, peer_time = time_alternately(*make_jobs())
        print_comparison(name, binatex_time, "pictologics", peer_time, target)
