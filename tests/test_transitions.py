import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from jhmm.observations import parse
from jhmm.transitions import Regression, free_probabilities, stationary


@pytest.mark.parametrize("solve", [stationary, jax.jit(stationary)])
@pytest.mark.parametrize(
    ("transition", "expected"),
    [
        ([[0.4, 0.6, 0], [0.8, 0.2, 0], [0.5, 0, 0.5]], [4 / 7, 3 / 7, 0]),
        ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], [1 / 3, 1 / 3, 1 / 3]),
        ([[1, 1e-12, 0], [3e-12, 1, 0], [0, 1, 0]], [0.75, 0.25, 0]),
        ([[1, 0, 0], [0.1, 0.6, 0.3], [0, 0, 1]], [1.25 / 3, 0, 1.75 / 3]),
    ],
)
def test_stationary_law_of_periodic_sticky_and_reducible_chains(solve, transition, expected):
    np.testing.assert_allclose(solve(np.array(transition, float)), expected, atol=1e-5)


def test_stationary_law_has_the_closed_forms_gradient():
    def share(a):
        return stationary(jax.numpy.array([[1 - a, a], [0.8, 0.2]]))[0]

    np.testing.assert_allclose(jax.jit(jax.grad(share))(0.6), -0.8 / 1.4**2, rtol=1e-4)


def test_zeros_stay_zero_whatever_the_logits():
    transition = np.array([[0.3, 0.7], [0, 1]])
    logits, rebuild = free_probabilities(transition)
    np.testing.assert_allclose(jax.jit(rebuild)(logits), transition, rtol=1e-6)
    np.testing.assert_array_equal(jax.jit(rebuild)(np.array([[0, 0], [50.0, 0]])), [[0.5, 0.5], [0, 1]])


def test_regression_is_a_multinomial_logit_at_any_offset():
    frame = pd.DataFrame({"time": 1e9 + np.arange(5.0)})
    start = Regression.start(parse(frame), 2)
    slopes = np.array([[[0, 0.5], [-2, 0]]])
    regression = Regression(slopes, start.centre, start.scale, start.names, start.origin)
    transition = np.array([[0.9, 0.1], [0.3, 0.7]])
    (x,) = regression.pack(regression.parse(parse(np.zeros(5)), frame))
    expected = softmax(np.log(transition) + np.arange(-2, 3)[:, None, None] * slopes, axis=-1)
    np.testing.assert_allclose(
        jax.jit(Regression.matrices)(regression, transition, x)[0, :5], expected, rtol=1e-5
    )
    assert str(regression).splitlines()[-1].split() == ["1", "->", "0", "-2"]
    with pytest.raises(ValueError, match="column 'time' is nan in row 3"):
        regression.parse(parse(np.zeros(5)), frame.drop(3).reindex(range(5)))
