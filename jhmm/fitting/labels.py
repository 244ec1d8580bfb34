"""When the unlabelled steps contradict the labelled ones, the labels decide what the states mean."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import scipy

from jhmm.emissions import estimation
from jhmm.emissions.cells import Histograms, Tabulated
from jhmm.emissions.coordinate import stack
from jhmm.fitting.candidates import Candidate, Choice, Layout
from jhmm.fitting.data import Data
from jhmm.fitting.objective import Parameters
from jhmm.fitting.offsets import Stretches
from jhmm.fitting.search import Search
from jhmm.observations import Observations

ENOUGH_LABELS = 20  # of each state, to fit its density without the unlabelled steps
WIDTHS = 2.0 ** np.arange(-4, 3)  # variances of the drift, in those of the data
STRETCHES = 24  # whose medians show the drift
WORTH = 0.75  # widening must cut the loss on the labels to this share, as a path and step by step
SLACK = 10.0  # nats
OFFSETS, SHORTEST = 8, 200  # about how many offsets one long sequence gets, and the fewest steps for each
LEFT = 0.25  # offsets must remove more than this share of the contradiction, and leave less
SCATTERED = 0.1  # ends of labelled stretches, for each labelled step
MISSED = 0.03  # the share of the labels that a fit to all steps may lose

ALONE = (
    "Densities come from the labelled steps alone. The unlabelled steps contradict them by more than chance, "
    "and would have changed what the states mean."
)
WIDENED = (
    "Densities are wider than the data, to predict the labels best: values drift within a state, and the "
    "likeliest model would take that for changes of state. Decode with this model; for sampling and "
    "residuals, refine() finds the likeliest."
)
SHIFTED = (
    "The level shifts from one stretch of the data to another. The unlabelled steps were given states with "
    "those offsets removed, and densities fitted to predict them with the offsets left in. Decode with this "
    "model; removing the offsets first would do better."
)


def renumber(search: Search, candidate: Candidate) -> Candidate:
    """`candidate`, or its states in an order that suits the labels better. EM cannot swap two states."""
    known, (initial, transition, shapes, _) = search.data.first.labels, candidate.run.parameters
    if known.min() >= 0:
        return candidate
    agreement = (known[:, None] == np.arange(len(initial))).T @ np.log(search.smooth(candidate) + 1e-12)
    order = scipy.optimize.linear_sum_assignment(agreement, maximize=True)[1]
    if agreement[:, order].trace() <= agreement.trace():
        return candidate
    start = Parameters(initial[order], transition[order][:, order], shapes.permute(order))
    rival = search.settle(search.run(start, candidate.layout, 30))
    return rival if rival.passes(candidate.score) else candidate


def keep_numbers(order: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The states in this `order`, but for those that the `known` labels name, which keep their numbers."""
    kept = np.arange(len(order))
    kept[~np.isin(kept, known)] = order[~np.isin(order, known)]
    return kept


def defer(search: Search, candidate: Candidate) -> Choice | None:
    """A fit that follows the labels, if `candidate` explains their steps worse than chance."""
    data, size = search.data, len(candidate.run.parameters.initial)
    known = data.first.labels
    if known.min() >= 0 or np.bincount(known[known >= 0], minlength=size).min() < ENOUGH_LABELS:
        return None
    alone = search.on(data.labelled())
    joint = alone.run(candidate.run.parameters, candidate.layout, 0)
    own = alone.run(candidate.run.parameters, candidate.layout, 30)
    freedom = own.assessment.freedom
    # Chance gives half a nat for each parameter, and seldom twice that.
    chance = freedom.sum() + size * (size + len(freedom) ** 2 / 2) + 5
    if (discord := own.run.value - joint.run.value) <= chance:
        return None
    own, search = _polish(alone, own), search.sampled()
    if (widened := _widen(search, own)) is not own:
        return Choice(widened, (WIDENED,), ("emissions",))
    if _picked(search, candidate, own):
        return None
    # Labels on a few recordings cannot show how far the others' offsets reach.
    taught, before, after = _align(search, own)
    if after < max(chance, LEFT * discord) and before - after > LEFT * discord:
        plain = _polish(taught, taught.run(own.run.parameters, own.layout, 15))
        trials = [plain, *_blurred(taught, plain, plain.run.statistics.emissions)]
        best = max(trials, key=lambda trial: _judge(taught, trial)[1])
        return Choice(best, (SHIFTED,), ("emissions", "transition"))
    return Choice(own, (ALONE,), ("emissions",))


def _picked(search: Search, candidate: Candidate, own: Candidate) -> bool:
    """Whether the labelled steps differ from the rest only by being the clear cases.

    They then lie among unlabelled ones, and `candidate` decodes them about as well as their `own` fit does.
    """
    labelled = search.data.first.labels >= 0
    if np.count_nonzero(np.diff(labelled)) < SCATTERED * labelled.sum():
        return False
    return _judge(search, own)[1] - _judge(search, candidate)[1] < MISSED * labelled.sum()


