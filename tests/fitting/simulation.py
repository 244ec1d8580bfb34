"""Simulated chains whose true answers are known."""

import numpy as np
from scipy import stats

import jhmm

STICKY = np.array([[0.95, 0.05], [0.1, 0.9]])
LENGTH = 2400  # one padded size for most tests, so that they share their programs
SKEWED = (stats.gamma(2), stats.norm(5, 1))


def chain(transition, length, rng):
    draws, states = rng.random(length), np.zeros(length, int)
    for t in range(1, length):
        states[t] = np.searchsorted(transition[states[t - 1]].cumsum()[:-1], draws[t])
    return states


def emit(laws, states, rng):
    draws = np.stack([law.rvs(size=len(states), random_state=rng) for law in laws])
    return draws[states, np.arange(len(states))].astype(float)


def simulate(laws=SKEWED, transition=STICKY, length=LENGTH, seed=0):
    rng = np.random.default_rng(seed)
    states = chain(transition, length, rng)
    return states, emit(laws, states, rng)


def error(model, y, laws, transition=STICKY):
    """The mean total variation between a two-state model's smoothing probabilities and the true ones."""
    logs = np.stack([law.logpdf(y) for law in laws], axis=-1)
    true = np.asarray(jhmm.smooth(np.array([0.5, 0.5]), transition, logs).probs)[:, 0]
    return np.abs(model.smooth(y).probs - true[:, None]).mean(axis=0).min()


def accuracy(model, y, states, **options):
    return np.mean(model.smooth(y, **options).probs.argmax(axis=-1) == states)


def matched(model, y, states):
    """The accuracy of two states, whichever way they are numbered."""
    return 0.5 + abs(accuracy(model, y, states) - 0.5)


class Bimodal:
    """Mean 0 and variance 1, like the standard normal."""

    def logpdf(self, y):
        return np.logaddexp(*(stats.norm.logpdf(y, mean, 0.39) for mean in (-0.92, 0.92))) - np.log(2)

    def rvs(self, size, random_state):
        return random_state.normal(random_state.choice([-0.92, 0.92], size), 0.39)
