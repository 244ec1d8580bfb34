"""Reproduce the published results of the spectral method and its successors: python -m bench.paper"""

import argparse
import functools
import warnings

import numpy as np
from scipy.optimize import linear_sum_assignment

import jhmm
from bench.cases import CASES, step_errors
from bench.timing import describe_machine, print_header, print_row
from jhmm.bases import Histogram
from jhmm.spectral import estimate

PAPER = CASES["paper"]
METHODS = ("paper", "stable", "least_squares")
SIZES = {30_000: 13, 40_000: 14, 50_000: 17, 60_000: 19, 70_000: 20, 80_000: 22}
PUBLISHED = {
    "paper": (0.192, 0.201, 0.197, 0.168, 0.157, 0.145),
    "least_squares": (0.099, 0.105, 0.104, 0.096, 0.086, 0.085),
}
FLOOR = 1e-4  # the paper does not say what becomes of negative densities and of zeros in Q


def plug_in(found, y):
    """The arguments of `jhmm.smooth` straight from an estimate, with no smoothing of its densities."""
    transition = np.maximum(found.transition, FLOOR)
    transition /= transition.sum(1, keepdims=True)
    return found.stationary, transition, np.log(np.maximum(found.densities(y), FLOOR))


def plug_in_probs(found, y):
    return jhmm.smooth(*plug_in(found, y)).probs


def true_coefficients(case, basis):
    points, weights = basis.quadrature(20_000)
    return basis(points).T @ (np.exp(case.log_densities(points)) * weights[:, None])


def parameter_errors(case, found):
    """maxₓ ‖Ô(·, x) - O(·, x)‖₂, ‖Q̂ - Q‖_F, ‖π̂ - π‖₂ and Σₓ ‖f̂ₓ - fₓ‖₁, with the states matched."""
    true = true_coefficients(case, found.basis)
    distances = np.linalg.norm(true[:, :, None] - found.coefficients[:, None], axis=0)
    rows, order = linear_sum_assignment(distances)
    points, weights = found.basis.quadrature(20_000)
    densities = np.maximum(found.densities(points), FLOOR)[:, order]
    return (
        distances[rows, order].max(),
        np.linalg.norm(found.transition[np.ix_(order, order)] - case.transition),
        np.linalg.norm(found.stationary[order] - case.stationary),
        (weights @ np.abs(densities - np.exp(case.log_densities(points)))).sum(),
    )


def figures(values, digits=3):
    return [f"{value:.{digits}f}" for value in values]


def table(runs):
    """The paper's experiment: the largest, over 100,000 fresh steps, of the mean error over runs."""
    runs, errors = runs or 20, {}
    for seed in range(runs):
        series = PAPER.simulate(seed, max(SIZES) + 100_000)[1]
        for column, (points, size) in enumerate(SIZES.items()):
            y, fresh = series[:points], series[points : points + 100_000]
            found = {method: estimate(y, 2, Histogram(size), method=method, seed=seed) for method in METHODS}
            probs = {method: plug_in_probs(result, fresh) for method, result in found.items()}
            probs["least_squares, to_model"] = found["least_squares"].to_model().smooth(fresh).probs
            probs["jhmm.fit"] = jhmm.fit(y, 2).model.smooth(fresh).probs
            true = PAPER.smooth(fresh)
            for name, estimated in probs.items():
                errors.setdefault(name, np.zeros((len(SIZES), 100_000)))[column] += step_errors(
                    true, estimated
                )
    print_header("p", *(f"{points:,}" for points in SIZES))
    print_row("M", *SIZES.values())
    for name, total in errors.items():
        if name in PUBLISHED:
            print_row(f"{name}, published", *figures(PUBLISHED[name]))
        print_row(name, *figures(total.max(1) / runs))
    print_header("mean over steps", *(f"{points:,}" for points in SIZES))
    for name, total in errors.items():
        print_row(name, *figures(total.mean(1) / runs))


def least_squares(runs):
    """The least-squares paper's experiment: the median error of the coefficients in 20 bins."""
    case, runs, errors = CASES["sticky"], runs or 200, []
    for seed in range(runs):
        moments = jhmm.spectral.moments(case.simulate(seed)[1], Histogram(20))
        errors.append([parameter_errors(case, estimate(moments, 2, method=m, seed=seed))[0] for m in METHODS])
    print_header("runs", *METHODS)
    print_row("40, published", 0.105, "", 0.047)
    for count in sorted({min(40, runs), runs}):
        print_row(count, *figures(np.median(errors[:count], axis=0)))


