import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jhmm
from jhmm import uncertainty
from jhmm.emissions import Emissions, Gaussian, pytree
from jhmm.transitions import Regression
from tests.spectral.chains import STICKY, path


@pytest.fixture(scope="module")
def apart():
    """States so far apart that they are as good as seen, which makes the right intervals known."""
    rng = np.random.default_rng(0)
    states = path(STICKY, 1000, rng)
    y = rng.normal(12 * states)
    fit = jhmm.fit(y, 2)
    return states, y, fit, jhmm.bootstrap(fit, y, replicates=190)


def test_transition_intervals_are_the_binomial_ones(apart):
    states, _, fit, result = apart
    assert len(result.models) == 190
    np.testing.assert_array_equal(result.transition.estimate, fit.model.transition)
    unwidened = result.interval(lambda model: model.transition)
    for k in range(2):
        following = states[1:][states[:-1] == k]
        expected = stats.binomtest(int((following == k).sum()), len(following)).proportion_ci(method="wilson")
        for interval in result.transition, unwidened:
            np.testing.assert_allclose([interval.low[k, k], interval.high[k, k]], expected, atol=0.012)
        dwell = result.dwell_times
        np.testing.assert_allclose([dwell.low[k], dwell.high[k]], 1 / (1 - np.array(expected)), rtol=0.06)
    assert "transition 0 -> 1" in str(result) and "95% intervals from 190" in str(result)


def test_density_bands_have_the_width_of_a_normal_fit(apart):
    states, *_, result = apart
    estimate, low, high = result.densities([0.0, 12.0])
    assert estimate.shape == (2, 2, 1)
    for k in range(2):
        assert low[k, k, 0] < stats.norm.pdf(0) < high[k, k, 0]
        expected = 2 * 1.96 / np.sqrt(2 * (states == k).sum())
        assert np.log(high / low)[k, k, 0] == pytest.approx(expected, rel=0.35)


def test_the_seed_fixes_the_replicates(apart):
    _, y, fit, result = apart
    same, other = (jhmm.bootstrap(fit, y, replicates=2, seed=seed).models[1].transition for seed in (0, 1))
    assert np.array_equal(same, result.models[1].transition) and not np.array_equal(other, same)


def test_replicates_come_out_alike_side_by_side_and_in_turn(apart, monkeypatch):
    _, y, fit, _ = apart
    found = []
    for together in True, False:
        monkeypatch.setattr(uncertainty, "_side_by_side", lambda together=together: together)
        found.append([model.transition for model in jhmm.bootstrap(fit, y, replicates=3).models])
    np.testing.assert_allclose(*found, atol=1e-4)


def test_a_move_never_seen_keeps_room_and_a_forbidden_one_has_none(apart):
    transition = np.array([[1 - 1e-6, 1e-6], [0.0, 1.0]])
    model = dataclasses.replace(apart[2].model, transition=transition)
    fit = dataclasses.replace(apart[2], model=model, shares=np.array([0.5, 0.5]))
    _, low, high = uncertainty.Bootstrap(fit, [model] * 5, 0.95).transition
    assert 2 / 500 < high[0, 1] < 4 / 500 and low[1].tolist() == high[1].tolist() == [0, 1]


def test_ragged_frames_with_gaps_labels_and_a_covariate():
    """The labels alone tell the states apart, and only they can give an interval as narrow as this."""
    rng = np.random.default_rng(0)
    regression = Regression(np.array([[[0.0, 1.0], [-1.0, 0.0]]]), np.zeros(1), np.ones(1), ("season",))
    emissions = Gaussian([0.0, 0.1], [1.0, 1.0])
    model = jhmm.HMM([0.5, 0.5], STICKY, emissions, names=["level"], origin=[1e9], regression=regression)
    covariates = [pd.DataFrame({"season": rng.normal(size=length)}) for length in (600, 400)]
    states, y = zip(
        *(model.sample(seed, len(x), covariates=x) for seed, x in enumerate(covariates)), strict=True
    )
    frames = [
        pd.DataFrame({"level": np.where(rng.random(len(rows)) < 0.75, np.nan, rows[:, 0])}) for rows in y
    ]
    options = {"states": list(states), "covariates": covariates}
    result = jhmm.bootstrap(jhmm.refine(model, frames, **options), frames, replicates=100, **options)
    _, low, high = result.coefficients
    assert low[0, 0, 1] < 1 < high[0, 0, 1] < low[0, 0, 1] + 0.7
    mean = result.interval(lambda model: model.emissions.mean[0, 0])
    assert mean.high - mean.low == pytest.approx(2 * 1.96 / np.sqrt(600 / 4), rel=0.3)
    assert "season on 0 -> 1" in str(result)


@pytree
class Shifted(Emissions):
    location: jax.Array

    def log_density(self, y):
        return -((y - self.location[None, None]) ** 2).reshape(*y.shape[:-1], 2) / 2

    def sample(self, key, states):
        return (self.location[states] + jax.random.normal(key, states.shape))[..., None]


def test_emissions_without_an_m_step_are_refitted_by_gradients(apart):
    y = apart[1]
    fit = jhmm.refine(jhmm.HMM([0.5, 0.5], STICKY, Shifted(jnp.array([0.0, 12.0]))), y, frozen="transition")
    result = jhmm.bootstrap(fit, y, replicates=8)
    spread = np.std([model.emissions.location for model in result.models], axis=0)
    assert (spread > 0.015).all() and (spread < 0.1).all()
    np.testing.assert_array_equal(result.transition.low, result.transition.high)


def test_bad_input_is_named(apart):
    _, y, fit, result = apart
    calls = {
        "result of jhmm.fit": lambda: jhmm.bootstrap(fit.model, y),
        "data that was fitted": lambda: jhmm.bootstrap(fit, y[:500]),
        "replicates": lambda: jhmm.bootstrap(fit, y, replicates=1),
        "0.95": lambda: jhmm.bootstrap(fit, y, level=95),
        "covariates": lambda: jhmm.bootstrap(fit, y, covariates=y),
        "'logit'": lambda: result.interval(lambda model: model.initial, scale="root"),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
