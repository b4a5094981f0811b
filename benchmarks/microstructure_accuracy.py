"""`describe` against peer libraries, and the accuracy of `likeness`."""

from itertools import combinations, pairwise

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import data, measure

import napari_binatex as bt

from . import artifacts
from .binary_metrics import IMAGE_NAMES
from .harness import (
    get_dataset_path,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_best,
    time_once,
)


def _read_volume(name):
    return tifffile.imread(get_dataset_path(f"volumes/{name}.tif"))


def _read_image(name, size=256):
    return np.asarray(Image.open(get_dataset_path(name)))[:size, :size]


def _describe_with_peers(phase):
    """Return the columns of `describe` for one phase, computed with porespy and scikit-image."""
    import porespy

    vertices, faces, *_ = measure.marching_cubes(phase, 0.5)
    labels, count = ndimage.label(phase)
    columns = {
        "share": porespy.metrics.porosity(phase),
        "surface": measure.mesh_surface_area(vertices, faces) / phase.size,
        "euler": measure.euler_number(phase, 1),
        "pieces": count,
        "largest_piece": np.bincount(labels[phase]).max() / phase.sum(),
    }
    for axis in range(3):
        columns[f"spans_{axis}"] = porespy.metrics.is_percolating(phase, axis=axis, conn="min")
        structure = np.zeros((3, 3, 3), bool)
        structure[tuple(slice(None) if k == axis else 1 for k in range(3))] = True
        columns[f"chord_{axis}"] = phase.sum() / ndimage.label(phase, structure)[1]
    return columns


def run_describe():
    """Berea's pores, 400³. The peers measure one phase, and `describe` measures both."""
    pores = _read_volume("berea") == 1
    peer_columns = {}
    peer_time = time_once(lambda: peer_columns.update(_describe_with_peers(pores)))
    columns = bt.describe(pores).loc[True]
    print_header("measure", "binatex", "porespy, scikit-image and scipy")
    for name, value in peer_columns.items():
        print_row(name, f"{columns[name]:.6g}", f"{value:.6g}")
    print_comparison_header()
    print_comparison("describe", time_best(lambda: bt.describe(pores)), "the same", peer_time, 2)


def run_surfaces():
    """The measured surface area of a sphere of radius 20, divided by the exact area."""
    print_header("voxel", "describe", "marching cubes")
    for spacing in ((1, 1, 1), (2, 1, 1), (5, 1, 1), (1, 2, 3)):
        axes = [np.arange(-32, 32, step) + 0.37 * step for step in spacing]
        ball = sum(x**2 for x in np.meshgrid(*axes, indexing="ij")) <= 20**2
        measured_area = (
            bt.describe(ball, spacing=spacing).at[True, "surface"] * ball.size * np.prod(spacing)
        )
        mesh = measure.marching_cubes(ball, 0.5, spacing=spacing)[:2]
        areas = np.array([measured_area, measure.mesh_surface_area(*mesh)]) / (4 * np.pi * 20**2)
        print_row("×".join(map(str, spacing)), *(f"{area:.3f}" for area in areas))


def _format_alike_count(results):
    results = [result.alike for result in results]
    return f"{sum(results)} of {len(results)}"


def run_pairs():
    """How often `likeness` accepts a pair of images as alike."""
    berea = _read_volume("berea")
    electrode = _read_volume("electrode")
    binary = {name: _read_image(f"binary/{name}.png") for name in IMAGE_NAMES}
    slices = berea[:, :256, :256] == 1
    cubes = [berea[z : z + 96, :96, -96:] == 1 for z in range(0, 301, 60)]
    electrodes = [electrode[z : z + 96, :96, -96:] for z in range(0, 161, 32)]
    photographs = [_read_image(f"brodatz/D{index}.gif", 640) for index in range(1, 112, 8)]
    corners = [photograph[:256, :256] for photograph in photographs]
    oolite = artifacts.make_oolite(256)
    polycrystals = [artifacts.make_polycrystal((96,) * 3, 150, seed) for seed in range(5)]
    cases = {
        ("Berea slices, 120 planes apart", "alike"): zip(slices[::7], slices[120::7], strict=False),
        ("three-phase electrode slices, 120 planes apart", "alike"): zip(
            electrode[::9], electrode[120::9], strict=False
        ),
        ("96³ of Berea and a distant slice", "alike"): zip(cubes, slices[::-70], strict=True),
        ("96³ of the electrode and a distant slice", "alike"): (
            (cube, electrode[-1]) for cube in electrodes
        ),
        ("two corners of a Brodatz photograph", "alike"): (
            (photograph[:256, :256], photograph[-256:, -256:]) for photograph in photographs
        ),
        ("two polycrystals of 96³", "alike"): pairwise(polycrystals),
        ("a polycrystal and one with fused grains", "unlike"): (
            (first, artifacts.fuse_grains(second, 100)) for first, second in pairwise(polycrystals)
        ),
        ("slices of Berea and of a simulated oolite, porosity 0.13", "unlike"): zip(
            slices[::20], oolite, strict=False
        ),
        ("two of the eight binary images", "unlike"): combinations(binary.values(), 2),
        ("a Berea slice and the carbonate", "unlike"): (
            (plane, binary["carbonate"]) for plane in slices[::20]
        ),
        ("96³ of Berea and the carbonate", "unlike"): (
            (cube, binary["carbonate"]) for cube in cubes
        ),
        ("unrelated Berea slices as a volume, and a slice", "unlike"): (
            (slices[start::25, :128, :128], slices[200]) for start in range(5)
        ),
        ("two Brodatz photographs", "unlike"): pairwise(corners),
    }
    print_header("pair", "expected", "accepted as alike")
    for names, images in cases.items():
        print_row(*names, _format_alike_count(bt.likeness(*pair) for pair in images))


