"""Hide values from a search, and turn what it finds into a model of all the channels."""

import dataclasses

import numpy as np

from jhmm.fitting.candidates import Choice
from jhmm.fitting.rivals.measures import HELD, on_copies, stateless
from jhmm.fitting.search import Search


def without(search: Search, hidden: np.ndarray) -> Search:
    """The search with some channels `(D,)` or values `(N, D)` missing."""
    return on_copies(search, [np.where(hidden, np.nan, search.given.rows)])


def restore(search: Search, rest: Search, choice: Choice, notes: tuple[str, ...]) -> Choice:
    """A `choice` made on the `rest` of the values, with one law for all states in the channels that it lacks.

    The last run knows such channels by that law. It cannot know single values, or anything with one state.
    """
    found, hidden = choice.candidate, ~rest.shown
    size, parameters = len(found.shares), found.run.parameters
    pooled = stateless(search, search.pooled_layout(), size).candidate
    shapes = parameters.emissions.graft(pooled.run.parameters.emissions.permute([0] * size), hidden)
    grafted = search.run(parameters._replace(emissions=shapes), found.layout.graft(pooled.layout, hidden), 0)
    unknown = size == 1 or (np.isnan(rest.rows) != np.isnan(search.rows))[:, rest.shown].any()
    grafted = dataclasses.replace(grafted, simple=found.simple)
    return Choice(grafted, notes + choice.notes, HELD if unknown else choice.held)


def named(search: Search, channels: np.ndarray) -> str:
    return ", ".join(map(search.given.label, np.flatnonzero(channels).tolist()))
