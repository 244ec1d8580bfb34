"""Move tiles between the caller's `(B, T, ...)` arrays and the lanes that the recursion runs on.

Nothing large is padded or copied. A tile that would run past the end of an array is moved back to fit,
and the steps that it then shares with the tile before are treated as padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference.recursion import Chain
from jhmm.inference.schedule import Plan
from jhmm.inference.semirings import Semiring, centred


class Problem(NamedTuple):
    """A batch, with every argument in its most general form."""

    initial: Array  # (B, K)
    transition: Array  # (B or 1, T-1 or 1, K, K)
    log_emissions: Array  # (B, T, K)
    lengths: Array  # (B,)
    keys: Array | None = None  # (B,), to draw states with


def loop(body: Callable, carry: Any, count: int, inputs: Any = None, *, reverse: bool = False) -> Any:
    """Scan `body(carry, index, inputs)`, with no loop if there is one index."""
    if count > 1:
        return lax.scan(
            lambda carry, xs: body(carry, *xs), carry, (jnp.arange(count), inputs), reverse=reverse
        )
    carry, outputs = body(carry, 0, jax.tree.map(lambda x: x[0], inputs))
    return carry, jax.tree.map(lambda x: x[None], outputs)


@dataclass(frozen=True)
class Strip:
    """The tiles of some sequences, from their first step to their last.

    The problem holds at least one span of steps, and as many transitions as steps if they vary.
    """

    problem: Problem
    plan: Plan
    ring: Semiring
    first: Array  # (B, K), in place of the first log emissions
    index: Array | int

    @property
    def count(self) -> int:
        return -(-self.problem.log_emissions.shape[1] // self.plan.span)

    def rows(self, x: Array) -> Array:
        """These sequences' part of a `(B or 1, ...)` array."""
        return x if len(x) == 1 else lax.dynamic_slice_in_dim(x, self._corner(0)[0], self.plan.sequences)

    def put_rows(self, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part, self._corner(0)[0], 0)

    def load(self, tile: Array | int) -> tuple[Chain, Array]:
        """A tile's chain, and for each lane the log scale taken out of its emissions."""
        problem, plan = self.problem, self.plan
        offset = self._corner(tile)[1]
        starts = jnp.broadcast_to(
            offset + plan.steps * jnp.arange(plan.chunks), (plan.sequences, plan.chunks)
        )
        time = jnp.arange(plan.steps)[:, None, None, None] + self.spread(starts.reshape(-1, 1))[None]
        length = self.spread(self._each_chunk(self.rows(problem.lengths))[:, None])[None]
        fresh = time >= tile * plan.span
        valid, link = fresh & (time < length), fresh & (time + 1 < length)

        logarithm = self._lay(self._slice(problem.log_emissions, tile))
        first = self.spread(self._each_chunk(self.rows(self.first)))[None]
        logarithm, shift = centred(jnp.where(valid, jnp.where(time == 0, first, logarithm), 0), 2)

        if problem.transition.shape[1] == 1:
            transition = self.spread(self._each_chunk(self.rows(problem.transition)[:, 0]))[None]
        else:
            transition = self._lay(self._slice(problem.transition, tile))
        noise = None if problem.keys is None else self._lay(self.noise(tile, (plan.span, 1)))
        chain = Chain(
            self.ring.lift(transition), self.ring.exp(logarithm), valid, link, noise, self.ring, plan.scan
        )
        return chain, shift.sum(0)

    def store(self, whole: Array, x: Array, tile: Array | int, *, over: bool) -> Array:
        """Write a tile `(C, A, ..., W)` into a `(B, T, ...)` array. With `over`, tiles come last to first."""
        plan = self.plan
        if plan.lanes_last:
            part = plan.apart(lambda x: x.reshape(-1, x.shape[-1]).T, x)
        else:
            part = x.swapaxes(0, 1)
        part = part.reshape(plan.sequences, plan.span, *whole.shape[2:])
        corner = self._corner(tile, whole.ndim)
        if not over and whole.shape[1] % plan.span:
            fresh = (corner[1] + jnp.arange(plan.span) >= tile * plan.span).reshape(
                1, -1, *[1] * (whole.ndim - 2)
            )
            part = jnp.where(fresh, part, self._slice(whole, tile))
        return lax.dynamic_update_slice(whole, part, corner)

    def noise(self, tile: Array | int, shape: tuple[int, ...]) -> Array:
        """Uniform draws on (0, 1] for each sequence."""
        assert self.problem.keys is not None
        dtype = self.problem.log_emissions.dtype
        draw = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, tile), shape, dtype))
        return 1 - draw(self.rows(self.problem.keys))

    def spread(self, x: Array) -> Array:
        """`(lanes, ...)` to `(A, ..., W)`."""
        return jnp.moveaxis(x, 0, -1)[None] if self.plan.lanes_last else x[..., None]

    def gather(self, x: Array) -> Array:
        """`(A, ..., W)` to `(sequences, lanes of each, ...)`."""
        x = jnp.moveaxis(x[0], -1, 0) if self.plan.lanes_last else x[..., 0]
        return x.reshape(self.plan.sequences, -1, *x.shape[1:])

    def _corner(self, tile: Array | int, rank: int = 2) -> list[Array]:
        batch, length, _ = self.problem.log_emissions.shape
        row = jnp.minimum(self.index * self.plan.sequences, batch - self.plan.sequences)
        offset = jnp.minimum(tile * self.plan.span, length - self.plan.span)
        return [jnp.asarray(i, int) for i in (row, offset, *[0] * (rank - 2))]

    def _slice(self, x: Array, tile: Array | int) -> Array:
        sizes = (min(self.plan.sequences, len(x)), self.plan.span, *x.shape[2:])
        return lax.dynamic_slice(x, self._corner(tile, x.ndim), sizes)

    def _each_chunk(self, x: Array) -> Array:
        shared = len(x) < self.plan.sequences or (len(x) == 1 and x.ndim == 3)
        return x if shared else jnp.repeat(x, self.plan.chunks, axis=0)

    def _lay(self, x: Array) -> Array:
        """`(sequences or 1, span, ...)` to `(C, A, ..., W)`."""
        plan, inner = self.plan, x.shape[2:]
        if not plan.lanes_last:
            return x.swapaxes(0, 1)[..., None]
        if plan.chunks > 1:
            x = jnp.broadcast_to(x, (plan.sequences, *x.shape[1:]))
        lanes = len(x) * plan.chunks
        return plan.apart(lambda x: x.reshape(lanes, -1).T, x).reshape(plan.steps, 1, *inner, lanes)
