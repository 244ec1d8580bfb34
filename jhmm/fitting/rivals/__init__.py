"""Less likely models that the search's best gives way to, where the data is no Markov chain.

Each module says why. `gliding` hides channels, and the others look among those that are left.
`measures` and `smooth` hold what they judge by.
"""

from jhmm.fitting.candidates import Candidate, Choice
from jhmm.fitting.rivals import gliding, mixtures, peaks, spread, swings
from jhmm.fitting.rivals.measures import Fitted
from jhmm.fitting.search import Search


def choose(search: Search, candidate: Candidate, seed: int) -> Choice | None:
    """What `candidate` must give way to, if anything."""
    best = Fitted(search, candidate)
    if search.cells.channels.gaussian:
        return peaks.rival(best, seed) if search.shown.size == 1 else None
    if search.shown.size > 1 and (rest := gliding.hide(best, seed)):
        return gliding.restore(search, rest.search.shown, _first(rest, seed) or Choice(rest.candidate))
    return _first(best, seed)


def _first(best: Fitted, seed: int) -> Choice | None:
    kinds = (swings, mixtures, spread) if best.search.shown.sum() > 1 else (peaks, spread)
    return next(filter(None, (kind.rival(best, seed) for kind in kinds)), None)
