"""Run one of the array functions on a data set: whole if it is small, and otherwise in bounded memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jhmm import decoding
from jhmm.datasets import Dataset, release
from jhmm.decoding import Boundary, Steps
from jhmm.observations import Observations, is_traced, round_length

WHOLE = 2**25
"""Host data with more steps x states x channels than this is handled a piece at a time."""
BLOCK = 2**21
"""The steps x states x channels of such a piece."""


def run(job: str, data: Dataset, *, key: Any = None, out: Any = None) -> tuple[Any, Any]:
    """The per-step results and the totals of `decoding.run`, in the form that y had."""
    if out is None and data.y.lengths.sum() * _width(data) <= WHOLE:
        return _whole(job, data, key)
    if not (data.y.on_device or is_traced((data.chain, key, data.arrays))):
        return _in_pieces(job, data, key, out)
    if out is not None:
        raise ValueError("out= needs NumPy or memory-mapped observations, outside JAX transformations")
    return _whole(job, data, key)


def _width(data: Dataset) -> int:
    size = data.chain.size
    return size * max(data.y.num_channels, 1 if data.x is None else size)


def _fold(key: Any, number: int) -> Any:
    return None if key is None else jax.random.fold_in(key, number)


def _whole(job: str, data: Dataset, key: Any) -> tuple[Any, Any]:
    results = [decoding.run(job, data.chain, steps, _fold(key, i)) for i, steps in enumerate(data.batches())]
    steps, totals = zip(*results, strict=True)
    return (
        None if steps[0] is None else data.y.unpack(steps),
        None if totals[0] is None else data.y.unpack_totals(totals),
    )


def _in_pieces(job: str, data: Dataset, key: Any, out: Any) -> tuple[Any, Any]:
    """Short sequences some at a time, and each long one in blocks."""
    y, limit = data.y, max(16, BLOCK // _width(data))
    out = None if job == "log_likelihood" else _output(job, y, data.chain.size, out)
    targets = out[None] if out is not None and y.form == "single" else out
    totals = np.zeros(len(y), data.chain.transition.dtype)
    for number, members in enumerate(_runs(y, limit)):
        target = None if targets is None else targets[members]
        if y.lengths[members.start] > limit:
            total = _in_blocks(job, data, _fold(key, number), members, round_length(limit // 2), target)
        else:
            with _reading(data, members, slice(0, None)) as piece:
                results, total = _whole(job, piece, _fold(key, number))
            _store(target, slice(None), results)
        totals[members] = 0 if total is None else total
    return out, totals[0] if y.form == "single" else totals


def _runs(y: Observations, limit: int) -> Iterator[slice]:
    """Runs of consecutive sequences with at most `limit` steps in all, or else with one sequence."""
    first, steps = 0, 0
    for member, length in enumerate(y.lengths.tolist()):
        if member > first and steps + length > limit:
            yield slice(first, member)
            first, steps = member, 0
        steps += length
    yield slice(first, len(y))


def _in_blocks(job: str, data: Dataset, key: Any, member: slice, size: int, target: Any) -> Any:
    """One sequence, of which `decoding.in_blocks` is given a block at a time. Returns the total."""
    spans = [slice(start, start + size) for start in range(0, data.y.lengths[member.start], size)]

    def load(span: slice) -> Steps:
        with _reading(data, member, span) as piece:
            ((y, lengths, x),) = piece.batches()
            widths = (0, 0), (0, size - y.shape[1]), (0, 0)
            return Steps(np.pad(y, widths, "edge"), lengths, x if x is None else np.pad(x, widths, "edge"))

    def forward(step: Callable, carry: Any) -> tuple[Boundary, np.ndarray]:
        kept = []
        for span in spans:
            carry, result = step(carry, load(span))
            kept.append(jax.device_get(result))
        boundaries, totals = jax.tree.map(lambda *parts: np.stack(parts), *kept)
        return boundaries, totals.astype(np.float64)

    def backward(step: Callable, carry: Any, boundaries: Boundary) -> None:
        for number, span in reversed(list(enumerate(spans))):
            steps, before = load(span), Boundary(*(part[number] for part in boundaries))
            carry, results = step(carry, steps, before, number)
            _store(target, span, np.asarray(results)[:, : steps.lengths[0]])

    if job == "log_emissions":
        for span in spans:
            steps = load(span)
            _store(target, span, np.asarray(decoding.run(job, data.chain, steps)[0])[:, : steps.lengths[0]])
        return None
    start = Boundary(np.zeros((1, data.chain.size), data.chain.transition.dtype), np.zeros(1, bool))
    return decoding.in_blocks(job, data.chain, start, key, forward, backward)[1]


@contextlib.contextmanager
def _reading(data: Dataset, members: slice, steps: slice) -> Iterator[Dataset]:
    """A piece of the data, whose pages are let go afterwards."""
    piece = data.cut(members, steps)
    try:
        yield piece
    except ValueError as error:
        raise ValueError(f"{error} (counted from row {steps.start} of sequence {members.start})") from None
    for array in piece.arrays:
        release(array)


def _store(targets: Any, span: slice, results: Any) -> None:
    if isinstance(targets, list):
        for target, result in zip(targets, results, strict=True):
            target[span] = result
            release(target)
    elif targets is not None:
        targets[:, span] = results
        release(targets)


def _output(job: str, y: Observations, size: int, out: Any) -> Any:
    """`out`, checked; or new arrays for the per-step results."""
    paths = job in ("viterbi", "sample_states")
    tail, dtype = ((), np.dtype(np.int32)) if paths else ((size,), jax.dtypes.canonicalize_dtype(float))
    if y.form == "batch":
        shapes = [(*y.data.shape[:2], *tail)]
    else:
        shapes = [(length, *tail) for length in y.lengths.tolist()]
    if out is None:
        arrays = [np.empty(shape, dtype) for shape in shapes]
        return arrays if y.form == "list" else arrays[0]

    arrays = list(out) if y.form == "list" else [out]
    writable = all(
        isinstance(a, np.ndarray) and a.flags.writeable and a.dtype.kind == dtype.kind for a in arrays
    )
    if not writable or [array.shape for array in arrays] != shapes:
        kind = "a list of writable arrays, the first" if y.form == "list" else "a writable array"
        raise ValueError(f"out must be {kind} of shape {shapes[0]} and a type such as {dtype.name}")
    if np.may_share_memory(arrays[0], y.data[0]):
        raise ValueError("out must not overlap y, which is read twice")
    return arrays if y.form == "list" else out
