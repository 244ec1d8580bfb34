"""Models that the search's best must give way to, though they are less likely: see `peaks` and `mixtures`."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import scipy

from jhmm.emissions import estimation
from jhmm.emissions.coordinate import stack
from jhmm.emissions.smoothness import SIMPLE
from jhmm.fitting import mixtures, peaks, starts
from jhmm.fitting.data import Data, Part
from jhmm.fitting.objective import Parameters
from jhmm.fitting.search import SAMPLE, Candidate, Layout, Search
from jhmm.observations import Observations

MARGIN, SLACK = 1.1, 15.0  # a rival's memory must be longer by this factor, and then by so many nats
LONGER = 2.5  # times as long as a swing must a state of spread last


def by_peaks(search: Search, candidate: Candidate) -> Candidate | None:
    """A Gaussian state for each peak, if the shapes of `candidate` only imitate a longer memory."""
    cells, (_, transition, shapes, _) = search.cells, candidate.run.parameters
    histograms, first = candidate.run.statistics.emissions.weights, cells.missing + 1
    if len(histograms) > 1 or len(transition) < 2 or any(shapes.periodic) or shapes.prior[:, :-1].any():
        return None
    line, counts = cells.candidates(0)[0], histograms[0, :, first:]
    smooth = counts.sum(axis=1) @ candidate.layout.table.cell_probs(shapes.node_probs)[0] / counts.sum()
    shares = peaks.find_peaks(counts.sum(axis=0), smooth, cells.positions(0, line), len(transition))
    if shares is None:
        return None
    y = search.runner.data.first.y
    codes = cells.encode(search.rows)[:, 0] - first
    codes = np.r_[np.insert(codes, y.lengths.cumsum(), -1), -1]  # no triple spans two sequences
    triples = np.lib.stride_tricks.sliding_window_view(codes, 3)
    triples = triples[triples.min(axis=1) >= 0]
    if not peaks.imitates_memory(shares, counts, transition, triples):
        return None
    layout, moves = Layout.of(cells, [line]), shares[:, triples[:, 0]] @ shares[:, triples[:, 1]].T + 0.1
    histograms = histograms.sum(axis=1, keepdims=True) * np.pad(shares, [(0, 0), (first, 0)])
    start = Parameters(
        moves.sum(axis=0), moves, estimation.fit_shapes(cells, layout.table, histograms, SIMPLE)
    )
    return dataclasses.replace(search, simple=True).run(start, layout, 0)


def by_single_channels(search: Search, mixture: Candidate, seed: int) -> Candidate | None:
    """States with far more memory than `mixture`, if it seems to spend one on dependence between channels.

    They are fitted to copies of the data that show one channel at each step, and so hold no such dependence.
    The copula comes last. EM on the whole steps would undo them.
    """
    if not mixtures.suspect(search, mixture):
        return None
    cells, size, (steps, width) = search.cells, len(mixture.shares), search.rows.shape
    turns = (np.random.default_rng(seed).integers(width, size=(steps, 1)) + np.arange(width)) % width
    copies = range(np.clip(SAMPLE // steps, 1, width))
    thinned = search.on(
        _like(search, (np.where(turns == i, search.runner.data.first.y.rows, np.nan) for i in copies))
    )
    entrants = ((_uncoupled(start), layout) for start, layout in search.starts(size, seed, spectral=False))
    found = thinned.rearrange(thinned.settle(thinned.race(entrants)))
    own = thinned.run(_uncoupled(mixture.run.parameters), mixture.layout, 0)
    longer = mixtures.memory(thinned, found) - MARGIN * max(mixtures.memory(thinned, own), 0)
    # Clusters stay states if the order that they leave is mostly that of an autoregression.
    explained = mixtures.clustered(search, mixture) and longer < len(copies) * mixture.serial / 2
    if explained or min(longer, found.score - own.score) < SLACK:
        return None
    parameters, weights, codes = found.run.parameters, search.smooth(found), cells.encode(search.rows)
    factor = estimation.copula_factor(cells, codes, weights, cells.histograms(codes, weights))
    shapes = estimation.join(cells, [parameters.emissions], factor)
    return search.run(parameters._replace(emissions=shapes), found.layout, 0)


def by_spread(search: Search, candidate: Candidate, seed: int) -> Candidate | None:
    """States that differ in spread, if those of `candidate` only follow the swings of an autoregression.

    They are found in the innovations, which have no swings. EM on the values themselves would undo them.
    """
    cells, layout, size, rows = search.cells, candidate.layout, len(candidate.shares), search.rows
    if size == 1 or not candidate.serial or candidate.switching > 0.5 - 0.5 / size:
        return None

    def model(guess: starts.Guess, rows: np.ndarray) -> Parameters:
        return starts.parameters(guess, cells, layout.table, cells.encode(rows))

    guess = starts.by_steps(rows, cells, stack(layout.coordinates), size, np.random.default_rng(seed))
    start = search.run(model(guess, rows), layout, 0)
    if start.evidence + 1.6 * start.serial < candidate.evidence + candidate.serial:
        return None
    whitened = search.on(_like(search, [_innovations(search.runner.data.first.y.rows)]))
    found = whitened.rearrange(whitened.settle(whitened.run(model(guess, whitened.rows), layout, 30)))
    if LONGER * found.switching > candidate.switching or mixtures.memory(whitened, found) < 2 * SLACK:
        return None
    guess = starts.Guess(whitened.smooth(found), found.run.parameters.transition, simple=False)
    return search.run(model(guess, rows), layout, 0)


def _innovations(rows: np.ndarray) -> np.ndarray:
    """Each channel's own values, in the order of its residuals from an autoregression on normal scores."""
    innovations = rows.copy()
    for column in innovations.T:
        values = column[seen := ~np.isnan(column)]
        z = scipy.special.ndtri(scipy.stats.rankdata(values) / (len(values) + 1))
        residuals = z - np.roll(z, 1) * (z[1:] @ z[:-1]) / (z @ z + 1e-12)
        column[seen] = np.sort(values)[np.argsort(np.argsort(residuals))]
    return innovations


def _like(search: Search, copies: Iterable[np.ndarray]) -> Data:
    """Each of some `(N, D)` arrays, cut into the search's sequences."""
    y = search.runner.data.first.y
    sequences = [piece for rows in copies for piece in np.split(rows, y.lengths.cumsum()[:-1])]
    return Data.of(Part(Observations(sequences, "list", y.names)))


def _uncoupled(parameters: Parameters) -> Parameters:
    return parameters._replace(emissions=dataclasses.replace(parameters.emissions, factor=None, coupled=()))
