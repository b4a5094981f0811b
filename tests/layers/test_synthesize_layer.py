import re

import dask.array as da
import numpy as np
import pytest
from napari.layers import Image, Labels, Points
from numpy.testing import assert_allclose, assert_array_equal

import napari_binatex as bt
from examples import walker_lake

SMALL_SHAPE = (10, 12, 14)


@pytest.fixture
def grey(photos):
    return photos["gravel"][:48, :48]


def write_gslib(path, header, values):
    """Write values that run x fastest, then y from the south, then z."""
    path.write_text(f"{header}\n1\nfacies\n" + "\n".join(map(str, values.ravel())))
    return path


def test_result_preserves_values_colours_and_layer_type(grey, photos):
    colour = np.dstack([photo[:48, :48] for photo in photos.values()])
    result = bt.layers.synthesize(Image(colour), (20, 24), count=2, rng=0)
    assert result.rgb
    assert_array_equal(
        result.data, bt.synthesize(colour, (20, 24), count=2, channel_axis=-1, rng=0)
    )
    assert bt.layers.synthesize(Image(colour), (3, 9, 9)).data.shape == (3, 9, 9, 3)
    result = bt.layers.synthesize(Image(grey / 2, colormap="magma"), rng=0)
    assert result.colormap.name == "magma"
    assert_array_equal(result.data, bt.synthesize(grey / 2, grey.shape, rng=0))
    result = bt.layers.synthesize(Labels(grey // 16 * 3), rng=0)
    assert isinstance(result, Labels)
    assert_array_equal(result.data, bt.synthesize(grey // 16 * 3, grey.shape, kind="phases", rng=0))


def test_two_values_are_preserved_unless_binarized(gravel):
    example = Image(np.where(gravel[:48, :48], 9, 4))
    expected = bt.synthesize(example.data, (48, 48), rng=0)
    assert_array_equal(bt.layers.synthesize(example, rng=0).data, np.where(expected, 9, 4))
    binary = bt.layers.synthesize(example, foreground=bt.layers.Foreground(), rng=0)
    assert_array_equal(binary.data, expected)


@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
def test_volume_exemplar_gives_volume_with_its_spacing(phases_3d, to_array):
    example = Image(to_array(phases_3d), scale=(2, 1, 1), translate=(5, 6, 7), units="um")
    result = bt.layers.synthesize(example, rng=0)
    assert_array_equal(
        result.data, bt.synthesize(phases_3d, phases_3d.shape, spacing=(2, 1, 1), rng=0)
    )
    assert_array_equal(result.extent.world, example.extent.world)
    assert result.units == example.units


def test_time_series_uses_displayed_frame_only(viewer, phases_3d):
    time_series = viewer.add_image(phases_3d, axis_labels=("t", "y", "x"))
    viewer.dims.set_current_step(0, 3)
    assert_array_equal(
        bt.layers.synthesize(time_series, rng=0).data, bt.synthesize(phases_3d[3], (24, 24), rng=0)
    )
    viewer.layers.clear()
    volumes = viewer.add_image(np.stack([phases_3d, phases_3d + 10]))
    viewer.dims.set_current_step(0, 1)
    result = bt.layers.synthesize(volumes, SMALL_SHAPE, rng=0)
    assert (result.data.min(), result.metadata["note"]) == (10, " Used volume 1 only.")


def test_2d_exemplar_gives_aligned_volume_of_cubic_voxels(phases_3d):
    example = Image(phases_3d[0], scale=(0.4, 0.4), translate=(6, 7), rotate=30, units="um")
    result = bt.layers.synthesize(example, SMALL_SHAPE, count=2, rng=0)
    assert_array_equal(result.data, bt.synthesize(phases_3d[0], SMALL_SHAPE, count=2, rng=0))
    assert_allclose(result.data_to_world((1, 5, 3, 4)), (1, 2, *example.data_to_world((3, 4))))
    assert result.axis_labels[:2] == ("realisation", "z")
    assert result.units[1:] == (example.units[0],) * 3


def test_sections_determine_depth_and_depth_spacing(phases_3d):
    sections = phases_3d[0], phases_3d[:, 0], phases_3d[:, :, 0]
    layers = Image(sections[0], scale=(2, 2)), *(Image(cut, scale=(4, 2)) for cut in sections[1:])
    result = bt.layers.synthesize(bt.Sections(*layers), rng=0)
    expected = bt.synthesize(bt.Sections(*sections), phases_3d.shape, spacing=(2, 1, 1), rng=0)
    assert_array_equal(result.data, expected)
    assert result.scale.tolist() == [4, 2, 2]


def test_sections_from_grids_are_flipped_to_volume_orientation(phases_3d, tmp_path):
    sections = phases_3d[0], phases_3d[:, 0], phases_3d[:, :, 0]
    files = [
        write_gslib(tmp_path / "xy.gslib", "24 24 1", sections[0][::-1]),
        write_gslib(tmp_path / "xz.gslib", "24 1 16", sections[1]),
        write_gslib(tmp_path / "yz.gslib", "1 24 16", sections[2][:, ::-1]),
    ]
    result = bt.layers.synthesize(
        bt.Sections(*(bt.layers.read(f)[0] for f in files)), SMALL_SHAPE, rng=0
    )
    assert_array_equal(result.data, bt.synthesize(bt.Sections(*sections), SMALL_SHAPE, rng=0))


@pytest.mark.parametrize("dimensions", ["24 24 1", "24 1 24", "1 24 24", "24 6 4"])
def test_saved_results_preserve_grid_origin_and_cell_size(phases_3d, tmp_path, dimensions):
    path = write_gslib(tmp_path / "in.gslib", f"{dimensions} 10 10 2 5000 2000 -300", phases_3d[0])
    grid = bt.read_grid(path)
    assert grid.origin is not None
    (layer,) = bt.layers.read(path)
    hole = bt.layers.new_mask(layer)
    hole.data[..., 2:4, 9:13] = 1
    realisations = bt.layers.synthesize(layer, count=2)
    for result in (
        *bt.layers.inpaint(layer, hole, uncertainty=True, draws=2),
        bt.layers.synthesize(layer),
        *bt.layers.summarize(realisations),
    ):
        bt.layers.write_layer(tmp_path / "out.gslib", result)
        saved = bt.read_grid(tmp_path / "out.gslib")
        assert (saved.origin, saved.cell_size) == (grid.origin, grid.cell_size)
        assert saved.section == grid.section
        assert_allclose(*saved.variables.values(), result.data, atol=1e-6)


@pytest.mark.parametrize(
    ("dimensions", "index"),
    [("24 24 1", np.s_[0]), ("24 1 24", np.s_[::-1, -1]), ("1 24 24", np.s_[::-1, ::-1, 0])],
)
def test_volume_extruded_from_any_section_is_saved_as_volume(
    phases_3d, tmp_path, dimensions, index
):
    path = write_gslib(tmp_path / "in.gslib", f"{dimensions} 5 5 5 5000 2000 -300", phases_3d[0])
    result = bt.layers.synthesize(bt.layers.read(path)[0], (4, 24, 24))
    bt.layers.write_layer(tmp_path / "out.gslib", result)
    saved = bt.read_grid(tmp_path / "out.gslib")
    assert (saved.origin, saved.cell_size) == (bt.read_grid(path).origin, (5, 5, 5))
    (volume,) = saved.variables.values()
    assert_array_equal(volume[index], result.data[0])


def test_realisations_round_trip_through_tiff(grey, tmp_path):
    result = bt.layers.synthesize(Image(grey, scale=(2, 2), units="um"), (20, 20), count=5)
    bt.layers.write_layer(tmp_path / "made.tif", result)
    (saved,) = bt.layers.read(tmp_path / "made.tif")
    assert_array_equal(saved.data, result.data)
    assert (saved.axis_labels[0], saved.scale.tolist()) == ("t", [1, 2, 2])


def test_3d_wells_on_grid_from_origin_and_cell_size(phases_3d, tmp_path):
    (tmp_path / "wells.csv").write_text(
        "x,y,z,facies\n5000,2000,-300,mud\n5035,2115,-281,sand\n5135,2055,-291,silt\n"
    )
    wells = bt.layers.read_points(tmp_path / "wells.csv")
    result = bt.layers.synthesize(
        Image(phases_3d),
        SMALL_SHAPE,
        origin=(5000, 2000, -300),
        cell_size=(10, 10, 2),
        known=wells,
        facies={"mud": 0, "silt": 1, "sand": 2},
        count=3,
    )
    assert result.data[:, [0, 9, 4], [11, 0, 6], [0, 3, 13]].tolist() == [[0, 2, 1]] * 3
    assert "sizes differ" in result.metadata["note"]
    bt.layers.write_layer(tmp_path / "made.gslib", result)
    saved = bt.read_grid(tmp_path / "made.gslib")
    assert (saved.origin, saved.cell_size) == ((5000, 2000, -300), (10, 10, 2))
    assert_array_equal(*saved.variables.values(), result.data)


@pytest.mark.parametrize("invalid", [{"origin": (1,)}, {"cell_size": (0, 1)}, {"origin": "here"}])
def test_invalid_origin_or_cell_size_raises(grey, invalid):
    with pytest.raises(ValueError, match="must be"):
        bt.layers.synthesize(Image(grey), **invalid)


def test_like_overrides_exemplar_grid(phases_3d):
    for shape in (SMALL_SHAPE, SMALL_SHAPE[1:]):
        grid = Labels(np.zeros(shape, int), scale=[3] * len(shape), translate=shape)
        result = bt.layers.synthesize(Image(phases_3d), like=grid)
        assert result.data.shape == shape
        assert_array_equal(result.extent.world, grid.extent.world)


def test_shares_refer_to_result_values(grey):
    result = bt.layers.synthesize(Image(grey // 80 * 5), shares={10: 0.4}, rng=0)
    assert np.mean(result.data == 10) == pytest.approx(0.4, abs=0.01)
    for example in (grey, (grey > 120) + 1):
        dark = bt.layers.Foreground(dark=True)
        result = bt.layers.synthesize(Image(example), shares={1: 0.3}, foreground=dark, rng=0)
        assert result.data.mean() == pytest.approx(0.3, abs=0.01)


def test_invalid_source_or_known_cells_raise(grey):
    with pytest.raises(TypeError, match="For arrays"):
        bt.layers.synthesize(grey, (9, 9))
    with pytest.raises(ValueError, match="no values"):
        bt.layers.synthesize(Image(grey // 80), known=Points([(1, 1)]))
    with pytest.raises(ValueError, match="Make it binary"):
        bt.layers.synthesize(Image(grey), known=Labels(np.eye(9, dtype=int)))


def test_walker_lake_example(shared, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    walker_lake.main(shared / "walker_lake", count=3)
    # Random labels match in a third of the cells, and the nearest sample in 45%.
    assert int(re.search(r"(\d+)%", capsys.readouterr().out)[1]) >= 39
    probabilities = [bt.read_grid(f"probability_{k}.gslib").variables.values() for k in range(3)]
    assert_allclose(sum(next(iter(one)) for one in probabilities), np.ones((300, 260)), atol=1e-5)


def test_image_with_ten_codes_is_synthesized_and_summarized_as_phases():
    codes = np.arange(10, 101, 10, dtype=np.uint8)
    grains = np.random.default_rng(0).choice(codes, (8, 8)).repeat(6, 0).repeat(6, 1)
    wells = Points([(4.8, 5), (5, 5), (5.2, 5)], features={"value": [10, 100, 100]})
    result = bt.layers.synthesize(Image(grains), known=wells, pool_wells=True, count=2, rng=0)
    assert result.metadata["phases"] == tuple(codes)
    assert np.isin(result.data, codes).all()
    assert result.data[:, 5, 5].tolist() == [100, 100]
    *probabilities, _ = bt.layers.summarize(Image(np.stack([grains, grains.T])))
    assert [layer.metadata["phase"] for layer in probabilities] == codes.tolist()
