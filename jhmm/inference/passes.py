"""What each query computes on a batch: a pass over the tiles in time, and for most a second one back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference import forgetting, products
from jhmm.inference.extended import Extended
from jhmm.inference.plans import Plan
from jhmm.inference.recursion import Chain, Step, backtrack, backward, choose
from jhmm.inference.semirings import Element, Scaled, Semiring, centred, leaf
from jhmm.inference.stepwise import Looped
from jhmm.inference.tiles import Problem, Strip, loop

ONE_WAY = ("likelihood", "filter", "messages")
PAIRED = ("counts", "gradient")
FEW_STATES = 8  # up to which pairs of states are summed step by step, and not as one product


class Request(NamedTuple):
    query: str
    dense: bool | None  # whether scaled probabilities are exact, or None to look at run time
    schedule: str | None
    best: bool = False  # the best path alone, not the sum over all


class Answer(NamedTuple):
    """The fields that a query does not ask for are None."""

    log_likelihood: Array  # (B,)
    steps: Any = None  # probabilities (B, T, K), or states (B, T)
    pairs: Any = None  # (B, T-1 or 1, K, K): the gradient in the transitions, or their counts
    initial: Any = None  # (B, K): the gradient in the initial law


def answer(query: str, problem: Problem, plan: Plan, ring: Semiring) -> Answer:
    """Answer "likelihood", "filter", "messages", "smooth", "counts", "gradient" or "path"."""
    batch, length, size = problem.log_emissions.shape
    present = problem.ends[:, None] > 0
    first = jnp.where(present, problem.log_emissions[:, 0], 0)
    start, shift = ring.opening(problem.initial, first)
    mass = ring.sum(start, 1)
    start, log_scale = ring.divide(start, mass), shift + ring.log(mass)[:, 0]

    def blank(*shape: int, dtype: Any = None) -> Array:
        zeros = jnp.zeros_like(first, dtype, (batch, *shape))
        return lax.optimization_barrier(zeros) if plan.stepwise else zeros  # or XLA concatenates, slowly

    found = {"total": blank()}
    if query == "path":
        found |= {"steps": blank(length, dtype=jnp.int32), "last": blank(dtype=jnp.int32)}
    elif query != "likelihood":
        found |= {"steps": blank(length, size), "last": blank(size)}
    if query in PAIRED:
        found |= {"pairs": blank(problem.transition.shape[1], size, size)}
    if query == "gradient":
        found |= {"future": jax.tree.map(lambda x: blank(size), start)}

    def visit(found: dict, index: Array, _: None) -> tuple[dict, None]:
        strip = Strip(problem, plan, ring, query in ONE_WAY, index)
        written, each = cross(query, strip, jax.tree.map(lambda x: plan.spread(strip.rows(x)), start), found)
        each = {name: jax.tree.map(partial(_put, strip), found[name], x) for name, x in each.items()}
        return found | written | each, None

    found, _ = loop(visit, found, -(-batch // plan.sequences))
    result = Answer(jnp.where(present[:, 0], found["total"] + log_scale, 0), pairs=found.get("pairs"))
    if "steps" in found:
        full = jnp.expand_dims(problem.ends == length, range(1, found["last"].ndim))
        last = jnp.where(full, found["last"], _padding(query))
        result = result._replace(steps=lax.dynamic_update_index_in_dim(found["steps"], last, length - 1, 1))
    if "future" in found:
        gradient = _initial_gradient(ring, plan, problem.initial, first, found["future"])
        result = result._replace(initial=jnp.where(present, gradient, 0))
    return result


def _padding(query: str) -> int:
    return -1 if query == "path" else 0


def _put(strip: Strip, whole: Array, lanes: Array) -> Array:
    return strip.put_rows(whole, strip.plan.gather(lanes).reshape(-1, *whole.shape[1:]))


def cross(query: str, strip: Strip, start: Element, found: dict) -> tuple[dict, dict]:
    """Return the large arrays of `found` with this strip written in, and its values of the small ones."""
    ring, plan = strip.ring, strip.plan
    joiner = forgetting if plan.warm_up else products
    read = ring.log if query == "messages" else ring.probabilities
    reuse = strip.count == 1 and not strip.one_way  # the second pass can use what the first one loaded

    def advance(carry: tuple, tile: Array, _: None) -> tuple[tuple, tuple]:
        message, written = carry
        chain = strip.load(tile)
        keep = bool(written) or (reuse and (plan.chunks == 1 or joiner is forgetting))
        (message, log_scale, filtered), memo = joiner.advance(chain, message, keep)
        written = {
            name: strip.store(x, read(filtered), chain, tile, 0, read(message)) for name, x in written.items()
        }
        return (message, written), (
            log_scale,
            None if strip.one_way else (memo, (chain, filtered) if reuse else None),
        )

    written = {name: found[name] for name in ("steps", "pairs")[: 1 + strip.problem.varies] if name in found}
    (last, early), (log_scales, saved) = loop(advance, (start, written if strip.one_way else {}), strip.count)
    each = {"total": log_scales.sum(0)}
    if query == "path":
        noise = None if strip.problem.keys is None else plan.spread(strip.noise(strip.count, (1,)))
        each["last"] = end = choose(ring, last, noise)
        run: Callable = _decode
    else:
        each |= {} if query == "likelihood" else {"last": read(last)}
        end, run = ring.lift(jnp.ones_like(leaf(last))), partial(_smooth, query, strip.problem.varies)
    if strip.one_way:
        return early, each

    def retreat(carry: tuple, tile: Array, saved: tuple) -> tuple[tuple, None]:
        (end, written, sums), (memo, loaded) = carry, saved
        chain, filtered = loaded or (strip.load(tile), None)
        end, outputs = joiner.retreat(chain, memo, filtered, end, run)
        lasts = {"steps": each["last"], "pairs": None}
        written = {
            name: strip.store(x, outputs[name], chain, tile, _padding(query), lasts[name])
            for name, x in written.items()
        }
        sums = {name: x + plan.gather(outputs[name]).sum(1, keepdims=True) for name, x in sums.items()}
        return (end, written, sums), None

    summed = ["pairs"] if "pairs" in found and not strip.problem.varies else []
    sums = {name: jnp.zeros_like(strip.rows(found[name])) for name in summed}
    (future, written, sums), _ = loop(retreat, (end, written, sums), strip.count, saved, reverse=True)
    each |= {name: plan.spread(x) for name, x in sums.items()}
    return written, each | ({"future": future} if query == "gradient" else {})


def _decode(chain: Chain, filtered: Element, end: Array) -> tuple[Array, dict]:
    first, path = backtrack(chain, filtered, end)
    return first, {"steps": path}


def _smooth(query: str, varies: bool, chain: Chain, filtered: Element, end: Element) -> tuple[Element, dict]:
    """The backward sweep of one tile.

    With f the filter before a step, g the weight of the future given the state after it, and
    z = Σ f(i) Q(i,j) g(j), the gradient in that step's Q(i,j) is f(i) g(j) / z, even where Q(i,j) is zero.
    """
    ring = chain.ring
    lanes, size, width = leaf(end).shape
    paired = query != "smooth"
    by_product = paired and not varies and isinstance(ring, Scaled) and size > FEW_STATES

    def visit(total: Array | None, here: Chain, step: Step) -> tuple:
        probs = ring.ratio(step.joint, step.mass)
        pair: Any = None
        if by_product:
            pair = jnp.where(here.active, ring.ratio(step.ahead, step.mass), 0)
        elif paired:
            weight = here.transition if query == "counts" else None
            pair = ring.outer(step.ahead, step.filtered, step.mass, weight)
            pair = jnp.where(here.active[:, None], pair, 0)
        return (None, (probs, pair)) if total is None else (total + pair, (probs, None))

    summed = paired and not (varies or by_product)
    total = jnp.zeros_like(leaf(end), shape=(lanes, size, size, width)) if summed else None
    first, (total, (probs, pair)) = backward(chain, filtered, end, visit, total)
    if by_product:
        pair = chain.plan.spread(
            jnp.einsum("lti,ltj->lij", *map(chain.plan.unlay, (filtered, pair)), precision="highest")
        )
        pair = pair * chain.transition[0] if query == "counts" else pair
    elif paired:
        pair = (total if summed else pair).swapaxes(-2, -3)
    return first, {"steps": probs} | ({"pairs": pair} if paired else {})


def _initial_gradient(ring: Semiring, plan: Plan, initial: Array, first: Array, future: Element) -> Array:
    if isinstance(ring, Scaled):  # a state that cannot come first may fit better than any float can say
        ring = Looped(Extended()) if plan.stepwise else Extended()
        future = ring.lift(future)
    weight = ring.times(ring.exp(centred(first, 1)[0]), future)
    return ring.ratio(weight, ring.sum(ring.times(weight, ring.lift(initial)), 1))
