"""Sets Python's garbage collector for the processes that frnn itself starts."""

import atexit
import gc


def collect_garbage_seldom() -> None:
    """Call this before the large imports. A program that imports frnn keeps its own settings."""
    gc.set_threshold(50_000)  # At Python's 700, importing and tracing spend a second collecting.
    atexit.register(gc.freeze)  # And the last collection would take most of another.
