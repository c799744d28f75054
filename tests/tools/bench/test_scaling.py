"""Timing real ranks, the fit and the projection. No test depends on how fast the ranks are."""

import json
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from frnn.config import ParallelSettings
from frnn.preprocess.batches import BatchLayout
from frnn.primitives.errors import InputError
from frnn.tools.bench.scaling import bench
from frnn.tools.bench.scaling import launch as launching
from frnn.tools.bench.scaling.bench import summarise
from frnn.tools.bench.scaling.launch import Launcher
from frnn.tools.bench.scaling.projection import (
    Interconnect,
    ProjectedJob,
    fit_epoch_time,
    project,
    step_time,
)
from frnn.tools.bench.scaling.report import describe, describe_fit, draw
from tests.ranks import launch

LINK = Interconnect(latency=1e-5, bandwidth=1e9)
JOB = ProjectedJob(1e-3, 250_000, 4, 10, [100] * 64, ParallelSettings())
two_cores = pytest.mark.skipif(len(launching.physical_cores()) < 2, reason="needs two cores")


def synchronised(**keys):
    return replace(JOB, parallel=ParallelSettings(**keys))


def test_the_fit_recovers_the_law_and_shows_where_it_does_not_hold():
    workers = np.array([1, 2, 4, 8, 64])
    fit = fit_epoch_time(workers, (30 + 2 * np.log2(workers)) / workers)
    assert [fit["a_s"], fit["b_s"], fit["worst_misfit"]] == pytest.approx([30, 2, 0], abs=1e-9)
    serial = fit_epoch_time(workers, 30 / workers + 3)
    assert serial["worst_misfit"] > 0.2
    assert serial["b_error_s"] > 0.2 * serial["b_s"]
    assert "largest error over 5 points" in describe_fit(serial)


def test_a_fit_to_too_few_points_says_so():
    assert "No fit" in describe_fit(fit_epoch_time([1], [3.0]))
    fit = fit_epoch_time([1, 2], [3.0, 2.0])
    assert [fit["a_s"], fit["b_s"]] == pytest.approx([3, 1])
    assert fit["worst_misfit"] is fit["b_error_s"] is None
    assert "does not test the law" in describe_fit(fit)


def test_the_first_epoch_and_compilation_are_not_timed():
    phases = {"input": 0.5, "compute": [90, 2, 3, 40], "synchronisation": 1.5, "validation": 2}
    timing = pd.DataFrame(phases | {"checkpoints": 1, "compilation": 7})
    history = pd.DataFrame({"epoch": [1, 2, 3, 4], "validation_auc": [0.6, 0.7, 0.9, 0.8]})
    row = summarise(timing, history, time_steps=1000, patches=10, target=0.8)
    assert (row["epoch_s"], row["step_s"], row["throughput"]) == (8, 0.5, 200)
    assert (row["epochs_to_target"], row["seconds_to_target"]) == (3, 24)
    assert summarise(timing, history, 1000, 10, target=0.95)["seconds_to_target"] is None


@pytest.mark.parametrize(
    ("keys", "milliseconds"),
    [
        ({}, 1 + 0.06 + 1.75),  # six rounds, and 2 x 7/8 of a megabyte
        ({"sync": "gradient"}, 1 + 0.06 + 1.75),
        ({"messages": "fp16"}, 1 + 0.06 + 0.875),
        ({"every": 4}, 1 + 1.81 / 4),
        ({"every": "epoch"}, 1 + 1.81 / 20),
        ({"overlap": True}, 1.81),
        ({"overlap": True, "messages": "fp16"}, 1),
        ({"sync": "async"}, 8),  # the server takes eight megabytes
    ],
)
def test_a_projected_step_of_eight_workers(keys, milliseconds):
    assert 1e3 * step_time(synchronised(**keys), LINK, 8) == pytest.approx(milliseconds)


def test_the_projection_falls_with_more_workers_and_says_where_the_shots_run_out():
    projected = project(JOB, LINK)
    rows = pd.DataFrame(projected["rows"]).set_index("workers")
    assert (rows.efficiency[1], rows.index[-1]) == (1, 6000)
    assert rows.efficiency.is_monotonic_decreasing
    assert projected["most_workers_with_a_shot_a_lane"] == 16
    share = rows.efficiency_on_these_shots / rows.efficiency
    assert share[[1, 16, 32, 6000]].tolist() == pytest.approx([1, 1, 0.5, 16 / 6000])


