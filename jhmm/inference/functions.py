"""Inference on three arrays: the initial law, the transitions and the log emissions."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jhmm.inference import arguments, hints
from jhmm.inference.engine import solve
from jhmm.inference.passes import Answer, Request


class Posterior(NamedTuple):
    """State probabilities `(..., T, K)`, and the log-likelihood `(...)`."""

    probs: Array
    log_likelihood: Array


class Path(NamedTuple):
    """The most probable states `(..., T)`, and their joint log probability with the observations `(...)`."""

    states: Array
    log_prob: Array


class Expectations(NamedTuple):
    """Smoothed probabilities, the log-likelihood, and the expected count of each transition."""

    probs: Array
    log_likelihood: Array
    counts: Array


def log_likelihood(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    schedule: str | None = None,
) -> Array:
    """The log-likelihood `(...)`: the logarithm of the total weight of all paths.

    It is -inf for an impossible sequence, and NaN if an input is. Its gradient takes one pass each way.

    Args:
        initial: `(K,)` or `(B, K)`, the law of the first step.
        transition: probabilities whose rows sum to one: `(K, K)`, `(T-1, K, K)` or `(B, T-1, K, K)`,
            where B and T-1 may be 1. Entry t leads from step t to step t+1.
        log_emissions: `(T, K)` or `(B, T, K)`. Results have its dtype.
        lengths: `(B,)`. What lies beyond a sequence's length changes no result and no gradient.
        dense: a promise that no transition is below 1e-12. Under `jit` it saves compiling the arithmetic
            for smaller ones. Concrete transitions are inspected instead.
        schedule: force `"tiled"` (the choice on a CPU), `"parallel"` (elsewhere) or `"sequential"`.

    Example:
        >>> log_emissions = jnp.log(jnp.array([[0.8, 0.2], [0.2, 0.8]]))
        >>> print(f"{log_likelihood([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], log_emissions):.4f}")
        -1.7260
    """
    return _ask("likelihood", initial, transition, log_emissions, lengths, dense, schedule).log_likelihood


def filter(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    schedule: str | None = None,
) -> Posterior:
    """P(state at t | observations up to t), and the log-likelihood. See `log_likelihood` for the arguments.

    `probs` is 0 in the padding, and NaN throughout a sequence whose log-likelihood is not finite.
    """
    result = _ask("filter", initial, transition, log_emissions, lengths, dense, schedule)
    return Posterior(result.steps, result.log_likelihood)


def smooth(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    schedule: str | None = None,
) -> Posterior:
    """P(state at t | all observations), and the log-likelihood. See `log_likelihood` for the arguments.

    `probs` is 0 in the padding, and NaN throughout a sequence whose log-likelihood is not finite.
    """
    result = _ask("smooth", initial, transition, log_emissions, lengths, dense, schedule)
    return Posterior(result.steps, result.log_likelihood)


def transition_counts(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    schedule: str | None = None,
) -> Array:
    """Σₜ P(state i at t, state j at t+1 | all observations), `(..., K, K)`. See `log_likelihood`."""
    return _ask("counts", initial, transition, log_emissions, lengths, dense, schedule, summed=True).pairs


def expectations(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    schedule: str | None = None,
) -> Expectations:
    """All that an EM step needs, from one pass. See `log_likelihood` for the arguments.

    `counts` is `(..., K, K)`, or `(..., T-1, K, K)` if the transitions vary in time.
    """
    result = _ask("counts", initial, transition, log_emissions, lengths, dense, schedule)
    return Expectations(result.steps, result.log_likelihood, result.pairs)


def log_messages(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    best: bool = False,
) -> tuple[Array, Array]:
    """What `filter` gives, but with logarithms for probabilities, to carry a sequence on from.

    `dense` must hold for the transitions that follow too. With `best`, the messages are the scores of the
    best paths into each state, less their maximum, and the total is that of the best path.
    """
    result = _ask("messages", initial, transition, log_emissions, lengths, dense, None, best=best)
    return result.steps, result.log_likelihood


def viterbi(
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    schedule: str | None = None,
) -> Path:
    """The most probable path and its log probability. See `log_likelihood` for the arguments.

    `states` is -1 in the padding, and throughout a sequence whose `log_prob` is not finite.
    """
    result = _ask("path", initial, transition, log_emissions, lengths, dense, schedule, best=True)
    return Path(result.steps, result.log_likelihood)


def sample_states(
    key: Array,
    initial: ArrayLike,
    transition: ArrayLike,
    log_emissions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    dense: bool = False,
    schedule: str | None = None,
) -> Array:
    """A path `(..., T)` drawn from the posterior, with -1 as in `viterbi`. See `log_likelihood`."""
    return _ask("path", initial, transition, log_emissions, lengths, dense, schedule, key=key).steps


def _ask(
    query: str,
    initial: Any,
    transition: Any,
    log_emissions: Any,
    lengths: Any,
    dense: bool,
    schedule: str | None,
    *,
    key: Array | None = None,
    summed: bool = False,
    best: bool = False,
) -> Any:
    arrays = [arguments.as_array(x) for x in (initial, transition, log_emissions, lengths)]
    arguments.check_shapes(*arrays)
    arguments.check_schedule(schedule)
    known = arguments.check_values(*arrays)
    if query == "messages":  # what is negligible here may not be after the caller's next transition
        known = dense
    return _compiled(
        Request(query, (dense or None) if known is None else known, schedule, best), summed, *arrays, key
    )


@partial(hints.jit, static_argnums=(0, 1), values=lambda *arguments: arguments[4].size)
def _compiled(
    request: Request,
    summed: bool,
    initial: Array,
    transition: Array,
    log_emissions: Array,
    lengths: Array | None,
    key: Array | None,
) -> Answer:
    result = solve(request, arguments.to_problem(initial, transition, log_emissions, lengths, key))
    if result.pairs is not None:
        length = log_emissions.shape[-2]
        each_step = not summed and transition.ndim > 2 and transition.shape[-3] == length - 1
        result = result._replace(pairs=result.pairs[:, : length - 1] if each_step else result.pairs.sum(1))
        result = result._replace(steps=None) if summed else result

    def restore(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(log_emissions.dtype, jnp.floating):
            x = x.astype(log_emissions.dtype)
        return x if log_emissions.ndim == 3 else x[0]

    return jax.tree.map(restore, result)
