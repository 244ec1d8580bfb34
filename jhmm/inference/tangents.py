"""Derivatives of the results. Most come from the gradient, or from differentiating the recursion itself."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.inference.batching import batched, everywhere
from jhmm.inference.extended import Differentiable, Extended
from jhmm.inference.linear import Map, linear
from jhmm.inference.passes import Answer, Request, answer
from jhmm.inference.schedule import on_platform, plan
from jhmm.inference.semirings import Scaled, Semiring, is_dense
from jhmm.inference.tiles import Problem

SLOPES = {"initial": "initial", "transition": "pairs", "log_emissions": "steps"}
"""The field of a "gradient" answer that holds the slope in each field of the problem."""


def rise(problem: Problem, gradient: Answer, moved: dict[str, Array]) -> Array:
    """How the log-likelihood changes as fields of the problem move.

    Its transpose needs no mask, which spares reverse mode a pass over the emissions.
    """

    def apply(point: tuple[Problem, dict], moved: dict, plain: bool) -> dict:
        problem, slopes = point
        terms = [(slopes[name] * x).sum(range(1, x.ndim)) for name, x in _counted(problem, moved).items()]
        return {"total": sum(terms, jnp.zeros_like(problem.initial[:, 0]))}

    def transposed(point: tuple[Problem, dict], cotangents: dict, plain: bool) -> dict:
        (problem, slopes), weight = point, cotangents["total"]
        found = {name: x * lax.expand_dims(weight, range(1, x.ndim)) for name, x in slopes.items()}
        return _summed_where_shared(problem, found)

    slopes = {name: getattr(gradient, SLOPES[name]) for name in moved}
    source, target = {name: getattr(problem, name) for name in moved}, {"total": gradient.log_likelihood}
    point = problem, slopes
    return linear(Map(apply, transposed), point, moved, *lax.stop_gradient((source, target)))["total"]


def _counted(problem: Problem, moved: dict) -> dict:
    """The changes, less those of log emissions in the padding or at -inf, which may be NaN."""
    counted = problem.valid[..., None] & (problem.log_emissions != -jnp.inf)
    return {name: jnp.where(counted, x, 0) if name == "log_emissions" else x for name, x in moved.items()}


def _summed_where_shared(problem: Problem, slopes: dict) -> dict:
    if "transition" in slopes and len(problem.transition) == 1:
        return slopes | {"transition": slopes["transition"].sum(0, keepdims=True)}
    return slopes


def tangent(request: Request, problem: Problem, result: Answer, moved: dict[str, Array]) -> dict[str, Array]:
    """How the fields of `result` other than the log-likelihood change as fields of the problem move."""
    moved = _counted(problem, moved)
    impossible = lax.stop_gradient(result.log_likelihood) == -jnp.inf
    problem = problem._replace(lengths=jnp.where(impossible, 0, problem.ends))
    source = {name: getattr(problem, name) for name in moved}
    target = {name: x for name in SLOPES.values() if (x := getattr(result, name)) is not None}
    pull = _by_symmetry if request.query in ("smooth", "gradient") else _pull
    function = Map(partial(_push, request), partial(pull, request, tuple(moved)))
    return linear(function, problem, moved, *lax.stop_gradient((source, target)))


def _push(request: Request, problem: Problem, moved: dict, plain: bool) -> dict:
    def push(problem: Problem, moved: dict) -> dict:
        def jvp(function: Callable, point: dict) -> dict:
            return jax.jvp(function, (point,), (moved,))[1]

        # Under vmap, or in a transpose, each sequence may move a shared matrix its own way.
        matrices = moved.get("transition", problem.transition)
        problem = problem._replace(transition=jnp.broadcast_to(problem.transition, matrices.shape))
        return _differentiate(request, problem, tuple(moved), jvp, plain)

    return push(problem, moved) if plain else batched(push)(problem, moved)


def _by_symmetry(request: Request, names: tuple, problem: Problem, cotangents: dict, plain: bool) -> dict:
    """These results are the gradient of the log-likelihood. Its Hessian is its own transpose."""
    moved = {name: cotangents[field] for name, field in SLOPES.items() if field in cotangents}
    query = "smooth" if names == ("log_emissions",) else "gradient"
    found = _push(request._replace(query=query), problem, moved, plain)
    return _summed_where_shared(problem, {name: found[SLOPES[name]] for name in names})


def _pull(request: Request, names: tuple, problem: Problem, cotangents: dict, plain: bool) -> dict:
    def vjp(function: Callable, point: dict) -> dict:
        _, pull = jax.vjp(
            lambda point: {name: x for name, x in function(point).items() if name in cotangents}, point
        )
        return pull(cotangents)[0]

    return _differentiate(request, problem, names, vjp, plain=True)


def _differentiate(request: Request, problem: Problem, names: tuple, mode: Callable, plain: bool) -> dict:
    """Apply `mode(function, point)` to the query as a function of the named fields, in exact arithmetic."""
    batch, length, _ = problem.log_emissions.shape
    wide = Extended(margin=8 + (batch * length).bit_length())  # room to sum over the steps
    at_zeros = names != ("log_emissions",)

    def run(ring: Semiring) -> dict:
        def function(schedule: str, point: dict) -> dict:
            moved = problem._replace(**point)
            # Padding is only selected away, which keeps a NaN out of values but not out of cotangents.
            logs = jnp.where(moved.valid[..., None], moved.log_emissions, 0) if plain else moved.log_emissions
            layout = plan(schedule, logs.shape, ring, logs.dtype.itemsize, plain=plain)
            result = answer(request.query, moved._replace(log_emissions=logs), layout, ring)
            return {name: x for name in SLOPES.values() if (x := getattr(result, name)) is not None}

        point = {name: getattr(problem, name) for name in names}
        schedule = "sequential" if isinstance(ring, Differentiable) else request.schedule
        return on_platform(
            lambda schedule, point: mode(partial(function, schedule), point),
            point,
            schedule,
            lax.platform_dependent,
        )

    exact = partial(run, Differentiable(wide) if at_zeros else wide)
    if request.dense is False:
        return exact()
    if request.dense and "initial" not in names:
        return run(Scaled())
    dense = is_dense(problem.transition) & (is_dense(problem.initial) if "initial" in names else True)
    return lax.cond(everywhere(dense), partial(run, Scaled()), exact)


@jax.custom_jvp
def along_path(problem: Problem, path: Array, log_prob: Array) -> Array:
    """The log probability `(B,)` of a path `(B, T)`, which is given, with its derivative in the problem."""
    return log_prob


@along_path.defjvp
def _along_path_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, path, _ = primals
    rows, time = jnp.indices(path.shape)
    taken, (batch, steps, _, _) = path >= 0, problem.transition.shape

    def score(problem: Problem) -> Array:
        opening = jnp.where(taken[:, 0], problem.initial[rows[:, 0], path[:, 0]], 1)
        moves = problem.transition[rows[:, 1:] % batch, time[:, :-1] % steps, path[:, :-1], path[:, 1:]]
        emitted = jnp.where(taken, problem.log_emissions[rows, time, path], 0)
        return jnp.log(opening) + jnp.log(jnp.where(taken[:, 1:], moves, 1)).sum(1) + emitted.sum(1)

    return along_path(*primals), jax.jvp(score, (problem,), tangents[:1])[1]
