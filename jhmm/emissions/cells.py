"""Learned emissions as a table over cells of each channel, which is what makes an EM iteration cheap.

Observations are grouped into fine cells once. Their likelihood is the probability of their cell, so a pass
over the data is a look-up and a histogram, and rounded values cannot draw a density into spikes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jhmm.emissions.arrays import matmul, namespace
from jhmm.emissions.base import Emissions, pytree
from jhmm.emissions.blocks import apart, by_blocks, look_up, sum_blocks, sum_steps, sum_tile, take_rows
from jhmm.emissions.channels import Channels, lattice_step, untie
from jhmm.emissions.coordinate import Coordinate, candidates, unstack
from jhmm.emissions.normal import Sums, log_copula, normal_sums
from jhmm.emissions.scores import normal_scores
from jhmm.emissions.shapes import Counts, Shapes
from jhmm.inference.semirings import centred
from jhmm.inference.summaries import Tiled

OUTWARD = np.array([0.02, 0.06, 0.15, 0.4, 1, 2, 5, 20, 100])  # edges beyond the data, in ranges


class Table(NamedTuple):
    """How C cells see the splines: a cell's probability is `overlap (D, C, G)` @ nodes + `background (D, C)`.

    `reference (D, A + 1 + C)` is taken from the log probabilities, to keep their float32 sum small.
    """

    overlap: Any
    transposed: Any  # the overlap as (D, G, C), which XLA would otherwise make anew at each pass
    background: Any
    reference: Any

    def cell_probs(self, node_probs: Any) -> Any:
        """`(D, K, G)` to `(D, K, C)`."""
        return matmul(node_probs, self.transposed) + self.background[:, None]

    def spread(self, node_probs: Any, cells: Any) -> Any:
        """The expected counts at the nodes, `(D, K, G)`, given those of the cells."""
        return node_probs * matmul(cells / self.cell_probs(node_probs), self.overlap)


class Histograms(NamedTuple):
    """Sums of the weights and of their squares for each code, `(D, K, A + 1 + C)`, and sums of scores.

    `neighbours (2, D, K)` weighs successive steps in one state, and their codes' squared difference.
    """

    weights: Any
    squares: Any
    scores: Sums | None = None
    neighbours: Any = None


@dataclasses.dataclass(frozen=True)
class Cells:
    """Each channel's partition, on the host. Codes below A are atoms, A is missing, the rest are cells."""

    channels: Channels
    edges: np.ndarray  # (D, C - 1)
    values: list[np.ndarray]  # each channel's sorted and untied sample
    reference: np.ndarray
    nodes: int
    ignored: Any = False  # the channels `(D,)` that count as missing
    _ends: dict[tuple[int, Coordinate], np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, rows: np.ndarray, channels: Channels, nodes: int) -> "Cells":
        """About `nodes` cells for each channel, fine wherever the sample `rows (N, D)` lies."""
        rows = channels.wrap(rows)
        remainder = (channels.slot(rows) == channels.atoms.shape[-1]) & ~np.isnan(rows)
        columns = [_column(rows[:, d], remainder[:, d], channels, d, nodes) for d in range(rows.shape[1])]
        edges, values = zip(*columns, strict=True)
        cells = cls(channels, np.stack(edges), list(values), np.zeros(0), nodes)
        counts = cells.histograms(cells.encode(rows), np.ones((len(rows), 1)))[:, 0]
        reference = np.log((counts + 0.1) / (counts.sum(axis=1, keepdims=True) + 1))
        reference[:, cells.missing] = 0
        return dataclasses.replace(cells, reference=reference)

    @property
    def missing(self) -> int:
        return self.channels.atoms.shape[-1]

    def encode(self, y: Any) -> Any:
        """The codes of `y (..., D)`, in NumPy or in JAX."""
        xp, y = namespace(y), self.channels.wrap(y)
        cells = xp.stack([xp.searchsorted(edges, y[..., d]) for d, edges in enumerate(self.edges)], axis=-1)
        codes = self.missing + 1 + cells
        if self.channels.prior[:, :-1].any():
            slot = self.channels.slot(y)
            codes = xp.where(slot < self.missing, slot, codes)
        return xp.where(xp.isnan(y) | np.broadcast_to(self.ignored, y.shape), self.missing, codes).astype(
            "int16"
        )

    def histograms(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`(D, K, A + 1 + C)` from `codes (N, D)` and `weights (N, K)`."""
        size = self.missing + 2 + self.edges.shape[1]
        return np.array(
            [[np.bincount(column, w, size) for w in weights.T] for column in codes.T.astype(np.intp)]
        )

    @functools.cached_property
    def candidates(self) -> list[list[Coordinate]]:
        """The coordinates worth trying in each channel, the linear one first."""
        return [
            candidates(values, self.channels.bounds(d), kind)[: 1 if kind == "categorical" else None]
            for d, (values, kind) in enumerate(zip(self.values, self.channels.kinds, strict=True))
        ]

    @functools.cached_property
    def background(self) -> np.ndarray:
        """What the density that all states share adds to each cell's probability, `(D, C)`."""
        ends = [self.positions(*pair) for pair in enumerate(unstack(self.channels.background))]
        return self.channels.contamination * np.diff(ends) + 1e-25

    def positions(self, d: int, coordinate: Coordinate) -> np.ndarray:
        """The ends of channel d's cells in one channel's coordinate, `(C + 1,)`."""
        if (d, coordinate) not in self._ends:
            self._ends[d, coordinate] = np.maximum.accumulate(np.r_[0, coordinate(self.edges[d])[0], 1])
        return self._ends[d, coordinate]

    def table(self, coordinates: dict[int, Coordinate]) -> Table:
        """The table for these channels in these coordinates. Between nodes the density is a straight line."""
        chosen = list(coordinates)
        overlap = np.stack([self._overlap(self.positions(*pair)) for pair in coordinates.items()])
        return Table(overlap, overlap.mT, self.background[chosen], self.reference[chosen])

    def _overlap(self, ends: np.ndarray) -> np.ndarray:
        """Each node's share in each cell, `(C, G)`."""
        u = np.clip(ends[:, None] * (self.nodes - 1) - np.arange(self.nodes), -1, 1)
        below = u - u * abs(u) / 2
        return np.diff(below, axis=0) * ((1 - self.channels.contamination) / (below[-1] - below[0]))


@pytree
class Tabulated(Emissions):
    """`shapes` as emissions over the codes of `Cells`."""

    shapes: Shapes
    table: Table
    handles_gaps = True

    def code_log_probs(self) -> Any:
        """`(D, K, A + 1 + C)`."""
        xp, shares = namespace(self), self.shapes.log_shares
        cells = shares[..., -1:] + xp.log(self.table.cell_probs(self.shapes.node_probs))
        return xp.concatenate([shares[..., :-1], xp.zeros_like(shares[..., -1:]), cells], axis=-1)

    def log_density(self, y: Array) -> Array:
        total: Any = sum(take_rows(rows, y[..., d].astype("int32")) for d, rows in enumerate(self._rows()))
        if self.shapes.coupled:
            total += by_blocks(*self._on_scores(log_copula), y.shape[:-1], y)
        return total

    def statistics(self, y: Array, weights: Array) -> Histograms:
        scores = sum_blocks(*self._on_scores(normal_sums), weights, y) if self.shapes.coupled else None
        gaps = self._gaps(y[:, :-1], y[:, 1:], weights.dtype)[..., None]
        pairs = weights[:, :-1, None], weights[:, 1:, None]
        neighbours = sum_steps(_successive, gaps.shape[:2], *pairs, gaps)
        return Histograms(*self._histograms(y, weights), scores, jnp.stack(neighbours))

    def tiled(self) -> Tiled:
        """For one channel."""
        logs, shift = centred(self._rows()[0], 1)
        tables = apart(lambda logs, shift: (jnp.exp(logs), shift), logs, shift)

        def add_up(y: Array, weights: Array, later: Array, after: Array) -> Histograms:
            gaps = self._gaps(y, later, weights.dtype)
            neighbours = jnp.stack(sum_tile(_successive, weights, after, gaps))[:, None]
            rows = apart(lambda x: x.mT.reshape(-1, x.shape[2]), weights)
            return Histograms(*self._histograms(y.reshape(-1, 1), rows), None, neighbours)

        def weigh(y: Array) -> Any:
            return tuple(apart(_look_up_lanes, table, y.astype("int32")) for table in tables)

        return Tiled(weigh, add_up)

    def update(self, statistics: Histograms) -> "Tabulated":
        slots, cells = split(statistics.weights, self.shapes)
        counts = Counts(self.table.spread(self.shapes.node_probs, cells), slots, statistics.scores)
        return Tabulated(self.shapes.update(counts), self.table)

    def _rows(self) -> Array:
        """The log probabilities of each code less its reference, `(D, A + 1 + C, K)`."""
        return apart(
            lambda logs, less: (logs - less[:, None]).mT, self.code_log_probs(), self.table.reference
        )

    def _histograms(self, y: Array, weights: Array) -> tuple[Array, Array]:
        """Of the `weights (..., K)` and of their squares, over the codes `y (..., D)`."""
        add = _histogram if jax.default_backend() == "cpu" else repeatable_histogram
        size, channels = self.table.reference.shape[-1], jnp.unstack(y, axis=-1)
        plain, squared = (jnp.stack([add(y, x, size).T for y in channels]) for x in (weights, weights**2))
        return plain, squared

    def _gaps(self, earlier: Array, later: Array, dtype: Any) -> Array:
        """The squared differences of two codes, or -1 unless both are cells."""
        both = jnp.minimum(earlier, later) >= self.shapes.logits.shape[-1]
        return jnp.where(both, (later - earlier).astype(dtype) ** 2, -1)

    def _on_scores(self, function: Callable[..., Any]) -> tuple[Callable[..., Any], int]:
        """A function of `normal` made to take codes, scored at the cells' middles, and its width."""
        coupled, first = np.array(self.shapes.coupled), self.shapes.logits.shape[-1]
        probs, factor = self.table.cell_probs(self.shapes.node_probs)[coupled], self.shapes.unit_factor
        table = normal_scores(jnp.cumsum(probs, axis=-1) - probs / 2)

        def block(*arrays: Array) -> Any:
            cells = arrays[-1][coupled].astype("int32") - first
            scores = apart(look_up, table, jnp.maximum(cells, 0))
            return function(scores, cells >= 0, factor, *arrays[:-1])

        return block, math.prod(factor.shape[:2])


def split(histograms: Any, shapes: Shapes) -> tuple[Any, Any]:
    """Histograms over codes as those over slots `(D, K, A + 1)` and over cells `(D, K, C)`."""
    first = shapes.logits.shape[-1]
    cells = histograms[..., first:]
    remainder = cells.sum(axis=-1, keepdims=True)
    return namespace(histograms).concatenate([histograms[..., : first - 1], remainder], axis=-1), cells


def count_nodes(num_states: int, num_channels: int) -> int:
    """How finely to tabulate: many states on few channels have narrow densities."""
    return 256 if num_states <= 8 * num_channels else 512 if num_states <= 20 * num_channels else 1024


def _successive(earlier: Array, later: Array, gaps: Array) -> tuple[Array, ...]:
    return jnp.where(gaps < 0, 0, earlier * later), jnp.maximum(gaps, 0) * (earlier * later)


def _look_up_lanes(rows: Array, codes: Array) -> Array:
    """From `rows (size, K)` and `codes (..., 1, W)`: `(..., K, W)`."""
    index = codes * rows.shape[1] + np.arange(rows.shape[1], dtype=np.int32)[:, None]
    return take_rows(rows.ravel(), index)


def _histogram(codes: Array, weights: Array, size: int) -> Array:
    """The sum `(size, ...)` of the weights at each code."""
    empty = jnp.zeros((size, *weights.shape[codes.ndim :]), weights.dtype)
    return empty.at[codes.astype("uint16")].add(weights, mode="promise_in_bounds")


def repeatable_histogram(codes: Array, weights: Array, size: int) -> Array:
    """The same for weights of at most one, digit by digit: a GPU adds floats in no fixed order."""
    bits = 30 - codes.size.bit_length()  # of a digit, so that its sum fits an int32
    scales = 2.0 ** np.arange(bits, jnp.finfo(weights.dtype).nmant + 7 + bits, bits, dtype=weights.dtype)
    cut = jnp.floor(weights[..., None] * scales) / scales
    digits = (jnp.diff(cut, prepend=0) * scales).astype(jnp.int32)
    return (_histogram(codes, digits, size).astype(weights.dtype) / scales).sum(axis=-1)


def _column(
    column: np.ndarray, remainder: np.ndarray, channels: Channels, d: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """One channel's `size - 1` edges, by rank and by value, and its untied sample."""
    sample = column[remainder] if remainder.any() else np.r_[channels.background.centres[d]]
    distinct, counts = np.unique(sample, return_counts=True)
    values = untie(sample, float(channels.step[d]), channels.bounds(d))
    central = distinct[(distinct > 2 * values[0] - values[-1]) & (distinct < 2 * values[-1] - values[0])]
    step = float(channels.step[d]) or (lattice_step(central) if len(distinct) < len(sample) else 0.0)

    quarter, span = (size - 2 * len(OUTWARD) - 3) // 4, values[-1] - values[0]
    tails = scipy.special.expit(np.linspace(-1, 1, quarter) * np.log(len(values)))
    lower = (np.arange(quarter) + np.e % 1) / (2 * quarter + 0.5)  # irrational, to fall between values
    levels = np.r_[lower, 1 - lower, tails]
    by_rank = np.interp(levels * (len(values) - 1), np.arange(len(values)), values)
    by_value = np.linspace(values[0] - span / 999, values[-1] + span / 999, quarter + 2)
    edges = np.r_[by_rank, by_value, values[0] - span * OUTWARD, values[-1] + span * OUTWARD]
    if step:
        anchor = channels.anchor[d] if channels.step[d] else central[0]
        edges = anchor + step * (np.floor((edges - anchor) / step + 1e-3) + 0.5)
    elif len(distinct) > 1:
        above = np.searchsorted(distinct, edges).clip(1, len(distinct) - 1)
        tied = (
            (counts[above] > 1) & (counts[above - 1] > 1) & (edges >= distinct[0]) & (edges <= distinct[-1])
        )
        edges = np.where(tied, (distinct[above] + distinct[above - 1]) / 2, edges)
    low, high = channels.bounds(d)
    edges = np.unique(edges[(edges > low) & (edges < high)])
    return np.r_[edges, np.full(size - 1 - len(edges), np.inf)], values
