"""Before JAX's first computation: choosing the platform, and reusing earlier compilations."""

import contextlib
import hashlib
import os
import platform
import re
import time
import warnings
from pathlib import Path
from typing import Literal

import jax

from frnn.hardware.platform import settle_platform
from frnn.primitives.files import cache_folder

_KEPT_SECONDS = 30 * 86400
_WORTH_KEEPING_SECONDS = 0.05


def start_jax(wanted: Literal["auto", "cpu", "gpu"] = "auto") -> None:
    """Leaves the backend unstarted, and may be called again."""
    settle_platform(wanted)
    now = jax.config.values
    if now["jax_enable_compilation_cache"] and not now["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # with no cache, things only take longer
            _keep_compilations(cache_folder() / f"jax-{_processor()}")


def _keep_compilations(folder: Path) -> None:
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
