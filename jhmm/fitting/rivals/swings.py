"""When states only follow the swings of smooth noise, whatever the likelihood says.

The chain is the model's only memory, so the likeliest states cut a drift into levels. Once the noise has an
autoregression of its own, such states do little better than having no states at all.
"""

from collections.abc import Iterable

import numpy as np

from jhmm.emissions.coordinate import stack
from jhmm.fitting import starts
from jhmm.fitting.candidates import Choice
from jhmm.fitting.rivals.hiding import without
from jhmm.fitting.rivals.measures import HELD, KEPT, SLACK, Fitted
from jhmm.fitting.search import HEAT

NOTE = (
    "A likelier model was passed over. Its states only cut a drift into levels, which an autoregression "
    "explains as well. The states were found in what moves faster."
)
SIGNIFICANT = 4.0  # standard errors of an autocorrelation
LEAD = 0.65  # of the likeliest states' memory, which a rival must gain in merit; half if they add little


def rival(best: Fitted, seed: int) -> Choice | None:
    """States that add to an autoregression, from the start that has most merit after one round.

    The starts also run in straight coordinates, which cannot hide a rare cluster. If the `best` states add a
    little themselves, they stay, unless they owe that to the rival's.
    """
    search, candidate, rng = best.search, best.candidate, np.random.default_rng(seed)
    correlated = (candidate.autocorrelation * np.sqrt(candidate.pairs)).max() > SIGNIFICANT
    if not correlated or best.forgetful or best.surplus > 2 * KEPT * best.memory:
        return None
    entrants = (
        (search.imply(guess, layout), layout)
        for layout in (search.straight, candidate.layout)
        for guess in starts.by_departures(
            search.rows, search.cells, stack(layout.coordinates), best.size, rng
        )
    )
    early = _worthiest(Fitted(search, search.run(*entrant, HEAT)) for entrant in entrants)
    lead = early.merit - best.merit - LEAD / (1 + best.idle) * best.memory
    if min(early.memory, early.merit - best.floor - KEPT * early.memory, lead) < SLACK:
        return None
    if not best.idle and _real_within(best, early):
        return None
    settled = Fitted(search, search.reshape(search.settle(early.candidate)))
    return Choice(_worthiest([early, settled]).candidate, (NOTE,), HELD)


def _worthiest(field: Iterable[Fitted]) -> Fitted:
    return max(field, key=lambda fitted: fitted.merit)


def _real_within(best: Fitted, other: Fitted) -> bool:
    """Whether the states still add to an autoregression on the steps of the largest state of `other`."""
    part = without(best.search, other.path[:, None] != other.candidate.shares.argmax())
    return Fitted(part, part.run(best.candidate.run.parameters, best.candidate.layout, HEAT)).surplus > SLACK
