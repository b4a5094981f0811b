import dask.array as da
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import data

import napari_binatex as bt
from benchmarks import artifacts
from napari_binatex.microstructure import block_sampling


def make_blobs(shape, sigma, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return field / field.std()


def convert_to_kind(field, kind):
    if kind == "colour":
        return np.stack([field, -field, field**2], -1)
    return {"binary": field > 0.4, "phases": np.digitize(field, [-0.5, 0.6]), "grey": field}[kind]


@pytest.mark.parametrize("kind", ["binary", "phases", "grey", "colour"])
@pytest.mark.parametrize(("shape", "hole_size"), [((128, 128), 40), ((40, 40, 40), 18)])
def test_only_real_patch_is_accepted_as_fill(kind, shape, hole_size):
    image = convert_to_kind(make_blobs(shape, 1.5), kind)
    hole = np.zeros(shape, bool)
    hole[(slice(9, 9 + hole_size),) * len(shape)] = True
    options = {"channel_axis": -1} if kind == "colour" else {}

    def is_accepted(patch):
        filled = image.copy()
        filled[hole] = patch
        return bt.likeness(filled, filled, region=hole, other_region=~hole, **options).alike

    assert is_accepted(image[hole])
    assert not is_accepted(np.median(image[~hole], axis=0))
    assert not is_accepted(np.random.default_rng(0).permutation(image[hole]))
    assert not is_accepted(convert_to_kind(make_blobs(shape, 4), kind)[hole])


def test_result_is_symmetric_and_independent_of_codes_and_storage(gravel, field):
    result = bt.likeness(gravel, field[:150])
    assert not result.alike
    assert result.usual[0] < result.usual[1] < result.distance
    assert bt.likeness(field[:150], gravel).distance == pytest.approx(result.distance)
    for recoded in (gravel * np.uint8(255), (gravel + 1).astype(">u2"), da.from_array(gravel, 50)):
        assert bt.likeness(recoded, field[:150]) == result
    assert bt.likeness(gravel, gravel.copy()).distance == 0


def test_pixels_outside_region_are_ignored(gravel, hole):
    expected = bt.likeness(gravel, gravel.T, region=~hole)
    assert bt.likeness(np.where(hole, 7, gravel), gravel.T, region=~hole) == expected
    assert bt.likeness(np.where(hole, np.nan, gravel), gravel.T) == expected
    assert bt.likeness(np.ma.masked_array(gravel, hole), gravel.T) == expected


def test_volume_is_compared_with_section_in_three_orientations():
    section = make_blobs((160, 160), 2) > 0
    assert bt.likeness(make_blobs((48,) * 3, 2, seed=1) > 0, section).alike
    independent_planes = make_blobs((48,) * 3, (0, 2, 2)) > 0
    assert bt.likeness(independent_planes, section, ndim=2).alike
    result = bt.likeness(section, independent_planes, ndim=3)
    assert not result.alike
    assert "z cuts" in result.differs_in


def test_patterns_are_compared_at_the_same_physical_size():
    section = make_blobs((200, 200), 3) > 0
    anisotropic = make_blobs((96, 64, 64), 3, seed=1)[::3] > 0
    assert bt.likeness(anisotropic, section, spacing=(1.5, 0.5, 0.5)).alike
    assert not bt.likeness(anisotropic, section).alike
    coarse = make_blobs((300, 300), 3, seed=2)[::2, ::2] > 0
    assert bt.likeness(coarse, section, spacing=(2, 2), other_spacing=(1, 1)).alike
    assert not bt.likeness(coarse, section).alike


def test_small_offset_and_dtype_are_tolerated(photos):
    grass = photos["grass"][:128, :128]
    assert bt.likeness(grass, grass / 255).distance < 0.1
    assert bt.likeness(grass, grass + 8.0).alike
    assert bt.likeness(grass, grass + 60.0).differs_in == "brightness"


def test_misaligned_channels_are_rejected():
    stain = data.immunohistochemistry()[:128, :128]
    shifted = np.dstack([np.roll(stain[..., k], 40 * k, 0) for k in range(3)])
    result = bt.likeness(stain, shifted, channel_axis=-1)
    assert (result.alike, result.differs_in) == (False, "colours")


def test_heterogeneous_image_is_rejected(gravel):
    assert not bt.likeness(gravel, gravel & (np.arange(192) < 96)).alike


def test_thin_region_is_compared_by_values_only(gravel):
    lines = np.indices(gravel.shape)[0] % 20 == 0
    result = bt.likeness(gravel, gravel, region=lines, other_region=~lines)
    assert (result.alike, result.pattern_width) == (True, 1)
    assert not bt.likeness(gravel | lines, gravel, region=lines, other_region=~lines).alike


def test_periodic_and_constant_images_are_compared():
    stripes = np.indices((40, 41))[1] % 2
    assert bt.likeness(stripes, stripes[:33, 1:]).alike
    assert not bt.likeness(stripes, stripes.T).alike
    assert bt.likeness(np.ones((20, 20)), np.ones((40, 40))).alike
    assert not bt.likeness(np.zeros((40, 40)), np.ones((40, 40))).alike


@pytest.mark.parametrize(
    ("shape", "other_shape", "sigma"),
    [
        ((1, 1), (9, 9), 1),
        ((16, 16), (16, 16), 1),
        ((8, 8), (128, 128), 1),
        ((96, 96), (96, 96), 16),
        ((10, 10, 10), (10, 10, 10), 2),
    ],
)
def test_small_sample_is_inconclusive(shape, other_shape, sigma):
    other = make_blobs(other_shape, sigma) > 0
    result = bt.likeness(other[tuple(map(slice, shape))], other)
    assert (result.alike, result.conclusive) == (False, False)
    assert "too small" in result.differs_in
    assert "too small" in str(result)


def test_small_sample_can_be_rejected_against_large_one():
    noise = make_blobs((12, 12), 0) > 0
    result = bt.likeness(noise, make_blobs((128, 128), 3) > 0)
    assert (result.alike, result.conclusive) == (False, True)


def test_large_samples_resolve_porosity_difference():
    def make_rock(threshold, seed):
        return make_blobs((256, 256), 3, seed) > threshold

    for seed in range(3):
        rock = make_rock(0.84, seed)  # A porosity of 0.20; the threshold 1.13 gives 0.13.
        assert bt.likeness(rock, make_rock(0.84, seed + 10)).alike
        assert not bt.likeness(rock, make_rock(1.13, seed + 10)).alike


@pytest.mark.parametrize(
    ("shape", "grain_count", "gap_count"), [((256, 256), 150, 100), ((56, 56, 56), 40, 40)]
)
@pytest.mark.parametrize("render", [np.asarray, np.logical_not, artifacts.render_phases])
def test_fused_grains_are_rejected(shape, grain_count, gap_count, render):
    grains, other = (artifacts.make_polycrystal(shape, grain_count, seed) for seed in range(2))
    assert bt.likeness(render(grains), render(other)).alike
    result = bt.likeness(render(grains), render(artifacts.fuse_grains(other, gap_count)))
    assert (result.alike, result.differs_in) == (False, "connectivity")


@pytest.mark.parametrize("kind", ["binary", "phases", "grey", "colour"])
@pytest.mark.parametrize(("shape", "radius"), [((128, 128), 24), ((40, 40, 40), 10)])
def test_pasted_patch_is_rejected_for_its_seam(kind, shape, radius):
    image, other = (convert_to_kind(make_blobs(shape, 2, seed), kind) for seed in range(2))
    hole = np.linalg.norm(np.indices(shape) - shape[0] // 2, axis=0) < radius
    image[hole] = other[hole]
    options = {"channel_axis": -1} if kind == "colour" else {}
    result = bt.likeness(image, image, region=hole, other_region=~hole, **options)
    assert not result.alike
    assert "seam" in result.differs_in


def test_seam_is_tested_only_between_touching_regions_of_one_image(hole):
    original, other = (make_blobs(hole.shape, 2, seed) for seed in range(2))
    pasted = np.where(hole, other, original)
    expected = bt.likeness(pasted, pasted, region=hole, other_region=~hole)
    assert "seam" in expected.differs_in
    assert bt.likeness(pasted, pasted, region=~hole, other_region=hole) == expected
    assert (
        bt.likeness(da.from_array(pasted, 50), original, region=hole, other_region=~hole)
        == expected
    )
    assert bt.likeness(pasted, np.where(hole, np.nan, original), region=hole) == expected
    assert bt.likeness(other, original, region=hole, other_region=~hole).alike
    distant = ~ndimage.maximum_filter(hole, 3)
    assert bt.likeness(pasted, pasted, region=hole, other_region=distant).alike


def test_seam_is_found_in_sampled_blocks(monkeypatch):
    monkeypatch.setattr(block_sampling, "MAX_SAMPLE_SIZE", 128**2)
    monkeypatch.setitem(block_sampling._MAX_BLOCK_LENGTHS, 2, 48)
    original, other = (make_blobs((300, 400), 1.5, seed) > 0 for seed in range(2))
    left = np.indices(original.shape)[1] < 190
    assert bt.likeness(original, original, region=left, other_region=~left).alike
    joined = np.where(left, other, original)
    assert "seam" in bt.likeness(joined, joined, region=left, other_region=~left).differs_in


def test_large_image_is_sampled_over_full_extent(monkeypatch):
    monkeypatch.setattr(block_sampling, "MAX_SAMPLE_SIZE", 128**2)
    monkeypatch.setitem(block_sampling._MAX_BLOCK_LENGTHS, 2, 48)
    large = make_blobs((400, 410), 1.5) > 0
    small = make_blobs((100, 100), 1.5, seed=1) > 0
    assert bt.likeness(da.from_array(large, 90), small).alike
    large[200:] = False
    assert not bt.likeness(large, small[::-1] | small).alike


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"region": np.zeros((20, 20))}, "no known pixels"),
        ({"other_region": np.ones((5, 5))}, "other region has shape"),
        ({"ndim": 3}, "needs a volume"),
        ({"spacing": (1, 0)}, "positive numbers"),
        ({"other_spacing": (1, 1)}, "needs spacing"),
        ({"kind": "phases"}, "At most 64 phases"),
    ],
)
def test_invalid_options_raise(options, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        bt.likeness(make_blobs((20, 20), 1), make_blobs((20, 20), 2), **options)


def test_berea_matches_itself_but_not_other_rocks(shared):
    slices = tifffile.imread(shared / "volumes/berea.tif", key=range(0, 400, 40))[:, :256, :256]
    assert sum(bt.likeness(a, b).alike for a, b in zip(slices, slices[3:], strict=False)) >= 6
    for name in ("carbonate", "sandstone"):
        assert not bt.likeness(
            slices[5], np.asarray(Image.open(shared / f"binary/{name}.png"))
        ).alike


def test_single_plane_stack_is_treated_as_section(gravel, field):
    assert bt.likeness(gravel[None], field) == bt.likeness(gravel, field)


def test_slab_is_not_rejected_for_having_few_vertical_patterns():
    slab = np.zeros((24, 40, 40), bool)
    slab[10:13] = True
    for seed in range(6):
        volume = make_blobs(slab.shape, 1.5, seed) > 0
        result = bt.likeness(volume, volume, region=slab, other_region=~slab)
        assert result.alike or "z cuts" not in result.differs_in
