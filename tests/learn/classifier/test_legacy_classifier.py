"""The "multiscale" classifier of format 2."""

import numpy as np
import pytest
from model_files import FIXTURE_DIRECTORY

import napari_binatex as bt
from napari_binatex.learn.base_estimator import Objects
from napari_binatex.learn.classifier import legacy_classifier


def test_format_2_model_has_no_novelty_detection(photos):
    model = bt.load_model(FIXTURE_DIRECTORY / "2-multiscale.binatex")
    assert "unfamiliar" not in model.object_table(photos["grass"])
    with pytest.raises(ValueError, match="Train it again"):
        model.unfamiliar([photos["grass"]])


def test_tiled_features_match_untiled_features(photos, monkeypatch):
    monkeypatch.setattr(legacy_classifier, "_TILE_LENGTH", 128)
    image = np.stack([photos["grass"][:470, :333], photos["brick"][:470, :333]]).astype(float)
    image[0, 100:140, 120:150] = np.nan
    labels = 7 * np.tri(470, 333, -20, int)
    objects = Objects.from_image(image, labels, 0)
    untiled = legacy_classifier.compute_crop_features(
        [legacy_classifier.preprocess_crop(*objects.crop_object(0))], 4
    )
    for tiled, expected in zip(
        legacy_classifier.compute_tiled_features(objects, 0, 4), untiled, strict=True
    ):
        np.testing.assert_allclose(tiled, expected, atol=1e-3)


def test_compacting_distant_components_preserves_features(photos):
    image, mask = photos["grass"][None].astype(float), np.zeros((512, 512), bool)
    mask[3:64, 10:64] = mask[384:420, 448:500] = mask[20:40, 320:340] = True
    compacted = legacy_classifier.preprocess_crop(image, mask)
    assert compacted[1].size < mask.size / 3
    expected = legacy_classifier.compute_crop_features([(image, mask)], 4)
    np.testing.assert_allclose(
        legacy_classifier.compute_crop_features([compacted], 4)[1], expected[1], atol=1e-3
    )
