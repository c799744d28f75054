"""A job that overlaps its stages and packs on its device, against one that does neither."""

import logging
import os
import re
import signal
import threading
import time
import traceback
import weakref
from concurrent.futures import CancelledError
from functools import partial

import jax
import numpy as np
import pytest

import frnn
from frnn.config import load_config
from frnn.hardware.world import World
from frnn.models import model, packing
from frnn.predictor import folder as folder_module
from frnn.predictor.folder import RunFolder
from frnn.train import background, job, loop
from frnn.train.final_scores import FinalScorer
from frnn.train.job import BESIDE, run_job
from frnn.train.loader import Loader

TREES = {"report.baseline": "forest", "model.baseline.trees": 4}


def use_devices(monkeypatch, count):
    claim = job.claim_devices
    monkeypatch.setattr(job, "claim_devices", lambda *given: claim(*given)[:count])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives a function after which any device is treated as a GPU with much to pack."""

    def switch():
        monkeypatch.setattr(background, "_PLATFORMS", ("cpu", "gpu"))
        monkeypatch.setattr(background, "_FEWEST_CORES", 1)
        monkeypatch.setattr(packing, "_PLATFORMS", ("cpu", "gpu"))
        monkeypatch.setattr(packing, "_FEWEST_VALUES", 1)
        monkeypatch.setattr(packing, "_VALUES_A_PIECE", 4000)

    return switch


@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        (1, {}),
        pytest.param(2, {"training.sampler": "random"}, marks=pytest.mark.slow),
        pytest.param(1, {"training.memory_gb": 4e-5}, marks=pytest.mark.slow),
        pytest.param(
            1,
            {"data.split.cross_fit": True, "model.ensemble": 3, "training.hard_shots": 2},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_results_are_the_same(conf, tmp_path, monkeypatch, caplog, as_on_a_gpu, devices, keys):
    keys = keys | TREES | {"training.precision": "fp32"}
    use_devices(monkeypatch, devices)
    plain = frnn.fit(conf, keys | {"out": tmp_path / "plain"}, quiet=True)

    as_on_a_gpu()
    packed, pack = [], packing.DeviceInputs.pack
    monkeypatch.setattr(packing.DeviceInputs, "pack", lambda *a: packed.append(1) or pack(*a))
    with caplog.at_level(logging.INFO, "frnn"):
        seconds = run_job(load_config(conf, keys), World())
    stages, ours = caplog.messages[-1], frnn.fit(conf, keys, quiet=True)
    assert len(packed) >= 4
    np.testing.assert_allclose(ours.scores.score, plain.scores.score, atol=1e-4)
    assert ours.scores.shot.equals(plain.scores.shot)
    assert ours.metrics["findings"] == plain.metrics["findings"]
    assert ours.metrics["baseline"]["auc"] == plain.metrics["baseline"]["auc"]

    total, beside = re.fullmatch(r"stages: (\S+) s: .*; (.*)", stages).groups()
    assert sorted(re.findall(rf"(\w+){BESIDE}", beside)) == ["audit", "trees"]
    in_turn = sum(spent for name, spent in seconds.items() if not name.endswith(BESIDE))
    assert float(total) == pytest.approx(in_turn, abs=0.06)


@pytest.mark.slow
def test_processes_give_the_same_audit_trees_and_reference(
    conf, tmp_path, monkeypatch, as_on_a_gpu
):
    plain = frnn.fit(conf, TREES | {"out": tmp_path / "plain"}, quiet=True)
    as_on_a_gpu()
    monkeypatch.setattr(job, "_STEPS_FOR_PROCESSES", 1)
    for name in "job.audit_store", "reference._fit_and_score":  # which this process must not call
        monkeypatch.setattr(f"frnn.train.{name}", None)
    ours = frnn.fit(conf, TREES, quiet=True)
    assert ours.metrics["findings"] == plain.metrics["findings"]
    assert ours.metrics["baseline"]["auc"] == plain.metrics["baseline"]["auc"]
    first, second = (RunFolder(run.path).reference.read_bytes() for run in (plain, ours))
    assert first == second


def test_a_process_that_fails_raises_its_own_error_and_one_that_lingers_is_ended(as_on_a_gpu):
    as_on_a_gpu()
    with background.Background(World(), jax.devices()[:1]) as beside:
        lingering = beside.offer(beside.in_a_process(partial(time.sleep, 3600)))
        assert beside.offer(beside.in_a_process(os.getpid))() != os.getpid()
        assert beside.offer(beside.in_a_process(partial(print, "a banner")))() is None
        with pytest.raises(ValueError, match="no number"):
            beside.offer(beside.in_a_process(partial(float, "no number")))()
    with pytest.raises(CancelledError):
        lingering()


def test_scorers_are_compiled_before_they_are_needed(conf, monkeypatch, as_on_a_gpu):
    as_on_a_gpu()
    use_devices(monkeypatch, 1)
    monkeypatch.setattr(job, "importance_for_report", lambda *_: None)
    traced_ahead, readings = [], model.Objective.readings

    def watched(*arguments):
        traced_ahead.append(any(frame.name == "compile" for frame in traceback.extract_stack()))
        return readings(*arguments)

    monkeypatch.setattr(model.Objective, "readings", watched)
    frnn.fit(conf, {"model.width": 5}, quiet=True)
    assert traced_ahead
    assert all(traced_ahead)


@pytest.mark.parametrize("sampler", ["sequential", "random"])
def test_the_step_is_compiled_once_and_before_its_shots_are_read(
    conf, monkeypatch, caplog, as_on_a_gpu, sampler
):
    as_on_a_gpu()
    use_devices(monkeypatch, 1)
    compiled, read, make_step = threading.Event(), Loader._read, loop.make_step

    def read_late(loader):
        assert compiled.wait(60)
        read(loader)

    def watched(*arguments):
        step = make_step(*arguments)

        def run(*given):
            with jax.log_compiles():
                return step(*given)

        run.lower = lambda *given: (step.lower(*given), compiled.set())[0]
        return run

    monkeypatch.setattr(Loader, "_read", read_late)
    monkeypatch.setattr(loop, "make_step", watched)
    frnn.fit(conf, {"training.sampler": sampler}, quiet=True)
    assert "XLA compilation" not in caplog.text


@pytest.mark.parametrize(("memory_gb", "groups"), [(1, 3), (4e-5, 0)])
def test_final_scores_are_prepared_only_within_the_memory(
    conf, monkeypatch, as_on_a_gpu, memory_gb, groups
):
    as_on_a_gpu()
    use_devices(monkeypatch, 1)
    prepared, prepare = [], FinalScorer._prepare
    monkeypatch.setattr(FinalScorer, "_prepare", lambda *a: prepared.append(1) or prepare(*a))
    frnn.fit(conf, {"training.memory_gb": memory_gb}, quiet=True)
    assert len(prepared) == groups


@pytest.mark.parametrize(
    ("own", "of_host", "hinted"), [(1, 16, True), (3, 64, True), (4, 64, False), (2, 2, False)]
)
def test_a_rank_that_is_bound_to_few_cores_is_told(monkeypatch, own, of_host, hinted):
    monkeypatch.setattr(background, "own_cores", lambda: range(own))
    monkeypatch.setattr(os, "cpu_count", lambda: of_host)
    assert background.hint_on_cores(jax.devices("cpu")) is None
    monkeypatch.setattr(background, "_PLATFORMS", ("cpu",))
    hint = background.hint_on_cores(jax.devices("cpu"))
    assert f"only {own} of the host's {of_host}" in hint if hinted else hint is None


@pytest.mark.parametrize("finished_before", [False, True])
def test_a_run_is_not_finished_by_scores_that_could_not_be_written(
    conf, monkeypatch, as_on_a_gpu, finished_before
):
    def fail(*_):
        time.sleep(1)  # so that the report gets ahead
        raise OSError("the disk is full")

    def results():
        paths = folder.metrics, folder.predictor, folder.report
        return [path.read_bytes() for path in paths] if folder.metrics.exists() else None

    as_on_a_gpu()
    use_devices(monkeypatch, 1)
    folder = RunFolder(load_config(conf).out)
    if finished_before:
        frnn.fit(conf, {"training.epochs": 1}, quiet=True)
    before = results()
    with monkeypatch.context() as patch:
        patch.setattr("frnn.predictor.folder.write_score_file", fail)
        with pytest.raises((OSError, frnn.InputError), match="the disk is full"):
            frnn.fit(conf, {"training.epochs": 2}, quiet=True)
    assert results() == before
    assert frnn.fit(conf, {"training.epochs": 2}, quiet=True).metrics["epochs"] == 2


def test_an_earlier_result_outlives_an_interruption_of_the_scores(conf, monkeypatch, as_on_a_gpu):
    def interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(1)
        write(*arguments)

    as_on_a_gpu()
    use_devices(monkeypatch, 1)
    run, write = frnn.fit(conf, {"training.epochs": 1}, quiet=True), folder_module.write_score_file
    monkeypatch.setattr(folder_module, "write_score_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        frnn.fit(conf, {"training.epochs": 2}, quiet=True)
    assert frnn.load_run(run.path).metrics == run.metrics


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_training_shots_are_freed_before_the_final_scores(
    conf, monkeypatch, as_on_a_gpu, overlaps
):
    loaders, alive, read, score = [], [], Loader._read, FinalScorer.score_and_write
    monkeypatch.setattr(Loader, "_read", lambda own: loaders.append(weakref.ref(own)) or read(own))
    monkeypatch.setattr(
        FinalScorer, "score_and_write", lambda *a: alive.append(loaders[0]()) or score(*a)
    )
    use_devices(monkeypatch, 1)
    if overlaps:
        as_on_a_gpu()
    frnn.fit(conf, quiet=True)
    assert alive == [None]


def test_an_error_in_a_thread_ends_the_job(conf, monkeypatch, as_on_a_gpu):
    def fail(*_):
        raise frnn.InputError("the store is damaged")

    as_on_a_gpu()
    monkeypatch.setattr(job, "audit_store", fail)
    with pytest.raises(frnn.InputError, match="the store is damaged"):
        frnn.fit(conf, quiet=True)
