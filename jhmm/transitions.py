"""The chain: its stationary law, free parameters, and transitions that follow covariates."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions.base import pytree, take
from jhmm.observations import Names, Observations, Origin, choose_origin, is_traced, parse_like

ASTRAY = 20  # spreads from a covariate's median to its mean, past which the matrix at the mean may underflow


def stationary(transition: Any, start: Any = None) -> Any:
    """The long-run share of each state: `(..., K, K)` to `(..., K)`.

    A reducible chain has several stationary laws; this is the one reached from `start` (by default uniform).
    It comes from squaring (I + Q) / 2, which subtracts nothing, so tiny transitions keep their digits.
    Concrete input is handled in NumPy float64; traced input is differentiable.
    """

    def square(power: Any) -> Any:
        power = jnp.matmul(power, power, precision="highest") if traced else power @ power
        return power / power.sum(axis=-1, keepdims=True)

    traced = is_traced((transition, start))
    xp: Any = jnp if traced else np
    transition = xp.asarray(transition, dtype=None if traced else np.float64)
    power = (
        transition + xp.broadcast_to(xp.eye(transition.shape[-1], dtype=transition.dtype), transition.shape)
    ) / 2
    if traced:
        power = jax.lax.fori_loop(0, 64, lambda _, power: square(power), power)
    else:
        for _ in range(1100):
            power, previous = square(power), power
            if np.all(np.abs(power - previous) <= 1e-13 * previous):
                break
    return power.mean(axis=-2) if start is None else (xp.asarray(start)[..., None] * power).sum(axis=-2)


def safe_log(probabilities: Any) -> Any:
    """The logarithm, which is -inf at zero and has no gradient there."""
    xp: Any = jnp if is_traced(probabilities) else np
    zero = xp.asarray(probabilities) == 0
    return xp.where(zero, -np.inf, xp.log(xp.where(zero, 1, probabilities)))


def log_sum(logs: Array, axis: int) -> Array:
    """The log of a sum of exponentials, with no gradient where every term is -inf."""
    top = jax.lax.stop_gradient(logs.max(axis=axis, keepdims=True))
    top = jnp.where(top == -jnp.inf, 0, top)
    return safe_log(jnp.exp(logs - top).sum(axis=axis)) + top.squeeze(axis)


def free_probabilities(probabilities: Any) -> tuple[Array, Callable[[Array], Array]]:
    """Logits for laws along the last axis, and the map back, under which zeros stay zero."""
    xp: Any = jnp if is_traced(probabilities) else np
    allowed = xp.asarray(probabilities) > 0
    logits = jnp.asarray(xp.log(xp.where(allowed, probabilities, 1)))
    return logits, lambda logits: jax.nn.softmax(jnp.where(allowed, logits, -jnp.inf))


@pytree
class Regression:
    """Transitions as a multinomial logit on C covariates x, about the model's own matrix Q:

        P(i -> j | x)  is proportional to  Q[i, j] exp(sum_c coefficients[c, i, j] (x[c] - mean[c])).

    With a zero diagonal, `coefficients[c, i, j]` is the change in the log-odds of moving from i to j, against
    staying in i, for one unit of covariate c. The training mean is `origin + centre`, where `origin` is
    subtracted on the host, and `scale` is the training spread.
    """

    coefficients: Any
    centre: Any
    scale: Any
    names: Names = dataclasses.field(default=None, metadata={"static": True})
    origin: Origin = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def start(cls, covariates: Observations, num_states: int) -> "Regression":
        """No effect yet, centred and scaled for these training covariates."""
        check_covariates(covariates)
        origin = choose_origin(covariates.rows)
        rows = covariates.rows - (origin or 0.0)
        centre, scale = np.nanmean(rows, axis=0), np.array([_spread(x[~np.isnan(x)]) for x in rows.T])
        for c in np.flatnonzero(abs(centre - np.nanmedian(rows, axis=0)) > ASTRAY * scale).tolist():
            row = int(np.nanargmax(abs(rows[:, c] - centre[c])))
            raise ValueError(
                f"covariates have {covariates.rows[row, c]:g} in {covariates.label(c)}, "
                f"{covariates.locate(row)}, which draws their mean far from the other values: "
                "correct it, or take logarithms"
            )
        return cls(np.zeros((len(scale), num_states, num_states)), centre, scale, covariates.names, origin)

    def parse(self, observations: Observations, covariates: Any) -> Observations:
        """Covariates for the steps of `observations`, matched by name and checked."""
        if covariates is None:
            raise ValueError("this model's transitions depend on covariates: pass covariates=, a row a step")
        parsed = parse_like(
            observations, covariates, "covariates", names=self.names, channels=len(self.centre)
        )
        if parsed.readable:
            check_covariates(parsed)
        return parsed

    def pack(self, covariates: Observations) -> list[Any]:
        """`(B, T, C)` arrays for `matrices`, one for each batch of the observations."""
        return [batch.values for batch in covariates.pack(self.origin, fill=0.0)]

    def matrices(self, transition: Array, x: Array) -> Array:
        """The matrices `(..., K, K)` at packed covariates `(..., C)`. For a sequence, pass `x[:, 1:]`."""
        centred = x - jax.lax.broadcast_to_rank(jnp.asarray(self.centre), x.ndim)
        effect = jnp.einsum("...c,cij->...ij", centred, self.coefficients, precision="highest")
        return jax.nn.softmax(effect + jax.lax.broadcast_to_rank(safe_log(transition), effect.ndim))

    def unconstrained(self) -> tuple[Array, Callable[[Array], "Regression"]]:
        """Coefficients for one spread of each covariate, and the map back."""
        scale = self.scale[:, None, None]

        def rebuild(params: Array) -> Regression:
            staying = jnp.diagonal(params, axis1=1, axis2=2)[..., None]
            return dataclasses.replace(self, coefficients=(params - staying) / scale)

        return jnp.asarray(self.coefficients * scale), rebuild

    def permute(self, order: Any) -> "Regression":
        """State k of the result is state `order[k]`."""
        return dataclasses.replace(self, coefficients=take(take(self.coefficients, order, 1), order, 2))

    def __str__(self) -> str:
        if is_traced(self):
            return repr(self)
        coefficients = np.asarray(self.coefficients)
        names = self.names or [f"covariate {c}" for c in range(len(coefficients))]
        width = max(11, *map(len, names)) + 2
        lines = ["change in the log-odds of a move, against staying, for one unit of each covariate"]
        lines.append(f"{'move':<10}" + "".join(f"{name:>{width}}" for name in names))
        for i, j in np.argwhere(~np.eye(coefficients.shape[1], dtype=bool)):
            effects = coefficients[:, i, j] - coefficients[:, i, i]
            lines.append(f"{f'{i} -> {j}':<10}" + "".join(f"{effect:>{width}.4g}" for effect in effects))
        return "\n".join(lines)


def _spread(values: np.ndarray) -> float:
    """The standard deviation, with the few farthest values drawn in. More of them are pulses, not slips."""
    apart = values - np.median(values)
    distances = np.sort(abs(apart[apart != 0]))[-int(np.cbrt(len(values))) :]
    return apart.clip(-distances[0], distances[0]).std() if len(distances) else 1.0


def check_covariates(covariates: Observations, continued: bool = False) -> None:
    """Raise unless the covariates are finite. A first row drives no move, unless a stream is `continued`."""
    if covariates.form != "list" and np.isfinite(np.asarray(covariates.data).sum(dtype=np.float64)):
        return  # with no copy, since the data may be a memory map
    bad = ~np.isfinite(covariates.rows)
    bad[np.cumsum(covariates.lengths) - covariates.lengths] &= continued
    if bad.any():
        row, channel = np.argwhere(bad)[0]
        raise ValueError(
            f"covariates must be finite, but {covariates.label(channel)} is {covariates.rows[row, channel]} "
            f"in {covariates.locate(row)}: fill it in"
        )
