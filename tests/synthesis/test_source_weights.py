import numpy as np
import pytest
from synthesis_helpers import (
    ROWS,
    compute_transition_rate,
)

import napari_binatex as bt
from benchmarks import quality_metrics


def test_volume_fractions_vary_as_between_example_windows(gravel):
    def synthesize_stack(example, shape, count):
        return bt.synthesize(example, shape, count=count, rng=0)

    assert (
        0.6 < quality_metrics.compute_std_ratio(synthesize_stack, gravel, size=64, count=24) < 1.5
    )


def test_nearby_texture_has_higher_weight(gravel, field):
    image = np.hstack([field, gravel])
    for left, expected in ((110, field), (220, gravel)):
        hole = np.zeros_like(image)
        hole[70:120, left : left + 50] = True
        assert compute_transition_rate(bt.inpaint(image, hole, rng=0), hole) == pytest.approx(
            compute_transition_rate(expected, ROWS >= 0), abs=0.07
        )
