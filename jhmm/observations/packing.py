"""Sequences to padded batches, and results back to the form that they came in."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.observations.arrays import is_traced, shift
from jhmm.observations.sizes import round_count, round_length

Names = tuple[str, ...] | None

LARGE_BATCH = 2**16
"""A `(B, T, D)` array with this many steps keeps its own shape, and is not copied to be padded."""
MANY = 8
"""From this many sequences on, padding costs more than a call does, and lengths are rounded closely."""


class Batch(NamedTuple):
    """Padded sequences `(B, T, D)` and their lengths `(B,)`. Rows that only fill up B have length 0."""

    values: Any
    lengths: Any


class Group(NamedTuple):
    """The sequences that share a batch, and that batch's rounded B and T."""

    members: np.ndarray
    size: int
    steps: int


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """Sequences as given, neither copied nor cast: a `(B, T, D)` array or a list of `(T_i, D)` arrays."""

    data: Any
    form: Literal["single", "batch", "list"]
    names: Names = None
    flat: bool = False
    """Whether y came with no axis for channels."""

    def __len__(self) -> int:
        return len(self.data)

    @property
    def on_device(self) -> bool:
        """Whether the data is one JAX array or tracer, which `pack` leaves where it is."""
        return isinstance(self.data, jax.Array)

    @property
    def arrays(self) -> list[Any]:
        return self.data if self.form == "list" else [self.data]

    @property
    def traced(self) -> bool:
        return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, self.arrays)))

    @property
    def readable(self) -> bool:
        """Whether the host can look at the values, without gathering shards or stalling an accelerator."""
        if self.traced or not self.on_device:
            return not self.traced
        first, *others = self.data.devices()
        return not others and (first.platform == "cpu" or self.data.size <= 2**20)

    @property
    def num_channels(self) -> int:
        return self.arrays[0].shape[-1]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        if self.form == "list":
            return np.array(list(map(len, self.data)))
        return np.full(len(self), self.data.shape[1])

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """All steps end to end, `(sum of T_i, D)`, in float64 on the host."""
        if self.form == "list":
            return np.concatenate(self.data, dtype=np.float64)
        return np.asarray(self.data, np.float64).reshape(-1, self.num_channels)

    @functools.cached_property
    def sequences(self) -> list[np.ndarray]:
        """The `(T_i, D)` sequences in float64 on the host."""
        return split_rows(self.rows, self.lengths)

    def from_rows(self, rows: np.ndarray) -> Any:
        """Per-step results that lie end to end, in the form that y had."""
        if self.form == "list":
            return split_rows(rows, self.lengths)
        return rows if self.form == "single" else rows.reshape(*self.data.shape[:2], *rows.shape[1:])

    def with_rows(self, rows: np.ndarray) -> "Observations":
        """The same sequences with other values, given as `rows` gives them."""
        data = self.from_rows(rows)
        return dataclasses.replace(self, data=data[None] if self.form == "single" else data)

    def cut(self, group: Group, start: int = 0) -> "Observations":
        """A view of the group's steps from `start` on, which packs into one batch of the group's shape."""
        members, steps = group.members, slice(start, start + group.steps)
        if self.form == "list":
            part = dataclasses.replace(self, data=[self.data[member][steps] for member in members.tolist()])
        else:
            part = dataclasses.replace(
                self, data=self.data[members[0] : members[-1] + 1, steps], form="batch"
            )
        return part.grouped([group._replace(members=np.arange(len(members)))])

    def grouped(self, groups: list[Group]) -> "Observations":
        """The same observations, to be packed in these groups."""
        copy = dataclasses.replace(self)
        vars(copy)["groups"] = groups
        return copy

    def host(self) -> "Observations":
        """The same observations in NumPy, so that `pack` rounds their shape."""
        return dataclasses.replace(self, data=np.asarray(self.data)) if self.on_device else self

    def label(self, channel: int) -> str:
        """How a message names a channel."""
        return f"column {self.names[channel]!r}" if self.names else f"column {channel}"

    def locate(self, row: int) -> str:
        """How a message names an entry of `rows`."""
        ends = np.cumsum(self.lengths)
        sequence = int(np.searchsorted(ends, row, side="right"))
        step = row - ends[sequence] + self.lengths[sequence]
        return f"row {step}" if self.form == "single" else f"row {step} of sequence {sequence}"

    def check_finite(self, what: str = "y") -> None:
        """Raise at the first infinite value."""
        values = self.rows if self.form == "list" else np.asarray(self.data)
        if np.isinf(values).any():
            row, channel = np.argwhere(np.isinf(self.rows))[0]
            raise ValueError(
                f"{what} is infinite in {self.label(channel)}, {self.locate(row)}: use NaN if it is missing"
            )

    @functools.cached_property
    def groups(self) -> list[Group]:
        """Sequences of like length together, so that a long one does not pad the rest."""
        if self.on_device or (self.form == "batch" and len(self) > 1 and self.lengths.sum() >= LARGE_BATCH):
            return [Group(np.arange(len(self)), *self.data.shape[:2])]
        many = len(self) >= MANY
        if self.form != "list":
            return [
                Group(np.arange(len(self)), round_count(len(self)), round_length(self.data.shape[1], many))
            ]
        lengths, kinds = np.unique(self.lengths, return_inverse=True)
        padded = np.array([round_length(length, many) for length in lengths.tolist()])[kinds]
        # Merge two sizes, and spare a compilation, if that pads little.
        while len(sizes := np.unique(padded)) > 1:
            costs = np.bincount(np.searchsorted(sizes, padded))[:-1] * np.diff(sizes)
            if costs.min() > self.lengths.sum() // 4 + 2**15:
                break
            padded[padded == sizes[costs.argmin()]] = sizes[costs.argmin() + 1]
        members = {size: np.flatnonzero(padded == size) for size in sizes[::-1].tolist()}
        return [Group(rows, round_count(len(rows)), size) for size, rows in members.items()]

    def pack(self, origin: Any = None, *, fill: float = np.nan, dtype: Any = None) -> list[Batch]:
        """One batch of `data - origin` for each group, padded with `fill`, in JAX's default float type."""
        dtype = dtype or jax.dtypes.canonicalize_dtype(float)
        if self.on_device:
            return [Batch(shift(self.data, origin, dtype), self.lengths.astype(np.int32))]
        return [self._pad(group, origin, fill, dtype) for group in self.groups]

    def _pad(self, group: Group, origin: Any, fill: float, dtype: Any) -> Batch:
        size = len(group.members)
        lengths = np.zeros(group.size, np.int32)
        lengths[:size] = self.lengths[group.members]
        if self.form != "list" and self.data.shape[:2] == (group.size, group.steps):
            return Batch(shift(self.data, origin, dtype), lengths)
        values = np.full((group.size, group.steps, self.num_channels), fill, dtype)
        if self.form != "list":
            values[:size, : lengths[0]] = shift(self.data, origin, dtype)
            return Batch(values, lengths)
        members = [self.data[member] for member in group.members.tolist()]
        if self.traced:
            pairs = zip(members, values, strict=False)
            rows = [jnp.concatenate([shift(x, origin, dtype), row[len(x) :]]) for x, row in pairs]
            return Batch(jnp.stack([*rows, *values[size:]]), lengths)
        sequences = split_rows(shift(np.concatenate(members), origin, dtype), lengths[:size])
        for sequence, row in zip(sequences, values, strict=False):
            row[: len(sequence)] = sequence
        return Batch(values, lengths)

    def unpack(self, results: Sequence[Any]) -> Any:
        """Per-step results, one `(B, T, ...)` array for each batch, in the form that y had."""
        if self.on_device:
            return results[0][0] if self.form == "single" else results[0]
        results = [result if is_traced(result) else np.asarray(result) for result in results]
        if self.form != "list":
            return results[0][0 if self.form == "single" else slice(len(self)), : self.lengths[0]]
        unpacked, lengths = [None] * len(self), self.lengths.tolist()
        for group, result in zip(self.groups, results, strict=True):
            for row, member in enumerate(group.members.tolist()):
                unpacked[member] = result[row, : lengths[member]]
        return unpacked

    def unpack_totals(self, results: Sequence[Any]) -> Any:
        """Per-sequence results, one array a batch, as `(B, ...)`; for one sequence, `(...)`."""
        if self.on_device:
            return self.unpack(results)
        xp = jnp if is_traced(results) else np
        if self.form != "list":
            return xp.asarray(results[0])[0 if self.form == "single" else slice(len(self))]
        parts = [xp.asarray(x)[: len(group.members)] for group, x in zip(self.groups, results, strict=True)]
        return xp.concatenate(parts)[np.argsort(np.concatenate([group.members for group in self.groups]))]


def split_rows(rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """As `np.split`, which takes ten times as long for each part."""
    return [rows[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]
