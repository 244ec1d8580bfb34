"""Less likely models that the search's best gives way to. `peaks`, `mixtures` and `swings` say why."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np
import scipy

from jhmm.emissions import estimation
from jhmm.emissions.coordinate import stack
from jhmm.emissions.smoothness import SIMPLE
from jhmm.fitting import mixtures, peaks, starts, swings
from jhmm.fitting.data import Data, Part
from jhmm.fitting.objective import Parameters
from jhmm.fitting.search import ROUNDS, SAMPLE, Candidate, Layout, Search
from jhmm.observations import Observations

MARGIN, SLACK = 1.1, 15.0  # a rival's memory must be longer by this factor, and then by so many nats
SLIGHT = 0.1  # a share of the smooth channels' memory that is too small to give them up for
RELATED = 0.35  # the correlation from which two sets of states may be the same regimes
LONGER = 2.5  # times as long as a swing must a state of spread last
UNREFINED = 1.6  # times its serial gain, which a mere guess at states of spread is credited with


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
    codes = search.codes[:, 0] - first
    codes = np.r_[np.insert(codes, y.lengths.cumsum(), -1), -1]  # no triple spans two sequences
    triples = np.lib.stride_tricks.sliding_window_view(codes, 3)
    triples = triples[triples.min(axis=1) >= 0]
    if not peaks.imitates_memory(shares, counts, transition, triples):
        return None
    layout, moves = Layout.straight(cells), shares[:, triples[:, 0]] @ shares[:, triples[:, 1]].T + 0.1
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
    if min(longer, found.score - own.score) < SLACK:
        return None
    parameters, weights, codes = found.run.parameters, search.smooth(found), search.codes
    shapes = estimation.couple(
        cells, [parameters.emissions], codes, weights, cells.histograms(codes, weights)
    )
    rival = search.run(parameters._replace(emissions=shapes), found.layout, 0)
    return rival if _outlasts(search, rival, mixture) else None


def _outlasts(search: Search, rival: Candidate, mixture: Candidate) -> bool:
    """Whether the rival has more memory on the whole steps too, and not just by following smooth noise."""
    new, old = (mixtures.memory(search, candidate) for candidate in (rival, mixture))
    left = swings.gain(search, rival)
    explained = left > swings.KEPT * new and old + swings.gain(search, mixture) > MARGIN * (new + left)
    return new > old and not explained


def by_merit(search: Search, candidate: Candidate, seed: int) -> Candidate | None:
    """States that add to an autoregression, if those of `candidate` only cut smooth noise into levels."""
    if not swings.suspect(search, candidate):
        return None
    memory = mixtures.memory(search, candidate)
    bar = swings.merit(search, candidate) + swings.KEPT * memory
    field = [
        *_in_straight_coordinates(search, candidate, seed),
        *_in_rough_channels(search, candidate, seed, memory),
    ]
    merits = {entrant: swings.merit(search, entrant) for entrant in field}
    return max((entrant for entrant in field if merits[entrant] > bar), key=merits.__getitem__, default=None)


def _in_straight_coordinates(search: Search, candidate: Candidate, seed: int) -> Iterator[Candidate]:
    """The start of most merit after a round in straight coordinates, which cannot hide a rare cluster.

    It comes with the optimum that it leads to.
    """
    entrants = search.starts(
        len(candidate.shares), seed, spectral=False, layout=Layout.straight(search.cells)
    )
    field = (search.run(*entrant, ROUNDS[0][0]) for entrant in entrants)
    early = max(field, key=functools.partial(swings.merit, search))
    if swings.surplus(search, early) > SLACK:
        yield from (early, search.reshape(search.settle(early)))


def _in_rough_channels(search: Search, candidate: Candidate, seed: int, memory: float) -> Iterator[Candidate]:
    """The fit to a copy whose smoothest channels are shuffled, if its states are real and new."""
    rows, size = search.runner.data.first.y.rows, len(candidate.shares)
    if not (smooth := swings.smoothest(search, candidate)).any():
        return
    copy = search.on(_like(search, [np.where(smooth, np.random.default_rng(seed).permutation(rows), rows)]))
    found = copy.best(size, seed, spectral=False)
    if mixtures.memory(copy, found) > SLIGHT * memory + SLACK and not swings.suspect(copy, found):
        new, old = (scipy.stats.zscore(x) for x in (copy.smooth(found), search.smooth(candidate)))
        if (new.T @ old).max() < RELATED * len(rows):
            yield search.run(found.run.parameters, found.layout, 0)


def by_spread(search: Search, candidate: Candidate, seed: int) -> Candidate | None:
    """States that differ in spread, if those of `candidate` only follow the swings of an autoregression.

    They are found in the innovations, which have no swings. EM on the values themselves would undo them.
    """
    layout, size, rng = candidate.layout, len(candidate.shares), np.random.default_rng(seed)
    if not candidate.serial or candidate.switching > 0.5 - 0.5 / size:
        return None
    guess = starts.by_steps(search.rows, search.cells, stack(layout.coordinates), size, rng)
    start = search.run(search.imply(guess, layout), layout, 0)
    if start.evidence + UNREFINED * start.serial < candidate.evidence + candidate.serial:
        return None
    whitened = search.on(_like(search, [swings.innovations(search.runner.data.first.y.rows)]))
    found = whitened.rearrange(whitened.settle(whitened.run(whitened.imply(guess, layout), layout, 30)))
    if LONGER * found.switching > candidate.switching or mixtures.memory(whitened, found) < 2 * SLACK:
        return None
    guess = starts.Guess(whitened.smooth(found), found.run.parameters.transition, simple=False)
    return search.run(search.imply(guess, layout), layout, 0)


def _like(search: Search, copies: Iterable[np.ndarray]) -> Data:
    """Each of some `(N, D)` arrays, cut into the search's sequences."""
    y = search.runner.data.first.y
    sequences = [piece for rows in copies for piece in np.split(rows, y.lengths.cumsum()[:-1])]
    return Data.of(Part(Observations(sequences, "list", y.names)))


def _uncoupled(parameters: Parameters) -> Parameters:
    return parameters._replace(emissions=dataclasses.replace(parameters.emissions, factor=None, coupled=()))
