"""The signs that some states only cut a smooth channel into levels."""

import numpy as np
import scipy

from jhmm.fitting.rivals.measures import Fitted
from jhmm.fitting.search import Search

ROUGH = 0.65  # the roughness from which a channel cannot glide
NOISY = 0.8  # and from which it cannot even be a smooth one under noise
SMALL, OFTEN = 0.4, 0.33  # a channel glides if it makes so small a share of a jump at so many of the changes
DRAWS = 256  # from each state, to find the size of a jump
RELATED = 0.2  # the share of a channel's variance between states from which it tells something of them
VALLEY = 0.7  # the density between two states, over that at their medians, below which they are peaks
REGULAR, FEW = 0.78, 20  # a clock makes this share of its moves alike, and more than so many
WRAP = 0.9  # of a channel's range
LAGS = 4, 16  # steps within which a filtered jump is over


def roughness(fitted: Fitted) -> np.ndarray:
    """One less each channel's autocorrelation within the states, `(D,)`.

    It is 0 for a clock. That never turns back within a sequence, like a year or a recording's number, or it
    nearly always moves by the same amount, like an hour of the day.
    """
    search, candidate, sequences = fitted.search, fitted.candidate, fitted.search.given.sequences
    rises, falls = (np.concatenate([x - end.accumulate(x) for x in sequences]) for end in (np.fmin, np.fmax))
    turns = (rises > 0).any(axis=0) & (falls < 0).any(axis=0)
    ticks = [_ticks(moves[abs(moves) > 0]) for moves in _moves(search, search.rows).T]
    correlation = np.average(candidate.autocorrelation.clip(0), axis=1, weights=candidate.pairs + 1e-9)
    return (1 - correlation) * (turns & ~np.array(ticks))


def gliding(fitted: Fitted, roughness: np.ndarray) -> np.ndarray:
    """Which smooth channels do not jump when the states change, `(D,)`."""
    doubtful = (roughness > 0) & (roughness < ROUGH)
    if doubtful.any():
        doubtful &= _stillness(fitted.search.rows, fitted.path) > OFTEN
    return doubtful | (roughness == 0)


def sliced(fitted: Fitted, roughness: np.ndarray) -> np.ndarray:
    """Which channels of one peak are cut by states that add little to an autoregression or a clock, `(D,)`.

    Noise makes a channel seem to jump, but leaves these signs.
    """
    if not (cut := roughness < NOISY).any():
        return cut
    cut &= explained(fitted.search.rows, fitted.weights) > RELATED
    cut[cut] = [not _has_valley(column, fitted.path) for column in fitted.search.rows.T[cut]]
    return cut & ((roughness == 0) | (cut.any() and fitted.idle))


def pace(search: Search) -> np.ndarray:
    """How far each channel moves in a step on average, as a share of its ranks, `(D,)`."""
    ranks = scipy.stats.rankdata(search.rows, axis=0, nan_policy="omit")
    moves = abs(_moves(search, ranks / (np.isfinite(ranks).sum(axis=0) + 1)))
    return np.nansum(moves, axis=0) / (np.isfinite(moves).sum(axis=0) + 1)


def abruptness(search: Search) -> np.ndarray:
    """How uneven each channel's moves over a few steps are, `(D,)`: 1 if Gaussian, and more with regimes.

    A move across the whole range is an angle that wraps round, and does not count.
    """
    moves, span = _moves(search, search.rows), np.fmax.reduce(search.rows) - np.fmin.reduce(search.rows)
    travelled = np.divide(moves, span, np.zeros_like(moves), where=abs(moves) < WRAP * span).cumsum(axis=0)
    sizes = (abs(travelled[lag:] - travelled[:-lag]) for lag in LAGS)
    ratios = [len(x) * (x**2).sum(axis=0) / (x.sum(axis=0) ** 2 + 1e-30) for x in sizes]
    return np.max(ratios, axis=0) * 2 / np.pi


def explained(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of each column's variance in rank that lies between states of these `weights (N, K)`.

    What the same states explain when moved in time is chance, and is taken off.
    """
    ranks, seen = scipy.stats.rankdata(rows, axis=0, nan_policy="omit"), ~np.isnan(rows)
    ranks = np.nan_to_num(ranks - (seen.sum(axis=0) + 1) / 2)
    turned = (np.roll(weights, turn * len(rows) // 8, axis=0) for turn in range(8))
    shares = np.stack([((ranks.T @ w) ** 2 / (seen.T @ w + 1)).sum(axis=1) for w in turned])
    return (shares[0] - shares[1:].mean(axis=0)) / ((ranks**2).sum(axis=0) + 1e-9)


def _moves(search: Search, values: np.ndarray) -> np.ndarray:
    """The changes of some `values (N, D)` from step to step, with NaN between sequences."""
    return np.diff(np.insert(values, search.given.lengths.cumsum(), np.nan, axis=0), axis=0)


def _ticks(moves: np.ndarray) -> bool:
    return len(moves) > FEW and np.isclose(moves, np.median(moves), rtol=0.01, atol=0).mean() > REGULAR


def _has_valley(column: np.ndarray, path: np.ndarray) -> bool:
    """Whether values are scarce halfway between the medians of two neighbouring states."""
    column, path = (x[~np.isnan(column)] for x in (column, path))
    medians = np.unique([np.median(column[path == k]) for k in np.unique(path)])
    places, reach = np.linspace(medians[:-1], medians[1:], 3), np.diff(medians) / 6
    low, middle, high = (abs(column[:, None, None] - places) <= reach).sum(axis=0)
    return bool((middle < VALLEY * np.sqrt(low * high)).any())


def _stillness(rows: np.ndarray, path: np.ndarray) -> np.ndarray:
    """At what share of the changes each channel moves far less than draws from the two states would, `(D,)`.

    Noise draws a change to the step where it is largest, so the steps on either side are compared too.
    """
    ranks, rng = scipy.stats.rankdata(rows, "dense", axis=0, nan_policy="omit"), np.random.default_rng(0)
    states, path = np.unique(path, return_inverse=True)
    draws = np.stack([rng.choice(ranks[path == k], DRAWS) for k in range(len(states))])
    changed = np.diff(path) != 0
    before = 1 + np.flatnonzero(changed[1:-1] & ~changed[:-2] & ~changed[2:])
    jumps = np.nan_to_num(abs(draws[:, None] - draws)).mean(axis=2)[path[before], path[before + 1]]
    moved = np.minimum(*(abs(ranks[before + 1 + reach] - ranks[before - reach]) for reach in (0, 1)))
    weights = jumps**2 * ~np.isnan(moved)
    return (weights * (moved < SMALL * jumps)).sum(axis=0) / (weights.sum(axis=0) + 1e-9)
