"""EM with covariates that may have wild values."""

import dataclasses
from typing import Any

import numpy as np

from jhmm.fitting.data import Data
from jhmm.fitting.em import Run
from jhmm.fitting.objective import Parameters
from jhmm.fitting.runner import Runner

WILD = 8.0  # spreads from the median


def climb(runner: Runner, start: Parameters, limit: int, tolerance: float, **changes: Any) -> Run:
    """The run from `start` or, if it does better, from the optimum with any wild covariates clipped.

    From no effect, EM cannot get past a wild value that disagrees with the rest: any slope would make its
    step's move impossible, though another state at that step would cost little.
    """
    plain, part = runner.run(start, limit, tolerance, **changes), runner.data.first
    if start.regression is None or part.covariates is None:
        return plain
    rows = part.covariates.rows
    median, reach = np.nanmedian(rows, axis=0), WILD * start.regression.scale
    if not (abs(rows - median) > reach).any():
        return plain
    clipped = part.covariates.with_rows(rows.clip(median - reach, median + reach))
    data = Data.of(dataclasses.replace(part, covariates=clipped), runner.data.streamed, runner.data.sharding)
    tame = dataclasses.replace(runner, data=data).run(start, limit, tolerance, **changes)
    rival = runner.run(tame.parameters, limit, tolerance, **changes)
    return rival if rival.value > plain.value else plain
