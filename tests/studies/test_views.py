import numpy as np
import pytest

import frnn
from tests import synthetic


def test_tables_agree_with_the_metrics(run):
    curve, test = run.roc(), run.metrics["test"]
    assert np.trapezoid(curve.tpr, curve.fpr) == pytest.approx(test["auc"])
    counts = {name: count for name, count in test["outcomes"].items() if count}
    assert run.outcomes().outcome.value_counts().to_dict() == counts
    with pytest.raises(frnn.InputError, match="train, validation, test, not 'dev'"):
        run.roc("dev")


def test_other_operating_points_are_tuned_on_validation_shots(run):
    assert run.operating_point() == run.evaluate()
    cautious = run.operating_point(tune="detection", detection=0.3)
    assert cautious["validation"]["tpr"] >= 0.3
    assert cautious["validation"]["fpr"] == run.roc("validation").query("tpr >= 0.3").fpr.min()
    assert run.operating_point(detection=0.3) == cautious
    for keys, cause in [
        ({"persistence": 0.1}, "does not choose a threshold"),
        ({"detection": 0.9, "miss_cost": 3}, "give one target"),
        ({"false_alarms": 2}, "less than 1"),
        ({"tune": "guaranteed"}, "clean"),
    ]:
        with pytest.raises(frnn.InputError, match=cause):
            run.operating_point(**keys)


def test_only_probabilities_are_checked_for_calibration(run, rival):
    for name in ("roc", "warning", "auc_by_warning", "reliability", "loss", "areas"):
        assert run.figure(name).axes[0].lines
    with pytest.raises(frnn.InputError, match="roc, warning, auc_by_warning, not"):
        rival.figure("reliability")
    assert "Brier" in run.report.read_text()
    assert "Brier" not in rival.report.read_text()


def test_an_unlabelled_shot_is_drawn_with_the_scores_that_predict_gives(run):
    shots = synthetic.table(2).drop(columns="time_until_disrupt")
    figure = run.shot_figure(synthetic.FIRST_SHOT + 1, shots)
    predicted = run.predict(shots).query(f"shot == {synthetic.FIRST_SHOT + 1}")
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), predicted.score, atol=1e-5)


def test_a_shot_unlike_those_of_training_is_warned_of_when_drawn_or_explained(run, caplog):
    shots = synthetic.table(2)
    for show in run.shot_figure, run.explain:
        caplog.clear()
        show(shot=synthetic.FIRST_SHOT, source=shots)
        assert not caplog.records
        show(shot=synthetic.FIRST_SHOT, source=shots.assign(ip=1000 * shots.ip))
        assert "ip" in caplog.text.replace("'", " ").split()
