"""The part of learned emissions that differs between states, and its weighted update."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jhmm.emissions import logspline
from jhmm.emissions.arrays import lapack, log_softmax, matmul, namespace
from jhmm.emissions.base import pytree, take
from jhmm.emissions.normal import Sums, invert

ABSENT = -1e4  # the logit of an unused slot


class Counts(NamedTuple):
    """Weights at the nodes `(D, K, G)` and the slots `(D, K, A + 1)`, and sums of normal scores."""

    nodes: Any
    slots: Any
    scores: Sums | None


@pytree
class Shapes:
    """For each channel and state, a log-spline and the atoms' shares; for each state, a Gaussian copula.

    `precision (D, K, P)` weighs the roughness of the `coefficients (D, K, M)`, place by place. `logits (D, K,
    A + 1)` weigh the atoms and the remainder, with `prior (D, A + 1)` imaginary observations. `factor (K, E,
    E)`, once its rows have unit length, is the Cholesky factor of the correlation between the channels in
    `coupled`. `sizes (K,)` are about the numbers of steps that the states were fitted on. To those the prior
    adds `independence` steps with no correlation.
    """

    coefficients: Any
    precision: Any
    logits: Any
    prior: Any
    factor: Any
    sizes: Any
    independence: Any
    periodic: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    coupled: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    nodes: int = dataclasses.field(metadata={"static": True})

    @property
    def basis(self) -> np.ndarray:
        return logspline.design(self.periodic, self.nodes)

    @property
    def node_probs(self) -> Any:
        """`(D, K, G)`."""
        return namespace(self).exp(logspline.node_log_probs(self.basis, self.coefficients))

    @property
    def log_shares(self) -> Any:
        """`(D, K, A + 1)`, and ABSENT or so where a slot is unused."""
        return log_softmax(namespace(self).where(self.prior[:, None] > 0, self.logits, ABSENT))

    @property
    def unit_factor(self) -> Any:
        return self.factor / namespace(self).sqrt((self.factor**2).sum(axis=-1, keepdims=True))

    @property
    def singular(self) -> bool:
        """Whether a channel all but follows from the others, so that only the prior bounds the likelihood."""
        if not self.coupled:
            return False
        left = np.diagonal(self.unit_factor, axis1=1, axis2=2).min(axis=1) ** 2
        size = np.mean(self.sizes)
        limit = _least_variance(self.independence, size) + 4 * self.independence / size
        return bool(np.average(left, weights=self.sizes) < limit)

    @property
    def ignored(self) -> np.ndarray:
        """The channels that move no probability, `(D,)`: they have one law in all states, unlike the rest."""
        laws = np.concatenate([self.coefficients, self.logits], axis=-1)
        alike = (laws == laws[:, :1]).all(axis=(1, 2))
        if self.coupled:
            correlation = np.einsum("kij,klj->kil", self.factor, self.factor)
            alike[list(self.coupled)] &= np.isclose(correlation, correlation[0], atol=1e-6).all(axis=(0, 2))
        return alike & ~alike.all()

    def roughness(self) -> Any:
        """Each spline's part of the penalty, `(D, K)`."""
        rough = matmul(self.coefficients, logspline.roughness(self.periodic).swapaxes(1, 2))
        return (self.precision * rough**2).sum(axis=-1) / 2

    def penalty(self) -> Any:
        """Minus the log prior, up to a constant."""
        xp = namespace(self)
        total = self.roughness().sum() - (self.prior[:, None] * self.log_shares).sum()
        if self.coupled:
            factor = self.unit_factor
            inverse = np.linalg.inv(factor) if xp is np else invert(factor)
            log_diagonal = xp.log(xp.diagonal(factor, axis1=1, axis2=2))
            total = total + self.independence * (
                log_diagonal.sum() + (inverse**2 - np.eye(len(self.coupled))[None]).sum() / 2
            )
        return total

    def update(self, counts: Counts) -> "Shapes":
        """A Newton step for each log-spline, and the shares and correlations in closed form."""
        xp = namespace(self, counts)
        coefficients = logspline.newton(self.periodic, self.coefficients, self.precision, counts.nodes)
        logits = xp.log(counts.slots + self.prior[:, None] + 1e-30)
        factor = None if counts.scores is None else correlate(counts.scores.second, self.independence)
        return dataclasses.replace(self, coefficients=coefficients, logits=logits, factor=factor)

    def unconstrained(self) -> tuple[dict[str, Array], Callable[[Any], "Shapes"]]:
        """Changes of the parameters, the splines' scaled so that each has unit information a step."""
        root, tilt = _whitening(self)

        def rebuild(params: dict[str, Array]) -> Shapes:
            step = lapack(solve_triangular, root, params["shape"][..., None], lower=True, trans=1)[..., 0]
            with jax.numpy_rank_promotion("allow"):
                changes = {"coefficients": self.coefficients + logspline.untilt(step, tilt)}
            changes["logits"] = self.logits + params["masses"]
            if self.coupled:
                changes["factor"] = matmul(
                    self.unit_factor, jnp.tril(params["copula"], -1) + np.eye(len(self.coupled))[None]
                )
            return dataclasses.replace(self, **changes)

        free = {"shape": self.coefficients, "masses": self.logits} | (
            {"copula": self.factor} if self.coupled else {}
        )
        return jax.tree.map(jnp.zeros_like, free), rebuild

    def by_state(self, values: Any) -> dict[str, Any]:
        """`values (K,)`, shaped to broadcast against the free reals of `unconstrained`."""
        copula = {"copula": values[:, None, None]} if self.coupled else {}
        return {"shape": values[:, None], "masses": values[:, None]} | copula

    def graft(self, other: "Shapes", channels: np.ndarray) -> "Shapes":
        """With the laws of `other` in some `channels (D,)`, which are then independent of the rest."""
        if not channels.any():
            return self
        arrays = {
            name: np.where(channels[:, None, None], getattr(other, name), getattr(self, name))
            for name in ("coefficients", "precision", "logits")
        }
        if self.coupled:
            taken = channels[list(self.coupled)]
            theirs, own = (x.factor @ x.factor.swapaxes(1, 2) for x in (other, self))
            arrays["factor"] = np.linalg.cholesky(np.where(taken, theirs, own) * (taken[:, None] == taken))
        return dataclasses.replace(self, **arrays)

    def permute(self, order: Any) -> "Shapes":
        axes = {"coefficients": 1, "precision": 1, "logits": 1, "sizes": 0} | (
            {"factor": 0} if self.coupled else {}
        )
        return dataclasses.replace(
            self, **{name: take(getattr(self, name), order, axis) for name, axis in axes.items()}
        )


