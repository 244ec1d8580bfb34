"""Emissions whose shapes are learned: log-spline marginals and point masses, joined by a Gaussian copula."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from jhmm.emissions.arrays import broadcasting, matmul, to_host
from jhmm.emissions.base import Emissions, pytree
from jhmm.emissions.blocks import apart, briefly, by_blocks, look_up, short_sum, sum_blocks
from jhmm.emissions.channels import Channels
from jhmm.emissions.coordinate import Coordinate
from jhmm.emissions.marginal import Marginal, Place, Tables
from jhmm.emissions.normal import log_copula, normal_sums
from jhmm.emissions.scores import normal_scores
from jhmm.emissions.shapes import Counts, Shapes
from jhmm.observations import is_traced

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
        def block(self: Learned, marginals: Marginal, y: Array) -> Array:
            values = self._place(marginals, y)
            total = short_sum(apart(Learned._log_marginals, self, marginals, *values), 1)
            if self.shapes.coupled:
                total += log_copula(*self._scores(marginals, *values[1:]), self.shapes.unit_factor)
            return total

        return self._by_blocks(block, y)

    @jax.jit
    @broadcasting
    def marginal_log_density(self, y: Array) -> Array:
        return self._by_blocks(lambda self, each, y: self._log_marginals(each, *self._place(each, y)), y)

    @jax.jit
    @broadcasting
    def cdf(self, y: Array) -> Array:
        return self._by_blocks(partial(Learned._tail, upper=False), y)

    @jax.jit
    @broadcasting
    def survival(self, y: Array) -> Array:
        return self._by_blocks(partial(Learned._tail, upper=True), y)

    @jax.jit
    @broadcasting
    def mass(self, y: Array) -> Array:
        step, value = self.channels.step, self.channels.wrap(y)
        rounded = jnp.where(abs(value - self._on_lattice(value, jnp.round)) <= 1e-3 * step, step, 0)
        width = jnp.where(self.channels.slot(value) < self._remainder, 1, rounded)[..., None, :]
        return jnp.where(width > 0, width * jnp.exp(self.marginal_log_density(y)), 0)

    @jax.jit
    @broadcasting
    def sample(self, key: Array, states: Array) -> Array:
        channels, shapes = self.channels, self.shapes
        slot_key, score_key = jax.random.split(key)
        scores = jax.random.normal(score_key, (*states.shape, self.num_channels), shapes.coefficients.dtype)
        if shapes.coupled:
            joint = short_sum(shapes.unit_factor[states] * scores[..., None, shapes.coupled], -1)
            scores = scores.at[..., shapes.coupled].set(joint)
        quantile = jax.vmap(Marginal.quantile, (0, -1, None), -1)
        remainder = self._on_lattice(quantile(self._marginals, ndtr(scores), states), jnp.round)
        slot = jax.random.categorical(slot_key, shapes.log_shares.swapaxes(0, 1)[states])
        low, high = jnp.where(np.array(channels.periodic), np.array([[-np.pi], [np.pi]]), channels.support.T)
        low = jnp.where(np.array(channels.kinds) == "count", channels.anchor, low)
        return self._atom_or(slot, jnp.clip(remainder, low, high))

    @jax.jit
    @broadcasting
    def statistics(self, y: Array, weights: Array) -> Counts:
        marginals, shapes = self._marginals, self.shapes

        def histogram(slot: Array, weights: Array) -> Array:
            return jnp.zeros(shapes.logits.shape[1:], weights.dtype).at[:, slot].add(weights, mode="drop")

        def block(weights: Array, y: Array) -> Counts:
            y, slot, places = self._place(marginals, y)
            each = jnp.where(slot[:, None] == self._remainder, weights, 0)
            counts = Counts(
                jax.vmap(partial(Marginal.node_counts, nodes=shapes.nodes))(marginals, y, each),
                jax.vmap(histogram, (0, None))(slot, weights),
                None,
            )
            if not shapes.coupled:
                return counts
            scores = self._scores(marginals, slot, places)
            return counts._replace(scores=normal_sums(*scores, shapes.unit_factor, weights))

        return sum_blocks(block, self.num_states * self.num_channels, weights, y)

    @jax.jit
    @broadcasting
    def update(self, statistics: Counts) -> "Learned":
        """The penalised fit at the present smoothness. Correlations are those of the present scores."""
        shapes = jax.lax.fori_loop(0, NEWTON_STEPS, lambda _, shapes: shapes.update(statistics), self.shapes)
        return dataclasses.replace(self, shapes=shapes)

    @jax.jit
    @broadcasting
    def snap(self, y: Array) -> Array:
        return self._atom_or(self.channels.slot(y), self._on_lattice(y, jnp.round)) + 0.0

    def unconstrained(self) -> tuple[Any, Callable[[Any], "Learned"]]:
        params, rebuild = self.shapes.unconstrained()
        return params, lambda params: dataclasses.replace(self, shapes=rebuild(params))

    def permute(self, order: Any) -> "Learned":
        return dataclasses.replace(self, shapes=self.shapes.permute(order))

    def check(self, y: np.ndarray, names: tuple[str, ...] | None) -> None:
        if {"real", "gaussian"}.issuperset(itertools.compress(self.kinds, self.channels.declared)):
            return
        self.channels.check(y, lambda d: f"column {names[d] if names else d!r}", "row {}".format)

    @property
    def _marginals(self) -> Marginal:
        channels = self.channels
        tables = self.tables if isinstance(self, Prepared) else Tables.of(self.shapes)
        contamination = jnp.broadcast_to(channels.contamination, self.num_channels)
        return Marginal(self.coordinate, channels.background, contamination, channels.step, tables)

    @property
    def _remainder(self) -> int:
        """The slot after the atoms. The next two stand for a missing value and a forbidden one."""
        return self.channels.atoms.shape[-1]

    def _by_blocks(self, function: Callable[..., Array], y: Array) -> Array:
        width = self.num_states * self.num_channels

        def whole(self: Learned, marginals: Marginal, y: Array) -> Array:
            return by_blocks(partial(function, self, marginals), width, y.shape[:-1], y)

        return briefly(whole, y.size * self.num_states, self, self._marginals, y)

    def _read(self, y: Array, wrap: bool = True) -> tuple[Array, Array]:
        """`y (D, N)` with a harmless value where it is missing, and each value's slot."""

        def read(self: Learned, y: Array) -> tuple[Array, Array]:
            seen = ~jnp.isnan(y)
            y = jnp.where(seen, y, self._on_lattice(self.channels.background.centres[:, 0], jnp.round))
            y = self.channels.wrap(y) if wrap else y
            slot = self.channels.slot(y)
            slot = jnp.where((slot < self._remainder) | self._allowed(y), slot, self._remainder + 2)
            return y.T, jnp.where(seen, slot, self._remainder + 1).T

        return apart(read, self, y.T)

    def _place(self, marginals: Marginal, y: Array) -> tuple[Array, Array, Place]:
        y, slot = self._read(y)
        return y, slot, jax.vmap(partial(Marginal.place, cdf=bool(self.shapes.coupled)))(marginals, y)

    def _atom_or(self, slot: Array, y: Array) -> Array:
        """The atom in each `slot (..., D)`, or `y` for the remainder."""
        atoms = self.channels.atoms[np.arange(self.num_channels), jnp.minimum(slot, self._remainder - 1)]
        return jnp.where(slot < self._remainder, atoms, y)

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

    def _log_marginals(self, marginals: Marginal, y: Array, slot: Array, places: Place) -> Array:
        """Each channel's log density, `(K, D, N)`."""
        remainder = marginals.log_density(places)
        if rounded := [d for d, kind in enumerate(self.kinds) if kind in ("count", "lattice")]:
            averages = jax.vmap(Marginal.log_rounded)(*_only(rounded, marginals, y))
            rows = dict(zip(rounded, averages, strict=True))
            remainder = jnp.stack([rows.get(d, remainder[:, d]) for d in range(len(y))], axis=1)
        shares = self.shapes.log_shares
        others = jnp.broadcast_to(np.array([0, -np.inf]), (*shares.shape[:2], 2))  # missing, and forbidden
        shares = look_up(jnp.concatenate([shares, others], axis=2), slot)
        return shares + jnp.where(slot == self._remainder, remainder, 0)

    def _scores(self, marginals: Marginal, slot: Array, places: Place) -> tuple[Array, Array]:
        """Normal scores `(K, E, N)` of the coupled channels, and which of them the copula sees."""
        marginals, slot, places = _only(self.shapes.coupled, marginals, slot, places)
        return apart(normal_scores, marginals.cdf(places)), slot == self._remainder

    def _tail(self, marginals: Marginal, y: Array, upper: bool) -> Array:
        """The cdf `(K, D, N)` at `y (D, N)`, or its complement."""
        atoms, shares = self.channels.atoms[..., None], jnp.exp(self.shapes.log_shares)
        y, slot = self._read(y, wrap=False)
        reached = (atoms <= y[:, None]) | (slot[:, None] == np.arange(self._remainder)[:, None])
        edge = self._on_lattice(y.T, lambda n: jnp.floor(n + 1e-3) + 0.5).T
        total = matmul(shares[..., :-1], (reached != upper).astype(shares.dtype))
        total += shares[..., -1:] * jax.vmap(partial(Marginal.tail, upper=upper))(marginals, edge)
        return jnp.where(slot[:, None] == self._remainder + 1, jnp.nan, jnp.clip(total, 0, 1)).swapaxes(0, 1)


@pytree
class Prepared(Learned):
    """`Learned` with its tables at hand, which would otherwise be most of the cost of a short call."""

    tables: Tables


def prepared(emissions: Emissions) -> Emissions:
    """The same emissions, to be evaluated many times and never changed."""
    if type(emissions) is not Learned or is_traced(emissions):
        return emissions
    dtype, tables = emissions.shapes.coefficients.dtype, Tables.of(to_host(emissions.shapes))
    with jax.ensure_compile_time_eval():
        tables = jax.device_put(jax.tree.map(lambda table: table.astype(dtype), tables))
    return Prepared(emissions.channels, emissions.coordinate, emissions.shapes, tables)


def _only(channels: Sequence[int], *trees: Any) -> Any:
    """These channels of arrays that have a channel on their first axis."""
    return jax.tree.map(lambda x: x if len(x) == len(channels) else x[np.array(channels)], trees)
