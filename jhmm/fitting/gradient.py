"""The same objective as EM's, climbed by L-BFGS or by any optax optimiser."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jhmm.emissions.arrays import broadcasting, to_host
from jhmm.emissions.cells import Table
from jhmm.fitting.em import PATIENCE, Run
from jhmm.fitting.objective import Batch, Parameters, Problem, log_likelihood, penalty
from jhmm.fitting.runner import Runner
from jhmm.fitting.scales import Scales, find_scales, free_reals, sample_rows, scaled_reals
from jhmm.inference import hints
from jhmm.transitions import stationary

CHUNK = 25  # steps on the device between two looks at the objective
WINDOW = 1280  # a minibatch takes longer sequences in windows of this length
IDLE = 3  # line searches in a row that gain nothing, and so end a chunk

Advance = Callable[[Run, int, bool], tuple[Parameters, np.ndarray]]
"""From the best run, a limit on steps and whether it has stalled, to an end and the values before it."""


class _Search(NamedTuple):
    change: Any
    loss: Any
    slope: Any
    memory: Any
    values: Any
    taken: Any
    idle: Any


def ascend(
    runner: Runner,
    table: Table | None,
    start: Parameters,
    iterations: int,
    tolerance: float,
    *,
    optimizer: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Run:
    """Gradient steps on data in memory. The history holds the best objective so far after each step."""
    problem = dataclasses.replace(runner.rules, batches=runner.batches, table=table)
    if optimizer is None:
        advance, patience = _by_lbfgs(runner, problem), PATIENCE
    else:
        advance, patience = _by_optax(runner, problem, start, optimizer, batch_size, seed), 3 * PATIENCE
    best = latest = runner.evaluate(start, table)
    stalls, history = 0, [best.value]
    while np.isfinite(best.value) and len(history) <= iterations and stalls < patience:
        reached, values = advance(best, min(CHUNK, iterations + 1 - len(history)), stalls > 0)
        before, latest = best.value, runner.evaluate(reached, table)
        best = latest if latest.value > before else best
        history += [*np.fmin(np.fmax.accumulate(np.r_[before, values])[1:], best.value), best.value]
        stalls = 0 if latest.value - before > tolerance else stalls + 1
        runner.bar.update(len(values))
    if latest is not best and not np.isfinite(latest.value):
        raise FloatingPointError(
            "the optimiser left the region where the likelihood is finite: lower its learning rate"
        )
    return best._replace(history=np.array(history), passes=len(history), converged=stalls >= patience)


def _by_lbfgs(runner: Runner, problem: Problem) -> Advance:
    """Starts afresh at each chunk, from the best point and in the scales there."""
    y, steps = runner.data.first.y, float(runner.data.steps)
    rows = sample_rows(y, runner.origin)

    def advance(best: Run, count: int, stalled: bool) -> tuple[Parameters, np.ndarray]:
        start = runner.evaluate(_lifted(best.parameters, problem, steps), problem.table) if stalled else best
        scales = find_scales(start.parameters, problem, start.statistics.visits, len(y.lengths), rows)
        reached, values, taken = to_host(_search(start.parameters, scales, problem, steps, count))
        return reached, values[1:taken]

    return advance


def _by_optax(
    runner: Runner, problem: Problem, start: Parameters, optimizer: Any, size: int | None, seed: int
) -> Advance:
    """Goes on from where it was. That may be downhill, so only the end of a chunk counts."""
    state, steps = _begin(optimizer, start, problem), float(runner.data.steps)
    rng = np.random.default_rng(seed)
    training = dataclasses.replace(problem, batches=(_windows(runner, start),)) if size else problem

    def advance(best: Run, count: int, stalled: bool) -> tuple[Parameters, np.ndarray]:
        nonlocal state
        draws = size and rng.random((CHUNK, size))
        reached, state = _descend(optimizer, start, training, steps, state, count, draws)
        return to_host(reached), np.full(count - 1, -np.inf)

    return advance


def _lifted(parameters: Parameters, problem: Problem, steps: float) -> Parameters:
    """With no allowed probability below 1 / `steps`. Far below, a logit has no slope to come back by."""

    def lift(law: Any, allowed: Any) -> Any:
        law = np.maximum(law, np.asarray(allowed) / steps)
        return law / law.sum(axis=-1, keepdims=True)

    laws = {"initial": problem.starts, "transition": problem.moves}
    free = {name: lift(getattr(parameters, name), laws[name]) for name in laws.keys() - problem.frozen}
    return parameters._replace(**free)


@functools.partial(hints.jit, values=lambda anchor, scales, problem, *rest: problem.size)
@broadcasting
def _search(
    anchor: Parameters, scales: dict[str, Scales], problem: Problem, steps: Array, count: Array
) -> tuple[Parameters, Array, Array]:
    """Up to `count` steps from a fresh memory, none of which goes down or past a stride."""
    origin, rebuild, strides = scaled_reals(anchor, problem, scales)

    def loss(change: Array) -> Array:
        return _loss(rebuild(change), problem, steps, steps)

    def shorten(direction: Array, _: Any) -> Array:
        return -direction / jnp.max(abs(direction) / strides, initial=1)

    transform = optax.chain(
        optax.scale_by_lbfgs(CHUNK),
        optax.stateless(shorten),
        optax.scale_by_zoom_linesearch(20, max_learning_rate=1, initial_guess_strategy="one"),
    )

    def body(now: _Search) -> _Search:
        step, memory = transform.update(
            now.slope, now.memory, now.change, value=now.loss, grad=now.slope, value_fn=loss
        )
        value, slope = (optax.tree.get(memory, name) for name in ("value", "grad"))
        kept = functools.partial(jnp.where, value <= now.loss)
        return _Search(
            change=kept(now.change + step, now.change),
            loss=kept(value, now.loss),
            slope=kept(slope, now.slope),
            memory=optax.tree.where(now.taken < 0, start.memory, memory),
            values=now.values.at[now.taken].set(-now.loss * steps),
            taken=now.taken + 1,
            idle=jnp.where(value < now.loss, 0, now.idle + 1),
        )

    # Step -1 has no slope to follow. It finds the first gradient in the line search, so that compiles once.
    infinite, values = jnp.full((), jnp.inf, origin.dtype), jnp.zeros(CHUNK, origin.dtype)
    start = _Search(origin, infinite, origin, transform.init(origin), values, -1, 0)
    end = jax.lax.while_loop(lambda now: (now.taken < count) & (now.idle < IDLE), body, start)
    return rebuild(end.change), end.values, end.taken


@functools.partial(hints.jit, static_argnums=0, values=lambda _, anchor, problem, *rest: problem.size)
@broadcasting
def _descend(
    optimizer: Any,
    anchor: Parameters,
    problem: Problem,
    steps: Array,
    state: Any,
    count: Array,
    draws: Array | None,
) -> tuple[Parameters, Any]:
    """`count` steps of the caller's optimiser, over any minibatches that `draws` pick."""
    rebuild, transform = free_reals(anchor, problem)[1], optax.with_extra_args_support(optimizer)

    def body(index: Array, state: Any) -> Any:
        local, seen = problem, steps
        if draws is not None:
            (whole,) = problem.batches
            batch = jax.tree.map(lambda x: x[(draws[index] * len(x)).astype("int32")], whole)
            local = dataclasses.replace(problem, batches=(batch,))
            seen = steps * draws.shape[1] / len(whole.lengths)

        def loss(params: Any) -> Array:
            return _loss(rebuild(params), local, steps, seen)

        params, inner = state
        value, slope = jax.value_and_grad(loss)(params)
        updates, inner = transform.update(slope, inner, params, value=value, grad=slope, value_fn=loss)
        return optax.apply_updates(params, updates), inner

    state = jax.lax.fori_loop(0, count, body, state)
    return rebuild(state[0]), state


