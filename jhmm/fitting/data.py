"""The data of a fit: checked, sampled, and cut into pieces when it should not all be in memory."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jhmm.datasets import release
from jhmm.fitting.objective import Batch
from jhmm.inference.batching import batch_axes
from jhmm.observations import Names, Observations, is_traced, parse, parse_like
from jhmm.threads import on_threads
from jhmm.transitions import Regression

PIECE = 1_280_000  # steps times channels in memory at a time
WINDOW = 384
BRIEF = 100_000  # steps, up to which there is room for several runs at once
THREADS = 4  # any more would wait for the interpreter
T = TypeVar("T")


class Span(NamedTuple):
    sequence: int
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Part:
    """Sequences with their known states and covariates. `spans` say where they lie in a larger part."""

    y: Observations
    known: Observations | None = None
    covariates: Observations | None = None
    spans: list[Span] | None = None

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The known states end to end, and -1 elsewhere; empty if none were given."""
        return np.zeros(0, int) if self.known is None else self.known.rows[:, 0].astype(int)

    @property
    def continues(self) -> bool:
        """Whether this is one of `pieces` that begins with the last step of the piece before."""
        return bool(self.spans and self.spans[0].start)

    def cut(self, spans: list[Span]) -> "Part":
        def take(whole: Observations | None) -> Any:
            if whole is None:
                return None
            copies = [np.array(whole.data[b][i:j]) for b, i, j in spans]
            for b in {span.sequence for span in spans} if whole.form == "list" else [0]:
                release(whole.data[b])
            return Observations(copies, "list", whole.names)

        return Part(take(self.y), take(self.known), take(self.covariates), spans)

    def windows(self, length: int) -> list[Span]:
        lengths = self.y.lengths.tolist()
        return [Span(b, i, min(i + length, n)) for b, n in enumerate(lengths) for i in range(0, n, length)]

    def pieces(self, limit: int) -> Iterator["Part"]:
        """Parts of at most `limit` steps. A long sequence goes alone, in pieces that overlap by a step."""
        spans: list[Span] = []
        steps = 0
        for b, length in enumerate(self.y.lengths.tolist()):
            if length > limit:
                yield from (
                    self.cut([Span(b, i, min(i + limit, length))]) for i in range(0, length - 1, limit - 1)
                )
                continue
            if steps + length > limit:
                yield self.cut(spans)
                spans, steps = [], 0
            spans.append(Span(b, 0, length))
            steps += length
        if spans:
            yield self.cut(spans)

    def batches(
        self, encode: Callable[[Observations], list[Any]], regression: Regression | None
    ) -> list[Batch]:
        """`encode` gives the values and lengths of each batch."""
        packed = encode(self.y)
        nothing = [None] * len(packed)
        known = self.known and [batch.values[..., 0] for batch in self.known.pack(fill=-1, dtype=np.int16)]
        covariates = regression and self.covariates and regression.pack(self.covariates)
        return [
            Batch(*pair, *rest)
            for pair, *rest in zip(packed, known or nothing, covariates or nothing, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class Data:
    """One part or, for data that is read afresh at each pass, a way to get at many."""

    parts: Callable[[], Iterable[Part]]
    streamed: bool = False
    sharding: NamedSharding | None = None

    @classmethod
    def read(
        cls,
        y: Any,
        states: Any,
        covariates: Any,
        *,
        names: Names = None,
        channels: int | None = None,
        regression: Regression | None = None,
    ) -> "Data":
        """Parse the arguments of `fit` or `refine`."""
        if isinstance(y, Iterator):
            raise TypeError(
                "y can be read only once, but EM makes many passes: give a function that returns it"
            )
        if callable(y) or _is_collection(y):
            if states is not None or covariates is not None:
                raise ValueError("states= and covariates= need y as an array or a list, not as an iterable")
            items = y if callable(y) else lambda: y
            first = next(iter(items()), None)
            first = parse([] if first is None else first, names=names, channels=channels)
            read = functools.partial(parse, names=first.names, channels=first.num_channels)
            return cls(lambda: (Part(read(item).host()) for item in items()), streamed=True)

        observations = parse(_gather(y), names=names, channels=channels)
        if is_traced(observations.data):
            raise TypeError("fitting needs concrete data: under jit or grad, optimise model.unconstrained()")
        observations = observations.host()
        if states is not None:
            states = parse_like(observations, _gather(states), "states", channels=1)
        if regression is not None:
            covariates = regression.parse(observations, _gather(covariates))
        elif covariates is not None:
            covariates = parse_like(observations, _gather(covariates), "covariates")
        arrays = y if isinstance(y, list | tuple) else [y]
        mapped = any(isinstance(array, np.memmap) for array in arrays)
        large = observations.lengths.sum() * observations.num_channels > PIECE
        return cls.of(Part(observations, states, covariates), mapped and large, _sharding(y))

    @classmethod
    def of(cls, part: Part, streamed: bool = False, sharding: NamedSharding | None = None) -> "Data":
        return cls(lambda: [part], streamed, sharding)

    @functools.cached_property
    def first(self) -> Part:
        return next(iter(self.parts()))

    @functools.cached_property
    def steps(self) -> int:
        return sum(int(part.y.lengths.sum()) for part in self.parts())

    def pieces(self, width: int = 1) -> Iterator[Part]:
        """All the data, a bounded amount at a time, for work that holds `width` numbers for each step."""
        limit = max(WINDOW, PIECE // max(self.first.y.num_channels, width // 8))
        for part in self.parts():
            yield from part.pieces(limit) if part.y.lengths.sum() > limit else [part]

    def survey(
        self,
        limit: int,
        check: Callable[[np.ndarray, Callable[[int], str]], None],
        categorical: Iterable[int] = (),
    ) -> tuple[np.ndarray, int]:
        """Check every value. Gives about `limit` rows, extremes and categories included, and the count."""
        stride, samples, seen = -(-self.steps // max(limit, 1)), [], 0
        rng, categorical = np.random.default_rng(0), list(categorical)
        for piece in self.pieces():
            rows, locate = piece.y.rows, functools.partial(_locate, piece, self.first.y.form == "single")
            if np.isinf(rows).any():
                row, d = np.argwhere(np.isinf(rows))[0]
                raise ValueError(
                    f"y is infinite in {piece.y.label(d)}, {locate(row)}: use NaN for a missing value"
                )
            check(rows, locate)
            missing = np.isnan(rows)
            seen += int(np.count_nonzero(~missing[int(piece.continues) :].all(axis=1)))
            if not limit:
                rows = rows[:0].copy()
            elif stride > 1:
                chosen = [rng.choice(len(rows), -(-len(rows) // stride), replace=False)]
                chosen += [np.where(missing, -np.inf, sign * rows).argmax(axis=0) for sign in (1, -1)]
                chosen += [np.unique(rows[:, d], return_index=True)[1] for d in categorical]
                rows = rows[np.unique(np.concatenate(chosen))]
            samples.append(rows)
        return np.concatenate(samples), seen

    def sample(self, limit: int) -> "Data":
        """Windows spread over the data, of about `limit` steps in all, unless it is not much longer."""
        if self.steps <= 1.6 * limit and not self.streamed:
            return self
        share, owed, parts = min(1.0, limit / self.steps), 0.5, []
        for part in self.parts():
            spans = part.windows(WINDOW)
            spans = [
                span for span in spans if span.start == 0 or span.stop - span.start == WINDOW or share == 1
            ]
            odds = np.full(len(spans), share)
            if part.known is not None:  # labels may be rare, and they fix the numbering
                labelled = np.array([(part.known.data[b][i:j] >= 0).any() for b, i, j in spans])
                odds = np.minimum(1, odds / 2 + labelled * odds.sum() / 2 / max(1, labelled.sum()))
            totals = np.floor(np.r_[owed, owed + odds.cumsum()])
            owed = (owed + odds.sum()) % 1
            if chosen := [span for span, taken in zip(spans, np.diff(totals), strict=True) if taken]:
                parts.append(part.cut(chosen))
        return Data.of(parts[0] if len(parts) == 1 else _concatenate(parts))

    def labelled(self) -> "Data":
        """The same steps, with the values of those whose state is unknown taken as missing."""
        part = self.first
        values = np.split(
            np.where(part.labels[:, None] >= 0, part.y.rows, np.nan), part.y.lengths.cumsum()[:-1]
        )
        return Data.of(
            dataclasses.replace(part, y=Observations(values, "list", part.y.names)),
            self.streamed,
            self.sharding,
        )

    def unlabelled(self) -> "Data":
        """The same steps with every state unknown, in arrays of the same shapes."""
        known: Any = self.first.known
        unknown = dataclasses.replace(known, data=jax.tree.map(lambda x: np.full(x.shape, -1.0), known.data))
        return Data.of(dataclasses.replace(self.first, known=unknown), self.streamed, self.sharding)

    def in_memory(self) -> "Data":
        parts = list(self.parts())
        return Data.of(parts[0] if len(parts) == 1 else _concatenate(parts), sharding=self.sharding)

    def each(self, work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """`map` for work on this data, on several cores unless it is long or its devices keep in step."""
        alone = self.streamed or self.sharding is not None or self.steps > BRIEF
        return on_threads(work, items, 1 if alone else THREADS)

    def place(self, batch: Batch) -> Batch:
        """`batch` on the devices, its sequences spread over them as those of y were."""
        if self.sharding is None:
            return jax.device_put(batch)
        sharding, extra = self.sharding, -len(batch.lengths) % self.sharding.mesh.size

        def put(array: np.ndarray) -> jax.Array:
            array = np.concatenate([array, array[-1:].repeat(extra, axis=0)])
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        lengths = np.r_[batch.lengths, np.zeros(extra, batch.lengths.dtype)]
        placed = jax.tree.map(put, batch._replace(lengths=None))
        return placed._replace(
            lengths=jax.make_array_from_callback(lengths.shape, sharding, lengths.__getitem__)
        )


def _is_collection(y: Any) -> bool:
    """Whether `y` is an iterable of batches, and not one of the forms of observations."""
    ordinary = list | tuple | range | str | bytes | Mapping | set | Observations
    return isinstance(y, Iterable) and not isinstance(y, ordinary) and not hasattr(y, "__array__")


def _gather(array: Any) -> Any:
    if isinstance(array, jax.Array) and not is_traced(array) and not array.is_fully_addressable:
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(array, tiled=True)
    return array


def _sharding(y: Any) -> NamedSharding | None:
    if not (isinstance(y, jax.Array) and y.ndim == 3 and batch_axes(y)[1]):
        return None
    devices = np.array(sorted(y.sharding.device_set, key=operator.attrgetter("id")))
    automatic = Mesh(devices, ("sequences",), axis_types=(jax.sharding.AxisType.Auto,))
    return NamedSharding(automatic, PartitionSpec("sequences"))


def _concatenate(parts: list[Part]) -> Part:
    return Part(
        Observations([np.asarray(y) for part in parts for y in part.y.data], "list", parts[0].y.names)
    )


def _locate(piece: Part, single: bool, row: int) -> str:
    if piece.spans is None:
        return piece.y.locate(row)
    ends = piece.y.lengths.cumsum()
    index = int(np.searchsorted(ends, row, side="right"))
    sequence, _, stop = piece.spans[index]
    return f"row {stop + row - ends[index]}" + ("" if single else f" of sequence {sequence}")
