"""Loops in place of whole-array arithmetic, for inputs that take less time than waking a thread.

JAX hands a CPU program to another thread unless XLA counts under 1,000 additions, products and comparisons
in it. That count takes the body of a loop once, the costlier branch of a conditional, and no `exp` or `log`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference.semirings import Element, Fold, Semiring, at, leaf

_LANES = 8


def _fold(body: Callable, carry: Any, xs: Any) -> Any:
    """Loop `body(carry, index, xs[index])` over a first axis.

    XLA allocates the constant of a lone operation anew at each call, so the counter's come in pairs.
    """
    count = len(leaf(xs))

    def turn(state: tuple) -> tuple:
        index, carry = state
        return jnp.minimum(index + 1, count), body(carry, index, at(xs, index))

    return lax.while_loop(lambda state: count - state[0] > 0, turn, (jnp.uint32(0), carry))[1]


def _map(function: Callable, xs: Any) -> Any:
    def put(results: Any, index: Array, x: Any) -> Any:
        write = partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(write, results, function(x))

    count, first = len(leaf(xs)), function(at(xs, 0))
    if count == 1:
        return at(first, None)
    return _fold(put, jax.tree.map(partial(jnp.zeros_like, shape=count), first), xs)


def one_by_one(function: Callable, *arguments: Any) -> Any:
    """Apply an elementwise function to one number of each argument at a time."""
    shape = jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(arguments)))
    flat = jax.tree.map(lambda x: jnp.broadcast_to(x, shape).ravel(), arguments)
    return jax.tree.map(lambda x: x.reshape(shape), _map(lambda xs: function(*xs), flat))


def running_sum(a: Array, b: Array) -> Array:
    """The sum of a + b, compensated so that its error does not grow with their length."""

    def add(carry: tuple, terms: tuple) -> tuple:
        (total, lost), term = carry, terms[0] + terms[1]
        return (total + term, lost + (term - (total + term - total))), None

    rest = len(a) % _LANES
    first = jnp.pad((a[:rest] + b[:rest]).ravel(), (0, _LANES - rest))
    rows = tuple(x[rest:].reshape(-1, _LANES) for x in (a, b))
    total, lost = (x.sum() for x in lax.scan(add, (first, jnp.zeros_like(first)), rows)[0])
    return jnp.where(jnp.isfinite(total), total + lost, total)


@dataclass(frozen=True)
class Looped(Semiring):
    """Another arithmetic, one number at a time, so that its count does not grow with the states."""

    base: Semiring
    unrolled = 0

    def lift(self, probability: Array) -> Element:
        return one_by_one(self.base.lift, probability)

    def exp(self, logarithm: Array) -> Element:
        return one_by_one(self.base.exp, logarithm)

    def log(self, a: Element) -> Array:
        return one_by_one(self.base.log, a)

    def times(self, a: Element, b: Element) -> Element:
        return one_by_one(self.base.times, a, b)

    def divide(self, a: Element, b: Element) -> Element:
        return one_by_one(self.base.divide, a, b)

    def ratio(self, a: Element, b: Element) -> Array:
        return one_by_one(self.base.ratio, a, b)

    def total(self, fold: Fold) -> Element:
        return self.base.total(fold)

    def sum(self, a: Element, axis: int) -> Element:
        def add(terms: Element) -> Element:
            def fold(operation: Callable, part: Callable) -> Array:
                start = jnp.full_like(leaf(terms), 0 if operation is jnp.add else -jnp.inf, shape=())
                return _fold(lambda x, _, term: operation(x, part(term)), start, terms)

            return self.total(fold)

        shape = list(leaf(a).shape)
        size, shape[axis] = shape[axis], 1
        rows = jax.tree.map(lambda x: jnp.moveaxis(x, axis, -1).reshape(-1, size), a)
        return jax.tree.map(lambda x: x.reshape(shape), _map(add, rows))
