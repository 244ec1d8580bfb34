"""Move tiles between the caller's `(B, T, ...)` arrays and the lanes that the recursion runs on.

Step t leads from row t to row t+1. Its results go to row t, so the last row of a sequence is left over.

No whole array is padded or copied. Where tiles do not divide an array, two of them overlap: the one that
is written first treats the shared steps as padding, and the other overwrites them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference.plans import Plan
from jhmm.inference.recursion import Chain
from jhmm.inference.semirings import Semiring


class Problem(NamedTuple):
    """A batch, with every argument in its most general form."""

    initial: Array  # (B, K)
    transition: Array  # (B or 1, T-1 or 1, K, K)
    log_emissions: Array  # (B, T, K)
    lengths: Array | None  # (B,)
    keys: Array | None  # (B,), to draw states with

    @property
    def ends(self) -> Array:
        batch, length, _ = self.log_emissions.shape
        return jnp.full(batch, length, jnp.int32) if self.lengths is None else self.lengths

    @property
    def valid(self) -> Array:
        """`(B, T)`: False in the padding."""
        return jnp.arange(self.log_emissions.shape[1], dtype=jnp.int32)[None] < self.ends[:, None]

    @property
    def varies(self) -> bool:
        return self.transition.shape[1] > 1


def loop(body: Callable, carry: Any, count: int, inputs: Any = None, *, reverse: bool = False) -> Any:
    """Scan `body(carry, index, inputs)`, with no loop if there is one index."""
    indices = jnp.arange(count, dtype=jnp.int32)
    if count > 1:
        return lax.scan(lambda carry, xs: body(carry, *xs), carry, (indices, inputs), reverse=reverse)
    carry, outputs = body(carry, 0, jax.tree.map(lambda x: x[0], inputs))
    return carry, jax.tree.map(lambda x: x[None], outputs)


@dataclass(frozen=True)
class Strip:
    """The tiles of some sequences, from their first step to their last."""

    problem: Problem
    plan: Plan
    ring: Semiring
    one_way: bool  # tiles are written first to last
    index: Array | int

    @property
    def count(self) -> int:
        return max(-(-self._steps // self.plan.span), 1)

    def rows(self, x: Array) -> Array:
        """These sequences' part of a `(B or 1, ...)` array."""
        return x if len(x) == 1 else lax.dynamic_slice_in_dim(x, self._row, self.plan.sequences)

    def put_rows(self, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part, self._row, 0)

    def load(self, tile: Array | int) -> Chain:
        problem, plan = self.problem, self.plan
        offset, low, high = self._window(tile)
        starts = jnp.tile(self._starts(tile), (plan.sequences, 1))
        low, high = plan.spread(low - starts), plan.spread(jnp.minimum(high - starts, self._left(tile)))
        time = jnp.arange(plan.steps, dtype=jnp.int32)[:, None, None, None]
        logs = self._slice(problem.log_emissions, offset + 1)
        emission, shift = plan.lay_emissions(self.ring.exp, logs.reshape(-1, plan.steps, logs.shape[2]))
        if problem.varies:
            transition = self._lay(self._slice(problem.transition, offset))
        else:
            transition = self.rows(problem.transition)
            transition = plan.lay(
                transition if len(transition) == 1 else jnp.repeat(transition, plan.chunks, axis=0)
            )
        noise = None if problem.keys is None else self._lay(self.noise(tile, (plan.span, 1)))
        return Chain.of(
            self.ring.lift(transition),
            emission,
            shift,
            noise,
            time,
            (low, high),
            self.ring,
            plan,
        )

    def store(
        self, whole: Array, x: Array, chain: Chain, tile: Array | int, padding: Any, last: Any
    ) -> Array:
        """Write a tile `(C, A, ..., W)` into a `(B, T, ...)` array, with `last` in a sequence's last row."""
        if self.problem.lengths is not None:
            plan = self.plan
            if last is not None:
                last = plan.spread(jnp.repeat(plan.gather(last)[:, 0], plan.chunks, axis=0))
                padding = jnp.where(chain.time == plan.spread(self._left(tile))[None], last[None], padding)
            x = jnp.where(jnp.expand_dims(chain.active, range(2, x.ndim - 2)), x, padding)
        part = self.plan.unlay(x).reshape(self.plan.sequences, self.plan.span, *whole.shape[2:])
        return lax.dynamic_update_slice(
            whole, part[:, : self._steps], self._corner(whole, self._window(tile)[0])
        )

    def noise(self, tile: Array | int, shape: tuple[int, ...]) -> Array:
        """Uniform draws on (0, 1] for each sequence."""
        assert self.problem.keys is not None
        dtype = self.problem.log_emissions.dtype
        draw = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, tile), shape, dtype))
        return 1 - draw(self.rows(self.problem.keys))

    @property
    def _steps(self) -> int:
        return self.problem.log_emissions.shape[1] - 1

    @property
    def _row(self) -> Array:
        return jnp.minimum(self.index * self.plan.sequences, len(self.problem.initial) - self.plan.sequences)

    def _window(self, tile: Array | int) -> tuple[Array, Any, Any]:
        """The step that a tile starts at, and the range of steps that are its own."""
        span = self.plan.span
        room = max(self._steps - span, 0)
        overlap = -room % span
        low = tile * span - (overlap if self.one_way else 0)
        return jnp.clip(low, 0, room), low, low + span

    def _starts(self, tile: Array | int) -> Array:
        return (
            self._window(tile)[0] + self.plan.steps * jnp.arange(self.plan.chunks, dtype=jnp.int32)[:, None]
        )

    def _left(self, tile: Array | int) -> Array:
        """`(lanes, 1)`: the number of steps from the start of each lane to the end of its sequence."""
        return (self.rows(self.problem.ends)[:, None, None] - 1 - self._starts(tile)[None]).reshape(-1, 1)

    def _corner(self, x: Array, offset: Array) -> list[Array]:
        return [jnp.asarray(i, jnp.int32) for i in (self._row, offset, *[0] * (x.ndim - 2))]

    def _slice(self, x: Array, offset: Array) -> Array:
        steps = min(self.plan.span, self._steps)
        x = lax.dynamic_slice(
            x, self._corner(x, offset), (min(self.plan.sequences, len(x)), steps, *x.shape[2:])
        )
        return jnp.pad(x, [(0, 0), (0, self.plan.span - steps)] + [(0, 0)] * (x.ndim - 2), constant_values=1)

    def _lay(self, x: Array) -> Array:
        """`(sequences or 1, span, ...)` to `(C, A, ..., W)`."""
        if self.plan.chunks > 1:
            x = jnp.broadcast_to(x, (self.plan.sequences, *x.shape[1:]))
        return self.plan.lay(x.reshape(-1, self.plan.steps, *x.shape[2:]))
