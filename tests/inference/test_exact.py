import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chisquare

import jhmm
from jhmm.inference import expectations, log_messages, schedule
from jhmm.inference.plans import Plan
from jhmm.inference.semirings import smallest_scaled
from tests.inference.reference import by_enumeration, by_logarithms, draw, every_path, path_log_prob

HARD = json.loads((Path(__file__).parent / "hard_cases.json").read_text())


def embed(case, dtype, length=70, size=3):
    """A hard case in a common shape, long enough to be split, with its steps across a chunk boundary."""
    initial, transition, logs = (
        np.array(case[key], float) for key in ("initial", "transition", "log_emissions")
    )
    steps, states = logs.shape
    lead = 15
    big = np.tile(np.eye(size), (length - 1, 1, 1))
    big[lead : lead + steps - 1, :states, :states] = transition
    padded = np.zeros((length, size))
    padded[lead : lead + steps, :states] = logs
    return np.pad(initial, (0, size - states)).astype(dtype), big.astype(dtype), padded.astype(dtype)


def check_hard(case, arrays, rows=slice(None), **options):
    tolerance = 2e-6 if arrays[2].dtype == np.float32 else 1e-9
    smoothed, path = jhmm.smooth(*arrays, **options), jhmm.viterbi(*arrays, **options)
    assert smoothed.probs.dtype == smoothed.log_likelihood.dtype == path.log_prob.dtype == arrays[2].dtype
    assert_allclose(
        smoothed.log_likelihood, float(case["log_likelihood"]), rtol=tolerance, atol=tolerance / 10
    )
    if "smoothed" not in case:
        assert np.isnan(smoothed.probs).all() and (path.states == -1).all()
        return
    expected = np.array(case["smoothed"])
    assert_allclose(smoothed.probs[rows, : expected.shape[1]], expected, atol=tolerance)
    assert_allclose(path.log_prob, case["viterbi_log_prob"], rtol=tolerance, atol=tolerance / 10)
    assert_allclose(path_log_prob(*arrays, path.states), case["viterbi_log_prob"], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_cases(dtype):
    with jax.enable_x64(dtype == np.float64):
        for case in HARD:
            check_hard(
                case, [np.array(case[key], dtype) for key in ("initial", "transition", "log_emissions")]
            )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_cases_in_chunks(dtype):
    with jax.enable_x64(dtype == np.float64):
        for case in HARD:
            check_hard(
                case, embed(case, dtype), slice(15, 15 + len(case["log_emissions"])), schedule="parallel"
            )


@pytest.mark.parametrize("chain", ["dense", "sticky", "sparse", "frozen"])
def test_against_enumeration(chain):
    for seed in range(8):
        initial, transition, logs = draw(seed, 1, 5, 3, chain, (4,), spread=3 ** (seed % 4))
        arrays = initial[0], transition, logs[0]
        expected = by_enumeration(*(x.astype(float) for x in arrays))
        assert_allclose(jhmm.smooth(*arrays).probs, expected.smoothed, atol=1e-5)
        assert_allclose(jhmm.filter(*arrays).probs, expected.filtered, atol=1e-5)
        assert_allclose(jhmm.log_likelihood(*arrays), expected.log_likelihood, rtol=1e-5, atol=1e-5)
        best = max(path_log_prob(*arrays, path) for path in every_path(5, 3))
        assert_allclose(path_log_prob(*arrays, jhmm.viterbi(*arrays).states), best, rtol=1e-6)


# One shape for each way that a batch is laid out: B, T, K, chain, axes of the transitions, schedule.
LAYOUTS = {
    "overlapping strips": (134, 20, 4, "dense", (134, 1), None),
    "a batch of odd size": (13, 40, 3, "dense", (), None),
    "products": (2, 700, 3, "sparse", (2, 699), None),
    "forgetting": (2, 2500, 7, "dense", (), None),
    "many states": (3, 60, 35, "dense", (), None),
    "many states and lanes": (32, 12, 35, "dense", (), None),
    "steps worth sharing between cores": (64, 5, 32, "dense", (), None),
    "chunks of chunks": (2, 700, 3, "sticky", (1, 699), "parallel"),
}


def check_batch(arrays, lengths, expected_of, **options):
    initial, transition, logs = arrays
    padded = np.where(np.arange(logs.shape[1])[:, None] < lengths[:, None, None], logs, np.nan)
    arrays, options = (initial, transition, padded), {"lengths": lengths, **options}
    filtered, found, path = (
        jax.device_get(f(*arrays, **options)) for f in (jhmm.filter, expectations, jhmm.viterbi)
    )
    for b in expected_of:
        n = lengths[b]
        own = initial[b], transition[b % len(transition)] if transition.ndim == 4 else transition, logs[b, :n]
        expected = by_logarithms(*own)
        scale = 1e-6 * np.abs(own[2]).max(1).sum() + 1e-5
        assert_allclose(
            [filtered.log_likelihood[b], found.log_likelihood[b]], expected.log_likelihood, atol=scale
        )
        assert_allclose(filtered.probs[b, :n], expected.filtered, atol=2e-5)
        assert_allclose(found.probs[b, :n], expected.smoothed, atol=2e-5)
        counts = found.counts[b].reshape(-1, *expected.counts.shape).sum(0)
        assert_allclose(counts, expected.counts, rtol=1e-4, atol=1e-4)
        assert_allclose(
            [path.log_prob[b], path_log_prob(*own, path.states[b, :n])], expected.best, atol=scale
        )
        assert not filtered.probs[b, n:].any() and not found.probs[b, n:].any()
        assert (path.states[b, n:] == -1).all()


def at_the_limit_of_scaling(rng, initial, transition, logs):
    """All but one move from each state are as rare as scaling allows, and the emissions can offset them."""
    least = 1.01 * smallest_scaled(np.float32)
    transition = np.where(transition == transition.max(-1, keepdims=True), 1, least)
    logs = logs / 30 + np.log(least) * rng.integers(0, 5, logs.shape)
    return initial, transition.astype(np.float32), logs.astype(np.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_against_logarithms(layout):
    batch, length, size, chain, axes, schedule = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    for seed, spread in enumerate([0.3, 3, 30]):
        lengths = rng.integers(1, length + 1, batch)
        lengths[seed % batch] = length
        arrays = draw(seed, batch, length, size, chain, axes, spread)
        check_batch(arrays, lengths, {0, 1, batch - 1}, schedule=schedule)
    if chain != "sparse":
        check_batch(at_the_limit_of_scaling(rng, *arrays), lengths, {0, 1}, schedule=schedule)


@pytest.mark.parametrize("chain", ["sticky", "frozen"])
def test_chains_that_barely_mix_or_never_do(chain):
    for spread in (0.01, 1):
        check_batch(
            draw(1, 2, 2500, 5 if chain == "frozen" else 7, chain, spread=spread),
            np.array([2500, 1900]),
            range(2),
        )


def test_the_best_path_among_more_states_than_are_written_out():
    initial, transition, logs = draw(0, 1, 6, 130)
    arrays = initial[0], transition, logs[0]
    found = path_log_prob(*arrays, np.asarray(jhmm.viterbi(*arrays).states))
    assert_allclose(found, by_logarithms(*arrays).best, atol=1e-5)


@pytest.mark.parametrize(("size", "chain"), [(3, "dense"), (2, "sparse")])
def test_every_length_across_tile_and_chunk_boundaries(monkeypatch, size, chain):
    plan = Plan(4, 4, 3, warm_up=2 * (chain == "dense"), fan=2, hinted=True)
    monkeypatch.setattr(schedule, "_tiled", lambda *args: plan)
    check_batch(draw(2, 31, 31, size, chain), np.arange(1, 32), range(31))


def test_a_state_far_behind_keeps_its_precision():
    """It falls 50,000 nats behind, where a float32 logarithm resolves only 0.004, and comes back."""
    lead = np.random.default_rng(0).uniform(1, 9, 10_000).astype(np.float32)
    logs = np.zeros((20_000, 2), np.float32)
    logs[:10_000, 0], logs[10_000:, 1] = -lead, -lead[::-1]
    assert_allclose(
        jhmm.smooth([0.25, 0.75], np.eye(2), logs).probs, np.tile([0.25, 0.75], (20_000, 1)), atol=3e-5
    )


def test_log_messages_hold_what_underflows():
    arrays = np.float32([0.5, 0.5]), np.eye(2, dtype=np.float32), np.float32([[0, -900], [0, 0], [-1000, 0]])
    for best in (False, True):
        messages, total = log_messages(*arrays, best=best)
        assert_allclose(messages, [[0, -900], [0, -900], [-100, 0]], atol=1e-4)
        assert_allclose(total, -900 - np.log(2), rtol=1e-6)
    assert_allclose(log_messages(arrays[0], np.full((2, 2), 0.5), arrays[2])[0][-1], [-1000, 0], atol=1e-4)


def test_huge_log_emissions():
    initial, transition, logs = draw(0, 1, 5, 3, "dense", (4,))
    logs[0, 0], logs[0, 2, 1], logs[0, 3] = -1e30, np.finfo(np.float32).min, 1e7
    tame = np.where(logs < -1e35, -np.inf, np.where(np.abs(logs) > 1e6, 0, logs))[0]
    for matrix in (transition, np.eye(3, dtype=np.float32) + 0 * transition):
        expected = by_logarithms(initial[0], matrix, tame).smoothed
        assert_allclose(jhmm.smooth(initial[0], matrix, logs[0]).probs, expected, atol=1e-6)


@pytest.mark.parametrize("size", [2, 3])
def test_ten_million_steps_in_float32(size):
    initial, transition, logs = draw(0, 1, 100, size)
    logs = logs[0] - 4
    period = np.eye(size)
    for row in np.exp(logs.astype(float) + 4):
        period = (period * row) @ transition.astype(float)
    growth = np.log(np.abs(np.linalg.eigvals(period)).max()) - 400
    expected = by_logarithms(initial[0], transition, logs).log_likelihood + (10**5 - 1) * growth
    assert_allclose(
        jhmm.log_likelihood(initial[0], transition, np.tile(logs, (10**5, 1))), expected, rtol=1e-6
    )


@pytest.mark.parametrize(("chain", "schedule"), [("dense", None), ("sparse", "parallel")])
def test_draws_follow_the_joint_posterior(chain, schedule):
    """Three steps of each path, across a chunk boundary, against their exact joint law."""
    initial, transition, logs = draw(3, 1, 40, 3, chain, spread=0.5)
    many = np.broadcast_to(logs, (4000, 40, 3))
    paths = np.asarray(jhmm.sample_states(jax.random.key(0), initial[0], transition, many, schedule=schedule))
    whole = by_logarithms(initial[0], transition, logs[0])
    assert_allclose(np.eye(3)[paths].mean(0), whole.smoothed, atol=0.035)
    pairs = whole.transition_gradient * transition
    law = (pairs[15, :, :, None] * pairs[16] / whole.smoothed[16, :, None]).ravel()
    seen = np.bincount(paths[:, 15:18] @ [9, 3, 1], minlength=27)
    assert not seen[law == 0].any()
    assert chisquare(seen[law > 0], 4000 * law[law > 0] / law.sum()).pvalue > 1e-3


def test_one_long_draw_has_the_expected_transitions():
    initial, transition, logs = draw(4, 1, 20_000, 3, spread=1)
    path = np.asarray(jhmm.sample_states(jax.random.key(1), initial[0], transition, logs[0]))
    expected = by_logarithms(initial[0], transition, logs[0]).counts.ravel()
    assert (
        np.abs(np.bincount(3 * path[:-1] + path[1:], minlength=9) - expected) < 5 * np.sqrt(expected)
    ).all()
