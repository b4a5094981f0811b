import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import napari_binatex as bt
from napari_binatex.learn.intensity_correction import MODES, IntensityReference
from napari_binatex.learn.intensity_mixture import Cells, IntensityMixture, sample_blocks

STORAGE_FORMATS = {
    "fractions": (1, np.float32),
    "uint8": (255, np.uint8),
    "8 bits as float": (255, float),
    "8 bits as uint16": (255, np.uint16),
    "12 bits": (4095, np.uint16),
    "12 bits as float": (4095, np.float32),
    "16 bits": (65535, np.uint16),
}


def convert_storage(fractions, storage_format):
    white, dtype = STORAGE_FORMATS[storage_format]
    return (fractions * white).astype(dtype)


def make_cells(seed, fraction=0.2, brightness=0.7):
    """Return bright blobs on a dark, noisy and unevenly lit background, in 0..1."""
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.normal(size=(128, 128)), 4)
    blobs = ndimage.gaussian_filter(1.0 * (smooth > np.quantile(smooth, 1 - fraction)), 1)
    return np.linspace(0.04, 0.06, 128) + brightness * blobs + rng.normal(0, 0.008, blobs.shape)


def find_factor(trained, image, mode="absolute"):
    training_cells, cells = (Cells.from_blocks(sample_blocks([x])) for x in (trained, image))
    reference = IntensityReference(IntensityMixture.fit(training_cells), trained.dtype.name, mode)
    return reference.match_cells(cells, image.dtype.name).correction.gains.item()


@pytest.mark.parametrize("training_format", STORAGE_FORMATS)
@pytest.mark.parametrize("test_format", STORAGE_FORMATS)
def test_standard_scales_are_converted_for_any_dtype(photos, training_format, test_format):
    expected = STORAGE_FORMATS[training_format][0] / STORAGE_FORMATS[test_format][0]
    for first, second in (
        (make_cells(0), make_cells(1, 0.002)),
        (photos["brick"] / 255, photos["grass"] / 255),
    ):
        actual = find_factor(
            convert_storage(first, training_format), convert_storage(second, test_format)
        )
        assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_empty_and_dim_fields_are_not_rescaled(photos, storage_format):
    noise = np.random.default_rng(0).normal(0.02, 0.002, (64, 64))
    for trained in (make_cells(0), photos["grass"] / 255):
        for image in (noise, 0 * noise, trained / 3):
            assert (
                find_factor(
                    convert_storage(trained, storage_format), convert_storage(image, storage_format)
                )
                == 1
            )
    for image in (make_cells(1, brightness=0), make_cells(1, brightness=0.04)):
        assert (
            find_factor(
                convert_storage(make_cells(0), storage_format),
                convert_storage(image, storage_format),
            )
            == 1
        )


def test_hot_pixel_or_bright_speck_is_not_rescaled():
    dim = convert_storage(make_cells(0) / 20, "12 bits")
    for index in (np.s_[9, 9], np.s_[9:14, 9:14]):
        corrupted = dim.copy()
        corrupted[index] = 4095
        assert find_factor(dim, corrupted) == find_factor(dim, da.from_array(corrupted, 50)) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("gain", [1e6, 1 / 50])
def test_unknown_scale_error_names_both_ranges(gain, mode):
    with pytest.raises(ValueError, match=r"range 0\.0\d+ to 0\.7\d+, but this image's range is"):
        find_factor(make_cells(0), gain * make_cells(0), mode)


@pytest.mark.parametrize("mode", ["regions", "interleaved"])
@pytest.mark.parametrize(("gain", "offset"), [(100, 0), (2, -1), (0.5, 0), (1, 3)])
def test_gain_and_offset_are_recovered(gain, offset, mode):
    image = gain * make_cells(1, 0.5) + offset
    assert find_factor(make_cells(0), image, mode) == pytest.approx(1 / gain, rel=0.05)


@pytest.mark.parametrize("method", ["multiscale", "mc"])
def test_classifier_probabilities_are_scale_invariant(photos, method):
    images = [photo[:64, :64] * 1.0 for photo in photos.values()]
    model = bt.TextureClassifier(method).fit(images, list(photos))
    mixed = [(images[0] + image) / 2 for image in images]
    for scale in (1 / 255, 4095 / 255):
        actual = model.predict_proba([image * scale for image in mixed])
        assert_allclose(actual, model.predict_proba(mixed), atol=0.01)
