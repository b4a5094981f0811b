import inspect
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import Annotated

import numpy as np
import pytest

import napari_binatex as bt
from napari_binatex.autologistic.fit_options import FitOptions
from napari_binatex.batch import directory_options
from napari_binatex.cooccurrence.measure_options import (
    FeatureMapOptions,
    MeasureOptions,
    QuantizationOptions,
)
from napari_binatex.core.options import Option, Options
from napari_binatex.layers import compare_layers, inpaint_layer, synthesize_layer
from napari_binatex.learn.learning_options import SegmentOptions, SplitOptions
from napari_binatex.microstructure.microstructure_options import (
    DescribeOptions,
    SizeOptions,
    SummaryOptions,
    TransportOptions,
)
from napari_binatex.radiomics.radiomics_options import RadiomicsOptions
from napari_binatex.synthesis.synthesis_options import InpaintOptions, SynthesisOptions

# A layer function takes these from its layer.
GEOMETRY = {"ndim", "spacing"}
# Each public function, its options, and those of them that it has no parameter for.
SIGNATURES = [
    (bt.fit, FitOptions, set()),
    (bt.inpaint, InpaintOptions, {"draws"}),
    (bt.inpaint_probability, InpaintOptions, {"count"}),
    (bt.synthesize, SynthesisOptions, set()),
    (bt.cooccurrence, QuantizationOptions, set()),
    (bt.measure, MeasureOptions, set()),
    (bt.feature_maps, FeatureMapOptions, set()),
    (bt.compute_radiomics, RadiomicsOptions, set()),
    (bt.split_objects, SplitOptions, set()),
    (bt.describe, DescribeOptions, set()),
    (bt.compute_tortuosity, TransportOptions, set()),
    (bt.compute_conductivity, TransportOptions, set()),
    (bt.compute_size_distribution, SizeOptions, set()),
    (bt.classify_folder, directory_options.ClassifyDirectoryOptions, set()),
    (bt.segment_folder, directory_options.SegmentDirectoryOptions, set()),
    (bt.layers.inpaint, inpaint_layer.InpaintLayerOptions, {*GEOMETRY, "count"}),
    (bt.layers.inpaint_probability, InpaintOptions, {*GEOMETRY, "count"}),
    (bt.layers.synthesize, synthesize_layer.SynthesisLayerOptions, GEOMETRY),
    (bt.layers.compare, compare_layers.CompareOptions, set()),
    (bt.layers.measure_microstructure, SummaryOptions, {"spacing"}),
    (bt.layers.segment, SegmentOptions, set()),
    (bt.layers.split_objects, SplitOptions, set()),
]


@pytest.mark.parametrize(("function", "options_class", "omitted_names"), SIGNATURES)
def test_public_signature_matches_options(function, options_class, omitted_names):
    parameters = inspect.signature(function).parameters
    fields = options_class.list_fields()
    assert {field.name for field in fields if field.name not in parameters} == omitted_names
    for field in fields:
        if field.name in parameters and field.default is not MISSING:
            assert parameters[field.name].default in (None, field.default), field.name


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(Options):
    count: Annotated[int, Option("", limits=(1, 9))] = 3
    weights: Annotated[Sequence[float] | None, Option("", limits=(0, 1))] = (0.5,)
    mode: Annotated[str, Option("", choices={"a": "A", "b": "B"})] = "a"


def test_from_arguments_converts_values_and_ignores_other_keys():
    options = ExampleOptions.from_arguments({"count": np.uint8(9), "weights": np.ones(2), "x": 0})
    assert repr(options) == "ExampleOptions(count=9, weights=(1.0, 1.0), mode='a')"


def test_none_selects_default_unless_field_is_optional():
    options = ExampleOptions.from_arguments({"count": None, "weights": None})
    assert (options.count, options.weights) == (3, None)


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        ({"count": 10}, "count .* 1 to 9, not 10"),
        ({"count": 2.5}, r"count .* not 2\.5"),
        ({"weights": 0.5}, "weights must be a list"),
        ({"weights": [0, np.nan]}, "weights .* 0 to 1, not nan"),
        ({"mode": "c"}, "mode .* 'a', 'b', not 'c'"),
    ],
)
def test_invalid_value_raises_with_name_and_limits(values, pattern):
    with pytest.raises(ValueError, match=pattern):
        ExampleOptions(**values)
