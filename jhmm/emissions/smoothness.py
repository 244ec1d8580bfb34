"""Choosing each density's smoothness by marginal likelihood, on the host."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jhmm.emissions import logspline
from jhmm.emissions.cells import Histograms, Table, split
from jhmm.emissions.logspline import FREE, PLACES
from jhmm.emissions.shapes import Shapes

ROUGHNESS = np.geomspace(1e-2, 1e5, 71)  # prior standard deviations of the penalised derivative
SIMPLE, FLEXIBLE = ROUGHNESS[0], 50.0
PARSIMONY = 0.5  # what each effective degree of freedom must earn beyond the marginal likelihood, in nats
REACH = 2.0  # over how many places roughness is pooled
EVENNESS = 0.1  # degrees of freedom that the even roughness counts for at each place
CONTRAST = 1e4
RELAXATION = 8.0
SPURIOUS = 0.3  # the autocorrelation that uncertain states can show under the true model


class Assessment(NamedTuple):
    """By channel and state: the present smoothness' cost and freedom, and a better one with its gain."""

    occam: np.ndarray
    freedom: np.ndarray
    precision: np.ndarray
    gain: np.ndarray


def assess(
    shapes: Shapes, table: Table, histograms: Histograms, toll: np.ndarray, rounds: int = 2
) -> Assessment:
    """Raise the marginal likelihood (by Laplace) over the roughness as a whole, and then place by place.

    A density pays its channel's `toll (D,)`, in nats, for being anything but Gaussian.
    """
    grid = shapes.precision.shape[:2]

    def flat(x: np.ndarray) -> np.ndarray:
        """`(D, K or 1, ...)` with a row for each density."""
        return np.broadcast_to(x, grid + x.shape[2:]).reshape(-1, *x.shape[2:])

    rough, kernel = logspline.roughness(shapes.periodic)[:, FREE:, FREE:], _kernel(shapes.periodic)
    by_state = *_evidence_terms(shapes, table, histograms), redundancy(histograms, shapes.logits.shape[-1])
    by_channel = (x[:, None] for x in (rough, kernel, toll))
    field, variance = _Densities(*map(flat, (*by_state, *by_channel))), flat(1 / shapes.precision[..., FREE:])

    directions, strengths, signal = field.spectrum(variance)
    judged = field.evidence(variance, strengths, signal, flat(curved(shapes))[:, None])
    present, occam, freedom = (x[:, 0] for x in judged)
    chosen, highest, numbers = variance.copy(), present.copy(), np.arange(len(present))
    for last in np.arange(rounds + 1) == rounds:
        level = 1 / (1 / variance).mean(axis=-1, keepdims=True)
        factors = (ROUGHNESS**2 / level)[..., None]
        values = field.evidence(variance, factors * strengths, np.sqrt(factors) * signal, ROUGHNESS > SIMPLE)[
            0
        ]
        factor = np.take_along_axis(factors[..., 0], values.argmax(axis=-1, keepdims=True), axis=-1)
        variance, level, better = variance * factor, level * factor, values.max(axis=-1) > highest[numbers]
        chosen[numbers[better]], highest[numbers[better]] = variance[better], values.max(axis=-1)[better]
        live = values.argmax(axis=-1) > 0  # the others are Gaussian
        if last or not live.any():
            break
        root = np.sqrt(factor)[..., None]
        variance = field.localise(variance, level, directions * root, strengths * root**2, signal * root)[
            live
        ]
        field, numbers = _Densities(*(x[live] for x in field)), numbers[live]
        directions, strengths, signal = field.spectrum(variance)
    precision = precision_for(chosen.reshape(*grid, -1), shapes.nodes)
    occam, freedom, gain = (x.reshape(grid) for x in (occam, FREE + freedom, highest - present))
    return Assessment(occam, freedom, precision, gain)


