"""Choose the plan for a batch on each kind of processor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jhmm.inference.plans import Plan
from jhmm.inference.semirings import UNROLLED, MaxPlus, Scaled, Semiring

SCHEDULES = ("tiled", "parallel", "sequential")
_ROOM = 1 << 18  # numbers that even the tile of a small input may hold
_BYTES = 1 << 22  # in a tile. A sweep holds about six, and past 32 MB they would be fresh pages at each call
_DEVICE_ROOM = 1 << 27  # numbers in a tile on a GPU, whose products take several times as much


def on_platform(
    function: Callable[[str, Any], Any], argument: Any, schedule: str | None, pick: Callable
) -> Any:
    """Call `function(schedule, argument)` with the schedule of the platform, unless one is forced."""
    if schedule:
        return function(schedule, argument)
    return pick(argument, cpu=partial(function, "tiled"), default=partial(function, "parallel"))


def plan(
    schedule: str,
    shape: tuple[int, ...],
    ring: Semiring,
    itemsize: int,
    *,
    forgets: bool = False,
    one_way: bool = False,
    plain: bool = False,
) -> Plan:
    """The plan for log emissions of a given shape, whose numbers take `itemsize` bytes.

    `one_way` says that no backward pass follows. A `plain` plan is one unhinted tile, for JAX to transpose.
    """
    batch, length, states = shape
    steps = max(length - 1, 1)
    whole = Plan(batch, 1, steps, lanes_last=states <= UNROLLED)
    if schedule == "parallel":
        return _parallel(whole, states, ring, 1 << 62 if plain else _DEVICE_ROOM)
    if schedule == "sequential":
        return whole
    tiled = _tiled(batch, steps, states, ring, _BYTES // itemsize, forgets, one_way)
    return replace(whole, chunks=tiled.chunks, steps=-(-steps // tiled.chunks)) if plain else tiled


def _tiled(
    batch: int, steps: int, states: int, ring: Semiring, most: int, forgets: bool, one_way: bool
) -> Plan:
    """For a CPU: tiles that stay in its caches, with enough lanes to fill its vectors.

    One core sweeps a tile, and XLA shares its copies, transposes and exponentials between all of them.
    """
    # A tile may be a whole sequence, which spares a second forward pass, but not most of a large input.
    share = batch * steps * states // (1 if isinstance(ring, MaxPlus) else 3)
    lanes, multiple = _lanes(states, ring)

    def whole(sequences: int, least: int = _ROOM) -> bool:
        return sequences * steps * states <= min(max(share, least), most)

    def tile(sequences: int, chunks: int, shortest: int = 1) -> Plan:
        run, least = -(-steps // chunks), _ROOM if chunks == 1 else _ROOM // 4
        if not whole(sequences, least):
            room = min(max(share, least), most // 2)
            run = _even(run, max(room // (sequences * chunks * states), shortest))
        last = multiple > 0 and sequences * chunks % multiple == 0
        return Plan(sequences, chunks, run, last, hinted=True, one_kernel=states <= UNROLLED)

    if batch < 8 or (batch < 32 and steps >= 4096):  # too few sequences to fill the lanes
        chunks = min(lanes, 64 if steps >= 16384 else 32 if steps >= 4096 else 16)
        long = steps >= 2048 or (states > 4 and steps >= 512 and batch * steps * states >= 8192)
        if forgets and long and states > _multiplied(steps, ring, one_way):
            chunks = min(chunks, 8) if steps < 2048 else chunks
            chunked = tile(1, chunks, shortest=min(max(share // (chunks * states), 256), 1024))
            return replace(chunked, warm_up=max(chunked.steps // 8, 32))
        few = (forgets and long) or batch * states <= (8 if forgets else 32)
        if few and steps >= 128 and states <= (8 if isinstance(ring, Scaled) else 6):
            return tile(1, chunks)

    def cost(width: int) -> int:
        return -(-batch // width) * (width + 24) * (2 if one_way or whole(width) else 3)

    # Other widths waste vector lanes. The batch's own wastes less than a strip that overlaps another.
    widths = [n for n in (128, 64, 32, 16, 8) if n <= min(lanes, batch)]
    if batch < 8 or (batch < lanes and (states > UNROLLED or one_way or whole(batch) or not whole(8))):
        widths.append(batch)
    return tile(min(widths, key=cost), 1)


def _multiplied(steps: int, ring: Semiring, one_way: bool) -> int:
    """Up to how many states products cost little more than forgetting, which a sticky chain is slow at."""
    if steps >= 1 << 14:
        return 4 if steps < 1 << 17 else 2
    return 8 if isinstance(ring, Scaled) and not one_way else 6


def _lanes(states: int, ring: Semiring) -> tuple[int, int]:
    """The most lanes of a CPU's tile, and whose multiples vectorise better than the states do, or 0."""
    if states <= UNROLLED:
        return 128 if states <= 4 else 64, 1
    if states % 32 and isinstance(ring, MaxPlus):  # XLA vectorises long rows in whole blocks of 32
        return 8, 8
    return 64, 32 if states < 64 and isinstance(ring, Scaled) else 0


def _parallel(whole: Plan, states: int, ring: Semiring, room: int) -> Plan:
    """For a GPU, where each step of a loop costs launches: few tiles, in chunks of chunks.

    Steps are written out, which saves two launches in three, unless they are long to compile.
    """
    run, fan, unroll = (8, 4, 16) if isinstance(ring, Scaled | MaxPlus) else (16, 16, 1)
    run = max(run, states)  # so that the products take no more memory than the emissions
    if whole.steps <= 2 * run or whole.sequences * states**3 > 1 << 26:  # little to save, or too much to pay
        return replace(whole, unroll=unroll)
    chunks, lanes = -(-whole.steps // run), -(-room // (run * states))
    sequences = _even(whole.sequences, max(lanes // chunks, 1))
    return Plan(sequences, _even(chunks, lanes), run, fan=fan, unroll=unroll)


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `total`."""
    return -(-total // -(-total // most))
