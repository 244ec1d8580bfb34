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
from jhmm.fitting.em import PATIENCE, Run
from jhmm.fitting.objective import Batch, Parameters, Problem, log_likelihood, penalty
from jhmm.fitting.runner import Runner
from jhmm.inference import hints
from jhmm.transitions import free_probabilities, stationary

CHUNK = 25  # steps on the device between two looks at the objective
WINDOW = 1280  # a minibatch takes longer sequences in windows of this length
LBFGS = optax.lbfgs(memory_size=CHUNK)
IDLE = 3  # line searches in a row that gain nothing, and so end a chunk


class _Descent(NamedTuple):
    state: Any  # the free reals, and the optimiser's own
    known: Any  # the loss and its gradient, if a line search has found them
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
    """Gradient steps from `parameters`. The history holds the best objective so far after each step.

    L-BFGS starts afresh at each chunk, in parameters scaled by the information there.
    """
    problem, steps = runner.problem(**changes), float(runner.data.steps)
    training = (
        problem
        if batch_size is None
        else dataclasses.replace(problem, batches=(_windows(runner, parameters),))
    )
    anchor, stalls = parameters, 0.0
    state = None if optimizer is None else _begin(optimizer, anchor, problem)
    history = [float(_value(parameters, problem))]
    while len(history) <= iterations and stalls < PATIENCE:
        count = min(CHUNK, iterations + 1 - len(history))
        if optimizer is None:
            anchor = _lifted(parameters, problem, steps) if stalls else parameters
        draws = (
            np.random.default_rng([seed, len(history)]).random((CHUNK, batch_size)) if batch_size else None
        )
        reached, end = _descend(optimizer or LBFGS, anchor, state, training, steps, count, draws)
        state, values, count = state and end.state, end.values, int(end.taken)
        value, before = float(_value(reached, problem)), history[-1]
        if value > before:
            parameters = to_host(reached)
        # Only L-BFGS never goes down, so only its inner values are points that could be returned.
        inner = np.asarray(values)[1:count] if optimizer is None else np.full(count - 1, before)
        history += [
            *np.fmin(np.fmax.accumulate(np.r_[before, inner])[1:], max(value, before)),
            np.fmax(value, before),
        ]
        stalls = stalls + 1 / (1 if optimizer is None else 3) if not value - before > tolerance else 0
        runner.bar.update(count)
    if not np.isfinite(value):
        raise FloatingPointError(
            "the optimiser left the region where the likelihood is finite: lower its learning rate"
        )
    return Run(parameters, history[-1], None, np.array(history), len(history), stalls >= PATIENCE)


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


@functools.partial(hints.jit, static_argnums=0, values=lambda _, anchor, state, problem, *rest: problem.size)
@broadcasting
def _descend(
    optimizer: Any,
    anchor: Parameters,
    state: Any,
    problem: Problem,
    steps: Array,
    count: Array,
    draws: Array | None,
) -> tuple[Parameters, _Descent]:
    """Up to `count` steps on minus the objective for each observation, over minibatches that `draws` pick."""
    origin, rebuild = _free(anchor, problem, steps if optimizer is LBFGS else None)
    transform = optax.with_extra_args_support(optimizer)

    def loss(params: Any, local: Problem = problem, seen: Any = steps) -> Array:
        parameters = rebuild(params)
        return penalty(parameters, problem) / steps - log_likelihood(parameters, local) / seen

    def minibatch(index: Array) -> Callable[[Any], Array]:
        if draws is None:
            return loss
        (whole,) = problem.batches
        batch = jax.tree.map(lambda x: x[(draws[index] * len(x)).astype("int32")], whole)
        local = dataclasses.replace(problem, batches=(batch,))
        return functools.partial(loss, local=local, seen=steps * draws.shape[1] / len(whole.lengths))

    def body(carry: _Descent) -> _Descent:
        (params, inner), known, values, index, idle = carry
        function = minibatch(index)
        value, gradient = known or jax.value_and_grad(function)(params)
        updates, inner = transform.update(
            gradient, inner, params, value=value, grad=gradient, value_fn=lambda params: function(params)
        )
        if known:  # a line search ends with the next value and gradient, and a failed one must not move
            reached = optax.tree.get(inner, "value"), optax.tree.get(inner, "grad")
            choose = functools.partial(jnp.where, reached[0] <= value)
            updates = jax.tree.map(lambda x: choose(x, 0), updates)
            known, idle = jax.tree.map(choose, reached, known), jnp.where(reached[0] < value, 0, idle + 1)
            inner = jax.tree.map(functools.partial(jnp.where, index < 0), start.state[1], inner)
        state = optax.apply_updates(params, updates), inner
        return _Descent(state, known, values.at[index].set(-value * steps), index + 1, idle)

    start = _Descent(state, None, jnp.zeros(CHUNK), 0, 0)
    if optimizer is LBFGS:  # a step -1 along no slope finds the first gradient, which so compiles only once
        flat = jnp.full((), jnp.inf, start.values.dtype), jax.tree.map(jnp.zeros_like, origin)
        start = start._replace(state=(origin, transform.init(origin)), known=flat, taken=-1)
    end = jax.lax.while_loop(lambda carry: (carry.taken < count) & (carry.idle < IDLE), body, start)
    return rebuild(end.state[0]), end


@functools.partial(jax.jit, static_argnums=0)
@broadcasting
def _begin(optimizer: Any, anchor: Parameters, problem: Problem) -> Any:
    origin, _ = _free(anchor, problem, None)
    return origin, optimizer.init(origin)


def _free(
    anchor: Parameters, problem: Problem, steps: Array | None
) -> tuple[Any, Callable[[Any], Parameters]]:
    """Free reals for the parts that are not frozen, and the map back. Given `steps`, the laws' are scaled."""

    def law(probabilities: Array, information: Any) -> tuple[Array, Callable[[Array], Array]]:
        logits, rebuild = free_probabilities(probabilities)
        scale = 1 if steps is None else (information * probabilities + 1 / steps) ** -0.5
        return jnp.zeros_like(logits), lambda change: rebuild(logits + scale * change)

    sequences = sum(len(batch.lengths) for batch in problem.batches)
    parts: dict[str, Any] = {
        "initial": law(anchor.initial, sequences / (1 if steps is None else steps)),
        "transition": law(anchor.transition, stationary(anchor.transition)[:, None]),
    }
    parts |= {
        name: getattr(anchor, name).unconstrained()
        for name in ("emissions", "regression")
        if getattr(anchor, name) is not None
    }
    parts = {name: part for name, part in parts.items() if name not in problem.frozen}

    def rebuild(params: dict[str, Any]) -> Parameters:
        return problem.constrain(
            anchor._replace(**{name: part[1](params[name]) for name, part in parts.items()})
        )

    return {name: part[0] for name, part in parts.items()}, rebuild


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
