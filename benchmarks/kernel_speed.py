"""Speed of the papers' kernels and of the measurements, against peer libraries."""

import numpy as np
from scipy import ndimage
from skimage import feature

import napari_binatex as bt
from napari_binatex.autologistic.neighbourhoods import DESIGN
from napari_binatex.cooccurrence.relations import get_stencil_layout

from .harness import (
    ALL_CORES,
    format_duration,
    limit_cores,
    make_binary_image,
    make_disc_labels,
    make_grey_image,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_alternately,
    time_best,
    time_once,
)

BETA = (1.5, -1, -0.5, 0.4, -0.2)
ANGLES = np.arange(4) * np.pi / 4
SKIMAGE_FEATURES = ("ASM", "entropy", "contrast", "variance", "correlation", "homogeneity")


def time_dwave_update(size=512, sweeps=40):
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    sites = np.arange(size * size).reshape(size, size)
    neighbours = [
        np.roll(sites, step, (0, 1)).ravel() for step in ((1, 0), (0, 1), (1, 1), (1, -1))
    ]
    couplings = (
        np.tile(sites.ravel(), 4),
        np.concatenate(neighbours),
        np.repeat(BETA[1:], sites.size),
    )
    model = dimod.BinaryQuadraticModel.from_numpy_vectors(
        np.full(sites.size, BETA[0]), couplings, 0, "BINARY"
    )
    samples = SimulatedAnnealingSampler().sample(
        model,
        beta_schedule_type="custom",
        beta_schedule=[1.0] * sweeps,
        proposal_acceptance_criteria="Gibbs",
    )
    return samples.info["timing"]["sampling_ns"] / 1e9 / sweeps / sites.size


def fit_bincount_glm(image):
    from statsmodels import api

    pixels = image.view(np.uint8)
    code = 54 * (pixels[:-2, 1:-1] + pixels[2:, 1:-1]) + 18 * (pixels[1:-1, :-2] + pixels[1:-1, 2:])
    code += (
        6 * (pixels[:-2, :-2] + pixels[2:, 2:])
        + 2 * (pixels[:-2, 2:] + pixels[2:, :-2])
        + pixels[1:-1, 1:-1]
    )
    counts = np.bincount(code.ravel(), minlength=162).reshape(81, 2)
    is_observed = counts.any(1)
    return (
        api.GLM(counts[is_observed], DESIGN[is_observed], family=api.families.Binomial())
        .fit()
        .params
    )


def compute_scipy_matrix(image, relation):
    stencil, means = get_stencil_layout(relation), []
    for taps, divisor in zip(
        np.split(stencil.taps, stencil.tap_starts[1:-1]), stencil.divisors, strict=True
    ):
        weights = np.zeros([2 * stencil.radius + 1] * 2)
        np.add.at(weights, tuple(taps[:, 1:3].T + stencil.radius), taps[:, 3] / divisor)
        means.append(
            (ndimage.correlate(image, weights, np.float32) + 0.5).astype(np.uint16).ravel()
        )
    return sum(np.bincount(means[a] * 256 + means[b], minlength=65536) for _, a, b in stencil.pairs)


def compute_skimage_glcm(quantized, levels):
    counts = feature.graycomatrix(quantized, [1], ANGLES, levels, symmetric=True)
    return [feature.graycoprops(counts, name) for name in SKIMAGE_FEATURES]


def compute_binatex_glcm(image, levels):
    return bt.haralick(bt.cooccurrence(image, bt.GLCM(), levels=levels))


def run_papers():
    """Gibbs sampling, fitting, MC and MR, and GLCM."""
    from mahotas.features import haralick

    print_comparison_header()
    update_time = min(time_dwave_update() for _ in range(2))
    for size in (512, 4096):
        binatex_time = time_best(lambda size=size: bt.synthesize(BETA, (size, size), rng=0))
        print_comparison(
            f"Gibbs, {size}², 200 sweeps",
            binatex_time,
            "dwave-samplers, at its 512² rate",
            update_time * 200 * size**2,
            40,
        )
    field = bt.synthesize(BETA, (2048, 2048), sweeps=20, rng=0)
    print_comparison(
        "fit, 2048²",
        time_best(lambda: bt.fit(field)),
        "bincount + GLM",
        time_best(lambda: fit_bincount_glm(field)),
        2,
    )
    image, relations = make_grey_image(2048), (bt.MC(), bt.MR())
    binatex_time, peer_time = time_alternately(
        lambda: [bt.cooccurrence(image, relation) for relation in relations],
        lambda: [compute_scipy_matrix(image, relation) for relation in relations],
    )
    print_comparison("MC(2,5) + MR(4), 2048², 256 levels", binatex_time, "scipy", peer_time, 25)
    large, small = make_grey_image(4096), make_grey_image(512)
    quantized = large >> 3
    binatex_time, peer_time = time_alternately(
        lambda: compute_binatex_glcm(large, 32), lambda: compute_skimage_glcm(quantized, 32)
    )
    print_comparison("GLCM, 4096², 32 levels", binatex_time, "scikit-image", peer_time, 2)
    print_comparison(
        "GLCM, 512², 256 levels",
        time_best(lambda: compute_binatex_glcm(small, 256)),
        "mahotas",
        time_best(lambda: haralick(small)),
        2,
    )


