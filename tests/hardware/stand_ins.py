"""Stand-ins for NVIDIA's driver, JAX's CUDA plugin and nvidia-smi, for use by real processes."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from frnn.hardware.startup import cuda_plugins

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
MPIRUN = shutil.which("mpirun", path=PATH)
ROOT = Path(__file__).parents[2]

# Like the real plugin without working CUDA, this fails unless JAX_PLATFORMS leaves it out.
PLUGIN = """
import jax

def initialize():
    if "cuda" in (jax.config.jax_platforms or "cuda"):
        raise RuntimeError("Unable to load cuDNN. Is it installed?")
"""
SMI = """#!/bin/sh
if [ "$1" = topo ]; then cat "$0.topology"; else cat "$0.listing"; fi
"""
LEGEND = "\nLegend:\n\n  X    = Self\n  NV#  = A set of NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"


def topology(gpus, link):
    """Laid out as recent drivers do, with half of the cards on each of two NUMA nodes."""
    names = [f"GPU{k}" for k in range(gpus)]
    header = "\t".join([*names, "NIC0", "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"])
    lines = [f"\t\x1b[4m{header}\x1b[0m"]
    for k, name in enumerate(names):
        links = [" X " if other == k else link(k, other) for other in range(gpus)]
        near = ["0-55,112-167", "0"] if 2 * k < gpus else ["56-111,168-223", "1"]
        lines.append("\t".join([name, *links, "SYS", *near, "", "N/A"]))
    lines.append("\t".join(["NIC0", *["SYS"] * gpus, " X ", "", "", "", ""]))
    return "\n".join(lines) + "\n" + LEGEND


def listing(gpus, mode="Default", used=4):
    return "".join(
        f"{k}, GPU-00000000-0000-0000-0000-{k:012x}, 00000000:{k + 1:02X}:00.0, 580.65.06, "
        f"{mode}, 81559, {used}, NVIDIA H100 80GB HBM3\n"
        for k in range(gpus)
    )


def install_smi(folder, listing, topology):
    (folder / "nvidia-smi").write_text(SMI)
    (folder / "nvidia-smi").chmod(0o755)
    (folder / "nvidia-smi.listing").write_text(listing)
    (folder / "nvidia-smi.topology").write_text(topology)


@functools.cache
def compiled_driver():
    source = Path(__file__).with_name("stand_in_driver.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "driver.so")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        return library.read_bytes()


def node(folder, gpus, plugin=True, **variables):
    """Return the environment of a node with `gpus` GPUs, or with no driver if that is None."""
    if cuda_plugins() or Path("/dev/nvidiactl").exists() or not shutil.which("cc"):
        pytest.skip("stand-ins need a C compiler, and no real GPU or CUDA plugin")
    if gpus is not None:
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            (folder / name).write_bytes(compiled_driver())
    if plugin:
        (folder / "jax_plugins").mkdir()
        (folder / "jax_plugins" / "xla_cuda13.py").write_text(PLUGIN)
    ours = {
        "PATH": f"{folder}{os.pathsep}{PATH}",
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}",
        "STAND_IN_GPUS": str(gpus),
        "FRNN_CACHE_DIR": str(folder / "cache"),
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    }
    unwanted = ("JAX_PLATFORMS", "CUDA_VISIBLE", "XLA_PYTHON", "PJRT_", "_FRNN")
    return {k: v for k, v in os.environ.items() if not k.startswith(unwanted)} | ours | variables


def python(environment, code, ranks=1):
    """The timeout only turns a hang into a failure."""
    launcher = [MPIRUN, "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done
