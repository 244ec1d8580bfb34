"""Check the arguments of the array functions, and put them in one general form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.inference.schedule import SCHEDULES
from jhmm.inference.semirings import smallest_scaled
from jhmm.inference.tiles import Problem

_TOLERANCE = 1e-3


def as_array(x: Any) -> Any:
    return x if x is None or isinstance(x, jax.Array | np.ndarray) else np.asarray(x)


def check_shapes(initial: Array, transition: Array, log_emissions: Array, lengths: Array | None) -> None:
    if log_emissions.ndim not in (2, 3) or 0 in log_emissions.shape:
        raise ValueError(
            "log_emissions must have shape (T, K) or (B, T, K), none of them zero, "
            f"but has {log_emissions.shape}."
        )
    *batch, length, size = log_emissions.shape
    square = (size, size)
    transitions = [square, (length - 1, *square), (1, *square)]
    transitions += [(b, t, *square) for b in (*batch, 1) for t in (length - 1, 1)] if batch else []
    for name, x, allowed in (
        ("initial", initial, [(size,), (*batch, size)]),
        ("transition", transition, transitions),
        ("lengths", lengths, [tuple(batch)] if batch else [(), (1,)]),
    ):
        if x is not None and x.shape not in allowed:
            expected = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ValueError(
                f"{name} must have shape {expected} to match log_emissions of shape {log_emissions.shape}, "
                f"but has {x.shape}."
                + (
                    " For one matrix a sequence, pass transition[:, None]."
                    if x.shape == (*batch, *square)
                    else ""
                )
            )
    if transition.ndim == 3 and batch == [length - 1] and length > 2 and len(transition) > 1:
        raise ValueError(
            f"transition of shape {transition.shape} is ambiguous, since B = T-1 = {length - 1}. Pass "
            "transition[None] for one matrix a step, or transition[:, None] for one a sequence."
        )
    if lengths is not None and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"lengths must be integers, but has dtype {lengths.dtype}.")


def check_schedule(schedule: str | None) -> None:
    if schedule is not None and schedule not in SCHEDULES:
        raise ValueError(f"schedule must be None or one of {SCHEDULES}, not {schedule!r}.")


def check_values(
    initial: Array, transition: Array, log_emissions: Array, lengths: Array | None
) -> bool | None:
    """Check the values that are known, and say if they make scaled probabilities exact; None if unknown."""
    length = log_emissions.shape[-2]
    known_lengths = _known(lengths)
    if known_lengths is not None and not 0 <= known_lengths.min() <= known_lengths.max() <= length:
        raise ValueError(
            f"lengths must lie between 0 and T = {length}, "
            f"but run from {known_lengths.min()} to {known_lengths.max()}."
        )
    if (known := _known(initial)) is not None:
        _check_law("initial", known)
    if lengths is not None and transition.ndim > 2 and transition.shape[-3] > 1:
        if known_lengths is None or (known := _known(transition)) is None:
            return None
        reach = known_lengths if transition.ndim == 4 and len(transition) > 1 else known_lengths.max()
        linked = np.arange(1, length) < np.reshape(reach, (-1, 1))
        known = np.where(linked.reshape(*transition.shape[:-2], 1, 1), known, 1 / transition.shape[-1])
    elif (known := _known(transition)) is None:
        return None
    return bool(_check_law("transition", known) >= smallest_scaled(working_dtype(log_emissions)))


def _known(x: Array | None) -> np.ndarray | None:
    hidden = x is None or isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True)
    return None if hidden else np.asarray(x)


def _check_law(name: str, probabilities: np.ndarray) -> float:
    """Return the least probability."""
    if not probabilities.size:
        return 1.0
    least = probabilities.min()
    if not least >= 0 and (probabilities < 0).any():
        raise ValueError(
            f"{name} must hold probabilities, but has the negative entry {np.nanmin(probabilities):g}. "
            "If these are logarithms, exponentiate them."
        )
    totals = probabilities @ np.ones(probabilities.shape[-1], np.float32)
    wrong = np.abs(totals - 1) > _TOLERANCE
    if wrong.any():
        row = tuple(map(int, np.argwhere(wrong)[0]))
        raise ValueError(
            f"{name}{list(row) or ''} sums to {totals[row]:g}, not to one. Divide by its sum"
            + (", or transpose it if its columns sum to one." if name == "transition" else ".")
        )
    return least


def working_dtype(log_emissions: Array) -> np.dtype:
    """Half precision and integers are computed in float32 or wider."""
    return jax.dtypes.canonicalize_dtype(np.float64 if log_emissions.dtype.itemsize == 8 else np.float32)


def to_problem(
    initial: Array, transition: Array, log_emissions: Array, lengths: Array | None, key: Array | None
) -> Problem:
    dtype = working_dtype(log_emissions)
    log_emissions = log_emissions.reshape(-1, *log_emissions.shape[-2:]).astype(dtype)
    batch, length, size = log_emissions.shape
    transition = jnp.expand_dims(transition, range(4 - transition.ndim)).astype(dtype)
    if transition.shape[1] == 0:
        transition = jnp.full((1, 1, size, size), 1 / size, dtype)
    if lengths is not None:
        lengths = lengths.reshape(batch).astype(jnp.int32)
        if transition.shape[1] > 1:
            reach = lengths if len(transition) > 1 else lengths.max(keepdims=True)
            linked = jnp.arange(1, length, dtype=jnp.int32)[None] < reach[:, None]
            transition = jnp.where(linked[..., None, None], transition, 1 / size)
    if key is not None:
        key = jax.random.split(key, batch)
    return Problem(
        jnp.broadcast_to(initial.astype(dtype), (batch, size)), transition, log_emissions, lengths, key
    )
