"""When states only follow the swings of smooth noise, whatever the likelihood says.

The chain is the model's only memory, so the likeliest states cut a drift into levels. Once the noise has an
autoregression of its own, such states do little better than having no states at all.
"""

import functools

import numpy as np

from jhmm.emissions.coordinate import stack
from jhmm.fitting import starts
from jhmm.fitting.candidates import Candidate, Choice, Layout
from jhmm.fitting.rivals import measures
from jhmm.fitting.rivals.measures import HELD, KEPT, SLACK
from jhmm.fitting.search import HEAT, Search

NOTE = (
    "A likelier model was passed over. Its states only cut a drift into levels, which an autoregression "
    "explains as well. The states were found in what moves faster."
)
SIGNIFICANT = 4.0  # standard errors of an autocorrelation
LEAD = 0.65  # of the likeliest states' memory, which a rival must gain in merit; half if they add little


def rival(search: Search, candidate: Candidate, seed: int) -> Choice | None:
    """States that add to an autoregression, from the start that has most merit after one round.

    The starts also run in straight coordinates, which cannot hide a rare cluster. If `candidate` adds a
    little itself, it stays, unless it owes that to the rival's states.
    """
    correlated = (candidate.autocorrelation * np.sqrt(candidate.pairs)).max() > SIGNIFICANT
    if not correlated or measures.forgetful(search, candidate):
        return None
    merit, size = functools.cache(functools.partial(measures.merit, search)), len(candidate.shares)
    floor = merit(measures.stateless(search, candidate.layout, size))
    memory = measures.memory(search, candidate)
    if merit(candidate) > floor + 2 * KEPT * memory:
        return None
    rng = np.random.default_rng(seed)
    entrants = (
        (search.imply(guess, layout), layout)
        for layout in (Layout.straight(search.cells), candidate.layout)
        for guess in starts.by_departures(search.rows, search.cells, stack(layout.coordinates), size, rng)
    )
    early = max((search.run(*entrant, HEAT) for entrant in entrants), key=merit)
    own, idle = measures.memory(search, early), merit(candidate) < floor + KEPT * memory
    lead = merit(early) - merit(candidate) - LEAD / (1 + idle) * memory
    if min(own, merit(early) - floor - KEPT * own, lead) < SLACK:
        return None
    if not idle and _real_within(search, candidate, early):
        return None
    return Choice(max(early, search.reshape(search.settle(early)), key=merit), NOTE, HELD)


def _real_within(search: Search, candidate: Candidate, other: Candidate) -> bool:
    """Whether the states still add to an autoregression on the steps of the largest state of `other`."""
    inside = search.smooth(other).argmax(axis=1, keepdims=True) == other.shares.argmax()
    part = measures.on_copies(search, [np.where(inside, search.given.rows, np.nan)])
    found = part.run(candidate.run.parameters, candidate.layout, HEAT)
    return measures.surplus(part, found) > SLACK
