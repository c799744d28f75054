"""Versions, cores, memory and the cache folder."""

import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from frnn.hardware.binding import memory_limits, own_cores, physical_memory
from frnn.hardware.startup import cuda_plugins
from frnn.primitives.files import cache_folder

SEVERITIES = ("fault", "warning", "note")


@dataclass(frozen=True)
class Finding:
    severity: Literal["fault", "warning", "note"]
    """A fault would stop training as launched; a warning slows it, or stops another launch."""
    topic: str
    message: str
    remedy: str


_PACKAGES = ("frnn", "jax", "jaxlib", "flax", "optax", "numpy", "mpi4py")


@dataclass(frozen=True)
class Host:
    versions: dict[str, str]
    cores: int
    usable_cores: int
    memory: int
    """In bytes, as is the limit that a job or a container sets."""
    memory_limit: int | None
    cache: str
    cache_obstacle: str | None

    def findings(self) -> Iterator[Finding]:
        if self.cache_obstacle:
            yield Finding(
                "warning",
                "cache",
                f"{self.cache} cannot be written ({self.cache_obstacle}), "
                "so the fused kernel cannot be built",
                "set FRNN_CACHE_DIR to a folder that compute nodes can write",
            )


def describe_host() -> Host:
    versions = {"python": platform.python_version()}
    for package in (*_PACKAGES, *(f"jax-cuda{major}-plugin" for major in cuda_plugins())):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    memory = physical_memory()
    limit = min((limit for limit in memory_limits() if limit < memory), default=None)
    cache, usable = cache_folder(), len(own_cores())
    cores = os.cpu_count() or usable
    return Host(versions, cores, usable, memory, limit, str(cache), _obstacle_to_writing(cache))


def _obstacle_to_writing(folder: Path) -> str | None:
    """Really writes, since permissions say nothing of quotas, and leaves nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"frnn")
    except OSError as error:
        return error.strerror or str(error)
    return None
