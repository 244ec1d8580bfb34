"""What each query computes on a batch: a pass over the tiles in time, and for most a second one back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.inference import chunks
from jhmm.inference.extended import Extended
from jhmm.inference.recursion import Chain, backtrack, backward, choose, forward
from jhmm.inference.schedule import Plan
from jhmm.inference.semirings import Element, Scaled, Semiring, at, centred
from jhmm.inference.tiles import Problem, Strip, loop


class Answer(NamedTuple):
    """The fields that a query does not ask for are None."""

    log_likelihood: Array  # (B,)
    steps: Array | None = None  # probabilities (B, T, K), or states (B, T)
    pairs: Array | None = None  # (B, T-1 or 1, K, K): the gradient in the transitions, or their counts
    initial: Array | None = None  # (B, K): the gradient in the initial law


def answer(query: str, problem: Problem, plan: Plan, ring: Semiring) -> Answer:
    """Answer "likelihood", "filter", "smooth", "counts", "gradient" or "path"."""
    batch, length, size = problem.log_emissions.shape
    dtype, varying = problem.log_emissions.dtype, problem.transition.shape[1] > 1
    used = problem.lengths > 0
    first = jnp.where(used[:, None], problem.log_emissions[:, 0], 0)
    start, adjusted, log_scale = ring.opening(problem.initial, first)

    padded = max(length, plan.span)
    problem = problem._replace(
        log_emissions=_pad(problem.log_emissions, padded),
        transition=_pad(problem.transition, padded) if varying else problem.transition,
    )

    def blank(*shape: int, dtype: Any = dtype) -> Array:
        return jnp.zeros_like(first, dtype, (batch, *shape))

    result = Answer(blank())
    if query != "likelihood":
        result = result._replace(
            steps=blank(padded, dtype=jnp.int32) if query == "path" else blank(padded, size)
        )
    if query in ("counts", "gradient"):
        result = result._replace(pairs=blank(padded if varying else 1, size, size))
    if query == "gradient":
        result = result._replace(initial=blank(size))

    def visit(result: Answer, index: Array, _: None) -> tuple[Answer, None]:
        strip = Strip(problem, plan, ring, adjusted, index)
        return _strip(query, strip, jax.tree.map(lambda x: strip.spread(strip.rows(x)), start), result), None

    result, _ = loop(visit, result, -(-batch // plan.sequences))
    return result._replace(
        log_likelihood=jnp.where(used, result.log_likelihood + log_scale, 0),
        steps=at(result.steps, jnp.s_[:, :length]),
        pairs=at(result.pairs, jnp.s_[:, : length - 1]) if varying else result.pairs,
    )


def _pad(x: Array, length: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1])] + [(0, 0)] * (x.ndim - 2), constant_values=1)


def _strip(query: str, strip: Strip, start: Element, result: Answer) -> Answer:
    ring, plan = strip.ring, strip.plan
    alone = strip.count == 1  # then the second pass can reuse what the first one loaded
    returns = query not in ("likelihood", "filter")

    def advance(carry: tuple, tile: Array, _: None) -> tuple[tuple, tuple]:
        message, steps = carry
        chain, shift = strip.load(tile)
        levels = chunks.summarise(chain, plan.sequences, plan.fan)
        keep = not levels and (query == "filter" or (returns and alone))
        last, log_scale, filtered = forward(levels[-1].chain if levels else chain, message, keep=keep)
        if query == "filter":
            if levels:
                filtered = chunks.entering(
                    chain, chunks.descend(levels, plan.sequences, message, chunks.entering)
                )
            steps = strip.store(steps, jnp.where(chain.valid, ring.shares(filtered), 0), tile, over=False)
        scales = (shift, log_scale, *(level.log_scale for level in levels))
        saved = (message, levels, (chain, filtered) if alone else None) if returns else None
        return (last, steps), (sum(strip.gather(x).sum((1, 2)) for x in scales), saved)

    carry = (start, result.steps if query == "filter" else None)
    (last, steps), (log_scales, saved) = loop(advance, carry, strip.count)
    total = log_scales.sum(0) + strip.gather(ring.log(ring.sum(last, 1)))[:, 0, 0]
    result = result._replace(log_likelihood=strip.put_rows(result.log_likelihood, total))
    if not returns:
        return result._replace(steps=steps)

    def reopen(tile: Array, saved: tuple, end: Any, refine: Callable) -> tuple[Chain, Element, Any]:
        """A tile's chain, its filtered messages, and what follows each of its lanes."""
        message, levels, loaded = saved
        chain, filtered = loaded or (strip.load(tile)[0], None)
        message, end = chunks.descend(levels, plan.sequences, (message, end), refine)
        return chain, chunks.entering(chain, message) if filtered is None else filtered, end

    if query == "path":
        return _decode(strip, reopen, saved, last, result)
    return _smooth(query, strip, reopen, saved, last, result)


def _opening_lanes(strip: Strip, tree: Any) -> Any:
    """Keep each sequence's first chunk."""
    return jax.tree.map(lambda x: strip.spread(strip.gather(x)[:, 0]), tree)


