"""A segmenter on images other than its training images, and its continued training."""

from copy import copy
from functools import partial

import dask.array as da
import numpy as np
import pytest
from model_files import FIXTURE_DIRECTORY, save_and_load
from numpy.testing import assert_array_equal
from scipy import ndimage
from segmenter_images import add_noise, make_blobs
from synthetic_images import make_texture

import napari_binatex as bt
from benchmarks import transfer
from benchmarks.segmentation_accuracy import (
    FOREST_DICE,
    annotate_scribbles,
    compute_dice,
    read_micrograph,
)
from napari_binatex.learn.segmenter import training_set

SHAPE = (128, 128)


def make_image(mask, low=60, high=160, noise=8, dtype=np.uint8):
    rng = np.random.default_rng(np.count_nonzero(mask))
    return rng.normal(np.where(mask, high, low), noise).round().astype(dtype)


def make_mask(fraction=0.3, seed=1, shape=SHAPE):
    return make_blobs(shape, 4, fraction, seed)


def make_strokes(mask):
    return (1 + mask) * (np.indices(mask.shape)[-2] % 8 == 0)


def fit_segmenter(fraction=0.3, options=None, **image_options):
    mask = make_mask(fraction, 0)
    return bt.TextureSegmenter(**options or {}).fit(
        make_image(mask, **image_options), make_strokes(mask)
    )


def compute_accuracy(model, image, mask):
    return (model.predict(image) == 1 + mask).mean()


@pytest.mark.parametrize(("gain", "offset"), [(4, 0), (1, 500), (1, 25), (0.6, 0), (1 / 255, 0)])
@pytest.mark.parametrize(("training_fraction", "fraction"), [(0.3, 0.3), (0.02, 0.6), (0.6, 0.02)])
def test_gain_and_offset_are_corrected_at_any_fraction(training_fraction, fraction, gain, offset):
    mask = make_mask(fraction)
    image = make_image(mask, dtype=float) * gain + offset
    assert compute_accuracy(fit_segmenter(training_fraction), image, mask) > 0.98


@pytest.mark.parametrize(("high", "gain"), [(160, 1), (100, 0.7), (80, 1), (30, 0.7)])
@pytest.mark.parametrize(("training_fraction", "fraction"), [(0.02, 0.6), (0.6, 0.02)])
def test_area_fraction_is_unbiased_with_blurred_edges(training_fraction, fraction, high, gain):
    masks = make_mask(training_fraction, 0, (192, 192)), make_mask(fraction)
    training_image, image = (
        add_noise(60 + (high - 60) * ndimage.gaussian_filter(1.0 * mask, 0.8), 8) for mask in masks
    )
    model = bt.TextureSegmenter().fit(training_image, annotate_scribbles(1 + masks[0]))
    labels, _, novelty = model.predict_with_novelty(gain * image)
    assert (labels == 2).mean() == pytest.approx(fraction, abs=0.007 + 0.025 * fraction)
    assert novelty < 1


@pytest.mark.parametrize("training_fraction", [0.1, 0.6])
@pytest.mark.parametrize(("level", "contrast"), [(30, 0), (120, 0), (210, 0), (120, 15), (200, 15)])
def test_shifted_control_stays_empty(training_fraction, level, contrast):
    image = make_image(make_mask(), level, level + contrast)
    assert (fit_segmenter(training_fraction).predict(image) == 1).mean() > 0.99


@pytest.mark.parametrize(("gain", "contrast"), [(0.7, 0), (1.2, 0), (0.7, 8), (1.2, 8)])
def test_control_stays_empty_if_objects_have_the_lower_label(gain, contrast):
    mask = make_mask(0.3, 0)
    model = bt.TextureSegmenter().fit(make_image(mask, 200, 110), make_strokes(~mask))
    control = gain * make_image(make_mask(), 200, 200 - contrast, dtype=float)
    assert (model.predict(control) == 2).mean() > 0.99


