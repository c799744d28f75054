import dataclasses
import importlib.util
import json
import logging

import jax
import pytest

from frnn.models.settings import ModelSettings
from frnn.primitives.errors import InputError
from frnn.tools.bench import step, workload
from frnn.tools.bench.step import Case, bench_steps, floors


def bench_step(**options):
    case = Case(**options)
    return bench_steps([case], with_flax=[case])[0]


def test_the_step_is_timed_beside_the_peers_that_are_installed(caplog, monkeypatch):
    monkeypatch.setattr(workload, "_ROUND_SECONDS", 0.001)
    settings = {"layers": 1, "width": 8, "batch": 2, "length": 4, "precision": "fp32"}
    with caplog.at_level(logging.INFO, "frnn"):
        result = json.loads(json.dumps(bench_step(**settings)))
    assert result.items() >= {**settings, "loop": "scan"}.items()
    assert result["device"] == jax.devices()[0].device_kind
    assert min(result["ms"], *result["peers"].values()) > 0
    assert min(result["floors"]["arithmetic"], result["floors"]["latency"]) > 0
    assert result["parameters"] == (14 + 8 + 1) * 4 * 8 + 8 + 1
    assert result["peak_mb"] > 3 * 4 * result["parameters"] / 1e6  # the weights and Adam's moments
    assert "flax_fp32" in result["peers"]
    if importlib.util.find_spec("torch") is None:
        assert list(result["peers"]) == ["flax_fp32"]
        assert "PyTorch is not installed" in caplog.text


def test_the_floors_count_every_product_and_the_longest_chain():
    def of(profiles, **model):
        work = workload.Workload.draw(ModelSettings(**model), 2, 5, profiles)
        return floors(work, {"tflops": 1e-9, "step_us": 1e3})  # an operation or a step a ms

    first, others = 14 * 30, 3 * 10 * 30 + 10
    expected = {"arithmetic": 10 * (4 * first + 6 * others), "latency": 6}
    assert of(False, type="gru", width=10) == pytest.approx(expected)
    encoder = 62 * 32 * 32 + 29 * (96 + 16) * 16 + 12 * (48 + 8) * 8 + (48 + 32) * 128
    expected["arithmetic"] = 10 * (4 * 62 * 6 * 32 + 6 * (encoder + 46 * 30 + others))
    assert of(True, type="gru", width=10) == pytest.approx(expected)


def test_the_grid_is_refused_on_a_cpu(command):
    if jax.default_backend() != "cpu":
        pytest.skip("there is an accelerator")
    status, output, errors = command("bench", "grid")
    assert (status, output) == (2, "")
    assert "frnn bench step" in errors


@pytest.mark.slow
def test_a_grid_is_tabled_and_drawn_and_its_options_repeat_a_row(command, monkeypatch, tmp_path):
    small = Case(layers=1, width=8, batch=2, length=4)
    cases = [small, dataclasses.replace(small, type="gru", profiles=True)]
    rows = [
        {"options": step.options(case), **row}
        for case, row in zip(cases, bench_steps(cases, with_flax=[]), strict=True)
    ]
    monkeypatch.setattr(step, "bench_grid", lambda: {"device": "a device", "rows": rows})
    status, output, _ = command("bench", "grid", "--out", tmp_path / "grid.svg")
    assert status == 0
    assert all(f"{row['parameters']:,}" in output for row in rows)
    assert "<svg" in (tmp_path / "grid.svg").read_text()
    again = json.loads(command("bench", "step", "--json", *rows[1]["options"].split())[1])
    assert again.items() >= {"type": "gru", "parameters": rows[1]["parameters"]}.items()


@pytest.mark.parametrize(
    "bad", [{"type": "tcn"}, {"width": 0}, {"batch": -1}, {"precision": "fp8"}, {"loop": "x"}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        bench_step(**bad)


def test_the_stopwatch_counts_queued_work_and_leaves_out_the_warm_up(monkeypatch):
    now, queued = [0.0], [60.0]  # a minute of compiling, then 2 ms a step

    def wait():
        now[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(workload.time, "perf_counter", lambda: now[0])
    assert workload.milliseconds(lambda: queued.append(0.002), wait) == pytest.approx(2)
