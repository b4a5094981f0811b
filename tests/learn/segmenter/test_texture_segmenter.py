import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from segmenter_images import add_noise, make_blobs, make_membranes, make_membranes_beside_textures
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import napari_binatex as bt
from benchmarks import dataset_splits, segmentation_accuracy
from benchmarks.segmentation_accuracy import annotate_discs
from napari_binatex.plugin.sample_data import make_rotated_mosaic

ROWS, COLUMNS = np.indices((255, 301))
TRUTH = 1 + (COLUMNS + 30 * np.sin(ROWS / 30) > 150).astype(np.uint8)


def make_mosaic(first, second):
    return np.where(TRUTH == 1, first[:255, :301], second[:255, :301])


def compute_accuracy(image, strokes, truth=TRUTH, **options):
    return (bt.TextureSegmenter(**options).fit(image, strokes).predict(image) == truth).mean()


def test_usc_mosaic_is_segmented(shared):
    assert compute_accuracy(*dataset_splits.read_mosaic(shared / "usc", "texmos2")) >= 0.88


def test_thin_strokes_suffice(photos):
    strokes = TRUTH * ((ROWS == 120) & (abs(COLUMNS - 150) > 60))
    assert compute_accuracy(make_mosaic(photos["grass"], photos["gravel"]), strokes) > 0.9


def test_brightness_or_orientation_alone_separates_classes(photos):
    grass, brick, strokes = (
        photos["grass"] * 1.0,
        photos["brick"],
        dataset_splits.annotate_class_centres(TRUTH),
    )
    assert compute_accuracy(make_mosaic(grass, grass + 60), strokes) > 0.95
    assert compute_accuracy(make_mosaic(0 * grass, 0 * grass + 1), strokes) > 0.97
    assert (
        compute_accuracy(
            make_mosaic(brick, brick.T), dataset_splits.annotate_class_centres(TRUTH, 40)
        )
        > 0.9
    )


def test_rotation_invariant_model_segments_rotated_textures():
    (image, layer_options, _), (tiles, *_), (strokes, *_) = make_rotated_mosaic()
    truth = layer_options["metadata"]["classes"][tiles - 1]
    assert compute_accuracy(image, strokes, truth, rotation_invariant=True) > 0.88


def test_correction_adds_second_prototype(photos):
    image = np.hstack([photos[name][:128, :128] for name in ("brick", "grass", "gravel")])
    strokes = np.zeros(image.shape, np.uint16)
    strokes[40:80, 40:80], strokes[40:80, 170:210] = 300, 7
    model = bt.TextureSegmenter()
    assert (model.fit(image, strokes).predict(image)[:, 270:] == 7).mean() > 0.8
    strokes[50:70, 300:330] = 300
    assert (model.fit(image, strokes).predict(image)[:, 270:] == 300).mean() > 0.8


def test_model_applies_to_image_modified_in_place(photos):
    image = make_mosaic(photos["brick"], photos["grass"])
    model = bt.TextureSegmenter().fit(image, dataset_splits.annotate_class_centres(TRUTH, 40))
    image[:] = make_mosaic(photos["grass"][200:, 200:], photos["brick"][200:, 200:])
    assert (model.predict(image) == 3 - TRUTH).mean() > 0.9
    assert (model.predict(image / 255) == 3 - TRUTH).mean() > 0.85


def test_probabilities_confidence_and_labels_agree(photos):
    image = np.where(ROWS < 20, np.nan, make_mosaic(photos["brick"], photos["grass"]))
    model = bt.TextureSegmenter().fit(image, dataset_splits.annotate_class_centres(TRUTH))
    probabilities, (labels, confidence) = (
        model.predict_proba(image),
        model.predict_with_confidence(image),
    )
    assert_allclose(probabilities[20:].sum(-1), 1, atol=1e-5)
    assert_array_equal(confidence, probabilities.max(-1))
    assert_array_equal(labels, model.predict(image))
    assert_array_equal(labels == 0, ROWS < 20)


