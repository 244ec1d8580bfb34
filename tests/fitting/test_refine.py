"""Refinement by EM and by gradients, fixed structure, and data that is streamed or sharded."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jhmm
from jhmm.emissions import Emissions, Gaussian, from_weights, pytree
from jhmm.fitting import climb, prepare, step
from tests.fitting.simulation import LENGTH, SKEWED, error, simulate
from tests.models import ONE_WAY, Exact, build, series

STATES, Y = simulate()
EVEN, LOOSE = np.array([0.5, 0.5]), np.array([[0.7, 0.3], [0.3, 0.7]])
GAUSSIAN = jhmm.HMM(EVEN, LOOSE, Gaussian([1.0, 4.0], [2.0, 2.0]))


@pytest.fixture(scope="module")
def start():
    upper = 1 / (1 + np.exp(2 - Y))
    return jhmm.HMM(EVEN, LOOSE, from_weights(Y[:, None], np.c_[1 - upper, upper]))


@pytest.fixture(scope="module")
def by_em(start):
    return jhmm.refine(start, Y)


def test_em_repairs_a_poor_start_and_never_falls(start, by_em):
    assert error(start, Y, SKEWED) > 0.1 and error(by_em.model, Y, SKEWED) < 0.01
    assert by_em.converged and np.diff(by_em.history).min() > -0.01 and np.ptp(by_em.history) > 100


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 0.05),
        ({"optimizer": optax.adam(0.03)}, 0.3),
        ({"optimizer": optax.adam(0.01), "batch_size": 1, "max_iterations": 2000}, 3),
    ],
    ids=["L-BFGS", "Adam", "minibatches"],
)
def test_gradients_reach_the_optimum_of_em(start, by_em, options, tolerance):
    fitted = jhmm.refine(start, Y, method="gradient", **options)
    assert fitted.converged and fitted.history[-1] == pytest.approx(by_em.history[-1], abs=tolerance)
    assert np.diff(fitted.history).min() >= 0


@pytest.mark.parametrize("seed", [15, 9], ids=["a move", "a state"])
def test_gradients_do_not_stop_where_a_probability_has_all_but_vanished(seed):
    rng = np.random.default_rng(seed)
    y = np.exp(rng.standard_t(6, LENGTH) / 3 + 0.3)
    start = jhmm.HMM(EVEN, 0.1 + 0.8 * np.eye(2), Gaussian([0.0, 2.0], [1.0, 1.0]))
    found, expected = (jhmm.refine(start, y, method=method) for method in ("gradient", "em"))
    assert found.converged and found.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.1)


def test_a_state_that_one_method_empties_is_kept_by_the_other():
    start = jhmm.HMM(EVEN, 0.05 + 0.9 * np.eye(2), Gaussian([-2.5, 3.0], [0.25, 4.0]))  # 0 is below all of y
    fitted = jhmm.refine(start, Y, method="gradient")
    assert fitted.log_likelihood == pytest.approx(jhmm.refine(GAUSSIAN, Y).log_likelihood, abs=0.1)
    assert "emptied" in fitted.notes[0]


def test_a_class_written_for_em_is_never_handed_to_gradients():
    @pytree
    class Bits(Emissions):
        sides: jax.Array  # (2, K) probabilities, which a free optimiser would raise past one

        def log_density(self, y):
            return jnp.log(jnp.where(y > 0, self.sides[1], self.sides[0]))

        def statistics(self, y, weights):
            return jnp.stack([(side * weights).sum(axis=(0, 1)) for side in (y == 0, y == 1)])

        def update(self, statistics):
            return Bits(statistics / statistics.sum(axis=0))

    y, start = 1.0 * (np.arange(LENGTH) < LENGTH - 20), Bits(np.array([[0.9, 0.1], [0.1, 0.9]]))
    fitted = jhmm.refine(jhmm.HMM(EVEN, LOOSE, start), y)
    np.testing.assert_allclose(fitted.model.emissions.sides, np.eye(2), atol=0.01)
    assert fitted.shares[0] == pytest.approx(20 / LENGTH, rel=0.05) and not fitted.notes


@pytest.mark.parametrize("method", ["em", "gradient"])
@pytest.mark.parametrize(
    "y", [Y + 40 * STATES * (np.arange(LENGTH) > 2000), Y / 100], ids=["a new level", "other units"]
)
def test_new_data_beyond_the_models_range_is_fitted(by_em, y, method):
    fitted = jhmm.refine(by_em.model, y, method=method)
    covered = np.exp(fitted.model.log_emissions(y).max(axis=1)) * y.std() > 1e-3
    assert covered.mean() > 0.99 and np.diff(fitted.history).min() > -0.01
    assert not 0.1 < (fitted.model.viterbi(y).states == STATES).mean() < 0.9  # in either numbering


def test_a_plain_step_never_falls_and_extrapolation_is_faster_where_states_overlap(start):
    y = simulate((stats.norm(3, 1), stats.norm(3.8, 1)))[1]
    parameters, problem, _ = prepare(start, y)
    quick, values = climb(parameters, problem, 40, 0.0), []
    for _ in range(40):
        parameters, value = step(parameters, problem)
        values.append(float(value))
    assert np.diff(values).min() > -0.01 and quick.value > values[-1]


def test_the_whole_loop_lowers_for_a_gpu_at_full_precision(start):
    text = jax.jit(climb).trace(*prepare(start, Y)[:2], 10, 0.0).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert "callback" not in text and products and all("HIGHEST" in line for line in products)


def test_gaussian_em_finds_the_maximum_that_scipy_finds():
    y = Y[:120]

    def loss(p):
        stay, law, total = 1 / (1 + np.exp(-p[4:])), np.array([1.0, 0.0]), 0.0
        for density in stats.norm.pdf(y[:, None], p[:2], np.exp(p[2:4])):
            total += np.log(law @ density)
            law = (law * density / (law @ density)) @ np.array(
                [[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]
            )
        return -total

    best = optimize.minimize(loss, [2, 5, 0, 0, 2, 2])
    fitted = jhmm.fit(y, 2, channels="gaussian", initial="free")
    assert fitted.log_likelihood == pytest.approx(-best.fun, abs=0.005) and fitted.degrees_of_freedom == 7
    np.testing.assert_allclose(fitted.model.emissions.mean[:, 0], best.x[:2], atol=0.01)
    np.testing.assert_allclose(fitted.model.initial, [1, 0], atol=1e-3)


def test_forbidden_moves_stay_zero_and_frozen_parts_stay_put():
    model, y = build(ONE_WAY), np.r_[series(40) / 4 - 2, series(10) / 8, series(70) / 2 + 3]
    fitted = jhmm.refine(model, y, frozen=["emissions", "initial"])
    np.testing.assert_allclose(
        fitted.model.transition, [[39 / 40, 1 / 40, 0], [0, 0.9, 0.1], [0, 0, 1]], atol=0.01
    )
    assert (
        (np.asarray(fitted.model.transition) == 0) == (ONE_WAY == 0)
    ).all() and fitted.degrees_of_freedom == 2
    assert np.array_equal(fitted.model.initial, model.initial)
    assert np.array_equal(fitted.model.emissions.mean, model.emissions.mean)
    transition = np.asarray(fitted.model.transition, float)
    assert fitted.log_likelihood == pytest.approx(Exact(y, transition).log_likelihood, abs=1e-3)


def test_a_users_class_needs_only_a_density():
    @pytree
    class Laplace(Emissions):
        location: jax.Array

        def log_density(self, y):
            return -jnp.abs(y - self.location) - jnp.log(2.0)

    y = simulate((stats.laplace(0), stats.laplace(4)))[1]
    fitted = jhmm.refine(jhmm.HMM(EVEN, LOOSE, Laplace(np.array([1.0, 2.0]))), y, frozen="transition")
    np.testing.assert_allclose(fitted.model.emissions.location, [0, 4], atol=0.1)
    np.testing.assert_array_equal(fitted.model.transition, LOOSE.astype(np.float32))


@pytree
class Student(Emissions):
    location: jax.Array
    log_scale: jax.Array
    log_freedom: jax.Array

    def log_density(self, y):
        return jax.scipy.stats.t.logpdf(y, jnp.exp(self.log_freedom), self.location, jnp.exp(self.log_scale))


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
@pytest.mark.parametrize("freedom", [4, 1e6], ids=["heavy tails", "freedom without a best value"])
def test_a_users_class_is_fitted_in_any_units(unit, freedom):
    y = unit * (12 * STATES + np.random.default_rng(0).standard_t(freedom, LENGTH))
    start = Student(np.quantile(y, [0.1, 0.9]), np.log([y.std()] * 2), np.log([10.0] * 2))
    fitted = jhmm.refine(jhmm.HMM(EVEN, LOOSE, start), y)
    location, *logs = jax.tree.leaves(fitted.model.emissions)
    for k in range(2):
        own = y[k == STATES] / unit
        found = stats.t.logpdf(own, np.exp(logs[1][k]), location[k] / unit, np.exp(logs[0][k]) / unit).sum()
        assert found == pytest.approx(stats.t.logpdf(own, *stats.t.fit(own)).sum(), abs=2)
    assert fitted.converged


def test_gradients_start_far_from_the_data():
    y, one = 1e4 + 1e3 * Y, np.ones(1)
    fitted = jhmm.refine(jhmm.HMM(one, one[None], Gaussian([0.0], [1.0])), y, method="gradient")
    assert fitted.log_likelihood == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=0.05)


def test_gradients_name_impossible_data():
    model = dataclasses.replace(GAUSSIAN, initial=np.array([1.0, 0.0]))
    with pytest.raises(ValueError, match="impossible under this model"):
        jhmm.refine(model, Y, states=np.ones(LENGTH), method="gradient")


def test_a_stationary_start_is_optimised_with_the_transitions():
    states = np.array([[0, 0, 1]] * 30 + [[0, 1, 1]] * 30 + [[1, 0, 0]] * 4)
    y = np.random.default_rng(0).normal(20 * states)[..., None]
    model = dataclasses.replace(GAUSSIAN, emissions=Gaussian([0.0, 20.0], [1.0, 1.0]))
    found = jhmm.refine(model, y, initial="stationary", tolerance=1e-5).model.transition

    def loss(p):
        a, b = p
        return -np.log([b / (a + b), a / (a + b), 1 - a, a, b, 1 - b]) @ [60, 4, 34, 60, 4, 30]

    best = optimize.minimize(loss, [0.5, 0.5], bounds=[(0.01, 0.99)] * 2).x
    np.testing.assert_allclose([found[0, 1], found[1, 0]], best, atol=0.005)


def test_a_mapped_file_is_read_in_pieces(start, by_em, tmp_path, monkeypatch):
    np.save(tmp_path / "y.npy", Y)
    monkeypatch.setattr("jhmm.fitting.data.PIECE", 601)
    fitted = jhmm.refine(start, np.load(tmp_path / "y.npy", mmap_mode="r"))
    assert fitted.log_likelihood == pytest.approx(fitted.model.log_likelihood(Y), abs=0.01)
    assert fitted.log_likelihood == pytest.approx(by_em.log_likelihood, abs=0.5) and fitted.steps == LENGTH
    np.testing.assert_allclose(fitted.model.transition, by_em.model.transition, atol=0.002)


def test_batches_from_a_function_equal_the_whole():
    batches = Y.reshape(4, 5, LENGTH // 20, 1)
    streamed, whole = (jhmm.refine(GAUSSIAN, y) for y in (lambda: iter(batches), np.concatenate(batches)))
    assert streamed.log_likelihood == pytest.approx(whole.log_likelihood, abs=0.01)
    np.testing.assert_allclose(streamed.model.emissions.mean, whole.model.emissions.mean, atol=0.002)


def test_sharded_sequences_give_one_devices_result():
    subprocess.run([sys.executable, "-m", "tests.fitting.sharded"], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "newton"}, "method must be"),
        ({"optimizer": optax.sgd(1)}, "needs method='gradient'"),
        ({"method": "gradient", "batch_size": 4}, "needs an optimizer"),
        ({"frozen": ["means"]}, "not means"),
        ({"covariates": Y}, "no regression"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jhmm.refine(GAUSSIAN, Y, **options)
