"""Simulated chains with Beta emissions, and their true coefficients."""

import numpy as np
from scipy import stats

STICKY = np.array([[0.8, 0.2], [0.3, 0.7]])
THREE = np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.1, 0.2, 0.7]])
SHAPES = {2: np.array([[2, 5], [4, 2]]), 3: np.array([[1.5, 5], [6, 6], [7, 2]])}


def path(transition, length, rng):
    states = [0]
    for row in (rng.random((length, 1, 1)) > np.cumsum(transition, 1)[:, :-1]).sum(-1).tolist():
        states.append(row[states[-1]])
    return np.array(states[1:])


def simulate(transition, length, seed=0):
    """States and observations."""
    rng = np.random.default_rng(seed)
    states = path(transition, length, rng)
    return states, rng.beta(*SHAPES[len(transition)][states].T)


def densities(y, size):
    return stats.beta(*SHAPES[size].T).pdf(y[:, None])


def coefficients(basis, size):
    """O by the midpoint rule, scaled so that each density integrates to exactly one."""
    y = (np.arange(19_200) + 0.5) / 19_200
    return basis(y).T @ (densities(y, size) / densities(y, size).sum(0))
