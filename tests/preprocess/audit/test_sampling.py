import numpy as np
import pandas as pd
import pytest

import frnn
from frnn.evaluate import AlarmSettings, roc
from frnn.primitives.shot import Label, ScoredShot, ShotId


def test_a_dense_tail_is_a_leak_even_when_resampling_hides_it(noise, dense_tail, audit, found):
    result = audit(noise(times=dense_tail))
    assert [(each.kind, each.severity) for each in result.findings] == [("sampling", "leak")]
    message = found(result, "sampling").message
    assert "20 ms becomes 2 ms" in message
    assert "dt is under 20 ms and alarm.min_warning is under 1" in message
    assert "neutralised" in message


def test_a_fine_grid_lets_the_dense_tail_through(noise, dense_tail, audit, found):
    result = audit(noise(times=dense_tail), "dt=0.002")
    assert "Set data.dt=0.02" in found(result, "sampling").message
    assert found(result, "frozen").severity == "leak"


@pytest.mark.parametrize(
    "times",
    [
        lambda end, disrupts: np.arange(0, end, 0.005 if disrupts else 0.01),
        lambda end, disrupts: np.arange(0, end, 0.0055 if disrupts else 0.005),
        lambda end, disrupts: np.delete(
            np.arange(0, end, 0.005), [-2, -4, -6, -8, -10, -12] if disrupts else []
        ),
        lambda end, disrupts: np.append(np.arange(0, end - 1e-5, 0.02), [end - 1e-6] * disrupts),
    ],
    ids=["finer throughout", "slightly coarser", "sparse tail", "a row at the disruption"],
)
def test_any_grid_that_depends_on_the_label_is_a_leak(times, noise, audit, found):
    table = noise(times=lambda end, disrupts: times(end, int(disrupts)))
    assert found(audit(table), "sampling").severity == "leak"


def test_a_dozen_shots_suffice(noise, dense_tail, audit, found):
    assert found(audit(noise(12, times=dense_tail)), "sampling").severity == "leak"


def test_odd_sampling_in_both_classes_is_no_leak(noise, dense_tail, audit):
    random = np.random.default_rng(1)
    for times in (
        lambda end, _: dense_tail(end, True),
        lambda end, _: np.arange(0, end, 0.005).astype(np.float32).astype(float),
        lambda end, _: np.sort(random.uniform(0, end, int(end / 0.01))),
    ):
        assert not audit(noise(100, times=times, lengths=((1, 3), (0.3, 0.6)))).findings


@pytest.mark.slow
def test_noise_with_a_dense_tail_trains_to_no_better_than_random_scores(
    noise, dense_tail, tmp_path
):
    """With a dt of 5 ms, the same network learns this leak and reaches an auc of 1."""
    table = noise(300, times=dense_tail, lengths=((0.3, 0.5), (0.3, 0.5))).drop(columns="lead")
    table.to_parquet(tmp_path / "noise.parquet")
    settings = {
        "out": tmp_path / "run",
        "data": {"source": tmp_path / "noise.parquet", "split": {"test": 0.4}},
        "model": {"layers": 1, "width": 32, "dropout": 0},
        "target": {"warning": 0.1},
        "optimiser": {"learning_rate": 0.02},
        "training": {"epochs": 20, "patience": None, "batch": 16, "length": 64},
    }
    frnn.fit(settings, quiet=True)
    scores = pd.read_parquet(tmp_path / "run" / "scores.parquet").query("split == 'test'")
    disruptions = (table.time + table.time_until_disrupt).groupby(table.shot).median()

    def auc(score):
        shots = [
            ScoredShot(
                ShotId("noise", number),
                Label(None if np.isnan(disruptions[number]) else disruptions[number]),
                scores.time.to_numpy()[rows],
                score[rows],
            )
            for number, rows in scores.groupby("shot").indices.items()
        ]
        return roc(shots, AlarmSettings()).auc

    random = np.random.default_rng(0)
    by_chance = [auc(random.random(len(scores))) for _ in range(50)]
    assert auc(scores.score.to_numpy()) < np.mean(by_chance) + 3 * np.std(by_chance)
