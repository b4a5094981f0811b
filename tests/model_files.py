"""Model files written by released versions, their test inputs, and round-trip helpers."""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from segmenter_images import (
    add_noise,
    make_blobs,
    make_format_2_input,
    make_membranes_beside_textures,
)
from skimage import data

import napari_binatex as bt

# Files named "<format version>-<name>", with the predictions of the release that wrote them.
# Never regenerate them: they stand for the files that users have saved.
FIXTURE_DIRECTORY = Path(__file__).parent / "io" / "models"


def get_format_2_predictions(name):
    return json.loads((FIXTURE_DIRECTORY / "2-answers.json").read_text())[name]


def extract_format_3_file(name, directory):
    """Decompress a format 3 fixture into `directory` and return its path."""
    path = directory / f"3-{name}.binatex"
    path.write_bytes(lzma.decompress((FIXTURE_DIRECTORY / f"{path.name}.xz").read_bytes()))
    return path


def save_and_load(model, directory):
    path = directory / "model.binatex"
    bt.save_model(path, model, overwrite=True)
    return bt.load_model(path)


def crop_photo(photo, name, length, corner=0):
    """Crop a 2-D photo to the kind of input that the classifier fixture `name` takes."""
    planes = np.array([photo[corner + 3 * k :, corner:][:length, :length] for k in range(10)])
    if "volume" in name:
        return planes
    if "colour" in name:
        # The format 2 model has two channels, on the first axis.
        return planes[:2] if "legacy" in name else np.moveaxis(planes[:3], 0, -1)
    return planes[0]


def make_classifier_inputs(name):
    """Return blends of brick and grass in three sizes, and one image of white noise."""
    brick, grass = data.brick(), data.grass()
    photos = [(w * brick + (1 - w) * grass).astype(np.uint8) for w in (0, 0.5, 0.7, 1)]
    noise = np.random.default_rng(0).integers(0, 256, brick.shape, np.uint8)
    images = [crop_photo(photo, name, length, 200) for photo in photos for length in (12, 24, 40)]
    return [*images, crop_photo(noise, name, 24)]


def make_segmenter_input(name, corner):
    """Return (image, strokes). The fixtures were trained at corner 0 and predicted at 200."""
    if name.startswith("legacy"):
        return make_format_2_input(name.split("-")[-1], corner)
    if name in ("segmenter-pixels", "segmenter-volume"):
        truth = 1 + make_blobs((8, 32, 32) if "volume" in name else (64, 64), 3, 0.4, corner)
        return add_noise(truth, 0.6), truth
    if name == "segmenter-parent":
        image, strokes, _ = make_membranes_beside_textures()
        return np.roll(image, corner // 10, 0), strokes
    image, strokes = make_format_2_input("channels" if "channels" in name else "plain", corner)
    if name == "segmenter-volume-texture":
        return np.array([np.roll(image, k, 0) for k in range(3)]), np.array([strokes] * 3)
    if name == "segmenter-both":
        particles = make_blobs(image.shape, 2, 0.03, corner)
        image = np.where(particles, 600.0, image)[..., None] * np.array([1, 0.9, 0.7]) / 3
        strokes = np.where(particles, 9, strokes)
        strokes[5:9, 5:9] = 9
    return image, strokes


def compute_predictions(name, model):
    """Return the arrays that are recorded for the format 3 fixture `name`."""
    if isinstance(model, bt.Fit):
        stderr = [] if model.stderr is None else model.stderr
        return {"tx": model.tx, "prop": model.prop, "stderr": np.array(stderr)}
    if isinstance(model, bt.TextureSegmenter):
        image, _ = make_segmenter_input(name, 200)
        return {"probabilities": model.predict_proba(image)[..., ::5, ::5, :]}
    images = make_classifier_inputs(name)
    predictions = {"log_probabilities": np.log(model.predict_proba(images).clip(1e-300))}
    if name not in ("legacy-multiscale", "legacy-colour"):
        predictions["unfamiliar"] = model.unfamiliar(images)
    return predictions


def iter_truncated_copies(value):
    """Yield copies of a JSON value, each with the last axis of one array shortened by one."""
    if isinstance(value, dict):
        for key in value.keys() - {"settings", "relations"}:
            yield from ({**value, key: part} for part in iter_truncated_copies(value[key]))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from ([*value[:-1], part] for part in iter_truncated_copies(value[-1]))
    elif isinstance(value, list) and value:
        yield np.array(value)[..., :-1].tolist()


def assert_wrong_shapes_are_rejected(path, directory):
    documents = list(iter_truncated_copies(json.loads(path.read_text())))
    assert documents
    for document in documents:
        (directory / "bad.binatex").write_text(json.dumps(document))
        with pytest.raises(ValueError, match=r"bad\.binatex"):
            bt.load_model(directory / "bad.binatex")
