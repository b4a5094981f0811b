import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from synthetic_images import make_field

from napari_binatex.core.sampling import Sample
from napari_binatex.synthesis.patchmatch.encoding import GreyEncoding, PhaseEncoding

SPACING = {1: 1.0, 2: 1.0}


@pytest.mark.parametrize("phase_count", [2, 3, 5, 9])
def test_phase_features_decode_to_original_values(phase_count):
    labels = np.digitize(make_field(0, 3), np.linspace(-1, 1, phase_count - 1))
    sample = Sample.from_channels([7 * labels, labels % 2])
    encoding = PhaseEncoding.from_samples([sample])
    decoded = encoding.classify_features(encoding.compute_features(sample.values, SPACING))
    assert_array_equal(encoding.phase_values[:, decoded], sample.values)


def test_binary_feature_is_root_of_distance_to_boundary():
    image = make_field(0, 8) > 0
    sample = Sample.from_channels([image])
    features = PhaseEncoding.from_samples([sample]).compute_features(sample.values, SPACING)
    depth = ndimage.distance_transform_edt(image) + ndimage.distance_transform_edt(~image)
    expected = np.sqrt(depth.clip(max=10) - 0.5) - np.sqrt(0.5) + 0.4
    assert_allclose(abs(features[0, 0] - 127.5), 127 * expected / expected.max(), atol=0.51)


def test_grey_features_are_invariant_to_gain_and_offset():
    samples = [Sample.from_channels([gain * make_field(0, 2) + gain]) for gain in (1, 4096)]
    first, second = (
        GreyEncoding.from_samples([s]).compute_features(s.values, SPACING) for s in samples
    )
    assert np.ptp(first[0]) > 250
    assert_allclose(first, second.astype(int), atol=1)
