"""`estimate`: observations or moments in, an `Estimate` out."""

import functools
import warnings
from typing import Any

import jax
import numpy as np

from jhmm.bases import Basis
from jhmm.bases.arrays import dot, multilinear, namespace
from jhmm.observations import check_count, is_traced, parse
from jhmm.spectral import algebra, choice
from jhmm.spectral.algebra import Pairs, Project, Solution
from jhmm.spectral.result import Estimate, diagnose
from jhmm.spectral.tensors import Moments, check_basis, moments
from jhmm.spectral.windows import Sums, accumulate
from jhmm.transitions import stationary

METHODS = ("paper", "stable", "least_squares")
MAX_SIZE = 2048


def estimate(
    y: Any, num_states: int, basis: Basis | None = None, *, method: str = "stable", seed: int = 0
) -> Estimate:
    """Estimate the transitions and the densities of a stationary HMM from windows of three observations.

    Args:
        y: observations in any form, or their `Moments`.
        num_states: K.
        basis: by default a histogram on the data's quantiles, with M from the slope heuristic. With a given
            basis, or from `Moments`, this function works under `jit`, `vmap` and `grad`.
        method: "paper" is Algorithm 1 as published; "stable" whitens and symmetrises the moments and
            diagonalises them jointly; "least_squares" goes on from there to fit the third moment.
        seed: for the random directions along which the third moment is diagonalised.

    Where the data cannot identify K states the result is finite, `ok` is false, and a warning says why.
    """
    check_count("num_states", num_states)
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    if basis is not None:
        check_basis(basis, MAX_SIZE, "it would need matrices of M² numbers, so choose a smaller one")
    # Under a bare `grad` or `vmap`, each of some hundred small operations would compile on its own.
    return (_compiled if isinstance(y, jax.core.Tracer) else _estimate)(y, num_states, basis, method, seed)


def _estimate(y: Any, num_states: int, basis: Basis | None, method: str, seed: Any) -> Estimate:
    bounded, names = basis is not None or isinstance(y, Moments), None
    if isinstance(y, Moments):
        if basis not in (None, y.basis):
            raise ValueError(f"these moments are in {y.basis}, not in {basis}: leave `basis` out")
        basis, (pairs, project) = y.basis, _from_means(y.total.means())
    else:
        observations = parse(y)
        names = observations.names
        basis, pairs, project = _from_data(observations, num_states, basis)
    if basis.size < num_states:
        cure = "take a larger one" if bounded else "y has too few distinct values"
        raise ValueError(f"{num_states} states need a basis of as many functions, not {basis.size}: {cure}")
    traced = is_traced((pairs, seed))
    if not traced and pairs.count == 0:
        raise ValueError("y has too few points: it holds no three consecutive steps without a missing value")

    draws = jax.random.normal(jax.random.key(seed), algebra.draws_shape(num_states), np.float32)
    if traced:
        pairs = jax.tree.map(lambda part: jax.numpy.nan_to_num(jax.numpy.asarray(part)), pairs)
    draws = namespace(pairs.L).asarray(draws, pairs.L.dtype)
    with jax.default_matmul_precision("highest"):
        found = _ordered(_solve(method, pairs, project, draws, basis), basis)
        law = stationary(found.transition)
        report = diagnose(pairs, found.gap, law, method)
    result = Estimate(found.coefficients, found.transition, law, *report, basis, method, bounded, names)
    if not traced and not result.ok:
        warnings.warn(result.reason, stacklevel=3)
    return result


_compiled = jax.jit(_estimate, static_argnums=(1, 2, 3))


def _from_means(means: Sums) -> tuple[Pairs, Project]:
    return Pairs(*means[:5]), functools.partial(multilinear, means.M)


def _from_data(observations: Any, K: int, basis: Basis | None) -> tuple[Basis, Pairs, Project]:
    """Two passes: one for the pairs, and one for the third moment of a few features."""
    if basis is None:
        if is_traced(observations.data):
            raise TypeError(
                "a basis cannot be chosen from traced data: under jit, vmap or grad, give `basis`"
            )
        observations = observations.host()
        basis, pairs = choice.choose_basis(observations, K)
    else:
        pairs = Pairs(*accumulate(observations, basis, (2,)).means()[:5])

    def project(W: Any) -> Any:
        if W.shape[1] == basis.size <= 64:  # the whole tensor, which a local basis sums far faster
            return multilinear(moments(observations, basis).total.means().M, W)
        return accumulate(observations, basis, (3,), W).means().M

    return basis, pairs, project


def _solve(method: str, pairs: Pairs, project: Project, draws: Any, basis: Basis) -> Solution:
    """Run an estimator on moments of atoms, and give its coefficients in the basis."""
    xp, dtype = namespace(pairs.L), pairs.L.dtype
    mix, one = basis.mix, basis.one.astype(dtype)

    def finite(W: Any) -> Any:
        return xp.nan_to_num(project(W))

    if method == "paper":  # it alone depends on the features being orthonormal in L²
        scale = float(np.abs(mix).max())
        unit = (mix / scale).astype(dtype)
        found = algebra.paper(pairs.of(unit), lambda U: finite(dot(unit, U)), draws)
        return found._replace(coefficients=found.coefficients * scale, gap=found.gap * scale)
    if method == "stable":
        found = algebra.stable(pairs, finite, draws, one)
    else:
        from jhmm.spectral.least_squares import least_squares  # optax is slow to import

        found = least_squares(pairs, finite, draws, one, bins=basis.width == 1)
    return found._replace(coefficients=dot(mix.T.astype(dtype), found.coefficients))


def _ordered(found: Solution, basis: Basis) -> Solution:
    """The states numbered by the mean of the first channel, on the scale of the basis's bins or waves."""
    integrals = []
    for channel, factor in enumerate(basis.factors):
        points, weights = factor.quadrature(256)
        power = factor.to_unit(points) if channel == 0 else 1
        integrals.append((weights * power) @ factor(points))
    position = functools.reduce(np.kron, integrals).astype(found.coefficients.dtype)
    order = namespace(found.coefficients).argsort(dot(position, found.coefficients))
    return Solution(found.coefficients[:, order], found.transition[order][:, order], found.gap)
