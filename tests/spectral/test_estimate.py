import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from optax.projections import projection_simplex

import jhmm
from jhmm.bases import Cosine, Histogram, PiecewisePolynomial, Product, Trigonometric, Wavelet
from jhmm.spectral import Moments, algebra, estimate, moments
from tests.spectral.chains import STICKY, THREE, coefficients, densities, path, simulate

METHODS = ["paper", "stable", "least_squares"]
BINS, WAVES = Histogram(12), Cosine(6)
STATES, Y = simulate(STICKY, 30_000)


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the data cannot identify")
        return estimate(*arguments, **options)


def assert_valid(model, low, high):
    assert model.transition.min() > 0
    np.testing.assert_allclose(np.sum(model.transition, 1), 1, atol=1e-6)
    grid = low + (high - low) * (np.arange(30_000) + 0.5) / 30_000
    log_densities = np.asarray(model.log_emissions(grid), float)
    assert np.isfinite(log_densities).all()
    np.testing.assert_allclose(np.exp(log_densities).mean(0) * (high - low), 1, atol=0.02)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("basis", [BINS, Trigonometric(12), PiecewisePolynomial(4, 2)], ids=repr)
@pytest.mark.parametrize(
    "transition", [THREE, np.array([[0.1, 0.9, 0], [0, 0.2, 0.8], [0.7, 0, 0.3]])], ids=["sticky", "cycle"]
)
def test_exact_moments_give_the_parameters(method, basis, transition):
    true = coefficients(basis, 3)
    found = estimate(Moments.exact(true, transition, basis), 3, method=method, seed=1)
    tolerance = 2e-4 if method == "least_squares" else 1e-9
    assert found.ok and found.rank == 3
    np.testing.assert_allclose(found.coefficients, true, atol=tolerance)
    np.testing.assert_allclose(found.transition, transition, atol=tolerance)
    np.testing.assert_allclose(found.stationary @ transition, found.stationary, atol=tolerance)


def test_paper_is_algorithm_one_as_written():
    found, inv = moments(simulate(THREE, 30_000)[1], BINS), np.linalg.inv
    U = np.linalg.svd(found.P)[2][:3].T
    B = [inv(U.T @ found.P @ U) @ U.T @ found.M[:, b] @ U for b in range(12)]
    q, r = np.linalg.qr(np.float64(jax.random.normal(jax.random.key(4), (32, 3), np.float32)[:3]))
    theta = q * np.sign(np.diag(r))
    C = [sum((U @ theta)[b, x] * B[b] for b in range(12)) for x in range(3)]
    R = np.linalg.eig(C[0])[1]
    expected = U @ theta @ np.array([np.diag(inv(R) @ C[x] @ R) for x in range(3)])
    expected = expected[:, np.argsort((np.arange(12) + 0.5) @ expected)]
    law = inv(U.T @ expected) @ U.T @ found.L
    rough = inv(U.T @ expected @ np.diag(law)) @ U.T @ found.N @ U @ inv(expected.T @ U)
    result = estimate(found, 3, method="paper", seed=4)
    np.testing.assert_allclose(result.coefficients, expected, atol=1e-9)
    np.testing.assert_allclose(result.transition, jax.vmap(projection_simplex)(rough), atol=1e-6)


def test_rows_go_to_the_nearest_point_of_the_simplex():
    rows = np.random.default_rng(0).normal(size=(50, 4))
    np.testing.assert_allclose(algebra.onto_simplex(rows), jax.vmap(projection_simplex)(rows), atol=1e-6)


def test_each_method_improves_on_the_one_before():
    true, errors = coefficients(BINS, 3), []
    for seed in range(8):
        found = moments(simulate(THREE, 30_000, seed)[1], BINS)
        errors.append([np.linalg.norm(quietly(found, 3, method=m).coefficients - true) for m in METHODS])
    paper, stable, least_squares = np.mean(errors, axis=0)
    assert least_squares < stable < paper / 1.5 and least_squares < 0.15


