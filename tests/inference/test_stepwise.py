"""Short batches, which a CPU takes a step at a time."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jhmm
from tests.inference.reference import by_logarithms, draw, path_log_prob

SHAPE = 3, 45, 3
JOBS = {
    "filter": jhmm.filter,
    "viterbi": jhmm.viterbi,
    "gradient": jax.grad(lambda *x: jhmm.log_likelihood(*x).sum(), (1, 2)),
}


@pytest.fixture(scope="module")
def programs():
    arrays = draw(0, *SHAPE)
    return {name: jax.jit(job).lower(*arrays).compile() for name, job in JOBS.items()}


@pytest.mark.parametrize("chain", ["dense", "sticky", "sparse", "frozen"])
def test_against_logarithms(programs, chain):
    for seed, spread in enumerate([0.3, 3, 30]):
        initial, transition, logs = arrays = draw(seed, *SHAPE, chain, spread=spread)
        filtered, path, (pairs, smoothed) = jax.device_get([run(*arrays) for run in programs.values()])
        expected = [by_logarithms(law, transition, x) for law, x in zip(initial, logs, strict=True)]
        for b, own in enumerate(expected):
            assert_allclose(filtered.log_likelihood[b], own.log_likelihood, rtol=1e-6, atol=1e-5)
            assert_allclose([filtered.probs[b], smoothed[b]], [own.filtered, own.smoothed], atol=2e-5)
            score = path_log_prob(initial[b], transition, logs[b], path.states[b])
            assert_allclose([score, path.log_prob[b]], own.best, rtol=1e-6, atol=1e-5)
        assert_allclose(pairs * transition, sum(own.counts for own in expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("chain", ["dense", "sparse"])
@pytest.mark.parametrize(("value", "slope"), [(np.nan, np.nan), (-np.inf, 0)])
def test_a_failure_stays_in_its_sequence(programs, chain, value, slope):
    initial, transition, logs = draw(0, *SHAPE, chain)
    clean = np.asarray(programs["filter"](initial, transition, logs).probs)
    for step in (0, 2, 44):
        spoilt = logs.copy()
        spoilt[1, step] = value
        filtered, path, gradient = jax.device_get(
            [run(initial, transition, spoilt) for run in programs.values()]
        )
        assert_array_equal([filtered.log_likelihood[1], path.log_prob[1]], value)
        assert np.isnan(filtered.probs[1]).all() and (path.states[1] == -1).all()
        assert_array_equal(gradient[1][1], slope)
        assert_array_equal(filtered.probs[::2], clean[::2])


def test_equal_terms_do_not_add_up_their_rounding():
    logs = np.full((1500, 2), -0.7, np.float32)
    total = jhmm.log_likelihood([0.5, 0.5], np.full((2, 2), 0.5), logs)
    assert_allclose(total, logs[:, 0].sum(dtype=float), rtol=2e-7)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU runs programs in place")
def test_programs_are_small_enough_to_run_on_the_calling_thread(programs):
    assert all(program.cost_analysis()["flops"] < 1000 for program in programs.values())
