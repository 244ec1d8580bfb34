"""One channel of learned emissions, as tables in which N values are looked up for all K states at once."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jhmm.emissions import logspline
from jhmm.emissions.arrays import matmul, namespace
from jhmm.emissions.blocks import apart, look_up, take_rows
from jhmm.emissions.coordinate import Coordinate
from jhmm.emissions.scores import horner, log
from jhmm.emissions.shapes import Shapes
from jhmm.inference.batching import everywhere

REFINEMENT = 4  # a density is integrated on this many times the nodes that it is fitted on
USUAL_TERMS = 2  # of a coordinate; the rest mostly have no weight, and are then skipped
LATTICE = 256  # points in a table for rounded values
POINTS, WEIGHTS = np.polynomial.legendre.leggauss(8)  # to average a density over a rounding interval


class Place(NamedTuple):
    """What the states share at some values: t and the background's cdf, each with its weighted log slope."""

    t: Array
    log_slope: Array
    broad: Any
    log_broad: Array


class Tables(NamedTuple):
    """Polynomials in t on equal pieces of [0, 1], constant first. A piece's numbers lie together."""

    log_density: Any  # (D, PIECES, 4, K)
    cdf: Any  # (D, G - 1, 3, K), of a density that is straight between G fine nodes
    survival: Any  # the same in 1 - t

    @classmethod
    def of(cls, shapes: Shapes) -> "Tables":
        xp, nodes = namespace(shapes), REFINEMENT * shapes.nodes
        control = matmul(shapes.coefficients, logspline.control(shapes.periodic).swapaxes(1, 2))
        logs = matmul(shapes.coefficients, logspline.design(shapes.periodic, nodes).swapaxes(1, 2))
        top = logs.max(axis=-1, keepdims=True)
        density = xp.exp(logs - top)
        total = (density * np.exp(logspline.log_trapezoid(nodes))).sum(axis=-1, keepdims=True)
        cubics = _cubics(control) - (top + xp.log(total))[:, None] * np.eye(4, 1)[..., None]
        density = density / (total * (nodes - 1))
        tables = cubics, _integrals(density), _integrals(density[..., ::-1])
        return cls(*(xp.moveaxis(table, -1, 1) for table in tables))


class Marginal(NamedTuple):
    """The K densities of what is not an atom, in one channel; or in D channels, stacked.

    Stacked, `log_density` and `cdf` take places `(D, N)` and give `(K, D, N)`. The other methods need `vmap`.
    """

    coordinate: Coordinate
    background: Coordinate
    contamination: Array
    step: Array
    tables: Tables

    def place(self, y: Array, *, cdf: bool = True) -> Place:
        """Without `cdf`, the place serves only for densities."""
        return _place(self.coordinate, self.background, self.contamination, y, cdf)

    def log_density(self, place: Place) -> Array:
        """`(K, N)`."""
        own = self._log_spline(place)
        odds = apart(
            lambda own, broad: jnp.exp(jnp.where(own > broad, broad - own, own - broad)), own, place.log_broad
        )
        return jnp.where(own > place.log_broad, own, place.log_broad) + log(1 + odds)

    def log_average(self, y: Array) -> Array:
        """The log of the mean density over the interval that each `y (N,)` was rounded from: `(K, N)`."""
        return logsumexp(self.log_density(self._around(y)) + np.log(WEIGHTS / 2)[:, None], axis=1)

    def log_rounded(self, y: Array) -> Array:
        """`log_average`, from a table if many values share a few points of the lattice."""
        return self.log_average(y) if len(y) <= 8 * LATTICE else _from_lattice(self, y)

    def cdf(self, place: Place) -> Array:
        """`(K, N)`."""
        share = self.contamination[..., None]
        return (1 - share) * _piecewise(self.tables.cdf, place.t) + share * place.broad

    def tail(self, y: Array, upper: bool = False) -> Array:
        """The cdf `(K, N)` at `y (N,)`; or its complement, with all its digits."""
        if not upper:
            return self.cdf(self.place(y))
        mirrored = self._replace(coordinate=self.coordinate.mirrored, background=self.background.mirrored)
        return mirrored._replace(tables=self.tables._replace(cdf=self.tables.survival)).tail(y)

    def quantile(self, levels: Array, states: Array) -> Array:
        """The quantile at each level in each state, interpolated in a table of the cdf."""

        def spanning(coordinate: Coordinate, size: int) -> Array:
            ends = np.geomspace(1e-6, 1e-3, 12)
            return coordinate.invert(jnp.asarray(np.r_[ends, (np.arange(size) + 0.5) / size, 1 - ends]))

        parts = spanning(self.coordinate, 2 * len(self.tables.cdf) + 2), spanning(self.background, 128)
        points = jnp.sort(jnp.concatenate(parts))
        table = self.tail(points)
        last = len(points) - 2

        def bisect(turn: Array, index: Array) -> Array:
            further = jnp.minimum(index + (2 ** (last.bit_length() - 1) >> turn.astype("int32")), last)
            return jnp.where(table[states, further] <= levels, further, index)

        index = jax.lax.fori_loop(0, last.bit_length(), bisect, jnp.zeros(levels.shape, "int32"))
        low, high = table[states, index], table[states, index + 1]
        part = jnp.clip((levels - low) / jnp.maximum(high - low, 1e-30), 0, 1)
        return points[index] + part * (points[index + 1] - points[index])

    def node_counts(self, y: Array, weights: Array, nodes: int) -> Array:
        """The spline's share of `weights (K, N)`, spread over the nodes around each value: `(K, nodes)`."""
        place = self._around(y)
        shares = jnp.exp(self._log_spline(place) - self.log_average(y)[:, None]) * WEIGHTS[:, None] / 2
        node, beyond = _locate(place.t, nodes - 1)
        counts, shares = jnp.zeros((len(weights), nodes), shares.dtype), shares * weights[:, None]
        return counts.at[:, node].add(shares * (1 - beyond)).at[:, node + 1].add(shares * beyond)

    def _around(self, y: Array) -> Place:
        return self.place(y + self.step * POINTS[:, None] / 2, cdf=False)

    def _log_spline(self, place: Place) -> Array:
        return _piecewise(self.tables.log_density, place.t) + place.log_slope


