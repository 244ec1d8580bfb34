"""What lets one formula serve NumPy on the host, where nothing compiles, and JAX on the device."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.inference import hints

SMALL = 64  # unknowns, up to which the calls to LAPACK take longer than the arithmetic
F = TypeVar("F", bound=Callable[..., Any])


def broadcasting(function: F) -> F:
    """Let `function` broadcast as NumPy does, whatever the caller's `jax_numpy_rank_promotion`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return cast(F, wrapper)


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is a JAX array, and NumPy otherwise."""
    if {np.ndarray}.issuperset(map(type, trees)):
        return np
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def to_host(tree: Any) -> Any:
    """Every leaf in NumPy, and floats in float64."""

    def fetch(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(np.float64) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(fetch, tree)


def matmul(a: Any, b: Any) -> Any:
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def inner(a: Any, b: Any) -> Any:
    """`a @ b.mT`. Written that way, XLA would copy `b` to transpose it."""
    return a @ b.mT if namespace(a, b) is np else jnp.einsum("...in,...jn->...ij", a, b, precision="highest")


def log_softmax(x: Any) -> Any:
    xp = namespace(x)
    x = x - x.max(axis=-1, keepdims=True)
    return x - xp.log(xp.exp(x).sum(axis=-1, keepdims=True))


def solve_positive(matrix: Any, vector: Any) -> Any:
    """Solve positive semi-definite systems `(..., M, M)`, `(..., M)`, damped just enough for the dtype."""
    xp = namespace(matrix, vector)
    scale = 1 / xp.sqrt(xp.diagonal(matrix, axis1=-2, axis2=-1))
    damping = 100 * xp.finfo(matrix.dtype).eps * xp.eye(matrix.shape[-1], dtype=matrix.dtype)
    matrix, vector = matrix * scale[..., None] * scale[..., None, :] + damping, (vector * scale)[..., None]
    if xp is jnp and matrix.shape[-1] <= SMALL and jax.default_backend() == "cpu":
        return _by_elimination(matrix, vector) * scale
    return lapack(np.linalg.solve if xp is np else _by_cholesky, matrix, vector)[..., 0] * scale


@broadcasting
def _by_elimination(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Gauss-Jordan on all the systems at once. By symmetry, each pivot's row serves as its column too."""
    size = matrix.shape[-1]
    columns = np.arange(size + 16 - size % 16)  # in whole vectors

    def pivot(rows: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = rows[..., j, :]
        diagonal, row = row[..., j, None], row - (columns == j)  # so the update leaves this row divided
        return row[..., :size, None], (row / diagonal)[..., None, :]

    def eliminate(j: jax.Array, rows: jax.Array) -> jax.Array:
        return rows - jnp.multiply(*hints.apart(pivot, rows, j))

    rows = jnp.concatenate([matrix, jnp.broadcast_to(vector, (*vector.shape[:-1], len(columns) - size))], -1)
    return hints.as_one_kernel(lambda: jax.lax.fori_loop(0, size, eliminate, rows))[..., size]


def _by_cholesky(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    factor = jax.lax.linalg.cholesky(matrix.mT, symmetrize_input=False)  # LAPACK wants columns
    return jax.scipy.linalg.cho_solve((factor, True), vector)


def lapack(function: Callable[..., Any], *matrices: Any, **options: Any) -> Any:
    """`function(*matrices, **options)`, which a CPU applies to one matrix at a time, even under `vmap`.

    Given a stack, XLA's LAPACK kernels share it among XLA's threads and block one of them until the rest are
    done. As many such calls at once as there are threads then wait for ever.
    """
    if namespace(*matrices) is np or jax.default_backend() != "cpu":
        return function(*matrices, **options)
    return _in_turn(function, tuple(options.items()), matrices)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _in_turn(function: Callable[..., Any], options: tuple[Any, ...], matrices: tuple[jax.Array, ...]) -> Any:
    if matrices[0].ndim > 2:
        return jax.lax.map(functools.partial(_in_turn, function, options), matrices)
    return unbatched(functools.partial(function, **dict(options)))(*matrices)


def unbatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, which `vmap` runs in a loop. Its derivatives are those of the original."""
    looped = jax.custom_jvp(jax.custom_batching.sequential_vmap(lambda *x: function(*x)))
    looped.defjvp(functools.partial(jax.jvp, function))
    return looped


def shortcut(fast: Callable[..., Any], general: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, for which `general` stands in under `vmap` and in derivatives."""
    plain = jax.custom_batching.custom_vmap(fast)

    @plain.def_vmap
    def mapped(size: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        result = jax.vmap(general, jax.tree.map(lambda x: 0 if x else None, batched))(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    function = jax.custom_jvp(lambda *arguments: plain(*arguments))
    function.defjvp(functools.partial(jax.jvp, general))
    return function


def constant(function: F) -> F:
    """Cache an array, and give a new view of it each time.

    JAX remembers the float type in which it first met an array object, even after float64 is switched on.
    """
    cached = functools.cache(function)
    return cast(F, functools.wraps(function)(lambda *args: cached(*args).view()))
