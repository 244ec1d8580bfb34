"""The M-step for transitions that follow covariates: a Newton step of a multinomial logit for each state."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions.arrays import solve_positive
from jhmm.transitions import Regression

PRECISION = 0.04  # of the prior on the effect of one spread of a covariate
LONGEST_STEP = 2.0


def penalty(regression: Regression) -> Array:
    return PRECISION / 2 * (_effects(regression) ** 2).sum()


def statistics(
    regression: Regression, covariates: Array, matrices: Array, moves: Array
) -> tuple[Array, Array]:
    """The gradient `(K, C + 1, K)` and information `(K, C + 1, K, C + 1, K)` of sum moves log matrices.

    `covariates` are `(B, T, C)`; `matrices` and the expected `moves` are `(B, T, K, K)`.
    """
    size = moves.shape[-1]
    x = (covariates - regression.centre) / regression.scale
    x = jnp.concatenate([jnp.ones_like(x[..., :1]), x], axis=-1)
    expected = moves.sum(axis=-1, keepdims=True) * matrices
    gradient = jnp.einsum("btc,btij->icj", x, moves - expected, precision="highest")
    weighted, plain = (x[:, :, None, :, None] * p[:, :, :, None] for p in (expected, matrices))
    own = jnp.einsum("bticj,btd->icjd", weighted, x, precision="highest")
    shared = jnp.einsum("bticj,btidl->icjdl", weighted, plain, precision="highest")
    return gradient, own[..., None] * np.eye(size)[:, None] - shared


def update(
    transition: Array,
    regression: Regression,
    sums: tuple[Array, Array],
    imagined: Array,
    allowed: Array,
    intercepts: bool,
    slopes: bool,
) -> tuple[Array, Regression]:
    """Move the `intercepts`, the `slopes` or both. The caller normalises the transition's rows."""
    gradient, information = sums
    size, terms = gradient.shape[:2]
    imagined = jnp.where(allowed, imagined, 0)
    total = imagined.sum(axis=1, keepdims=True)
    pull = imagined - total * transition
    gradient += jnp.concatenate([pull[None], -PRECISION * _effects(regression)]).swapaxes(0, 1)
    moving = np.r_[intercepts, [slopes] * (terms - 1)][:, None]
    free = (allowed & ~np.eye(size, dtype=bool))[:, None] & moving
    free, information = free.reshape(size, -1), information.reshape(size, terms * size, -1)
    ridge = (PRECISION + jnp.pad(total * transition, [(0, 0), (0, (terms - 1) * size)]))[..., None] * np.eye(
        terms * size
    )
    information = jnp.where(free[:, :, None] & free[:, None], information, 0) + ridge
    step = solve_positive(information, free * gradient.reshape(size, -1))
    step /= jnp.maximum(1, abs(step).max(axis=1, keepdims=True) / LONGEST_STEP)
    step = step.reshape(size, terms, size).swapaxes(0, 1)
    coefficients = regression.coefficients + step[1:] / regression.scale[:, None, None]
    return transition * jnp.exp(step[0]), dataclasses.replace(regression, coefficients=coefficients)


def _effects(regression: Regression) -> Array:
    return regression.coefficients * regression.scale[:, None, None]
