"""The emulation of many workers on one device."""

import json
import math

import numpy as np
import pytest

from frnn.config import OptimiserSettings
from frnn.primitives.errors import InputError
from frnn.tools.bench.scaling.bench import load_workload, plan_workload
from frnn.tools.bench.scaling.convergence import Emulator, as_one_worker, saturation, schedules_for
from frnn.tools.bench.scaling.report import _describe_saturation
from frnn.train.state import latest_checkpoint
from frnn.train.step import learning_rates
from tests.ranks import launch


@pytest.mark.parametrize("workers", [1, 8, 9, 256])
@pytest.mark.parametrize(
    "keys", [{}, {"warmup": 0.3, "anneal": 3}, {"scaling": "linear", "warmup": 0}]
)
def test_one_worker_can_be_given_the_rates_of_many(workers, keys):
    settings = OptimiserSettings(**keys)
    for epoch in (1, 2, 3, 5):
        np.testing.assert_allclose(
            learning_rates(as_one_worker(settings, workers), epoch, 1, 7),
            learning_rates(settings, epoch, workers, 7),
        )


def test_a_schedule_that_changes_nothing_is_not_trained_again():
    names = [list(schedules_for(OptimiserSettings(), n).values()) for n in (4, 64, 256)]
    assert names[0] == ["as configured"]
    assert names[1] == ["as configured", "no warm-up"]
    assert names[2] == ["as configured", "no warm-up", "no cap", "neither"]


@pytest.mark.parametrize(
    ("epochs", "at"),
    [([2, 2, 3, 4], None), ([2, 2, 5, None], 16), ([9, 2, 5, 3], None), ([None] * 4, None)],
)
def test_saturation_is_where_over_half_of_the_work_is_wasted_for_good(epochs, at):
    rows = [
        {"workers": 4**power, "schedule": "as configured", "epochs_to_target": needed}
        for power, needed in enumerate(epochs)
    ]
    assert saturation([*rows, {"workers": 64, "schedule": "no cap", "epochs_to_target": 1}]) == at


@pytest.mark.parametrize(("passes", "verdict"), [(0.5, "is unknown"), (9, "has not saturated")])
def test_a_count_that_ran_out_of_updates_early_is_not_taken_for_a_slow_one(passes, verdict):
    common = {"schedule": "as configured", "diverged": False}
    few = {"workers": 1, "steps_to_target": None, "epochs_to_target": None}
    many = {"workers": 16, "steps_to_target": 40, "epochs_to_target": 3}
    rows = [common | few | {"curve": [{"epochs": passes}]}]
    rows += [common | many | {"curve": [{"epochs": 3}]}]
    assert verdict in _describe_saturation({"rows": rows, "saturates_at": saturation(rows)})


def test_a_joint_batch_that_cannot_fit_in_memory_is_refused(conf, tmp_path):
    job = plan_workload(load_workload(conf, ["training.sampler=random"]), None, tmp_path)
    with job.open_store() as store, pytest.raises(InputError, match="GB of memory"):
        Emulator(job, store, workers=2**16, batch=2**16)


@pytest.mark.parametrize(
    ("sampler", "fault"), [("sequential", "leave rows empty"), ("random", "outnumber the patches")]
)
def test_more_batch_rows_than_data_are_not_emulated(command, conf, sampler, fault):
    options = "--parts", "converge", "--config", conf, f"training.sampler={sampler}"
    status, _, errors = command("bench", "scaling", *options)
    assert status == 2
    assert f"would {fault}" in errors


@pytest.mark.slow
@pytest.mark.long
def test_random_patches_are_emulated_with_more_rows_than_shots_and_counted_in_passes(command, conf):
    options = "--parts=converge", f"--config={conf}", "--workers=32", "--target=0.9", "--json"
    keys = "training.sampler=random", "training.updates=8", "optimiser.warmup=0"
    status, output, errors = command("bench", "scaling", *options, *keys)
    assert status == 0, errors
    result = json.loads(output)
    (row,) = result["convergence"]["rows"]
    assert row["lanes"] > result["training_shots"]
    shots = result["training_shots"]  # of two to five patches each
    assert 2 * shots < row["steps_to_target"] * row["lanes"] / row["epochs_to_target"] < 5 * shots


@pytest.mark.slow
def test_an_emulation_learns_the_weights_of_real_ranks(conf, tmp_path):
    """With SGD, which unlike Adam would show a gradient of the wrong size."""
    keys = [
        *("model.dropout=0", "parallel.sync=gradient", "training.batch=2", "training.device=cpu"),
        *("training.epochs=3", "training.hard_shots=2"),
        "optimiser={type: sgd, learning_rate: 0.1, clip: null, warmup: 1.5, scaling_cap: 1.7}",
    ]
    done = launch(4, "-m", "frnn.train", conf, *keys)
    assert done.returncode == 0, done.stderr
    real = latest_checkpoint(tmp_path / "run" / "checkpoints")

    job = plan_workload(load_workload(conf, keys), None, tmp_path)
    with job.open_store() as store:
        emulator = Emulator(job, store, workers=4, batch=2)
        ours, uncapped = (
            list(emulator.train(as_one_worker(job.config.optimiser.but(**change), 4)))[-1]
            for change in ({}, {"scaling_cap": math.inf})
        )

    def distance(validation):
        return max(
            np.abs(validation.weights[name] - real.weights[name]).max() for name in real.weights
        )

    assert distance(ours) < 1e-5
    assert distance(uncapped) > 1e-3
    assert ours.auc == pytest.approx(real.history[-1]["validation_auc"])
    assert ours.updates == 3 * emulator.sampler.updates
