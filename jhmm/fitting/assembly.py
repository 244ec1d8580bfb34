"""Between models and the arrays that EM works on."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy.special import gammaln

from jhmm.emissions import Gaussian, Learned
from jhmm.emissions.cells import Cells
from jhmm.emissions.logspline import FREE
from jhmm.emissions.shapes import Shapes
from jhmm.fitting.data import BRIEF, Data
from jhmm.fitting.em import Run
from jhmm.fitting.objective import Parameters, Problem, Statistics
from jhmm.fitting.result import Fit
from jhmm.fitting.runner import Runner
from jhmm.model import HMM

PARTS = ("initial", "transition", "emissions", "regression")


def make_rules(
    initial: Any, transition: Any, *, learned: bool, mode: str | None, frozen: Any = (), dense: bool = True
) -> Problem:
    """A problem without data, in which these laws' zeros stay. Only `learned` fits get a prior on moves."""
    if mode not in (None, "stationary", "free"):
        raise ValueError(f"initial must be 'stationary', 'free' or None, not {mode!r}")
    frozen = frozenset([frozen] if isinstance(frozen, str) else frozen)
    if not frozen <= set(PARTS):
        raise ValueError(
            f"frozen takes parts among {', '.join(PARTS)}, not {', '.join(sorted(frozen - set(PARTS)))}"
        )
    initial, transition = np.asarray(initial), np.asarray(transition)
    dense = dense and bool(transition.min() > (1e-11 if "transition" in frozen else 0))
    imagined = np.full(
        transition.shape, 0.5 / len(initial) if learned and "transition" not in frozen else 0.0
    )
    return Problem((), None, initial > 0, transition > 0, imagined, True, mode, frozen, dense)


def pool_moves(rules: Problem, moves: np.ndarray) -> Problem:
    """Rules whose prior evens out where each state goes when it leaves, and keeps how long it stays.

    The prior's strength is the one that makes the expected `moves (K, K)` likeliest (a Dirichlet-
    multinomial), up to that of the average count. Destinations that plainly differ are left alone.
    """
    size = len(moves)
    if size < 3 or not (rules.dense and rules.imagined.any()):
        return rules
    leaving = moves[~np.eye(size, dtype=bool)].reshape(size, -1)
    priors = np.geomspace(0.01, 0.01 + leaving.mean(), 40)[:, None, None] * np.ones_like(leaving)

    def log_beta(counts: np.ndarray) -> np.ndarray:
        return gammaln(counts).sum(axis=(1, 2)) - gammaln(counts.sum(axis=2)).sum(axis=1)

    strength = priors[np.argmax(log_beta(priors + leaving) - log_beta(priors)), 0, 0]
    odds = (moves.diagonal() + 0.5) / (leaving.mean(axis=1) + 0.5 / (size - 1))
    return dataclasses.replace(rules, imagined=rules.imagined + strength * (1 + np.diag(odds - 1)))


def check_states(data: Data, num_states: int) -> None:
    if (known := data.first.known) is not None:
        bad = ~np.isin(known.rows[:, 0], np.arange(-1, num_states))
        if bad.any():
            raise ValueError(
                f"states must be whole numbers from 0 to {num_states - 1}, or -1 where unknown, "
                f"but {known.locate(int(bad.argmax()))} has {known.rows[bad.argmax(), 0]:g}"
            )


def count_parameters(shapes: Shapes, freedom: np.ndarray) -> np.ndarray:
    """Each state's effective number of emission parameters `(K,)`, given its splines' `freedom (D, K)`."""
    has_density, coupled = shapes.prior[:, -1:] > 1e-3, len(shapes.coupled)
    return (
        (freedom * has_density).sum(axis=0)
        + ((shapes.prior > 1e-3).sum(axis=1) - 1).sum()
        + coupled * (coupled - 1) / 2
    )


def fewest_parameters(shapes: Shapes) -> float:
    """What one more state costs at the least: its emissions' parameters, and moves to and from it."""
    channels, states = shapes.coefficients.shape[:2]
    return count_parameters(shapes, np.full((channels, 1), FREE))[0] + 2 * min(states - 1, 3)


