"""Benchmarks of frnn. Those that compare it with other libraries time all of them in one run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from frnn.primitives.interruption import stop_at_once


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new, empty folder that is removed afterwards, even if a scheduler stops the job."""
    with stop_at_once(), tempfile.TemporaryDirectory(prefix="frnn-bench-", dir=parent) as folder:
        yield Path(folder)
