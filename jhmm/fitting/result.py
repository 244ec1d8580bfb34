"""What a fit returns."""

import dataclasses
import textwrap
from typing import Any

import numpy as np

from jhmm.emissions import Learned
from jhmm.model import HMM


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A fitted `model` with its diagnostics; print it for a summary.

    `log_likelihood` is that of all of y. `history` is the objective, the log-likelihood less the penalties,
    at the start and after each iteration of the last run. `degrees_of_freedom` counts each spline by its
    effective number of parameters. `shares (K,)` are the states' expected shares of the `steps` that held a
    value, and `spare` lists states that the data does not support. `initial` and `frozen` record those
    arguments, and `notes` say where the fit is not simply the likeliest model found.
    """

    model: HMM
    log_likelihood: float
    converged: bool
    history: np.ndarray
    degrees_of_freedom: float
    steps: int
    shares: np.ndarray
    spare: tuple[int, ...] = ()
    initial: str | None = None
    frozen: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def aic(self) -> float:
        """2 degrees_of_freedom - 2 log_likelihood."""
        return 2 * self.degrees_of_freedom - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """log(steps) degrees_of_freedom - 2 log_likelihood."""
        return float(np.log(self.steps)) * self.degrees_of_freedom - 2 * self.log_likelihood

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    @property
    def stop_reason(self) -> str:
        if self.converged:
            return f"converged: the objective stopped rising after {self.iterations} iterations"
        return f"not converged: stopped at the limit of {self.iterations} iterations; raise max_iterations"

    @property
    def dwell_times(self) -> np.ndarray:
        """The mean number of steps in a visit to each state, 1 / (1 - Q[k, k]): `(K,)`."""
        transition = np.asarray(self.model.transition, np.float64)
        with np.errstate(divide="ignore"):
            return 1 / (transition * (1 - np.eye(len(transition)))).sum(axis=1)

    def __repr__(self) -> str:
        model, emissions, size = self.model, self.model.emissions, self.model.num_states
        lines = [
            f"HMM with {size} state{'s' * (size > 1)}, fitted to {self.steps:,} steps",
            self.stop_reason,
            f"log-likelihood {self.log_likelihood:.2f}, AIC {self.aic:.1f}, BIC {self.bic:.1f}, "
            f"effective degrees of freedom {self.degrees_of_freedom:.1f}",
            "",
        ]
        labels: Any = model.names or [f"column {d}" for d in range(emissions.num_channels or 0)]
        for d, label in enumerate(labels):
            origin = model.origin[d] if model.origin else 0.0
            if isinstance(emissions, Learned):
                lines.append(f"{label}: {emissions.channels.describe(d, origin)}")
            else:
                lines.append(f"{label}: {type(emissions).__name__.lower()}")
        lines += ["", f"{'state':>5}{'share':>9}{'dwell time':>12}   transition probabilities"]
        for k, row in enumerate(np.asarray(model.transition)):
            likeliest = ", ".join(f"to {j} {row[j]:.3f}" for j in np.argsort(-row)[:4])
            moves = " ".join(f"{p:.3f}" for p in row) if len(row) <= 12 else likeliest
            lines.append(f"{k:>5}{self.shares[k]:>9.2%}{self.dwell_times[k]:>12.4g}   {moves}")
        if self.spare:
            lines += [
                "",
                f"spare states: {', '.join(map(str, self.spare))}. The data supports "
                f"{size - len(self.spare)}; fit again with that many.",
            ]
        lines += [f"\n{textwrap.fill(note, 100)}" for note in self.notes]
        if model.regression is not None:
            lines += ["", str(model.regression)]
        return "\n".join(lines)
