"""Share calls between the cores."""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


def on_threads(work: Callable[[Any], Any], items: Iterable[Any], most: int) -> Iterator[Any]:
    """`map`, on up to `most` cores. XLA runs one thread's calls in turn, and two threads' at once."""
    if (threads := min(most, cores())) <= 1:
        yield from map(work, items)
        return
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def with_settings(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):  # the caller's may be local to its thread
            return work(item)

    pool, pending = ThreadPoolExecutor(threads, __name__), deque[Future]()
    try:
        for item in items:
            pending.append(pool.submit(with_settings, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # an interrupt need not wait


def cores() -> int:
    """How many threads may start here: one if this is one of them already."""
    if threading.current_thread().name.startswith(__name__):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class lazy(functools.cached_property[T]):
    """A cached property that threads can work out at once. Python 3.11 locks all instances together."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()


class _SerialBlas(contextlib.ContextDecorator):
    """While any call is inside, BLAS keeps to the calling thread.

    Its own threads gain nothing on small matrices, and they spin on the cores that XLA and `on_threads` need.
    """

    def __init__(self) -> None:
        self._lock, self._calls, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> ThreadpoolController:
        import scipy.linalg  # noqa: F401  (which loads a BLAS of its own)

        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._limit.enter_context(self._libraries.limit(limits=1))
            self._calls += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._limit.close()


serial_blas = _SerialBlas()
