"""What the channels are, whatever the state: kind, support, point masses and rounding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jhmm.emissions.arrays import namespace, to_host
from jhmm.emissions.base import pytree
from jhmm.emissions.coordinate import Coordinate, stack, wide

KINDS = ("real", "positive", "circular", "count", "categorical", "gaussian")
UNBOUNDED = 1e38
MAX_CATEGORIES = 1000
COMMON = 0.1  # a value that fills more of the rows gets a mass of its own


class Kind(NamedTuple):
    """A channel's kind as the user declared it (None for a guess), and its support."""

    name: str | None
    low: float = -np.inf
    high: float = np.inf


@pytree
class Channels:
    """D channels. Each has point masses at `atoms (D, A)` and a remainder with a density.

    `prior (D, A + 1)` counts imaginary observations of each atom and of the remainder; 0 marks an unused
    slot. Where `step (D,)` is positive the remainder is rounded to `anchor + step * n`. A share
    `contamination` of it follows the slope of `background` in every state, which bounds the pull of a wild
    value.
    """

    atoms: Any
    prior: Any
    step: Any
    anchor: Any
    support: Any
    background: Coordinate
    contamination: Any
    kinds: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    declared: tuple[bool, ...] = dataclasses.field(metadata={"static": True})

    @property
    def periodic(self) -> tuple[bool, ...]:
        return tuple(kind == "circular" for kind in self.kinds)

    @property
    def gaussian(self) -> bool:
        """Whether every channel is declared so."""
        return set(self.kinds) == {"gaussian"}

    @property
    def coupled(self) -> tuple[int, ...]:
        """The channels that the copula joins."""
        joined = [
            d for d, kind in enumerate(self.kinds) if kind in ("real", "positive", "bounded", "gaussian")
        ]
        return tuple(joined) if len(joined) > 1 else ()

    def wrap(self, y: Any) -> Any:
        """`y (..., D)` with its angles in [-pi, pi]."""
        if not any(self.periodic):
            return y
        xp = namespace(y)
        return xp.where(np.array(self.periodic) & (abs(y) > np.pi), (y + np.pi) % (2 * np.pi) - np.pi, y)

    def slot(self, y: Any) -> Any:
        """The atom that each of `y (..., D)` equals, or A for the remainder."""
        xp, size = namespace(self, y), self.atoms.shape[-1]
        rounding = 2 * np.finfo(jax.dtypes.canonicalize_dtype(float)).eps
        equal = (abs(y[..., None] - self.atoms) <= rounding * abs(self.atoms)) & (self.prior[:, :-1] > 0)
        return xp.where(equal, np.arange(size, dtype="int32"), size).min(axis=-1)

    def bounds(self, d: int) -> tuple[float, float]:
        """The interval that channel d's density is confined to."""
        low, high = np.where(abs(self.support[d]) > UNBOUNDED / 2, [-np.inf, np.inf], self.support[d])
        return _bounds(self.kinds[d], low, high, self.anchor[d])

    def describe(self, d: int, origin: float = 0.0) -> str:
        """Channel d in words."""

        def number(value: float) -> str:
            return f"{float(f'{value:.7g}') + origin:.12g}"

        host, kind = to_host(self), self.kinds[d]
        atoms = [number(atom) for atom in host.atoms[d, host.prior[d, :-1] > 0]]
        words = {
            "bounded": f"bounded in [{', '.join(map(number, host.bounds(d)))}]",
            "lattice": f"real, in steps of {host.step[d]:g}",
            "categorical": f"categorical, {len(atoms)} values",
        }.get(kind, kind)
        if atoms and kind != "categorical":
            words += f", with a mass at {' and '.join(atoms)}"
        return words if self.declared[d] else f"{words} (guessed)"

    def check(self, y: np.ndarray, label: Callable[[int], str], locate: Callable[[int], str]) -> None:
        """Raise at the first value of `y (T, D)` outside a declared support."""
        host = jax.tree.map(np.asarray, self)
        for d in np.flatnonzero(self.declared):
            categories = host.atoms[d, host.prior[d, :-1] > 0] if self.kinds[d] == "categorical" else None
            check_support(y[:, d], Kind(self.kinds[d], *host.support[d]), label(int(d)), locate, categories)


