"""`refine`: from a given model to the nearest optimum."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jhmm.emissions import Learned, estimation, smoothness
from jhmm.emissions.arrays import to_host
from jhmm.emissions.cells import Cells
from jhmm.emissions.coordinate import unstack
from jhmm.fitting import assembly
from jhmm.fitting.candidates import Layout
from jhmm.fitting.climbing import Climber, possible
from jhmm.fitting.data import Data
from jhmm.fitting.objective import Parameters, Problem
from jhmm.fitting.result import Fit
from jhmm.fitting.runner import Runner, progress_bar
from jhmm.fitting.scratch import SURVEYED, check_limits
from jhmm.fitting.search import Search
from jhmm.model import HMM
from jhmm.observations import shift
from jhmm.threads import serial_blas


@serial_blas
def refine(
    model: HMM,
    y: Any,
    *,
    method: str = "em",
    optimizer: Any = None,
    batch_size: int | None = None,
    states: Any = None,
    covariates: Any = None,
    initial: str | None = None,
    frozen: Any = (),
    adapt: bool = True,
    seed: int = 0,
    max_iterations: int = 1000,
    tolerance: float = 0.005,
) -> Fit:
    """Improve `model` on `y`, keeping its numbering of states. Probabilities that are zero stay zero.

    A channel that the model ignores, by giving it one density in all states, stays as it is.

    Args:
        method: `"em"` or `"gradient"`. Emissions without `statistics` and `update` are fitted by gradients.
        optimizer: any optax optimiser, in place of L-BFGS. It minimises minus the objective for each step.
        batch_size: sequences in each of the optimiser's minibatches; long ones count as several windows.
        frozen: parts to leave alone, among `"initial"`, `"transition"`, `"emissions"` and `"regression"`.
        adapt: whether a pilot run first chooses learned emissions' smoothness and coordinates for this data.
        seed: for the minibatches.

    The other arguments are those of `fit`. EM reads a memory-mapped array or a re-iterable a piece at a time.
    """
    if method not in ("em", "gradient"):
        raise ValueError(f"method must be 'em' or 'gradient', not {method!r}")
    if method == "em" and optimizer is not None:
        raise ValueError("an optimizer needs method='gradient'")
    if batch_size is not None and (optimizer is None or batch_size < 1):
        raise ValueError("batch_size must be at least 1, and needs an optimizer such as optax.adam(0.01)")
    check_limits(max_iterations, tolerance)
    runner, parameters, layout, steps = _prepare(model, y, states, covariates, initial, frozen)
    emissions, rules = model.emissions, runner.rules
    by_em = method == "em" and rules.has_step(emissions)
    if not by_em:
        runner = dataclasses.replace(runner, data=runner.data.in_memory())

    given, original = parameters.emissions, layout
    runner = runner.ignoring(given.ignored) if layout else runner

    with runner.bar:
        pilot = None
        if layout is not None and adapt:
            runner, parameters, pilot, layout = _adapt(Search(runner, layout.cells, 60), parameters, layout)
        options = {"optimizer": optimizer, "batch_size": batch_size, "seed": seed}
        climber = Climber(runner, layout and layout.placed, max_iterations, tolerance, options)
        run, notes = climber.best(parameters, pilot, by_em)

        sums, freedom = run.statistics, None
        if layout and original:
            shapes = run.parameters.emissions
            freedom = layout.assess(shapes, sums.emissions).freedom
            emissions = layout.graft(original, given.ignored).learned(shapes.graft(given, given.ignored))
        else:
            emissions = run.parameters.emissions
        kept = {part: getattr(model, part) for part in rules.frozen}
        run = run._replace(parameters=run.parameters._replace(**kept))
        emissions = kept.get("emissions", emissions)
        result = assembly.conclude(runner, run, sums, emissions, freedom, model.names, steps)
    return dataclasses.replace(result, notes=notes)


def prepare(
    model: HMM,
    y: Any,
    *,
    states: Any = None,
    covariates: Any = None,
    initial: str | None = None,
    frozen: Any = (),
) -> tuple[Parameters, Problem, Cells | None]:
    """The arguments of `step` and `climb` for `model` on `y`, and any cells that encode further data."""
    runner, parameters, layout, _ = _prepare(model, y, states, covariates, initial, frozen)
    runner.bar.close()
    return parameters, runner.problem(table=layout and layout.placed), runner.cells


def _prepare(
    model: HMM, y: Any, states: Any, covariates: Any, initial: str | None, frozen: Any
) -> tuple[Runner, Parameters, Layout | None, int]:
    if not isinstance(model, HMM):
        raise TypeError(
            f"refine needs an HMM, such as fit.model or estimate.to_model(), not {type(model).__name__}"
        )
    if covariates is not None and model.regression is None:
        raise ValueError(
            "this model has no regression for covariates= to drive: use fit(y, K, covariates=...)"
        )
    parameters = to_host(Parameters(model.initial, model.transition, model.emissions, model.regression))
    emissions, learned = parameters.emissions, isinstance(model.emissions, Learned)
    rules = assembly.make_rules(
        *parameters[:2], learned=learned, mode=initial, frozen=frozen, dense=model.regression is None
    )
    data = Data.read(
        y, states, covariates, names=model.names, channels=emissions.num_channels, regression=model.regression
    )
    assembly.check_states(data, model.num_states)

    def check(rows: np.ndarray, locate: Callable[[int], str]) -> None:
        rows = shift(rows, model.origin, np.float64)
        if isinstance(model.emissions, Learned):
            model.emissions.channels.check(rows, data.first.y.label, locate)
        else:
            emissions.check(rows, model.names)

    tabulated = learned and "emissions" not in rules.frozen
    rows, steps = data.survey(SURVEYED if tabulated else 0, check)
    if not steps:
        raise ValueError("y is all NaN: there is nothing to fit")
    cells = layout = None
    if tabulated:
        cells = Cells.of(shift(rows, model.origin, np.float64), emissions.channels, emissions.shapes.nodes)
        layout, parameters = (
            Layout.of(cells, unstack(emissions.coordinate)),
            parameters._replace(emissions=emissions.shapes),
        )
    return (
        Runner(data, rules, model.origin, cells, progress_bar(), parameters.regression),
        parameters,
        layout,
        steps,
    )


def _adapt(
    search: Search, parameters: Parameters, layout: Layout
) -> tuple[Runner, Parameters, Parameters, Layout]:
    """The priors, the start and EM's optimum from there, in the coordinates and smoothness that suit that."""
    pilot = search.sampled()
    first = pilot.run(parameters, layout, 30)
    possible(first.run)
    best = pilot.reshape(pilot.settle(first))
    if pilot is not search:
        best = search.retune(search.run(best.run.parameters, best.layout, 3), 3)
    runner, sums = search.runner, best.run.statistics
    like = smoothness.temper(best.run.parameters.emissions, sums.emissions)
    shapes = estimation.translate(parameters.emissions, layout.table, like, best.layout.table)
    return (
        runner.under(assembly.pool_moves(runner.rules, sums.moves)),
        parameters._replace(emissions=shapes),
        best.run.parameters._replace(emissions=like),
        best.layout,
    )
