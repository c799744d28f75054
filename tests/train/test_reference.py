"""The trees that are fitted beside a network."""

from dataclasses import replace

import numpy as np
import pytest

import frnn
from frnn.config import load_config
from frnn.evaluate import roc, verdicts
from frnn.predictor.folder import RunFolder
from frnn.train import reference
from frnn.train.setup import set_up_job
from tests import synthetic
from tests.ranks import TRAIN, launch

ALARM = load_config(synthetic.TINY).alarm
FOREST = {"model.baseline.trees": 10, "report.baseline": "forest"}


def fit(source, out, keys):
    return frnn.fit(synthetic.TINY, {"data.source": source, "out": out, **keys}, quiet=True)


@pytest.fixture
def compare(run, shots_csv, tmp_path):
    """Compares the scores of `run` with trees, for a job of these keys and without some splits."""

    def call(keys, without=()):
        keys = {"data.source": shots_csv, "out": tmp_path / "job", **FOREST, **keys}
        config = load_config(synthetic.TINY, keys)
        with (folder := RunFolder(config.out)).claim():
            job = set_up_job(config, folder)
        job = replace(job, splits={k: v for k, v in job.splits.items() if k not in without})
        held_out = {name: RunFolder(run.path).read_scores(name) for name in ("validation", "test")}
        with job.open_store() as store:
            return reference.score_with_trees(job, store).compare(held_out, job.config.alarm)

    return call


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forest", "boosting"])
def test_the_trees_score_as_a_run_of_their_own_does(compare, run, shots_csv, tmp_path, kind):
    rule = {"alarm.persistence": 0.01, "alarm.arm_signal": "ip", "alarm.arm_level": 7.9e5}
    metrics, scores = compare({"report.baseline": kind, **rule})
    own = fit(shots_csv, tmp_path / "own", FOREST | {"model.type": kind, **rule})
    assert "baseline" not in own.metrics
    found = np.concatenate([shot.score for shot in scores[kind]])
    np.testing.assert_allclose(found, own.scores.query("split == 'test'").score, atol=1e-6)
    for area in ("auc", "strict_auc"):
        theirs = getattr(roc(scores[kind], ALARM), area)
        assert metrics["baseline"][area] == pytest.approx(theirs)
        difference = run.metrics["test"][area] - theirs
        assert metrics["baseline"]["difference"][area] == pytest.approx(difference)


@pytest.mark.parametrize("kind", ["robust", "quantile"])
def test_the_changes_that_the_network_is_fed_do_not_affect_the_trees(compare, kind):
    keys = {"data.normaliser.type": kind}
    plain, changed = compare(keys), compare(keys | {"data.normaliser.changes": [2, 5]})
    assert plain[0] == changed[0]
    for one, other in zip(plain[1]["forest"], changed[1]["forest"], strict=True):
        np.testing.assert_array_equal(one.score, other.score)


def test_without_test_shots_it_compares_on_validation_shots_or_says_that_it_cannot(compare):
    assert compare({}, without=["test"])[0]["baseline"]["split"] == "validation"
    metrics, scores = compare({}, without=["test", "validation"])
    assert "nothing to compare on" in metrics["baseline"]["skipped"]
    assert not scores
    assert compare({"report.baseline": None}) == ({}, {})


def test_trees_with_nothing_to_learn_say_so_and_raise_nothing(compare, run):
    metrics, _ = compare({"target.warning": 0.02})
    verdict = verdicts(run.metrics | metrics, ALARM)[0]
    assert str(verdict).startswith("Not compared with a random forest: no training step lies")


def test_many_time_steps_are_thinned_but_not_those_of_a_short_window(compare, monkeypatch):
    monkeypatch.setattr(reference, "MOST_STEPS", 1000)
    assert compare({})[0]["baseline"]["dt"] == pytest.approx(synthetic.DT)
    metrics, scores = compare({"data.dt": 0.001})
    assert metrics["baseline"]["dt"] == pytest.approx(0.003)
    assert metrics["baseline"]["auc"] > 0.9
    for shot in scores["forest"]:
        np.testing.assert_array_equal(shot.score, shot.score[::3].repeat(3)[: len(shot.time)])


@pytest.mark.slow
def test_two_ranks_record_the_comparison_and_log_it_once(conf, compare, tmp_path):
    done = launch(2, *TRAIN, conf, *(f"{key}={value}" for key, value in FOREST.items()))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("than a random forest") == 1
    finished = frnn.load_run(tmp_path / "run")
    area = finished.metrics["baseline"]["auc"]
    assert area == compare({})[0]["baseline"]["auc"]
    assert f"forest (auc {area:.3f})" in finished.report.read_text()
    assert "than a random forest" in repr(finished)
