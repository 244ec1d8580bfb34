"""The default fit: accuracy, real values, what it reports, and what it refuses."""

import io
import sys

import jax
import numpy as np
import pytest
from scipy import signal, stats

import jhmm
from jhmm.fitting import labels
from jhmm.fitting.assembly import make_rules
from jhmm.fitting.data import Data
from jhmm.fitting.runner import Runner, progress_bar
from jhmm.fitting.scratch import _survey
from jhmm.fitting.search import Search
from jhmm.fitting.starts import supervised
from tests.fitting.simulation import (
    LENGTH,
    SKEWED,
    STICKY,
    Bimodal,
    accuracy,
    error,
    matched,
    simulate,
)
from tests.models import compilations

STATES, Y = simulate()
ALTERNATING = np.array([[0.15, 0.85], [0.8, 0.2]])


@pytest.fixture(scope="module")
def fit():
    return jhmm.fit(Y, 2)


def test_skewed_states_are_recovered_in_order_of_their_medians(fit):
    assert error(fit.model, simulate(seed=1)[1], SKEWED) < 0.01
    np.testing.assert_allclose(fit.model.transition, STICKY, atol=0.03)
    np.testing.assert_allclose(fit.shares, np.bincount(STATES) / LENGTH, atol=0.02)


@pytest.mark.parametrize(
    ("laws", "transition", "limit"),
    [
        ((stats.norm(), Bimodal()), STICKY, 0.07),
        ((stats.beta(2, 5), stats.beta(4, 3)), ALTERNATING, 0.04),
        ((stats.cauchy(0, 0.3), stats.t(3, 0, 3)), STICKY, 0.03),
        ((stats.uniform(0, 2), stats.expon(1)), STICKY, 0.03),
    ],
    ids=["same mean and variance", "alternating", "heavy tails", "sharp edges"],
)
def test_hard_shapes(laws, transition, limit):
    fresh, *training = (simulate(laws, transition, seed=seed)[1] for seed in range(6))
    assert np.median([error(jhmm.fit(y, 2).model, fresh, laws, transition) for y in training]) < limit


@pytest.mark.parametrize("seed", [14, 18, 20, 29])
def test_sharp_edges_are_never_smoothed_away(seed):
    laws, transition = (
        [stats.uniform(0, 3), stats.expon(1.5), stats.uniform(2.5, 4.5)],
        0.04 + 0.88 * np.eye(3),
    )
    y = simulate(laws, transition, seed=seed)[1]
    true = jhmm.log_likelihood(np.ones(3) / 3, transition, np.stack([law.logpdf(y) for law in laws], axis=1))
    fitted = jhmm.fit(y, 3)
    assert min(fitted.log_likelihood, jhmm.refine(fitted.model, y).log_likelihood) > true - 40


def test_gaussian_data_gets_gaussian_states():
    assert jhmm.fit(simulate((stats.norm(), stats.norm(3, 2)))[1], 2).degrees_of_freedom < 7


def test_the_report_is_consistent(fit):
    np.testing.assert_allclose(fit.log_likelihood, fit.model.log_likelihood(Y), rtol=1e-6)
    assert fit.converged and not fit.spare and not fit.notes and 6 < fit.degrees_of_freedom < 20
    assert fit.bic - fit.aic == pytest.approx((np.log(LENGTH) - 2) * fit.degrees_of_freedom)
    assert np.diff(fit.history).min() > -0.01 and 0 < fit.log_likelihood - fit.history[-1] < 20
    np.testing.assert_allclose(fit.dwell_times, 1 / (1 - np.diag(fit.model.transition)), rtol=1e-4)
    for words in ("converged", "dwell time", "degrees of freedom", "BIC", "real (guessed)"):
        assert words in str(fit)


def test_the_iteration_limit_is_not_convergence():
    stopped = jhmm.fit(Y, 2, max_iterations=2)
    assert not stopped.converged and stopped.iterations == 2 and "not converged" in str(stopped)


def test_smoothing_after_a_fit_compiles_nothing(fit):
    with compilations() as compiled:
        total = fit.model.smooth(Y).log_likelihood
    assert not compiled and total == pytest.approx(fit.model.log_likelihood(Y), rel=1e-6)