def test_colour_class_painted_at_2_percent_is_measured_at_60():
    masks = make_mask(0.02, 0, (160, 160)), make_mask(0.6)
    training_image, image = (
        add_noise(
            (220, 170, 190) - ndimage.gaussian_filter(1.0 * mask, 0.7)[..., None] * (120, 100, 50),
            10,
        )
        for mask in masks
    )
    model = bt.TextureSegmenter(channel_axis=-1)
    model.fit(training_image, annotate_scribbles(1 + masks[0], 8))
    assert (model.predict(image) == 2).mean() == pytest.approx(0.6, abs=0.02)


def test_fit_is_independent_of_image_order():
    masks = [make_mask(seed=seed) for seed in range(3)]
    images = [make_image(mask, 60 + 9 * k, 100 + 20 * k) for k, mask in enumerate(masks)]
    strokes = list(map(make_strokes, masks))
    forward = bt.TextureSegmenter().fit(images, strokes)
    backward = bt.TextureSegmenter().fit(images[:0:-1], strokes[:0:-1])
    backward.partial_fit(images[0], strokes[0])
    assert_array_equal(forward.predict_proba(images[1]), backward.predict_proba(images[1]))


def test_opposite_stains_are_learnt_together():
    masks = [make_mask(seed=seed) for seed in range(4)]
    colours = [((230, 180, 200), (90, 60, 140)), ((75, 55, 25), (195, 115, 165))] * 2
    images = [
        make_image(mask[..., None], *pair, 4) for mask, pair in zip(masks, colours, strict=True)
    ]
    model = bt.TextureSegmenter(channel_axis=-1).fit(images[0], make_strokes(masks[0]))
    assert model.unfamiliar(images[2:]).tolist() == [False, True]
    model.partial_fit(images[1], make_strokes(masks[1]))
    assert not model.unfamiliar(images[2:]).any()
    assert min(map(partial(compute_accuracy, model), images[2:], masks[2:])) > 0.98


@pytest.mark.parametrize("boundary", [0, 50, 128])
def test_wide_uniform_class_survives(boundary):
    mask = np.indices(SHAPE)[1] >= boundary
    assert compute_accuracy(fit_segmenter(), make_image(mask), mask) > 0.98


@pytest.mark.parametrize("autofluorescence", [0, 100, 300])
def test_dim_control_stays_empty(autofluorescence):
    rng = np.random.default_rng(0)
    mask = make_mask(seed=0)
    signal = 30.0 * make_texture(SHAPE, 1, 100, 25)
    image = rng.poisson(np.where(mask, signal, 100)).astype(np.uint16)
    model = bt.TextureSegmenter().fit(image, make_strokes(mask))
    control = rng.poisson(100 + autofluorescence * make_mask()).astype(np.uint16)
    assert (model.predict(control) == 1).mean() > 0.99


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize("air_width", [20, 100])
def test_ct_with_air_stays_absolute(dtype, air_width):
    mask = make_mask()
    image = make_image(mask, 40, 110, 10, dtype)
    image[:, :air_width] = -1000
    labels = fit_segmenter(low=40, high=110, noise=10, dtype=dtype).predict(image)
    assert (labels == 1 + mask)[:, air_width + 8 :].mean() > 0.95


@pytest.mark.parametrize(("dtype", "normalize"), [(np.int16, "auto"), (np.uint8, False)])
def test_absolute_values_are_not_shifted(dtype, normalize):
    model = fit_segmenter(options={"normalize": normalize}, low=40, high=110, dtype=dtype)
    assert (model.predict(make_image(make_mask(), 110, 180, dtype=dtype)) == 2).mean() > 0.9


