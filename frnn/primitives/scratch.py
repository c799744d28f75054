"""Arrays too large for memory, in files that have no name and so vanish with the process."""

import math
import mmap
import os
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike


def zeros(shape: tuple[int, ...], dtype: DTypeLike, folder: Path | None) -> np.ndarray:
    """An array that is mapped from a file in `folder`, or is in memory if that is None."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if folder is None or not size:
        return np.zeros(shape, dtype)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # The space is reserved now, as a full disk under a mapped file ends in SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))
    except OSError as error:
        advice = f"{error.strerror} for {size / 1e9:.2g} GB of scratch; TMPDIR names another place"
        raise OSError(error.errno, advice, str(folder)) from error


def release(*arrays: np.ndarray) -> None:
    """Free the memory that mapped arrays occupy. Their content stays in their files."""
    for array in arrays:
        if isinstance(array.base, mmap.mmap):
            array.base.madvise(mmap.MADV_DONTNEED)
