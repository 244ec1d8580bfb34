"""What a channel's own values show of it, before any states are known. Each result is `(D,)`."""

import numpy as np
import scipy

from jhmm.fitting.search import Search

REGULAR, FEW = 0.78, 20  # a counter makes this share of its moves alike, and more than so many
STRETCH, EXACT = 8192, 1e-3  # steps in which a period is sought, and the share of variance that it may leave
STILL = 0.85  # the share of steps without a move from which a channel is a label, and not a measurement
WRAP = 0.9  # of a channel's range
LAGS = 4, 16  # steps within which a filtered jump is over


def moves(search: Search, values: np.ndarray) -> np.ndarray:
    """The changes of some `values (N, D)` into each step, and NaN where a sequence starts."""
    changes = np.diff(values, axis=0, prepend=np.nan)
    changes[search.given.lengths.cumsum()[:-1] % len(values)] = np.nan
    return changes


def clocks(search: Search) -> np.ndarray:
    """Which channels never turn back within a sequence, count in equal steps, or repeat exactly."""
    sequences = search.given.sequences
    rises, falls = (np.concatenate([x - end.accumulate(x) for x in sequences]) for end in (np.fmin, np.fmax))
    counts = np.array([_counts(column[abs(column) > 0]) for column in moves(search, search.rows).T])
    return ~((rises > 0).any(axis=0) & (falls < 0).any(axis=0)) | counts | _periodic(search.rows[:STRETCH])


def held(search: Search) -> np.ndarray:
    """Which channels seldom move at all."""
    changes = moves(search, search.rows)
    return (changes == 0).sum(axis=0) > STILL * np.isfinite(changes).sum(axis=0)


def pace(search: Search) -> np.ndarray:
    """How far each channel moves in a step on average, as a share of its ranks."""
    sizes = abs(moves(search, search.ranks))
    return np.nansum(sizes, axis=0) / (np.isfinite(sizes).sum(axis=0) + 1)


def abruptness(search: Search) -> np.ndarray:
    """How uneven each channel's moves over a few steps are: 1 if they are Gaussian, and more with regimes.

    A move across the whole range is an angle that wraps round, and does not count.
    """
    changes, span = moves(search, search.rows), np.fmax.reduce(search.rows) - np.fmin.reduce(search.rows)
    travelled = np.divide(changes, span, np.zeros_like(changes), where=abs(changes) < WRAP * span).cumsum(0)
    sizes = (abs(travelled[lag:] - travelled[:-lag]) for lag in LAGS)
    ratios = [len(x) * (x**2).sum(axis=0) / (x.sum(axis=0) ** 2 + 1e-30) for x in sizes]
    return np.max(ratios, axis=0) * 2 / np.pi


def _counts(changes: np.ndarray) -> bool:
    return len(changes) > FEW and np.isclose(changes, np.median(changes), rtol=0.01, atol=0).mean() > REGULAR


def _periodic(values: np.ndarray) -> np.ndarray:
    """Whether the mean squared difference rises with the lag and then vanishes, four times or more."""

    def products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.signal.fftconvolve(a, b[::-1], axes=0)[len(a) - 1 :][: len(a) // 4]

    seen = np.isfinite(values).astype(float)
    x = np.nan_to_num(values - np.nansum(values, axis=0) / np.maximum(seen.sum(axis=0), 1))
    x /= abs(x).max(axis=0) + np.finfo(float).tiny
    squares = products(x**2, seen) + products(seen, x**2)
    apart = 1 - 2 * products(x, x) / np.maximum(squares, 1)
    return ((np.maximum.accumulate(apart * (squares > 1)) > 0.5) & (apart < EXACT)).any(axis=0)
