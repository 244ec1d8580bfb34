import jax
import numpy as np
import pytest

from tests.models import INITIAL, ONE_WAY, TRANSITION, Exact, build, close, revival, series

X = np.random.default_rng(1).normal(0, 0.5, 100)
CASES = [(TRANSITION, series(100), None), (ONE_WAY, revival(), X)]
CUTS = [0, 1, 1, 14, 25, 40, 41, 56, 70, 85, 100]


def stream(model, y, x, lag):
    state, rows = model.start(lag=lag), []
    for span in map(slice, CUTS, CUTS[1:]):
        state, probs = model.update(state, y[span], covariates=None if x is None else x[span])
        rows.append(probs)
    return state, np.concatenate(rows)


@pytest.mark.parametrize(("transition", "y", "x"), CASES)
def test_updates_equal_the_filter_on_the_whole(transition, y, x):
    model, exact = build(transition, driven=x is not None), Exact(y, transition, x)
    close(model.start().probs, INITIAL)
    state, probs = stream(model, y, x, 0)
    close(probs, exact.filtered)
    close(state.probs, exact.filtered[-1])
    close(state.log_likelihood, exact.log_likelihood)
    assert jax.tree.map(np.shape, jax.tree.leaves(state)) == jax.tree.map(
        np.shape, jax.tree.leaves(model.start())
    )


@pytest.mark.parametrize(("transition", "y", "x"), CASES)
def test_fixed_lag_is_the_smoother_of_each_prefix(transition, y, x):
    model, lag = build(transition, driven=x is not None), 30
    probs = model.smooth(y, covariates=x, lag=lag).probs
    for t in (0, 10, 24, 25, 69, 70, 99):
        end = t + lag + 1
        close(probs[t], Exact(y[:end], transition, None if x is None else x[:end]).smoothed[t])
    _, delayed = stream(model, y, x, lag)
    assert np.isnan(delayed[:lag]).all()
    close(delayed[lag:], probs[:-lag])


def test_streams_side_by_side_with_ragged_chunks():
    model, a, b = build(), series(20, 1), series(20, 2)
    state, _ = model.update(model.start(), [a[:15], b[:4]])
    state, probs = model.update(state, [a[15:], b[4:]])
    close(probs[0], Exact(a).filtered[15:])
    close(probs[1], Exact(b).filtered[4:])
    close(state.log_likelihood, [Exact(a).log_likelihood, Exact(b).log_likelihood])
    with pytest.raises(ValueError, match="follows 2 sequences"):
        model.update(state, a)


def test_a_long_scan_of_single_values_loses_no_digits():
    model, y = build(), series(200_000).astype(np.float32)
    state, _ = jax.jit(lambda y: jax.lax.scan(model.update, model.start(), y))(y)
    close(state.log_likelihood, model.log_likelihood(y), 1e-6)


def test_only_a_streams_very_first_covariate_may_be_missing():
    model = build(ONE_WAY, driven=True)
    state, probs = model.update(model.start(), 0.5, covariates=np.nan)
    close(probs, Exact([0.5]).filtered)
    with pytest.raises(ValueError, match="covariates must be finite"):
        model.update(state, 0.5, covariates=np.nan)


def test_an_impossible_value_spoils_the_stream_for_good():
    model = build()
    state, _ = model.update(model.start(), [0.0, 1e30])
    state, probs = model.update(state, 0.0)
    assert state.log_likelihood == -np.inf
    assert np.isnan(probs).all() and np.isnan(state.probs).all()
