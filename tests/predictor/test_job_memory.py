"""Training on shots in memory."""

import pandas as pd
import pytest

import frnn
from tests import synthetic
from tests.damage import contents
from tests.ranks import run_script

KEYS = {"model.type": "threshold", "data.signals.mode.scale": 2, "data.signals.mode.latency": 0.01}


def fit(shots, out, **more):
    return frnn.fit(shots, KEYS | {"out": out} | more, quiet=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(synthetic.table(), tmp_path_factory.mktemp("memory") / "run")


@pytest.mark.slow
def test_a_data_frame_trains_as_its_file_does_with_each_override_applied_once(run, tmp_path):
    synthetic.table().to_parquet(tmp_path / "shots.parquet")
    other = fit(tmp_path / "shots.parquet", tmp_path / "run")
    pd.testing.assert_frame_equal(run.scores, other.scores)
    new = synthetic.table(2, seed=1)
    pd.testing.assert_frame_equal(run.predict(new), other.predict(new))


@pytest.mark.slow
def test_the_run_explains_replays_and_resumes_without_the_data_frame(run):
    assert run.explain().signal[0] == "mode"
    stored = run.scores.query("shot == @synthetic.FIRST_SHOT").score.to_numpy()
    assert run.replay(synthetic.FIRST_SHOT).score.to_numpy() == pytest.approx(stored, abs=1e-5)
    assert frnn.fit(run.path / "config.yaml", quiet=True).metrics == run.metrics


@pytest.mark.slow
def test_the_same_shots_give_the_finished_run_and_others_change_nothing(run):
    finished = (run.path / "metrics.json").stat().st_mtime_ns
    fit(synthetic.table(), run.path)
    before = contents(run.path)
    with pytest.raises(frnn.InputError, match="holds another run: the shots"):
        fit(synthetic.table(seed=1), run.path)
    with pytest.raises(frnn.InputError, match=r"holds another run: .*data\.dt was 0\.01"):
        fit(synthetic.table(), run.path, **{"data.dt": 0.02})
    assert contents(run.path) == before
    assert (run.path / "metrics.json").stat().st_mtime_ns == finished
    assert len(list(run.path.glob("shots-*.h5"))) == 1


def test_shots_in_memory_replace_the_source_of_a_configuration_and_of_its_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text("source: absent.csv\nsignals: [mode]")
    data = {"source": "absent.csv", "recipe": tmp_path / "mine.yaml"}
    config = {"data": data, "model": {"type": "threshold"}, "out": tmp_path / "folds"}
    summary = frnn.crossval(config, {"data.source": synthetic.table()}, folds=2, quiet=True)
    assert summary["test"]["clean"] == 30
    assert list(frnn.load_run(tmp_path / "folds/fold0-seed0").explain().signal) == ["mode"]


@pytest.mark.slow
def test_under_mpirun_only_the_root_needs_the_shots(run, tmp_path):
    script = f"""
        import os, sys, frnn
        from tests import synthetic
        shots = synthetic.table() if os.environ["PMI_RANK"] == "0" else None
        frnn.fit(shots, {KEYS} | {{"out": sys.argv[1]}})
    """
    run_script(2, script, tmp_path)
    pd.testing.assert_frame_equal(frnn.load_run(tmp_path).scores, run.scores)
