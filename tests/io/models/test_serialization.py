import json

import numpy as np
import pytest
from model_files import (
    FIXTURE_DIRECTORY,
    assert_wrong_shapes_are_rejected,
    compute_predictions,
    extract_format_3_file,
    get_format_2_predictions,
    save_and_load,
)
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt

FORMAT_3_NAMES = """
    fit fit-errors fit-separated
    kernel-grey kernel-colour kernel-volume
    nearest-mcmr nearest-mc nearest-mr nearest-glcm nearest-colour nearest-volume
    segmenter-pixels segmenter-texture segmenter-rotated segmenter-both segmenter-parent
    segmenter-channels segmenter-volume segmenter-volume-texture
    legacy-multiscale legacy-colour legacy-mcmr legacy-segmenter-plain legacy-segmenter-shades
    legacy-segmenter-channels legacy-segmenter-turned
""".split()  # noqa: SIM905
# One of each kind of estimator, with its channel count.
CHANNEL_COUNTS = {
    "kernel-volume": 1,
    "nearest-colour": 3,
    "legacy-colour": 2,
    "segmenter-channels": 2,
    "legacy-segmenter-channels": 2,
}


@pytest.mark.parametrize("options", [{}, {"errors": True}, {"method": "bfgs", "prior_sd": None}])
def test_save_load_round_trip_preserves_fit(tmp_path, field, options):
    for image in (field, np.eye(9)):
        fitted = bt.fit(image, **options)
        for name, value in vars(save_and_load(fitted, tmp_path)).items():
            assert_array_equal(value, getattr(fitted, name))


def test_format_2_fit_gives_released_values():
    fitted = bt.load_model(FIXTURE_DIRECTORY / "2-fit.binatex")
    assert_allclose([*fitted.tx[:3], *fitted.stderr], get_format_2_predictions("fit"), atol=1e-5)


def test_fit_with_wrong_shapes_is_rejected(tmp_path):
    assert_wrong_shapes_are_rejected(FIXTURE_DIRECTORY / "2-fit.binatex", tmp_path)


@pytest.mark.parametrize(
    ("corrupt_text", "cause"),
    [
        (lambda text: text.replace('"version": 2', '"version": 99'), "version 99.*Upgrade"),
        (lambda text: text.replace('"version": 2', '"version": 1'), "version 1.*Train"),
        (lambda text: text[:-40], "truncated"),
        (lambda text: "[1]", "not a napari-binatex model"),
        (lambda text: text.replace('"totals"', '"other"'), "'totals' is missing"),
        (
            lambda text: text.replace('"ones": [', '"ones": [1, '),
            r"damaged: 'ones' has shape \(82,\)",
        ),
    ],
)
def test_load_error_names_file_and_cause(tmp_path, corrupt_text, cause):
    (tmp_path / "bad.binatex").write_text(
        corrupt_text((FIXTURE_DIRECTORY / "2-fit.binatex").read_text())
    )
    with pytest.raises(ValueError, match=rf"bad\.binatex: .*{cause}"):
        bt.load_model(tmp_path / "bad.binatex")


def test_save_rejects_unfitted_and_unknown_models(tmp_path):
    for model in (bt.TextureClassifier(), "text"):
        with pytest.raises((TypeError, ValueError), match=r"not fitted|not str"):
            bt.save_model(tmp_path / "a.binatex", model)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FORMAT_3_NAMES)
def test_format_3_model_gives_released_predictions_before_and_after_saving(tmp_path, name):
    model = bt.load_model(extract_format_3_file(name, tmp_path))
    predictions = compute_predictions(name, model)
    with np.load(FIXTURE_DIRECTORY / "3-predictions.npz") as expected:
        assert len(predictions) == sum(key.startswith(f"{name} ") for key in expected)
        for key, values in predictions.items():
            # float32 sums depend on the processor's vector width.
            assert_allclose(values * 1.0, expected[f"{name} {key}"], rtol=1e-3, atol=1e-3)
    for key, values in compute_predictions(name, save_and_load(model, tmp_path)).items():
        assert_array_equal(values, predictions[key])


@pytest.mark.parametrize("name", FORMAT_3_NAMES)
def test_saving_keeps_every_key_and_value_of_format_3(tmp_path, name):
    path = extract_format_3_file(name, tmp_path)
    bt.save_model(tmp_path / "new.binatex", bt.load_model(path))
    expected = json.loads(path.read_text())
    assert expected["version"] == 3
    expected["version"] = 4
    if expected["kind"] != "fit":
        expected["channel_names"] = None
    assert json.loads((tmp_path / "new.binatex").read_text()) == expected


@pytest.mark.parametrize(("name", "channel_count"), CHANNEL_COUNTS.items())
def test_save_load_round_trip_preserves_channel_names(tmp_path, name, channel_count):
    model = bt.load_model(extract_format_3_file(name, tmp_path))
    assert model.channel_names_ is None
    assert save_and_load(model, tmp_path).channel_names_ is None
    model.channel_names_ = ("DAPI", "=α-tubulin", "1")[:channel_count]
    assert save_and_load(model, tmp_path).channel_names_ == model.channel_names_


@pytest.mark.parametrize("name", ["2-colour", "2-segmenter"])
def test_format_2_model_has_no_channel_names(name):
    assert bt.load_model(FIXTURE_DIRECTORY / f"{name}.binatex").channel_names_ is None


@pytest.mark.parametrize("name", ["legacy-colour", "segmenter-channels"])
@pytest.mark.parametrize("channel_names", [["a"], [], "ab", ["a", 2]])
def test_invalid_channel_names_are_rejected_on_save_and_load(tmp_path, name, channel_names):
    path = extract_format_3_file(name, tmp_path)
    model = bt.load_model(path)
    model.channel_names_ = channel_names
    with pytest.raises(ValueError, match="channel_names_ must be None or 2 string"):
        bt.save_model(tmp_path / "new.binatex", model)
    document = json.loads(path.read_text()) | {"version": 4, "channel_names": channel_names}
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=rf"{name}\.binatex: channel_names_"):
        bt.load_model(path)


def test_save_replaces_only_unedited_output_unless_overwrite(tmp_path, field):
    path = tmp_path / "model.binatex"
    bt.save_model(path, bt.fit(np.eye(9)))
    fit = bt.fit(field)
    bt.save_model(path, fit)
    path.write_text("notes")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        bt.save_model(path, fit)
    assert path.read_text() == "notes"
    bt.save_model(path, fit, overwrite=True)
    assert_array_equal(bt.load_model(path).beta, fit.beta)