def lehericy(runs):
    """Three overlapping states, on which Algorithm 1 fails: the median smoothing error."""
    case = CASES["lehericy"]
    series = [case.simulate(seed)[1] for seed in range(runs or 20)]
    print_header("lehericy", *METHODS)
    for name, basis in {"20 bins, plug-in": Histogram(20), "20 bins": Histogram(20), "default": None}.items():
        errors = np.empty((len(series), len(METHODS)))
        for seed, column in np.ndindex(errors.shape):
            found = estimate(series[seed], 3, basis, method=METHODS[column], seed=seed)
            if "plug-in" in name:
                errors[seed, column] = case.error(functools.partial(plug_in_probs, found), seed)
            else:
                errors[seed, column] = case.error(lambda y, f=found: f.to_model().smooth(y).probs, seed)
        print_row(name, *figures(np.median(errors, axis=0)))


def rate(runs):
    """At fixed M the parameters' error should fall as p^(-1/2)."""
    sizes, errors = [10_000, 40_000, 160_000, 640_000], []
    for seed in range(runs or 40):
        y = PAPER.simulate(seed, sizes[-1])[1]
        found = [[estimate(y[:p], 2, Histogram(13), method=m, seed=seed) for p in sizes] for m in METHODS]
        errors.append([[parameter_errors(PAPER, result)[:2] for result in row] for row in found])
    print_header("median error, M = 13", *(f"p = {p:,}" for p in sizes), "exponent")
    for method, medians in zip(METHODS, np.median(errors, axis=0), strict=True):
        for name, row in zip("OQ", medians.T, strict=True):
            print_row(
                f"{method}, {name}", *figures(row, 4), f"{np.polyfit(np.log(sizes), np.log(row), 1)[0]:.2f}"
            )


def theorem(runs):
    """Theorem 2.4: the error follows the parameters' error, and does not grow with the sequence."""
    lengths, rows, every = [100, 1_000, 10_000, 100_000], {}, []
    for seed in range(runs or 20):
        y, fresh = PAPER.simulate(seed, 240_000)[1], PAPER.fresh(seed, lengths[-1])
        truth = [PAPER.smooth(fresh[:length]) for length in lengths]
        for points, size in {15_000: 10, 60_000: 19, 240_000: 30}.items():
            found = estimate(y[:points], 2, Histogram(size), method="paper", seed=seed)
            errors = [step_errors(true, plug_in_probs(found, fresh[: len(true)])).mean() for true in truth]
            every.append([sum(parameter_errors(PAPER, found)[1:]), *errors])
            rows.setdefault(f"{points:,} | {size}", []).append(every[-1])
    print_header("p", "M", "parameters' error", *(f"n = {length:,}" for length in lengths))
    for name, values in rows.items():
        print_row(name, *figures(np.mean(values, axis=0)))
    parameters, *_, smoothing = np.transpose(every)
    ratios, correlation = smoothing / parameters, np.corrcoef(parameters, smoothing)[0, 1]
    print(f"\ncorrelation over fits {correlation:.2f}; ratio from {ratios.min():.2f} to {ratios.max():.2f}")


def bounds(runs):
    """Propositions 2.1 and 2.2 beside the real error, both as sums of absolute differences."""
    rows = {"filtering": [], "smoothing": []}
    for seed in range(runs or 20):
        found = estimate(PAPER.simulate(seed)[1], 2, Histogram(19), method="least_squares", seed=seed)
        y = PAPER.fresh(seed)
        pair = (PAPER.stationary, PAPER.transition, PAPER.log_densities(y)), plug_in(found, y)
        for name, run in zip(rows, (jhmm.filter, jhmm.smooth), strict=True):
            error = np.abs(np.subtract(*(run(*triple).probs for triple in pair))).sum(1)
            bound = getattr(jhmm.bounds, name)(*pair)
            rows[name].append(
                [np.median(error), np.median(bound), bound.min(), (bound / (error + 1e-12)).min()]
            )
    print_header("", "median error", "median bound", "least bound", "least bound / error")
    for name, values in rows.items():
        print_row(name, *(f"{x:.3g}" for x in (*np.median(values, axis=0)[:2], *np.min(values, axis=0)[2:])))


def main():
    parts = {part.__name__: part for part in (table, least_squares, lehericy, rate, theorem, bounds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--runs", type=int, help="instead of each part's own number")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "the data cannot identify")  # such runs are scored like the rest
    print(describe_machine())
    for name in options.parts:
        print(f"\n## {parts[name].__doc__}")
        parts[name](options.runs)


if __name__ == "__main__":
    main()
