"""Describes a host's package versions, cores, memory and cache folder."""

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
_PACKAGES = ("frnn", "jax", "jaxlib", "flax", "optax", "numpy", "mpi4py")


@dataclass(frozen=True)
class Finding:
    """A problem that the doctor found, and how to solve it."""

    severity: Literal["fault", "warning", "note"]
    """A fault stops training. A warning slows it, or stops another way of launching it."""
    topic: str
    message: str
    remedy: str


@dataclass(frozen=True)
class Host:
    versions: dict[str, str]
    cores: int
    usable_cores: int
    memory: int
    """In bytes."""
    memory_limit: int | None
    """The bytes that a job or a container may use, if that is less than the host has."""
    cache: str
    cache_obstacle: str | None
    """The reason why the cache folder cannot be written, if any."""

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
    """Write a temporary file, because permissions do not show a full disk or quota."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"frnn")
    except OSError as error:
        return error.strerror or str(error)
    return None
