"""Quality metrics of fills and syntheses of binary images."""

import numpy as np
from scipy import ndimage, special
from skimage import draw

STRIDES = (1, 2, 4)
# Each is scored on its top-left 256x256 pixels. The summary figure is the geometric mean.
IMAGE_NAMES = [
    "strebelle",
    "heather_medium",
    "sandstone",
    "copolymer",
    "berea",
    "maine2016",
    "carbonate",
    "electrode",
]


def count_patterns(image, region, strides=STRIDES):
    """Count the 512 3x3 patterns centred in `region`, with one row per stride."""
    rows = []
    for stride in strides:
        height, width = image.shape[0] - 2 * stride, image.shape[1] - 2 * stride
        code = np.zeros((height, width), int)
        for row_offset in range(3):
            for column_offset in range(3):
                code = (
                    2 * code
                    + image[
                        row_offset * stride : row_offset * stride + height,
                        column_offset * stride : column_offset * stride + width,
                    ]
                )
        rows.append(np.bincount(code[region[stride:-stride, stride:-stride]], minlength=512))
    return np.array(rows)


def compute_divergence(counts, reference_counts):
    """Return the mean Jensen-Shannon divergence of the rows of two count arrays, in millibits."""
    p, q = (
        counts / counts.sum(1, keepdims=True),
        reference_counts / reference_counts.sum(1, keepdims=True),
    )
    js = special.entr((p + q) / 2) - (special.entr(p) + special.entr(q)) / 2
    return 1000 * js.sum(1).mean() / np.log(2)


def generate_holes(shape, size, count, seed=0):
    """Yield masks of randomly positioned squares or cubes."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        corner = [rng.integers(8, length - size - 8) for length in shape]
        hole = np.zeros(shape, bool)
        hole[tuple(slice(start, start + size) for start in corner)] = True
        yield hole


def score_fill(fill, image, size=48, count=12, strides=STRIDES):
    """Return (divergence, error rate) of fill(image, hole, seed) in and around square holes."""
    counts, reference_counts, error_rates = 0, 0, []
    for seed, hole in enumerate(generate_holes(image.shape, size, count)):
        filled = np.asarray(fill(image & ~hole, hole, seed), bool)
        assert (filled == image)[~hole].all(), "a known pixel changed"
        region = ndimage.binary_dilation(hole, np.ones((3, 3)))
        counts, reference_counts = (
            counts + count_patterns(filled, region, strides),
            reference_counts + count_patterns(image, region, strides),
        )
        error_rates.append((filled != image)[hole].mean())
    return compute_divergence(counts, reference_counts), float(np.mean(error_rates))


def score_synthesis(make, image, count=4):
    """Return the divergence of `count` pooled results of make(image, shape, seed) from `image`."""
    full_region = np.ones(image.shape, bool)
    counts = sum(
        count_patterns(np.asarray(make(image, image.shape, seed), bool), full_region)
        for seed in range(count)
    )
    return compute_divergence(counts, count_patterns(image, full_region))


def make_scratch_mask(shape, seed=0):
    """Return a mask of six straight scratches, five pixels wide."""
    rng = np.random.default_rng(seed)
    hole = np.zeros(shape, bool)
    for _ in range(6):
        hole[draw.line(*rng.integers(4, np.array(shape * 2) - 4))] = True
    return ndimage.binary_dilation(hole, np.ones((5, 5)))
