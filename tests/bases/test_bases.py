import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pywt

from jhmm.bases import Cosine, Histogram, Partition, PiecewisePolynomial, Product, Trigonometric, Wavelet

LINES = [
    Histogram(1),
    Histogram(8, -3.0, 5.0),
    Partition((0.0, 0.125, 0.25, 1.0, 4.0)),
    PiecewisePolynomial(4, 0),
    PiecewisePolynomial(4, 4, low=2.0, high=2.5),
    Trigonometric(7),
    Trigonometric(18, low=-1.0),
    Cosine(12, high=1e-9),
    Wavelet(0, "haar"),
    Wavelet(4, "haar"),
    Wavelet(1, "db4"),
    Wavelet(3, "db2"),
    Wavelet(4, "db3", low=1e9, high=1e9 + 64),
    Wavelet(5, "db10"),
]


def midpoints(basis, count):
    return basis.low + (basis.high - basis.low) * (np.arange(count) + 0.5) / count


@pytest.mark.parametrize("basis", LINES, ids=repr)
def test_is_orthonormal_by_quadrature(basis):
    values = basis(midpoints(basis, 2**15))
    assert values.shape == (2**15, basis.size)
    gram = values.T @ values * (basis.high - basis.low) / len(values)
    np.testing.assert_allclose(gram, np.eye(basis.size), atol=2e-5)


def test_product_is_orthonormal_and_is_the_outer_product():
    first, second = PiecewisePolynomial(2, 1), Cosine(3, low=-2.0, high=2.0)
    grid = np.stack(np.meshgrid(midpoints(first, 1000), midpoints(second, 16), indexing="ij"), axis=-1)
    values = Product(first, second)(grid)
    expected = first(grid[..., 0])[..., :, None] * second(grid[..., 1])[..., None, :]
    np.testing.assert_allclose(values, expected.reshape(1000, 16, 12), atol=1e-12)
    np.testing.assert_allclose(np.einsum("ija,ijb->ab", values, values) * 4 / 16000, np.eye(12), atol=2e-5)
    assert Product(Product(first, second), first) == Product(first, second, first)


def test_values_follow_the_formulas():
    y, root = np.array([0.0, 0.3, 0.5, 1.0]), np.sqrt(2)
    waves = [y**0, root * np.cos(2 * np.pi * y), root * np.sin(2 * np.pi * y), root * np.cos(4 * np.pi * y)]
    np.testing.assert_allclose(Trigonometric(4)(y).T, waves, atol=1e-12)
    np.testing.assert_allclose(Cosine(3)(y).T, [y**0, root * np.cos(np.pi * y), waves[1]], atol=1e-12)
    np.testing.assert_allclose(Histogram(4)(y), 2 * np.eye(4))
    legendre = np.polynomial.legendre.legvander(2 * y - 1, 5) * np.sqrt(2 * np.arange(6) + 1)
    np.testing.assert_allclose(PiecewisePolynomial(1, 5)(y), legendre, atol=1e-12)
    haar = [[1, 1, root, 0], [1, 1, -root, 0], [1, -1, 0, root], [1, -1, 0, -root]]
    np.testing.assert_allclose(Wavelet(2, "haar")(y), haar, atol=1e-12)


def test_daubechies_wavelet_is_the_published_one():
    _, psi, x = pywt.Wavelet("db4").wavefun(level=14)
    np.testing.assert_allclose(Wavelet(5, "db4")(x[::64] / 16)[:, 16], 4 * psi[::64], atol=5e-3)


@pytest.mark.parametrize("basis", [*LINES, Product(Histogram(2), Histogram(3))], ids=repr)
def test_eta3_bounds_the_diameter_and_is_exact_for_bins(basis):
    axes = [np.r_[factor.low, midpoints(factor, 97), factor.high] for factor in basis.factors]
    points = np.array(list(itertools.product(*axes))) if isinstance(basis, Product) else axes[0]
    values = basis(points[np.random.default_rng(0).integers(len(points), size=(2, 3, 4000))])
    squares, inner = (values**2).sum(-1).prod(1), (values[0] * values[1]).sum(-1).prod(0)
    diameter = np.sqrt(max((squares.sum(0) - 2 * inner).max(), 0))
    assert diameter <= basis.eta3 * (1 + 1e-6) + 1e-6
    if basis.width == 1 and not isinstance(basis, Partition):
        assert diameter == pytest.approx(basis.eta3, abs=1e-6)


@pytest.mark.parametrize("basis", [LINES[i] for i in (1, 2, 4, 6, 7, 11)], ids=repr)
def test_traced_values_match_the_host_and_mark_bad_input(basis):
    y = np.r_[midpoints(basis, 21)[:10], np.nan, 2 * basis.high - basis.low].astype(np.float32)
    values = np.asarray(jax.jit(jax.vmap(basis))(y))
    expected = basis(y[:10])
    np.testing.assert_allclose(values[:10], expected, atol=2e-4 * np.abs(expected).max())
    assert np.isnan(values[10:]).all() and np.isnan(basis(np.nan)).all()


@pytest.mark.parametrize("basis", [Cosine(5), Wavelet(3, "db6"), PiecewisePolynomial(2, 3)], ids=repr)
def test_derivative_matches_differences(basis):
    slope = (basis(0.3 + 1e-4) - basis(0.3 - 1e-4)) / 2e-4
    np.testing.assert_allclose(jax.jit(jax.jacfwd(basis))(0.3), slope, atol=5e-3 * np.abs(slope).max())


@pytest.mark.parametrize("y", [np.array([0.5, 2.5]), jnp.array([-2.0]), [np.inf], 3])
def test_a_value_outside_names_the_range(y):
    with pytest.raises(ValueError, match=r"outside the basis's range \[-1.0, 2.0\]"):
        Cosine(3, low=-1, high=2)(y)


def test_an_end_rounded_to_float32_is_inside():
    assert Histogram(2, 0.0, 0.1)(np.float32(0.1)).argmax() == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Histogram(0), "size must be at least 1"),
        (lambda: Cosine(2.5), "whole number"),
        (lambda: PiecewisePolynomial(2, -1), "degree"),
        (lambda: Trigonometric(3, low=1.0), "low < high"),
        (lambda: Histogram(3, high=np.inf), "finite"),
        (lambda: Wavelet(3, "morlet"), "haar"),
        (lambda: Partition((0, 1, 1)), "increasing"),
        (lambda: Product([Cosine(2)]), "one basis for each channel"),
        (lambda: Product(Cosine(2), Cosine(2))(np.zeros(3)), r"\(\.\.\., 2\)"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
