import importlib.util
import json
import logging

import jax
import pytest

from frnn.bench import workload
from frnn.bench.step import bench_step
from frnn.primitives.errors import InputError


def test_the_step_is_timed_beside_the_peers_that_are_installed(caplog):
    settings = {"layers": 1, "width": 8, "batch": 2, "length": 4, "precision": "fp32"}
    with caplog.at_level(logging.INFO, "frnn"):
        result = json.loads(json.dumps(bench_step(**settings)))
    assert result.items() >= {**settings, "loop": "scan"}.items()
    assert result["device"] == jax.devices()[0].device_kind
    assert min(result["ms"], *result["peers"].values()) > 0
    assert "flax_fp32" in result["peers"]
    if importlib.util.find_spec("torch") is None:
        assert list(result["peers"]) == ["flax_fp32"]
        assert "PyTorch is not installed" in caplog.text


@pytest.mark.parametrize("bad", [{"width": 0}, {"batch": -1}, {"precision": "fp8"}, {"loop": "x"}])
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
