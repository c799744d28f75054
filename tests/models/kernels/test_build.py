import contextlib
import ctypes
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from frnn.models.kernels import build, trials
from frnn.models.kernels.backend import (
    backend_for,
    choose_backend,
    run_layer,
    run_layers,
    scoring_backend,
)
from frnn.models.kernels.cells import LSTM, LayerState, LayerWeights
from frnn.models.settings import ModelSettings
from frnn.primitives.errors import InputError
from frnn.primitives.files import cache_folder

H100 = build.Card(90, 232_448)
VARIANT = build.Variant("gru", 16, "float16", H100, 90)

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
    shared_memory_per_block_optin: int = 232_448
    local_hardware_id: int = 0


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def write_nvcc(folder, body, version="13.0"):
    path = folder / "nvcc"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\n{body or ":"}\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return tmp_path / "cuda" / "bin"


def compiled(**changes):
    if not (compilers := build.find_compilers()):
        pytest.skip("nvcc is not installed")
    return ctypes.CDLL(str(build.build(dataclasses.replace(VARIANT, **changes), compilers[0])))


def test_the_kernel_compiles_and_loads_and_knows_its_shared_memory():
    library = compiled()
    assert all(hasattr(library, f"frnn_{name}") for name in trials.HANDLERS)
    assert library.frnn_solo_bytes() == 4 * 1024 + 256 + 2 * 512  # slices, bias and states
    assert library.frnn_scratch_bytes() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("width", "dtype"), [(1024, "bfloat16"), (200, "float32")])
def test_the_kernels_compile_for_an_a100_and_fit_its_shared_memory(width, dtype):
    a100 = build.CARDS["a100"]
    library = compiled(width=width, dtype=dtype, card=a100, architecture=80)
    assert 0 < library.frnn_layer_bytes() <= a100.shared_bytes
    assert library.frnn_scratch_bytes() > 0


def test_ranks_that_start_together_compile_once_and_see_a_whole_file(toolkit):
    nvcc = write_nvcc(toolkit, SLOW_COMPILER)
    rank = (
        "from frnn.models.kernels.build import *; print(flush=True); input();"
        f"print(build({VARIANT}, {str(nvcc)!r}).read_text())"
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
    nvcc = str(write_nvcc(toolkit, body))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "layout.cuh").write_text("one")
    libraries = [build.build(VARIANT, nvcc)]
    assert build.build(VARIANT, nvcc) == libraries[0]
    (tmp_path / "layout.cuh").write_text("two")
    libraries.append(build.build(VARIANT, nvcc))
    write_nvcc(toolkit, body, version="13.1")
    libraries.append(build.build(VARIANT, nvcc))
    monkeypatch.setattr(build.jaxlib, "__version__", "99")
    libraries.append(build.build(VARIANT, nvcc))
    assert len(set(libraries)) == 4


