import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.linear_model import LogisticRegression

import napari_binatex as bt
from napari_binatex.autologistic.fit_options import FIT_METHODS
from napari_binatex.autologistic.neighbourhoods import DESIGN

BETA = (1.5, -1, -0.5, 0.4, -0.2)
ENCODINGS = {
    "0/1": lambda x: x.astype(int),
    "0/255": lambda x: x * np.uint8(255),
    "1/2": lambda x: x + 1,
    "-1/+1": lambda x: 2 * x.astype(np.int8) - 1,
    "float": lambda x: x * np.float32(0.3),
    "Pillow": lambda x: np.asarray(Image.fromarray(x)),
    "big-endian": lambda x: x.astype(">u2"),
    "Fortran": np.asfortranarray,
    "strided": lambda x: x.repeat(2, 1)[:, ::2],
}


def test_fit_matches_reference_values_on_mrf2d_field(shared):
    image = np.loadtxt(shared / "oracles" / "mrf2d_field.txt")
    fitted = bt.fit(image, prior_sd=None)
    assert (fitted.totals.sum(), fitted.ones.sum()) == (19908, 7894)
    assert fitted.totals[[0, 1, 27, 80]].tolist() == [854, 623, 712, 92]
    assert fitted.ones[[0, 1, 27, 80]].tolist() == [140, 139, 242, 69]
    assert_allclose(fitted.beta, [1.546348, -1.000080, -0.491374, 0.389950, -0.240650], atol=1e-6)
    for method, beta in {
        "derin-elliott": [1.521791, -0.984679, -0.483732, 0.408305, -0.248369],
        "borges": [1.536416, -0.987501, -0.486581, 0.381858, -0.240667],
    }.items():
        assert_allclose(bt.fit(image, method=method).beta, beta, atol=1e-6)
    assert bt.texture_distance(image, image.T) == pytest.approx(1.309718)


@pytest.mark.parametrize("direction", [1, 2, 3, 4])
def test_fit_recovers_each_direction(direction):
    beta = np.array([1.2, 0, 0, 0, 0])
    beta[direction] = -1.2
    image = bt.synthesize(beta, (256, 256), rng=direction)
    assert_allclose(bt.fit(image).beta, beta, atol=0.08)
    agreement = [(image == np.roll(image, step, (0, 1))).mean() for step in oracles.PAIR_OFFSETS]
    assert np.argmax(agreement) == direction - 1


@pytest.mark.parametrize("method", FIT_METHODS)
def test_every_estimator_recovers_beta(method):
    assert_allclose(
        bt.fit(bt.synthesize(BETA, (400, 400), rng=0), method=method, rng=0).beta, BETA, atol=0.07
    )


@pytest.mark.parametrize("method", ["newton", "bfgs", "annealing"])
def test_likelihood_methods_agree_with_logistic_regression(gravel, method):
    fitted = bt.fit(gravel, method=method, prior_sd=3, rng=0)
    reference = LogisticRegression(C=9, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    reference.fit(
        np.vstack([DESIGN, DESIGN]),
        [0] * 81 + [1] * 81,
        np.r_[fitted.ones, fitted.totals - fitted.ones],
    )
    assert_allclose(fitted.beta, reference.coef_[0], atol=0.01 if method == "annealing" else 1e-4)


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_results_are_independent_of_binary_encoding(gravel, hole, encode):
    image = encode(gravel)
    assert_array_equal(bt.fit(image).beta, bt.fit(gravel).beta)
    filled = bt.inpaint(image, hole, rng=0)
    assert filled.dtype == image.dtype
    assert_array_equal(filled, encode(bt.inpaint(gravel, hole, rng=0)))


def test_fit_ignores_invalid_pixels(gravel, hole):
    expected = bt.fit(gravel, ~hole).totals
    assert_array_equal(bt.fit(np.where(hole, 7, gravel), ~hole).totals, expected)
    assert_array_equal(bt.fit(np.where(hole, np.nan, gravel)).totals, expected)
    assert_array_equal(bt.fit(np.ma.masked_array(gravel, hole)).totals, expected)


@pytest.mark.parametrize(
    "pattern",
    [lambda y, x: 0 * x, lambda y, x: x % 2, lambda y, x: (x + y) % 2, lambda y, x: y // 3 % 2],
)
@pytest.mark.parametrize("prior_sd", [10, None])
def test_regular_patterns_are_separated_but_finite(pattern, prior_sd):
    fitted = bt.fit(np.fromfunction(pattern, (30, 30), dtype=int), prior_sd=prior_sd, errors=True)
    assert fitted.separated
    assert np.isfinite(fitted.beta).all()
    assert np.isnan(fitted.stderr).all()


def test_separated_depends_only_on_counts(field):
    assert not bt.fit(field).separated
    majority = (DESIGN[:, 1:].sum(1) > 4).astype(int)
    assert bt.Fit(np.zeros(5), majority, np.ones(81, int)).separated
    shuffled = np.random.default_rng(0).permutation(majority)
    assert not bt.Fit(np.zeros(5), shuffled, np.ones(81, int)).separated


def test_constant_image_is_foreground_if_nonzero():
    assert bt.fit(np.full((5, 5), -3)).ones[80] == 9
    assert bt.fit(np.zeros((5, 5))).totals[0] == 9


def test_confidence_intervals_have_nominal_coverage():
    fits = [
        bt.fit(image, errors=True) for image in bt.synthesize(BETA, (128, 128), count=300, rng=0)
    ]
    coverage = np.mean([abs(fitted.beta - BETA) <= 1.96 * fitted.stderr for fitted in fits], 0)
    assert ((coverage >= 0.92) & (coverage <= 0.98)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bt.fit(np.arange(25).reshape(5, 5)), "0, 1, 2.*binarize"),
        (lambda: bt.fit(np.ones((2, 9))), r"3×3.*\(2, 9\)"),
        (lambda: bt.fit(np.ones((5, 5)), np.ones((5, 6))), r"\(5, 6\).*\(5, 5\)"),
        (lambda: bt.fit(np.ones((5, 5)), np.eye(5)), "nothing to learn"),
        (lambda: bt.fit(np.ones((8, 8, 3))), "channel_axis"),
        (lambda: bt.fit(np.ones((5, 5)), method="borges"), "five parameters"),
        (lambda: bt.fit(np.ones((5, 5)), method="derin-elliott"), "five parameters"),
        (lambda: bt.fit(np.ones((5, 5)), method="borges", errors=True), "no standard errors"),
        (lambda: bt.fit(np.ones((5, 5)), method="Newton"), "'newton'"),
        (lambda: bt.fit(np.ones((5, 5)), prior_sd=0), "prior_sd must be a positive"),
        (lambda: bt.tx((1, 1, -2, 2)), "five finite"),
        (lambda: bt.tx((1, 1, 1, 1, np.nan)), "five finite"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_background_only_region_has_no_foreground_counts(gravel, hole, encode):
    assert bt.fit(encode(gravel & ~hole), hole).ones.sum() == 0
