"""Calls from several threads must not hang, as XLA's LAPACK kernels can when given a stack of matrices."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhmm
from jhmm.emissions import Gaussian, from_weights
from jhmm.fitting import prepare, step
from jhmm.transitions import Regression

Y = np.random.default_rng(0).random((100, 2)).astype(np.float32)
SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np
from jhmm.emissions.arrays import solve_positive

matrices = np.tile(np.eye(70, dtype="f"), (20, 3, 1, 1))
def halve(_, x):
    return jax.vmap(solve_positive)(matrices * (2 + 0 * x[..., None]), x)
run = jax.jit(lambda x: jax.lax.fori_loop(0, 20, halve, x))
found = ThreadPoolExecutor(8).map(lambda _: np.asarray(run(np.ones((20, 3, 70)))), range(16))
np.testing.assert_allclose(list(found), 0.5**20, rtol=1e-3)
"""


def ranks(function, *arguments):
    """The ranks of the first operands of a program's LAPACK calls."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    return {shape.count("x") for shape in re.findall(r"@lapack_.*? : \(tensor<([\dx]*)", text)}


pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU calls LAPACK")


def test_the_check_finds_a_stack():
    assert ranks(jnp.linalg.cholesky, np.ones((3, 2, 2))) == {3}


def test_solving_from_many_threads_ends():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=120)


@pytest.mark.parametrize("learned", [True, False])
def test_fitting_hands_lapack_one_matrix_at_a_time(learned):
    emissions = from_weights(Y, Y) if learned else Gaussian(np.eye(2), np.stack([np.eye(2)] * 2))
    regression = Regression(np.ones((1, 2, 2)), np.zeros(1), np.ones(1))
    model = jhmm.HMM([0.5, 0.5], np.full((2, 2), 0.5), emissions, regression=regression)
    parameters, problem, _ = prepare(model, Y, covariates=Y[:, 0])
    replicates = jax.tree.map(lambda x: np.stack([x, x]), parameters)
    assert ranks(jax.vmap(step, (0, None)), replicates, problem) == {2}

    def gradient(emissions):
        params, rebuild = emissions.unconstrained()
        if learned:
            return jax.grad(lambda params: rebuild(params).penalty())(params)
        return jax.grad(lambda c: Gaussian(emissions.mean, c).factor.sum())(emissions.covariance)

    assert ranks(gradient, parameters.emissions) == {2}


@pytest.mark.parametrize("method", ["paper", "least_squares"])
def test_spectral_estimates_under_vmap_do_too(method):
    def estimate(y):
        return jhmm.spectral.estimate(y, 2, jhmm.bases.Cosine(4), method=method)

    assert ranks(jax.vmap(estimate), Y.T) == {2}
