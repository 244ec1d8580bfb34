"""How often the bootstrap's 95% intervals cover the truth: python -m bench.coverage"""

import argparse

import numpy as np
from scipy.optimize import linear_sum_assignment

import jhmm
from bench.cases import CASES
from bench.timing import describe_machine, print_header, print_row

POINTS = {"small": 300, "skew": 1_000, "shape": 5_000, "sticky": 5_000, "three": 5_000, "paper": 5_000}


def covers(interval, truth):
    return (interval.low <= truth) & (truth <= interval.high)


def trial(case, points, seed, replicates):
    """The shares of transitions, dwell times and densities that are covered, and the first's width."""
    states, y = case.simulate(seed, points)
    fit = jhmm.fit(y, case.num_states)
    order = linear_sum_assignment(
        fit.model.smooth(y).probs.T @ np.eye(case.num_states)[states], maximize=True
    )[1]
    transition = case.transition[np.ix_(order, order)]
    result = jhmm.bootstrap(fit, y, replicates=replicates, seed=seed)
    # Each density is checked at its own state's deciles.
    grid = np.concatenate([np.quantile(y[states == k], np.arange(1, 10) / 10) for k in order])
    own = np.repeat(np.eye(len(order), dtype=bool), 9, axis=0)
    densities = covers(result.densities(grid), np.exp(case.log_densities(grid))[:, order, None])[own]
    return (
        covers(result.transition, transition).mean(),
        covers(result.dwell_times, 1 / (1 - transition.diagonal())).mean(),
        densities.mean(),
        (result.transition.high - result.transition.low).mean(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(POINTS))
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--replicates", type=int, default=200)
    options = parser.parse_args()
    print(describe_machine())
    print(f"{options.seeds} seeds of {options.replicates} replicates; ± is one standard error")
    print_header("case", "points", "transitions", "dwell times", "densities", "mean width for transitions")
    for name in options.cases:
        points = POINTS.get(name, CASES[name].points)
        trials = np.array(
            [trial(CASES[name], points, seed, options.replicates) for seed in range(options.seeds)]
        )
        means, errors = trials.mean(0), trials.std(0) / np.sqrt(options.seeds)
        shares = [f"{mean:.1%} ± {100 * error:.1f}" for mean, error in zip(means[:3], errors, strict=False)]
        print_row(name, f"{points:,}", *shares, f"{means[3]:.3f}")


if __name__ == "__main__":
    main()
