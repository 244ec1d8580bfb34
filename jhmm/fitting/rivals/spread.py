"""When the regimes are of spread, and the likeliest states follow the swings of an autoregression instead."""

import numpy as np
import scipy

from jhmm.emissions.coordinate import stack
from jhmm.fitting import starts
from jhmm.fitting.candidates import Choice
from jhmm.fitting.rivals.measures import HELD, SLACK, Fitted, on_copies

NOTE = (
    "A likelier model was passed over. Successive values are correlated, and its states only follow their "
    "swings. The states were found in the innovations."
)
LONGER = 2.5  # times as long as a swing must a state of spread last
UNREFINED = 1.6  # times its serial gain, which a mere guess at states of spread is credited with


def rival(best: Fitted, seed: int) -> Choice | None:
    """States that differ in spread, found in the innovations, which have no swings."""
    search, candidate = best.search, best.candidate
    layout, size, rng = candidate.layout, best.size, np.random.default_rng(seed)
    if not candidate.serial or candidate.switching > 0.5 - 0.5 / size:
        return None
    guess = starts.by_steps(search.rows, search.cells, stack(layout.coordinates), size, rng)
    start = search.run(search.imply(guess, layout), layout, 0)
    if start.evidence + UNREFINED * start.serial < candidate.evidence + candidate.serial:
        return None
    whitened = on_copies(search, [_innovations(search.given.rows)])
    found = whitened.rearrange(whitened.settle(whitened.run(whitened.imply(guess, layout), layout, 30)))
    if LONGER * found.switching > candidate.switching or Fitted(whitened, found).memory < 2 * SLACK:
        return None
    guess = starts.Guess(whitened.smooth(found), found.run.parameters.transition, simple=False)
    return Choice(search.run(search.imply(guess, layout), layout, 0), (NOTE,), HELD)


def _innovations(rows: np.ndarray) -> np.ndarray:
    """Each channel's own values, in the order of its residuals from an autoregression on normal scores."""
    reordered = rows.copy()
    for column in reordered.T:
        values = column[seen := ~np.isnan(column)]
        z = scipy.special.ndtri(scipy.stats.rankdata(values) / (len(values) + 1))
        residuals = z - np.roll(z, 1) * (z[1:] @ z[:-1]) / (z @ z + 1e-12)
        column[seen] = np.sort(values)[np.argsort(np.argsort(residuals))]
    return reordered
