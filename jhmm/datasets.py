"""Observations read for a model: matched, checked, and packed for the device."""

import dataclasses
import mmap
from typing import Any

import jax
import numpy as np

from jhmm.decoding import Chain, Steps
from jhmm.emissions.base import Emissions
from jhmm.observations import Names, Observations, Origin, is_traced, parse


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Observations `y` and covariates `x` for a chain whose emissions see `y - origin`."""

    chain: Chain
    y: Observations
    x: Observations | None
    origin: Origin

    @classmethod
    def read(cls, chain: Chain, names: Names, origin: Origin, y: Any, covariates: Any) -> "Dataset":
        observations = parse(y, names=names, channels=len(names) if names else chain.emissions.num_channels)
        if chain.regression is not None:
            return cls(chain, observations, chain.regression.parse(observations, covariates), origin)
        if covariates is not None:
            raise ValueError("this model was built without covariates: leave covariates= out")
        return cls(chain, observations, None, origin)

    def batches(self) -> list[Steps]:
        """The checked data, in padded batches."""
        check_values(self.chain.emissions, self.y, self.origin)
        batches = self.y.pack(self.origin)
        regression = self.chain.regression
        xs = regression.pack(self.x) if regression and self.x else [None] * len(batches)
        return [Steps(*batch, x) for batch, x in zip(batches, xs, strict=True)]

    def cut(self, members: slice, steps: slice) -> "Dataset":
        """A view of some steps of some sequences."""

        def cut(whole: Observations) -> Observations:
            if whole.form == "list":
                return dataclasses.replace(whole, data=[sequence[steps] for sequence in whole.data[members]])
            return dataclasses.replace(whole, data=whole.data[members, steps], form="batch")

        return dataclasses.replace(self, y=cut(self.y), x=self.x and cut(self.x))

    @property
    def arrays(self) -> list[Any]:
        return jax.tree.leaves((self.y.data, self.x and self.x.data))


def check_values(emissions: Emissions, y: Observations, origin: Origin) -> None:
    """Raise at an infinite value or one outside a declared support, if the values are at hand."""
    if not y.readable or is_traced(emissions):
        return
    y = y.host()
    y.check_finite()
    if type(emissions).check is Emissions.check:
        return

    def check(rows: np.ndarray) -> None:
        emissions.check(rows if origin is None else rows - np.array(origin), y.names)

    if y.form == "single":
        check(y.data[0])
        return
    try:
        check(y.rows if y.form == "list" else y.data.reshape(-1, y.num_channels))
    except ValueError:
        for number, sequence in enumerate(y.data):
            try:
                check(sequence)
            except ValueError as error:
                raise ValueError(f"in sequence {number}, {error}") from None
        raise


def release(array: np.ndarray) -> None:
    """Drop a memory-mapped file's pages from this process. The file, and what was written to it, stay."""
    mode = None
    while isinstance(array, np.ndarray):
        array, mode = array.base, getattr(array, "mode", mode)  # type: ignore[assignment]
    if isinstance(array, mmap.mmap) and mode in ("r", "r+", "w+") and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