def test_the_compiler_is_sought_in_cuda_home_then_the_path_then_the_wheel(
    toolkit, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    assert "nvcc was not found" in choose_backend("auto", 16, jnp.float16, Device()).reason
    folders = toolkit, tmp_path / "bin", tmp_path / "site/nvidia/cu13/bin"
    expected = [str(write_nvcc(folder, "")) for folder in folders]
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{toolkit}")
    assert build.find_compilers() == expected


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
    assert_falls_back("V100 is older", device=Device("NVIDIA V100", "7.0"))
    assert_falls_back("not an NVIDIA", device=Device("AMD MI300X", "gfx942"))
    assert_falls_back("fp16 or bf16", dtype=jnp.float32)
    assert_falls_back("not 1,025", width=1025)
    assert choose_backend("scan", 16, jnp.float16, Device()).kind == "scan"


@pytest.fixture
def only_stand_ins(toolkit, monkeypatch):
    """Hides this machine's compilers, which would take over from the stand-ins that fail."""
    monkeypatch.setattr(trials, "find_compilers", lambda: sorted(map(str, toolkit.rglob("nvcc"))))


@pytest.mark.usefixtures("only_stand_ins")
def test_a_failed_build_falls_back_and_leaves_no_library(toolkit, cache):
    write_nvcc(toolkit, "echo a warning >&2; echo 'error: unsupported GNU version' >&2; exit 1")
    assert_falls_back("unsupported GNU version")
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


@pytest.mark.usefixtures("only_stand_ins")
def test_a_damaged_library_falls_back(toolkit):
    write_nvcc(toolkit, 'for last; do :; done; echo rubbish > "$last"')
    assert_falls_back("does not load")


@pytest.mark.usefixtures("only_stand_ins")
def test_a_cache_that_cannot_be_written_falls_back(toolkit, cache):
    write_nvcc(toolkit, "")
    cache.parent.write_text("a file where the folder should be, which stops root too")
    assert_falls_back("set FRNN_CACHE_DIR")


@pytest.fixture
def card(only_stand_ins, monkeypatch):
    """Stands in for a GPU and its libraries. It notes each launch, and fails those in `failing`."""
    card = SimpleNamespace(launched=[], failing=set(), types=set())
    library = SimpleNamespace(
        frnn_layer_bytes=lambda: 60_000,
        frnn_solo_bytes=lambda: 221_312,
        frnn_scratch_bytes=lambda: 0,
        frnn_layer_teams=lambda _: 32,
        frnn_wavefront_teams=lambda _: 7,
        **dict.fromkeys(f"frnn_{handler}" for handler in trials.HANDLERS),
    )

    def ffi_call(target, results, **_):
        def launch(inputs, *others):
            card.types.update(array.dtype.name for array in (inputs, *others))
            handler = re.match(r"frnn_(\w+?)_(lstm|gru)", target)[1]
            card.launched.append("folded" if inputs.shape[-1] == 16 else handler)
            if any(re.search(pattern, target) for pattern in card.failing):
                raise jax.errors.JaxRuntimeError("INTERNAL: the fused kernel did not start")
            return [jnp.zeros(result.shape, result.dtype) for result in results]

        return launch

    monkeypatch.setattr(trials, "_load", lambda _: library)
    monkeypatch.setattr(trials, "_registered", set())
    monkeypatch.setattr(jax.ffi, "pycapsule", lambda _: None)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    monkeypatch.setattr(jax, "default_device", contextlib.nullcontext)
    return card


def launches(card, backend, width, batch, features):
    """The kernels of scoring one layer, and then of its gradient."""
    shapes = (features, 4 * width), (width, 4 * width), (4 * width,)
    weights = LayerWeights(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))

    def loss(weights):
        state, x = LayerState(*jnp.zeros((2, batch, width))), jnp.zeros((2, batch, features))
        return run_layer(LSTM, weights, state, x, jnp.zeros((2, batch), bool), backend)[1].sum()

    card.launched.clear()
    jax.eval_shape(loss, weights)
    jax.eval_shape(jax.grad(loss), weights)
    return card.launched[0], set(card.launched[-2:])


def test_an_h100_tries_every_kernel_and_scores_large_batches_without_clusters(card, toolkit):
    write_nvcc(toolkit, "")
    narrow = choose_backend("auto", 200, jnp.float16, Device())
    assert set(card.launched) == {"folded", *trials.HANDLERS}
    assert narrow.reason == "the NVIDIA H100 can run it"
    wide, training = choose_backend("auto", 208, jnp.float16, Device()), {"record", "reverse"}
    assert launches(card, narrow, 200, 1016, 16) == ("score", training)
    assert launches(card, narrow, 200, 1017, 16) == ("folded", training)
    assert launches(card, narrow, 200, 1024, 17) == ("solo", training)
    assert launches(card, wide, 208, 1024, 16) == ("score", training)


@pytest.mark.parametrize(
    ("limit", "failing", "reason"),
    [(101_376, set(), "a block has 101,376"), (232_448, {"solo"}, "did not start")],
)
def test_clusters_score_large_batches_where_the_other_kernel_cannot_run(
    card, toolkit, limit, failing, reason
):
    write_nvcc(toolkit, "")
    card.failing = failing
    backend = choose_backend("fused", 200, jnp.float16, Device("RTX 5090", "12.0", "gpu", limit))
    assert reason in backend.reason
    assert launches(card, backend, 200, 4096, 16)[0] == "score"


@pytest.mark.parametrize("handler", ["score", "record", "reverse"])
def test_the_scan_takes_over_if_any_kernel_with_clusters_fails(card, toolkit, handler):
    write_nvcc(toolkit, "")
    card.failing = {handler}
    assert_falls_back("does not run here")


def test_a_layer_too_wide_for_the_cards_shared_memory_gets_the_scan(card, toolkit):
    write_nvcc(toolkit, "")
    assert_falls_back("needs 60,000 bytes", device=Device(shared_memory_per_block_optin=49_152))
    assert not card.launched


