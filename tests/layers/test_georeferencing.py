import numpy as np
import pytest
from napari.layers import Image

import napari_binatex as bt


@pytest.mark.parametrize(
    "placement",
    [
        {"scale": (-25, 25), "translate": (1000, 0)},
        {"scale": (2, 2), "rotate": 180},
        {"affine": [[5, 0, 70], [0, 5, -20], [0, 0, 1]]},
    ],
)
def test_saved_grid_keeps_world_coordinates(gravel, tmp_path, placement):
    layer = Image(gravel[:20, :30], **placement)
    bt.layers.write_binary(tmp_path / "a.asc", layer)
    (restored,) = bt.layers.read(tmp_path / "a.asc")
    for cell, value in np.ndenumerate(layer.data):
        position = restored.world_to_data(layer.data_to_world(cell))
        assert restored.data[*np.rint(position).astype(int)] == value
    with pytest.raises(ValueError, match="rotation"):
        bt.layers.write_binary(tmp_path / "a.asc", Image(gravel, rotate=90))
