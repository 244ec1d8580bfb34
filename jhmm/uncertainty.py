"""Confidence intervals by the parametric bootstrap."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jhmm import inference
from jhmm.emissions import Emissions, Gaussian, Learned
from jhmm.emissions.arrays import to_host
from jhmm.emissions.cells import Cells
from jhmm.emissions.logspline import FREE
from jhmm.fitting import Fit, climb, prepare, refine
from jhmm.fitting.data import Data
from jhmm.fitting.em import MAX_PASSES
from jhmm.fitting.objective import Batch, Parameters, Problem
from jhmm.inference import hints
from jhmm.model import HMM
from jhmm.observations import check_count, parse, unshift

GROUP = 20  # replicates drawn together
GROUP_NUMBERS = 2**23  # at most this many replicates times steps times states times channels
TOLERANCE = 0.005
LEAST_ROUGHNESS = 10.0  # enough for a skew or a shoulder that the fit smoothed away


class Interval(NamedTuple):
    """An estimate and the ends of its confidence interval, entry by entry."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Bootstrap:
    """Intervals at `level` for `fit`, from `models` refitted to simulated data. Print it for a summary."""

    fit: Fit
    models: list[HMM]
    level: float

    def interval(self, statistic: Callable[[HMM], Any], *, scale: str = "linear") -> Interval:
        """An interval for any array that `statistic` computes from a model.

        It is the replicates' central range, moved so that their median falls on the estimate, which keeps the
        fit's smoothing from being counted twice. `scale` is the one it is moved on: "linear", "log" for
        positive values, or "logit" for probabilities.
        """
        if scale not in _SCALES:
            raise ValueError(f"scale must be one of {', '.join(map(repr, _SCALES))}, not {scale!r}")
        forward, back = _SCALES[scale]
        estimate, *values = (np.asarray(statistic(model), float) for model in [self.fit.model, *self.models])
        ends = np.quantile(
            values, [(1 - self.level) / 2, 0.5, (1 + self.level) / 2], axis=0, method="weibull"
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            shift = forward(estimate) - forward(ends[1])
            low, high = back(forward(ends[::2]) + np.where(np.isfinite(shift), shift, 0))
        return Interval(estimate, np.fmin(low, estimate), np.fmax(high, estimate))

    @functools.cached_property
    def transition(self) -> Interval:
        """`(K, K)`. Never narrower than if the states had been seen, so a move never seen keeps some room."""
        estimate, low, high = self.interval(lambda model: model.transition, scale="logit")
        if "transition" in self.fit.frozen or len(estimate) == 1:
            return Interval(estimate, estimate, estimate)
        visits, tail = self.fit.steps * self.fit.shares[:, None], (1 - self.level) / 2
        counts = visits * estimate + 0.5, visits * np.maximum(1 - estimate, 0) + 0.5  # Jeffreys' interval
        free = (estimate > 0) & ((estimate > 0).sum(1, keepdims=True) > 1)
        low = np.where(free, np.minimum(low, scipy.special.betaincinv(*counts, tail)), low)
        return Interval(
            estimate, low, np.where(free, np.maximum(high, scipy.special.betaincinv(*counts, 1 - tail)), high)
        )

    @property
    def dwell_times(self) -> Interval:
        """`(K,)`: the mean length of a visit, 1 / (1 - Q[k, k])."""
        with np.errstate(divide="ignore"):
            low, high = (1 / (1 - end.diagonal()) for end in self.transition[1:])
        estimate = self.fit.dwell_times
        return Interval(estimate, np.minimum(low, estimate), np.maximum(high, estimate))

    @functools.cached_property
    def stationary(self) -> Interval:
        """`(K,)`: the long-run share of each state."""
        return self.interval(lambda model: model.stationary, scale="logit")

    @property
    def coefficients(self) -> Interval:
        """`(C, K, K)`: the effects of the covariates, as in `model.regression.coefficients`."""
        if self.fit.model.regression is None:
            raise AttributeError("this model has no covariates, and so no coefficients")
        return self.interval(lambda model: model.regression.coefficients)  # type: ignore[union-attr]

    def densities(self, points: Any) -> Interval:
        """Pointwise bands `(N, K, D)` for each state's marginal densities at `points (N,)` or `(N, D)`."""
        model = self.fit.model
        rows = parse(points, names=model.names, channels=model.emissions.num_channels, what="points").rows
        rows = rows - (model.origin or 0.0)
        return self.interval(lambda model: np.exp(np.float64(_marginals(model.emissions, rows))), scale="log")

    def __repr__(self) -> str:
        def describe(label: str, interval: Interval, index: tuple[int, ...]) -> str:
            return f"{label:<26}" + "".join(f"{part[index]:>12.4g}" for part in interval)

        model, size = self.fit.model, self.fit.model.num_states
        title = f"{100 * self.level:g}% intervals from {len(self.models)} replicates"
        lines = [title, f"{'':<26}" + "".join(f"{name:>12}" for name in Interval._fields)]
        lines += [
            describe(f"transition {i} -> {j}", self.transition, (i, j)) for i, j in np.ndindex(size, size)
        ]
        lines += [describe(f"dwell time of {k}", self.dwell_times, (k,)) for k in range(size)]
        lines += [describe(f"share of {k}", self.stationary, (k,)) for k in range(size)]
        if model.regression is not None:
            effects, names = self.coefficients, model.regression.names
            for c, i, j in np.argwhere(np.broadcast_to(~np.eye(size, dtype=bool), effects.low.shape)):
                lines.append(
                    describe(f"{names[c] if names else f'covariate {c}'} on {i} -> {j}", effects, (c, i, j))
                )
        return "\n".join(lines)


_SCALES: dict[str, tuple[Any, Any]] = {
    "linear": (np.positive, np.positive),
    "log": (np.log, np.exp),
    "logit": (lambda p: scipy.special.logit(np.minimum(p, 1)), lambda x: scipy.special.expit(x)),
}


def bootstrap(
    fit: Fit,
    y: Any,
    *,
    replicates: int = 200,
    seed: int = 0,
    level: float = 0.95,
    states: Any = None,
    covariates: Any = None,
) -> Bootstrap:
    """Confidence intervals for `fit`, which was fitted to `y` with these `states` and `covariates`.

    Each replicate is simulated from the fitted model with the lengths, gaps, covariates and labelled steps
    of y, and refitted by EM from that model, many at a time. The number of states and the channels' kinds
    stay as fitted, so the intervals leave out the doubt about those.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"bootstrap needs the result of jhmm.fit or jhmm.refine, not {type(fit).__name__}")
    check_count("replicates", replicates, least=2)
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}")
    model = fit.model
    reading = {"names": model.names, "channels": model.emissions.num_channels, "regression": model.regression}
    data = Data.read(y, states, covariates, **reading).in_memory()  # type: ignore[arg-type]
    if (steps := int((~np.isnan(data.first.y.rows).all(1)).sum())) != fit.steps:
        raise ValueError(
            f"y has {steps} observed steps, but the fit saw {fit.steps}: pass the data that was fitted"
        )

    refitted = list(_replicates(fit, data, replicates, jax.random.key(seed)))
    if (unfinished := sum(not converged for _, converged in refitted)) > replicates / 10:
        message = (
            f"{unfinished} of {replicates} replicates did not converge, so the intervals may be too narrow"
        )
        warnings.warn(f"{message}: the data barely identifies this many states", stacklevel=2)
    return Bootstrap(fit, [model for model, _ in refitted], level)


def _replicates(fit: Fit, data: Data, count: int, key: jax.Array) -> Iterator[tuple[HMM, bool]]:
    """Refitted models, and whether each converged."""
    model: Any = fit.model
    part = data.first
    options: dict[str, Any] = {"covariates": part.covariates, "initial": fit.initial, "frozen": fit.frozen}
    start, problem, cells = prepare(model, part.y, states=part.known, **options)
    start = _loosened(start, cells) if cells else start

    def by_steps(values: Any, known: Any) -> Iterator[tuple[HMM, bool]]:
        values = [cells.encode(batch) for batch in values] if cells else values
        if _side_by_side():
            refitted = _unstack(to_host(_refit_all(start, problem, values, known)))
        else:
            refitted = (to_host(_refit(start, problem, *each)) for each in _unstack((values, known)))
        for found, converged in refitted:
            if cells:
                found = found._replace(emissions=dataclasses.replace(model.emissions, shapes=found.emissions))
            yield dataclasses.replace(model, **found._asdict()), bool(converged)

    def one_by_one(values: Any, known: Any) -> Iterator[tuple[HMM, bool]]:
        for batches, labels in _unstack((values, known)):
            y = part.y.unpack([unshift(batch, model.origin) for batch in batches])
            result = refine(model, y, states=part.known and part.y.unpack(labels), adapt=False, **options)
            yield result.model, result.converged

    # Without batches, the covariates' matrices are too large to build at once.
    refit = by_steps if problem.has_step(model.emissions) and problem.batches else one_by_one
    truth = Parameters(model.initial, model.transition, model.emissions, model.regression)
    templates = tuple(part.batches(lambda y: y.pack(model.origin), model.regression))
    numbers = sum(batch.values.size for batch in templates) * model.num_states ** (1 + bool(model.regression))
    size = int(np.clip(GROUP_NUMBERS // numbers, 1, GROUP))

    def group(first: int) -> list[tuple[HMM, bool]]:
        drawn = _simulate(truth, templates, key, np.arange(first, first + size), problem.dense)
        return list(itertools.islice(refit(*jax.device_get(drawn)), count - first))

    each = data.each if type(model.emissions) in (Learned, Gaussian) else map  # others may call anything
    return itertools.chain.from_iterable(each(group, range(0, count, size)))


def _side_by_side() -> bool:
    """Whether a group is refitted under `vmap`. A CPU does better with the program that the fit compiled."""
    return jax.default_backend() != "cpu"


def _unstack(tree: Any) -> Iterator[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return (jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True))


def _loosened(start: Parameters, cells: Cells) -> Parameters:
    """The start with less smoothing. The fit's own suits this sample, and hides doubt about shape."""
    precision = start.emissions.precision
    learned = np.array(cells.channels.kinds) != "gaussian"
    free = learned[:, None, None] & (np.arange(precision.shape[-1]) >= FREE)
    precision = np.where(free, np.minimum(precision / 4, LEAST_ROUGHNESS**-2), precision)
    return start._replace(emissions=dataclasses.replace(start.emissions, precision=precision))


@functools.partial(hints.jit, static_argnums=4, values=lambda _, templates, *__: templates[0].values.size)
def _simulate(truth: Parameters, templates: tuple[Batch, ...], key: Any, numbers: Any, dense: bool) -> Any:
    """Values and known states for the replicates with these `numbers`, seen wherever the templates' are."""
    schedule = "sequential" if jax.default_backend() == "cpu" else None  # which compiles in half the time

    def draw(batch: Batch, key: jax.Array) -> tuple[jax.Array, Any]:
        transition, (path_key, value_key) = truth.transition, jax.random.split(key)
        if truth.regression is not None:
            transition = truth.regression.matrices(transition, batch.covariates[:, 1:])
        nothing = jnp.zeros((*batch.values.shape[:2], len(truth.initial)), batch.values.dtype)
        path = inference.sample_states(
            path_key, truth.initial, transition, nothing, dense=dense, schedule=schedule
        )
        values = truth.emissions.sample(value_key, path).reshape(batch.values.shape)
        known = (
            None if batch.known is None else jnp.where(batch.known < 0, -1, path.astype(batch.known.dtype))
        )
        return jnp.where(jnp.isnan(batch.values), jnp.nan, values.astype(batch.values.dtype)), known

    def replicate(number: jax.Array) -> Any:
        keys = jax.random.split(jax.random.fold_in(key, number), len(templates))
        return tuple(zip(*map(draw, templates, keys), strict=True))

    return jax.vmap(replicate)(numbers)


def _refit(start: Parameters, problem: Problem, values: Any, known: Any) -> tuple[Parameters, jax.Array]:
    replicate = zip(problem.batches, values, known, strict=True)
    batches = tuple(batch._replace(values=v, known=k) for batch, v, k in replicate)
    run = climb(start, dataclasses.replace(problem, batches=batches), MAX_PASSES, TOLERANCE)
    return run.parameters, run.converged


_refit_all = hints.jit(jax.vmap(_refit, (None, None, 0, 0)))


@hints.jit
def _marginals(emissions: Emissions, y: jax.Array) -> jax.Array:
    return emissions.marginal_log_density(y)