def test_with_random_patches_the_projection_runs_out_of_patches_and_not_of_shots():
    projected = project(replace(JOB, sampler="random"), LINK)  # 640 patches
    rows = pd.DataFrame(projected["rows"]).set_index("workers")
    share = rows.efficiency_on_these_shots / rows.efficiency
    assert share[[1, 32, 128, 256]].tolist() == pytest.approx([1, 1, 1, 160 / 256])
    assert (projected["most_workers"], projected["shots_needed"]) == (160, 2400)
    result = projection_result() | {"sampler": "random"}
    result["projected"] |= projected
    assert "160 workers would have more rows than patches" in " ".join(describe(result).split())


@pytest.mark.parametrize("workers", [1, 5, 64, 500])
def test_a_projected_epoch_is_never_longer_than_the_real_one(workers):
    lengths = np.random.default_rng(0).integers(20, 200, 700).tolist()
    real = BatchLayout.assign(lengths, workers, JOB.batch, JOB.patch_length).patches
    assert 0.85 * real <= replace(JOB, lengths=lengths).patches(workers) <= real


def projection_result():
    return {
        "model": {"type": "lstm", "layers": 2, "width": 200},
        "simulated": True,
        "training_shots": 64,
        "sync": "average",
        "sampler": "sequential",
        "projected": {"step_origin": "given", **project(JOB, LINK)},
    }


def test_a_projection_is_called_one_in_the_text_and_the_figure():
    result = projection_result()
    text = " ".join(describe(result).split())
    for words in ("simulated", "Projection, not", "10 µs and 1 GB/s", "more than 16 workers"):
        assert words in text
    assert draw(result).axes[0].get_title("left").startswith("Projection, not a measurement")


def test_counts_start_at_one_and_never_exceed_the_host():
    assert Launcher(["mpirun"], capacity=12).counts(None) == [1, 2, 4, 8, 12]
    assert Launcher(["srun"]).counts([64, 8]) == [1, 8, 64]
    with pytest.raises(InputError, match="3 ranks would share this host's 2 GPUs"):
        Launcher(["mpirun"], capacity=2, gpus=["0", "1"]).counts([3])


def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(launching, "own_cores", lambda: [0, 1, 2, 3])
    for thread in range(4):
        path = tmp_path / f"cpu{thread}/topology/thread_siblings_list"
        path.parent.mkdir(parents=True)
        path.write_text(f"{thread % 2},{thread % 2 + 2}\n")
    assert list(launching.physical_cores(tmp_path).values()) == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--parts", "mesure"], "did you mean 'measure'"),
        (["--ranks", "1,two"], "--ranks should be counts"),
        (["--workers", "0"], "--workers should be counts"),
        (["--ranks", "60000"], "would not show scaling"),
        (["--target", "90"], "--target"),
        (["--bandwidth", "nan"], "--bandwidth"),
        (["--launcher", "no-such-launcher -x"], "--launcher"),
        (["--launcher", sys.executable], "needs --ranks"),
        (["--out", "plot.gif"], "should end in"),
        (["model.type=svm"], "choose a network"),
        (["model.widht=3"], "did you mean 'width'"),
        (["training.epochs=1"], "the first is not timed"),
        (["--shots", "100", "data.source=shots.csv"], "--shots is for simulated"),
    ],
)
def test_bad_input_is_refused_before_any_work(command, arguments, words):
    status, output, errors = command("bench", "scaling", *arguments)
    assert (status, output) == (2, "")
    assert words in errors


def test_a_users_figure_is_refused_and_an_edited_one_is_kept(command, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "bench_scaling", lambda *_, **__: projection_result())
    path = tmp_path / "scaling.svg"
    path.write_text("mine")
    assert command("bench", "scaling", "--out", path)[0] == 2
    assert path.read_text() == "mine"
    path.write_text(edited := "<!-- written by frnn bench scaling --> and then edited")
    assert command("bench", "scaling", "--out", path)[0] == 0
    assert "Projection" in path.read_text()
    assert (tmp_path / "scaling.1.svg").read_text() == edited


PINNING = """
    import json, os
    import numpy
    from frnn.tools.bench.scaling.launch import pin
    from frnn.hardware.world import join_world
    os.sched_setaffinity(0, {%s})
    with join_world() as world:
        pin(world)
        threads = map(int, os.listdir("/proc/self/task"))
        used = world.gather(sorted(set().union(*map(os.sched_getaffinity, threads))))
        if world.is_root:
            print(json.dumps(used))
"""


