"""Arithmetic that takes NumPy or JAX arrays and answers in kind."""

from functools import reduce
from typing import Any

from jhmm.emissions.arrays import matmul, namespace

__all__ = ["Array", "dot", "multilinear", "namespace", "outer_index", "outer_rows"]

Array = Any  # a NumPy or a JAX array


def dot(*factors: Array) -> Array:
    """The matrix product of all the factors, at full precision."""
    return reduce(matmul, factors)


def outer_rows(a: Array, b: Array) -> Array:
    """Row by row, the flattened outer product: `(n, i)` and `(n, j)` to `(n, i j)`."""
    return (a[:, :, None] * b[:, None, :]).reshape(len(a), a.shape[1] * b.shape[1])


def outer_index(a: Array, b: Array, size: int) -> Array:
    """The flat positions that go with `outer_rows`, where `b` counts up to `size`."""
    return (a[:, :, None] * size + b[:, None, :]).reshape(len(a), a.shape[1] * b.shape[1])


def multilinear(tensor: Array, matrix: Array) -> Array:
    """A cubic tensor `(..., M, M, M)` with each of its three axes multiplied by `matrix (M, K)`."""
    for _ in range(3):
        tensor = namespace(tensor, matrix).moveaxis(dot(tensor, matrix), -1, -3)
    return tensor
