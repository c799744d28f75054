import shutil

import numpy as np
import pandas as pd
import pytest

import frnn
from frnn.predictor.folder import RunFolder
from frnn.predictor.replay import choose_shot
from frnn.preprocess.store import Store
from frnn.primitives.shot import ShotId
from frnn.studies.explain import draw_replacements, occluded, permuted, signal_groups
from tests import synthetic


@pytest.fixture(scope="module")
def shots(rival):
    with RunFolder(rival.path).open_store() as store:
        return list(map(store.read, store.entries))


@pytest.fixture(scope="module")
def mode(rival):
    """The mode signal's group. The columns are ip, n_e, mode, size and rise."""
    with Store(rival.path / "store.h5") as store:
        return next(group for group in signal_groups(store.recipe) if group.name == "mode")


def test_the_growing_mode_matters_and_the_noise_does_not(run, shots_csv, tmp_path, command):
    status, printed, _ = command("explain", run.path, shots_csv, "--out", tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv")
    assert (status, table.signal[0]) == (0, "mode")
    assert table.auc_loss_low[0] > 0.2 > table.auc_loss[1:].abs().max()
    assert "mode" in printed.splitlines()[2]


def test_a_baseline_is_explained_by_measured_signals(rival):
    table = rival.explain()
    assert set(table.signal) == {"ip", "n_e", "mode"}
    assert table.set_index("signal").auc_loss.pipe(lambda loss: loss["mode"] > loss["n_e"])


def test_alarms_are_traced_to_the_mode_and_to_when_it_grew(run, tmp_path, command):
    caught = run.outcomes().query("outcome == 'caught'")
    firsts = pd.DataFrame([run.explain(shot=shot).iloc[0] for shot in caught.shot])
    assert list(firsts.time) == list(caught.alarm_time)
    assert (firsts.score > run.threshold).all()
    assert set(firsts.signal) == {"mode"}
    disruption = (caught.alarm_time + caught.warning_time).to_numpy()
    assert np.median(disruption - firsts.since) == pytest.approx(0.15, abs=0.07)

    arguments = "explain", run.path, "--shot", caught.shot.iloc[0], "--out", tmp_path / "a.svg"
    for _ in range(2):
        assert "the alarm at" in command(*arguments)[1]
    assert "mode occluded" in (tmp_path / "a.svg").read_text()


def test_the_rule_sets_the_moment_but_the_score_is_the_predictors_own(rival):
    caught = rival.outcomes().query("outcome == 'caught'").iloc[0]
    assert rival.explain(shot=caught.shot).time[0] == caught.alarm_time
    short = synthetic.table(1).drop(columns="time_until_disrupt").head(1)
    first = rival.explain(short, {"min_duration": 0}, shot=synthetic.FIRST_SHOT).iloc[0]
    assert (first.alarm, first["drop"]) == (False, 0)
    assert first.score > -1e30  # under the rule, a first step is never armed


def test_permutation_takes_signals_from_other_clean_shots_that_cover_the_same_times(shots, mode):
    long_enough = sorted(len(shot.time) for shot in shots if not shot.label.disruptive)[-6]
    for others in draw_replacements(shots):
        for shot, other in zip(shots, others, strict=True):
            assert other is not shot
            assert not other.label.disruptive
            assert len(other.time) >= min(len(shot.time), long_enough)
    shot, other = min(shots, key=lambda s: len(s.time)), max(shots, key=lambda s: len(s.time))
    mixed = permuted(shot, other, mode)
    np.testing.assert_array_equal(mixed.values[:, :2], shot.values[:, :2])
    np.testing.assert_array_equal(mixed.values[:, 2:], other.values[: len(shot.time), 2:])


def test_occlusion_holds_what_derives_from_a_signal_and_zeroes_its_rates(shots, mode):
    shot = shots[1]
    still = occluded(shot, mode, 10, 20)
    np.testing.assert_array_equal(still.values[:11], shot.values[:11])
    np.testing.assert_array_equal(still.values[:, :2], shot.values[:21, :2])
    assert (still.values[11:, 2:] == [*shot.values[10, 2:4], 0]).all()


def test_a_signal_that_is_not_kept_still_gets_the_credit_for_what_derives_from_it(rival):
    with Store(rival.path / "store.h5", ["n_e", "size", "rise"]) as store:
        members = {group.name: group.signals.tolist() for group in signal_groups(store.recipe)}
    assert members == {"n_e": [1, 0, 0], "mode": [0, 1, 1], "ip": [0, 1, 0]}


def test_shots_that_cannot_be_found_are_refused(run, tmp_path):
    with pytest.raises(frnn.InputError, match="has no shot 5"):
        run.explain(shot=5)
    twins = [ShotId("a", 1), ShotId("b", 1)]
    assert choose_shot("b:1", twins, "here") == twins[1]
    with pytest.raises(frnn.InputError, match="write a:1 or b:1"):
        choose_shot(1, twins, "here")
    copy = shutil.copytree(run.path, tmp_path / "copy")
    (copy / "store.h5").unlink()
    frnn.make_store(synthetic.table(seed=1), copy / "store.h5")
    with pytest.raises(frnn.InputError, match="no longer holds the shots"):
        frnn.load_run(copy).explain()


def test_similar_moments_of_a_training_shot_begin_with_itself(rival, run):
    trained = rival.outcomes("train").query("outcome == 'caught'").iloc[0]
    table = rival.similar(trained.shot, trained.alarm_time + 0.004, count=3)
    assert len(table) == 3
    assert (table.shot[0], table.time[0]) == (trained.shot, pytest.approx(trained.alarm_time))
    assert table.distance.is_monotonic_increasing
    with pytest.raises(frnn.InputError, match="and not at 9 s"):
        rival.similar(trained.shot, 9)
    with pytest.raises(frnn.InputError, match="neighbours"):
        run.similar(trained.shot, 0.1)
