"""Quality and speed of inpainting and synthesis of real binary images."""

import contextlib
import io
import tempfile

import numpy as np
from scipy import ndimage, stats
from skimage import restoration

import napari_binatex as bt

from . import binary_metrics, quality_metrics
from .harness import (
    format_duration,
    get_dataset_path,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_alternately,
    time_best,
    time_once,
)


def read_binary_images():
    return [
        bt.read_binary(get_dataset_path("binary") / f"{name}.png")[:256, :256]
        for name in binary_metrics.IMAGE_NAMES
    ]


def make_binatex_fill(method="auto"):
    return lambda image, hole, seed: bt.inpaint(image, hole, method=method, rng=seed)


def fill_with_patchmatch(image, hole, seed):
    from patchmatch import patch_match

    patch_match.set_random_seed(seed)
    colour = np.dstack([image * np.uint8(255)] * 3)
    return np.where(
        hole, patch_match.inpaint(colour, hole.astype(np.uint8), patch_size=3)[..., 0] > 127, image
    )


def synthesize_with_snesim(example, shape, template=(8, 7, 1), grids=3, neighbours=16):
    np.NaN = np.nan  # noqa: NPY201  (scikit-mps still uses the old name)
    import mpslib

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        simulation = mpslib.mpslib(
            method="mps_snesim_tree",
            simulation_grid_size=np.array(shape),
            template_size=np.array(template),
            n_multiple_grids=grids,
            n_cond=neighbours,
        )
        simulation.ti = np.atleast_3d(example).astype(float)
        simulation.run()
        return simulation.sim[0]


def compute_error_percent(fill, make_hole, examples):
    return 100 * np.mean(
        [
            ((fill(image & ~make_hole(image), make_hole(image)) > 0.5) != image)[
                make_hole(image)
            ].mean()
            for image in examples
        ]
    )


def run_quality():
    """Scores on eight real images; lower is better."""
    examples = read_binary_images()
    print_header("measure", "binatex", "peer", "target")
    default_scores = [
        binary_metrics.score_fill(make_binatex_fill(), image)[0] for image in examples
    ]
    peer_scores = [binary_metrics.score_fill(fill_with_patchmatch, image)[0] for image in examples]
    print_row(
        "48² holes, geometric mean",
        f"{stats.gmean(default_scores):.1f}",
        f"PatchMatch {stats.gmean(peer_scores):.1f}",
        11,
    )
    print_row(
        "48² holes, worst image",
        f"{max(default_scores):.1f}",
        f"PatchMatch {max(peer_scores):.1f}",
        20,
    )
    for method in ("autologistic", "vhdd"):
        scores = [
            binary_metrics.score_fill(make_binatex_fill(method), image)[0] for image in examples
        ]
        print_row(f"48² holes, {method}", f"{stats.gmean(scores):.0f}", "", "")
    for name, make_hole, target in (
        ("scratches", lambda image: binary_metrics.make_scratch_mask(image.shape), 12.5),
        ("30% scattered", lambda image: np.random.default_rng(0).random(image.shape) < 0.3, 6.5),
    ):
        binatex_error = compute_error_percent(
            lambda image, hole: bt.inpaint_probability(image, hole, rng=0), make_hole, examples
        )
        biharmonic_error = compute_error_percent(
            lambda image, hole: restoration.inpaint_biharmonic(image * 1.0, hole),
            make_hole,
            examples,
        )
        print_row(
            f"{name}, wrong pixels",
            f"{binatex_error:.2f}%",
            f"biharmonic {biharmonic_error:.1f}%",
            f"{target}%",
        )
    scores = [
        binary_metrics.score_synthesis(
            lambda image, shape, seed: bt.synthesize(image, shape, rng=seed), image
        )
        for image in examples
    ]
    pairs = [(bt.synthesize(image, image.shape, rng=0), image) for image in examples]
    print_row("synthesis, geometric mean", f"{stats.gmean(scores):.1f}", "", 2.5)
    print_row(
        "synthesis, error in foreground fraction",
        f"{np.mean([abs(realisation.mean() - image.mean()) for realisation, image in pairs]):.3f}",
        "",
        0.03,
    )
    print_row(
        "synthesis, 48² blocks copied",
        format(
            np.mean([quality_metrics.compute_copied_fraction(*pair, size=48) for pair in pairs]),
            ".1%",
        ),
        "a shifted copy: most",
        "",
    )
    field = bt.synthesize((0, 0, 0, 2, -2), (256, 256), rng=0)
    ratio = (
        binary_metrics.score_fill(make_binatex_fill(), field)[0]
        / binary_metrics.score_fill(make_binatex_fill("autologistic"), field)[0]
    )
    print_row("a model texture, default over autologistic", f"{ratio:.2f}", "", 1.25)


def run_speed():
    """Filling and synthesis against PatchMatch and SNESIM, and at large sizes."""
    examples = read_binary_images()
    print_comparison_header()
    cases = [(image, next(binary_metrics.generate_holes(image.shape, 48, 1))) for image in examples]
    jobs = (
        lambda fill=fill: [fill(image & ~hole, hole, 0) for image, hole in cases]
        for fill in (make_binatex_fill(), fill_with_patchmatch)
    )
    binatex_time, peer_time = time_alternately(*jobs) / len(cases)
    print_comparison("fill a 48² hole in 256²", binatex_time, "PatchMatch", peer_time, 10)
    channels = examples[0]
    print_comparison(
        "synthesise 256²",
        time_best(lambda: bt.synthesize(channels, (256, 256), rng=0)),
        "SNESIM",
        time_once(lambda: synthesize_with_snesim(channels, (256, 256, 1))),
        20,
    )
    print_header("job", "time", "target")
    realisations = []
    print_row(
        "synthesise 2048²",
        format_duration(
            time_once(lambda: realisations.append(bt.synthesize(examples[1], (2048, 2048), rng=0)))
        ),
        "15 s",
    )
    dust = np.zeros((2048, 2048), bool)
    dust[*np.random.default_rng(0).integers(0, 2048, (2, 5000))] = True
    dust = ndimage.binary_dilation(dust, iterations=3)
    print_row(
        "5,000 specks of 25 pixels in 2048²",
        format_duration(time_once(lambda: bt.inpaint(realisations[0], dust, rng=0))),
        "3 s",
    )
    large, hole = np.tile(realisations[0], (4, 4)), np.zeros((8192, 8192), bool)
    hole[4000:4048, 4080:4128] = True
    print_row(
        "a 48² hole in 8192²",
        format_duration(time_best(lambda: bt.inpaint(large, hole, rng=0))),
        "1 s",
    )