def correlate(products: Any, independence: Any = 1.0) -> Any:
    """The Cholesky factor of the correlation, from sums of products of scores `(K, E, E)` and the prior."""
    xp = namespace(products)
    diagonal = xp.diagonal(products, axis1=1, axis2=2)
    products = products + (independence + 1e-5 * diagonal[..., None]) * np.eye(products.shape[-1])
    scale = xp.sqrt(xp.diagonal(products, axis1=1, axis2=2))
    factor = lapack(xp.linalg.cholesky, products / scale[:, :, None] / scale[:, None, :])
    least = xp.sqrt(_least_variance(independence, diagonal.mean()))
    return xp.where(np.eye(products.shape[-1], dtype=bool)[None], xp.maximum(factor, least), factor)


def _least_variance(independence: Any, size: Any) -> Any:
    """Of a score given the others, in states of this mean size.

    The prior alone would let a larger state tie copied channels more tightly, and so take every step.
    """
    return namespace(independence, size).minimum(0.01, 16 * independence / (size + 1e-9))


@jax.jit
def _whitening(shapes: Shapes) -> tuple[Array, Array]:
    with jax.numpy_rank_promotion("allow"):
        shapes = jax.lax.stop_gradient(shapes)
        probs = shapes.node_probs
        centred, tilt = logspline.centre(shapes.basis, probs)
        rough, precision = (
            logspline.roughness(shapes.periodic),
            shapes.precision / (1 + shapes.sizes[:, None]),
        )
        information = logspline.gram(centred, probs) + logspline.gram(rough[:, None], precision)
        return lapack(jnp.linalg.cholesky, information * (1 + 1e-4 * np.eye(logspline.SIZE))), tilt
