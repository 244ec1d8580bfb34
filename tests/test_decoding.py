"""Blocks of time, on the device and from disk, give the answers of one pass."""

import jax
import numpy as np
import pytest

from jhmm import decoding, jobs, windows
from tests.models import INITIAL, ONE_WAY, TRANSITION, Exact, build, close, densities, revival, series

X = np.random.default_rng(1).normal(0, 0.5, 100)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(jobs, "BLOCK", 1)
    monkeypatch.setattr(jobs, "WHOLE", 100)


@pytest.fixture
def few_matrices(monkeypatch):
    """Blocks of 24 steps for two sequences, a shape that no other test has compiled whole."""
    monkeypatch.setattr(decoding, "MATRIX_ENTRIES", 2 * 24 * 9)


def test_transitions_built_block_by_block_are_exact(few_matrices):
    model, ys, xs = build(ONE_WAY, driven=True), [revival(), series(40)], [X, X[:40]]
    exact = [Exact(y, ONE_WAY, x) for y, x in zip(ys, xs, strict=True)]
    assert exact[0].filtered[23, 0] < 1e-60 and exact[0].smoothed[23, 0] > 0.99
    smoothed, best = model.smooth(ys, covariates=xs), model.viterbi(ys, covariates=xs)
    for i, answer in enumerate(exact):
        close(smoothed.probs[i], answer.smoothed)
        close(smoothed.log_likelihood[i], answer.log_likelihood)
        close(best.states[i], answer.path)
        close(best.log_prob[i], answer.log_prob)


def test_gradient_through_blocks_is_exact(few_matrices):
    model, ys = build(ONE_WAY, driven=True), [revival(), series(40)]
    gradient = jax.jit(jax.grad(lambda x: model.log_likelihood(ys, covariates=[x, X[:40]])[0]))(X)
    for t in (1, 23, 24, 25, 48, 99):
        nudge = 1e-5 * (np.arange(100) == t)
        up, down = (Exact(ys[0], ONE_WAY, X + sign * nudge).log_likelihood for sign in (1, -1))
        close(gradient[t], (up - down) / 2e-5, 1e-3)


def test_lags_and_streams_are_exact_across_blocks_of_matrices(few_matrices):
    model, ys, xs = build(ONE_WAY, driven=True), [revival(), series(40)], [X, X[:40]]
    _, delayed = model.update(model.start(lag=5), ys, covariates=xs)
    for t in (5, 23, 24, 28, 29, 39, 99):
        close(delayed[0][t], Exact(ys[0][: t + 1], ONE_WAY, X[: t + 1]).smoothed[t - 5])
    close(delayed[1][39], Exact(ys[1], ONE_WAY, X[:40]).smoothed[34])


@pytest.mark.parametrize(("transition", "y"), [(TRANSITION, series(100)), (ONE_WAY, revival())])
def test_a_file_is_smoothed_into_a_file(small_blocks, tmp_path, transition, y):
    np.save(tmp_path / "y.npy", y)
    out = np.lib.format.open_memmap(tmp_path / "probs.npy", "w+", np.float32, (100, 3))
    model, mapped, exact = build(transition), np.load(tmp_path / "y.npy", mmap_mode="r"), Exact(y, transition)
    result = model.smooth(mapped, out=out)
    assert result.probs is out
    close(np.load(tmp_path / "probs.npy"), exact.smoothed)
    close(result.log_likelihood, exact.log_likelihood)
    close(model.log_likelihood(mapped), exact.log_likelihood)
    close(model.filter(mapped).probs, exact.filtered)
    close(model.viterbi(mapped).states, exact.path)
    close(model.viterbi(mapped).log_prob, exact.log_prob)


@pytest.fixture
def attempts(monkeypatch):
    """Windows of 2,560 steps, and whether each sequence that tried them kept them."""
    kept, run = [], windows.run
    monkeypatch.setattr(jobs, "BLOCK", 40_000)
    monkeypatch.setattr(jobs, "WHOLE", 100)
    monkeypatch.setattr(windows, "run", lambda *x: kept.append(run(*x)) or kept[-1])
    return kept


