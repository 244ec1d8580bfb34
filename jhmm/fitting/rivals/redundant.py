"""Values that only repeat others, and which the chain would take for fresh evidence."""

import numpy as np

from jhmm.fitting.rivals import columns
from jhmm.fitting.rivals.hiding import named, without
from jhmm.fitting.search import Search

COPIED = "The states were found without {}, which another column determines. All have the same density there."
STALE = (
    "Values are held over from the step before in {}, and the states were found without those repeats. "
    "Set them to NaN to decode better."
)
ALIKE = 0.999  # the rank correlation of a copy, which is more than a copula can follow
SOME = 0.1  # the least share of repeats that matters
DISTINCT = 100  # values, below which repeats may be those of a state's own level
RARER = 5  # times as many repeats as moves of any one size; rounding makes its own step about as common


def drop(search: Search) -> tuple[Search, tuple[str, ...]]:
    """The search without copied channels and stale values, and a note for each kind that it had."""
    copied, stale = _copied(search), _stale(search)
    found = {COPIED: copied, STALE: stale.any(axis=0) & ~copied}
    notes = tuple(note.format(named(search, where)) for note, where in found.items() if where.any())
    return (without(search, copied | stale) if notes else search), notes


def _copied(search: Search) -> np.ndarray:
    """Which channels rise or fall with an earlier one, as in other units, `(D,)`."""
    if search.shown.size == 1:
        return np.zeros(1, bool)
    ranks = np.nan_to_num(search.ranks)
    products = ranks.T @ ranks
    alike = products**2 > ALIKE**2 * np.outer(products.diagonal(), products.diagonal())
    return np.tril(alike, -1).any(axis=1) & (np.count_nonzero(ranks, axis=0) > columns.FEW)


def _stale(search: Search) -> np.ndarray:
    """Which values `(N, D)` repeat the last, in channels where no point mass or rounding explains that."""
    continuous = np.where(search.codes > search.cells.missing, search.rows, np.nan)
    moves = columns.moves(search, continuous)
    stale = (moves == 0) & ~columns.held(search)
    for d in np.flatnonzero(stale.any(axis=0)):
        sizes = abs(moves[:, d])
        on_grid = np.unique(np.log(sizes[sizes > 0]).round(3), return_counts=True)[1].max(initial=0)
        fine = len(np.unique(continuous[:, d])) > DISTINCT
        stale[:, d] &= fine and stale[:, d].sum() > max(SOME * np.isfinite(sizes).sum(), RARER * on_grid)
    return stale
