"""What the search compares: a run of EM in some coordinates, and its score."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jhmm.emissions import estimation, smoothness
from jhmm.emissions.cells import Cells, Histograms, Table
from jhmm.emissions.coordinate import Coordinate, stack
from jhmm.emissions.learned import Learned
from jhmm.emissions.shapes import Shapes
from jhmm.emissions.smoothness import Assessment
from jhmm.fitting.em import Run
from jhmm.fitting.objective import Parameters
from jhmm.threads import lazy

CREDIT = 0.3  # the share of what an autoregression would add that counts in a score
WORTHWHILE, CHANCE = 1.0, 5.0  # nats


class Layout(NamedTuple):
    """A coordinate for each channel, and their table on the host and on the device."""

    cells: Cells
    coordinates: list[Coordinate]
    table: Table
    placed: Table

    @classmethod
    def of(cls, cells: Cells, coordinates: list[Coordinate]) -> "Layout":
        table = cells.table(dict(enumerate(coordinates)))
        return cls(cells, coordinates, table, jax.device_put(table) if jax.process_count() == 1 else table)

    def graft(self, other: "Layout", channels: np.ndarray) -> "Layout":
        """With the coordinates of `other` in some `channels (D,)`."""
        if not channels.any():
            return self
        return Layout.of(self.cells, [(other if x else self).coordinates[d] for d, x in enumerate(channels)])

    def assess(self, shapes: Shapes, histograms: Histograms, simple: bool = False) -> Assessment:
        tolls = np.array([estimation.toll(self.cells, *pair) for pair in enumerate(self.coordinates)])
        return smoothness.assess(shapes, self.table, histograms, tolls + (np.inf if simple else 0))

    def learned(self, shapes: Shapes) -> Learned:
        return Learned(self.cells.channels, stack(self.coordinates), shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A run of EM, judged on demand. If `simple`, its shapes must stay Gaussian."""

    run: Run
    layout: Layout
    simple: bool

    @lazy
    def assessment(self) -> Assessment:
        return self.layout.assess(self.run.parameters.emissions, self.run.statistics.emissions, self.simple)

    @property
    def evidence(self) -> float:
        """About the log marginal likelihood, with the curved part of each density integrated out."""
        cost = self.assessment.occam.sum() + sum(coordinate.cost for coordinate in self.layout.coordinates)
        return float(np.nan_to_num(self.run.value - cost, nan=-np.inf))

    @functools.cached_property
    def serial(self) -> float:
        """What each state would gain beyond chance from an autoregression in one channel, summed."""
        gains = smoothness.serial_gain(self.run.statistics.emissions, self.layout.cells.missing + 1)
        return float(np.fmax(gains.max(axis=0) - CHANCE, 0).sum())

    @property
    def autocorrelation(self) -> np.ndarray:
        """Of each channel within each state, `(D, K)`."""
        return smoothness.autocorrelation(self.run.statistics.emissions, self.layout.cells.missing + 1)

    @property
    def pairs(self) -> np.ndarray:
        """The numbers of successive values that `autocorrelation` rests on."""
        return self.run.statistics.emissions.neighbours[0]

    @property
    def score(self) -> float:
        """The evidence, with some credit for `serial`: else states that imitate an autoregression would win.

        Full credit would reward a state for swallowing two that last.
        """
        return self.evidence + CREDIT * self.serial

    @property
    def promise(self) -> float:
        """The score to expect once retuned."""
        return self.score + np.nansum(self.assessment.gain)

    def passes(self, score: float) -> bool:
        """Whether its own is higher. The value alone often says no, which spares an assessment."""
        return self.run.value + CREDIT * self.serial > score and self.score > score

    def resembles(self, other: "Candidate") -> bool:
        """Whether both seem to be at one optimum, however its states are numbered."""
        stays = [np.sort(candidate.run.parameters.transition.diagonal()) for candidate in (self, other)]
        return abs(self.run.value - other.run.value) < WORTHWHILE and abs(stays[0] - stays[1]).max() < 0.06

    @property
    def shares(self) -> np.ndarray:
        return self.run.parameters.emissions.sizes / self.run.parameters.emissions.sizes.sum()

    @property
    def switching(self) -> float:
        """The share of steps at which the state changes."""
        return float(1 - self.shares @ self.run.parameters.transition.diagonal())

    def retuned(self, spared: Any = False) -> Parameters:
        """The parameters with the smoothness that their fit suggests, but for `spared (D, K)` densities."""
        shapes = self.run.parameters.emissions
        precision = np.where(np.expand_dims(spared, -1), shapes.precision, self.assessment.precision)
        return self.run.parameters._replace(emissions=dataclasses.replace(shapes, precision=precision))


class Choice(NamedTuple):
    """Where the last run starts, why if that is not the likeliest model, and the parts that it holds."""

    candidate: Candidate
    notes: tuple[str, ...] = ()
    held: tuple[str, ...] = ()
