"""The algebra of correlated normal scores, of which some channels may be unseen.

Throughout, scores `z` are `(K, D, N)` and 0 where unseen, `seen` is `(D, N)`, and `factor (K, D, D)` is the
Cholesky factor of their covariance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.emissions.blocks import apart, short_sum
from jhmm.inference.batching import everywhere

HALF_LOG_TAU = float(np.log(2 * np.pi) / 2)
UNROLLED = 8


class Sums(NamedTuple):
    """Weighted sums of 1, z and z z^T for each state: `(K,)`, `(K, D)` and `(K, D, D)`."""

    total: Array
    first: Array
    second: Array


def log_normal(z: Array, seen: Array, factor: Array, inverse: Array) -> Array:
    """log N(z[k]; 0, factor[k] factor[k]^T) over the channels seen: `(K, N)`. `inverse` is the factor's."""
    size = len(seen)

    def complete() -> Array:
        if size <= UNROLLED:  # term by term, the products fuse into one loop
            white = [sum(inverse[:, i, j, None] * z[:, j] for j in range(i + 1)) for i in range(size)]
            square = sum(x * x for x in white)
        else:
            square = short_sum(jnp.einsum("kij,kjn->kin", inverse, z, precision="highest") ** 2, 1)
        constant = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(axis=1) + size * HALF_LOG_TAU
        return jnp.where(seen[:1], -square / 2 - constant[:, None], 0)

    return _unless_partial(seen, complete, jax.checkpoint(lambda: _condition(z, seen, factor)[0]))


def log_copula(z: Array, seen: Array, factor: Array) -> Array:
    """`log_normal` less what it would be with independent channels. Unseen scores may be anything."""
    z = jnp.where(seen[None], z, 0)
    alone = jnp.where(seen[None], z * z / 2 + HALF_LOG_TAU, 0)
    return log_normal(z, seen, factor, invert(factor)) + short_sum(alone, 1)


def normal_sums(z: Array, seen: Array, factor: Array, weights: Array) -> Sums:
    """Sums with `weights (K, N)`, in which unseen channels enter by their conditional law.

    Unseen scores may be anything, and steps with nothing seen count for nothing.
    """
    z = jnp.where(seen[None], z, 0)
    weights = jnp.where(seen.any(axis=0, keepdims=True), weights, 0).astype(z.dtype)

    def complete(z: Array = z) -> Sums:
        rows = jnp.concatenate([z, jnp.ones_like(z[:, :1])], axis=1)  # one product then gives all three sums
        gram = jnp.einsum("kin,kjn->kij", rows * weights[:, None], rows, precision="highest")
        return Sums(gram[:, -1, -1], gram[:, -1, :-1], gram[:, :-1, :-1])

    def partial() -> Sums:
        _, error, covariance = _condition(z, seen, factor)
        sums = complete(jnp.where(seen[None], z, -error))
        spread = jnp.einsum("kijn,kn->kij", covariance, weights, precision="highest")
        return sums._replace(second=sums.second + spread)

    return _unless_partial(seen, complete, partial)


def _unless_partial(seen: Array, complete: Callable[[], Any], partial: Callable[[], Any]) -> Any:
    """`complete()` if each step has all of its channels or none."""
    return complete() if len(seen) == 1 else lax.cond(everywhere((seen == seen[:1]).all()), complete, partial)


def _condition(z: Array, seen: Array, factor: Array) -> tuple[Array, Array, Array]:
    """Condition on one seen channel after another.

    Gives the log density, the errors of prediction that are left, and the covariances `(K, D, D, N)`.
    """

    def pivot(
        total: Array, error: Array, covariance: Array, seen: Array, channel: Array
    ) -> tuple[Array, ...]:
        used, row, surprise = seen[channel][None], covariance[:, channel], error[:, channel]
        variance = jnp.where(used, row[:, channel], 1)
        total -= jnp.where(used, (surprise**2 / variance + jnp.log(variance)) / 2 + HALF_LOG_TAU, 0)
        return total, row, surprise, jnp.where(used, 1 / variance, 0)

    def step(carry: tuple[Array, Array, Array], channel: Array) -> tuple[tuple[Array, Array, Array], None]:
        _, error, covariance = carry
        total, row, surprise, precision = apart(pivot, *carry, seen, channel)
        gain = row * precision[:, None]
        return (total, error - gain * surprise[:, None], covariance - gain[:, :, None] * row[:, None]), None

    prior = short_sum(factor[:, :, None] * factor[:, None], -1)
    start = jnp.zeros_like(z[:, 0]), z, prior[..., None] + jnp.zeros_like(z)[:, None]
    return lax.scan(step, start, jnp.arange(len(seen)))[0]


def invert(factor: Array) -> Array:
    """The inverses of lower triangular matrices `(K, D, D)`, by substitution in all of them at once."""
    rows = np.arange(factor.shape[-1])[None, :, None]

    def eliminate(inverse: Array, i: Array) -> tuple[Array, None]:
        row = inverse[:, i][:, None] / factor[:, i, i][:, None, None]
        return jnp.where(
            rows == i, row, inverse - jnp.where(rows > i, factor[:, :, i][..., None] * row, 0)
        ), None

    identity = jnp.broadcast_to(jnp.eye(rows.size, dtype=factor.dtype), factor.shape)
    return lax.scan(eliminate, identity, jnp.arange(rows.size))[0]
