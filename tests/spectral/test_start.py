import numpy as np
import pytest

from jhmm.spectral.start import spectral_rank, spectral_start
from tests.spectral.chains import STICKY, THREE, path, simulate

RNG = np.random.default_rng(0)


def agreement(start, states):
    right = (np.concatenate(start.weights).argmax(1) == states).mean()
    return max(right, 1 - right)


def test_finds_an_alternating_chain_through_gaps_and_any_monotone_map():
    transition = np.array([[0.2, 0.8], [0.9, 0.1]])
    states, y = simulate(transition, 10_000)
    y[::50] = np.nan
    start = spectral_start(np.split(np.exp(40 * y)[:, None], [10, 4000]), 2)
    assert [len(weights) for weights in start.weights] == [10, 3990, 6000]
    assert agreement(start, states) > 0.8 and start.transition.diagonal().max() < 0.3


def test_finds_states_that_differ_only_in_correlation():
    rng = np.random.default_rng(0)
    states, (a, b) = path(STICKY, 20_000, rng), rng.normal(size=(2, 20_000))
    y = np.stack([a, np.where(states, 0.9, -0.9) * a + 0.44 * b], axis=1)
    assert agreement(spectral_start([y], 2), states) > 0.8


@pytest.mark.parametrize(
    ("sequences", "size"),
    [
        ([np.ones((10, 1))], 3),
        ([RNG.random((2, 2))], 2),
        ([RNG.random((40, 1))], 1),
        ([RNG.random((300, 20))], 50),
        ([RNG.integers(0, 2, (500, 1)) * 1.0, np.full((4, 1), np.nan)], 6),
    ],
)
def test_is_valid_whatever_the_data(sequences, size):
    start = spectral_start(sequences, size)
    for rows in (start.transition, *start.weights):
        assert rows.shape[1] == size and (rows > 0).all()
        np.testing.assert_allclose(rows.sum(1), 1)


def test_rank_counts_the_states():
    series = [RNG.random(20_000), simulate(STICKY, 20_000)[1], simulate(THREE, 20_000)[1], np.zeros(2)]
    assert [spectral_rank([y[:, None]], 5) for y in series] == [1, 2, 3, 1]
