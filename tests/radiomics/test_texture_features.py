import numpy as np
import pytest
from radiomics_oracles import compute_texture_features

from napari_binatex.radiomics.radiomics_options import AGGREGATIONS
from napari_binatex.radiomics.texture_features import TEXTURE_COLUMNS


def assert_matches_oracle(row, levels, mask, aggregation):
    for family, expected in compute_texture_features(levels, mask, aggregation).items():
        actual = row[TEXTURE_COLUMNS[family]].to_numpy(float)
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-7, err_msg=family)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_matrix_families_match_literal_definitions(compute_row, volume, mask, aggregation):
    # Level 1 and the odd levels are unused, and resegmentation makes the two masks differ.
    image = 2 * np.ceil((volume - 40) / 20).clip(1).astype(int)
    row = compute_row(image, mask, bin_width=1, resegment_range=(1, 10), aggregation=aggregation)
    assert row["voxel_count"] < mask.sum()
    assert_matches_oracle(row, image * (mask & (image <= 10)), mask, aggregation)


@pytest.mark.parametrize("shape", [(12, 13), (1, 30), (30, 1), (5, 6, 7), (1, 6, 7), (9, 2, 1)])
@pytest.mark.parametrize("level_count", [2, 5])
def test_noise_that_fills_the_image_matches_definitions(compute_row, shape, level_count):
    image = np.random.default_rng(2).integers(1, level_count + 1, shape)
    levels = np.array(image - image.min() + 1, ndmin=3)
    row = compute_row(image, np.ones(shape, int), bin_width=1)
    assert_matches_oracle(
        row, levels, levels > 0, "3d_average" if image.ndim == 3 else "2d_average"
    )


def test_each_family_alone_equals_its_columns_in_the_full_table(compute_row, volume, mask):
    full_row = compute_row(volume, mask)
    for family, columns in TEXTURE_COLUMNS.items():
        assert compute_row(volume, mask, families=family)[columns].equals(full_row[columns])
