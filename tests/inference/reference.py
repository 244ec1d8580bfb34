"""Independent answers for one sequence, in float64: by enumerating paths, and by recursion on logarithms."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy.special import logsumexp


def _logs(initial, transition, log_emissions):
    log_emissions = np.asarray(log_emissions, float)
    length, size = log_emissions.shape
    transition = np.asarray(transition, float).reshape(-1, size, size)
    transition = np.broadcast_to(transition[: max(length - 1, 1)], (max(length - 1, 1), size, size))
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(initial, float)), np.log(transition), log_emissions


def path_log_prob(initial, transition, log_emissions, path):
    initial, transition, log_emissions = _logs(initial, transition, log_emissions)
    path, steps = np.asarray(path), np.arange(len(path))
    moves = transition[steps[:-1], path[:-1], path[1:]]
    return initial[path[0]] + moves.sum() + log_emissions[steps, path].sum()


def every_path(length, size):
    return np.array(list(itertools.product(range(size), repeat=length)))


def by_logarithms(initial, transition, log_emissions):
    initial, transition, log_emissions = _logs(initial, transition, log_emissions)
    length, size = log_emissions.shape
    past, future = np.zeros((2, length, size))
    past[0] = best = initial + log_emissions[0]
    for t in range(1, length):
        past[t] = np.logaddexp.reduce(past[t - 1][:, None] + transition[t - 1], 0) + log_emissions[t]
        best = np.max(best[:, None] + transition[t - 1], 0) + log_emissions[t]
        s = length - t
        future[s - 1] = np.logaddexp.reduce(transition[s - 1] + log_emissions[s] + future[s], 1)
    total = logsumexp(past[-1])
    with np.errstate(all="ignore"):
        pairs = past[:-1, :, None] + (log_emissions + future)[1:, None] - total
        return SimpleNamespace(
            log_likelihood=total,
            filtered=np.exp(past - logsumexp(past, 1, keepdims=True)),
            smoothed=np.exp(past + future - total),
            counts=np.exp(pairs + transition[: length - 1]).sum(0),
            transition_gradient=np.exp(pairs),
            initial_gradient=np.exp(log_emissions[0] + future[0] - total),
            best=best.max(),
        )


def by_enumeration(initial, transition, log_emissions):
    """The log-likelihood, filter and smoother as sums of products, which a complex step can differentiate."""
    length, size = log_emissions.shape
    transition = np.broadcast_to(transition, (length - 1, size, size))

    def marginals(length):
        paths, steps = every_path(length, size), np.arange(length)
        weights = initial[paths[:, 0]] * transition[steps[:-1], paths[:, :-1], paths[:, 1:]].prod(1)
        weights = weights * np.exp(log_emissions[steps, paths]).prod(1)
        return weights.sum(), np.einsum("p,ptk->tk", weights, np.eye(size)[paths]) / weights.sum()

    total, smoothed = marginals(length)
    filtered = np.array([marginals(t + 1)[1][-1] for t in range(length)])
    return SimpleNamespace(log_likelihood=np.log(total), filtered=filtered, smoothed=smoothed)


def draw(seed, batch, length, size, chain="dense", layout=(), spread=2.0, dtype=np.float32):
    """A random problem. `layout` gives the leading axes of the transitions."""
    rng = np.random.default_rng(seed)
    transition = rng.dirichlet(np.ones(size), (*layout, size))
    if chain == "sticky":
        transition = np.eye(size) + 1e-12 * (1 + transition)
    elif chain == "sparse":
        transition = transition * (rng.random(transition.shape) < 0.5) + np.eye(size)
    elif chain == "frozen":
        transition = np.eye(size) + 0 * transition
    transition /= transition.sum(-1, keepdims=True)
    arrays = (
        rng.dirichlet(np.ones(size), batch),
        transition,
        spread * rng.standard_normal((batch, length, size)),
    )
    return tuple(x.astype(dtype) for x in arrays)
