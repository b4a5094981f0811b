import numpy as np
from synthetic_images import make_field

from napari_binatex.core.sampling import Sample
from napari_binatex.synthesis.patchmatch.exemplar import Exemplar, ExemplarSection
from napari_binatex.synthesis.patchmatch.optimisation import PatchOptimiser
from napari_binatex.synthesis.patchmatch.reconstruction import reconstruct_values

FIELD = make_field(0, 4, (128, 128))


def get_uniform_weights(_section, pixels):
    return np.ones(pixels.shape[1])


def create_optimiser(example, kind, image, free):
    exemplar = Exemplar([ExemplarSection(Sample.from_channels([example]))], kind, (1, 1, 1))
    return PatchOptimiser(exemplar, Sample.from_channels([image], ~free), free[None])


def reconstruct(optimiser, shift=None, jitter=0):
    """Optimise; with `shift`, replace the matches by that translation plus random `jitter`."""
    rng = np.random.default_rng(0)
    fields = optimiser.find_matches(get_uniform_weights, rng)
    if shift is not None:
        (field,) = fields
        offsets = (
            rng.integers(-jitter, jitter + 1, (len(field.nodes), 2)) @ field.patch_index.strides[2:]
        )
        field.matches[field.nodes] = (
            field.compute_identity_matches(np.array([0, shift, shift])) + offsets
        )
    return reconstruct_values(optimiser, fields, get_uniform_weights, rng)[0, 0]


def test_hole_in_crop_of_exemplar_is_restored():
    crop = FIELD[30:78, 40:88]
    free = np.pad(np.ones((10, 10), bool), 19)
    values = reconstruct(create_optimiser(FIELD, "grey", crop * ~free, free))
    assert abs(values - crop)[free].mean() < 0.15


def test_fill_follows_offset_of_known_pixels():
    crop = FIELD[30:78, 30:78] + 2
    free = np.pad(np.ones((24, 24), bool), 12)
    values = reconstruct(create_optimiser(FIELD, "grey", crop, free), shift=30)
    assert abs(values - crop).max() < 1  # A plain copy would be off by 2.


def test_seams_between_incoherent_grey_patches_are_blended():
    optimiser = create_optimiser(FIELD, "grey", FIELD[:64, :64], np.ones((64, 64), bool))
    values = reconstruct(optimiser, shift=30, jitter=3)
    assert abs(np.diff(values)).mean() < 1.15 * abs(np.diff(FIELD[30:94, 30:94])).mean()


def test_boundaries_between_incoherent_phase_patches_are_refined():
    image = FIELD > 0
    optimiser = create_optimiser(image, "phases", image[:64, :64], np.ones((64, 64), bool))
    values = reconstruct(optimiser, shift=30, jitter=3)
    assert np.diff(values).mean() < 1.3 * np.diff(image[30:94, 30:94]).mean()
