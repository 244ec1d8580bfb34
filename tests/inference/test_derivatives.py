import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jhmm
from tests.inference.reference import by_enumeration, by_logarithms, draw

ARGUMENTS = (0, 1, 2)
value_and_grad = jax.jit(jax.value_and_grad(jhmm.log_likelihood, ARGUMENTS))


def small(chain, seed=0, spread=1.0):
    initial, transition, logs = draw(seed, 1, 4, 3, chain, spread=spread)
    if chain in ("sparse", "frozen"):
        initial, logs[0, 2, 2] = np.float32([[0.3, 0, 0.7]]), -np.inf
    return initial[0], transition, logs[0]


def complex_step(function, arrays):
    """The Jacobian in each array, exact to rounding."""
    jacobians = []
    for i, x in enumerate(arrays):
        columns = []
        for step in 1e-120j * np.eye(x.size).reshape(-1, *x.shape):
            moved = [y.astype(complex) + (step if j == i else 0) for j, y in enumerate(arrays)]
            columns.append(function(*moved).imag * 1e120)
        jacobians.append(np.moveaxis(np.array(columns), 0, -1).reshape(*columns[0].shape, *x.shape))
    return jacobians


def assert_all_close(found, expected, tolerance=1e-4):
    for x, y in zip(found, expected, strict=True):
        assert_allclose(x, y, rtol=tolerance, atol=tolerance * max(1, np.abs(y).max()) / 10)


CHAINS = ["dense", "sticky", "sparse", "frozen"]


@pytest.mark.parametrize(("mode", "tolerance"), [(jax.jacfwd, 1e-9), (jax.jacrev, 1e-3)])
@pytest.mark.parametrize(
    ("function", "field"),
    [
        (jhmm.log_likelihood, "log_likelihood"),
        (lambda *x: jhmm.filter(*x).probs, "filtered"),
        (lambda *x: jhmm.smooth(*x).probs, "smoothed"),
    ],
)
def test_jacobians_against_enumeration(mode, tolerance, function, field):
    """Forward mode runs in float64, and reverse mode in float32."""
    jacobian = jax.jit(mode(function, ARGUMENTS))
    for chain in CHAINS:
        for seed, spread in enumerate([1, 1, 8]):
            arrays = small(chain, seed, spread)
            expected = complex_step(lambda *x: getattr(by_enumeration(*x), field), arrays)
            with jax.enable_x64(mode is jax.jacfwd):
                assert_all_close(jacobian(*(x.astype(float) for x in arrays)), expected, tolerance)


def test_hessian_against_differences_of_the_exact_gradient():
    hessian = jax.jit(jax.hessian(jhmm.log_likelihood, ARGUMENTS))
    for chain in ("dense", "sparse", "frozen"):
        arrays = [x.astype(float) for x in small(chain)]
        direction = [np.random.default_rng(1).random(x.shape) for x in arrays]
        ahead, behind = (
            complex_step(
                lambda *x: by_enumeration(*x).log_likelihood,
                [x + step * d for x, d in zip(arrays, direction, strict=True)],
            )
            for step in (1e-7, -1e-7)
        )
        product = [
            sum(np.tensordot(block, d, d.ndim) for block, d in zip(row, direction, strict=True))
            for row in hessian(*small(chain))
        ]
        assert_all_close(product, [(a - b) / 2e-7 for a, b in zip(ahead, behind, strict=True)], 1e-3)


@pytest.mark.parametrize(("length", "size", "axes"), [(2500, 10, ()), (300, 3, (299,))])
def test_gradient_of_long_sequences(length, size, axes):
    for chain in ("dense", "sparse"):
        initial, transition, logs = draw(0, 1, length, size, chain, axes, spread=1)
        expected = by_logarithms(initial[0], transition, logs[0])
        pairs = expected.transition_gradient if axes else expected.transition_gradient.sum(0)
        _, found = value_and_grad(initial[0], transition, logs[0])
        assert_all_close(found, [expected.initial_gradient, pairs, expected.smoothed])


@pytest.mark.parametrize("gap", [60, 900])
def test_gradient_at_a_zero_is_exact_or_saturates(gap):
    logs = np.zeros((4, 3), np.float32)
    logs[0, 1] = logs[3, 2] = gap
    arrays = np.float32([1, 0, 0]), np.eye(3, dtype=np.float32), logs
    _, (initial, transition, _) = value_and_grad(*arrays)
    assert np.isfinite(initial).all() and np.isfinite(transition).all()
    if gap == 60:
        assert_allclose([initial[1], transition[0, 2]], [np.exp(60), 3 * np.exp(60)], rtol=1e-5)
    else:
        assert min(initial[1], transition[0, 2]) > 1e36


