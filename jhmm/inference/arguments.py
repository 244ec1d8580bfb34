"""Check the arguments of the array functions, and put them in one general form."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.inference.schedule import SCHEDULES
from jhmm.inference.semirings import smallest_scaled
from jhmm.inference.tiles import Problem

_TOLERANCE = 1e-3
_SMALL = 1 << 16
_REMEMBERED = 1 << 10


def as_array(x: Any) -> Any:
    return x if x is None or isinstance(x, jax.Array | np.ndarray) else np.asarray(x)


def check_shapes(initial: Array, transition: Array, log_emissions: Array, lengths: Array | None) -> None:
    _check_shapes(initial.shape, transition.shape, log_emissions.shape, getattr(lengths, "shape", None))
    if lengths is not None and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"lengths must be integers, but has dtype {lengths.dtype}.")


@lru_cache(256)
def _check_shapes(initial: tuple, transition: tuple, log_emissions: tuple, lengths: tuple | None) -> None:
    if len(log_emissions) not in (2, 3) or 0 in log_emissions:
        raise ValueError(
            f"log_emissions must have shape (T, K) or (B, T, K), none of them zero, but has {log_emissions}."
        )
    *batch, length, size = log_emissions
    square = (size, size)
    transitions = [square, (length - 1, *square), (1, *square)]
    transitions += [(b, t, *square) for b in (*batch, 1) for t in (length - 1, 1)] if batch else []
    for name, shape, allowed in (
        ("initial", initial, [(size,), (*batch, size)]),
        ("transition", transition, transitions),
        ("lengths", lengths, [tuple(batch)] if batch else [(), (1,)]),
    ):
        if shape is not None and shape not in allowed:
            expected = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ValueError(
                f"{name} must have shape {expected} to match log_emissions of shape {log_emissions}, "
                f"but has {shape}."
                + (
                    " For one matrix a sequence, pass transition[:, None]."
                    if shape == (*batch, *square)
                    else ""
                )
            )
    if len(transition) == 3 and batch == [length - 1] and length > 2 and transition[0] > 1:
        raise ValueError(
            f"transition of shape {transition} is ambiguous, since B = T-1 = {length - 1}. Pass "
            "transition[None] for one matrix a step, or transition[:, None] for one a sequence."
        )


def check_schedule(schedule: str | None) -> None:
    if schedule is not None and schedule not in SCHEDULES:
        raise ValueError(f"schedule must be None or one of {SCHEDULES}, not {schedule!r}.")


def check_values(initial: Any, transition: Any, log_emissions: Array, lengths: Any) -> bool | None:
    """Check the values that are known, and say if they make scaled probabilities exact; None if unknown."""
    ragged = lengths is not None
    initial, transition, lengths = _known(initial), _known(transition), _known(lengths)
    if lengths is not None:
        with jax.core.eval_context():
            _check_lengths(lengths, log_emissions.shape[-2])
            transition = None if transition is None else _without_padding(transition, lengths)
    if initial is not None:
        check_law("initial", initial)
    if transition is None or (ragged and lengths is None and _varies(transition)):
        return None
    return check_law("transition", transition) >= smallest_scaled(working_dtype(log_emissions))


def _check_lengths(lengths: Any, length: int) -> None:
    if not 0 <= lengths.min() <= lengths.max() <= length:
        raise ValueError(
            f"lengths must lie between 0 and T = {length}, but run from {lengths.min()} to {lengths.max()}."
        )


def _known(x: Any) -> Any:
    """None if traced. A small array comes to the host, and a large one is checked on its device."""
    if x is None or isinstance(x, jax.core.Tracer):
        return None
    return np.asarray(x) if x.size <= _SMALL and getattr(x, "is_fully_addressable", True) else x


def _varies(transition: Array) -> bool:
    return transition.ndim > 2 and transition.shape[-3] > 1


def _without_padding(transition: Any, lengths: Any) -> Any:
    """The transitions, with uniform ones in place of those that no sequence takes."""
    if lengths is None or not _varies(transition):
        return transition
    reach = lengths if transition.ndim == 4 and len(transition) > 1 else lengths.max()
    linked = reach.reshape(-1, 1) > np.arange(1, transition.shape[-3] + 1, dtype=np.int32)[None]
    where = transition.__array_namespace__().where
    return where(linked.reshape(*transition.shape[:-2], 1, 1), transition, 1 / transition.shape[-1])


def check_law(name: str, probabilities: Any) -> float:
    """Raise unless the last axis holds probabilities that sum to one. Return the least, which may be NaN."""
    small = isinstance(probabilities, np.ndarray) and probabilities.size <= _REMEMBERED
    if small and probabilities.dtype.kind == "f":
        return _recall(name, probabilities.tobytes(), probabilities.dtype, probabilities.shape)
    with jax.core.eval_context():  # known values are checked at once, even inside the caller's jit
        return _check_law(name, probabilities)


@lru_cache(256)
def _recall(name: str, numbers: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> float:
    """A program passes the same few laws again and again, and to check one takes as long as a short call."""
    return _check_law(name, np.frombuffer(numbers, dtype).reshape(shape))


def _check_law(name: str, probabilities: Any) -> float:
    if not probabilities.size:
        return 1.0
    least = float(probabilities.min())
    if least < 0:
        raise ValueError(
            f"{name} must hold probabilities, but has the negative entry {least:g}. "
            "If these are logarithms, exponentiate them."
        )
    totals = probabilities.sum(-1, dtype=np.float32)
    if (wrong := abs(totals - 1) > _TOLERANCE).any():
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
        transition = _without_padding(transition, lengths)
    if key is not None:
        key = jax.random.split(key, batch)
    return Problem(
        jnp.broadcast_to(initial.astype(dtype), (batch, size)), transition, log_emissions, lengths, key
    )
