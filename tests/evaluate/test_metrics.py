import json

import pytest
from scipy.stats import binomtest

from frnn.evaluate import AlarmSettings, headline, shot_metrics
from frnn.evaluate.intervals import wilson_interval
from frnn.primitives.formatting import milliseconds, percent

ALARM = AlarmSettings()


@pytest.fixture
def shots(spiking):
    disruptive = [spiking(s) for s in ({50: 1}, {200: 1}, {1500: 1}, {10: 1}, {})]
    return disruptive + [spiking(s, disruptive=False) for s in ({700: 1}, {}, {}, {})]


def test_the_metrics_keep_their_stored_keys_and_meanings(shots):
    stored = json.loads(json.dumps(shot_metrics(shots, 0.5, ALARM), allow_nan=False))
    for name in ("auc", "strict_auc", "tpr_at_5pct_fpr"):
        low, high = stored.pop(f"{name}_interval")
        assert 0 <= low <= stored[name] < high <= 1
    assert stored == {
        "tpr_at_5pct_fpr": 0,
        "frnn_auc": pytest.approx(0.25 * 0.3),
        "chance_auc": 0.5,
        "auc_by_warning": [
            {"min_warning": warning, "auc": pytest.approx(0.375 + 0.1 * in_time)}
            for warning, in_time in [(0.03, 3), (0.07, 2), (0.2, 2), (0.5, 1), (1.0, 1)]
        ],
        "auc": pytest.approx(0.25 * 0.3 + 0.75 * 0.8),
        "strict_auc": pytest.approx(0.25 * 0.2 + 0.75 * 0.2),
        "tpr": 0.6,
        "tpr_interval": pytest.approx([0.2307, 0.8824], abs=1e-4),
        "strict_tpr": 0.4,
        "fpr": 0.25,
        "fpr_interval": pytest.approx([0.0456, 0.6994], abs=1e-4),
        "median_warning": pytest.approx(0.2),
        "disruptive": 5,
        "clean": 4,
        "can_be_early": 5,
        "outcomes": {"caught": 2, "early": 1, "late": 1, "missed": 1, "false_alarm": 1, "quiet": 3},
    }


def test_the_headline_mentions_early_alarms(shots):
    assert headline(shot_metrics(shots, 0.5, ALARM), ALARM) == (
        "Warned of 3 of 5 disruptions (60%) at least 30 ms ahead, 1 of them too early (1024 ms or "
        "more), with false alarms in 1 of 4 clean shots (25%); auc 0.675, strict_auc 0.200."
    )


def test_a_silent_predictor_has_no_median_warning(shots):
    assert shot_metrics(shots, 2.0, ALARM)["median_warning"] is None


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 60), (3, 60), (60, 60), (950, 1000)])
def test_intervals_agree_with_scipy(count, total):
    expected = binomtest(count, total).proportion_ci(method="wilson")
    assert wilson_interval(count, total) == pytest.approx(tuple(expected))


def test_a_share_is_never_rounded_to_none_or_all():
    shares = [0, 0.0003, 0.054, 0.9999, 1]
    assert [percent(share) for share in shares] == ["0%", "0.03%", "5.4%", "99.9%", "100%"]


def test_a_short_time_is_not_rounded_to_nothing():
    times = [-1e-17, 2e-6, 5e-5, 0.0001325, 0.0300001]
    assert [milliseconds(time).split()[0] for time in times] == [
        "0",
        "0.002",
        "0.05",
        "0.1325",
        "30",
    ]