@pytest.mark.parametrize("class_count", [32, 64])
def test_many_classes_are_separated(class_count):
    expected = np.kron((np.arange(64) % class_count + 1).reshape(8, 8), np.ones((16, 16), int))
    image = np.random.default_rng(0).normal(expected * (60000 // class_count), 30).astype(np.uint16)
    strokes = expected * (np.indices(SHAPE)[0] % 16 == 8)
    assert (bt.TextureSegmenter().fit(image, strokes).predict(image) == expected).mean() > 0.9


def test_tiles_share_the_correction_of_the_image():
    mask = make_mask(shape=(128, 1100)) & (np.arange(1100) < 400)
    image = make_image(mask) * np.linspace(0.6, 0.8, 1100)
    model = fit_segmenter()
    assert compute_accuracy(model, image, mask) > 0.99
    assert_array_equal(model.predict(da.from_array(image, 100)), model.predict(image))


def make_texture_pair(zoom, seed):
    length = round(96 * zoom)
    halves = [
        make_texture((length, length), sigma * zoom, 128, 30, seed + sigma) for sigma in (2, 4)
    ]
    return np.hstack(halves), np.kron([[1, 2]], np.ones((length, length), int))


@pytest.mark.parametrize(
    ("zoom", "size", "unit"), [(2, 0.5, "um"), (3, 333, "nm"), (0.75, 1.33, "um")]
)
def test_other_pixel_size_is_resampled(tmp_path, zoom, size, unit):
    image, strokes = make_texture_pair(1, 0)
    strokes[:, 80:112] = 0
    model = save_and_load(
        bt.TextureSegmenter(spacing=(1, 1), unit="um").fit(image, strokes), tmp_path
    )
    image, expected = make_texture_pair(zoom, 10)
    model.set_params(spacing=(size, size), unit=unit)
    assert (model.predict(image) == expected).mean() > 0.85
    with pytest.raises(ValueError, match=r"pixel size is 1 × 1 um, but .* 20 × 20 um"):
        model.set_params(spacing=(20, 20), unit="um").predict(image)


@pytest.mark.parametrize("shape", [(600, 140), (24, 48, 48)])
def test_resampled_result_lies_on_the_image(shape):
    mask = make_mask(shape=shape)
    image = make_image(mask)
    ndim = len(shape)
    model = bt.TextureSegmenter(ndim=ndim, spacing=(1,) * ndim, unit="um").fit(
        image, make_strokes(mask)
    )
    fine_image, fine_mask = (
        ndimage.zoom(x, 2, order=0, mode="nearest", grid_mode=True) for x in (image, mask)
    )
    assert compute_accuracy(model.set_params(spacing=(0.5,) * ndim), fine_image, fine_mask) > 0.95
    model.partial_fit(fine_image, make_strokes(fine_mask))
    assert model.pixel_size_ == (1,) * ndim
    assert compute_accuracy(model, fine_image, fine_mask) > 0.95


def test_other_specimen_is_unfamiliar(photos):
    model = fit_segmenter()
    images = [make_image(make_mask(0.6)) // 2 + 40, make_image(make_mask(0.02)), photos["grass"]]
    assert model.unfamiliar(images).tolist() == [False, False, True]
    assert model.predict_with_novelty(images[2])[2] == model.score_novelty(images)[2]


@pytest.mark.parametrize("max_bytes", [11_000_000, 25_000])
def test_partial_fit_after_loading_keeps_earlier_classes(tmp_path, monkeypatch, max_bytes):
    monkeypatch.setattr(training_set, "_MAX_PIXEL_BYTES", max_bytes)
    loaded = save_and_load(fit_segmenter(), tmp_path)
    mask = make_mask()
    image = make_image(mask)
    image[:30, :30] = make_image(np.ones((30, 30)), high=220)
    strokes = np.zeros(SHAPE, int)
    strokes[5:25, 15] = 7
    model = copy(loaded).partial_fit(image, strokes, class_names={7: "dust"})
    expected = 1 + mask
    expected[:30, :30] = 7
    assert (model.predict(image) == expected).mean() > 0.95
    assert (model.n_images_, loaded.n_images_, loaded.class_names_) == (2, 1, {})


def test_partial_fit_on_the_same_image_overrides_its_strokes():
    mask = make_mask()
    image, strokes = make_image(mask), make_strokes(mask)
    model = bt.TextureSegmenter().fit(image, strokes).partial_fit(image, 3 * (strokes == 2))
    assert (model.classes_.tolist(), model.n_images_) == ([1, 3], 1)


def test_saved_model_of_large_images_stays_under_20_mb(tmp_path):
    mask = np.tile(make_mask(), (12, 12))
    image = np.random.default_rng(0).normal(mask, 0.1)
    strokes = np.zeros(mask.shape, np.uint8)
    strokes[100::400] = 1 + mask[100::400]
    bt.save_model(tmp_path / "m", bt.TextureSegmenter().fit(image, strokes))
    assert (tmp_path / "m").stat().st_size < 20e6


def test_class_names_and_colours_are_validated_and_saved(tmp_path):
    mask = make_mask()
    arguments = make_image(mask), make_strokes(mask)
    model = bt.TextureSegmenter().fit(
        *arguments, class_names={1: "=α"}, class_colours={2: "#ff8000"}
    )
    loaded = save_and_load(model, tmp_path)
    assert (loaded.class_names_, loaded.class_colours_) == ({1: "=α"}, {2: "#ff8000"})
    with pytest.raises(ValueError, match="class_names must"):
        model.fit(*arguments, class_names=["a", "b"])
    with pytest.raises(ValueError, match="class_colours must"):
        model.fit(*arguments, class_colours={1: "red"})


def test_held_out_score_reveals_contradictory_image():
    masks = [make_mask(seed=seed) for seed in range(4)]
    strokes = [*map(make_strokes, masks[:3]), make_strokes(~masks[3])]
    scores = bt.TextureSegmenter().fit(list(map(make_image, masks)), strokes).score_held_out()
    assert scores[3] < 0.1 < 0.8 < scores[:3].min()
    assert np.isnan(fit_segmenter().score_held_out()).tolist() == [True]


def test_legacy_model_refuses_partial_fit_and_novelty():
    model = bt.load_model(FIXTURE_DIRECTORY / "2-segmenter.binatex")
    image = make_image(make_mask())
    with pytest.raises(ValueError, match="no training data"):
        model.partial_fit(image, make_strokes(make_mask()))
    with pytest.raises(ValueError, match="no novelty detection"):
        model.unfamiliar([image])


@pytest.mark.parametrize("name", FOREST_DICE)
def test_micrograph_dice_survives_other_acquisition(shared, name):
    image, truth = read_micrograph(shared / "micrographs", name)
    model = transfer.fit_segmenter([(image, truth)])
    expected = compute_dice(model.predict(image), truth)
    for variant in transfer.perturb_acquisition(image).values():
        assert compute_dice(model.predict(variant), truth) > expected - 0.03
    assert model.unfamiliar([image, 255 - image]).tolist() == [False, True]


@pytest.mark.parametrize("name", ["nuclei_dense", "nuclei_sparse"])
def test_predicted_nuclei_are_counted_within_15_percent(shared, name):
    image, truth = read_micrograph(shared / "micrographs", name)
    labels = transfer.fit_segmenter([(image, truth)]).predict(image)
    expected = bt.split_objects(truth, 2).max()
    assert bt.split_objects(labels, 2).max() == pytest.approx(expected, rel=0.15)


def test_small_correction_survives_smoothing(shared):
    image, truth = read_micrograph(shared / "micrographs", "nuclei_sparse")
    model = transfer.fit_segmenter([(image, truth)])
    depth = ndimage.distance_transform_edt((model.predict(image) == 1) & (truth == 2))
    dab = ndimage.distance_transform_edt(depth < depth.max()) <= 3
    assert (model.partial_fit(image, 2 * dab).predict(image)[dab] == 2).mean() > 0.9
