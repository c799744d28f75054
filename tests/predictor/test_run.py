import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import frnn
from tests import synthetic

FOUR = synthetic.table(4, seed=5)


def test_predictions_are_the_scores_of_the_run_and_need_only_its_folder(run, shots_csv, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "moved", ignore=shutil.ignore_patterns("store.h5"))
    predicted = frnn.load_run(moved).predict(shots_csv)
    saved = run.scores.sort_values(["shot", "time"])
    assert list(predicted) == ["shot", "time", "score", "alarm"]
    np.testing.assert_array_equal(predicted[["shot", "time"]], saved[["shot", "time"]])
    np.testing.assert_allclose(predicted.score, saved.score, atol=1e-6)
    over = predicted.score.astype(float) > run.threshold
    assert predicted.alarm.tolist() == over.groupby(predicted.shot).cummax().tolist()
    assert 0 < predicted.alarm.mean() < 1


@settings(max_examples=15)
@given(now=st.integers(0, 28), future=st.sampled_from(["cut", "wild", "missing", "unlabelled"]))
def test_cutting_a_shot_short_or_changing_its_future_changes_no_earlier_score(run, now, future):
    later = FOUR.time > (now + 0.5) * synthetic.DT
    changed = {
        "cut": FOUR[~later],
        "wild": FOUR.assign(n_e=FOUR.n_e.mask(later, 1e30), mode=FOUR["mode"].mask(later, -9)),
        "missing": FOUR.assign(ip=FOUR.ip.mask(later)),
        "unlabelled": FOUR.drop(columns="time_until_disrupt"),
    }[future]
    whole, other = (
        run.predict(t).query(f"time < {(now + 0.5) * synthetic.DT}") for t in (FOUR, changed)
    )
    assert len(other) == 4 * (now + 1)
    np.testing.assert_allclose(other.score, whole.score, atol=1e-6)


def test_a_score_depends_neither_on_other_shots_nor_on_the_chunking(run, monkeypatch):
    table = synthetic.table(12, seed=1)
    together = run.predict(table)
    monkeypatch.setattr("frnn.models.scorer.PATCH_LENGTH", 7)
    alone = pd.concat([run.predict(rows) for _, rows in table.groupby("shot")])
    np.testing.assert_allclose(alone.score, together.score, atol=1e-6)


def test_columns_are_found_by_name_and_a_store_serves_like_its_table(run, tmp_path):
    shuffled = FOUR[FOUR.columns[::-1]].rename(columns=str.upper).assign(extra=1.0)
    store = frnn.make_store(shuffled, tmp_path / "s.h5")
    pd.testing.assert_frame_equal(run.predict(store), run.predict(FOUR))
    with pytest.raises(frnn.InputError, match="no signal named 'mode'; did you mean 'modes'"):
        run.predict(FOUR.rename(columns={"mode": "modes"}))


def test_another_machine_is_read_by_its_own_recipe_and_announced(run, caplog):
    theirs = FOUR.rename(columns={"ip": "current"}).assign(current=-FOUR.ip / 2)
    recipe = {"machine": "other", "signals": {"ip": {"aliases": "current", "scale": -2}}}
    pd.testing.assert_frame_equal(run.predict(theirs, recipe), run.predict(FOUR))
    assert "'other' is new to this run" in caplog.text
    both = pd.concat([FOUR.assign(machine="a"), FOUR.assign(machine="b")])
    assert run.predict(both).machine.unique().tolist() == ["a", "b"]


def test_evaluating_a_run_gives_its_metrics_again(run):
    judged = run.evaluate()
    assert {"validation", "test"} <= judged.keys()
    assert judged == {key: run.metrics[key] for key in judged}


def test_evaluating_on_other_shots_keeps_the_threshold_and_owns_up_to_overlap(
    run, shots_csv, tmp_path
):
    fresh = synthetic.table(20, seed=9).assign(shot=lambda table: table.shot + 500)
    judged = run.evaluate(fresh)
    assert (judged["seen"], judged["threshold"]) == (0, run.threshold)
    assert judged["evaluated"]["auc"] > 0.9
    assert run.evaluate(shots_csv, report=tmp_path / "page.html")["seen"] == 48
    assert "48 of these 60 shots were used to train" in (tmp_path / "page.html").read_text()
    assert "evaluated" not in run.evaluate(fresh.drop(columns="time_until_disrupt"))


def test_an_override_of_a_misspelt_signal_is_not_passed_over_in_silence(run, caplog):
    run.predict(FOUR, {"signals.IP.scale": 2, "signals.mdoe.scale": 2})
    assert caplog.messages == ["the run has no use for the signal 'mdoe'; did you mean 'mode'?"]


def test_a_run_in_hand_keeps_its_weights_and_refuses_newer_scores(run, tmp_path):
    old = frnn.load_run(shutil.copytree(run.path, tmp_path / "run"))
    new = frnn.fit(old.path / "config.yaml", {"training.epochs": 6}, quiet=True)
    assert new.threshold != old.threshold == run.threshold
    pd.testing.assert_frame_equal(old.predict(FOUR), run.predict(FOUR))
    pd.testing.assert_frame_equal(old.history, run.history)
    for stale in (lambda: old.scores), old.evaluate, old.outcomes, old.operating_point:
        with pytest.raises(frnn.InputError, match="has been trained again"):
            stale()
