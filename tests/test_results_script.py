"""scripts/results.py, without its hours of training."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from frnn import InputError
from frnn.primitives.shot import Label, RawShot, Series, ShotId

SCRIPTS = Path(__file__).parents[1] / "scripts"
PROGRAM = """
import functools, benchmark_fits
job = "import time; print('at work', flush=True); time.sleep(600)"
benchmark_fits.in_new_process(functools.partial(exec, job))
"""


@pytest.fixture
def script(monkeypatch, tmp_path):
    """The script, publishing to a copy of the page that has no figures yet."""
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # as the script leaves it
    module = importlib.import_module("results")
    monkeypatch.setattr(module, "PAGE", Path(shutil.copy(module.PAGE, tmp_path)))
    monkeypatch.setattr(module, "PUBLISHED", tmp_path.resolve() / "results.json")
    return module


@pytest.fixture
def sets(script):
    return importlib.import_module("benchmark_sets")


def metrics(auc, strict_auc, half=0.02):
    values = {"auc": auc, "strict_auc": strict_auc, "tpr_at_5pct_fpr": 0.5}
    return values | {f"{key}_interval": [x - half, x + half] for key, x in values.items()}


def saved(path, name, forest, boosting, seed=0):
    """A file of one set's figures, in which the preset has 0.8 and 0.6."""
    rows = {"preset": metrics(0.8, 0.6) | {"disruptive": 40, "clean": 60}}
    for trees, (auc, strict) in {"forest": forest, "boosting": boosting}.items():
        rows[trees] = metrics(auc, strict) | {"difference": metrics(0.8 - auc, 0.6 - strict)}
    part = {"table": "simulated", "title": name, "window": [0.03, 0.2], "rows": rows}
    path.write_text(json.dumps({name: part | {"seed": seed, "overrides": []}}))
    return str(path)


def test_the_page_shows_the_committed_figures(script):
    shutil.copy(SCRIPTS.parent / "docs/results.json", script.PUBLISHED)
    committed = script.PAGE.read_text()
    script.main(["--merge"])
    assert script.PAGE.read_text() == committed


def test_figures_merge_and_each_area_is_held_against_its_better_trees(script, tmp_path, capsys):
    level = saved(tmp_path / "a.json", "rare", forest=(0.81, 0.61), boosting=(0.7, 0.5))
    behind = saved(tmp_path / "b.json", "few", forest=(0.81, 0.5), boosting=(0.7, 0.63))
    assert script.main(["--merge", level]) == 0
    assert script.main(["--merge", behind]) == 1
    assert capsys.readouterr().err == (
        "few: the preset is behind boosting in strict_auc: -0.030 (-0.050 to -0.010)\n"
    )
    assert list(json.loads(script.PUBLISHED.read_text())) == ["few", "rare"]
    (line,) = (line for line in script.PAGE.read_text().splitlines() if "**few**" in line)
    assert "| -0.010 (-0.030 to +0.010) | -0.030 (-0.050 to -0.010) |" in line
    assert "**rare**" in script.PAGE.read_text()


def test_a_trial_is_not_published(script, tmp_path):
    with pytest.raises(InputError, match="as a trial"):
        script.main(["--merge", saved(tmp_path / "a.json", "few", (0.7, 0.5), (0.7, 0.5), seed=1)])
    committed = script.PAGE.read_text()
    assert script.main(["--only", "mast", "--seed", "1"]) == 0
    assert script.PAGE.read_text() == committed
    assert not script.PUBLISHED.exists()


def test_measured_sets_need_data_and_the_huge_one_a_gpu_or_its_name(script, monkeypatch, capsys):
    monkeypatch.setattr(script, "usable_gpus", list)
    parts = script.all_parts()
    chosen = script.choose(parts, None, None)
    assert {part.table for part in chosen.values()} == {"simulated"}
    assert next(iter(chosen)) == "long"
    assert "mast: skipped" in capsys.readouterr().out
    assert list(script.choose(parts, ["cmod", "jet-size"], Path())) == ["jet-size", "cmod"]


def rising_shots(disrupts):
    time = np.arange(0, 3, 0.1)
    for number in range(1200):
        series = {"ip": Series(time, 1 + time.astype(np.float32))}
        yield RawShot(ShotId("", number), Label(3.0 if disrupts(number) else None), series)


@pytest.mark.slow
def test_rare_disruptions_are_a_twentieth_of_the_training_shots(sets):
    campaign = replace(sets.SETS["rare"], train=200)
    shots = campaign.change(rising_shots(lambda number: number % 2), campaign, None)
    disruptive = [shot.label.disruptive for shot in shots]
    assert sum(disruptive[:200]) == 10
    assert sum(disruptive[200:400]) == 100


@pytest.mark.slow
def test_sensors_drift_and_fail_whatever_the_label(sets):
    def readings(disrupts):
        campaign, shots = sets.SETS["faulty"], rising_shots(lambda _: disrupts)
        changed = campaign.change(shots, campaign, np.random.default_rng(0))
        return np.array([shot.series["ip"].values for shot in changed])

    values = readings(True)
    np.testing.assert_array_equal(values, readings(False))
    last, before = values[:, -1], values[:, -2]
    for failed in np.isnan(last), last == 0, (last == before) & (last != 0):
        assert 0.02 < failed.mean() < 0.06
    assert abs(np.nanmedian(last[-100:]) / np.nanmedian(last[:100]) - 1) > 0.01


@pytest.mark.slow
@pytest.mark.long
def test_a_preset_that_learns_nothing_fails_the_benchmark(script, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(script.SETS, "few", replace(script.SETS["few"], train=80, test=48, dt=0.02))
    file = tmp_path / "trial.json"
    tiny = ["model.width=4", "model.layers=1", "training.epochs=1", "model.baseline.trees=20"]
    tiny += ["target.warning=0.2", "alarm.max_warning=0.5", "optimiser.learning_rate=1e-9"]
    arguments = ["--only", "few", "--jobs", "2", "--results", str(file), "--set", *tiny]
    assert script.main(arguments) == 1
    assert "few: the preset is behind" in capsys.readouterr().err

    rows = json.loads(file.read_text())["few"]["rows"]
    assert list(rows) == ["preset", "forest", "boosting"]
    for row in rows["forest"], rows["boosting"]:
        assert row["disruptive"] + row["clean"] == 48
        difference = rows["preset"]["auc"] - row["auc"]
        assert row["difference"]["auc"] == pytest.approx(difference, abs=1e-5)
    assert not script.PUBLISHED.exists()


@pytest.mark.slow
def test_no_worker_outlives_the_script():
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM], cwd=SCRIPTS, stdout=subprocess.PIPE, start_new_session=True
    ) as script:
        try:
            assert script.stdout.readline() == b"at work\n"
            script.terminate()
            script.communicate(timeout=60)  # the pipe stays open while any worker lives
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
