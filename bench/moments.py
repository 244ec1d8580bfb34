"""Time the moment tensors beside chunked NumPy, and check float32 at length: python -m bench.moments"""

import argparse
import time

import jax.numpy as jnp
import numpy as np

from bench.cases import CASES
from bench.timing import describe_machine, print_header, print_row, seconds
from jhmm import bases, spectral

BASES = {
    "histogram": bases.Histogram(32),
    "haar": bases.Wavelet(5, "haar"),
    "linear": bases.PiecewisePolynomial(16, 1),
    "cubic": bases.PiecewisePolynomial(8, 3),
    "db2": bases.Wavelet(5, "db2"),
    "db4": bases.Wavelet(5, "db4"),
    "cosine": bases.Cosine(32),
}


def with_numpy(y, basis, chunk=2048):
    """L, N, P and M by float32 matrix products, added up in float64."""
    size = basis.size
    totals = [np.zeros((size,) * order) for order in (1, 2, 2, 3)]
    for start in range(0, len(y) - 2, chunk):
        features = basis(y[start : start + chunk + 2]).astype(np.float32)
        a, b, c = features[:-2], features[1:-1], features[2:]
        triple = np.einsum("ta,tb->tab", a, b).reshape(len(a), -1).T @ c
        for total, part in zip(totals, (a.sum(0), a.T @ b, a.T @ c, triple), strict=True):
            total += part.reshape(total.shape)
    return [total / (len(y) - 2) for total in totals]


def difference(found, expected):
    """The largest error of any tensor, relative to its largest entry."""
    pairs = zip((found.L, found.N, found.P, found.M), expected, strict=True)
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)


def speed(y, names):
    print_header("basis, M = 32", "NumPy, s", "jhmm, s", "ratio", "largest difference")
    for name in names:
        basis, start = BASES[name], time.perf_counter()
        expected = with_numpy(y, basis)
        theirs, start = time.perf_counter() - start, time.perf_counter()
        error = difference(spectral.moments(y, basis), expected)
        assert error < 1e-4, f"{name}: the two disagree by {error}"
        ours = time.perf_counter() - start
        if ours < 3:  # otherwise compiling is a small part of it
            ours, _ = seconds(lambda basis=basis: spectral.moments(y, basis))
        print_row(name, f"{theirs:.1f}", f"{ours:.2f}", f"{theirs / ours:.1f}x", f"{error:.0e}")


def stream(period, points):
    """Repeat a short series up to `points`, so that its exact moments are known from one period."""
    basis, repeats = BASES["linear"], points // len(period)
    a, b, c = (basis(np.roll(period, -lag)) for lag in range(3))
    exact = [part / len(period) for part in (a.sum(0), a.T @ b, a.T @ c, np.einsum("ta,tb,tc->abc", a, b, c))]
    y = np.concatenate([np.tile(period, repeats), period[:2]])
    print_header(f"{len(y) - 2:,} windows in float32", "largest relative error")
    print_row("NumPy array", f"{difference(spectral.moments(y, basis), exact):.0e}")
    print_row("JAX array", f"{difference(spectral.moments(jnp.asarray(y), basis), exact):.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10**7)
    parser.add_argument("--bases", nargs="*", choices=list(BASES), default=list(BASES))
    parser.add_argument("--stream", type=int, default=10**8, help="points for the accuracy check; 0 skips it")
    options = parser.parse_args()
    print(describe_machine())
    y = np.resize(CASES["paper"].simulate(0, 100_000)[1].astype(np.float32), options.points)
    if options.bases:
        speed(y, options.bases)
    if options.stream:
        stream(y[:10_000], options.stream)


if __name__ == "__main__":
    main()
