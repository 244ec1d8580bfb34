"""Hints to XLA's CPU compiler. They are undocumented, and change speed but never a result."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def apart(function: Callable, *arguments: Any) -> Any:
    """Call a function without fusing it into its neighbours; a fused transpose is ten times slower."""
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def as_one_kernel(function: Callable, *arguments: Any) -> Any:
    """Compile a loop as one kernel, not as one for each operation in its body.

    The body must hold no product or reduction, since XLA may hand those to a library.
    """
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false", xla_cpu_small_call="true")
