"""What a fit maximises, and one pure EM step on it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import inference
from jhmm.emissions.arrays import broadcasting, shortcut
from jhmm.emissions.base import Emissions, log_emissions, pytree
from jhmm.emissions.cells import Table, Tabulated
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.shapes import Shapes
from jhmm.fitting import logit
from jhmm.inference.batching import batch_axes
from jhmm.inference.summaries import summarise
from jhmm.transitions import Regression, stationary

SMALLEST = 1e-11  # the least probability of an allowed move, which keeps the engine on its fast path
SHRINKAGE = 2.0  # imaginary sequences for each state, drawn from the stationary law
TILED = 2**16  # steps times states, from which the E-step of one channel goes tile by tile


class Parameters(NamedTuple):
    """A model's arrays. With a `Problem.table` the emissions are `Shapes`."""

    initial: Any
    transition: Any
    emissions: Any
    regression: Regression | None = None


class Batch(NamedTuple):
    """Padded sequences: `values (B, T, D)`, `lengths (B,)`, `known (B, T)` states and `covariates (B, T, C)`.

    A row that continues a sequence has its first state's law in `entry (B, K)`; other rows have zeros there.
    """

    values: Any
    lengths: Any
    known: Any = None
    covariates: Any = None
    entry: Any = None


class Statistics(NamedTuple):
    """Sums over sequences: log-likelihood, first states `(K,)`, moves `(K, K)`, and the other parts' own."""

    log_likelihood: Any
    first: Any
    moves: Any
    emissions: Any
    regression: Any

    @property
    def visits(self) -> Any:
        """The expected number of steps in each state, `(K,)`."""
        return self.first + self.moves.sum(axis=0)


@pytree
class Problem:
    """The data and the rules of a fit.

    Values are the codes of cells if there is a `table`. `starts (K,)` and `moves (K, K)` say what is allowed,
    and the prior imagines that the allowed moves happened `imagined (K, K)` times. Unless `monotone`, an EM
    step stands even if it lowers the objective, as one that fits marginals without their copula may. `dense`
    keeps moves above zero.
    """

    batches: tuple[Batch, ...]
    table: Table | None
    starts: Any
    moves: Any
    imagined: Any
    monotone: Any = True
    initial: str | None = dataclasses.field(default=None, metadata={"static": True})
    frozen: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    dense: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def size(self) -> int:
        """How many values the batches hold."""
        return sum(batch.values.size for batch in self.batches)

    def emissions(self, parameters: Parameters) -> Any:
        return parameters.emissions if self.table is None else Tabulated(parameters.emissions, self.table)

    def has_step(self, emissions: Emissions) -> bool:
        """Whether EM can fit a model with these emissions."""
        return "emissions" in self.frozen or type(emissions).update is not Emissions.update

    def constrain(self, parameters: Parameters) -> Parameters:
        """Make laws of non-negative weights, with zeros where the rules want them."""
        initial, transition = parameters.initial, parameters.transition
        if "transition" not in self.frozen:
            transition = _normalise(transition, self.moves)
            transition = jnp.maximum(transition, SMALLEST) if self.dense else transition
        if "initial" not in self.frozen:
            initial = (
                stationary(transition) if self.initial == "stationary" else _normalise(initial, self.starts)
            )
        return parameters._replace(initial=initial, transition=transition)


@jax.jit
@broadcasting
def step(parameters: Parameters, problem: Problem) -> tuple[Parameters, Array]:
    """One EM iteration: the next parameters, and the objective at the given ones. Works under `vmap`."""
    sums = statistics(parameters, problem)
    return maximise(parameters, sums, problem), sums.log_likelihood - penalty(parameters, problem)


@jax.jit
@broadcasting
def statistics(parameters: Parameters, problem: Problem) -> Statistics:
    """The E-step, summed over the batches, and over devices if they are sharded."""
    parts = [expect(parameters, problem, batch)[0] for batch in problem.batches]
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts)


def expect(parameters: Parameters, problem: Problem, batch: Batch) -> tuple[Statistics, Array]:
    """One batch's statistics, and the law of each row's last state `(B, K)`."""
    emissions, (count, length, channels) = problem.emissions(parameters), batch.values.shape
    plain = batch.known is None and parameters.regression is None and problem.dense
    simple = plain and channels == 1 and type(emissions) in (Gaussian, Tabulated)
    local = jax.default_backend() == "cpu" and not batch_axes(batch.values)[1]
    tiled = simple and local and count * length * len(parameters.initial) >= TILED
    function = shortcut(_by_tiles, _whole) if tiled else _whole
    sums, last = function(parameters, dataclasses.replace(problem, batches=()), batch)
    first = sums.first
    if batch.entry is not None:
        first = jnp.where(batch.entry.any(axis=1, keepdims=True), 0, first)
    return sums._replace(first=first.sum(axis=0)), last


