"""What `estimate` returns: parameters, how far the data supports them, and their repair into a model."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jhmm.bases import Basis
from jhmm.bases.arrays import Array, namespace
from jhmm.emissions import from_weights
from jhmm.model import HMM
from jhmm.observations import Names, choose_origin, is_traced
from jhmm.spectral import choice
from jhmm.spectral.algebra import Pairs
from jhmm.transitions import stationary

FEW_WINDOWS = 10  # for each of the K² transitions
GRID = 2**14  # points at which the densities are handed to the emissions


class Report(NamedTuple):
    """The fields of `Estimate` that say whether to trust it."""

    count: Array
    singular_values: Array
    noise: Array
    gap: Array
    failure: Array


def diagnose(pairs: Pairs, gap: Array, law: Array, method: str) -> Report:
    """`failure` is 0, or the place in `_REASONS` of the first thing that is wrong."""
    xp, K = namespace(law), len(law)
    values, noise = choice.spectrum(pairs, pairs.N)
    faults = [
        pairs.count == 0,
        (pairs.count < FEW_WINDOWS * K**2) & (K > 1),
        (choice.rank(values, noise) == 1) & (K > 1),
        choice.rank(values, noise) < K,
        method == "paper" and choice.rank(*choice.spectrum(pairs, pairs.P)) < K,
        ~(gap > 0),
        ~(law > 1e-6).all(),
    ]
    flags = xp.stack([xp.asarray(fault) for fault in faults])
    return Report(pairs.count, values, noise, gap, xp.where(flags.any(), flags.argmax() + 1, 0))


_REASONS = (
    "",
    "y holds no three consecutive steps without a gap, or it has a value outside the basis's range",
    "there are too few points: {count:.0f} windows of three steps",
    "consecutive steps look like independent draws: the second singular value of N, {second:.2g}, is within "
    "the noise, {noise:.2g}. There is one state, or the chain has no memory, or there are too few points",
    "N has rank {rank}: its singular value number {K}, {last:.2g}, is within the noise, {noise:.2g}. There "
    "are fewer states, or Q is rank-deficient, or the densities are too alike for so few points",
    'Algorithm 1 rests on P, whose rank is lost in the noise: use method="stable"',
    "the eigenvalues that tell states apart are complex or equal: the moments are too noisy, or not an HMM's",
    "one state is never visited under the estimated transitions: the moments are too noisy",
)


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A spectral estimate, with its states in the order of their means. It is a pytree.

    Attributes:
        coefficients: O `(M, K)`; the density of state x is Σₘ O[m, x] φₘ, and may be negative in places.
        transition, stationary: Q `(K, K)`, which may hold zeros, and its stationary law `(K,)`.
        count: the number of windows, p.
        singular_values, noise: those of the whitened N `(M,)`, and the level that noise alone seldom passes.
        gap: the least distance between the eigenvalues that tell the states apart.
    """

    coefficients: Array
    transition: Array
    stationary: Array
    count: Array
    singular_values: Array
    noise: Array
    gap: Array
    failure: Array
    basis: Basis = _static()
    method: str = _static()
    bounded: bool = _static()  # the user gave the basis, and so declared the support
    names: Names = _static()

    @property
    def ok(self) -> Array:
        """Whether the data identifies K states."""
        return self.failure == 0

    @property
    def rank(self) -> Array:
        """How many singular values stand above the noise: the number of states that the data shows."""
        return choice.rank(self.singular_values, self.noise)

    @property
    def reason(self) -> str:
        """Why `ok` is false, or an empty string."""
        if self.ok:
            return ""
        K, values = len(self.transition), np.asarray(self.singular_values)
        facts = {"second": values[:2][-1], "last": values[K - 1], "noise": float(self.noise)}
        why = _REASONS[int(self.failure)].format(K=K, count=float(self.count), rank=int(self.rank), **facts)
        return f"the data cannot identify {K} states: {why}"

    def densities(self, y: Any) -> Array:
        """fₓ(y) = Σₘ O[m, x] φₘ(y), of shape `(..., K)`: step 7 of Algorithm 1."""
        return self.basis.expand(y, self.coefficients)

    def to_model(self) -> HMM:
        """A valid HMM, whatever the estimate.

        Each density loses its negative part and is smoothed into a log-spline, as far as its noise warrants.
        Transitions below 0.1 / √p are raised to it, so that `jhmm.refine` can move them. The support is the
        range of a basis that you gave, and otherwise the whole line.
        """
        if is_traced(self):
            raise TypeError("to_model works on the host: call it outside jit, vmap and grad")
        if np.ndim(self.transition) != 2:
            raise ValueError(
                "this is a batch of estimates: pick one with jax.tree.map(lambda a: a[i], estimate)"
            )
        K, count = len(self.transition), max(float(self.count), 1)
        transition = np.maximum(np.asarray(self.transition, float), min(0.1 / np.sqrt(count), 0.5 / K))
        transition /= transition.sum(1, keepdims=True)
        law = stationary(transition)

        points, volumes = _grid(self.basis)
        mass = (
            np.maximum(self.basis.expand(points, np.asarray(self.coefficients, float)), 0) * volumes[:, None]
        )
        mass = np.where(mass.sum(0) > 0, mass, 1 / len(mass))
        # Four neighbours, each correlated with a step by at least the K-th singular value, reveal its state.
        # So a density is about as precise as if this many of its draws had been seen directly.
        draws = np.clip(count * law * min(4 * float(self.singular_values[K - 1]) ** 2, 1), 20, 1e6)
        points = points.reshape(len(points), -1)
        origin = choose_origin(points)
        offsets = np.broadcast_to(origin or 0.0, points.shape[1])
        ranges = [
            (f.low - offset, f.high - offset) for f, offset in zip(self.basis.factors, offsets, strict=True)
        ]
        channels = ranges if self.bounded else "real"
        emissions = from_weights(points - offsets, mass / mass.sum(0) * draws, channels=channels)
        return HMM(law, transition, emissions, names=self.names, origin=origin)

    def __repr__(self) -> str:
        title = f"Estimate({self.method!r}, {self.basis})"
        if is_traced(self) or np.ndim(self.transition) != 2:
            return title
        values = np.asarray(self.singular_values)[: len(self.transition) + 2]
        with np.printoptions(precision=3, suppress=True):
            lines = [
                f"{title} from {float(self.count):,.0f} windows",
                f"singular values {values}, noise {float(self.noise):.3f}: rank {int(self.rank)}",
                f"eigenvalue gap {float(self.gap):.3g}",
                f"stationary {np.asarray(self.stationary)}",
                f"transition\n{np.asarray(self.transition)}",
                self.reason,
            ]
        return "\n".join(lines).rstrip()


def _grid(basis: Basis) -> tuple[np.ndarray, np.ndarray]:
    """Evenly scattered points of the basis's range, shaped as it takes them, and the volume around each."""
    from scipy.stats import qmc

    levels = qmc.Halton(basis.num_channels, scramble=False).random(GRID)
    points, volumes = np.empty_like(levels), np.ones(GRID)
    for channel, factor in enumerate(basis.factors):
        nodes, weights = factor.quadrature(GRID)
        chosen = (levels[:, channel] * len(nodes)).astype(int)
        points[:, channel], volumes = nodes[chosen], volumes * weights[chosen] / weights.mean()
    return (points[:, 0] if basis.factors[0] is basis else points), volumes