@functools.partial(jax.jit, static_argnums=0)
@broadcasting
def _begin(optimizer: Any, anchor: Parameters, problem: Problem) -> Any:
    origin, _ = free_reals(anchor, problem)
    return origin, optimizer.init(origin)


def _loss(parameters: Parameters, problem: Problem, steps: Array, seen: Array) -> Array:
    """Minus the objective for each step, where the problem holds `seen` of all the `steps`."""
    return penalty(parameters, problem) / steps - log_likelihood(parameters, problem) / seen


def _windows(runner: Runner, parameters: Parameters) -> Batch:
    """All the data as rows of one batch. A window within a sequence starts from the stationary law."""
    spans = runner.data.first.windows(WINDOW)
    part = runner.data.first.cut(spans)
    batches, entry = part.batches(runner.encode, runner.regression), stationary(parameters.transition)
    longest, rows = batches[0].values.shape[1], []
    for group, batch in zip(part.y.groups, batches, strict=True):
        batch = jax.tree.map(operator.itemgetter(slice(len(group.members))), batch)
        batch = jax.tree.map(
            lambda x: (
                x
                if x.ndim == 1
                else np.pad(x, [(0, 0), (0, longest - x.shape[1])] + [(0, 0)] * (x.ndim - 2), mode="edge")
            ),
            batch,
        )
        rows.append(
            batch._replace(entry=np.array([entry * (spans[member].start > 0) for member in group.members]))
        )
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *rows))
