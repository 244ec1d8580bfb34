"""The E-step that goes tile by tile, against the forward and backward recursions in NumPy."""

import dataclasses

import jax
import numpy as np
import pytest

import jhmm
from jhmm.emissions import Gaussian, from_weights
from jhmm.emissions.arrays import shortcut, solve_positive, to_host
from jhmm.fitting import objective, prepare

RNG = np.random.default_rng(0)
INITIAL, TRANSITION = np.array([0.2, 0.3, 0.5]), 0.7 * np.eye(3) + 0.3 * RNG.dirichlet(np.ones(3), 3)


def reference(logs):
    """One sequence's log-likelihood, smoothed probabilities and counts."""
    weights, forward, backward = np.exp(logs), np.zeros_like(logs), np.ones_like(logs)
    scales = np.zeros(len(logs))
    for t, weight in enumerate(weights):
        joint = (forward[t - 1] @ TRANSITION if t else INITIAL) * weight
        forward[t], scales[t] = joint / joint.sum(), joint.sum()
    for t in range(len(logs) - 1, 0, -1):
        backward[t - 1] = TRANSITION @ (weights[t] * backward[t]) / scales[t]
    counts = TRANSITION * (forward[:-1].T @ (weights * backward / scales[:, None])[1:])
    return np.log(scales).sum(), forward * backward, counts


@pytest.mark.parametrize(
    ("learned", "lengths"),
    [(False, [0, 1, 2, 170, *RNG.integers(1, 30, 132)]), (True, [22_222])],
    ids=["Gaussian, in strips that overlap", "learned, in tiles that overlap"],
)
def test_statistics_equal_those_of_the_plain_recursion(learned, lengths):
    y = np.random.default_rng(1).normal(size=(len(lengths), max(lengths), 1))
    y[:, 5::7] = np.nan
    emissions = Gaussian([-1.0, 0.0, 1.0], [0.5, 1.0, 2.0])
    if learned:
        emissions = from_weights(y[0, :5], np.ones((5, 3)) + 9 * np.eye(5, 3))
    parameters, problem, cells = prepare(jhmm.HMM(INITIAL, TRANSITION, emissions), y)
    values = cells.encode(y) if learned else y.astype(np.float32)
    assert values.size * 3 >= objective.TILED
    problem = dataclasses.replace(problem, batches=(objective.Batch(values, np.array(lengths, np.int32)),))
    found = to_host(objective.statistics(parameters, problem))

    rows = np.concatenate([row[:length, 0] for row, length in zip(values, lengths, strict=True)])
    if learned:
        table = to_host(problem.emissions(parameters))
        logs = (table.code_log_probs()[0] - table.table.reference).T[rows]
    else:
        scores = np.nan_to_num((rows[:, None] - emissions.mean.T) / emissions.factor[:, 0].T)
        seen = ~np.isnan(rows)[:, None]
        logs = seen * (-(scores**2) / 2 - np.log(emissions.factor[:, 0].T * np.sqrt(2 * np.pi)))
    parts = [part for part in np.split(logs, np.cumsum(lengths)[:-1]) if len(part)]
    totals, probs, counts = zip(*map(reference, parts), strict=True)
    np.testing.assert_allclose(found.log_likelihood, sum(totals), rtol=2e-5)
    np.testing.assert_allclose(found.first, sum(x[0] for x in probs), rtol=1e-4)
    np.testing.assert_allclose(found.moves, sum(counts), rtol=1e-4)
    probs = np.concatenate(probs)
    if learned:
        for sums, weights in (found.emissions.weights, probs), (found.emissions.squares, probs**2):
            np.testing.assert_allclose(sums, cells.histograms(rows[:, None], weights), rtol=1e-4, atol=1e-5)
        both = (np.minimum(rows[1:], rows[:-1]) > cells.missing) * np.diff(rows * 1.0) ** [[0], [2]]
        np.testing.assert_allclose(found.emissions.neighbours[:, 0], both @ (probs[1:] * probs[:-1]), 1e-4)
    else:
        expected = [(seen * probs * scores**power).sum(axis=0) for power in range(3)]
        np.testing.assert_allclose([x.ravel() for x in found.emissions], expected, rtol=1e-4, atol=1e-3)


def test_a_shortcut_gives_way_under_vmap_and_grad():
    function = shortcut(lambda a, b: a * b + 1, lambda a, b: a * b * b)
    assert function(2.0, 3.0) == 7
    assert jax.vmap(function, (None, 0))(2.0, np.arange(3.0)).tolist() == [0, 2, 8]
    assert jax.grad(function)(2.0, 3.0) == 9


@pytest.mark.parametrize("size", [1, 16, 40])
def test_elimination_solves_badly_scaled_systems(size):
    rng = np.random.default_rng(size)
    roots = rng.normal(size=(2, 3, size, 2 * size)) * np.geomspace(1e-6, 1e6, size)[:, None]
    matrix, solution = roots @ roots.mT, rng.uniform(1, 2, (2, 3, size)) / abs(roots).max(axis=-1)
    found = jax.jit(solve_positive)(matrix, (matrix @ solution[..., None])[..., 0])
    np.testing.assert_allclose(found, solution, rtol=1e-3)