def parse_kinds(channels: Any, size: int) -> list[Kind]:
    """The `channels` argument of `fit` as one entry for each of `size` columns."""

    def is_interval(entry: Any) -> bool:
        pair = isinstance(entry, tuple | list | np.ndarray) and len(entry) == 2
        return pair and all(isinstance(end, int | float | np.number) for end in entry)

    def one(entry: Any) -> Kind:
        if is_interval(entry):
            if not entry[0] < entry[1]:
                raise ValueError(f"a bounded channel needs low < high, not {tuple(entry)}")
            return Kind("bounded", float(entry[0]), float(entry[1]))
        if entry is not None and not (isinstance(entry, str) and entry in KINDS):
            raise ValueError(
                f"unknown channel kind {entry!r}: use one of {', '.join(KINDS)}, (low, high) or None"
            )
        return Kind(entry, 0.0) if entry in ("positive", "count") else Kind(entry)

    if not isinstance(channels, tuple | list | np.ndarray) or is_interval(channels):
        channels = [channels]
    if len(channels) not in (1, size):
        raise ValueError(
            f"channels has {len(channels)} entries, but y has {size} columns: give one each, or one for all"
        )
    return [one(entry) for entry in channels] * (size // len(channels))


def check_support(
    column: np.ndarray, kind: Kind, label: str, locate: Callable[[int], str], categories: Any = None
) -> None:
    """Raise at the first value of `column` that a channel of this kind cannot hold."""
    dtype = np.result_type(kind.low)
    rounded = column.astype(dtype)
    bad, need = (rounded < kind.low) | (rounded > kind.high), f"must lie in [{kind.low:g}, {kind.high:g}]"
    if kind.name == "positive":
        need = "must not be negative"
    elif kind.name == "circular":
        bad, need = abs(column) > 2 * np.pi + 1e-3, "must be in radians, between -2 pi and 2 pi"
    elif categories is not None:
        bad = ~np.isin(rounded, categories) & ~np.isnan(column)
        need = (
            f"must be among those seen in training, {np.array2string(categories.astype(int), threshold=12)}"
        )
    elif kind.name == "count":
        bad, need = bad | (column % 1 > 0), "must be whole numbers from 0 up"
    elif kind.name == "categorical":
        bad, need = (
            (column % 1 > 0) | (abs(column) > 1e6),
            "must be whole numbers, such as codes 0, 1, ..., up to a million",
        )
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(f"{label} is {column[row]:g} in {locate(row)}, but {kind.name} values {need}")


def find_channels(rows: np.ndarray, kinds: Sequence[Kind], size: float, *, atoms: bool = True) -> Channels:
    """Describe a sample `rows (N, D)` of `size` observations. `kinds` are in the same units."""
    found = [
        _examine(column[~np.isnan(column)], kind, atoms) for column, kind in zip(rows.T, kinds, strict=True)
    ]
    names, masses, steps, anchors, backgrounds = zip(*found, strict=True)
    slots = max(4, -(-max(map(len, masses)) // 4) * 4)
    positions, prior = np.zeros((len(kinds), slots)), np.zeros((len(kinds), slots + 1))
    for d, values in enumerate(masses):
        positions[d, : len(values)], prior[d, : len(values)] = values, 0.1
        prior[d, -1] = 0.1 if names[d] != "categorical" else 0 if kinds[d].name else 1e-6
    support = np.clip([kind[1:] for kind in kinds], -UNBOUNDED, UNBOUNDED)
    declared = tuple(kind.name is not None for kind in kinds)
    contamination = np.array(0.1 / max(size, 10))
    arrays = positions, prior, np.array(steps), np.array(anchors), support
    return Channels(*arrays, stack(backgrounds), contamination, names, declared)


def lattice_step(distinct: np.ndarray) -> float:
    """The step of the regular grid that sorted `distinct` values lie on, or 0 if there is none."""
    if len(distinct) < 2:
        return 0.0
    span, step = distinct[-1] - distinct[0], np.diff(distinct).min()
    if span > 1e5 * step:
        return 0.0
    step = span / np.round(np.diff(distinct) / step).sum()
    position = (distinct - distinct[0]) / step
    return float(step) if np.abs(position - np.round(position)).max() < 0.02 else 0.0


def bulk(values: np.ndarray) -> np.ndarray:
    """Sorted `values` without the few at either end that lie further out than twice the others' range."""
    most = min(3, len(values) // 20)
    span = values[-1 - most] - values[most]
    if not span > 0:
        return values
    below = np.flatnonzero(np.diff(values[: most + 1]) > 2 * span)
    above = np.flatnonzero(-np.diff(values[: -most - 2 : -1]) > 2 * span)
    return values[below.max(initial=-1) + 1 : len(values) - 1 - above.max(initial=-1)]


def untie(values: np.ndarray, step: float, bounds: tuple[float, float]) -> np.ndarray:
    """The sorted bulk of `values`, with equal ones spread evenly over the interval they were rounded from."""
    distinct, counts = np.unique(bulk(np.sort(values)), return_counts=True)
    if len(distinct) == 1:
        counts, widths = counts + 1, np.array([step or abs(distinct[0]) or 1.0])
    else:
        gaps = np.diff(distinct)
        widths = np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]])
        widths = np.full_like(widths, step) if step else widths
    low, high = np.clip([distinct - widths / 2, distinct + widths / 2], *bounds)
    within = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts) + 0.5) / np.repeat(
        counts, counts
    )
    return np.repeat(low, counts) + within * np.repeat(high - low, counts)


