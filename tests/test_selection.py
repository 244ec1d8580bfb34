import dataclasses

import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm import selection
from tests.spectral.chains import path

STICKY = np.array([[0.9, 0.1], [0.1, 0.9]])


def series(length, seed=0):
    rng = np.random.default_rng(seed)
    states = path(STICKY, length, rng)
    return states, np.where(states, rng.gamma(6, 0.5, length), rng.lognormal(0, 0.6, length))


def test_finds_two_states_where_there_are_two_and_one_in_their_shuffle():
    y = series(1000)[1]
    found = jhmm.select_states(y, np.array([2, 1]))
    assert type(found.best) is int and found.best == found.spectral_rank == 2
    assert [(size, fit.model.num_states) for size, fit in found.fits.items()] == [(1, 1), (2, 2)]
    assert found.fits[2].log_likelihood == jhmm.fit(y, 2).log_likelihood
    assert found.held_out[1] + 50 < found.held_out[2] < found.fits[2].log_likelihood + 10
    assert f"{found.fits[2].bic:.1f}   best" in str(found)
    shuffled = jhmm.select_states(np.random.default_rng(0).permutation(y), [1, 2])
    assert shuffled.best == shuffled.spectral_rank == 1


def test_a_short_series_shows_its_second_state():
    rng = np.random.default_rng(5)
    y = np.r_[rng.normal(1.5 * path(STICKY, 200, rng)), np.full(800, np.nan)]  # in the shapes compiled above
    assert jhmm.select_states(y, [1, 2]).best == 2


def test_each_step_is_scored_once_by_a_model_that_never_saw_it(monkeypatch):
    """On ragged frames with gaps, a rare category, labels and a covariate. The fits are stand-ins."""
    rng, lengths, trained, scored = np.random.default_rng(0), [300, 5, 120], [], []
    frames = [pd.DataFrame({"a": rng.normal(size=n), "b": rng.integers(0, 2, n) * 1.0}) for n in lengths]
    frames[0].iloc[40:70] = np.nan
    frames[2].iloc[7, 1] = 0.5
    rows = pd.concat(frames).to_numpy()
    emissions = jhmm.emissions.from_weights(rows[:40], np.ones((40, 1)), channels=["real", "categorical"])
    covariates = [frame[["a"]].fillna(0.0) for frame in frames]

    @dataclasses.dataclass
    class Model:
        initial: object
        emissions: object
        training: object

        def log_likelihood(self, y, covariates):
            seen = ~np.isnan(y.rows[:, 0])
            np.testing.assert_array_equal(covariates.rows[seen, 0], y.rows[seen, 0])
            assert not np.isin(y.rows[:, 0], self.training).any()
            scored.extend(y.rows[seen, 0])
            return np.zeros(len(y))

    def fit(y, size, states, covariates, seed, channels, _ignored):
        assert y.names == ("a", "b") and y.lengths.tolist() == lengths and 0.5 in y.rows[:, 1]
        assert (states.rows[np.isnan(y.rows[:, 0]) & ~np.isnan(rows[:, 0])] == -1).all()
        trained.append(y.rows[:, 0])
        return jhmm.Fit(Model(None, emissions, y.rows[:, 0]), 0.0, True, np.zeros(1), 1.0, 395, np.ones(1))

    monkeypatch.setattr(selection, "fit", fit)
    states = [np.zeros(n, int) for n in lengths]
    jhmm.select_states(frames, [1], states=states, covariates=covariates, channels=["real", "categorical"])
    assert len(trained) == 4 and 395 - 5 <= len(scored) == len(set(scored))


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        (3, {}, r"range\(1, 6\)"),
        ([], {}, "empty"),
        ([0, 1], {}, "at least 1"),
        (range(1, 100), {}, "at most 50"),
        ([1.5], {}, "whole number"),
        ([1], {"folds": 1}, "folds"),
        ([1, 20], {}, "too few to hold any out"),
    ],
)
def test_bad_input_is_named(candidates, options, message):
    y = np.r_[series(60)[1], np.full(940, np.nan)]
    with pytest.raises((TypeError, ValueError), match=message):
        jhmm.select_states(y, candidates, **options)


def test_a_channel_that_one_candidate_ignores_counts_for_none(monkeypatch):
    """The fits are stand-ins. Unless told not to, that of three states gains by cutting up the times."""
    states, signal = series(600)
    y = np.c_[signal, np.arange(600)]
    laws = {2: np.eye(2)[states], 3: np.eye(3)[np.arange(600) // 200]}
    laws = {size: jhmm.emissions.from_weights(y, weights) for size, weights in laws.items()}

    @dataclasses.dataclass
    class Model:
        initial: object
        emissions: object

        def log_likelihood(self, y, covariates):
            cut = (~np.isnan(y.rows[:, 1])).sum() * (self.emissions.num_states == 3)
            return np.full(len(y), cut / len(y))

    def fit(y, size, _ignored, **_):
        shapes, hidden = laws[size].shapes, np.array([False, size == 2]) | _ignored
        emissions = dataclasses.replace(laws[size], shapes=shapes.graft(shapes.permute([0] * size), hidden))
        return jhmm.Fit(Model(None, emissions), 600.0 * size, True, np.zeros(1), 1.0, 600, np.ones(size))

    monkeypatch.setattr(selection, "fit", fit)
    found = jhmm.select_states(y, [2, 3])
    assert found.best == 2 and found.held_out[2] == found.held_out[3]
    assert found.fits[3].model.emissions.shapes.ignored.tolist() == [False, True]
