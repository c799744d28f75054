import ctypes
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from frnn.models.kernels import build
from frnn.models.kernels.backend import choose_backend
from frnn.primitives.errors import InputError
from frnn.primitives.files import cache_folder

VARIANT = build.Variant("gru", 16, "float16", 90)

# Counts its calls and writes its result slowly, in two halves.
SLOW_COMPILER = """
echo called >> "$0.calls"
for last; do :; done
printf first > "$last"; sleep 0.3; printf second >> "$last"
"""


class Device(NamedTuple):
    device_kind: str = "NVIDIA H100"
    compute_capability: str = "9.0"
    platform: str = "gpu"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def write_nvcc(folder, body, version="13.0"):
    path = folder / "nvcc"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\n{body}\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return tmp_path / "cuda" / "bin"


def test_the_kernel_compiles_and_loads():
    if build.find_nvcc() is None:
        pytest.skip("nvcc is not installed")
    library = ctypes.CDLL(str(build.build(VARIANT)))
    assert all(hasattr(library, f"frnn_{name}") for name in ("score", "solo", "record", "reverse"))


def test_ranks_that_start_together_compile_once_and_see_a_whole_file(toolkit):
    write_nvcc(toolkit, SLOW_COMPILER)
    rank = (
        "from frnn.models.kernels.build import *; print(flush=True); input();"
        f"print(build({VARIANT}).read_text())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[3]
    ranks = [subprocess.Popen([sys.executable, "-c", rank], cwd=root, **pipes) for _ in range(2)]
    for process in ranks:
        process.stdout.readline()
    for process in ranks:
        os.write(process.stdin.fileno(), b"go\n")
    assert [process.communicate(timeout=60)[0] for process in ranks] == ["firstsecond\n"] * 2
    assert (toolkit / "nvcc.calls").read_text() == "called\n"


def test_a_change_of_source_compiler_or_jaxlib_gets_its_own_library(toolkit, tmp_path, monkeypatch):
    body = 'for last; do :; done; echo built > "$last"'
    write_nvcc(toolkit, body)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "layout.cuh").write_text("one")
    libraries = [build.build(VARIANT)]
    assert build.build(VARIANT) == libraries[0]
    (tmp_path / "layout.cuh").write_text("two")
    libraries.append(build.build(VARIANT))
    write_nvcc(toolkit, body, version="13.1")
    libraries.append(build.build(VARIANT))
    monkeypatch.setattr(build.jaxlib, "__version__", "99")
    libraries.append(build.build(VARIANT))
    assert len(set(libraries)) == 4


def test_the_compiler_is_sought_in_cuda_home_then_the_path_then_the_wheel(
    toolkit, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    assert "nvcc was not found" in choose_backend("auto", 16, jnp.float16, Device()).reason
    for folder in (tmp_path / "site/nvidia/cu13/bin", tmp_path / "bin", toolkit):
        expected = write_nvcc(folder, "")
        assert build.find_nvcc() == str(expected)


def test_the_cache_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "cache"
    monkeypatch.delenv("FRNN_CACHE_DIR")
    assert cache_folder() == tmp_path / "xdg/frnn"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache/frnn"


def assert_falls_back(reason, width=16, dtype=jnp.float16, device=None):
    loop = choose_backend("auto", width, dtype, device or Device())
    assert (loop.kind, loop.dtype) == ("scan", dtype)
    assert reason in loop.reason
    with pytest.raises(InputError, match=reason):
        choose_backend("fused", width, dtype, device or Device())


def test_what_the_kernel_cannot_serve_gets_the_scan_and_the_reason():
    assert_falls_back("CPU", device=jax.devices("cpu")[0])
    assert_falls_back("A100 is older", device=Device("NVIDIA A100", "8.0"))
    assert_falls_back("not an NVIDIA", device=Device("AMD MI300X", "gfx942"))
    assert_falls_back("fp16 or bf16", dtype=jnp.float32)
    assert_falls_back("not 257", width=257)
    assert choose_backend("scan", 16, jnp.float16, Device()).kind == "scan"


def test_a_failed_build_falls_back_and_leaves_no_library(toolkit, cache):
    write_nvcc(toolkit, "echo a warning >&2; echo 'error: unsupported GNU version' >&2; exit 1")
    assert_falls_back("unsupported GNU version")
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_a_damaged_library_falls_back(toolkit):
    write_nvcc(toolkit, 'for last; do :; done; echo rubbish > "$last"')
    assert_falls_back("does not load")


def test_a_cache_that_cannot_be_written_falls_back(toolkit, cache):
    write_nvcc(toolkit, "")
    cache.parent.write_text("a file where the folder should be, which stops root too")
    assert_falls_back("set FRNN_CACHE_DIR")
