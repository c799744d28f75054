import pytest

from frnn.predictor import importance
from frnn.predictor.folder import RunFolder
from frnn.predictor.predictor import Predictor


@pytest.fixture
def measure(run, monkeypatch):
    """Gives the importance as for a report on the training shots, and the shots that it scored."""
    folder, scored, raw_scores = RunFolder(run.path), [], Predictor.raw_scores
    (members, *_) = folder.read_left_out().values()
    splits = folder.read_splits()
    left_out = {shot: members for shot in splits if splits[shot][0] == "train"}

    def counting(self, shots, devices=()):
        scored.extend(shots)
        return raw_scores(self, shots, devices)

    def measure():
        monkeypatch.setattr(Predictor, "raw_scores", counting)
        with folder.open_store() as store:
            found = importance.importance_for_report(folder.read_predictor(), store, left_out)
        assert {shot.id for shot in scored} <= left_out.keys()
        return found, scored

    return measure


def test_a_run_records_and_reports_which_signals_matter(run):
    found = run.metrics["importance"]
    assert found["shots"] == found["of"] == len(run.outcomes("validation"))
    first, *rest = found["signals"]
    assert first["signal"] == "mode"
    assert first["auc_loss"] > 0.2 > max(row["auc_loss"] for row in rest)
    assert "does clearly worse without mode" in run.report.read_text()


def test_a_costly_predictor_is_judged_on_an_even_sample_within_the_budget(measure, monkeypatch):
    monkeypatch.setattr(importance, "_WORK", 3000 * importance._WORK_BESIDE_WEIGHTS)
    found, scored = measure()
    assert 2600 < sum(len(shot.time) for shot in scored) <= 3000
    assert 10 <= found["shots"] < found["of"]
    assert sum(shot.label.disruptive for shot in scored) / len(scored) == pytest.approx(0.5, 0.1)
    assert found["signals"][0]["signal"] == "mode"


def test_nothing_is_scored_if_the_budget_covers_too_few_shots(measure, monkeypatch):
    monkeypatch.setattr(importance, "_WORK", 0)
    monkeypatch.setattr(importance, "_FEWEST_OF_A_CLASS", 8)
    found, scored = measure()
    assert (list(found), scored) == (["skipped"], [])


def test_scoring_in_smaller_groups_changes_nothing(measure, monkeypatch):
    whole, _ = measure()
    monkeypatch.setattr(importance, "VALUES_AT_ONCE", 5000)
    monkeypatch.setattr(importance, "_VALUES_FOR_A_THREAD", 1)
    assert measure()[0] == whole
