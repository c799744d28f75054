"""Measures how a job's time is divided among named phases."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    """Adds up the seconds in each `with stopwatch(name)` block, for use by one thread.

    Time in nested blocks counts towards the innermost one only.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = time.perf_counter()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self._accumulate()
        self._open.append(name)
        try:
            yield
        finally:
            self._accumulate()
            self._open.pop()

    def add(self, seconds: Mapping[str, float]) -> None:
        for name, spent in seconds.items():
            self._seconds[name] += spent

    def move(self, seconds: float, source: str, target: str) -> None:
        """Reassign seconds to `target`, for work that can only be timed as part of `source`."""
        self.add({source: -seconds, target: seconds})

    def read(self) -> dict[str, float]:
        self._accumulate()
        return {name: max(seconds, 0.0) for name, seconds in self._seconds.items()}

    def take(self) -> dict[str, float]:
        """Return the seconds so far, and start again from zero."""
        seconds = self.read()
        self._seconds.clear()
        return seconds

    def _accumulate(self) -> None:
        before, self._since = self._since, time.perf_counter()
        if self._open:
            self.add({self._open[-1]: self._since - before})
