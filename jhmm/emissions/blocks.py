"""Work on many steps at once: in blocks that fit a CPU's cache, and with the steps on the last axis.

With the steps last, XLA fills the processor's vectors whatever the numbers of states and channels.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from jhmm.emissions.arrays import shortcut
from jhmm.inference import hints
from jhmm.inference.batching import batch_axes
from jhmm.inference.semirings import add_up
from jhmm.observations import join_steps, split_steps

CACHE = 2**16
"""The numbers in a block's widest array. A GPU, which pays for each turn of a loop, takes 512 times more."""
RUN = 16
FEW = 8
BRIEF = 2**13


def by_blocks(function: Callable[..., Array], width: int, steps: tuple[int, ...], *arrays: Array) -> Array:
    """Apply `function`, which holds `width` numbers a step, to arrays whose first axes are `steps`.

    It takes and gives arrays `(..., N)`. In the result, `steps` come first again.
    """

    def block(arrays: list[Array]) -> Array:
        result = function(*map(_steps_last, arrays))
        return apart(lambda x: jnp.moveaxis(x, -1, 0).reshape(*arrays[0].shape[:2], *x.shape[:-1]), result)

    rows = _rows(steps, arrays)
    length = rows[0].shape[1]
    if (size := _block_length(width, length)) == length:
        result = block(rows)
    else:
        results = lax.map(jax.checkpoint(block, prevent_cse=False), split_steps(rows, size))
        result = join_steps(results, length)
    return result.reshape(*steps, *result.shape[2:])


def sum_blocks(function: Callable[..., Any], width: int, weights: Array, *others: Array) -> Any:
    """The total of `function(weights, *others)` over blocks as in `by_blocks`. `weights` are `(..., K)`."""
    rows = _rows(weights.shape[:-1], (weights, *others))
    length = rows[0].shape[1]
    size = _block_length(width, length)

    def block(first: Array) -> Any:
        start = jnp.minimum(first, length - size)  # the last block overlaps the one before
        weights, *others = (lax.dynamic_slice_in_dim(x, start, size, axis=1) for x in rows)
        fresh = start + jnp.arange(size, dtype=jnp.int32) >= first
        return function(*map(_steps_last, (jnp.where(fresh[None, :, None], weights, 0), *others)))

    if size == length:
        return function(*map(_steps_last, rows))
    return jax.tree.map(lambda x: x.sum(axis=0), lax.map(block, jnp.arange(0, length, size, dtype=jnp.int32)))


def sum_steps(terms: Callable[..., tuple[Array, ...]], steps: tuple[int, ...], *arrays: Array) -> list[Array]:
    """The sums over `steps` of a few elementwise `terms(*arrays)`, which must be 0 where the arrays are.

    Nothing is transposed: one loop adds up runs of steps, so short that the compiler writes them out.
    """
    rows = [
        jnp.pad(x, [(0, 0), (0, -x.shape[1] % RUN)] + [(0, 0)] * (x.ndim - 2)) for x in _rows(steps, arrays)
    ]
    parts = terms(*(x.reshape(len(x), -1, RUN, *x.shape[2:]) for x in rows))
    zeros = tuple(np.zeros((), part.dtype) for part in parts)
    return [x.sum(axis=(0, 1)) for x in lax.reduce(parts, zeros, lambda a, b: tuple(map(jnp.add, a, b)), [2])]


def sum_tile(terms: Callable[..., tuple[Array, ...]], *tiles: Array) -> list[Array]:
    """The sums `(K,)` of a few elementwise `terms(*tiles) (C, A, K, W)`, in one loop over the C steps."""

    def add(sums: tuple[Array, ...], rows: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
        return tuple(map(jnp.add, sums, terms(*rows))), None

    if len(tiles[0]) == 1:
        return [x.sum(axis=(0, 1, 3)) for x in terms(*tiles)]
    zeros = tuple(jnp.zeros(x.shape[1:], x.dtype) for x in jax.eval_shape(terms, *tiles))
    return [x.sum(axis=(0, 2)) for x in hints.as_one_kernel(lambda: lax.scan(add, zeros, tiles)[0])]


def short_sum(x: Array, axis: int) -> Array:
    """`x.sum(axis)`. A few terms are added one by one, since a CPU's reduction costs 100 ns a result."""
    return add_up(x, axis).squeeze(axis)


def look_up(table: Array, index: Array) -> Array:
    """From K rows `(K, C)`, the entries `(K, ...)` at `index (...)`, which is known to lie in them.

    With channels, `(D, K, C)` and `(D, ...)` give `(K, D, ...)`. A flat table leaves the steps last.
    """
    if table.shape[-1] <= FEW:  # unlike a gather, selections fill the vectors
        columns = [jnp.expand_dims(x, range(x.ndim, index.ndim + 1)) for x in jnp.unstack(table.T)]
        return lax.select_n(*jnp.broadcast_arrays(index[None], *columns))
    starts = np.arange(0, table.size, table.shape[-1], dtype=np.int32).reshape(table.shape[:-1]).T
    starts = np.expand_dims(starts, tuple(range(starts.ndim, index.ndim + 1)))
    return take_rows(table.ravel(), starts + index[None])


def take_rows(table: Array, index: Any) -> Array:
    """`table[index]`, unchecked."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """A call that a CPU does not fuse with its neighbours, which would repeat it or lose their vectors."""
    return hints.apart(function, *arguments) if jax.default_backend() == "cpu" else function(*arguments)


def briefly(function: Callable[..., Array], work: int, *arguments: Any) -> Array:
    """A call, as one kernel if it has so few numbers to `work` on that launching its parts would dominate."""

    def fused(*arguments: Any) -> Array:
        call = functools.partial(function, *arguments)
        return call() if _needs_library(jax.make_jaxpr(call)().jaxpr) else hints.as_one_kernel(call)

    alone = jax.default_backend() == "cpu" and jax.typeof(arguments[-1]).sharding.mesh.empty
    return (shortcut(fused, function) if alone and work <= BRIEF else function)(*arguments)


def _needs_library(jaxpr: Any) -> bool:
    """Whether a program holds what `hints.as_one_kernel` cannot take."""

    def needs(equation: Any) -> bool:
        name = equation.primitive.name
        if name.startswith("reduce_") and (operand := equation.invars[0].aval).dtype.kind == "f":
            return operand.size >= 4096
        return name == "dot_general" or any(map(_needs_library, jaxprs_in_params(equation.params)))

    return any(map(needs, jaxpr.eqns))


def _rows(steps: tuple[int, ...], arrays: Any) -> list[Array]:
    """The arrays as `(S, N, ...)`, with a row for each device that may hold some."""
    mesh, axes = batch_axes(arrays[0])
    shards = math.prod(mesh.shape[axis] for axis in axes) if steps else 1
    return [jnp.reshape(x, (shards, math.prod(steps) // shards, *x.shape[len(steps) :])) for x in arrays]


def _block_length(width: int, length: int) -> int:
    most = max(CACHE // width, 64) * (1 if jax.default_backend() == "cpu" else 512)
    least = max(-(-length // most), 1)
    count = min(range(least, 2 * least), key=lambda count: -length % count)  # to spare padding, if possible
    return -(-length // count)


def _steps_last(x: Array) -> Array:
    steps, rest = x.shape[0] * x.shape[1], x.shape[2:]
    return apart(lambda x: jnp.moveaxis(x.reshape(steps, *rest), 0, -1), x)
