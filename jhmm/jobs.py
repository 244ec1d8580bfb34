"""Run a function on a data set: whole if it is small, and otherwise in pieces, on every core."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jhmm import decoding, densities, windows
from jhmm.datasets import Dataset, release
from jhmm.decoding import Boundary, Steps
from jhmm.emissions.learned import Prepared
from jhmm.observations import (
    Group,
    Observations,
    check_memory,
    is_traced,
    round_count,
    round_length,
)
from jhmm.threads import cores, on_threads

WHOLE = 2**27
"""The most steps x (states + channels) of host data that are worked on at once."""
BLOCK = 2**21
"""The same for a piece on a CPU, whose arrays then reuse memory, and for a block of a longer sequence."""
LOOKAHEAD = 2
"""Blocks whose densities are computed while an earlier one is solved."""
WORKSPACE = 3
"""The fewest numbers that solving a sequence whole takes, for each step and state or channel."""

Solver = Callable[[Steps, Group], tuple[Any, Any]]
"""From a batch and its sequences to their per-step results and totals, either of which may be None."""


def run(job: str, data: Dataset, *, key: Any = None, out: Any = None) -> tuple[Any, Any]:
    """The per-step results and the totals of `decoding.run`, in the form that y had."""

    def solve(steps: Steps, group: Group) -> tuple[Any, Any]:
        if not densities.worth_splitting(data.chain, steps):
            return decoding.run(job, data.chain, steps, _fold(key, group))
        steps = steps._replace(y=densities.log_emissions(data.chain, steps))
        if job == "log_emissions":
            return steps.y, None
        return decoding.run(job, densities.given(data.chain), steps, _fold(key, group))

    def solve_long(group: Group, target: Any) -> Any:
        return _in_blocks(job, data, _fold(key, group), group.members, target)

    def by_windows(group: Group, target: Any) -> Any:
        window = Group(group.members, 1, size)
        return windows.run(job, data, window, _threads(data, cores()), partial(_store_block, target))

    size = round_length(_room(data) // 4)
    first = by_windows if windows.margin(job, data.chain, size) else None
    paths = job in ("viterbi", "sample_states")
    tail = None if job == "log_likelihood" else () if paths else (data.chain.size,)
    dtype = np.int32 if paths else float
    return apply(solve, data, tail, dtype, given=key, out=out, solve_long=solve_long, attempt=first)


def apply(
    solve: Solver,
    data: Dataset,
    tail: tuple[int, ...] | None,
    dtype: Any = float,
    *,
    given: Any = None,
    out: Any = None,
    solve_long: Callable[[Group, Any], Any] | None = None,
    attempt: Callable[[Group, Any], Any] | None = None,
) -> tuple[Any, Any]:
    """What `solve` gives for all of the data. A step's result has shape `tail`, if there is one.

    `given` holds any other arrays that `solve` reads. `solve_long(group, target)` takes over a sequence that
    is too long for memory: it fills `target` and returns the total. `attempt` does the same for any sequence
    longer than a piece, but may give up and return None.
    """
    y, room, most = data.y, _room(data), _steps(data, WHOLE)
    # A likelihood needs no second pass over blocks, and other cores can then work on learned densities.
    longest = room if out is not None or (tail is None and type(data.chain.emissions) is Prepared) else most
    if out is None and y.lengths.sum() <= (longest if len(y) == 1 and not attempt else room):
        return _whole(solve, data)
    if y.on_device or is_traced((data.chain, given, data.arrays)):
        if out is not None:
            raise ValueError("out= needs NumPy or memory-mapped observations, outside JAX transformations")
        return _whole(solve, data)

    if solve_long is None:
        length, cure = int(y.lengths.max()), "cut it into shorter ones, or use start() and update()"
        check_memory(WORKSPACE * length * data.width, f"a sequence of {length:,} steps", cure)
    out = None if tail is None else _output(y, tail, jax.dtypes.canonicalize_dtype(dtype), out)
    targets = [out] if y.form == "single" else out
    totals = np.zeros(len(y), data.chain.transition.dtype)

    def work(piece: Group) -> None:
        for method, least in (attempt, room), (solve_long, longest):
            if method and piece.steps > least:
                total = method(piece, None if out is None else targets[piece.members[0]])
                if total is not None:
                    totals[piece.members] = total
                    return
        results, total = jax.device_get(solve(data.load(piece), piece))
        totals[piece.members] = 0 if total is None else total[: len(piece.members)]
        if out is not None:
            _store(targets, piece.members, results)

    pieces = [piece for group in y.groups for piece in _pieces(group, room)]
    threads = _threads(data, min(len(pieces), most // max(piece.size * piece.steps for piece in pieces)))
    with jax.core.eval_context():  # nothing here is traced, even inside the caller's jit
        list(on_threads(work, pieces, threads))
    return out, totals[0] if y.form == "single" else totals


def _steps(data: Dataset, numbers: int) -> int:
    return max(16, numbers // data.width)


def _room(data: Dataset) -> int:
    """The steps of a piece."""
    return _steps(data, BLOCK if jax.default_backend() == "cpu" else WHOLE // 8)


def _threads(data: Dataset, most: int) -> int:
    return most if type(data.chain.emissions) in densities.EFFORT else 1


def _fold(key: Any, group: Group) -> Any:
    return None if key is None else jax.random.fold_in(key, int(group.members[0]))


def _whole(solve: Solver, data: Dataset) -> tuple[Any, Any]:
    steps, totals = zip(*map(solve, data.batches(), data.y.groups), strict=True)
    return (
        None if steps[0] is None else data.y.unpack(steps),
        None if totals[0] is None else data.y.unpack_totals(totals),
    )


def _pieces(group: Group, room: int) -> Iterator[Group]:
    """Parts of one shape, which compile once: each has up to about `room` steps, or else one sequence."""
    count = len(group.members)
    parts = -(-count // max(room // group.steps, 1))
    size = round_count(-(-count // parts))
    return (Group(group.members[first : first + size], size, group.steps) for first in range(0, count, size))


def _in_blocks(job: str, data: Dataset, key: Any, member: np.ndarray, target: Any) -> Any:
    """One sequence, of which `decoding.in_blocks` is given a block at a time. Returns the total."""
    size = round_length(_room(data) // 2)
    starts = range(0, data.y.lengths[member[0]], size)

    def load(start: int) -> Steps:
        steps = data.load(Group(member, 1, size), start)
        return steps._replace(y=jax.block_until_ready(decoding.run("log_emissions", data.chain, steps)[0]))

    def blocks(starts: Sequence[int]) -> Iterator[Steps]:
        return on_threads(load, starts, _threads(data, LOOKAHEAD))

    def forward(step: Callable, carry: Any) -> tuple[Boundary, np.ndarray]:
        kept = []
        for steps in blocks(starts):
            carry, result = step(carry, steps)
            kept.append(jax.device_get(result))
        boundaries, totals = jax.tree.map(lambda *parts: np.stack(parts), *kept)
        return boundaries, totals.astype(np.float64)

    def backward(step: Callable, carry: Any, boundaries: Boundary) -> None:
        for number, steps in zip(reversed(range(len(starts))), blocks(starts[::-1]), strict=True):
            carry, results = step(carry, steps, Boundary(*(part[number] for part in boundaries)), number)
            _store_block(target, starts[number], results)

    if job == "log_emissions":
        for start, steps in zip(starts, blocks(starts), strict=True):
            _store_block(target, start, steps.y)
        return 0
    chain = densities.given(data.chain)
    opening = Boundary(np.zeros((1, chain.size), chain.transition.dtype), np.zeros(1, bool))
    return decoding.in_blocks(job, chain, opening, key, forward, backward)[1]


def _store_block(target: np.ndarray, start: int, results: Any) -> None:
    _store([target[start : start + results.shape[1]]], np.zeros(1, int), np.asarray(results))


def _store(targets: Any, members: np.ndarray, results: np.ndarray) -> None:
    """Write a padded batch of results to the sequences that they belong to."""
    if isinstance(targets, np.ndarray):
        targets[members[0] : members[-1] + 1] = results[: len(members), : targets.shape[1]]
        release(targets)
        return
    chosen = [targets[member] for member in members.tolist()]
    for target, result in zip(chosen, results, strict=False):
        target[:] = result[: len(target)]
    release(*chosen)


def _output(y: Observations, tail: tuple[int, ...], dtype: np.dtype, out: Any) -> Any:
    """`out`, checked; or new arrays for the per-step results."""
    if out is None:
        shape = int(y.lengths.sum()), *tail
        check_memory(math.prod(shape), "the result", "pass an iterator of batches, or a memory map as out=")
        return y.from_rows(np.empty(shape, dtype))
    steps = [y.data.shape[:2]] if y.form == "batch" else y.lengths[:, None].tolist()
    arrays, shapes = list(out) if y.form == "list" else [out], [(*each, *tail) for each in steps]
    writable = all(
        isinstance(a, np.ndarray) and a.flags.writeable and a.dtype.kind == dtype.kind for a in arrays
    )
    if not writable or [array.shape for array in arrays] != shapes:
        kind = "a list of writable arrays, the first" if y.form == "list" else "a writable array"
        raise ValueError(f"out must be {kind} of shape {shapes[0]} and a type such as {dtype.name}")
    if np.may_share_memory(arrays[0], y.data[0]):
        raise ValueError("out must not overlap y, which is read twice")
    return arrays if y.form == "list" else out