def medians(cells: Cells, histograms: np.ndarray, d: int) -> np.ndarray:
    """Each state's median `(K,)` of channel d, and its mean rank to break ties, as sort keys."""
    edges = cells.edges[d].clip(cells.values[d][0], cells.values[d][-1])
    middles = (np.r_[edges[0], edges] + np.r_[edges, edges[-1]]) / 2
    order = np.argsort(np.r_[cells.channels.atoms[d], np.inf, middles], kind="stable")[:-1]
    counts = histograms[d][:, order] + 1e-12
    below = counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
    return np.stack([-below @ counts.sum(axis=0), (below < 0.5).sum(axis=1)])


def to_gaussian(cells: Cells, shapes: Shapes, histograms: np.ndarray) -> Gaussian:
    """The Gaussians with the moments of these histograms and the correlations of these shapes."""
    edges = np.stack(
        [row.clip(values[0], values[-1]) for row, values in zip(cells.edges, cells.values, strict=True)]
    )
    low, high = np.hstack([edges[:, :1], edges])[:, None], np.hstack([edges, edges[:, -1:]])[:, None]
    counts = histograms[..., cells.missing + 1 :] + 1e-3 / edges.shape[1]
    weights = counts / counts.sum(axis=-1, keepdims=True)
    mean = (weights * (low + high) / 2).sum(axis=-1)
    variance = (weights * (((low + high) / 2 - mean[..., None]) ** 2 + (high - low) ** 2 / 12)).sum(axis=-1)
    return Gaussian(
        mean.T, factor=np.sqrt(variance.T)[..., None] * (shapes.unit_factor if shapes.coupled else 1)
    )


def conclude(
    runner: Runner,
    run: Run,
    sums: Statistics,
    emissions: Any,
    freedom: np.ndarray | None,
    names: Any,
    steps: int,
) -> Fit:
    """The result of the last `run`, whose parameters have these `sums` and stand for these `emissions`."""
    rules, data, (initial, transition, _, regression) = runner.rules, runner.data, run.parameters
    model = HMM(initial, transition, emissions, names=names, origin=runner.origin, regression=regression)
    if runner.streamed:
        exact = dataclasses.replace(runner, cells=None)
        log_likelihood = exact.log_likelihood(Parameters(initial, transition, model.emissions, regression))
    else:
        log_likelihood = _log_likelihood(model, data)

    moves = rules.moves.sum() - len(initial)
    counts = {
        "initial": rules.starts.sum() - 1 if rules.initial == "free" else 0,
        "transition": moves,
        "emissions": _count_emissions(emissions, freedom),
        "regression": 0 if regression is None else moves * len(regression.centre),
    }
    occupancy = sums.visits
    # Cells' probabilities differ from densities by a constant, which the exact likelihood reveals.
    history = run.history + (log_likelihood - sums.log_likelihood if runner.cells is not None else 0)
    return Fit(
        model,
        log_likelihood,
        bool(run.converged),
        history,
        float(sum(count for part, count in counts.items() if part not in rules.frozen)),
        steps,
        occupancy / occupancy.sum(),
        tuple(np.flatnonzero(occupancy < 1).tolist()),
        rules.initial,
        tuple(sorted(rules.frozen)),
    )


def _log_likelihood(model: HMM, data: Data) -> float:
    """By smoothing if that costs little, since the caller's next step then has nothing to compile."""
    y, x = data.first.y, data.first.covariates
    if data.steps <= BRIEF:
        return float(np.sum(model.smooth(y, covariates=x).log_likelihood, dtype=np.float64))
    return float(np.sum(model.log_likelihood(y, covariates=x), dtype=np.float64))


def _count_emissions(emissions: Any, freedom: np.ndarray | None) -> float:
    if isinstance(emissions, Learned):
        if freedom is None:
            return 0
        shared = emissions.shapes.ignored[:, None] & (np.arange(emissions.num_states) > 0)
        return count_parameters(emissions.shapes, freedom * ~shared).sum()
    if isinstance(emissions, Gaussian):
        return emissions.num_states * emissions.num_channels * (emissions.num_channels + 3) / 2
    return sum(np.size(leaf) for leaf in jax.tree.leaves(emissions.unconstrained()[0]))
