"""Choosing each density's smoothness and each channel's coordinate by marginal likelihood, on the host."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from jhmm.emissions import logspline
from jhmm.emissions.arrays import to_host
from jhmm.emissions.cells import Cells, Histograms, Table, count_nodes, split
from jhmm.emissions.channels import find_channels, parse_kinds
from jhmm.emissions.coordinate import Coordinate, stack
from jhmm.emissions.learned import Learned
from jhmm.emissions.logspline import FREE, PLACES
from jhmm.emissions.shapes import Shapes, correlate

ROUGHNESS = np.geomspace(1e-2, 1e5, 71)  # prior standard deviations of the third derivative
SIMPLE, FLEXIBLE = ROUGHNESS[0], 50.0
PARSIMONY = 0.25  # what each effective degree of freedom must earn beyond the marginal likelihood, in nats
REACH = 2.0  # over how many places roughness is pooled
EVENNESS = 0.3  # degrees of freedom that the even roughness counts for at each place
CONTRAST = 1e4


class Assessment(NamedTuple):
    """By channel and state: the present smoothness' cost and freedom, and a better one with its likely gain."""

    occam: np.ndarray
    freedom: np.ndarray
    precision: np.ndarray
    gain: np.ndarray


def assess(shapes: Shapes, table: Table, histograms: Histograms, rigid: np.ndarray) -> Assessment:
    """Raise Laplace's approximation to the marginal likelihood: over the roughness as a whole, then by place."""
    information, target = _evidence_terms(shapes, table, histograms)
    rough, variance = (
        logspline.roughness(shapes.periodic)[:, None, FREE:, FREE:],
        1 / shapes.precision[..., FREE:],
    )
    kernel, repeats = _kernel(shapes.periodic), redundancy(histograms, shapes.logits.shape[-1])[..., None]

    def spectrum(variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Directions in which the prior is white and the information diagonal; the information; the signal."""
        root = np.linalg.inv(np.linalg.cholesky(logspline.gram(rough, 1 / variance)))
        strengths, directions = np.linalg.eigh(root @ information @ root.swapaxes(2, 3))
        directions = root.swapaxes(2, 3) @ directions
        return directions, np.maximum(strengths, 0)[:, :, None], target[..., None, :] @ directions

    def evidence(variance: np.ndarray, strengths: np.ndarray, signal: np.ndarray) -> tuple[np.ndarray, ...]:
        freedom = (strengths / (1 + strengths)).sum(axis=-1)
        uneven = np.log(variance * (1 / variance).mean(axis=-1, keepdims=True)).mean(axis=-1, keepdims=True)
        occam = (
            np.log1p(strengths).sum(axis=-1) / 2
            + PARSIMONY * freedom
            + EVENNESS * PLACES / (5 * REACH) * uneven
        )
        occam = occam * repeats
        return (signal**2 / (1 + strengths)).sum(axis=-1) / 2 - occam, occam, freedom

    directions, strengths, signal = spectrum(variance)
    present, occam, freedom = (x[..., 0] for x in evidence(variance, strengths, signal))
    chosen, highest = variance, present
    for last in (False, False, True):
        level = 1 / (1 / variance).mean(axis=-1, keepdims=True)
        factors = (ROUGHNESS**2 / level)[..., None]
        values = evidence(variance, factors * strengths, np.sqrt(factors) * signal)[0]
        values = np.where(rigid[:, None, None] & (ROUGHNESS > SIMPLE), -np.inf, values)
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
    return Assessment(occam, FREE + freedom, _precision(chosen, shapes.nodes), highest - present)


def redundancy(histograms: Histograms, first: int, degree: int = 3) -> np.ndarray:
    """How many steps tell as much about a shape as one independent step, `(D, K)`; cells start at code `first`.

    It is 1 under the model. If values drift within a state with autocorrelation r, a cubic in them has about
    r^3, and evidence for a shape that ignored this would follow every excursion.
    """
    if histograms.neighbours is None:
        return np.ones(histograms.weights.shape[:2])
    counts, (pairs, apart) = histograms.weights[..., first:], histograms.neighbours
    codes, total = np.arange(counts.shape[-1]), counts.sum(axis=-1) + 1e-9
    variance = counts @ codes**2 / total - (counts @ codes / total) ** 2
    correlation = np.clip(1 - (apart / (2 * np.maximum(variance, 1e-9)) + 2) / (pairs + 2), 0, 0.98) ** degree
    return (1 + correlation) / (1 - correlation)


def temper(shapes: Shapes, histograms: Histograms) -> Shapes:
    """Shrink the correlations by one effective observation for each channel, beyond what independence gives.

    A state made of a few excursions shows correlations that its next excursion will not.
    """
    excess = redundancy(histograms, shapes.logits.shape[-1], 2) @ shapes.sizes / shapes.sizes.sum() - 1
    return dataclasses.replace(shapes, independence=np.array(1 + excess[list(shapes.coupled)].sum()))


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


def _kernel(periodic: tuple[bool, ...]) -> np.ndarray:
    """How much each place counts at each other, `(D, PLACES, PLACES)`."""
    apart = abs(np.arange(PLACES)[:, None] - np.arange(PLACES))
    apart = np.where(np.array(periodic)[:, None, None], np.minimum(apart, PLACES - apart), apart)
    return np.exp(-((apart / REACH) ** 2) / 2)


def _precision(variance: np.ndarray, nodes: int) -> np.ndarray:
    """From the third derivative's prior variance. The free terms get just enough to keep a state wider than a node."""
    return np.concatenate([np.full((*variance.shape[:2], FREE), 200 / nodes**4), 1 / variance], axis=-1)


def fit_shapes(
    cells: Cells, table: Table, histograms: np.ndarray, roughness: float, only: Any = slice(None)
) -> Shapes:
    """The splines and shares that fit `histograms` over codes, for all channels or `only` some. No copula."""
    periodic, prior = tuple(map(bool, np.array(cells.channels.periodic)[only])), cells.channels.prior[only]
    roughnesses = np.where(rigid(cells)[only, None], SIMPLE, np.full(histograms.shape[:2], roughness))
    precision = _precision(roughnesses[..., None] ** 2 * np.ones(PLACES), cells.nodes)
    sizes = histograms[0].sum(axis=-1)
    shapes = Shapes(
        None, precision, np.zeros(prior.shape), prior, None, sizes, np.ones(()), periodic, (), cells.nodes
    )
    slots, counts = split(histograms, shapes)
    flat = np.full((*counts.shape[:2], cells.nodes), 1 / cells.nodes)
    coefficients = logspline.from_moments(shapes.basis, periodic, table.spread(flat, counts))
    shapes = dataclasses.replace(
        shapes, coefficients=coefficients, logits=np.log(slots + prior[:, None] + 1e-30)
    )
    return shapes if roughness == SIMPLE else _improve(shapes, table, histograms)


def rank_coordinates(
    cells: Cells, d: int, histograms: Histograms, most: int
) -> list[tuple[float, Coordinate, Shapes]]:
    """Channel d's coordinates, best first, each with its marginal likelihood and its fit to the histograms.

    Only `most` are fitted: those in which the states look most Gaussian.
    """
    neighbours = None if histograms.neighbours is None else histograms.neighbours[:, [d]]
    own = Histograms(histograms.weights[[d]], histograms.squares[[d]], None, neighbours)
    repeats = redundancy(own, cells.missing + 1).mean()
    counts, ranked = own.weights[0, :, cells.missing + 1 :], []
    for coordinate in sorted(
        cells.candidates(d),
        key=lambda c: repeats * c.cost - _gaussian_fit(cells.positions(d, c), counts, cells.nodes),
    )[:most]:
        table = cells.table({d: coordinate})
        shapes = fit_shapes(cells, table, own.weights, FLEXIBLE, [d])
        for _ in range(3):
            assessment = assess(shapes, table, own, rigid(cells)[[d]])
            if assessment.gain.sum() < 1:
                break
            shapes = _improve(dataclasses.replace(shapes, precision=assessment.precision), table, own.weights)
        else:
            assessment = assess(shapes, table, own, rigid(cells)[[d]])
        fit = (counts * np.log(table.cell_probs(shapes.node_probs)[0])).sum()
        evidence = fit - shapes.penalty() - assessment.occam.sum() + np.minimum(assessment.gain, 1).sum()
        ranked.append((float(evidence - repeats * coordinate.cost), coordinate, shapes))
    return sorted(ranked, key=lambda entry: -entry[0])


def join(cells: Cells, singles: list[Shapes], factor: np.ndarray | None) -> Shapes:
    """Shapes for all channels, from those of each and the copula's factor."""
    names = "coefficients", "precision", "logits", "prior"
    arrays = {name: np.concatenate([getattr(single, name) for single in singles]) for name in names}
    channels = cells.channels
    return dataclasses.replace(
        singles[0], **arrays, factor=factor, periodic=channels.periodic, coupled=channels.coupled
    )


def copula_factor(
    cells: Cells, codes: np.ndarray, weights: np.ndarray, histograms: np.ndarray
) -> np.ndarray | None:
    """Each state's copula from the weighted ranks of `codes (N, D)`."""
    if not (coupled := np.array(cells.channels.coupled)).size:
        return None
    counts = histograms[coupled] * (np.arange(histograms.shape[-1]) > cells.missing)
    table = ndtri((counts.cumsum(axis=-1) - counts / 2 + 0.5) / (counts.sum(axis=-1, keepdims=True) + 1))
    table[..., : cells.missing + 1] = 0
    scores = (table[np.arange(len(coupled)), k, codes[:, coupled]] for k in range(weights.shape[1]))
    return correlate(np.stack([z.T @ (z * w[:, None]) for z, w in zip(scores, weights.T, strict=True)]))


def from_weights(points: Any, weights: Any, *, channels: Any = "real") -> Learned:
    """Learned emissions fitted to `points (N, D)`, of which state k saw each `weights[n, k]` times.

    The points may be observations or a grid. `channels` declares kinds as in `jhmm.fit`; no atoms are sought.
    """
    points, weights = to_host((points, weights))
    pooled, kinds = weights.sum(axis=1).cumsum(), parse_kinds(channels, points.shape[1])
    size = int(np.clip(pooled[-1], 100, 2**16))
    sample = points[np.searchsorted(pooled, (np.arange(size) + 0.5) / size * pooled[-1])]
    found = find_channels(sample, kinds, pooled[-1], atoms=False)
    cells = Cells.of(sample, found, count_nodes(weights.shape[1], points.shape[1]))
    codes = cells.encode(points)
    counts = cells.histograms(codes, weights)
    best = [rank_coordinates(cells, d, Histograms(counts, counts), 4)[0] for d in range(len(kinds))]
    shapes = join(cells, [entry[2] for entry in best], copula_factor(cells, codes, weights, counts))
    return Learned(found, stack([entry[1] for entry in best]), shapes)


def translate(shapes: Shapes, table: Table, like: Shapes, other: Table) -> Shapes:
    """The densities of `shapes` under `table`, as nearly as the smoothness of `like` allows under `other`."""
    counts = like.sizes[:, None] * table.cell_probs(shapes.node_probs)
    histograms = np.concatenate([np.zeros(shapes.logits.shape), counts], axis=-1)
    fitted = _improve(like, other, histograms)
    return dataclasses.replace(fitted, logits=shapes.logits, factor=shapes.factor)


def rigid(cells: Cells) -> np.ndarray:
    """Which channels must stay Gaussian."""
    return np.array(cells.channels.kinds) == "gaussian"


def _improve(shapes: Shapes, table: Table, histograms: np.ndarray) -> Shapes:
    """Newton steps on the splines until they settle."""
    counts, probs = split(histograms, shapes)[1], shapes.node_probs
    for _ in range(12):
        nodes = table.spread(probs, counts)
        coefficients = logspline.newton(shapes.periodic, shapes.coefficients, shapes.precision, nodes)
        shapes, previous = dataclasses.replace(shapes, coefficients=coefficients), probs
        probs = shapes.node_probs
        if (counts.sum(axis=-1) * ((np.sqrt(probs) - np.sqrt(previous)) ** 2).sum(axis=-1)).max() < 0.1:
            break
    return shapes


def _gaussian_fit(ends: np.ndarray, counts: np.ndarray, nodes: int) -> float:
    """About the log-likelihood of `counts (K, C)` under one Gaussian for each state, given the cells' ends."""
    widths, middles, total = np.diff(ends), (ends[1:] + ends[:-1]) / 2, counts.sum(axis=1) + 1e-9
    variance = counts @ (middles**2 + widths**2 / 12) / total - (counts @ middles / total) ** 2 + nodes**-2.0
    return float(counts.sum(axis=0) @ np.log(widths + 1e-12) - total @ np.log(variance) / 2)
