"""A start for covariates with wild values."""

import dataclasses
from typing import Any

import numpy as np

from jhmm.fitting.data import Data
from jhmm.fitting.objective import Parameters
from jhmm.fitting.runner import Runner

WILD = 8.0  # spreads from the median


def tamed(runner: Runner, start: Parameters, limit: int, tolerance: float, **changes: Any) -> Parameters:
    """The optimum with wild covariates clipped, if there are any and it suits the data better than `start`.

    From no effect, EM cannot get past a wild value that disagrees with the rest: any slope would make its
    step's move impossible, though another state at that step would cost little.
    """
    part, regression = runner.data.first, start.regression
    if regression is None:
        return start
    covariates: Any = part.covariates
    median, reach = np.nanmedian(covariates.rows, axis=0), WILD * regression.scale
    if not (abs(covariates.rows - median) > reach).any():
        return start
    clipped = covariates.with_rows(covariates.rows.clip(median - reach, median + reach))
    data = Data.of(dataclasses.replace(part, covariates=clipped), runner.data.streamed, runner.data.sharding)
    found = dataclasses.replace(runner, data=data).run(start, limit, tolerance, **changes).parameters
    before, after = (runner.run(each, 0, 0, **changes).value for each in (start, found))
    return found if after > before else start
