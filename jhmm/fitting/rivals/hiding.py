"""Hide values from a search, and turn what it finds into a model of all the channels."""

import numpy as np

from jhmm.fitting.candidates import Choice
from jhmm.fitting.rivals.measures import HELD, on_copies, stateless
from jhmm.fitting.search import Search


def without(search: Search, hidden: np.ndarray) -> Search:
    """The search with some channels `(D,)` or values `(N, D)` missing."""
    return on_copies(search, [np.where(hidden, np.nan, search.given.rows)])


def restore(search: Search, shown: np.ndarray, choice: Choice, notes: tuple[str, ...]) -> Choice:
    """A `choice` made on the `shown (D,)` channels, with one law for all states in the others."""
    found = choice.candidate
    size, parameters = len(found.shares), found.run.parameters
    pooled = stateless(search, search.pooled_layout(), size).candidate
    shapes = parameters.emissions.graft(pooled.run.parameters.emissions.permute([0] * size), ~shown)
    grafted = search.run(parameters._replace(emissions=shapes), found.layout.graft(pooled.layout, ~shown), 0)
    return Choice(grafted, notes + choice.notes, HELD)


def named(search: Search, channels: np.ndarray) -> str:
    return ", ".join(map(search.given.label, np.flatnonzero(channels).tolist()))