def _bounds(name: str, low: float, high: float, anchor: float) -> tuple[float, float]:
    if name == "circular":
        return -np.pi, np.pi
    return (anchor - 0.5, np.inf) if name == "count" else (low, high)


def _examine(
    values: np.ndarray, kind: Kind, find_atoms: bool
) -> tuple[str, np.ndarray, float, float, Coordinate]:
    """One channel's kind, atoms, step, anchor and background."""
    if kind.name == "circular":
        values = np.where(abs(values) > np.pi, (values + np.pi) % (2 * np.pi) - np.pi, values)
    distinct, counts = np.unique(values, return_counts=True)
    step = lattice_step(np.unique(bulk(np.sort(values)))) if len(distinct) < len(values) else 0.0
    special = _stands_out(counts, step > 0, edges=kind.name != "circular") & find_atoms
    name = kind.name or _guess(distinct, counts, special, step)
    if name == "categorical":
        if len(distinct) > MAX_CATEGORIES:
            raise ValueError(
                f"a categorical channel has {len(distinct)} values; the limit is {MAX_CATEGORIES}"
            )
        return name, distinct, 0.0, 0.0, wide(untie(values, 0.0, (-np.inf, np.inf)), (-np.inf, np.inf))
    grids = {"count": (1.0, 0.0), "lattice": (step, distinct[counts.argmax()])}
    step, anchor = grids.get(name, (0.0, 0.0))
    atoms = distinct[special & (not step) & (name != "gaussian")]
    rest = values[~np.isin(values, atoms)]
    bounds = _bounds(name, kind.low, kind.high, anchor)
    return name, atoms, step, anchor, wide(untie(rest if len(rest) else values, step, bounds), bounds)


def _stands_out(counts: np.ndarray, rounded: bool, edges: bool) -> np.ndarray:
    """Which distinct values are common, or repeat at an edge, by more than rounding explains."""
    window = np.array([1, 1, 0, 1, 1])
    sums, sizes = (np.convolve(x, window)[2:-2] for x in (counts, np.ones_like(counts)))
    around = sums / np.maximum(sizes, 1)
    common = (counts > max(COMMON * counts.sum(), 1)) & ((counts > 2.5 * around) | (not rounded))
    untied = len(counts) > 0.9 * np.minimum(counts, 2).sum()
    repeated = counts > np.where(untied & (around == 1), 1, 2 * around + 3 * np.sqrt(around))
    repeated[1:-1] = False
    return common | (repeated & edges)


def _guess(distinct: np.ndarray, counts: np.ndarray, special: np.ndarray, step: float) -> str:
    if len(distinct) <= min(8, counts.sum() / 4):
        return "categorical"
    whole = step == 1 and not (distinct % 1).any()
    if whole and len(distinct) <= 64 and 0 <= distinct[0] <= len(distinct):
        return "count"
    coarse = step > 0 and counts[~special].max(initial=0) > max(COMMON * counts.sum(), 4)
    return "lattice" if coarse else "real"
