"""Where EM begins: guesses of each step's state, from the spectral estimate, levels and clusters."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from jhmm.emissions import estimation
from jhmm.emissions.cells import Cells, Table
from jhmm.emissions.coordinate import Coordinate
from jhmm.emissions.smoothness import FLEXIBLE, SIMPLE
from jhmm.fitting.objective import Parameters
from jhmm.spectral.start import spectral_start

CLUSTERED = 3000  # steps that k-means sees


class Guess(NamedTuple):
    """Weights `(N, K)` of the states at each step, their transitions, and whether shapes start simple."""

    weights: np.ndarray
    transition: np.ndarray
    simple: bool


def guesses(
    rows: np.ndarray,
    lengths: np.ndarray,
    cells: Cells,
    coordinate: Coordinate,
    num_states: int,
    rng: np.random.Generator,
    spectral: bool,
) -> Iterator[Guess]:
    """Starts of several kinds for sequences laid end to end in `rows (N, D)`."""
    size, channels = num_states, rows.shape[1]
    for cosines in ([None, 2 * size + 4] if channels <= 2 else [None]) if spectral else []:
        start = spectral_start(
            np.split(rows, lengths.cumsum()[:-1]), size, size=cosines, seed=int(rng.integers(2**31))
        )
        yield Guess(np.concatenate(start.weights), start.transition, simple=False)

    levels = _levels(rows, cells, coordinate)
    leading = levels @ np.linalg.eigh(levels.T @ levels)[1][:, -1]
    leading = leading * np.sign(leading @ levels[:, 0] or 1)
    by_rank = np.argsort(np.argsort(leading + 1e-6 * rng.random(len(rows)))) * size // len(rows)
    yield _from_labels(by_rank, size, simple=True, stay=0)
    low, high = np.quantile(leading, [min(0.02, 3 / len(rows)), 1 - min(0.02, 3 / len(rows))])
    by_level = np.searchsorted(np.linspace(low, high, size + 1)[1:-1], leading)
    yield _from_labels(by_level, size, simple=True, stay=0.8)
    for _ in range(1 if channels == 1 else 3):
        yield _from_labels(_cluster(levels, size, rng), size, simple=True, stay=0.8)

    # Averages over a window show states that differ in spread, shape or correlation, if they last.
    bounded = np.tanh(levels)
    left, right = np.triu_indices(levels.shape[1])
    features = [levels, _standardise(bounded[:, left] * bounded[:, right]) / np.sqrt(channels)]
    for window, width in [(5, 1), (15, 2)]:
        averages = _average(np.hstack(features[:width]), window)
        yield _from_labels(_cluster(averages, size, rng), size, simple=width == 1, stay=0)


def by_steps(
    rows: np.ndarray, cells: Cells, coordinate: Coordinate, size: int, rng: np.random.Generator
) -> Guess:
    """States by how far the values move in a step, which shows their spread however they wander."""
    levels = _levels(rows, cells, coordinate)
    sizes = _average(abs(np.diff(levels, axis=0, prepend=levels[:1])), 25).sum(axis=1, keepdims=True)
    return _from_labels(_cluster(np.log(sizes + 1e-3), size, rng), size, simple=True, stay=0)


def by_departures(
    rows: np.ndarray, cells: Cells, coordinate: Coordinate, size: int, rng: np.random.Generator
) -> Iterator[Guess]:
    """States by how far the values lie from their running mean, which follows any drift."""
    levels = _levels(rows, cells, coordinate)
    for window in (7, 31):
        departures = levels - _average(levels, window)
        yield _from_labels(_cluster(departures, size, rng), size, simple=True, stay=0)
        distances = (departures**2).sum(axis=1, keepdims=True)
        yield _from_labels(_cluster(distances, size, rng), size, simple=True, stay=0)


def parameters(guess: Guess, cells: Cells, table: Table, codes: np.ndarray) -> Parameters:
    """The model that fits `guess` of the steps with these `codes (N, D)`."""
    histograms, size = cells.histograms(codes, guess.weights), len(guess.transition)
    shapes = estimation.fit_shapes(cells, table, histograms, SIMPLE if guess.simple else FLEXIBLE)
    shapes = estimation.couple(cells, [shapes], codes, guess.weights, histograms)
    return Parameters(np.full(size, 1 / size), guess.transition, shapes)


def obey(guess: Guess, known: np.ndarray) -> Guess:
    """`guess` renumbered to agree with the `known (N,)` states as far as it can, and overruled by them."""
    size = len(guess.transition)
    labels = (known[:, None] == np.arange(size)).astype(float)
    order = scipy.optimize.linear_sum_assignment(
        labels.T @ guess.weights / (labels.sum(axis=0)[:, None] + 1), maximize=True
    )[1]
    weights = np.where(known[:, None] < 0, guess.weights[:, order], labels)
    return Guess(weights, guess.transition[order][:, order], guess.simple)


def supervised(known: np.ndarray, num_states: int) -> Guess:
    """The labelled steps alone."""
    labels = (known[:, None] == np.arange(num_states)).astype(float)
    return Guess(labels, _transition(labels, 0.1), simple=np.bincount(known[known >= 0]).min() < 30)


def _from_labels(labels: np.ndarray, size: int, *, simple: bool, stay: float) -> Guess:
    weights = np.eye(size)[labels]
    return Guess(weights + 1 / len(labels) / size, _transition(weights, stay), simple)


def _transition(weights: np.ndarray, stay: float) -> np.ndarray:
    size = weights.shape[1]
    moves = weights[:-1].T @ weights[1:] + 1 / size
    return (1 - stay) * (0.98 * moves / moves.sum(axis=1, keepdims=True) + 0.02 / size) + stay * np.eye(size)


def _levels(rows: np.ndarray, cells: Cells, coordinate: Coordinate) -> np.ndarray:
    """Standardised coordinates, with two for an angle and 0 where missing."""
    channels, missing = cells.channels, np.isnan(rows)
    t = np.where(missing, np.nan, coordinate(channels.wrap(np.nan_to_num(rows)))[0])
    angles = 2 * np.pi * t[:, np.array(channels.periodic)]
    return _standardise(np.hstack([t[:, ~np.array(channels.periodic)], np.cos(angles), np.sin(angles)]))


def _standardise(x: np.ndarray) -> np.ndarray:
    seen = ~np.isnan(x)
    count = np.maximum(seen.sum(axis=0), 1)
    x = np.where(seen, x - np.nansum(x, axis=0) / count, 0)
    return x / np.sqrt((x**2).sum(axis=0) / count + 1e-12)


def _average(x: np.ndarray, window: int) -> np.ndarray:
    sums = np.pad(x, [(window // 2 + 1, window // 2), (0, 0)], mode="edge").cumsum(axis=0)
    return (sums[window:] - sums[:-window]) / window


def _cluster(x: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Labels by k-means from a greedy k-means++ start."""

    def distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
        return (centres**2).sum(axis=1) - 2 * points @ centres.T

    sample = x[rng.permutation(len(x))[:CLUSTERED]]
    centres, nearest = sample[:1], ((sample - sample[0]) ** 2).sum(axis=1)
    for _ in range(size - 1):
        odds = nearest + 1e-9
        tries = sample[np.searchsorted(odds.cumsum(), rng.random(4) * odds.sum()).clip(max=len(sample) - 1)]
        options = np.minimum(nearest, ((sample - tries[:, None]) ** 2).sum(axis=2))
        best = options.sum(axis=1).argmin()
        centres, nearest = np.vstack([centres, tries[best]]), options[best]
    for _ in range(10):
        members = np.eye(size)[distances(sample, centres).argmin(axis=1)]
        centres = (members.T @ sample + 1e-6 * centres) / (members.sum(axis=0)[:, None] + 1e-6)
    return distances(x, centres).argmin(axis=1)