def test_invalid_input_raises_descriptive_error():
    with pytest.raises(ValueError, match="strokes have 1"):
        bt.TextureSegmenter().fit(np.eye(20), np.eye(20, dtype=int))
    with pytest.raises(ValueError, match="strokes are empty"):
        bt.TextureSegmenter().fit(np.eye(20), np.zeros((20, 20), int))
    colour_model = bt.TextureSegmenter(channel_axis=-1).fit(np.ones((9, 9, 3)), np.eye(9) + 1)
    with pytest.raises(ValueError, match="takes 3 channel"):
        colour_model.predict(np.eye(20))
    with pytest.raises(NotFittedError):
        bt.TextureSegmenter().predict(np.eye(20))


@pytest.mark.parametrize("channels", [1, 2])
def test_small_bright_particles_are_segmented(tmp_path, channels):
    rng = np.random.default_rng(0)
    particles = ndimage.gaussian_filter(rng.normal(size=TRUTH.shape), 3) > 0.07
    image = rng.normal(100, 10, (channels, *TRUTH.shape))
    image[-1] += 80 * particles
    core = ndimage.binary_erosion(particles) | ndimage.binary_erosion(~particles)
    strokes = (1 + particles) * (core & (ROWS < 60) & (COLUMNS < 60))
    bt.save_model(tmp_path / "m", bt.TextureSegmenter(channel_axis=0).fit(image, strokes))
    assert (bt.load_model(tmp_path / "m").predict(image) == 1 + particles).mean() > 0.97


def test_rare_class_is_not_oversegmented(photos):
    rows, columns = np.indices((512, 512))
    rare, strokes = np.hypot(rows - 300, columns - 330) < 30, np.zeros((512, 512), np.uint8)
    strokes[88:112, 88:112], strokes[288:312, 318:342] = 1, 2
    image = np.where(rare, photos["grass"], photos["gravel"])
    predicted = bt.TextureSegmenter().fit(image, strokes).predict(image) == 2
    assert (predicted & rare).sum() / (predicted | rare).sum() > 0.6


def test_model_tolerates_uneven_illumination():
    noise = np.random.default_rng(0).normal(size=TRUTH.shape)
    grains = [40 * ndimage.gaussian_filter(noise, sigma) / 4 for sigma in ((0.5, 3), (3, 0.5))]
    image = make_mosaic(grains[0] + 100, grains[1] + 130)
    model = bt.TextureSegmenter().fit(image, dataset_splits.annotate_class_centres(TRUTH))
    assert (model.predict(image + 10 * np.sin(ROWS / 80)) == TRUTH).mean() > 0.9


@pytest.mark.parametrize(("name", "min_dice"), segmentation_accuracy.FOREST_DICE.items())
def test_micrograph_dice_reaches_random_forest(shared, name, min_dice):
    image, truth = segmentation_accuracy.read_micrograph(shared / "micrographs", name)
    scores = []
    for seed in (0, 1):
        labels, confidence = segmentation_accuracy.segment_with_binatex(
            image, segmentation_accuracy.annotate_scribbles(truth, 10, seed)
        )
        scores.append(segmentation_accuracy.compute_dice(labels, truth))
        assert dataset_splits.compute_calibration_error(confidence, labels == truth) < 0.08
    assert np.mean(scores) >= min_dice


def test_two_pixel_membranes_are_segmented():
    truth = 1 + make_membranes((200, 200))
    image = add_noise(2 - truth, 0.2)
    predicted = (
        bt.TextureSegmenter()
        .fit(image, segmentation_accuracy.annotate_scribbles(truth, 4))
        .predict(image)
    )
    assert segmentation_accuracy.compute_dice(predicted, truth) > 0.93


