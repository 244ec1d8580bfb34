"""From the likeliest densities to their average with the simple families of `emissions.families`."""

import numpy as np

from jhmm.emissions import estimation, smoothness
from jhmm.emissions.families import Families
from jhmm.emissions.logspline import FREE
from jhmm.fitting.candidates import Candidate
from jhmm.fitting.em import Run
from jhmm.fitting.runner import Runner

ROUNDS = 3
OPTIMISM = 2.0  # nats that a spline owes for a coordinate and a smoothness chosen on the same data
SETTLED = 0.02  # nats: a smaller change of a density is not made


def average(runner: Runner, run: Run, start: Candidate) -> Run:
    """`run`, which began at `start`, with each density averaged over its models and the chain to match."""
    layout, likeliest, sums = start.layout, run.parameters.emissions, run.statistics
    cells, table, first = layout.cells, layout.table, layout.cells.missing + 1
    shaped = [
        d
        for d, kind in enumerate(cells.channels.kinds)
        if kind not in ("circular", "categorical", "gaussian") and sums.emissions.weights[d, :, first:].any()
    ]
    families = {d: Families.of(cells, d) for d in shaped}
    own, histograms = table.cell_probs(likeliest.node_probs), sums.emissions
    repeats = smoothness.redundancy(histograms, first)
    worth = (histograms.squares.sum(axis=-1) + 1e-9) / (histograms.weights.sum(axis=-1) + 1e-9) / repeats
    occam = start.assessment.occam / repeats - smoothness.PARSIMONY * (start.assessment.freedom - FREE)
    bends = np.array([[coordinate.cost / 2] for coordinate in layout.coordinates])
    cost = worth * (likeliest.roughness() + repeats * occam) + bends + OPTIMISM

    for _ in range(ROUNDS):
        parameters, counts = run.parameters, run.statistics.emissions.weights[..., first:]
        present = table.cell_probs(parameters.emissions.node_probs)
        target = present.copy()
        for d, family in families.items():
            target[d] = family.average(counts[d], own[d], cost[d], worth[d], table.background[d])
        moved = 2 * counts.sum(axis=-1) * ((np.sqrt(target) - np.sqrt(present)) ** 2).sum(axis=-1) > SETTLED
        if not moved.any():
            break
        shapes = estimation.imitate(parameters.emissions, table, target, moved)
        parameters = parameters._replace(emissions=shapes)
        if parameters.regression is None:
            parameters = parameters._replace(transition=run.statistics.moves + runner.rules.imagined)
        evaluated = runner.evaluate(parameters, layout.placed)
        run = run._replace(parameters=evaluated.parameters, statistics=evaluated.statistics)
    return run
