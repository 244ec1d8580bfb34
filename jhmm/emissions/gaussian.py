"""Gaussian emissions with full covariance, and the algebra of missing channels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import erfc

from jhmm.emissions.base import Emissions, assemble, pytree
from jhmm.observations import is_traced, join_steps, split_steps

HALF_LOG_TAU = float(np.log(2 * np.pi) / 2)
UNROLLED = 32


class Sums(NamedTuple):
    """Weighted sums of 1, z and z z^T for each state: `(K,)`, `(K, D)` and `(K, D, D)`."""

    total: Array
    first: Array
    second: Array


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

    def log_density(self, y: Array) -> Array:
        def complete(y: Array) -> Array:
            # A channel at a time, so that no (..., K, D) array is ever stored.
            scores = [self._standardise(y, slice(d, d + 1))[0][..., 0] for d in range(self.num_channels)]
            total = _log_complete(scores, self._standardise(y)[3])
            return jnp.where(jnp.isnan(y[..., :1]), 0, total - _like(jnp.log(self.scale).sum(axis=1), total))

        def partial(y: Array) -> Array:
            z, seen, scale, factor = self._standardise(y)
            jacobian = jnp.where(seen[..., None, :], _like(jnp.log(scale), z), 0).sum(axis=-1)
            return _log_partial(z, seen, factor) - jacobian

        y = jnp.asarray(y)
        return (
            complete(y)
            if self.num_channels == 1
            else lax.cond(_any_partial(jnp.isnan(y)), partial, complete, y)
        )

    def sample(self, key: Array, states: Array) -> Array:
        mean, factor = jnp.asarray(self.mean), jnp.asarray(self.factor)
        noise = jax.random.normal(key, (*jnp.shape(states), 1, self.num_channels), mean.dtype)
        return mean[states] + (factor[states] * noise).sum(axis=-1)

    def cdf(self, y: Array) -> Array:
        z, seen, _, _ = self._standardise(y)
        return jnp.where(seen[..., None, :], erfc(-z * 0.5**0.5) / 2, jnp.nan)

    def survival(self, y: Array) -> Array:
        z, seen, _, _ = self._standardise(y)
        return jnp.where(seen[..., None, :], erfc(z * 0.5**0.5) / 2, jnp.nan)

    def marginal_log_density(self, y: Array) -> Array:
        z, seen, scale, _ = self._standardise(y)
        return jnp.where(seen[..., None, :], -z * z / 2 - _like(jnp.log(scale), z) - HALF_LOG_TAU, 0)

    def statistics(self, y: Array, weights: Array) -> Sums:
        def block(weights: Array, y: Array) -> Sums:
            z, seen, _, factor = self._standardise(y)
            return _block_sums(z, seen, factor, weights)

        return _sum_blocks(block, self.num_channels, weights, y)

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

    def _standardise(self, y: Array, channels: slice = slice(None)) -> tuple[Array, Array, Array, Array]:
        """Scores `(..., K, D)`, 0 where missing; what is seen; the scales; the correlations' factors."""
        y, scale = jnp.asarray(y)[..., channels], self.scale[:, channels]
        seen = ~jnp.isnan(y)
        centred = jnp.where(seen, y, 0)[..., None, :] - _like(self.mean[:, channels], y[..., None])
        # Dividing by a constant first keeps 1 / scale^2 out of the gradient.
        unit = 1 / lax.stop_gradient(scale)
        one = 1 / (scale * unit)
        z = jnp.where(seen[..., None, :], centred, 0) * _like(unit, centred) * _like(one, centred)
        return z, seen, scale, self.factor[:, channels] * unit[..., None] * one[..., None]


def log_normal(z: Array, seen: Array, factor: Array) -> Array:
    """log N(z[k]; 0, factor[k] factor[k]^T) over the channels that are seen: `(..., K)`.

    `z` is `(..., K, D)` and 0 where unseen, `seen` is `(..., D)` and `factor` is `(K, D, D)`.
    """

    def complete(z: Array, seen: Array, factor: Array) -> Array:
        return jnp.where(seen[..., :1], _log_complete(list(jnp.unstack(z, axis=-1)), factor), 0)

    if z.shape[-1] == 1:
        return complete(z, seen, factor)
    return lax.cond(_any_partial(seen), _log_partial, complete, z, seen, factor)


def _log_complete(scores: list[Array], factor: Array) -> Array:
    """The log density of D scores `(..., K)`. Written out term by term, the products fuse into one loop."""
    inverse, size = _invert(factor), len(scores)
    if size <= UNROLLED:
        white = [
            sum(_like(inverse[:, i, j], z) * z for j, z in enumerate(scores[: i + 1])) for i in range(size)
        ]
        square = sum(x * x for x in white)
    else:
        square = (jnp.einsum("kij,j...k->i...k", inverse, jnp.stack(scores), precision="highest") ** 2).sum(
            axis=0
        )
    constant = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(axis=1) + size * HALF_LOG_TAU
    return -square / 2 - _like(constant, scores[0])


