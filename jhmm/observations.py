"""Every accepted form of `y`, to padded batches and back."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Names = tuple[str, ...] | None
Origin = tuple[float, ...] | None

LARGE_BATCH = 2**18
"""A `(B, T, D)` array with this many steps keeps its own shape, and is not copied to be padded."""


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
    def num_channels(self) -> int:
        return (self.data[0] if self.form == "list" else self.data).shape[-1]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        if self.form == "list":
            return np.array([len(sequence) for sequence in self.data])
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
        return np.split(self.rows, np.cumsum(self.lengths)[:-1])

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
                f"{what} is infinite in {self.label(channel)}, {self.locate(row)}: use NaN for a missing value"
            )

    @functools.cached_property
    def groups(self) -> list[Group]:
        """Sequences of like length together, so that a long one does not pad the rest."""
        if self.on_device or (self.form == "batch" and len(self) > 1 and self.lengths.sum() >= LARGE_BATCH):
            return [Group(np.arange(len(self)), *self.data.shape[:2])]
        groups, rest = [], np.argsort(-self.lengths, kind="stable")
        while len(rest):
            lengths = self.lengths[rest]
            steps = round_length(int(lengths[0]))
            cheap = len(rest) * steps <= 2 * lengths.sum() + 2**15
            size = len(rest) if cheap else max(1, int(np.sum(4 * lengths > lengths[0])))
            groups.append(Group(np.sort(rest[:size]), round_count(size), steps))
            rest = rest[size:]
        return groups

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
            values[:size, : lengths[0]] = self.data if origin is None else self.data - np.asarray(origin)
            return Batch(values, lengths)
        members = [shift(self.data[member], origin, dtype) for member in group.members]
        if is_traced(members):
            rows = [jnp.concatenate([x, row[len(x) :]]) for x, row in zip(members, values, strict=False)]
            return Batch(jnp.stack([*rows, *values[size:]]), lengths)
        for sequence, row in zip(members, values, strict=False):
            row[: len(sequence)] = sequence
        return Batch(values, lengths)

    def unpack(self, results: Sequence[Any]) -> Any:
        """Per-step results, one `(B, T, ...)` array for each batch, in the form that y had."""
        if self.on_device:
            return results[0][0] if self.form == "single" else results[0]
        results = [result if is_traced(result) else np.asarray(result) for result in results]
        if self.form != "list":
            return results[0][0 if self.form == "single" else slice(len(self)), : self.lengths[0]]
        unpacked = [None] * len(self)
        for group, result in zip(self.groups, results, strict=True):
            for row, member in enumerate(group.members):
                unpacked[member] = result[row, : self.lengths[member]]
        return unpacked

    def unpack_totals(self, results: Sequence[Any]) -> Any:
        """Per-sequence results, one array a batch, as `(B, ...)`; for one sequence, `(...)`."""
        if self.on_device:
            return self.unpack(results)
        xp = jnp if is_traced(results) else np
        parts = [xp.asarray(x)[: len(group.members)] for group, x in zip(self.groups, results, strict=True)]
        totals = xp.concatenate(parts)[np.argsort(np.concatenate([group.members for group in self.groups]))]
        return totals[0] if self.form == "single" else totals


def parse(y: Any, *, names: Names = None, channels: int | None = None, what: str = "y") -> Observations:
    """Read `y` in any accepted form. Values are not looked at: see `Observations.check_finite`.

    A DataFrame's columns are picked by `names`, if given. `channels` is the D that y must have.
    """
    if isinstance(y, Observations):
        parsed = y
    elif isinstance(y, list | tuple) and any(_is_sequence(item) for item in y):
        parsed = _parse_list(y, names, what)
    else:
        array, names = _numbers(y, names, what)
        if not 1 <= array.ndim <= 3:
            raise ValueError(f"{what} must have shape (T,), (T, D) or (B, T, D), not {array.shape}")
        if array.size == 0:
            raise ValueError(f"{what} is empty: its shape is {array.shape}")
        if array.ndim == 3:
            parsed = Observations(array, "batch", names)
        else:
            parsed = Observations(array.reshape(1, len(array), -1), "single", names, array.ndim == 1)
    if channels is not None and parsed.num_channels != channels:
        batch = parsed.form == "single" and parsed.num_channels > channels
        hint = f". A 2-D array is one sequence; for a batch of one channel pass {what}[..., None]"
        raise ValueError(
            f"{what} has {parsed.num_channels} columns, but the model has {channels}{hint if batch else ''}"
        )
    return parsed


def parse_like(
    observations: Observations, values: Any, what: str, *, names: Names = None, channels: int | None = None
) -> Observations:
    """Read `values` that have one row for each step of `observations`. They pack into the same batches."""
    if observations.form != "single":
        if isinstance(values, list | tuple):
            values = [np.asarray(item) if isinstance(item, list | tuple) else item for item in values]
        elif np.shape(values) == (len(observations), observations.lengths[0]):
            values = values[..., None]
    elif isinstance(values, list | tuple):
        values = np.asarray(values)
    parsed = parse(values, names=names, what=what)
    if not np.array_equal(parsed.lengths, observations.lengths):
        found, expected = (np.array2string(x.lengths, threshold=6) for x in (parsed, observations))
        raise ValueError(f"{what} must have a row for each step of y: lengths {expected}, not {found}")
    if channels is not None and parsed.num_channels != channels:
        raise ValueError(f"{what} has {parsed.num_channels} columns, but must have {channels}")
    if observations.on_device:
        data = jnp.stack(parsed.data) if parsed.form == "list" else parsed.data
        parsed = dataclasses.replace(parsed, data=data, form=observations.form)
    elif not is_traced(parsed.data):
        parsed = parsed.host()
    else:
        parsed = dataclasses.replace(parsed, data=list(parsed.data), form="list")
    vars(parsed)["groups"] = observations.groups
    return parsed


def choose_origin(rows: np.ndarray) -> Origin:
    """For each column of `(N, D)` float64 rows, an offset to remove before the cast to float32.

    It is 0 unless the median is over a thousand spreads from zero, and None if it is 0 throughout.
    """
    origin = []
    for column in rows[:: max(1, len(rows) // 100_000)].T:
        values = np.unique(column[np.isfinite(column)])
        low, middle, high = (
            np.quantile(values, [0.25, 0.5, 0.75], method="nearest") if len(values) else [0] * 3
        )
        origin.append(float(middle) if abs(middle) > 1e3 * (high - low) else 0.0)
    return tuple(origin) if any(origin) else None


def shift(values: Any, origin: Any, dtype: Any) -> Any:
    """`values - origin` as `dtype`, subtracted before any digits are lost."""
    if origin is None:
        return values.astype(dtype, copy=False)
    origin = np.asarray(origin, np.float64)
    if not isinstance(values, jax.Array):
        return (values - origin).astype(dtype)
    high = origin.astype(dtype)
    return (
        jax.lax.optimization_barrier(values.astype(dtype) - high[None]) - (origin - high).astype(dtype)[None]
    )


def unshift(values: Any, origin: Origin) -> Any:
    """`values + origin`; in float64 on the host."""
    return values if origin is None else values + np.reshape(origin, (1,) * (values.ndim - 1) + (-1,))


def split_steps(tree: Any, size: int) -> Any:
    """Arrays `(B, T, ...)` as blocks `(N, B, size, ...)`, padded with zeros. B is left whole."""

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, tree)


def join_steps(blocks: jax.Array, length: int) -> jax.Array:
    """The inverse of `split_steps`."""
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, *blocks.shape[3:])[:, :length]


def round_length(length: int) -> int:
    """The padded length: one of a few sizes, each a little above a round number, and closer when long."""
    short = (16, 128, 384, 640, 1280)
    medium = (size * scale for scale in (1, 10) for size in (2560, 3840, 5760, 8640, 12800, 17600))
    sizes = (2080, 2560, 3200, 4160, 5280, 6400, 8320, 10560, 12800, 16640)
    long = (size * 10**power for power in itertools.count(2) for size in sizes)
    return next(size for size in itertools.chain(short, medium, long) if size >= length)


def round_count(count: int) -> int:
    """The padded number of sequences: 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = 1 << (count - 1).bit_length()
    return 3 * power // 4 if count <= 3 * power // 4 else power


