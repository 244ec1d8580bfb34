"""Merging two states and splitting one, from the statistics of a fit alone."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
from scipy.special import expit, xlogy

from jhmm.emissions.cells import Cells, Table, split
from jhmm.emissions.estimation import fit_shapes
from jhmm.emissions.shapes import Shapes, correlate
from jhmm.emissions.smoothness import FLEXIBLE, SIMPLE, autocorrelation
from jhmm.fitting.objective import Parameters, Statistics


@dataclasses.dataclass(frozen=True)
class Moves:
    """Proposals around `parameters`, which have these `sums`. `positions (D, C)` are the cells' middles."""

    parameters: Parameters
    sums: Statistics
    cells: Cells
    table: Table
    positions: np.ndarray

    def merges(self, alive: np.ndarray) -> list[tuple[int, int]]:
        """Pairs (kept, freed), in order of the complete-data likelihood that merging them would lose."""
        shapes, moves = self.parameters.emissions, self.sums.moves
        slots, counts = split(self.sums.emissions.weights, shapes)
        smooth = counts.sum(axis=-1, keepdims=True) * self.table.cell_probs(shapes.node_probs)
        histograms, sizes = np.concatenate([slots[..., :-1], smooth], axis=-1), moves.sum(axis=1)

        def fit(members: list[int]) -> float:
            total = _log_likelihood(histograms[:, members].sum(axis=1))
            if shapes.coupled:
                factor = correlate(self.sums.emissions.scores.second[members].sum(axis=0, keepdims=True))[0]
                total -= sizes[members].sum() * np.log(factor.diagonal()).sum()
            return total

        alone = [fit([k]) for k in range(len(moves))]
        pairs = itertools.combinations([int(k) for k in np.argsort(-sizes) if alive[k]], 2)
        return sorted(
            pairs, key=lambda p: alone[p[0]] + alone[p[1]] - fit(list(p)) - _log_likelihood(_lump(moves, *p))
        )

    def merged(self, kept: int, freed: int) -> Parameters:
        """The parameters with one state doing the work of two, and the other never entered."""
        histograms = self.sums.emissions.weights[:, [kept, freed]].sum(axis=1, keepdims=True)
        shapes = _assign(
            self.parameters.emissions, [kept], fit_shapes(self.cells, self.table, histograms, FLEXIBLE)
        )
        moves = _lump(self.sums.moves + 0.01, kept, freed)
        moves[freed] = moves[kept]
        return _with_moves(shapes, moves)

    def proposals(self, count: int) -> Iterator[Parameters]:
        """Merge one of the closest pairs, and use the freed state to split one of the most promising."""
        weights, size = self.sums.emissions.weights, len(self.sums.moves)
        first, sizes = self.cells.missing + 1, self.sums.moves.sum(axis=1)
        # A state that holds two shows it in its shape or, if they last, in the order of its values.
        lasting = -sizes * np.log1p(-(autocorrelation(self.sums.emissions, first).clip(0) ** 2))
        gains = _bisect(weights[..., first:], self.positions)[0] + lasting
        promising = np.argsort(-gains.max(axis=0) - 4 * sizes / (sizes.mean() + 1e-9))
        options: list[tuple[float, int, int, int]] = []
        for rank, (kept, freed) in enumerate(self.merges(np.ones(size, bool))[:count]):
            others = [k for k in promising if k not in (kept, freed)]
            options += [(rank + place, kept, freed, k) for place, k in enumerate(others[:count])]
            options.append((rank + 1.5, kept, freed, kept))
        for _, kept, freed, parent in sorted(options)[:count]:
            members = [kept, freed] if parent == kept else [parent]
            histograms = weights[:, members].sum(axis=1, keepdims=True)
            yield self._split(self.merged(kept, freed), histograms, gains[:, parent].argmax(), parent, freed)

    def _split(
        self, parameters: Parameters, histograms: np.ndarray, d: int, parent: int, child: int
    ) -> Parameters:
        """Cut the parent, which has these `histograms`, in two along channel d."""
        first = self.cells.missing + 1
        gain, shares = (x[d, 0] for x in _bisect(histograms[..., first:], self.positions))
        counts = histograms[d, 0, first:]
        share = (shares @ counts + 0.5) / (counts.sum() + 1)
        # Halves cut sharply from one peak would alternate at random, and never find states that last.
        portions = np.full(histograms.shape, share)
        portions[d, 0, first:] += (shares - share) * np.interp(gain, [5, 30], [0.4, 1])
        halves = np.concatenate([histograms * (1 - portions), histograms * portions], axis=1)

        order = np.where(
            np.arange(len(parameters.initial)) == child, parent, np.arange(len(parameters.initial))
        )
        shapes = parameters.emissions.permute(order)
        shapes = _assign(shapes, [parent, child], fit_shapes(self.cells, self.table, halves, SIMPLE))
        moves, pair = (parameters.initial[:, None] * parameters.transition)[order][:, order], [parent, child]
        moves[:, pair] *= [1 - share, share]
        moves[pair] *= [[1 - share], [share]]
        within = moves[np.ix_(pair, pair)]
        moves[np.ix_(pair, pair)] = (within + 3 * np.diag(within.sum(axis=1))) / 4
        return _with_moves(shapes, moves)


def _bisect(counts: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two Gaussians for each histogram `(D, K, C)`: their gain on one, and the second's share by cell."""
    log_density = functools.partial(gaussian_terms, positions=positions[:, None])
    ranks = (counts.cumsum(axis=-1) - counts / 2) / (counts.sum(axis=-1, keepdims=True) + 1e-9)
    shares = (ranks > np.array([0.5, 0.03, 0.97])[:, None, None, None]).astype(float)
    for _ in range(8):
        low, high = log_density(counts * (1 - shares)), log_density(counts * shares)
        shares = expit(high - low)
    gains = (counts * (np.logaddexp(low, high) - log_density(counts))).sum(axis=-1)
    best = (gains + np.array([3, 0, 0])[:, None, None]).argmax(axis=0)  # halves, unless a tail stands out
    return gains.max(axis=0), np.take_along_axis(shares, best[None, ..., None], axis=0)[0]


def _assign(shapes: Shapes, states: list[int], new: Shapes) -> Shapes:
    arrays = {name: getattr(shapes, name).copy() for name in ("coefficients", "precision", "logits")}
    for name, array in arrays.items():
        array[:, states] = getattr(new, name)
    return dataclasses.replace(shapes, **arrays)


def _with_moves(shapes: Shapes, moves: np.ndarray) -> Parameters:
    return Parameters(moves.sum(axis=0) / moves.sum(), moves / moves.sum(axis=1, keepdims=True), shapes)


def _lump(moves: np.ndarray, kept: int, freed: int) -> np.ndarray:
    into = np.eye(len(moves))
    into[freed] = into[kept]
    return into.T @ moves @ into


def _log_likelihood(counts: np.ndarray) -> float:
    """Of each row's counts under their own proportions."""
    totals = counts.sum(axis=-1)
    return float(xlogy(counts, counts).sum() - xlogy(totals, totals).sum())


def gaussian_terms(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """log(n N(x; m, v)), up to a constant, with the total, mean and variance of `weights (..., C)` at x."""
    total = weights.sum(axis=-1, keepdims=True) + 1e-9
    squares = (positions - (weights * positions).sum(axis=-1, keepdims=True) / total) ** 2
    variance = (weights * squares).sum(axis=-1, keepdims=True) / total + 2e-6 + 1e-2 / (1 + total) ** 2
    return np.log(total) - (squares / variance + np.log(variance)) / 2
