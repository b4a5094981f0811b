"""The public texture embedding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline

import napari_binatex as bt
from benchmarks import dataset_splits
from benchmarks.harness import make_disc_labels


def test_descriptor_clusters_rotated_textures(photos):
    images = [
        dataset_splits.crop_centre(dataset_splits.rotate_image(photo[y : y + 120, :120], y), 70)
        for photo in photos.values()
        for y in (0, 130, 260, 390)
    ]
    groups = make_pipeline(bt.TextureDescriptor(), KMeans(3, n_init=5, random_state=0))
    assert adjusted_rand_score(groups.fit_predict(images), np.arange(12) // 4) == 1


def test_object_embedding_uses_only_object_pixels(photos):
    labels = make_disc_labels(4, 32) * 3
    image = np.vstack([photos["brick"][:64, :128], photos["grass"][:64, :128]]) * 1.0
    image[labels == 48] = np.nan
    unfitted = bt.TextureDescriptor(4)
    with pytest.warns(bt.SkippedWarning):
        table = unfitted.transform_objects(image, labels)
    assert not hasattr(unfitted, "projection_")
    assert table.index.tolist() == list(range(3, 49, 3))
    assert table.loc[48].isna().all()
    nearest = (cdist(table[:15], table[:15]) + 1e9 * np.eye(15)).argmin(1)
    assert_array_equal(nearest < 8, np.arange(15) < 8)
    fitted = bt.TextureDescriptor(4).fit_objects(image, labels * (labels < 48))
    masked_crop = np.ma.masked_array(image[:32, :32], labels[:32, :32] == 0)
    assert_allclose(fitted.transform([masked_crop])[0], table.loc[3], atol=1e-3)
