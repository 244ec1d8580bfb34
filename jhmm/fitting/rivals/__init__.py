"""Less likely models that the search's best gives way to, where the data is no Markov chain.

Each module says why. `peaks` gives a start for a fit with Gaussian shapes, and the others a finished model.
`measures` and `smooth` hold what they judge by.
"""

from jhmm.fitting.candidates import Candidate, Choice
from jhmm.fitting.rivals import gliding, mixtures, spread, swings
from jhmm.fitting.search import Search


def choose(search: Search, candidate: Candidate, seed: int) -> Choice | None:
    """The first rival that `candidate` must give way to."""
    several = (gliding, swings, mixtures) if search.rows.shape[1] > 1 else ()
    return next(filter(None, (kind.rival(search, candidate, seed) for kind in (*several, spread))), None)
