import inspect

import numpy as np
import pytest

import napari_binatex as bt
from napari_binatex.cooccurrence.haralick_features import FEATURE_SETS
from napari_binatex.cooccurrence.measure_options import MeasureOptions


@pytest.mark.parametrize("function", [bt.cooccurrence, bt.feature_maps, bt.measure])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 4097}, "levels.*2 to 4,096.*4097"),
        ({"levels": 8.5}, r"levels.*8\.5"),
        ({"bin_width": np.nan}, "bin_width.*positive"),
        ({"bin_width": 1, "levels": 8}, "not both"),
        ({"ndim": 4}, "ndim.*2 to 3"),
    ],
)
def test_invalid_quantization_options_raise(function, options, message):
    relation = () if function is bt.measure else (bt.MC(),)
    with pytest.raises(ValueError, match=message):
        function(np.eye(9), *relation, **options)


def test_invalid_relations_and_features_raise():
    with pytest.raises(ValueError, match="at least one relation"):
        bt.measure(np.eye(9), relations=[])
    with pytest.raises(TypeError, match="'mc_2_5'"):
        bt.measure(np.eye(9), relations=["mc_2_5"])
    with pytest.raises(ValueError, match="'paper', 'haralick'"):
        bt.measure(np.eye(9), features="all")


def test_window_limit_is_lower_in_volumes():
    with pytest.raises(ValueError, match="3 to 41"):
        bt.feature_maps(np.zeros((9, 9, 9)), bt.MC(), window=43, ndim=3)


def test_feature_choices_match_feature_sets():
    (field,) = (field for field in MeasureOptions.list_fields() if field.name == "features")
    assert list(field.option.choices) == list(FEATURE_SETS)


def test_measure_signature_is_inspectable():
    assert "relations" in inspect.signature(bt.measure).parameters
