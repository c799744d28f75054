"""Handles SIGUSR1 and SIGTERM, with which a scheduler asks a job to stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

STOPPED = 75
"""The exit status (EX_TEMPFAIL) of a job that stopped on request, and resumes if run again."""

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)


class Stopped(SystemExit):
    """Ends the program after a signal, running `finally` blocks on the way out."""

    def __init__(self, together: bool = False) -> None:
        super().__init__(STOPPED)
        self.together = together
        """Whether all ranks agreed to stop here, so that none is left waiting."""


@contextmanager
def stop_at_once() -> Iterator[None]:
    """Raise `Stopped` as soon as a signal arrives. This suits work that has nothing to save."""

    def stop() -> None:
        raise Stopped

    def try_again(unraisable: Any) -> None:
        # Python drops an exception that is raised in a finaliser, so send the signal again.
        if isinstance(unraisable.exc_value, Stopped):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            earlier_hook(unraisable)

    earlier_hook, sys.unraisablehook = sys.unraisablehook, try_again
    try:
        with _handled(stop):
            yield
    finally:
        sys.unraisablehook = earlier_hook


@contextmanager
def stop_when_ready() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a signal has come. The block decides when to stop."""
    asked: list[bool] = []
    with _handled(lambda: asked.append(True)):
        yield lambda: bool(asked)
    if asked:  # the signal arrived after the block last checked
        raise Stopped


@dataclass(frozen=True)
class _Handler:
    """A signal handler that can be told apart from one that the user's program installed."""

    react: Callable[[], None]

    def __call__(self, *_: object) -> None:
        self.react()


@contextmanager
def _handled(react: Callable[[], None]) -> Iterator[None]:
    """Call `react` on each signal, unless the user's program has its own handler for it."""
    earlier = {}
    if threading.current_thread() is threading.main_thread():  # only it can handle signals
        for number in _SIGNALS:
            if isinstance(current := signal.getsignal(number), _Handler) or not callable(current):
                earlier[number] = signal.signal(number, _Handler(react))
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
