"""Fitting shapes to fixed histograms and choosing their coordinates, on the host."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy

from jhmm.emissions import logspline
from jhmm.emissions.arrays import to_host
from jhmm.emissions.cells import Cells, Histograms, Table, count_nodes, split
from jhmm.emissions.channels import find_channels, parse_kinds
from jhmm.emissions.coordinate import Coordinate, stack
from jhmm.emissions.learned import Learned
from jhmm.emissions.shapes import Shapes, correlate
from jhmm.emissions.smoothness import FLEXIBLE, SIMPLE, assess, curved, precision_for, redundancy

TOLL = 1.5  # nats
STRAIN = 30.0  # nats
MARGIN = 4.0  # nats by which a coordinate may trail, and still win once the states adapt to it


def fit_shapes(cells: Cells, table: Table, histograms: np.ndarray, roughness: float) -> Shapes:
    """The splines and shares that fit `histograms (D, K, A + 1 + C)`, with no copula."""
    shapes = _gaussians(cells, table, histograms, roughness, slice(None))
    return shapes if roughness == SIMPLE else _improve(shapes, table, histograms)


class Trial(NamedTuple):
    """A channel's fit in one coordinate. Its shapes have a better smoothness than they were fitted with."""

    evidence: float
    coordinate: Coordinate
    table: Table
    shapes: Shapes


def sift(cells: Cells, d: int, histograms: Histograms, tried: int, kept: int) -> list[Trial]:
    """Channel d's few best coordinates by a rough marginal likelihood, among the plainest `tried`."""
    own, first, field = _channel(histograms, d), cells.missing + 1, []
    for coordinate in plainest(cells, d, own.weights[0, :, first:], redundancy(own, first).mean())[:tried]:
        table = cells.table({d: coordinate})
        start = Trial(0, coordinate, table, _gaussians(cells, table, own.weights, FLEXIBLE, [d]))
        field.append(_judge(cells, d, own, start, 0))
        # Another coordinate would pay for curvature only to draw the same Gaussians.
        if len(field) >= kept and not curved(_leaders(field, 1, 0)[0].shapes).any():
            break
    return _leaders(field, kept + 1, 2 * MARGIN)


def rank_coordinates(
    cells: Cells, d: int, histograms: Histograms, tried: int, kept: int
) -> list[tuple[Coordinate, Shapes]]:
    """The best of `sift`, `kept` at most, once smoothness varies by place; each with its fit."""
    own = _channel(histograms, d)
    field = [_judge(cells, d, own, trial, 2) for trial in sift(cells, d, histograms, tried, kept)]
    return [(t.coordinate, _improve(t.shapes, t.table, own.weights)) for t in _leaders(field, kept, MARGIN)]


def join(cells: Cells, singles: list[Shapes], factor: np.ndarray | None) -> Shapes:
    """Shapes for all channels, from those of each and the copula's factor."""
    names = "coefficients", "precision", "logits", "prior"
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(single, name) for single in singles]) for name in names
    }
    channels = cells.channels
    return dataclasses.replace(
        singles[0], **arrays, factor=factor, periodic=channels.periodic, coupled=channels.coupled
    )


def couple(
    cells: Cells, singles: list[Shapes], codes: np.ndarray, weights: np.ndarray, histograms: np.ndarray
) -> Shapes:
    """`join`, with each state's copula from the ranks of `codes (N, D)` under its `weights (N, K)`."""
    if not (coupled := np.array(cells.channels.coupled)).size:
        return join(cells, singles, None)
    counts = histograms[coupled] * (np.arange(histograms.shape[-1]) > cells.missing)
    table = scipy.special.ndtri(
        (counts.cumsum(axis=-1) - counts / 2 + 0.5) / (counts.sum(axis=-1, keepdims=True) + 1)
    )
    table[..., : cells.missing + 1] = 0
    scores = (table[np.arange(len(coupled)), k, codes[:, coupled]] for k in range(weights.shape[1]))
    products = np.stack([z.T @ (z * w[:, None]) for z, w in zip(scores, weights.T, strict=True)])
    return join(cells, singles, correlate(products))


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
    best = [rank_coordinates(cells, d, Histograms(counts, counts), 6, 1)[0] for d in range(len(kinds))]
    shapes = couple(cells, [entry[1] for entry in best], codes, weights, counts)
    return Learned(found, stack([entry[0] for entry in best]), shapes)


def translate(shapes: Shapes, table: Table, like: Shapes, other: Table) -> Shapes:
    """The densities of `shapes` under `table`, as nearly as the smoothness of `like` allows under `other`."""
    fitted = _drawn_through(like, other, table.cell_probs(shapes.node_probs))
    return dataclasses.replace(fitted, logits=shapes.logits, factor=shapes.factor)


def imitate(shapes: Shapes, table: Table, probs: np.ndarray, chosen: np.ndarray) -> Shapes:
    """`shapes` with the `chosen (D, K)` splines drawn through the cells' `probs (D, K, C)`.

    Their smoothness stays, unless it would add more than `STRAIN` to the penalty.
    """
    loose = dataclasses.replace(shapes, precision=np.minimum(shapes.precision, FLEXIBLE**-2))
    close = _drawn_through(loose, table, 10 * probs).coefficients  # as closely as with ten times the data
    drawn = dataclasses.replace(shapes, coefficients=np.where(chosen[..., None], close, shapes.coefficients))
    excess = np.maximum(1, drawn.roughness() / (shapes.roughness() + STRAIN))
    return dataclasses.replace(drawn, precision=shapes.precision / excess[..., None])