def test_windows_of_a_chain_that_forgets_join_exactly(attempts):
    model, y = build(), series(10_100)
    exact, smoothed, best = Exact(y), model.smooth(y), model.viterbi(y)
    assert len(attempts) == 2 and None not in attempts
    close(smoothed.probs, exact.smoothed, 2e-6)
    close(smoothed.log_likelihood, exact.log_likelihood, 2e-7)
    path = best.states  # missing steps make ties, so it is judged by its score
    score = np.log(np.r_[INITIAL[path[0]], TRANSITION[path[:-1], path[1:]]]) + np.choose(path, densities(y).T)
    close(score.sum(), exact.log_prob, 1e-9)
    close(best.log_prob, exact.log_prob, 2e-7)


@pytest.mark.parametrize("gap", [slice(2450, 2507), slice(2507, 2564)], ids=["first half", "second half"])
def test_windows_give_way_where_an_overlap_remembers(attempts, monkeypatch, gap):
    monkeypatch.setattr(jobs, "_in_blocks", lambda *_: 7.0)
    model, y = build(0.97 * np.eye(3) + 0.01), series(10_100)
    assert model.smooth(y).log_likelihood < 0
    y[gap] = np.nan
    assert model.smooth(y).log_likelihood == 7


def test_large_lists_and_batches_go_in_pieces(small_blocks):
    model, ys = build(), [series(length, length) for length in (9, 50, 16, 33)]
    result = model.smooth(ys)
    for probs, emitted, y in zip(result.probs, model.log_emissions(ys), ys, strict=True):
        close(probs, Exact(y).smoothed)
        close(emitted, densities(y))
    close(result.log_likelihood, [Exact(y).log_likelihood for y in ys])
    for batch in series(120).reshape(3, 40, 1), series(120).reshape(12, 10, 1):
        close(model.smooth(batch).probs, [Exact(y).smoothed for y in batch])


def test_large_constant_data_is_decoded_inside_a_users_jit(small_blocks):
    model, y = build(), series(100)
    close(jax.jit(lambda: model.smooth(y).probs)(), Exact(y).smoothed)


def test_pieces_on_other_threads_keep_the_callers_float64(small_blocks, x64):
    batch = series(120).reshape(12, 10, 1)
    close(build().log_emissions(batch), densities(batch).reshape(12, 10, 3), 1e-12)


def test_paths_drawn_in_blocks_follow_the_posterior(small_blocks):
    y = np.full(40, -1.0)
    paths = np.array([build().sample_states(seed, y) for seed in range(300)])
    exact = Exact(y).smoothed
    close(np.eye(3)[paths].mean(axis=0), exact, 0.1)
    changes = (paths[:, 1:] != paths[:, :-1]).mean(axis=0)
    close(changes[[15, 31]].mean(), np.median(changes), 0.06)


def test_one_impossible_block_fails_the_whole_sequence(small_blocks):
    y = series(100)
    y[50] = 1e30
    result = build().smooth(y)
    assert result.log_likelihood == -np.inf
    assert np.isnan(result.probs).all()
    assert (build().viterbi(y).states == -1).all()


def test_changes_to_a_private_mapping_are_kept(small_blocks, tmp_path):
    np.save(tmp_path / "y.npy", np.zeros(100))
    mapped = np.load(tmp_path / "y.npy", mmap_mode="c")
    mapped[:] = series(100)
    close(build().smooth(mapped).probs, Exact(series(100)).smoothed)


def test_bad_values_and_targets_are_named(small_blocks):
    y = series(100)
    with pytest.raises(ValueError, match=r"shape \(100, 3\)"):
        build().smooth(y, out=np.zeros((100, 2)))
    y[35] = np.inf
    with pytest.raises(ValueError, match="row 3.*counted from row 32"):
        build().smooth(y)
    with pytest.raises(ValueError, match="in sequence 2, y is infinite in column 0, row 5:"):
        build().smooth([y[:9], y[:30], y[30:40]])


@pytest.mark.parametrize("lengths", [[100], [100, 7, 40]])
def test_densities_worked_out_apart_give_the_same_answers(monkeypatch, lengths):
    monkeypatch.setattr("jhmm.densities.DENSITIES", 48)
    monkeypatch.setattr("jhmm.densities.worth_splitting", lambda *_: True)
    model, ys = build(), [series(length, length) for length in lengths]
    result = jax.jit(lambda: model.smooth(ys))()
    for y, probs, total, emitted in zip(ys, *result, model.log_emissions(ys), strict=True):
        close(emitted, densities(y))
        close(probs, Exact(y).smoothed)
        close(total, Exact(y).log_likelihood)
