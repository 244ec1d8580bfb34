"""The signs that some states only cut a smooth channel into levels."""

import numpy as np
import scipy

from jhmm.fitting.rivals import columns
from jhmm.fitting.rivals.measures import Fitted

ROUGH = 0.65  # the roughness from which a channel cannot glide
NOISY = 0.8  # and from which it cannot even be a smooth one under noise
SMALL, OFTEN = 0.4, 0.33  # a channel glides if it makes so small a share of a jump at so many of the changes
DRAWS = 256  # from each state, to find the size of a jump
RELATED = 0.2  # the share of a channel's variance between states from which it tells something of them
VALLEY = 0.7  # the density between two states, over that at their medians, below which they are peaks
LABEL = 0.1  # the roughness below which a channel that seldom moves is a label that the states only copy


def roughness(fitted: Fitted) -> np.ndarray:
    """One less each channel's autocorrelation within the states, `(D,)`, and 0 for a clock."""
    candidate = fitted.candidate
    correlation = np.average(candidate.autocorrelation.clip(0), axis=1, weights=candidate.pairs + 1e-9)
    return (1 - correlation) * ~columns.clocks(fitted.search)


def gliding(fitted: Fitted, roughness: np.ndarray) -> np.ndarray:
    """Which channels are clocks or labels, or are smooth and do not jump when the states change, `(D,)`."""
    doubtful = (roughness > 0) & (roughness < ROUGH)
    if doubtful.any():
        doubtful &= _stillness(fitted.search.rows, fitted.path) > OFTEN
    return doubtful | (roughness == 0) | ((roughness < LABEL) & columns.held(fitted.search))


def sliced(fitted: Fitted, roughness: np.ndarray) -> np.ndarray:
    """Which channels of one peak are cut by states that add little to an autoregression or a clock, `(D,)`.

    Noise makes a channel seem to jump, but leaves these signs.
    """
    if not (cut := roughness < NOISY).any():
        return cut
    cut &= explained(fitted.search.ranks, fitted.weights) > RELATED
    cut[cut] = [not _has_valley(column, fitted.path) for column in fitted.search.rows.T[cut]]
    return cut & ((roughness == 0) | (cut.any() and fitted.idle))


def explained(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of each column's variance that lies between states of these `weights (N, K)`.

    What the same states explain when moved in time is chance, and is taken off.
    """
    seen = ~np.isnan(values)
    values = np.nan_to_num(values - np.nansum(values, axis=0) / np.maximum(seen.sum(axis=0), 1))
    turned = (np.roll(weights, turn * len(values) // 8, axis=0) for turn in range(8))
    shares = np.stack([((values.T @ w) ** 2 / (seen.T @ w + 1)).sum(axis=1) for w in turned])
    return (shares[0] - shares[1:].mean(axis=0)) / ((values**2).sum(axis=0) + 1e-9)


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
