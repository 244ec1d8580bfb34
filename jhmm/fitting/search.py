"""The search for learned emissions: a race of starts, splits and merges, smoothness and coordinates."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import scipy

from jhmm.emissions import estimation, smoothness
from jhmm.emissions.cells import Cells, Histograms
from jhmm.emissions.coordinate import stack
from jhmm.fitting import starts
from jhmm.fitting.candidates import CHANCE, WORTHWHILE, Candidate, Layout
from jhmm.fitting.data import Data
from jhmm.fitting.moves import Moves
from jhmm.fitting.objective import Parameters
from jhmm.fitting.runner import Runner
from jhmm.model import HMM
from jhmm.observations import Observations, shift

SAMPLE = 49_152  # steps that the search sees
HEAT = 18  # iterations that every start gets
ROUNDS = ((9, 12), (3, 30))  # that follow: how many go on, and for how many iterations
TOLERANCE = 0.05
MOVES = 4  # tried before the search gives up


@dataclasses.dataclass(frozen=True)
class Search:
    runner: Runner
    cells: Cells
    limit: int  # on the iterations of any one run
    simple: bool = False  # whether every shape stays Gaussian

    @property
    def data(self) -> Data:
        return self.runner.data

    @property
    def given(self) -> Observations:
        return self.data.first.y

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The steps `(N, D)` as the cells take them, with the origin removed."""
        return shift(self.given.rows, self.runner.origin, np.float64)

    @functools.cached_property
    def shown(self) -> np.ndarray:
        """Which channels hold any value, `(D,)`."""
        return ~np.isnan(self.rows).all(axis=0)

    @functools.cached_property
    def codes(self) -> np.ndarray:
        return self.cells.encode(self.rows)

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """Each value's rank in its channel `(N, D)`, from -1/2 to 1/2."""
        places = scipy.stats.rankdata(self.rows, axis=0, nan_policy="omit")
        return places / (np.isfinite(places).sum(axis=0) + 1) - 0.5

    @functools.cached_property
    def straight(self) -> Layout:
        """The coordinates in which a simple shape is a Gaussian in the values themselves."""
        return Layout.of(self.cells, [choices[0] for choices in self.cells.candidates])

    def imply(self, guess: starts.Guess, layout: Layout) -> Parameters:
        return starts.parameters(guess, self.cells, layout.table, self.codes)

    def run(self, parameters: Parameters, layout: Layout, iterations: int, **rules: Any) -> Candidate:
        rules = {"table": layout.placed, "monotone": not parameters.emissions.coupled} | rules
        tolerance = max(TOLERANCE, 1e-7 * self.data.steps)  # float32 resolves no smaller gain
        run = self.runner.run(parameters, min(iterations, self.limit), tolerance, **rules)
        sizes = run.statistics.visits
        fitted = run.parameters._replace(emissions=dataclasses.replace(run.parameters.emissions, sizes=sizes))
        return Candidate(run._replace(parameters=fitted), layout, self.simple)

    def evaluate(self, candidate: Candidate) -> Candidate:
        """The same model, judged on this search's data."""
        return self.run(candidate.run.parameters, candidate.layout, 0)

    def smooth(self, candidate: Candidate) -> np.ndarray:
        """The states' probabilities `(N, K)` at every step, whatever its label."""
        initial, transition, shapes, _ = candidate.run.parameters
        model = HMM(initial, transition, candidate.layout.learned(shapes), origin=self.runner.origin)
        return np.concatenate(model.smooth(self.given.sequences).probs)

    def on(self, data: Data) -> "Search":
        return dataclasses.replace(self, runner=dataclasses.replace(self.runner, data=data))

    def sampled(self) -> "Search":
        """The same search on a sample, if the data is long."""
        sample = self.data.sample(SAMPLE)
        return self if sample is self.data else self.on(sample)

    def retune(self, candidate: Candidate, iterations: int) -> Candidate:
        """Run on with the smoothness that the fit suggests, except where that proves worse.

        Laplace's approximation sees no information where a density is nil, so it can take a sharp edge for
        one that is cheap to blur.
        """
        trial = self.run(candidate.retuned(), candidate.layout, iterations)
        if trial.passes(candidate.score - CHANCE):
            return trial
        blurred = trial.assessment.freedom < candidate.assessment.freedom - 1
        trial = self.run(candidate.retuned(blurred), candidate.layout, iterations)
        return trial if trial.passes(candidate.score - CHANCE) else candidate

    def settle(self, candidate: Candidate, rounds: int = 4, enough: float = 0.3) -> Candidate:
        """Alternate between choosing smoothness and EM, until there is not `enough` left to gain."""
        for _ in range(rounds):
            if candidate.run.converged and candidate.assessment.gain.max() < enough:
                break
            before, candidate = candidate, self.retune(candidate, 60)
            if candidate.run.converged and candidate.score < before.score + enough:
                break
        return candidate

    def likeliest(self, size: int, seed: int, spectral: bool) -> Candidate:
        """The whole search."""
        return self.polish(self.race(self.starts(size, seed, spectral)))

    def polish(self, winner: Candidate) -> Candidate:
        """All of the search that follows the race."""
        candidate, known = self.reshape(self.settle(winner)), self.data.first.labels
        if len(candidate.shares) in (1, len(np.unique(known[known >= 0]))):
            return candidate
        moved = self.rearrange(candidate)
        return candidate if moved is candidate else self.reshape(moved)

    def starts(
        self, size: int, seed: int, spectral: bool, layout: Layout | None = None
    ) -> Iterable[tuple[Parameters, Layout]]:
        cells, part, rows = self.cells, self.data.first, self.rows
        layout = layout or self.pooled_layout()
        guesses: Iterable[starts.Guess] = starts.guesses(
            rows,
            part.y.lengths,
            cells,
            stack(layout.coordinates),
            size,
            np.random.default_rng(seed),
            spectral,
        )
        if size == 1:
            guesses = [starts.Guess(np.ones((len(rows), 1)), np.ones((1, 1)), simple=False)]
        elif (known := part.labels).max(initial=-1) >= 0:
            complete = len(np.unique(known[known >= 0])) == size
            guesses = [starts.obey(guess, known) for guess in guesses] if known.min() < 0 else []
            guesses = [*guesses, starts.supervised(known, size)] if complete or not guesses else guesses
        return ((self.imply(guess, layout), layout) for guess in guesses)

    def race(self, entrants: Iterable[tuple[Parameters, Layout]]) -> Candidate:
        """Run all for a little while, and fewer and fewer for longer."""
        runs = self.data.each(lambda entrant: self.run(entrant[0], entrant[1], HEAT), entrants)
        for places, iterations in ROUNDS:
            if len(leaders := self._ranked(runs)[:places]) == 1:
                return leaders[0]
            runs = self.data.each(functools.partial(self.retune, iterations=iterations), leaders)
        return self._ranked(runs)[0]

    def _ranked(self, runs: Iterable[Candidate]) -> list[Candidate]:
        """From the most promising down. Of those that meet, one stays."""
        field = dict(self.data.each(lambda candidate: (candidate, candidate.promise), _distinct(runs)))
        return sorted(field, key=field.__getitem__, reverse=True)

    def reshape(self, candidate: Candidate) -> Candidate:
        """Try the coordinates in which the present states look simplest."""
        sums, parameters = candidate.run.statistics, candidate.run.parameters
        channels, size = sums.emissions.weights.shape[:2]
        affordable, discernible = max(2, 160 // (channels * size)), 3 + self.data.steps // 150
        limits = min(affordable, discernible), 2 if channels == 1 else 1
        ranked = self.data.each(
            lambda d: estimation.rank_coordinates(self.cells, d, sums.emissions, *limits), range(channels)
        )
        tried = [candidate]
        for choice in zip(*ranked, strict=True):
            coordinates, singles = map(list, zip(*choice, strict=True))
            if not jax.tree.all(jax.tree.map(np.array_equal, coordinates, candidate.layout.coordinates)):
                shapes = estimation.join(self.cells, singles, parameters.emissions.factor)
                start = self.run(
                    parameters._replace(emissions=shapes), Layout.of(self.cells, coordinates), 15
                )
                tried.append(self.settle(start, 2))
        return self.settle(max(tried, key=lambda trial: trial.score))

    def rearrange(self, candidate: Candidate) -> Candidate:
        """Merge two states and split another, for as long as that pays."""
        size = len(candidate.run.parameters.initial)
        for _ in range(size):
            proposals = self._moves(candidate).proposals(min(MOVES + size // 4, size * (size - 1) // 2 + 1))
            trials = self.data.each(functools.partial(self._improvement, candidate), proposals)
            if (better := next(filter(None, trials), None)) is None:
                break
            candidate = better
        return candidate

    def _improvement(self, candidate: Candidate, proposal: Parameters) -> Candidate | None:
        """Where `proposal` climbs to, if that beats `candidate`."""
        trial = self.run(proposal, candidate.layout, 12)
        if trial.resembles(candidate):
            return None
        trial = self.run(trial.retuned(), candidate.layout, 12)
        if not trial.passes(candidate.score - 3 * WORTHWHILE):
            return None
        trial = self.settle(trial, 2)
        return trial if trial.passes(candidate.score + WORTHWHILE) else None

    def spare(self, candidate: Candidate, price: float) -> list[int]:
        """States that can be merged into others, one by one, for less likelihood than the `price` of each."""
        alive = np.ones(len(candidate.run.parameters.initial), bool)
        while alive.sum() > 1:
            moves = self._moves(candidate)
            kept, freed = moves.merges(alive)[0]
            left = alive & (np.arange(len(alive)) != freed)
            rules = {"starts": left, "moves": np.tile(left, (len(left), 1))}
            trial = self.run(moves.merged(kept, freed), candidate.layout, 9, **rules)
            if trial.run.value < (least := candidate.evidence - 5 * price) or trial.evidence < least:
                break
            trial = self.run(trial.retuned(), candidate.layout, 24, **rules)
            if trial.evidence < candidate.evidence - price:
                break
            candidate, alive = trial, left
        return np.flatnonzero(~alive).tolist()

    def tempered(self, candidate: Candidate) -> Candidate:
        """Under the priors of the last run."""
        parameters = candidate.run.parameters
        shapes = smoothness.temper(parameters.emissions, candidate.run.statistics.emissions)
        return self.run(parameters._replace(emissions=shapes), candidate.layout, 30)

    def pooled_layout(self) -> Layout:
        """The coordinates that suit all steps as one state."""
        pooled = self.cells.histograms(self.codes, np.ones((len(self.codes), 1)))
        trials = self.data.each(
            lambda d: estimation.sift(self.cells, d, Histograms(pooled, pooled), 4, 1), range(len(pooled))
        )
        return Layout.of(self.cells, [best.coordinate for best, *_ in trials])

    def _moves(self, candidate: Candidate) -> Moves:
        ends = np.stack([self.cells.positions(d, c) for d, c in enumerate(candidate.layout.coordinates)])
        run = candidate.run
        return Moves(
            run.parameters,
            run.statistics,
            self.cells,
            candidate.layout.table,
            (ends[:, 1:] + ends[:, :-1]) / 2,
        )


def _distinct(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    seen: list[Candidate] = []
    for candidate in candidates:
        if not any(map(candidate.resembles, seen)):
            seen.append(candidate)
            yield candidate