def _polish(search: Search, candidate: Candidate) -> Candidate:
    return search.tempered(search.reshape(search.settle(candidate)))


def _align(search: Search, own: Candidate) -> tuple[Search, float, float]:
    """The search with every step labelled by a model with offsets, and the discord before and after."""
    part, transition = search.data.first, own.run.parameters.transition
    codes = search.codes
    t = _coordinates(search, _plainest(search, own.run.statistics.emissions.weights), codes)
    ends, longest = part.y.lengths.cumsum(), max(SHORTEST, len(t) // OFFSETS)
    spans = zip(ends - part.y.lengths, ends, strict=True)
    starts = [np.linspace(i, j, max(1, (j - i) // longest), False, dtype=int) for i, j in spans if i < j]
    labels = 1.0 * (part.labels[:, None] == np.arange(len(transition)))
    logs = Tabulated(own.run.parameters.emissions, own.layout.table).code_log_probs().swapaxes(1, 2)
    fixed = np.ma.getmaskarray(t)
    others = np.sum([fixed[:, [d]] * rows[codes[:, d]] for d, rows in enumerate(logs)], axis=0)
    states, before, after = Stretches(
        t.filled(0), ~fixed, labels, others, np.concatenate(starts), transition
    ).align()
    known = Observations(np.split(1.0 * states[:, None], ends[:-1]), "list", None)
    return search.on(Data.of(dataclasses.replace(part, known=known))), before, after


def _widen(search: Search, plain: Candidate) -> Candidate:
    """`plain` blurred along the data's drift, by the width that makes the labels likeliest given the values.

    The chain counts each step as fresh evidence, so a slight shift that lasts passes for a change of state.
    The blurred states are safe to lend to the unlabelled steps, so a second round learns from those too.
    """
    blind, sums = search.on(search.data.unlabelled()), plain.run.statistics.emissions

    def path_loss(candidate: Candidate) -> float:
        """-log p(labels | values)."""
        parameters, table = candidate.run.parameters, candidate.layout.placed
        return blind.runner.evaluate(parameters, table).value - candidate.run.value

    def losses(candidate: Candidate) -> np.ndarray:
        return SLACK + np.array([path_loss(candidate), _judge(search, candidate)[0]])

    best, limits = plain, WORTH * losses(search.run(plain.run.parameters, plain.layout, 0))
    for _ in range(2):
        trial = min(_blurred(search, plain, sums), key=path_loss)
        if not (losses(trial) < limits).all():
            break
        best, sums = trial, trial.run.statistics.emissions
    return best


def _blurred(search: Search, plain: Candidate, sums: Histograms) -> Iterator[Candidate]:
    """`plain`'s chain, with the densities of `sums` blurred along the data's drift by each of the widths."""
    layout = _plainest(search, plain.run.statistics.emissions.weights.sum(axis=1, keepdims=True))
    drift = _drift(search, layout)
    for width in WIDTHS:
        shapes = estimation.blur(search.cells, layout.table, sums, width * drift)
        yield search.run(plain.run.parameters._replace(emissions=shapes), layout, 0)


def _judge(search: Search, candidate: Candidate) -> tuple[float, int]:
    """The sum over labelled steps of -log p(label | values), and how many are decoded rightly.

    Unlike the path's loss, this one punishes vague states.
    """
    part, probs = search.data.first, search.smooth(candidate)
    steps = np.flatnonzero(part.labels >= 0)
    right = np.count_nonzero(probs.argmax(axis=1) == part.labels)
    return -float(np.log(probs[steps, part.labels[steps]] + 1e-12).sum()), int(right)


def _plainest(search: Search, histograms: np.ndarray) -> Layout:
    cells = search.cells
    counts = histograms[..., cells.missing + 1 :]
    return Layout.of(cells, [estimation.plainest(cells, *pair)[0] for pair in enumerate(counts)])


def _coordinates(search: Search, layout: Layout, codes: np.ndarray) -> np.ma.MaskedArray:
    """The steps' coordinates `(N, D)`, masked where their `codes` show that a shift would mean nothing."""
    cells, rows = search.cells, search.rows
    usable = (codes > cells.missing) & ~np.array(cells.channels.periodic)
    return np.ma.array(stack(layout.coordinates)(np.nan_to_num(rows))[0], mask=~usable)


def _drift(search: Search, layout: Layout) -> np.ndarray:
    """The covariance `(D, D)` of the coordinates' medians over long stretches, scaled to the data's size."""
    t = _coordinates(search, layout, search.codes)
    stretches = np.array_split(t, min(STRETCHES, len(t)))
    medians = np.ma.stack([np.ma.median(stretch, axis=0) for stretch in stretches])
    apart, variance = (medians - np.ma.median(medians, axis=0)).filled(0), t.var(axis=0).filled(0)
    covariance = apart.T @ apart
    return covariance * np.count_nonzero(variance) / (covariance.diagonal() @ (1 / (variance + 1e-12)) + 1e-9)