@broadcasting
def _whole(parameters: Parameters, problem: Problem, batch: Batch) -> tuple[Statistics, Array]:
    """`expect`, with each row's own first state."""
    initial, transition, densities = _inputs(parameters, problem, batch)
    probs, total, moves = inference.expectations(
        initial, transition, densities, lengths=batch.lengths, dense=problem.dense
    )
    sums = slopes = None
    if parameters.regression is not None:
        slopes = logit.statistics(parameters.regression, batch.covariates[:, 1:], transition, moves)
        moves = moves.sum(axis=1)
    if "emissions" not in problem.frozen:
        sums = problem.emissions(parameters).statistics(batch.values, probs)
    last = jnp.take_along_axis(probs, jnp.maximum(batch.lengths - 1, 0)[:, None, None], axis=1)[:, 0]
    return Statistics(total.sum(), probs[:, 0], moves.sum(axis=0), sums, slopes), last


@broadcasting
def _by_tiles(parameters: Parameters, problem: Problem, batch: Batch) -> tuple[Statistics, Array]:
    """The same, for emissions that are cheaper to work out in the engine's layout than to move into it."""
    initial, transition, opening = _inputs(parameters, problem, batch._replace(values=batch.values[:, :1]))
    emissions = problem.emissions(parameters).tiled()
    found = summarise(initial, transition, opening[:, 0], batch.values, batch.lengths, emissions)
    sums = None if "emissions" in problem.frozen else found.sums
    return Statistics(found.log_likelihood, found.first, found.counts, sums, None), found.last


def log_likelihood(parameters: Parameters, problem: Problem) -> Any:
    """Of all the batches, and differentiable."""
    return sum(
        inference.log_likelihood(
            *_inputs(parameters, problem, batch), lengths=batch.lengths, dense=problem.dense
        ).sum()
        for batch in problem.batches
    )


def penalty(parameters: Parameters, problem: Problem) -> Array:
    """Minus the log prior, up to a constant."""
    total = _divergence(jnp.where(problem.moves, problem.imagined, 0), parameters.transition)
    if problem.initial is None and "initial" not in problem.frozen:
        total += _divergence(_imagined_starts(parameters.transition, problem), parameters.initial)
    if isinstance(parameters.emissions, Shapes):
        total += parameters.emissions.penalty()
    return total if parameters.regression is None else total + logit.penalty(parameters.regression)


def maximise(parameters: Parameters, sums: Statistics, problem: Problem) -> Parameters:
    """The M-step."""
    initial, transition, emissions, regression = parameters
    if "emissions" not in problem.frozen:
        emissions = problem.emissions(parameters).update(sums.emissions)
        emissions = emissions if problem.table is None else emissions.shapes
    if regression is not None:
        free = problem.moves, "transition" not in problem.frozen, "regression" not in problem.frozen
        transition, regression = logit.update(
            transition, regression, sums.regression, problem.imagined, *free
        )
    elif "transition" not in problem.frozen:
        moves = sums.moves + problem.imagined + 1e-20 * transition
        if problem.initial == "stationary" and "initial" not in problem.frozen:
            # The first states depend on Q too. Shifted to be positive, their gradient acts as further counts.
            slope = jax.grad(lambda q: (sums.first * jnp.log(stationary(q) + 1e-30)).sum())(transition)
            moves += transition * (slope - jnp.where(problem.moves, slope, np.inf).min(axis=1, keepdims=True))
        transition = _normalise(moves, problem.moves)
    if "initial" not in problem.frozen:
        initial = sums.first + (_imagined_starts(transition, problem) if problem.initial is None else 0)
    return problem.constrain(Parameters(initial, transition, emissions, regression))


def _inputs(parameters: Parameters, problem: Problem, batch: Batch) -> tuple[Array, Array, Array]:
    """The three arrays that the engine takes."""
    initial, transition, _, regression = parameters
    densities = log_emissions(problem.emissions(parameters), batch.values)
    if batch.known is not None:
        known = batch.known[..., None]
        densities = jnp.where((known < 0) | (known == np.arange(len(initial))), densities, -jnp.inf)
    if regression is not None:
        transition = regression.matrices(transition, batch.covariates[:, 1:])
    if batch.entry is not None:
        initial = jnp.where(batch.entry.any(axis=1, keepdims=True), batch.entry, initial)
    return initial, transition, densities


def _divergence(counts: Array, law: Array) -> Array:
    """How much less likely `counts` are under `law` than under their own proportions, along the last axis."""
    own = (counts + 1e-30) / (counts.sum(axis=-1, keepdims=True) + 1e-18)
    return (counts * (jnp.log(own) - jnp.log(law + 1e-30))).sum()


def _imagined_starts(transition: Array, problem: Problem) -> Array:
    return SHRINKAGE * len(transition) * _normalise(stationary(transition), problem.starts)


def _normalise(weights: Array, allowed: Array) -> Array:
    weights = jnp.where(allowed, weights + 1e-30, 0)
    return weights / weights.sum(axis=-1, keepdims=True)