@pytest.mark.slow
@two_cores
def test_every_thread_of_a_rank_is_on_one_core_of_its_own():
    first, second, *_ = launching.physical_cores().values()
    script = textwrap.dedent(PINNING % f"{first}, {second}")
    assert json.loads(launch(1, "-c", script).stdout) == [[first]]
    assert json.loads(launch(2, "-c", script).stdout) == [[first], [second]]
    crowded = launch(3, "-c", script)
    assert crowded.returncode == 2
    assert "rank 2 would share one of 2 cores" in crowded.stderr


@pytest.mark.slow
@two_cores
@pytest.mark.parametrize("sync", ["gradient", "async"])
@pytest.mark.long
def test_ranks_are_timed_through_a_launcher_on_the_users_shots(
    command, conf, tmp_path, monkeypatch, sync
):
    monkeypatch.chdir(tmp_path)
    launcher = f"env MARK='a b' {Launcher.find(None, 'auto').command[0]}"
    options = ["--parts=measure", "--ranks=2", f"--config={conf}", f"--launcher={launcher}"]
    keys = [f"parallel.sync={sync}", "training.device=cpu"]
    status, output, errors = command("bench", "scaling", *options, *keys)
    assert status == 0, errors
    assert f"sync {sync}" in output
    assert "does not test" in " ".join(output.split())
    assert "simulated" not in output
    assert list(tmp_path.iterdir()) == [conf]


@pytest.mark.slow
def test_a_launcher_that_fails_or_starts_nothing_is_reported(command, conf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for launcher, words in ("false", "ended with status 1"), ("true", "0 trained together"):
        arguments = "--config", conf, "--ranks", 1, "--launcher", launcher
        status, _, errors = command("bench", "scaling", *arguments)
        assert status == 2
        assert words in errors


@pytest.mark.slow
@two_cores
@pytest.mark.long
def test_all_parts_on_simulated_shots(command, tmp_path):
    options = ["--shots=300", "--ranks=2", "--workers=2,16", "--target=0.7", "--json"]
    options += ["--out", tmp_path / "scaling.svg"]
    keys = ["model.layers=1", "model.width=8", "optimiser.learning_rate=0.01"]
    keys += ["training.epochs=10", "training.device=cpu"]
    status, output, errors = command("bench", "scaling", *options, *keys)
    assert status == 0, errors
    result = json.loads(output)
    one, two = result["measured"]["rows"]
    assert (one["ranks"], two["ranks"], one["speedup"]) == (1, 2, 1)
    assert 0 < two["synchronisation_s"] < two["epoch_s"]
    assert result["projected"]["step_s"] == one["step_s"]
    assert result["projected"]["message_bytes"] > 4 * 4 * 8 * (8 + 9)

    few, many, abrupt = result["convergence"]["rows"]
    assert many["lanes"] == 8 * few["lanes"]
    assert (many["warmup"], abrupt["warmup"]) == (2, 0)
    assert many["curve"][0]["auc"] != abrupt["curve"][0]["auc"]
    assert all(row["curve"][-1]["auc"] >= 0.7 for row in (few, many, abrupt))
    for words in ("simulated", "Measured", "Projection", "Emulated"):
        assert words in describe(result)
        assert words in (tmp_path / "scaling.svg").read_text()


@pytest.mark.slow
@two_cores
@pytest.mark.long
def test_all_parts_under_the_preset(command, shots_csv, tmp_path):
    (conf := tmp_path / "conf.yaml").write_text("preset: auto")
    keys = [f"data.source={shots_csv}", "model.ensemble=3", "model.width=8", "training.device=cpu"]
    keys += ["training.batch=8"]
    options = [f"--config={conf}", "--ranks=2", "--workers=1,2", "--target=0.7", "--json"]
    status, output, errors = command("bench", "scaling", *options, *keys)
    assert status == 0, errors
    result = json.loads(output)
    assert (result["sampler"], result["training_shots"]) == ("random", 48)
    assert all(row["best_auc"] >= 0.7 for row in result["measured"]["rows"])
    assert all(row["curve"][-1]["auc"] >= 0.7 for row in result["convergence"]["rows"])
