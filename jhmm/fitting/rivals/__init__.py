"""Less likely models that the search's best gives way to, where the data is no Markov chain.

Each module says why. `redundant` hides values before the search and `gliding` channels after it; `swings`,
`mixtures`, `peaks` and `spread` look among what is left. `columns`, `smooth` and `measures` hold their tests.
"""

from typing import Any

import numpy as np

from jhmm.fitting.candidates import Choice
from jhmm.fitting.rivals import gliding, hiding, mixtures, peaks, redundant, spread, swings
from jhmm.fitting.rivals.measures import Fitted
from jhmm.fitting.search import Search


def find(
    search: Search, size: int, seed: int, spectral: bool, ignored: Any
) -> tuple[Fitted, tuple[str, ...]]:
    """The likeliest states without any `ignored (D,)` channels or whatever else misleads, and notes."""
    lean, notes = redundant.drop(search)
    fewer = hiding.without(lean, ignored) if np.any(ignored) else lean
    best = Fitted(fewer, fewer.likeliest(size, seed, spectral))
    if size > 1 and fewer.shown.sum() > 1:
        best = gliding.hide(best, seed) or best
    slow = lean.shown & ~best.search.shown
    return best, notes + (gliding.NOTE.format(hiding.named(search, slow)),) * int(slow.any())


def choose(best: Fitted, seed: int) -> Choice | None:
    """The first rival that `best` must give way to."""
    single = best.search.shown.sum() == 1
    if best.search.cells.channels.gaussian:
        return peaks.rival(best, seed) if single else None
    kinds = (peaks, spread) if single else (swings, mixtures, spread)
    return next(filter(None, (kind.rival(best, seed) for kind in kinds)), None)
