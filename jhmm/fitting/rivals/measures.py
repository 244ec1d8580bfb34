"""What states are worth beyond their likelihood, and the altered data that rivals are fitted to."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import scipy

from jhmm.emissions.cells import Tabulated
from jhmm.fitting import starts
from jhmm.fitting.candidates import Candidate, Layout
from jhmm.fitting.data import Data, Part
from jhmm.fitting.search import Search
from jhmm.observations import Observations
from jhmm.threads import lazy

HELD = "emissions", "transition"  # in a rival's last run, since EM would climb back to the likeliest model
SLACK = 15.0  # nats that any advantage must pass
FAINT = 0.015  # nats a step: less memory is as good as none
KEPT = 0.2  # the share of their memory that real states are still worth beside an autoregression
DECAYS = (0, 0.8, 0.97)  # of the moving averages that predict the noise
ENOUGH = 20  # complete steps for each predictor


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """A candidate with the search whose data it was run on. Each measure is worked out once."""

    search: Search
    candidate: Candidate

    def on(self, search: Search) -> "Fitted":
        """The same model on other data."""
        return Fitted(search, search.evaluate(self.candidate))

    @property
    def size(self) -> int:
        return len(self.candidate.shares)

    @lazy
    def weights(self) -> np.ndarray:
        """The states' probabilities, `(N, K)`."""
        return self.search.smooth(self.candidate)

    @property
    def path(self) -> np.ndarray:
        return self.weights.argmax(axis=1)

    @property
    def log_likelihood(self) -> float:
        return float(self.candidate.run.statistics.log_likelihood)

    @lazy
    def memory(self) -> float:
        """The log-likelihood, less that of the same states drawn independently."""
        shares = self.candidate.shares + 1e-9
        independent = self.candidate.run.parameters._replace(transition=np.tile(shares, (self.size, 1)))
        shuffled = self.search.run(independent, self.candidate.layout, 0)
        return self.log_likelihood - float(shuffled.run.statistics.log_likelihood)

    @property
    def forgetful(self) -> bool:
        return self.memory < FAINT * self.search.data.steps

    @lazy
    def gain(self) -> float:
        """What a vector autoregression of the noise would add to the log-likelihood, beyond chance."""
        scores, missing = self._noise(), np.isnan(self.search.rows)
        complete = (missing == missing.all(axis=0)).all(axis=1)
        past = np.hstack([scipy.signal.lfilter([0, 1], [1, -decay], scores, axis=0) for decay in DECAYS])
        scores, past = (x[complete & np.roll(complete, 1)] for x in (scores, past))
        if len(scores) < ENOUGH * past.shape[1]:
            return 0.0
        left = scores - past @ np.linalg.lstsq(past, scores, rcond=None)[0]
        before, after = (np.linalg.slogdet(x.T @ x + np.eye(x.shape[1]))[1] for x in (scores, left))
        chance = len(DECAYS) * np.count_nonzero(scores.any(axis=0)) ** 2 / len(scores)
        return len(complete) * (before - after - chance) / 2

    @property
    def merit(self) -> float:
        """The log-likelihood, had the noise followed an autoregression."""
        return self.log_likelihood + self.gain

    @lazy
    def floor(self) -> float:
        """The merit of having no states."""
        return stateless(self.search, self.candidate.layout, self.size).merit

    @property
    def surplus(self) -> float:
        """What the states add to an autoregression."""
        return self.merit - self.floor

    @property
    def idle(self) -> bool:
        return self.surplus < KEPT * self.memory

    def _noise(self) -> np.ndarray:
        """Each value's normal score in its likeliest state, `(N, D)`, and 0 where it is missing.

        It falls at random within its cell, or repeats of a category would pass for smoothness.
        """
        codes, missing = self.search.codes, self.search.cells.missing
        emissions = Tabulated(self.candidate.run.parameters.emissions, self.candidate.layout.table)
        probs = np.exp(emissions.code_log_probs())
        probs[..., missing] = 0
        own = np.arange(codes.shape[1]), self.path[:, None], codes
        below = probs.cumsum(axis=-1)[own] - probs[own] * np.random.default_rng(0).random(codes.shape)
        return np.where(codes == missing, 0, scipy.special.ndtri(below.clip(1e-6, 1 - 1e-6)))


def stateless(search: Search, layout: Layout, size: int) -> Fitted:
    """The fit whose states are all alike."""
    alike = starts.Guess(np.ones((len(search.rows), size)) / size, np.ones((size, size)) / size, simple=False)
    return Fitted(search, search.settle(search.run(search.imply(alike, layout), layout, 0), 1))


def on_copies(search: Search, copies: Iterable[np.ndarray]) -> Search:
    """The search on some `(N, D)` arrays, each cut into its sequences."""
    y = search.given
    sequences = [piece for rows in copies for piece in np.split(rows, y.lengths.cumsum()[:-1])]
    return search.on(Data.of(Part(Observations(sequences, "list", y.names))))
