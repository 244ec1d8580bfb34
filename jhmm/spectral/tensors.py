"""The moment tensors L, N, P and M: step 1 of Algorithm 1."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jhmm.bases.arrays import Array, dot, multilinear
from jhmm.bases.base import Basis
from jhmm.observations import parse
from jhmm.spectral.windows import Sums, Total, accumulate
from jhmm.transitions import stationary

MAX_SIZE = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """Means over `count` windows (Y₁, Y₂, Y₃) of consecutive observations. `a + b` pools two sets of windows.

    L(a) = mean φₐ(Y₁)                  N(a, b)    = mean φₐ(Y₁) φ_b(Y₂)
    P(a, c) = mean φₐ(Y₁) φ_c(Y₃)       M(a, b, c) = mean φₐ(Y₁) φ_b(Y₂) φ_c(Y₃)
    """

    total: Total
    basis: Basis = dataclasses.field(metadata={"static": True})

    @classmethod
    def exact(cls, coefficients: Any, transition: Any, basis: Basis) -> "Moments":
        """The limits for a stationary chain Q `(K, K)` with densities O `(M, K)`, as if from 10¹² windows."""
        mix, Q = basis.mix, np.asarray(transition, float)
        O = np.linalg.solve(mix.T, np.asarray(coefficients, float))  # noqa: E741
        law = stationary(Q)
        before, after = O * law @ Q, O @ Q.T
        gram = np.linalg.inv(mix @ mix.T)  # G only weighs the moments, so that of a uniform law will do
        means = (O @ law, gram / (basis.one @ gram @ basis.one), before @ O.T, before @ after.T)
        triple = np.einsum("ax,bx,cx->abc", before, O, after)
        sums = Sums(*(1e12 * np.asarray(mean) for mean in (1.0, *means, triple)))
        return cls(Total(sums, jax.tree.map(np.zeros_like, sums)), basis)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if other.basis != self.basis:
            raise ValueError(f"only moments in the same basis merge, not {self.basis} and {other.basis}")
        return Moments(self.total.plus(other.total.value).plus(other.total.lost), self.basis)

    def __radd__(self, other: Any) -> "Moments":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, basis={self.basis})"

    @property
    def count(self) -> Array:
        return self.total.means().count

    @property
    def L(self) -> Array:
        return dot(self.total.means().L, self.basis.mix)

    @property
    def N(self) -> Array:
        return dot(self.basis.mix.T, self.total.means().N, self.basis.mix)

    @property
    def P(self) -> Array:
        return dot(self.basis.mix.T, self.total.means().P, self.basis.mix)

    @property
    def M(self) -> Array:
        return multilinear(self.total.means().M, self.basis.mix)


def check_basis(basis: Any, limit: int, cure: str) -> None:
    """Raise unless `basis` is one, with at most `limit` functions."""
    if not isinstance(basis, Basis):
        raise TypeError(f"basis must come from jhmm.bases, such as Histogram(20), not {basis!r}")
    if basis.size > limit:
        raise ValueError(f"the basis has M = {basis.size} functions, above the limit of {limit}: {cure}")


def moments(y: Any, basis: Basis) -> Moments:
    """The moments of `y` in `basis`, which has at most 128 functions.

    A window never spans a missing value or two sequences. Memory does not grow with the data, so `y` may be
    memory-mapped. A JAX array stays on its devices, and a batch sharded over sequences is summed across them.
    """
    check_basis(basis, MAX_SIZE, "Moments hold M³ numbers, so give y itself to `estimate`, which does not")
    return Moments(accumulate(parse(y), basis, (2, 3)), basis)
