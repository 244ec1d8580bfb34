"""The one recursion: sweeps of a semiring along the steps of many lanes at once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference.semirings import Element, Semiring, add_up, at, largest, shape_of, where


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain:
    """C steps in each lane. A step weighs the message by its emission, then moves it to the next step.

    A step that is not `valid` has emission one, and one without a `link` leaves the message where it is,
    so padding is exactly the identity.
    """

    transition: Element  # (C or 1, A or 1, K, K, W or 1)
    emission: Element | None  # (C, A, K, W)
    valid: Array  # (C, A, 1, W)
    link: Array  # (C, A, 1, W)
    noise: Array | None  # (C, A, 1, W), uniform on (0, 1], to draw states with
    ring: Semiring = field(metadata={"static": True})
    scan: Callable = field(metadata={"static": True})

    def weigh(self, message: Element) -> Element:
        return message if self.emission is None else self.ring.times(message, self.emission)

    def move(self, message: Element) -> Element:
        return where(self.link, self.ring.move(message, self.transition), message)

    def sweep(self, step: Callable, carry: Any, inputs: Any = None, *, reverse: bool = False) -> Any:
        """Scan `step(carry, the chain at one step, inputs at that step)`."""
        fixed = at(self.transition, 0) if shape_of(self.transition)[0] == 1 else None

        def body(carry: Any, xs: tuple[Chain, Any]) -> Any:
            return step(carry, xs[0] if fixed is None else replace(xs[0], transition=fixed), xs[1])

        steps = self if fixed is None else replace(self, transition=None)
        return self.scan(body, carry, (steps, inputs), reverse)


class Forward(NamedTuple):
    last: Element  # the message that leaves the last step
    log_scale: Array  # (A, 1, W), taken out of it on the way
    filtered: Element | None  # (C, A, K, W)


def forward(chain: Chain, start: Element, *, keep: bool = True, joint: bool = False) -> Forward:
    """Pass a message forward. With `joint`, its A lanes are the rows of one matrix and share a scale."""
    ring = chain.ring
    dtype = jax.tree.leaves(start)[0].dtype
    one, shrink = (ring.lift(jnp.asarray(x, dtype)) for x in (1, 1 / ring.headroom(dtype)))

    def step(message: Element, here: Chain, _: None) -> tuple[Element, tuple]:
        message = here.weigh(message)
        scale = ring.sum(message, 1)
        if joint:
            scale = ring.times(ring.sum(scale, 0), shrink)
        scale = where(here.valid, scale, one)
        message = ring.divide(message, scale)
        return here.move(message), (scale, message if keep else None)

    last, (scales, filtered) = chain.sweep(step, ring.divide(start, shrink) if joint else start)
    return Forward(ring.times(last, shrink) if joint else last, ring.log(scales).sum(0), filtered)


def backward(chain: Chain, end: Element, visit: Callable, total: Any = None, inputs: Any = None) -> Any:
    """Pass a message backward from `end`, the weight of the future given the state after the last step.

    Each step calls `visit(total, here, inputs, ahead, future)` for a new total and an output. `ahead` is
    the weight of what follows given the next state, and `future` given this one. Returns the message that
    leaves the first step, the total and the outputs.
    """
    ring = chain.ring

    def step(carry: tuple, here: Chain, inputs: Any) -> tuple[tuple, Any]:
        ahead, total = carry
        future = here.move(ahead)
        total, output = visit(total, here, inputs, ahead, future)
        message = here.weigh(future)
        return (ring.divide(message, ring.sum(message, 1)), total), output

    transposed = replace(chain, transition=jax.tree.map(lambda x: x.swapaxes(2, 3), chain.transition))
    (message, total), outputs = transposed.sweep(step, (end, total), inputs, reverse=True)
    return message, total, outputs


def backtrack(chain: Chain, filtered: Element, end: Array) -> tuple[Array, Array]:
    """Choose states `(C, A, 1, W)` from the last to the first, given `end`, the state after the last step."""

    def step(ahead: Array, here: Chain, filtered: Element) -> tuple[Array, Array]:
        column = jax.tree.map(lambda x: _column(x, ahead), here.transition)
        state = jnp.where(
            here.link, choose(chain.ring, chain.ring.times(filtered, column), here.noise), ahead
        )
        return state, state

    return chain.sweep(step, end, filtered, reverse=True)


def _column(matrix: Array, state: Array) -> Array:
    if state.shape[-1] == 1:
        return jnp.take_along_axis(matrix, state[:, None], axis=2, mode="promise_in_bounds")[:, :, 0]
    column = matrix[:, :, 0]
    for k in range(1, matrix.shape[2]):  # unlike a gather, selections vectorise across lanes
        column = jnp.where(state == k, matrix[:, :, k], column)
    return column


def choose(ring: Semiring, weights: Element, noise: Array | None) -> Array:
    """The best state in each lane, the first if several tie; or with noise, a draw by the weights."""
    size = shape_of(weights)[1]
    states = jnp.arange(size, dtype=jnp.int32)[None, :, None]
    shares = ring.shares(weights)
    if noise is not None:
        below = add_up(jnp.where((states[:, :, None] <= states[:, None]), shares[:, :, None], 0), 1)[:, 0]
        shares = jnp.where(below >= noise * below[:, -1:], shares, 0)
    return size - 1 - largest(jnp.where(shares > 0, size - 1 - states, 0), 1)
