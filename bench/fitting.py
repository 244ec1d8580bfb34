"""Time an EM iteration, a whole default fit and a cold start beside the peers: `python -m bench.fitting`."""

import argparse
import logging
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from scipy.stats import gmean

import jhmm
from bench.accuracy import peer
from bench.cases import CASES, HARDER
from bench.interfaces import gaussian_models
from bench.speed import SHAPES
from bench.timing import describe_machine, print_header, print_row, seconds
from jhmm.fitting import prepare, step
from jhmm.inference import hints

DATA = """
import numpy as np
rng = np.random.default_rng(0)
y = rng.normal(2.0 * (np.cumsum(rng.random(1000) < 0.05) % 3))[:, None]
"""
COLD_STARTS = {
    "jhmm": "import jhmm; jhmm.fit(y, 3).model.smooth(y)",
    "dynamax": """
import jax
from dynamax.hidden_markov_model import GaussianHMM
model, y = GaussianHMM(3, 1), jax.numpy.asarray(y)
params, properties = model.initialize(jax.random.PRNGKey(0), method="kmeans", emissions=y)
params, _ = model.fit_em(params, properties, y, num_iters=50, verbose=False)
jax.block_until_ready(model.smoother(params, y))
""",
}


def in_a_loop(iterate, parameters, data, jit=jax.jit, count=8):
    """Seconds an iteration, inside one compiled loop, as a fit runs it."""
    loop = jit(lambda start, data: jax.lax.fori_loop(0, count, lambda _, x: iterate(x, data), start))
    return seconds(partial(loop, parameters, data))[0] / count


def em_iteration(batch, length, states):
    """Seconds for our Gaussian and learned models, and for the faster peer's Gaussian."""
    gaussian, hmmlearn, dynamax, params = gaussian_models(np.random.default_rng(0), states, 1)
    hidden, rows = gaussian.sample(0, batch * length)
    rows = rows.astype(float)
    y = rows.reshape(batch, length, 1)
    emissions = jhmm.emissions.from_weights(rows[:20_000], np.eye(states)[hidden[:20_000]])
    learned = jhmm.HMM(gaussian.initial, gaussian.transition, emissions)
    problems = [jax.device_put(prepare(model, y)[:2]) for model in (gaussian, learned)]
    np.testing.assert_allclose(step(*problems[0])[1], hmmlearn.score(rows, [length] * batch), rtol=1e-3)

    def our_step(parameters, problem):
        return step(parameters, problem)[0]

    _, properties = dynamax.initialize()
    state = dynamax.initialize_m_step_state(params, properties)

    def dynamax_step(params, y):
        statistics, _ = jax.vmap(partial(dynamax.e_step, params))(y)
        return dynamax.m_step(params, properties, statistics, state)[0]

    hmmlearn.set_params(n_iter=3, tol=-np.inf, init_params="")
    others = (
        in_a_loop(dynamax_step, params, jax.device_put(y)),
        seconds(partial(hmmlearn.fit, rows, [length] * batch))[0] / 3,
    )
    return *(in_a_loop(our_step, *problem, hints.jit) for problem in problems), min(others)


def print_iterations():
    print_header("one EM iteration: B, T, K", "Gaussian", "learned")
    ratios = []
    for shape in SHAPES:
        *ours, best = em_iteration(*shape)
        ratios.append(best / np.array(ours))
        cells = (f"{own / shape[0] / shape[1] * 1e9:.0f} ns, {best / own:.1f}x" for own in ours)
        print_row(", ".join(map(str, shape)), *cells)
    print_row("geometric mean", *(f"{x:.1f}x" for x in gmean(ratios)))


def print_fits():
    print_header("whole fit", "points", "ours", "three starts of GMMHMM", "ratio")
    cases = [(name, CASES[name]) for name in ("small", "skew", "five", "sticky", "three")]
    cases += [("four_channels", replace(HARDER["four_channels"], points=n)) for n in (300, 3000, 50_000)]
    for name, case in cases:
        y, size = case.simulate(0)[1], len(case.transition)
        own, _ = seconds(lambda y=y, size=size: jhmm.fit(y, size).model)
        other = elapsed(partial(peer, y, size, mixture=True))
        print_row(name, f"{len(y):,}", f"{own:.2f} s", f"{other:.2f} s", f"{other / own:.1f}x")


def print_cold_starts():
    print_header("new process, 1,000 points", "import, fit and smooth")
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for name, script in COLD_STARTS.items():
        run = partial(subprocess.run, [sys.executable, "-c", DATA + script], env=environment, check=True)
        print_row(name, f"{min(elapsed(run) for _ in range(2)):.1f} s")


def elapsed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parts = {"iteration": print_iterations, "fit": print_fits, "cold": print_cold_starts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    print(describe_machine())
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
