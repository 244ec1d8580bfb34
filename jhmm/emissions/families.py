"""Averaging a learned density with simple families, by their evidence, on the host.

A channel's states share one coordinate, but each may be simplest in another: a lognormal is Gaussian in
log y, and a gamma nearly so in its cube root. A spline has to buy that difference with freedom that little
data cannot pay for.
"""

import dataclasses

import numpy as np
from scipy.special import ndtr, softmax

from jhmm.emissions.cells import Cells

SHIFTS = np.geomspace(0.01, 5, 9)  # of a logarithm's pole beyond the data, in distances to the median
POWERS = np.array([1 / 6, 1 / 3, 1 / 2])
CENTRES = np.array([0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97])  # quantiles
SCALES = np.array([0.25, 0.5, 1, 2])  # in interquartile ranges
KEPT = 16  # members that enter each average
REJECTED = 1.0  # nats: if the average fits so much worse than the spline, no family holds the state


@dataclasses.dataclass(frozen=True)
class Families:
    """M increasing maps of one channel, in each of which a state may be Gaussian.

    `ends (M, C + 1)` are the cells' ends under the maps, and `costs (M,)` minus their log prior weights.
    """

    ends: np.ndarray
    costs: np.ndarray

    @classmethod
    def of(cls, cells: Cells, d: int) -> "Families":
        """A line, logarithms and powers from either side, logits, and asinh for heavy tails."""
        values = cells.values[d]
        low, lower, median, upper, high = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
        y = np.r_[-np.inf, cells.edges[d], np.inf].clip(*cells.channels.bounds(d))
        y = y.clip(median - 200 * (high - low), median + 200 * (high - low))
        left, right = (
            np.arcsinh(4 + 4 * (y - end) / (median - end) / SHIFTS[:, None]) for end in (low, high)
        )
        powers = [side * np.exp(POWERS[:, None, None] * x[:6:2]) for side, x in ((1, left), (-1, right))]
        tails = (y - np.quantile(values, CENTRES)[:, None, None]) / (upper - lower) / SCALES[:, None]
        groups = [(y - median) / (high - low), [left, -right], powers, left[::2, None] - right[::2]]
        maps = [np.reshape(group, (-1, len(y))) for group in (*groups, np.arcsinh(tails))]
        costs = [np.full(len(group), np.log(len(group)) + (len(group) > 1)) for group in maps]
        return cls(np.concatenate(maps), np.concatenate(costs))

    def average(
        self, counts: np.ndarray, own: np.ndarray, cost: np.ndarray, worth: np.ndarray, background: np.ndarray
    ) -> np.ndarray:
        """Weigh the splines' cell probabilities `own (K, C)`, at their `cost (K,)`, against the Gaussians.

        Each of the `counts (K, C)` is `worth (K,)` independent steps. All share the `background (C,)`.
        """
        tame = counts * (1 - background / own).clip(0) + 1e-12  # a wild value is no evidence for a tail
        middles, widths = (self.ends[:, 1:] + self.ends[:, :-1]) / 2, np.diff(self.ends)
        total = tame.sum(axis=1, keepdims=True)
        mean = tame @ middles.T / total
        spread = np.sqrt(np.maximum(tame @ (middles**2).T / total - mean**2, 1e-16))
        rough = tame @ np.log(widths + 1e-300).T - total * np.log(spread)
        kept = np.argsort(self.costs - worth[:, None] * rough, axis=1)[:, :KEPT]

        mean, spread = (np.take_along_axis(x, kept, axis=1)[..., None] for x in (mean, spread))
        masses = np.diff(ndtr((self.ends[kept] - mean) / spread)).clip(1e-300)
        masses *= (1 - background.sum()) / masses.sum(axis=-1, keepdims=True)
        members = np.concatenate([own[:, None], masses + background], axis=1)
        fits = (np.log(members) @ tame[..., None])[..., 0]
        weights = softmax(worth[:, None] * fits - np.c_[cost, self.costs[kept]], axis=1)
        average = (weights[:, None] @ members)[:, 0]
        loss = worth * (tame * np.log(own / average)).sum(axis=1)
        return np.where(loss[:, None] > REJECTED, own, average)
