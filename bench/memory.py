"""Peak memory of smoothing and EM over a memory-mapped file: `python -m bench.memory [--points 1e8]`.

Each job runs in a new process, whose peak resident size counts the mapped pages too.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jhmm
from bench.timing import describe_machine, print_header, print_row

STATES, PIECE = 3, 10**6


def truth():
    emissions = jhmm.emissions.Gaussian([-2.0, 0.0, 3.0], [1.0, 0.5, 2.0])
    return jhmm.HMM(np.full(STATES, 1 / STATES), 0.85 * np.eye(STATES) + 0.05, emissions)


def simulate(folder, points):
    with open(folder / "y", "wb") as file:
        for seed, start in enumerate(range(0, points, PIECE)):
            truth().sample(seed, min(PIECE, points - start))[1].astype(np.float32).tofile(file)


def smooth(y, folder):
    out = np.memmap(folder / "probs", np.float32, "w+", shape=(len(y), STATES))
    total = truth().smooth(y, out=out).log_likelihood
    start = max(0, len(y) // 2 - PIECE)
    window = truth().smooth(np.array(y[start : start + 2 * PIECE])).probs
    error = np.abs(out[start : start + 2 * PIECE] - window)[1000:-1000].max()
    return f"log-likelihood {total / len(y):.4f} a step; within {error:.0e} of a window smoothed in memory"


def viterbi(y, folder):
    out = np.memmap(folder / "states", np.int8, "w+", shape=len(y))
    return f"log probability {truth().viterbi(y, out=out).log_prob / len(y):.4f} a step"


def em(y, _):
    start = jhmm.fit(np.array(y[:5000]), STATES).model
    result = jhmm.refine(start, y, adapt=False, max_iterations=2)
    error = np.abs(np.asarray(result.model.transition) - np.asarray(truth().transition)).max()
    return f"{result.iterations} iterations; transitions within {error:.0e} of the truth"


def measure(job, folder):
    start = time.perf_counter()
    outcome = job(np.memmap(folder / "y", np.float32, "r"), folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{peak / 1e9:.2f}", f"{time.perf_counter() - start:.0f}", outcome


def main():
    jobs = {job.__name__: job for job in (smooth, viterbi, em)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=float, default=1e8, help="each takes 17 bytes of temporary files")
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        pool.apply(simulate, (Path(name), int(options.points)))
        print(f"{options.points:,.0f} points, {STATES} states; {describe_machine()}")
        print_header("job", "peak GB", "seconds", "result")
        for job in options.only:
            print_row(job, *pool.apply(measure, (jobs[job], Path(name))))


if __name__ == "__main__":
    main()
