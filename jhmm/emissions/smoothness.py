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
    information, target = _evidence_terms(shapes, table, histograms)
    rough, variance = (
        logspline.roughness(shapes.periodic)[:, None, FREE:, FREE:],
        1 / shapes.precision[..., FREE:],
    )
    kernel, repeats = _kernel(shapes.periodic), redundancy(histograms, shapes.logits.shape[-1])[..., None]

    def spectrum(variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Directions that make the prior white and H diagonal, with H and b along them."""
        root = np.linalg.inv(np.linalg.cholesky(logspline.gram(rough, 1 / variance)))
        strengths, directions = np.linalg.eigh(root @ information @ root.swapaxes(2, 3))
        directions = root.swapaxes(2, 3) @ directions
        return directions, np.maximum(strengths, 0)[:, :, None], target[..., None, :] @ directions

    def evidence(
        variance: np.ndarray, strengths: np.ndarray, signal: np.ndarray, bends: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        freedom = (strengths / (1 + strengths)).sum(axis=-1)
        uneven = np.log(variance * (1 / variance).mean(axis=-1, keepdims=True)).mean(axis=-1, keepdims=True)
        occam = (
            np.log1p(strengths).sum(axis=-1) / 2
            + PARSIMONY * freedom
            + EVENNESS * PLACES / (5 * REACH) * uneven
            + np.where(bends, toll[:, None, None], 0)
        )
        occam = occam * repeats
        return (signal**2 / (1 + strengths)).sum(axis=-1) / 2 - occam, occam, freedom

    directions, strengths, signal = spectrum(variance)
    present, occam, freedom = (
        x[..., 0] for x in evidence(variance, strengths, signal, curved(shapes)[..., None])
    )
    chosen, highest = variance, present
    for last in np.arange(rounds + 1) == rounds:
        level = 1 / (1 / variance).mean(axis=-1, keepdims=True)
        factors = (ROUGHNESS**2 / level)[..., None]
        values = evidence(variance, factors * strengths, np.sqrt(factors) * signal, ROUGHNESS > SIMPLE)[0]
        factor = np.take_along_axis(factors[..., 0], values.argmax(axis=-1, keepdims=True), axis=-1)
        variance, level, better = variance * factor, level * factor, values.max(axis=-1) > highest
        chosen, highest = (
            np.where(better[..., None], variance, chosen),
            np.maximum(values.max(axis=-1), highest),
        )
        if last or (level < 1).all():
            break
        # MacKay's update: the squared derivative near each place, over the freedom that the data has there.
        local, strengths = rough @ directions * np.sqrt(factor[..., None]), strengths * factor[..., None]
        squares = (local * signal * np.sqrt(factor[..., None]) / (1 + strengths)).sum(axis=-1) ** 2
        used = (local**2 * strengths / (1 + strengths)).sum(axis=-1) / variance
        variance = (squares @ kernel / repeats + EVENNESS * level) / (used @ kernel + EVENNESS)
        variance = np.maximum(variance, variance.max(axis=-1, keepdims=True) / CONTRAST)
        directions, strengths, signal = spectrum(variance)
    return Assessment(occam, FREE + freedom, precision_for(chosen, shapes.nodes), highest - present)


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
    scores = table.overlap[:, None] @ (centred * probs[..., None]) / cell_probs[..., None]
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
