"""The simulated cases, each with its true parameters, and the error that scores a fit on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp

import jhmm

FRESH_STEPS = 20_000


@dataclass(frozen=True)
class Mixture:
    """An even mixture of frozen SciPy distributions."""

    parts: Sequence[Any]

    def logpdf(self, y: np.ndarray) -> np.ndarray:
        return logsumexp([part.logpdf(y) for part in self.parts], axis=0) - np.log(len(self.parts))

    def rvs(self, size: int, random_state: np.random.Generator) -> np.ndarray:
        draws = np.stack([part.rvs(size=size, random_state=random_state) for part in self.parts])
        return draws[random_state.integers(len(self.parts), size=size), np.arange(size)]


@dataclass(frozen=True)
class Mirrored:
    """The law of `1 - X`."""

    law: Any

    def logpdf(self, y: np.ndarray) -> np.ndarray:
        return self.law.logpdf(1 - y)

    def rvs(self, size: int, random_state: np.random.Generator) -> np.ndarray:
        return 1 - self.law.rvs(size=size, random_state=random_state)


@dataclass(frozen=True)
class Case:
    """A stationary chain, one law (`logpdf`, `rvs`) for each state, the points to fit and the error to beat."""

    transition: np.ndarray
    laws: Sequence[Any]
    points: int
    target: float | None = None

    @property
    def num_states(self) -> int:
        return len(self.laws)

    @property
    def stationary(self) -> np.ndarray:
        size = self.num_states
        return np.linalg.solve((np.eye(size) - self.transition + 1).T, np.ones(size))

    def simulate(self, seed: int | Sequence[int], length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """States `(T,)` and observations `(T,)` or `(T, D)`; T is `points` unless given."""
        length = length or self.points
        rng = np.random.default_rng(seed)
        successors = (rng.random((length, 1, 1)) > self.transition.cumsum(1)[:, :-1]).sum(-1).tolist()
        path = [int(rng.choice(self.num_states, p=self.stationary))]
        for row in successors[1:]:
            path.append(row[path[-1]])
        draws = np.stack([law.rvs(size=length, random_state=rng) for law in self.laws])
        return np.array(path), draws[path, np.arange(length)]

    def fresh(self, seed: int, length: int = FRESH_STEPS) -> np.ndarray:
        """Observations independent of `simulate(seed)`, on which to score a fit."""
        return self.simulate([seed, 1], length)[1]

    def log_densities(self, y: np.ndarray) -> np.ndarray:
        """True log densities, `(T, K)`."""
        return np.stack([law.logpdf(y) for law in self.laws], axis=-1)

    def smooth(self, y: np.ndarray) -> np.ndarray:
        """True smoothing probabilities, `(T, K)`."""
        return np.asarray(jhmm.smooth(self.stationary, self.transition, self.log_densities(y)).probs)

    def error(self, smoother: Callable[[np.ndarray], Any], seed: int) -> float:
        """The mean of `step_errors` on fresh steps, for a function from y to probabilities `(T, K)`."""
        y = self.fresh(seed)
        return float(step_errors(self.smooth(y), smoother(y)).mean())


def step_errors(true: np.ndarray, estimated: Any) -> np.ndarray:
    """Half the sum of absolute differences at each step, `(T,)`, under the best relabelling."""
    true, estimated = np.asarray(true, float), np.asarray(estimated, float)
    cost = np.abs(true[:, :, None] - estimated[:, None, :]).mean(0)
    return np.abs(true - estimated[:, linear_sum_assignment(cost)[1]]).sum(1) / 2


def sticky(size: int, stay: float) -> np.ndarray:
    """`stay` on the diagonal and the rest spread evenly."""
    return np.where(np.eye(size, dtype=bool), stay, (1 - stay) / (size - 1))


beta, norm = stats.beta, stats.norm

CASES = {
    "paper": Case(np.array([[0.4, 0.6], [0.8, 0.2]]), [beta(2, 5), beta(4, 3)], 60_000, 0.014),
    "sticky": Case(np.array([[0.8, 0.2], [0.3, 0.7]]), [beta(2, 5), beta(4, 2)], 50_000, 0.008),
    "three": Case(
        np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.1, 0.2, 0.7]]),
        [beta(1.5, 5), beta(6, 6), beta(7, 2)],
        50_000,
        0.010,
    ),
    "lehericy": Case(
        np.array([[0.7, 0.1, 0.2], [0.08, 0.8, 0.12], [0.15, 0.15, 0.7]]),
        [
            stats.uniform(),
            beta(3, 7),
            Mixture([beta(3, 1.6, scale=2 / 3), Mirrored(beta(3, 1.6, scale=1 / 3))]),
        ],
        50_000,
        0.045,
    ),
    "shape": Case(
        np.array([[0.95, 0.05], [0.08, 0.92]]),
        [norm(), Mixture([norm(-0.92, 0.39), norm(0.92, 0.39)])],
        5_000,
        0.045,
    ),
    "skew": Case(sticky(2, 0.9), [stats.lognorm(0.9), stats.gamma(6, scale=0.5)], 1_000, 0.020),
    "five": Case(sticky(5, 0.95), [norm(mean) for mean in range(-2, 3)], 5_000, 0.042),
    "small": Case(np.array([[0.9, 0.1], [0.2, 0.8]]), [norm(), norm(2, 1.5)], 300, 0.050),
}
