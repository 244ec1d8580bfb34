"""Free reals for an optimiser to move, and scales that make them alike whatever the units of y."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jhmm.emissions.arrays import broadcasting
from jhmm.emissions.base import Emissions, log_emissions
from jhmm.emissions.shapes import Shapes
from jhmm.fitting.objective import Parameters, Problem
from jhmm.inference import hints
from jhmm.observations import Observations, Origin, shift
from jhmm.transitions import free_probabilities

ROWS = 2048  # of y, from which emissions are scaled
PROBES = 16  # random sums of the scores, which give a scale to about a fifth


class Scales(NamedTuple):
    """For each free real, the change that holds unit information a step, and the longest safe one."""

    units: Any = 1.0
    strides: Any = np.inf


def free_reals(anchor: Parameters, problem: Problem) -> tuple[dict[str, Any], Callable[[Any], Parameters]]:
    """Free reals for the parts that are not frozen, and the map back."""
    parts: dict[str, Any] = {
        name: free_probabilities(part) if name in ("initial", "transition") else part.unconstrained()
        for name, part in anchor._asdict().items()
        if part is not None and name not in problem.frozen
    }

    def rebuild(params: dict[str, Any]) -> Parameters:
        return problem.constrain(anchor._replace(**{name: parts[name][1](params[name]) for name in parts}))

    return {name: part[0] for name, part in parts.items()}, rebuild


def scaled_reals(
    anchor: Parameters, problem: Problem, scales: dict[str, Scales]
) -> tuple[Array, Callable[[Array], Parameters], Array]:
    """Changes of the free reals in their units, as one vector: no change, the map back, and the strides."""
    free, rebuild = free_reals(anchor, problem)
    origin, unravel = ravel_pytree(free)

    def flatten(field: str) -> Array:
        parts = jax.tree.broadcast({name: getattr(scales[name], field) for name in free}, free)
        return ravel_pytree(jax.tree.map(jnp.full_like, free, parts))[0]

    units, strides = flatten("units"), flatten("strides")
    return jnp.zeros_like(origin), lambda change: rebuild(unravel(origin + units * change)), strides / units


def sample_rows(y: Observations, origin: Origin) -> np.ndarray:
    """`ROWS` evenly spaced steps that are not missing, repeated if there are fewer."""
    seen = np.flatnonzero(~np.isnan(y.rows).all(axis=1))
    return shift(y.rows[seen[np.arange(ROWS) * len(seen) // ROWS]], origin, np.float64)


def find_scales(
    at: Parameters, problem: Problem, visits: np.ndarray, sequences: int, rows: np.ndarray
) -> dict[str, Scales]:
    """Each part's scales, where the states have these expected `visits (K,)`.

    A rare state gets long units. It then moves as fast as the rest, as in EM, and is not emptied first.
    """
    steps, emissions = visits.sum(), Scales()
    shares = visits / steps + 1e-6
    if isinstance(at.emissions, Shapes):
        emissions = Scales(at.emissions.by_state(shares**-0.5))
    elif "emissions" not in problem.frozen:
        emissions = _from_scores(at.emissions, rows, shares)
    return {
        "initial": Scales(np.sqrt(steps / (sequences * at.initial + 1))),
        "transition": Scales(np.sqrt(steps / (visits[:, None] * at.transition + 1))),
        "emissions": emissions,
        "regression": Scales(),
    }


@functools.partial(hints.jit, values=lambda emissions, rows, shares: rows.size)
@broadcasting
def _from_scores(emissions: Emissions, rows: Array, shares: Array) -> Scales:
    """The scales of any emissions, from first derivatives on `rows` taken as draws from a mixture.

    Scores alone mislead twice. They are small where the density has stopped depending on a real, as with many
    degrees of freedom, and they are huge far from the data. So the stride, over which a real's score would
    double, corrects its unit in both cases.
    """
    free, rebuild = emissions.unconstrained()
    origin, unravel = ravel_pytree(free)
    sizes = np.array([np.size(leaf) for leaf in jax.tree.leaves(free)], int)
    leaves = jnp.repeat(np.arange(len(sizes)), sizes, total_repeat_length=origin.size)
    logs = log_emissions(emissions, rows) + jnp.log(shares)
    weights = jax.nn.softmax(jax.nn.log_softmax(logs), axis=0)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "int8"), (PROBES, len(rows), 1))

    def scores(point: Array, weights: Array) -> Array:
        pull = jax.vjp(lambda x: log_emissions(rebuild(unravel(x)), rows), point)[1]
        return jax.lax.map(lambda sign: pull(sign * jnp.sqrt(weights))[0], signs)

    def size(scores: Array) -> Array:
        return jnp.sqrt((scores**2).mean(axis=0))

    own, pooled = jax.lax.map(functools.partial(scores, origin), jnp.stack([weights, weights * shares]))
    visible = 1 + abs(logs.max(axis=1).mean()) / 100  # far from the data, rounding hides a small nudge
    nudge = 0.1 * jnp.fmin(visible / size(own), jnp.maximum(1, abs(origin)))

    def change(leaf: Array) -> Array:
        """A leaf at a time, since its reals mostly belong to different states and so do not interact."""
        return jnp.where(leaves == leaf, size(scores(origin + (leaves == leaf) * nudge, weights) - own), 0)

    strides = nudge * size(own) / jax.lax.map(change, np.arange(len(sizes))).sum(axis=0)
    span = jnp.nan_to_num(strides * size(own), nan=1, posinf=1)
    units = jnp.minimum(2 * span, jnp.sqrt(jnp.maximum(1, span))) / size(pooled)
    return Scales(
        unravel(jnp.where((units > 0) & (units < jnp.inf), units, 1)),
        unravel(jnp.where(strides > 0, strides, jnp.inf)),
    )
