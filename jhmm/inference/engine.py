"""Choose the arithmetic and the schedule for a query, and give the answer its derivatives."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jhmm.inference import hints
from jhmm.inference.batching import batched, sharded, varying_alike
from jhmm.inference.extended import Extended
from jhmm.inference.passes import FEW_STATES, ONE_WAY, PAIRED, Answer, Request, answer
from jhmm.inference.plans import Plan
from jhmm.inference.platforms import lazily
from jhmm.inference.schedule import on_platform, plan
from jhmm.inference.semirings import MaxPlus, Scaled, Semiring, at, is_dense
from jhmm.inference.stepwise import Looped
from jhmm.inference.tangents import SLOPES, along_path, rise, tangent
from jhmm.inference.tiles import Problem

_BRIEF = 2500  # steps in all, counted once for each pass


def solve(request: Request, problem: Problem) -> Answer:
    choosing = request.best or request.query == "path"
    return sharded(partial(_choose if choosing else _solve, request))(varying_alike(problem))


def _choose(request: Request, problem: Problem) -> Answer:
    """A choice of states has no derivative, but the log probability of the best path has."""
    result = batched(partial(_evaluate, request))(lax.stop_gradient(problem))
    if request.query != "path" or not request.best:
        return result
    return result._replace(log_likelihood=along_path(problem, result.steps, result.log_likelihood))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(request: Request, problem: Problem) -> Answer:
    return batched(partial(_evaluate, request))(problem)


def _evaluate(request: Request, problem: Problem) -> Answer:
    return on_platform(partial(_on, request), problem, request.schedule, lazily)


def _on(request: Request, schedule: str, problem: Problem) -> Answer:
    brief = schedule == "tiled" and _is_brief(request, problem)

    def using(dense: bool) -> Answer:
        ring = MaxPlus() if request.best else Scaled() if dense else Extended()
        if brief:
            return _stepwise(request.query, problem, Looped(ring) if ring.costly else ring)
        return _in_tiles(request.query, problem, ring, schedule, dense)

    if request.dense is None and not (brief and request.best):
        return lax.cond(is_dense(problem.transition), partial(using, True), partial(using, False))
    return using(bool(request.dense))


def _is_brief(request: Request, problem: Problem) -> bool:
    """Whether a batch is done sooner a step at a time on the calling thread than in lanes on another."""
    batch, length, size = problem.log_emissions.shape
    plain = problem.lengths is None and problem.keys is None and not problem.varies and not request.schedule
    most = FEW_STATES // 2 if request.query in PAIRED else FEW_STATES  # within the count in `stepwise`
    cheap = size <= most and (request.best or request.dense is not False)
    passes = 1 if request.query in ONE_WAY or request.best else 2  # to follow a path back costs little
    handed_over = jax.config.read("jax_cpu_enable_async_dispatch")
    return handed_over and plain and cheap and length > 1 and passes * batch * length <= _BRIEF


def _stepwise(query: str, problem: Problem, ring: Semiring) -> Answer:
    batch, length, _ = problem.log_emissions.shape
    layout = Plan(1, 1, length - 1, hinted=True, stepwise=True)

    def one(row: Array) -> Answer:
        part = jax.tree.map(lambda x: x if len(x) == 1 else x[row][None], problem)
        return at(_settled(query, part, layout, ring, batch), 0)

    return hints.as_one_kernel(lambda: lax.map(one, jnp.arange(batch, dtype=jnp.uint32)))


def _in_tiles(query: str, problem: Problem, ring: Semiring, schedule: str, dense: bool) -> Answer:
    logs = problem.log_emissions
    layout = plan(schedule, logs.shape, ring, logs.dtype.itemsize, forgets=dense, one_way=query in ONE_WAY)
    run = partial(_settled, query, problem, ring=ring, batch=len(problem.initial))
    if layout.one_kernel and _is_tiny(query, problem):
        # XLA would wake a second thread for so many small kernels, which takes longer than they do.
        return hints.as_one_kernel(partial(run, replace(layout, one_kernel=False)))
    return run(layout)


def _is_tiny(query: str, problem: Problem) -> bool:
    """Whether all the work on a batch keeps within the limits of `hints.as_one_kernel`."""
    batch, length, size = problem.log_emissions.shape
    multiplies = size > FEW_STATES and query in PAIRED
    return batch * max(length, size) * max(size, 8) <= 1 << 14 and not (multiplies or problem.varies)


def _rows(mask: Array, x: Array) -> Array:
    return lax.expand_dims(mask, range(mask.ndim, x.ndim))


def _settled(query: str, problem: Problem, layout: Plan, ring: Semiring, batch: int) -> Answer:
    """The answer, with the stated results for impossible and spoilt sequences, and large gradients finite."""
    result, length = answer(query, problem, layout, ring), problem.log_emissions.shape[1]
    linked = problem.valid[:, 1:] if problem.varies else True
    sound = (problem.initial >= 0).all(1) & ~(~(problem.transition >= 0).all((2, 3)) & linked).any(1)
    sound &= (problem.ends >= 0) & (problem.ends <= length) & (result.log_likelihood < jnp.inf)
    log_likelihood = jnp.where(sound, result.log_likelihood, jnp.nan)
    failed = ~jnp.isfinite(log_likelihood)
    fill = jnp.where(sound & (query == "gradient"), 0, jnp.nan).astype(log_likelihood.dtype)

    def mark(turn: Array, steps: Array) -> Array:
        value = -1 if query == "path" else _rows(fill, steps)
        if layout.stepwise:
            return lax.dynamic_update_slice_in_dim(steps, jnp.full_like(steps[:, :1], value), turn, 1)
        marked = (failed & (turn == 0))[:, None] & problem.valid  # with `turn`, XLA cannot hoist this
        return jnp.where(_rows(marked, steps), value, steps)

    def limit(x: Array) -> Array:
        ceiling = jnp.finfo(x.dtype).max / (16 * batch)  # leaves room to sum over the batch
        return jnp.where(_rows(failed, x), _rows(fill, x), jnp.minimum(x, ceiling))

    # A loop that takes no turn unless a sequence failed, since a conditional would copy the array.
    turns = failed.any().astype(int) * (length if layout.stepwise else 1)
    steps = jax.tree.map(partial(lax.fori_loop, 0, turns, mark), result.steps)
    return Answer(log_likelihood, steps, *jax.tree.map(limit, (result.pairs, result.initial)))


@partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(request: Request, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Answer, Answer]:
    (problem,), (change,) = primals, tangents
    moved = {name: x for name in SLOPES if not isinstance(x := getattr(change, name), SymbolicZero)}
    gradient = _solve(request._replace(query="gradient"), problem)
    slope = rise(problem, gradient, moved)
    if request.query == "likelihood":
        return Answer(gradient.log_likelihood), Answer(slope)

    result = gradient if request.query == "gradient" else _solve(request, problem)
    return result, Answer(slope, **tangent(request, problem, result, moved))