def test_padding_and_failures_leave_other_gradients_alone():
    def loss(initial, transition, logs, lengths):
        result = jhmm.smooth(initial, transition, logs, lengths=lengths)
        scores = result.log_likelihood + (result.probs * jnp.arange(3.0)).sum((1, 2))
        return jnp.where(jnp.isfinite(result.log_likelihood), scores, 0).sum()

    gradient = jax.jit(jax.grad(loss, ARGUMENTS))
    for chain in ("dense", "sparse"):
        initial, transition, logs = draw(0, 3, 6, 3, chain, (3, 5))
        clean = gradient(initial, transition, logs, np.array([4, 0, 6]))
        logs[0, 4:], transition[0, 3:], logs[1, 2] = np.nan, np.nan, -np.inf
        assert_all_close(gradient(initial, transition, logs, np.array([4, 6, 6])), clean, 1e-6)
        assert not clean[2][0, 4:].any() and not clean[1][0, 3:].any() and clean[2][0, :4].all()
        logs[2] = np.float32([0, 900, -900])
        assert all(np.isfinite(x).all() for x in gradient(initial, transition, logs, np.array([4, 6, 6])))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
        lambda f: jax.vmap(jax.grad(f)),
    ],
)
def test_gradient_of_the_smoother_commutes_with_vmap(transform):
    initial, transition, logs = draw(0, 2, 4, 3)
    found = transform(lambda x: jhmm.smooth(initial[0], transition, x).probs[1, 2])(logs)
    for b in range(2):
        expected = complex_step(lambda x: by_enumeration(initial[0], transition, x).smoothed[1, 2], [logs[b]])
        assert_all_close([found[b]], expected)


def test_second_derivative_of_the_smoother():
    initial, transition, logs = small("dense")
    direction = np.random.default_rng(0).standard_normal(logs.shape).astype(np.float32)
    gradient = jax.grad(lambda x: jhmm.smooth(initial, transition, x).probs[1, 2])
    ahead, behind = (
        complex_step(lambda x: by_enumeration(initial, transition, x).smoothed[1, 2], [logs + h * direction])[
            0
        ]
        for h in np.array([1e-6, -1e-6])
    )
    found = jax.grad(lambda x: (gradient(x) * direction).sum())(logs)
    assert_all_close([found], [(ahead - behind) / 2e-6])


def test_gradient_of_the_best_paths_log_probability():
    initial, transition, logs = draw(0, 2, 6, 3, "sparse")
    lengths, logs[1, 4:] = np.array([6, 4]), np.nan

    def score(*arrays):
        path = jhmm.viterbi(*arrays, lengths=lengths)
        return path.log_prob[1], path.states[1, :4]

    found, path = jax.grad(score, ARGUMENTS, has_aux=True)(initial, transition, logs)
    expected = [np.zeros(x.shape) for x in found]
    expected[0][1, path[0]] = 1 / initial[1, path[0]]
    np.add.at(expected[1], (path[:-1], path[1:]), 1 / transition[path[:-1], path[1:]])
    expected[2][1, np.arange(4), path] = 1
    assert_all_close(found, expected)


def test_gradient_of_the_counts():
    initial, transition, logs = small("dense")
    found = jax.grad(lambda x: jhmm.transition_counts(initial, x, logs)[0, 1])(transition)
    ahead, behind = (
        np.array(
            [
                by_logarithms(initial, transition + x, logs).counts[0, 1]
                for x in h * np.eye(9).reshape(9, 3, 3)
            ]
        )
        for h in (1e-6, -1e-6)
    )
    assert_all_close([found.ravel()], [(ahead - behind) / 2e-6])


def test_gradient_through_the_chunked_smoother():
    initial, transition, logs = draw(0, 2, 50, 3)
    weights = np.random.default_rng(0).standard_normal(logs.shape)

    def loss(transition):
        return (jhmm.smooth(initial, transition, logs, dense=True, schedule="parallel").probs * weights).sum()

    def exact(transition):
        return sum(
            (by_logarithms(initial[b], transition, logs[b]).smoothed * weights[b]).sum() for b in range(2)
        )

    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    expected = [(exact(transition + step) - exact(transition - step)) / 2e-6 for step in steps]
    assert_all_close([jax.jit(jax.grad(loss))(transition).ravel()], [expected])
