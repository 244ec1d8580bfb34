"""The arithmetic that the recursion runs on: scaled probabilities and max-plus.

An element is an array, or a pytree of arrays of one shape. Messages are `(A, K, W)` and transition
matrices `(A, K, K, W)`, where A and W are lanes, which the arithmetic never mixes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Element = Any
Fold = Callable[[Any, Callable[[Element], Array]], Array]
"""`fold(ufunc, part)` reduces `part(term)` over some terms."""

UNROLLED = 32
"""Sums over at most this many states are written out term by term, so that they fuse and vectorise."""


def add_up(x: Array, axis: int) -> Array:
    """The sum over a state axis, which is kept."""
    return Scaled().sum(x, axis)


def largest(x: Array, axis: int) -> Array:
    """The maximum over a state axis, which is kept."""
    return MaxPlus().sum(x, axis)


def _combine(operation: Callable, terms: list[Array]) -> Array:
    """Sums run in a chain, which fuses with products. Maxima run in a tree, which is shallower."""
    if operation is jnp.add or len(terms) < 4:
        return reduce(operation, terms)
    half = len(terms) // 2
    return operation(_combine(operation, terms[:half]), _combine(operation, terms[half:]))


def where(mask: Array, a: Element, b: Element) -> Element:
    return jax.tree.map(lambda x, y: jnp.where(mask, x, y), a, b)


def at(a: Element, index: Any) -> Element:
    return jax.tree.map(lambda x: x[index], a)


def leaf(a: Element) -> Array:
    """An array with the shape and dtype of an element."""
    return jax.tree.leaves(a)[0]


def smallest_scaled(dtype: DTypeLike) -> float:
    """The smallest transition probability δ for which scaled probabilities are exact.

    Whatever underflows is below δ³, and neither the past nor the future can raise it by more than 1/δ.
    """
    return 2.0 ** (jnp.finfo(dtype).minexp // 3)


def is_dense(probabilities: Array) -> Array:
    return probabilities.min() >= smallest_scaled(probabilities.dtype)


class Semiring(ABC):
    """Non-negative numbers in some representation."""

    unrolled = UNROLLED
    costly = False  # whether each term of a sum takes many instructions

    @abstractmethod
    def lift(self, probability: Array) -> Element: ...

    @abstractmethod
    def exp(self, logarithm: Array) -> Element: ...

    @abstractmethod
    def log(self, a: Element) -> Array: ...

    @abstractmethod
    def times(self, a: Element, b: Element) -> Element: ...

    @abstractmethod
    def total(self, fold: Fold) -> Element:
        """The sum of the terms that `fold` runs over."""

    @abstractmethod
    def divide(self, a: Element, b: Element) -> Element: ...

    def add(self, terms: list[Element]) -> Element:
        return self.total(lambda operation, part: _combine(operation, [*map(part, terms)]))

    def merge(self, terms: list[Element]) -> Element:
        """The same, where a NaN need not survive: the log scale of its step has recorded it."""
        return self.add(terms)

    def sum(self, a: Element, axis: int) -> Element:
        """The sum over an axis, which is kept."""
        size, lanes = leaf(a).shape[axis], math.prod(leaf(a).shape[axis:][1:])
        if size > (self.unrolled if lanes > 1 else min(self.unrolled, UNROLLED)):
            return self.total(lambda operation, part: operation.reduce(part(a), axis=axis, keepdims=True))
        return self.add([jax.tree.map(partial(lax.index_in_dim, index=i, axis=axis), a) for i in range(size)])

    def ratio(self, a: Element, b: Element) -> Array:
        """The quotient as an ordinary float."""
        return self.divide(a, b)

    def shares(self, a: Element) -> Array:
        """Messages `(..., K, W)` as probabilities."""
        return self.ratio(a, self.sum(a, -2))

    def probabilities(self, normalised: Element) -> Array:
        """The same, for messages that `divide` has normalised."""
        return self.shares(normalised)

    def outer(self, a: Element, b: Element, scale: Element, weight: Element | None) -> Array:
        """a(i) b(j) weight(i, j) / scale, as floats `(A, K, K, W)`."""
        product = self.times(at(a, jnp.s_[:, :, None]), at(b, jnp.s_[:, None]))
        return self.ratio(
            product if weight is None else self.times(product, weight), at(scale, jnp.s_[:, None])
        )

    def unrolls(self, message: Array) -> bool:
        """Whether `move` writes its sum out term by term."""
        return message.shape[1] <= self.unrolled

    def move(self, message: Element, matrix: Element, mirror: Element) -> Element:
        """The product of a row vector and a matrix, in each lane. `mirror` is the matrix transposed."""
        size, column = leaf(message).shape[1], at(message, jnp.s_[:, :, None])
        if not self.unrolls(leaf(message)):
            return at(self.sum(self.times(column, matrix), 1), jnp.s_[:, 0])
        return self.merge(
            [self.times(at(column, jnp.s_[:, i]), at(matrix, jnp.s_[:, i])) for i in range(size)]
        )

    def opening(self, initial: Array, first: Array) -> tuple[Element, Array]:
        """The first message `(B, K)`, from the first log emissions, and the log scale taken out of it."""
        first, shift = centred(first, 1)
        return self.times(self.lift(initial), self.exp(first)), shift[:, 0]

    def headroom(self, dtype: DTypeLike) -> float:
        """The total at which to hold a running product of matrices."""
        return 1.0


@jax.custom_jvp
def _quotient(a: Array, b: Array) -> Array:
    return a / b


@_quotient.defjvp
def _quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's own rule squares the divisor, which leaves the range of float32.
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


@jax.custom_jvp
def _logarithm(a: Array) -> Array:
    return jnp.log(a)


_logarithm.defjvps(lambda change, _, a: jnp.where(a == 0, 0, _quotient(change, jnp.where(a == 0, 1, a))))


def _multiply(message: Array, matrix: Array, mirror: Array) -> Array:
    """The product of each lane's row vector and one matrix. XLA's fastest library transposes no operand."""
    if len(message) == 1 < message.shape[2]:
        return jnp.dot(mirror, message[0], precision="highest")[None]
    return jnp.dot(message.swapaxes(1, 2), matrix, precision="highest").swapaxes(1, 2)


class Scaled(Semiring):
    """Plain floats: the fastest, and exact while no transition is below `smallest_scaled`."""

    def lift(self, probability: Array) -> Array:
        return probability

    def exp(self, logarithm: Array) -> Array:
        return jnp.exp(logarithm)

    def log(self, a: Array) -> Array:
        return _logarithm(a)

    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def total(self, fold: Fold) -> Array:
        return fold(jnp.add, lambda term: term)

    def divide(self, a: Array, b: Array) -> Array:
        return _quotient(a, b)

    def probabilities(self, normalised: Array) -> Array:
        return normalised

    def outer(self, a: Array, b: Array, scale: Array, weight: Array | None) -> Array:
        product = self.divide(a, scale)[:, :, None] * b[:, None]
        return product if weight is None else product * weight

    def sum(self, a: Array, axis: int) -> Array:
        if a.ndim == 3 and axis == 1 and a.shape[1] > UNROLLED:  # a CPU reduces one message slowly
            ones = jnp.ones((a.shape[1], 1), a.dtype)
            return _multiply(a, ones, ones.T)
        return super().sum(a, axis)

    def move(self, message: Array, matrix: Array, mirror: Array) -> Array:
        if message.shape[1] > UNROLLED and len(matrix) == matrix.shape[3] == 1:
            return _multiply(message, matrix[0, ..., 0], mirror[0, ..., 0])
        return super().move(message, matrix, mirror)

    def opening(self, initial: Array, first: Array) -> tuple[Array, Array]:
        # Nothing bounds the initial law from below, so it meets the first emissions as a logarithm.
        first, shift = centred(jnp.where(initial == 0, first - jnp.inf, first), 1)
        first, rest = centred(first + jnp.log(initial), 1)
        return jnp.exp(first), (shift + rest)[:, 0]

    def headroom(self, dtype: DTypeLike) -> float:
        # A product is reweighted from both ends, so it needs one more factor of δ than a message.
        return 1 / smallest_scaled(dtype)


class MaxPlus(Semiring):
    """Logarithms, of which a sum keeps only the largest term."""

    unrolled = 4 * UNROLLED  # no library multiplies these matrices

    def lift(self, probability: Array) -> Array:
        return jnp.log(probability)

    def exp(self, logarithm: Array) -> Array:
        return logarithm

    def log(self, a: Array) -> Array:
        return a

    def times(self, a: Array, b: Array) -> Array:
        return a + b

    def total(self, fold: Fold) -> Array:
        return fold(jnp.maximum, lambda term: term)

    def merge(self, terms: list[Array]) -> Array:
        return _combine(lambda a, b: jnp.where(a > b, a, b), terms)  # one instruction; `maximum` is three

    def divide(self, a: Array, b: Array) -> Array:
        return a - jnp.maximum(b, jnp.finfo(b.dtype).min)


def centred(logarithm: Array, axis: int) -> tuple[Array, Array]:
    """Log emissions less their maximum over the states, and that maximum.

    A step that no state can emit becomes uninformative, and its maximum of -inf records the fact.
    """
    shift = largest(lax.stop_gradient(logarithm), axis)
    return jnp.where(shift == -jnp.inf, 0, logarithm - shift), shift
