"""Train/test splits of the public texture data sets.

Each split is (training images, training classes, test images, test classes).
"""

import imageio.v3 as iio
import numpy as np
from scipy import ndimage


def read_grey(path):
    return iio.imread(path, plugin="pillow", mode="L", index=0)


def crop_centre(image, size):
    top, left = ((length - size) // 2 for length in image.shape)
    return image[top : top + size, left : left + size]


def rotate_image(image, degrees):
    return np.rint(ndimage.rotate(image.astype(float), degrees, reshape=False, order=1)).astype(
        np.uint8
    )


def split_paper_protocol(paths, rotation_steps=range(1, 7)):
    """Ito et al.: train on the top-left 256x256, test on the centre rotated by k*360/7 degrees."""
    images = [read_grey(path) for path in paths]
    test = [
        crop_centre(rotate_image(image, k * 360 / 7), 256)
        for image in images
        for k in rotation_steps
    ]
    classes = np.arange(len(images))
    return (
        [image[:256, :256] for image in images],
        classes,
        test,
        classes.repeat(len(rotation_steps)),
    )


def split_rotated_scans(directory):
    """USC rotated textures: train on 256x256 at 0 degrees, test on four 128x128 at six angles."""
    names = sorted(path.name.split(".")[0] for path in directory.glob("*.000.*"))
    train, test = [], []
    for name in names:
        upright, *rotated_images = map(read_grey, sorted(directory.glob(f"{name}.*")))
        train.append(upright[:256, :256])
        test += [
            crop_centre(image, 256)[top : top + 128, left : left + 128]
            for image in rotated_images
            for top in (0, 128)
            for left in (0, 128)
        ]
    classes = np.arange(len(names))
    return train, classes, test, classes.repeat(24)


def annotate_class_centres(truth, radius=24):
    """Return one disc annotation per class, centred on the maximum of its distance transform."""
    annotations = np.zeros(truth.shape, np.uint8)
    rows, columns = np.indices(truth.shape)
    for value in np.unique(truth):
        depth = ndimage.distance_transform_edt(np.pad(truth == value, 1))[1:-1, 1:-1]
        centre_row, centre_column = np.unravel_index(depth.argmax(), depth.shape)
        annotations[
            (np.hypot(rows - centre_row, columns - centre_column) <= radius) & (truth == value)
        ] = value
    return annotations


def read_mosaic(directory, name):
    """Return (image, strokes, truth) of a USC texture mosaic. The classes are 1..8."""
    values = read_grey(directory / f"{name}.s512.tiff")
    truth = (np.unique(values, return_inverse=True)[1].reshape(values.shape) + 1).astype(np.uint8)
    return read_grey(directory / f"{name}.p512.tiff"), annotate_class_centres(truth), truth


def split_cells(directory, train_count, seed=0):
    """HEp-2: train on `train_count` random cells of each class, test on 100 others of each."""
    rng = np.random.default_rng(seed)
    names = sorted(path.stem for path in (directory / "learn").glob("*.npy"))
    train = [
        image
        for name in names
        for image in rng.permutation(np.load(directory / "learn" / f"{name}.npy"))[:train_count]
    ]
    test = [image for name in names for image in np.load(directory / "test" / f"{name}.npy")]
    return train, np.repeat(names, train_count), test, np.repeat(names, 100)


def compute_calibration_error(confidence, is_correct):
    """Return the expected calibration error, over ten confidence bins."""
    confidence, is_correct = np.ravel(confidence), np.ravel(is_correct)
    bins = np.minimum((confidence * 10).astype(int), 9)
    return np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(is_correct)