@pytest.mark.parametrize("method", METHODS)
def test_data_moments_jit_and_vmap_agree(method):
    batch = Y.astype(np.float32).reshape(3, -1)
    batched = jax.jit(jax.vmap(lambda y: estimate(y, 2, WAVES, method=method)))(batch)
    assert batched.ok.all()
    for row, y in enumerate(batch):
        for found in estimate(y, 2, WAVES, method=method), estimate(moments(y, WAVES), 2, method=method):
            np.testing.assert_allclose(batched.coefficients[row], found.coefficients, atol=2e-3)
            np.testing.assert_allclose(batched.transition[row], found.transition, atol=2e-3)


@pytest.mark.parametrize("method", METHODS)
def test_gradient_in_the_observations_matches_differences(method):
    def summary(y):
        found = estimate(y, 2, WAVES, method=method)
        return found.transition[0, 1] + found.coefficients[2, 1]

    y = np.where(np.arange(5000) == 17, np.nan, Y[:5000])
    gradient = np.asarray(jax.jit(jax.grad(summary))(y))
    direction = np.nan_to_num(np.sign(gradient) * y * (1 - y))
    difference = (summary(y + 0.002 * direction) - summary(y - 0.002 * direction)) / 0.004
    assert gradient[17] == 0 and gradient @ direction == pytest.approx(difference, rel=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_every_product_is_at_full_precision_on_a_gpu(method):
    traced = jax.jit(lambda y: estimate(y, 2, WAVES, method=method)).trace(jnp.zeros(100))
    products = re.findall(r"dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("method", ["stable", "least_squares"])
def test_a_large_basis_needs_no_cube(method):
    y = np.tile(Y, 4)
    found = estimate(y, 2, Histogram(512), method=method)
    assert found.ok and found.coefficients.shape == (512, 2)
    coarse = found.coefficients.reshape(8, 64, 2).sum(1) / 8
    np.testing.assert_allclose(coarse, coefficients(Histogram(8), 2), atol=0.12)


@pytest.mark.parametrize("method", METHODS)
def test_the_model_smooths_like_the_truth(method):
    model = estimate(Y, 2, BINS, method=method).to_model()
    assert_valid(model, 0, 1)
    true = jhmm.smooth(np.array([0.6, 0.4]), STICKY, np.log(densities(Y, 2))).probs
    assert np.abs(model.smooth(Y).probs - np.asarray(true)).mean() < (0.06 if method == "paper" else 0.025)


@pytest.mark.parametrize("method", ["stable", "least_squares"])
def test_a_basis_much_wider_than_the_data_does_no_harm(method):
    found = estimate(Y, 2, Cosine(30, -1.0, 2.0), method=method)
    np.testing.assert_allclose(found.transition, STICKY, atol=0.03)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e9), (-1e12, 0)])
def test_the_default_basis_serves_any_scale(scale, offset):
    plain, y = estimate(Y, 2), Y * scale + offset
    found = estimate(pd.DataFrame({"level": y}), 2)
    order = [0, 1] if scale > 0 else [1, 0]
    np.testing.assert_allclose(found.transition[order][:, order], plain.transition, atol=0.005)
    np.testing.assert_allclose(plain.transition, STICKY, atol=0.03)
    model = found.to_model()
    assert model.names == ("level",)
    assert np.abs(model.smooth(y).probs[:, order] - plain.to_model().smooth(Y).probs).mean() < 0.01


def test_the_default_basis_grows_with_the_data_and_shrugs_off_a_wild_value():
    sizes = [estimate(Y[:length], 2).basis.size for length in (500, 30_000)]
    assert 4 <= sizes[0] < sizes[1] < 80
    model = estimate(np.r_[Y, 1e12], 2).to_model()
    assert (model.smooth(Y).probs.argmax(1) == STATES).mean() > 0.85


def test_two_channels_and_wavelets():
    y = np.stack([np.random.default_rng(1).beta(2, 2, len(Y)), Y], axis=1)
    for basis in None, Product(Histogram(2), Wavelet(3, "db3")):
        found = estimate(y, 2, basis)
        np.testing.assert_allclose(np.sort(found.transition.diagonal()), [0.7, 0.8], atol=0.04)
        right = (found.to_model().smooth(y).probs.argmax(1) == STATES).mean()
        assert max(right, 1 - right) > 0.85


