"""Small Gaussian models, and float64 answers for them that share no code with jhmm."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from jhmm import HMM
from jhmm.emissions import Emissions, Gaussian, pytree
from jhmm.transitions import Regression

INITIAL = np.array([0.2, 0.5, 0.3])
TRANSITION = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.25, 0.05, 0.7]])
ONE_WAY = np.array([[0.9, 0.1, 0.0], [0.0, 0.9, 0.1], [0.0, 0.0, 1.0]])
MEAN, SCALE = np.array([-2.0, 0.0, 3.0]), np.array([1.0, 0.5, 1.5])
SLOPES = np.array([[[0, 1.0, -0.5], [0.3, 0, 0.8], [-1.0, 0.2, 0]]])


@pytree
class Coin(Emissions):
    heads: jax.Array

    def log_density(self, y):
        return jnp.log(self.mass(y)[..., 0])

    def mass(self, y):
        return ((y == 0) * (1 - self.heads) + (y == 1) * self.heads)[..., None]

    def cdf(self, y):
        return ((y >= 0) * (1 - self.heads) + (y >= 1) * self.heads)[..., None]

    def sample(self, key, states):
        return jax.random.bernoulli(key, self.heads[states])[..., None].astype(float)


COINS = HMM(INITIAL, TRANSITION, Coin(np.array([0.1, 0.5, 0.95])))


def build(transition=TRANSITION, *, driven=False, **options):
    regression = Regression(SLOPES, np.zeros(1), np.ones(1)) if driven else None
    return HMM(INITIAL, transition, Gaussian(MEAN, SCALE**2), regression=regression, **options)


def series(length, seed=0):
    y = np.random.default_rng(seed).normal(0, 2, length)
    y[3::11] = np.nan
    return y


def two_levels(length):
    """States that last about 20 steps, and values around 0 and 4."""
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random(length) < 0.05) % 2
    return states, rng.normal(4 * states)


def revival():
    """Data that puts state 0 of `ONE_WAY` far below the smallest float, and then proves it was right."""
    return np.r_[np.full(25, 3.0), np.full(75, -3.0)] + np.random.default_rng(0).normal(0, 0.1, 100)


def densities(y):
    return np.nan_to_num(stats.norm.logpdf(np.reshape(y, (-1, 1)), MEAN, SCALE))


def log_links(transition, length, x=None):
    """The log matrix that leads into each step."""
    with np.errstate(divide="ignore"):
        logits = np.log(transition) + SLOPES * (np.zeros(length) if x is None else x).reshape(-1, 1, 1)
    return logits - logsumexp(logits, axis=-1, keepdims=True)


class Exact:
    """Forward-backward and Viterbi in logarithms."""

    def __init__(self, y, transition=TRANSITION, x=None):
        emitted, links = densities(y), log_links(transition, len(y), x)
        priors, scores, pointers = [np.log(INITIAL)], np.log(INITIAL) + emitted[0], []
        for t in range(1, len(y)):
            priors.append(logsumexp((priors[-1] + emitted[t - 1])[:, None] + links[t], axis=0))
            pointers.append((scores[:, None] + links[t]).argmax(axis=0))
            scores = (scores[:, None] + links[t]).max(axis=0) + emitted[t]
        backward, path = [np.zeros(3)], [scores.argmax()]
        for t in range(len(y) - 1, 0, -1):
            backward.append(logsumexp(links[t] + emitted[t] + backward[-1], axis=1))
            path.append(pointers[t - 1][path[-1]])
        forward = np.array(priors) + emitted
        self.predicted, self.filtered = softmax(priors, axis=1), softmax(forward, axis=1)
        self.smoothed, self.log_likelihood = softmax(forward + backward[::-1], axis=1), logsumexp(forward[-1])
        self.path, self.log_prob = np.array(path[::-1]), scores.max()


def close(found, expected, tolerance=1e-4):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def compilations():
    """Collect an entry for each program that JAX compiles or fetches from its cache on disk."""
    seen = []

    def listen(event, _, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