def _read_held_out_images():
    """Return images of phases that were not used to tune the constants."""
    names = [f"networks/{name}.png" for name in ("channels", "grains", "meanders")]
    names += [
        f"micrographs/{name}.truth.png" for name in ("membranes", "nuclei_dense", "superalloy")
    ]
    images = (_read_image(name, 512) for name in names)
    return [image != image.min() for image in images]


def run_held_out():
    """Pairs and fills of held-out images: three networks and three segmented micrographs."""
    images = _read_held_out_images()
    halves = [np.array_split(image, 2, axis) for image in images for axis in (0, 1)]
    print_header("pair", "expected", "accepted as alike")
    print_row(
        "two halves of one image",
        "alike",
        _format_alike_count(bt.likeness(*pair) for pair in halves),
    )
    print_row(
        "two images",
        "unlike",
        _format_alike_count(bt.likeness(*pair) for pair in combinations(images, 2)),
    )
    print_header("hole", "the real patch", "another image's", "a constant", "noise")
    for size in (48, 80):
        print_row(f"{size}²", *_count_accepted_fills(images, size))
    print_header("images", "untouched regions", "pasted patches")
    print_row("phases", *_format_seam_detection(images))
    names = ["grey/marble", "grey/stone", "micrographs/membranes", "micrographs/superalloy"]
    print_row("grey", *_format_seam_detection([_read_image(f"{name}.png") for name in names]))


def _format_seam_detection(images):
    """Return the accepted percentages of untouched 48² regions, and of pasted ones."""

    def is_alike(image, hole):
        return bt.likeness(image, image, region=hole, other_region=~hole).alike

    fractions = [artifacts.measure_seam_detection(is_alike, image) for image in images]
    return [f"{fraction:.0%}" for fraction in np.mean(fractions, axis=0)]


def _count_accepted_fills(images, size, **options):
    """Return how many real, foreign, constant and noise fills are accepted."""
    rng = np.random.default_rng(0)
    results = {"real": [], "foreign": [], "constant": [], "noise": []}
    for index, image in enumerate(images):
        others = images[:index] + images[index + 1 :]
        shape = image.shape[: -1 if options else None]
        for repeat in range(4):
            corner = rng.integers(8, np.subtract(shape, size + 8))
            hole = np.zeros(shape, bool)
            hole[tuple(map(slice, corner, corner + size))] = True
            other = others[(index + repeat) % len(others)]
            known = image[~hole]
            patches = {
                "real": image[hole],
                "foreign": other[(slice(4 * repeat, 4 * repeat + size),) * hole.ndim],
                "constant": np.median(known, axis=0),
                "noise": rng.choice(known, hole.sum()),
            }
            for name, patch in patches.items():
                filled = image.copy()
                filled[hole] = patch.reshape(-1, *known.shape[1:])
                regions = {"region": hole, "other_region": ~hole}
                results[name].append(bt.likeness(filled, filled, **regions, **options))
    return map(_format_alike_count, results.values())


def run_fills():
    """How often a patch is accepted as the fill of a 48² hole in 256², or a 32³ hole in 96³."""
    stains = [_read_image(f"micrographs/nuclei_{name}.png") for name in ("dense", "sparse")]
    groups = {
        "binary": [_read_image(f"binary/{name}.png") for name in IMAGE_NAMES],
        "three phases": [
            np.unique(_read_image(f"phases/{name}.png"), return_inverse=True)[1]
            for name in ("electrode", "marble", "wedges")
        ],
        "grey": [_read_image(f"usc/1.1.{index:02}.tiff") for index in range(1, 13, 2)],
    }
    print_header("images", "the real patch", "another image's", "a constant", "noise")
    for name, images in groups.items():
        print_row(name, *_count_accepted_fills(images, 48))
    colour = [*stains, data.immunohistochemistry()[:256, :256]]
    print_row("colour", *_count_accepted_fills(colour, 48, channel_axis=-1))
    volumes = [_read_volume(name)[:96, :96, :96] == 1 for name in ("berea", "electrode")]
    print_row("volumes", *_count_accepted_fills(volumes, 32))
    print_header("images", "untouched regions", "pasted patches")
    for name, images in groups.items():
        print_row(name, *_format_seam_detection(images))