def time_itk_per_pixel(window, size=192):
    import itk

    image = itk.image_from_array(make_grey_image(size))
    map_filter = itk.CoocurrenceTextureFeaturesImageFilter.New(image)
    map_filter.SetNumberOfBinsPerAxis(32)
    map_filter.SetHistogramMinimum(0)
    map_filter.SetHistogramMaximum(255)
    map_filter.SetNeighborhoodRadius([window // 2] * 2)
    map_filter.SetNumberOfWorkUnits(1)
    return time_once(map_filter.Update) / size**2


def run_measurements():
    """Per-object tables and feature maps."""
    from mahotas.features import haralick

    print_comparison_header()
    labels = make_disc_labels(50, 37)
    image, boxes = make_grey_image(len(labels)), ndimage.find_objects(labels)
    for levels, target in ((256, 20), (32, 5)):
        quantized = np.maximum(image // (256 // levels), 1)
        crops = [quantized[box] * (labels[box] == label) for label, box in enumerate(boxes, 1)]
        peer_time = time_once(
            lambda crops=crops: [haralick(crop, ignore_zeros=True) for crop in crops]
        )
        binatex_time = time_best(
            lambda n=levels: bt.measure(image, labels, relations=[bt.GLCM()], levels=n)
        )
        print_comparison(
            f"GLCM of 2,500 discs, {levels} levels", binatex_time, "mahotas", peer_time, target
        )
    large = make_grey_image(2048)
    for window in (15, 31):
        binatex_time = time_best(lambda w=window: bt.feature_maps(large, bt.GLCM(), window=w))
        print_comparison(
            f"GLCM maps, 2048², window {window}",
            binatex_time,
            "ITK, at its 192² rate",
            time_itk_per_pixel(window) * large.size,
            50,
        )
    small_labels = make_disc_labels(317, 12)
    image = make_grey_image(len(small_labels))
    print_header("job", "time")
    print_row(
        f"MC and MR of {small_labels.max():,} small objects",
        format_duration(time_best(lambda: bt.measure(image, small_labels))),
    )


def run_volume_measurements():
    """Tables and maps of volumes."""
    from mahotas.features import haralick

    noise = np.random.default_rng(0).normal(size=(190, 190, 190)).astype(np.float32)
    smooth = ndimage.gaussian_filter(noise, 1)
    volume = (128 + 40 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)
    ball = np.linalg.norm(np.indices((19, 19, 19)) - 9, axis=0) <= 9
    labels = np.kron(np.arange(1, 1001, dtype=np.int32).reshape(10, 10, 10), ball)
    quantized = np.maximum(volume // 8, 1)
    crops = [quantized[box] * ball for box in ndimage.find_objects(labels)]
    print_comparison_header()
    print_comparison(
        "GLCM of 1,000 balls of radius 9, 32 levels",
        time_best(lambda: bt.measure(volume, labels, relations=bt.GLCM(), ndim=3)),
        "mahotas",
        time_once(lambda: [haralick(crop, ignore_zeros=True) for crop in crops]),
        10,
    )
    cube = volume[:128, :128, :128]
    print_comparison(
        "GLCM maps of 128³, window 7",
        time_best(lambda: bt.feature_maps(cube, bt.GLCM(), window=7, ndim=3)),
        "pyradiomics, at its 12³ rate",
        time_pyradiomics_per_voxel(quantized[:12, :12, :12]) * cube.size,
        200,
    )
    print_header("job", "time")
    print_row(
        "MC and MR of the 1,000 balls",
        format_duration(time_best(lambda: bt.measure(volume, labels, ndim=3))),
    )


def time_pyradiomics_per_voxel(quantized):
    import SimpleITK
    from radiomics.glcm import RadiomicsGLCM

    image, mask = map(SimpleITK.GetImageFromArray, (quantized, np.ones_like(quantized)))
    map_filter = RadiomicsGLCM(image, mask, binWidth=1, voxelBased=True, kernelRadius=3)
    for name in ("JointEnergy", "JointEntropy", "Contrast", "SumSquares", "Correlation", "Idm"):
        map_filter.enableFeatureByName(name)
    return time_once(map_filter.execute) / quantized.size


def run_threads():
    """Large jobs on one core and on two."""
    grey, binary = make_grey_image(4096), make_binary_image(4096)
    labels = make_disc_labels(128, 32)
    classifier = bt.TextureClassifier().fit_objects(grey, labels, {1: "grass", 20: "gravel"})
    print_header("job, 4096²", "one core", "two cores", "speed-up")
    for name, job in {
        "Gibbs": lambda: bt.synthesize(BETA, grey.shape, rng=0),
        "fit": lambda: bt.fit(binary),
        "MR(4)": lambda: bt.cooccurrence(grey, bt.MR()),
        "GLCM": lambda: bt.cooccurrence(grey, bt.GLCM(), levels=32),
        "MC maps": lambda: bt.feature_maps(grey, bt.MC()),
        "classify 16,384 discs (target 1.7×)": lambda: classifier.predict_objects(grey, labels),
    }.items():
        one_core_time = time_best(job)
        with limit_cores(min(2, len(ALL_CORES))):
            two_core_time = time_best(job)
        print_row(
            name,
            format_duration(one_core_time),
            format_duration(two_core_time),
            f"{one_core_time / two_core_time:.2f}×",
        )


def run_error_bars():
    """Coverage of β by the 95% confidence intervals, over 300 fields of 128²."""
    print_header("β", "coverage of β0 to β4, %")
    for beta in (BETA, (0, 0, 0, 1, -1), (1.6, -0.5, -0.5, -0.3, -0.3)):
        fits = [
            bt.fit(field, errors=True)
            for field in bt.synthesize(beta, (128, 128), count=300, rng=0)
        ]
        coverage = np.mean([abs(fit.beta - beta) <= 1.96 * fit.stderr for fit in fits], 0)
        print_row(beta, ", ".join(f"{100 * fraction:.1f}" for fraction in coverage))
