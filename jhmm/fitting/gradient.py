"""The same objective as EM's, climbed by L-BFGS or by any optax optimiser."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jhmm.emissions.arrays import broadcasting, to_host
from jhmm.fitting.em import PATIENCE, Run
from jhmm.fitting.objective import Batch, Parameters, Problem, log_likelihood, penalty
from jhmm.fitting.runner import Runner
from jhmm.fitting.scales import Scales, find_scales, free_reals, sample_rows, scaled_reals
from jhmm.inference import hints
from jhmm.transitions import stationary

CHUNK = 25  # steps on the device between two looks at the objective
WINDOW = 1280  # a minibatch takes longer sequences in windows of this length
IDLE = 3  # line searches in a row that gain nothing, and so end a chunk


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
    parameters: Parameters,
    iterations: int,
    tolerance: float,
    *,
    optimizer: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    **changes: Any,
) -> Run:
    """Gradient steps on data in memory. The history holds the best objective so far after each step."""
    problem = dataclasses.replace(runner.problem(**changes), batches=runner.batches)
    climber = (
        _Lbfgs(runner, problem)
        if optimizer is None
        else _Optax(runner, problem, parameters, optimizer, batch_size, seed)
    )
    stalls, history = 0, [climber.value(parameters)]
    value = history[0]
    while np.isfinite(history[0]) and len(history) <= iterations and stalls < climber.patience:
        count, before = min(CHUNK, iterations + 1 - len(history)), history[-1]
        reached, values = climber.advance(parameters, count, stalls > 0)
        value = climber.value(reached)
        parameters, best = (to_host(reached), value) if value > before else (parameters, before)
        history += [*np.fmin(np.fmax.accumulate(np.r_[before, values])[1:], best), best]
        stalls = 0 if value - before > tolerance else stalls + 1
        runner.bar.update(len(values) + 1)
    if len(history) > 1 and not np.isfinite(value):
        raise FloatingPointError(
            "the optimiser left the region where the likelihood is finite: lower its learning rate"
        )
    return Run(parameters, history[-1], None, np.array(history), len(history), stalls >= climber.patience)


class _Lbfgs:
    """Starts afresh at each chunk, from the best point and in the scales there."""

    patience = PATIENCE

    def __init__(self, runner: Runner, problem: Problem) -> None:
        self.problem, self.y, self.steps = problem, runner.data.first.y, float(runner.data.steps)
        self.rows = sample_rows(self.y, runner.origin)

    def value(self, parameters: Parameters) -> float:
        return float(_value_and_visits(parameters, self.problem)[0])

    def advance(self, best: Parameters, count: int, stalled: bool) -> tuple[Parameters, np.ndarray]:
        """Where up to `count` steps end, and the objective after each but the last."""
        start = _lifted(best, self.problem, self.steps) if stalled else best
        visits = to_host(_value_and_visits(start, self.problem)[1])
        scales = find_scales(start, self.problem, visits, len(self.y.lengths), self.rows)
        reached, values, taken = to_host(_search(start, scales, self.problem, self.steps, count))
        return reached, values[1:taken]


class _Optax:
    """Goes on from where it was. That may be downhill, so only the end of a chunk counts."""

    patience = 3 * PATIENCE

    def __init__(
        self, runner: Runner, problem: Problem, start: Parameters, optimizer: Any, size: int | None, seed: int
    ) -> None:
        self.problem, self.state = problem, _begin(optimizer, start, problem)
        training = dataclasses.replace(problem, batches=(_windows(runner, start),)) if size else problem
        self.descend = functools.partial(_descend, optimizer, start, training, float(runner.data.steps))
        self.size, self.rng = size, np.random.default_rng(seed)

    def value(self, parameters: Parameters) -> float:
        return float(_value(parameters, self.problem))

    def advance(self, best: Parameters, count: int, stalled: bool) -> tuple[Parameters, np.ndarray]:
        reached, self.state = self.descend(
            self.state, count, self.size and self.rng.random((CHUNK, self.size))
        )
        return reached, np.full(count - 1, -np.inf)


def _lifted(parameters: Parameters, problem: Problem, steps: float) -> Parameters:
    """With no allowed probability below 1 / `steps`. Far below, a logit has no slope to come back by."""

    def lift(law: Any, allowed: Any) -> Any:
        law = np.maximum(law, np.asarray(allowed) / steps)
        return law / law.sum(axis=-1, keepdims=True)

    laws = {"initial": problem.starts, "transition": problem.moves}
    free = {name: lift(getattr(parameters, name), laws[name]) for name in laws.keys() - problem.frozen}
    return parameters._replace(**free)


@functools.partial(hints.jit, values=lambda parameters, problem: problem.size)
@broadcasting
def _value(parameters: Parameters, problem: Problem) -> Array:
    parameters = problem.constrain(parameters)
    return log_likelihood(parameters, problem) - penalty(parameters, problem)


@functools.partial(hints.jit, values=lambda parameters, problem: problem.size)
@broadcasting
def _value_and_visits(parameters: Parameters, problem: Problem) -> tuple[Array, Array]:
    parameters = problem.constrain(parameters)
    value, visits = jax.value_and_grad(log_likelihood, 2)(parameters, problem, 0 * parameters.initial)
    return value - penalty(parameters, problem), visits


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