def test_a_seed_repeats_and_a_nearby_length_compiles_nothing(fit):
    with compilations() as compiled:
        again, _ = jhmm.fit(Y, 2), jhmm.fit(simulate(length=LENGTH - 150, seed=5)[1] * 3, 2)
    assert not compiled
    assert jax.tree.all(jax.tree.map(np.array_equal, again.model, fit.model))


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e20, 0), (1, 1e9), (3, -7)])
def test_units_and_offset_change_nothing(fit, scale, offset):
    moved = jhmm.fit(Y * scale + offset, 2)
    probs = moved.model.smooth(Y * scale + offset).probs
    np.testing.assert_allclose(probs, fit.model.smooth(Y).probs, atol=0.02)
    assert moved.log_likelihood + LENGTH * np.log(scale) == pytest.approx(fit.log_likelihood, abs=0.5)


def test_the_mirror_image_has_the_same_states(fit):
    probs = jhmm.fit(-Y, 2).model.smooth(-Y).probs
    np.testing.assert_allclose(probs[:, ::-1], fit.model.smooth(Y).probs, atol=0.02)


@pytest.mark.parametrize("wild", [1e12, -400])
def test_one_wild_value_takes_no_state_and_blurs_nothing(fit, wild):
    model = jhmm.fit(np.r_[Y[:1000], wild, Y[1001:]], 2).model
    assert np.abs(model.smooth(Y).probs - fit.model.smooth(Y).probs).mean() < 0.002


@pytest.mark.parametrize(
    "rounded", [np.round(Y * 5) / 5, np.log(np.round(np.exp(Y / 4) * 10)) * 4 - 4 * np.log(10)]
)
def test_rounded_values_make_no_spikes(rounded):
    model = jhmm.fit(rounded, 2).model
    assert np.exp(model.log_emissions(np.linspace(0.5, 8, LENGTH))).max() < 0.5
    assert error(model, Y, SKEWED) < 0.015


def test_the_first_state_is_not_forced_unless_asked(fit):
    assert 0.1 < fit.model.initial[1] < 0.4


def test_gaps_and_ragged_sequences():
    gappy = np.where(np.random.default_rng(0).random(LENGTH) < 0.2, np.nan, Y)
    model = jhmm.fit(
        np.split(gappy, [1, 300, 900, 1000]) + [np.full(5, np.nan)], 2, initial="stationary"
    ).model
    assert error(model, Y, SKEWED) < 0.015
    np.testing.assert_allclose(model.initial @ model.transition, model.initial, atol=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_sequences_of_one_step_are_a_mixture():
    states, y = simulate([stats.norm(mean) for mean in (0, 6)], length=100)
    assert accuracy(jhmm.fit(y[:, None, None], 2).model, y[:, None, None], states[:, None]) > 0.97


def test_one_state_is_a_density_estimate():
    y = stats.gamma(2).rvs(LENGTH, random_state=0)
    assert jhmm.fit(y, 1).log_likelihood == pytest.approx(stats.gamma(2).logpdf(y).sum(), abs=8)


def test_spare_states_are_named():
    generous = jhmm.fit(Y, 4)
    assert len(generous.spare) == 2 and "spare states" in str(generous)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(generous.model))


def test_a_rare_state_is_found():
    transition = np.array(
        [[0.9, 0.05, 0.048, 0.002], [0.05, 0.9, 0.05, 0], [0.05, 0.05, 0.9, 0], [0.3, 0, 0, 0.7]]
    )
    states, y = simulate([stats.norm(mean) for mean in (0, 4, 8, 14)], transition, seed=2)
    decoded = jhmm.fit(y, 4).model.smooth(y).probs.argmax(axis=1)
    assert (
        0 < np.mean(states == 3) < 0.01
        and np.mean(decoded == states) > 0.99
        and (decoded[states == 3] == 3).all()
    )


def test_states_that_differ_only_in_correlation():
    states, y = simulate([stats.multivariate_normal([0, 0], [[1, r], [r, 1]]) for r in (0.8, -0.5)])
    assert matched(jhmm.fit(np.exp(y), 2).model, np.exp(y), states) > 0.9