def is_traced(tree: Any) -> bool:
    """Whether any array in `tree` is being traced by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _parse_list(items: Sequence[Any], names: Names, what: str) -> Observations:
    if all(isinstance(item, list | tuple) for item in items) and len({len(item) for item in items}) == 1:
        raise ValueError(
            f"{what} is a list of equally long lists, which is ambiguous: pass np.array({what}) for one "
            f"sequence with a column for each channel, or [np.array(s) for s in {what}] for several sequences"
        )
    sequences: list[Any] = []
    for number, item in enumerate(items):
        where = f"sequence {number} of {what}"
        array, names = _numbers(item, names, where)
        if array.ndim not in (1, 2) or array.size == 0:
            raise ValueError(f"{where} must have shape (T,) or (T, D) and not be empty, but is {array.shape}")
        array = array if isinstance(array, jax.core.Tracer) else np.asarray(array)
        sequences.append(array.reshape(len(array), -1))
        if sequences[-1].shape[1] != sequences[0].shape[1]:
            raise ValueError(
                f"{where} has {sequences[-1].shape[1]} columns, but the first has {sequences[0].shape[1]}"
            )
    return Observations(sequences, "list", names, all(np.ndim(item) == 1 for item in items))


def _numbers(y: Any, names: Names, what: str) -> tuple[Any, Names]:
    """`y` as an array of real numbers, and the names of its columns."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(y, pandas.DataFrame):
        return _frame(y, names, what)
    if pandas and isinstance(y, pandas.Series):
        return _column(y, what), names or (y.name,) if isinstance(y.name, str) else names
    array: Any = y if isinstance(y, jax.Array | np.ndarray) else np.asarray(y)
    if array.dtype.kind == "O" and not any(isinstance(item, str | bytes) for item in array.flat):
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError):
            raise TypeError(f"{what} must be an array of numbers, not {type(y).__name__}") from None
    if array.dtype.kind not in "fiub" and array.dtype != jnp.bfloat16:
        held = "text" if array.dtype.kind in "OUST" else f"values of type {array.dtype}"
        raise TypeError(f"{what} holds {held}: convert it to real numbers (categories to codes 0, 1, ...)")
    if isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(np.float64), np.nan)
    return (np.asarray(array) if isinstance(array, np.matrix) else array), names


def _frame(frame: Any, names: Names, what: str) -> tuple[np.ndarray, Names]:
    labels = [str(label) for label in frame.columns]
    if labels == [str(position) for position in range(len(labels))] and not set(names or ()) & set(labels):
        wanted: Sequence[str] = labels  # pandas' default labels are positions, not names
    else:
        wanted = names = names or tuple(labels)
    for name in wanted:
        if labels.count(name) != 1:
            problem = "more than one column" if name in labels else "no column"
            raise ValueError(f"{what} has {problem} named {name!r}: it has {labels} and needs {list(wanted)}")
    columns = [_column(frame.iloc[:, labels.index(name)], f"column {name!r} of {what}") for name in wanted]
    return np.stack(columns, axis=-1) if columns else np.empty(frame.shape), names


def _column(series: Any, what: str) -> np.ndarray:
    plain = isinstance(series.dtype, np.dtype) and series.dtype.kind != "O"
    values = series.to_numpy() if plain else series.astype(object).to_numpy(na_value=np.nan)
    return _numbers(values, None, what)[0]
