"""When the states are the peaks of the histogram, whatever the likelihood says.

Free shapes are identified only through the Markov assumption. If dwell times are far from geometric, the
likeliest model gives each state several peaks to imitate a longer memory, and its states mean nothing. If K
distinct peaks account for the histogram, they identify the states without that assumption.
"""

import dataclasses

import numpy as np
import scipy
from scipy.special import log_softmax, logsumexp, softmax, xlogy

from jhmm.emissions import estimation
from jhmm.emissions.smoothness import SIMPLE
from jhmm.fitting.candidates import Candidate, Choice
from jhmm.fitting.moves import gaussian_terms
from jhmm.fitting.objective import Parameters
from jhmm.fitting.rivals.measures import Fitted
from jhmm.fitting.search import Search

NOTE = (
    "States were kept Gaussian, one for each peak of the histogram. The data has a longer memory than "
    "the chain, and free shapes would gain likelihood only by straddling peaks."
)
SEPARATION = 1.25  # between neighbouring means, in sums of their standard deviations
APART = 2.0  # the separation at which peaks of any shape will do
MISFIT = 0.005  # nats a step by which the Gaussians may describe the histogram worse than the free shapes do
STRADDLING = 0.02  # the further share of steps that free states must take from other peaks


def rival(best: Fitted, seed: int) -> Choice | None:
    """A Gaussian state for each peak of the only channel, if free shapes only imitate a longer memory."""
    search = best.search
    if (parameters := _start(search, best.candidate, int(search.shown.argmax()))) is None:
        return None
    simple = dataclasses.replace(search, simple=True)
    start, climbed = (simple.run(parameters, search.straight, iterations) for iterations in (0, 45))
    if abs(climbed.shares - start.shares).max() > STRADDLING:  # even Gaussians leave their peaks
        return Choice(start, (NOTE,), ("emissions",))
    return Choice(climbed, (NOTE,))


def _start(search: Search, candidate: Candidate, d: int) -> Parameters | None:
    cells, (_, transition, shapes, _) = search.cells, candidate.run.parameters
    histograms, first = candidate.run.statistics.emissions.weights, cells.missing + 1
    if shapes.periodic[d] or shapes.prior[d, :-1].any():
        return None
    line, counts = cells.candidates[d][0], histograms[d, :, first:]
    smooth = counts.sum(axis=1) @ candidate.layout.table.cell_probs(shapes.node_probs)[d] / counts.sum()
    shares = find_peaks(counts.sum(axis=0), smooth, cells.positions(d, line), len(transition))
    if shares is None:
        return None
    y = search.given
    codes = search.codes[:, d] - first
    codes = np.r_[np.insert(codes, y.lengths.cumsum(), -1), -1]  # no triple spans two sequences
    triples = np.lib.stride_tricks.sliding_window_view(codes, 3)
    triples = triples[triples.min(axis=1) >= 0]
    if not imitates_memory(shares, counts, transition, triples):
        return None
    moves = shares[:, triples[:, 0]] @ shares[:, triples[:, 1]].T + 0.1
    histograms = histograms.sum(axis=1, keepdims=True) * np.pad(shares, [(0, 0), (first, 0)])
    gaussians = estimation.fit_shapes(cells, search.straight.table, histograms, SIMPLE)
    return Parameters(moves.sum(axis=0), moves, estimation.join(cells, [gaussians], shapes.factor))


def find_peaks(counts: np.ndarray, smooth: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray | None:
    """Each of `size` distinct Gaussians' share of each cell `(K, C)`, if they explain the histogram `counts`.

    `smooth (C,)` are the cells' probabilities under free shapes, and `ends (C + 1,)` their ends on a line.
    """
    positions, widths = (ends[1:] + ends[:-1]) / 2, np.diff(ends) + 1e-12
    ranks, density = counts.cumsum(), np.log(smooth / widths)
    inside = np.flatnonzero((ranks > 3) & (ranks < ranks[-1] - 3))
    if len(inside) < 3 * size:
        return None
    even = np.linspace(positions[inside[0]], positions[inside[-1]], size + 1)[1:-1]
    density, within = density[inside], positions[inside]
    depth = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1]) - density
    depth[1:-1] *= (density[1:-1] < density[:-2]) & (density[1:-1] <= density[2:])
    valleys = np.sort(within[np.argsort(-depth)[: size - 1]])
    shares = np.stack([np.eye(size)[np.searchsorted(cuts, positions)].T for cuts in (even, valleys)])
    for _ in range(40):
        terms = gaussian_terms(counts * shares, positions)
        shares = softmax(terms, axis=1)
    fits = (
        np.logaddexp(log_softmax(logsumexp(terms, axis=1) + np.log(widths), axis=1), np.log(smooth * 1e-3))
        @ counts
    )
    shares, weights = shares[fits.argmax()], shares[fits.argmax()] * counts + 1e-12

    sizes = weights.sum(axis=1)
    means = weights @ positions / sizes
    spreads = np.sqrt((weights * (positions - means[:, None]) ** 2).sum(axis=1) / sizes)
    gaussian = fits.max() > counts @ np.log(smooth) - MISFIT * counts.sum()
    distinct = np.diff(means) > (SEPARATION if gaussian else APART) * (spreads[1:] + spreads[:-1])
    return shares if sizes.min() > 5 and distinct.all() else None


def imitates_memory(
    shares: np.ndarray, counts: np.ndarray, transition: np.ndarray, triples: np.ndarray
) -> bool:
    """Whether states with these `counts (K, C)` straddle the peaks, and still fail to predict their order.

    `triples (N, 3)` are the cells of successive steps. The test is the deviance of a peak given the last two.
    """
    size, peak = len(shares), shares.argmax(axis=0)
    visits, own = counts @ np.eye(size)[peak], counts.sum(axis=0) @ shares.max(axis=0)
    if (
        visits[scipy.optimize.linear_sum_assignment(visits, maximize=True)].sum()
        > own - STRADDLING * counts.sum()
    ):
        return False
    seen = np.bincount(peak[triples] @ [size**2, size, 1], minlength=size**3).reshape(size, size, size)
    emits = (visits + 1e-3) / (visits + 1e-3).sum(axis=1, keepdims=True)
    expected = np.einsum("ja,jb,jc->abc", transition.T @ (visits + 1e-3), emits, transition @ emits)
    expected *= seen.sum(axis=2, keepdims=True) / expected.sum(axis=2, keepdims=True)
    freedom = np.count_nonzero(seen) - np.count_nonzero(seen.any(axis=2))
    return bool((xlogy(seen, seen) - xlogy(seen, expected)).sum() > freedom + 20)  # chance gives freedom / 2