def _log_partial(z: Array, seen: Array, factor: Array) -> Array:
    """In blocks of time, so that the conditional covariances fit in the cache."""
    states, size = z.shape[-2:]
    length = seen.shape[-2] if seen.ndim > 1 else 1
    arrays = z.reshape(-1, length, states, size), seen.reshape(-1, length, size)
    blocks = split_steps(arrays, min(length, max(1, 2**16 // (len(arrays[0]) * states * size**2))))
    parts = lax.map(jax.checkpoint(lambda block: _condition(block[0], block[1], factor)[0]), blocks)
    return join_steps(parts, length).reshape(z.shape[:-1])


def normal_sums(z: Array, seen: Array, factor: Array, weights: Array) -> Sums:
    """Sums with `weights (..., K)`, in which unseen channels enter by their conditional law.

    The other arguments are those of `log_normal`. Steps with nothing seen count for nothing.
    """
    return _sum_blocks(
        lambda weights, z, seen: _block_sums(z, seen, factor, weights), z.shape[-1], weights, z, seen
    )


def _sum_blocks(function: Callable[..., Sums], channels: int, weights: Array, *others: Array) -> Sums:
    """The total of `function` over blocks of time that fit in the cache, which are read where they lie."""
    *leading, states = weights.shape
    length = leading[-1] if leading else 1
    arrays = [jnp.reshape(x, (-1, length, *x.shape[len(leading) :])) for x in (weights, *others)]
    size = min(length, max(1, 2**15 // (len(arrays[0]) * states * channels)))

    def block(first: Array) -> Sums:
        start = jnp.minimum(first, length - size)  # the last block overlaps the one before
        weights, *others = (lax.dynamic_slice_in_dim(x, start, size, axis=1) for x in arrays)
        fresh = start + jnp.arange(size, dtype=jnp.int32) >= first
        return function(jnp.where(fresh[None, :, None], weights, 0), *others)

    if size == length:
        return function(*arrays)
    return jax.tree.map(lambda x: x.sum(axis=0), lax.map(block, jnp.arange(0, length, size, dtype=jnp.int32)))


def _block_sums(z: Array, seen: Array, factor: Array, weights: Array) -> Sums:
    def complete(z: Array, seen: Array, weights: Array) -> Sums:
        # One product of [z, 1] with itself, steps last, gives all three sums.
        rows = jnp.moveaxis(z.reshape(-1, *z.shape[2:]), 0, -1)
        rows = jnp.concatenate([rows, jnp.ones_like(rows[:, :1])], axis=1)
        weighted = rows * weights.reshape(-1, len(rows)).T[:, None]
        gram = jnp.einsum("kin,kjn->kij", weighted, rows, precision="highest")
        return Sums(gram[:, -1, -1], gram[:, -1, :-1], gram[:, :-1, :-1])

    def partial(z: Array, seen: Array, weights: Array) -> Sums:
        _, error, covariance = _condition(z, seen, factor)
        sums = complete(jnp.where(seen[..., None, :], z, -error), seen, weights)
        return sums._replace(second=sums.second + (weights[..., None, None] * covariance).sum(axis=(0, 1)))

    operands = z, seen, jnp.where(seen.any(axis=-1, keepdims=True), weights, 0).astype(z.dtype)
    return (
        complete(*operands)
        if z.shape[-1] == 1
        else lax.cond(_any_partial(seen), partial, complete, *operands)
    )


def _condition(z: Array, seen: Array, factor: Array) -> tuple[Array, Array, Array]:
    """Condition `(B, T, K, D)` scores on one seen channel after another.

    Gives their log density, the errors of prediction that are left, and the conditional covariances.
    """

    def step(carry: tuple[Array, Array, Array], channel: Array) -> tuple[tuple[Array, Array, Array], None]:
        total, error, covariance = carry
        used, row, surprise = seen[..., channel, None], covariance[..., channel], error[..., channel]
        variance = jnp.where(used, row[..., channel], 1)
        gain = jnp.where(used[..., None], row / variance[..., None], 0)
        total -= jnp.where(used, (surprise**2 / variance + jnp.log(variance)) / 2 + HALF_LOG_TAU, 0)
        return (
            total,
            error - gain * surprise[..., None],
            covariance - gain[..., None] * row[..., None, :],
        ), None

    prior = jnp.einsum("kij,klj->kil", factor, factor, precision="highest")
    start = jnp.zeros_like(z[..., 0]), z, prior[None, None] + jnp.zeros_like(z)[..., None]
    return lax.scan(step, start, jnp.arange(z.shape[-1]))[0]


def _any_partial(seen: Array) -> Array:
    return (seen != seen[..., :1]).any()


def _like(parameter: Any, array: Array) -> Array:
    """`parameter` with as many axes as `array`, for strict rank promotion."""
    return lax.broadcast_to_rank(jnp.asarray(parameter), array.ndim)


def _invert(factor: Array) -> Array:
    if factor.shape[-1] == 1:
        return 1 / factor
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return solve_triangular(factor, identity, lower=True)


def _cholesky(covariance: Array) -> Array:
    return jnp.sqrt(covariance) if covariance.shape[-1] == 1 else jnp.linalg.cholesky(covariance)


def _checked_cholesky(covariance: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.abs(np.diagonal(covariance, axis1=1, axis2=2)))
    if np.any(np.abs(covariance - covariance.swapaxes(1, 2)) > 1e-4 * scale[:, :, None] * scale[:, None, :]):
        raise ValueError("each covariance must be symmetric")
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        state = np.linalg.eigvalsh(covariance)[:, 0].argmin()
        raise ValueError(f"the covariance of state {state} is not positive definite") from None
