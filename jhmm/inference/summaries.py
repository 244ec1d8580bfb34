"""An E-step that holds no array of steps by states: each tile's emissions are made, used and summed in turn.

Only the observations are transposed, which are K times smaller. It serves a CPU, and a dense chain.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.inference import hints
from jhmm.inference.passes import cross
from jhmm.inference.plans import Plan
from jhmm.inference.recursion import Chain
from jhmm.inference.schedule import plan
from jhmm.inference.semirings import Scaled
from jhmm.inference.tiles import Problem, Strip, loop


class Tiled(NamedTuple):
    """Emissions on tiles `y (C, A, 1, W)` of C steps in A by W lanes."""

    weigh: Callable[[Array], tuple[Array, Array]]
    """The densities `(C, A, K, W)` over the largest at each step, and the logarithm of that."""
    add_up: Callable[[Array, Array, Array, Array], Any]
    """Sums over `y` with weights `(C, A, K, W)`, given also the `y` and the weights of the next steps."""


class Summary(NamedTuple):
    """The total log-likelihood and counts `(K, K)`, the laws `(B, K)` of both ends, and `Tiled.add_up`."""

    log_likelihood: Array
    counts: Array
    first: Array
    last: Array
    sums: Any


def summarise(
    initial: Array, transition: Array, opening: Array, y: Array, lengths: Array, emissions: Tiled
) -> Summary:
    """One pass each way over `y (B, T, 1)`, whose first steps have the log emissions `opening (B, K)`."""
    (batch, size), ring, present = opening.shape, Scaled(), lengths[:, None] > 0
    layout = _Plan(
        **vars(plan("tiled", (*y.shape[:2], size), ring, opening.dtype.itemsize, forgets=True)),
        emissions=emissions,
    )
    start, shift = ring.opening(jnp.broadcast_to(initial, opening.shape), jnp.where(present, opening, 0))
    mass = ring.sum(start, 1)
    start, log_scale = start / mass, jnp.where(present[:, 0], shift + ring.log(mass)[:, 0], 0)

    def at_ends(laws: Array) -> Any:
        ends = jnp.take_along_axis(y, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)
        weights = laws[None, ..., None]
        return emissions.add_up(ends[None], weights, ends[None], jnp.zeros_like(weights))

    def visit(carry: tuple, index: Array, _: None) -> tuple[tuple, tuple]:
        sums, first, last = carry
        own = jnp.arange(batch) >= index * layout.sequences  # the last strip overlaps the one before
        problem = Problem(start, transition[None, None], y, jnp.where(own, lengths, 0), None)
        strip = _Strip(problem, layout, ring, False, index)
        found = {"steps": (sums, strip.rows(first)), "pairs": jnp.zeros((batch, 1, size, size), start.dtype)}
        written, each = cross("counts", strip, layout.spread(strip.rows(start)), found)
        sums, laws = written["steps"]
        ends = strip.put_rows(first, laws), strip.put_rows(last, layout.gather(each["last"])[:, 0])
        return (sums, *ends), (each["total"].sum(), layout.gather(each["pairs"]).sum((0, 1, 2)))

    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(at_ends, start))
    strips = -(-batch // layout.sequences)
    (sums, first, last), (totals, counts) = loop(visit, (nothing, start, start), strips, reverse=True)
    last = jnp.where(present, last, 0)
    first, sums = jnp.where(lengths[:, None] > 1, first, last), jax.tree.map(jnp.add, sums, at_ends(last))
    return Summary(totals.sum() + log_scale.sum(), counts.sum(0), first, last, sums)


@dataclass(frozen=True)
class _Plan(Plan):
    emissions: Tiled = field(kw_only=True)

    def lay_emissions(self, function: Callable, x: Array) -> Any:
        return self.emissions.weigh(self.lay(x))


@dataclass(frozen=True)
class _Strip(Strip):
    plan: _Plan

    def store(self, whole: Any, x: Array, chain: Chain, tile: Array | int, padding: Any, last: Any) -> Any:
        """Add a tile to the sums. Its first law follows the tile that comes next, or starts the sequence."""
        (sums, beyond), plan, (offset, low, _) = whole, self.plan, self._window(tile)
        y, later = (self._lay(self._slice(self.problem.log_emissions, offset + i)) for i in (0, 1))
        heads = jnp.concatenate([plan.gather(x[0])[:, 1:], beyond[:, None]], axis=1)
        after = hints.apart(jnp.concatenate, [x[1:], plan.spread(heads.reshape(-1, x.shape[2]))[None]])
        last = plan.spread(jnp.repeat(plan.gather(last)[:, 0], plan.chunks, axis=0))
        after = jnp.where(chain.time + 1 == plan.spread(self._left(tile))[None], last[None], after)
        weights, after = (jnp.where(chain.active, laws, 0) for laws in (x, after))
        chunk, step = jnp.divmod(low - offset, plan.steps)
        sums = jax.tree.map(jnp.add, sums, plan.emissions.add_up(y, weights, later, after))
        return sums, plan.gather(x[step])[:, chunk]
