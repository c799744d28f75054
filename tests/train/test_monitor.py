"""The log, the timings and TensorBoard."""

import logging
import shutil

import pandas as pd
import pytest

import frnn
from frnn.primitives import stopwatch
from frnn.train.monitor import PHASES, time_taken


def scalars(folder):
    """(tag, step, value), as TensorBoard itself reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return [(tag, e.step, e.value) for tag in events.Tags()["scalars"] for e in events.Scalars(tag)]


def test_timings_and_tensorboard_hold_each_epoch_once_across_jobs(run, tmp_path, caplog):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    with caplog.at_level(logging.INFO, "frnn"):
        history = frnn.fit(copy / "config.yaml", {"training.epochs": 4}).history
    assert all(f"{phase} " in caplog.text.partition("time: ")[2] for phase in PHASES)
    timing = pd.read_csv(copy / "timing.csv")
    assert timing[list(PHASES)].sum(axis=1).tolist() == pytest.approx(history.seconds, abs=2e-3)

    logged = pd.DataFrame(scalars(copy / "tensorboard")).pivot(index=1, columns=0, values=2)
    assert logged.index.tolist() == timing.epoch.tolist() == [1, 2, 3, 4]
    assert logged["validation/auc"].tolist() == pytest.approx(history.validation_auc)
    assert logged["train/loss"].tolist() == pytest.approx(history.train_loss)


def test_the_summary_weighs_utilisation_by_time():
    timings = [
        {"epoch": 1, "compute": 1, "compilation": 2, "gpu_utilisation": 0.2},
        {"epoch": 2, "compute": 1, "gpu_utilisation": 1.0},
    ]
    summary = time_taken(timings)
    assert summary == "4.0 s: compute 50%, compilation 50%; GPU utilisation 40%"


def test_a_second_is_charged_to_the_innermost_block_alone(monkeypatch):
    monkeypatch.setattr(stopwatch.time, "perf_counter", iter([0, 1, 3, 10, 11, 50, 60]).__next__)
    clock = stopwatch.Stopwatch()
    with clock("outer"), clock("inner"):
        pass
    assert clock.take() == {"outer": 3, "inner": 7}
    assert clock.read() == {}
