"""Whole runs: what they leave, what may shape them, and training into the same folder again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import frnn
from frnn.config import load_config
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import Predictor
from frnn.train import job
from frnn.train.state import latest_checkpoint
from tests import synthetic


def fit(source, out, **overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    return frnn.fit(synthetic.TINY, {"data.source": source, "out": out, **keys}, quiet=True)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "copy")


def test_a_run_learns_and_leaves_the_promised_files(run):
    assert run.metrics["test"]["auc"] > 0.9
    assert {"auc", "strict_auc", "tpr", "fpr"} <= run.metrics["validation"].keys()
    assert run.history.epoch.tolist() == [1, 2, 3]
    assert list(run.scores) == ["machine", "shot", "time", "score", "split"]
    assert run.scores.groupby("shot").split.nunique().tolist() == [1] * 60
    assert f"{run.metrics['test']['strict_auc']:.3f}" in run.report.read_text()


def test_the_metrics_follow_from_the_saved_scores_and_the_source(run, shots_csv):
    table = pd.read_csv(shots_csv).round({"time": 6})
    rows = run.scores.round({"time": 6}).merge(table, on=["shot", "time"], validate="1:1")
    assert len(rows) == len(table)
    timely = rows[~(rows.time_until_disrupt < 0.03 - 1e-6)].groupby(["split", "shot"])
    peak, disruptive = timely.score.max(), timely.time_until_disrupt.count() > 0
    for split in ("validation", "test"):
        area = roc_auc_score(disruptive[split], peak[split])
        assert run.metrics[split]["auc"] == pytest.approx(area)
        assert run.metrics[split]["fpr"] == (peak[split][~disruptive[split]] > run.threshold).mean()


def test_changing_test_shots_changes_nothing_that_was_fitted(run, shots_csv, tmp_path):
    table = synthetic.table()
    test = table.shot.isin(run.scores.query("split == 'test'").shot)
    table.loc[test, ["ip", "n_e", "mode"]] *= -1000
    ends = table.groupby("shot").time.transform("max") - table.time
    table.loc[test, "time_until_disrupt"] = ends.where(table.time_until_disrupt.isna())
    table[~test | (table.time > 0.1)].to_parquet(tmp_path / "changed.parquet")
    other = fit(tmp_path / "changed.parquet", tmp_path / "other")

    ours, theirs = (Predictor.load(RunFolder(r.path).predictor) for r in (run, other))
    assert theirs.spec.normaliser == ours.spec.normaliser
    assert theirs.threshold == ours.threshold
    np.testing.assert_equal(theirs.weights, ours.weights)
    assert other.metrics["test"] != run.metrics["test"]


def test_a_finished_run_is_left_as_it_is_wherever_its_data_now_lies(run, copy, shots_csv, tmp_path):
    results = {name: (copy / name).stat().st_mtime_ns for name in ("report.html", "predictor.h5")}
    assert frnn.fit(copy / "config.yaml", quiet=True).path == copy
    store = frnn.make_store(shots_csv, tmp_path / "moved.h5")
    assert fit(store, copy).metrics == run.metrics
    assert results == {name: (copy / name).stat().st_mtime_ns for name in results}


def test_a_resumed_run_equals_an_uninterrupted_one_even_past_a_damaged_checkpoint(
    run, copy, shots_csv
):
    (copy / "metrics.json").unlink()
    with pytest.raises(frnn.InputError, match="has not finished"):
        frnn.load_run(copy)
    newest = copy / "checkpoints/epoch-000003.h5"
    newest.write_bytes(newest.read_bytes()[:3000])
    assert fit(shots_csv, copy).metrics == run.metrics
    ours, theirs = (latest_checkpoint(path / "checkpoints") for path in (run.path, copy))
    np.testing.assert_equal(theirs.weights, ours.weights)
    assert theirs.history[:2] == ours.history[:2]  # timings included: those were not run again


def test_a_higher_cap_trains_on_until_patience_ends_and_keeps_the_best_epoch(copy, shots_csv):
    longer = fit(shots_csv, copy, training__epochs=200)
    best = longer.metrics["best_epoch"]
    assert len(longer.history) == longer.metrics["epochs"] == best + 8
    kept, last = Predictor.load(copy / "predictor.h5"), latest_checkpoint(copy / "checkpoints")
    np.testing.assert_equal(kept.weights, last.best_weights)
    assert not np.array_equal(kept.weights["readout"], last.weights["readout"])
    row = longer.history.iloc[best - 1]
    assert row.validation_strict_auc == pytest.approx(longer.metrics["validation"]["strict_auc"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model__width": 9}, "model.width was 8, and is now 9"),
        ({"seed": 1}, "seed was 0"),
        ({"training__epochs": 2}, "may only rise"),
        ({"data__signals": ["ip"]}, "data.signals were ip, n_e, mode"),
        ({"data__dt": 0.02}, "data.dt was 0.01"),
        ({"data__signals__mode__unit": "T"}, "mode.unit was empty, and is now T"),
    ],
)
def test_another_configuration_is_refused_and_nothing_is_lost(copy, shots_csv, change, cause):
    before = snapshot(copy)
    with pytest.raises(frnn.InputError, match=cause):
        fit(shots_csv, copy, **change)
    assert snapshot(copy) == before


def test_other_data_is_refused(copy, tmp_path):
    table = synthetic.table()
    table.loc[5, "ip"] += 1
    table.to_csv(tmp_path / "shots.csv", index=False)
    with pytest.raises(frnn.InputError, match=r"the shots.*have changed"):
        fit(tmp_path / "shots.csv", copy)


def test_a_folder_of_other_files_and_a_folder_in_use_are_refused(copy, shots_csv, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(frnn.InputError, match=r"is not a run but holds a config\.yaml"):
        fit(shots_csv, tmp_path)
    with RunFolder(copy).claim(), pytest.raises(frnn.InputError, match="another job"):
        fit(shots_csv, copy)


def test_a_run_from_a_later_release_is_refused(copy):
    (copy / "run.json").write_text(json.dumps({"version": 99, "shape": "unknown"}))
    with pytest.raises(frnn.InputError, match="format version 99"):
        frnn.load_run(copy)


def test_hinge_sgd_and_fp16_train_without_test_shots(shots_csv, tmp_path):
    run = fit(
        shots_csv,
        tmp_path / "run",
        target__type="hinge",
        optimiser={"type": "sgd", "learning_rate": 0.2},
        training__precision="fp16",
        data__split__test=0,
        data__normaliser__type="meanvar",
    )
    assert run.metrics["validation"]["auc"] > 0.9
    assert "test" not in run.metrics
    assert run.scores.score.min() < 0


def test_divergence_is_an_error_and_never_a_number(shots_csv, tmp_path):
    with pytest.raises(frnn.InputError, match="diverged"):
        fit(shots_csv, tmp_path, optimiser__learning_rate=1e38, optimiser__weight_decay=100)
    assert not (tmp_path / "metrics.json").exists()
    assert fit(shots_csv, tmp_path, training__epochs=1).metrics["epochs"] == 1  # as it advised


@pytest.mark.slow
def test_a_staged_copy_is_checked_and_never_recorded(run, shots_csv, tmp_path):
    store = frnn.make_store(shots_csv, tmp_path / "shots.h5")
    other = frnn.make_store(synthetic.table(seed=1), tmp_path / "other.h5")
    with pytest.raises(frnn.InputError, match=r"other\.h5 is not a copy of"):
        fit(store, tmp_path / "run", data__staged=other)
    staged = fit(store, tmp_path / "run", data__staged=shutil.copy(store, tmp_path / "node.h5"))
    assert staged.metrics == run.metrics
    assert not any(b"node.h5" in content for content in snapshot(staged.path).values())


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ({"optimiser.scaling": "none", "optimiser.scaling_cap": 2}, "optimiser.scaling_cap"),
        ({"training.monitor": "last", "training.patience": 2}, "training.patience"),
        (
            {"model.type": "svm", "training": {"device": "cpu", "noise": 1}, "parallel.every": 2},
            "training.noise, parallel.every",
        ),
        (
            {"data.normaliser.window": 3, "model.baseline.trees": 5, "alarm.confidence": 0.5},
            "data.normaliser.window, model.baseline.trees, alarm.confidence",
        ),
    ],
)
def test_keys_that_nothing_reads_are_named_in_one_warning(keys, unused, caplog):
    job._warn_of_unused_keys(load_config(None, keys))
    assert [record.message.rpartition(": ")[2] for record in caplog.records] == [unused]


def test_a_job_warns_of_unused_keys_but_not_in_our_files_or_its_own(copy, caplog):
    shipped = (Path(__file__).parents[2] / "conf").glob("*.yaml")
    for path in [copy / "config.yaml", *shipped]:
        if path.stem not in ("sweep", "control"):
            job._warn_of_unused_keys(load_config(path))
    assert not caplog.records
    keys = {"model.type": "threshold", "model.baseline.trees": 5, "out": copy.with_name("other")}
    frnn.fit(copy / "config.yaml", keys, quiet=True)
    assert caplog.text.count("model.baseline.trees") == 1