def _decode(strip: Strip, reopen: Callable, saved: Any, last: Element, result: Answer) -> Answer:
    def retreat(carry: tuple, tile: Array, saved: tuple) -> tuple[tuple, None]:
        end, steps = carry
        chain, filtered, end = reopen(tile, saved, end, chunks.states)
        end, path = backtrack(chain, filtered, end)
        steps = strip.store(steps, jnp.where(chain.valid, path, -1), tile, over=True)
        return (_opening_lanes(strip, end), steps), None

    noise = None if strip.problem.keys is None else strip.spread(strip.noise(strip.count, (1,)))
    (_, steps), _ = loop(
        retreat, (choose(strip.ring, last, noise), result.steps), strip.count, saved, reverse=True
    )
    return result._replace(steps=steps)


def _smooth(query: str, strip: Strip, reopen: Callable, saved: Any, last: Element, result: Answer) -> Answer:
    ring, varying = strip.ring, strip.problem.transition.shape[1] > 1

    def retreat(carry: tuple, tile: Array, saved: tuple) -> tuple[tuple, tuple]:
        end, steps, pairs = carry
        chain, filtered, end = reopen(tile, saved, end, chunks.messages)
        end, probs, pair, future = _posterior(query, chain, filtered, end, varying)
        steps = strip.store(steps, probs, tile, over=True)
        if pair is not None and varying:
            pairs, pair = strip.store(pairs, pair, tile, over=True), None
        pair = None if pair is None else strip.gather(pair).sum(1)
        return (_opening_lanes(strip, end), steps, pairs), (pair, _opening_lanes(strip, future))

    end = ring.lift(jnp.ones_like(jax.tree.leaves(last)[0]))
    carry = (end, result.steps, result.pairs if varying else None)
    (_, steps, pairs), (sums, futures) = loop(retreat, carry, strip.count, saved, reverse=True)
    if sums is not None:
        pairs = strip.put_rows(result.pairs, sums.sum(0)[:, None])
    result = result._replace(steps=steps, pairs=pairs)
    if result.initial is None:
        return result
    return result._replace(initial=strip.put_rows(result.initial, _initial_gradient(strip, at(futures, 0))))


def _posterior(query: str, chain: Chain, filtered: Element, end: Element, varying: bool) -> tuple:
    """The backward sweep of one tile.

    With f the filter at one step, g the weight of the future given the next state and z = Σ f(i) Q(i,j) g(j),
    the gradient in that step's Q(i,j) is f(i) g(j) / z, which stays exact where Q(i,j) is zero.
    """
    ring = chain.ring
    paired = query in ("counts", "gradient")
    by_product = paired and not varying and isinstance(ring, Scaled) and end.shape[1] > 12

    def visit(total: Array, here: Chain, filtered: Element, ahead: Element, future: Element) -> tuple:
        joint = ring.times(filtered, future)
        scale = ring.sum(joint, 1)
        probs, pair = jnp.where(here.valid, ring.ratio(joint, scale), 0), None
        if by_product:
            pair = (jnp.where(here.link, ring.ratio(filtered, scale), 0), ahead)
        elif paired:
            pair = ring.times(
                at(filtered, jnp.s_[:, None]), at(ahead, jnp.s_[:, :, None])
            )  # transposed, as `here` is
            pair = ring.times(pair, here.transition) if query == "counts" else pair
            pair = jnp.where(here.link[:, None], ring.ratio(pair, at(scale, jnp.s_[:, None])), 0)
        sums, _ = total
        if sums is not None:
            sums, pair = sums + pair, None
        return (sums, future if query == "gradient" else None), (probs, pair)

    leaf = jax.tree.leaves(end)[0]
    lanes, size, width = leaf.shape
    sums = (
        jnp.zeros_like(leaf, shape=(lanes, size, size, width))
        if paired and not (varying or by_product)
        else None
    )
    total = (sums, end if query == "gradient" else None)
    end, (sums, future), (probs, pair) = backward(chain, end, visit, total, filtered)
    if by_product:
        pair = jnp.einsum("taiw,tajw->aijw", *pair, precision="highest")
        pair = pair * chain.transition[0] if query == "counts" else pair
    elif paired:
        pair = (pair if varying else sums).swapaxes(-2, -3)
    return end, probs, pair, future


def _initial_gradient(strip: Strip, future: Element) -> Array:
    ring = strip.ring
    if isinstance(ring, Scaled):  # a state that cannot come first may fit better than any float can say
        ring = Extended()
        future = ring.lift(future)
    used = strip.spread(strip.rows(strip.problem.lengths)[:, None]) > 0
    first, _ = centred(jnp.where(used, strip.spread(strip.rows(strip.problem.log_emissions[:, 0])), 0), 1)
    weight = ring.times(ring.exp(first), future)
    scale = ring.sum(ring.times(weight, ring.lift(strip.spread(strip.rows(strip.problem.initial)))), 1)
    return strip.gather(jnp.where(used, ring.ratio(weight, scale), 0))[:, 0]
