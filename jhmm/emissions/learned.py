"""Emissions whose shapes are learned: log-spline marginals and point masses, joined by a Gaussian copula."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr

from jhmm.emissions import logspline
from jhmm.emissions.arrays import broadcasting, matmul
from jhmm.emissions.base import Emissions, pytree
from jhmm.emissions.channels import Channels
from jhmm.emissions.coordinate import Coordinate
from jhmm.emissions.shapes import Counts, Shapes, normal_scores

REFINEMENT = 4  # a density is integrated on this many times the nodes that it is fitted on
NEWTON_STEPS = 8


@pytree
class Learned(Emissions):
    """What `jhmm.fit` learns. In state k, channel d is one of its atoms or else has the density

        (1 - e) exp(s_kd(t(y))) t'(y) / Z_kd + e b(y),

    where t is the channel's `coordinate`, s a cubic spline and b a broad background of tiny weight e. A count
    is such a value rounded. A Gaussian copula for each state joins the continuous, non-circular values.
    """

    channels: Channels
    coordinate: Coordinate
    shapes: Shapes
    handles_gaps = True

    @property
    def kinds(self) -> tuple[str, ...]:
        """Each channel's kind; "lattice" is a real channel that is coarsely rounded."""
        return self.channels.kinds

    @property
    def num_states(self) -> int:
        return self.shapes.coefficients.shape[-2]

    @property
    def num_channels(self) -> int:
        return len(self.channels.kinds)

    @property
    def correlation(self) -> np.ndarray:
        """Each state's correlation of normal scores, `(K, D, D)`; 0 for channels outside the copula."""
        matrix = np.tile(np.eye(self.num_channels), (self.num_states, 1, 1))
        if coupled := self.shapes.coupled:
            factor = jax.tree.map(np.asarray, self.shapes).unit_factor
            matrix[:, np.array(coupled)[:, None], coupled] = factor @ factor.swapaxes(1, 2)
        return matrix

    @jax.jit
    @broadcasting
    def log_density(self, y: Array) -> Array:
        total = self.marginal_log_density(y).sum(axis=-1)
        return total + self.shapes.log_copula(*self._scores(y)) if self.shapes.coupled else total

    @jax.jit
    @broadcasting
    def marginal_log_density(self, y: Array) -> Array:
        y, seen, slot = self._read(y)
        remainder = logsumexp(jnp.logaddexp(*self._log_parts(y)[1:]), axis=0)
        share = self.shapes.log_shares.swapaxes(1, 2)[np.arange(self.num_channels), slot]
        is_atom = slot < self.channels.atoms.shape[-1]
        value = share + jnp.where(is_atom[..., None], 0, remainder)
        value = jnp.where((is_atom | self._allowed(y))[..., None], value, -jnp.inf)
        return jnp.where(seen[..., None], value, 0).swapaxes(-1, -2)

    @jax.jit
    @broadcasting
    def cdf(self, y: Array) -> Array:
        return self._tail(y, upper=False)

    @jax.jit
    @broadcasting
    def survival(self, y: Array) -> Array:
        return self._tail(y, upper=True)

    @jax.jit
    @broadcasting
    def mass(self, y: Array) -> Array:
        step = self.channels.step
        value, seen, slot = self._read(y)
        rounded = jnp.where(abs(value - self._on_lattice(value, jnp.round)) <= 1e-3 * step, step, 0)
        width = jnp.where(slot < self.channels.atoms.shape[-1], 1, rounded)[..., None, :]
        return jnp.where(seen[..., None, :] & (width > 0), width * jnp.exp(self.marginal_log_density(y)), 0)

    @jax.jit
    @broadcasting
    def sample(self, key: Array, states: Array) -> Array:
        channels, shapes, columns = self.channels, self.shapes, np.arange(self.num_channels)
        slot_key, score_key = jax.random.split(key)
        scores = jax.random.normal(score_key, (*states.shape, self.num_channels), shapes.coefficients.dtype)
        if shapes.coupled:
            joint = (shapes.unit_factor[states] * scores[..., None, shapes.coupled]).sum(axis=-1)
            scores = scores.at[..., shapes.coupled].set(joint)
        remainder = self._on_lattice(self._quantile(ndtr(scores), states), jnp.round)
        slot = jax.random.categorical(slot_key, shapes.log_shares.swapaxes(0, 1)[states])
        low, high = jnp.where(np.array(channels.periodic), np.array([[-np.pi], [np.pi]]), channels.support.T)
        low = jnp.where(np.array(channels.kinds) == "count", channels.anchor, low)
        size = channels.atoms.shape[-1]
        return jnp.where(
            slot < size, channels.atoms[columns, jnp.minimum(slot, size - 1)], jnp.clip(remainder, low, high)
        )

    @jax.jit
    @broadcasting
    def statistics(self, y: Array, weights: Array) -> Counts:
        shapes, columns, size = self.shapes, np.arange(self.num_channels), self.channels.atoms.shape[-1]
        y, weights = y.reshape(-1, self.num_channels), weights.reshape(-1, self.num_states)
        value, seen, slot = self._read(y)
        each = jnp.where(seen[..., None], weights[:, None], 0)
        slots = jnp.zeros((len(columns), size + 1, self.num_states), each.dtype).at[columns, slot].add(each)

        t, own, background = self._log_parts(value)
        each = jnp.where((slot == size)[..., None], each, 0) * jnp.exp(
            own - logsumexp(jnp.logaddexp(own, background), axis=0)
        )
        node, beyond = _locate(t, shapes.nodes)
        nodes = jnp.zeros((len(columns), shapes.nodes, self.num_states), each.dtype)
        nodes = nodes.at[columns, node].add(each * (1 - beyond)).at[columns, node + 1].add(each * beyond)
        scores = shapes.score_sums(*self._scores(y), weights) if shapes.coupled else None
        return Counts(nodes.swapaxes(1, 2), slots.swapaxes(1, 2), scores)

    @jax.jit
    @broadcasting
    def update(self, statistics: Counts) -> "Learned":
        """The penalised fit at the present smoothness. Correlations are those of the present scores."""
        shapes = jax.lax.fori_loop(0, NEWTON_STEPS, lambda _, shapes: shapes.update(statistics), self.shapes)
        return dataclasses.replace(self, shapes=shapes)

    @jax.jit
    @broadcasting
    def snap(self, y: Array) -> Array:
        atoms, slot = self.channels.atoms, self.channels.slot(y)
        nearest = atoms[np.arange(self.num_channels), jnp.minimum(slot, atoms.shape[-1] - 1)]
        return jnp.where(slot < atoms.shape[-1], nearest, self._on_lattice(y, jnp.round)) + 0.0

    def unconstrained(self) -> tuple[Any, Callable[[Any], "Learned"]]:
        params, rebuild = self.shapes.unconstrained()
        return params, lambda params: dataclasses.replace(self, shapes=rebuild(params))

    def permute(self, order: Any) -> "Learned":
        return dataclasses.replace(self, shapes=self.shapes.permute(order))

    def check(self, y: np.ndarray, names: tuple[str, ...] | None) -> None:
        self.channels.check(y, lambda d: f"column {names[d]!r}" if names else f"column {d}", "row {}".format)

    def _read(self, y: Array, wrap: bool = True) -> tuple[Array, Array, Array]:
        """Values with a harmless one where missing, which of them are seen, and their slots."""
        seen = ~jnp.isnan(y)
        y = jnp.where(seen, y, self.channels.background.centres[:, 0])
        y = self.channels.wrap(y) if wrap else y
        return y, seen, self.channels.slot(y)

    def _allowed(self, y: Array) -> Array:
        """Whether the remainder can take each value."""
        channels = self.channels
        inside = (y >= channels.support[:, 0]) & (y <= channels.support[:, 1]) & (channels.prior[:, -1] > 0)
        counts = np.array(channels.declared) & (np.array(channels.kinds) == "count")
        return (inside & (~counts | (y == jnp.round(y)))) | ~np.array(channels.declared)

    def _on_lattice(self, y: Array, move: Callable[[Array], Array]) -> Array:
        """`y` with `move` applied to the number of steps from the anchor, in the channels that have steps."""
        step, anchor = self.channels.step, self.channels.anchor
        return jnp.where(step > 0, anchor + step * move((y - anchor) / jnp.where(step > 0, step, 1)), y)

    def _log_nodes(self) -> tuple[Array, Array]:
        """The log density in t at the fine nodes, `(D, G, K)`, and the log normalisers `(D, K)`."""
        nodes = REFINEMENT * self.shapes.nodes
        values = matmul(
            logspline.design(self.shapes.periodic, nodes), self.shapes.coefficients.swapaxes(1, 2)
        )
        normaliser = logsumexp(values + logspline.log_trapezoid(nodes)[:, None], axis=1)
        return values - normaliser[:, None], normaliser

    def _log_parts(self, y: Array) -> tuple[Array, Array, Array]:
        """t, and the spline's and the background's terms of the remainder's density, at quadrature points.

        The points, on a new first axis, average the density over a rounding interval.
        """
        channels, rounded = self.channels, {"count", "lattice"} & set(self.channels.kinds)
        points, weights = np.polynomial.legendre.leggauss(8 if rounded else 1)
        shape = (-1,) + (1,) * y.ndim
        y, log_weights = y + channels.step * points.reshape(shape) / 2, np.log(weights / 2).reshape(shape)
        t, log_slope = self.coordinate(y)
        control = matmul(logspline.control(self.shapes.periodic), self.shapes.coefficients.swapaxes(1, 2))
        own = logspline.spline(control - self._log_nodes()[1][:, None], t)
        own = own + (log_slope + log_weights + jnp.log1p(-channels.contamination))[..., None]
        return t, own, (channels.background(y)[1] + log_weights + jnp.log(channels.contamination))[..., None]

    def _tail(self, y: Array, upper: bool) -> Array:
        channels, shares = self.channels, jnp.exp(self.shapes.log_shares)
        y, seen, slot = self._read(y, wrap=False)
        reached = (channels.atoms <= y[..., None]) | (slot[..., None] == np.arange(channels.atoms.shape[-1]))
        atoms = jnp.where(reached[..., None, :] != upper, shares[..., :-1], 0).sum(axis=-1)
        edge = self._on_lattice(y, lambda n: jnp.floor(n + 1e-3) + 0.5)
        total = jnp.clip(atoms + shares[..., -1] * self._remainder_cdf(edge, upper), 0, 1)
        return jnp.where(seen[..., None], total, jnp.nan).swapaxes(-1, -2)

    def _remainder_cdf(self, y: Array, upper: bool = False) -> Array:
        """`(..., D, K)`, or its complement if `upper`, by integrating the line between fine nodes."""
        density = jnp.exp(self._log_nodes()[0])[:, :: -1 if upper else 1]
        nodes, columns, share = density.shape[1], np.arange(self.num_channels), self.channels.contamination
        density = density / (nodes - 1)
        below = jnp.cumsum(density, axis=1) - (density + density[:, :1]) / 2
        t, broad = (
            c.complement(y) if upper else c(y)[0] for c in (self.coordinate, self.channels.background)
        )
        node, u = _locate(t, nodes)
        left, right = density[columns, node], density[columns, node + 1]
        return (1 - share) * (below[columns, node] + u * (left + u / 2 * (right - left))) + share * broad[
            ..., None
        ]

    def _scores(self, y: Array) -> tuple[Array, Array]:
        """Normal scores `(..., K, E)` of the coupled channels, and which of them the copula sees."""
        y, seen, slot = self._read(y)
        coupled, continuous = self.shapes.coupled, seen & (slot == self.channels.atoms.shape[-1])
        return normal_scores(self._remainder_cdf(y).swapaxes(-1, -2)[..., coupled]), continuous[..., coupled]

    def _quantile(self, levels: Array, states: Array) -> Array:
        """The remainder's quantiles at `levels (..., D)`, interpolated in a table of its cdf."""
        ends, columns = np.geomspace(1e-6, 1e-3, 12), np.arange(self.num_channels)
        parts = [(self.coordinate, 2 * REFINEMENT * self.shapes.nodes), (self.channels.background, 128)]
        grids = [
            np.r_[ends, (np.arange(size) + 0.5) / size, 1 - ends][:, None] + 0 * columns for _, size in parts
        ]
        tables = [part.invert(jnp.asarray(grid)) for (part, _), grid in zip(parts, grids, strict=True)]
        points = jnp.sort(jnp.concatenate(tables), axis=0)
        table, states = self._remainder_cdf(points), states[..., None]
        index, last = jnp.zeros(levels.shape, "int32"), len(points) - 2
        for stride in 2 ** np.arange(last.bit_length())[::-1]:
            further = jnp.minimum(index + int(stride), last)
            index = jnp.where(table[further, columns, states] <= levels, further, index)
        low, high = table[index, columns, states], table[index + 1, columns, states]
        part = jnp.clip((levels - low) / jnp.maximum(high - low, 1e-30), 0, 1)
        return points[index, columns] + part * (points[index + 1, columns] - points[index, columns])


def _locate(t: Array, nodes: int) -> tuple[Array, Array]:
    """The node below each `t (...)`, and how far beyond it t lies, `(..., 1)`."""
    node = jnp.clip(jnp.floor(t * (nodes - 1)), 0, nodes - 2)
    return node.astype("int32"), (t * (nodes - 1) - node)[..., None]
