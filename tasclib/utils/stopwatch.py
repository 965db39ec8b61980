"""Measure what a computation costs, including the parts that a cache or a checkpoint supplied."""

import time
from contextvars import ContextVar
from typing import Self

_RUNNING: ContextVar[tuple[Stopwatch, ...]] = ContextVar("running_stopwatches", default=())


class Stopwatch:
    """Accumulate in `seconds` the wall time of any number of `with` blocks, and the time of the work they reused."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> Self:
        self._token = _RUNNING.set((*_RUNNING.get(), self))
        self._start_time = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds += time.perf_counter() - self._start_time
        _RUNNING.reset(self._token)


def add_reused_seconds(seconds: float) -> None:
    """Add to the running stopwatches the `seconds` that a cached value or a checkpoint originally took."""
    for stopwatch in _RUNNING.get():
        stopwatch.seconds += seconds
