"""`fit`: from data to a model, with no start given."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jhmm.emissions.cells import Cells, count_nodes
from jhmm.emissions.channels import Kind, check_support, find_channels, parse_kinds
from jhmm.fitting import assembly, averaging, labels, leverage, rivals
from jhmm.fitting.candidates import Candidate, Choice
from jhmm.fitting.data import Data
from jhmm.fitting.result import Fit
from jhmm.fitting.rivals import hiding
from jhmm.fitting.rivals.measures import Fitted
from jhmm.fitting.runner import Runner, progress_bar
from jhmm.fitting.search import Search
from jhmm.observations import Origin, as_origin, choose_origin
from jhmm.threads import serial_blas
from jhmm.transitions import Regression

MAX_CHANNELS = 20
MAX_STATES = 50
SURVEYED = 2**17  # rows that the channels' kinds and cells are found from


@serial_blas
def fit(
    y: Any,
    num_states: int,
    *,
    channels: Any = None,
    states: Any = None,
    covariates: Any = None,
    initial: str | None = None,
    seed: int = 0,
    max_iterations: int = 500,
    tolerance: float = 0.005,
    spectral: bool = True,
    _ignored: Any = False,  # channels `(D,)` that `select_states` leaves out of every candidate
) -> Fit:
    """Fit an HMM with `num_states` states, learning the shape of each state's density.

    Args:
        y: `(T,)`, `(T, D)`, `(B, T, D)`, a list of sequences or a DataFrame; NaN is missing. A memory-mapped
            array or a re-iterable of batches is read a piece at a time.
        channels: for each column or for all, `"real"`, `"positive"`, `(low, high)`, `"circular"`, `"count"`,
            `"categorical"`, `"gaussian"`, or None to guess. Only a declared kind restricts the support.
        states: known states, shaped like the steps of y and -1 where unknown. They fix the numbering, which
            otherwise follows the median of the first channel that is not ignored.
        covariates: `(T, C)`, batched like y. Row t drives the move into step t, by a multinomial logit.
        initial: `"stationary"`, `"free"`, or None for the first steps shrunk toward the stationary law.
        seed: for the starts. The same seed gives the same fit.
        max_iterations: the limit on any one run of EM.
        tolerance: EM stops when its objective, a sum over steps, gains less than this.
        spectral: whether spectral estimates are among the starts.
    """
    size = _check_size(num_states)
    check_limits(max_iterations, tolerance)
    data = Data.read(y, states, covariates)
    assembly.check_states(data, size)
    cells, origin, steps = _survey(data, size, channels)
    rules = assembly.make_rules(np.ones(size), np.ones((size, size)), learned=True, mode=initial)
    regression = None if data.first.covariates is None else Regression.start(data.first.covariates, size)
    labelled = bool(data.first.labels.max(initial=-1) >= 0)

    with progress_bar() as bar:
        search = Search(Runner(data, rules, origin, cells, bar), cells, max_iterations)
        spare, (candidate, notes, held) = _search(search, size, steps, labelled, seed, spectral, _ignored)
        result, order = _finish(search, candidate, regression, frozenset(held), tolerance, steps)

    order = labels.keep_numbers(order, data.first.labels)
    return dataclasses.replace(
        result,
        model=result.model.permute(order),
        shares=result.shares[order],
        spare=tuple(np.flatnonzero(np.isin(order, [*spare, *result.spare])).tolist()),
        notes=notes,
    )


def _finish(
    search: Search,
    candidate: Candidate,
    regression: Regression | None,
    held: frozenset[str],
    tolerance: float,
    steps: int,
) -> tuple[Fit, np.ndarray]:
    """The last run, with any covariates and some parts `held`; and the order of the medians."""
    runner, cells, sums = search.runner, search.cells, candidate.run.statistics
    parameters = candidate.run.parameters._replace(regression=regression)
    rules = assembly.pool_moves(dataclasses.replace(runner.rules, dense=regression is None), sums.moves)
    runner = (
        runner.under(rules)
        if regression is None
        else dataclasses.replace(runner, rules=rules, regression=regression)
    )
    if cells.channels.gaussian:  # plain maximum likelihood, on the values themselves
        rules = dataclasses.replace(rules, imagined=np.zeros_like(rules.imagined))
        runner = dataclasses.replace(runner, rules=rules, cells=None)
        start = assembly.to_gaussian(cells, parameters.emissions, sums.emissions.weights)
        run = leverage.climb(runner, parameters._replace(emissions=start), search.limit, tolerance)
        emissions, order = run.parameters.emissions, np.argsort(run.parameters.emissions.mean[:, 0])
    else:
        runner = runner.ignoring(ignored := parameters.emissions.ignored)
        run = leverage.climb(
            runner, parameters, search.limit, tolerance, table=candidate.layout.placed, frozen=held
        )
        run = run if held or candidate.simple else averaging.average(runner, run, candidate)
        emissions = candidate.layout.learned(run.parameters.emissions.graft(parameters.emissions, ignored))
        histograms = (run.statistics.emissions or sums.emissions).weights
        order = np.lexsort(assembly.medians(cells, histograms, int(ignored.argmin())))
    freedom, names = candidate.assessment.freedom, runner.data.first.y.names
    return assembly.conclude(runner, run, run.statistics, emissions, freedom, names, steps), order


def _search(
    whole: Search, size: int, steps: int, labelled: bool, seed: int, spectral: bool, ignored: Any
) -> tuple[list[int], Choice]:
    """Search on a sample and settle on all the data. Gives the spare states and the choice."""
    sampled, learned = whole.sampled(), not whole.cells.channels.gaussian
    if learned and not labelled:
        best, notes = rivals.find(sampled, size, seed, spectral, ignored)
    else:
        found = sampled.likeliest(size, seed, spectral)
        best, notes = Fitted(sampled, labels.renumber(sampled, found) if labelled else found), ()
    candidate, choice = best.candidate, None if labelled or size == 1 else rivals.choose(best, seed)
    price = assembly.fewest_parameters(candidate.run.parameters.emissions) * np.log(steps) / 2
    spare = [] if labelled or choice else best.search.spare(candidate, price)
    if notes:
        return spare, hiding.restore(sampled, best.search, choice or Choice(candidate), notes)
    if choice:
        return spare, choice
    if sampled is not whole:
        candidate = whole.settle(whole.run(candidate.run.parameters, candidate.layout, 15), 2)
        spare = spare and whole.spare(candidate, price)
    candidate = whole.tempered(candidate)
    deferred = labels.defer(whole, candidate) if labelled and learned else None
    return spare, deferred or Choice(candidate)


def check_limits(max_iterations: Any, tolerance: Any) -> None:
    if not isinstance(max_iterations, int | np.integer) or max_iterations < 1:
        raise ValueError(f"max_iterations must be a whole number of at least 1, not {max_iterations!r}")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must not be negative, but is {tolerance!r}")


def _check_size(num_states: Any) -> int:
    if isinstance(num_states, bool) or not isinstance(num_states, int | np.integer):
        raise TypeError(
            f"num_states must be a whole number, not {num_states!r}; select_states compares several"
        )
    if not 1 <= num_states <= MAX_STATES:
        raise ValueError(f"num_states must be at least 1 and at most {MAX_STATES}, not {num_states}")
    return int(num_states)


def _survey(data: Data, num_states: int, channels: Any) -> tuple[Cells, Origin, int]:
    """Check the data, and find its cells, its origin and how many steps hold a value."""
    y = data.first.y
    if y.num_channels > MAX_CHANNELS:
        hint = ". A 2-D array is one sequence; for a batch of one channel pass y[..., None]" * (
            y.form == "single"
        )
        raise ValueError(f"y has {y.num_channels} columns, but fit takes at most {MAX_CHANNELS}{hint}")
    kinds = parse_kinds(channels, y.num_channels)

    def check(rows: np.ndarray, locate: Callable[[int], str]) -> None:
        for d, kind in enumerate(kinds):
            check_support(rows[:, d], kind, y.label(d), locate)

    rows, steps = data.survey(
        SURVEYED, check, [d for d, kind in enumerate(kinds) if kind.name == "categorical"]
    )
    for d, column in enumerate(rows.T):
        if np.isnan(column).all():
            raise ValueError(f"y is all NaN in {y.label(d)}: there is nothing to fit, so leave it out")
    if steps < max(num_states, 2):
        raise ValueError(
            f"y has {steps} observed points, too few for {num_states} states: give more data or fewer states"
        )
    for d, column in enumerate(rows.T):
        if np.nanmin(column) == np.nanmax(column):
            raise ValueError(f"y is constant in {y.label(d)}, always {np.nanmin(column):g}: leave it out")

    movable = [kind.name not in ("circular", "count", "categorical") for kind in kinds]
    origin = np.where(movable, choose_origin(rows) or 0.0, 0.0)
    kinds = [
        Kind(kind.name, kind.low - shift, kind.high - shift)
        for kind, shift in zip(kinds, origin, strict=True)
    ]
    found = find_channels(rows - origin, kinds, steps)
    cells = Cells.of(rows - origin, found, count_nodes(num_states, len(kinds)))
    return cells, as_origin(origin), steps
