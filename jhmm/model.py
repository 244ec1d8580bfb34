"""The HMM pytree: thin methods over the layers below."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhmm import inference, transitions
from jhmm.emissions.base import Emissions, log_emissions, pytree, take
from jhmm.observations import Names, Origin, is_traced, parse
from jhmm.transitions import Regression


@pytree
class HMM:
    """A hidden Markov model: `initial (K,)`, `transition (K, K)` and emissions."""

    initial: Any
    transition: Any
    emissions: Emissions
    regression: Regression | None
    names: Names = dataclasses.field(metadata={"static": True})
    origin: Origin = dataclasses.field(metadata={"static": True})

    def __init__(
        self,
        initial: Any,
        transition: Any,
        emissions: Emissions,
        *,
        names: Any = None,
        origin: Any = None,
        regression: Regression | None = None,
    ) -> None:
        xp: Any = jnp if is_traced((initial, transition)) else np
        initial, transition, emissions, regression = jax.device_put(
            (xp.asarray(initial, float), xp.asarray(transition, float), emissions, regression)
        )
        vars(self).update(initial=initial, transition=transition, emissions=emissions, regression=regression)
        vars(self).update(names=None if names is None else tuple(names))
        vars(self).update(origin=tuple(map(float, origin)) if np.any(origin) else None)

    @property
    def num_states(self) -> int:
        return self.transition.shape[-1]

    @property
    def stationary(self) -> Any:
        return transitions.stationary(self.transition, self.initial)

    def _run(self, job: str, y: Any, covariates: Any) -> Any:
        observations = parse(y, names=self.names, channels=self.emissions.num_channels)
        batches = observations.pack(self.origin)
        xs: Any = [None] * len(batches)
        if self.regression is not None and job != "log_emissions":
            xs = self.regression.pack(self.regression.parse(observations, covariates))
        return observations, [_run(job, self, *batch, x) for batch, x in zip(batches, xs, strict=True)]

    def _pair(self, job: str, y: Any, covariates: Any) -> Any:
        observations, results = self._run(job, y, covariates)
        steps, totals = zip(*results, strict=True)
        return type(results[0])(observations.unpack(steps), observations.unpack_totals(totals))

    def log_emissions(self, y: Any, *, covariates: Any = None) -> Any:
        observations, results = self._run("log_emissions", y, None)
        return observations.unpack(results)

    def log_likelihood(self, y: Any, *, covariates: Any = None) -> Any:
        observations, results = self._run("log_likelihood", y, covariates)
        return observations.unpack_totals(results)

    def filter(self, y: Any, *, covariates: Any = None) -> Any:
        return self._pair("filter", y, covariates)

    def smooth(self, y: Any, *, covariates: Any = None) -> Any:
        return self._pair("smooth", y, covariates)

    def viterbi(self, y: Any, *, covariates: Any = None) -> Any:
        return self._pair("viterbi", y, covariates)

    def permute(self, order: Any) -> "HMM":
        return dataclasses.replace(
            self,
            initial=take(self.initial, order),
            transition=take(take(self.transition, order), order, 1),
            emissions=self.emissions.permute(order),
            regression=self.regression and self.regression.permute(order),
        )

    def unconstrained(self) -> tuple[dict[str, Any], Callable[[dict[str, Any]], "HMM"]]:
        parts: dict[str, Any] = {
            "initial": transitions.free_probabilities(self.initial),
            "transition": transitions.free_probabilities(self.transition),
            "emissions": self.emissions.unconstrained(),
        }
        if self.regression is not None:
            parts["regression"] = self.regression.unconstrained()

        def rebuild(params: dict[str, Any]) -> HMM:
            return dataclasses.replace(self, **{name: part[1](params[name]) for name, part in parts.items()})

        return {name: part[0] for name, part in parts.items()}, rebuild


@functools.partial(jax.jit, static_argnums=0)
def _run(job: str, model: HMM, y: Any, lengths: Any, x: Any) -> Any:
    densities = log_emissions(model.emissions, y)
    if job == "log_emissions":
        return densities
    transition = model.transition
    if model.regression is not None:
        transition = model.regression.matrices(transition, x[:, 1:])
    return getattr(inference, job)(model.initial, transition, densities, lengths=lengths)
