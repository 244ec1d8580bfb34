"""Time what users call, through each interface, on random shapes: `python -m bench.interfaces`.

A ratio is the reference's time over ours. The reference is the faster of hmmlearn and dynamax where they do
the job, and otherwise `jhmm.smooth` on ready log emissions of the same shape. Compilation is shown apart.
Run it on an idle machine: the peers' BLAS threads slow down greatly when they must wait for a core.
"""

import argparse
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from dynamax.hidden_markov_model import GaussianHMM as DynamaxHMM
from hmmlearn.hmm import GMMHMM, GaussianHMM

import jhmm
from bench.engines import check_agreement, draw
from bench.timing import describe_machine, print_header, print_row, seconds

HMMLEARN_SCRIPT = """
import sys, pandas, pickle
from hmmlearn.hmm import GMMHMM
x = pandas.read_csv(sys.argv[2]).to_numpy()
if sys.argv[1] == "fit":
    fits = [GMMHMM(3, 3, n_iter=100, random_state=s, implementation="scaling").fit(x) for s in range(3)]
    pickle.dump(max(fits, key=lambda m: m.score(x)), open(sys.argv[3], "wb"))
else:
    model = pickle.load(open(sys.argv[3], "rb"))
    pandas.DataFrame(model.predict_proba(x), model.predict(x)).to_csv(sys.stdout, float_format="%.6g")
"""


