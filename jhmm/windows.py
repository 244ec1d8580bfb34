"""One long sequence as overlapping windows, which fit the cache and need not wait for one another.

Each half of an overlap must make the chain forget: from whichever state it is entered, the filter at its end
is the same to rounding. The product of its steps then has rank one, so nothing beyond it bears on the other
side, in either direction. Every overlap is checked, and if one fails the caller solves the sequence in order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import inference
from jhmm.datasets import Dataset
from jhmm.decoding import Chain, Steps, solve
from jhmm.emissions.base import log_emissions
from jhmm.inference import hints
from jhmm.observations import Group
from jhmm.threads import on_threads

JOBS = "log_likelihood", "filter", "smooth", "viterbi"
ROUNDINGS = 16  # by which two logarithms of the same message may differ
SHORTEST, LONGEST = 32, 512  # of half an overlap


def margin(job: str, chain: Chain, size: int) -> int:
    """Half an overlap, so short that checking it from every state is little work; or 0 if none will do."""
    half = min(size // (16 * chain.size), LONGEST)
    return half if job in JOBS and chain.dense and half >= SHORTEST else 0


def run(job: str, data: Dataset, window: Group, threads: int, store: Callable[[int, Any], None]) -> Any:
    """The total of the window's sequence, or None. `store(start, results)` takes its per-step results."""
    chain, size, length = data.chain, window.steps, int(data.y.lengths[window.members[0]])
    half = margin(job, chain, size)
    starts, later = range(0, max(length - 2 * half, 1), size - 2 * half), np.asarray(chain.transition)[0]

    def work(start: int) -> tuple[float, Any]:
        initial, steps = later if start else np.asarray(chain.initial), data.load(window, start)
        results, total, overlap = jax.device_get(_window(job, half, chain, initial, steps))
        first, last = half * (start > 0), start == starts[-1]
        if results is not None:
            store(start + first, results[:, first : size if last else size - half])
        joints = results[0, [half, -half]] if job == "viterbi" else (0, 0)
        return float(total[0]) - (0 if last else float(overlap)), joints

    total, state = 0.0, None
    for part, joints in on_threads(work, starts, threads):
        if not np.isfinite(part) or state not in (None, joints[0]):  # two windows may break a tie unalike
            return None
        total, state = total + part, joints[1]
    return total


@partial(hints.jit, static_argnums=(0, 1))
def _window(job: str, half: int, chain: Chain, initial: Array, steps: Steps) -> tuple[Any, Array, Array]:
    """Results and total; and the closing overlap's own total after state 0, or NaN unless it forgets."""
    densities, size, best = log_emissions(chain.emissions, steps.y), chain.size, job == "viterbi"
    halves = jnp.repeat(densities[0, -2 * half :].reshape(2, half, size), size, axis=0)
    entries, add = jnp.tile(chain.transition, (2, 1)), jnp.max if best else jax.nn.logsumexp
    messages, totals = inference.log_messages(entries, chain.transition, halves, dense=True, best=best)
    ends = add(messages[:, -1, :, None] + jnp.log(chain.transition)[None], axis=1).reshape(2, size, size)
    forgets = (abs(ends - ends[:, :1]) <= jnp.finfo(ends.dtype).eps * (ROUNDINGS + 4 * abs(ends))).all()
    overlap = totals[0] + add(messages[0, -1] + totals[size:])
    return *solve(job, chain, initial, densities, steps, None), jnp.where(forgets, overlap, jnp.nan)
