"""Runs of EM over data on the device or in a stream, with a progress bar."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jhmm.emissions.arrays import broadcasting, to_host
from jhmm.emissions.cells import Cells, Table
from jhmm.fitting import em
from jhmm.fitting.data import Data
from jhmm.fitting.objective import Batch, Parameters, Problem, Statistics, expect
from jhmm.inference import hints
from jhmm.observations import Observations, Origin
from jhmm.transitions import Regression

WORK = 3e7  # steps times states between two looks at the progress
HELD = 2**25  # numbers in the E-step of a regression, past which it takes the data in pieces


def progress_bar() -> tqdm:
    """Counts passes over the data once a fit has taken a while, on a terminal or in a notebook."""
    terminal, notebook = sys.stderr is not None and sys.stderr.isatty(), "ipykernel" in sys.modules
    return tqdm(
        desc="fitting",
        unit=" passes",
        delay=15 if notebook else 2,
        leave=notebook,
        disable=not (terminal or notebook),
    )


@dataclasses.dataclass(frozen=True)
class Runner:
    """`data` less `origin`, as the codes of any `cells`, under the `rules`: a problem with no data."""

    data: Data
    rules: Problem
    origin: Origin
    cells: Cells | None
    bar: tqdm
    regression: Regression | None = None

    @property
    def width(self) -> int:
        """How many numbers the E-step holds for each step."""
        size = len(self.rules.starts)
        return size if self.regression is None else size * size * (len(self.regression.centre) + 1)

    @property
    def streamed(self) -> bool:
        return self.data.streamed or (self.regression is not None and self.data.steps * self.width > HELD)

    @functools.cached_property
    def batches(self) -> tuple[Batch, ...]:
        return tuple(map(self.data.place, self.data.first.batches(self.encode, self.regression)))

    def under(self, rules: Problem) -> "Runner":
        """The same data, not encoded again, under other rules."""
        other = copy.copy(self)
        vars(other)["rules"] = rules
        return other

    def ignoring(self, channels: np.ndarray) -> "Runner":
        """The same, with any of the `channels (D,)` encoded as missing."""
        if self.cells is None or not channels.any():
            return self
        return dataclasses.replace(self, cells=dataclasses.replace(self.cells, ignored=channels))

    def encode(self, y: Observations) -> list[Any]:
        if self.cells is None:
            return y.pack(self.origin)
        return [
            (self.cells.encode(values), lengths) for values, lengths in y.pack(self.origin, dtype=np.float64)
        ]

    def problem(self, **changes: Any) -> Problem:
        """The rules with these `changes`, and with the data unless it is streamed."""
        return dataclasses.replace(self.rules, batches=() if self.streamed else self.batches, **changes)

    def run(self, parameters: Parameters, iterations: int, tolerance: float, **changes: Any) -> em.Run:
        """EM from `parameters`. The result is on the host, and its history starts with their objective."""
        problem, climb = self.problem(**changes), self._climb if self.streamed else em.climb
        chunk = int(
            np.clip(np.inf if self.streamed else WORK / self.data.steps / self.width, 32, em.MAX_PASSES)
        )
        history = np.zeros(0)
        while True:
            history = history[:-1]  # the next pass repeats it
            passes = min(chunk, iterations + 1 - len(history))
            run = to_host(climb(parameters, problem, passes, float(tolerance)))
            self.bar.update(0 if self.streamed else int(run.passes))
            parameters, history = run.parameters, np.r_[history, run.history[: run.passes]]
            if run.converged or len(history) > iterations:
                return run._replace(history=history, passes=len(history))

    def evaluate(self, parameters: Parameters, table: Table | None) -> em.Run:
        """The objective and statistics at `parameters`, with the emissions' own only given a `table`."""
        frozen = self.rules.frozen | {"emissions"} if table is None else self.rules.frozen
        return self.run(parameters, 0, 0, table=table, frozen=frozen)

    def sweep(self, parameters: Parameters, problem: Problem, function: Any = None) -> Any:
        """The statistics of streamed data, added up in float64. A cut sequence hands on its filtered law."""
        total, last = None, np.zeros(0)
        for batch, continues in self._stream():
            entry = last if continues else np.zeros((len(batch.lengths), len(problem.starts)))
            sums, last = to_host((function or _expect)(parameters, problem, batch._replace(entry=entry)))
            total = sums if total is None else jax.tree.map(np.add, total, sums)
        self.bar.update()
        return total

    def log_likelihood(self, parameters: Parameters) -> float:
        """Of streamed data, without the known states."""
        return float(self.sweep(parameters, self.problem(), _log_likelihood))

    def _stream(self) -> Iterator[tuple[Batch, bool]]:
        for piece in self.data.pieces(self.width):
            for batch in piece.batches(self.encode, self.regression):
                if piece.continues:  # the previous piece has counted the shared step's value
                    batch.values[:, 0] = np.nan if self.cells is None else self.cells.missing
                yield batch, piece.continues

    def _climb(self, parameters: Parameters, problem: Problem, passes: int, tolerance: float) -> em.Run:
        """`em.climb`, with the loop on the host."""
        sums: Statistics = self.sweep(_constrain(problem, parameters), problem)
        state = _begin(parameters, sums, problem)
        while True:
            state = _advance(state, sums, parameters, problem, tolerance)
            if state.passes.item() >= passes or state.stalls.item() >= em.PATIENCE:
                return _finish(state, parameters, problem)
            sums = self.sweep(_current(state, parameters, problem), problem)


_expect, _constrain, _begin, _current, _advance, _finish = (
    hints.jit(broadcasting(function))
    for function in (expect, Problem.constrain, em.begin, em.current, em.advance, em.finish)
)


@hints.jit
@broadcasting
def _log_likelihood(parameters: Parameters, problem: Problem, batch: Batch) -> tuple[jax.Array, jax.Array]:
    sums, last = expect(
        parameters, dataclasses.replace(problem, frozen=frozenset(["emissions"])), batch._replace(known=None)
    )
    return sums.log_likelihood, last
