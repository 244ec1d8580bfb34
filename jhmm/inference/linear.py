"""A linear map with a hand-written transpose.

`custom_jvp` leaves reverse mode to JAX, which would store every step of every sweep. `custom_vjp` gives up
forward mode. A tangent computed by this primitive keeps both modes, each by its own route.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Map(NamedTuple):
    """`apply(point, vector, plain)` and its transpose, on dicts of arrays in which a zero is left out.

    With `plain` they must use nothing that JAX cannot differentiate again.
    """

    apply: Callable[[Any, dict, bool], dict]
    transposed: Callable[[Any, dict, bool], dict]


def linear(function: Map, point: Any, vector: dict, source: dict, target: dict) -> dict:
    """Apply a map at a point. `source` and `target` are arrays like those that it takes and returns."""
    leaves, tree = jax.tree.flatten((point, vector, source, target))
    return dict(zip(sorted(target), _linear.bind(*leaves, function=function, tree=tree), strict=True))


def _apply(*leaves: Any, function: Map, tree: Any, plain: bool = False) -> list:
    point, vector, _, target = tree.unflatten(leaves)
    result = function.apply(point, vector, plain)
    return [result[name] for name in sorted(target)]


def _types(*types: Any, function: Map, tree: Any) -> list:
    return jax.tree.leaves(tree.unflatten(types)[3])


def _transpose(cotangents: list, *leaves: Any, function: Map, tree: Any) -> list:
    point, vector, source, target = tree.unflatten(leaves)
    given = {
        name: x for name, x in zip(sorted(target), cotangents, strict=True) if not isinstance(x, ad.Zero)
    }
    result = linear(Map(*reversed(function)), point, given, target, source) if given else {}
    wanted = [result.get(name) if ad.is_undefined_primal(vector[name]) else None for name in sorted(vector)]
    return [None] * len(jax.tree.leaves(point)) + wanted + [None] * (len(source) + len(target))


def _jvp(primals: tuple, tangents: tuple, **options: Any) -> tuple:
    moved = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def function(values: dict) -> list:
        return _apply(*(values.get(i, x) for i, x in enumerate(primals)), **options, plain=True)

    return jax.jvp(function, ({i: primals[i] for i in moved},), (moved,))


def _batch(leaves: tuple, axes: tuple, *, function: Map, tree: Any) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)

    def leading(x: Any, axis: int | None) -> Any:
        return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)

    (point, *rest), (point_axes, *rest_axes) = tree.unflatten(leaves), tree.unflatten(axes)

    def mapped(f: Callable) -> Callable:
        return lambda point, vector, plain: jax.vmap(lambda *x: f(*x, plain), (point_axes, 0))(point, vector)

    result = linear(Map(*map(mapped, function)), point, *jax.tree.map(leading, rest, rest_axes))
    return list(result.values()), [0] * len(result)


_linear = Primitive("jhmm_linear")
_linear.multiple_results = True
_linear.def_impl(_apply)
_linear.def_abstract_eval(_types)
mlir.register_lowering(_linear, mlir.lower_fun(_apply))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _jvp
batching.primitive_batchers[_linear] = _batch
