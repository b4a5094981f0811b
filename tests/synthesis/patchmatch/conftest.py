import numpy as np
import pytest

from napari_binatex.synthesis.patchmatch.exemplar import PatchIndex
from napari_binatex.synthesis.patchmatch.nnf import Canvas, KnownFeatures, NearestNeighbourField


@pytest.fixture(
    params=[((1, 26, 31), (1, 8, 8)), ((1, 30, 27), (1, 5, 12)), ((13, 14, 15), (6, 6, 6))]
)
def source(request):
    """Random features with two channels, and a patch index of them."""
    shape, patch_shape = request.param
    features = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    return features, PatchIndex(features, np.ones(shape, bool), patch_shape)


@pytest.fixture
def nnf(source, monkeypatch):
    """A field with random matches, on a canvas of several chunks that is the source with a hole."""
    monkeypatch.setattr("napari_binatex.synthesis.patchmatch.nnf._CHUNK_SIZE", 500)
    features, patch_index = source
    free = np.zeros(features.shape[1:], bool)
    free[
        *(slice(length // 2 - length // 6, length // 2 + length // 6 + 1) for length in free.shape)
    ] = True
    known = KnownFeatures(features, np.float32(~free))
    field = NearestNeighbourField(
        Canvas(2, free, known, patch_index.patch.shape - 1, False), patch_index
    )
    field.matches[field.nodes] = np.random.default_rng(1).choice(
        patch_index.candidates, len(field.nodes)
    )
    return field


@pytest.fixture
def patch_boxes():
    """A function that lists the box of each node's patch on the canvas, and that of its match."""

    def list_boxes(field):
        def to_boxes(positions, shape):
            corners = np.transpose(np.unravel_index(positions, shape))
            return [
                tuple(map(slice, corner, corner + field.patch_index.patch.shape))
                for corner in corners
            ]

        sources = to_boxes(field.matches[field.nodes], field.patch_index.shape)
        return list(zip(to_boxes(field.corners, field.canvas.shape), sources, strict=True))

    return list_boxes
