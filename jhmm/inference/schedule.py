"""How a batch is laid over lanes, chunks and tiles on each kind of processor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jhmm.inference import hints
from jhmm.inference.semirings import UNROLLED

SCHEDULES = ("tiled", "parallel", "sequential")


@dataclass(frozen=True)
class Plan:
    """A tile holds `chunks` runs of `steps` steps from each of `sequences` sequences, one run to a lane."""

    sequences: int
    chunks: int
    steps: int
    lanes_last: bool = True  # vectorise over lanes, as (1, K, W), or over states, as (A, K, 1)
    fan: int = 1 << 30  # the most chunks that are combined one after another
    hinted: bool = False
    one_kernel: bool = False
    unroll: int = 1

    @property
    def span(self) -> int:
        return self.chunks * self.steps

    def scan(self, body: Callable, carry: Any, xs: Any, reverse: bool) -> Any:
        def loop(carry: Any, xs: Any) -> Any:
            return lax.scan(
                jax.checkpoint(body, prevent_cse=False), carry, xs, reverse=reverse, unroll=self.unroll
            )

        return hints.as_one_kernel(loop, carry, xs) if self.one_kernel else loop(carry, xs)

    def apart(self, function: Callable, x: Any) -> Any:
        return hints.apart(function, x) if self.hinted else function(x)


def plan(schedule: str, batch: int, length: int, states: int) -> Plan:
    if schedule == "tiled":
        return _tiled(batch, length, states)
    if schedule == "parallel":
        return _parallel(batch, length, states)
    return Plan(batch, 1, length, lanes_last=states <= UNROLLED)


TUNE = dict(
    lanes=32, tile=1 << 18, last=12, chunkK=8, few=16, big=1 << 21, biglanes=32, clanes=32, ctile=1 << 16
)


def _tiled(batch: int, length: int, states: int) -> Plan:
    """For a CPU: tiles that fit its cache, with enough lanes to fill its vectors."""
    t = TUNE
    lanes_last = states <= t["last"]
    sequences = _even(batch, t["lanes"] if lanes_last else t["biglanes"])
    chunks, room = 1, t["tile"] if lanes_last else t["big"]
    if states <= t["chunkK"] and batch < t["few"] and length >= 256:
        sequences, chunks, room = 1, t["clanes"] if length >= 4096 else 16, t["ctile"]
    steps = _even(-(-length // chunks), max(room // (sequences * chunks * states), 1))
    return Plan(sequences, chunks, steps, lanes_last, hinted=True, one_kernel=False)


def _parallel(batch: int, length: int, states: int) -> Plan:
    """For a GPU, where each step of a loop costs a launch: one tile, in chunks of chunks."""
    steps = max(16, states)  # so that the products take no more memory than the emissions
    if (
        length <= 2 * steps or batch * states**3 > 1 << 26
    ):  # little depth to save, or a step outweighs its launch
        return Plan(batch, 1, length, lanes_last=states <= UNROLLED)
    return Plan(batch, -(-length // steps), steps, fan=16)


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `total`."""
    return -(-total // -(-total // most))