def reference_seconds(name, call):
    """hmmlearn compiles nothing, so one slow call is enough."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    first = time.perf_counter() - start
    return first if "hmmlearn" in name and first > 0.3 else seconds(call, 0.1)[0]


def report(call, shape, ours, references):
    own, compiling = seconds(ours, 0.1)
    best, name = min((reference_seconds(name, call), name) for name, call in references.items())
    cells = f"{1e3 * own:.3g}", name, f"{1e3 * best:.3g}", f"{best / own:.2g}", f"{max(compiling, 0):.1f}"
    print_row(
        call, shape, *(np.format_float_positional(float(c), trim="-") if "e+" in c else c for c in cells)
    )


def array_function(batch, length, states):
    arrays = jax.device_put(draw(batch, length, states, dtype=jax.dtypes.canonicalize_dtype(float)))
    return {"array function": partial(jhmm.smooth, *arrays)}


def random_shapes(rng, count, budget):
    """B, T, K and D, with the number of steps rising from one shape to the next."""
    for least, most in itertools.pairwise(np.geomspace(50, budget / 50, count + 1)):
        while True:
            shape = np.exp(rng.uniform(np.log([1, 50, 2, 1]), np.log([1e4, 1e7, 128, 20]))).round()
            batch, length, states, channels = map(int, shape)
            batch = batch if rng.random() < 0.6 else 1
            if least <= batch * length <= min(most, budget / (states * (states + 4 * channels))):
                yield [batch, length, states, channels]
                break


def gaussian_models(rng, states, channels):
    """One model in each library."""
    initial, transition, _ = draw(1, 1, states, dtype=np.float64)
    mean, roots = 2 * rng.normal(size=(states, channels)), rng.normal(size=(states, channels, 3 * channels))
    covariance = roots @ roots.swapaxes(1, 2) / (3 * channels)
    peer = GaussianHMM(states, "full", implementation="scaling")
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = initial, transition, mean, covariance
    other = DynamaxHMM(states, channels)
    names = "initial_probs", "transition_matrix", "emission_means", "emission_covariances"
    given = dict(zip(names, jax.device_put((initial, transition, mean, covariance)), strict=True))
    params, _ = other.initialize(**given)
    return jhmm.HMM(initial, transition, jhmm.emissions.Gaussian(mean, covariance)), peer, other, params


def model_methods(rng, shape):
    batch, length, states, channels = shape
    model, peer, other, params = gaussian_models(rng, states, channels)
    rows, lengths = model.sample(0, batch * length)[1].astype(float), [length] * batch
    y = rows.reshape(batch, length, channels)
    jobs = {
        "smooth": (
            lambda y: model.smooth(y).probs,
            peer.predict_proba,
            lambda *x: other.smoother(*x).smoothed_probs,
        ),
        "likelihood": (model.log_likelihood, peer.score, other.marginal_log_prob),
        "viterbi": (lambda y: model.viterbi(y).states, peer.predict, other.most_likely_states),
    }
    for job in "smooth", rng.choice(["likelihood", "viterbi"]):
        ours, hmmlearn, dynamax = jobs[job]
        references = {
            "hmmlearn": partial(hmmlearn, rows, lengths),
            "dynamax": partial(jax.jit(jax.vmap(dynamax, (None, 0))), params, y),
        }
        check_agreement(job, ours(y), references["hmmlearn"]())
        report(f"model {job}, NumPy", shape, partial(ours, y), references)
        if job == "smooth" and batch == 1:
            report("model smooth, DataFrame", shape, partial(ours, pd.DataFrame(rows)), references)
    if batch > 1:
        ragged = np.split(rows, np.sort(rng.choice(np.arange(1, len(rows)), batch - 1, replace=False)))
        references = {"hmmlearn": partial(peer.predict_proba, rows, [len(y) for y in ragged])}
        report("model smooth, ragged list", shape, partial(model.smooth, ragged), references)


def prediction(rng):
    model, peer, _, _ = gaussian_models(rng, 3, 1)
    y = model.sample(0, 10_000)[1]
    for length in 1, 100:
        update = partial(model.update, model.start(), y[:length])
        report("update", [1, length, 3, 1], update, array_function(1, length, 3))
    shape, reference = [1, len(y), 3, 1], array_function(1, len(y), 3)
    report("sample", shape, partial(model.sample, 0, len(y)), {"hmmlearn": partial(peer.sample, len(y))})
    report("forecast and quantile", shape, lambda: model.forecast(y, 10).quantile(0.9), reference)
    report("residuals", shape, partial(model.residuals, y), reference)
    report("smooth at lag 10", shape, partial(model.smooth, y, lag=10), reference)


def three_levels(length):
    emissions = jhmm.emissions.Gaussian([-2.0, 0.0, 3.0], [1.0, 0.5, 2.0])
    return jhmm.HMM(np.full(3, 1 / 3), 0.85 * np.eye(3) + 0.05, emissions).sample(0, length)[1].astype(float)


def fitting(length):
    y, shape = three_levels(length), [1, length, 3, 1]
    peers = [GMMHMM(3, 3, n_iter=100, random_state=seed, implementation="scaling") for seed in range(3)]

    def restarts():
        return [GMMHMM(**peer.get_params()).fit(y) for peer in peers]

    def by_bic():
        return [
            GaussianHMM(k, n_iter=100, random_state=0, implementation="scaling").fit(y).bic(y) for k in (2, 3)
        ]

    report("fit", shape, lambda: jhmm.fit(y, 3).model, {"hmmlearn, 3 mixtures": restarts})
    ours, peer, reference = jhmm.sklearn.HMM(3).fit(y), peers[0].fit(y), array_function(1, length, 3)
    for rows in y[:100], three_levels(200_000):
        references = {"hmmlearn mixture": partial(peer.predict_proba, rows)}
        report("sklearn predict_proba", [1, len(rows), 3, 1], partial(ours.predict_proba, rows), references)
    for method in "paper", "stable", "least_squares":
        estimate = partial(jhmm.spectral.estimate, y, 3, method=method)
        report(f"spectral {method}", shape, lambda estimate=estimate: estimate().transition, reference)
    start = jhmm.spectral.estimate(y, 3).to_model()
    for method in "em", "gradient":
        refine = partial(jhmm.refine, start, y, method=method)
        references = {"hmmlearn mixture": lambda: GMMHMM(**peer.get_params()).fit(y)}
        report(f"refine by {method}", shape, lambda refine=refine: refine().model, references)
    report(
        "select_states 2 or 3", shape, lambda: jhmm.select_states(y, [2, 3]).best, {"hmmlearn BIC": by_bic}
    )
    report(
        "bootstrap 50",
        shape,
        lambda: str(jhmm.bootstrap(ours.fit_, y, replicates=50)),
        array_function(50, length, 3),
    )


def command_line(length):
    """New processes; the first fills the compilation cache that the second uses."""
    with tempfile.TemporaryDirectory() as folder:
        data, model, pickled = (str(Path(folder, name)) for name in ("data.csv", "model", "pickled"))
        pd.DataFrame({"y": three_levels(length)[:, 0]}).to_csv(data, index=False)
        environment = os.environ | {"XDG_CACHE_HOME": folder}

        def process(*arguments):
            command = [sys.executable, *arguments]
            return lambda: subprocess.run(command, env=environment, check=True, capture_output=True).stdout

        for name, arguments in ("fit", [data, "--states", "3", "--output", model]), ("decode", [model, data]):
            references = {"pandas and hmmlearn": process("-c", HMMLEARN_SCRIPT, name, data, pickled)}
            report(f"jhmm {name}", [1, length, 3, 1], process("-m", "jhmm.cli", name, *arguments), references)


def main():
    parts = "methods", "prediction", "fitting", "cli"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shapes", type=int, default=5, help="how many random shapes")
    parser.add_argument("--budget", type=float, default=1e8, help="the most B T K (K + 4 D) of a shape")
    parser.add_argument("--length", type=int, default=1000, help="the steps to fit")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--x64", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.x64)
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    rng = np.random.default_rng(options.seed)
    print(describe_machine())
    print_header("call", "B, T, K, D", "ms", "reference", "its ms", "ratio", "compiling, s")
    if "methods" in options.only:
        for shape in list(random_shapes(rng, options.shapes, options.budget)):
            model_methods(rng, shape)
    if "prediction" in options.only:
        prediction(rng)
    if "fitting" in options.only:
        fitting(options.length)
    if "cli" in options.only:
        command_line(options.length)


if __name__ == "__main__":
    main()