class _Densities(NamedTuple):
    """What the marginal likelihood depends on, with a row for each density. See `_evidence_terms`."""

    information: np.ndarray
    target: np.ndarray
    repeats: np.ndarray
    rough: np.ndarray
    kernel: np.ndarray
    toll: np.ndarray

    def spectrum(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Directions that make the prior white and H diagonal, with H and b along them."""
        root = np.linalg.inv(np.linalg.cholesky(logspline.gram(self.rough, 1 / variance)))
        strengths, directions = np.linalg.eigh(root @ self.information @ root.mT)
        directions = root.mT @ directions
        return directions, np.maximum(strengths, 0)[:, None], self.target[:, None] @ directions

    def evidence(
        self, variance: np.ndarray, strengths: np.ndarray, signal: np.ndarray, bends: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The log marginal likelihood, its cost and its freedom, for each of several scales of a spectrum."""
        freedom = (strengths / (1 + strengths)).sum(axis=-1)
        uneven = np.log(variance * (1 / variance).mean(axis=-1, keepdims=True)).mean(axis=-1, keepdims=True)
        occam = self.repeats[:, None] * (
            np.log1p(strengths).sum(axis=-1) / 2
            + PARSIMONY * freedom
            + EVENNESS * PLACES / (5 * REACH) * uneven
            + np.where(bends, self.toll[:, None], 0)
        )
        return (signal**2 / (1 + strengths)).sum(axis=-1) / 2 - occam, occam, freedom

    def localise(self, variance: np.ndarray, level: np.ndarray, *spectrum: np.ndarray) -> np.ndarray:
        """MacKay's update: the squared derivative near each place, over the data's freedom there."""
        directions, strengths, signal = spectrum
        local = self.rough @ directions
        squares = np.vecdot(local, signal / (1 + strengths)) ** 2 / self.repeats[:, None]
        used = np.vecdot(local**2, strengths / (1 + strengths)) / variance
        squares, used = (np.vecdot(self.kernel, x[:, None]) for x in (squares, used))
        variance = (squares + EVENNESS * level) / (used + EVENNESS)
        return np.maximum(variance, variance.max(axis=-1, keepdims=True) / CONTRAST)


def autocorrelation(histograms: Histograms, first: int) -> np.ndarray:
    """Of successive values within a state, `(D, K)`: about 0 under the model. Cells start at code `first`."""
    if histograms.neighbours is None:
        return np.zeros(histograms.weights.shape[:2])
    counts, (pairs, apart) = histograms.weights[..., first:], histograms.neighbours
    codes, total = np.arange(counts.shape[-1]), counts.sum(axis=-1) + 1e-9
    variance = counts @ codes**2 / total - (counts @ codes / total) ** 2
    return np.clip(1 - (apart / (2 * np.maximum(variance, 1e-9)) + 2) / (pairs + 2), -0.98, 0.98)


def serial_gain(histograms: Histograms, first: int) -> np.ndarray:
    """About the log-likelihood that an autoregression within each state would add, `(D, K)`."""
    pairs = 0 if histograms.neighbours is None else histograms.neighbours[0]
    return pairs * np.log((1 - SPURIOUS**2) / (1 - autocorrelation(histograms, first) ** 2)).clip(0) / 2


def redundancy(histograms: Histograms, first: int, degree: int = 3) -> np.ndarray:
    """How many steps tell as much about a moment of this degree as one independent step, `(D, K)`.

    If values drift within a state with autocorrelation r, a cubic in them has about r^3, and evidence for a
    shape that ignored this would follow every excursion.
    """
    correlation = autocorrelation(histograms, first).clip(0) ** degree
    return (1 + correlation) / (1 - correlation)


def curved(shapes: Shapes) -> np.ndarray:
    """Which densities may be other than Gaussian in their coordinate, `(D, K)`."""
    return shapes.precision[..., FREE:].min(axis=-1) < SIMPLE**-2 / 10


def temper(shapes: Shapes, histograms: Histograms) -> Shapes:
    """The priors for the last run, which aims at the states and no longer at each density alone.

    Where states overlap, the penalty gains by mixing a little of one into another, which biases the chain. So
    curved shapes are undersmoothed, by up to `RELAXATION`. Correlations shrink by one effective observation
    for each channel: a state made of a few excursions shows correlations that its next excursion will not.
    """
    overlap = 1 - histograms.squares.sum(axis=-1) / (histograms.weights.sum(axis=-1) + 1e-9)
    relaxation = RELAXATION ** (curved(shapes) * np.clip(3 * overlap, 0, 1))
    precision = shapes.precision / np.where(np.arange(FREE + PLACES) < FREE, 1, relaxation[..., None])
    excess = redundancy(histograms, shapes.logits.shape[-1], 2) @ shapes.sizes / shapes.sizes.sum() - 1
    independence = np.array(1 + excess[list(shapes.coupled)].sum())
    return dataclasses.replace(shapes, precision=precision, independence=independence)


def _evidence_terms(shapes: Shapes, table: Table, histograms: Histograms) -> tuple[np.ndarray, np.ndarray]:
    """H and b such that the log-likelihood is about b a - a H a / 2 in the penalised coefficients a.

    H is the observed information, sum_t w_t^2 x_t x_t^T for state probabilities w and scores x. The
    complete-data information has w for w^2, and so overstates what overlapping states reveal of their shapes.
    """
    probs = shapes.node_probs
    counts, squares = split(histograms.weights, shapes)[1], split(histograms.squares, shapes)[1]
    cell_probs, total = table.cell_probs(probs), counts.sum(axis=-1, keepdims=True)
    centred, _ = logspline.centre(shapes.basis, probs)
    terms = (centred.mT * probs[:, :, None]).reshape(len(probs), -1, shapes.nodes)  # one product a channel
    scores = (terms @ table.transposed).reshape(*probs.shape[:2], logspline.SIZE, -1).mT / cell_probs[
        ..., None
    ]
    typical = squares.sum(axis=-1, keepdims=True) / (total + 1e-9)
    certainty = (squares + 0.1 * typical) / (counts + 0.1)
    information = logspline.gram(scores, certainty * (counts + total * cell_probs) / 2)
    gradient = (counts[:, :, None] @ scores)[:, :, 0]

    free = information[..., :FREE, :FREE] * (1 + 1e-9 * np.eye(FREE)) + shapes.precision[
        ..., :FREE, None
    ] * np.eye(FREE)
    explained = information[..., FREE:, :FREE] @ np.linalg.inv(free)
    information = information[..., FREE:, FREE:] - explained @ information[..., :FREE, FREE:]
    gradient = gradient[..., FREE:] - (explained @ gradient[..., :FREE, None])[..., 0]
    return information, gradient + (information @ shapes.coefficients[..., FREE:, None])[..., 0]


@functools.cache
def _kernel(periodic: tuple[bool, ...]) -> np.ndarray:
    """How much each place counts at each other, `(D, PLACES, PLACES)`."""
    apart = abs(np.arange(PLACES)[:, None] - np.arange(PLACES))
    apart = np.where(np.array(periodic)[:, None, None], np.minimum(apart, PLACES - apart), apart)
    return np.exp(-((apart / REACH) ** 2) / 2)


def precision_for(variance: np.ndarray, nodes: int) -> np.ndarray:
    """From the derivative's variance. The free terms get enough to keep a state wider than a node."""
    return np.concatenate([np.full((*variance.shape[:2], FREE), 200 / nodes**4), 1 / variance], axis=-1)
