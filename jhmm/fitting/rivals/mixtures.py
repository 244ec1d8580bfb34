"""When a state is only a mixture component, whatever the likelihood says.

A copula cannot follow every dependence between channels: outliers that strike them all at once, a curve, a
factor that counts share. The likeliest model then spends a state on that, and merges states that last.
Densities free enough would all fit the pooled values alike, and differ only in what the order gains them.
"""

import dataclasses

import numpy as np
from scipy.special import entr

from jhmm.emissions import estimation
from jhmm.fitting.candidates import Candidate, Choice
from jhmm.fitting.objective import Parameters
from jhmm.fitting.rivals.measures import HELD, KEPT, SLACK, Fitted, on_copies
from jhmm.fitting.search import SAMPLE, Search

NOTE = (
    "A likelier model was passed over. It spends a state on dependence between the channels, such as "
    "outliers in several at once, and learns less from the order of the steps. The states were fitted to "
    "one channel a step."
)
MARGIN = 1.1  # the factor by which a rival's memory must be longer
SUSPECT, RANDOM = 0.5, 0.97  # shares of a state's entropy that the previous state leaves
DISTINCT = 0.9  # the purity in one channel at which a state is a cluster of its own
COMMON = 0.3  # of an even share
LAGS, SIGNIFICANT = 16, 3.0  # of the test for order that the states leave; standard errors


def rival(mixture: Fitted, seed: int) -> Choice | None:
    """States with far more memory than `mixture`, if it seems to spend one on dependence between channels.

    They are fitted to copies of the data that show one channel at each step, and so hold no such dependence.
    The copula comes last.
    """
    if not _suspect(mixture):
        return None
    search, candidate = mixture.search, mixture.candidate
    steps, width = len(search.rows), search.shown.sum()
    turns = (np.random.default_rng(seed).integers(width, size=(steps, 1)) + search.shown.cumsum() - 1) % width
    copies = range(np.clip(SAMPLE // steps, 1, width))
    thinned = on_copies(search, (np.where(turns == i, search.given.rows, np.nan) for i in copies))
    starts = search.starts(mixture.size, seed, spectral=False)
    found = thinned.race((_uncoupled(start), layout) for start, layout in starts)
    found = thinned.rearrange(thinned.settle(found))
    own = thinned.run(_uncoupled(candidate.run.parameters), candidate.layout, 0)
    new, old = (Fitted(thinned, x).memory for x in (found, own))
    if min(new - MARGIN * max(old, 0), found.score - own.score) < SLACK:
        return None
    coupled = _coupled(search, found)
    return (
        Choice(coupled.candidate, (NOTE,), HELD) if _outlasts(coupled, mixture, new / len(copies)) else None
    )


def _outlasts(rival: Fitted, mixture: Fitted, least: float) -> bool:
    """Whether the rival has more memory on the whole steps too, and not just by following smooth noise.

    Many dependent channels make each step look decisive, which hides memory. So this asks for more only if
    `mixture` has a lasting state to lose, and credits the rival with the `least` that one channel shows.
    """
    own, left = max(rival.memory, least), rival.gain
    explained = left > KEPT * own + SLACK and mixture.memory + mixture.gain > MARGIN * (own + left)
    return (rival.memory > mixture.memory or _randomness(mixture.candidate).min() > SUSPECT) and not explained


def _suspect(fitted: Fitted) -> bool:
    """Whether a state is hard to predict, while the values have an order that the chain does not explain."""
    search, candidate = fitted.search, fitted.candidate
    randomness = _randomness(candidate)
    if randomness.max() < SUSPECT:
        return False
    if fitted.forgetful:
        return True
    events = (randomness < RANDOM) & _distinct(search, candidate) & ~_common(candidate)
    if events.any() and (events | _common(candidate))[randomness >= SUSPECT].all():  # brief, but not random
        return False
    return _leftover(fitted) > SIGNIFICANT


def _coupled(search: Search, found: Candidate) -> Fitted:
    cells, codes, parameters, weights = search.cells, search.codes, found.run.parameters, search.smooth(found)
    shapes = estimation.couple(
        cells, [parameters.emissions], codes, weights, cells.histograms(codes, weights)
    )
    return Fitted(search, search.run(parameters._replace(emissions=shapes), found.layout, 0))


def _uncoupled(parameters: Parameters) -> Parameters:
    return parameters._replace(emissions=dataclasses.replace(parameters.emissions, factor=None, coupled=()))


def _common(candidate: Candidate) -> np.ndarray:
    return candidate.shares * len(candidate.shares) > COMMON


def _distinct(search: Search, candidate: Candidate) -> np.ndarray:
    """Which states have values of some channel all but to themselves, `(K,)`."""
    counts = np.delete(candidate.run.statistics.emissions.weights, search.cells.missing, axis=-1) + 1e-12
    purity = (counts**2 / counts.sum(axis=1, keepdims=True)).sum(axis=-1) / counts.sum(axis=-1)
    return purity.max(axis=0) > DISTINCT


def _randomness(candidate: Candidate) -> np.ndarray:
    """The share of the entropy of each state's visits that the previous state leaves, `(K,)`."""

    def entropy(counts: np.ndarray, total: np.ndarray) -> np.ndarray:
        return total * (entr(counts / total) + entr(1 - counts / total))

    moves = candidate.run.statistics.moves + 1e-6
    left = entropy(moves, moves.sum(axis=1, keepdims=True)).sum(axis=0)
    return left / entropy(moves.sum(axis=0), moves.sum())


def _leftover(fitted: Fitted) -> float:
    """By how many standard errors a channel's rank, or its size, lasts longer than the chain predicts."""
    search, candidate, weights = fitted.search, fitted.candidate, fitted.weights
    ranks = search.ranks[:, search.shown]
    values = np.nan_to_num(np.hstack([ranks, abs(ranks) - np.nanmean(abs(ranks), axis=0)]))
    values = np.c_[values, values[:, ranks.shape[1] :].sum(axis=1)]
    transition = candidate.run.parameters.transition
    means = weights.T @ values / (weights.sum(axis=0)[:, None] + 1)
    ahead = sum(np.linalg.matrix_power(transition, lag) for lag in range(1, LAGS + 1)) @ means
    sums = values.cumsum(axis=0)
    excess = values[:-LAGS] * (sums[LAGS:] - sums[:-LAGS]) - candidate.shares @ (means * ahead)
    return float((excess.sum(axis=0) / np.sqrt((excess**2).sum(axis=0) + 1e-12)).max())
