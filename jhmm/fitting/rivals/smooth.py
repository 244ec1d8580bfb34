"""The signs that some states only cut a smooth channel into levels."""

import numpy as np
import scipy

from jhmm.fitting.candidates import Candidate
from jhmm.fitting.rivals.measures import KEPT, memory, surplus
from jhmm.fitting.search import Search

ROUGH = 0.65  # the roughness from which a channel cannot glide
NOISY = 0.8  # and from which it cannot even be a smooth one under noise
SMALL, OFTEN = 0.4, 0.33  # a channel glides if it makes so small a share of a jump at so many of the changes
DRAWS = 256  # from each state, to find the size of a jump
RELATED = 0.2  # the share of a channel's variance between states from which it tells something of them
VALLEY = 0.7  # the density between two states, over that at their medians, below which they are peaks


def roughness(search: Search, candidate: Candidate) -> np.ndarray:
    """One less each channel's autocorrelation within the states, `(D,)`.

    It is 0 for one that never turns back within a sequence, such as a year or a recording's number.
    """
    sequences = search.given.sequences
    rises, falls = (np.concatenate([x - end.accumulate(x) for x in sequences]) for end in (np.fmin, np.fmax))
    correlation = np.average(candidate.autocorrelation.clip(0), axis=1, weights=candidate.pairs + 1e-9)
    return (1 - correlation) * ((rises > 0).any(axis=0) & (falls < 0).any(axis=0))


def gliding(search: Search, candidate: Candidate, roughness: np.ndarray) -> np.ndarray:
    """Which smooth channels do not jump when the states change, `(D,)`."""
    doubtful = (roughness > 0) & (roughness < ROUGH)
    if doubtful.any():
        doubtful &= _stillness(search.rows, search.smooth(candidate).argmax(axis=1)) > OFTEN
    return doubtful | (roughness == 0)


def sliced(search: Search, candidate: Candidate, roughness: np.ndarray) -> np.ndarray:
    """Which smooth channels of one peak are cut by states that add little to an autoregression, `(D,)`.

    Noise makes a channel seem to jump, but leaves these signs.
    """
    if not (cut := roughness < NOISY).any():
        return cut
    weights = search.smooth(candidate)
    cut &= explained(search.rows, weights) > RELATED
    cut[cut] = [not _has_valley(column, weights.argmax(axis=1)) for column in search.rows.T[cut]]
    return cut & (cut.any() and surplus(search, candidate) < KEPT * memory(search, candidate))


def explained(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of each column's variance in rank that lies between states of these `weights (N, K)`.

    What the same states explain when moved in time is chance, and is taken off.
    """
    ranks = scipy.stats.rankdata(rows, axis=0, nan_policy="omit")
    ranks = np.nan_to_num(ranks - (np.isfinite(ranks).sum(axis=0) + 1) / 2)
    sums = np.stack([np.roll(ranks, turn * len(rows) // 8, axis=0).T @ weights for turn in range(8)])
    shares = sums**2 @ (1 / (weights.sum(axis=0) + 1)) / ((ranks**2).sum(axis=0) + 1e-9)
    return shares[0] - shares[1:].mean(axis=0)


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