def test_a_copy_of_a_channel_does_not_mislead_refine():
    states, y = simulate([stats.norm(mean) for mean in (0, 1.5)])
    y = np.c_[y, 1.8 * y + 32 + np.random.default_rng(0).normal(0, 0.01, LENGTH)]
    joint = jhmm.HMM(np.ones(2) / 2, STICKY, jhmm.emissions.from_weights(y, np.eye(2)[states]))
    for method in ("em", "gradient"):
        refined = jhmm.refine(joint, y, method=method)
        assert accuracy(refined.model, y, states) > 0.9
        assert ("EM took the place of gradients" in str(refined)) == (method == "gradient")
    ignoring = jhmm.fit(y, 2).model
    refined, copy = jhmm.refine(ignoring, y, max_iterations=8).model, y * [np.nan, 1]
    assert accuracy(refined, y, states) > 0.9
    np.testing.assert_allclose(refined.log_likelihood(copy), ignoring.log_likelihood(copy), rtol=1e-4)


def test_no_state_swallows_two_that_last():
    laws = [stats.norm(0, 0.01), stats.norm(0.05, 0.01), stats.norm(0, 1), stats.norm(1000, 5)]
    states, y = simulate(laws, 0.025 + 0.9 * np.eye(4))
    for seed in range(4):
        decoded = np.asarray(jhmm.fit(y, 4, seed=seed).model.viterbi(y).states)
        assert len({np.bincount(decoded[states == k]).argmax() for k in range(4)}) == 4


