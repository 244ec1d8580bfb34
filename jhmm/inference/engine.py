"""Choose the arithmetic and the schedule for a query, and give the answer its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jhmm.inference import schedule
from jhmm.inference.batching import batched, everywhere, sharded
from jhmm.inference.extended import Differentiable, Extended
from jhmm.inference.passes import ONE_WAY, Answer, answer
from jhmm.inference.semirings import MaxPlus, Scaled, smallest_scaled
from jhmm.inference.tiles import Problem


@dataclass(frozen=True)
class Request:
    query: str
    dense: bool | None  # whether scaled probabilities are exact, or None to look at run time
    schedule: str | None
    best: bool = False  # the best path alone, not the sum over all


def solve(request: Request, problem: Problem) -> Answer:
    if request.best or request.query == "path":
        return sharded(batched(partial(_evaluate, request)))(lax.stop_gradient(problem))
    return sharded(partial(_solve, request))(problem)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(request: Request, problem: Problem) -> Answer:
    return batched(partial(_evaluate, request))(problem)


def _on_platform(request: Request, function: Callable[[str], Any]) -> Any:
    if request.schedule:
        return function(request.schedule)
    return lax.platform_dependent(cpu=lambda: function("tiled"), default=lambda: function("parallel"))


def _evaluate(request: Request, problem: Problem) -> Answer:
    def run(dense: bool) -> Answer:
        ring = MaxPlus() if request.best else Scaled() if dense else Extended()
        plan = partial(
            schedule.plan, shape=problem.log_emissions.shape, forgets=dense, one_way=request.query in ONE_WAY
        )
        return _on_platform(request, lambda name: answer(request.query, problem, plan(name), ring))

    if request.dense is None:
        result = lax.cond(_is_dense(problem.transition), partial(run, True), partial(run, False))
    else:
        result = run(request.dense)
    return _settle(request.query, problem, result)


def _is_dense(probabilities: Array) -> Array:
    return (probabilities >= smallest_scaled(probabilities.dtype)).all()


def _rows(mask: Array, x: Array) -> Array:
    return lax.expand_dims(mask, range(mask.ndim, x.ndim))


def _settle(query: str, problem: Problem, result: Answer) -> Answer:
    """Give impossible and spoilt sequences their stated results, and keep large gradients finite."""
    batch, length, _ = problem.log_emissions.shape
    linked = problem.valid[:, 1:] if problem.varies else True
    sound = (problem.initial >= 0).all(1) & ~(~(problem.transition >= 0).all((2, 3)) & linked).any(1)
    sound &= (problem.ends >= 0) & (problem.ends <= length) & (result.log_likelihood < jnp.inf)
    log_likelihood = jnp.where(sound, result.log_likelihood, jnp.nan)
    failed = ~jnp.isfinite(log_likelihood)
    fill = jnp.where(sound & (query == "gradient"), 0, jnp.nan).astype(log_likelihood.dtype)

    def mark(steps: Array) -> Array:
        value = -1 if query == "path" else _rows(fill, steps)
        return jnp.where(_rows(failed[:, None] & problem.valid, steps), value, steps)

    def limit(x: Array) -> Array:
        ceiling = jnp.finfo(x.dtype).max / (16 * batch)  # leaves room to sum over the batch
        return jnp.where(_rows(failed, x), _rows(fill, x), jnp.minimum(x, ceiling))

    # A loop of no turns or one, since a conditional would copy the array.
    steps = jax.tree.map(
        lambda x: lax.fori_loop(0, failed.any().astype(int), lambda _, x: mark(x), x), result.steps
    )
    return Answer(log_likelihood, steps, *jax.tree.map(limit, (result.pairs, result.initial)))


@partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(request: Request, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Answer, Answer]:
    (problem,), (change,) = primals, tangents
    names = ("initial", "transition", "log_emissions")
    moved = {name: x for name in names if not isinstance(x := getattr(change, name), SymbolicZero)}
    if "log_emissions" in moved:
        counted = problem.valid[..., None] & (problem.log_emissions != -jnp.inf)
        moved["log_emissions"] = jnp.where(counted, moved["log_emissions"], 0)

    gradient = _solve(replace(request, query="gradient"), problem)
    slopes = dict(zip(names, (gradient.initial, gradient.pairs, gradient.steps), strict=True))
    terms = [(slopes[name] * x).sum(range(1, x.ndim)) for name, x in moved.items()]
    slope = sum(terms, jnp.zeros_like(gradient.log_likelihood))
    if request.query == "likelihood":
        return Answer(gradient.log_likelihood), Answer(slope)

    result = gradient if request.query == "gradient" else _solve(request, problem)
    return result, _tangent(request, problem, result.log_likelihood, moved)._replace(log_likelihood=slope)


def _tangent(request: Request, problem: Problem, log_likelihood: Array, moved: dict[str, Array]) -> Answer:
    """The tangent of everything but the log-likelihood, by differentiating the recursion itself."""
    batch, length, _ = problem.log_emissions.shape
    problem = problem._replace(lengths=jnp.where(log_likelihood == -jnp.inf, 0, problem.ends))
    problem = problem._replace(log_emissions=jnp.where(problem.valid[..., None], problem.log_emissions, 0))

    def run(ring: Any, name: str, problem: Problem, moved: dict[str, Array]) -> Answer:
        plan = schedule.plan(name, problem.log_emissions.shape)
        point = {name: getattr(problem, name) for name in moved}
        return jax.jvp(
            lambda x: answer(request.query, problem._replace(**x), plan, ring), (point,), (moved,)
        )[1]

    def scaled(*arguments: Any) -> Answer:
        return _on_platform(
            request, lambda name: run(Scaled(), "sequential" if name == "tiled" else name, *arguments)
        )

    exact = partial(run, Differentiable(Extended(margin=8 + (batch * length).bit_length())), "sequential")
    if request.dense is False:
        return exact(problem, moved)
    # Each branch recomputes what its transpose needs, or both would store it on every call.
    dense = everywhere(_is_dense(problem.transition) & _is_dense(problem.initial))
    return lax.cond(dense, jax.checkpoint(scaled), jax.checkpoint(exact), problem, moved)
