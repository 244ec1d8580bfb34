import numpy as np
import pytest
from scipy.special import softmax

from jhmm import bounds


def posteriors(law, transition, log_emissions):
    """Filtering and smoothing probabilities by the textbook recursions, in float64."""
    weights, filtered, backward = softmax(log_emissions, axis=1), [], [np.ones(len(law))]
    for row in weights:
        filtered.append(law * row / (law @ row))
        law = filtered[-1] @ transition
    for row in weights[:0:-1]:
        backward.append(transition @ (row * backward[-1]) / (row @ backward[-1]))
    smoothed = np.array(filtered) * backward[::-1]
    return np.array(filtered), smoothed / smoothed.sum(1, keepdims=True)


def draw(seed, length=40):
    """A true triple, and one that differs from it in some of its parts, slightly or greatly."""
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 6)
    transition = rng.dirichlet(np.full(size, 10 ** rng.uniform(0, 3)), size)
    law = np.linalg.matrix_power(transition, 4096)[0]
    log_emissions = rng.normal(size=(length, size)) * 10 ** rng.uniform(-1, 1)
    noise = 10 ** rng.uniform(-4, 0.5) * (rng.random(3) < 0.6)
    logs = [np.log(law), np.log(transition), log_emissions]
    moved = [part + scale * rng.normal(size=part.shape) for part, scale in zip(logs, noise, strict=True)]
    return (law, transition, log_emissions), (softmax(moved[0]), softmax(moved[1], axis=1), moved[2])


def test_the_real_error_never_exceeds_the_bounds():
    ratios = []
    for true, estimated in map(draw, range(300)):
        errors = np.abs(np.subtract(posteriors(*true), posteriors(*estimated))).sum(-1)
        ratios.append(
            errors
            / (np.array([bounds.filtering(true, estimated), bounds.smoothing(true, estimated)]) + 1e-12)
        )
    assert 0.05 < np.max(ratios) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_the_bounds_are_the_published_sums(seed):
    (law, Q, log_f), (law_hat, Q_hat, log_f_hat) = true, estimated = draw(seed)
    delta, steps = Q.min(), np.arange(len(log_f))
    rho, rho_hat = (1 - least / (1 - least) for least in (delta, Q_hat.min()))
    e = np.abs(np.exp(log_f) - np.exp(log_f_hat)).max(1) / (np.exp(log_f) @ Q.T).min(1)
    first, second = rho**steps * np.linalg.norm(law - law_hat) / delta, np.linalg.norm(Q - Q_hat) / delta
    distance, constant = np.abs(steps[:, None] - steps), 4 * (1 - delta) / delta
    filtering = first + second / (1 - rho) + np.tril(rho**distance) @ e
    smoothing = first + second * (1 / (1 - rho) + 1 / (1 - rho_hat)) + max(rho, rho_hat) ** distance @ e
    np.testing.assert_allclose(bounds.filtering(true, estimated), constant * filtering, rtol=1e-8)
    np.testing.assert_allclose(bounds.smoothing(true, estimated), constant * smoothing, rtol=1e-8)


def test_densities_far_beyond_the_range_of_a_float_are_fine():
    true, estimated = draw(1, length=20_000)
    expected = bounds.smoothing(true, estimated)
    tiny = [(*triple[:2], triple[2] - 5000) for triple in (true, estimated)]
    np.testing.assert_allclose(bounds.smoothing(*tiny), expected, rtol=1e-6)
    estimated[2][0, 0] = 800
    found = bounds.smoothing(true, estimated)
    assert found[0] == np.inf and found[-1] == pytest.approx(expected[-1])


def test_limiting_cases():
    log_f = np.array([[0.0, -np.inf], [-1.0, 0.5]])
    even, single = (np.full(2, 0.5), np.full((2, 2), 0.5), log_f), (np.ones(1), np.ones((1, 1)), log_f[:, :1])
    assert bounds.filtering(even, even).tolist() == bounds.smoothing(single, single).tolist() == [0, 0]
    stuck = (even[0], np.eye(2), log_f)
    assert np.isinf(bounds.smoothing(even, stuck)).all() and np.isfinite(bounds.filtering(even, stuck)).all()


@pytest.mark.parametrize(
    ("law", "transition", "log_f", "message"),
    [
        ([0.9, 0.1], [[0.5, 0.5], [0.5, 0.5]], np.zeros((3, 2)), "stationary"),
        ([0.9, 0.1], [[0.9999, 0.0001], [0.0001, 0.9999]], np.zeros((3, 2)), "stationary"),
        ([0.5, 0.5], np.eye(2), np.zeros((3, 2)), "positive"),
        ([0.5, 0.5], np.ones((2, 2)), np.zeros((3, 2)), "sum to one"),
        ([0.5, 0.5], np.full((2, 2), 0.5), np.zeros((4, 2)), "one shape"),
        ([0.5, 0.5], np.full((2, 2), 0.5), np.zeros((1, 3, 2)), r"\(T, K\)"),
        ([0.5, 0.5], np.full((2, 2), 0.5), np.full((3, 2), np.nan), "NaN"),
        ([0.5, 0.5], np.full((2, 2), 0.5), np.full((3, 2), -np.inf), "impossible"),
    ],
)
def test_a_true_model_outside_the_hypotheses_raises(law, transition, log_f, message):
    estimated = np.full(2, 0.5), np.full((2, 2), 0.5), np.zeros((3, 2))
    for bound in bounds.filtering, bounds.smoothing:
        with pytest.raises(ValueError, match=message):
            bound((law, transition, log_f), estimated)