@pytest.mark.parametrize("seed", range(3))
def test_faint_thin_layers_are_not_treated_as_textures(seed):
    truth = 1 + (np.hypot(ROWS - 90, COLUMNS - 70) % 4 < 2)
    image = add_noise(ndimage.gaussian_filter(1.0 * truth, 0.7), 0.4)
    assert (
        compute_accuracy(image, segmentation_accuracy.annotate_scribbles(truth, 3, seed), truth)
        > 0.77
    )


def test_fine_grains_do_not_overfit_stroke_locations():
    truth = 1 + make_blobs((200, 200), 0.8, 0.4)
    image = add_noise(ndimage.gaussian_filter(1.0 * truth, 0.7), 0.4)
    accuracies = [
        compute_accuracy(image, segmentation_accuracy.annotate_scribbles(truth, 2, seed), truth)
        for seed in range(3)
    ]
    assert min(accuracies) > 0.79


def test_particles_and_textures_are_segmented_together(photos):
    particles = make_blobs(TRUTH.shape, 2.5, 0.03)
    truth = np.where(particles, 3, TRUTH)
    image = np.where(particles, 220, 0.6 * make_mosaic(photos["grass"], photos["gravel"]))
    strokes = np.where(
        particles, annotate_discs(truth, 5, 2), dataset_splits.annotate_class_centres(TRUTH)
    )
    predicted = bt.TextureSegmenter().fit(image, strokes).predict(image)
    assert segmentation_accuracy.compute_dice(1 + (predicted == 3), 1 + particles) > 0.9
    assert (predicted == truth).mean() > 0.9


def test_membranes_are_confined_to_parent_texture():
    image, strokes, truth = make_membranes_beside_textures()
    predicted = bt.TextureSegmenter().fit(image, strokes).predict(image)
    assert segmentation_accuracy.compute_dice(1 + (predicted == 2), 1 + (truth == 2)) > 0.88
    assert (predicted == truth)[truth > 2].mean() > 0.93


def test_small_patches_are_separated_by_contrast():
    truth = 1 + make_blobs((200, 200), 7, 0.3)
    image = add_noise(np.zeros(truth.shape), 1) * (2 * truth - 1)
    assert compute_accuracy(image, segmentation_accuracy.annotate_scribbles(truth), truth) > 0.92


def test_high_contrast_texture_does_not_grow_into_empty_region(photos):
    truth = 1 + (abs(COLUMNS - 150) < 50)
    image = add_noise(120 + np.where(truth == 2, 0, 0.4 * (photos["grass"][:255, :301] - 120.0)), 3)
    strokes = truth * np.isin(COLUMNS, (30, 150)) * (abs(ROWS - 128) < 50)
    assert compute_accuracy(image, strokes, truth) > 0.97


def test_correction_on_atypical_patch_takes_effect(photos):
    patch = np.hypot(ROWS - 60, COLUMNS - 60) < 10
    image = add_noise(np.where((TRUTH == 2) | patch, 120, photos["grass"][:255, :301]), 3)
    strokes = dataset_splits.annotate_class_centres(TRUTH)
    strokes[55:66, 55:66] = 1
    assert (bt.TextureSegmenter().fit(image, strokes).predict(image)[patch] == 1).mean() > 0.9


def test_small_correction_overrides_boundary_model(photos):
    grass, brick = (photos[name][:255, :301] for name in ("grass", "brick"))
    patch = np.hypot(ROWS - 60, COLUMNS - 60) < 24
    image = np.where((TRUTH == 2) | patch, 0.3 * brick + 0.7 * grass.mean(), grass)
    strokes = dataset_splits.annotate_class_centres(TRUTH)
    strokes[54:67, 54:67] = 1
    assert (bt.TextureSegmenter().fit(image, strokes).predict(image)[54:67, 54:67] == 1).all()


