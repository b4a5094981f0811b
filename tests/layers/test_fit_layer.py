import numpy as np
import pytest
from napari.layers import Image, Labels
from numpy.testing import assert_array_equal

import napari_binatex as bt


def test_one_fit_per_label_with_common_foreground(gravel, halves):
    labels = halves.copy()
    labels[0], labels[-8:, :8] = 9, 5
    image = np.where(labels == 5, 1, gravel + 1)
    with pytest.warns(bt.SkippedWarning, match="Label 9"):
        fits = bt.layers.fit(Image(image), Labels(labels))
    assert_array_equal(fits[2].beta, bt.fit(gravel, labels == 2).beta)
    assert fits[5].totals[0] == 36
