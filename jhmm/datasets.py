"""Observations read for a model: checked, sent to the device in batches or blocks, and brought back."""

import dataclasses
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jhmm import decoding
from jhmm.decoding import Boundary, Chain, Steps
from jhmm.emissions.base import Emissions
from jhmm.observations import Names, Observations, Origin, is_traced, parse, round_length

WHOLE = 2**26
"""Host data with more steps x states x channels than this is handled a block at a time."""
BLOCK = 2**21
"""The steps x states x channels of such a block."""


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

    def run(self, job: str, *, key: Any = None, out: Any = None) -> tuple[Any, Any]:
        """Per-step results and totals of `decoding.run`, in the form that y had."""
        hosted = not (self.y.on_device or is_traced((self.chain, key, self.y.data, self.x and self.x.data)))
        if out is not None and not hosted:
            raise ValueError("out= needs NumPy or memory-mapped observations, outside JAX transformations")
        if out is not None or (hosted and self.y.lengths.sum() * self._width > WHOLE):
            return self._run_in_pieces(job, key, out)
        keys = (key if key is None or i == 0 else jax.random.fold_in(key, i) for i in range(len(self.y)))
        results = [decoding.run(job, self.chain, *pair) for pair in zip(self.batches(), keys, strict=False)]
        steps, totals = zip(*results, strict=True)
        return (
            None if steps[0] is None else self.y.unpack(steps),
            None if totals[0] is None else self.y.unpack_totals(totals),
        )

    @property
    def _width(self) -> int:
        size = self.chain.size
        return size * max(self.y.num_channels, 1 if self.x is None else size)

    def _run_in_pieces(self, job: str, key: Any, out: Any) -> tuple[Any, Any]:
        """Short sequences some at a time, and each long one in blocks."""
        y, limit = self.y, max(16, BLOCK // self._width)
        targets, totals = self._targets(job, out), np.zeros(len(y))
        for number, members in enumerate(self._pieces(limit)):
            own = None if key is None else jax.random.fold_in(key, number)
            length = int(y.lengths[members].max())
            target = None if targets is None else targets[members]
            if length > limit:
                totals[members] = self._run_in_blocks(job, own, members, round_length(limit // 2), target)
                continue
            results, total = self._part(members, slice(None), lambda part: part.run(job, key=own))  # noqa: B023
            totals[members] = 0 if total is None else total
            if target is not None:
                _store(target, slice(None), results)
        totals = totals.astype(jax.dtypes.canonicalize_dtype(float))
        if y.form != "single":
            return targets if out is None else out, totals
        return (None if targets is None else targets[0]) if out is None else out, totals[0]

    def _pieces(self, limit: int) -> Iterator[slice]:
        first, longest = 0, 0
        for member, length in enumerate(self.y.lengths.tolist()):
            longest = max(longest, length)
            if member > first and (member + 1 - first) * longest > limit:
                yield slice(first, member)
                first, longest = member, length
        yield slice(first, len(self.y))

    def _part(self, members: slice, steps: slice, use: Callable[["Dataset"], Any]) -> Any:
        """Call `use` on a part of the data, then let go of its pages."""

        def cut(whole: Observations) -> Observations:
            if whole.form == "list":
                return dataclasses.replace(whole, data=[sequence[steps] for sequence in whole.data[members]])
            return dataclasses.replace(whole, data=whole.data[members, steps], form="batch")

        part = dataclasses.replace(self, y=cut(self.y), x=self.x and cut(self.x))
        try:
            result = use(part)
        except ValueError as error:
            raise ValueError(
                f"{error} (counted from row {steps.start or 0} of sequence {members.start})"
            ) from None
        for data in jax.tree.leaves((part.y.data, part.x and part.x.data)):
            release(data)
        return result

    def _run_in_blocks(self, job: str, key: Any, member: slice, size: int, target: Any) -> Any:
        spans = [slice(start, start + size) for start in range(0, int(self.y.lengths[member][0]), size)]

        def load(span: slice) -> Steps:
            (steps,) = self._part(member, span, Dataset.batches)
            y, x = jax.tree.map(partial(_lengthen, size=size), (steps.y, steps.x))
            return Steps(y, steps.lengths, x)

        def scan(step: Callable, carry: Any, spans: list[slice], extras: Any, reverse: bool) -> Any:
            kept = []
            for i in range(len(spans))[:: -1 if reverse else 1]:
                steps = load(spans[i])
                carry, result = step(carry, steps, jax.tree.map(lambda x: x[i], extras))  # noqa: B023
                if reverse:
                    _store(target, spans[i], np.asarray(result)[:, : steps.lengths[0]])
                else:
                    kept.append(jax.device_get(result))
            if reverse:
                return None
            boundaries, totals = jax.tree.map(lambda *parts: np.stack(parts), *kept)
            return boundaries, totals.astype(np.float64)

        if job == "log_emissions":
            return (
                scan(lambda _, steps, __: (0, decoding.run(job, self.chain, steps)[0]), 0, spans, None, True)
                or 0
            )
        start = Boundary(np.zeros((1, self.chain.size), self.chain.transition.dtype), np.zeros(1, bool))
        return decoding.in_blocks(job, self.chain, start, spans, key, scan)[1]

    def _targets(self, job: str, out: Any) -> Any:
        """Where per-step results go: a `(B, T, ...)` array or a list."""
        if job == "log_likelihood":
            return None
        y, paths = self.y, job in ("viterbi", "sample_states")
        tail, dtype = ((), np.int32) if paths else ((self.chain.size,), jax.dtypes.canonicalize_dtype(float))
        leading = {"list": (), "single": (), "batch": (len(y),)}[y.form]
        shapes = [
            (*leading, length, *tail) for length in y.lengths[: None if y.form == "list" else 1].tolist()
        ]
        arrays = [np.empty(shape, dtype) for shape in shapes] if out is None else jax.tree.leaves(out)
        writable = all(isinstance(a, np.ndarray) and a.flags.writeable for a in arrays)
        if not writable or [a.shape for a in arrays] != shapes or (not paths and arrays[0].dtype.kind != "f"):
            kind = "a list of writable arrays, the first" if y.form == "list" else "a writable array"
            raise ValueError(f"out must be {kind} of shape {shapes[0]} that holds {np.dtype(dtype).name}")
        if out is not None and np.may_share_memory(arrays[0], y.data[0]):
            raise ValueError("out must not overlap y, which is read twice")
        return arrays if y.form == "list" else arrays[0] if y.form == "batch" else arrays[0][None]


def check_values(emissions: Emissions, y: Observations, origin: Origin) -> None:
    """Raise at an infinite value or one outside a declared support, unless looking would stall a device."""
    if is_traced((y.data, emissions)):
        return
    if y.on_device:
        devices = y.data.devices()
        if len(devices) > 1 or (y.data.size > 2**20 and next(iter(devices)).platform != "cpu"):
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


def _store(targets: Any, span: slice, results: Any) -> None:
    pairs = (
        zip(targets, results, strict=True)
        if isinstance(targets, list)
        else [(targets.swapaxes(0, 1), results.swapaxes(0, 1))]
    )
    for target, result in pairs:
        target[span] = result
        release(target)


def _lengthen(values: np.ndarray, size: int) -> np.ndarray:
    return (
        values
        if values.shape[1] == size
        else np.pad(values, [(0, 0), (0, size - values.shape[1]), (0, 0)], "edge")
    )
