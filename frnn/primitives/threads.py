"""Runs array work on several cores. NumPy, HDF5 and JAX release the GIL while they work."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8
_MOST_READING_THREADS = 4
"""Reading a shot hands over the GIL many times, and with more threads than this it gets slower."""


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int = 0) -> Iterator[R]:
    """Like `map`, but works a few items ahead, by default with a thread for each core."""
    threads = threads or max(1, min(allotted_cores(), _MOST_THREADS))
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int = 0) -> None:
    deque(in_threads(work, items, threads), maxlen=0)


def in_groups(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Group consecutive items, closing each group once its items' sizes add up to `size`."""
    group: list[T] = []
    total = 0
    for item in items:
        group.append(item)
        if (total := total + size_of(item)) >= size:
            yield group
            group, total = [], 0
    if group:
        yield group


def reading_threads() -> int:
    """Give the number of threads for work that is mostly reading shots."""
    return max(1, min(allotted_cores(), _MOST_READING_THREADS))


def allotted_cores() -> int:
    """Count the logical cores of this rank's share of its host, which binding.py sets."""
    allotted = os.environ.get("PJRT_NPROC", "")
    return int(allotted) if allotted.isdecimal() else len(own_cores())


def own_cores() -> list[int]:
    """The logical cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
