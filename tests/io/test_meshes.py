import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from synthetic_images import make_field

import napari_binatex as bt


@pytest.mark.parametrize("name", ["pores.stl", "pores.PLY"])
@pytest.mark.parametrize(("sigma", "tolerance"), [(3, 0.03), (0, 0.35)])
def test_mesh_is_closed_and_encloses_phase(tmp_path, name, sigma, tolerance):
    image = np.where(make_field(0, sigma, (20, 24, 28)) > -0.3, 3, 9)
    bt.write_mesh(tmp_path / name, image, 3, spacing=(2, 1, 0.5))
    mesh = trimesh.load_mesh(tmp_path / name)
    assert mesh.is_watertight
    assert mesh.is_winding_consistent
    assert mesh.volume == pytest.approx((image == 3).sum(), tolerance)
    assert_allclose(mesh.bounds, [[-0.25, -0.5, -1], [13.75, 23.5, 39]], atol=0.01)


@pytest.mark.parametrize(
    ("name", "shape", "pattern"),
    [("a.obj", (3, 3, 3), r"\.stl"), ("a.stl", (5, 5), "volume"), ("a.stl", (3, 3, 3), "no voxel")],
)
def test_invalid_input_writes_nothing(tmp_path, name, shape, pattern):
    with pytest.raises(ValueError, match=pattern):
        bt.write_mesh(tmp_path / name, np.zeros(shape))
    assert not any(tmp_path.iterdir())
