"""Gaussian emissions with full covariance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc

from jhmm.emissions.arrays import broadcasting, lapack
from jhmm.emissions.base import Emissions, assemble, pytree
from jhmm.emissions.blocks import by_blocks, short_sum, sum_blocks, sum_steps, sum_tile
from jhmm.emissions.normal import HALF_LOG_TAU, Sums, invert, log_normal, normal_sums
from jhmm.inference.semirings import centred
from jhmm.inference.summaries import Tiled
from jhmm.observations import is_traced


@pytree
class Gaussian(Emissions):
    """State k emits N(mean[k], covariance[k]), with shapes `(K, D)` and `(K, D, D)`.

    One channel may be given as means `(K,)` and variances `(K,)`. The covariance is kept as its lower
    Cholesky `factor`, which can be passed in its place.
    """

    mean: Any
    factor: Any
    handles_gaps = True

    def __init__(self, mean: Any, covariance: Any = None, *, factor: Any = None) -> None:
        given = factor if covariance is None else covariance
        if given is None:
            raise TypeError("Gaussian needs a covariance of shape (K, D, D)")
        xp: Any = jnp if is_traced((mean, given)) else np
        mean, given = (xp.array(x, dtype=float) for x in (mean, given))
        if mean.ndim == 1 and given.shape == mean.shape:
            mean, given = mean[:, None], given[:, None, None]
        if mean.ndim != 2 or given.shape != (*mean.shape, mean.shape[1]):
            raise ValueError(
                f"mean and covariance must be (K, D) and (K, D, D), not {mean.shape} and {given.shape}"
            )
        if xp is np and not (np.isfinite(mean).all() and np.isfinite(given).all()):
            raise ValueError("mean and covariance must be finite")
        if covariance is not None:
            given = _checked_cholesky(given) if xp is np else _cholesky(given)
        vars(self).update(mean=mean, factor=given)

    @property
    def covariance(self) -> Any:
        """`(K, D, D)`."""
        if is_traced(self):
            return jnp.einsum("kij,klj->kil", self.factor, self.factor, precision="highest")
        factor = np.asarray(self.factor, np.float64)
        return factor @ factor.swapaxes(-1, -2)

    @property
    def scale(self) -> Array:
        """Standard deviations `(K, D)`."""
        unit = lax.stop_gradient(jnp.abs(self.factor).max(axis=-1, keepdims=True))
        return unit[..., 0] * jnp.linalg.norm(self.factor * (1 / unit), axis=-1)

    @property
    def num_states(self) -> int:
        return self.mean.shape[-2]

    @property
    def num_channels(self) -> int:
        return self.mean.shape[-1]

    @broadcasting
    def log_density(self, y: Array) -> Array:
        if self.num_channels == 1:  # one loop, which the engine's own can absorb
            return self.marginal_log_density(y)[..., 0]
        log_scale, factor = jnp.log(self.scale), self._unit_factor
        inverse = invert(factor)

        def block(y: Array) -> Array:
            z, seen = self._steps_last(y)
            jacobian = short_sum(jnp.where(seen, log_scale[..., None], 0), 1)
            return log_normal(z, seen, factor, inverse) - jacobian

        y = jnp.asarray(y)
        return by_blocks(block, self.mean.size, y.shape[:-1], y)

    def sample(self, key: Array, states: Array) -> Array:
        mean, factor = jnp.asarray(self.mean), jnp.asarray(self.factor)
        noise = jax.random.normal(key, (*jnp.shape(states), 1, self.num_channels), mean.dtype)
        return mean[states] + short_sum(factor[states] * noise, -1)

    @broadcasting
    def cdf(self, y: Array) -> Array:
        z, seen = self._standardise(y)
        return jnp.where(seen, erfc(-z * 0.5**0.5) / 2, jnp.nan)

    @broadcasting
    def survival(self, y: Array) -> Array:
        z, seen = self._standardise(y)
        return jnp.where(seen, erfc(z * 0.5**0.5) / 2, jnp.nan)

    @broadcasting
    def marginal_log_density(self, y: Array) -> Array:
        z, seen = self._standardise(y)
        return jnp.where(seen, -z * z / 2 - (jnp.log(self.scale) + HALF_LOG_TAU), 0)

    @broadcasting
    def statistics(self, y: Array, weights: Array) -> Sums:
        if self.num_channels == 1:
            powers = partial(_powers, self.mean[:, 0], self.scale[:, 0])
            return _as_sums(*sum_steps(powers, weights.shape[:-1], y, weights))
        factor = self._unit_factor
        return sum_blocks(
            lambda weights, y: normal_sums(*self._steps_last(y), factor, weights), self.mean.size, weights, y
        )

    def update(self, statistics: Sums) -> "Gaussian":
        """The weighted mean and covariance. A state with no weight or no spread keeps what it had."""
        count = jnp.where(statistics.total > 0, statistics.total, 1)[:, None]
        step = statistics.first / count
        spread = statistics.second / count[..., None] - step[:, :, None] * step[:, None, :]
        scale, factor = self.scale, _cholesky(spread)
        resolution = jnp.finfo(scale.dtype).eps * (1 + jnp.abs(self.mean) / scale)
        usable = (jnp.diagonal(factor, axis1=1, axis2=2) > resolution).all(axis=1)
        factor = jnp.where(usable[:, None, None], scale[..., None] * factor, self.factor)
        return assemble(Gaussian, mean=self.mean + scale * step, factor=factor)

    def unconstrained(self) -> tuple[dict[str, Array], Callable[[Any], "Gaussian"]]:
        """Changes of the mean and of the factor (its diagonal in logarithms), in standard deviations."""

        def rebuild(params: dict[str, Array]) -> Gaussian:
            diagonal = np.eye(self.num_channels, dtype=bool)[None]
            change = jnp.where(diagonal, jnp.exp(params["factor"] * diagonal), jnp.tril(params["factor"]))
            step = jnp.einsum("kij,kj->ki", self.factor, params["mean"], precision="highest")
            factor = jnp.matmul(self.factor, change, precision="highest")
            return assemble(Gaussian, mean=self.mean + step, factor=factor)

        return {"mean": jnp.zeros(self.mean.shape), "factor": jnp.zeros(self.factor.shape)}, rebuild

    def tiled(self) -> Tiled:
        """For one channel, whose axis then serves for the lanes."""

        def weigh(y: Array) -> tuple[Array, Array]:
            logs, shift = centred(self.marginal_log_density(y[:, :, 0]), 2)
            return jnp.exp(logs), shift

        def add_up(y: Array, weights: Array, *_: Array) -> Sums:
            return _as_sums(*sum_tile(partial(_powers, self.mean, self.scale), y, weights))

        return Tiled(weigh, add_up)

    @property
    def _unit_factor(self) -> Array:
        """The Cholesky factors of the correlations."""
        return _divide(self.factor, self.scale[..., None])

    def _standardise(self, y: Array) -> tuple[Array, Array]:
        """Scores `(..., K, D)` of `y (..., D)`, 0 where missing; and what is seen, `(..., 1, D)`."""
        return _scores(jnp.asarray(y)[..., None, :], self.mean, self.scale)

    def _steps_last(self, y: Array) -> tuple[Array, Array]:
        """Scores `(K, D, N)` of `y (D, N)`, 0 where missing; and what is seen."""
        return _scores(y, self.mean[..., None], self.scale[..., None])


def _scores(y: Array, mean: Array, scale: Array) -> tuple[Array, Array]:
    seen = ~jnp.isnan(y)
    return _divide(jnp.where(seen, jnp.where(seen, y, 0) - mean, 0), scale), seen


def _powers(mean: Array, scale: Array, y: Array, weights: Array) -> tuple[Array, ...]:
    z, seen = _scores(y, mean, scale)
    weights = jnp.where(seen, weights, 0).astype(z.dtype)
    return weights, weights * z, weights * z * z


def _as_sums(total: Array, first: Array, second: Array) -> Sums:
    return Sums(total, first[:, None], second[:, None, None])


def _divide(x: Array, scale: Array) -> Array:
    """`x / scale`. Dividing by a constant first keeps an overflowing 1 / scale^2 out of the gradient."""
    unit = 1 / lax.stop_gradient(scale)
    return x * unit * (1 / (scale * unit))


def _cholesky(covariance: Array) -> Array:
    return jnp.sqrt(covariance) if covariance.shape[-1] == 1 else lapack(jnp.linalg.cholesky, covariance)


def _checked_cholesky(covariance: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.abs(np.diagonal(covariance, axis1=1, axis2=2)))
    if np.any(np.abs(covariance - covariance.swapaxes(1, 2)) > 1e-4 * scale[:, :, None] * scale[:, None, :]):
        raise ValueError("each covariance must be symmetric")
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        state = np.linalg.eigvalsh(covariance)[:, 0].argmin()
        raise ValueError(f"the covariance of state {state} is not positive definite") from None
