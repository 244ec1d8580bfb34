"""Hints to XLA's CPU compiler. They are undocumented, and change speed but never a result."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import get_opaque_trace_state

_TESTED = jax.__version_info__ < (0, 13)
_WIDE = {"xla_cpu_prefer_vector_width": 512}
_HASTY = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_SMALL = 1 << 14  # values, up to which code that compiles in half the time runs as fast
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def jit(function: Callable, *, values: Callable[..., int] | None = None, **options: Any) -> Callable:
    """`jax.jit`, with a CPU's widest vectors wherever JAX allows the choice: outside any transformation.

    If `values(*arguments)` counts little data, it also takes the quicker of XLA's code generators.
    """
    nested = jax.jit(function, **options)
    wide = jax.jit(function, **options, compiler_options=_WIDE)
    hasty = jax.jit(function, **options, compiler_options=_WIDE | _HASTY) if _HASTY else wide

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not (_TESTED and get_opaque_trace_state() == _UNTRACED and jax.default_backend() == "cpu"):
            return nested(*arguments, **keywords)
        small = values and values(*arguments, **keywords) <= _SMALL
        return (hasty if small else wide)(*arguments, **keywords)

    return call


def apart(function: Callable, *arguments: Any) -> Any:
    """Call a function without fusing it into its neighbours, which could repeat it or spoil its loops."""
    return _call(lambda arguments: function(*arguments), arguments)


def as_one_kernel(function: Callable, *state: Any) -> Any:
    """Compile a function, loops and all, as one kernel, on the versions of JAX where that is tested.

    It must hold nothing that XLA hands to a library: no matrix product, and no sum of 4,096 numbers or more.
    It must use all of `state`, which it may update in place.
    """
    if not _TESTED:
        return function(*state)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*state)
    inputs = [lax.optimization_barrier(x) for x in traced.consts]  # hides which of them are constants
    run = partial(jax.core.eval_jaxpr, traced.jaxpr)
    results = _call(run, inputs, *jax.tree.leaves(state), xla_cpu_small_call="true")
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def scan_as_one_kernel(body: Callable, carry: Any, xs: Any, reverse: bool) -> Any:
    """`lax.scan` as one kernel. XLA refuses that to a body of over eight kernels, so the body becomes one."""
    if not _TESTED:
        return lax.scan(body, carry, xs, reverse=reverse)
    length, step = len(jax.tree.leaves(xs)[0]), jax.jit(body)

    def advance(turn: Array, carry: Any, ys: Any) -> tuple:
        index = (length - 1 - turn if reverse else turn).astype(jnp.uint32)
        carry, y = step(carry, jax.tree.map(lambda x: x[index], xs))
        return carry, jax.tree.map(partial(lax.dynamic_update_index_in_dim, index=index, axis=0), ys, y)

    def loop() -> tuple:
        # Zeros from outside the kernel would be a second array, which it copies.
        state = carry, jax.tree.map(lambda y: jnp.zeros_like(y, shape=(length, *y.shape)), first)
        return lax.fori_loop(0, length, lambda turn, now: as_one_kernel(partial(advance, turn), *now), state)

    first = step(carry, jax.tree.map(lambda x: x[0], xs))[1]  # only its type is used
    return as_one_kernel(loop)


def _call(function: Callable, inputs: Any, *state: Any, **tags: str) -> Any:
    # One element of each input is returned too. XLA aborts on a kernel if it can optimise an input away,
    # or if a call inside it returns a lone array that is large enough to share between cores.
    def call(inputs: Any, *state: Any) -> tuple:
        return function(inputs, *state), [x[(0,) * x.ndim] for x in jax.tree.leaves(inputs)]

    tagged = set_xla_metadata(jax.jit(call)(inputs, *state), inlineable="false", **tags)
    return lax.optimization_barrier(tagged)[0]
