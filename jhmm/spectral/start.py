"""Spectral starts for EM, computed on the host with nothing to compile."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jhmm.spectral import algebra
from jhmm.transitions import stationary

LEVELS = 256  # ranks are rounded to this many values, so that features are read from a table
MAX_WINDOWS = 100_000
MAX_PRODUCTS = 2e9  # windows times features squared


class Start(NamedTuple):
    """A guess to start EM from: fit each state's density to the steps, with these weights."""

    transition: np.ndarray  # (K, K), positive
    weights: list[np.ndarray]  # (T_i, K) for each sequence: P(state | that step alone), positive


def spectral_start(
    sequences: Sequence[np.ndarray], num_states: int, *, size: int | None = None, seed: int = 0
) -> Start:
    """The stable spectral estimate for any data: `sequences` of shape (T_i, D), NaN where missing.

    The features are a constant, `size` - 1 cosines of each channel's ranks, and the product of each two
    channels' first cosines. The result is always finite and valid, whether or not the data identifies K
    states.
    """
    K, lengths = num_states, [len(sequence) for sequence in sequences]
    levels = np.stack([_levels(column) for column in np.concatenate(sequences).T], axis=1)
    size = size or 2 + max(2, K // levels.shape[1])
    table = np.cos(np.pi * np.outer((np.arange(LEVELS + 1) + 0.5) / LEVELS, np.arange(1, max(size, 2))))
    table[LEVELS] = 0  # a missing value
    width = _features(levels[:0], table).shape[1]
    limit = int(min(MAX_WINDOWS, MAX_PRODUCTS / max(width**2, K**3)))
    starts = _windows(np.repeat(np.arange(len(lengths)), lengths), (levels < LEVELS).any(1), limit)

    found = min(K, width) if len(starts) else 1
    transition, weights = np.ones((1, 1)), np.ones((len(levels), 1))
    if found > 1:
        transition, slopes = _estimate([_features(levels[starts + k], table) for k in range(3)], found, seed)
        blocks = np.array_split(levels, -(-len(levels) * width // 2**20))
        weights = np.concatenate([_features(block, table) @ slopes for block in blocks])
    # With fewer features than states, the last states are copies for EM to pull apart.
    parent = np.arange(K) % found
    weights = _normalise(np.clip(weights[:, parent], 0.02 / K, 1))
    transition = 0.9 * _normalise(transition[parent][:, parent]) + 0.1 / K
    return Start(transition, np.split(weights, np.cumsum(lengths)[:-1]))


def _normalise(rows: np.ndarray) -> np.ndarray:
    return rows / rows.sum(1, keepdims=True)


def _levels(column: np.ndarray) -> np.ndarray:
    """Mid-ranks rounded to 0 .. LEVELS - 1, and LEVELS where missing."""
    seen = ~np.isnan(column)
    levels = np.full(len(column), LEVELS)
    _, index, counts = np.unique(column[seen], return_inverse=True, return_counts=True)
    levels[seen] = ((np.cumsum(counts) - counts / 2) * LEVELS / max(len(index), 1)).astype(int)[index]
    return levels


def _features(levels: np.ndarray, table: np.ndarray) -> np.ndarray:
    cosines = table[levels]
    left, right = np.triu_indices(levels.shape[1], 1)
    flat = cosines.reshape(len(levels), levels.shape[1] * table.shape[1])
    return np.hstack([np.ones((len(levels), 1)), flat, cosines[:, left, 0] * cosines[:, right, 0]])


def _windows(owner: np.ndarray, seen: np.ndarray, limit: int) -> np.ndarray:
    """Where up to `limit` windows start, evenly spread, each seen throughout and within one sequence."""
    starts = np.flatnonzero(seen[:-2] & seen[1:-1] & seen[2:] & (owner[:-2] == owner[2:]))
    return starts if len(starts) <= limit else starts[np.linspace(0, len(starts) - 1, limit).astype(int)]


def _estimate(views: list[np.ndarray], num_states: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The transition matrix, and S (M, K) such that φ(y) S estimates P(state | y)."""
    first, count = views[0], len(views[0])
    pairs = algebra.Pairs(np.float64(count), first.mean(0), *(first.T @ view / count for view in views))

    def project(W: np.ndarray) -> np.ndarray:
        a, b, c = (view @ W for view in views)
        return np.stack([(b * column[:, None]).T @ c for column in a.T]) / count

    draws = np.random.default_rng(seed).standard_normal(algebra.draws_shape(num_states))
    coefficients, transition, _ = algebra.stable(pairs, project, draws, np.eye(1, first.shape[1])[0])
    white, _ = algebra.whitening(pairs)
    shares = np.maximum(stationary(transition), 0.2 / num_states)
    return transition, white @ white.T @ coefficients * shares