@pytest.mark.parametrize(
    ("batch", "members", "failing", "expected"),
    [
        (56, 1, set(), ["record_two", "record"]),
        (57, 1, set(), ["record"] * 3),
        (32, 2, set(), ["record"] * 3),
        (8, 1, {"reverse_two"}, ["record"] * 3),
    ],
)
def test_layers_overlap_only_where_the_card_has_room_for_both(
    card, toolkit, batch, members, failing, expected
):
    write_nvcc(toolkit, "")
    card.failing = failing
    backend = backend_for(ModelSettings(width=8, ensemble=members), "fused", jnp.float16, Device())
    weights = [LayerWeights(jnp.zeros((8, 32)), jnp.zeros((8, 32)), jnp.zeros(32))] * 3

    def loss(x):
        states, reset = [LayerState(*jnp.zeros((2, batch, 8)))] * 3, jnp.zeros((2, batch), bool)
        return run_layers(LSTM, weights, states, x, reset, backend, lambda y, _: y)[1].sum()

    card.launched.clear()
    jax.eval_shape(jax.grad(loss), jnp.zeros((2, batch, 8)))
    assert [name for name in card.launched if name.startswith("record")] == expected


def test_final_scores_get_an_exact_kernel_or_the_scan_and_are_not_asked_for_twice(card, toolkit):
    write_nvcc(toolkit, SLOW_COMPILER)
    device = Device(str(toolkit))  # unlike any that another test has asked about
    backend = scoring_backend(ModelSettings(width=16), device)
    assert (backend.kind, backend.dtype, set(card.launched)) == ("fused", jnp.float32, {"score"})
    write_nvcc(toolkit, 'echo called >> "$0.calls"; exit 1')
    for model in [ModelSettings(width=24)] * 2 + [
        ModelSettings(width=33),
        ModelSettings(type="tcn"),
    ]:
        backend = scoring_backend(model, device)
        assert (backend.kind, backend.dtype) == ("scan", jnp.float32)
    assert (toolkit / "nvcc.calls").read_text() == "called\n" * 2


def test_a_variable_turns_off_every_kernel(card, toolkit, monkeypatch):
    write_nvcc(toolkit, "")
    monkeypatch.setenv("FRNN_LOOP", "scan")
    assert_falls_back("FRNN_LOOP")
    assert scoring_backend(ModelSettings(width=32), Device()).kind == "scan"


def test_a_wide_network_gets_the_exact_kernel_only_if_asked(card, toolkit, monkeypatch):
    write_nvcc(toolkit, "")
    device = Device(str(toolkit))
    assert scoring_backend(ModelSettings(width=512), device).kind == "scan"
    monkeypatch.setenv("FRNN_LOOP", "fused")
    assert scoring_backend(ModelSettings(width=512), device).kind == "fused"
    assert scoring_backend(ModelSettings(width=513), device).kind == "scan"


def test_the_kernels_get_float32_where_jax_uses_64_bits(card, toolkit):
    write_nvcc(toolkit, "")
    with jax.enable_x64(True):
        backend = choose_backend("fused", 8, jnp.float16, Device())
        weights = LayerWeights(jnp.zeros((8, 32)), jnp.zeros((8, 32)), jnp.zeros(32))
        state, x = LayerState(*jnp.zeros((2, 8, 8))), jnp.zeros((2, 8, 8))
        card.types.clear()
        jax.eval_shape(lambda: run_layer(LSTM, weights, state, x, x[..., 0] > 0, backend))
    assert weights.hidden.dtype == "float64"
    assert card.types == {"float16", "float32", "int32"}


def test_a_compiler_too_old_for_the_card_or_too_new_for_the_driver_gives_way(card, toolkit):
    write_nvcc(toolkit / "a", "echo 'nvcc fatal: Unsupported gpu architecture'; exit 1", "11.0")
    too_new = write_nvcc(toolkit / "b", "", "14.0")
    card.failing = {build.build(dataclasses.replace(VARIANT, cell="lstm"), str(too_new)).stem[-16:]}
    assert_falls_back("Unsupported gpu architecture, and the kernel from")
    good = write_nvcc(toolkit / "c", "")
    assert choose_backend("auto", 16, jnp.float16, Device()).kernels.nvcc == str(good)


@pytest.mark.gpu
def test_a_real_card_states_its_shared_memory_and_runs_every_kernel_that_fits(toolkit):
    write_nvcc(toolkit, "exit 1", "11.0")  # which a real compiler follows
    device = jax.devices()[0]
    kernels = choose_backend("fused", 200, jnp.float16, device).kernels
    fits = device.shared_memory_per_block_optin >= 221_312
    assert fits or device.compute_capability != "9.0"
    assert (kernels.solo_obstacle is None) == fits
