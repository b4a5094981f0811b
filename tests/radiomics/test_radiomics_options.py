import pytest

from napari_binatex.radiomics.radiomics_options import RadiomicsOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": ["glcm", "shape"]}, "Each of families must be one of .* not 'shape'"),
        ({"families": []}, "families is empty"),
        ({"bin_width": 1, "bin_count": 8}, "either bin_width or bin_count"),
        ({"bin_width": 0}, "bin_width must be a positive number"),
        ({"bin_count": 2.5}, "bin_count must be"),
        ({"outlier_sigma": float("nan")}, "outlier_sigma must be a positive number"),
        ({"resample_spacing": 2}, "resample_spacing must be 2 or 3 sizes"),
        ({"spacing": (1, -1)}, "Each of spacing must be a positive number"),
        ({"resegment_range": (400, -1000)}, "resegment_range must be .* low below high"),
        ({"aggregation": "3d"}, "aggregation must be one of"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        RadiomicsOptions(**options)


def test_families_are_put_in_column_order():
    options = RadiomicsOptions(families=["ngldm", "statistics", "ngldm"])
    assert options.families == ("statistics", "ngldm")
