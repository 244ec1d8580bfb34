"""When states only follow the swings of smooth noise, whatever the likelihood says.

The chain is the model's only memory, so the likeliest states cut a drift or a smooth channel into levels.
Once the noise has an autoregression of its own, such states do no better than having no states at all.
"""

import numpy as np
import scipy

from jhmm.emissions import smoothness
from jhmm.emissions.cells import Tabulated
from jhmm.fitting import mixtures, starts
from jhmm.fitting.search import Candidate, Search

DECAYS = (0, 0.8, 0.97)  # of the moving averages that predict the noise
ENOUGH = 20  # complete steps for each predictor
SIGNIFICANT = 4.0  # standard errors of an autocorrelation
KEPT = 0.2  # the share of their memory that real states are still worth beside an autoregression


def suspect(search: Search, candidate: Candidate) -> bool:
    """Whether the values are autocorrelated within a state, and the states add too little to that."""
    pairs = candidate.run.statistics.emissions.neighbours[0]
    correlated = (_autocorrelation(search, candidate) * np.sqrt(pairs)).max() > SIGNIFICANT
    return correlated and not mixtures.forgetful(search, candidate) and surplus(search, candidate) < 0


def merit(search: Search, candidate: Candidate) -> float:
    """The log-likelihood, had the noise followed an autoregression."""
    return float(candidate.run.statistics.log_likelihood) + gain(search, candidate)


def surplus(search: Search, candidate: Candidate) -> float:
    """By how much the merit passes that of states which are all alike, beyond what real states must keep."""
    size, layout = len(candidate.shares), candidate.layout
    alike = starts.Guess(np.ones((len(search.rows), size)) / size, np.ones((size, size)) / size, simple=False)
    stateless = search.settle(search.run(search.imply(alike, layout), layout, 0), 1)
    return merit(search, candidate) - merit(search, stateless) - KEPT * mixtures.memory(search, candidate)


def gain(search: Search, candidate: Candidate) -> float:
    """What a vector autoregression of the noise would add to the log-likelihood."""
    scores, complete = _noise(search, candidate), ~np.isnan(search.rows).any(axis=1)
    past = np.hstack([scipy.signal.lfilter([0, 1], [1, -decay], scores, axis=0) for decay in DECAYS])
    scores, past = (x[complete & np.roll(complete, 1)] for x in (scores, past))
    if len(scores) < ENOUGH * past.shape[1]:
        return 0.0
    left = scores - past @ np.linalg.lstsq(past, scores, rcond=None)[0]
    before, after = (np.linalg.slogdet(x.T @ x + np.eye(x.shape[1]))[1] for x in (scores, left))
    return len(complete) * (before - after) / 2


def smoothest(search: Search, candidate: Candidate) -> np.ndarray:
    """Which channels move, within the states, by less than half as much as the roughest does, `(D,)`."""
    roughness = 1 - _autocorrelation(search, candidate).clip(0) @ candidate.shares
    return roughness < roughness.max() / 2


def innovations(rows: np.ndarray) -> np.ndarray:
    """Each channel's own values, in the order of its residuals from an autoregression on normal scores."""
    reordered = rows.copy()
    for column in reordered.T:
        values = column[seen := ~np.isnan(column)]
        z = scipy.special.ndtri(scipy.stats.rankdata(values) / (len(values) + 1))
        residuals = z - np.roll(z, 1) * (z[1:] @ z[:-1]) / (z @ z + 1e-12)
        column[seen] = np.sort(values)[np.argsort(np.argsort(residuals))]
    return reordered


def _autocorrelation(search: Search, candidate: Candidate) -> np.ndarray:
    return smoothness.autocorrelation(candidate.run.statistics.emissions, search.cells.missing + 1)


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