def test_single_short_strokes_on_textures_are_not_treated_as_detail(shared):
    textures = [
        dataset_splits.read_grey(path) for path in sorted((shared / "brodatz").glob("*"))[:24]
    ]
    truth = np.kron([[1, 2]], np.ones((192, 128), np.uint8))
    accuracies = [
        compute_accuracy(
            np.hstack([a[:192, :128], b[:192, :128]]),
            segmentation_accuracy.annotate_scribbles(truth, 1),
            truth,
        )
        for a, b in zip(textures[::2], textures[1::2], strict=True)
    ]
    assert np.mean(accuracies) > 0.92


def test_colours_of_equal_brightness_are_separated():
    truth = 1 + make_blobs((128, 128), 4, 0.3)
    brightness = add_noise(np.zeros(truth.shape), 30) + 120
    image = np.dstack([brightness + 10 * truth, brightness, brightness - 10 * truth])
    assert compute_accuracy(image, annotate_discs(truth, 3, 3), truth, channel_axis=-1) > 0.95


def test_correction_applies_locally():
    truth = 1 + make_blobs((200, 200), 5, 0.3)
    image = add_noise(truth, 0.4)
    strokes = annotate_discs(truth, 10, 4)
    before = bt.TextureSegmenter().fit(image, strokes).predict(image)
    # The corrected pixels have the same appearance as their original class.
    correction = (annotate_discs(truth, 1, 4, seed=5) == 1) & (strokes == 0)
    after = bt.TextureSegmenter().fit(image, np.where(correction, 2, strokes)).predict(image)
    assert (before[correction] == 1).all()
    assert (after[correction] == 2).mean() > 0.7
    assert (after == before).mean() > 0.97


def test_many_small_strokes_preserve_accuracy(photos):
    image = make_mosaic(photos["grass"], photos["gravel"])
    assert compute_accuracy(image, segmentation_accuracy.annotate_scribbles(TRUTH, 30)) > 0.94


def test_volume_is_segmented_from_one_annotated_plane():
    truth = 1 + make_blobs((24, 64, 64), 3, 0.4)
    image = add_noise(truth, 1.0)
    strokes = np.zeros_like(truth)
    strokes[12] = segmentation_accuracy.annotate_scribbles(truth[12], 5)
    planewise_accuracy = compute_accuracy(image, strokes, truth)
    assert compute_accuracy(image, strokes, truth, ndim=3) > max(planewise_accuracy + 0.02, 0.9)


def test_large_z_spacing_prevents_smoothing_across_planes():
    truth = 1 + np.array([make_blobs((64, 64), 4, 0.4, seed) for seed in range(6)])
    image = add_noise(truth, 0.7)
    strokes = truth * (np.arange(6) == 3)[:, None, None]
    anisotropic_accuracy = compute_accuracy(image, strokes, truth, ndim=3, spacing=(20, 1, 1))
    assert anisotropic_accuracy > max(compute_accuracy(image, strokes, truth, ndim=3) + 0.02, 0.93)


def test_textures_are_segmented_in_volume(photos):
    planes = [np.hstack([photos[n][k : k + 96, :96] for n in ("brick", "grass")]) for k in range(5)]
    truth = np.broadcast_to(1 + np.arange(192) // 96, (5, 96, 192))
    strokes = np.zeros(truth.shape, np.uint8)
    strokes[2] = dataset_splits.annotate_class_centres(truth[2])
    assert compute_accuracy(np.array(planes), strokes, truth, ndim=3) > 0.93


def test_volume_result_is_independent_of_tiles_and_chunks():
    truth = 1 + make_blobs((130, 24, 30), 3, 0.4)
    image = add_noise(truth, 0.5)
    strokes = truth * (np.arange(130) == 100)[:, None, None]
    model = bt.TextureSegmenter(ndim=3).fit(image, strokes)
    probabilities = model.predict_proba(image)
    assert_allclose(probabilities[80:110], model.predict_proba(image[50:])[30:60], atol=1e-4)
    lazy = da.from_array(image, 17)
    lazy_model = bt.TextureSegmenter(ndim=3).fit(lazy, da.from_array(strokes, 20))
    assert_array_equal(lazy_model.predict_proba(lazy), probabilities)


def test_fit_accepts_images_of_different_sizes_and_scales():
    truths = [1 + make_blobs((90, 120), 4, 0.3), 1 + 2 * make_blobs((140, 70), 4, 0.3)]
    images = [add_noise(60 * truth, 12).clip(0, 255) for truth in truths]
    strokes = [annotate_discs(truth, 4, 3) for truth in truths]
    model = bt.TextureSegmenter().fit([images[0], images[1] / 255], strokes)
    assert model.classes_.tolist() == [1, 2, 3]
    for image, truth in zip(images, truths, strict=True):
        assert (model.predict(image) == truth).mean() > 0.9
    with pytest.raises(ValueError, match="2 images and 1 strokes"):
        model.fit(images, strokes[:1])
    with pytest.raises(ValueError, match="one scale"):
        model.fit([images[0], images[1] * 1e6], strokes)
    with pytest.raises(ValueError, match="one at a time"):
        model.predict(images)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, float])
