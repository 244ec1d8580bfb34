"""EM with squared extrapolation (SQUAREM), as a state machine that takes one pass over the data a move."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jhmm.emissions.arrays import broadcasting
from jhmm.emissions.base import Emissions
from jhmm.emissions.shapes import Shapes
from jhmm.fitting.objective import Parameters, Problem, Statistics, maximise, penalty, statistics
from jhmm.inference import hints

MAX_PASSES = 256  # in one call of `climb`
FIRST, SECOND, JUMPED, LANDED = range(4)  # what the point to be evaluated is, within a cycle
PATIENCE = 2


class Run(NamedTuple):
    """The best parameters with their objective and `Statistics`, and the objective after each pass."""

    parameters: Parameters
    value: Any
    statistics: Any
    history: Any
    passes: Any
    converged: Any


class State(NamedTuple):
    """Points are flat vectors. A cycle takes two EM steps, jumps along them and lands with a third step."""

    point: Array
    phase: Array
    start: Array  # of this cycle
    gauges: Array  # of the start and of the point
    best: Array
    value: Array  # at the best
    sums: Statistics  # at the best
    fallback: Array  # an EM step from the best
    reach: Array  # the longest jump allowed
    mark: Array  # the value when the cycle began
    stalls: Array
    history: Array
    passes: Array


@partial(hints.jit, values=lambda parameters, problem, passes, tolerance: problem.size)
@broadcasting
def climb(parameters: Parameters, problem: Problem, passes: Any, tolerance: Any) -> Run:
    """EM on the device until two cycles in a row gain under `tolerance`, or for `passes <= MAX_PASSES`.

    `history[:passes]` never falls beyond rounding. Works under `vmap`.
    """

    def body(state: State) -> State:
        return advance(
            state, statistics(current(state, parameters, problem), problem), parameters, problem, tolerance
        )

    state = begin(parameters, jax.eval_shape(statistics, parameters, problem), problem)
    state = jax.lax.while_loop(lambda state: (state.passes < passes) & (state.stalls < PATIENCE), body, state)
    return finish(state, parameters, problem)


def begin(parameters: Parameters, like: Statistics, problem: Problem) -> State:
    point, gauge = _flatten(parameters)[0], _gauge(parameters, parameters.initial)
    zero, lowest = jnp.zeros((), "int32"), jnp.full((), -jnp.inf, point.dtype)
    sums = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    reach, history = jnp.full_like(lowest, 4), jnp.zeros(MAX_PASSES, point.dtype)
    return State(
        point,
        zero,
        point,
        jnp.stack([gauge, gauge]),
        point,
        lowest,
        sums,
        point,
        reach,
        lowest,
        zero,
        history,
        zero,
    )


def current(state: State, like: Parameters, problem: Problem) -> Parameters:
    """The parameters whose statistics `advance` needs next."""
    return problem.constrain(_flatten(like)[1](state.point))


def advance(state: State, sums: Statistics, like: Parameters, problem: Problem, tolerance: Any) -> State:
    """Take in the statistics at the current point, and choose the next."""
    parameters = current(state, like, problem)
    value, occupancy = sums.log_likelihood - penalty(parameters, problem), sums.moves.sum(axis=1) + sums.first
    stepped = maximise(parameters, sums, problem)
    following = _flatten(stepped)[0]

    rounding = 4 * jnp.finfo(value.dtype).eps * (abs(state.value) + occupancy.sum())
    phase, finite = state.phase, jnp.isfinite(value)
    excused = jnp.logical_not(problem.monotone) & (phase <= SECOND)
    kept = finite & ((value >= state.value - rounding) | excused) & (phase != JUMPED)
    opening, leaping = kept & (phase != SECOND), kept & (phase == SECOND)
    landing, missed = finite & (phase == JUMPED), ~kept & (phase >= JUMPED)
    best, value = jnp.where(kept, state.point, state.best), jnp.where(kept, value, state.value)

    # The jump's length comes from how the densities moved, since coefficients drift where there is no data.
    shares = occupancy / occupancy.sum()
    gauges = jnp.stack([_gauge(parameters), _gauge(stepped)])
    weights = _gauge(parameters, shares)
    first, second = (weights * (gauge[1] - gauge[0]) for gauge in (state.gauges, gauges))
    length = jnp.clip(jnp.sqrt((first**2).sum() / (((second - first) ** 2).sum() + 1e-30)), 1, state.reach)
    move = state.point - state.start
    jump = state.start + length * (2 * move + length * (following - state.point - move))
    jump = jnp.where(following == state.start, following, jump)

    # An EM step can overshoot, since its parts are Newton steps or leave out the copula: then halve it.
    retreat = jnp.where(missed | (best == state.point), state.fallback, best + (state.point - best) / 2)
    moved = jnp.where(problem.monotone, value - state.mark, abs(value - state.mark))
    stalls = jnp.where(moved > tolerance, 0, state.stalls + 1)
    closing = opening | ~(kept | missed | landing)
    reach = jnp.where(leaping & (length == state.reach), 4 * state.reach, state.reach)
    return State(
        point=jnp.where(leaping, jump, jnp.where(opening | landing, following, retreat)),
        phase=jnp.select([opening, leaping, landing], [SECOND, JUMPED, LANDED], FIRST).astype("int32"),
        start=jnp.where(opening, state.point, state.start),
        gauges=gauges,
        best=best,
        value=value,
        sums=jax.tree.map(lambda new, old: jnp.where(kept, new, old), sums, state.sums),
        fallback=jnp.where(kept, following, state.fallback),
        reach=jnp.where(missed & ~landing, jnp.maximum(2, state.reach / 8), jnp.minimum(reach, 1e3)),
        mark=jnp.where(closing, value, state.mark),
        stalls=jnp.where(closing, stalls, state.stalls),
        history=state.history.at[state.passes].set(value),
        passes=state.passes + 1,
    )


def finish(state: State, like: Parameters, problem: Problem) -> Run:
    parameters = current(state._replace(point=state.best), like, problem)
    return Run(parameters, state.value, state.sums, state.history, state.passes, state.stalls >= PATIENCE)


def _flatten(parameters: Parameters) -> tuple[Array, Callable[[Array], Parameters]]:
    """One vector, with the laws in logarithms, and the map back to unnormalised laws."""
    leaves, rebuild = Emissions.unconstrained(parameters.emissions)
    logs = [jnp.log(jnp.maximum(law, 1e-37)) for law in parameters[:2]]
    vector, unravel = ravel_pytree((logs, leaves, parameters.regression))

    def unflatten(vector: Array) -> Parameters:
        logs, leaves, regression = unravel(vector)
        initial, transition = (jnp.where(x > np.log(2e-37), jax.nn.softmax(x), 0) for x in logs)
        return Parameters(initial, transition, rebuild(leaves), regression)

    return vector, unflatten


def _gauge(parameters: Parameters, shares: Any = None) -> Array:
    """A vector that measures changes of the model or, given the states' `shares`, its entries' weights."""
    by_state = [jnp.sqrt(parameters.transition)]
    if isinstance(shapes := parameters.emissions, Shapes):
        by_state += [jnp.sqrt(shapes.node_probs), jnp.exp(shapes.log_shares / 2)]
        by_state += [shapes.unit_factor.swapaxes(0, 1) / 2] if shapes.coupled else []
    if shares is not None:
        by_state = [jnp.broadcast_to(jnp.sqrt(shares)[:, None], part.shape) for part in by_state]
    return jnp.concatenate([part.ravel() for part in by_state])
