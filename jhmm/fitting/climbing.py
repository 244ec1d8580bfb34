"""EM or gradients from one start, and a second try where the first is known to get stuck."""

import dataclasses
from typing import Any

import numpy as np

from jhmm.emissions.cells import Table
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.shapes import Shapes
from jhmm.fitting.candidates import WORTHWHILE
from jhmm.fitting.em import Run
from jhmm.fitting.objective import Parameters, Statistics
from jhmm.fitting.runner import Runner
from jhmm.transitions import stationary

SINGULAR = (
    "EM took the place of gradients. One channel nearly follows from the others, so the joint optimum "
    "would distort the marginals. Leave that channel out to use gradients."
)
EMPTIED = "The method asked for all but emptied a state, so this is the likelier fit by {}."


@dataclasses.dataclass(frozen=True)
class Climber:
    """`options` are those of `gradient.ascend`."""

    runner: Runner
    table: Table | None
    iterations: int
    tolerance: float
    options: dict[str, Any]

    def best(self, start: Parameters, pilot: Parameters | None, by_em: bool) -> tuple[Run, tuple[str, ...]]:
        """The optimum from `start`, with a note if it is not by the method asked for."""
        notes = (SINGULAR,) if not by_em and _singular(start) else ()
        by_em = by_em or bool(notes)
        climb = self.by_em if by_em else self.by_gradients
        run = climb(start)
        # Data where the start has no density gives it no slope, but the pilot's densities were drawn afresh.
        if pilot and run.converged and self.runner.evaluate(pilot, self.table).value > run.value + WORTHWHILE:
            run = _joined(run.history, climb(pilot))
        rival = self._other(start, by_em) if run.converged and _emptied(start, run.statistics) else None
        if rival and rival.value > run.value + WORTHWHILE and not _singular(rival.parameters):
            return rival, (EMPTIED.format("gradients" if by_em else "EM"),)
        return run, notes

    def by_em(self, start: Parameters) -> Run:
        """EM fits each marginal alone, so gradients go on from there to a copula's joint optimum."""
        run = possible(self.runner.run(start, self.iterations, self.tolerance, table=self.table))
        joint = self.table is not None and start.emissions.coupled and not self.runner.streamed
        if not (joint and run.converged) or _singular(run.parameters):
            return run
        rest = dataclasses.replace(self, iterations=max(1, self.iterations + 1 - len(run.history)))
        return _joined(run.history[:-1], rest.by_gradients(run.parameters))

    def by_gradients(self, start: Parameters) -> Run:
        from jhmm.fitting.gradient import ascend

        return possible(
            ascend(self.runner, self.table, start, self.iterations, self.tolerance, **self.options)
        )

    def _other(self, start: Parameters, by_em: bool) -> Run | None:
        """The run by the other method, if that applies. A class written for EM may have no free reals."""
        plain = dataclasses.replace(self, options={})
        if by_em:
            able = type(start.emissions) in (Shapes, Gaussian) and not self.runner.data.streamed
            return plain.by_gradients(start) if able and not _singular(start) else None
        return plain.by_em(start) if self.runner.rules.has_step(start.emissions) else None


def possible(run: Run) -> Run:
    if not np.isfinite(run.value):
        raise ValueError(
            "y is impossible under this model (check its zeros against states=), or its likelihood is NaN"
        )
    return run


def _joined(earlier: np.ndarray, run: Run) -> Run:
    return run._replace(history=np.r_[earlier, run.history])


def _singular(parameters: Parameters) -> bool:
    """Whether the joint optimum would distort the marginals to gain without bound, which EM's never does."""
    return isinstance(parameters.emissions, Shapes) and parameters.emissions.singular


def _emptied(start: Parameters, end: Statistics) -> bool:
    """Whether a state has kept under a thirtieth of the share that it had."""
    return bool((30 * end.visits < stationary(start.transition, start.initial) * end.visits.sum() - 1).any())
