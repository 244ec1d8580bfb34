"""When the states only cut a smooth channel into levels, whatever the likelihood says.

A temperature, a heading or a column of times earns more likelihood, cut into levels, than most regimes do.
But a channel that follows the states jumps when they change, and these glide across.
"""

import numpy as np
import scipy

from jhmm.fitting.rivals.measures import HELD, SLACK, memory, merit, on_copies, stateless
from jhmm.fitting.search import Candidate, Choice, Layout, Search

NOTE = (
    "A likelier model was passed over. Its states only cut what moves slowly into levels: {}. The states "
    "were found in the other columns, and all have the same density there."
)
ROUGH = 0.65  # the roughness from which a channel cannot glide
ROUGHER = 1.5  # than the ignored channels must another be, or its levels would only take the place of theirs
SMALL, OFTEN = 0.4, 0.33  # a channel glides if it makes so small a share of a jump at so many of the changes
DRAWS = 256  # from each state, to find the size of a jump
SEARCHES = 3  # at most, since the states may turn to the next smoothest channel
SLIGHT = 0.1  # the most that smooth channels' memory counts for; smoother ones' counts by their roughness
RELATED = 0.2  # the share of a channel's variance between states from which it tells something of them


def rival(search: Search, candidate: Candidate, seed: int) -> Choice | None:
    """The states of the other channels, if those have lasting states that `candidate` misses."""
    ignored, rest, found = np.zeros(search.given.num_channels, bool), search, candidate
    size, roughness = len(candidate.shares), _roughness(search, candidate)
    for _ in range(SEARCHES):
        more = _with_gliding(rest, found, ignored)
        if more is None or roughness[~more].max() < min(ROUGH, ROUGHER * roughness[more].max()):
            break
        ignored, rest = more, _without(search, more)
        found = rest.race(rest.starts(size, seed, spectral=False))
    if found is candidate or (related := _explained(search.rows[:, ignored], rest.smooth(found))) > RELATED:
        return None
    found, own = rest.polish(found), rest.evaluate(candidate)
    memories = memory(search, candidate), memory(rest, own), memory(rest, found)
    if not worth_ignoring(*memories, related, roughness[ignored].max()):
        return None
    pooled = stateless(search, search.pooled_layout(), size)
    if merit(rest, found) < max(merit(rest, own), merit(rest, rest.evaluate(pooled))) + SLACK:
        return None
    names = ", ".join(map(search.given.label, np.flatnonzero(ignored).tolist()))
    return Choice(_graft(search, found, pooled, ignored), NOTE.format(names), HELD)


def worth_ignoring(whole: float, old: float, new: float, related: float, roughness: float) -> bool:
    """Whether the other channels' memory rises enough, from `old` to `new`, to give up that of the `whole`.

    The less it rises, the less may the ignored channels be `related` to the new states.
    """
    worth = min(SLIGHT, roughness) * (whole - old)
    return old + worth + SLACK < new < whole and related * new < RELATED * (new - old / 2)


def _without(search: Search, ignored: np.ndarray) -> Search:
    return on_copies(search, [np.where(ignored, np.nan, search.given.rows)])


def _graft(search: Search, found: Candidate, pooled: Candidate, ignored: np.ndarray) -> Candidate:
    """`found`, with one `pooled` law for all states in the `ignored (D,)` channels."""
    parameters, alike = found.run.parameters, pooled.run.parameters.emissions.permute([0] * len(found.shares))
    coordinates = [(pooled if x else found).layout.coordinates[d] for d, x in enumerate(ignored)]
    shapes = parameters.emissions.graft(alike, ignored)
    return search.run(parameters._replace(emissions=shapes), Layout.of(search.cells, coordinates), 0)


def _with_gliding(search: Search, candidate: Candidate, ignored: np.ndarray) -> np.ndarray | None:
    """`ignored (D,)` and the smoothest channels that glide, down to one that the states rest on; or None."""
    roughness = _roughness(search, candidate)
    glides = ~ignored & (roughness < ROUGH)
    if not glides.any():
        return None
    glides &= (roughness == 0) | (_stillness(search.rows, search.smooth(candidate).argmax(axis=1)) > OFTEN)
    least, whole = roughness[~ignored].max() / 3, memory(search, candidate)
    for limit in np.unique(roughness[glides].clip(least)):
        more = ignored | (glides & (roughness <= limit))
        rest = _without(search, more)
        if not more.all() and memory(rest, rest.evaluate(candidate)) < (1 - SLIGHT) * whole - SLACK:
            return more
    return None


def _roughness(search: Search, candidate: Candidate) -> np.ndarray:
    """One less each channel's autocorrelation within the states, `(D,)`.

    It is 0 for one that never turns back within a sequence, such as a year or a recording's number.
    """
    sequences = search.given.sequences
    rises, falls = (np.concatenate([x - end.accumulate(x) for x in sequences]) for end in (np.fmin, np.fmax))
    correlation = np.average(candidate.autocorrelation.clip(0), axis=1, weights=candidate.pairs + 1e-9)
    return (1 - correlation) * ((rises > 0).any(axis=0) & (falls < 0).any(axis=0))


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
    """The largest share of a column's variance in rank that lies between states of these `weights (N, K)`.

    What the same states explain when moved in time is chance, and is taken off.
    """
    ranks = scipy.stats.rankdata(rows, axis=0, nan_policy="omit")
    ranks = np.nan_to_num(ranks - np.nanmean(ranks, axis=0))
    sums = np.stack([np.roll(ranks, turn * len(rows) // 8, axis=0).T @ weights for turn in range(8)])
    shares = sums**2 @ (1 / (weights.sum(axis=0) + 1)) / (ranks**2).sum(axis=0)
    return float((shares[0] - shares[1:].mean(axis=0)).max())
