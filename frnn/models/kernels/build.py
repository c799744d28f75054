"""Compiling the CUDA kernel on first use, so that installing frnn needs no compiler."""

import hashlib
import logging
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib

from frnn.primitives.errors import InputError
from frnn.primitives.files import atomic, cache_folder
from frnn.primitives.locks import lock

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("cuda")
GET_NVCC = "load a CUDA module or set CUDA_HOME. frnn[cuda] brings an nvcc, but frnn[cuda12] none"

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f16"}
_FIRST_WITH_CLUSTERS = 90
_WHEEL_BIN = "nvidia/cu13/bin"  # The wheels of CUDA 12 hold no nvcc.
_TIMEOUT = 600  # seconds, for a build that takes about ten


class BuildError(Exception):
    """The kernel cannot be had here. The message is a phrase for the log that says why."""


@dataclass(frozen=True)
class Card:
    """The limits that the kernels are built to keep within."""

    architecture: int
    """The compute capability without its point: 90 for an H100."""
    shared_bytes: int
    """The shared memory that a block can have."""
    most_blocks: int | None = None
    """Set only where a larger card stands in for this one."""


CARDS = {"a100": Card(80, 166_912, 108)}
"""Those for which a newer card can stand in, with a block for each of their multiprocessors."""


@dataclass(frozen=True)
class Variant:
    """What one compiled library is fixed to. Batch and length stay free."""

    cell: str
    width: int
    dtype: str
    card: Card
    architecture: int
    """Of the card that runs it, which differs from `card` only if it stands in for that."""

    @property
    def is_exact(self) -> bool:
        """Whether it scores as exactly as float32 does. It then cannot train."""
        return self.dtype == "float32"

    @property
    def name(self) -> str:
        return f"{self.cell}-{self.width}-{self.dtype}-sm{self.architecture}"

    def flags(self) -> list[str]:
        card = self.card
        return [
            "-O1",  # the host code only launches; device code is always fully optimised
            "-std=c++17",
            "--shared",
            "--compiler-options=-fPIC,-fvisibility=hidden",
            f"-gencode=arch=compute_{card.architecture},code=sm_{self.architecture}",
            f"-DFRNN_CELL={self.cell.capitalize()}",
            f"-DFRNN_WIDTH={self.width}",
            f"-DFRNN_HALF={_PTX_TYPES[self.dtype]}",
            f"-DFRNN_EXACT={self.is_exact:d}",
            f"-DFRNN_CLUSTERS={card.architecture >= _FIRST_WITH_CLUSTERS:d}",
            f"-DFRNN_SHARED_BYTES={card.shared_bytes}",
            *([f"-DFRNN_MOST_BLOCKS={card.most_blocks}"] if card.most_blocks else []),
        ]


def find_compilers() -> list[str]:
    """List every nvcc in the order of trial: the user's choices, then that of JAX's CUDA wheels."""
    home = os.environ.get("CUDA_HOME")
    folders = [*([f"{home}/bin"] if home else []), *os.get_exec_path()]
    folders += [f"{site}/{_WHEEL_BIN}" for site in sys.path if site]
    found: dict[Path, str] = {}
    for folder in folders:
        if nvcc := shutil.which("nvcc", path=folder):
            found.setdefault(Path(nvcc).resolve(), nvcc)
    return list(found.values())


def build(variant: Variant, nvcc: str) -> Path:
    """Give the library's path. Of ranks that start together, one compiles and the others wait."""
    folder = cache_folder() / "kernels"
    library = folder / f"{variant.name}-{_fingerprint(variant, nvcc)}.so"
    try:
        if not library.exists():
            with lock(library.with_suffix(".lock")):
                if not library.exists():
                    _compile(variant, nvcc, library)
    except (OSError, InputError) as error:
        raise BuildError(
            f"the kernel cannot be stored in {folder} ({error}); set FRNN_CACHE_DIR"
        ) from error
    return library


def _fingerprint(variant: Variant, nvcc: str) -> str:
    """Hash all that shapes the library, since nodes of different kinds may share one cache."""
    host = [platform.machine(), *platform.libc_ver()]
    tools = [_run(nvcc, "--version"), jaxlib.__version__]
    sources = [path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.cu*"))]
    return hashlib.sha256(repr([variant.flags(), host, tools, sources]).encode()).hexdigest()[:16]


def _compile(variant: Variant, nvcc: str, library: Path) -> None:
    log.info("Compiling the fused kernel, once, into %s", library)
    headers = ["-isystem", jax.ffi.include_dir()]
    # The wheels keep their libraries in lib, and some of their compilers look only in lib64.
    libraries = f"-L{Path(nvcc).parent.parent / 'lib'}"
    with atomic(library) as scratch:
        source = str(SOURCES / "layer.cu")
        _run(nvcc, *variant.flags(), *headers, libraries, source, "-o", str(scratch))


def _run(nvcc: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [nvcc, *arguments], capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{nvcc} did not run: {error}") from error
    if done.returncode:
        lines = (done.stderr + done.stdout).strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{nvcc} failed: {cause.strip()}")
    return done.stdout
