"""How long each state lasts, beside the geometric law that a Markov chain implies."""

import dataclasses

import jax
import numpy as np
from jax import Array

from jhmm import jobs
from jhmm.datasets import Dataset
from jhmm.decoding import Chain
from jhmm.prediction import private_key

AGE_GROUPS = 6


@dataclasses.dataclass(frozen=True, eq=False)
class DwellTimes:
    """For each state (first axis) and each age d = 1, 2, ... of a visit (second axis), three counts.

    `at_risk` visits reached age d before their sequence's last step, `exits` of them ended there, and
    `expected_exits` would have under the model. Visits cut off by a sequence's end thus bias nothing.
    """

    at_risk: np.ndarray
    exits: np.ndarray
    expected_exits: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """The observed steps for each exit, `(K,)`."""
        return _ratio(self.at_risk.sum(axis=1), self.exits.sum(axis=1))

    @property
    def expected_mean(self) -> np.ndarray:
        """The model's mean dwell time `(K,)`: 1 / (1 - Q[k, k])."""
        return _ratio(self.at_risk.sum(axis=1), self.expected_exits.sum(axis=1))

    @property
    def survival(self) -> np.ndarray:
        """The observed P(dwell time > d), `(K, longest visit)`; NaN beyond a state's longest."""
        return np.cumprod(1 - _ratio(self.exits, self.at_risk), axis=1)

    @property
    def expected_survival(self) -> np.ndarray:
        """The model's P(dwell time > d): Q[k, k]^d."""
        return np.cumprod(1 - _ratio(self.expected_exits, self.at_risk), axis=1)

    @property
    def p_value(self) -> np.ndarray:
        """A chi-squared test `(K,)` that the chance of leaving is the model's at every age.

        Ages are pooled into up to six groups, each with about five expected exits or more. NaN without one.
        """
        from scipy.special import chdtrc

        values = np.full(len(self.exits), np.nan)
        for k, expected in enumerate(self.expected_exits):
            if count := min(AGE_GROUPS, int(expected.sum() / 5)):
                share = (expected.cumsum() - expected / 2) / expected.sum()
                group = np.minimum((count * share).astype(int), count - 1)
                n, seen, due = (np.bincount(group, x) for x in (self.at_risk[k], self.exits[k], expected))
                variance = np.nan_to_num(due * (1 - _ratio(due, n)))
                used = variance > 0
                if used.any():
                    values[k] = chdtrc(used.sum(), ((seen - due)[used] ** 2 / variance[used]).sum())
        return values

    def __str__(self) -> str:
        rows = zip(self.exits.sum(axis=1), self.mean, self.expected_mean, self.p_value, strict=True)
        lines = [
            f"{k:>5}{n:>8}{seen:>12.4g}{due:>10.4g}{p:>10.2g}" for k, (n, seen, due, p) in enumerate(rows)
        ]
        return "\n".join(
            [f"{'state':>5}{'exits':>8}{'mean dwell':>12}{'expected':>10}{'p-value':>10}", *lines]
        )

    __repr__ = __str__


def dwell_times(data: Dataset, seed: int) -> DwellTimes:
    """Count visits along one path drawn from the posterior.

    Under the model such a path is itself a draw of the chain, whereas the Viterbi path skips short visits.
    """
    y, size = data.y.host(), data.chain.size
    data = dataclasses.replace(data, y=y, x=data.x and data.x.host())
    paths, _ = jobs.run("sample_states", data, key=private_key(seed))
    states = np.concatenate(paths if y.form == "list" else [paths.ravel()])
    if (states < 0).any():
        raise ValueError("y is impossible under this model, so it has no dwell times")
    ends = np.cumsum(y.lengths) - 1
    changes = np.r_[True, states[1:] != states[:-1]]
    changes[ends[:-1] + 1] = True
    position = np.arange(len(states))
    ages = position - np.maximum.accumulate(np.where(changes, position, 0))
    if data.x is None:
        staying = np.diagonal(np.asarray(data.chain.transition, np.float64))[states]
    else:
        diagonals = y.unpack([_staying(data.chain, steps.x) for steps in data.batches()])
        diagonals = np.concatenate(diagonals if y.form == "list" else [diagonals.reshape(-1, size)])
        staying = diagonals[np.roll(position, -1), states]

    risk, longest = np.delete(position, ends), ages.max() + 1
    cells = states[risk] * longest + ages[risk]
    at_risk, exits, expected = (
        np.bincount(cells, weights, size * longest).reshape(size, longest)
        for weights in (None, changes[risk + 1], 1 - staying[risk])
    )
    return DwellTimes(at_risk, exits.astype(int), expected)


@jax.jit
def _staying(chain: Chain, x: Array) -> Array:
    return jax.lax.map(
        lambda row: chain.matrices(row).diagonal(), x.reshape(-1, x.shape[-1]), batch_size=128
    ).reshape(*x.shape[:2], -1)


def _ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return a / b
