"""When the states only cut a smooth channel into levels, whatever the likelihood says.

A temperature, a heading or a column of times earns more likelihood, cut into levels, than most regimes do.
Even one that follows the regimes misleads, since the chain takes each step of a swing for fresh evidence.
"""

import numpy as np

from jhmm.fitting.candidates import Candidate, Choice, Layout
from jhmm.fitting.rivals import smooth
from jhmm.fitting.rivals.measures import HELD, SLACK, memory, merit, on_copies, stateless
from jhmm.fitting.rivals.smooth import NOISY, RELATED, ROUGH
from jhmm.fitting.search import Search

NOTE = (
    "A likelier model was passed over. Its states only cut what moves slowly into levels: {}. The states "
    "were found in the other columns, and all have the same density there."
)
ROUGHER = 1.5  # than the ignored channels must another be, or its levels would only take the place of theirs
SEARCHES = 3  # at most, since the states may turn to the next smoothest channel
SHARED = 0.15  # the share of its variance from which an ignored channel bears out the new states
SLIGHT = 0.1  # the most that smooth channels' memory counts for; smoother ones' counts by their roughness


def rival(search: Search, candidate: Candidate, seed: int) -> Choice | None:
    """The states of the other channels, if those have lasting states that `candidate` misses."""
    roughness = smooth.roughness(search, candidate)
    sliced = smooth.sliced(search, candidate, roughness)
    ignored, rest, found = _search_rest(search, candidate, roughness, sliced, seed)
    if found is candidate:
        return None
    related = smooth.explained(search.rows[:, ignored], rest.smooth(found)).max()
    idle = bool(sliced[ignored].any())
    if related > RELATED and not idle:
        return None
    found, own = rest.polish(found), rest.evaluate(candidate)
    memories = memory(search, candidate), memory(rest, own), memory(rest, found)
    if not worth_ignoring(*memories, related, roughness[ignored].max(), idle):
        return None
    pooled = stateless(search, search.pooled_layout(), len(found.shares))
    if merit(rest, found) < max(merit(rest, own), merit(rest, rest.evaluate(pooled))) + SLACK:
        return None
    names = ", ".join(map(search.given.label, np.flatnonzero(ignored).tolist()))
    return Choice(_graft(search, found, pooled, ignored), NOTE.format(names), HELD)


def worth_ignoring(
    whole: float, old: float, new: float, related: float, roughness: float, idle: bool
) -> bool:
    """Whether the other channels' memory rises enough, from `old` to `new`, to give up that of the `whole`.

    The less it rises, the less may the ignored channels be `related` to the new states. But if the old states
    are `idle`, and add little to an autoregression, related channels only bear the new ones out.
    """
    worth = min(SLIGHT, roughness) * (whole - old)
    if idle and related > SHARED:
        worth = min(worth, SLIGHT * old)
    return old + worth + SLACK < new < whole and (idle or related * new < RELATED * (new - old / 2))


def _search_rest(
    search: Search, found: Candidate, roughness: np.ndarray, sliced: np.ndarray, seed: int
) -> tuple[np.ndarray, Search, Candidate]:
    """Hide smooth channels and search again, until the states rest on none. Gives those channels too.

    Missed states make a rough channel look smooth, so beside a `sliced` one it is judged after the search.
    """
    ignored, rest, left = np.zeros(len(roughness), bool), search, roughness
    for _ in range(SEARCHES):
        if (more := _with_gliding(rest, found, ignored, left, sliced)) is None:
            break
        rougher = roughness[~more].max() >= min(ROUGH, ROUGHER * roughness[more].max())
        if not rougher and not sliced.any():
            break
        fewer = _without(search, more)
        trial = fewer.race(fewer.starts(len(found.shares), seed, spectral=False))
        left = smooth.roughness(fewer, trial)
        if not rougher and left.max() < NOISY:
            break
        ignored, rest, found, sliced = more, fewer, trial, smooth.sliced(fewer, trial, left)
    return ignored, rest, found


def _without(search: Search, ignored: np.ndarray) -> Search:
    return on_copies(search, [np.where(ignored, np.nan, search.given.rows)])


def _graft(search: Search, found: Candidate, pooled: Candidate, ignored: np.ndarray) -> Candidate:
    """`found`, with one `pooled` law for all states in the `ignored (D,)` channels."""
    parameters, alike = found.run.parameters, pooled.run.parameters.emissions.permute([0] * len(found.shares))
    coordinates = [(pooled if x else found).layout.coordinates[d] for d, x in enumerate(ignored)]
    shapes = parameters.emissions.graft(alike, ignored)
    return search.run(parameters._replace(emissions=shapes), Layout.of(search.cells, coordinates), 0)


def _with_gliding(
    search: Search, candidate: Candidate, ignored: np.ndarray, roughness: np.ndarray, sliced: np.ndarray
) -> np.ndarray | None:
    """`ignored (D,)` and the smoothest gliding or `sliced` channels, down to one that the states rest on."""
    glides = smooth.gliding(search, candidate, roughness)
    if sliced.any():  # a channel of missed states may seem to glide
        glides &= roughness < ROUGH / 2
    glides = ~ignored & (glides | sliced)
    if not glides.any():
        return None
    least, whole = roughness[~ignored].max() / 3, memory(search, candidate)
    for limit in np.unique(roughness[glides].clip(least)):
        more = ignored | (glides & (roughness <= limit))
        rest = _without(search, more)
        if not more.all() and memory(rest, rest.evaluate(candidate)) < (1 - SLIGHT) * whole - SLACK:
            return more
    return None
