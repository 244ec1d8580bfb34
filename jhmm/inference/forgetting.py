"""Join the chunks of a sequence at K² a step, for a chain that forgets where it started.

Each chunk starts from a guess, warmed up on the end of its neighbour. All of them then run side by side,
and again from their neighbours' results, until every boundary agrees to rounding. A pass settles at
least one more chunk, so the result is exact however slowly the chain mixes. Usually one pass is enough.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference.recursion import Chain, Forward, forward
from jhmm.inference.semirings import Element, at

_ROUNDINGS = 16  # by which two logarithms of the same message may differ


def advance(chain: Chain, start: Element, keep: bool) -> tuple[Forward, Any]:
    """The forward pass of a tile, with a lane for each sequence, and what `retreat` needs of it."""

    def run(steps: slice, start: Element) -> tuple[Element, Forward]:
        result = forward(chain.steps(steps), start, keep=keep and steps == slice(None))
        return result.last, result

    last, starts, result = _settle(chain, run, start, reverse=False)
    log_scale = chain.plan.spread(chain.plan.gather(jnp.where(_busy(chain), result.log_scale, 0)).sum(1))
    return Forward(last, log_scale, result.filtered), starts


def retreat(chain: Chain, starts: Any, filtered: Element | None, end: Any, run: Callable) -> tuple[Any, Any]:
    """Apply `run(chain, filtered, end)` to a tile, given the message or the state that ends each sequence."""
    filtered = forward(chain, starts).filtered if filtered is None else filtered
    first, _, outputs = _settle(
        chain, lambda steps, end: run(chain.steps(steps), at(filtered, steps), end), end, True
    )
    return first, outputs


def _busy(chain: Chain) -> Array:
    low, high = chain.range
    return jnp.maximum(low, 0) < jnp.minimum(high, chain.plan.steps)


def _settle(chain: Chain, run: Callable, edge: Array, reverse: bool) -> tuple[Array, Array, Any]:
    """Return what leaves each sequence, what enters each chunk, and the outputs of `run(steps, entering)`."""
    plan, busy = chain.plan, _busy(chain)
    order = jnp.s_[:, :: -1 if reverse else 1]
    numbers = jnp.arange(1, plan.chunks + 1, dtype=jnp.int32)[None, :, None]
    source = lax.cummax(
        jnp.where(plan.gather(busy)[order], numbers, 0), axis=1
    )  # a message skips idle chunks

    def merge(x: Array) -> Array:
        return plan.spread(x.reshape(-1, x.shape[-1]))

    def hand_on(leaving: Array) -> tuple[Array, Array]:
        known = jnp.concatenate([plan.gather(edge), plan.gather(leaving)[order]], axis=1)
        passed = jnp.take_along_axis(known, source, axis=1, mode="clip")
        return merge(passed[:, -1]), merge(jnp.concatenate([known[:, :1], passed[:, :-1]], axis=1)[order])

    def again(state: tuple) -> tuple:
        count, _, _, entering, _ = state
        leaving, outputs = run(slice(None), entering)
        last, offered = hand_on(leaving)
        unsettled = (busy & _differ(chain, entering, offered)).any() & (count + 1 < plan.chunks)
        return count + 1, unsettled, last, offered, outputs

    guess = merge(jnp.repeat(plan.gather(edge), plan.chunks, axis=1))
    _, guess = hand_on(run(slice(plan.warm_up) if reverse else slice(-plan.warm_up, None), guess)[0])
    _, shapes = jax.eval_shape(lambda: run(slice(None), guess))
    blank = jax.tree.map(lambda x: jnp.zeros_like(guess, x.dtype, x.shape), shapes)
    state = (0, jnp.ones_like(guess, bool, ()), edge, guess, blank)
    return lax.while_loop(lambda state: state[1], again, state)[2:]


def _differ(chain: Chain, a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.integer):
        return a != b
    a, b = (chain.ring.log(chain.ring.divide(x, chain.ring.sum(x, 1))) for x in (a, b))
    return jnp.abs(a - b) > jnp.finfo(a.dtype).eps * (_ROUNDINGS + 2 * jnp.minimum(jnp.abs(a), jnp.abs(b)))
