"""The layout of a tile: its lanes, its chunks, and how a sweep over it is compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference import hints
from jhmm.inference.semirings import centred, leaf

_BLOCK = 32  # XLA's CPU compiler vectorises `exp` and `log` only along rows of at least so many numbers


@dataclass(frozen=True)
class Plan:
    """A tile holds `chunks` runs of `steps` steps from each of `sequences` sequences, one run to a lane."""

    sequences: int
    chunks: int
    steps: int
    lanes_last: bool = True  # vectorise over lanes, as (1, K, W), or over states, as (A, K, 1)
    warm_up: int = 0  # join chunks by forgetting, from this many steps; with none, by products
    fan: int = 1 << 30  # the most products that are combined one after another
    hinted: bool = False  # for XLA's CPU compiler
    one_kernel: bool = False  # each sweep, which must then hold no matrix product
    unroll: int = 1  # steps to a turn of the loop
    stepwise: bool = False  # one whole sequence, with no arithmetic on more than a step at a time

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
        body = body if self.hinted else jax.checkpoint(body, prevent_cse=False)  # stores only the carries
        if self.one_kernel:
            return hints.scan_as_one_kernel(body, carry, xs, reverse)
        return lax.scan(body, carry, xs, reverse=reverse, unroll=self.unroll)

    def lay_emissions(self, exp: Callable, x: Array) -> tuple[Any, Array]:
        """Lay out log emissions `(lanes, C, K)`: `exp` of them less each step's largest, and that largest."""

        def function(x: Array, axis: int) -> tuple[Any, Array]:
            logarithm, shift = centred(x, axis)
            return exp(logarithm), shift

        lanes, steps, size = x.shape
        if self.stepwise:
            logarithm, shift = lax.map(partial(centred, axis=1), self.lay(x))
            return self.elementwise(exp, logarithm), shift
        if not self.hinted or (lanes if self.lanes_last else size) % _BLOCK == 0:
            return function(self.lay(x), 2)
        if not self.lanes_last:
            results = hints.apart(partial(function, axis=1), self.lay(x).reshape(-1, size))
            return jax.tree.map(lambda y: y.reshape(steps, lanes, -1, 1), results)
        results = hints.apart(partial(function, axis=0), hints.apart(jnp.transpose, x).reshape(size, -1))
        return jax.tree.map(lambda y: y.reshape(-1, steps, lanes).swapaxes(0, 1)[:, None], results)

    def elementwise(self, function: Callable, x: Any) -> Any:
        """Apply a costly function to each number of a tile."""
        shape = leaf(x).shape
        if not self.hinted or shape[-1] % _BLOCK == 0:
            return function(x)
        return jax.tree.map(lambda y: y.reshape(shape), hints.apart(function, jax.tree.map(jnp.ravel, x)))

    def _transpose(self, x: Array, rows: int, shape: tuple[int, ...]) -> Array:
        def transpose(x: Array) -> Array:
            return x.reshape(rows, -1).T.reshape(shape)

        return hints.apart(transpose, x) if self.hinted and 1 < rows < x.size else transpose(x)
