"""The default fit on data that is no Markov chain, where the likeliest states are not the true ones."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import jhmm
from jhmm.fitting.rivals.gliding import worth_ignoring
from tests.fitting.simulation import LENGTH, STICKY, accuracy, chain, matched, simulate


def autoregression(correlation, rng, channels=1):
    """Noise of unit variance, `(LENGTH, channels)`."""
    shocks = rng.normal(0, np.sqrt(1 - correlation**2), (LENGTH, channels))
    return signal.lfilter([1], [1, -correlation], shocks, axis=0)


def test_distinct_levels_stay_states_when_dwell_times_are_not_geometric():
    rng = np.random.default_rng(0)
    gates = np.array([[0.97, 0.03, 0], [0.06, 0.64, 0.3], [0, 0.4, 0.6]])  # closed, open, briefly shut
    levels = sum(chain(gates, 12_000, rng) == 1 for _ in range(3))
    y = rng.normal(levels, 0.2)
    fitted = jhmm.fit(y, 4)
    assert accuracy(fitted.model, y, levels) > 0.98 and "peak" in str(fitted)


@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_a_rare_level_keeps_its_state_against_mains_hum(smoothing):
    states, y = simulate([stats.norm(mean, 0.08) for mean in (0, 1)], np.array([[0.997, 0.003], [0.1, 0.9]]))
    y = signal.lfilter([1 - smoothing], [1, -smoothing], y) + 0.2 * np.sin(np.arange(LENGTH) / 20)
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.99 and "peak" in str(fitted)


def test_states_may_share_peaks_when_the_chain_is_markov():
    rng = np.random.default_rng(0)
    states = chain(STICKY, LENGTH, rng)
    y = rng.normal(6 * (states ^ (rng.random(LENGTH) < 0.15)))
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.92 and not fitted.notes


def test_outliers_in_every_channel_at_once_take_no_state():
    states, y = simulate([stats.multivariate_normal([mean, mean]) for mean in (0, 1.2)])
    rng = np.random.default_rng(0)
    y += (rng.random((LENGTH, 1)) < 0.05) * rng.normal(0, 15, y.shape)
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.85 and "passed over" in str(fitted)


def test_a_second_cluster_that_comes_at_random_takes_no_state():
    states, y = simulate([stats.multivariate_normal([mean, 0]) for mean in (0, 2)])
    y += 9 * (np.random.default_rng(0).random((LENGTH, 1)) < 0.3)
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.85 and "passed over" in str(fitted)


def test_a_curve_between_channels_takes_no_state():
    states, y = simulate([stats.multivariate_normal([0, mean], [1, 0.25]) for mean in (0, 1)])
    y[:, 1] += y[:, 0] ** 2
    fitted = jhmm.fit(y, 2)
    assert matched(fitted.model, y, states) > 0.85 and "one channel a step" in str(fitted)


@pytest.mark.parametrize(
    ("channels", "ratio", "length", "least"), [(2, 2.5, LENGTH, 0.9), (8, 1.7, 1000, 0.85)]
)
def test_fat_tails_that_channels_share_do_not_blur_regimes_of_volatility(channels, ratio, length, least):
    laws = [stats.multivariate_t(shape=scale**2 * np.eye(channels), df=3) for scale in (1, ratio)]
    states, y = simulate(laws, np.array([[0.98, 0.02], [0.02, 0.98]]), length)
    assert matched(jhmm.fit(y, 2).model, y, states) > least


@pytest.mark.parametrize("correlation", [0.7, -0.5])
def test_autocorrelated_states_that_differ_only_in_spread(correlation):
    rng = np.random.default_rng(0)
    states = chain(np.array([[0.98, 0.02], [0.02, 0.98]]), LENGTH, rng)
    y = signal.lfilter([1], [1, -correlation], rng.normal(size=LENGTH)) * (1 + 1.5 * states)
    assert matched(jhmm.fit(y, 2).model, y, states) > 0.85


def test_large_clusters_stay_states_in_autocorrelated_noise():
    rng = np.random.default_rng(0)
    states = (rng.random(LENGTH) < 0.3).astype(int)
    y = autoregression(0.6, rng, 2) + 4 * states[:, None]
    assert accuracy(jhmm.fit(y, 2).model, y, states) > 0.98


@pytest.mark.parametrize("seed", range(3))
def test_brief_states_outlast_a_drift_in_every_channel(seed):
    rng = np.random.default_rng(seed)
    states = chain(np.array([[0.6, 0.4], [0.4, 0.6]]), LENGTH, rng)
    y = rng.normal(3 * states[:, None], 1, (LENGTH, 2)) + 0.7 * autoregression(0.995, rng, 2)
    assert accuracy(jhmm.fit(y, 2).model, y, states) > 0.9


@pytest.mark.parametrize("missing", [0, 0.1])
def test_a_smooth_channel_takes_no_state(missing):
    states, y = simulate()
    rng = np.random.default_rng(0)
    y = np.where(rng.random((LENGTH, 2)) < missing, np.nan, np.c_[y, autoregression(0.97, rng)])
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.9 and "column 1" in fitted.notes[0]


@pytest.mark.parametrize("shift", [0, 1])
def test_filtered_regimes_stay_states_beside_a_rough_channel(shift):
    rng = np.random.default_rng(0)
    states = chain(np.array([[0.99, 0.01], [0.01, 0.99]]), LENGTH, rng)
    rough = rng.normal(shift * states, np.exp(0.3 * autoregression(0.9, rng)[:, 0]))
    y = np.c_[signal.lfilter([0.1], [1, -0.9], rng.normal(states, 0.7)), rough]
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.9 and not fitted.notes


def test_a_true_state_may_come_at_random():
    transition = np.array([[0.95, 0.05], [0.95, 0.05]])
    states, y = simulate([stats.multivariate_normal([mean, mean]) for mean in (0, 4)], transition)
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.99 and not fitted.notes


def smooth_channel(kind, rng):
    time = np.arange(LENGTH)
    return {
        "times": 1.7e9 + 60.0 * time,
        "walk": rng.normal(size=LENGTH).cumsum(),
        "heading": rng.normal(0, 0.1, LENGTH).cumsum() % (2 * np.pi),
        "hour": time // 4 % 24,
        "night": time % 96 < 40,
        "cosine": np.cos(time * np.pi / 6),
        "subject": rng.normal(size=12)[time // 200],
        "season": np.sin(time / 60) + 0.15 * autoregression(0.7, rng)[:, 0],
        "daylight": np.maximum(np.sin(time / 23) + 0.2 * autoregression(0.9, rng)[:, 0], 0),
        "noisy drift": rng.normal(autoregression(0.995, rng)[:, 0], 0.3),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["times", "walk", "heading", "hour", "daylight", "noisy drift", "night", "cosine", "subject"]
)
def test_a_gliding_channel_is_named_and_moves_no_probability(kind):
    states, y = simulate()
    frame = pd.DataFrame({kind: smooth_channel(kind, np.random.default_rng(0)), "signal": y}, dtype=float)
    fitted = jhmm.fit(frame, 2)
    assert accuracy(fitted.model, frame, states) > 0.95 and f"column {kind!r}" in fitted.notes[0]
    later, missing = (frame.assign(**{kind: x}) for x in (frame[kind] + frame[kind].std(), np.nan))
    np.testing.assert_allclose(*(fitted.model.smooth(x).probs for x in (later, missing)), atol=1e-4)


@pytest.mark.parametrize("kind", ["times", "season"])
def test_filtered_regimes_are_found_beside_a_gliding_channel(kind):
    rng = np.random.default_rng(0)
    states = chain(0.02 + 0.96 * np.eye(2), LENGTH, rng)
    y = np.c_[signal.lfilter([0.4], [1, -0.6], rng.normal(states, 0.3)), smooth_channel(kind, rng)]
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.93 and "in column 1." in fitted.notes[0]


def test_peaks_keep_their_states_beside_a_column_of_times():
    states, y = simulate([stats.norm(mean, 0.08) for mean in (0, 1)], np.array([[0.997, 0.003], [0.1, 0.9]]))
    y = np.c_[y + 0.2 * np.sin(np.arange(LENGTH) / 20), np.arange(LENGTH)]
    fitted = jhmm.fit(y, 2)
    assert (
        accuracy(fitted.model, y, states) > 0.99
        and "column 1" in fitted.notes[0]
        and "peak" in fitted.notes[1]
    )


def test_a_clock_is_judged_apart_from_a_drift_that_follows_the_states():
    rng = np.random.default_rng(0)
    states = chain(0.005 + 0.985 * np.eye(3), LENGTH, rng)
    drift = autoregression(0.97, rng)[:, 0] + signal.lfilter([0.5], [1, -0.5], 4.0 * states)
    y = np.c_[rng.normal(1.2 * states), drift, smooth_channel("hour", rng)]
    fitted = jhmm.fit(y, 3)
    assert accuracy(fitted.model, y, states) > 0.93 and "column 2" in fitted.notes[0]


def test_a_stage_that_never_turns_back_keeps_its_states():
    rng = np.random.default_rng(0)
    stages = (np.arange(LENGTH) > 900).astype(int)
    y = np.c_[stages, rng.normal(0.7 * stages)]
    fitted = jhmm.fit(y, 2)
    assert (fitted.model.smooth(y).probs.argmax(axis=-1) == stages).all() and not fitted.notes


def test_a_copy_in_other_units_counts_once():
    states, y = simulate()
    frame = pd.DataFrame({"celsius": y, "fahrenheit": np.round(32 + 1.8 * y, 2)})
    fitted = jhmm.fit(frame, 2)
    assert "'fahrenheit'" in fitted.notes[0]
    assert abs(fitted.model.smooth(frame).probs - jhmm.fit(y, 2).model.smooth(y).probs).mean() < 0.005


def test_values_that_are_held_over_do_not_shorten_the_stays():
    _, y = simulate([stats.norm(mean) for mean in (0, 1.5)], 0.02 + 0.96 * np.eye(2))
    fitted = jhmm.fit(np.repeat(y[::3], 3), 2)
    assert "held over" in fitted.notes[0]
    np.testing.assert_allclose(fitted.dwell_times, 50, rtol=0.4)


def test_repeats_that_rounding_or_a_point_mass_explains_are_kept():
    states, y = simulate()
    assert not jhmm.fit(y * states, 2).notes
    smooth = 30 * autoregression(0.9997, np.random.default_rng(0))[:, 0] + 200 * states
    partly_rounded = np.where(np.arange(LENGTH) < 1600, smooth.round(), smooth)
    assert "held over" not in str(jhmm.fit(partly_rounded, 2))


def test_a_column_that_numbers_the_recordings_takes_no_state():
    states, y = simulate()
    frame = pd.DataFrame({"signal": y, "animal": np.arange(LENGTH) // 600})
    fitted = jhmm.fit([group for _, group in frame.groupby("animal")], 2)
    assert accuracy(fitted.model, frame, states) > 0.95 and "column 'animal'" in fitted.notes[0]


def test_smooth_channels_do_not_take_one_state_of_three():
    states, y = simulate([stats.norm(mean) for mean in (0, 2, 9)], 0.02 + 0.94 * np.eye(3))
    y = np.c_[y, autoregression(0.98, np.random.default_rng(0), 2)]
    fitted = jhmm.fit(y, 3)
    assert accuracy(fitted.model, y, states) > 0.95 and "column 1, column 2" in fitted.notes[0]


def test_a_noisy_drift_does_not_take_faint_states():
    states, y = simulate([stats.norm(mean) for mean in (0, 1.5)])
    y = np.c_[y, smooth_channel("noisy drift", np.random.default_rng(50))]
    assert accuracy(jhmm.fit(y, 2).model, y, states) > 0.88


@pytest.mark.parametrize("shift, lag, noise", [(0.0, 0.0, 0.55), (2.0, 0.9, 0.2)], ids=["noisy", "lagging"])
def test_a_drift_that_is_noisy_or_lags_the_states_does_not_mislead(shift, lag, noise):
    rng = np.random.default_rng(0)
    states = chain(0.01 + 0.98 * np.eye(2), LENGTH, rng)
    drift = autoregression(0.98, rng)[:, 0] + signal.lfilter([1 - lag], [1, -lag], shift * states)
    y = np.c_[rng.normal(1.7 * states), rng.normal(drift, noise)]
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.96 and "column 1" in fitted.notes[0]


def test_filtered_peaks_stay_states_beside_a_related_channel_that_has_its_own_order():
    rng = np.random.default_rng(0)
    states = chain(0.005 + 0.99 * np.eye(2), LENGTH, rng)
    peaks = signal.lfilter([0.3], [1, -0.7], 5.0 * states) + autoregression(0.93, rng)[:, 0]
    y = np.c_[rng.normal(0.8 * states, np.exp(0.4 * autoregression(0.95, rng)[:, 0])), peaks]
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.95 and not fitted.notes


def test_a_trend_in_every_channel_does_not_take_quick_states():
    rng = np.random.default_rng(0)
    states = chain(0.2 + 0.6 * np.eye(2), LENGTH, rng)
    y = rng.normal(np.outer(states, [2.5, -2.5]) + np.linspace(0, 4, LENGTH)[:, None])
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.95 and "drift" in fitted.notes[0]


def test_no_channel_is_ignored_for_another_as_smooth():
    rng = np.random.default_rng(1)
    shocks = rng.normal(size=(LENGTH, 3)) * np.exp(autoregression(0.95, rng, 3))
    assert "column" not in "".join(jhmm.fit(signal.lfilter([1], [1, -0.9], shocks, axis=0), 3).notes)


def test_related_channels_are_not_ignored_for_a_slight_gain():
    """The figures are from twelve states of motion capture, where every joint moves smoothly."""
    assert not worth_ignoring(whole=2910, old=2480, new=2774, related=0.16, roughness=0.12, idle=False)
    assert worth_ignoring(whole=2910, old=2480, new=2774, related=0.03, roughness=0.12, idle=False)
    assert worth_ignoring(whole=2910, old=50, new=2774, related=0.16, roughness=0.12, idle=False)


def test_a_smooth_channel_that_jumps_keeps_its_states():
    rng = np.random.default_rng(0)
    states, others = (chain(0.015 + 0.97 * np.eye(2), LENGTH, rng) for _ in range(2))
    y = np.c_[autoregression(0.9, rng)[:, 0] + 8 * states, rng.normal(1.5 * others)]
    fitted = jhmm.fit(y, 2)
    assert accuracy(fitted.model, y, states) > 0.99 and not fitted.notes


@pytest.mark.parametrize("seed", range(3))
def test_rare_bursts_outlast_autocorrelated_noise(seed):
    rng = np.random.default_rng(seed)
    states = chain(np.array([[0.98, 0.02], [0.6, 0.4]]), LENGTH, rng)
    y = autoregression(0.7, rng, 2) + 5 * states[:, None]
    assert accuracy(jhmm.fit(y, 2).model, y, states) > 0.99
