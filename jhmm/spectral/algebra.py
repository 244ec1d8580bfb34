"""From moments to parameters by linear algebra.

Every function takes NumPy arrays (float64 on the host, nothing to compile) or JAX arrays (traceable
and differentiable), and answers in kind. M is the number of features and K the number of states.
"""

from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Array = Any  # a NumPy or a JAX array
Project = Callable[[Array], Array]  # W (M, K) -> the third moment of the features φ W, (K, K, K)

SWEEPS = 20


class Pairs(NamedTuple):
    """Moments up to second order, averaged over `count` windows (Y₁, Y₂, Y₃)."""

    count: Array
    L: Array  # (M,)    mean φ(Y₁)
    G: Array  # (M, M)  mean φ(Y₁) ⊗ φ(Y₁)
    N: Array  # (M, M)  mean φ(Y₁) ⊗ φ(Y₂)
    P: Array  # (M, M)  mean φ(Y₁) ⊗ φ(Y₃)


class Solution(NamedTuple):
    """What an estimator finds."""

    coefficients: Array  # (M, K)
    transition: Array  # (K, K)
    gap: Array  # the smallest distance between the real parts of the eigenvalues that split the states


def namespace(*arrays: Array) -> ModuleType:
    """`jax.numpy` if any of the arrays is JAX's, otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def dot(*factors: Array) -> Array:
    """The matrix product of all the factors, at full precision."""
    product = np.matmul if namespace(*factors) is np else partial(jnp.matmul, precision="highest")
    return reduce(product, factors)


def inverse(matrix: Array) -> Array:
    """The pseudo-inverse, which stays finite where the data cannot identify the states."""
    xp = namespace(matrix)
    with jax.default_matmul_precision("highest"):
        return xp.linalg.pinv(matrix, rtol=xp.finfo(matrix.dtype).eps)


def outer_rows(a: Array, b: Array) -> Array:
    """Row by row, the flattened outer product: (n, i), (n, j) -> (n, i j)."""
    return (a[:, :, None] * b[:, None, :]).reshape(len(a), -1)


def multilinear(tensor: Array, matrix: Array) -> Array:
    """A cubic tensor (M, M, M) with each of its axes multiplied by `matrix` (M, K)."""
    for _ in range(3):
        tensor = dot(tensor, matrix).transpose(2, 0, 1)
    return tensor


def onto_simplex(rows: Array) -> Array:
    """The nearest probability vector to each row, in the Euclidean norm."""
    xp = namespace(rows)
    rows = rows - rows.max(-1, keepdims=True)
    tops = xp.cumsum(-xp.sort(-rows, axis=-1), axis=-1)
    shift = ((tops - 1) / xp.arange(1, rows.shape[-1] + 1, dtype=rows.dtype)).max(-1, keepdims=True)
    return xp.maximum(rows - shift, 0)


def stationary_law(transition: Array) -> Array:
    """The π with π Q = π and Σ π = 1; the least in norm where there are several."""
    xp = namespace(transition)
    law = inverse(xp.eye(len(transition), dtype=transition.dtype) - transition + 1).sum(0)
    return onto_simplex(law)


def rotations(seed: int, number: int, size: int) -> np.ndarray:
    """`number` orthogonal matrices (size, size), uniform for the Haar measure."""
    q, r = np.linalg.qr(np.random.default_rng(seed).standard_normal((number, size, size)))
    return q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None, :]


def eigenvectors(matrix: Array) -> tuple[Array, Array]:
    """Real eigenvectors with unit length, and the gap between the real parts of their eigenvalues.

    A complex pair gives two real vectors that span the same plane, and a gap of zero.
    """
    xp = namespace(matrix)
    if xp is np:
        values, vectors = np.linalg.eig(matrix)
    else:
        values, vectors = jax.lax.linalg.eig(
            matrix, compute_left_eigenvectors=False, enable_eigvec_derivs=True
        )
    vectors = vectors.real + vectors.imag
    gap = xp.diff(xp.sort(values.real, axis=-1), axis=-1).min(-1, initial=np.inf)
    return vectors / xp.linalg.norm(vectors, axis=-2, keepdims=True), gap


def diagonals(matrices: Array, vectors: Array) -> Array:
    """Row x is the diagonal of R⁻¹ C(x) R, for C = `matrices` (K, K, K) and R = `vectors`."""
    return dot(inverse(vectors), matrices, vectors).diagonal(axis1=1, axis2=2)


def transition_from(reduced: Array, L: Array, N: Array) -> Array:
    """Steps 8 and 9 of Algorithm 1, from UᵀO (`reduced`), UᵀL and UᵀNU."""
    law = dot(inverse(reduced), L)  # step 8
    return onto_simplex(dot(inverse(reduced * law[None, :]), N, inverse(reduced.T)))  # step 9


def paper(pairs: Pairs, project: Project, num_states: int, seed: int) -> Solution:
    """Algorithm 1 of De Castro, Gassiat and Le Corff. Step 1 is `pairs` and `project`."""
    xp, K = namespace(pairs.P), num_states
    U = xp.linalg.svd(pairs.P, full_matrices=False)[2][:K].T  # step 2
    # Step 3. Only sums of the B(b) weighted by columns of U are used, so b is projected too.
    B = dot(inverse(dot(U.T, pairs.P, U)), project(U).transpose(1, 0, 2))
    theta = rotations(seed, 1, K)[0].astype(U.dtype)  # step 4
    C = dot(theta.T, B.reshape(K, -1)).reshape(K, K, K)
    R, gap = eigenvectors(C[0])  # step 5
    reduced = dot(theta, diagonals(C, R))  # step 6: UᵀO = ΘΛ
    transition = transition_from(reduced, dot(U.T, pairs.L), dot(U.T, pairs.N, U))
    return Solution(dot(U, reduced), transition, gap)  # step 7 is `basis(y) @ coefficients`


def whitening(pairs: Pairs) -> tuple[Array, Array]:
    """W such that the features φ W are orthonormal under the law of the data, and W⁻ᵀ.

    Every moment of those features has about the same variance, 1 / count. One observation's worth of
    ridge for each feature keeps W finite where the data never goes.
    """
    xp, size = namespace(pairs.G), len(pairs.G)
    ridge = pairs.G.trace() * (1 / pairs.count + 4 * xp.finfo(pairs.G.dtype).eps)
    root = xp.linalg.cholesky(pairs.G + ridge.astype(pairs.G.dtype) * xp.eye(size, dtype=pairs.G.dtype))
    return xp.linalg.inv(root).T, root


def subspace(pairs: Pairs, num_states: int) -> tuple[Array, Array]:
    """The K features φ W that say most about neighbouring steps, and V with O = V WᵀO. Both (M, K).

    The rows and the columns of N and of P all lie in the span of O, so all four inform it.
    """
    xp = namespace(pairs.N)
    white, root = whitening(pairs)
    N, P = dot(white.T, pairs.N, white), dot(white.T, pairs.P, white)
    U = xp.linalg.svd(xp.concatenate([N, N.T, P, P.T], axis=1), full_matrices=False)[0][:, :num_states]
    return dot(white, U), dot(root, U)


def decompose(tensor: Array, L: Array, N: Array, P: Array, seed: int) -> Solution:
    """The stable estimate within K whitened features, from their moments."""
    xp, K = namespace(tensor), len(tensor)
    C = dot(tensor.transpose(1, 0, 2), inverse(P))  # C(b) = A diag(O(b, ·)) A⁻¹
    directions = rotations(seed, 8, K).reshape(-1, K).astype(tensor.dtype)
    candidates, gaps = eigenvectors(dot(directions, C.reshape(K, -1)).reshape(-1, K, K))
    before = candidates[xp.argmax(gaps)]
    reduced = diagonals(C, before)
    return Solution(reduced, transition_from(reduced, L, N), gaps.max())


def stable(pairs: Pairs, project: Project, num_states: int, seed: int) -> Solution:
    """Algorithm 1 on whitened features, with the best separated of many rotations."""
    W, V = subspace(pairs, num_states)
    found = decompose(project(W), dot(W.T, pairs.L), dot(W.T, pairs.N, W), dot(W.T, pairs.P, W), seed)
    return found._replace(coefficients=dot(V, found.coefficients))
