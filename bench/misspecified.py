"""The share of steps decoded rightly in series that are no HMM: `python -m bench.misspecified`.

Each series has true states, and something else that a likelihood would rather spend them on.
"""

import argparse
import logging
import warnings

import numpy as np
from scipy import signal, stats

from bench.accuracy import FITTERS
from bench.cases import Case, sticky
from bench.real import agreement
from bench.timing import describe_machine, print_header, print_row

LENGTH = 4000
TIME = np.arange(LENGTH)
SPEEDS = Case(sticky(2, 0.93), [stats.gamma(2, scale=scale) for scale in (0.3, 1.1)], LENGTH)
LEVELS = Case(sticky(3, 0.95), [stats.laplace(mean) for mean in (0, 3, 9)], LENGTH)
PAIRS = Case(sticky(2, 0.96), [stats.multivariate_normal([mean, -mean]) for mean in (0, 1.3)], LENGTH)
QUICK = Case(sticky(2, 0.6), [stats.multivariate_normal([mean, mean]) for mean in (0, 3)], LENGTH)
BURSTS = Case(np.array([[0.98, 0.02], [0.5, 0.5]]), [stats.norm(mean, 0.3) for mean in (0, 5)], LENGTH)
SPREADS = Case(sticky(2, 0.985), [stats.norm(0, scale) for scale in (1, 2.5)], LENGTH)
MARKET = Case(
    sticky(2, 0.98), [stats.multivariate_t(shape=v * (np.eye(6) + 0.5), df=4) for v in (1, 3)], LENGTH
)


def swings(rng, correlation, *channels):
    """An autoregression of unit variance."""
    shocks = rng.normal(0, np.sqrt(1 - correlation**2), (LENGTH, *channels))
    return signal.lfilter([1], [1, -correlation], shocks, axis=0)


def lagged(y):
    """A slow response to the values."""
    return signal.lfilter([0.1], [1, -0.9], y)


SERIES = {
    "beside a temperature": (SPEEDS, lambda y, rng: np.c_[y, rng.normal(swings(rng, 0.99), 0.2)]),
    "beside a heading": (SPEEDS, lambda y, rng: np.c_[y, rng.normal(0, 0.15, LENGTH).cumsum() % 6.28]),
    "beside a position": (SPEEDS, lambda y, rng: np.c_[y, rng.normal(size=(LENGTH, 2)).cumsum(axis=0)]),
    "beside the time and hour": (SPEEDS, lambda y, rng: np.c_[y, TIME, TIME // 6 % 24]),
    "beside the year": (SPEEDS, lambda y, rng: np.c_[y, 2010 + TIME // 730]),
    "beside day and night": (SPEEDS, lambda y, rng: np.c_[y, TIME % 144 < 60]),
    "beside a copy in other units": (LEVELS, lambda y, rng: np.c_[y, np.round(32 + 1.8 * y, 1)]),
    "filtered, beside the time": (LEVELS, lambda y, rng: np.c_[signal.lfilter([0.6], [1, -0.4], y), TIME]),
    "every other value held over": (SPEEDS, lambda y, rng: y[TIME // 2 * 2]),
    "beside a drift that lags the states": (SPEEDS, lambda y, rng: np.c_[y, lagged(y) + swings(rng, 0.97)]),
    "three states beside two drifts": (LEVELS, lambda y, rng: np.c_[y, swings(rng, 0.98, 2)]),
    "quick states under a drift": (QUICK, lambda y, rng: y + 0.7 * swings(rng, 0.995, 2)),
    "bursts in smooth noise": (BURSTS, lambda y, rng: y[:, None] + swings(rng, 0.75, 3)),
    "spread of an autoregression": (SPREADS, lambda y, rng: signal.lfilter([1], [1, -0.85], y)),
    "outliers in every channel": (PAIRS, lambda y, rng: y * np.where(rng.random((LENGTH, 1)) < 0.05, 10, 1)),
    "outliers in brief runs": (
        PAIRS,
        lambda y, rng: y + 10 * np.repeat(rng.random((LENGTH // 2, 1)) < 0.03, 2, 0),
    ),
    "a curve between channels": (PAIRS, lambda y, rng: np.c_[y[:, 0], y[:, 1] + 2 * (y[:, 0] - 0.65) ** 2]),
    "fat tails that six assets share": (MARKET, lambda y, rng: y),
}


def accuracy(name, fitter, seed):
    case, spoil = SERIES[name]
    states, y = case.simulate(seed)
    y = spoil(y, np.random.default_rng([seed, 2]))
    fitted = FITTERS[fitter](y, case.num_states)
    return agreement(states, fitted.smooth(y).argmax(axis=1))[0] if fitted else np.nan


def describe(shares):
    """The median over seeds and, in brackets, the worst."""
    failures = np.isnan(shares).sum()
    return f"{np.nanmedian(shares):.0%} ({np.nanmin(shares):.0%})" + f", {failures} failed" * bool(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitters", nargs="+", choices=FITTERS, default=["jhmm", "gaussian"])
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="sklearn")
    print(describe_machine())
    print_header("series", *options.fitters)
    for name in SERIES:
        shares = (
            [accuracy(name, fitter, seed) for seed in range(options.seeds)] for fitter in options.fitters
        )
        print_row(name, *map(describe, shares))


if __name__ == "__main__":
    main()
