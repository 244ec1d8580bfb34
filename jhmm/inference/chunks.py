"""Split sequences into chunks that run side by side, exactly.

Each chunk is reduced to the K×K product of its steps. Those products are the steps of a shorter chain,
whose messages are the ones that enter and leave each chunk. If it is still long, it is split in turn.

The n chunks of each of b sequences lie in W = b·n lanes, sequence by sequence.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.inference.recursion import Chain, backtrack, backward, forward
from jhmm.inference.semirings import Element, at, shape_of


class Level(NamedTuple):
    """A chain whose steps are the chunks of the level below."""

    chain: Chain
    log_scale: Array  # (1, 1, lanes below), taken out of the products


def summarise(chain: Chain, sequences: int, fan: int) -> list[Level]:
    """The levels above a chain, up to one with a lane for each sequence and at most `fan` steps."""
    levels = []
    while chain.link.shape[1] == 1 and (chunks := chain.link.shape[-1] // sequences) > 1:
        leaf = jax.tree.leaves(chain.transition)[0]
        size = leaf.shape[2]
        identity = jnp.broadcast_to(
            jnp.eye(size, dtype=leaf.dtype)[:, :, None], (size, size, sequences * chunks)
        )
        product = forward(chain, chain.ring.lift(identity), keep=False, joint=True)
        present = jnp.ones((1, 1, sequences * chunks), bool)
        noise = None if chain.noise is None else chain.noise[0]  # a chunk's first state is drawn one level up
        transition, link, noise = _to_steps(
            (at(product.last, None), present, noise), sequences, min(fan, chunks)
        )
        chain = replace(chain, transition=transition, emission=None, valid=link, link=link, noise=noise)
        levels.append(Level(chain, product.log_scale))
    return levels


def descend(levels: list[Level], sequences: int, edges: Any, refine: Callable) -> Any:
    """Turn what holds at the ends of each sequence into what holds at the ends of each chunk.

    `refine(chain, edges)` does that for one level: it returns, for each step, what enters and leaves it.
    """
    for chain, log_scale in reversed(levels):
        edges = _to_lanes(refine(chain, edges), sequences, log_scale.shape[-1] // sequences)
    return edges


def entering(chain: Chain, start: Element) -> Element:
    return forward(chain, start).filtered


def messages(chain: Chain, edges: tuple[Element, Element]) -> tuple[Element, Element]:
    start, end = edges
    return entering(chain, start), backward(chain, end, lambda total, here, _, ahead, future: (total, ahead))[
        2
    ]


def states(chain: Chain, edges: tuple[Element, Array]) -> tuple[Element, Array]:
    start, end = edges
    _, path = backtrack(chain, entering(chain, start), end)
    certain = path == jnp.arange(shape_of(start)[1], dtype=path.dtype)[None, None, :, None]
    return chain.ring.lift(certain.astype(jax.tree.leaves(start)[0].dtype)), jnp.concatenate(
        [path[1:], end[None]]
    )


def _to_steps(tree: Any, sequences: int, steps: int) -> Any:
    """`(..., b·n)` to `(steps, ..., b·⌈n / steps⌉)`, padded with zeros."""

    def fold(x: Array) -> Array:
        x = x.reshape(*x.shape[:-1], sequences, -1)
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % steps)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], -1, steps), -1, 0)

    return jax.tree.map(fold, tree)


def _to_lanes(tree: Any, sequences: int, chunks: int) -> Any:
    """The inverse of `_to_steps`."""

    def unfold(x: Array) -> Array:
        inner = x.shape[1:-1]
        return jnp.moveaxis(x, 0, -1).reshape(*inner, sequences, -1)[..., :chunks].reshape(*inner, -1)

    return jax.tree.map(unfold, tree)
