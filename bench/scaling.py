"""How time and memory grow with the data, through model methods on Linux: `python -m bench.scaling`."""

import argparse
import ctypes
import itertools
import re
from functools import partial
from pathlib import Path

import numpy as np

import jhmm
from bench.interfaces import gaussian_models, learned_model
from bench.timing import describe_machine, print_header, print_row, seconds

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3


def peak_bytes(call):
    """How far the process's resident size rises during the call."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    libc = ctypes.CDLL(None)
    libc.mallopt(TRIM_THRESHOLD, 0)  # from here on freed memory is handed back, which slows every call
    libc.mallopt(MMAP_THRESHOLD, 2**16)
    call()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    call()
    return max(read("VmHWM") - before, 0)


def cases(rng):
    """For each name, a model and a function from rows of data to the call to time."""
    small, wide = gaussian_models(rng, 3, 1)[0], gaussian_models(rng, 12, 2)[0]
    learned = learned_model(small, small.sample(0, 2000)[1])

    def ragged(rows):
        return np.split(rows, np.unique(rng.integers(1, len(rows), len(rows) // 300)))

    return {
        "learned smooth, K = 3": (small, lambda y: partial(learned.smooth, y)),
        "learned log_likelihood, K = 3": (small, lambda y: partial(learned.log_likelihood, y)),
        "learned smooth, ragged list, K = 3": (small, lambda y: partial(learned.smooth, ragged(y))),
        "Gaussian smooth, K = 12, D = 2": (wide, lambda y: partial(wide.smooth, y)),
        "Gaussian viterbi, sequences of 500, K = 12, D = 2": (
            wide,
            lambda y: partial(wide.viterbi, y[: len(y) // 500 * 500].reshape(-1, 500, 2)),
        ),
        "fit, K = 3": (small, lambda y: lambda: jhmm.fit(y, 3).model),
    }


def growth(figures):
    return (
        f"{max(b / a for a, b in itertools.pairwise(figures)):.1f}x" if figures[1:] else "too small to tell"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--least", type=int, default=10_000, help="the fewest steps")
    parser.add_argument("--only", nargs="+", default=[""], help="words, one of which a case's name must hold")
    options = parser.parse_args()
    sizes = [options.least * 10**power for power in range(4)]
    print(describe_machine())
    print_header("call", *(f"{size:,} steps" for size in sizes), "worst growth: time", "memory")
    calls = {}
    for name, (model, prepare) in cases(np.random.default_rng(0)).items():
        if any(word in name for word in options.only):
            rows = model.sample(0, sizes[-1])[1].astype(float)
            calls[name] = [prepare(rows[:size]) for size in sizes]
    times = {name: [seconds(call, 0.1)[0] for call in each] for name, each in calls.items()}
    for name, each in calls.items():
        peaks = [peak_bytes(call) for call in each]
        cells = [f"{1e3 * t:.4g} ms, {peak / 1e6:.0f} MB" for t, peak in zip(times[name], peaks, strict=True)]
        print_row(name, *cells, growth(times[name]), growth([peak for peak in peaks if peak > 5e6]))


if __name__ == "__main__":
    main()