def flat_rows(seed):
    """Three states, of which two lead on alike, so that Q has rank 2."""
    return simulate(np.array([[0.8, 0.1, 0.1], [0.1, 0.45, 0.45], [0.1, 0.45, 0.45]]), 20_000, seed)[1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("y", "size", "reason"),
    [
        (np.random.default_rng(0).permutation(Y), 2, "independent draws"),
        (np.full(500, 0.3), 2, "independent draws"),
        (flat_rows(0), 3, "rank 2.*rank-deficient"),
        (Y, 3, "rank 2.*fewer states"),
        (Y[:3], 2, "too few points"),
        (Y[:40], 3, "too few points"),
    ],
    ids=["shuffled", "constant", "deficient", "spare", "three", "forty"],
)
def test_unidentifiable_data_says_why_and_still_gives_a_model(method, y, size, reason):
    with pytest.warns(UserWarning, match=reason):
        found = estimate(y, size, BINS, method=method)
    assert not found.ok and re.search(reason, str(found))
    assert np.isfinite(found.coefficients).all() and np.isfinite(found.stationary).all()
    assert_valid(found.to_model(), 0, 1)


def test_noise_seldom_passes_for_a_state():
    rngs = map(np.random.default_rng, range(30))
    assert sum(quietly(rng.lognormal(size=3000), 2).ok for rng in rngs) <= 1
    assert sum(quietly(flat_rows(seed), 3, BINS).ok for seed in range(10)) == 0


def test_failure_shows_in_ok_under_jit():
    run = jax.jit(lambda y: estimate(y, 2, BINS))
    bad = np.random.default_rng(0).permutation(Y), np.r_[Y[1:], 2.0], np.full(len(Y), np.nan)
    assert run(Y).ok
    for found in map(run, bad):
        assert not found.ok and found.reason
        assert np.isfinite(found.coefficients).all() and np.isfinite(found.transition).all()


def test_complex_eigenvalues_give_a_real_basis_and_no_gap():
    vectors, gap = algebra.eigenvectors(np.array([[1.0, -2.0], [2.0, 1.0]]))
    assert gap == 0 and vectors.dtype == float and abs(np.linalg.det(vectors)) > 0.5


@pytest.mark.parametrize("method", METHODS)
def test_one_state_is_the_marginal(method):
    y = np.random.default_rng(0).beta(2, 5, 30_000)
    found = estimate(y, 1, WAVES, method=method)
    assert found.ok and found.transition.tolist() == [[1.0]]
    np.testing.assert_allclose(found.coefficients[:, 0], coefficients(WAVES, 2)[:, 0], atol=0.03)


def test_few_distinct_values_get_a_bin_each():
    rng = np.random.default_rng(0)
    y = rng.binomial(1, np.array([0.1, 0.8])[path(STICKY, 30_000, rng)])
    np.testing.assert_allclose(estimate(y, 2).transition, STICKY, atol=0.04)
    with pytest.raises(ValueError, match="too few distinct values"):
        estimate(y, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate(Y, 0), "num_states"),
        (lambda: estimate(Y, 2, method="em"), "'stable'"),
        (lambda: estimate(Y, 3, Histogram(2)), "take a larger one"),
        (lambda: estimate(Y, 2, 20), "jhmm.bases"),
        (lambda: estimate(Y + 1, 2, BINS), r"range \[0.0, 1.0\]"),
        (lambda: estimate(Y[:2], 2, BINS), "three consecutive"),
        (lambda: estimate(np.ones(50), 2), "constant"),
        (lambda: estimate(np.full(50, np.nan), 2), "all NaN"),
        (lambda: estimate(np.r_[Y, np.inf], 2), "infinite"),
        (lambda: estimate(Y.reshape(10, -1), 2), r"y\[\.\.\., None\]"),
        (lambda: estimate(moments(Y, BINS), 2, WAVES), "leave `basis` out"),
        (lambda: jax.jit(lambda y: estimate(y, 2))(Y), "give `basis`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
