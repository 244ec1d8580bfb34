"""The spectral method on ranks, for any data: starts for EM and the number of states. Nothing is compiled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jhmm.spectral import algebra, choice
from jhmm.transitions import stationary

LEVELS = 256  # ranks are rounded to this many values, so that features are read from a table
MAX_WINDOWS = 100_000
MAX_PRODUCTS = 2e9  # windows times the products formed for each


class Start(NamedTuple):
    """A guess to start EM from: fit each state's density to the steps, with these weights."""

    transition: np.ndarray  # (K, K), positive
    weights: list[np.ndarray]  # (T_i, K) for each sequence: P(state | that step alone), positive


def spectral_start(
    sequences: Sequence[np.ndarray], num_states: int, *, size: int | None = None, seed: int = 0
) -> Start:
    """The stable estimate for `sequences` of shape `(T_i, D)`, with NaN where missing.

    The features are a constant, `size - 1` cosines of each channel's ranks, and the product of each two
    channels' first cosines. The result is always valid, whether or not the data identifies K states.
    """
    K, features = num_states, _Features(sequences, num_states, size)
    views = features.views()
    found = min(K, features.width) if len(views[0]) else 1
    transition, weights = np.ones((1, 1)), np.ones((len(features.levels), 1))
    if found > 1:
        transition, slopes = _estimate(views, found, seed)
        blocks = np.array_split(features.levels, -(-len(weights) * features.width // 2**20))
        weights = np.concatenate([features(block) @ slopes for block in blocks])
    # With fewer features than states, the last states are copies for EM to pull apart.
    parent = np.arange(K) % found
    weights = _normalise(np.clip(weights[:, parent], 0.02 / K, 1))
    transition = 0.9 * _normalise(transition[parent][:, parent]) + 0.1 / K
    return Start(transition, np.split(weights, np.cumsum(features.lengths)[:-1]))


def spectral_rank(sequences: Sequence[np.ndarray], most: int) -> int:
    """How many singular values of N stand above the noise, on features rich enough to show `most` states."""
    pairs = _pairs(_Features(sequences, most + 3, None).views())
    return int(choice.rank(*choice.spectrum(pairs, pairs.N)))


class _Features:
    def __init__(self, sequences: Sequence[np.ndarray], num_states: int, size: int | None) -> None:
        self.lengths = [len(sequence) for sequence in sequences]
        self.levels = np.stack([_levels(column) for column in np.concatenate(sequences).T], axis=1)
        size = max(2, size or 2 + max(2, num_states // self.levels.shape[1]))
        self.table = np.cos(np.pi * np.outer((np.arange(LEVELS + 1) + 0.5) / LEVELS, np.arange(1, size)))
        self.table[LEVELS] = 0  # a missing value
        self.width = self(self.levels[:1]).shape[1]
        self.limit = int(min(MAX_WINDOWS, MAX_PRODUCTS / max(self.width**2, num_states**3)))

    def __call__(self, levels: np.ndarray) -> np.ndarray:
        cosines = self.table[levels]
        left, right = np.triu_indices(levels.shape[1], 1)
        flat = cosines.reshape(len(levels), levels.shape[1] * self.table.shape[1])
        return np.hstack([np.ones((len(levels), 1)), flat, cosines[:, left, 0] * cosines[:, right, 0]])

    def views(self) -> list[np.ndarray]:
        """The features of the three steps of up to `limit` windows, evenly spread over the data."""
        owner, seen = np.repeat(np.arange(len(self.lengths)), self.lengths), self.levels.min(1) < LEVELS
        starts = np.flatnonzero(seen[:-2] & seen[1:-1] & seen[2:] & (owner[:-2] == owner[2:]))
        if len(starts) > self.limit:
            starts = starts[np.linspace(0, len(starts) - 1, self.limit).astype(int)]
        return [self(self.levels[starts + lag]) for lag in range(3)]


def _normalise(rows: np.ndarray) -> np.ndarray:
    return rows / rows.sum(1, keepdims=True)


def _levels(column: np.ndarray) -> np.ndarray:
    """Mid-ranks rounded to 0 .. LEVELS - 1, and LEVELS where missing."""
    seen = ~np.isnan(column)
    levels = np.full(len(column), LEVELS)
    _, index, counts = np.unique(column[seen], return_inverse=True, return_counts=True)
    levels[seen] = ((np.cumsum(counts) - counts / 2) * LEVELS / max(len(index), 1)).astype(int)[index]
    return levels


def _pairs(views: list[np.ndarray]) -> algebra.Pairs:
    first = views[0].T / max(len(views[0]), 1)
    return algebra.Pairs(np.float64(len(views[0])), first.sum(1), *(first @ view for view in views))


def _estimate(views: list[np.ndarray], num_states: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The transition matrix, and S `(M, K)` such that φ(y) S estimates P(state | y)."""
    pairs = _pairs(views)

    def project(W: np.ndarray) -> np.ndarray:
        a, b, c = (view @ W for view in views)
        return np.stack([(b * column[:, None]).T @ c for column in a.T]) / pairs.count

    draws = np.random.default_rng(seed).standard_normal(algebra.draws_shape(num_states))
    coefficients, transition, _ = algebra.stable(pairs, project, draws, np.eye(1, len(pairs.L))[0])
    white, _ = algebra.whitening(pairs)
    shares = np.maximum(stationary(transition), 0.2 / num_states)
    return transition, white @ white.T @ coefficients * shares
