"""The one recursion: sweeps of a semiring along the steps of many lanes at once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.inference import hints
from jhmm.inference.plans import Plan
from jhmm.inference.semirings import UNROLLED, Element, Semiring, add_up, at, largest, leaf, where
from jhmm.inference.stepwise import running_sum


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain:
    """C steps in each lane. A step moves a message to the next state and weighs it by that state's emission.

    Steps outside a lane's range leave the message as it is, whatever they hold: they are padding.
    """

    transition: Element  # (C or 1, A or 1, K, K, W or 1)
    mirror: Element  # the same, transposed outside of any loop
    emission: Element | None  # (C, A, K, W)
    log_scale: Array  # (C, A, 1, W), taken out of each step
    noise: Array | None  # (C, A, 1, W), uniform on (0, 1], to draw states with
    time: Array  # (C, 1, 1, 1)
    range: tuple[Array, ...]  # from and to, each (A, 1, W)
    ring: Semiring = field(metadata={"static": True})
    plan: Plan = field(metadata={"static": True})

    @property
    def active(self) -> Array:
        if self.plan.stepwise:
            return jnp.ones_like(self.log_scale, bool)
        low, high = (jnp.broadcast_to(x, self.log_scale.shape) for x in self.range)
        return (low <= self.time) & (self.time < high)

    @property
    def varies(self) -> bool:
        return len(leaf(self.transition)) > 1

    @classmethod
    def of(cls, transition: Element, *fields: Any) -> "Chain":
        return cls(transition, jax.tree.map(lambda x: x.swapaxes(2, 3), transition), *fields)

    def move(self, message: Element) -> Element:
        return self.ring.move(message, self.transition, self.mirror)

    def once(self, function: Callable, message: Element) -> Element:
        """A sum of which several parts of a step make use, and which XLA would repeat in each."""
        _, size, width = leaf(message).shape
        cheap = not self.ring.costly and (size <= 2 or (size * width < 128 and (size <= 8 or width >= 8)))
        apart = self.plan.hinted and not self.plan.stepwise and self.ring.unrolls(leaf(message)) and not cheap
        return hints.apart(function, message) if apart else function(message)

    def first(self, function: Callable, carry: Any) -> Any:
        """All that a step reads of its carry. XLA then overwrites it in place, where it would copy it."""
        return hints.apart(function, carry) if self.plan.stepwise else function(carry)

    def total(self, message: Element) -> Element:
        return self.once(partial(self.ring.sum, axis=1), message)

    def add_up(self, logs: Array) -> Array:
        """All that is taken out of the steps: their own log scales, and a further one for each."""
        if self.plan.stepwise:
            return running_sum(logs, self.log_scale)
        return jnp.where(self.active, logs + self.log_scale, 0).sum(0)

    def weigh(self, message: Element) -> Element:
        return message if self.emission is None else self.ring.times(message, self.emission)

    def steps(self, index: slice) -> "Chain":
        return self._restore(at(self._stepwise(), index), self.transition, self.mirror)

    def sweep(self, step: Callable, carry: Any, inputs: Any = None, *, reverse: bool = False) -> Any:
        """Scan `step(carry, the chain at one step, inputs at that step)`."""
        fixed = at((self.transition, self.mirror), 0)

        def body(carry: Any, xs: tuple[Chain, Any]) -> Any:
            return step(carry, self._restore(xs[0], *fixed), xs[1])

        return self.plan.scan(body, carry, (self._stepwise(), inputs), reverse)

    def _stepwise(self) -> "Chain":
        part = replace(self, range=())
        return part if self.varies else replace(part, transition=None, mirror=None)

    def _restore(self, part: "Chain", transition: Element, mirror: Element) -> "Chain":
        part = replace(part, range=self.range)
        return part if self.varies else replace(part, transition=transition, mirror=mirror)


class Forward(NamedTuple):
    last: Element  # (A, K, W): the message after the last step, normalised
    log_scale: Array  # (A, 1, W): what was taken out of it
    filtered: Element | None  # (C, A, K, W): the message before each step, normalised


def forward(chain: Chain, start: Element, *, keep: bool = True, joint: bool = False) -> Forward:
    """Pass a message forward. With `joint`, its A lanes are the rows of one matrix and share a scale."""
    ring = chain.ring
    dtype = leaf(start).dtype
    shrink = ring.lift(jnp.asarray(1 / ring.headroom(dtype), dtype))

    def total(message: Element) -> Element:
        scale = chain.total(message)
        return ring.times(ring.sum(scale, 0), shrink) if joint else scale

    def read(here: Chain, message: Element) -> tuple[Element, Element | None, Element]:
        scale = total(message)
        filtered = ring.divide(message, scale)
        if here.emission is None:  # a product of steps may have any small entry, so it needs the full range
            return scale, filtered if keep else None, here.move(filtered)
        moved = here.once(here.move, message) if ring.costly else here.move(message)
        return scale, filtered if keep else None, moved

    def step(message: Element, here: Chain, _: None) -> tuple[Element, tuple]:
        scale, filtered, moved = here.first(partial(read, here), message)
        if here.emission is not None:
            moved = here.weigh(ring.divide(moved, scale))
        return where(here.active, moved, message), (scale, filtered)

    last, (scales, filtered) = chain.sweep(step, ring.divide(start, shrink) if joint else start)
    scale = total(last)
    last = ring.divide(last, scale)
    log_scale = chain.add_up(chain.plan.elementwise(ring.log, scales)) + ring.log(scale)
    return Forward(ring.times(last, shrink) if joint else last, log_scale, filtered)


class Step(NamedTuple):
    """The two messages at one step of a backward pass."""

    ahead: Element  # the weight of all later observations given the state after the step, with its emission
    filtered: Element  # the forward message before the step
    joint: Element  # the weight of all observations and the state before the step
    mass: Element  # its sum over the states


def backward(chain: Chain, filtered: Element, end: Element, visit: Callable, total: Any = None) -> tuple:
    """Pass a message backward, and return it with the results of `visit`.

    `visit(total, here, step)` gives a new total and an output. `here` has its transitions transposed.
    """
    ring = chain.ring

    def read(here: Chain, filtered: Element, after: Element) -> tuple[Element, Step]:
        ahead = here.weigh(after)
        before = here.once(here.move, ahead)
        joint = ring.times(filtered, before)
        return before, Step(ahead, filtered, joint, here.total(joint))

    def step(carry: tuple, here: Chain, filtered: Element) -> tuple[tuple, Any]:
        after, total = carry
        before, found = here.first(partial(read, here, filtered), after)
        total, output = visit(total, here, found)
        return (where(here.active, ring.divide(before, found.mass), after), total), output

    transposed = replace(chain, transition=chain.mirror, mirror=chain.transition)
    (message, total), outputs = transposed.sweep(step, (end, total), filtered, reverse=True)
    return message, (total, outputs)


def backtrack(chain: Chain, filtered: Element, end: Array) -> tuple[Array, Array]:
    """Given the state after the last step, choose the one before each: the first, and all `(C, A, 1, W)`."""

    def step(after: Array, here: Chain, filtered: Element) -> tuple[Array, Array]:
        column = jax.tree.map(lambda x: _column(x, after), here.transition)
        before = choose(chain.ring, chain.ring.times(filtered, column), here.noise)
        return jnp.where(here.active, before, after), after

    first, afters = chain.sweep(step, end, filtered, reverse=True)
    return first, jnp.concatenate([first[None], afters[:-1]])


def _column(matrix: Array, state: Array) -> Array:
    size = matrix.shape[2]
    if size > 8 or state.size == 1:
        return jnp.take_along_axis(matrix, state[:, None], axis=2, mode="clip")[:, :, 0]
    column = matrix[:, :, 0]
    for k in range(1, size):  # unlike a gather, selections vectorise across lanes
        column = jnp.where(state == k, matrix[:, :, k], column)
    return column


def choose(ring: Semiring, weights: Element, noise: Array | None) -> Array:
    """The best state in each lane, the first if several tie; or with noise, a draw by the weights."""
    size = leaf(weights).shape[1]
    if noise is not None:
        shares, states = ring.shares(weights), jnp.arange(size, dtype=jnp.int32)[None, :, None]
        below = add_up(jnp.where(states[:, :, None] <= states[:, None], shares[:, :, None], 0), 1)[:, 0]
        weights = ((below >= noise * below[:, -1:]) & (shares > 0)).astype(shares.dtype)
    if size > 2 * UNROLLED:  # `argmax` takes ten times as long as these two maxima
        order = -jnp.arange(size, dtype=weights.dtype)[None, :, None]
        return -largest(jnp.where(weights >= largest(weights, 1), order, order[:, -1:]), 1).astype(jnp.int32)
    best, state = weights[:, :1], jnp.zeros_like(weights[:, :1], jnp.int32)
    for k in range(1, size):  # unlike `argmax`, this vectorises across lanes
        better = weights[:, k : k + 1] > best
        best, state = jnp.where(better, weights[:, k : k + 1], best), jnp.where(better, k, state)
    return state