def blur(cells: Cells, table: Table, histograms: Histograms, covariance: np.ndarray) -> Shapes:
    """Shapes for these histograms, had noise of this `covariance (D, D)` been added to the coordinates."""
    t, first = np.linspace(0, 1, cells.nodes), cells.missing + 1
    slots, counts = np.split(histograms.weights, [first], axis=-1)
    nodes = table.spread(np.ones((*counts.shape[:2], cells.nodes)), counts)
    probs = (nodes + 1e-9) / (nodes + 1e-9).sum(axis=-1, keepdims=True)
    blurred = probs @ np.exp(-((t[:, None] - t) ** 2) / (2 * covariance.diagonal()[:, None, None] + 1e-12))
    blurred = table.cell_probs(blurred / blurred.sum(axis=-1, keepdims=True))
    weights = np.concatenate([slots, counts.sum(axis=-1, keepdims=True) * blurred], axis=-1)
    factor = None
    if histograms.scores is not None:
        coupled = list(cells.channels.coupled)
        spread = np.sqrt(probs @ t**2 - (probs @ t) ** 2 + 1e-9)[coupled].T
        root = spread[..., None] * correlate(histograms.scores.second)
        factor = correlate(root @ root.swapaxes(1, 2) + covariance[np.ix_(coupled, coupled)], 0.0)
    return join(cells, [fit_shapes(cells, table, weights, FLEXIBLE)], factor)


def plainest(cells: Cells, d: int, counts: np.ndarray, repeats: float = 1.0) -> list[Coordinate]:
    """Channel d's coordinates, from the one in which the states' `counts (K, C)` look most Gaussian."""
    return sorted(
        cells.candidates[d],
        key=lambda c: repeats * c.cost - _gaussian_fit(cells.positions(d, c), counts, cells.nodes),
    )


def toll(cells: Cells, d: int, coordinate: Coordinate) -> np.ndarray:
    """Minus the log prior odds of a curved density. A bent coordinate has already left the plain Gaussian."""
    return np.array(np.inf if cells.channels.kinds[d] == "gaussian" else 0.0 if coordinate.cost else TOLL)


def _channel(histograms: Histograms, d: int) -> Histograms:
    neighbours = None if histograms.neighbours is None else histograms.neighbours[:, [d]]
    return Histograms(histograms.weights[[d]], histograms.squares[[d]], None, neighbours)


def _judge(cells: Cells, d: int, own: Histograms, trial: Trial, rounds: int) -> Trial:
    """`trial` fitted to channel d's `own` histograms, and its smoothness chosen in so many `rounds`."""
    shapes, first = _improve(trial.shapes, trial.table, own.weights), cells.missing + 1
    assessment = assess(shapes, trial.table, own, toll(cells, d, trial.coordinate)[None], rounds)
    fit = (own.weights[..., first:] * np.log(trial.table.cell_probs(shapes.node_probs))).sum()
    cost = shapes.penalty() + assessment.occam.sum() + redundancy(own, first).mean() * trial.coordinate.cost
    retuned = dataclasses.replace(shapes, precision=assessment.precision)
    return trial._replace(evidence=fit + assessment.gain.sum() - cost, shapes=retuned)


def _leaders(field: list[Trial], most: int, margin: float) -> list[Trial]:
    field = sorted(field, key=lambda trial: -trial.evidence)[:most]
    return [trial for trial in field if not trial.evidence < field[0].evidence - margin]


def _gaussians(cells: Cells, table: Table, histograms: np.ndarray, roughness: float, only: Any) -> Shapes:
    """Shapes of this roughness for `only` some channels, as yet with just the moments of the histograms."""
    periodic, prior = tuple(map(bool, np.array(cells.channels.periodic)[only])), cells.channels.prior[only]
    rigid = np.array(cells.channels.kinds)[only, None] == "gaussian"
    roughnesses = np.where(rigid, SIMPLE, np.full(histograms.shape[:2], roughness))
    precision = precision_for(roughnesses[..., None] ** 2 * np.ones(logspline.PLACES), cells.nodes)
    sizes = histograms[0].sum(axis=-1)
    shapes = Shapes(
        None, precision, np.zeros(prior.shape), prior, None, sizes, np.ones(()), periodic, (), cells.nodes
    )
    slots, counts = split(histograms, shapes)
    flat = np.full((*counts.shape[:2], cells.nodes), 1 / cells.nodes)
    coefficients = logspline.from_moments(shapes.basis, periodic, table.spread(flat, counts))
    return dataclasses.replace(
        shapes, coefficients=coefficients, logits=np.log(slots + prior[:, None] + 1e-30)
    )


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


def _drawn_through(shapes: Shapes, table: Table, probs: np.ndarray) -> Shapes:
    """The splines that fit each state's own number of steps, spread over the cells by `probs (D, K, C)`."""
    counts = shapes.sizes[:, None] * probs
    return _improve(shapes, table, np.concatenate([np.zeros(shapes.logits.shape), counts], axis=-1))


def _gaussian_fit(ends: np.ndarray, counts: np.ndarray, nodes: int) -> float:
    """About the log-likelihood of `counts (K, C)` under a Gaussian for each state, given the cells' ends."""
    widths, middles, total = np.diff(ends), (ends[1:] + ends[:-1]) / 2, counts.sum(axis=1) + 1e-9
    variance = counts @ (middles**2 + widths**2 / 12) / total - (counts @ middles / total) ** 2 + nodes**-2.0
    return float(counts.sum(axis=0) @ np.log(widths + 1e-12) - total @ np.log(variance) / 2)
