"""Choosing the number of states by held-out likelihood."""

import dataclasses
import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from jhmm.emissions import Learned
from jhmm.fitting import Fit, fit
from jhmm.fitting.data import Data, Part, Span
from jhmm.fitting.scratch import MAX_STATES
from jhmm.observations import Observations, check_count
from jhmm.spectral.start import spectral_rank

BLOCKS = 60  # about how many stretches the data is cut into
SHORTEST = 10


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Selection:
    """What `select_states` found; print it for a table. Each dict is keyed by the number of states.

    Attributes:
        best: the fewest states that no larger candidate beats. To beat is to gain log(steps) for each
            further state, both in `held_out` and by AIC's estimate, and a standard error in `held_out`.
        fits: the fits to all of y.
        held_out: the log-likelihood of all blocks, each under a model fitted without it. Channels that the
            fits ignore are left out.
        standard_errors: of the difference between each `held_out` and the highest.
        spectral_rank: how many states the moments of two consecutive steps show above their noise.
    """

    best: int
    fits: dict[int, Fit]
    held_out: dict[int, float]
    standard_errors: dict[int, float]
    spectral_rank: int

    @property
    def bic(self) -> dict[int, float]:
        return {size: result.bic for size, result in self.fits.items()}

    def __repr__(self) -> str:
        top = max(self.held_out.values())
        lines = [f"states{'held-out':>14}{'behind':>11}{'s.e.':>9}{'BIC':>14}"]
        for size, score in self.held_out.items():
            figures = (
                f"{score:>14.1f}{top - score:>11.1f}{self.standard_errors[size]:>9.1f}{self.bic[size]:>14.1f}"
            )
            lines.append(f"{size:>6}{figures}{'   best' * (size == self.best)}")
        by_bic = min(self.fits, key=self.bic.__getitem__)
        lines.append(f"best: {self.best}. BIC picks {by_bic}, and the spectral rank is {self.spectral_rank}.")
        if len(self.fits) > 1 and self.best == max(self.fits):
            lines.append("The best is the largest candidate: more states may do better.")
        return "\n".join(lines)


