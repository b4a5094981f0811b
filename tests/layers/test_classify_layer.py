import numpy as np
import pytest
from napari.layers import Image, Labels

import napari_binatex as bt
from napari_binatex.layers.classify_layer import prepare_examples


def get_example_sizes(annotations, objects):
    image = Image(np.zeros(objects.shape))
    examples = prepare_examples(image, Labels(annotations), Labels(objects), {}, "volume")[1]()[0]
    return sorted(int(example.index.sizes[0]) for example in examples)


def test_layer_names_become_classes(photos):
    examples = [
        Image(photos[name][:99, :99], name=title)
        for name, title in (("brick", "wall"), ("brick", "wall [1]"), ("grass", "lawn"))
    ]
    result = bt.layers.classify(bt.layers.train(examples), Image(photos["brick"][300:, 300:].T))
    assert result.features.set_index("index").loc[np.unique(result.data), "class"].tolist() == [
        "wall"
    ]


def test_saved_classifier_preserves_annotation_labels(photos, tmp_path):
    image = Image(np.hstack([photos["grass"][:64, :64], photos["brick"][:64, :64]]))
    painted = Labels(np.kron([[1, 5]], np.ones((64, 64), np.uint8)))
    bt.save_model(tmp_path / "m", bt.layers.train(image, painted, names={1: "z", 5: "a"}))
    classes = bt.layers.classify(bt.load_model(tmp_path / "m"), image, painted)
    np.testing.assert_array_equal(classes.data, painted.data)


def test_small_annotation_selects_one_object_and_stroke_selects_all_covered():
    objects = np.zeros((20, 60), int)
    for label, (left, width) in enumerate([(0, 9), (9, 2), (20, 5), (30, 6), (40, 7), (50, 4)], 1):
        objects[:10, left : left + width] = label
    spot, stroke = np.zeros((2, 20, 60), int)
    spot[:10, 5:11] = 1
    stroke[:6, 18:] = 1
    assert get_example_sizes(spot, objects) == [90]
    assert get_example_sizes(stroke, objects) == [40, 50, 60, 70]


def test_2d_annotation_in_volume_requires_object():
    objects, annotations = np.zeros((2, 6, 20, 20), int)
    objects[:, :8, :8] = annotations[3, :4, :4] = annotations[1:4, 15:, 15:] = 1
    assert get_example_sizes(annotations, objects) == [3 * 25, 6 * 64]
    annotations[1:3] = 0
    with pytest.raises(ValueError, match=r"\(3, 15, 15\) is flat"):
        get_example_sizes(annotations, objects)


def test_colours_of_equal_luminance_are_distinguished(photos):
    grass = photos["grass"][:18, :72] / 255
    hues = np.repeat([(1, 0.3, 0.5), (0.3, 0.51, 0.5)], 36, axis=0)
    image = Image(grass[..., None] * hues, rgb=True)
    tiles = Labels(np.kron([[1, 2, 3, 4]], np.ones((18, 18), int)))
    model = bt.layers.train(image, Labels(np.array([0, 1, 0, 2, 0])[tiles.data]))
    assert model.predict_objects(image.data, tiles.data) == {1: 1, 2: 1, 3: 2, 4: 2}
    result = bt.layers.classify(model, image, tiles, mark_unfamiliar=False)
    assert result.data[0, ::18].tolist() == [1, 1, 2, 2]


def test_existing_class_feature_is_preserved(classifier, photos):
    cells = Labels(np.ones((64, 64), int), features={"index": [1], "class": ["mine"]})
    for name in ("brick", "grass"):
        bt.layers.classify(classifier, Image(photos[name][:64, :64]), cells)
    assert cells.features.filter(like="class").iloc[0].tolist() == ["mine", "grass"]


@pytest.mark.parametrize("labels", [(1, 2), (7, 48), (60, 300)])
def test_colormap_matches_annotations_and_unfamiliar_is_grey(photos, labels):
    examples = [photos["brick"][:96, :96], photos["grass"][:96, :96]]
    model = bt.TextureClassifier().fit(examples, labels)
    tiles = Labels(np.kron([[1, 2, 3]], np.ones((96, 96), int)))
    result = bt.layers.classify(model, Image(np.hstack([*examples, 0 * examples[0]])), tiles)
    colours = result.colormap.map(result.data[0, ::96])
    np.testing.assert_allclose(colours[:2], tiles.colormap.map(np.array(labels)))
    np.testing.assert_allclose(colours[2], (0.85, 0.85, 0.85, 1))
