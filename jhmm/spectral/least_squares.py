"""The least-squares estimator of De Castro, Gassiat and Lacour, with Q free and the contrast weighted."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jhmm.bases.arrays import Array, dot, multilinear, outer_rows
from jhmm.emissions.arrays import unbatched
from jhmm.spectral import algebra
from jhmm.spectral.algebra import Pairs, Project, Solution

FULL_SIZE = 64  # up to this M the whole tensor is fitted; above it, the part in the leading directions
REDUCED_SIZE = 16
MAX_ITERATIONS = 500


def least_squares(pairs: Pairs, project: Project, draws: Array, one: Array, bins: bool) -> Solution:
    """Minimise ‖M(Q, O) - M̂‖² from the stable estimate, in the metric of the moments' variance.

    If the features are `bins`, each cell is weighted by its own inverse variance and O stays non-negative.
    """
    size, K = len(one), draws.shape[1]
    whole = size <= FULL_SIZE
    W, V = algebra.whitening(pairs) if whole else algebra.subspace(pairs, max(REDUCED_SIZE, 2 * K))
    tensor = project(W)
    start = algebra.stable(pairs, lambda within: multilinear(tensor, dot(V.T, within)), draws, one)
    start = start._replace(coefficients=dot(W.T, start.coefficients))
    found = _descend(bins and whole, start, tensor, dot(pairs.L, W), pairs.count, dot(one, V))
    found = found if isinstance(V, jax.Array) else jax.device_get(found)
    return found._replace(coefficients=dot(V, found.coefficients))


def _third_moment(coefficients: Array, transition: Array) -> Array:
    """M(a, b, c) = Σₓ (O diag(π) Q)(a, x) O(b, x) (O Qᵀ)(c, x)."""
    size, K = coefficients.shape
    eye = jnp.eye(K, dtype=transition.dtype)
    law = jnp.linalg.solve((eye * (1 + 1e-7) - transition + 1).T, eye.sum(0))
    before, after = dot(coefficients * law[None], transition), dot(coefficients, transition.T)
    return dot(before, outer_rows(coefficients.T, after.T)).reshape(size, size, size)


@functools.partial(jax.jit, static_argnums=0)
def _descend(bins: bool, *arrays: Any) -> Solution:
    """Under `vmap`, one problem after another: each has its own number of steps, and calls LAPACK."""
    return unbatched(functools.partial(_fit, bins))(*arrays)


def _fit(bins: bool, start: Solution, tensor: Array, L: Array, count: Array, one: Array) -> Solution:
    def unpack(point: Array) -> tuple[Array, Array, Array]:
        """O and Q, and a penalty that holds the two scales on which they do not depend."""
        columns, roots = unravel(point)
        columns = columns**2 if bins else columns
        mass, rows = dot(one, columns)[None], (roots**2).sum(1, keepdims=True)
        return columns / mass, roots**2 / rows, ((mass - 1) ** 2).sum() + ((rows - 1) ** 2).sum()

    def contrast(coefficients: Array, transition: Array, weights: Array) -> Array:
        return (weights * (_third_moment(coefficients, transition) - tensor) ** 2).sum()

    def refit(point: Array, _: None) -> tuple[Array, Array]:
        weights = jnp.ones((), tensor.dtype)
        if bins:  # counts are Poisson, so a cell's variance follows its mean
            scale = _third_moment(one[:, None], jnp.ones((1, 1), tensor.dtype))
            expected = _third_moment(*unpack(jax.lax.stop_gradient(point))[:2]) * scale
            weights = scale**2 / (expected + 0.1 / jnp.maximum(count, 1))

        def loss(point: Array) -> Array:
            coefficients, transition, penalty = unpack(point)
            return contrast(coefficients, transition, weights) + 0.1 * penalty

        return _minimum(loss, point), weights

    # A square that starts at zero stays there, so the start is moved a little toward independence.
    columns = jnp.sqrt(jnp.maximum(start.coefficients, 0) + 0.02 * L[:, None]) if bins else start.coefficients
    first = (columns, jnp.sqrt(0.98 * start.transition + 0.02 / len(start.transition)))
    point, unravel = ravel_pytree(jax.lax.stop_gradient(first))
    point, weights = jax.lax.scan(refit, point, length=2 if bins else 1)
    found = Solution(*unpack(point)[:2], start.gap)
    # The start is kept only if it is far better, as on exact moments, where it is exact.
    better = contrast(*found[:2], weights[-1]) <= 2 * contrast(*start[:2], weights[-1])
    return jax.tree.map(functools.partial(jnp.where, better), found, start)


def _minimum(loss: Callable[[Array], Array], start: Array) -> Array:
    """The minimiser by L-BFGS, differentiated through the condition that the gradient is zero there."""
    solver = optax.lbfgs(memory_size=20)

    def step(carry: Any) -> Any:
        point, state, _ = carry
        value, grad = optax.tree.get(state, "value"), optax.tree.get(state, "grad")  # from the line search
        updates, state = solver.update(grad, state, point, value=value, grad=grad, value_fn=loss)
        improved = optax.tree.get(state, "value") < value
        return jnp.where(improved, point + updates, point), state, improved

    def solve(_: Any, point: Array) -> Array:
        def going(carry: Any) -> Array:
            return carry[2] & (carry[1][0].count < MAX_ITERATIONS)

        value, grad = jax.value_and_grad(loss)(point)
        state = optax.tree.set(solver.init(point), value=value, grad=grad)
        return jax.lax.while_loop(going, step, (point, state, jnp.array(True)))[0]

    def tangent_solve(hessian_times: Callable[[Array], Array], vector: Array) -> Array:
        hessian = jax.lax.map(hessian_times, jnp.eye(len(vector), dtype=vector.dtype), batch_size=16)
        return dot(algebra.inverse(hessian), vector)

    return jax.lax.custom_root(jax.grad(loss), start, solve, tangent_solve)