def select_states(
    y: Any,
    candidates: Iterable[int],
    *,
    seed: int = 0,
    folds: int = 3,
    states: Any = None,
    covariates: Any = None,
    **options: Any,
) -> Selection:
    """Choose among `candidates` numbers of states, by cross-validation over blocks of consecutive steps.

    The blocks are dealt into `folds`. Each fold in turn is hidden, a model is fitted from scratch to the
    rest, and the hidden blocks are scored. With the fit to all of y, each candidate takes `folds + 1` fits.
    `states`, `covariates` and any other option are those of `jhmm.fit`.
    """
    sizes = _check_candidates(candidates)
    check_count("folds", folds, least=2)
    check_count("seed", seed, least=0)
    data = Data.read(y, states, covariates).in_memory()
    whole, blocks = data.first, _blocks(data.first)

    def fit_to(part: Part, size: int, ignored: Any = False) -> Fit:
        known, covariates = part.known, part.covariates
        return fit(part.y, size, states=known, covariates=covariates, seed=seed, _ignored=ignored, **options)

    first = fit_to(whole, sizes[0])  # now, so that bad input gets the message of `fit`
    if len(blocks) < 2 * folds or first.steps < 4 * sizes[-1]:
        raise ValueError(f"y has {first.steps} observed steps: too few to hold any out")
    fits = dict(zip(sizes, [first, *data.each(partial(fit_to, whole), sizes[1:])], strict=True))
    # A slow channel pays for any number of levels, so what one candidate ignores, all must.
    ignored = next(filter(np.any, map(_ignored, fits.values())), _ignored(first))
    again = [size for size in sizes if (ignored & ~_ignored(fits[size])).any()]
    fits |= zip(again, data.each(partial(fit_to, whole, ignored=ignored), again), strict=True)

    turns = np.tile(np.arange(folds), (-(-len(blocks) // folds), 1))
    turns = np.random.default_rng(seed).permuted(turns, axis=1).ravel()[: len(blocks)]
    kept = _indispensable(whole.y.rows, first)

    def held_out(task: tuple[int, int]) -> np.ndarray:
        size, fold = task
        spans = [block for block, turn in zip(blocks, turns, strict=True) if turn == fold]
        hidden = (_covered(whole.y, spans) & ~kept)[:, None]
        training = Part(_blank(whole.y, hidden, np.nan), _blank(whole.known, hidden, -1), whole.covariates)
        test = dataclasses.replace(whole, y=_blank(whole.y, ~hidden | ignored, np.nan)).cut(spans)
        trained = fit_to(training, size, ignored)
        model = dataclasses.replace(trained.model, initial=trained.shares)  # a block starts anywhere
        return model.log_likelihood(test.y, covariates=test.covariates)

    scores = np.concatenate(list(data.each(held_out, itertools.product(sizes, range(folds)))), dtype=float)
    scores = scores.reshape(len(sizes), len(blocks))
    totals = scores.sum(1)
    errors = np.sqrt(len(blocks)) * (scores[:, None] - scores[None]).std(-1, ddof=1)
    # Chance alone often passes a standard error, however much data there is; log n grows with it. AIC
    # estimates the same gain from other fits, so that one unlucky fold cannot add a state.
    price = np.log(first.steps) * -np.subtract.outer(sizes, sizes)
    gains, aic = (
        totals[None] - totals[:, None],
        np.array([_aic(fits[size], whole, ignored) for size in sizes]),
    )
    beaten = np.triu((gains > np.maximum(errors, price)) & (aic[:, None] - aic[None] > 2 * price)).any(1)
    return Selection(
        sizes[int(beaten.argmin())],
        fits,
        dict(zip(sizes, totals.tolist(), strict=True)),
        dict(zip(sizes, errors[totals.argmax()].tolist(), strict=True)),
        spectral_rank([sequence[:, ~ignored] for sequence in whole.y.sequences], sizes[-1]),
    )


def _ignored(fitted: Fit) -> np.ndarray:
    emissions = fitted.model.emissions
    return (
        emissions.shapes.ignored
        if isinstance(emissions, Learned)
        else np.zeros(emissions.num_channels or 1, bool)
    )


def _aic(fitted: Fit, part: Part, ignored: np.ndarray) -> float:
    """Less the likelihood of any `ignored` channels, whose densities differ between fits by chance."""
    if not ignored.any():
        return fitted.aic
    shown = fitted.model.log_likelihood(_blank(part.y, ignored, np.nan), covariates=part.covariates)
    return 2 * (fitted.degrees_of_freedom - float(np.sum(shown)))


def _check_candidates(candidates: Any) -> list[int]:
    if not isinstance(candidates, Iterable):
        raise TypeError(f"candidates must list numbers of states, such as range(1, 6), not {candidates!r}")
    sizes = [size.item() if hasattr(size, "item") else size for size in candidates]
    if not sizes:
        raise ValueError("candidates is empty: list numbers of states, such as range(1, 6)")
    for size in sizes:
        check_count("each of the candidates", size)
    if max(sizes) > MAX_STATES:
        raise ValueError(f"the candidates reach {max(sizes)} states, but fit takes at most {MAX_STATES}")
    return sorted(set(sizes))


def _blocks(part: Part) -> list[Span]:
    """Stretches of about equal length that hold a value. Sequences shorter than that stay whole."""
    length = max(SHORTEST, -(-int(part.y.lengths.sum()) // BLOCKS))
    return [
        span for span in part.windows(length) if not np.isnan(part.y.data[span[0]][slice(*span[1:])]).all()
    ]


def _covered(y: Observations, spans: list[Span]) -> np.ndarray:
    """Which of `y.rows` lie in the spans."""
    offsets, covered = np.cumsum(y.lengths) - y.lengths, np.zeros(len(y.rows), bool)
    for sequence, start, stop in spans:
        covered[offsets[sequence] + start : offsets[sequence] + stop] = True
    return covered


def _indispensable(rows: np.ndarray, fitted: Fit) -> np.ndarray:
    """Rows that are never hidden, so that every fold trains on each channel's range and categories."""
    kept, emissions = np.zeros(len(rows), bool), fitted.model.emissions
    kept[np.nanargmin(rows, axis=0)] = kept[np.nanargmax(rows, axis=0)] = True
    for channel, kind in enumerate(emissions.channels.kinds if isinstance(emissions, Learned) else ()):
        if kind == "categorical":
            kept[np.unique(rows[:, channel], return_index=True)[1]] = True
    return kept


def _blank(values: Observations | None, hidden: np.ndarray, blank: float) -> Any:
    """`values` with the `hidden` ones blanked. The shapes stay, so nothing is compiled again."""
    return None if values is None else values.with_rows(np.where(hidden, blank, values.rows))
