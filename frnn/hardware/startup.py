"""Before JAX's first computation: choosing the platform, and reusing earlier compilations."""

import contextlib
import hashlib
import logging
import os
import pkgutil
import platform
import re
import socket
import sys
import time
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from frnn.hardware.gpus import BrokenDriver, NoGpu, driver_cuda_version, named_slices, visible_gpus
from frnn.primitives.errors import InputError
from frnn.primitives.files import cache_folder

log = logging.getLogger(__name__)


# Worker processes must inherit a fall back, but a job submitted from a login node must not. This
# variable marks JAX_PLATFORMS as ours to reconsider, and names the host that has heard of it.
_FELL_BACK = "_FRNN_FELL_BACK_ON"
_GPU_NAMES = {"cuda", "gpu"}
_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX warns if it sees one unused


class UnusedGpu(NoGpu):
    """There is a GPU, and the installed JAX cannot use it."""


def settle_platform(wanted: Literal["auto", "cpu", "gpu"] = "auto") -> None:
    """Fall back to the CPU in one line, or raise InputError if a missing GPU was demanded.

    A backend that has started already stays as it is.
    """
    if wanted == "cpu":
        os.environ.pop(_FELL_BACK, None)
        _choose("cpu")
        return
    chosen = chosen_platforms()
    if chosen and not chosen & _GPU_NAMES:
        if wanted == "gpu" and "rocm" not in chosen:
            names = ",".join(sorted(chosen))
            raise InputError(f"a GPU was demanded, but JAX_PLATFORMS={names} leaves it out")
        return
    demanded = wanted == "gpu" or (chosen and chosen <= _GPU_NAMES)
    if _other_accelerator(gpu=bool(demanded)) and "cuda" not in chosen:
        return
    obstacle = gpu_obstacle()
    if obstacle is None:
        if os.environ.pop(_FELL_BACK, None) and not chosen:
            _choose(None)
    elif demanded:
        by = "" if wanted == "gpu" else " by JAX_PLATFORMS"
        raise InputError(f"a GPU was demanded{by}, but {obstacle}")
    else:
        _fall_back(obstacle, chosen)


def chosen_platforms() -> set[str]:
    """Those to which the user has confined JAX, if any."""
    jax = sys.modules.get("jax")
    names = jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS")
    if names == "cpu" and _FELL_BACK in os.environ:
        return set()
    return {name.strip() for name in (names or "").split(",")} - {""}


def gpus_are_allowed() -> bool:
    """Whether JAX will try to use the NVIDIA GPUs that it finds."""
    chosen = chosen_platforms()
    return bool(cuda_plugins() and (not chosen or chosen & _GPU_NAMES))


def cuda_plugins() -> list[int]:
    """The major versions of CUDA for which JAX has a plugin."""
    found = (re.fullmatch(r"xla_cuda(\d+)", name) for name in _plugins())
    return sorted(int(match[1]) for match in found if match)


def gpu_obstacle() -> NoGpu | None:
    """What keeps JAX from an NVIDIA GPU, if anything."""
    try:
        major, minor = driver_cuda_version()
        if len(named_slices()) < 2:  # asking would fix the first slice before ranks have chosen
            visible_gpus()
    except NoGpu as obstacle:
        return obstacle
    plugins = cuda_plugins()
    if plugins and plugins[0] <= major:
        return None
    if major < 12:
        return BrokenDriver(f"the NVIDIA driver runs only CUDA {major}.{minor}, and JAX needs 12")
    install = "`pip install 'frnn[cuda]'`" if major > 12 else "`pip install 'jax[cuda12]'`"
    if not plugins:
        return UnusedGpu(f"JAX has no CUDA plugin for this node's GPU; {install} adds it")
    return UnusedGpu(
        f"the NVIDIA driver runs CUDA {major}.{minor}, and JAX's plugin needs {plugins[0]}; "
        f"update the driver, or replace the plugin by {install}"
    )


def _fall_back(obstacle: NoGpu, chosen: set[str]) -> None:
    worth_saying = bool(chosen or cuda_plugins() or isinstance(obstacle, UnusedGpu))
    if not worth_saying and not _has_device_files():
        return
    host = socket.gethostname()
    if worth_saying and os.environ.get(_FELL_BACK) != host:
        log.info("Using the CPU: %s", obstacle)
    os.environ[_FELL_BACK] = host
    _choose("cpu")


def _choose(platforms: str | None) -> None:
    if platforms:
        os.environ["JAX_PLATFORMS"] = platforms
    else:
        os.environ.pop("JAX_PLATFORMS", None)
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", platforms)


def _other_accelerator(gpu: bool) -> bool:
    """Whether JAX has the means to use hardware of which we know nothing."""
    if any(not name.startswith("xla_cuda") for name in _plugins()):
        return True
    return not gpu and find_spec("libtpu") is not None


def _plugins() -> list[str]:
    package = find_spec("jax_plugins")
    folders = list(package.submodule_search_locations or []) if package else []
    names = [module.name for module in pkgutil.iter_modules(folders)]
    if names or not _has_device_files():
        return names
    from importlib.metadata import entry_points  # JAX's other way, too slow to take needlessly

    return [entry.name for entry in entry_points(group="jax_plugins")]


def _has_device_files() -> bool:
    return any(Path(name).exists() for name in _DEVICE_FILES)


_KEPT_SECONDS = 30 * 86400
_WORTH_KEEPING_SECONDS = 0.05


def start_jax(wanted: Literal["auto", "cpu", "gpu"] = "auto") -> None:
    """Leaves the backend unstarted, and may be called again."""
    import jax

    settle_platform(wanted)
    now = jax.config.values
    if now["jax_enable_compilation_cache"] and not now["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # with no cache, things only take longer
            _keep_compilations(cache_folder() / f"jax-{_processor()}")


def _keep_compilations(folder: Path) -> None:
    import jax

    folder.mkdir(parents=True, exist_ok=True)
    # JAX can bound the cache itself, but under one lock for which every rank would queue.
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(OSError):
            facts = entry.stat()  # JAX never replaces one, not even if a full disk left it empty
            if time.time() - facts.st_mtime > (_KEPT_SECONDS if facts.st_size else 60):
                entry.unlink()
    jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING_SECONDS)
    jax.config.update(
        "jax_persistent_cache_enable_xla_caches", "none"
    )  # a full disk is fatal there
    # An entry that a kill cut short, or that another rank is still writing, is compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _processor() -> str:
    """Unlike nodes share a home folder, and code for one's instructions could crash another."""
    features = None
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as listing:
        features = next((line for line in listing if re.match("flags|Features", line)), None)
    return hashlib.sha256((features or platform.machine()).encode()).hexdigest()[:8]