def test_known_states_fix_the_numbering_and_hold_where_unlabelled_steps_disagree():
    few = np.where(np.arange(LENGTH) % 100 == 0, 1 - STATES, -1)
    for known in (few, 1 - STATES, np.where(few == 0, 0, -1)):
        fitted = jhmm.fit(Y, 2, states=known)
        assert accuracy(fitted.model, Y, 1 - STATES) > 0.9 and error(fitted.model, Y, SKEWED) < 0.01
        assert not fitted.notes
    early = np.arange(LENGTH) < 500
    fitted = jhmm.fit(
        np.where(early | (np.arange(LENGTH) // 50 % 2 == 0), Y, Y + 20), 2, states=np.where(early, STATES, -1)
    )
    assert error(fitted.model, Y, SKEWED) < 0.02 and "labelled steps alone" in str(fitted)


def test_labels_on_the_clear_cases_alone_do_not_narrow_the_densities():
    typical = abs(np.choose(STATES, [law.cdf(Y) for law in SKEWED]) - 0.5) < 0.3
    fitted = jhmm.fit(Y, 2, states=np.where(typical, STATES, -1))
    assert error(fitted.model, Y, SKEWED) < 0.02 and not fitted.notes


def test_states_take_the_numbers_that_suit_a_few_labels_and_the_rest_keep_their_order():
    known = np.full(LENGTH, -1)
    known[[np.argmax(Y * STATES), np.argmin(Y)]] = 0, 1
    data = Data.read(Y, known, None)
    cells, origin, _ = _survey(data, 2, None)
    rules = make_rules(np.ones(2), np.ones((2, 2)), learned=True, mode=None)
    search = Search(Runner(data, rules, origin, cells, progress_bar()), cells, 30)
    layout = search.pooled_layout()
    swapped = search.run(search.imply(supervised(STATES, 2), layout), layout, 30)
    for candidate, states in (swapped, STATES), (labels.renumber(search, swapped), 1 - STATES):
        assert (search.smooth(candidate).argmax(axis=1) == states).mean() > 0.9
    assert labels.keep_numbers(np.array([3, 1, 0, 2]), np.array([-1, 0, 0])).tolist() == [0, 3, 1, 2]


def test_labelled_states_that_drift_are_widened_and_predict_new_labels_better():
    states, early = simulate(transition=np.array([[0.98, 0.02], [0.15, 0.85]]))[0], np.arange(LENGTH) < 1600
    noise = signal.lfilter([0.3], [1, -0.95], np.random.default_rng(1).normal(size=(2, LENGTH)))
    (y, fresh), known = 2 * states + noise + 0.5 * ~early, np.where(early, states, -1)
    widened, plain = (jhmm.fit(values, 2, states=known) for values in (y, np.where(early, y, np.nan)))
    losses = [-np.log(f.model.smooth(fresh).probs[np.arange(LENGTH), states]).sum() for f in (widened, plain)]
    assert "wider than the data" in str(widened) and losses[0] < 0.75 * losses[1]


def test_labels_carry_over_to_stretches_with_other_offsets():
    """The labelled stretches lie lowest. The reference knows the states' laws and the offsets' spread."""
    offsets = np.repeat([-1.5, -1.5, 1.5, 0, 1, -0.5, 1.5, 0.5], LENGTH // 8)
    states, y = simulate([stats.norm(mean) for mean in (0, 3)])
    y += offsets
    logs = stats.norm.logpdf(y[:, None], offsets.mean() + np.array([0, 3]), np.hypot(1, offsets.std()))
    reference = np.mean(jhmm.smooth(np.array([0.5, 0.5]), STICKY, logs).probs.argmax(axis=1) == states)
    fitted = jhmm.fit(y, 2, states=np.where(np.arange(LENGTH) < LENGTH // 4, states, -1))
    assert accuracy(fitted.model, y, states) > reference - 0.05 and "level shifts" in str(fitted)


def test_covariates_coefficients_are_recovered(monkeypatch):
    rng = np.random.default_rng(0)
    x, states = rng.normal(50, 10, LENGTH), np.zeros(LENGTH, int)
    for t in range(1, LENGTH):
        logit = -1.5 + [0.1, -0.05][states[t - 1]] * (x[t] - 50)
        states[t] = states[t - 1] ^ (rng.random() < 1 / (1 + np.exp(-logit)))
    y = rng.normal(4 * states)
    fitted = jhmm.fit(y, 2, covariates=x)
    np.testing.assert_allclose(fitted.model.regression.coefficients[0], [[0, 0.1], [-0.05, 0]], atol=0.02)
    np.testing.assert_allclose(fitted.model.transition[:, 0], [0.82, 0.18], atol=0.03)
    assert fitted.converged and "log-odds" in str(fitted)

    for step, value in (100, 1e4), (300, -9999), (200, 1e5):
        wild = jhmm.fit(y, 2, covariates=np.where(np.arange(LENGTH) == step, value, x)).model.regression
        np.testing.assert_allclose(wild.coefficients, fitted.model.regression.coefficients, atol=0.01)

    pulses = 5.0 * (np.arange(LENGTH) % 100 == 0) + rng.normal(0, 1e-4, LENGTH)  # too many to be wild
    assert jhmm.fit(y, 2, covariates=pulses).model.regression.scale == pytest.approx(pulses.std(), rel=0.01)

    monkeypatch.setattr("jhmm.fitting.runner.HELD", 100)  # gradients see data that EM would take in pieces
    start = jhmm.emissions.Gaussian([1.0, 3.0], [2.0, 2.0])
    start = jhmm.HMM(np.full(2, 0.5), STICKY, start, regression=fitted.model.regression)
    refined = jhmm.refine(start, y, covariates=x, method="gradient")
    assert refined.log_likelihood == pytest.approx(fitted.log_likelihood, abs=2) and not refined.notes


@pytest.mark.parametrize(
    ("y", "size", "options", "message"),
    [
        ([], 2, {}, "empty"),
        (np.full(9, np.nan), 2, {}, "all NaN"),
        (np.r_[Y[:5], np.inf], 2, {}, "infinite in column 0, row 5"),
        (["a", "b", "c"], 2, {}, "text"),
        (np.c_[Y, np.ones(LENGTH)], 2, {}, "constant in column 1"),
        (Y[:3], 4, {}, "3 observed points"),
        (Y, 0, {}, "at least 1"),
        (Y, 51, {}, "at most 50"),
        (Y, 2.0, {}, "whole number"),
        (Y.reshape(8, -1), 2, {}, r"y\[..., None\]"),
        (Y, 2, {"initial": "uniform"}, "initial must be"),
        (Y, 2, {"states": STATES + 1}, "from 0 to 1"),
        (Y, 2, {"states": STATES[1:]}, "a row for each step"),
        (Y, 2, {"covariates": np.r_[Y[:5], 1e9, Y[6:]]}, r"1e\+09 in column 0, row 5, which draws"),
        (Y, 2, {"max_iterations": 0}, "max_iterations"),
        (iter([Y]), 2, {}, "only once"),
    ],
)
def test_bad_input_names_its_cause(y, size, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jhmm.fit(y, size, **options)


def test_progress_shows_only_on_a_terminal(monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    for terminal in (True, False):
        stream = io.StringIO()
        monkeypatch.setattr(stream, "isatty", lambda terminal=terminal: terminal)
        monkeypatch.setattr("sys.stderr", stream)
        with progress_bar() as bar:
            bar.refresh()
        assert ("fitting" in stream.getvalue()) == terminal
