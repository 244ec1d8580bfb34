"""Normal scores and logarithms that fill a CPU's vectors. XLA's own take up to ten times as long."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

TAIL = 1e-5  # normal scores stop at this probability, where float32 still resolves a cdf
DEEPEST = -np.log(4 * TAIL * (1 - TAIL))
ROOT_HALF = np.sqrt(0.5).view(np.int64).item()  # its bits


def horner(terms: Iterable[Any], x: Array) -> Array:
    """The polynomial with these coefficients, highest first."""
    return functools.reduce(lambda total, term: total * x + term, terms)


def normal_scores(cdf: Array) -> Array:
    """The standard normal quantiles at TAIL + (1 - 2 TAIL) cdf."""
    x = (1 - 2 * TAIL) * (2 * jnp.clip(cdf, 0, 1) - 1)
    depth = log((1 - x) * (1 + x)) * float(-2 / DEEPEST) - 1
    return x * horner(_quantile_terms(26 if x.dtype == np.float64 else 12), depth)


@functools.cache
def _quantile_terms(degree: int) -> list[float]:
    """The quantile at (1 + x) / 2 over x, as a polynomial in -log(1 - x^2) scaled to [-1, 1]."""

    def ratio(depth: Any) -> Any:
        w = (depth + 1) * DEEPEST / 2
        x = np.sqrt(-np.expm1(-w))
        return -scipy.special.ndtri(np.exp(-w) / (1 + x) / 2) / x

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(ratio, degree))[::-1].tolist()


@jax.custom_jvp
def log(x: Array) -> Array:
    """For finite numbers well above zero. Before jax 0.12, XLA takes float64 logarithms one at a time."""
    if x.dtype != np.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - ROOT_HALF) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), x.dtype)
    s = (mantissa - 1) / (mantissa + 1)
    return exponent.astype(x.dtype) * np.log(2) + s * horner([2 / k for k in range(21, 0, -2)], s * s)


log.defjvps(lambda change, _, x: change / x)
