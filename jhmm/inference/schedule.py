"""How a batch is laid over lanes, chunks and tiles on each kind of processor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference import hints
from jhmm.inference.semirings import UNROLLED

SCHEDULES = ("tiled", "parallel", "sequential")
_CACHE = 1 << 18  # numbers


@dataclass(frozen=True)
class Plan:
    """A tile holds `chunks` runs of `steps` steps from each of `sequences` sequences, one run to a lane."""

    sequences: int
    chunks: int
    steps: int
    lanes_last: bool = True  # vectorise over lanes, as (1, K, W), or over states, as (A, K, 1)
    warm_up: int = 0  # join chunks by forgetting, from this many steps; with none, by products
    fan: int = 1 << 30  # the most products that are combined one after another
    hinted: bool = False

    @property
    def span(self) -> int:
        return self.chunks * self.steps

    def spread(self, x: Array) -> Array:
        """`(lanes, ...)` to `(A, ..., W)`."""
        return jnp.moveaxis(x, 0, -1)[None] if self.lanes_last else x[..., None]

    def gather(self, x: Array) -> Array:
        """`(A, ..., W)` to `(sequences, lanes of each, ...)`."""
        x = jnp.moveaxis(x[0], -1, 0) if self.lanes_last else x[..., 0]
        return x.reshape(self.sequences, -1, *x.shape[1:])

    def lay(self, x: Array) -> Array:
        """`(lanes, C, ...)` to `(C, A, ..., W)`."""
        if not self.lanes_last:
            return x.swapaxes(0, 1)[..., None]
        return self._transpose(x, len(x), (x.shape[1], 1, *x.shape[2:], len(x)))

    def unlay(self, x: Array) -> Array:
        """`(C, A, ..., W)` to `(lanes, C, ...)`."""
        if not self.lanes_last:
            return x.swapaxes(0, 1)[..., 0]
        return self._transpose(x, x.size // x.shape[-1], (x.shape[-1], len(x), *x.shape[2:-1]))

    def scan(self, body: Callable, carry: Any, xs: Any, reverse: bool) -> Any:
        # A transpose then stores only the carries.
        loop = partial(
            lax.scan,
            body if self.hinted else jax.checkpoint(body, prevent_cse=False),
            carry,
            xs,
            reverse=reverse,
        )
        return hints.as_one_kernel(loop) if self.hinted and self.lanes_last else loop()

    def _transpose(self, x: Array, rows: int, shape: tuple[int, ...]) -> Array:
        def transpose(x: Array) -> Array:
            return x.reshape(rows, -1).T.reshape(shape)

        return hints.apart(transpose, x) if self.hinted and 1 < rows < x.size else transpose(x)


def on_platform(
    function: Callable[[Plan], Any], schedule: str | None, shape: tuple[int, ...], **options: bool
) -> Any:
    """Call a function with the plan for the platform that it is compiled for, unless a schedule is forced."""

    def using(schedule: str) -> Any:
        return function(plan(schedule, shape, **options))

    if schedule:
        return using(schedule)
    return lax.platform_dependent(cpu=partial(using, "tiled"), default=partial(using, "parallel"))


def plan(
    schedule: str,
    shape: tuple[int, ...],
    *,
    forgets: bool = False,
    one_way: bool = False,
    plain: bool = False,
) -> Plan:
    """The plan for log emissions of a given shape.

    `one_way` says that no backward pass follows. A `plain` plan is one unhinted tile, for JAX to transpose.
    """
    batch, length, states = shape
    steps = max(length - 1, 1)
    whole = Plan(batch, 1, steps, lanes_last=states <= UNROLLED)
    if schedule == "parallel":
        return _parallel(whole, states)
    if schedule == "sequential":
        return whole
    tiled = _tiled(batch, steps, states, forgets, one_way)
    return replace(whole, chunks=tiled.chunks, steps=-(-steps // tiled.chunks)) if plain else tiled


def _tiled(batch: int, steps: int, states: int, forgets: bool, one_way: bool) -> Plan:
    """For a CPU: tiles that stay in its cache, with enough lanes to fill its vectors."""
    lanes_last = states <= UNROLLED
    # A tile may be a whole sequence, which spares a second forward pass, but not most of a large input.
    room = min(max(batch * steps * states // 3, _CACHE), 8 * _CACHE)

    def tile(sequences: int, chunks: int, room: int) -> Plan:
        run = _even(-(-steps // chunks), max(room // (sequences * chunks * states), 1))
        return Plan(sequences, chunks, run, lanes_last, hinted=True)

    lanes = 32 if 8 < states <= UNROLLED else 64
    if batch < 8 or (batch < 32 and steps >= 4096):  # too few sequences to fill the lanes
        chunks = min(lanes, 64 if steps >= 32768 else 32 if steps >= 8192 else 16)
        long = steps >= 2048 or (states > 4 and steps >= 512 and batch * steps * states >= 8192)
        if forgets and states > 2 and long:
            chunks = min(chunks, 8) if steps < 2048 else chunks
            chunked = tile(1, chunks, min(max(room, 256 * chunks * states), 1024 * chunks * states))
            return replace(chunked, warm_up=max(chunked.steps // 8, 32))
        if steps >= 128 and states <= 8 and batch * states <= (8 if forgets and steps < 2048 else 32):
            return tile(1, chunks, _CACHE)
    sequences = _even(batch, lanes if one_way or lanes * steps * states <= room else 32)
    return tile(min(-(-sequences // 8) * 8, batch), 1, _CACHE // 2 if one_way else room)


def _parallel(whole: Plan, states: int) -> Plan:
    """For a GPU, where each step of a loop costs a launch: one tile, in chunks of chunks."""
    run = max(16, states)  # so that the products take no more memory than the emissions
    if whole.steps <= 2 * run or whole.sequences * states**3 > 1 << 26:  # little to save, or too much to pay
        return whole
    return replace(whole, chunks=-(-whole.steps // run), steps=run, lanes_last=True, fan=16)


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `total`."""
    return -(-total // -(-total // most))