def test_prediction_is_scale_invariant_and_empty_field_stays_empty(dtype):
    truth = 1 + make_blobs((128, 128), 4, 0.2)
    image = add_noise(180 * truth - 150, 6).clip(0, 255).round()
    model = bt.TextureSegmenter().fit(image.astype(dtype), annotate_discs(truth, 4, 3))
    labels = model.predict(image.astype(dtype))
    for rescaled in (
        image / 255,
        (16 * image).astype(np.uint16),
        257 * image,
        image.astype(np.uint8),
    ):
        assert (model.predict(rescaled) == labels).mean() > 0.99
    empty = add_noise(np.full(truth.shape, 30), 6).clip(0)
    for empty_dtype in (np.uint8, np.uint16, np.float32):
        assert (model.predict(empty.astype(empty_dtype)) == 1).all()
    with pytest.raises(ValueError, match=r"range .* range"):
        model.predict(image * 1e6)


def test_missing_pixels_do_not_affect_neighbours():
    truth = 1 + make_blobs((128, 128), 4, 0.3)
    missing = make_blobs(truth.shape, 3, 0.2, seed=1)
    image = np.ma.array(np.where(missing, 1e9, add_noise(truth, 0.2)), mask=missing)
    predicted = bt.TextureSegmenter().fit(image, annotate_discs(truth, 6, 3)).predict(image)
    assert (predicted == truth * ~missing).mean() > 0.97


@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (3, 3), (1, 40), (1, 5, 6), (6, 1, 5)])
def test_tiny_and_constant_images_are_supported(shape):
    strokes = np.zeros(shape, np.uint8)
    strokes.flat[[0, -1]] = 1, 2
    model = bt.TextureSegmenter(ndim=len(shape))
    assert model.fit(strokes, strokes).predict(strokes).flat[[0, -1]].tolist() == [1, 2]
    flat = np.ones(shape)
    assert_allclose(model.fit(flat, strokes).predict_proba(flat).sum(-1), 1, atol=1e-5)


def test_volume_model_rejects_plane():
    truth = 1 + make_blobs((8, 32, 32), 3, 0.4)
    model = bt.TextureSegmenter(ndim=3).fit(add_noise(truth, 0.1), truth)
    with pytest.raises(ValueError, match="learnt from volumes"):
        model.predict(truth[0])


def test_segmenter_can_be_cloned_and_pickled():
    truth = 1 + make_blobs((64, 64), 4, 0.4)
    image = add_noise(truth, 0.3)
    model = bt.TextureSegmenter(spacing=(2, 1)).fit(image, truth)
    pickled = pickle.dumps(model)
    assert len(pickled) < image.nbytes
    for duplicate in (pickle.loads(pickled), clone(model).fit(image, truth)):
        assert_array_equal(duplicate.predict_proba(image), model.predict_proba(image))