@jax.custom_jvp
def _from_lattice(marginal: Marginal, y: Array) -> Array:
    least, step = y.min(), marginal.step
    index = jnp.clip(jnp.round((y - least) / step), 0, LATTICE - 1)
    listed = abs(least + step * index - y) <= 2 * jnp.finfo(y.dtype).eps * (abs(y) + abs(least))

    def tabulated() -> Array:
        table = marginal.log_average(least + step * jnp.arange(LATTICE, dtype=y.dtype))
        return look_up(table, index.astype("int32"))

    return jax.lax.cond(everywhere(listed.all()), tabulated, lambda: marginal.log_average(y))


_from_lattice.defjvp(functools.partial(jax.jvp, Marginal.log_average))


def _place(coordinate: Coordinate, background: Coordinate, share: Array, y: Array, cdf: bool) -> Place:
    def finish(coordinate: Coordinate, background: Coordinate, share: Array, own: Any, wide: Any) -> Place:
        (t, log_slope), (broad, log_broad) = coordinate.squash(*own), background.squash(*wide)
        return Place(t, log_slope + jnp.log1p(-share), broad if cdf else None, log_broad + jnp.log(share))

    terms = {name: getattr(coordinate, name)[:USUAL_TERMS] for name in ("centres", "scales", "weights")}
    usual = everywhere((coordinate.weights[USUAL_TERMS:] == 0).all())
    stretched = jax.lax.cond(usual, dataclasses.replace(coordinate, **terms).stretch, coordinate.stretch, y)
    return apart(finish, coordinate, background, share, stretched, apart(Coordinate.stretch, background, y))


def _piecewise(polynomials: Array, t: Array) -> Array:
    """Polynomials `(pieces, degree + 1, K)` at `t (...)`: `(K, ...)`. Both may have channels first."""
    *channels, pieces, terms, size = polynomials.shape
    piece, beyond = _locate(t, pieces)
    if channels:
        piece += pieces * np.arange(len(t), dtype=np.int32)[:, None]

    def evaluate(rows: Array, first: Array, beyond: Array) -> Array:
        return horner([take_rows(rows, first + i) for i in reversed(range(terms))], beyond[:, None])

    values = apart(evaluate, polynomials.reshape(-1, size), terms * piece.ravel(), beyond.ravel())
    return apart(jnp.transpose, values).reshape(size, *t.shape)


def _locate(t: Array, pieces: int) -> tuple[Array, Array]:
    """Which of the equal pieces of [0, 1] each t lies in, and how far along it."""
    piece = jnp.clip((t * pieces).astype("int32"), 0, pieces - 1)
    return piece, t * pieces - piece.astype(t.dtype)


def _cubics(control: Any) -> Any:
    """Each piece's polynomial, from B-spline coefficients `(D, K, PIECES + 3)`."""
    a, b, c, d = (control[..., i : i + logspline.PIECES] for i in range(4))
    bend = (a - b) + (c - b)
    return namespace(b).stack([b + bend / 6, (c - a) / 2, bend / 2, ((d - a) / 3 + (b - c)) / 2], axis=1)


def _integrals(density: Any) -> Any:
    """The quadratics that integrate the straight lines between `density (D, K, G)`."""
    left, right = density[..., :-1], density[..., 1:]
    below = left.cumsum(axis=-1) - (left + left[..., :1]) / 2
    return namespace(left).stack([below, left, (right - left) / 2], axis=1)
