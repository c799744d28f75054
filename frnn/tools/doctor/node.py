"""Checks one node: its package versions, memory and cache, JAX's devices and the fused kernel."""

import logging
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path

import jax
import numpy as np

from frnn.hardware.binding import memory_limits, physical_memory
from frnn.hardware.devices import nvidia_architecture
from frnn.hardware.gpus import BrokenDriver
from frnn.hardware.startup import (
    UnusedGpu,
    cuda_extra,
    cuda_plugins,
    gpu_obstacle,
    gpus_are_allowed,
    settle_platform,
)
from frnn.models.kernels.backend import OLDEST_ARCHITECTURE, choose_backend
from frnn.models.kernels.build import GET_NVCC, find_compilers
from frnn.primitives.errors import InputError
from frnn.primitives.files import cache_folder
from frnn.primitives.formatting import log_to_stderr
from frnn.primitives.threads import own_cores
from frnn.tools.doctor import Finding
from frnn.tools.doctor.placement import Card, Placement

_PACKAGES = ("frnn", "jax", "jaxlib", "flax", "optax", "numpy", "mpi4py")
_WIDTH = 200  # that of the default network, so that training finds its kernel already built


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


@dataclass(frozen=True)
class Kernel:
    fused: bool
    """Whether the fused kernel was built and launched."""
    reason: str
    nvcc: str | None
    """The compiler that built it, or else the first that was found."""


@dataclass(frozen=True)
class Node:
    """A node, as its first rank sees it."""

    name: str
    host: Host
    gpus: list[Card]
    devices: list[str]
    kernel: Kernel


def platform_findings() -> list[Finding]:
    """Choose between GPU and CPU, and report the reason if it is the CPU."""
    try:
        with log_to_stderr(quiet=True):
            settle_platform()
    except InputError as error:
        settle_platform("cpu")  # so that the examination can go on
        remedy = "run on a node with a usable GPU, or unset JAX_PLATFORMS"
        return [Finding("fault", "devices", str(error), remedy)]
    obstacle = gpu_obstacle()
    if obstacle is None:
        if gpus_are_allowed():
            return []
        message = "there is a GPU, but JAX_PLATFORMS leaves it out"
        return [Finding("note", "devices", message, "unset JAX_PLATFORMS to use it")]
    cause, _, remedy = str(obstacle).partition("; ")
    message = f"training would use the CPU: {cause}"
    if isinstance(obstacle, UnusedGpu | BrokenDriver):
        return [Finding("warning", "devices", message, remedy or "tell the node's administrator")]
    remedy = "to examine a GPU node, run `srun --gres=gpu:1 frnn doctor`"
    return [Finding("note", "devices", message, remedy)] if cuda_plugins() else []


def examine_node(rank: Placement, cards: list[Card]) -> tuple[Node, list[Finding]]:
    """Describe this rank's node. This starts JAX, so the rank must already be bound."""
    host = describe_host()
    devices, findings = try_devices(expect_gpu=bool(rank.gpus))
    kernel, kernel_findings = try_kernel(devices)
    findings += kernel_findings
    if host.cache_obstacle:
        problem = f"{host.cache} cannot be written ({host.cache_obstacle})"
        message = f"{problem}, so the fused kernel cannot be built"
        remedy = "set FRNN_CACHE_DIR to a folder that compute nodes can write"
        findings.append(Finding("warning", "cache", message, remedy))
    kinds = [device.device_kind for device in devices]
    return Node(rank.host, host, cards, kinds, kernel), findings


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


def try_devices(expect_gpu: bool) -> tuple[list[jax.Device], list[Finding]]:
    """Multiply two matrices on each of this rank's devices, and return the devices."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # others may be training here
    extra = cuda_extra(min(cuda_plugins(), default=13))
    reinstall = f"`pip install --upgrade '{extra}'`, and unload any module with another CUDA"
    with _capture_jax_warnings() as records:
        try:
            devices = jax.local_devices()
            for device in devices:
                matrix = jax.device_put(np.ones((8, 8), np.float32), device)
                (matrix @ matrix).block_until_ready()
        except Exception as error:  # JAX raises even AssertionError when it finds no backend
            message = f"JAX cannot compute: {_cause(records, error)}"
            remedy = reinstall if expect_gpu else "check JAX_PLATFORMS, and JAX's installation"
            return [], [Finding("fault", "devices", message, remedy)]
    if expect_gpu and devices[0].platform == "cpu":
        message = f"training would use the CPU, since JAX cannot use the GPU: {_cause(records)}"
        return devices, [Finding("warning", "devices", message, reinstall)]
    messages = [f"JAX warns: {_one_line(record.getMessage())}" for record in records]
    return devices, [Finding("warning", "devices", message, reinstall) for message in messages]


def try_kernel(devices: list[jax.Device]) -> tuple[Kernel, list[Finding]]:
    nvcc = next(iter(find_compilers()), None)
    if not devices:
        return Kernel(False, "there is no device", nvcc), []
    backend = choose_backend("auto", _WIDTH, np.float16, devices[0])
    if backend.kernels:
        return Kernel(True, backend.reason, backend.kernels.nvcc), []
    kernel = Kernel(False, backend.reason, nvcc)
    if nvidia_architecture(devices[0]) >= OLDEST_ARCHITECTURE:
        cause, _, remedy = backend.reason.partition("; ")
        remedy = remedy or "point CUDA_HOME at a toolkit no newer than the driver, and load a g++"
        message = f"the slower scan would replace the fused kernel: {cause}"
        return kernel, [Finding("warning", "kernel", message, remedy)]
    if devices[0].platform == "cpu" and cuda_plugins() and not nvcc:
        message = "nvcc was not found, and a GPU node will need it to build the fused kernel"
        return kernel, [Finding("note", "kernel", message, GET_NVCC)]
    return kernel, []


def _obstacle_to_writing(folder: Path) -> str | None:
    """Write a temporary file, because permissions do not show a full disk or quota."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"frnn")
    except OSError as error:
        return error.strerror or str(error)
    return None


@contextmanager
def _capture_jax_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect JAX's warnings. JAX logs a plugin's failure, and does not raise it."""
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    loggers = [logging.getLogger(name) for name in ("jax", "jax_plugins")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        yield handler.buffer
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate


def _cause(records: list[logging.LogRecord], error: Exception | None = None) -> str:
    """Return the first error, since any later ones follow from it."""
    logged = [record.exc_info[1] for record in records if record.exc_info]
    causes = [*logged, error, *(record.getMessage() for record in records)]
    return next((_one_line(str(c)) for c in causes if c and str(c)), "it gives no reason")


def _one_line(text: str) -> str:
    return " ".join(text.split())[:400]
