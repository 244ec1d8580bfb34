"""What states are worth beyond their likelihood, and the altered data that rivals are fitted to."""

from collections.abc import Iterable

import numpy as np
import scipy

from jhmm.emissions.cells import Tabulated
from jhmm.fitting import starts
from jhmm.fitting.candidates import Candidate, Layout
from jhmm.fitting.data import Data, Part
from jhmm.fitting.search import Search
from jhmm.observations import Observations

HELD = "emissions", "transition"  # in a rival's last run, since EM would climb back to the likeliest model
SLACK = 15.0  # nats that any advantage must pass
FAINT = 0.015  # nats a step: less memory is as good as none
KEPT = 0.2  # the share of their memory that real states are still worth beside an autoregression
DECAYS = (0, 0.8, 0.97)  # of the moving averages that predict the noise
ENOUGH = 20  # complete steps for each predictor


def memory(search: Search, candidate: Candidate) -> float:
    """The log-likelihood, less that of the same states drawn independently."""
    shares = candidate.shares + 1e-9
    independent = candidate.run.parameters._replace(transition=np.tile(shares, (len(shares), 1)))
    shuffled = search.run(independent, candidate.layout, 0)
    return float(candidate.run.statistics.log_likelihood - shuffled.run.statistics.log_likelihood)


def forgetful(search: Search, candidate: Candidate) -> bool:
    return memory(search, candidate) < FAINT * search.data.steps


def merit(search: Search, candidate: Candidate) -> float:
    """The log-likelihood, had the noise followed an autoregression."""
    return float(candidate.run.statistics.log_likelihood) + gain(search, candidate)


def surplus(search: Search, candidate: Candidate) -> float:
    """What the states add to an autoregression: their merit, less that of having none."""
    floor = merit(search, stateless(search, candidate.layout, len(candidate.shares)))
    return merit(search, candidate) - floor


def gain(search: Search, candidate: Candidate) -> float:
    """What a vector autoregression of the noise would add to the log-likelihood, beyond chance."""
    scores, missing = _noise(search, candidate), np.isnan(search.rows)
    complete = (missing == missing.all(axis=0)).all(axis=1)
    past = np.hstack([scipy.signal.lfilter([0, 1], [1, -decay], scores, axis=0) for decay in DECAYS])
    scores, past = (x[complete & np.roll(complete, 1)] for x in (scores, past))
    if len(scores) < ENOUGH * past.shape[1]:
        return 0.0
    left = scores - past @ np.linalg.lstsq(past, scores, rcond=None)[0]
    before, after = (np.linalg.slogdet(x.T @ x + np.eye(x.shape[1]))[1] for x in (scores, left))
    chance = len(DECAYS) * np.count_nonzero(scores.any(axis=0)) ** 2 / len(scores)
    return len(complete) * (before - after - chance) / 2


def stateless(search: Search, layout: Layout, size: int) -> Candidate:
    """The fit whose states are all alike."""
    alike = starts.Guess(np.ones((len(search.rows), size)) / size, np.ones((size, size)) / size, simple=False)
    return search.settle(search.run(search.imply(alike, layout), layout, 0), 1)


def on_copies(search: Search, copies: Iterable[np.ndarray]) -> Search:
    """The search on some `(N, D)` arrays, each cut into its sequences."""
    y = search.given
    sequences = [piece for rows in copies for piece in np.split(rows, y.lengths.cumsum()[:-1])]
    return search.on(Data.of(Part(Observations(sequences, "list", y.names))))


def _noise(search: Search, candidate: Candidate) -> np.ndarray:
    """Each value's normal score in its likeliest state, `(N, D)`, and 0 where it is missing.

    It falls at random within its cell, or repeats of a category would pass for smoothness.
    """
    probs = np.exp(Tabulated(candidate.run.parameters.emissions, candidate.layout.table).code_log_probs())
    probs[..., search.cells.missing] = 0
    codes, path = search.codes, search.smooth(candidate).argmax(axis=1)
    own = np.arange(codes.shape[1]), path[:, None], codes
    below = probs.cumsum(axis=-1)[own] - probs[own] * np.random.default_rng(0).random(codes.shape)
    return np.where(codes == search.cells.missing, 0, scipy.special.ndtri(below.clip(1e-6, 1 - 1e-6)))
