"""When the states only cut a smooth channel into levels, whatever the likelihood says.

A temperature, a heading or a column of times earns more likelihood, cut into levels, than most regimes do.
But a channel that follows the states jumps when they change, and these glide across.
"""

import numpy as np
import scipy

from jhmm.fitting.rivals.measures import HELD, SLACK, memory, merit, on_copies
from jhmm.fitting.search import Candidate, Choice, Search

NOTE = (
    "A likelier model was passed over. Its states only cut what moves smoothly into levels: {}. The states "
    "were found in the other columns, and all have the same density there."
)
ROUGH = 0.65  # one less the autocorrelation within states, from which a channel cannot glide
SMALL, OFTEN = 0.4, 0.42  # a channel glides if it makes so small a share of a jump at so many of the changes
DRAWS = 256  # from each state, to find the size of a jump
SEARCHES = 3  # at most, since the states may turn to the next smoothest channel
SLIGHT = 0.1  # a share of the smooth channels' memory that is too small to give them up for
RELATED = 0.12  # the share of a channel's variance between states from which it tells something of them


def rival(search: Search, candidate: Candidate, seed: int) -> Choice | None:
    """The states of the other channels, if those have lasting states that `candidate` misses."""
    y = search.given
    ignored = _gliding(search, candidate, np.ones(y.num_channels, bool))
    if not ignored.any():
        return None
    whole = memory(search, candidate)
    if memory(*_without(search, candidate, ignored)) > (1 - SLIGHT) * whole - SLACK:
        return None
    shuffled = np.random.default_rng(seed).permutation(y.rows)
    for left in reversed(range(SEARCHES)):
        copy = on_copies(search, [np.where(ignored, shuffled, y.rows)])
        found = copy.race(copy.starts(len(candidate.shares), seed, spectral=False))
        if not (left and (more := _gliding(copy, found, ~ignored)).any()):
            break
        ignored |= more
    if _explained(search.rows[:, ignored], copy.smooth(found)) > RELATED:
        return None
    found = copy.polish(found)
    old, new = (_without(search, model, ignored) for model in (candidate, found))
    longer = SLIGHT * whole + (1 - SLIGHT) * memory(*old) + SLACK < memory(*new) < whole
    if not longer or merit(*new) < merit(*old) + SLACK:
        return None
    parameters = found.run.parameters
    tied = search.run(parameters._replace(emissions=parameters.emissions.tie(ignored)), found.layout, 0)
    return Choice(tied, NOTE.format(", ".join(map(y.label, np.flatnonzero(ignored)))), HELD)


def _without(search: Search, candidate: Candidate, ignored: np.ndarray) -> tuple[Search, Candidate]:
    """The search, and the same model, on data that lacks the `ignored (D,)` channels."""
    rest = on_copies(search, [np.where(ignored, np.nan, search.given.rows)])
    return rest, rest.run(candidate.run.parameters, candidate.layout, 0)


def _gliding(search: Search, candidate: Candidate, heeded: np.ndarray) -> np.ndarray:
    """Which of the `heeded (D,)` channels glide: only the smoothest if some stand out, and never all."""
    roughness = 1 - np.average(candidate.autocorrelation.clip(0), axis=1, weights=candidate.pairs + 1e-9)
    glides = heeded & (roughness < ROUGH)
    if glides.any():
        glides &= _stillness(search.rows, search.smooth(candidate).argmax(axis=1)) > OFTEN
    smoothest = glides & (roughness < roughness[heeded].max() / 3)
    return smoothest if smoothest.any() else glides & (heeded & ~glides).any()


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


def _explained(rows: np.ndarray, weights: np.ndarray) -> float:
    """The largest share of a column's variance in rank that lies between states of these `weights (N, K)`."""
    ranks = scipy.stats.rankdata(rows, axis=0, nan_policy="omit")
    ranks = np.nan_to_num(ranks - np.nanmean(ranks, axis=0))
    return float(((ranks.T @ weights) ** 2 @ (1 / (weights.sum(axis=0) + 1)) / (ranks**2).sum(axis=0)).max())
