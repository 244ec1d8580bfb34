"""Inference for a model on one padded batch, whole or in blocks of time that join exactly."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import inference
from jhmm.emissions.base import Emissions, log_emissions
from jhmm.emissions.blocks import short_sum
from jhmm.inference import hints
from jhmm.observations import join_steps, split_steps
from jhmm.transitions import Regression, log_sum, safe_log

MATRIX_ENTRIES = 2**23
"""The most entries of time-varying transition matrices that are built at once."""


class Steps(NamedTuple):
    """Observations `(B, T, D)`, lengths `(B,)`, and covariates `(B, T, C)` or None."""

    y: Any
    lengths: Any
    x: Any = None


class Boundary(NamedTuple):
    """All that a block needs of the past: the log message `(B, K)` of the step before, if there is one."""

    message: Any
    started: Any


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """A model's arrays without its column names and origin, so that compiled code serves any data set."""

    initial: Array
    transition: Array
    emissions: Emissions
    regression: Regression | None
    dense: bool

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._flat

    @classmethod
    def tree_unflatten(cls, rest: Any, leaves: Any) -> "Chain":
        return cls(*jax.tree.unflatten(rest[0], leaves), dense=rest[1])  # type: ignore[misc]

    @cached_property
    def _flat(self) -> tuple[list[Any], Any]:
        """Kept, since walking the emissions again would be a good part of a short call."""
        leaves, structure = jax.tree.flatten((self.initial, self.transition, self.emissions, self.regression))
        return leaves, (structure, self.dense)

    @property
    def size(self) -> int:
        return self.transition.shape[-1]

    @property
    def uniform(self) -> np.ndarray:
        return np.full(self.size, 1 / self.size)

    def matrices(self, x: Any) -> Array:
        """The transitions `(..., K, K)` at covariates `(..., C)`; without covariates, the one matrix."""
        return self.transition if self.regression is None else self.regression.matrices(self.transition, x)

    def links(self, x: Any) -> Array:
        """The transitions between the steps of a batch, as the array functions take them."""
        return self.matrices(None if x is None else x[:, 1:])

    def block_length(self, steps: Steps) -> int:
        """How many steps to solve at once."""
        return steps.y.shape[1] if steps.x is None else self.matrix_steps(steps.x)

    def matrix_steps(self, batch: Array) -> int:
        """For how many steps of `batch (B, T, ...)` there is room for a matrix each."""
        return min(batch.shape[1], max(2, MATRIX_ENTRIES // (len(batch) * self.size**2)))

    def propagate(self, probs: Array, x: Any) -> Array:
        """The laws `(B, T, K)` one step later, where `x (B, T, C)` drives each move."""

        def move(block: tuple[Array, Any]) -> Array:
            return short_sum(block[0][..., None] * self.matrices(block[1]), -2)

        if x is None:
            return jnp.matmul(probs, self.transition, precision="highest")
        return join_steps(lax.map(move, split_steps((probs, x), self.matrix_steps(x))), probs.shape[1])

    def opening(self, y: Array) -> Boundary:
        """The boundary before the first step of the batch `y`."""
        zeros = jnp.zeros_like(y[:, 0, :1]) + np.zeros((1, self.size), y.dtype)
        return Boundary(zeros, zeros[:, 0] > 0)


@partial(hints.jit, static_argnums=0, values=lambda job, chain, steps, key=None: steps.y.size)
def run(job: str, chain: Chain, steps: Steps, key: Array | None = None) -> tuple[Any, Any]:
    """Per-step results and totals, either of which may be None, of the array function named `job`."""
    if job == "log_emissions":
        return log_emissions(chain.emissions, steps.y), None
    size = chain.block_length(steps)
    if size == steps.y.shape[1]:
        return solve(job, chain, chain.initial, log_emissions(chain.emissions, steps.y), steps, key)

    blocks = _split(steps, size)

    # With checkpoints, gradients rebuild each block's matrices, and so never hold them all.
    def forward(step: Callable, carry: Boundary) -> Any:
        return lax.scan(jax.checkpoint(step), carry, blocks)[1]

    def backward(step: Callable, carry: Array, boundaries: Boundary) -> Array:
        inputs = blocks, boundaries, jnp.arange(len(blocks.y), dtype=jnp.int32)
        results = lax.scan(jax.checkpoint(lambda carry, x: step(carry, *x)), carry, inputs, reverse=True)[1]
        return join_steps(results, steps.y.shape[1])

    return in_blocks(job, chain, chain.opening(steps.y), key, forward, backward)


def in_blocks(
    job: str, chain: Chain, start: Boundary, key: Any, forward: Callable, backward: Callable
) -> tuple[Any, Any]:
    """Pass forward to find each block's boundary, then solve the blocks from the last to the first.

    `forward(step, carry)` and `backward(step, carry, boundaries)` are the loops over the blocks, which may
    run on the device or on the host.
    """
    boundaries, totals = forward(partial(_cross, job == "viterbi", chain), start)
    total = totals.sum(axis=0)
    if isinstance(total, jax.core.Tracer):
        total = jnp.where(jnp.isfinite(total), total, lax.stop_gradient(total))
    if job == "log_likelihood":
        return None, total
    return backward(partial(_settle, job, chain, key, total), start.message, boundaries), total


def advance(chain: Chain, before: Boundary, steps: Steps) -> tuple[Array, Boundary, Array]:
    """The log filter `(B, T, K)`, the boundary after these steps, and their share of the total `(B,)`."""
    size = chain.block_length(steps)
    if size == steps.y.shape[1]:
        return _advance(chain, before, steps)

    def step(before: Boundary, block: Steps) -> tuple[Boundary, tuple[Array, Array]]:
        messages, after, total = _advance(chain, before, block)
        return after, (messages, total)

    after, (messages, totals) = lax.scan(jax.checkpoint(step), before, _split(steps, size))
    return join_steps(messages, steps.y.shape[1]), after, totals.sum(axis=0)


def valid(steps: Steps) -> Array:
    """Which steps `(B, T)` are not padding."""
    return jnp.arange(steps.y.shape[1], dtype=np.int32)[None] < steps.lengths[:, None]


def window(values: Array, starts: Array, size: int) -> Array:
    """From `values (B, T, C)`, each sequence's `size` steps from its own start."""
    steps = starts[:, None] + np.arange(size, dtype=np.int32)[None]
    return jnp.take_along_axis(values, steps[..., None], axis=1)


def mark_failures(results: Array, total: Array, steps: Steps) -> Array:
    """NaN probabilities, or states of -1, throughout the sequences whose total is not finite."""
    failed = valid(steps) & ~jnp.isfinite(total)[:, None]
    return (
        jnp.where(failed, -1, results)
        if results.ndim == 2
        else jnp.where(failed[..., None], jnp.nan, results)
    )


def _split(steps: Steps, size: int) -> Steps:
    """Blocks of time, on a new first axis."""
    y, x = split_steps((steps.y, steps.x), size)
    y = jnp.where(jnp.arange(y.shape[0] * size).reshape(-1, 1, size, 1) < steps.y.shape[1], y, jnp.nan)
    starts = size * np.arange(len(y), dtype=np.int32)
    return Steps(y, jnp.clip(steps.lengths[None] - starts[:, None], 0, size), x)


def _advance(
    chain: Chain, before: Boundary, steps: Steps, best: bool = False
) -> tuple[Array, Boundary, Array]:
    densities = _with_prior(chain, _prior(chain, before, steps, best)[0], steps)
    messages, total = inference.log_messages(
        chain.uniform, chain.links(steps.x), densities, lengths=steps.lengths, dense=chain.dense, best=best
    )
    last = window(messages, jnp.maximum(steps.lengths - 1, 0), 1)[:, 0]
    moved = (steps.lengths > 0) & jnp.isfinite(total)
    return messages, Boundary(jnp.where(moved[:, None], last, before.message), before.started | moved), total


def solve(job: str, chain: Chain, initial: Any, densities: Array, steps: Steps, key: Any) -> tuple[Any, Any]:
    """What `run` gives, from the log emissions of `steps`."""
    arguments = initial, chain.links(steps.x), densities
    options: dict[str, Any] = {"lengths": steps.lengths, "dense": chain.dense}
    if job == "sample_states":
        return inference.sample_states(key, *arguments, **options), None
    result = getattr(inference, job)(*arguments, **options)
    return (None, result) if job == "log_likelihood" else tuple(result)


def _prior(chain: Chain, before: Boundary, steps: Steps, best: bool) -> tuple[Array, Array]:
    """The log weights `(B, K)` of a block's first state, and the log transitions that lead to it."""
    started = before.started[:, None]
    matrix = chain.matrices(None if steps.x is None else jnp.where(started, steps.x[:, 0], 0))
    link = lax.broadcast_to_rank(safe_log(matrix), 3)
    paths = before.message[..., None] + link
    return jnp.where(
        started, paths.max(axis=1) if best else log_sum(paths, 1), safe_log(chain.initial)[None]
    ), link


def _with_prior(chain: Chain, prior: Array, steps: Steps, ahead: Array | None = None) -> Array:
    """Log emissions that, under a uniform initial law, account for the past and for what lies `ahead`.

    The prior joins as a logarithm, so a state that has fallen below the smallest float can still return.
    """
    position = jnp.arange(steps.y.shape[1], dtype=np.int32)[None, :, None]
    densities = log_emissions(chain.emissions, steps.y)
    densities += jnp.where(position == 0, prior[:, None] + float(np.log(chain.size)), 0)
    return (
        densities
        if ahead is None
        else densities + jnp.where(position == steps.y.shape[1] - 1, ahead[:, None], 0)
    )


@partial(hints.jit, static_argnums=0)
def _cross(best: bool, chain: Chain, before: Boundary, steps: Steps) -> tuple[Boundary, Any]:
    _, after, total = _advance(chain, before, steps, best)
    return after, (before, total)


@partial(hints.jit, static_argnums=0)
def _settle(
    job: str,
    chain: Chain,
    key: Any,
    total: Array,
    ahead: Array,
    steps: Steps,
    before: Boundary,
    number: Array,
) -> tuple:
    """Solve a block given `ahead`, the log weight of the later blocks for each state of its last step."""
    prior, link = _prior(chain, before, steps, job == "viterbi")
    densities = _with_prior(chain, prior, steps, ahead)
    key = None if key is None else jax.random.fold_in(key, number)
    results, _ = solve(job, chain, chain.uniform, densities, steps, key)
    if job != "filter":
        first = (
            results[:, 0] if job == "smooth" else jax.nn.one_hot(results[:, 0], chain.size, dtype=prior.dtype)
        )
        possible = first > 0
        gain = jnp.where(possible, safe_log(first) - jnp.where(possible, prior, 0), -jnp.inf)
        ahead = jnp.where(possible.any(axis=1, keepdims=True), log_sum(link + gain[:, None], 2), 0)
    return ahead, mark_failures(results, total, steps)
