"""When states only follow the swings of smooth noise, whatever the likelihood says.

The chain is the model's only memory, so the likeliest states cut a drift into levels. Once the noise has an
autoregression of its own, such states do little better than having no states at all.
"""

import functools

import numpy as np

from jhmm.fitting import starts
from jhmm.fitting.rivals import measures
from jhmm.fitting.rivals.measures import HELD, KEPT, SLACK
from jhmm.fitting.search import ROUNDS, Candidate, Choice, Layout, Search

NOTE = (
    "A likelier model was passed over. Its states only cut a drift into levels, which an autoregression "
    "explains as well. The states were found in what moves faster."
)
SIGNIFICANT = 4.0  # standard errors of an autocorrelation
LEAD = 0.65  # the share of the likeliest states' memory that a rival must gain in merit


def rival(search: Search, candidate: Candidate, seed: int) -> Choice | None:
    """States that add to an autoregression, from the start that has most merit after one round.

    The starts also run in straight coordinates, which cannot hide a rare cluster.
    """
    correlated = (candidate.autocorrelation * np.sqrt(candidate.pairs)).max() > SIGNIFICANT
    if not correlated or measures.forgetful(search, candidate):
        return None
    merit = functools.cache(functools.partial(measures.merit, search))
    floor, memory = merit(_stateless(search, candidate)), measures.memory(search, candidate)
    if merit(candidate) > floor + 2 * KEPT * memory:
        return None
    layouts, size = (Layout.straight(search.cells), candidate.layout), len(candidate.shares)
    entrants = (start for layout in layouts for start in search.starts(size, seed, False, layout))
    early = max((search.run(*entrant, ROUNDS[0][0]) for entrant in entrants), key=merit)
    own = measures.memory(search, early)
    if min(own, merit(early) - floor - KEPT * own, merit(early) - merit(candidate) - LEAD * memory) < SLACK:
        return None
    return Choice(max(early, search.reshape(search.settle(early)), key=merit), NOTE, HELD)


def _stateless(search: Search, candidate: Candidate) -> Candidate:
    """The fit whose states are all alike, in the same coordinates."""
    size, layout = len(candidate.shares), candidate.layout
    alike = starts.Guess(np.ones((len(search.rows), size)) / size, np.ones((size, size)) / size, simple=False)
    return search.settle(search.run(search.imply(alike, layout), layout, 0), 1)
