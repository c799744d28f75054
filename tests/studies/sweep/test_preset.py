"""Sweeps under `preset: auto`."""

import shutil

import pandas as pd
import pytest

import frnn
from frnn.config import Config, load_config
from frnn.studies.sweep.checks import checked
from frnn.studies.sweep.settings import load_sweep
from frnn.studies.sweep.setup import joined
from tests import synthetic
from tests.damage import contents

# The preset chooses the epochs and which of them is kept. The trial's one key is at its default.
KEYS = {"model.ensemble": 3, "model.width": 8, "training.updates": 3, "alarm.min_warning": 3e-4}
KEYS |= {"space.optimiser.weight_decay": [Config().optimiser.weight_decay], "workers": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Shots that the default `data.min_duration` would all leave out."""
    path = tmp_path_factory.mktemp("data") / "fast.csv"
    synthetic.hurried(synthetic.table()).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def result(source):
    return frnn.run_sweep(source, KEYS | {"out": source.with_name("sweep")}, quiet=True)


@pytest.mark.slow
def test_best_yaml_repeats_the_trial_with_the_presets_choices_and_no_cross_fitting(result):
    (row,) = result.table.itertuples()
    trial, best = load_config(result.path / "trials/0/config.yaml"), load_config(result.best)
    assert (row.state, row.epochs) == ("complete", trial.training.epochs)
    assert trial.optimiser.weight_decay == Config().optimiser.weight_decay
    assert trial.data.normaliser != Config().data.normaliser
    assert not trial.data.split.cross_fit
    assert not best.data.split.cross_fit
    run = frnn.fit(result.best, quiet=True)
    history = pd.read_csv(result.path / "trials/0/history.csv")
    assert list(run.history.validation_loss) == pytest.approx(list(history.validation_loss))
    assert run.metrics["best_epoch"] == row.best_epoch
    assert run.metrics["validation"]["auc"] == pytest.approx(row.auc)
    assert (run.path / "splits.csv").read_text() == (result.path / "splits.csv").read_text()


@pytest.mark.slow
def test_a_later_job_repeats_the_shared_choices_and_may_not_set_another_key(
    result, source, tmp_path, monkeypatch
):
    keys = KEYS | {"out": shutil.copytree(result.path, tmp_path / "copy")}
    rule = {"alarm.max_warning": 0.5}  # as of a later release
    monkeypatch.setattr("frnn.train.preset.choose_alarm", lambda own, *_: own.choose("", rule))
    with joined(checked(load_sweep(source, keys))) as spec:
        assert spec.record.config.alarm == load_config(result.best).alarm
    before = contents(keys["out"])
    with pytest.raises(frnn.InputError, match=r"training\.epochs was left to the preset"):
        frnn.run_sweep(source, keys | {"training.epochs": Config().training.epochs})
    assert contents(keys["out"]) == before


def test_trials_with_a_recipe_and_seed_of_their_own_get_the_shared_choices(
    source, tmp_path, caplog
):
    keys = {"space.data.dt": [2e-4], "space.seed": [3], "data.split.cross_fit": True}
    with joined(checked(load_sweep(source, KEYS | keys | {"out": tmp_path}))) as spec:
        trial = spec.trial_config({"data.dt": "0.0002", "seed": "3"}, tmp_path / "trial")
    shared = spec.record.config
    assert spec.record.reasons.keys() == {"data.min_duration", "alarm.max_warning"}
    assert (trial.alarm, trial.data.min_duration) == (shared.alarm, shared.data.min_duration)
    assert not trial.data.split.cross_fit
    assert "cross_fit is not used" in caplog.text


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"space.preset": ["auto", None]}, "cannot be swept"), ({"metric": "loss"}, "set that key")],
)
def test_trials_that_could_not_be_compared_are_refused(source, keys, cause):
    with pytest.raises(frnn.InputError, match=cause):
        checked(load_sweep(source, KEYS | keys))
