"""Keep a batch a batch under `vmap`, and keep it on its devices under sharding."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as Spec

from jhmm.inference.tiles import Problem


def batched(function: Callable) -> Callable:
    """Make `vmap` add its axis to the sequences, where it fills lanes.

    The function takes a problem, and any further arrays with a leading axis of B or 1.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, mapped: list, problem: Problem, *more: Any) -> tuple[Any, Any]:
        batch = problem.initial.shape[-2]

        def merge(x: Array, is_mapped: bool) -> Array:
            x = x if is_mapped else x[None]
            return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

        merged, *rest = jax.tree.map(merge, [problem, *more], list(mapped))
        if not mapped[0].transition and len(problem.transition) == 1:
            merged = merged._replace(transition=problem.transition)
        result = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), sharded(wrapped)(merged, *rest))
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


@custom_vmap
def everywhere(condition: Array) -> Array:
    """Whether a condition holds on every axis of `vmap`, so that a `cond` on it runs one branch."""
    return condition


@everywhere.def_vmap
def _everywhere_rule(size: int, mapped: list[bool], condition: Array) -> tuple[Array, bool]:
    return everywhere(condition.all()), False


def varying_alike(problem: Problem) -> Problem:
    """Inside the caller's `shard_map`, make the three arrays differ between devices if any argument does.

    JAX then sums the gradient of a shared one over the devices. XLA drops the products.
    """
    one = math.prod(lax.full_like(x, 1, problem.initial.dtype, ()) for x in jax.tree.leaves(problem))
    initial, transition, log_emissions = (x * one for x in problem[:3])
    return problem._replace(initial=initial, transition=transition, log_emissions=log_emissions)


def batch_axes(x: Array) -> tuple[Any, tuple[str, ...]]:
    """The mesh that an array lies on, and those of its axes that share out the array's first axis.

    A tracer does not show how it is split along automatic axes, so each that divides the batch counts.
    """
    sharding = jax.typeof(x).sharding
    mesh, first = sharding.mesh, sharding.spec[0]
    axes: tuple[str, ...] = ()
    for name, kind in zip(mesh.axis_names, mesh.axis_types or (), strict=False):
        divides = len(x) % math.prod(mesh.shape[axis] for axis in (*axes, name)) == 0
        if name in (first if isinstance(first, tuple) else (first,)) or (kind == AxisType.Auto and divides):
            axes += (name,)
    return mesh, axes


def sharded(function: Callable) -> Callable:
    """Run on each device's own sequences, if the emissions lie on a mesh."""

    def wrapped(*arguments: Any) -> Any:
        emissions = arguments[0].log_emissions
        mesh, axes = batch_axes(emissions)
        if not axes:
            return function(*arguments)
        specs = jax.tree.map(lambda x: Spec(axes) if len(x) == len(emissions) else Spec(), arguments)
        sharding = jax.typeof(emissions).sharding
        if sharding.spec[0] is not None:
            arguments = jax.tree.map(
                lambda x, spec: jax.reshard(x, sharding.update(spec=spec)), arguments, specs
            )
        return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=Spec(axes), check_vma=False)(
            *arguments
        )

    return wrapped
